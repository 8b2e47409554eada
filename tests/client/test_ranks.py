"""Ranks get equal batch counts and disjoint rows, whatever the files look like."""

import pytest
from plan.reference import epoch_batches, plain, read_ranks

from shmloader import Client, Spec, SpecError
from support.data import assert_whole, ids, write_shards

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
