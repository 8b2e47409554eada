"""The services that `pyarrow.fs` speaks to: S3, GCS, Azure and HDFS.

`ArrowService` is all that Azure and HDFS need. `S3` adds a bucket's region, and credentials that
can be renewed. On GCS a file's version is its generation. There pyarrow starts a download of the
whole of each object that it opens, so `Gcs` requests ranges directly wherever it can get a token.
"""

import configparser
import contextlib
import datetime
import functools
import importlib
import json
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from pyarrow import fs

from shmloader.errors import DataError, SpecError
from shmloader.text import quoted, shown

from .http import HttpClient, HttpFile, Response, Server, proxy_options
from .service import (
    Cause,
    Diagnosis,
    FileInfo,
    RemoteFile,
    Service,
    diagnose,
    in_thread,
    keep_secret,
    result_of,
    time_stamp,
    version_in,
)

_ALIASES = {
    "key": "access_key",
    "secret": "secret_key",
    "token": "session_token",
    "anon": "anonymous",
    "endpoint_url": "endpoint_override",
    "endpoint": "endpoint_override",
    "region_name": "region",
    "aws_access_key_id": "access_key",
    "aws_secret_access_key": "secret_key",
    "aws_session_token": "session_token",
    "aws_region": "region",
}
_KEYS = ("access_key", "secret_key", "session_token")
_CONNECT_SECONDS = 10.0
_JUST_RENEWED_SECONDS = 1.0
#: Each setting's variable, and its value without that.
_PROFILE_SETTINGS = {
    "profile": ("AWS_PROFILE", "default"),
    "config_file": ("AWS_CONFIG_FILE", "~/.aws/config"),
    "credentials_file": ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
}
_PROFILE_KEYS = {
    "aws_access_key_id": "access_key",
    "aws_secret_access_key": "secret_key",
    "aws_session_token": "session_token",
}
_PROFILE_LOCATION = {"region": "region", "endpoint_url": "endpoint_override"}

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_only"
#: Files whose readers know gzip by its first bytes.
_READ_COMPRESSED = (".jsonl", ".ndjson", ".json", ".tar", ".tgz", ".gz")


class ArrowService(Service):
    """A URL is `origin` and a path. To the file system, that is `root` and the same path."""

    lists_deep = True

    def __init__(self, origin: str, root: str, system: Any) -> None:
        super().__init__(origin)
        self.system = system
        self._origin, self._root = origin, root

    def info(self, url: str) -> FileInfo:
        info = self.system.get_file_info(self.path(url))
        if info.type == fs.FileType.NotFound:
            raise FileNotFoundError(url)
        return self._entry(info, url)._replace(url=url)

    def children(self, url: str) -> list[FileInfo]:
        return self._select(url, recursive=False)

    def descendants(self, url: str) -> list[FileInfo]:
        return [entry for entry in self._select(url, recursive=True) if not entry.is_folder]

    def open(self, listed: FileInfo) -> RemoteFile:
        return ArrowFile(self, listed.url)

    def write(self, url: str, content: bytes | memoryview) -> None:
        with self.system.open_output_stream(self.path(url), compression=None) as stream:
            stream.write(content)

    def remove(self, url: str) -> None:
        self.system.delete_file(self.path(url))

    def objects(self, url: str) -> list[tuple[str, int, float]]:
        """The URL, size and time of change of each file at any depth below a folder."""
        selector = fs.FileSelector(self.path(url), recursive=True, allow_not_found=True)
        files = (info for info in self.system.get_file_info(selector) if info.is_file)
        return [(self._entry(f, url).url, f.size or 0, (f.mtime_ns or 0) / 1e9) for f in files]

    def path(self, url: str) -> str:
        path = (self._root + url[len(self._origin) :]).rstrip("/")
        return path.lstrip("/") if self._root != "/" else path[1:] or "/"

    def tag_of(self, file: Any) -> str:
        """What names an open file's content, if anything does."""
        details = {name.lower(): value for name, value in file.metadata().items()}
        return str(details.get("etag", b"").decode())

    def _select(self, url: str, *, recursive: bool) -> list[FileInfo]:
        selector = fs.FileSelector(self.path(url), recursive=recursive)
        return [self._entry(info, url) for info in self.system.get_file_info(selector)]

    def _entry(self, info: Any, near: str) -> FileInfo:
        below = info.path.removeprefix(self._root).lstrip("/")
        url, moment = f"{near[: len(self._origin)]}/{below}", info.mtime_ns
        if not info.is_file:
            return FileInfo(url, 0, "", is_folder=True)
        return FileInfo(url, info.size or 0, time_stamp(str(moment), moment and moment / 1e9))


class ArrowFile(RemoteFile):
    def __init__(self, service: ArrowService, url: str) -> None:
        self._service, self._url = service, url
        self._opened = self._open()
        self.size, self.version = self._describe(self._opened[1])

    def read(self, offset: int, size: int) -> Any:
        if self._opened[0] is not self._service.system:  # It has new credentials.
            self._opened = self._open()
        return self._opened[1].read_at(size, offset)

    def current(self) -> tuple[int, str]:
        return self._describe(self._open()[1])

    def _open(self) -> tuple[Any, Any]:
        system = self._service.system
        return system, system.open_input_file(self._service.path(self._url))

    def _describe(self, file: Any) -> tuple[int, str]:
        tag = self._service.tag_of(file)
        self.is_exact = bool(tag)
        return file.size(), tag or version_in(self._service.info(self._url).stamp)


def arrow_service(origin: str, options: dict[str, Any]) -> ArrowService:
    parts = urlsplit(origin)
    if parts.scheme.startswith("abfs"):
        container, implied = _azure_options(origin)
        if options.keys() & {"sas_token", "client_id"}:
            implied.pop("account_key", None)
        if "account_name" not in (options := {**implied, **options}):
            raise SpecError(
                f"{shown(origin)} names no account; write it as "
                "abfss://container@account.dfs.core.windows.net, or set account_name in "
                "storage_options"
            )
        return ArrowService(origin, container, fs.AzureFileSystem(**options))
    if not options:
        return ArrowService(origin, "/", fs.FileSystem.from_uri(f"{origin}/")[0])
    return ArrowService(origin, "/", fs.HadoopFileSystem(**{**_hdfs_options(origin), **options}))


def _azure_options(origin: str) -> tuple[str, dict[str, Any]]:
    """The container, unless the path starts with it, and the options that the URL implies."""
    parts = urlsplit(origin)
    host, user = parts.netloc.rpartition("@")[2], unquote(parts.username or "")
    implied = {"account_key": unquote(parts.password)} if parts.password else {}
    account, _, rest = host.partition(".")
    kind, _, domain = rest.partition(".")
    if kind in ("blob", "dfs") and domain:  # [container@]account.dfs.core.windows.net
        implied["account_name"] = account
        implied |= {f"{api}_storage_authority": f".{api}.{domain}" for api in ("blob", "dfs")}
        return user, implied
    if user:
        implied["account_name"] = user
    if "." not in host and ":" not in host:  # [account@]container
        return host, implied
    for api in ("blob", "dfs"):  # [account@]host:port, as emulators have it
        implied[f"{api}_storage_authority"] = host
        implied[f"{api}_storage_scheme"] = "https" if parts.scheme == "abfss" else "http"
    return "", implied


def _hdfs_options(origin: str) -> dict[str, Any]:
    """Without a port, the name may be a logical one, which Hadoop's own settings resolve."""
    parts = urlsplit(origin)
    host = parts.netloc.rpartition("@")[2].removesuffix(f":{parts.port}")
    host = f"{parts.scheme}://{host}" if parts.scheme == "viewfs" else host or "default"
    user = {"user": unquote(parts.username)} if parts.username else {}
    return {"host": host, "port": parts.port or 0, **user}


class S3(ArrowService):
    """`ambient` is what the trainer's environment says, which the options override."""

    def __init__(
        self, origin: str, options: dict[str, Any], ambient: dict[str, str], stall_seconds: float
    ) -> None:
        bucket = origin.partition("://")[2]
        super().__init__(origin, bucket, None)
        options = {**options.pop("client_kwargs", {}), **options}
        options = {_ALIASES.get(name, name): v for name, v in options.items() if v is not None}
        named = options.pop("profile", "")
        self._profile = Profile(named, ambient)
        is_given = any(options.get(name) for name in ("access_key", "anonymous", "role_arn"))
        inherited = ["region", "endpoint_override", *(() if is_given or named else _KEYS)]
        self._options = {
            "retry_strategy": fs.AwsStandardS3RetryStrategy(1),
            # The SDK's own limits are 3 s and 1 s, which a large listing does not meet.
            "request_timeout": stall_seconds,
            "connect_timeout": _CONNECT_SECONDS,
            "allow_delayed_open": True,  # A small object is then written by one request.
            **self._profile.location(),
            **{name: ambient[name] for name in inherited if name in ambient},
            **options,
        }
        self._has_fixed_keys = is_given or "access_key" in self._options
        if "region" not in options and "endpoint_override" not in self._options:
            self._options["region"] = self._region_of(origin, bucket)
        self._lock, self._renewed_at = threading.Lock(), -float("inf")
        self._connect()

    def renew(self, refusal: Diagnosis) -> bool:
        """Go to the region that S3 names, or read the credentials again, which may have expired."""
        return result_of(in_thread(lambda: self._renew(refusal)))

    def _renew(self, refusal: Diagnosis) -> bool:
        with self._lock:
            is_elsewhere, region = refusal.cause is Cause.MOVED, refusal.region
            if is_elsewhere and not region:
                try:  # pyarrow passes the region on only for some kinds of request.
                    self.system.get_file_info(self.path(self._origin))
                except OSError as error:
                    region = diagnose(error).region
            # Many requests are refused at once, and one renewal serves them all.
            is_due = time.monotonic() - self._renewed_at > _JUST_RENEWED_SECONDS
            if region and region != self._options.get("region"):
                self._options["region"] = region
                self._connect()
            elif is_due and not self._has_fixed_keys:
                self._connect()
                self._renewed_at = time.monotonic()
            return is_elsewhere or not self._has_fixed_keys

    def _connect(self) -> None:
        keys = {} if self._has_fixed_keys else self._profile.keys()
        keep_secret(keys)
        self.system = fs.S3FileSystem(**{**self._options, **keys})

    def _region_of(self, origin: str, bucket: str) -> str:
        """The environment names the trainer's own region, which need not be the bucket's."""
        usual: str = self._options.get("region", "")

        def ask() -> str:
            try:
                return str(fs.resolve_s3_region(bucket))
            except (OSError, ValueError) as error:
                if usual:  # A private network may reach no other region.
                    return usual
                if diagnose(error).cause is Cause.MISSING:
                    raise SpecError(
                        f"{shown(origin)} does not exist; check the URL", code="no_files"
                    ) from None
                raise

        # These are clouds of their own, with names of buckets that the main one may use too.
        return usual if usual.startswith(("cn-", "us-gov-")) else self.retrier.run(origin, ask)


class Profile:
    """The AWS profile that a trainer has chosen, which a daemon's workers cannot inherit."""

    def __init__(self, name: str, ambient: dict[str, str]) -> None:
        own = {
            key: os.environ.get(name) or usual for key, (name, usual) in _PROFILE_SETTINGS.items()
        }
        chosen = {key: ambient[key] for key in _PROFILE_SETTINGS if key in ambient}
        chosen |= {"profile": name} if name else {}
        self._settings = {**own, **chosen}
        self._name = self._settings["profile"]
        self._is_chosen = bool(chosen)
        # Keys in this process's environment would come before any profile.
        self._is_inherited = self._settings == own and not os.environ.get("AWS_ACCESS_KEY_ID")

    def location(self) -> dict[str, str]:
        """Its region and endpoint, as options of pyarrow's."""
        return _renamed(self._read(), _PROFILE_LOCATION)

    def keys(self) -> dict[str, str]:
        """Its keys as they are now, or none where pyarrow finds the right ones by itself."""
        if not self._is_chosen:
            return {}
        values = self._read()
        if "aws_access_key_id" in values and "role_arn" not in values:
            return _renamed(values, _PROFILE_KEYS)
        if self._is_inherited or (not values and self._name == "default"):
            return {}
        if not values:
            raise SpecError(
                f"The AWS profile {quoted(self._name)} is in neither "
                f"{self._settings['config_file']} nor {self._settings['credentials_file']}; "
                "check AWS_PROFILE"
            )
        return self._by_botocore()

    def _read(self) -> dict[str, str]:
        values: dict[str, str] = {}
        for file in ("config_file", "credentials_file"):
            parser = configparser.RawConfigParser(strict=False)
            # The error of a malformed file would quote its lines.
            with contextlib.suppress(configparser.Error, UnicodeError):
                parser.read(os.path.expanduser(self._settings[file]))
            for section in (self._name, f"profile {self._name}"):
                values |= parser[section] if parser.has_section(section) else {}
        return values

    def _by_botocore(self) -> dict[str, str]:
        """Roles, single sign-on and helper programs."""
        try:
            from botocore.session import Session
        except ImportError:
            raise SpecError(
                f"The AWS profile {quoted(self._name)} holds no keys; install botocore, "
                "or start the daemon with the same AWS_PROFILE"
            ) from None
        session = Session()
        for key, value in self._settings.items():
            session.set_config_variable(key, value)
        try:
            found = session.get_credentials().get_frozen_credentials()
        except Exception as error:
            raise DataError(
                f"The AWS profile {quoted(self._name)} gives no credentials "
                f"({type(error).__name__}: {error}); log in again",
                code="access_denied",
            ) from None
        keys = {"access_key": found.access_key, "secret_key": found.secret_key}
        return keys | ({"session_token": found.token} if found.token else {})


def _renamed(values: dict[str, str], names: dict[str, str]) -> dict[str, str]:
    return {new: values[old] for old, new in names.items() if values.get(old)}


class _GzipEncoded(Exception):
    """pyarrow would give the decompressed bytes, cut off at the compressed size."""


class Gcs(ArrowService):
    def __init__(self, origin: str, options: dict[str, Any], stall_seconds: float) -> None:
        # Left alone, Google's client would try for 15 minutes within each attempt.
        system = fs.GcsFileSystem(**{"retry_time_limit": datetime.timedelta(seconds=1), **options})
        super().__init__(origin, origin.partition("://")[2], system)
        self._options, self._stall_seconds = options, stall_seconds
        self._lock = threading.Lock()
        self._opener = functools.cache(self._direct_opener)

    def open(self, listed: FileInfo) -> RemoteFile:
        with self._lock:
            open_directly = self._opener()
        if open_directly is not None:
            return open_directly(listed)
        try:
            file = super().open(listed)
        except _GzipEncoded:
            raise _gzip_error(listed.url) from None
        file.is_pinned = True  # pyarrow asks for every range by generation.
        return file

    def tag_of(self, file: Any) -> str:
        """The ETag would also change with labels and permissions."""
        if not (size := file.size()):
            return "empty"
        if file.metadata().get("Content-Encoding") == b"gzip":
            raise _GzipEncoded
        file.seek(size - 1)  # This ends the download that has begun.
        generation = str(file.metadata()["generation"].decode())
        file.read(1)
        return generation

    def _direct_opener(self) -> Callable[[FileInfo], RemoteFile] | None:
        options = self._options
        emulator = os.environ.get("CLOUD_STORAGE_EMULATOR_ENDPOINT")
        host = options.get("endpoint_override") or "storage.googleapis.com"
        endpoint = emulator or f"{options.get('scheme') or 'https'}://{host}"
        try:
            if options.get("target_service_account"):
                return None
            is_fixed = options.get("anonymous") or options.get("access_token") or emulator
            token = (lambda: options.get("access_token") or "") if is_fixed else _default_token()
            if token is None:
                return None
            api = JsonApi(endpoint, token, self._stall_seconds)
        except ImportError:
            return None
        return lambda listed: GcsFile(api, self.path(listed.url), listed)


class JsonApi:
    """`token` gives an access token that is valid now, or "" for anonymous requests."""

    def __init__(self, endpoint: str, token: Callable[[], str], stall_seconds: float) -> None:
        self.server, self._token = Server(endpoint), token
        self._http = HttpClient(proxy_options(endpoint), stall_seconds)

    def get(self, path: str, headers: Mapping[str, str], *args: Any, **options: Any) -> Response:
        if token := self._token():
            headers = {**headers, "Authorization": f"Bearer {token}"}
        url = f"{self.server.origin}/storage/v1/{path}"
        return self._http.send("GET", url, headers, *args, **options)


class GcsFile(HttpFile):
    """Ranges of one generation of an object, as it is stored."""

    is_exact = is_pinned = True

    def __init__(self, api: JsonApi, path: str, listed: FileInfo) -> None:
        bucket, _, name = path.partition("/")
        self._api, self._path = api, f"b/{bucket}/o/{quote(name, safe='')}"
        metadata = self._metadata()
        size, generation = int(metadata["size"]), str(metadata["generation"])
        super().__init__(listed._replace(size=size), generation, api.server)
        self._is_gzip = metadata.get("contentEncoding") == "gzip"
        if self._is_gzip and not name.lower().endswith(_READ_COMPRESSED):
            raise _gzip_error(listed.url)

    def get(self, headers: Mapping[str, str], wants_body: Callable[[Response], bool]) -> Response:
        if self._is_gzip:  # Otherwise GCS would decompress it, and ignore the range.
            headers = {**headers, "Accept-Encoding": "gzip"}
        path = f"{self._path}?alt=media&generation={self.version}"
        return self._api.get(path, headers, wants_body, decompress=not self._is_gzip)

    def current(self) -> tuple[int, str]:
        metadata = self._metadata()
        return int(metadata["size"]), str(metadata["generation"])

    def _metadata(self) -> Any:
        return json.loads(self._api.get(self._path, {}).body)


def _gzip_error(url: str) -> DataError:
    return DataError(
        f"{shown(url)} has Content-Encoding: gzip. Only JSON and tar files can be read so, with "
        "the `remote` extra and no target_service_account; upload it again without --gzip-local"
    )


def _default_token() -> Callable[[], str] | None:
    """Application default credentials, which are renewed before they expire."""
    auth = importlib.import_module("google.auth")
    transport = importlib.import_module("google.auth.transport.requests")

    try:
        credentials, _ = auth.default(scopes=[_SCOPE])
    except auth.exceptions.DefaultCredentialsError:
        return None
    lock = threading.Lock()

    def token() -> str:
        with lock:
            if not credentials.valid:
                try:
                    credentials.refresh(transport.Request())
                except auth.exceptions.RefreshError as error:
                    raise (OSError if error.retryable else PermissionError)(str(error)) from None
                keep_secret({"token": credentials.token})
            return str(credentials.token)

    return token
