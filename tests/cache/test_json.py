"""Nested JSON through a client: in `prepare`, in transforms and in the trainer's hands."""

import json
import random

import pyarrow.compute as pc
import pytest

from shmloader import Client, Column, DataError, Mix, Pack, Spec, StateError
from support.converting import lines
from support.jsonrows import random_rows, written
from support.reading import batches, read, write

CALLS = [{"city": "Oslo"}, {"room": "hall", "level": 0.5}, {"level": 2, "room": [1]}, None]


def save(folder, *files):
    for number, rows in enumerate(files):
        (folder / f"{number}.jsonl").write_bytes(lines(rows))
    return folder


def column(*values):
    return [{"x": value} for value in values]


def render(columns):
    return {"text": list(map(json.dumps, columns["x"].to_pylist()))}


def pass_on(table):
    return table


def rebuild(columns):
    return {"x": columns["x"].to_pylist()}


WAYS = {
    "host": {},
    "prepare": {"prepare": render},
    "transform": {"transform": render},
    "passed on": {"prepare": pass_on, "transform": render},
    "returned by prepare": {"prepare": rebuild},
    "returned by a transform": {"transform": rebuild},
}


def texts(source, **fields):
    found = read(source, **fields)
    return found["text"] if "text" in found else written(found["x"])


@pytest.mark.parametrize("way", WAYS)
def test_files_of_any_json_give_what_json_loads_gives(tmp_path, way):
    rng = random.Random(way)
    files = [column(*({"in": row} for row in random_rows(rng, 5))) for _ in range(20)]
    values = [row["x"] for rows in files for row in rows]
    assert texts(save(tmp_path, *files), **WAYS[way]) == written(values)


@pytest.mark.parametrize(
    "values",
    [
        [{"a": 1}, {"b": 1}],
        [{"a": 1, "b": 1}, {"b": 1, "a": 1}],
        [[2], [0.5, 1.5]],
        ["Hello", [{"type": "text"}]],
    ],
    ids=json.dumps,
)
def test_files_that_are_each_alike_do_not_change_each_other(tmp_path, values):
    save(tmp_path, *map(column, values))
    assert texts(tmp_path) == texts(tmp_path, prepare=pass_on) == written(values)


@pytest.mark.parametrize("prepare", [None, pass_on])
def test_a_field_is_picked_and_filtered_on_and_is_null_where_it_is_missing(tmp_path, prepare):
    save(tmp_path, column(*CALLS), column({"level": 7}, "none"))
    columns = {"level": Column("x.level", fill=-1), "room": "x.room"}
    assert read(tmp_path, columns=columns, prepare=prepare) == {
        "level": [-1, 0.5, 2, -1, 7, -1],
        "room": [None, "hall", [1], None, None, None],
    }
    assert texts(tmp_path, filter=[("x.level", ">", 1)], prepare=prepare) == written(
        [CALLS[2], {"level": 7}]
    )
    filter = pc.field("x", "level") > 1
    assert read(tmp_path / "0.jsonl", columns=["_row"], filter=filter, prepare=prepare) == {
        "_row": [2]
    }


@pytest.mark.parametrize("prepare", [None, pass_on])
def test_lists_of_integers_and_floats_are_dense_padded_and_packed(tmp_path, prepare):
    save(tmp_path, [{"x": [2, 0.5], "ids": [1, 2]}, {"x": [1.5, 0], "ids": [3, 4]}])
    columns = {"dense": "x", "padded": Column("x", length=3), "x": Column("x", host=True)}
    (batch,) = batches(tmp_path, columns=columns, prepare=prepare)
    assert written(batch["dense"].tolist()) == ["[2.0, 0.5]", "[1.5, 0.0]"]
    assert batch["padded"].tolist() == [[2, 0.5, 0], [1.5, 0, 0]]
    assert written(batch["x"].to_pylist()) == ["[2, 0.5]", "[1.5, 0]"]
    assert read(tmp_path, pack=Pack(["ids", "x"], 4), prepare=prepare)["x"] == [[2, 0.5, 1.5, 0]]


@pytest.mark.parametrize("weights", [[1, 1], {0: [1, 0], 1: [0, 1]}], ids=["at once", "later"])
def test_a_mix_with_parquet_adds_no_key_either(tmp_path, weights):
    table = write(tmp_path / "a.parquet", {"x": [{"id": 1}] * 2})
    source = save(tmp_path, column(*CALLS[:2])) / "0.jsonl"
    found = texts(Mix([table, source], weights), batch_size=2, steps_per_epoch=2)
    assert sorted(found) == sorted(written([{"id": 1}] * 2 + CALLS[:2]))


def test_large_unsigned_integers_in_one_file_make_all_unsigned(tmp_path):
    save(tmp_path, [{"id": 1, "ids": [1]}], [{"id": 2**63 + 5, "ids": [2**64 - 1]}])
    assert read(tmp_path) == {"id": [1, 2**63 + 5], "ids": [[1], [2**64 - 1]]}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([column(1, None, "a")], r'0\.jsonl: in line 3, column "x" holds text where it held a'),
        ([column(0.5, 2**53 + 1)], "line 2, .* 9007199254740993, which does not fit"),
        ([column(1), column("a")], r"string in .*1\.jsonl, and int64 in .*0\.jsonl"),
        ([column(2**53 + 1, None), column(0.5)], r"double in .*1\.jsonl, and int64 in"),
        ([column(2**63), column(None, -1)], r"int64 in .*1\.jsonl, and uint64 in"),
    ],
    ids=["text", "integer", "files", "integer and files", "signs and files"],
)
def test_what_needs_one_type_says_where_there_are_several(tmp_path, files, cause):
    save(tmp_path, *files)
    hosted = {"x": Column("x", host=True)}
    for fields in (
        {},
        {"columns": {"x": Column("x", dtype="int32")}},
        {"columns": hosted, "filter": [("x", ">", 0)]},
    ):
        with pytest.raises(DataError, match=cause):
            read(tmp_path, **fields)
    values = written(row["x"] for rows in files for row in rows)
    assert texts(tmp_path, columns=hosted) == texts(tmp_path, transform=render) == values


def test_a_state_that_had_the_objects_as_structs_is_refused(tmp_path):
    spec = Spec(save(tmp_path, column(*CALLS[:2] * 2)), 1)
    with Client(spec, output="numpy") as client:
        next(iter(client))
        client.load_state_dict(state := client.state_dict())
        state = {key: value for key, value in state.items() if key != "order"} | {"version": 1}
        with pytest.raises(
            StateError, match=r'"x" in columns, or by shmloader 0\.2.*reset\(0, 1\)'
        ):
            client.load_state_dict(state)
    with Client(Spec(tmp_path, 1, columns=["x.city"]), output="numpy") as client:
        client.load_state_dict(state)
        assert next(iter(client))["x.city"].to_pylist() == [None]
