"""Ends a benchmark, and the processes that it started, at the time that it has stated."""

import argparse
import math
import os
import signal
import threading
import time
from typing import Any

import psutil

from bench.footprint import process_tree
from bench.isolation import end_processes
from bench.report import progress

PROGRESS_SECONDS = 30
#: Temporary data can be a million files, and removing those takes a while.
CLEANUP_SECONDS = 60
TIMED_OUT = 124  # As `timeout` exits.

_deadline = math.inf


class TimedParser(argparse.ArgumentParser):
    """Adds `--minutes`. Parsing states the limit and starts its clock."""

    def __init__(self, description: str | None, minutes: float) -> None:
        super().__init__(
            description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        self.add_argument("--minutes", type=float, default=minutes, help="ends within this time")

    def parse_args(self, *arguments: Any, **options: Any) -> Any:
        global _deadline
        parsed = super().parse_args(*arguments, **options)
        if not parsed.minutes > 0:
            self.error("--minutes must be positive")
        progress(f"{self.prog} ends within {parsed.minutes:g} minutes (--minutes)")
        _deadline = time.monotonic() + 60 * parsed.minutes
        signal.signal(signal.SIGALRM, _unwind)
        threading.Thread(target=_watch, args=(parsed.minutes,), daemon=True).start()
        return parsed


def seconds_left() -> float:
    return _deadline - time.monotonic()


def _watch(minutes: float) -> None:
    while seconds_left() > PROGRESS_SECONDS:
        time.sleep(PROGRESS_SECONDS)
        progress(f"[{minutes - seconds_left() / 60:.1f} of at most {minutes:g} minutes]")
    time.sleep(max(seconds_left(), 0))
    progress(f"stopped at the limit of {minutes:g} minutes; raise --minutes, or ask for less")
    signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)
    # The main thread may be in a call that no signal interrupts.
    time.sleep(CLEANUP_SECONDS)
    _end_descendants()
    os._exit(TIMED_OUT)


def _unwind(*_: object) -> None:
    """Raises in the main thread, so that its temporary folders are removed."""
    _end_descendants()
    raise SystemExit(TIMED_OUT)


def _end_descendants() -> None:
    end_processes(set(process_tree(psutil.Process())[1:]))
