"""Lightning's `Trainer`, and Fabric."""

import dataclasses
import json
from pathlib import Path

import lightning
import pytest
import torch
from integrations.ranks.lightning_model import Model, Spawned
from integrations.ranks.world import (
    SIZE,
    STEPS,
    alone,
    evaluation,
    expected,
    in_a_pair,
    of_all_ranks,
    training,
)
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader

from shmloader import Client, SpecError
from shmloader.torch import DataLoader
from support.data import ids

PLACES = {"accelerator": "cpu", "devices": SIZE, "strategy": "ddp" if SIZE > 1 else "auto"}


def trainer(saves=False, **options):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    saving = {"callbacks": [saver] * saves, "enable_checkpointing": saves}
    return lightning.Trainer(**{"max_epochs": 3, **PLACES, **quiet, **saving, **options})


def fit(*loaders, step=None, model=None, **options):
    model = model or Model()
    checkpoint = step and f"step={step}.ckpt"
    trainer(saves=not step, **options).fit(model, *loaders, ckpt_path=checkpoint)
    return model


def test_it_trains_validates_each_row_once_and_resumes_at_any_step():
    whole = expected(training(), 3 * STEPS)
    loaders = DataLoader(training()), DataLoader(evaluation(lanes="ranks"))
    model = fit(*loaders)
    assert model.trained == whole
    assert sorted(of_all_ranks(model.validated)) == sorted([*range(997)] * 3)
    for step, estimates in ((2, False), (STEPS, True), (STEPS + 1, True)):
        loaders = DataLoader(training()), DataLoader(evaluation())
        assert fit(*loaders, step=step, model=Model(estimates=estimates)).trained == whole[step:]


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_two_loaders_of_different_lengths_resume(mode):
    def loaders():
        return CombinedLoader([DataLoader(training()), DataLoader(training(500))], mode)

    whole = fit(loaders(), max_epochs=2).trained
    for step in {"max_size_cycle": (2, 3, 5, 8), "max_size": (2, 4), "min_size": (1, 2)}[mode]:
        assert fit(loaders(), step=step, max_epochs=2).trained == whole[step:], step


@alone
def test_a_plain_client_resumes_when_the_steps_are_estimated():
    whole = fit(Client(training(), output="torch")).trained
    assert fit(Client(training(), output="torch"), step=7).trained == whole[7:]


@alone
@pytest.mark.parametrize("fields", [{}, {"steps_per_epoch": STEPS}])
def test_a_run_that_max_steps_has_ended_goes_on_with_the_next_batch(fields):
    spec, trained, step = training(**fields), [], None
    for stop in (3, 7, 10, 17):
        model, running = Model(), trainer(max_epochs=-1, max_steps=stop)
        running.fit(model, DataLoader(spec), ckpt_path=step and f"{step}.ckpt")
        running.save_checkpoint(f"{(step := stop)}.ckpt")
        trained += model.trained
    assert trained == expected(spec, 17)


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("saved", ["at the epoch's end", "after the run"])
def test_an_epoch_that_max_steps_has_cut_is_finished_under_max_epochs(saved, estimates):
    whole = expected(training(), 3 * STEPS)
    for stop in (7, 10, 13):
        saver = ModelCheckpoint(".", "{step}", save_top_k=-1, enable_version_counter=False)
        running = trainer(max_steps=stop, callbacks=[saver], enable_checkpointing=True)
        running.fit(Model(), DataLoader(training()), DataLoader(evaluation()))
        if saved == "after the run":
            running.save_checkpoint(f"step={stop}.ckpt")
        loaders = DataLoader(training()), DataLoader(evaluation())
        assert fit(*loaders, step=stop, model=Model(estimates=estimates)).trained == whole[stop:]


@alone
def test_an_epoch_that_early_stopping_has_cut_is_finished():
    class Flat(Model):
        def on_validation_epoch_end(self):
            self.log("score", 1.0)

    options = {"val_check_interval": 2, "limit_val_batches": 1}
    running = trainer(callbacks=[EarlyStopping("score", patience=2)], **options)
    running.fit(first := Flat(), DataLoader(training()), DataLoader(evaluation()))
    assert len(first.trained) == 7
    running.save_checkpoint("step=7.ckpt")
    second = fit(DataLoader(training()), DataLoader(evaluation()), step=7, **options)
    assert first.trained + second.trained == expected(training(), 3 * STEPS)


@alone
def test_an_endless_stream_keeps_its_lanes_when_resumed_between_epochs():
    spec = training(steps_per_epoch=3, lanes=4)
    (running := trainer(max_epochs=1)).fit(Model(), DataLoader(spec))
    running.save_checkpoint("step=3.ckpt")
    resumed = fit(DataLoader(dataclasses.replace(spec, lanes=None)), step=3)
    assert resumed.trained == expected(spec, 9)[3:]


@alone
def test_a_look_after_the_checkpoint_is_loaded_costs_no_batch():
    class Looking(Model):
        def on_train_start(self):
            next(iter(self.trainer.train_dataloader))

    whole = fit(DataLoader(training())).trained
    for step in (2, 4, 5):
        model = Looking(estimates=False)
        assert fit(DataLoader(training()), step=step, model=model).trained == whole[step:]


@pytest.mark.parametrize("interval", [1.0, 2])
def test_one_loader_serves_for_training_and_validation(interval):
    loader, whole = DataLoader(training()), expected(training(), 2 * STEPS)
    options = {"val_check_interval": interval, "max_epochs": 2}
    model = fit(loader, loader, **options)
    assert model.trained == whole
    assert sorted(of_all_ranks(model.validated)) == sorted([*range(1000)] * int(2 * interval))
    loader = DataLoader(training())
    assert fit(loader, loader, step=7, **options).trained == whole[7:]


@alone
def test_one_client_for_both_and_a_prediction_that_drops_rows_are_refused():
    client, model = Client(training(), output="torch"), Model()
    with pytest.raises(SpecError, match="both training and validation"):
        fit(client, client, model=model, num_sanity_val_steps=0)
    assert not model.trained
    with pytest.raises(SpecError, match="predicts every row"):
        trainer().predict(model, DataLoader(training(300, remainder="drop")))


def test_overfit_batches_are_the_same_in_every_epoch_and_after_a_resume():
    def loaders():
        return DataLoader(training()), DataLoader(training(seed=1))

    model, first = fit(*loaders(), overfit_batches=2), expected(training(), 2)
    assert model.trained == first * 3
    assert model.validated == [row for rows in expected(training(seed=1), 2) for row in rows] * 3
    for step in (2, 3):
        assert fit(*loaders(), step=step, overfit_batches=2).trained == (first * 3)[step:]


@alone
def test_loaders_that_are_made_anew_each_epoch_pass_over_no_epoch_after_a_resume():
    class Hooked(Model):
        def train_dataloader(self):
            return DataLoader(training())

    options = {"max_epochs": -1, "reload_dataloaders_every_n_epochs": 1}
    (running := trainer(max_steps=STEPS, **options)).fit(Hooked())
    running.save_checkpoint(f"step={STEPS}.ckpt")
    rest = fit(model=Hooked(), step=STEPS, max_steps=12, **options).trained
    assert rest == expected(training(), 12)[STEPS:]


@alone
def test_a_checkpoint_made_after_a_failed_step_gives_its_batch_again():
    running = trainer()
    with pytest.raises(InterruptedError):
        running.fit(Model(fails_at=7), DataLoader(training()))
    running.save_checkpoint("step=7.ckpt")
    assert fit(DataLoader(training()), step=7).trained == expected(training(), 3 * STEPS)[7:]


def test_it_predicts_each_row_once_from_a_loader_or_a_hook():
    class Hooked(Model):
        def predict_dataloader(self):
            return DataLoader(evaluation(), prefetch=2)

    for arguments in ((Model(), DataLoader(evaluation(), prefetch=2)), (Hooked(),)):
        found = [row for batch in trainer().predict(*arguments) for row in batch]
        assert sorted(of_all_ranks(found)) == [*range(997)]


@alone
def test_spawned_ranks_resume_the_run_of_one_process_with_a_lambda_and_after_a_look():
    spec = training(transform=lambda batch: {"id": batch["id"]})
    fit(DataLoader(spec), max_epochs=1)
    loaders = DataLoader(spec), DataLoader(evaluation())
    assert all(next(iter(loader)) for loader in loaders)
    fit(*loaders, step=3, max_epochs=2, devices=2, strategy=Spawned())
    seen = [json.loads(Path(f"seen-by-{rank}.json").read_text()) for rank in range(2)]
    one_lane = dataclasses.replace(spec, lanes=1)
    for rank, (trained, _) in enumerate(seen):
        assert trained == expected(one_lane, 2 * STEPS, rank, 2)[3:]
    assert sorted(seen[0][1] + seen[1][1]) == sorted([*range(997)] * 2)


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_fabric_trains_evaluates_and_resumes_in_a_later_epoch(sets_epoch):
    fabric = lightning.Fabric(**PLACES)
    fabric.launch()

    def run(step=0):
        loader, seen = fabric.setup_dataloaders(original := DataLoader(training())), []
        if step:
            fabric.load(f"{step}.ckpt", {"loader": loader})
        for epoch in range(original.client.epoch, 4):
            if sets_epoch:
                loader.set_epoch(epoch)
            for batch in loader:
                seen.append(ids([batch]))
                if not step:
                    fabric.save(f"{len(seen)}.ckpt", {"loader": loader})
        return seen

    assert (whole := run()) == expected(training(), 4 * STEPS)
    for step in (2, STEPS, 2 * STEPS + 2):
        assert run(step) == whole[step:]
    evaluated = ids(fabric.setup_dataloaders(DataLoader(evaluation())))
    assert sorted(of_all_ranks(evaluated)) == [*range(997)]


class Unaware(Model):
    """It knows nothing of "_mask", and hands on all that it gets."""

    def forward(self, id, **others):
        return id

    def training_step(self, batch):
        self.trained += self(**batch).tolist()
        return self.weight.square().sum()

    def validation_step(self, batch):
        self.log("mean", self(**batch).float().mean())

    test_step = validation_step

    def predict_step(self, batch):
        return self(**batch)


@alone
def test_a_module_that_ignores_the_mask_gets_the_real_rows_alone():
    loader = DataLoader(evaluation(columns=["id"], lanes=4))
    assert trainer().validate(Unaware(), loader)[0]["mean"] == pytest.approx(498)
    assert sorted(torch.cat(trainer().predict(Unaware(), loader)).tolist()) == [*range(997)]
    assert sorted(fit(loader, model=Unaware(), max_epochs=1).trained) == [*range(997)]


@in_a_pair
@pytest.mark.parametrize("method", ["fit", "validate", "test", "predict"])
def test_on_several_ranks_a_module_that_ignores_the_mask_is_refused(method):
    running = trainer()
    before = list(running.callbacks)
    with pytest.raises(SpecError, match=r'did not read batch\["_mask"\]'):
        getattr(running, method)(Unaware(), DataLoader(evaluation(columns=["id"])))
    assert running.callbacks == before


@alone
def test_a_batch_with_no_real_row_needs_a_module_that_reads_the_mask_compiled_or_not():
    class Aware(Unaware):
        def predict_step(self, batch):
            return batch["id"].where(batch["_mask"], 0).sum()

    spec = evaluation(transform=lambda batch: {"id": batch["id"], "_mask": batch["id"] < 960})
    compiled = torch.compile(Aware(), backend="eager", fullgraph=True)
    for model in (Aware(), compiled):
        assert sum(trainer().predict(model, DataLoader(spec))) == sum(range(960))
    with pytest.raises(SpecError, match="did not read"):
        trainer().predict(Unaware(), DataLoader(spec))
