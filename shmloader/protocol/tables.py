"""What a table's log, or a `Source`, says of a file's rows beyond what the file itself does.

This is encoded in every message about a range. So it names where deleted rows are listed
and does not hold them, and its schema and filter are compressed.
"""

import zlib
from typing import TypeVar

import msgspec

from .messages import Record, encode

_T = TypeVar("_T")


class Deletes(Record, frozen=True):
    """Some of a file's deleted rows, listed in the file that has this `path`, `size` and `stamp`.

    That holds a bitmap at `offset`; or it is Parquet, and lists them under the name `about`. A
    bitmap that the log itself holds is `inline`.
    """

    path: bytes = b""
    size: int = 0
    stamp: str = ""
    offset: int = 0
    about: str = ""
    inline: bytes = b""


class TableMetadata(Record, frozen=True):
    """`schema` is a packed `TableSchema`. `values` gives, by a field's `key`, what it holds in all
    rows if the file lacks it. `filter` is the `Source`'s, from `packed_filter`.
    """

    schema: bytes = b""
    values: tuple[tuple[int, bytes | None], ...] = ()
    deletes: tuple[Deletes, ...] = ()
    filter: bytes = b""

    @property
    def content(self) -> tuple[object, ...]:
        """What a saved state hashes. It stays the same when the table is moved."""
        deletes = [(d.path.rpartition(b"/")[2], d.offset, d.inline) for d in self.deletes]
        return self.values, deletes


class TableField(Record, frozen=True):
    """A table's column, or a field below one. `kind` is read by `workers/formats/views.py`.

    In a file that numbers its fields it is the one with this `id`, and otherwise the one that has
    one of these `names`. If there is none, each row holds `default`, in Arrow's bytes, or null.
    """

    name: str
    kind: str
    key: int
    id: int | None = None
    names: tuple[str, ...] = ()
    children: tuple["TableField", ...] = ()
    default: bytes | None = None


class TableSchema(Record, frozen=True):
    fields: tuple[TableField, ...]


def packed(value: Record | tuple[object, ...]) -> bytes:
    return zlib.compress(encode(value))


def unpacked(content: bytes, kind: type[_T]) -> _T:
    return msgspec.msgpack.decode(zlib.decompress(content), type=kind)
