"""From a source's paths to its files, in natural order, each with its Hive partition."""

import fnmatch
import glob
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from shmloader.errors import DataError, SpecError
from shmloader.ipc.queries import Listing
from shmloader.ipc.recipe import File
from shmloader.text import is_url, redact, shown, suggest

from .storage import open_file, stamp_of

MAX_DEPTH = 64
_NEW_NANOSECONDS = 5 * 10**9
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DIGITS = re.compile(r"([0-9]{1,1000})")
_TABLE_FOLDERS = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi"}

_T = TypeVar("_T")


class Found(NamedTuple):
    """A file, and the folder above which no name counts."""

    path: str
    size: int
    stamp: str
    root: str


def list_files(paths: Sequence[str], folder: str, storage: bytes) -> Listing:
    found: list[Found] = []
    named: list[int] = []
    warnings: list[str] = []
    for given in paths:
        path = unquote(given[len("file://") :]) if given.startswith("file://") else given
        files = _remote(path, storage) if is_url(path) else _local(path, folder)
        if isinstance(files, Found):
            named.append(len(found))
            found.append(files)
        else:
            files.sort(key=lambda file: (_natural(file.path), file.path))
            found += _as_saved(files, storage, warnings)
    values = [_partition(file) for file in found]
    types = _partition_types(values)
    typed = [
        tuple((k, int(v) if v is not None and types[k] == "int64" else v) for k, v in each.items())
        for each in values
    ]
    listed = [
        File(os.fsencode(file.path), file.size, file.stamp, partition)
        for file, partition in zip(found, typed, strict=True)
    ]
    return Listing(listed, named, types, warnings)


def _local(given: str, folder: str) -> Found | list[Found]:
    relative = os.path.expanduser(given)
    path = os.path.join(folder, relative)
    # Past a symbolic link, ".." is not the textual parent.
    path = os.path.realpath(path) if ".." in path.split("/") else os.path.normpath(path)
    try:
        if os.path.lexists(path):
            status = os.stat(path)
            if not stat.S_ISDIR(status.st_mode):
                return _file(path, status, os.path.dirname(path))
            _refuse_tables_above(path)
            return list(_walk(path, path, ()))
        if glob.escape(relative) == relative:
            raise SpecError(f"{shown(path)} does not exist; {_near(path)}")
        root = os.path.normpath(os.path.join(folder, _fixed_part(relative)))
        files: dict[str, Found] = {}
        for name in glob.iglob(relative, root_dir=folder, recursive=True):
            match = os.path.normpath(os.path.join(folder, name))
            if _hidden_by_wildcard(os.path.relpath(match, root), relative):
                continue
            if os.path.isdir(match):
                files.update((file.path, file) for file in _walk(match, root, ()))
            else:
                files[match] = _file(match, os.stat(match), root)
        for parent in {os.path.dirname(name) for name in files}:
            _refuse_tables_above(parent)
    except OSError as error:
        raise DataError(
            f"{shown(os.fsdecode(error.filename or path))} cannot be listed ({error.strerror}); "
            "check its permissions, and that it is no broken link"
        ) from None
    if not files:
        raise SpecError(f"No file matches {shown(path)}; check the pattern and the working folder")
    return list(files.values())


def _file(path: str, status: os.stat_result, root: str) -> Found:
    if not stat.S_ISREG(status.st_mode):
        raise SpecError(f"{shown(path)} is a pipe, socket or device; name a regular file")
    return Found(path, status.st_size, stamp_of(status), root)


def _walk(folder: str, root: str, above: tuple[tuple[int, int], ...]) -> Iterator[Found]:
    status = os.stat(folder)
    if (identity := (status.st_dev, status.st_ino)) in above:
        return  # A link back to a folder that is being read already.
    if len(above) >= MAX_DEPTH:
        raise DataError(f"{shown(folder)} is over {MAX_DEPTH} folders deep; name a folder below")
    _refuse_table(folder)
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(("_", "."))]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, root, (*above, identity))
        elif stat.S_ISREG((status := entry.stat()).st_mode):
            yield _file(entry.path, status, root)


def _refuse_tables_above(folder: str) -> None:
    """A partition or the data folder of a table holds its deleted rows too."""
    _refuse_table(folder)
    while "=" in (name := os.path.basename(folder)) or name == "data":
        _refuse_table(folder := os.path.dirname(folder))


def _refuse_table(folder: str) -> None:
    for name, kind in _TABLE_FOLDERS.items():
        if os.path.isdir(os.path.join(folder, name)):
            raise _table_error(folder, kind)
    metadata = os.path.join(folder, "metadata")
    if os.path.isdir(metadata) and any(map(_is_iceberg_metadata, os.listdir(metadata))):
        raise _table_error(folder, "an Iceberg")


def _is_iceberg_metadata(name: str) -> bool:
    return bool(re.fullmatch(r"(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?", name))


def _table_error(folder: str, kind: str) -> DataError:
    return DataError(
        f"{shown(folder)} is {kind} table, whose files also hold deleted and replaced rows; "
        "export a snapshot to plain Parquet and read that"
    )


def _remote(url: str, storage: bytes) -> Found | list[Found]:
    from .remote import retried, store_for

    store = store_for(url, storage)
    is_http = url.lower().startswith("http")
    is_glob = "*" in url.partition("?")[0] if is_http else glob.escape(url) != url
    root, pattern = url.rstrip("/"), []
    try:
        try:
            entry = retried(url, lambda: store.info(url))
            if not entry.is_folder:
                return Found(url, entry.size, _lasting(entry.stamp), root.rpartition("/")[0])
        except FileNotFoundError:
            if not is_glob:
                raise
            root = _fixed_part(url)
            pattern = url[len(root) :].strip("/").split("/")
        entries = retried(url, lambda: store.walk(root + "/"))
    except FileNotFoundError:
        raise SpecError(f"{shown(url)} does not exist; check the URL and storage_options") from None
    if not is_http:
        _refuse_remote_tables_above(root, storage)
    files = []
    for entry in entries:
        below = entry.url[len(root) :].strip("/")
        parts = below.split("/")
        for name, kind in _TABLE_FOLDERS.items():
            if name in parts:
                raise _table_error("/".join([root, *parts[: parts.index(name)]]), kind)
        if parts[-2:-1] == ["metadata"] and _is_iceberg_metadata(parts[-1]):
            raise _table_error("/".join([root, *parts[:-2]]), "an Iceberg")
        if _matches(parts, pattern) and not _hidden_by_wildcard(below, "/".join(pattern)):
            files.append(Found(entry.url, entry.size, _lasting(entry.stamp), root))
    if pattern and not files:
        raise SpecError(f"No file matches {shown(url)}; check the pattern")
    return files


def _refuse_remote_tables_above(url: str, storage: bytes) -> None:
    from .remote import retried, store_for

    store = store_for(url, storage)

    def look(action: Callable[[str], _T], place: str) -> _T | None:
        try:
            return retried(place, lambda: action(place))
        except (FileNotFoundError, DataError):
            return None  # Credentials may reach no further than the source.

    while url.count("/") > 2 and ("=" in (name := url.rpartition("/")[2]) or name == "data"):
        url = url.rpartition("/")[0]
        for folder, kind in _TABLE_FOLDERS.items():
            if look(store.info, f"{url}/{folder}"):
                raise _table_error(url, kind)
        entries = look(store.walk, f"{url}/metadata/") if name == "data" else None
        if any(_is_iceberg_metadata(entry.url.rpartition("/")[2]) for entry in entries or ()):
            raise _table_error(url, "an Iceberg")


def _lasting(stamp: str) -> str:
    """A stamp that no other version of a remote file can have, since footers are remembered by it.

    Some servers give none. S3 gives whole seconds, within which a new file may be replaced.
    """
    is_new = stamp.isdecimal() and abs(time.time_ns() - int(stamp)) < _NEW_NANOSECONDS
    return f"{stamp}:{os.urandom(8).hex()}" if is_new or not stamp else stamp


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether the pattern matches this path or a folder above it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _fixed_part(pattern: str) -> str:
    """The folders before the first wildcard."""
    head = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
    return head.rpartition("/")[0] or head[:1] * head.startswith("/")


def _hidden_by_wildcard(below: str, pattern: str) -> bool:
    """Names that start with "_" or "." count only where the pattern spells that out."""
    spelled = [part for part in pattern.split("/") if part.startswith(("_", "."))]
    return any(
        name.startswith(("_", ".")) and name != "."
        for name in below.split("/")
        if not any(fnmatch.fnmatchcase(name, part) for part in spelled)
    )


def _as_saved(files: list[Found], storage: bytes, warnings: list[str]) -> list[Found]:
    """In a Hugging Face `save_to_disk` folder, only the files that its state names are data."""
    for file in [file for file in files if file.path.endswith(".json")]:
        folder, name = file.path.rsplit("/", 1)
        if name == "dataset_dict.json":
            warnings.append(
                f"{shown(folder)} holds several splits, and all are read; "
                f"for one, name its folder, as in {shown(folder)}/train"
            )
        elif name == "state.json" and file.size < 1 << 24:
            handle = open_file(File(os.fsencode(file.path), file.size, file.stamp), storage)
            try:
                state = json.loads(bytes(handle.read(0, file.size)))
                saved = {f"{folder}/{entry['filename']}" for entry in state["_data_files"]}
            except (ValueError, LookupError, TypeError, RecursionError):
                continue
            finally:
                handle.close()
            beside = {f.path for f in files if f.path.rpartition("/")[0] == folder}
            if missing := sorted(saved - beside):
                raise DataError(f"{shown(missing[0])} is in state.json but missing; restore it")
            files = [f for f in files if f.path in saved or f.path not in beside]
    return files


def _natural(path: str) -> list[list[int | str]]:
    return [
        [int(run) if index % 2 else run for index, run in enumerate(_DIGITS.split(part))]
        for part in path.split("/")
    ]


def _partition(file: Found) -> dict[str, str | None]:
    """Every key=value folder below the root, and those that the root itself ends with."""
    if "=" not in file.path:
        return {}
    parts = redact(file.path).split("/")[:-1]
    first = min(len(file.root.split("/")), len(parts))
    while first and "=" in parts[first - 1]:
        first -= 1
    pairs = [part.split("=", 1) for part in parts[first:] if "=" in part[1:]]
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def _partition_types(partitions: list[dict[str, str | None]]) -> dict[str, str]:
    """Integers only if every value is written as one, so that "007" keeps its zeros."""
    types: dict[str, str] = {}
    for partition in partitions:
        for key, value in partition.items():
            if value is None:
                types.setdefault(key, "null")
            elif types.get(key) != "string":
                types[key] = "int64" if _INTEGER.fullmatch(value) else "string"
    return types


def _near(path: str) -> str:
    while not os.path.lexists(parent := os.path.dirname(path)):
        path = parent
    try:
        names = sorted(name for name in os.listdir(parent) if not name.startswith("."))
    except OSError:
        names = []
    if not names:
        return "check the path and the working folder"
    return f"in {shown(parent)}, {suggest(os.path.basename(path), names)}"
