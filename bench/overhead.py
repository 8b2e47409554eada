"""Measures what shmloader costs the trainer: CPU a batch, and time spent waiting for data."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, repeat
from statistics import median
from typing import Any

import jax
import numpy as np

from bench.audit import check_outputs
from bench.generate import prepare
from bench.isolation import call
from bench.loaders.ours import make_client, make_spec
from bench.report import Target, publish, table
from bench.rounds import make_parser, median_ratio, positive
from bench.trial import start_jax
from bench.workloads import TABULAR, TOKENS, Workload

SMALL_BATCH_ROWS = 32
STEP_SECONDS = 0.005
WARM_UP_BATCHES = 200
_ALIGNMENT = 64


def cpu_costs(workload: Workload, repeats: int, batches: int) -> dict[str, Any]:
    """Microseconds of the trainer's CPU a batch, all its threads counted, in alternating rounds."""
    costs: dict[str, Any] = {"jax_device": start_jax(), "shmloader_us": [], "device_put_us": []}
    with make_client(make_spec(workload)) as client:
        loaded = client.repeat()
        batch = next(loaded)
        check_outputs(workload, batch)
        arrays = {name: _aligned_copy(np.asarray(array)) for name, array in batch.items()}
        del batch
        sources = {"shmloader_us": loaded, "device_put_us": map(jax.device_put, repeat(arrays))}
        for source in sources.values():
            _cpu_us_per_batch(source, WARM_UP_BATCHES)
        for _ in range(repeats):
            for name, source in sources.items():
                costs[name].append(_cpu_us_per_batch(source, batches))
    return costs


def _cpu_us_per_batch(source: Iterator[Any], batches: int) -> float:
    before = time.process_time()
    for batch in islice(source, batches):
        jax.block_until_ready(batch)
    return 1e6 * (time.process_time() - before) / batches


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    """Aligned like a slot. JAX on CPU copies other arrays, which would flatter shmloader."""
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    first = -raw.ctypes.data % _ALIGNMENT
    copy = raw[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def waiting(workload: Workload, epochs: int) -> dict[str, float]:
    """Shares of the time after the first batch, for a step that leaves the CPU to the loader."""
    start_jax()
    gaps = []
    started = step_ended = counted_before = None
    with make_client(make_spec(workload)) as client:
        for epoch in range(epochs):
            client.reset(epoch)
            for batch in client:
                jax.block_until_ready(batch)
                if step_ended is None:
                    counted_before = client.stats()["wait_seconds"]
                    started = time.perf_counter()
                else:
                    gaps.append(time.perf_counter() - step_ended)
                time.sleep(STEP_SECONDS)
                step_ended = time.perf_counter()
        counted = client.stats()["wait_seconds"] - counted_before
    seconds = step_ended - started
    arrays = {name: _aligned_copy(np.asarray(array)) for name, array in batch.items()}
    bare = 0.0
    for _ in range(WARM_UP_BATCHES):
        time.sleep(STEP_SECONDS)
        began = time.perf_counter()
        jax.block_until_ready(jax.device_put(arrays))
        bare += (time.perf_counter() - began) / WARM_UP_BATCHES
    return {
        "bare_device_put_percent": 100 * bare / (bare + STEP_SECONDS),
        "between_steps_percent": 100 * sum(gaps) / seconds,
        "wait_seconds_percent": 100 * counted / seconds,
        "median_gap_ms": 1e3 * median(gaps),
        "longest_gap_ms": 1e3 * max(gaps),
    }


def main() -> None:
    parser = make_parser(__doc__, repeats=5)
    parser.add_argument("--batches", type=positive(int), default=2000, help="in each round")
    parser.add_argument("--epochs", type=positive(int), default=3, help="with the 5 ms step")
    arguments = parser.parse_args()

    rows, targets, figures = [], [], {}
    for normal in (TABULAR.scaled(arguments.scale), TOKENS.scaled(arguments.scale)):
        prepare(normal)
        for workload in (normal, replace(normal, batch_size=SMALL_BATCH_ROWS)):
            name = f"{workload.name}, {workload.batch_size} rows"
            figures[name] = costs = call(cpu_costs, workload, arguments.repeats, arguments.batches)
            figures["jax_device"] = costs.pop("jax_device")
            ours, bare = costs["shmloader_us"], costs["device_put_us"]
            rows.append((name, median(ours), median(bare)))
            ratio = median_ratio(ours, bare)
            targets.append(Target(f"{name}: CPU to a bare device_put", ratio, "at most", 1.5))

    figures["waiting"] = waits = call(waiting, TOKENS.scaled(arguments.scale), arguments.epochs)
    for name, key in (
        ("waiting for a batch (wait_seconds)", "wait_seconds_percent"),
        ("between steps, device_put included", "between_steps_percent"),
    ):
        targets.append(Target(f"tokens, 5 ms steps: % {name}", waits[key], "at most", 2))
    note = (
        f"Between 5 ms steps the trainer spent a median of {waits['median_gap_ms']:.3f} ms and at "
        f"most {waits['longest_gap_ms']:.1f} ms. With no loader, a bare device_put between such "
        f"steps takes {waits['bare_device_put_percent']:.1f}% of the time."
    )
    header = ("batch", "shmloader, CPU µs", "bare device_put, CPU µs")
    publish("overhead", [table(header, rows), note], targets, figures)


if __name__ == "__main__":
    main()
