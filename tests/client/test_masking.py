"""`on_error="mask"` beside ranks, lanes, transforms, states, mixes, packing and a small budget."""

import itertools

import numpy as np
import pytest

from shmloader import Client, Mix, Pack, Spec
from support.data import assert_whole, ids, write_shards
from support.reading import spoil, write

GOOD = [row for row in range(600) if not 250 <= row < 300]


@pytest.fixture
def damaged(tmp_path):
    folder = write_shards(tmp_path / "damaged", (200, 400), row_group_size=50)
    spoil(folder / "part-1.parquet", 1)
    return folder


def read(spec, count=None, **options):
    with Client(spec, output="numpy", **options) as client:
        return list(itertools.islice(client.repeat(), count or len(client)))


def plain(batches):
    return [(batch["id"].tolist(), batch["_mask"].tolist()) for batch in batches]


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_and_lanes_get_every_good_row_once(damaged, shuffle):
    spec = Spec(damaged, 24, shuffle=shuffle, shuffle_window=4096, lanes=3, on_error="mask")
    parts = [read(spec, rank=rank, world_size=2) for rank in range(2)]
    joined = [
        {name: np.concatenate([first[name], second[name]]) for name in first}
        for first, second in zip(*parts, strict=True)
    ]
    assert plain(joined) == plain(read(spec))
    assert sorted(ids(joined)) == GOOD
    for batch in joined:
        assert_whole(batch)


def test_a_transform_sees_the_mask_and_cannot_lose_it(damaged):
    def keep(batch):
        return {"id": batch["id"], "seen": batch["_mask"]}

    batches = read(Spec(damaged, 64, transform=keep, remainder="pad", on_error="mask"))
    assert ids(batches) == GOOD
    assert all((batch["seen"] == batch["_mask"]).all() for batch in batches)


def test_the_stream_is_the_same_after_a_load_and_under_a_small_budget(damaged):
    spec = Spec(damaged, 40, shuffle=True, shuffle_window=4096, on_error="mask")
    whole = plain(read(spec))
    assert plain(read(spec, memory="64KiB", workers=1)) == whole
    with Client(spec, output="numpy") as first, Client(spec, output="numpy") as second:
        first.reset(0, 7)
        second.load_state_dict(first.state_dict())
        assert plain(second) == whole[7:]


def test_a_mix_masks_the_rows_of_its_damaged_source_alone(damaged, tmp_path):
    write(tmp_path / "other" / "a", {"id": np.arange(1000, 1600, dtype=np.int32)})
    mix = Mix([damaged, tmp_path / "other"], [1, 1])
    spec = Spec(mix, 40, columns=["id"], shuffle=True, steps_per_epoch=30, on_error="mask")
    assert sorted(ids(read(spec))) == [*GOOD, *range(1000, 1600)]


def test_packing_leaves_out_the_documents_that_cannot_be_counted(tmp_path):
    path = write(tmp_path / "a", {"t": [[n] * 3 for n in range(1, 31)]}, row_group_size=10)
    spoil(path, 1)
    batches = read(Spec(path, 2, pack=Pack("t", 5), on_error="mask"))
    kept = [*range(1, 11), *range(21, 31)]
    assert np.concatenate([b["t"].ravel() for b in batches]).tolist() == np.repeat(kept, 3).tolist()
    assert all(batch["_mask"].all() for batch in batches)
