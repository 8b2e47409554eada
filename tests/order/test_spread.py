"""The windows of `shuffle=True`, on row numbers alone."""

import numpy as np
import pytest

from shmloader.order.batches import Epochs
from shmloader.order.groups import Groups, GroupWindows, RowMap
from shmloader.order.indices import BLOCK_SHIFT, starts_of
from shmloader.order.manifest import cut_groups
from shmloader.order.sampler import Settings
from shmloader.order.windows import window_sampler

MIB = 1 << 20


def windows_by_lane(sizes, lanes, epoch=0, **settings):
    """The row ranges of each window, for ranges of these sizes with a row in each KiB."""
    manifest = cut_groups(sizes >> 10, sizes, 1 << 40)
    settings = Settings(lanes, lanes, shuffle=True, remainder="drop", **settings)
    source = window_sampler(manifest, settings, 0)
    steps = Epochs(source, settings).steps
    return [
        [source.window(each.window).ranges for each in source.slices(lane, 0, steps, epoch)]
        for lane in range(lanes)
    ]


@pytest.mark.parametrize("lanes", [1, 2, 3, 8, 64])
@pytest.mark.parametrize(("count", "size"), [(6144, 64 * MIB), (9000, MIB), (40_000, MIB // 8)])
def test_a_window_has_its_places_spread_over_the_source_and_a_lane_its_share(lanes, count, size):
    sizes = (size * np.random.default_rng(0).uniform(0.5, 1, count)).astype(np.int64)
    places = max(32, -(-128 // lanes))
    for windows in windows_by_lane(sizes, lanes, epoch=3):
        assert sum(sizes[ranges].sum() for ranges in windows) <= sizes.sum() / lanes + 2 * size
        for ranges in windows:
            assert len(ranges) >= places
            assert np.diff(np.sort(ranges), prepend=0, append=count).max() < 4 * count / places
            assert sizes[ranges].sum() <= max(3 * places * size, 2 * places * 2 * MIB)


@pytest.mark.parametrize("count", [128, 384, 416, 1000])
def test_lanes_are_spread_even_if_the_parts_fall_in_step_with_the_ranges(count):
    for ranges, *_ in windows_by_lane(np.full(count, 64 * MIB), 8):
        assert len(np.unique(ranges * 4 // count)) == 4


def test_files_that_are_sorted_alike_do_not_give_a_window_one_class():
    """Each of 256 files has a range for each of 16 classes, and there is a part for each file."""
    (windows,) = windows_by_lane(np.full(256 * 16, MIB), 1)
    assert len(windows) == 16
    assert all(len(np.unique(ranges % 16)) == 16 for ranges in windows)


def test_many_tiny_ranges_do_not_count_as_places_for_the_large_ones():
    sizes = np.append(np.full(20_000, 1024), np.full(300, 64 * MIB))
    assert all((ranges >= 20_000).sum() >= 128 for ranges in windows_by_lane(sizes, 1)[0])


def test_a_given_size_bounds_the_windows():
    sizes = np.full(5000, MIB // 4)
    for windows in windows_by_lane(sizes, 4, window_bytes=32 * MIB):
        assert all(sizes[ranges].sum() <= 33 * MIB for ranges in windows)


def test_a_lane_gets_other_ranges_in_each_pass():
    lanes = [windows_by_lane(np.full(4000, MIB), 8, epoch)[0] for epoch in range(12)]
    assert len(np.unique(np.concatenate([r for windows in lanes for r in windows]))) > 4 * 500


@pytest.mark.parametrize("seed", range(30))
def test_the_windows_of_groups_name_every_range_that_their_rows_lie_in(seed):
    rng = np.random.default_rng(seed)
    lanes, row_items = int(rng.choice([1, 3, 8])), int(rng.choice([1, 5]))
    counts = rng.integers(1, 30, (4, 50)) * (rng.random((4, 50)) < [[1], [0.5], [0.1], [0]])
    counts[3, 7] = 2
    counts[2, 0] += 1
    items = counts.sum(axis=0)
    manifest = cut_groups(items, items * 8, 1 << 40)
    group, ranges = np.nonzero(counts)
    codes = (ranges << BLOCK_SHIFT) + (counts.cumsum(axis=0) - counts)[group, ranges]
    sizes, quotas = counts.sum(axis=1).tolist(), rng.integers(1, 5, 4).tolist()
    groups = Groups([0, 1, 2, 3], sizes, quotas, [], {}, counts[group, ranges], codes)
    settings = Settings(lanes * 2, lanes, seed % 4 > 0, seed, 300, "keep", row_items, 1)
    sampler = GroupWindows(manifest, settings, 0, groups, [settings.batch_size])
    rows, lane = RowMap(sampler.table, seed, 0, lanes, row_items), int(rng.integers(lanes))
    assert starts_of(groups.lengths)[-1] == rows.starts[-1]
    for name, start, stop in sampler.slices(lane, 0, 120 * row_items):
        firsts = rows.items(lane, 0, *rows.groups(lane, start, stop))
        spans = rows.starts.searchsorted([firsts, rows.ends(firsts) - 1], "right") - 1
        assert np.isin(rows.codes[spans] >> BLOCK_SHIFT, sampler.window(name).ranges).all()


def test_the_next_window_is_decoded_ahead_and_no_later_one():
    sizes = np.full(2000, MIB // 4)
    settings = Settings(1, shuffle=True, window_bytes=32 * MIB)
    source = window_sampler(cut_groups(sizes >> 10, sizes, 1 << 40), settings, 0)
    reach = int(source.ahead_part(2, MIB) * source.items)
    for start in range(0, source.items - 2 * reach, 5000):
        present, following = source.upcoming(0, start, start + reach)
        assert present == source.slices(0, start, start + 1)[0].window
        assert following.number == present.number + 1
        assert (source.next_ranges(present) == source.window(following).ranges).all()
