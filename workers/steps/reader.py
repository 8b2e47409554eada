"""Converts files with the `reader` of a `Source`, which is loaded and traced as `prepare` is."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import pyarrow as pa

from shmloader.cache.keys import key_of
from shmloader.errors import DataError, StoreError, TransformError
from shmloader.protocol.steps import SHARD_BYTES, Convert, InputRange
from shmloader.text import printable, redact

from .. import monitor
from ..formats.converter import Converter, Part, Parts, in_shards
from ..storage.files import open_file
from ..storage.handle import Corruption, Handle
from .inputs import library_work
from .usercode import TracedFunction, as_table, traceback_of

_BUFFER_BYTES = 128 << 10


class _UntracedFile(io.FileIO):
    """The file is in the key already, so its bytes must not count as another input."""

    def readinto(self, buffer: Any) -> Any:
        monitor.still_working()
        with library_work():
            return super().readinto(buffer)

    def readall(self) -> bytes:
        with library_work():
            return super().readall()


def _parts(input_range: InputRange, request: Convert) -> Parts:
    assert request.code is not None
    function = TracedFunction(request.code, "reader", is_traced=request.is_traced)
    path = os.fsdecode(input_range.file.path)
    with contextlib.ExitStack() as stack:
        handle = stack.enter_context(
            contextlib.closing(open_file(input_range.file, request.storage))
        )
        stack.callback(handle.verify)  # Also after a fault, which a writer may have caused.
        local = stack.enter_context(_on_disk(handle, path, request))
        shards: Any = None

        def next_shard(reader: Callable[[IO[bytes]], Any]) -> Any:
            nonlocal shards
            if not number:  # The first call may be made twice; see `Function.call`.
                raw = _UntracedFile(local.fileno(), closefd=False)
                raw.name = redact(path)
                raw.seek(0)
                shards = in_shards(_tables(reader, io.BufferedReader(raw, _BUFFER_BYTES)))
                stack.callback(shards.close)
            return next(shards, None)

        number = 0
        while True:
            # The seed leaves out the folder, so that moving the data does not change what is drawn.
            seed = key_of(os.fsencode(redact(path).rpartition("/")[2]), handle.size, number)
            with function.recording():
                try:
                    table = function.call(seed, next_shard)
                except BaseException as error:
                    raise _failure(error, handle.name) from None
            if table is None:
                return
            monitor.still_working()
            yield Part(table)
            number += 1


@contextlib.contextmanager
def _on_disk(handle: Handle, path: str, request: Convert) -> Iterator[IO[bytes]]:
    """A remote file is downloaded first, since libraries seek, map and ask for a descriptor."""
    if not handle.is_remote:
        with open(path, "rb", buffering=0) as file:
            yield file
        return
    handle.fetch([(0, handle.size)])
    with contextlib.ExitStack() as stack:
        try:
            copy = stack.enter_context(tempfile.TemporaryFile(dir=request.store.folder or None))
            for start in range(0, handle.size, SHARD_BYTES):
                monitor.still_working()
                copy.write(handle.read(start, min(SHARD_BYTES, handle.size - start)))
            copy.flush()
        except OSError as error:
            raise StoreError(
                f"{handle.name} cannot be downloaded to the store for its reader "
                f"({error.strerror}); give the client another store"
            ) from None
        yield copy


class _NoTable(Exception):
    pass


def _tables(reader: Callable[[IO[bytes]], Any], file: IO[bytes]) -> Iterator[Any]:
    """A reader may also return its one table."""
    result = reader(file)
    is_table = isinstance(result, Mapping) or hasattr(result, "__arrow_c_stream__")
    is_one = result is None or (is_table and not isinstance(result, pa.RecordBatchReader))
    for each in [result] if is_one else result:
        try:
            table = as_table(each, keeps_objects=False)
        except Exception as error:
            raise _NoTable(f"{type(error).__name__}: {error}") from None
        yield table


def _failure(error: BaseException, name: str) -> Exception:
    """Only what says that the bytes are bad may be masked, and not a bug or a passing fault."""
    if isinstance(error, _NoTable):
        return TransformError(
            f"What the reader gave for {name} is no table ({error}); yield pyarrow.Tables, or "
            "dicts of columns of one length"
        )
    if isinstance(error, ValueError | EOFError | DataError):
        cause = printable(f"{type(error).__name__}: {error}")[:1000]
        return Corruption(f"{name} is refused by its reader, which raised {cause}")
    return TransformError(
        f"The reader raised {type(error).__name__} on {name}; fix it, or if the file is damaged, "
        f"have it raise ValueError.\n{traceback_of(error)}",
        code="function_raised",
    )


READER = Converter(_parts)
