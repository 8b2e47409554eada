"""Any other scheme that fsspec knows."""

import contextlib
import datetime
import threading
from typing import Any

import fsspec

from shmloader.errors import DataError
from shmloader.text import shown

from .service import FileInfo, RemoteFile, Service, time_stamp, version_in

_TAGS = ("generation", "ETag", "etag", "blob_id", "xet_hash", "sha")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "Last-Modified", "modify")


class Fsspec(Service):
    def __init__(self, origin: str, options: dict[str, Any]) -> None:
        super().__init__(origin)
        self.system, _ = fsspec.core.url_to_fs(origin, skip_instance_cache=True, **options)
        kind, base = type(self.system), fsspec.AbstractFileSystem
        # fsspec's own `find` passes over sub-folders that fail, and so does its asynchronous one.
        finder = getattr(kind, "_find", kind.find)
        self.lists_deep = finder.__module__ not in ("fsspec.spec", "fsspec.asyn")
        # Its own `cat_file` opens a file that reads ahead.
        self.read_options = {"cache_type": "none"} if kind.cat_file is base.cat_file else {}
        # One thread must not clear the cache of listings while another is using it.
        self._turn: Any = contextlib.nullcontext() if self.system.async_impl else threading.Lock()
        root = self.system._strip_protocol(origin).lstrip("/")
        # Some file systems keep the host in their paths and some do not.
        self._prefix = origin.removesuffix(root) if root else origin + "/"

    def info(self, url: str) -> FileInfo:
        return self._entry(self._afresh(self.system.info, url))._replace(url=url)

    def children(self, url: str) -> list[FileInfo]:
        found = map(self._entry, self._afresh(self.system.ls, f"{url}/", detail=True))
        return [entry for entry in found if entry.url != url]

    def descendants(self, url: str) -> list[FileInfo]:
        found = self._afresh(self.system.find, f"{url}/", detail=True)
        return list(map(self._entry, found.values()))

    def open(self, listed: FileInfo) -> RemoteFile:
        return FsspecFile(self, listed.url)

    def _afresh(self, method: Any, url: str, **options: Any) -> Any:
        with self._turn:
            self.system.invalidate_cache()
            return method(url, **options)

    def _entry(self, details: dict[str, Any]) -> FileInfo:
        url = self._prefix + details["name"].strip("/")
        if details["type"] == "directory":
            return FileInfo(url, 0, "", is_folder=True)
        if details.get("size") is None:
            raise DataError(f"The server does not give the size of {shown(url)}; download the file")
        if tag := next(filter(None, map(details.get, _TAGS)), None):
            return FileInfo(url, details["size"], str(tag))
        moment = next(filter(None, map(details.get, _TIMES)), "")
        seconds = moment.timestamp() if isinstance(moment, datetime.datetime) else moment
        stamp = time_stamp(str(moment), seconds if isinstance(seconds, int | float) else None)
        return FileInfo(url, details["size"], stamp)


class FsspecFile(RemoteFile):
    def __init__(self, service: Fsspec, url: str) -> None:
        self._service, self._url = service, url
        self.size, self.version = self.current()

    def read(self, offset: int, size: int) -> Any:
        system, options = self._service.system, self._service.read_options
        data = system.cat_file(self._url, start=offset, end=offset + size, **options)
        # A server that knows no ranges sends the whole file.
        return data[offset : offset + size] if len(data) == self.size > size else data

    def current(self) -> tuple[int, str]:
        entry = self._service.info(self._url)
        return entry.size, version_in(entry.stamp)
