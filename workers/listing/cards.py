"""Obeys the `configs` of a dataset card, the YAML at the top of a Hugging Face `README.md`.

A card's patterns are only matched against the listing, so they cannot lead out of the source.
"""

import fnmatch
import glob
import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from shmloader.errors import DataError, SpecError
from shmloader.text import first_few, printable, quoted, shown, suggest

from ..storage.files import read_small
from ..storage.service import Outage
from .files import (
    Found,
    Match,
    Search,
    data_files,
    is_note,
    is_web,
    map_paths,
    marked,
    some,
    upwards,
)
from .splits import ALL, by_name_or_synonym, no_such_split, several_splits

_CARD = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?\n)---[ \t]*(\r?\n|$)", re.DOTALL)
_HAS_CONFIGS = re.compile(r"^[\"']?configs[\"']?[ \t]*:", re.MULTILINE)
#: A source may name a folder of a dataset, such as `data/en/train`, whose card is further up.
_LEVELS_ABOVE = 3
_MOST_PATTERNS = 1_000_000
_CONFIGS_SHOWN = 20


class _Split(msgspec.Struct):
    split: str | int
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str | int | float | bool
    data_files: str | list[str | _Split] | None = None
    data_dir: str | None = None
    default: bool | None = None

    @property
    def name(self) -> str:
        return str(self.config_name)

    @property
    def patterns(self) -> dict[str, list[str]]:
        """The patterns of each split. Under "" are those whose files' names give the split."""
        splits: dict[str, list[str]] = {"": ["**"]} if self.data_files is None else {}
        for entry in _listed(self.data_files or []):
            split, paths = ("train", entry) if isinstance(entry, str) else (entry.split, entry.path)
            splits.setdefault(str(split), []).extend(_listed(paths))
        return {
            split: [posixpath.normpath(posixpath.join(self.data_dir or "", p)) for p in patterns]
            for split, patterns in splits.items()
        }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class CardFiles(NamedTuple):
    """Some files of a match. With `is_split`, a card has chosen their split too."""

    match: Match
    is_split: bool
    has_card: bool


def by_cards(match: Match, search: Search) -> list[CardFiles]:
    """The files that each card keeps of those below it, and the files that have no card."""
    if match.is_named or not match.files:
        return [CardFiles(match, False, False)]
    root, parts, rest = match.files[0].root, [], match.files
    for folder, configs in _cards(match, search):
        files = [file for file in rest if file.path.startswith(f"{folder}/")]
        card = _Card(folder, configs, match.keeping(files), search)
        if part := card.apply(takes_all=match.takes_all and len(root) <= len(folder)):
            parts.append(part)
            rest = [file for file in rest if not file.path.startswith(f"{folder}/")]
    if not parts or any(not is_note(file.name, search.format) for file in rest):
        parts.append(CardFiles(match.keeping(rest), False, False))
    return parts


def _cards(match: Match, search: Search) -> Iterator[tuple[str, list[_Config]]]:
    """Each folder with a card, the deepest first."""
    root = match.files[0].root
    folders = set() if is_web(root) else set(itertools.islice(upwards(root), _LEVELS_ABOVE + 1))
    if root.lower().startswith("hf://"):
        folders = {folder for folder in folders if folder.count("/") >= 4}  # In the repository.
    if match.pattern:
        for parent in {file.folder for file in match.files}:
            folders.update(itertools.takewhile(lambda f: len(f) >= len(root), upwards(parent)))
    else:
        folders.update(file.folder for file in match.files if file.name == _CARD)
    found = [folder for folder, _ in reversed(marked(folders, [_CARD], search))]

    def configs_in(folder: str) -> list[_Config]:
        try:
            content = read_small(f"{folder}/{_CARD}", search.storage)
        except DataError as error:
            if len(folder) >= len(root) or isinstance(error, Outage):
                raise
            return []  # Permissions may reach no further than the source.
        return _configs(f"{folder}/{_CARD}", content or b"")

    unread = [folder for folder in found if folder not in search.cards]
    search.cards.update(zip(unread, map_paths(configs_in, unread), strict=True))
    return ((folder, search.cards[folder]) for folder in found if search.cards[folder])


def _configs(path: str, content: bytes) -> list[_Config]:
    front = _FRONT_MATTER.match(content.decode("utf-8-sig", "replace"))
    if front is None or not _HAS_CONFIGS.search(front[1]):
        return []
    import yaml

    try:
        # Not the loader in C: deep nesting overflows its stack, while this one raises an error.
        given = yaml.safe_load(front[1])["configs"] or []
        if all(isinstance(entry, str) for entry in given):
            return []  # Early cards list only names here.
        configs, count = [], 0
        for entry in given:
            configs.append(msgspec.convert(entry, _Config))
            count += sum(map(len, configs[-1].patterns.values()))
            if count > _MOST_PATTERNS:
                raise ValueError(f"over {_MOST_PATTERNS:,} paths")
        return configs
    except (yaml.YAMLError, ValueError, LookupError, TypeError, RecursionError) as error:
        cause = printable(" ".join(str(error).split()))[:300]
        raise DataError(
            f"The configs in {shown(path)} cannot be read ({cause}); correct the card, or list the "
            "files that you mean"
        ) from None


def _matches(names: list[str], pattern: list[str]) -> bool:
    """`*` stays within a name, and `**` crosses folders."""
    reached = {0}
    for part in pattern:
        if "**" in part:
            reached = set(range(min(reached), len(names) + 1))
        if part != "**":
            near = (n for n in reached if n < len(names))
            reached = {n + 1 for n in near if fnmatch.fnmatchcase(names[n], part)}
        if not reached:
            return False
    return len(names) in reached


class _Card:
    def __init__(self, folder: str, configs: list[_Config], match: Match, search: Search) -> None:
        self._path, self._match, self._search = f"{folder}/{_CARD}", match, search
        self._folder, self._configs = folder, {config.name: config for config in configs}
        #: The files by their paths below the card, and by each folder above them.
        self._files: dict[str, Found] = {}
        self._below: dict[str, list[str]] = {}
        for file in match.files:
            path = f"{file.folder}/{file.name}"[len(folder) + 1 :]
            path = unquote(path) if is_web(folder) else path
            if not is_note(file.name, search.format):
                self._files[path] = file
                for above in ("", *upwards(path.rpartition("/")[0])):
                    self._below.setdefault(above, []).append(path)

    def apply(self, *, takes_all: bool) -> CardFiles | None:
        """The files that the card chooses, or None if it says nothing about them.

        Without `takes_all`, the source's path has already narrowed the files down.
        """
        split = self._search.split
        if (config := self._config(takes_all)) is None:
            return None
        splits = self._splits(config)
        if "" in splits:
            root = posixpath.normpath(f"/{config.data_dir or ''}").rstrip("/")
            return CardFiles(self._with(splits[""], self._folder + root), False, True)
        if split in (None, ALL):
            if split is None and len(splits) > 1:
                raise several_splits(self._match, self._search, splits)
            names = list(config.patterns if split else splits)
        elif name := by_name_or_synonym(split, config.patterns):
            names = [name]
        else:
            raise no_such_split(self._match.label, split, config.patterns)
        if takes_all:
            self._refuse_missing(config, names)
        elif self._search.config is None and split == ALL:
            return CardFiles(self._match, True, True)
        elif self._search.config is None and split is None:
            # The path may have been chosen for the very files that the card leaves out.
            named = set(itertools.chain(*splits.values()))
            if rest := [file for file in self._match.shards if file not in named]:
                raise several_splits(self._match, self._search, splits, rest)
        files = [file for name in names for file in splits.get(name, ())]
        return CardFiles(self._with(files), True, True)

    def _with(self, files: list[Found], root: str = "") -> Match:
        wanted = set(files)
        match = self._match.keeping([file for file in self._match.files if file in wanted])
        return match.below(root) if match.files and len(root) > len(match.files[0].root) else match

    def _splits(self, config: _Config) -> dict[str, list[Found]]:
        """The files of each split that has any."""
        found = {
            split: list(dict.fromkeys(file for p in patterns for file in self._matching(p)))
            for split, patterns in config.patterns.items()
        }
        return {split: files for split, files in found.items() if files}

    def _matching(self, pattern: str) -> list[Found]:
        if pattern in self._files:
            return [self._files[pattern]]
        if glob.escape(pattern) == pattern:
            return []
        start, parts = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0], pattern.split("/")
        paths = self._below.get(start, ())
        return [self._files[path] for path in paths if _matches(path.split("/"), parts)]

    def _config(self, takes_all: bool) -> _Config | None:
        configs, asked = self._configs, self._search.config
        if asked is not None:
            if asked not in configs:
                raise SpecError(
                    f"{shown(self._path)} has no config {quoted(asked)}; {suggest(asked, configs)}"
                )
            if not self._splits(configs[asked]):
                raise DataError(
                    f"{self._match.label} has no file of the config {quoted(asked)} of "
                    f"{shown(self._path)}; fetch its files, or name the card's folder"
                )
            return configs[asked]
        defaults = [
            name
            for name, c in configs.items()
            if len(configs) == 1 or name == "default" or c.default
        ]
        if takes_all and len(defaults) == 1 and self._splits(configs[defaults[0]]):
            return configs[defaults[0]]
        data = set(data_files(list(self._files.values()), self._search.format))
        held = {
            name: files
            for name, config in configs.items()
            if (files := data.intersection(itertools.chain(*self._splits(config).values())))
        }
        if not held:
            return None
        if not takes_all:
            whole = [name for name in (*defaults, *held) if held.get(name) == data]
            if whole or len(held) == 1:
                return configs[next(iter(whole or held))]
        names = list(configs if takes_all and len(defaults) != 1 else held)
        line = self._search.line(self._match.label, config=next(iter(held)))
        raise SpecError(
            f"By {shown(self._path)}, {self._match.label} has the configs "
            f"{first_few(names, _CONFIGS_SHOWN, quoted)}, and no default among them. "
            f"For one, add config, as in {line}; for several, list their folders or files"
        )

    def _refuse_missing(self, config: _Config, splits: list[str]) -> None:
        """As in `datasets`, a pattern may match nothing, but a plain path must be there."""
        for split in splits:
            patterns = config.patterns[split]
            missing = [p for p in patterns if not self._matching(p)]
            if len(missing) < len(patterns):
                missing = [p for p in missing if glob.escape(p) == p and not self._match.pattern]
            if missing:
                raise DataError(
                    f"{shown(self._path)} has {some(missing)} in the split {quoted(split)}, but "
                    f"{self._match.label} has no such file; fetch it, or list the files that you "
                    "mean"
                )
