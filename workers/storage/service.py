"""What a kind of remote storage must do, and how its requests are retried.

A `Service` looks up, lists and opens. Its methods make one attempt, and raise `FileNotFoundError`
for what does not exist. Callers repeat them through its `Retrier`, for as long as the client's
`timeout` allows; `diagnose` says which errors are worth that. Each attempt runs in a thread of its
own, so that the worker can tell the supervisor that it is not hung, and can give up on a library
that never returns.

To add a service, implement `Service`, and choose it in `_make` of `remote.py`.
"""

import abc
import enum
import functools
import os
import random
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

from shmloader.errors import DataError, ShmloaderError
from shmloader.text import counted, printable, redact, shown

from .. import monitor

_THREADS = 32
_FILES_KEPT_OPEN = 256
_NEW_SECONDS = 5.0
_RANDOM_ENDING = re.compile(r"~[0-9a-f]{16}$")


_T = TypeVar("_T")
_R = TypeVar("_R")

_FIRST_BACKOFF_SECONDS = 0.1
_MOST_BACKOFF_SECONDS = 15.0
_WARN_AFTER_SECONDS = 2.0
_SAME_OUTAGE_SECONDS = 2.0
_LONG_REQUEST_SECONDS = 3600.0

# pyarrow gives a service's response only as text. Only `diagnose` reads that.
_STATUS = re.compile(r"(?:HTTP status |Azure Error: \[\w*\] )(\d{3})")
_REGION = re.compile(r"bucket is located in '([\w-]+)'")
_NO_BUCKET = re.compile(r"Bucket '[^']*' not found")
_DENIAL = re.compile(
    r"(?:AWS Error |google::cloud::Status\()(?:ACCESS_DENIED|\w*SIGNATURE|PERMISSION_DENIED"
    r"|UNAUTHENTICATED)|ExpiredToken|CredentialUnavailable|Failed to get token"
)
_REFUSAL = re.compile(
    r"(?:AWS Error |google::cloud::Status\()(?:NO_SUCH|\w*NOT_FOUND|INVALID_|REQUEST_EXPIRED"
    r"|REQUEST_TIME_TOO|OUT_OF_RANGE)|does not exist|curlCode: (?:60|77)\b"
)
_MISTAKES = (ValueError, TypeError, LookupError, ImportError, NotImplementedError, MemoryError)

_jitter = random.Random()

#: Credentials that this worker has been given, which must appear in no message.
secrets: deque[str] = deque(maxlen=256)
_SECRET_NAME = re.compile(
    r"key|secret|token|pass|auth|credential(?!s_file)|cookie|sas|connection", re.I
)


class FileInfo(NamedTuple):
    """A file or folder. A listing that gives names alone leaves `size` at -1.

    `url`, `size`, `stamp` and `RemoteFile.version` are hashed into the keys of prepared rows, so
    every release must give the same ones.
    """

    url: str
    size: int = -1
    stamp: str = ""
    is_folder: bool = False


class Changed(ValueError):
    """A response came from another version of the file."""


class RemoteFile(abc.ABC):
    """One version of a file, shared by threads and handles.

    Attributes:
        version: Equal in every process that opens the same version.
        is_exact: Whether `version` changes with the content even if the stamp is unproven.
        is_pinned: Whether `read` can only give bytes of this version.
        reads_are_long: Whether a read may have to download the whole file.
    """

    size: int
    version: str
    is_exact = False
    is_pinned = False
    reads_are_long = False

    @abc.abstractmethod
    def read(self, offset: int, size: int) -> Any:
        """That range, with the buffer protocol. It may raise `Changed`."""

    @abc.abstractmethod
    def current(self) -> tuple[int, str]:
        """The size and version that the service has now."""


class Service(abc.ABC):
    """One bucket or host, with one set of credentials."""

    #: Whether one listing of too much costs less than many small ones.
    rations_requests = False
    #: Whether `descendants` is there.
    lists_deep = False

    def __init__(self, origin: str) -> None:
        self.retrier = Retrier(origin, self.renew)
        self._slot = functools.lru_cache(_FILES_KEPT_OPEN)(_Slot)
        self._lock = threading.Lock()

    @abc.abstractmethod
    def info(self, url: str) -> FileInfo: ...

    @abc.abstractmethod
    def children(self, url: str) -> list[FileInfo]:
        """What lies in a folder."""

    def descendants(self, url: str) -> list[FileInfo]:
        """The files at any depth below a folder."""
        raise AssertionError("only a service that lists deep is asked")

    @abc.abstractmethod
    def open(self, listed: FileInfo) -> RemoteFile: ...

    def renew(self, refusal: "Diagnosis") -> bool:
        """Try to end a refusal, as with fresh credentials. Says whether to ask again."""
        return False

    def look_up(self, url: str) -> FileInfo:
        return self.retrier.run(url, lambda: self.info(url))

    def listed(self, url: str, *, deep: bool = False) -> list[FileInfo]:
        action = self.descendants if deep else self.children
        return self.retrier.run(url, lambda: action(url.rstrip("/")), is_long=True)

    def sized(self, entries: list[FileInfo]) -> list[FileInfo]:
        """The same entries, with the size and stamp of every file."""

        def complete(entry: FileInfo) -> FileInfo:
            try:
                return self.look_up(entry.url)
            except FileNotFoundError:
                raise vanished(entry.url) from None

        bare = [entry for entry in entries if entry.size < 0 and not entry.is_folder]
        found = dict(zip(bare, in_parallel(complete, bare), strict=True))
        return [found.get(entry, entry) for entry in entries]

    def opened(self, listed: FileInfo) -> RemoteFile:
        """Threads that want one file wait for the first to open it."""
        with self._lock:
            slot = self._slot(listed)
        with slot.lock:
            if slot.file is None:
                slot.file = self.retrier.run(listed.url, lambda: self.open(slot.listed))
            return slot.file


class _Slot:
    def __init__(self, listed: FileInfo) -> None:
        self.listed, self.lock = listed, threading.Lock()
        self.file: RemoteFile | None = None


def unproven(version: str) -> str:
    """A stamp with a random ending, for a version that two contents may share.

    Entries are keyed by stamp, so none is reused for such a file.
    """
    return f"{version}~{os.urandom(8).hex()}"


def is_proven(stamp: str) -> bool:
    return not _RANDOM_ENDING.search(stamp)


def version_in(stamp: str) -> str:
    return _RANDOM_ENDING.sub("", stamp)


def time_stamp(
    version: str, modified_seconds: float | None, now_seconds: float | None = None
) -> str:
    """For a version that stands for a time. Within that tick, a new file may yet be replaced."""
    if not modified_seconds or (now_seconds or time.time()) - modified_seconds < _NEW_SECONDS:
        return unproven(version)
    return version


def vanished(url: str) -> DataError:
    return DataError(
        f"{shown(url)} is listed in its folder but cannot be found; "
        "try again once nothing is writing there, or name the files",
        code="file_changed",
    )


@functools.cache
def threads() -> ThreadPoolExecutor:
    """For requests, which wait on nothing but the network and requests that came before them."""
    return ThreadPoolExecutor(_THREADS, "shmloader-request")


def in_parallel(action: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
    """Each item's result, in order. The first failure ends the work."""
    if len(items) < 2:
        return list(map(action, items))
    with ThreadPoolExecutor(_THREADS, "shmloader-listing") as pool:
        futures = [pool.submit(action, item) for item in items]
        try:
            return list(map(result_of, futures))
        finally:
            pool.shutdown(cancel_futures=True)


class Outage(DataError):
    """The service did not recover in time. Unlike a refusal, this says nothing of the URL."""

    code = "storage_unavailable"


class HttpError(Exception):
    """An HTTP status that is no success, and how long the service asks to be left alone."""

    def __init__(self, status: int, reason: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(f"HTTP status {status} {reason}".strip())
        self.status = status
        self.retry_after_seconds = retry_after_seconds


class Cause(enum.Enum):
    """Why a request failed. Only after a `TRANSIENT` failure may the same request succeed."""

    MISSING = enum.auto()
    DENIED = enum.auto()
    MOVED = enum.auto()
    REFUSED = enum.auto()
    TRANSIENT = enum.auto()


class Diagnosis(NamedTuple):
    """`region` is where a bucket has `MOVED` to, if the service says so."""

    cause: Cause
    region: str = ""


def diagnose(error: BaseException) -> Diagnosis:
    """Turn the error of any library into a code."""
    text, is_missing = str(error), isinstance(error, FileNotFoundError | NotADirectoryError)
    # fsspec reports any failed look-up as not found, with the true error as its cause.
    status = _status_of(error) or _status_of(error.__cause__)
    if not status and (found := _STATUS.search(text)):
        status = int(found[1])
    if (region := _REGION.search(text)) or status == 301:
        return Diagnosis(Cause.MOVED, region[1] if region else "")
    if status >= 500 or status in (408, 429):
        return Diagnosis(Cause.TRANSIENT)
    if (is_missing and status in (0, 404)) or _NO_BUCKET.search(text):
        behind = error.__cause__ if isinstance(error, FileNotFoundError) and not status else None
        is_hidden = behind is not None and diagnose(behind).cause is Cause.TRANSIENT
        return Diagnosis(Cause.TRANSIENT if is_hidden else Cause.MISSING)
    if status in (401, 403) or isinstance(error, PermissionError) or _DENIAL.search(text):
        return Diagnosis(Cause.DENIED)
    if status or isinstance(error, (*_MISTAKES, IsADirectoryError)) or _REFUSAL.search(text):
        return Diagnosis(Cause.REFUSED)
    return Diagnosis(Cause.TRANSIENT)


def is_transient(error: BaseException) -> bool:
    return diagnose(error).cause is Cause.TRANSIENT


def _status_of(error: BaseException | None) -> int:
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else 0


def stall_seconds() -> float:
    """How long a connection may be silent before it is dropped and its request is made again."""
    return min(60.0, max(10.0, monitor.timeout_seconds() / 2))


def result_of(future: Future[_T], most_seconds: float = float("inf")) -> _T:
    """Wait with signs of life."""
    deadline = time.monotonic() + most_seconds
    while not future.done() and not wait([future], min(monitor.quiet_seconds(), most_seconds)).done:
        monitor.still_working()
        if time.monotonic() > deadline:
            raise TimeoutError(f"no response for {most_seconds:g} s")
    monitor.still_working()
    return future.result()


class Retrier:
    """What all requests to one service know of its health.

    `renew` is told of a refusal, and says whether it has changed something that may end it.
    """

    def __init__(self, origin: str, renew: Callable[[Diagnosis], bool]) -> None:
        self._origin = shown(origin)
        self._renew = renew
        self._not_before = 0.0
        # When the last request that was given up on began, and when it ended.
        self._given_up = (0.0, -float("inf"))

    def run(
        self,
        url: str,
        action: Callable[[], _T],
        *,
        is_long: bool = False,
        is_wanted: Callable[[], bool] = lambda: True,
        verb: str = "read",
        seconds: float | None = None,
    ) -> _T:
        """The action's result, or `FileNotFoundError`, or a `DataError`.

        An action that `is_long` is many requests, each of which times out by itself. A caller
        that can do without the result gives the `seconds` after which attempts end in silence.
        """
        started, timeout = time.monotonic(), monitor.timeout_seconds()
        if started - self._given_up[1] < _SAME_OUTAGE_SECONDS:
            started = self._given_up[0]  # Or each request in the queue would wait as long again.
        patience = max(timeout, _LONG_REQUEST_SECONDS if is_long else 2 * stall_seconds())
        timeout = timeout if seconds is None else min(seconds, timeout)
        attempts, is_renewed, resume_at = 0, False, 0.0
        while True:
            _sleep_until(min(max(resume_at, self._not_before), started + timeout), is_wanted)
            attempts += 1
            try:
                result = result_of(in_thread(action), patience)
            except ShmloaderError:
                raise
            except Exception as error:
                fault = error
            else:
                self._given_up = (0.0, -float("inf"))
                return result
            if (diagnosis := diagnose(fault)).cause is Cause.MISSING:
                raise FileNotFoundError(shown(url))
            if diagnosis.cause is not Cause.TRANSIENT:
                if is_renewed or not self._renew(diagnosis):
                    text = _failure(url, verb, fault, "check the URL and storage_options")
                    is_denied = diagnosis.cause is Cause.DENIED
                    raise DataError(text, code="access_denied" if is_denied else "unreadable_file")
                is_renewed = True
                continue
            now, asked = time.monotonic(), getattr(fault, "retry_after_seconds", 0.0)
            if now + asked >= started + timeout or not is_wanted():
                if is_wanted():
                    self._given_up = (started, now)
                spent = f" after {counted(attempts, 'attempt')} in {now - started:.0f} s"
                advice = f"the service asks for a wait of {asked:.0f} s, so " if asked > 0 else ""
                advice += f"try later, or raise timeout={timeout:g} to wait longer"
                raise Outage(_failure(url, verb + spent, fault, advice))
            self._not_before = max(self._not_before, now + asked)
            backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** min(attempts - 1, 9), _MOST_BACKOFF_SECONDS)
            resume_at = now + max(asked, backoff * _jitter.uniform(0.75, 1.25))
            if seconds is None and resume_at - started > min(_WARN_AFTER_SECONDS, timeout / 2):
                # The trainer logs a text once, so it holds nothing that differs between requests.
                monitor.warn(
                    f"Requests to {self._origin} are failing; each is tried again for up to "
                    f"timeout={timeout:g} s."
                )


def in_thread(action: Callable[[], _T]) -> Future[_T]:
    future: Future[_T] = Future()

    def attempt() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=attempt, name="shmloader-attempt", daemon=True).start()
    return future


def _sleep_until(moment: float, is_wanted: Callable[[], bool]) -> None:
    while (left := moment - time.monotonic()) > 0 and is_wanted():
        time.sleep(min(left, monitor.quiet_seconds(), 1.0))
        monitor.still_working()


def _failure(url: str, verb: str, fault: Exception, advice: str) -> str:
    cause = fault.__cause__ or fault if isinstance(fault, FileNotFoundError) else fault
    kind = "" if isinstance(cause, HttpError) else f"{type(cause).__name__}: "
    said = printable(" ".join(f"{kind}{cause}".split()))[:1000]
    return f"{shown(url)} cannot be {verb} ({said}); {advice}"


def keep_secret(value: Any, hidden: bool = False) -> None:
    """Note each text within `value` that lies under a name such as "token"."""
    if isinstance(value, dict):
        for name, item in value.items():
            keep_secret(item, hidden or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            keep_secret(item, hidden)
    elif hidden and isinstance(value, str) and len(value) >= 4 and value not in secrets:
        secrets.append(value)


def scrubbed(text: str) -> str:
    for secret in secrets.copy():
        text = re.sub(rf"(?<![\w/]){re.escape(secret)}(?!\w)", "***", text)
    return redact(text)
