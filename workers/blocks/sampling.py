"""The workers' side of the samplers: from positions in windows to rows, and the group of each row."""

import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from shmloader.errors import DataError
from shmloader.order import mixing
from shmloader.order.indices import BLOCK_SHIFT, Integers
from shmloader.order.mixing import Draws
from shmloader.protocol import messages
from shmloader.protocol.batches import JobConfig, LaneRun, Run, Selection, WindowRows
from shmloader.protocol.recipe import GroupRule, RowRange
from shmloader.protocol.requests import GroupCounts
from shmloader.text import quoted

from ..native import kernels
from ..reading.ranges import Chunk
from ..schema.arrays import NUMPY, decoded, from_numpy, is_text, list_parts, null_mask, numbers
from ..storage.handle import name_of
from .access import Blocks, Permutation, write_permutation

# MERGED:
# From the ranges of windows that a run names to this rank's rows of each of its batches.


#: Each is the index of a window in the task, the first item in it, and the end.
Cuts = list[tuple[int, int, int]]
#: Names the rows that some cuts give: all, or those with these rising numbers among them.
Locate = Callable[[Cuts, Integers | None], Integers]


class RowRequest(NamedTuple):
    run: Run
    config: JobConfig
    selection: Selection


def select_rows(request: RowRequest, locate: Locate) -> Integers:
    """This rank's rows as `[batch, row]`. The rows of other ranks are never located."""
    run, _, selection = request
    if not selection.pick:
        lanes = [_lane_rows(lane, request, None, locate) for lane in run.lanes]
        shaped = [rows.reshape(run.count, -1) for rows in lanes]
        return shaped[0] if len(shaped) == 1 else np.concatenate(shaped, axis=1)
    pick, first = np.frombuffer(selection.pick, np.int64), 0
    rows = np.empty((run.count, len(pick)), np.int64)
    for lane in run.lanes:
        width = lane.rows // run.count
        own = (first <= pick) & (pick < first + width)
        wanted = np.arange(run.count)[:, None] * width + (pick[own] - first)
        rows[:, own] = _lane_rows(lane, request, wanted.ravel(), locate).reshape(run.count, -1)
        first += width
    return rows


def _lane_rows(
    lane: LaneRun, request: RowRequest, wanted: Integers | None, locate: Locate
) -> Integers:
    if len(lane.cuts) == 1:
        return locate(lane.cuts[0], wanted)
    wanted = np.arange(lane.rows) if wanted is None else wanted
    place = (request.run.quotas, lane.lane, request.config.lanes)
    sources, ordinals = mixing.Pattern(*place).locate(lane.phase + wanted)
    rows = np.empty_like(wanted)
    for source, earlier in enumerate(mixing.counts(*place, lane.phase)):
        if lane.cuts[source] and (own := sources == source).any():
            rows[own] = locate(lane.cuts[source], ordinals[own] - earlier)
    return rows


# MERGED:
# A window as the assemble task sees it: which row stands at each of its places.


_rows = msgspec.msgpack.Decoder(WindowRows)
_EXTRA_VIEWS = 2


class WindowView:
    """It may be read only during a task that names its placement.

    Attributes:
        marks: For whoever packs its documents: where some of them start.
    """

    def __init__(self, window: WindowRows, allocations: bytes, blocks: Blocks) -> None:
        self.window = window
        self.marks: Integers | None = None
        self._blocks, self._allocations = blocks, allocations
        self._numbers = np.array(self.window.blocks, np.int64)

    def enter(self) -> None:
        self._blocks.enter(self.window, self._numbers, self._allocations)

    def codes(self, start: int, stop: int, chosen: Integers | None = None) -> Integers:
        """The rows at these places; or only those that are `chosen`, counted from `start`."""
        window = self.window
        if not window.key and len(window.blocks) == 1:
            first = (window.blocks[0] << BLOCK_SHIFT) + window.skip + start
            return first + (np.arange(stop - start) if chosen is None else chosen)
        codes = self._permutation(start, stop)
        return codes if chosen is None else codes[chosen]

    @cached_property
    def _permutation(self) -> Permutation:
        if shared := self._blocks.shared_permutation(self.window, self._allocations):
            return shared
        codes = np.empty(self.window.count, np.int64)
        write_permutation(self.window, codes.view(np.uint8))
        return lambda start, stop: codes[start:stop]


class GlobalView(WindowView):
    """All of a source. Its places go on through pass after pass.

    Attributes:
        starts, firsts: Each span's first item, numbered through the source, and that item's code.
    """

    def __init__(
        self, window: WindowRows, allocations: bytes, blocks: Blocks, config: JobConfig
    ) -> None:
        super().__init__(window, allocations, blocks)
        assert window.source is not None
        sizes, quotas, starts, codes = astuple(config.spans[window.source])
        self._draws = Draws(config.seed, window.source, sizes, quotas, kernels.permute)
        self.starts, self.firsts = np.frombuffer(starts, np.int64), np.frombuffer(codes, np.int64)

    def numbers(self, start: int, stop: int, chosen: Integers | None) -> Integers:
        return self._draws.numbers(np.arange(start, stop) if chosen is None else start + chosen)

    def codes(self, start: int, stop: int, chosen: Integers | None = None) -> Integers:
        numbers = self.numbers(start, stop, chosen)
        numbers += self._shifts.take(kernels.find_spans(self.starts, numbers))
        return numbers

    @cached_property
    def _shifts(self) -> Integers:
        return self.firsts - self.starts[: len(self.firsts)]


class WindowViews:
    """Keeps the last task's views, and a few more, since they are slow to build."""

    def __init__(self, blocks: Blocks, config: JobConfig) -> None:
        self._blocks, self._config = blocks, config
        self._views: OrderedDict[int, WindowView] = OrderedDict()

    def of(self, placements: Sequence[messages.Placement]) -> list[WindowView]:
        views = []
        for placement in placements:
            view = self._views.pop(placement.serial, None) or self._view(placement)
            self._views[placement.serial] = view
            view.enter()
            views.append(view)
        while len(self._views) > len(views) + _EXTRA_VIEWS:
            self._views.popitem(last=False)
        return views

    def _view(self, placement: messages.Placement) -> WindowView:
        window = _rows.decode(placement.payload)
        if window.source is None:
            return WindowView(window, placement.allocations, self._blocks)
        return GlobalView(window, placement.allocations, self._blocks, self._config)


def codes_of(views: list[WindowView], cuts: Cuts, wanted: Integers | None) -> Integers:
    parts, first = [], 0
    for view, start, stop in cuts:
        chosen = None
        if wanted is not None:
            low, high = wanted.searchsorted([first, first + stop - start]).tolist()
            chosen = wanted[low:high] - first
        parts.append(views[view].codes(start, stop, chosen))
        first += stop - start
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


# MERGED:
# Which bucket each row falls in.


def buckets_of(rule: GroupRule, row_range: RowRange, chunk: Chunk) -> Integers:
    """A dropped row gets the number after the last bucket's."""
    each = np.array([_sizes(decoded(chunk.columns[path]), rule.are_lists) for path in rule.sources])
    sizes = each.max(axis=0)
    buckets: Integers = np.searchsorted(rule.lengths, sizes)

    def refusal(rows: NDArray[np.bool_], fault: str) -> DataError:
        row = int(rows.argmax())
        column = quoted(".".join(rule.sources[int(each[:, row].argmax())]))
        place = f"{name_of(row_range.file)}, row {chunk.numbers[row]}, column {column}"
        return DataError(f"{place} {fault.format(size=sizes[row])}")

    if (unknown := np.isnan(sizes)).any():
        raise refusal(
            unknown, "is null or NaN, so it has no bucket; leave such rows out with filter"
        )
    if rule.overlong == "raise" and (overlong := buckets == len(rule.lengths)).any():
        raise refusal(
            overlong,
            f"has length {{size:.10g}}, over the largest bucket's {rule.lengths[-1]}; add a larger "
            'one, or give Buckets overlong="truncate" or "drop"',
        )
    return np.minimum(buckets, len(rule.lengths) - (rule.overlong == "truncate"))


def _sizes(column: Any, is_list: bool) -> NDArray[np.float64]:
    if is_list:
        return list_parts(column)[0].astype(np.float64)
    sizes = numbers(column).astype(np.float64) if column.type.id in NUMPY else np.zeros(len(column))
    if (nulls := null_mask(column)) is not None:
        sizes[nulls] = np.nan
    return sizes


# MERGED:
# A range's rows by stratum: how many each has, and their sequence when sorted by it.


class GroupsOfRange:
    """Strata follow each other as their values do; a null comes first, to be refused."""

    def __init__(self, rule: GroupRule, row_range: RowRange) -> None:
        self._rule, self._row_range = rule, row_range
        self._numbers: dict[int | str | None, int] = {}
        self._parts: list[Any] = []

    def add(self, chunk: Chunk) -> None:
        if self._rule.lengths:
            column = from_numpy(buckets_of(self._rule, self._row_range, chunk))
        else:
            column = decoded(chunk.columns[self._rule.sources[0]])
        values, places = _distinct(column)
        known = [self._numbers.setdefault(value, len(self._numbers)) for value in values]
        self._parts.append(np.array(known, np.int32)[places])

    def group_counts(self) -> GroupCounts:
        values, grouping = self._sorted()
        counts = np.bincount(grouping, minlength=len(values)).tobytes()
        if not self._rule.is_ordered:
            return GroupCounts(values, counts)
        return GroupCounts(
            values, counts, zlib.compress(np.array(values, np.uint16)[grouping].data, 1)
        )

    def sequence(self) -> Integers:
        """The range's rows by stratum, and within each in file order."""
        return np.argsort(self._sorted()[1], kind="stable")

    def _sorted(self) -> tuple[list[int | str | None], Any]:
        values = sorted(self._numbers, key=lambda value: (value is not None, value))
        ranks = np.empty(len(values), np.int32)
        ranks[[self._numbers[value] for value in values]] = np.arange(len(values))
        return values, ranks[np.concatenate([np.empty(0, np.int32), *self._parts])]


def _distinct(column: Any) -> tuple[list[int | str | None], Any]:
    """The values that occur, and each row's place among them."""
    if column.type.id in NUMPY and null_mask(column) is None:
        values, places = np.unique(numbers(column), return_inverse=True)
        return list(map(int, values.tolist())), places
    if column.null_count == len(column):
        return [None], np.zeros(len(column), np.int64)
    encoded = column.dictionary_encode(null_encoding="encode")
    convert = str if is_text(column.type) else int
    found = [None if value is None else convert(value) for value in encoded.dictionary.to_pylist()]
    return found, numbers(encoded.indices)
