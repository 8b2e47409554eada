"""The loops that move row data. Each is compiled if `_native` was built, and NumPy otherwise.

Both versions check every address against the buffers that they are given. Those that are given
`sums` also check each line that they read against its checksum.
"""

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shmloader.order import binpacking, indices
from shmloader.order.indices import BLOCK_SHIFT, ROW_MASK, Integers, Words, ramps

Bytes = NDArray[np.uint8]

Sums = NDArray[np.uint32]

#: Each checksum covers so many bytes.
LINE_BYTES = 64
_TILE_BYTES = 256 << 10
_UNCHECKED = np.empty(0, np.uint32)
#: NumPy needs an index for every item of a run, which costs more than a loop over long ones.
_LONG_RUN_ITEMS = 64
_LONG_SHUFFLE = 1 << 10


class Damaged(Exception):
    """The bytes from `address` on do not have their checksums."""

    def __init__(self, address: int) -> None:
        self.address = address


if TYPE_CHECKING:
    from . import _native

    native = _native
else:
    #: None without the extension.
    native = None
    if not os.environ.get("SHMLOADER_NO_NATIVE"):
        with contextlib.suppress(ImportError):
            from . import _native as native


def interleave(
    out: Bytes, record_bytes: int, rows: int, columns: Sequence[tuple[int, NDArray[Any]]]
) -> None:
    """Write each (offset, values) column into that place of `rows` consecutive records."""
    flat = [(at, np.ascontiguousarray(values).reshape(-1).view(np.uint8)) for at, values in columns]
    if native is not None:
        native.interleave(out, record_bytes, rows, flat)
        return
    pairs = []
    for offset, values in flat:
        item = _item(len(values) // rows)
        pairs.append((np.ndarray(rows, item, out, offset, (record_bytes,)), values.view(item)))
    tile = max(1, _TILE_BYTES // max(record_bytes, 1))
    for start in range(0, rows, tile):
        for target, source in pairs:
            target[start : start + tile] = source[start : start + tile]


def gather(
    arena: Bytes,
    bases: Integers,
    codes: Integers,
    record_bytes: int,
    fields: Sequence[tuple[int, int, int]],
    out: Bytes,
    batch_bytes: int,
    sums: Sums = _UNCHECKED,
) -> None:
    """Copy the records that `codes[batch, row]` name into batches of `batch_bytes` each.

    A field is (offset in the record, bytes a row, offset in the batch).
    """
    if native is not None:
        table = np.array(fields, np.int64)
        rows = codes.shape[1]
        _require(
            native.gather(arena, bases, codes, rows, record_bytes, table, out, batch_bytes, sums)
        )
        return
    addresses = bases[codes >> BLOCK_SHIFT] + (codes & ROW_MASK) * record_bytes
    _check(arena, sums, addresses.ravel(), np.full(codes.size, record_bytes))
    for offset, width, place in fields:
        item = _item(width)
        anywhere = np.ndarray(len(arena) - offset - width + 1, item, arena, offset, (1,))
        np.ndarray(codes.shape, item, out, place, (batch_bytes, width))[...] = anywhere[addresses]


def copy_runs(
    source: Bytes,
    addresses: Integers,
    lengths: Integers,
    filler: NDArray[Any],
    out: Bytes,
    sums: Sums = _UNCHECKED,
) -> None:
    """Join runs of items of `filler`'s type. A run at address -1 repeats `filler`."""
    if native is not None:
        _require(native.copy_runs(source, addresses, lengths, filler.tobytes(), out, sums))
        return
    size, real = filler.itemsize, addresses >= 0
    _check(source, sums, addresses[real], lengths[real] * size)
    items, starts = out.view(filler.dtype), np.cumsum(lengths) - lengths
    items[ramps(starts[~real], lengths[~real])] = filler
    _move(source.view(filler.dtype), addresses[real] // size, items, starts[real], lengths[real])


def take_runs(
    source: Bytes, addresses: Integers, sizes: Integers, sums: Sums = _UNCHECKED
) -> Bytes:
    """Runs of bytes, joined in private memory. Each address is moved to the end of its run."""
    if native is not None:
        if isinstance(taken := native.take_runs(source, addresses, sizes, sums), int):
            raise Damaged(taken)
        return np.frombuffer(taken, np.uint8)
    out = np.empty(int(sizes.sum()), np.uint8)
    copy_runs(source, addresses, sizes, np.zeros((), np.uint8), out, sums)
    addresses += sizes
    return out


def place_runs(
    source: Bytes, addresses: Integers, sizes: Integers, out: Bytes, starts: Integers | None = None
) -> None:
    """Write runs of `source` of these sizes at their addresses. Without `starts` they adjoin."""
    if native is not None:
        native.place_runs(source, addresses, sizes, out, b"" if starts is None else starts)
    else:
        _move(source, np.cumsum(sizes) - sizes if starts is None else starts, out, addresses, sizes)


def read_runs(
    fds: Integers, offsets: Integers, sizes: Integers, out: Bytes, places: Integers
) -> bool:
    """Copy runs of open files to their places. False if any could not be read whole."""
    if native is not None:
        return native.read_runs(fds, offsets, sizes, out, places)
    if len(places) and not 0 <= places.min() <= (places + sizes).max() <= len(out):
        raise IndexError("a run lies outside its buffer")
    runs, memory = np.stack([fds, offsets, sizes, places], axis=1).tolist(), out.data
    try:
        return all(os.preadv(fd, [memory[to : to + n]], at) == n for fd, at, n, to in runs)
    except OSError:
        return False


def sum_lines(memory: Bytes) -> Sums:
    """The CRC-32C of each of some whole lines."""
    sums = np.empty(len(memory) // LINE_BYTES, np.uint32)
    if native is not None:
        native.sum_lines(memory, sums)
        return sums
    # A CRC is linear, so it is the XOR of what each byte would give by itself.
    tables, lines, tile = _crc_tables(), memory.reshape(-1, LINE_BYTES), _TILE_BYTES // LINE_BYTES
    for start in range(0, len(lines), tile):
        parts = tables[np.arange(LINE_BYTES), lines[start : start + tile]]
        sums[start : start + tile] = np.bitwise_xor.reduce(parts, axis=1)
    return sums


def find_byte(memory: Bytes, byte: int) -> Integers:
    """All its places, in order."""
    found, start = [np.empty(0, np.int64)], 0
    while start < len(memory):
        if native is None:
            found.append(np.flatnonzero(memory[start : start + _TILE_BYTES] == byte) + start)
            start += _TILE_BYTES
        else:
            out = np.empty(_TILE_BYTES // 8, np.int64)
            found.append(out[: native.find_byte(memory, byte, start, out)])
            start = int(out[-1]) + 1 if len(found[-1]) == len(out) else len(memory)
    return np.concatenate(found)


def permute(ordinals: Integers, sizes: Integers, words: Words) -> Integers:
    """See `indices.permute`."""
    if native is None:
        return indices.permute(ordinals, sizes, words)
    native.permute(ordinals, sizes, words, out := np.empty_like(ordinals))
    return out


def best_rows(sizes: Integers, length: int) -> Integers:
    """See `binpacking.best_rows`."""
    if native is None:
        return binpacking.best_rows(sizes, length)
    native.best_rows(sizes, length, np.empty_like(sizes), out := np.empty_like(sizes))
    return out


def shuffle(key: bytes, values: Integers) -> None:
    """See `indices.shuffle`."""
    if native is None or not _LONG_SHUFFLE <= len(values) < 1 << 32:
        indices.shuffle(key, values)
    else:
        seeded: Any = np.random.RandomState(
            indices.seed_sequence(key).generate_state(8)
        ).get_state()
        native.shuffle(seeded[1], values)


def find_spans(starts: Integers, values: Integers) -> Integers:
    """For each value, the place of the last of the sorted `starts` that is not above it."""
    if native is None:
        return starts.searchsorted(values, "right") - 1
    native.find_spans(starts, values, out := np.empty_like(values))
    return out


def label_runs(ids: Integers, lengths: Integers, id_out: Bytes, position_out: Bytes) -> None:
    """For each run write its id and its positions from 0, as int32. Id 0 has positions of 0."""
    if native is not None:
        native.label_runs(ids, lengths, id_out, position_out)
        return
    id_out.view(np.int32)[:] = labels = np.repeat(ids, lengths)
    position_out.view(np.int32)[:] = ramps(np.zeros_like(lengths), lengths) * (labels > 0)


def _item(size: int) -> np.dtype[Any]:
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def _move(
    source: NDArray[Any], starts: Integers, out: NDArray[Any], places: Integers, lengths: Integers
) -> None:
    if lengths.sum() <= _LONG_RUN_ITEMS * len(lengths):
        out[ramps(places, lengths)] = source[ramps(starts, lengths)]
        return
    for start, place, length in zip(
        starts.tolist(), places.tolist(), lengths.tolist(), strict=True
    ):
        if max(start + length - len(source), place + length - len(out), -start, -place) > 0:
            raise IndexError("a run lies outside its buffer")
        out[place : place + length] = source[start : start + length]


def _require(damaged_address: int) -> None:
    if damaged_address >= 0:
        raise Damaged(damaged_address)


def _check(memory: Bytes, sums: Sums, addresses: Integers, sizes: Integers) -> None:
    if len(sums):
        first = addresses // LINE_BYTES
        counts = (-(-(addresses + sizes) // LINE_BYTES) - first) * (sizes > 0)
        lines = ramps(first, counts)
        wrong = sum_lines(memory.reshape(-1, LINE_BYTES)[lines].ravel()) != sums[lines]
        if wrong.any():
            raise Damaged(int(np.repeat(addresses, counts)[wrong][0]))


@functools.cache
def _crc_tables() -> Sums:
    """What each value of a line's each byte adds to its checksum."""

    def after_a_zero_byte(sums: Sums) -> Sums:
        for _ in range(8):
            sums = (sums >> 1) ^ (sums & 1) * np.uint32(0x82F63B78)
        return sums

    tables = np.empty((LINE_BYTES, 256), np.uint32)
    sums = np.append(np.arange(256, dtype=np.uint32), np.uint32(0xFFFFFFFF))
    for place in reversed(range(LINE_BYTES)):
        sums = after_a_zero_byte(sums)
        tables[place] = sums[:256]
    tables[0] ^= ~sums[256]  # The checksum of a line of zeros.
    return tables
