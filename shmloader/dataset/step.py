"""Steps: what is done to a source's rows before they are sampled.

A step is a deterministic function from a range of input to rows. The client's half of a step, in
this folder, cuts the input into ranges and works out the key of each. The worker's half, in
`workers/steps/`, makes a range's entry unless the cache has it already.

Neighbouring steps fuse, so that only the last one's rows are stored. A filter or a split only puts
a rule on each file, which the next step applies as it reads. Converting before `prepare` keeps its
rows only until they are prepared.
"""

import dataclasses
import functools
import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from shmloader.cache.keys import key_of, step_keys
from shmloader.cache.store import Store
from shmloader.protocol import messages, requests, storing
from shmloader.protocol.batches import Code
from shmloader.protocol.requests import Tasks, Workers
from shmloader.protocol.steps import Convert
from shmloader.spec import Spec

_TASKS_A_WORKER = 32

_Rows = TypeVar("_Rows")
_Input = TypeVar("_Input")
_Response = TypeVar("_Response")


class Background(Workers, Protocol):
    """Workers that can also be asked by actions that run beside the trainer, one at a time."""

    def submit(self, action: Callable[[], Any]) -> Any:
        """Gives an object with the methods of `order.streamed.Pending`."""


class CapturedPrepare(NamedTuple):
    """A `Prepare` as workers get it. `key` names its result, and `code_name` its workers.

    If it `is_traced`, the files and variables that it reads name its result too.
    """

    code: Code
    code_name: str
    key: str
    columns: list[str] | None
    is_traced: bool


@dataclass(frozen=True)
class Context:
    """What every step works with. `storage` is the pickled `storage_options`."""

    spec: Spec
    workers: Workers
    store: Store
    storage: bytes
    skips_bad_files: bool
    #: By the `id` of each source's `reader`.
    readers: Mapping[int, CapturedPrepare | None]
    #: Without it, a streamed source can be described and prepared, but gives no batches.
    background: Background | None = None

    def with_own_holds(self, *, keeps_responses: bool = True) -> "Context":
        """What is held through it may be evicted again once it has been collected.

        The footers and counts of short prepared ranges are quicker to read again than to keep.
        """
        assert isinstance(self.workers, CachingWorkers)
        store, plain = self.store.scoped(), self.workers.plain
        workers = CachingWorkers(plain, store, are_local=True) if keeps_responses else plain
        return dataclasses.replace(self, workers=workers, store=store)


class Step(Protocol[_Rows]):
    def apply(self, rows: _Rows, /) -> _Rows:
        """Describe a source's rows after this step, given a description of them before it."""


class StoredStep(ABC, Generic[_Input, _Response]):
    """A step whose rows are entries of the store, which may lose them at any time.

    Attributes:
        request: What workers are asked to do with each input range.
        made: The input ranges whose rows the dataset has, each with its response.
    """

    #: What a progress bar calls the work, and what an error calls one task of it.
    activity: ClassVar[str]
    work: ClassVar[str]
    most_inputs_a_task: ClassVar[int]
    response_type: ClassVar[Any]

    request: storing.PrepareRows | Convert

    def __init__(self, context: Context) -> None:
        self.context = context
        self.made: list[tuple[_Input, _Response]] = []

    @abstractmethod
    def label(self, input: _Input) -> str:
        """The input range, for messages."""

    @abstractmethod
    def check_same(self, input: _Input, before: _Response, now: Any) -> None:
        """Raise unless an input range that was run again gave the rows that it gave before."""

    def run(self, inputs: Sequence[_Input]) -> list[_Response | requests.Corrupt]:
        """Make the rows of any of the input ranges, unless the cache has them."""
        return self._ask(self.request, inputs)

    def restore(self) -> None:
        """Make again whatever the store has lost."""
        again = self.run([input for input, _ in self.made])
        for (input, before), now in zip(self.made, again, strict=True):
            self.check_same(input, before, now)

    def _ask(self, request: storing.PrepareRows | Convert, inputs: Sequence[_Input]) -> list[Any]:
        workers = self.context.workers
        size = len(inputs) // (_TASKS_A_WORKER * workers.count)
        size = max(1, min(self.most_inputs_a_task, size))
        tasks = [
            (f"the {self.work} of {self.label(inputs[start])}", inputs[start : start + size])
            for start in range(0, len(inputs), size)
        ]
        kinds = self.response_type | requests.Corrupt
        return ask_cached(workers, request, tasks, kinds, activity=self.activity)


def ask_cached(
    workers: Workers,
    request: storing.Cached | storing.Keep | storing.PrepareRows | Convert,
    tasks: Tasks,
    response_type: Any,
    **options: Any,
) -> list[Any]:
    """Ask first for the entries that no other process is making, and then wait for the rest.

    Hosts that share a bucket cannot see each other's claims. Each takes the tasks in a random
    order, so that it mostly finds an entry either finished or not begun.
    """
    order = list(range(len(tasks)))
    if not isinstance(request, storing.Keep) and request.store.bucket is not None:
        random.Random().shuffle(order)
    starts = [0, *itertools.accumulate(len(items) for _, items in tasks)]
    responses: list[Any] = [storing.Busy()] * starts[-1]
    for waits in (False, True):
        asked, indexes = [], []
        for number in order:
            (label, items), start = tasks[number], starts[number]
            busy = [n for n in range(len(items)) if isinstance(responses[start + n], storing.Busy)]
            if busy:
                asked.append((label, [items[n] for n in busy]))
                indexes += [start + n for n in busy]
        if asked:
            kinds, request = response_type | storing.Busy, replace(request, waits=waits)
            found = workers.ask(request, asked, kinds, remember=False, **options)
            for index, response in zip(indexes, found, strict=True):
                responses[index] = response
    return responses


@functools.cache
def pyarrow_version() -> str:
    """Part of keys: another pyarrow may read a file that this one refuses, or write other bytes."""
    from importlib import metadata

    try:
        return metadata.version("pyarrow")
    except metadata.PackageNotFoundError:
        return ""


#: The requests whose responses follow from the request and its files alone, with the name of each
#: one's version.
_CACHED = {
    requests.ReadFooters: "footers",
    requests.Describe: "describe",
    requests.Resolve: "resolve",
    requests.Count: "count",
    requests.ReadKeys: "keys",
    requests.Probe: "probe",
}


class CachingWorkers:
    """`Workers` that keep metadata and counts in the store, from when that is open.

    Those of rows that this host is about to read anyway `are_local`, and stay out of a bucket.
    """

    def __init__(self, workers: Workers, store: Store, *, are_local: bool = False) -> None:
        self.plain, self._store, self._are_local = workers, store, are_local

    @property
    def count(self) -> int:
        return self.plain.count

    @property
    def memory_bytes(self) -> int:
        return self.plain.memory_bytes

    def warn(self, text: str) -> None:
        self.plain.warn(text)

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
        if not self._store.is_open or type(request) not in _CACHED:
            return self.plain.ask(
                request,
                tasks,
                response_type,
                activity=activity,
                remember=remember,
                if_aborted=if_aborted,
            )
        items = [item for _, task in tasks for item in task]
        keys = step_keys(_CACHED[type(request)], (request, pyarrow_version()), items)
        self._store.hold(key_of(keys).hex(), keys)
        by_key = dict(zip(keys, items, strict=True))
        named = iter(map(storing.Named, keys, map(messages.encode, items)))

        def aborted(item: storing.Named) -> storing.CachedResponse:
            assert if_aborted is not None
            return storing.CachedResponse(messages.encode(if_aborted(by_key[item.name])))

        settings = self._store.settings
        # A bucket gives a footer no more quickly than its file does.
        are_footers = isinstance(request, requests.ReadFooters) and not any(f.entry for f in items)
        if self._are_local or are_footers:
            settings = replace(settings, bucket=None)
        responses = ask_cached(
            self.plain,
            storing.Cached(settings, messages.encode(request)),
            [(label, [next(named) for _ in task]) for label, task in tasks],
            storing.CachedResponse,
            activity=activity,
            if_aborted=if_aborted and aborted,
        )
        decode = msgspec.msgpack.Decoder(response_type).decode
        return [decode(cached.response) for cached in responses]
