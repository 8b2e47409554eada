"""Where rows come from."""

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from shmloader import checks
from shmloader.errors import SpecError
from shmloader.text import quoted, redact

from .formats import FORMATS, READER, Kind, check_options, kind_of
from .values import Paths, Prepare, Value, checked_filter, checked_prepare, import_function, is_list

_ALIASES = {alias: format.name for format in FORMATS.values() for alias in format.aliases}


@dataclass(frozen=True, repr=False, eq=False)
class Arrays(Value):
    """Columns in memory or in .npy files. A client reads the values that they have when it is made.

    Values in memory are copied once to memory that the workers share, and may take half of the
    machine's. Files and an `np.memmap` are mapped. A daemon must be in the trainer's PID namespace.
    Numbers, booleans, text, times and records are read; pickled objects never are.

    Args:
        arrays: `{name: array or path}`, all of one length along their first axis. Or a table with
            `__arrow_c_stream__`, such as a DataFrame, which is a source by itself too. An unnamed
            pandas index is left out.
    """

    arrays: Any

    def __post_init__(self) -> None:
        if _is_table(self.arrays):
            self._keep("arrays", _checked_table(self.arrays))
            return
        if not isinstance(self.arrays, Mapping) or not self.arrays:
            raise SpecError(
                'Arrays needs a dict such as {"x": array, "y": "y.npy"}, with at least one entry'
            )
        names = [checks.column_name("Each key of Arrays", name) for name in self.arrays]
        self._keep("arrays", {name: _checked_array(name, self.arrays[name]) for name in names})
        lengths = {len(a): name for name, a in self.arrays.items() if not isinstance(a, str)}
        if len(lengths) > 1:
            found = " and ".join(f"{quoted(name)} has {rows:,}" for rows, name in lengths.items())
            raise SpecError(f"In Arrays, {found} rows; give arrays of one length")

    @property
    def paths(self) -> list[str]:
        """Those of its files, or else a label."""
        values = self.arrays.values() if isinstance(self.arrays, dict) else ()
        return [each for each in values if isinstance(each, str)] or ["Arrays"]

    def __repr__(self) -> str:
        if not isinstance(self.arrays, dict):
            return f"Arrays(<table of {len(self.arrays):,} rows>)"
        parts = (
            f"{name!r}: " + (repr(a) if isinstance(a, str) else f"<{a.dtype} {list(a.shape)}>")
            for name, a in self.arrays.items()
        )
        return redact(f"Arrays({{{', '.join(parts)}}})")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Arrays) or repr(self) != repr(other):
            return False
        if not isinstance(self.arrays, dict):
            return self.arrays is other.arrays or bool(self.arrays.equals(other.arrays))
        return all(
            a is b or (a == b if isinstance(a, str) else a.tobytes() == b.tobytes())
            for a, b in zip(self.arrays.values(), other.arrays.values(), strict=True)
        )

    def __hash__(self) -> int:
        return hash(repr(self))


@dataclass(frozen=True, repr=False)
class Source(Value):
    """A source with settings of its own. It may stand wherever a source does, in a `Mix` too.

    Args:
        path: A file, folder, glob or URL, or a list of them. Or `Arrays`, or a table.
        format: Such as `"parquet"` or `"jsonl"`. In a folder, only files of this format are read.
            Default: told from the files.
        options: The format's, such as `{"encoding": "cp1252"}`.
        reader: For a format that is not built in: `f(file)`, which yields tables or dicts of
            columns. `file` is binary, can seek, is not decompressed, and has its path or URL as
            `name`. A remote file is downloaded to the store's disk for the time of the call.
            `ValueError` and `EOFError` mean a damaged file, and any other exception is a
            `TransformError`. A folder's data files must have one extension; otherwise give a glob.
            It is run and stored as `prepare` is, so it may be a `Prepare` with a `key`, or
            `"module:function"`. Filters, splits and `prepare` come after it.
        split: Reads only this split's files, such as `"train"`. `"all"` reads every split.
        config: One of the `configs` of a dataset card. Default: the card's default.
        classes: The class folders of loose files in the order of their labels, for all sources of
            the `Spec`. It may name classes that have no folder, but must name every folder.
            Default: the sorted classes of all sources and of the splits beside them. Those are
            folders whose names differ only in the split's word, as `pets_train` and `pets_test`.
            With no `train` folder, they are up to 16 folders that have half of their classes in
            common. Another folder beside `train` takes the same labels if `split` names it or half
            of its classes are among them. Its own classes come last, as do those of a source that a
            schedule adds later.
        version: Of a Delta table, or the id of an Iceberg table's snapshot. Default: the newest.
        filter: Like that of the `Spec`, but on this source's own columns, before `prepare`.
        prepare: Replaces that of the `Spec`.
    """

    path: Paths | Arrays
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
        self._keep("path", _checked_place(self.path))
        of_files = (f.name for f in fields(self) if f.name not in ("path", "filter", "prepare"))
        given = [name for name in of_files if getattr(self, name) is not None]
        if isinstance(self.path, Arrays) and given:
            raise SpecError(f"Arrays have no {given[0]}; leave it out")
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
        if isinstance(self.path, Arrays):
            return self.path.paths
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


def checked_source(value: Any) -> str | tuple[str, ...] | Arrays | Source:
    return value if isinstance(value, Source) else _checked_place(value)


def _checked_place(value: Any) -> str | tuple[str, ...] | Arrays:
    if isinstance(value, Arrays) or _is_table(value):
        return value if isinstance(value, Arrays) else Arrays(value)
    values = value.values() if isinstance(value, Mapping) else [value]
    if any(getattr(getattr(each, "dtype", None), "kind", "U") not in "UOT" for each in values):
        raise SpecError('Arrays need names, as in Spec(Arrays({"x": array}), ...)')
    return _checked_paths(value)


def _is_table(value: Any) -> bool:
    """A Series has the same method, and is a list of paths."""
    return hasattr(value, "__arrow_c_stream__") and len(getattr(value, "shape", (0, 0))) == 2


def _checked_table(value: Any) -> Any:
    """A stream can be read only once, so that is done now."""
    import pyarrow as pa

    try:
        is_plain = isinstance(value, pa.Table)
        table = value if is_plain else pa.RecordBatchReader.from_stream(value).read_all()
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise SpecError(
            f"The {type(value).__name__} is no table that Arrow can hold "
            f"({'; '.join(map(str, error.args))}); give each column values of one type, or select "
            "only the columns that you need"
        ) from None
    # pandas adds its index as a column once rows have been picked or shuffled.
    indexes = [name for name in table.column_names if name.startswith("__index_level_")]
    return table if is_plain else table.drop_columns(indexes)


def _checked_array(name: str, value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return _checked_paths(value)
    import numpy as np

    subject = f"In Arrays, {quoted(name)}"
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SpecError(f"{subject} is no array ({error}); give one, or a table") from None
    if array.dtype.hasobject or np.ma.is_masked(value):
        raise SpecError(
            f"{subject} holds objects or missing values; give a dense array, or a table such as "
            "pyarrow.table({...}) in place of Arrays"
        )
    if not array.ndim:
        raise SpecError(f"{subject} is one value with no axis; give an array of rows")
    if array.dtype.type.__module__ != "numpy":
        raise SpecError(f'{subject} is {array.dtype}; convert it, as with `.astype("float32")`')
    return array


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
