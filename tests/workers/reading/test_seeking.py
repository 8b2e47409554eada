"""A short range gives its own rows wherever it starts, and costs little more than its own bytes."""

import contextlib
import random
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from shmloader import Column
from shmloader.order.manifest import cut_groups, short_range_bytes
from shmloader.protocol.recipe import Dense, File, Recipe
from shmloader.workers.formats.identify import read_footers
from shmloader.workers.formats.parquet import footer, pages
from shmloader.workers.native import kernels
from shmloader.workers.reading.ranges import RangeReader
from shmloader.workers.schema.dense import Target
from shmloader.workers.storage.handle import Corruption, LocalHandle
from shmloader.workers.storage.remote import service_for
from shmloader.workers.storage.service import threads
from support.pieces import ranges_of, reader_of, values_of
from support.reading import write, write_ipc
from support.serving import serving_files, start_session_threads

ROWS = 900
TARGETS = [
    Target("a", Dense("a", Column("a"), (("a",),), "int32", ()), 0),
    Target("b", Dense("b", Column("b"), (("b",),), "int32", (2,), (2,)), 4),
]


@pytest.fixture(params=["C", "no C"])
def either_build(request, monkeypatch):
    if request.param == "no C":
        monkeypatch.setattr(kernels, "native", None)


def table_of(rng):
    def sometimes(values, share=0.2):
        return [None if rng.random() < share else value for value in values]

    words = [f"{n}" * rng.randrange(9) for n in range(ROWS)]
    turns = [[{"role": w[:1], "text": w} for w in words[n : n + n % 4]] for n in range(ROWS)]
    return pa.table(
        {
            "id": range(ROWS),
            "flag": sometimes(n % 3 == 0 for n in range(ROWS)),
            "money": sometimes(Decimal(n) / 4 for n in range(ROWS)),
            "text": sometimes(words),
            "kind": pa.array([w[:2] for w in words]).dictionary_encode(),
            "tokens": sometimes(sometimes(range(n, n + n % 13)) for n in range(ROWS)),
            "vector": pa.array([[n, 0.5, -n] for n in range(ROWS)], pa.list_(pa.float32(), 3)),
            "grid": sometimes([[n] * (n % 3), None, [n]][: n % 4] for n in range(ROWS)),
            "words": [[w, w[:1]] for w in words],
            "image": sometimes({"bytes": w.encode() * 5, "path": None} for w in words),
            "turns": sometimes(turns),
            "map": pa.array([[(w, len(w))] for w in words], pa.map_(pa.string(), pa.int8())),
        }
    )


def assert_any_range_reads_as(path, table, rng):
    """Some ranges follow each other, so that cached readers go on, and some do not."""
    ranges = ranges_of(path, rng.choice([1 + ROWS // 7, 61]))
    first = rng.randrange(len(ranges))
    with contextlib.closing(reader_of(*table.column_names, seeks=True)) as reader:
        for each in [*rng.sample(ranges, 3), *ranges[first : first + 4]]:
            found = {name: [] for name in table.column_names}
            for chunk in reader.chunks(each):
                for (name,), column in chunk.columns.items():
                    found[name] += column.to_pylist()
            assert found == table.slice(each.first_row + each.start, each.rows).to_pydict()


@pytest.mark.parametrize("seed", range(12))
def test_any_range_of_a_parquet_file_has_its_own_rows(tmp_path, either_build, seed):
    rng = random.Random(seed)
    path = write(
        tmp_path / "a",
        table_of(rng),
        write_page_index=seed % 2 == 0,
        compression=["none", "snappy", "zstd", "lz4", "gzip", "brotli"][seed // 2],
        data_page_version=rng.choice(["1.0", "2.0"]),
        data_page_size=rng.choice([100, 700]),
        write_batch_size=rng.choice([7, 50]),
        dictionary_pagesize_limit=rng.choice([400, 1 << 20]),
        row_group_size=rng.choice([500, ROWS]),
    )
    assert_any_range_reads_as(path, pq.read_table(path), rng)


@pytest.mark.parametrize("writer", ["duckdb", "polars", "int96"])
def test_so_has_one_of_other_writers(tmp_path, either_build, writer):
    rng, path = random.Random(0), tmp_path / "a"
    table = table_of(rng).drop_columns(["map", "kind", "vector"])
    if writer == "duckdb":
        with duckdb.connect() as connection:
            connection.from_arrow(table).write_parquet(str(path))
    elif writer == "polars":
        pl.from_arrow(table).write_parquet(path, data_page_size=300)
    else:
        table = table.append_column("at", table["id"].cast(pa.timestamp("s")))
        write(path, table, use_deprecated_int96_timestamps=True, data_page_size=100)
    assert_any_range_reads_as(path, pq.read_table(path), rng)


@pytest.mark.parametrize("seed", range(8))
def test_any_range_of_an_arrow_file_has_its_own_rows(tmp_path, seed):
    rng = random.Random(seed)
    table = table_of(rng)
    runs = pa.RunEndEncodedArray.from_arrays([5, 6, ROWS], [None, "rare", "rest"])
    table = table.append_column("runs", runs).append_column("none", pa.nulls(ROWS))
    table = table if seed == 7 else table.drop_columns(["kind", "map"])
    options = {"stream": seed % 2 == 1, "compression": "lz4" if seed == 6 else None}
    path = write_ipc(tmp_path / "a", table, rows=[ROWS, 100, 17, 100][seed // 2], **options)
    assert_any_range_reads_as(path, table, rng)


def split_lists(path, size):
    """Lists of three items in pages of ten values, which the first version of pages allows."""
    values = np.arange(3 * ROWS, dtype=np.int32)
    kind = pa.list_(pa.field("item", pa.int32(), False), size)
    column = pa.FixedSizeListArray.from_arrays(values, 3).cast(kind)
    table = pa.table([column], pa.schema([pa.field("t", kind, False)]))
    content = write(path, table, compression="none").read_bytes()
    stored = b"".join(
        pages.encode_page(
            pages.DATA,
            [10, pages.PLAIN, pages.RLE, pages.RLE],
            [
                pages.encode_levels((own % 3 > 0).astype(np.uint8), 1),
                pages.encode_levels(np.ones(10, np.uint8), 1),
                own.tobytes(),
            ],
        )
        for own in values.reshape(-1, 10)
    )
    raw = footer.RawFooter(content[-8 - int.from_bytes(content[-8:-4], "little") : -8])
    group = footer.encode_group([footer.encode_chunk(1, 0, 4, len(stored), len(values))], ROWS)
    ending = footer._ending(raw.data[: raw.places[0]], group, raw.data[raw.places[-1] :])
    path.write_bytes(b"PAR1" + stored + ending)
    return table


@pytest.mark.parametrize("size", [-1, 3], ids=["varying", "fixed"])
def test_a_range_may_start_in_a_page_that_starts_inside_a_list(tmp_path, either_build, size):
    table = split_lists(tmp_path / "a", size)
    for each in ranges_of(tmp_path / "a", 13)[-12:]:
        with contextlib.closing(reader_of("t", seeks=True)) as reader:
            assert values_of(reader, each, "t") == table["t"][each.start : each.stop].to_pylist()


@pytest.mark.skipif(kernels.native is None, reason="installed without a compiler")
@pytest.mark.parametrize("has_index", [True, False])
def test_columns_that_go_straight_into_records_start_at_the_range_too(tmp_path, has_index):
    ids = np.arange(ROWS)
    # One value does not fit, so the page decoder leaves the rest of its range to pyarrow.
    columns = {"a": np.where(ids == 500, 1 << 40, ids), "b": [[n, -n] for n in range(ROWS)]}
    path = write(
        tmp_path / "a",
        columns,
        data_page_size=300,
        write_batch_size=9,
        use_dictionary=False,
        write_page_index=has_index,
    )
    reader, placed = RangeReader(Recipe((), seeks=True), [("a",), ("b",)], TARGETS, 12), 0
    ranges = ranges_of(path, 35)
    for each in [*ranges[5:], *ranges[::-3]]:
        for chunk in reader.chunks(each):
            if chunk.records is None:
                found = [
                    [a, *b]
                    for a, b in zip(*(c.to_pylist() for c in chunk.columns.values()), strict=True)
                ]
            else:
                found, placed = chunk.records.view(np.int32).tolist(), placed + 1
            assert found == [[columns["a"][n], n, -n] for n in chunk.numbers]
    reader.close()
    assert placed > 10


@pytest.mark.parametrize("null", [None, "a", "b", "item"])
def test_so_do_those_of_a_mapped_arrow_file_up_to_a_null(tmp_path, null):
    a = [None if (n, null) == (500, "a") else n for n in range(ROWS)]
    b = [[n, None if (n, null) == (500, "item") else -n] for n in range(ROWS)]
    b[500] = None if null == "b" else b[500]
    table = pa.table([pa.array(a, pa.int32()), pa.array(b, pa.list_(pa.int32(), 2))], ["a", "b"])
    reader = RangeReader(Recipe((), seeks=True), [("a",), ("b",)], TARGETS, 12)
    ranges, placed = ranges_of(write_ipc(tmp_path / "a", table, rows=100), 35), 0
    for chunk in (chunk for each in [*ranges[5:], *ranges[::-3]] for chunk in reader.chunks(each)):
        if chunk.records is None:
            assert pa.table(list(chunk.columns.values()), ["a", "b"]) == table.take(chunk.numbers)
        else:
            assert chunk.records.view(np.int32).tolist() == [[a[n], *b[n]] for n in chunk.numbers]
            placed += 1
    reader.close()
    assert placed > 10


@pytest.mark.parametrize("seed", range(12))
def test_damage_shifts_no_row_and_fails_the_same_ranges_for_any_reader(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    column = [[n] * (1 + n % 3) for n in range(ROWS)] if seed % 3 else list(range(ROWS))
    options = {"data_page_size": 300, "write_batch_size": 20, "compression": "none"}
    path = write(
        tmp_path / "a",
        {"t": column},
        use_dictionary=False,
        write_page_index=seed % 2 == 0,
        data_page_version="1.0",
        **options,
    )
    ranges, content = ranges_of(path, 50), bytearray(path.read_bytes())
    with contextlib.closing(LocalHandle(ranges[0].file)) as handle:
        span = pages.byte_range(pq.read_metadata(path).row_group(0).column(0))
        at = rng.choice([header.end for header, _ in pages.stored_pages(handle, span, 0)][:-1])
    if seed % 3 == 1:
        content[at + footer.parse_struct(content[at:])[1] + 5] ^= (
            4  # Joins two lists, or splits one.
        )
    elif seed % 3 == 2:
        content[at + 1] = 2  # A kind of page that pyarrow passes over.
    else:
        content[content.index(b"\x2c\x15", at) + 2] -= 2  # One value fewer.
    path.write_bytes(content)
    ranges = ranges_of(path, 50)

    def failing(order):
        with contextlib.closing(reader_of("t", seeks=True)) as reader:
            for each in order:
                try:
                    assert values_of(reader, each, "t") == column[each.start : each.stop]
                except Corruption:
                    yield each.start

    expected = set(failing(ranges))
    assert 0 < len(expected) <= 3 if seed % 2 == 0 else len(expected) == len(ranges)
    for native in (kernels.native, None):
        monkeypatch.setattr(kernels, "native", native)
        assert set(failing(ranges)) == set(failing(ranges[::-1])) == expected


@pytest.fixture(scope="module")
def session_threads():
    start_session_threads()


def documents(rows):
    rng = np.random.default_rng(0)
    texts = pa.array([rng.bytes(size) for size in rng.integers(500, 1500, rows)])
    return pa.table(
        {
            "id": range(rows),
            "doc": pa.StructArray.from_arrays(
                [texts, pa.nulls(rows, pa.string())], ["bytes", "path"]
            ),
        }
    )


def tokens(rows):
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(100, 900, rows).cumsum())
    return pa.table(
        {"t": pa.ListArray.from_arrays(offsets, rng.integers(5000, size=offsets[-1], dtype="i4"))}
    )


PAGES = {"data_page_size": 256 << 10, "write_batch_size": 16, "dictionary_pagesize_limit": 1 << 17}
REMOTE = {
    "index": lambda path: write(path, documents(24_000), write_page_index=True, **PAGES),
    "hop": lambda path: write(path, documents(24_000), **PAGES | {"data_page_size": 1 << 19}),
    "lists": lambda path: write(path, tokens(20_000), write_page_index=True, **PAGES),
    "arrow": lambda path: write_ipc(path, documents(8000)),
    "arrow stream": lambda path: write_ipc(path, documents(8000), rows=300, stream=True),
}


@pytest.mark.parametrize("kind", REMOTE)
def test_a_remote_range_costs_a_few_requests_and_little_more_than_its_share(
    tmp_path, session_threads, kind
):
    path = REMOTE[kind](tmp_path / "a")
    with serving_files({"/a": path.read_bytes()}) as server:
        entry = service_for(server.url, b"").look_up(f"{server.url}/a")
        file = File(entry.url.encode(), entry.size, entry.stamp)
        (found,) = read_footers([file], b"")
        rows, sizes = np.array(found.rows), np.reshape(found.group_sizes, (-1, 3))
        cut = cut_groups(
            rows, sizes[:, 0], short_range_bytes(rows, sizes[:, 0], sizes[:, 1:], 1 << 30)
        )
        first = replace(ranges_of(path)[0], file=file, digest=found.digest, etag=found.etag)
        edges = zip(cut.group.tolist(), cut.start.tolist(), cut.stop.tolist(), strict=True)
        some = [replace(first, group=g, start=start, stop=stop) for g, start, stop in edges][:-5:-1]
        assert len(some) >= 2
        with contextlib.closing(reader_of("id", "doc", "t", seeks=True)) as reader:
            list(reader.chunks(some.pop(0)))  # It pays for the footer and the page tables.
            server.sent.clear()
            read = sum(len(chunk.numbers) for each in some for chunk in reader.chunks(each))
    threads().shutdown()
    threads.cache_clear()
    assert read == sum(each.stop - each.start for each in some)
    assert sum(server.sent) <= 1.25 * entry.size * read / rows.sum()
    assert len(server.sent) <= 12 * len(some)
