"""The plan of a stream whose batches each hold rows of one bucket. A stored format.

Each bucket's rows are cut into batches. Unshuffled, those come in the order of their first rows.
Under the global shuffle each bucket's rows have a new permutation in every pass, and so have the
pass's batches. A pass is an epoch, unless `steps_per_epoch` cuts the passes elsewhere.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .batches import BatchSampler, BatchSize, Cut, WindowId
from .indices import BLOCK_SHIFT, ROW_MASK, Integers, Purpose, key_of, permute, starts_of
from .manifest import Manifest
from .mixing import STRATUM_PLACES
from .sampler import Demand, Settings
from .windows import FileOrder

_STEPS_AT_ONCE = 1024
_AHEAD_RANGES = 256


class Bucketing(NamedTuple):
    """The buckets that have rows.

    Attributes:
        lengths, batch_sizes, rows: Each one's length (0 if nothing is padded), and its rows in a
            batch and in all.
        spans, codes: The rows of each span, and the code of its first (see `index.grouping`).
        arrivals: Unshuffled, the bucket of each batch, short ones included.
    """

    lengths: list[int]
    batch_sizes: list[int]
    rows: list[int]
    spans: Integers
    codes: Integers
    arrivals: Integers


def arrivals_of(ranges: Iterable[NDArray[np.uint16]], batch_sizes: Sequence[int]) -> Integers:
    """From each row's bucket, range by range, that of each batch. Later buckets are dropped."""
    seen, found = [0] * len(batch_sizes), [np.empty(0, np.int64)]
    for buckets in ranges:
        firsts = [np.empty(0, np.int64)]
        for bucket in np.unique(buckets[buckets < len(batch_sizes)]).tolist():
            rows, size = np.flatnonzero(buckets == bucket), batch_sizes[bucket]
            firsts.append(rows[-seen[bucket] % size :: size])
            seen[bucket] += len(rows)
        found.append(buckets[np.sort(np.concatenate(firsts))].astype(np.int64))
    return np.concatenate(found)


class BucketSampler(BatchSampler):
    """Every batch is a run of its own, since its neighbours have other shapes."""

    keeps_passes = True

    def __init__(self, manifest: Manifest, settings: Settings, bucketing: Bucketing) -> None:
        super().__init__([manifest], settings)
        self._bucketing = bucketing
        self._starts_of_spans = starts_of(bucketing.spans)
        self._firsts = starts_of(np.array(bucketing.rows))
        self._fulls, rests = np.divmod(bucketing.rows, bucketing.batch_sizes)
        counts = self._fulls + (rests > 0) * (settings.remainder != "drop")
        self._first_batches = starts_of(counts)
        self.pass_batches, self.full_steps, self.rest = int(counts.sum()), 0, 0
        self.steps = self.pass_batches and (settings.steps_per_epoch or self.pass_batches)
        self.sizes = [
            BatchSize(rows, False, number, rows, length)
            for number, (rows, length) in enumerate(
                zip(bucketing.batch_sizes, bucketing.lengths, strict=True)
            )
        ]
        self._short_numbers = {}
        for bucket in np.flatnonzero(counts > self._fulls).tolist():
            full, rest = self.sizes[bucket], int(rests[bucket])
            self._short_numbers[bucket] = len(self.sizes)
            rows = rest if settings.remainder == "keep" else full.rows
            self.sizes.append(full._replace(rows=rows, is_short=True, real_rows=rest))
        self._shuffled = functools.lru_cache(4)(
            functools.partial(_shuffled, settings.seed, self.pass_batches)
        )
        if not settings.shuffle:
            by_bucket = np.argsort(arrivals := bucketing.arrivals, kind="stable")
            ordinals = np.argsort(by_bucket) - arrivals[by_bucket].searchsorted(arrivals)
            self._arrivals = (self._first_batches[arrivals] + ordinals)[ordinals < counts[arrivals]]
            self.orders = [_SpreadOrder(manifest, settings, self._most_ranges())]

    def size_number(self, index: int) -> int:
        if not self.steps:
            return 0
        bucket, ordinal = self._batch(index)
        return bucket if ordinal < self._fulls[bucket] else self._short_numbers[bucket]

    def first_row(self, index: int) -> int:
        return self.stages.first_row(index % self.pass_batches)

    def place_epoch(self, index: int) -> int:
        return index // self.pass_batches

    def cuts(self, index: int, lane: int, rows: int, shift: int = 0) -> list[list[Cut]]:
        bucket, ordinal = self._batch(index)
        start = ordinal * self._bucketing.batch_sizes[bucket]
        if self.settings.shuffle:
            size = self._bucketing.rows[bucket]
            turn = index // self.pass_batches % (STRATUM_PLACES // size)
            start += bucket * STRATUM_PLACES + turn * size
            return [[Cut(WindowId(0, 0, 0), start, start + rows)]]
        # Each range is a window, whose rows are sorted by bucket.
        starts, start = self._starts_of_spans, start + int(self._firsts[bucket])
        first, last = starts.searchsorted([start, start + rows - 1], "right") - 1
        found = []
        for span in range(first, last + 1):
            code, begins, ends = map(int, (self._bucketing.codes[span], *starts[span : span + 2]))
            row = (code & ROW_MASK) - begins
            window = WindowId(0, 0, code >> BLOCK_SHIFT)
            found.append(Cut(window, row + max(start, begins), row + min(start + rows, ends)))
        return [found]

    def ahead(self, index: int, lane: int, items: Sequence[int]) -> list[WindowId]:
        if self.settings.shuffle:
            return [WindowId(0, 0, 0)]
        # No later batch of the pass starts before this one does, and these ranges are theirs.
        first = self.cuts(index, 0, 1)[0][0].window.number
        rows = np.cumsum(self.manifests[0].rows[first : first + _AHEAD_RANGES])
        count = min(int(rows.searchsorted(items[0] + rows[0])) + 1, len(rows))
        return [WindowId(0, 0, row_range) for row_range in range(first, first + count)]

    def _batch(self, index: int) -> tuple[int, int]:
        """Its bucket, and its number among that bucket's batches."""
        turn, step = divmod(index, self.pass_batches)
        if self.settings.shuffle:
            number = self._shuffled(turn, step // _STEPS_AT_ONCE)[step % _STEPS_AT_ONCE]
        else:
            number = self._arrivals[step]
        bucket = int(self._first_batches.searchsorted(number, "right")) - 1
        return bucket, int(number - self._first_batches[bucket])

    def _most_ranges(self) -> int:
        """That any one batch has rows in."""
        most = 1
        for bucket, size in enumerate(self._bucketing.batch_sizes):
            first, end = self._firsts[bucket : bucket + 2]
            starts = np.arange(first, end, size)
            ends = np.stack([starts, np.minimum(starts + size, end) - 1])
            most = max(
                most,
                int(np.ptp(self._starts_of_spans.searchsorted(ends, "right"), axis=0).max()) + 1,
            )
        return most


class _SpreadOrder(FileOrder):
    """A rare bucket's batch has rows in many ranges, which all stay decoded until it is passed."""

    def __init__(self, manifest: Manifest, settings: Settings, most_ranges: int) -> None:
        super().__init__(manifest, settings, 0)
        self._most_ranges = most_ranges

    def need_bytes(self, demand: Demand) -> int:
        return min(demand.data_bytes, self._most_ranges * demand.largest_bytes)

    def ahead_part(self, workers: int, run_bytes: int) -> float:
        return min(
            1.0, super().ahead_part(workers, run_bytes) + self._most_ranges / len(self.manifest)
        )


def _shuffled(seed: int, steps: int, turn: int, part: int) -> Integers:
    """The batches of some consecutive steps, numbered through all buckets in turn."""
    places = np.arange(part * _STEPS_AT_ONCE, min((part + 1) * _STEPS_AT_ONCE, steps))
    return permute(places, np.array([steps]), key_of(Purpose.BATCHES, seed, turn % 2**64))
