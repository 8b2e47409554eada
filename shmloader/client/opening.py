"""Puts a new client's parts together: first its session, and through that its index and stream."""

from collections.abc import Mapping
from typing import Any

from shmloader.cache.store import Store
from shmloader.dataset.build import build_dataset
from shmloader.dataset.dataset import Dataset, SourceRanges
from shmloader.dataset.source import label_in_store, label_of
from shmloader.log import log
from shmloader.protocol import messages
from shmloader.spec import Path, Spec, listed_sources
from shmloader.system.limits import PoolSettings

from .advice import why_empty
from .outputs import NumpyOutput, TorchOutput
from .resume import Past
from .session import Session
from .stream import Stream, poor_mixing

# MERGED:
# The frameworks that batches can be delivered to.


def make_output(kind: str, device: Any) -> NumpyOutput:
    if kind == "jax":
        from .jax_output import JaxOutput

        return JaxOutput(device)
    return TorchOutput(device) if kind == "torch" else NumpyOutput(device)


# MERGED:
# Puts a new client's parts together: first its session, and through that its index and stream.


class Opening:
    """If it `is_inline`, a transform runs in this process."""

    def __init__(
        self,
        spec: Spec,
        store: Path | None,
        store_size: int | str | None,
        cache: bool | str,
        *,
        is_inline: bool,
    ) -> None:
        self._spec, self._cache, self._code = spec, cache, None
        self._label = label_of([path for source in listed_sources(spec) for path in source.paths])
        self._store = Store(store, store_size, label_in_store(spec))
        if cache == "disk":
            self._store.open("decoded rows")
        self._is_inline = is_inline and callable(spec.transform)
        if callable(spec.transform) and not is_inline:
            from shmloader.capture.pickling import capture

            self._code = capture(spec.transform)

    def session(
        self,
        target: str | PoolSettings,
        timeout: float,
        prefetch: int | None,
        output: str,
        device: Any,
        *,
        pins: bool,
    ) -> Session:
        self._output = make_output(output, device)
        self._output.pins = pins
        own = NumpyOutput() if self._is_inline else self._output
        hello = messages.Hello(self._label[:1000], timeout)
        return Session(target, hello, own, prefetch, self._store)

    def stream(
        self,
        session: Session,
        storage_options: Mapping[str, Any] | None,
        ranks: tuple[int | None, int | None],
    ) -> tuple[Stream, Past, list[SourceRanges]]:
        spec = self._spec
        index = build_dataset(session.workers, spec, storage_options, self._store)
        self._ranks = ranks
        stream = self.stream_of(index, session)
        for source in index.sources:
            if text := poor_mixing(source, spec, stream.job.lanes_read):
                session.workers.warn(text)
        if not stream.job.order.steps:
            log.warning("An epoch of %s has no batch; %s.", self._label, why_empty(spec))
        return stream, Past(spec, index, stream.job.order), index.sources

    def stream_of(self, index: Dataset, session: Session) -> Stream:
        return Stream(
            self._spec, index, session, self._output, self._code, self._ranks, self._cache
        )
