"""`Spec` and its parts are checked when made, and can be read from files."""

import dataclasses
import json
import pickle
import sys
import tomllib
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest

from shmloader import Client, Column, Mix, Pack, Spec, SpecError, checks
from support.data import ids, write_shards

TOML = """
source = "data"
batch_size = 8
shuffle = true
shuffle_window = "1MiB"
filter = [["id", ">", 3], ["id", "not in", [5]]]

[columns]
id = "id"
pair = ["id", "x"]
"größe" = { source = "vector", dtype = "bfloat16", shape = [2, 2] }
"""


def expected(folder):
    columns = {"id": "id", "pair": ["id", "x"]}
    columns["größe"] = Column("vector", dtype="bfloat16", shape=(2, 2))
    given = [("id", ">", 3), ("id", "not in", [5])]
    return Spec(
        folder / "data", 8, shuffle=True, shuffle_window="1MiB", filter=given, columns=columns
    )


def test_a_spec_is_frozen_picklable_and_keeps_no_list_of_the_callers():
    paths = [Path("a"), "b"]
    spec = Spec(paths, np.int64(4), columns={"x": Column(["a", "b"], dtype=np.float32)})
    paths.append("c")
    assert spec.source == ("a", "b")
    assert pickle.loads(pickle.dumps(spec)) == spec
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.seed = 1
    with pytest.raises(TypeError):
        Spec("a", 4, ["x"])


def test_a_spec_with_an_expression_can_be_pickled_and_compared():
    spec = Spec("a", 4, filter=pc.field("x") > 1)
    assert pickle.loads(pickle.dumps(spec)) == spec
    assert spec != Spec("a", 4, filter=pc.field("x") > 2)
    assert spec != Spec("a", 4)


def test_the_repr_shows_what_was_given_but_no_password():
    spec = Spec("https://me:secret@localhost/a?token=secret", 4, shuffle=True)
    assert repr(spec) == "Spec('https://localhost/a', batch_size=4, shuffle=True)"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("source", ["", [], None, 3, {"a"}, ["a", 1], b"a", "a\0"]),
        ("batch_size", [0, -1, 2.0, "8", True, None, 2**40]),
        ("columns", [[], {}, ["a", "a"], [1], {1: "a"}, {"x": 1}, {"x": []}, {"a"}, 5]),
        ("shuffle", ["yes", 1, None]),
        ("seed", [-1, 0.5, None, 2**64]),
        ("shuffle_window", [0, "lots", "-1MB", "1XB", 1.5]),
        ("remainder", ["Drop", True, None]),
        ("fill", ["0", [0], 2**70, 1j]),
        ("filter", ["x > 1", [], [("x", "~", 1)], [("x", ">")], [("x", "in", 1)], len, [[]]]),
        ("transform", [3, "no_colon", "no_such_module:f", "json:no_such", "json:__name__"]),
        ("pack", ["tokens", 8]),
        ("steps_per_epoch", [0, 1.5]),
        ("lanes", [0, 3]),
        ("on_error", ["skip", None]),
    ],
)
def test_a_bad_argument_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(SpecError, match=name):
            Spec(**{"source": "a", "batch_size": 8, name: value})


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Column([]), "source"),
        (lambda: Column("a", dtype="text"), "dtype"),
        (lambda: Column("a", dtype="complex64"), "dtype"),
        (lambda: Column("a", dtype=str), "dtype"),
        (lambda: Column("a", shape=(0,)), "shape"),
        (lambda: Column("a", shape=(-1, -1)), "shape"),
        (lambda: Column("a", shape="2"), "shape"),
        (lambda: Column("a", length=0), "length"),
        (lambda: Column(["a", "b"], length=2), "length"),
        (lambda: Column("a", pad="x"), "pad"),
        (lambda: Column("a", host=True, dtype="int8"), "host"),
        (lambda: Pack("a", 0), "length"),
        (lambda: Pack("a", 4, eos=1.5), "eos"),
        (lambda: Pack("positions", 4), "rename"),
        (lambda: Mix("a", [1]), "list of sources"),
        (lambda: Mix(["a", "b"], [1]), "one weight"),
        (lambda: Mix(["a"], [-1]), "weight"),
        (lambda: Mix(["a"], [float("nan")]), "weight"),
        (lambda: Mix(["a"], [0]), "zero"),
        (lambda: Spec(Mix(["a"], {0: [1], 5: [2]}), 4), "steps_per_epoch"),
        (lambda: Spec("a", 4, pack=Pack("t", 4), columns={"u": "t"}), "old name"),
    ],
)
def test_bad_parts_are_refused(make, said):
    with pytest.raises(SpecError, match=said):
        make()


def test_sizes_are_integers_or_text():
    sizes = [5, "5", "512MiB", "2GB", "1.5 kib"]
    assert [checks.size("size", size) for size in sizes] == [5, 5, 512 << 20, 2 * 10**9, 1536]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_toml_and_json_give_the_same_spec_however_they_are_saved(tmp_path, encoding, newline):
    as_json = json.dumps(tomllib.loads(TOML), indent=2, ensure_ascii=False)
    for name, text in (("spec.toml", TOML), ("SPEC.JSON", as_json)):
        (tmp_path / name).write_text(text, encoding, newline=newline)
        assert Spec.load(tmp_path / name) == expected(tmp_path)


def test_json_may_write_a_whole_number_with_a_point(tmp_path):
    (tmp_path / "spec.json").write_text('{"source": "/a", "batch_size": 8.0, "fill": 0.5}')
    assert Spec.load(tmp_path / "spec.json") == Spec("/a", 8, fill=0.5)


def test_relative_sources_start_at_the_folder_of_the_file(tmp_path):
    folder = tmp_path / "run[1]"
    write_shards(folder / "data", (2, 2))
    write_shards(folder / "more", (3,))
    (folder / "spec.toml").write_text('source = ["data/*-1.parquet", "more"]\nbatch_size = 4')
    with Client(folder / "spec.toml", output="numpy") as client:
        assert ids(client) == [2, 3, 0, 1, 2]


def test_a_file_gives_a_mix_a_pack_and_a_transform_that_lies_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "beside_the_spec.py").write_text("def same(batch):\n    return batch\n")
    fields = {
        "source": {"sources": ["a", ["/b", "s3://c/d"]], "weights": [1, 3]},
        "batch_size": 4,
        "steps_per_epoch": 2,
        "pack": {"column": "t", "length": 8, "eos": 0},
        "transform": "beside_the_spec:same",
    }
    (tmp_path / "spec.json").write_text(json.dumps(fields))
    spec = Spec.load(tmp_path / "spec.json")
    assert spec.source == Mix([tmp_path / "a", ["/b", "s3://c/d"]], [1, 3])
    assert spec.pack == Pack("t", 8, eos=0)
    assert spec.transform is sys.modules.pop("beside_the_spec").same


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.toml", None, "cannot be read"),
        ("a.yaml", b"", "not a spec file"),
        ("a.toml", b"", 'needs "source"'),
        ("a.toml", b"source = ", "not valid TOML"),
        ("a.toml", b'source = "caf\xe9"', "not UTF-8"),
        ("a.toml", b'source = "a"\nbatchsize = 1', 'did you mean "batch_size"'),
        ("a.toml", b'source = "a"\nbatch_size = 1\ncolumns.x.dtpye = "int8"', 'mean "dtype"'),
        ("a.json", b"[]", "one object"),
        ("a.json", b'{"seed": 1, "seed": 2}', "twice"),
        ("a.json", b'{"source": "a", "batch_size": "8"}', "batch_size"),
        pytest.param("a.json", b"[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_a_bad_spec_file_is_refused_by_name(tmp_path, name, content, said):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SpecError, match=f"{name}.*{said}"):
        Spec.load(tmp_path / name)
