"""The cache: work that is done once, by whichever process needs it first, and kept in the store.

`Cache.get_or_make` is the only code that locks, waits, or makes a damaged entry again:

1. It opens the key's entry, and lets the caller read it. A missing or damaged entry is a miss.
2. On a miss it takes the key's *claim*, a locked file beside the entry, and looks once more.
3. It has the caller make the content, and writes that under a temporary name, which it renames.

While another process has the claim, it waits, but not for ever. A claim only saves work: nothing
goes wrong if two processes make one entry, since both write the same bytes.

If the store has a bucket, this host's folder is a tier in front of it. A miss is looked up there
before it is made, and what is made is uploaded. Rows are downloaded only when they are read.
"""

import contextlib
import copy
import errno
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast, overload

from shmloader.cache.folder import DRAFT, Folder, is_at, located, lock, remove
from shmloader.cache.store import with_repair
from shmloader.errors import LostEntryError, StoreError, TransformError
from shmloader.protocol.recipe import File, StoreSettings

from .. import monitor
from .entries import Content, Entry, lost, write_entry
from .handle import Handle, name_of
from .service import in_parallel

if TYPE_CHECKING:
    from .bucket import Bucket, BucketEntry

_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.01, 0.25
_LONGEST_WAIT_SECONDS = 120.0

_T = TypeVar("_T")


class Made(NamedTuple):
    """What a maker gives.

    Attributes:
        content: The entry's content, or None to store nothing.
        note: Up to 16 bytes that are kept beside the content, such as its digest.
        value: What the caller gets. With None, the new entry is read as any other is.
        mappable: Whether the entry will be mapped into memory.
    """

    content: Content | None
    note: bytes = b""
    value: Any = None
    mappable: bool = False


class Cache:
    """A `read` gets an open entry, and gives what the caller wants of it, or None for a miss.

    The entries of a cache that `is_local` stay on this host, if the task that wants them does.
    """

    def __init__(self, settings: StoreSettings, *, is_local: bool = False) -> None:
        self.folder = Folder(settings)
        self._bucket: Bucket | None = None
        if settings.bucket is not None and not (is_local and settings.folder):
            from .bucket import bucket_for

            self._bucket = bucket_for(settings.bucket)
        self._needs_bucket = settings.bucket is not None and settings.bucket.is_required

    @overload
    def get(self, key: bytes) -> bytes | None: ...
    @overload
    def get(self, key: bytes, read: Callable[[Entry], _T | None]) -> _T | None: ...
    def get(self, key: bytes, read: Callable[[Entry], Any] = Entry.content) -> Any:
        return self._get(key, read, *self._in_bucket([key]))

    def put(self, key: bytes, made: Made) -> None:
        """Only for a maker that has several entries: write one of them, with no claim."""
        if self._put_local(key, made) and self._bucket is not None:
            self._bucket.start_upload(key, self.folder.entry(key))

    def get_or_make(
        self, key: bytes, make: Callable[[], Made], read: Callable[[Entry], _T | None]
    ) -> _T:
        (value,) = self.get_or_make_all([key], lambda _: [make()], lambda _, entry: read(entry))
        return cast(_T, value)

    def get_or_make_all(
        self,
        keys: Sequence[bytes],
        make: Callable[[list[int]], Iterable[Made]],
        read: Callable[[int, Entry], _T | None],
        *,
        at_once: int = 1,
        waits: bool = True,
    ) -> list[_T | None]:
        """Each key's value. `make` gets up to `at_once` indexes into `keys`, and `read` one.

        Unless the call `waits`, the value of an entry that another process is making is None.
        """
        lookup = _Lookup(self, keys, make, read)
        with_repair(
            lambda: lookup.complete(at_once, waits=waits),
            concerns=lambda entry: bytes.fromhex(entry) in keys,
        )
        return lookup.values

    def open(self, key: bytes) -> Entry:
        """An entry in this host's folder, which is downloaded if need be. Or `LostEntryError`."""
        path, bucket = self.folder.entry(key), self._bucket

        def download() -> Made:
            if bucket is None or (shared := bucket.open(key, is_read=True)) is None:
                return Made(None, value=False)
            return Made(shared.read(0, shared.size), shared.note)

        with contextlib.suppress(LostEntryError):
            return Entry(path)
        if bucket is None:
            self.folder.refresh(key)
        else:
            # Under a claim, so that this host's processes download it once.
            local = copy.copy(self)
            local._bucket = None
            local.get_or_make(key, download, lambda entry: True)
        return Entry(path)

    def _in_bucket(self, keys: Sequence[bytes]) -> "Sequence[BucketEntry | None]":
        return [None] * len(keys) if self._bucket is None else in_parallel(self._bucket.open, keys)

    def _get(
        self, key: bytes, read: Callable[[Entry], _T | None], shared: "BucketEntry | None"
    ) -> _T | None:
        """From the folder, or else from the `shared` entry. Whichever lacks it then gets a copy."""
        if (value := self._get_local(key, read)) is not None:
            try:
                if self._bucket is not None and shared is None:
                    self._bucket.start_upload(key, self.folder.entry(key))
                    self._bucket.finish_uploads()
            except StoreError:
                if self._needs_bucket:  # Otherwise it may well be for reading only.
                    raise
        elif shared is not None:
            with contextlib.suppress(LostEntryError), shared:
                if (value := read(shared)) is not None:
                    self._put_local(key, Made(shared.downloaded, shared.note))
        return value

    def _get_local(self, key: bytes, read: Callable[[Entry], _T | None]) -> _T | None:
        with contextlib.suppress(LostEntryError), Entry(self.folder.entry(key)) as entry:
            return read(entry)
        return None

    def _put_local(self, key: bytes, made: Made) -> bool:
        if made.content is not None:
            write_entry(self.folder, key, made.content, made.note, mappable=made.mappable)
        return made.content is not None


class _Lookup(Generic[_T]):
    """One call of `get_or_make_all`, with the values that it has so far."""

    def __init__(
        self,
        cache: Cache,
        keys: Sequence[bytes],
        make: Callable[[list[int]], Iterable[Made]],
        read: Callable[[int, Entry], _T | None],
    ) -> None:
        self.values: list[_T | None] = [None] * len(keys)
        self._cache, self._keys, self._make, self._read = cache, keys, make, read
        self._sought: set[int] = set()  # In the bucket, which is asked once for each.
        self._patience = min(monitor.timeout_seconds() / 2, _LONGEST_WAIT_SECONDS)

    def complete(self, at_once: int, *, waits: bool) -> None:
        """If no entry appears for long, their makers may be stopped, and claims are ignored."""
        missing, progressed_at = self._missing(), time.monotonic()
        while missing:
            waited = time.monotonic() - progressed_at
            for start in range(0, len(missing), at_once):
                self._try(missing[start : start + at_once], ignores_claims=waited > self._patience)
                monitor.still_working()
            if not waits:
                return
            before, missing = missing, self._missing()
            if len(missing) < len(before):
                progressed_at = time.monotonic()
            else:
                time.sleep(min(_LEAST_PAUSE_SECONDS + waited / 20, _MOST_PAUSE_SECONDS))

    def _missing(self) -> list[int]:
        return [index for index, value in enumerate(self.values) if value is None]

    def _try(self, indexes: list[int], *, ignores_claims: bool) -> None:
        cache, keys = self._cache, self._keys
        new = [index for index in indexes if index not in self._sought]
        self._sought.update(new)
        for index, shared in zip(new, cache._in_bucket([keys[i] for i in new]), strict=True):
            self.values[index] = cache._get(keys[index], partial(self._read, index), shared)
        with contextlib.ExitStack() as claims:
            own = []
            for index in indexes:
                if self.values[index] is None and (index in new or not self._find(index)):
                    claim = _claim(cache.folder, keys[index], self._patience)
                    # The entry's maker may have finished between the look and the claim.
                    if (claims.enter_context(claim) or ignores_claims) and not self._find(index):
                        own.append(index)
            if own and cache._bucket is not None:
                claims.callback(cache._bucket.finish_uploads)
            for index, made in zip(own, self._make(own) if own else (), strict=True):
                cache.put(keys[index], made)
                self.values[index] = made.value
                if made.value is None and not self._find(index):
                    raise lost(cache.folder.entry(keys[index]))

    def _find(self, index: int) -> bool:
        self.values[index] = self._cache._get_local(self._keys[index], partial(self._read, index))
        return self.values[index] is not None


@contextlib.contextmanager
def _claim(folder: Folder, key: bytes, patience: float) -> Iterator[bool]:
    """Whether this process is the one to make an entry.

    A claim ends with its process. Where the file system has no locks, it belongs to whoever
    created its file, for `patience` seconds. The file is never written to: under NFS, its name
    may for a while still mean a file that another host has renamed.
    """
    path, fd, is_new = folder.entry(key) + DRAFT, None, True
    try:
        try:
            fd = folder.create(path, os.O_EXCL)
        except FileExistsError:
            is_new = False
            fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        if (is_locked := lock(fd)) is not None:
            is_own = is_locked and is_at(fd, path)
        else:
            is_own = is_new or time.time() - os.fstat(fd).st_mtime > patience
        if is_own and not is_new:
            folder.refresh(key)
    except OSError as error:
        # A claim that has just ended is tried again. A store that cannot be written to fails
        # later, when the entry's size is known.
        is_own = is_new or error.errno not in (errno.ENOENT, errno.ESTALE)
    try:
        yield is_own
    finally:
        if fd is not None:
            with contextlib.suppress(OSError):
                if is_own and is_at(fd, path):
                    remove(path)
            os.close(fd)


class StoredHandle(Handle):
    """An Arrow file that a step made. Its stamp is its rows' digest, as the entry's note is."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        settings, key = located(file.entry)
        self._entry = Cache(settings).open(key)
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
            self._failure = error
            raise


def other_rows(place: str) -> TransformError:
    return TransformError(
        f"prepare gave other rows for {place} than it did before. Make its result depend on its "
        "table alone; if you have changed it, give it a new key, or empty the store with "
        "`shmloader store --prune 0` and start afresh"
    )
