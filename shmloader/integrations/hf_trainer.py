"""Fits Hugging Face's `Trainer`, and TRL's subclasses of it, to a loader.

A `Feed` turns each batch into the inputs of a step. An `Evaluation` makes the evaluation loop count
each real row once. Each of the `TrainingArguments` that describe a loader must agree with the
`Spec`, or it is refused.

TRL's `SFTTrainer` and `DPOTrainer` accept only the classes of `datasets`, and tokenise them in
their constructors. So they are given a placeholder, and their own preparation is run later on each
batch.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import gather, gather_object, recursively_apply

from shmloader.client.client import why_empty
from shmloader.client.outputs import Batch
from shmloader.errors import SpecError
from shmloader.names import MASK, SEGMENT_IDS
from shmloader.spec import Spec
from shmloader.spec.spec import named_columns

from . import hf_inputs
from .hf_inputs import IGNORED, ModelTraits
from .lazy import LazyClient
from .loader import holds_only_tensors, ragged_names, row_count, without_masked_rows

Row = dict[str, Any]

#: What a rank runs, at a weight of zero, if TRL's preparation drops all of its rows.
FILLER = {"input_ids": [0, 0], "labels": [0, 0]}
FILLER |= {name: [0] for name in ("prompt_ids", "chosen_ids", "rejected_ids")}
#: Collators that only pad or join rows, which packing has done.
_PADDING_COLLATORS = {
    "transformers.DataCollatorWithPadding",
    "transformers.DataCollatorForSeq2Seq",
    "transformers.DataCollatorForTokenClassification",
    "transformers.DataCollatorWithFlattening",
    "trl.DataCollatorForLanguageModeling",
}


@dataclasses.dataclass
class Step:
    """One rank's part of one batch."""

    inputs: Batch
    #: The real rows. With none, `inputs` has a filler, since every rank must run the model.
    rows: int
    #: What a mean loss is taken over: labelled tokens, or else rows.
    targets: int
    #: For packed rows, what is not padding.
    is_token: Any = None
    weight: float = 1.0
    rows_by_process: list[int] = dataclasses.field(default_factory=list)


class Feed:
    """Turns a loader's batches into steps. The constructor refuses what the trainer cannot do."""

    def __init__(self, trainer: Any, lazy: LazyClient, *, is_training: bool) -> None:
        spec, self._lazy, self._is_training = lazy.spec, lazy, is_training
        self.traits, self.is_packed = ModelTraits(trainer.model), spec.pack is not None
        self._trainer, self._spec, self._kind = trainer, spec, trl_trainer_name(trainer)
        self._preparation = TrlPreparation(trainer)
        self._filler: Batch | None = None
        if self._kind:
            check_trl_arguments(self._kind, trainer.args, spec, is_training=is_training)
        collator = trainer.data_collator
        self._masks_tokens = type(collator) is transformers.DataCollatorForLanguageModeling
        if self.is_packed:
            self._check_packing()

    @property
    def run(self) -> Callable[..., Any]:
        """The model for a trial run. Hooks are skipped, unless they fetch sharded weights."""
        trainer = self._trainer
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if (
            is_sharded
            or trainer.is_distributed_loading_by_transformers
            or trainer.is_model_parallel
        ):
            return trainer.model_wrapped  # type: ignore[no-any-return]
        return self.traits.model.forward  # type: ignore[no-any-return]

    def step(self, batch: Batch) -> Step:
        trainer = self._trainer
        trainer._set_signature_columns_if_needed()
        columns = named_columns(self._spec) or {}
        exact = [name for name, column in columns.items() if column.dtype is not None]
        given, rows = self._real_rows(hf_inputs.widened(batch, self.traits, exact))
        if _only_stacks(trainer.data_collator):
            given = hf_inputs.padded_like_tokens(given, self.traits, pads_left(self._spec))
        if not self.is_packed and hf_inputs.looks_packed(given):
            self.is_packed = True
            self._check_packing()
        if self.is_packed:
            self._check_labels(given)
        is_token = None
        if self.is_packed and SEGMENT_IDS not in self.traits.named:
            inputs = self._packed(given)
            is_token = given[SEGMENT_IDS] > 0 if SEGMENT_IDS in given else None
        elif self._kind == "DPOTrainer" and {"input_ids", "completion_mask"} <= given.keys():
            if rows < row_count(batch):
                raise SpecError(
                    "Masked rows cannot be taken out of pairs that a transform has joined. Give "
                    'DPOTrainer "prompt_ids", "chosen_ids" and "rejected_ids", or the texts.'
                )
            names = ("input_ids", "attention_mask", "completion_mask")
            inputs = {name: given[name] for name in names if name in given}
        elif self._needs_collator(given):
            examples = hf_inputs.as_rows(given, pads_left(self._spec))
            if self._kind:
                examples = self._preparation(examples)
                rows, examples = min(rows, len(examples)), examples or [FILLER]
            collator = trainer._get_collator_with_removed_columns(trainer.data_collator)
            inputs = dict(collator(examples))
        else:
            inputs = hf_inputs.padded_inputs(given, self.traits, pads_left(self._spec))
            inputs = self._without_unused(inputs, given)
        targets = rows
        if rows and hf_inputs.has_token_labels(inputs):
            first = 1 if trainer._loss_shifts_labels or self._kind else 0
            targets = int((inputs["labels"][:, first:] != IGNORED).sum())
        return Step(inputs, rows, targets, is_token)

    def _real_rows(self, batch: Batch) -> tuple[Batch, int]:
        """If all rows are masked, an earlier real row is run: a masked one may break the model."""
        given, rows = without_masked_rows(batch)
        if rows and MASK in batch and self._filler is None:
            first = batch[MASK] & (batch[MASK].cumsum(0) == 1)
            self._filler = without_masked_rows(batch | {MASK: first})[0]
        return dict(self._filler) if self._filler and not rows else given, rows

    def _check_packing(self) -> None:
        trainer, collator = self._trainer, self._trainer.data_collator
        name = f"{type(collator).__module__.partition('.')[0]}.{type(collator).__name__}"
        if not (_only_stacks(collator) or self._masks_tokens or name in _PADDING_COLLATORS):
            raise SpecError(
                "This data_collator would take a packed row for one document. Leave it out, and do "
                "its work in the Spec's prepare, or leave pack out."
            )
        if trainer.get_cp_size() > 1 and not trainer.attend_across_documents:
            raise SpecError(
                "Context parallelism cannot keep packed documents apart. Use rows that are not "
                "packed, or give attend_across_documents=True."
            )

    def _needs_collator(self, batch: Batch) -> bool:
        """Whether the trainer's collator has any work that the `Spec` has not done."""
        collator = self._trainer.data_collator
        if hf_inputs.unpadded_list(batch, self.traits):
            return True
        if type(collator) is transformers.DataCollatorWithPadding:
            is_usual = collator == transformers.DataCollatorWithPadding(collator.tokenizer)
            return not is_usual or "input_ids" in ragged_names(batch)
        return not _only_stacks(collator)

    def _packed(self, batch: Batch) -> Batch:
        trainer = self._trainer
        if getattr(trainer.args, "completion_only_loss", None) is False:  # TRL's
            batch = {name: value for name, value in batch.items() if name != "completion_mask"}
        if self._masks_tokens:
            batch = self._with_masked_tokens(batch)
        across = trainer.attend_across_documents
        inputs = hf_inputs.packed_inputs(batch, self.traits, across)
        if not across and not hf_inputs.has_own_mask(batch):
            is_mixed = trainer.accelerator.mixed_precision != "no"
            hf_inputs.check_documents_stay_apart(batch, self.traits, self.run, is_mixed)
        if trainer.args.n_gpu > 1:  # DataParallel would split the offsets as if they were rows.
            inputs = {name: inputs[name] for name in inputs if name not in hf_inputs.FLAT_ARGUMENTS}
        return self._without_unused(inputs, batch)

    def _check_labels(self, batch: Batch) -> None:
        """Raise if a packed batch lacks its labels, or leaves out a column that marks them."""
        trainer, traits = self._trainer, self.traits
        if not batch.keys().isdisjoint({"labels", "shift_labels"}):
            return
        has_own_loss = type(trainer).compute_loss is not transformers.Trainer.compute_loss
        is_labelled = traits.predicts_next_token or self._masks_tokens
        is_labelled |= not traits.other_targets.isdisjoint(batch)
        if self._is_training and not (is_labelled or has_own_loss or trainer.compute_loss_func):
            raise SpecError(
                f"{type(traits.model).__name__} needs labels, and the packed rows have none. "
                "If it takes one for each document, use Buckets in place of the Pack; if one for "
                'each token, pack them too, as in Pack(["input_ids", "labels"], ...).'
            )
        if self._spec.pack is not None and self._spec.columns is None:
            unread = set(self._lazy.client._stream.job.index.unread_lists)
            wanted = getattr(trainer.args, "completion_only_loss", None)  # TRL's
            is_assistant_only = getattr(trainer.args, "assistant_only_loss", False)
            if wanted is False or (is_assistant_only and not wanted):
                unread.discard("completion_mask")
            if marks := sorted(unread & {"labels", *hf_inputs.LOSS_MASKS}):
                packed = list(self._spec.pack.columns)
                raise SpecError(
                    f'The Pack leaves out "{marks[0]}", which says which tokens to learn. Give '
                    f"Pack({packed + marks}, ...), or columns={packed} to do without it."
                )
        check_trl_masks(trainer.args, batch)

    def _with_masked_tokens(self, batch: Batch) -> Batch:
        """Applies the collator for language models, which is safe as it treats tokens singly."""
        source = hf_inputs.token_column(batch)
        columns = {"input_ids": batch[source]}
        if "special_tokens_mask" in batch:
            columns["special_tokens_mask"] = batch["special_tokens_mask"]
        made = self._trainer.data_collator(hf_inputs.as_rows(columns, lambda name: False))
        device, length = batch[source].device, batch[source].shape[1]
        start = -length if self._trainer.data_collator.tokenizer.padding_side == "left" else 0
        tokens, labels = (
            made[name][:, start:][:, :length].to(device) for name in ("input_ids", "labels")
        )
        if "labels" in batch:
            labels = torch.where(batch["labels"] == IGNORED, IGNORED, labels)
        return batch | {source: tokens, "labels": labels}

    def _without_unused(self, inputs: Batch, batch: Batch) -> Batch:
        if not self._trainer.args.remove_unused_columns:
            return inputs
        wanted = {*self.traits.named, *self._trainer._signature_columns}
        if self.is_packed and self.traits.takes_any:
            wanted |= {"attention_mask", *hf_inputs.TOKEN_ARGUMENTS}
        return {name: inputs[name] for name in inputs if name in wanted or name not in batch}


def pads_left(spec: Spec) -> hf_inputs.PadsLeft:
    """Which outputs are padded on the left. A transform's new outputs follow the columns."""
    columns = named_columns(spec) or {}
    is_any_left = any(column.pad_side == "left" for column in columns.values())
    return lambda name: columns[name].pad_side == "left" if name in columns else is_any_left


def _only_stacks(collator: Any) -> bool:
    is_function = collator is transformers.default_data_collator
    return is_function or type(collator) is transformers.DefaultDataCollator


class Evaluation:
    """One evaluation pass. It replaces the trainer's `prediction_step` and `gather_function`."""

    def __init__(self, trainer: Any, lazy: LazyClient, *, keeps_order: bool) -> None:
        self.feed = Feed(trainer, lazy, is_training=False)
        self.loss_sum, self.targets = 0.0, 0
        self._trainer, self._predict = trainer, trainer.prediction_step
        self._data_rank, self._order = lazy.rank, lazy.order
        #: The lane of each real row so far, if the rows are to be put back in file order.
        self._lanes: list[int] | None = (
            [] if keeps_order and lazy.order.settings.lanes > 1 else None
        )
        self._gather: Callable[..., Any] = trainer.gather_function
        self._losses: Any = None

    def step(self, model: Any, batch: Batch, *rest: Any, **named: Any) -> Any:
        trainer, step = self._trainer, self.feed.step(batch)
        if self._lanes is not None:
            self._lanes += self._lanes_of(batch)
        batch.clear()
        batch.update(step.inputs)  # The loop takes the inputs for metrics from here.
        counts = [step.rows, step.targets, self._data_rank]
        rows, targets, data_ranks = gather_integers(counts, trainer.args.device).T.tolist()
        # Processes that share a model hold the same rows.
        distinct = [n if data_ranks.index(data_ranks[p]) == p else 0 for p, n in enumerate(rows)]
        self._gather = gatherer(distinct, trainer.accelerator.process_index)

        given = hf_inputs.in_one_row(step.inputs, self.feed.traits)
        count = trainer._get_num_items_in_batch

        def own_count(*batches: Any) -> Any:
            """The library divides by the tensor-parallel size, to undo a sum that is not taken."""
            items = count(*batches)
            return None if items is None else items * trainer.get_tp_size()

        with (
            gathering(trainer.accelerator, rows),
            replaced(trainer, _get_num_items_in_batch=own_count),
        ):
            loss, *outputs = self._predict(model, dict(given), *rest, **named)
        if given is not step.inputs:
            shape = step.inputs["input_ids"].shape
            outputs = [_in_rows(output, shape) for output in outputs]
        if loss is not None:
            counts_tokens = self.feed.is_packed or trainer.model_accepts_loss_kwargs
            weights = targets if counts_tokens or min(rows) != max(rows) else rows
            losses = trainer.accelerator.gather(loss.detach().float().mean())
            factors = losses.new_tensor(weights)
            loss = (losses.where(factors > 0, 0) * factors).sum() / factors.sum()
            self._losses = loss.repeat(sum(distinct))
            if total := sum(n for n, is_first in zip(targets, distinct, strict=True) if is_first):
                self.loss_sum += float(loss) * total
                self.targets += total
        return loss, *outputs

    def gather(self, outputs: Any) -> Any:
        """The loop gathers the losses first, repeated by the wrong batch size, so use ours."""
        if (losses := self._losses) is not None:
            self._losses = None
            return losses
        return self._gather(outputs, self._trainer.args.eval_use_gather_object)

    def in_file_order(self, outputs: Any) -> Any:
        """Sorts outputs by lane, since each lane is a run of the files' rows."""
        if not (lanes := self._lanes):
            return outputs
        order = np.argsort(lanes, kind="stable")

        def ordered(array: Any) -> Any:
            if len(array) != len(order):
                raise SpecError(
                    "Only outputs with an entry for each row can be put back in file order; "
                    "predict on a Spec without lanes."
                )
            return array[order]

        return recursively_apply(ordered, outputs, test_type=lambda x: isinstance(x, np.ndarray))

    def _lanes_of(self, batch: Batch) -> list[int]:
        own = batch[MASK].tolist() if MASK in batch else [True] * row_count(batch)
        real = np.concatenate(list(dict(gather_object([(self._data_rank, own)])).values()))
        order = self._order
        number = 0 if len(real) == order.settings.batch_size else len(order.sizes) - 1
        return list(np.arange(order.settings.lanes).repeat(order.lane_rows(number))[real])


def check_has_rows(lazy: LazyClient) -> None:
    if not len(lazy.for_ranks()):
        raise SpecError(f"There is no batch to evaluate; {why_empty(lazy.spec)}", code="no_batches")


def check_file_order(spec: Spec) -> None:
    """Predictions are matched to rows by position alone, so the order must be the files'."""
    if spec.shuffle or spec.steps_per_epoch is not None or spec.remainder == "drop":
        raise SpecError(
            "predict gives a result for each row, in file order, but this Spec shuffles, repeats "
            "or drops rows. Predict on DataLoader(spec.for_evaluation())."
        )
    if spec.buckets is not None:
        raise SpecError(
            "predict gives its results in file order, but Buckets reorder the rows. Predict on a "
            'Spec without them, whose lists are padded by Column(name, length="longest").'
        )


def _in_rows(outputs: Any, shape: Any) -> Any:
    """Undoes `in_one_row`."""

    def restored(tensor: Any) -> Any:
        is_flat = tensor.shape[:2] == (1, shape.numel())
        return tensor.reshape(*shape, *tensor.shape[2:]) if is_flat else tensor

    return recursively_apply(restored, outputs)


# TrainingArguments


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
    """A default value cannot be told from a choice, so it leaves the `Spec` to decide."""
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


def gather_integers(values: Sequence[Any], device: Any) -> Any:
    """Gathers every process's integers, with the process as the first dimension."""
    return gather(torch.tensor([values], dtype=torch.int64, device=device)).cpu()


def process_weights(counts: Any) -> Any:
    """Weights that turn the mean of the processes' means into the mean over all their items."""
    return counts.double() * len(counts) / counts.sum(0).clamp(min=1)


def gatherer(rows: list[int], process: int) -> Callable[..., Any]:
    """Like Accelerate's `gather_for_metrics`, but a process without `rows` contributes nothing."""

    def from_tensor(tensor: Any) -> Any:
        tensor = torch.atleast_1d(tensor)
        if len(rows) == 1:
            return tensor if rows[0] else tensor[:0]
        sizes = gather_integers([len(tensor)], tensor.device).flatten().tolist()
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
    """Keeps masked rows out of the metrics that a loss gathers, as TRL's losses do."""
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
    """For a step of weight 0, which alone would not stop a NaN or a batch norm's update."""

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
        raise refusal(args, "shuffle_dataset", "shuffle=True")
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
