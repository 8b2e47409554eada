"""Reads a remote file, and makes sure that the bytes are of the version that was listed.

`RemoteHandle` reads through the `Service` that `service_for` picks for a URL. `ReadAhead` requests
the byte ranges that a reader has announced before it reads them, within a bound: it joins them, and
cuts them into parts of one request each. If all fit, all are requested at once. Otherwise each read
starts the parts that follow it, and those behind are let go.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar
from urllib.parse import urlsplit

from shmloader.errors import DataError, SpecError
from shmloader.protocol.recipe import File

from .handle import Handle
from .service import (
    Changed,
    FileInfo,
    Outage,
    RemoteFile,
    Service,
    is_proven,
    is_transient,
    keep_secret,
    result_of,
    stall_seconds,
    threads,
)

_SAMPLE_BYTES = 16 << 10

_T = TypeVar("_T")
#: Each gives a range of a file, or None if its request fails.
_in_flight: dict[tuple[RemoteFile, int, int], Future[Any]] = {}

HELD_BYTES = 64 << 20
_GAP_BYTES = 4 << 10
_REQUEST_BYTES = 4 << 20
_LEAST_REQUEST_BYTES = 64 << 10

_lock = threading.Lock()


class RemoteHandle(Handle):
    """`fetch([(0, size)])` makes reading from start to end fast, in bounded memory."""

    is_remote = True

    def __init__(self, file: File, storage: bytes) -> None:
        super().__init__(file)
        self._url = os.fsdecode(file.path)
        self._service = service_for(self._url, storage)
        self._is_open = True
        try:
            self._remote = self._service.opened(FileInfo(self._url, file.size, file.stamp))
        except FileNotFoundError:
            raise self.changed("deleted") from None
        if self._remote.size != self.size:
            raise self.changed()
        self._ahead = ReadAhead([], self._request)
        self._early_check: Future[None] | None = None
        # A token for each request that has ended since the version was last asked for.
        self._unchecked: set[object] = set()
        # Where the service cannot tell versions apart, the end of the file must.
        self._is_sampled = not (self._remote.is_exact or is_proven(file.stamp))
        self.identity = self.etag = self._remote.version + self._sample()

    @property
    def held_bytes(self) -> int:
        return self._ahead.held_bytes

    @property
    def reads_are_cheap(self) -> bool:
        return self._ahead.fits

    def fetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        self._ahead.close()
        spans = [(max(offset, 0), min(offset + size, self.size)) for offset, size in ranges]
        self._ahead = ReadAhead([span for span in spans if span[0] < span[1]], self._request)
        if (requests := list(self._ahead.started.values())) and not self._is_pinned():
            # The version is asked for as soon as the bytes are here, while they are decoded.
            self._early_check = threads().submit(self._check_after, requests)

    @contextlib.contextmanager
    def without_read_ahead(self) -> Iterator[None]:
        ahead, self._ahead = self._ahead, ReadAhead([], self._request)
        try:
            yield
        finally:
            self._ahead = ahead

    def verify(self) -> None:
        if check := self._early_check:
            self._early_check = None
            with contextlib.suppress(DataError):  # It is made again below.
                result_of(check)
        if self._unchecked:
            self._check()

    def rest(self) -> None:
        self._ahead.rest()

    def close(self) -> None:
        self._is_open = False
        self._ahead.close()
        self._ahead = ReadAhead([], lambda offset, size: b"")

    def _read(self, offset: int, size: int) -> Any:
        return self._ahead.read(offset, size)

    def _is_pinned(self) -> bool:
        return self._remote.is_pinned and not self._is_sampled

    def _check_after(self, requests: list[Future[Any]]) -> None:
        wait(requests)
        if self._is_open and not any(r.cancelled() or r.exception() for r in requests):
            self._check()

    def _check(self) -> None:
        ended = self._unchecked.copy()
        size, version = self._retried(self._remote.current)
        if size != self.size or version + self._sample() != self.etag:
            raise self.changed()
        self._unchecked -= ended

    def _has_changed(self) -> bool:
        try:
            return self._remote.current() != (self.size, self._remote.version)
        except FileNotFoundError:
            raise self.changed("deleted") from None
        except Exception:
            return False

    def _sample(self) -> str:
        if not self._is_sampled or not (size := min(self.size, _SAMPLE_BYTES)):
            return ""
        return hashlib.sha256(self._get(self.size - size, size)).hexdigest()[:16]

    def _request(self, offset: int, size: int) -> Any:
        # Row groups that are opened side by side all ask for their file's footer at once.
        key, own = (self._remote, offset, size), Future[Any]()
        if (first := _in_flight.setdefault(key, own)) is not own:
            data = result_of(first) or self._get(offset, size)
        else:
            data = None
            try:
                data = self._get(offset, size)
            finally:
                del _in_flight[key]
                own.set_result(data)
        if not self._is_pinned():
            self._unchecked.add(object())
        return data

    def _get(self, offset: int, size: int) -> Any:
        def attempt() -> Any:
            try:
                data = self._remote.read(offset, size)
                if len(data) != size:
                    raise ConnectionError(f"got {len(data)} of {size} bytes")
                return data
            except Changed:
                raise self.changed() from None
            except (OSError, ValueError) as error:
                # A range that a new version lacks is better reported as a change.
                is_final = isinstance(error, ConnectionError) or not is_transient(error)
                if is_final and self._has_changed():
                    raise self.changed() from None
                raise

        return self._retried(attempt, is_long=self._remote.reads_are_long)

    def _retried(self, action: Callable[[], _T], *, is_long: bool = False) -> _T:
        try:
            return self._service.retrier.run(
                self._url, action, is_long=is_long, is_wanted=lambda: self._is_open
            )
        except FileNotFoundError:
            raise self.changed("deleted") from None


class ReadAhead:
    def __init__(
        self, ranges: Sequence[tuple[int, int]], request: Callable[[int, int], Any]
    ) -> None:
        """`ranges` are (start, stop), and `request` takes an offset and a size."""
        self._request = request
        self._ranges = sorted(ranges)
        # How far each range has been read.
        self._marks = [start for start, _ in self._ranges]
        spans: list[tuple[int, int]] = []
        for start, stop in self._ranges:
            if spans and start - spans[-1][1] <= _GAP_BYTES:
                spans[-1] = (spans[-1][0], max(stop, spans[-1][1]))
            else:
                spans.append((start, stop))
        self.fits = sum(stop - start for start, stop in spans) <= HELD_BYTES
        # Columns are read side by side, so each has a share.
        self._share_bytes = HELD_BYTES // 2 // max(1, len(ranges))
        step = max(_LEAST_REQUEST_BYTES, self._share_bytes // 2)
        step = _REQUEST_BYTES if self.fits else min(step, _REQUEST_BYTES)
        self._parts = [
            (start, min(stop, start + step))
            for first, stop in spans
            for start in range(first, stop, step)
        ]
        self.started: dict[int, Future[Any]] = {}
        self.held_bytes = 0
        for index in range(len(self._parts)) if self.fits else ():
            self._start(index)

    def read(self, offset: int, size: int) -> Any:
        stop = offset + size
        self._mark(offset, stop)
        if not self.fits:
            self._slide(offset, stop)
        found = []
        for index in _overlapping(self._parts, offset, stop):
            if future := self.started.get(index):
                start, end = self._parts[index]
                if offset < start:
                    found += self._request_now(offset, start)
                    offset = start
                found.append(self._content(index, future)[offset - start : min(end, stop) - start])
                offset = min(end, stop)
        found += self._request_now(offset, stop)
        return found[0] if len(found) == 1 else b"".join(found)

    def rest(self) -> None:
        """Let go of the parts that have been read."""
        needed = {
            index
            for mark, (_, stop) in zip(self._marks, self._ranges, strict=True)
            for index in _overlapping(self._parts, mark, stop)
        }
        for index in self.started.keys() - needed:
            self._drop(index)

    def close(self) -> None:
        for index in list(self.started):
            self._drop(index)

    def _mark(self, offset: int, stop: int) -> None:
        """A reader may come back to the start of its last read, unless that took a whole range."""
        for index in _overlapping(self._ranges, offset, stop):
            start, end = self._ranges[index]
            self._marks[index] = end if offset <= start and end <= stop else max(start, offset)

    def _slide(self, offset: int, stop: int) -> None:
        for index in _overlapping(self._parts, offset, stop + self._share_bytes):
            start, end = self._parts[index]
            is_due = start < stop or any(
                self._marks[each] < min(end, self._ranges[each][1])
                for each in _overlapping(self._ranges, start, end)
            )
            if index in self.started or not is_due:
                continue
            if self.held_bytes + end - start > HELD_BYTES:
                marks, self._marks = self._marks, self._marks.copy()
                for each in _overlapping(self._ranges, offset, stop):
                    self._marks[each] = max(offset, self._ranges[each][0])  # Not read just yet.
                self.rest()
                self._marks = marks
            if self.held_bytes + end - start > HELD_BYTES:
                return
            self._start(index)

    def _start(self, index: int) -> None:
        start, end = self._parts[index]
        self.started[index] = threads().submit(self._request, start, end - start)
        self.held_bytes += end - start

    def _drop(self, index: int) -> None:
        start, end = self._parts[index]
        self.started.pop(index).cancel()
        self.held_bytes -= end - start

    def _content(self, index: int, future: Future[Any]) -> memoryview:
        if future.done() and isinstance(future.exception(), Outage):
            self._drop(index)  # It failed before it was needed, perhaps in an outage long past.
            self._start(index)
        return memoryview(result_of(self.started[index]))

    def _request_now(self, start: int, stop: int) -> list[Any]:
        if stop - start <= _REQUEST_BYTES:
            return [self._request(start, stop - start)] if start < stop else []
        futures = [
            threads().submit(self._request, offset, min(_REQUEST_BYTES, stop - offset))
            for offset in range(start, stop, _REQUEST_BYTES)
        ]
        try:
            return list(map(result_of, futures))
        finally:
            for future in futures:
                future.cancel()


def _overlapping(spans: list[tuple[int, int]], start: int, stop: int) -> range:
    """The indexes of those sorted spans that have bytes between `start` and `stop`."""
    if start >= stop:
        return range(0)
    first = bisect_right(spans, start, key=lambda span: span[1])
    return range(first, bisect_right(spans, stop - 1, key=lambda span: span[0]))


def service_for(url: str, storage: bytes) -> Service:
    parts = urlsplit(url)
    with _lock:
        return _service(parts.scheme.lower(), parts.netloc, storage, stall_seconds())


@functools.lru_cache(maxsize=16)
def _service(scheme: str, host: str, storage: bytes, stall_seconds: float) -> Service:
    given: tuple[dict[str, Any], dict[str, Any]] = pickle.loads(storage) if storage else ({}, {})
    options, ambient = given
    keep_secret([options, ambient])
    names = sorted(options)
    try:
        return _make(scheme, host, options, ambient, stall_seconds)
    except ImportError as error:
        raise SpecError(
            f"{scheme}:// needs a package that is not installed ({error}); "
            "install shmloader with its `remote` extra, or that package"
        ) from None
    except (TypeError, ValueError, OSError) as error:
        raise SpecError(
            f"{scheme}:// cannot be opened with storage_options {names} ({error}); "
            "check the URL's scheme and the options' names"
        ) from None


def _make(
    scheme: str, host: str, options: dict[str, Any], ambient: dict[str, Any], stall_seconds: float
) -> Service:
    """Each module is imported late, since each brings a large library with it."""
    origin = f"{scheme}://{host}"
    if scheme in ("s3", "s3a"):
        from .clouds import S3

        return S3(origin, options, ambient.get("s3", {}), stall_seconds)
    if scheme in ("gs", "gcs"):
        from .clouds import Gcs

        return Gcs(origin, options, stall_seconds)
    if scheme in ("abfs", "abfss", "hdfs", "viewfs"):
        from .clouds import arrow_service

        return arrow_service(origin, options)
    if scheme in ("http", "https"):
        from .web import Web

        return Web(origin, options, stall_seconds)
    options = {**ambient.get(scheme, {}), **options}
    if scheme == "hf" and host != "buckets":
        from .web import Hub

        return Hub(options, stall_seconds)
    from .filesystems import Fsspec

    return Fsspec(origin, options)
