"""The quotas of a mix: exact over a period, close over any stretch, and seekable."""

import math

import numpy as np
import pytest

from shmloader.order import mixing


def sources(shares, lane, lanes, first, rows):
    phase = first % sum(shares)
    return mixing.Pattern(shares, lane, lanes).locate(np.arange(phase, phase + rows))[0]


def cases():
    for seed in range(80):
        rng = np.random.default_rng(seed)
        count, lanes = int(rng.integers(1, 10)), int(rng.integers(1, 9))
        weights = rng.integers(1, 20, count) if seed % 2 else rng.random(count) ** 3 + 1e-6
        yield mixing.quotas(weights.tolist()), int(rng.integers(lanes)), lanes


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([0.7, 0.3], [7, 3]),
        ([1 / 3, 2 / 3], [1, 2]),
        ([5], [1]),
        ([1e308, 1e308], [1, 1]),
        ([1e-320, 1e-320], [1, 1]),
        ([10, 7], [10, 7]),
        ([0.1, 0.2, 0.4, 1.2], [1, 2, 4, 12]),
    ],
)
def test_weights_become_the_smallest_integers_in_their_ratio(weights, expected):
    assert mixing.quotas(weights) == expected


def test_a_tiny_weight_keeps_a_quota():
    assert mixing.quotas([1, 1e-30])[1] == 1


def test_the_closed_form_counts_what_the_pattern_picks():
    for shares, lane, lanes in cases():
        picks = sources(shares, lane, lanes, 0, 300)
        for rows in (0, 1, 17, 300):
            counted = np.bincount(picks[:rows], minlength=len(shares)).tolist()
            assert mixing.counts(shares, lane, lanes, rows) == counted
        assert sources(shares, lane, lanes, 123, 50).tolist() == picks[123:173].tolist()


def test_each_row_is_numbered_within_its_source():
    for shares, lane, lanes in cases():
        rows = np.array([0, 5, 1234, 10**12 + 7, 2**61])
        picks, ordinals = mixing.Pattern(shares, lane, lanes).locate(rows)
        for row, pick, ordinal in zip(rows.tolist(), picks, ordinals, strict=True):
            assert mixing.counts(shares, lane, lanes, row)[pick] == ordinal
            assert mixing.counts(shares, lane, lanes, row + 1)[pick] == ordinal + 1


def test_every_stretch_is_within_a_row_a_split_of_the_weights():
    for shares, lane, lanes in cases():
        picks = sources(shares, lane, lanes, 0, 2000)
        for source, share in enumerate(shares):
            lead = np.cumsum(np.append(0, (picks == source) - share / sum(shares)))
            assert np.ptp(lead) <= math.ceil(math.log2(len(shares)))


def test_the_pattern_repeats_exactly_however_far():
    for shares, lane, lanes in cases():
        periods = 10**15
        far = periods * sum(shares)
        assert mixing.counts(shares, lane, lanes, far) == [share * periods for share in shares]
        first = sources(shares, lane, lanes, 0, 40)
        assert sources(shares, lane, lanes, far, 40).tolist() == first.tolist()


def test_lanes_of_one_row_do_not_all_round_the_same_way():
    picks = np.array([sources([3, 1], lane, 8, 0, 20) for lane in range(8)])
    assert picks.sum(axis=0).tolist() == [2] * 20
