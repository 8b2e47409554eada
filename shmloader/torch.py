"""`DataLoader`: a client for code that wants a `torch.utils.data.DataLoader`."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

import torch.utils.data

from shmloader.client.client import Client
from shmloader.client.outputs import Batch
from shmloader.errors import SpecError
from shmloader.integrations import loader
from shmloader.integrations.hooks import called_by
from shmloader.integrations.lazy import LazyClient
from shmloader.spec import Path, Spec

__all__ = ["DataLoader"]


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """Gives this rank's part of each batch of a `Spec`, as a dict of tensors.

    It takes the arguments of `Client`, and makes its client on first use. So it can be made before
    the ranks are started, and be pickled; a pickle holds its position and its options,
    `storage_options` included. Lightning, Fabric and Accelerate take it as it is, and do not shard
    it again. Indexing it, or wrapping it in another loader, is a `SpecError`. `len(loader)` counts
    an epoch's batches, and `len(loader.dataset)` its rows.

    A pass under `torch.no_grad()`, or under Accelerate after `model.eval()`, is an evaluation. In
    the midst of a training pass it reads epoch 0 through a second client, and training goes on from
    where it was. Just before or after one, it reads the next epoch and leaves that epoch for
    training too. Otherwise passes go on from epoch to epoch, as inference needs.
    """

    #: Has Accelerate's `save_state` and `load_state` include this loader.
    use_stateful_dataloader = True

    def __init__(self, spec: Spec | Mapping[str, Any] | Path, **client_options: Any) -> None:
        # To predict or to overfit, Lightning makes a loader anew, and adds the parts of the first.
        sampler = getattr(client_options.get("batch_sampler"), "sampler", None)
        if not isinstance(sampler, loader.Sampler):
            sampler = loader.Sampler(loader.Dataset(LazyClient(spec, "torch", client_options)))
        super().__init__(
            sampler.dataset,
            batch_sampler=loader.BatchSampler(sampler),
            collate_fn=loader.unchanged,
            # A plain loader of these parts would draw a seed from the trainer's generator.
            generator=torch.Generator(),
        )
        self._lazy: LazyClient = sampler.dataset.lazy
        self.__dict__["spec"] = None  # Lightning wants an attribute for each required argument.
        object.__setattr__(self, "sampler", sampler)  # torch takes none beside a batch sampler.
        # Fabric's wrapper of a loader has its attributes, and none of its methods.
        for name in ("state_dict", "load_state_dict", "set_epoch"):
            if getattr(type(self), name) is getattr(DataLoader, name):
                setattr(self, name, getattr(self._lazy, name))

    def __iter__(self) -> Iterator[Batch]:
        """The rest of the epoch, as from a `Client`."""
        batches: Iterator[Batch] = self.dataset.batches()
        return batches

    def __getitem__(self, index: Any) -> NoReturn:
        raise SpecError(loader.NO_ROWS)

    @property
    def spec(self) -> Spec:
        """What the batches contain."""
        return self._lazy.spec

    @property
    def client(self) -> Client:
        """This process's client, for `epoch`, `step`, `stats()` and the rest."""
        return self._lazy.client

    def state_dict(self) -> dict[str, Any]:
        """The position, as a small JSON dict that is the same on every rank."""
        return self._lazy.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a saved position, under any ranks."""
        self._lazy.load_state_dict(state_dict)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless a state that lies in it was just loaded."""
        self._lazy.set_epoch(epoch)

    def close(self) -> None:
        """Free the client's memory. Another use makes a new client, at the same position."""
        self._lazy.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """torch's generators do not survive the pickler that spawns ranks."""
        return {**vars(self), "generator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, generator=torch.Generator())

    def __repr__(self) -> str:
        return f"<shmloader.torch.DataLoader of {self.spec!r}>"

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate reads this in `prepare`, and then returns the loader as it is."""
        if hasattr(accelerator := called_by("accelerate"), "gradient_state"):
            self.dataset.placement = loader.prepare_for_accelerate(self, accelerator)
            self.dataset.accelerator = weakref.ref(accelerator)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass
