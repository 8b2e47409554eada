"""A store in object storage, through which hosts share the entries that are costly to make.

    URL/_shmloader-1/ab12...               an entry, with the same bytes as in a folder
                     use.cd34....label     a dataset's label, written again whenever it is used
                     use.cd34....ab12...   empty: that entry was uploaded for this dataset
                     keep                  empty, and never removed

All lie in one folder, which is never left empty. When pyarrow removes a folder's last object, it
writes a marker for the folder, which some servers take for a file that is in the way.

Nothing is locked. Hosts that race upload the same bytes, and an upload that was cut short fails the
entry's checks. The bucket only saves work, so during an outage it counts as empty, and what is made
meanwhile is uploaded when it is next used. A refusal is a mistake in the setup, and so an error.
"""

import contextlib
import functools
import re
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import numpy as np

from shmloader.cache.folder import ROOT, Contents, StoredFile, Use, on_disk
from shmloader.cache.keys import key_of
from shmloader.errors import DataError, LostEntryError, StoreError
from shmloader.protocol.recipe import BucketSettings
from shmloader.text import shown

from .. import monitor
from ..native.kernels import Bytes
from .clouds import ArrowService
from .entries import Entry, lost
from .remote import service_for
from .service import (
    Cause,
    FileInfo,
    Outage,
    RemoteFile,
    Retrier,
    diagnose,
    in_parallel,
    in_thread,
    result_of,
)

#: An entry up to this size is downloaded with its trailer.
_SMALL_BYTES = 16 << 10
_REQUEST_BYTES = 8 << 20
#: Each holds its entry in memory.
_MOST_UPLOADS = 4
#: How long requests are retried before the bucket counts as down, and when it is next tried.
_OUTAGE_SECONDS, _DOWN_SECONDS = 20.0, 30.0
_NOTE_USE_SECONDS = 600.0
_ENTRY = re.compile(r"[0-9a-f]{32}")
_USE = re.compile(r"use\.([0-9a-f]{32})\.([0-9a-f]{32}|label)")

_T = TypeVar("_T")


class Bucket:
    def __init__(self, settings: BucketSettings) -> None:
        self.root = f"{settings.url}/{ROOT}"
        self._settings = settings
        self._use = f"{self.root}/use.{key_of(settings.label).hex()}"
        # A retrier of its own, so that giving up early does not cut short the source's requests.
        self._retrier = Retrier(settings.url, lambda refusal: self._service.renew(refusal))
        self._down_until: float | None = None
        self._noted_at = -float("inf")
        self._uploads = deque[Future[None]]()

    def open(self, key: bytes, *, is_read: bool = False) -> "BucketEntry | None":
        """None if the entry is missing or unfinished, or the bucket is down.

        One that `is_read` for certain is downloaded at once, which saves a request.
        """
        url = self._entry_url(key)
        with contextlib.suppress(FileNotFoundError, LostEntryError, Outage):
            file = self.request(url, lambda service: service.open(FileInfo(url)))
            entry = BucketEntry(self, url, file, is_read or file.size <= _SMALL_BYTES)
            self._note_use()
            return entry
        return None

    def start_upload(self, key: bytes, path: str) -> None:
        """Of the entry in a local file, unless that is lost. `finish_uploads` must follow."""

        def upload(entry: Entry) -> None:
            with contextlib.suppress(LostEntryError, Outage), entry:
                content = entry.checked_file().data
                mark = (f"{self._use}.{key.hex()}", memoryview(b""))
                writes = [(self._entry_url(key), content), mark]
                in_parallel(lambda write: self._write(*write), writes)
                self._note_use()

        if len(self._uploads) >= _MOST_UPLOADS:
            result_of(self._uploads.popleft())
        with contextlib.suppress(LostEntryError):
            # Once it is open, eviction cannot take it.
            self._uploads.append(in_thread(functools.partial(upload, Entry(path))))

    def finish_uploads(self) -> None:
        uploads, self._uploads = self._uploads, deque()
        for upload in uploads:
            result_of(upload)

    def remove(self, urls: list[str]) -> None:
        def remove(url: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self.request(url, lambda service: service.remove(url), verb="removed")

        if urls:
            self._write(f"{self.root}/keep", b"")
            in_parallel(remove, urls)

    def walk(self) -> Contents:
        """An entry was last used when its dataset was. No object of a foreign name counts."""
        entries, by_use = dict[str, StoredFile](), dict[str, dict[str, StoredFile]]()
        with contextlib.suppress(FileNotFoundError):
            listed = self.request(self.root, lambda s: s.objects(self.root), verb="listed")
            for file in map(StoredFile._make, listed):
                if _ENTRY.fullmatch(name := file.path[len(self.root) + 1 :]):
                    entries[name] = file
                elif found := _USE.fullmatch(name):
                    by_use.setdefault(found[1], {})[found[2]] = file
        uses = in_parallel(self._read_use, list(by_use.values()))
        for use in uses:
            for name in entries.keys() & use.names:
                used_at = max(entries[name].used_at, use.used_at)
                entries[name] = entries[name]._replace(used_at=used_at)
        return Contents(entries, uses)

    def prune(self, size: int) -> None:
        """Evict down to `size`. A running client makes again what it then misses."""
        contents, doomed = self.walk(), []
        entries, used = contents.entries, contents.size
        for name in contents.oldest_first():
            if used > size:
                doomed.append((entry := entries.pop(name)).path)
                used -= on_disk(entry.size)
        for use in contents.uses:
            gone = [name for name in use.names if name not in entries]
            gone += ["label"] if len(gone) == len(use.names) else []
            doomed += [f"{use.path}.{name}" for name in gone]
        self.remove(doomed)

    def request(self, url: str, action: Callable[[ArrowService], _T], verb: str = "read") -> _T:
        """The action's result, or `FileNotFoundError`, `Outage`, or a `StoreError`."""
        seconds, started = None, time.monotonic()
        if not self._settings.is_required:
            if self._down_until is not None and started < self._down_until:
                raise Outage(url)
            seconds = _OUTAGE_SECONDS if self._down_until is None else 0.0
        try:
            service = self._service
            result = self._retrier.run(
                url, lambda: action(service), verb=verb, is_long=verb != "read", seconds=seconds
            )
        except FileNotFoundError:
            self._down_until = None
            raise
        except DataError as error:
            if self._settings.is_required or not isinstance(error, Outage):
                raise StoreError(f"The store cannot be used: {error}") from None
            # An attempt at a silent service takes long, and must leave most of the time for work.
            spent = 0.0 if self._down_until is None else time.monotonic() - started
            self._down_until = time.monotonic() + max(_DOWN_SECONDS, 4 * spent)
            monitor.warn(
                f"The store {shown(self._settings.url)} does not respond. Until it does, this host "
                "makes what it lacks by itself."
            )
            raise
        self._down_until = None
        return result

    @property
    def _service(self) -> ArrowService:
        service = service_for(self._settings.url, self._settings.storage)
        assert isinstance(service, ArrowService)
        return service

    def _entry_url(self, key: bytes) -> str:
        return f"{self.root}/{key.hex()}"

    def _write(self, url: str, content: bytes | memoryview) -> None:
        def write(service: ArrowService) -> None:
            try:
                service.write(url, content)
            except OSError as error:
                # Of the writes that race for one name, GCS throttles some, and Azure refuses some.
                if diagnose(error).cause is Cause.DENIED or (size := _size(service, url)) is None:
                    raise
                if size != len(content):
                    raise ConnectionError("another host is writing it") from None

        try:
            self.request(url, write, verb="written")
        except FileNotFoundError:
            raise StoreError(
                f"The bucket of the store {shown(self._settings.url)} does not exist; create it"
            ) from None

    def _note_use(self) -> None:
        if self._settings.label and time.monotonic() - self._noted_at > _NOTE_USE_SECONDS:
            self._noted_at = time.monotonic()
            with contextlib.suppress(StoreError, Outage):  # A store may be for reading only.
                self._write(f"{self._use}.label", self._settings.label.encode(errors="replace"))

    def _read_use(self, files: dict[str, StoredFile]) -> Use:
        label, prefix = b"", next(iter(files.values())).path.rpartition(".")[0]
        if (file := files.get("label")) is not None and file.size:
            url, size = file.path, min(file.size, _SMALL_BYTES)
            with contextlib.suppress(FileNotFoundError):
                label = self.request(url, lambda s: s.open(FileInfo(url)).read(0, size))
        names = [name for name in files if name != "label"]
        used_at = max(file.used_at for file in files.values())
        text = bytes(label).decode(errors="replace")
        return Use(prefix, 0, text, names, used_at, is_living=False, pinned=True)


def _size(service: ArrowService, url: str) -> int | None:
    with contextlib.suppress(OSError):
        return service.info(url).size
    return None


@functools.lru_cache(maxsize=8)
def bucket_for(settings: BucketSettings) -> Bucket:
    """Tasks share it, since it remembers an outage."""
    return Bucket(settings)


class BucketEntry(Entry):
    """Its size and note are known at once. Its first read downloads all of it.

    Attributes:
        downloaded: Its checked content, once it has been read.
    """

    def __init__(self, bucket: Bucket, url: str, file: RemoteFile, is_read: bool) -> None:
        self.path, self._bucket, self._file = url, bucket, file
        self.downloaded: Bytes | None = None
        self._whole = self._download(0, file.size) if is_read else None
        self._is_finished = False
        self._read_trailer(file.size)
        self._is_finished = True

    def read(self, offset: int, size: int) -> Bytes:
        if self.downloaded is None:
            if self._whole is None:
                described, self._whole = (self.size, self.note), self._download(0, self._file.size)
                self._read_trailer(self._file.size)
                if described != (self.size, self.note):  # Another host has replaced it.
                    raise lost(self.path)
            self.downloaded = super().read(0, self.size)
        return self.downloaded[offset : offset + size]

    def close(self) -> None:
        self._whole = self.downloaded = None

    def _pread(self, offset: int, size: int) -> Bytes:
        if offset + size > self._file.size:
            raise self._discard()
        if self._whole is None:
            return self._download(offset, size)
        return self._whole[offset : offset + size].copy()

    def _download(self, offset: int, size: int) -> Bytes:
        content = np.empty(size, np.uint8)

        def fetch(start: int) -> None:
            part = content[start : start + _REQUEST_BYTES]
            data = self._bucket.request(
                self.path, lambda _: self._read_range(offset + start, len(part))
            )
            part[:] = np.frombuffer(data, np.uint8)

        try:
            in_parallel(fetch, range(0, size, _REQUEST_BYTES))
        except (FileNotFoundError, Outage):
            raise lost(self.path) from None
        return content

    def _read_range(self, offset: int, size: int) -> bytes:
        """An object that has been replaced since it was opened counts as missing."""
        try:
            if len(data := self._file.read(offset, size)) != size:
                raise ConnectionError(f"got {len(data)} of {size} bytes")
        except (OSError, ValueError):
            if self._file.current() != (self._file.size, self._file.version):
                raise FileNotFoundError(self.path) from None
            raise
        return bytes(data)

    def _discard(self) -> StoreError:
        """One with no sound trailer may still be being written, and is replaced in any case."""
        if self._is_finished:
            try:
                self._bucket.remove([self.path])
            except Outage:
                pass
            except StoreError as error:
                return StoreError(f"{shown(self.path)} is damaged, and must be removed. {error}")
        return lost(self.path)
