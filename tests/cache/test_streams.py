"""The store never changes the stream."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from order.reference import random_documents, take

from shmloader import Client, Mix, Pack, Spec
from shmloader.cache.keys import key_of
from shmloader.cache.store import Store
from shmloader.workers.storage.cache import Cache, Made
from support.reading import spoil, write
from support.stores import entries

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
        assert options is SMALL or full["written_bytes"] < empty["written_bytes"] / 2
        delete = lambda: shutil.rmtree(store, ignore_errors=True)  # noqa: E731
        assert sample(spec, delete, store=store, **options)[0] == expected
        delete()


def bytes_in_use(store, pids):
    """Of the store's files, and of those that are deleted but that a worker still maps."""
    sizes = {}
    for pid in pids:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if str(store) in line and line.split()[2] == "00000000":
                start, stop = (int(address, 16) for address in line.split()[0].split("-"))
                sizes[line.split()[4]] = stop - start
    for path in store.glob("*/entries/*/*"):
        with contextlib.suppress(FileNotFoundError):
            sizes[str(path.stat().st_ino)] = path.stat().st_size
    return sum(sizes.values())


@pytest.mark.parametrize("windows", [5, 15])
def test_by_default_windows_pass_through_a_store_that_holds_three_at_most(
    tmp_path, monkeypatch, windows
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    window, store, rows = 4 << 20, tmp_path / "shmloader", windows * 4096
    wide = pa.FixedSizeListArray.from_arrays(np.repeat(np.arange(rows), 127), 127)
    path = write(tmp_path / "a.parquet", {"id": np.arange(rows), "x": wide}, row_group_size=256)
    spec, found, peak = Spec(path, 128, shuffle=True, shuffle_window=window), [], 0
    with Client(spec, output="numpy") as client:
        expected = [batch["id"].tolist() for batch in client]
    assert not store.exists()
    with Client(spec, output="numpy", workers=2, memory="2MiB") as client:
        for step, batch in enumerate(client):
            assert (batch["x"] == batch["id"][:, None]).all()
            found.append(batch["id"].tolist())
            if step % 4 == 0:
                peak = max(peak, bytes_in_use(store, client.stats()["worker_pids"]))
        assert client.stats()["store"]["written_bytes"] < 1.1 * (windows + 1) * window
    assert found == expected
    # More than one window shows that the next is decoded early.
    # Each of a window's 136 blocks ends with part of a page of content, and one of checksums.
    assert 1.5 * window < peak < 3 * (window + 136 * 2 * 4096)
    assert entries(store) == []


def test_a_window_stays_until_its_last_client_leaves_and_a_killed_ones_until_the_next(tmp_path):
    first, second, key = Store(tmp_path), Store(tmp_path), key_of(1)
    for store in (first, second):
        store.hold("window", [key], is_transient=True)
    Cache(first.settings).put(key, Made(b"block"))
    first.release()
    first.folder.sweep()
    assert entries(tmp_path)
    del second, store  # As if it was killed.
    assert entries(tmp_path)
    first.folder.sweep()
    assert not entries(tmp_path)


def test_a_state_of_many_lanes_resumes_in_the_memory_of_one_rank(data):
    spec = Spec(data, 64, columns=["id", "wide"], shuffle=True, shuffle_window="128KiB")
    with Client(spec, output="numpy", rank=0, world_size=32, **SMALL) as client:
        take(client, 5)
        state, following = client.state_dict(), take(client, 5)
    with Client(spec, output="numpy", **SMALL) as client:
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
