"""`Mix` against plain, slow streams of its sources."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from order import reference
from order.reference import random_documents, read_ranks, take, write_documents

from shmloader import Client, Mix, Pack, Spec, SpecError, StateError
from support.data import ids

SPAN = 100_000  # Values of source n start at (n + 1) * SPAN, so each row tells where it came from.


def write_rows(folder, number, count):
    """Sources differ in format and in their other columns."""
    values = np.arange(count, dtype=np.int32) + (number + 1) * SPAN
    table = pa.table({f"other{number}": values / 2, "id": values})
    path = folder / f"source{number}.{'arrow' if number % 2 else 'parquet'}"
    if number % 2:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 16)
    else:
        pq.write_table(table, path, row_group_size=16)
    return path


def mixed(folder, counts, weights, batch_size=12, **settings):
    sources = [write_rows(folder, number, count) for number, count in enumerate(counts)]
    settings = {"columns": ["id"], "steps_per_epoch": 7, **settings}
    return Spec(Mix(sources, weights), batch_size, **settings)


def read_with_a_stop(spec, rng, count):
    stop = int(rng.integers(count))
    before, state = read_ranks(spec, int(rng.choice([1, 2])), stop)
    return before + read_ranks(spec, int(rng.choice([1, 3, 4])), count - stop, state)[0]


def lane_rows(batches, lane, lanes):
    share = len(next(iter(batches[0].values()))) // lanes
    return [
        {name: rows[row] for name, rows in batch.items()}
        for batch in batches
        for row in range(lane * share, (lane + 1) * share)
    ]


def lane_streams(sources, spec, lane, to_items):
    def stream(number, rows):
        def items_of_pass(turn):
            order = reference.permuted(rows, spec.seed, number, turn) if spec.shuffle else rows
            return to_items(order, turn)

        return reference.endless_lane(items_of_pass, lane, spec.lanes)

    return [stream(number, rows) for number, rows in enumerate(sources)]


def assert_follows(picks, weights, width):
    """Over any run of batches, each source is within a row a split of its weight."""
    for source, weight in enumerate(weights):
        lead = np.cumsum([0, *((pick == source) - weight / sum(weights) for pick in picks)])
        assert np.ptp(lead[::width]) <= math.ceil(math.log2(len(weights)))


@pytest.mark.parametrize("seed", range(10))
def test_a_mix_equals_the_reference_from_any_step_on_any_ranks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    counts = rng.choice([1, 2, 7, 40, 150], rng.integers(1, 6)).tolist()
    weights = (rng.random(len(counts)) + 0.05).tolist()
    lanes = int(rng.choice([1, 2, 3, 12]))
    spec = mixed(tmp_path, counts, weights, shuffle=seed % 2 == 1, seed=seed, lanes=lanes)
    sources = [range((n + 1) * SPAN, (n + 1) * SPAN + count) for n, count in enumerate(counts)]
    batches = read_with_a_stop(spec, rng, 30)
    for lane in range(lanes):
        found = [row["id"] for row in lane_rows(batches, lane, lanes)]
        picks = [value // SPAN - 1 for value in found]
        streams = lane_streams(sources, spec, lane, lambda rows, turn: rows)
        assert found == [next(streams[pick]) for pick in picks]
        assert_follows(picks, weights, 12 // spec.lanes)


@pytest.mark.parametrize("seed", range(10))
def test_a_packed_mix_equals_the_reference_from_any_step_on_any_ranks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    counts = rng.choice([1, 8, 60], rng.integers(1, 4))
    sources = [random_documents(rng, count, (n + 1) * SPAN) for n, count in enumerate(counts)]
    weights, eos = rng.integers(1, 9, len(counts)).tolist(), 1 if seed % 3 else None
    spec = Spec(
        Mix(
            [write_documents(tmp_path / f"{n}.parquet", s) for n, s in enumerate(sources)], weights
        ),
        12,
        pack=Pack("tokens", 16, eos=eos),
        shuffle=seed % 2 == 1,
        seed=seed,
        lanes=int(rng.choice([1, 2, 4])),
        steps_per_epoch=4,
    )
    batches = read_with_a_stop(spec, rng, 10)
    for lane in range(spec.lanes):
        found = lane_rows(batches, lane, spec.lanes)
        picks = [max(row["tokens"]) // SPAN - 1 for row in found]
        streams = lane_streams(sources, spec, lane, lambda d, turn: reference.join(d, eos, turn))
        rows = [list(itertools.islice(streams[pick], 16)) for pick in picks]
        assert found == [reference.packed_row(row, 16) for row in rows]
        assert_follows(picks, weights, 12 // spec.lanes)


def test_each_pass_over_many_windows_is_whole_and_shuffled_anew(tmp_path):
    spec = mixed(tmp_path, [300, 100], [3, 1], 20, shuffle=True, shuffle_window=200)
    values = ids(read_ranks(spec, 1, 40)[0])
    for number, count in enumerate([300, 100]):
        own = [value % SPAN for value in values if value // SPAN == number + 1]
        assert sorted(own[:count]) == sorted(own[count:]) == list(range(count))
        assert own[:count] != own[count:]


def test_a_far_seek_lands_on_the_exact_rows(tmp_path):
    with Client(mixed(tmp_path, [101, 7], [3, 1]), output="numpy") as client:
        client.reset(10**14, 3)
        done, values = 7 * 10**14 + 3, sorted(ids(take(client, 1)))
    first = [SPAN + (done * 9 + n) % 101 for n in range(9)]
    second = [2 * SPAN + (done * 3 + n) % 7 for n in range(3)]
    assert values == sorted(first + second)


def test_a_far_seek_in_a_shuffled_packed_mix_joins_up_with_the_steps_before_it(tmp_path):
    rng = np.random.default_rng(0)
    paths = [write_documents(tmp_path / f"{n}.parquet", random_documents(rng, 99)) for n in (0, 1)]
    spec = Spec(
        Mix(paths, [0.37, 0.63]),
        4,
        pack=Pack("tokens", 32, eos=1),
        shuffle=True,
        shuffle_window=800,
        lanes=2,
        steps_per_epoch=10**9,
    )
    with Client(spec, output="numpy") as client:
        client.reset(10**6, 10**9 - 10)
        expected = take(client, 20)[13:]
        client.reset(10**6 + 1, 3)
        assert take(client, 7) == expected


def test_stats_give_each_sources_rows_and_passes(tmp_path):
    spec = mixed(tmp_path, [90, 50, 6], [3, 0, 1])
    with Client(spec, output="numpy") as client:
        take(client, 10)
        sources = client.stats()["sources"]
    assert [(s["rows"], s["passes"]) for s in sources] == [(90, 1), (0, 0), (30, 5)]
    assert [s["source"] for s in sources] == list(spec.source.sources)


def test_a_loop_left_early_passes_over_no_data(tmp_path):
    spec = mixed(tmp_path, [90, 6], [3, 1], shuffle=True)
    with Client(spec, output="numpy") as client:
        found = [next(iter(client)), *client, *client]
    assert ids(found) == ids(read_ranks(spec, 1, 14)[0])


def test_a_mix_loads_from_a_spec_file_with_relative_sources(tmp_path):
    spec = mixed(tmp_path, [90, 6], [3, 1], shuffle=True)
    source = {"sources": ["source0.parquet", ["source1.arrow"]], "weights": [0.75, 0.25]}
    fields = {"batch_size": 12, "columns": ["id"], "shuffle": True, "steps_per_epoch": 7}
    (tmp_path / "mix.json").write_text(json.dumps({"source": source, **fields}))
    assert read_ranks(tmp_path / "mix.json", 1, 9) == read_ranks(spec, 1, 9)


def test_a_state_loads_under_weights_in_the_same_ratio_only(tmp_path):
    spec = mixed(tmp_path, [90, 6], [10, 7])
    _, state = read_ranks(spec, 1, 2)
    scaled, other = (replace(spec, source=Mix(spec.source.sources, w)) for w in ([1, 0.7], [1, 1]))
    assert read_ranks(scaled, 1, 2, state) == read_ranks(spec, 1, 2, state)
    with pytest.raises(StateError, match="weights"):
        read_ranks(other, 1, 2, state)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "'code' is -1.*0 or more"),
        ([1, math.nan], "'code'"),
        ([0, 0], "web.*code.*at least one positive"),
        ([1], "one weight for each"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(SpecError, match=message):
        Mix(["web", "code"], weights)


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_without_steps_per_epoch_an_epoch_ends_when_its_first_source_is_used_up(tmp_path, shuffle):
    spec = mixed(tmp_path, [200, 31], [3, 1], shuffle=shuffle, steps_per_epoch=None)
    with Client(spec, output="numpy") as client:
        assert len(client) == 10
        first, second = ids(client), ids(client)
    assert len(set(first)) == 120 and sum(n > 2 * SPAN - 1 for n in first) == 30
    assert len(set(first + second)) == 180 + 31
    with pytest.raises(SpecError, match=r"2 rows of .*source1.*steps_per_epoch"):
        read_ranks(mixed(tmp_path, [200, 2], [3, 1], steps_per_epoch=None), 1, 1)


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_every_rank_sees_every_source_at_its_weight(tmp_path, shuffle):
    lanes = None if shuffle == "global" else 1
    spec = mixed(tmp_path, [50, 50], [3, 1], 8, shuffle=shuffle, lanes=lanes)
    is_second = np.array([batch["id"] for batch in read_ranks(spec, 1, 400)[0]]) >= 2 * SPAN
    assert (is_second.sum(axis=1) == 2).all()
    assert is_second.mean(axis=0) == pytest.approx([0.25] * 8, abs=0.08)


def test_an_empty_source_is_refused_by_name(tmp_path):
    with pytest.raises(SpecError, match=r"source1\.arrow is empty, .*remove it"):
        read_ranks(mixed(tmp_path, [5, 0], [1, 1]), 1, 1)
    with pytest.raises(SpecError, match=r"source0\.parquet is empty after the filter"):
        read_ranks(mixed(tmp_path, [5, 5], [1, 1], filter=[("id", ">=", 2 * SPAN)]), 1, 1)


def test_sources_whose_columns_do_not_match_are_refused_by_name(tmp_path):
    spec = mixed(tmp_path, [5, 5], [1, 1])
    with pytest.raises(SpecError, match=r"(?s)(?=.*source1\.arrow).*other[01]"):
        read_ranks(replace(spec, columns=None), 1, 1)
    pq.write_table(pa.table({"id": ["text"]}), tmp_path / "words.parquet")
    source = Mix([spec.source.sources[0], tmp_path / "words.parquet"], [1, 1])
    with pytest.raises(SpecError, match=r"words\.parquet"):
        read_ranks(replace(spec, source=source), 1, 1)
