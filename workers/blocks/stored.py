"""Blocks as entries of the store, where they have the same bytes as in the arena.

`BlockCache` makes them, and copies them into the arena for `cache="disk"`. `StoredBlocks` serves a
job whose blocks do not fit the arena, by gathering rows straight from the mapped entries.

All entries are mapped into one range of addresses. Their checksums are mapped into a second range a
sixteenth its size, at a sixteenth of the address, so the loops that copy a row find its checksums
with no table. When the range or the kernel's allowance of mappings is used up, all are unmapped.
"""

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from shmloader.cache.keys import block_keys, permutation_key
from shmloader.cache.store import with_repair
from shmloader.errors import DataError, ShmloaderError, StoreError
from shmloader.names import PAGE_BYTES
from shmloader.order.indices import Integers
from shmloader.protocol import storing
from shmloader.protocol.batches import SHARED_PERMUTATION_ROWS, StoredJob, WindowRows
from shmloader.protocol.blocks import WORD_BYTES
from shmloader.protocol.recipe import Recipe, RowRange
from shmloader.system import memory as system
from shmloader.system.limits import allowed_memory_bytes
from shmloader.text import size_text

from ..monitor import stage
from ..native.kernels import LINE_BYTES, Bytes, Damaged
from ..reading.ranges import count_changed_error, where
from ..storage.cache import Cache, Made
from ..storage.entries import SUM_BYTES, Entry, InPlace, discard, traffic
from .access import OFFSET_MASK, Blocks, Permutation, ranges_of, write_permutation
from .writer import BlockWriter, Decoded, masking_warning

#: The note of a block whose rows are corrupt.
_MASKED = b"masked".ljust(16, b"\0")
_RANGES_AT_ONCE = 4
_SCRATCH_BYTES = 24 << 20

_LINES_A_SUM = LINE_BYTES // SUM_BYTES
#: A block starts at a multiple of this, so that its checksums start at a page.
_STEP_BYTES = PAGE_BYTES * _LINES_A_SUM
#: A large block starts at a multiple of this, where the kernel can map its cache in huge pages.
_HUGE_PAGE_BYTES = 2 << 20
#: Each page that is touched keeps an entry in the page table, so this bounds that too.
_MOST_SPAN_BYTES = 256 << 30
_WARNINGS_KEPT = 64

_T = TypeVar("_T")
_all: weakref.WeakSet["StoredBlocks"] = weakref.WeakSet()


class BlockCache:
    """Blocks are cheaper to decode than to download, so they never go to a bucket."""

    def __init__(self, recipe: Recipe, writer: BlockWriter, *, is_transient: bool = False) -> None:
        assert recipe.store is not None
        self.cache = Cache(recipe.store, is_local=True)
        self._recipe, self._writer, self._is_transient = recipe, writer, is_transient

    def get_or_make(
        self,
        ranges: Sequence[RowRange],
        read: Callable[[int, Entry], Any] = lambda index, entry: True,
        *,
        waits: bool = True,
    ) -> list[Any]:
        """See `Cache.get_or_make_all`."""

        def make(indexes: list[int]) -> Iterator[Made]:
            with stage("decode"):
                self._writer.reader.prepare([ranges[index] for index in indexes])
            return (self._decode(ranges[index]) for index in indexes)

        keys = block_keys(self._recipe, ranges, is_transient=self._is_transient)
        return self.cache.get_or_make_all(keys, make, read, at_once=_RANGES_AT_ONCE, waits=waits)

    def make_early(self, ranges: Sequence[RowRange]) -> None:
        """A range that fails is tried again in its turn, where the error belongs."""
        with contextlib.suppress(ShmloaderError):
            self.get_or_make(ranges, waits=False)

    def load(self, row_range: RowRange, memory: Bytes) -> Decoded:
        """Like `BlockWriter.write`, but through the store."""

        def copy(_: int, entry: Entry) -> Decoded:
            if entry.size > len(memory):
                return Decoded(entry.size, None, entry.note == _MASKED)
            with stage("read"):
                for start in range(0, entry.size, _SCRATCH_BYTES):
                    size = min(_SCRATCH_BYTES, entry.size - start)
                    memory[start : start + size] = entry.read(start, size)
            return Decoded(entry.size, memory[: entry.size], entry.note == _MASKED)

        return cast(Decoded, self.get_or_make([row_range], copy)[0])

    def _decode(self, row_range: RowRange) -> Made:
        with stage("decode"):
            scratch = np.empty(_SCRATCH_BYTES, np.uint8)
            size, content, is_masked = self._writer.write(row_range, scratch, OFFSET_MASK)
        if size > OFFSET_MASK:
            raise DataError(f"{where(row_range)} decodes to {size} bytes; write smaller row groups")

        def again(memory: Bytes) -> None:
            with stage("decode"):
                if self._writer.write(row_range, memory, size).size != size:
                    raise count_changed_error(row_range)

        note = _MASKED if is_masked else b""
        return Made(InPlace(size, again) if content is None else content, note, mappable=True)


def keep(request: storing.Keep, ranges: list[RowRange]) -> list[storing.Kept | storing.Busy]:
    writer = BlockWriter(request.recipe)
    try:
        found = BlockCache(request.recipe, writer).get_or_make(ranges, waits=request.waits)
    finally:
        writer.close()
    return [storing.Kept() if is_there else storing.Busy() for is_there in found]


class _Mapped(NamedTuple):
    """An entry that lies at `start` in the range of addresses."""

    start: int
    size: int
    path: str
    status: os.stat_result


class StoredBlocks(Blocks):
    """The job has so many `blocks`."""

    def __init__(self, recipe: Recipe, job: StoredJob, blocks: int) -> None:
        self.warnings: dict[str, None] = {}
        self._table = job.ranges
        self.rows = np.zeros(blocks, np.int64) if job.ranges is None else job.ranges.column("rows")
        self._writer = BlockWriter(recipe)
        self._cache = BlockCache(recipe, self._writer, is_transient=job.is_transient)
        # Without a table: the windows of the running task, and those of the one before.
        self._windows: dict[bytes, WindowRows] = {}
        self._earlier_windows: dict[bytes, WindowRows] = {}
        # A block takes two mappings, and half of all are left to the rest of the process.
        self._most_mapped = system.allowed_mappings() // 4
        span = min(2 * job.need_bytes, _MOST_SPAN_BYTES, system.allowed_address_bytes() // 8)
        self._span_bytes = _rounded(span + (min(blocks, self._most_mapped) + 1) * _STEP_BYTES)
        self._capacity = self._most_mapped
        if job.need_bytes > self._span_bytes:
            self._capacity = min(self._capacity, max(1, self._span_bytes // job.largest_bytes))
        self._has_spare_span = 2 * job.need_bytes <= self._span_bytes
        self._fits_page_cache = job.need_bytes < allowed_memory_bytes() // 2
        # Where each block starts. No block starts at 0, so this takes memory only as it is used.
        self._offsets = np.zeros(blocks, np.int64)
        self._mapped: dict[int, _Mapped] = {}
        self._used_bytes = self._lacking_bytes = 0
        self._disk_reads = system.disk_reads()
        self._unmap_all()
        _all.add(self)

    def run(self, task: Callable[[], _T], *, is_retry: bool) -> _T:
        # A worker dies if it touches an entry that was cut short after it was mapped.
        if is_retry:
            self._unmap_all()
        reads, self._disk_reads = self._disk_reads, system.disk_reads()
        self._is_cold = self._disk_reads > reads and not self._fits_page_cache
        damaged: set[str] = set()

        def attempt() -> _T:
            try:
                return task()
            except Damaged as damage:
                entry = max(each for each in self._mapped.values() if each.start <= damage.address)
                damaged.add(os.path.basename(entry.path))
                self._unmap_all()
                raise discard(entry.path, entry.status) from None

        self._earlier_windows, self._windows = self._windows, {}
        return with_repair(attempt, concerns=damaged.__contains__)

    def finish(self, early: Sequence[RowRange]) -> None:
        """Unmap the windows that have passed, since a mapped file takes room even if deleted."""
        if self._earlier_windows.keys() - self._windows.keys():
            needed = {block for window in self._windows.values() for block in window.blocks}
            for block in self._mapped.keys() - needed:
                start, size, *_ = self._mapped.pop(block)
                self._offsets[block] = 0
                self._contents.unmap(start, size)
                self._checksums.unmap(start // _LINES_A_SUM, size // _LINES_A_SUM)
        if early:
            self._cache.make_early(early)

    def rest(self) -> None:
        if self._table is None:
            self._unmap_all()

    def close(self) -> None:
        self._writer.close()

    def enter(self, window: WindowRows, blocks: Integers, allocations: bytes) -> None:
        if self._table is None:
            self.rows[blocks] = window.rows
            self._windows[window.ranges] = window

    def shared_permutation(self, window: WindowRows, allocations: bytes) -> Permutation | None:
        if window.count <= SHARED_PERMUTATION_ROWS:
            return None
        key = permutation_key(window)
        made = Made(InPlace(WORD_BYTES * window.count, lambda out: write_permutation(window, out)))

        def codes(start: int, stop: int) -> Integers:
            offset, size = WORD_BYTES * start, WORD_BYTES * (stop - start)
            return self._cache.cache.get_or_make(
                key, lambda: made, lambda entry: entry.read(offset, size)
            ).view(np.int64)

        return codes

    def gather(
        self,
        codes: Integers,
        record_bytes: int,
        fields: Sequence[tuple[int, int, int]],
        out: Bytes,
        batch_bytes: int,
    ) -> None:
        super().gather(codes, record_bytes, fields, out, batch_bytes)
        traffic["read"] += codes.size * record_bytes

    def copy_runs(
        self, addresses: Integers, lengths: Integers, filler: NDArray[Any], out: Bytes
    ) -> None:
        super().copy_runs(addresses, lengths, filler, out)
        traffic["read"] += int(lengths.sum()) * filler.itemsize

    def take(self, places: Integers, sizes: Integers) -> Bytes:
        content = super().take(places, sizes)
        traffic["read"] += len(content)
        return content

    def _bases(self, names: Integers, shift: int) -> Integers:
        if len(self._mapped) < len(self._offsets):
            blocks = names.ravel() >> shift
            while len(missing := np.unique(blocks[self._offsets[blocks] == 0])):
                was_empty = self._used_bytes == _STEP_BYTES
                if not self._map(missing):
                    self._make_room(was_empty=was_empty)
        return self._offsets

    def _announce(self, places: Integers, sizes: Integers) -> None:
        """Reads that are asked for together overlap, where faults would wait for each in turn."""
        with stage("read"):
            for place, size in zip(places.tolist(), sizes.tolist(), strict=True):
                self._contents.advise(place, size, mmap.MADV_WILLNEED)
                self._checksums.advise(
                    place // _LINES_A_SUM, size // _LINES_A_SUM + 1, mmap.MADV_WILLNEED
                )

    def _map(self, blocks: Integers) -> bool:
        """Map these blocks, and decode those that the store lacks. False if there is no room."""
        if sum(len(other._mapped) for other in _all) + len(blocks) > self._most_mapped:
            return False
        ranges = self._ranges_of(blocks)

        def place(index: int, entry: Entry) -> bool:
            start, size = self._used_bytes, _rounded(entry.size or 1)
            if self._has_spare_span and size >= 2 * _HUGE_PAGE_BYTES:
                start = _rounded(start, _HUGE_PAGE_BYTES)
            if start + size > self._span_bytes:
                self._lacking_bytes = max(self._lacking_bytes, size)
                return False
            with stage("read"):
                self._place(entry, start, size)
            self._offsets[blocks[index]], self._used_bytes = start, start + size
            self._mapped[int(blocks[index])] = _Mapped(start, size, entry.path, entry.status)
            if entry.note == _MASKED and len(self.warnings) < _WARNINGS_KEPT:
                self.warnings[masking_warning(ranges[index])] = None
            return True

        return all(self._cache.get_or_make(ranges, place))

    def _ranges_of(self, blocks: Integers) -> list[RowRange]:
        if self._table is not None:
            return self._table.ranges(blocks)
        known: dict[int, RowRange] = {}
        for window in self._windows.values():
            known.update(zip(window.blocks, ranges_of(window), strict=True))
        return [known[block] for block in blocks.tolist()]

    def _place(self, entry: Entry, start: int, size: int) -> None:
        sums = start // _LINES_A_SUM, size // _LINES_A_SUM
        try:
            self._contents.map(start, entry.fd, 0, size)
            self._checksums.map(sums[0], entry.fd, entry.sums_offset, sums[1])
        except OSError as error:
            raise StoreError(
                f"{entry.path} cannot be mapped ({error.strerror}); give a store on another "
                "file system"
            ) from None
        # What fits the page cache is read ahead whole; of anything else, only the wanted pages.
        if self._fits_page_cache:
            system.will_need(entry.fd, 0, entry.status.st_size)
        else:
            self._contents.advise(start, size, mmap.MADV_RANDOM)
            self._checksums.advise(*sums, mmap.MADV_RANDOM)

    def _make_room(self, *, was_empty: bool) -> None:
        # Blocks that do not fit an empty range are larger than their estimates.
        if self._lacking_bytes and was_empty:
            self._span_bytes = 2 * (self._span_bytes + self._lacking_bytes)
        for other in [self] if self._lacking_bytes else _all:
            other._unmap_all()

    def _unmap_all(self) -> None:
        self._offsets[list(self._mapped)] = 0
        self._used_bytes, self._lacking_bytes = _STEP_BYTES, 0
        self._mapped.clear()
        for name in ("_contents", "_checksums", "_memory", "_sums"):
            vars(self).pop(name, None)  # Or twice the addresses would be needed for a moment.
        try:
            # The kernel starts a range of whole huge pages at a multiple of their size.
            self._contents = system.Addresses(_rounded(self._span_bytes, _HUGE_PAGE_BYTES))
            self._checksums = system.Addresses(len(self._contents.view) // _LINES_A_SUM)
        except OSError as error:
            raise StoreError(
                f"A worker cannot map {size_text(self._span_bytes)} of the store "
                f"({error.strerror}); raise ulimit -v"
            ) from None
        self._memory = np.frombuffer(self._contents.view, np.uint8)
        self._sums = np.frombuffer(self._checksums.view, np.uint32)


def _rounded(size: int, step: int = _STEP_BYTES) -> int:
    return -(-size // step) * step
