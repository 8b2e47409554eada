"""Whatever its format, a source can be shuffled, split, mixed, prepared, resumed and inspected."""

import csv
import gzip
import io
import json
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pytest

from shmloader import Client, DataError, Mix, Source, Spec
from shmloader.cli.main import main
from support.arrays import megatron, npy
from support.converting import archive, example, framed, lines
from support.reading import batches
from support.serving import parquet, serving_files
from support.stores import entries

pytestmark = pytest.mark.in_process


class Format(NamedTuple):
    """`write` gives the content of each file that holds these ids, by its extension."""

    write: Callable
    column: str = "id"
    is_in_place: bool = False
    #: For a format that must be named.
    settings: Mapping = MappingProxyType({})


def as_csv(ids):
    csv.writer(text := io.StringIO()).writerows([("id", "note"), *((n, f'"{n},\n') for n in ids)])
    return {"csv": text.getvalue().encode()}


def as_text(ids):
    return {"txt.gz": gzip.compress("".join(f"{n}\n" for n in ids).encode())}


FORMATS = {
    "parquet": Format(lambda ids: {"parquet": parquet({"id": ids})}, is_in_place=True),
    "jsonl": Format(lambda ids: {"jsonl": lines({"id": n} for n in ids)}),
    "webdataset": Format(
        lambda ids: {"tar": archive((f"{n}.cls", b"%d" % n) for n in ids)}, column="cls"
    ),
    "csv": Format(as_csv),
    "json": Format(lambda ids: {"json": json.dumps([{"id": n} for n in ids], indent=2).encode()}),
    "text": Format(as_text, column="text"),
    "tfrecord": Format(lambda ids: {"tfrecord": framed(*(example(id=[n]) for n in ids))}),
    "npy": Format(lambda ids: {"npy": npy(np.repeat(ids, 3).reshape(-1, 3))}, "data", True),
    "megatron": Format(lambda ids: megatron([[[n] * (1 + n % 3)] for n in ids]), "tokens", True),
    "tokens": Format(
        lambda ids: {"bin": np.repeat(ids, 1024).astype("<u2").tobytes()},
        "tokens",
        True,
        {"format": "tokens", "options": {"dtype": "uint16"}},
    ),
}
PARTS = {"train-0": range(50), "train-1": range(50, 120), "test-0": range(120, 130)}
TRAIN = list(range(120))


class Data:
    def __init__(self, folder, name):
        self.folder, self.name, self.format = folder, name, FORMATS[name]
        self.files = {
            f"{stem}.{extension}": content
            for stem, ids in PARTS.items()
            for extension, content in self.format.write(list(ids)).items()
        } | {"README.md": b"# Some, words\n"}
        folder.mkdir()
        for path, content in self.files.items():
            (folder / path).write_bytes(content)

    def source(self, split="train", path=None, **settings):
        return Source(path or self.folder, split=split, **{**self.format.settings, **settings})

    def ids(self, batches):
        values = (value for batch in batches for value in batch[self.format.column].tolist())
        return [int(np.ravel(value)[0]) for value in values]

    def read(self, spec, **options):
        with Client(spec, output="numpy", **options) as client:
            return self.ids(client)


@pytest.fixture(params=FORMATS)
def data(request, tmp_path):
    return Data(tmp_path / "data", request.param)


def test_a_split_is_read_in_order_whether_the_format_is_told_or_named(data):
    assert data.read(Spec(data.source(), 16)) == TRAIN
    assert data.read(Spec(data.source("test", format=data.name), 16)) == [*PARTS["test-0"]]


@pytest.mark.parametrize("shuffle", [True, "global"])
def test_a_shuffle_gives_each_row_once_and_resumes(data, shuffle, tmp_path):
    spec = Spec(data.source(), 8, shuffle=shuffle)
    with Client(spec, output="numpy", store=tmp_path / "store") as client:
        stream = iter(client)
        first, state = data.ids([next(stream), next(stream)]), client.state_dict()
        rest = data.ids(stream)
    assert sorted(first + rest) == TRAIN != first + rest
    with Client(spec, output="numpy") as client:
        client.load_state_dict(state)
        assert data.ids(client) == rest


def test_only_a_format_that_is_converted_needs_the_store(data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data.read(Spec(data.source(), 8, shuffle="global"))
    assert any(entries(tmp_path / "cache/shmloader")) != data.format.is_in_place


def test_parts_of_a_split_and_sources_of_a_stream_have_their_own_rows(data):
    one, other = (data.read(part) for part in Spec(data.source(), 16).split([0.5, 0.5]))
    assert one and other and sorted(one + other) == TRAIN
    mix = Mix([data.source(), data.source("test")], [3, 1])
    ids = data.read(Spec(mix, 8, shuffle=True, steps_per_epoch=20))
    assert sorted(ids) == sorted([*TRAIN, *list(PARTS["test-0"]) * 4])


def test_a_spec_file_is_read_and_inspected(data, tmp_path, capsys):
    source = {"path": "data", "format": data.name, "split": "train", **data.format.settings}
    (path := tmp_path / "spec.json").write_text(json.dumps({"source": source, "batch_size": 16}))
    assert data.read(Spec.load(path)) == TRAIN
    assert main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == len(TRAIN)


def test_a_file_that_is_cut_short_is_named_or_left_out(data):
    name = next(name for name in data.files if name.startswith("train-1"))
    content = data.files[name]
    # CSV has no end marker, so the cut must fall within a record.
    cut = (
        content.index(b'"', len(content) // 2) + 1 if data.name == "csv" else len(content) // 2 + 3
    )
    (data.folder / name).write_bytes(content[:cut])
    with pytest.raises(DataError, match="train-1"):
        batches(data.source())
    ids = data.read(Spec(data.source(), 16, on_error="mask"))
    assert 50 <= len(ids) < 120 and ids == TRAIN[: len(ids)]


def every_other_row(table):
    return table.take(list(range(0, len(table), 2)))


@pytest.mark.real_pool
def test_remote_files_are_read_and_prepared(data):
    with serving_files({f"/d/{name}": content for name, content in data.files.items()}) as server:
        source = data.source(path=f"{server.url}/d")
        assert data.read(Spec(source, 16, prepare=every_other_row), workers=1) == TRAIN[::2]
