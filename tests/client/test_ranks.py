"""Ranks get equal batch counts and disjoint rows, whatever the files look like."""

import os

import pytest
from order.reference import epoch_batches, plain, read_ranks

from shmloader import Client, Spec, SpecError
from support.data import assert_whole, ids, write_shards
from support.processes import run_script
from support.reading import spoil

LAYOUTS = {
    "skewed files": ([700, 1, 0, 2, 30], 700, None),
    "fewer row groups than ranks": ([203], 1000, None),
    "less than a batch": ([3], 64, None),
    "a filter that empties most files": ([100, 300, 100], 32, [("id", "<", 131)]),
}


@pytest.mark.parametrize("remainder", ["drop", "pad"])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_ranks_get_equal_batches_of_disjoint_rows(tmp_path, layout, shuffle, remainder):
    sizes, group, condition = layout
    source, total = write_shards(tmp_path, sizes, group), 131 if condition else sum(sizes)
    spec = Spec(
        source, 20, shuffle=shuffle, shuffle_window=2048, filter=condition, remainder=remainder
    )
    steps, seen = total // 20 + (remainder == "pad"), []
    for rank in range(4):
        with Client(spec, output="numpy", rank=rank, world_size=4) as client:
            batches = list(client)
            assert len(client) == steps
        assert [len(batch["id"]) for batch in batches] == [5] * steps
        for batch in batches:
            assert_whole(batch)
        seen += ids(batches)
    assert len(set(seen)) == len(seen) == min(total, steps * 20)
    assert set(seen) <= set(range(total))


@pytest.mark.parametrize("remainder", ["keep", "drop", "pad"])
@pytest.mark.parametrize("lanes", [1, 3, 16])
def test_the_last_batch_takes_each_lanes_last_rows_on_any_ranks(shards, lanes, remainder):
    expected = epoch_batches(range(1000), 48, lanes, remainder)
    spec = Spec(shards, 48, lanes=lanes, remainder=remainder)
    for world_size in (1, 4):
        batches, state = read_ranks(spec, world_size, len(expected))
        found = [list(zip(b["id"], b.get("_mask", [True] * 48), strict=False)) for b in batches]
        assert found == expected
        assert (state["epoch"], state["step"]) == (1, 0)


def test_a_kept_remainder_that_ranks_cannot_split_is_refused_at_once(shards):
    with pytest.raises(SpecError, match=r'40 rows.*3 ranks.*"drop" or "pad"'):
        Client(Spec(shards, 48), output="numpy", rank=0, world_size=3)


def test_lanes_default_to_the_ranks_when_shuffled_and_can_be_fixed(shards):
    assert read_ranks(Spec(shards, 40), 4, 1)[1]["lanes"] == 1
    assert read_ranks(Spec(shards, 40, shuffle=True), 4, 1)[1]["lanes"] == 4
    spec = Spec(shards, 40, shuffle=True, shuffle_window=2048, lanes=4)
    assert read_ranks(spec, 1, 30) == read_ranks(spec, 5, 30)


def test_each_rank_and_step_gets_its_own_random_numbers(shards):
    spec = Spec(shards, 8, transform=lambda batch, rng: {"noise": rng.random(len(batch["id"]))})
    batches, _ = read_ranks(spec, 4, 3)
    assert len({value for batch in batches for value in batch["noise"]}) == 24


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ({"rank": 2, "world_size": 2}, "rank=2 must be below world_size=2"),
        ({"rank": 1}, "give both"),
        ({"world_size": 2}, "needs a rank"),
        ({"rank": -1, "world_size": 2}, "rank"),
        ({"rank": 0, "world_size": 0}, "world_size"),
        ({"rank": "0", "world_size": 2}, "rank"),
    ],
)
def test_impossible_ranks_are_refused(shards, ranks, message):
    with pytest.raises(SpecError, match=message):
        Client(Spec(shards, 8), output="numpy", **ranks)


def test_checking_ranks_passes_alone_and_needs_a_process_group_among_several(shards):
    with Client(Spec(shards, 8), output="numpy") as client:
        client.check_ranks()
        assert plain(next(iter(client)))["id"] == list(range(8))
    with (
        Client(Spec(shards, 8), output="numpy", rank=0, world_size=2) as client,
        pytest.raises(SpecError, match="compare state_dict"),
    ):
        client.check_ranks()


def test_with_a_lane_for_each_rank_an_unshuffled_rank_reads_only_its_share(tmp_path):
    source = write_shards(tmp_path, [100] * 4)
    spoil(source / "part-3.parquet", 0)
    spec = Spec(source, 40, lanes="ranks", remainder="pad")
    with Client(spec, output="numpy", rank=1, world_size=4) as client:
        assert ids(client) == [*range(100, 200)]
        assert client.state_dict()["lanes"] == 4
    with pytest.raises(SpecError, match='lanes must be an integer, or "ranks"'):
        Spec(source, 40, lanes="rank")


def test_without_a_group_torchruns_variables_are_the_rank(shards, monkeypatch):
    spec = Spec(shards, 8, shuffle=True)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "3")
    for given, meant in (({}, (3, 4)), ({"world_size": 1}, (0, 1)), ({"rank": 1}, (1, 4))):
        with (
            Client(spec, output="numpy", **given) as client,
            Client(spec, output="numpy", rank=meant[0], world_size=meant[1]) as told,
        ):
            assert ids(client) == ids(told)
    monkeypatch.setenv("RANK", "4")
    with pytest.raises(SpecError, match="RANK=4 is not below"):
        Client(spec, output="numpy")


@pytest.mark.parametrize(
    "name", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
)
def test_several_tasks_without_a_group_must_be_given_their_ranks(shards, monkeypatch, name):
    monkeypatch.setenv(name, "4")
    with Client(Spec(shards, 500), output="numpy") as client:  # The group may yet be started.
        with pytest.raises(SpecError, match=f"{name}=4 .* give rank and world_size"):
            next(iter(client))
        monkeypatch.setenv(name, "1")
        assert len(ids(client)) == 1000
    monkeypatch.setenv(name, "4")
    with Client(Spec(shards, 500), output="numpy", rank=0, world_size=1) as client:
        assert len(ids(client)) == 1000


def test_a_batch_script_is_one_task_however_many_slurm_has_allotted(shards, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    with Client(Spec(shards, 500), output="numpy") as client:
        assert len(ids(client)) == 1000


def test_the_hosts_of_a_pod_are_found_when_the_first_batch_starts_the_backend(shards, tmp_path):
    script = """
        import sys, jax, shmloader
        from jax._src import xla_bridge

        jax.process_index, jax.process_count = (lambda: 1), (lambda: 2)
        client = shmloader.Client(shmloader.Spec(sys.argv[1], 4))
        assert client.element_spec and not xla_bridge.backends_are_initialized()
        print(next(iter(client))["id"].tolist())
    """
    assert run_script(tmp_path, script, shards).stdout == "[2, 3]\n"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="It needs a CPU to be kept from")
def test_a_binding_to_one_core_gets_one_warning(shards, tmp_path):
    script = """
        import os, sys, shmloader
        from shmloader.system import limits

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.cpu_count, limits._cgroups = (lambda: 64), (lambda *_: [])
        for _ in range(2):
            shmloader.Client(shmloader.Spec(sys.argv[1], 50), output="numpy")
    """
    assert run_script(tmp_path, script, shards).stderr.count("bound to one core") == 1
