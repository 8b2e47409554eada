"""Opens a file as what its content says it is, or says what else it is."""

import os
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from shmloader.errors import DataError, ShmloaderError
from shmloader.ipc.queries import NotData
from shmloader.ipc.recipe import File
from shmloader.text import printable, redact

from . import arrow, parquet
from .shard import TAIL_BYTES, Shard
from .storage import Corruption, Handle, open_file

_CACHE_BYTES = 32 << 20
_HEAD_BYTES = 512
_DATA_NAME = re.compile(
    r".*\.(parquet|parq|pq|pqt|arrow|arrows|arrow_file|stream|ipc|feather|fea)|\d+_\d+[^.]*"
    r"|(part|data)[-_][^.]*",
    re.IGNORECASE,
)
_OTHER_FORMATS = {
    b"ORC": "an ORC file",
    b"Obj\x01": "an Avro file",
    b"\x1f\x8b": "a gzip archive",
    b"PK\x03\x04": "a zip archive",
    b"\x93NUMPY": "a NumPy file",
    b"\x89HDF": "an HDF5 file",
    b"SQLite format": "an SQLite database",
}

_shards: OrderedDict[tuple[bytes, File, str], Shard] = OrderedDict()
_cached_bytes = 0


@contextmanager
def reading(handle: Handle, where: Callable[[], str] = str) -> Iterator[None]:
    """Turn whatever reading a file raises into a `DataError` that says where.

    It is a `Corruption` only if the file is unchanged and every read succeeded.
    """
    try:
        yield
    except Exception as error:
        if handle.failure is not None:
            raise handle.failure from None
        handle.verify()
        place = handle.name + where()
        cause = printable(str(error).strip().rstrip(".").replace("\n", " "))
        if "ncrypt" in cause or "ecrypt" in cause:
            raise DataError(f"{place} is encrypted; write a decrypted copy ({cause})") from None
        if isinstance(error, MemoryError | pa.ArrowNotImplementedError | pa.ArrowCapacityError) or (
            isinstance(error, ShmloaderError) and not isinstance(error, Corruption)
        ):
            raise DataError(f"{place} cannot be read: {cause or 'out of memory'}") from None
        raise Corruption(f"{place} is corrupt: {cause}") from None


def identify(handle: Handle, file: File) -> Shard | NotData:
    with reading(handle):
        tail = bytes(handle.read(max(0, handle.size - TAIL_BYTES), min(handle.size, TAIL_BYTES)))
        if tail.endswith((parquet.MAGIC, parquet.ENCRYPTED_MAGIC)):
            return parquet.ParquetShard(handle, tail)
        head = tail if len(tail) == handle.size else bytes(handle.read(0, _HEAD_BYTES))
        if head.startswith((parquet.MAGIC, parquet.ENCRYPTED_MAGIC)):
            return parquet.ParquetShard(handle, tail)
        if head.startswith(arrow.FILE_MAGIC):
            return arrow.ArrowShard(handle, tail, is_file=True)
        if head.startswith(arrow.FEATHER_V1_MAGIC):
            return arrow.FeatherV1Shard(handle, tail)
        if head.startswith(arrow.CONTINUATION):
            return arrow.ArrowShard(handle, tail, is_file=False)
        # Before Arrow 0.15, a stream began with the bare length of its schema.
        if 0 < int.from_bytes(head[:4], "little") < min(handle.size, 1 << 24):
            try:
                return arrow.ArrowShard(handle, tail, is_file=False)
            except Corruption:
                pass
    return _describe(handle.name, os.fsdecode(file.path), head[:_HEAD_BYTES])


def open_indexed(file: File, digest: bytes, etag: str, storage: bytes) -> tuple[Handle, Shard]:
    """Open a file that must still be as it was indexed. The caller closes the handle."""
    handle = open_file(file, storage)
    try:
        if handle.etag != etag:
            raise handle.changed()
        key = (storage, file, handle.identity)
        shard = _shards.get(key)
        if shard is None:
            try:
                found = identify(handle, file)
            except Corruption:
                raise handle.changed() from None
            if isinstance(found, NotData):
                raise handle.changed()
            shard = found
        if shard.digest != digest:
            raise handle.changed()
    except BaseException:
        handle.close()
        raise
    return handle, shard


def remember(file: File, storage: bytes, handle: Handle, shard: Shard) -> None:
    """Keep a file's metadata for its next row group. For the worker's main thread only."""
    global _cached_bytes
    key = (storage, file, handle.identity)
    if key not in _shards:
        _shards[key] = shard
        _cached_bytes += shard.cost_bytes
    _shards.move_to_end(key)
    while _cached_bytes > _CACHE_BYTES and len(_shards) > 1:
        _cached_bytes -= _shards.popitem(last=False)[1].cost_bytes


def _describe(shown_name: str, path: str, head: bytes) -> NotData:
    name = redact(path).rpartition("/")[2]
    suffix = os.path.splitext(name)[1].lower()
    named_like_data = bool(_DATA_NAME.fullmatch(name))
    first_line = head.removeprefix(b"\xef\xbb\xbf").lstrip().partition(b"\n")[0]
    kind = next((kind for magic, kind in _OTHER_FORMATS.items() if head.startswith(magic)), "")
    stray = bool(kind) or suffix in (".csv", ".tsv", ".jsonl", ".ndjson")
    remedy = "convert it to Parquet"
    if not head:
        kind, remedy = "empty (0 bytes)", "write it again, or remove it"
    elif head.startswith(b"version https://git-lfs"):
        kind, remedy = "a Git LFS pointer", "run `git lfs pull` to get the data"
    elif kind:
        pass
    elif first_line.startswith((b"{", b"[")):
        kind = "JSON text"
    elif first_line.startswith(b"<"):
        kind, remedy = "an HTML or XML page", "download the file itself"
    elif suffix in (".csv", ".tsv") or (b"\0" not in head and re.search(rb"[,;\t]", first_line)):
        kind = "a CSV file"
        remedy = "convert it, as with pyarrow.parquet.write_table(pyarrow.csv.read_csv(...), ...)"
    else:
        kind, remedy = "of no known format", "replace it, or remove it"
    return NotData(
        f"{shown_name} is {kind}, not Parquet or Arrow; {remedy}", named_like_data, stray
    )
