"""Arrow IPC files (Feather too) and streams.

Neither keeps row counts in a footer, so they are indexed by their message headers (`ipc.py`). Small
record batches are merged into row groups, since some writers put only a thousand rows in each.
"""

import bisect
import contextlib
import copy
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shmloader.order import manifest
from shmloader.order.indices import starts_of
from shmloader.order.manifest import RangeLimits, limits_of
from shmloader.protocol.batches import LONG_ROW_BYTES

from ..native import kernels
from ..schema.arrays import NUMPY, list_parts, numbers
from ..schema.dense import Target
from ..storage.handle import Corruption, Handle, JoinedRanges, LocalHandle
from .ipc import (
    CONTINUATION,
    DICTIONARY,
    FILE_MAGIC,
    RECORD_BATCH,
    BatchChecker,
    Message,
    fields_of,
    file_messages,
    is_big_endian_file,
    read_messages,
    read_slices,
    sliceable_columns,
    stream_messages,
    true_size,
)
from .shard import (
    READ_COST_BYTES,
    Columns,
    FileEnds,
    FlatSchema,
    GroupIndex,
    PlainColumn,
    ReadRequest,
    SchemaCache,
    Shard,
    Streams,
    digest,
    within,
)

FEATHER_V1_MAGIC = b"FEA1"
_NODE_BYTES = 300
_BUFFER_ALIGNMENT = 8

_flat_schemas = SchemaCache[FlatSchema]()


def open_arrow(handle: Handle, ends: FileEnds) -> Shard | None:
    if ends.head.startswith(FEATHER_V1_MAGIC):
        return FeatherV1Shard(handle, ends.tail)
    if ends.head.startswith((FILE_MAGIC, CONTINUATION)):
        return ArrowShard(handle, ends.tail, is_file=ends.head.startswith(FILE_MAGIC))
    # Before Arrow 0.15, a stream began with the bare length of its schema.
    if 0 < int.from_bytes(ends.head[:4], "little") < min(handle.size, 1 << 24):
        with contextlib.suppress(Corruption):
            return ArrowShard(handle, ends.tail, is_file=False)
    return None


class ArrowShard(Shard):
    """Messages are numbered in their order; in a file, only the record batches are."""

    def __init__(self, handle: Handle, tail: bytes, *, is_file: bool) -> None:
        self._is_file = is_file
        if is_file:
            messages, schema = file_messages(handle, tail)
            is_big_endian = is_big_endian_file(schema)
        else:
            messages, self.lacks_end = stream_messages(handle)
            schema, is_big_endian = handle.read(*messages[0].span), messages[0].header.is_big_endian
        self._messages = dict(enumerate(messages))
        #: For each message: its offset, its size, and the size of its framed header.
        self._places = np.array([(*m.span, m.body - m.offset) for m in messages], np.int64)
        self._dictionaries = _Dictionaries(messages)
        flat_schema = _flat_schemas.made(
            digest(schema), lambda: FlatSchema(self._reader(handle, [0], None, mapped=False).schema)
        )
        self._sliceable = set() if is_big_endian else sliceable_columns(flat_schema)
        headers = [message.header for message in messages]
        batches = [i for i, header in enumerate(headers) if header.kind == RECORD_BATCH]
        checker = BatchChecker(flat_schema)
        for index in batches:
            checker.check(headers[index])
        merged = manifest.merge_batches(headers[index].body_bytes for index in batches)
        self._groups = [[batches[place] for place in group] for group in merged]
        rows = [sum(headers[index].rows for index in group) for group in self._groups]
        super().__init__(flat_schema, rows, digest(tail, *(each.sample for each in messages)))
        self.cost_bytes = (len(messages) + 1) * (400 + _NODE_BYTES * len(flat_schema.nodes))

    def measures(self, handle: Handle) -> list[int]:
        measures: list[int] = []
        for group in self._groups if self.flat_schema.measured else ():
            each = [self._measure(handle, self._messages[index]) for index in group]
            measures += map(sum, zip(*each, strict=True))
        return measures

    def range_limits(self, group: int) -> RangeLimits:
        headers = [self._messages[index].header for index in self._groups[group]]
        stored, largest = sum(h.body_bytes for h in headers), max(h.body_bytes for h in headers)
        if len(self._sliceable) == len(self.flat_schema.names) and not headers[0].compressed:
            wasted, held = READ_COST_BYTES * len(self.flat_schema.leaves), 0
        else:
            wasted, held = largest, largest if headers[0].compressed else 0
        return limits_of(self.rows[group], stored, wasted, held, is_wide=False)

    @property
    def plain_columns(self) -> dict[str, PlainColumn]:
        names, kinds = self.flat_schema.names, self.flat_schema.schema.types
        shapes = {
            name: found
            for name, kind in zip(names, kinds, strict=True)
            if name in self._sliceable and (found := _numbers_in(kind))
        }
        # Most tables have no long column, and are spared a look at each batch.
        if not any(d.itemsize * math.prod(shape) >= LONG_ROW_BYTES for d, shape in shapes.values()):
            return {}
        # A record batch with a damaged mark passes for a dictionary, until pyarrow reads it.
        if any(message.header.kind == DICTIONARY for message in self._messages.values()):
            return {}
        messages = [message for message in self._messages.values() if message.header.rows]
        offsets: dict[str, list[int]] = {name: [] for name in shapes}
        for message in messages:
            if message.header.compressed:
                return {}
            fields = fields_of(self.flat_schema, message.header)
            for (node, _, buffers), nulls in zip(fields, message.header.nulls, strict=True):
                if nulls:
                    offsets.pop(node.path[0], None)
                elif node.is_leaf and node.path[0] in offsets:
                    if len(buffers) < 2 or buffers[1][0] % _BUFFER_ALIGNMENT:
                        return {}  # pyarrow says what is wrong with it.
                    offsets[node.path[0]].append(message.body + buffers[1][0])
        edges = starts_of(np.array([message.header.rows for message in messages], np.int64))
        return {
            name: PlainColumn(
                dtype, shape, int(edges[-1]) * math.prod(shape), edges[:-1], np.array(offsets[name])
            )
            for name, (dtype, shape) in shapes.items()
            if len(offsets.get(name, ())) == len(messages) > 0
        }

    def open(self, handle: Handle, request: ReadRequest) -> Streams:
        wanted = {path[0] for path in request.paths}.intersection(self.flat_schema.names)
        batches, rows = self._groups[request.group], self.rows[request.group]
        is_compressed = any(self._messages[index].header.compressed for index in batches)
        is_mapped = not handle.is_remote and not is_compressed
        if not wanted or not request.seeks:
            self._fetch(handle, batches, wanted)
            each = [self._whole(handle, batches, wanted, is_mapped)] if wanted else []
            return Streams(each, request.start if request.seeks else 0, rows, is_mapped=is_mapped)
        start, stop = request.start, request.stop
        edges = [0, *itertools.accumulate(self._messages[index].header.rows for index in batches)]
        first, end = bisect.bisect(edges, start) - 1, bisect.bisect_left(edges, stop)
        # A whole batch costs nothing where it is mapped, and then serves the next ranges too.
        if is_compressed or isinstance(handle, LocalHandle) or not wanted <= self._sliceable:
            fetched = first

            def extend(stop: int) -> None:
                nonlocal fetched
                if fetched < (end := bisect.bisect_left(edges, stop)):
                    self._fetch(handle, batches[fetched:end], wanted)
                    fetched = end

            def stream(names: set[str]) -> Iterator[Columns]:
                whole = self._whole(handle, batches[first:], names, is_mapped)
                return within(whole, start - edges[first])

            extend(stop)
            placed = self._as_targets(request, wanted) if is_mapped else {}
            return Streams(
                [stream(rest)] if (rest := wanted - placed.keys()) else [],
                start,
                rows,
                is_mapped=is_mapped,
                placer=_Placer(placed, stream(set(placed))) if placed else None,
                extend=extend if handle.is_remote else None,
            )
        # The first and the last batch are cut. pyarrow is quicker over any between them.
        ends = [
            (
                self._messages[batches[place]],
                max(start - edges[place], 0),
                min(stop, edges[place + 1]) - edges[place],
            )
            for place in sorted({first, end - 1})
        ]
        head, *tail = read_slices(handle, self.flat_schema, ends, wanted)
        between = batches[first + 1 : end - 1]
        self._fetch(handle, between, wanted)
        middle = self._whole(handle, between, wanted, is_mapped) if between else ()
        return Streams([itertools.chain([head], middle, tail)], start, stop)

    def _as_targets(self, request: ReadRequest, wanted: set[str]) -> dict[str, Target]:
        """The targets of those columns that the file has just as records do, but for any nulls."""
        found = {}
        for name in wanted:
            if isinstance(target := request.targets.get(name), Target) and target.is_plain_cast:
                kind = self.flat_schema.schema.field(self.flat_schema.places[name]).type
                shape = () if target.length is None else (target.length,)
                if _numbers_in(kind) == (target.dtype, shape):
                    found[name] = target
        return found

    def _fetch(self, handle: Handle, batches: list[int], wanted: set[str]) -> None:
        if handle.is_remote:
            messages = (self._messages[index] for index in batches)
            handle.fetch([span for message in messages for span in self._spans(message, wanted)])

    def _whole(
        self, handle: Handle, batches: list[int], wanted: set[str], is_mapped: bool
    ) -> Iterator[Columns]:
        fields = [index for index, name in enumerate(self.flat_schema.names) if name in wanted]
        names = [self.flat_schema.names[index] for index in fields]
        # pyarrow copies the fields that it is told to pick, so a mapped batch is taken whole.
        reader = self._reader(handle, batches, None if is_mapped else fields, mapped=True)
        for index in batches:
            # pyarrow would ask for as much memory as a compressed buffer claims.
            if (message := self._messages[index]).header.compressed:
                for span in self._buffers(message, wanted):
                    true_size(handle, *span)
            batch = reader.get_batch(index) if self._is_file else next(reader, None)
            if batch is None:
                return
            batch = batch.select(fields) if is_mapped else batch
            batch.validate()
            if batch.num_rows:
                yield dict(zip(names, batch.columns, strict=True))

    def group_index(self) -> GroupIndex:
        bare = copy.copy(self)
        bare._messages = {}
        cost_bytes = 1000 + 100 * len(self._places) + _NODE_BYTES * len(self.flat_schema.nodes)
        return GroupIndex(bare._with_headers, cost_bytes)

    def _with_headers(self, handle: Handle, group: int) -> Shard:
        shard, batches = copy.copy(self), self._groups[group]
        messages = read_messages(handle, self._places[batches][:, ::2].tolist())
        shard._messages = dict(zip(batches, messages, strict=True))
        return shard

    def _reader(self, handle: Handle, batches: list[int], fields: Any, *, mapped: bool) -> Any:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        if self._is_file:
            file = JoinedRanges(handle, [(0, handle.size)], mapped=mapped).arrow()
            return pa.ipc.open_file(file, options=options)
        # A stream of its own: the schema, the dictionaries in force, and these batches.
        needed = {0, *range(batches[0], batches[-1] + 1), *self._dictionaries.at(batches[0])}
        spans = self._places[sorted(needed), :2].tolist()
        return pa.ipc.open_stream(
            JoinedRanges(handle, spans, mapped=mapped).arrow(), options=options
        )

    def _measure(self, handle: Handle, message: Message) -> list[int]:
        measures: list[int] = []
        for node, values, buffers in fields_of(self.flat_schema, message.header):
            if node.is_measured:
                total = 0
                for offset, size in () if node.width else buffers[2:]:
                    if message.header.compressed:
                        size = true_size(handle, message.body + offset, size)
                    total += size
                measures += (values, total)
        return measures

    def _spans(self, message: Message, wanted: set[str]) -> list[tuple[int, int]]:
        if not self._is_file:
            return [message.span]
        return [(message.offset, message.body - message.offset), *self._buffers(message, wanted)]

    def _buffers(self, message: Message, wanted: set[str]) -> list[tuple[int, int]]:
        return [
            (message.body + offset, size)
            for node, _, buffers in fields_of(self.flat_schema, message.header)
            for offset, size in buffers
            if node.path[0] in wanted
        ]


def _numbers_in(kind: Any) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
    """The dtype and the shape of a row, if it is a number, or numbers in lists of fixed sizes."""
    shape = []
    while types.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type
    is_number = types.is_integer(kind) or types.is_floating(kind)
    return (NUMPY[kind.id], tuple(shape)) if is_number and all(shape) else None


class _Placer:
    """Copies columns into records. It looks at each batch once, however many ranges that has."""

    def __init__(self, targets: dict[str, Target], stream: Iterator[Columns]) -> None:
        self._by_name, self._stream = targets, stream
        self.targets: Collection[Target] = list(targets.values())
        #: Each column's offset in a record, and its rows of the batch that are still to come.
        self._left: list[tuple[int, NDArray[Any]]] = []

    def place(self, records: NDArray[Any]) -> bool:
        while len(records):
            if not (self._left and len(self._left[0][1])) and not self._next_batch():
                return False
            rows = min(len(records), len(self._left[0][1]))
            columns = [(offset, values[:rows]) for offset, values in self._left]
            kernels.interleave(records.reshape(-1), records.shape[1], rows, columns)
            records, self._left = records[rows:], [(at, each[rows:]) for at, each in self._left]
        return True

    def _next_batch(self) -> bool:
        self._left = []
        for name, column in next(self._stream, {}).items():
            target = self._by_name[name]
            values = list_parts(column)[1] if target.length else column
            if column.null_count or values.null_count:
                return False
            self._left.append((target.offset, numbers(values).reshape(len(column), -1)))
        return bool(self._left)


class _Dictionaries:
    """A stream's dictionary messages: by id, all of them, and those that start afresh."""

    def __init__(self, messages: list[Message]) -> None:
        self._by_id: dict[int, tuple[list[int], list[int]]] = {}
        for index, message in enumerate(messages):
            if (header := message.header).kind == DICTIONARY:
                indexes, fresh = self._by_id.setdefault(header.dictionary, ([], [0]))
                if not header.is_delta:
                    fresh.append(len(indexes))
                indexes.append(index)

    def at(self, index: int) -> Iterator[int]:
        """The messages that make up the dictionaries in force at this one."""
        for indexes, fresh in self._by_id.values():
            if stop := bisect.bisect_left(indexes, index):
                yield from indexes[fresh[bisect.bisect_left(fresh, stop) - 1] : stop]


class FeatherV1Shard(Shard):
    """Feather's first format: one uncompressed table."""

    def __init__(self, handle: Handle, tail: bytes) -> None:
        table = self._table(handle)
        table.validate()
        super().__init__(table.schema, [table.num_rows], digest(tail))
        # Its columns are flat, so each is one leaf.
        sizes = [table.column(index).nbytes for index in self.flat_schema.measured]
        self._measures = [number for size in sizes for number in (table.num_rows, size)]

    def measures(self, handle: Handle) -> list[int]:
        return self._measures

    def range_limits(self, group: int) -> RangeLimits:
        return RangeLimits(max(self.rows[0], 1), 1)

    @staticmethod
    def _table(handle: Handle) -> Any:
        from pyarrow import feather

        source = pa.BufferReader(pa.py_buffer(handle.view(0, handle.size)))
        return feather.read_table(source, use_threads=False)

    def open(self, handle: Handle, request: ReadRequest) -> Streams:
        # pyarrow parses the whole file, so it is read once and kept for later ranges.
        table = self._table(handle)[request.start :].rename_columns(self.flat_schema.names)
        wanted = [
            name for name in table.column_names if name in {path[0] for path in request.paths}
        ]
        batches = (
            dict(zip(wanted, each.columns, strict=True))
            for each in table.select(wanted).to_batches()
        )
        held = handle.size if handle.is_remote else 0
        return Streams(
            [batches] if wanted else [], request.start, self.rows[0], held, is_mapped=True
        )
