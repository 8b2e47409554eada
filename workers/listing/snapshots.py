"""One version of a table, as its log tells it."""

import functools
import gzip
import importlib
import io
import json
import os
import pickle
import re
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from shmloader.errors import DataError, ShmloaderError, SpecError
from shmloader.protocol.recipe import File
from shmloader.protocol.tables import Deletes, TableMetadata, TableSchema, packed
from shmloader.text import is_url, printable, shown

from ..schema.tables import Unsupported, repeated, schema_of
from ..storage.files import Child, children, look_up, read_small
from .files import Match, Search, each, is_web, some
from .splits import ALL, refuse_split_partitions
from .tables import KINDS, is_iceberg_metadata

# MERGED:
# One version of a table as its log tells it, and the way from that to files that can be read.


#: With this many files wanted in a remote folder, one listing of it takes fewer requests.
_LISTED_FROM = 8


class Logged(NamedTuple):
    """A data file. Its `deletes` have paths, but as yet no sizes or stamps."""

    path: str
    values: tuple[tuple[int, bytes | None], ...]
    deletes: tuple[Deletes, ...]


class Snapshot(NamedTuple):
    """`pin` is what makes a `Source` read this version again."""

    pin: str
    schema: TableSchema
    files: list[Logged]


def files_of(table: str, snapshot: Snapshot, search: Search) -> list[File]:
    """Those that the filter leaves a chance, each with its overlay."""
    logged = _possible(snapshot, search.filter) if search.filter else snapshot.files
    paths = [file.path for file in logged]
    paths += [os.fsdecode(d.path) for file in logged for d in file.deletes if d.path]
    found, schema = _looked_up(paths, search.storage), packed(snapshot.schema)

    def there(path: str) -> Child:
        if (child := found.get(path)) is None or child.is_folder:
            raise DataError(
                f"{shown(path)} is in its table's log at {snapshot.pin}, but is missing; restore "
                "it, or read a version whose files have not been cleaned up"
            )
        return child

    def stamped(deletes: Deletes) -> Deletes:
        child = there(os.fsdecode(deletes.path)) if deletes.path else None
        return replace(deletes, size=child.size, stamp=child.stamp) if child else deletes

    refuse_split_partitions(_text_partitions(snapshot.schema, logged), table, search)
    return [
        File(os.fsencode(path), child.size, child.stamp, table_metadata=table_metadata)
        for path, values, deletes in logged
        for child in [there(path)]
        for table_metadata in [TableMetadata(schema, values, tuple(map(stamped, deletes)))]
    ]


def reachable(path: str, table: str) -> str:
    """A log comes from others, and must not lead a remote table's credentials elsewhere."""
    path = "s3" + path[3:] if path.startswith(("s3a://", "s3n://")) else path
    if is_url(table):
        scheme, _, host = table.replace("s3a://", "s3://", 1).split("/")[:3]
        if not path.startswith(f"{scheme}//{host}/" if "http" in scheme else f"{scheme}//"):
            raise Unsupported(f"a file in other storage than its own ({shown(path)})")
    return path


def _possible(snapshot: Snapshot, pickled: bytes) -> list[Logged]:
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
    def has_a_chance(values: tuple[tuple[int, bytes | None], ...]) -> bool:
        ranges = {
            names[key]: Range(repeated(value, types[names[key]], 2), value is None)
            for key, value in values
            if key in names
        }
        return may_pass(terms, ranges)

    # One file stays in any case, for the columns.
    return [file for file in snapshot.files if has_a_chance(file.values)] or snapshot.files[:1]


def _text_partitions(schema: TableSchema, files: list[Logged]) -> Iterable[tuple[str, Any]]:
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
        for folder, held in zip(full, each(listed, full), strict=True)
        for child in held
    }
    rest = [path for held in by_folder.values() for path in held if path not in found]
    return found | dict(zip(rest, each(lambda path: look_up(path, storage), rest), strict=True))


# MERGED:
# Reads a table through its log. Each kind's library is imported only when one is met.


_MESSAGE_CHARACTERS = 600


def table_match(path: str, format: str, search: Search) -> Match:
    """`format` is the name of the module that reads the log, and of its extra."""
    if search.split not in (None, ALL):
        raise SpecError(
            f"{shown(path)} is {KINDS[format]} table, which has no splits; choose its rows with a "
            f"filter, as in Source(..., filter=[('split', '=', {search.split!r})])"
        )
    if search.config is not None:
        raise SpecError(
            f"{shown(path)} is {KINDS[format]} table, which has no configs; leave config out"
        )
    snapshot = _snapshot(path, format, search)
    if not snapshot.files:
        raise DataError(
            f"{shown(path)} is {KINDS[format]} table that has no rows at {snapshot.pin}; write "
            "some, or give Source(..., version=...) a version that has"
        )
    files = files_of(path, snapshot, search)
    return Match(path, [], is_named=False, logged=files, pin=snapshot.pin)


def _snapshot(path: str, format: str, search: Search) -> Snapshot:
    table = f"{shown(path)} is {KINDS[format]} table"
    try:
        reader = importlib.import_module(f".{format}", __package__)
    except ImportError as error:
        raise DataError(
            f"{table}, and reading it needs a package that is not installed ({error}); "
            f"run: pip install 'shmloader[{format}]'"
        ) from None
    try:
        snapshot: Snapshot = reader.snapshot_of(path, search)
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


# MERGED:
# An Iceberg table without its catalog: which metadata file is current, and where its files lie.


MOST_BYTES = 1 << 30
_HINT = "version-hint.text"
_SUFFIXES = (".metadata.json", ".gz.metadata.json", ".metadata.json.gz")
_NUMBER = re.compile(r"v?(\d+)")


def current_metadata(table: str, search: Search) -> str:
    folder = f"{table}/metadata"
    names = [child.name for child in children(folder, search.storage)]
    numbered = _numbered(folder, names)
    if several := _of_several_tables(numbered, search.storage):
        raise DataError(
            f"{some(several)} are the metadata of different tables, as when one is dropped and "
            "made again, so only the catalog knows which is current; name that file, its "
            "metadata_location, as the source. To read the data files of both as plain files, use "
            f'Source({shown(table)!r}, format="parquet")'
        )
    if _HINT in names:
        hint = (read_small(f"{folder}/{_HINT}", search.storage) or b"").decode("utf-8-sig").strip()
        meant = [hint, *(f"{v}{hint}{suffix}" for v in ("v", "") for suffix in _SUFFIXES)]
        if (name := next((name for name in meant if name in names), "")) == "":
            raise DataError(
                f"{shown(folder)}/{_HINT} names no metadata file that is there; correct it, or "
                "name the metadata file as the source"
            )
        if not is_iceberg_metadata(name) or (newest := max(numbered)) == _number(name):
            return f"{folder}/{name}"
        # Writing v<N> is itself the commit, and the hint may lag. Under other names it is not.
        if not name.startswith("v") or len(numbered[newest]) > 1:
            raise DataError(
                f"{shown(folder)}/{_HINT} names {shown(name)}, but {some(numbered[newest])} is "
                "newer; name the metadata file that you mean as the source"
            )
    if not numbered:
        raise DataError(f"{shown(folder)} holds no metadata of an Iceberg table; check the path")
    # A commit that failed leaves a twin of the newest, and a table made anew one of the first.
    for number in (max(numbered), 0):
        if len(twins := numbered.get(number, [])) > 1:
            raise DataError(
                f"{some(twins)} have the same number, so only the table's catalog knows which "
                "metadata is current; name that file, its metadata_location, as the source"
            )
    return numbered[max(numbered)][0]


def holds_several_tables(table: str, storage: bytes) -> bool:
    names = [child.name for child in children(f"{table}/metadata", storage)]
    return bool(_of_several_tables(_numbered(f"{table}/metadata", names), storage))


def parsed_metadata(content: bytes) -> Any:
    if content.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MOST_BYTES)
    return json.loads(content)


def _numbered(folder: str, names: list[str]) -> dict[int, list[str]]:
    numbered: dict[int, list[str]] = {}
    for name in filter(is_iceberg_metadata, names):
        numbered.setdefault(_number(name), []).append(f"{folder}/{name}")
    return numbered


def _of_several_tables(numbered: dict[int, list[str]], storage: bytes) -> list[str]:
    """Two metadata files that belong to different tables, if there are such.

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


def _number(name: str) -> int:
    found = _NUMBER.match(name)
    assert found is not None
    return int(found[1])


class Places:
    """A log holds whole paths, which go stale when a table is copied or mounted elsewhere."""

    def __init__(self, metadata: str, location: str, first: str, storage: bytes) -> None:
        """`first` is a path in the log, by which to tell whether the table lies around it."""
        self._metadata = metadata
        self._root = metadata.rpartition("/")[0].rpartition("/")[0]
        written = (location, first.rpartition("/metadata/")[0])
        self._written = [f"{_plain(path).rstrip('/')}/" for path in written if path]
        is_in_place = self(first) == _plain(first)
        if is_in_place or (_is_whole(_plain(first)) and look_up(self(first), storage) is None):
            self._written = []

    def __call__(self, path: str) -> str:
        plain = _plain(path)
        if start := next((start for start in self._written if plain.startswith(start)), ""):
            plain = plain.removeprefix(start)
        elif _is_whole(plain):
            return reachable(plain, self._metadata)
        return f"{self._root}/{quote(plain, safe='/=') if is_web(self._root) else plain}"


def _plain(path: str) -> str:
    return re.sub(r"^s3[an]:", "s3:", re.sub(r"^file:/+", "/", path)).removeprefix("./")


def _is_whole(path: str) -> bool:
    return path.startswith("/") or is_url(path)
