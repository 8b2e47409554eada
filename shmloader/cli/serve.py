"""`shmloader serve`: claims a private socket, and runs the supervisor on it."""

import argparse
import contextlib
import fcntl
import os
import shlex
import signal
import socket
import stat
from collections.abc import Iterator

from ..errors import ServiceError
from ..ipc.address import ENVIRONMENT, default_address, dial, endpoint
from ..limits import pool_settings
from ..supervisor.loop import Supervisor
from ..text import counted, shown, size_text

_CLAIM_ATTEMPTS = 5


def run(options: argparse.Namespace) -> int:
    settings = pool_settings(options.workers, options.memory, options.worker_memory)
    address = os.path.abspath(os.path.expanduser(options.address or default_address()))
    # Held until the loop handles them, so that an early signal still leaves no file behind.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    with contextlib.ExitStack() as stack:
        lines = [
            f"shmloader is serving at {shown(address)} with {counted(settings.workers, 'worker')} "
            f"and {size_text(settings.memory_bytes)} of shared memory. To connect trainers:",
            f"  export {ENVIRONMENT}={shlex.quote(address)}",
        ]
        listener = stack.enter_context(_listening(address))
        if options.metrics is not None:
            from .metrics import serving

            lines.append(f"Metrics are at {stack.enter_context(serving(options.metrics, address))}")
        os.chdir("/")
        supervisor = Supervisor(listener, settings, owner=None)
        print("\n".join(lines), flush=True)
        supervisor.run()
    return 0


@contextlib.contextmanager
def _listening(address: str) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as stack:
        try:
            _check_folder(os.path.dirname(address))
            stack.enter_context(_claim(address))
            _remove_dead_socket(address)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            os.fchmod(listener.fileno(), 0o600)
            with endpoint(address) as name:
                listener.bind(name)
            stack.callback(_remove, address)
            listener.listen(socket.SOMAXCONN)
        except OSError as error:
            raise ServiceError(
                f"Cannot listen at {shown(address)} ({error.strerror or error}); choose another "
                "--address"
            ) from None
        yield listener


def _check_folder(folder: str) -> None:
    """Nobody else may be able to put a socket of their own in the daemon's place."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.stat(folder)
    writable = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not status.st_mode & stat.S_ISVTX
    if status.st_uid not in (0, os.geteuid()) or writable:
        raise ServiceError(
            f"Other users can write to {shown(folder)}, so the socket would not be private; "
            "run `chmod 700` on it, or choose another --address"
        )


@contextlib.contextmanager
def _claim(address: str) -> Iterator[None]:
    """A lock that the kernel drops with its holder, so two daemons cannot both take over."""
    path = address + ".lock"
    for _ in range(_CLAIM_ATTEMPTS):
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                break
            if os.fstat(fd).st_nlink:  # Else its last holder removed it just now.
                try:
                    yield
                finally:
                    _remove(path)
                return
        finally:
            os.close(fd)
    raise _taken(address)


def _remove_dead_socket(address: str) -> None:
    if not os.path.lexists(address):
        return
    if not stat.S_ISSOCK(os.lstat(address).st_mode):
        raise ServiceError(f"{shown(address)} exists and is no socket; choose another --address")
    try:
        dial(address, 1.0).close()
    except ConnectionRefusedError:
        os.unlink(address)
    else:
        raise _taken(address)


def _taken(address: str) -> ServiceError:
    return ServiceError(
        f"A daemon is already serving at {shown(address)}; stop it, or choose another --address"
    )


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
