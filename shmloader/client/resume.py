"""Finds a saved state's position in this stream.

A state records only what lies behind its position: the stages that have begun, and their sources.
So it loads under any `Spec` that differs in its future alone. While the first stage lasts, it is
the state of the same `Spec` without schedules.
"""

import bisect
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shmloader.dataset.dataset import Dataset, SourceRanges
from shmloader.dataset.select import POSITIONAL
from shmloader.errors import ShmloaderError, StateError
from shmloader.order.batches import BatchSampler
from shmloader.protocol import messages, requests
from shmloader.protocol.digests import short_digest
from shmloader.protocol.recipe import RowRange
from shmloader.protocol.requests import Workers
from shmloader.spec import Spec, sizes_that_split

from . import state
from .stream import make_sampler

_DIGEST_CHARACTERS = 16
#: Marks a state whose split 0.2.0 would have made otherwise. It is never compared.
SPLIT = "split"


class Loaded(NamedTuple):
    """A state's position. It `is_recounted` if it was saved with epochs of another length."""

    lanes: int
    index: int  # type: ignore[assignment]
    is_recounted: bool


class Past:
    """`order` may have any lanes."""

    def __init__(self, spec: Spec, index: Dataset, order: BatchSampler) -> None:
        self.index = index
        self._order, self._settings = order, order.settings
        self._advice = index.state_advice
        #: By the count of sources that have begun.
        self._identities = {
            count: state.identity(spec, index.first(count), order) for count in index.data_digests
        }

    def identity(self, index: int) -> dict[str, Any]:
        """All that has decided the batches before `index`, but for the lanes."""
        settings = self._settings
        sizes, quotas = _before(settings.later_sizes, index), _before(settings.later_quotas, index)
        sources = max(len(each) for _, each in ((0, settings.quotas), *quotas))
        own = dict(self._identities[sources])
        if sizes:
            own["later_sizes"] = f"to {sizes[-1][1]} at batch {sizes[-1][0]} {_digest(sizes)}"
        if quotas:
            own["later_weights"] = f"at batch {quotas[-1][0]} {_digest(quotas)}"
        return own

    def save(self, index: int, lanes: int, epoch: int, step: int) -> dict[str, Any]:
        saved = state.save(self.identity(index), lanes, epoch, step)
        return saved | {SPLIT: 2} if self.index.with_legacy_split else saved

    differences = staticmethod(state.differences)

    def locate(self, saved: Any) -> Loaded:
        """Where a state is in this stream. Raises unless it has the same past."""
        lanes, epoch, step, steps = state.position(saved)
        is_recounted = steps != self._settings.steps_per_epoch
        if steps is None and is_recounted:
            index = epoch * self._order.pass_batches + step
        else:
            steps = steps or max(self._order.steps, 1)
            index = epoch * steps + step
        own = self.identity(index)
        if self._order.keeps_passes:
            own["steps_per_epoch"] = state.plain(saved.get("steps_per_epoch"))
        elif is_recounted and self._can_recount(saved, lanes, index):
            own |= {key: state.plain(saved.get(key)) for key in ("steps_per_epoch", "remainder")}
        state.check(saved, own, steps or self._order.pass_batches + 1, index, self._advice)
        for start, size in self._settings.later_sizes:
            if size % lanes:
                raise StateError(
                    f"The state keeps its lanes={lanes}, which does not divide batch_size={size}, "
                    f"from batch {start} on; use {sizes_that_split(size, lanes)} there"
                )
        return Loaded(lanes, index, is_recounted)

    def _can_recount(self, saved: Mapping[str, Any], lanes: int, index: int) -> bool:
        """Whether the batches before `index` are the same under the state's epochs and these.

        An endless stream is, however it is cut. Epochs of one pass agree with it until their first
        short batch, unless dropped rows or packing make their lanes start elsewhere.
        """
        order = self._order
        if order.endless and saved.get("steps_per_epoch") is not None:
            return True
        if order.pass_batches * self._settings.batch_size * order.row_items == order.items[0]:
            return True
        is_first_pass = not saved["epoch"] if order.endless else index < order.steps
        remainder = saved.get("remainder") if order.endless else self._settings.remainder
        lanes_agree = lanes == 1 or (remainder != "drop" and order.row_items == 1)
        return is_first_pass and index <= (order.pass_batches if lanes_agree else 0)


def _before(schedule: Sequence[tuple[int, Any]], index: int) -> Sequence[tuple[int, Any]]:
    return schedule[: bisect.bisect_left(schedule, index, key=lambda entry: entry[0])]


def _digest(entries: Sequence[tuple[int, Any]]) -> str:
    return f"(#{short_digest([messages.encode(entries)])[:_DIGEST_CHARACTERS]})"


# States of 0.2.0 that bring their own index, and so their own order.
#
# That release split after `prepare`, knew files by their base names alone, and listed stray files
# among loose ones. Such a state loads where it had the rows that there are today. Otherwise going
# on would train on rows that are held out now, or on no images, so it is refused.


def past_of(state: Any, own: Past, spec: Spec, workers: Workers) -> Past:
    """The past that a state is to be located in: `own`, or that of the split as it once was."""
    index = own.index
    if not isinstance(state, Mapping) or state.get("filter") is None:
        return own
    is_split_before = index.with_legacy_split is not None and SPLIT not in state
    if not is_split_before and index.with_strays is None:
        return own
    with contextlib.suppress(StateError):
        own.locate(state)
        return own
    if index.with_legacy_split is None or not is_split_before:
        return _past_with_strays(state, own, spec)
    assert spec.subset is not None
    legacy = index.with_legacy_split()
    past = Past(spec, legacy, make_sampler(spec, legacy, 1))
    past.locate(state)
    for now, then in zip(index.sources, legacy.sources, strict=True):
        if _has_same_rows(workers, now, then, by_column=spec.subset.by not in POSITIONAL):
            continue
        how = (
            "split the rows that prepare had made, so that one source row could feed several parts"
            if now.metadata.is_prepared
            else "split files of one name in different folders alike"
        )
        raise StateError(
            f"The state was saved with another split of {now.metadata.label}: shmloader 0.2.0 "
            f"{how}. This part has other rows now. Start afresh; or, to go on with the old rows, "
            "give "
            f"dataclasses.replace(spec, subset={dataclasses.replace(spec.subset, legacy=True)!r}), "
            "and legacy=True to the other parts too."
        )
    return past


def _past_with_strays(state: Mapping[str, Any], own: Past, spec: Spec) -> Past:
    """`own`, unless the state counted stray files, and its filter left them all out."""
    index = own.index
    if index.with_strays is None or state.get("data") in index.data_digests.values():
        return own
    with contextlib.suppress(ShmloaderError):
        old = index.with_strays()
        past = Past(spec, old, make_sampler(spec, old, 1))
        past.locate(state)
        pairs = zip(index.sources, old.sources, strict=True)
        # A folder of stray files was a class, which must not have moved another's label.
        has_same_labels = old.classes[: len(index.classes)] == index.classes
        if has_same_labels and all(now.rows == then.rows for now, then in pairs):
            return past
    return own


def _has_same_rows(
    workers: Workers, now: SourceRanges, then: SourceRanges, *, by_column: bool
) -> bool:
    if not now.metadata.is_prepared or now.metadata.files == then.metadata.files:
        return now.filter_digest == then.filter_digest
    if by_column:
        # Both keep the same values, unless prepare joins rows. Its random draws may differ.
        return now.rows == then.rows
    return _digests(workers, now) == _digests(workers, then)


def _digests(workers: Workers, source: SourceRanges) -> list[bytes]:
    """Of the rows that the split keeps of each prepared entry, unless those are none."""
    found = source.metadata
    tasks = []
    for file, footer in zip(found.files, found.footers, strict=True):
        ranges, first_row = [], file.first_row
        for group, rows in enumerate(footer.rows):
            ranges.append(
                RowRange(file, footer.digest, footer.etag, group, first_row, 0, rows, rows)
            )
            first_row += rows
        if any(footer.rows) and file.entry:
            tasks.append((f"the comparing of the rows of {found.label}", [ranges]))
    digests = workers.ask(
        requests.Digest(), tasks, bytes, activity="Comparing rows", remember=False
    )
    return [digest for digest in digests if digest]
