"""From a source's paths to its files, in natural order, each with its Hive partition.

`listing_of` is the entry point: braces are expanded, each path is walked or read as a table, and
`_chosen` then takes out leftovers, obeys cards, splits and commit logs, and checks what is left.
"""

import functools
import itertools
import os
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from urllib.parse import unquote

import msgspec

from shmloader.errors import SpecError
from shmloader.protocol import requests
from shmloader.protocol.recipe import File
from shmloader.protocol.requests import Listing
from shmloader.text import is_remote, is_url, redact, shown

from . import splits, tables
from .cards import CardFiles, by_cards
from .checks import check_files, committed, refuse_empty_paths, without_stale_splits
from .classes import roots_of, with_classes
from .files import (
    Found,
    Match,
    Search,
    common_folder,
    data_files,
    exists,
    is_leftover,
    is_web,
    map_paths,
    natural,
    partition_of,
    partition_types,
    some,
    without_leftovers,
)
from .pairs import by_prefix, own_files, read_as, with_indexes
from .splits import ALL, hub_split, split_named
from .tables import ICEBERG, PLAIN, TableFound, is_logged, names_iceberg_metadata, table_match
from .walk import (
    before_braces,
    expand_braces,
    fixed_part,
    named_file,
    split_at_braces,
    walk,
    whole_path,
    without_file_scheme,
)

#: Rules of release 0.2.0, for `_advice_for_old_states`.
_HELD_ROWS = re.compile(
    r"(^tmp|\.(parquet|arrow|feather|jsonl|tar))(?!.*(lock|aria2|identifier)$)", re.I
)
_NOTE = re.compile(r"(?i)readme.*|licen[cs]e.*|state\.json|dataset_\w+\.json|.*\.(md|py|ya?ml)")
_MOST_SPELLED_OUT = 64

#: Each pattern that braces give after a wildcard is a walk of its own.
_MOST_PATTERNS = 256

_DIGITS = re.compile(r"[0-9]+")


def listing_of(request: requests.ListFiles, paths: list[bytes]) -> requests.Listing:
    folder = os.fsdecode(request.folder)
    search = Search(
        folder,
        request.storage,
        request.format,
        request.split,
        request.version,
        request.filter,
        request.config,
        _columns_of(request.filter) | _columns_of(request.later_filter),
        request.keeps_strays,
    )
    listing = list_files(list(map(os.fsdecode, paths)), search, request.known)
    if search.is_loose:
        # No file is ruled out, since the labels follow from them all.
        files = [os.fsdecode(file.path) for file in listing.files]
        roots = roots_of(files, list(map(os.fsdecode, paths)), folder, request.split)
        listing = msgspec.structs.replace(listing, roots=tuple(map(os.fsencode, roots)))
        return with_classes(listing, request)
    if not listing.pins:
        # Before a filter rules files out, since that must move no row to another part of a split.
        folders = distinguishing_folders(listing.files, list(map(os.fsdecode, paths)), folder)
        listing = msgspec.structs.replace(listing, folders=folders)
    return _pruned(listing, request) if listing.partitions and request.filter else listing


def _columns_of(filter: bytes) -> frozenset[str]:
    if not filter:
        return frozenset()
    from ..schema.filters import FAULTS, operands_of

    try:
        return frozenset(operands_of(pickle.loads(filter)))
    except FAULTS:
        return frozenset()  # Resolving the filter will say what is wrong with it.


def _pruned(listing: requests.Listing, request: requests.ListFiles) -> requests.Listing:
    from ..reading.pruning import possible_files

    possible = possible_files(request.filter, listing.files, listing.partitions, request.storage)
    if not any(ok and file.partition for ok, file in zip(possible, listing.files, strict=True)):
        return listing  # Their footers are still needed, for the columns.
    kept = {old: new for new, old in enumerate(i for i, ok in enumerate(possible) if ok)}
    return msgspec.structs.replace(
        listing,
        files=[listing.files[index] for index in kept],
        named=[kept[index] for index in listing.named if index in kept],
    )


def list_files(paths: Sequence[str], search: Search, known: Sequence[File] = ()) -> Listing:
    known = [file for file in known if not names_iceberg_metadata(os.fsdecode(file.path))]
    found = (named_file(os.fsdecode(file.path), file.size, file.stamp) for file in known)
    done = {file.path: [Match(file.path, [file], is_named=True)] for file in found}
    urls = [given for given in dict.fromkeys(paths) if given not in done and is_remote(given)]
    done.update(zip(urls, map_paths(lambda url: _matches(url, search), urls), strict=True))
    walked = [match for given in paths for match in done.get(given) or _matches(given, search)]
    pins = tuple(match.pin for match in walked if match.pin)
    if search.version is not None and not pins:
        raise SpecError(
            f"{walked[0].label} is no Delta Lake or Iceberg table, so it has no versions; leave "
            "version out, and to pin plain files, list them"
        )
    walked = with_indexes(walked, search)
    matches = [own_files(match, search) for match in _chosen(walked, search)]
    files = [file for match in matches for file in match.files]
    values = [
        partition_of(file, is_escaped=not match.is_named)
        for match in matches
        for file in match.files
    ]
    types = partition_types(values)
    typed = [
        tuple((k, int(v) if v is not None and types[k] == "int64" else v) for k, v in value.items())
        for value in values
    ]
    plain = (read_as(file, partition) for file, partition in zip(files, typed, strict=True))
    listed: list[File] = []
    named: list[int] = []
    for match in matches:
        named += range(len(listed), len(listed) + (len(match.logged) or match.is_named))
        listed += match.logged or itertools.islice(plain, len(match.files))
    advice = _advice_for_old_states(walked, matches, search)
    return Listing(listed, named, types, pins=pins, state_advice=advice)


def _chosen(walked: list[Match], search: Search) -> list[Match]:
    """The files that the source means, of those that its paths lead to."""
    tables.refuse_table_files(walked, search)
    refuse_empty_paths(walked, search)
    matches = walked if search.keeps_strays else list(map(without_leftovers, walked))
    matches = [without_stale_splits(match, search) for match in matches]
    parts = [by_cards(match, search) for match in matches]
    if search.config is not None and not any(part.has_card for own in parts for part in own):
        raise SpecError(
            f"{matches[0].label} has no configs, which a dataset's README.md would list; leave "
            "config out, or name the folder of the README.md"
        )
    wanted = _of_split(list(itertools.chain(*parts)), search)
    for index, (match, own) in enumerate(zip(matches, parts, strict=True)):
        paths = {file.path for part in own for file in part.match.files} & wanted
        matches[index] = match.keeping([file for file in match.files if file.path in paths])
    matches = committed([match for match in matches if match.files or match.logged], search)
    if search.split is None:
        kept = {file.path for match in matches for file in match.files}
        for match, is_split, _ in itertools.chain(*parts):
            if match.is_named or is_split:
                continue
            match = match.keeping([file for file in match.files if file.path in kept])
            splits.refuse_several_splits(match, search)
            folders = {file.folder: file for file in match.shards}.values()
            pairs = (pair for file in folders for pair in partition_of(file).items())
            splits.refuse_split_partitions(pairs, match.given, search)
    check_files(matches, search)
    return matches


def _of_split(parts: list[CardFiles], search: Search) -> set[str]:
    """The paths of the files in the split that is asked for."""
    label = parts[0].match.label
    by_card = {file.path for part in parts if part.is_split for file in part.match.files}
    others = [part.match for part in parts if not part.is_split and part.match.files]
    if search.split == ALL:
        for match in others:
            if found := splits.spelled(match.files, ALL, search):
                raise SpecError(
                    f'split="all" means every split, but {match.label} also has files that are '
                    f'called "all": {some([file.path for file in found])}. Name their folder, or '
                    "list the folders or files that you mean"
                )
    if search.split in (None, ALL) or not any(part.match.files for part in parts):
        return by_card | {file.path for match in others for file in match.files}
    assert search.split is not None
    picked, names = splits.of_split(others, search)
    if not picked and not by_card:
        raise splits.no_such_split(label, search.split, names)
    return by_card | {file.path for file in picked}


def _matches(given: str, search: Search) -> list[Match]:
    """Braces before any wildcard stand for a list of paths. Later ones are part of the glob."""
    path = without_file_scheme(given)
    if "{" not in path:
        return [_match(path, [path], search)]
    path, mark, query = path.partition("?") if is_web(path) else (path, "", "")
    start, rest = split_at_braces(path)
    while rest and _exists(start + (name := rest.partition("/")[0]), search):
        further, rest = split_at_braces(rest[len(name) :])
        start += name + further
    if not rest:
        return [_match(path + mark + query, [path + mark + query], search)]
    wildcards = "*" if is_web(path) else "*?["
    is_in_glob = any(each in start for each in wildcards) and not _exists(start, search)
    cut = 0 if is_in_glob else _first_wildcard(rest, wildcards)
    prefixes, suffix = expand_braces(rest[:cut]), rest[cut:]
    suffixes = expand_braces(suffix, _MOST_PATTERNS)

    def match_of(prefix: str) -> Match:
        patterns = [start + prefix + each + mark + query for each in suffixes]
        return _match(start + prefix + suffix + mark + query, patterns, search)

    if not is_url(path):
        return list(map(match_of, prefixes))
    return map_paths(
        lambda url: match_of(url[len(start) :]), [start + prefix for prefix in prefixes]
    )


def _first_wildcard(path: str, wildcards: str) -> int:
    """The index of the first wildcard or of the braces around it, or else the path's length."""
    indexes = [path.index(each) for each in wildcards if each in path]
    return before_braces(path, min(indexes)) if indexes else len(path)


def _exists(path: str, search: Search) -> bool:
    """A name with braces may be a real name. Servers may refuse it, which counts as False."""
    if not is_url(path):
        return os.path.lexists(whole_path(path, search.folder))
    return "*" not in path and exists(path, search.storage)


def _match(given: str, patterns: list[str], search: Search) -> Match:
    return by_prefix(given, search, lambda: _walked(given, patterns, search))


def _walked(given: str, patterns: list[str], search: Search) -> Match:
    """`patterns` are what the braces in a glob give; otherwise just the path."""
    whole = given.rstrip("/") if is_url(given) else whole_path(given, search.folder)
    if is_logged(search.format) or (not search.format and names_iceberg_metadata(whole)):
        return table_match(whole, search.format or ICEBERG, search)
    check = functools.partial(tables.stop_at_tables, search=search)
    try:
        results = [walk(pattern, search, check) for pattern in patterns]
    except TableFound as table:
        if table.folder == whole and not search.format and is_logged(table.format):
            return table_match(whole, table.format, search)
        is_plain = (table.folder, table.format, search.format) == (whole, ICEBERG, PLAIN)
        numbered = tables.numbered_metadata(whole, search.storage) if is_plain else {}
        if not tables.of_several_tables(numbered, search.storage):
            raise table.error() from None
        return Match(given, _sorted([walk(f"{whole}/data", search)]), is_named=False)
    if len(results) == 1 and isinstance(results[0], Found):
        return Match(given, [results[0]], is_named=True)
    files = _sorted(results)
    is_folder = files[0].root == whole if files else _exists(given, search)
    if not files and not is_folder:
        hint = "" if is_url(given) else " and the working folder"
        raise SpecError(f"No file matches {shown(whole)}; check the pattern{hint}", code="no_files")
    pattern = "" if is_folder else given[len(fixed_part(given)) :].strip("/")
    return Match(given, files, is_named=False, pattern=pattern, format=search.format)


def _sorted(results: list[Found | list[Found]]) -> list[Found]:
    lists = [[result] if isinstance(result, Found) else result for result in results]
    files = {file.path: file for file in itertools.chain(*lists)}
    return sorted(files.values(), key=lambda file: (natural(file.path), file.path))


def distinguishing_folders(
    files: Sequence[File], paths: Sequence[str], working_folder: str
) -> dict[bytes, bytes]:
    """The folders, without partitions, that tell apart files of one name. Keyed by path.

    `Spec.split` knows a file by its name and partition. Folders count only where those are not
    enough, and only below the folder that the source names, which can therefore be moved.
    """
    places = [redact(os.fsdecode(file.path)).rpartition("/") for file in files]
    holders = defaultdict(set)
    for file, (folder, _, name) in zip(files, places, strict=True):
        holders[file.partition, name].add(folder)
    if all(len(folders) == 1 for folders in holders.values()):
        return {}
    # Numbered files go together: part-7 must not move when a later folder is the second to reach 7.
    series = [
        (_without_partition(folder, file), _DIGITS.sub("0", name))
        for file, (folder, _, name) in zip(files, places, strict=True)
    ]
    repeated = {
        own
        for file, (_, _, name), own in zip(files, places, series, strict=True)
        if len(holders[file.partition, name]) > 1
    }
    chosen = [index for index, own in enumerate(series) if own in repeated]
    roots = roots_of([os.fsdecode(files[i].path) for i in chosen], paths, working_folder, None)
    depth = common_folder(roots).count("/") + 1
    below = ((files[i], "/".join(places[i][0].split("/")[depth:])) for i in chosen)
    return {file.path: os.fsencode(_without_partition(folder, file)) for file, folder in below}


def _without_partition(folder: str, file: File) -> str:
    keys = dict(file.partition)
    parts = (part.partition("=") for part in folder.split("/"))
    return "/".join("".join(part) for part in parts if not (part[1] and unquote(part[0]) in keys))


# States that release 0.2.0 saved, when it chose other files.


def _advice_for_old_states(walked: Sequence[Match], chosen: Sequence[Match], search: Search) -> str:
    """How to load a state of release 0.2.0. It is empty if the files are the same.

    That release read unfinished files, passed over cards and Spark's log, and picked a split's
    files by the rules below. They must not change.
    """
    found = [file for match in walked for file in match.files]
    listed = [file for match in chosen for file in match.files]
    if search.split == ALL or (search.split is None and len(found) == len(listed)):
        return ""
    if search.is_loose:
        now = dict.fromkeys(file.path for file in listed)
        if search.split is not None:
            folders = {file.folder for file in listed}
            found = [f for f in found if f.folder in folders and not _NOTE.fullmatch(f.name)]
        then = dict.fromkeys(file.path for file in found)
    else:
        now = dict.fromkeys(file.path for file in data_files(listed, search.format))
        then = dict.fromkeys(
            file.path for file in _of_released_split(_released_data(found, now, search), search)
        )
    if not then or then.keys() == now.keys():
        return ""
    changes = [
        f"{verb} {some(paths)}"
        for verb, paths in (
            ("also read", [path for path in then if path not in now]),
            ("did not read", [path for path in now if path not in then]),
        )
        if paths
    ]
    format = f", format={search.format!r}" if search.format else ""
    line = f"Source({list(map(shown, then))!r}{format})"
    if len(then) > _MOST_SPELLED_OUT:
        line = f"Source(files{format}), where files has those {len(then):,} in natural order"
    return (
        f" Release 0.2.0 {', and '.join(changes)}; to load a state that it saved, list the files "
        f"that it read: {line}."
    )


def _released_data(found: list[Found], now: dict[str, None], search: Search) -> list[Found]:
    """0.2.0 obeyed `state.json` and Databricks' markers, and told other files by their content."""
    saved = {file.folder for file in found if file.name == "state.json"}
    data = set(data_files([file for file in found if not is_leftover(file.name)], search.format))

    def was_read(file: Found) -> bool:
        if file.folder in saved or "-tid-" in file.name:
            return file.path in now
        return file in data or bool(is_leftover(file.name) and _HELD_ROWS.search(file.name))

    return list(filter(was_read, found))


def _of_released_split(files: list[Found], search: Search) -> list[Found]:
    if (split := search.split) is None:
        return files

    def folders(file: Found) -> list[str]:
        names = [file.root.rpartition("/")[2], *file.below_root.split("/")[:-1]]
        return [name.removeprefix("split=") for name in names]

    ways: list[Callable[[Found], Iterable[str]]]
    ways = [lambda file: [hub_split(file.name)], folders, lambda file: [splits.stem(file.name)]]
    spelled = [[file for file in files if split in names(file)] for names in ways]
    if found := next((each for each in spelled if 0 < len(each) < len(files)), []):
        return found
    by_name: dict[str, list[Found]] = {}
    by_folder: dict[str, list[Found]] = {}
    for file in files:
        names = [name for name in file.below_root.split("/")[-2::-1] if "=" not in name]
        folder = next(filter(None, map(split_named, names)), None)
        own, other = split_named(file.name), hub_split(file.name)
        by_name.setdefault(own or folder or other, []).append(file)
        by_folder.setdefault(folder or own or other, []).append(file)
    usual = max(by_name, by_folder, key=len)
    known = usual.keys() - {""}
    if (any(spelled) and len(known) < 2) or (not known and split == "train"):
        return files
    return usual.get(split_named(split) or split, [])
