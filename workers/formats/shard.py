"""The interface that every format implements: a file's metadata, and its rows as Arrow."""

import abc
import functools
import hashlib
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar

import pyarrow as pa

from shmloader.errors import DataError, ShmloaderError
from shmloader.protocol.recipe import FieldPath
from shmloader.protocol.requests import JsonFooter
from shmloader.text import printable

from ..schema.arrays import nodes, unique_names
from ..schema.dense import Placer, Targets
from ..schema.jsontypes import field_of
from ..storage.handle import TAIL_BYTES, Corruption, Handle

# MERGED:
# A file's schema, as a list of its nodes and leaves.


_SCHEMAS_KEPT = 8
_T = TypeVar("_T")


class FlatSchema:
    """A schema, taken apart once for all the files that share it."""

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


def digest(*parts: Any) -> bytes:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.digest()[:16]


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


# MERGED:
# What a format must do: recognise its files, and stream their row groups.


MAX_METADATA_BYTES = 256 << 20
CHUNK_BYTES = 4 << 20
_MOST_CHUNK_BYTES = 32 << 20
_COLUMN_BYTES = 8 << 10
_HEAD_BYTES = 512

#: Columns by name, all of one length.
Columns = dict[str, Any]
#: Before a column's name, this names the flags of its rows whose dates did not fit its type.
OVERFLOW_PREFIX = "\0wrapped "


class Streams(NamedTuple):
    """A row group's columns, shared out among streams of consecutive rows.

    A stream that meets damage raises at a row that depends on nothing but the file and the columns.
    `held_bytes` is about what they hold between reads, beside the arrays that they gave last,
    which take no memory if the file `is_mapped`. The `placer`'s columns are in no stream.
    """

    each: list[Iterator[Columns]]
    held_bytes: int = 0
    is_mapped: bool = False
    placer: Placer | None = None


class Bookmark(NamedTuple):
    """The little that is needed to read one row group without parsing all the file's metadata.

    `open` gives a shard that serves only the row group that it was asked for.
    """

    open: Callable[[Handle, int], "Shard"]
    cost_bytes: int


class Shard(abc.ABC):
    """A file's metadata. It holds no open file, so it can be cached.

    Attributes:
        digest: A hash of the metadata and of a sample of the content, which includes the tail.
        rows: Of each row group.
        cost_bytes: About how much memory this object takes.
        lacks_end: Whether it is a stream with no end marker, and so may have been cut short.
        json, reasons: Of a `JsonShard`, as its header has them.
        is_whole: Whether it serves all row groups, unlike one that a `Bookmark` has opened.
        needs_validation: Whether arrays come from the file as they are, offsets unchecked.
        reads_microseconds: If it is set, INT96 dates come in that unit, in which all years fit.
    """

    flat_schema: FlatSchema
    digest: bytes
    rows: Sequence[int]
    cost_bytes: int
    lacks_end = False
    json: JsonFooter | None = None
    reasons: Mapping[str, str] = MappingProxyType({})
    is_whole = True
    needs_validation = True
    reads_microseconds = False

    @abc.abstractmethod
    def measures(self, handle: Handle) -> list[int]:
        """See `Footer.measures`."""

    @abc.abstractmethod
    def streams(self, handle: Handle, group: int, paths: Collection[FieldPath]) -> Streams:
        """A row group's columns that hold `paths`.

        The arrays may point into the file's mapping, so they are valid until the handle is closed.
        """

    def streams_towards(
        self, handle: Handle, group: int, paths: Collection[FieldPath], targets: Targets
    ) -> Streams:
        """Like `streams`, but any column that has a target may go to a placer instead."""
        return self.streams(handle, group, paths)

    def check_counts(self, handle: Handle, group: int, paths: Collection[FieldPath]) -> None:
        """Raise now for counts in a row group that would otherwise prove wrong only at its end."""
        return

    def bounds(self, group: int, path: FieldPath) -> tuple[Any, Any, bool] | None:
        """A column's least and greatest value and whether it may hold nulls, if that is known."""
        return None

    def list_values(self, group: int, path: FieldPath) -> int | None:
        """How many values a column of lists holds, if it is known to have no null or empty list."""
        return None

    def bookmark(self) -> Bookmark | None:
        """What to keep when there is no room for this shard."""
        return None


def chunk_bytes(columns: int) -> int:
    """How large a chunk should be. Each column of it has a cost, which its bytes must outweigh."""
    return min(max(CHUNK_BYTES, columns * _COLUMN_BYTES), _MOST_CHUNK_BYTES)


def length(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def sliced(columns: Columns, start: int, stop: int | None = None) -> Columns:
    count = None if stop is None else stop - start
    return {name: array.slice(start, count) for name, array in columns.items()}


def after(rows: int, stream: Iterator[Columns]) -> Iterator[Columns]:
    """A stream without its first rows."""
    for columns in stream:
        if rows < length(columns):
            yield sliced(columns, rows) if rows else columns
        rows = max(0, rows - length(columns))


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
        return self.tail[:_HEAD_BYTES] if is_whole else bytes(self._handle.read(0, _HEAD_BYTES))


#: Gives a file's shard, or None if the file is in another format. It may raise `Corruption`.
Format = Callable[[Handle, FileEnds], Shard | None]


# MERGED:
# Tells damage to a file from every other reason why reading it can fail.


#: How pyarrow refuses bytes. A name in a schema that is not UTF-8 fails as it reaches Python.
_REFUSALS = (
    pa.ArrowInvalid,
    pa.ArrowIndexError,
    pa.ArrowKeyError,
    pa.ArrowTypeError,
    pa.ArrowSerializationError,
    UnicodeDecodeError,
)
#: pyarrow reports these too as invalid data or as faults of I/O, if Thrift or a codec meets them.
_SHORTAGE = re.compile(
    r"bad_alloc|(out of|not enough|insufficient|allocate) memory|alloc of size|allocation[ _]"
    r"(error|failed)|(launch|start new|create) (worker )?thread|temporarily unavailable",
    re.IGNORECASE,
)


def is_damage(error: BaseException) -> bool:
    """Whether this is a verdict on a file's bytes, which any other try would repeat."""
    if isinstance(error, Corruption):
        return True
    # pyarrow's `OSError` for bad bytes has no number, unlike the system's.
    is_refusal = isinstance(error, _REFUSALS) or (type(error) is OSError and error.errno is None)
    return is_refusal and not _SHORTAGE.search(str(error))


@contextmanager
def reading(handle: Handle, where: Callable[[], str] = str) -> Iterator[None]:
    """Turn whatever reading a file raises into a `DataError` that says where.

    It is a `Corruption` only if it is damage, the file is unchanged and every read succeeded.
    """
    try:
        yield
    except Exception as error:
        if handle.failure is not None:
            raise handle.failure from None
        handle.verify()
        cause = printable(str(error).strip().rstrip(".").replace("\n", " "))
        if isinstance(error, MemoryError) or _SHORTAGE.search(cause):
            raise DataError(
                f"{handle.name} cannot be read for lack of memory or threads "
                f"({cause or 'out of memory'}); use fewer workers, or raise the limits of "
                "ulimit -v and -u"
            ) from None
        place = handle.name + where()
        if "ncrypt" in cause or "ecrypt" in cause:
            raise DataError(f"{place} is encrypted; write a decrypted copy ({cause})") from None
        if is_damage(error):
            raise Corruption(f"{place} is corrupt: {cause}") from None
        if isinstance(error, ShmloaderError | pa.ArrowNotImplementedError | pa.ArrowCapacityError):
            raise DataError(f"{place} cannot be read: {cause}") from None
        raise DataError(
            f"{place} cannot be read, for a fault that shmloader does not expect "
            f"({type(error).__name__}: {cause}); please report it"
        ) from error
