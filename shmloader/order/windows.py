"""The samplers of one source."""

import math

import numpy as np

from . import indices
from .indices import Integers, Pass, starts_of
from .manifest import Manifest
from .sampler import Demand, Order, Settings

# MERGED:
# File order. Each range is a window of its own.


_AHEAD_RANGES = 256


class FileOrder(Order):
    is_fixed = True
    is_keyed = False

    def arrange(self, turn: int, lane_starts: Integers) -> Pass:
        edges = starts_of(self.manifest.items)
        return Pass(np.arange(len(self.manifest)), edges, edges)

    def need_bytes(self, demand: Demand) -> int:
        lane_bytes = int(demand.batch_part * demand.data_bytes) + 2 * demand.largest_bytes
        return min(demand.data_bytes, demand.lanes * lane_bytes)

    def ahead_part(self, workers: int, run_bytes: int) -> float:
        size, groups = max(self.size, 1), len(self.manifest.group_starts())
        wanted = max((workers + 1) / max(groups, 1), 2 * run_bytes * workers / size)
        most = min(self.settings.window_bytes / size, _AHEAD_RANGES / max(len(self.manifest), 1))
        return min(wanted, most, 1 / self.settings.lanes)


# MERGED:
# The order of `shuffle=True`: row groups at random, then rows at random within each window.


#: Over a window, so that workers go on to the next while one finishes this.
_AHEAD_WINDOWS = 1.25


class WindowedOrder(Order):
    is_fixed = False
    is_keyed = True

    def arrange(self, turn: int, lane_starts: Integers) -> Pass:
        """Row groups in random order, with each lane's run cut into windows of about equal size.

        No window crosses from one lane into the next, so that a rank decodes little but its own
        share. Documents must stay whole, so with packing the nearest range's edge has to do.
        The ranges of a row group stay consecutive, so that one reader can stream them.
        """
        manifest, window_bytes = self.manifest, self.settings.window_bytes
        whole_ranges = self.settings.pack_length is not None
        key = indices.make_key(indices.Purpose.GROUPS, self.settings.seed, self.source, turn)
        firsts = manifest.group_starts()
        groups = np.arange(len(firsts))
        indices.shuffle(key, groups)
        ranges = indices.ramps(firsts[groups], np.diff(firsts, append=len(manifest))[groups])
        edges, sizes = starts_of(manifest.items[ranges]), starts_of(manifest.size[ranges])

        lane_starts = np.unique(np.append(np.minimum(lane_starts, edges[-1]), edges[-1]))
        lane_edges = _nearest(edges, lane_starts)
        low, span = sizes[lane_edges[:-1]], np.diff(sizes[lane_edges])
        counts = np.maximum(-(-span // window_bytes), 1)
        lane = np.repeat(np.arange(len(counts)), counts - 1)
        nth = indices.ramps(np.ones_like(counts), counts - 1)
        inner = edges[_nearest(sizes, low[lane] + span[lane] // counts[lane] * nth)]
        cuts = np.union1d(inner, edges[lane_edges] if whole_ranges else lane_starts)
        return Pass(ranges, edges, cuts)

    def need_bytes(self, demand: Demand) -> int:
        """In each lane, the windows that a batch straddles."""
        settings = self.settings
        windows = math.ceil(self.size / settings.lanes / settings.window_bytes)
        part = 1 / (windows * settings.lanes)
        straddled = math.ceil(demand.batch_part / part) + 1
        part *= demand.lanes * (straddled if settings.is_endless else min(straddled, windows))
        edges = demand.lanes * demand.largest_bytes * min(settings.lanes, 2)
        blocks = min(demand.data_bytes, int(part * demand.data_bytes) + edges)
        return blocks + int(part * demand.permutation_bytes)

    def ahead_part(self, workers: int, run_bytes: int) -> float:
        window_part = self.settings.window_bytes / max(self.size, 1)
        return _AHEAD_WINDOWS * min(window_part, 1 / self.settings.lanes)


class OneWindowOrder(WindowedOrder):
    """A source that fits one window, and so gets a uniform shuffle."""

    is_fixed = True

    def arrange(self, turn: int, lane_starts: Integers) -> Pass:
        edges = starts_of(self.manifest.items)
        return Pass(np.arange(len(self.manifest)), edges, edges[[0, -1]])

    def need_bytes(self, demand: Demand) -> int:
        return demand.data_bytes + demand.permutation_bytes * (1 + self.settings.is_endless)


def _nearest(marks: Integers, values: Integers) -> Integers:
    """The index of the mark nearest to each value; the lower one in a tie."""
    above = np.clip(marks.searchsorted(values), 1, len(marks) - 1)
    nearest: Integers = above - (values - marks[above - 1] <= marks[above] - values)
    return nearest


# MERGED:
# The order of `shuffle="global"`: all of a source is one window, which no pass ends.
#
# Its places go on from pass to pass, and workers compute the row at each (see `plan.draws`).


class GlobalOrder(Order):
    is_fixed = True
    is_keyed = False
    needs_all_blocks = True
    is_continuous = True

    def __init__(self, manifest: Manifest, settings: Settings, source: int) -> None:
        super().__init__(manifest, settings, source)
        # Packed rows are cut before they are shuffled, so the last one is padded in every pass.
        row_items = settings.pack_length or 1
        self.items = -(-self.items // row_items) * row_items

    def arrange(self, turn: int, lane_starts: Integers) -> Pass:
        edges = starts_of(self.manifest.items)
        return Pass(np.arange(len(self.manifest)), edges, edges[[0, -1]])

    def need_bytes(self, demand: Demand) -> int:
        return demand.data_bytes

    def ahead_part(self, workers: int, run_bytes: int) -> float:
        return 1.0


# MERGED:
# Which order a source gets.


#: By `shuffle`: the order of a source that fits one window, and of one that does not.
_ORDERS: dict[bool | str, tuple[type[Order], type[Order]]] = {
    False: (FileOrder, FileOrder),
    True: (OneWindowOrder, WindowedOrder),
    "global": (GlobalOrder, GlobalOrder),
}


def order_of(manifest: Manifest, settings: Settings, source: int) -> Order:
    small, large = _ORDERS[settings.shuffle]
    kind = small if manifest.size.sum() <= settings.window_bytes else large
    return kind(manifest, settings, source)
