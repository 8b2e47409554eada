"""The Hugging Face Hub, whose API allows few calls.

Only listing calls it. A file's stamp is its blob's hash, "#", and the commit that was listed. Every
worker reads at that commit, so there is nothing to check, whatever is pushed meanwhile.
"""

import contextlib
import functools
import json
import os
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from shmloader.errors import DataError, SpecError
from shmloader.text import shown

from .. import monitor
from .http import HttpClient, HttpFile, Response, Server, proxy_options
from .service import Diagnosis, FileInfo, HttpError, RemoteFile, Service, keep_secret

_URL = re.compile(
    r"(?P<root>hf://(?:(?P<kind>datasets|spaces|models)/)?(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?)(?:/(?P<path>.*))?",
    re.I | re.S,
)
_ENDPOINT = "https://huggingface.co"
_FOLDERS_KEPT = 64
_MOST_REDIRECTS = 10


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
