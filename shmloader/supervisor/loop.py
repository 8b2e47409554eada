"""The supervisor's event loop, which runs the worker processes and the scheduler's instructions.

`shmloader serve` runs a `Supervisor` in its own process, and an embedded supervisor starts in
`main`. `pool_status` reports on either.
"""

import contextlib
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from shmloader.errors import MemoryBudgetError, WorkerError
from shmloader.names import ARENA_BUDGET_RATIO, PAGE_BYTES
from shmloader.protocol import messages
from shmloader.protocol.digests import RELEASE
from shmloader.system import limits
from shmloader.system.limits import PoolSettings, ulimits_note
from shmloader.system.memory import create_segment, punch
from shmloader.system.process import (
    MARK,
    adopt_orphans,
    import_path,
    kill_marked,
    python_environment,
    reap_adopted,
    tie,
)
from shmloader.system.sockets import Channel, ProtocolError
from shmloader.text import shown, size_text

from .connections import Connections
from .core import state
from .core.scheduler import Scheduler
from .core.state import ClientRecord, Decoding, PendingSlot, Worker

log = logging.getLogger("shmloader.supervisor")

_RATE_SECONDS = 4.0
_WAITING_SHARE = 0.1
MAX_CLIENTS = 256
LINGER_SECONDS = 5.0
_OWNER_CHECK_SECONDS = 0.2
_LATE_SECONDS = 0.5
_REAP_SECONDS = 1.0
_WORKER_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[6:]; del sys.argv[6:]; "
    "from shmloader.workers.entry import main; main()"
)


@dataclass(eq=False)
class Child:
    """A worker process. `clients` are those whose job and ring it has been sent."""

    id: int
    process: subprocess.Popen[bytes]
    channel: Channel[messages.Report]
    lifeline: socket.socket
    clients: set[int] = field(default_factory=set)
    connected: bool = True
    unread: bool = False


class Pool:
    """Starts and reaps workers, from the main thread: they die with the thread that starts them."""

    def __init__(self, arena_fd: int, arena_bytes: int, worker_bytes: int) -> None:
        self.children: dict[int, Child] = {}
        self._arena_fd = arena_fd
        self._arguments = (os.getpid(), arena_bytes, worker_bytes)
        adopt_orphans()

    def spawn(self, number: int) -> Child:
        with contextlib.ExitStack() as for_child, contextlib.ExitStack() as kept:

            def socket_pair() -> tuple[socket.socket, socket.socket]:
                parent_end, child_end = socket.socketpair()
                return kept.enter_context(parent_end), for_child.enter_context(child_end)

            (ours, theirs), (lifeline, their_lifeline) = socket_pair(), socket_pair()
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

    def reap(self, child: Child) -> state.WorkerDied:
        code = child.process.returncode
        del self.children[child.id]
        child.channel.close()
        _end_descendants([child])
        cause = f"exit status {code}"
        with contextlib.suppress(ValueError):
            cause = f"killed by {signal.Signals(-code).name}"
        return state.WorkerDied(child.id, cause, child.unread, aborted=code == -signal.SIGABRT)

    def close(self) -> None:
        for child in self.children.values():
            child.process.kill()
        for child in self.children.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(_REAP_SECONDS)
        _end_descendants(list(self.children.values()))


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


class _Ring(NamedTuple):
    fd: int
    load: messages.Load


class Supervisor:
    """Serves until SIGTERM or SIGINT, or until the `owner` process dies or has had no client."""

    def __init__(self, listener: socket.socket, settings: PoolSettings, owner: int | None) -> None:
        memory = settings.memory_bytes // PAGE_BYTES * PAGE_BYTES
        arena_bytes = ARENA_BUDGET_RATIO * max(memory, PAGE_BYTES)
        self._owner = owner
        self._listener = listener
        self._arena_fd = create_segment("arena", arena_bytes)
        self._scheduler = Scheduler(settings.workers, memory, arena_bytes, settings.worker_bytes)
        self._pool = Pool(self._arena_fd, arena_bytes, settings.worker_bytes)
        self._confinement = Confinement(memory)
        self._poll = select.poll()
        self._children: dict[int, Child] = {}
        self._rings: dict[int, _Ring] = {}
        # Seconds awake: time that the process spent suspended makes no task look hung.
        self._now = 0.0
        self._last_client_at = 0.0
        self._has_events = True
        self._stopping = False
        self._connections = Connections(
            listener,
            self._poll,
            _client_limit(settings.workers),
            messages.Welcome(settings.workers, memory, python_environment(), release=RELEASE),
            self._emit,
            self._status,
        )

    def run(self) -> None:
        wake, waker = socket.socketpair()
        for sock in (wake, waker, self._listener):
            sock.setblocking(False)
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self._poll.register(wake, select.POLLIN)
        try:
            clock = time.monotonic()
            while not self._stopping and not self._is_abandoned():
                self._run_scheduler()
                timeout = self._timeout_seconds()
                ready = self._poll.poll(None if timeout is None else timeout * 1000 + 1)
                before, clock = clock, time.monotonic()
                elapsed = clock - before
                self._now += elapsed if timeout is None else min(elapsed, timeout + _LATE_SECONDS)
                self._has_events = True
                self._read(ready, wake)
        finally:
            signal.set_wakeup_fd(-1)
            wake.close()
            waker.close()
            self._listener.close()
            self._pool.close()

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _is_abandoned(self) -> bool:
        if self._owner is None:
            return False
        if self._connections.by_id:
            self._last_client_at = self._now
        return os.getppid() != self._owner or self._now - self._last_client_at >= LINGER_SECONDS

    def _timeout_seconds(self) -> float | None:
        due = [at for at in (self._scheduler.wake_at, self._connections.review(self._now)) if at]
        if self._owner is not None:
            due.append(self._now + _OWNER_CHECK_SECONDS)
        return max(0.0, min(due) - self._now) if due else None

    def _read(self, ready: list[tuple[int, int]], wake: socket.socket) -> None:
        for fd, mask in ready:
            if child := self._children.get(fd):
                self._flush(child)
                self._read_worker(child)
            elif connection := self._connections.by_fd.get(fd):
                if mask & select.POLLOUT:
                    self._connections.flush(connection)
                if mask & ~select.POLLOUT and connection.id in self._connections.by_id:
                    self._connections.read(connection)
        # Last, since these open and close descriptors whose numbers `ready` may hold.
        fds = [fd for fd, _ in ready]
        if wake.fileno() in fds:
            wake.recv(4096)
            for child in self._pool.ended():
                while self._read_worker(child):
                    pass
                self._disconnect(child)
                self._emit(self._pool.reap(child))
        if self._listener.fileno() in fds:
            self._connections.accept(self._now)

    def _read_worker(self, child: Child) -> bool:
        if not child.connected:
            return False
        try:
            has_data = child.channel.read()
            while (report := child.channel.parser.next()) is not None:
                self._emit(state.WorkerSent(child.id, report))
        except (OSError, ProtocolError) as error:
            # A reset, unlike a plain end of stream, means that the last message was not read.
            child.unread |= isinstance(error, ConnectionResetError)
            self._disconnect(child)
            return False
        return has_data

    def _flush(self, child: Child) -> None:
        if not child.connected or not child.channel.backlog_bytes:
            return
        try:
            child.channel.flush()
        except OSError:
            child.unread = True
            self._disconnect(child)
        else:
            writing = select.POLLOUT if child.channel.backlog_bytes else 0
            self._poll.modify(child.channel.socket, select.POLLIN | writing)

    def _disconnect(self, child: Child) -> None:
        if child.connected:
            child.connected = False
            del self._children[child.channel.socket.fileno()]
            self._poll.unregister(child.channel.socket)
            child.process.kill()
            # `kill` may itself have reaped the child, so make sure that the loop looks.
            signal.raise_signal(signal.SIGCHLD)

    def _emit(self, event: state.Event) -> None:
        if isinstance(event, state.WorkerDied):
            log.info("Worker %d ended: %s", event.worker, event.cause)
        self._scheduler.handle(event, self._now)
        self._has_events = True

    def _run_scheduler(self) -> None:
        while self._has_events:
            self._has_events = False
            for instruction in self._scheduler.advance(self._now):
                self._carry_out(instruction)
            for child in list(self._children.values()):
                self._flush(child)
            self._connections.flush()

    def _carry_out(self, instruction: state.Instruction) -> None:
        match instruction:
            case state.Tell(client, reply):
                self._connections.tell(client, self._confinement.explained(reply))
            case state.Start(worker, task) if worker in self._pool.children:
                self._start(self._pool.children[worker], task)
            case state.Punch(offset, size):
                if not punch(self._arena_fd, offset, size):
                    self._warn_of_kept_pages(offset + size)
            case state.MakeRing(client, job, size):
                self._make_ring(messages.Load(client, job, size))
            case state.DropRing(client, abandoned_slots) if client in self._rings:
                fd = self._rings.pop(client).fd
                for offset, size in abandoned_slots:
                    punch(fd, offset, size)
                os.close(fd)
                for child in self._children.values():
                    if client in child.clients:
                        child.clients.remove(client)
                        child.channel.put(messages.Drop(client))
            case state.Spawn(worker):
                self._spawn(worker)
            case state.Kill(worker) if worker in self._pool.children:
                self._disconnect(self._pool.children[worker])
            case state.Expel(client, reason) if client in self._connections.by_id:
                self._connections.refuse(self._connections.by_id[client], reason)

    def _warn_of_kept_pages(self, end: int) -> None:
        if notice := self._confinement.kept(end, self._scheduler.arena.ring_bytes):
            for client in list(self._rings):
                self._connections.tell(client, notice)

    def _start(self, child: Child, task: messages.Task) -> None:
        if not child.connected:
            child.unread = True
            return
        try:
            if not isinstance(task, messages.Query) and task.client not in child.clients:
                ring = self._rings[task.client]
                child.channel.put(ring.load, ring.fd)
                child.clients.add(task.client)
            child.channel.put(task)
        except (KeyError, OSError, ProtocolError) as error:
            # The scheduler takes a task back only from a worker that has died.
            log.warning("Cannot send a task to a worker: %r", error)
            self._disconnect(child)

    def _make_ring(self, load: messages.Load) -> None:
        try:
            fd = create_segment("ring", load.ring_bytes)
        except OSError as error:
            failure = MemoryBudgetError(
                f"The system refused a ring of {load.ring_bytes} bytes ({error.strerror}); "
                "raise the supervisor's limits (ulimit -n, ulimit -f) or close a client"
            )
            self._connections.tell(load.client, messages.Attached(messages.Failure.of(failure)))
            self._emit(state.RingRefused(load.client))
        else:
            self._rings[load.client] = _Ring(fd, load)
            self._connections.tell(load.client, messages.Attached(), fd)

    def _spawn(self, worker: int) -> None:
        try:
            child = self._pool.spawn(worker)
        except OSError as error:
            self._emit(state.WorkerDied(worker, str(error)))
        else:
            self._children[child.channel.socket.fileno()] = child
            self._poll.register(child.channel.socket, select.POLLIN)

    def _status(self) -> messages.PoolStatus:
        pids = {c.id: c.process.pid for c in self._children.values()}
        return pool_status(self._scheduler, pids, self._now)


def _client_limit(workers: int) -> int:
    """`MAX_CLIENTS`, or as many as the descriptors allow, beside those for the workers."""
    limits.allow_all_descriptors()
    return max(4, min(MAX_CLIENTS, (limits.allowed_descriptors() - 40 - 6 * workers) // 2))


def main() -> None:
    """An embedded supervisor's program. It inherits its socket, and watches its owner."""
    report_fd, listener_fd, owner, *settings = map(int, sys.argv[1:])
    listener = socket.socket(fileno=listener_fd)
    listener.set_inheritable(False)
    supervisor = Supervisor(listener, PoolSettings(*settings), owner)
    # It has started, so from here on a traceback goes to the standard error and not to the owner.
    sys.excepthook = sys.__excepthook__
    os.close(report_fd)
    supervisor.run()
    os._exit(0)


class Confinement:
    """Tells clients where the pool's limits or its sandbox may be the cause of a fault."""

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._note = ulimits_note()
        self._kept_bytes = 0

    def explained(self, reply: messages.Reply) -> messages.Reply:
        """Add the ulimits to a failure, since raising `memory` alone would not help."""
        failure = getattr(reply, "failure", None) if self._note else None
        if failure is None:
            return reply
        if failure.code != "out_of_memory" and not failure.is_a(MemoryBudgetError, WorkerError):
            return reply
        if failure.code == "worker_aborted" and limits.has_address_limit():
            # Libraries abort for lack of address space too, so the file may not be to blame.
            failure = replace(failure, code="worker_died")
        separator = "\n" if "\n" in failure.message else ""
        message = failure.message + separator + self._note
        return replace(reply, failure=replace(failure, message=message))

    def kept(self, end: int, ring_bytes: int) -> messages.Notice | None:
        """A warning, once pages that the system refuses to free take the pool over its budget.

        The arena is filled from its start, so nearly all pages before the offset `end` are
        resident.
        """
        self._kept_bytes = max(self._kept_bytes, end)
        if self._kept_bytes + ring_bytes <= self._memory_bytes:
            return None
        return messages.Notice(
            "This sandbox (gVisor, or one like it) cannot free part of a shared segment, so the "
            f"pool holds more than its memory of {size_text(self._memory_bytes)} until it exits; "
            "lower memory if the machine runs short.",
            once=True,
        )


def pool_status(scheduler: Scheduler, pids: Mapping[int, int], now: float) -> messages.PoolStatus:
    """The pool as `shmloader status`, the metrics and `Client.stats` show it."""
    workers = [worker for worker in scheduler.worker_table.workers.values() if worker.id in pids]
    return messages.PoolStatus(
        supervisor_pid=os.getpid(),
        memory_bytes=scheduler.arena.budget_bytes,
        shared_bytes=scheduler.arena.shared_bytes,
        cached_bytes=scheduler.table.spare_bytes,
        decoded_bytes=scheduler.decoded_bytes,
        worker_restarts=scheduler.worker_table.restarts,
        workers=[
            messages.WorkerStatus(
                pids[w.id], w.state.value, w.work.client.id if w.work else None, w.private_bytes
            )
            for w in workers
        ],
        clients=[_client_status(c, workers, now) for c in scheduler.client_table.clients.values()],
    )


def _client_status(
    client: ClientRecord, workers: list[Worker], now: float
) -> messages.ClientStatus:
    progress = client.progress
    recent = (sample for sample in client.samples if now - sample[0] <= _RATE_SECONDS)
    then, before = next(recent, (now, progress))
    seconds = max(now - then, 1e-3)
    wait_share = min(1.0, max(0.0, progress.wait_seconds - before.wait_seconds) / seconds)
    waiting = wait_share >= _WAITING_SHARE
    return messages.ClientStatus(
        id=client.id,
        pid=client.pid,
        label=shown(client.hello.label),
        slots=client.ring.slots if client.ring else 0,
        leases=progress.leases,
        ring_bytes=client.ring_bytes,
        batches=progress.batches,
        rows=progress.rows,
        rows_per_second=max(0, progress.rows - before.rows) / seconds,
        wait_seconds=progress.wait_seconds,
        wait_share=wait_share,
        waiting=waiting,
        stage=_limiting_stage(client, workers, now) if waiting else "",
        stage_seconds={stage: client.stage_seconds.get(stage, 0.0) for stage in messages.STAGES},
        store_read_bytes=client.store_read_bytes,
        store_written_bytes=client.store_written_bytes,
    )


def _limiting_stage(client: ClientRecord, workers: list[Worker], now: float) -> str:
    """The stage that has lately taken most worker time, tasks that are still running included."""
    seconds = {stage: client.recent_seconds.get(stage, 0.0) for stage in messages.STAGES}
    for worker in workers:
        if worker.work is not None and worker.work.client is client:
            if isinstance(worker.work, PendingSlot):
                stage = "transform" if client.code else "gather"
            elif isinstance(worker.work, Decoding) and seconds["decode"] > seconds["read"]:
                stage = "decode"
            else:
                stage = "read"
            seconds[stage] += now - worker.since
    return max(seconds, key=seconds.__getitem__)
