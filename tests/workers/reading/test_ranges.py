"""What a range gives follows from its file alone, and comes in chunks of bounded size."""

import os
import random

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmloader.workers.formats.parquet import shard
from shmloader.workers.native import kernels
from shmloader.workers.reading import cache
from shmloader.workers.schema.arrays import conform, plain_type
from shmloader.workers.storage.handle import Corruption, LocalHandle
from support.errors import raises_code
from support.pieces import ranges_of, reader_of, values_of
from support.reading import write, write_ipc


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, original = [], LocalHandle._read

    def counted(handle, offset, size):
        sizes.append(size)
        return original(handle, offset, size)

    monkeypatch.setattr(LocalHandle, "_read", counted)
    return sizes


@pytest.mark.parametrize("seed", range(6))
def test_the_same_ranges_are_corrupt_for_any_reader_with_any_history(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(shard, "_FAST_ROWS", 1)
    monkeypatch.setattr(shard, "CHUNK_ROWS", 700)
    rng = np.random.default_rng(seed)
    numbers = rng.integers(0, 100, 3000)
    columns = {"x": numbers, "y": [[n, n] for n in numbers], "z": [None, *numbers[1:]]}
    options = {"data_page_size": 200, "write_batch_size": 90, "write_page_checksum": seed % 2 == 0}
    path = write(tmp_path / "a", columns, compression="none", **options)
    chunk = pq.read_metadata(path).row_group(0).column(seed % 3)
    with open(path, "r+b") as file:
        file.seek(chunk.data_page_offset + rng.integers(chunk.total_compressed_size - 900))
        file.write(b"\xff" * 40)
    ranges = ranges_of(path, 250)

    def outcomes(order):
        reader, found = reader_of(*columns, masks=True), {}
        for piece in order:
            try:
                found[piece] = values_of(reader, piece, "xyz"[seed % 3])
            except Corruption:
                found[piece] = None
        reader.close()
        return found

    expected = outcomes(ranges)
    assert None in expected.values()
    for native in (kernels.native, None):
        monkeypatch.setattr(kernels, "native", native)
        assert outcomes(ranges) == outcomes(random.Random(seed).sample(ranges, 12)) == expected


LONG = "p" * 100_000
INDEXES = np.repeat([0, 1], [5000, 1000]).astype(np.int32)
REPEATED = pa.DictionaryArray.from_arrays(INDEXES, ["", LONG])
RUNS = pa.RunEndEncodedArray.from_arrays([5000, 6000], ["", LONG])
IN_LISTS = pa.ListArray.from_arrays(np.arange(0, 6001, 2), REPEATED)
HIDDEN = {
    "Parquet dictionary": lambda path: write(path, {"x": REPEATED}, store_schema=False),
    "Parquet categories": lambda path: write(path, {"x": REPEATED}),
    "Parquet lists": lambda path: write(path, {"x": IN_LISTS}, store_schema=False),
    "Parquet prefixes": lambda path: write(
        path,
        {"x": REPEATED.dictionary_decode()},
        use_dictionary=False,
        column_encoding="DELTA_BYTE_ARRAY",
    ),
    "Arrow dictionary": lambda path: write_ipc(path, pa.table({"x": REPEATED})),
    "Arrow lists": lambda path: write_ipc(path, pa.table({"x": IN_LISTS})),
    "Arrow run ends": lambda path: write_ipc(path, pa.table({"x": RUNS})),
    "Arrow views": lambda path: write_ipc(
        path, pa.table({"x": pa.ListViewArray.from_arrays(INDEXES, [1] * 6000, ["", LONG])})
    ),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_repeated_text_comes_in_small_chunks(tmp_path, kind):
    (piece,) = ranges_of(HIDDEN[kind](tmp_path / "a"))
    before, sizes, numbers = pa.total_allocated_bytes(), [], []
    for chunk in reader_of("x").chunks(piece):
        assert pa.total_allocated_bytes() - before < 40 << 20
        column = chunk.columns["x",]
        sizes.append(conform(column, plain_type(column.type)).nbytes)
        numbers += chunk.numbers.tolist()
    assert numbers == list(range(piece.rows))
    assert sum(sizes) >= 1000 * len(LONG) and max(sizes) <= 8 << 20 and len(sizes) < 40


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
def test_files_whose_metadata_outgrows_the_cache_are_not_parsed_again(
    tmp_path, monkeypatch, bytes_read, kind
):
    monkeypatch.setattr(cache, "_SHARDS_BYTES", 0)
    table = pa.table({f"c{n}": np.arange(4000) + n for n in range(30)})
    if kind == "parquet":
        paths = [write(tmp_path / name, table, row_group_size=100) for name in "ab"]
    else:
        monkeypatch.setattr("shmloader.order.manifest.GROUP_BYTES", 1)
        paths = [write_ipc(tmp_path / n, table, rows=100, stream=kind == "stream") for n in "ab"]
    ranges, reader = list(zip(*map(ranges_of, paths), strict=True)), reader_of("c7")
    indexing = sum(bytes_read)
    for pair in ranges:
        for piece in pair:
            assert values_of(reader, piece, "c7") == [piece.first_row + 7 + n for n in range(100)]
    assert len(ranges) == 40 and sum(bytes_read) < 7 * indexing


def read_in_turns(tmp_path, files):
    options = {"use_dictionary": False, "compression": "none"}
    paths = [write(tmp_path / str(n), {"x": np.arange(20_000)}, **options) for n in range(files)]
    reader = reader_of("x")
    for turn in zip(*(ranges_of(path, 1000) for path in paths), strict=True):
        for piece in turn:
            assert values_of(reader, piece, "x") == list(range(piece.start, piece.stop))
            yield
    assert not reader._cache._by_age


def test_many_row_groups_that_take_turns_are_each_read_about_once(tmp_path, bytes_read):
    list(read_in_turns(tmp_path, 50))
    assert sum(bytes_read) < 3.5 * 50 * 160_000


def test_waiting_readers_stay_within_their_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_IDLE_BYTES", 2 << 20)
    for _ in read_in_turns(tmp_path, 12):
        assert sum(cursor.held_bytes() for cursor in cache._idle) <= 2 << 20


@pytest.mark.parametrize("rows", [100, 100_000], ids=["small", "large"])
@pytest.mark.parametrize("change", ["renamed over", "in place", "chmod", "linked"])
def test_a_file_is_read_on_only_if_its_content_is_the_same(tmp_path, change, rows):
    options = {"use_dictionary": False, "compression": "none", "write_statistics": False}
    path = write(tmp_path / "a", {"x": np.arange(rows)}, **options)
    other = write(tmp_path / "b", {"x": [-1, *range(1, rows)]}, **options)
    os.utime(path, (1, 1))
    first, second = ranges_of(path, rows // 2)
    parked, listed = reader_of("x"), path.stat().st_ctime_ns
    values_of(parked, first, "x")
    while os.utime(other, (1, 1)) or other.stat().st_ctime_ns <= listed:
        pass  # The file system's clock moves in ticks.
    if change == "renamed over":
        other.replace(path)
    elif change == "in place":
        path.write_bytes(other.read_bytes())
        os.utime(path, (1, 1))
    elif change == "chmod":
        path.chmod(0o400)
    else:
        os.link(path, tmp_path / "c")
    for reader in (parked, reader_of("x")):
        # A small file that is still open is held whole, and so goes on with its old rows.
        if change in ("chmod", "linked") or (reader is parked and rows == 100):
            assert values_of(reader, second, "x") == list(range(rows // 2, rows))
        else:
            with raises_code("file_changed"):
                values_of(reader, second, "x")


def test_a_waiting_reader_counts_the_large_page_that_duckdb_wrote(tmp_path):
    with duckdb.connect() as connection:
        query = "select repeat(md5(range::text), 30) as x from range(10000)"
        connection.sql(query).write_parquet(str(tmp_path / "a"))
    reader = reader_of("x")
    values_of(reader, next(iter(ranges_of(tmp_path / "a", 1000))), "x")
    (cursor,) = reader._cache._by_age
    assert cursor.held_bytes() > 10_000 * 30 * 32
    reader.close()
