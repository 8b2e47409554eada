"""Puts a question about many items to the workers, in parallel, with progress on a terminal."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from ..ipc import messages, queries
from .connection import Connection
from .link import Link

_PROGRESS_AFTER_SECONDS = 1.0
_MOST_IN_FLIGHT = 128


def ask(
    link: Link,
    question: queries.Question,
    parts: Sequence[tuple[str, Sequence[Any]]],
    answer_type: Any,
    *,
    activity: str = "",
    remember: bool = True,
) -> list[Any]:
    """The answer for each item, in order. Each part is one task: its label, and its items."""
    encoded, decode = messages.encode(question), msgspec.msgpack.Decoder(answer_type).decode
    answers: dict[int, list[Any]] = {}
    bar = _Bar(activity, sum(len(items) for _, items in parts))

    def run(connection: Connection) -> None:
        todo = [ticket for ticket in reversed(range(len(parts))) if ticket not in answers]
        failures: dict[int, messages.Failure] = {}
        in_flight = 0
        while todo or in_flight:
            while todo and in_flight < min(_MOST_IN_FLIGHT, 3 * link.welcome.workers):
                label, items = parts[ticket := todo.pop()]
                payloads = list(map(messages.encode, items))
                connection.put(messages.Ask(ticket, encoded, payloads, remember, label[:1000]))
                in_flight += 1
            connection.flush()
            answer = connection.wait(messages.Answer)
            in_flight -= 1
            if answer.failure is not None:
                failures[answer.ticket], todo = answer.failure, []
            else:
                answers[answer.ticket] = list(map(decode, answer.results))
                bar.advance(len(answer.results))
        if failures:
            raise failures[min(failures)].error()

    try:
        link.run(run)
    finally:
        bar.close()
    return [answer for ticket in range(len(parts)) for answer in answers[ticket]]


class _Bar:
    """Appears only on a terminal, and only once the work has proved slow."""

    def __init__(self, activity: str, total: int) -> None:
        self._activity, self._total, self._done = activity, total, 0
        self._started = time.monotonic()
        self._is_wanted = bool(activity) and sys.stderr is not None and sys.stderr.isatty()
        self._bar: Any = None

    def advance(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif self._is_wanted and time.monotonic() - self._started > _PROGRESS_AFTER_SECONDS:
            self._bar = progress_bar(self._activity, self._total, self._done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def progress_bar(activity: str, total: int, done: int = 0) -> Any:
    """A bar on standard error, if that is a terminal."""
    import threading

    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        # By default tqdm starts a thread, and makes a lock that is shared between processes.
        monitor_interval = 0
        _lock = threading.RLock()

    return Bar(desc=activity, total=total, initial=done, leave=False, disable=None, unit="")
