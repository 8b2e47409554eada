"""TFRecord files give the features that TensorFlow wrote, or say which record is damaged."""

import gzip
import random
import zlib
from pathlib import Path

import pytest

from shmloader import Client, Column, DataError, Source, Spec
from shmloader.workers.formats import tfrecord
from support.converting import example, framed, rows_of
from support.data import public_data
from support.reading import read, write

#: By TensorFlow 2.22's `TFRecordWriter`, with `compression_type="ZLIB"`.
WRITTEN = (Path(__file__).parents[2] / "support/by_tensorflow.tfrecord").read_bytes()
PLAIN = zlib.decompress(WRITTEN)
ROWS = [
    {"id": -1, "name": b"\xff\0", "tokens": [7], "w": 0.5},
    {"id": 2**62, "name": b"", "tokens": [1, 300], "w": None},
    {"id": 3, "name": None, "tokens": [], "w": None},
]


@pytest.mark.parametrize("content", [WRITTEN, PLAIN, gzip.compress(PLAIN)], ids=len)
def test_what_tensorflow_wrote_is_read_under_any_name(tmp_path, content):
    assert rows_of(tmp_path / "train-00000-of-00001", content) == ROWS


def test_the_published_trips_have_the_sums_that_tensorflow_reads():
    rows = read(public_data("tfrecord"), 10_000, fill=0)
    assert len(rows["fare"]) == 5012 and rows["company"].count(None) == 1738
    assert sum(rows["trip_start_timestamp"]) == 7059424672800
    assert sum(rows["fare"]) == pytest.approx(59718.71001459099, abs=1e-6)


@pytest.mark.parametrize("length", [0x8B1F, 0xFEFF, 0x9C78])
def test_a_length_that_looks_like_the_mark_of_a_compression_is_none(tmp_path, length):
    value = b"x" * (length - (len(example(a=[b"x" * length])) - length))
    assert len(record := example(a=[value])) == length
    assert rows_of(tmp_path / "a.tfrecord", framed(record)) == [{"a": value}]


def test_a_feature_is_a_list_in_all_of_a_file_if_it_is_in_any_row(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord, "SHARD_BYTES", 40)
    values = [[1], [2], [3], [4, 5], [6], [7], [8]]
    content = framed(*(example(a=each) for each in values))
    assert rows_of(tmp_path / "a.tfrecord", content) == [{"a": each} for each in values]


def test_files_that_differ_in_that_name_the_option(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(framed(example(a=[1])))
    (tmp_path / "b.tfrecord").write_bytes(framed(example(a=[2, 3])))
    with pytest.raises(DataError, match=r'"lists": \["a"\]'):
        read(tmp_path)
    source = Source(tmp_path, options={"lists": ["a"]})
    assert read(source, columns={"a": Column("a", host=True)}) == {"a": [[1], [2, 3]]}


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        (framed(example(a=[9]))[:-1] + b"?", "fails its checksum"),
        (framed(b"\xff\xff"), "is no tf.Example"),
        (framed(example(a=[9]) + b"\x12\x02\x0a\x00"), "SequenceExample"),
        (framed(example(a=[b"9"])), "as bytes_list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_or_left_out(tmp_path, bad, said):
    first = framed(example(a=[1]))
    (tmp_path / "a.tfrecord").write_bytes(first + bad + framed(example(a=[2])))
    with pytest.raises(DataError, match=f"number 2 at byte {len(first)}, that .*{said}"):
        read(tmp_path)
    assert read(tmp_path, on_error="mask")["a"] == [1, 2]


def test_no_changed_bit_and_no_cut_within_a_record_goes_unseen(tmp_path):
    rng = random.Random(0)
    for trial in range(80):
        content, place = bytearray(PLAIN), rng.randrange(1, len(PLAIN))
        if trial % 4:
            content[place] ^= 1 << rng.randrange(8)
        elif place in (88, 169):  # Where records end.
            continue
        else:
            del content[place:]
        with pytest.raises(DataError, match=rf"{trial}\.tfrecord"):
            rows_of(tmp_path / f"{trial}.tfrecord", bytes(content))


def test_a_folder_of_tensorflow_datasets_gives_a_split(tmp_path):
    for split, n in (("train", 1), ("test", 2)):
        (tmp_path / f"toy-{split}.tfrecord-00000-of-00001").write_bytes(framed(example(a=[n])))
    (tmp_path / "dataset_info.json").write_text('{\n  "name": "toy"\n}')
    (tmp_path / "features.json").write_text('{\n  "pythonClassName": "x"\n}')
    (tmp_path / "label.labels.txt").write_text("0\n1\n")
    with Client(Spec(Source(tmp_path, split="train"), 4), output="numpy") as client:
        assert [batch["a"].tolist() for batch in client] == [[1]]


def test_the_logs_of_tensorboard_are_not_rows(tmp_path):
    write(tmp_path / "a.parquet", {"id": [0]})
    (tmp_path / "events.out.tfevents.1.host").write_bytes(framed(b"\x09" + bytes(8)))
    assert read(tmp_path) == {"id": [0]}
