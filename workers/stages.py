"""Where the running task's time goes. Time in an inner stage does not count for the outer one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_seconds: dict[str, float] = {}
_open: list[str] = []


@contextmanager
def stage(name: str) -> Iterator[None]:
    """For the worker's main thread only."""
    started = time.perf_counter()
    _open.append(name)
    try:
        yield
    finally:
        spent = time.perf_counter() - started
        _open.pop()
        _seconds[name] = _seconds.get(name, 0.0) + spent
        if _open:
            _seconds[_open[-1]] = _seconds.get(_open[-1], 0.0) - spent


def take_seconds() -> dict[str, float]:
    seconds = _seconds.copy()
    _seconds.clear()
    return seconds
