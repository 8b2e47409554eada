"""The page decoder: a faster reader than pyarrow for flat columns and lists, written in C.

`Decodable` says which columns it reads, and how it makes their values. Those with a `Target` go
from their pages into records in one pass, all in one call. Others come as arrays.

On a value that does not fit, an unusual page or corrupt data it declines, and pyarrow takes over
from the same row. It gives no row of a page until all of that page is known to be sound. So it
never decides what is an error, and the first row that fails is the same with it and without.
"""

import functools
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shmloader.order.indices import starts_of

from ...monitor import stage
from ...native import kernels
from ...schema.arrays import NUMPY
from ...schema.dense import Target
from ...storage.handle import Handle
from ..shard import CHUNK_BYTES, Columns, FlatSchema, within
from . import pages
from .pages import LARGE_PAGE_BYTES, Declined

TEXT_OFFSETS = {
    pa.string(): "i4",
    pa.binary(): "i4",
    pa.large_string(): "i8",
    pa.large_binary(): "i8",
}

#: As in `_parquet.h`.
_AS_STORED, _TO_INT32, _TO_FLOAT32, _TO_SPANS, _CALLED = range(5)
_NARROWED = {("<i8", "<i4"): _TO_INT32, ("<f8", "<f4"): _TO_FLOAT32}
_SIZES = {"BOOLEAN": 0, "INT32": 4, "INT64": 8, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": 0}
_TIMES = (types.is_timestamp, types.is_date32, types.is_time, types.is_duration)
_SPAN_BYTES = 8
_DECIMAL_BYTES = 16
_SCHEMAS_KEPT = 8


class Decoding(NamedTuple):
    """What the C code is told of a column.

    `stored_size` is 0 for booleans and text. `defined` is the definition level of a value, and
    `item_level` the least of an item of a list, or 0 for a flat column. `convert` makes the bytes
    of so many values of `size` from the stored ones. In a record they lie at `offset`, and a null
    is declined unless there is a `fill`. So is a list of another `length`, if that is over 1.
    `skip` and `page_rows` are those of an `Entry`.
    """

    stored_size: int
    defined: int
    item_level: int
    size: int
    conversion: int
    convert: Callable[[Any, int], Any] | None = None
    fill: bytes = b""
    offset: int = 0
    length: int = 1
    skip: int = 0
    page_rows: bytes = b""


@dataclass(frozen=True)
class Decodable:
    """A flat column, or one of lists. `element` is the Arrow type of its values.

    `list_size` is that of a fixed-size list. `schema` tells the file's schema from others.
    """

    name: str
    schema: bytes
    element: Any
    physical: str
    list_size: int | None
    levels: tuple[int, int]
    stored_size: int

    @classmethod
    def match(
        cls, schema: bytes, flat_schema: FlatSchema, leaf: int, column: Any
    ) -> "Decodable | None":
        """`column` is the leaf in the Parquet schema."""
        path, physical = flat_schema.leaves[leaf].path, column.physical_type
        field = flat_schema.schema.field(flat_schema.places[path[0]])
        is_fixed = types.is_fixed_size_list(kind := field.type)
        is_list = is_fixed or types.is_list(kind) or types.is_large_list(kind)
        element = kind.value_type if is_list else kind
        item_level = is_list * (1 + field.nullable)
        defined = item_level + (kind.value_field if is_list else field).nullable
        size = column.length if physical == "FIXED_LEN_BYTE_ARRAY" else _SIZES.get(physical, -1)
        if (column.max_repetition_level, column.max_definition_level) != (is_list, defined):
            return None
        if not _is_stored_as(element, physical, size) or (is_list and physical == "BYTE_ARRAY"):
            return None
        list_size = kind.list_size if is_fixed else None
        return cls(path[0], schema, element, physical, list_size, (defined, item_level), size)

    @property
    def is_list(self) -> bool:
        return self.levels[1] > 0

    @property
    def is_text(self) -> bool:
        return self.physical == "BYTE_ARRAY"

    @functools.cached_property
    def bound_size(self) -> int:
        """That of a least or greatest value in statistics, or -1 if it may be any."""
        return -1 if self.is_text else self.stored_size or 1

    @functools.cached_property
    def as_arrays(self) -> Decoding | None:
        """Text is decoded to *spans*, which say where each value lies. See `_texts.c`."""
        if self.is_text:
            return self._decoding(_SPAN_BYTES, _TO_SPANS)
        if types.is_boolean(self.element) or types.is_decimal(self.element):
            return None
        if (size := self.element.byte_width) == self.stored_size:
            made = self._decoding(size, _AS_STORED)
        else:
            made = self._decoding(size, _CALLED, lambda *stored: self._array(*stored).buffers()[1])
        return made._replace(length=self.list_size or 1)

    def towards(self, target: Target) -> Decoding | None:
        # Through renames, two tables may give a target different columns of one schema.
        key, known = (self.schema, self.name), target.worked_out
        # Remote row groups are opened in threads, so the key is looked up only once.
        decoding: Decoding | Literal[False] | None = known.get(key, False)
        if decoding is False:
            if len(known) >= _SCHEMAS_KEPT:
                known.clear()
            known[key] = decoding = self._towards(target)
        return decoding

    def _towards(self, target: Target) -> Decoding | None:
        size, length = target.dtype.itemsize, target.length
        if self.is_text or self.is_list != bool(length) or self.list_size not in (None, length):
            return None
        own, conversion = NUMPY.get(self.element.id), _CALLED
        if own is not None and own.itemsize == self.stored_size and target.is_plain_cast:
            pair = (own.str, target.dtype.str)
            conversion = _AS_STORED if own == target.dtype else _NARROWED.get(pair, _CALLED)
        # Not every version of pyarrow reads a fixed-size list that is null.
        fill = b"" if self.list_size else target.fill(self.element)
        convert = functools.partial(self._converted, target.convert)
        return self._decoding(size, conversion, convert, fill, target.offset, length or 1)

    def _decoding(self, *making: Any) -> Decoding:
        return Decoding(self.stored_size, *self.levels, *making)

    def _converted(self, cast: Callable[[Any], NDArray[Any]], data: Any, count: int) -> Any:
        return np.ascontiguousarray(cast(self._array(data, count))).view(np.uint8)

    def _array(self, data: Any, count: int) -> Any:
        """Plain values as pyarrow would read them. Booleans come one a byte."""
        kind, size = self.element, self.stored_size
        if types.is_boolean(kind):
            bits = np.packbits(np.frombuffer(data, bool, count), bitorder="little")
            return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(bits)], 0)
        stored = np.frombuffer(data, np.uint8, count * size).reshape(count, size)
        if types.is_decimal(kind):
            stored = stored[:, ::-1] if self.physical == "FIXED_LEN_BYTE_ARRAY" else stored
            signs = (stored[:, -1:] >> 7) * np.uint8(255)
            stored = np.hstack([stored, signs.repeat(_DECIMAL_BYTES - size, axis=1)])
        values = stored[:, : kind.byte_width].copy()
        return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(values)], 0)


def _is_stored_as(kind: Any, physical: str, size: int) -> bool:
    """Whether pyarrow makes this type from those bytes by no more than cutting or widening them."""
    if isinstance(kind, pa.BaseExtensionType):
        return False
    if physical == "BYTE_ARRAY":
        return kind in TEXT_OFFSETS
    if physical == "FIXED_LEN_BYTE_ARRAY":
        is_half = types.is_float16(kind) and size == 2
        return is_half or (types.is_decimal128(kind) and 0 < size <= _DECIMAL_BYTES)
    if physical in ("INT32", "INT64"):
        if any(test(kind) for test in _TIMES):
            return bool(kind.byte_width == size)
        return bool(
            types.is_decimal128(kind) or (types.is_integer(kind) and kind.byte_width <= size)
        )
    return bool(
        kind == {"BOOLEAN": pa.bool_(), "FLOAT": pa.float32(), "DOUBLE": pa.float64()}.get(physical)
    )


#: A column chunk's metadata, as `Chunk` in `_parquet.h`. `bound_size` is that of the bounds in its
#: statistics: -1 if it has none, and 0 if they differ.
CHUNK = np.dtype(
    [
        (name, np.int64)
        for name in (
            "start",
            "size",
            "values",
            "decoded_size",
            "codec",
            "bound_size",
            "is_ordinary",
            "is_always_compressed",
        )
    ]
)
Chunks = NDArray[np.void]

_CODECS = {0: "", 1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4_raw"}
_CODEC_BITS = sum(1 << number for number in _CODECS)
_VIEWS = pa.large_list_view(pa.uint8())
_SIZE_MASK = (1 << 32) - 1


def list_chunks(row_group: Any, leaves: int, writer: str = "") -> Chunks:
    """From a row group's part of the footer. None is ordinary if only pyarrow can follow that."""
    chunks = np.zeros(leaves, CHUNK)
    try:
        kernels.native.list_chunks(row_group, chunks)
    except ValueError:
        chunks["is_ordinary"] = 0
    # Old versions of pyarrow marked every page of the second version as uncompressed.
    chunks["is_always_compressed"] = writer.startswith("parquet-cpp ")
    return chunks


def can_decode(chunks: Chunks, bound_sizes: NDArray[Any]) -> NDArray[np.bool_]:
    """pyarrow refuses a chunk whose bounds are cut short."""
    found = chunks["bound_size"]
    is_sound = (found == bound_sizes) | (np.minimum(found, bound_sizes) < 0)
    is_known = _CODEC_BITS >> (chunks["codec"].view(np.uint64)) & 1 > 0
    return np.asarray(is_sound & is_known & (chunks["is_ordinary"] > 0))


def open_decoder(
    handle: Handle, decodings: list[Decoding], chunks: Chunks, rows: int, read_bytes: int
) -> Any:
    """It reads nothing yet. Each column reads about `read_bytes` at a time."""

    def read(offset: int, size: int) -> Any:
        with stage("read"):
            return handle.read(offset, size)

    large_bytes = LARGE_PAGE_BYTES if handle.reads_are_cheap else handle.size
    sizes = (rows, read_bytes, large_bytes)
    return kernels.native.Decoder(decodings, chunks, *sizes, read, _inflate, zlib.crc32)


class PagePlacer:
    def __init__(self, decoder: Any, targets: Collection[Target]) -> None:
        self._decoder, self.targets = decoder, targets

    def place(self, records: NDArray[Any]) -> bool:
        try:
            self._decoder.records(*records.shape, records)
        except pages.DECLINED:
            return False
        return True


def stream(
    decoder: Any,
    column: Decodable,
    rows: int,
    step_rows: int,
    limit: Callable[[], int],
    fallback: Iterator[Columns],
    *,
    as_spans: bool,
) -> Iterator[Columns]:
    """The arrays of a decoder of one column. `fallback` is pyarrow's, from the first row.

    No step goes past the row that `limit` gives, which may grow.
    """
    done = 0
    try:
        while done < rows:
            left = (limit() if done < limit() else rows) - done
            for array in _arrays(decoder, column, min(step_rows, left), as_spans):
                done += len(array)
                yield {column.name: array}
        return
    except pages.DECLINED:
        # The fallback must not run in here. Its errors would have this one as their context, in a
        # cycle that lets the garbage collector close these generators from inside each other.
        pass
    yield from within(fallback, done)


def _arrays(decoder: Any, column: Decodable, most: int, as_spans: bool) -> Iterator[Any]:
    assert column.as_arrays is not None
    offsets, present = np.zeros(most + 1, np.int64), np.ones(most, bool)
    enough = CHUNK_BYTES // column.as_arrays.size
    rows, count, values, valid, source = decoder.arrays(enough, offsets[1:], present)
    if column.is_text:
        spans = np.frombuffer(values, np.int64, count)
        yield from [_views(source, spans)] if as_spans else _texts(column.element, source, spans)
        return
    buffers = [valid and _bitmap(np.frombuffer(valid, bool)), pa.py_buffer(values)]
    items = pa.Array.from_buffers(column.element, count, buffers)
    if not column.is_list:
        yield items
    elif column.list_size is None:
        buffers = [_bitmap(present[:rows]), pa.py_buffer(offsets)]
        yield pa.Array.from_buffers(pa.large_list(items.type), rows, buffers, children=[items])
    elif (np.diff(offsets[: rows + 1]) == column.list_size).all() and present.all():
        kind = pa.list_(items.type, column.list_size)
        yield pa.Array.from_buffers(kind, rows, [None], children=[items])
    else:
        raise Declined


def _views(source: Any, spans: NDArray[Any]) -> Any:
    """A value follows its length, so only a null has a span of zero."""
    content = pa.Array.from_buffers(pa.uint8(), len(source), [None, pa.py_buffer(source)], 0)
    buffers = [_bitmap(spans != 0), pa.py_buffer(spans >> 32), pa.py_buffer(spans & _SIZE_MASK)]
    return pa.Array.from_buffers(_VIEWS, len(spans), buffers, children=[content])


def _texts(kind: Any, source: Any, spans: NDArray[Any]) -> Iterator[Any]:
    """A page can be large, and a dictionary can make it vast, so it is given out in chunks."""
    starts, first = starts_of(spans & _SIZE_MASK), 0
    while first < len(spans):
        fitting = int(starts.searchsorted(starts[first] + CHUNK_BYTES, "right")) - 1
        last = max(fitting, first + 1)
        offsets = (starts[first : last + 1] - starts[first]).astype(TEXT_OFFSETS[kind])
        own, content = spans[first:last], np.empty(offsets[-1], np.uint8)
        kernels.native.join_texts(source, own, content)
        buffers = [_bitmap(own != 0), pa.py_buffer(offsets), pa.py_buffer(content)]
        yield pa.Array.from_buffers(kind, len(own), buffers)
        first = last


def _bitmap(flags: NDArray[Any]) -> Any:
    return None if flags.all() else pa.py_buffer(np.packbits(flags, bitorder="little"))


def _inflate(codec: int, data: Any, size: int) -> Any:
    return pages.inflate(_CODECS[codec], data, size)
