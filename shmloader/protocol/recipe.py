"""How files become blocks: what a client asks a worker to decode. Equal recipes share blocks."""

import dataclasses
import json
import math
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shmloader.dtypes import dtype_of, is_float, narrowed
from shmloader.names import POSITIONS, SEGMENT_IDS, Number
from shmloader.order import splits
from shmloader.order.indices import Integers, Words
from shmloader.spec.columns import Column, Output
from shmloader.spec.media import OUTPUT_KINDS
from shmloader.text import is_url

from .messages import Record, encode
from .tables import TableMetadata, packed, unpacked

#: A column, then the struct fields below it.
FieldPath = tuple[str, ...]
#: Columns and fields as a file spells them, each with its name in the other files.
Renames = tuple[tuple[FieldPath, str], ...]
#: The name, dtype and shape of each output.
Outputs = list[tuple[str, str, tuple[int, ...]]]
#: In a shape, a size that differs from batch to batch.
VARIES = -1


class SubsetRule(Record, frozen=True):
    """A `Subset`, for one file. It hashes the values of `by`; or, without that, a row's number
    together with `file`, which stands for the file's name. A row group hashes as its first row.

    `by` `is_named` if the user chose it, and `is_range` if pandas may have kept it as a range.

    A file that is one document in so many `pieces` is divided where it reaches `start` and `stop`.
    Hashes would cut its documents, and would differ with the pieces' length.
    """

    start: float
    stop: float
    seed: int = 0
    by: FieldPath = ()
    by_group: bool = False
    file: int = 0
    is_named: bool = False
    is_range: bool = False
    pieces: int = 0

    def keeps_words(self, words: Words) -> NDArray[np.bool_]:
        return splits.within(splits.value_hashes(self.seed, words), self.start, self.stop)

    def keeps_value(self, value: int | str | None) -> bool:
        return bool(self.keeps_words(np.array([splits.value_word(value)], np.uint64))[0])

    def keeps_rows(self, numbers: Integers) -> NDArray[np.bool_]:
        if self.pieces:
            return (numbers >= self.start * self.pieces) & (numbers < self.stop * self.pieces)
        hashes = splits.place_hashes(self.seed, self.file, numbers)
        return splits.within(hashes, self.start, self.stop)

    def keeps_row(self, number: int) -> bool:
        return bool(self.keeps_rows(np.array([number]))[0])

    def keeps_group(self, first_row: int) -> bool | None:
        """Whether a row group is kept whole or not at all. None if that differs from row to row."""
        if self.start == self.stop or (self.start, self.stop) == (0, 1):
            return self.start < self.stop
        return self.keeps_row(first_row) if self.by_group else None


class ReadAs(Record, frozen=True):
    """How to read a file, where its bytes do not say. `options` are the `Source`'s, as JSON.

    A file with `parts` is those end to end, such as a file and its index. Its stamp covers them.
    `content` is a hash of all the values of the parts that lie in memory.
    """

    format: str
    options: str = "{}"
    parts: tuple["File", ...] = ()
    content: str = ""


class File(Record, frozen=True):
    """A file as it was listed. `path` is encoded as the OS's.

    Two versions of a file never have the same size and `stamp`. A local file's stamp ends with "#"
    and its inode, which is the only part that may differ between hosts.

    A file with an `entry` was made from the one at `path`, and lies there in the store. Its stamp
    is a digest of its rows, which are numbered from `first_row`.
    """

    path: bytes
    size: int
    stamp: str
    partition: tuple[tuple[str, int | str | None], ...] = ()
    entry: bytes = b""
    first_row: int = 0
    table_metadata: TableMetadata | None = None
    #: Which of its rows are in the part of a split that is being read.
    subset: SubsetRule | None = None
    renames: Renames = ()
    #: Whether its rows were converted from JSON, or prepared from such rows.
    is_json: bool = False
    #: For a type that the first rows of a streamed source, and so the recipe, did not show.
    casts: tuple["Cast", ...] = ()
    read_as: ReadAs | None = None

    @property
    def options(self) -> dict[str, Any]:
        return json.loads(self.read_as.options) if self.read_as else {}

    @property
    def parts(self) -> tuple["File", ...]:
        return self.read_as.parts if self.read_as else ()

    @property
    def is_remote(self) -> bool:
        paths = (each.path.decode(errors="replace") for each in self.parts or (self,))
        return not self.entry and any(map(is_url, paths))

    @property
    def is_filtered(self) -> bool:
        """Whether a table's deletes or its `Source`'s filter may leave rows out."""
        return self.table_metadata is not None and bool(
            self.table_metadata.deletes or self.table_metadata.filter
        )

    @property
    def drops_rows(self) -> bool:
        return self.is_filtered or self.subset is not None


class SeriesCut(Record, frozen=True):
    """Which rows of its `parts` a range of examples holds. Its arrays are int64.

    Attributes:
        slices: For each part, the first and the end of the rows that are read.
        skip: How many of those, once they are in order, come before the first example.
        lengths: The rows of each series from there on. Each starts with an example, if it has any.
        is_merged: Whether the parts are sorted in the store. The slices then count sorted rows.
    """

    slices: bytes
    skip: int
    lengths: bytes
    is_merged: bool


class RowRange(Record, frozen=True):
    """Rows `start` to `stop` of a row group, which starts at the file's row `first_row`.

    After the filter they are `rows` rows, of `items` items. `digest` and `etag` are those of the
    indexed footer.

    A range with `parts` is those, which may lie in several row groups of one listed file. It
    starts where the first does, and its `rows` are packed rows. With a `cut` they are the examples
    of a `Series`, and the parts may lie in several files. With a `group` of -1, it stands for
    single rows that are taken from between `start` and `stop` of the whole file.
    """

    file: File
    digest: bytes
    etag: str
    group: int
    first_row: int
    start: int
    stop: int
    rows: int
    items: int = 0
    parts: tuple["RowRange", ...] = ()
    cut: SeriesCut | None = None

    @property
    def place(self) -> str:
        """Where it lies in its file, for messages. Users never see a derived file's row groups."""
        if self.cut is not None and self.parts[1:]:
            return f"{self.parts[0].place} and the ranges that its series go on in"
        if not self.file.entry and len(self.parts) < 2 and self.group >= 0:
            return f"row group {self.group}"
        first, last = self.first_row + self.start, self.first_row + self.stop - 1
        return f"rows {first} to {last}" + " of those made from it" * bool(self.file.entry)


class Given(Record, frozen=True):
    """A value of `Spec.columns`, such as a `Column` or an `Image`, under its output's name."""

    name: str
    kind: str
    fields: bytes

    @classmethod
    def of(cls, name: str, value: Output) -> "Given":
        kind = next(kind for kind in OUTPUT_KINDS if isinstance(value, OUTPUT_KINDS[kind]))
        return cls(name, kind, encode(value))

    @property
    def value(self) -> Any:
        return msgspec.msgpack.decode(self.fields, type=OUTPUT_KINDS[self.kind])


class Dense(Record, frozen=True):
    """A `Column` of one shape and dtype, and what resolving it against the files has added.

    Attributes:
        column: With the `Spec`'s `fill` if it has none, and a `unit` if the files differ in theirs.
        source_shape: Of a row of one source column, after `length`.
        raw: The dtype as whose values a binary column is read, if it is one.
        integers: The places in `sources` of the integer columns that stacking has made floats.
        via: In one of a stack's `parts()`, the dtype that values are cast to first.
    """

    name: str
    column: Column
    sources: tuple[FieldPath, ...]
    dtype: str
    shape: tuple[int, ...]
    source_shape: tuple[int, ...] = ()
    raw: str = ""
    integers: tuple[int, ...] = ()
    via: str = ""

    @classmethod
    def scalar(cls, name: str, dtype: str) -> "Dense":
        """An output that is read from no column."""
        return cls(name, Column(name), (), dtype, ())

    @classmethod
    def lengths_of(cls, name: str) -> "Dense":
        return cls.scalar(f"{name}_length", "int32")

    def parts(self) -> list[tuple[FieldPath, "Dense"]]:
        """Each source column, and the output with the options that hold for that one."""
        if not self.column.is_stack:
            return [(path, self) for path in self.sources]
        return list(zip(self.sources, map(self._for_entry, self.column.source), strict=True))

    @property
    def is_lossy(self) -> bool:
        """Whether the user asked for a float, so that values may round."""
        return self.column.dtype is not None and is_float(dtype_of(self.dtype))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * dtype_of(self.dtype).itemsize

    def is_copy_of(self, dtype: str, shape: tuple[int, ...]) -> bool:
        """Whether it has the very bytes of its source, if that is such numbers with no nulls."""
        is_changed = self.raw or self.column.unit or self.column.is_list or self.column.is_stack
        return not is_changed and (self.dtype, self.shape) == (dtype, shape)

    def narrowed(self) -> "Dense":
        return replace(self, dtype=narrowed(self.dtype))

    def _for_entry(self, entry: str | Column) -> "Dense":
        if isinstance(entry, str):
            return self
        fill = self.column.fill if entry.fill is None else entry.fill
        unit = entry.unit or self.column.unit
        column = dataclasses.replace(self.column, source=entry.source, fill=fill, unit=unit)
        return replace(self, column=column, via=entry.dtype or "")


class Size(Record, frozen=True):
    """A dimension that follows from a batch's rows and the length of its bucket."""

    fixed: int = 0
    per_row: int = 0
    per_bucket_length: int = 0

    def of(self, rows: int, bucket_length: float) -> int:
        if self.per_bucket_length and not bucket_length:
            return VARIES
        return self.fixed + self.per_row * rows + round(self.per_bucket_length * bucket_length)


ROWS = Size(per_row=1)


class Array(Record, frozen=True):
    """An output that a collator makes. It has a `role` as `Field` has."""

    name: str
    dtype: str
    shape: tuple[int | Size, ...]
    role: str = ""


class Collation(Record, frozen=True):
    """How a host column becomes `arrays`, batch by batch. See `workers/collate/collator.py`.

    Attributes:
        collator: The name of its class.
        items: For a list of numbers: how its values are converted, with the `shape` of one.
        inputs: The small columns that it reads beside its sources, each under a name of its own.
        is_slow: Whether a batch may take long, as decoding does.
        needs_global_batch: Whether a rank must look at the other ranks' rows too.
    """

    collator: str
    given: Given
    arrays: tuple[Array, ...]
    items: Dense | None = None
    inputs: tuple[tuple[str, FieldPath], ...] = ()
    is_slow: bool = False
    needs_global_batch: bool = False

    def outputs(self, rows: int, bucket_length: float = 0, varying: int = VARIES) -> Outputs:
        """Its arrays for a batch, in which `varying` is the size that `VARIES`."""

        def number(size: int | Size) -> int:
            if isinstance(size, Size):
                return size.of(rows, bucket_length)
            return varying if size == VARIES else size

        return [(each.name, each.dtype, tuple(map(number, each.shape))) for each in self.arrays]

    def narrowed(self) -> "Collation":
        arrays = tuple(replace(array, dtype=narrowed(array.dtype)) for array in self.arrays)
        return replace(self, arrays=arrays, items=self.items and self.items.narrowed())


class Host(Record, frozen=True):
    """A column that blocks keep as Arrow. Without a `collation`, it is delivered so too.

    Only a collator may have several `sources`.
    """

    name: str
    sources: tuple[FieldPath, ...]
    collation: Collation | None = None

    @property
    def source(self) -> FieldPath:
        return self.sources[0]


class TokenColumn(Record, frozen=True):
    """A packed column."""

    name: str
    source: FieldPath
    dtype: str
    eos: Number | None
    pad: Number
    fill: Number | None


class Fitting(Record, frozen=True):
    """How whole documents are fitted into rows, by bin packing. See `Pack`."""

    length: int
    overlong: str


class Tokens(Record, frozen=True):
    """The documents to pack. With a `fitting` they stay whole."""

    columns: tuple[TokenColumn, ...]
    fitting: Fitting | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (*(column.name for column in self.columns), SEGMENT_IDS, POSITIONS)

    def narrowed(self) -> "Tokens":
        return replace(
            self, columns=tuple(replace(c, dtype=narrowed(c.dtype)) for c in self.columns)
        )


class BucketSettings(Record, frozen=True):
    """A store in object storage. `storage` is its pickled options, and `label` names the dataset.

    If it `is_required`, an outage is an error. Otherwise the work goes on without the bucket.
    """

    url: str
    storage: bytes
    label: str
    is_required: bool = False


class StoreSettings(Record, frozen=True):
    """An empty `folder` is the default one of whichever host runs the task."""

    folder: bytes
    size_bytes: int | None
    bucket: BucketSettings | None = None


class GroupRule(Record, frozen=True):
    """Rows are grouped by their bucket of `lengths`, if any, which the `sources` decide.

    If it `is_balanced`, the last of `sources` is Balance's column, and its values divide them too.
    If it `is_ordered`, counting also gives the sequence in which the buckets' rows come.
    """

    sources: tuple[FieldPath, ...]
    lengths: tuple[int | float, ...] = ()
    overlong: str = ""
    is_ordered: bool = False
    are_lists: bool = False
    is_balanced: bool = False


class SeriesRule(Record, frozen=True):
    """A `Series`. `time` is empty if it has none. Rows that must be sorted are so in `store`."""

    length: int
    stride: int
    by: tuple[FieldPath, ...]
    time: FieldPath
    store: StoreSettings | None = None

    def examples(self, rows: Integers) -> Integers:
        """How many each of some series gives."""
        return np.maximum((rows - self.length) // self.stride + 1, 0)


class Cast(Record, frozen=True):
    """Where a column is `found` with one type, it gets another. Both are schemas of one field."""

    path: FieldPath
    found: bytes
    target: bytes


class Recipe(Record, frozen=True):
    """All that decides a block's bytes, but for the range itself.

    `dense` includes the outputs that have no source: lengths, and the mask of corrupt rows, which
    are copies of the first row of `placeholder`. `host_schema` and `filter_schema` are serialised
    Arrow schemas. `filter` and `storage` are pickles, which only workers open. With a `store`,
    blocks are kept there.
    """

    names: tuple[str, ...]
    dense: tuple[Dense, ...] = ()
    host: tuple[Host, ...] = ()
    host_schema: bytes = b""
    tokens: Tokens | None = None
    filter: bytes = b""
    filter_schema: bytes = b""
    filter_sources: tuple[FieldPath, ...] = ()
    masks: bool = False
    placeholder: RowRange | None = None
    #: Columns of numbers that some files lack, where pandas may have kept them as a range.
    pandas_ranges: tuple[str, ...] = ()
    storage: bytes = b""
    store: StoreSettings | None = None
    #: For the sources that join a mix at a later stage.
    casts: tuple[Cast, ...] = ()
    grouping: GroupRule | None = None
    #: Whether readers enter a row group at a range's first row, and do not read up to there.
    seeks: bool = False
    series: SeriesRule | None = None

    @property
    def example_rows(self) -> int:
        """The rows of the data that one row of a batch holds."""
        return self.series.length if self.series else 1

    @property
    def collations(self) -> list[Collation]:
        return [output.collation for output in self.host if output.collation]

    @property
    def paths(self) -> list[FieldPath]:
        """The columns that the outputs are made from."""
        outputs: list[Dense | Host] = [*self.dense, *self.host]
        paths = [path for output in outputs for path in output.sources]
        return paths + [column.source for column in (self.tokens.columns if self.tokens else ())]

    @property
    def conversions(self) -> list[tuple[FieldPath, Dense]]:
        """Each column that becomes numbers when a block is written, and how."""
        lists = [collation.items for collation in self.collations if collation.items]
        return [part for output in (*self.dense, *lists) for part in output.parts()]

    def collated_arrays(self, rows: int, bucket_length: float = 0) -> Outputs:
        """The outputs that collators make of so many rows. A size may be `VARIES`."""
        rows *= self.example_rows
        return self.by_example([a for c in self.collations for a in c.outputs(rows, bucket_length)])

    def by_example(self, outputs: Outputs) -> Outputs:
        """Under a `Series`, arrays of all a batch's rows are `[example, row, ...]`."""
        if self.series is None:
            return outputs
        length, roles = self.series.length, self.roles
        return [
            (name, dtype, shape if name in roles else (shape[0] // length, length, *shape[1:]))
            for name, dtype, shape in outputs
        ]

    @property
    def roles(self) -> dict[str, str]:
        """The `Field.role` of each output that has one."""
        return {a.name: a.role for each in self.collations for a in each.arrays if a.role}

    @property
    def varies(self) -> bool:
        """Whether two batches of as many rows may differ in bytes."""
        has_arrow = len(self.collations) < len(self.host)
        return has_arrow or any(VARIES in shape for _, _, shape in self.collated_arrays(1))

    @property
    def is_slow(self) -> bool:
        return any(collation.is_slow for collation in self.collations)

    @property
    def needs_global_batch(self) -> bool:
        return any(collation.needs_global_batch for collation in self.collations)

    @property
    def selects(self) -> bool:
        """Whether it may leave rows out."""
        return bool(self.filter)

    @property
    def fitting(self) -> Fitting | None:
        return self.tokens.fitting if self.tokens else None

    def narrowed(self) -> "Recipe":
        """With the dtypes that JAX without x64 would make of these."""
        dense = tuple(output.narrowed() for output in self.dense)
        tokens = self.tokens and self.tokens.narrowed()
        host = tuple(
            replace(h, collation=h.collation and h.collation.narrowed()) for h in self.host
        )
        return replace(self, dense=dense, host=host, tokens=tokens)


def packed_filter(recipe: Recipe) -> bytes:
    """A recipe's filter alone, for an `TableMetadata`.

    The names of prepared rows cover these bytes, so they stay laid out as 0.2.0's whole recipe.
    """
    own = (recipe.filter, recipe.filter_schema, recipe.filter_sources)
    rest = (False, None, recipe.pandas_ranges, b"", None, (), None, None)
    return packed(((), (), (), b"", None, *own, *rest))


def unpacked_filter(content: bytes) -> Recipe:
    fields: list[Any] = unpacked(content, list)
    return Recipe(
        (),
        filter=fields[5],
        filter_schema=fields[6],
        filter_sources=tuple(map(tuple, fields[7])),
        pandas_ranges=tuple(fields[10]),
    )
