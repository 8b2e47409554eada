"""Weighted choice: of a `Mix`'s sources, a `Balance`'s values and the buckets. A stored format.

The choices are split in two, again and again, and at each split rows go left or right as a line of
that slope is drawn on a grid. So any prefix is within half a row a split of the weights, and its
counts have a closed form. Each lane starts the line at another height, so that lanes do not all
round the same way in one batch.

`Stages` applies schedules. The batch sizes map a batch's index to a row of each lane. The weights
map that row to a count for each source: the totals of all earlier stages, and what the quotas give
within this one. Quotas always go by the lane's own row numbers, as if the stage's weights had held
from the start, so that a stage of few rows does not always round a small weight down.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

import numpy as np

from .indices import Integers, Purpose, Words, derive, key_of
from .sampler import Settings

_MOST_ROWS_A_PERIOD = 1 << 30
_LARGEST_DENOMINATOR = 10**6
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)

_N = TypeVar("_N", int, Integers)


def quotas(weights: Sequence[float | Fraction]) -> list[int]:
    """Positive weights as the smallest integers in the same ratio.

    The weights that people write are exact; any others are kept to about nine digits.
    """
    total = sum(Fraction(weight) for weight in weights)
    shares = [Fraction(weight) / total for weight in weights]
    simple = [share.limit_denominator(_LARGEST_DENOMINATOR) for share in shares]
    period = math.lcm(*(share.denominator for share in simple))
    errors = (abs(near / share - 1) for near, share in zip(simple, shares, strict=True))
    if period > _MOST_ROWS_A_PERIOD or max(errors) > 1e-14:
        period = _MOST_ROWS_A_PERIOD
    scaled = [max(1, round(share * period)) for share in shares]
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


class Pattern:
    """Which source each row of a lane comes from. It repeats every `sum(shares)` rows."""

    def __init__(self, shares: Sequence[int], lane: int = 0, lanes: int = 1) -> None:
        self._shares = np.array(shares, np.int64)
        self._sums = np.append(0, np.cumsum(self._shares))
        self._lane, self._lanes = lane, lanes

    def locate(self, rows: Integers) -> tuple[Integers, Integers]:
        """For each row: its source, and how many of the lane's earlier rows come from that."""
        period = int(self._sums[-1])
        periods, rows = np.divmod(rows, period)
        if period < len(rows):
            sources, ordinals = (each.take(rows) for each in self._descend(np.arange(period)))
        else:
            sources, ordinals = self._descend(rows)
        earlier: Integers = periods * self._shares.take(sources)
        return sources, ordinals + earlier

    def _descend(self, rows: Integers) -> tuple[Integers, Integers]:
        sums = self._sums
        # Each row goes down the splits, between sources `low` and `high`.
        low, high = np.zeros_like(rows), np.full_like(rows, len(self._shares))
        for depth in range((len(self._shares) - 1).bit_length()):
            middle = (low + high) // 2  # Where one source is left, the left side is empty.
            total, slope = sums[high] - sums[low], sums[middle] - sums[low]
            height = _height(total, self._lane, self._lanes, depth)
            lefts, rest = np.divmod(rows * slope + height, total)
            goes_left = rest + slope >= total
            rows = np.where(goes_left, lefts, rows - lefts)
            low, high = np.where(goes_left, low, middle), np.where(goes_left, middle, high)
        return low, rows


def rotated(kinds: Integers, seed: int, lane: int, batch_keys: Words) -> Integers:
    """Which of a lane's rows comes at each place of some batches, whose rows are of these `kinds`.

    A pattern of quotas may repeat with every batch, and would then give each rank the same sources
    for ever. So each batch starts its pattern at a keyed place. It keeps its rows, and the rows of
    one kind keep their order. `kinds` and the result are `[batch, row]`.
    """
    count, width = kinds.shape
    shifts = (derive(key_of(Purpose.ROTATION, seed, lane), batch_keys) >> 1).view(np.int64) % width
    firsts = np.arange(count)[:, None] * width
    narrow = kinds.astype(np.min_scalar_type(kinds.max()))  # NumPy sorts these by counting.
    places = np.arange(width) + shifts[:, None]
    moved = narrow.take(firsts + places - width * (places >= width))
    rows = np.empty(kinds.shape, np.int64)
    rows.put(firsts + moved.argsort(1, "stable"), firsts + narrow.argsort(1, "stable"))
    return rows


def _height(total: _N, lane: int, lanes: int, depth: int) -> _N:
    if depth == 0:
        return total * (2 * lane + 1) // (2 * lanes)
    # An irrational stride for each depth keeps the splits from rounding in step with each other.
    stride = math.isqrt(_PRIMES[(depth - 1) % len(_PRIMES)] << 64)
    return total * ((lane * stride + (1 << 31)) % (1 << 32)) >> 32


class Mixture(NamedTuple):
    """The numbers of the sources that have a weight in a stage, and their quotas."""

    sources: tuple[int, ...]
    quotas: tuple[int, ...]

    @property
    def parts(self) -> list[tuple[int, float]]:
        """Each source's number, with its part of the rows."""
        total = sum(self.quotas)
        return [(n, share / total) for n, share in zip(self.sources, self.quotas, strict=True)]


class Stages:
    """Attributes:
    mixtures: One for each entry in the schedule of weights.
    changes: The batches at which the size or the weights change, and 0.
    """

    def __init__(self, settings: Settings) -> None:
        self._lanes = settings.lanes
        self._size_starts, self._sizes = zip(*settings.size_schedule, strict=True)
        spans = zip(itertools.pairwise(self._size_starts), self._sizes, strict=False)
        lengths = ((stop - start) * (size // self._lanes) for (start, stop), size in spans)
        self._first_rows = [0, *itertools.accumulate(lengths)]
        self._mix_starts, all_quotas = zip(*settings.quota_schedule, strict=True)
        self.mixtures = [_mixture(quotas) for quotas in all_quotas]
        self._sources = max(map(len, all_quotas))
        self.changes = sorted({*self._size_starts, *self._mix_starts})
        # For each lane that was asked about: each source's rows before each stage reached so far.
        self._totals: dict[int, list[list[int]]] = {}

    def batch_size(self, index: int) -> int:
        return int(self._sizes[bisect.bisect(self._size_starts, index) - 1])

    def mixture(self, index: int) -> Mixture:
        return self.mixtures[self._stage(index)]

    def until_change(self, index: int, most: int) -> int:
        """How many batches from `index` on have its size and its weights, up to `most`."""
        after = bisect.bisect(self.changes, index)
        return min(most, self.changes[after] - index) if after < len(self.changes) else most

    def first_row(self, index: int) -> int:
        """Where batch `index` starts in each endless lane."""
        stage = bisect.bisect(self._size_starts, index) - 1
        share = self._sizes[stage] // self._lanes
        return int(self._first_rows[stage] + (index - self._size_starts[stage]) * share)

    def drawn(self, lane: int, index: int, rows: int = 0) -> list[int]:
        """Each source's rows in a lane before batch `index`, and in `rows` more of its stage."""
        stage = self._stage(index)
        totals = self._totals.setdefault(lane, [[0] * self._sources])
        while len(totals) <= stage:
            end = self.first_row(self._mix_starts[len(totals)])
            totals.append(self._within(lane, len(totals) - 1, end))
        return self._within(lane, stage, self.first_row(index) + rows)

    def _stage(self, index: int) -> int:
        return bisect.bisect(self._mix_starts, index) - 1

    def _within(self, lane: int, stage: int, row: int) -> list[int]:
        sources, quotas = self.mixtures[stage]
        first = self.first_row(self._mix_starts[stage])
        before, after = (counts(quotas, lane, self._lanes, end) for end in (first, row))
        totals = list(self._totals[lane][stage])
        for source, low, high in zip(sources, before, after, strict=True):
            totals[source] += high - low
        return totals


def _mixture(quotas: Sequence[int]) -> Mixture:
    sources = tuple(source for source, share in enumerate(quotas) if share)
    return Mixture(sources, tuple(quotas[source] for source in sources))
