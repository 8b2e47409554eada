"""Shardings over the devices of one process."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from order.reference import plain, random_documents, read_ranks, take, write_documents

from shmloader import Client, Pack, Spec, SpecError


def sharding(*axes, order=(0, 1, 2, 3)):
    devices = np.array(jax.devices("cpu"))[list(order)].reshape(2, 2)
    return NamedSharding(Mesh(devices, ("data", "model")), P(*axes))


def assert_placed(batch, expected):
    for name, array in batch.items():
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.array(expected[name])[shard.index])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 0, 2, 1)], ids=str)
@pytest.mark.parametrize(
    "axes", [(), ("data",), (("model", "data"),), ("data", "model"), (None, "data")], ids=str
)
def test_each_device_holds_its_part_of_the_same_batches(shards, axes, order):
    spec, target = Spec(shards, 240, shuffle=True), sharding(*axes, order=order)
    expected, _ = read_ranks(spec, 1, 5)
    with Client(spec, device=target) as client:
        described, batches = client.element_spec, list(client)
    for batch, wanted in zip(batches, expected, strict=True):
        assert_placed(batch, wanted)
        assert batch["vector"].sharding == target
    for name, array in batches[0].items():
        assert (described[name].shape, described[name].sharding) == (array.shape, array.sharding)


def test_a_dict_gives_each_output_its_own_place(shards):
    device = jax.devices("cpu")[3]
    with Client(Spec(shards, 8), device={"vector": sharding("data"), "id": device}) as client:
        batch = next(iter(client))
    assert batch["vector"].sharding == sharding("data")
    assert batch["id"].devices() == {device}
    assert batch["x"].devices() == {jax.devices()[0]}


def test_packed_rows_shard_along_the_sequence_with_their_mask(tmp_path):
    documents = random_documents(np.random.default_rng(0), 40)
    source = write_documents(tmp_path / "a.parquet", documents, "int64")
    spec = Spec(source, 4, pack=Pack("tokens", 16, eos=1), shuffle=True, remainder="pad")
    with Client(spec, device=sharding("data", "model")) as client:
        batches = list(client)
    for batch, wanted in zip(batches, read_ranks(spec, 1, len(batches))[0], strict=True):
        assert_placed(batch, wanted)
        assert batch["tokens"].dtype == np.int32
        assert batch["positions"].addressable_shards[0].data.shape == (2, 8)


def test_a_rank_shards_its_own_slice_over_its_own_devices(shards):
    with Client(Spec(shards, 8), device=sharding("data"), rank=1, world_size=2) as client:
        assert plain(next(iter(client)))["id"] == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("batch_size", "ranks", "message"),
    [
        (10, {}, "4 devices; use batch_size=8 or 12"),
        (20, {"rank": 0, "world_size": 2}, "each of 2 ranks; use batch_size=16 or 24"),
    ],
)
def test_a_batch_that_devices_cannot_split_is_told_sizes_that_would_work(
    shards, batch_size, ranks, message
):
    with pytest.raises(SpecError, match=message):
        Client(Spec(shards, batch_size), device=sharding(("data", "model")), **ranks)


def test_a_kept_remainder_that_devices_cannot_split_is_refused_at_once(shards):
    with pytest.raises(SpecError, match=r'last batch has 7 rows.*"drop" or "pad"'):
        Client(Spec(shards, 8, filter=[("id", ">", 0)]), device=sharding("data"))


def test_another_axis_that_cannot_be_split_is_refused_by_name(shards):
    spec = Spec(shards, 8, columns={"three": ["id", "x", "x"]})
    with pytest.raises(SpecError, match=r'"three" has shape \(8, 3\)'):
        Client(spec, device=sharding("data", "model"))


def test_a_transformed_batch_that_cannot_be_split_raises_and_can_be_skipped(shards):
    spec = Spec(shards, 8, transform=lambda b: {"v": b["vector"][:, : 3 if b["id"][0] == 8 else 2]})
    with Client(spec, device=sharding("data", "model")) as client:
        with pytest.raises(SpecError, match=r'"v" has shape \(8, 3\)'):
            take(client, 2)
        assert client.step == 1
        client.reset(0, 2)
        assert take(client, 1)[0]["v"][0] == [64, 65]


@pytest.mark.parametrize(
    ("device", "message"), [("cpu", "must be a jax.Device"), ({"vectr": None}, '"vector"')]
)
def test_a_wrong_device_is_refused(shards, device, message):
    with pytest.raises(SpecError, match=message):
        Client(Spec(shards, 8), device=device)
