"""Hugging Face's `Trainer`."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
import transformers
from integrations.ranks.world import SIZE, STEPS, alone, evaluation, expected, training

from shmloader import Buckets, SpecError, StateError
from shmloader.torch import DataLoader
from shmloader.transformers import Trainer

COLUMNS = {"id": "id", "labels": "x", "unused": "vector"}


class Model(torch.nn.Module):
    """Its loss is the mean of the labels, which are half the ids."""

    def __init__(self):
        super().__init__()
        self.weight, self.trained = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, id, labels):
        if self.training:
            self.trained.append(id.tolist())
        return {"loss": labels.mean() + 0 * self.weight.sum(), "logits": id[:, None]}


class HandedOver(transformers.Trainer):
    """The library's own, with no more than the loaders put in."""

    def get_train_dataloader(self):
        return self.train_dataset

    def get_eval_dataloader(self, eval_dataset=None):
        return self.eval_dataset


def trainer(kind=Trainer, spec=None, model=None, given=(), **options):
    fixed = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_steps": 1}
    backend = "gloo" if SIZE > 1 else None
    settings = transformers.TrainingArguments(".", ddp_backend=backend, **fixed, **options)
    assert settings.world_size == SIZE
    loader = DataLoader(spec or training(columns={"id": "id", "labels": "x"}))
    return kind(model or Model(), settings, train_dataset=loader, **dict(given))


def trained(running, step=None):
    running.train(resume_from_checkpoint=step and f"checkpoint-{step}")
    running.accelerator.wait_for_everyone()
    return running.model.trained


@pytest.mark.parametrize("kind", [Trainer, HandedOver])
@pytest.mark.parametrize(("accumulated", "stops"), [(1, {2: 2, 5: 5, 7: 7}), (2, {3: 5, 4: 7})])
def test_it_trains_and_resumes_at_any_step(kind, accumulated, stops):
    options = {"gradient_accumulation_steps": accumulated}
    assert (whole := trained(trainer(kind, **options))) == expected(training(), 3 * STEPS)
    for step, batches in stops.items():
        assert trained(trainer(kind, save_strategy="no", **options), step) == whole[batches:]


def test_a_checkpoint_holds_the_state_so_its_lanes_stay_and_other_settings_are_refused():
    spec = training(columns=COLUMNS, lanes=4)
    whole = trained(trainer(spec=spec, max_steps=4))
    options = {"max_steps": 4, "restore_callback_states_from_checkpoint": True}
    assert trained(trainer(spec=dataclasses.replace(spec, lanes=None), **options), 2) == whole[2:]
    with pytest.raises(StateError, match="seed is 0 in the state and 1 here"):
        trained(trainer(spec=dataclasses.replace(spec, seed=1), **options), 3)


@pytest.mark.parametrize(
    ("fields", "ranks"),
    [({}, {}), ({"lanes": "ranks"}, {}), ({}, {"rank": 0, "world_size": 1})],
    ids=["in file order", "by lanes", "as replicas"],
)
def test_it_evaluates_and_predicts_each_row_once(fields, ranks):
    loader, seen = DataLoader(evaluation(columns=COLUMNS, **fields), **ranks), []

    def metrics(found):
        np.testing.assert_array_equal(found.predictions[:, 0] / 2, found.label_ids)
        seen.append(sorted(found.predictions[:, 0].tolist()))
        return {}

    given = {"eval_dataset": {"held_out": loader}, "compute_metrics": metrics}
    running = trainer(given=given, eval_strategy="steps", eval_steps=2, max_steps=4)
    assert trained(running) == expected(training(), 4)
    assert running.evaluate()["eval_held_out_loss"] == pytest.approx(996 / 4)
    assert running.predict(loader).predictions[:, 0].tolist() == [*range(997)]
    assert seen == [[*range(997)]] * 4


def test_a_language_model_resumes_to_the_same_weights():
    def tokens(batch):
        rows = (batch["vector"] % 32).astype(np.int64)
        return {"input_ids": rows, "labels": rows, "id": batch["id"]}

    sizes = transformers.GPT2Config(vocab_size=32, n_positions=4, n_embd=8, n_layer=1, n_head=1)

    def weights(step=None):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(sizes)
        running = trainer(spec=training(transform=tokens), model=model, max_steps=7)
        running.train(resume_from_checkpoint=step and f"checkpoint-{step}")
        running.accelerator.wait_for_everyone()
        loss = running.evaluate(DataLoader(evaluation(transform=tokens)))["eval_loss"]
        return torch.nn.utils.parameters_to_vector(model.parameters()).tolist(), loss

    assert weights() == weights(3)


def test_one_loader_serves_for_training_and_for_evaluation():
    running = trainer(max_steps=7, eval_steps=2, save_strategy="no")
    running.eval_dataset, running.args.eval_strategy = running.train_dataset, "steps"
    assert trained(running) == expected(training(), 7)
    losses = [entry["eval_loss"] for entry in running.state.log_history if "eval_loss" in entry]
    assert len(losses) >= 3
    assert losses == pytest.approx([999 / 4] * len(losses))


def test_speeds_count_the_specs_rows_and_agreeing_arguments_are_taken():
    options = {"per_device_train_batch_size": 200 // SIZE, "dataloader_num_workers": 1}
    running = trainer(max_steps=2, gradient_accumulation_steps=2, save_strategy="no", **options)
    speeds = running.train().metrics | running.evaluate(running.train_dataset)
    rows = [
        speeds[f"{stage}_samples_per_second"] / speeds[f"{stage}_steps_per_second"]
        for stage in ("train", "eval")
    ]
    assert rows == pytest.approx([400, 200], rel=0.02)
    assert running.args.per_device_eval_batch_size == 8
    assert len(running.train_dataset.client.stats()["worker_pids"]) == 1


def test_arguments_that_disagree_with_the_spec_are_refused_before_the_first_step():
    running = trainer()
    running.eval_dataset, defaults = running.train_dataset, running.args
    for name, value, remedy in [
        ("per_device_train_batch_size", 16, f"batch_size={16 * SIZE}"),
        ("per_device_eval_batch_size", 16, f"batch_size={16 * SIZE}"),
        ("auto_find_batch_size", True, "a batch_size that fits"),
        ("dataloader_drop_last", True, 'remainder="drop"'),
        ("data_seed", 3, "seed=3"),
        ("train_sampling_strategy", "sequential", "shuffle=False"),
        ("train_sampling_strategy", "group_by_length", "Buckets"),
    ]:
        running.args = copy.copy(defaults)
        setattr(running.args, name, value)
        with pytest.raises(SpecError, match=f"{name}=.*{remedy}"):
            running.train()
    assert running.model.trained == []


@alone
def test_the_librarys_own_trainer_is_told_what_to_do():
    with pytest.raises(SpecError, match=r"use shmloader\.transformers\.Trainer"):
        trainer(transformers.Trainer).train()


def test_predictions_of_several_lanes_are_in_file_order_without_the_masked_rows():
    def masking(batch):
        return {**batch, "_mask": batch["id"] % 7 > 0}

    plain = evaluation(columns=COLUMNS, lanes=4)
    cases = [(dataclasses.replace(plain, transform=masking), [n for n in range(997) if n % 7])]
    cases += [(dataclasses.replace(plain, remainder="keep"), [*range(997)])] * (SIZE == 1)
    for spec, wanted in cases:
        found = trainer().predict(DataLoader(spec))
        assert found.predictions[:, 0].tolist() == (found.label_ids * 2).tolist() == wanted


@alone
def test_predictions_in_another_order_and_evaluations_of_nothing_are_refused():
    plain = evaluation(columns=COLUMNS)
    for fields, message in [
        ({"shuffle": "global"}, "for_evaluation"),
        ({"remainder": "drop"}, "for_evaluation"),
        ({"buckets": Buckets("x", [100, 500])}, "Buckets reorder"),
    ]:
        with pytest.raises(SpecError, match=message):
            trainer().predict(DataLoader(dataclasses.replace(plain, **fields)))
    empty = DataLoader(dataclasses.replace(plain, filter=[("id", "<", 0)]))
    running = trainer(given={"eval_dataset": empty}, eval_strategy="epoch")
    for attempt in (running.evaluate, running.train):
        with pytest.raises(SpecError, match="no batch to evaluate; no row passes the filter"):
            attempt()
    assert not running.model.trained


@alone
def test_a_bare_spec_and_a_resume_with_other_accumulation_are_told_what_to_do():
    with pytest.raises(SpecError, match=r"DataLoader\(spec\)"):
        trainer(given={"eval_dataset": {"held_out": evaluation()}})
    with pytest.raises(SpecError, match=r"DataLoader\(spec\)"):
        trainer().predict(evaluation())
    trained(trainer(gradient_accumulation_steps=2, max_steps=1))
    with pytest.raises(StateError, match="gradient_accumulation_steps=2"):
        trained(trainer(max_steps=3), 1)
    assert trained(trainer(max_steps=3, ignore_data_skip=True), 1) == expected(training(), 2)
