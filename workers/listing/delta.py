"""Delta Lake tables. `deltalake` replays the log, and says which files a version has.

`deltalake` is given a local copy of the part of the log that the version needs. So the log is read
with the same credentials and retries as the data, and a later commit is not seen.
"""

import base64
import contextlib
import itertools
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable
from pyroaring import BitMap64  # noqa: F401  Its absence should show now, and not in a batch.

from shmloader.errors import DataError, SpecError
from shmloader.protocol.recipe import File
from shmloader.protocol.tables import Deletes, TableField, TableSchema
from shmloader.text import printable, shown

from ..formats.views import Unsupported, type_of, value_bytes
from ..schema.arrays import conform
from ..storage.files import Child, children, open_file
from .files import Search, map_paths, natural
from .tables import Snapshot, TableFile, reachable

_LOG = "_delta_log"

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|(\.[\w-]+))?\.(parquet|json)")
_STEP_BYTES = 16 << 20

#: Tables often declare the variant features without using them. A variant column is refused.
_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantShredding",
    "variantType",
}
_NEWEST_READER = 3
_KINDS = {
    "integer": "int",
    "timestamp": "timestamptz",
    "timestamp_ntz": "timestamp",
    "timestamp_nanos": "timestamptz_ns",
    "void": "unknown",
}
_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
_UUID_DIGITS = 20
_ABSOLUTE = re.compile(r"/|[a-z][a-z\d+]*:/")


def snapshot_of(folder: str, search: Search) -> Snapshot:
    with tempfile.TemporaryDirectory(prefix="shmloader-log-") as copy:
        version = _copy_log(folder, search.version, copy, search.storage)
        try:
            table = DeltaTable(copy, version=version)
            _check_protocol(table.protocol())
            metadata, fields = table.metadata(), json.loads(table.schema().to_json())["fields"]
            actions = pa.table(table.get_add_actions(flatten=False))
        except Unsupported:
            raise
        except Exception as error:
            raise ValueError(str(error).replace(f"{copy}/{_LOG}", _LOG).replace(copy, "")) from None
    mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
    if mode not in ("none", "name", "id"):
        raise Unsupported(f"column mapping by {printable(mode)}")
    keys = itertools.count()
    partitions = {name.casefold() for name in metadata.partition_columns}
    columns = tuple(
        _field(each, mode, keys, is_stored=each["name"].casefold() not in partitions)
        for each in fields
    )
    files = _files(folder, actions, [c for c in columns if c.name.casefold() in partitions])
    return Snapshot(f"version={version}", TableSchema(columns), files)


def _check_protocol(protocol: Any) -> None:
    if protocol.min_reader_version > _NEWEST_READER:
        raise Unsupported(f"reader version {protocol.min_reader_version}")
    for feature in protocol.reader_features or ():
        if feature.removesuffix("-preview") not in _FEATURES:
            raise Unsupported(f"the reader feature {printable(feature)}")


def _field(
    given: dict[str, Any], mode: str, keys: Iterator[int], *, is_stored: bool = True
) -> TableField:
    """A partition's value is the log's, even if the file holds such a column too."""
    name, kind = given["name"], given["type"]
    notes = given.get("metadata", {}) if mode != "none" else {}
    number = notes.get("delta.columnMapping.id") if mode == "id" and is_stored else None
    names = (notes.get("delta.columnMapping.physicalName", name),) if is_stored else ()
    if isinstance(kind, str):
        return TableField(name, _KINDS.get(kind, kind), next(keys), number, names)
    parts = [part for part in ("elementType", "keyType", "valueType") if part in kind]
    below = kind.get("fields") or [{"name": name, "type": kind[part]} for part in parts]
    children = tuple(_field(child, mode, keys) for child in below)
    return TableField(
        name, kind["type"].replace("array", "list"), next(keys), number, names, children
    )


def _files(folder: str, actions: Any, partitions: list[TableField]) -> list[TableFile]:
    """The snapshot's files in the order of their writing, which a checkpoint does not change."""
    if not actions.num_rows:
        return []
    values = []
    for field in partitions:
        struct = actions["partition"].combine_chunks()
        columns = dict(zip((f.name.casefold() for f in struct.type), struct.flatten(), strict=True))
        column = conform(columns[field.name.casefold()], type_of(field))
        values.append([(field.key, value) for value in value_bytes(column)])
    has_vectors = "deletion_vector" in actions.column_names
    vectors = actions["deletion_vector"].to_pylist() if has_vectors else [None] * len(actions)
    files = [
        TableFile(_located(folder, path), tuple(own), (_deletes(folder, vector),) if vector else ())
        for path, vector, *own in zip(actions["path"].to_pylist(), vectors, *values, strict=True)
    ]
    times = actions["modification_time"].to_pylist()
    order = sorted(zip(times, files, strict=True), key=lambda e: (e[0], natural(e[1].path)))
    return [file for _, file in order]


def _located(folder: str, uri: str) -> str:
    if _ABSOLUTE.match(uri):
        return reachable(re.sub(r"^file:/+", "/", unquote(uri)), folder)
    # The web's paths stay escaped, as they are in the log.
    return f"{folder}/{uri if folder.startswith('http') else unquote(uri)}"


def _deletes(folder: str, vector: dict[str, Any]) -> Deletes:
    kind, text = vector["storageType"], vector["pathOrInlineDv"]
    if kind == "i":
        return Deletes(inline=_from_z85(text)[: vector["sizeInBytes"]])
    if kind == "u":
        prefix, name = text[:-_UUID_DIGITS], uuid.UUID(bytes=_from_z85(text[-_UUID_DIGITS:]))
        text = f"{prefix}/deletion_vector_{name}.bin".lstrip("/")
    elif kind != "p":
        raise Unsupported(f"deletion vectors of the storage type {printable(kind)}")
    # The file's first byte is the version of its format.
    return Deletes(os.fsencode(_located(folder, text)), offset=vector["offset"] or 1)


def _from_z85(text: str) -> bytes:
    """`base64` has Z85 only from Python 3.13, but Ascii85 differs only in its alphabet."""
    return base64.a85decode(bytes(33 + _Z85.index(digit) for digit in text))


def _copy_log(table: str, version: int | None, target: str, storage: bytes) -> int:
    """Copies what a version needs of the log to `target`, and returns that version's number."""
    log, copy = f"{table}/{_LOG}", f"{target}/{_LOG}"
    found = [child for child in children(log, storage) if not child.is_folder]
    commits = {int(name[1]): child for child in found if (name := _COMMIT.fullmatch(child.name))}
    checkpoints = _whole_checkpoints(found)
    if not commits and not checkpoints:
        raise DataError(f"{shown(log)} holds no commit of a Delta Lake table; check the path")
    newest = max([*commits, *checkpoints])
    version = newest if version is None else version
    if not 0 <= version <= newest:
        raise SpecError(f"{shown(table)} has no version {version}; its newest is {newest}")
    start = max((number for number in checkpoints if number <= version), default=-1)
    if (gap := next((n for n in range(start + 1, version + 1) if n not in commits), -1)) >= 0:
        later = [number for number in checkpoints if number > version]
        remedy = f"read version {min(later)} or a later one" if later else "restore the log"
        raise DataError(
            f"Version {version} of {shown(table)} cannot be read, since commit {gap} is no longer "
            f"in its log; {remedy}"
        )
    checkpoint = checkpoints.get(start, [])
    needed = [commits[n] for n in range(max(start, 0), version + 1) if n in commits]
    _copy(log, [*checkpoint, *needed], copy, storage)
    if names := {name for child in checkpoint for name in _sidecars(f"{copy}/{child.name}")}:
        sidecars = [child for child in children(f"{log}/_sidecars", storage) if child.name in names]
        _copy(f"{log}/_sidecars", sidecars, f"{copy}/_sidecars", storage)
    for parent, _, copied in os.walk(copy):
        for file in copied:
            _replace_user_types(f"{parent}/{file}")
    return version


def _replace_user_types(path: str) -> None:
    """Replaces Spark's user-defined types, which `deltalake` refuses, by their `sqlType`."""

    def plain(schema: str) -> str:
        def stored(node: dict[str, Any]) -> Any:
            return node["sqlType"] if node.get("type") == "udt" and "sqlType" in node else node

        return json.dumps(json.loads(schema, object_hook=stored))

    if path.endswith(".json"):
        with open(path, "rb") as file:
            lines = file.readlines()
        indexes = [n for n, line in enumerate(lines) if b"sqlType" in line and b"metaData" in line]
        for place in indexes:
            if metadata := (action := json.loads(lines[place])).get("metaData"):
                metadata["schemaString"] = plain(metadata["schemaString"])
                lines[place] = json.dumps(action).encode() + b"\n"
        if indexes:
            with open(path, "wb") as changed:
                changed.writelines(lines)
        return

    with pq.ParquetFile(path) as checkpoint:
        columns = checkpoint.read(["metaData.schemaString"], use_threads=False).columns
        found = [value for column in columns for value in column.drop_null().to_pylist()]
        if not any("sqlType" in (value["schemaString"] or "") for value in found):
            return
        actions = checkpoint.read(use_threads=False)
    values = actions["metaData"].to_pylist()
    for value in filter(None, values):
        value["schemaString"] = plain(value["schemaString"])
    place = actions.schema.get_field_index("metaData")
    field = actions.field(place)
    pq.write_table(actions.set_column(place, field, pa.array(values, field.type)), path)


def _whole_checkpoints(found: list[Child]) -> dict[int, list[Child]]:
    """The parts of each complete checkpoint, by version. A writer may have stopped part way."""
    attempts: dict[tuple[int, int, str], list[Child]] = {}
    for child in found:
        if child.size and (name := _CHECKPOINT.fullmatch(child.name)):
            attempts.setdefault((int(name[1]), int(name[2] or 0), name[3] or ""), []).append(child)
    return {key[0]: parts for key, parts in attempts.items() if len(parts) == max(key[1], 1)}


def _sidecars(checkpoint: str) -> Iterator[str]:
    if checkpoint.endswith(".json"):
        with open(checkpoint, "rb") as lines:
            actions = [json.loads(line).get("sidecar") for line in lines if b'"sidecar"' in line]
    else:
        with pq.ParquetFile(checkpoint) as file:
            columns = file.read(["sidecar"], use_threads=False).columns
            actions = [action for column in columns for action in column.drop_null().to_pylist()]
    return (unquote(action["path"]).rpartition("/")[2] for action in actions if action)


def _copy(folder: str, files: list[Child], target: str, storage: bytes) -> None:
    by_path = {f"{folder}/{child.name}": child for child in files}

    def copy(path: str) -> None:
        child = by_path[path]
        handle = open_file(File(os.fsencode(path), child.size, child.stamp), storage)
        with contextlib.closing(handle), open(f"{target}/{child.name}", "wb") as file:
            for start in range(0, child.size, _STEP_BYTES):
                file.write(handle.read(start, min(_STEP_BYTES, child.size - start)))
            handle.verify()

    os.makedirs(target, exist_ok=True)
    map_paths(copy, by_path)
