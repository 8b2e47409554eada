"""No row comes from a page that a whole read refuses, however the row group is cut and read."""

import contextlib
import gc
import inspect
import os

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from shmloader import Client, Column, DataError, Prepare, Spec
from shmloader.protocol.recipe import Dense, File, Recipe
from shmloader.workers.formats.identify import read_footers
from shmloader.workers.formats.parquet import checks, pages, shard
from shmloader.workers.formats.parquet import pages as headers
from shmloader.workers.formats.parquet import pages as runs
from shmloader.workers.formats.parquet.footer import parse_struct, varint
from shmloader.workers.native import kernels
from shmloader.workers.reading.ranges import RangeReader
from shmloader.workers.schema.dense import Target
from shmloader.workers.storage import remote
from shmloader.workers.storage.handle import Corruption, LocalHandle
from shmloader.workers.storage.remote import service_for
from shmloader.workers.storage.service import threads
from support.data import public_data
from support.errors import raises_code
from support.pieces import ranges_of, reader_of, values_of
from support.reading import write
from support.serving import serving_files, start_session_threads

ROWS = 900
TRIALS = int(os.environ.get("SHMLOADER_DAMAGE_TRIALS", 40))
_rng = np.random.default_rng(0)
LABELS, NULLS = _rng.integers(3, size=ROWS), _rng.random(ROWS) < 0.3
LISTS = [_rng.integers(3, size=_rng.integers(5)).tolist() for _ in range(ROWS)]
TEXTS = pa.array(LABELS, mask=NULLS).cast("string")
#: The column, and the encoding that pyarrow writes it in if that is no dictionary.
KINDS = {
    "labels": (pa.array(LABELS), None),
    "nulls": (pa.array(LABELS, mask=NULLS), None),
    "lists": (pa.array(LISTS), None),
    "arrays": (pa.FixedSizeListArray.from_arrays(np.repeat(LABELS, 3), 3), None),
    "struct": (pa.StructArray.from_arrays([pa.array(LABELS)], ["a"]), None),
    "text": (TEXTS, None),
    "plain text": (TEXTS, "PLAIN"),
    "prefixes": (TEXTS, "DELTA_BYTE_ARRAY"),
    "deltas": (pa.array(LABELS, mask=NULLS), "DELTA_BINARY_PACKED"),
    "booleans": (pa.array(LABELS > 0, mask=NULLS), "RLE"),
}
CASES = [(kind, version) for kind in KINDS for version in ("1.0", "2.0")]
CASES += [(kind, "duckdb") for kind, (_, encoding) in KINDS.items() if not encoding]


def written(path, kind, writer):
    column, encoding = KINDS[kind]
    table = pa.table({"id": np.arange(ROWS), "t": column})
    if writer == "duckdb":
        with duckdb.connect() as connection:
            connection.from_arrow(table).write_parquet(str(path), compression="uncompressed")
    else:
        options = {"data_page_size": 1, "write_batch_size": 300, "data_page_version": writer}
        if encoding:
            options |= {"use_dictionary": False, "column_encoding": {"t": encoding}}
        pq.write_table(table, path, compression="none", write_statistics=False, **options)
    return path.read_bytes()


def data_pages(path):
    """Where each data page of the second column starts and ends, and its first row."""
    content, chunk = path.read_bytes(), pq.read_metadata(path).row_group(0).column(1)
    at, size = headers.byte_range(chunk)
    is_even = chunk.num_values == 3 * ROWS
    levels_before = np.cumsum([0, *(3 if is_even else max(1, len(row)) for row in LISTS)])
    found, end, values = [], at + size, 0
    while at < end:
        fields, length = parse_struct(content[at:])
        stop = at + length + fields[headers.STORED_SIZE]
        if (kind := fields[headers.KIND]) != headers.DICTIONARY:
            row = levels_before.searchsorted(values) if chunk.num_values > ROWS else values
            found.append((at, stop, int(row)))
            key, (count, *_) = headers.DETAILS[kind]
            values += fields[key][count]
        at = stop
    return found


def stored_size(page):
    with contextlib.suppress(ValueError):
        return parse_struct(bytes(page))[0].get(headers.STORED_SIZE)


def refused_flips(path, seed, trials):
    """Writes each flip that `read_table` refuses, and gives the first row of the page it is in."""
    content, pages, rng = path.read_bytes(), data_pages(path), np.random.default_rng(seed)
    for _ in range(trials):
        start, stop, first_row = pages[rng.integers(len(pages))]
        damaged = bytearray(content)
        damaged[rng.integers(start, stop)] ^= 1 << rng.integers(8)
        try:
            if pq.read_table(pa.BufferReader(damaged), use_threads=False).num_rows == ROWS:
                continue
        except (OSError, pa.ArrowException):
            pass
        path.write_bytes(damaged)
        # A page with a wrong size is read, and what is refused is the header that should follow it.
        if stored_size(damaged[start:]) not in (None, stored_size(content[start:])):
            first_row = next((row for at, _, row in pages if at == stop), ROWS)
        yield first_row


def delivered(ranges, placed=False):
    """The values of each piece that can be read, by row. A failed piece does not end the rest."""
    output = Dense("t", Column("t", fill=-1), (("t",),), "int64", ())
    reader = RangeReader(Recipe(()), [("t",)], [Target("t", output, 0)] * placed, 8)
    rows = {}
    with contextlib.closing(reader):
        for piece in ranges:
            with contextlib.suppress(Corruption):
                rows.update(
                    [
                        pair
                        for chunk in reader.chunks(piece)
                        for pair in zip(chunk.numbers.tolist(), values_in(chunk), strict=True)
                    ]
                )
    return rows


def values_in(chunk):
    if chunk.records is None:
        return chunk.columns["t",].to_pylist()
    return [None if value == -1 else value for value in chunk.records.view("i8")[:, 0].tolist()]


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(shard, "CHUNK_ROWS", 70)
    monkeypatch.setattr(shard, "_FAST_ROWS", 1)
    monkeypatch.setattr(shard, "_FAST_TEXT_BYTES", 1)
    monkeypatch.setattr(shard, "_VALUES_A_LEAF", 0)


@pytest.mark.parametrize(("kind", "writer"), CASES)
def test_no_row_comes_from_a_page_that_a_whole_read_refuses(tmp_path, small_steps, kind, writer):
    written(path := tmp_path / "a", kind, writer)
    truth, refused = KINDS[kind][0].to_pylist(), 0
    assert list(delivered(ranges_of(path, 230)).values()) == truth
    for first_row in refused_flips(path, list(f"{kind}{writer}".encode()), TRIALS):
        refused += 1
        for rows in (230, ROWS):
            ranges = ranges_of(path, rows)
            found = delivered(ranges)
            assert found == dict(enumerate(truth[: len(found)])) and len(found) <= first_row
            assert delivered(ranges, placed=True) == found
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(kernels, "native", None)
                assert delivered(ranges) == found
    assert refused


def test_the_pages_of_public_files_that_pyarrow_reads_pass_the_checks():
    checked = set()
    for path in sorted(public_data("parquet-testing").rglob("*.parquet")):
        try:
            pq.read_table(path), (metadata := pq.read_metadata(path))
            piece, *_ = ranges_of(path)
        except (OSError, ValueError, pa.ArrowException, DataError):
            continue
        levels = [each for f in pq.read_schema(path) for each in checks.item_levels(f)]
        with contextlib.closing(LocalHandle(piece.file)) as handle:
            for leaf, own in enumerate(levels):
                chunk = metadata.row_group(piece.group).column(leaf)
                column, nesting = metadata.schema.column(leaf), checks.Nesting(own, False)
                if [*checks.sound_rows(handle, chunk, column, nesting)][:-1]:
                    checked.add(chunk.compression)
    assert {"SNAPPY", "LZ4", "UNKNOWN"} <= checked


def served(server, ranges):
    url = f"{server.url}/a"
    entry = service_for(url, b"").look_up(url)
    file = File(url.encode(), entry.size, entry.stamp)
    (footer,) = read_footers([file], b"")
    return [replace(piece, file=file, digest=footer.digest, etag=footer.etag) for piece in ranges]


@pytest.fixture(scope="module", autouse=True)
def session_threads():
    start_session_threads()


def test_a_page_header_shifts_no_rows_of_a_remote_row_group_that_is_not_held(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "HELD_BYTES", 1 << 20)
    options = {"use_dictionary": False, "compression": "none", "data_page_version": "1.0"}
    options |= {"max_rows_per_page": 100_000, "write_batch_size": 100_000}
    path = write(tmp_path / "a", {"t": np.arange(1_000_000)}, **options)
    sound, ranges = path.read_bytes(), ranges_of(path, 200_000)
    count = b"\x2c\x15" + varint(200_000)
    for damaged in (
        sound.replace(count, b"\x2c\x15" + varint(200_000 - 64), 1),
        sound.replace(b"PAR1\x15\x00", b"PAR1\x15\x08", 1),  # A kind that pyarrow passes over.
    ):
        with serving_files({"/a": damaged}) as server, pytest.raises(Corruption):
            values_of(reader_of("t"), served(server, ranges)[0], "t")
    with serving_files({"/a": sound}) as server, contextlib.closing(reader_of("t")) as reader:
        chunks = (chunk for piece in served(server, ranges) for chunk in reader.chunks(piece))
        assert sum(len(chunk.numbers) for chunk in chunks) == 1_000_000
    threads().shutdown()
    threads.cache_clear()
    assert sum(server.sent) < 1.3 * len(sound)


@pytest.mark.parametrize(
    ("codec", "version"), [("none", "1.0"), ("snappy", "1.0"), ("zstd", "1.0"), ("zstd", "2.0")]
)
def test_remote_lists_that_are_not_held_are_counted_without_fetching_them_twice(
    tmp_path, monkeypatch, codec, version
):
    monkeypatch.setattr(remote, "HELD_BYTES", 2 << 20)
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(100, 900, 4000).cumsum())
    column = pa.ListArray.from_arrays(offsets, rng.integers(50_000, size=offsets[-1]))
    path = write(tmp_path / "a", {"t": column}, compression=codec, data_page_version=version)
    sound, ranges = path.read_bytes(), ranges_of(path, 1000)
    with serving_files({"/a": sound}) as server, contextlib.closing(reader_of("t")) as reader:
        chunks = (chunk for piece in served(server, ranges) for chunk in reader.chunks(piece))
        found = pa.concat_arrays([chunk.columns["t",] for chunk in chunks])
        assert found.cast(column.type).equals(column)
        sent = sum(server.sent)
    if codec == "none":
        # The first list is split after its first item.
        first = pq.read_metadata(path).row_group(0).column(0).data_page_offset
        at = first + parse_struct(sound[first:])[1] + 5
        assert sound[at] == 0b11111110
        damaged = sound[:at] + b"\xfc" + sound[at + 1 :]
        with (
            serving_files({"/a": damaged}) as server,
            pytest.raises(Corruption, match="4001 lists"),
        ):
            values_of(reader_of("t"), served(server, ranges)[0], "t")
    threads().shutdown()
    threads.cache_clear()
    assert sent < 1.4 * len(sound)


@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip", "brotli"])
def test_the_start_of_a_page_decompresses_to_the_start_of_its_content(codec):
    rng = np.random.default_rng(0)
    parts = [rng.bytes(rng.choice([1, 3, 70, 400])) * rng.choice([1, 2, 40]) for _ in range(60)]
    content = b"".join(parts[n] for n in rng.integers(60, size=300))
    packed = pa.compress(content, codec, asbytes=True)
    for size in (4, 1000, len(content) // 4):
        assert pages._inflate_start(codec, packed[:-9], size) == content[:size]
    with pytest.raises(pages.DECLINED):
        pages._inflate_start(codec, packed[: len(packed) // 2], len(content))


def first_column(table):
    return {"id": table["id"], "t": table["t"]}


@pytest.mark.parametrize(
    "prepare", [None, Prepare(first_column, key="same")], ids=["plain", "prepare"]
)
def test_a_client_raises_for_a_refused_page_or_masks_all_its_rows(tmp_path, prepare):
    written(path := tmp_path / "a", "labels", "duckdb")
    folder = tmp_path / "data"
    write(folder / "sound.parquet", {"id": [0], "t": LABELS[:1]})
    for number, _ in enumerate(refused_flips(path, 0, 120)):
        (folder / f"{number}.parquet").write_bytes(path.read_bytes())
    options = {"output": "numpy", "workers": 1, "store": tmp_path / "store"}
    spec = Spec(folder, 300, prepare=prepare, on_error="mask", remainder="keep")
    with Client(spec, **options) as client:
        assert sum(int(batch["_mask"].sum()) for batch in client) == 1
    spec = Spec(folder, 300, prepare=prepare)
    with raises_code("corrupt_file"), Client(spec, **options) as client:
        next(iter(client))


@pytest.mark.skipif(kernels.native is None, reason="installed without a compiler")
def test_runs_are_scanned_alike_with_the_c_code_and_without(monkeypatch):
    rng, cases = np.random.default_rng(0), []
    for _ in range(1500):
        bits, data = int(rng.choice([0, 1, 2, 3, 8, 13, 32])), b""
        for size in rng.integers(1, 6, 4).tolist():
            is_packed = int(rng.integers(2))
            data += varint(2 * size + is_packed)
            data += rng.bytes(size * bits if is_packed else (bits + 7) // 8)
        data = data[: len(data) - rng.integers(3)] if rng.random() < 0.9 else rng.bytes(20)
        cases.append((np.frombuffer(data, np.uint8).copy(), bits, int(rng.integers(70)), 1))

    def outcome(case):
        with contextlib.suppress(Corruption):
            return runs.scan_runs(*case, out := np.zeros(case[2], np.uint8)), out.tolist()

    compiled = list(map(outcome, cases))
    monkeypatch.setattr(kernels, "native", None)
    assert compiled == list(map(outcome, cases))
    assert 100 < compiled.count(None) < 1400
    assert runs.scan_runs(bytes([6, 1, 3, 0b00_11_01_10]), 2, 7, 1) == (3, 4)


def test_a_reader_that_fell_back_to_pyarrow_is_freed_without_the_garbage_collector(
    tmp_path, small_steps
):
    def open_streams():
        generators = filter(inspect.isgenerator, gc.get_objects())
        return sum(
            g.gi_frame is not None and "parquet" in g.gi_code.co_filename for g in generators
        )

    written(path := tmp_path / "a", "labels", "1.0")
    gc.collect()
    gc.disable()
    try:
        before = open_streams()
        for _ in refused_flips(path, 0, 30):
            for piece in ranges_of(path, 290):
                delivered([piece])
        assert open_streams() == before
    finally:
        gc.enable()
