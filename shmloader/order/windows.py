"""The samplers that read a source window by window: file order, and `shuffle=True`.

Each pass puts the row ranges in a sequence. Every lane gets an equal run of that sequence, and its
run is cut into windows. Rows are shuffled within a window. These orders are stored formats.

`SpreadShuffle` makes each window a fair sample of the source, however that is sorted:

1. The source is cut, in file order, into equal parts, which are dealt to the lanes in turn. Their
   edges shift in every pass. A lane thus reads long runs of the files, and only its own share.
2. If a lane is to have `n` windows, each `n` neighbours among its ranges go to different windows,
   in a keyed order. So the ranges of a window come from evenly spread places.
"""

import abc
import itertools
import math
from typing import NamedTuple

import numpy as np

from .indices import (
    Integers,
    Purpose,
    Words,
    derive,
    key_of,
    make_key,
    ramps,
    shuffle,
    starts_of,
)
from .manifest import Manifest
from .sampler import (
    RELEASED_WINDOW_BYTES,
    Demand,
    Sampler,
    Settings,
    Slice,
    Window,
    WindowId,
    cached,
    deal,
)

#: The places of a window, in all lanes and in each. Ranges are unequal, so these lie a quarter
#: above the 128 and 32 that are promised.
_PLACES, _LANE_PLACES = 160, 40
#: However short the ranges are, a window is by default no smaller than this, over all lanes.
_LEAST_WINDOW_BYTES = 256 << 20
#: So small a source costs a rank little to read whole, and then gets a uniform shuffle.
_SMALL_SOURCE_BYTES = 4 << 20
#: A given window may make ranges shorter than is cheap. So much is then read in file order.
_CHEAP_READ_BYTES = 16 << 20
#: Over a window, so that workers go on to the next while one finishes this.
AHEAD_WINDOWS = 1.25
_AHEAD_RANGES = 256
_PASSES_KEPT = 3


class Pass(NamedTuple):
    """Row ranges in sequence, the position at which each starts, and those at which windows do."""

    ranges: Integers
    edges: Integers
    window_edges: Integers


class WindowSampler(Sampler):
    """From the positions of a lane to those of a pass. Subclasses `arrange` the passes.

    In an endless stream, lanes get as many items of each pass as if they were dealt them in turn.
    If every range has the tokens of whole packed rows, they are dealt those rows.
    """

    is_shuffled = True
    #: Whether each lane has a `Pass` of its own.
    arranges_lanes = False

    def __init__(self, manifest: Manifest, settings: Settings, source: int) -> None:
        self.manifest, self.settings, self.source = manifest, settings, source
        self.items, self.size = int(manifest.items.sum()), int(manifest.size.sum())
        has_whole_rows = not (settings.is_released or (manifest.items % settings.row_items).any())
        self._unit = settings.row_items if has_whole_rows else 1
        kept = _PASSES_KEPT * (settings.lanes if self.arranges_lanes else 1)
        self._arranged = cached(self.arrange, kept)

    @abc.abstractmethod
    def arrange(self, pass_number: int, lane: int) -> Pass: ...

    def slices(self, lane: int, start: int, stop: int, first_pass: int = 0) -> list[Slice]:
        if not self.settings.is_endless:
            return self._in_pass(first_pass, lane, start, stop)
        total, lanes, unit = self.items // self._unit, self.settings.lanes, self._unit

        def start_of(number: int) -> int:
            return (number * total + lanes - 1 - lane) // lanes * unit

        start, stop, found = (
            start_of(first_pass) + start,
            start_of(first_pass) + stop,
            list[Slice](),
        )
        while start < stop:
            number = (start // unit * lanes + lane) // total
            before, after = start_of(number), start_of(number + 1)
            found += self._in_pass(number, lane, start - before, min(stop, after) - before)
            start = after
        return found

    def window(self, name: WindowId) -> Window:
        source, pass_number, lane, number = name
        ranges, edges, window_edges = self._arranged(pass_number, lane)
        start, stop = window_edges[number : number + 2].tolist()
        first, end = int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop))
        ranges, skip, key = ranges[first:end], start - int(edges[first]), b""
        if self.is_shuffled:
            number = number * self.settings.lanes + lane if self.arranges_lanes else number
            key = make_key(Purpose.ROWS, self.settings.seed, source, pass_number, number)
        if self.settings.pack_length is None:
            return Window(ranges, skip, stop - start, key)
        tokens = (skip, stop - int(edges[end - 1])) if skip or stop < edges[end] else None
        return Window(ranges, 0, int(self.manifest.rows[ranges].sum()), key, tokens)

    def lane_edges(self, pass_number: int) -> Integers:
        """Where each lane's run starts in a pass, and where the pass ends."""
        settings, total = self.settings, self.items
        if settings.is_endless:
            units, lanes = total // self._unit, settings.lanes
            return starts_of(deal(units, lanes, pass_number * units % lanes)) * self._unit
        rows = deal(settings.epoch_rows(total), settings.lanes)
        return np.append(np.minimum(starts_of(rows)[:-1] * settings.row_items, total), total)

    def _in_pass(self, pass_number: int, lane: int, start: int, stop: int) -> list[Slice]:
        origin = int(self.lane_edges(pass_number)[lane])
        start, stop = origin + start, min(origin + stop, self.items)
        if start >= stop:
            return []
        pass_number = pass_number if self.is_shuffled else 0
        lane = lane if self.arranges_lanes else 0
        edges = self._arranged(pass_number, lane).window_edges
        found, number = [], int(edges.searchsorted(start, "right")) - 1
        while start < stop:
            low, high = edges[number : number + 2].tolist()
            name = WindowId(self.source, pass_number, lane, number)
            found.append(Slice(name, start - low, min(stop, high) - low))
            start, number = high, number + 1
        return found


class FileOrder(WindowSampler):
    """Each row range is a window of its own."""

    is_shuffled = False

    def arrange(self, pass_number: int, lane: int) -> Pass:
        edges = starts_of(self.manifest.items)
        return Pass(np.arange(len(self.manifest)), edges, edges)

    def need_bytes(self, demand: Demand) -> int:
        data_bytes, largest_bytes = int(demand.block_bytes.sum()), int(demand.block_bytes.max())
        lane_bytes = int(demand.items / self.items * data_bytes) + 2 * largest_bytes
        return min(data_bytes, demand.lanes * lane_bytes)

    def ahead_part(self, workers: int, run_bytes: int) -> float:
        return file_order_ahead(self.manifest, self.settings, workers, run_bytes)


def file_order_ahead(manifest: Manifest, settings: Settings, workers: int, run_bytes: int) -> float:
    """Enough to keep each worker at a row group of its own, within one window's bytes."""
    size, row_groups = max(int(manifest.size.sum()), 1), len(manifest.group_starts())
    wanted = max((workers + 1) / max(row_groups, 1), 2 * run_bytes * workers / size)
    window_bytes = settings.window_bytes or RELEASED_WINDOW_BYTES
    most = min(window_bytes / size, _AHEAD_RANGES / max(len(manifest), 1))
    return min(wanted, most, 1 / settings.lanes)


class _Shuffle(WindowSampler):
    """`windows` are those of a lane in each pass."""

    windows = 1

    def fingerprint(self) -> list[bytes]:
        return fingerprint_of(self.manifest)

    def need_bytes(self, demand: Demand) -> int:
        """In each lane, the windows that a batch straddles."""
        lanes, data_bytes = self.settings.lanes, int(demand.block_bytes.sum())
        part = 1 / (self.windows * lanes)
        straddled = math.ceil(demand.items / self.items / part) + 1
        if not self.settings.is_endless:
            straddled = min(straddled, self.windows)
        part *= demand.lanes * straddled
        edge_bytes = demand.lanes * int(demand.block_bytes.max()) * min(lanes, 2)
        blocks = min(data_bytes, int(part * data_bytes) + edge_bytes)
        return blocks + int(part * demand.permutation_bytes)

    def ahead_part(self, workers: int, run_bytes: int) -> float:
        return shuffle_ahead(self.windows, self.settings.lanes)


def shuffle_ahead(windows: int, lanes: int) -> float:
    return AHEAD_WINDOWS / (windows * lanes)


def fingerprint_of(manifest: Manifest) -> list[bytes]:
    return [array.astype("<i8").tobytes() for array in (manifest.size, manifest.items)]


class OneWindow(_Shuffle):
    """All lanes share one window, which is a uniform shuffle."""

    def arrange(self, pass_number: int, lane: int) -> Pass:
        edges = starts_of(self.manifest.items)
        return Pass(np.arange(len(self.manifest)), edges, edges[[0, -1]])

    def fingerprint(self) -> list[bytes]:
        return []

    def need_bytes(self, demand: Demand) -> int:
        permutations = 2 if self.settings.is_endless else 1
        return int(demand.block_bytes.sum()) + permutations * demand.permutation_bytes


class SpreadShuffle(_Shuffle):
    arranges_lanes = True

    def __init__(self, manifest: Manifest, settings: Settings, source: int) -> None:
        super().__init__(manifest, settings, source)
        self.windows = window_count(manifest.size, settings.lanes, settings.window_bytes)
        self._run = 1
        if settings.window_bytes is not None:
            self._run = max(1, _CHEAP_READ_BYTES * len(manifest) // max(self.size, 1))
        self._by_lane = cached(self._sort_by_lane, _PASSES_KEPT)

    def arrange(self, pass_number: int, lane: int) -> Pass:
        """A lane may share its first and its last range with others, so those stay at its ends."""
        by_lane, edges = self._by_lane(pass_number)
        start, stop = self.lane_edges(pass_number)[lane : lane + 2].tolist()
        first, end = int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop))
        own = by_lane[first:end].copy()
        inner = np.sort(own[1:-1])
        key = derive(pass_key(self.settings, self.source, pass_number), np.array([-1 - lane]))
        numbers = spread(len(inner), self.windows, key, self._run)
        own[1:-1] = inner[np.argsort(numbers, kind="stable")]
        edges = edges[first] + starts_of(self.manifest.items[own])
        firsts = 1 + np.cumsum(np.bincount(numbers))[:-1]
        return Pass(own, edges, np.unique(np.append(edges[firsts[firsts > 1]], [start, stop])))

    def next_ranges(self, name: WindowId) -> Integers:
        is_last = name.number + 2 == len(self._arranged(name.pass_number, name.lane).window_edges)
        following = name._replace(number=name.number + 1)
        return np.empty(0, np.int64) if is_last else self.window(following).ranges

    def upcoming(self, lane: int, start: int, stop: int, first_pass: int = 0) -> list[WindowId]:
        """Counted from the start of the present window, so that no more are held near its end."""
        found = self.slices(lane, start, stop, first_pass)
        reach = stop - start - (found[0].start if found else 0)
        begins = itertools.accumulate((each.stop - each.start for each in found), initial=0)
        return [
            each.window
            for number, (each, begin) in enumerate(zip(found, begins, strict=False))
            if number < 2 or begin < reach
        ]

    def _sort_by_lane(self, pass_number: int) -> tuple[Integers, Integers]:
        """The lanes are not quite equal, so each passes a few ranges, at random, to a neighbour."""
        items, key = self.manifest.items, pass_key(self.settings, self.source, pass_number)
        lanes = lanes_of(items, self.settings.lanes, key)
        chances = derive(derive(key, np.array([1])), np.arange(len(items))) >> 32
        by_lane = np.argsort(lanes << 32 | chances.view(np.int64), kind="stable")
        return by_lane, starts_of(items[by_lane])


def window_sampler(manifest: Manifest, settings: Settings, source: int) -> WindowSampler:
    if not settings.shuffle:
        return FileOrder(manifest, settings, source)
    if fits_one_window(manifest, settings):
        return OneWindow(manifest, settings, source)
    if settings.is_released:
        return RowGroupShuffle(manifest, settings, source)
    return SpreadShuffle(manifest, settings, source)


def fits_one_window(manifest: Manifest, settings: Settings) -> bool:
    size, lanes = int(manifest.size.sum()), settings.lanes
    fits = size <= (settings.window_bytes or RELEASED_WINDOW_BYTES)
    if settings.is_released:
        return fits
    if lanes == 1:
        return window_count(manifest.size, 1, settings.window_bytes) == 1
    return fits and (size <= _SMALL_SOURCE_BYTES or len(manifest) < lanes)


def pass_key(settings: Settings, source: int, pass_number: int) -> Words:
    return key_of(Purpose.SPREAD, settings.seed, source, pass_number % 2**64)


def window_count(sizes: Integers, lanes: int, window_bytes: int | None) -> int:
    """The windows of each lane, for a source whose ranges have these `sizes`."""
    total = int(sizes.sum())
    if window_bytes is not None or not total:
        return max(1, -(-total // (lanes * (window_bytes or 1))))
    # As many equal ranges would mix as well: those far shorter than the rest count for little.
    values, counts = (array.tolist() for array in np.unique(sizes, return_counts=True))
    ranges = total**2 // sum(n * size**2 for size, n in zip(values, counts, strict=True))
    places = lane_places(lanes) * lanes
    return max(1, min(ranges // places, -(-total * _PLACES // (places * _LEAST_WINDOW_BYTES))))


def lanes_of(sizes: Integers, lanes: int, key: Words) -> Integers:
    """The lane of each range: that of the part in which a random point of the range lies.

    A fixed point, such as its start, could fall in step with the parts and leave lanes empty.
    """
    starts, sizes = starts_of(sizes), np.maximum(sizes, 1)
    total, parts = (
        max(int(starts[-1]), 1),
        lanes * max(1, min(lane_places(lanes), len(sizes) // lanes)),
    )
    chances = derive(derive(key, np.array([0])), np.arange(len(sizes) + 1)) >> 1
    shift, points = int(chances[-1]) % total, starts[:-1] + chances[:-1].view(np.int64) % sizes
    numbers = np.arange(1, parts)
    edges = total // parts * numbers + total % parts * numbers // parts
    found: Integers = edges.searchsorted((points + shift) % total, "right") % lanes
    return found


def spread(count: int, windows: int, key: Words, run: int = 1) -> Integers:
    """The window of each of so many ranges in file order. Neighbours go to different windows.

    Each `run` of ranges goes to successive windows, so that a reader can go on through it.
    """
    windows = max(1, min(windows, count))
    parts = derive(key, np.arange(-(-count // windows)))[:, None]
    chances = derive(parts, 1 + np.arange(windows) // run)
    numbers = chances.argsort(axis=1, kind="stable").argsort(axis=1)
    shifts = (derive(parts, np.array([0])) >> 1).view(np.int64) % windows
    found: Integers = ((numbers + shifts) % windows).ravel()[:count]
    return found


def lane_places(lanes: int) -> int:
    return max(_LANE_PLACES, -(-_PLACES // lanes))


class RowGroupShuffle(_Shuffle):
    """The order of releases up to 0.2: row groups at random, cut into windows of about one size."""

    def __init__(self, manifest: Manifest, settings: Settings, source: int) -> None:
        super().__init__(manifest, settings, source)
        self._window_bytes = settings.window_bytes or RELEASED_WINDOW_BYTES
        self.windows = window_count(manifest.size, settings.lanes, self._window_bytes)

    def arrange(self, pass_number: int, lane: int) -> Pass:
        """Windows end where lanes do; with packing, at the nearest edge of a range."""
        manifest, firsts = self.manifest, self.manifest.group_starts()
        row_groups = np.arange(len(firsts))
        shuffle(make_key(Purpose.GROUPS, self.settings.seed, self.source, pass_number), row_groups)
        ranges = ramps(firsts[row_groups], np.diff(firsts, append=len(manifest))[row_groups])
        edges, sizes = starts_of(manifest.items[ranges]), starts_of(manifest.size[ranges])

        lane_edges = np.unique(self.lane_edges(pass_number))
        lane_firsts = _nearest(edges, lane_edges)
        low, lane_bytes = sizes[lane_firsts[:-1]], np.diff(sizes[lane_firsts])
        counts = np.maximum(-(-lane_bytes // self._window_bytes), 1)
        lanes = np.repeat(np.arange(len(counts)), counts - 1)
        nth = ramps(np.ones_like(counts), counts - 1)
        inner = edges[_nearest(sizes, low[lanes] + lane_bytes[lanes] // counts[lanes] * nth)]
        outer = lane_edges if self.settings.pack_length is None else edges[lane_firsts]
        return Pass(ranges, edges, np.union1d(inner, outer))


def _nearest(marks: Integers, values: Integers) -> Integers:
    """The index of the mark nearest to each value; the lower one in a tie."""
    above = np.clip(marks.searchsorted(values), 1, len(marks) - 1)
    nearest: Integers = above - (values - marks[above - 1] <= marks[above] - values)
    return nearest
