"""A source as the plan sees it: pieces of row groups, each with its counts and estimated size."""

from dataclasses import dataclass, fields

import numpy as np

from .keys import Integers, ramps

MAX_PIECE_BYTES = 16 << 20


@dataclass(frozen=True)
class Manifest:
    """One entry for each piece, in file order.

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
        """The index of each row group's first piece."""
        return np.flatnonzero(np.diff(self.group, prepend=-1))

    def counted(self, rows: Integers, items: Integers) -> "Manifest":
        """The manifest after a filter or packing, without the pieces that are left empty."""
        size = np.maximum(-(-self.size * rows // self.rows), 1)
        whole = Manifest(self.group, self.start, self.stop, rows, items, size)
        return Manifest(*(getattr(whole, field.name)[items > 0] for field in fields(whole)))


def piece_bytes(window_bytes: int) -> int:
    """The largest piece: small enough that windows of whole pieces are about equal."""
    return max(1, min(MAX_PIECE_BYTES, window_bytes // 4))


def cut_groups(rows: Integers, size: Integers, limit_bytes: int | Integers) -> Manifest:
    """Cut each row group into the fewest equal, consecutive pieces within `limit_bytes`."""
    wanted = np.maximum(-(-size // limit_bytes), 1)
    step = np.maximum(-(-rows // wanted), 1)
    counts = -(-rows // step)
    group = np.repeat(np.arange(len(rows)), counts)
    start = ramps(np.zeros_like(counts), counts) * step[group]
    stop = np.minimum(start + step[group], rows[group])
    kept = stop - start
    whole, rest = np.divmod(size[group], rows[group])
    piece_size = np.maximum(whole * kept + -(-rest * kept // rows[group]), 1)
    return Manifest(group, start, stop, kept, kept, piece_size)
