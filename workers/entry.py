"""A worker's program. It ties its life to the supervisor's before it imports anything heavy."""

import gc
import os
import socket
import sys

from shmloader.system import process
from shmloader.system.process import WORKER_ENVIRONMENT


def main() -> None:
    socket_fd, lifeline_fd, supervisor_pid, arena_bytes, worker_bytes = map(int, sys.argv[1:])
    del sys.argv[1:]
    if not process.die_with_parent(supervisor_pid):
        return
    process.lead_group()
    process.set_name("shmloader-work")
    os.environ.update(WORKER_ENVIRONMENT)
    # It stays a bare descriptor: closing it as Python winds down would kill this process, and so
    # hide its status.
    os.set_inheritable(lifeline_fd, False)
    sock = socket.socket(fileno=socket_fd)
    sock.set_inheritable(False)
    sock.setblocking(True)

    gc.disable()  # Importing makes many objects and no garbage.
    from .loop import serve

    gc.freeze()
    gc.enable()
    serve(sock, arena_bytes, worker_bytes)
