"""A shard in the store that holds JSON values: an Arrow file with a header of its own.

The header has the typed view of *all* its columns, from which sizes and so the order follow. The
file has only those that are read: a rare key as runs, and what its type would change as JSON text.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shmloader.errors import DataError
from shmloader.jsontype import json_array
from shmloader.protocol.messages import Record, encode
from shmloader.protocol.recipe import FieldPath
from shmloader.protocol.requests import JsonFooter
from shmloader.text import quoted

from ..schema.arrays import bits, conform, field_values, from_numpy, plain_type
from ..schema.jsontypes import (
    AS_JSON,
    as_json,
    field_of,
    inner_types,
    is_mixed,
    picked,
    typed_array,
)
from ..storage.handle import Handle
from .shard import (
    Columns,
    FlatSchema,
    ReadRequest,
    SchemaCache,
    Shard,
    Streams,
    digest,
    length,
    sliced,
    within,
)

_HEADER = b"shmloader.json"
#: A column with a value in fewer of its rows than one in so many is stored as runs.
_RARE = 8
#: How much is made at a time of columns that are not stored as they are delivered.
_CELLS_A_CHUNK = 1 << 20
_TEXT_BYTES_A_CHUNK = 1 << 20

_flat_schemas = SchemaCache[FlatSchema]()


class Header(Record, frozen=True):
    """`stored` has the path of each of the file's columns but the first, which only counts rows.

    `reasons` says, of some columns whose values fit no one type, where that shows.
    """

    schema: bytes
    digest: bytes
    rows: list[int]
    measures: list[int]
    footer: JsonFooter
    stored: list[FieldPath]
    reasons: dict[str, str]


class JsonTable(NamedTuple):
    """What a shard is made of. The paths of `columns` of JSON text end with `AS_JSON`.

    `whole` is all the columns as one table of plain types, if that is of a bearable size.
    """

    num_rows: int
    schema: Any
    measures: list[int]
    changed: list[FieldPath]
    columns: dict[FieldPath, Any]
    whole: Any = None
    reasons: dict[str, str] = {}  # noqa: RUF012


def stored_table(table: JsonTable, header: Header) -> Any:
    arrays = [pa.nulls(table.num_rows), *map(_compact, table.columns.values())]
    names = list(map(str, range(len(arrays))))
    return pa.table(arrays, names, metadata={_HEADER: encode(header)})


def at_rows(values: Any, rows: Any, count: int) -> Any:
    """A column of `count` rows that has `values` at `rows`, and else nulls."""
    places = np.full(count, len(values), np.int32)
    places[rows] = np.arange(len(values))
    values = pa.concat_arrays([values, pa.nulls(1, values.type)])
    if len(rows) * _RARE >= count:
        return values.take(from_numpy(places))
    ends = np.append(np.flatnonzero(np.diff(places)) + 1, count).astype(np.int32)
    runs = values.take(from_numpy(places[ends - 1]))
    return pa.RunEndEncodedArray.from_arrays(from_numpy(ends), runs)


def _compact(column: Any) -> Any:
    count = len(column)
    if pa.types.is_null(column.type) or (count - column.null_count) * _RARE >= count:
        return column
    rows = np.flatnonzero(bits(column.buffers()[0], column.offset, count))
    return at_rows(column.take(from_numpy(rows)), rows, count)


def column_key(path: FieldPath) -> str:
    """The name under which a `JsonShard` streams a path."""
    return "\0".join(path)


def type_at(schema: Any, path: FieldPath) -> Any:
    """None if there is no such field."""
    kind = schema
    for name in path:
        has_fields = isinstance(kind, pa.Schema | pa.StructType)
        if not has_fields or (index := kind.get_field_index(name)) < 0:
            return None
        kind = kind.field(index).type
    return kind


def with_header(shard: Shard) -> Shard:
    """An entry of the store as its header describes it, if it has one."""
    content = (shard.flat_schema.schema.metadata or {}).get(_HEADER)
    return JsonShard(shard, msgspec.msgpack.decode(content, type=Header)) if content else shard


class JsonShard(Shard):
    def __init__(self, file: Shard, header: Header) -> None:
        self._file, self._header = file, header
        flat_schema = _flat_schemas.made(
            digest(header.schema),
            lambda: FlatSchema(pa.ipc.read_schema(pa.py_buffer(header.schema))),
        )
        super().__init__(flat_schema, header.rows, header.digest)
        self.json, self.reasons = header.footer, header.reasons
        self.cost_bytes = file.cost_bytes + 4 * len(header.schema)
        self._stored = {path: str(place) for place, path in enumerate(header.stored, 1)}

    def measures(self, handle: Handle) -> list[int]:
        return self._header.measures

    def open(self, handle: Handle, request: ReadRequest) -> Streams:
        known = [path for path in request.paths if path[0] in self.flat_schema.places]
        sources = {path: source for path in known if (source := self._source(path))}
        if not request.seeks:
            request = request._replace(start=0, stop=self.rows[request.group])
        each = [self._stream(handle, request, sources)] if sources else []
        return Streams(each, request.start, request.stop)

    def _source(self, path: FieldPath) -> FieldPath:
        """The stored column that has a path's values; or none, if they are all null."""
        field = field_of(path)
        kind = type_at(self.flat_schema.schema, field)
        heads = [field[:depth] for depth in range(len(field), 0, -1)]
        typed, texts = heads, [(*head, AS_JSON) for head in heads]
        needs_text = path != field or kind is None or is_mixed(kind)
        for source in (*texts, *typed) if needs_text else (*typed, *texts):
            if source in self._stored:
                return source
        if kind is not None:
            raise AssertionError(f"column {quoted('.'.join(field))} was not converted")
        return ()

    def _stream(
        self, handle: Handle, request: ReadRequest, sources: dict[FieldPath, FieldPath]
    ) -> Iterator[Columns]:
        names = {self._stored[source] for source in sources.values()}
        kinds = {path: type_at(self.flat_schema.schema, path) for path in sources}
        width = sum(len(inner_types(kind or pa.null())) for kind in kinds.values())
        for columns in self._stored_rows(handle, request, names):
            step = rows = length(columns)
            for path, source in sources.items():
                column = columns[self._stored[source]]
                if source[-1] == AS_JSON and source != path:
                    step = min(step, rows * _TEXT_BYTES_A_CHUNK // max(column.nbytes, 1))
                if source != path or pa.types.is_run_end_encoded(column.type):
                    step = min(step, _CELLS_A_CHUNK // width)
            for start in range(0, rows, step := max(step, 1)):
                part, parsed = sliced(columns, start, start + step), dict[FieldPath, list[Any]]()
                found = {}
                for path, source in sources.items():
                    column = part[self._stored[source]]
                    column = conform(column, plain_type(column.type))
                    if source == path:
                        found[column_key(path)] = column
                    elif source[-1] != AS_JSON:
                        found[column_key(path)] = _from_typed(column, path[len(source) :])
                    else:
                        parsed[source] = parsed.get(source) or column.to_pylist()
                        depth = len(source) - 1
                        found[column_key(path)] = _from_values(
                            parsed[source], path, depth, kinds[path]
                        )
                yield found

    def _stored_rows(
        self, handle: Handle, request: ReadRequest, names: set[str]
    ) -> Iterator[Columns]:
        """A row group need not be one of the file's."""
        before, edges = sum(self.rows[: request.group]), [0, *itertools.accumulate(self._file.rows)]
        start, stop = before + request.start, before + request.stop
        for own in range(bisect.bisect(edges, start) - 1, bisect.bisect_left(edges, stop)):
            first, last = (
                max(start, edges[own]) - edges[own],
                min(stop, edges[own + 1]) - edges[own],
            )
            stored = ReadRequest(own, [(name,) for name in names], first, last, seeks=request.seeks)
            streams = self._file.open(handle, stored)
            yield from within(streams.each[0], first - streams.start, last - streams.start)


def _from_typed(column: Any, steps: FieldPath) -> Any:
    if steps[-1] == AS_JSON:
        return as_json(field_values(column, steps[:-1]))
    return field_values(column, steps)


def _from_values(values: list[Any], path: FieldPath, depth: int, kind: Any) -> Any:
    """`values` are those at the first `depth` steps of `path`, whose type is `kind`."""
    if path[-1] == AS_JSON:
        return json_array(picked(values, path[depth:-1]))
    values = picked(values, path[depth:])
    if kind is not None:
        return json_array(values) if is_mixed(kind) else typed_array(values, kind)
    if any(value is not None for value in values):
        raise DataError(
            f"{quoted('.'.join(path[:-1]))} has too many different keys for {quoted(path[-1])} to "
            "be picked from it; have prepare return that as a column"
        )
    return pa.nulls(len(values))
