"""Arrays of row numbers, and their keyed permutations."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# MERGED:
# Every random choice of the stream, each from its own key.
#
# Shuffles use `RandomState`, whose output NumPy keeps fixed; `Generator` methods may change.


Integers = NDArray[np.int64]

#: A row is named by a *code*: its block's number, shifted by this, plus its row in the block.
BLOCK_SHIFT = 32
ROW_MASK = (1 << BLOCK_SHIFT) - 1
_TILE_ROWS = 1 << 16


class Purpose(enum.IntEnum):
    GROUPS = 1
    ROWS = 2
    TRANSFORM = 3
    GLOBAL = 11
    SUBSET_PLACES = 12
    SUBSET_VALUES = 13
    IMAGES = 31
    BATCHES = 14


def make_key(purpose: Purpose, *numbers: int) -> bytes:
    """Fixed-width fields, so that no two tuples give one key."""
    return b"".join(int(number).to_bytes(16, "little") for number in (purpose, *numbers))


def seed_sequence(key: bytes) -> np.random.SeedSequence:
    return np.random.SeedSequence(np.frombuffer(key, "<u4").astype(np.uint32))


def shuffle(key: bytes, values: NDArray[Any]) -> None:
    """Shuffle in place, uniformly."""
    np.random.RandomState(seed_sequence(key).generate_state(8)).shuffle(values)


def ramps(starts: Integers, lengths: Integers) -> Integers:
    """`arange(start, start + length)` for each pair, joined."""
    ends = np.cumsum(lengths)
    joined: Integers = np.repeat(starts - (ends - lengths), lengths)
    joined += np.arange(len(joined))
    return joined


def write_row_codes(
    blocks: list[int], rows: list[int], skip: int, key: bytes, out: Integers
) -> None:
    """A window's rows in the order of delivery, with no memory but `out`. See `WindowRows`."""
    done = 0
    for block, count in zip(blocks, rows, strict=True):
        for start in range(skip, min(count, skip + len(out) - done), _TILE_ROWS):
            stop = min(start + _TILE_ROWS, count, start + len(out) - done)
            out[done : done + stop - start] = np.arange(start, stop) + (block << BLOCK_SHIFT)
            done += stop - start
        skip = 0
    if key:
        shuffle(key, out)


# MERGED:
# A keyed permutation of the numbers below any size, which needs no table. A stored format.
#
# A number is split into a high and a low half. In each round one half gets a keyed hash of the other
# added to it, which can be undone, so the whole is a permutation of all numbers of that many bits (a
# Feistel network). A result beyond the size goes through again until it is within it (cycle
# walking). Adding, unlike the usual XOR, also gives odd permutations; and small halves get more
# rounds, since each round mixes them less.
#
# All arithmetic is modulo 2**64. `workers/native/_order.c` computes the same.


Words = NDArray[np.uint64]

_STRIDE = 0x9E3779B97F4A7C15
_LEAST_BITS = 6
_SMALL_BITS = 16
_ROUNDS, _SMALL_ROUNDS = 6, 12
_POWERS = 1 << np.arange(63, dtype=np.int64)


def mix(values: Words) -> Words:
    """A bijection in which every bit of the result depends on every bit of the value."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> 31), np.uint64)


def derive(keys: Words, numbers: Integers | Words) -> Words:
    """An unrelated key for each number."""
    return mix(keys + numbers.astype(np.uint64) * np.uint64(_STRIDE))


def key_of(*numbers: int) -> Words:
    """One key, in an array."""
    key = np.zeros(1, np.uint64)
    for number in numbers:
        key = derive(mix(key + np.uint64(1)), np.array([number], np.uint64))
    return key


def permute(ordinals: Integers, sizes: Integers, keys: Words) -> Integers:
    """The `ordinals`-th entries of endless sequences of passes over the numbers below `sizes`.

    Each pass has its own permutation. There is one size and key for all, or one for each ordinal.
    """
    sizes = np.broadcast_to(sizes, ordinals.shape)
    turns, values = np.divmod(ordinals, sizes)
    keys = derive(keys, turns)
    bits = np.maximum(_POWERS.searchsorted(sizes), _LEAST_BITS)
    for rounds, chosen in ((_ROUNDS, bits > _SMALL_BITS), (_SMALL_ROUNDS, bits <= _SMALL_BITS)):
        left = np.flatnonzero(chosen)
        while len(left):
            words = values[left].view(np.uint64), bits[left].astype(np.uint64)
            values[left] = _encipher(*words, keys[left], rounds).view(np.int64)
            left = left[values[left] >= sizes[left]]
    return np.asarray(values)


def _encipher(values: Words, bits: Words, keys: Words, rounds: int) -> Words:
    one, low_bits = np.uint64(1), bits >> 1
    low_mask, high_mask = (one << low_bits) - one, (one << (bits - low_bits)) - one
    low: Any = values & low_mask
    high: Any = values >> low_bits
    for number in range(0, rounds, 2):
        high = (high + (mix(keys + (low | np.uint64(number << 32))) >> 32)) & high_mask
        low = (low + (mix(keys + (high | np.uint64(number + 1 << 32))) >> 32)) & low_mask
    return np.asarray(high << low_bits | low, np.uint64)


# MERGED:
# One pass over one source: its ranges in sequence, cut into windows.
#
# Positions count items. A window covers a range of them, and shuffles the rows inside that range.


@dataclass(frozen=True)
class Pass:
    """`ranges` indexes the manifest; `edges` and `cuts` are where ranges and windows start."""

    ranges: Integers
    edges: Integers
    cuts: Integers

    def overlaps(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """Positions `start` to `stop` as (window, start in it, stop in it)."""
        found = []
        window = int(self.cuts.searchsorted(start, "right")) - 1
        while start < stop:
            low, high = self.cuts[window : window + 2].tolist()
            found.append((window, start - low, min(stop, high) - low))
            start, window = high, window + 1
        return found

    def window(self, index: int) -> tuple[Integers, int, int]:
        """A window's ranges, the items of the first that it skips, and its items."""
        low, high = self.cuts[index : index + 2].tolist()
        first = int(self.edges.searchsorted(low, "right")) - 1
        last = int(self.edges.searchsorted(high, "left"))
        return self.ranges[first:last], low - int(self.edges[first]), high - low


def starts_of(lengths: Integers) -> Integers:
    """Where each of some consecutive things starts, and where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts
