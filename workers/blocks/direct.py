"""Long rows that files hold as plain bytes, copied once: from the page cache to the slot.

No block exists, and no file is mapped, so a worker's memory does not depend on the data. A row
costs a system call, which beats decoding a block and gathering from it only if the row is long.
`reads_directly` in `shmloader/client/job.py` says which jobs qualify.
"""

import contextlib
import functools
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from shmloader.errors import DataError
from shmloader.order.indices import BLOCK_SHIFT, ROW_MASK, Integers, ramps, starts_of
from shmloader.protocol.batches import BatchLayout, WindowRows
from shmloader.protocol.blocks import DocumentLayout, RecordLayout, aligned, layout_of
from shmloader.protocol.recipe import File, Recipe, RowRange
from shmloader.system.limits import allowed_descriptors
from shmloader.system.memory import disk_reads

from ..collate.pack import eos_of, token_values
from ..formats.shard import PlainColumn
from ..monitor import stage
from ..native import kernels
from ..native.kernels import Bytes
from ..reading.cache import open_shard
from ..reading.ranges import Chunk
from ..schema.arrays import from_numpy, nested
from ..storage.handle import Handle, read_runs
from .access import ADDRESS_SHIFT, OFFSET_MASK, ArenaBlocks, Blocks, range_of_rows, ranges_of
from .kind import BlockBuffer, Rows
from .packed import OtherColumns, PackedRows, Segments
from .records import RecordRows, Records
from .sampling import RowRequest, WindowView, codes_of, select_rows

#: A row's *key* is its file's number, shifted by this, plus its own number in the file.
_FILE_SHIFT = 40
_NUMBER_MASK = (1 << _FILE_SHIFT) - 1
_MOST_DESCRIPTORS = 512
#: For so long after a read has waited for a disk, later windows are asked for ahead.
_COLD_SECONDS = 60.0


class _OpenFile(NamedTuple):
    handle: Handle
    columns: dict[str, PlainColumn]


#: For all the jobs of a worker, by job and file, with the one used last at the end.
_open: dict[tuple["DirectBlocks", int], _OpenFile] = {}


class _Copy(NamedTuple):
    """Of a column, for each of some rows: `sizes` bytes after its first `skips`, to `places`."""

    name: str
    out: Bytes
    places: Integers
    sizes: Integers
    skips: Integers | None = None


class DirectBlocks(Blocks):
    """Knows where each block would start. All files have a column in the same dtype and shape."""

    def __init__(self, recipe: Recipe, blocks: int) -> None:
        self.recipe = recipe
        self.rows = np.zeros(blocks, np.int64)
        self._names = list(dict.fromkeys(path[0] for path in recipe.paths))
        # Files are numbered from 1, so a block whose key is 0 has not been seen.
        self._first_keys = np.zeros(blocks, np.int64)
        self._numbers: dict[File, int] = {}
        self._files: dict[int, RowRange] = {}
        self._joined: tuple[list[int], dict[str, list[Integers]]] = ([], {})
        self._disk_reads, self._cold_until = disk_reads(), 0.0

    def enter(self, window: WindowRows, blocks: Integers, allocations: bytes) -> None:
        if not self._first_keys[blocks].all():
            self.rows[blocks] = window.rows
            self._first_keys[blocks] = list(map(self._first_key, ranges_of(window)))

    def shared_permutation(self, window: WindowRows, allocations: bytes) -> None:
        return None

    def locate(self, views: list[WindowView], request: RowRequest) -> Rows:
        if isinstance(layout := layout_of(self.recipe), DocumentLayout):
            return _Pieces(layout, OtherColumns(self.recipe), self, views, request)
        return _Rows(self, select_rows(request, views, functools.partial(codes_of, views)))

    def finish(self, early: Sequence[RowRange]) -> None:
        """A disk gives whole ranges much faster than the same rows one by one."""
        if (reads := disk_reads()) > self._disk_reads:
            self._disk_reads, self._cold_until = reads, time.monotonic() + _COLD_SECONDS
        for row_range in early if time.monotonic() < self._cold_until else ():
            key = self._first_key(row_range)
            with stage("read"), contextlib.suppress(DataError):  # It belongs to a later batch.
                handle, columns = self._opened(key >> _FILE_SHIFT)
                start = key & _NUMBER_MASK
                for column in columns.values():
                    handle.parts[column.part].advise(*column.runs(start, start + row_range.rows))

    def rest(self) -> None:
        for key in [key for key in _open if key[0] is self]:
            _open.pop(key).handle.close()

    def close(self) -> None:
        self.rest()

    def keys(self, codes: Integers) -> Integers:
        return np.asarray(self._first_keys[codes >> BLOCK_SHIFT] + (codes & ROW_MASK))

    def file_of(self, key: int) -> RowRange:
        """Some range of the file that has this row."""
        return self._files[key >> _FILE_SHIFT]

    def column(self, key: int, name: str) -> PlainColumn:
        with stage("read"):
            return self._opened(key >> _FILE_SHIFT).columns[name]

    def copy(self, keys: Integers, copies: Sequence[_Copy]) -> None:
        """Rows are read in file order, so that short neighbours share a read."""
        order = keys.argsort()
        with stage("read"):
            for files, part in self._in_groups(keys := keys[order]):
                opened, own = list(map(self._opened, files)), order[part]
                for name, out, places, sizes, skips in copies:
                    firsts, offsets, owners = self._spans(files, opened, name)
                    spans = kernels.find_spans(firsts, keys[part])
                    row_bytes = opened[0].columns[name].row_bytes
                    starts = offsets[spans] + (keys[part] - firsts[spans]) * row_bytes
                    starts += 0 if skips is None else skips[own]
                    handles = [each.handle.parts[each.columns[name].part] for each in opened]
                    read_runs(handles, owners[spans], starts, sizes[own], out, places[own])
                for each in opened:
                    each.handle.verify()

    def _bases(self, names: Integers, shift: int) -> Integers:
        raise AssertionError("no block exists")

    def _first_key(self, row_range: RowRange) -> int:
        number = self._numbers.setdefault(row_range.file, len(self._numbers) + 1)
        self._files.setdefault(number, row_range)
        return (number << _FILE_SHIFT) + row_range.first_row + row_range.start

    def _in_groups(self, keys: Integers) -> Iterator[tuple[list[int], slice]]:
        """As many files as can be open at once, and their places among these sorted keys."""
        edges = np.flatnonzero(np.diff(keys >> _FILE_SHIFT, prepend=0, append=0))
        files = (keys[edges[:-1]] >> _FILE_SHIFT).tolist()
        parts = max((len(self._files[number].file.parts) for number in files), default=0)
        step = max(1, _most_descriptors() // max(parts, 1))
        for first in range(0, len(files), step):
            end = min(first + step, len(files))
            yield files[first:end], slice(edges[first], edges[end])

    def _spans(self, files: list[int], opened: list[_OpenFile], name: str) -> list[Integers]:
        """A column's runs of adjoining rows: each one's first key, its offset and its file's place.

        All runs of a window read the same files, so the last are kept.
        """
        if self._joined[0] != files:
            self._joined = files, {}
        if name not in self._joined[1]:
            columns = [each.columns[name] for each in opened]
            owners = np.repeat(np.arange(len(files)), [len(each.offsets) for each in columns])
            firsts = np.concatenate([each.first_rows for each in columns])
            offsets = np.concatenate([each.offsets for each in columns])
            firsts += np.array(files)[owners] << _FILE_SHIFT
            self._joined[1][name] = [firsts, offsets, owners]
        return self._joined[1][name]

    def _opened(self, number: int) -> _OpenFile:
        if (opened := _open.pop((self, number), None)) is None:
            file = self._files[number]
            room = _most_descriptors() - max(len(file.file.parts), 1)
            while _open and sum(len(each.handle.parts) for each in _open.values()) > room:
                _open.pop(next(iter(_open))).handle.close()
            handle, shard = open_shard(file.file, file.digest, file.etag, self.recipe.storage)
            if not (columns := shard.plain_columns).keys() >= set(self._names):
                handle.close()
                raise handle.changed()
            opened = _OpenFile(handle, {name: columns[name] for name in self._names})
        _open[self, number] = opened
        return opened


def _most_descriptors() -> int:
    return min(_MOST_DESCRIPTORS, allowed_descriptors() // 4)


def _by_file(keys: Integers) -> Iterator[Integers]:
    for number in np.unique(keys >> _FILE_SHIFT):
        yield np.flatnonzero(keys >> _FILE_SHIFT == number)


class _Rows:
    """Outputs that need a cast, padding or stacking go through a block in private memory."""

    def __init__(self, blocks: DirectBlocks, codes: Integers) -> None:
        self._blocks, self._codes = blocks, codes

    def write(self, batches: slice, layout: BatchLayout, out: Bytes) -> None:
        blocks, (count, rows) = self._blocks, self._codes[batches].shape
        keys, fields = blocks.keys(self._codes[batches].ravel()), {f.name: f for f in layout.fields}
        columns = {path[0]: blocks.column(int(keys[0]), path[0]) for path in blocks.recipe.paths}
        copies, others = [], []
        for output in blocks.recipe.dense:
            column = columns[output.sources[0][0]] if output.sources else None
            if column is None or not output.is_copy_of(column.dtype.name, column.shape):
                others.append(output)
            elif output.name in fields:
                starts = fields[output.name].offset + np.arange(rows) * column.row_bytes
                places = (np.arange(count)[:, None] * layout.size + starts).ravel()
                sizes = np.full(len(keys), column.row_bytes)
                copies.append(_Copy(output.sources[0][0], out, places, sizes))
        recipe, values = replace(blocks.recipe, dense=tuple(others)), {}
        for (name,) in dict.fromkeys(recipe.paths):
            values[name] = own = np.empty((len(keys), *columns[name].shape), columns[name].dtype)
            sizes = np.full(len(keys), columns[name].row_bytes)
            copies.append(_Copy(name, own.reshape(-1).view(np.uint8), starts_of(sizes)[:-1], sizes))
        blocks.copy(keys, copies)
        if others:
            records = layout_of(recipe)
            assert isinstance(records, RecordLayout)
            private = ArenaBlocks.of([self._converted(recipe, records, keys, values)])
            codes = np.arange(len(keys)).reshape(count, rows)
            RecordRows(records, (), private, codes).write(slice(0, count), layout, out)

    def host(self, direct: Collection[str]) -> list[Any]:
        return []

    def origins(self, batch: int) -> Integers:
        return np.asarray(self._codes[batch])

    def _converted(
        self, recipe: Recipe, layout: RecordLayout, keys: Integers, values: dict[str, Any]
    ) -> Bytes:
        def block_of(rows: Integers | slice) -> Bytes:
            numbers = keys[rows] & _NUMBER_MASK
            whole = range_of_rows(self._blocks.file_of(int(keys[rows][0])), numbers)
            chunk = Chunk(numbers, {(name,): _to_arrow(own[rows]) for name, own in values.items()})
            size = aligned(len(numbers) * layout.record_bytes)
            buffer = BlockBuffer(np.empty(size, np.uint8), OFFSET_MASK)
            Records(recipe, layout).write(whole, [chunk], buffer, real=True)
            return buffer.memory

        try:
            return block_of(slice(None))
        except DataError:
            for rows in _by_file(keys):  # So that the error names the right one.
                block_of(rows)
            raise


def _to_arrow(values: Any) -> Any:
    return nested(from_numpy(values.reshape(-1)), values.shape)


class _Pieces(PackedRows):
    """Flat files of ids, whose pieces are as long as a packed row. See `formats/tokens.py`."""

    _blocks: DirectBlocks

    def write(self, batches: slice, layout: BatchLayout, out: Bytes) -> None:
        spots, (ids, lengths, edges) = self._labelled(batches)
        (column,), pad, (tokens, *labels) = self._layout.columns, self._pads[0], layout.fields[:3]
        numbers = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        starts = starts_of(lengths)[:-1] * pad.itemsize - numbers * tokens.size
        places, real = numbers * layout.size + tokens.offset + starts, spots >= 0
        keys, skips = self._in_pieces(spots[real])
        own = np.minimum(lengths[real], self._ids_from(keys) - skips)
        self._copy(keys, skips, own, out, places[real])
        # What the file lacks of a segment is the eos.
        ends = (places[real] + own * pad.itemsize)[own < lengths[real]]
        out.view(pad.dtype)[ends // pad.itemsize] = eos_of(column)
        out.view(pad.dtype)[ramps(places[~real] // pad.itemsize, lengths[~real])] = pad
        for number, part in enumerate(map(slice, edges[:-1], edges[1:])):
            outs = (out[number * layout.size + each.offset :][: each.size] for each in labels)
            kernels.label_runs(ids[part], lengths[part], *outs)

    def _copy(
        self, keys: Integers, skips: Integers, counts: Integers, out: Bytes, places: Integers
    ) -> None:
        if not len(keys):
            return
        blocks, (column,), wanted = self._blocks, self._layout.columns, self._pads[0].dtype
        stored = blocks.column(int(keys[0]), name := column.source[0]).dtype
        sizes, skips = counts * stored.itemsize, skips * stored.itemsize
        if stored == wanted:
            return blocks.copy(keys, [_Copy(name, out, places, sizes, skips)])
        values, starts = np.empty(counts.sum(), stored), starts_of(counts)[:-1]
        blocks.copy(keys, [_Copy(name, values.view("u1"), starts * stored.itemsize, sizes, skips)])

        def cast(rows: Integers | slice, values: Any) -> Any:
            whole = range_of_rows(blocks.file_of(int(keys[rows][0])), keys[rows] & _NUMBER_MASK)
            return token_values(whole, column, from_numpy(values))

        try:
            values = cast(slice(None), values)
        except DataError:
            for rows in _by_file(keys):  # So that the error names the right one.
                cast(rows, values[ramps(starts[rows], counts[rows])])
            raise
        return kernels.place_runs(values.view(np.uint8), places, counts * wanted.itemsize, out)

    def _in_pieces(self, spots: Integers) -> tuple[Integers, Integers]:
        """Each spot's piece as a key, and the tokens of that before it."""
        rows, skips = np.divmod(spots & OFFSET_MASK, self._length)
        return self._blocks.keys((spots >> ADDRESS_SHIFT << BLOCK_SHIFT) + rows), skips

    def _ids_from(self, keys: Integers) -> Integers:
        """How many the file has from each of these pieces on."""
        name = self._layout.columns[0].source[0]
        files, places = np.unique(keys & ~_NUMBER_MASK, return_inverse=True)
        counts = np.array([self._blocks.column(key, name).values for key in files.tolist()], int)
        return np.asarray(counts[places] - (keys & _NUMBER_MASK) * self._length)

    def _documents(self, codes: Integers) -> Segments:
        spots = (codes >> BLOCK_SHIFT << ADDRESS_SHIFT) + (codes & ROW_MASK) * self._length
        return spots, np.full(len(codes), self._length)

    def _padding(self, blocks: Integers) -> Integers:
        stops = self._blocks.rows[blocks] * self._length
        has_eos = self._layout.columns[0].eos is not None
        starts = self._ids_from(self._blocks.keys(blocks << BLOCK_SHIFT)) + has_eos
        return np.stack([np.minimum(starts, stops), stops], axis=1)
