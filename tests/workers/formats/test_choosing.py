"""Which of a folder's files hold its rows, and which are sidecars."""

import gzip
import os

import pyarrow as pa
import pytest

from shmloader import SpecError
from shmloader.protocol.requests import Footer
from support.converting import archive, chosen, lines
from support.serving import parquet

MANY, ONE, TAR = lines([{"a": 1}] * 3), lines([{"a": 1}]), archive([("a.cls", b"1")])
LONG = lines([{"a": "x" * 100_000}])
CSV, PARQUET, OTHER_PARQUET = b"a,b\n1,2\n", parquet({"a": [1]}), parquet({"url": ["x"]})
NOTES = {"README.md": b"# Hi, all", "LICENSE": b"Free, as is", "dataset_info.json": ONE}


def arrow():
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), pa.schema([("a", pa.int64())])) as file:
        file.write_table(pa.table({"a": [1]}))
    return sink.getvalue().to_pybytes()


def row_files(folder, files, format=None, named=()):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    work = chosen([folder / name for name in files], format, named)
    pairs = zip(work.files, work.answers, strict=True)
    paths = [file.path for file, answer in pairs if work.format or isinstance(answer, Footer)]
    return {os.path.relpath(path.decode(), folder) for path in paths}


@pytest.mark.parametrize(
    ("rows", "others"),
    [
        ({"a.jsonl": ONE, "b.ndjson": b"", "c.txt": MANY}, {}),
        ({"a.json": LONG * 2}, {"vocab.json": LONG}),
        ({"a.json.gz": gzip.compress(MANY)}, {"state.json": b'{\n"a": 1\n}\n{\n}'}),
        ({"blog.jsonl": MANY, "states.json": MANY}, {"metadata.jsonl": MANY}),
        ({"part-00000": MANY, "part-00001-c.json": ONE}, {"labels.json": ONE}),
        ({"en.json": MANY}, {"run.json": b'{"seed": 1}'}),
        ({"metadata.jsonl": MANY}, {"a.png": b"\x89PNG"}),
        ({"0000.tar": TAR, "b": gzip.compress(TAR)}, {"0000.json": ONE, "index.jsonl": MANY}),
        ({"0.tar": TAR}, {"metadata.parquet": PARQUET, "0_stats.csv": CSV}),
        ({"a.parquet": PARQUET}, {"metadata.csv": CSV, "label_map.csv": CSV, "b.jsonl": b""}),
        ({"a.parquet": PARQUET}, {"metadata.parquet": OTHER_PARQUET, "meta/tasks.jsonl": MANY}),
        ({"a.parquet": PARQUET, "index.parquet": PARQUET}, {}),
        ({"a.parquet": PARQUET}, {"meta/episodes.parquet": parquet({"a": [1], "b": [2]})}),
        ({"0.tar": TAR}, {"0.parquet": OTHER_PARQUET, "0_stats.json": b'{\n"count": 1\n}'}),
        ({"algebra.jsonl": LONG, "stats.jsonl": lines([{"a": "y", "b": 1}])}, {}),
        ({"x.jsonl": lines([{"a": 1, "b": 2}])}, {"index.jsonl": lines([{"a": 1, "offset": 0}])}),
        ({"a.parquet": PARQUET}, {"labels.arrow": arrow()}),
        ({"a.csv": CSV}, {"metadata.parquet": PARQUET}),
        ({}, {"labels.json": ONE}),
        ({"a.csv": CSV}, {"metadata.jsonl": MANY}),
        ({"summary.parquet": PARQUET}, {"notes.txt": b"Hi"}),
        ({"a.csv": CSV, "stats.csv": CSV}, {"labels.csv": b"id,name\n1,x\n", "notes.txt": b"Hi"}),
        ({"a.parquet": PARQUET}, {"notes.txt": b"Hi", "run_log.json": b'[{"loss": 1}]'}),
    ],
    ids=" ".join,
)
def test_rows_are_read_and_sidecars_are_not(tmp_path, rows, others):
    assert row_files(tmp_path, rows | others | NOTES) == set(rows)


FORMATS = {
    "parquet": {"0.parquet": PARQUET},
    "arrow": {"0.feather": arrow()},
    "webdataset": {"0.tar": TAR},
    "jsonl": {"0.jsonl.zst": pa.compress(MANY, "zstd", asbytes=True)},
}
OTHERS = {"b.csv": CSV, "team_stats.csv": CSV, "b.orc": b"ORC", "biology.json": b'[{"a": 1}]'}


@pytest.mark.parametrize("format", FORMATS)
def test_rows_in_two_formats_need_one_named(tmp_path, format):
    others = [files for name, files in FORMATS.items() if name != format]
    for other in (*others, *({name: content} for name, content in OTHERS.items())):
        files = FORMATS[format] | other
        with pytest.raises(SpecError, match=f'format="{format}"') as error:
            row_files(tmp_path, files)
        assert all(name in str(error.value) for name in files)
        assert row_files(tmp_path, files, format) == set(FORMATS[format])


@pytest.mark.parametrize(
    ("suffix", "sound", "damaged"),
    [(".json.gz", gzip.compress(MANY), b"\x1f\x8b"), (".json", MANY, b"1}\n" + MANY)],
    ids=["compression", "first line"],
)
def test_a_damaged_shard_is_not_taken_for_another_format(tmp_path, suffix, sound, damaged):
    files = {f"a{suffix}": sound, f"b{suffix}": damaged}
    assert row_files(tmp_path, files, "jsonl") == set(files)


def test_parquet_beside_arrow_is_two_formats_even_if_neither_is_a_copy(tmp_path):
    with pytest.raises(SpecError, match="rows in Parquet"):
        row_files(tmp_path, {"b.parquet": parquet({"a": [2, 3]}), "a.arrow": arrow()})


def test_a_source_may_itself_be_called_metadata(tmp_path):
    (tmp_path / "metadata").mkdir()
    with pytest.raises(SpecError, match="format="):
        row_files(tmp_path / "metadata", {"a.parquet": PARQUET, "more/b.jsonl": MANY})


def test_a_file_that_may_be_one_more_row_is_not_passed_over(tmp_path):
    with pytest.raises(SpecError, match=r"fr.json holds one object"):
        row_files(tmp_path, {"en.json": MANY, "fr.json": ONE})


def test_files_that_are_listed_by_name_are_meant(tmp_path):
    files = FORMATS["parquet"] | FORMATS["arrow"] | {"metadata.parquet": OTHER_PARQUET}
    assert row_files(tmp_path, files, named=range(3)) == set(files)
    with pytest.raises(SpecError, match="in a Mix"):
        row_files(tmp_path, FORMATS["parquet"] | FORMATS["jsonl"], named=range(2))
