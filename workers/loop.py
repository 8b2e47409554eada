"""A worker's life: take a task, do it, respond, and tidy up when there is none."""

import contextlib
import gc
import os
import select
import socket
import time
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa

from shmloader.errors import WorkerError
from shmloader.names import ARENA_BUDGET_RATIO
from shmloader.protocol import messages
from shmloader.protocol.batches import JobConfig
from shmloader.protocol.recipe import Recipe
from shmloader.system import process
from shmloader.system.memory import Mapping
from shmloader.system.sockets import Channel, ProtocolError

from . import monitor
from .native.kernels import Bytes
from .reading.cache import limit_readers
from .steps import prepare, usercode
from .storage.entries import traffic
from .storage.service import scrubbed
from .tasks import failure_of, requests
from .tasks.assemble import Assembler
from .tasks.decode import Decoder

_HOT_BYTES = 96 << 20
_LARGEST_HEAP_BLOCK_BYTES = 32 << 20
_CHECK_SECONDS = 0.1
_SLOW_CHECK_SECONDS = 1.0


_IDLE_MILLISECONDS = 1000
_BEGUN_KEPT = 4 * messages.MAX_ASSIGNED


@dataclass
class _Job:
    """A client's job. It is opened by its first task, which is where a fault can be reported."""

    load: messages.Load
    ring: Bytes | OSError
    decoder: Decoder | None = None
    assembler: Assembler | None = None
    #: The ranges that were announced ahead, whose bytes are on their way.
    begun: dict[bytes, None] = field(default_factory=dict)


def serve(sock: socket.socket, arena_bytes: int, worker_bytes: int) -> None:
    pa.set_cpu_count(1)
    _, (fd,), _, _ = socket.recv_fds(sock, 1, 1)
    limit_readers(arena_bytes // ARENA_BUDGET_RATIO)
    worker = _Worker(_map(fd, arena_bytes), PrivateMemory(worker_bytes))
    channel: Channel[messages.Command] = Channel(sock, messages.Command, takes_fds=True)
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    # A transform's child process must not be able to respond in this one's place.
    os.register_at_fork(after_in_child=sock.close)

    def report_working(warning: str) -> None:
        with contextlib.suppress(ConnectionError):  # The loop finds that out for itself.
            channel.put(messages.Working(scrubbed(warning)))
            channel.flush()

    with contextlib.suppress(ConnectionError):
        channel.put(messages.Ready())
        while True:
            channel.flush()
            while (command := channel.parser.next()) is None:
                if not poll.poll(_IDLE_MILLISECONDS):
                    worker.rest()
                channel.read()
            if isinstance(command, messages.Load):
                worker.load(command, channel.fds.popleft())
            elif isinstance(command, messages.Drop):
                worker.drop(command.client)
            else:
                try:
                    with monitor.task(command.timeout_seconds, report_working):
                        done = worker.run(command)
                    channel.put(done)
                except ProtocolError as error:
                    failure = WorkerError(f"A response is too large ({error}); use fewer files")
                    channel.put(messages.Done(failure=messages.Failure.of(failure)))


class _Worker:
    def __init__(self, arena: Bytes, memory: "PrivateMemory") -> None:
        self._memory = memory
        self._request: bytes | None = None
        self._arena = arena
        self._jobs: dict[int, _Job] = {}

    def load(self, load: messages.Load, fd: int) -> None:
        try:
            self._jobs[load.client] = _Job(load, _map(fd, load.ring_bytes))
        except OSError as error:
            self._jobs[load.client] = _Job(load, error)

    def drop(self, client: int) -> None:
        job = self._jobs.pop(client)
        if job.decoder is not None:
            job.decoder.close()
        if job.assembler is not None:
            job.assembler.close()

    def rest(self) -> None:
        self._request = None
        prepare.let_go()
        for job in self._jobs.values():
            if job.assembler is not None:
                job.assembler.rest()
        self._memory.trim()

    def run(self, task: messages.Task) -> messages.Done:
        done, ran_users_code = messages.Done(), False
        try:
            if isinstance(task, messages.Query):
                ran_users_code = task.runs_code
                self._request = self._request if task.request is None else task.request
                if self._request is None or (ran_users_code and usercode.is_outdated()):
                    return messages.Done(outdated=True)
                done = messages.Done(results=requests.respond(self._request, task.items))
            elif isinstance(task, messages.Decode):
                done = self._decode(task)
            else:
                ran_users_code = bool(self._jobs[task.client].load.job.code)
                done = self._assemble(task)
        except Exception as error:
            failure = failure_of(error)
            blocks = len(task.allocations) if isinstance(task, messages.Decode) else 0
            done = messages.Done(
                blocks=[messages.BlockResult(0, failure)] * blocks, failure=failure
            )
        return msgspec.structs.replace(
            done,
            stage_seconds=monitor.take_seconds(),
            store_read_bytes=traffic.pop("read", 0),
            store_written_bytes=traffic.pop("written", 0),
            private_bytes=self._memory.after_task(ran_users_code=ran_users_code),
        )

    def _decode(self, task: messages.Decode) -> messages.Done:
        job = self._jobs[task.client]
        if job.decoder is None:
            recipe = msgspec.msgpack.decode(job.load.job.recipe, type=Recipe)
            job.decoder = Decoder(recipe, len(self._arena))
        results = []
        with monitor.stage("decode"):
            new = [
                allocation for allocation in task.allocations if allocation.payload not in job.begun
            ]
            for allocation in task.allocations:
                job.begun.pop(allocation.payload, None)
            job.decoder.begin([*new, *task.ahead])
            begun = [*job.begun, *(allocation.payload for allocation in task.ahead)]
            job.begun = dict.fromkeys(begun[-_BEGUN_KEPT:])
            for allocation in task.allocations:
                block = self._arena[allocation.offset : allocation.offset + allocation.size]
                try:
                    results.append(job.decoder.decode(allocation, block))
                except Exception as error:
                    results.append(messages.BlockResult(0, failure_of(error)))
        return messages.Done(blocks=results)

    def _assemble(self, task: messages.Assemble) -> messages.Done:
        job = self._jobs[task.client]
        if isinstance(job.ring, OSError):
            raise WorkerError(f"A worker {job.ring.strerror}; raise ulimit -v or lower prefetch")
        if job.assembler is None:
            config = msgspec.msgpack.decode(job.load.job.config, type=JobConfig)
            if config.code is not None and usercode.is_outdated():
                return messages.Done(outdated=True)
            recipe = msgspec.msgpack.decode(job.load.job.recipe, type=Recipe)
            job.assembler = Assembler(recipe, config, self._arena)
        with monitor.stage("gather"):
            written = job.assembler.write(task, job.ring[task.offset : task.offset + task.size])
        return messages.Done(results=[messages.encode(written)])


def _map(fd: int, size: int) -> Bytes:
    """Map a segment and close its descriptor."""
    try:
        return np.frombuffer(Mapping(fd, size).view, np.uint8)
    finally:
        os.close(fd)


class PrivateMemory:
    """A worker's own memory: kept hot between tasks, and handed back when idle or large."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._checked_at = 0.0
        self._bytes = 0
        self._summed_at = 0.0
        process.keep_heap(_HOT_BYTES, _LARGEST_HEAP_BLOCK_BYTES)

    def after_task(self, *, ran_users_code: bool) -> int:
        """Private resident bytes; over the limit only if trimming does not help."""
        now = time.monotonic()
        if ran_users_code or now - self._checked_at >= _CHECK_SECONDS:
            self._checked_at, self._bytes = now, self._measure()
            if self._bytes > self._limit_bytes:
                self.trim()
        return self._bytes

    def trim(self) -> None:
        gc.collect()
        pa.default_memory_pool().release_unused()
        process.trim_heap()
        self._summed_at = 0.0
        self._bytes = self._measure()

    def _measure(self) -> int:
        resident, shared = process.resident_bytes()
        if not shared:
            # gVisor reports no shared pages, so the arena and the rings would count as private.
            if time.monotonic() - self._summed_at < _SLOW_CHECK_SECONDS:
                return self._bytes
            self._summed_at = time.monotonic()
            with contextlib.suppress(OSError):
                return process.anonymous_bytes()
        return resident - shared
