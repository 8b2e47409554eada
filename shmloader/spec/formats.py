"""The table of formats.

To add one, write its file in `workers/formats/` and give it a line here; docs/development.md shows
how. The table imports nothing of the workers', so that a `Source` is checked without pyarrow.
"""

import codecs
import enum
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from shmloader.errors import SpecError
from shmloader.text import quoted, suggest

COMPRESSED_SUFFIX = r"\.(gz|gzip|zstd?|bz2|xz|lzma|lz4|lzo|snappy|sz|br|brotli|deflate|z|zip|7z)"
#: Of text, for estimates alone.
USUAL_COMPRESSION = 3
#: The names of sidecars, which lie beside the rows and describe them.
_SIDECAR = re.compile(
    r"((data(set)?|files?|column|feature)[-_]?)?(meta|metadata|manifest|index|stats|statistics"
    r"|summary|schema|infos?|config|dictionary|checksums?|md5sums?|sha\d+sums?)"
    r"|.*[-_.](meta|metadata|manifest|schema)|(.*\d[-_.])stats|meta(data)?[-_]\d+"
    r"|(class|label)(es|s|[-_]?(names|map|mapping))|categories|vocab(ulary)?|tokenizer|merges"
    r"|mean|std|(readme|licen[cs]es?)([-_.].*)?|notice|changelog|requirements",
    re.IGNORECASE,
)
_SUFFIXES = re.compile(r"\.[^.]*(\.(gz|zst|bz2|xz|lz4))?$")


class Kind(enum.Enum):
    #: Read by range where it lies. Its `reader` opens a file as a `Shard`.
    IN_PLACE = enum.auto()
    #: Made into Arrow files in the store. Its `reader` is a `Converter`.
    CONVERTED = enum.auto()
    #: The same, but each file is a row, and is not looked into first.
    LOOSE = enum.auto()
    #: The same, but by the user's function, and whatever the files are.
    CUSTOM = enum.auto()
    #: A log names its Parquet files. Its `reader` gives a version's `Snapshot`.
    TABLE = enum.auto()


class Format(NamedTuple):
    """What a `Source` may give as its `format`.

    Attributes:
        title: What messages call it.
        reader: "module:name" below `shmloader.workers`. It is imported on first use.
        extensions: A pattern for those of its files, without the dot or a compression's.
        aliases: Other names that mean it.
        options: The names of those in `OPTIONS` that it takes. Readers find them in `File.options`.
        includes: Formats whose files it reads too, if it is asked for by name.
        has_json_values: Whether only the keys that a `Spec` reads are converted.
        has_lines: Whether its rows are lines, so that a stream can convert a file part by part.
        may_be_sidecar: Whether notes and labels are often kept in it, so that its extension alone
            does not show that a file holds rows.
        companion: The extension of a second file of the same name, which is needed to read one.
        has_pieces: Whether a file is one document, which is cut into rows to suit the `Pack`.
            Nothing in its bytes shows such a format.
        is_mappable: Whether its shards are `MappableShard`s.
    """

    name: str
    title: str
    kind: Kind
    reader: str
    extensions: str = ""
    aliases: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    includes: tuple[str, ...] = ()
    has_json_values: bool = False
    has_lines: bool = False
    may_be_sidecar: bool = False
    companion: str = ""
    has_pieces: bool = False
    is_mappable: bool = False

    @property
    def takes_any_bytes(self) -> bool:
        """Whether a file's content cannot show that it is in this format."""
        is_text = self.kind is Kind.CONVERTED and self.may_be_sidecar and not self.has_json_values
        return is_text or self.kind is Kind.CUSTOM

    @property
    def is_converted(self) -> bool:
        return self.kind in (Kind.CONVERTED, Kind.LOOSE, Kind.CUSTOM)


#: The format of a `Source` that has a `reader`.
READER = "reader"

#: A file's content is tried in this order, the formats that are read in place first.
FORMATS = {format.name: format for format in (
    Format("parquet", "Parquet", Kind.IN_PLACE, "formats.parquet.shard:open_parquet",
           "parquet|parq|pq|pqt"),
    Format("arrow", "Arrow", Kind.IN_PLACE, "formats.arrow:open_arrow",
           "arrow|arrows|arrow_file|stream|ipc|feather|fea", aliases=("feather",)),
    Format("npy", "NumPy arrays", Kind.IN_PLACE, "formats.npy:open_npy", "npy", aliases=("numpy",),
           is_mappable=True),
    Format("megatron", "Megatron's pairs", Kind.IN_PLACE, "formats.megatron:open_megatron", "bin",
           may_be_sidecar=True, companion="idx", is_mappable=True),
    Format("tokens", "flat files of ids", Kind.IN_PLACE, "formats.tokens:open_tokens", "bin|npy",
           options=("dtype",), may_be_sidecar=True, has_pieces=True, is_mappable=True),
    Format("delta", "a Delta Lake table", Kind.TABLE, "listing.delta:snapshot_of"),
    Format("iceberg", "an Iceberg table", Kind.TABLE, "listing.iceberg:snapshot_of"),
    Format("webdataset", "tar archives", Kind.CONVERTED, "formats.webdataset:WEBDATASET",
           "tar|tgz|tbz2?|txz|tzst", aliases=("tar",)),
    Format("jsonl", "JSON Lines", Kind.CONVERTED, "formats.jsonlines:JSON_LINES",
           "jsonl|ndjson|jsonlines|ldjson", aliases=("ndjson",), has_json_values=True,
           has_lines=True),
    Format("json", "JSON arrays", Kind.CONVERTED, "formats.jsonarray:JSON_ARRAY", "json",
           includes=("jsonl",), has_json_values=True, may_be_sidecar=True),
    Format("csv", "CSV", Kind.CONVERTED, "formats.csv:CSV", "csv|tsv|psv", aliases=("tsv",),
           options=("encoding", "delimiter", "decimal", "quotes", "skip_lines", "names", "nulls",
                    "types"), may_be_sidecar=True),
    Format("text", "plain text", Kind.CONVERTED, "formats.text:TEXT", "txt|text", aliases=("txt",),
           options=("encoding",), has_lines=True, may_be_sidecar=True),
    Format("tfrecord", "TFRecord", Kind.CONVERTED, "formats.tfrecord:TFRECORD",
           r"tfrec|tfrecords?(-\d+-of-\d+)?", aliases=("tfrecords",), options=("lists",)),
    Format(READER, "files for its reader", Kind.CUSTOM, "steps.reader:READER"),
    Format("files", "loose files", Kind.LOOSE, "formats.loose:LOOSE_FILES"),
)}  # fmt: skip


def kind_of(name: str | None) -> Kind | None:
    return FORMATS[name].kind if name else None


def formats_of(*kinds: Kind) -> list[Format]:
    return [format for format in FORMATS.values() if format.kind in kinds]


def extensions_of(*kinds: Kind, may_be_sidecar: bool) -> str:
    """One pattern for the extensions of all such formats."""
    formats = (each for each in formats_of(*kinds) if each.may_be_sidecar == may_be_sidecar)
    return "|".join(format.extensions for format in formats if format.extensions)


def has_extension(name: str, format: str) -> bool:
    """Whether a file is named as one of this format, which may be compressed."""
    pattern = rf".*\.({FORMATS[format].extensions})({COMPRESSED_SUFFIX})?"
    return bool(FORMATS[format].extensions and re.fullmatch(pattern, name, re.I | re.DOTALL))


def format_named(name: str, *kinds: Kind) -> Format | None:
    return next((each for each in formats_of(*kinds) if has_extension(name, each.name)), None)


def stem_of(name: str) -> str:
    return _SUFFIXES.sub("", name)


def is_sidecar_name(name: str) -> bool:
    return bool(_SIDECAR.fullmatch(stem_of(name)))


def _is_encoding(value: Any) -> bool:
    try:
        return isinstance(b"".decode(value) + codecs.decode(b"", value), str)
    except (LookupError, TypeError, ValueError):
        return False


def _is_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)


#: For each option of any format: a test of its value, and what that must be.
OPTIONS: Mapping[str, tuple[Callable[[Any], bool], str]] = MappingProxyType({
    "encoding": (_is_encoding, 'the name of an encoding, such as "cp1252"'),
    "delimiter": (
        lambda value: isinstance(value, str) and bool(re.fullmatch(r"[\x01-\t -!#-~]", value)),
        'one ASCII character, such as ";"',
    ),
    "dtype": (
        lambda value: isinstance(value, str) and bool(re.fullmatch("u?int(8|16|32|64)", value)),
        'the name of an integer dtype, such as "uint16"',
    ),
    "decimal": (lambda value: value in (".", ","), '"." or ","'),
    "quotes": (lambda value: isinstance(value, bool), "True or False"),
    "skip_lines": (lambda value: type(value) is int and value >= 0, "a count of lines"),
    "names": (lambda value: _is_texts(value) and bool(value), "a list of names"),
    "lists": (_is_texts, "a list of the names of features"),
    "nulls": (_is_texts, 'a list of texts, such as ["?"]'),
    "types": (
        lambda value: isinstance(value, dict) and _is_texts([*value, *value.values()]),
        'a dict such as {"zip": "string"}',
    ),
})  # fmt: skip


def check_options(options: Mapping[str, Any], format: str | None) -> None:
    """Without a `format`, those of any format pass."""
    known = FORMATS[format].options if format else tuple(OPTIONS)
    for name, value in options.items():
        if name not in known:
            subject = f"The format {quoted(format)} has" if format else "There is"
            remedy = suggest(str(name), known) if known else "leave options out"
            raise SpecError(f"{subject} no option {quoted(str(name))}; {remedy}")
        if not OPTIONS[name][0](value):
            raise SpecError(f"The option {quoted(name)} must be {OPTIONS[name][1]}, not {value!r}")
