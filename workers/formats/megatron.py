"""Megatron's pairs of a .bin and an .idx file. A row is a document, as "tokens".

The .bin has the ids of all *sequences*, end to end. The .idx has a header, each sequence's length
as int32, its offset in the .bin as int64, and the first sequence of each document as int64, which
end with the count of sequences. A multimodal one goes on with a byte for each sequence.

The index is read by range too, and each entry is checked when it is used.
"""

import struct
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from shmloader.order.indices import Integers, ramps

from ..schema.arrays import from_numpy, lists_of
from ..storage.handle import Corruption, Handle
from .shard import Columns, FileEnds, MappableShard, Shard, Spans, Unsupported, digest

_MAGIC, _OLD_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
#: The magic, a version, the dtype's code, and the counts of sequences and of documents' edges.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = dict(enumerate(("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"), 1))
#: Entries of the index that lie so close together are read at once.
_NEAR_ENTRIES = 512


def open_megatron(handle: Handle, ends: FileEnds) -> Shard | None:
    if handle.format != "megatron":
        if ends.head.startswith(_MAGIC):
            raise Corruption("it is a Megatron index with no .bin of its name beside it")
        return None
    if len(handle.parts) < 2:
        raise Corruption("the other half of its pair, the .bin or the .idx of its name, is missing")
    index = handle.parts[1]
    head = bytes(index.read(0, min(index.size, _HEADER.size)))
    if head.startswith(_OLD_MAGIC):
        raise Unsupported("has an .idx of an old kind; preprocess it with --dataset-impl mmap")
    if not head.startswith(_MAGIC[: len(head)]):
        raise Unsupported(f"is no Megatron data, as {index.name} is no such index; leave both out")
    if len(head) < _HEADER.size:
        raise Corruption(f"{index.name} is cut short at byte {len(head)}, within its header")
    return _Documents(handle, head, ends.tail)


class _Documents(MappableShard):
    def __init__(self, handle: Handle, head: bytes, tail: bytes) -> None:
        data, index = handle.parts
        _, version, code, self._sequences, self._edges = _HEADER.unpack(head)
        if version != 1 or code not in _DTYPES:
            raise Corruption(f"{index.name} has the unknown version {version} or dtype code {code}")
        self._dtype, count = np.dtype(_DTYPES[code]), self._sequences
        size = _HEADER.size + 12 * count + 8 * self._edges
        if index.size not in (size, size + count):
            raise Corruption(f"{index.name} ends at byte {index.size:,}, and should at {size:,}")
        first, self._in_documents = self._entries(index, "edges", np.array([0, self._edges - 1]))
        if first or not 0 <= self._in_documents <= count:
            raise Corruption(f"{index.name} has documents that lie outside its sequences")
        last = np.array([count - 1])
        start, length = (int(self._entries(index, each, last)[0]) for each in ("starts", "lengths"))
        if data.size != (size := start + length * self._dtype.itemsize):
            raise Corruption(f"it ends at byte {data.size:,}, but at {size:,} by {index.name}")
        # Some writers end no document, or not the last. Those sequences are one document each.
        self._ended = max(self._edges - 1, 0)
        rows = self._ended + count - int(self._in_documents)
        kind = pa.large_list(pa.from_numpy_dtype(self._dtype))
        sample = data.read(size - min(size, len(tail)), min(size, len(tail)))
        super().__init__(pa.schema([("tokens", kind)]), rows, size, digest(head, tail, sample))

    def measures(self, handle: Handle) -> list[int]:
        sequences = self._first_sequences(handle, np.cumsum([0, *self.rows]))
        starts = self._starts(handle, sequences.clip(0, self._sequences))
        sizes = np.diff(starts.clip(0, handle.parts[0].size)).clip(0).tolist()
        return [number for size in sizes for number in (size // self._dtype.itemsize, size)]

    def lengths(self, handle: Handle, start: int, stop: int) -> Integers:
        return self._locate(handle, np.arange(start, stop))[1]

    def read(self, handle: Handle, names: Collection[str], start: int, stop: int) -> Columns:
        starts, lengths = self._locate(handle, np.arange(start, stop))
        size = int(lengths.sum()) * self._dtype.itemsize
        return self._column(handle.parts[0].view(int(starts[0]), size), lengths)

    def take(
        self, handle: Handle, names: Collection[str], numbers: Integers, spans: Spans | None
    ) -> Columns:
        (starts, lengths), width = self._locate(handle, numbers), self._dtype.itemsize
        skips, lengths = spans or (0, lengths)
        content = handle.parts[0].gather(starts + skips * width, lengths * width)
        return self._column(content, lengths)

    def _column(self, content: Any, lengths: Integers) -> Columns:
        return {"tokens": lists_of(from_numpy(np.frombuffer(content, self._dtype)), lengths)}

    def _locate(self, handle: Handle, numbers: Integers) -> tuple[Integers, Integers]:
        """Each document's offset in the .bin, and its count of ids."""
        data, index = handle.parts

        def check(is_wrong: Any, documents: Integers) -> None:
            if is_wrong.any():
                number = documents[is_wrong.argmax()]
                raise Corruption(f"{index.name} contradicts itself at document {number:,}")

        # A wrong edge would join documents, and shows only beside its neighbours.
        near = (numbers + np.arange(-1, 3)[:, None]).clip(0, sum(self.rows))
        edges = self._first_sequences(handle, near.ravel()).reshape(near.shape)
        is_outside = (edges[0] < 0) | (edges[-1] > self._sequences)
        check(is_outside | (np.diff(edges, axis=0) < 0).any(axis=0), numbers)
        counts = edges[2] - edges[1]
        own = ramps(edges[1], counts)
        found = self._starts(handle, np.concatenate([edges[1], edges[2], own, own + 1]))
        starts, stops, own_starts, own_stops = np.split(
            found, np.cumsum([len(numbers), len(numbers), len(own)])
        )
        sizes = self._entries(index, "lengths", own) * self._dtype.itemsize
        check((sizes < 0) | (sizes != own_stops - own_starts), np.repeat(numbers, counts))
        is_outside = (starts < 0) | (stops > data.size) | ((edges[1] == 0) & (starts != 0))
        check(is_outside, numbers)
        return starts, (stops - starts) // self._dtype.itemsize

    def _first_sequences(self, handle: Handle, numbers: Integers) -> Integers:
        ended = np.minimum(numbers, self._ended)
        found: Integers = self._entries(handle.parts[1], "edges", ended) + (numbers - ended)
        return found

    def _starts(self, handle: Handle, sequences: Integers) -> Integers:
        """The one after the last starts at the end of the .bin."""
        data, index = handle.parts
        found = self._entries(index, "starts", np.minimum(sequences, self._sequences - 1))
        return np.where(sequences < self._sequences, found, data.size)

    def _entries(self, index: Handle, table: str, places: Integers) -> Integers:
        """An empty table reads as zeros."""
        before, width, count = {
            "lengths": (0, 4, self._sequences),
            "starts": (4, 8, self._sequences),
            "edges": (12, 8, self._edges),
        }[table]
        if not count or not len(places):
            return np.zeros(len(places), np.int64)
        offset, low, high = _HEADER.size + before * self._sequences, places.min(), places.max()
        if high - low < len(places) + _NEAR_ENTRIES:
            content = index.read(offset + int(low) * width, int(high - low + 1) * width)
            return np.asarray(np.frombuffer(content, f"<i{width}")[places - low], np.int64)
        # One read serves each run of neighbours.
        wanted, inverse = np.unique(places, return_inverse=True)
        firsts = np.flatnonzero(np.diff(wanted, prepend=-2) > 1)
        sizes = np.diff(firsts, append=len(wanted)) * width
        content = index.gather(offset + wanted[firsts] * width, sizes)
        return np.frombuffer(content, f"<i{width}")[inverse].astype(np.int64)
