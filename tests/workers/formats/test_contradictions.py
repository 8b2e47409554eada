"""Metadata that contradicts itself is corruption, found before a row is lost or memory is taken."""

import contextlib
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmloader import DataError
from shmloader.workers.formats.parquet.footer import parse_struct, varint
from shmloader.workers.formats.parquet.pages import STORED_SIZE
from shmloader.workers.storage.handle import Corruption
from support.pieces import ranges_of, read_column, reader_of, values_of
from support.reading import write, write_ipc

ROWS = 777


def restate(path, old, new, which=slice(None)):
    """Change a 64-bit number in a Parquet footer, in some of the places that have it."""
    content = path.read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    parts = content[start:-8].split(varint(2 * old))
    chosen = range(len(parts) - 1)[which]
    assert chosen
    numbers = [varint(2 * (new if place in chosen else old)) for place in range(len(parts) - 1)]
    footer = b"".join(map(bytes.__add__, parts, [*numbers, b""]))
    path.write_bytes(content[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")


@pytest.mark.parametrize("claimed", [ROWS - 1, ROWS + 1, 1 << 40])
@pytest.mark.parametrize("place", [0, 1, -1], ids=["file", "chunk", "row group"])
def test_one_wrong_count_in_a_parquet_footer_is_found_at_indexing(tmp_path, place, claimed):
    path = write(tmp_path / "a", {"x": np.zeros(ROWS)})
    restate(path, ROWS, claimed, slice(place, place + 1 or None))
    with pytest.raises(Corruption, match=f"a is corrupt.*{claimed}"):
        ranges_of(path)


def test_a_vast_count_that_the_whole_footer_agrees_on_must_be_in_the_pages(tmp_path):
    path = write(tmp_path / "a", {"x": np.zeros(ROWS)})
    restate(path, ROWS, 1 << 40)
    with pytest.raises(Corruption, match="its pages do not hold"):
        ranges_of(path)


@pytest.mark.parametrize(
    "field", ["total_uncompressed_size", "total_compressed_size", "num_values"]
)
def test_a_vast_size_of_a_chunk_is_found_at_indexing(tmp_path, field):
    path = write(tmp_path / "a", {"x": [[f"text {n}"] * 3 for n in range(ROWS)]})
    restate(path, getattr(pq.read_metadata(path).row_group(0).column(0), field), 1 << 42)
    with pytest.raises(Corruption, match="a is corrupt"):
        ranges_of(path)


def test_a_column_that_truly_shrinks_vastly_is_accepted(tmp_path):
    rows = 5_000_000
    path = write(tmp_path / "a", {"x": np.zeros(rows, np.int64)}, row_group_size=rows)
    assert [piece.rows for piece in ranges_of(path)] == [rows]


def test_a_chunk_that_points_at_another_columns_pages_is_found(tmp_path):
    columns = {name: np.arange(ROWS) + ord(name) for name in "abc"}
    path = write(tmp_path / "a", columns, use_dictionary=False, compression="none")
    chunks = [pq.read_metadata(path).row_group(0).column(n) for n in (1, 2)]
    restate(path, chunks[1].data_page_offset, chunks[0].data_page_offset)
    with pytest.raises(Corruption, match="two column chunks"):
        ranges_of(path)


@pytest.mark.parametrize("name", [b"label", b"outer", b"inner"])
def test_a_flipped_bit_in_a_name_is_found_but_a_new_name_is_not_damage(tmp_path, name):
    columns = {"label": [1], "outer": [{"inner": 2}]}
    content = (path := write(tmp_path / "a", columns, store_schema=False)).read_bytes()
    path.write_bytes(content.replace(name, name.capitalize(), 1))
    with pytest.raises(Corruption, match="a is corrupt: its footer calls one column"):
        ranges_of(path)
    path.write_bytes(content.replace(name, b"fresh", 1))
    assert [piece.rows for piece in ranges_of(path)] == [1]


@pytest.mark.parametrize("item", [1, "text"])
def test_lists_beyond_the_footers_count_of_rows_are_not_lost(tmp_path, item):
    path = write(tmp_path / "a", {"x": [[item] * 2] * ROWS})
    restate(path, ROWS, ROWS - 5)
    with pytest.raises(Corruption, match="as many values"):
        read_column(path, "x")


def test_a_page_that_miscounts_spoils_its_row_group_and_shifts_no_rows(tmp_path):
    options = {"use_dictionary": False, "data_page_size": 1, "write_batch_size": 100}
    path = write(tmp_path / "a", {"x": np.arange(1000)}, data_page_version="1.0", **options)
    path.write_bytes(
        path.read_bytes().replace(b"\x2c\x15" + varint(200), b"\x2c\x15" + varint(192), 1)
    )
    for piece in ranges_of(path, 250):
        with pytest.raises(Corruption, match="pages hold 996 values"):
            values_of(reader_of("x", masks=True), piece, "x")


@pytest.mark.parametrize(
    ("version", "wrap"),
    [("2.0", int), ("1.0", lambda n: [n, n]), ("1.0", lambda n: {"a": 1, "b": [str(n)]})],
    ids=["flat", "lists", "structs"],
)
def test_no_flipped_bit_in_a_page_header_shifts_rows(tmp_path, version, wrap):
    values = [wrap(n) for n in range(40)]
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    options |= {"data_page_version": version, "data_page_size": 1, "write_batch_size": 10}
    content = (path := write(tmp_path / "a", {"x": values}, **options)).read_bytes()
    row_group = pq.read_metadata(path).row_group(0)
    first = row_group.column(row_group.num_columns - 1).data_page_offset
    fields, size = parse_struct(content[first:])
    second = first + size + fields[STORED_SIZE]
    for bit in range(8 * second, 8 * (second + size)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with contextlib.closing(reader_of("x")) as reader, contextlib.suppress(DataError):
            for piece in ranges_of(path, 5):
                assert values_of(reader, piece, "x") == values[piece.start : piece.stop], bit


@pytest.mark.parametrize("codec", [None, "zstd"])
@pytest.mark.parametrize("stream", [False, True], ids=["file", "stream"])
def test_no_changed_number_in_an_arrow_file_loses_rows_or_asks_for_terabytes(
    tmp_path, stream, codec
):
    table = pa.table({"x": np.arange(1000, 1032), "y": [["text"]] * 32})
    path = write_ipc(tmp_path / "a", table, stream=stream, rows=16, compression=codec)
    content, refused = path.read_bytes(), 0
    for at in range(0, len(content) - 8, 4):
        (number,) = struct.unpack_from("<q", content, at)
        (count,) = struct.unpack_from("<i", content, at)
        changes = [("<q", 0), ("<q", number - 1), ("<q", 1 << 42)] * (0 < number < 999)
        for code, claimed in changes + [("<i", count - 1), ("<i", 0)] * (0 < count < 999):
            damaged = bytearray(content)
            struct.pack_into(code, damaged, at, claimed)
            path.write_bytes(damaged)
            try:
                ranges, reader = ranges_of(path), reader_of("x", "y")
                rows = sum(len(chunk.numbers) for p in ranges for chunk in reader.chunks(p))
            except DataError as error:
                assert str(path) in str(error)
                assert "memory" not in str(error) and "not expect" not in str(error)
                refused += 1
            else:
                assert rows == 32, f"{claimed} at byte {at}"
    assert refused > 50
