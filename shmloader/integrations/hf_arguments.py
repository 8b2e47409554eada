"""Fits Hugging Face's `Trainer` to a loader: its arguments, its gathering from ranks, and TRL.

Each of the `TrainingArguments` that describe a loader agrees with the `Spec`, or is refused.

TRL's `SFTTrainer` and `DPOTrainer` accept only `datasets`' classes, and tokenise them when they are
made. So they are made with a stand-in, and their own preparation is then run on each batch's rows.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import gather, gather_object, recursively_apply

from shmloader.errors import SpecError
from shmloader.spec import Spec

from .loader import holds_only_tensors


def check_training(args: Any, spec: Spec, ranks: int) -> None:
    check_batch_size(args, "per_device_train_batch_size", spec, ranks)
    if args.auto_find_batch_size:
        raise refusal(args, "auto_find_batch_size", "a batch_size that fits")
    if args.dataloader_drop_last and spec.remainder != "drop":
        raise refusal(args, "dataloader_drop_last", 'remainder="drop"')
    if args.data_seed not in (None, spec.seed):
        raise refusal(args, "data_seed", f"seed={args.data_seed}")
    if args.train_sampling_strategy == "sequential":
        if spec.shuffle:
            raise refusal(args, "train_sampling_strategy", "shuffle=False")
    elif args.train_sampling_strategy != "random" and spec.buckets is None and spec.pack is None:
        raise refusal(args, "train_sampling_strategy", "buckets=Buckets(...)")


def check_batch_size(args: Any, name: str, spec: Spec, ranks: int) -> None:
    """The library's default cannot be told from a choice, so there the `Spec` decides."""
    if is_default(args, name):
        return
    wanted = getattr(args, name) * max(1, args.n_gpu)
    if not args.accelerator_config.split_batches:
        wanted *= ranks
    if wanted != spec.batch_size:
        raise refusal(args, name, f"batch_size={wanted}, which counts the rows of all ranks")


def client_options(args: Any, given: dict[str, Any]) -> dict[str, int]:
    """The options that the arguments add to a loader's own."""
    workers, wanted = args.dataloader_num_workers, {}
    if workers:
        wanted["workers"] = "dataloader_num_workers", workers
    if args.dataloader_prefetch_factor:
        wanted["prefetch"] = "dataloader_prefetch_factor", args.dataloader_prefetch_factor * workers
    for option, (name, value) in wanted.items():
        if given.get(option) not in (None, value):
            raise SpecError(
                f"{name} asks for {option}={value}, but the loader has {option}={given[option]}. "
                "Leave one of them out."
            )
    return {option: value for option, (_, value) in wanted.items() if given.get(option) is None}


def is_default(args: Any, name: str) -> bool:
    return bool(getattr(args, name) == args.__dataclass_fields__[name].default)


def refusal(args: Any, name: str, field: str) -> SpecError:
    return SpecError(
        f"{name}={getattr(args, name)!r} does not agree with the loader's Spec, which decides what "
        f"the batches hold. Leave it out, or give the Spec {field}."
    )


# Gathering from ranks that have different numbers of rows, once masked ones are gone


def table_of(values: Sequence[Any], device: Any) -> Any:
    """Every process's integers, with the process as the first dimension."""
    return gather(torch.tensor([values], dtype=torch.int64, device=device)).cpu()


def shares(counts: Any) -> Any:
    """The factors by which the mean of the processes' means becomes the mean of all they count."""
    return counts.double() * len(counts) / counts.sum(0).clamp(min=1)


def gatherer(rows: list[int], process: int) -> Callable[..., Any]:
    """Like Accelerate's `gather_for_metrics`, but a process without `rows` contributes nothing."""

    def from_tensor(tensor: Any) -> Any:
        tensor = torch.atleast_1d(tensor)
        if len(rows) == 1:
            return tensor if rows[0] else tensor[:0]
        sizes = table_of([len(tensor)], tensor.device).flatten().tolist()
        padded = tensor.new_zeros(max(sizes), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = zip(gather(padded).chunk(len(rows)), sizes, rows, strict=True)
        return torch.cat([part[: size if count else 0] for part, size, count in parts])

    def from_any(data: Any, use_gather_object: bool = False) -> Any:
        if use_gather_object or not holds_only_tensors(data):
            return gather_object(data if rows[process] else [])
        return gather(data) if min(rows) == max(rows) > 0 else recursively_apply(from_tensor, data)

    return from_any


def gathering(accelerator: Any, rows: list[int]) -> contextlib.AbstractContextManager[None]:
    """A loss may gather its metrics, as TRL's do. Only real rows are to reach them."""
    function = gatherer(rows if any(rows) else [1] * len(rows), accelerator.process_index)
    return replaced(accelerator, gather=function, gather_for_metrics=function)


@contextlib.contextmanager
def replaced(target: Any, **attributes: Any) -> Iterator[None]:
    """Gives one object other attributes or methods for a while."""
    before = {name: vars(target)[name] for name in attributes if name in vars(target)}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(target)[name]
        vars(target).update(before)


@contextlib.contextmanager
def learning_nothing(model: Any, *, has_rows: bool) -> Iterator[None]:
    """For a step of weight 0. That factor would not undo a NaN, nor a batch norm's statistics."""

    def zeroed(gradient: Any) -> Any:
        return None if gradient is None else torch.zeros_like(gradient)

    def freeze(module: Any, _: Any) -> None:
        module.eval()

    # A synchronised norm must stay in step with those of the other ranks.
    kinds = () if has_rows else (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)
    with contextlib.ExitStack() as stack:
        for weight in model.parameters():
            if weight.requires_grad:
                stack.enter_context(weight.register_hook(zeroed))
        for module in model.modules():
            if isinstance(module, kinds):  # The next step sets the training mode again.
                stack.enter_context(module.register_forward_pre_hook(freeze))
        yield


# TRL


Row = dict[str, Any]

#: What a rank runs, at a weight of zero, if TRL's preparation drops all of its rows.
FILLER = {"input_ids": [0, 0], "labels": [0, 0]}
FILLER |= {name: [0] for name in ("prompt_ids", "chosen_ids", "rejected_ids")}


def trl_trainer_name(trainer: Any) -> str | None:
    """The name of the trainer of TRL's that this is, if any."""
    names = [cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]
    return names[0] if names else None


def placeholder(row: Row) -> Any:
    """TRL looks at the first row, to see which kind of data it has."""
    return sys.modules["datasets"].Dataset.from_list([row])


def check_trl_arguments(kind: str, args: Any, spec: Spec, *, is_training: bool) -> None:
    if kind not in ("SFTTrainer", "DPOTrainer"):
        raise SpecError(
            f"TRL's {kind} cannot take a loader; its SFTTrainer and DPOTrainer can. Give it a "
            "datasets.Dataset."
        )
    if kind == "DPOTrainer" and spec.pack is not None:
        raise SpecError("DPOTrainer compares whole rows, so they cannot be packed; leave pack out.")
    if getattr(args, "precompute_ref_log_probs", False):
        raise SpecError(
            "precompute_ref_log_probs=True adds columns to a dataset, which a loader cannot take. "
            "Leave it out, and the reference model runs at each step."
        )
    if is_training and getattr(args, "shuffle_dataset", False) and not spec.shuffle:
        raise refusal(args, "shuffle_dataset", 'shuffle="global"')
    packing = "packing" if is_training else "eval_packing"
    if getattr(args, packing, False) and spec.pack is None:
        pack = f'pack=Pack(["input_ids", "completion_mask"], {args.max_length}, split=False)'
        raise refusal(args, packing, f"a Pack of the tokens and any labels or masks, as in {pack}")
    limit = getattr(args, "max_length", None)
    if spec.pack and limit and limit < spec.pack.length and not is_default(args, "max_length"):
        raise refusal(args, "max_length", f"a Pack of length {limit}")


def check_trl_masks(args: Any, packed: Collection[str]) -> None:
    """A loss on the answers alone needs a packed column that says where they are."""
    masks = {"completion_only_loss": "completion_mask", "assistant_only_loss": "assistant_masks"}
    for option, mask in masks.items():
        if getattr(args, option, None) and {mask, "loss_mask", "labels"}.isdisjoint(packed):
            raise SpecError(
                f"{option}=True, but no packed column marks the answers, so every token would be "
                f'learnt. Pack one with the tokens, as in Pack(["input_ids", "{mask}"], ...); '
                "prepare can make it."
            )


class TrlPreparation:
    """Runs the lazy pipeline that TRL builds on an iterable dataset, on one batch after another."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._rows: list[Row] = []
        self._pipeline: Any = None

    def __call__(self, rows: list[Row]) -> list[Row]:
        self._rows[:] = rows
        if self._pipeline is None:
            present = self._rows

            def generate() -> Iterator[Row]:
                yield from map(dict, present)

            dataset = sys.modules["datasets"].IterableDataset.from_generator(generate)
            self._pipeline = self._prepare(dataset)
        return list(self._pipeline)

    def _prepare(self, dataset: Any) -> Any:
        trainer, args = self._trainer, self._trainer.args
        if trainer._is_vision_dataset:  # Its collator does all.
            return dataset
        if trl_trainer_name(trainer) == "DPOTrainer":
            if "chosen_ids" in self._rows[0]:
                return dataset
            return trainer._prepare_dataset(dataset, trainer.processing_class, args, "loader")
        if trainer._skip_prepare_dataset:
            trainer._reject_skip_prepare_without_labels({"loader": dataset}, trainer.data_collator)
            return dataset
        with replaced(args, shuffle_dataset=False):
            return trainer._prepare_dataset(
                dataset, trainer.processing_class, args, False, trainer._formatting_func, "loader"
            )
