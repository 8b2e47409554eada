"""JSON Lines gives the rows that Python reads from it, however it was saved and cut."""

import bz2
import gzip
import json
import lzma
import math
import random
import sys

import pyarrow as pa
import pytest
from msgspec.structs import replace

from shmloader import DataError
from shmloader.dataset import convert
from shmloader.workers.formats import converter, jsonlines, text
from support.converting import converted, lines, rows_of

ROWS = [{"id": n, "text": f"naïve {n}", "tags": ["a"] * (n % 3)} for n in range(40)]
CLEAN = lines(ROWS)
BOM = b"\xef\xbb\xbf"
SAVED = {
    "byte-order mark": BOM + CLEAN,
    "joined files with marks": BOM + lines(ROWS[:9]) + BOM + lines(ROWS[9:]),
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "CR": CLEAN.replace(b"\n", b"\r"),
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n \r\n\n"),
    "no last newline": CLEAN[:-1],
    "UTF-16": CLEAN.decode().encode("utf-16"),
    "gzip in parts, padded": gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:]) + bytes(99),
    "zstd in parts": b"".join(pa.compress(p, "zstd", asbytes=True) for p in (CLEAN[:9], CLEAN[9:])),
    # A frame with no stated size, whose header asks for the largest window, and one raw block.
    "zstd --long=31": b"\x28\xb5\x2f\xfd\0\xa8"
    + (len(CLEAN) << 3 | 1).to_bytes(3, "little")
    + CLEAN,
    "zstd after a skippable frame": b"\x5e\x2a\x4d\x18\1\0\0\0!" + pa.compress(CLEAN, "zstd", True),
    "bzip2": bz2.compress(CLEAN),
    "bzip2 after an empty stream": bz2.compress(b"") + bz2.compress(CLEAN),
    "xz": lzma.compress(CLEAN),
    "LZ4 in parts": b"".join(pa.compress(p, "lz4", asbytes=True) for p in (CLEAN[:9], CLEAN[9:])),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.jsonl"


@pytest.fixture
def small_shards(monkeypatch):
    for module in (text, convert):
        monkeypatch.setattr(module, "SHARD_BYTES", 256)
    for module in (jsonlines, text):
        monkeypatch.setattr(module, "MOST_LINE_BYTES", 1000)
    monkeypatch.setattr(text, "_STEP_BYTES", 50)


@pytest.mark.parametrize("library", ["zlib", "zlib_ng.zlib_ng"])
def test_gzip_is_read_and_its_damage_is_found_with_and_without_its_extra(
    path, monkeypatch, library
):
    pytest.importorskip(library)
    monkeypatch.setattr(converter, "_zlib", converter._zlib.__wrapped__)
    if library == "zlib":
        monkeypatch.setitem(sys.modules, "zlib_ng.zlib_ng", None)
    assert converter._zlib().__name__ in (library, library.rpartition(".")[2])
    assert rows_of(path, SAVED["gzip in parts, padded"]) == ROWS
    packed = gzip.compress(CLEAN, compresslevel=0)
    assert rows_of(path, packed[: packed.index(b"ve 7")], masks=True) == ROWS[:7]
    with pytest.raises(DataError, match="cannot be unpacked"):
        rows_of(path, packed.replace(b"ve 7", b"ve 8"))


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_users_save_it_gives_the_clean_rows(path, how):
    assert rows_of(path, SAVED[how]) == ROWS


@pytest.mark.parametrize("early", [1, 3000], ids=["soon", "past the first look"])
@pytest.mark.parametrize("odd", [b"", b'{"z": NaN}\n'], ids=["pyarrow", "Python"])
def test_late_keys_floats_and_dates_come_out_as_written(path, early, odd):
    first = {"n": 1, "day": "2024-01-02", "in": {"at": ["2024-01-02 03:04:05"]}, "late": None}
    last = {"n": 2.5, "day": None, "in": None, "late": "2020-01-01", "new": True}
    (table,), _ = converted(path, lines([first] * early + [last]) + odd)
    assert table.column_names[:5] == ["n", "day", "in", "late", "new"]
    assert table["n"].type == pa.float64()
    rows = table.select(range(5)).to_pylist()
    assert (rows[0], rows[early]) == (first | {"new": None}, last)


def test_what_pythons_writer_gives_keeps_its_values(path):
    rows = [{"hash": 2**64 - 1, "x": math.inf, "y": 1e300}, {"hash": 1, "x": 1, "y": None}]
    assert rows_of(path, lines(rows)) == rows
    assert rows_of(path, lines([{"hash": 2**63 + 1}])) == [{"hash": 2**63 + 1}]
    assert rows_of(path, b"{}\n{}\n") == [{}, {}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 1', "is not valid JSON"),
        (b'{"id": 1}{"id": 2}', "is not valid JSON"),
        (b"[1, 2]", "is an array, not a JSON object"),
        (b"null", "is null"),
        (b'{"text": "caf\xe9"}', "is not UTF-8"),
        (b'{"text": "\\ud83d"}', "has half of a surrogate pair"),
        (b'{"a":' + b"[" * 60 + b"]" * 60 + b"}", "is nested over the limit of 50"),
        (b'{"a":' + b"[" * 10**5 + b"]" * 10**5 + b"}", "is nested over the limit of 50"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_or_passed_over(path, line, cause):
    content = lines(ROWS[:5]) + b"\n" + line + b"\n" + lines(ROWS[5:])
    with pytest.raises(DataError, match=rf"a\.jsonl, line 7, {cause}.*on_error"):
        converted(path, content)
    assert rows_of(path, content, masks=True) == ROWS


@pytest.mark.parametrize("seed", range(12))
def test_cuts_lose_no_line_and_do_not_depend_on_compression(path, small_shards, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 3, 20, 100, 243, 244, 600, 987, 988, 989, 2500]) for _ in range(30)]
    texts = [json.dumps({"text": "x" * size}) if size else "" for size in sizes]
    content = "\n".join(texts).encode() + b"\n" * (seed % 2)
    plain, answers = converted(path, content, masks=True)
    kept = [json.loads(text) for text in texts if 0 < len(text) <= 1000]
    assert [row for table in plain for row in table.to_pylist()] == kept
    packed, (answer,) = converted(path, gzip.compress(content), masks=True, threads=3)
    assert packed == plain
    apart = [shard for each in answers for shard in each.shards]
    assert answer.shards == [replace(shard, number=n) for n, shard in enumerate(apart)]
    too_long = [number for number, text in enumerate(texts, 1) if len(text) > 1000]
    assert answer.faults == sum(each.faults for each in answers) == len(too_long)
    assert answer.lines == sum(each.lines for each in answers)
    for form in (content, gzip.compress(content)):
        with pytest.raises(DataError, match=f"line {too_long[0]}, is over the limit"):
            converted(path, form)


def test_a_cut_file_keeps_its_whole_lines_and_a_damaged_one_none(path):
    packed = gzip.compress(CLEAN, compresslevel=0)
    cut = packed[: packed.index(b'"id": 30')]
    with pytest.raises(DataError, match=r"a\.jsonl, line 31, is cut short"):
        converted(path, cut)
    assert rows_of(path, cut, masks=True) == ROWS[:30]
    with pytest.raises(DataError, match="is cut short"):
        converted(path, pa.compress(CLEAN, "zstd", asbytes=True)[:-9])
    tables, (answer,) = converted(path, packed.replace(b'"id": 30', b'"id": 31'), masks=True)
    assert not tables
    assert "a.jsonl is corrupt" in answer.message


def test_lz4_that_is_cut_is_told_from_lz4_that_is_damaged(path):
    packed = pa.compress(CLEAN, "lz4", asbytes=True)
    for size in (5, len(packed) // 2, len(packed) - 1):
        with pytest.raises(DataError, match="is cut short"):
            converted(path, packed[:size])
    tables, (answer,) = converted(path, packed + b"not a frame", masks=True)
    assert not tables
    assert "a.jsonl is corrupt" in answer.message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(ROWS, indent=1).encode(), "jq -c"),
        (json.dumps(ROWS[0], indent=1).encode(), "jq -c"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["array", "object", "pointer"],
)
def test_what_is_only_named_like_json_lines_is_said_to_be_what_it_is(path, content, cause):
    with pytest.raises(DataError, match=cause):
        converted(path, content)
