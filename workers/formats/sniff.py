"""Guesses from a file's name and first bytes: what it is, and whether it holds rows.

A *sidecar* is a file that lies beside the rows and describes them. A *stray* holds rows in a format
that is not read, and so must not be passed over in silence.
"""

import os
import re
import struct

from shmloader.protocol.requests import NotData
from shmloader.spec.formats import COMPRESSED_SUFFIX, Kind, extensions_of
from shmloader.text import redact

_DATA_SUFFIX = rf"\.({extensions_of(Kind.IN_PLACE, may_be_sidecar=False)})"
_DATA_NAME = re.compile(rf".*{_DATA_SUFFIX}|\d+_\d+[^.]*|(part|data)[-_][^.]*", re.IGNORECASE)
PACKED_SUFFIX = COMPRESSED_SUFFIX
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
_CONVERTED = extensions_of(Kind.CONVERTED, may_be_sidecar=False)
_CONVERTED_NAME = re.compile(
    rf".*\.(({_CONVERTED})(\..*)?|json{PACKED_SUFFIX})|part-\d+.*\.json",
    re.IGNORECASE,
)
_JSON_STRING = re.compile(rb'"((?:[^"\\]|\\.)*)("\s*:|"|$)')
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
_AS_TEXT = (
    'say what a row is: a record with Source(path, format="csv"), a line with format="text", or '
    'the whole file with format="files"'
)
_AS_TOKENS = (
    'if it is a flat file of ids, use Source(path, format="tokens", options={"dtype": "uint16"}); '
    "if it is Megatron's, put its .idx beside it"
)
LFS_POINTER = b"version https://git-lfs"
_TEXT_SUFFIXES = (".txt", ".md")
_RECORDING_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".mp4", ".mkv", ".mov", ".webm")
_IMAGE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP", re.DOTALL)
_MARKS_WITHIN = ((257, b"ustar", "a tar archive"), (8, b"DUCK", "a DuckDB database"))


#: Of a record of TFRecord: its length, and the checksum of that.
RECORD_HEADER = struct.Struct("<QI")


def masked_checksum(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def starts_with_record(head: bytes) -> bool:
    """TFRecord has no mark but a CRC-32C, which must be told even where its extra is missing."""
    if len(head) < RECORD_HEADER.size or any(head[5:8]):
        return False
    crc = int.from_bytes(head[:8], "little") ^ 0xFFFFFFFF
    for _ in range(64):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return masked_checksum(crc ^ 0xFFFFFFFF) == int.from_bytes(head[8:12], "little")


def may_be_shard(name: str) -> bool:
    """Whether the name is like that of a file that is read in place."""
    if "." not in name:
        return not name[:1].isupper() and not name.endswith("$")
    return bool(_DATA_NAME.fullmatch(name) or _PACKED_DATA_NAME.fullmatch(name))


def may_be_converted(name: str) -> bool:
    """Whether the name is like that of a file that is converted."""
    return bool(_CONVERTED_NAME.fullmatch(name))


def is_compressed_name(name: str) -> bool:
    return bool(re.search(rf"{COMPRESSED_SUFFIX}$", name, re.IGNORECASE))


def is_named_like_rows(name: str) -> bool:
    bare = re.sub(rf"{PACKED_SUFFIX}$", "", name)
    return bool(bare != name or _NUMBERED_ROWS_NAME.fullmatch(name) or _SHARD_NAME.match(name))


def is_named_like_sidecar(name: str) -> bool:
    return bool(_SIDECAR_WORD.search(name))


def first_keys(text: bytes) -> tuple[bytes, ...]:
    """The first two keys of JSON text, which tell a file of rows from a description."""
    line = text.lstrip().partition(b"\n")[0]
    return tuple(key for key, end in _JSON_STRING.findall(line) if end.endswith(b":"))[:2]


def describe(
    shown_name: str, path: str, head: bytes, wanted: str = "", own_remedy: str = ""
) -> NotData:
    name = redact(path).rpartition("/")[2]
    suffix = os.path.splitext(name)[1].lower()
    text = _as_utf8(head).lstrip()
    first_line = text.partition(b"\n")[0]
    kind = kind_by_mark(head)
    stray = bool(kind or _ROWS_NAME.fullmatch(name))
    may_be_rows = not is_named_like_sidecar(name)
    if suffix != ".json" or len(first_line) == len(text) > 256:
        stray |= may_be_rows and bool(_NUMBERED_ROWS_NAME.fullmatch(name))
    remedy = "convert it to Parquet, or read it with Source(path, reader=...)"
    if not head:
        kind, remedy = "empty (0 bytes)", "write it again, or remove it"
    elif head.startswith(LFS_POINTER):
        kind, remedy = "a Git LFS pointer", "run `git lfs pull` to get the data"
    elif kind:
        if kind.endswith("archive"):
            remedy = "unpack it, and name what it holds"
    elif suffix == ".bin":
        kind, remedy = "of no known format", _AS_TOKENS
    elif _IMAGE.match(head):
        kind, remedy = "an image", _AS_ROWS
    elif suffix in _RECORDING_SUFFIXES:
        kind, remedy = "audio or video", _AS_ROWS
    elif first_line.startswith((b"{", b"[")):
        kind, remedy = "JSON text", "pick its rows out as JSON Lines, as with `jq -c '.data[]'`"
        stray |= may_be_rows and bool(re.match(rb"\[\s*\{|\{.*\}\s*\n\s*\{", text))
    elif suffix == ".json" and re.search(rb"\n\{.*\}\s*\n", text):
        kind, remedy, stray = (
            "JSON Lines with a bad first line",
            "rename it to *.jsonl",
            may_be_rows,
        )
    elif first_line.startswith(b"<"):
        kind, remedy = "an HTML or XML page", "download the file itself"
    elif b"\0" not in text and (re.search(rb"[,;\t]", first_line) or suffix in _TEXT_SUFFIXES):
        kind, remedy = "plain text or CSV", _AS_TEXT
    elif stray:
        kind = "in another format"
    else:
        kind, remedy = "of no known format", "replace it, or remove it"
    unlike = f", not {wanted}" if wanted else ""
    message = f"{shown_name} is {kind}{unlike}; {own_remedy or remedy}"
    is_columnar = bool(re.fullmatch(rf".*{_DATA_SUFFIX}({PACKED_SUFFIX})?", name, re.IGNORECASE))
    return NotData(message, is_columnar or bool(_DATA_NAME.fullmatch(name)), stray, is_columnar)


def kind_by_mark(head: bytes) -> str:
    marks = [(0, mark, kind) for mark, kind in _OTHER_FORMATS.items()] + list(_MARKS_WITHIN)
    return next((kind for offset, mark, kind in marks if head.startswith(mark, offset)), "")


def _as_utf8(head: bytes) -> bytes:
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return head.decode("utf-16", "ignore").encode()
    return head.removeprefix(b"\xef\xbb\xbf")
