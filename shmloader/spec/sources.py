"""Where rows come from."""

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from shmloader import checks
from shmloader.errors import SpecError

from .formats import FORMATS, READER, Kind, check_options, kind_of
from .values import Paths, Prepare, Value, checked_filter, checked_prepare, import_function, is_list

_ALIASES = {alias: format.name for format in FORMATS.values() for alias in format.aliases}


@dataclass(frozen=True, repr=False)
class Source(Value):
    """A source with settings of its own.

    Args:
        path: A file, folder, glob or URL, or a list of them.
        format: Such as "parquet" or "jsonl". Default: told from the files.
        options: The format's, such as `{"encoding": "cp1252"}`.
        reader: For a format that is not built in: gets an open binary file, and yields tables.
            It is run and stored as `prepare` is, so it may be a `Prepare` with a `key`.
        split: Reads only this split's files, such as "train". "all" reads every split.
        config: One of the `configs` of a dataset card. Default: the card's default.
        classes: The class folders of loose files, in the order of their labels. Default: those
            of all the splits, sorted.
        version: Of a Delta table, or the id of an Iceberg table's snapshot. Default: the newest.
        filter: Like the `Spec`'s, but for this source's own rows, before `prepare`.
        prepare: Replaces the `Spec`'s.
    """

    path: Paths
    _: KW_ONLY
    format: str | None = None
    options: Mapping[str, Any] | None = None
    reader: Prepare | Callable[[Any], Any] | str | None = None
    split: str | None = None
    config: str | None = None
    classes: Sequence[str] | None = None
    version: int | None = None
    filter: Any = None
    prepare: Prepare | Callable[[Any], Any] | str | None = None

    def __post_init__(self) -> None:
        self._keep("path", _checked_paths(self.path))
        if self.reader is not None or self.format == READER:
            self._keep("reader", self._checked_reader())
            self._keep("format", READER)
        if self.format is not None:
            name = _ALIASES.get(str(self.format), self.format)
            self._keep("format", checks.choice("format", name, tuple(FORMATS)))
        if self.options is not None:
            if not isinstance(self.options, Mapping):
                raise SpecError(f"options must be a dict, not {self.options!r}")
            check_options(self.options, self.format)
            # Plain values, which are the same as a spec file gives.
            self._keep("options", json.loads(json.dumps(dict(self.options))))
        if self.split is not None and (not isinstance(self.split, str) or not self.split):
            raise SpecError(f'split must be a name, such as "train", not {self.split!r}')
        if self.config is not None and (not isinstance(self.config, str) or not self.config):
            raise SpecError(f'config must be a name, such as "en", not {self.config!r}')
        if self.classes is not None:
            self._keep("classes", _checked_classes(self.classes))
        if self.version is not None:
            self._keep("version", checks.integer("version", self.version, -(2**63), 2**63 - 1))
        self._keep("filter", checked_filter(self.filter))
        self._keep("prepare", checked_prepare(self.prepare))

    def _checked_reader(self) -> Prepare:
        reader = self.reader
        reader = import_function("reader", reader) if isinstance(reader, str) else reader
        if not (callable(reader) or isinstance(reader, Prepare)):
            raise SpecError(f"reader must be a function of an open file, not {reader!r}")
        reader = reader if isinstance(reader, Prepare) else Prepare(reader)
        if self.format not in (None, READER) or self.options or reader.columns:
            raise SpecError(
                "A reader gets each file as it is, so it takes no format, options or columns; "
                "leave those out"
            )
        return reader

    @property
    def paths(self) -> list[str]:
        is_one = isinstance(self.path, str | os.PathLike)
        return list(map(os.fspath, [self.path] if is_one else self.path))  # type: ignore[arg-type]

    @property
    def is_loose(self) -> bool:
        """Whether each file is a row."""
        return kind_of(self.format) is Kind.LOOSE

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Source):
            return NotImplemented
        names = [field.name for field in fields(self) if field.name != "filter"]
        if [getattr(self, n) for n in names] != [getattr(other, n) for n in names]:
            return False
        # `==` between Expressions builds another Expression.
        is_same = getattr(self.filter, "equals", self.filter.__eq__)
        return type(self.filter) is type(other.filter) and bool(is_same(other.filter))

    def __hash__(self) -> int:
        return hash((self.path, self.format, self.split, self.config, self.version))


def checked_source(value: Any) -> str | tuple[str, ...] | Source:
    return value if isinstance(value, Source) else _checked_paths(value)


def _checked_classes(value: Any) -> tuple[str, ...]:
    names = tuple(value) if is_list(value) else ()
    if not names or not all(isinstance(name, str) and name for name in names):
        raise SpecError(f'classes must be a list of names, such as ["cat", "dog"], not {value!r}')
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SpecError(f"classes has {repeated[0]!r} twice; keep one")
    return tuple(map(str, names))


def _checked_paths(value: Any) -> str | tuple[str, ...]:
    def path(item: Any) -> str:
        if isinstance(item, Source):
            raise SpecError(
                f"{item!r} cannot be one of a source's paths; give one Source all the paths, as "
                "in Source([a, b], ...), or put several in a Mix"
            )
        if not isinstance(item, str | os.PathLike) or not (text := os.fsdecode(item)):
            raise SpecError(
                f"source must be a file, folder, glob or URL, or a list of them, not {item!r}"
            )
        if "\0" in text:
            raise SpecError(f"source {item!r} holds a null character, which no path can; remove it")
        return text

    if not is_list(value):
        return path(value)
    if not (paths := tuple(map(path, value))):
        raise SpecError("source is an empty list; name at least one file or folder")
    return paths
