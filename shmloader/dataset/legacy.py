"""What loads a state of release 0.2.0, where that release built another dataset.

It split after `prepare`, knew files by their base names alone, and listed stray files among loose
ones. Such a state brings its own dataset, and so its own order, if that has the rows that there are
today. Otherwise going on would train on rows that are held out now, or on no images, so the state
is refused, with the change of `Spec` that loads it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from shmloader.errors import ShmloaderError, StateError
from shmloader.names import FILE
from shmloader.protocol import requests
from shmloader.protocol.recipe import RowRange
from shmloader.protocol.requests import Workers
from shmloader.spec import GROUP, read_sources
from shmloader.text import quoted

from .columns import delivered_renames
from .dataset import Dataset, SourceRanges
from .prepare import PrepareStep
from .select import POSITIONAL

#: Marks a state whose split 0.2.0 would have made otherwise. It is never compared.
_SPLIT = "split"

#: Raises `StateError` unless the state lies in the stream of this dataset.
_Check = Callable[[Dataset], object]


def marks(dataset: Dataset) -> dict[str, Any]:
    """What a new state gets, so that it is not taken for one of 0.2.0."""
    return {_SPLIT: 2} if _was_split_otherwise(dataset) else {}


def dataset_for(state: Any, dataset: Dataset, check: _Check) -> Dataset:
    """The dataset in which to look for a state: the given one, or the one that 0.2.0 built."""
    if not isinstance(state, Mapping) or state.get("filter") is None:
        return dataset
    has_old_split = _was_split_otherwise(dataset) and _SPLIT not in state
    if not has_old_split and not _may_have_filtered_strays(dataset):
        return dataset
    with contextlib.suppress(StateError):
        check(dataset)
        return dataset
    if has_old_split:
        return _with_old_split(dataset, check)
    if state.get("data") in dataset.data_digests.values():
        return dataset
    return _with_strays(dataset, check)


def advice(dataset: Dataset) -> str:
    """What may load a state of 0.2.0 whose data differs."""
    text = "".join(each.state_advice for each in dataset.origin.listings)
    text += dataset.origin.class_advice
    files = (file for source in dataset.sources for file in source.metadata.files)
    renamed = (path for file in files for path in delivered_renames(file, dataset.recipe))
    if (path := next(renamed, None)) is not None:
        text += (
            f" Release 0.2.0 gave nulls where a file spells a column {quoted('.'.join(path))}; a "
            "state from it loads if columns names each spelling, or neither."
        )
    if any(isinstance(step, PrepareStep) and step.reads_json for step in dataset.steps):
        text += (
            " If shmloader 0.2 saved it: that gave prepare nested JSON with keys added or numbers "
            "changed, and no Spec gives those rows any more."
        )
    return text


def _was_split_otherwise(dataset: Dataset) -> bool:
    origin = dataset.origin
    if (subset := origin.context.spec.subset) is None or subset.legacy:
        return False
    has_namesakes = any(listing.folders for listing in origin.listings)
    return origin.splits_before_prepare or (has_namesakes and subset.by in (None, FILE, GROUP))


def _with_old_split(dataset: Dataset, check: _Check) -> Dataset:
    context = dataset.origin.context
    assert context.spec.subset is not None
    subset = dataclasses.replace(context.spec.subset, legacy=True)
    spec = dataclasses.replace(context.spec, subset=subset)
    old = dataset.origin.rebuild(context=dataclasses.replace(context, spec=spec))
    check(old)
    for now, then in zip(dataset.sources, old.sources, strict=True):
        if _has_same_rows(context.workers, now, then, by_column=subset.by not in POSITIONAL):
            continue
        how = (
            "split the rows that prepare had made, so that one source row could feed several parts"
            if now.metadata.is_prepared
            else "split files of one name in different folders alike"
        )
        raise StateError(
            f"The state was saved with another split of {now.metadata.label}: shmloader 0.2.0 "
            f"{how}. This part has other rows now. Start afresh; or, to go on with the old rows, "
            f"give dataclasses.replace(spec, subset={subset!r}), and legacy=True to the other "
            "parts too.",
            code="old_rows",
        )
    return old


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
    """Of the rows that the split keeps of each prepared entry, unless it keeps none."""
    metadata, tasks = source.metadata, []
    for file, footer in zip(metadata.files, metadata.footers, strict=True):
        ranges, first = [], file.first_row
        for group, rows in enumerate(footer.rows):
            ranges.append(RowRange(file, footer.digest, footer.etag, group, first, 0, rows, rows))
            first += rows
        if any(footer.rows) and file.entry:
            tasks.append((f"the comparing of the rows of {metadata.label}", [ranges]))
    digests = workers.ask(
        requests.Digest(), tasks, bytes, activity="Comparing rows", remember=False
    )
    return [digest for digest in digests if digest]


def _may_have_filtered_strays(dataset: Dataset) -> bool:
    spec = dataset.origin.context.spec
    return any(
        source.is_loose and (spec.filter is not None or source.filter is not None)
        for source in read_sources(spec)
    )


def _with_strays(dataset: Dataset, check: _Check) -> Dataset:
    """`dataset`, unless the state counted stray files, and its filter left them all out."""
    with contextlib.suppress(ShmloaderError):
        old = dataset.origin.rebuild(keeps_strays=True)
        check(old)
        pairs = zip(dataset.sources, old.sources, strict=True)
        # A folder of stray files was a class, which must not have moved another's label.
        has_same_labels = old.classes[: len(dataset.classes)] == dataset.classes
        if has_same_labels and all(now.rows == then.rows for now, then in pairs):
            return old
    return dataset
