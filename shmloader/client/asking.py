"""Puts a question about many items to the workers, in parallel, with progress on a terminal."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from ..errors import WorkerError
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
    if_aborted: Callable[[Any], Any] | None = None,
) -> list[Any]:
    """The answer for each item, in order. Each part is one task: its label, and its items.

    `if_aborted` gives the answer for an item over which native code aborts every worker.
    """
    encoded, decode = messages.encode(question), msgspec.msgpack.Decoder(answer_type).decode
    answers: dict[int, list[Any]] = {}
    aborted: set[int] = set()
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
            if answer.failure and if_aborted and _is_abort(answer.failure.error()):
                answers[answer.ticket] = []
                aborted.add(answer.ticket)
            elif answer.failure is not None:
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
    for ticket in aborted:
        assert if_aborted is not None
        label, items = parts[ticket]
        if len(items) == 1:
            answers[ticket] = [if_aborted(items[0])]
        else:
            singly = [(label, [item]) for item in items]
            answers[ticket] = ask(
                link, question, singly, answer_type, remember=remember, if_aborted=if_aborted
            )
    return [answer for ticket in range(len(parts)) for answer in answers[ticket]]


def _is_abort(error: Exception) -> bool:
    return isinstance(error, WorkerError) and "killed by SIGABRT" in str(error)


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
