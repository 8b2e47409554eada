"""Arrow IPC files (Feather too) and streams.

Neither keeps row counts in a footer, so they are indexed by their message headers, which pyarrow
hides and this module parses. Small record batches are merged into row groups, since some writers
put only a thousand rows in each. Headers that contradict themselves are refused before rows are
lost or memory is asked for.
"""

import bisect
import contextlib
import copy
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from shmloader.errors import DataError
from shmloader.order import manifest
from shmloader.text import quoted

from ..schema.arrays import Node
from ..storage.handle import Corruption, Handle, JoinedRanges
from .shard import (
    MAX_METADATA_BYTES,
    Columns,
    FileEnds,
    FlatSchema,
    GroupIndex,
    RandomAccessShard,
    ReadRequest,
    SchemaCache,
    Shard,
    Streams,
    digest,
)

FEATHER_V1_MAGIC = b"FEA1"
SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3
_BLOCK = "<qi4xq"


FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"

MAX_MESSAGES = 4_000_000
_PEEK_BYTES = 2048
_END_MARKER_BYTES = 8


#: No codec shrinks more than zstd, which spends four bytes on a run of 128 KiB.
_MOST_RATIO = 1 << 15

Buffers = tuple[tuple[int, int], ...]


_NODE_BYTES = 300

_flat_schemas = SchemaCache[FlatSchema]()


class MessageHeader(NamedTuple):
    """A message. `nodes` are value counts by field; `buffers` are (offset, size) in the body."""

    kind: int
    body_bytes: int
    rows: int = 0
    nodes: tuple[int, ...] = ()
    buffers: tuple[tuple[int, int], ...] = ()
    variadic: tuple[int, ...] = ()
    compressed: bool = False
    dictionary: int = 0
    is_delta: bool = False


class _Table:
    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._start = pointer + self._number("<I", pointer)
        self._slots = self._start - self._number("<i", self._start)

    def scalar(self, index: int, code: str) -> int:
        at = self._field(index)
        return 0 if at is None else self._number(code, at)

    def table(self, index: int) -> "_Table | None":
        at = self._field(index)
        return None if at is None else _Table(self._data, at)

    def vector(self, index: int, code: str) -> list[tuple[Any, ...]]:
        return list(struct.iter_unpack(code, self._data[self.items(index, code)]))

    def items(self, index: int, code: str) -> slice:
        """Where those of a vector lie."""
        if (at := self._field(index)) is None:
            return slice(0, 0)
        at += self._number("<I", at)
        stop = at + 4 + self._number("<I", at) * struct.calcsize(code)
        if stop > len(self._data):
            raise Corruption("an Arrow header is cut short")
        return slice(at + 4, stop)

    def _field(self, index: int) -> int | None:
        slot = 4 + 2 * index
        offset = self._number("<H", self._slots + slot) if slot < self._size() else 0
        return self._start + offset if offset else None

    def _size(self) -> int:
        return self._number("<H", self._slots)

    def _number(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self._data) - struct.calcsize(code):
            raise Corruption("an Arrow header points outside itself")
        return int(struct.unpack_from(code, self._data, at)[0])


def parse_message(data: bytes) -> MessageHeader:
    message = _Table(data, 0)
    kind, body, content = message.scalar(1, "<B"), message.scalar(3, "<q"), message.table(2)
    if body < 0 or content is None or kind not in (SCHEMA, DICTIONARY, RECORD_BATCH):
        raise Corruption("an Arrow message is no schema, dictionary or record batch")
    if kind == SCHEMA:
        return MessageHeader(kind, body)
    if kind == DICTIONARY:
        is_delta = bool(content.scalar(2, "<B"))
        return MessageHeader(kind, body, dictionary=content.scalar(0, "<q"), is_delta=is_delta)
    header = MessageHeader(
        kind,
        body,
        rows=content.scalar(0, "<q"),
        nodes=tuple(length for length, _ in content.vector(1, "<qq")),
        buffers=tuple((offset, size) for offset, size in content.vector(2, "<qq")),
        compressed=content.table(3) is not None,
        variadic=tuple(count for (count,) in content.vector(4, "<q")),
    )
    inside = all(0 <= offset <= offset + size <= body for offset, size in header.buffers)
    if not inside or min((header.rows, *header.nodes, *header.variadic)) < 0:
        raise Corruption("an Arrow record batch has impossible sizes")
    return header


class Block(NamedTuple):
    """Where a message of an IPC file starts, and the sizes of its framed header and its body."""

    offset: int
    header_bytes: int
    body_bytes: int


def parse_footer(data: bytes) -> tuple[list[Block], list[Block], bytes]:
    """An IPC file's dictionaries, its record batches, and the footer with zeros for the batches."""
    footer = _Table(data, 0)
    dictionaries, batches = ([Block(*b) for b in footer.vector(n, _BLOCK)] for n in (2, 3))
    listed = footer.items(3, _BLOCK)
    zeros = bytes(listed.stop - listed.start)
    return dictionaries, batches, data[: listed.start] + zeros + data[listed.stop :]


class Message(NamedTuple):
    """`sample` hashes the header and the start of the body."""

    offset: int
    body: int
    header: MessageHeader
    sample: bytes

    @property
    def span(self) -> tuple[int, int]:
        return self.offset, self.body - self.offset + self.header.body_bytes


def file_messages(handle: Handle, tail: bytes) -> tuple[list[Message], bytes]:
    """The record batches that a file's footer lists, and the rest of it, which has the schema."""
    size = int.from_bytes(tail[-10:-6], "little")
    if not tail.endswith(FILE_MAGIC) or size + 18 > handle.size:
        raise Corruption("it has no Arrow footer, so it is truncated or still being written")
    _check_size(size)
    within, start = size + 10 <= len(tail), handle.size - 10 - size
    footer = tail[-10 - size : -10] if within else handle.read(start, size)
    dictionaries, blocks, rest = parse_footer(bytes(footer))
    if len(blocks) > MAX_MESSAGES:
        raise DataError(f"it has over {MAX_MESSAGES} batches; write larger ones")
    _check_blocks(handle, sorted(dictionaries + blocks), start)
    messages = read_messages(handle, [(block.offset, block.header_bytes) for block in blocks])
    for block, message in zip(blocks, messages, strict=True):
        if message.header.body_bytes > block.body_bytes:
            raise Corruption("its footer and a record batch disagree on that batch's size")
    return messages, rest


def stream_messages(handle: Handle) -> tuple[list[Message], bool]:
    """All of a stream's messages, and whether it lacks the marker that ends it."""
    messages: list[Message] = []
    offset = 0
    while offset < handle.size and (message := read_message(handle, offset)) is not None:
        if (message.header.kind == SCHEMA) == bool(messages):
            raise Corruption("the stream does not have exactly one schema, at its start")
        if len(messages) == MAX_MESSAGES:
            raise DataError(f"it has over {MAX_MESSAGES} batches; write larger ones")
        messages.append(message)
        offset = sum(message.span)
    if not messages:
        raise Corruption("the stream has no schema")
    if (rest := handle.size - offset - _END_MARKER_BYTES) <= 0:
        return messages, offset == handle.size
    after = bytes(handle.read(offset + _END_MARKER_BYTES, min(rest, 1 << 20)))
    if _is_batch_header(after):
        raise Corruption("a record batch claims a header of no bytes")
    if after.strip(b"\0\xff"):  # Padding, or a second marker, holds no rows.
        raise DataError(
            "it goes on after its end marker, as when another Arrow stream is appended; write "
            "each stream to a file of its own"
        )
    return messages, False


def read_messages(handle: Handle, headers: list[tuple[int, int]]) -> list[Message]:
    """The record batches whose framed headers have these offsets and sizes."""
    handle.fetch([(offset, max(size, _PEEK_BYTES)) for offset, size in headers])
    messages = []
    for offset, _ in headers:
        message = read_message(handle, offset)
        if message is None or message.header.kind != RECORD_BATCH:
            raise Corruption("its footer points at something that is no record batch")
        messages.append(message)
    return messages


def read_message(handle: Handle, offset: int) -> Message | None:
    """The message at `offset`, or None at the marker that ends a stream."""
    peek = bytes(handle.read(offset, min(_PEEK_BYTES, handle.size - offset)))
    start = 8 if peek.startswith(CONTINUATION) else 4
    size = int.from_bytes(peek[start - 4 : start], "little")
    if offset + start + size > handle.size:
        raise Corruption("it ends inside a message, so it is truncated")
    if not size:
        return None
    _check_size(size)
    if start + size > len(peek):
        peek = bytes(handle.read(offset, start + size))
    header = parse_message(peek[start : start + size])
    if offset + start + size + header.body_bytes > handle.size:
        raise Corruption("it ends inside a record batch, so it is truncated")
    return Message(offset, offset + start + size, header, digest(peek))


def _check_size(size: int) -> None:
    if size > MAX_METADATA_BYTES:
        raise DataError(
            f"it has {size} bytes of metadata, over the limit of {MAX_METADATA_BYTES}; "
            "write it with fewer columns or batches"
        )


def _check_blocks(handle: Handle, blocks: list[Block], footer_start: int) -> None:
    """No bytes may be listed twice, and no record batch may be left out."""
    end = len(FILE_MAGIC) + 2
    if not blocks and (schema := _message_if_any(handle, end)) is not None:
        blocks = [Block(schema.offset, 0, schema.span[1])]
    for index, block in enumerate([*blocks, Block(footer_start, 0, 0)]):
        if block.offset < end or min(block) < 0:
            raise Corruption(f"its footer lists batches that overlap at byte {block.offset}")
        if index and block.offset - end > _END_MARKER_BYTES:
            passed = _message_if_any(handle, end)
            if passed is not None and passed.header.kind == RECORD_BATCH:
                raise Corruption(f"its footer leaves out the record batch at byte {end}")
        end = sum(block)


def _message_if_any(handle: Handle, offset: int) -> Message | None:
    with contextlib.suppress(Corruption):
        return read_message(handle, offset)
    return None


def _is_batch_header(data: bytes) -> bool:
    with contextlib.suppress(Corruption):
        return parse_message(data).kind == RECORD_BATCH
    return False


def fields_of(
    flat_schema: FlatSchema, header: MessageHeader
) -> Iterator[tuple[Node, int, Buffers]]:
    """Each field with its count of values and its buffers."""
    first, variadic = 0, iter(header.variadic)
    for node, values in zip(flat_schema.nodes, header.nodes, strict=True):
        kind, count = node.type, node.type.num_buffers
        if types.is_null(kind) or types.is_run_end_encoded(kind):
            count = 0
        elif types.is_union(kind):
            count -= 1
        elif types.is_string_view(kind) or types.is_binary_view(kind):
            count = 2 + next(variadic, 0)
        yield node, values, header.buffers[first : first + count]
        first += count


def true_size(handle: Handle, offset: int, size: int) -> int:
    """A compressed buffer starts with its true size, or -1 if it is stored as it is."""
    if size < 8:
        return size
    claimed = int.from_bytes(handle.read(offset, 8), "little", signed=True)
    if not -1 <= claimed <= size * _MOST_RATIO:
        raise Corruption(f"a compressed buffer of {size} bytes claims to hold {claimed}")
    return max(size, claimed)


class BatchChecker:
    def __init__(self, flat_schema: FlatSchema) -> None:
        self._outline = flat_schema
        self._last: MessageHeader | None = None
        self._bits = [_bits_a_value(node) for node in flat_schema.nodes]
        # Before Arrow 1.0 a union had one more buffer, so then buffers cannot be told apart.
        self._knows_buffers = not any(types.is_union(node.type) for node in flat_schema.nodes)

    def check(self, header: MessageHeader) -> None:
        if header == self._last:
            return
        if len(header.nodes) != len(self._outline.nodes):
            raise Corruption("a record batch does not have the schema's fields")
        column, ratio = None, _MOST_RATIO if header.compressed else 1
        for (node, values, buffers), bits in zip(
            fields_of(self._outline, header), self._bits, strict=True
        ):
            is_top, column = node.path[0] != column, node.path[0]
            is_short = values < header.rows * node.repeats
            if is_short or (is_top and values != header.rows):
                fault = f"{values} values"
            elif (
                self._knows_buffers
                and len(buffers) > 1
                and values * bits > 8 * ratio * buffers[1][1]
            ):
                fault = f"{values} values in {buffers[1][1]} bytes"
            else:
                continue
            raise Corruption(
                f"a record batch claims {header.rows} rows, and for column {quoted(column)} {fault}"
            )
        self._last = header


def _bits_a_value(node: Node) -> int:
    """The least that a value takes of its field's second buffer: itself, an index or an offset."""
    try:
        return int(node.type.bit_width)
    except ValueError:
        return 32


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
        else:
            messages, self.lacks_end = stream_messages(handle)
            schema = handle.read(*messages[0].span)
        self._messages = dict(enumerate(messages))
        #: For each message: its offset, its size, and the size of its framed header.
        self._places = np.array([(*m.span, m.body - m.offset) for m in messages], np.int64)
        self._dictionaries = _Dictionaries(messages)
        flat_schema = _flat_schemas.made(
            digest(schema), lambda: FlatSchema(self._reader(handle, [0], None, mapped=False).schema)
        )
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

    def open(self, handle: Handle, request: ReadRequest) -> Streams:
        wanted = {path[0] for path in request.paths}
        fields = [index for index, name in enumerate(self.flat_schema.names) if name in wanted]
        names = [self.flat_schema.names[index] for index in fields]
        batches = self._groups[request.group]
        messages = [self._messages[index] for index in batches]
        if handle.is_remote:
            handle.fetch([span for message in messages for span in self._spans(message, wanted)])
        # pyarrow copies the fields that it is told to pick, so a mapped batch is taken whole.
        whole = not handle.is_remote and not messages[0].header.compressed

        def stream() -> Iterator[Columns]:
            reader = self._reader(handle, batches, None if whole else fields, mapped=True)
            for index, message in zip(batches, messages, strict=True):
                # pyarrow would ask for as much memory as a compressed buffer claims.
                for span in self._buffers(message, wanted) if message.header.compressed else ():
                    true_size(handle, *span)
                batch = reader.get_batch(index) if self._is_file else next(reader, None)
                if batch is None:
                    return
                batch = batch.select(fields) if whole else batch
                batch.validate()
                yield dict(zip(names, batch.columns, strict=True))

        return Streams([stream()] if fields else [], 0, self.rows[request.group], is_mapped=whole)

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


class FeatherV1Shard(RandomAccessShard):
    """Feather's first format: one uncompressed table."""

    def __init__(self, handle: Handle, tail: bytes) -> None:
        table = self.read(handle, 0, 0, sys.maxsize)
        table.validate()
        super().__init__(table.schema, [table.num_rows], digest(tail))
        # Its columns are flat, so each is one leaf.
        sizes = [table.column(index).nbytes for index in self.flat_schema.measured]
        self._measures = [number for size in sizes for number in (table.num_rows, size)]

    def measures(self, handle: Handle) -> list[int]:
        return self._measures

    def read(self, handle: Handle, group: int, start: int, stop: int) -> Any:
        from pyarrow import feather

        source = pa.BufferReader(pa.py_buffer(handle.view(0, handle.size)))
        return feather.read_table(source, use_threads=False)[start:stop]

    def open(self, handle: Handle, request: ReadRequest) -> Streams:
        if handle.is_remote:  # Each step parses the whole file, which is fetched only once so.
            handle.fetch([(0, handle.size)])
        return super().open(handle, request)
