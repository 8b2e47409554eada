"""The store never changes the stream."""

import shutil

import numpy as np
import pytest
from order.reference import random_documents, take

from shmloader import Client, MemoryBudgetError, Mix, Pack, Spec
from support.reading import spoil, write

SMALL = {"workers": 2, "memory": "1MiB"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Over 2 MiB in any of the forms below."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for number in range(4):
        ids = np.arange(10_000) + 10_000 * number
        columns = {
            "id": ids,
            "wide": np.repeat(ids, 12).reshape(-1, 12).tolist(),
            "name": [None if n % 7 == 0 else f"row {n} " * (n % 15) for n in ids],
            "tokens": random_documents(rng, len(ids), 10**6 * number + 10),
        }
        write(folder / f"{number}.parquet", columns, row_group_size=1500)
    return folder


def twice(table):
    return table.take(np.repeat(np.arange(len(table)), 2))


def specs(data):
    shuffled = {"shuffle": True, "shuffle_window": "2MiB"}
    mix = Mix([data, data / "1.parquet"], [3, 1])
    return {
        "dense": Spec(data, 64, columns=["id", "wide"], **shuffled),
        "text": Spec(data, 64, columns=["id", "name", "tokens"], **shuffled),
        "filter": Spec(data, 64, columns=["wide"], filter=[("id", ">", 77)], lanes=4, **shuffled),
        "pack": Spec(data, 8, pack=Pack("tokens", 64, eos=1), **shuffled),
        "mix": Spec(mix, 64, columns=["wide"], steps_per_epoch=1000, **shuffled),
        "prepare": Spec(data, 64, columns=["wide", "_row"], prepare=twice, **shuffled),
    }


def sample(spec, between=lambda: None, **options):
    with Client(spec, output="numpy", **options) as client:
        found = []
        for epoch, step in ((0, 0), (0, len(client) // 2), (0, len(client) - 3)):
            client.reset(epoch, step)
            found += take(client, 6)
            between()
        return found, client.stats()["store"], client.state_dict()


@pytest.mark.parametrize("name", ["dense", "text", "filter", "pack", "mix", "prepare"])
def test_no_store_an_empty_one_a_full_one_and_a_deleted_one_give_one_stream(data, tmp_path, name):
    spec, store = specs(data)[name], tmp_path / "store"
    expected, _, state = sample(spec)
    for options in (SMALL, {"cache": "disk"}):
        batches, empty, own_state = sample(spec, store=store, **options)
        assert (batches, own_state) == (expected, state)
        assert empty["written_bytes"] > 500_000
        batches, full, _ = sample(spec, store=store, **options)
        assert batches == expected
        assert full["written_bytes"] < empty["written_bytes"] / 2
        delete = lambda: shutil.rmtree(store, ignore_errors=True)  # noqa: E731
        assert sample(spec, delete, store=store, **options)[0] == expected
        delete()


def test_windows_that_do_not_fit_need_a_store_and_write_nothing_without_one(
    data, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(MemoryBudgetError, match="store="):
        sample(specs(data)["dense"], **SMALL)
    assert not list(tmp_path.iterdir())


def test_a_state_of_many_lanes_resumes_in_the_memory_of_one_rank(data, tmp_path):
    spec = Spec(data, 64, columns=["id", "wide"], shuffle=True, shuffle_window="128KiB")
    with Client(spec, output="numpy", rank=0, world_size=32, **SMALL) as client:
        take(client, 5)
        state, following = client.state_dict(), take(client, 5)
    with Client(spec, output="numpy", **SMALL) as client:
        with pytest.raises(MemoryBudgetError, match="store=") as caught:
            client.load_state_dict(state)
        assert "shuffle_window" not in str(caught.value)
    with Client(spec, output="numpy", store=tmp_path, **SMALL) as client:
        client.load_state_dict(state)
        assert [batch["id"][:2] for batch in take(client, 5)] == [b["id"] for b in following]


def test_masked_rows_stay_masked_and_warned_of_in_the_store(data, tmp_path, caplog):
    folder = shutil.copytree(data, tmp_path / "data")
    spoil(folder / "2.parquet", 1)
    spec = Spec(folder, 4000, columns=["id"], on_error="mask")
    for _ in range(2):
        caplog.clear()
        with Client(spec, output="numpy", cache="disk", store=tmp_path / "store") as client:
            assert sum(int(batch["_mask"].sum()) for batch in client) == 40_000 - 1500
        assert "2.parquet, row group 1" in caplog.text
