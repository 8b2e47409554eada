"""Starts a `shmloader serve` of the benchmark's own, and waits on conditions."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from bench.footprint import process_tree
from bench.isolation import ROOT, end_processes
from bench.loaders import WORKERS

MEMORY = "4GiB"


def wait_until(condition: Callable[[], bool], seconds: float, pause_seconds: float = 0.01) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause_seconds)
    return True


@contextmanager
def serve() -> Iterator[tuple[str, psutil.Process]]:
    """Gives the daemon's address, in a private folder, and its process."""
    with tempfile.TemporaryDirectory(prefix="shmloader-bench-") as folder:
        address = Path(folder) / "socket"
        command = [sys.executable, "-m", "shmloader", "serve", "--address", str(address)]
        command += ["--workers", str(WORKERS), "--memory", MEMORY]
        with open(Path(folder) / "log", "w+") as log:
            daemon = psutil.Popen(command, cwd=ROOT, stdout=log, stderr=log)
            try:
                wait_until(lambda: address.exists() or daemon.poll() is not None, 30)
                if not address.exists():
                    log.seek(0)
                    raise RuntimeError(f"shmloader serve did not start:\n{log.read()}")
                yield str(address), daemon
            finally:
                tree = set(process_tree(daemon))
                with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                    daemon.terminate()
                    daemon.wait(10)
                end_processes(tree)
