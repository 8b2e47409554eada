"""Runs a streamed source's steps beside the trainer, in one thread with a connection of its own.

The supervisor shares its workers fairly between connections, so long calls of `prepare` do not
hold batches up. The thread and its connection exist only while there is work.
"""

import atexit
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from shmloader.errors import ClosedError, WorkerError
from shmloader.protocol import messages, requests
from shmloader.protocol.requests import Tasks
from shmloader.system.limits import PoolSettings

from .connection import Link, PoolWorkers

_CLOSE_SECONDS = 3.0
_THREAD_NAME = "shmloader steps"

_T = TypeVar("_T")

# Or a thread that outlives the trainer's last line would start the supervisor again.
_exiting = threading.Event()
atexit.register(_exiting.set)


class _Stopped(WorkerError):
    """Nobody wants the result any more. As a `WorkerError`, it leaves the connection open."""


class _Work(Generic[_T]):
    def __init__(self, action: Callable[[], _T]) -> None:
        self.is_wanted = True
        self.is_awaited = False
        self._action: Callable[[], _T] | None = action
        self._done = threading.Event()
        self._error: BaseException | None = None

    def run(self) -> None:
        action, self._action = self._action, None
        assert action is not None
        try:
            self._result = action()
        except _Stopped:
            self._error = ClosedError("The client was closed while it was waiting; make a new one")
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()

    def is_done(self) -> bool:
        return self._done.is_set()

    def has_failed(self) -> bool:
        return self._error is not None

    def result(self) -> _T:
        try:
            self.is_awaited = True
            self._done.wait()  # Every wait of the action has a bound.
        finally:
            self.is_wanted = False
        if self._error is not None:
            raise self._error
        return self._result


class _Link(Link):
    def __init__(
        self, target: str | PoolSettings, hello: messages.Hello, check: Callable[[], None]
    ) -> None:
        super().__init__(target, hello)
        self._check = check

    def _heartbeat(self) -> messages.Progress:
        self._check()
        return super()._heartbeat()


class Background:
    """Also the `Workers` of both threads: each asks through its own connection."""

    def __init__(self, own: PoolWorkers, target: str | PoolSettings, hello: messages.Hello) -> None:
        self._own = own
        self._link = _Link(target, hello, self._check_wanted)
        self._workers = PoolWorkers(self._link)
        self._lock = threading.RLock()
        self._queue: deque[_Work[Any]] = deque()
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def submit(self, action: Callable[[], _T]) -> _Work[_T]:
        """Actions run one at a time, in order."""
        work = _Work(action)
        with self._lock:
            self._queue.append(work)
            if self._thread is None:
                thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
                thread.start()
                self._thread = thread
        return work

    def close(self, *, waits: bool = False) -> None:
        """With `waits`, its tasks have ended afterwards, unless they take seconds."""
        self._is_closed = True
        if waits and (thread := self._thread) is not None:
            thread.join(_CLOSE_SECONDS)

    def disown(self) -> None:
        """In a forked child, which has no such thread."""
        self._lock, self._thread, self._is_closed = threading.RLock(), None, True
        self._link.drop()

    @property
    def count(self) -> int:
        return self._current().count

    @property
    def memory_bytes(self) -> int:
        return self._current().memory_bytes

    def warn(self, text: str) -> None:
        self._own.warn(text)

    def ask(
        self, request: requests.Request, tasks: Tasks, response_type: Any, **options: Any
    ) -> list[Any]:
        if (workers := self._current()) is self._workers:
            self._check_wanted()
            if not self._queue[0].is_awaited:
                options["activity"] = ""  # Work that holds nobody up shows no progress bar.
        return workers.ask(request, tasks, response_type, **options)

    def _current(self) -> PoolWorkers:
        is_background = threading.current_thread().name == _THREAD_NAME
        return self._workers if is_background else self._own

    def _check_wanted(self) -> None:
        if self._is_closed or _exiting.is_set() or not self._queue[0].is_wanted:
            raise _Stopped

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._link.drop()
                    self._thread = None
                    return
                work = self._queue[0]
            work.run()
            if work.has_failed():
                self._link.leave()  # Responses to it may still be on their way.
            self._queue.popleft()
            del work
