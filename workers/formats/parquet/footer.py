"""A Parquet footer: parsed by pyarrow, and as its own bytes, with the Thrift they are written in.

pyarrow parses only whole footers, hides where a row group's part lies, and aborts the process when
it is asked for damaged statistics. Hence `RawFooter`. Fields are numbered as in `parquet.thrift`.

A Thrift struct is parsed to a dict. As Thrift knows a field by its number and its type together, so
does the key, which `field` makes. Text gives only its length. A list gives only offsets in the
data: where it starts, where each item starts, and where it ends. The parser in Python serves
installs with no compiler, whose pages must be checked just the same.
"""

import functools
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow._parquet import (  # `pyarrow.parquet` would load every file system.
    ParquetReader,
    ParquetSchema,
    _reconstruct_filemetadata,
)

from ...native import kernels
from ...storage.handle import Handle
from ..shard import MAX_METADATA_BYTES

BOOL, _FALSE, _BYTE, _I16, I32, I64, _DOUBLE, BINARY, LIST = range(1, 10)
STRUCT = 12
_MAX_DEPTH = 12
_THRIFT_ITEMS = 10_000_000

Fields = dict[int, Any]


def field(number: int, kind: int) -> int:
    return 16 * number + kind


MAGIC = b"PAR1"

_ROW_GROUPS, COLUMNS = field(4, LIST), field(1, LIST)
CHUNK_METADATA, _SIZES = field(3, STRUCT), field(16, STRUCT)
_TEXT_BYTES = field(1, I64)
_INDEX_OFFSET, _INDEX_BYTES, _PAGE_COUNTS = field(4, I64), field(5, I32), field(13, LIST)


def open_reader(source: Any, **options: Any) -> Any:
    reader = ParquetReader()
    reader.open(
        source,
        pre_buffer=False,
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
        thrift_string_size_limit=MAX_METADATA_BYTES,
        thrift_container_size_limit=_THRIFT_ITEMS,
        **options,
    )
    return reader


def parse_metadata(footer: bytes) -> Any:
    """Unlike a reader, this does not work out the Arrow schema."""
    return _reconstruct_filemetadata(pa.py_buffer(footer))


def schema_of(metadata: Any) -> Any:
    """`metadata.schema` makes a cycle, which keeps the whole parsed footer until a collection."""
    return ParquetSchema(metadata)


class ChunkPages(NamedTuple):
    """What a footer says of a chunk's data pages: the span of their offset index, their count or
    0, and how many of them hold indexes into a dictionary."""

    offset_index: tuple[int, int] | None
    data_pages: int
    dictionary_pages: int


class RawFooter:
    """A footer without the eight bytes that end the file. It is parsed only on demand."""

    def __init__(self, data: Any) -> None:
        self.data = memoryview(data)

    @functools.cached_property
    def places(self) -> Sequence[int]:
        """Where the list of row groups starts, where each starts, and where it ends; or nothing."""
        try:
            return array("I", parse_struct(self.data)[0][_ROW_GROUPS])
        except (ValueError, KeyError):
            return ()

    def row_group(self, group: int) -> Any:
        """The bytes that describe it; none if they cannot be found."""
        places = self.places
        return self.data[places[group + 1] : places[group + 2]] if group + 2 < len(places) else b""

    def chunks(self, group: int, leaves: Sequence[int]) -> list[Any]:
        """The bytes that describe these column chunks. It raises if they cannot be found."""
        data = self.row_group(group)
        places = parse_struct(data)[0][COLUMNS]
        return [data[places[leaf + 1] : places[leaf + 2]] for leaf in leaves]

    def text_bytes(self, group: int, leaves: Sequence[int]) -> dict[int, int | None]:
        """By leaf, the decoded size of its values, if the footer has it and can be followed."""
        try:
            chunks = self.chunks(group, leaves) if leaves else []
            found = [parse_struct(chunk)[0][CHUNK_METADATA].get(_SIZES, {}) for chunk in chunks]
        except (ValueError, LookupError):
            return {}
        return {leaf: sizes.get(_TEXT_BYTES) for leaf, sizes in zip(leaves, found, strict=True)}

    def chunk_pages(self, group: int, leaves: Sequence[int]) -> dict[int, ChunkPages]:
        """By leaf; none if the footer cannot be followed."""
        found = {}
        try:
            for leaf, data in zip(
                leaves, self.chunks(group, leaves) if leaves else [], strict=True
            ):
                outer, count, dictionary_pages = parse_struct(data)[0], 0, 0
                for at in outer[CHUNK_METADATA].get(_PAGE_COUNTS, [])[1:-1]:
                    own = parse_struct(data[at:])[0]
                    kind, encoding, pages = (own[field(number, I32)] for number in (1, 2, 3))
                    if kind != 2 and pages > 0:  # The dictionary page.
                        count += pages
                        dictionary_pages += pages if encoding in (2, 8) else 0
                span = outer.get(_INDEX_OFFSET, 0), outer.get(_INDEX_BYTES, 0)
                found[leaf] = ChunkPages(span if min(span) > 0 else None, count, dictionary_pages)
        except (ValueError, LookupError):
            return {}
        return found

    def with_chunks(
        self, group: int, rows: int, moved: Mapping[int, tuple[int, ...]], *, is_compressed: bool
    ) -> Any:
        """Parsed metadata with that one row group, in which the chunks of some leaves have `moved`:
        each has its offset, its size and its count of values."""
        described = self.chunks(
            group, range(len(parse_struct(self.row_group(group))[0][COLUMNS]) - 2)
        )
        for leaf, numbers in moved.items():
            own = parse_struct(described[leaf])[0][CHUNK_METADATA]
            codec = own[field(4, I32)] if is_compressed else 0
            described[leaf] = encode_chunk(own[field(1, I32)], codec, *numbers)
        ending = _ending(
            self.data[: self.places[0]], encode_group(described, rows), self.data[self.places[-1] :]
        )
        return parse_metadata(ending[:-8])


def read_ending(handle: Handle, size: int, places: Sequence[int], group: int) -> bytes:
    """The end of a file that has only that row group. It reads no other's part of the footer."""
    start = handle.size - 8 - size
    spans = [(0, places[0]), (places[group + 1], places[group + 2]), (places[-1], size)]
    ranges = [(start + first, last - first) for first, last in spans]
    handle.fetch(ranges)
    return _ending(*(handle.read(*span) for span in ranges))


def _ending(head: Any, row_group: Any, rest: Any) -> bytes:
    footer = b"".join([head, encode_list([row_group]), rest])
    return footer + len(footer).to_bytes(4, "little") + MAGIC


def encode_group(chunks: list[Any], rows: int) -> bytes:
    return encode_struct({COLUMNS: encode_list(chunks), field(2, I64): 0, field(3, I64): rows})


def encode_chunk(physical_type: int, codec: int, offset: int, size: int, values: int) -> bytes:
    """A footer's entry for a column chunk. It lists no encodings and no path."""
    fields = {field(1, I32): physical_type, field(2, LIST): b"\5", field(3, LIST): b"\x08"}
    numbers = {5: values, 6: 0, 7: size, 9: offset}
    fields |= {field(4, I32): codec} | {field(n, I64): value for n, value in numbers.items()}
    return encode_struct({field(2, I64): 0, CHUNK_METADATA: encode_struct(fields)})


def parse_struct(data: Any) -> tuple[Fields, int]:
    """The struct at the start of `data`, and its size. Anything else is a `ValueError`."""
    if kernels.native is not None:
        return kernels.native.parse_struct(data)
    try:
        return _value(data, 0, STRUCT, 0, True)
    except IndexError:
        raise ValueError("malformed Thrift struct") from None


def encode_struct(fields: Fields) -> bytes:
    """Integers and booleans are encoded; any other value must be encoded already."""
    out = bytearray()
    for key, value in fields.items():
        number, kind = divmod(key, 16)
        out.append(_FALSE if kind == BOOL and not value else kind)
        out += varint(2 * number)
        if kind != BOOL:
            out += varint(value << 1 ^ value >> 63) if isinstance(value, int) else value
    return bytes(out) + b"\0"


def encode_list(structs: list[bytes]) -> bytes:
    return bytes([0xF0 | STRUCT]) + varint(len(structs)) + b"".join(structs)


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def read_varint(data: Any, at: int, bits: int) -> tuple[int, int]:
    """An unsigned number of at most `bits`, and where it ends."""
    number = shift = 0
    while shift < bits:
        byte = data[at]
        number, at, shift = number | (byte & 127) << shift, at + 1, shift + 7
        if byte < 128 and not number >> bits:
            return number, at
        if byte < 128:
            break
    raise ValueError("a number is too long")


def _value(data: Any, at: int, kind: int, depth: int, keeps: bool) -> tuple[Any, int]:
    if _I16 <= kind <= I64:
        raw, at = read_varint(data, at, 16 << kind - _I16)
        return raw >> 1 ^ -(raw & 1), at
    if kind in (BOOL, _FALSE):
        return int(kind == BOOL), at
    if kind in (_BYTE, _DOUBLE, BINARY):
        size, at = read_varint(data, at, 32) if kind == BINARY else (1 if kind == _BYTE else 8, at)
        if at + size <= len(data):
            return size, at + size
    elif kind in (STRUCT, LIST) and depth < _MAX_DEPTH:
        return _struct(data, at, depth + 1, keeps) if kind == STRUCT else _list(data, at, depth + 1)
    raise ValueError("malformed Thrift struct")


def _struct(data: Any, at: int, depth: int, keeps: bool) -> tuple[Fields, int]:
    fields: Fields = {}
    number = 0
    while head := data[at]:
        step, kind = divmod(head, 16)
        number, at = (number + step, at + 1) if step else _value(data, at + 1, _I16, depth, False)
        value, at = _value(data, at, kind, depth, keeps)
        if keeps:
            if (key := field(number, BOOL if kind == _FALSE else kind)) in fields:
                raise ValueError("a field comes twice")
            fields[key] = value
    return fields, at + 1


def _list(data: Any, at: int, depth: int) -> tuple[list[int], int]:
    places, (count, kind) = [at], divmod(data[at], 16)
    count, at = read_varint(data, at + 1, 32) if count == 15 else (count, at + 1)
    for _ in range(count):
        places.append(at)
        at = _value(data, at, _BYTE if kind in (BOOL, _FALSE) else kind, depth, False)[1]
    return [*places, at], at
