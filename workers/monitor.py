"""The running task: how long it may wait, its signs of life, and where its time goes.

The supervisor takes a worker that is silent for the client's `timeout` for hung. Code that waits
for a service or for another process, or that is long at work, calls `still_working` meanwhile.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNS_A_TIMEOUT = 8
_MOST_QUIET_SECONDS = 5.0


class _Task:
    timeout_seconds = 300.0
    number = 0
    report: Callable[[str], None] | None = None
    reported_at = 0.0


_lock = threading.Lock()


@contextmanager
def task(timeout_seconds: float, report: Callable[[str], None]) -> Iterator[None]:
    """`report` is given a warning, or "". It is called by one thread at a time, in the task."""
    _Task.number += 1
    _Task.timeout_seconds, _Task.report = timeout_seconds, report
    _Task.reported_at = time.monotonic()
    try:
        yield
    finally:
        with _lock:
            _Task.report = None


def timeout_seconds() -> float:
    """The `timeout` of the client whose task is running."""
    return _Task.timeout_seconds


def task_number() -> int:
    """Differs between any two tasks of this worker."""
    return _Task.number


def warn(text: str) -> None:
    """Tell the trainer's log now, and not when the task ends. It logs each text once."""
    with _lock:
        if _Task.report is not None:
            _Task.report(text)


def quiet_seconds() -> float:
    """A wait must call `still_working` at least this often."""
    return min(_Task.timeout_seconds / _SIGNS_A_TIMEOUT, _MOST_QUIET_SECONDS)


def still_working() -> None:
    """Start the supervisor's count afresh. It is cheap, and any thread may call it."""
    if (now := time.monotonic()) - _Task.reported_at >= quiet_seconds():
        with _lock:
            _Task.reported_at = now
            if _Task.report is not None:
                _Task.report("")


class _StageTimes(threading.local):
    """Each thread has its own, and only the task's thread is asked for its seconds."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.open: list[str] = []


_times = _StageTimes()


class stage:
    """A context that counts its time for a stage, and not for any stage around it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._started = time.perf_counter()
        _times.open.append(self._name)

    def __exit__(self, *error: object) -> None:
        spent, seconds, outer = time.perf_counter() - self._started, _times.seconds, _times.open
        outer.pop()
        seconds[self._name] = seconds.get(self._name, 0.0) + spent
        if outer:
            seconds[outer[-1]] = seconds.get(outer[-1], 0.0) - spent


def take_seconds() -> dict[str, float]:
    seconds, _times.seconds = _times.seconds, {}
    return seconds
