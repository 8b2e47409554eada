"""Requests whose answers lie in a store, where ranks share the work of finding them."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from shmloader.cache.keys import key_of, step_keys
from shmloader.cache.store import Store
from shmloader.protocol import messages, requests, storing
from shmloader.protocol.requests import Tasks, Workers
from shmloader.protocol.steps import Convert

#: Their answers follow from the request and the versions of the files alone.
_STEPS = {
    requests.ReadFooters: "footers",
    requests.Describe: "describe",
    requests.Resolve: "resolve",
    requests.Count: "count",
    requests.Probe: "probe",
}


def ask_cached(
    workers: Workers,
    request: storing.Recall | storing.Keep | storing.PrepareRows | Convert,
    tasks: Tasks,
    response_type: Any,
    **options: Any,
) -> list[Any]:
    """First all that no other process is at work on, then the rest."""
    kinds = response_type | storing.Busy
    responses = workers.ask(request, tasks, kinds, remember=False, **options)
    places = iter(range(len(responses)))
    busy = [
        (
            label,
            {p: item for item in items if isinstance(responses[p := next(places)], storing.Busy)},
        )
        for label, items in tasks
    ]
    if rest := [(label, list(items.values())) for label, items in busy if items]:
        late = workers.ask(replace(request, waits=True), rest, kinds, remember=False, **options)
        for place, response in zip((p for _, items in busy for p in items), late, strict=True):
            responses[place] = response
    return responses


@functools.cache
def _pyarrow_version() -> str:
    """Another one may read a file that this one refuses, or write other bytes for prepared rows."""
    from importlib import metadata

    try:
        return metadata.version("pyarrow")
    except metadata.PackageNotFoundError:
        return ""


class CachingWorkers:
    """`Workers` that keep the index in a store, from when that is open."""

    def __init__(self, workers: Workers, store: Store) -> None:
        self._workers, self._store = workers, store

    @property
    def count(self) -> int:
        return self._workers.count

    @property
    def memory_bytes(self) -> int:
        return self._workers.memory_bytes

    def warn(self, text: str) -> None:
        self._workers.warn(text)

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
        if not self._store.is_open or type(request) not in _STEPS:
            return self._workers.ask(
                request,
                tasks,
                response_type,
                activity=activity,
                remember=remember,
                if_aborted=if_aborted,
            )
        items = [item for _, part in tasks for item in part]
        names = step_keys(_STEPS[type(request)], (request, _pyarrow_version()), items)
        self._store.hold(key_of(names).hex(), names)
        by_name = dict(zip(names, items, strict=True))
        named = iter(map(storing.Named, names, map(messages.encode, items)))

        def aborted(item: storing.Named) -> storing.Recalled:
            assert if_aborted is not None
            return storing.Recalled(messages.encode(if_aborted(by_name[item.name])))

        responses = ask_cached(
            self._workers,
            storing.Recall(self._store.settings, messages.encode(request)),
            [(label, [next(named) for _ in part]) for label, part in tasks],
            storing.Recalled,
            activity=activity,
            if_aborted=if_aborted and aborted,
        )
        decode = msgspec.msgpack.Decoder(response_type).decode
        return [decode(recalled.response) for recalled in responses]
