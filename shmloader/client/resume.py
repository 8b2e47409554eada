"""Finds a saved state's position in this stream.

A state records only what lies behind its position: the stages that have begun, and their sources.
So it loads under any `Spec` that differs in its future alone. While the first stage lasts, it is
the state of the same `Spec` without schedules.
"""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shmloader.dataset import legacy
from shmloader.dataset.dataset import Dataset
from shmloader.errors import StateError
from shmloader.order.batches import BatchSampler
from shmloader.protocol import messages
from shmloader.protocol.digests import short_digest
from shmloader.spec import Spec, sizes_that_split

from . import state
from .stream import make_sampler

_DIGEST_CHARACTERS = 16


class Loaded(NamedTuple):
    """A state's position. It `is_recounted` if it was saved with epochs of another length."""

    lanes: int
    index: int  # type: ignore[assignment]
    is_recounted: bool


class Past:
    """`order` may have any lanes."""

    def __init__(self, spec: Spec, index: Dataset, order: BatchSampler) -> None:
        self.index, self._spec = index, spec
        self._order, self._settings = order, order.settings
        self._advice, self._marks = legacy.advice(index), legacy.marks(index)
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
            buckets = self._spec.buckets
            rows = [(start, buckets.batch_sizes(n) if buckets else n) for start, n in sizes]
            own["later_sizes"] = f"to {sizes[-1][1]} at batch {sizes[-1][0]} {_digest(rows)}"
        if quotas:
            own["later_weights"] = f"at batch {quotas[-1][0]} {_digest(quotas)}"
        return own

    def save(self, index: int, lanes: int, epoch: int, step: int) -> dict[str, Any]:
        return state.save(self.identity(index), lanes, epoch, step) | self._marks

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
        if any(size.rows % lanes for size in self._order.sizes if not size.is_short):
            raise StateError(
                f"The state keeps its lanes={lanes}, which does not divide the batches of every "
                "bucket; choose later batch sizes, and Buckets' multiple=, that it divides"
            )
        is_permuted = self._settings.is_released and self._settings.shuffle and self._spec.buckets
        if is_permuted and len(self._order.stages.changes) > 1:
            raise StateError(
                "The state has the order of shmloader 0.2, in which shuffled Buckets cannot follow "
                "a schedule; leave the schedule out, or start afresh"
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


def past_of(saved: Any, own: Past, spec: Spec) -> Past:
    """The past that a state is to be located in: `own`, or that of an earlier release's dataset."""

    def past(dataset: Dataset) -> Past:
        return own if dataset is own.index else Past(spec, dataset, make_sampler(spec, dataset, 1))

    dataset = own.index
    if state.has_released_order(saved):
        if not dataset.is_released:
            dataset = dataset.origin.rebuild(is_released=True)
        dataset = legacy.dataset_for(saved, dataset, lambda each: past(each).locate(saved))
    return past(dataset)
