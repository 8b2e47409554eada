"""Batches straight from the files, for a job whose blocks do not fit the arena.

All its files are local `MappableShard`s, so a row costs one read, and no block is ever decoded.
Rows are located as if the blocks existed. All that takes is each block's *index*: the number of
each of its rows in the file, and where each document starts. Workers work that out, and keep it.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from shmloader.order.indices import BLOCK_SHIFT, ROW_MASK, Integers, ramps, starts_of
from shmloader.protocol.batches import INDEXED_ROWS, BatchLayout, StoredJob, WindowRows
from shmloader.protocol.blocks import DocumentLayout, RecordLayout, aligned, layout_of
from shmloader.protocol.recipe import File, Recipe, RowRange

from ..collate.pack import eos_of, length_targets, lengths_of, naming, token_values
from ..native.kernels import Bytes
from ..reading.ranges import RangeReader, count_changed_error
from ..schema.arrays import from_numpy, list_parts, lists_of
from .access import ADDRESS_SHIFT, OFFSET_MASK, ArenaBlocks, Blocks, range_of_rows, ranges_of
from .kind import BlockBuffer, Rows
from .packed import OtherColumns, PackedRows, Segments, write_batches
from .records import RecordRows, Records
from .sampling import GroupsOfRange, RowRequest, WindowView, codes_of, select_rows
from .variable import block_schema

#: What an index takes beside its rows, counted in those.
_INDEX_ROWS = 128


class _Index(NamedTuple):
    """Of a block. Without `numbers`, it has all the rows of its range, in their order.

    Attributes:
        numbers: Of its rows, from the range's first.
        edges: The token at which each document starts, and the last one ends.
        padding: The tokens at which its padding starts and stops.
        first_ended: The first row of the file that is followed by an eos, if there is one.
    """

    numbers: NDArray[Any] | None = None
    edges: NDArray[Any] = np.zeros(0, np.int64)
    padding: tuple[int, int] = (0, 0)
    first_ended: int = 0

    @property
    def cost(self) -> int:
        return _INDEX_ROWS + max(len(self.edges), 0 if self.numbers is None else len(self.numbers))


class InPlaceBlocks(Blocks):
    def __init__(self, recipe: Recipe, job: StoredJob, blocks: int) -> None:
        self._recipe, self._table = recipe, job.ranges
        self.rows = np.zeros(blocks, np.int64) if job.ranges is None else job.ranges.column("rows")
        self._indexes: dict[RowRange, _Index] = {}
        self._indexed_rows = 0
        #: The blocks of the running task.
        self._ranges: dict[int, RowRange] = {}
        self._used: dict[int, _Index] = {}
        tokens = [column.source for column in recipe.tokens.columns] if recipe.tokens else []
        keys = recipe.grouping.sources if recipe.grouping else ()
        self._counter = RangeReader(recipe, [*tokens, *keys], length_targets(recipe))

    def enter(self, window: WindowRows, blocks: Integers, allocations: bytes) -> None:
        if self._table is None:
            self.rows[blocks] = window.rows
            self._ranges.update(zip(window.blocks, ranges_of(window), strict=True))

    def shared_permutation(self, window: WindowRows, allocations: bytes) -> None:
        return None

    def run(self, task: Callable[[], Any], *, is_retry: bool) -> Any:
        try:
            return task()
        finally:
            self._ranges, self._used = {}, {}

    def close(self) -> None:
        self._counter.close()

    def locate(self, views: list[WindowView], request: RowRequest) -> Rows:
        # The indexes have chosen the rows, and put those of each group together.
        recipe = replace(self._recipe, grouping=None, filter=b"", filter_sources=())
        if isinstance(layout := layout_of(recipe), DocumentLayout):
            return _PackedRows(recipe, layout, self, views, request)
        assert isinstance(layout, RecordLayout)
        codes = select_rows(request, views, functools.partial(codes_of, views))
        return _RecordRows(recipe, layout, self, codes)

    def each(self, blocks: Integers) -> Iterator[tuple[Integers, RowRange, _Index]]:
        """For each of these blocks, once: its places among them, its range and its index."""
        order = np.argsort(blocks, kind="stable")
        found, firsts = np.unique(blocks[order], return_index=True)
        if self._table is not None and (
            new := [b for b in found.tolist() if b not in self._ranges]
        ):
            self._ranges.update(zip(new, self._table.ranges(np.array(new)), strict=True))
        edges = itertools.pairwise([*firsts.tolist(), len(order)])
        for block, (first, end) in zip(found.tolist(), edges, strict=True):
            if block not in self._used:
                self._used[block] = self._index(self._ranges[block])
            yield order[first:end], self._ranges[block], self._used[block]

    def by_file(self, codes: Integers) -> Iterator[tuple[Integers, RowRange, Integers]]:
        """For each file: its rows' places among these, a range for them, and their numbers."""
        numbers, files = codes & ROW_MASK, dict[File, tuple[RowRange, list[Integers]]]()
        for places, row_range, index in self.each(codes >> BLOCK_SHIFT):
            own = numbers[places] if index.numbers is None else index.numbers[numbers[places]]
            numbers[places] = own + np.int64(row_range.first_row + row_range.start)
            files.setdefault(row_range.file, (row_range, []))[1].append(places)
        for first, parts in files.values():
            own = numbers[places := np.concatenate(parts)]
            yield places, range_of_rows(first, own), own

    def _bases(self, names: Integers, shift: int) -> Integers:
        raise AssertionError("no block exists")

    def _index(self, row_range: RowRange) -> _Index:
        recipe = self._recipe
        if not (recipe.tokens or recipe.grouping or recipe.selects or row_range.file.drops_rows):
            return _Index()
        if (index := self._indexes.get(row_range)) is None:
            index = self._make_index(row_range)
            # Windows pass by. A global order comes back to all blocks, so the first ones stay.
            while self._indexes and self._indexed_rows > INDEXED_ROWS * 5 // 4:
                evicted = next(
                    iter(self._indexes) if self._table is None else reversed(self._indexes)
                )
                self._indexed_rows -= self._indexes.pop(evicted).cost
            self._indexes[row_range] = index
            self._indexed_rows += index.cost
        return index

    def _make_index(self, row_range: RowRange) -> _Index:
        tokens, rule = self._recipe.tokens, self._recipe.grouping
        groups, parts, first_ended = rule and GroupsOfRange(rule, row_range), [], 0
        for chunk in self._counter.chunks(row_range):
            if groups:
                groups.add(chunk)
            columns = [chunk.numbers - (row_range.first_row + row_range.start)]
            if tokens:
                with naming(row_range):
                    lengths = lengths_of(chunk, tokens)
                columns += [lengths.sizes, lengths.padding]
                first_ended = chunk.pieces[0] - 1 if chunk.pieces else 0
            parts.append(np.stack(columns))
        if sum(part.shape[1] for part in parts) != row_range.rows:
            raise count_changed_error(row_range)
        whole = np.concatenate(parts, axis=1)
        numbers, *others = whole[:, groups.sequence()] if groups else whole
        is_plain = not groups and len(numbers) == row_range.stop - row_range.start
        index = _Index(None if is_plain else _narrowed(numbers))
        if not tokens:
            return index
        edges, padding = starts_of(others[0]), others[1]
        if edges[-1] != row_range.items:
            raise count_changed_error(row_range)
        stop = int(edges[padding.argmax() + 1])
        return _Index(
            index.numbers, _narrowed(edges), (stop - int(padding.max()), stop), first_ended
        )


def _narrowed(values: Integers) -> NDArray[Any]:
    return values.astype(np.int32) if values.max() < 2**31 else values


class _RecordRows(RecordRows):
    """Each file's rows are written into a block in private memory."""

    def __init__(
        self, recipe: Recipe, layout: RecordLayout, blocks: InPlaceBlocks, codes: Integers
    ) -> None:
        kind, self._origins = Records(recipe, layout), codes
        own, contents = np.empty(codes.size, np.int64), list[Bytes]()
        with contextlib.closing(RangeReader(recipe, kind.paths)) as reader:
            for places, row_range, numbers in blocks.by_file(codes.ravel()):
                chunk, size = reader.take(row_range, numbers), len(numbers) * layout.record_bytes
                while True:  # Only writing shows the size of variable-length data.
                    buffer = BlockBuffer(np.empty(aligned(size), np.uint8), OFFSET_MASK)
                    size = kind.write(row_range, [chunk], buffer, real=True)
                    if buffer.is_whole:
                        break
                own[places] = (len(contents) << BLOCK_SHIFT) + np.arange(len(places))
                contents.append(buffer.require(aligned(size), keep=size)[: aligned(size)])
        private = ArenaBlocks.of(contents)
        super().__init__(layout, block_schema(recipe), private, own.reshape(codes.shape))

    def origins(self, batch: int) -> Integers:
        return np.asarray(self._origins[batch])


class _PackedRows(PackedRows):
    """Only the tokens of each segment are read, however long its document is."""

    _blocks: InPlaceBlocks

    def __init__(
        self,
        recipe: Recipe,
        layout: DocumentLayout,
        blocks: InPlaceBlocks,
        views: list[WindowView],
        request: RowRequest,
    ) -> None:
        self._recipe = recipe
        super().__init__(layout, OtherColumns(recipe), blocks, views, request)

    def write(self, batches: slice, layout: BatchLayout, out: Bytes) -> None:
        spots, labels = self._labelled(batches)
        lengths, real, columns = labels[1], np.flatnonzero(spots >= 0), self._layout.columns
        codes, skips, has_eos = self._in_documents(spots[real], lengths[real])
        # A segment is two runs: its own tokens or padding, and the eos that starts the memory.
        runs, starts = np.zeros((2, len(spots), 2), np.int64)
        runs[:, 0], starts[:, 0] = lengths, -1
        runs[real] += has_eos[:, None] * np.array([-1, 1])
        values, used = [[eos_of(column).reshape(1)] for column in columns], 1
        with contextlib.closing(RangeReader(self._recipe, self._layout.variable)) as reader:
            for places, row_range, numbers in self._blocks.by_file(codes):
                counts = runs[real[places], 0]
                chunk = reader.take(row_range, numbers, (skips[places], counts))
                starts[real[places], 0] = used + starts_of(counts)[:-1]
                used += int(counts.sum())
                for own, column in zip(values, columns, strict=True):
                    flat = list_parts(chunk.columns[column.source])[1]
                    own.append(token_values(row_range, column, flat))
        placed = []
        for number, pad in enumerate(self._pads):
            addresses = np.where(starts < 0, -1, (number << ADDRESS_SHIFT) + starts * pad.itemsize)
            placed.append(((addresses.ravel(), runs.ravel()), pad, 2 * labels[2]))
        private = ArenaBlocks.of([np.concatenate(own).view(np.uint8) for own in values])
        write_batches(private, placed, labels, layout, out)

    def host(self, direct: Collection[str]) -> list[Any]:
        if not self._others.paths:
            return []
        spots, lengths, counts = self._segments(self._starts.ravel())
        real = spots >= 0
        codes, parts, order = self._in_documents(spots[real], lengths[real])[0], [], []
        with contextlib.closing(RangeReader(self._recipe, self._others.paths)) as reader:
            for places, row_range, numbers in self._blocks.by_file(codes):
                parts.append(self._others.of(row_range, reader.take(row_range, numbers)))
                order.append(places)
        back = from_numpy(np.argsort(np.concatenate(order)))
        edges = starts_of(real)[starts_of(counts)]
        counts = edges[1:] - edges[:-1]
        return [
            lists_of(pa.concat_arrays(own).take(back), counts) for own in zip(*parts, strict=True)
        ]

    def _in_documents(self, spots: Integers, lengths: Integers) -> tuple[Integers, Integers, Any]:
        """Each segment's document, the tokens of that before it, and whether it ends in an eos."""
        codes, begins = spots >> ADDRESS_SHIFT << BLOCK_SHIFT, spots & OFFSET_MASK
        skips, has_eos = np.empty_like(spots), np.zeros(len(spots), bool)
        for places, row_range, index in self._blocks.each(spots >> ADDRESS_SHIFT):
            rows = index.edges.searchsorted(begins[places], "right") - 1
            codes[places] += rows
            skips[places] = begins[places] - index.edges[rows]
            if self._layout.columns[0].eos is not None:
                numbers = rows if index.numbers is None else index.numbers[rows]
                first_ended = index.first_ended - row_range.first_row - row_range.start
                ends = index.edges[rows + 1]
                ends = np.where(ends == index.padding[1], index.padding[0], ends)
                has_eos[places] = (begins[places] + lengths[places] == ends) & (
                    numbers >= first_ended
                )
        return codes, skips, has_eos

    def _documents(self, codes: Integers) -> Segments:
        edges = np.empty((2, len(codes)), np.int64)
        for places, _, index in self._blocks.each(codes >> BLOCK_SHIFT):
            rows = codes[places] & ROW_MASK
            edges[0, places], edges[1, places] = index.edges[rows], index.edges[rows + 1]
        return (codes >> BLOCK_SHIFT << ADDRESS_SHIFT) + edges[0], edges[1] - edges[0]

    def _near(self, blocks: Integers, low: Integers, high: Integers) -> tuple[Integers, Integers]:
        first, end = np.empty((2, len(blocks)), np.int64)
        for places, _, index in self._blocks.each(blocks):
            first[places] = index.edges.searchsorted(low[places], "right") - 1
            end[places] = index.edges.searchsorted(high[places])
        counts = np.maximum(end - first, 0)
        return ramps((blocks << BLOCK_SHIFT) + first, counts), np.repeat(
            np.arange(len(low)), counts
        )

    def _padding(self, blocks: Integers) -> Integers:
        found = np.empty((len(blocks), 2), np.int64)
        for places, _, index in self._blocks.each(blocks):
            found[places] = index.padding
        return found
