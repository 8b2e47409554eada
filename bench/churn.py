"""Clients that join a daemon, leave it and get killed, while every batch is checked."""

import random
import tempfile
import time
from collections import Counter, deque
from contextlib import ExitStack
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from bench import reference
from bench.footprint import Footprint, footprint
from bench.generate import prepare
from bench.isolation import Child, call
from bench.report import Target, table
from bench.serving import serve, wait_until

KILL_EVERY_SECONDS = 1.0
STEP_SECONDS = 0.02
SETTLE_SECONDS = 30
SLACK_MIB = 16
# What a client appends to the shared log: one byte an event, so that a kill loses nothing.
_JOINED, _RIGHT, _WRONG = b"j", b"r", b"w"


def visit(address: str, checksums: reference.Checksums, log: Path, seed: int, until: float) -> None:
    """Joins, reads some batches and leaves, again and again; at least once."""
    rng = random.Random(seed)
    with open(log, "ab", buffering=0) as events:
        while True:
            spec_seed = rng.randrange(reference.SEEDS)
            with reference.open_client(spec_seed, address=address, output="numpy") as client:
                events.write(_JOINED)
                batches = reference.from_random_position(client, spec_seed, checksums, rng)
                for batch, expected in islice(batches, rng.randint(1, 200)):
                    time.sleep(STEP_SECONDS)
                    events.write(_RIGHT if reference.checksum(batch) == expected else _WRONG)
            if time.monotonic() > until:
                return


def _run_clients(
    address: str, checksums: reference.Checksums, log: Path, clients: int, seconds: float
) -> int:
    """Returns the number killed. A client that fails by itself raises."""
    rng = random.Random(0)
    until = time.monotonic() + seconds
    kills = 0
    running: deque[Child] = deque()

    def join() -> None:
        running.append(Child(visit, address, checksums, log, rng.getrandbits(32), until))

    with ExitStack() as stack:
        stack.callback(lambda: [child.close() for child in running])
        for _ in range(clients):
            join()
        while time.monotonic() + KILL_EVERY_SECONDS < until:
            time.sleep(KILL_EVERY_SECONDS)
            running.rotate(rng.randrange(clients))
            with running.pop() as victim:
                if victim.process.poll() is None:
                    kills += 1
                else:
                    victim.result()
            join()
        for child in running:
            child.result()
    return kills


def measure_churn(clients: int, seconds: float) -> tuple[str, list[Target], dict[str, Any]]:
    prepare(reference.WORKLOAD)
    checksums = call(reference.record_checksums)
    with serve() as (address, daemon), tempfile.TemporaryDirectory() as folder:
        # The idle level is taken after a few visits, which make the workers import their readers.
        _run_clients(address, checksums, Path(folder) / "warm-up", min(clients, 4), 0)
        time.sleep(2)
        idle = footprint(daemon)
        log = Path(folder) / "events"
        kills = _run_clients(address, checksums, log, clients, seconds)
        if daemon.poll() is not None:
            raise RuntimeError(f"the daemon ended with status {daemon.returncode}")
        wait_until(lambda: _is_back(footprint(daemon), idle), SETTLE_SECONDS, pause_seconds=0.5)
        after = footprint(daemon)
        events = Counter(log.read_bytes())

    joins, right, wrong = (events[ord(event)] for event in (_JOINED, _RIGHT, _WRONG))
    counts = {"joins": joins, "kills": kills, "batches": right + wrong, "wrong batches": wrong}
    targets = [
        Target("churn: wrong batches", wrong, "at most", 0),
        Target("churn: MiB over idle", after.memory_mib - idle.memory_mib, "at most", SLACK_MIB),
        Target("churn: descriptors over idle", after.descriptors - idle.descriptors, "at most", 0),
    ]
    text = table((f"{clients} clients for {seconds:g} s", "count"), counts.items())
    return text, targets, {"counts": counts, "idle": asdict(idle), "after": asdict(after)}


def _is_back(now: Footprint, idle: Footprint) -> bool:
    return now.descriptors <= idle.descriptors and now.memory_mib <= idle.memory_mib + SLACK_MIB
