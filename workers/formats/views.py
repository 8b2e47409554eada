"""Shards that show another shard's columns under other names or types.

`MappedShard` shows a table's data file with the table's columns. A file keeps the names and types
that it was written with, and may lack later columns and the table's partitions. `RenamedShard`
shows a file that spells some columns in another case with the common spelling.
"""

import abc
import copy
import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shmloader.errors import DataError
from shmloader.order.manifest import RangeLimits
from shmloader.protocol.recipe import FieldPath, Renames
from shmloader.protocol.tables import TableField, TableMetadata, TableSchema, unpacked
from shmloader.text import printable, quoted

from ..schema.arrays import (
    conform,
    decoded,
    is_blank,
    is_list,
    list_parts,
    null_mask,
    plain_type,
    storage_type,
)
from ..storage.handle import Handle
from .shard import (
    OVERFLOW_PREFIX,
    Bounds,
    Columns,
    FlatSchema,
    GroupIndex,
    ReadRequest,
    Shard,
    Streams,
)

_ID = b"PARQUET:field_id"
_CONSTANT_ROWS = 1 << 16
_CONSTANT_BYTES = 4 << 20

_LIST_TYPES = {
    pa.ListType: pa.list_,
    pa.LargeListType: pa.large_list,
    pa.ListViewType: pa.list_view,
    pa.LargeListViewType: pa.large_list_view,
}

_Values = Mapping[int, bytes | None]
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
    """A table uses a feature that cannot be read. The message is that feature's name."""


class _View(Shard):
    """Passes on all that does not depend on names and types."""

    def __init__(self, shard: Shard, flat_schema: FlatSchema) -> None:
        super().__init__(flat_schema, shard.rows, shard.digest)
        self._shard, self.cost_bytes = shard, shard.cost_bytes + 8 * len(flat_schema.leaves)
        self.lacks_end, self.json, self.reasons = shard.lacks_end, shard.json, shard.reasons
        self.piece_length = shard.piece_length

    @abc.abstractmethod
    def _same_in_file(self, path: FieldPath) -> FieldPath | None:
        """The file's own path for the same values, if it has them unchanged."""

    def measures(self, handle: Handle) -> list[int]:
        return self._shard.measures(handle)

    def range_limits(self, group: int) -> RangeLimits:
        return self._shard.range_limits(group)

    def bounds(self, group: int, path: FieldPath) -> Bounds | None:
        stored = self._same_in_file(path)
        return self._shard.bounds(group, stored) if stored else None

    def list_values(self, group: int, path: FieldPath) -> int | None:
        stored = self._same_in_file(path)
        return self._shard.list_values(group, stored) if stored else None

    def group_index(self) -> GroupIndex | None:
        if (index := self._shard.group_index()) is None:
            return None
        bare = copy.copy(self)
        del bare._shard

        def load(handle: Handle, group: int) -> Shard:
            view = copy.copy(bare)
            view._shard = index.load(handle, group)
            return view

        return GroupIndex(load, index.cost_bytes + self.cost_bytes - self._shard.cost_bytes)


class _Link(NamedTuple):
    """A table's field of type `kind`, and where a file has it: at `place` among its siblings.

    `leaves` gives the file's leaf for each of the field's, or None.
    """

    field: TableField
    kind: Any
    place: int | None
    stored: Any
    children: list["_Link"]
    leaves: list[int | None]
    is_same: bool


class MappedShard(_View):
    def __init__(self, shard: Shard, table: TableMetadata) -> None:
        flat_schema, self._links = _linked(table.schema, shard.flat_schema)
        super().__init__(shard, flat_schema)
        self._values, self._microseconds = dict(table.values), _table(table.schema)[2]
        self._leaves = [leaf for link in self._links.values() for leaf in link.leaves]

    def measures(self, handle: Handle) -> list[int]:
        stored, own = self._shard.measures(handle), self._shard.flat_schema
        places = {leaf: 2 * place for place, leaf in enumerate(own.measured)}
        measures: list[int] = []
        for group, rows in enumerate(self.rows):
            for leaf in (self._leaves[index] for index in self.flat_schema.measured):
                if leaf is None:
                    measures += (rows, 0)
                elif leaf in places:
                    start = 2 * len(places) * group + places[leaf]
                    measures += stored[start : start + 2]
                else:
                    count = rows * own.leaves[leaf].repeats
                    measures += (count, count * own.leaves[leaf].width)
        return measures

    def open(self, handle: Handle, request: ReadRequest) -> Streams:
        names = dict.fromkeys(path[0] for path in request.paths)
        links = [self._links[name] for name in names if name in self._links]
        by_name = {self._name(link): link for link in links if link.place is not None}
        targets = {
            name: request.targets[link.field.name]
            for name, link in by_name.items()
            if link.is_same and link.field.name in request.targets
        }
        paths = self._stored_paths(request.paths)
        stored = request._replace(paths=paths, targets=targets, microseconds=self._microseconds)
        streams = self._shard.open(handle, stored)
        each = [self._mapped(stream, by_name) for stream in streams.each]
        if absent := [link for link in links if link.place is None]:
            each.append(self._constants(absent, streams.stop - streams.start))
        return streams._replace(each=each)

    def bounds(self, group: int, path: FieldPath) -> Bounds | None:
        if (link := self._links.get(path[0])) is None or link.is_same:
            return super().bounds(group, path)
        if link.place is not None or path[1:] or getattr(link.kind, "unit", "") == "ns":
            return None
        try:
            value = _absent(link, self._values, 1)[0].as_py()
        except (OverflowError, ValueError):
            return None  # A date that Python has no year for.
        return None if value is None else (value, value, False)

    def _same_in_file(self, path: FieldPath) -> FieldPath | None:
        link = self._links.get(path[0])
        return (self._name(link), *path[1:]) if link and link.is_same else None

    def _name(self, link: _Link) -> str:
        assert link.place is not None
        return self._shard.flat_schema.names[link.place]

    def _stored_paths(self, paths: Collection[FieldPath]) -> list[FieldPath]:
        """Each path in the file's names, as far down as the file has it."""
        found = []
        for path in paths:
            if (link := self._links.get(path[0])) is None or link.place is None:
                continue
            stored = [self._name(link)]
            for name in path[1:]:
                below = next((child for child in link.children if child.field.name == name), None)
                if below is None or below.place is None or link.field.kind != "struct":
                    break
                stored.append(link.stored.field(below.place).name)
                link = below
            found.append(tuple(stored))
        return found

    def _mapped(self, stream: Iterator[Columns], links: dict[str, _Link]) -> Iterator[Columns]:
        for columns in stream:
            mapped = {}
            for key, array in columns.items():
                link = links[key.removeprefix(OVERFLOW_PREFIX)]
                if key.startswith(OVERFLOW_PREFIX):
                    mapped[OVERFLOW_PREFIX + link.field.name] = array
                elif link.is_same:
                    mapped[link.field.name] = array
                else:
                    mapped[link.field.name] = _as(link, array, self._values)
            yield mapped

    def _constants(self, links: list[_Link], rows: int) -> Iterator[Columns]:
        size = sum(_absent(link, self._values, 1).nbytes + 8 for link in links)
        step = max(1, min(rows, _CONSTANT_ROWS, _CONSTANT_BYTES // size))
        columns = {link.field.name: _absent(link, self._values, step) for link in links}
        for _ in range(0, rows, step):
            yield columns


@functools.lru_cache(maxsize=8)
def _table(content: bytes) -> tuple[TableSchema, FlatSchema, bool]:
    """Also says whether microseconds are fine enough for all its times."""
    schema = unpacked(content, TableSchema)
    is_coarse = not any(field.kind.endswith("_ns") for field in all_fields(schema.fields))
    return schema, FlatSchema(schema_of(schema.fields)), is_coarse


@functools.lru_cache(maxsize=8)
def _linked(content: bytes, own: FlatSchema) -> tuple[FlatSchema, dict[str, _Link]]:
    schema, flat_schema, _ = _table(content)
    places = _places(schema.fields, list(own.schema))
    links = _links(schema.fields, list(own.schema), places, 0)
    return flat_schema, {link.field.name: link for link in links}


def _id(field: Any) -> int | None:
    number = int((field.metadata or {}).get(_ID, -1))
    return number if number >= 0 else None


def _places(fields: Sequence[TableField], stored: list[Any]) -> list[int | None]:
    by_id = {number: place for place, f in enumerate(stored) if (number := _id(f)) is not None}
    if stored and not by_id and all(f.id is not None and not f.names for f in fields):
        raise DataError(
            "its columns have no field ids, and its table has no name mapping; set the table's "
            "property schema.name-mapping.default, or rewrite the file"
        )
    by_name = {field.name: place for place, field in enumerate(stored)}
    folded = {name.casefold(): place for name, place in by_name.items()}

    def place_of(field: TableField) -> int | None:
        if field.id is not None and by_id:
            return by_id.get(field.id)
        found = [by_name[name] for name in field.names if name in by_name]
        if field.id is None:  # Delta Lake takes no notice of case.
            found += [folded[name] for name in map(str.casefold, field.names) if name in folded]
        return found[0] if found else None

    return list(map(place_of, fields))


def _links(
    fields: Sequence[TableField], stored: list[Any], places: Sequence[int | None], first_leaf: int
) -> list[_Link]:
    starts = np.cumsum([first_leaf, *(_count_leaves(field.type) for field in stored)]).tolist()
    links = []
    for field, place in zip(fields, places, strict=True):
        kind = type_of(field)
        if place is None or pa.types.is_null(stored[place].type):
            links.append(_Link(field, kind, place, None, [], [None] * _count_leaves(kind), False))
            continue
        own = stored[place].type
        below = _children(field, own)
        inner = _places(field.children, below) if field.kind == "struct" else range(len(below))
        children = _links(field.children, below, inner, starts[place])
        leaves = [leaf for child in children for leaf in child.leaves]
        is_same = plain_type(own) == kind and all(
            child.is_same and child.place == index for index, child in enumerate(children)
        )
        leaves = leaves if children or field.kind == "struct" else [starts[place]]
        links.append(_Link(field, kind, place, own, children, leaves, is_same))
    return links


def _children(field: TableField, own: Any) -> list[Any]:
    if field.kind == "map" and pa.types.is_map(own):
        return [own.key_field, own.item_field]
    suits = {"struct": pa.types.is_struct(own), "list": is_list(own), "map": False}
    if not suits.get(field.kind, not own.num_fields):
        raise DataError(
            f"{quoted(field.name)} is {printable(str(own))} in it, but {field.kind} in its table; "
            "rewrite the file",
            code="schema_mismatch",
        )
    return [own.field(index) for index in range(own.num_fields)]


def _count_leaves(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    below = sum(_count_leaves(kind.field(index).type) for index in range(kind.num_fields))
    return below if kind.num_fields or pa.types.is_struct(kind) else 1


def _absent(link: _Link, values: _Values, count: int) -> Any:
    return repeated(values.get(link.field.key, link.field.default), link.kind, count)


def _as(link: _Link, array: Any, values: _Values) -> Any:
    """A file's column in the table's type."""
    if is_blank(array):
        return pa.nulls(len(array), link.kind)
    if link.is_same or not link.children:
        return conform(array, link.kind)
    nulls = null_mask(array := decoded(array))
    buffers = [None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))]
    if link.field.kind == "struct":
        children = [_field(link, child, array, values) for child in link.children]
    else:
        lengths, items = list_parts(array)
        buffers.append(pa.py_buffer(np.append(0, np.cumsum(lengths)).astype(np.int32)))
        if link.field.kind == "list":
            children = [_as(link.children[0], items, values)]
        else:
            entry = link.kind.field(0).type
            pair = [
                _as(child, items.field(place) if len(items) else items, values)
                for place, child in enumerate(link.children)
            ]
            children = [pa.Array.from_buffers(entry, len(items), [None], children=pair)]
    return pa.Array.from_buffers(link.kind, len(array), buffers, children=children)


def _field(parent: _Link, link: _Link, struct: Any, values: _Values) -> Any:
    """A struct that was read holds only the fields that were asked for."""
    if link.place is None:
        return _absent(link, values, len(struct))
    index = struct.type.get_field_index(parent.stored.field(link.place).name)
    return _as(link, struct.field(index) if index >= 0 else pa.nulls(len(struct)), values)


def field_paths(flat_schema: FlatSchema) -> list[FieldPath]:
    """Every column, and every struct field below one. Lists are passed through."""

    def walk(path: FieldPath, kind: Any) -> Iterator[FieldPath]:
        while is_list(kind):
            kind = kind.value_type
        yield path
        for field in kind if pa.types.is_struct(kind) else ():
            yield from walk((*path, field.name), field.type)

    columns = zip(flat_schema.names, flat_schema.schema.types, strict=True)
    return [path for name, kind in columns for path in walk((name,), kind)]


class RenamedShard(_View):
    def __init__(self, shard: Shard, renames: Renames) -> None:
        self._names = dict(renames)
        self._stored = {self._renamed(path): path[-1] for path in self._names}
        #: The columns that have a renamed field.
        self._nested = {path[0] for path in self._names if path[1:]}
        schema = shard.flat_schema.schema
        fields = [
            self._field(field, (name,))
            for name, field in zip(shard.flat_schema.names, schema, strict=True)
        ]
        super().__init__(shard, FlatSchema(pa.schema(fields, schema.metadata)))

    def open(self, handle: Handle, request: ReadRequest) -> Streams:
        paths = [self._same_in_file(path) for path in request.paths]
        targets = {self._same_in_file((name,))[0]: each for name, each in request.targets.items()}
        streams = self._shard.open(handle, request._replace(paths=paths, targets=targets))
        return streams._replace(each=[map(self._columns, stream) for stream in streams.each])

    def _renamed(self, path: FieldPath) -> FieldPath:
        return tuple(self._names.get(path[: n + 1], name) for n, name in enumerate(path))

    def _same_in_file(self, path: FieldPath) -> FieldPath:
        return tuple(self._stored.get(path[: n + 1], name) for n, name in enumerate(path))

    def _field(self, field: Any, path: FieldPath) -> Any:
        kind = self._type(field.type, path) if path[0] in self._nested else field.type
        return field.with_name(self._names.get(path, path[-1])).with_type(kind)

    def _type(self, kind: Any, path: FieldPath) -> Any:
        if pa.types.is_struct(kind):
            return pa.struct([self._field(field, (*path, field.name)) for field in kind])
        if not is_list(kind):
            return kind
        item = kind.value_field.with_type(self._type(kind.value_type, path))
        if pa.types.is_fixed_size_list(kind):
            return pa.list_(item, kind.list_size)
        return _LIST_TYPES[type(kind)](item)

    def _columns(self, columns: Columns) -> Columns:
        renamed = {}
        for key, array in columns.items():
            prefix = OVERFLOW_PREFIX if key.startswith(OVERFLOW_PREFIX) else ""
            # A `JsonShard` streams a field under its whole path.
            name, joint, below = key.removeprefix(prefix).partition("\0")
            is_nested = name in self._nested and not prefix
            own = array.view(self._type(array.type, (name,))) if is_nested else array
            renamed[prefix + self._names.get((name,), name) + joint + below] = own
        return renamed


# The fields of Delta Lake and Iceberg tables in Arrow: their types, and their constant values.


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
