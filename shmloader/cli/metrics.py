"""The daemon's status for Prometheus.

The server's thread asks through the socket like any other reader, so it shares nothing with the
supervisor's loop.
"""

import contextlib
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from shmloader.client.connection import fetch_status
from shmloader.errors import ServiceError, SpecError
from shmloader.protocol.messages import STAGES

_TIMEOUT_SECONDS = 10.0
_POOL = (
    (Gauge, "memory_bytes", "The cap on shared memory."),
    (Gauge, "shared_bytes", "Shared memory in use."),
    (Gauge, "cached_bytes", "Decoded blocks that no client is using."),
    (Counter, "decoded_bytes", "Bytes decoded into blocks."),
    (Counter, "worker_restarts", "Workers that were replaced."),
)
_CLIENT = (
    (Gauge, "slots", "Slots of the client's ring."),
    (Gauge, "leases", "Slots that the trainer holds."),
    (Gauge, "ring_bytes", "Size of the client's ring."),
    (Gauge, "wait_share", "Share of the last seconds that the trainer waited for data."),
    (Counter, "batches", "Batches delivered."),
    (Counter, "rows", "Rows delivered."),
    (Counter, "store_read_bytes", "Bytes read from the client's store."),
    (Counter, "store_written_bytes", "Bytes written to the client's store."),
    (Counter, "wait_seconds", "Time that the trainer waited for data."),
)


class _Status(Collector):
    def __init__(self, address: str) -> None:
        self._address = address

    def collect(self) -> Iterator[Metric]:
        pool = fetch_status(self._address, _TIMEOUT_SECONDS)
        yield Gauge("shmloader_workers", "Worker processes.", len(pool.workers))
        yield Gauge("shmloader_clients", "Connected clients.", len(pool.clients))
        for kind, name, text in _POOL:
            yield kind(f"shmloader_{name}", text, getattr(pool, name))
        labels = ["client", "pid", "source"]
        clients = [([str(c.id), str(c.pid), c.label], c) for c in pool.clients]
        for kind, name, text in _CLIENT:
            family = kind(f"shmloader_client_{name}", text, labels=labels)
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
def serving(where: str, address: str) -> Iterator[str]:
    """Serve at "HOST:PORT", or at "PORT" on loopback. Gives the URL."""
    host, _, port = where.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise SpecError(f"--metrics must be PORT or HOST:PORT, such as 9400, not {where!r}")
    host = host or "127.0.0.1"
    registry = CollectorRegistry()
    registry.register(_Status(address))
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
