"""Recognises tables with a log, whose files must not be read as plain ones."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from shmloader.errors import DataError
from shmloader.text import is_url, shown

from ..formats.sniff import may_be_shard
from ..storage.files import children
from .files import Found, Match, Search, is_web, marked, upwards

KINDS = {
    "delta": "a Delta Lake",
    "iceberg": "an Iceberg",
    "hudi": "a Hudi",
    "ducklake": "a DuckLake",
    "paimon": "a Paimon",
}
#: The formats whose logs can be read.
LOGGED = ("delta", "iceberg")
TABLE_FOLDERS = {"_delta_log": "delta", ".hoodie": "hudi"}
_UUID = r"[\da-f]{8}-[\da-f]{4}-[\da-f]{4}-[\da-f]{4}-[\da-f]{12}"
_HAS_UUID = re.compile(_UUID)
# These keep their log elsewhere, or under common names, but name their files in a way of their own.
_BY_NAME = {
    "ducklake": re.compile(rf"/ducklake-{_UUID}[\w-]*\.parquet$"),
    "paimon": re.compile(rf"/bucket-\d+/(data|changelog)-{_UUID}-\d+\.parquet$"),
}


class TableFound(DataError):
    """A walk has met a table. That is an error unless it is the very folder that was named."""

    folder = ""
    format = ""


def refuse_table(folder: str) -> None:
    for name, kind in TABLE_FOLDERS.items():
        if os.path.isdir(os.path.join(folder, name)):
            raise table_error(folder, kind)
    metadata = os.path.join(folder, "metadata")
    if os.path.isdir(metadata) and any(map(is_iceberg_metadata, os.listdir(metadata))):
        raise table_error(folder, "iceberg")


def is_iceberg_metadata(name: str) -> bool:
    return bool(re.fullmatch(r"(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?", name))


def names_iceberg_metadata(path: str) -> bool:
    """A file that is asked for by name need not be numbered."""
    return path.endswith((".metadata.json", ".metadata.json.gz"))


def table_error(folder: str, format: str) -> TableFound:
    plain = f"{shown(folder)}/**/*.parquet"
    error = TableFound(
        f"{shown(folder)} is {KINDS[format]} table, whose files also hold deleted and replaced "
        f"rows; {_remedy(format)}. To read them as plain files, use "
        f'Source({plain!r}, format="parquet")'
    )
    error.folder, error.format = folder, format
    return error


def _remedy(format: str) -> str:
    if format in LOGGED:
        return "name the table's own folder as the source, and choose its rows with a filter"
    return "export a snapshot to plain Parquet and read that"


def refuse_table_files(matches: Sequence[Match], search: Search) -> None:
    """Files that were picked out of a table lack the log that says which of their rows count."""
    files = [file for match in matches for file in match.shards if may_be_shard(file.name)]
    owners: dict[str, Found] = {}
    for match in matches:
        for folder, file in _possible_tables(match, search):
            owners.setdefault(folder, file)
    tables = [(f, TABLE_FOLDERS[name]) for f, name in marked(owners, TABLE_FOLDERS, search)]
    above_data = [folder for folder in owners if f"{folder}/data" in owners]
    for folder, name in marked(above_data, ["metadata"], search):
        with contextlib.suppress(DataError):
            logs = children(f"{folder}/{name}", search.storage)
            if any(is_iceberg_metadata(log.name) for log in logs):
                tables.append((folder, "iceberg"))
    found = [(owners[folder], folder, format) for folder, format in tables]
    for format, pattern in _BY_NAME.items():
        found += [(file, file.folder, format) for file in files if pattern.search(file.path)][:1]
    for file, folder, format in found:
        raise DataError(
            f"{shown(file.path)} belongs to {KINDS[format]} table, {shown(folder)}, whose files "
            f"also hold deleted and replaced rows; {_remedy(format)}. If these are plain files, "
            'say so with Source(..., format="parquet")'
        )


def _possible_tables(match: Match, search: Search) -> Iterator[tuple[str, Found]]:
    """Each folder that may be the table of one of the files.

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
