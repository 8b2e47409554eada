"""Identifies what a function uses beside the user's code: files, memory maps and libraries.

A file is identified by its `fingerprint`, and a library by `release_of`. An array that is mapped
from a file is sent to workers as that file's path (`MemoryMaps`). The pickles of some libraries'
objects hold addresses, spare bytes or traces of use, so `contents_of` gives what to hash instead.
"""

import bisect
import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import mmap
import os
import stat
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shmloader.errors import SpecError
from shmloader.names import VERSION
from shmloader.protocol.digests import short_digest
from shmloader.system.memory import MAP_NORESERVE
from shmloader.system.tracing import signature_of
from shmloader.text import shown

from .bytecode import namespace_of

#: A larger file counts by its size and times, as a source's files do.
MOST_HASHED_BYTES = 256 << 20
# Some file systems keep times in whole seconds, so a newer file may change again unseen.
_SETTLED_NS = 2 * 10**9
# What a tiktoken encoding computes from its other attributes.
_TIKTOKEN_DERIVED = ("_core_bpe", "special_tokens_set")
# What Albumentations notes of its last call.
_ALBUMENTATIONS_LAST_CALL = ("params", "_images_was_list", "_masks_was_list")


def fingerprint(path: bytes) -> Any:
    """A plain value that changes with a file's content, or with the names in a folder."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return sorted(name for name in os.listdir(path) if name != b"__pycache__")
        if not stat.S_ISREG(status.st_mode):
            return stat.S_IFMT(status.st_mode)
        if status.st_size > MOST_HASHED_BYTES:
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
            return _hash(path)
        return _settled_hash(path, signature_of(path))
    except OSError as error:
        return f"error {error.errno}"


def _hash(path: bytes) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@functools.lru_cache(maxsize=1 << 15)
def _settled_hash(path: bytes, signature: object) -> bytes:
    return _hash(path)


@dataclass(frozen=True)
class MappedFile:
    """Unpickles as a map of the whole file. Writes to that map stay in their process."""

    path: bytes
    size: int
    mtime_ns: int
    is_writable: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _map, (self.path, self.size, self.mtime_ns, self.is_writable)


class _Region(NamedTuple):
    start: int
    stop: int
    offset: int
    file: MappedFile


class MemoryMaps:
    """This process's memory maps of files, leaving out those with privately written pages."""

    def find(self, start: int, stop: int) -> tuple[MappedFile, int] | None:
        """The file and the offset in it of the bytes at these addresses."""
        at = bisect.bisect(self._regions, start, key=lambda region: region.start) - 1
        if at < 0 or not start < stop <= (region := self._regions[at]).stop:
            return None
        return region.file, region.offset + start - region.start

    def of_array(self, array: Any) -> tuple[MappedFile, int] | None:
        """The file and the offset of the array's first item."""
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if owner.flags.owndata or array.dtype.hasobject:
            return None
        start, stop = np.lib.array_utils.byte_bounds(array)
        found = self.find(start, stop)
        return found and (found[0], found[1] + array.ctypes.data - start)

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        """How to pickle a value that lies in a mapped file without its bytes."""
        kind = type(value)
        if kind in (np.ndarray, np.memmap) and (found := self.of_array(value)):
            return _array, (kind, *found, value.shape, value.dtype, value.strides)
        if kind is mmap.mmap and (found := self.of_array(np.frombuffer(value, np.uint8))):
            file, offset = found
            return _map_range, (file.path, file.size, file.mtime_ns, offset, len(value))
        if kind is getattr(sys.modules.get("pyarrow"), "Buffer", None):
            found = self.find(value.address, value.address + value.size)
            return found and (_arrow_buffer, (*found, value.size))
        if kind.__module__ == "torch" and kind.__name__ == "Tensor":
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot show every tensor.
                if self.of_array(array := value.numpy()):
                    return _tensor, (array,)
        return None

    @functools.cached_property
    def _regions(self) -> list[_Region]:
        regions: list[_Region] = []
        files: dict[MappedFile, MappedFile] = {}  # One object each, which a pickle then maps once.
        header: list[bytes] = []
        with open("/proc/self/smaps", "rb") as lines:
            for line in lines:
                if not line[:1].isupper():
                    header = line.rstrip(b"\n").split(maxsplit=5)
                # Anonymous pages of a file's map are those that were copied on write.
                elif line.split()[:2] == [b"Anonymous:", b"0"] and (file := _file_of(header)):
                    start, stop = (int(address, 16) for address in header[0].split(b"-"))
                    file, offset = files.setdefault(file, file), int(header[2], 16)
                    regions.append(_Region(start, stop, offset, file))
        return regions


def _file_of(header: list[bytes]) -> MappedFile | None:
    """The file of an entry in `smaps`. A deleted one's path ends in "(deleted)", and gives None."""
    if len(header) == 6 and header[5].startswith(b"/"):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.stat(header[5])).st_mode):
                return MappedFile(header[5], status.st_size, status.st_mtime_ns, b"w" in header[1])
    return None


def _opened(path: bytes, size: int, mtime_ns: int) -> Any:
    status = os.stat(path)
    if (status.st_size, status.st_mtime_ns) != (size, mtime_ns):
        raise SpecError(
            f"{shown(os.fsdecode(path))}, which the function has mapped, changed after the client "
            "was made; make a new client"
        )
    return open(path, "rb")


def _map(path: bytes, size: int, mtime_ns: int, is_writable: bool) -> mmap.mmap:
    with _opened(path, size, mtime_ns) as file:
        if is_writable:
            return mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | MAP_NORESERVE)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _array(kind: Any, whole: mmap.mmap, offset: int, shape: Any, dtype: Any, strides: Any) -> Any:
    return np.ndarray(shape, dtype, whole, offset, strides).view(kind)


def _map_range(path: bytes, size: int, mtime_ns: int, offset: int, length: int) -> mmap.mmap:
    with _opened(path, size, mtime_ns) as file:
        return mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)


def _arrow_buffer(whole: mmap.mmap, offset: int, size: int) -> Any:
    import pyarrow as pa

    return pa.py_buffer(whole).slice(offset, size)


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)


@functools.lru_cache(maxsize=1024)
def release_of(package: str) -> str:
    """A digest of a top-level package's installed version, found without importing the package."""
    if package in sys.stdlib_module_names:
        return ""
    if package == "shmloader":
        return VERSION
    found = _records(package, [package]) or _records(package, _distributions().get(package, []))
    return short_digest(found or _files(package))


_distributions = functools.cache(importlib.metadata.packages_distributions)


def _records(package: str, distributions: list[str]) -> list[bytes]:
    """Versions and file hashes, since a user's own package often changes under one version."""
    found = []
    for name in sorted(set(distributions)):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed = importlib.metadata.distribution(name)
            lines = sorted((installed.read_text("RECORD") or "").splitlines())
            found += [
                installed.version,
                *(x for x in lines if x.startswith(package) and ".py," in x),
            ]
    return [text.encode() for text in found]


def _files(package: str) -> list[bytes]:
    """The code of a package that no installer has recorded, such as an extension built in place."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    files = {Path(spec.origin)} if spec.has_location and spec.origin else set()
    for folder in spec.submodule_search_locations or ():
        files.update(*(Path(folder).rglob(pattern) for pattern in ("*.py", "*.so")))
    return [short_digest([file.read_bytes()]).encode() for file in sorted(files) if file.is_file()]


def contents_of(value: Any, maps: MemoryMaps, *, backends_are_used: bool) -> tuple[Any, ...] | None:
    """All that decides what a library's object does, or None if its pickled state says that."""
    kind = type(value)
    if kind in (np.ndarray, np.memmap):
        # Writing through a map does not always change the file's times.
        mapped = value.nbytes > MOST_HASHED_BYTES and maps.of_array(value)
        if mapped and not mapped[0].is_writable:
            file, offset = mapped
            return repr(value.dtype), value.shape, value.strides, offset, fingerprint(file.path)
        if value.dtype.hasobject or value.dtype.names or value.dtype.kind == "T":
            return repr(value.dtype), value.shape, value.tolist()
        return repr(value.dtype), value.shape, np.ascontiguousarray(value).ravel().view("u1").data
    if kind is mmap.mmap:
        return (np.frombuffer(value, np.uint8),)
    bases = {f"{str(b.__module__).partition('.')[0]}.{b.__name__}" for b in kind.__mro__}
    if bases & {"pyarrow.Array", "pyarrow.ChunkedArray", "pyarrow.RecordBatch", "pyarrow.Table"}:
        return (_arrow_bytes(value),)
    if "torch.Tensor" in bases:
        flat = value.detach().cpu().resolve_conj().contiguous().reshape(-1)
        data = flat.view(sys.modules["torch"].uint8).numpy()
        return str(value.dtype), tuple(value.shape), data, vars(value)
    if "tokenizers.Tokenizer" in bases:
        return _backend(value), getattr(value, "encode_special_tokens", None), namespace_of(value)
    if bases & {"albumentations.BasicTransform", "albumentations.BaseCompose"}:
        own = {
            name: part
            for name, part in vars(value).items()
            if name not in _ALBUMENTATIONS_LAST_CALL
        }
        # It is filled from a set, in an order that differs between processes.
        own["_key2func"] = sorted(own.get("_key2func", {}).items())
        return (own,)
    if "tiktoken.Encoding" in bases:
        # A registered one is pickled as its name alone.
        return tuple(item for item in vars(value).items() if item[0] not in _TIKTOKEN_DERIVED)
    if "transformers.PreTrainedTokenizerBase" in bases and "_tokenizer" in vars(value):
        state: dict[str, Any] = {**vars(value), "deprecation_warnings": None}
        state["init_kwargs"] = sorted(state.get("init_kwargs", {}).items())
        if not backends_are_used:
            # Every call sets these from its own arguments, and leaves them set.
            state["_tokenizer"] = _backend(value._tokenizer, truncation=None, padding=None)
        return release_of("tokenizers"), sorted(state.items())
    return None


def describe_opaque(value: Any) -> str:
    """What can be seen of an object that cannot be pickled, beside its type."""
    with contextlib.suppress(Exception):
        if isinstance(value, io.IOBase):
            return os.readlink(f"/proc/self/fd/{value.fileno()}")
        if type(value).__module__ == "sqlite3":
            return repr(value.execute("PRAGMA database_list").fetchall())
        if isinstance(file := getattr(value, "filename", None), str):  # As in h5py and zipfile.
            return file
    return ""


def _backend(tokenizer: Any, **instead: None) -> str:
    return json.dumps(json.loads(tokenizer.to_str()) | instead, sort_keys=True)


def _arrow_bytes(value: Any) -> bytes:
    import pyarrow as pa

    table = pa.table(value if hasattr(value, "schema") else {"": value}).combine_chunks()
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
