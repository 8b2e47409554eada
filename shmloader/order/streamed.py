"""The sampler of a source whose counts are learnt as it is read. Its order is a stored format.

A pass is laid out on the source's *input*, which the listing and the footers describe:

1. Files are dealt to the lanes. If they are too few to deal evenly, several lanes form a *team*,
   and get their files together.
2. A team's files are taken in *sections*. A section has a file from each of evenly spread places,
   and is what has to be converted at once. Large files of lines come in *rounds*, each a section
   of its own, which take an ever larger part of every file.
3. A section's input ranges are dealt to the team's lanes in the same way, and taken in *segments*,
   which also come from evenly spread places.

A segment is prepared and counted in one go. It is then a small source of known counts, which
`windows.py` shuffles. A lane's position is the running total of its segments' items.

The trainer waits for a lane's first segments, so those have only the *heads* of input ranges: their
first few rows, then eight times as many, and so on. The places stay the same as the segments grow.
Heads are always prepared by themselves. Which ranges have them does not depend on the lanes, so any
run can use the rows that another has prepared.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from .indices import Integers, Words, derive, ramps, starts_of
from .manifest import Manifest, cut_inputs
from .sampler import Demand, Sampler, Settings, Slice, Window, WindowId
from .windows import AHEAD_WINDOWS, WindowSampler, lane_places, pass_key, spread

#: Teams may get so many percent more or less than their share of a pass.
_UNEVEN_PERCENT = 15
_LEAST_SECTION_BYTES = 64 << 20
_LEAST_SEGMENT_BYTES = 4 << 20
#: A first segment that is over three times as long to prepare is cut down to this, if it is also
#: over so many times its heads.
_FIRST_SEGMENT_BYTES, _MOST_GROWTH = 4 << 20, 24
#: One that is no longer than this is not begun with its heads.
_QUICK_SEGMENT_BYTES = 1 << 20
#: The last round begins at so small a part of a file. Each reads the earlier ones' bytes again.
_LAST_ROUND_SHIFT, _ROUND_SHIFT = 4, 3
#: The starts of fewer files are no fair sample, and a smaller source is quickly converted whole.
_LEAST_FILES_IN_ROUNDS, _LEAST_BYTES_IN_ROUNDS = 8, 32 << 20
_LEAST_ROUND_BYTES = 32 << 10
_FILE_END = 1 << 62
_SAMPLE_BYTES = 128 << 10
#: A large source is read by many lanes of few places, whose first heads must still fill a batch.
_FIRST_HEAD_BYTES, _FIRST_HEAD_SHIFT = (4 << 10, 20 << 10), 15
#: A file that is read in place has one head, since it reads a page again for each.
_PAGED_HEAD_BYTES = 32 << 10
#: One input range in so many has heads.
_HEADS_APART, _PAGED_HEADS_APART = 16, 8
_HEADS_A_SOURCE, _LEAST_HEADS = 512, 144
#: An input range costs a few milliseconds beside the function, but longer ones need a larger store.
_RANGE_BYTES, _RANGES_A_SOURCE = (128 << 10, 1 << 20), 2048
_SHORTEST_RANGE_BYTES = 64 << 10
#: Under a given window, reading a page several times is preferred to a longer range than this.
_BOUNDED_RANGE_BYTES = 160 << 10
_EARLY_SEGMENTS = 8
_UNKNOWN_ITEM_BYTES = 256


class Cursor(NamedTuple):
    """A lane's `number`-th segment, which begins at position `start`, and where its input lies."""

    number: int = 0
    start: int = 0
    pass_number: int = 0
    section: int = 0
    segment: int = 0

    def after(self, items: int, sections: int, segments: int) -> "Cursor":
        """The next one, given the segment's `items`, and the counts of its pass and section."""
        number, start = self.number + 1, self.start + items
        if self.segment + 1 < segments:
            return Cursor(number, start, self.pass_number, self.section, self.segment + 1)
        if self.section + 1 < sections:
            return Cursor(number, start, self.pass_number, self.section + 1)
        return Cursor(number, start, self.pass_number + 1)


class Dealt(NamedTuple):
    """What the team of a lane gets: lists of indexes, to be taken one after another.

    The team has so many `lanes`, of which this is the `member`-th.
    """

    team: int
    lanes: int
    member: int
    lists: list[Integers]


def sections_of(
    sizes: Integers, settings: Settings, source: int, pass_number: int, lane: int, least_files: int
) -> Dealt:
    """A lane's files, of these `sizes`. Each team gets at least `least_files` in a section."""
    key = derive(pass_key(settings, source, pass_number), np.array([2]))
    team_lanes, team, own = _deal(sizes, settings.lanes, lane, key, least_files)
    # Each file gives a place or more, so the margin for unequal ranges is not needed.
    places = max(lane_places(settings.lanes // team_lanes) * 4 // 5, least_files)
    count = min(len(own) // places, int(sizes[own].sum()) // _LEAST_SECTION_BYTES)
    lists = _spread_out(own, count, derive(key, np.array([1 + team])))
    return Dealt(team, team_lanes, lane % team_lanes, lists)


class Rounds(NamedTuple):
    """A round ends at a file's listed size, shifted right, and at the end of a shard if it can.

    If the rounds have `whole_shards`, those are the ones that converting a whole file gives.
    """

    shifts: tuple[int, ...] = ()
    shard_bytes: int = 1
    whole_shards: bool = False

    @classmethod
    def of(cls, sizes: Integers, shard_bytes: int, *, whole_shards: bool) -> "Rounds":
        if len(sizes) < _LEAST_FILES_IN_ROUNDS or sizes.sum() < _LEAST_BYTES_IN_ROUNDS:
            return cls()
        least = shard_bytes if whole_shards else _LEAST_ROUND_BYTES
        most_shift = (int(np.median(sizes)) // least).bit_length() - 1
        shifts = range(_LAST_ROUND_SHIFT, most_shift + 1, _ROUND_SHIFT)
        return cls(tuple(reversed(shifts)), shard_bytes, whole_shards)

    def edges(self, size: int) -> list[int]:
        """Where in its decompressed text each round of a file starts, and where the last ends."""
        ends, step = (size >> shift for shift in self.shifts), self.shard_bytes
        ends = (end - end % step if end >= step or self.whole_shards else end for end in ends)
        return [0, *ends, _FILE_END]


class Cutting(NamedTuple):
    """How a stream cuts files into input ranges for `prepare`.

    They have `range_bytes`, or more where that is cheaper to read, but at most `most_bytes`.
    """

    files: int
    source_bytes: int
    range_bytes: int
    most_bytes: int
    has_heads: bool = True

    @classmethod
    def of(cls, sizes: Integers, window_bytes: int | None, least_bytes: int) -> "Cutting":
        (least, most), source_bytes = _RANGE_BYTES, int(sizes.sum())
        wanted, longest = min(max(source_bytes // _RANGES_A_SOURCE, least), most), _FILE_END
        if window_bytes is not None:
            wanted = min(wanted, window_bytes // lane_places(1))
            longest = max(window_bytes // 8, _BOUNDED_RANGE_BYTES)
        wanted = max(wanted, _SHORTEST_RANGE_BYTES, min(least_bytes, most))
        return cls(len(sizes), source_bytes, wanted, max(wanted, longest))

    def cut(
        self,
        rows: list[int],
        sizes: list[int],
        cheap_rows: list[int] | None,
        digest: bytes,
        *,
        is_sampled: bool,
    ) -> list[tuple[list[tuple[int, int, int]], bool]]:
        """A file's ranges, as `cut_inputs` gives them, each with whether it is a head.

        Only a file that is read in place has `cheap_rows`, one for each row group. The first range
        of the file that `is_sampled` is the source's sample.
        """
        cheap = zip(sizes, cheap_rows or [0] * len(rows), rows, strict=True)
        limits = [
            min(max(self.range_bytes, size * part // max(count, 1)), self.most_bytes)
            for size, part, count in cheap
        ]
        found, cuts = [], list(cut_inputs(rows, sizes, limits))
        # Heads that no lane begins with only cost time, which shows in a small source.
        least_apart = 2 if len(cuts) * self.files >= 2 * _LEAST_HEADS else 1
        head = int(np.clip(self.source_bytes >> _FIRST_HEAD_SHIFT, *_FIRST_HEAD_BYTES))
        for number, spans in enumerate(cuts):
            group, start, stop = spans[0]
            apart = min(self.source_bytes // (limits[group] * _HEADS_A_SOURCE), _HEADS_APART)
            apart = max(apart, least_apart if cheap_rows is None else _PAGED_HEADS_APART)
            # A converted shard may be all that a round has of its file.
            is_first = not number and cheap_rows is None
            has_heads = self.has_heads and (is_first or not (zlib.crc32(digest) + number) % apart)
            ends = [head, 8 * head, 64 * head] if cheap_rows is None else [_PAGED_HEAD_BYTES]
            if is_sample := is_sampled and not number:
                ends = [_SAMPLE_BYTES]
            elif not has_heads:
                ends = []
            size = sum(sizes[g] * (b - a) // rows[g] for g, a, b in spans)
            # The sample is too long for a head, beside those of the other places.
            least_ratio, first = 1.5 if is_sample else 3, start
            for end in (end for end in ends if size > least_ratio * end):
                middle = min(first + max(2, rows[group] * end // max(sizes[group], 1)), stop)
                if start < middle and (middle < stop or spans[1:]):
                    found.append(([(group, start, middle)], not is_sample))
                    start = middle
            found.append(([(group, start, stop), *spans[1:]] if start < stop else spans[1:], False))
        return found


def segments_of(
    sizes: Integers,
    settings: Settings,
    source: int,
    cursor: Cursor,
    files: Dealt,
    is_head: Integers | None = None,
) -> Dealt:
    """A lane's input ranges, of these `sizes`, in the section of its `files` at `cursor`.

    `is_head` is given if they are to be prepared. Heads are followed by the rest of their range.
    """
    key = derive(pass_key(settings, source, cursor.pass_number), np.array([3]))
    key = derive(derive(key, np.array([files.team])), np.array([cursor.section]))
    heads = np.zeros(len(sizes), bool) if is_head is None else is_head.astype(bool)
    # A split by row group may have left out the rest. Heads then count to the next range.
    heads[-1:] = False
    edges = np.append(0, np.flatnonzero(~heads) + 1)
    head_counts, whole_sizes = np.diff(edges) - 1, np.diff(starts_of(sizes)[edges])

    def with_heads(ranges: Integers) -> Integers:
        return ramps(edges[ranges], head_counts[ranges] + 1)

    team_lanes, team, own = _deal(whole_sizes, files.lanes, files.member, key, 1)
    places, size = lane_places(settings.lanes) * team_lanes, int(whole_sizes[own].sum())
    count = min(len(own) // places, size // (_LEAST_SEGMENT_BYTES * team_lanes))
    key = derive(key, np.array([1 + team]))
    lists, early = _spread_out(own, count, key), list[Integers]()
    first_bytes = int(whole_sizes[lists[0]].sum())
    parts = first_bytes // _FIRST_SEGMENT_BYTES
    is_first = is_head is not None and not (cursor.pass_number or cursor.section)
    if is_first and first_bytes > _QUICK_SEGMENT_BYTES:
        if len(headed := own[head_counts[own] > 0]) >= (2 if parts > 2 else places // 2):
            headed = headed[np.unique(np.arange(places) * len(headed) // places)]
            counts = head_counts[headed]
            early = [edges[headed[counts > n]] + n for n in range(int(np.median(counts)))]
        if parts > 2 and first_bytes > _MOST_GROWTH * sum(sizes[each].sum() for each in early):
            lists[:1] = _growing(_spread_out(lists[0], parts, key))
    taken = np.concatenate([np.zeros(0, np.int64), *early])
    lists = [*early, *(np.setdiff1d(with_heads(each), taken) for each in lists)]
    return Dealt(team, team_lanes, files.member % team_lanes, lists)


def _growing(lists: list[Integers]) -> list[Integers]:
    """The first of them, the next three together, the next twelve, and so on."""
    edges = [0, *(4**n for n in range((len(lists) - 1).bit_length()) if 4**n < len(lists))]
    pairs = zip(edges, [*edges[1:], len(lists)], strict=True)
    return [np.sort(np.concatenate(lists[start:stop])) for start, stop in pairs]


def segment_seed(settings: Settings, source: int, cursor: Cursor, *teams: int) -> int:
    key = derive(pass_key(settings, source, cursor.pass_number), np.array([4]))
    for number in (cursor.section, cursor.segment, *teams):
        key = derive(key, np.array([number]))
    return int(key[0]) >> 1


def _deal(
    sizes: Integers, lanes: int, lane: int, key: Words, least: int
) -> tuple[int, int, Integers]:
    """The fewest lanes a team for which the deal is even; the team of `lane`; and what it gets."""
    # Things of like size are dealt together, and in file order, so that each team's are spread.
    in_turn = np.argsort(-np.frexp(sizes)[1], kind="stable")
    total = int(sizes.sum())
    for team_lanes in (count for count in range(1, lanes) if lanes % count == 0):
        teams = lanes // team_lanes
        if len(sizes) < teams * least:
            continue
        owners, loads = spread(len(sizes), teams, derive(key, np.array([0]))), np.zeros(teams, int)
        np.add.at(loads, owners, sizes[in_turn])
        worst = max(int(loads.max()) * teams - total, total - int(loads.min()) * teams)
        if 100 * worst <= _UNEVEN_PERCENT * total:
            return team_lanes, lane // team_lanes, np.sort(in_turn[owners == lane // team_lanes])
    return lanes, 0, np.arange(len(sizes))


def _spread_out(indexes: Integers, count: int, key: Words) -> list[Integers]:
    """So many lists, or one, each of which has one of every `count` neighbours."""
    if (count := min(count, len(indexes))) < 2:
        return [indexes]
    numbers = spread(len(indexes), count, key)
    edges = np.cumsum(np.bincount(numbers, minlength=count))[:-1]
    return np.split(indexes[np.argsort(numbers, kind="stable")], edges)


class Segment(NamedTuple):
    """A segment that has been made, as one lane sees it.

    The lane reads lane `inner_lane` of `sampler`. `rows` is for whoever made the segment.
    """

    cursor: Cursor
    following: Cursor
    sampler: WindowSampler
    inner_lane: int
    rows: Any

    def has(self, position: int) -> bool:
        return self.cursor.start <= position < self.following.start


class Pending(Protocol):
    """A segment that is being made."""

    def is_done(self) -> bool: ...

    def has_failed(self) -> bool: ...

    def result(self) -> Segment:
        """Waits for it."""


class Estimate(NamedTuple):
    """Guesses from a sample of the source. They cannot change the stream.

    A pass has `items`, which decode to `size` bytes, from `input_bytes` in `input_ranges`.
    """

    items: int
    size: int
    input_bytes: int
    input_ranges: int
    sample_items: int


def estimate_from(
    sample: Manifest, read_bytes: int, input_bytes: int, range_bytes: int
) -> Estimate:
    """`sample` was made of `read_bytes` of the `input_bytes`, which come in ranges of that size."""
    growth = max(input_bytes / max(read_bytes, 1), 1)
    items, ranges = int(sample.items.sum()), input_bytes // max(range_bytes, 1)
    if not items:
        return Estimate(1 + input_bytes // _UNKNOWN_ITEM_BYTES, input_bytes, input_bytes, ranges, 0)
    size = int(growth * int(sample.size.sum()))
    return Estimate(int(growth * items), size, input_bytes, ranges, items)


#: Starts to find the segment that has a lane's position, from a cursor that lies no later.
Find = Callable[[Settings, int, int, Cursor], Pending]


class StreamedSampler(Sampler):
    """Its windows are named by their segment's number, in place of their pass's."""

    is_counted = False

    def __init__(self, find: Find, estimate: Estimate, settings: Settings, source: int) -> None:
        self.source, self.items = source, estimate.items
        self._find, self._estimate, self._settings = find, estimate, settings
        self._made: dict[int, dict[int, Segment]] = {}
        self._pending: dict[int, dict[int, Pending]] = {}

    def slices(self, lane: int, start: int, stop: int, first_pass: int = 0) -> list[Slice]:
        found: list[Slice] = []
        while start < stop:
            segment = self._segment_at(lane, start) or self._wait_for(lane, start)
            found += self._within(lane, segment, start, stop)
            start = segment.following.start
        return found

    def is_ready(self, lane: int, start: int, stop: int) -> bool:
        while start < stop:
            if (segment := self._segment_at(lane, start)) is None:
                self._begin_early(lane, start)
                return False
            start = segment.following.start
        return True

    def upcoming(self, lane: int, start: int, stop: int, first_pass: int = 0) -> list[WindowId]:
        """This also starts to make the next segment, and lets go of those that have passed."""
        chain, position = list[Segment](), start
        while (segment := self._segment_at(lane, position)) is not None:
            chain.append(segment)
            position = segment.following.start
        if not chain:
            return []
        self._made[lane] = {each.cursor.number: each for each in chain}
        pending = self._pending.get(lane, {})
        self._pending[lane] = {at: each for at, each in pending.items() if at == position}
        if len(chain) == 1:
            self._begin_early(lane, position)
        inner = chain[0].sampler
        stop = start + max(1, int(inner.ahead_part(1, 0) * inner.items))
        return [each.window for one in chain for each in self._within(lane, one, start, stop)]

    def window(self, name: WindowId) -> Window:
        segment = self.segment_of(name)
        lane = segment.inner_lane if segment.sampler.arranges_lanes else 0
        return segment.sampler.window(WindowId(self.source, 0, lane, name.number))

    def segment_of(self, name: WindowId) -> Segment:
        return self._made[name.lane][name.pass_number]

    def fingerprint(self) -> list[bytes]:
        return [b"streamed"]

    def need_bytes(self, demand: Demand) -> int:
        """If windows turn out larger, the pool grants them as far as it can, as for any guess."""
        estimate, items = self._estimate, self.window_items
        items *= demand.lanes * (math.ceil(demand.items / items) + 1)
        if not estimate.sample_items:
            return min(items, self.items) * estimate.size // self.items
        return min(items, self.items) * int(demand.block_bytes.sum()) // estimate.sample_items

    def ahead_part(self, workers: int, run_bytes: int) -> float:
        return AHEAD_WINDOWS * self.window_items / self.items

    @property
    def window_items(self) -> int:
        """A guess."""
        estimate, lanes = self._estimate, self._settings.lanes
        part = max(
            lane_places(lanes) / max(estimate.input_ranges, 1),
            _LEAST_SEGMENT_BYTES / max(estimate.input_bytes, 1),
        )
        if (window_bytes := self._settings.window_bytes) is not None:
            part = min(part, window_bytes / max(estimate.size, 1))
        return max(1, int(min(part, 1 / lanes) * self.items))

    def _within(self, lane: int, segment: Segment, start: int, stop: int) -> list[Slice]:
        first, end = segment.cursor.start, segment.following.start
        inner = segment.sampler.slices(
            segment.inner_lane, max(start, first) - first, min(stop, end) - first
        )
        return [
            Slice(WindowId(self.source, segment.cursor.number, lane, window.number), low, high)
            for window, low, high in inner
        ]

    def _segment_at(self, lane: int, position: int) -> Segment | None:
        made, pending = self._made.setdefault(lane, {}), self._pending.get(lane, {})
        # One that has failed is not begun again until a batch needs it.
        for at in [at for at, each in pending.items() if each.is_done() and not each.has_failed()]:
            segment = pending.pop(at).result()
            made.setdefault(segment.cursor.number, segment)
        return next((each for each in made.values() if each.has(position)), None)

    def _begin_early(self, lane: int, position: int) -> None:
        """Training may end with the first pass, so a short one does not begin the second."""
        ends = (each.following for each in self._made.get(lane, {}).values())
        if not any(end[1:] == (position, 1, 0, 0) and end.number < _EARLY_SEGMENTS for end in ends):
            self._begin(lane, position)

    def _begin(self, lane: int, position: int) -> Pending:
        pending = self._pending.setdefault(lane, {})
        if position not in pending:
            known = (each.following for each in self._made.get(lane, {}).values())
            cursor = max((each for each in known if each.start <= position), default=Cursor())
            pending[position] = self._find(self._settings, lane, position, cursor)
        return pending[position]

    def _wait_for(self, lane: int, position: int) -> Segment:
        pending = self._pending.setdefault(lane, {})
        if position in pending and pending[position].has_failed():
            del pending[position]  # An outage may have passed since.
        try:
            segment = self._begin(lane, position).result()
        finally:
            pending.pop(position, None)  # So that another try starts afresh.
        return self._made[lane].setdefault(segment.cursor.number, segment)
