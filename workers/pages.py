"""A faster decoder for the commonest kind of list: numbers, with no null and no empty list.

pyarrow spends most of its time on such a column expanding levels that say almost nothing. Here
they are only checked. On anything else, corrupt data included, pyarrow takes over from the same
row, so it alone decides what is an error.
"""

import functools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from . import kernels
from .arrowtypes import NUMPY
from .kernels import Bytes
from .shard import Columns, Layout
from .stages import stage
from .storage import Handle
from .thrift import parse_struct

_CODECS = {"UNCOMPRESSED": "", "SNAPPY": "snappy", "ZSTD": "zstd", "GZIP": "gzip"}
_PHYSICAL = {"INT32": "i4", "INT64": "i8", "FLOAT": "f4", "DOUBLE": "f8"}
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_READ_BYTES = 1 << 20
_HEADER_BYTES = 1 << 10
_MOST_PAGE_BYTES = 256 << 20

_codec = functools.cache(pa.Codec)


class Declined(ValueError):
    """Not the kind of page that this decoder reads."""


@dataclass(frozen=True)
class ListColumn:
    name: str
    element: Any
    size: int | None
    stored: np.dtype[Any]
    codec: str
    defined: int
    values: int

    @classmethod
    def match(cls, layout: Layout, leaf: int, metadata: Any, chunk: Any) -> "ListColumn | None":
        path = layout.leaves[leaf].path
        if kernels.native is None or len(path) > 1 or layout.leaves[leaf].repeats == 1:
            return None
        kind = layout.schema.field(layout.names.index(path[0])).type
        is_fixed = pa.types.is_fixed_size_list(kind)
        if not (is_fixed or pa.types.is_list(kind) or pa.types.is_large_list(kind)):
            return None
        column, dtype = metadata.schema.column(leaf), NUMPY.get(kind.value_type.id)
        if (
            dtype is None
            or chunk.physical_type not in _PHYSICAL
            or chunk.compression not in _CODECS
        ):
            return None
        stored = np.dtype(_PHYSICAL[chunk.physical_type])
        fits = dtype == stored or (stored.kind == "i" and dtype.kind in "iu")
        if not fits or dtype.itemsize > stored.itemsize or column.max_repetition_level != 1:
            return None
        size, codec = kind.list_size if is_fixed else None, _CODECS[chunk.compression]
        levels = column.max_definition_level
        return cls(path[0], kind.value_type, size, stored, codec, levels, chunk.num_values)

    def stream(
        self, handle: Handle, span: tuple[int, int], rows: int, fallback: Iterator[Columns]
    ) -> Iterator[Columns]:
        done = 0
        try:
            for array in self._arrays(handle, span, rows):
                done += len(array)
                yield {self.name: array}
        except (ValueError, LookupError, TypeError, OverflowError, OSError, pa.ArrowException):
            for columns in fallback:
                array = columns[self.name]
                if done < len(array):
                    yield {self.name: array.slice(done)}
                done = max(0, done - len(array))

    def _arrays(self, handle: Handle, span: tuple[int, int], rows: int) -> Iterator[Any]:
        """A row may go on in the next page, so each page's last row waits for that one."""
        dictionary, left = b"", self.values
        open_row: list[Any] = []
        for header, page in _pages(handle, *span):
            if header[1] == _DICTIONARY:
                if header[7][2] not in (_PLAIN, _PLAIN_DICTIONARY) or dictionary:
                    raise Declined
                dictionary = self._inflate(page, header[2])
                dictionary = dictionary[: max(0, header[7][1]) * self.stored.itemsize]
                continue
            if header[5 if header[1] == _DATA else 8][1] == 0:
                continue
            starts, values = self._decode(header, page, dictionary, rows)
            left, rows = left - len(values), rows - len(starts)
            if left < 0 or (not left and rows) or not (open_row or starts[0] == 0):
                raise Declined
            if open_row:
                open_row.append(values[: starts[0]] if len(starts) else values)
                if len(starts) or not left:
                    joined = np.concatenate(open_row)
                    yield self._array(np.array([0, len(joined)]), joined)
                    open_row = []
            if len(starts) and left:
                open_row = [values[starts[-1] :]]
            elif len(starts):
                starts = np.append(starts, len(values))
            if len(starts) > 1:
                yield self._array(starts, values)
            if not left:
                return
        raise Declined

    def _decode(self, header: Any, page: Any, dictionary: Any, rows: int) -> tuple[Any, Any]:
        """Where each row starts among a data page's values, and those values."""
        if header[1] == _DATA and header[5][3] == header[5][4] == _RLE:
            count, encoding = header[5][1], header[5][2]
            repetitions, body = _prefixed(self._inflate(page, header[2]))
            definitions, body = _prefixed(body)
        elif header[1] == _DATA_V2 and min(header[8][5], header[8][6]) >= 0:
            fields = header[8]
            count, encoding, levels = fields[1], fields[4], fields[5] + fields[6]
            repetitions, definitions, body = (
                page[: fields[6]],
                page[fields[6] : levels],
                page[levels:],
            )
            body = self._inflate(body, header[2] - levels, packed=fields.get(7, True))
        else:
            raise Declined
        native, size = kernels.native, self.stored.itemsize
        if not 0 < count * size <= _MOST_PAGE_BYTES:
            raise Declined
        if not native.all_equal(definitions, self.defined.bit_length(), count, self.defined):
            raise Declined
        starts = np.empty(min(rows, count), np.int64)
        starts = starts[: native.find_zeros(repetitions, count, starts)]
        if encoding == _PLAIN:
            values = np.frombuffer(body, self.stored, count)
            return starts, values if values.flags.aligned else values.copy()
        if encoding not in (_PLAIN_DICTIONARY, _RLE_DICTIONARY):
            raise Declined
        values = np.empty(count, self.stored)
        native.look_up(body[1:], body[0], dictionary, size, values)
        return starts, values

    def _inflate(self, data: Any, size: int, *, packed: bool = True) -> Any:
        if not self.codec or not packed:
            if len(data) != size:
                raise Declined
            return data
        if not 0 < size <= _MOST_PAGE_BYTES or (
            self.codec != "zstd" and _size_of(self.codec, data) != size
        ):
            raise Declined
        return memoryview(_codec(self.codec).decompress(data, size)).cast("B")

    def _array(self, offsets: Any, values: Any) -> Any:
        if self.size is not None and (np.diff(offsets) != self.size).any():
            raise Declined
        dtype = NUMPY[self.element.id]
        values = values.view(dtype) if dtype.itemsize == values.itemsize else values.astype(dtype)
        items = pa.Array.from_buffers(self.element, len(values), [None, pa.py_buffer(values)])
        if self.size is not None:
            kind, rows = pa.list_(self.element, self.size), len(offsets) - 1
            return pa.Array.from_buffers(kind, rows, [None], children=[items.slice(offsets[0])])
        buffers = [None, pa.py_buffer(offsets)]
        return pa.Array.from_buffers(
            pa.large_list(self.element), len(offsets) - 1, buffers, children=[items]
        )


def _size_of(codec: str, data: Any) -> int:
    """What Snappy or gzip says that it holds. pyarrow does not report a short result for these."""
    if codec == "gzip":
        return int.from_bytes(data[-4:], "little")
    size = 0
    for index, byte in enumerate(data[:5]):
        size |= (byte & 127) << 7 * index
        if byte < 128:
            break
    return size


def _prefixed(data: Any) -> tuple[Any, Any]:
    end = 4 + int.from_bytes(data[:4], "little")
    return data[4:end], data[end:]


def _pages(handle: Handle, offset: int, size: int) -> Iterator[tuple[dict[int, Any], Bytes]]:
    """Each page's header and bytes, with its checksum verified if it has one."""
    end, held = offset + size, memoryview(b"")

    def upcoming(count: int) -> Any:
        nonlocal held
        if len(held) < min(count, end - offset):
            with stage("read"):
                held = memoryview(handle.read(offset, min(max(count, _READ_BYTES), end - offset)))
            held = held.cast("B")
        return held[:count]

    while offset < end:
        header, start = parse_struct(upcoming(_HEADER_BYTES), 0)
        stop = start + header[3]
        if not start <= stop <= min(end - offset, _MOST_PAGE_BYTES):
            raise Declined
        page = upcoming(stop)[start:]
        if 4 in header and zlib.crc32(page) != header[4] & 0xFFFFFFFF:
            raise Declined
        offset, held = offset + stop, held[stop:]
        yield header, page
