"""The table of formats. Nothing else knows a format by its name.

To add one, write its file in `workers/formats/` and give it a line here; docs/new-format.md shows
how. The table imports nothing of the workers', so that a `Source` is checked without pyarrow.
"""

import enum
import re
from typing import NamedTuple

COMPRESSED_SUFFIX = r"\.(gz|gzip|zstd?|bz2|xz|lzma|lz4|lzo|snappy|sz|br|brotli|deflate|z|zip|7z)"


class Kind(enum.Enum):
    #: Read by range where it lies. Its `reader` opens a file as a `Shard`.
    IN_PLACE = enum.auto()
    #: Made into Arrow files in the store. Its `reader` is a `Converter`.
    CONVERTED = enum.auto()
    #: The same, but each file is a row, and is not looked into first.
    LOOSE = enum.auto()
    #: A log names its Parquet files. Its `reader` gives a version's `Snapshot`.
    TABLE = enum.auto()


class Format(NamedTuple):
    """What a `Source` may give as its `format`.

    Attributes:
        title: What messages call it.
        reader: "module:name" below `shmloader.workers`. It is imported on first use.
        extensions: A pattern for those of its files, without the dot or a compression's.
        aliases: Other names that mean it.
        has_json_values: Whether only the keys that a `Spec` reads are converted.
    """

    name: str
    title: str
    kind: Kind
    reader: str
    extensions: str = ""
    aliases: tuple[str, ...] = ()
    has_json_values: bool = False

    @property
    def is_converted(self) -> bool:
        return self.kind in (Kind.CONVERTED, Kind.LOOSE)


#: A file's content is tried in this order, the formats that are read in place first.
FORMATS = {format.name: format for format in (
    Format("parquet", "Parquet", Kind.IN_PLACE, "formats.parquet.shard:open_parquet",
           "parquet|parq|pq|pqt"),
    Format("arrow", "Arrow", Kind.IN_PLACE, "formats.arrow:open_arrow",
           "arrow|arrows|arrow_file|stream|ipc|feather|fea", aliases=("feather",)),
    Format("delta", "a Delta Lake table", Kind.TABLE, "listing.delta:snapshot_of"),
    Format("iceberg", "an Iceberg table", Kind.TABLE, "listing.iceberg:snapshot_of"),
    Format("webdataset", "tar archives", Kind.CONVERTED, "formats.webdataset:WEBDATASET",
           "tar|tgz|tbz2?|txz|tzst", aliases=("tar",)),
    Format("jsonl", "JSON Lines", Kind.CONVERTED, "formats.jsonlines:JSON_LINES",
           "jsonl|ndjson|jsonlines|ldjson", aliases=("json", "ndjson"), has_json_values=True),
    Format("files", "loose files", Kind.LOOSE, "formats.loose:LOOSE_FILES"),
)}  # fmt: skip


def kind_of(name: str | None) -> Kind | None:
    return FORMATS[name].kind if name else None


def formats_of(*kinds: Kind) -> list[Format]:
    return [format for format in FORMATS.values() if format.kind in kinds]


def extensions_of(*kinds: Kind) -> str:
    """One pattern for the extensions of all those formats."""
    return "|".join(format.extensions for format in formats_of(*kinds) if format.extensions)


def format_named(name: str, *kinds: Kind) -> Format | None:
    """The format, of these kinds, whose extension a file has. It may be compressed too."""
    for format in formats_of(*kinds):
        pattern = rf".*\.({format.extensions})({COMPRESSED_SUFFIX})?"
        if format.extensions and re.fullmatch(pattern, name, re.IGNORECASE | re.DOTALL):
            return format
    return None
