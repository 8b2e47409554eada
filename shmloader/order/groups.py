"""The samplers whose rows workers compute one by one: `"global"`, `Balance` and `Buckets`.

A source's rows are split into *groups*: one, unless values are balanced or lengths bucketed. The
positions of a lane go to the groups by quota, as those of a `Mix` go to its sources. With buckets,
each bucket has positions of its own, which go to its own groups.

Each group is an endless sequence of passes over its rows. Under the global shuffle a pass is one
keyed permutation. Otherwise each lane has an equal run of the group's rows, in the sequence of
`windows.SpreadShuffle`, and permutes that window by window. These orders are stored formats.
"""

import bisect
import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from . import indices, windows
from .indices import BLOCK_SHIFT, Integers, Purpose, Words, derive, key_of, ramps, starts_of
from .manifest import Manifest
from .mixing import Pattern, counts
from .sampler import Demand, RowTable, Sampler, Settings, Slice, Window, WindowId

#: The positions of bucket `n` start at `n` times this.
BUCKET_POSITIONS = 1 << 52
_MOST_POSITIONS = 1 << 62
_SAMPLED_BATCHES = 8

Permute = Callable[[Integers, Integers, Words], Integers]


class Groups(NamedTuple):
    """The groups that are drawn from. A *span* is the items of one group in one row range.

    Attributes:
        values, sizes: Each group's balanced value, and its items.
        quotas: Its share of the positions: of the source's, or of its bucket's.
        buckets: Its bucket, in rising order. Empty without `Buckets`.
        bucket_weights: Each bucket's share of the rows.
        lengths: Each span's items. Spans are sorted by group, and then by range.
        codes: Its range and its first item, once that range's rows are sorted by group.
        arrivals: For buckets in file order: the bucket of each batch, short ones included.
    """

    values: list[int | str]
    sizes: list[int]
    quotas: list[int]
    buckets: list[int]
    bucket_weights: dict[int, Fraction]
    lengths: Integers
    codes: Integers
    arrivals: Integers | None = None

    @classmethod
    def whole(cls, manifest: Manifest) -> "Groups":
        codes = np.arange(len(manifest)) << BLOCK_SHIFT
        return cls([0], [int(manifest.items.sum())], [1], [], {}, manifest.items, codes)

    @property
    def bucket_rows(self) -> list[int]:
        """Of each bucket that has any."""
        return [sum(self.sizes[self.of_bucket(bucket)]) for bucket in self.bucket_weights]

    def of_bucket(self, bucket: int) -> slice:
        return _of_bucket(self.buckets, bucket)

    def table(self, windows: int = 0, *, shuffles: bool = True) -> RowTable:
        starts, codes = starts_of(self.lengths).tobytes(), self.codes.tobytes()
        return RowTable(self.sizes, self.quotas, self.buckets, starts, codes, windows, shuffles)


def _of_bucket(buckets: list[int], bucket: int) -> slice:
    if not buckets:
        return slice(0, None)
    return slice(bisect.bisect_left(buckets, bucket), bisect.bisect(buckets, bucket))


class _Place(NamedTuple):
    """Where rows lie in their groups.

    In pass `passes` a lane has `length` rows of a group from `start` on, and goes through them from
    the `shift`-th. A row is the `offset`-th to come, in the window that has `low` to `high`.
    """

    passes: Integers
    start: Integers
    length: Integers
    shift: Integers
    offset: Integers
    low: Integers
    high: Integers


class RowMap:
    """Which row stands at each position of a sampler that has a table.

    Attributes:
        starts, codes: Of the spans, whose items are numbered through all groups in turn.
    """

    def __init__(
        self,
        table: RowTable,
        seed: int,
        source: int,
        lanes: int,
        row_items: int,
        permute: Permute = indices.permute,
    ) -> None:
        self._table, self._lanes, self._row_items, self._permute = table, lanes, row_items, permute
        self.starts, self.codes = (np.frombuffer(b, np.int64) for b in (table.starts, table.codes))
        self._edges = starts_of(np.array(table.sizes, np.int64))
        self._rows = -(-np.diff(self._edges) // row_items)
        self._keys = derive(key_of(Purpose.GLOBAL, seed, source), np.arange(len(table.sizes)))
        self._shift_key = key_of(Purpose.SPREAD, seed, source)
        self._patterns: dict[tuple[int, int], Pattern] = {}

    def groups(
        self, lane: int, start: int, stop: int, chosen: Integers | None = None
    ) -> tuple[Integers, Integers]:
        """Each row's group, and how many of that group's rows have come before it in the lane.

        The rows are those of a slice; or those that are `chosen`, counted from its start. If there
        is only one group, it is given once.
        """
        bucket, first = self._split(start)
        ordinals = first + (
            np.arange((stop - start) // self._row_items) if chosen is None else chosen
        )
        own = _of_bucket(self._table.buckets, bucket)
        if len(quotas := self._table.quotas[own]) == 1:
            return np.array([own.start]), ordinals
        if (bucket, lane) not in self._patterns:
            self._patterns[bucket, lane] = Pattern(quotas, lane, self._lanes)
        groups, ordinals = self._patterns[bucket, lane].locate(ordinals)
        return own.start + groups, ordinals

    def items(self, lane: int, first_pass: int, groups: Integers, ordinals: Integers) -> Integers:
        """The first item of each of these rows."""
        sizes, keys = self._rows[groups], self._keys[groups]
        if self._table.windows:
            place = self._place(lane, first_pass, groups, ordinals)
            offsets = place.offset
            if self._table.shuffles:
                keys = derive(derive(keys, place.passes), place.start + place.low)
                lengths = place.high - place.low
                offsets = place.low + self._permute(offsets - place.low, lengths, keys)
            rows = place.start + (offsets + place.shift) % place.length
        else:
            if first_pass or self._lanes > 1:
                before = first_pass % (BUCKET_POSITIONS // sizes) * sizes
                ordinals = before + ordinals * self._lanes + lane
            rows = self._permute(ordinals, sizes, keys)
        if len(self._rows) == self._row_items == 1:
            return rows
        return self._edges[groups] + rows * self._row_items

    def ends(self, items: Integers) -> Integers:
        """Where the rows that start at these items end. A group's last packed row may be short."""
        group_ends = self._edges[self._edges.searchsorted(items, "right")]
        return np.minimum(items + self._row_items, group_ends)

    def ranges(self, lane: int, first_pass: int, start: int, stop: int) -> Integers:
        """The row ranges that hold the rows of a slice, and all that these are shuffled with."""
        bucket, first = self._split(start)
        own = _of_bucket(self._table.buckets, bucket)
        before, after = (
            np.array(counts(self._table.quotas[own], lane, self._lanes, rows))
            for rows in (first, first + (stop - start) // self._row_items)
        )
        drawn = np.flatnonzero(before < after)
        groups = own.start + drawn
        head = self._place(lane, first_pass, groups, before[drawn])
        tail = self._place(lane, first_pass, groups, after[drawn] - 1)
        passes, zeros = tail.passes - head.passes, np.zeros_like(groups)
        runs = [
            *_wrapped(head, head.low, np.where(passes, head.length, tail.high)),
            *_wrapped(tail, zeros, np.where(passes, tail.high, 0)),
        ]
        # Whole passes may lie between. Where a lane's run starts and ends differs a little in each.
        each, extra = np.divmod(self._rows[groups], self._lanes)
        ends = (lane + 1) * each + np.minimum(lane + 1, extra)
        runs.append((lane * each, np.where(passes > 1, ends, 0)))

        lows, highs = (np.stack(rows) * self._row_items for rows in zip(*runs, strict=True))
        lows, highs = lows + self._edges[groups], highs + self._edges[groups]
        highs = np.minimum(highs, self._edges[groups + 1])
        firsts = self.starts.searchsorted(lows[lows < highs], "right") - 1
        spans = ramps(firsts, self.starts.searchsorted(highs[lows < highs]) - firsts)
        return np.unique(self.codes[spans] >> BLOCK_SHIFT)

    def _split(self, position: int) -> tuple[int, int]:
        """A position's bucket, and its row in that."""
        if self._table.buckets:
            return divmod(position, BUCKET_POSITIONS)
        return 0, position // self._row_items

    def _place(self, lane: int, first_pass: int, groups: Integers, ordinals: Integers) -> _Place:
        """Each group's rows are dealt to the lanes in turn, pass after pass."""
        lanes, sizes = self._lanes, self._rows[groups]
        passes, dealt = np.divmod(ordinals * lanes + lane, sizes)
        each, extra = np.divmod(sizes, lanes)
        # The lanes from `first` on, `extra` of them, have one row more in this pass.
        first = passes % lanes * extra % lanes
        length = each + ((lane - first) % lanes < extra)
        longer = np.clip(lane - first, 0, extra) + np.clip(first + extra - lanes, 0, lane)
        passes, offset = passes + first_pass % _MOST_POSITIONS, dealt // lanes
        if not self._table.shuffles:
            return _Place(
                passes, lane * each + longer, length, 0 * length, offset, offset, offset + 1
            )
        count = np.minimum(self._table.windows, length)
        number = offset * count // length
        low, high = (-(-n * length // count) for n in (number, number + 1))
        # All groups shift by the same fraction, so that they go on sharing their row ranges.
        shift = (derive(self._shift_key, passes) >> 48).view(np.int64) * length >> 16
        return _Place(passes, lane * each + longer, length, shift, offset, low, high)


def _wrapped(place: _Place, low: Integers, high: Integers) -> list[tuple[Integers, Integers]]:
    """The rows that come from `low` to `high`, which may wrap around the end of the lane's run."""
    first = (low + place.shift) % place.length
    end = first + high - low
    return [
        (place.start + first, place.start + np.minimum(end, place.length)),
        (place.start, place.start + end - place.length),
    ]


class GroupSampler(Sampler):
    """What the two samplers below share."""

    def __init__(self, manifest: Manifest, settings: Settings, source: int, groups: Groups) -> None:
        self.manifest, self.settings, self.source, self.groups = manifest, settings, source, groups
        # Packed rows are cut before they are shuffled, so the last one is padded in every pass.
        self.items = -(-int(manifest.items.sum()) // settings.row_items) * settings.row_items
        self.is_balanced = len(groups.sizes) > max(len(groups.bucket_weights), 1)

    def _in_range(self, start: int, first_pass: int = 0) -> int:
        """Positions must fit 64 bits, so after very many of them the passes start over."""
        if not self.groups.buckets:
            most = _MOST_POSITIONS // self.settings.lanes // self.items * self.items
            return (first_pass * self.items + start) % most
        bucket, start = divmod(start, BUCKET_POSITIONS)
        rows = sum(self.groups.sizes[self.groups.of_bucket(bucket)])
        most = BUCKET_POSITIONS // rows * rows
        return bucket * BUCKET_POSITIONS + (first_pass * rows + start) % most


class GlobalShuffle(GroupSampler):
    """All of a source is one window, whose positions run on through all passes."""

    needs_all_blocks = True

    def __init__(self, manifest: Manifest, settings: Settings, source: int, groups: Groups) -> None:
        super().__init__(manifest, settings, source, groups)
        self.table = groups.table()

    def slices(self, lane: int, start: int, stop: int, first_pass: int = 0) -> list[Slice]:
        if start >= stop:
            return []
        first = self._in_range(start, first_pass)
        return [Slice(WindowId(self.source, 0, 0, 0), first, first + stop - start)]

    def window(self, name: WindowId) -> Window:
        return Window(np.arange(len(self.manifest)))

    def need_bytes(self, demand: Demand) -> int:
        return int(demand.block_bytes.sum())

    def ahead_part(self, workers: int, run_bytes: int) -> float:
        return 1.0


class GroupWindows(GroupSampler):
    """Groups under `shuffle=True`, and in file order.

    Workers compute each row from its position alone. So a window here is only a range of
    positions with the row ranges that it needs, and its length cannot change the stream.
    `batch_sizes` are the first of each bucket.
    """

    def __init__(
        self,
        manifest: Manifest,
        settings: Settings,
        source: int,
        groups: Groups,
        batch_sizes: list[int],
    ) -> None:
        super().__init__(manifest, settings, source, groups)
        self._batch_sizes, lanes = batch_sizes, settings.lanes
        if not settings.shuffle:
            self.table = groups.table(-(-len(manifest) // lanes), shuffles=False)
        elif windows.fits_one_window(manifest, settings):
            self.table = groups.table()
        else:
            # Any settings that say how a pass ends would move this sequence.
            endless = dataclasses.replace(settings, steps_per_epoch=1)
            spread = windows.SpreadShuffle(manifest, endless, source)
            self.table = _in_sequence(groups, spread).table(spread.windows)
        self._windows = self.table.windows
        self._map = RowMap(self.table, settings.seed, source, lanes, settings.row_items)

    def slices(self, lane: int, start: int, stop: int, first_pass: int = 0) -> list[Slice]:
        if start >= stop:
            return []
        start, count = self._in_range(start), stop - start
        if not self._windows:
            return [Slice(WindowId(self.source, first_pass, lane, 0), start, start + count)]
        origin, length = self._window_positions(start)
        firsts = range(start - (start - origin) % length, start + count, length)
        return [
            Slice(
                WindowId(self.source, first_pass, lane, first),
                max(first, start),
                min(first + length, start + count),
            )
            for first in firsts
        ]

    def window(self, name: WindowId) -> Window:
        if not self._windows:
            return Window(np.arange(len(self.manifest)))
        _, first_pass, lane, start = name
        stop = start + self._window_positions(start)[1]
        return Window(self._map.ranges(lane, first_pass, start, stop))

    def fingerprint(self) -> list[bytes]:
        is_spread = self.settings.shuffle and self._windows
        return windows.fingerprint_of(self.manifest) if is_spread else []

    def need_bytes(self, demand: Demand) -> int:
        """The most that a few batches need, from all over a pass. A rare group may need much."""
        data_bytes = int(demand.block_bytes.sum())
        if not self._windows:
            return data_bytes
        origin, length, most = *self._window_positions(demand.start), 0
        for number in np.unique(np.arange(_SAMPLED_BATCHES) * self._windows // _SAMPLED_BATCHES):
            # Each starts at the last batch of a window, and so may reach into the next.
            end = (
                origin
                + (int(number) * self._lane_items(origin) // self._windows // length + 1) * length
            )
            start = max(
                origin, end - (demand.items // 2 if self.settings.shuffle else demand.items)
            )
            names = self.upcoming(0, start, start + demand.items)
            ranges = np.unique(np.concatenate([self.window(name).ranges for name in names]))
            most = max(most, int(demand.block_bytes[ranges].sum()))
        return min(data_bytes, demand.lanes * most)

    def ahead_part(self, workers: int, run_bytes: int) -> float:
        if not self.settings.shuffle:
            return windows.file_order_ahead(self.manifest, self.settings, workers, run_bytes)
        # A window here takes in all that its rows are shuffled with, and so reaches ahead itself.
        return windows.shuffle_ahead(2 * max(self._windows, 1), self.settings.lanes)

    def _lane_items(self, position: int) -> int:
        """Those of one pass over the groups that this position draws on."""
        own = self.groups.of_bucket(position // BUCKET_POSITIONS)
        return sum(self.groups.sizes[own]) // self.settings.lanes

    def _window_positions(self, position: int) -> tuple[int, int]:
        """The first position of this one's bucket, and the length of its windows."""
        bucket = position // BUCKET_POSITIONS if self.groups.buckets else 0
        batch_items = self._batch_sizes[bucket] // self.settings.lanes * self.settings.row_items
        batches = self._lane_items(position) // (2 * self._windows * batch_items)
        return bucket * BUCKET_POSITIONS, max(batches, 1) * batch_items


def _in_sequence(groups: Groups, spread: windows.SpreadShuffle) -> Groups:
    """The same groups, with each one's spans in the sequence of the shuffle's first pass."""
    lanes = np.flatnonzero(np.diff(spread.lane_edges(0))).tolist()
    sequence = np.concatenate([spread.arrange(0, lane).ranges for lane in lanes])
    ranks = np.unique(sequence, return_index=True)[1]
    owners = starts_of(np.array(groups.sizes)).searchsorted(starts_of(groups.lengths)[:-1], "right")
    spans = np.lexsort((ranks[groups.codes >> BLOCK_SHIFT], owners))
    return groups._replace(lengths=groups.lengths[spans], codes=groups.codes[spans])
