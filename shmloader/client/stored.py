"""A job whose blocks lie in the store: room for them, holds on them, and decoding them early.

A global order and `cache="disk"` keep every block. Otherwise windows only pass through the store.
A window is held from when its decoding starts until its last batch has been taken, and is then
deleted, so the store has the window in use, the next, and for a moment the one before.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from shmloader.cache.keys import block_keys, permutation_key
from shmloader.cache.store import Store, with_repair
from shmloader.dataset.count import tasks_over
from shmloader.dataset.dataset import Dataset
from shmloader.dataset.step import ask_cached
from shmloader.names import PAGE_BYTES
from shmloader.order.indices import Integers
from shmloader.order.sampler import WindowId
from shmloader.protocol import storing
from shmloader.protocol.batches import WindowRows
from shmloader.protocol.recipe import Recipe, RowRange
from shmloader.protocol.requests import Workers

#: Checksums add a sixteenth. They and the content each end with a page that is partly used.
_CHECKED_GROWTH = 17 / 16
_ENTRY_BYTES = 2 * PAGE_BYTES
#: The next window is decoded so much faster than the present one is used up.
_PACE = 1.25


class WindowBlocks(NamedTuple):
    """A window's rows, its row ranges, and the estimated size of each one's block."""

    rows: WindowRows
    ranges: list[RowRange]
    sizes: list[int]


class EarlyWindows:
    """Each run of batches also gets its share of the next window ready, so that no batch waits.

    `batch_bytes` are the blocks that one batch uses up.
    """

    _is_roomy = True

    def __init__(self, blocks_of: Callable[[WindowId], WindowBlocks], batch_bytes: float) -> None:
        self._blocks_of, self._batch_bytes = blocks_of, batch_bytes
        # The windows that are held, each with its hold's name; and those that a run has read.
        self._held: dict[WindowId, str] = {}
        self._begun: set[WindowId] = set()
        self._upcoming: list[WindowId] = []
        self._undecoded: dict[WindowId, deque[tuple[RowRange, int]]] = {}
        self._due_bytes = 0.0

    def begin_run(self, windows: list[WindowId], batches: int) -> dict[WindowId, list[RowRange]]:
        """A run will read these windows. Gives what it should decode of later ones."""
        for name in windows:
            self._hold(name)
            self._undecoded.pop(name, None)
        self._begun.update(windows)
        self._due_bytes += _PACE * batches * self._batch_bytes
        early: dict[WindowId, list[RowRange]] = {}
        for name in self._next_windows() if self._is_roomy else ():
            self._hold(name)
            left = self._undecoded.get(name)
            while left and self._due_bytes >= left[0][1]:
                row_range, size = left.popleft()
                early.setdefault(name, []).append(row_range)
                self._due_bytes -= size
            if left:
                return early
        self._due_bytes = 0.0
        return early

    def keep_only(self, in_use: Iterable[WindowId], upcoming: list[WindowId]) -> None:
        """Let go of all windows but those of unfinished runs, and the `upcoming` ones."""
        self._upcoming, needed = upcoming, {*in_use, *upcoming}
        self._begun &= needed
        self._held = {name: hold for name, hold in self._held.items() if name in needed}
        self._undecoded = {name: left for name, left in self._undecoded.items() if name in needed}

    def _next_windows(self) -> Iterable[WindowId]:
        """One for each lane of each source."""
        found: dict[tuple[int, int], WindowId] = {}
        for name in self._upcoming:
            if name not in self._begun:
                found.setdefault((name.source, name.lane), name)
        return found.values()

    def _hold(self, name: WindowId) -> None:
        if name in self._held:
            return
        rows, ranges, sizes = self._blocks_of(name)
        self._undecoded[name] = deque(zip(ranges, sizes, strict=True))
        self._held[name] = self._keep(rows, ranges)

    def _keep(self, rows: WindowRows, ranges: list[RowRange]) -> str:
        """Hold what is made of a window, and give the hold's name."""
        return ""


class StoredWindows(EarlyWindows):
    """`need_bytes` are the blocks that one batch may need at once."""

    def __init__(
        self,
        store: Store,
        recipe: Recipe,
        blocks_of: Callable[[WindowId], WindowBlocks],
        need_bytes: int,
        batch_bytes: float,
        *,
        is_transient: bool,
    ) -> None:
        super().__init__(blocks_of, batch_bytes)
        self._store, self._recipe = store, recipe
        self._need_bytes = int(need_bytes * _CHECKED_GROWTH)
        self._is_transient, self._is_roomy = is_transient, False

    def open(self) -> None:
        """In a store with little room, nothing is decoded early, and any block may be evicted."""
        self._store.folder.sweep()
        self._store.require_local(self._need_bytes)
        self._is_roomy = self._store.fits(2 * self._need_bytes)

    def keep_only(self, in_use: Iterable[WindowId], upcoming: list[WindowId]) -> None:
        super().keep_only(in_use, upcoming)
        self._store.drop_transient(besides=self._held.values())

    def _keep(self, rows: WindowRows, ranges: list[RowRange]) -> str:
        hold = f"window {(key := permutation_key(rows)).hex()}"
        if self._is_transient:
            keys = [key, *block_keys(self._recipe, ranges, is_transient=True)]
            self._store.hold(hold, keys, pinned=self._is_roomy, is_transient=True)
        return hold


def hold_all_blocks(dataset: Dataset, recipe: Recipe, costs: list[Integers]) -> None:
    """`costs` are the estimated sizes of each source's blocks."""
    ranges = [row_range for source in dataset.sources for row_range in source.ranges(slice(None))]
    keys, size = block_keys(recipe, ranges), sum(int(cost.sum()) for cost in costs)
    dataset.store.hold(f"blocks {keys[:1]}", keys, pinned=True)
    dataset.store.require_local(int(size * _CHECKED_GROWTH) + len(keys) * _ENTRY_BYTES, keys)


def decode_all_blocks(workers: Workers, dataset: Dataset, recipe: Recipe) -> None:
    tasks = [task for source in dataset.sources for task in tasks_over(workers, source, "decoding")]

    def decode() -> None:
        ask_cached(
            workers, storing.Keep(recipe), tasks, storing.Kept, activity="Decoding into the store"
        )

    with_repair(decode, dataset.restore)
