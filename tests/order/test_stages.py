"""Schedules in the order, over seeded random manifests."""

import itertools
from dataclasses import replace

import numpy as np
from order import staged_reference
from order.test_samplers import manifest_of, rows_of, sampler_of

from shmloader.order import mixing
from shmloader.order.mixing import Stages
from shmloader.order.sampler import Settings

END = 14


def settings_of(weights, sizes, **others):
    places, entries = staged_reference.numbered(weights), []
    for start, entry in weights.items():
        shares = iter(mixing.quotas([entry[place] for place in places if entry[place]]))
        entries.append((start, tuple(next(shares) if entry[place] else 0 for place in places)))
    return Settings(
        sizes[0],
        steps_per_epoch=5,
        quotas=entries[0][1],
        later_quotas=tuple(entries[1:]),
        later_sizes=tuple(sizes.items())[1:],
        **others,
    )


def test_each_source_goes_on_where_it_was_whichever_batch_is_planned_first():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        lanes, window = int(rng.choice([1, 2, 3])), int(rng.choice([64, 400, 1 << 20]))
        weights, sizes = staged_reference.random_schedules(rng, rng.integers(1, 6), lanes * 2, END)
        settings = settings_of(
            weights, sizes, lanes=lanes, shuffle=seed % 3 > 0, seed=seed, window_bytes=window
        )
        places = staged_reference.numbered(weights)
        manifests = [manifest_of([1, *rng.choice([2, 13, 40], 3)], window) for _ in places]
        order, lane = sampler_of(manifests, settings), int(rng.integers(lanes))

        found = {}
        for index in rng.permutation(END + 3).tolist():
            rows = staged_reference.entry_at(sizes, index) // lanes
            cuts = zip(
                order.stages.mixture(index).sources, order.slices(index, lane, rows), strict=True
            )
            found[index] = {source: rows_of(order, own) for source, own in cuts}

        picks = list(itertools.islice(staged_reference.lane_picks(weights, sizes, lane, lanes), 17))
        even = replace(settings, quotas=(1,) * len(places), later_quotas=(), later_sizes=())
        fixed = sampler_of(manifests, even)
        for number, place in enumerate(places):
            own = [found[index].get(number, []) for index in range(END + 3)]
            assert [len(rows) for rows in own] == [batch.count(place) for batch in picks], seed
            drawn = [row for rows in own for row in rows]
            unstaged = rows_of(fixed, fixed.slices(0, lane, len(drawn) * len(places))[number])
            assert drawn == unstaged, seed


def test_stages_of_a_few_rows_do_not_starve_a_small_weight():
    weights = {step: [1, 0.01 + step / 1e5] for step in range(2000)}
    small = Stages(settings_of(weights, {0: 8})).drawn(0, 2000)[1]
    expected = sum(8 * entry[1] / sum(entry) for entry in weights.values())
    # The rounding of each stage is as good as a fair draw, or better.
    assert abs(small - expected) < 4 * expected**0.5


def test_a_far_batch_is_found_without_passing_the_others():
    stages = Stages(settings_of({0: [3, 1], 10**15: [1, 1]}, {0: 8, 10**12: 16}))
    before = 8 * 10**12 + 16 * (10**15 - 10**12)
    assert stages.drawn(0, 2 * 10**15) == [before * 3 // 4 + 8 * 10**15, before // 4 + 8 * 10**15]
