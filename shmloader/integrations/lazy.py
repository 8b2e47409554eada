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
    "shuffle": 'shuffle="global"',
    "sampler": "shuffle, subset or balance",
    "batch_sampler": "batch_size or buckets",
    "drop_last": 'remainder="drop"',
    "collate_fn": "transform",
    "generator": "seed",
}


class _Carried(NamedTuple):
    """What one client hands on to the next."""

    state: dict[str, Any]
    processes: int
    has_loaded: bool
    is_at_load: bool


class LazyClient:
    """It can be pickled, forked and closed, and then goes on with a new client."""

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
        self._carried: _Carried | None = None
        self._is_pickling = False
        self._spare: LazyClient | None = None

    @property
    def client(self) -> Client:
        if self._pid != os.getpid():
            self.close()
        if self._client is None:
            client = Client(self.spec, **self.options)
            try:
                if self._carried is not None:
                    _go_on(client, self._carried)
            except BaseException:
                client.close()
                raise
            self._client, self._pid, self._carried = client, os.getpid(), None
        return self._client

    def for_ranks(self) -> Client:
        """The client; a new one if a look at the data has fixed it to ranks that are no more."""
        stream = self.client._stream
        is_given = None not in (self.options.get("rank"), self.options.get("world_size"))
        if stream.has_begun and not is_given and stream.process != ranks.of_process():
            self.close()
        return self.client

    def for_evaluation(self) -> "LazyClient":
        """A second one, at its start. A pass over it leaves this one's position alone."""
        if self._spare is None:
            self._spare = LazyClient(self.spec, self.options["output"], self.options)
        self._spare.for_ranks().reset(0, 0)
        return self._spare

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
        client._position.undo_look()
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
        if self._spare is not None:
            self._spare.close()
        if self._client is not None:
            client, self._carried, self._client = self._client, self._carry(), None
            client.close()

    def __getstate__(self) -> dict[str, Any]:
        fresh = {"_client": None, "_spare": None, "_carried": self._carry(), "_is_pickling": False}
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

    def _carry(self) -> _Carried | None:
        if (client := self._client) is None:
            return self._carried
        position = client._position
        state = client._state(batches_back=int(position.is_after_look))
        is_at_load = position.is_loaded or position.is_after_look
        return _Carried(state, client._stream.process[1], client._has_loaded, is_at_load)


def _go_on(client: Client, carried: _Carried) -> None:
    """Batches that a lone process took before the ranks were started were none of theirs."""
    epoch, step = carried.state["epoch"], carried.state["step"]
    if carried.has_loaded or (step and carried.processes == ranks.of_process()[1]):
        client.load_state_dict(carried.state)
        if not carried.is_at_load:
            client.reset(epoch, step)
    else:
        client.reset(epoch, 0)
