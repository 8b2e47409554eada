"""Properties of the order, over seeded random manifests and settings."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from order.reference import endless_lane, epoch_batches

from shmloader.order import indices
from shmloader.order.batches import Endless, Epochs
from shmloader.order.manifest import cut_groups, range_bytes
from shmloader.order.sampler import Settings
from shmloader.order.windows import window_sampler

SEEDS = range(60)


def manifest_of(rows, window_bytes):
    rows = np.asarray(rows, np.int64)
    return cut_groups(rows, rows * 8, range_bytes(window_bytes))


def sampler_of(manifests, settings):
    sources = [window_sampler(each, settings, number) for number, each in enumerate(manifests)]
    return Endless(sources, settings) if settings.is_endless else Epochs(sources[0], settings)


def random_order(seed, **overrides):
    rng = np.random.default_rng(seed)
    lanes = int(rng.choice([1, 2, 3, 8]))
    settings = Settings(
        batch_size=lanes * int(rng.integers(1, 9)),
        lanes=lanes,
        shuffle=bool(rng.random() < 0.7),
        seed=seed,
        window_bytes=int(rng.choice([64, 400, 1 << 20])),
        remainder=str(rng.choice(["keep", "drop", "pad"])),
        is_released=seed % 3 == 0,
    )
    rows = [1, *rng.choice([0, 1, 2, 13, 40, 150], rng.integers(0, 12))]
    return sampler_of([manifest_of(rows, settings.window_bytes)], replace(settings, **overrides))


def rows_of(order, slices):
    """The rows that these slices name, numbered in file order."""
    found = []
    for name, start, stop in slices:
        source = order.sources[name.source]
        window, manifest = source.window(name), source.manifest
        counts = manifest.rows[window.ranges].tolist()
        codes = np.empty(window.count, np.int64)
        indices.write_row_codes(list(range(len(counts))), counts, window.skip, window.key, codes)
        codes = codes[start:stop]
        firsts = (np.cumsum(manifest.rows) - manifest.rows)[window.ranges]
        found += (firsts[codes >> indices.BLOCK_SHIFT] + (codes & indices.ROW_MASK)).tolist()
    return found


def batch_of(order, index, held=None):
    """Some rows of a global batch, as (row, is real)."""
    is_short = index % order.steps == order.full_steps
    size = (
        order.rest if is_short and order.settings.remainder == "keep" else order.settings.batch_size
    )
    rows = np.arange(size) if held is None else held[held < size]
    if not len(rows):
        return []
    share = order.share_of(int(is_short), rows)
    read = [row for lane in share.reads for row in rows_of(order, order.slices(index, *lane)[0])]
    return [(read[pick], bool(real)) for pick, real in zip(share.pick, share.real, strict=True)]


def epoch_of(order, epoch):
    return [batch_of(order, epoch * order.steps + step) for step in range(order.steps)]


def test_an_epoch_gives_each_row_once_but_for_a_dropped_remainder():
    for seed in SEEDS:
        order = random_order(seed)
        total, size = order.items[0], order.settings.batch_size
        rows = [row for batch in epoch_of(order, 3) for row, real in batch if real]
        dropped = total % size if order.settings.remainder == "drop" else 0
        assert len(set(rows)) == len(rows) == total - dropped, seed


def test_unshuffled_lanes_are_equal_runs_of_file_order():
    for seed in SEEDS:
        order = random_order(seed, shuffle=False)
        settings = order.settings
        expected = epoch_batches(
            range(order.items[0]), settings.batch_size, settings.lanes, settings.remainder
        )
        assert epoch_of(order, 1) == expected, seed


def test_a_share_of_any_rows_is_those_rows_of_the_global_batch():
    for seed in SEEDS:
        order = random_order(seed)
        held = np.flatnonzero(np.random.default_rng(seed).random(order.settings.batch_size) < 0.5)
        for index in range(max(order.steps - 2, 0), order.steps):
            whole = batch_of(order, index)
            assert batch_of(order, index, held) == [whole[n] for n in held if n < len(whole)], seed


def test_a_batch_does_not_depend_on_which_were_planned_before():
    for seed in SEEDS:
        order = random_order(seed)
        indexes = np.random.default_rng(seed).permutation(order.steps * 6)[:12].tolist()
        assert [batch_of(order, n) for n in indexes] == [
            batch_of(random_order(seed), n) for n in indexes
        ], seed


def test_endless_lanes_deal_out_each_pass_exactly():
    for seed in SEEDS:
        order = random_order(seed, steps_per_epoch=5)
        total, lanes = order.items[0], order.settings.lanes
        seen = []
        for lane in range(lanes):
            count = len(range(lane, 3 * total, lanes))
            rows = rows_of(order, order.slices(0, lane, count)[0])
            seen += rows
            if not order.settings.shuffle:
                expected = endless_lane(lambda turn, total=total: range(total), lane, lanes)
                assert rows == list(itertools.islice(expected, count)), seed
        assert sorted(seen) == sorted([*range(total)] * 3), seed


def test_windows_stay_near_their_size_and_inside_one_lane():
    rows = np.random.default_rng(0).integers(1, 300, 400)
    order = sampler_of([manifest_of(rows, 4096)], Settings(64, 8, True, window_bytes=4096))
    manifest, owners = order.sources[0].manifest, {}
    for lane in range(8):
        names = [cut.window for cut in order.slices(0, lane, order.full_steps * 8)[0]]
        sizes = [manifest.size[order.sources[0].window(name).ranges].sum() for name in names]
        assert max(sizes) <= 1.5 * 4096
        assert sum(sizes) <= 1.1 * order.sources[0].size / 8
        assert all(owners.setdefault(name, lane) == lane for name in names)


def test_one_window_puts_every_row_everywhere_equally_often():
    order = sampler_of([manifest_of([2, 1, 3], 1 << 20)], Settings(6, shuffle=True))
    counts = np.zeros((6, 6))
    for epoch in range(1200):
        counts[np.arange(6), [row for row, _ in batch_of(order, epoch)]] += 1
    assert ((counts - 200) ** 2 / 200).sum() < 65  # 25 degrees of freedom.


@pytest.mark.parametrize("window_bytes", [400, 1 << 20])
def test_no_two_seeds_and_epochs_share_an_order(window_bytes):
    manifest = manifest_of([20] * 10, window_bytes)
    orders = {
        tuple(batch_of(sampler_of([manifest], Settings(200, 1, True, seed, window_bytes)), epoch))
        for seed in range(4)
        for epoch in range(4)
    }
    assert len(orders) == 16


def test_pieces_cover_their_row_groups_in_order():
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 50, 100)
    manifest = cut_groups(rows, rows * rng.integers(1, 90, 100), 200)
    covered = [
        (group, row)
        for group, start, stop in zip(manifest.group, manifest.start, manifest.stop, strict=True)
        for row in range(start, stop)
    ]
    assert covered == [(group, row) for group, count in enumerate(rows) for row in range(count)]
    assert manifest.size.max() < 200 + 90
