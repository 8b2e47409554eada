"""Blocks of `Series`: each row once and in order, so that an example is one copy for each output.

`shmloader/dataset/series.py` says which rows a block has. They are decoded as any records are, and
are then laid out output by output. If they must be sorted, each row range is first kept in the
store as a *run*, in the order of its keys, and a block merges a slice of each run.

A *key* is bytes that compare as a row's `by` and `time` do, whichever types its file has for them.
It is the *name* of the row's series, of which none starts with another, and then its time.
"""

import contextlib
import hashlib
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from shmloader.cache.keys import block_keys
from shmloader.errors import DataError
from shmloader.names import MASK, UNIT_NANOSECONDS
from shmloader.order.indices import BLOCK_SHIFT, ROW_MASK, Integers, ramps, starts_of
from shmloader.protocol import requests
from shmloader.protocol.batches import BatchLayout
from shmloader.protocol.blocks import WORD_BYTES, SeriesLayout
from shmloader.protocol.recipe import FieldPath, Outputs, Recipe, RowRange
from shmloader.text import printable, quoted

from ..collate.collator import BadRows, BatchContext, Collator
from ..native import kernels
from ..native.kernels import Bytes
from ..reading.ranges import Chunk, RangeReader, count_changed_error
from ..schema.arrays import NUMPY, decoded, is_text, null_mask, numbers, unit_of
from ..storage.cache import Cache, Made
from ..storage.entries import Entry
from ..storage.handle import Corruption, name_of
from .access import ADDRESS_SHIFT, BYTE, OFFSET_MASK, Blocks
from .kind import BlockBuffer, variable_data
from .sampling import RowRequest, WindowView, codes_of, select_rows
from .variable import block_schema, read_column

#: A number as the bits of a float, which are changed to sort as it does, and what that leaves over.
_NUMBER = np.dtype([("float", ">u8"), ("rest", ">u4")])
_TIME = np.dtype(f"S{_NUMBER.itemsize}")
_TEXT_TIMES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
#: Of a longer text, the rest is hashed.
_LONGEST_NAME = 256
_SCRATCH_BYTES = 16 << 20

#: Decodes a range into records, as `BlockWriter.write` does.
_Decode = Callable[[RowRange, Bytes, int], tuple[int, Bytes | None, bool]]


class _Keys(NamedTuple):
    """Those of one range: its series' `names` in order, and each row's place in them and time."""

    names: NDArray[Any]
    series: Integers
    times: NDArray[Any]

    def order(self) -> Integers:
        return np.lexsort((self.times["rest"], self.times["float"], self.series))


class KeyReader:
    def __init__(self, recipe: Recipe, by: tuple[FieldPath, ...], time: FieldPath) -> None:
        self._by, self._time = by, time
        self._reader = RangeReader(recipe, [*by, *filter(None, [time])])

    def describe(self, row_range: RowRange, step: int) -> requests.SeriesKeys | requests.Corrupt:
        """See `ReadKeys`."""
        try:
            keys = self.read(row_range)
        except Corruption as error:
            return requests.Corrupt(str(error))
        series, times = keys.series, keys.times.view(_TIME)
        if step:
            edges = np.append(np.arange(0, len(series), step), len(series))
            rows = keys.order()[np.stack([edges[:-1], edges[1:] - 1], axis=1).ravel()]
            ends = np.char.add(keys.names[series[rows]], times[rows])
            return requests.SeriesKeys(ends.tobytes(), ends.itemsize, np.diff(edges).tobytes())
        is_first = np.diff(series, prepend=-1) != 0
        is_in_order = is_first.sum() == len(keys.names)
        is_in_order = is_in_order and (is_first[1:] | (times[:-1] <= times[1:])).all()
        order = series[is_first] if is_in_order else slice(None)
        names, counts = keys.names[order], np.bincount(series)[order]
        first, last = bytes(times[0]), bytes(times[-1])
        return requests.SeriesKeys(
            names.tobytes(), names.itemsize, counts.tobytes(), bool(is_in_order), first, last
        )

    def read(self, row_range: RowRange) -> _Keys:
        names, series, times = list[NDArray[Any]](), list[Integers](), list[NDArray[Any]]()
        for chunk in self._reader.chunks(row_range):
            own, places = self._names(row_range, chunk)
            series.append(places + sum(map(len, names)))
            names.append(own)
            times.append(self._times(row_range, chunk))
        if sum(map(len, series)) != row_range.rows:
            raise count_changed_error(row_range)
        distinct, places = np.unique(np.concatenate(names), return_inverse=True)
        return _Keys(distinct, places[np.concatenate(series)], np.concatenate(times, dtype=_NUMBER))

    def close(self) -> None:
        self._reader.close()

    def _names(self, row_range: RowRange, chunk: Chunk) -> tuple[NDArray[Any], Integers]:
        """The names that a chunk has, and each row's place among them."""
        names, places = np.array([b""]), np.zeros(len(chunk.numbers), np.int64)
        for path in self._by:
            encoded = _present(row_range, chunk, path, "by").dictionary_encode()
            values, own = _name_parts(encoded.dictionary), numbers(encoded.indices)
            pairs, places = np.unique(places * len(values) + own, return_inverse=True)
            names = np.char.add(names[pairs // len(values)], values[pairs % len(values)])
        return names, places

    def _times(self, row_range: RowRange, chunk: Chunk) -> NDArray[Any]:
        if not self._time:
            return np.zeros(len(chunk.numbers), _NUMBER)
        column = _present(row_range, chunk, self._time, "time")
        if not is_text(column.type):
            return _sortable(column)
        for kind in _TEXT_TIMES:
            with contextlib.suppress(pa.ArrowInvalid):
                return _sortable(column.cast(kind))
        raise DataError(
            f"{name_of(row_range.file)}, column {quoted('.'.join(self._time))} is a Series' time, "
            f"but its text from row {chunk.numbers[0]} on ({printable(column[0].as_py()[:40])}, "
            "...) is not all dates or times in one form of ISO 8601; parse it with prepare"
        )


def _present(row_range: RowRange, chunk: Chunk, path: FieldPath, role: str) -> Any:
    column, name = decoded(chunk.columns[path]), ".".join(path)
    missing = null_mask(column)
    if missing is None and pa.types.is_floating(column.type):
        missing = np.isnan(numbers(column))
    if missing is not None and missing.any():
        raise DataError(
            f"{name_of(row_range.file)}, row {chunk.numbers[missing.argmax()]}, column "
            f"{quoted(name)} is null or NaN, but as a Series' {role} it must place the row; leave "
            f"such rows out with filter=~pyarrow.compute.field({name!r}).is_null(nan_is_null=True)",
            code="null_value",
        )
    return column


def _sortable(column: Any) -> NDArray[Any]:
    """Numbers and times as `_NUMBER`. 3 is 3.0, and a day is its midnight in any unit."""
    rest: Any = 0
    if unit := unit_of(column.type):
        counts = numbers(column.view(pa.int64() if column.type.bit_width == 64 else pa.int32()))
        nanoseconds = UNIT_NANOSECONDS[unit]
        whole, rest = np.divmod(counts.astype(np.int64), max(10**9 // nanoseconds, 1))
        whole, rest = whole * max(nanoseconds // 10**9, 1), rest * nanoseconds
    elif (whole := numbers(column)).dtype.kind in "iu" and whole.itemsize == 8:
        rest = whole % 2048 * (np.abs(whole.astype(np.float64)) >= 2.0**53)
        whole = whole - rest
    bits = (whole.astype(np.float64) + 0.0).view(np.uint64)  # The sum makes -0.0 equal to 0.0.
    found = np.empty(len(column), _NUMBER)
    found["float"], found["rest"] = np.where(bits >> 63, ~bits, bits | np.uint64(1 << 63)), rest
    return found


def _name_parts(values: Any) -> NDArray[Any]:
    """Each ends with a 1, since NumPy drops the zeros that bytes end with."""
    if values.type.id in NUMPY or unit_of(values.type):
        ended = np.ones((len(values), _NUMBER.itemsize + 1), np.uint8)
        ended[:, :-1] = _sortable(values).view(np.uint8).reshape(len(values), -1)
        return ended.view(f"S{ended.shape[1]}").ravel()
    if pa.types.is_decimal(values.type):
        texts = [str(value.as_integer_ratio()).encode() for value in values.to_pylist()]
    else:
        texts = values.cast(pa.large_binary()).to_pylist()
    return np.array([_shortened(text).replace(b"\0", b"\0\xff") + b"\0\1" for text in texts])


def _shortened(text: bytes) -> bytes:
    if len(text) <= _LONGEST_NAME:
        return text
    return text[:_LONGEST_NAME] + hashlib.blake2b(text, digest_size=16).digest()


class _Table(NamedTuple):
    """Decoded rows: records as `[row, byte]`, and where in `data` their variable-length data is."""

    records: Bytes
    starts: Integers
    sizes: Integers
    data: Bytes

    def take(self, rows: Integers | slice) -> "_Table":
        return _Table(self.records[rows], self.starts[rows], self.sizes[rows], self.data)

    def content(self) -> Bytes:
        """The rows' variable-length data, joined."""
        if not len(self.data):
            return self.data
        return kernels.take_runs(self.data, self.starts.copy(), np.ascontiguousarray(self.sizes))

    @staticmethod
    def joined(tables: list["_Table"]) -> "_Table":
        sizes = np.concatenate([each.sizes for each in tables])
        records = np.concatenate([each.records for each in tables])
        data = np.concatenate([each.content() for each in tables])
        return _Table(records, starts_of(sizes)[:-1], sizes, data)


class SeriesWriter:
    """Writes the block of a range that has a `cut`, and the run of one that has none.

    A run is its `_row`s, the names of its series, its variable-length data, and a name's width.
    """

    def __init__(self, recipe: Recipe, decode: _Decode) -> None:
        assert recipe.series is not None
        self._recipe, self._rule, self._decode = recipe, recipe.series, decode
        self._layout = layout = SeriesLayout(recipe)
        self._keys = KeyReader(recipe, self._rule.by, self._rule.time)
        own = [("start", "i8"), ("size", "i8")] if layout.variable else []
        record = ("record", "u1", (layout.records.record_bytes,))
        self._row = np.dtype([("series", "i4"), ("time", _TIME), *own, record])

    def write(self, row_range: RowRange, memory: Bytes) -> tuple[Bytes, bool]:
        """The content, which may lie in `memory`, and whether the block has masked rows."""
        if (cut := row_range.cut) is None:
            return self._run(row_range), False
        bounds = np.frombuffer(cut.slices, np.int64).reshape(-1, 2).tolist()
        lengths = np.frombuffer(cut.lengths, np.int64)
        if cut.is_merged:
            table, order = self._merged(row_range.parts, bounds)
            table = table.take(order[cut.skip : cut.skip + lengths.sum()])
        else:
            pairs = zip(row_range.parts, bounds, strict=True)
            table = _Table.joined([self._in_place(part, *ends) for part, ends in pairs])
        masks = self._recipe.masks
        is_masked = masks and not table.records[:, self._layout.records.offsets[MASK]].all()
        return self._block(table, lengths, memory), bool(is_masked)

    def close(self) -> None:
        self._keys.close()

    def _block(self, table: _Table, lengths: Integers, memory: Bytes) -> Bytes:
        """See `SeriesLayout`."""
        layout, rows, counts = self._layout, len(table.records), self._rule.examples(lengths)
        firsts = ramps(np.zeros_like(counts), counts) * self._rule.stride
        firsts += np.repeat(starts_of(lengths)[:-1], counts)
        start, content = layout.columns_offset(len(firsts)), table.content()
        end = start + rows * layout.records.record_bytes
        out = BlockBuffer(memory, OFFSET_MASK).require(end + len(content))[: end + len(content)]
        out[: WORD_BYTES * (2 + len(firsts))] = np.append([start, rows], firsts).view(np.uint8)
        for offset, width in layout.columns.values():
            column = np.ndarray(rows, f"V{width}", out, start + rows * offset)
            column[:] = table.records[:, offset : offset + width].view(f"V{width}")[:, 0]
        if layout.variable:
            np.ndarray(rows, np.int64, out, start)[:] = end + starts_of(table.sizes)[:-1]
            out[end:] = content
        return out

    def _decoded(self, row_range: RowRange) -> _Table:
        layout, rows = self._layout.records, row_range.rows
        size, content = layout.variable_offset(rows) + _SCRATCH_BYTES, None
        while content is None:
            size, content, _ = self._decode(row_range, np.empty(size, np.uint8), OFFSET_MASK)
        records = content[: rows * layout.record_bytes].reshape(rows, -1)
        if not layout.variable:
            none = np.zeros(rows, np.int64)
            return _Table(records, none, none, content[:0])
        starts = records[:, :WORD_BYTES].copy().view(np.int64)[:, 0]
        return _Table(records, starts, np.diff(starts, append=size), content)

    def _in_place(self, part: RowRange, start: int, stop: int) -> _Table:
        if part.rows < part.stop - part.start:  # Only reading tells which rows a filter keeps.
            return self._decoded(part).take(slice(start, stop))
        first = part.start + start
        return self._decoded(replace(part, start=first, stop=part.start + stop, rows=stop - start))

    def _run(self, row_range: RowRange) -> Bytes:
        keys = self._keys.read(row_range)
        table = self._decoded(row_range).take(order := keys.order())
        rows = np.empty(len(order), self._row)
        rows["series"], rows["time"] = keys.series[order], keys.times.view(_TIME)[order]
        rows["record"] = table.records
        if self._layout.variable:
            rows["start"] = rows.nbytes + keys.names.nbytes + starts_of(table.sizes)[:-1]
            rows["size"] = table.sizes
        parts = (rows, keys.names, table.content(), np.array([keys.names.itemsize], np.int64))
        return np.concatenate([part.view(np.uint8) for part in parts])

    def _merged(
        self, runs: tuple[RowRange, ...], bounds: list[list[int]]
    ) -> tuple[_Table, Integers]:
        """These slices of the runs, and the order of their rows."""

        def read(index: int, entry: Entry) -> tuple[_Table, NDArray[Any]]:
            (start, stop), size = bounds[index], self._row.itemsize
            rows = entry.read(start * size, (stop - start) * size).view(self._row)
            width = int(entry.read(entry.size - WORD_BYTES, WORD_BYTES).view(np.int64)[0])
            first, last = rows["series"][[0, -1]].tolist()
            names = entry.read(runs[index].rows * size + first * width, (last + 1 - first) * width)
            keys = np.char.add(names.view(f"S{width}")[rows["series"] - first], rows["time"])
            if not self._layout.variable:
                none = np.zeros(len(rows), np.int64)
                return _Table(rows["record"], none, none, names[:0]), keys
            starts, sizes = rows["start"], rows["size"]
            data = entry.read(int(starts[0]), int(sizes.sum()))
            return _Table(rows["record"], starts - starts[0], sizes, data), keys

        assert self._rule.store is not None
        found = Cache(self._rule.store, is_local=True).get_or_make_all(
            block_keys(self._recipe, runs),
            lambda indexes: [Made(self._run(runs[index])) for index in indexes],
            read,
        )
        tables, keys = zip(*filter(None, found), strict=True)
        return _Table.joined(list(tables)), np.concatenate(keys).argsort(kind="stable")


class Examples:
    """Finds a run's examples, as a `BlockKind` finds rows."""

    def __init__(self, recipe: Recipe) -> None:
        self.layout, self.schema = SeriesLayout(recipe), block_schema(replace(recipe, series=None))

    def locate(self, blocks: Blocks, views: list[WindowView], request: RowRequest) -> "ExampleRows":
        codes = select_rows(request, views, lambda slices, wanted: codes_of(views, slices, wanted))
        return ExampleRows(self, blocks, codes)


class ExampleRows:
    """See `Rows`."""

    def __init__(self, kind: Examples, blocks: Blocks, codes: Integers) -> None:
        self._layout, self._schema = kind.layout, kind.schema
        self._blocks, self._codes = blocks, codes
        origins = codes.ravel() >> BLOCK_SHIFT << ADDRESS_SHIFT
        start, rows = blocks.words(origins, 2).T
        firsts = blocks.words(origins + WORD_BYTES * (2 + (codes.ravel() & ROW_MASK)))
        self._columns, self._rows, self._firsts = (
            each.reshape(codes.shape) for each in (origins + start, rows, firsts)
        )

    def write(self, batches: slice, layout: BatchLayout, out: Bytes) -> None:
        for field in (field for field in layout.fields if field.name in self._layout.columns):
            offset, width = self._layout.columns[field.name]
            sizes = np.full(self._codes.shape[1], width * self._layout.length)
            for number, addresses in enumerate(self._addresses(offset, width)[batches]):
                target = out[number * layout.size + field.offset :][: field.size]
                if field.name == MASK and self._layout.masks:
                    target[:] = self._blocks.read(addresses, sizes).reshape(len(sizes), -1).all(1)
                else:
                    self._blocks.copy_runs(addresses, sizes, BYTE, target)

    def host(self, direct: Collection[str]) -> list[Any]:
        """Each as a list of `length` values for each example."""
        if not self._layout.variable:
            return []
        length = self._layout.length
        rows = (self._addresses(0, WORD_BYTES)[..., None] + WORD_BYTES * np.arange(length)).ravel()
        reader = variable_data(self._blocks, rows)
        columns = (read_column(field.type, len(rows), reader.take) for field in self._schema)
        return [pa.FixedSizeListArray.from_arrays(column, length) for column in columns]

    def origins(self, batch: int) -> Integers:
        return np.asarray(self._codes[batch] | ROW_MASK)

    def _addresses(self, offset: int, width: int) -> Integers:
        """Of each example's first row in a column, as `[batch, example]`."""
        return self._columns + self._rows * offset + self._firsts * width


class OverSteps:
    """Runs a collator on all rows of a batch's examples. One example's rows share their draws."""

    def __init__(self, collator: Collator, recipe: Recipe) -> None:
        assert recipe.series is not None
        self._collator, self._recipe, self._length = collator, recipe, recipe.series.length

    def outputs(self, column: Any, batch: BatchContext) -> Outputs:
        return self._recipe.by_example(self._collator.outputs(column.flatten(), batch))

    def write(
        self,
        column: Any,
        batch: BatchContext,
        out: Mapping[str, NDArray[Any]],
        mask: NDArray[np.bool_] | None,
    ) -> None:
        length, flat = self._length, dict(out)
        for array in (array for array in self._collator.collation.arrays if not array.role):
            shape = out[array.name].shape
            flat[array.name] = out[array.name].reshape(math.prod(shape[:2]), *shape[2:])
        batch = batch._replace(places=np.repeat(batch.places, length))
        real = None if mask is None else np.repeat(mask, length)
        try:
            self._collator.write(column.flatten(), batch, flat, real)
        except BadRows as error:
            error.rows = error.rows // length
            raise
        if mask is not None and real is not None:
            mask[:] = real.reshape(-1, length).all(axis=1)
