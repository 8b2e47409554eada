"""Measures the memory of the global shuffle, and its rate from a cold page cache."""

import itertools
import os
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil

from bench.footprint import MIB, process_tree, unreclaimable_bytes
from bench.generate import prepare
from bench.isolation import call
from bench.loaders.ours import make_client, make_spec
from bench.report import Target, publish, table
from bench.rounds import make_parser
from bench.workloads import DATA_FOLDER, TABULAR, TOKENS, Workload
from shmloader.system.limits import allowed_memory_bytes

MEMORY = "64MiB"
COLD_SECONDS = 5.0


def peak_mib(workload: Workload, store: str) -> float:
    """Over filling the store and one epoch, without the pages of files."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            peak = max(peak, unreclaimable_bytes(process_tree(psutil.Process())))

    (watcher := threading.Thread(target=watch)).start()
    try:
        spec = make_spec(workload, shuffle="global")
        with make_client(spec, output="numpy", memory=MEMORY, store=store) as client:
            rows = sum(len(batch["id"]) for batch in client)
    finally:
        done.set()
        watcher.join()
    assert rows == workload.rows
    return peak / MIB


def cold_rate(workload: Workload, folder: str, copies: int) -> tuple[float, int]:
    """Rows a second over the first seconds, at most an epoch, and the store's bytes."""
    for copy, (number, file) in itertools.product(range(copies), enumerate(workload.files)):
        os.symlink(file, f"{folder}/{copy}-{number}.parquet")
    links = sorted(Path(folder).glob("*.parquet"))  # Equal files must be listed by name.
    spec = replace(make_spec(workload, shuffle="global"), source=links)
    with make_client(spec, output="numpy", memory=MEMORY, store=f"{folder}/store") as client:
        os.sync()
        for entry in filter(Path.is_file, Path(folder, "store").rglob("*")):
            with entry.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started, rows = time.perf_counter(), 0
        for batch in client:
            rows += len(batch["id"])
            if time.perf_counter() - started > COLD_SECONDS:
                break
        return rows / (time.perf_counter() - started), client.stats()["store"]["bytes"]


def main() -> int:
    parser = make_parser(__doc__, minutes=30)
    parser.add_argument(
        "--beyond-ram",
        action="store_true",
        help="also fill a store of over half the machine's memory",
    )
    arguments = parser.parse_args()

    def scratch() -> tempfile.TemporaryDirectory[str]:
        DATA_FOLDER.mkdir(exist_ok=True)
        return tempfile.TemporaryDirectory(dir=DATA_FOLDER)

    few = replace(TABULAR, shards=max(1, round(3 * arguments.scale)))
    peaks = {}
    for workload in (replace(few, shards=10 * few.shards), few):
        prepare(workload)
        with scratch() as folder:
            peaks[f"{workload.rows:,}"] = call(peak_mib, workload, folder)
    cold = []
    for workload in (TABULAR.scaled(arguments.scale), TOKENS.scaled(arguments.scale)):
        prepare(workload)
        with scratch() as folder:
            rate, size = call(cold_rate, workload, folder, 1)
        cold.append((workload.name, size / 2**30, rate))
        if arguments.beyond_ram:
            with scratch() as folder:
                rate, size = call(
                    cold_rate, workload, folder, int(0.6 * allowed_memory_bytes() / size) + 1
                )
            cold.append((workload.name, size / 2**30, rate))
    many, fewer = peaks.values()
    sections = [
        table(("rows", "peak MiB, but for pages of files"), peaks.items()),
        table(("from a cold page cache", "store, GiB", "rows/s"), cold),
    ]
    targets = [Target("peak memory, ten times the rows", many / fewer, "at most", 1.1)]
    publish("global_shuffle", sections, targets, {"peak_mib": peaks, "cold": cold})
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
