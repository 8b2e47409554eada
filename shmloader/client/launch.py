"""Which pool a client uses, and the embedded supervisors that are started for it.

A *target* is a daemon's address, or the settings of an embedded supervisor. A process has one
embedded supervisor for each set of settings, which is started on demand and stopped at exit.
"""

import atexit
import contextlib
import functools
import io
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shmloader.errors import ServiceError, SpecError
from shmloader.log import log
from shmloader.system import limits
from shmloader.system.limits import PoolSettings, check_ulimits
from shmloader.system.process import import_path
from shmloader.system.sockets import ENVIRONMENT, dial, listening_unnamed

_STOP_SECONDS = 1.0
#: Every pipe holds this much, so the supervisor never blocks on its report.
_REPORT_BYTES = 4096
# The interpreter's own path comes first, so that no file in the trainer's folder hides a library.
# Until the supervisor has started, a traceback goes into the pipe of the first argument.
_PROGRAM = (
    "import gc, os, sys, traceback; sys.excepthook = lambda *error: os.write(int(sys.argv[1]), "
    f"''.join(traceback.format_exception(*error)).encode(errors='replace')[-{_REPORT_BYTES}:]); "
    "sys.path += [p for p in sys.argv[7:] if p not in sys.path]; del sys.argv[7:]; "
    "gc.disable(); from shmloader.supervisor.loop import main; gc.freeze(); "
    "gc.enable(); main()"
)


@dataclass
class Embedded:
    """A supervisor. `report` is a pipe for the traceback of a failed start, closed on success."""

    process: subprocess.Popen[bytes]
    address: str
    report: io.FileIO
    clients: int = 0

    @property
    def has_started(self) -> bool:
        return self.report.closed


_running: dict[PoolSettings, Embedded] = {}
_lock = threading.RLock()


def target_of(
    address: Any, workers: int | None, memory: Any, worker_memory: Any
) -> str | limits.PoolSettings:
    """A client's target. With `workers=0` the transform runs inline, but one worker decodes."""
    count = 1 if workers == 0 else workers
    settings = limits.pool_settings(count, memory, worker_memory, limits.local_ranks())
    if address is None:
        address = os.environ.get(ENVIRONMENT) or None
    if address is None:
        if cpus := limits.lone_core():
            _warn_of_binding(cpus)
        return settings
    if not isinstance(address, str | os.PathLike) or not (path := os.fsdecode(address)):
        raise SpecError(f"address must be the path of a daemon's socket, not {address!r}")
    if (workers or None, memory, worker_memory) != (None, None, None):
        log.warning(
            "workers, memory and worker_memory have no effect with a daemon; "
            "give them to `shmloader serve`."
        )
    return path if path.startswith("@") else os.path.abspath(os.path.expanduser(path))


@functools.cache
def _warn_of_binding(cpus: str) -> None:
    log.warning(
        "This thread is bound to one core (CPU %s), and the workers inherit that, so they share it "
        "with the trainer. OMP_PROC_BIND, OMP_PLACES and a launcher's binding do this. Unset them, "
        "give each rank more cores, or call os.sched_setaffinity before making the client.",
        cpus,
    )


def start(settings: PoolSettings) -> Embedded:
    """The supervisor for these settings. It can be dialled at once, even while it is starting."""
    with _lock:
        if settings in _running and _has_ended(_running[settings].process):
            _discard(_running[settings])
        for other in list(_running.values()):
            if _has_ended(other.process):
                kill(other)
        if settings not in _running:
            _running[settings] = _spawn(settings)
        return _running[settings]


@contextlib.contextmanager
def on_trial(target: str | PoolSettings) -> Iterator[None]:
    """Start a client's supervisor, and stop it if making its only client fails."""
    if isinstance(target, str):
        yield
        return
    with _lock:
        before = _running.get(target)
        embedded = start(target)
        embedded.clients += 1
    try:
        yield
    except BaseException:
        with _lock:
            if embedded is not before and embedded.clients == 1 and target in _running:
                _stop([_running[target]])
        raise


def connect(settings: PoolSettings, timeout_seconds: float) -> tuple[socket.socket, Embedded]:
    embedded = start(settings)
    try:
        return dial(embedded.address, timeout_seconds), embedded
    except (ConnectionError, BlockingIOError):
        _discard(embedded)  # It is on its way out, or hung.
        raise


def _discard(embedded: Embedded) -> None:
    """Clear a supervisor away. Raises if it failed to start, since another would fail too."""
    with _lock:
        was_starting = not embedded.has_started
        report = embedded.report.read(_REPORT_BYTES) if was_starting else None
        kill(embedded)
    cause = f"The supervisor cannot start under {sys.executable}"
    if report:
        raise ServiceError(f"{cause}:\n{report.decode(errors='replace').rstrip()}") from None
    status = embedded.process.returncode
    if was_starting and status not in (None, 0, -signal.SIGKILL, -signal.SIGTERM):
        how = f"exit status {status}" if status > 0 else signal.strsignal(-status)
        raise ServiceError(
            f"{cause}: it ended ({how}) with no traceback. See the standard error, and try "
            f"`{sys.executable} -m shmloader serve`."
        ) from None


def kill(embedded: Embedded) -> None:
    """End a supervisor, its workers, and whatever their transforms started."""
    with _lock:
        for key in [key for key, other in _running.items() if other is embedded]:
            del _running[key]
        embedded.report.close()
        _has_ended(embedded.process)  # Sets `returncode` if other code has reaped it.
        # Until it is reaped, its id cannot have gone to another process.
        if embedded.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(embedded.process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                embedded.process.wait(_STOP_SECONDS)


@atexit.register
def stop_all() -> None:
    _stop(list(_running.values()))


def _stop(running: list[Embedded]) -> None:
    """Send SIGTERM before SIGKILL, so that each supervisor can reap its workers."""
    for embedded in running:
        embedded.process.terminate()
    for embedded in running:
        with contextlib.suppress(subprocess.TimeoutExpired):
            embedded.process.wait(_STOP_SECONDS)
        kill(embedded)


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    """Does not reap the process, so that `kill` can still reach its process group."""
    if process.returncode is not None:
        return True
    try:
        return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # The trainer reaps its children itself, or ignores SIGCHLD.
        return process.poll() is not None


def _spawn(settings: PoolSettings) -> Embedded:
    check_ulimits(settings)
    try:
        with listening_unnamed() as (listener, address), contextlib.ExitStack() as on_failure:
            reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            report = on_failure.enter_context(io.FileIO(reader))
            fds = (writer, listener.fileno())
            arguments = map(str, (*fds, os.getpid(), *settings))
            # By exec, since forking a process that runs JAX can deadlock; in a session of its
            # own, so that the terminal's signals reach the trainer alone.
            with io.FileIO(writer, "w"):
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM, *arguments, *import_path()],
                    stdin=subprocess.DEVNULL,
                    pass_fds=fds,
                    cwd="/",
                    start_new_session=True,
                )
            on_failure.pop_all()
    except OSError as error:
        raise ServiceError(
            f"The supervisor cannot be started with {sys.executable} ({error}); "
            "check the limits on processes and open files"
        ) from None
    return Embedded(process, address, report)


def _disown() -> None:
    global _lock
    _lock = threading.RLock()
    for embedded in _running.values():
        embedded.process.returncode = 0
        embedded.report.close()
    _running.clear()


os.register_at_fork(after_in_child=_disown)
