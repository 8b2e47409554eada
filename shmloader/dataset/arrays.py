"""Lists `Arrays` as one file, whose parts are .npy files, mapped files and a segment.

What lies only in this process's memory is copied into the segment. Workers open that as a file, by
its descriptor's path in /proc, so it has no name that could outlive the process. Clients of equal
values share one, and it is freed when the last of them is closed.
"""

import hashlib
import json
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shmloader.cache.keys import joined_stamp
from shmloader.errors import DataError, MemoryBudgetError, ServiceError, SpecError
from shmloader.protocol import requests
from shmloader.protocol.recipe import File, ReadAs
from shmloader.spec import Arrays
from shmloader.system.limits import allowed_memory_bytes
from shmloader.system.memory import create_segment
from shmloader.text import is_url, shown, size_text

from .step import Context

#: The file's name, on which a split depends.
_NAME = b"Arrays"
_ALIGNMENT = 64
_STEP_BYTES = 16 << 20
#: A table is encoded in slices, whose length follows from so many rows. Part of the stored order.
_FIRST_ROWS = 256


class _Segment:
    def __init__(self, content: str, size: int, write: Callable[[IO[bytes]], None]) -> None:
        if size > allowed_memory_bytes() // 2:
            raise MemoryBudgetError(
                f"The source has {size_text(size)} in memory, and there is no room for the copy "
                "that workers read; save it with numpy.save or as Parquet, and give the files"
            )
        self.content, self.fd = content, create_segment("arrays", 0)
        weakref.finalize(self, os.close, self.fd).atexit = False
        with open(self.fd, "wb", closefd=False) as file:
            write(file)


_segments = weakref.WeakValueDictionary[str, _Segment]()


def list_arrays(context: Context, arrays: Arrays) -> requests.Listing:
    if isinstance(arrays.arrays, dict):
        paths, columns, segment = _share_arrays(arrays.arrays)
        format, options = "npy", {"columns": columns}
    else:
        paths, format, options, segment = [], "arrow", {}, _share_table(arrays.arrays)
    if segment is not None:
        context.store.held_until_release.append(segment)
        paths = [*paths, f"/proc/{os.readlink('/proc/self')}/fd/{segment.fd}"]
    files: list[File | None] = context.workers.ask(
        requests.LookUp(context.storage),
        [(f"the look-up of {shown(path)}", [os.fsencode(path)]) for path in paths],
        File | None,
        remember=False,
    )
    if segment and not (files[-1] and files[-1].stamp.endswith(f"#{os.fstat(segment.fd).st_ino}")):
        raise ServiceError(
            "The workers cannot see this process, and so not its arrays. Run both in one PID "
            "namespace, as with docker's --pid=container:NAME; or give .npy files",
            code="refused",
        )
    if None in files:
        raise SpecError(
            f"{shown(paths[files.index(None)])} is no file; give Arrays one .npy file for a column",
            code="no_files",
        )
    parts, content = tuple(filter(None, files)), segment.content if segment else ""
    stamp = joined_stamp(parts[:-1] if segment else parts, content)
    read_as = ReadAs(format, json.dumps(options), parts, content)
    file = File(_NAME, sum(part.size for part in parts), stamp, read_as=read_as)
    return requests.Listing([file], [0], {})


def _shared(content: str, size: int, write: Callable[[IO[bytes]], None]) -> _Segment:
    return _segments.get(content) or _segments.setdefault(content, _Segment(content, size, write))


def _share_arrays(arrays: dict[str, Any]) -> tuple[list[str], list[Any], _Segment | None]:
    """The files; each column as `workers/formats/npy.py` takes it; and the last part, if any."""
    from shmloader.capture.contents import MemoryMaps

    maps, paths, columns = MemoryMaps(), list[str](), list[Any]()
    copied, size, hasher = dict[int, NDArray[Any]](), 0, hashlib.sha256()
    for name, array in arrays.items():
        if isinstance(array, str):
            columns.append((name, len(paths), 0, ""))
            paths.append(array if is_url(array) else os.path.abspath(os.path.expanduser(array)))
        elif (mapped := array.flags.c_contiguous and maps.of_array(array)) and not mapped[
            0
        ].path.startswith(b"/dev/shm/"):
            columns.append((name, len(paths), mapped[1], _header(array)))
            paths.append(os.fsdecode(mapped[0].path))
        else:
            columns.append((name, -1, size, _header(array)))
            # An array with no rows takes room too, so that each has an offset of its own.
            copied[size], size = array, size + (array.nbytes // _ALIGNMENT + 1) * _ALIGNMENT
            hasher.update(json.dumps(columns[-1]).encode())
            for step in _steps(array):
                hasher.update(step)

    def write(file: IO[bytes]) -> None:
        file.truncate(size)
        for offset, array in copied.items():
            file.seek(offset)
            file.writelines(_steps(array))

    return paths, columns, _shared(hasher.hexdigest(), size, write) if copied else None


def _header(array: NDArray[Any]) -> str:
    with warnings.catch_warnings(action="ignore"):  # Of a dtype's metadata, which is not kept.
        described = np.lib.format.header_data_from_array_1_0(array) | {"fortran_order": False}
    text = ascii(described).encode()
    return (np.lib.format.magic(2, 0) + len(text).to_bytes(4, "little") + text).decode("latin-1")


def _steps(array: NDArray[Any]) -> Iterator[memoryview]:
    """Its bytes in C order, with no copy of the whole."""
    rows = max(_STEP_BYTES * len(array) // max(array.nbytes, 1), 1)
    for start in range(0, len(array) if array.nbytes else 0, rows):
        yield np.ascontiguousarray(array[start : start + rows]).reshape(-1).view(np.uint8).data


def _share_table(table: Any) -> _Segment:
    """As an Arrow file whose digest and row groups follow from the values, not from the chunks."""
    import pyarrow as pa

    from shmloader.workers.steps.shards import plain_batches

    def slices() -> Iterator[tuple[Any, list[Any], bytes]]:
        first = plain_batches(table.slice(0, _FIRST_ROWS))[1]
        rows = max(_STEP_BYTES * _FIRST_ROWS // max(sum(each.nbytes for each in first), 1), 1)
        for start in range(0, max(len(table), 1), rows):
            yield plain_batches(table.slice(start, rows))

    def write(file: IO[bytes]) -> None:
        with pa.ipc.new_file(file, schema) as writer:
            for _, batches, _ in slices():
                for batch in batches:
                    writer.write_batch(batch)

    hasher, size = hashlib.sha256(), 0
    try:
        for schema, batches, digest in slices():  # noqa: B007 (`write` needs the schema.)
            hasher.update(digest)
            size += sum(batch.nbytes for batch in batches)
    except pa.ArrowException as error:
        raise DataError(f"The table cannot be read ({error}); cast or drop that column") from None
    return _shared(hasher.hexdigest(), size, write)
