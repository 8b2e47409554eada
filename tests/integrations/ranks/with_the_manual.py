"""The Python blocks of the page on trainers."""

import dataclasses
import functools
from pathlib import Path

import lightning
import pyarrow.parquet as pq
import pytest
import torch
from accelerate.state import AcceleratorState
from integrations.ranks.world import RANK, SIZE, alone, of_all_ranks
from test_docs import sections, write_people

from shmloader import Client

PAGE = sections("trainers")


@pytest.mark.parametrize("framework", ["Lightning", "Fabric", "Accelerate"])
def test_a_recipe_learns_and_reports_what_torch_does_with_the_real_rows(framework, monkeypatch):
    if not RANK:  # The last batches are short, and leave the ranks unequal rows.
        write_people(Path("data/train"), 1, 611)
        write_people(Path("data/val"), 1, 601)
    of_all_ranks([])
    places = {"accelerator": "cpu", "devices": SIZE, "strategy": "ddp" if SIZE > 1 else "auto"}

    def launched(kind=lightning.Fabric):
        (fabric := kind(**places)).launch()
        return fabric

    monkeypatch.setattr(lightning, "Trainer", functools.partial(lightning.Trainer, **places))
    monkeypatch.setattr(lightning, "Fabric", launched)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    page = {"__name__": "page", "lightning": lightning}
    exec(PAGE["The DataLoader"], page)
    torch.manual_seed(0)
    exec(PAGE[framework], page)
    if framework == "Lightning":
        page.update(model=page["module"].layer, **page["trainer"].callback_metrics)

    torch.manual_seed(0)
    model, entropy = torch.nn.Linear(2, 2), torch.nn.functional.cross_entropy
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    same_order = dataclasses.replace(page["train"], lanes=SIZE)
    with Client(same_order, output="torch", rank=0, world_size=1) as client:
        for batch, rows in zip(client, (600, 11), strict=True):
            optimizer.zero_grad()
            real = batch["_mask"]
            assert real.sum() == rows
            entropy(model(batch["x"][real]), batch["labels"][real]).backward()
            optimizer.step()
    table = pq.read_table("data/val").to_pydict()
    x, labels = torch.tensor([table["age"], table["height"]]).T, torch.tensor(table["label"])
    torch.testing.assert_close(list(page["model"].parameters()), list(model.parameters()))
    assert page["val_loss"].item() == pytest.approx(entropy(model(x), labels).item(), 1e-5)


@alone
def test_the_pages_blocks_run_in_sequence():
    write_people(Path("data/train"), 4, 1024)
    write_people(Path("data/val"), 1, 1024)
    AcceleratorState._reset_state(reset_partial_state=True)
    exec("\n".join(PAGE.values()), {"__name__": "page"})
