"""From one path, glob or URL to its files: the one folder walker."""

import fnmatch
import functools
import glob
import os
import re
import stat
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from shmloader.errors import DataError, SpecError
from shmloader.protocol.recipe import File
from shmloader.text import shown, suggest

from ..storage.handle import stamp_of
from ..storage.remote import service_for
from ..storage.service import FileInfo, Outage, Service, in_parallel, vanished
from .files import Found, Match, Search, is_leftover_folder, is_marker, is_web, some
from .tables import TABLE_FOLDERS, is_iceberg_metadata, refuse_table, table_error

# MERGED:
# Glob patterns, braces, and the names that wildcards pass over.


MOST_PATHS = 100_000
_BRACES = re.compile(
    r"\{(?:(?P<first>\d{1,18})\.\.(?P<last>\d{1,18})(?:\.\.(?P<step>\d{1,18}))?"
    r"|(?P<list>[^{},]*,[^{}]*))\}"
)


def matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether the pattern matches this path or a folder above it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and matches(parts[1:], pattern[1:])


def fixed_part(pattern: str) -> str:
    """The folders before the first wildcard or braces."""
    head = re.split(r"[*?\[]", split_at_braces(pattern)[0], maxsplit=1)[0]
    return head.rpartition("/")[0] or head[:1] * head.startswith("/")


def hidden_by_wildcard(below: str, pattern: str) -> bool:
    """Names that start with "_" or "." count only where the pattern spells that out."""
    spelled = [part for part in pattern.split("/") if part.startswith(("_", "."))]
    return any(
        name.startswith(("_", ".")) and name != "."
        for name in below.split("/")
        if not any(fnmatch.fnmatchcase(name, part) for part in spelled)
    )


def expand_braces(pattern: str, most: int = MOST_PATHS) -> list[str]:
    """As a shell does: `{a,b}` and `{08..10}`, nested too. Other braces are ordinary characters."""
    done: dict[str, None] = {}
    todo, steps = [pattern], 0
    while todo:
        text = todo.pop()
        if (braces := _BRACES.search(text)) is None:
            done[text] = None
            continue
        choices = _choices(braces, most)
        steps += len(choices) - 1
        if steps >= most:
            raise SpecError(
                f"The braces in {shown(pattern)} give over {most:,} paths; write * in their place"
            )
        start, end = text[: braces.start()], text[braces.end() :]
        todo += [start + choice + end for choice in reversed(choices)]
    return list(done)


def _choices(braces: re.Match[str], most: int) -> list[str]:
    first, last, step = braces["first"], braces["last"], braces["step"]
    if first is None:
        return braces["list"].split(",")
    direction = 1 if int(first) <= int(last) else -1
    numbers = range(int(first), int(last) + direction, direction * (int(step or 1) or 1))
    is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if is_padded else 1
    return [f"{number:0{width}}" for number in numbers[: most + 1]]


def split_at_braces(path: str) -> tuple[str, str]:
    """The folders before the first braces that expand, and the rest. It is empty without any."""
    if (braces := _BRACES.search(path)) is None:
        return path, ""
    # The innermost braces match first, and others may be open around them.
    start = braces.start()
    while path.count("{", 0, start) > path.count("}", 0, start):
        start = path.rindex("{", 0, start)
    start = path.rfind("/", 0, start) + 1
    return path[:start], path[start:]


def is_pattern(path: str) -> bool:
    return glob.escape(path) != path or bool(_BRACES.search(path))


# MERGED:
# Walks local folders and globs.


MAX_DEPTH = 64


def walk_local(given: str, search: Search) -> Found | list[Found]:
    """The file that a path names, or those that a folder or glob holds."""
    folder = search.folder
    relative = os.path.expanduser(given)
    path = whole_path(given, folder)
    try:
        if os.path.lexists(path):
            status = os.stat(path)
            if not stat.S_ISDIR(status.st_mode):
                return _file(path, status, os.path.dirname(path))
            return list(_walk(path, path, (), search, enters_tables=False))
        if glob.escape(relative) == relative:
            raise SpecError(f"{shown(path)} does not exist; {_near(path)}")
        root = os.path.normpath(os.path.join(folder, fixed_part(relative)))
        files: dict[str, Found] = {}
        for name in glob.iglob(relative, root_dir=folder, recursive=True):
            match = os.path.normpath(os.path.join(folder, name))
            if hidden_by_wildcard(os.path.relpath(match, root), relative):
                continue
            if os.path.isdir(match):
                if not is_leftover_folder(os.path.basename(match)):
                    files.update(
                        (f.path, f) for f in _walk(match, root, (), search, enters_tables=True)
                    )
            else:
                files[match] = _file(match, os.stat(match), root)
        parents = {os.path.dirname(name) for name in files}
        circles = _in_circles(parents, root) if "**" in relative else set()
        closed = list(_closed_folders(relative, folder, root))
        # Going in circles ends at a link that cannot be followed.
        ends = _in_circles(set(map(os.path.dirname, closed)), root)
        if closed := [path for path in closed if os.path.dirname(path) not in ends]:
            raise DataError(
                f"{shown(given)} may match files in {some(closed)}, which cannot be entered; check "
                "permissions and links, or narrow the pattern"
            )
    except OSError as error:
        raise DataError(
            f"{shown(os.fsdecode(error.filename or path))} cannot be listed ({error.strerror}); "
            "check its permissions, and that it is no broken link"
        ) from None
    return [file for file in files.values() if os.path.dirname(file.path) not in circles]


def whole_path(given: str, folder: str) -> str:
    path = os.path.join(folder, os.path.expanduser(given))
    # Past a symbolic link, ".." is not the textual parent.
    return os.path.realpath(path) if ".." in path.split("/") else os.path.normpath(path)


def _file(path: str, status: os.stat_result, root: str) -> Found:
    if not stat.S_ISREG(status.st_mode):
        raise SpecError(f"{shown(path)} is a pipe, socket or device; name a regular file")
    return Found.at(path, status.st_size, stamp_of(status), root)


def _walk(
    folder: str, root: str, above: tuple[tuple[int, int], ...], search: Search, enters_tables: bool
) -> Iterator[Found]:
    status = os.stat(folder)
    if (identity := (status.st_dev, status.st_ino)) in above:
        return  # A link back to a folder that is being read already.
    if len(above) >= MAX_DEPTH:
        raise DataError(f"{shown(folder)} is over {MAX_DEPTH} folders deep; name a folder below")
    if not enters_tables:
        refuse_table(folder)
    with os.scandir(folder) as scan:
        entries = list(scan)
    search.markers[folder] = {entry.name for entry in entries if is_marker(entry.name)}
    for entry in entries:
        if entry.name.startswith(("_", ".")):
            continue
        if entry.is_dir():
            if not is_leftover_folder(entry.name):
                yield from _walk(entry.path, root, (*above, identity), search, enters_tables)
        elif stat.S_ISREG((status := entry.stat()).st_mode):
            yield _file(entry.path, status, root)


def _in_circles(folders: set[str], root: str) -> set[str]:
    """The folders that `**` reached by a link back to one that it had passed through."""

    @functools.cache
    def trail(folder: str) -> tuple[tuple[int, int], ...]:
        status = os.stat(folder)
        above = trail(os.path.dirname(folder)) if len(folder) > len(root) else ()
        return (*above, (status.st_dev, status.st_ino))

    return {folder for folder in folders if len(set(trail(folder))) < len(trail(folder))}


def _closed_folders(pattern: str, folder: str, root: str) -> Iterator[str]:
    """The unreadable folders and broken links on a pattern's way, which `glob` says nothing of."""
    parts = pattern.rstrip("/").split("/")
    for count in range(1, len(parts) + (parts[-1] == "**")):
        if glob.escape(start := "/".join(parts[:count])) == start:
            continue
        for name in sorted(glob.iglob(start, root_dir=folder, recursive=True)):
            path = os.path.normpath(os.path.join(folder, name))
            is_open = os.access(path, os.R_OK | os.X_OK) or os.path.isfile(path)
            if is_open or is_leftover_folder(os.path.basename(path)):
                continue
            if not hidden_by_wildcard(os.path.relpath(path, root), pattern):
                yield path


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


# MERGED:
# Walks the folders and globs of remote storage.
#
# A listing is whole or an error, and goes into no folder that its pattern cannot match.


#: Where requests are rationed, more folders than this are listed in one go.
_RATIONED_FOLDERS = 16


def walk_remote(url: str, search: Search) -> Found | list[Found]:
    """The file that a URL names, or those that a folder or glob holds."""
    service = service_for(url, search.storage)
    root, pattern = url.rstrip("/"), []
    entry = _look_up(url, service)
    if entry is not None and not entry.is_folder:
        return _named(url, entry.size, entry.stamp)
    if entry is None and _is_glob(url):
        root = fixed_part(url)
        pattern = url[len(root) :].strip("/").split("/")
    try:
        if entry is None and not pattern:
            raise FileNotFoundError
        entries = _Walk(service, root, pattern, search).files()
    except FileNotFoundError:
        raise SpecError(f"{shown(url)} does not exist; check the URL and storage_options") from None
    return [Found.at(entry.url, entry.size, entry.stamp, root) for entry in entries]


def look_up_files(urls: Sequence[bytes], storage: bytes) -> list[File | None]:
    """The file that each URL names, if it names one."""

    def file_at(url: bytes) -> File | None:
        entry = _look_up(text := os.fsdecode(url), service_for(text, storage))
        return None if entry is None or entry.is_folder else File(url, entry.size, entry.stamp)

    return in_parallel(file_at, urls)


def named_match(file: File) -> Match:
    url = os.fsdecode(file.path)
    return Match(url, [_named(url, file.size, file.stamp)], is_named=True)


def as_on_disk(file: Found) -> Found:
    """An index page escapes its folders' names, those of partitions too."""
    if not is_web(file.path) or "%" not in (folder := file.folder):
        return file
    # An escaped slash stays so, for the partition's own unescaping.
    plain = "/".join(unquote(name).replace("/", "%2F") for name in folder.split("/"))
    return Found.at(f"{plain.replace('?', '%3F')}/{file.name}", file.size, file.stamp, file.root)


def _named(url: str, size: int, stamp: str) -> Found:
    return Found.at(url, size, stamp, url.rstrip("/").rpartition("/")[0])


def _is_glob(url: str) -> bool:
    return "*" in url.partition("?")[0] if is_web(url) else glob.escape(url) != url


def _look_up(url: str, service: Service) -> FileInfo | None:
    """A name with wildcards may be a file's own. It is also one that servers refuse."""
    try:
        return service.look_up(url)
    except FileNotFoundError:
        return None
    except DataError as error:
        if _is_glob(url) and not isinstance(error, Outage):
            return None
        raise


class _Walk:
    """Goes down one level at a time, listing that level's folders side by side."""

    def __init__(self, service: Service, root: str, pattern: list[str], search: Search) -> None:
        self._service, self._root, self._pattern = service, root, pattern
        self._search = search
        self._is_web = is_web(root)

    def files(self) -> list[FileInfo]:
        files: dict[str, FileInfo] = {}
        level, seen = [self._root], {self._root}
        while level:
            is_many = self._service.rations_requests and len(level) > _RATIONED_FOLDERS
            lists = (
                [self._list(self._root, deep=True)] if is_many else in_parallel(self._list, level)
            )
            entries = [entry for each in lists for entry in each]
            for entry in () if self._pattern else entries:
                self._refuse_table(entry)
            self._note_markers(entries)
            wanted = self._service.sized([entry for entry in entries if self._is_wanted(entry)])
            files.update((entry.url, entry) for entry in wanted if not entry.is_folder)
            level = sorted({entry.url for entry in wanted if entry.is_folder} - seen)
            seen.update(level)
        return [file for file in files.values() if self._is_wanted(file)]

    def _list(self, folder: str, *, deep: bool = False) -> list[FileInfo]:
        parts = self._parts(folder)
        if len(parts) > MAX_DEPTH:
            raise DataError(
                f"{shown(folder)} is over {MAX_DEPTH} folders deep; name a folder below"
            )
        # Once all that lies below may match, one deep listing takes the fewest requests.
        is_open = matches(parts, self._pattern) or "**" in self._pattern[: len(parts) + 1]
        try:
            return self._service.listed(folder, deep=deep or (is_open and self._service.lists_deep))
        except FileNotFoundError:
            if not parts:
                raise
            raise vanished(folder) from None

    def _is_wanted(self, entry: FileInfo) -> bool:
        parts = self._parts(entry.url)
        if entry.is_folder and parts[-1:] == ["metadata"]:
            # It may be an Iceberg table's.
            return not hidden_by_wildcard("/".join(parts), "/".join(self._pattern))
        test = _may_hold if entry.is_folder else matches
        # Over HTTP, a pattern may be written with escapes or without.
        forms = [parts, list(map(unquote, parts))] if self._is_web else [parts]
        return any(test(form, self._pattern) for form in forms) and not hidden_by_wildcard(
            "/".join(forms[-1]), "/".join(self._pattern)
        )

    def _note_markers(self, entries: list[FileInfo]) -> None:
        markers: dict[str, set[str]] = {}
        for entry in entries:
            folder = self._root.partition("?")[0] if self._is_web else self._root
            for name in self._parts(entry.url):
                found = markers.setdefault(folder, set())
                if is_marker(name):
                    found.add(name)
                folder = f"{folder}/{name}"
        for folder, found in markers.items():
            self._search.markers[folder] = found | self._search.markers.get(folder, set())

    def _refuse_table(self, entry: FileInfo) -> None:
        parts = self._parts(entry.url)
        for name, kind in TABLE_FOLDERS.items():
            if name in parts:
                raise table_error("/".join([self._root, *parts[: parts.index(name)]]), kind)
        if parts[-2:-1] == ["metadata"] and is_iceberg_metadata(parts[-1]):
            raise table_error("/".join([self._root, *parts[:-2]]), "iceberg")

    def _parts(self, url: str) -> list[str]:
        below = url[len(self._root) :]
        below = (below.partition("?")[0] if self._is_web else below).strip("/")
        return below.split("/") if below else []


def _may_hold(folder: list[str], pattern: list[str]) -> bool:
    """Whether the pattern can match anything in this folder."""
    for name, part in zip(folder, pattern, strict=False):
        if part == "**":
            return True
        if not fnmatch.fnmatchcase(name, part):
            return False
    return True
