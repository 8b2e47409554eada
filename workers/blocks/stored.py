"""Blocks as entries of the store, and gathering rows straight from them."""

import mmap
import os
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmloader.cache.folder import Folder
from shmloader.cache.keys import block_keys, step_keys
from shmloader.errors import DataError, LostEntryError, StoreError
from shmloader.names import PAGE_BYTES
from shmloader.order.indices import Integers
from shmloader.protocol import storing
from shmloader.protocol.batches import SHARED_PERMUTATION_ROWS, StoredJob, WindowRows
from shmloader.protocol.blocks import WORD_BYTES
from shmloader.protocol.recipe import Recipe, RowRange
from shmloader.system import memory as files
from shmloader.system.limits import allowed_memory_bytes
from shmloader.text import size_text

from .. import monitor
from ..monitor import stage
from ..native.kernels import LINE_BYTES, Bytes
from ..reading.ranges import count_changed_error, where
from ..storage.cache import share
from ..storage.entries import SUM_BYTES, Claim, Entry, content_of, discard, exists, lost, traffic
from .access import OFFSET_MASK, Blocks, Permutation, write_permutation
from .writer import BlockWriter, Decoded, masking_warning

# MERGED:
# Blocks as entries of the store. They have the same bytes there as in the arena.


_MASKED = b"masked".ljust(16, b"\0")
_ATTEMPTS = 16
_RANGES_AT_ONCE = 4
_SCRATCH_BYTES = 24 << 20


def is_masked(entry: Entry) -> bool:
    return entry.note == _MASKED


class BlockCache:
    def __init__(self, recipe: Recipe, writer: BlockWriter) -> None:
        assert recipe.store is not None
        self.folder = Folder(recipe.store)
        self._recipe, self._writer = recipe, writer

    def keep(self, ranges: Sequence[RowRange], *, waits: bool = True) -> list[str | None]:
        """Decode those that the store lacks. Gives each one's entry, or None if another has it."""
        names = block_keys(self._recipe, ranges)
        paths: list[str | None] = [None] * len(names)

        def is_done(place: int) -> bool:
            path = self.folder.entry(names[place])
            paths[place] = path if exists(path) else None
            return paths[place] is not None

        def make(claims: dict[int, Claim]) -> None:
            with stage("decode"):
                self._writer.reader.prepare([ranges[place] for place in claims])
                for place, claim in claims.items():
                    self._write(ranges[place], claim)
                    paths[place] = self.folder.entry(names[place])

        share(self.folder, names, is_done, make, at_once=_RANGES_AT_ONCE, waits=waits)
        return paths

    def open(self, row_range: RowRange, path: str | None = None) -> Entry:
        """A range's entry, made again as often as it is lost. `path` is what `keep` gave."""
        for _ in range(_ATTEMPTS):
            path = path or self.keep([row_range])[0]
            assert path is not None
            try:
                return Entry(path)
            except LostEntryError as error:
                path, failure = None, error
        raise failure

    def load(self, row_range: RowRange, memory: Bytes) -> Decoded:
        """Like `BlockWriter.write`, but through the store."""
        for _ in range(_ATTEMPTS):
            with self.open(row_range) as entry, stage("read"):
                if entry.size > len(memory):
                    return Decoded(entry.size, None, is_masked(entry))
                try:
                    for start in range(0, entry.size, _SCRATCH_BYTES):
                        size = min(_SCRATCH_BYTES, entry.size - start)
                        memory[start : start + size] = entry.read(start, size)
                except LostEntryError:
                    continue
                return Decoded(entry.size, memory[: entry.size], is_masked(entry))
        raise lost(entry.path)

    def _write(self, row_range: RowRange, claim: Claim) -> None:
        scratch = np.empty(_SCRATCH_BYTES, np.uint8)
        size, content, masked = self._writer.write(row_range, scratch, OFFSET_MASK)
        note = _MASKED * masked
        if content is not None:
            claim.write(content, note, mappable=True)
            return
        if size > OFFSET_MASK:
            raise DataError(f"{where(row_range)} decodes to {size} bytes; write smaller row groups")

        def again(memory: Bytes) -> None:
            if self._writer.write(row_range, memory, size).size != size:
                raise count_changed_error(row_range)

        claim.write_in_place(size, again, note)


# MERGED:
# Rows gathered straight from the store's blocks, which are mapped as they are needed.
#
# All are mapped into one range of addresses, and their checksums into a second range a sixteenth
# its size, at a sixteenth of the address. So the loops find a row's checksums with no table.
# When either the range or the kernel's allowance of mappings is used up, all are dropped.


_LINES_A_SUM = LINE_BYTES // SUM_BYTES
#: The kernel cuts each range of advice down to what the disk reads at once, which is at least this.
_ADVISED_BYTES = 128 << 10
#: A block starts at a multiple of this, so that its checksums start at a page.
_STEP_BYTES = PAGE_BYTES * _LINES_A_SUM
#: A large block starts at a multiple of this, where the kernel can map its cache in huge pages.
_HUGE_PAGE_BYTES = 2 << 20
#: Each page that is touched keeps an entry in the page table, so this bounds that too.
_MOST_SPAN_BYTES = 256 << 30
_MOST_REPAIRS = 16
_WARNINGS_KEPT = 64

_all: weakref.WeakSet["StoredBlocks"] = weakref.WeakSet()


class StoredBlocks(Blocks):
    def __init__(self, recipe: Recipe, job: StoredJob) -> None:
        self.warnings: dict[str, None] = {}
        self._table = job.ranges
        self.rows = job.ranges.column("rows")
        self._writer = BlockWriter(recipe)
        self._keeper = BlockCache(recipe, self._writer)
        # A block takes two mappings, and half of all are left to the rest of the process.
        self._most_mapped = files.allowed_mappings() // 4
        span = min(2 * job.need_bytes, _MOST_SPAN_BYTES, files.allowed_address_bytes() // 8)
        self._span_bytes = _rounded(span + min(len(self.rows), self._most_mapped) * _STEP_BYTES)
        self._capacity = self._most_mapped
        if job.need_bytes > self._span_bytes:
            self._capacity = min(self._capacity, max(1, self._span_bytes // job.largest_bytes))
        self._has_spare_span = 2 * job.need_bytes <= self._span_bytes
        self._fits_page_cache = job.need_bytes < allowed_memory_bytes() // 2
        self._offsets = np.full(len(self.rows), -1)
        # By where each mapped block starts: its entry's path and identity.
        self._mapped: dict[int, tuple[str, os.stat_result]] = {}
        self._used_bytes = self._lacking_bytes = 0
        self._repairs = Counter[str]()
        self._disk_reads = files.disk_reads()
        self._reserve()
        _all.add(self)

    def begin(self, *, is_retry: bool) -> None:
        # A worker dies if it touches an entry that was cut short after it was mapped.
        if is_retry:
            self._reserve()
        self._repairs.clear()
        reads, self._disk_reads = self._disk_reads, files.disk_reads()
        self._is_cold = self._disk_reads > reads and not self._fits_page_cache

    def repair(self, place: int) -> None:
        path, status = self._mapped[max(start for start in self._mapped if start <= place)]
        self._repairs[path] += 1
        error = discard(path, status)
        if not isinstance(error, LostEntryError) or self._repairs[path] > _MOST_REPAIRS:
            raise error
        self._reserve()

    def close(self) -> None:
        self._writer.close()

    def enter(self, window: WindowRows, blocks: Integers, allocations: bytes) -> None:
        return

    def shared_permutation(self, window: WindowRows, allocations: bytes) -> Permutation | None:
        if window.count <= SHARED_PERMUTATION_ROWS:
            return None
        folder, names = self._keeper.folder, step_keys("permutation", None, [window])
        path = folder.entry(names[0])

        def make(claims: dict[int, Claim]) -> None:
            size = WORD_BYTES * window.count
            claims[0].write_in_place(size, lambda memory: write_permutation(window, memory))

        def codes(start: int, stop: int) -> Integers:
            for _ in range(_MOST_REPAIRS):
                try:
                    with Entry(path) as entry:
                        content = entry.read(start * WORD_BYTES, (stop - start) * WORD_BYTES)
                        return content.view(np.int64)
                except LostEntryError:
                    share(folder, names, lambda _: exists(path), make)
            raise lost(path)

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
            while len(missing := np.unique(blocks[self._offsets[blocks] < 0])):
                if not self._map(missing):
                    self._make_room(len(np.unique(blocks)))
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
        ranges = self._table.ranges(blocks)
        paths = self._keeper.keep(ranges)
        for block, row_range, path in zip(blocks.tolist(), ranges, paths, strict=True):
            with self._keeper.open(row_range, path) as entry, stage("read"):
                start, size = self._used_bytes, _rounded(entry.size or 1)
                if self._has_spare_span and size >= 2 * _HUGE_PAGE_BYTES:
                    start = _rounded(start, _HUGE_PAGE_BYTES)
                if start + size > self._span_bytes:
                    self._lacking_bytes = size
                    return False
                self._place(entry, start, size)
            self._offsets[block], self._used_bytes = start, start + size
            self._mapped[start] = entry.path, entry.status
            if is_masked(entry) and len(self.warnings) < _WARNINGS_KEPT:
                self.warnings[masking_warning(row_range)] = None
            monitor.still_working()
        return True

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
            for offset in range(0, entry.status.st_size, _ADVISED_BYTES):
                os.posix_fadvise(entry.fd, offset, _ADVISED_BYTES, os.POSIX_FADV_WILLNEED)
        else:
            self._contents.advise(start, size, mmap.MADV_RANDOM)
            self._checksums.advise(*sums, mmap.MADV_RANDOM)

    def _make_room(self, blocks: int) -> None:
        """For so many blocks at once."""
        # If they did not fit by themselves, they are larger than their estimates.
        if self._lacking_bytes and len(self._mapped) < blocks:
            self._span_bytes = 2 * (self._span_bytes + self._lacking_bytes)
        for other in [self] if self._lacking_bytes else _all:
            other._reserve()

    def _reserve(self) -> None:
        """Drop all mappings."""
        self._offsets[:], self._used_bytes, self._lacking_bytes = -1, 0, 0
        self._mapped.clear()
        for name in ("_contents", "_checksums", "_memory", "_sums"):
            vars(self).pop(name, None)  # Or twice the addresses would be needed for a moment.
        try:
            # The kernel starts a range of whole huge pages at a multiple of their size.
            self._contents = files.Addresses(_rounded(self._span_bytes, _HUGE_PAGE_BYTES))
            self._checksums = files.Addresses(len(self._contents.view) // _LINES_A_SUM)
        except OSError as error:
            raise StoreError(
                f"A worker cannot map {size_text(self._span_bytes)} of the store "
                f"({error.strerror}); raise ulimit -v"
            ) from None
        self._memory = np.frombuffer(self._contents.view, np.uint8)
        self._sums = np.frombuffer(self._checksums.view, np.uint32)


def _rounded(size: int, step: int = _STEP_BYTES) -> int:
    return -(-size // step) * step


# MERGED:
# Answers requests from the store, and keeps there the answers that it lacks.


#: Each claim takes a descriptor.
_ITEMS_AT_ONCE = 64


def recall(
    request: storing.Recall,
    items: list[storing.Named],
    response: Callable[[bytes, list[bytes]], list[bytes]],
) -> list[storing.Recalled | storing.Busy]:
    folder, responses = Folder(request.store), dict[int, bytes]()

    def is_done(place: int) -> bool:
        if (content := content_of(folder.entry(items[place].name))) is not None:
            responses[place] = content
        return content is not None

    def make(claims: dict[int, Claim]) -> None:
        fresh = response(request.request, [items[place].item for place in claims])
        for (place, claim), content in zip(claims.items(), fresh, strict=True):
            responses[place] = content
            claim.write(content)

    names = [item.name for item in items]
    share(folder, names, is_done, make, at_once=_ITEMS_AT_ONCE, waits=request.waits)
    return [
        storing.Recalled(responses[p]) if p in responses else storing.Busy()
        for p in range(len(items))
    ]


def keep(request: storing.Keep, ranges: list[RowRange]) -> list[storing.Kept | storing.Busy]:
    writer = BlockWriter(request.recipe)
    try:
        paths = BlockCache(request.recipe, writer).keep(ranges, waits=request.waits)
    finally:
        writer.close()
    return [storing.Kept() if path else storing.Busy() for path in paths]
