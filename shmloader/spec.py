"""What the batches contain: `Spec` and its parts. All are frozen, picklable, checked when made."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from typing import Any, TypeAlias

from . import checks
from .errors import SpecError
from .text import quoted, redact

Path: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = Path | Sequence[Path]
Number: TypeAlias = bool | int | float

MASK = "_mask"
FILE = "_file"
ROW = "_row"
SEGMENT_IDS = "segment_ids"
POSITIONS = "positions"

_OPERATORS = ("=", "==", "!=", "<", "<=", ">", ">=", "in", "not in")


class _Value:
    def _keep(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        parts: list[str] = []
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if field.default is MISSING:
                parts.append(f"{field.name}={value!r}" if parts else repr(value))
            elif type(value) is not type(field.default) or value != field.default:
                parts.append(f"{field.name}={value!r}")
        return redact(f"{type(self).__name__}({', '.join(parts)})")


@dataclass(frozen=True, repr=False)
class Column(_Value):
    """How one output is made from the files' columns.

    Args:
        source: A column's name, or a list of names to stack into `[batch, k]`.
        dtype: Casts the values. A binary column is read as raw values of this type.
        shape: Reshapes each row. One dimension may be -1.
        length: Pads or cuts a list to this length, and adds `"<output name>_length"`.
        pad: The value that `length` pads with.
        fill: The value for nulls, in place of the `Spec`'s.
        host: Keeps the column as a `pyarrow.Array`.
    """

    source: str | Sequence[str]
    _: KW_ONLY
    dtype: Any = None
    shape: Sequence[int] | int | None = None
    length: int | None = None
    pad: Number = 0
    fill: Number | None = None
    host: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.source, str):
            self._keep("source", _names("A Column's source", self.source))
        if self.dtype is not None:
            from .dtypes import dtype_name

            self._keep("dtype", dtype_name(self.dtype))
        if self.shape is not None:
            given = self.shape if isinstance(self.shape, Sequence) else [self.shape]
            shape = tuple(checks.integer("each dimension of shape", n, -1) for n in given)
            if 0 in shape or shape.count(-1) > 1:
                raise SpecError(f"shape needs positive sizes and at most one -1, not {shape}")
            self._keep("shape", shape)
        if self.length is not None:
            self._keep("length", checks.integer("length", self.length, 1, 2**31 - 1))
        self._keep("pad", checks.number("pad", self.pad))
        if self.fill is not None:
            self._keep("fill", checks.number("fill", self.fill))
        stacked = not isinstance(self.source, str)
        dense_options = (self.dtype, self.shape, self.length, self.fill)
        if checks.flag("host", self.host) and (stacked or dense_options != (None,) * 4):
            raise SpecError(
                f"{self!r}: host=True keeps one column as it is; "
                "give one name, and no dtype, shape, length or fill"
            )
        if stacked and self.length is not None:
            raise SpecError(f"{self!r}: length pads one list; give each list its own Column")


@dataclass(frozen=True, repr=False)
class Pack(_Value):
    """Joins the documents of a column and cuts them into rows.

    Batches hold `column`, `"segment_ids"` (from 1 in each row; 0 is padding) and `"positions"`
    (from 0 in each segment).

    Args:
        column: A column of lists of integers, one document a row.
        length: Tokens in each row.
        eos: A token to put after each document.
        pad: The token that fills the epoch's last row.
    """

    column: str
    length: int
    eos: int | None = None
    pad: int = 0

    def __post_init__(self) -> None:
        if checks.column_name("Pack's column", self.column) in (SEGMENT_IDS, POSITIONS, MASK):
            raise SpecError(
                f"Pack makes an output named {quoted(self.column)} itself; rename the tokens, "
                f'as in columns={{"tokens": {quoted(self.column)}}}, pack=Pack("tokens", ...)'
            )
        self._keep("length", checks.integer("Pack's length", self.length, 1, 2**31 - 1))
        self._keep("pad", checks.integer("Pack's pad", self.pad, -(2**63)))
        if self.eos is not None:
            self._keep("eos", checks.integer("Pack's eos", self.eos, -(2**63)))


@dataclass(frozen=True, repr=False)
class Mix(_Value):
    """Several sources in one stream, each with a fixed share of the rows.

    Args:
        sources: Each a file, folder, glob or URL, or a list of them.
        weights: One for each source; they are normalised. A source of weight 0 is not read.
    """

    sources: Sequence[Source]
    weights: Sequence[float]

    def __post_init__(self) -> None:
        if not _is_list(self.sources) or not (sources := tuple(map(_source, self.sources))):
            raise SpecError(f"Mix needs a list of sources, not {self.sources!r}")
        if not _is_list(self.weights) or len(weights := tuple(self.weights)) != len(sources):
            raise SpecError(
                f"Mix needs one weight for each of its {len(sources)} sources, not {self.weights!r}"
            )
        self._keep("sources", sources)
        checked = []
        for source, given in zip(sources, weights, strict=True):
            name = f"The weight of {redact(repr(source))}"
            checked.append(weight := checks.number(name, given))
            if not 0 <= weight < math.inf:
                raise SpecError(f"{name} is {weight}; give a finite weight of 0 or more")
        if not any(checked):
            raise SpecError(
                f"All weights of {redact(repr(sources))} are zero; make at least one positive"
            )
        self._keep("weights", tuple(checked))


@dataclass(frozen=True, repr=False)
class Spec(_Value):
    """What the batches contain. The stream depends only on this, the data and the position.

    Args:
        source: A file, folder, glob or URL, a list of them, or a `Mix`.
        batch_size: Rows in the global batch, over all ranks.
        columns: Names to keep, or `{output name: name, list of names, or Column}`. Default: all.
        shuffle: Whether each epoch has its own random order.
        seed: Keys the shuffle and the transform's random numbers.
        shuffle_window: Decoded bytes that one lane mixes at a time.
        remainder: What becomes of the last short batch: "keep", "drop" or "pad".
        fill: The value for nulls in dense columns.
        filter: A `pyarrow.compute.Expression`, or tuples such as `[("day", ">", 3)]`.
        transform: `f(batch)` or `f(batch, rng)`, run in a worker; or "module:function".
        pack: Joins documents into rows of one length.
        steps_per_epoch: Makes epochs consecutive cuts of one endless stream.
        lanes: The number of equal runs that each global batch draws from.
        on_error: "raise", or "mask" to replace the rows of corrupt row groups.
    """

    source: Source | Mix
    batch_size: int
    _: KW_ONLY
    columns: Sequence[str] | Mapping[str, str | Sequence[str] | Column] | None = None
    shuffle: bool = False
    seed: int = 0
    shuffle_window: int | str = "256MiB"
    remainder: str = "keep"
    fill: Number | None = None
    filter: Any = None
    transform: Callable[..., Mapping[str, Any]] | str | None = None
    pack: Pack | None = None
    steps_per_epoch: int | None = None
    lanes: int | None = None
    on_error: str = "raise"

    def __post_init__(self) -> None:
        if not isinstance(self.source, Mix):
            self._keep("source", _source(self.source))
        self._keep("batch_size", checks.integer("batch_size", self.batch_size, 1, 2**31 - 1))
        self._keep("seed", checks.integer("seed", self.seed, 0, 2**64 - 1))
        self._keep("columns", _columns(self.columns))
        self._keep("filter", _filter(self.filter))
        checks.flag("shuffle", self.shuffle)
        checks.size("shuffle_window", self.shuffle_window)
        checks.choice("remainder", self.remainder, ("keep", "drop", "pad"))
        checks.choice("on_error", self.on_error, ("raise", "mask"))
        if self.fill is not None:
            self._keep("fill", checks.number("fill", self.fill))
        for name in ("steps_per_epoch", "lanes"):
            if getattr(self, name) is not None:
                self._keep(name, checks.integer(name, getattr(self, name), 1))
        if isinstance(self.transform, str):
            from .specfile import import_transform

            self._keep("transform", import_transform(self.transform))
        if self.transform is not None and not callable(self.transform):
            raise SpecError(f"transform must be a function of a batch, not {self.transform!r}")
        if self.pack is not None and not isinstance(self.pack, Pack):
            raise SpecError(f"pack must be a Pack(column, length), not {self.pack!r}")
        self._check_together()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return NotImplemented
        # `==` between Expressions builds another Expression.
        if type(self.filter) is not type(other.filter):
            return False
        is_expression = hasattr(self.filter, "equals")
        if is_expression and not self.filter.equals(other.filter):
            return False
        names = [f.name for f in fields(self) if f.name != "filter" or not is_expression]
        return [getattr(self, n) for n in names] == [getattr(other, n) for n in names]

    def _check_together(self) -> None:
        if self.lanes is not None and self.batch_size % self.lanes:
            raise SpecError(
                f"lanes={self.lanes} does not divide batch_size={self.batch_size}; "
                f"use {sizes_that_split(self.batch_size, self.lanes)}, or other lanes"
            )
        if isinstance(self.source, Mix) and self.steps_per_epoch is None:
            raise SpecError(
                f"{self.source!r} never ends; give steps_per_epoch to say how long an epoch is"
            )
        outputs = named_columns(self)
        if self.pack is None or outputs is None:
            return
        name = quoted(self.pack.column)
        if list(outputs) != [self.pack.column]:
            raise SpecError(
                f"pack joins many rows of {redact(repr(self.source))} into one, so no other "
                f"column can come with {name}; leave columns={list(outputs)} out"
            )
        column = outputs[self.pack.column]
        if column != Column(column.source, dtype=column.dtype) or not isinstance(
            column.source, str
        ):
            raise SpecError(f"The packed column {name} takes one name and a dtype, not {column!r}")

    @classmethod
    def load(cls, path: Path) -> "Spec":
        """Read the same fields from TOML or JSON. Relative sources start at the file's folder."""
        from .specfile import load

        return load(path)


def named_columns(spec: Spec) -> dict[str, Column] | None:
    """`spec.columns` in its most general form, or None for all columns."""
    if spec.columns is None:
        return None
    if not isinstance(spec.columns, Mapping):
        return {name: Column(name) for name in spec.columns}
    return {name: c if isinstance(c, Column) else Column(c) for name, c in spec.columns.items()}


def weighted_sources(spec: Spec) -> list[tuple[list[str], float]]:
    """The paths and the weight of each source; a plain source is a mix of one."""
    mix = spec.source if isinstance(spec.source, Mix) else Mix([spec.source], [1])
    return [
        ([os.fspath(s)] if isinstance(s, str | os.PathLike) else [os.fspath(p) for p in s], weight)
        for s, weight in zip(mix.sources, mix.weights, strict=True)
    ]


def sizes_that_split(batch_size: int, parts: int) -> str:
    """The batch sizes next to `batch_size` that are multiples of `parts`, for a message."""
    below = batch_size // parts * parts
    return f"batch_size={below} or {below + parts}" if below else f"batch_size={parts}"


def _is_list(value: Any) -> bool:
    # A set has no order that two processes would agree on.
    unordered = (str, bytes, Mapping, set, frozenset)
    return isinstance(value, Iterable) and not isinstance(value, unordered)


def _names(what: str, value: Any) -> tuple[str, ...]:
    if not _is_list(value) or not (names := tuple(value)):
        raise SpecError(f"{what} must be a name or a list of at least one name, not {value!r}")
    return tuple(checks.column_name(f"Each entry of {what}", name) for name in names)


def _source(value: Any) -> str | tuple[str, ...]:
    def path(item: Any) -> str:
        if not isinstance(item, str | os.PathLike) or not (text := os.fsdecode(item)):
            raise SpecError(
                f"source must be a file, folder, glob or URL, or a list of them, not {item!r}"
            )
        if "\0" in text:
            raise SpecError(f"source {item!r} holds a null character, which no path can; remove it")
        return text

    if not _is_list(value):
        return path(value)
    if not (paths := tuple(map(path, value))):
        raise SpecError("source is an empty list; name at least one file or folder")
    return paths


def _columns(value: Any) -> tuple[str, ...] | dict[str, str | tuple[str, ...] | Column] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        names = _names("columns", [value] if isinstance(value, str) else value)
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise SpecError(f"columns names {quoted(twice)} twice; name it once")
        return names
    if not value:
        raise SpecError("columns is empty; name at least one, or leave it out to get all")
    return {
        checks.column_name("Each key of columns", name): (
            column if isinstance(column, str | Column) else _names(f"columns[{name!r}]", column)
        )
        for name, column in value.items()
    }


def _filter(value: Any) -> Any:
    """An Expression as it is; tuples as alternatives, each of conditions that must all hold."""
    compute = sys.modules.get("pyarrow._compute")
    if value is None or (compute is not None and isinstance(value, compute.Expression)):
        return value

    def is_condition(item: Any) -> bool:
        return isinstance(item, list | tuple) and len(item) > 0 and isinstance(item[0], str)

    def condition(item: Any) -> tuple[str, str, Any]:
        if not is_condition(item) or len(item) != 3 or item[1] not in _OPERATORS:
            raise SpecError(
                f"Each condition of filter is (column, operator, value), with an operator among "
                f"{', '.join(_OPERATORS)}; {item!r} is not"
            )
        name, operator, operand = item
        if operator.endswith("in"):
            if not _is_list(operand) and not isinstance(operand, set | frozenset):
                raise SpecError(f"The filter {item!r} needs a list of values after {operator!r}")
            # A set is put in order, so that equal filters in two processes share their blocks.
            operand = tuple(operand if _is_list(operand) else sorted(operand, key=repr))
        return name, operator, operand

    if is_condition(value):
        value = [value]
    if isinstance(value, list | tuple) and value:
        alternatives = [value] if is_condition(value[0]) else value
        if all(isinstance(a, list | tuple) and a for a in alternatives):
            return tuple(tuple(map(condition, conditions)) for conditions in alternatives)
    raise SpecError(
        f'filter must be a pyarrow.compute.Expression or a list such as [("day", ">", 3)], '
        f"not {value!r}; to keep every row, give None"
    )
