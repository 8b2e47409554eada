"""A source's `reader` turns files of any format into rows, and is run and stored as prepare is."""

import io
import os
import random
import zipfile

import pyarrow as pa
import pytest

from shmloader import Client, DataError, Mix, Prepare, Source, Spec, SpecError, TransformError
from shmloader.dataset import streamed
from support.reading import read
from support.serving import serving_files

pytestmark = pytest.mark.real_pool


def numbers(file):
    for line in file:
        yield {"id": [int(word) for word in line.split()]}


def doubled(table):
    return {"id": 2 * table["id"].to_numpy()}


def ids(source, client=None, **fields):
    with Client(Spec(source, 8, **fields), output="numpy", workers=1, **client or {}) as batches:
        return [n for batch in batches for n in batch["id"].tolist()]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    files = {"train-0.nums": "0 1\n2", "train-1.nums": "3 4 5 6 7", "test-0.nums": "8"}
    for name, text in {**files, "README.md": "Words", "info.json": "{}"}.items():
        (folder / name).write_text(text)
    return folder


def test_a_spec_file_names_a_reader_whose_rows_are_prepared_and_mixed(folder):
    (folder.parent / "own_format.py").write_text(
        "def read(file):\n    yield {'id': list(map(int, file.read().split()))}\n"
    )
    (path := folder.parent / "spec.toml").write_text(
        'batch_size = 8\nsource = {path = "data", split = "train", reader = "own_format:read"}'
    )
    test = Source(folder, reader=numbers, split="test", prepare=doubled)
    mixed = ids(Mix([Spec.load(path).source, test], [1, 1]), steps_per_epoch=2)
    assert sorted(mixed) == [*range(8), *[16] * 8]


def test_stored_rows_are_reused_until_something_that_the_reader_reads_changes(folder, monkeypatch):
    offset, log = folder.parent / "offset", folder.parent / "log"

    def shifted(file):
        with open(log, "a") as calls:
            calls.write("x")
        yield {"id": [int(file.read()) + int(offset.read_text()) + int(os.environ["MORE"])]}

    source = Source(folder / "test-0.nums", reader=shifted)
    for own, more, calls in [(10, 0, 1), (10, 0, 1), (20, 0, 2), (20, 100, 3), (20, 0, 3)]:
        if not offset.exists() or offset.read_text() != str(own):
            offset.write_text(str(own))
        monkeypatch.setenv("MORE", str(more))
        assert ids(source) == [8 + own + more]
        assert len(log.read_text()) == calls


def test_a_key_names_the_rows_and_random_draws_are_seeded(folder, tmp_path):
    def drawn(file):
        yield from ({"id": [random.getrandbits(60)]} for _ in range(2))

    path = folder / "test-0.nums"
    first = ids(Source(path, reader=Prepare(drawn, key="v1")))
    assert ids(Source(path, reader=Prepare(numbers, key="v1"))) == first
    assert ids(Source(path, reader=drawn), {"store": tmp_path / "other"}) == first


def test_a_remote_file_can_be_sought_in_and_has_its_name():
    def members(file):
        with zipfile.ZipFile(file) as archive:
            names = pa.array([file.name.rpartition("/")[2]] * 2).dictionary_encode()
            return pa.table({"id": list(map(int, archive.namelist())), "name": names})

    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr("4", b"")
        archive.writestr("5", bytes(300_000))
    with serving_files({"/a.zip": sink.getvalue()}) as server:
        rows = read(Source(f"{server.url}/a.zip", reader=members))
    assert rows == {"id": [4, 5], "name": ["a.zip"] * 2}


def test_only_a_file_that_the_reader_refuses_is_left_out_and_a_bug_is_not(folder):
    (folder / "train-0.nums").write_text("0 1\nx")
    source = Source(folder, reader=numbers, split="train")
    with pytest.raises(DataError, match=r"train-0\.nums is refused by its reader"):
        ids(source)
    assert ids(source, on_error="mask") == [3, 4, 5, 6, 7]
    for reader, said in ((lambda file: file.nothing, "AttributeError"), (list, "is no table")):
        with pytest.raises(TransformError, match=said):
            ids(Source(folder, reader=reader, split="test"), on_error="mask")


@pytest.mark.parametrize("prepare", [None, doubled])
def test_an_endless_stream_reads_as_it_goes_and_resumes(folder, monkeypatch, prepare):
    for name in ("_LEAST_BYTES", "_LEAST_CONVERTED_BYTES"):
        monkeypatch.setattr(streamed, name, 0)
    source = Source(folder, reader=numbers, split="train", prepare=prepare)
    spec = Spec(source, 4, shuffle=True, steps_per_epoch=4)
    with Client(spec, output="numpy", workers=1) as client:
        stream = iter(client)
        first = next(stream)["id"].tolist()
        state = client.state_dict()
        rest = [n for batch in stream for n in batch["id"].tolist()]
        client.load_state_dict(state)
        assert [n for batch in client for n in batch["id"].tolist()] == rest
    assert sorted(first + rest) == sorted([n * (2 if prepare else 1) for n in range(8)] * 2)


@pytest.mark.in_process
def test_files_of_several_kinds_and_a_format_beside_a_reader_are_refused(folder):
    (folder / "train-2.other").write_text("9")
    with pytest.raises(SpecError, match=r"glob.*\*\.other"):
        ids(Source(folder, reader=numbers, split="train"))
    with pytest.raises(SpecError, match="takes no format"):
        Source(folder, reader=numbers, format="csv")
