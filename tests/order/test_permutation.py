"""The permutation is pinned, is one, and cannot be told from a uniform shuffle."""

import itertools
import math

import numpy as np
import pytest
from order import global_reference as reference

from shmloader.order import indices
from shmloader.order.groups import Groups, RowMap
from shmloader.order.manifest import cut_groups
from shmloader.order.sampler import Settings
from shmloader.order.windows import RowGroupShuffle
from shmloader.workers.native import kernels

#: Every statistic must lie within so many standard deviations of a uniform shuffle's mean.
BOUND = 4.5


def global_passes(size, count, seed=0):
    manifest = cut_groups(np.array([size]), np.array([size]), size)
    rows = RowMap(Groups.whole(manifest).table(), seed, 0, 1, 1, kernels.permute)
    return rows.items(0, 0, *rows.groups(0, 0, size * count)).reshape(count, size)


def windowed_passes(size, count):
    groups = np.full(size // 16, 16)
    settings = Settings(size, shuffle=True, window_bytes=size * 2)
    sampler = RowGroupShuffle(cut_groups(groups, groups * 8, 1024), settings, 0)
    found = []
    for epoch in range(count):
        for name, _, _ in sampler.slices(0, 0, size, epoch):
            window = sampler.window(name)
            rows = indices.ramps(window.ranges * 16, np.full(len(window.ranges), 16))
            indices.shuffle(window.key, rows)
            found.append(rows)
    return np.concatenate(found).reshape(count, size)


def deviation(counts, expected, freedom):
    """Pearson's statistic, in standard deviations (by the cube root that makes it normal)."""
    ratio = ((counts - expected) ** 2 / expected).sum() / freedom
    return (ratio ** (1 / 3) - 1 + 2 / (9 * freedom)) / math.sqrt(2 / (9 * freedom))


def independence(first, second, size, *, differ=False):
    """Whether two arrays of rows, each put into a few bins, say anything about each other."""
    worst = 0
    for bins in (np.arange(size) * min(size, 16) // size, np.arange(size) % 16):
        count, sizes = bins.max() + 1, np.bincount(bins)
        pairs = np.outer(sizes, sizes) - np.diag(sizes) * differ
        seen = np.bincount((bins[first] * count + bins[second]).ravel(), minlength=count**2)
        possible = pairs.ravel() > 0
        expected = (pairs.ravel() * first.size / pairs.sum())[possible]
        # Whole passes fix the sums of the table's rows and columns, and vary a little more.
        scale = 1 if differ else size / (size - 1)
        found = deviation(seen[possible] / scale, expected / scale, (count - 1) ** 2)
        worst = max(worst, found, key=abs)
    return worst


def statistics(passes):
    size = passes.shape[1]
    places = np.broadcast_to(np.arange(size), passes.shape)
    return {
        "positions": independence(places, passes, size),
        "neighbours": independence(passes[:, :-1], passes[:, 1:], size, differ=True),
        "next epoch": independence(passes[:-1], passes[1:], size),
        "next epoch's neighbours": pairs_kept(passes),
    }


def pairs_kept(passes):
    """How often rows that were near each other are so again in the next pass."""
    size, later = passes.shape[1], np.argsort(passes[1:], axis=1)
    places = np.take_along_axis(later, passes[:-1], axis=1)
    reach = max(1, size // 8)
    near = (np.abs(places[:, 0 : size - 1 : 2] - places[:, 1::2]) <= reach).sum(axis=1)
    expected = size // 2 * reach * (2 * size - reach - 1) / (size * (size - 1))
    return (near.mean() - expected) / (near.std() / math.sqrt(len(near)))


@pytest.mark.parametrize("size", [17, 63, 64, 65, 100, 257, 1024, 4099, 65_536, 65_537, 131_101])
def test_it_looks_uniform(size):
    found = statistics(global_passes(size, max(30, 300_000 // size)))
    assert max(map(abs, found.values())) < BOUND, found


def test_the_same_statistics_pass_a_true_shuffle_and_fail_the_windowed_one():
    rng = np.random.default_rng(0)
    true = statistics(np.array([rng.permutation(1024) for _ in range(300)]))
    assert max(map(abs, true.values())) < BOUND
    windowed = statistics(windowed_passes(1024, 300))
    assert abs(windowed["neighbours"]) > BOUND and abs(windowed["positions"]) > BOUND
    assert abs(windowed["next epoch's neighbours"]) > BOUND


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_few_rows_is_equally_likely(size):
    _, counts = np.unique(global_passes(size, 12_000), axis=0, return_counts=True)
    assert len(counts) == math.factorial(size)
    assert abs(deviation(counts, 12_000 / len(counts), len(counts) - 1)) < BOUND


def test_a_power_of_two_gets_odd_permutations_as_often_as_even_ones():
    orders = global_passes(64, 400)
    inversions = sum((orders[:, a] > orders[:, b]) for a, b in itertools.combinations(range(64), 2))
    assert abs((inversions % 2).mean() - 0.5) < BOUND * 0.5 / math.sqrt(400)


@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 1000, 65_537])
def test_each_pass_has_every_row_once_and_seeds_differ(size):
    passes = global_passes(size, 3)
    assert (np.sort(passes) == np.arange(size)).all()
    assert size < 63 or (passes != global_passes(size, 3, seed=1)).mean() > 0.9


@pytest.mark.parametrize("size", [1, 5, 64, 65, 2**16, 2**16 + 1, 10**9 + 7, 2**62])
def test_it_is_what_plain_integers_give(size):
    places = np.array([0, 1, size - 1, size, 2**62 - 1])
    expected = [
        reference.permuted(n % size, size, reference.derive(reference.key_of(9), n // size))
        for n in places.tolist()
    ]
    assert indices.permute(places, np.array([size]), indices.key_of(9)).tolist() == expected
