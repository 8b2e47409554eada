"""Measures `shuffle=True` on 100 sorted classes: how it mixes, what it fetches and what it holds.

All figures are counts, bytes or accuracies, so the machine need not be idle. The data takes 4.5 GB.
"""

import itertools
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import pyarrow.parquet as pq

from bench import classes
from bench.classes import CLASSES, FEATURES, files_of
from bench.delayed import serve_delayed
from bench.footprint import MIB, process_tree, unreclaimable_bytes
from bench.isolation import call
from bench.limit import TimedParser
from bench.loaders.ours import make_client
from bench.report import Target, progress, publish, table
from bench.workloads import DATA_FOLDER
from shmloader import Client, Spec
from shmloader.client.job import Job

BATCH, RANKS, SEEDS, EPOCHS = 256, 8, 3, 2
MEMORY_BYTES = 128 * MIB
#: Batches are counted at the start of so many evenly spread parts of an epoch.
STOPS, BATCHES_A_STOP = 12, 8
#: What is allowed beside three windows: the processes, their ring, and the readers that they keep.
FIXED_MEMORY_MIB, FIXED_DISK_MIB = 512, 16

LAYOUTS = {
    "wide table": classes.wide_table,
    "Hub-style Parquet": classes.hub_images,
    "one wide column": classes.vectors,
    "tars": classes.tars,
    "JSON Lines": classes.json_lines,
}


class Part(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[Any, ...]]
    targets: list[Target]


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=DATA_FOLDER) as folder:
        yield Path(folder)


def linked(files: list[Path], copies: int, folder: Path) -> list[Path]:
    """A larger source that takes no disk. Equal files must be listed by name."""
    links = [folder / f"{number}.parquet" for number in range(copies * len(files))]
    for number, link in enumerate(links):
        link.symlink_to(files[number // copies])
    return links


def twelfth(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files) // 12


def plan_of(client: Client) -> tuple[int, float]:
    """The ranges of a client's source, and the MiB of whole rows in one window."""
    (sampler,) = client._stream.job.order.sources
    return len(sampler.manifest), sampler.size / sampler.windows / sampler.settings.lanes / MIB


# Mixing


def classes_a_batch(spec: Spec) -> tuple[float, float]:
    """Their mean, and a window's MiB."""
    counts = []
    with (
        scratch() as store,
        make_client(spec, output="numpy", memory=MEMORY_BYTES, store=store) as client,
    ):
        for stop in range(STOPS):
            client.reset(0, stop * len(client) // STOPS)
            for batch in itertools.islice(client, min(BATCHES_A_STOP, len(client) // STOPS)):
                if "_file" in batch:
                    labels = [int(Path(path).stem) // 4 for path in batch["_file"].to_pylist()]
                else:
                    labels = batch["label" if "label" in batch else "cls"]
                counts.append(len(np.unique(labels)))
        return float(np.mean(counts)), plan_of(client)[1]


def mixing() -> Part:
    part = Part(("data", "MiB", "shuffle_window", "window, MiB", "classes a batch"), [], [])

    def measure(name: str, files: list[Path], least: int, **fields: Any) -> None:
        progress(f"mixing: {name}")
        found, window_mib = classes_a_batch(Spec(files, BATCH, shuffle=True, **fields))
        given = "a twelfth" if "shuffle_window" in fields else "default"
        part.rows.append((name, 12 * twelfth(files) / MIB, given, window_mib, found))
        part.targets.append(Target(f"classes a batch: {name}, {given}", found, "at least", least))

    for name, write in LAYOUTS.items():
        measure(name, files_of(write), 85)
    for name in ("one wide column", "Hub-style Parquet"):
        files = files_of(LAYOUTS[name])
        measure(name, files, 75, shuffle_window=twelfth(files))
    # So much that it has several windows. Four files are a class, and the columns change no order.
    with scratch() as folder:
        files = linked(files_of(classes.wide_table)[:1], 4 * CLASSES, folder)
        measure("wide table, by links", files, 85, columns=["_file"])
    return part


# A rank's share


@contextmanager
def one_epoch() -> Iterator[None]:
    """Clients prefetch nothing of their second epoch, which would count towards the first."""
    all_ahead = Job.ahead

    def ahead(job: Job, *arguments: Any) -> list[Any]:
        return [window for window in all_ahead(job, *arguments) if not window.pass_number]

    def is_ready(job: Job, start: int, count: int) -> bool:
        return start < job.order.steps

    with mock.patch.multiple(Job, ahead=ahead, is_ready=is_ready):
        yield


def shares() -> Part:
    part = Part(("data", "rank", "fetched, to its share", "requests a range"), [], [])
    with serve_delayed(DATA_FOLDER, 0) as served, scratch() as folder:
        sources = {n: files_of(LAYOUTS[n]) for n in ("Hub-style Parquet", "one wide column")}
        sources["wide table, by links"] = linked(files_of(classes.wide_table), 8, folder)
        for rank, (name, files) in zip((0, 3, 5), sources.items(), strict=True):
            progress(f"share: {name}, rank {rank}")
            spec = Spec(list(map(served.url_of, files)), BATCH, shuffle=True, remainder="drop")
            sent_bytes, requests = served.sent_bytes, served.requests
            options = {"output": "numpy", "rank": rank, "world_size": RANKS}
            with (
                one_epoch(),
                scratch() as store,
                make_client(spec, store=store, **options) as client,
            ):
                rows, (ranges, _) = sum(len(batch["label"]) for batch in client), plan_of(client)
            assert (
                rows == sum(pq.read_metadata(f).num_rows for f in files) // BATCH * BATCH // RANKS
            )
            share = (served.sent_bytes - sent_bytes) / (12 * twelfth(files) / RANKS)
            each = (served.requests - requests) / (ranges / RANKS)
            part.rows.append((name, str(rank), share, each))
            progress(f"{share:.2f} of its share, and {each:.1f} requests a range")
            part.targets.append(Target(f"share: {name}, rank {rank}", share, "at most", 1.25))
    return part


# Training


def accuracy(spec: Spec) -> float:
    """In percent, on fresh rows, of a small model whose BatchNorm suffers from unmixed batches."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(spec.seed)
    model = nn.Sequential(
        nn.Linear(FEATURES, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, CLASSES)
    )
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    with make_client(spec, output="torch") as client:
        steps = EPOCHS * len(client)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for batch in itertools.islice(client.repeat(), steps):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
            optimiser.step()
            decay.step()
    labels = np.arange(20_000) % CLASSES
    guesses = model.eval()(torch.from_numpy(classes.features_of(labels, 1000))).argmax(1)
    return 100 * float((guesses.numpy() == labels).mean())


def training() -> Part:
    files = files_of(classes.hub_images)
    orders: dict[str, dict[str, Any]] = {
        '"global"': {"shuffle": "global"},
        "True": {"shuffle": True},
        "True, a twelfth": {"shuffle": True, "shuffle_window": twelfth(files)},
        "False": {},
    }
    part = Part(("shuffle", *(f"accuracy, seed {seed}" for seed in range(SEEDS))), [], [])
    for name, fields in orders.items():
        progress(f"training: {name}")
        fields = {"columns": ["x", "label"], "remainder": "drop", **fields}
        found = [accuracy(Spec(files, BATCH, seed=seed, **fields)) for seed in range(SEEDS)]
        part.rows.append((name, *found))
        if name.startswith("True"):
            gap = float(np.abs(np.subtract(found, part.rows[0][1:])).max())
            part.targets.append(Target(f'points from "global": {name}', gap, "at most", 1))
    return part


# Memory and disk


def disk_bytes(store: Path, processes: list[psutil.Process]) -> int:
    """Those of the store's files, and of its deleted ones that are still mapped."""
    sizes: dict[int, int] = {}
    for process in processes:
        with suppress(OSError):
            for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
                if str(store) in line and line.endswith("(deleted)"):
                    span, _, offset, _, inode = line.split()[:5]
                    start, stop = (int(address, 16) for address in span.split("-"))
                    size = int(offset, 16) + stop - start
                    sizes[int(inode)] = max(sizes.get(int(inode), 0), size)
    for folder, _, names in os.walk(store):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(f"{folder}/{name}")
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def peaks(spec: Spec, memory_bytes: int) -> tuple[float, float, float]:
    """The MiB of a window, and the most of memory and of disk during an epoch."""
    most, done = [0, 0], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            processes = process_tree(psutil.Process())
            now = unreclaimable_bytes(processes), disk_bytes(store, processes)
            most[:] = map(max, most, now)

    with scratch() as store:
        (watcher := threading.Thread(target=watch)).start()
        try:
            with make_client(spec, output="numpy", memory=memory_bytes, store=store) as client:
                assert sum(1 for _ in client) == len(client)
                window_mib = plan_of(client)[1]
        finally:
            done.set()
            watcher.join()
    return window_mib, most[0] / MIB, most[1] / MIB


def footprint() -> Part:
    part = Part(("data, MiB", "memory, MiB", "window, MiB", "peak memory", "peak disk"), [], [])
    for memory_bytes, copies in itertools.product((MEMORY_BYTES, 4096 * MIB), (1, 10)):
        progress(name := f"{copies} times the data, memory={memory_bytes // MIB} MiB")
        with scratch() as folder:
            files = linked(files_of(classes.vectors), copies, folder)
            window, memory, disk = call(peaks, Spec(files, BATCH, shuffle=True), memory_bytes)
            part.rows.append((12 * twelfth(files) / MIB, memory_bytes / MIB, window, memory, disk))
        part.targets.append(
            Target(f"memory: {name}", memory, "at most", round(3 * window + FIXED_MEMORY_MIB))
        )
        part.targets.append(
            Target(f"disk: {name}", disk, "at most", round(3 * window + FIXED_DISK_MIB))
        )
    return part


def main() -> int:
    parts = {each.__name__: each for each in (mixing, shares, training, footprint)}
    parser = TimedParser(__doc__, minutes=60)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    DATA_FOLDER.mkdir(exist_ok=True)
    found = {name: parts[name]() for name in parser.parse_args().only}
    targets = [target for part in found.values() for target in part.targets]
    sections = [table(part.header, part.rows) for part in found.values()]
    publish("shuffle", sections, targets, {name: part.rows for name, part in found.items()})
    return int(not all(target.met for target in targets))


if __name__ == "__main__":
    raise SystemExit(main())
