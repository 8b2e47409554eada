"""`shmloader serve`, which runs a daemon, and its status: as text, as JSON and for Prometheus."""

import argparse
import contextlib
import json
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from shmloader.errors import ServiceError, SpecError
from shmloader.protocol.messages import STAGES, PoolStatus
from shmloader.supervisor.loop import Supervisor
from shmloader.system.limits import check_ulimits, pool_settings
from shmloader.system.sockets import ENVIRONMENT, default_address, listening
from shmloader.text import counted, shown, size_text

from .main import table

_TIMEOUT_SECONDS = 10.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_POOL_METRICS = (
    ("gauge", "memory_bytes", "The cap on shared memory."),
    ("gauge", "shared_bytes", "Shared memory in use."),
    ("gauge", "cached_bytes", "Decoded blocks that no client is using."),
    ("counter", "decoded_bytes", "Bytes decoded into blocks."),
    ("counter", "worker_restarts", "Workers that were replaced."),
)
_CLIENT_METRICS = (
    ("gauge", "slots", "Slots of the client's ring."),
    ("gauge", "leases", "Slots that the trainer holds."),
    ("gauge", "ring_bytes", "Size of the client's ring."),
    ("gauge", "wait_share", "Share of the last seconds that the trainer waited for data."),
    ("counter", "batches", "Batches delivered."),
    ("counter", "rows", "Rows delivered."),
    ("counter", "store_read_bytes", "Bytes read from the client's store."),
    ("counter", "store_written_bytes", "Bytes written to the client's store."),
    ("counter", "wait_seconds", "Time that the trainer waited for data."),
)


def serve(options: argparse.Namespace) -> int:
    settings = pool_settings(options.workers, options.memory, options.worker_memory)
    check_ulimits(settings)
    address = os.path.abspath(os.path.expanduser(options.address or default_address()))
    # Held until the loop handles them, so that an early signal still leaves no file behind.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    with contextlib.ExitStack() as stack:
        lines = [
            f"shmloader is serving at {shown(address)} with {counted(settings.workers, 'worker')} "
            f"and {size_text(settings.memory_bytes)} of shared memory. To connect trainers:",
            f"  export {ENVIRONMENT}={shlex.quote(address)}",
        ]
        listener = stack.enter_context(listening(address))
        if options.metrics is not None:
            url = stack.enter_context(_metrics_server(options.metrics, address))
            lines.append(f"Metrics are at {url}")
        os.chdir("/")
        supervisor = Supervisor(listener, settings, owner=None)
        print("\n".join(lines), flush=True)
        supervisor.run()
    return 0


def status(options: argparse.Namespace) -> int:
    address = os.path.expanduser(options.address or default_address())

    def report() -> str:
        pool = _fetch_status(address)
        return json.dumps(msgspec.to_builtins(pool)) if options.json else _text(pool)

    if not options.watch:
        print(report())
        return 0
    clear = _CLEAR_SCREEN if sys.stdout.isatty() and not options.json else ""
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            print(clear + report(), end="\n" if options.json else "\n\n", flush=True)
            time.sleep(1)
    return 0


def _fetch_status(address: str) -> PoolStatus:
    from shmloader.client.connection import fetch_status  # A daemon needs it only for metrics.

    return fetch_status(address, _TIMEOUT_SECONDS)


def _text(pool: PoolStatus) -> str:
    summary = (
        f"Supervisor {pool.supervisor_pid}: {size_text(pool.shared_bytes)} of "
        f"{size_text(pool.memory_bytes)} shared memory ({size_text(pool.cached_bytes)} cached), "
        f"{size_text(pool.decoded_bytes)} decoded, {pool.worker_restarts} worker restarts"
    )
    workers = table(
        ["WORKER", "STATE", "CLIENT", "PRIVATE"],
        [[w.pid, w.state, w.client or "", size_text(w.private_bytes)] for w in pool.workers],
    )
    header = ["CLIENT", "PID", "LEASES", "BATCHES", "ROWS/S", "WAITS", "STORE READ", "WRITTEN"]
    clients = table(
        [*header, "SOURCE"],
        [
            [
                c.id,
                c.pid,
                f"{c.leases}/{c.slots}",
                c.batches,
                f"{c.rows_per_second:,.0f}",
                f"{c.wait_share:.0%} on {c.stage}" if c.waiting else "no",
                size_text(c.store_read_bytes),
                size_text(c.store_written_bytes),
                c.label,
            ]
            for c in pool.clients
        ],
    )
    return "\n\n".join([summary, clients if pool.clients else "No clients.", workers])


class _Collector:
    """Gathers metrics in its own thread. It asks through the socket, so it needs no locks."""

    def __init__(self, address: str) -> None:
        self._address = address

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily as Counter
        from prometheus_client.core import GaugeMetricFamily as Gauge

        kinds: dict[str, Any] = {"gauge": Gauge, "counter": Counter}
        pool = _fetch_status(self._address)
        yield Gauge("shmloader_workers", "Worker processes.", len(pool.workers))
        yield Gauge("shmloader_clients", "Connected clients.", len(pool.clients))
        for kind, name, text in _POOL_METRICS:
            yield kinds[kind](f"shmloader_{name}", text, getattr(pool, name))
        labels = ["client", "pid", "source"]
        clients = [([str(c.id), str(c.pid), c.label], c) for c in pool.clients]
        for kind, name, text in _CLIENT_METRICS:
            family = kinds[kind](f"shmloader_client_{name}", text, labels=labels)
            for values, client in clients:
                family.add_metric(values, getattr(client, name))
            yield family
        labels.append("stage")
        seconds = Counter("shmloader_client_stage_seconds", "Worker time.", labels=labels)
        waiting = Gauge("shmloader_client_waiting", "1 if it waits on this stage.", labels=labels)
        for values, client in clients:
            for stage in STAGES:
                seconds.add_metric([*values, stage], client.stage_seconds[stage])
                waiting.add_metric([*values, stage], client.stage == stage)
        yield from (seconds, waiting)


@contextlib.contextmanager
def _metrics_server(where: str, address: str) -> Iterator[str]:
    """Serve at "HOST:PORT", or at "PORT" on loopback. Gives the URL."""
    from prometheus_client import CollectorRegistry, start_http_server

    host, _, port = where.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise SpecError(f"--metrics must be PORT or HOST:PORT, such as 9400, not {where!r}")
    host = host or "127.0.0.1"
    registry = CollectorRegistry()
    registry.register(_Collector(address))
    try:
        server, _ = start_http_server(int(port), host.strip("[]"), registry)
    except OSError as error:
        raise ServiceError(
            f"Cannot serve metrics at {host}:{port} ({error.strerror}); choose another --metrics"
        ) from None
    try:
        yield f"http://{host}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
