"""Measures how shmloader copes with many shards, with more rows, and with one huge row group."""

import argparse
import sys
import time
from dataclasses import replace
from statistics import median

import pyarrow.parquet as pq

from bench.audit import check_outputs
from bench.footprint import MIB
from bench.generate import prepare
from bench.isolation import call
from bench.loaders import SHMLOADER
from bench.loaders.ours import make_client, make_spec
from bench.report import Target, publish, table
from bench.rounds import Rounds, add_trial_arguments, make_parser, median_ratio
from bench.trial import start_jax
from bench.workloads import TABULAR, TABULAR_ROW_BYTES, Workload

SMALL_SHARDS = Workload("small shards", "tabular", 128, 128, 1024, shards=10_000)
# A small window, so that the smaller dataset too has enough windows to reach its steady memory.
WINDOWED = replace(SHMLOADER, options={"shuffle_window": "32MiB"})
MEMORY_BYTES = 256 * MIB
BUDGETED = replace(SHMLOADER, options={**WINDOWED.options, "memory": MEMORY_BYTES})
HUGE_GROUP_ROWS = 1 << 22


def footer_loop_seconds(workload: Workload) -> float:
    files = workload.files
    started = time.perf_counter()
    for path in files:
        pq.read_metadata(path)
    return time.perf_counter() - started


def first_batch_seconds(workload: Workload, shuffle: bool) -> float:
    """From making the client, so with the pool's start; libraries are already imported."""
    import jax

    start_jax()
    spec = make_spec(workload, shuffle=shuffle)
    started = time.perf_counter()
    with make_client(spec) as client:
        batch = jax.block_until_ready(next(iter(client)))
        seconds = time.perf_counter() - started
        check_outputs(workload, batch)
    return seconds


def _many_shards(arguments: argparse.Namespace) -> tuple[dict[str, list[float]], list[Target]]:
    """Shuffled, the first batch also waits for its whole window to be decoded."""
    workload = SMALL_SHARDS.scaled(arguments.scale)
    prepare(workload)
    ours: dict[str, list[float]] = {"first batch": [], "first shuffled batch": []}
    loop = []
    for _ in range(arguments.repeats):
        for seconds, shuffle in zip(ours.values(), (False, True), strict=True):
            seconds.append(call(first_batch_seconds, workload, shuffle))
        loop.append(call(footer_loop_seconds, workload))
    names = (f"{workload.shards:,} shards: {name} to a loop over the footers" for name in ours)
    ratios = (median_ratio(seconds, loop) for seconds in ours.values())
    targets = [Target(name, ratio, "at most", 2) for name, ratio in zip(names, ratios, strict=True)]
    return {**ours, "loop over the footers": loop}, targets


def _compare(
    rounds: Rounds, first: Workload, second: Workload, time_limit: float, pss_limit: float | None
) -> list[Target]:
    """Targets for `first` to `second`: the time of an epoch after the first, and peak PSS."""
    ours, theirs = (first.name, SHMLOADER.name), (second.name, SHMLOADER.name)
    if ours not in rounds.trials or theirs not in rounds.trials:
        return []
    name = f"{first.name} to {second.name}"
    slowdown = first.rows / second.rows / rounds.ratio(ours, theirs)
    targets = [Target(f"{name}: time an epoch", slowdown, "at most", time_limit)]
    if pss_limit is not None:
        growth = rounds.ratio(ours, theirs, "peak_pss_mib")
        targets.append(Target(f"{name}: peak PSS", growth, "at most", pss_limit))
    return targets


def main() -> int:
    parser = make_parser(__doc__, minutes=30)
    add_trial_arguments(parser)
    parts = ["shards", "rows", "row-group"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="to run")
    arguments = parser.parse_args()
    rounds = Rounds(arguments)
    sections, targets, seconds = [], [], {}

    if "shards" in arguments.parts:
        seconds, targets = _many_shards(arguments)
        medians = [(name, median(values)) for name, values in seconds.items()]
        sections.append(table(("small shards", "seconds"), medians))
    if "rows" in arguments.parts:
        few = replace(TABULAR, name="few rows", shards=max(1, round(3 * arguments.scale)))
        many = replace(few, name="ten times the rows", shards=10 * few.shards)
        prepare(many)
        rounds.run([(many, WINDOWED), (few, WINDOWED)])
        targets += _compare(rounds, many, few, 11, 1.1)
    if "row-group" in arguments.parts:
        # However small the scale, the row group stays larger than `memory`.
        halves = max(1, round(2 * arguments.scale))
        rows = halves * HUGE_GROUP_ROWS // 2
        small = replace(TABULAR, name="small row groups", shard_rows=rows, shards=1)
        huge = replace(small, name="one row group", group_rows=rows)
        prepare(huge)
        prepare(small)
        rounds.run([(huge, BUDGETED), (small, BUDGETED)])
        targets += _compare(rounds, huge, small, 2, None)
        size_mib = rows * TABULAR_ROW_BYTES // MIB
        sections.append(
            f"The one row group is {size_mib} MiB; memory is {MEMORY_BYTES // MIB} MiB."
        )

    if rounds.trials:
        metrics = ("rows_per_second", "first_batch_seconds", "peak_pss_mib")
        medians = [(key[0], *(rounds.median(key, m) for m in metrics)) for key in rounds.trials]
        sections.append(table(("data", "rows/s", "first batch, s", "peak PSS, MiB"), medians))
    figures = {"small_shards_seconds": seconds, **rounds.figures()}
    publish("scale", [*sections, *rounds.notes()], targets, figures)
    return 1 if rounds.failed else 0


if __name__ == "__main__":
    sys.exit(main())
