"""Tables whose log says which files and rows count: recognising them, and reading one version.

The files of such a table also hold deleted and replaced rows, so they must not be read as plain
ones. `delta.py` and `iceberg.py` each turn a log into a `Snapshot`; their libraries are imported
only when such a table is met. Other kinds of table are recognised, and refused.
"""

import contextlib
import functools
import gzip
import io
import json
import os
import pickle
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from shmloader.errors import DataError, ShmloaderError, SpecError
from shmloader.protocol.recipe import File
from shmloader.protocol.tables import Deletes, TableMetadata, TableSchema, packed
from shmloader.spec.formats import FORMATS, Kind, kind_of
from shmloader.text import is_url, printable, shown

from ..formats.identify import reader_of
from ..formats.sniff import may_be_shard
from ..formats.views import Unsupported, repeated, schema_of
from ..storage.files import Child, children, look_up, read_small
from .files import Found, Match, Search, is_web, map_paths, marked, upwards
from .splits import ALL, refuse_split_partitions

#: The format of a table's files. A `Source` that gives it says that they are plain files.
PLAIN = "parquet"
ICEBERG = "iceberg"
_TITLES = {
    "delta": "a Delta Lake table",
    ICEBERG: "an Iceberg table",
    "hudi": "a Hudi table",
    "ducklake": "a DuckLake table",
    "paimon": "a Paimon table",
}
_LOG_FOLDERS = {"_delta_log": "delta", ".hoodie": "hudi"}
_UUID = r"[\da-f]{8}-[\da-f]{4}-[\da-f]{4}-[\da-f]{4}-[\da-f]{12}"
_HAS_UUID = re.compile(_UUID)
# These keep their log elsewhere, or under common names, but name their files in a way of their own.
_BY_NAME = {
    "ducklake": re.compile(rf"/ducklake-{_UUID}[\w-]*\.parquet$"),
    "paimon": re.compile(rf"/bucket-\d+/(data|changelog)-{_UUID}-\d+\.parquet$"),
}

#: With this many files wanted in a remote folder, one listing of it takes fewer requests.
_LISTED_FROM = 8
_MESSAGE_CHARACTERS = 600
MOST_BYTES = 1 << 30
_ICEBERG_METADATA = re.compile(r"(?:v(\d+)|(\d+)-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?")


class TableFound(Exception):
    """A walk has met a table. That is an error unless it is the very folder that was named."""

    def __init__(self, folder: str, format: str) -> None:
        self.folder, self.format = folder, format

    def error(self) -> DataError:
        plain = f"{shown(self.folder)}/**/*.parquet"
        return DataError(
            f"{shown(self.folder)} is {_TITLES[self.format]}, {_why_not_plain(self.format)}. To "
            f'read them as plain files, use Source({plain!r}, format="{PLAIN}")'
        )


def is_logged(format: str | None) -> bool:
    """Whether it is a kind of table whose log can be read."""
    return format in FORMATS and FORMATS[format].kind is Kind.TABLE


def _why_not_plain(format: str) -> str:
    remedy = "export a snapshot to plain Parquet and read that"
    if is_logged(format):
        remedy = "name the table's own folder as the source, and choose its rows with a filter"
    return f"whose files also hold deleted and replaced rows; {remedy}"


def _tables_among(
    folders: Collection[str], with_data: Collection[str], search: Search
) -> Iterator[tuple[str, str]]:
    """Each folder that is a table, and its kind. Only those `with_data` may be Iceberg's."""
    for folder, name in marked(folders, _LOG_FOLDERS, search):
        yield folder, _LOG_FOLDERS[name]
    for folder, _ in marked(with_data, ["metadata"], search):
        with contextlib.suppress(DataError):
            if numbered_metadata(folder, search.storage):
                yield folder, ICEBERG


def stop_at_tables(folders: list[str], search: Search) -> None:
    for folder, format in _tables_among(folders, folders, search):
        raise TableFound(folder, format)


def refuse_table_files(matches: Sequence[Match], search: Search) -> None:
    """Files that were picked out of a table lack the log that says which of their rows count."""
    if search.format == PLAIN or kind_of(search.format) not in (None, Kind.IN_PLACE):
        return
    owners: dict[str, Found] = {}
    for match in matches:
        for folder, file in _possible_tables(match, search):
            owners.setdefault(folder, file)
    with_data = [folder for folder in owners if f"{folder}/data" in owners]
    found = [(owners[t], t, format) for t, format in _tables_among(owners, with_data, search)]
    files = [file for match in matches for file in match.shards if may_be_shard(file.name)]
    for format, pattern in _BY_NAME.items():
        found += [(file, file.folder, format) for file in files if pattern.search(file.path)][:1]
    for file, folder, format in found:
        raise DataError(
            f"{shown(file.path)} belongs to {_TITLES[format]}, {shown(folder)}, "
            f"{_why_not_plain(format)}. If these are plain files, say so with "
            f'Source(..., format="{PLAIN}")'
        )


def _possible_tables(match: Match, search: Search) -> Iterator[tuple[str, Found]]:
    """Each folder that may be the table of one of the files, with such a file.

    A table's file lies below its partitions and `data/`. One that lies deeper has a UUID in its
    name.
    """
    files = {file.folder: file for file in match.shards if may_be_shard(file.name)}
    for folder, file in files.items():
        if is_web(folder) and folder not in search.markers:
            continue
        places = [folder]
        if not is_url(folder) and (not match.is_named or os.path.islink(file.path)):
            places.append(os.path.dirname(os.path.realpath(file.path)))
        is_deep = _HAS_UUID.search(file.name)
        for above in map(upwards, dict.fromkeys(places)):
            for table in above:
                if is_web(table) and table not in search.markers:
                    break
                name = table.rpartition("/")[2]
                # A partition is hardly a table, so no request is spent on it.
                if "=" not in name or not is_url(table) or table in search.markers:
                    yield table, file
                if "=" not in name and name != "data" and not is_deep:
                    break


class TableFile(NamedTuple):
    """A table's data file. Its `deletes` have paths, but no sizes or stamps yet."""

    path: str
    values: tuple[tuple[int, bytes | None], ...]
    deletes: tuple[Deletes, ...]


class Snapshot(NamedTuple):
    """`pin` is what makes a `Source` read this version again."""

    pin: str
    schema: TableSchema
    files: list[TableFile]


def table_match(path: str, format: str, search: Search) -> Match:
    """The files of one version, as its log names them."""
    if search.split not in (None, ALL):
        raise SpecError(
            f"{shown(path)} is {_TITLES[format]}, which has no splits; choose its rows with a "
            f"filter, as in Source(..., filter=[('split', '=', {search.split!r})])"
        )
    if search.config is not None:
        raise SpecError(
            f"{shown(path)} is {_TITLES[format]}, which has no configs; leave config out"
        )
    snapshot = _snapshot(path, format, search)
    if not snapshot.files:
        raise DataError(
            f"{shown(path)} is {_TITLES[format]} that has no rows at {snapshot.pin}; write "
            "some, or give Source(..., version=...) a version that has"
        )
    files = _files_of(path, snapshot, search)
    return Match(path, [], is_named=False, logged=files, pin=snapshot.pin)


def _snapshot(path: str, format: str, search: Search) -> Snapshot:
    table = f"{shown(path)} is {_TITLES[format]}"
    try:
        snapshot_of = reader_of(format)
    except ImportError as error:
        raise DataError(
            f"{table}, and reading it needs a package that is not installed ({error}); "
            f"run: pip install 'shmloader[{format}]'"
        ) from None
    try:
        snapshot: Snapshot = snapshot_of(path, search)
        schema_of(snapshot.schema.fields)
    except Unsupported as error:
        raise DataError(
            f"{table} that uses {error}, which shmloader does not support; rewrite the table "
            "without that, or export a snapshot to plain Parquet"
        ) from None
    except (ShmloaderError, MemoryError):
        raise
    except Exception as error:  # The libraries raise errors of every kind for a damaged log.
        cause = printable(" ".join(str(error).split()))[:_MESSAGE_CHARACTERS]
        raise DataError(
            f"{table} whose log cannot be read ({cause or type(error).__name__}); repair it, read "
            "an earlier version, or export a snapshot to plain Parquet"
        ) from None
    return snapshot


def _files_of(table: str, snapshot: Snapshot, search: Search) -> list[File]:
    """The files that may pass the filter, each with what the log says about it."""
    logged = _possible(snapshot, search.filter) if search.filter else snapshot.files
    paths = [file.path for file in logged]
    paths += [os.fsdecode(d.path) for file in logged for d in file.deletes if d.path]
    found, schema = _looked_up(paths, search.storage), packed(snapshot.schema)

    def existing(path: str) -> Child:
        if (child := found.get(path)) is None or child.is_folder:
            raise DataError(
                f"{shown(path)} is in its table's log at {snapshot.pin}, but is missing; restore "
                "it, or read a version whose files have not been cleaned up"
            )
        return child

    def stamped(deletes: Deletes) -> Deletes:
        child = existing(os.fsdecode(deletes.path)) if deletes.path else None
        return replace(deletes, size=child.size, stamp=child.stamp) if child else deletes

    refuse_split_partitions(_text_partitions(snapshot.schema, logged), table, search)
    files = []
    for path, values, deletes in logged:
        child, metadata = (
            existing(path),
            TableMetadata(schema, values, tuple(map(stamped, deletes))),
        )
        files.append(File(os.fsencode(path), child.size, child.stamp, table_metadata=metadata))
    return files


def reachable(path: str, table: str) -> str:
    """Raises if a log's path would send a remote table's credentials to other storage."""
    path = "s3" + path[3:] if path.startswith(("s3a://", "s3n://")) else path
    if is_url(table):
        scheme, _, host = table.replace("s3a://", "s3://", 1).split("/")[:3]
        if not path.startswith(f"{scheme}//{host}/" if "http" in scheme else f"{scheme}//"):
            raise Unsupported(f"a file in other storage than its own ({shown(path)})")
    return path


def _possible(snapshot: Snapshot, pickled: bytes) -> list[TableFile]:
    from shmloader.protocol.expressions import terms_of

    from ..schema.filters import FAULTS, Range, columns_read, expression_of, may_pass

    given, schema = pickle.loads(pickled), schema_of(snapshot.schema.fields)
    names = {field.key: field.name for field in snapshot.schema.fields}
    types = dict(zip(schema.names, schema.types, strict=True))
    try:
        terms = terms_of(expression_of(given, columns_read(given, types.__getitem__, {})))
    except (SpecError, KeyError, *FAULTS):
        return snapshot.files  # If the filter is at fault, resolving it will say how.

    @functools.cache
    def may_match(values: tuple[tuple[int, bytes | None], ...]) -> bool:
        ranges = {
            names[key]: Range(repeated(value, types[names[key]], 2), value is None)
            for key, value in values
            if key in names
        }
        return may_pass(terms, ranges)

    # One file stays in any case, for the columns.
    return [file for file in snapshot.files if may_match(file.values)] or snapshot.files[:1]


def _text_partitions(schema: TableSchema, files: list[TableFile]) -> Iterable[tuple[str, Any]]:
    names = {field.key: field.name for field in schema.fields if field.kind == "string"}
    pairs = {pair for file in files for pair in file.values}
    return [(names[k], v.decode(errors="replace")) for k, v in pairs if k in names and v]


def _looked_up(paths: list[str], storage: bytes) -> dict[str, Child | None]:
    by_folder: dict[str, list[str]] = {}
    for path in dict.fromkeys(paths):
        by_folder.setdefault(path.rpartition("/")[0], []).append(path)

    def listed(folder: str) -> list[Child]:
        try:
            return children(folder, storage)
        except DataError:
            return []  # Its files may be readable all the same.

    full = [f for f, held in by_folder.items() if is_url(f) and len(held) >= _LISTED_FROM]
    found: dict[str, Child | None] = {
        f"{folder}/{child.name}": child
        for folder, held in zip(full, map_paths(listed, full), strict=True)
        for child in held
    }
    rest = [path for held in by_folder.values() for path in held if path not in found]
    found.update(zip(rest, map_paths(lambda path: look_up(path, storage), rest), strict=True))
    return found


def names_iceberg_metadata(path: str) -> bool:
    """Whether the path is an Iceberg metadata file, which need not be numbered."""
    return path.endswith((".metadata.json", ".metadata.json.gz"))


def metadata_number(name: str) -> int | None:
    found = _ICEBERG_METADATA.fullmatch(name)
    return int(found[1] or found[2]) if found else None


def numbered_metadata(table: str, storage: bytes) -> dict[int, list[str]]:
    """The paths of an Iceberg table's metadata files, by their numbers."""
    numbered: dict[int, list[str]] = {}
    for child in children(f"{table}/metadata", storage):
        if (number := metadata_number(child.name)) is not None:
            numbered.setdefault(number, []).append(f"{table}/metadata/{child.name}")
    return numbered


def parsed_metadata(content: bytes) -> Any:
    if content.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MOST_BYTES)
    return json.loads(content)


def of_several_tables(numbered: dict[int, list[str]], storage: bytes) -> list[str]:
    """Two metadata files that belong to different tables, if there are any.

    A table's files have consecutive numbers. So a second table's show at an end of a run of
    numbers, or where a number is used twice, and only those files are read.
    """
    paths = [
        path
        for number, twins in sorted(numbered.items(), reverse=True)
        if len(twins) > 1 or number - 1 not in numbered or number + 1 not in numbered
        for path in twins
    ]
    firsts: dict[str, str] = {}
    for path in paths if len(paths) > 1 else ():
        try:
            metadata = parsed_metadata(read_small(path, storage, MOST_BYTES) or b"")
            firsts.setdefault(str(metadata["table-uuid"]), path)
        except (ValueError, LookupError, TypeError, OSError, EOFError, zlib.error):
            continue  # A commit that failed may have left half a file.
        if len(firsts) > 1:
            return list(firsts.values())
    return []
