"""Accelerate's own loops."""

import dataclasses
import itertools

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from integrations.ranks.world import RANK, SIZE, STEPS, alone, evaluation, expected, training

from shmloader import Buckets, SpecError, StateError
from shmloader.torch import DataLoader
from support.data import ids


def prepared(spec, **options):
    accelerator = Accelerator(cpu=True, **options)
    assert accelerator.num_processes == SIZE
    return accelerator, accelerator.prepare(DataLoader(spec))


def saved_at(step):
    accelerator, loader = prepared(training())
    seen = []
    for _ in range(3):
        for batch in loader:
            seen.append(ids([batch]))
            if len(seen) == step:
                accelerator.save_state("saved")
    accelerator.wait_for_everyone()
    assert seen == expected(training(), 3 * STEPS)
    return seen


@pytest.mark.parametrize("step", [STEPS, STEPS + 2])
@pytest.mark.parametrize("way", ["load", "skip", "load and skip", "load, set the epoch and skip"])
def test_it_resumes_by_its_state_or_by_skipping_or_by_both(way, step):
    whole = saved_at(step)
    accelerator, loader = prepared(training())
    if "load" in way:
        accelerator.load_state("saved")
    if way == "skip" or "epoch" in way:
        loader.set_epoch(1)
    first = accelerator.skip_first_batches(loader, step - STEPS) if "skip" in way else loader
    assert [ids([batch]) for each in (first, loader) for batch in each] == whole[step:]
    assert loader.client.stats()["batches"] == len(whole) - step
    assert not accelerator.gradient_state.in_dataloader


def test_skipping_to_another_step_than_the_loaded_one_is_refused():
    saved_at(3)
    accelerator, loader = prepared(training())
    accelerator.load_state("saved")
    with pytest.raises(StateError, match=r"at step 3 of epoch 0, but 2 batches .* without skip_"):
        next(iter(skip_first_batches(loader, 2)))


@pytest.mark.parametrize("skipped", [0, 2])
def test_gradients_are_applied_at_the_end_of_an_epoch(skipped):
    accelerator, loader = prepared(training(), gradient_accumulation_steps=2)
    applied = []
    for _ in skip_first_batches(loader, skipped) if skipped else loader:
        with accelerator.accumulate():
            applied.append(accelerator.sync_gradients)
    assert applied == [False, True, False, True, True][skipped:]


def test_batches_are_moved_to_the_accelerators_device(monkeypatch):
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    _, loader = prepared(training())
    assert next(iter(loader))["id"].is_meta
    assert next(iter(skip_first_batches(loader, 1)))["id"].is_meta
    assert not next(iter(prepared(training(), device_placement=False)[1]))["id"].is_meta


def test_prepare_can_keep_one_loaders_batches_where_they_are(monkeypatch):
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    loaders = DataLoader(training()), DataLoader(training())
    loaders = Accelerator(cpu=True).prepare(*loaders, device_placement=[False, True])
    assert [next(iter(loader))["id"].is_meta for loader in loaders] == [False, True]


def masking_thirds(batch):
    return {"id": batch["id"], "_mask": batch["id"] % 3 > 0}


@pytest.mark.parametrize(
    ("fields", "ranks"),
    [
        ({}, {}),
        ({"lanes": 4}, {}),
        ({"buckets": Buckets("id", [10, 500, 1000])}, {}),
        ({"transform": masking_thirds}, {}),
        ({}, {"rank": 0, "world_size": 1}),
        ({"remainder": "keep"}, {"rank": 0, "world_size": 1}),
    ],
    ids=["in file order", "lanes", "buckets", "masked", "as replicas", "as unpadded replicas"],
)
def test_gather_for_metrics_gives_each_real_row_once(fields, ranks):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(dataclasses.replace(evaluation(), **fields), **ranks))
    gather, found = accelerator.gather_for_metrics, []
    for batch in loader:
        rows = batch["id"]
        nested = gather({"id": rows, "pair": (rows[:, None], rows.sum())})
        found += (gathered := nested["id"].tolist())
        assert nested["pair"][0][:, 0].tolist() == gathered
        assert nested["pair"][1].numel() == SIZE
        assert gather(rows[batch.get("_mask", ...)]).tolist() == gathered
        assert gather([str(row) for row in rows.tolist()]) == [str(row) for row in gathered]
    assert sorted(found) == [row for row in range(997) if row % 3 or "transform" not in fields]


def test_what_gather_for_metrics_cannot_rid_of_masked_rows_is_refused():
    accelerator = Accelerator(cpu=True)
    early = accelerator.gather_for_metrics
    loader = accelerator.prepare(DataLoader(evaluation(lanes=2)))
    with pytest.raises(SpecError, match="an entry for each of the batch's"):
        [accelerator.gather_for_metrics(batch["vector"].flatten()) for batch in loader]
    with pytest.raises(SpecError, match="before the loader was prepared"):
        [early(batch["id"]) for batch in loader]


@pytest.mark.parametrize("split_batches", [False, True])
def test_a_schedule_steps_once_a_batch_or_is_refused(split_batches):
    settings = DataLoaderConfiguration(split_batches=split_batches)
    accelerator, loader = prepared(training(), dataloader_config=settings)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    _, schedule = accelerator.prepare(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    assert len(list(loader)) == STEPS  # As when it serves for evaluation alone.
    if split_batches or SIZE == 1:
        assert [schedule.step() or schedule.scheduler.last_epoch for _ in loader] == [1, 2, 3, 4, 5]
    else:
        with pytest.raises(SpecError, match="split_batches=True"):
            [schedule.step() for _ in loader]


@pytest.mark.parametrize("way", ["eval", "no_grad"])
def test_an_evaluation_in_the_midst_of_training_may_use_the_same_loader(way):
    accelerator, loader = prepared(training())
    model, trained = accelerator.prepare(torch.nn.Linear(1, 1)), []
    for batch in itertools.chain(loader, loader):
        trained.append(ids([batch]))
        state = loader.state_dict()
        model.train(way != "eval")
        with torch.set_grad_enabled(way != "no_grad"):
            rows = torch.cat([accelerator.gather_for_metrics(each["id"]) for each in loader])
        model.train()
        assert sorted(rows.tolist()) == [*range(1000)]
        assert loader.state_dict() == state
        assert accelerator.gradient_state.end_of_dataloader == (len(trained) % STEPS == 0)
    assert trained == expected(training(), 2 * STEPS)


@pytest.mark.parametrize("mode", ["set for each epoch", "set in each step", "never set", "fused"])
def test_an_evaluation_between_epochs_costs_training_no_row(mode):
    accelerator, loader = prepared(spec := training(steps_per_epoch=3))
    model, trained = accelerator.prepare(torch.nn.Linear(1, 1)), []
    optimizer = accelerator.prepare(torch.optim.Adam(model.parameters(), fused=mode == "fused"))
    for _ in range(3):
        model.train(mode == "set for each epoch")
        for batch in loader:
            model.train(mode.startswith("set"))
            model(torch.ones(1)).backward()
            optimizer.step()
            trained.append(ids([batch]))
        model.eval()
        assert len(list(loader)) == 3
    assert trained == expected(spec, 9)


@alone
def test_what_prepare_cannot_honour_is_refused():
    loader = DataLoader(training())
    with pytest.raises(SpecError, match=r"twice.*for_evaluation"):
        Accelerator(cpu=True).prepare(loader, loader)
    settings = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=7)
    with pytest.raises(SpecError, match="give the Spec seed=7"):
        prepared(training(), dataloader_config=settings)
    prepared(training(seed=7), dataloader_config=settings)


@alone
def test_hugging_faces_own_trainer_is_refused_a_loader_with_masked_rows():
    import transformers

    class HandedOver(transformers.Trainer):
        def get_eval_dataloader(self, eval_dataset=None):
            return DataLoader(evaluation())

    settings = transformers.TrainingArguments(".", use_cpu=True, report_to="none")
    with pytest.raises(SpecError, match=r"would count the rows.*shmloader\.transformers"):
        HandedOver(torch.nn.Linear(1, 1), settings).evaluate([])


def test_sharding_it_again_is_refused():
    options = {"num_processes": 2, "process_index": RANK, "even_batches": False}
    with pytest.raises(SpecError, match="sharded again"):
        list(prepare_data_loader(DataLoader(training()), **options))
