"""Variable-length data: Arrow columns as one range of bytes for each row, which has an address.

A column is taken apart into *strands*: which values are null, the length of each list or text, and
the values themselves, for each level of its type. A row's data is its part of every strand, in an
order in which each part's size follows from the parts before it. Both directions handle one strand
at a time for all rows at once. In a slot, such a column lies as an Arrow stream.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shmloader.order.indices import Integers, starts_of
from shmloader.protocol.recipe import Recipe

from ..native import kernels
from ..native.kernels import Bytes
from ..schema.arrays import (
    bits,
    is_plain_bytes,
    is_spans,
    list_parts,
    null_mask,
    numbers,
    roomy_type,
)

#: Gives the next so many bytes of each row's data, joined.
Take = Callable[[Integers], Bytes]

_LARGE = {kind.id for kind in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))}
_LISTS = (pa.ListType, pa.LargeListType, pa.MapType)


class _Strand(NamedTuple):
    """Some bytes, and how many belong to each row. Without `starts` they follow each other."""

    content: Bytes
    sizes: Integers
    starts: Integers | None = None


class VariableData:
    """That of some rows, before it is written. Columns are spans or of plain types."""

    def __init__(self, columns: Sequence[Any], rows: int) -> None:
        self._strands = [strand for column in columns for strand in _strands(column, None)]
        self.sizes = sum((sizes for _, sizes, _ in self._strands), np.zeros(rows, np.int64))

    def write(self, starts: Integers, out: Bytes) -> None:
        for content, sizes, sources in self._strands:
            kernels.place_runs(content, starts, sizes, out, sources)
            starts = starts + sizes

    def contents(self) -> Iterator[Bytes]:
        """Bytes that are equal for equal values, however Arrow happened to hold them."""
        return (strand.content for strand in self._strands)


def read_column(kind: Any, rows: int, take: Take) -> Any:
    """The next column of so many rows."""
    return _read(kind, rows, None, take)


def _strands(array: Any, edges: Integers | None) -> Iterator[_Strand]:
    """`edges` are where each row's values start and the last one's end; None for one a row."""
    if isinstance(array.type, pa.BaseExtensionType):
        array = array.storage
    if types.is_union(array.type):
        array = pa.array(map(_serialised, _singly(array)), pa.large_binary())
    kind, count = array.type, len(array)
    if types.is_null(kind):
        return
    counts = _ones(count) if edges is None else _steps(edges)
    nulls = null_mask(array)
    if edges is None:
        yield _Strand(np.zeros(count, np.uint8) if nulls is None else nulls.view(np.uint8), counts)
    else:  # A flag for each value would add a quarter to lists of int32, which seldom have nulls.
        yield _Strand(np.full(len(counts), nulls is not None, np.uint8), _ones(len(counts)))
        if nulls is not None:
            yield _Strand(nulls.view(np.uint8), counts)
    if types.is_struct(kind):
        for index in range(kind.num_fields):
            yield from _strands(array.field(index), edges)
    elif types.is_fixed_size_list(kind):
        values = array.values.slice(array.offset * kind.list_size, count * kind.list_size)
        yield from _strands(values, starts_of(counts) * kind.list_size)
    elif is_spans(kind):  # As text would be.
        sizes = numbers(array.sizes) if nulls is None else numbers(array.sizes) * ~nulls
        yield _Strand(sizes.view(np.uint8), counts * sizes.itemsize)
        starts = numbers(array.offsets) * (sizes > 0)
        yield _Strand(numbers(array.values), sizes, starts)
    elif isinstance(kind, _LISTS):
        lengths, values = list_parts(array)
        values = values if len(values) else pa.nulls(0, kind.field(0).type)
        yield _Strand(lengths.view(np.uint8), counts * lengths.itemsize)
        yield from _strands(values, _below(starts_of(lengths), edges))
    elif is_plain_bytes(kind):
        offsets = _values(array, np.dtype(_offset_dtype(kind)), count + 1).astype(np.int64)
        content = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
        yield _Strand(_steps(offsets).view(np.uint8), counts * offsets.itemsize)
        yield _Strand(content, _steps(_below(offsets, edges)))
    else:
        if types.is_boolean(kind):
            values = bits(array.buffers()[1] or b"", array.offset, count)
        else:
            values = _values(array, np.dtype(f"V{kind.byte_width}"), count)
        if nulls is not None:
            values = values.copy()
            values[nulls] = np.zeros((), values.dtype)
        yield _Strand(np.frombuffer(values, np.uint8), counts * values.itemsize)


def _read(kind: Any, count: int, edges: Integers | None, take: Take) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(_read(kind.storage_type, count, edges, take))
    if types.is_union(kind):
        parts = _read(pa.large_binary(), count, edges, take).to_pylist()
        null = pa.nulls(1, kind)
        values = [read_stream(part).column(0) if part else null for part in parts]
        return pa.concat_arrays([null[:0], *values])
    if types.is_null(kind):
        return pa.nulls(count)
    counts = _ones(count) if edges is None else _steps(edges)
    nulls = take(_ones(len(counts))).view(bool)
    has_nulls = np.count_nonzero(nulls)
    if edges is not None and has_nulls:
        flags, flagged = nulls, np.repeat(nulls, counts)
        nulls = np.zeros(count, bool)
        nulls[flagged] = take(counts * flags)
        has_nulls = np.count_nonzero(nulls)
    buffers, children = [_bitmap(~nulls) if has_nulls else None], None
    if types.is_struct(kind):
        children = [_read(field.type, count, edges, take) for field in kind]
    elif types.is_fixed_size_list(kind):
        size = kind.list_size
        children = [_read(kind.value_type, count * size, starts_of(counts) * size, take)]
    elif isinstance(kind, _LISTS) or is_plain_bytes(kind):
        lengths = take(counts * 8).view(np.int64)
        offsets = starts_of(lengths)
        if kind.id not in _LARGE and offsets[-1] >= 1 << 31:
            raise pa.ArrowCapacityError(f"{offsets[-1]} values are too many for {kind}")
        buffers.append(pa.py_buffer(offsets.astype(_offset_dtype(kind), copy=False)))
        if isinstance(kind, _LISTS):
            children = [_read(kind.field(0).type, int(offsets[-1]), _below(offsets, edges), take)]
        else:
            buffers.append(pa.py_buffer(take(lengths if edges is None else _steps(offsets[edges]))))
    elif types.is_boolean(kind):
        buffers.append(_bitmap(take(counts)))
    else:
        buffers.append(pa.py_buffer(take(counts * kind.byte_width)))
    return pa.Array.from_buffers(kind, count, buffers, children=children)


@functools.lru_cache(maxsize=4)
def _ones(count: int) -> Integers:
    """Shared, since a wide table would make it again for each of its columns."""
    return np.broadcast_to(np.ones(count, np.int64), count)


def _steps(edges: Integers) -> Integers:
    """`np.diff` takes several times as long for few values."""
    return edges[1:] - edges[:-1]


def _below(offsets: Integers, edges: Integers | None) -> Integers:
    """The edges of the next level down."""
    return offsets if edges is None else offsets[edges]


def _values(array: Any, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    if not len(array) or not dtype.itemsize:
        return np.zeros(count, dtype)
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * dtype.itemsize)


def _offset_dtype(kind: Any) -> Any:
    return np.int64 if kind.id in _LARGE else np.int32


def _bitmap(flags: NDArray[Any]) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _singly(array: Any) -> Iterator[Any]:
    """Unions are rare and have no place for nulls, so each value is kept as an Arrow stream."""
    return (array.take([index]) for index in range(len(array)))


def _serialised(array: Any) -> bytes:
    batch = pa.RecordBatch.from_arrays([array], [""])
    write_stream(batch, out := np.empty(stream_bytes(batch), np.uint8))
    return out.tobytes()


def block_schema(recipe: Recipe) -> Any:
    return pa.schema([(field.name, roomy_type(field.type)) for field in host_schema(recipe)])


def host_schema(recipe: Recipe) -> Any:
    schema = pa.ipc.read_schema(pa.py_buffer(recipe.host_schema)) if recipe.host else pa.schema([])
    if recipe.series is None:
        return schema
    return pa.schema([(field.name, pa.list_(field.type, recipe.series.length)) for field in schema])


def stream_bytes(batch: Any) -> int:
    sink = pa.MockOutputStream()
    _stream(batch, sink)
    return int(sink.size())


def write_stream(batch: Any, out: Bytes) -> None:
    _stream(batch, pa.FixedSizeBufferWriter(pa.py_buffer(out)))


def _stream(batch: Any, sink: Any) -> None:
    options = pa.ipc.IpcWriteOptions(allow_64bit=True, use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)


def read_stream(content: bytes) -> Any:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(content, options=options).read_next_batch()
