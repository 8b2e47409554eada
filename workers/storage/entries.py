"""The files of the store's entries: written once, and checked whenever they are read.

An entry is its content, padded to whole lines of 64 bytes; a checksum for each line, so that any
byte range can be checked by itself; and a trailer. Nothing is flushed to disk, since what a power
cut leaves fails those checks and is made again.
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
from typing import NamedTuple

import numpy as np

from shmloader.cache.folder import VERSION, Folder, is_gone, lock, remove
from shmloader.errors import LostEntryError, StoreError
from shmloader.names import whole_pages
from shmloader.system.memory import allocate
from shmloader.text import shown

from .. import monitor
from ..native import kernels
from ..native.kernels import LINE_BYTES, Bytes

SUM_BYTES = 4
_MAGIC = b"SHMLENTR"
#: The magic, the format's version, the key, the note, the content's size, and where the checksums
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


class InPlace(NamedTuple):
    """Content that is too large for private memory: `fill` writes it into the mapped file."""

    size: int
    fill: Callable[[Bytes], None]


#: A list stands for its parts, joined.
Content = bytes | Bytes | list[Bytes] | InPlace


class Entry(contextlib.AbstractContextManager["Entry"]):
    """An open entry. `note` is 16 bytes that its maker gave it.

    Opening and reading raise `LostEntryError` if it is missing or damaged, and then remove it.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                self.status = os.fstat(self.fd)
                self._read_trailer(self.status.st_size)
            except BaseException:
                os.close(self.fd)
                raise
        except OSError as error:
            raise (lost(path) if is_gone(error) else _unreadable(path, error)) from None

    def read(self, offset: int, size: int) -> Bytes:
        assert 0 <= offset <= offset + size <= self.size
        first, skew = divmod(offset, LINE_BYTES)
        lines = _lines(skew + size)
        content = self._pread(first * LINE_BYTES, lines * LINE_BYTES)
        sums = self._pread(self.sums_offset + first * SUM_BYTES, lines * SUM_BYTES)
        if not np.array_equal(kernels.sum_lines(content), sums.view(np.uint32)):
            raise self._discard()
        traffic["read"] += size
        return content[skew : skew + size]

    def content(self) -> bytes:
        return self.read(0, self.size).tobytes()

    def checked_file(self) -> Bytes:
        """All its bytes, with the checksums and the trailer."""
        for offset in range(0, self.size, _STEP_BYTES):
            self.read(offset, min(_STEP_BYTES, self.size - offset))
        return self._pread(0, self.status.st_size)

    def close(self) -> None:
        os.close(self.fd)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_trailer(self, file_size: int) -> None:
        end = file_size - _TRAILER_BYTES
        trailer = self._pread(max(end, 0), _TRAILER_BYTES).tobytes()
        magic, version, key, note, size, sums_offset = _TRAILER.unpack_from(trailer)
        is_own = (magic, version, key.hex()) == (_MAGIC, VERSION, os.path.basename(self.path))
        is_whole = sums_offset + _lines(size) * SUM_BYTES == end
        if not (is_own and is_whole and trailer == _sealed(trailer[: _TRAILER.size])):
            raise self._discard()
        self.note: bytes = note
        self.size: int = size
        self.sums_offset: int = sums_offset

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
            raise self._discard()
        return content

    def _discard(self) -> StoreError:
        return discard(self.path, self.status)


def lost(path: str) -> LostEntryError:
    return LostEntryError(
        f"{shown(path)} is deleted or damaged again and again; stop whatever removes the store's "
        "files, or give a store on another disk",
        entry=os.path.basename(path),
    )


def discard(path: str, status: os.stat_result) -> StoreError:
    """Remove a damaged entry, unless somebody has made it again. Gives the error to raise."""
    try:
        if os.path.samestat(status, os.stat(path)):
            os.unlink(path)
    except OSError as error:
        if not is_gone(error):
            return StoreError(
                f"{shown(path)} is damaged, and its {status.st_size} bytes cannot be made again "
                f"({error.strerror}); make the store writable, or give another"
            )
    return lost(path)


def write_entry(
    folder: Folder, key: bytes, content: Content, note: bytes = b"", *, mappable: bool = False
) -> None:
    """Write a draft that no other process touches, and rename it.

    The checksums of a `mappable` entry start at a page.
    """
    if isinstance(content, InPlace):
        size, mappable = content.size, True
    else:
        content = content if isinstance(content, list) else [np.frombuffer(content, np.uint8)]
        size = sum(map(len, content))
    sums_offset = whole_pages(size) if mappable else _lines(size) * LINE_BYTES
    total = sums_offset + _lines(size) * SUM_BYTES + _TRAILER_BYTES
    trailer = _sealed(_TRAILER.pack(_MAGIC, VERSION, key, note, size, sums_offset))
    try:
        with _draft(folder, key) as fd:
            folder.reserve(fd, total, monitor.still_working)
            if isinstance(content, InPlace):
                os.posix_fallocate(fd, 0, size)  # Or a full disk would show as SIGBUS.
                parts = [np.frombuffer(mmap.mmap(fd, size), np.uint8)]
                content.fill(parts[0])
            else:
                if size >= _ALLOCATED_BYTES:
                    allocate(fd, total)
                _write_all(fd, parts := content, 0, sys.maxsize if mappable else _STEP_BYTES)
            offset, sums = sums_offset, list[Bytes]()
            for lines in _whole_lines(parts):
                sums.append(kernels.sum_lines(lines).view(np.uint8))
                if len(sums) == _SUMS_AT_ONCE:
                    offset, sums = _write_all(fd, sums, offset), []
            _write_all(fd, [*sums, np.frombuffer(trailer, np.uint8)], offset)
    except OSError as error:
        if is_gone(error) and not isinstance(error, NotADirectoryError):
            return  # Whoever wants the entry finds it lost, as if it had been deleted just after.
        raise folder.unwritable(error, total) from None
    traffic["written"] += size


@contextlib.contextmanager
def _draft(folder: Folder, key: bytes) -> Iterator[int]:
    """A new file, which becomes the entry unless an error is raised."""
    fd = folder.create(path := folder.draft(key))
    try:
        lock(fd)  # Or eviction would take it for a dead maker's.
        yield fd
        os.close(os.dup(fd))  # NFS sends the data now, before other hosts can find the entry.
        os.rename(path, folder.entry(key))
    except BaseException:
        with contextlib.suppress(OSError):
            remove(path)
        raise
    finally:
        os.close(fd)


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
