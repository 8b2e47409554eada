"""The one owner of what a client holds outside itself: its link, its ring and its counters.

A session lets go of all that when it is closed or collected, and in a forked child. Making a client
also disconnects this process's other sessions, but for the few that were used last, so that
forgotten ones cost no memory or descriptor even while they are referenced. A disconnected session
connects again when it is next used.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from shmloader.cache.store import Store, with_repair
from shmloader.errors import ClosedError, DataError, MemoryBudgetError, ShmloaderError, SpecError
from shmloader.protocol import messages
from shmloader.protocol.batches import BatchLayout
from shmloader.system.limits import PoolSettings, allowed_descriptors

from .background import Background
from .connection import Connection, Counters, Link, PoolWorkers
from .job import Job
from .outputs import Batch, NumpyOutput
from .prefetch import Prefetcher

_T = TypeVar("_T")


#: So many stay connected when a client is made, that one included.
RECENT_CLIENTS = 4
#: Clients that are used in turn stay connected up to this number, so that they keep their prefetch.
CONNECTED_CLIENTS = 128
_DESCRIPTORS_A_CLIENT = 4
_ROOMY_SHARE = 0.875


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_lock = threading.RLock()


class Session:
    """All but `finish`, `close`, `disconnect_if_idle` and `disown` are called through `guard`."""

    def __init__(
        self,
        target: str | PoolSettings,
        hello: messages.Hello,
        output: NumpyOutput,
        prefetch: int | None,
        store: Store,
    ) -> None:
        self.store = store
        self.guard = Guard()
        self.output = output
        self.counters = Counters()
        self.used_at = time.perf_counter()
        self._link = Link(target, hello, self.counters)
        self.workers = PoolWorkers(self._link)
        self.background = Background(self.workers, target, hello)
        self._prefetch = prefetch
        self._job: Job | None = None
        self._batch_bytes = 0
        self._prefetcher: Prefetcher | None = None
        # The serial of the connection that the prefetcher's requests went out on.
        self._serial = 0
        # The batches that were moved to the device ahead of their time, by index; and where to.
        self._early: dict[int, Batch] = {}
        self._early_place: object = None
        _disconnect_others(self, keep=RECENT_CLIENTS - 1)
        with _lock:
            _sessions.add(self)

    def start(self, job: Job) -> None:
        """Change to another job. If the pool refuses it, the earlier one stays."""
        if self._job is not None:
            self._disconnect()
        earlier = self._job, self._batch_bytes
        self._job, self._batch_bytes, self._early = job, job.batch_bytes, {}
        try:
            # A job that barely fits would be left with a ring too small to keep its workers busy.
            is_tight = (
                job.needs_all_blocks and job.need_bytes > _ROOMY_SHARE * self.workers.memory_bytes
            )
            self._job = (is_tight and job.from_store()) or job
            try:
                self._attach()
            except MemoryBudgetError:
                if not self._turn_to_store():
                    raise
        except BaseException:
            self._disconnect()
            self._job, self._batch_bytes = earlier
            raise

    def take(self, index: int) -> Batch:
        output, batch = self.output, self._early.pop(index, None)
        if batch is None or self._early_place != output.default_place():
            self._early = {}
            batch = output.convert(self._wait(Prefetcher.take, index))
        else:
            self.used_at = time.perf_counter()
            self.store.renew()
        output.hand_over(batch)
        if output.early_bytes and index + 1 not in self._early:
            self._convert_early(index + 1)
        return batch

    def peek(self, index: int) -> BatchLayout:
        return self._wait(Prefetcher.peek, index)

    def set_delivered(self, batches: int, rows: int) -> None:
        """The trainer has now been given so many in all."""
        self.counters.batches, self.counters.rows = batches, rows

    def let_go(self, keep_index: int | None = None) -> None:
        """Drop the batches that were moved to the device early, unless the next is among them."""
        if keep_index not in self._early:
            self._early = {}
        self.output.collect()

    def status(self) -> tuple[messages.PoolStatus, messages.ClientStatus]:
        """The pool's, and this client's within it."""
        pool = self._run(Connection.status)
        return pool, next(c for c in pool.clients if c.id == self._link.welcome.client)

    def ring_use(self) -> tuple[int, int]:
        """The slots that the trainer's batches hold, and all slots."""
        # An interrupt may have left the ring of a lost connection half updated.
        is_current = self._serial == self._link.serial
        ring = self._prefetcher.ring if self._prefetcher and is_current else None
        if ring is None:
            return 0, 0
        # Counting leases frees slots, so an interrupt in it must cost the connection too.
        return self._link.run(lambda _: ring.leases_besides(len(self._early))), ring.geometry.slots

    @property
    def is_connected(self) -> bool:
        return self._link.connection is not None or self._prefetcher is not None

    def finish(self) -> None:
        """Close, after the tasks that write to the store: its folder may be deleted next."""
        self.guard.closed = True
        try:
            self.background.close(waits=True)
            if self._job is not None and self._job.recipe.store is not None:
                self.guard.if_idle(self._link.leave)
        finally:
            self.close()

    def close(self) -> None:
        """Never waits. If the client is at work elsewhere, that call disconnects it afterwards."""
        self.guard.closed = self._link.closed = True
        self.background.close()
        self.store.release()
        self.disconnect_if_idle()

    def disconnect_if_idle(self) -> None:
        def disconnect() -> None:
            self.let_go()
            self._disconnect()

        self.guard.if_idle(disconnect)

    def disown(self) -> None:
        """In a forked child: close this copy of the socket, and touch nothing of the parent's."""
        self.guard.disown()
        self.background.disown()
        self._link.closed, self._prefetcher = True, None
        self._link.drop()

    def _attach(self) -> None:
        assert self._job is not None
        self._run(lambda connection: self._prefetcher_on(connection).attach(connection))
        self._job.settle_in_store(self.workers)

    def _turn_to_store(self) -> bool:
        """Blocks do not fit memory, so go on from the store. False if the job may not."""
        earlier = self._job
        if earlier is None or (stored := earlier.from_store()) is None:
            return False
        self._disconnect()
        self._job = stored
        try:
            self._attach()
        except BaseException:
            self._disconnect()
            self._job = earlier
            raise
        return True

    def _restore(self) -> None:
        assert self._job is not None
        self._job.index.restore()

    def _convert_early(self, index: int) -> None:
        """A transfer is asynchronous, so it runs beside the trainer's step with no thread.

        Each step leaves the processor's caches cold, and starting a transfer then takes several
        times as long. So those of many small batches are started together.
        """
        prefetcher, output = self._prefetcher, self.output
        if prefetcher is None or prefetcher.ring is None or self._serial != self._link.serial:
            return
        if output.transfers and output.pins:
            prefetcher.ring.pin_for_cuda()
        ready = self._link.attempt(lambda c: prefetcher.take_ready(c, index, output.early_bytes))
        self._early, self._early_place = {}, output.default_place()
        # An error is raised again when its own batch is due.
        with contextlib.suppress(SpecError, DataError):
            self._early = dict(enumerate(output.convert_all(ready), index)) if ready else {}

    def _wait(self, action: Callable[[Prefetcher, Connection, int], _T], index: int) -> _T:
        def run(connection: Connection) -> _T:
            prefetcher = self._prefetcher_on(connection)
            counters.leases = prefetcher.ring.leases if prefetcher.ring else 0
            return action(prefetcher, connection, index)

        counters = self.counters
        counters.waiting_since = started = time.perf_counter()
        self.store.renew()
        try:
            while True:
                try:
                    return with_repair(lambda: self._run(run), self._restore)
                except MemoryBudgetError:
                    if not self._turn_to_store():
                        raise
        finally:
            counters.waiting_since = None
            self.used_at = time.perf_counter()
            counters.wait_seconds += self.used_at - started

    def _run(self, action: Callable[[Connection], _T]) -> _T:
        """Run `action` through the link. If memory is short, this process's other clients yield."""
        if self._link.connection is None:
            _make_room_to_connect(self)
        try:
            return self._link.run(action)
        except MemoryBudgetError:
            if not _disconnect_others(self, keep=0):
                raise
        self._link.run(Connection.status)  # By its reply, the supervisor has seen them go.
        return self._link.run(action)

    def _prefetcher_on(self, connection: Connection) -> Prefetcher:
        """A new connection knows nothing of the job, so it gets a new prefetcher and ring."""
        if self._prefetcher is not None and self._serial == self._link.serial:
            return self._prefetcher
        job, pool = self._job, self._link.welcome
        assert job is not None
        self._retire()
        if job.has_transform:
            self._link.check_environment()
        connection.put(job.open)
        self._serial = self._link.serial
        self._prefetcher = Prefetcher(job, pool, self._prefetch, self.counters, self._batch_bytes)
        return self._prefetcher

    def _retire(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            self._batch_bytes = prefetcher.batch_bytes
            prefetcher.retire()

    def _disconnect(self) -> None:
        self._link.drop()
        self._retire()


class Guard:
    """Lets one call at a time work on a client, and none once it is closed."""

    def __init__(self) -> None:
        self.closed = False
        self._lock = threading.RLock()
        self._busy = False
        self._forked = False

    def check_open(self) -> None:
        if self._forked:
            raise ClosedError(
                "This client belongs to the process that this one was forked from; "
                "make a new client in the child"
            )
        if self.closed:
            raise ClosedError("This client is closed; make a new one")

    def call(self, action: Callable[..., _T], *arguments: Any) -> _T:
        """Run `action` as the only work on this client."""
        with self._lock:
            if self.closed:
                self.check_open()
            if self._busy:
                raise ShmloaderError(
                    "The client was used from a signal handler in the middle of another call; "
                    "there, use only state_dict() and close()",
                    code="reentered",
                )
            try:
                self._busy = True
                return action(*arguments)
            finally:
                self._busy = False

    def if_idle(self, action: Callable[[], None]) -> None:
        """Run `action` unless the client is at work, even if it is closed. Never waits."""
        if self._lock.acquire(blocking=False):
            try:
                if not self._busy:
                    action()
            finally:
                self._lock.release()

    def disown(self) -> None:
        """In a forked child, where the thread that holds the lock may not exist."""
        self._lock = threading.RLock()
        self._forked = self.closed = True


def _make_room_to_connect(own: Session) -> None:
    room = allowed_descriptors() // _DESCRIPTORS_A_CLIENT
    _disconnect_others(own, keep=min(CONNECTED_CLIENTS, room) - 1)


def _disconnect_others(own: Session, keep: int) -> bool:
    """Disconnect all but the `keep` sessions used last. Says whether there were any."""
    with _lock:
        others = [session for session in _sessions if session is not own and session.is_connected]
    others.sort(key=lambda session: session.used_at, reverse=True)
    for session in others[keep:]:
        session.disconnect_if_idle()
    return len(others) > keep


def _disown_all() -> None:
    global _lock
    _lock = threading.RLock()
    for session in list(_sessions):
        session.disown()


os.register_at_fork(after_in_child=_disown_all)
