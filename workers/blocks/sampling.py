"""The workers' side of the samplers in `shmloader/order/`.

A run names slices of windows for each lane and source. `select_rows` finds this rank's rows among
those, and a view of each window says which row of which block stands at each of its positions.
When a block is written, `GroupsOfRange` finds the balanced value and the bucket of each row.
"""

import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shmloader.errors import DataError
from shmloader.order import mixing
from shmloader.order.groups import RowMap
from shmloader.order.indices import BLOCK_SHIFT, Integers
from shmloader.protocol import messages
from shmloader.protocol.batches import JobConfig, LaneRun, Run, Selection, WindowRows
from shmloader.protocol.recipe import GroupRule, RowRange
from shmloader.protocol.requests import GroupCounts
from shmloader.text import quoted

from ..native import kernels
from ..reading.ranges import Chunk
from ..schema.arrays import NUMPY, decoded, is_text, list_parts, null_mask, numbers
from ..storage.handle import name_of
from .access import Blocks, Permutation, write_permutation

#: Each is the index of a window in the task, the first item in it, and the end.
Slices = list[tuple[int, int, int]]
#: Names the rows that some slices give: all, or those with these rising numbers among them.
Locate = Callable[[Slices, Integers | None], Integers]

_window_rows = msgspec.msgpack.Decoder(WindowRows)
_EXTRA_VIEWS = 2


class RowRequest(NamedTuple):
    run: Run
    config: JobConfig
    selection: Selection


def select_rows(request: RowRequest, views: "list[WindowView]", locate: Locate) -> Integers:
    """This rank's rows as `[batch, row]`. The rows of other ranks are never located."""
    run, selection = request.run, request.selection

    def lane_rows(lane: LaneRun, wanted: Integers | None) -> Integers:
        if not run.rotates:
            return _mixed_rows(lane, request, wanted, locate)
        positions = _rotation(lane, request, views)
        if wanted is None:
            return _mixed_rows(lane, request, None, locate)[positions]
        rows, rising = np.empty_like(wanted), np.argsort(positions := positions[wanted])
        rows[rising] = _mixed_rows(lane, request, positions[rising], locate)
        return rows

    if not selection.pick:
        shaped = [lane_rows(lane, None).reshape(run.count, -1) for lane in run.lanes]
        return shaped[0] if len(shaped) == 1 else np.concatenate(shaped, axis=1)
    pick, first = np.frombuffer(selection.pick, np.int64), 0
    rows = np.empty((run.count, len(pick)), np.int64)
    for lane in run.lanes:
        width = lane.rows // run.count
        if (own := (first <= pick) & (pick < first + width)).any():
            wanted = np.arange(run.count)[:, None] * width + (pick[own] - first)
            rows[:, own] = lane_rows(lane, wanted.ravel()).reshape(run.count, -1)
        first += width
    return rows


def _mixed_rows(
    lane: LaneRun, request: RowRequest, wanted: Integers | None, locate: Locate
) -> Integers:
    if len(lane.slices) == 1:
        return locate(lane.slices[0], wanted)
    wanted = np.arange(lane.rows) if wanted is None else wanted
    pattern = (request.run.quotas, lane.lane, request.config.lanes)
    sources, ordinals = mixing.Pattern(*pattern).locate(lane.phase + wanted)
    rows = np.empty_like(wanted)
    for source, earlier in enumerate(mixing.counts(*pattern, lane.phase)):
        if lane.slices[source] and (own := sources == source).any():
            rows[own] = locate(lane.slices[source], ordinals[own] - earlier)
    return rows


def _rotation(lane: LaneRun, request: RowRequest, views: "list[WindowView]") -> Integers:
    """Rows are of one kind if they have one source, and one balanced value."""
    run, config, _ = request
    pattern = mixing.Pattern(run.quotas, lane.lane, config.lanes)
    kinds = sources = pattern.locate(lane.phase + np.arange(lane.rows))[0]
    for source, slices in enumerate(lane.slices):
        own = [(views[number], start, stop) for number, start, stop in slices]
        groups = [view.groups(*ends) for view, *ends in own if isinstance(view, TableView)]
        if groups:
            kinds = kinds.copy() if kinds is sources else kinds
            kinds[sources == source] += len(lane.slices) * np.concatenate(groups)
    assert run.place is not None
    firsts = np.uint64(run.place.row) + np.arange(run.count, dtype=np.uint64) * run.place.batch_rows
    return mixing.rotated(kinds.reshape(run.count, -1), config.seed, lane.lane, firsts).ravel()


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
        """The rows at these positions; or only those that are `chosen`, counted from `start`."""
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


class _Table:
    """A source's `RowMap`, and the codes of its spans among all the job's blocks."""

    def __init__(self, config: JobConfig, source: int) -> None:
        first_block, table = config.tables[source]
        assert table is not None
        self.rows = RowMap(
            table, config.seed, source, config.lanes, config.row_items, kernels.permute
        )
        self.codes = self.rows.codes + (first_block << BLOCK_SHIFT)
        self.shifts = self.codes - self.rows.starts[:-1]


class TableView(WindowView):
    """A window whose rows are computed from their positions. See `order/groups.py`."""

    def __init__(
        self, window: WindowRows, allocations: bytes, blocks: Blocks, table: _Table
    ) -> None:
        super().__init__(window, allocations, blocks)
        assert window.table is not None
        self.table, (_, self._first_pass, self._lane) = table, window.table

    def groups(self, start: int, stop: int) -> Integers:
        return np.broadcast_arrays(*self.table.rows.groups(self._lane, start, stop))[0]

    def items(self, start: int, stop: int, chosen: Integers | None) -> Integers:
        """The first item of each row, numbered through the table's spans."""
        rows, lane = self.table.rows, self._lane
        return rows.items(lane, self._first_pass, *rows.groups(lane, start, stop, chosen))

    def codes(self, start: int, stop: int, chosen: Integers | None = None) -> Integers:
        items = self.items(start, stop, chosen)
        items += self.table.shifts.take(kernels.find_spans(self.table.rows.starts, items))
        return items


class WindowViews:
    """Keeps the last task's views, and a few more, since they are slow to build."""

    def __init__(self, blocks: Blocks, config: JobConfig) -> None:
        self._blocks, self._config = blocks, config
        self._views: OrderedDict[int, WindowView] = OrderedDict()
        self._tables: dict[int, _Table] = {}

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
        window = _window_rows.decode(placement.payload)
        if window.table is None:
            return WindowView(window, placement.allocations, self._blocks)
        if (source := window.table[0]) not in self._tables:
            self._tables[source] = _Table(self._config, source)
        return TableView(window, placement.allocations, self._blocks, self._tables[source])


def chosen_in(
    slices: Slices, wanted: Integers | None, row_items: int = 1
) -> Iterator[tuple[int, int, int, Integers | None]]:
    """Each slice, with its own `wanted` rows, counted from its start."""
    first = 0
    for view, start, stop in slices:
        end, chosen = first + (stop - start) // row_items, None
        if wanted is not None:
            low, high = wanted.searchsorted([first, end]).tolist()
            chosen = wanted[low:high] - first
        yield view, start, stop, chosen
        first = end


def codes_of(views: list[WindowView], slices: Slices, wanted: Integers | None) -> Integers:
    parts = [views[n].codes(start, stop, own) for n, start, stop, own in chosen_in(slices, wanted)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class GroupsOfRange:
    """The groups of one row range's rows. They follow each other by bucket, and then by value.

    A null value comes first, to be refused. Without `Buckets` or `Balance`, that part is 0.
    """

    def __init__(self, rule: GroupRule, row_range: RowRange) -> None:
        self._rule, self._row_range = rule, row_range
        self._numbers: dict[tuple[int, int | str | None], int] = {}
        self._parts: list[Any] = [np.empty(0, np.int32)]

    def add(self, chunk: Chunk) -> None:
        rule = self._rule
        values, places = list[int | str | None]([0]), np.zeros(len(chunk.numbers), np.int64)
        if rule.is_balanced:
            values, places = _distinct(decoded(chunk.columns[rule.sources[-1]]))
        pairs = np.arange(len(values))
        if rule.lengths:
            buckets = _buckets(rule, self._row_range, chunk)
            pairs, places = np.unique(buckets * len(values) + places, return_inverse=True)
        groups = [(pair // len(values), values[pair % len(values)]) for pair in pairs.tolist()]
        known = [self._numbers.setdefault(group, len(self._numbers)) for group in groups]
        self._parts.append(np.array(known, np.int32)[places])

    def of_rows(self) -> Integers:
        """Each row's group, numbered in their order."""
        ranks = np.empty(len(self._numbers), np.int64)
        ranks[[self._numbers[group] for group in self._groups()]] = np.arange(len(ranks))
        return ranks.take(np.concatenate(self._parts))

    def sequence(self) -> Integers:
        """The rows by group, and within each in file order."""
        return np.argsort(self.of_rows(), kind="stable")

    def group_counts(self, items: Integers | None = None) -> GroupCounts:
        """`items` are each row's, if not one. Groups with no items are left out."""
        groups, rows, sequence = self._groups(), self.of_rows(), b""
        counts = np.bincount(rows, items, len(groups)).astype(np.int64)
        if self._rule.is_ordered:
            sequence = zlib.compress(np.array([b for b, _ in groups], np.uint16)[rows].data, 1)
        groups = [group for group, count in zip(groups, counts.tolist(), strict=True) if count]
        buckets, values = [bucket for bucket, _ in groups], [value for _, value in groups]
        return GroupCounts(buckets, values, counts[counts > 0].tobytes(), sequence)

    def _groups(self) -> list[tuple[int, int | str | None]]:
        return sorted(self._numbers, key=lambda group: (group[0], group[1] is not None, group[1]))


def by_group(
    rule: GroupRule | None, row_range: RowRange, chunks: Iterable[Chunk]
) -> Sequence[Iterable[Chunk]]:
    """The chunks of each group in turn, for documents that are packed with their own group."""
    if rule is None:
        return [chunks]
    groups, copies = GroupsOfRange(rule, row_range), []
    for chunk in chunks:
        groups.add(chunk)
        copies.append(chunk.take(np.arange(len(chunk.numbers))))  # Readers reuse their buffers.
    found: dict[int, list[Chunk]] = {}
    ends = np.cumsum([len(chunk.numbers) for chunk in copies], dtype=np.int64)
    for chunk, own in zip(copies, np.split(groups.of_rows(), ends), strict=False):
        for group in np.unique(own).tolist():
            found.setdefault(group, []).append(chunk.take(np.flatnonzero(own == group)))
    return [found[group] for group in sorted(found)]


def _buckets(rule: GroupRule, row_range: RowRange, chunk: Chunk) -> Integers:
    """Each row's. A dropped row gets the number after the last bucket's."""
    paths = rule.sources[:-1] if rule.is_balanced else rule.sources
    each = np.array([_sizes(decoded(chunk.columns[path]), rule.are_lists) for path in paths])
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
