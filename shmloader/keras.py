"""`Dataset`: a `Spec`'s batches for Keras 3's `fit`, `evaluate` and `predict`.

Keras hands a data adapter none of those calls' arguments, so they are read from the running call.
Its losses and metrics count every row of a batch, whatever its weight, so masked rows are removed.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

# Keras asks its public `PyDataset` for batches in an order of its own, and does not tell it when a
# pass begins, so that a peek at the first batch could not be told from a short epoch.
from keras.src.trainers.data_adapters.data_adapter_utils import class_weight_to_sample_weights
from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter

from shmloader.client.client import Client
from shmloader.client.outputs import Batch
from shmloader.errors import SpecError
from shmloader.integrations.hooks import calls_of
from shmloader.integrations.lazy import LazyClient
from shmloader.names import MASK
from shmloader.spec import Path, Spec
from shmloader.text import quoted, suggest

__all__ = ["Dataset"]

_Names = str | Sequence[str]
_Call = Mapping[str, Any]


class Dataset(GeneratorDataAdapter):  # type: ignore[misc]
    """Data for `fit`, `evaluate` and `predict`. Each Keras epoch is the next of the `Spec`.

    Masked rows are left out. Under a `keras.distribution`, every device gets all real rows of a
    batch that has masked ones. One dataset may serve for both training and validation.

    Of the arguments of `fit`, `initial_epoch` works, and `class_weight` does with one target and no
    `sample_weight`. `shuffle` does not apply. `y`, `sample_weight`, and a batch size other than
    that of the `Spec` are a `SpecError`.

    Args:
        spec: As for `Client`.
        x: The output that is the model's input. A list of names gives a dict.
        y: The output that is the target, or a list of them.
        sample_weight: The output that weights the rows.
        client_options: Those of `Client`.
    """

    def __init__(
        self,
        spec: Spec | Mapping[str, Any] | Path,
        x: _Names,
        y: _Names | None = None,
        *,
        sample_weight: str | None = None,
        **client_options: Any,
    ) -> None:
        if sample_weight is not None and y is None:
            raise SpecError("sample_weight weights the targets' losses; give y too")
        self._lazy = LazyClient(spec, "numpy", client_options)
        self._names = [names for names in (x, y, sample_weight) if names is not None]
        self._has_ranks = bool(client_options.keys() & {"rank", "world_size"})
        self._is_trained_on = False
        #: The epoch at which evaluations began, before any training. Training starts there.
        self._untrained_epoch: int | None = None
        self._output_signature = None
        self._follow_distribution()

    @property
    def client(self) -> Client:
        """This process's client, for `stats()` and the rest."""
        return self._lazy.client

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch."""
        self._lazy.set_epoch(epoch)
        self._untrained_epoch = None

    def close(self) -> None:
        """Free the client's memory. Another use makes a new client, in the same epoch."""
        self._lazy.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def num_batches(self) -> int:
        self._follow_distribution()
        return len(self.client)

    def generator(self) -> Iterator[tuple[Any, ...]]:
        """A whole epoch. One that was left early, as by Keras's peek at a batch, starts over."""
        calls = dict(calls_of("keras"))
        verb = next((name for name in ("predict", "evaluate", "fit") if name in calls), "")
        call = calls.get(verb, {})
        self._check_arguments(call, calls.get("fit") if verb == "evaluate" else None)
        if verb == "fit":
            if self._untrained_epoch is not None:
                self.set_epoch(self._untrained_epoch)
            self._is_trained_on = True
        elif verb and not self._is_trained_on and self._untrained_epoch is None:
            self._untrained_epoch = self.client.epoch
        is_evaluation = self._is_trained_on and verb in ("evaluate", "predict")
        first = self._resumed_at(call) if verb == "fit" else None
        return self._epoch(
            is_evaluation, first, call.get("class_weight"), call.get("epoch_iterator")
        )

    def _epoch(
        self, is_evaluation: bool, first: tuple[int, int] | None, class_weight: Any, steps: Any
    ) -> Iterator[tuple[Any, ...]]:
        client = (self._lazy.for_evaluation() if is_evaluation else self._lazy).for_ranks()
        client.reset(*(first or (client.epoch, 0)))
        if first:
            steps._steps_seen += first[1]
        for batch in client:
            parts = tuple(_picked(batch, names) for names in self._names)
            if class_weight is not None:
                parts = (*parts, class_weight_to_sample_weights(parts[1], class_weight))
            if MASK not in batch:
                yield parts
            elif (kept := _real_rows(parts, batch[MASK], client._stream.ranks[0])) is not None:
                yield kept

    def _follow_distribution(self) -> None:
        """Take the ranks from Keras's distribution, which may be set after this is made."""
        if (distribution := keras.distribution.distribution()) is None or self._has_ranks:
            return
        ranks = {"rank": distribution.data_shard_id, "world_size": distribution.num_data_shards}
        if not ranks.items() <= self._lazy.options.items():
            self._lazy.close()
            self._lazy.options.update(ranks)

    def _check_arguments(self, call: _Call, validating_fit: _Call | None) -> None:
        for name in ("y", "sample_weight"):
            if call.get(name) is not None:
                raise SpecError(
                    f"Keras takes no {name} beside a dataset; make it an output of the Spec, and "
                    f'name it in Dataset(..., {name}="...")'
                )
        name = "batch_size" if validating_fit is None else "validation_batch_size"
        if (size := (validating_fit or call).get(name)) not in (None, self._lazy.spec.batch_size):
            raise SpecError(
                f"{name}={size} does not apply to a dataset, whose Spec has batch_size="
                f"{self._lazy.spec.batch_size}; leave it out, or give it to the Spec"
            )
        has_one_target = len(self._names) == 2 and isinstance(self._names[1], str)
        if call.get("class_weight") is not None and not has_one_target:
            raise SpecError(
                "class_weight needs a Dataset with one output as y, and no sample_weight; or "
                "leave it out, and work the classes' weights into sample_weight in the transform"
            )

    def _resumed_at(self, fit: _Call) -> tuple[int, int] | None:
        """The epoch and step of a `fit` that is beginning at `initial_epoch`, or at a backup."""
        steps = fit.get("epoch_iterator")
        if not (epoch := fit.get("epoch")) or epoch != fit["initial_epoch"]:
            return None
        if steps is None or steps._current_iterator is not None:
            return None
        if not steps.steps_per_epoch:
            return epoch, 0
        # Keras's shorter epochs start afresh wherever one of the Spec's ends.
        length = -(-steps.steps_per_epoch // steps.steps_per_execution) * steps.steps_per_execution
        own_epoch, begun = divmod(epoch, -(-max(len(self.client), 1) // length))
        return own_epoch, begun * length


class _Replicated(np.ndarray[Any, Any]):
    """Rows that cannot be split evenly, so that every device of a distribution gets them all."""

    @property  # type: ignore[misc]
    def shape(self) -> Any:
        return _ReplicatedShape(super().shape)

    def __array_function__(self, function: Any, *rest: Any) -> Any:
        if function is np.stack:  # For `steps_per_execution`. Keras then takes them one by one.
            raise ValueError("A batch for every device cannot be stacked with others")
        return super().__array_function__(function, *rest)


class _ReplicatedShape(tuple[int, ...]):
    """Marks a `_Replicated` array, since a distribution sees only an array's shape."""


def _real_rows(parts: Any, real: Any, rank: int) -> Any:
    """What this process gives Keras of a batch, or None if no row of it is real."""
    distribution = keras.distribution.distribution()
    if distribution is not None and distribution.num_processes > 1:
        from jax.experimental.multihost_utils import process_allgather

        masks, ranks = process_allgather((real, np.int32(rank)))
        if masks.all():
            return parts
        # The devices need equal shares, and the masked rows may all be one process's.
        holders = np.unique(ranks, return_index=True)[1]
        real = np.concatenate(masks[holders])
        parts = keras.tree.map_structure(
            lambda array: np.concatenate(process_allgather(array)[holders]), parts
        )
    elif real.all():
        return parts
    if not real.any():
        return None
    if distribution is None:
        return keras.tree.map_structure(lambda array: array[real], parts)
    _allow_replicated(distribution)
    return keras.tree.map_structure(lambda array: array[real].view(_Replicated), parts)


def _allow_replicated(distribution: Any) -> None:
    def get_data_layout(shape: Any) -> Any:
        if isinstance(shape, _ReplicatedShape):
            return keras.distribution.TensorLayout([None] * len(shape), distribution.device_mesh)
        return type(distribution).get_data_layout(distribution, shape)

    distribution.get_data_layout = get_data_layout


def _picked(batch: Batch, names: _Names) -> Any:
    if not isinstance(names, str):
        return {name: _picked(batch, name) for name in names}
    if names not in batch:
        raise SpecError(f"{quoted(names)} is no output of the Spec; {suggest(names, batch)}")
    if not isinstance(batch[names], np.ndarray):
        raise SpecError(
            f"Output {quoted(names)} is no dense array; pad it with Column(..., length=...), or "
            "make numbers of it in the transform"
        )
    return batch[names]
