"""Stopping and resuming gives the very batches that would have come."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from order.reference import plain, read_ranks, take

from shmloader import Client, Column, Spec, SpecError, StateError, StoreError
from support.data import ids, write_shards

SETTINGS = {
    "file order": {},
    "one window": {"shuffle": True},
    "windows": {"shuffle": True, "shuffle_window": 4096, "remainder": "drop"},
    "lanes": {"shuffle": True, "shuffle_window": 2048, "lanes": 4, "remainder": "pad"},
    "filter": {"shuffle": True, "shuffle_window": 4096, "filter": [("x", ">", 90)]},
    "endless": {"shuffle": True, "shuffle_window": 4096, "steps_per_epoch": 7},
    "transform": {"shuffle": True, "transform": lambda b, rng: {"id": rng.permutation(b["id"])}},
}


def numpy_client(spec, **options):
    return Client(spec, output="numpy", **options)


def train(client, epochs=2):
    """The loop of the manual, with the state after each batch."""
    for epoch in range(client.epoch, epochs):
        client.reset(epoch)
        for batch in client:
            yield plain(batch), json.dumps(client.state_dict())


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_resuming_at_every_step_of_two_epochs_equals_not_stopping(shards, settings):
    spec = Spec(shards, 120, **settings)
    with numpy_client(spec) as client:
        start, whole = json.dumps(client.state_dict()), list(train(client))
        assert len(whole) == 2 * len(client)
    for done, state in enumerate([start, *(state for _, state in whole)]):
        with numpy_client(spec) as client:
            client.load_state_dict(json.loads(state))
            assert list(train(client)) == whole[done:], done


@pytest.mark.parametrize("name", ["file order", "one window", "windows", "filter", "endless"])
def test_four_ranks_resume_as_one_three_and_eight(shards, name):
    spec = Spec(shards, 120, **{"remainder": "pad", **SETTINGS[name]})
    whole, end = read_ranks(spec, 4, 20)
    _, state = read_ranks(spec, 4, 5)
    for world_size in (1, 3, 8):
        assert read_ranks(spec, world_size, 15, state) == (whole[5:], end), world_size


def test_a_state_is_small_and_counts_delivered_batches_not_prefetched_ones(shards):
    spec = Spec([shards] * 20, 10, shuffle=True, seed=2**64 - 1, filter=[("id", "in", range(900))])
    with numpy_client(spec, prefetch=32) as client:
        take(client, 3)
        state = client.state_dict()
        assert (state["version"], state["epoch"], state["step"]) == (3, 0, 3)
        client.reset(2**40, 1)
        assert len(json.dumps(client.state_dict())) < 1024


def test_a_state_loads_after_the_data_has_moved_and_with_another_transform(tmp_path):
    spec = Spec(write_shards(tmp_path / "old"), 50, shuffle=True, shuffle_window=4096)
    whole, _ = read_ranks(spec, 1, 8)
    _, state = read_ranks(spec, 1, 3)
    moved = shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "old")
    spec = replace(spec, source=moved, transform=lambda batch: {"id": batch["id"]})
    assert ids(read_ranks(spec, 2, 5, state)[0]) == ids(whole[3:])


def test_a_state_whose_numbers_came_back_as_arrays_loads(shards):
    spec = Spec(shards, 50, shuffle=True)
    _, state = read_ranks(spec, 1, 3)
    with numpy_client(spec) as client:
        client.load_state_dict({k: np.array(v) if type(v) is int else v for k, v in state.items()})
        assert json.dumps(client.state_dict()) == json.dumps(state)


def assert_refused(spec, state, message, error=StateError, **options):
    """The client that refuses a state goes on, with the same iterator, as if nothing happened."""
    with numpy_client(spec, **options) as client:
        expected = take(client, 3)
        client.reset(0, 0)
        batches = iter(client)
        first, before = plain(next(batches)), client.state_dict()
        with pytest.raises(error, match=message):
            client.load_state_dict(state)
        assert client.state_dict() == before
        assert [first, plain(next(batches)), plain(next(batches))] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 40}, "batch_size is 40 in the state and 50 here"),
        ({"seed": 1}, "seed is 1 in the state and 0 here"),
        ({"shuffle": False}, "shuffle is False in the state and True here"),
        ({"shuffle_window": 8192}, "shuffle_window is 8192 in the state and 4096 here"),
        ({"remainder": "drop"}, "remainder is 'drop' in the state"),
        ({"steps_per_epoch": 9, "batch_size": 40}, "batch_size is 40 in the state"),
        ({"filter": [("id", ">=", 100)]}, "the filter keeps other rows"),
    ],
)
def test_a_state_from_other_settings_is_refused_with_what_differs(shards, change, message):
    spec = Spec(shards, 50, shuffle=True, shuffle_window=4096, filter=[("id", "<", 900)])
    assert_refused(spec, read_ranks(replace(spec, **change), 2, 2)[1], message)


def test_the_order_does_not_depend_on_the_columns(shards):
    spec = Spec(shards, 50, shuffle=True, shuffle_window=4096, lanes=2)
    whole, state = read_ranks(spec, 1, 8)[0], read_ranks(spec, 1, 3)[1]
    for columns in (["id"], {"id": Column("id", dtype="int64"), "row": "_row"}):
        assert ids(read_ranks(replace(spec, columns=columns), 2, 5, state)[0]) == ids(whole[3:])


def test_a_state_from_other_data_is_refused(shards, tmp_path):
    files = sorted(shards.iterdir())
    for other in (files[:-1], files[::-1], write_shards(tmp_path, row_group_size=50)):
        assert_refused(Spec(shards, 50), read_ranks(Spec(other, 50), 1, 2)[1], "the data differs")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: {**state, "version": 4}, "version 4.*upgrade"),
        (json.dumps, "not a str"),
        (lambda state: None, "not a NoneType"),
        (lambda state: {}, "malformed: version"),
        (lambda state: {k: v for k, v in state.items() if k != "data"}, "lacks data"),
        (lambda state: {**state, "epoch": -1}, "malformed: epoch"),
        (lambda state: {**state, "epoch": 2**63 - 1}, "malformed: epoch"),
        (lambda state: {**state, "step": 20}, "malformed: step"),
        (lambda state: {**state, "step": "3"}, "malformed: step"),
        (lambda state: {**state, "step": True}, "malformed: step"),
        (lambda state: {**state, "lanes": 7}, "lanes=7 does not divide"),
        (lambda state: {**state, "seed": np.arange(3)}, "seed is array"),
    ],
)
def test_a_malformed_or_newer_state_is_refused(shards, damage, message):
    spec = Spec(shards, 50, shuffle=True)
    assert_refused(spec, damage(read_ranks(spec, 1, 2)[1]), message)


def test_a_state_whose_lanes_fit_neither_memory_nor_the_store_leaves_the_client_as_it_was(tmp_path):
    source = write_shards(tmp_path, [2_000_000], row_group_size=10_000)
    spec = Spec(source, 64, shuffle=True, shuffle_window="1MiB")
    with numpy_client(spec, rank=0, world_size=64) as client:
        state = client.state_dict()
    small = {"memory": "16MiB", "store_size": "1MiB", "workers": 1}
    assert_refused(spec, state, "store_size", StoreError, **small)


def test_a_loaded_state_brings_its_own_lanes(shards, caplog):
    spec = Spec(shards, 40, shuffle=True, lanes=4)
    whole, _ = read_ranks(spec, 1, 6)
    _, state = read_ranks(spec, 1, 2)
    assert read_ranks(replace(spec, lanes=5), 1, 4, state)[0] == whole[2:]
    assert "lanes=4 replaces lanes=5" in caplog.text


def test_a_world_that_cannot_split_the_batch_is_told_sizes_that_would_work(shards):
    with pytest.raises(SpecError, match="7 ranks; use batch_size=119 or 126"):
        numpy_client(Spec(shards, 120), rank=0, world_size=7)


@pytest.fixture(scope="module")
def many_windows(tmp_path_factory):
    source = write_shards(tmp_path_factory.mktemp("windows"), [256_000], row_group_size=500)
    return Spec(source, 800, shuffle=True, shuffle_window=96_000, remainder="drop")


def test_resuming_late_in_an_epoch_decodes_only_a_few_windows(many_windows):
    with numpy_client(many_windows, prefetch=1) as client:
        before = client.stats()["decoded_bytes"]
        client.load_state_dict({**client.state_dict(), "epoch": 5, "step": len(client) * 9 // 10})
        take(client, 1)
        assert 0 < client.stats()["decoded_bytes"] - before < 12 * 96_000  # Of 64 windows.


def test_a_rank_decodes_about_its_own_share(many_windows):
    with numpy_client(many_windows, rank=3, world_size=4, prefetch=1) as client:
        before = client.stats()["decoded_bytes"]
        assert len(ids(client)) == 64_000
        assert client.stats()["decoded_bytes"] - before < 1.3 * 64_000 * 24
