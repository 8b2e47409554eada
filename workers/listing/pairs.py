"""Files whose format does not show in their own bytes.

A file that has an index of its name beside it, as Megatron's do, is listed as one file of two
parts. A path may name either of them, or their common prefix.
"""

import dataclasses
import os
from collections.abc import Callable

from shmloader.cache.keys import joined_stamp
from shmloader.errors import SpecError
from shmloader.protocol.recipe import File, ReadAs
from shmloader.spec.formats import FORMATS, Format, has_extension
from shmloader.text import is_url

from ..storage.files import look_up
from .files import Found, Match, Search, exists, map_paths
from .walk import is_pattern, named_file, whole_path


def _formats(search: Search) -> list[Format]:
    return [f for f in FORMATS.values() if f.companion and search.format in (None, f.name)]


def _found(path: str, search: Search, root: str = "") -> Found | None:
    child = look_up(path, search.storage) if exists(path, search.storage) else None
    if child is None or child.is_folder:
        return None
    file = named_file(path, child.size, child.stamp)
    return file._replace(root=root or file.root)


def by_prefix(given: str, search: Search, walk: Callable[[], Match]) -> Match:
    """What `walk` finds, unless that is nothing and the path is the prefix of a pair."""
    prefix = given if is_url(given) else whole_path(given, search.folder)

    def pair() -> Match | None:
        for format in () if is_pattern(given) else _formats(search):
            for extension in (format.extensions, format.companion):
                if file := _found(f"{prefix}.{extension}", search):
                    return Match(given, [file], is_named=True)
        return None

    # Where listing is not allowed, a path that does not exist is refused, so it is not tried.
    if search.format and (found := pair()):
        return found
    try:
        match = walk()
    except SpecError as error:
        if error.code == "no_files" and (found := pair()):
            return found
        raise
    # Megatron makes a folder of the prefix's name for its caches.
    is_cache = all(file.below_root.startswith("cache/") for file in match.files)
    return (is_cache and match.files and pair()) or match


def with_indexes(matches: list[Match], search: Search) -> list[Match]:
    """Join each pair. Where there is one, half a pair is marked too, to be found damaged."""
    for format in _formats(search):
        matches = _paired(matches, format, search)
    return matches


def _paired(matches: list[Match], format: Format, search: Search) -> list[Match]:
    own, index = f".{format.extensions}", f".{format.companion}"
    halves = [(m, file) for m in matches for file in m.files if file.path.endswith((own, index))]
    if not halves:
        return matches
    listed = {file.path: file for _, file in halves}

    def other(path: str) -> str:
        return path.removesuffix(own) + index if path.endswith(own) else path[: -len(index)] + own

    # A folder has shown all that it holds.
    roots = {other(f.path): f.root for m, f in halves if m.is_named or m.pattern}
    missing = [path for path in roots if path not in listed]
    looked_up = map_paths(lambda path: _found(path, search, roots[path]), missing)
    known = listed | {file.path: file for file in looked_up if file}

    def joined(match: Match) -> Match:
        has_pairs = any(file.path in listed and other(file.path) in known for file in match.files)
        files = []
        for file in match.files:
            partner = known.get(other(file.path)) if file.path in listed else None
            is_half = file.path in listed and (has_pairs or search.format)
            if is_half and (file.path.endswith(own) or partner is None):
                files.append(file._replace(format=format.name, companion=partner))
            elif partner is None:
                files.append(file)
            elif partner.path not in listed:
                files.append(partner._replace(format=format.name, companion=file))
        return dataclasses.replace(match, files=files)

    pairs = ((match, joined(match)) for match in matches)
    return [new for old, new in pairs if new.files or not old.files]


def own_files(match: Match, search: Search) -> Match:
    """Any bytes would pass for a format that `has_pieces`, so only names can choose its files."""
    if search.format is None or not FORMATS[search.format].has_pieces or match.is_named:
        return match
    files = [file for file in match.shards if has_extension(file.name, search.format)]
    if not files and not match.pattern.rpartition("/")[2].strip("*"):
        raise SpecError(
            f"{match.label} has no file that is named like {FORMATS[search.format].title}; give "
            "a glob with their extension, or list them",
            code="no_files",
        )
    return match.keeping(files or match.shards)


def read_as(found: Found, partition: tuple[tuple[str, int | str | None], ...]) -> File:
    path = os.fsencode(found.path)
    if found.companion is None:
        how = ReadAs(found.format) if found.format else None
        return File(path, found.size, found.stamp, partition, read_as=how)
    parts = tuple(File(os.fsencode(f.path), f.size, f.stamp) for f in (found, found.companion))
    size, how = sum(part.size for part in parts), ReadAs(found.format, parts=parts)
    return File(path, size, joined_stamp(parts), partition, read_as=how)
