"""What a converted format is made of: a `Converter`, and the content that it reads.

A format with no index cannot be read in place. The convert step hands each input range of its files
to the `Converter`, which gives `Part`s: the table of one shard, or a `Fault` for a bad row. It
reads the file through `Unpacked`, from start to end, decompressed on the way and in bounded memory.
"""

import bz2
import codecs
import contextlib
import copy
import functools
import importlib
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import pyarrow as pa

from shmloader.protocol.recipe import File
from shmloader.protocol.steps import (
    SHARD_BYTES,
    Convert,
    Fault,
    InputRange,
    Likelihood,
    SampleGroup,
)
from shmloader.text import printable

from .. import monitor
from ..storage.files import open_file
from ..storage.handle import Corruption, Handle
from .sniff import starts_with_record

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BOM = codecs.BOM_UTF8
_STEP_BYTES = 128 << 10
_MOST_STEP_BYTES = 16 << 20
#: With a header of either gzip or zlib.
_GZIP_BITS = 32 + zlib.MAX_WBITS
#: What `zstd --long=31` writes. Memory is taken only as the window fills.
_ZSTD_WINDOW_BITS = 31

#: Of a tar's member, of a sample's members together, and of a loose file.
MOST_ROW_BYTES = 256 << 20


@dataclass
class Part:
    """One shard's rows, if any, and what was passed over on the way.

    A `digest` follows from the bytes that were read; without one, the values are hashed. With
    `starts_over`, all parts before this one are void.
    """

    table: Any = None
    faults: list[Fault] = field(default_factory=list)
    lines: int = 0
    digest: bytes = b""
    samples: tuple[SampleGroup, ...] = ()
    starts_over: bool = False
    has_gaps: bool = False


#: A part, or the work that gives it, which any thread may do.
Parts = Iterator[Part | Callable[[], Part]]


class Likeness(NamedTuple):
    """A file that `is_divisible` can be converted from any byte on. Files whose `first_keys` are
    equal have the same columns."""

    likelihood: Likelihood = Likelihood.ROWS
    is_divisible: bool = False
    first_keys: tuple[bytes, ...] = ()


class Converter(NamedTuple):
    """A format that is converted.

    Attributes:
        parts: Gives the rows of an input range, in order.
        recognise: Takes a file's name and content, and gives None for a file of another format.
            By default, the extensions in the table of formats tell.
    """

    parts: Callable[[InputRange, Convert], Parts]
    recognise: Callable[[str, "Unpacked"], Likeness | None] | None = None


def too_large(size: int) -> str:
    return f"has {size:,} bytes, over the limit of {MOST_ROW_BYTES >> 20} MiB for a row"


def from_tables(read: Callable[[IO[bytes]], Iterable[Any]]) -> Converter:
    """The converter of a format that is told by its extension, and read from start to end.

    `read` gets the decompressed file, and yields `pyarrow.Table`s of any size. It raises
    `ValueError` for bytes that make no sense.
    """

    def parts(input_range: InputRange, request: Convert) -> Parts:
        with unpacked(input_range.file, request.storage) as content:
            file = io.BufferedReader(_Stream(content.some))
            try:
                yield from map(Part, in_shards(read(file)))
            except (Cut, ValueError) as error:
                cause = "it is cut short" if isinstance(error, Cut) else printable(str(error))
                raise Corruption(f"{content.name} is corrupt: {cause}") from None

    return Converter(parts)


def in_shards(tables: Iterable[Any]) -> Iterator[Any]:
    """The same rows, in tables of about a shard's size. Tables whose types differ stay apart."""
    held, size = list[Any](), 0
    for table in tables:
        step = max(1, table.num_rows * SHARD_BYTES // max(table.nbytes, 1))
        for start in range(0, table.num_rows, step):
            rows = table.slice(start, step)
            if held and (size + rows.nbytes > SHARD_BYTES or rows.schema != held[0].schema):
                yield pa.concat_tables(held)
                held, size = [], 0
            held.append(rows)
            size += rows.nbytes
    if held:
        yield pa.concat_tables(held)


class Cut(Exception):
    """The file ends too soon. All that was read before is sound."""


@functools.cache
def _zlib() -> Any:
    """zlib-ng gives the same bytes sooner, and comes with the `gzip` extra."""
    try:
        return importlib.import_module("zlib_ng.zlib_ng")
    except ImportError:
        return zlib


class _Gzip:
    """Python's reader takes a third longer, and pyarrow's refuses the zeros that tar pads with."""

    def __init__(self, packed: Any) -> None:
        self._packed, self._rest = packed, b""
        self._member = _zlib().decompressobj(_GZIP_BITS)

    def read(self, size: int) -> bytes:
        while True:
            data = self._rest or self._packed.read(_STEP_BYTES // 4)
            if self._member.eof:
                if not data:
                    return b""
                if rest := data.lstrip(b"\0"):
                    self._member = _zlib().decompressobj(_GZIP_BITS)
                self._rest = rest
                continue
            content: bytes = self._member.decompress(data, size)
            self._rest = self._member.unused_data or self._member.unconsumed_tail
            if content:
                return content
            if not data and not self._member.eof:
                raise EOFError


def _from_zstd(packed: Any) -> Any:
    """pyarrow's reader cannot be told to take a window over 128 MiB."""
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS}
    return zstd.ZstdFile(packed, options=options).read1


class _Lz4Input(io.BufferedReader):
    """pyarrow has one error for a cut and for damage. But it reads on only when it needs more."""

    is_at_end = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self.is_at_end = not data
        return data


def _from_lz4(packed: Any) -> Any:
    source = _Lz4Input(packed)
    stream = pa.CompressedInputStream(pa.PythonFile(source, "r"), "lz4")

    def read(size: int) -> Any:
        try:
            return stream.read(size)
        except OSError:
            if source.is_at_end:
                raise EOFError from None
            raise

    return read


def _from_utf16(packed: Any) -> Any:
    return pa.transcoding_input_stream(pa.PythonFile(packed, "r"), "utf-16", "utf-8").read


#: By a file's first bytes: what gives a function that reads some more of its content.
_PACKINGS: dict[bytes, Callable[[Any], Callable[[int], bytes]]] = {
    b"\x1f\x8b": lambda packed: _Gzip(packed).read,
    b"\x78\x9c": lambda packed: _Gzip(packed).read,
    b"\x28\xb5\x2f\xfd": _from_zstd,
    **{bytes([first]) + b"\x2a\x4d\x18": _from_zstd for first in range(0x50, 0x60)},
    b"\xfd7zXZ\0": lambda packed: lzma.LZMAFile(packed).read1,  # noqa: SIM115
    b"\x04\x22\x4d\x18": _from_lz4,
    # After bzip2's level comes a block, or in an empty stream the mark of its end.
    **{
        b"BZh%d%s" % (level, start): lambda packed: bz2.BZ2File(packed).read1
        for level in range(1, 10)
        for start in (b"1AY", b"\x17rE")
    },
    b"\xff\xfe": _from_utf16,
    b"\xfe\xff": _from_utf16,
}


def is_packed(head: bytes) -> bool:
    """The length that a TFRecord file starts with may look like a mark by chance."""
    return head.startswith(tuple(_PACKINGS)) and not starts_with_record(head)


class Unpacked:
    """Reading raises `Cut` at an early end, and `Corruption` if nothing of it can be trusted."""

    def __init__(self, handle: Handle, head: bytes, start: int = 0) -> None:
        """`head` is the file's first bytes. Only a file that is not packed can have a `start`."""
        self.name, self.is_packed, self.position = handle.name, is_packed(head), start
        self._handle, self._held = handle, b""
        #: What `peek` ran into. A decompressor need not fail twice.
        self._fault: Exception | None = None
        self._raw = raw = _Raw(handle, start)
        self._read: Callable[[int], bytes] = raw.take
        if self.is_packed:
            packing = next(each for mark, each in _PACKINGS.items() if head.startswith(mark))
            self._read = packing(io.BufferedReader(_Stream(raw.take)))

    def some(self, size: int) -> bytes:
        """Up to `size` bytes, and none only at the end."""
        if not self.is_packed and size >= _STEP_BYTES * 8:
            # Reading a little again costs less than joining it to so much.
            self._raw.position, self._held = self.position, b""
        if self._held:
            data, self._held = self._held[:size], self._held[size:]
        else:
            data = self._more(min(size, _STEP_BYTES if self.is_packed else _MOST_STEP_BYTES))
        self.position += len(data)
        return data

    def read(self, size: int) -> bytes:
        """`size` bytes, or fewer at the end."""
        parts = []
        while size > 0 and (data := self.some(size)):
            parts.append(data)
            size -= len(data)
        return b"".join(parts)

    def peek(self, size: int) -> bytes:
        """What `read` would give, as far as it is sound."""
        parts = []
        try:
            while size > 0 and (data := self.some(size)):
                parts.append(data)
                size -= len(data)
        except (Cut, Corruption) as fault:
            self._fault = fault
        self.put_back(data := b"".join(parts))
        return data

    def through(self, read: Callable[[int], bytes]) -> "Unpacked":
        """The content that `read` makes of this one, such as by decoding it."""
        made = copy.copy(self)
        made._read, made.is_packed = read, True
        made.position, made._held, made._fault = 0, b"", None
        return made

    def put_back(self, data: bytes) -> None:
        self._held = data + self._held
        self.position -= len(data)

    def tell(self) -> int:
        return self.position

    def seek(self, position: int) -> None:
        """Forwards only."""
        while position > self.position and self.some(position - self.position):
            pass

    def _more(self, size: int) -> bytes:
        if self._fault is not None:
            raise self._fault
        monitor.still_working()
        try:
            return self._read(size)
        except Exception as error:
            if self._handle.failure is not None:
                raise self._handle.failure from None
            if isinstance(error, EOFError):
                raise Cut from None
            damage = (OSError, ValueError, _zlib().error, lzma.LZMAError, zstd.ZstdError)
            if not isinstance(error, damage):
                raise
            raise Corruption(
                f"{self.name} is corrupt: it cannot be unpacked ({printable(str(error))})"
            ) from None


class _Raw:
    def __init__(self, handle: Handle, start: int) -> None:
        self._handle, self.position = handle, start

    def take(self, size: int) -> bytes:
        size = min(size, self._handle.size - self.position)
        self.position += size
        return bytes(self._handle.read(self.position - size, size))


class _Stream(io.RawIOBase):
    """A file object over a function that gives up to so many more bytes."""

    def __init__(self, take: Callable[[int], bytes]) -> None:
        self._take = take

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def unpacked(file: File, storage: bytes, part: range | None = None) -> Iterator[Unpacked]:
    """All of a file, or a plain one from `part` on. Leaving checks that it has not changed."""
    with contextlib.closing(open_file(file, storage)) as handle:
        handle.fetch([(0, file.size) if part is None else (part.start, len(part))])
        head = b"" if part and part.start else bytes(handle.read(0, min(file.size, 16)))
        try:
            if (encoding := file.options.get("encoding")) is None:
                yield Unpacked(handle, head, 0 if part is None else part.start)
            else:
                is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                yield _decoded(Unpacked(handle, b"" if is_wide else head), encoding)
        finally:
            # Also after a fault, which a writer may have caused.
            handle.verify()


def _decoded(content: Unpacked, encoding: str) -> Unpacked:
    """As UTF-8."""
    decoder, rest = codecs.getincrementaldecoder(encoding)(), b""

    def read(size: int) -> bytes:
        nonlocal rest
        while not rest:
            data = content.some(_STEP_BYTES)
            try:
                rest = decoder.decode(data, final=not data).encode()
            except UnicodeError as error:
                byte = content.position - len(data) + getattr(error, "start", 0) + 1
                raise Corruption(
                    f"{content.name} is not in {encoding}, near byte {byte:,}; give the option "
                    '"encoding" the one that it was saved in'
                ) from None
            if not data:
                break
        data, rest = rest[:size], rest[size:]
        return data

    return content.through(read)
