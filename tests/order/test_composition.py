"""Random combinations of all that decides the order, against what the plain table says.

Every token and id occurs once in the data, so a batch tells which rows it has.
"""

import itertools
import math
import os
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from order.reference import read_ranks, take
from order.staged_reference import entry_at

from shmloader import Balance, Buckets, Client, Column, Mix, Pack, Spec, Subset
from support.reading import read, write

SEEDS = range(int(os.environ.get("SHMLOADER_COMPOSITION_SEEDS", "40")))
SIZES, LENGTHS, PACKED, STEPS = (230, 150, 61), [3, 7, 12], 8, 36
#: Source `n` has the ids from `n * SPAN`, and the tokens of a row start at `id * 16 + 1`.
SPAN = 1000
_rng = np.random.default_rng(0)
IDS = [np.arange(count) + n * SPAN for n, count in enumerate(SIZES)]
LABELS = dict(enumerate(np.sort(_rng.choice(3, 230, p=[0.7, 0.2, 0.1])).tolist()))
LABELS |= {row: int(_rng.choice(3, p=[0.1, 0.3, 0.6])) for ids in IDS[1:] for row in ids.tolist()}
TOKENS = {row: list(range(row * 16 + 1, row * 16 + _rng.integers(2, 14))) for row in LABELS}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    tables = [
        {"id": ids, "label": [LABELS[n] for n in ids], "tokens": [TOKENS[n] for n in ids]}
        for ids in IDS
    ]
    return [write(folder / f"{n}.parquet", t, row_group_size=20) for n, t in enumerate(tables)]


def random_spec(paths, rng):
    def some(*choices):
        return choices[rng.integers(len(choices))]

    shuffle, shape = some(False, True, True, True, "global"), some("rows", "buckets", "pack")
    fields = {"shuffle": shuffle, "seed": int(rng.integers(9)), "columns": ["id"]}
    fields["remainder"] = some("pad", "drop")
    fields["shuffle_window"] = some(None, 1500, 6000)
    fields["lanes"] = None if shuffle == "global" else some(1, 2, 4)
    fields["balance"] = some(None, None, Balance("label"), Balance("label", {0: 1, 1: 0, 2: 3}))
    fields["subset"] = some(None, None, Subset(0.1, 0.9))
    fields["steps_per_epoch"] = steps = some(None, 7)
    if shape == "buckets":
        fields["buckets"] = Buckets("tokens", LENGTHS, budget=some(None, 100), multiple=4)
        fields["columns"] = ["id", "tokens"]
    elif shape == "pack":
        whole = {"split": False, "overlong": "split"}
        fields |= {"columns": None, "pack": Pack("tokens", PACKED, **some({}, {}, whole))}
    elif rng.random() < 0.3:
        fields["columns"] = {"id": "id", "tokens": Column("tokens", length="longest")}
    sources = [paths[0], paths[0], Mix(paths[:2], [3, 1]), Mix(paths, [0.5, 0.3, 0.2])]
    if steps:
        sources += [Mix(paths, {0: some([1, 0, 0], [1, 1, 0]), 9: [1, 2, 1], 20: [1, 0, 3]})] * 2
    return Spec(some(*sources), some(16, {0: 16, 5: 8, 23: 24}) if steps else 16, **fields)


def real_rows(batch):
    """Each row that is no padding, as its place in the batch and its items: tokens, or an id."""
    is_packed = "segment_ids" in batch
    rows = [[n for n in row if n] for row in batch["tokens"]] if is_packed else batch["id"]
    mask = batch.get("_mask", [True] * len(rows))
    return [(n, row if is_packed else [row]) for n, row in enumerate(rows) if mask[n]]


def group_of(spec, row):
    """Rows that take their turns together: of one source, balanced value and bucket."""
    bucket = spec.buckets and np.searchsorted(LENGTHS, len(TOKENS[row]))
    return row // SPAN, spec.balance and LABELS[row], bucket


def check_shapes(spec, batches):
    for index, batch in enumerate(batches):
        size = entry_at(spec.batch_size, index)
        if spec.buckets:
            (bucket,) = {group_of(spec, row)[2] for row in batch["id"]}
            size, length = spec.buckets.batch_sizes(size)[bucket], LENGTHS[bucket]
        elif "id" in batch:
            length = max(len(TOKENS[row]) for row in batch["id"])
        assert {len(values) for values in batch.values()} == {size}
        if spec.pack:
            for tokens, segments in zip(batch["tokens"], batch["segment_ids"], strict=True):
                pairs = itertools.pairwise(zip(tokens, segments, strict=True))
                assert all(b == a + 1 for (a, s), (b, t) in pairs if s == t > 0)
        elif "tokens" in batch:
            assert batch["tokens"] == [(TOKENS[n] + [0] * 12)[:length] for n in batch["id"]]


def check_passes(spec, batches, rows, steps):
    """All items of a group come before any comes again, but for lanes that are ahead."""
    lanes, row_of = spec.lanes or 1, (lambda item: item // 16) if spec.pack else int
    members, counts, by_lane = defaultdict(list), Counter(), defaultdict(Counter)
    for row in rows:
        members[group_of(spec, row)] += TOKENS[row] if spec.pack else [row]
    goes_in_epochs = not (spec.steps_per_epoch or spec.balance or isinstance(spec.source, Mix))
    for index, batch in enumerate(batches):
        size = len(next(iter(batch.values())))
        for place, items in real_rows(batch):
            (group,) = {group_of(spec, row_of(item)) for item in items}
            assert set(items) <= set(members[group])
            counts.update(items)
            by_lane[group][place * lanes // size] += 1
        if goes_in_epochs and (index + 1) % steps == 0:
            assert set(counts.values()) == {1}
            lost = sum(map(len, members.values())) - len(counts)
            most = 16 * len(members) * (PACKED if spec.pack else 1)
            assert lost < (most if spec.remainder == "drop" else 1)
            counts.clear()
    if goes_in_epochs or (spec.buckets and spec.remainder == "drop" and not spec.balance):
        return
    for group, items in members.items():
        drawn, times = [by_lane[group][n] for n in range(lanes)], [counts[n] for n in items]
        pass_rows = math.ceil(len(items) / (PACKED if spec.pack else 1))
        ahead = math.ceil((max(drawn) - min(drawn) + 1) * lanes / pass_rows) if lanes > 1 else 0
        assert max(times) - min(times) <= 1 + ahead, group


def check_weights(spec, batches):
    row_of = (lambda item: item // 16) if spec.pack else int
    expected, found = Counter(), Counter()
    shares = spec.balance and (spec.balance.shares or dict.fromkeys(range(3), 1))
    for index, batch in enumerate(batches):
        weights = entry_at(spec.source.schedule, index) if isinstance(spec.source, Mix) else [1]
        for _, items in real_rows(batch):
            found[group_of(spec, row_of(items[0]))[:2]] += 1
            for (source, weight), (value, share) in itertools.product(
                enumerate(weights), (shares or {None: 1}).items()
            ):
                whole = sum(weights) * sum((shares or {None: 1}).values())
                expected[source, value] += weight * share / whole
    # Buckets keep the weights over batches, and rows keep them within each lane and stage.
    slack = 30 if spec.buckets else 4 + 2 * (spec.lanes or 1)
    assert set(found) == {group for group, rows in expected.items() if rows}
    assert all(abs(found[group] - rows) <= slack for group, rows in expected.items()), found


@pytest.mark.parametrize("seed", SEEDS)
def test_any_combination_gives_the_right_rows_on_any_ranks_from_any_step(paths, seed):
    spec = random_spec(paths, rng := np.random.default_rng(seed))
    with Client(spec, output="numpy") as client:
        steps, batches = len(client), take(client, STEPS)
        client.reset(0, sought := int(rng.integers(STEPS)))
        assert take(client, 1) == [batches[sought]]
    sources = paths if isinstance(spec.source, Mix) else paths[0]
    rows = read(sources, 500, columns=["id"], subset=spec.subset)["id"]
    check_shapes(spec, batches)
    check_passes(spec, batches, rows, steps)
    check_weights(spec, batches)

    stop, worlds = int(rng.integers(1, STEPS)), rng.permutation([2, 4]).tolist()
    # A state does not depend on what its run was going to do later.
    sizes = spec.batch_size
    if isinstance(sizes, dict):
        sizes = {start: size for start, size in sizes.items() if start < stop}
    before, state = read_ranks(replace(spec, batch_size=sizes), worlds[0], stop)
    assert before + read_ranks(spec, worlds[1], STEPS - stop, state)[0] == batches
