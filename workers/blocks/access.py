"""Reading the bytes of blocks, wherever they lie.

A job's blocks are numbered. A row is named by a code (see `order.indices`), and a byte by an
*address*: its block's number, shifted by `ADDRESS_SHIFT`, plus its offset in the block.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shmloader.order.indices import BLOCK_SHIFT, ROW_MASK, Integers, starts_of, write_row_codes
from shmloader.protocol.batches import WindowRows
from shmloader.protocol.blocks import WORD_BYTES
from shmloader.protocol.recipe import RowRange

from ..native import kernels
from ..native.kernels import Bytes, Sums

ADDRESS_SHIFT = 38
OFFSET_MASK = (1 << ADDRESS_SHIFT) - 1
#: The filler with which `copy_runs` counts in bytes.
BYTE = np.zeros((), np.uint8)

_T = TypeVar("_T")
_ranges = msgspec.msgpack.Decoder(list[RowRange])

#: Gives the codes of a window's rows from a first place up to an end.
Permutation = Callable[[int, int], Integers]


class Blocks(abc.ABC):
    """`rows` has each block's count of rows, at least for the blocks of the running task."""

    rows: Integers
    #: For the trainer's log. The supervisor passes on those of the arena's blocks.
    warnings: Mapping[str, None] = {}
    _memory: Bytes
    _sums: Sums = np.empty(0, np.uint32)
    #: So many blocks can be in `_memory` at once.
    _capacity = 1 << 62
    #: Whether reading is likely to wait for a disk.
    _is_cold = False

    def run(self, task: Callable[[], _T], *, is_retry: bool) -> _T:
        """Run a task, and again if it meets damage. It `is_retry` if a worker has died over it."""
        return task()

    def finish(self, early: Sequence[RowRange]) -> None:
        """A task has written its batches. `early` are the ranges to decode for later ones."""
        return

    def rest(self) -> None:
        """No task has come for a while."""
        return

    def close(self) -> None:
        return

    @abc.abstractmethod
    def enter(self, window: WindowRows, blocks: Integers, allocations: bytes) -> None:
        """The running task reads this window. `allocations` are those of its `Placement`."""

    @abc.abstractmethod
    def shared_permutation(self, window: WindowRows, allocations: bytes) -> Permutation | None:
        """That of a window which is too large for each worker to compute its own."""

    @abc.abstractmethod
    def _bases(self, names: Integers, shift: int) -> Integers:
        """Where each block starts in `_memory`; true at least for those in `names >> shift`."""

    def gather(
        self,
        codes: Integers,
        record_bytes: int,
        fields: Sequence[tuple[int, int, int]],
        out: Bytes,
        batch_bytes: int,
    ) -> None:
        """See `kernels.gather`."""
        step = max(1, self._capacity // len(codes))
        for first in range(0, codes.shape[1], step):
            part = np.ascontiguousarray(codes[:, first : first + step])
            moved = [(offset, width, place + first * width) for offset, width, place in fields]
            bases = self._bases(part, BLOCK_SHIFT)
            if self._is_cold:
                places = bases[part >> BLOCK_SHIFT] + (part & ROW_MASK) * record_bytes
                self._announce(places.ravel(), np.full(part.size, record_bytes))
            kernels.gather(
                self._memory, bases, part, record_bytes, moved, out, batch_bytes, self._sums
            )

    def copy_runs(
        self, addresses: Integers, lengths: Integers, filler: NDArray[Any], out: Bytes
    ) -> None:
        """See `kernels.copy_runs`."""
        for first in range(0, len(addresses), self._capacity):
            part, counts = (a[first : first + self._capacity] for a in (addresses, lengths))
            real = part >= 0
            bases = self._bases(part[real], ADDRESS_SHIFT)
            places = np.where(real, bases[part >> ADDRESS_SHIFT] + (part & OFFSET_MASK), -1)
            if self._is_cold:
                self._announce(places[real], counts[real] * filler.itemsize)
            kernels.copy_runs(self._memory, places, counts, filler, out, self._sums)
            out = out[int(counts.sum()) * filler.itemsize :]

    def read(self, addresses: Integers, sizes: Integers) -> Bytes:
        """These ranges, joined, in private memory."""
        out = np.empty(int(sizes.sum()), np.uint8)
        if len(out):
            self.copy_runs(addresses, sizes, BYTE, out)
        return out

    def shifts(self, addresses: Integers) -> Integers | None:
        """What makes each address a place for `take`; None if they must be read with `read`."""
        if len(addresses) > self._capacity or self._is_cold:
            return None
        bases = self._bases(addresses, ADDRESS_SHIFT)
        return np.asarray(bases[addresses >> ADDRESS_SHIFT] - (addresses & ~OFFSET_MASK))

    def words(self, addresses: Integers, count: int = 1) -> Integers:
        """So many int64 values from each address, as `[address, value]`."""
        sizes = np.full(len(addresses), count * WORD_BYTES)
        return self.read(addresses, sizes).view(np.int64).reshape(-1, count)

    def take(self, places: Integers, sizes: Integers) -> Bytes:
        """See `kernels.take_runs`."""
        return kernels.take_runs(self._memory, places, sizes, self._sums)

    def _announce(self, places: Integers, sizes: Integers) -> None:
        """A hint that these ranges of `_memory` are about to be read."""
        return


class ArenaBlocks(Blocks):
    """A block may be read only during a task that names its window."""

    def __init__(self, arena: Bytes, count: int) -> None:
        self._memory = arena
        self._offsets = np.zeros(count, np.int64)
        self.rows = np.zeros(count, np.int64)

    @classmethod
    def of(cls, contents: list[Bytes]) -> "ArenaBlocks":
        """Blocks in private memory, which may be read at any time."""
        blocks = cls(np.concatenate(contents) if contents[1:] else contents[0], len(contents))
        blocks._offsets = starts_of(np.array([len(each) for each in contents]))
        return blocks

    def enter(self, window: WindowRows, blocks: Integers, allocations: bytes) -> None:
        self._offsets[blocks] = np.frombuffer(allocations, np.int64)[: 2 * len(blocks) : 2]
        self.rows[blocks] = window.rows

    def shared_permutation(self, window: WindowRows, allocations: bytes) -> Permutation | None:
        if not (last := np.frombuffer(allocations, np.int64)[2 * len(window.blocks) :].tolist()):
            return None
        codes = self._memory[last[0] : last[0] + last[1]].view(np.int64)
        return lambda start, stop: codes[start:stop]

    def _bases(self, names: Integers, shift: int) -> Integers:
        return self._offsets


def ranges_of(window: WindowRows) -> list[RowRange]:
    """Those of its blocks, where they do not lie in the arena."""
    return _ranges.decode(window.ranges)


def range_of_rows(row_range: RowRange, numbers: Integers) -> RowRange:
    """A range that stands for these single rows of the same file."""
    start, stop = int(numbers.min()), int(numbers.max()) + 1
    return replace(row_range, group=-1, first_row=0, start=start, stop=stop, rows=len(numbers))


def write_permutation(window: WindowRows, out: Bytes) -> None:
    codes = out[: WORD_BYTES * window.count].view(np.int64)
    write_row_codes(window.blocks, window.rows, window.skip, b"", codes)
    if window.key:
        kernels.shuffle(window.key, codes)


class Reader:
    """Reads on from each of some addresses. Nothing else may be read between its calls, since that
    can move the blocks."""

    def __init__(self, blocks: Blocks, addresses: Integers) -> None:
        self._blocks, self._shifts = blocks, blocks.shifts(addresses)
        self._places = addresses + (0 if self._shifts is None else self._shifts)

    def take(self, sizes: Integers) -> Bytes:
        """The next so many bytes of each, joined."""
        if self._shifts is None:
            return self._blocks.read(self.skip(sizes), sizes)
        return self._blocks.take(self._places, sizes)

    def skip(self, sizes: Integers) -> Integers:
        """Pass over so many bytes of each, and give their addresses."""
        places, self._places = self._places, self._places + sizes
        return places if self._shifts is None else places - self._shifts
