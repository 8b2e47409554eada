"""Resets, replaces and kills without pause, checking every batch and watching memory."""

import argparse
import random
import sys
from collections import Counter, deque
from dataclasses import asdict
from itertools import islice
from statistics import median
from typing import Any

import psutil

from bench import reference
from bench.charts import draw_memory
from bench.footprint import footprint, process_tree
from bench.generate import prepare
from bench.isolation import Child, call, end_processes
from bench.limit import TimedParser
from bench.report import Target, publish, table
from bench.rounds import positive
from bench.trial import start_jax

SAMPLES = 200
WARM_UP_SHARE = 0.1
SUPERVISOR_KILL_SHARE = 0.2
HELD_BATCHES = 4


def soak(checksums: reference.Checksums, arguments: argparse.Namespace) -> dict[str, Any]:
    device = start_jax()
    rng = random.Random(arguments.seed)
    kill_at = set(rng.sample(range(arguments.resets), arguments.kills))
    counts = Counter({"wrong batches": 0})
    held: deque = deque()
    samples = []
    for index in range(arguments.clients):
        seed = rng.randrange(reference.SEEDS)
        client = (reference.open_stream if arguments.stream else reference.open_client)(seed)
        counts["clients"] += 1
        while counts["resets"] < arguments.resets * (index + 1) // arguments.clients:
            batches = reference.from_random_position(client, seed, checksums, rng)
            for taken, (batch, expected) in enumerate(islice(batches, rng.randint(2, 6))):
                if taken == 0 and counts["resets"] in kill_at:
                    counts[_kill_one(client, rng)] += 1
                counts["batches"] += 1
                counts["wrong batches"] += reference.checksum(batch) != expected
            # The last batch is checked again after it has outlived some resets, kills or clients.
            held.append((batch, expected))
            if len(held) > HELD_BATCHES:
                batch, expected = held.popleft()
                counts["wrong batches"] += reference.checksum(batch) != expected
            counts["resets"] += 1
        if index % max(1, arguments.clients // SAMPLES) == 0:
            samples.append({"resets": counts["resets"], **asdict(footprint(psutil.Process()))})
        if index % 2:  # The others are left to the garbage collector.
            client.close()
    return {"jax_device": device, "counts": dict(counts), "samples": samples}


def _kill_one(client: Any, rng: random.Random) -> str:
    """Kills a worker or the supervisor, and only one that this process started."""
    stats = client.stats()
    ours = {process.pid: process for process in process_tree(psutil.Process())[1:]}
    workers = [pid for pid in stats["worker_pids"] if pid in ours]
    if workers and rng.random() >= SUPERVISOR_KILL_SHARE:
        end_processes({ours[rng.choice(workers)]})
        return "workers killed"
    if stats["supervisor_pid"] not in ours:
        raise RuntimeError(f"supervisor {stats['supervisor_pid']} was not started by this process")
    end_processes({ours[stats["supervisor_pid"]]})
    return "supervisors killed"


def _growth(samples: list[dict[str, float]], name: str) -> float:
    """From the tenth after warm-up to the last tenth; medians, as a kill dents a single sample."""
    values = [sample[name] for sample in samples[int(len(samples) * WARM_UP_SHARE) :]]
    tenth = max(1, len(samples) // 10)
    return median(values[-tenth:]) - median(values[:tenth])


def main() -> int:
    parser = TimedParser(__doc__, minutes=60)
    parser.add_argument("--resets", type=positive(int), default=10_000)
    parser.add_argument("--clients", type=positive(int), default=1000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stream", action="store_true", help="of raw text, with prepare and Pack")
    arguments = parser.parse_args()
    if arguments.clients > arguments.resets or not 0 <= arguments.kills <= arguments.resets:
        parser.error("--clients and --kills must lie between 0 and --resets")

    prepare(reference.WORKLOAD)
    checksums = call(reference.record_stream if arguments.stream else reference.record_checksums)
    with Child(soak, checksums, arguments) as child:
        figures = child.result()

    samples, counts = figures["samples"], figures["counts"]
    targets = [
        Target("wrong batches", counts["wrong batches"], "at most", 0),
        Target("growth after warm-up, MiB", _growth(samples, "memory_mib"), "at most", 16),
    ]
    rows = [(name, f"{count:,}") for name, count in sorted(counts.items())]
    rows += [(f"growth in {name}", _growth(samples, name)) for name in ("descriptors", "processes")]
    name = "soak-stream" if arguments.stream else "soak"
    publish(name, [table(("what", "count"), rows)], targets, figures)
    resets, memory = ([sample[name] for sample in samples] for name in ("resets", "memory_mib"))
    draw_memory(name, resets, memory, int(arguments.resets * WARM_UP_SHARE))
    return 1 if counts["wrong batches"] else 0


if __name__ == "__main__":
    sys.exit(main())
