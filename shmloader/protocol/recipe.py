"""How files become blocks: what a client asks a worker to decode. Equal recipes share blocks."""

import math
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shmloader.dtypes import dtype_of, narrowed
from shmloader.names import Number
from shmloader.order import splits
from shmloader.order.indices import Integers, Words

from .messages import Message, Record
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
    """

    start: float
    stop: float
    seed: int = 0
    by: FieldPath = ()
    by_group: bool = False
    file: int = 0
    is_named: bool = False
    is_range: bool = False

    def keeps_words(self, words: Words) -> NDArray[np.bool_]:
        return splits.within(splits.value_hashes(self.seed, words), self.start, self.stop)

    def keeps_value(self, value: int | str | None) -> bool:
        return bool(self.keeps_words(np.array([splits.value_word(value)], np.uint64))[0])

    def keeps_rows(self, numbers: Integers) -> NDArray[np.bool_]:
        hashes = splits.place_hashes(self.seed, self.file, numbers)
        return splits.within(hashes, self.start, self.stop)

    def keeps_row(self, number: int) -> bool:
        return bool(self.keeps_rows(np.array([number]))[0])

    def keeps_group(self, first_row: int) -> bool | None:
        """Whether a row group is kept whole or not at all. None if that differs from row to row."""
        if self.start == self.stop or (self.start, self.stop) == (0, 1):
            return self.start < self.stop
        return self.keeps_row(first_row) if self.by_group else None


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

    @property
    def is_filtered(self) -> bool:
        """Whether a table's deletes or its `Source`'s filter may leave rows out."""
        return self.table_metadata is not None and bool(
            self.table_metadata.deletes or self.table_metadata.filter
        )

    @property
    def drops_rows(self) -> bool:
        return self.is_filtered or self.subset is not None


class RowRange(Record, frozen=True):
    """Rows `start` to `stop` of a row group, which starts at the file's row `first_row`.

    After the filter they are `rows` rows, of `items` items. `digest` and `etag` are those of the
    indexed footer.

    A range with `parts` is those, which may lie in several row groups of one listed file. It
    starts where the first does, and its `rows` are packed rows.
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

    @property
    def place(self) -> str:
        """Where it lies in its file, for messages. Users never see a derived file's row groups."""
        if not self.file.entry and len(self.parts) < 2:
            return f"row group {self.group}"
        first, last = self.first_row + self.start, self.first_row + self.stop - 1
        return f"rows {first} to {last}" + " of those made from it" * bool(self.file.entry)


class Entry(Record, frozen=True):
    """What one column of a stack has in place of the stack's own `via`, `fill` and `unit`."""

    via: str
    fill: Number | None
    unit: str


class Dense(Record, frozen=True):
    """An output of one shape and dtype.

    `source_shape` is a row of one source column, after `length`. With `raw`, a binary column is
    read as values of that dtype. With `lossy`, the user asked for a float, so values may round.
    `integers` are the places in `sources` of integer columns that stacking has made floats.
    Dates and times become counts of `unit`, or without one of the unit that they have. With `via`,
    values are cast to that dtype first.
    """

    name: str
    sources: tuple[FieldPath, ...]
    dtype: str
    shape: tuple[int, ...]
    source_shape: tuple[int, ...] = ()
    length: int | None = None
    raw: str = ""
    pad: Number = 0
    fill: Number | None = None
    lossy: bool = False
    integers: tuple[int, ...] = ()
    unit: str = ""
    keeps_last: bool = False
    pads_left: bool = False
    via: str = ""
    entries: tuple[Entry, ...] = ()

    def parts(self) -> list[tuple[FieldPath, "Dense"]]:
        """Each source column, and the output with the options that hold for that one."""
        if not self.entries:
            return [(path, self) for path in self.sources]
        return [
            (path, replace(self, via=entry.via, fill=entry.fill, unit=entry.unit))
            for path, entry in zip(self.sources, self.entries, strict=True)
        ]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * dtype_of(self.dtype).itemsize

    def narrowed(self) -> "Dense":
        return replace(self, dtype=narrowed(self.dtype))


class Padded(Message, frozen=True):
    """Lists padded to the global batch's longest, or `to_bucket` to its bucket's length.

    `items.shape` is that of one value of a list, and `items.length` cuts the lists.
    """

    items: Dense
    to_bucket: bool = False

    def outputs(self, name: str, rows: int, length: int = VARIES) -> Outputs:
        return [(name, self.items.dtype, (rows, length, *self.items.shape))]

    def narrowed(self) -> "Padded":
        return replace(self, items=self.items.narrowed())


class Ragged(Message, frozen=True):
    """Lists as flat values and offsets. The values are padded to `capacity`, unless that is 0."""

    items: Dense
    capacity: int = 0

    def outputs(self, name: str, rows: int, count: int = VARIES) -> Outputs:
        shape = (self.capacity or count, *self.items.shape)
        return [(name, self.items.dtype, shape), (f"{name}_offsets", "int32", (rows + 1,))]

    def narrowed(self) -> "Ragged":
        return replace(self, items=self.items.narrowed())


class Pixels(Message, frozen=True):
    """Encoded images, decoded as an `Image` says.

    `view` counts the earlier outputs of the same column, since each has draws of its own. `title`
    is a column that names each image, if there is one. With `masks`, a bad image is masked.
    """

    height: int
    width: int
    crop: str | None
    scale: tuple[float, float]
    flip: bool
    view: int
    masks: bool
    title: FieldPath = ()
    #: Columns that are tried in turn where the output's own is null.
    fallbacks: tuple[FieldPath, ...] = ()

    def outputs(self, name: str, rows: int) -> Outputs:
        return [(name, "uint8", (rows, self.height, self.width, 3))]

    def narrowed(self) -> "Pixels":
        return self


#: How a column of values that differ in size becomes dense outputs, batch by batch. Each has
#: `outputs(name, rows)` and `narrowed()`, and its other half in `workers/collate/__init__.py`.
Form = Padded | Ragged | Pixels


class Host(Record, frozen=True):
    """A column that blocks keep as Arrow. Without a `form`, it is delivered so too."""

    name: str
    source: FieldPath
    form: Form | None = None


class TokenColumn(Record, frozen=True):
    name: str
    source: FieldPath
    dtype: str
    eos: Number | None
    pad: Number
    fill: Number | None


class Fitting(Record, frozen=True):
    length: int
    overlong: str


class Tokens(Record, frozen=True):
    """The documents to pack. With a `fitting` they stay whole."""

    columns: tuple[TokenColumn, ...]
    fitting: Fitting | None = None

    def narrowed(self) -> "Tokens":
        return replace(
            self, columns=tuple(replace(c, dtype=narrowed(c.dtype)) for c in self.columns)
        )


class StoreSettings(Record, frozen=True):
    """Without `size_bytes`, a store may take what its disk allows."""

    folder: bytes
    size_bytes: int | None


class GroupRule(Record, frozen=True):
    """The rows that have one value in `sources` are a stratum; with `lengths`, those of a bucket.

    If it `is_ordered`, a tally also says in which sequence the buckets' rows come.
    """

    sources: tuple[FieldPath, ...]
    lengths: tuple[int | float, ...] = ()
    overlong: str = ""
    is_ordered: bool = False
    are_lists: bool = False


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

    @property
    def conversions(self) -> list[tuple[FieldPath, Dense]]:
        """Each column that becomes numbers when a block is written, and how."""
        lists = [h.form.items for h in self.host if isinstance(h.form, Padded | Ragged)]
        return [part for output in (*self.dense, *lists) for part in output.parts()]

    @property
    def images(self) -> dict[str, Pixels]:
        return {h.name: h.form for h in self.host if isinstance(h.form, Pixels)}

    def collated_arrays(self, rows: int, bucket_length: int = 0) -> Outputs:
        """The outputs that collators make of so many rows. A size may be `VARIES`."""
        outputs: Outputs = []
        for host in self.host:
            if bucket_length and isinstance(host.form, Padded) and host.form.to_bucket:
                outputs += host.form.outputs(host.name, rows, bucket_length)
            elif host.form:
                outputs += host.form.outputs(host.name, rows)
        return outputs

    @property
    def varies(self) -> bool:
        """Whether two batches of as many rows may differ in bytes."""
        return len(self.host) > len(self.images)

    @property
    def is_slow(self) -> bool:
        return bool(self.images)

    @property
    def needs_global_batch(self) -> bool:
        return any(isinstance(h.form, Padded) and not h.form.to_bucket for h in self.host)

    @property
    def roles(self) -> dict[str, str]:
        """The `Field.role` of each output that has one."""
        ragged = [output.name for output in self.host if isinstance(output.form, Ragged)]
        return {name + suffix: "ragged" for name in ragged for suffix in ("", "_offsets")}

    grouping: GroupRule | None = None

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
        host = tuple(replace(h, form=h.form and h.form.narrowed()) for h in self.host)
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
