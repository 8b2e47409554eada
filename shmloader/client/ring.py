"""The trainer's side of a ring: leases, which keep a batch's bytes from being written again.

A lease ends when its base array dies, and not before. Every output is built on that base, and JAX,
torch and Arrow hold it for as long as they use the memory; on a CPU that is the array's whole life.
"""

import contextlib
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from shmloader.dtypes import dtype_of
from shmloader.log import log
from shmloader.names import ROLES
from shmloader.protocol.batches import BatchLayout, Text
from shmloader.protocol.blocks import ALIGNMENT
from shmloader.system.memory import Mapping, pin_for_cuda

from .job import Geometry

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# Retired rings that living batches keep whole, because the system refuses to free part of one.
_kept_whole: weakref.WeakSet[Mapping] = weakref.WeakSet()
_MOST_KEPT_WHOLE = 2


class Reader:
    """Makes the outputs of one layout. They are views, which keep `base` alive.

    Outputs that are not by row come wrapped in `Unbatched`, which `convert` takes off.
    """

    def __init__(self, layout: BatchLayout) -> None:
        self.layout = layout
        self._fields = [
            (f.name, f.shape, dtype_of(f.dtype) if f.dtype else None, f.offset, f.text)
            for f in layout.fields
        ]
        self._marked = [(f.name, ROLES[f.role]) for f in layout.fields if f.role]

    def __call__(self, base: Bytes) -> dict[str, Any]:
        batch = {
            name: _arrow(base[offset : offset + shape[0]], text)
            if dtype is None
            else np.ndarray(shape, dtype, base, offset)
            for name, shape, dtype, offset, text in self._fields
        }
        for name, mark in self._marked:
            batch[name] = mark(batch[name])
        return batch


def _arrow(memory: Bytes, text: Text | None) -> Any:
    import pyarrow as pa

    if text is not None:
        (bitmap, content), whole = text.starts, pa.py_buffer(memory)
        nulls = whole.slice(bitmap, content - bitmap) if text.has_nulls else None
        buffers = [nulls, whole.slice(0, bitmap), whole.slice(content)]
        return pa.Array.from_buffers(pa.type_for_alias(text.kind), text.rows, buffers)
    import shmloader.jsontype  # noqa: F401  (It registers the type.)

    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(pa.py_buffer(memory), options=options).read_next_batch().column(0)


class _Lease(weakref.ref[Bytes]):
    __slots__ = ("size", "start")
    start: int
    size: int


class Ring:
    """A slot is free, pending at the supervisor, being read, or leased after being read.

    At most `held` slots are ever leased. Beyond that batches are copied out, so a trainer that
    keeps every batch never starves the ring.
    """

    def __init__(self, fd: int, geometry: Geometry) -> None:
        self.geometry = geometry
        self._mapping = Mapping(fd, geometry.size)
        self._most_held = geometry.held if len(_kept_whole) < _MOST_KEPT_WHOLE else 0
        self._owner = os.getpid()
        self._has_tried_pinning = False
        self._free = list(reversed(range(geometry.slots)))
        self._reading: int | None = None
        self._last_read = -1
        self._leases: dict[int, _Lease] = {}
        self._counts: dict[int, int] = {}
        # A lease can end anywhere, in any thread, so its callback does no more than append here.
        self._ended: deque[_Lease] = deque()

    def pin_for_cuda(self) -> None:
        """Pin the ring, once. It stays pinned while it or any of its batches is in use."""
        if self._has_tried_pinning:
            return
        self._has_tried_pinning, view = True, self._mapping.view
        try:
            unpin = pin_for_cuda(self._mapping.address, len(view))
        except OSError as error:
            log.warning("Batches are copied from memory that is not pinned, since %s.", error)
            return
        # The newest finalizer runs first, so this comes before the unmapping.
        weakref.finalize(view.obj, _unpin, unpin, self._owner).atexit = False

    @property
    def leases(self) -> int:
        self._collect()
        return len(self._counts)

    def leases_besides(self, batches: int) -> int:
        """The slots that are leased by others than the last so many batches, which share a slot."""
        return self.leases - (0 < self._counts.get(self._last_read, 0) <= batches)

    def take_free(self) -> int | None:
        """A slot that no batch points into, if there is one."""
        self._collect()
        return self._free.pop() if self._free else None

    def take_back(self, slot: int) -> None:
        """No more will be read from a slot. It is free once its leases have ended."""
        if self._reading == slot:
            self._reading = None
        if slot not in self._counts:
            self._free.append(slot)

    def read(self, slot: int, offset: int, size: int) -> Bytes:
        """The base array of a batch. Its bytes do not change for as long as it lives."""
        self._reading = self._last_read = slot
        start = slot * self.geometry.slot_bytes + offset
        # From the mapping itself: NumPy would skip over a base that is a slice of another array.
        base = np.frombuffer(self._mapping.view, np.uint8, size, start)
        counts = self._counts
        if slot not in counts and self.leases >= self._most_held:
            return _aligned_copy(base)
        lease = _Lease(base, self._ended.append)
        lease.start, lease.size = start, size
        self._leases[id(lease)] = lease
        counts[slot] = counts.get(slot, 0) + 1
        return base

    def retire(self) -> None:
        """Free all pages but those of living batches, which are freed as each batch dies."""
        alive = [(x, base) for x in list(self._leases.values()) if (base := x()) is not None]
        # Filled before any finalizer exists, since each one frees all that `living` lacks.
        living = {lease.start: lease.start + lease.size for lease, _ in alive}
        for lease, base in alive:
            remains = (self._mapping, living, lease.start, self._owner)
            weakref.finalize(base, _release, *remains).atexit = False
        _release(self._mapping, living, -1, self._owner)

    def _collect(self) -> None:
        while self._ended:
            lease = self._leases.pop(id(self._ended.popleft()))
            slot = lease.start // self.geometry.slot_bytes
            self._counts[slot] -= 1
            if not self._counts[slot]:
                del self._counts[slot]
                if slot != self._reading:
                    self._free.append(slot)


def _release(mapping: Mapping, living: dict[int, int], dead: int, owner: int) -> None:
    if os.getpid() != owner:
        return  # The pages are the parent's too.
    living.pop(dead, None)
    free_from, end = 0, len(mapping.view)
    for start, stop in [*sorted(living.copy().items()), (end, end)]:
        if not mapping.punch(free_from, start) and living:
            _kept_whole.add(mapping)
        free_from = stop


def _unpin(unpin: Callable[[], None], owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):  # CUDA has shut down, and has undone it itself.
            unpin()


def _aligned_copy(source: Bytes) -> Bytes:
    memory = np.empty(len(source) + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    copy = memory[start : start + len(source)]
    copy[:] = source
    return copy
