"""`Spec`, and the checks that its arguments suit each other."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from shmloader import checks
from shmloader.errors import SpecError
from shmloader.names import Number

from .columns import Column, Output, Pack, check_lists, check_outputs, checked_columns
from .files import from_fields, load
from .media import Media
from .order import Balance, Buckets, Mix, Series, Subset, checked_batch_size, divide
from .sources import Arrays, Source, checked_source
from .values import Path, Paths, Prepare, Value, checked_filter, checked_prepare, import_function


@dataclass(frozen=True, repr=False)
class Spec(Value):
    """What the batches contain. They depend only on this, the data and the position.

    A `Spec` is frozen and picklable, and is checked when it is made. Change one with
    `dataclasses.replace`. A size is a number of bytes, or text such as `"512MiB"` or `"2GB"`.

    Args:
        source: A file, folder, glob or URL, or a list of them; a pyarrow, pandas or Polars table;
            or an `Arrays`, `Source` or `Mix`.
        batch_size: Rows in the global batch, over all ranks. Or a schedule such as
            `{0: 256, 5000: 512}`, whose keys count batches over all epochs. Every size in a
            schedule must suit `lanes`, the ranks and the sharding, past sizes included.
        columns: Names to keep, or a dict from each output's name to a name, a list of names to
            stack, a `Column`, an `Image`, an `Audio` or a `Video`. Default: all columns.
        shuffle: `True` mixes rows from all over the source, at any size. `"global"` is one exact
            permutation of all rows.
        seed: Keys the shuffle, random crops and the transform's random numbers.
        shuffle_window: Bounds the decoded bytes, counted in whole rows, that one lane mixes at a
            time. Default: what a good mix takes.
        remainder: What becomes of an epoch's last, short batch. `"keep"` delivers it, and is a
            `SpecError` if the ranks or devices cannot split it evenly. `"drop"` leaves it out.
            `"pad"` fills each lane's share with copies of a real row, so padding can lie in the
            middle of the batch, and gives every batch a boolean `"_mask"` that is false on the
            copies.
        fill: The value for nulls in dense outputs. Without it, floats get NaN and any other null is
            a `DataError`.
        filter: A `pyarrow.compute.Expression`, or tuples such as `[("day", ">", 3)]`. A partition
            is compared in the type of the filter's value: a number reads `month=02`, a boolean
            `true` or `1`, a date `2024-1-2`, `20240102` or `2024-01`, and a time `06%3A30`. A
            folder whose text is no such value is a `SpecError`, except that dates written in full
            may lie beside a name such as `date=unknown`.
        transform: `f(batch)` or `f(batch, rng)`, run in a worker; or `"module:function"`.
        pack: A `Pack`, which puts many documents in each row.
        steps_per_epoch: Cuts epochs of this many batches from one endless stream, in which a source
            starts over when it is used up. Schedules need it. With `shuffle=True`, a large source
            is then prepared just ahead of the trainer.
        lanes: The number of equal shares of the data that each global batch draws from. `"ranks"`
            gives each rank its own. Default: the ranks at the first start with `shuffle=True`, and
            otherwise 1. It cannot be given with `shuffle="global"`.
        on_error: `"raise"`; or `"mask"`, which replaces or leaves out damaged rows, and gives every
            batch a boolean `"_mask"`.
        prepare: A function of a table, or a `Prepare`. It runs once, and may drop and add rows.
        subset: A `Subset`, which keeps one part of the source's rows. `split` makes these.
        balance: A `Balance`, which draws a column's values equally often or in given shares.
        buckets: `Buckets`, which make each batch of rows that have about one length.
        series: A `Series`, which makes each example of consecutive rows.
    """

    source: Paths | Arrays | Source | Mix
    batch_size: int | Mapping[int, int]
    _: KW_ONLY
    columns: Sequence[str] | Mapping[str, str | Sequence[str | Column] | Output] | None = None
    shuffle: bool | str = False
    seed: int = 0
    shuffle_window: int | str | None = None
    remainder: str = "keep"
    fill: Number | None = None
    filter: Any = None
    transform: Callable[..., Mapping[str, Any]] | str | None = None
    pack: Pack | None = None
    steps_per_epoch: int | None = None
    lanes: int | str | None = None
    on_error: str = "raise"
    prepare: Prepare | Callable[[Any], Any] | str | None = None
    subset: Subset | None = None
    balance: Balance | None = None
    buckets: Buckets | None = None
    series: Series | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, Mix):
            self._keep("source", checked_source(self.source))
        self._keep("batch_size", checked_batch_size(self.batch_size))
        self._keep("seed", checks.integer("seed", self.seed, 0, 2**64 - 1))
        self._keep("columns", checked_columns(self.columns))
        self._keep("filter", checked_filter(self.filter))
        self._keep("prepare", checked_prepare(self.prepare))
        if not isinstance(self.shuffle, bool) and not (
            isinstance(self.shuffle, str) and self.shuffle == "global"
        ):
            raise SpecError(f'shuffle must be True or False, or "global", not {self.shuffle!r}')
        parts = {"subset": Subset, "balance": Balance, "buckets": Buckets, "series": Series}
        for name, kind in parts.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise SpecError(f"{name} must be a {kind.__name__}(...), not {value!r}")
        if self.shuffle_window is not None:
            checks.size("shuffle_window", self.shuffle_window)
        checks.choice("remainder", self.remainder, ("keep", "drop", "pad"))
        checks.choice("on_error", self.on_error, ("raise", "mask"))
        if self.fill is not None:
            self._keep("fill", checks.number("fill", self.fill))
        if self.steps_per_epoch is not None:
            steps = checks.integer("steps_per_epoch", self.steps_per_epoch, 1)
            self._keep("steps_per_epoch", steps)
        if isinstance(self.lanes, str):
            if self.lanes != "ranks":
                raise SpecError(f'lanes must be an integer, or "ranks", not {self.lanes!r}')
        elif self.lanes is not None:
            self._keep("lanes", checks.integer("lanes", self.lanes, 1))
        if isinstance(self.transform, str):
            self._keep("transform", import_function("transform", self.transform))
        if self.transform is not None and not callable(self.transform):
            raise SpecError(f"transform must be a function of a batch, not {self.transform!r}")
        if self.pack is not None and not isinstance(self.pack, Pack):
            raise SpecError(f"pack must be a Pack(column, length), not {self.pack!r}")
        if self.series is not None and self.subset is not None:
            by = self.series.split_by(self.subset.by)
            self._keep("subset", dataclasses.replace(self.subset, by=by))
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

    def split(
        self, fractions: Sequence[float], by: str | None = None, seed: int = 0
    ) -> list["Spec"]:
        """A `Spec` for each fraction. They have no row in common, and together hold every row.

        Rows are assigned by a hash, so sizes are near the fractions and not exact. A part can be
        split again with the same `by` and `seed`, which `Subset` explains.
        """
        by = self.series.split_by(by) if self.series else by
        parts = divide(self.subset, fractions, by, seed)
        return [dataclasses.replace(self, subset=part) for part in parts]

    def for_evaluation(self) -> "Spec":
        """The same rows, each once and in file order, with `remainder="pad"`.

        `shuffle`, `balance` and `steps_per_epoch` are turned off, and a schedule of `batch_size`
        becomes its first size. Media is not flipped, and random crops and starts become the centre,
        or for `Audio` the start. A `Mix` joins the sources that ever have a weight.

        All else stays, so replace a `transform` that augments. `lanes`, `buckets` and a `Pack` of
        whole documents have orders of their own.
        """
        columns = self.columns
        if isinstance(columns, Mapping):
            columns = {
                n: c.for_evaluation() if isinstance(c, Output) else c for n, c in columns.items()
            }
        return dataclasses.replace(
            self,
            source=self.source.joined() if isinstance(self.source, Mix) else self.source,
            batch_size=batch_sizes(self)[0],
            columns=columns,
            shuffle=False,
            remainder="pad",
            steps_per_epoch=None,
            balance=None,
        )

    def _check_together(self) -> None:
        if self.buckets is not None and self.pack is not None:
            raise SpecError("Packed rows have one length already; leave pack out, or else buckets")
        if self.series is not None and (self.pack or self.buckets):
            raise SpecError(
                "A Series' examples have one length already; leave out pack and buckets"
            )
        if self.series is not None and self.balance is not None:
            raise SpecError(
                "Balance goes by a row's value, and an example of a Series has many rows; weigh "
                "the values with a Mix that has a Source(..., filter=...) for each"
            )
        if self.shuffle == "global" and self.lanes is not None:
            raise SpecError('shuffle="global" has the same rows on any ranks; leave lanes out')
        lanes = given_lanes(self) or 1
        for size in batch_sizes(self).values():
            if size % lanes:
                raise SpecError(
                    f"lanes={self.lanes} does not divide batch_size={size}; "
                    f"use {sizes_that_split(size, lanes)}, or other lanes"
                )
            for rows in self.buckets.batch_sizes(size) if self.buckets else ():
                if rows % lanes:
                    raise SpecError(
                        f"lanes={self.lanes} does not divide a bucket's batches of {rows} rows; "
                        f"give Buckets multiple={lanes}, or other lanes"
                    )
        if isinstance(self.batch_size, Mapping) and self.steps_per_epoch is None:
            raise SpecError(
                "A schedule of batch_size cuts one endless stream; give steps_per_epoch to say "
                "how long an epoch is"
            )
        if len(mix_of(self).schedule) > 1 and self.steps_per_epoch is None:
            raise SpecError(
                "A schedule of weights cuts one endless stream; give steps_per_epoch to say how "
                "long an epoch is"
            )
        outputs = named_columns(self)
        keys = self.buckets.columns if self.buckets else ()
        bucketed = [n for n, c in (outputs or {}).items() if n in keys or c.source in keys]
        check_lists(outputs or {}, bucketed)
        if self.pack is not None and self.columns is not None:
            given = {n: c for n, c in (named_outputs(self) or {}).items() if n in self.columns}
            check_outputs(self.pack, given)

    @classmethod
    def load(cls, path: Path) -> "Spec":
        """Read a `Spec` from TOML or JSON. Relative paths start at the file's folder."""
        return load(path, lambda values: from_fields(Spec, values))


def to_spec(value: Spec | Mapping[str, Any] | Path) -> Spec:
    if isinstance(value, Spec):
        return value
    if isinstance(value, Mapping):
        return from_fields(Spec, value)
    if isinstance(value, str | os.PathLike):
        return Spec.load(value)
    raise SpecError(
        f"spec must be a Spec, a dict of its fields or a spec file's path, not {value!r}"
    )


def named_outputs(spec: Spec) -> dict[str, Output] | None:
    """`spec.columns` in its most general form, after any packed columns; or None for all."""
    given = spec.columns or ()
    pairs = given.items() if isinstance(given, Mapping) else zip(given, given, strict=True)
    packed = {name: Column(name) for name in (spec.pack.columns if spec.pack else ())}
    return packed | {n: c if isinstance(c, Output) else Column(c) for n, c in pairs} or None


def named_columns(spec: Spec) -> dict[str, Column] | None:
    """As `named_outputs`, with the host column of its encoded bytes in place of each medium."""
    if (outputs := named_outputs(spec)) is None:
        return None
    return {
        name: value if isinstance(value, Column) else Column(value.source, host=True)
        for name, value in outputs.items()
    }


def named_media(spec: Spec) -> dict[str, Media]:
    return {
        n: value for n, value in (named_outputs(spec) or {}).items() if isinstance(value, Media)
    }


def batch_sizes(spec: Spec) -> dict[int, int]:
    """`spec.batch_size` as a schedule."""
    return dict(spec.batch_size) if isinstance(spec.batch_size, Mapping) else {0: spec.batch_size}


def given_lanes(spec: Spec) -> int | None:
    """`spec.lanes`, unless that is left to the ranks."""
    return None if isinstance(spec.lanes, str) else spec.lanes


def mix_of(spec: Spec) -> Mix:
    """A plain source is a mix of one."""
    return spec.source if isinstance(spec.source, Mix) else Mix([spec.source], [1])


def listed_sources(spec: Spec) -> list[Source]:
    """All sources, in the order in which they were given."""
    return [each if isinstance(each, Source) else Source(each) for each in mix_of(spec).listed]


def read_sources(spec: Spec) -> list[Source]:
    """The sources that ever have a weight, in the order of their numbers."""
    sources = listed_sources(spec)
    return [sources[place] for place in mix_of(spec).beginnings]


def without_functions(spec: Spec) -> Spec:
    """The same, with a stand-in for each of the user's functions.

    A function may lead back to the client. Whatever closes an abandoned client must not hold it.
    """

    def bare(value: Any) -> Any:
        if isinstance(value, Prepare):
            return dataclasses.replace(value, f=_stand_in)
        if isinstance(value, Source):
            return dataclasses.replace(
                value, prepare=bare(value.prepare), reader=bare(value.reader)
            )
        if isinstance(value, Mix):
            sources = list(map(bare, value.listed))
            named = dict(zip(value.names, sources, strict=False))
            return dataclasses.replace(value, sources=named or sources)
        return value

    transform = None if spec.transform is None else _stand_in
    return dataclasses.replace(
        spec, source=bare(spec.source), prepare=bare(spec.prepare), transform=transform
    )


def _stand_in(value: Any) -> Any:
    raise AssertionError("workers run the captured function")


def sizes_that_split(batch_size: int, parts: int) -> str:
    """The batch sizes next to `batch_size` that are multiples of `parts`, for a message."""
    below = batch_size // parts * parts
    return f"batch_size={below} or {below + parts}" if below else f"batch_size={parts}"
