"""Which rows a stream has, and how often: splits, mixes, balance, buckets, series, schedules."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeAlias, TypeVar

from shmloader import checks
from shmloader.errors import SpecError
from shmloader.text import quoted, redact, suggest

from .sources import Arrays, Source, checked_source
from .values import Paths, Value, column_names, is_list

GROUP = "_group"
_SUM_TOLERANCE = 1e-6
MAX_BUCKETS = 1000
_DIGITS = re.compile(r"[0-9]{1,19}(_[0-9]{1,19}){0,6}")

_T = TypeVar("_T")

Weights: TypeAlias = Sequence[float] | Mapping[str, float]
#: In place of weights: the sources are joined, so each has the share that its rows give it.
BY_SIZE = "size"


@dataclass(frozen=True, repr=False)
class Subset(Value):
    """Keeps the rows whose hash lies from `start` up to `stop`. `Spec.split` makes these.

    It divides the source's rows before `prepare`, and each source of a `Mix` by itself.

    Without `by`, a row is known by its file's name and partition and by its number in the file. A
    loose file is known by its `"path"`. Files of one name in several folders, as in
    `episode_007/data.parquet`, are known by their folders too, and so are the files beside them
    that differ only in their numbers. Folders count from the one that the source names, or that a
    list's entries share, so name the data in the same way for every part and every resume. A file's
    rows therefore move once, when a second folder brings the first other file of its name. If a
    source will grow in that way, name its folders as partitions (`month=01`), or split by a column.

    Args:
        start: Where the part begins, from 0 to 1.
        stop: Where it ends.
        by: A column whose equal values stay together; 3, 3.0 and "3" are alike, and so are all
            nulls. A column that only `prepare` makes divides the prepared rows, and one that
            `prepare` rewrites is a `SpecError`. `"_file"` keeps files whole, and `"_group"` row
            groups. Loose files cannot be split by `"_row"`, nor by `"label"` without
            `Source(classes=...)`, since new files would move the others.
        seed: Keys the hash.
        legacy: Splits as 0.2.0 did, to load its states: after `prepare`, and by files' base names.
            Give it to every part.
    """

    start: float
    stop: float
    by: str | None = None
    seed: int = 0
    _: KW_ONLY
    legacy: bool = False

    def __post_init__(self) -> None:
        for name in ("start", "stop"):
            self._keep(name, float(checks.number(f"Subset's {name}", getattr(self, name))))
        if not 0 <= self.start <= self.stop <= 1:
            raise SpecError(f"{self!r} is no part of 0 to 1; give 0 <= start <= stop <= 1")
        if self.by is not None:
            checks.column_name("Subset's by", self.by)
        self._keep("seed", checks.integer("Subset's seed", self.seed, 0, 2**64 - 1))
        self._keep("legacy", checks.flag("Subset's legacy", self.legacy))

    def __repr__(self) -> str:
        return super().__repr__().replace("stop=", "", 1)  # The two ends read as a pair.


def divide(whole: Subset | None, fractions: Any, by: str | None, seed: int) -> list[Subset]:
    """Consecutive parts of `whole`, which leave no hash out."""
    if not is_list(fractions):
        raise SpecError(f"split needs a list of fractions, such as [0.9, 0.1], not {fractions!r}")
    parts = [checks.number("Each fraction of split", fraction) for fraction in fractions]
    if not all(0 <= part <= 1 for part in parts) or abs(sum(parts) - 1) > _SUM_TOLERANCE:
        raise SpecError(
            f"The fractions {parts} sum to {sum(parts):g}; give fractions between 0 and 1 that sum "
            "to 1, such as [0.9, 0.1], and leave out the Spec of any part that you do not need"
        )
    asked = Subset(0, 1, by, seed)
    whole = whole or asked
    if (whole.by, whole.seed) != (asked.by, asked.seed):
        raise SpecError(
            f"This Spec is the part {whole!r} already, so it can be split further only by the same "
            f"hash; give by={whole.by!r}, seed={whole.seed}"
        )
    sums = (math.fsum(parts[:count]) for count in range(len(parts)))
    edges = [min(whole.start + (whole.stop - whole.start) * part, whole.stop) for part in sums]
    return [replace(whole, start=a, stop=b) for a, b in itertools.pairwise([*edges, whole.stop])]


@dataclass(frozen=True, repr=False)
class Balance(Value):
    """Draws the values of a column equally often, or in given shares. It needs a shuffle.

    Values take turns by quota, as the sources of a `Mix` do. All of a value's rows come, in a new
    order each time, before any comes again. An epoch has `steps_per_epoch` full batches; by
    default, as many as the rows would fill. Each source of a `Mix` is balanced by itself.

    Args:
        column: A column of integers or text, with no nulls and up to 65,536 distinct values. Each
            value that occurs in a row range takes 16 bytes in every process, for up to 16 million
            such pairs.
        shares: `{value: share}`, which are normalised. A share of 0 leaves a value's rows out, and
            a value that is not named is a `SpecError`.
    """

    column: str
    shares: Mapping[Any, float] | None = None

    def __post_init__(self) -> None:
        checks.column_name("Balance's column", self.column)
        if self.shares is None:
            return
        if not isinstance(self.shares, Mapping):
            raise SpecError(
                f"Balance's shares must be a dict, such as {{0: 3, 1: 1}}, not {self.shares!r}"
            )
        shares: dict[int | str, float] = {}
        for given, amount in self.shares.items():
            value = given if isinstance(given, str) else checks.number("Each key of shares", given)
            if isinstance(value, float):
                raise SpecError(f"Each key of shares must be an integer or text, not {given!r}")
            shares[value] = share = checks.number(f"The share of {given!r}", amount)
            if not 0 <= share < math.inf:
                raise SpecError(
                    f"The share of {given!r} is {share}; give a finite share of 0 or more"
                )
        if not any(shares.values()):
            raise SpecError(
                f"No share of {self.column!r} is above zero; make at least one positive"
            )
        self._keep("shares", shares)


def checked_schedule(
    name: str, given: Mapping[Any, Any], check: Callable[[Any], _T]
) -> dict[int, _T]:
    """Each entry under the batch from which it holds, in order. Spec files give keys as text."""
    entries: dict[int, _T] = {}
    for key, value in given.items():
        is_digits = isinstance(key, str) and _DIGITS.fullmatch(key)
        what = f"Each key of the schedule of {name} is the number of a batch, and"
        start = checks.integer(what, int(key) if is_digits else key, 0)
        if start in entries:
            raise SpecError(f"The schedule of {name} gives batch {start} twice; keep one")
        try:
            entries[start] = check(value)
        except SpecError as error:
            raise SpecError(f"From batch {start} on: {error}") from None
    if 0 not in entries:
        starts = f"starts at batch {min(entries)}" if entries else "is empty"
        raise SpecError(f"The schedule of {name} {starts}; add an entry for 0, the first batch")
    return dict(sorted(entries.items()))


def checked_batch_size(given: Any) -> int | dict[int, int]:
    def check(size: Any) -> int:
        return checks.integer("batch_size", size, 1, 2**31 - 1)

    if isinstance(given, Mapping):
        return checked_schedule("batch_size", given, check)
    return check(given)


@dataclass(frozen=True, repr=False)
class Mix(Value):
    """Several sources in one stream, each with its share of the rows.

    Sources take turns by quota. Over any run of a lane's rows, a source is within one row of its
    share in a mix of two, and within `ceil(log2(n))` rows in a mix of `n`. Without
    `steps_per_epoch`, an epoch ends when its first source is used up.

    Under a schedule, columns and dtypes come from the sources that have a weight at batch 0, so
    that a later source cannot change the past. A later source's other columns are left out, and a
    missing column is a `SpecError`. Its values are cast, and one that this would change is a
    `DataError`; to make room, give the `Column` a `dtype` from the start of the run.

    A source that has no weight from the loaded position on need not exist any more, but must stay
    in the `Mix`. It must still exist with `Buckets`, if it has class folders that
    `Source(classes=...)` does not fix, or to load a state of 0.2.0.

    Args:
        sources: A list, or a dict by name, of anything that a `Spec` takes as one source. Their
            order is part of the stream, and their names are not.
        weights: One for each source, as a list or by name; they are normalised. Or a schedule of
            such, `{0: [9, 1], 5000: [1, 1]}`, whose keys count batches over all epochs, and in
            whose dicts a missing name means 0. A source whose weight is always 0 is not read. Or
            `"size"`, which joins the sources, so that an epoch has each of their rows once.
    """

    sources: Sequence[Paths | Arrays | Source] | Mapping[str, Paths | Arrays | Source]
    weights: Weights | Mapping[int, Weights] | str

    def __post_init__(self) -> None:
        self._keep("sources", _checked_sources(self.sources))
        given: Any = self.weights
        if self.is_joined:
            return
        if self.is_scheduled:
            self._keep("weights", checked_schedule("weights", given, self._checked_weights))
        else:
            self._keep("weights", self._checked_weights(given))
        entries = self._entries().values()
        for name in self.names:
            if all(isinstance(entry, Mapping) and name not in entry for entry in entries):
                raise SpecError(f"Mix has no weight for {quoted(name)}; give it one, or 0")

    def __eq__(self, other: object) -> bool:
        """Dicts are equal in any order, but the order of the sources decides the stream."""
        if not isinstance(other, Mix):
            return NotImplemented
        return self._meaning() == other._meaning()

    def __hash__(self) -> int:
        return hash((self.names, self.listed))

    @property
    def is_joined(self) -> bool:
        return isinstance(self.weights, str) and self.weights == BY_SIZE

    @property
    def is_scheduled(self) -> bool:
        values = self.weights.values() if isinstance(self.weights, Mapping) else ()
        return any(
            isinstance(value, Mapping | list | tuple) or _is_array(value) for value in values
        )

    @property
    def names(self) -> tuple[str, ...]:
        """Empty unless the sources were given by name."""
        return tuple(self.sources) if isinstance(self.sources, Mapping) else ()

    @property
    def listed(self) -> tuple[Paths | Arrays | Source, ...]:
        """The sources, without their names."""
        return tuple(self.sources.values() if isinstance(self.sources, Mapping) else self.sources)

    @property
    def schedule(self) -> dict[int, tuple[float, ...]]:
        """The weights of all sources, under the batch from which they hold."""
        return {start: self._by_place(entry) for start, entry in self._entries().items()}

    @property
    def beginnings(self) -> dict[int, int]:
        """For the place of each source that is read: the batch from which it first has a weight.

        This order numbers the sources. Keys depend on the numbers, which adding a source to a
        later stage therefore leaves alone.
        """
        found: dict[int, int] = {}
        for start, weights in self.schedule.items():
            for place, weight in enumerate(weights):
                if weight:
                    found.setdefault(place, start)
        return found

    @property
    def begun_counts(self) -> list[int]:
        """How many sources have begun, by the first stage and by each later one that adds some."""
        starts = enumerate(self.beginnings.values(), 1)
        return list({start: count for count, start in starts}.values())

    def joined(self) -> "Mix":
        """The sources that ever have a weight, with each of their rows once."""
        places = sorted(self.beginnings)
        if self.names:
            return Mix({self.names[place]: self.listed[place] for place in places}, BY_SIZE)
        return Mix([self.listed[place] for place in places], BY_SIZE)

    def _meaning(self) -> tuple[Any, ...]:
        return self.names, self.listed, self.schedule, self.is_joined

    def _entries(self) -> dict[int, Weights]:
        weights: Any = (1,) * len(self.sources) if self.is_joined else self.weights
        return dict(weights) if self.is_scheduled else {0: weights}

    def _by_place(self, weights: Weights) -> tuple[float, ...]:
        if isinstance(weights, Mapping):
            return tuple(weights.get(name, 0) for name in self.names)
        return tuple(weights)

    def _checked_weights(self, given: Any) -> Weights:
        sources = self.listed
        if isinstance(given, Mapping):
            self._check_names(given)
            checked: Weights = {name: _checked_weight(name, given[name]) for name in given}
        elif is_list(given) and len(weights := tuple(given)) == len(sources):
            checked = tuple(map(_checked_weight, self.names or sources, weights))
        else:
            raise SpecError(
                f"Mix needs one weight for each of its {len(sources)} sources, not {given!r}"
            )
        if not any(self._by_place(checked)):
            raise SpecError(
                f"All weights of {redact(repr(self.names or sources))} are zero; make at least "
                "one positive"
            )
        return checked

    def _check_names(self, weights: Mapping[Any, Any]) -> None:
        if not self.names:
            raise SpecError(
                f"Mix has weights by name, {dict(weights)!r}, but its sources have no names; give "
                "the sources as a dict too, or the weights as a list, or as {0: [...], n: [...]}"
            )
        for name in weights:
            if name not in self.names:
                raise SpecError(
                    f"Mix has a weight for {quoted(str(name))}, which is none of its sources; "
                    + suggest(str(name), self.names)
                )


def _checked_sources(given: Any) -> Any:
    if isinstance(given, Mapping) and given:
        for name in given:
            if not isinstance(name, str) or not name:
                raise SpecError(f"The name of a source must be text, not {name!r}")
        return {name: checked_source(source) for name, source in given.items()}
    if not is_list(given) or not (sources := tuple(map(checked_source, given))):
        raise SpecError(f"Mix needs a list of sources, or a dict of them by name, not {given!r}")
    return sources


def _checked_weight(source: Any, given: Any) -> float:
    name = f"The weight of {redact(repr(source))}"
    weight = checks.number(name, given)
    if not 0 <= weight < math.inf:
        raise SpecError(f"{name} is {weight}; give a finite weight of 0 or more")
    return weight


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "shape", ()))


@dataclass(frozen=True, repr=False)
class Buckets(Value):
    """Each batch holds rows of one bucket: the least of `lengths` that fits them.

    All ranks get the same bucket at a step. `remainder` applies to each bucket's last batch in
    every pass, and `steps_per_epoch` moves only the ends of the epochs. Unshuffled, a bucket's rows
    are in file order, and batches come in the order of their first rows. A rare bucket's batch then
    needs every row range that its rows lie in; give a `store` if those do not fit `memory`. With
    `on_error="mask"`, all columns are read first, and corrupt row groups are left out.

    Args:
        column: A column of lists, or several, of which the longest decides. Each is padded to the
            bucket's length by the options of its `Column`, and gets `"<name>_length"`, unless it
            has its own `length`, `shape`, `ragged` or `host`. Or a column of numbers, such as
            seconds. The column need not be delivered.
        lengths: One for each bucket, up to 1,000.
        budget: A batch has `batch_size` rows, unless its rows times its length would pass this.
        multiple: A batch that `budget` makes smaller has a multiple of this many rows. Make it a
            multiple of the ranks.
        overlong: For a row that no bucket fits: `"raise"` is a `DataError` when the client is made,
            `"truncate"` cuts it into the last bucket, and `"drop"` leaves it out.
    """

    column: str | Sequence[str]
    lengths: Sequence[float]
    _: KW_ONLY
    budget: float | None = None
    multiple: int = 8
    overlong: str = "raise"

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            self._keep("column", column_names("Buckets' column", self.column))
        given = list(self.lengths) if is_list(self.lengths) else []
        if not 0 < len(given) <= MAX_BUCKETS:
            raise SpecError(
                f"Buckets needs a list of 1 to {MAX_BUCKETS} lengths, such as [128, 512], "
                f"not {self.lengths!r}"
            )
        self._keep("lengths", tuple(sorted({_positive("Each of lengths", n) for n in given})))
        if self.budget is not None:
            self._keep("budget", _positive("budget", self.budget))
        self._keep("multiple", checks.integer("multiple", self.multiple, 1))
        checks.choice("Buckets' overlong", self.overlong, ("raise", "truncate", "drop"))

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,) if isinstance(self.column, str) else tuple(self.column)

    def batch_sizes(self, batch_size: int) -> list[int]:
        """The rows of each bucket's batches."""
        sizes = []
        for length in self.lengths:
            rows = batch_size
            if self.budget is not None and rows * length > self.budget:
                rows = int(self.budget // length) // self.multiple * self.multiple
            if not rows:
                raise SpecError(
                    f"budget={self.budget} leaves no row for the bucket of length {length}; raise "
                    f"it to {self.multiple * length}, or lower multiple={self.multiple}"
                )
            sizes.append(rows)
        return sizes


@dataclass(frozen=True, repr=False)
class Series(Value):
    """Each example is `length` consecutive rows of one series: outputs are `[batch, length, ...]`.

    A host column has a list of `length` values for each example, and an example's images share one
    crop. A null or NaN in `by` or `time` is a `DataError`. So is a corrupt file, even with
    `on_error="mask"`, if leaving it out would hide a gap.

    Args:
        length: The rows of an example. A series that has fewer gives none.
        by: The column, or the columns, whose values name a series. Default: all rows are one.
        time: A column of numbers, times or ISO 8601 text that orders a series. Without it, and
            among equal times, rows are as stored.
        stride: The rows from the start of one example to that of the next.
    """

    length: int
    _: KW_ONLY
    by: str | Sequence[str] | None = None
    time: str | None = None
    stride: int = 1

    def __post_init__(self) -> None:
        for name in ("length", "stride"):
            self._keep(name, checks.integer(f"Series' {name}", getattr(self, name), 1, 2**31 - 1))
        if isinstance(self.by, str):
            checks.column_name("Series' by", self.by)
        elif self.by is not None:
            self._keep("by", column_names("Series' by", self.by))
        if self.time is not None:
            checks.column_name("Series' time", self.time)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of `by`."""
        return (self.by,) if isinstance(self.by, str) else tuple(self.by or ())

    def split_by(self, by: str | None) -> str:
        """The column for a split that was given `by`, which keeps each series in one part."""
        if not self.columns:
            raise SpecError(
                "A split keeps each series whole, but this Series has no by, so all rows are one; "
                "give it by=, or hold out a period with filter="
            )
        if by not in (None, *self.columns):
            raise SpecError(
                f"A split by {quoted(by or '')} could cut a series; leave its by out, or if each "
                f"series has one value of it, give the Series by={[by, *self.columns]!r}"
            )
        return by or self.columns[0]


def _positive(name: str, value: object) -> float:
    number = checks.number(name, value)
    if isinstance(number, bool) or not 0 < number < math.inf:
        raise SpecError(f"{name} must be a positive, finite number, not {value!r}")
    return int(number) if number == int(number) and number < 2**53 else number
