"""`Client`: the trainer's whole interface.

Calls go one way. The `Client` has the position, and asks its `Stream` for a batch by index. That
asks the `Session`, which owns the connection and the ring.

This module imports little until the supervisor has been started, so that the two load side by side.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from shmloader import checks
from shmloader.errors import MemoryBudgetError, SpecError, StaleIteratorError
from shmloader.integrations import hooks
from shmloader.log import log
from shmloader.spec import (
    Mix,
    Path,
    Spec,
    given_lanes,
    listed_sources,
    mix_of,
    read_sources,
    to_spec,
)

from . import launch, ranks
from .position import Position

if TYPE_CHECKING:
    from shmloader.dataset.dataset import Dataset

    from .outputs import NumpyOutput
    from .resume import Past
    from .stream import Stream

Batch = dict[str, Any]

_T = TypeVar("_T")


class Client:
    """Delivers the batches of a `Spec`, each a dict of arrays that never change afterwards.

    Iterating gives the rest of the epoch, and `len(client)` is the exact number of batches in an
    epoch, equal on every rank.

    Clients of one process with the same `workers`, `memory` and `worker_memory` share one embedded
    pool, which exits 5 s after its last client, or with its owner. Making a client disconnects all
    but the four that were used last, so forgotten clients hold no shared memory. They reconnect
    when they are next used.

    Calls from several threads take turns. In a signal handler, use only `state_dict()` and
    `close()`. A forked child cannot use its parent's client, and a batch that it needs must be
    copied before the fork.

    Args:
        spec: A `Spec`, a dict of its fields, or the path of a spec file.
        output: `"jax"`; or `"numpy"` or `"torch"`, which never import JAX.
        device: A `jax.Device`, a `Sharding`, or a dict of them by output name; or a torch device.
        rank: This rank gets that equal slice of each global batch. Default: from JAX's processes,
            `torch.distributed` or torchrun, and otherwise 0 of 1.
        world_size: The number of data-parallel ranks. Give it together with `rank`.
        address: The socket of a `shmloader serve`. Default: `$SHMLOADER_ADDRESS`, or else an
            embedded pool.
        workers: How many tasks the embedded pool runs at once. With 0 it runs one, and the
            transform runs in this process, where a debugger can stop it.
        memory: The cap on all of the embedded pool's shared memory.
        worker_memory: A worker whose private memory passes this is replaced between tasks.
        cache: Keep decoded rows, within `memory`, for later epochs and other clients. With
            `"disk"`, keep them in the store too.
        prefetch: Batches made ready ahead. With 0, each is made when it is asked for. Default:
            enough to keep the workers busy.
        timeout: Seconds before a task or a silent supervisor counts as hung, and for which a
            failing remote request is tried again.
        storage_options: For remote sources. Never logged or saved.
        store: A folder, or a URL on S3, GCS or Azure, for work that should be done once. Default:
            `$SHMLOADER_STORE`.
        store_size: The cap on the store's size on this host. Default: half of the free disk.
        pin_memory: Pin the ring, if batches go to a CUDA device.
    """

    #: Lightning reads this from any loader that has a `sampler`.
    batch_sampler = None

    def __init__(
        self,
        spec: Spec | Mapping[str, Any] | Path,
        *,
        output: str = "jax",
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        address: Path | None = None,
        workers: int | None = None,
        memory: int | str | None = None,
        worker_memory: int | str | None = None,
        cache: bool | str = False,
        prefetch: int | None = None,
        timeout: float = 300,
        storage_options: Mapping[str, Any] | None = None,
        store: Path | None = None,
        store_size: int | str | None = None,
        pin_memory: bool = False,
    ) -> None:
        self._spec = spec = to_spec(spec)
        self._output_name = checks.choice("output", output, ("jax", "numpy", "torch"))
        if not isinstance(cache, bool) and not (isinstance(cache, str) and cache == "disk"):
            raise SpecError(f'cache must be True or False, or "disk", not {cache!r}')
        checks.flag("pin_memory", pin_memory)
        if (rank, world_size) != (None, None):
            ranks.detect(rank, world_size)
        prefetch = None if prefetch is None else checks.integer("prefetch", prefetch, 0)
        timeout = min(checks.seconds("timeout", timeout), 1e9)
        workers = None if workers is None else checks.integer("workers", workers, 0)
        target = launch.target_of(address, workers, memory, worker_memory)
        self._has_loaded = False
        with launch.on_trial(target):
            from shmloader.cache.store import Store
            from shmloader.dataset.source import label_in_store, label_of
            from shmloader.protocol.messages import Hello

            from .outputs import NumpyOutput
            from .session import Session
            from .stream import Stream

            label = label_of([path for source in listed_sources(spec) for path in source.paths])
            own_store = Store(store, store_size, label_in_store(spec))
            if cache == "disk":
                own_store.open("decoded rows")
            code = None
            if callable(spec.transform) and workers != 0:
                from shmloader.capture.pickling import capture

                code = capture(spec.transform)
            converter = _make_output(output, device)
            converter.pins = pin_memory
            # A transform that runs in this process gets NumPy arrays, and its result is converted.
            is_inline = callable(spec.transform) and workers == 0
            delivered = NumpyOutput() if is_inline else converter
            session = Session(target, Hello(label[:1000], timeout), delivered, prefetch, own_store)
            self._session = session

            def stream_of(dataset: "Dataset", lanes: int | None = None) -> Stream:
                given = (rank, world_size)
                return Stream(spec, dataset, session, converter, code, given, cache, lanes)

            self._stream_of = stream_of
            try:
                self._stream, self._past = self._guarded(self._start, storage_options, label)
            except BaseException:
                session.close()
                raise
        weakref.finalize(self, session.close)
        # A loaded state of an earlier release may bring a past, and a dataset, of its own.
        self._own_past, self._sources = self._past, self._past.index.sources
        order = self._stream.job.order
        self._steps, self._position = order.steps, Position(order.steps, endless=order.endless)

    def __iter__(self) -> Iterator[Batch]:
        """The rest of the epoch. Its first `next` calls `reset()` and starts a pass."""
        self._session.guard.check_open()
        return _Iterator(self, endless=False)

    def repeat(self) -> Iterator[Batch]:
        """An endless iterator from the present position, epoch after epoch."""
        self._session.guard.check_open()
        if not self._steps:
            raise SpecError(
                f"An epoch has no batch to repeat; {why_empty(self._spec)}", code="no_batches"
            )
        return _Iterator(self, endless=True)

    def reset(self, epoch: int | None = None, step: int | None = None) -> None:
        """End the running pass, and set the position.

        - `reset()` goes on to the next epoch, if a batch was taken since the last reset, load or
          end of an epoch. With `steps_per_epoch` it never moves.
        - `reset(e)` goes to the start of epoch `e`.
        - `reset(e, s)` goes exactly there. Steps past the end carry into later epochs, and a `step`
          alone is one of the present epoch.

        After a load and before any batch, `reset(e)` keeps a position that lies in epoch `e`. If
        the position is the start of `e + 1`, it gives one empty pass, and if it is later still, a
        `StateError`. It is a `StateError` too after several batches from a position inside `e`, and
        for any epoch but `client.epoch` after a load under another `steps_per_epoch`.
        """
        epoch = None if epoch is None else checks.integer("epoch", epoch, 0, 2**62)
        step = None if step is None else checks.integer("step", step, 0, 2**62)

        def move() -> None:
            self._position.reset(epoch, step)
            self._session.let_go(self._position.index)

        self._guarded(move)

    def set_epoch(self, epoch: int) -> None:
        """The same as `reset(epoch)`."""
        self.reset(epoch)

    @property
    def sampler(self) -> "_Sampler":
        """Has `set_epoch`, where Lightning and other PyTorch code look for it."""
        return _Sampler(self)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """The step of the next batch within its epoch."""
        return self._position.step

    @property
    def files(self) -> list[list[str]]:
        """For each source, the files that are read, in order."""
        mix = mix_of(self._spec)
        lists = [paths for source in self._sources for paths in source.path_lists]
        read = dict(zip(mix.beginnings, lists, strict=True))
        return [read.get(place, []) for place in range(len(mix.listed))]

    @property
    def classes(self) -> list[str]:
        """The class folders of loose files: `"label"` is an index into this. Empty if none."""
        return list(self._stream.job.index.classes)

    def __len__(self) -> int:
        """Batches an epoch: exact, and equal on every rank."""
        hooks.on_len()
        return self._steps

    @property
    def element_spec(self) -> dict[str, Any]:
        """The `shape` and `dtype` of each dense output of the next batch.

        A size that varies from batch to batch is `None`. A transform is run to find its outputs.
        """
        return self._guarded(lambda: self._stream.element_spec(self._position.index))

    def state_dict(self) -> dict[str, Any]:
        """The position, as a small JSON dict that is the same on every rank."""
        self._session.guard.check_open()
        return self._state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a saved position, under any ranks. If that fails, the client stays as it was.

        One look at a batch afterwards, as by `next(iter(client))`, keeps the position: the next
        pass starts with that batch again. `state_dict()` counts it as taken until then.
        """

        def load() -> None:
            from .resume import past_of

            past = past_of(state_dict, self._own_past, self._spec)
            lanes, index, is_recounted = past.locate(state_dict)
            self._has_loaded = True
            if past is self._past:
                self._stream.follow_ranks(lanes)
            else:
                self._stream, self._past = self._stream_of(past.index, lanes), past
                self._steps = self._stream.job.order.steps
                self._position.steps = max(self._steps, 1)
            self._position.load(index, is_recounted=is_recounted)
            if given_lanes(self._spec) not in (None, lanes):
                log.warning("The state's lanes=%d replaces lanes=%d.", lanes, self._spec.lanes)
            self._session.let_go(self._position.index)

        self._guarded(load)

    def check_ranks(self) -> None:
        """Raise `SpecError` on every rank unless all have the same data, settings and position.

        It is a collective of `jax.distributed` or `torch.distributed`: call it on every rank.
        """
        self._guarded(self._stream.find_ranks)
        # The ranks must agree on what lies ahead too.
        own = self.state_dict() | self._past.identity(checks.MAX_INTEGER + 1)
        if self._stream.ranks[1] > 1 and not ranks.started():
            raise SpecError(
                "check_ranks needs jax.distributed or torch.distributed to be started; "
                "without them, compare state_dict() between the ranks yourself"
            )
        states = ranks.gather(own)
        for rank, other in enumerate(states):
            if found := self._past.differences(other, states[0], f"on rank {rank}", "on rank 0"):
                raise SpecError(
                    f"Ranks 0 and {rank} have different streams: {'; '.join(found)}. "
                    "Give every rank the same files, Spec and state.",
                    code="ranks_differ",
                )

    def stats(self) -> dict[str, Any]:
        """This client's counters, and its pool's.

        - `batches`, `rows`: delivered by this client.
        - `wait_seconds`: time that the trainer spent getting batches, without `device_put`.
        - `leases`, `slots`: the slots of the ring that the trainer's batches hold, and all slots.
        - `stage_seconds`: worker time in `read`, `decode`, `gather` and `transform`.
        - `store`: `None`; or its `path`, a bucket's `url`, its `bytes` on this host, and this
          client's `read_bytes` and `written_bytes`. These two and `stage_seconds` count from when
          the client last connected.
        - `memory`, `shared_bytes`, `cached_bytes`: the pool's budget, its use, and the part of that
          which is only cache.
        - `decoded_bytes`, `worker_restarts`: totals of the pool.
        - `supervisor_pid`, `worker_pids`: the pool's processes.
        - `sources`: with a weighted `Mix`, each source's global `rows` and `passes` up to the
          position, and its `name` if it has one.
        """
        return self._guarded(self._stats)

    def close(self) -> None:
        """Free the client's memory. Batches that it gave stay valid.

        `with`, garbage collection and exit do this too. A client that writes to a store first waits
        up to about two seconds for its running tasks, so that the folder can be deleted next.
        Collection and exit do not wait.
        """
        self._session.finish()

    def __enter__(self) -> Self:
        self._session.guard.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A Client cannot be pickled or copied; pass on its Spec and state_dict()")

    def __repr__(self) -> str:
        place = f"epoch {self.epoch}, step {self.step} of {self._steps}"
        status = "closed" if self._session.guard.closed else place
        return f"<shmloader.Client of {self._spec!r}, output={self._output_name!r}, {status}>"

    def _start(
        self, storage_options: Mapping[str, Any] | None, label: str
    ) -> tuple["Stream", "Past"]:
        """Have the workers read the sources' metadata, and start the first job."""
        from shmloader.dataset.build import build_dataset

        from .resume import Past

        spec, session = self._spec, self._session
        dataset = build_dataset(
            session.workers, spec, storage_options, session.store, background=session.background
        )
        stream = self._stream_of(dataset)
        job = stream.job
        if not job.order.steps:
            log.warning("An epoch of %s has no batch; %s.", label, why_empty(spec))
        return stream, Past(spec, dataset, job.order)

    def _guarded(self, action: Callable[..., _T], *arguments: Any) -> _T:
        session = self._session
        try:
            return session.guard.call(action, *arguments)
        except MemoryBudgetError as error:
            advice = _memory_advice(
                self._spec, has_store=session.store.is_given, has_state=self._has_loaded
            )
            raise error.with_message(f"{error}{advice}") from None
        finally:
            if session.guard.closed:
                # A `close` in another thread may have found the client at work.
                session.disconnect_if_idle()

    def _state(self, batches_back: int = 0) -> dict[str, Any]:
        index = self._position.index - batches_back
        epoch, step = divmod(index, self._position.steps)
        return self._past.save(index, self._stream.lanes, epoch, step)

    def _stats(self) -> dict[str, Any]:
        session, job = self._session, self._stream.job
        pool, own = session.status()
        self._session.let_go(self._position.index)
        leases, slots = session.ring_use()
        stats = {
            "leases": leases,
            "slots": slots,
            "batches": session.counters.batches,
            "rows": session.counters.rows,
            "wait_seconds": session.counters.wait_seconds,
            "stage_seconds": own.stage_seconds,
            "store": session.store.describe(own.store_read_bytes, own.store_written_bytes),
            "memory": pool.memory_bytes,
            "shared_bytes": pool.shared_bytes,
            "cached_bytes": pool.cached_bytes,
            "decoded_bytes": pool.decoded_bytes,
            "worker_restarts": pool.worker_restarts,
            "supervisor_pid": pool.supervisor_pid,
            "worker_pids": [worker.pid for worker in pool.workers],
        }
        if isinstance(self._spec.source, Mix) and not self._spec.source.is_joined:
            from .stream import sources_progress

            stats["sources"] = sources_progress(self._spec, job.order, self._position.index)
        return stats


class _Sampler:
    def __init__(self, client: Client) -> None:
        self._client = client

    def set_epoch(self, epoch: int) -> None:
        hooks.on_set_epoch(epoch, self._client._position, self._client.reset)


class _Iterator:
    """It owns nothing, so abandoning it costs nothing."""

    def __init__(self, client: Client, *, endless: bool) -> None:
        self._client = client
        self._endless = endless
        self._number: int | None = None
        self._end: int | None = None
        self._is_over = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        undo: list[Any] = []
        try:
            return self._client._guarded(self._take, undo)
        except BaseException:
            # Ctrl-C came after the position had moved, so the batch never reaches the trainer.
            if undo:
                position = self._client._position
                position.index, position.since, batches, rows = undo
                self._client._session.set_delivered(batches, rows)
                self._is_over = False
            raise

    def _take(self, undo: list[Any]) -> Batch:
        client = self._client
        position, session, stream = client._position, client._session, client._stream
        if self._number is None:
            stream.find_ranks()
            if self._endless:
                position.begin_endless_pass(self)
            else:
                self._end = position.begin_epoch_pass(self)
            self._number, self._is_over = position.passes, position.index == self._end
        elif self._number == position.passes:
            position.continue_pass()
        if self._is_over:
            raise StopIteration
        if self._number != position.passes:
            raise StaleIteratorError(
                "This iterator's pass was ended by a reset, a load or a newer iterator; "
                "iterate over the client again"
            )
        index = position.index
        batch = stream.take(index)
        counters = session.counters
        undo += (index, position.since, counters.batches, counters.rows)
        position.advance()
        rows = stream.job.real_rows(index)
        session.set_delivered(counters.batches + 1, counters.rows + rows)
        self._is_over = position.index == self._end
        return batch


def _make_output(kind: str, device: Any) -> "NumpyOutput":
    from .outputs import NumpyOutput, TorchOutput

    if kind == "jax":
        from .jax_output import JaxOutput

        return JaxOutput(device)
    return TorchOutput(device) if kind == "torch" else NumpyOutput(device)


def _memory_advice(spec: Spec, *, has_store: bool, has_state: bool) -> str:
    """What else makes a job fit. A loaded state rules out all that would change the stream."""
    advice = ""
    if not (has_store or spec.shuffle):
        advice = " Blocks that do not fit are read from disk if you give store=FOLDER."
    if has_state:
        return advice
    return f"{advice} A new run can have a smaller batch_size or prefetch for fewer batches."


def why_empty(spec: Spec) -> str:
    """Why an epoch has no batch: every step that may have left the rows out, in order."""
    source = read_sources(spec)[0]
    steps = {
        "the Source's filter": source.filter is not None,
        f"the split {spec.subset!r}": spec.subset is not None,
        "prepare": (source.prepare or spec.prepare) is not None,
        "the filter": spec.filter is not None,
        'overlong="drop"': any(p and p.overlong == "drop" for p in (spec.pack, spec.buckets)),
        repr(spec.series): spec.series is not None,
    }
    taken = " and ".join(name for name, is_taken in steps.items() if is_taken)
    if spec.remainder == "drop":
        rows = f"the rows that pass {taken}" if taken else "the source's rows"
        return f'{rows} do not fill one; lower batch_size, or use remainder="keep"'
    remedy = "" if spec.subset is None else "; give the subset a larger part"
    return f"no row passes {taken}{remedy}" if taken else "the source has no rows"
