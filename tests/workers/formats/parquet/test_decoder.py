"""Columns that go straight into records, and text, read the same with the C code and without."""

import contextlib
import itertools
import os
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from shmloader import Client, Column, DataError, Source, Spec
from shmloader.protocol.recipe import Dense, File
from shmloader.workers.formats.identify import identify
from shmloader.workers.formats.parquet import decoder, fallback
from shmloader.workers.formats.parquet import shard as group
from shmloader.workers.formats.parquet.footer import RawFooter
from shmloader.workers.formats.shard import ReadRequest, is_damage
from shmloader.workers.native import kernels
from shmloader.workers.reading.cache import RowGroupReader
from shmloader.workers.schema.casts import BadValue
from shmloader.workers.schema.dense import Target, dense_values
from shmloader.workers.storage.handle import LocalHandle, stamp_of
from support.data import public_data
from support.reading import comparable

pytestmark = pytest.mark.skipif(kernels.native is None, reason="installed without a compiler")

ROWS = 700


@pytest.fixture(params=[True, False], ids=["vectors", "scalars"])
def either_processor(request):
    kernels.native.use_vectors(request.param)
    yield
    kernels.native.use_vectors(True)


@pytest.fixture(autouse=True)
def small_row_groups_too(monkeypatch):
    monkeypatch.setattr(group, "_FAST_ROWS", 1)
    monkeypatch.setattr(group, "_FAST_TEXT_BYTES", 1)


def dense(dtype, fill=None, lossy=False, shape=(), unit=None, via=""):
    column = Column("t", dtype=dtype if lossy else None, fill=fill, unit=unit)
    return Dense("t", column, (("t",),), dtype, shape, shape, via=via)


def steps(cursor, rows, output, name):
    """Each step's rows, as bytes if there is an output. Records have a spare byte at each end."""
    while cursor.position < rows:
        count = cursor.ready(min(rows - cursor.position, 1 + cursor.position % 300 + 60))
        records = np.empty((count, output.row_bytes + 2), np.uint8) if cursor.placed else None
        if cursor.placed and cursor.place(records):
            cursor.read(count)
            yield [row.tobytes() for row in records[:, 1:-1]]
            continue
        array = cursor.read(count)[1][name]
        yield [x.tobytes() for x in dense_values(array, output)[0]] if output else comparable(array)


def outcome(path, output=None, name="t"):
    """The rows that can be delivered, and then why no more: damage, a bad value, or None."""
    status, rows = os.stat(path), []
    file = File(os.fsencode(path), status.st_size, stamp_of(status))
    targets = {name: Target(name, output, 1)} if output else {}
    try:
        with contextlib.closing(LocalHandle(file)) as handle:
            shard = identify(handle, file)
            for number, count in enumerate(shard.rows):
                cursor = RowGroupReader(
                    handle, shard, ReadRequest(number, [(name,)], 0, count, targets)
                )
                for step in steps(cursor, count, output, name):
                    rows += step
    except BadValue:
        return [], "bad value"
    except (OSError, pa.ArrowException, DataError) as error:
        return rows, is_damage(error)
    return rows, None


def by_pyarrow(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "native", None)
        return outcome(*arguments)


def without_pyarrow(*arguments):
    """Nor may a column that has an output come as arrays."""
    with pytest.MonkeyPatch.context() as patch:
        if any(arguments[1:2]):
            patch.setattr(decoder, "stream", lambda *_: pytest.fail("it was not placed"))
        patch.setattr(fallback.Selection, "_read", lambda *_: pytest.fail("pyarrow was needed"))
        return outcome(*arguments)


def nulls(rng, share):
    """Single ones and long runs, which are stored differently."""
    return np.repeat(rng.random(ROWS) < share, rng.choice([1, 1, 1, 1, 1, 70], ROWS))[:ROWS]


def texts(rng, share, kind="string"):
    words = ["é" * rng.integers(3) + "x" * rng.integers(70) for _ in range(ROWS)]
    return pa.array(words, pa.type_for_alias(kind), mask=nulls(rng, share))


def write(rng, path, column, **options):
    def pick(*options):
        return options[rng.integers(len(options))]

    pq.write_table(
        pa.table(
            [column], pa.schema([pa.field("t", column.type, pick(True, column.null_count > 0))])
        ),
        path,
        row_group_size=pick(97, ROWS),
        compression=pick("none", "snappy", "zstd", "gzip", "lz4", "brotli"),
        use_dictionary=pick(True, True, False),
        dictionary_pagesize_limit=pick(300, 1 << 20),
        data_page_version=pick("1.0", "2.0"),
        data_page_size=pick(100, 1 << 20),
        write_batch_size=pick(17, 1024),
        write_statistics=pick(True, False),
        **options,
    )


@pytest.mark.parametrize("stored", ["int8", "int32", "uint32", "int64", "uint64", "f4", "f8"])
@pytest.mark.parametrize(
    "dtype", ["int8", "float16", "int32", "uint32", "int64", "float32", "float64"]
)
def test_numbers_are_filled_and_cast_as_they_are_read(tmp_path, either_processor, stored, dtype):
    rng = np.random.default_rng(list(f"{stored}{dtype}".encode()))
    for share in (0, 0.2, 0.9):
        values, mask = rng.integers(100, size=ROWS), nulls(rng, share)
        write(rng, tmp_path / "a", pa.array(values.astype(stored), mask=mask))
        wanted = np.where(mask, 7, values).astype(dtype)
        found = without_pyarrow(tmp_path / "a", dense(dtype, 7))
        assert found == ([value.tobytes() for value in wanted], None)


@pytest.mark.parametrize("seed", range(8))
def test_values_at_the_limits_pass_or_fail_as_without_the_c_code(tmp_path, seed):
    rng, verdicts = np.random.default_rng(seed), set()
    odd = {
        "int64": [-1, 2**24 + 1, 2**31 - 1, 2**31, -(2**31) - 1, 2**53 + 1],
        "uint32": [2**31, 2**32 - 1],
        "uint64": [2**63, 2**64 - 1],
        "float64": [0.1, -0.0, np.nan, np.inf, 1e39, 2.0**31],
    }
    for stored, values in odd.items():
        for value in values:
            column = np.ones(ROWS, stored)
            column[rng.integers(ROWS)] = value
            write(
                rng, tmp_path / "a", pa.array(column, mask=nulls(rng, rng.choice([0, 0.1, 0.1, 1])))
            )
            dtype = str(rng.choice(["int32", "uint32", "int64", "float32", "float64"]))
            output = dense(dtype, [None, 0, -1, 0.5][rng.integers(4)], bool(rng.integers(2)))
            found = outcome(tmp_path / "a", output)
            assert found == by_pyarrow(tmp_path / "a", output), (stored, value, output)
            verdicts.add(found[1])
    assert verdicts == {None, "bad value"}


@pytest.mark.parametrize("kind", ["string", "large_string", "binary", "large_binary"])
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9])
def test_text_is_read_as_it_was_written(tmp_path, monkeypatch, kind, share):
    monkeypatch.setattr(decoder, "CHUNK_BYTES", 60 if "large" in kind else 5000)
    rng = np.random.default_rng([len(kind), int(10 * share)])
    for _ in range(3):
        write(rng, tmp_path / "a", column := texts(rng, share, kind))
        assert without_pyarrow(tmp_path / "a") == (comparable(column), None)


@pytest.mark.parametrize("writer", ["duckdb", "polars"])
def test_nulls_of_other_writers_are_read(tmp_path, writer):
    rng = np.random.default_rng(0)
    table = pa.table(
        {"t": pa.array(np.arange(ROWS) % 9, mask=nulls(rng, 0.3)), "s": texts(rng, 0.3)}
    )
    if writer == "duckdb":
        with duckdb.connect() as connection:
            connection.from_arrow(table).write_parquet(str(tmp_path / "a"))
    else:
        pl.from_arrow(table).write_parquet(tmp_path / "a")
    for arguments in ((tmp_path / "a", dense("int32", 11)), (tmp_path / "a", None, "s")):
        assert without_pyarrow(*arguments) == by_pyarrow(*arguments)


def test_text_of_public_files_reads_the_same_with_the_c_code_and_without():
    for path in sorted(public_data("parquet-testing").rglob("*.parquet")):
        with contextlib.suppress(OSError, pa.ArrowException):
            for field in pq.read_schema(path):
                if field.type in (pa.string(), pa.binary()):
                    assert outcome(path, None, field.name) == by_pyarrow(path, None, field.name)


@pytest.mark.parametrize("kind", ["numbers", "text"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", [False, True])
def test_a_damaged_page_with_nulls_gives_what_pyarrow_gives(tmp_path, kind, version, dictionary):
    rng, path, errors = np.random.default_rng(1), tmp_path / "a", 0
    column = pa.array(rng.integers(9, size=ROWS), mask=nulls(rng, 0.4))[:250]
    column, output = (
        (column, dense("float64", 9, True))
        if kind == "numbers"
        else (column.cast("string").cast("binary"), None)
    )
    options = {"data_page_size": 20, "write_batch_size": 50, "use_dictionary": dictionary}
    pq.write_table(
        pa.table({"t": column}), path, compression="none", data_page_version=version, **options
    )
    whole = path.read_bytes()
    size = pq.read_metadata(path).row_group(0).column(0).total_compressed_size
    for at in rng.integers(4, 4 + size, int(os.environ.get("SHMLOADER_DAMAGE_TRIALS", 150))):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        found = outcome(path, output)
        assert found == by_pyarrow(path, output), f"byte {at}"
        errors += found[1] is True
    assert errors


def uneven(rng, items, longest, share):
    """Lists of these items, some null. With a `longest` of 0 they all have three."""
    lengths = rng.integers(longest + 1, size=ROWS) if longest else np.full(ROWS, 3)
    offsets = np.append(0, np.cumsum(lengths * ~(mask := nulls(rng, share))))
    values = items.take(rng.integers(len(items), size=offsets[-1]))
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(mask))


OTHER_TYPES = {
    "bool": (pa.bool_(), [True, False], [dense("bool", 1), dense("float32")]),
    "half": (pa.float16(), np.array([1.5, -7], "f2"), [dense("float16"), dense("float32")]),
    "int16": (pa.int16(), [-300, 9], [dense("int16", 2), dense("bfloat16", lossy=True)]),
    "date": (pa.date32(), [-5, 20_000], [dense("int32", 0), dense("int64", 0, unit="s")]),
    "time": (pa.timestamp("us", "UTC"), [0, 10**15], [dense("int32", 0, unit="s")]),
    "duration": (pa.duration("ms"), [-1, 2**40], [dense("int64", 0)]),
    "cents": (pa.decimal128(9, 2), [Decimal("-0.07"), Decimal("1234567.89")], [dense("float64")]),
    "long": (pa.decimal128(18), [Decimal(-(10**17) - 1), Decimal(3)], [dense("int64", 0)]),
    "vast": (pa.decimal128(38, 3), [Decimal("-1e30"), Decimal("0.001")], [dense("float32")]),
    "via": (pa.float64(), [1.0, 3.0], [dense("float32", 4, via="int8")]),
}


@pytest.mark.parametrize("name", OTHER_TYPES)
def test_every_flat_type_and_lists_of_it_go_straight_into_records(tmp_path, name):
    (kind, values, outputs), path = OTHER_TYPES[name], tmp_path / "a"
    rng, items = np.random.default_rng(list(name.encode())), pa.array(values, kind)
    for output in outputs * 4:
        own = pa.concat_arrays([items, items, pa.nulls(rng.integers(2), kind)])
        flat = own.take(rng.integers(len(own), size=ROWS))
        listed = uneven(rng, own, 0, rng.choice([0, 0.3]))
        for column, shape in ((flat, ()), (listed, (3,))):
            write(rng, path, column, store_decimal_as_integer=bool(rng.integers(2)))
            shaped = replace(output, shape=shape, source_shape=shape)
            found = without_pyarrow(path, shaped)
            assert found == by_pyarrow(path, shaped)
            assert len(found[0]) == ROWS


@pytest.mark.parametrize("odd", [None, [], [1, 2], [1, 2, 3, 4], [1, None, 3], [1, 2, 2**31]])
def test_a_list_that_does_not_suit_its_output_is_not_placed(tmp_path, odd):
    rng = np.random.default_rng(0)
    for row in (0, 96, 400, ROWS - 1):
        rows = [odd if number == row else [1, 2, 3] for number in range(ROWS)]
        write(rng, tmp_path / "a", pa.array(rows))
        assert outcome(tmp_path / "a", dense("int32", shape=(3,))) == ([], "bad value")


@pytest.mark.parametrize("seed", range(12))
def test_lists_with_nulls_at_both_levels_are_read_as_they_were_written(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(group, "_VALUES_A_LEAF", 0)
    monkeypatch.setattr(decoder, "CHUNK_BYTES", [100, 1 << 20][seed % 2])
    rng = np.random.default_rng(seed)
    items = pa.array([*range(50), *[None] * (seed % 3 * 20)], ["int8", "f4", "i8"][seed % 3])
    write(rng, tmp_path / "a", column := uneven(rng, items, rng.choice([1, 60]), seed % 4 / 4))
    assert without_pyarrow(tmp_path / "a") == (comparable(column), None)


@pytest.mark.parametrize("kind", ["even", "uneven", "bool"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_damaged_lists_and_booleans_give_what_pyarrow_gives(tmp_path, kind, version):
    rng, path, verdicts = np.random.default_rng(2), tmp_path / "a", set()
    items = pa.array([True, False, None] if kind == "bool" else [*range(9), None])
    column = uneven(rng, items, 5 * (kind == "uneven"), 0.2)[:120]
    output = None if kind == "uneven" else dense("float64", 9, True, (3,))
    options = {"data_page_size": 20, "write_batch_size": 50, "data_page_version": version}
    pq.write_table(pa.table({"t": column}), path, compression="none", **options)
    whole = path.read_bytes()
    places = (4, 4 + pq.read_metadata(path).row_group(0).column(0).total_compressed_size)
    for at in rng.integers(*places, int(os.environ.get("SHMLOADER_DAMAGE_TRIALS", 150))):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        found = outcome(path, output)
        assert found == by_pyarrow(path, output), f"byte {at}"
        verdicts.add(found[1])
    assert {None, True} <= verdicts


@pytest.mark.parametrize("filtered", [False, True])
def test_a_wide_table_in_small_row_groups_keeps_every_value_in_its_place(tmp_path, filtered):
    values = np.random.default_rng(0).integers(1000, size=(500, 601))
    columns = {f"c{n}": pa.array(values[:, n], mask=values[:, n] == 7) for n in range(601)}
    table = pa.table({**columns, "id": range(500), "text": list(map(str, range(500)))})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=37)
    wanted = {"x": Column(list(columns), dtype="int32", fill=-1), "text": "text", "id": "id"}
    keep = pc.field("id") >= 100 if filtered else None
    spec = Spec(tmp_path, 500, columns=wanted, filter=keep, remainder="keep")
    with Client(spec, output="numpy", workers=1) as client:
        (batch,) = client
    ids = np.arange(100 * filtered, 500)
    assert batch["text"].to_pylist() == list(map(str, ids))
    assert (batch["x"] == np.where(values == 7, -1, values)[ids]).all()


def test_each_byte_of_large_pages_is_read_about_once(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random(3 << 20, np.float32)
    pq.write_table(
        pa.table({"t": pa.FixedSizeListArray.from_arrays(values, 1 << 10)}), tmp_path / "a"
    )
    status, sizes, pread = os.stat(tmp_path / "a"), [], os.pread
    file = File(os.fsencode(tmp_path / "a"), status.st_size, stamp_of(status))
    with contextlib.closing(LocalHandle(file)) as handle:
        shard = identify(handle, file)
        (stream,) = shard.open(handle, ReadRequest(0, [("t",)], 0, shard.rows[0])).each
        monkeypatch.setattr(os, "pread", lambda fd, n, at: sizes.append(n) or pread(fd, n, at))
        assert sum(len(columns["t"]) for columns in stream) == 3 << 10
    assert 0.99 < sum(sizes) / status.st_size < 1.01


def test_filters_and_other_outputs_see_a_column_before_it_is_filled(tmp_path):
    ids = np.arange(1 << 15)
    columns = {
        name: pa.array(ids, mask=ids % n == 0) for name, n in zip("abcd", (2, 3, 7, 5), strict=True)
    }
    pq.write_table(pa.table({"id": ids, **columns}), tmp_path / "a.parquet")
    wanted = {name: Column(name, dtype="int32", fill=-1) for name in ("id", *columns)}
    spec = Spec(
        Source(tmp_path, filter=pc.field("a").is_valid()),
        1 << 15,
        columns={**wanted, "again": Column("c", dtype="int32", fill=-2)},
        filter=pc.field("b").is_valid(),
        remainder="keep",
    )
    with Client(spec, output="numpy", workers=1) as client:
        (batch,) = client
    kept = ids[(ids % 2 > 0) & (ids % 3 > 0)]
    for name, step, fill in (("c", 7, -1), ("again", 7, -2), ("d", 5, -1)):
        assert batch[name].tolist() == np.where(kept % step, kept, fill).tolist()


def test_any_bytes_give_a_table_of_chunks_or_none(tmp_path):
    pq.write_table(pa.table({"t": [[1, None]]}), path := tmp_path / "a")
    footer = path.read_bytes()[-8 - pq.read_metadata(path).serialized_size : -8]
    sound, verdicts = np.frombuffer(RawFooter(footer).row_group(0), np.uint8), set()
    chunk, (found,) = pq.read_metadata(path).row_group(0).column(0), decoder.list_chunks(sound, 1)
    assert found.tolist()[:3] == (4, chunk.total_compressed_size, 2)
    for place in range(len(sound)):
        # An array of its own, so that a sanitizer sees a read of even one byte too many.
        assert not decoder.list_chunks(sound[:place].copy(), 1)["is_ordinary"][0]
        for byte in range(0, 256, 5):
            (damaged := sound.copy())[place] = byte
            verdicts.add(decoder.list_chunks(damaged, 1)["is_ordinary"][0])
    assert verdicts == {0, 1}


@pytest.mark.parametrize("kind", ["string", "large_string", "binary"])
@pytest.mark.parametrize("shuffle", [False, "global"])
def test_long_text_with_nulls_reaches_the_batch_beside_other_host_columns(tmp_path, kind, shuffle):
    rng = np.random.default_rng(len(kind))
    words = [None if n % 5 == 1 else f"é{n % 400}" * (n % 400) for n in range(2000)]
    table = pa.table({"id": range(2000), "t": pa.array(words, kind), "l": [[n] for n in words]})
    table = table.append_column("u", pa.array(words[::-1]))
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=bool(rng.integers(2)))
    keep = pc.field("id") >= 7 if shuffle else None
    spec = Spec(tmp_path, 300, shuffle=shuffle, filter=keep, remainder="keep")
    with Client(spec, output="numpy", workers=1) as client:
        batches = list(client)
    assert sum(len(batch["id"]) for batch in batches) == 2000 - 7 * bool(shuffle)
    for batch, name in itertools.product(batches, "tlu"):
        batch[name].validate(full=True)
        assert batch[name].to_pylist() == table[name].take(batch["id"]).to_pylist()
    assert batches[0]["t"].type == table["t"].type
