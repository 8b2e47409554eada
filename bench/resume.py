"""Measures the cost of resuming late or seeking far, and how much each of several ranks decodes."""

import time
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

import shmloader
from bench.audit import WrongDataError
from bench.generate import prepare
from bench.isolation import call
from bench.loaders.ours import make_client, make_spec
from bench.report import Target, publish, table
from bench.rounds import make_parser, median_ratio, positive
from bench.workloads import DOCUMENTS, TABULAR, TABULAR_ROW_BYTES, Workload

PERCENTS = (0, 99)
FAR_STEP = 10**12


def checkpoints(workload: Workload) -> dict[int, tuple[dict[str, Any], np.ndarray]]:
    """At each of `PERCENTS` of an unbroken epoch, the state and the ids of the next batch."""
    found = {}
    with make_client(make_spec(workload), output="numpy") as client:
        percents = {len(client) * percent // 100: percent for percent in PERCENTS}
        batches = iter(client)
        for step in range(max(percents) + 1):
            state = client.state_dict() if step in percents else None
            ids = next(batches)["id"]
            if state is not None:
                found[percents[step]] = (state, ids.copy())
    return found


def resume_seconds(workload: Workload, state: dict[str, Any], ids: np.ndarray, warm: bool) -> float:
    """From making a client to the first batch after `state`."""
    if warm:
        # Starts the workers but decodes none of the same blocks. The pool outlives this client.
        with make_client(make_spec(workload, columns=["id"]), output="numpy") as client:
            next(iter(client))
    started = time.perf_counter()
    with make_client(make_spec(workload), output="numpy") as client:
        client.load_state_dict(state)
        batch = next(iter(client))
        seconds = time.perf_counter() - started
        if not np.array_equal(batch["id"], ids):
            raise WrongDataError(f"resuming from {state} did not give the batch that was next")
    return seconds


def seek_seconds(workload: Workload, step: int) -> float:
    """From a reset to its first batch, in a packed mix of the workload's two halves."""
    halves = [workload.files[::2], workload.files[1::2]]
    mix = shmloader.Mix(halves, [3, 1])
    spec = replace(make_spec(workload), source=mix, steps_per_epoch=1000)
    with make_client(spec, output="numpy") as client:
        started = time.perf_counter()
        client.reset(0, step)
        next(iter(client))
        return time.perf_counter() - started


def rank_share(workload: Workload, rank: int, ranks: int, windows: int) -> tuple[np.ndarray, int]:
    """One rank's ids for an epoch, and the bytes decoded, any prefetch of the next included.

    The pool is this process's own and new, so its counter starts at 0.
    """
    spec = make_spec(workload, shuffle_window=workload.rows * TABULAR_ROW_BYTES // windows)
    with make_client(spec, output="numpy", rank=rank, world_size=ranks) as client:
        ids = np.concatenate([batch["id"].copy() for batch in client])
        return ids, client.stats()["decoded_bytes"]


def _decoded_shares(workload: Workload, ranks: int, windows: int) -> list[float]:
    ids, decoded = zip(
        *(call(rank_share, workload, rank, ranks, windows) for rank in range(ranks)), strict=True
    )
    if not np.array_equal(np.sort(np.concatenate(ids)), np.arange(workload.rows)):
        raise WrongDataError("the ranks together did not get every row once")
    share_bytes = workload.rows * TABULAR_ROW_BYTES / ranks
    if min(decoded) < share_bytes:
        raise WrongDataError(f"decoded_bytes is {min(decoded):,}, less than a rank was given")
    return [decoded_bytes / share_bytes for decoded_bytes in decoded]


def main() -> None:
    parser = make_parser(__doc__, repeats=5)
    parser.add_argument("--ranks", type=positive(int), default=8, help="run one after another")
    parser.add_argument("--windows", type=positive(int), default=64, help="in the dataset")
    arguments = parser.parse_args()
    workload = TABULAR.scaled(arguments.scale)
    prepare(workload)

    saved = call(checkpoints, workload)
    rows, targets, figures = [], [], {}
    for pool, warm in (("new pool", False), ("running pool", True)):
        seconds: dict[int, list[float]] = {percent: [] for percent in PERCENTS}
        for _ in range(arguments.repeats):
            for percent in PERCENTS:
                seconds[percent].append(call(resume_seconds, workload, *saved[percent], warm))
        early, late = seconds.values()
        rows.append((pool, median(early), median(late)))
        ratio = median_ratio(late, early)
        targets.append(Target(f"{pool}: resuming at 99% to starting at 0%", ratio, "at most", 1.5))
        figures[f"{pool}, seconds by percent"] = seconds

    documents = DOCUMENTS.scaled(arguments.scale)
    prepare(documents)
    figures["seconds to seek near and far"] = seeks = [
        [call(seek_seconds, documents, step) for step in (0, FAR_STEP)]
        for _ in range(arguments.repeats)
    ]
    near, far = zip(*seeks, strict=True)
    name = f"packed mix: seeking to step {FAR_STEP:.0e} to step 0"
    targets.append(Target(name, median_ratio(far, near), "at most", 1.5))

    figures["decoded_shares"] = shares = _decoded_shares(
        workload, arguments.ranks, arguments.windows
    )
    name = f"most that one of {arguments.ranks} ranks decodes, to its share"
    targets.append(Target(name, max(shares), "at most", 1.3))
    sections = [
        table(("first batch", "at 0%, s", "at 99%, s"), rows),
        table(("rank", "decoded to its share"), enumerate(shares)),
    ]
    publish("resume", sections, targets, figures)


if __name__ == "__main__":
    main()
