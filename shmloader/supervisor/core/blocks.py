"""Which blocks have memory: allocation, eviction and the cache.

`Arena` counts the pool's shared memory, and finds places for blocks. The arena is sparse and
several times the budget, so gaps between blocks cost nothing. Freed memory stays *warm* (resident,
and counted) while the budget allows, because writing to reused pages is many times faster than
faulting in new ones.

`BlockTable` allocates a window's blocks all at once or not at all. It may take back the memory of a
window that no slot relies on, so memory cannot deadlock. A *spare* block is a decoded one that no
window holds; it stays until its memory is needed.
"""

import array
import bisect
import itertools
from collections.abc import Iterator, Sequence

from shmloader.names import whole_pages
from shmloader.protocol import messages

from .state import Block, BlockKey, BlockState, ClientRecord, Instruction, Punch, Window

_WARM_FLOOR_BYTES = 64 << 20
#: Memory in use swings between one window and three, so freed pages are soon needed again.
_WARM_TO_USED_RATIO = 3


class Ranges:
    """A set of offsets, as sorted and disjoint (start, stop) pairs."""

    def __init__(self) -> None:
        self.pairs: list[tuple[int, int]] = []
        self.total = 0

    def add(self, start: int, stop: int) -> None:
        pairs = self.pairs
        self.total += stop - start
        low = high = bisect.bisect(pairs, (start, start))
        if high < len(pairs) and pairs[high][0] == stop:
            stop, high = pairs[high][1], high + 1
        if low and pairs[low - 1][1] == start:
            start, low = pairs[low - 1][0], low - 1
        pairs[low:high] = [(start, stop)]

    def remove(self, start: int, stop: int) -> None:
        pairs = self.pairs
        low = high = max(0, bisect.bisect(pairs, (start, start)) - 1)
        kept = []
        while high < len(pairs) and pairs[high][0] < stop:
            first, last = pairs[high]
            self.total -= max(0, min(last, stop) - max(first, start))
            if first < start:
                kept.append((first, min(last, start)))
            if last > stop:
                kept.append((stop, last))
            high += 1
        pairs[low:high] = kept


class Arena:
    """The shared memory. All sizes are whole pages, and `shared_bytes` never passes the budget."""

    def __init__(self, budget_bytes: int, arena_bytes: int, out: list[Instruction]) -> None:
        self.budget_bytes = budget_bytes
        self.ring_bytes = 0
        self.block_bytes = 0
        self._out = out
        self._free = Ranges()
        self._free.add(0, arena_bytes)
        self._warm = Ranges()

    @property
    def room_bytes(self) -> int:
        return self.budget_bytes - self.ring_bytes - self.block_bytes

    @property
    def warm_bytes(self) -> int:
        return self._warm.total

    @property
    def shared_bytes(self) -> int:
        return self.ring_bytes + self.block_bytes + self._warm.total

    def take(self, size: int) -> int | None:
        """The offset of a new allocation, or None if the budget or the gaps are too small."""
        offset = next((start for start, stop in self._free.pairs if stop - start >= size), None)
        if offset is None or size > self.room_bytes:
            return None
        self._free.remove(offset, offset + size)
        self._warm.remove(offset, offset + size)
        self.block_bytes += size
        self.cool(
            min(self.room_bytes, max(_WARM_FLOOR_BYTES, _WARM_TO_USED_RATIO * self.block_bytes))
        )
        return offset

    def give(self, offset: int, size: int) -> None:
        self._free.add(offset, offset + size)
        self._warm.add(offset, offset + size)
        self.block_bytes -= size

    def add_ring(self, size: int) -> None:
        assert size <= self.room_bytes
        self.ring_bytes += size
        self.cool(self.room_bytes)

    def cool(self, keep_bytes: int = 0) -> None:
        """Give warm pages back, the least likely used first, until `keep_bytes` are left."""
        while self._warm.total > keep_bytes:
            start, stop = self._warm.pairs[-1]
            start = max(start, stop - (self._warm.total - keep_bytes))
            self._warm.remove(start, stop)
            self._out.append(Punch(start, stop - start))


class BlockTable:
    """Every declared block. `changes` rises whenever memory may have become available."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.blocks: dict[BlockKey, Block] = {}
        self.allocated: dict[Window, None] = {}
        self.spare_bytes = 0
        self.changes = 0
        # Ready blocks that no window pins, by dataset, oldest first.
        self._spare: dict[str, dict[Block, None]] = {}
        self._used_at: dict[str, float] = {}
        self._serials = itertools.count()

    def declare(self, client: ClientRecord, message: messages.Declare, size: int) -> Window:
        assert client.job is not None
        blocks = []
        for declared in message.blocks:
            key = (b"" if declared.is_permutation else client.recipe_hash, declared.payload)
            if (block := self.blocks.get(key)) is None:
                pages = whole_pages(declared.size)
                block = Block(key, next(self._serials), declared, pages, client.job.dataset)
                self.blocks[key] = block
            block.wanted += 1
            block.cached |= client.job.cache and not declared.is_permutation
            blocks.append(block)
        client.block_count += len(blocks)
        client.request_bytes += size
        return Window(client, message.payload, blocks, size)

    def forget(self, window: Window) -> None:
        self.revoke(window)
        window.client.block_count -= len(window.blocks)
        window.client.request_bytes -= window.request_bytes
        for block in window.blocks:
            block.wanted -= 1
            self.settle(block)

    def touch(self, dataset: str, now: float) -> None:
        self._used_at[dataset] = now

    def allocate(self, windows: Sequence[Window], *, insist: bool) -> bool:
        """Give memory to all of `windows`, or none. With `insist`, take it from idle windows."""
        new = [window for window in windows if not window.allocated]
        if not new:
            return True
        blocks = dict.fromkeys(block for window in new for block in window.blocks)
        absent = [block for block in blocks if block.state is BlockState.ABSENT]
        need = sum(block.size for block in absent)
        if not insist:
            own = sum(b.size for b in blocks if b.state is BlockState.READY and not b.holders)
            if need > self.arena.room_bytes + self.spare_bytes - own:
                return False
        # Pinned first, so that making room cannot take what is here already.
        for window in new:
            self._pin(window)
        if self.make_room(need, keep=windows if insist else None):
            if self._place(absent):
                for window in new:
                    self._admit(window)
                return True
            if insist:
                # The budget has room but no gap is large enough: empty all that can be emptied.
                for window in windows:
                    if not window.relying_slots:
                        self._unpin(window)
                self.make_room(self.arena.budget_bytes + 1, keep=())
                return self.arena.block_bytes == 0 and self.allocate(windows, insist=False)
        for window in new:
            self._unpin(window)
        return False

    def revoke(self, window: Window) -> None:
        window.client.ahead.pop(window, None)
        if window.allocated:
            self._unpin(window)
            self.changes += 1

    def make_room(self, size: int, keep: Sequence[Window] | None) -> bool:
        """Evict until `size` bytes are free. With a `keep`, revoke other idle windows too."""
        idle: Iterator[Window] | None = None
        while self.arena.room_bytes < size:
            if self._spare:
                self._evict()
                continue
            if keep is None:
                return False
            idle = idle or self._idle_windows(keep)
            if (window := next(idle, None)) is None:
                return False
            self.revoke(window)
        return True

    def finish(self, block: Block, size: int) -> None:
        """Mark a block as ready, and free the memory beyond the `size` bytes that were decoded."""
        if (pages := whole_pages(max(size, 1))) < block.size:
            self.arena.give(block.offset + pages, block.size - pages)
            block.size = pages
            self.changes += 1
        block.state, block.exact_size = BlockState.READY, size
        for window in block.holders:
            del window.missing[block]
            if not window.missing:
                del window.client.decoding[window]
        self.settle(block)

    def grow(self, block: Block, size: int) -> bool:
        """Give a block that is decoding more memory. If there is none, it becomes absent."""
        self._release(block)
        block.size = whole_pages(size)
        if block.holders and self.make_room(block.size, keep=None) and self._place([block]):
            return True
        self.settle(block)
        return False

    def settle(self, block: Block) -> None:
        """Keep or free a block whose last holder may have gone."""
        if block.holders or block.state is BlockState.DECODING:
            return
        if block.state is BlockState.READY and (block.wanted or block.cached):
            spare = self._spare.setdefault(block.dataset, {})
            if block not in spare:
                spare[block] = None
                self.spare_bytes += block.size
            return
        if block.state is not BlockState.ABSENT:
            self._release(block)
        if not block.wanted:
            self.blocks.pop(block.key, None)

    def placement(self, window: Window) -> messages.Placement:
        if window.placement is None:
            pairs = array.array("q", [n for b in window.blocks for n in (b.offset, b.exact_size)])
            serial = next(self._serials)
            window.placement = messages.Placement(serial, window.payload, pairs.tobytes())
        return window.placement

    def expire(self, now: float, age_seconds: float) -> float | None:
        """Free the spare blocks of datasets that nobody has read for so long.

        Returns when the next dataset is due. A dataset counts as a whole, because a cached block
        is next used an epoch later, however long that takes.
        """
        for dataset in self._spare:
            self._used_at.setdefault(dataset, now - age_seconds)
        for dataset, used_at in list(self._used_at.items()):
            if now - used_at >= age_seconds:
                while dataset in self._spare:
                    self._evict(dataset)
                del self._used_at[dataset]
        return min(self._used_at.values()) + age_seconds if self._used_at else None

    def _evict(self, dataset: str | None = None) -> None:
        if dataset is None:
            dataset = min(self._spare, key=lambda name: self._used_at.get(name, 0.0))
        # Evict the newest block: an epoch reads each block once, so that one is needed last.
        # The older blocks stay, and the hit rate equals the share of the dataset that fits.
        block = next(reversed(self._spare[dataset]))
        self._release(block)
        self.settle(block)

    def _idle_windows(self, keep: Sequence[Window]) -> Iterator[Window]:
        """Windows to revoke: the least active client's first, and its last needed first."""
        kept = set(keep)
        idle = [w for w in reversed(self.allocated) if not w.relying_slots and w not in kept]
        return iter(sorted(idle, key=lambda window: window.client.active_at))

    def _place(self, blocks: list[Block]) -> bool:
        for count, block in enumerate(blocks):
            offset = self.arena.take(block.size)
            if offset is None:
                for placed in blocks[:count]:
                    self._release(placed)
                return False
            block.offset, block.state = offset, BlockState.RESERVED
        return True

    def _release(self, block: Block) -> None:
        self._unspare(block)
        self.arena.give(block.offset, block.size)
        block.state = BlockState.ABSENT
        self.changes += 1

    def _unspare(self, block: Block) -> None:
        if block in (spare := self._spare.get(block.dataset, {})):
            del spare[block]
            self.spare_bytes -= block.size
            if not spare:
                del self._spare[block.dataset]

    def _pin(self, window: Window) -> None:
        assert window.client.job is not None
        for block in window.blocks:
            self._unspare(block)
            block.holders[window] = None
            block.dataset = window.client.job.dataset

    def _admit(self, window: Window) -> None:
        window.allocated = True
        self.allocated[window] = None
        window.client.ahead.pop(window, None)
        window.missing = {b: None for b in window.blocks if b.state is not BlockState.READY}
        if window.missing:
            window.client.decoding[window] = None

    def _unpin(self, window: Window) -> None:
        assert not window.relying_slots
        window.allocated, window.placement, window.missing = False, None, {}
        self.allocated.pop(window, None)
        window.client.decoding.pop(window, None)
        for block in window.blocks:
            block.holders.pop(window, None)
            self.settle(block)
