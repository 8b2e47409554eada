"""Arrays of row numbers, and their keyed permutations. All results are stored formats.

Every random choice has a key of its own. `shuffle` permutes an array with `RandomState`, whose
output NumPy keeps fixed.

`permute` needs no table. It splits a number into a high and a low half, and in each round adds a
keyed hash of one half to the other. That can be undone, so it permutes all numbers of that many
bits (a Feistel network). A result beyond the size goes through again until it is within it (cycle
walking). Adding, unlike the usual XOR, also gives odd permutations. Small halves get more rounds,
since each round mixes them less. All arithmetic is modulo 2**64, and `workers/native/_order.c`
computes the same.
"""

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Words = NDArray[np.uint64]

#: A row is named by a *code*: its block's number, shifted by this, plus its row in the block.
BLOCK_SHIFT = 32
ROW_MASK = (1 << BLOCK_SHIFT) - 1
_TILE_ROWS = 1 << 16

_STRIDE = 0x9E3779B97F4A7C15
_LEAST_BITS = 6
_SMALL_BITS = 16
_ROUNDS, _SMALL_ROUNDS = 6, 12
_POWERS = 1 << np.arange(63, dtype=np.int64)


class Purpose(enum.IntEnum):
    GROUPS = 1
    ROWS = 2
    TRANSFORM = 3
    GLOBAL = 11
    SUBSET_PLACES = 12
    SUBSET_VALUES = 13
    IMAGES = 31
    BATCHES = 14
    SPREAD = 15
    ROTATION = 16


def make_key(purpose: Purpose, *numbers: int) -> bytes:
    """Fixed-width fields, so that no two tuples give one key."""
    return b"".join(int(number).to_bytes(16, "little") for number in (purpose, *numbers))


def seed_sequence(key: bytes) -> np.random.SeedSequence:
    return np.random.SeedSequence(np.frombuffer(key, "<u4").astype(np.uint32))


def shuffle(key: bytes, values: NDArray[Any]) -> None:
    """Shuffle in place, uniformly."""
    np.random.RandomState(seed_sequence(key).generate_state(8)).shuffle(values)


def starts_of(lengths: Integers | NDArray[np.bool_]) -> Integers:
    """Where each of some consecutive things starts, and where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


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
    passes, values = np.divmod(ordinals, sizes)
    keys = derive(keys, passes)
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
