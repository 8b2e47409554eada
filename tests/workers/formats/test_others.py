"""Which files that are neither Parquet nor Arrow hold rows, and so must not be passed over."""

import bz2
import gzip
import io
import lzma
import tarfile

import pyarrow as pa
import pytest

from shmloader import DataError, Source, SpecError
from shmloader.workers.formats.sniff import describe
from support.reading import read, write

LINES = b'{"text": "hello"}\n' * 40


def tar():
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("0.txt"))
    return sink.getvalue()


def packed(codec):
    return pa.compress(LINES, codec, asbytes=True)


ROWS = {
    "gzip": gzip.compress(LINES),
    "bzip2": bz2.compress(LINES),
    "xz": lzma.compress(LINES),
    "zstd": packed("zstd"),
    "LZ4": packed("lz4"),
    "tar": tar(),
    "JSON": LINES,
}


@pytest.mark.parametrize("kind", ROWS)
def test_rows_are_told_by_their_content_under_any_name(kind):
    found = describe("it", "/d/anything", ROWS[kind][:512])
    assert found.stray
    assert f" {kind} " in found.message


@pytest.mark.parametrize(
    ("name", "content", "holds_rows"),
    [
        ("a.jsonl.br", packed("brotli"), True),
        ("a.jsonl.zst", b"version https://git-lfs.github.com/spec/v1\n", True),
        ("train.tfrecord-00000-of-00004", b"\x10\0\0\0\0\0\0\0", True),
        ("rows.json", LINES, True),
        ("rows.json", LINES.decode().encode("utf-16"), True),
        ("rows.json", b'[\n  {"a": 1},\n  {"a": 2}]', True),
        ("part-0001.json", b'{"text": "' + b"long " * 200, True),
        ("shard_00012.pkl", b"\x80\x04", True),
        ("train.txt", b"words", True),
        ("00000_stats.json", b'{"count": "' + b"long " * 200, False),
        ("00000.json", b'{"rows": 3}', False),
        ("schema.json", b'[{"name": "id"}]', False),
        ("dataset_info.json", b'{\n  "features": {}\n}', False),
        ("labels.json", b'["cat", "dog"]', False),
        ("scaler.pkl", b"\x80\x04", False),
        ("figure.png", b"\x89PNG", False),
        ("README.txt", b"words, and more", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rows_are_told_from_sidecars(name, content, holds_rows):
    assert describe(name, f"/d/{name}", content[:512]).stray == holds_rows


def test_compressed_rows_are_an_error_alone_and_beside_data(tmp_path):
    (tmp_path / "b.orc.zst").write_bytes(pa.compress(b"ORC" * 40, "zstd", asbytes=True))
    with pytest.raises(DataError, match=r"b\.orc\.zst is a zstd archive"):
        read(tmp_path)
    write(tmp_path / "a.parquet", {"id": [0]})
    with pytest.raises(SpecError, match=r"b\.orc\.zst is a zstd archive"):
        read(tmp_path)
    assert read(Source(tmp_path, format="parquet")) == {"id": [0]}
