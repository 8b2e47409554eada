"""`output="torch"` under `torch.distributed` and as a Lightning dataloader.

Both run once, in processes of their own, as this file's `__main__`; the tests read their reports.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from order.reference import read_ranks, take

from shmloader import Client, Spec
from support.data import ids
from support.processes import ROOT
from support.reading import refusal

EPOCHS = 3
LOOPS = {
    "whole epochs": ({}, {}),
    "limited epochs": ({}, {"limit_train_batches": 3}),
    "validation inside epochs": ({}, {"val_check_interval": 2}),
    "endless": ({"steps_per_epoch": 3}, {}),
}


def spec_of(source, **settings):
    return Spec(source, 200, shuffle=True, shuffle_window=4096, **settings)


def one_rank(source, rank):
    import torch
    import torch.distributed as dist

    spec, rank = spec_of(source), int(rank)
    client, begun = Client(spec, output="torch"), Client(spec, output="torch")
    take(begun, 1)
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    report = {"matched": refusal(client.check_ranks), "batches": []}
    for batch in client:
        everyone = torch.empty(200, dtype=torch.int32)
        dist.all_gather(list(everyone.chunk(2)), batch["id"])
        report["batches"].append(everyone.tolist())
    report["state"] = client.state_dict()
    report["begun early"] = refusal(lambda: take(begun, 1))
    report["other seed"] = refusal(Client(spec_of(source, seed=rank), output="torch").check_ranks)
    files = sorted(Path(source).iterdir())
    report["other files"] = refusal(Client(spec_of(files[rank:]), output="torch").check_ranks)
    report["imported jax"] = "jax" in sys.modules
    dist.destroy_process_group()
    return report


def with_lightning(source):
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))
            self.trained, self.validated = [], []

        def training_step(self, batch, index):
            self.trained.append(batch["id"].tolist())
            return (self.weight - batch["x"].mean()).square().sum()

        def validation_step(self, batch, index):
            self.validated.append(batch["id"][0].item())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(settings, options, callbacks=(), checkpoint=None):
        model = Model()
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=EPOCHS,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=bool(callbacks),
            callbacks=list(callbacks),
            **options,
        )
        with (
            Client(spec_of(source, **settings), output="torch") as train,
            Client(Spec(source, 250), output="torch") as validation,
        ):
            trainer.fit(model, train, validation, ckpt_path=checkpoint)
        return model

    report = {}
    for name, loop in LOOPS.items():
        saving = {"dirpath": name, "save_top_k": -1}
        callbacks = [
            ModelCheckpoint(filename="batch-{step}", every_n_train_steps=1, **saving),
            ModelCheckpoint(filename="end-{step}", save_on_train_epoch_end=True, **saving),
        ]
        model = fit(*loop, callbacks)
        steps = len(model.trained) // EPOCHS
        stops = [("batch", n) for n in (1, steps, steps + 1, steps + 2)] + [("end", steps)]
        resumed = [
            [kind, step, fit(*loop, checkpoint=f"{name}/{kind}-step={step}.ckpt").trained]
            for kind, step in stops
        ]
        report[name] = {"trained": model.trained, "validated": model.validated, "resumed": resumed}
    return report


def run_roles(folder, source, roles):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, source]
    processes = [subprocess.Popen([*command, role], cwd=folder, env=environment) for role in roles]
    try:
        assert [process.wait(170) for process in processes] == [0] * len(roles)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [json.loads((folder / f"{role}.json").read_text()) for role in roles]


@pytest.fixture(scope="module")
def ranks(shards, tmp_path_factory):
    return run_roles(tmp_path_factory.mktemp("ranks"), shards, ["0", "1"])


@pytest.fixture(scope="module")
def fits(shards, tmp_path_factory):
    return run_roles(tmp_path_factory.mktemp("lightning"), shards, ["lightning"])[0]


def test_a_client_made_before_the_process_group_gives_each_rank_its_slice(ranks, shards):
    expected, state = read_ranks(spec_of(shards), 2, 5)
    for report in ranks:
        assert report["batches"] == [batch["id"] for batch in expected]
        assert report["state"] == state
        assert not report["imported jax"]


def test_a_process_group_started_after_the_first_batch_is_refused(ranks):
    assert all("start the process group before" in report["begun early"] for report in ranks)


def test_every_rank_hears_of_mismatched_files_or_settings(ranks):
    for report in ranks:
        assert report["matched"] == ""
        assert "seed is 1 on rank 1 and 0 on rank 0" in report["other seed"]
        assert "the data differs" in report["other files"]


@pytest.mark.parametrize("loop", LOOPS)
def test_lightning_trains_on_each_epochs_own_order(fits, shards, loop):
    settings, options = LOOPS[loop]
    expected = []
    with Client(spec_of(shards, **settings), output="numpy") as client:
        for _ in range(EPOCHS):
            expected += [ids([batch]) for batch in client][: options.get("limit_train_batches")]
    assert fits[loop]["trained"] == expected


def test_lightnings_sanity_check_costs_validation_no_rows(fits):
    assert fits["whole epochs"]["validated"] == [0, 250] + [0, 250, 500, 750] * EPOCHS


@pytest.mark.parametrize("loop", LOOPS)
def test_lightning_resumes_inside_and_at_the_end_of_an_epoch(fits, loop):
    whole = fits[loop]["trained"]
    for kind, step, rest in fits[loop]["resumed"]:
        assert [whole.index(batch) for batch in rest] == list(range(step, len(whole))), (kind, step)


if __name__ == "__main__":
    source, role = sys.argv[1:]
    report = with_lightning(source) if role == "lightning" else one_rank(source, role)
    Path(f"{role}.json").write_text(json.dumps(report))
