"""The stream depends on the Spec, the data and the position, and on nothing else."""

import pyarrow as pa
import pytest

import shmloader
from shmloader import Client, Spec
from support.data import assert_whole, ids, table, write_shards
from support.processes import wait_until

SHUFFLED = {"shuffle": True, "shuffle_window": 6000}


def epochs(spec, count=2, **options):
    with Client(spec, output="numpy", **options) as client:
        return [ids(client) for _ in range(count)]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, SHUFFLED, {**SHUFFLED, "lanes": 4}])
@pytest.mark.parametrize("batch_size", [4, 48, 1000, 4096])
def test_each_row_comes_once_an_epoch_over_uneven_shards(shards, batch_size, options):
    with Client(Spec(shards, batch_size, **options), output="numpy") as client:
        for _ in range(2):
            batches = list(client)
            assert len(batches) == len(client) == -(-1000 // batch_size)
            assert all(len(batch["id"]) == batch_size for batch in batches[:-1])
            assert sorted(ids(batches)) == list(range(1000))
            for batch in batches:
                assert_whole(batch)


def test_unshuffled_is_file_order(shards):
    assert epochs(Spec(shards, 32)) == [list(range(1000))] * 2


def test_each_epoch_and_each_seed_has_its_own_order(shards):
    orders = epochs(Spec(shards, 32, **SHUFFLED)) + epochs(Spec(shards, 32, seed=1, **SHUFFLED))
    assert len({tuple(order) for order in orders}) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 1},
        {"workers": 3},
        {"memory": "160KiB"},
        {"cache": True},
        {"prefetch": 0},
        {"prefetch": 1},
        {"prefetch": 200},
    ],
    ids=str,
)
def test_the_clients_settings_do_not_change_the_stream(shards, options):
    for spec in (Spec(shards, 32), Spec(shards, 32, **SHUFFLED)):
        assert epochs(spec, **options) == epochs(spec)


def test_arrow_and_parquet_shards_give_the_same_batches(shards, tmp_path):
    with pa.ipc.new_file(tmp_path / "all.arrow", table(0, 0).schema) as writer:
        writer.write_table(table(0, 1000), max_chunksize=90)
    assert epochs(Spec(tmp_path, 32, shuffle=True)) == epochs(Spec(shards, 32, shuffle=True))


def test_a_window_large_enough_to_share_its_shuffle_is_whole(tmp_path):
    write_shards(tmp_path, [40_000, 30_000], row_group_size=9_000)
    with Client(
        Spec(tmp_path, 1024, shuffle=True, shuffle_window="1MiB"), output="numpy"
    ) as client:
        batches = list(client)
    assert sorted(ids(batches)) == list(range(70_000)) != ids(batches)
    for batch in batches:
        assert_whole(batch)


def test_remainders_are_kept_dropped_or_padded(shards):
    last = {}
    for remainder in ("keep", "drop", "pad"):
        with Client(Spec(shards, 48, remainder=remainder), output="numpy") as client:
            last[remainder] = list(client)[-1]
    assert last["keep"]["id"].tolist() == list(range(960, 1000))
    assert last["drop"]["id"].tolist() == list(range(912, 960))
    assert last["pad"]["id"].tolist() == list(range(960, 1000)) + [999] * 8
    assert last["pad"]["_mask"].tolist() == [True] * 40 + [False] * 8
    assert_whole(last["pad"])


def test_prefetch_runs_on_across_the_epoch_boundary(shards, tmp_path):
    def note(batch):
        with open(tmp_path / "made", "a") as file:
            file.write("x")
        return batch

    with Client(Spec(shards, 250, transform=note), output="numpy", prefetch=3) as client:
        assert len(list(client)) == 4
        wait_until(lambda: len((tmp_path / "made").read_text()) == 4 + 3)
        assert (client.epoch, client.step) == (1, 0)


def test_the_cache_spares_later_epochs_their_decoding(tmp_path):
    write_shards(tmp_path, [20_000] * 2, row_group_size=500)
    spec, decoded = Spec(tmp_path, 100, shuffle=True, shuffle_window=50_000), {}
    for cache in (False, True):
        with Client(spec, output="numpy", cache=cache, prefetch=2) as client:
            list(client)
            before = client.stats()["decoded_bytes"]
            list(client)
            decoded[cache] = client.stats()["decoded_bytes"] - before
    assert decoded[True] == 0
    assert decoded[False] > 0.7 * 40_000 * 24


def test_stats_count_what_was_delivered(shards):
    with Client(Spec(shards, 48), output="numpy") as client:
        list(client)
        stats = client.stats()
    assert (stats["batches"], stats["rows"], stats["leases"]) == (21, 1000, 0)
    assert stats["wait_seconds"] > 0 < stats["slots"]
    assert 0 < stats["shared_bytes"] <= stats["memory"]
    assert stats["supervisor_pid"] not in stats["worker_pids"] != []


def test_a_budget_too_small_says_what_is_needed_and_that_much_works(tmp_path):
    write_shards(tmp_path, [50_000] * 4, row_group_size=5_000)
    spec = Spec(tmp_path, 50_000, shuffle=True, shuffle_window="1MiB")
    with pytest.raises(shmloader.MemoryBudgetError, match="batch_size") as caught:
        Client(spec, output="numpy", memory="256KiB")
    needed = int(str(caught.value).split()[0])
    assert epochs(spec, memory=needed) == epochs(spec)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "tf"}, "'jax', 'numpy', 'torch', not 'tf'"),
        ({"workers": -1}, "workers must be an integer of at least 0, not -1"),
        ({"memory": "lots"}, "512MiB.*'lots'"),
        ({"worker_memory": -1}, "worker_memory.*-1"),
        ({"prefetch": -1}, "prefetch.*-1"),
        ({"timeout": 0}, "timeout.*0"),
        ({"cache": "yes"}, "cache.*'yes'"),
        ({"rank": 2, "world_size": 2}, "rank=2 must be below world_size=2"),
        ({"address": 5}, "address.*5"),
        ({"device": "gpu"}, "jax.Device.*'gpu'"),
        ({"output": "numpy", "device": "cpu"}, "no meaning"),
        ({"storage_options": "key"}, "storage_options must be a dict"),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named_with_its_value(shards, options, message):
    with pytest.raises(shmloader.SpecError, match=message):
        Client(Spec(shards, 32), **options)


def test_a_client_takes_a_dict_of_fields(shards):
    assert epochs({"source": shards, "batch_size": 32}) == epochs(Spec(shards, 32))
