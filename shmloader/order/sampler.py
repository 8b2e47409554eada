"""The interface of samplers: pure maps from the positions of a lane to the rows of one source.

A position counts *items*: rows, or tokens if `Pack` cuts documents. A sampler does not list rows.
It names slices of *windows*, which are row ranges that are decoded together, and workers then find
the rows in those. `batches.py` has the samplers of batches, which stand on these.

To add one, implement `Sampler`, and choose it in `source_sampler` of `client/stream.py`.
"""

import abc
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import numpy as np

from .indices import Integers

#: What `shuffle_window` was by default in releases up to 0.2.
RELEASED_WINDOW_BYTES = 256 << 20

_T = TypeVar("_T")


def cached(method: Callable[..., _T], count: int) -> Callable[..., _T]:
    """A bound method that keeps its last results, for its own object to hold.

    The reference back is weak. A cycle would keep the object's arrays until a full collection.
    """
    weak = weakref.WeakMethod(method)
    return functools.lru_cache(count)(lambda *key: cast(Callable[..., _T], weak())(*key))


@dataclass(frozen=True)
class Settings:
    """All that decides the order, but for the data. `pack_length` is None without packing.

    `batch_size` and `quotas` hold from the first batch. Each of `later_sizes` and `later_quotas`
    replaces them from the batch with its index on. Quotas go by a source's number, and may be 0.
    `is_released` asks for the order of releases up to 0.2, which their states go on in.
    """

    batch_size: int
    lanes: int = 1
    shuffle: bool | str = False
    seed: int = 0
    window_bytes: int | None = None
    remainder: str = "keep"
    pack_length: int | None = None
    steps_per_epoch: int | None = None
    quotas: tuple[int, ...] = (1,)
    later_sizes: tuple[tuple[int, int], ...] = ()
    later_quotas: tuple[tuple[int, tuple[int, ...]], ...] = ()
    is_released: bool = False

    @property
    def is_endless(self) -> bool:
        return self.steps_per_epoch is not None

    @property
    def row_items(self) -> int:
        return self.pack_length or 1

    @property
    def size_schedule(self) -> list[tuple[int, int]]:
        return [(0, self.batch_size), *self.later_sizes]

    @property
    def quota_schedule(self) -> list[tuple[int, tuple[int, ...]]]:
        return [(0, self.quotas), *self.later_quotas]

    def epoch_rows(self, items: int) -> int:
        """The rows of an epoch that is one pass over so many items."""
        rows = -(-items // self.row_items)
        return rows - rows % self.batch_size if self.remainder == "drop" else rows


class WindowId(NamedTuple):
    """Windows that all passes or all lanes share have 0 for that field."""

    source: int
    pass_number: int
    lane: int
    number: int


class Slice(NamedTuple):
    """Items `start` to `stop` of a window, in its shuffled order."""

    window: WindowId
    start: int
    stop: int


class Window(NamedTuple):
    """`count` rows of some row ranges, after the first `skip`; shuffled by `key`, if any.

    Attributes:
        tokens: If it has only some tokens of its first and last range: where those start and stop.
    """

    ranges: Integers
    skip: int = 0
    count: int = 0  # type: ignore[assignment]
    key: bytes = b""
    tokens: tuple[int, int] | None = None


class RowTable(NamedTuple):
    """What workers need in order to compute rows by `groups.RowMap`. See `groups.Groups`.

    Attributes:
        starts, codes: As int64: the first item of each span, then their total; and its code.
        windows: Those of a lane in each pass. With 0, a pass is one permutation for all lanes.
    """

    sizes: list[int]
    quotas: list[int]
    buckets: list[int]
    starts: bytes
    codes: bytes
    windows: int = 0
    shuffles: bool = True


class Demand(NamedTuple):
    """What one batch of a rank asks of a source.

    Attributes:
        block_bytes: The block of each of the source's row ranges.
        items, lanes: What the batch takes from a lane, and the lanes that the rank reads.
        permutation_bytes: What it would take to keep a permutation of all the source's rows.
        start: The first of the positions that such batches take.
    """

    block_bytes: Integers
    items: int
    lanes: int
    permutation_bytes: int
    start: int = 0


class Sampler(abc.ABC):
    """Attributes:
    source: Its source's number, which keys its shuffle.
    items: The positions of one pass, in all lanes.
    needs_all_blocks: Whether any batch may draw on any row range, however large the source is.
    is_balanced: Whether groups of its rows take turns.
    is_counted: Whether `items` is exact.
    table: Set if workers compute its rows by this, and need only the `ranges` of its windows.
    """

    source: int
    items: int
    needs_all_blocks = False
    is_balanced = False
    is_counted = True
    table: RowTable | None = None

    @abc.abstractmethod
    def slices(self, lane: int, start: int, stop: int, first_pass: int = 0) -> list[Slice]:
        """Positions `start` to `stop` of a lane, counted from the start of `first_pass`."""

    @abc.abstractmethod
    def window(self, name: WindowId) -> Window: ...

    def upcoming(self, lane: int, start: int, stop: int, first_pass: int = 0) -> list[WindowId]:
        """The windows to decode ahead of these positions, soonest first."""
        return [each.window for each in self.slices(lane, start, stop, first_pass)]

    def next_ranges(self, name: WindowId) -> Integers | None:
        """Those of the window that follows this one in its pass, if that is known."""
        return None

    def is_ready(self, lane: int, start: int, stop: int) -> bool:
        """Whether `slices` would answer without waiting for counts."""
        return True

    def fingerprint(self) -> list[bytes]:
        """What decides the order besides the files and the settings. States hold its digest."""
        return []

    @abc.abstractmethod
    def need_bytes(self, demand: Demand) -> int:
        """The blocks that one batch may need at once. This cannot change the stream."""

    @abc.abstractmethod
    def ahead_part(self, workers: int, run_bytes: int) -> float:
        """The part of the source that a lane decodes ahead. This cannot change the stream."""


def deal(total: int, lanes: int, first: int = 0) -> Integers:
    """How many of `total` things each lane gets, if they are dealt in turn from lane `first`."""
    dealt: Integers = total // lanes + ((np.arange(lanes) - first) % lanes < total % lanes)
    return dealt
