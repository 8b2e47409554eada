"""Loose files: which are rows, the class folder of each, and the classes of the splits beside it.

A file is named below its *root*, whose subfolders are the classes. A label is a class's index in a
list, so that list must not depend on which split is read, nor on whether `split=`, a path or a glob
names it. It is therefore found from the folders alone.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from msgspec.structs import replace

from shmloader.errors import DataError, SpecError
from shmloader.protocol.recipe import File
from shmloader.protocol.requests import ListFiles, Listing
from shmloader.spec.media import MEDIA_KINDS, NOUNS_BY_EXTENSION
from shmloader.text import is_url, redact

from ..storage.files import Child, children, look_up, open_file
from ..storage.service import Outage
from .files import HIDDEN, common_folder, is_leftover, is_leftover_folder, is_web, map_paths
from .splits import split_named
from .walk import fixed_part, is_pattern, without_file_scheme

#: Files that are not opened to see if they are media, since there may be one for each row.
_NO_MEDIA = re.compile(
    r".*\.(txt|md|rst|jsonl?|xml|xmp|[ct]sv|ya?ml|ini|db|log|py|html?|pdf|np[yz]|mat|pt|pkl"
    r"|caption|cls|cache|parquet|zip|tar|gz|lab|srt|vtt|textgrid)",
    re.IGNORECASE,
)
#: Folders that hold the files of a split that has no labels, as in Tiny ImageNet's `val/images`.
_NO_CLASS = re.compile(r"(test_?)?(images?|imgs?)|test|unknown|unlabell?ed|all", re.IGNORECASE)
_HEAD_BYTES = 32
#: More sibling folders than this are not taken for splits, unless their names say so.
_MOST_UNNAMED_SPLITS = 16
#: A sibling may hold millions of files, so it is listed only if it has one of this many classes.
_CLASSES_TRIED = 6
#: How far below a class folder a first file is looked for.
_MOST_DEPTH = 8


def roots_of(
    files: Sequence[str], paths: Sequence[str], folder: str, split: str | None
) -> list[str]:
    """Each file's root: the named folder, a glob's fixed part, or what listed files share."""
    named = {_start(path, folder) for path in paths}
    parents = [redact(file).rpartition("/")[0] for file in files]
    found = {parent: _within(parent, named, split) for parent in set(parents)}
    # If the folder that was named is the split, a `train` below it is a class like the others.
    whole = {root for root in named.intersection(found.values()) if _is_split(root, split)}
    found = {parent: _within(parent, whole, None) or root for parent, root in found.items()}
    shared = common_folder(parent for parent, root in found.items() if root is None)
    return [shared if (root := found[parent]) is None else root for parent in parents]


def _start(given: str, folder: str) -> str:
    if is_url(path := without_file_scheme(given)):
        path = redact(path)
        return (fixed_part(path) if is_pattern(path) else path).rstrip("/")
    whole = os.path.join(folder, path)
    whole = whole if os.path.lexists(whole) else os.path.join(folder, fixed_part(path))
    return os.path.realpath(whole) if ".." in whole.split("/") else os.path.normpath(whole)


def _within(parent: str, named: set[str], split: str | None) -> str | None:
    parts = parent.split("/")
    depth = next((n for n in range(1, len(parts) + 1) if "/".join(parts[:n]) in named), None)
    if depth is None:
        return None
    for place in range(depth, len(parts)) if split else ():
        if _is_split(parts[place], split):
            return "/".join(parts[: place + 1])
    return "/".join(parts[:depth])


def _is_split(folder: str, split: str | None) -> bool:
    name = folder.rpartition("/")[2]
    return split is not None and (
        name == split or split_named(name) == (split_named(split) or split)
    )


class _Split(NamedTuple):
    """The class folder of each file of one split, by the file's index in the listing."""

    folders: dict[int, str]
    #: Whether a dataset card has made it a split, under a name that does not tell.
    is_by_card: bool


def with_classes(listing: Listing, request: ListFiles) -> Listing:
    if request.media:
        listing = _media_of(listing, request)
    folders, unlisted = [""] * len(listing.files), ""
    splits: dict[frozenset[str], None] = {}
    for folder, split in _splits_of(listing, request).items():
        own, shared = set(split.folders.values()), []
        if request.finds_classes:
            try:
                shared = _Splits(request).shared_classes(folder, own, split.is_by_card)
            except DataError as error:
                shared, unlisted = [own], str(error)
        splits |= {frozenset(_plain(name, folder) for name in names): None for names in shared}
        known = set[str]().union(*shared)
        # `val/images/1.jpg` has no label if the classes are in the splits beside it.
        if not (known and known.isdisjoint(own) and _is_wrapper(own, folder)):
            for place, name in split.folders.items():
                folders[place] = _plain(name, folder)
    classes = tuple(tuple(sorted(names)) for names in splits)
    return replace(listing, class_folders=tuple(folders), classes=classes, unlisted=unlisted)


def _splits_of(listing: Listing, request: ListFiles) -> dict[str, _Split]:
    """The splits, by the folder that holds their class folders."""
    below: dict[str, dict[int, list[str]]] = defaultdict(dict)
    for index, (file, root) in enumerate(zip(listing.files, listing.roots, strict=True)):
        path = redact(os.fsdecode(file.path))[len(os.fsdecode(root)) :]
        below[os.fsdecode(root)][index] = path.lstrip("/").split("/")[:-1]
    splits: dict[str, _Split] = {}
    for top, files in below.items():
        above, _, last = top.rpartition("/")
        if not any(files.values()) and request.media and _is_class(last, above):
            top, files = above, {index: [last] for index in files}
        depth = _class_depth(list(files.values()), request.split)
        is_by_card = False
        if not depth and request.split != last and _family(last) != "":
            is_picked = request.split not in (None, "all")
            depth = _lone_depth(list(files.values()), is_picked)
            is_by_card = is_picked and depth > 0
        by_split: dict[str, dict[int, list[str]]] = defaultdict(dict)
        for index, names in files.items():
            if len(names) > depth:
                by_split["/".join([top, *names[:depth]])][index] = names[depth:]
        for folder, own in by_split.items():
            tops, level = {names[0] for names in own.values()}, 0
            if _is_wrapper(tops, folder) and all(len(names) > 1 for names in own.values()):
                folder, level = f"{folder}/{tops.pop()}", 1
            split = splits.setdefault(folder, _Split({}, is_by_card))
            split.folders.update((index, names[level]) for index, names in own.items())
    return splits


def _media_of(listing: Listing, request: ListFiles) -> Listing:
    """The listing's media and named files, or all if it has none: `prepare` may make media."""
    named, files = set(listing.named), {os.fsdecode(file.path): file for file in listing.files}
    by_name = {path: _is_named_media(redact(path), request) for path in files}
    unsure = [path for path, is_media in by_name.items() if is_media is None]
    found = map_paths(lambda path: _starts_as_media(files[path], request), unsure)
    by_name.update(zip(unsure, found, strict=True))
    kept = [
        index
        for index, file in enumerate(listing.files)
        if index in named or by_name[os.fsdecode(file.path)]
    ]
    if not kept:
        return listing
    return replace(
        listing,
        files=[listing.files[index] for index in kept],
        roots=tuple(listing.roots[index] for index in kept),
        named=[new for new, index in enumerate(kept) if index in named],
    )


def _is_named_media(path: str, request: ListFiles) -> bool | None:
    """None if the name does not tell."""
    if noun := NOUNS_BY_EXTENSION.get(os.path.splitext(path)[1][1:].lower()):
        return noun in request.media
    return False if _NO_MEDIA.fullmatch(path) else None


def _starts_as_media(file: File, request: ListFiles) -> bool:
    with contextlib.closing(open_file(file, request.storage)) as handle:
        head = bytes(handle.read(0, min(handle.size, _HEAD_BYTES)))
    return any(MEDIA_KINDS[noun].SIGNATURE.match(head) for noun in request.media)


def _is_class(name: str, parent: str) -> bool:
    """Whether a folder of media is one class of a split, as `val/cat` is."""
    return _family(parent.rpartition("/")[2]) == "" and not _NO_CLASS.fullmatch(name)


def _is_wrapper(names: Collection[str], parent: str) -> bool:
    """Whether `names` is a single folder that is not a class, as in `val/images` or `val/val`."""
    own = parent.rpartition("/")[2]
    return len(names) == 1 and all(name == own or _NO_CLASS.fullmatch(name) for name in names)


def _class_depth(folders: list[list[str]], split: str | None) -> int:
    """How many folders lie between a root and its classes: none, or all down to the splits'.

    Beside `bus` and `car`, `train` is a class.
    """
    for depth in range(_MOST_DEPTH):
        tops = {names[depth] for names in folders if len(names) > depth}
        worded = [top for top in tops if _family(top) is not None]
        is_nested = any(len(names) > depth + 1 for names in folders)
        if split == "all" and (len(worded) > 1 or (worded and is_nested)):
            return depth + 1
        if split == "all" and _have_classes_in_common(folders, depth):
            return depth + 1
        if is_nested and len(worded) == len(tops):
            return depth + 1
        if len(tops) != 1:
            break
    return 0


def _have_classes_in_common(folders: list[list[str]], depth: int) -> bool:
    pairs = {(names[depth], names[depth + 1]) for names in folders if len(names) > depth + 1}
    below = [name for _, name in pairs if not _NO_CLASS.fullmatch(name)]
    return len(set(below)) < len(below)


def _lone_depth(folders: list[list[str]], is_picked: bool) -> int:
    """How many folders that hold all the files are no class, as `pets` of `pets/cat` is none.

    The files of a split that `is_picked` may all be of one class.
    """
    levels = list(map(set, zip(*folders, strict=False)))
    for depth, names in enumerate(levels):
        if len(names) > 1:
            return depth
    if levels and _family(min(levels[-1])) == "":
        return len(levels)  # A split with no class folders, as in `train/1.png`.
    return max(len(levels) - 1, 0) if is_picked else 0


def _family(name: str) -> str | None:
    """A split folder's name without the split: "pets" for `pets_val`, "" for `val2017`."""
    words = re.findall(r"[a-z]+|\d+", name.lower())
    if (split := next(filter(split_named, words), None)) is None:
        return None
    words.remove(split)
    words = [word for word in words if word not in ("set", "split")]
    return "" if all(map(str.isdigit, words)) else " ".join(words)


def _is_listed(child: Child) -> bool:
    is_left_out = is_leftover_folder if child.is_folder else is_leftover
    return not child.name.startswith(HIDDEN) and not is_left_out(child.name)


def _plain(name: str, folder: str) -> str:
    """An index page escapes the names in a folder."""
    return unquote(name) if is_web(folder) else name


class _Splits:
    """Lists the folders beside a split's."""

    def __init__(self, request: ListFiles) -> None:
        self._request = request

    def shared_classes(self, folder: str, own: set[str], is_by_card: bool) -> list[set[str]]:
        """The classes of each split beside `folder`, or only its `own` if it stands alone."""
        parent, _, name = folder.rpartition("/")
        if _is_wrapper([name], parent) and self._is_only_folder(name, parent):
            folder = parent
            parent, _, name = folder.rpartition("/")
        # Either `root/val/cat`, or `root/val/rgb/cat`.
        for split, below in ((folder, ""), (parent, f"/{name}")):
            above, _, split_name = split.rpartition("/")
            family = _family(split_name)
            if family is not None and not (below and family):
                names = [other for other in self._folders(above) if _family(other) == family]
                if len(set(map(split_named, names))) > 1:
                    return self._classes([f"{above}/{other}{below}" for other in names], own)
        is_asked = is_by_card or self._request.split == name
        is_split = is_asked or self._request.split == "all"
        try:
            beside = self._folders(parent)
            usual = [other for other in beside if _family(other) == ""]
            words = set(map(split_named, usual))
            if "train" not in words and len(words) < 2:
                names = beside if is_asked else self._alike(parent, name, beside)
                return self._classes([f"{parent}/{other}" for other in names], own) or [own]
            if name in usual:
                return [own]
            # A split of another name, such as `root/ood`, takes the labels of `train` and `val`.
            theirs = self._classes([f"{parent}/{other}" for other in usual], own)
        except DataError as error:
            if is_split or isinstance(error, Outage):
                raise
            return [own]  # Nothing says that it is a split, and permissions may end here.
        in_common = own.intersection(name for names in theirs for name in names)
        return theirs if is_split or 2 * len(in_common) >= len(own) else [own]

    def _is_only_folder(self, name: str, parent: str) -> bool:
        try:
            return self._folders(parent) == [name]
        except DataError:
            return False

    def _alike(self, parent: str, name: str, beside: list[str]) -> list[str]:
        """The splits of `parent` by their classes, as `day` and `night` may be; or none.

        Two folders are alike if half of all their classes are in both, or if they share any and
        are named after different splits. Unless half are alike, `parent` holds other datasets.
        """
        if name not in beside or not 1 < len(beside) <= _MOST_UNNAMED_SPLITS:
            return []
        group, todo = {name}, [name]
        while todo:
            classes = self._class_names(f"{parent}/{(one := todo.pop())}")[1]
            tried = classes[:: len(classes) // _CLASSES_TRIED + 1]
            paths = {f"{parent}/{o}/{c}": o for o in beside if o not in group for c in tried}
            found = map_paths(lambda path: look_up(path, self._request.storage), paths)
            for other in {o for o, child in zip(paths.values(), found, strict=True) if child}:
                theirs = set(self._class_names(f"{parent}/{other}")[1])
                are_splits = len({split_named(one), split_named(other)} - {None}) == 2
                common, either = theirs.intersection(classes), theirs.union(classes)
                if are_splits or 2 * len(common) >= len(either):
                    group.add(other)
                    todo.append(other)
        return sorted(group) if len(group) > 1 and 2 * len(group) >= len(beside) else []

    def _class_names(self, split: str) -> tuple[str, list[str]]:
        """The folder that holds a split's class folders, and their names."""
        names = self._folders(split)
        if _is_wrapper(names, split):
            return f"{split}/{names[0]}", self._folders(f"{split}/{names[0]}")
        return split, names

    def _classes(self, splits: Iterable[str], known: set[str]) -> list[set[str]]:
        """Each split's class folders that have a row. `known` classes are not checked."""
        classes, known = [], set(known)
        for folder, names in map(self._class_names, splits):
            new = {f"{folder}/{name}": name for name in names if name not in known}
            found = map_paths(self._has_row, new)
            known.update(name for name, has in zip(new.values(), found, strict=True) if has)
            classes.append(known.intersection(names))
        return classes

    def _folders(self, folder: str) -> list[str]:
        if folder.endswith(("/", ":")):
            return []  # Above a bucket or a host.
        try:
            found = children(folder, self._request.storage)
        except SpecError:
            return []  # Above a repository.
        return [each.name for each in found if each.is_folder and _is_listed(each)]

    def _has_row(self, folder: str, depth: int = 0) -> bool:
        request = self._request
        found = [child for child in children(folder, request.storage) if _is_listed(child)]
        for child in sorted(found, key=lambda child: not _is_named_media(child.name, request)):
            path = f"{folder}/{child.name}"
            if child.is_folder:
                is_row = depth < _MOST_DEPTH and self._has_row(path, depth + 1)
            elif not request.media:
                is_row = True
            elif (is_media := _is_named_media(child.name, request)) is None:
                is_row = _starts_as_media(File(os.fsencode(path), child.size, child.stamp), request)
            else:
                is_row = is_media
            if is_row:
                return True
        return False
