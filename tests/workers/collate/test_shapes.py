"""Padded and ragged lists, against a plain reference."""

import json
import random
import re

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shmloader import (
    Balance,
    Client,
    Column,
    DataError,
    Mix,
    Spec,
    SpecError,
    TransformError,
    Unbatched,
)
from support.processes import run_python
from support.reading import batches, spoil, write

ROWS = 157


def history(row):
    """Null, empty, or up to 22 values, some of them null."""
    if row % 13 == 5:
        return None
    return [None if (row + k) % 17 == 0 else 100 * row + k for k in range(row * row % 23)]


@pytest.fixture(scope="module")
def histories(tmp_path_factory):
    folder = tmp_path_factory.mktemp("histories")
    for number, rows in enumerate((range(60), range(60, 61), range(61, ROWS))):
        table = pa.table(
            {"id": list(rows), "items": pa.array(map(history, rows), pa.list_(pa.int64()))}
        )
        pq.write_table(table, folder / f"part-{number}.parquet", row_group_size=25)
    return folder


def kept(row, length=None, keep="first"):
    values = [-1 if value is None else value for value in history(row) or []]
    return values if length is None else values[:length] if keep == "first" else values[-length:]


def padded(lists, length, side, pad=0):
    gaps = [[pad] * (length - len(values)) for values in lists]
    pairs = zip(lists, gaps, strict=True)
    return [values + gap if side == "right" else gap + values for values, gap in pairs]


def unchanged(batch):
    return batch


@pytest.mark.parametrize("seed", range(9))
def test_every_shape_equals_the_reference_on_any_ranks_and_from_any_step(histories, seed):
    draw = random.Random(seed)
    keep, side = draw.choice(["first", "last"]), draw.choice(["left", "right"])
    length, world_size = draw.randint(1, 9), 1 + seed % 3
    shuffle = [False, True, "global"][seed // 3]
    columns = {
        "id": "id",
        "cut": Column("items", length=length, keep=keep, pad_side=side, pad=7),
        "long": Column("items", length="longest", pad_side=side, pad=9, dtype="float32"),
        "flat": Column("items", ragged=True),
        "few": Column("items", ragged=12 * length, length=length, keep=keep, pad=5),
    }
    spec = Spec(
        histories,
        12,
        columns=columns,
        fill=-1,
        shuffle=shuffle,
        shuffle_window=4096,
        lanes=None if shuffle == "global" else 6,
        transform=unchanged if seed % 2 else None,
        remainder=("pad" if seed % 4 else "drop") if world_size > 1 else "keep",
    )
    step, ranks = draw.randrange(8), []
    with Client(spec, output="numpy", workers=1) as client:
        client.reset(1)
        whole_epoch = [(client.state_dict(), batch["id"].tolist()) for batch in client]
    state = json.loads(json.dumps(whole_epoch[step][0]))
    for rank in range(world_size):
        with Client(spec, output="numpy", rank=rank, world_size=world_size, workers=1) as client:
            client.load_state_dict(state)
            ranks.append(list(client))
    assert [[n for part in parts for n in part["id"]] for parts in zip(*ranks, strict=True)] == [
        rows for _, rows in whole_epoch[step + 1 :]
    ]
    for parts in zip(*ranks, strict=True):
        longest = max(len(kept(row)) for part in parts for row in part["id"].tolist())
        for part in parts:
            whole = [kept(row) for row in part["id"].tolist()]
            cut = [kept(row, length, keep) for row in part["id"].tolist()]
            few = [value for values in cut for value in values]
            expected = {
                "cut": padded(cut, length, side, 7),
                "cut_length": list(map(len, cut)),
                "long": padded(whole, longest, side, 9),
                "long_length": list(map(len, whole)),
                "flat": [value for values in whole for value in values],
                "flat_offsets": np.cumsum([0, *map(len, whole)]).tolist(),
                "few": few + [5] * (12 * length - len(few)),
                "few_offsets": np.cumsum([0, *map(len, cut)]).tolist(),
            }
            assert list(part)[1:9] == list(expected)
            assert {name: part[name].tolist() for name in expected} == expected


def first(spec, **options):
    with Client(spec, **{"output": "numpy", "workers": 1} | options) as client:
        return next(iter(client))


def from_table(folder, table, columns, **fields):
    pq.write_table(pa.table(table), folder / "data.parquet")
    return Spec(folder / "data.parquet", 100, columns=columns, **fields)


def by_rows(*axes):
    return NamedSharding(Mesh(np.array(jax.devices("cpu")[:4]), ["data"]), PartitionSpec(*axes))


LISTS = {"long": Column("items", length="longest"), "flat": Column("items", ragged=True)}


@pytest.mark.parametrize("output", ["jax", "numpy", "torch"])
def test_each_output_describes_open_sizes_as_none_and_gets_plain_arrays(histories, output):
    pytest.importorskip(output)
    columns = LISTS | {"few": Column("items", ragged=99, dtype="bfloat16")}
    with Client(Spec(histories, 4, columns=columns, fill=0), output=output, workers=1) as client:
        described, batch = client.element_spec, next(iter(client))
    rest = {"long_length": (4,), "flat_offsets": (5,), "few": (99,), "few_offsets": (5,)}
    assert {n: d.shape for n, d in described.items()} == rest | {"long": (4, None), "flat": (None,)}
    assert {n: tuple(v.shape) for n, v in batch.items()} == rest | {"long": (4, 9), "flat": (14,)}
    assert type(batch) is dict
    assert all(batch[name].dtype == described[name].dtype for name in batch)
    assert batch["flat"].tolist() == [100, 200, 201, 202, 203, *range(300, 309)]
    assert batch["few"].tolist()[:3] == [100, 200, 201]


def test_a_mix_that_is_kept_in_the_store_has_the_same_longest_on_every_rank(histories, tmp_path):
    mix = Mix([histories / "part-0.parquet", histories / "part-2.parquet"], [1, 2])
    columns = {"id": "id"} | LISTS
    spec = Spec(mix, 6, columns=columns, fill=-1, shuffle="global", steps_per_epoch=40)
    options = {"output": "numpy", "world_size": 2, "workers": 1, "cache": "disk", "store": tmp_path}
    with Client(spec, rank=0, **options) as one, Client(spec, rank=1, **options) as other:
        for parts in zip(one, other, strict=True):
            lists = [kept(row) for part in parts for row in part["id"].tolist()]
            found = np.concatenate([part["long"] for part in parts])
            assert found.tolist() == padded(lists, max(map(len, lists)), "right")
        assert one.stats()["batches"] == 40


def assert_lists_of(rows, batch):
    lists = list(map(kept, rows))
    assert batch["long"].tolist() == padded(lists, max(map(len, lists)), "right")
    assert batch["flat"].tolist() == [value for values in lists for value in values]
    assert np.diff(batch["flat_offsets"]).tolist() == batch["long_length"].tolist()
    assert batch["long_length"].tolist() == list(map(len, lists))


def test_balanced_rows_keep_their_lists(tmp_path):
    table = {"id": range(ROWS), "items": list(map(history, range(ROWS)))}
    table["rare"] = [int(row % 10 == 0) for row in range(ROWS)]
    path = write(tmp_path / "a.parquet", table, row_group_size=25)
    columns, balance = {"id": "id"} | LISTS, Balance("rare")
    found = batches(path, 12, columns=columns, fill=-1, shuffle="global", balance=balance)
    assert [np.sum(batch["id"] % 10 == 0) for batch in found] == [6] * (ROWS // 12)
    for batch in found:
        assert_lists_of(batch["id"].tolist(), batch)


@pytest.mark.parametrize("shuffle", [False, "global"])
def test_the_rows_that_mask_a_corrupt_group_have_whole_lists(tmp_path, shuffle):
    table = {"id": range(1, 76), "items": list(map(history, range(1, 76)))}
    spoil(path := write(tmp_path / "a.parquet", table, row_group_size=25), 1, column=1)
    columns = {"id": "id"} | LISTS
    found = batches(path, 12, columns=columns, fill=-1, shuffle=shuffle, on_error="mask")
    real = sorted(row for batch in found for row in batch["id"][batch["_mask"]])
    assert real == [*range(1, 26), *range(51, 76)]
    for batch in found:
        assert_lists_of(batch["id"].tolist(), batch)


def test_a_batch_of_empty_lists_has_no_values(tmp_path):
    spec = from_table(tmp_path, {"items": pa.array([[], None], pa.list_(pa.int32()))}, LISTS)
    batch = first(spec, output="jax")
    assert (batch["long"].shape, batch["flat"].shape) == ((2, 0), (0,))
    assert batch["flat_offsets"].tolist() == [0, 0, 0]


def test_vectors_bytes_and_text_are_lists_too(tmp_path):
    table = {"pairs": [[[1, 2]], [], [[3, 4], [5, 6]]], "text": ["a", None, "bc"]}
    table["raw"] = [np.arange(n, dtype=np.int16).tobytes() for n in (2, 0, 1)]
    columns = {
        "pairs": Column("pairs", ragged=4, pad=-1),
        "left": Column("pairs", length="longest", pad_side="left"),
        "text": Column("text", dtype="uint8", length="longest"),
        "raw": Column("raw", dtype="int16", ragged=True),
        "name": "text",
    }
    batch = first(from_table(tmp_path, table, columns))
    assert batch["pairs"].tolist() == [[1, 2], [3, 4], [5, 6], [-1, -1]]
    assert batch["left"].tolist() == [[[0, 0], [1, 2]], [[0, 0], [0, 0]], [[3, 4], [5, 6]]]
    assert batch["text"].tolist() == [[97, 0], [0, 0], [98, 99]]
    assert (batch["raw"].tolist(), batch["raw_offsets"].tolist()) == ([0, 1, 0], [0, 2, 2, 3])
    assert batch["name"].to_pylist() == table["text"]


def test_one_very_long_list_gets_a_larger_ring(tmp_path):
    lengths = [1] * 250 + [30_000] + [2] * 249
    spec = from_table(tmp_path, {"items": [[7] * n for n in lengths]}, LISTS)
    with Client(spec, output="numpy", workers=1) as client:
        found = [(batch["long"].shape[1], int(batch["long"].sum())) for batch in client]
    starts = range(0, 500, 100)
    assert found == [(max(lengths[n : n + 100]), 7 * sum(lengths[n : n + 100])) for n in starts]


def test_too_many_ragged_values_stop_at_their_batch_and_name_the_longest_row(histories):
    counts = [sum(len(kept(row)) for row in range(n, n + 4)) for n in range(0, ROWS - 4, 4)]
    step = counts.index(max(counts))
    row = max(range(4 * step, 4 * step + 4), key=lambda row: len(kept(row)))
    spec = Spec(histories, 4, columns={"x": Column("items", ragged=max(counts) - 1)}, fill=0)
    with Client(spec, output="numpy", workers=1) as client:
        with pytest.raises(DataError, match=f"{max(counts)} values.*raise ragged=") as caught:
            list(client)
        assert client.step == step
        client.reset(0, step + 1)
        assert next(iter(client))["x_offsets"][-1] == counts[step + 1]
    assert str(caught.value).endswith(f"part-0.parquet: {row}")


def test_the_rows_that_pad_a_batch_never_overflow_its_values(tmp_path):
    columns = {"x": Column("items", ragged=4)}
    batch = first(from_table(tmp_path, {"items": [[1], [2, 3]]}, columns, remainder="pad"))
    assert batch["x"].tolist() == [1, 2, 3, 0]
    assert batch["x_offsets"].tolist() == [0, 1] + [3] * 99


def test_a_value_that_cannot_be_cast_names_its_file_unless_it_is_cut_off(tmp_path):
    table = {"items": [[2**40, 1], [2]]}
    with pytest.raises(DataError, match=r'data\.parquet.*"items" holds 1099511627776.*x64'):
        first(from_table(tmp_path, table, LISTS), output="jax")
    last = {"x": Column("items", ragged=True, length=1, keep="last")}
    assert first(from_table(tmp_path, table, last), output="jax")["x"].tolist() == [1, 2]


@pytest.mark.parametrize("options", [{"ragged": True}, {"length": "longest"}, {"length": 3}, {}])
def test_the_first_value_that_cannot_be_cast_is_named_by_its_row_under_a_filter(tmp_path, options):
    items = [[1, {3: 299, 61: 300, 77: 301}.get(row, 2)] for row in range(100)]
    path = write(tmp_path / "a.parquet", {"id": range(100), "items": items}, row_group_size=50)
    columns = {"x": Column("items", dtype="uint8", **options)}
    with pytest.raises(DataError, match=r'row group 1, column "items" holds 300.*see row 61\b'):
        batches(path, columns=columns, filter=[("id", "not in", [3, 55])])


def test_padded_lists_are_sharded_by_row_beside_replicated_ragged_ones(histories):
    spec = Spec(histories, 4, columns=LISTS, fill=0, remainder="drop")
    device = {"long": by_rows("data"), "flat": by_rows(), "flat_offsets": by_rows()}
    with Client(spec, device=device, workers=1) as client:
        assert client.element_spec["long"].shape == (4, None)
        batch = next(iter(client))
    assert batch["long"].addressable_shards[0].data.shape == (1, 9)
    assert batch["flat"].is_fully_replicated and len(batch["flat"].devices()) == 4


def summarised(batch):
    sums = np.add.reduceat(np.append(batch["flat"], 0), batch["flat_offsets"][:-1])
    return {
        "flat": sums,
        "few": Unbatched(batch["flat"][:3]),
        "count": Unbatched(len(batch["flat"])),
    }


def test_unbatched_outputs_are_replicated_beside_sharded_rows(histories):
    spec = Spec(histories, 4, columns=LISTS, fill=0, remainder="drop", transform=summarised)
    with Client(spec, device=by_rows("data"), workers=1) as client:
        described, batch = client.element_spec, next(iter(client))
    assert {n: d.shape for n, d in described.items()} == {"flat": (4,), "few": (3,), "count": ()}
    assert all(described[name].sharding == batch[name].sharding for name in batch)
    assert batch["flat"].addressable_shards[0].data.shape == (1,)
    assert (batch["few"].tolist(), batch["count"].tolist()) == ([100, 200, 201], 14)
    assert batch["few"].is_fully_replicated and batch["few"].dtype == np.int32


def test_a_transform_may_change_or_rename_a_ragged_column_but_must_mark_other_outputs(histories):
    def spec(transform):
        return Spec(histories, 2, columns=LISTS, fill=0, transform=transform)

    batch = first(spec(lambda b: b | {"flat": b["flat"] + 1, "edges": b["flat_offsets"]}))
    assert (batch["flat"].tolist(), batch["edges"].tolist()) == ([101], [0, 0, 1])
    with pytest.raises(TransformError, match=r'"more".*has 1 row.*Unbatched'):
        first(spec(lambda b: {"more": b["flat"] + 1}))


@pytest.mark.parametrize("unit", ["ns", "us", "ms", "s", "m", "h", "D"])
def test_times_are_counted_as_numpy_counts_them_whatever_each_file_has(tmp_path, unit):
    counts, expected = np.array([-86_400_001, -1, 0, 1_700_000_999]), {"at": [], "for": []}
    for own in ("ms", "s", "us"):
        table = {"at": counts.astype(f"M8[{own}]"), "for": counts.astype(f"m8[{own}]")}
        pq.write_table(pa.table(table), tmp_path / f"{own}.parquet")
        for name, values in table.items():
            expected[name] += values.astype(f"{values.dtype.char}8[{unit}]").view("i8").tolist()
    batch = first(Spec(tmp_path, 100, columns={name: Column(name, unit=unit) for name in expected}))
    assert {name: values.tolist() for name, values in batch.items()} == expected


def test_times_keep_fractions_in_floats_and_never_wrap(tmp_path):
    table = {
        "gaps": pa.array([[1500, None], [-500]], pa.list_(pa.duration("ms"))),
        "day": pa.array([2, 200_000], pa.date32()),
    }
    columns = {
        "gaps": Column("gaps", unit="s", dtype="float32", ragged=True, fill=9),
        "day": Column("day", unit="h"),
    }
    batch = first(from_table(tmp_path, table, columns))
    assert (batch["gaps"].tolist(), batch["day"].tolist()) == ([1.5, 9, -0.5], [48, 4_800_000])
    with pytest.raises(DataError, match=r"holds 200000 day.*coarser"):
        first(from_table(tmp_path, table, {"day": Column("day", unit="ns")}))


def test_each_entry_of_a_stack_has_its_own_fill_unit_and_dtype_in_a_spec_file_too(tmp_path):
    table = {"age": [0.5, None], "kids": [None, 2], "wait": pa.array([90, None], pa.duration("s"))}
    entries = [
        "age",
        {"source": "kids", "fill": -1},
        "kids",
        {"source": "wait", "unit": "m"},
        {"source": "wait", "unit": "m", "dtype": "float32", "fill": 0},
    ]
    columns = {"x": entries, "y": {"source": entries, "dtype": "float16", "fill": 7}}
    source = str(from_table(tmp_path, table, None).source)
    fields = {"source": source, "batch_size": 2, "fill": 8, "columns": columns}
    (tmp_path / "spec.json").write_text(json.dumps(fields))
    assert Spec.load(tmp_path / "spec.json").columns["x"][1] == Column("kids", fill=-1)
    batch = first(tmp_path / "spec.json", output="jax")
    assert batch["x"].tolist() == [[0.5, -1, 8, 1, 1.5], [8, 2, 2, 8, 0]]
    assert batch["y"].tolist() == [[0.5, -1, 7, 1.5, 1.5], [7, 2, 2, 7, 0]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Column("items", length="max"), 'integer or "longest"'),
        (lambda: Column("items", ragged=0), "ragged.*at least 1"),
        (lambda: Column("items", ragged=True, length="longest"), "not padded one by one"),
        (lambda: Column("items", ragged=True, shape=2), "rows of one length"),
        (lambda: Column("items", ragged=True, host=True), "keeps one column as it is"),
        (lambda: Column(["items", "items"], ragged=True), "its own Column"),
        (lambda: Column("items", length=2, keep="end"), "keep must be one of"),
        (lambda: Column("items", length="longest", keep="last"), "add length=n"),
        (lambda: Column("items", pad_side="left"), "add length=n"),
        (lambda: Column("items", unit="days"), "unit must be one of"),
        (lambda: Column("id", unit="s"), "leave unit out"),
        (lambda: Column("id", ragged=True), "leave ragged out"),
        (lambda: Column("id", length="longest"), "leave length out"),
        (lambda: Column("items", ragged=9, dtype="uint8", pad=-1), "cannot hold pad=-1"),
        (lambda: ["id", Column("items", length=2)], "An entry of a stack"),
        (lambda: ["id", Column("id", fill=0.5)], "cannot hold fill=0.5"),
    ],
)
def test_options_that_do_not_suit_are_refused_before_the_first_batch(histories, make, message):
    with pytest.raises(SpecError, match=message):
        Client(Spec(histories, 4, columns={"x": make()}), output="numpy", workers=1)


def test_inspect_shows_open_sizes_and_finds_nulls_in_lists(histories, tmp_path):
    columns = {"x": {"source": "items", "ragged": True}, "y": [{"source": "id", "fill": 0}]}
    fields = {"source": str(histories), "batch_size": 4, "columns": columns}
    (tmp_path / "spec.json").write_text(json.dumps(fields))
    result = run_python("-m", "shmloader", "inspect", tmp_path / "spec.json", check=False)
    assert re.search(r"x +int64 +\[varies\] +dense.*\nx_offsets +int32 +\[5\]", result.stdout)
    assert re.search(r'"items" has a null.*\n +fix: fill=0', result.stdout)
    assert "stays on the host" not in result.stdout
