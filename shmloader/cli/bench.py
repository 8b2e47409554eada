"""`shmloader bench`: loads the user's own data flat out, and names what limits it."""

import argparse
import contextlib
import dataclasses
import json
import time
from typing import Any

import psutil

from shmloader import checks
from shmloader.client.client import Client
from shmloader.log import progress
from shmloader.spec import Spec, batch_sizes
from shmloader.spec.files import is_spec_file
from shmloader.system import limits
from shmloader.text import counted, size_text

from .main import warn_unless_compiled

_DEFAULT_BATCH_SIZE = 256
_SAMPLE_SECONDS = 1.0
_BUSY_SHARE = 0.6
_ADVICE = {
    "read": "set cache=True, keep fewer columns, or copy the data to a local disk",
    "decode": "set cache=True, keep fewer columns, or raise workers",
    "gather": "keep fewer or narrower columns, or raise workers",
    "transform": "make the transform cheaper, or raise workers",
    "trainer": "raise batch_size, or stack columns into fewer outputs",
}


def run(options: argparse.Namespace) -> int:
    seconds = checks.seconds("--seconds", options.seconds)
    if is_spec_file(options.source):
        spec = Spec.load(options.source)
    else:
        spec = Spec(options.source, _DEFAULT_BATCH_SIZE, shuffle=True, fill=0)
    if options.batch_size is not None:
        spec = dataclasses.replace(spec, batch_size=options.batch_size)
    report = _measure(spec, seconds, options.workers, options.memory, options.store)
    print(json.dumps(report) if options.json else _text(report))
    warn_unless_compiled()
    return 0


def _measure(
    spec: Spec, seconds: float, workers: int | None, memory: str | None, store: str | None
) -> dict[str, Any]:
    began = time.perf_counter()
    with Client(
        spec, output="numpy", rank=0, world_size=1, workers=workers, memory=memory, store=store
    ) as client:
        batches = client.repeat()
        next(batches)
        first_seconds, before = time.perf_counter() - began, client.stats()
        peak_pss = peak_shared = 0
        elapsed, percent = 0.0, 0
        with progress("Loading", 100) as advance:
            while elapsed < seconds:
                started = time.perf_counter()
                until = started + min(_SAMPLE_SECONDS, seconds - elapsed)
                while time.perf_counter() < until:
                    next(batches)
                stats = client.stats()
                peak_pss = max(peak_pss, _pss([stats["supervisor_pid"], *stats["worker_pids"]]))
                peak_shared = max(peak_shared, stats["shared_bytes"])
                elapsed += time.perf_counter() - started
                advance(step := min(100, int(100 * elapsed / seconds)) - percent)
                percent += step
    count = stats["batches"] - before["batches"]
    stages = {name: s - before["stage_seconds"][name] for name, s in stats["stage_seconds"].items()}
    parallel = min(len(stats["worker_pids"]), limits.allowed_cpus())
    busy = sum(stages.values()) / (elapsed * parallel)
    stage = max(stages, key=stages.__getitem__) if busy >= _BUSY_SHARE else "trainer"
    return {
        "batch_size": batch_sizes(spec)[0],
        "workers": len(stats["worker_pids"]),
        "seconds": elapsed,
        "epochs": count / len(client),
        "rows_per_second": (stats["rows"] - before["rows"]) / elapsed,
        "batches_per_second": count / elapsed,
        "first_batch_seconds": first_seconds,
        "peak_pss_bytes": peak_pss,
        "peak_shared_bytes": peak_shared,
        "stage_seconds": stages,
        "limiting_stage": stage,
        "advice": _ADVICE[stage],
    }


def _pss(pids: list[int]) -> int:
    total = 0
    for process in (None, *pids):
        with contextlib.suppress(psutil.Error):
            total += psutil.Process(process).memory_full_info().pss
    return total


def _text(report: dict[str, Any]) -> str:
    total = sum(report["stage_seconds"].values()) or 1.0
    shares = ", ".join(f"{name} {s / total:.0%}" for name, s in report["stage_seconds"].items())
    return "\n".join(
        [
            f"Rate         {report['rows_per_second']:,.0f} rows/s in batches of "
            f"{report['batch_size']}, as NumPy, over {report['epochs']:.2f} epochs",
            f"First batch  {report['first_batch_seconds']:.2f} s",
            f"Memory       {size_text(report['peak_pss_bytes'])} over all processes, "
            f"{size_text(report['peak_shared_bytes'])} of the budget",
            f"Worker time  {shares} ({counted(report['workers'], 'worker')})",
            f"Limited by   {report['limiting_stage']}: {report['advice']}",
        ]
    )
