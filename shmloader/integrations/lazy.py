"""A client that is made on first use, in the process and under the ranks that use it."""

import inspect
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle

from shmloader.client import ranks
from shmloader.client.client import Client
from shmloader.errors import SpecError, StateError
from shmloader.order.batches import BatchSampler
from shmloader.spec import Path, Spec, to_spec
from shmloader.text import quoted, suggest

_OPTIONS = [name for name in inspect.signature(Client).parameters if name != "spec"]
# What takes the place of the arguments of torch's DataLoader.
_IN_THE_SPEC = {
    "batch_size": "batch_size, which counts the rows of all ranks",
    "shuffle": "shuffle=True",
    "sampler": "shuffle, subset or balance",
    "batch_sampler": "batch_size or buckets",
    "drop_last": 'remainder="drop"',
    "collate_fn": "transform",
    "generator": "seed",
}


class _Handover(NamedTuple):
    """The position that a closed client leaves for the next one."""

    state: dict[str, Any]
    processes: int
    has_loaded: bool
    is_at_load: bool


class LazyClient:
    """Survives pickling, forking and closing: a new client then starts at the same position."""

    def __init__(
        self, spec: Spec | Mapping[str, Any] | Path, output: str, options: Mapping[str, Any]
    ) -> None:
        self.spec = to_spec(spec)
        self.options = {"output": output, **options}
        if unknown := [name for name in options if name not in _OPTIONS]:
            field = _IN_THE_SPEC.get(unknown[0])
            remedy = f"give the Spec {field}" if field else suggest(unknown[0], _OPTIONS)
            raise SpecError(
                f"{quoted(unknown[0])} is no option of a Client, and batching, shuffling and "
                f"collating are the Spec's; {remedy}"
            )
        if self.options["output"] != output:
            raise SpecError(f"This loader's output is {output!r}; leave output out")
        self._client: Client | None = None
        self._pid = 0
        self._handover: _Handover | None = None
        self._is_pickling = False
        self._evaluation: LazyClient | None = None

    @property
    def client(self) -> Client:
        if self._pid != os.getpid():
            self.close()
        if self._client is None:
            client = Client(self.spec, **self.options)
            try:
                if self._handover is not None:
                    _resume(client, self._handover)
            except BaseException:
                client.close()
                raise
            self._client, self._pid, self._handover = client, os.getpid(), None
        return self._client

    def for_ranks(self) -> Client:
        """The client, made anew if it gave a batch before the process group changed."""
        stream = self.client._stream
        is_given = None not in (self.options.get("rank"), self.options.get("world_size"))
        if stream.has_begun and not is_given and stream.process != ranks.of_process():
            self.close()
        return self.client

    def for_evaluation(self) -> "LazyClient":
        """A second lazy client, at its start, so that evaluation does not move this one."""
        if self._evaluation is None:
            self._evaluation = LazyClient(self.spec, self.options["output"], self.options)
        self._evaluation.for_ranks().reset(0, 0)
        return self._evaluation

    @property
    def order(self) -> BatchSampler:
        return self.client._stream.job.order

    @property
    def rank(self) -> int:
        return self.client._stream.ranks[0]

    def state_dict(self) -> dict[str, Any]:
        return self.client.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.for_ranks().load_state_dict(state_dict)

    def set_epoch(self, epoch: int) -> None:
        self.for_ranks().set_epoch(epoch)

    def skip_to(self, step: int) -> None:
        """Steps count from the epoch's start, so a state that was loaded is not skipped twice."""
        client = self.for_ranks()
        client._position.undo_peek()
        if client._position.is_loaded and client.step not in (0, step):
            raise StateError(
                f"The loaded state is at step {client.step} of epoch {client.epoch}, but "
                f"{step} batches are to be skipped. The state is enough to resume by: iterate "
                "over the loader itself, without skip_first_batches.",
                code="position_lost",
            )
        if step:
            client.reset(client.epoch, step)

    def close(self) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
        if self._client is not None:
            client, self._handover, self._client = self._client, self._make_handover(), None
            client.close()

    def __getstate__(self) -> dict[str, Any]:
        fresh = {
            "_client": None,
            "_evaluation": None,
            "_handover": self._make_handover(),
            "_is_pickling": False,
        }
        if self._is_pickling:  # The transform is a method of something that holds this loader.
            return vars(self) | fresh
        try:
            # Ranks are spawned by plain pickle, which takes no lambda or closure.
            self._is_pickling = True
            return vars(self) | fresh | {"spec": cloudpickle.dumps(self.spec)}
        finally:
            self._is_pickling = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["spec"], bytes):
            self.spec = cloudpickle.loads(state["spec"])

    def _make_handover(self) -> _Handover | None:
        if (client := self._client) is None:
            return self._handover
        position = client._position
        state = client._state(batches_back=int(position.is_after_peek))
        is_at_load = position.is_loaded or position.is_after_peek
        return _Handover(state, client._stream.process[1], client._has_loaded, is_at_load)


def _resume(client: Client, handover: _Handover) -> None:
    """Batches that one process took before its ranks were started do not count for the ranks."""
    epoch, step = handover.state["epoch"], handover.state["step"]
    if handover.has_loaded or (step and handover.processes == ranks.of_process()[1]):
        client.load_state_dict(handover.state)
        if not handover.is_at_load:
            client.reset(epoch, step)
    else:
        client.reset(epoch, 0)
