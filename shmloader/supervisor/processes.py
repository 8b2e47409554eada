"""The worker processes: starting, killing and reaping them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass, field

from shmloader.protocol import messages
from shmloader.system.channel import Channel
from shmloader.system.process import (
    MARK,
    adopt_orphans,
    import_path,
    kill_marked,
    reap_adopted,
    tie,
)

from .core.state import WorkerDied

_REAP_SECONDS = 1.0
_WORKER_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[6:]; del sys.argv[6:]; "
    "from shmloader.workers.entry import main; main()"
)


@dataclass(eq=False)
class Child:
    """`clients` are those whose job and ring it has been sent."""

    id: int
    process: subprocess.Popen[bytes]
    channel: Channel[messages.Report]
    lifeline: socket.socket
    clients: set[int] = field(default_factory=set)
    connected: bool = True
    unread: bool = False


class Pool:
    """Use from the main thread only: a worker dies with the thread that started it."""

    def __init__(self, arena_fd: int, span_bytes: int, worker_bytes: int) -> None:
        self.children: dict[int, Child] = {}
        self._arena_fd = arena_fd
        self._arguments = (os.getpid(), span_bytes, worker_bytes)
        adopt_orphans()

    def spawn(self, number: int) -> Child:
        with contextlib.ExitStack() as for_child, contextlib.ExitStack() as kept:
            ours, theirs = _pair(kept, for_child)
            lifeline, their_lifeline = _pair(kept, for_child)
            # The child inherits the mask, so Ctrl-C on the daemon's terminal cannot reach it.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            for_child.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            socket.send_fds(ours, [b"\0"], [self._arena_fd])
            fds = (theirs.fileno(), their_lifeline.fileno())
            arguments = map(str, (*fds, *self._arguments))
            flags = "-sP" if sys.flags.no_user_site else "-P"
            process = subprocess.Popen(
                [sys.executable, flags, "-c", _WORKER_PROGRAM, *arguments, *import_path()],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                env=_environment(number),
            )
            tie(process.pid, lifeline, their_lifeline)
            kept.pop_all()
        ours.setblocking(False)
        child = Child(number, process, Channel(ours, messages.Report), lifeline)
        self.children[number] = child
        return child

    def ended(self) -> list[Child]:
        ended = [child for child in self.children.values() if child.process.poll() is not None]
        reap_adopted({child.process.pid for child in self.children.values()})
        return ended

    def reap(self, child: Child) -> WorkerDied:
        code = child.process.returncode
        del self.children[child.id]
        child.channel.close()
        _end_descendants([child])
        cause = f"exit status {code}"
        with contextlib.suppress(ValueError):
            cause = f"killed by {signal.Signals(-code).name}"
        return WorkerDied(child.id, cause, child.unread, aborted=code == -signal.SIGABRT)

    def close(self) -> None:
        for child in self.children.values():
            child.process.kill()
        for child in self.children.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(_REAP_SECONDS)
        _end_descendants(list(self.children.values()))


def _pair(*owners: contextlib.ExitStack) -> list[socket.socket]:
    return [
        owner.enter_context(end) for owner, end in zip(owners, socket.socketpair(), strict=True)
    ]


def _mark(worker: int) -> str:
    return f"{os.getpid()}.{worker}"


def _end_descendants(ended: list[Child]) -> None:
    for child in ended:
        child.lifeline.close()
    kill_marked({_mark(child.id) for child in ended})


def _environment(worker: int) -> dict[str, str]:
    environment = {**os.environ, MARK: _mark(worker)}
    if sys.flags.ignore_environment:
        # Workers cannot be given -E, since they must heed the seed.
        environment = {k: v for k, v in environment.items() if not k.startswith("PYTHON")}
    # `hash` of text must be the same in every worker. A seed that the user has chosen stays.
    if not environment.get("PYTHONHASHSEED", "").isdecimal():
        environment["PYTHONHASHSEED"] = "0"
    return environment
