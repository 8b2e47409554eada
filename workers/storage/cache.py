"""The cache: work that is done once, and kept in the store."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from shmloader.cache.folder import Folder
from shmloader.errors import LostEntryError, StoreError, TransformError
from shmloader.protocol.recipe import File, StoreSettings

from .. import monitor
from ..native.kernels import Bytes
from .entries import Claim, Entry, lost
from .handle import Handle, name_of

# MERGED:
# Makes missing entries together with other processes, so that each is made about once.


_PAUSE_SECONDS = 0.01
_LONGEST_WAIT_SECONDS = 120.0


_T = TypeVar("_T")


class Made(NamedTuple):
    content: bytes | Bytes | list[Bytes] | None
    note: bytes = b""
    value: Any = None


class Cache:
    def __init__(self, settings: StoreSettings, *, is_local: bool = False) -> None:
        self._folder = Folder(settings)

    def get(self, key: bytes, read: Callable[[Entry], Any] = Entry.content) -> Any:
        with contextlib.suppress(LostEntryError), Entry(self._folder.entry(key)) as entry:
            return read(entry)
        return None

    def put(self, key: bytes, made: Made) -> None:
        claim = Claim.take(self._folder, key, insists=True)
        if claim and made.content is not None:
            with claim:
                claim.write(made.content, made.note)

    def get_or_make(
        self, key: bytes, make: Callable[[], Made], read: Callable[[Entry], Any] = Entry.content
    ) -> Any:
        return self.get_or_make_all([key], lambda _: [make()], lambda _, entry: read(entry))[0]

    def get_or_make_all(
        self,
        keys: Sequence[bytes],
        make: Callable[[list[int]], Iterable[Made]],
        read: Callable[[int, Entry], _T | None],
        *,
        at_once: int = 1,
        waits: bool = True,
    ) -> list[_T | None]:
        values: list[_T | None] = [None] * len(keys)

        def is_done(index: int) -> bool:
            values[index] = self.get(keys[index], lambda entry: read(index, entry))
            return values[index] is not None

        def make_all(claims: dict[int, Claim]) -> None:
            for index, made in zip(claims, make(list(claims)), strict=True):
                if made.content is not None:
                    claims[index].write(made.content, made.note)
                values[index] = made.value
                if made.value is None and not is_done(index):
                    raise lost(self._folder.entry(keys[index]))

        share(self._folder, keys, is_done, make_all, at_once=at_once, waits=waits)
        return values


def share(
    folder: Folder,
    names: Sequence[bytes],
    is_done: Callable[[int], bool],
    make: Callable[[dict[int, Claim]], None],
    *,
    at_once: int = 1,
    waits: bool = True,
) -> None:
    """Call `make` with claims, by place in `names`, on up to `at_once` entries that are not done.

    Those that another process has claimed are left to it, and with `waits` waited for. If none
    appears for half of `timeout`, that process may have been stopped, and they are made here.
    """
    todo, patience = (
        list(range(len(names))),
        min(monitor.timeout_seconds() / 2, _LONGEST_WAIT_SECONDS),
    )
    moved_at = time.monotonic()
    while todo:
        insists, taken = time.monotonic() - moved_at > patience, []
        for start in range(0, len(todo), at_once):
            with contextlib.ExitStack() as stack:
                claims = {}
                for place in todo[start : start + at_once]:
                    if is_done(place):
                        continue
                    if (claim := Claim.take(folder, names[place], insists=insists)) is None:
                        taken.append(place)
                    # Its maker may have finished between the look and the claim.
                    elif stack.enter_context(claim) and not is_done(place):
                        claims[place] = claim
                if claims:
                    make(claims)
            monitor.still_working()
        if not waits:
            return
        if len(taken) < len(todo):
            moved_at = time.monotonic()
        else:
            time.sleep(_PAUSE_SECONDS)
        todo = taken


# MERGED:
# Arrow files that were made from a source's file, and are kept in the store.


class StoredHandle(Handle):
    """The file's stamp is the digest of its rows, which the entry's note must match."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._entry = Entry(os.fsdecode(file.entry))
        self.identity = str(self._entry.status.st_mtime_ns)
        if (self._entry.note.hex(), self._entry.size) != (file.stamp, file.size):
            self.close()
            raise other_rows(name_of(file))

    def close(self) -> None:
        self._entry.close()

    def _read(self, offset: int, size: int) -> Any:
        try:
            return self._entry.read(offset, size).data
        except StoreError as error:
            self.failure = error
            raise


def other_rows(place: str) -> TransformError:
    return TransformError(
        f"prepare gave other rows for {place} than it did before. Make its result depend on its "
        "table alone; if you have changed it, give it a new key, or empty the store with "
        "`shmloader store --prune 0` and start afresh"
    )
