"""The page decoder for lists of numbers agrees with pyarrow, on good files and on damaged ones."""

import contextlib
import os

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmloader.ipc.recipe import File
from shmloader.workers import formats, kernels, pages
from shmloader.workers.storage import LocalHandle, stamp_of
from shmloader.workers.thrift import parse_struct

pytestmark = pytest.mark.skipif(kernels.native is None, reason="installed without a compiler")


@pytest.fixture
def fast_rows(monkeypatch):
    """Counts the rows that did not fall back to pyarrow."""
    counts, original = [], pages.ListColumn._array

    def counted(self, offsets, values):
        counts.append(len(array := original(self, offsets, values)))
        return array

    monkeypatch.setattr(pages.ListColumn, "_array", counted)
    return counts


def read(path):
    status = os.stat(path)
    file = File(os.fsencode(path), status.st_size, stamp_of(status))
    with contextlib.closing(LocalHandle(file)) as handle:
        shard = formats.identify(handle, file)
        return [
            row
            for group in range(len(shard.rows))
            for stream in shard.streams(handle, group, [("t",)])
            for columns in stream
            for row in columns["t"].to_pylist()
        ]


def lists(rng, dtype, rows, longest, distinct, fixed=False):
    lengths = np.full(rows, longest) if fixed else rng.integers(1, longest + 1, rows)
    draws = rng.integers(0, distinct, lengths.sum())
    values = np.repeat(draws, rng.choice([1, 1, 1, 40], len(draws)))[: len(draws)] - distinct // 2
    if fixed:
        return pa.FixedSizeListArray.from_arrays(values.astype(dtype), longest)
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), values.astype(dtype))


@pytest.mark.parametrize("seed", range(60))
def test_it_reads_what_pyarrow_wrote(tmp_path, fast_rows, seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    dtype = pick("int8", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64")
    column = lists(rng, dtype, 300, pick(2, 3, 50, 400), 2 ** pick(0, 1, 5, 11, 17), pick(0, 0, 1))
    pq.write_table(
        pa.table({"t": column}),
        tmp_path / "a",
        row_group_size=pick(7, 300),
        compression=pick("none", "snappy", "zstd", "gzip"),
        use_dictionary=pick(True, True, False),
        dictionary_pagesize_limit=pick(500, 1 << 20),
        data_page_version=pick("1.0", "2.0"),
        data_page_size=pick(100, 5000, 1 << 20),
        write_batch_size=pick(17, 1024),
        write_page_checksum=pick(True, False),
    )
    assert read(tmp_path / "a") == column.to_pylist()
    assert sum(fast_rows) == 300


@pytest.mark.parametrize("writer", ["duckdb", "polars"])
def test_it_reads_what_other_writers_wrote(tmp_path, fast_rows, writer):
    table = pa.table({"t": lists(np.random.default_rng(0), "int32", 3000, 300, 5000)})
    if writer == "duckdb":
        with duckdb.connect() as connection:
            connection.from_arrow(table).write_parquet(str(tmp_path / "a"))
    else:
        pl.from_arrow(table).write_parquet(tmp_path / "a", data_page_size=10_000)
    assert read(tmp_path / "a") == table["t"].to_pylist()
    assert sum(fast_rows) == 3000


@pytest.mark.parametrize("odd", [None, [], [1, None]])
def test_pyarrow_takes_over_at_the_page_with_a_null_or_an_empty_list(tmp_path, fast_rows, odd):
    rows = [[row] * 20 for row in range(500)]
    rows[300] = odd
    options = {"data_page_size": 200, "write_batch_size": 64, "use_dictionary": False}
    pq.write_table(pa.table({"t": rows}), tmp_path / "a", **options)
    assert read(tmp_path / "a") == rows
    assert 0 < sum(fast_rows) <= 300


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("codec", ["none", "snappy"])
def test_a_damaged_page_gives_what_pyarrow_gives(tmp_path, monkeypatch, version, codec):
    rng = np.random.default_rng(1)
    path, table = tmp_path / "a", pa.table({"t": lists(rng, "int32", 60, 30, 100)})
    options = {"data_page_size": 300, "write_batch_size": 100, "write_statistics": False}
    pq.write_table(table, path, compression=codec, data_page_version=version, **options)
    whole, size = (
        path.read_bytes(),
        pq.read_metadata(path).row_group(0).column(0).total_compressed_size,
    )

    def outcome():
        try:
            return read(path)
        except (OSError, pa.ArrowException):
            return "error"

    errors = 0
    for at in rng.integers(4, 4 + size, 300):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        fast = outcome()
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "native", None)
            slow = outcome()
        # It may pass over damage to a field that it has no use for, but never misreads.
        assert fast == slow or (slow == "error" and fast == table["t"].to_pylist()), f"byte {at}"
        errors += fast == "error"
    assert errors


def test_a_page_checksum_is_verified(tmp_path):
    path, table = tmp_path / "a", pa.table({"t": [[123456789] * 50] * 10})
    pq.write_table(table, path, compression="none", use_dictionary=False, write_page_checksum=True)
    values = np.full(20, 123456789, np.int64).tobytes()
    path.write_bytes(path.read_bytes().replace(values, bytes(len(values)), 1))
    with pytest.raises(OSError, match="checksum"):
        read(path)


def test_random_bytes_never_crash_the_header_parser_or_the_level_decoders():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(20_000):
        data = rng.integers(0, rng.choice([8, 40, 256]), rng.integers(0, 60), np.uint8).tobytes()
        bits, count = int(rng.integers(-1, 35)), int(rng.integers(0, 200))
        out = np.full(count + 1, -1, np.int64)
        for attempt, arguments in (
            (parse_struct, (data, 0)),
            (kernels.native.look_up, (data, bits, np.arange(9), 8, out[:-1])),
            (kernels.native.all_equal, (data, bits, count, 1)),
            (kernels.native.find_zeros, (data, count, out[: count // 2])),
        ):
            try:
                attempt(*arguments)
            except ValueError:
                refused += 1
        assert out[-1] == -1
    assert 0 < refused < 60_000
