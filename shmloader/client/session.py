"""What a client holds outside itself (a connection and a ring), and when it lets go of them.

It lets go on `close`, on garbage collection, in a forked child, and when it is *parked*: making a
client disconnects all but the few that were used last, so that forgotten ones cost nothing even
while they are referenced. A parked client reconnects when it is next used.
"""

import os
import resource
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import ClosedError, MemoryBudgetError, ServiceError, ShmloaderError
from ..ipc import messages
from ..ipc.origin import python_environment
from .connection import Connection
from .feed import Feed
from .job import Job
from .link import Link

UNPARKED_CLIENTS = 4
#: Clients that are used in turn stay connected up to this number, so that they keep their prefetch.
CONNECTED_CLIENTS = 128
_DESCRIPTORS_A_CLIENT = 4

_T = TypeVar("_T")
_sessions: weakref.WeakSet["Session"] = weakref.WeakSet()
_sessions_lock = threading.RLock()


class Session:
    """All but `guarded`, `close`, `park` and `disown` must be called through `guarded`.

    Attributes:
        on_park: Drops what else the client holds, such as a batch moved to a device early.
    """

    def __init__(self, link: Link, prefetch: int | None) -> None:
        self.link = link
        self.lock = threading.RLock()
        self.batches = self.rows = 0
        self.wait_seconds = 0.0
        self.on_park: weakref.WeakMethod[Callable[[], None]] | None = None
        self._prefetch = prefetch
        self._job: Job | None = None
        self._feed: Feed | None = None
        self._busy = False
        self._forked = False
        self._used_at = time.perf_counter()
        self._waiting_since: float | None = None
        link.progress = self.progress
        _park_others(self, keep=UNPARKED_CLIENTS - 1)
        with _sessions_lock:
            _sessions.add(self)

    def check_open(self) -> None:
        if self._forked:
            raise ClosedError(
                "This client belongs to the process that this one was forked from; "
                "make a new client in the child"
            )
        if self.link.closed:
            raise ClosedError("This client is closed; make a new one")

    def guarded(self, action: Callable[..., _T], *arguments: Any) -> _T:
        """Run `action` as the only work on this client."""
        with self.lock:
            if self.link.closed:
                self.park()  # A `close` in another thread may have found the lock taken.
                self.check_open()
            if self._busy:
                raise ShmloaderError(
                    "The client was used from a signal handler in the middle of another call; "
                    "there, use only state_dict() and close()"
                )
            try:
                self._busy = True
                return action(*arguments)
            finally:
                self._busy = False
                if self.link.closed:
                    self.park()

    def start(self, job: Job) -> None:
        """Change to another job. If the pool refuses it, the earlier one stays."""
        earlier = self._job
        if earlier is not None:
            self._disconnect()
        self._job = job
        try:
            self._run(lambda connection: self._connected(connection).attach())
        except BaseException:
            self._job = earlier
            self._disconnect()
            raise

    def take(self, index: int) -> dict[str, Any]:
        return self._wait(Feed.take, index)

    def peek(self, index: int) -> Any:
        return self._wait(Feed.peek, index)

    def take_if_ready(self, index: int) -> dict[str, Any] | None:
        feed = self._feed
        if feed is None or feed.connection is not self.link.connection:
            return None
        return self.link.attempt(lambda: feed.take(index) if feed.is_ready(index) else None)

    def status(self) -> messages.PoolStatus:
        return self._run(Connection.status)

    def progress(self) -> messages.Progress:
        waited = self.wait_seconds
        if self._waiting_since is not None:
            waited += time.perf_counter() - self._waiting_since
        return messages.Progress(self.batches, self.rows, self.ring_use()[0], waited)

    def ring_use(self) -> tuple[int, int]:
        """Leases and slots. It frees slots, so it too must run through the link."""
        ring = self._feed and self._feed.ring
        return (ring.leases, ring.geometry.slots) if ring else (0, 0)

    def close(self) -> None:
        """Never waits. If the client is at work elsewhere, that call finishes the closing."""
        self.link.closed = True
        self.link.progress = messages.Progress  # Or the two would keep each other alive.
        self.park()

    def park(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                if not self._busy:
                    if self.on_park is not None and (let_go := self.on_park()) is not None:
                        let_go()
                    self._disconnect()
            finally:
                self.lock.release()

    def disown(self) -> None:
        """In a forked child: close this copy of the socket, and touch nothing of the parent's."""
        self.lock = threading.RLock()
        self._forked = self.link.closed = True
        self._feed = None
        self.link.drop()

    def _wait(self, action: Callable[[Feed, int], _T], index: int) -> _T:
        self._waiting_since = started = time.perf_counter()
        try:
            return self._run(lambda connection: action(self._connected(connection), index))
        finally:
            self._waiting_since = None
            self._used_at = time.perf_counter()
            self.wait_seconds += self._used_at - started

    def _run(self, action: Callable[[Connection], _T]) -> _T:
        """Run `action` through the link. If memory is short, this process's other clients yield."""
        if self.link.connection is None:
            room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_A_CLIENT
            _park_others(self, keep=min(CONNECTED_CLIENTS, room) - 1)
        try:
            return self.link.run(action)
        except MemoryBudgetError:
            if not _park_others(self, keep=0):
                raise
        self.link.run(Connection.status)  # By its answer, the supervisor has seen them go.
        return self.link.run(action)

    def _connected(self, connection: Connection) -> Feed:
        feed = self._feed
        if feed is not None and feed.connection is connection:
            return feed
        assert self._job is not None
        self._retire()
        pool = self.link.welcome
        if self._job.has_transform and pool.python != python_environment():
            raise ServiceError(
                f"The transform comes from {python_environment()}, but the daemon runs "
                f"{pool.python}; start the daemon from the trainer's environment"
            )
        self._feed = Feed(connection, self._job, pool, self._prefetch, self.progress)
        return self._feed

    def _retire(self) -> None:
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.connection.close()
            feed.retire()

    def _disconnect(self) -> None:
        self.link.drop()
        self._retire()


def _park_others(own: Session, keep: int) -> bool:
    """Park all but the `keep` connected clients used last. Says whether there were any."""
    with _sessions_lock:
        others = [s for s in _sessions if s is not own and (s.link.connection or s._feed)]
    others.sort(key=lambda session: session._used_at, reverse=True)
    for session in others[keep:]:
        session.park()
    return len(others) > keep


def _disown_all() -> None:
    global _sessions_lock
    _sessions_lock = threading.RLock()
    for session in list(_sessions):
        session.disown()


os.register_at_fork(after_in_child=_disown_all)
