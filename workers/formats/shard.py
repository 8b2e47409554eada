"""The interface that a format implements to be read in place.

A format is a function from an open file to its `Shard`. The shard holds the file's schema and the
row counts of its row groups, and opens a range of one row group as Arrow arrays. Most new formats
need only subclass `RandomAccessShard`; those of plain numbers subclass `MappableShard`.
"""

import abc
import functools
import hashlib
import itertools
import math
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from shmloader.errors import DataError, ErrorCode, ShmloaderError, SpecError
from shmloader.order.indices import Integers
from shmloader.order.manifest import Leaf, RangeLimits, leaf_weights, loose_bytes
from shmloader.protocol.recipe import FieldPath
from shmloader.protocol.requests import JsonFooter
from shmloader.text import printable

from ..schema.arrays import from_numpy, nodes, unique_names
from ..schema.dense import LengthTarget, Placer, Targets
from ..schema.jsontypes import field_of
from ..storage.handle import TAIL_BYTES, Corruption, Handle

MAX_METADATA_BYTES = 256 << 20
#: About how much is decoded at a time.
CHUNK_BYTES = 4 << 20
#: Before a column's name, this names the flags of its rows whose dates did not fit its type.
OVERFLOW_PREFIX = "\0overflow "

_MOST_CHUNK_BYTES = 32 << 20
_COLUMN_BYTES = 8 << 10
#: So much of a file's start shows its format.
HEAD_BYTES = 512
#: What one more read of a file is taken to cost. It decides where ranges are cut.
READ_COST_BYTES = 8 << 10
_SCHEMAS_KEPT = 8
#: The row groups of a file that has none of its own. They are part of the stored order.
_GROUP_BYTES, _MOST_GROUPS = 64 << 20, 1024
_STEP_BYTES, _STEP_LENGTHS = 16 << 20, 1 << 16

_T = TypeVar("_T")
#: Arrow arrays by column name, all of one length.
Columns = dict[str, Any]
#: A column's least and greatest value, and whether it may hold nulls.
Bounds = tuple[Any, Any, bool]
#: Of each of some lists: how many values to skip, and how many to take.
Spans = tuple[Integers, Integers]


class Unsupported(DataError):
    """A sound file that is not read. Its message follows the file's name, and has a remedy."""

    code = "unknown_format"


class ReadRequest(NamedTuple):
    """Rows `start` to `stop` of a row group, and the columns that hold `paths`.

    Attributes:
        targets: Columns that may be written straight into records, and not given as arrays.
        seeks: Whether the streams must begin at `start`, and read as little else as they can.
            Otherwise they may begin at the first row, since later ranges are expected to follow.
        microseconds: Whether INT96 dates come in that unit, in which all years fit.
    """

    group: int
    paths: Collection[FieldPath]
    start: int
    stop: int
    targets: Targets = MappingProxyType({})
    seeks: bool = False
    microseconds: bool = False


class Streams(NamedTuple):
    """An open row group: its columns, shared out among streams of consecutive rows.

    A stream that meets damage raises at a row that depends on nothing but the file and the request.
    Arrays may point into the file's mapping, so they are valid until the handle is closed.

    Attributes:
        start, stop: The rows that they can give, which include the requested ones.
        held_bytes: About what they hold between reads, beside the arrays that they gave last.
        is_mapped: Whether those arrays take no memory of their own.
        is_validated: False if offsets and indexes come from the file unchecked.
        placer: Writes the columns that are in no stream to their targets.
        extend: Is told where the next range ends, so as to fetch that far and no further.
    """

    each: list[Iterator[Columns]]
    start: int
    stop: int
    held_bytes: int = 0
    is_mapped: bool = False
    is_validated: bool = False
    placer: Placer | None = None
    extend: Callable[[int], object] | None = None


class GroupIndex(NamedTuple):
    """Where each row group's metadata lies, which is all that is cached of a file when memory is
    short. `load` gives a shard that serves only the row group that it was asked for."""

    load: Callable[[Handle, int], "Shard"]
    cost_bytes: int


class PlainColumn(NamedTuple):
    """Numbers with no nulls, which lie in a `part` of the file as they would in an array.

    The rows from each of `first_rows` on adjoin, from its entry of `offsets`. If the file's
    `values` do not fill the last rows, those are short.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    values: int
    first_rows: Integers
    offsets: Integers
    part: int = 0

    @classmethod
    def in_one_run(
        cls, dtype: np.dtype[Any], shape: tuple[int, ...], values: int, offset: int, part: int = 0
    ) -> "PlainColumn":
        return cls(dtype, shape, values, np.zeros(1, np.int64), np.array([offset]), part)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def runs(self, start: int, stop: int) -> tuple[Integers, Integers]:
        """The offsets and sizes of these rows' bytes."""
        edges = np.append(self.first_rows, stop).clip(start, stop)
        counts, offsets = (
            np.diff(edges),
            self.offsets + (edges[:-1] - self.first_rows) * self.row_bytes,
        )
        return offsets[counts > 0], counts[counts > 0] * self.row_bytes


class Shard(abc.ABC):
    """A data file's metadata. It holds no open file, so it can be cached. Only `open` is required.

    Attributes:
        rows: Of each row group.
        digest: A hash of the metadata and of a sample of the content, which includes the tail.
        cost_bytes: About how much memory this object takes.
        lacks_end: Whether it is a stream with no end marker, and so may have been cut short.
        json, reasons: Of a `JsonShard`, as its header has them.
        piece_length: If it is not 0, the rows are pieces of one document. See `tokens.py`.
    """

    lacks_end = False
    piece_length = 0
    json: JsonFooter | None = None
    reasons: Mapping[str, str] = MappingProxyType({})

    def __init__(self, schema: Any, rows: Sequence[int], digest: bytes) -> None:
        """`schema` is Arrow's, or a `FlatSchema` that files share."""
        self.flat_schema = schema if isinstance(schema, FlatSchema) else FlatSchema(schema)
        self.rows, self.digest = rows, digest
        self.cost_bytes = 1000 * len(self.flat_schema.nodes) + 8 * len(rows)

    @abc.abstractmethod
    def open(self, handle: Handle, request: ReadRequest) -> Streams:
        """Start to read. Columns that the file lacks are left out."""

    def measures(self, handle: Handle) -> list[int]:
        """For each row group and each leaf of no fixed size, its count of values and its bytes.

        Unless a format knows better, rows and leaves are taken to share the file evenly.
        """
        widths = [self.flat_schema.leaves[index].width for index in self.flat_schema.measured]
        measures: list[int] = []
        for rows in self.rows:
            size = handle.size * rows // max(sum(self.rows) * len(widths), 1) if widths else 0
            for width in widths:
                measures += (size // width if width else rows, size)
        return measures

    def range_limits(self, group: int) -> RangeLimits:
        """How short a row group's ranges may be. The order of `shuffle=True` follows from this."""
        return RangeLimits(1, 1)

    def bounds(self, group: int, path: FieldPath) -> Bounds | None:
        """A column's statistics, by which filters skip row groups."""
        return None

    def list_values(self, group: int, path: FieldPath) -> int | None:
        """How many values a column of lists holds, if it is known to have no null or empty list."""
        return None

    @property
    def plain_columns(self) -> dict[str, PlainColumn]:
        """Those from which long rows can be copied straight to a batch."""
        return {}

    def group_index(self) -> GroupIndex | None:
        """For formats whose metadata is large. It must hold no reference to this shard."""
        return None


class RandomAccessShard(Shard):
    """A file in which any rows can be read by themselves. Only `read` is required."""

    @abc.abstractmethod
    def read(self, handle: Handle, group: int, start: int, stop: int) -> Any:
        """Those rows of a row group, as a `RecordBatch` or `Table` with all the file's columns."""

    def open(self, handle: Handle, request: ReadRequest) -> Streams:
        wanted = {path[0] for path in request.paths}.intersection(self.flat_schema.names)
        step = max(1, sum(self.rows) * CHUNK_BYTES // max(handle.size, 1))

        def stream() -> Iterator[Columns]:
            for start in range(request.start, request.stop, step):
                rows = self.read(handle, request.group, start, min(start + step, request.stop))
                for batch in rows.to_batches() if isinstance(rows, pa.Table) else [rows]:
                    named = zip(self.flat_schema.names, batch.columns, strict=True)
                    yield {name: column for name, column in named if name in wanted}

        return Streams([stream()] if wanted else [], request.start, request.stop)


class MappableShard(Shard):
    """A file whose rows lie in it as plain bytes, so that even single ones are cheap to read.

    Its `count` rows take `size` bytes. They are divided into row groups of equal rows.
    """

    def __init__(self, schema: Any, count: int, size: int, digest: bytes) -> None:
        self.row_bytes = max(size // max(count, 1), 1)
        self._group_rows = step = max(_GROUP_BYTES // self.row_bytes, -(-count // _MOST_GROUPS), 1)
        super().__init__(schema, [min(step, count - at) for at in range(0, count, step)], digest)

    @abc.abstractmethod
    def read(self, handle: Handle, names: Collection[str], start: int, stop: int) -> Columns:
        """Some columns of these rows of the file."""

    @abc.abstractmethod
    def take(
        self, handle: Handle, names: Collection[str], numbers: Integers, spans: Spans | None
    ) -> Columns:
        """The same for any rows. With `spans` the columns are lists, and only those parts count."""

    def lengths(self, handle: Handle, start: int, stop: int) -> Integers:
        """Of these rows' lists. Required unless all lists have a fixed size."""
        raise NotImplementedError

    def open(self, handle: Handle, request: ReadRequest) -> Streams:
        names = {path[0] for path in request.paths}.intersection(self.flat_schema.names)
        if not names:
            return Streams([], request.start, request.stop)
        first = request.group * self._group_rows
        are_lengths = all(isinstance(request.targets.get(name), LengthTarget) for name in names)

        def chunk(start: int) -> Columns:
            start, stop = first + start, first + min(start + step, request.stop)
            if not are_lengths:
                return self.read(handle, names, start, stop)
            return {name: from_numpy(lengths_of(name, start, stop)) for name in names}

        def lengths_of(name: str, start: int, stop: int) -> Integers:
            kind = self.flat_schema.schema.field(name).type
            if pa.types.is_fixed_size_list(kind):
                return np.full(stop - start, kind.list_size)
            return self.lengths(handle, start, stop)

        step = _STEP_LENGTHS if are_lengths else max(_STEP_BYTES // self.row_bytes, 1)
        chunks = map(chunk, range(request.start, request.stop, step))
        # Remote files are opened side by side, so their waits belong here.
        stream = itertools.chain(list(itertools.islice(chunks, 1)), chunks)
        return Streams([stream], request.start, request.stop, is_validated=True)


class FileEnds:
    """The first and last bytes of a file, by which its format is told."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        size = min(handle.size, TAIL_BYTES)
        self.tail = bytes(handle.read(handle.size - size, size))

    @functools.cached_property
    def head(self) -> bytes:
        """Read only if it is asked for, since that is another request to remote storage."""
        is_whole = len(self.tail) == self._handle.size
        return self.tail[:HEAD_BYTES] if is_whole else bytes(self._handle.read(0, HEAD_BYTES))


#: Gives a file's shard, or None if the file is in another format. It may raise `Corruption`.
Format = Callable[[Handle, FileEnds], Shard | None]


class FlatSchema:
    """An Arrow schema as lists of its nodes and leaves, made once for all the files that share it.

    `places` gives each column's index, and `measured` the indexes of the leaves of no fixed size.
    """

    def __init__(self, schema: Any) -> None:
        self.schema = schema
        self.nodes = nodes(schema)
        self.leaves = [node for node in self.nodes if node.is_leaf]
        self.measured = [index for index, leaf in enumerate(self.leaves) if leaf.is_measured]
        self.names = unique_names(schema.names)
        self.places = {name: place for place, name in enumerate(self.names)}
        self._below: dict[FieldPath, list[int]] = {}
        for index, leaf in enumerate(self.leaves):
            for depth in range(len(leaf.path)):
                self._below.setdefault(leaf.path[: depth + 1], []).append(index)
        self.digest = digest(schema.remove_metadata().serialize())

    def group_bytes(self, rows: Sequence[int], measures: list[int]) -> list[int]:
        """An estimate of all columns of each row group, from a shard's `measures`."""
        counts = np.array(rows, np.int64)
        by_group = np.array(measures, np.int64).reshape(len(rows), 2 * len(self.measured))
        sizes: list[int] = loose_bytes(counts, by_group, *self._weights).tolist()
        return sizes

    @functools.cached_property
    def _weights(self) -> tuple[int, list[int]]:
        places = {leaf: place for place, leaf in enumerate(self.measured)}
        leaves = (Leaf(n.width, n.repeats, places.get(i)) for i, n in enumerate(self.leaves))
        return leaf_weights(leaves, len(places))

    def leaves_of(self, paths: Collection[FieldPath]) -> list[int]:
        """The indexes of the leaves that must be read to get `paths`."""
        found: set[int] = set()
        for path in map(field_of, paths):
            if path in self._below:
                found.update(self._below[path])
                continue
            # The path may go on below a leaf's, which stops at the first field that is no struct.
            for depth in range(1, len(path)):
                above = self._below.get(path[:depth], ())
                if above and self.leaves[above[0]].path == path[:depth]:
                    found.update(above)
        return sorted(found)


class SchemaCache(Generic[_T]):
    """What was made of the last few schemas. They are slow to take apart, and files share them."""

    def __init__(self) -> None:
        self._kept: dict[bytes, _T] = {}
        self._lock = threading.Lock()

    def get(self, key: bytes) -> _T | None:
        return self._kept.get(key)

    def made(self, key: bytes, make: Callable[[], _T]) -> _T:
        found = self.get(key) or make()
        with self._lock:
            self._kept.pop(key, None)
            self._kept[key] = found
            if len(self._kept) > _SCHEMAS_KEPT:
                del self._kept[next(iter(self._kept))]
        return found


def digest(*parts: Any) -> bytes:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.digest()[:16]


def chunk_bytes(columns: int) -> int:
    """How large a chunk should be. Each column of it has a cost, which its bytes must outweigh."""
    return min(max(CHUNK_BYTES, columns * _COLUMN_BYTES), _MOST_CHUNK_BYTES)


def length(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def sliced(columns: Columns, start: int, stop: int | None = None) -> Columns:
    count = None if stop is None else stop - start
    return {name: array.slice(start, count) for name, array in columns.items()}


def within(stream: Iterator[Columns], start: int, stop: int = sys.maxsize) -> Iterator[Columns]:
    """A stream's rows from `start` to `stop`. It reads no further."""
    for columns in stream:
        rows = length(columns)
        if start < rows:
            is_whole = start <= 0 and rows <= stop
            yield columns if is_whole else sliced(columns, max(start, 0), min(stop, rows))
        start, stop = start - rows, stop - rows
        if stop <= 0:
            return


# Telling damage, which may be masked, from every other reason why reading can fail.

#: How pyarrow refuses bytes. A name in a schema that is not UTF-8 fails as it reaches Python.
_REFUSALS = (
    pa.ArrowInvalid,
    pa.ArrowIndexError,
    pa.ArrowKeyError,
    pa.ArrowTypeError,
    pa.ArrowSerializationError,
    UnicodeDecodeError,
)
_SHORTAGE = re.compile(
    r"bad_alloc|(out of|not enough|insufficient|allocate) memory|alloc of size|allocation[ _]"
    r"(error|failed)|(launch|start new|create) (worker )?thread|temporarily unavailable",
    re.IGNORECASE,
)
_ENCRYPTION = re.compile("(en|de)crypt", re.IGNORECASE)


def _code_of(error: BaseException) -> ErrorCode:
    """The one place that reads pyarrow's text: Thrift and the codecs report a lack of memory, and
    Parquet an encrypted column, with the same classes as damage."""
    if isinstance(error, ShmloaderError):
        return "corrupt_file" if isinstance(error, Corruption) else error.code
    if isinstance(error, MemoryError) or _SHORTAGE.search(str(error)):
        return "out_of_memory"
    # pyarrow's `OSError` for bad bytes has no number, unlike the system's.
    is_refusal = isinstance(error, _REFUSALS) or (type(error) is OSError and error.errno is None)
    if (is_refusal or isinstance(error, pa.ArrowException)) and _ENCRYPTION.search(str(error)):
        return "access_denied"
    if isinstance(error, pa.ArrowNotImplementedError | pa.ArrowCapacityError):
        return "unreadable_file"
    return "corrupt_file" if is_refusal else "internal"


def is_damage(error: BaseException) -> bool:
    """Whether this is a verdict on a file's bytes, which any other try would repeat."""
    return _code_of(error) == "corrupt_file"


@contextmanager
def reading(handle: Handle, where: Callable[[], str] = str) -> Iterator[None]:
    """Turn whatever reading a file raises into a `DataError` that says where.

    It is a `Corruption` only if it is damage, the file is unchanged and every read succeeded.
    """
    try:
        yield
    except (SpecError, Unsupported):
        raise
    except Exception as error:
        if handle.failure is not None:
            raise handle.failure from None
        handle.verify()
        code, cause = _code_of(error), printable(str(error).strip().rstrip(".").replace("\n", " "))
        if code == "out_of_memory":
            raise DataError(
                f"{handle.name} cannot be read for lack of memory or threads "
                f"({cause or 'out of memory'}); use fewer workers, or raise the limits of "
                "ulimit -v and -u",
                code=code,
            ) from None
        place = handle.name + where()
        if code == "corrupt_file":
            raise Corruption(f"{place} is corrupt: {cause}", code=code) from None
        if isinstance(error, ShmloaderError) or code == "unreadable_file":
            raise DataError(f"{place} cannot be read: {cause}", code=code) from None
        if code == "access_denied":
            raise DataError(
                f"{place} is encrypted; write a decrypted copy ({cause})", code=code
            ) from None
        raise DataError(
            f"{place} cannot be read, for a fault that shmloader does not expect "
            f"({type(error).__name__}: {cause}); please report it",
            code=code,
        ) from error
