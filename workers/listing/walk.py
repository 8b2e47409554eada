"""From one file, folder or glob to its files, on disk and in remote storage alike.

A path is a root folder and a pattern below it, which is empty for a plain folder. The walk goes
down one level at a time, and enters no folder that the pattern cannot match. A folder that the
pattern matches is taken whole. A listing is complete, or it is an error.
"""

import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

from shmloader.errors import DataError, SpecError
from shmloader.protocol.recipe import File
from shmloader.text import is_url, shown, suggest

from ..storage.files import look_up
from ..storage.handle import stamp_of
from ..storage.remote import service_for
from ..storage.service import FileInfo, Outage, in_parallel, vanished
from .files import HIDDEN, Found, Search, is_leftover_folder, is_marker, is_web, map_paths

MOST_PATHS = 100_000
MAX_DEPTH = 64
#: Where requests are rationed, more folders than this are listed in one go.
_RATIONED_FOLDERS = 16
_BRACES = re.compile(
    r"\{(?:(?P<first>\d{1,18})\.\.(?P<last>\d{1,18})(?:\.\.(?P<step>\d{1,18}))?"
    r"|(?P<list>[^{},]*,[^{}]*))\}"
)


class _Folder(NamedTuple):
    """A folder to list.

    Attributes:
        states: The states of the `_Pattern` after its path.
        is_open: Whether files at any depth below it may match.
        only: The one name in it that can match, if there is just one.
    """

    path: str
    states: frozenset[int]
    is_open: bool
    only: str | None


class _Storage(Protocol):
    """All that the walk needs. An entry has `name`, `path` and `is_file()`, like `os.DirEntry`."""

    def start(self, given: str) -> Found | tuple[str, list[str]]:
        """The file that a path names, or else its root folder and the parts of its pattern."""

    def entries(self, folders: list[_Folder]) -> Iterable[Iterable[Any]]:
        """What lies in each folder. Also notes their markers in the `Search`."""

    def files(self, entries: list[Any], root: str) -> list[Found]:
        """The entries with their sizes and stamps. Only matching files are asked for those."""


def walk(
    given: str, search: Search, check: Callable[[list[str]], None] = lambda folders: None
) -> Found | list[Found]:
    """The file that a path names, or those that a folder or glob holds.

    Below a plain folder, `check` sees each level's folders before the walk goes deeper.
    """
    storage: _Storage = _Remote(given, search) if is_url(given) else _Disk(search)
    if isinstance(start := storage.start(given), Found):
        return start
    root, parts = start
    pattern = _Pattern(parts, is_escaped=is_web(given))
    level, files = [pattern.folder(root, pattern.start)], []
    for _ in range(MAX_DEPTH + 1):
        below = []
        for folder, entries in zip(level, storage.entries(level), strict=True):
            for entry in entries:
                if not (states := pattern.after(folder.states, entry.name)):
                    continue
                if not entry.is_file():
                    below.append(pattern.folder(entry.path, states))
                elif states == pattern.end:
                    files.append(entry)
        if not parts:
            check([folder.path for folder in level])
        if not (level := below):
            return storage.files(files, root)
    raise DataError(f"{shown(level[0].path)} is over {MAX_DEPTH} folders deep; name a folder below")


class _Pattern:
    """Matches a path name by name. A state is the number of the pattern's parts matched so far.

    Names that start with "_" or "." count only where the pattern spells that out.
    """

    def __init__(self, parts: list[str], *, is_escaped: bool) -> None:
        self._parts = [*parts[:-1], "*"] if parts[-1:] == ["**"] else parts
        self._tests = [re.compile(fnmatch.translate(part)).match for part in self._parts]
        self._is_escaped = is_escaped
        self._closures = [self._closure(state) for state in range(len(parts) + 1)]
        self.start, self.end = self._closures[0], self._closures[-1]

    def _closure(self, state: int) -> frozenset[int]:
        """`**` may stand for no folder at all."""
        is_any = self._parts[state : state + 1] == ["**"]
        return frozenset([state, *(self._closure(state + 1) if is_any else ())])

    def after(self, states: frozenset[int], name: str) -> frozenset[int]:
        """The states after one more name. None are left if nothing with that path can match."""
        # Over HTTP, a pattern may be written with escapes or without.
        plain = unquote(name) if self._is_escaped else name
        is_hidden = plain.startswith(HIDDEN)
        if states == self.end and not is_hidden:
            return states
        reached: frozenset[int] = frozenset()
        for state in states - self.end:
            if is_hidden and not self._parts[state].startswith(HIDDEN):
                continue
            if self._parts[state] == "**":
                reached |= self._closures[state]
            elif self._tests[state](name) or (plain != name and self._tests[state](plain)):
                reached |= self._closures[state + 1]
        return self.end if self.end <= reached else reached

    def folder(self, path: str, states: frozenset[int]) -> _Folder:
        part = "**" if states == self.end else self._parts[min(states)]
        return _Folder(path, states, part == "**", None if _has_wildcard(part) else part)


class _OnDisk(NamedTuple):
    """An entry that was found without listing its folder."""

    name: str
    path: str

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def stat(self) -> os.stat_result:
        return os.stat(self.path)


class _Disk:
    """Follows links. Anything that is not a file is entered, so a broken link is an error."""

    def __init__(self, search: Search) -> None:
        self._search = search
        #: For each open folder, its device and inode, and those of the open folders above it.
        self._ancestors: dict[str, tuple[tuple[int, int], ...]] = {}
        self._root = ""

    def start(self, given: str) -> Found | tuple[str, list[str]]:
        self._root = path = whole_path(given, self._search.folder)
        if os.path.isdir(path):
            return path, []
        if os.path.lexists(path):
            if os.path.exists(path) and not os.path.isfile(path):
                raise SpecError(f"{shown(path)} is a pipe, socket or device; name a regular file")
            return self.files([_OnDisk("", path)], os.path.dirname(path))[0]
        if not _has_wildcard(pattern := os.path.expanduser(given)):
            raise SpecError(f"{shown(path)} does not exist; {_nearby_names(path)}", code="no_files")
        fixed = fixed_part(pattern)
        self._root = os.path.normpath(os.path.join(self._search.folder, fixed))
        parts = [part for part in pattern[len(fixed) :].split("/") if part not in ("", ".")]
        # As in a shell, `*/` matches only folders.
        return self._root, [*parts, "*"] if pattern.endswith("/") else parts

    def entries(self, folders: list[_Folder]) -> Iterable[Iterable[Any]]:
        for folder in folders:
            try:
                yield self._entries(folder)
            except NotADirectoryError:
                yield []  # A pipe, socket or device.
            except OSError as error:
                raise _unlisted(folder.path, error) from None

    def _entries(self, folder: _Folder) -> list[Any]:
        path = folder.path
        if path == self._root and not os.path.lexists(path):
            return []
        # `lost+found` cannot be read, and a recycle bin may be large.
        is_leftover = path != self._root and is_leftover_folder(os.path.basename(path))
        if is_leftover and not self._search.keeps_strays:
            return []
        status = os.stat(path)
        if folder.is_open:
            above = self._ancestors.get(os.path.dirname(path), ())
            if (status.st_dev, status.st_ino) in above:
                return []  # A link back to a folder that is being read already.
            self._ancestors[path] = (*above, (status.st_dev, status.st_ino))
        if folder.only is not None:
            try:
                os.lstat(named := os.path.join(path, folder.only))
            except FileNotFoundError:
                return []
            return [_OnDisk(folder.only, os.path.normpath(named))]
        with os.scandir(path) as scan:
            entries = list(scan)
        self._search.markers[path] = {entry.name for entry in entries if is_marker(entry.name)}
        # `is_file` raises for a link to itself, where `isfile` leaves that to the listing.
        return [_OnDisk(e.name, e.path) if e.is_symlink() and _fails(e) else e for e in entries]

    def files(self, entries: list[Any], root: str) -> list[Found]:
        files = []
        for entry in entries:
            try:
                status = entry.stat()
            except OSError as error:
                raise _unlisted(entry.path, error) from None
            files.append(Found.at(entry.path, status.st_size, stamp_of(status), root))
        return files


def _fails(link: os.DirEntry[str]) -> bool:
    try:
        link.stat()
    except OSError:
        return True
    return False


def _unlisted(path: str, error: OSError) -> DataError:
    return DataError(
        f"{shown(path)} cannot be listed ({error.strerror}); check its permissions, and that it is "
        "no broken link, or give a path that leaves it out",
        code="unreadable_file",
    )


def _nearby_names(path: str) -> str:
    while not os.path.lexists(parent := os.path.dirname(path)):
        path = parent
    try:
        names = sorted(name for name in os.listdir(parent) if not name.startswith("."))
    except OSError:
        names = []
    if not names:
        return "check the path and the working folder"
    return f"in {shown(parent)}, {suggest(os.path.basename(path), names)}"


class _InStorage(NamedTuple):
    """A remote entry. Only a file has `info`."""

    name: str
    path: str
    info: FileInfo | None

    def is_file(self) -> bool:
        return self.info is not None


class _Remote:
    """Lists a level's folders side by side. One response may tell of folders further down too."""

    def __init__(self, url: str, search: Search) -> None:
        self._service, self._search = service_for(url, search.storage), search
        self._root, self._is_web = url.rstrip("/"), is_web(url)
        self._known: dict[str, dict[_InStorage, None]] = defaultdict(dict)
        self._unlisted: set[str] = set()

    def start(self, given: str) -> Found | tuple[str, list[str]]:
        info, parts = _info(given, self._search.storage), []
        if info is not None and not info.is_folder:
            return named_file(given, info.size, info.stamp)
        if info is None:
            if not _is_remote_glob(given):
                raise _missing(given)
            self._root = fixed_part(given)
            parts = given[len(self._root) :].strip("/").split("/")
        self._unlisted.add(self._root)
        return self._root, parts

    def entries(self, folders: list[_Folder]) -> Iterable[Iterable[Any]]:
        # Once all that lies below may match, one deep listing takes the fewest requests.
        requests = [
            (folder.path, folder.is_open and self._service.lists_deep)
            for folder in folders
            if folder.path in self._unlisted
        ]
        if self._service.rations_requests and len(requests) > _RATIONED_FOLDERS:
            requests = [(self._root, True)]
            self._unlisted.clear()
        for (path, _), infos in zip(requests, in_parallel(self._list, requests), strict=True):
            self._unlisted.discard(path)
            for info in infos:
                self._add(info, path)
        for folder in folders:
            entries = self._known.pop(folder.path, {})
            self._search.markers[folder.path] = {e.name for e in entries if is_marker(e.name)}
            yield entries

    def _list(self, request: tuple[str, bool]) -> list[FileInfo]:
        path, is_deep = request
        try:
            return self._service.listed(path, deep=is_deep)
        except FileNotFoundError:
            raise _missing(path) if path == self._root else vanished(path) from None

    def _add(self, info: FileInfo, listed: str) -> None:
        """Adds an entry to its folder, and each folder above it to that folder's parent."""
        if info.is_folder:
            self._unlisted.add(info.url)
        folder, _, name = (info.url.partition("?")[0] if self._is_web else info.url).rpartition("/")
        entry = _InStorage(name, info.url, None if info.is_folder else info)
        while len(folder) >= len(listed) and entry not in self._known[folder]:
            self._known[folder][entry] = None
            above, _, name = folder.rpartition("/")
            folder, entry = above, _InStorage(name, folder, None)

    def files(self, entries: list[Any], root: str) -> list[Found]:
        infos = self._service.sized(list({entry.path: entry.info for entry in entries}.values()))
        return [Found.at(i.url, i.size, i.stamp, root) for i in infos if not i.is_folder]


def _missing(url: str) -> SpecError:
    return SpecError(
        f"{shown(url)} does not exist; check the URL and storage_options", code="no_files"
    )


def _is_remote_glob(url: str) -> bool:
    return "*" in url.partition("?")[0] if is_web(url) else _has_wildcard(url)


def _info(url: str, storage: bytes) -> FileInfo | None:
    """A name with wildcards may be a real name. Servers may refuse it, which gives None."""
    try:
        return service_for(url, storage).look_up(url)
    except FileNotFoundError:
        return None
    except DataError as error:
        if _is_remote_glob(url) and not isinstance(error, Outage):
            return None
        raise


def look_up_files(urls: Sequence[bytes], storage: bytes) -> list[File | None]:
    """The file that each URL or whole path names, if it names one."""

    def file_at(path: str) -> File | None:
        info = _info(path, storage) if is_url(path) else look_up(path, storage)
        if info is None or info.is_folder:
            return None
        return File(os.fsencode(path), info.size, info.stamp)

    return map_paths(file_at, list(map(os.fsdecode, urls)))


def named_file(url: str, size: int, stamp: str) -> Found:
    return Found.at(url, size, stamp, url.rstrip("/").rpartition("/")[0])


def without_file_scheme(given: str) -> str:
    return unquote(given.removeprefix("file://")) if given.startswith("file://") else given


def whole_path(given: str, folder: str) -> str:
    path = os.path.join(folder, os.path.expanduser(given))
    # Past a symbolic link, ".." is not the textual parent.
    return os.path.realpath(path) if ".." in path.split("/") else os.path.normpath(path)


def _has_wildcard(path: str) -> bool:
    return glob.escape(path) != path


def is_pattern(path: str) -> bool:
    return _has_wildcard(path) or bool(_BRACES.search(path))


def fixed_part(pattern: str) -> str:
    """The folders before the first wildcard or braces."""
    head = re.split(r"[*?\[]", split_at_braces(pattern)[0], maxsplit=1)[0]
    return head.rpartition("/")[0] or ("/" if head.startswith("/") else "")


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
    start = path.rfind("/", 0, before_braces(path, braces.start())) + 1
    return path[:start], path[start:]


def before_braces(path: str, index: int) -> int:
    """Where the outermost braces that are open at `index` start, or else `index`."""
    while path.count("{", 0, index) > path.count("}", 0, index):
        index = path.rindex("{", 0, index)
    return index
