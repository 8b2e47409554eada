"""`shuffle="global"` against a plain reference, from shared memory and from the store."""

import itertools
import json

import numpy as np
import pytest
from order import global_reference as reference
from order.reference import (
    epoch_batches,
    join,
    packed_row,
    random_documents,
    read_ranks,
    take,
    write_documents,
)

from shmloader import Client, Mix, Pack, Spec, SpecError, StateError
from support.data import assert_whole, ids, write_shards
from support.reading import read, spoil, write

ROWS = list(range(1000))


def flat(batches, name="id"):
    return [row for batch in batches for row in batch[name]]


@pytest.mark.parametrize("seed", range(8))
def test_any_ranks_batch_size_columns_and_resume_point_give_the_references_rows(shards, seed):
    rng = np.random.default_rng(seed)
    worlds = rng.choice([1, 2, 3, 4], 2).tolist()
    size, remainder = 12 * int(rng.integers(2, 30)), ["drop", "pad"][seed % 2]
    kept = [n for n in ROWS if seed % 3 or not 100 <= n < 170]
    fields = {"shuffle": "global", "seed": seed, "remainder": remainder}
    fields["filter"] = None if seed % 3 else [[("id", "<", 100)], [("id", ">=", 170)]]
    expected = [
        batch
        for turn in range(4)
        for batch in epoch_batches(reference.one_pass(kept, seed, turn), size, 1, remainder)
    ]
    stop = int(rng.integers(1, len(expected) - 3))
    spec = Spec(shards, size, columns=["id"], **fields)
    before, state = read_ranks(spec, worlds[0], stop)
    other = Spec(shards, size, columns=["x", "_file", "id"], shuffle_window=500, **fields)
    after, _ = read_ranks(other, worlds[1], 3, state)
    for batch, wanted in zip(before + after, expected, strict=False):
        assert list(zip(batch["id"], batch.get("_mask", [True] * size), strict=True)) == wanted
    assert all(batch["x"] == [n / 2 for n in batch["id"]] for batch in after)
    assert state["version"] == 3 and len(json.dumps(state)) < 1024


def test_files_and_row_groups_have_no_say(tmp_path):
    folder = write_shards(tmp_path, [1000], row_group_size=333)
    assert read(folder, 77, shuffle="global")["id"] == reference.one_pass(ROWS, 0, 0)


def test_a_mix_draws_each_sources_passes_by_quota_and_seeks_at_once(shards):
    spec = Spec(
        Mix([shards, shards / "part-1.parquet"], [5, 2]), 28, shuffle="global", steps_per_epoch=9
    )
    streams = [reference.passes(ROWS, 0), reference.passes([100, 101, 102], 0, source=1)]
    expected = reference.in_batches(streams, [5, 2], 28, 60)
    assert flat(read_ranks(spec, 4, 60)[0]) == expected
    with Client(spec, output="numpy") as client:
        client.reset(0, 50 * 10**12)
        far = [n for n in flat(take(client, 1)) if n not in (100, 101, 102)]
    assert far[:10] == reference.one_pass(ROWS, 0, 10**12)[:10]


@pytest.mark.parametrize(("length", "eos", "world_size"), [(7, 1, 1), (300, None, 2), (1000, 1, 4)])
def test_packed_rows_are_cut_in_file_order_and_then_shuffled(tmp_path, length, eos, world_size):
    documents = random_documents(np.random.default_rng(length), 700)
    path = write_documents(tmp_path / "a.parquet", documents, row_group_size=90)
    tokens = join(documents, eos)
    rows = [packed_row(tokens[n : n + length], length, 3) for n in range(0, len(tokens), length)]
    pack = Pack("tokens", length, eos=eos, pad=3)
    spec = Spec(path, 4, pack=pack, shuffle="global", seed=5, steps_per_epoch=3)
    batches, _ = read_ranks(spec, world_size, len(rows) // 2 + 1)
    expected = list(itertools.islice(reference.passes(rows, 5), 4 * len(batches)))
    for name in rows[0]:
        assert flat(batches, name) == [row[name] for row in expected]
    finite = read(path, 64, pack=pack, shuffle="global", seed=5)
    assert finite["tokens"] == [row["tokens"] for row in expected[: len(rows)]]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    for first in range(0, 20_000, 5000):
        numbers = np.arange(first, first + 5000)
        columns = {"id": numbers, "name": [f"row {n} " * (n % 30) for n in numbers]}
        columns["tokens"] = [[n] * (n % 50) for n in numbers]
        write(folder / f"{first}.parquet", columns, row_group_size=700)
    return folder


@pytest.mark.parametrize(
    "fields", [{}, {"pack": Pack("tokens", 50, eos=0)}], ids=["rows", "packed"]
)
def test_data_beyond_memory_goes_through_the_store_and_other_data_does_not(
    large, tmp_path, monkeypatch, caplog, fields
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    spec = Spec(large, 100, shuffle="global", **fields)
    with Client(spec, output="numpy") as client:
        expected = [take(client, 3), client.reset(7, 50), take(client, 3)]
    assert not list(tmp_path.iterdir()) and not caplog.text
    with Client(spec, output="numpy", workers=2, memory="1MiB") as client:
        written = client.stats()["store"]["written_bytes"]
        assert written > 3 << 20 and str(tmp_path / "shmloader") in caplog.text
        assert [take(client, 3), client.reset(7, 50), take(client, 3)] == expected
        assert client.stats()["store"]["written_bytes"] == written


def test_a_rank_reads_only_its_own_rows_from_the_store(large, tmp_path):
    spec = Spec(large, 4000, columns=["id", "name"], shuffle="global")
    options = {"output": "numpy", "workers": 2, "memory": "1MiB", "store": tmp_path, "prefetch": 0}
    read_bytes = []
    for world_size in (4, 32):
        with Client(spec, rank=1, world_size=world_size, **options) as client:
            before = client.stats()["store"]["read_bytes"]
            assert len(list(client)) == 5
            read_bytes.append(client.stats()["store"]["read_bytes"] - before)
    assert 7 < read_bytes[0] / read_bytes[1] < 9


def test_corrupt_rows_are_masked_in_their_places(tmp_path):
    folder = write_shards(tmp_path, [1000])
    spoil(folder / "part-0.parquet", 2)
    found = read(folder, shuffle="global", on_error="mask")
    expected = reference.one_pass(ROWS, 0, 0)
    assert found["_mask"] == [not 128 <= n < 192 for n in expected]
    assert found["id"] == [0 if 128 <= n < 192 else n for n in expected]


def test_a_transform_and_a_sharding_get_the_same_rows(shards):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    by_rows = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    spec = Spec(shards, 40, shuffle="global", transform=lambda batch: dict(batch))
    with Client(spec, device=by_rows) as client:
        batches = list(client)
    assert ids(batches) == reference.one_pass(ROWS, 0, 0)
    assert_whole(batches[0])


def test_a_state_of_one_shuffle_is_refused_by_the_other(shards):
    specs = [Spec(shards, 10, shuffle=True), Spec(shards, 10, shuffle="global")]
    for saved, loading in (specs, specs[::-1]):
        with pytest.raises(StateError, match="shuffle is"):
            read_ranks(loading, 1, 1, read_ranks(saved, 1, 1)[1])


def test_lanes_and_other_words_are_refused(shards):
    with pytest.raises(SpecError, match="leave lanes out"):
        Spec(shards, 8, shuffle="global", lanes=2)
    with pytest.raises(SpecError, match='"global"'):
        Spec(shards, 8, shuffle="Global")
