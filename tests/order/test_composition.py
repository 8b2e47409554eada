"""Random combinations of all that decides the order, against what the plain table says.

Every token and id occurs once in the data, so a batch tells which rows it has.
"""

import io
import itertools
import json
import math
import os
import tarfile
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from order.global_reference import row_fraction
from order.reference import read_ranks, take
from order.staged_reference import entry_at

from shmloader import Balance, Buckets, Client, Column, Mix, Pack, Spec
from support.reading import write, write_ipc

SEEDS = range(int(os.environ.get("SHMLOADER_COMPOSITION_SEEDS", "40")))
SIZES, LENGTHS, PACKED, STEPS = (230, 150, 61, 6), [3, 7, 12], 8, 36
#: The last source has fewer rows than there may be lanes. Source `n` has the ids from `n * SPAN`,
#: and the tokens of a row start at `id * 16 + 1`.
SPAN = 1000
_rng = np.random.default_rng(0)
IDS = [np.arange(count) + n * SPAN for n, count in enumerate(SIZES)]
LABELS = dict(enumerate(np.sort(_rng.choice(3, 230, p=[0.7, 0.2, 0.1])).tolist()))
LABELS |= {row: int(_rng.choice(3, p=[0.1, 0.3, 0.6])) for ids in IDS[1:] for row in ids.tolist()}
TOKENS = {row: list(range(row * 16 + 1, row * 16 + _rng.integers(2, 14))) for row in LABELS}
FILTERED = [*range(15, 70), *range(1000, 1150, 3)]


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
    fields["lanes"] = None if shuffle == "global" else some(None, None, "ranks", 1, 2, 8)
    fields["balance"] = some(None, None, Balance("label"), Balance("label", {0: 1, 1: 0, 2: 3}))
    fields["filter"] = some(None, None, [("id", "not in", FILTERED)])
    fields["steps_per_epoch"] = steps = some(None, 7)
    if shape == "buckets":
        fields["buckets"] = Buckets("tokens", LENGTHS, budget=some(None, 100))
        fields["columns"] = ["id", "tokens"]
    elif shape == "pack":
        whole = {"split": False, "overlong": "split"}
        fields["pack"] = Pack("tokens", PACKED, **some({}, {}, whole))
        fields["columns"] = some(None, ["tokens", "id"])
    elif rng.random() < 0.3:
        fields["columns"] = {"id": "id", "tokens": Column("tokens", length="longest")}
    sources = [paths[0], paths[0], Mix(paths[:2], [3, 1]), Mix(paths[:3], [0.5, 0.3, 0.2])]
    if steps:
        first = some([1, 0, 0], [1, 1, 0])
        sources += [Mix(paths[:3], {0: first, 9: [1, 2, 1], 20: [1, 0, 3]})] * 2
    if steps and not fields["balance"]:
        sources.append(Mix(paths, [2, 0, 1, 1]))
    spec = Spec(some(*sources), some(16, {0: 16, 5: 8, 23: 24}) if steps else 16, **fields)
    return some(spec, spec, spec.split([0.1, 0.8, 0.1])[1])


def rows_of(spec):
    """In file order, those that the filter and the split keep."""
    sources = len(spec.source.listed) if isinstance(spec.source, Mix) else 1
    return [
        row
        for row in np.concatenate(IDS[:sources]).tolist()
        if not (spec.filter and row in FILTERED)
        if not spec.subset or 0.1 <= row_fraction(0, f"{row // SPAN}.parquet", row % SPAN) < 0.9
    ]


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
        elif not spec.pack:
            length = max(len(TOKENS[row]) for row in batch["id"])
        assert {len(values) for values in batch.values()} == {size}
        if spec.pack:
            for tokens, segments in zip(batch["tokens"], batch["segment_ids"], strict=True):
                pairs = itertools.pairwise(zip(tokens, segments, strict=True))
                assert all(b == a + 1 for (a, s), (b, t) in pairs if s == t > 0)
            for n, ids in enumerate(batch.get("id", ())):
                pairs = zip(batch["tokens"][n], batch["segment_ids"][n], strict=True)
                assert all(ids[segment - 1] == token // 16 for token, segment in pairs if segment)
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


def check_sequence(spec, batches, rows):
    """In one lane, a group's items come in file order, unless they are shuffled."""
    row_of, found = (lambda item: item // 16) if spec.pack else int, defaultdict(list)
    for batch in batches:
        for _, items in real_rows(batch):
            found[group_of(spec, row_of(items[0]))] += items
    for group, items in found.items():
        own = [row for row in rows if group_of(spec, row) == group]
        in_order = [token for row in own for token in TOKENS[row]] if spec.pack else own
        count = len(set(items))
        if spec.shuffle:
            assert len(set(map(row_of, items))) < 20 or items[:count] != in_order[:count]
        elif not spec.pack or spec.pack.split:
            assert items[:count] == in_order[:count]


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
def test_any_combination_gives_the_right_rows_on_any_ranks_from_any_step(paths, seed, tmp_path):
    spec = random_spec(paths, rng := np.random.default_rng(seed))
    stop, worlds = int(rng.integers(1, STEPS)), rng.choice([1, 2, 4, 8], 2, replace=False).tolist()
    # A state does not depend on what its run was going to do later.
    sizes = spec.batch_size
    if isinstance(sizes, dict):
        sizes = {start: size for start, size in sizes.items() if start < stop}
    before, state = read_ranks(replace(spec, batch_size=sizes), worlds[0], stop)
    after, _ = read_ranks(spec, worlds[1], STEPS - stop, state)

    if spec.shuffle != "global":
        spec = replace(spec, lanes=state["lanes"])
    # In this much memory, most windows pass through the store.
    with Client(
        spec, output="numpy", **({"memory": "160KiB", "store": tmp_path} if seed % 2 else {})
    ) as client:
        steps, batches = len(client), take(client, STEPS)
        client.reset(0, sought := int(rng.integers(STEPS)))
        assert take(client, 1) == [batches[sought]]
    assert before + after == batches
    check_shapes(spec, batches)
    check_passes(spec, batches, rows_of(spec), steps)
    check_weights(spec, batches)
    if state["lanes"] == 1:
        check_sequence(spec, batches, rows_of(spec))


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl", "csv", "tar"])
@pytest.mark.parametrize("window", [None, "40KiB"])
def test_the_order_and_its_states_do_not_depend_on_the_columns(tmp_path, suffix, window):
    path = tmp_path / f"a.{suffix}"
    table = pa.table(
        {"cls": range(1500), "txt": [f"text {n} " * (n % 90) + "." for n in range(1500)]}
    )
    if suffix == "parquet":
        write(path, table, row_group_size=400)
    elif suffix == "arrow":
        write_ipc(path, table, rows=400)
    elif suffix == "csv":
        pyarrow.csv.write_csv(table, path)
    elif suffix == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    else:
        with tarfile.open(path, "w") as archive:
            for row, name in itertools.product(table.to_pylist(), table.column_names):
                member = tarfile.TarInfo(f"{row['cls']}.{name}")
                member.size = len(content := str(row[name]).encode())
                archive.addfile(member, io.BytesIO(content))
    spec = Spec(path, 250, shuffle=True, shuffle_window=window, lanes=2)
    whole, _ = read_ranks(spec, 1, 6)
    before, state = read_ranks(replace(spec, columns=["cls"]), 1, 2)
    after, _ = read_ranks(replace(spec, columns=["txt", "_row"]), 1, 4, state)
    assert [b["cls"] for b in before] + [b["_row"] for b in after] == [b["cls"] for b in whole]
