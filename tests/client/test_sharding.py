"""Shardings over the devices of one process."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from order.reference import plain, random_documents, read_ranks, take, write_documents

from shmloader import Client, Column, Pack, Series, Spec, SpecError
from support.errors import raises_code
from support.reading import write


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


def bags(folder, lengths, ragged, **fields):
    lists = [[row + 1] * length for row, length in enumerate(lengths)]
    source = write(folder / "a.parquet", {"id": range(len(lists)), "bag": lists})
    columns = {"id": "id", "bag": Column("bag", ragged=ragged, pad=-1)}
    return Spec(source, 8, columns=columns, **fields), lists


@pytest.mark.in_process
@pytest.mark.parametrize("axes", [("data",), (("model", "data"),)], ids=str)
@pytest.mark.parametrize(
    ("ragged", "fields"),
    [(True, {}), (41, {}), (96, {"series": Series(3)}), (41, {"transform": dict})],
    ids=["varying", "fixed", "series", "transformed"],
)
def test_each_device_has_the_ragged_values_and_offsets_of_its_rows(tmp_path, axes, ragged, fields):
    lengths = [0] * 8 + [row * row % 5 for row in range(24)]
    spec, lists = bags(tmp_path, lengths, ragged, remainder="drop", **fields)
    with Client(spec, device=sharding(*axes, order=(3, 0, 2, 1))) as client:
        described, batches = client.element_spec, list(client)
    assert len(batches) > 2
    for batch in batches:
        assert described["bag"].shape == ((None,) if ragged is True else batch["bag"].shape)
        assert described["bag_offsets"].shape == batch["bag_offsets"].shape
        for device in jax.devices("cpu"):
            ids, values, offsets = (
                next(s.data for s in batch[name].addressable_shards if s.device == device)
                for name in ("id", "bag", "bag_offsets")
            )
            *found, padding = (part.tolist() for part in np.split(np.asarray(values), offsets[1:]))
            assert (offsets[0], found) == (0, [lists[row] for row in np.ravel(ids)])
            assert set(padding) <= {-1}


@pytest.mark.in_process
def test_values_beyond_a_devices_share_raise_unless_their_rows_are_masked(tmp_path):
    spec, _ = bags(tmp_path, [3, 3, 3, 0, 0, 0, 0, 0, 1, 3], 16, remainder="pad")
    with Client(spec, device=sharding("data")) as client:
        with raises_code("too_long", "9 values for one device.*raise it to 18"):
            next(iter(client))
        client.reset(0, 1)
        assert next(iter(client))["bag_offsets"].tolist() == [0, 1, 4, 4, 4] + [0] * 5
    spec, _ = bags(tmp_path, [0, 0, 0, 0, 3], 12, remainder="pad")
    with Client(spec, device=sharding("data")) as client:
        assert next(iter(client))["bag_offsets"].tolist() == [0] * 5 + [0, 3, 3, 3, 3]


@pytest.mark.in_process
@pytest.mark.parametrize("name", ["bag", "bag_offsets"])
def test_half_of_a_ragged_column_cannot_be_sharded(tmp_path, name):
    with pytest.raises(SpecError, match="give them one sharding"):
        Client(bags(tmp_path, [1] * 8, 8)[0], device={name: sharding("data")})
