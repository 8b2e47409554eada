"""The parts of a `shmloader.torch.DataLoader`, and its passes under Accelerate and Lightning.

Frameworks take a loader apart and build another from the parts. Lightning does so to predict.
Accelerate's `skip_first_batches` puts the dataset and the batch sampler, less its first entries,
into a plain `DataLoader`. So the batch sampler gives each step's number, and the dataset seeks to
the first step that is asked for. No skipped batch is ever made.

`accelerated` does what Accelerate's own wrapper of a loader does, except sharding: it moves batches
to the device, and tells the accelerator which batch is the last, for gradient accumulation.
Accelerate's `gather_for_metrics` can only cut rows off the end of that last batch, while masked
rows may lie anywhere, so it is replaced by a version that goes by `"_mask"`. Under Lightning,
`MaskGuard` keeps masked rows from the model.
"""

import contextlib
import copy
import functools
import sys
import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sized
from typing import Any, NamedTuple, NoReturn

import torch
import torch.utils.data

from shmloader.client.outputs import Batch
from shmloader.client.position import Position
from shmloader.errors import SpecError
from shmloader.names import MASK

from .hooks import called_by, calling_loop, calls_of
from .lazy import LazyClient

NO_ROWS = (
    "A shmloader.torch.DataLoader gives whole batches, already split among the ranks, so it cannot "
    "be indexed, sampled or sharded again. Iterate over it, or give it to accelerator.prepare; for "
    "Hugging Face's Trainer, use shmloader.transformers.Trainer."
)


class _EndedPass(NamedTuple):
    position: Position
    number: int
    #: For a pass that did not train, the position as it was before.
    start: Position | None


class Dataset(torch.utils.data.Dataset):  # type: ignore[misc]
    """Runs the loader's passes. It gives whole batches, and refuses to be indexed by row.

    Attributes:
        accelerator, placement: What has prepared the loader, and with which `device_placement`.
        trainer: Lightning's, if it trains on the loader.
    """

    def __init__(self, lazy: LazyClient) -> None:
        self.lazy = lazy
        self.accelerator: weakref.ref[Any] | None = None
        self.placement: bool | None = None
        self.trainer: weakref.ref[Any] | None = None
        self._training_pass: int | None = None
        self._ended: _EndedPass | None = None

    def batches(self) -> Generator[Batch, None, None]:
        """The rest of the epoch, or a whole epoch for an evaluation in the middle of training."""
        # A Trainer gathers through its accelerator, even from a loader that was not prepared.
        if not hasattr(trainer := called_by("transformers"), "accelerator"):
            trainer = None
        accelerator = trainer.accelerator if trainer else self.accelerator and self.accelerator()
        models = accelerator._models if accelerator else []
        position = self.lazy.for_ranks()._position
        is_nested = not _may_train(models) and self._training_pass == position.passes
        interrupts = is_nested or self._lightning_evaluates()
        lazy = self.lazy.for_evaluation() if interrupts else self.lazy
        if accelerator:
            batches = accelerated(lazy, accelerator, self.placement, trainer)
        else:
            guard = MaskGuard()
            batches = (guard(batch) for batch in lazy.client)
        with contextlib.closing(batches):
            yield from batches if interrupts else self._rewinding(batches, position, accelerator)

    def _rewinding(
        self, batches: Iterator[Batch], position: Position, accelerator: Any
    ) -> Iterator[Batch]:
        """Yields the batches, and rewinds after an evaluation pass that is next to a training pass.

        Such a pass uses up no epoch. Passes with no training around them do, as inference needs.
        """
        models = accelerator._models if accelerator else []
        ended, self._ended = self._ended, None
        if ended and (ended.position is not position or ended.number != position.passes):
            ended = None  # The program has set the position since.
        if ended and ended.start and _may_train(models):
            position.return_to(ended.start)
        start, updates = copy.copy(position), _updates(accelerator)
        number, may_train, trains = None, _may_train(models), False
        try:
            for batch in batches:
                may_train = may_train or _may_train(models)
                # With no known model, a first batch may be a peek whose iterator is still held.
                trains = may_train and (bool(models) or number is not None)
                number = position.passes
                self._training_pass = number if trains else None
                yield batch
        finally:
            if number == position.passes:
                self._training_pass = None
                if trains or updates != _updates(accelerator):
                    self._ended = _EndedPass(position, number, None)
                elif not may_train and ended and ended.start is None:
                    position.return_to(start)
                elif not may_train:
                    self._ended = _EndedPass(position, number, start)

    def _lightning_evaluates(self) -> bool:
        """Whether Lightning is validating or testing on the loader that it trains on."""
        trainer = self.trainer() if self.trainer else None
        return trainer is not None and bool(trainer.evaluating or trainer.sanity_checking)

    def __len__(self) -> int:
        """The real rows of an epoch, over all ranks. With a schedule, of the first."""
        return self.lazy.order.epoch_rows()

    def __getitem__(self, index: Any) -> NoReturn:
        raise SpecError(NO_ROWS)

    def __getitems__(self, step: Any) -> Batch:
        if not isinstance(step, _Step):
            raise SpecError(NO_ROWS)
        return step.reader.read(step.number)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("accelerator", "trainer", "_training_pass", "_ended"))


def _may_train(models: list[Any]) -> bool:
    return torch.is_grad_enabled() and (not models or any(each.training for each in models))


def _updates(accelerator: Any) -> list[int]:
    """Counters that change when a model is trained, which can happen in evaluation mode too."""
    if not accelerator:
        return []
    weights = (weight for model in accelerator._models for weight in model.parameters())
    # A fused optimizer leaves the weights' versions as they are, but counts its steps.
    states = (next(iter(getattr(x, "state", {}).values()), None) for x in accelerator._optimizers)
    steps = [int(state.get("step", 0)) for state in states if isinstance(state, dict)]
    return [sum(weight._version for weight in weights if not weight.is_inference()), *steps]


class Sampler(torch.utils.data.DistributedSampler):  # type: ignore[misc]
    """Its class tells Lightning and Fabric that the rows are split among the ranks already."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def set_epoch(self, epoch: int) -> None:
        (kind, loop), lazy = calling_loop(), self.dataset.lazy
        if kind == "_FitLoop":
            self.dataset.trainer = weakref.ref(loop.trainer)
        if kind == "_PredictionLoop" and lazy.spec.remainder == "drop":
            raise SpecError(
                'Lightning predicts every row, but remainder="drop" leaves some out; predict on '
                "DataLoader(spec.for_evaluation())"
            )
        trainer = self.dataset.trainer and self.dataset.trainer()
        if not (kind == "_EvaluationLoop" and loop.trainer is trainer):
            lazy.for_ranks().sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> NoReturn:
        raise SpecError(NO_ROWS)


class BatchSampler:
    """Yields step numbers. Lightning rebuilds it with the arguments of torch's own."""

    def __init__(self, sampler: Any, batch_size: None = None, drop_last: bool = False) -> None:
        if isinstance(sampler, torch.utils.data.SequentialSampler):  # For `overfit_batches`.
            sampler = Sampler(sampler.data_source)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.sampler.dataset.lazy.client)

    def __iter__(self) -> Iterator["_Step"]:
        reader = _Reader(self.sampler.dataset)
        try:
            for number in range(len(self)):
                yield _Step(reader, number)
        finally:
            reader.close()


def unchanged(batch: Batch) -> Batch:
    """The `collate_fn`. Batches are collated already."""
    return batch


class _Reader:
    """One pass, from the first step that is asked for."""

    def __init__(self, dataset: Dataset) -> None:
        self._lazy, self._batches = dataset.lazy, dataset.batches()
        self._next: int | None = None

    def read(self, step: int) -> Batch:
        if self._next is None:
            self._lazy.skip_to(step)
        elif step != self._next:
            raise SpecError(NO_ROWS)
        self._next = step + 1
        return next(self._batches)

    def close(self) -> None:
        self._batches.close()


class _Step(NamedTuple):
    reader: _Reader
    number: int


# Accelerate


def prepare_for_accelerate(loader: Any, accelerator: Any) -> bool | None:
    """Take over the arguments of the running `prepare`. Returns its `device_placement`."""
    calls = dict(calls_of("accelerate"))
    if sum(each is loader for each in calls.get("prepare", {}).get("args", ())) > 1:
        raise SpecError(
            "This loader is given to accelerator.prepare twice, but has one position; for "
            "evaluation, make a second: DataLoader(spec.for_evaluation())"
        )
    seed = accelerator.dataloader_config.data_seed
    if loader.spec.shuffle and seed not in (None, loader.spec.seed):
        raise SpecError(
            f"data_seed={seed} does not order this loader's rows; leave it out, or give the Spec "
            f"seed={seed}"
        )
    vars(accelerator).setdefault(
        "gather_for_metrics", functools.partial(_gather_for_metrics, accelerator)
    )
    placement: bool | None = calls.get("prepare_data_loader", {}).get("device_placement")
    return placement


def accelerated(
    lazy: LazyClient, accelerator: Any, placement: bool | None, trainer: Any
) -> Generator[Batch, None, None]:
    """The rest of the epoch. `trainer` is Hugging Face's, if that is what takes the batches."""
    client, progress = lazy.for_ranks(), _Progress()
    send_to_device = sys.modules["accelerate.utils"].send_to_device
    moves = accelerator.device_placement if placement is None else placement
    is_ours = any(kind.__module__ == "shmloader.transformers" for kind in type(trainer).__mro__)
    accelerator.gradient_state._add_dataloader(progress)
    try:
        for batch in client:
            progress.end_of_dataloader = client.step == 0
            if trainer is None:
                progress.note_rows(lazy, batch, accelerator)
            elif MASK in batch and not is_ours:
                raise SpecError(
                    f'This Trainer would count the rows whose "{MASK}" is false; use '
                    "shmloader.transformers.Trainer"
                )
            if moves and lazy.options.get("device") is None:
                batch = send_to_device(batch, accelerator.device, accelerator.non_blocking)
            schedules = _multiplied_schedules(accelerator)
            yield batch
            if any(schedule.last_epoch != before for schedule, before in schedules):
                raise SpecError(
                    f"Accelerate steps a prepared scheduler {accelerator.num_processes} times a "
                    "batch, since it takes a loader's batch_size to be one process's. This "
                    "loader's is that of all. Give the Accelerator dataloader_config="
                    "DataLoaderConfiguration(split_batches=True), and the schedule its length in "
                    "batches."
                )
            if progress.was_cut:
                raise SpecError(
                    "This gather_for_metrics was taken from the accelerator before the loader was "
                    "prepared, and keeps masked rows; call accelerator.gather_for_metrics itself"
                )
    finally:
        accelerator.gradient_state._remove_dataloader(progress)


def _multiplied_schedules(accelerator: Any) -> list[tuple[Any, int]]:
    """Each scheduler that Accelerate steps once for each process, with its current count."""
    return [
        (each.scheduler, each.scheduler.last_epoch)
        for each in accelerator._schedulers
        if accelerator.num_processes > 1
        and type(each).__name__ == "AcceleratedScheduler"
        and each.step_with_optimizer
        and not each.split_batches
    ]


class _Progress:
    """What Accelerate's `GradientState` reads of the loader that is being iterated over.

    Attributes:
        real: Which of this process's rows of the present batch count. None if all rows of all
            processes do.
        was_cut: Whether Accelerate's own `gather_for_metrics` has met such a batch.
    """

    def __init__(self) -> None:
        self.end_of_dataloader = self.was_cut = False
        self.real: Any = None
        self.rank = 0

    @property
    def remainder(self) -> int:
        self.was_cut = self.real is not None
        return 0

    def note_rows(self, lazy: LazyClient, batch: Batch, accelerator: Any) -> None:
        stream, position = lazy.client._stream, lazy.client._position
        self.rank, world_size = stream.ranks
        if MASK in batch:
            self.real = batch[MASK].clone()
        elif world_size < accelerator.num_processes:
            self.real = torch.ones(stream.job.real_rows(position.index - 1), dtype=torch.bool)


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """Gathers each real row once. Of processes that share a model, only the first counts."""
    progress = accelerator.gradient_state.active_dataloader
    if not isinstance(progress, _Progress) or progress.real is None:
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    operations = sys.modules["accelerate.utils"]
    real = progress.real.to(accelerator.device)
    own = torch.cat([real.new_tensor([progress.rank], dtype=torch.int64), real.long()])
    everyone = accelerator.gather(own[None])
    ranks = everyone[:, 0].tolist()
    is_first = [ranks.index(rank) == process for process, rank in enumerate(ranks)]
    are_real = everyone[:, 1:].bool()
    kept = (are_real & real.new_tensor(is_first)[:, None]).flatten()

    def gather_tensor(tensor: Any) -> Any:
        if not tensor.ndim or (are_real.all() and len(tensor) != len(real)):
            return accelerator.gather(tensor)
        if not _has_masked_rows(tensor, real):
            tensor, values = tensor.new_zeros((len(real), *tensor.shape[1:])), tensor
            tensor[real.to(tensor.device)] = values
        return accelerator.gather(tensor)[kept.to(tensor.device)]

    if not use_gather_object and holds_only_tensors(input_data):
        return operations.recursively_apply(gather_tensor, input_data)
    if not real.all() and _has_masked_rows(input_data, real):
        rows = [row for row, is_real in zip(input_data, real.tolist(), strict=True) if is_real]
        input_data = input_data[real.to(input_data.device)] if torch.is_tensor(input_data) else rows
    return operations.gather_object(input_data if is_first[accelerator.process_index] else [])


def _has_masked_rows(data: Any, real: Any) -> bool:
    """True if `data` has an entry for each row of the batch, and False if for each real row."""
    count = len(data) if isinstance(data, Sized) and not isinstance(data, Mapping) else None
    if count not in (len(real), int(real.sum())):
        raise SpecError(
            f"gather_for_metrics must leave out this batch's masked rows, so it needs tensors or "
            f"a list with an entry for each of the batch's {len(real)} rows. Give it those, or "
            f'use accelerator.gather on what you have computed from the rows that "{MASK}" marks.'
        )
    return count == len(real)


def holds_only_tensors(data: Any) -> bool:
    try:
        sys.modules["accelerate.utils"].recursively_apply(
            lambda tensor: tensor, data, error_on_other_type=True
        )
    except TypeError:
        return False
    return True


# Masked rows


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
    """The real rows and their count. With none, one stays, as every rank must run the model."""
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

    A single process gets only the real rows. Several processes need batches of one shape to gather,
    and a rank may have no real row, so there the module must read `"_mask"`, and the guard checks
    that it does. Outside Lightning's loops the guard does nothing.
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
        """Uses a callback, since Lightning does not return to a loader after its last batch."""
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
    """A dict key that records being looked up, in the batch or in Lightning's copies of it."""

    was_read = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal = str(self) == other
        self.was_read |= is_equal is True
        return is_equal

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _has_only_rows(batch: Batch) -> bool:
    """Whether every output is by row. An `Unbatched` one may refer to rows by their indexes."""
    ragged = {name + suffix for name in ragged_names(batch) for suffix in ("", "_offsets")}
    return all(size_of(batch[name]) == len(batch[MASK]) for name in batch.keys() - ragged)
