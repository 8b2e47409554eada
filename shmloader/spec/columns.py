"""Which outputs a batch has, and how each is made: `Column` and `Pack`. `media.py` has others.

Workers are sent these very values, and `workers/collate/` has the code for each.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

from shmloader import checks
from shmloader.errors import SpecError
from shmloader.names import MASK, POSITIONS, SEGMENT_IDS, UNIT_NANOSECONDS, Number
from shmloader.text import quoted, suggest

from .values import Value, column_names, is_list

LONGEST = "longest"
_MOST_VALUES = 2**31 - 1


class Output(Value):
    """A value of `Spec.columns`."""

    #: In a spec file, a column that has one of these fields is of this kind.
    OWN_FIELDS: ClassVar[tuple[str, ...]] = ()

    source: Any

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that it may read."""
        raise NotImplementedError

    def for_evaluation(self) -> Self:
        """Without its random choices."""
        return self


@dataclass(frozen=True, repr=False)
class Column(Output):
    """How one output is made from the files' columns.

    Lengths and offsets are `int32`. With `length` or `ragged`, a null list is an empty one, a
    binary column is a list of `dtype`, and text is a list of `"uint8"`. A list's values may be
    lists of one length, which add dimensions at the end.

    Args:
        source: A column's name, or a list to stack into `[batch, k]`. An entry of a stack is a
            name, or a `Column` with its own `dtype`, `fill` or `unit`. Those apply first, and the
            stack's supply what the entry leaves out.
        dtype: Casts the values. Dates and times become counts of their unit, and decimals exact
            integers or the nearest floats. A binary column is read as raw values of this type;
            without `shape` or `length`, all its values must have one size.
        shape: Reshapes each row. One dimension may be -1.
        length: Pads or cuts a list to this length, and adds `"<output name>_length"`, the number of
            values kept. `"longest"` pads to the longest list of the global batch, so that all ranks
            get one shape. Each rank then reads the rows of all lanes.
        pad: The value that `length` and `ragged` pad with.
        fill: The value for nulls, in place of the `fill` of the `Spec`.
        host: Keeps the column as a `pyarrow.Array`.
        keep: Which end of a list stays when it is cut: `"first"` or `"last"`.
        pad_side: Which end is padded: `"right"` or `"left"`.
        ragged: Joins the lists into flat values, and adds `"<output name>_offsets"`, which start at
            0 on each rank. `length` then only cuts. A number pads each rank's values to that many,
            and more values are a `DataError`; masked rows that would overflow it are empty. Under a
            `Sharding` that splits the rows, each device gets an equal share of the values, and
            offsets of its own for use in `jax.shard_map`. A sharding over several processes needs a
            number.
        unit: Gives timestamps and dates as counts since 1970 in UTC, times as counts since
            midnight, and durations as they are, in `"ns"`, `"us"`, `"ms"`, `"s"`, `"m"`, `"h"` or
            `"D"`. Counts are `int64` and round down, unless `dtype` is a float. JAX without x64
            holds seconds until 2038, and a count that does not fit is a `DataError`.
    """

    source: "str | Sequence[str | Column]"
    _: KW_ONLY
    dtype: Any = None
    shape: Sequence[int] | int | None = None
    length: int | str | None = None
    pad: Number = 0
    fill: Number | None = None
    host: bool = False
    keep: str = "first"
    pad_side: str = "right"
    ragged: bool | int = False
    unit: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, str):
            self._keep("source", _entries("A Column's source", self.source))
        if self.dtype is not None:
            from shmloader.dtypes import dtype_name

            self._keep("dtype", dtype_name(self.dtype))
        if self.shape is not None:
            given = self.shape if isinstance(self.shape, Sequence) else [self.shape]
            shape = tuple(checks.integer("each dimension of shape", n, -1) for n in given)
            if 0 in shape or shape.count(-1) > 1:
                raise SpecError(f"shape needs positive sizes and at most one -1, not {shape}")
            self._keep("shape", shape)
        if isinstance(self.length, str):
            if self.length != LONGEST:
                raise SpecError(f'length must be an integer or "longest", not {self.length!r}')
        elif self.length is not None:
            self._keep("length", checks.integer("length", self.length, 1, _MOST_VALUES))
        if not isinstance(self.ragged, bool):
            name = "ragged (True, or a number of values)"
            self._keep("ragged", checks.integer(name, self.ragged, 1, _MOST_VALUES))
        self._keep("pad", checks.number("pad", self.pad))
        if self.fill is not None:
            self._keep("fill", checks.number("fill", self.fill))
        if self.unit is not None:
            checks.choice("unit", self.unit, list(UNIT_NANOSECONDS))
        checks.choice("keep", self.keep, ("first", "last"))
        checks.choice("pad_side", self.pad_side, ("right", "left"))
        checks.flag("host", self.host)
        if clash := self._clash():
            raise SpecError(f"{self!r}: {clash}")

    @property
    def is_stack(self) -> bool:
        return not isinstance(self.source, str)

    @property
    def entries(self) -> list["Column"]:
        """A `Column` for each source, with only the options that a stack gives that one."""
        given = [self.source] if isinstance(self.source, str) else self.source
        return [entry if isinstance(entry, Column) else Column(entry) for entry in given]

    @property
    def names(self) -> tuple[str, ...]:
        if isinstance(self.source, str):
            return (self.source,)
        return tuple(each if isinstance(each, str) else each.names[0] for each in self.source)

    @property
    def is_list(self) -> bool:
        """Whether it pads or joins lists."""
        return bool(self.ragged) or self.length is not None

    @property
    def max_length(self) -> int | None:
        """The length to which lists are cut."""
        return self.length if isinstance(self.length, int) else None

    @property
    def has_options(self) -> bool:
        """Whether it asks for anything that only a dense output can give."""
        options = (self.dtype, self.shape, self.fill, self.unit)
        return self.is_stack or self.is_list or options != (None,) * len(options)

    def _clash(self) -> str:
        """Why the options do not go together, if they do not."""
        if self.host and self.has_options:
            return (
                "host=True keeps one column as it is; "
                "give one name, and no dtype, shape, length or fill, nor ragged or unit"
            )
        if self.is_stack and self.length is not None:
            return "length pads one list; give each list its own Column"
        if self.is_stack and self.ragged:
            return "ragged joins the lists of one column; give each its own Column"
        if self.ragged and (self.length == LONGEST or self.pad_side == "left"):
            return 'ragged lists are not padded one by one; leave out "longest" and pad_side'
        if self.shape is not None and (self.ragged or self.length == LONGEST):
            return "shape needs rows of one length; give length a number, or leave shape out"
        return ""


def check_lists(columns: Mapping[str, Any], bucketed: Collection[str] = ()) -> None:
    """Raise if a list's options would do nothing. Buckets give a length too."""
    for name, column in columns.items():
        if not isinstance(column, Column) or name in bucketed:
            continue
        if column.keep != "first" and not isinstance(column.length, int):
            raise SpecError(f"{column!r}: keep says which end of a cut list stays; add length=n")
        if column.pad_side != "right" and column.length is None:
            raise SpecError(f"{column!r}: pad_side says which end is padded; add length=n")


def _entries(what: str, value: Any) -> tuple["str | Column", ...]:
    """The entries of a stack."""
    entries = tuple(value) if is_list(value) else ()
    if not entries:
        raise SpecError(f"{what} must be a name or a list of at least one name, not {value!r}")
    for entry in entries:
        if isinstance(entry, Column):
            plain = Column(entry.source, dtype=entry.dtype, fill=entry.fill, unit=entry.unit)
            if entry != plain or not isinstance(entry.source, str):
                raise SpecError(
                    f"An entry of a stack takes one name, a dtype, a fill and a unit, not "
                    f"{entry!r}; give that one an output of its own"
                )
    return tuple(
        entry if isinstance(entry, Column) else checks.column_name(f"Each entry of {what}", entry)
        for entry in entries
    )


def checked_columns(value: Any) -> tuple[str, ...] | dict[str, Any] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        if isinstance(value, list | tuple) and any(isinstance(x, Output) for x in value):
            raise SpecError(
                'A Column, an Image, Audio or a Video needs a name; give columns={"name": ..., ...}'
            )
        names = column_names("columns", [value] if isinstance(value, str) else value)
        if len(set(names)) < len(names):
            twice = next(name for name, count in Counter(names).items() if count > 1)
            raise SpecError(f"columns names {quoted(twice)} twice; name it once")
        return names
    if not value:
        raise SpecError("columns is empty; name at least one, or leave it out to get all")
    return {
        checks.column_name("Each key of columns", name): (
            column if isinstance(column, str | Output) else _entries(f"columns[{name!r}]", column)
        )
        for name, column in value.items()
    }


@dataclass(frozen=True, repr=False)
class Pack(Value):
    """Puts many documents into each row of a fixed length.

    Batches hold each packed column, `"segment_ids"` (from 1 in each row; 0 is padding) and
    `"positions"` (from 0 in each segment). An empty document gives only its `eos`, and a null one
    nothing. The `columns` of the `Spec` may rename and cast what is packed. Any other output
    arrives on the host, as a list for each row with the value of segment `i` at `i - 1`.

    With `split=False`, each group of 1,024 consecutive rows of a file is packed by itself: its
    documents go, longest first, each into the fullest row that has room. Shuffles move the packed
    rows, so documents that share a row do so in every epoch. A group is counted after `prepare` and
    before the filter. Small files, a filter that keeps few rows, and documents far shorter than
    `length / 100` therefore mean more padding; drop rows in `prepare` to avoid that. `memory` must
    hold a few groups.

    Args:
        column: A column of lists of integers, one document a row. Or several columns, which may
            hold booleans and floats too. A row whose lists differ in length is a `DataError`.
        length: Tokens in each row.
        eos: A token to put after each document, or `{column: value}` for every column. One value
            for several columns is a `SpecError` if one of them looks like a mask or weights:
            booleans, floats, or only 0s and 1s in a source's first 16 million values.
        pad: The token that fills a row, or `{column: value}` with 0 for the other columns. One
            value other than 0 is checked as `eos` is.
        split: Whether documents are joined, and cut where rows end. If not, they stay whole.
        overlong: With `split=False`, what becomes of a document that is longer than a row, its
            `eos` included. `"raise"` is a `DataError` that names its file and row. `"truncate"`
            keeps its first `length` tokens, with no `eos`. `"drop"` leaves it out. `"split"` cuts
            it into full rows and a rest, with positions from 0 in each.
    """

    column: str | Sequence[str]
    length: int
    eos: int | Mapping[str, Number] | None = None
    pad: int | Mapping[str, Number] = 0
    _: KW_ONLY
    split: bool = True
    overlong: str = "raise"

    def __post_init__(self) -> None:
        if isinstance(self.column, str):
            self._keep("column", str(self.column))
        else:
            self._keep("column", column_names("Pack's column", self.column))
        for place, name in enumerate(self.columns):
            if name in (SEGMENT_IDS, POSITIONS, MASK):
                raise SpecError(
                    f"Pack makes an output named {quoted(name)} itself; rename the tokens, "
                    f'as in columns={{"tokens": {quoted(name)}}}, pack=Pack("tokens", ...)'
                )
            if name in self.columns[:place]:
                raise SpecError(
                    f"Pack names {quoted(name)} twice; to pack it under a second name, give "
                    f'columns={{{quoted(name)}: {quoted(name)}, "labels": {quoted(name)}}}'
                )
        self._keep("length", checks.integer("Pack's length", self.length, 1, 2**31 - 1))
        self._keep_special("pad")
        if self.eos is not None:
            self._keep_special("eos")
        ends = self.eos if isinstance(self.eos, Mapping) else self.columns
        if lacking := [name for name in self.columns if name not in ends]:
            raise SpecError(
                f"Pack's eos has no value for {quoted(lacking[0])}, which would fall out of step; "
                "give one for every column"
            )
        checks.flag("Pack's split", self.split)
        checks.choice("Pack's overlong", self.overlong, ("raise", "truncate", "drop", "split"))
        if self.split and self.overlong in ("truncate", "drop"):
            raise SpecError(
                f"overlong={self.overlong!r} is for documents that stay whole; give split=False, "
                "or leave overlong out"
            )

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,) if isinstance(self.column, str) else tuple(self.column)

    @property
    def shared_constants(self) -> tuple[str, ...]:
        """Those of "eos" and "pad" that are one value for several columns. A pad of 0 suits all."""
        shared = {"eos": isinstance(self.eos, int), "pad": isinstance(self.pad, int) and self.pad}
        return tuple(name for name in shared if shared[name] and len(self.columns) > 1)

    def eos_and_pad(self, column: str) -> tuple[Number | None, Number]:
        eos = self.eos[column] if isinstance(self.eos, Mapping) else self.eos
        return eos, self.pad.get(column, 0) if isinstance(self.pad, Mapping) else self.pad

    def _keep_special(self, what: str) -> None:
        given = getattr(self, what)
        if not isinstance(given, Mapping):
            self._keep(what, checks.integer(f"Pack's {what}", given, -(2**63)))
            return
        for name in given:
            if name not in self.columns:
                raise SpecError(
                    f"Pack's {what} names {quoted(str(name))}, which it does not pack; "
                    f"{suggest(str(name), self.columns)}"
                )
        values = {n: checks.number(f"Pack's {what} of {quoted(n)}", v) for n, v in given.items()}
        self._keep(what, values)


def state_text(pack: Pack) -> str:
    """How a saved state names this packing. Further columns do not change the rows."""
    text = f"length={pack.length}, eos={pack.eos_and_pad(pack.columns[0])[0]}"
    return text if pack.split else f"{text}, split=False, overlong={pack.overlong}"


def check_outputs(pack: Pack, outputs: Mapping[str, Output]) -> None:
    """A `Spec`'s `columns` may rename and cast what is packed, and name others to come along."""
    for name, value in outputs.items():
        if name in pack.columns:
            is_plain = isinstance(value, Column) and value == Column(
                value.source, dtype=value.dtype
            )
            if not is_plain or not isinstance(value.source, str):
                raise SpecError(
                    f"The packed column {quoted(name)} takes one name and a dtype, not {value!r}"
                )
        elif not isinstance(value, Column) or value.has_options:
            raise SpecError(
                f"{quoted(name)} is not packed, so it comes as it is, in a list with a value for "
                f"each segment; give it one name with no options, not {value!r}, or pack it too"
            )
        elif value.source in pack.columns and value.source not in outputs:
            raise SpecError(
                f"columns renames {quoted(value.names[0])}, but Pack has its old name; give "
                f"Pack({quoted(name)}, ...), or name it in columns too"
            )
