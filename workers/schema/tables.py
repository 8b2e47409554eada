"""The fields of Delta Lake and Iceberg tables in Arrow: their types, and their constant values."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shmloader.errors import DataError
from shmloader.protocol.tables import TableField
from shmloader.text import printable, quoted

from .arrays import storage_type

#: By Iceberg's names, and Delta Lake's for the types that Iceberg lacks.
_TYPES = {
    "boolean": pa.bool_(),
    "byte": pa.int8(),
    "short": pa.int16(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "binary": pa.binary(),
    "uuid": pa.uuid(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
    "timestamp_ns": pa.timestamp("ns"),
    "timestamptz_ns": pa.timestamp("ns", "UTC"),
    "unknown": pa.null(),
}
_DECIMAL = re.compile(r"decimal\((\d+), ?(\d+)\)")
_FIXED = re.compile(r"fixed\[(\d+)\]")


class Unsupported(DataError):
    """Its message names a feature of a table."""


def type_of(field: TableField) -> Any:
    if field.kind == "struct":
        return pa.struct([(child.name, type_of(child)) for child in field.children])
    if field.kind in ("list", "map"):
        return (pa.list_ if field.kind == "list" else pa.map_)(*map(type_of, field.children))
    if digits := _DECIMAL.fullmatch(field.kind):
        return pa.decimal128(int(digits[1]), int(digits[2]))
    if size := _FIXED.fullmatch(field.kind):
        return pa.binary(int(size[1]))
    if field.kind not in _TYPES:
        raise Unsupported(f"the type {printable(field.kind)} (in {quoted(field.name)})")
    return _TYPES[field.kind]


def schema_of(fields: Sequence[TableField]) -> Any:
    return pa.schema([(field.name, type_of(field)) for field in fields])


def all_fields(fields: Sequence[TableField]) -> Iterator[TableField]:
    for field in fields:
        yield field
        yield from all_fields(field.children)


def value_bytes(array: Any) -> list[bytes | None]:
    """Each value of a column that is not nested, as `repeated` takes it."""
    array = array.storage if isinstance(array.type, pa.BaseExtensionType) else array
    if pa.types.is_null(array.type):
        return [None] * len(array)
    if pa.types.is_boolean(array.type):
        array = array.cast(pa.uint8())
    if array.type not in (pa.string(), pa.binary()):
        array = array.view(pa.binary(array.type.byte_width))
    values: list[bytes | None] = array.cast(pa.binary()).to_pylist()
    return values


def repeated(value: bytes | None, kind: Any, count: int) -> Any:
    """A column of one value. It is built from buffers, since `pa.array` would import pandas."""
    if value is None:
        return pa.nulls(count, kind)
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(repeated(value, storage_type(kind), count))
    if pa.types.is_boolean(kind):
        buffers: list[Any] = [(b"\xff" if any(value) else b"\0") * (count // 8 + 1)]
    elif kind in (pa.string(), pa.binary()):
        buffers = [np.arange(count + 1, dtype=np.int32) * len(value), value * count]
    else:
        buffers = [value * count]
    return pa.Array.from_buffers(kind, count, [None, *map(pa.py_buffer, buffers)])
