"""Runs loaders in alternating rounds, and takes medians and ratios over the rounds."""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from itertools import cycle
from statistics import median
from typing import Any

from bench.isolation import ChildError
from bench.limit import TimedParser, seconds_left
from bench.loaders import Loader
from bench.report import number, progress
from bench.trial import Schedule, Trial, measure
from bench.workloads import Workload

METRICS = (
    "rows_per_second",
    "first_epoch_rows_per_second",
    "first_batch_seconds",
    "peak_pss_mib",
    "cpu_ms_per_batch",
)

_TRIAL_SECONDS = 300
_REPORT_SECONDS = 15

Key = tuple[str, str]  # The names of a workload and a loader.


def make_parser(description: str | None, repeats: int = 3, minutes: float = 15) -> TimedParser:
    parser = TimedParser(description, minutes)
    parser.add_argument("--repeats", type=positive(int), default=repeats, help="alternating rounds")
    parser.add_argument("--scale", type=positive(float), default=1.0, help="multiplies the shards")
    return parser


def add_trial_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `Rounds` reads, beside `--repeats`."""
    for flag, kind, default, meaning in (
        ("--slow-repeats", int, 1, "rounds that include the rivals and the slower peers"),
        ("--seconds", float, Schedule.later_seconds, "least time for the epochs after the first"),
        ("--cut", float, Schedule.cut_seconds, "seconds after which a rival's epoch is cut"),
    ):
        parser.add_argument(flag, type=positive(kind), default=default, help=meaning)


def positive(kind: type) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not (value := kind(text)) > 0:
            raise ValueError(text)
        return value

    return positive_number


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of each round's ratio. If `theirs` has fewer rounds, they are used again."""
    return median(a / b for a, b in zip(ours, cycle(theirs)))


class Rounds:
    """Trials by workload and loader. A loader that fails is reported, and the others go on."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self.trials: dict[Key, list[Trial]] = {}
        self.skipped: dict[str, str] = {}
        self.failed: dict[Key, str] = {}

    def run(self, entries: Iterable[tuple[Workload, Loader]]) -> None:
        runnable = []
        for workload, loader in entries:
            if obstacle := loader.obstacle(workload.kind):
                self.skipped[loader.name] = obstacle
            else:
                runnable.append((workload, loader))
        for index in range(self._arguments.repeats):
            # Every other round runs backwards, so that a drift in speed favours nobody.
            for workload, loader in runnable[:: -1 if index % 2 else 1]:
                runs = index < self._arguments.slow_repeats or loader.is_repeated(workload.kind)
                if runs and (workload.name, loader.name) not in self.failed:
                    self._run_trial(workload, loader)

    def _run_trial(self, workload: Workload, loader: Loader) -> None:
        key = (workload.name, loader.name)
        # What has been measured is still reported if a trial hangs, or the time runs out.
        if (left := seconds_left() - _REPORT_SECONDS) <= 0:
            self.skipped["the last trials"] = "out of time; raise --minutes"
            return
        schedule, started = Schedule(self._arguments.seconds, self._arguments.cut), time.monotonic()
        try:
            trial = measure(loader, workload, schedule, min(left, _TRIAL_SECONDS))
        except ChildError as error:
            self.failed[key] = str(error)
            self.trials.pop(key, None)
            progress(f"{workload.name}, {loader.name}: FAILED: {error}")
        else:
            self.trials.setdefault(key, []).append(trial)
            rate = f"{number(trial.rows_per_second)} rows/s{' (cut)' if trial.cut else ''}"
            first = f"first batch at {trial.first_batch_seconds:.2f} s"
            took = f"took {time.monotonic() - started:.0f} s"
            progress(f"{workload.name}, {loader.name}: {rate}, {first}; {took}")

    def values(self, key: Key, metric: str = "rows_per_second") -> list[float]:
        return [getattr(trial, metric) for trial in self.trials[key]]

    def median(self, key: Key, metric: str = "rows_per_second") -> float:
        return median(self.values(key, metric))

    def ratio(self, ours: Key, theirs: Key, metric: str = "rows_per_second") -> float:
        return median_ratio(self.values(ours, metric), self.values(theirs, metric))

    def label(self, key: Key) -> str:
        return key[1] + (" (cut)" if any(trial.cut for trial in self.trials[key]) else "")

    def notes(self) -> list[str]:
        notes = [f"Skipped {loader}: {reason}." for loader, reason in self.skipped.items()]
        for (workload, loader), error in self.failed.items():
            notes.append(f"FAILED: {loader} on {workload}: {error.strip().splitlines()[-1]}")
        if any(trial.cut for trials in self.trials.values() for trial in trials):
            notes.append(
                f"(cut): stopped {self._arguments.cut:g} s after its first batch. The rate is over "
                "that time, so rows buffered before it flatter the loader. The check is that no id "
                "came twice."
            )
        return notes

    def figures(self) -> dict[str, Any]:
        results = [
            {
                "workload": key[0],
                "loader": key[1],
                "cut": any(trial.cut for trial in trials),
                "median": {metric: self.median(key, metric) for metric in METRICS},
                "runs": {metric: self.values(key, metric) for metric in METRICS},
                "epochs": [[asdict(epoch) for epoch in trial.epochs] for trial in trials],
            }
            for key, trials in self.trials.items()
        ]
        devices = {trial.device for trials in self.trials.values() for trial in trials}
        return {
            "jax_device": ", ".join(sorted(devices)),
            "results": results,
            "skipped": self.skipped,
            "failed": {", ".join(key): error for key, error in self.failed.items()},
        }
