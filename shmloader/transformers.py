"""Batches for Hugging Face's models: through its `Trainer`, or as `inputs` in your own loop."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState

from shmloader import checks
from shmloader.client.client import Client
from shmloader.client.outputs import Batch
from shmloader.errors import SpecError, StateError
from shmloader.integrations import hf_inputs, hf_trainer
from shmloader.integrations.hf_inputs import ModelTraits
from shmloader.integrations.hf_trainer import Evaluation, Feed, Step, check_has_rows, replaced
from shmloader.integrations.loader import without_masked_rows
from shmloader.names import FILE, POSITIONS, ROW, SEGMENT_IDS, SOURCE
from shmloader.spec import Spec
from shmloader.torch import DataLoader

__all__ = ["Trainer", "inputs"]


def inputs(
    batch: Mapping[str, Any],
    model: Any = None,
    *,
    attend_across_documents: bool = False,
    pad_side: str = "right",
) -> Batch:
    """The keyword arguments of a model for a batch, as `Trainer` gives them.

    Masked rows are left out. If all are masked, one stays, with no labels and a gradient of 0. Its
    mean loss is NaN unless the model is given `num_items_in_batch`. Where the targets are not
    integer `labels`, such a batch is a `SpecError`.

    Args:
        batch: Of torch tensors or NumPy arrays.
        model: The model that will get them. It is checked once to keep packed documents apart, and
            is given only what it takes. Without it, they suit a causal language model.
        attend_across_documents: Lets a packed document see those before it in its row.
        pad_side: That of the padded columns, which a batch does not record.
    """
    checks.choice("pad_side", pad_side, ("right", "left"))
    traits = ModelTraits(model)
    given, rows = without_masked_rows(hf_inputs.widened(dict(batch), traits))
    unused = {FILE, ROW, SOURCE}
    if hf_inputs.looks_packed(given) and SEGMENT_IDS not in traits.named:
        result = hf_inputs.packed_inputs(given, traits, attend_across_documents)
        if model is not None and not attend_across_documents and not hf_inputs.has_own_mask(given):
            is_sharded = any(hasattr(model, sign) for sign in ("unshard", "sharding_strategy"))
            is_mixed = hasattr(model, "_original_forward") or torch.is_autocast_enabled()
            run = model if is_sharded else traits.model.forward
            hf_inputs.check_documents_stay_apart(given, traits, run, is_mixed)
        unused |= {SEGMENT_IDS, POSITIONS, hf_inputs.token_column(given), *hf_inputs.LOSS_MASKS}
    else:
        given = hf_inputs.padded_like_tokens(given, traits, lambda name: pad_side == "left")
        if name := hf_inputs.unpadded_list(given, traits):
            raise SpecError(f'"{name}" holds lists; pad them with Column("{name}", length=...).')
        hf_inputs.check_pad_side(given, pad_side)
        result = hf_inputs.padded_inputs(given, traits, lambda name: pad_side == "left")
    if model is not None:
        unused |= given.keys() - {"input_ids", "attention_mask", *hf_inputs.TOKEN_ARGUMENTS}
    result = {name: result[name] for name in result if name not in unused - traits.named}
    if not rows:
        has_other_targets = not result.keys().isdisjoint(traits.other_targets)
        if has_other_targets or getattr(result.get("labels"), "dtype", torch.int64) != torch.int64:
            raise SpecError(
                "All of this rank's rows are masked, and only integer labels can say so. Use "
                'remainder="drop" and a filter in place of masks, or '
                "shmloader.transformers.Trainer."
            )
        result = hf_inputs.without_labels(result)
    return hf_inputs.in_one_row(result, traits)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Hugging Face's, taking a `shmloader.torch.DataLoader` wherever that takes a dataset.

    To use a subclass of the library's, put this class first: `class Mine(Trainer, trl.SFTTrainer)`.

    **Inputs.** `"label"` and `"label_ids"` become `labels`. Narrow integers become `int64`, except
    in arrays of over two dimensions. `float64` becomes `float32`, unless the `Column` has a `dtype`
    or the model is in `float64`. Padded or bucketed `"input_ids"` get an `attention_mask`, the
    model's pad token and the label -100, and other lists with an entry for each token are padded
    likewise. A `data_collator` runs in the trainer's process, on the real rows with their own
    lengths. Masked rows weigh nothing, and reach no metric.

    **Packed rows.** A transform must return `"segment_ids"` and `"positions"`; if it adds an
    `attention_mask` for each pair of tokens, that is used. A model whose `forward` names
    `segment_ids` gets the batch as it is. Padding does not count in the balancing loss of a mixture
    of experts. `DataCollatorForLanguageModeling` is applied, and collators that only pad have
    nothing to do. Each of these is a `SpecError`:

    - Another collator, or context parallelism.
    - Without `"labels"`, a packed column that the model does not take, since it might be a mask.
    - A `Pack` without `"labels"` that leaves out the data's labels or loss mask, unless the `Spec`
      names its `columns`.

    **TrainingArguments.** Where they have their defaults, the `Spec` decides. These are otherwise a
    `SpecError` unless they agree with it:

    - `per_device_train_batch_size` and `per_device_eval_batch_size` must make its `batch_size`.
    - `dataloader_drop_last` needs `remainder="drop"`, and `data_seed` must be its `seed`.
    - `train_sampling_strategy` needs no `shuffle` for `"sequential"`, and `Buckets` or a `Pack` for
      a strategy by length.
    - `dataloader_num_workers` and `dataloader_prefetch_factor` become the loader's `workers` and
      `prefetch`, unless it has others. `auto_find_batch_size` must be off.

    **Resuming.** The loader's state is kept in `trainer_state.json`. Other data, settings or
    `gradient_accumulation_steps` are a `StateError`.

    **Evaluation.** The training loader may be evaluated too, which does not move it. `predict`
    gives the real rows' results in file order, and refuses a `Spec` that shuffles, repeats or drops
    rows, or has `Buckets`. Evaluating no rows is a `SpecError`.

    **TRL.** These are a `SpecError`: trainers other than `SFTTrainer` and `DPOTrainer`; `packing`
    without a `Pack`; `shuffle_dataset` without a `shuffle`; a `max_length` that you set below the
    packed length; `precompute_ref_log_probs`; a `Pack` for `DPOTrainer`; and `completion_only_loss`
    or `assistant_only_loss` with a `Pack` that marks no answers.

    Args:
        attend_across_documents: Lets a packed document see those before it in its row. Without it,
            a model that cannot keep documents apart is an error.
    """

    train_dataset: Any

    def __init__(self, *given: Any, attend_across_documents: bool = False, **options: Any) -> None:
        self.attend_across_documents = attend_across_documents
        self._training_feed: Feed | None = None
        #: The batches of the running update that are yet to be trained on, and the last that was.
        self._pending: deque[Step] = deque()
        self._trained: Step | None = None
        self._divides_by_count: bool | None = None

        _refuse_unwrapped(*given, *options.values())
        loader = options.get("train_dataset")
        if "train_dataset" not in options:
            loader = next((each for each in given if isinstance(each, DataLoader)), None)
        self._placeholder, self._hidden_options = None, contextlib.ExitStack()
        if isinstance(loader, DataLoader) and (kind := hf_trainer.trl_trainer_name(self)):
            everything = (*given, *options.values())
            args = next(
                (x for x in everything if isinstance(x, transformers.TrainingArguments)), None
            )
            hf_trainer.check_trl_arguments(kind, args, loader.spec, is_training=True)
            self._placeholder = hf_trainer.placeholder(_first_row(loader))
            if "train_dataset" in options:
                options["train_dataset"] = self._placeholder
            else:
                place = [each is loader for each in given].index(True)
                given = (*given[:place], self._placeholder, *given[place + 1 :])
            if loader.spec.pack is not None and getattr(args, "assistant_only_loss", False):
                # TRL would ask for conversations, but packed rows bring their masks.
                self._hidden_options.enter_context(replaced(args, assistant_only_loss=False))
        with self._hidden_options:
            super().__init__(*given, **options)
        if self._placeholder is not None:  # Given by position, it may be either.
            name = "eval_dataset" if self.eval_dataset is self._placeholder else "train_dataset"
            setattr(self, name, loader)
        if isinstance(self.train_dataset, DataLoader):
            self.add_callback(ShmloaderState())

    # Loaders

    def get_train_dataloader(self) -> Any:
        if not isinstance(loader := self.train_dataset, DataLoader):
            return super().get_train_dataloader()
        prepared = self._prepared(loader)
        self._training_feed = Feed(self, loader._lazy, is_training=True)
        hf_trainer.check_training(self.args, loader.spec, _data_ranks(loader))
        held_out = self.eval_dataset
        for dataset in held_out.values() if isinstance(held_out, dict) else [held_out]:
            if isinstance(dataset, DataLoader):  # A refusal must not wait for the first evaluation.
                Feed(self, dataset._lazy, is_training=False)
                if self.args.eval_strategy != "no":
                    check_has_rows(dataset._lazy)
                name = "per_device_eval_batch_size"
                hf_trainer.check_batch_size(self.args, name, dataset.spec, _data_ranks(loader))
        return prepared

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(given, str):
            given = self.eval_dataset[given]
        _refuse_unwrapped(given)
        if isinstance(given, DataLoader):
            return self._prepared(given)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        _refuse_unwrapped(test_dataset)
        if isinstance(test_dataset, DataLoader):
            hf_trainer.check_file_order(test_dataset.spec)
            return self._prepared(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def get_total_train_batch_size(self, args: Any) -> int:
        if not isinstance(loader := self.train_dataset, DataLoader):
            return int(super().get_total_train_batch_size(args))
        return _rows_in_a_batch(loader) * int(args.gradient_accumulation_steps)

    def _prepared(self, loader: DataLoader) -> Any:
        if added := hf_trainer.client_options(self.args, loader._lazy.options):
            loader.close()
            loader._lazy.options.update(added)
        return self.accelerator.prepare_data_loader(loader)

    def _prepare_dataset(self, dataset: Any, *rest: Any, **named: Any) -> Any:
        """Overrides TRL's method, since a loader's rows are prepared batch by batch."""
        self._hidden_options.close()
        if dataset is self._placeholder or isinstance(dataset, DataLoader):
            return dataset
        return super()._prepare_dataset(dataset, *rest, **named)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], collator: Any) -> None:
        """Overrides TRL's method, since a loader's rows are checked batch by batch."""
        others = {
            name: dataset
            for name, dataset in datasets.items()
            if dataset is not self._placeholder and not isinstance(dataset, DataLoader)
        }
        super()._reject_skip_prepare_without_labels(others, collator)

    # Training

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any
    ) -> Any:
        self._pending.clear()
        if not isinstance(self.train_dataset, DataLoader):
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._training_feed is None:  # A subclass has its own get_train_dataloader.
            self._training_feed = Feed(self, self.train_dataset._lazy, is_training=True)
        feed = self._training_feed
        steps = [feed.step(batch) for batch in islice(epoch_iterator, num_batches)]
        if not steps:
            return [], None
        counted = (
            step.inputs if step.rows else hf_inputs.without_labels(step.inputs) for step in steps
        )
        _, items = super().get_batch_samples(counted, num_batches, device)
        self._weigh(feed, steps, items)
        self._pending.extend(steps)
        samples = [hf_inputs.in_one_row(step.inputs, feed.traits) for step in steps]
        return samples, items.clamp(min=1) if torch.is_tensor(items) else items

    def training_step(self, model: Any, inputs: Batch, *rest: Any, **named: Any) -> Any:
        self._trained = step = self._pending.popleft() if self._pending else None
        if step is None:
            return super().training_step(model, inputs, *rest, **named)
        backward = self.accelerator.backward

        # Not in compute_loss, which a subclass may replace without calling this one.
        def weighted_backward(loss: Any, **options: Any) -> None:
            backward(loss * step.weight, **options)

        with contextlib.ExitStack() as stack:
            stack.enter_context(hf_trainer.gathering(self.accelerator, step.rows_by_process))
            stack.enter_context(replaced(self.accelerator, backward=weighted_backward))
            if not step.weight:
                stack.enter_context(hf_trainer.learning_nothing(self.model, has_rows=step.rows > 0))
            loss = super().training_step(model, inputs, *rest, **named)
        return loss * step.weight if step.weight else torch.zeros_like(loss)

    def _track_num_input_tokens(self, inputs: Batch) -> None:
        if (step := self._trained) is None:
            super()._track_num_input_tokens(inputs)
            return
        if step.is_token is not None:
            inputs = inputs | {"attention_mask": step.is_token}
        with hf_trainer.gathering(self.accelerator, step.rows_by_process):
            super()._track_num_input_tokens(inputs)

    def _weigh(self, feed: Feed, steps: list[Step], items: Any) -> None:
        """Sets each step's weight, so that the ranks learn what one process would from all rows."""
        counts = hf_trainer.gather_integers(
            [(step.rows, step.targets) for step in steps], self.args.device
        )
        rows, targets = counts.unbind(2)  # By process, and by step.
        is_even = (rows == rows[0]).all(0)
        # Where all ranks have as many rows, each keeps the weight that Transformers would give it.
        counted = targets if feed.is_packed else torch.where(is_even, rows, targets)
        shares, is_counted = hf_trainer.process_weights(counted), (counted > 0).double()

        is_summed = self.loss_is_scaled_for_ga
        if is_summed is None:
            is_summed = items is not None or self.compute_loss_func is not None
        fullest = steps[targets.sum(0).argmax()]
        if not is_summed:  # The library takes the mean of the steps, empty ones included.
            weights = shares * len(steps) / rows.any(0).sum().clamp(min=1)
        elif items is None or shares.equal(is_counted) or not self._divides(feed, fullest, items):
            weights = shares
        elif self.args.average_tokens_across_devices:
            weights = is_counted
        else:
            weights = is_counted * hf_trainer.process_weights(targets.sum(1, keepdim=True))
        for number, step in enumerate(steps):
            step.weight = float(weights[self.accelerator.process_index, number])
            step.rows_by_process = rows[:, number].tolist()

    def _divides(self, feed: Feed, step: Step, items: Any) -> bool:
        """Whether the loss is divided by `num_items_in_batch`, which BERT takes and ignores."""
        if hf_trainer.trl_trainer_name(self):
            return True  # SFTTrainer does, and would log the metrics of a trial.
        if self._divides_by_count is None:
            is_plain = type(self).compute_loss is transformers.Trainer.compute_loss
            model = feed.run if is_plain and self.label_smoother is None else self.model_wrapped
            given = hf_inputs.in_one_row(step.inputs, feed.traits)
            with hf_inputs.evaluating(self.model), self.compute_loss_context_manager():
                whole, half = (
                    self.compute_loss(model, self._prepare_inputs(given), num_items_in_batch=count)
                    for count in (torch.ones_like(items), torch.full_like(items, 2))
                )
            divides = bool(whole.abs().sum() > 1.5 * half.abs().sum())
            self._divides_by_count = bool(
                hf_trainer.gather_integers([divides], self.args.device).any()
            )
        return self._divides_by_count

    # Evaluation

    def evaluate(self, *given: Any, **named: Any) -> Any:
        with replaced(self.args, per_device_eval_batch_size=self.args.per_device_eval_batch_size):
            return super().evaluate(*given, **named)

    def predict(self, *given: Any, **named: Any) -> Any:
        with replaced(self.args, per_device_eval_batch_size=self.args.per_device_eval_batch_size):
            return super().predict(*given, **named)

    def evaluation_loop(self, dataloader: Any, *rest: Any, **named: Any) -> Any:
        if not isinstance(loader := dataloader, DataLoader):
            return super().evaluation_loop(dataloader, *rest, **named)
        with contextlib.ExitStack() as stack:
            if loader is self.train_dataset:  # Training must go on from where it is.
                loader = stack.enter_context(self._prepared(_copy_of(loader)))
            loader._lazy.for_ranks().reset(0, 0)
            name = "per_device_eval_batch_size"
            hf_trainer.check_batch_size(self.args, name, loader.spec, _data_ranks(loader))
            check_has_rows(loader._lazy)
            predicts = named.get("description") == "Prediction"
            evaluation = Evaluation(self, loader._lazy, keeps_order=predicts)
            # Each rank's loss is to be the mean of its own rows, by whose number it is weighted.
            stack.enter_context(replaced(self.args, average_tokens_across_devices=False))
            stack.enter_context(
                replaced(self, prediction_step=evaluation.step, gather_function=evaluation.gather)
            )
            output = super().evaluation_loop(loader, *rest, **named)
            # From this, `evaluate` and `predict` count the steps in a second. They put it back.
            devices = self.args.world_size * max(1, self.args.n_gpu)
            self.args.per_device_eval_batch_size = math.ceil(_rows_in_a_batch(loader) / devices)
        key = f"{named.get('metric_key_prefix', 'eval')}_loss"
        if evaluation.feed.is_packed and evaluation.targets and key in output.metrics:
            output.metrics[key] = evaluation.loss_sum / evaluation.targets
        predictions, labels = evaluation.in_file_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels)


class ShmloaderState(transformers.TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the training loader's state in a checkpoint's `trainer_state.json`, under this name."""

    def __init__(self) -> None:
        self._loader: DataLoader | None = None
        self._accumulated: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        saved = state.stateful_callbacks.setdefault(type(self).__name__, self.state())
        if not isinstance(loader := objects["train_dataloader"], DataLoader):
            return
        self._loader, self._accumulated = loader, args.gradient_accumulation_steps
        if state.global_step and not args.ignore_data_skip and saved.get("loader"):
            if (before := saved.get("accumulated", self._accumulated)) != self._accumulated:
                raise StateError(
                    f"The checkpoint was made with gradient_accumulation_steps={before}, by which "
                    "the Trainer finds its place in the data. Resume with that value, or give "
                    "ignore_data_skip=True to start at the beginning of an epoch."
                )
            loader.load_state_dict(saved["loader"])

    def state(self) -> dict[str, Any]:
        saved = None if self._loader is None else self._loader.state_dict()
        return {"args": {}, "attributes": {}, "loader": saved, "accumulated": self._accumulated}


def _refuse_unwrapped(*given: Any) -> None:
    for each in given:
        for dataset in each.values() if isinstance(each, dict) else [each]:
            if isinstance(dataset, Spec | Client):
                raise SpecError(
                    f"A {type(dataset).__name__} is no dataset; give the Trainer "
                    "shmloader.torch.DataLoader(spec)."
                )


def _data_ranks(loader: DataLoader) -> int:
    return int(loader._lazy.for_ranks()._stream.ranks[1])


def _rows_in_a_batch(loader: DataLoader) -> int:
    """The rows of a batch over all ranks, or their mean if that varies."""
    spec = loader.spec
    if isinstance(spec.batch_size, int) and spec.buckets is None:
        return spec.batch_size
    return round(len(loader.dataset) / max(len(loader), 1))


def _copy_of(loader: DataLoader) -> DataLoader:
    """A loader of the same rows, with a position of its own."""
    return DataLoader(loader.spec, **loader._lazy.options)


def _first_row(loader: DataLoader) -> dict[str, Any]:
    with _copy_of(loader) as copy:
        batch = hf_inputs.widened(next(iter(copy)), ModelTraits(None))
        return hf_inputs.as_rows(batch, hf_trainer.pads_left(loader.spec))[0]
