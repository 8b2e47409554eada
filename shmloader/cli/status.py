"""`shmloader status`: a daemon's clients, workers and memory, and who waits for whom."""

import argparse
import contextlib
import json
import os
import sys
import time

import msgspec

from shmloader.client.connection import fetch_status
from shmloader.protocol.messages import PoolStatus
from shmloader.system.sockets import default_address
from shmloader.text import size_text

from .output import table

_TIMEOUT_SECONDS = 10.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def run(options: argparse.Namespace) -> int:
    address = os.path.expanduser(options.address or default_address())
    with contextlib.suppress(*[KeyboardInterrupt] * options.watch):
        while True:
            pool = fetch_status(address, _TIMEOUT_SECONDS)
            if options.json:
                print(json.dumps(msgspec.to_builtins(pool)), flush=True)
            else:
                clears = options.watch and sys.stdout.isatty()
                print(_CLEAR_SCREEN * clears + _text(pool) + "\n" * options.watch, flush=True)
            if not options.watch:
                break
            time.sleep(1)
    return 0


def _text(pool: PoolStatus) -> str:
    summary = (
        f"Supervisor {pool.supervisor_pid}: {size_text(pool.shared_bytes)} of "
        f"{size_text(pool.memory_bytes)} shared memory ({size_text(pool.cached_bytes)} cached), "
        f"{size_text(pool.decoded_bytes)} decoded, {pool.worker_restarts} worker restarts"
    )
    workers = table(
        ["WORKER", "STATE", "CLIENT", "PRIVATE"],
        [[w.pid, w.state, w.client or "", size_text(w.private_bytes)] for w in pool.workers],
    )
    clients = table(
        [
            "CLIENT",
            "PID",
            "LEASES",
            "BATCHES",
            "ROWS/S",
            "WAITS",
            "STORE READ",
            "WRITTEN",
            "SOURCE",
        ],
        [
            [
                c.id,
                c.pid,
                f"{c.leases}/{c.slots}",
                c.batches,
                f"{c.rows_per_second:,.0f}",
                f"{c.wait_share:.0%} on {c.stage}" if c.waiting else "no",
                size_text(c.store_read_bytes),
                size_text(c.store_written_bytes),
                c.label,
            ]
            for c in pool.clients
        ],
    )
    return "\n\n".join([summary, clients if pool.clients else "No clients.", workers])
