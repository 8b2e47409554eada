"""Says what a file is that is neither Parquet nor Arrow, and whether it holds rows."""

import json
import os
import re
import shlex

from shmloader.protocol.requests import NotData
from shmloader.text import is_url, printable, redact

_DATA_SUFFIX = r"\.(parquet|parq|pq|pqt|arrow|arrows|arrow_file|stream|ipc|feather|fea)"
_DATA_NAME = re.compile(rf".*{_DATA_SUFFIX}|\d+_\d+[^.]*|(part|data)[-_][^.]*", re.IGNORECASE)
PACKED_SUFFIX = r"\.(gz|gzip|zstd?|bz2|xz|lzma|lz4|lzo|snappy|sz|br|brotli|deflate|z|zip|7z)"
_PACKED_DATA_NAME = re.compile(rf".*{_DATA_SUFFIX}{PACKED_SUFFIX}", re.IGNORECASE)
_ROWS_NAME = re.compile(
    rf".*({PACKED_SUFFIX}|\.(csv|tsv|psv|jsonl|ndjson|jsonlines|tar|tgz|orc|avro|xlsx?|lance|mds"
    r"|vortex|warc|dta|sav|sas7bdat|libsvm|mdb|(tfrecords?|array_?record|riegeli)(-[\d\-of]+)?))",
    re.IGNORECASE,
)
# These suffixes are also those of notes and models, so the name must be like a shard's too.
_NUMBERED_ROWS_NAME = re.compile(
    r"((.*[-_.])?(\d{3,}|(part|shard|chunk|data)[-_]?\d+)|train|test|validation)"
    r"\.(json|txt|bin|pkl|pickle|msgpack|safetensors)",
    re.IGNORECASE,
)
_SHARD_NAME = re.compile(r"part-\d+")
_SIDECAR_WORD = re.compile(
    r"(?<![a-z])(schema|manifest|meta|metadata|info|config|stat|state(?!s)|statistic|index"
    r"|vocab|vocabulary|log)s?(?![a-z])",
    re.IGNORECASE,
)
_OTHER_FORMATS = {
    b"ORC": "an ORC file",
    b"Obj\x01": "an Avro file",
    b"SEQ\x06": "a Hadoop sequence file",
    b"\x93NUMPY": "a NumPy file",
    b"\x89HDF": "an HDF5 file",
    b"CDF\x01": "a NetCDF file",
    b"CDF\x02": "a NetCDF file",
    b"SQLite format": "an SQLite database",
    b"\x1f\x8b": "a gzip archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"\x50\x2a\x4d\x18": "a zstd archive",
    b"\xfd7zXZ\0": "an xz archive",
    b"\x04\x22\x4d\x18": "an LZ4 archive",
    b"\xff\x06\0\0sNaPpY": "a Snappy archive",
    b"PK\x03\x04": "a zip archive",
    b"7z\xbc\xaf\x27\x1c": "a 7z archive",
    b"Rar!\x1a\x07": "a RAR archive",
    **{b"BZh%d1AY" % level: "a bzip2 archive" for level in range(1, 10)},
}
_AS_ROWS = (
    'to read each file as a row, use Source(path, format="files"), '
    'or a spec file with source = {path = "...", format = "files"}'
)
_TEXT_SUFFIXES = (".txt", ".md")
_RECORDING_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".mp4", ".mkv", ".mov", ".webm")
_IMAGE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP", re.DOTALL)
_MARKS_WITHIN = ((257, b"ustar", "a tar archive"), (8, b"DUCK", "a DuckDB database"))


def may_be_shard(name: str) -> bool:
    """A guess from the name alone, which serves only to choose what to warn of."""
    if "." not in name:
        return not name[:1].isupper() and not name.endswith("$")
    return bool(_DATA_NAME.fullmatch(name) or _PACKED_DATA_NAME.fullmatch(name))


def may_be_converted(name: str) -> bool:
    """The same guess, for a source that has no file like Parquet or Arrow."""
    rows = rf".*\.((jsonl|ndjson|tar|tgz)(\..*)?|json{PACKED_SUFFIX})|part-\d+.*\.json"
    return bool(re.fullmatch(rows, name, re.IGNORECASE))


def is_named_like_rows(name: str) -> bool:
    bare = re.sub(rf"{PACKED_SUFFIX}$", "", name)
    return bool(bare != name or _NUMBERED_ROWS_NAME.fullmatch(name) or _SHARD_NAME.match(name))


def is_named_like_sidecar(name: str) -> bool:
    return bool(_SIDECAR_WORD.search(name))


def describe(shown_name: str, path: str, head: bytes, wanted: str = "Parquet or Arrow") -> NotData:
    name = redact(path).rpartition("/")[2]
    suffix = os.path.splitext(name)[1].lower()
    text = _as_utf8(head).lstrip()
    first_line = text.partition(b"\n")[0]
    kind = _by_mark(head)
    stray = bool(kind or _ROWS_NAME.fullmatch(name))
    may_be_rows = not is_named_like_sidecar(name)
    if suffix != ".json" or len(first_line) == len(text) > 256:
        stray |= may_be_rows and bool(_NUMBERED_ROWS_NAME.fullmatch(name))
    remedy = "convert it to Parquet"
    if not head:
        kind, remedy = "empty (0 bytes)", "write it again, or remove it"
    elif head.startswith(b"version https://git-lfs"):
        kind, remedy = "a Git LFS pointer", "run `git lfs pull` to get the data"
    elif re.fullmatch(r".*\.[ct]sv\.(gz|zst|bz2|lz4)", name):
        kind, remedy = "a compressed CSV file", _csv_remedy(path, b"\t" * (".tsv." in name))
    elif kind:
        if kind.endswith("archive"):
            remedy = "unpack it, and convert what it holds if that is neither"
    elif _IMAGE.match(head):
        kind, remedy = "an image", _AS_ROWS
    elif suffix in _RECORDING_SUFFIXES:
        kind, remedy = "audio or video", _AS_ROWS
    elif first_line.startswith((b"{", b"[")):
        kind, remedy = "JSON text", "convert it to Parquet, or to JSON Lines with `jq -c '.[]'`"
        stray |= may_be_rows and bool(re.match(rb"\[\s*\{|\{.*\}\s*\n\s*\{", text))
    elif suffix == ".json" and re.search(rb"\n\{.*\}\s*\n", text):
        kind, remedy, stray = (
            "JSON Lines with a bad first line",
            "rename it to *.jsonl",
            may_be_rows,
        )
    elif first_line.startswith(b"<"):
        kind, remedy = "an HTML or XML page", "download the file itself"
    elif suffix in (".csv", ".tsv") or (b"\0" not in head and re.search(rb"[,;\t]", first_line)):
        kind, remedy = "a CSV file", _csv_remedy(path, first_line)
        if suffix in _TEXT_SUFFIXES:  # Prose has commas too.
            kind, remedy = "plain text or a CSV file", f"{_AS_ROWS}; or {remedy}"
    elif suffix in _TEXT_SUFFIXES and b"\0" not in text:
        kind, remedy = "plain text", _AS_ROWS
    elif stray:
        kind = "in another format"
    else:
        kind, remedy = "of no known format", "replace it, or remove it"
    message = f"{shown_name} is {kind}, not {wanted}; {remedy}"
    is_columnar = bool(re.fullmatch(rf".*{_DATA_SUFFIX}({PACKED_SUFFIX})?", name, re.IGNORECASE))
    return NotData(message, is_columnar or bool(_DATA_NAME.fullmatch(name)), stray, is_columnar)


def _csv_remedy(path: str, first_line: bytes) -> str:
    """Its types would be guesses, which the user should see in a file that they can check."""
    source = printable(redact(path).rpartition("/")[2] if is_url(path) else path)
    target = re.sub(r"(\.[ct]sv|\.txt)?(\.(gz|zst|bz2|lz4))?$", "", source) + ".parquet"
    delimiter = max(",\t;", key=lambda each: first_line.count(each.encode()))
    names = [json.dumps(each, ensure_ascii=False) for each in (source, target, delimiter)]
    options = f", parse_options=csv.ParseOptions(delimiter={names[2]})" * (delimiter != ",")
    code = f"parquet.write_table(csv.read_csv({names[0]}{options}), {names[1]})"
    return f"convert it with `python -c {shlex.quote(f'from pyarrow import csv, parquet; {code}')}`"


def _by_mark(head: bytes) -> str:
    marks = [(0, mark, kind) for mark, kind in _OTHER_FORMATS.items()] + list(_MARKS_WITHIN)
    return next((kind for offset, mark, kind in marks if head.startswith(mark, offset)), "")


def _as_utf8(head: bytes) -> bytes:
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return head.decode("utf-16", "ignore").encode()
    return head.removeprefix(b"\xef\xbb\xbf")
