"""The messages of Arrow IPC: their headers, which pyarrow hides, and parts of their bodies.

Any header gives a result or a `Corruption`, in time linear in its size. One that contradicts itself
is refused before rows are lost or memory is asked for.
"""

import contextlib
import struct
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from shmloader.errors import DataError
from shmloader.text import quoted

from ..monitor import stage
from ..schema.arrays import Node
from ..storage.handle import Corruption, Handle
from .shard import MAX_METADATA_BYTES, Columns, FlatSchema, digest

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


class MessageHeader(NamedTuple):
    """A message. `nodes` and `nulls` count by field; `buffers` are (offset, size) in the body."""

    kind: int
    body_bytes: int
    rows: int = 0
    nodes: tuple[int, ...] = ()
    buffers: tuple[tuple[int, int], ...] = ()
    variadic: tuple[int, ...] = ()
    compressed: bool = False
    nulls: tuple[int, ...] = ()
    dictionary: int = 0
    is_delta: bool = False
    is_big_endian: bool = False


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
        return MessageHeader(kind, body, is_big_endian=bool(content.scalar(0, "<h")))
    if kind == DICTIONARY:
        is_delta = bool(content.scalar(2, "<B"))
        return MessageHeader(kind, body, dictionary=content.scalar(0, "<q"), is_delta=is_delta)
    nodes = content.vector(1, "<qq")
    header = MessageHeader(
        kind,
        body,
        rows=content.scalar(0, "<q"),
        nodes=tuple(length for length, _ in nodes),
        nulls=tuple(nulls for _, nulls in nodes),
        buffers=tuple((offset, size) for offset, size in content.vector(2, "<qq")),
        compressed=content.table(3) is not None,
        variadic=tuple(count for (count,) in content.vector(4, "<q")),
    )
    inside = all(0 <= offset <= offset + size <= body for offset, size in header.buffers)
    if not inside or min((header.rows, *header.nodes, *header.variadic)) < 0:
        raise Corruption("an Arrow record batch has impossible sizes")
    return header


def is_big_endian_file(footer: bytes) -> bool:
    schema = _Table(footer, 0).table(1)
    return bool(schema and schema.scalar(0, "<h"))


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
        self._flat_schema = flat_schema
        self._last: MessageHeader | None = None
        self._bits = [_bits_a_value(node) for node in flat_schema.nodes]
        # Before Arrow 1.0 a union had one more buffer, so then buffers cannot be told apart.
        self._knows_buffers = not any(types.is_union(node.type) for node in flat_schema.nodes)

    def check(self, header: MessageHeader) -> None:
        if header == self._last:
            return
        if len(header.nodes) != len(self._flat_schema.nodes):
            raise Corruption("a record batch does not have the schema's fields")
        column, ratio = None, _MOST_RATIO if header.compressed else 1
        for (node, values, buffers), bits in zip(
            fields_of(self._flat_schema, header), self._bits, strict=True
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


# Some rows of a record batch, from only their own bytes.

_Span = tuple[int, int]
#: Yields the spans that it will read next, so that those of all columns are fetched together.
_Slicing = Generator[list[_Span], None, Any]
_Fields = Iterator[tuple[int, int, list[_Span]]]

_OFFSETS = {pa.string().id: "<i4", pa.binary().id: "<i4", pa.list_(pa.null()).id: "<i4"}
_OFFSETS |= dict.fromkeys(
    (pa.large_string().id, pa.large_binary().id, pa.large_list(pa.null()).id), "<i8"
)
_NESTED = (pa.StructType, pa.FixedSizeListType, pa.RunEndEncodedType)


def sliceable_columns(flat_schema: FlatSchema) -> set[str]:
    """Those with no dictionary, map or view. A union's count of buffers is in doubt, and so are the
    places of all later ones."""
    names = set(flat_schema.names)
    for node in flat_schema.nodes:
        kind = node.type
        if types.is_union(kind):
            return set()
        is_fixed = node.width and not types.is_dictionary(kind)
        if not (is_fixed or kind.id in _OFFSETS or isinstance(kind, _NESTED)):
            names.discard(node.path[0])
    return names


def read_slices(
    handle: Handle,
    flat_schema: FlatSchema,
    slices: list[tuple[Message, int, int]],
    wanted: set[str],
) -> list[Columns]:
    """The rows (start, stop) of each of some uncompressed batches. Offsets are not validated."""
    found: list[Columns] = [{} for _ in slices]
    running = []
    for columns, (message, start, stop) in zip(found, slices, strict=True):
        by_name: dict[str, list[tuple[int, int, list[_Span]]]] = {}
        fields = fields_of(flat_schema, message.header)
        for (node, values, buffers), nulls in zip(fields, message.header.nulls, strict=True):
            if node.path[0] in wanted:
                spans = [(message.body + offset, size) for offset, size in buffers]
                by_name.setdefault(node.path[0], []).append((values, nulls, spans))
        for name, own in by_name.items():
            kind = flat_schema.schema.field(flat_schema.places[name]).type
            running.append((columns, name, _slice(handle, kind, iter(own), start, stop)))
    while running:
        unfinished, spans = [], list[_Span]()
        for columns, name, slicing in running:
            try:
                spans += next(slicing)
                unfinished.append((columns, name, slicing))
            except StopIteration as end:
                columns[name] = end.value
        handle.fetch(spans)
        running = unfinished
    return found


def _slice(handle: Handle, kind: Any, fields: _Fields, start: int, stop: int | None) -> _Slicing:
    """Takes this type's own `fields`. Without a `stop`, it reads all values."""
    if isinstance(kind, pa.BaseExtensionType):
        storage = yield from _slice(handle, kind.storage_type, fields, start, stop)
        return pa.ExtensionArray.from_storage(kind, storage)
    values, nulls, spans = next(fields)
    stop = values if stop is None else stop
    if not 0 <= start <= stop <= values:
        raise Corruption(f"a list refers to values {start} to {stop} of {values}")
    count, children = stop - start, []
    if types.is_null(kind):
        return pa.nulls(count)
    if types.is_run_end_encoded(kind):
        for child in (kind.run_end_type, kind.value_type):
            children.append((yield from _slice(handle, child, fields, 0, None)))
        return pa.RunEndEncodedArray.from_arrays(*children, type=kind)[start:stop]
    offset_type = np.dtype(_OFFSETS[kind.id]) if kind.id in _OFFSETS else None
    parts = [(spans[0], 1, start, stop if nulls else start)]
    if offset_type is not None:
        parts.append((spans[1], 8 * offset_type.itemsize, start, stop + 1 if count else start))
    elif len(spans) > 1:
        parts.append((spans[1], kind.bit_width, start, stop))
    validity, *buffers = yield from _read_parts(handle, parts)
    if offset_type is not None:
        offsets = np.frombuffer(buffers[0], offset_type) if count else np.zeros(1, offset_type)
        buffers, start, stop = (
            [pa.py_buffer(offsets - offsets[0])],
            int(offsets[0]),
            int(offsets[-1]),
        )
        if len(spans) > 2:
            buffers += yield from _read_parts(handle, [(spans[2], 8, start, stop)])
    elif types.is_fixed_size_list(kind):
        start, stop = start * kind.list_size, stop * kind.list_size
    for index in range(kind.num_fields):
        children.append((yield from _slice(handle, kind.field(index).type, fields, start, stop)))
    buffers = [validity if nulls else None, *buffers]
    return pa.Array.from_buffers(kind, count, buffers, children=children)


def _read_parts(handle: Handle, parts: list[tuple[_Span, int, int, int]]) -> _Slicing:
    """Each part is a buffer, the bits of its items, and the items (start, stop) that are wanted."""
    spans = []
    for (offset, size), bits, start, stop in parts:
        first, end = (start * bits // 8, -(-stop * bits // 8)) if start != stop else (0, 0)
        if not 0 <= first <= end <= size:
            raise Corruption(f"a column refers to bytes {first} to {end} of a buffer of {size}")
        spans.append((offset + first, end - first))
    if any(size for _, size in spans):
        yield spans
    buffers = []
    for span, (_, bits, start, _) in zip(spans, parts, strict=True):
        with stage("read"):
            data = handle.view(*span)
        if shift := start * bits % 8:
            flags = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
            data = np.packbits(flags[shift:], bitorder="little")
        buffers.append(pa.py_buffer(data))
    return buffers
