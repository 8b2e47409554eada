"""What the user sees while shmloader works: warnings, and progress bars.

A bar goes to standard error if that is a terminal. A log gets lines instead, if asked for.
"""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

log = logging.getLogger("shmloader")

_LINE = "{desc}: {n:,} of {total:,} ({percentage:.0f}%) in {elapsed}, {remaining} left"
_LINE_SECONDS = 10.0

_writes_lines = ContextVar("writes_lines", default=False)


@contextlib.contextmanager
def also_in_lines() -> Iterator[None]:
    """Without a terminal, write a line at the start, at the end and now and then in between."""
    token = _writes_lines.set(True)
    try:
        yield
    finally:
        _writes_lines.reset(token)


@contextlib.contextmanager
def progress(
    activity: str, total: int, delay_seconds: float = 0
) -> Iterator[Callable[[int], object]]:
    """Gives the function that moves the bar on. With no `activity` there is no bar."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not activity or not total or sys.stderr is None or not (is_terminal or _writes_lines.get()):
        yield lambda count: None
        return
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        # By default tqdm starts a thread, and makes a lock that is shared between processes.
        monitor_interval = 0
        _lock = threading.RLock()

    class Lines(Bar):
        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if msg is None:
                print(str(self).removesuffix(", ? left"), file=sys.stderr, flush=True)

    if is_terminal:
        with Bar(desc=activity, total=total, delay=delay_seconds, leave=False, unit="") as bar:
            yield bar.update
        return
    with Lines(
        desc=activity,
        total=total,
        leave=False,
        bar_format=_LINE,
        mininterval=_LINE_SECONDS,
        miniters=1,
    ) as lines:
        yield lines.update
        lines.display()
