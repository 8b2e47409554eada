"""Schedules of weights and of batch size against a plain reference, and states across changes."""

import itertools
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from golden import test_golden as golden
from order import global_reference, reference, staged_reference
from order.reference import random_documents, read_ranks, take, write_documents
from order.test_mix import SPAN, write_rows

from shmloader import Balance, Client, Column, DataError, Mix, Pack, Spec, SpecError, StateError

END = 10


def values_of(place, count):
    return list(range((place + 1) * SPAN, (place + 1) * SPAN + count))


def scheduled(folder, weights, sizes=12, counts=(50, 23, 9), **settings):
    width = len(staged_reference.entry_at(weights, 0))
    sources = [write_rows(folder, place, count) for place, count in enumerate(counts[:width])]
    settings = {"columns": ["id"], "steps_per_epoch": 4, "shuffle": True, **settings}
    return Spec(Mix(sources, weights), sizes, **settings)


def read_with_a_stop(spec, rng, count):
    """The part before the stop is read under a `Spec` that knows nothing of what comes after."""
    stop = int(rng.integers(1, count))
    weights, sizes = (
        {start: entry for start, entry in schedule.items() if start < stop}
        for schedule in (spec.source.weights, spec.batch_size)
    )
    mix = Mix(spec.source.sources, weights)
    earlier = replace(spec, source=mix, batch_size=sizes, steps_per_epoch=3)
    before, state = read_ranks(earlier, int(rng.choice([1, 2])), stop)
    return before + read_ranks(spec, int(rng.choice([1, 3])), count - stop, state)[0]


@pytest.mark.parametrize("seed", range(9))
def test_a_schedule_equals_the_reference_from_any_step_on_any_ranks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    counts = rng.choice([1, 7, 40, 150], rng.integers(2, 5)).tolist()
    weights, sizes = staged_reference.random_schedules(rng, len(counts), 6, END)
    shuffle = (False, True, "global")[seed % 3]
    lanes = None if shuffle == "global" else int(rng.choice([1, 2, 6]))
    spec = scheduled(tmp_path, weights, sizes, counts, shuffle=shuffle, seed=seed, lanes=lanes)

    def stream_of(place, number, lane):
        rows = values_of(place, counts[place])
        if shuffle == "global":
            return global_reference.passes(rows, seed, number)
        return reference.endless_lane(
            lambda turn: reference.permuted(rows, seed, number, turn) if shuffle else rows,
            lane,
            lanes,
        )

    expected = staged_reference.batches(weights, sizes, lanes or 1, stream_of, seed)
    found = [batch["id"] for batch in read_with_a_stop(spec, rng, END + 3)]
    assert found == list(itertools.islice(expected, END + 3))


@pytest.mark.parametrize("seed", range(3))
def test_a_packed_schedule_equals_the_reference_from_any_step_on_any_ranks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sources = [random_documents(rng, count, (n + 1) * SPAN) for n, count in enumerate([30, 8, 1])]
    paths = [write_documents(tmp_path / f"{n}.parquet", each) for n, each in enumerate(sources)]
    weights, sizes = staged_reference.random_schedules(rng, 3, 6, END)
    shuffle, lanes = ((False, 3), (True, 2), ("global", None))[seed]
    pack = Pack("tokens", 16, eos=1)
    spec = Spec(Mix(paths, weights), sizes, pack=pack, shuffle=shuffle, steps_per_epoch=4)

    def stream_of(place, number, lane):
        documents = sources[place]
        if shuffle == "global":
            tokens = reference.join(documents, 1)
            rows = [tokens[start : start + 16] for start in range(0, len(tokens), 16)]
            return global_reference.passes([reference.packed_row(r, 16) for r in rows], 0, number)

        def tokens_of(turn):
            order = reference.permuted(documents, 0, number, turn) if shuffle else documents
            return reference.join(order, 1, turn)

        tokens = reference.endless_lane(tokens_of, lane, lanes)
        return (
            reference.packed_row([*itertools.islice(tokens, 16)], 16) for _ in itertools.count()
        )

    expected = staged_reference.batches(weights, sizes, lanes or 1, stream_of)
    for batch in read_with_a_stop(replace(spec, lanes=lanes), rng, END + 2):
        rows = next(expected)
        assert batch == {name: [row[name] for row in rows] for name in rows[0]}


def test_a_released_state_goes_on_with_new_weights_and_a_new_source(tmp_path):
    fixed, state = golden.SPECS["mix"], golden.saved("states", "mix")
    old, stop = list(fixed.source.sources), golden.BEFORE
    with Client(fixed, output="numpy") as client:
        client.load_state_dict(state)
        client.reset(0, 0)
        take(client, stop)
        assert json.dumps(client.state_dict()) == json.dumps(state)
    new = tmp_path / "new.parquet"
    pq.write_table(pa.table({"id": np.arange(30) + SPAN, "other": np.arange(30.0)}), new)
    weights = {0: [5, 3, 2, 0], stop: [1, 0, 2, 3], stop + 6: [1, 4, 1, 1]}
    sizes = {0: 12, stop + 2: 24}
    spec = replace(fixed, source=Mix([*old, new], weights), batch_size=sizes, steps_per_epoch=50)
    found = golden.saved("batches", "mix")[:stop] + read_ranks(spec, 2, 30, state)[0]

    rows_of = [read_ranks(Spec(each, 1000, columns=["id"]), 1, 1)[0][0]["id"] for each in old]
    rows_of.append(values_of(0, 30))
    drawn = [[], [], [], []]
    for batch, picks in zip(found, staged_reference.lane_picks(weights, sizes, 0, 1), strict=False):
        for row, pick in zip(batch["id"], picks, strict=True):
            drawn[pick].append(row)
    for rows, own in zip(rows_of, drawn, strict=True):
        assert len(own) > len(rows)
        for start in range(0, len(own) - len(rows) + 1, len(rows)):
            assert sorted(own[start : start + len(rows)]) == sorted(rows)


def test_a_state_holds_only_the_past_and_stays_small(tmp_path):
    fixed = scheduled(tmp_path, [3, 1], shuffle_window=64)
    weights = {0: [3, 1, 0], 2: [6, 2, 0]} | {n: [3, 1, n] for n in range(5, 500)}
    sizes = {0: 12} | {n: 12 + n % 2 for n in range(5, 500)}
    spec = scheduled(tmp_path, weights, sizes, shuffle_window=64)
    assert json.dumps(read_ranks(spec, 1, 5)) == json.dumps(read_ranks(fixed, 1, 5))
    with Client(spec, output="numpy") as client:
        client.reset(2**62, 0)
        state = client.state_dict()
        assert state["version"] == 3
        assert len(json.dumps(state)) < 700
        expected = take(client, 2)
    assert read_ranks(spec, 1, 2, state)[0] == expected


def test_a_state_whose_past_differs_is_refused_with_what_differs(tmp_path):
    weights, sizes = {0: [3, 1, 0], 2: [1, 1, 1]}, {0: 12, 3: 24}
    state = read_ranks(scheduled(tmp_path, weights, sizes), 4, 5)[1]
    for other_weights, other_sizes, message in [
        (weights | {0: [1, 1, 0]}, sizes, "weights of the mix differ.*at batch 5 or later"),
        (weights | {2: [1, 1, 2]}, sizes, "weights last changed at batch 2.*at batch 2"),
        (weights | {4: [1, 1, 2]}, sizes, "weights last changed at batch 2.*at batch 4"),
        ([3, 1], sizes, r"weights last changed at batch 2 \S+ in the state and never here\. "),
        (weights, 12, "batch_size last changed to 24 at batch 3.* never here"),
        (weights, {0: 24}, "batch_size is 12 in the state and 24 here"),
        (weights, sizes | {9: 6}, "lanes=4.*batch_size=6, from batch 9 on; use batch_size=4 or 8"),
    ]:
        with Client(scheduled(tmp_path, other_weights, other_sizes), output="numpy") as client:
            with pytest.raises(StateError, match=message):
                client.load_state_dict(state)
            assert (client.epoch, client.step) == (0, 0)
    with pytest.raises(StateError, match="the data differs"):
        read_ranks(scheduled(tmp_path, weights, sizes, (50, 23, 10)), 1, 1, state)


def draw(batch, rng):
    return {"id": batch["id"], "bits": rng.integers(1 << 30, size=len(batch["id"]))}


def test_after_another_steps_per_epoch_only_the_new_epoch_may_be_asked_for(shards):
    spec = Spec(shards, {0: 6, 8: 12}, columns=["id"], steps_per_epoch=3, transform=draw)
    before, state = read_ranks(spec, 1, 13)[0], read_ranks(spec, 1, 10)[1]
    with Client(replace(spec, steps_per_epoch=5), output="numpy") as client:
        client.reset(2, 0)
        expected = take(client, 3)
        client.load_state_dict(state)
        assert (client.epoch, client.step) == (2, 0)
        for epoch in (3, 1, 0):
            client.reset()
            client.reset(2)
            with pytest.raises(StateError, match=r"another steps_per_epoch.*epoch 2, step 0"):
                client.reset(epoch)
        assert take(client, 3) == expected
        assert [batch["id"] for batch in expected] == [batch["id"] for batch in before[10:]]
        client.reset(0)
        client.load_state_dict(state)
        client.reset(4, 1)
        assert (client.epoch, client.step) == (4, 1)


@pytest.mark.parametrize(
    ("size", "lanes", "remainder", "count", "loads"),
    [
        (300, 1, "drop", 2, True),
        (300, 3, "keep", 3, True),
        (300, 1, "keep", 5, False),
        (300, 2, "drop", 2, False),
        (250, 2, "drop", 6, True),
    ],
)
def test_steps_per_epoch_may_come_or_go_where_the_past_is_the_same(
    shards, size, lanes, remainder, count, loads
):
    passes = Spec(shards, size, columns=["id"], shuffle=True, shuffle_window=2048, lanes=lanes)
    specs = [replace(passes, remainder=remainder), replace(passes, steps_per_epoch=3)]
    read = [read_ranks(spec, 1, count) for spec in specs]
    assert (read[0][0] == read[1][0]) == loads
    for spec, (_, own), (_, other) in zip(specs, read, read[::-1], strict=True):
        if loads:
            assert read_ranks(spec, 1, 2, other) == read_ranks(spec, 1, 2, own)
        else:
            with pytest.raises(StateError, match="steps_per_epoch is"):
                read_ranks(spec, 1, 1, other)


def test_a_balanced_stream_has_the_same_rows_in_batches_of_any_sizes(tmp_path):
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.table({"id": np.arange(90), "label": np.arange(90) // 80}), path)
    spec = Spec(path, {0: 4, 3: 8}, shuffle="global", balance=Balance("label"), steps_per_epoch=2)
    rows = [row for batch in read_ranks(spec, 2, 6)[0] for row in batch["id"]]
    in_one = read_ranks(replace(spec, batch_size=36), 1, 1)[0][0]["id"]
    assert sorted(rows, key=lambda n: n // 80) == sorted(in_one, key=lambda n: n // 80)


def test_whole_documents_go_on_where_they_were(tmp_path):
    rng = np.random.default_rng(0)
    sources = [random_documents(rng, 40, (n + 1) * SPAN) for n in range(2)]
    paths = [write_documents(tmp_path / f"{n}.parquet", each) for n, each in enumerate(sources)]
    pack = Pack("tokens", 24, eos=1, split=False, overlong="drop")
    fixed = Spec(Mix(paths, [1, 1]), 200, pack=pack, shuffle=True, steps_per_epoch=9)
    weights = {0: [1, 0], 2: [1, 3], 5: [2, 1]}
    spec = replace(fixed, source=Mix(paths, weights), batch_size={0: 6, 3: 12}, lanes=1)
    found = [row for batch in read_with_a_stop(spec, rng, 8) for row in batch["tokens"]]
    expected = read_ranks(fixed, 1, 1)[0][0]["tokens"]
    for place in (1, 2):
        own, all_own = ([r for r in rows if max(r) // SPAN == place] for rows in (found, expected))
        assert len(own) > 20
        assert own == all_own[: len(own)]


def test_a_global_schedule_beyond_memory_is_the_same_from_the_store(tmp_path):
    paths = [tmp_path / f"{place}.parquet" for place in range(2)]
    for place, path in enumerate(paths):
        pq.write_table(pa.table({"id": values_of(place, SPAN)}), path, row_group_size=10_000)
    mix = Mix(paths, {0: [0, 1], 2: [2, 1]})
    spec = Spec(mix, {0: 8, 3: 64}, shuffle="global", steps_per_epoch=2)
    with Client(spec, output="numpy", memory="1MiB", store=tmp_path / "store") as client:
        assert take(client, 6) == read_ranks(spec, 1, 6)[0]
        assert client.stats()["store"]["read_bytes"]


def test_sharded_batches_and_element_spec_follow_the_size(tmp_path):
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ["data"])
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    spec = scheduled(tmp_path, [1, 1], {0: 4, 2: 4096, 3: 8}, transform=draw)
    expected = read_ranks(spec, 1, 5)[0]
    with Client(spec, device=sharding) as client:
        batches = client.repeat()
        for wanted in expected:
            assert client.element_spec["id"].shape == (len(wanted["id"]),)
            batch = next(batches)
            assert batch["id"].sharding == sharding
            assert reference.plain(batch) == wanted
    with pytest.raises(SpecError, match=r"batch_size=6 cannot be split.*4 devices.*4 or 8"):
        Client(replace(spec, batch_size={0: 4, 10**6: 6}), device=sharding)


def test_names_reach_stats_and_files_keep_the_given_order(tmp_path):
    late, early = (str(write_rows(tmp_path, place, 20)) for place in range(2))
    weights = {0: {"early": 1}, 2: {"late": 3, "early": 1, "unused": 0}}
    mix = Mix({"late": late, "unused": "nowhere", "early": early}, weights)
    spec = Spec(mix, {0: 4, 1: 8}, columns=["id"], steps_per_epoch=9)
    with Client(spec, output="numpy") as client:
        assert client.element_spec["id"].shape == (4,)
        take(client, 3)
        assert client.element_spec["id"].shape == (8,)
        stats = client.stats()
        assert client.files == [[late], [], [early]]
    assert stats["rows"] == 20
    found = [(each["name"], each["rows"], each["passes"]) for each in stats["sources"]]
    assert found == [("late", 6, 0.3), ("unused", 0, 0), ("early", 14, 0.7)]


def joined_later(folder, first, later, **settings):
    """Batch 0 is all of `first`, and batch 1 all of `later`."""
    paths = [folder / "later.parquet", folder / "first.parquet"]
    for path, column in zip(paths, (later, first), strict=True):
        pq.write_table(pa.table({"x": column, "id": range(len(column))}), path)
    return Spec(Mix(paths, {0: [0, 1], 1: [1, 0]}), 2, steps_per_epoch=2, **settings)


def as_lists(batch):
    return batch["x"].tolist(), str(getattr(batch["x"], "dtype", None) or batch["x"].type)


@pytest.mark.parametrize(
    ("first", "kind", "fits", "changes", "column", "cast"),
    [
        (pa.array([1, 2], "int16"), "int64", [3, 4], [3, 70_000], "x", None),
        (pa.array([1, 2], "int32"), "float64", [3, 4], [3, 4.5], "x", None),
        (pa.array([1, 2], "float32"), "float64", [0.5, 4], [0.5, 0.1], "x", None),
        (
            pa.array([1, 2], "float32"),
            "float64",
            [0.5, None],
            [0.1, None],
            Column("x", host=True),
            None,
        ),
        (
            pa.array([{"a": 1}] * 2),
            None,
            [{"a": 2, "b": None}] * 2,
            [{"a": 2, "b": 1}] * 2,
            "x",
            [{"a": 2}] * 2,
        ),
        (
            pa.array([[1], [2]], pa.list_(pa.float32(), 1)),
            pa.list_(pa.float64()),
            [[0.5, 1], [2, 3]],
            [[0.1], []],
            Column("x", length=2),
            None,
        ),
        (
            pa.array([1, 2], pa.timestamp("ms")),
            pa.timestamp("us"),
            [3000, 4000],
            [3000, 4001],
            Column("x", dtype="int64"),
            [3, 4],
        ),
    ],
)
def test_a_later_source_is_cast_to_the_first_stage(
    tmp_path, first, kind, fits, changes, column, cast
):
    spec = joined_later(tmp_path, first, pa.array(fits, kind), columns={"x": column})
    with Client(replace(spec, source=spec.source.sources[1]), output="numpy") as client:
        alone = as_lists(next(iter(client)))
    with Client(spec, output="numpy") as client:
        early, late = map(as_lists, client)
    assert (early, late) == (alone, (cast or fits, alone[1]))
    spec = joined_later(tmp_path, first, pa.array(changes, kind), columns={"x": column})
    with Client(spec, output="numpy") as client:
        batches = iter(client)
        assert as_lists(next(batches)) == alone
        with pytest.raises(DataError, match=r'later\.parquet.*"x".*first rows'):
            next(batches)


def test_a_later_source_may_be_wider_where_a_dtype_or_a_filter_makes_room(tmp_path):
    first, later = pa.array([1, 2], "int8"), pa.array([3, 1000, 4])
    wide = joined_later(tmp_path, first, later, columns={"x": Column("x", dtype="int32")})
    assert read_ranks(wide, 1, 2)[0] == [{"x": [1, 2]}, {"x": [3, 1000]}]
    filtered = replace(wide, columns=["x"], filter=[("x", "<", 100)])
    state = read_ranks(replace(filtered, source=filtered.source.sources[1]), 1, 1)[1]
    assert read_ranks(filtered, 1, 1, state)[0] == [{"x": [3, 4]}]


def test_a_later_source_that_cannot_fit_is_refused_at_the_start(tmp_path):
    spec = joined_later(tmp_path, pa.array([1, 2]), pa.array(["3", "4"]))
    with pytest.raises(SpecError, match=r'"x" is int64.*string in \S*later\.parquet.*joins'):
        Client(spec, output="numpy")
    pq.write_table(pa.table({"id": [1]}), tmp_path / "later.parquet")
    with pytest.raises(SpecError, match=r'"x" is not in \S*later\.parquet'):
        Client(spec, output="numpy")


def test_inspect_lists_the_stages(tmp_path):
    sources = {name: write_rows(tmp_path, n, 20).name for n, name in enumerate(["late", "early"])}
    source = {"sources": sources, "weights": {0: [0, 1], 2000: [3, 1]}}
    fields = {"batch_size": {0: 4, 50: 8}, "columns": ["id"], "steps_per_epoch": 9}
    (path := tmp_path / "run.json").write_text(json.dumps({"source": source, **fields}))
    command = [sys.executable, "-m", "shmloader", "inspect", path]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = [line.split() for line in text.splitlines()]
    assert ["50", "8", "early", "100%"] in rows
    assert ["2,000", "8", "late", "75%,", "early", "25%"] in rows
