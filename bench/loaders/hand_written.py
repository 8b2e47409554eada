"""The loader to beat: two threads in the trainer that put shuffled batches on a queue."""

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from bench.loaders import WORKERS, Epochs
from bench.loaders.row_groups import RowGroups
from bench.workloads import Workload

QUEUED_BATCHES = 16


def put(batch: dict[str, Any]) -> dict[str, Any]:
    """Text stays on the host."""
    host = {"text": batch.pop("text")} if "text" in batch else {}
    return jax.device_put(batch) | host


@contextmanager
def start(
    workload: Workload, seed: int = 0, reader: type[RowGroups] = RowGroups, window_bytes: int = 0
) -> Iterator[Epochs]:
    groups = reader(workload, seed, window_bytes)

    def fill(ready: queue.Queue, number: int, worker: int) -> None:
        try:
            for batch in groups.shuffled_batches(number, worker):
                ready.put(batch)
        finally:
            ready.put(None)  # After a failure too: the check of the ids then reports it.

    def epoch(number: int) -> Iterator[dict[str, Any]]:
        ready: queue.Queue = queue.Queue(QUEUED_BATCHES)
        for worker in range(WORKERS):
            threading.Thread(target=fill, args=(ready, number, worker), daemon=True).start()
        for _ in range(WORKERS):
            while (batch := ready.get()) is not None:
                yield put(batch)

    yield epoch
