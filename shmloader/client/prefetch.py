"""Keeps a ring full from the trainer's position on, over one connection.

The supervisor knows no position: each `FillSlot` names its slot and its rows, and is answered once.
So a seek only cancels some of those, and a lost supervisor only takes a new `Prefetcher`.
"""

import itertools
import os
from collections import deque
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from shmloader.dataset.dataset import Dataset
from shmloader.errors import LostEntryError, MemoryBudgetError, TransformError
from shmloader.order.indices import BLOCK_SHIFT, ROW_MASK
from shmloader.order.sampler import WindowId
from shmloader.protocol import messages
from shmloader.protocol.batches import BatchLayout, Written
from shmloader.text import shown

from .connection import Connection, Counters
from .job import Job, ahead_items, geometry, least_geometry
from .ring import Reader, Ring

_MOST_FILES = 32
_MOST_ROWS = 256
_MOST_READY = 32
_TASK_SECONDS = 0.005
_TIMED_RUNS = 8
#: The trainer waits for all of the first run, so that is shorter.
_FIRST_RUN_PARTS = 8
_GROWTH = 1.25
_REFRESHES_A_HORIZON = 8


_written = msgspec.msgpack.Decoder(Written)


@dataclass(slots=True)
class _PendingRun:
    slot: int
    start: int
    count: int
    windows: list[WindowId]
    stale: bool = False
    returned: messages.Returned | None = None


class Prefetcher:
    """Every call is given the connection that the first was given.

    Attributes:
        batch_bytes: What a batch is expected to take. It rises when one takes more.
    """

    def __init__(
        self,
        job: Job,
        pool: messages.Welcome,
        prefetch: int | None,
        counters: Counters,
        batch_bytes: int,
    ) -> None:
        self.ring: Ring | None = None
        self.batch_bytes = batch_bytes
        self._job, self._pool, self._prefetch, self._counters = job, pool, prefetch, counters
        # `_queue` covers batches `_head` to `_tail`; `_batches` is what is left of its first run.
        self._head = self._tail = -1
        self._queue: deque[_PendingRun] = deque()
        self._batches: deque[tuple[int, Reader]] = deque()
        self._unreturned: dict[int, _PendingRun] = {}
        self._reader: Reader | None = None
        self._windows: dict[WindowId, int] = {}
        self._numbers = itertools.count()
        self._ahead_items = ahead_items(job.order, pool.workers, is_remote=job.open.is_remote)
        self._refresh_at = 0
        self._singly_until = 0
        self._runs_seen = 0
        self._batch_seconds = 0.0

    def attach(self, connection: Connection) -> Ring:
        """Get a ring for the job's batches: a roomy one if possible, else the least that works."""
        job, pool = self._job, self._pool
        self._cancel(connection)
        while self._unreturned:
            self._note_return(connection.wait(messages.Returned))
        self.retire()
        roomy = int(self.batch_bytes * _GROWTH) if job.varies else self.batch_bytes
        need, steps = job.need_bytes, max(job.order.full_steps, 4)
        for shape in (
            geometry(roomy, steps, need, pool.memory_bytes, pool.workers, self._prefetch),
            least_geometry(self.batch_bytes, self._prefetch),
        ):
            connection.put(messages.Attach(shape.slots, shape.slot_bytes))
            if (failure := connection.wait(messages.Attached).failure) is None:
                fd = connection.take_fd()
                try:
                    self.ring = Ring(fd, shape)
                except OSError as error:
                    raise MemoryBudgetError(
                        f"This process {error.strerror}; raise ulimit -v"
                    ) from None
                finally:
                    os.close(fd)
                return self.ring
        assert failure is not None
        raise failure.error()

    def retire(self) -> None:
        ring, self.ring = self.ring, None
        if ring is not None:
            ring.retire()

    def take_ready(self, connection: Connection, index: int, size: int) -> list[dict[str, Any]]:
        """Batch `index` if that takes no wait, and more of its run, up to `size` bytes in all."""
        if index != self._head or not self._queue:
            return []
        while self._queue[0].returned is None and (returned := connection.poll(messages.Returned)):
            self._note_return(returned)
        if not (self._batches or self._unpack(connection, self._queue[0])):
            return []
        fitting = size // max(self._batches[0][1].layout.size, 1)
        count = max(1, min(len(self._batches), fitting, _MOST_READY))
        self._counters.leases = self.ring.leases if self.ring else 0
        return [self.take(connection, index + number) for number in range(count)]

    def peek(self, connection: Connection, index: int) -> BatchLayout:
        self._wait_for(connection, index)
        return self._batches[0][1].layout

    def take(self, connection: Connection, index: int) -> dict[str, Any]:
        """Batch `index`, as NumPy and Arrow arrays that stay valid for as long as they live."""
        if index != self._head or not self._batches:
            self._wait_for(connection, index)
        ring, slot = self.ring, self._queue[0].slot
        assert ring is not None
        offset, reader = self._batches.popleft()
        batch = reader(ring.read(slot, offset, reader.layout.size))
        self._head = index + 1
        if not self._batches:
            self._queue.popleft()
            ring.take_back(slot)
            if self._prefetch != 0:
                self._request_runs(connection, ring, may_wait=False)
        return batch

    def _wait_for(self, connection: Connection, index: int) -> None:
        if index != self._head:
            self._singly_until = 0
            self._seek(connection, index)
        while not self._batches:
            ring = self.ring or self.attach(connection)
            if not self._queue or len(self._queue) < ring.geometry.ahead:
                self._request_runs(connection, ring, may_wait=not self._queue)
            if not self._queue or self._queue[0].returned is None:
                self._note_return(connection.wait(messages.Returned))
            elif not self._unpack(connection, self._queue[0]):
                self._handle_failure(connection, self._queue[0], ring)

    def _seek(self, connection: Connection, index: int) -> None:
        self._cancel(connection)
        self._head = self._tail = self._refresh_at = index

    def _cancel(self, connection: Connection) -> None:
        for pending in self._queue:
            pending.stale = True
            if pending.returned is not None and self.ring is not None:
                self.ring.take_back(pending.slot)
        if self._unreturned:
            connection.put(messages.Cancel())
        self._queue.clear()
        self._batches.clear()
        self._tail = self._head

    def _note_return(self, returned: messages.Returned) -> None:
        pending = self._unreturned.pop(returned.slot)
        pending.returned = returned
        if pending.stale and self.ring is not None:
            self.ring.take_back(pending.slot)

    def _unpack(self, connection: Connection, pending: _PendingRun) -> bool:
        """Make a returned run's batches the next to be taken, if it has any."""
        if pending.returned is None or not pending.returned.result:
            return False
        written, offset = _written.decode(pending.returned.result), 0
        for text in written.warnings:
            connection.on_notice(messages.Notice(text, once=True))
        for layout, count in written.layouts:
            if self._reader is None or self._reader.layout != layout:
                self._reader = Reader(layout)
            stop = offset + count * layout.size
            self._batches.extend(
                zip(range(offset, stop, layout.size), itertools.repeat(self._reader))
            )
            offset = stop
        if written.layouts:
            self._runs_seen += 1
            self._batch_seconds = max(written.seconds / pending.count, 0.75 * self._batch_seconds)
        return bool(written.layouts)

    def _handle_failure(self, connection: Connection, pending: _PendingRun, ring: Ring) -> None:
        """Deal with a run that failed or did not fit, and ask for it again."""
        assert pending.returned is not None
        failure, result = pending.returned.failure, pending.returned.result
        self._seek(connection, pending.start)
        written = _written.decode(result) if result else Written([], 0.0)
        need = written.need_bytes
        if need <= ring.geometry.slot_bytes:
            self.batch_bytes = max(self.batch_bytes, need)
        # A lost entry is made again, and so is no batch's fault.
        if pending.count > 1 and (failure is None or not failure.is_a(LostEntryError)):
            # The fault may be a later batch's, and the error belongs to that one.
            self._singly_until = pending.start + pending.count
        elif need > ring.geometry.slot_bytes:
            self._grow(connection, need)
        elif written.failure is not None:
            connection.flush()
            rows = describe_failed_rows(
                self._job.index, written.failed_rows, whole=not written.singles_out
            )
            raise written.failure.error().with_message(f"{written.failure.message}\n{rows}")
        elif failure is not None:
            if not failure.is_a(TransformError):
                # So that another try reads the files again.
                self._forget(connection, list(self._windows))
            connection.flush()
            raise failure.error()

    def _grow(self, connection: Connection, batch_bytes: int) -> None:
        earlier = self.batch_bytes
        try:
            self.batch_bytes = batch_bytes
            self.attach(connection)
        except BaseException:
            self.batch_bytes = earlier  # Or one batch over the budget would bar all others.
            raise

    def _request_runs(self, connection: Connection, ring: Ring, *, may_wait: bool) -> None:
        """Only the batch that the trainer waits for `may_wait` for the counts of a stream."""
        job = self._job
        most = ring.geometry.ahead
        # Work on a stream's later rows would hold up its first batch.
        is_starting = job.index.is_streamed and not self._runs_seen
        if self._prefetch == 0 or is_starting:
            most = 1
        elif job.has_transform and not self._runs_seen:
            most = min(most, self._pool.workers)  # Its batches may turn out not to fit.
        while len(self._queue) < most:
            start = self._tail
            count = min(self._run_length(ring), job.longest_run(start))
            if not job.is_ready(start, count):
                if self._queue or not may_wait:
                    break
                count = 1
            if (slot := ring.take_free()) is None:
                break
            try:
                run, windows = job.run(start, count)
            except BaseException:
                ring.take_back(slot)
                raise
            numbers = [self._declare(connection, window) for window in windows]
            if job.stored_windows and (early := job.stored_windows.begin_run(windows, count)):
                run = replace(run, early=list(itertools.chain(*early.values())))
                windows += early
            steps = (
                f"step {run.step}" if count == 1 else f"steps {run.step} to {run.step + count - 1}"
            )
            label = f"epoch {run.epoch}, {steps}"
            progress = self._counters.progress(ring.leases)
            connection.put(messages.FillSlot(slot, numbers, messages.encode(run), label, progress))
            self._unreturned[slot] = pending = _PendingRun(slot, start, count, windows)
            self._queue.append(pending)
            self._tail = start + count
        if self._head >= self._refresh_at and not is_starting:
            self._look_ahead(connection)
        connection.flush()

    def _run_length(self, ring: Ring) -> int:
        if self._tail < self._singly_until:
            return 1
        length = max(1, min(ring.geometry.run, ring.geometry.slot_bytes // self.batch_bytes))
        if not self._queue and not self._runs_seen:
            length = -(-length // _FIRST_RUN_PARTS)
        if not self._job.may_be_slow:
            return length
        # Slow batches go one by one, so that they spread evenly over the workers.
        if self._runs_seen < _TIMED_RUNS:
            return 1
        return max(1, min(length, int(_TASK_SECONDS / max(self._batch_seconds, 1e-6))))

    def _look_ahead(self, connection: Connection) -> None:
        order = self._job.order
        wanted = self._job.ahead(self._head, self._ahead_items)
        if stored := self._job.stored_windows:
            runs = [*self._queue, *self._unreturned.values()]
            stored.keep_only((window for pending in runs for window in pending.windows), wanted)
        else:
            for window in wanted:
                self._declare(connection, window)
        needed = set(wanted).union(*(pending.windows for pending in self._queue))
        self._forget(connection, [window for window in self._windows if window not in needed])
        steps = order.batches_within(self._head, self._ahead_items) // _REFRESHES_A_HORIZON
        self._refresh_at = self._head + max(1, steps)

    def _declare(self, connection: Connection, window: WindowId) -> int:
        if window not in self._windows:
            self._windows[window] = number = next(self._numbers)
            connection.put(self._job.declare(number, window))
        return self._windows[window]

    def _forget(self, connection: Connection, windows: list[WindowId]) -> None:
        if windows:
            connection.put(messages.Forget([self._windows.pop(window) for window in windows]))


def describe_failed_rows(dataset: Dataset, failed_rows: bytes, *, whole: bool = True) -> str:
    """Which rows of which files a failed batch held. Each file counts from 0."""
    codes = np.unique(np.frombuffer(failed_rows, np.int64))
    by_file: dict[bytes, list[str]] = {}
    for code in codes[:_MOST_ROWS].tolist():
        row_range, row = dataset.row_range(code >> BLOCK_SHIFT), code & ROW_MASK
        if len(by_file) == _MOST_FILES and row_range.file.path not in by_file:
            break
        first, count = row_range.first_row + row_range.start, row_range.stop - row_range.start
        # A block does not say which rows the filter left out.
        is_known = row != ROW_MASK and row_range.rows == count
        place = str(first + row) if is_known else f"some of {first} to {first + count - 1}"
        place += " and of the rest of their series" if row_range.cut else ""
        by_file.setdefault(row_range.file.path, []).append(place)
    lines = [
        f"  {shown(os.fsdecode(path))}: {', '.join(dict.fromkeys(places))}"
        for path, places in by_file.items()
    ]
    if more := len(codes) - sum(map(len, by_file.values())):
        lines.append(f'  and {more:,} more; add "_file" and "_row" to columns to see them all')
    return "\n".join(["The batch holds these rows:" if whole else "In these rows:", *lines])
