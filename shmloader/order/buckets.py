"""`Buckets`: a mix of batch samplers, one for each bucket, by whole batches. A stored format.

Buckets take turns by quota, so that all go through their rows at the same pace and share windows.
Under a shuffle, every few dozen turns are permuted. In file order, batches come as their first rows
do.

One unbalanced source goes in passes: each bucket is an `Epochs`, with a short last batch. In a
`Mix`, under `Balance`, and from the first change of a schedule on, each bucket is an `Endless` mix
of the sources that have rows in it, and its quota keeps every source and value at its weight.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .batches import BatchSampler, BatchSize, Draw, Endless, Epochs, Share, Turns
from .groups import BUCKET_POSITIONS, GroupSampler
from .indices import Integers, Purpose, derive, key_of, permute, starts_of
from .mixing import Pattern, counts, quotas
from .sampler import Demand, Sampler, Settings, Slice, Window, WindowId, cached

#: So many consecutive turns are permuted. It bounds how far a bucket gets ahead of the others.
_SHUFFLED_STEPS = 64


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


class _OneBucket(Sampler):
    """One bucket of a source, after `passes` passes and `rows` more rows in each lane."""

    def __init__(self, whole: GroupSampler, bucket: int, passes: int = 0, rows: int = 0) -> None:
        sizes = whole.groups.sizes[whole.groups.of_bucket(bucket)]
        self.source, self.items, self.is_balanced = whole.source, sum(sizes), len(sizes) > 1
        self.needs_all_blocks = whole.needs_all_blocks
        self._whole, self._origin = whole, bucket * BUCKET_POSITIONS
        self._passes, self._rows = passes, rows

    def slices(self, lane: int, start: int, stop: int, first_pass: int = 0) -> list[Slice]:
        if start >= stop:
            return []
        first = self._origin + (self._rows + start) % (BUCKET_POSITIONS // self.items * self.items)
        return self._whole.slices(lane, first, first + stop - start, self._passes + first_pass)

    def window(self, name: WindowId) -> Window:
        return self._whole.window(name)

    def need_bytes(self, demand: Demand) -> int:
        return self._whole.need_bytes(demand._replace(start=self._origin))

    def ahead_part(self, workers: int, run_bytes: int) -> float:
        return self._whole.ahead_part(workers, run_bytes)


class _Turns:
    """An endless sequence of buckets. Each period of it has `shares[n]` batches of bucket `n`."""

    def __init__(
        self, shares: Sequence[int], settings: Settings, arrivals: Integers | None
    ) -> None:
        self.shares, self.period = list(shares), sum(shares)
        self._settings, self._arrivals = settings, arrivals
        self._present = np.flatnonzero(shares)
        self._quotas = [share for share in shares if share]
        self._block = cached(self._make_block, 4)

    def batch(self, index: int) -> tuple[int, int]:
        """The bucket of batch `index`, and that batch's index among the bucket's."""
        periods, step = divmod(index, self.period)
        if self._settings.is_released and self._settings.shuffle:
            bucket, ordinal = self._released_batch(periods, step)
        else:
            _, buckets, ordinals = self._block(periods, step // _SHUFFLED_STEPS)
            bucket, ordinal = (int(each[step % _SHUFFLED_STEPS]) for each in (buckets, ordinals))
        return bucket, periods * self.shares[bucket] + ordinal

    def before(self, index: int) -> list[int]:
        """How many of the first `index` batches each bucket has."""
        periods, step = divmod(index, self.period)
        earlier, buckets, _ = self._block(periods, step // _SHUFFLED_STEPS)
        own = earlier + np.bincount(buckets[: step % _SHUFFLED_STEPS], minlength=len(earlier))
        return [periods * share + n for share, n in zip(self.shares, own.tolist(), strict=True)]

    def _make_block(self, periods: int, number: int) -> tuple[Integers, Integers, Integers]:
        """For a block of steps: each bucket's earlier batches; each step's bucket and ordinal."""
        start = number * _SHUFFLED_STEPS
        steps = np.arange(start, min(start + _SHUFFLED_STEPS, self.period))
        earlier = np.zeros(len(self.shares), np.int64)
        if self._arrivals is not None:
            buckets = self._arrivals[steps]
            earlier[self._present] = [steps.searchsorted(start) for steps in self._steps_by_bucket]
        else:
            if self._settings.shuffle:
                key = key_of(Purpose.BATCHES, self._settings.seed, periods % 2**64)
                size = np.array([len(steps)])
                steps = start + permute(steps - start, size, derive(key, np.array([number])))
            buckets = self._present[Pattern(self._quotas).locate(steps)[0]]
            earlier[self._present] = counts(self._quotas, 0, 1, start)
        repeats = np.tril(buckets[:, None] == buckets, -1).sum(axis=1)
        return earlier, buckets, earlier[buckets] + repeats

    @functools.cached_property
    def _steps_by_bucket(self) -> list[Integers]:
        assert self._arrivals is not None
        return np.split(np.argsort(self._arrivals, kind="stable"), np.cumsum(self._quotas)[:-1])

    def _released_batch(self, periods: int, step: int) -> tuple[int, int]:
        """Releases up to 0.2 permuted all batches of a pass, numbered through the buckets."""
        numbers = _permuted(self._settings.seed, self.period, periods, step // _SHUFFLED_STEPS)
        firsts, number = starts_of(np.array(self.shares)), int(numbers[step % _SHUFFLED_STEPS])
        bucket = int(firsts.searchsorted(number, "right")) - 1
        return bucket, number - int(firsts[bucket])


@functools.lru_cache(4)
def _permuted(seed: int, period: int, periods: int, number: int) -> Integers:
    steps = np.arange(number * _SHUFFLED_STEPS, min((number + 1) * _SHUFFLED_STEPS, period))
    return permute(steps, np.array([period]), key_of(Purpose.BATCHES, seed, periods % 2**64))


class _Stage(NamedTuple):
    """From batch `start` on, bucket `n`'s batches are those of `samplers[n]`.

    Their indexes there are those that `turns` gives, plus `shifts[n]`.
    """

    start: int
    turns: _Turns
    samplers: dict[int, BatchSampler]
    shifts: list[int]


class BucketSampler(BatchSampler):
    """Every batch is a run of its own, since its neighbours have other shapes.

    `lengths` are those of the buckets. `batch_sizes` gives their rows for a `batch_size`.
    """

    def __init__(
        self,
        sources: Sequence[GroupSampler],
        settings: Settings,
        lengths: Sequence[float],
        batch_sizes: Callable[[int], list[int]],
    ) -> None:
        super().__init__(sources, settings)
        self._grouped, self._lengths, self._batch_sizes = sources, lengths, batch_sizes
        self._stages: list[_Stage] = []
        starts = self.stages.changes
        self.keeps_passes = len(self.stages.mixture(0).sources) == 1 and not sources[0].is_balanced
        self.steps, self.full_steps = settings.steps_per_epoch or 0, 0
        if self.keeps_passes:
            self._stages.append(self._in_passes())
            self.pass_batches, starts = self._stages[0].turns.period, starts[1:]
            self.steps = self.pass_batches and (self.steps or self.pass_batches)
        if self.steps:
            self._stages += self._endless(starts)

        self.sizes = []
        #: Where each sampler's sizes start among these, and the sampler of each size.
        self._first_sizes: dict[BatchSampler, int] = {}
        self._of_size: list[BatchSampler] = []
        for stage in self._stages:
            for bucket, sampler in stage.samplers.items():
                if sampler not in self._first_sizes:
                    self._add_sizes(sampler, lengths[bucket])

    def size_number(self, index: int) -> int:
        if not self.steps:
            return 0
        sampler, index = self._batch(index)
        return self._first_sizes[sampler] + sampler.size_number(index)

    def slices(self, index: int, lane: int, rows: int, shift: int = 0) -> list[list[Slice]]:
        sampler, index = self._batch(index)
        return sampler.slices(index, lane, rows, shift)

    def turns(self, index: int) -> Turns:
        sampler, index = self._batch(index)
        return sampler.turns(index)

    def upcoming(self, index: int, lane: int, items: Sequence[int]) -> list[WindowId]:
        stage, each = self._stage(index), []
        for bucket, own in enumerate(self._indexes(stage, index)):
            if stage.turns.shares[bucket]:
                sampler = stage.samplers[bucket]
                parts = zip(items, sampler.items, self.items, strict=True)
                each.append(sampler.upcoming(own, lane, [n * a // b + 1 for n, a, b in parts]))
        return [name for names in itertools.zip_longest(*each) for name in names if name]

    def rows_drawn(self, index: int) -> list[int]:
        # All stages but one that goes in passes have the same samplers.
        ends = [*(min(stage.start, index) for stage in self._stages[1:]), index]
        begun = [(s, end) for s, end in zip(self._stages, ends, strict=True) if s.start < end]
        indexes: dict[BatchSampler, int] = {}
        for stage, end in begun:
            own = self._indexes(stage, end)
            indexes |= {sampler: own[bucket] for bucket, sampler in stage.samplers.items()}
        drawn = [sampler.rows_drawn(own) for sampler, own in indexes.items()]
        zeros = [0] * len(self.sources)
        return [sum(rows) for rows in itertools.zip_longest(zeros, *drawn, fillvalue=0)]

    def position(self, index: int) -> tuple[int, int]:
        if self.keeps_passes and self._stage(index) is self._stages[0]:
            number, step = divmod(index, self.pass_batches)
            return number, step * self.settings.batch_size
        return 0, self.stages.first_row(index) * self.settings.lanes

    def lane_rows(self, number: int) -> Integers:
        sampler = self._of_size[number]
        return sampler.lane_rows(number - self._first_sizes[sampler])

    def share_of(self, number: int, rows: Integers) -> Share:
        sampler = self._of_size[number]
        return sampler.share_of(number - self._first_sizes[sampler], rows)

    def draws(self) -> list[Draw]:
        return [draw for sampler in self._first_sizes for draw in sampler.draws()]

    def _stage(self, index: int) -> _Stage:
        return self._stages[bisect.bisect(self._stages, index, key=lambda stage: stage.start) - 1]

    def _batch(self, index: int) -> tuple[BatchSampler, int]:
        stage = self._stage(index)
        bucket, own = stage.turns.batch(index)
        return stage.samplers[bucket], own + stage.shifts[bucket]

    @staticmethod
    def _indexes(stage: _Stage, index: int) -> list[int]:
        """Each bucket's next batch."""
        return [a + b for a, b in zip(stage.turns.before(index), stage.shifts, strict=True)]

    def _add_sizes(self, sampler: BatchSampler, length: float) -> None:
        self._first_sizes[sampler] = first = len(self.sizes)
        for number, size in enumerate(sampler.sizes):
            real_rows = int(sampler.lane_rows(number).sum())
            self.sizes.append(BatchSize(size.rows, size.is_short, first, real_rows, length))
            self._of_size.append(sampler)

    def _in_passes(self) -> _Stage:
        source, sizes = self._grouped[0], self._batch_sizes(self.settings.batch_size)
        once = dataclasses.replace(
            self.settings, steps_per_epoch=None, later_sizes=(), later_quotas=()
        )
        samplers: dict[int, BatchSampler] = {
            n: Epochs(_OneBucket(source, n), dataclasses.replace(once, batch_size=sizes[n]))
            for n in source.groups.buckets
        }
        shares = [samplers[n].steps if n in samplers else 0 for n in range(len(sizes))]
        if (arrivals := source.groups.arrivals) is not None:
            by_bucket = np.argsort(arrivals, kind="stable")
            ordinals = np.argsort(by_bucket) - arrivals[by_bucket].searchsorted(arrivals)
            arrivals = arrivals[ordinals < np.array(shares)[arrivals]]  # Without the dropped ones.
        return _Stage(0, _Turns(shares, self.settings, arrivals), samplers, [0] * len(sizes))

    def _endless(self, starts: Sequence[int]) -> list[_Stage]:
        """The stages that begin at these batches. A bucket's schedule counts its own batches."""
        buckets = range(len(self._lengths))
        stages: list[_Stage] = []
        samplers: dict[int, BatchSampler] = {}
        schedules: dict[int, dict[int, tuple[int, tuple[int, ...]]]] = {}
        for start in starts:
            done = self._indexes(stages[-1], start) if stages else [0] * len(buckets)
            sizes = self._batch_sizes(self.stages.batch_size(start))
            weights = [self._weights(start, bucket) for bucket in buckets]
            shares = _some_quotas([Fraction(sum(weights[n]), sizes[n]) for n in buckets])
            turns = _Turns(shares, dataclasses.replace(self.settings, is_released=False), None)
            shifts = [a - b for a, b in zip(done, turns.before(start), strict=True)]
            stages.append(_Stage(start, turns, samplers, shifts))
            for n in np.flatnonzero(shares).tolist():
                schedules.setdefault(n, {})[done[n]] = sizes[n], _some_quotas(weights[n])
        for n, schedule in schedules.items():
            (_, (size, shares)), *later = schedule.items()
            settings = dataclasses.replace(
                self.settings,
                batch_size=size,
                quotas=shares,
                later_sizes=tuple((start, entry[0]) for start, entry in later),
                later_quotas=tuple((start, entry[1]) for start, entry in later),
            )
            first = _OneBucket(self._grouped[0], n, *self._passed(n, starts[0]))
            others = [_OneBucket(source, n) for source in self._grouped[1:]]
            samplers[n] = Endless([first, *others], settings)
        return stages

    def _weights(self, index: int, bucket: int) -> list[Fraction]:
        """What each source gives to a bucket, of all the rows of batch `index`'s stage."""
        weights = [Fraction(0)] * len(self._grouped)
        for n, quota in zip(*self.stages.mixture(index), strict=True):
            weights[n] += quota * self._grouped[n].groups.bucket_weights.get(bucket, 0)
        return weights

    def _passed(self, bucket: int, index: int) -> tuple[int, int]:
        """The passes, and the further rows of each lane, that a bucket had in the first stage."""
        sampler = self._stages[0].samplers.get(bucket) if self.keeps_passes else None
        if sampler is None or not sampler.steps:
            return 0, 0
        passes, step = divmod(self._indexes(self._stages[0], index)[bucket], sampler.steps)
        return passes, step * sampler.settings.batch_size // self.settings.lanes


def _some_quotas(weights: Sequence[Fraction]) -> tuple[int, ...]:
    """As `quotas`, for weights of which some are 0."""
    found = iter(quotas([weight for weight in weights if weight]))
    return tuple(next(found) if weight else 0 for weight in weights)
