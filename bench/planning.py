"""Measures one rank's planning of an epoch, for 1,024 ranks and a million row groups."""

import time
import tracemalloc
from statistics import median

import numpy as np

from bench.footprint import MIB
from bench.report import Target, publish
from bench.rounds import make_parser
from shmloader.order.batches import Epochs
from shmloader.order.manifest import cut_groups
from shmloader.order.sampler import Settings
from shmloader.order.windows import SpreadShuffle

RANKS = 1024
GROUPS = 1_000_000
ROW_BYTES = 164
RANK_ROWS = 8192
RUN_BATCHES = 4


def plan_epoch(rows: np.ndarray, epoch: int, rank: int) -> int:
    """From row counts to every run and window that the rank asks for. Returns its rows."""
    settings = Settings(RANKS * RANK_ROWS, lanes=RANKS, shuffle=True, remainder="drop")
    manifest = cut_groups(rows, rows * ROW_BYTES, 16 * MIB)
    order = Epochs(source := SpreadShuffle(manifest, settings, 0), settings)
    (read,) = order.share_of(0, np.arange(RANK_ROWS) + rank * RANK_ROWS).reads
    planned, windows = 0, set()
    for step in range(0, order.steps, RUN_BATCHES):
        count = min(RUN_BATCHES, order.steps - step)
        for cut in order.slices(epoch * order.steps + step, read.lane, count * read.rows)[0]:
            planned += cut.stop - cut.start
            if cut.window not in windows:
                windows.add(cut.window)
                source.window(cut.window)
    if planned != int(rows.sum()) // settings.batch_size * RANK_ROWS:
        raise RuntimeError(f"rank {rank} planned {planned} rows, which is not its share")
    return planned


def main() -> None:
    arguments = make_parser(__doc__, repeats=5).parse_args()
    rows = np.random.default_rng(0).integers(1_000, 100_000, int(GROUPS * arguments.scale))
    seconds = []
    for epoch in range(arguments.repeats):
        started = time.perf_counter()
        plan_epoch(rows, epoch, rank=211 * epoch % RANKS)
        seconds.append(time.perf_counter() - started)
    tracemalloc.start()
    plan_epoch(rows, 0, rank=0)
    peak_mib = tracemalloc.get_traced_memory()[1] / MIB
    name = f"{RANKS:,} ranks, {len(rows):,} row groups"
    targets = [
        Target(f"{name}: seconds an epoch", median(seconds), "at most", 1),
        Target(f"{name}: peak MiB allocated", peak_mib, "at most", 200),
    ]
    publish("planning", [], targets, {"seconds": seconds})


if __name__ == "__main__":
    main()
