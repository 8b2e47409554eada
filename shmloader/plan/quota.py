"""Which source each row of a mix comes from.

The sources are split in two, again and again, and at each split rows go left or right as a line
of that slope is drawn on a grid. So any prefix is within half a row a split of the weights, and
its counts have a closed form. Each lane starts the line at another height, so that lanes do not
all round the same way in one batch.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from .keys import Integers

# Divisible by 1 to 16 and by 10,000, so that the weights people write are exact.
_RESOLUTION = 720_720_000
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)


def quotas(weights: Sequence[float]) -> list[int]:
    """Positive weights as the smallest integers in the same ratio, to about nine digits."""
    total = sum(map(Fraction, weights))
    scaled = [max(1, round(Fraction(weight) / total * _RESOLUTION)) for weight in weights]
    common = math.gcd(*scaled)
    return [quota // common for quota in scaled]


def counts(shares: Sequence[int], lane: int, lanes: int, rows: int, depth: int = 0) -> list[int]:
    """How many of a lane's first `rows` rows come from each source."""
    if len(shares) == 1:
        return [rows]
    half, total = len(shares) // 2, sum(shares)
    left = (rows * sum(shares[:half]) + _height(total, lane, lanes, depth)) // total
    return counts(shares[:half], lane, lanes, left, depth + 1) + counts(
        shares[half:], lane, lanes, rows - left, depth + 1
    )


def sources(
    shares: Sequence[int], lane: int, lanes: int, first: int, rows: int, depth: int = 0
) -> Integers:
    """The source of each of `rows` rows of a lane. The pattern repeats every `sum(shares)` rows."""
    picks = np.zeros(rows, np.int64)
    if len(shares) == 1 or rows == 0:
        return picks
    half, total = len(shares) // 2, sum(shares)
    slope = sum(shares[:half])
    before, height = divmod(first * slope + _height(total, lane, lanes, depth), total)
    goes_left = np.diff((np.arange(rows + 1) * slope + height) // total) > 0
    left = int(goes_left.sum())
    picks[goes_left] = sources(shares[:half], lane, lanes, before, left, depth + 1)
    picks[~goes_left] = half + sources(
        shares[half:], lane, lanes, first - before, rows - left, depth + 1
    )
    return picks


def _height(total: int, lane: int, lanes: int, depth: int) -> int:
    if depth == 0:
        return total * (2 * lane + 1) // (2 * lanes)
    # An irrational stride for each depth keeps the splits from rounding in step with each other.
    stride = math.isqrt(_PRIMES[(depth - 1) % len(_PRIMES)] << 64)
    return total * ((lane * stride + (1 << 31)) % (1 << 32)) >> 32
