"""A job's blocks in the store: room for them, a hold on them, and decoding them beforehand."""

from shmloader.cache.keys import block_keys
from shmloader.cache.store import with_repair
from shmloader.dataset.count import tasks_over
from shmloader.dataset.dataset import Dataset
from shmloader.dataset.step import ask_cached
from shmloader.names import PAGE_BYTES
from shmloader.order.indices import Integers
from shmloader.protocol import storing
from shmloader.protocol.recipe import Recipe
from shmloader.protocol.requests import Workers

#: Checksums add a sixteenth. They and the content each end with a page that is partly used.
_CHECKED_GROWTH = 17 / 16
_ENTRY_BYTES = 2 * PAGE_BYTES


def stored_bytes(block_bytes: int, blocks: int) -> int:
    return int(block_bytes * _CHECKED_GROWTH) + blocks * _ENTRY_BYTES


def hold_blocks(
    index: Dataset, recipe: Recipe, costs: list[Integers], need_bytes: int | None
) -> None:
    """The job needs all blocks in the store; or, at one time, only `need_bytes` of them."""
    total = sum(stored_bytes(int(cost.sum()), len(cost)) for cost in costs)
    ranges = [row_range for source in index.sources for row_range in source.ranges(slice(None))]
    names, store = block_keys(recipe, ranges), index.store
    # Half of the store is left to the permutations of windows, which nobody holds.
    pinned = need_bytes is None or store.fits(2 * total)
    store.hold(f"blocks {names[:1]}", names, pinned=pinned)
    store.require(total if need_bytes is None else min(total, stored_bytes(need_bytes, 0)), names)


def store_blocks(workers: Workers, index: Dataset, recipe: Recipe) -> None:
    tasks = [task for source in index.sources for task in tasks_over(workers, source, "decoding")]

    def keep() -> None:
        ask_cached(
            workers, storing.Keep(recipe), tasks, storing.Kept, activity="Decoding into the store"
        )

    with_repair(keep, index.restore)
