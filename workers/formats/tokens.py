"""Flat files of ids, as nanoGPT and llm.c write them. A file is one document, as "tokens".

It may be far larger than memory, and must be shuffled and shared among ranks. So its rows are
*pieces* of the document, each as long as a packed row. Only the last piece gets an eos, and it is
padded, so that a packed row is one run of the file in any order of the pieces.
"""

import struct
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from shmloader.errors import SpecError
from shmloader.order.indices import Integers

from ..schema.arrays import from_numpy, lists_of
from ..storage.handle import Corruption, Handle
from . import npy
from .shard import Columns, FileEnds, MappableShard, PlainColumn, Shard, Spans, Unsupported, digest
from .sniff import LFS_POINTER, is_compressed_name

#: llm.c's header is 256 int32, which start with a magic number, a version and the count of ids.
_HEADER_BYTES = 1024
_HEADERS = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_OF_QUESTIONS = struct.pack("<2i", 20240522, 1)


def open_tokens(handle: Handle, ends: FileEnds) -> Shard | None:
    if handle.format != "tokens":
        return None
    if ends.head.startswith(LFS_POINTER):
        raise Unsupported("is a Git LFS pointer; run `git lfs pull` to get the data")
    if is_compressed_name(handle.name):
        raise Unsupported("is compressed, and so cannot be read in place; unpack it")
    if ends.head.startswith(_OF_QUESTIONS):
        raise Unsupported("holds llm.c's questions for evaluation, and no text; leave it out")
    given = handle.options.get("dtype")
    offset, dtype = _header(handle, ends.head) or (0, given and np.dtype(given).newbyteorder("<"))
    if dtype is None:
        raise SpecError(
            f"{handle.name} has no header that says how wide its ids are; give their dtype, as "
            'in Source(..., format="tokens", options={"dtype": "uint16"}) for nanoGPT'
        )
    if given not in (None, dtype.name):
        raise SpecError(f'{handle.name} holds {dtype.name}, by its header; leave "dtype" out')
    count, rest = divmod(handle.size - offset, dtype.itemsize)
    if rest:
        raise Corruption(
            f'it ends at byte {handle.size:,}, within an id of {dtype.name}; or "dtype" is wrong'
        )
    return _Pieces(handle.options, offset, dtype, count, ends)


def _header(handle: Handle, head: bytes) -> tuple[int, np.dtype[Any]] | None:
    """Its size, and the dtype that it gives."""
    if head.startswith(npy.MAGIC):
        layout = npy.layout_of(handle)
        if len(layout.shape) != 1 or layout.dtype.kind not in "iu":
            raise Unsupported('is no flat array of integers; read its rows with format="npy"')
        return layout.offset, layout.dtype
    if head[:8] not in _HEADERS:
        return None
    dtype = np.dtype(_HEADERS[head[:8]])
    size = _HEADER_BYTES + int.from_bytes(head[8:12], "little") * dtype.itemsize
    if size != handle.size:
        raise Corruption(f"it ends at byte {handle.size:,}, but at {size:,} by its header")
    return _HEADER_BYTES, dtype


class _Pieces(MappableShard):
    def __init__(
        self, options: dict[str, Any], offset: int, dtype: np.dtype[Any], count: int, ends: FileEnds
    ) -> None:
        self._offset, self._dtype, self._count = offset, dtype, count
        self.piece_length = options["length"]
        # The eos must fit in the last piece, which may then have nothing else.
        rows = -(-(count + options["has_eos"]) // self.piece_length) if count else 0
        schema = pa.schema([("tokens", pa.large_list(pa.type_for_alias(dtype.name)))])
        own = digest(f"{dtype.str} {self.piece_length} {rows}".encode(), ends.head, ends.tail)
        super().__init__(schema, rows, count * dtype.itemsize, own)

    @property
    def plain_columns(self) -> dict[str, PlainColumn]:
        column = PlainColumn.in_one_run(
            self._dtype, (self.piece_length,), self._count, self._offset
        )
        return {"tokens": column} if self._dtype.isnative else {}

    def measures(self, handle: Handle) -> list[int]:
        edges = np.minimum(np.cumsum([0, *self.rows]) * self.piece_length, self._count)
        counts = np.diff(edges).tolist()
        return [number for count in counts for number in (count, count * self._dtype.itemsize)]

    def lengths(self, handle: Handle, start: int, stop: int) -> Integers:
        return self._lengths(np.arange(start, stop))

    def read(self, handle: Handle, names: Collection[str], start: int, stop: int) -> Columns:
        lengths, width = self.lengths(handle, start, stop), self._dtype.itemsize
        offset = self._offset + start * self.piece_length * width
        return self._column(handle.view(offset, int(lengths.sum()) * width), lengths)

    def take(
        self, handle: Handle, names: Collection[str], numbers: Integers, spans: Spans | None
    ) -> Columns:
        (skips, lengths), width = spans or (0, self._lengths(numbers)), self._dtype.itemsize
        offsets = self._offset + (numbers * self.piece_length + skips) * width
        return self._column(handle.gather(offsets, lengths * width), lengths)

    def _lengths(self, numbers: Integers) -> Integers:
        return np.minimum(self._count - numbers * self.piece_length, self.piece_length)

    def _column(self, content: Any, lengths: Integers) -> Columns:
        values = np.frombuffer(content, self._dtype).astype(self._dtype.name, copy=False)
        return {"tokens": lists_of(from_numpy(values), lengths)}
