"""The records of a listing, and what the names of its files say.

A `Search` lists one source. Each path of the source gives a `Match`, which holds `Found` files.
Names alone tell here which files are likely to be data, which are leftovers of tools, their Hive
partition and their order. A *marker* is a file or folder that a writer leaves beside its output,
such as `_SUCCESS` or `_delta_log`.
"""

import functools
import itertools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from shmloader.errors import DataError, SpecError
from shmloader.protocol.recipe import File
from shmloader.spec.formats import (
    COMPRESSED_SUFFIX,
    FORMATS,
    Kind,
    extensions_of,
    has_extension,
    is_sidecar_name,
    kind_of,
)
from shmloader.text import first_few, is_url, quoted, redact, shown

from ..formats.sniff import may_be_converted, may_be_shard
from ..storage.files import look_up
from ..storage.service import Outage, in_parallel

#: Names that start so are left out of folders and wildcards.
HIDDEN = ("_", ".")

_DIGITS = re.compile(r"([0-9]{1,1000})")

_NOTE = re.compile(r"(readme|licen[cs]e|notice)([.-].*)?|(state|config|dataset_\w+)\.json", re.I)
_CODE = {"md", "rst", "py", "ipynb", "sh", "yaml", "yml", "toml", "cfg", "log", "crc", "md5"}
_CODE |= {"sha1", "sha256", "sha512"}
_SIDECAR = re.compile(r"(metadata|manifest|index|schema|stats|info)\..*", re.IGNORECASE)
_REPORT_WORD = re.compile(
    r"(?<![a-z])(args|config|index|info|manifest|meta(data)?|metrics|results|schema|state"
    r"|stat(istic)?s|summary|vocab)(?![a-z])",
    re.IGNORECASE,
)
_MAY_BE_SIDECAR = re.compile(
    rf".*\.({extensions_of(*Kind, may_be_sidecar=True)})({COMPRESSED_SUFFIX})?", re.IGNORECASE
)
_LIKE_A_PART = re.compile(r"train|test|val|dev|hold|held|\d", re.IGNORECASE)
_ANY_NAME = re.compile(r"[*/]*(\*\.[\w.{},*]+)?")
_FILES_SHOWN = 3

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
#: Each look-up in a remote folder that was not listed is a request or three.
_MOST_REMOTE_FOLDERS = 64
_PLAIN_MARKERS = ("metadata", "README.md", "state.json", "dataset_dict.json")
_T = TypeVar("_T")
# `a.jsonl.part1` and `a.jsonl.1` are how `split` and `logrotate` name real rows, so numbers follow
# only the endings that are never used so.
_UNFINISHED = re.compile(
    r"(\.(_copying_|gstmp|part|partial|filepart|(cr|op)?download|incomplete|pending|!qb)"
    r"|\.(te?mp|inprogress)([._-]?[\da-f][\da-f-]*)?"
    # The AWS tools add eight hexadecimal digits, and `tempfile` makes up a whole name.
    r"|\.[a-z]\w+\.(?!\d+$)[\da-f]{8}|^tmp(?![\d_]+$)[a-z\d_]{8})$",
    re.IGNORECASE,
)
_OF_TOOLS = re.compile(
    r"(~|\.(bak|backup|old|orig|swp|\w+\.lock|aria2)|:zone\.identifier|_\$folder\$)$"
    r"|^((eh)?thumbs(_vista)?\.db|desktop\.ini|icon\r|~\$.*|cache-[\da-f]+(_\d+_of_\d+)?\.arrow)$"
    # Megatron caches the order of its samples beside the data.
    r"|(_indexmap_.*_idx|-(document|sample|shuffle|dataset)_index)\.npy$",
    re.IGNORECASE,
)
# The patterns above are slow, and most names end in one of these.
_ORDINARY_ENDINGS = (".parquet", ".jsonl", ".gz", ".zst", ".tar", ".jpg", ".JPEG", ".png")
_TOOLS_FOLDERS = ("lost+found", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "#recycle")


def is_web(path: str) -> bool:
    return path[:8].lower().startswith(("http://", "https://"))


class Found(NamedTuple):
    """A listed file. Folder names above `root` say nothing of its split or class.

    `pairs.py` gives it a `format` and a `companion`.
    """

    path: str
    size: int
    stamp: str
    root: str
    folder: str
    name: str
    format: str = ""
    companion: "Found | None" = None

    @classmethod
    def at(cls, path: str, size: int, stamp: str, root: str) -> "Found":
        unsigned = path.partition("?")[0] if "?" in path and is_web(path) else path
        folder, _, name = unsigned.rpartition("/")
        return cls(path, size, stamp, root, sys.intern(folder), name)

    @property
    def below_root(self) -> str:
        return self.path[len(self.root) :].lstrip("/")


@dataclass(frozen=True)
class Search:
    """One source's listing: its settings, and what it has learnt so far.

    Relative paths start at `folder`.
    """

    folder: str
    storage: bytes
    format: str | None = None
    split: str | None = None
    version: int | None = None
    #: A pickle, by which a table's log may rule files out.
    filter: bytes = b""
    config: str | None = None
    #: The columns that any filter reads.
    filtered: frozenset[str] = frozenset()
    keeps_strays: bool = False
    #: Caches that save requests: each walked folder's markers, whether other paths exist, and each
    #: dataset card's configs.
    markers: dict[str, set[str]] = field(default_factory=dict)
    looked_up: dict[str, bool] = field(default_factory=dict)
    cards: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def is_loose(self) -> bool:
        return kind_of(self.format) is Kind.LOOSE

    def line(self, label: str, **changes: str) -> str:
        """The `Source(...)` to suggest in a message, with the settings that choose files."""
        settings = {"format": self.format, "config": self.config, "split": self.split} | changes
        given = (f", {name}={quoted(value)}" for name, value in settings.items() if value)
        return f"Source({label!r}{''.join(given)})"


@dataclass(frozen=True)
class Match:
    """One of a source's paths, and its files. With `is_named`, the path names a single file.

    A table's files are in `logged` instead, and `pin` says how to read that version again.
    """

    given: str
    files: list[Found]
    is_named: bool
    logged: Sequence[File] = ()
    pin: str = ""
    #: The part of a glob below its files' root.
    pattern: str = ""
    #: The format that the `Source` gives.
    format: str | None = None

    @property
    def label(self) -> str:
        return shown(self.given)

    @property
    def takes_all(self) -> bool:
        """Whether it is a folder, or a glob that picks by extension alone."""
        return bool(_ANY_NAME.fullmatch(self.pattern))

    @cached_property
    def shards(self) -> list[Found]:
        """The files that are likely to be data, as far as their names tell."""
        return self.files if self.is_named else data_files(self.files, self.format)

    def keeping(self, files: list[Found]) -> "Match":
        return self if len(files) == len(self.files) else replace(self, files=files)

    def below(self, root: str) -> "Match":
        return replace(self, files=[file._replace(root=root) for file in self.files])


def is_note(name: str, format: str | None = None) -> bool:
    """Whether the name is that of a document, code or a log. Among loose files, code is data."""
    is_code = name.rpartition(".")[2].lower() in _CODE and kind_of(format) is not Kind.LOOSE
    return is_code or bool(_NOTE.fullmatch(name))


def data_files(files: list[Found], format: str | None = None) -> list[Found]:
    """The files whose names are most like those of rows in this format."""
    rest, kind = [file for file in files if not is_note(file.name)], kind_of(format)
    if kind in (Kind.LOOSE, Kind.CUSTOM):
        return rest or [file for file in files if not is_note(file.name, format)]
    rest = [file for file in rest if not _SIDECAR.fullmatch(file.name)] or rest
    if format is None and (pairs := [file for file in rest if file.format]):
        others = [f for f in rest if _is_columnar(f.name) or may_be_converted(f.name)]
        taken = {*pairs, *others}
        return [file for file in rest if file in taken]
    if format and FORMATS[format].may_be_sidecar:
        formats = (format, *FORMATS[format].includes)
        likely = [file for file in rest if any(has_extension(file.name, each) for each in formats)]
        return [file for file in likely if not _is_report(file.name)] or likely or rest
    if kind is Kind.IN_PLACE:
        likely = [file for file in rest if _is_columnar(file.name)]
    elif format is None and any(_is_columnar(file.name) for file in files):
        likely = [f for f in rest if may_be_shard(f.name) or may_be_converted(f.name)]
    elif format is None or FORMATS[format].has_json_values:
        likely = [f for f in rest if may_be_converted(f.name) or _is_json_rows(f.name)]
    else:
        likely = [file for file in rest if may_be_converted(file.name)]
    if format is None and all(map(_may_describe_others, likely)):
        # Then the rows may be in a format such as CSV, whose names say less.
        own = [file for file in rest if _MAY_BE_SIDECAR.fullmatch(file.name)]
        own = [file for file in own if not _is_report(file.name)]
        if not likely or any(_LIKE_A_PART.search(file.below_root) for file in own):
            taken = {*likely, *own}
            likely = [file for file in rest if file in taken]
    return likely or rest


def _may_describe_others(file: Found) -> bool:
    in_folder = file.below_root.split("/")[-2:-1] in (["meta"], ["metadata"])
    return in_folder or not file.size or file.name.endswith(".json") or is_sidecar_name(file.name)


def _is_columnar(name: str) -> bool:
    return may_be_shard(name) and ("." in name or any(map(str.isdigit, name)))


def _is_report(name: str) -> bool:
    return is_sidecar_name(name) or (name.lower().endswith(".json") and not _is_json_rows(name))


def _is_json_rows(name: str) -> bool:
    return name.lower().endswith(".json") and not _REPORT_WORD.search(name)


def some(paths: Sequence[str]) -> str:
    """Several files in a message."""
    return first_few(paths, _FILES_SHOWN, shown)


def partition_of(file: Found, *, is_escaped: bool = True) -> dict[str, str | None]:
    """Every key=value folder below the root, and those that the root itself ends with.

    A path that came from an index page `is_escaped` once more than the folder on the server's disk.
    """
    if "=" not in file.path and "%" not in file.path:
        return {}
    parts = redact(file.path).split("/")[:-1]
    if is_escaped and is_web(file.path):
        # An escaped slash stays so, for the partition's own unescaping.
        parts = [unquote(name).replace("/", "%2F") for name in parts]
    first = min(len(file.root.split("/")), len(parts))
    while first and "=" in parts[first - 1]:
        first -= 1
    pairs = [part.split("=", 1) for part in parts[first:] if "=" in part[1:]]
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def partition_types(partitions: list[dict[str, str | None]]) -> dict[str, str]:
    """Each key's type. It is int64 only if all values are plain integers, so "007" is text."""
    types: dict[str, str] = {}
    for partition in partitions:
        for key, value in partition.items():
            if value is None:
                types.setdefault(key, "null")
            elif types.get(key) != "string":
                types[key] = "int64" if _INTEGER.fullmatch(value) else "string"
    return types


def above_partitions(folder: str) -> str:
    """The folder that a writer was given, to which it added folders such as `day=3`."""
    while "=" in (parts := folder.rpartition("/"))[2]:
        folder = parts[0]
    return folder


def map_paths(action: Callable[[str], _T], paths: Collection[str]) -> list[_T]:
    """The results for all paths, in order. The waits for remote ones overlap."""
    if any(map(is_url, paths)):
        return in_parallel(action, list(paths))
    return list(map(action, paths))


def is_marker(name: str) -> bool:
    """Whether listings must remember this name, for `marked`."""
    return name.startswith(HIDDEN) or name in _PLAIN_MARKERS


def exists(path: str, storage: bytes) -> bool:
    """A refusal counts as False, since permissions may cover no more than the source's files."""
    try:
        return look_up(path, storage) is not None
    except Outage:
        raise
    except (DataError, SpecError):
        return False


def marked(folders: Iterable[str], names: Collection[str], search: Search) -> list[tuple[str, str]]:
    """Each of the folders that holds one of the names, with that name. Shallow ones come first."""

    def is_there(path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if folder in search.markers:
            return name in search.markers[folder]
        if path not in search.looked_up:
            search.looked_up[path] = exists(path, search.storage)
        return search.looked_up[path]

    ordered = sorted(set(folders), key=lambda folder: (folder.count("/"), folder))
    unlisted = [folder for folder in ordered if is_url(folder) and folder not in search.markers]
    untried = set(unlisted[_MOST_REMOTE_FOLDERS:])
    pairs = [(folder, name) for folder in ordered if folder not in untried for name in names]
    paths = [f"{folder}/{name}" for folder, name in pairs]
    found = map_paths(is_there, paths) if unlisted else map(is_there, paths)
    return list(itertools.compress(pairs, found))


def common_folder(folders: Iterable[str]) -> str:
    """Unlike `os.path.commonpath`, it keeps the two slashes of a URL."""
    levels = zip(*(folder.split("/") for folder in set(folders)), strict=False)
    return "/".join(names[0] for names in itertools.takewhile(lambda n: len(set(n)) == 1, levels))


def upwards(folder: str) -> Iterator[str]:
    """The folder, and those above it, up to a bucket or the root of the file system."""
    while folder and not folder.endswith(("/", ":")):
        yield folder
        folder = folder.rpartition("/")[0]


def is_leftover(name: str) -> bool:
    """Whether tools give such a name to an unfinished file, a backup or a cache."""
    if name.endswith(_ORDINARY_ENDINGS):
        return False
    return bool(_UNFINISHED.search(name) or _OF_TOOLS.search(name))


def is_leftover_folder(name: str) -> bool:
    return name in _TOOLS_FOLDERS or name.endswith((".incomplete", ".tmp"))


def without_leftovers(match: Match) -> Match:
    """A glob that spells out such a name, as `*.tmp` does, means those files."""
    spelled = match.pattern.rpartition("/")[2].replace("*", "0")
    if match.is_named or is_leftover(spelled):
        return match
    in_leftover_folder = functools.cache(lambda at: any(map(is_leftover_folder, at.split("/"))))

    def is_left_out(file: Found) -> bool:
        return is_leftover(file.name) or in_leftover_folder(file.folder[len(file.root) :])

    kept = match.keeping([file for file in match.files if not is_left_out(file)])
    if not kept.shards and (paths := [f.path for f in match.files if _UNFINISHED.search(f.name)]):
        raise DataError(
            f"{match.label} holds only unfinished files ({some(paths)}); let what writes them "
            "finish, or list them in the source"
        )
    return kept


def natural(path: str) -> tuple[tuple[int | str, ...], ...]:
    """A key for the order in which `day_2` comes before `day_10`."""
    folder, _, name = path.rpartition("/")
    return (*_natural_folder(folder), _runs(name))


@functools.lru_cache(maxsize=1)
def _natural_folder(folder: str) -> tuple[tuple[int | str, ...], ...]:
    """Cached, since a walk gives the files of one folder together."""
    return tuple(map(_runs, folder.split("/")))


def _runs(name: str) -> tuple[int | str, ...]:
    runs: list[Any] = _DIGITS.split(name)
    runs[1::2] = map(int, runs[1::2])
    return tuple(runs)
