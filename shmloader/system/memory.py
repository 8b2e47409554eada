"""Shared memory segments, locked and mapped files, and pinning for CUDA.

A segment has no name. It is a memfd, which is passed as a descriptor and freed with its last
mapping. A lock on a file likewise ends with its holder.
"""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import resource
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shmloader.names import PAGE_BYTES, whole_pages

# Linux's numbers. A Python that was built for old systems, as conda-forge's is, lacks their names,
# and `os.memfd_create` too.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 0x01, 0x02
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK = 1033, 0x01, 0x02
_PUNCH_HOLE_KEEP_SIZE = 0x03
_MAP_FIXED, MAP_NORESERVE = 0x10, 0x4000
_ZEROS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
_MAP_FAILED = ctypes.c_void_p(-1).value
_DEFAULT_MAPPINGS = 65_530
#: Linux reads no more for one call than a disk's read-ahead, which may be as little as this.
_ADVISED_BYTES = 128 << 10

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.memfd_create.argtypes = [ctypes.c_char_p, ctypes.c_uint]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]

# One type for every size: ctypes keeps each array type that it ever made.
_Bytes = ctypes.c_ubyte * (1 << 47)


def _os_error(prefix: str = "") -> OSError:
    return OSError(code := ctypes.get_errno(), prefix + os.strerror(code))


def create_segment(name: str, size: int) -> int:
    """The descriptor of a new sparse segment, which the caller owns."""
    fd: int = libc.memfd_create(f"shmloader-{name}".encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise _os_error("memfd_create cannot make shared memory: ")
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    # Unsealed, a peer could shrink it, and whoever touched the lost pages would die of SIGBUS.
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_SEAL)
    return fd


def punch(fd: int, offset: int, size: int) -> bool:
    """Give whole pages of a segment back to the system. Some sandboxes, such as gVisor, refuse."""
    return not libc.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, offset, size)


def _owning_view(address: int, size: int) -> memoryview:
    """A view of a mapping, which is unmapped once the view and all made from it have died."""
    owner = _Bytes.from_address(address)
    # Not at exit: other exit handlers and JAX's threads may still be reading a batch.
    weakref.finalize(owner, libc.munmap, address, size).atexit = False
    return memoryview(owner).cast("B")[:size]


class Mapping:
    """A mapped segment. Unlike `mmap.mmap`, it holds no descriptor.

    The pages stay mapped for as long as `view`, or anything made from it, is alive.
    """

    def __init__(self, fd: int, size: int) -> None:
        address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
        if address == _MAP_FAILED:
            raise _os_error(f"cannot map {size} bytes of shared memory: ")
        self.address: int = address
        # A core dump would otherwise fault in every page of a sparse segment.
        libc.madvise(address, size, mmap.MADV_DONTDUMP)
        self.view = _owning_view(address, size)

    def punch(self, start: int, stop: int) -> bool:
        """Free the whole pages between two offsets, in every process, if the system allows that."""
        start, stop = whole_pages(start), stop // PAGE_BYTES * PAGE_BYTES
        return start >= stop or not libc.madvise(
            self.address + start, stop - start, mmap.MADV_REMOVE
        )


# Locked and mapped files.


def try_lock(fd: int, *, shared: bool = False) -> bool:
    """Take a lock without waiting. It ends with the last descriptor or mapping of this `open`."""
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def allocate(fd: int, size: int) -> None:
    """Reserve disk space if that is cheap. `os.posix_fallocate` may write to every block."""
    libc.fallocate(fd, 0, 0, size)


def allowed_mappings() -> int:
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except (OSError, ValueError):
        return _DEFAULT_MAPPINGS


def allowed_address_bytes() -> int:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return 1 << 46 if limit == resource.RLIM_INFINITY else limit


def disk_reads() -> int:
    """Rises whenever this process makes a disk read, or waits for a page of a file."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


def will_need(fd: int, offset: int, size: int) -> None:
    """Start to read a range into the page cache."""
    with contextlib.suppress(OSError):
        for start in range(offset, offset + size, _ADVISED_BYTES):
            count = min(_ADVISED_BYTES, offset + size - start)
            os.posix_fadvise(fd, start, count, os.POSIX_FADV_WILLNEED)


class Addresses:
    """A range of addresses that reads as zeros, but for the files that are mapped into it.

    It holds no descriptor. All is unmapped once `view`, and everything made from it, has died.
    """

    def __init__(self, size: int) -> None:
        self._start = _map(None, size, _ZEROS, -1, 0)
        self.view = _owning_view(self._start, size).toreadonly()

    def map(self, position: int, fd: int, offset: int, size: int) -> None:
        """Touching a page beyond the file's end kills the process with SIGBUS."""
        assert 0 <= position <= len(self.view) - size
        _map(self._start + position, size, mmap.MAP_SHARED | _MAP_FIXED, fd, offset)

    def unmap(self, position: int, size: int) -> None:
        """These addresses read as zeros again."""
        _map(self._start + position, size, _ZEROS | _MAP_FIXED, -1, 0)

    def advise(self, position: int, size: int, advice: int) -> None:
        skew = position % mmap.PAGESIZE
        libc.madvise(self._start + position - skew, size + skew, advice)


def _map(address: int | None, size: int, flags: int, fd: int, offset: int) -> int:
    found: int = libc.mmap(address, size, mmap.PROT_READ, flags, fd, offset)
    if found == _MAP_FAILED:
        raise _os_error()
    return found


# Pinning through the CUDA driver, so that a GPU copies with no staging buffer.


#: The memory counts as pinned for every GPU of this process.
_PORTABLE = 1


def pin_for_cuda(address: int, size: int) -> Callable[[], None]:
    """Pin memory, or raise `OSError`. Call the result to unpin it, once no copy is running."""
    start = ctypes.c_void_p(address)
    _in_context("cuMemHostRegister_v2", start, ctypes.c_size_t(size), _PORTABLE)
    return lambda: _in_context("cuMemHostUnregister", start)


def _in_context(name: str, *arguments: Any) -> None:
    """Call the driver in the context of JAX or torch, since a new one would cost GPU memory."""
    device, context = _active_device(), ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    try:
        _call("cuCtxPushCurrent_v2", context)
        try:
            _call(name, *arguments)
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(context))
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)


def _active_device() -> ctypes.c_int:
    count, device, flags, is_active = (ctypes.c_int() for _ in range(4))
    _call("cuDeviceGetCount", ctypes.byref(count))
    for number in range(count.value):
        _call("cuDeviceGet", ctypes.byref(device), number)
        _call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active.value:
            return device
    raise OSError("this process uses no CUDA device")


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_driver(), name)(*arguments):
        raise OSError(f"{name} gave CUDA error {code}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
