"""`shmloader prepare`: fills a store with all that a client makes before its first batch.

The work is done by this host's workers, or by a Ray cluster. Ray places the tasks, and runs those
of a lost node again, which is safe since all are idempotent. No other module imports Ray.
"""

import argparse
import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from shmloader import checks
from shmloader.cache.keys import KEY_BYTES
from shmloader.cache.store import ENVIRONMENT, Store
from shmloader.client.connection import Link, PoolWorkers
from shmloader.client.job import Job
from shmloader.client.stream import make_sampler
from shmloader.dataset.build import build_dataset
from shmloader.dataset.dataset import Dataset, SegmentRanges
from shmloader.dataset.source import label_in_store, label_of
from shmloader.errors import DataError, LostEntryError, ServiceError, SpecError, WorkerError
from shmloader.log import also_in_lines, log, progress
from shmloader.order.batches import all_rows
from shmloader.protocol import messages, requests, steps, storing
from shmloader.protocol.digests import RELEASE
from shmloader.protocol.requests import Tasks, Workers
from shmloader.spec import Spec, given_lanes, listed_sources
from shmloader.system import limits
from shmloader.system.process import WORKER_ENVIRONMENT
from shmloader.text import counted, shown, size_text
from shmloader.workers import monitor
from shmloader.workers.steps.inputs import ignore_present_threads
from shmloader.workers.storage.service import scrubbed
from shmloader.workers.tasks import failure_of
from shmloader.workers.tasks.requests import respond

_RAY_RETRIES = 3
#: Ray passes on no signs of life, and a task may hold several steps that each take `timeout`.
_TIMEOUTS_A_TASK = 10
# Loading a user's function replaces the import path.
_OWN_PATH = list(map(os.fsencode, sys.path))


def run(options: argparse.Namespace) -> int:
    settings = limits.pool_settings(options.workers, options.memory, None)
    timeout_seconds = min(checks.seconds("--timeout", options.timeout), 1e8)
    spec = Spec.load(options.spec)
    label = label_of([path for source in listed_sources(spec) for path in source.paths])
    store = Store(options.store, options.store_size, label_in_store(spec))
    store.open("this work")
    store.insist_on_bucket(on_any_host=options.ray is not None)
    with contextlib.ExitStack() as stack:
        stack.callback(store.release)
        stack.enter_context(also_in_lines())
        workers: Workers
        if options.ray is None:
            link = Link(settings, messages.Hello("shmloader prepare", timeout_seconds))
            stack.callback(link.drop)
            workers = PoolWorkers(link)
        else:
            workers = stack.enter_context(
                ray_workers(
                    options.ray, store, settings.memory_bytes, options.workers, timeout_seconds
                )
            )
        dataset = build_dataset(workers, spec, None, store)
        held = []
        rows, size = sum(each.rows for each in dataset.sources if not each.stream), ""
        for segment in _make_streams(spec, dataset):
            rows += segment.ranges.rows
            if store.settings.bucket is None:  # A folder that is too small for all is an error.
                held.append(segment)
        if store.settings.bucket is None:  # Blocks never go to a bucket.
            _decode_blocks(workers, spec, dataset, options.output)
            size = f", with {size_text(store.held_bytes(besides=[]))} in the store"
    print(
        f"{label} is ready: {counted(rows, 'row')}{size}.\n"
        f"Give clients store={store.name!r}, or set {ENVIRONMENT}."
    )
    return 0


def _make_streams(spec: Spec, dataset: Dataset) -> Iterator[SegmentRanges]:
    """Each segment holds its entries for as long as it lives."""
    settings = make_sampler(spec, dataset, 1).settings
    for source in dataset.sources:
        if source.stream:
            yield from source.stream.make_all(settings)


def _decode_blocks(workers: Workers, spec: Spec, dataset: Dataset, output: str | None) -> None:
    """If a first batch needs them all. JAX without x64 has its own, which are narrower."""
    order = make_sampler(spec, dataset, given_lanes(spec) or 1)
    rows = all_rows(order.sizes)

    def decode(*, narrows: bool) -> None:
        job = Job(spec, dataset, order, rows, None, narrows=narrows, cache=False)
        stored = job.from_store() if job.needs_all_blocks else None
        (stored or job).settle_in_store(workers)

    # A transform gets the wide numbers, whatever the output.
    differ = spec.transform is None and dataset.recipe.narrowed() != dataset.recipe
    decode(narrows=differ and output == "jax")
    if differ and output is None:
        try:
            decode(narrows=True)
        except DataError as error:
            log.warning("The store will not serve JAX without x64: %s", error)


class RayWorkers:
    """See `requests.Workers`. Without `most_tasks`, every CPU of the cluster gets one."""

    def __init__(
        self, ray: Any, node: "NodeSettings", memory_bytes: int, most_tasks: int | None
    ) -> None:
        self.memory_bytes = memory_bytes
        self._ray, self._node, self._most_tasks = ray, node, most_tasks
        self._remote = ray.remote(num_cpus=1, max_retries=_RAY_RETRIES)(_remote_function())
        self._warned: set[str] = set()

    @property
    def count(self) -> int:
        return self._most_tasks or max(1, int(self._ray.cluster_resources().get("CPU", 0)))

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)

    def ask(
        self,
        request: requests.Request,
        tasks: Tasks,
        response_type: Any,
        *,
        activity: str = "",
        remember: bool = True,
        if_aborted: Callable[[Any], Any] | None = None,
    ) -> list[Any]:
        """Ray does not say why a worker died, so `if_aborted` is never called."""
        asked, decode = self._ray.put(messages.encode(request)), msgspec.msgpack.decode
        todo, running = list(reversed(range(len(tasks)))), dict[Any, int]()
        responses: list[list[Any]] = [[] for _ in tasks]
        # Tasks that wait in Ray's queue keep its workers busy, and let a cluster scale up.
        most = self._most_tasks or 2 * self.count
        try:
            with progress(activity, sum(len(items) for _, items in tasks)) as advance:
                while todo or running:
                    while todo and len(running) < most:
                        items = list(map(messages.encode, tasks[ticket := todo.pop()][1]))
                        call = self._remote.remote(RELEASE, tuple(self._node), asked, items)
                        running[call] = ticket
                    ticket = running.pop(call := self._next_done(list(running)))
                    results = self._results(call, tasks[ticket][0])
                    responses[ticket] = [decode(result, type=response_type) for result in results]
                    advance(len(results))
        finally:
            for call in running:
                self._ray.cancel(call, force=True)
        return [response for part in responses for response in part]

    def _next_done(self, calls: list[Any]) -> Any:
        seconds = _TIMEOUTS_A_TASK * self._node.timeout_seconds
        if done := self._ray.wait(calls, timeout=seconds)[0]:
            return done[0]
        raise WorkerError(
            f"No task has ended on the Ray cluster for {seconds:g} s; check with `ray status` "
            "that it has a free CPU, or raise --timeout"
        )

    def _results(self, call: Any, label: str) -> list[bytes]:
        try:
            result = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            raise WorkerError(
                f"Ray could not finish {label}. Run the command again, which keeps what is done; "
                f"without --ray, it says what kills a worker.\n{error}"
            ) from None
        if isinstance(result, str):
            raise ServiceError(
                f"The Ray node {result} does not have this release of shmloader; "
                "install the same one on every node",
                code="version_mismatch",
            )
        results, warnings, failure = result
        for text in warnings:
            self.warn(text)
        if failure is not None:
            raise failure.error()
        return list(results)


def _remote_function() -> Callable[..., Any]:
    """A nested function travels whole, so a node can run it whatever it has installed."""

    def shmloader_prepare(release: str, node: Any, asked: bytes, items: list[bytes]) -> Any:
        try:
            from shmloader.protocol.digests import RELEASE as own
        except ImportError:
            own = ""
        if own != release:
            return os.uname().nodename
        # By name, since a node with another release could not unpickle a reference.
        module = importlib.import_module("shmloader.cli.prepare")
        return module.respond_on_node(module.NodeSettings(*node), asked, items)

    return shmloader_prepare


@contextlib.contextmanager
def ray_workers(
    address: str, store: Store, memory_bytes: int, most_tasks: int | None, timeout_seconds: float
) -> Iterator[RayWorkers]:
    """Joins a running cluster, and never starts one."""
    if address in ("", "local"):
        raise SpecError('--ray needs the address of a running cluster, such as HOST:6379 or "auto"')
    try:
        import ray
    except ImportError:
        raise SpecError('--ray needs Ray; install it with pip install "shmloader[ray]"') from None
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        raise ServiceError(
            f"The Ray cluster at {shown(address)} cannot be joined ({error}); check the address, "
            "and run this command on one of its nodes"
        ) from None
    try:
        mark = ""
        if store.settings.bucket is None:
            mark = store.hold("mark", [os.urandom(KEY_BYTES)]).path
        # A store that cannot be written to has no mark, and gets no entry on any node either.
        node = NodeSettings(store.name, mark if os.path.exists(mark) else "", timeout_seconds)
        yield RayWorkers(ray, node, memory_bytes, most_tasks)
    finally:
        ray.shutdown()


class NodeSettings(NamedTuple):
    """`mark` is a file that the command has just made in the store, or empty."""

    store: str
    mark: str
    timeout_seconds: float


def respond_on_node(
    node: NodeSettings, asked: bytes, items: list[bytes]
) -> tuple[list[bytes], list[str], messages.Failure | None]:
    """The responses, the warnings, and the failure that took the responses' place."""
    os.environ.update(WORKER_ENVIRONMENT)
    pa.set_cpu_count(1)
    ignore_present_threads()
    reports: dict[str, None] = {}
    results, failure = list[bytes](), None
    try:
        if node.mark and not os.path.exists(node.mark):
            # Or the store was deleted just now, in which case the command makes its mark again.
            raise LostEntryError(
                f"The node {os.uname().nodename} does not share the store {node.store}; "
                "give a folder that every node has mounted at that path, or a bucket's URL"
            )
        with monitor.task(node.timeout_seconds, lambda text: reports.update({text: None})):
            results = respond(_for_this_host(asked), items)
    except Exception as error:
        failure = failure_of(error)
    return results, [scrubbed(text) for text in reports if text], failure


def _for_this_host(asked: bytes) -> bytes:
    """The command's working folder and libraries may not be here. Its modules are in the code."""
    request = msgspec.msgpack.decode(asked, type=requests.Request)
    if not isinstance(request, storing.PrepareRows | steps.Convert) or request.code is None:
        return asked
    code = request.code
    folder = code.folder if os.path.isdir(code.folder) else os.getcwdb()
    path = list(dict.fromkeys([*code.path, *_OWN_PATH]))
    return messages.encode(replace(request, code=replace(code, folder=folder, path=path)))
