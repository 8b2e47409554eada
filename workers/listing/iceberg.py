"""Iceberg tables. `pyiceberg` parses the metadata and the manifests, which our storage fetches."""

import io
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

import pyarrow as pa
from pyiceberg import manifest as manifests
from pyiceberg.avro.file import AvroFile
from pyiceberg.table.delete_file_index import DeleteFileIndex
from pyiceberg.table.metadata import TableMetadataUtil

from shmloader.errors import DataError, SpecError
from shmloader.protocol.tables import Deletes, TableField, TableSchema
from shmloader.text import is_url, printable, quoted, shown

from ..formats.views import Unsupported, all_fields, type_of, value_bytes
from ..storage.files import children, look_up, read_small
from .files import Search, is_web, map_paths, natural, some
from .tables import (
    MOST_BYTES,
    Snapshot,
    TableFile,
    metadata_number,
    names_iceberg_metadata,
    numbered_metadata,
    of_several_tables,
    parsed_metadata,
    reachable,
)

_NEWEST_FORMAT = 3
_HINT = "version-hint.text"
_SUFFIXES = (".metadata.json", ".gz.metadata.json", ".metadata.json.gz")
#: Indexes of the fields that `pyiceberg` does not name, in a data file's record of format 3.
_REFERENCED_FILE, _CONTENT_OFFSET = 17, 18


class _Fetched(NamedTuple):
    """As much of an `InputFile` as `pyiceberg` needs to read Avro."""

    content: bytes

    def open(self) -> io.BytesIO:
        return io.BytesIO(self.content)


def snapshot_of(path: str, search: Search) -> Snapshot:
    path = path if names_iceberg_metadata(path) else _current_metadata(path, search)
    metadata = _metadata(_fetch(path, search.storage))
    snapshot, schema = metadata.current_snapshot(), metadata.schema()
    if search.version is not None and not (snapshot := metadata.snapshot_by_id(search.version)):
        known = ", ".join(str(each.snapshot_id) for each in metadata.snapshots[-3:]) or "none"
        raise SpecError(
            f"{shown(path)} has no snapshot {search.version}, which may have expired; its newest "
            f"are {known}"
        )
    if snapshot is None:
        return Snapshot("its start", TableSchema(()), [])
    pin, then = f"version={snapshot.snapshot_id}", metadata.schema_by_id(snapshot.schema_id)
    if search.version is not None:
        schema = then or schema
    elif then is not None and then.schema_id != schema.schema_id:
        pin += f" (with the same columns: the file {path.rpartition('/')[2]})"
    mapping = metadata.properties.get("schema.name-mapping.default")
    names = dict(_mapped_names(json.loads(mapping or "[]")))
    fields = tuple(_field(field, names) for field in schema.fields)
    locate = _Locator(path, metadata.location, snapshot.manifest_list, search.storage)
    entries = _entries(snapshot.manifest_list, locate, search.storage)
    files = _files(entries, metadata.specs(), fields, locate)
    return Snapshot(pin, TableSchema(fields), files)


def _current_metadata(table: str, search: Search) -> str:
    """Without the table's catalog, only the names of its metadata files and a hint can tell."""
    folder = f"{table}/metadata"
    numbered = numbered_metadata(table, search.storage)
    if several := of_several_tables(numbered, search.storage):
        raise DataError(
            f"{some(several)} are the metadata of different tables, as when one is dropped and "
            "made again, so only the catalog knows which is current; name that file, its "
            "metadata_location, as the source. To read the data files of both as plain files, use "
            f'Source({shown(table)!r}, format="parquet")'
        )
    names = [child.name for child in children(folder, search.storage)]
    if _HINT in names:
        hint = (read_small(f"{folder}/{_HINT}", search.storage) or b"").decode("utf-8-sig").strip()
        meant = [hint, *(f"{v}{hint}{suffix}" for v in ("v", "") for suffix in _SUFFIXES)]
        if (name := next((name for name in meant if name in names), "")) == "":
            raise DataError(
                f"{shown(folder)}/{_HINT} names no metadata file that is there; correct it, or "
                "name the metadata file as the source"
            )
        if (number := metadata_number(name)) is None or (newest := max(numbered)) == number:
            return f"{folder}/{name}"
        # Writing v<N> is itself the commit, and the hint may lag. Under other names it is not.
        if not name.startswith("v") or len(numbered[newest]) > 1:
            raise DataError(
                f"{shown(folder)}/{_HINT} names {shown(name)}, but {some(numbered[newest])} is "
                "newer; name the metadata file that you mean as the source"
            )
    if not numbered:
        raise DataError(f"{shown(folder)} holds no metadata of an Iceberg table; check the path")
    # A failed commit repeats the newest number, and a table that was made anew repeats the first.
    for number in (max(numbered), 0):
        if len(twins := numbered.get(number, [])) > 1:
            raise DataError(
                f"{some(twins)} have the same number, so only the table's catalog knows which "
                "metadata is current; name that file, its metadata_location, as the source"
            )
    return numbered[max(numbered)][0]


def _fetch(path: str, storage: bytes) -> bytes:
    if (content := read_small(path, storage, MOST_BYTES)) is None:
        raise DataError(
            f"{shown(path)} is part of an Iceberg table's log, but is missing; restore it, or read "
            "a snapshot that has not expired"
        )
    return content


def _metadata(content: bytes) -> Any:
    given = parsed_metadata(content)
    if given.get("format-version", 1) > _NEWEST_FORMAT:
        raise Unsupported(f"format version {given['format-version']}")
    if given.get("encryption-keys"):
        raise Unsupported("encryption")
    return TableMetadataUtil.parse_obj(given)


def _mapped_names(mapping: list[dict[str, Any]]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """The names that each field has in files that were not written for the table."""
    for entry in mapping:
        if "field-id" in entry:
            yield entry["field-id"], tuple(entry["names"])
        yield from _mapped_names(entry.get("fields") or [])


def _field(given: Any, names: dict[int, tuple[str, ...]]) -> TableField:
    kind, number = given.field_type, given.field_id
    if kind.is_primitive:
        name, below = str(kind), list[Any]()
    else:
        parts = ("element_field", "key_field", "value_field")
        name = kind.type
        below = getattr(kind, "fields", [getattr(kind, p) for p in parts if hasattr(kind, p)])
    children = tuple(_field(child, names) for child in below)
    field = TableField(given.name, name, number, number, names.get(number, ()), children)
    if given.initial_default is None:
        return field
    if children:
        raise Unsupported(f"a default value for the nested field {quoted(given.name)}")
    default = _as_bytes(given.initial_default, field)
    return TableField(field.name, name, number, number, field.names, (), default)


def _as_bytes(value: Any, field: TableField) -> bytes | None:
    if field.kind == "uuid" and value is not None:
        return value if isinstance(value, bytes) else uuid.UUID(str(value)).bytes
    return value_bytes(pa.array([value], type_of(field)))[0]


def _entries(manifest_list: str, locate: Callable[[str], str], storage: bytes) -> list[Any]:
    """The snapshot's manifest entries, read as format 3, which has deletion vectors."""
    listing = _Fetched(_fetch(locate(manifest_list), storage))
    by_path = {locate(m.manifest_path): m for m in manifests.read_manifest_list(listing)}

    def live(path: str) -> list[Any]:
        manifest = by_path[path]
        reader = AvroFile(
            _Fetched(_fetch(path, storage)),
            manifests.MANIFEST_ENTRY_SCHEMAS[_NEWEST_FORMAT],
            read_types={-1: manifests.ManifestEntry, 2: manifests.DataFile},
            read_enums={101: manifests.FileFormat, 134: manifests.DataFileContent},
        )
        with reader:
            found = [e for e in reader if e.status != manifests.ManifestEntryStatus.DELETED]
        for entry in found:
            entry.data_file.spec_id = manifest.partition_spec_id
            if entry.sequence_number is None:
                entry.sequence_number = manifest.sequence_number or 0
        return found

    return [entry for found in map_paths(live, by_path) for entry in found]


def _files(
    entries: list[Any], specs: Any, fields: tuple[TableField, ...], locate: Callable[[str], str]
) -> list[TableFile]:
    """The data files with their deletes, in the order of their commits."""
    data, listed, vectors = [], DeleteFileIndex(), dict[str, list[Deletes]]()
    for entry in entries:
        file = entry.data_file
        format = manifests.FileFormat(file.file_format).name
        if file.content == manifests.DataFileContent.EQUALITY_DELETES:
            raise Unsupported("equality deletes")
        if file.key_metadata:
            raise Unsupported("encryption")
        if format == "PUFFIN":
            vector = Deletes(os.fsencode(locate(file.file_path)), offset=file[_CONTENT_OFFSET])
            vectors.setdefault(file[_REFERENCED_FILE], []).append(vector)
        elif format != "PARQUET":
            raise Unsupported(f"{printable(format)} files")
        elif file.content == manifests.DataFileContent.DATA:
            data.append(entry)
        else:
            listed.add_delete_file(entry, file.partition)
    by_id = {field.id: field for field in all_fields(fields)}
    files = []
    for entry in sorted(data, key=lambda e: (e.sequence_number, natural(e.data_file.file_path))):
        file, path = entry.data_file, entry.data_file.file_path
        values = tuple(
            (part.source_id, _as_bytes(file.partition[index], by_id[part.source_id]))
            for index, part in enumerate(specs[file.spec_id].fields)
            if str(part.transform) == "identity" and part.source_id in by_id
        )
        lists = listed.for_data_file(entry.sequence_number, file, file.partition)
        paths = sorted(locate(each.file_path) for each in lists)
        deletes = vectors.get(path) or [Deletes(os.fsencode(p), about=path) for p in paths]
        files.append(TableFile(locate(path), values, tuple(deletes)))
    return files


class _Locator:
    """Maps a log's absolute paths, which go stale when a table is moved, to the present ones."""

    def __init__(self, metadata: str, location: str, first: str, storage: bytes) -> None:
        """`first` is a path from the log, which shows whether the table has moved."""
        self._metadata = metadata
        self._root = metadata.rpartition("/")[0].rpartition("/")[0]
        written = (location, first.rpartition("/metadata/")[0])
        self._written = [f"{_plain(path).rstrip('/')}/" for path in written if path]
        is_in_place = self(first) == _plain(first)
        if is_in_place or (_is_absolute(_plain(first)) and look_up(self(first), storage) is None):
            self._written = []

    def __call__(self, path: str) -> str:
        plain = _plain(path)
        if start := next((start for start in self._written if plain.startswith(start)), ""):
            plain = plain.removeprefix(start)
        elif _is_absolute(plain):
            return reachable(plain, self._metadata)
        return f"{self._root}/{quote(plain, safe='/=') if is_web(self._root) else plain}"


def _plain(path: str) -> str:
    return re.sub(r"^s3[an]:", "s3:", re.sub(r"^file:/+", "/", path)).removeprefix("./")


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or is_url(path)
