"""The two kinds of block that packed rows come from. `protocol/blocks.py` has their layouts.

`Documents` keeps documents end to end, and `PackedRows` cuts rows from them as a batch is made.
`Fitted` keeps rows into which whole documents were fitted by bin packing, so `FittedRows` only
copies. Either may keep other columns too, and gives a list of their values for each packed row.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.order import binpacking
from shmloader.order.indices import BLOCK_SHIFT, ROW_MASK, Integers, ramps, starts_of
from shmloader.protocol.batches import BatchLayout, WindowRows
from shmloader.protocol.blocks import (
    GUIDE_TOKENS,
    WORD_BYTES,
    DocumentLayout,
    FittedLayout,
    PackLayout,
)
from shmloader.protocol.recipe import Fitting, Recipe, RowRange

from ..collate.collator import naming_column
from ..collate.pack import eos_of, lengths_of, naming, token_values
from ..formats.shard import Shard
from ..native import kernels
from ..native.kernels import Bytes
from ..reading.ranges import Chunk, count_changed_error
from ..schema.arrays import conform, from_numpy, lists_of
from ..schema.casts import constant
from .access import ADDRESS_SHIFT, OFFSET_MASK, Blocks
from .kind import BlockBuffer, BlockKind, variable_data
from .sampling import (
    RowRequest,
    Slices,
    TableView,
    WindowView,
    by_group,
    chosen_in,
    codes_of,
    select_rows,
)
from .variable import block_schema, read_column

#: A window's view keeps where one in so many of its documents starts.
_MARK_DOCUMENTS = 256
_MARKS_AT_ONCE = 256

#: Segments: the *spot* of each one's first token, or -1 for padding, and its length. A spot is like
#: an address, but counts a block's tokens, so that it holds for all columns.
Segments = tuple[Integers, Integers]


def pads_of(layout: PackLayout) -> list[NDArray[Any]]:
    return [constant("pad", c.pad, d) for c, d in zip(layout.columns, layout.dtypes, strict=True)]


def write_batches(
    blocks: Blocks,
    columns: list[tuple[Segments, NDArray[Any], Integers]],
    labels: tuple[Integers, Integers, Integers],
    layout: BatchLayout,
    out: Bytes,
) -> None:
    """Each column is its runs of tokens by address, its pad, and each batch's first run.

    `labels` are the ids and lengths of all segments, and each batch's first segment.
    """
    ids, sizes, firsts = labels
    for batch in range(len(firsts) - 1):
        *tokens, segment_ids, positions = (
            out[batch * layout.size + field.offset :][: field.size]
            for field in layout.fields[: len(columns) + 2]
        )
        for ((addresses, lengths), pad, edges), memory in zip(columns, tokens, strict=True):
            part = slice(edges[batch], edges[batch + 1])
            blocks.copy_runs(addresses[part], lengths[part], pad, memory)
        part = slice(firsts[batch], firsts[batch + 1])
        kernels.label_runs(ids[part], sizes[part], segment_ids, positions)


class OtherColumns:
    """The columns that come along with the packed ones. `kinds` are the types of their lists."""

    def __init__(self, recipe: Recipe) -> None:
        self.paths = [output.source for output in recipe.host]
        self.kinds = block_schema(recipe).types

    def of(self, row_range: RowRange, chunk: Chunk) -> list[Any]:
        """Each one's value for each document."""
        columns = []
        for path, kind in zip(self.paths, self.kinds, strict=True):
            with naming_column(row_range, path):
                columns.append(conform(chunk.columns[path], kind.value_type))
        return columns

    def require(self, buffer: BlockBuffer, start: int, rows: int) -> int:
        """Make room for all that has a fixed size, of which the offsets at `start` come last."""
        size = start + WORD_BYTES * rows if self.paths else start
        buffer.require(size)
        return size

    def append(self, buffer: BlockBuffer, size: int, offsets_at: int, columns: list[Any]) -> int:
        """Write some more rows, and their offsets. Gives the block's new size."""
        if not columns:
            return size
        edges = buffer.append(size, columns, rows := len(columns[0]))
        buffer.memory[offsets_at:][: WORD_BYTES * rows].view(np.int64)[:] = edges[:-1]
        return int(edges[-1])


class PackedRows:
    """All that the run reads is laid end to end, as segments; a row is then a position in that."""

    def __init__(
        self,
        layout: DocumentLayout,
        others: OtherColumns,
        blocks: Blocks,
        views: list[WindowView],
        request: RowRequest,
    ) -> None:
        self._layout, self._others, self._blocks, self._views = layout, others, blocks, views
        self._pads = pads_of(layout)
        self._length = request.config.row_items
        self._parts: list[Segments] = []
        self._total = 0
        self._starts = select_rows(request, views, self._locate)
        spots, lengths = map(np.concatenate, zip(*self._parts, strict=True))
        self._spots, self._lengths = self._with_padding_apart(spots, lengths)
        self._ends = np.cumsum(self._lengths)

    def write(self, batches: slice, layout: BatchLayout, out: Bytes) -> None:
        spots, (ids, lengths, edges) = self._labelled(batches)
        columns = [
            ((each, lengths), pad, edges)
            for each, pad in zip(self._addresses(spots), self._pads, strict=True)
        ]
        write_batches(self._blocks, columns, (ids, lengths, edges), layout, out)

    def host(self, direct: Collection[str]) -> list[Any]:
        if not self._others.paths:
            return []
        spots, _, counts = self._segments(self._starts.ravel())
        real = spots >= 0
        counts, spots = np.add.reduceat(real, starts_of(counts)[:-1], dtype=np.int64), spots[real]
        blocks = spots >> ADDRESS_SHIFT
        bases, documents = blocks << ADDRESS_SHIFT, self._blocks.rows[blocks]
        tokens = self._blocks.words(bases + documents * WORD_BYTES)[:, 0]
        low = spots & OFFSET_MASK
        codes, part = self._near(blocks, low, low + 1)
        starts, lengths = self._documents(codes)
        numbers = codes[(starts <= spots[part]) & (spots[part] < starts + lengths)] & ROW_MASK
        offsets = bases + self._layout.tokens_end(documents, tokens) + numbers * WORD_BYTES
        reader = variable_data(self._blocks, offsets)
        return [
            lists_of(read_column(kind.value_type, len(spots), reader.take), counts)
            for kind in self._others.kinds
        ]

    def origins(self, batch: int) -> Integers:
        spots = self._segments(self._starts[batch])[0]
        return spots[spots >= 0] >> ADDRESS_SHIFT << BLOCK_SHIFT | ROW_MASK

    def _labelled(self, batches: slice) -> tuple[Integers, tuple[Integers, Integers, Integers]]:
        """The spots of these batches' segments, and their labels as `write_batches` takes them."""
        starts = self._starts[batches]
        spots, lengths, counts = self._segments(starts.ravel())
        numbers = starts_of(is_real := spots >= 0)
        ids = (numbers[1:] - np.repeat(numbers[starts_of(counts)[:-1]], counts)) * is_real
        return spots, (ids, lengths, starts_of(counts.reshape(starts.shape).sum(axis=1)))

    def _with_padding_apart(self, spots: Integers, lengths: Integers) -> Segments:
        """A document may end in padding, which becomes a segment of its own."""
        real = np.flatnonzero(spots >= 0)
        low, high = self._padding(spots[real] >> ADDRESS_SHIFT).T - (spots[real] & OFFSET_MASK)
        if not (is_padded := (low < lengths[real]) & (high > 0) & (low < high)).any():
            return spots, lengths
        places, kept = real[is_padded], np.maximum(low[is_padded], 0)
        padding, lengths[places] = lengths[places] - kept, kept
        spots, lengths = np.insert(spots, places + 1, -1), np.insert(lengths, places + 1, padding)
        return spots[lengths > 0], lengths[lengths > 0]

    def _padding(self, blocks: Integers) -> Integers:
        """Where each block's starts and stops."""
        offsets = (self._blocks.rows[blocks] + 1) * WORD_BYTES
        return self._blocks.words((blocks << ADDRESS_SHIFT) + offsets, 2)

    def _addresses(self, spots: Integers) -> Iterator[Integers]:
        """In each column."""
        real = spots >= 0
        bases, numbers = spots[real] & ~OFFSET_MASK, spots[real] & OFFSET_MASK
        documents = self._blocks.rows[bases >> ADDRESS_SHIFT]
        tokens = np.zeros_like(documents)  # The first column's place does not depend on them.
        if len(self._pads) > 1:
            tokens = self._blocks.words(bases + documents * WORD_BYTES)[:, 0]
        offsets = self._layout.column_offsets(documents, tokens)
        for pad, offset in zip(self._pads, offsets, strict=False):
            addresses = np.full(len(spots), -1)
            addresses[real] = bases + offset + numbers * pad.itemsize
            yield addresses

    def _segments(self, rows: Integers) -> tuple[Integers, Integers, Integers]:
        """The segments of the rows at these positions, and how many each row has."""
        first = self._ends.searchsorted(rows, "right")
        counts = self._ends.searchsorted(rows + self._length - 1, "right") - first + 1
        segment, row = ramps(first, counts), np.repeat(rows, counts)
        spots, ends = self._spots[segment], self._ends[segment]
        begins = ends - self._lengths[segment]
        moved, lengths = _clip(spots, begins, ends, row, row + self._length)
        return np.where(spots >= 0, moved, -1), lengths, counts

    def _locate(self, slices: Slices, wanted: Integers | None) -> Integers:
        if isinstance(self._views[slices[0][0]], TableView):
            rows = 0
            for number, start, stop, chosen in chosen_in(slices, wanted, self._length):
                view = self._views[number]
                assert isinstance(view, TableView)
                self._parts.append(self._numbered(view, lows := view.items(start, stop, chosen)))
                rows += len(lows)
            return self._laid(rows, None)
        self._parts += [self._joined(self._views[v], start, stop) for v, start, stop in slices]
        tokens = sum(stop - start for _, start, stop in slices)
        rows = -(-tokens // self._length)
        if padding := rows * self._length - tokens:
            self._parts.append((np.array([-1]), np.array([padding])))
        return self._laid(rows, wanted)

    def _laid(self, rows: int, wanted: Integers | None) -> Integers:
        """The positions of the wanted ones among so many rows that have just been added."""
        starts = self._total + (np.arange(rows) if wanted is None else wanted) * self._length
        self._total += rows * self._length
        return starts

    def _joined(self, view: WindowView, start: int, stop: int) -> Segments:
        """Tokens `start` to `stop` of a window's documents, joined in the window's order.

        A document that the window shares with the lane before or after it comes first or last.
        """
        count, (head, tail) = view.window.count, self._shared(view)
        if view.marks is None:
            step, totals = _MARK_DOCUMENTS * _MARKS_AT_ONCE, []
            for first in range(0, count, step):
                lengths = self._whole(view, first, min(first + step, count))[1]
                totals.append(np.add.reduceat(lengths, np.arange(0, len(lengths), _MARK_DOCUMENTS)))
            view.marks = head[1].sum() + starts_of(np.concatenate(totals))
        first = int(view.marks[1:-1].searchsorted(start, "right"))
        last = min(max(int(view.marks.searchsorted(stop)), 1) * _MARK_DOCUMENTS, count)
        whole = self._whole(view, first * _MARK_DOCUMENTS, last)
        parts = []
        for (spots, lengths), at in ((head, 0), (whole, view.marks[first]), (tail, view.marks[-1])):
            edges = at + starts_of(lengths)
            parts.append(_clip(spots, edges[:-1], edges[1:], start, stop))
        spots, lengths = map(np.concatenate, zip(*parts, strict=True))
        return spots[lengths > 0], lengths[lengths > 0]

    def _whole(self, view: WindowView, start: int, stop: int) -> Segments:
        """These documents of a window. Those that it has not whole get no length."""
        spots, lengths = self._documents(view.codes(start, stop))
        if view.window.tokens is not None:
            lengths[_within(view.window, spots, lengths)[1] != lengths] = 0
        return spots, lengths

    def _shared(self, view: WindowView) -> tuple[Segments, Segments]:
        """A window's part of the document that it starts in, and of the one that it ends in."""
        if (window := view.window).tokens is None:
            return (none := np.empty(0, np.int64), none), (none, none)
        blocks = np.unique([window.blocks[0], window.blocks[-1]])
        spots, lengths = self._documents(ramps(blocks << BLOCK_SHIFT, self._blocks.rows[blocks]))
        moved, kept = _within(window, spots, lengths)
        is_cut = (kept > 0) & (kept < lengths)
        head, tail = is_cut & (moved != spots), is_cut & (moved == spots)
        return (moved[head], kept[head]), (moved[tail], kept[tail])

    def _numbered(self, view: TableView, lows: Integers) -> Segments:
        """The rows that start at these tokens of a table's spans, whose documents are joined."""
        starts, highs = view.table.rows.starts, view.table.rows.ends(lows)
        # A row's part of each block that it crosses, counted in that block's tokens.
        first = kernels.find_spans(starts, lows)
        counts = kernels.find_spans(starts, highs - 1) - first + 1
        spans, rows = ramps(first, counts), np.repeat(np.arange(len(lows)), counts)
        blocks, shifts = view.table.codes[spans] >> BLOCK_SHIFT, view.table.codes[spans] & ROW_MASK
        low = np.maximum(lows[rows], starts[spans]) - starts[spans] + shifts
        high = np.minimum(highs[rows], starts[spans + 1]) - starts[spans] + shifts
        codes, part = self._near(blocks, low, high)
        spots, lengths = self._documents(codes)
        begins = spots & OFFSET_MASK
        spots, lengths = _clip(spots, begins, begins + lengths, low[part], high[part])
        spots, rows, lengths = (a[lengths > 0] for a in (spots, rows[part], lengths))
        padded = np.flatnonzero(highs - lows < self._length)
        places, padding = rows.searchsorted(padded, "right"), self._length - (highs - lows)[padded]
        return np.insert(spots, places, -1), np.insert(lengths, places, padding)

    def _near(self, blocks: Integers, low: Integers, high: Integers) -> tuple[Integers, Integers]:
        """By the guide: a few documents among which tokens `low` to `high` of each block lie.

        Gives the documents' codes, and which range each is for.
        """
        ends = (blocks << ADDRESS_SHIFT) + self._blocks.rows[blocks] * WORD_BYTES
        tokens = self._blocks.words(ends)[:, 0]
        offsets = self._layout.guide_offset(self._blocks.rows[blocks], tokens)
        marks = np.stack([low // GUIDE_TOKENS, -(-high // GUIDE_TOKENS)])
        addresses = (blocks << ADDRESS_SHIFT) + offsets + marks * WORD_BYTES
        first, last = self._blocks.words(addresses.ravel()).reshape(2, -1)
        counts = last - first + 1
        return ramps((blocks << BLOCK_SHIFT) + first, counts), np.repeat(
            np.arange(len(low)), counts
        )

    def _documents(self, codes: Integers) -> Segments:
        blocks = codes >> BLOCK_SHIFT
        bases = blocks << ADDRESS_SHIFT
        starts, stops = self._blocks.words(bases + (codes & ROW_MASK) * WORD_BYTES, 2).T
        return bases + starts, stops - starts


def _within(window: WindowRows, spots: Integers, lengths: Integers) -> Segments:
    """What a window has of these documents, if it has only some tokens of its outer blocks."""
    assert window.tokens is not None
    blocks, begins = spots >> ADDRESS_SHIFT, spots & OFFSET_MASK
    low = np.where(blocks == window.blocks[0], window.tokens[0], 0)
    high = np.where(blocks == window.blocks[-1], window.tokens[1], OFFSET_MASK)
    return _clip(spots, begins, begins + lengths, low, high)


def _clip(spots: Integers, begins: Integers, ends: Integers, low: Any, high: Any) -> Segments:
    """What lies between `low` and `high` of segments that lie from `begins` to `ends`."""
    starts = np.maximum(begins, low)
    return spots + (starts - begins), np.minimum(ends, high) - starts


class Documents(BlockKind):
    def __init__(self, recipe: Recipe, layout: DocumentLayout) -> None:
        self._layout, self._others = layout, OtherColumns(recipe)
        self._rule = recipe.grouping
        self.paths = [
            *layout.variable,
            *self._others.paths,
            *(self._rule.sources if self._rule else ()),
        ]

    def count(self, chunk: Chunk) -> int:
        return int(lengths_of(chunk, self._layout.tokens).sizes.sum())

    def count_by_footer(self, shard: Shard, group: int) -> int | None:
        column, *others = self._layout.columns
        # Only reading shows whether several columns are in step.
        values = None if others else shard.list_values(group, column.source)
        return None if values is None else values + shard.rows[group] * (column.eos is not None)

    def locate(self, blocks: Blocks, views: list[WindowView], request: RowRequest) -> PackedRows:
        return PackedRows(self._layout, self._others, blocks, views, request)

    def write(
        self, row_range: RowRange, chunks: Iterable[Chunk], buffer: BlockBuffer, *, real: bool
    ) -> int:
        layout, rows, items = self._layout, row_range.rows, row_range.items
        end, places = layout.tokens_end(rows, items), layout.column_offsets(rows, items)
        size = self._others.require(buffer, end, rows)
        offsets = np.zeros(rows + 3, np.int64)
        done = 0
        for chunk in itertools.chain(*by_group(self._rule, row_range, chunks)):
            with naming(row_range):
                lengths = lengths_of(chunk, layout.tokens)
            edges = offsets[done] + starts_of(lengths.sizes)
            if done + len(lengths.own) > rows or edges[-1] > items:
                raise count_changed_error(row_range)
            offsets[done : done + len(edges)] = edges
            firsts = starts_of(lengths.own)[:-1]
            starts = np.stack([firsts, np.full_like(firsts, -1)], 1).ravel()
            runs = np.stack([lengths.own, lengths.ends + lengths.padding], 1).ravel()
            for row in np.flatnonzero(lengths.padding):
                offsets[-2:] = edges[row + 1] - lengths.padding[row], edges[row + 1]
            for column, flat, place in zip(layout.columns, lengths.values, places, strict=False):
                values = token_values(row_range, column, flat)
                start, stop = place + edges[[0, -1]] * values.itemsize
                addresses = np.maximum(starts * values.itemsize, -1)
                out = buffer.memory[start:stop]
                kernels.copy_runs(values.view(np.uint8), addresses, runs, eos_of(column), out)
            others = self._others.of(row_range, chunk)
            size = self._others.append(buffer, size, end + done * WORD_BYTES, others)
            done += len(lengths.own)
        if done != rows or offsets[rows] != items:
            raise count_changed_error(row_range)
        buffer.memory[: offsets.nbytes] = offsets.view(np.uint8)
        guide = buffer.memory[places[-1] : end].view(np.int64)
        guide[:-1] = offsets[:-2].searchsorted(np.arange(0, items, GUIDE_TOKENS), "right") - 1
        guide[-1] = rows - 1
        return size


_FIRST_TOKENS = 1 << 20


def bundle_slices(numbers: Integers) -> list[slice]:
    """The rows of each bundle, among some with these rising numbers."""
    starts = np.flatnonzero(np.diff(numbers // binpacking.BUNDLE_ROWS, prepend=-1)).tolist()
    return [slice(*pair) for pair in itertools.pairwise([*starts, len(numbers)])]


def fit(sizes: Integers, rule: Fitting) -> binpacking.Fit:
    return binpacking.fit(sizes, rule.length, rule.overlong, kernels.best_rows)


class _Bundle:
    """Collects a bundle's documents, which may come in several chunks.

    Each of `buffers` holds one column's eos, and then its tokens.
    """

    def __init__(self, layout: FittedLayout) -> None:
        self._itemsizes = [dtype.itemsize for dtype in layout.dtypes]
        self.buffers = [BlockBuffer(eos_of(c).reshape(1).view(np.uint8), 0) for c in layout.columns]
        # Pages that are never touched cost nothing, and growing would copy.
        for buffer, itemsize in zip(self.buffers, self._itemsizes, strict=True):
            buffer.require(_FIRST_TOKENS * itemsize, keep=itemsize)
        self.begin(-1)

    def begin(self, number: int) -> None:
        self.number, self._used = number, 1
        self.own: list[Integers] = []
        self.ends: list[Integers] = []
        self.others: list[list[Any]] = []

    def add(self, own: Integers, ends: Integers, columns: list[Any], others: list[Any]) -> None:
        self.others.append([pa.concat_arrays([each]) for each in others])  # These are copies.
        self.own.append(own)
        self.ends.append(ends)
        for buffer, values, itemsize in zip(self.buffers, columns, self._itemsizes, strict=True):
            start, stop = self._used * itemsize, (self._used + len(values)) * itemsize
            buffer.require(stop, keep=start)[start:stop] = values.view(np.uint8)
        self._used += len(columns[0])


class Fitted(BlockKind):
    def __init__(self, recipe: Recipe, layout: FittedLayout) -> None:
        self._layout, self._others = layout, OtherColumns(recipe)
        self._rule = recipe.grouping
        self.paths = [
            *layout.variable,
            *self._others.paths,
            *(self._rule.sources if self._rule else ()),
        ]

    def count(self, chunk: Chunk) -> int:
        raise AssertionError("packed rows are counted bundle by bundle")

    def count_by_footer(self, shard: Shard, group: int) -> None:
        return None

    def locate(self, blocks: Blocks, views: list[WindowView], request: RowRequest) -> "FittedRows":
        codes = select_rows(request, views, functools.partial(codes_of, views))
        return FittedRows(self._layout, self._others, blocks, codes)

    def write(
        self, row_range: RowRange, chunks: Iterable[Chunk], buffer: BlockBuffer, *, real: bool
    ) -> int:
        layout, done = self._layout, 0
        *places, end = layout.column_offsets(row_range.rows)
        size, pads = self._others.require(buffer, end, row_range.rows), pads_of(layout)
        buffer.memory[places[-1] : end] = 0
        groups = by_group(self._rule, row_range, chunks)
        for bundle in (each for own in groups for each in self._bundles(row_range, own)):
            own, ends = np.concatenate(bundle.own), np.concatenate(bundle.ends)
            found = fit(own + ends, layout.fitting)
            if done + found.row_count > row_range.rows:
                raise count_changed_error(row_range)
            starts, runs, lasts = _runs(found, own, layout.fitting.length)
            for source, pad, place in zip(bundle.buffers, pads, places, strict=False):
                out = buffer.memory[place + done * layout.fitting.length * pad.itemsize :]
                addresses = np.maximum(starts * pad.itemsize, -1)
                kernels.copy_runs(source.memory, addresses, runs, pad, out)
            at = places[-1] + (done + found.rows) * layout.mark_bytes + (lasts >> 3)
            np.bitwise_or.at(buffer.memory, at, (128 >> (lasts & 7)).astype(np.uint8))
            lists = [
                lists_of(
                    pa.concat_arrays(parts).take(from_numpy(found.documents)),
                    np.bincount(found.rows),
                )
                for parts in zip(*bundle.others, strict=True)
            ]
            size = self._others.append(buffer, size, end + done * WORD_BYTES, lists)
            done += found.row_count
        if done != row_range.rows:
            raise count_changed_error(row_range)
        return size

    def _bundles(self, row_range: RowRange, chunks: Iterable[Chunk]) -> Iterator[_Bundle]:
        """Each is valid until the next."""
        layout, bundle = self._layout, _Bundle(self._layout)
        for chunk in chunks:
            with naming(row_range):
                own, ends, flats, _ = lengths_of(chunk, layout.tokens)
            columns = [token_values(row_range, *p) for p in zip(layout.columns, flats, strict=True)]
            edges, others = starts_of(own), self._others.of(row_range, chunk)
            for rows in bundle_slices(chunk.numbers):
                number = int(chunk.numbers[rows.start]) // binpacking.BUNDLE_ROWS
                if number != bundle.number:
                    if bundle.own:
                        yield bundle
                    bundle.begin(number)
                tokens = slice(edges[rows.start], edges[rows.stop])
                values = [each[tokens] for each in columns]
                bundle.add(own[rows], ends[rows], values, [each[rows] for each in others])
        if bundle.own:
            yield bundle


def _runs(found: binpacking.Fit, own: Integers, length: int) -> tuple[Integers, Integers, Integers]:
    """Where the runs of a bundle's rows start in it, their lengths, and each segment's last place.

    A segment has three runs, any of which may be empty: its own tokens, an eos, and padding.
    """
    documents, skips, lengths, rows = found
    is_last = np.diff(rows, append=-1) != 0
    ends = np.cumsum(lengths)
    ends -= np.append(0, ends[is_last])[rows]
    taken = np.minimum(own[documents] - skips, lengths)
    firsts = 1 + starts_of(own)[documents] + skips
    starts = np.stack([firsts, np.zeros_like(firsts), np.full_like(firsts, -1)], 1)
    runs = np.stack([taken, lengths - taken, (length - ends) * is_last], 1)
    return starts.ravel(), runs.ravel(), ends - 1


class FittedRows:
    def __init__(
        self, layout: FittedLayout, others: OtherColumns, blocks: Blocks, codes: Integers
    ) -> None:
        self._layout, self._others, self._blocks, self._codes = layout, others, blocks, codes
        self._pads = pads_of(layout)

    def write(self, batches: slice, layout: BatchLayout, out: Bytes) -> None:
        width, length = self._codes.shape[1], self._layout.fitting.length
        codes = self._codes[batches].ravel()
        blocks, rows = codes >> BLOCK_SHIFT, codes & ROW_MASK
        offsets = self._layout.column_offsets(self._blocks.rows[blocks])
        *columns, marks = (
            (blocks << ADDRESS_SHIFT) + offset + rows * row_bytes
            for offset, row_bytes in zip(offsets, self._layout.row_bytes, strict=False)
        )
        ids, lengths, firsts = self._segments(marks)
        whole, edges = np.full(len(codes), length), np.arange(0, len(codes) + 1, width)
        runs = [((each, whole), pad, edges) for each, pad in zip(columns, self._pads, strict=True)]
        write_batches(self._blocks, runs, (ids, lengths, firsts[edges]), layout, out)

    def host(self, direct: Collection[str]) -> list[Any]:
        if not self._others.paths:
            return []
        blocks, rows = self._codes.ravel() >> BLOCK_SHIFT, self._codes.ravel() & ROW_MASK
        end = self._layout.column_offsets(self._blocks.rows[blocks])[-1]
        reader = variable_data(self._blocks, (blocks << ADDRESS_SHIFT) + end + rows * WORD_BYTES)
        return [read_column(kind, len(rows), reader.take) for kind in self._others.kinds]

    def origins(self, batch: int) -> Integers:
        return np.asarray(self._codes[batch] | ROW_MASK)

    def _segments(self, addresses: Integers) -> tuple[Integers, Integers, Integers]:
        """From these rows' marks: their segments' ids and lengths, and each row's first segment.

        Every row ends with a segment of padding, which may be empty.
        """
        size, length, count = self._layout.mark_bytes, self._layout.fitting.length, len(addresses)
        marks = self._blocks.read(addresses, np.full(count, size))
        marked = np.flatnonzero(marks != 0)
        bits = np.flatnonzero(np.unpackbits(marks[marked]).view(bool))
        rows, lasts = np.divmod(8 * marked[bits >> 3] + (bits & 7), 8 * size)
        counts = np.bincount(rows, minlength=count) + 1
        firsts = starts_of(counts)
        ends = np.repeat(np.arange(1, count + 1) * length, counts)
        ends[np.arange(len(rows)) + rows] = rows * length + lasts + 1
        ids = ramps(np.ones_like(counts), counts)
        ids[firsts[1:] - 1] = 0
        return ids, np.diff(ends, prepend=0), firsts
