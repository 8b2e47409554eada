"""Reading byte ranges of a listed file, and noticing when it has changed.

`Handle` is the interface, and `files.open_file` picks its class. `LocalHandle` reads this machine's
file systems, `JoinedHandle` several files as one, and `JoinedRanges` lets pyarrow read through any
handle.
"""

import contextlib
import itertools
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shmloader.errors import DataError, ShmloaderError
from shmloader.order.indices import Integers, starts_of
from shmloader.protocol.recipe import File
from shmloader.system.memory import disk_reads, will_need
from shmloader.text import shown

from ..monitor import stage
from ..native import kernels
from ..native.kernels import Bytes

#: So much of a file's end is in its digest, which thus covers all of a file that is no larger.
TAIL_BYTES = 64 << 10
_READ_AT_ONCE = 4096
_READ_ALONE = 16


class Corruption(DataError):
    """The bytes were read and make no sense. Only this may be masked: it does not go away."""

    code = "corrupt_file"


def name_of(file: File) -> str:
    return shown(os.fsdecode(file.path))


class Handle:
    """An open file. `identity` differs between any two versions of it that can be told apart.

    Every fault of reading is a plain `DataError`, and is also kept in `failure`, because pyarrow
    does not always let one through unchanged.
    """

    is_remote = False
    identity = ""
    etag = ""

    def __init__(self, file: File) -> None:
        self.name = name_of(file)
        self.size = file.size
        self._failure: ShmloaderError | None = None
        self._file = file

    @property
    def failure(self) -> ShmloaderError | None:
        return next((part._failure for part in (*self.parts, self) if part._failure), None)

    @property
    def parts(self) -> Sequence["Handle"]:
        return (self,)

    @property
    def format(self) -> str:
        """Empty if the content must show it."""
        return self._file.read_as.format if self._file.read_as else ""

    @property
    def options(self) -> dict[str, Any]:
        return self._file.options

    @property
    def held_bytes(self) -> int:
        """The private memory that it holds, or has asked a service to fill, for later reads."""
        return 0

    @property
    def descriptor(self) -> int:
        """That of a file whose bytes may be taken from it as they are, and otherwise -1."""
        return -1

    @property
    def reads_are_cheap(self) -> bool:
        """Whether one more read within the ranges last given to `fetch` costs less than a copy."""
        return True

    def read(self, offset: int, size: int) -> Any:
        """Exactly that range, as an object with the buffer protocol."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise Corruption(f"it refers to bytes {offset} to {offset + size} of {self.size}")
        try:
            data = self._read(offset, size) if size else b""
            if len(data) != size:
                raise self.changed()
        except DataError as error:
            self._failure = error
            raise
        return data

    def view(self, offset: int, size: int) -> Any:
        """Like `read`, but with no copy where that is possible. Valid until `close`."""
        return self.read(offset, size)

    def gather(self, offsets: Integers, sizes: Integers) -> Any:
        """Many ranges, joined, as `read` gives one."""
        ranges = list(zip(offsets.tolist(), sizes.tolist(), strict=True))
        self.fetch(ranges)
        return b"".join(itertools.starmap(self.read, ranges))

    def fetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        """A hint that these (offset, size) ranges are about to be read."""

    def advise(self, offsets: Integers, sizes: Integers) -> None:
        """Have the system bring these ranges of a local file into the page cache."""

    def without_read_ahead(self) -> contextlib.AbstractContextManager[None]:
        """Within this, a read fetches only its own bytes, and may come from any thread."""
        return contextlib.nullcontext()

    def verify(self) -> None:
        """Raise unless the file is still the one that was listed. Call after reading."""

    def rest(self) -> None:
        """Let go of what has been read so far."""

    def close(self) -> None:
        pass

    def changed(self, how: str = "changed") -> DataError:
        return DataError(
            f"{self.name} was {how} after it was listed; restore it, or make a new client to read "
            "the files as they are now",
            code="file_changed",
        )

    def _read(self, offset: int, size: int) -> Any:
        raise AssertionError("a subclass reads")


def read_runs(
    handles: Sequence[Handle],
    owners: Integers,
    offsets: Integers,
    sizes: Integers,
    out: Bytes,
    places: Integers,
) -> None:
    """Copy runs of bytes to their places. `owners` says which of the `handles` has each."""
    fds = np.array([handle.descriptor for handle in handles], np.int64)[owners]
    is_left = (fds < 0) | (offsets < 0)
    runs, before, is_advised = np.flatnonzero(~is_left), disk_reads(), False
    for part in np.split(runs, range(_READ_ALONE, len(runs), _READ_AT_ONCE)):
        # Once reads wait for the disk, it is told of the rest, so that their waits overlap.
        if len(part) and not is_advised and (is_advised := disk_reads() > before):
            for run in runs[runs >= part[0]].tolist():
                will_need(int(fds[run]), int(offsets[run]), int(sizes[run]))
        if not kernels.read_runs(fds[part], offsets[part], sizes[part], out, places[part]):
            is_left[part] = True
    # Whatever went wrong, the plain way gets past it or explains it.
    for run in np.flatnonzero(is_left).tolist():
        content = handles[owners[run]].read(int(offsets[run]), int(sizes[run]))
        out[places[run] :][: len(content)] = np.frombuffer(content, np.uint8)


def stamp_of(status: os.stat_result) -> str:
    attributes = f"{status.st_mode},{status.st_uid},{status.st_gid},{status.st_nlink}"
    return f"{status.st_mtime_ns}:{status.st_ctime_ns}#{attributes}#{status.st_ino}"


def _is_same_content(earlier: str, later: str) -> bool:
    """Whether two stamps with one mtime belong to one version. An mtime can be set at will.

    A ctime cannot, but it also moves with the mode, the owner and the count of links. So a new one
    passes only on the same inode, and only if one of those has changed and so explains it.
    """
    (times, attributes, inode), now = earlier.split("#"), later.split("#")
    return times == now[0] or (inode == now[2] and attributes != now[1])


class LocalHandle(Handle):
    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._mapping: mmap.mmap | None = None
        self._content: bytes | None = None
        self._seen = file.stamp
        try:
            self._fd = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise self._unreadable(error) from None
        try:
            if self.size <= TAIL_BYTES:
                self._content = self._read(0, self.size)
            self.identity = self._checked(os.fstat(self._fd))
        except BaseException:
            os.close(self._fd)
            raise

    def view(self, offset: int, size: int) -> Any:
        if not 0 <= offset < offset + size <= self.size or self._content is not None:
            return self.read(offset, size)
        if self._mapping is None:
            try:
                self._mapping = mmap.mmap(self._fd, self.size, prot=mmap.PROT_READ)
            except (OSError, ValueError):
                return self.read(offset, size)  # Some file systems cannot map.
        return memoryview(self._mapping)[offset : offset + size]

    def gather(self, offsets: Integers, sizes: Integers) -> Any:
        """Not through the mapping, where each range would keep the pages around it resident too."""
        out = np.empty(int(sizes.sum()), np.uint8)
        read_runs([self], np.zeros_like(sizes), offsets, sizes, out, starts_of(sizes)[:-1])
        return out.data

    def advise(self, offsets: Integers, sizes: Integers) -> None:
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            will_need(self._fd, offset, size)

    @property
    def descriptor(self) -> int:
        return self._fd if self._content is None else -1

    def verify(self) -> None:
        try:
            self._checked(os.fstat(self._fd))
            self._checked(os.stat(self._file.path))
        except OSError as error:
            raise self._unreadable(error) from None

    def rest(self) -> None:
        # Mapped pages count as resident, and would look like a leak.
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        self._mapping = None  # Unmapped with the last array that points into it.
        os.close(self._fd)

    def _read(self, offset: int, size: int) -> bytes:
        if self._content is not None:
            return self._content[offset : offset + size]
        try:
            data = os.pread(self._fd, size, offset)
            while len(data) < size and (
                more := os.pread(self._fd, size - len(data), offset + len(data))
            ):
                data += more
        except OSError as error:
            raise self._unreadable(error) from None
        return data

    def _checked(self, status: os.stat_result) -> str:
        stamp = stamp_of(status)
        if stamp == self._seen and status.st_size == self.size:
            return stamp
        if status.st_size != self.size or stamp.split(":")[0] != self._file.stamp.split(":")[0]:
            raise self.changed()
        # A small file is held whole. A new `identity` has its digest compared, which settles it.
        known = (self._file.stamp, self._seen) if self._content is None else ()
        if not all(_is_same_content(earlier, stamp) for earlier in known):
            raise self.changed()
        self._seen = stamp
        return stamp

    def _unreadable(self, error: OSError) -> DataError:
        if isinstance(error, FileNotFoundError):
            return self.changed("deleted")
        return DataError(
            f"{self.name} cannot be read ({error.strerror}); check its permissions and its disk",
            code="unreadable_file",
        )


class JoinedHandle(Handle):
    """The parts of a file, end to end. It closes them."""

    def __init__(self, file: File, parts: list[Handle]) -> None:
        super().__init__(file)
        self._parts, self.is_remote = parts, any(part.is_remote for part in parts)
        self.identity = " ".join(part.identity for part in parts)
        self.etag = "".join(part.etag for part in parts)

    @property
    def parts(self) -> Sequence[Handle]:
        return self._parts

    @property
    def held_bytes(self) -> int:
        return sum(part.held_bytes for part in self._parts)

    def view(self, offset: int, size: int) -> Any:
        is_in_first = offset + size <= self._parts[0].size
        return self._parts[0].view(offset, size) if is_in_first else self.read(offset, size)

    def verify(self) -> None:
        for part in self._parts:
            part.verify()

    def rest(self) -> None:
        for part in self._parts:
            part.rest()

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _read(self, offset: int, size: int) -> bytes:
        found = []
        for part in self._parts:
            start, stop = max(offset, 0), min(offset + size, part.size)
            found += [part.read(start, stop - start)] if start < stop else []
            offset -= part.size
        return b"".join(found)


class JoinedRanges:
    """Ranges of a file, joined, as the file object that pyarrow reads from.

    A read that lies within one range is not copied.
    """

    closed = False

    def __init__(self, handle: Handle, ranges: Sequence[tuple[int, int]], *, mapped: bool) -> None:
        self._get = handle.view if mapped else handle.read
        self._ranges = ranges
        self._size = sum(size for _, size in ranges)
        self._position = 0
        self._index, self._start = 0, 0

    def arrow(self) -> Any:
        return pa.PythonFile(self, mode="r")

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        pass

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(size if size >= 0 else self._size))

    def read_buffer(self, size: int) -> Any:
        if self._position < self._start:
            self._index, self._start = 0, 0
        parts = []
        with stage("read"):
            while size > 0 and self._index < len(self._ranges):
                offset, length = self._ranges[self._index]
                within = self._position - self._start
                if within >= length:
                    self._index, self._start = self._index + 1, self._start + length
                    continue
                count = min(size, length - within)
                parts.append(self._get(offset + within, count))
                self._position, size = self._position + count, size - count
        return parts[0] if len(parts) == 1 else b"".join(parts)
