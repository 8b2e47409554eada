"""The global order and the hash of a subset, in plain Python integers."""

import hashlib
import itertools

WORD = 2**64


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def derive(key, number):
    return mix((key + number * 0x9E3779B97F4A7C15) % WORD)


def key_of(*numbers):
    key = 0
    for number in numbers:
        key = derive(mix((key + 1) % WORD), number)
    return key


def permuted(index, size, key):
    bits = max((size - 1).bit_length(), 6)
    lows, highs = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    while True:
        high, low = divmod(index, lows)
        for number in range(0, 6 if bits > 16 else 12, 2):
            high = (high + (mix((key + (number << 32) + low) % WORD) >> 32)) % highs
            low = (low + (mix((key + (number + 1 << 32) + high) % WORD) >> 32)) % lows
        if (index := high * lows + low) < size:
            return index


def one_pass(rows, seed, turn, source=0, stratum=0):
    key = derive(derive(key_of(11, seed, source), stratum), turn)
    return [rows[permuted(index, len(rows), key)] for index in range(len(rows))]


def passes(rows, seed, source=0, stratum=0):
    for turn in itertools.count():
        yield from one_pass(rows, seed, turn, source, stratum)


def by_quota(streams, shares):
    """The streams are split in two, and each side's rows fall as a line of its slope does."""

    def split(streams, shares, depth):
        if len(streams) == 1:
            yield from streams[0]
        half, total = len(streams) // 2, sum(shares)
        left = split(streams[:half], shares[:half], depth + 1)
        right = split(streams[half:], shares[half:], depth + 1)
        height = total // 2
        while True:
            is_left, height = divmod(height + sum(shares[:half]), total)
            yield next(left if is_left else right)

    return split(streams, shares, 0)


def rotated(rows, kinds, seed, lane, first_row):
    """A lane's batch starts its kinds at a keyed place; a kind's rows keep their order."""
    shift = (derive(key_of(16, seed, lane), first_row) >> 1) % len(rows)
    queues = {kind: [r for r, k in zip(rows, kinds, strict=True) if k == kind] for kind in kinds}
    return [queues[kind].pop(0) for kind in kinds[shift:] + kinds[:shift]]


def in_batches(streams, shares, size, count, seed=0):
    """The rows of so many batches of one lane, which draws on these streams by quota."""
    pairs = by_quota([zip(each, itertools.repeat(n)) for n, each in enumerate(streams)], shares)
    batches = (zip(*itertools.islice(pairs, size), strict=True) for _ in range(count))
    return [row for n, batch in enumerate(batches) for row in rotated(*batch, seed, 0, n * size)]


def row_fraction(seed, name, number):
    word = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")
    return (derive(key_of(12, seed, word), number) >> 11) / 2**53
