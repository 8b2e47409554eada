"""A Parquet column chunk's pages: their headers, their codecs, and the runs that hold levels.

Whatever pyarrow would refuse is `Declined` here. Fields are numbered as in `parquet.thrift`.
"""

import contextlib
import functools
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cramjam
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...monitor import stage
from ...native import kernels
from ...schema.casts import BadValue
from ...storage.handle import Corruption, Handle
from .footer import (
    BOOL,
    I32,
    STRUCT,
    Fields,
    encode_struct,
    field,
    parse_struct,
    read_varint,
    varint,
)

DATA, DICTIONARY, DATA_V2 = 0, 2, 3
PLAIN, RLE = 0, 3
#: The encodings whose values are indexes into the dictionary.
INDEXES = (2, 8)
MOST_PAGE_BYTES = 256 << 20
#: A local page of this size is read by itself, with no bytes beyond the next header.
LARGE_PAGE_BYTES = 64 << 10

KIND, SIZE, STORED_SIZE, _CHECKSUM = (field(number, I32) for number in (1, 2, 3, 4))
#: For each kind of page, the field with its details, and those of them that are required.
DETAILS = {
    kind: (field(number, STRUCT), [field(n, I32) for n in range(1, required + 1)])
    for kind, number, required in ((DATA, 5, 4), (DICTIONARY, 7, 2), (DATA_V2, 8, 6))
}
_IS_COMPRESSED = field(7, BOOL)
_HEADER_BYTES = 1 << 10
_LONG_HEADER_BYTES = 16 << 10
_MOST_HEADER_BYTES = 16 << 20

CODECS = {name: name.lower() for name in ("SNAPPY", "ZSTD", "GZIP", "BROTLI", "LZ4_RAW")}
# pyarrow has no name for the only other codec that it reads.
CODECS |= {"UNCOMPRESSED": "", "LZ4": "lz4_raw", "UNKNOWN": "lz4_hadoop"}
DECLINED = (
    BadValue,
    ValueError,
    LookupError,
    TypeError,
    OverflowError,
    OSError,
    pa.ArrowException,
    cramjam.DecompressionError,
)

#: How much of a page is tried for its levels: what comes with its header, and a block of zstd.
_START_BYTES = (12 << 10, 132 << 10)
#: Python takes longer over more levels than a library does over a whole page of Snappy.
_FEW_LEVELS_BYTES = 4 << 10

_cramjam: Any = cramjam
#: cramjam takes two thirds of pyarrow's time for Snappy, and reports a short result from LZ4.
_INTO = {
    "snappy": _cramjam.snappy.decompress_raw_into,
    "lz4_raw": lambda data, out: _cramjam.lz4.decompress_block_into(data, out, len(out)),
}
_codec = functools.cache(pa.Codec)

Levels = NDArray[np.uint8]

_NO_OUTPUT = np.empty(0, np.uint8)


class Declined(ValueError):
    """Not the kind of page that this code reads, which may be because it is damaged."""


class PageHeader(NamedTuple):
    """`details` are the required numbers of its kind, of which the first counts its values.

    `end` is the offset in the file at which the page ends.
    """

    kind: int
    size: int
    stored_size: int
    checksum: int | None
    details: list[int]
    is_compressed: bool
    end: int

    @property
    def encoding(self) -> int:
        return self.details[3 if self.kind == DATA_V2 else 1]


def byte_range(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, chunk.total_compressed_size


def stored_pages(
    handle: Handle, span: tuple[int, int], read_bytes: int, *, bodies: bool = True
) -> Iterator[tuple[PageHeader, Any]]:
    """Each page's header and its bytes, whose checksum has been verified.

    Without `bodies`, in their place is a function that reads so many of the current page's first.
    """
    offset, end, held = span[0], sum(span), memoryview(b"")
    ahead_bytes = read_bytes if bodies else min(read_bytes, _LONG_HEADER_BYTES)

    def hold(count: int) -> Any:
        if len(held) >= min(count, end - offset):
            return held
        is_large = count > LARGE_PAGE_BYTES and not handle.is_remote
        size = min(count if is_large else max(count, ahead_bytes), end - offset)
        # To read a header's few bytes again costs less than to copy the page that follows them.
        kept = len(held) if len(held) > _HEADER_BYTES else 0
        with stage("read"):
            data = handle.read(offset + kept, size - kept)
        return memoryview(b"".join([held, data]) if kept else data).cast("B")

    def first_bytes(count: int) -> Any:
        nonlocal held
        held = hold(until := min(start + count, stop))
        return held[start:until]

    while offset < end:
        held = held if len(held) >= _HEADER_BYTES else hold(_HEADER_BYTES)
        while True:
            try:
                fields, start = parse_struct(held[:_MOST_HEADER_BYTES])
                break
            except ValueError:
                # Statistics of long values make a long header.
                if len(held) >= min(_MOST_HEADER_BYTES, end - offset):
                    raise Declined from None
                held = hold(8 * len(held))
        header = _header(fields, offset + start)
        stop = start + header.stored_size
        if bodies and stop > min(end - offset, MOST_PAGE_BYTES):
            raise Declined
        if bodies:
            # The next header comes with this page.
            held = held if len(held) >= stop else hold(stop + _HEADER_BYTES)
            page = held[start:stop]
            if header.checksum is not None and zlib.crc32(page) != header.checksum & 0xFFFFFFFF:
                raise Declined
        elif header.kind != DICTIONARY:
            # Reading ahead pays only if it brings several more headers.
            is_small = 4 * stop < read_bytes
            ahead_bytes = read_bytes if is_small else min(read_bytes, _LONG_HEADER_BYTES)
        yield header, page if bodies else first_bytes
        offset, held = offset + stop, held[stop:]


def encode_page(
    kind: int, details: list[int], body: list[Any], stored: bytes | None = None
) -> bytes:
    """A page with its header. If it is compressed, `stored` takes the place of `body`."""
    key, names = DETAILS[kind]
    own, parts = encode_struct(dict(zip(names, details, strict=True))), [stored] if stored else body
    sizes = {SIZE: sum(map(len, body)), STORED_SIZE: sum(map(len, parts))}
    return b"".join([encode_struct({KIND: kind, **sizes, key: own}), *parts])


def _header(fields: Fields, body: int) -> PageHeader:
    try:
        kind, size, stored_size = fields[KIND], fields[SIZE], fields[STORED_SIZE]
        key, required = DETAILS[kind]
        own = fields[key]
        details = [own[name] for name in required]
    except KeyError:
        raise Declined from None
    checksum = fields.get(_CHECKSUM)
    if min(size, stored_size, *details) < 0 or len(fields) != 4 + (checksum is not None):
        raise Declined
    is_compressed = kind != DATA_V2 or bool(own.get(_IS_COMPRESSED, True))
    return PageHeader(kind, size, stored_size, checksum, details, is_compressed, body + stored_size)


class Parts(NamedTuple):
    """A data page, decompressed and cut into its two kinds of levels and its values."""

    encoding: int
    repetitions: Any
    definitions: Any
    body: Any


def parts_of(
    header: PageHeader, page: Any, codec: str, *, is_repeated: bool, is_optional: bool
) -> Parts:
    if header.kind == DATA_V2:
        encoding, definition_bytes, repetition_bytes = header.details[3:]
        levels = repetition_bytes + definition_bytes
        if levels > len(page) or (definition_bytes and not is_optional):
            raise Declined
        body = inflate(codec if header.is_compressed else "", page[levels:], header.size - levels)
        return Parts(encoding, page[:repetition_bytes], page[repetition_bytes:levels], body)
    _, encoding, definition_encoding, repetition_encoding = header.details
    body = inflate(codec, page, header.size)
    repetitions, body = _levels(body, repetition_encoding) if is_repeated else (b"", body)
    definitions, body = _levels(body, definition_encoding) if is_optional else (b"", body)
    return Parts(encoding, repetitions, definitions, body)


def repetitions_of(
    header: PageHeader, first_bytes: Callable[[int], Any], codec: str, *, is_local: bool
) -> Any:
    """As in `parts_of`, from as little of a page's start as holds them."""
    if header.kind == DATA_V2:
        return first_bytes(header.details[5])
    for count in (each for each in _START_BYTES if each < header.stored_size):
        data = first_bytes(count)
        with contextlib.suppress(*DECLINED):
            size = 4 + int.from_bytes(_inflate_start(codec, data, 4), "little")
            if is_local and codec == "snappy" and size > _FEW_LEVELS_BYTES:
                break
            if size <= min(header.size, MOST_PAGE_BYTES):
                return _levels(_inflate_start(codec, data, size), header.details[3])[0]
    page = first_bytes(header.stored_size)
    return parts_of(header, page, codec, is_repeated=True, is_optional=False).repetitions


def _inflate_start(codec: str, data: Any, size: int) -> Any:
    """The first `size` bytes of a page that starts with `data`."""
    if codec == "snappy":
        data = _start_of_snappy(bytes(data), size)
    elif codec:
        with pa.CompressedInputStream(pa.BufferReader(data), codec) as stream:
            data = stream.read(size)
    if len(data) < size:
        raise Declined
    return data[:size]


def _start_of_snappy(data: bytes, size: int) -> bytearray:
    """The libraries decompress only whole blocks. An element is a literal, or a copy of output."""
    at, out = read_varint(data, 0, 32)[1], bytearray()
    while len(out) < size:
        kind, length = data[at] & 3, data[at] >> 2
        width = (max(length - 59, 0), 1, 2, 4)[kind]
        number = int.from_bytes(data[at + 1 : at + 1 + width], "little")
        if (at := at + 1 + width) > len(data):
            raise Declined
        if kind == 0:
            length = (number if width else length) + 1
            out += data[at : (at := at + length)]
            continue
        if kind == 1:
            number, length = number | length >> 3 << 8, (length & 7) + 3
        if not 0 < number <= len(out):
            raise Declined
        copied = out[len(out) - number : len(out) - number + length + 1]
        out += (copied * (length // number + 1))[: length + 1]
    return out


def inflate(codec: str, data: Any, size: int) -> Any:
    if not codec:
        return data
    if not 0 <= size <= MOST_PAGE_BYTES:
        raise Declined
    if codec == "lz4_hadoop":
        return _inflate_frames(data, size)
    if codec == "brotli":
        with pa.CompressedInputStream(pa.BufferReader(data), codec) as stream:
            out = stream.read(size + 1)
        if len(out) != size:
            raise Declined
        return memoryview(out)
    if codec in _INTO:
        out = np.empty(size, np.uint8)
        if _INTO[codec](data, out) != size:
            raise Declined
        return out.data
    # pyarrow does not report a short result from gzip, whose last bytes say what it holds.
    if codec == "gzip" and int.from_bytes(data[-4:], "little") != size:
        raise Declined
    return memoryview(_codec(codec).decompress(data, size)).cast("B")


def _inflate_frames(data: Any, size: int) -> Any:
    """Hadoop puts two sizes before each LZ4 block. Other writers gave a bare block its codec."""
    blocks, at, left = [], 0, size
    while at + 8 <= len(data):
        own, stored = struct.unpack_from(">II", data, at)
        blocks.append((data[at + 8 : at + 8 + stored], own))
        at, left = at + 8 + stored, left - own
    if at != len(data) or left:
        return inflate("lz4_raw", data, size)
    return memoryview(b"".join(inflate("lz4_raw", *block) for block in blocks))


def _levels(data: Any, encoding: int) -> tuple[Any, Any]:
    """The levels at the start of a page of the first version, and what follows them."""
    end = 4 + int.from_bytes(data[:4], "little")
    if encoding != RLE or end > len(data):
        raise Declined
    return data[4:end], data[end:]


# Parquet's hybrid of run lengths and bit packing, which holds levels and dictionary indexes.


def scan_runs(
    data: Any, bits: int, count: int, wanted: int, out: Levels = _NO_OUTPUT
) -> tuple[int, int]:
    """The largest of `count` values, and how many are `wanted`. `out` gets their low bytes."""
    try:
        if kernels.native is not None:
            return kernels.native.scan_runs(data, bits, count, wanted, out)
        return _scan_runs(bytes(data), bits, count, wanted, out)
    except (ValueError, IndexError):
        raise Corruption(f"a page does not hold the {count} values that it claims") from None


def decode_levels(data: Any, top: int, count: int) -> Levels:
    """Levels from 0 to `top`."""
    if count > MOST_PAGE_BYTES:
        raise Declined
    levels = np.zeros(count, np.uint8)
    if top:
        scan_runs(data, top.bit_length(), count, 0, levels)
    return levels


def encode_levels(levels: Levels, top: int) -> bytes:
    """As a page of the first version has them, after their size."""
    padded = np.append(levels, np.zeros(-len(levels) % 8, np.uint8))
    flags = np.unpackbits(padded[:, None], axis=1, count=top.bit_length(), bitorder="little")
    data = varint(len(padded) // 8 << 1 | 1) + np.packbits(flags, bitorder="little").tobytes()
    return len(data).to_bytes(4, "little") + data


def _scan_runs(data: bytes, bits: int, total: int, wanted: int, out: Levels) -> tuple[int, int]:
    at = done = largest = found = packed_count = 0
    packed, is_packed = [], np.zeros(len(out), bool)
    while done < total:
        head, at = read_varint(data, at, 32)
        claimed = 8 * (head >> 1) if head & 1 else head >> 1
        count = min(claimed, total - done)
        size = (count * bits + 7) // 8 if head & 1 else (bits + 7) // 8
        # Some writers leave out the padding of the last group of eight, and pyarrow allows that.
        needed = claimed // 8 * bits if head & 1 and claimed - count >= 8 else size
        if not 0 < claimed < 2**31 or at + needed > len(data):
            raise ValueError("the runs end too soon")
        if head & 1 and bits:
            packed.append(data[at : at + size])
            packed_count += count
            is_packed[done : done + count] = True
        else:
            value = int.from_bytes(data[at : at + size], "little")
            largest, found = max(largest, value), found + (count if value == wanted else 0)
            out[done : done + count] = value & 0xFF
        at, done = at + size, done + count
    joined = b"".join([*packed, bytes(8)])
    unpacked = np.empty(packed_count if len(out) else 0, np.uint8)
    for place in range(min(8, packed_count)):  # Eight values take `bits` bytes.
        byte, shift = divmod(place * bits, 8)
        words = np.ndarray((packed_count - place + 7) // 8, "<u8", joined, byte, (bits,))
        values = words >> np.uint64(shift) & np.uint64(2**bits - 1)
        largest = max(largest, int(values.max()))
        found += int(np.count_nonzero(values == wanted))
        if len(out):
            unpacked[place::8] = values
    out[is_packed] = unpacked
    return largest, found
