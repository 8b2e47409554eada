"""How a source is cut into row ranges, from estimates of their size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from .indices import Integers, ramps

# MERGED:
# A source as the plan sees it: ranges of row groups, each with its counts and estimated size.


MAX_RANGE_BYTES = 16 << 20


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

    def counted(self, rows: Integers, items: Integers) -> "Manifest":
        """The manifest after a filter or packing, without the ranges that are left empty."""
        size = np.maximum(-(-self.size * rows // self.rows), 1)
        whole = Manifest(self.group, self.start, self.stop, rows, items, size)
        return Manifest(*(getattr(whole, field.name)[items > 0] for field in fields(whole)))


def range_bytes(window_bytes: int) -> int:
    """The largest range: small enough that windows of whole ranges are about equal."""
    return max(1, min(MAX_RANGE_BYTES, window_bytes // 4))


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


# MERGED:
# How large rows are taken to be, and so where row groups, ranges and windows end.
#
# These numbers are part of the stored order. They need not be right, but they must never change.


GROUP_BYTES = 4 << 20
_OFFSET_BYTES = 4
_UNSIZED_ROW_BYTES = 8
_LEAST_RANGE_BYTES = 4096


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


# MERGED:
# How a file's rows are cut for `prepare`. It depends on the file alone, and is a stored format.


_LEAST_BYTES = 1 << 20
_MOST_BYTES = 32 << 20
#: A small file is cut finer, so that it keeps several workers busy.
_PORTIONS_A_FILE = 16
#: Each part of a row group decodes the pages around it too, so files of so many keep them whole.
_GROUPS_A_FILE = 4
_LEAST_ROW_BYTES = 32


def cut_portions(rows: list[int], sizes: list[int]) -> Iterator[list[tuple[int, int, int]]]:
    """From each row group's rows and estimated bytes: portions, as (row group, start, stop)."""
    sizes = [max(size, count * _LEAST_ROW_BYTES) for count, size in zip(rows, sizes, strict=True)]
    limit = min(max(sum(sizes) // _PORTIONS_A_FILE, _LEAST_BYTES), _MOST_BYTES)
    whole = min(sum(sizes) // _GROUPS_A_FILE, _MOST_BYTES)
    portion, used = list[tuple[int, int, int]](), 0
    for group, (count, size) in enumerate(zip(rows, sizes, strict=True)):
        parts = 1 if size <= whole else -(-size // limit)
        step = max(-(-count // parts), 1)
        for start in range(0, count, step):
            stop = min(start + step, count)
            part = size * (stop - start) // count
            if portion and used + part > limit:
                yield portion
                portion, used = [], 0
            portion.append((group, start, stop))
            used += part
    if portion:
        yield portion
