"""Two HTTP services: plain web servers, and the Hugging Face Hub.

A web server's index pages serve as folders, and its `ETag` or `Last-Modified` as a file's version.

The Hub's API allows few calls, so only listing calls it. A file's stamp there is its blob's hash,
"#", and the commit that was listed. Every worker reads at that commit, so a later push changes
nothing.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Mapping
from html.parser import HTMLParser
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from shmloader.errors import DataError, SpecError
from shmloader.text import shown

from .. import monitor
from .http import UNCOMPRESSED, HttpClient, HttpFile, Response, Server, proxy_options
from .service import (
    Changed,
    Diagnosis,
    FileInfo,
    HttpError,
    RemoteFile,
    Service,
    keep_secret,
    time_stamp,
    unproven,
    version_in,
)

_MOST_PAGES = 100_000
_BARE_URL = re.compile(r"https?://[^\s<>\"']+")
_URL = re.compile(
    r"(?P<root>hf://(?:(?P<kind>datasets|spaces|models)/)?(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?)(?:/(?P<path>.*))?",
    re.I | re.S,
)
_ENDPOINT = "https://huggingface.co"
_FOLDERS_KEPT = 64
_MOST_REDIRECTS = 10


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


class Location(NamedTuple):
    """`root` is the URL as it was written, up to the path within the repository."""

    root: str
    kind: str
    name: str
    revision: str
    path: str

    @classmethod
    def of(cls, url: str) -> "Location":
        if not (parts := _URL.fullmatch(url)) or parts["name"].startswith(("datasets/", "spaces/")):
            raise SpecError(
                f"{shown(url)} names no repository; write hf://datasets/owner/name/path, "
                "with no wildcard before the path"
            )
        revision, path = unquote(parts["revision"] or "main"), (parts["path"] or "").strip("/")
        return cls(parts["root"], parts["kind"] or "models", parts["name"], revision, path)


class Hub(Service):
    lists_deep = rations_requests = True

    def __init__(self, options: dict[str, Any], stall_seconds: float) -> None:
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or _ENDPOINT
        self.endpoint: str = endpoint.rstrip("/")
        super().__init__(self.endpoint)
        self._token, self._login_file = options.get("token"), options.get("login_file", "")
        self._authorization = self._log_in()
        self._http = HttpClient(proxy_options(self.endpoint), stall_seconds)
        self._server = Server(shown(self.endpoint))
        # Threads ask in turn, so that the first one's answer serves the others.
        self._turn = threading.Lock()
        self._commit = functools.lru_cache(_FOLDERS_KEPT)(self._ask_commit)
        self._tree = functools.lru_cache(_FOLDERS_KEPT)(self._ask_tree)
        # The pages so far of a listing that failed. It may take more calls than one wait allows.
        self._unfinished: tuple[str, str, list[Any]] = ("", "", [])

    def info(self, url: str) -> FileInfo:
        location = Location.of(url)
        found = self._entries(location._replace(path=location.path.rpartition("/")[0]), deep=False)
        if not location.path:
            return FileInfo(url, 0, "", is_folder=True)
        if location.path not in found:
            raise FileNotFoundError(url)
        return found[location.path]._replace(url=url)

    def children(self, url: str) -> list[FileInfo]:
        return list(self._entries(Location.of(url), deep=False).values())

    def descendants(self, url: str) -> list[FileInfo]:
        found = self._entries(Location.of(url), deep=True).values()
        return [entry for entry in found if not entry.is_folder]

    def open(self, listed: FileInfo) -> RemoteFile:
        return HubFile(self, listed, self._server)

    def renew(self, refusal: Diagnosis) -> bool:
        before, self._authorization = self._authorization, self._log_in()
        return self._authorization != before

    def get(
        self,
        url: str,
        headers: Mapping[str, str],
        wants_body: Callable[[Response], bool] = lambda response: True,
    ) -> Response:
        """The token goes to the Hub alone, and not to the hosts that it sends readers on to."""
        is_hub = url.startswith(f"{self.endpoint}/")
        headers = {**headers, **self._authorization} if is_hub else headers
        return self._http.send("GET", url, headers, wants_body)

    def download_url(self, url: str) -> str:
        """Where the Hub redirects to. No `Range` is sent, or the signature would be bound to it."""
        for _ in range(_MOST_REDIRECTS):
            response = self._http.send(
                "GET", url, self._authorization, lambda response: False, follow_redirects=False
            )
            if response.status < 300:
                return url
            url = urljoin(url, response.headers.get("Location", ""))
            if not url.startswith(f"{self.endpoint}/"):
                return url
        raise HttpError(302, "Too many redirects")

    def _log_in(self) -> dict[str, str]:
        token = self._token
        if self._login_file:
            with contextlib.suppress(OSError, UnicodeError), open(self._login_file) as file:
                token = file.read().strip()
        keep_secret({"token": token})
        return {"Authorization": f"Bearer {token.strip()}"} if token else {}

    def _entries(self, location: Location, *, deep: bool) -> dict[str, FileInfo]:
        with self._turn:
            # A branch is asked for again by each task, since a new client must see new commits.
            commit = self._commit(location._replace(path=""), monitor.task_number())
            return self._tree(location._replace(revision=commit), deep)

    def _ask_commit(self, location: Location, task_number: int) -> str:
        if re.fullmatch(r"[0-9a-f]{40}", location.revision):
            return location.revision
        url = f"{self._api(location)}/revision/{quote(location.revision, safe='')}?expand=sha"
        return str(self._json(self.get(url, {}))["sha"])

    def _ask_tree(self, location: Location, deep: bool) -> dict[str, FileInfo]:
        folder = f"/{quote(location.path, safe='')}" if location.path else ""
        first = (
            f"{self._api(location)}/tree/{location.revision}{folder}?recursive={str(deep).lower()}"
        )
        _, page, items = self._unfinished if self._unfinished[0] == first else (first, first, [])
        while page:
            self._unfinished = (first, page, items)
            try:
                response = self.get(page, {})
            except FileNotFoundError:
                if page == first:
                    raise
                self._unfinished = ("", "", [])
                raise HttpError(404, "for a later page of its listing") from None
            items += self._json(response)
            page = response.next_page and urljoin(response.url, response.next_page)
        self._unfinished = ("", "", [])
        return {
            item["path"]: FileInfo(
                f"{location.root}/{item['path']}",
                item.get("size", 0),
                f"{item['oid']}#{location.revision}",
                is_folder=item["type"] == "directory",
            )
            for item in items
        }

    def _api(self, location: Location) -> str:
        return f"{self.endpoint}/api/{location.kind}/{location.name}"

    def _json(self, response: Response) -> Any:
        try:
            return json.loads(response.body)
        except ValueError:
            raise DataError(
                f"{shown(response.url)} did not answer in JSON; check HF_ENDPOINT and any proxy"
            ) from None


class HubFile(HttpFile):
    is_exact = is_pinned = True

    def __init__(self, hub: Hub, listed: FileInfo, server: Server) -> None:
        blob, _, commit = listed.stamp.partition("#")
        super().__init__(listed, blob, server)
        location = Location.of(listed.url)
        repository = f"{location.kind}/{location.name}".removeprefix("models/")
        self._hub = hub
        self._url = f"{hub.endpoint}/{repository}/resolve/{commit}/{quote(location.path)}"
        self._signed, self._resolving = "", threading.Lock()

    def get(self, headers: Mapping[str, str], wants_body: Callable[[Response], bool]) -> Response:
        """The Hub's redirects are rationed too, so each is used until it fails, as on expiry."""
        if signed := self._signed:
            try:
                return self._hub.get(signed, headers, wants_body)
            except (HttpError, FileNotFoundError) as error:
                if getattr(error, "status", 404) not in (400, 401, 403, 404):
                    raise
        with self._resolving:
            if self._signed == signed:  # Otherwise another thread has just renewed it.
                self._signed = self._hub.download_url(self._url)
        return self._hub.get(self._signed, headers, wants_body)

    def current(self) -> tuple[int, str]:
        return self.size, self.version
