"""How a source is cut into row ranges, from estimates of their size.

These numbers are part of the stored order. They need not be right, but they must never change.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from .indices import Integers, ramps

MAX_RANGE_BYTES = 16 << 20
GROUP_BYTES = 4 << 20
_OFFSET_BYTES = 4
_UNSIZED_ROW_BYTES = 8
_LEAST_RANGE_BYTES = 4096


@dataclass(frozen=True)
class Manifest:
    """One entry for each range, in file order.

    Attributes:
        group: Its row group, numbered through all files.
        start, stop: Its rows in that row group.
        rows: How many of them pass the filter.
        items: What the order is counted in: those rows, or with packing their tokens.
        size: Their estimated decoded bytes.
    """

    group: Integers
    start: Integers
    stop: Integers
    rows: Integers
    items: Integers
    size: Integers

    def __len__(self) -> int:
        return len(self.group)

    def group_starts(self) -> Integers:
        """The index of each row group's first range."""
        return np.flatnonzero(np.diff(self.group, prepend=-1))

    def only(self, indexes: Integers) -> "Manifest":
        return Manifest(*(getattr(self, field.name)[indexes] for field in fields(self)))

    def counted(self, rows: Integers, items: Integers) -> "Manifest":
        """The manifest after a filter or packing, without the ranges that are left empty."""
        size = np.maximum(-(-self.size * rows // self.rows), 1)
        whole = Manifest(self.group, self.start, self.stop, rows, items, size)
        return whole.only(np.flatnonzero(items > 0))


def cut_groups(rows: Integers, size: Integers, limit_bytes: int | Integers) -> Manifest:
    """Cut each row group into the fewest equal, consecutive ranges within `limit_bytes`."""
    wanted = np.maximum(-(-size // limit_bytes), 1)
    step = np.maximum(-(-rows // wanted), 1)
    counts = -(-rows // step)
    group = np.repeat(np.arange(len(rows)), counts)
    start = ramps(np.zeros_like(counts), counts) * step[group]
    stop = np.minimum(start + step[group], rows[group])
    kept = stop - start
    whole, rest = np.divmod(size[group], rows[group])
    range_size = np.maximum(whole * kept + -(-rest * kept // rows[group]), 1)
    return Manifest(group, start, stop, kept, kept, range_size)


# The short ranges of `shuffle=True`, which follow from the files and `shuffle_window` alone.

#: A little over the 128 that are promised, since ranges are unequal.
_PLACES = 136
#: Each range has a cost of its own, and a window of shorter ones would be made no smaller.
_SHORT_BYTES = (64 << 10, 3 << 19)
_RANGES_A_SOURCE = 512
_LONGEST_BYTES = 256 << 20
#: A range is cheap if it is so many times the bytes that entering it wastes.
_CHEAP_RATIO = 6
#: A reader that holds this much can wait in a worker's cache, beside one for each other place.
_HELD_BYTES = 2 << 20
#: Beyond that, each range decodes again what its reader holds, at most so many times its own size.
_WORST_RATIO = 8
_SMALL_GROUP_BYTES = 1 << 20


class RangeLimits(NamedTuple):
    """The rows of a row group's shortest range: one that is cheap by itself, and one that is
    bearable if the ranges come in file order."""

    cheap_rows: int
    least_rows: int


def limits_of(rows: int, stored: int, wasted: int, held: int, *, is_wide: bool) -> RangeLimits:
    """From a row group's stored bytes, those that entering it wastes, and those a reader holds.

    A wide table has much to do for each of many columns, however short the range.
    """
    stored = max(stored, 1)
    cheap = min(rows * wasted * _CHEAP_RATIO // stored, rows)
    least = rows * held // (stored * _WORST_RATIO) if held > _HELD_BYTES else 1
    if is_wide and stored > _SMALL_GROUP_BYTES:
        least = rows
    return RangeLimits(max(cheap, 1), max(min(least, cheap), 1))


def short_range_bytes(
    rows: Integers, size: Integers, limits: Integers, window_bytes: int | None
) -> Integers:
    """For each row group, the largest range. `limits` has a `RangeLimits` for each.

    Without a window, ranges are as short as is cheap. A given one has its places if that is
    bearable, and always holds several ranges.
    """
    cheap, least = (rows // np.maximum(limits[:, column], 1) for column in (0, 1))
    wanted = int(np.clip(size.sum() // _RANGES_A_SOURCE, *_SHORT_BYTES))
    counts, longest = np.minimum(-(-size // wanted), cheap), _LONGEST_BYTES
    if window_bytes is not None:
        windows = -(-int(size.sum()) // window_bytes)
        share = max(int(size.sum()) // (windows * _PLACES), 1) if windows > 1 else window_bytes
        counts = np.maximum(counts, np.minimum(-(-size // share), least))
        longest = min(max(window_bytes // 4, 1), longest)
    largest: Integers = np.clip(-(-size // np.maximum(counts, 1)), 1, longest)
    return largest


# The ranges of released orders, and of those that read row groups from their start.


def range_bytes(window_bytes: int) -> int:
    """The largest range: small enough that windows of whole ranges are about equal."""
    return max(1, min(MAX_RANGE_BYTES, window_bytes // 4))


class Leaf(NamedTuple):
    """A leaf of a column. `measure` is its place among the measured leaves, or None.

    `width` is its bytes a value and `repeats` its values a row, each 0 if that varies.
    """

    width: int
    repeats: int
    measure: int | None


def merge_batches(body_bytes: Iterable[int]) -> list[list[int]]:
    """The row groups of an Arrow file, each as the places of its record batches."""
    groups: list[list[int]] = []
    size = 0
    for place, body in enumerate(body_bytes):
        if not groups or size + body > GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(place)
        size += max(body, 1)
    return groups


def leaf_weights(leaves: Iterable[Leaf], measured: int) -> tuple[int, list[int]]:
    """The leaves' bytes a row, and what each measured leaf's values and bytes count for."""
    row_bytes, weights = 0, [0] * (2 * measured)
    for width, repeats, measure in leaves:
        if measure is None:
            row_bytes += width * repeats
        else:
            weights[2 * measure] += width or _OFFSET_BYTES
            weights[2 * measure + 1] += 0 if width else 1
    return row_bytes, weights


def loose_bytes(rows: Integers, measures: Integers, row_bytes: int, weights: list[int]) -> Integers:
    """Each row group's host columns or documents."""
    return rows * row_bytes + measures @ np.array(weights, np.int64)


def group_bytes(rows: Integers, dense_row_bytes: int, loose: Integers) -> Integers:
    size = rows * dense_row_bytes + loose
    return np.where(size > 0, size, _UNSIZED_ROW_BYTES * rows)


def range_limit(window_bytes: int, lane_bytes: int, *, shuffles: bool | str, masks: bool) -> int:
    """The largest range. `lane_bytes` is the memory that one lane of one source may use."""
    limit = range_bytes(window_bytes)
    if shuffles:
        return limit
    # Unmasked, the stream does not depend on where ranges end, so they may follow the budget.
    return max(limit if masks else min(limit, lane_bytes // 8), _LEAST_RANGE_BYTES)


# How a file's rows are cut for `prepare`. It depends on the file alone.

_LEAST_BYTES = 1 << 20
_MOST_BYTES = 32 << 20
#: A small file is cut finer, so that it keeps several workers busy.
_INPUTS_A_FILE = 16
#: Each part of a row group decodes the pages around it too, so files of so many keep them whole.
_GROUPS_A_FILE = 4
_LEAST_ROW_BYTES = 32


def cut_inputs(
    rows: list[int], sizes: list[int], limits: list[int] | None = None
) -> Iterator[list[tuple[int, int, int]]]:
    """From each row group's rows and estimated bytes: input ranges, as (row group, start, stop).

    A stream gives `limits`, the bytes that a range should have in each row group.
    """
    sizes = [max(size, count * _LEAST_ROW_BYTES) for count, size in zip(rows, sizes, strict=True)]
    limit = min(max(sum(sizes) // _INPUTS_A_FILE, _LEAST_BYTES), _MOST_BYTES)
    whole = min(sum(sizes) // _GROUPS_A_FILE, _MOST_BYTES)
    parts_so_far, used = list[tuple[int, int, int]](), 0
    for group, (count, size) in enumerate(zip(rows, sizes, strict=True)):
        if limits is not None:
            limit = min(limits[group], _MOST_BYTES)
            whole = limit + limit // 2
        parts = 1 if size <= whole else -(-size // limit)
        step = max(-(-count // parts), 1)
        for start in range(0, count, step):
            stop = min(start + step, count)
            part = size * (stop - start) // count
            if parts_so_far and used + part > limit:
                yield parts_so_far
                parts_so_far, used = [], 0
            parts_so_far.append((group, start, stop))
            used += part
    if parts_so_far:
        yield parts_so_far
