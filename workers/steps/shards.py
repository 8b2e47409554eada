"""Encodes the rows that a step makes as an Arrow file for the store.

A shard's digest follows from its values alone. A shard that holds JSON values counts as its whole
table would as a plain Arrow file, whatever is stored of it, so that neither the order nor the keys
of prepared rows depend on which columns are read.
"""

import bisect
import contextlib
import hashlib
import io
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shmloader.jsontype import JSON
from shmloader.order import manifest
from shmloader.order.indices import starts_of
from shmloader.protocol.recipe import FieldPath, File
from shmloader.protocol.requests import JsonFooter

from ..blocks.variable import VariableData
from ..formats.arrow import ArrowShard
from ..formats.jsonshard import Header, JsonTable, stored_table, type_at
from ..formats.jsonvalues import MOST_CELLS, read_json
from ..formats.shard import FileEnds
from ..native.kernels import Bytes
from ..schema.arrays import conform, plain_type
from ..schema.jsontypes import AS_JSON, TypedView, agree, has_objects, inner_types, typed_array
from ..storage.handle import Handle

#: Part of the stored order: record batches are merged into row groups, and those are shuffled.
_BATCH_BYTES = 1 << 20
#: Smaller buffers are joined, which costs less than handling each.
_COPIED_BYTES = 64 << 10


def encode_shard(table: Any) -> tuple[list[Bytes], bytes]:
    schema, batches, digest = plain_batches(table)
    return encode_batches(schema, batches), digest


def plain_batches(table: Any) -> tuple[Any, list[Any], bytes]:
    """Its schema, batches and digest, which do not depend on its chunks and encodings."""
    kinds = [plain_type(field.type) for field in table.schema]
    columns = list(map(_joined, table.columns, kinds))
    # Equal types may name their lists' items differently, which would change the file's size.
    schema = pa.schema(zip(table.column_names, kinds, strict=True))
    batch, tails = pa.record_batch(columns, schema=schema), VariableData(columns, table.num_rows)
    hasher = hashlib.sha256(
        repr((table.num_rows, table.column_names, list(map(str, kinds)))).encode()
    )
    for content in tails.contents():
        hasher.update(content.data)
    numbers = starts_of(tails.sizes)[:-1] // _BATCH_BYTES
    edges = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), table.num_rows]
    batches = [batch.slice(start, stop - start) for start, stop in itertools.pairwise(edges)]
    return schema, batches, hasher.digest()[:16]


def encode_whole(table: Any) -> list[Bytes]:
    """As one row group, for a table of plain types whose maker has a digest of it already."""
    return encode_batches(table.schema, table.combine_chunks().to_batches())


def _joined(column: Any, kind: Any) -> Any:
    """In buffers that hold nothing else, since what follows a value would get into the file."""
    chunks = [conform(chunk, kind) for chunk in column.chunks]
    return pa.concat_arrays([pa.nulls(0, kind), *chunks])


def encode_batches(schema: Any, batches: list[Any]) -> list[Bytes]:
    """Its parts, of which the large ones are the batches' own memory."""
    options, sink = pa.ipc.IpcWriteOptions(allow_64bit=True, use_threads=False), _Parts()
    with (
        pa.BufferedOutputStream(pa.PythonFile(sink, "w"), _COPIED_BYTES) as stream,
        pa.ipc.new_file(stream, schema, options=options) as writer,
    ):
        for batch in batches:
            writer.write_batch(batch)
    return sink.parts


class _Parts(io.RawIOBase):
    def __init__(self) -> None:
        self.parts: list[Bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.parts.append(np.frombuffer(data, np.uint8))
        return len(data)


def encode_converted(table: JsonTable, digest: bytes) -> list[Bytes]:
    """`digest` is that of its text."""
    whole = None if table.whole is None else _plain_file(encode_whole(table.whole))
    is_described = whole is not None and not table.reasons
    header = Header(
        table.schema.serialize().to_pybytes(),
        whole.shard.digest if whole else digest,
        [table.num_rows],
        whole.measures if whole and is_described else table.measures,
        JsonFooter(whole.size if whole else 0, "", table.changed, whole.sizes() if whole else []),
        list(table.columns),
        table.reasons,
    )
    return encode_whole(stored_table(table, header))


def encode_prepared(table: Any, given: Mapping[str, Any]) -> tuple[list[Bytes], bytes]:
    """As `encode_shard`. `given` has the typed view of each column that `prepare` got."""
    parts, digest = encode_shard(table)
    if JSON not in table.schema.types or not table.num_rows:
        return parts, digest
    plain = pa.ipc.open_file(pa.py_buffer(np.concatenate(parts))).read_all()
    del parts
    rows, fields, columns = table.num_rows, [], dict[FieldPath, Any]()
    measures, changed, typed = list[int](), list[FieldPath](), dict[str, Any]()
    for name, chunks in zip(plain.column_names, plain.columns, strict=True):
        column = pa.concat_arrays(chunks.chunks)
        if column.type != JSON:
            columns[name,] = typed[name] = column
            fields.append((name, column.type))
            measures += _plain_file(encode_whole(pa.table([column], [name]))).measures
            continue
        view, values = TypedView(), column.to_pylist()
        fields.append((name, kind := view.add((name,), values, rows)))
        measures += view.measures
        changed += [(name,), *view.changed]
        columns[name, AS_JSON] = column
        if not has_objects(kind):
            columns[name,] = typed_array(values, kind)
        if view.fits and view.cells <= MOST_CELLS:
            typed[name] = _typed(column, values, [given.get(name), kind])
    schema, groups, stamp = pa.schema(fields), [rows], ""
    if len(typed) == len(fields):
        whole_parts, whole_digest = encode_shard(pa.table(typed))
        whole, stamp = _plain_file(whole_parts), whole_digest.hex()
        changed += _widened(schema, whole.shard.flat_schema.schema)
        schema, groups, measures = (
            whole.shard.flat_schema.schema,
            [*whole.shard.rows],
            whole.measures,
        )
        for name in (name for name in typed if (name,) in columns):
            columns[name,] = typed[name]
    changed = list(dict.fromkeys(changed))
    footer = JsonFooter(0, stamp, changed, [])
    encoded = schema.serialize().to_pybytes()
    header = Header(encoded, digest, groups, measures, footer, list(columns), {})
    stored = stored_table(JsonTable(rows, schema, measures, changed, columns), header)
    (batch,) = stored.to_batches()
    edges = itertools.pairwise([0, *itertools.accumulate(groups)])
    batches = [batch.slice(start, stop - start) for start, stop in edges]
    return encode_batches(stored.schema, batches), digest


def _typed(column: Any, values: list[Any], kinds: list[Any]) -> Any:
    """In the first of `kinds` that holds it. The last one does."""
    text = "".join(f'{{"":{each or "null"}}}\n' for each in column.storage.to_pylist()).encode()
    objects = text.count(b"{")
    for kind in kinds:
        if kind is not None and len(inner_types(kind)) * objects <= MOST_CELLS:
            with contextlib.suppress(pa.ArrowException):
                return read_json(memoryview(text), pa.schema([("", kind)])).column(0).chunk(0)
    return typed_array(values, kinds[-1])


def _widened(own: Any, wider: Any, above: FieldPath = ()) -> list[FieldPath]:
    """The nested fields whose values have the types in `own`, and would change in `wider`."""
    found = []
    for field in own:
        path, kind = (*above, field.name), type_at(wider, (field.name,))
        if pa.types.is_nested(field.type) and not agree(field.type, kind):
            below = _widened(field.type, kind, path) if pa.types.is_struct(field.type) else []
            found += [path, *below]
    return found


class _PlainFile(NamedTuple):
    shard: ArrowShard
    measures: list[int]
    size: int

    def sizes(self) -> list[int]:
        """Each row group's estimated bytes, in all its columns."""
        flat_schema, rows = self.shard.flat_schema, np.array(self.shard.rows)
        places = {leaf: place for place, leaf in enumerate(flat_schema.measured)}
        leaves = (
            manifest.Leaf(leaf.width, leaf.repeats, places.get(index))
            for index, leaf in enumerate(flat_schema.leaves)
        )
        measures = np.array(self.measures, np.int64).reshape(len(rows), 2 * len(places))
        weights = manifest.leaf_weights(leaves, len(places))
        return list(map(int, manifest.loose_bytes(rows, measures, *weights)))


def _plain_file(parts: list[Bytes]) -> _PlainFile:
    handle = _PartsHandle(parts)
    shard = ArrowShard(handle, FileEnds(handle).tail, is_file=True)
    return _PlainFile(shard, shard.measures(handle), handle.size)


class _PartsHandle(Handle):
    """A file that was never written, from its parts."""

    def __init__(self, parts: list[Bytes]) -> None:
        self._parts, self._starts = parts, [0, *itertools.accumulate(map(len, parts))]
        super().__init__(File(b"", self._starts[-1], ""))

    def _read(self, offset: int, size: int) -> bytes:
        first = bisect.bisect(self._starts, offset) - 1
        last = bisect.bisect_left(self._starts, offset + size)
        return b"".join(
            self._parts[place][max(offset - start, 0) : offset + size - start].data
            for place, start in enumerate(self._starts[first:last], first)
        )
