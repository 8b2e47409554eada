"""Several trainers on one daemon's cache, against as many hand-written loaders side by side."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from bench import trial
from bench.audit import WrongDataError
from bench.generate import prepare
from bench.isolation import Child, call
from bench.loaders import HAND_WRITTEN, SHMLOADER, Loader
from bench.loaders.ours import make_client, make_spec
from bench.report import Target, table
from bench.rounds import median_ratio
from bench.serving import serve, wait_until
from bench.workloads import SEQUENCE_LENGTH, Workload

_ROW_BYTES = 4 * (1 + SEQUENCE_LENGTH)


@dataclass(frozen=True)
class StartingLine:
    """Makes trainers in separate processes begin their first and their second epoch together."""

    folder: Path
    trainers: int

    def __call__(self, epoch: int) -> None:
        if epoch > 1:
            return
        (self.folder / f"{epoch}-{os.getpid()}").touch()
        if not wait_until(lambda: len(list(self.folder.glob(f"{epoch}-*"))) == self.trainers, 300):
            raise TimeoutError(f"another trainer did not reach epoch {epoch}")


def _side_by_side(loader: Loader, workload: Workload, trainers: int, epochs: int) -> list[float]:
    """All trainers' rows a second together, in their first epoch and in the later ones."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        schedule = trial.Schedule(
            later_seconds=0, later_epochs=epochs, before_epoch=StartingLine(Path(folder), trainers)
        )
        seeded = [replace(loader, options={**loader.options, "seed": s}) for s in range(trainers)]
        children = [stack.enter_context(Child(trial.run, s, workload, schedule)) for s in seeded]
        trials = [child.result() for child in children]
    first = [each.epochs[0] for each in trials]
    later = [epoch for each in trials for epoch in each.epochs[1:]]
    return [
        sum(e.rows for e in part) / (max(e.ended for e in part) - min(e.started for e in part))
        for part in (first, later)
    ]


def decoded_bytes(workload: Workload, address: str) -> int:
    """The daemon's total. The client that asks has the trainers' columns, so it adds nothing."""
    with make_client(make_spec(workload), address=address, cache=True, output="numpy") as client:
        return client.stats()["decoded_bytes"]


def measure_sharing(
    workload: Workload, trainers: int, epochs: int, repeats: int
) -> tuple[str, list[Target], dict[str, Any]]:
    prepare(workload)
    ours, theirs, passes = [], [], []
    for _ in range(repeats):
        with serve() as (address, _daemon):
            loader = replace(SHMLOADER, options={"address": address, "cache": True})
            ours.append(_side_by_side(loader, workload, trainers, epochs))
            passes.append(call(decoded_bytes, workload, address) / (workload.rows * _ROW_BYTES))
        theirs.append(_side_by_side(HAND_WRITTEN, workload, trainers, epochs))
    if min(passes) < 1:
        raise WrongDataError(f"decoded_bytes counts only {min(passes):.2f} of the dataset")

    ratio = median_ratio([later for _, later in ours], [later for _, later in theirs])
    targets = [
        Target(f"{trainers} trainers: times the dataset is decoded", max(passes), "at most", 1.1),
        Target(f"{trainers} trainers: rows/s to hand-written", ratio, "at least", 2),
    ]
    rates = {"one daemon": ours, "hand-written": theirs}
    rows = [(name, *map(median, zip(*runs, strict=True))) for name, runs in rates.items()]
    text = table((f"{trainers} trainers", "rows/s, first epoch", "rows/s, later epochs"), rows)
    return text, targets, {"first_and_later_rows_per_second": rates, "times_decoded": passes}
