"""A worker's first steps. The supervisor imports this module, so it imports nothing heavy."""

import os
import signal
import socket

from shmloader.ipc.segments import libc

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    # One allocator for Arrow and NumPy, so that `memory.trim` reaches all of it.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


def run(sock: socket.socket, supervisor_pid: int, span_bytes: int, worker_bytes: int) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != supervisor_pid:
        return
    libc.prctl(_PR_SET_NAME, b"shmloader-work", 0, 0, 0)
    os.environ.update(_ENVIRONMENT)
    sock.set_inheritable(False)
    sock.setblocking(True)

    from .loop import serve

    serve(sock, span_bytes, worker_bytes)
