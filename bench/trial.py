"""One timed, checked run of one loader on one workload, as a trainer that does nothing else."""

import importlib
import math
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from bench.audit import IdAudit, TokenAudit, WrongDataError, check_outputs
from bench.isolation import Child
from bench.loaders import Epochs, Loader
from bench.workloads import DATA_FOLDER, Workload

CLOCK = (
    "The cold-start clock runs in a fresh process in which NumPy and JAX are imported and the JAX "
    "backend is started. It includes importing the loader and pyarrow, reading footers, starting "
    "workers, any conversion that the loader needs, and the first batch becoming ready on the "
    "device. The first epoch's rate is on the same clock."
)


@dataclass(frozen=True)
class Schedule:
    later_seconds: float = 1.0  # Whole epochs follow the first until they have taken this long.
    cut_seconds: float = 5.0  # A rival's first epoch ends this long after its first batch.
    later_epochs: int = 1  # And at least this many follow.
    before_epoch: Callable[[int], None] | None = None


@dataclass(frozen=True)
class Epoch:
    """Times are on the monotonic clock, which all processes share."""

    started: float
    first_batch: float
    ended: float
    rows: int
    first_batch_rows: int
    batches: int
    cpu_seconds: float  # Of all threads of the trainer, without the cold start.
    cut: bool


@dataclass(frozen=True)
class Trial:
    device: str
    started: float
    epochs: list[Epoch]
    peak_pss_mib: float = 0.0

    @property
    def cut(self) -> bool:
        return self.epochs[0].cut

    @property
    def first_batch_seconds(self) -> float:
        return self.epochs[0].first_batch - self.started

    @property
    def first_epoch_rows_per_second(self) -> float:
        return self.epochs[0].rows / (self.epochs[0].ended - self.started)

    @property
    def rows_per_second(self) -> float:
        """Over the epochs after the first; if the first was cut, from its first batch on."""
        first, *later = self.epochs
        if first.cut:
            return (first.rows - first.first_batch_rows) / (first.ended - first.first_batch)
        return sum(epoch.rows for epoch in later) / (later[-1].ended - later[0].started)

    @property
    def cpu_ms_per_batch(self) -> float:
        epochs = self.epochs[1:] or self.epochs
        return 1e3 * sum(e.cpu_seconds for e in epochs) / sum(e.batches for e in epochs)


def measure(
    loader: Loader, workload: Workload, schedule: Schedule, timeout_seconds: float = math.inf
) -> Trial:
    """Runs the trial in its own process."""
    with Child(run, loader, workload, schedule, loopback_only=loader.rival) as child:
        return replace(child.result(timeout_seconds), peak_pss_mib=child.peak_pss_mib)


def start_jax() -> str:
    """Starts the backend, hides the GPUs from processes started later, and names the device."""
    import jax
    import numpy as np

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Trainers may share a GPU.
    (device,) = jax.device_put(np.zeros(1, np.float32)).block_until_ready().devices()
    os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    return f"{device.platform}: {device.device_kind}"


def open_loader(loader: Loader, workload: Workload) -> Any:
    """Imports the loader's library, and returns the context manager that gives its `Epochs`."""
    module = importlib.import_module(f"bench.loaders.{loader.module}")
    return module.start(workload, **loader.options)


def run(loader: Loader, workload: Workload, schedule: Schedule) -> Trial:
    device = start_jax()
    with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory(dir=DATA_FOLDER) as store:
        os.environ["SHMLOADER_STORE"] = store  # Or an earlier trial's would warm the start.
        packed = workload.kind == "documents"
        audit = TokenAudit(workload) if packed else IdAudit(workload, log, loader.delivers)
        trainer = _Trainer(loader, workload, schedule, audit)
        started = time.monotonic()
        with open_loader(loader, workload) as batches_of:
            epochs = trainer.run(batches_of)
        audit.verify([epoch.rows for epoch in epochs], epochs[0].cut)
    return Trial(device, started, epochs)


@dataclass(frozen=True)
class _Trainer:
    loader: Loader
    workload: Workload
    schedule: Schedule
    audit: IdAudit | TokenAudit

    def run(self, batches_of: Epochs) -> list[Epoch]:
        epochs = [self._epoch(batches_of, 0)]
        while not epochs[0].cut and (
            len(epochs) <= self.schedule.later_epochs
            or epochs[-1].ended - epochs[1].started < self.schedule.later_seconds
        ):
            epochs.append(self._epoch(batches_of, len(epochs)))
        return epochs

    def _epoch(self, batches_of: Epochs, number: int) -> Epoch:
        import jax

        if self.schedule.before_epoch:
            self.schedule.before_epoch(number)
        may_cut = self.loader.rival and number == 0
        started, cpu_started = time.monotonic(), time.process_time()
        rows = batches = 0
        cut = False
        for batch in batches_of(number):
            jax.block_until_ready(batch)
            now = time.monotonic()
            rows += self.audit.record(number, batch)
            batches += 1
            if batches == 1:
                first_batch, first_batch_rows = now, rows
                if number == 0 and self.loader.delivers:
                    check_outputs(self.workload, batch)
                    cpu_started = time.process_time()
            elif may_cut and now - first_batch > self.schedule.cut_seconds:
                cut, cpu_seconds = True, time.process_time() - cpu_started
                break  # Closing the iterator may take a while, and is not timed.
        if not batches:
            raise WrongDataError(f"epoch {number} has no batches")
        if not cut:
            now, cpu_seconds = time.monotonic(), time.process_time() - cpu_started
        return Epoch(started, first_batch, now, rows, first_batch_rows, batches, cpu_seconds, cut)
