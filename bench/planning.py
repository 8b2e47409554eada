"""Measures one rank's planning among 1,024: an epoch of a million row groups, and a stream's pass.

The stream is simulated on the sizes of 100,000 files.
"""

import time
import tracemalloc
from statistics import median

import numpy as np

from bench.footprint import MIB
from bench.report import Target, publish
from bench.rounds import make_parser
from shmloader.order import streamed
from shmloader.order.batches import Epochs
from shmloader.order.manifest import cut_groups
from shmloader.order.sampler import Settings
from shmloader.order.windows import SpreadShuffle

RANKS = 1024
GROUPS = 1_000_000
ROW_BYTES = 164
RANK_ROWS = 8192
RUN_BATCHES = 4
FILES = 100_000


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


def plan_stream(sizes: np.ndarray, rank: int) -> float:
    """From files' sizes to every segment of the rank's pass. Returns its bytes, to its share."""
    settings, planned = Settings(RANKS * RANK_ROWS, lanes=RANKS, shuffle=True), 0
    files = streamed.sections_of(sizes, settings, 0, 0, rank, 1)
    for section, own in enumerate(files.lists):
        ranges = cut_groups(sizes[own], sizes[own], MIB).size
        inputs = streamed.segments_of(ranges, settings, 0, streamed.Cursor(section=section), files)
        planned += sum(int(ranges[each].sum()) for each in inputs.lists) / inputs.lanes
    return planned * RANKS / int(sizes.sum())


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
    sizes = np.random.default_rng(0).lognormal(np.log(100 * MIB), 0.5, FILES).astype(np.int64)
    started, ranks = time.perf_counter(), range(0, RANKS, 16)
    most = max(plan_stream(sizes, rank) for rank in ranks)
    name, each = f"{RANKS:,} ranks, {FILES:,} files", (time.perf_counter() - started) / len(ranks)
    targets += [
        Target(f"{name}: seconds a pass", each, "at most", 3),
        Target(f"{name}: most bytes of {len(ranks)} ranks, to a share", most, "at most", 1.25),
    ]
    publish("planning", [], targets, {"seconds": seconds})


if __name__ == "__main__":
    main()
