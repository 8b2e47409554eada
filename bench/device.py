"""Measures the rate to a CUDA device and the trainer's wait there, with and without pinning.

Without such a device it runs on the CPU, where nothing is copied or pinned.
"""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, product, repeat
from statistics import median
from typing import Any

import numpy as np

from bench.generate import prepare
from bench.isolation import call
from bench.loaders.ours import make_client, make_spec
from bench.report import Target, progress, publish, table
from bench.rounds import make_parser, positive
from bench.workloads import EMBEDDINGS, TOKENS, Workload

STEP_SECONDS = 0.005
STEPS = 100
RATE_SECONDS = 0.4
WORKLOADS = (TOKENS, EMBEDDINGS, replace(EMBEDDINGS, batch_size=8192))
#: Of the matrices, so that a product takes about a millisecond.
_GPU_SIDE, _CPU_SIDE = 8192, 256

Batch = dict[str, Any]


class Jax:
    """A step is `products` matrix products that depend on the batch, and gives a loss."""

    device = None

    def __init__(self) -> None:
        import jax

        self.name = jax.devices()[0].device_kind
        side = _CPU_SIDE if jax.default_backend() == "cpu" else _GPU_SIDE
        self.finish = jax.block_until_ready
        self._weights = jax.random.normal(jax.random.key(0), (side, side), "bfloat16") / side**0.5

    def make_step(self, products: int) -> Callable[[Batch], Any]:
        import jax

        @jax.jit
        def step(weights: Any, batch: Batch) -> Any:
            x = weights + sum(value.min() for value in batch.values()).astype("bfloat16")
            for _ in range(products):
                x = x @ weights
            return x.sum()

        return lambda batch: step(self._weights, batch)

    def to_host(self, array: Any) -> np.ndarray:
        return np.asarray(array)


class Torch:
    def __init__(self) -> None:
        import torch

        self.name, self.device, side = "cpu", "cpu", _CPU_SIDE
        self.finish = lambda _: None
        if torch.cuda.is_available():
            self.name, self.device, side = torch.cuda.get_device_name(), "cuda", _GPU_SIDE
            self.finish = lambda _: torch.cuda.current_stream().synchronize()
        weights = torch.randn(side, side, dtype=torch.bfloat16, device=self.device)
        self._weights = weights / side**0.5

    def make_step(self, products: int) -> Callable[[Batch], Any]:
        def step(batch: Batch) -> Any:
            x = self._weights + sum(value.min() for value in batch.values())
            for _ in range(products):
                x = x @ self._weights
            return x.sum()

        return step

    def to_host(self, array: Any) -> np.ndarray:
        return array.cpu().numpy()


FRAMEWORKS = {"jax": Jax, "torch": Torch}


def measure(output: str, workloads: list[Workload], repeats: int, workers: int) -> list[dict]:
    """Blocks are cached, so that the way to the device is what is measured, and not decoding."""
    framework, results = FRAMEWORKS[output](), []
    options = {"output": output, "device": framework.device, "workers": workers}
    for workload, pins in product(workloads, (False, True)):
        spec = make_spec(workload)
        with make_client(spec, pin_memory=pins, cache=True, memory="8GiB", **options) as client:
            held = list(client)
            ids = np.concatenate([framework.to_host(batch["id"]) for batch in held])
            assert np.array_equal(np.sort(ids), np.arange(workload.rows)), "wrong rows arrived"
            resident, loaded = held[0], client.repeat()
            del held
            step = _step_of_5_ms(framework, resident)
            batch_bytes = sum(value.nbytes for value in resident.values())
            rounds = [
                {
                    "gb_per_second": batch_bytes * _batches_a_second(framework, loaded) / 1e9,
                    "wait_percent": _wait_percent(framework, step, loaded, resident, lag=1),
                    "blocking_wait_percent": _wait_percent(framework, step, loaded, resident, 0),
                    "step_ms": 1e3 * _train(framework, step, repeat(resident), 0) / STEPS,
                }
                for _ in range(repeats)
            ]
        case = {
            "device": framework.name,
            "output": output,
            "mib": batch_bytes / 2**20,
            "pins": pins,
        }
        results.append(case | {key: median(each[key] for each in rounds) for key in rounds[0]})
    return results


def _step_of_5_ms(framework: Jax | Torch, batch: Batch) -> Callable[[Batch], Any]:
    step = framework.make_step(4)
    framework.finish(step(batch))
    seconds = _train(framework, step, repeat(batch), 0) / STEPS
    step = framework.make_step(max(1, round(4 * STEP_SECONDS / seconds)))
    framework.finish(step(batch))
    return step


def _batches_a_second(framework: Jax | Torch, batches: Iterator[Batch]) -> float:
    """After the batches that were ready beforehand."""
    for _ in range(2):
        started, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < RATE_SECONDS:
            framework.finish(next(batches))
            count += 1
    return count / seconds


def _train(framework: Jax | Torch, step: Any, batches: Iterator[Batch], lag: int) -> float:
    """Seconds for `STEPS` steps. The loop waits for each loss, or with a `lag` for every tenth."""
    started = time.perf_counter()
    for number, batch in enumerate(islice(batches, STEPS)):
        loss = step(batch)
        if not lag or number % 10 == 9:
            framework.finish(loss)
    return time.perf_counter() - started


def _wait_percent(
    framework: Jax | Torch, step: Any, loaded: Iterator[Batch], resident: Batch, lag: int
) -> float:
    """The share of the time that a batch which is already on the device would save."""
    order = (repeat(resident), loaded, loaded, repeat(resident))
    first, second, third, fourth = (_train(framework, step, each, lag) for each in order)
    return 100 * (1 - (first + fourth) / (second + third))


def main() -> None:
    parser = make_parser(__doc__, minutes=10)
    parser.add_argument("--workers", type=positive(int), default=min(8, os.cpu_count() or 1))
    parser.add_argument("--outputs", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    arguments = parser.parse_args()

    workloads = [workload.scaled(arguments.scale / 4) for workload in WORKLOADS]
    for workload in workloads:
        prepare(workload)
    results = []
    for output in arguments.outputs:
        progress(f"measuring {output}")
        results += call(measure, output, workloads, arguments.repeats, arguments.workers)
    header = ("output", "pinned", "batch, MiB", "GB/s", "% waiting", "% if each loss is read")
    keys = ("mib", "gb_per_second", "wait_percent", "blocking_wait_percent", "step_ms")
    rows = [(r["output"], str(r["pins"]), *(r[key] for key in keys)) for r in results]
    targets = [
        Target(f"{r['output']}, {r['mib']:.1f} MiB: % waiting", r["wait_percent"], "at most", 2)
        for r in results
        if r["pins"]
    ]
    sections = [results[0]["device"], table((*header, "step, ms"), rows)]
    publish("device", sections, targets, {"results": results})


if __name__ == "__main__":
    main()
