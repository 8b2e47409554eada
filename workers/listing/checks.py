"""Checks which files are data by their writers' logs, and that no rows are repeated or missing.

- Spark's streams list each file that they commit in `_spark_metadata`. Its jobs write below
  `_temporary`, and end with `_SUCCESS`.
- A Databricks job writes `_started_<id>`, then files with `-tid-<id>-` in their names, then
  `_committed_<id>`, which lists the files that it added and those that it replaced.
- `datasets` lists a saved folder's files in `state.json`, and its splits in `dataset_dict.json`.

Files that a source lists by name are not checked, nor is a path that it repeats word for word.
Files with equal content are found later, from their footers.
"""

import functools
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote

from shmloader.errors import DataError
from shmloader.text import is_url, redact, shown

from ..storage.files import children, read_small
from .files import Found, Match, Search, above_partitions, is_web, map_paths, marked, some, upwards
from .walk import expand_braces

_SPARK_LOG = "_spark_metadata"
_SPARK_BATCH = re.compile(r"(\d{1,18})(\.compact)?")
_MOST_SPARK_BATCHES = 1000
_DATABRICKS_JOB = re.compile(r"-tid-(\d+)-")
_DATABRICKS_MARKER = re.compile(r"_(started|committed)_(\d+)")
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

_NUMBERED = re.compile(r"(?<!\d)(\d{1,9})[-_]of[-_](\d{1,9})(-[\da-f]{16})?(?=(\.\w+)*$)")
#: At most this many missing names of a numbered series are tested against a glob.
_MOST_GAPS = 100_000
# What file managers and people add to the name of a copy. It counts only beside the original.
_COPY_MARK = re.compile(
    r"(?<=/)(copy of |te?mp[._-]|(te?mp|cache|trash|staging|backups?|bak|old)/)"
    r"|( ?\(\d+\)| (- )?copy( \d+| \(\d+\))?| \([^)/]*copy[^)/]*\)|\.sync-conflict-[\w-]+"
    r"|[._-](copy|bak|backup|old|orig|te?mp|retry)\d*)(?=[./]|$)"
    r"|\.(snappy|zstd?|gz|gzip|bz2|xz|lz4|brotli)(?=(\.parquet)?$)",
    re.IGNORECASE,
)


class _Log(NamedTuple):
    """What the log at `path` says: which paths are not data, and which of its files are missing."""

    path: str
    excluded: set[str]
    missing: list[str]


def committed(matches: Sequence[Match], search: Search) -> list[Match]:
    """The matches without files that logs exclude. Files that the source names always stay."""
    files = [file for match in matches if not match.is_named for file in match.files]
    logs = [*_saved(files, search), *_spark(files, search), *_databricks(files, search)]
    if search.split is None:
        _refuse_jobs_with_no_output_yet(matches, files, search)
    for log in logs:
        folder = log.path.rpartition("/")[0]
        if log.missing and any(_takes_all_in(match, folder) for match in matches):
            raise DataError(
                f"{some(log.missing)} is in {shown(log.path)} but missing; restore it, or "
                "list the files that you mean"
            )
    if not (excluded := {path: log.path for log in logs for path in log.excluded}):
        return list(matches)
    kept = []
    for match in matches:
        if match.is_named:
            kept.append(match)
            continue
        if (paths := [file.path for file in match.shards]) and all(p in excluded for p in paths):
            raise DataError(
                f"{match.label} holds only {some(paths)}, which by {shown(excluded[paths[0]])} was "
                "replaced or never committed; let the job finish, or list the files"
            )
        kept.append(match.keeping([file for file in match.files if file.path not in excluded]))
    return kept


def _takes_all_in(match: Match, folder: str) -> bool:
    """Whether the match means all of `folder`, unlike a partition or a selective glob."""
    if match.is_named or not match.takes_all:
        return False
    inside = (file for file in match.files if file.path.startswith(f"{folder}/"))
    return any(len(file.root) <= len(folder) for file in inside)


def saved_splits(files: list[Found], search: Search) -> dict[str, str]:
    """Each folder that a `DatasetDict` was saved to, with the path of its `dataset_dict.json`."""
    arrow = (file for file in files if file.name.endswith(".arrow"))
    parents = {f.folder: f.folder.rpartition("/")[0] for f in arrow if f.folder != f.root}
    found = dict(marked(parents.values(), ["dataset_dict.json"], search))
    return {folder: f"{p}/{found[p]}" for folder, p in parents.items() if p in found}


def without_stale_splits(match: Match, search: Search) -> Match:
    """Saving a `DatasetDict` again leaves the folders of splits that it no longer has."""

    @functools.cache
    def splits_in(path: str) -> list[str] | None:
        try:
            return list(json.loads(read_small(path, search.storage) or b"")["splits"])
        except _DAMAGE:
            return None  # Then every folder counts, and the user must choose.

    stale = {
        folder
        for folder, path in saved_splits(match.files, search).items()
        if (splits := splits_in(path)) and folder.rpartition("/")[2] not in splits
    }
    return match.keeping([f for f in match.files if f.folder not in stale]) if stale else match


def _saved(files: list[Found], search: Search) -> Iterator[_Log]:
    by_folder: dict[str, list[Found]] = {}
    for file in files:
        by_folder.setdefault(file.folder, []).append(file)
    folders = [
        folder
        for folder, held in by_folder.items()
        if any(file.name.endswith(".arrow") or file.name == "state.json" for file in held)
    ]
    states = [f"{folder}/{name}" for folder, name in marked(folders, ["state.json"], search)]
    contents = map_paths(lambda path: read_small(path, search.storage), states)
    for path, content in zip(states, contents, strict=True):
        folder = path.rpartition("/")[0]
        try:
            names = {str(entry["filename"]) for entry in json.loads(content or b"")["_data_files"]}
        except _DAMAGE:
            if b'"_data_files"' in (content or b""):
                raise _damaged(path) from None
            continue  # Other tools write files of this name too.
        missing = names.difference(file.name for file in by_folder[folder])
        if missing:  # A glob may have passed over them.
            missing.difference_update(child.name for child in children(folder, search.storage))
        excluded = {file.path for file in by_folder[folder] if file.name not in names}
        yield _Log(path, excluded, [f"{folder}/{name}" for name in sorted(missing)])


def _spark(files: list[Found], search: Search) -> Iterator[_Log]:
    outputs: dict[str, list[Found]] = {}
    for file in files:
        outputs.setdefault(above_partitions(file.folder), []).append(file)
    folders = [
        folder
        for folder, held in outputs.items()
        if not is_web(folder) or folder in search.markers
        if any(file.name.startswith("part-") for file in held)
    ]
    for folder, name in marked(folders, (_SPARK_LOG, "_temporary"), search):
        if name == _SPARK_LOG:
            logged = _spark_files(log := f"{folder}/{name}", search.storage)
            by_name = {_below_output(file.path): file.path for file in outputs[folder]}
            excluded = {path for logged_name, path in by_name.items() if logged_name not in logged}
            yield _Log(log, excluded, [f"{folder}/{t}" for t in sorted(logged - by_name.keys())])
        elif not marked([folder], ["_SUCCESS"], search):
            raise DataError(
                f"{shown(folder)} has a _temporary folder and no _SUCCESS, so the job that wrote "
                f"{some([file.path for file in outputs[folder]])} is running or has failed; let it "
                "finish, or list the files if they are all that you mean"
            )


def _refuse_jobs_with_no_output_yet(
    matches: Sequence[Match], files: list[Found], search: Search
) -> None:
    unfinished = [
        folder
        for folder, names in search.markers.items()
        if "_temporary" in names and "_SUCCESS" not in names
    ]
    roots = {m.files[0].root for m in matches if m.files and not m.is_named and not m.pattern}
    for folder in unfinished:
        is_inside = not roots.isdisjoint(upwards(folder))
        if is_inside and not any(file.path.startswith(f"{folder}/") for file in files):
            raise DataError(
                f"{shown(folder)} has only a _temporary folder, so the job that writes it is "
                "running or has failed; let it finish, or list the folders that you mean"
            )


def _spark_files(log: str, storage: bytes) -> set[str]:
    """The files that a log lists. A compact batch includes all batches before it."""
    names = (_SPARK_BATCH.fullmatch(child.name) for child in children(log, storage))
    batches = sorted((int(name[1]), name[0]) for name in names if name)
    start = max((number for number, name in batches if name.endswith(".compact")), default=0)
    paths = [f"{log}/{name}" for number, name in batches if number >= start]
    if len(paths) > _MOST_SPARK_BATCHES:
        raise DataError(
            f"{shown(log)} has over {_MOST_SPARK_BATCHES:,} batches that are not compacted; copy "
            "the rows to another folder with Spark, or list the files"
        )
    logged: set[str] = set()
    contents = map_paths(lambda path: read_small(path, storage), paths)
    for path, content in zip(paths, contents, strict=True):
        try:  # A version line, then a JSON object for each file.
            for entry in map(json.loads, filter(None, (content or b"").splitlines()[1:])):
                logged_name = _below_output(unquote(str(entry["path"])))
                if entry.get("action") == "delete":
                    logged.discard(logged_name)
                else:
                    logged.add(logged_name)
        except _DAMAGE:
            raise _damaged(path) from None
    return logged


def _below_output(path: str) -> str:
    """A file's partition folders and name, which stay the same when the output is moved."""
    path = unquote(path) if is_web(path) else path
    return path[len(above_partitions(path.rpartition("/")[0])) + 1 :]


def _databricks(files: list[Found], search: Search) -> list[_Log]:
    folders = dict.fromkeys(file.folder for file in files if "-tid-" in file.name)
    return map_paths(lambda folder: _databricks_log(folder, search.storage), folders)


def _databricks_log(folder: str, storage: bytes) -> _Log:
    names = [child.name for child in children(folder, storage)]
    jobs, added, removed = set(), set[str](), set[str]()
    for marker in filter(None, map(_DATABRICKS_MARKER.fullmatch, names)):
        jobs.add(marker[2])
        if marker[1] == "committed":
            try:
                commit = json.loads(read_small(f"{folder}/{marker[0]}", storage) or b"")
                added.update(map(str, commit["added"]))
                removed.update(map(str, commit.get("removed", ())))
            except _DAMAGE:
                raise _damaged(f"{folder}/{marker[0]}") from None
    # A file whose job has no marker is data: old markers are cleared away, and copies lack them.
    excluded = {
        f"{folder}/{name}"
        for name in names
        if name in removed
        or (name not in added and (job := _DATABRICKS_JOB.search(name)) and job[1] in jobs)
    }
    missing = [f"{folder}/{name}" for name in sorted(added.difference(removed, names))]
    return _Log(f"{folder}/_committed_*", excluded, missing)


def _damaged(log: str) -> DataError:
    return DataError(
        f"{shown(log)} is damaged, so it is not known which files beside it are data; restore it, "
        "or list the files that you mean"
    )


def check_files(matches: Sequence[Match], search: Search) -> None:
    distinct = list({match.given: match for match in matches}.values())
    _refuse_second_paths(distinct)
    for match in distinct:
        if not match.is_named and not search.is_loose:
            _refuse_broken_series(match)
            _refuse_named_copies(match)


def refuse_empty_paths(matches: Sequence[Match], search: Search) -> None:
    """An empty folder in a list may be a mount that is gone. A finished job may have no rows."""
    for match in matches if len(matches) > 1 else ():
        if match.is_named or match.logged or any(file.size for file in match.files):
            continue
        folder = match.given if is_url(match.given) else os.path.join(search.folder, match.given)
        if not marked([folder.rstrip("/")], ["_SUCCESS"], search):
            raise DataError(
                f'{match.label} adds no file to the source (names that start with "_" or "." are '
                "left out); check that it has been written, or take it off the list",
                code="no_files",
            )


def _refuse_second_paths(matches: Sequence[Match]) -> None:
    # Two paths to one local file have one stamp, so only those few need their links resolved.
    stamps = Counter(file.stamp for match in matches for file in match.files)
    if len(matches) == 1 and len(stamps) == len(matches[0].files):
        return
    seen: dict[str, tuple[Match, Found]] = {}
    for match in matches:
        for file in match.shards:
            if stamps[file.stamp] < 2 and not is_url(file.path):
                continue
            real = file.path if is_url(file.path) else os.path.realpath(file.path)
            first_match, first = seen.setdefault(real, (match, file))
            if first is file or (first_match.is_named and match.is_named):
                continue
            if first.path == file.path:
                how = f"{shown(file.path)} is in both {first_match.label} and {match.label}"
            elif _are_links_to_a_blob(first.path, file.path):
                continue
            else:
                how = f"{shown(first.path)} and {shown(file.path)} are one file"
            raise DataError(
                f"{how}, so its rows would be read twice; leave one of the two out. To repeat "
                "rows on purpose, list the files by name"
            )


def _are_links_to_a_blob(one: str, other: str) -> bool:
    """Caches, such as the Hub's and DVC's, store equal files once. Such links are two files."""
    if not os.path.islink(one) or not os.path.islink(other):
        return False
    return os.lstat(one).st_ino != os.lstat(other).st_ino


def _refuse_broken_series(match: Match) -> None:
    """Refuses gaps and repeats among files that are numbered as in `train-00002-of-00008`."""
    series: dict[tuple[str, str, str], list[tuple[int, int, str]]] = {}
    for file in match.shards:
        if "of" in (name := file.name) and (found := _NUMBERED.search(name)):
            key = (file.folder, name[: found.start()], name[found.end() :])
            series.setdefault(key, []).append((int(found[1]), int(found[2]), file.path))
    # A series may be spread over folders, none of which then has a number that another has.
    everywhere: dict[tuple[str, str, int], list[int]] = {}
    for (_, start, end), members in series.items():
        for number, total, _ in members:
            everywhere.setdefault((start, end, total), []).append(number)
    for (folder, start, end), members in series.items():
        _, total, path = members[0]
        numbers = [number for number, _, _ in members]
        doubles = Counter(numbers)
        others = [p for n, t, p in members if t != total] or [
            p for n, _, p in members if doubles[n] > 1
        ]
        if others:
            raise DataError(
                f"{some(list(dict.fromkeys([path, *others])))} are numbered as the files of more "
                "than one export; remove the older ones, or list those that you mean"
            )
        spread = everywhere[start, end, total]
        present = set(spread if len(set(spread)) == len(spread) else numbers)
        if len(present) >= total or not (gap := _gap(path, present, total, match.pattern)):
            continue
        raise DataError(
            f"{shown(folder)}/{shown(gap)} is missing: there are only {len(present):,} of the "
            f"{total:,} files of its series ({some([p for _, _, p in members])}); fetch the "
            "others, or list these if they are all that you mean"
        )


def _gap(path: str, present: set[int], total: int, pattern: str) -> str:
    """The name of a file that the series lacks, unless the glob would not have matched it."""
    name = redact(path).rpartition("/")[2]
    number = _NUMBERED.search(name)
    assert number is not None
    start, width, end = name[: number.start()], len(number[1]), name[number.end(1) :]
    patterns = [each.rpartition("/")[2] for each in expand_braces(pattern)]
    if not any(fnmatchcase(name, each) for each in patterns):
        patterns = ["*"]  # It is a folder, or matches folders.
    first = 1 if total in present else 0
    gaps = (f"{start}{n:0{width}}{end}" for n in range(first, first + total) if n not in present)
    tried = itertools.islice(gaps, _MOST_GAPS)
    return next((gap for gap in tried if any(fnmatchcase(gap, each) for each in patterns)), "")


def _refuse_named_copies(match: Match) -> None:
    """Goes by names, since a copy that was changed later still repeats most rows."""
    paths = {f"/{file.below_root}": file.path for file in match.shards}
    for below, path in paths.items():
        for mark in _COPY_MARK.finditer(below):
            if original := paths.get(below[: mark.start()] + below[mark.end() :]):
                raise DataError(
                    f"{shown(path)} is named as a copy of {shown(original)}, so rows would be read "
                    "twice; remove one, or list the files that you mean"
                )
