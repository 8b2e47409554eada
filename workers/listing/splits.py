"""Which split of a dataset each file belongs to, and the files of the split that is asked for.

The rules are those of Hugging Face's `datasets`, in its order: `data/{split}-00000-of-00004`, then
a split's word in a folder's name, then in a file's name. Before them come `split=` partitions and
saved `DatasetDict`s, and after each comes a looser form of it. A rule only adds splits that the
earlier ones did not find, and no file is in two splits.

`layout_of` applies the rules. `of_split` then picks one split, and refuses if the split's word may
be a coincidence. `refuse_several_splits` checks a source that names no split.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

from shmloader.errors import SpecError
from shmloader.spec.formats import Kind, kind_of
from shmloader.text import first_few, printable, quoted, shown, suggest

from .checks import saved_splits
from .files import Found, Match, Search, common_folder, data_files, is_note, some

_HUB_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
WORDS = {**_HUB_WORDS, "holdout": "test", "heldout": "test"}
_HUB_WORD = re.compile(rf"(?<![^-._ \d])({'|'.join(_HUB_WORDS)})(?![^-._ \d])")
_WORD = re.compile(rf"(?<![a-z])({'|'.join(WORDS)})(?:set|data)?(?![a-z])", re.I | re.ASCII)
_HUB_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}")
_NO_SPLITS = ("data", "part", "shard")
_FILLERS = ("of", "set", "split", *_NO_SPLITS)
_NUMBERING = re.compile(r"([-_.]+(\d+|of|part|shard))*\d*$")

#: The `split` that means every file.
ALL = "all"
_SPLITS_SHOWN = 8


def split_named(name: str) -> str | None:
    """The usual name of the split that one file's or folder's name speaks of, if any."""
    word = _WORD.search(name)
    return WORDS[word[1].lower()] if word else None


def hub_split(name: str) -> str:
    """The split in a name of the Hub's own form, which may be any word."""
    return hub[1] if (hub := _HUB_SHARD.match(name)) and hub[1] not in _NO_SPLITS else ""


def stem(name: str) -> str:
    return _NUMBERING.sub("", name.partition(".")[0])


class Clue(NamedTuple):
    """Why a file is taken to be in `split`.

    Attributes:
        word: The split's word as it is spelled, or empty if the name is certainly a split's.
        context: The rest of the name, without numbers. It is empty for `train/` or `val_3.tar`.
        depth: For a folder, how many names of the path it ends.
        also: Other splits that the same name speaks of.
    """

    split: str
    word: str = ""
    context: str = ""
    depth: int = 0
    also: tuple[str, ...] = ()


#: Takes a file's folders and its name.
_Rule = Callable[[str, str], Clue | None]


@functools.lru_cache(maxsize=1024)
def _context(name: str) -> str:
    return " ".join(w for w in re.findall(r"[^\W\d_]+", name.lower()) if w not in _FILLERS)


def _clue(name: str, pattern: re.Pattern[str], depth: int = 0) -> Clue | None:
    if not (words := list(pattern.finditer(name))):
        return None
    last = words[-1]
    split = WORDS[last[1].lower()]
    rest = f"{name[: last.start()]} {name[last.end() :]}"
    also = tuple({WORDS[word[1].lower()] for word in words} - {split})
    return Clue(split, last[1].lower(), _context(rest), depth, also)


def _by_folder(pattern: re.Pattern[str]) -> _Rule:
    """The outermost folder counts, but a bare word such as `train` beats `web_dev`."""

    @functools.cache
    def of(folders: str) -> Clue | None:
        names = enumerate(folders.split("/"), 1)
        clues = [
            c for depth, name in names if "=" not in name and (c := _clue(name, pattern, depth))
        ]
        return min(clues, key=lambda clue: bool(clue.context), default=None)

    return lambda folders, name: of(folders)


def _by_name(pattern: re.Pattern[str]) -> _Rule:
    def rule(folders: str, name: str) -> Clue | None:
        if not pattern.search(name):
            return None
        return _clue(hub_split(name) or _without_extensions(name), pattern)

    return rule


def _without_extensions(name: str) -> str:
    return re.sub(r"(\.[^.]+)(\.(gz|gzip|zstd?|bz2|xz|lz4))?$", "", name)


def _by_partition(folders: str, name: str) -> Clue | None:
    for folder in folders.split("/") if "=" in folders else ():
        key, _, value = unquote(folder).partition("=")
        if value and key.lower() == "split":
            return Clue(value)
    return None


def _by_other_partition(folders: str, name: str) -> Clue | None:
    """Such as `subset=train`."""
    values = [folder.partition("=")[2].lower() for folder in folders.split("/") if "=" in folder]
    return next((Clue(WORDS[value], value) for value in values if value in WORDS), None)


@dataclass
class Layout:
    """The splits of some files. `rest` are the data files that are in none."""

    splits: dict[str, dict[Found, Clue]]
    rest: list[Found]
    #: Splits that are only a name in the Hub's form, as `en` is in `en-00000-of-00001`.
    others: set[str]
    paths: Mapping[Found, str]
    format: str | None

    @functools.cached_property
    def is_loose(self) -> bool:
        return kind_of(self.format) is Kind.LOOSE

    @functools.cached_property
    def certain(self) -> set[str]:
        """The splits that are unlikely to be coincidences: a bare word, or a recurring name."""
        contexts = {
            split: {clue.context for clue in clues.values() if not self._is_a_sample(clue)}
            for split, clues in self.splits.items()
            if split not in self.others
        }
        every = {split: {c.context for c in self.splits[split].values()} for split in contexts}
        plain = set()
        if any(contexts.values()) and not self.is_loose:
            plain = {_context(_without_extensions(file.name)) for file in self.rest}
        return {
            split
            for split, own in contexts.items()
            if "" in own
            or own & plain
            or any(every[split] & theirs for other, theirs in every.items() if other != split)
        }

    def _is_a_sample(self, clue: Clue) -> bool:
        """Among many loose files, some `test_1.jpg` is to be expected."""
        return self.is_loose and bool(clue.word) and not clue.depth

    def is_several(self, *, wants_proof: bool) -> bool:
        words = self.splits.keys() - self.others
        if self.rest and {"validation", "test"}.intersection(map(split_named, self.certain)):
            return True
        if wants_proof:
            return len(self.certain) > 1 or (len(words) > 1 and not self.rest)
        return bool(words) and len(self.splits) > 1

    def within_folders(self) -> "Layout | None":
        """If the folders show only one split, the layout of the names below them."""
        by_folder = [clues for clues in self.splits.values() if next(iter(clues.values())).depth]
        if len(by_folder) != 1:
            return None
        paths = {f: self.paths[f].split("/", clue.depth)[-1] for f, clue in by_folder[0].items()}
        return _apply_rules(paths, self.format if self.is_loose else None, {}, by_partitions=False)


def _apply_rules(
    paths: Mapping[Found, str], format: str | None, saved: Mapping[str, str], by_partitions: bool
) -> Layout:
    """`paths` are the parts of the files' paths that count. `saved` maps folders to splits."""
    text = "\n".join(paths.values())
    lower = text.lower()
    has_words, has_shards = any(word in lower for word in WORDS), "-of-" in text
    if not (has_words or has_shards or saved or (by_partitions and "=" in text)):
        return Layout({}, [], set(), paths, format)  # The usual case, which must be fast.
    parts = {
        f: path.rpartition("/")[::2] for f, path in paths.items() if not is_note(f.name, format)
    }
    data = set(data_files(list(parts), format))
    splits: dict[str, dict[Found, Clue]] = {}

    def add(clue_of: Callable[[Found], Clue | None], least: int = 1) -> set[str]:
        clues = {f: clue for f in parts if (clue := clue_of(f)) and clue.split not in splits}
        # A file that is not like data goes with a split, but does not make one.
        found = {clue.split for file, clue in clues.items() if file in data}
        if len(found) < least:
            return set()
        for file, clue in clues.items():
            if clue.split in found:
                splits.setdefault(clue.split, {})[file] = clue
                del parts[file]
        return found

    def by(rule: _Rule, least: int = 1) -> set[str]:
        return add(lambda file: rule(*parts[file]), least)

    def in_hub_folder(file: Found) -> Clue | None:
        folders, name = parts[file]
        is_there = folders == "data" or (not folders and file.folder.endswith("/data"))
        return Clue(split) if is_there and (split := hub_split(name)) else None

    if by_partitions and "=" in text:
        by(_by_partition)
    if saved:
        add(lambda file: Clue(saved[file.folder]) if file.folder in saved else None)
    if has_shards and (has_words or "data/" in text):
        add(in_hub_folder)
    if has_words:
        by(_by_folder(_HUB_WORD))
        by(_by_folder(_WORD))
        if by_partitions:
            by(_by_other_partition, least=2)
        by(_by_name(_HUB_WORD))
        by(_by_name(_WORD))
    others = set()
    if has_shards:
        others = by(lambda folders, name: Clue(s) if (s := hub_split(name)) else None)
    return Layout(splits, [file for file in parts if file in data], others, paths, format)


def layout_of(
    files: list[Found], search: Search, base: str | None = None, *, by_partitions: bool = True
) -> Layout:
    """The splits of these files. Only names below `base` count, by default each file's root."""
    paths = {}
    for file in files:
        start = len(file.root if base is None else base)
        paths[file] = f"{file.folder[start:]}/{file.name}".lstrip("/")
    saved = {folder: folder.rpartition("/")[2] for folder in saved_splits(files, search)}
    return _apply_rules(paths, search.format, saved, by_partitions)


def own_split(files: list[Found]) -> str | None:
    """The split that the source's own folder is named after, if its name says nothing else."""
    name = files[0].root.rpartition("/")[2] if files else ""
    clue = _clue(name.removeprefix("split="), _WORD)
    return clue.split if clue and not clue.context else None


def refuse_several_splits(match: Match, search: Search) -> None:
    """Raises if a folder or glob holds several splits. Separately listed paths may differ."""
    files = match.files
    layout = layout_of(files, search, by_partitions=False)
    if layout.is_several(wants_proof=layout.is_loose or bool(own_split(files))):
        raise several_splits(match, search, layout.splits, layout.rest)
    if (inner := layout.within_folders()) and inner.is_several(wants_proof=True):
        raise several_splits(match, search, inner.splits, inner.rest)


def several_splits(
    match: Match,
    search: Search,
    splits: Mapping[str, Collection[Found]],
    rest: Sequence[Found] = (),
) -> SpecError:
    found = [f"{quoted(name)} ({_example(files)})" for name, files in splits.items()]
    if len(found) > _SPLITS_SHOWN:
        found[_SPLITS_SHOWN:] = [f"{len(found) - _SPLITS_SHOWN:,} more"]
    if rest:
        found.append(f"files of no split ({_example(rest)})")
    one = next((name for name in splits if split_named(name) == "train"), next(iter(splits)))
    return SpecError(
        f"{match.label} holds several splits: {', '.join(found)}. For one, add split, as in "
        f'{search.line(match.label, split=one)}, or name its folder or files; split="all" reads '
        "them all"
    )


def _example(files: Collection[Found]) -> str:
    return first_few([file.below_root for file in files], 1, shown)


def refuse_split_partitions(
    partitions: Iterable[tuple[str, object]], source: str, search: Search
) -> None:
    """Raises if a partition column tells splits apart, and no filter reads it."""
    values: dict[str, set[object]] = {}
    for key, value in partitions if search.split is None else ():
        if value is not None and key not in search.filtered:
            values.setdefault(key, set()).add(value)
    for key, found in sorted(values.items()):
        words = {WORDS.get(str(value).lower()): value for value in found}
        if len(found) < 2 or not (key.lower() == "split" or {"train"} < words.keys() - {None}):
            continue
        names = sorted(map(str, found))
        raise SpecError(
            f"{shown(source)} holds several splits, as values of the partition {quoted(key)}: "
            f"{', '.join(map(quoted, names[:_SPLITS_SHOWN]))}. For one, use "
            f"filter=[({key!r}, '=', {words.get('train', min(found, key=str))!r})]; "
            f"{search.line(shown(source), split=ALL)} reads them all"
        )


def of_split(matches: Sequence[Match], search: Search) -> tuple[set[Found], list[str]]:
    """The files of `search.split`, and the names of all splits.

    A folder or glob with splits of its own is divided by itself. Other entries of a list are
    divided among themselves, by the parts in which their paths differ.
    """
    picked: set[Found] = set()
    names: list[str] = []
    for layout, files, label in _groups(matches, search):
        picked.update(_pick(layout, files, label, search))
        names += layout.splits
    return picked, names


def _groups(matches: Sequence[Match], search: Search) -> Iterator[tuple[Layout, list[Found], str]]:
    pooled: list[Found] = []
    for match in matches:
        layout = None if match.is_named else layout_of(match.files, search)
        if layout and (own := own_split(match.files)):
            # In `train/`, a file called `web_dev.jsonl` is for training too.
            is_asked = own == WORDS.get(search.split or "")
            if (is_asked or layout.rest) and len(layout.certain) < 2:
                layout = Layout({}, match.shards, set(), {}, layout.format)
        if layout and (layout.splits or len(matches) == 1):
            yield layout, match.files, match.label
        else:
            pooled += match.files
    if pooled:
        base = common_folder(file.root for match in matches for file in match.files[:1])
        yield layout_of(pooled, search, base), pooled, matches[0].label


def by_name_or_synonym(split: str, names: Iterable[str]) -> str | None:
    """`val` finds `validation`, if that is the only name that means the same."""
    if split in (names := list(names)):
        return split
    usual = WORDS.get(split.lower(), "")
    same = [name for name in names if WORDS.get(name.lower()) == usual]
    return same[0] if len(same) == 1 else None


def _pick(layout: Layout, files: list[Found], label: str, search: Search) -> list[Found]:
    split = search.split or ""
    name = by_name_or_synonym(split, layout.splits)
    if (inner := layout.within_folders()) and len(inner.certain) > 1:
        clue = next(c for clues in layout.splits.values() for c in clues.values() if c.depth)
        is_shared = len(layout.splits) == 1 and not layout.rest
        if is_shared and (clue.context or name is None):
            return _pick(inner, files, label, search)  # As in `test_run/train.parquet`.
        if name in (clue.split, *inner.splits) and (clue.context or is_shared):
            raise _ambiguous(label, split, list(inner.paths), "hold splits of their own")
    if name is not None:
        return _unless_ambiguous(layout, name, label, split)
    if found := spelled(files, split, search):
        return found
    if not layout.splits:
        own = own_split(files)
        is_own = all(file.root.rpartition("/")[2] in (split, f"split={split}") for file in files)
        # As on the Hub, data of no split is for training.
        if split == "train" or is_own or (own and own == WORDS.get(split)):
            return [file for file in files if not is_note(file.name, search.format)]
    return []


def _unless_ambiguous(layout: Layout, name: str, label: str, split: str) -> list[Found]:
    """The files of the split that is called `name` here, and was asked for as `split`."""
    clues = layout.splits[name]
    if split != name:  # A dataset may have both `dev` and `validation`.
        clues = {file: clue for file, clue in clues.items() if clue.word == split} or clues
    first = next(iter(clues.values()))
    if not first.word:
        return list(clues)
    unlike = layout.rest + [file for other in layout.others for file in layout.splits[other]]
    is_alone = name == "train" and len(layout.splits) == 1
    if is_alone and first.depth:  # Files beside the folder are no names of its kind.
        is_alone = any("/" in layout.paths[file] for file in unlike)
    if unlike and (name not in layout.certain or is_alone):
        raise _ambiguous(label, split, list(clues), f"lie beside {some([f.path for f in unlike])}")
    shared = set.intersection(*({*c.also} for cs in layout.splits.values() for c in cs.values()))
    for other, theirs in layout.splits.items():
        for file, clue in theirs.items():
            is_twofold = name in (other, *clue.also) and set(clue.also) - shared
            # The folder of `web_dev/train.jsonl` says less than the name.
            is_hidden = other != name and clue.depth and other not in layout.certain
            if is_twofold or (is_hidden and split_named(file.name) == name):
                raise _ambiguous(label, split, [file], "speaks of another split too")
    return list(clues)


def _ambiguous(label: str, split: str, files: list[Found], why: str) -> SpecError:
    return SpecError(
        f"It is unclear which files of {label} are its split {quoted(split)}, since the word may "
        f"be chance: {some([file.path for file in files])} ({why}). Name the split's own folder, "
        'or give a glob or a list of its files; split="all" reads every file'
    )


def spelled(files: list[Found], split: str, search: Search) -> list[Found]:
    """The files of a split with an unusual name, such as `train_sft`, by its exact spelling."""
    data = data_files(files, search.format)
    ways: list[Callable[[Found], bool]] = [
        lambda file: hub_split(file.name) == split,
        lambda file: split in file.below_root.split("/")[:-1],
        lambda file: stem(file.name) == split,
    ]
    for is_spelled in ways if split.lower() not in WORDS else ():
        if (count := sum(map(is_spelled, data))) and (count < len(data) or split != ALL):
            return [
                file for file in files if is_spelled(file) and not is_note(file.name, search.format)
            ]
    return []


def no_such_split(label: str, split: str, names: Iterable[str]) -> SpecError:
    names = sorted(set(names))
    known = suggest(split, names) if names else "it has no splits, so leave split out"
    return SpecError(f"{label} has no split {quoted(split)}; {printable(known)}")
