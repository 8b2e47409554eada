"""What this process holds that a test could have left behind."""

import contextlib
import gc
import os
import sys
import threading
from pathlib import Path

import psutil

from shmloader.client import launch
from shmloader.client.connection import fetch_status
from shmloader.errors import ServiceError

from .processes import is_alive

# For each pool that was found empty, how many clients had been made of it by then. Asking keeps a
# pool awake, so it is asked again only after another client.
_empty_at = {}


def holdings():
    """Processes, threads, descriptors and segments.

    An embedded supervisor stays warm for 5 s by design, so it counts by the clients that it has.
    """
    found = {f"thread {thread.name} {thread.ident}" for thread in threading.enumerate()}
    pools = {embedded.process.pid: embedded for embedded in launch._running.values()}
    for child in psutil.Process().children():
        if child.pid in pools:
            found |= {f"client {c.id} of pool {child.pid}" for c in _clients_of(pools[child.pid])}
        elif is_alive(child.pid):
            found.add(f"process {child.pid}")
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            # Libraries open devices and their own files for good when they are first used.
            if not target.startswith(("/dev/", "/proc/", "/sys/", "anon_inode:", sys.prefix)):
                found.add(f"descriptor {fd} of {target}")
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "memfd:shmloader" in line:
            found.add(f"segment {line.split()[4]}")
    return found


def _clients_of(pool):
    clients = []
    if _empty_at.get(pool.address) != pool.clients:
        with contextlib.suppress(ServiceError):
            clients = fetch_status(pool.address, 30).clients
        _empty_at[pool.address] = None if clients else pool.clients
    return clients


def left_since(before):
    if holdings() <= before:
        return set()
    gc.collect()
    return holdings() - before
