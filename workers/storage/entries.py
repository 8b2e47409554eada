"""The store's entries: written under a claim, never changed, and checked whenever they are read.

An entry is its content, padded to whole lines of 64 bytes; a checksum for each line, so that any
range can be checked by itself; and a trailer. Nothing is flushed to disk, since what a power cut
leaves fails those checks and is made again.
"""

import contextlib
import itertools
import mmap
import os
import struct
import sys
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from shmloader.cache import folder as space
from shmloader.cache.folder import DRAFT, VERSION, Folder, remove
from shmloader.errors import LostEntryError, StoreError
from shmloader.names import whole_pages
from shmloader.system.memory import allocate, is_at, try_lock
from shmloader.text import shown

from .. import monitor
from ..native import kernels
from ..native.kernels import LINE_BYTES, Bytes

SUM_BYTES = 4
_MAGIC = b"SHMLENTR"
#: The magic, the format's version, the name, the note, the content's size, and where the checksums
#: start. A CRC-32 of these follows.
_TRAILER = struct.Struct("<8sI16s16sQQ")
_TRAILER_BYTES = _TRAILER.size + 4
_STEP_BYTES = 512 << 10
_SUMS_AT_ONCE = 64
_PARTS_A_CALL = os.sysconf("SC_IOV_MAX")
#: From this size on, taking an entry's disk blocks at once is quicker than one by one.
_ALLOCATED_BYTES = 256 << 10

#: Bytes "read" and "written" in the running task.
traffic = Counter[str]()


class Entry(contextlib.AbstractContextManager["Entry"]):
    """An open entry. `note` is 16 bytes that its maker gave it."""

    def __init__(self, path: str) -> None:
        """Raises `LostEntryError` if it is missing, or so damaged that it has been removed."""
        self.path = path
        try:
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            raise lost(path) from None
        except OSError as error:
            raise _unreadable(path, error) from None
        try:
            self.status = os.fstat(self.fd)
            end = self.status.st_size - _TRAILER_BYTES
            trailer = self._pread(max(end, 0), _TRAILER_BYTES).tobytes()
            magic, version, name, note, size, sums_offset = _TRAILER.unpack_from(trailer)
            is_own = (magic, version, name.hex()) == (_MAGIC, VERSION, os.path.basename(path))
            is_whole = sums_offset + _lines(size) * SUM_BYTES == end
            if not (is_own and is_whole and trailer == _sealed(trailer[: _TRAILER.size])):
                raise discard(path, self.status)
        except BaseException:
            os.close(self.fd)
            raise
        self.note: bytes = note
        self.size: int = size
        self.sums_offset: int = sums_offset

    def read(self, offset: int, size: int) -> Bytes:
        assert 0 <= offset <= offset + size <= self.size
        first, skew = divmod(offset, LINE_BYTES)
        lines = _lines(skew + size)
        content = self._pread(first * LINE_BYTES, lines * LINE_BYTES)
        sums = self._pread(self.sums_offset + first * SUM_BYTES, lines * SUM_BYTES)
        if not np.array_equal(kernels.sum_lines(content), sums.view(np.uint32)):
            raise discard(self.path, self.status)
        traffic["read"] += size
        return content[skew : skew + size]

    def content(self) -> bytes:
        return self.read(0, self.size).tobytes()

    def close(self) -> None:
        os.close(self.fd)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pread(self, offset: int, size: int) -> Bytes:
        content, done = np.empty(size, np.uint8), 0
        try:
            while done < size and (
                count := os.preadv(self.fd, [content[done:].data], offset + done)
            ):
                done += count
        except OSError:
            done = -1  # A bad sector, or a file that another host has removed.
        if done != size:
            raise discard(self.path, self.status)
        return content


def exists(path: str) -> bool:
    with contextlib.suppress(LostEntryError), Entry(path):
        return True
    return False


def content_of(path: str) -> bytes | None:
    """The whole of a small entry, or None if it is lost."""
    with contextlib.suppress(LostEntryError), Entry(path) as entry:
        return entry.read(0, entry.size).tobytes()
    return None


def lost(path: str) -> LostEntryError:
    return LostEntryError(
        f"{shown(path)} is deleted or damaged again and again; stop whatever removes the store's "
        "files, or give a store on another disk"
    )


def discard(path: str, status: os.stat_result) -> StoreError:
    """Remove a damaged entry, unless somebody has made it again. Gives the error to raise."""
    try:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(status, os.stat(path)):
                os.unlink(path)
    except OSError as error:
        return StoreError(
            f"{shown(path)} is damaged, and its {status.st_size} bytes cannot be made again "
            f"({error.strerror}); make the store writable, or give another"
        )
    return lost(path)


class Claim(contextlib.AbstractContextManager["Claim"]):
    """The right to make an entry, which ends with this process at the latest.

    A claim on a store that cannot be written to fails only in `write`, which knows the size.
    """

    def __init__(self, folder: Folder, name: bytes, draft: str, fd: int | OSError) -> None:
        self._folder, self._name, self._draft, self._fd = folder, name, draft, fd
        self._is_done = False

    @classmethod
    def take(cls, folder: Folder, name: bytes, *, insists: bool = False) -> Self | None:
        """None if another process has it. One that `insists` makes the entry beside that one."""
        draft = folder.entry(name) + f".{os.urandom(4).hex()}" * insists + DRAFT
        try:
            fd = folder.create(draft)
        except OSError as error:
            return cls(folder, name, draft, error)
        try:
            if try_lock(fd) and is_at(fd, draft):
                # On ext4, even emptying an empty file makes closing it start to flush it.
                if os.fstat(fd).st_size:
                    os.ftruncate(fd, 0)
                return cls(folder, name, draft, fd)
        except OSError as error:
            os.close(fd)
            return cls(folder, name, draft, error)
        os.close(fd)
        return None

    def write(
        self, content: Bytes | bytes | list[Bytes], note: bytes = b"", *, mappable: bool = False
    ) -> None:
        """A list stands for its parts, joined. The checksums of a `mappable` entry start a page."""
        parts = content if isinstance(content, list) else [np.frombuffer(content, np.uint8)]
        size = sum(map(len, parts))
        sums_offset = whole_pages(size) if mappable else _lines(size) * LINE_BYTES

        def written(fd: int) -> list[Bytes]:
            if size >= _ALLOCATED_BYTES:
                allocate(fd, sums_offset + _lines(size) * SUM_BYTES)
            _write_all(fd, parts, 0, sys.maxsize if mappable else _STEP_BYTES)
            return parts

        self._write(size, sums_offset, note, written)

    def write_in_place(self, size: int, fill: Callable[[Bytes], None], note: bytes = b"") -> None:
        """For content that is too large for private memory: `fill` writes it into the file."""

        def mapped(fd: int) -> list[Bytes]:
            os.posix_fallocate(fd, 0, size)  # Or a full disk would show as SIGBUS.
            fill(view := np.frombuffer(mmap.mmap(fd, size), np.uint8))
            return [view]

        self._write(size, whole_pages(size), note, mapped)

    def __exit__(self, *_: object) -> None:
        if isinstance(self._fd, int):
            with contextlib.suppress(OSError):
                if not self._is_done and is_at(self._fd, self._draft):
                    remove(self._draft)
            os.close(self._fd)

    def _write(
        self, size: int, sums_offset: int, note: bytes, write: Callable[[int], list[Bytes]]
    ) -> None:
        total = sums_offset + _lines(size) * SUM_BYTES + _TRAILER_BYTES
        try:
            if isinstance(fd := self._fd, OSError):
                raise fd
            space.reserve(self._folder, fd, total, monitor.still_working)
            place, sums = sums_offset, list[Bytes]()
            for lines in _whole_lines(write(fd)):
                sums.append(kernels.sum_lines(lines).view(np.uint8))
                if len(sums) == _SUMS_AT_ONCE:
                    place, sums = _write_all(fd, sums, place), []
            trailer = _sealed(_TRAILER.pack(_MAGIC, VERSION, self._name, note, size, sums_offset))
            _write_all(fd, [*sums, np.frombuffer(trailer, np.uint8)], place)
            # If the store was deleted meanwhile, the draft's name may be somebody else's by now.
            if is_at(fd, self._draft):
                os.rename(self._draft, self._folder.entry(self._name))
                self._is_done = True
        except FileNotFoundError:
            return  # Whoever wants the entry finds it lost, as if it had been deleted just after.
        except OSError as error:
            raise self._folder.unwritable(error, total) from None
        traffic["written"] += size


def _lines(size: int) -> int:
    return -(-size // LINE_BYTES)


def _sealed(trailer: bytes) -> bytes:
    return trailer + zlib.crc32(trailer).to_bytes(4, "little")


def _whole_lines(parts: list[Bytes]) -> Iterator[Bytes]:
    """The same bytes and their padding, cut so that only a line across two parts is copied."""
    rest = b""
    for part in parts:
        first = -len(rest) % LINE_BYTES
        rest += part[:first].tobytes()
        if len(part) < first:
            continue
        if rest:
            yield np.frombuffer(rest, np.uint8)
        last = len(part) - (len(part) - first) % LINE_BYTES
        for start in range(first, last, _STEP_BYTES):
            yield part[start : min(start + _STEP_BYTES, last)]
        rest = part[last:].tobytes()
    if rest:
        yield np.frombuffer(rest.ljust(LINE_BYTES, b"\0"), np.uint8)


def _write_all(fd: int, parts: list[Bytes], offset: int, step_bytes: int = sys.maxsize) -> int:
    """Gives where they end. The kernel takes pages as large as a step, if it can.

    The largest ones are the quickest to map, but cost the most to come by.
    """
    left = deque(part.data for part in parts if len(part))
    while left:
        step, room = [], step_bytes - offset % step_bytes
        for part in itertools.islice(left, _PARTS_A_CALL):
            step.append(part[:room])
            if (room := room - len(part)) <= 0:
                break
        count = os.pwritev(fd, step, offset)
        offset += count
        while left and count >= len(left[0]):
            count -= len(left.popleft())
        if count:
            left[0] = left[0][count:]
    return offset


def _unreadable(path: str, error: OSError) -> StoreError:
    return StoreError(
        f"{shown(path)} cannot be read ({error.strerror}); check the store's permissions and "
        "ulimit -n, or give another store"
    )
