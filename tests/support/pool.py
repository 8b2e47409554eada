"""A pool with no processes: the real scheduler and the real workers' code, behind a real socket.

It has no thread either. Whenever the client uses its socket, the pool first does all the work that
it can. So a test is deterministic, and `monkeypatch` and debuggers reach the workers' code.
`conftest.py` says which tests get such a pool.
"""

import collections
import contextlib
import io
import itertools
import os
import socket
import sys
import threading
import time

import numpy as np
import pytest

from shmloader import Client, Spec
from shmloader.client import launch
from shmloader.names import ARENA_BUDGET_RATIO, PAGE_BYTES
from shmloader.protocol import messages
from shmloader.protocol.digests import RELEASE
from shmloader.spec import listed_sources
from shmloader.supervisor.core import state as events
from shmloader.supervisor.core.scheduler import Scheduler
from shmloader.supervisor.loop import pool_status
from shmloader.system import memory
from shmloader.system.process import python_environment
from shmloader.system.sockets import Channel
from shmloader.workers import loop, monitor

_CONTAINERS = (dict, list, set, collections.deque)
# All workers share their modules' globals, so only one may run at a time.
_lock = threading.RLock()


@contextlib.contextmanager
def in_process_pools():
    """Serves clients and commands in this process, in place of embedded supervisors.

    From the first client that `_needs_processes`, new connections go to real pools again.
    """
    pools, real_connect, real_trial = {}, launch.connect, launch.on_trial
    real_init, monkeypatch = Client.__init__, pytest.MonkeyPatch()

    def connect(settings, timeout_seconds):
        if settings not in pools:
            pools[settings] = Pool(settings)
        return pools[settings].connect(), launch.Embedded(None, "", io.BytesIO())

    def init(client, spec, **options):
        if _needs_processes(spec):
            monkeypatch.setattr(launch, "connect", real_connect)
            monkeypatch.setattr(launch, "on_trial", real_trial)
        real_init(client, spec, **options)

    monkeypatch.setattr(launch, "connect", connect)
    monkeypatch.setattr(launch, "on_trial", contextlib.nullcontext)
    monkeypatch.setattr(Client, "__init__", init)
    forget_worker_caches()
    try:
        yield
    finally:
        monkeypatch.undo()
        connected = sum(len(pool.channels) for pool in pools.values())
        for pool in pools.values():
            pool.close()
        forget_worker_caches()
    assert not connected, "left behind: a client that is still connected"


def _needs_processes(spec):
    """Users' code takes over a worker's folder, environment and imports, and remote storage keeps
    threads and sockets for good. A spec file or a dict might name either."""
    if not isinstance(spec, Spec) or spec.transform or spec.prepare:
        return True
    sources = listed_sources(spec)
    return any(source.prepare or "://" in str(source.paths) for source in sources)


def forget_worker_caches():
    """Empties the globals of workers' modules, but for constants, whose names are in capitals."""
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith("shmloader.workers."):
            continue
        for name, value in list(vars(module).items()):
            if name.startswith("__") or not name.islower():
                continue
            if isinstance(value, _CONTAINERS):
                value.clear()
            elif type(value) is int:
                setattr(module, name, 0)
            elif hasattr(type(value), "cache_clear") and value.__module__ == module_name:
                value.cache_clear()
            elif type(value).__module__ == module_name and name == "_metadata":
                setattr(module, name, type(value)())


class _UnmeasuredMemory:
    """The test process's memory is not the worker's, so it is neither tuned nor limited."""

    def after_task(self, *, ran_users_code):
        return 0


class _ClientSocket(socket.socket):
    """Runs the pool after each send, before each receive, and on closing."""

    def sendmsg(self, *arguments):
        try:
            return super().sendmsg(*arguments)
        finally:
            self.pool.run()

    def recvmsg(self, *arguments):
        self.pool.run()
        return super().recvmsg(*arguments)

    def close(self):
        super().close()
        self.pool.run()


class Pool:
    """Carries out the scheduler's instructions as the supervisor's loop does, but at once."""

    def __init__(self, settings):
        budget = settings.memory_bytes // PAGE_BYTES * PAGE_BYTES
        span = ARENA_BUDGET_RATIO * max(budget, PAGE_BYTES)
        self.channels = {}
        self._welcome = (settings.workers, budget, python_environment())
        self._scheduler = Scheduler(settings.workers, budget, span, settings.worker_bytes)
        self._arena_fd = memory.create_segment("arena", span)
        self._arena = np.frombuffer(memory.Mapping(self._arena_fd, span).view, np.uint8)
        self._client_ids = itertools.count(1)
        self._joined = set()
        self._workers = {}
        #: By client: the ring's descriptor, the job, and the workers that have loaded it.
        self._rings = {}
        self._is_running = self._has_news = False
        self._pid = os.getpid()

    def connect(self):
        ours, theirs = socket.socketpair()
        theirs = _ClientSocket(fileno=theirs.detach())
        theirs.pool = self
        ours.setblocking(False)
        theirs.setblocking(False)
        with _lock:
            self.channels[next(self._client_ids)] = Channel(ours, messages.ClientMessage)
        return theirs

    def run(self):
        with _lock:
            # The garbage collector may close a client in the middle of a task.
            self._has_news = True
            if self._is_running or self._scheduler is None or os.getpid() != self._pid:
                return
            self._is_running = True
            try:
                while self._has_news:
                    self._has_news = False
                    for client in list(self.channels):
                        self._exchange(client)
                    for instruction in self._scheduler.advance(time.monotonic()):
                        self._has_news = True
                        self._carry_out(instruction)
            finally:
                self._is_running = False

    def close(self):
        with _lock:
            for client in list(self._rings):
                self._drop_ring(client)
            while self.channels:
                self.channels.popitem()[1].close()
            os.close(self._arena_fd)
            self._scheduler = self._workers = self._arena = None

    def _emit(self, event):
        self._scheduler.handle(event, time.monotonic())
        self._has_news = True

    def _tell(self, client, reply, fd=None):
        if client in self.channels:
            self.channels[client].put(reply, fd)

    def _exchange(self, client):
        channel = self.channels[client]
        try:
            while channel.read():
                while (message := channel.parser.next()) is not None:
                    self._receive(client, message)
            channel.flush()
        except ConnectionError:
            self.channels.pop(client).close()
            if client in self._joined:
                self._emit(events.ClientLeft(client))

    def _receive(self, client, message):
        if isinstance(message, messages.AskStatus):
            pids = dict.fromkeys(self._workers, self._pid)
            status = pool_status(self._scheduler, pids, time.monotonic())
            self._tell(client, messages.Status(status))
        elif isinstance(message, messages.Hello):
            self._joined.add(client)
            self._emit(events.ClientJoined(client, self._pid, message))
            self._tell(client, messages.Welcome(*self._welcome, client, RELEASE))
        else:
            has_code = isinstance(message, messages.Ask | messages.Open) and message.code
            assert not has_code, "Users' code needs processes; mark this test real_pool"
            self._emit(events.ClientSent(client, message))

    def _carry_out(self, instruction):
        match instruction:
            case events.Tell(client, reply):
                self._tell(client, reply)
            case events.Spawn(worker):
                self._workers[worker] = loop._Worker(self._arena, _UnmeasuredMemory())
                self._emit(events.WorkerSent(worker, messages.Ready()))
            case events.Start(worker, task):
                self._run_task(worker, task)
            case events.MakeRing(client, job, size):
                fd = memory.create_segment("ring", size)
                self._rings[client] = (fd, messages.Load(client, job, size), set())
                self._tell(client, messages.Attached(), fd)
            case events.DropRing(client, _):
                if client in self._rings:
                    self._drop_ring(client)
            case events.Punch(offset, size):
                memory.punch(self._arena_fd, offset, size)
            case _:
                raise AssertionError(f"{instruction} needs processes; mark this test real_pool")

    def _run_task(self, worker, task):
        if not isinstance(task, messages.Query):
            fd, load, loaded_by = self._rings[task.client]
            if worker not in loaded_by:
                loaded_by.add(worker)
                self._workers[worker].load(load, os.dup(fd))
        warnings = []
        with monitor.task(task.timeout_seconds, warnings.append):
            done = self._workers[worker].run(task)
        for report in (*map(messages.Working, warnings), done):
            self._emit(events.WorkerSent(worker, report))

    def _drop_ring(self, client):
        fd, _, loaded_by = self._rings.pop(client)
        os.close(fd)
        for worker in loaded_by:
            self._workers[worker].drop(client)
