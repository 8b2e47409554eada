"""HTTP requests and byte ranges, for web servers, the Hub and GCS.

fsspec's session can make any request, and takes its `storage_options`. But it copies a body twice
more, in small steps, which costs nearly half as much as decoding it. So `HttpClient` sends plain
requests for ranges over kept `http.client` connections. Whatever takes more than a connection, such
as a redirect, a cookie or a compressed body, is left to the session.

`HttpFile` reads a file's ranges, also from a server that will only send the whole.
"""

import abc
import email.utils
import functools
import http.client
import importlib.util
import re
import ssl
import threading
import time
import urllib.request
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast
from urllib.parse import quote, urlsplit

from shmloader.names import VERSION

from .. import monitor
from .service import Changed, FileInfo, HttpError, RemoteFile

_SESSION_PACKAGES = ("aiohttp", "fsspec")
_READ_BUFFER_BYTES = 4 << 20
_ENCODINGS = ("gzip", "deflate", "br", "zstd")
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_NEXT_PAGE = re.compile(r"<([^>]*)>[^,<]*rel=\"?next\b")
_MOST_IDLE = 32
#: A router may have forgotten an older connection, and would then drop its packets in silence.
_IDLE_SECONDS = 15.0
#: A host's addresses are tried in turn, and some may be dead.
_CONNECT_SECONDS = 2.0
#: Memory is taken for the length that a response states, before its bytes have come.
_MOST_BODY_BYTES = 64 << 20
_MOST_ORIGINS = 256
_HEADERS = {"User-Agent": f"shmloader/{VERSION}", "Accept": "*/*"}

#: Or one file, if that is larger.
_WHOLE_FILES_BYTES = 256 << 20
#: A range of a compressed response is not a range of the file.
UNCOMPRESSED = {"Accept-Encoding": "identity"}

_whole_files: OrderedDict[FileInfo, bytes] = OrderedDict()
_whole_files_lock = threading.Lock()


class Response(NamedTuple):
    """`url` is the last one, after any redirects. `body` is plain even if it `is_compressed`."""

    status: int
    headers: Mapping[str, str]
    url: str
    reason: str
    is_compressed: bool = False
    body: bytes = b""

    @property
    def file_size(self) -> int | None:
        """Of the whole file, whatever part was sent."""
        if self.status == 200:
            size = "" if self.is_compressed else self.headers.get("Content-Length", "")
        else:
            size = self.headers.get("Content-Range", "").rpartition("/")[2]
        return int(size) if size.isdecimal() else None

    @property
    def next_page(self) -> str:
        return found[1] if (found := _NEXT_PAGE.search(self.headers.get("Link", ""))) else ""

    def seconds_in(self, header: str) -> float | None:
        """A date, in seconds since 1970."""
        parsed = email.utils.parsedate_tz(self.headers.get(header, ""))
        return email.utils.mktime_tz(parsed) if parsed else None


class HttpClient:
    """`options` are those of fsspec's `HTTPFileSystem`."""

    def __init__(self, options: dict[str, Any], stall_seconds: float) -> None:
        self._options, self._stall_seconds = options, stall_seconds
        self._session: _Session | None = None
        self._lock = threading.Lock()
        self._connections = Connections(stall_seconds) if options.keys() <= {"headers"} else None
        # A wrong option or a missing package shows now. Otherwise the session waits until it is
        # needed, since importing it takes longer than reading a first window.
        if self._connections is None or not all(map(importlib.util.find_spec, _SESSION_PACKAGES)):
            self._opened()

    def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        wants_body: Callable[[Response], bool] = lambda response: True,
        *,
        follow_redirects: bool = True,
        decompress: bool = True,
    ) -> Response:
        """Raises `FileNotFoundError` or `HttpError` for any failure but 416."""
        is_plain = method == "GET" and "Range" in headers and urlsplit(url).netloc.isascii()
        headers, response = {**self._options.get("headers", {}), **headers}, None
        if is_plain and self._connections and not (self._session and self._session.has_cookies):
            response = self._connections.get(_escaped(url), headers, wants_body)
        if response is None:
            options: dict[str, Any] = {"headers": headers}
            if not follow_redirects:
                options["allow_redirects"] = False
            if not decompress:
                options["auto_decompress"] = False
            response = self._opened().send(method, url, options, wants_body)
        if response.status in (404, 410):
            raise FileNotFoundError(url)
        if response.status >= (300 if follow_redirects else 400) and response.status != 416:
            message = response.headers.get("X-Error-Message")
            reason = f"{response.reason}: {message}" if message else response.reason
            raise HttpError(response.status, reason, _wait_seconds(response))
        return response

    def _opened(self) -> "_Session":
        with self._lock:
            if self._session is None:
                self._session = _Session(self._options, self._stall_seconds)
            return self._session


class _Session:
    def __init__(self, options: dict[str, Any], stall_seconds: float) -> None:
        import aiohttp
        from fsspec.asyn import sync
        from fsspec.implementations.http import HTTPFileSystem

        options["client_kwargs"] = {
            "timeout": aiohttp.ClientTimeout(sock_connect=stall_seconds, sock_read=stall_seconds),
            "requote_redirect_url": False,
            "read_bufsize": _READ_BUFFER_BYTES,
            **options.get("client_kwargs", {}),
        }
        self._system = HTTPFileSystem(skip_instance_cache=True, **options)
        self._session = sync(self._system.loop, self._system.set_session)
        self.has_cookies = False

    def send(
        self, method: str, url: str, options: dict[str, Any], wants_body: Callable[[Response], bool]
    ) -> Response:
        import aiohttp
        from fsspec.asyn import sync
        from yarl import URL

        options = {"allow_redirects": True, **self._system.kwargs, **options}
        exact = URL(_escaped(url), encoded=True)
        exact = exact if url.isascii() else exact.with_host(URL(url).host or "")

        async def exchange() -> Response:
            async with self._session.request(method, exact, **options) as raw:
                self.has_cookies = len(self._session.cookie_jar) > 0
                encoding = raw.headers.get("Content-Encoding", "").lower()
                is_compressed = options.get("auto_decompress", True) and encoding in _ENCODINGS
                response = Response(
                    raw.status, raw.headers, str(raw.url), raw.reason or "", is_compressed
                )
                if response.status < 300 and wants_body(response):
                    response = response._replace(body=await raw.read())
                return response

        try:
            return cast(Response, sync(self._system.loop, exchange))
        except aiohttp.TooManyRedirects:
            raise HttpError(302, "Too many redirects") from None


class _Idle(NamedTuple):
    origin: str
    connection: http.client.HTTPConnection
    since: float


class Connections:
    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._idle: list[_Idle] = []
        self._needing_session: set[str] = set()
        self._lock = threading.Lock()
        weakref.finalize(self, _close, self._idle)

    def get(
        self, url: str, headers: Mapping[str, str], wants_body: Callable[[Response], bool]
    ) -> Response | None:
        """None if the session must ask. `url` is sent as it is."""
        parts = urlsplit(url)
        origin = f"{parts.scheme}://{parts.netloc}"
        if origin in self._needing_session or len(self._needing_session) >= _MOST_ORIGINS:
            return None
        if "@" in origin or "%" in origin or not all(map(_is_plain, [*headers, *headers.values()])):
            return None
        given = {name.lower() for name in headers}
        headers = {**{n: v for n, v in _HEADERS.items() if n.lower() not in given}, **headers}
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        if (asked := self._ask(origin, target, headers)) is None:
            return None
        connection, raw = asked
        is_reusable = False
        try:
            if _needs_session(raw):
                self._needing_session.add(origin)
                return None
            response = Response(raw.status, cast(Mapping[str, str], raw.headers), url, raw.reason)
            if response.status < 300 and wants_body(response):
                response = response._replace(body=raw.read())
                is_reusable = not raw.will_close
            return response
        finally:
            raw.close()
            self._keep(origin, connection) if is_reusable else connection.close()

    def _ask(
        self, origin: str, target: str, headers: Mapping[str, str]
    ) -> tuple[http.client.HTTPConnection, http.client.HTTPResponse] | None:
        """The server may have closed a kept connection. Of other faults the session says more."""
        for is_new in (False, True):
            if (connection := self._connect(origin) if is_new else self._take(origin)) is None:
                continue
            try:
                connection.request("GET", target, headers=headers)
                return connection, connection.getresponse()
            except (OSError, ValueError, http.client.HTTPException) as error:
                connection.close()
                if isinstance(error, TimeoutError):
                    raise
        return None

    def _connect(self, origin: str) -> http.client.HTTPConnection | None:
        scheme, _, host = origin.partition("://")
        try:
            connection = (
                http.client.HTTPSConnection(host, timeout=_CONNECT_SECONDS, context=_trust())
                if scheme == "https"
                else http.client.HTTPConnection(host, timeout=_CONNECT_SECONDS)
            )
        except http.client.InvalidURL:
            return None
        try:
            connection.connect()
        except (OSError, ValueError):
            connection.close()
            return None
        connection.sock.settimeout(self._stall_seconds)
        return connection

    def _take(self, origin: str) -> http.client.HTTPConnection | None:
        """The last that was used, whose transfers have reached their speed."""
        with self._lock:
            while self._idle and time.monotonic() - self._idle[0].since > _IDLE_SECONDS:
                self._idle.pop(0).connection.close()
            places = [place for place, idle in enumerate(self._idle) if idle.origin == origin]
            return self._idle.pop(places[-1]).connection if places else None

    def _keep(self, origin: str, connection: http.client.HTTPConnection) -> None:
        with self._lock:
            self._idle.append(_Idle(origin, connection, time.monotonic()))
            if len(self._idle) > _MOST_IDLE:
                self._idle.pop(0).connection.close()


def _is_plain(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isprintable()


def _needs_session(response: http.client.HTTPResponse) -> bool:
    if "Set-Cookie" in response.headers:
        return True
    return response.status < 400 and (
        response.status not in (200, 206)
        or "Content-Encoding" in response.headers
        or "Transfer-Encoding" in response.headers
        or response.length is None
        or response.length > _MOST_BODY_BYTES
    )


@functools.cache
def _trust() -> ssl.SSLContext:
    """The system's authorities, as in the session."""
    return ssl.create_default_context()


def _close(idle: list[_Idle]) -> None:
    for each in idle:
        each.connection.close()


def proxy_options(url: str) -> dict[str, Any]:
    """For the proxy that the environment names, as the services' own clients would use it."""
    parts = urlsplit(url)
    is_direct = urllib.request.proxy_bypass(parts.hostname or "")
    proxy = None if is_direct else urllib.request.getproxies().get(parts.scheme)
    return {"proxy": proxy} if proxy else {}


def _escaped(url: str) -> str:
    """A signature covers a URL's very bytes, so only what cannot be sent as it is gets escaped."""
    return quote(_STRAY_PERCENT.sub("%25", url), safe="!#$%&'()*+,/:;=?@[\\]^`{|}")


def _wait_seconds(response: Response) -> float:
    """From `Retry-After`, as seconds or a date, or from the `RateLimit` that the Hub sends."""
    if re.fullmatch(r"\d{1,9}(\.\d+)?", after := response.headers.get("Retry-After", "").strip()):
        return float(after)
    if moment := response.seconds_in("Retry-After"):
        return max(0.0, moment - (response.seconds_in("Date") or time.time()))
    reset = re.search(r"\bt=(\d{1,9})", response.headers.get("RateLimit", ""))
    return float(reset[1]) if reset and response.status == 429 else 0.0


class Server:
    """What one server has shown of itself."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.sends_ranges = False


class HttpFile(RemoteFile):
    """A subclass says how to `get`, and what a response tells of the version."""

    def __init__(self, listed: FileInfo, version: str, server: Server) -> None:
        self.size, self.version = listed.size, version
        self.reads_are_long = not server.sends_ranges
        self._listed, self._server = listed, server
        self._turn = threading.Lock()

    @abc.abstractmethod
    def get(
        self, headers: Mapping[str, str], wants_body: Callable[[Response], bool]
    ) -> Response: ...

    def check(self, response: Response) -> None:
        """Raise `Changed` if the response is of another version."""
        if response.status == 416 or response.file_size not in (None, self.size):
            raise Changed

    def read(self, offset: int, size: int) -> Any:
        is_known = self._server.sends_ranges and self._listed not in _whole_files
        if is_known and (data := self._range(offset, size, takes_whole=False)) is not None:
            return data
        # Until ranges are known to work, requests go in turn, since each may bring the whole file.
        with self._turn:
            if (whole := _whole_files.get(self._listed)) is not None:
                return whole[offset : offset + size]
            if is_known or not self._server.sends_ranges:
                return self._range(offset, size, takes_whole=True)
        return self.read(offset, size)

    def _range(self, offset: int, size: int, *, takes_whole: bool) -> bytes | None:
        def is_range(response: Response) -> bool:
            return response.status == 206 and not response.is_compressed

        def wants_body(response: Response) -> bool:
            self.check(response)
            return is_range(response) or (
                response.status == 200 and (takes_whole or size == self.size)
            )

        span = f"{offset}-{offset + size - 1}"
        response = self.get({**UNCOMPRESSED, "Range": f"bytes={span}"}, wants_body)
        self.check(response)
        if is_range(response):
            sent = response.headers.get("Content-Range", f"bytes {span}")
            if not sent.removeprefix("bytes").lstrip(" =").startswith(f"{offset}-"):
                raise ValueError(f"asked for bytes {span}, the server sent {sent}")
            self._server.sends_ranges, self.reads_are_long = True, False
            data = response.body
            # Some servers send only so much at a time.
            if 0 < len(data) < size and not sent.partition("/")[0].endswith(span):
                data += self._range(offset + len(data), size - len(data), takes_whole=True) or b""
            return data[:size]
        if response.status == 200 and size == self.size:
            return response.body
        if not takes_whole:
            return None
        if response.status != 200:
            self.check(response := self.get(UNCOMPRESSED, lambda response: True))
        if len(response.body) != self.size:
            raise ConnectionError(f"got {len(response.body)} of {self.size} bytes")
        monitor.warn(
            f"{self._server.origin} sends no ranges, so each worker downloads whole files and "
            "keeps the last few in memory; for large data, download it first."
        )
        _keep(self._listed, response.body)
        return response.body[offset : offset + size]


def _keep(listed: FileInfo, content: bytes) -> None:
    with _whole_files_lock:
        _whole_files[listed] = content
        total = sum(map(len, _whole_files.values()))
        while total > _WHOLE_FILES_BYTES and len(_whole_files) > 1:
            total -= len(_whole_files.popitem(last=False)[1])
