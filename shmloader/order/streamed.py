"""The sampler of a source whose counts are learnt as it is read. Its order is a stored format.

A pass is laid out on the source's *input*, which the listing and the footers describe:

1. Files are dealt to the lanes. If they are too few to deal evenly, several lanes form a *team*,
   and get their files together.
2. A team's files are taken in *sections*. A section has a file from each of evenly spread places,
   and is what has to be converted at once.
3. A section's input ranges are dealt to the team's lanes in the same way, and taken in *segments*,
   which also come from evenly spread places.

A segment is prepared and counted in one go. It is then a small source of known counts, which
`windows.py` shuffles. A lane's position is the running total of its segments' items.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from .indices import Integers, Words, derive
from .manifest import Manifest
from .sampler import Demand, Sampler, Settings, Slice, Window, WindowId
from .windows import WindowSampler, lane_places, pass_key, spread

#: Teams may get so many percent more or less than their share of a pass.
_UNEVEN_PERCENT = 15
_LEAST_SECTION_BYTES = 64 << 20
_LEAST_SEGMENT_BYTES = 16 << 20
_AHEAD_WINDOWS = 1.25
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
    """A lane's files, of these `sizes`. Each team gets at least `least_files`, in one section.

    With 1, they come in as many sections as leave each its places.
    """
    key = derive(pass_key(settings, source, pass_number), np.array([2]))
    team_lanes, team, own = _deal(sizes, settings.lanes, lane, key, least_files)
    count = 1
    if least_files == 1:
        places = lane_places(settings.lanes // team_lanes)
        count = min(len(own) // places, int(sizes[own].sum()) // _LEAST_SECTION_BYTES)
    lists = _spread_out(own, count, derive(key, np.array([1 + team])))
    return Dealt(team, team_lanes, lane % team_lanes, lists)


def segments_of(
    sizes: Integers, settings: Settings, source: int, cursor: Cursor, files: Dealt
) -> Dealt:
    """A lane's input ranges, of these `sizes`, in the section of its `files` at `cursor`."""
    key = derive(pass_key(settings, source, cursor.pass_number), np.array([3]))
    key = derive(derive(key, np.array([files.team])), np.array([cursor.section]))
    team_lanes, team, own = _deal(sizes, files.lanes, files.member, key, 1)
    places = lane_places(settings.lanes) * team_lanes
    count = min(len(own) // places, int(sizes[own].sum()) // (_LEAST_SEGMENT_BYTES * team_lanes))
    lists = _spread_out(own, count, derive(key, np.array([1 + team])))
    return Dealt(team, team_lanes, files.member % team_lanes, lists)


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
    if count < 2:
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


def estimate_from(sample: Manifest, input_sizes: Integers, input_bytes: int) -> Estimate:
    """`sample` was made from input ranges of these sizes, of a source that has `input_bytes`."""
    growth = max(input_bytes / int(input_sizes.sum()), 1)
    items, ranges = int(sample.items.sum()), int(growth * len(input_sizes))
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
                self._begin(lane, start)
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
        cursor, following = chain[0].cursor, chain[0].following
        # Training may end with this pass, so the next is not begun so early.
        is_due = (
            following.pass_number == cursor.pass_number
            or 2 * start >= cursor.start + following.start
        )
        if len(chain) == 1 and is_due:
            self._begin(lane, position)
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
        return _AHEAD_WINDOWS * self.window_items / self.items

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
