"""Plain HTTP servers: their validators, and their index pages as folders."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Mapping
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from shmloader.errors import DataError
from shmloader.text import shown

from .http import UNCOMPRESSED, HttpClient, HttpFile, Response, Server
from .service import (
    Changed,
    FileInfo,
    HttpError,
    RemoteFile,
    Service,
    time_stamp,
    unproven,
    version_in,
)

_MOST_PAGES = 100_000
_BARE_URL = re.compile(r"https?://[^\s<>\"']+")


class Web(Service):
    def __init__(self, origin: str, options: dict[str, Any], stall_seconds: float) -> None:
        super().__init__(origin)
        self.http = HttpClient(options, stall_seconds)
        self._server = Server(shown(origin))

    def info(self, url: str) -> FileInfo:
        if url.endswith("/") and "?" not in url:
            if "*" in url:
                raise FileNotFoundError(url)
            return FileInfo(url, 0, "", is_folder=True)
        response = self.describe(url)
        if _is_page(response) and "?" not in url and self._is_folder(url, response):
            return FileInfo(url, 0, "", is_folder=True)
        if (size := response.file_size) is None:
            if _is_page(response):
                return FileInfo(url, 0, unproven(""))  # It is no data, whatever its size.
            raise DataError(f"The server does not give the size of {shown(url)}; download the file")
        return FileInfo(url, size, _stamp(response))

    def children(self, url: str) -> list[FileInfo]:
        page, seen = f"{url}/", set[str]()
        index = IndexPage(page)
        while page and page not in seen:
            seen.add(page)
            if len(seen) > _MOST_PAGES:
                raise DataError(f"The index of {shown(url)} has no last page; name the files")
            try:
                response = self.http.send("GET", page, {}, _may_be_page)
            except FileNotFoundError:
                if len(seen) == 1:
                    raise
                raise HttpError(404, "for a later page of its index") from None
            following = (
                index.add(response.url, response.body.decode(errors="replace"))
                or response.next_page
            )
            page = following and urljoin(response.url, following)
        return index.entries()

    def open(self, listed: FileInfo) -> RemoteFile:
        return WebFile(self, listed, self._server)

    def describe(self, url: str) -> Response:
        """A URL that is signed for GET is refused for HEAD, and some servers know no HEAD."""
        try:
            response = self.http.send("HEAD", url, UNCOMPRESSED)
            if response.file_size is not None:
                return response
        except FileNotFoundError:
            pass
        except HttpError as refusal:
            if refusal.status in (408, 429) or refusal.status not in (*range(400, 500), 501):
                raise
        headers = {**UNCOMPRESSED, "Range": "bytes=0-0"}
        return self.http.send(
            "GET",
            url,
            headers,
            lambda response: response.status == 206 and not response.is_compressed,
        )

    def _is_folder(self, url: str, response: Response) -> bool:
        if urlsplit(response.url).path.endswith(urlsplit(url).path + "/"):
            return True
        if "." not in url.rpartition("/")[2]:
            with contextlib.suppress(FileNotFoundError):
                return bool(self.children(url))
        return False


class WebFile(HttpFile):
    """Every response is compared with the listing, so nothing need be asked before or after."""

    def __init__(self, web: Web, listed: FileInfo, server: Server) -> None:
        super().__init__(listed, version_in(listed.stamp), server)
        self.is_pinned = bool(self.version)
        self._web, self._url = web, listed.url

    def get(self, headers: Mapping[str, str], wants_body: Callable[[Response], bool]) -> Response:
        return self._web.http.send("GET", self._url, headers, wants_body)

    def check(self, response: Response) -> None:
        super().check(response)
        version = _version(response)
        if not version or version[0] != self.version[:1] or response.is_compressed:
            self.is_pinned = False  # It cannot be compared.
        elif version != self.version:
            raise Changed

    def current(self) -> tuple[int, str]:
        response = self._web.describe(self._url)
        return response.file_size or 0, _version(response)


def _is_page(response: Response) -> bool:
    return response.headers.get("Content-Type", "").startswith("text/html")


def _may_be_page(response: Response) -> bool:
    return _is_page(response) or "Content-Type" not in response.headers


def _version(response: Response) -> str:
    """A letter for the kind of validator, and a hash of it, since it is text from outside."""
    for header in ("ETag", "Last-Modified"):
        if value := response.headers.get(header, "").removeprefix("W/"):
            return header[0] + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:32]
    return ""


def _stamp(response: Response) -> str:
    """A weak ETag does not vouch for the bytes, and nginx's is only the second and the size."""
    tag, modified = response.headers.get("ETag", ""), response.seconds_in("Last-Modified")
    is_time = modified is not None and any(f"{int(modified):{base}}" in tag for base in "xd")
    if tag and not tag.startswith("W/") and not is_time:
        return _version(response)
    return time_stamp(_version(response), modified, response.seconds_in("Date"))


class IndexPage(HTMLParser):
    """Finds a folder's entries among its links, but for those that sort, or lead up or away."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder
        self._links: list[str] = []
        self._next = ""
        self._found: dict[str, FileInfo] = {}

    def add(self, url: str, text: str) -> str:
        """Take in the page that came from `url`. Gives the link to the next, if it has one."""
        self._links, self._next = [], ""
        self.reset()
        self.feed(text)
        self.close()
        for link in self._links:
            try:
                # After a redirect, links may lie below either address.
                below = _below(url, urljoin(url, link)) or _below(self._folder, link)
            except ValueError:
                continue
            path, _, query = below.partition("?")
            if not path.strip("/") or {".", ".."} & set(unquote(path).split("/")):
                continue
            name, is_folder = unquote(path).rstrip("/"), path.endswith("/")
            # A file may be linked twice, as to view it and to download it.
            if name not in self._found or not query:
                rest = path.rstrip("/") if is_folder else below
                self._found[name] = FileInfo(self._folder + rest, -1 + is_folder, "", is_folder)
        return self._next

    def entries(self) -> list[FileInfo]:
        return list(self._found.values())

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = dict(attrs)
        if link := (values.get("href") or "").strip():
            if "next" in (values.get("rel") or "").split():
                self._next = link
            elif tag == "a":
                self._links.append(link)

    def handle_data(self, data: str) -> None:
        self._links += _BARE_URL.findall(data)


def _below(folder: str, url: str) -> str:
    """The path and query of `url` from `folder` on, however each escapes the part they share."""
    above, parts = urlsplit(folder), urlsplit(url)
    shared, names = above.path.split("/")[:-1], parts.path.split("/")
    if parts.netloc.rpartition("@")[2].lower() != above.netloc.rpartition("@")[2].lower():
        return ""
    if list(map(unquote, names[: len(shared)])) != list(map(unquote, shared)):
        return ""
    return "/".join(names[len(shared) :]) + (f"?{parts.query}" if parts.query else "")
