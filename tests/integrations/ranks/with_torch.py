"""The loader by itself, and the ranks that it finds."""

import copy
import gc
import os
import pickle
import sys
import types

import pytest
import torch
from integrations.ranks.world import RANK, STEPS, alone, expected, in_a_pair, training
from torch.distributed.device_mesh import init_device_mesh

from shmloader import Buckets, Client, Column, Spec, SpecError
from shmloader.torch import DataLoader
from support.data import ids


def rest(loader):
    return [ids([batch]) for batch in loader]


def test_it_is_a_dataloader_that_reads_nothing_until_it_is_used():
    loader = pickle.loads(pickle.dumps(DataLoader(Spec("later", 2))))
    assert isinstance(loader, torch.utils.data.DataLoader)
    iter(loader)
    os.symlink(os.environ["SHARDS"], f"link-{RANK}")
    os.replace(f"link-{RANK}", "later")
    assert (len(loader), len(loader.dataset)) == (500, 1000)


@pytest.mark.parametrize(
    ("fields", "rows"),
    [
        ({"remainder": "drop"}, 900),
        ({"steps_per_epoch": 7}, 2100),
        ({"remainder": "pad", "buckets": Buckets("id", [99, 1000])}, 1000),
    ],
)
def test_its_dataset_is_as_long_as_the_real_rows_of_an_epoch(fields, rows):
    assert len(DataLoader(Spec(os.environ["SHARDS"], 300, **fields)).dataset) == rows


@alone
def test_a_copy_and_a_closed_loader_go_on_from_the_same_position():
    whole = expected(training(), 2 * STEPS)
    with DataLoader(training(transform=lambda batch: batch)) as loader:
        loader.set_epoch(1)
        assert rest(copy.deepcopy(loader)) == whole[STEPS:]
        next(iter(loader))
        state, pickled = loader.state_dict(), pickle.dumps(loader)
    assert rest(loader) == rest(pickle.loads(pickled)) == whole[STEPS + 1 :]
    loader.load_state_dict(state)
    loaded = pickle.loads(pickle.dumps(loader))
    loaded.set_epoch(1)
    assert rest(loaded) == whole[STEPS + 1 :]


@alone
def test_a_pass_without_gradients_in_the_midst_of_training_leaves_the_position():
    loader, whole = DataLoader(training()), expected(training(), 3 * STEPS)
    batches = iter(loader)
    next(batches), next(batches)
    with torch.no_grad():
        assert rest(loader) == whole[:STEPS]
    assert rest(batches) == whole[2:STEPS]
    look = iter(loader)
    next(look)
    with torch.no_grad():
        assert rest(loader) == whole[2 * STEPS :]
    assert loader.client.epoch == 3


def test_evaluating_before_and_between_epochs_costs_training_no_row():
    spec = training(steps_per_epoch=3)
    loader, whole, evaluate = DataLoader(spec), expected(spec, 15), torch.no_grad()(rest)
    trained = []
    evaluate(loader)
    for epoch in range(2):
        trained += rest(loader)
        evaluate(loader)
        assert loader.state_dict()["epoch"] == epoch + 1
    evaluate(loader)
    assert trained + rest(loader) == whole[:9]
    loader.set_epoch(3)
    assert evaluate(loader) + evaluate(loader) == whole[9:]


@in_a_pair
def test_megatrons_data_parallel_rank_is_the_rank(monkeypatch):
    state = types.SimpleNamespace(
        model_parallel_is_initialized=lambda: True,
        get_data_parallel_rank=lambda: 0,
        get_data_parallel_world_size=lambda: 1,
    )
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    assert rest(DataLoader(training())) == expected(training(), STEPS, 0, 1)


@alone
def test_a_transform_may_be_a_method_of_what_holds_the_loader():
    class Module:
        def transform(self, batch):
            return {"id": batch["id"] + self.offset}

    module = Module()
    module.offset, module.loader = 0, DataLoader(training(transform=module.transform))
    assert rest(pickle.loads(pickle.dumps(module.loader))) == expected(training(), STEPS)


@alone
def test_a_forked_child_makes_its_own_client():
    loader, whole = DataLoader(training()), expected(training(), STEPS)
    batches = iter(loader)
    next(batches)
    if not (child := os.fork()):
        try:
            os._exit(rest(loader) != whole[1:])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert rest(batches) == whole[1:]


@in_a_pair
@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
@pytest.mark.parametrize("step", [0, 2])
def test_a_look_at_a_batch_before_the_group_starts_costs_no_rows(monkeypatch, launcher, step):
    with DataLoader(training()) as earlier:
        earlier.client.reset(0, step)
        state = earlier.state_dict()
    loader = DataLoader(training())
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributed, "is_initialized", lambda: False)
        if launcher == "spawn":
            patch.delenv("RANK")
            patch.delenv("WORLD_SIZE")
        if step:
            loader.load_state_dict(state)
        assert len(next(iter(loader))["id"]) == (100 if launcher == "torchrun" else 200)
    assert rest(loader) == expected(training(), STEPS)[step:]


@in_a_pair
@pytest.mark.parametrize("names", [("dp", "tp"), ("data_parallel", "tensor_parallel")])
def test_processes_that_share_a_model_get_the_same_rows(names):
    early = Client(training(), output="torch")
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=names)
    assert rest(running := DataLoader(training())) == expected(training(), STEPS)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=names)
    folded = init_device_mesh("cpu", (2,), mesh_dim_names=("dp_cp",))
    try:
        assert rest(early) == rest(DataLoader(training())) == expected(training(), STEPS, 0, 1)
        assert rest(running) == expected(training(), 2 * STEPS)[STEPS:]
        assert rest(DataLoader(training(), rank=RANK, world_size=2)) == expected(training(), STEPS)
    finally:
        del mesh, folded
        gc.collect()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_workers": 2}, 'did you mean "workers"'),
        ({"batch_size": 2}, "give the Spec batch_size"),
        ({"drop_last": True}, 'give the Spec remainder="drop"'),
        ({"output": "jax"}, "leave output out"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, message):
    with pytest.raises(SpecError, match=message):
        DataLoader(training(), **options)


def test_wrapping_it_in_another_loader_is_refused():
    loader = DataLoader(training())
    for wrapped in (loader, loader.dataset):
        with pytest.raises(SpecError, match="gives whole batches"):
            next(iter(torch.utils.data.DataLoader(wrapped, batch_size=4)))


@alone
def test_a_dtype_that_torch_lacks_is_refused_by_name():
    lacking = '"x" is float8_e3m4, which torch does not have'
    with pytest.raises(SpecError, match=lacking):
        Client(training(columns={"x": Column("x", dtype="float8_e3m4")}), output="torch")

    cast = training(transform=lambda batch: {"x": batch["x"].astype("float8_e3m4")})
    with Client(cast, output="torch", workers=0) as client:
        with pytest.raises(SpecError, match=lacking):
            next(iter(client))
        with pytest.raises(SpecError, match=lacking):
            assert client.element_spec
