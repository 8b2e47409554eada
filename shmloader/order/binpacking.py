"""How whole documents are fitted into rows. A stored format.

A *bundle* is `BUNDLE_ROWS` consecutive rows of a file, by their numbers before any filter. Its
documents are fitted by themselves, longest first, each into the fullest row that has room for it.
So the rows depend on neither row groups nor other bundles, and can be counted beforehand. They
follow each other as their first documents do, and hold their documents in file order.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .indices import Integers, ramps, starts_of
from .manifest import Manifest

BUNDLE_ROWS = 1024
#: A range ends at the first bundle of a row group of this size, so that few rows are read twice.
_LARGE_GROUP_ROWS = 2 * BUNDLE_ROWS


class Fit(NamedTuple):
    """Segments, in the order of delivery: each one's document, the tokens of it that come before
    the segment, its length and its row."""

    documents: Integers
    skips: Integers
    lengths: Integers
    rows: Integers

    @property
    def row_count(self) -> int:
        return int(self.rows[-1]) + 1 if len(self.rows) else 0


def best_rows(sizes: Integers, length: int) -> Integers:
    """For each size in turn, the row with the least room that takes it; the oldest of equals.

    Rows are numbered as they are begun. `workers/native/_order.c` computes the same.
    """
    rooms, rows, begun = list[tuple[int, int]](), [], 0
    for size in sizes.tolist():
        if (place := bisect.bisect_left(rooms, (size, 0))) < len(rooms):
            room, row = rooms.pop(place)
        else:
            room, row, begun = length, begun, begun + 1
        if room > size:
            bisect.insort(rooms, (room - size, row))
        rows.append(row)
    return np.array(rows, np.int64)


def fit(
    sizes: Integers,
    length: int,
    overlong: str,
    choose: Callable[[Integers, int], Integers] = best_rows,
) -> Fit:
    """`sizes` are the tokens of one bundle's documents."""
    if overlong != "split":
        sizes = np.where(sizes > length, 0 if overlong == "drop" else length, sizes)
    counts = -(-sizes // length)
    documents = np.repeat(np.arange(len(sizes)), counts)
    skips = ramps(np.zeros_like(counts), counts) * length
    lengths = np.minimum(sizes[documents] - skips, length)
    by_size, rows = _sorting(-lengths), np.empty_like(lengths)
    rows[by_size] = choose(lengths[by_size], length)
    firsts = np.full(len(rows), len(rows))
    np.minimum.at(firsts, rows, np.arange(len(rows)))
    order = _sorting(firsts[rows])
    numbers = np.cumsum(firsts[rows[order]] == order) - 1
    return Fit(documents[order], skips[order], lengths[order], numbers)


def _sorting(keys: Integers) -> Integers:
    """As a stable `argsort`, and several times as fast."""
    order: Integers = np.sort(keys << 32 | np.arange(len(keys))) & 0xFFFFFFFF
    return order


def cut_bundles(
    first_rows: Integers, rows: Integers, size: Integers, limit_bytes: int | Integers
) -> tuple[Manifest, Integers]:
    """Cut row groups into the parts of ranges that hold whole bundles, and about `limit_bytes`.

    `first_rows` is each row group's place in its file. Also gives the range of each part.
    """
    groups = np.flatnonzero(rows)
    limits = np.broadcast_to(limit_bytes, rows.shape)[groups]
    first_rows, rows, row_bytes = first_rows[groups], rows[groups], size[groups] / rows[groups]
    # Positions count the rows of all files. `owners` are the row groups in which bundles start.
    starts = starts_of(rows)
    files = starts[:-1][first_rows != np.append(-1, first_rows + rows)[:-1]]
    leads = -first_rows % BUNDLE_ROWS
    counts = -(-(rows - leads) // BUNDLE_ROWS)
    owners = np.repeat(np.arange(len(rows)), counts)
    offsets = leads[owners] + BUNDLE_ROWS * ramps(np.zeros_like(counts), counts)
    before = starts_of(size[groups])[owners] + (offsets * row_bytes[owners]).astype(np.int64)
    is_cheap = (offsets == 0) | (offsets < BUNDLE_ROWS) & (rows[owners] >= _LARGE_GROUP_ROWS)
    since = before - np.maximum.accumulate(before * is_cheap)
    is_due = np.diff(since // limits[owners], prepend=-1) > 0
    ranges = np.union1d(files, (starts[owners] + offsets)[is_cheap | is_due])
    edges = np.union1d(ranges, starts)
    owners, kept = starts.searchsorted(edges[:-1], "right") - 1, np.diff(edges)
    start = edges[:-1] - starts[owners]
    part_bytes = np.maximum((kept * row_bytes[owners]).astype(np.int64), 1)
    parts = Manifest(groups[owners], start, start + kept, kept, kept, part_bytes)
    return parts, ranges.searchsorted(edges[:-1], "right") - 1
