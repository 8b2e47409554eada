"""One pass over one source: its pieces in sequence, cut into windows.

Positions count items. A window covers a range of them, and shuffles the rows inside that range.
"""

from dataclasses import dataclass

import numpy as np

from . import keys
from .keys import Integers
from .manifest import Manifest


@dataclass(frozen=True)
class Order:
    """`pieces` indexes the manifest; `edges` and `cuts` are where pieces and windows start."""

    pieces: Integers
    edges: Integers
    cuts: Integers

    def overlaps(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """Positions `start` to `stop` as (window, start in it, stop in it)."""
        found = []
        window = int(self.cuts.searchsorted(start, "right")) - 1
        while start < stop:
            low, high = self.cuts[window : window + 2].tolist()
            found.append((window, start - low, min(stop, high) - low))
            start, window = high, window + 1
        return found

    def window(self, index: int) -> tuple[Integers, int, int]:
        """A window's pieces, the items of the first that it skips, and its items."""
        low, high = self.cuts[index : index + 2].tolist()
        first = int(self.edges.searchsorted(low, "right")) - 1
        last = int(self.edges.searchsorted(high, "left"))
        return self.pieces[first:last], low - int(self.edges[first]), high - low


def file_order(manifest: Manifest, *, one_window: bool) -> Order:
    """The pieces as they are: each a window of its own, or all in one."""
    edges = _starts(manifest.items)
    return Order(np.arange(len(manifest)), edges, edges[[0, -1]] if one_window else edges)


def shuffled_order(
    manifest: Manifest, key: bytes, window_bytes: int, lane_starts: Integers, *, whole_pieces: bool
) -> Order:
    """Row groups in random order, with each lane's run cut into windows of about equal size.

    No window crosses from one lane into the next, so that a rank decodes little but its own
    share. With `whole_pieces` (documents must stay whole) the nearest piece's edge has to do.
    The pieces of a row group stay consecutive, so that one reader can stream them.
    """
    firsts = manifest.group_starts()
    groups = np.arange(len(firsts))
    keys.shuffle(key, groups)
    pieces = keys.ramps(firsts[groups], np.diff(firsts, append=len(manifest))[groups])
    edges, sizes = _starts(manifest.items[pieces]), _starts(manifest.size[pieces])

    lane_starts = np.unique(np.append(np.minimum(lane_starts, edges[-1]), edges[-1]))
    lane_edges = _nearest(edges, lane_starts)
    low, span = sizes[lane_edges[:-1]], np.diff(sizes[lane_edges])
    counts = np.maximum(-(-span // window_bytes), 1)
    lane = np.repeat(np.arange(len(counts)), counts - 1)
    nth = keys.ramps(np.ones_like(counts), counts - 1)
    inner = edges[_nearest(sizes, low[lane] + span[lane] // counts[lane] * nth)]
    cuts = np.union1d(inner, edges[lane_edges] if whole_pieces else lane_starts)
    return Order(pieces, edges, cuts)


def _starts(lengths: Integers) -> Integers:
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def _nearest(marks: Integers, values: Integers) -> Integers:
    """The index of the mark nearest to each value; the lower one in a tie."""
    above = np.clip(marks.searchsorted(values), 1, len(marks) - 1)
    nearest: Integers = above - (values - marks[above - 1] <= marks[above] - values)
    return nearest
