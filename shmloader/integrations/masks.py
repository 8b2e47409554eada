"""Counts the rows of a batch of torch tensors, and keeps the masked ones from the model."""

import contextlib
import sys
from collections import Counter
from typing import Any

import torch

from shmloader.client.outputs import Batch
from shmloader.errors import SpecError
from shmloader.names import MASK

from .hooks import calls_of


def row_count(batch: Batch) -> int:
    """The length that most outputs have, since an `Unbatched` one may have any."""
    if MASK in batch:
        return len(batch[MASK])
    ragged = ragged_names(batch)
    sizes = Counter(len(batch[f"{name}_offsets"]) - 1 for name in ragged)
    others = batch.keys() - ragged - {f"{name}_offsets" for name in ragged}
    sizes.update(size_of(value) for name, value in batch.items() if name in others)
    del sizes[-1]
    return sizes.most_common(1)[0][0]


def ragged_names(batch: Batch) -> set[str]:
    return {name for name in batch if getattr(batch.get(f"{name}_offsets"), "ndim", 0) == 1}


def without_masked_rows(batch: Batch) -> tuple[Batch, int]:
    """The real rows, and their number. With none, one stays, since every rank runs the model."""
    count, real = row_count(batch), batch.get(MASK)
    batch = {name: value for name, value in batch.items() if name != MASK}
    if real is None or real.all():
        return batch, count
    real_rows = real.nonzero().flatten().tolist()
    rows, result = real_rows or [0], dict(batch)
    for name, value in batch.items():
        if size_of(value) != count:
            continue
        if torch.is_tensor(value):
            result[name] = value[rows]
        else:
            result[name] = value.take(rows) if hasattr(value, "take") else [value[n] for n in rows]
    for name in ragged_names(batch):
        offsets = batch[f"{name}_offsets"]
        lists = ragged_lists(batch[name], offsets)
        result[name] = torch.cat([lists[row] for row in rows])
        result[f"{name}_offsets"] = torch.cat([offsets[:1], offsets.diff()[rows].cumsum(0)])
    return result, len(real_rows)


def size_of(value: Any) -> int:
    """The first dimension, or -1 without one."""
    return len(value) if getattr(value, "ndim", 1) and hasattr(value, "__len__") else -1


def ragged_lists(values: Any, offsets: Any) -> list[Any]:
    return list(values[: int(offsets[-1])].split(offsets.diff().tolist()))


class MaskGuard:
    """Keeps masked rows out of what a `LightningModule` learns, logs and predicts, for one pass.

    One process gets the real rows alone. Several need batches of one shape for what they gather,
    and a rank may have no real row, so there the module must use `"_mask"`, and is seen to. The
    guard does nothing unless one of Lightning's loops is making the pass.
    """

    def __init__(self) -> None:
        callers = (each.get("self") for _, each in calls_of("lightning", "pytorch_lightning"))
        self._loop: Any = next((x for x in callers if type(x).__name__.endswith("Loop")), None)
        self._key = _WatchedKey(MASK)

    def __call__(self, batch: Batch) -> Batch:
        if self._loop is None or MASK not in batch or batch[MASK].all():
            return batch
        trainer = self._loop.trainer
        fewest = 2 if trainer.training else 1  # Batch normalisation cannot train on one row.
        if trainer.world_size == 1 and batch[MASK].sum() >= fewest and _has_only_rows(batch):
            return without_masked_rows(batch)[0] | {MASK: batch[MASK][batch[MASK]]}
        if self._key.was_read or trainer.sanity_checking:
            return batch
        self._check_after_step(trainer)
        return {self._key if name == MASK else name: value for name, value in batch.items()}

    def _check_after_step(self, trainer: Any) -> None:
        """By a callback, since Lightning does not come back to a loader after its last batch."""
        key, undo = self._key, contextlib.ExitStack()
        if trainer.lightning_module._compiler_ctx:  # The compiler cannot trace the key.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        package: Any = sys.modules[type(self._loop).__module__.partition(".loops")[0]]

        class Check(package.Callback):  # type: ignore[misc]
            def on_exception(self, *given: Any) -> None:
                trainer.callbacks = [each for each in trainer.callbacks if each is not self]
                undo.close()

            def on_train_batch_end(self, *given: Any) -> None:
                self.on_exception()
                if not key.was_read:
                    raise SpecError(
                        f"This batch has rows that are padding or bad, but the step did not read "
                        f'batch["{MASK}"], so they would count. Keep only the rows where it is '
                        f'true, as in losses[batch["{MASK}"]]; see Lightning in docs/trainers.md.'
                    )

            on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end

        trainer.callbacks = [*trainer.callbacks, Check()]


class _WatchedKey(str):
    """Notes that it was looked up, in the batch or in any of the copies that Lightning makes."""

    was_read = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal = str(self) == other
        self.was_read |= is_equal is True
        return is_equal

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _has_only_rows(batch: Batch) -> bool:
    """An `Unbatched` output may refer to rows by their places."""
    ragged = {name + suffix for name in ragged_names(batch) for suffix in ("", "_offsets")}
    return all(size_of(batch[name]) == len(batch[MASK]) for name in batch.keys() - ragged)
