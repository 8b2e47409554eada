"""The reader of numbers and their lists agrees with pyarrow, on good files and damaged ones."""

import contextlib
import os

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmloader import DataError
from shmloader.protocol.recipe import File
from shmloader.workers.formats import identify as formats
from shmloader.workers.formats.parquet import decoder
from shmloader.workers.formats.parquet import footer as thrift
from shmloader.workers.formats.parquet import shard as group
from shmloader.workers.formats.shard import ReadRequest, is_damage
from shmloader.workers.native import kernels
from shmloader.workers.storage.handle import LocalHandle, stamp_of
from support.data import public_data
from support.reading import comparable

pytestmark = pytest.mark.skipif(kernels.native is None, reason="installed without a compiler")


@pytest.fixture(autouse=True)
def small_row_groups_too(monkeypatch):
    monkeypatch.setattr(group, "_FAST_ROWS", 1)
    monkeypatch.setattr(group, "_VALUES_A_LEAF", 0)


@pytest.fixture
def fast_rows(monkeypatch):
    """Counts the rows that did not fall back to pyarrow."""
    counts, original = [], decoder._arrays

    def counted(*arguments):
        for array in original(*arguments):
            counts.append(len(array))
            yield array

    monkeypatch.setattr(decoder, "_arrays", counted)
    return counts


def each_array(path, name):
    status = os.stat(path)
    file = File(os.fsencode(path), status.st_size, stamp_of(status))
    with contextlib.closing(LocalHandle(file)) as handle:
        shard = formats.identify(handle, file)
        for number, rows in enumerate(shard.rows):
            for stream in shard.open(handle, ReadRequest(number, [(name,)], 0, rows)).each:
                yield from (columns[name] for columns in stream if name in columns)


def arrays(path, name):
    return list(each_array(path, name))


def read(path):
    return [row for array in arrays(path, "t") for row in array.to_pylist()]


def outcome(path, name="t"):
    """The rows that can be read, and then whether what stopped them counts as damage."""
    rows = []
    try:
        for array in each_array(path, name):
            rows += comparable(array)
    except (OSError, OverflowError, ValueError, pa.ArrowException, DataError) as error:
        return rows, is_damage(error)
    return rows, None


def lists(rng, dtype, rows, longest, distinct, fixed=False):
    lengths = np.full(rows, longest) if fixed else rng.integers(1, longest + 1, rows)
    draws = rng.integers(0, distinct, lengths.sum())
    values = np.repeat(draws, rng.choice([1, 1, 1, 40], len(draws)))[: len(draws)] - distinct // 2
    if fixed:
        return pa.FixedSizeListArray.from_arrays(values.astype(dtype), longest)
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), values.astype(dtype))


@pytest.mark.parametrize("flat", [False, True], ids=["lists", "flat"])
@pytest.mark.parametrize("seed", range(60))
def test_it_reads_what_pyarrow_wrote(tmp_path, fast_rows, monkeypatch, seed, flat):
    monkeypatch.setattr(group, "CHUNK_ROWS", 150)
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    dtype = pick("int8", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64")
    column = lists(rng, dtype, 300, pick(2, 3, 50, 400), 2 ** pick(0, 1, 5, 11, 17), pick(0, 0, 1))
    column = column.flatten()[:300] if flat else column
    pq.write_table(
        pa.table([column], pa.schema([pa.field("t", column.type, bool(pick(0, 1, 1)))])),
        tmp_path / "a",
        row_group_size=pick(7, 300),
        compression=pick("none", "snappy", "zstd", "gzip", "lz4", "brotli"),
        use_dictionary=pick(True, True, False),
        dictionary_pagesize_limit=pick(500, 1 << 20),
        data_page_version=pick("1.0", "2.0"),
        data_page_size=pick(100, 5000, 1 << 20),
        write_batch_size=pick(17, 1024),
        write_page_checksum=pick(True, False),
    )
    assert read(tmp_path / "a") == column.to_pylist()
    assert sum(fast_rows) == 300


@pytest.mark.parametrize("flat", [False, True], ids=["lists", "flat"])
@pytest.mark.parametrize("writer", ["duckdb", "polars"])
def test_it_reads_what_other_writers_wrote(tmp_path, fast_rows, writer, flat):
    column = lists(np.random.default_rng(0), "int32", 3000, 300, 5000)
    table = pa.table({"t": column.flatten()[:3000] if flat else column})
    if writer == "duckdb":
        with duckdb.connect() as connection:
            connection.from_arrow(table).write_parquet(str(tmp_path / "a"))
    else:
        pl.from_arrow(table).write_parquet(tmp_path / "a", data_page_size=10_000)
    assert read(tmp_path / "a") == table["t"].to_pylist()
    assert sum(fast_rows) == 3000


@pytest.mark.parametrize("odd", [None, [], [1, None]])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_nulls_and_empty_lists_need_no_pyarrow(tmp_path, fast_rows, odd, version):
    rows = [odd if row % 7 in (0, 3, 4) or row > 420 else [row] * 20 for row in range(500)]
    options = {"data_page_size": 200, "write_batch_size": 64, "data_page_version": version}
    pq.write_table(pa.table({"t": rows}), tmp_path / "a", **options)
    assert read(tmp_path / "a") == rows
    assert sum(fast_rows) == 500


def test_an_unusual_encoding_is_left_to_pyarrow(tmp_path, fast_rows):
    options = {"column_encoding": "DELTA_BINARY_PACKED", "use_dictionary": False}
    pq.write_table(pa.table({"t": range(500)}), tmp_path / "a", **options)
    assert read(tmp_path / "a") == list(range(500))
    assert not fast_rows


def test_a_page_of_very_many_rows_is_not_decoded_at_once(tmp_path):
    rows = 1 << 20
    pl.DataFrame({"t": np.ones(rows, np.int32)}).write_parquet(
        tmp_path / "a", row_group_size=rows, data_page_size=1 << 30
    )
    lengths = [len(array) for array in arrays(tmp_path / "a", "t")]
    assert sum(lengths) == rows and max(lengths) <= rows // 8


@pytest.mark.parametrize("folder", ["parquet-testing", "spark-airbnb"])
def test_public_files_read_the_same_with_it_and_without(folder, fast_rows, monkeypatch):
    for path in sorted(public_data(folder).rglob("*.parquet")):
        try:
            names = pq.read_schema(path).names
        except (OSError, pa.ArrowException):
            continue
        for name in names:
            fast = outcome(path, name)
            with monkeypatch.context() as patch:
                patch.setattr(kernels, "native", None)
                assert fast == outcome(path, name), f"{path.name}, column {name}"
    assert fast_rows


@pytest.mark.parametrize("flat", [False, True], ids=["lists", "flat"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "gzip", "lz4", "brotli"])
def test_a_damaged_page_gives_what_pyarrow_gives(tmp_path, monkeypatch, version, codec, flat):
    rng = np.random.default_rng(1)
    column = lists(rng, "int32", 60, 30, 100)
    path, table = tmp_path / "a", pa.table({"t": column.flatten() if flat else column})
    options = {"data_page_size": 300, "write_batch_size": 100, "write_statistics": flat}
    pq.write_table(table, path, compression=codec, data_page_version=version, **options)
    whole, size = (
        path.read_bytes(),
        pq.read_metadata(path).row_group(0).column(0).total_compressed_size,
    )

    errors = 0
    for at in rng.integers(4, 4 + size, int(os.environ.get("SHMLOADER_DAMAGE_TRIALS", 200))):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        fast = outcome(path)
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "native", None)
            slow = outcome(path)
        assert fast == slow, f"byte {at}"
        errors += fast[1] is True
    assert errors


def test_a_page_checksum_is_verified(tmp_path):
    path, table = tmp_path / "a", pa.table({"t": [[123456789] * 50] * 10})
    pq.write_table(table, path, compression="none", use_dictionary=False, write_page_checksum=True)
    values = np.full(20, 123456789, np.int64).tobytes()
    path.write_bytes(path.read_bytes().replace(values, bytes(len(values)), 1))
    with pytest.raises(OSError, match="checksum"):
        read(path)


def test_both_thrift_parsers_give_the_same_for_any_bytes(tmp_path, monkeypatch):
    pq.write_table(pa.table({"a": [1], "b": [["x"]]}), tmp_path / "a", store_schema=False)
    content, rng = (tmp_path / "a").read_bytes(), np.random.default_rng(0)
    footer = content[-8 - int.from_bytes(content[-8:-4], "little") : -8]

    def parsed(data):
        with contextlib.suppress(ValueError):
            return thrift.parse_struct(data)

    inputs = [footer[:size] for size in range(len(footer) + 1)]
    inputs += [rng.bytes(rng.integers(30)) for _ in range(1000)] + [b"\x1c" * 99, b"\x19" * 99]
    for at in rng.integers(len(footer), size=1000):
        inputs.append(footer[:at] + rng.bytes(1) + footer[at + 1 :])
    compiled = [parsed(np.frombuffer(data, np.uint8).copy()) for data in inputs]
    monkeypatch.setattr(kernels, "native", None)
    assert compiled == list(map(parsed, inputs))
    assert compiled[len(footer)][1] == len(footer) and None in compiled
