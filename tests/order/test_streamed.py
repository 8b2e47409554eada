"""How a pass of a streamed source is laid out on its input."""

import numpy as np
import pytest

from shmloader.order.sampler import Settings
from shmloader.order.streamed import Cursor, Cutting, sections_of, segments_of

MIB = 1 << 20


def settings(lanes):
    return Settings(lanes, lanes, shuffle=True, seed=3, steps_per_epoch=1)


def sizes_of(kind, count):
    rng = np.random.default_rng(count)
    spread = {"equal": 0, "alike": 0.2, "wild": 2}[kind]
    return (100 * MIB * rng.lognormal(0, spread, count)).astype(np.int64)


@pytest.mark.parametrize("kind", ["equal", "alike", "wild"])
@pytest.mark.parametrize(("count", "lanes"), [(1, 4), (12, 8), (16, 8), (1000, 6), (3000, 1)])
def test_teams_get_each_file_once_and_about_equal_shares(kind, count, lanes):
    sizes = sizes_of(kind, count)
    dealt = [sections_of(sizes, settings(lanes), 0, 5, lane, 1) for lane in range(lanes)]
    teams = {each.team: np.concatenate(each.lists) for each in dealt}
    assert sorted(np.concatenate(list(teams.values()))) == list(range(count))
    assert len({(each.team, each.member) for each in dealt}) == lanes == len(teams) * dealt[0].lanes
    for files in teams.values():
        assert sizes[files].sum() * len(teams) == pytest.approx(sizes.sum(), rel=0.15)
    if kind != "wild" and count >= 1000:
        assert dealt[0].lanes == 1


def test_a_section_and_its_segments_come_from_all_over_the_source():
    files = sections_of(sizes_of("alike", 100_000), settings(1024), 0, 0, 777, 1)
    assert files.lanes == 1
    for section in files.lists:
        assert 32 <= len(section) <= 80
        assert len(set(section * 8 // 100_000)) == 8
    inputs = segments_of(np.full(4000, MIB), settings(1024), 0, Cursor(), files)
    assert sorted(np.concatenate(inputs.lists)) == list(range(4000))
    for segment in inputs.lists:
        assert len(set(segment // 100)) == len(segment) == 40


def cut_shards(count, shard_bytes, *, has_heads=True):
    """Of converted files with rows of 1 KiB: each input's place in KiB, its bytes, and its kind."""
    cutting = Cutting.of(np.full(count, shard_bytes // 3), None, 0)._replace(has_heads=has_heads)
    rows, found = shard_bytes >> 10, []
    for file in range(count):
        cuts = cutting.cut([rows], [shard_bytes], None, b"%d" % file, is_sampled=not file)
        found += [(file * rows + a, (b - a) << 10, is_head) for [(_, a, b)], is_head in cuts]
    return np.array(found).T


@pytest.mark.parametrize(("lanes", "places"), [(1, 128), (4, 32)])
@pytest.mark.parametrize(("count", "shard_bytes"), [(16, 4 * MIB), (640, MIB // 8), (900, 8 * MIB)])
def test_the_first_segments_grow_on_all_their_places(count, shard_bytes, lanes, places):
    starts, sizes, is_head = cut_shards(count, shard_bytes)
    assert (starts << 10).tolist() == [0, *np.cumsum(sizes)[:-1]]
    files = sections_of(np.full(1, MIB), settings(lanes), 0, 0, 0, 1)
    dealt = [
        segments_of(sizes, settings(lanes), 0, Cursor(), files._replace(member=lane), is_head)
        for lane in range(lanes)
    ]
    taken = np.concatenate([each for own in dealt for each in own.lists])
    assert sorted(taken) == list(range(len(sizes)))
    for own in dealt:
        segment_bytes = np.array([sizes[each].sum() for each in own.lists])
        assert segment_bytes[0] < (MIB if count * shard_bytes < 100 * MIB else 4 * MIB)
        assert (segment_bytes[1:] < 16 * segment_bytes[:-1]).all()
        for each in own.lists:
            assert len(each) >= places
            assert len(set(starts[each] * 8 // (starts[-1] + 1))) == 8


def test_one_of_many_lanes_begins_with_the_heads_of_a_short_round():
    cutting = Cutting.of(np.full(320, 4 * MIB), None, 0)
    cuts = cutting.cut([80], [80 << 10], None, b"", is_sampled=False) * 40
    sizes, is_head = np.array([((b - a) << 10, is_head) for [(_, a, b)], is_head in cuts]).T
    files = sections_of(np.full(320, MIB), settings(8), 0, 0, 0, 1)
    lists = segments_of(sizes, settings(8), 0, Cursor(), files, is_head).lists
    assert [sizes[each].sum() >> 10 for each in lists] == [40 * 20, 40 * 60]


def test_files_that_no_run_begins_with_have_no_heads():
    assert not cut_shards(4, 8 * MIB, has_heads=False)[2].any()


def test_the_first_segments_are_a_stored_format():
    starts, sizes, is_head = cut_shards(16, 4 * MIB)
    files = sections_of(np.full(16, MIB), settings(1), 0, 0, 0, 1)
    lists = segments_of(sizes, settings(1), 0, Cursor(), files, is_head).lists
    assert [(len(each), starts[each[:3]].tolist()) for each in lists] == [
        (160, [128, 384, 896]),
        (160, [132, 388, 900]),
        (253, [256, 416, 1024]),
        (240, [160, 640, 644]),
        (229, [0, 512, 768]),
    ]


def test_the_layout_is_a_stored_format():
    files = sections_of(sizes_of("equal", 400), settings(4), 1, 2, 3, 1)
    inputs = segments_of(np.full(200, MIB), settings(4), 1, Cursor(9, 9, 2, 1), files)
    assert [each[:4].tolist() for each in files.lists] == [
        [4, 19, 25, 44],
        [0, 12, 29, 37],
        [11, 21, 35, 43],
    ]
    assert [each[:3].tolist() for each in inputs.lists] == [
        [4, 9, 13],
        [1, 6, 12],
        [0, 7, 10],
        [3, 8, 14],
        [2, 5, 11],
    ]
