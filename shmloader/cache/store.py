"""A client's side of its store: which store that is, and its holds on what it needs there.

Clients and workers use a store, and never the supervisor, whose loop must not wait for a disk.
Only workers read and write entries, through `workers/storage/cache.py`.
"""

import contextlib
import copy
import os
import re
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

from msgspec.structs import replace

from shmloader import checks
from shmloader.errors import LostEntryError, SpecError, StoreError
from shmloader.log import log
from shmloader.protocol.recipe import BucketSettings, StoreSettings
from shmloader.system.credentials import pickled_storage
from shmloader.text import is_remote, is_url, shown, size_text

from .folder import Folder, Hold, Listed, default_folder, on_disk

ENVIRONMENT = "SHMLOADER_STORE"
_SERVICES = {"s3": "S3", "s3a": "S3", "gs": "GCS", "gcs": "GCS", "abfs": "Azure", "abfss": "Azure"}
#: What follows the scheme: no query, and no empty or dotted name, which services treat differently.
_BUCKET_PATH = re.compile(r"[^/?#\[\]]+(/(?!\.\.?(/|$))[^/?#]+)*/?")
_RENEW_SECONDS = 10.0
#: Of one entry. Damage is found an entry at a time, and a power cut may leave hundreds.
_MOST_LOSSES = 12
#: Beside prepared rows lie their digest, their footer and their counts, in a disk block each.
_BESIDE_BYTES = 16 << 10
#: For the rest being larger than what was seen, and for the uses that are yet to come.
_MARGIN = 1.1
_USES_BYTES = 64 << 10

_T = TypeVar("_T")

_announced: set[bytes] = set()


class Store:
    """A folder, or a bucket with this host's default folder in front of it.

    Without either from the user it is the default folder, and only for work that needs a store.

    Attributes:
        is_open: Whether this client uses it.
        name: The folder or the URL, for messages.
        held_until_release: What else the client's rows lie in, which ends with its last reference.
    """

    def __init__(self, place: Any = None, size: Any = None, label: str = "") -> None:
        if place is None:
            place = os.environ.get(ENVIRONMENT) or None
        self.is_given = self.is_open = place is not None
        path, bucket = default_folder() if place is None else _checked(place), None
        if is_url(path):
            url, path = path.rstrip("/"), default_folder()
            bucket = BucketSettings(url, pickled_storage(None, [url]), label)
        self.settings = StoreSettings(
            os.fsencode(os.path.abspath(os.path.expanduser(path))),
            None if size is None else checks.size("store_size", size),
            bucket,
        )
        self.folder = Folder(self.settings)
        self.name = shown(bucket.url if bucket else self.folder.path)
        self._label = label
        self.held_until_release: list[object] = []
        self._holds: dict[str, Hold] = {}
        self._renewed_at = time.monotonic()
        self._scopes: list[weakref.ref[Store]] = []

    def log_in(self, options: Mapping[str, Any] | None, source_paths: list[str]) -> None:
        """A bucket gets the `storage_options` too, unless they are for another kind of storage."""
        if (bucket := self.settings.bucket) is None or not options:
            return
        own, urls = urlsplit(bucket.url), [urlsplit(p) for p in source_paths if is_remote(p)]
        if urls and all(_SERVICES.get(url.scheme) != _SERVICES[own.scheme] for url in urls):
            return
        if any(url.netloc != own.netloc for url in urls):  # Public data, and a store of one's own.
            options = {name: v for name, v in options.items() if name not in ("anon", "anonymous")}
        bucket = replace(bucket, storage=pickled_storage(options, [bucket.url]))
        self.settings = replace(self.settings, bucket=bucket)

    def insist_on_bucket(self, *, on_any_host: bool = False) -> None:
        """For work whose only aim is the bucket. Other hosts use their own default folders."""
        if (bucket := self.settings.bucket) is not None:
            folder = b"" if on_any_host else self.settings.folder
            bucket = replace(bucket, is_required=True)
            self.settings = replace(self.settings, folder=folder, bucket=bucket)

    def open(self, reason: str) -> None:
        """`reason` names what needs it. A process tells of each default folder once."""
        was_open, self.is_open = self.is_open, True
        if not was_open and self.settings.folder not in _announced:
            _announced.add(self.settings.folder)
            log.warning(
                "Keeping %s in %s; give store= or set %s to choose another folder.",
                reason,
                shown(self.folder.path),
                ENVIRONMENT,
            )

    def hold(
        self,
        purpose: str,
        keys: list[bytes],
        *,
        pinned: bool | None = None,
        is_transient: bool = False,
    ) -> Hold:
        """List these entries as this client's, in place of any earlier ones for this purpose.

        `pinned` entries are never evicted meanwhile. By default they are pinned unless a bucket can
        give them again. Transient ones are deleted when their last hold ends.
        """
        pinned = self.settings.bucket is None if pinned is None else pinned
        hold = Hold(self.folder, Listed(self._label, pinned, b"".join(keys), is_transient))
        self._holds[purpose] = hold
        return hold

    def scoped(self) -> "Store":
        """The same store with holds of its own, which end when it is collected, or with these."""
        scope = copy.copy(self)
        scope._holds, scope._scopes, scope.held_until_release = {}, [], []
        self._scopes = [*(each for each in self._scopes if each()), weakref.ref(scope)]
        return scope

    def drop(self, purpose: str) -> None:
        """End a hold, if there is one."""
        if (hold := self._holds.pop(purpose, None)) is not None and hold.release():
            others = [each for each in list(self._holds.values()) if each.is_transient]
            self.discard(set(hold.listed()).difference(*(each.listed() for each in others)))

    def drop_transient(self, besides: Collection[str]) -> None:
        for purpose, hold in list(self._holds.items()):
            if hold.is_transient and purpose not in besides:
                self.drop(purpose)

    def renew(self, *, now: bool = False) -> None:
        """Called for every batch, and does its work every few seconds."""
        if now or time.monotonic() - self._renewed_at > _RENEW_SECONDS:
            self._renewed_at = time.monotonic()
            for hold in list(self._holds.values()):
                hold.renew()
            for scope in self._living_scopes():
                scope.renew(now=True)

    def release(self) -> None:
        self.held_until_release.clear()
        for purpose in list(self._holds):
            self.drop(purpose)
        for scope in self._living_scopes():
            scope.release()

    def _living_scopes(self) -> list["Store"]:
        return [scope for each in self._scopes if (scope := each()) is not None]

    def describe(self, read_bytes: int, written_bytes: int) -> dict[str, Any] | None:
        """For `Client.stats`."""
        if not self.is_open:
            return None
        return {
            "path": self.folder.path,
            "url": self.name if self.settings.bucket else None,
            "bytes": self.folder.used_bytes(),
            "read_bytes": read_bytes,
            "written_bytes": written_bytes,
        }

    def discard(self, keys: Iterable[bytes]) -> None:
        """Delete these entries from this host's folder, if they are there."""
        self.folder.discard(keys)

    def room_bytes(self) -> int:
        """How large the store may grow before it evicts."""
        return self.folder.limits(self.folder.used_bytes()).kept_bytes

    def fits(self, size: int) -> bool:
        return size <= self.room_bytes()

    def require(self, size: int, keys: Sequence[bytes] = ()) -> None:
        """Like `require_local`, for entries that a bucket would keep."""
        if self.settings.bucket is None:
            self.require_local(size, keys)

    def require_local(self, size: int, keys: Sequence[bytes] = ()) -> None:
        """Raise now, and not when the store has filled up, unless `size` is free for these."""
        used = self.folder.used_bytes()
        limit = self.folder.limits(used).most_bytes
        # A store that has them all needs no room, and may lie on a disk that has none.
        if used + size <= limit or (keys and all(map(self.bytes_of, keys))):
            return
        if (need := size + self.held_bytes(besides=keys)) > limit:
            raise self.folder.too_small(need, limit)

    def bytes_of(self, key: bytes) -> int:
        """What an entry takes on disk, or 0 if it is missing."""
        with contextlib.suppress(OSError):
            return on_disk(os.stat(self.folder.entry(key)).st_size)
        return 0

    def held_bytes(self, besides: Sequence[bytes]) -> int:
        """What this client's lasting holds, and the other entries in them, take."""
        scopes = [self, *self._living_scopes()]
        holds = [h for each in scopes for h in list(each._holds.values()) if not h.is_transient]
        keys = {key for hold in holds for key in hold.listed()}.difference(besides)
        return sum(map(self.bytes_of, keys)) + sum(on_disk(hold.size) for hold in holds)


def _checked(place: Any) -> str:
    path = os.fsdecode(place) if isinstance(place, str | os.PathLike) else ""
    is_valid = bool(path) and "\0" not in path
    if is_valid and is_url(path):
        scheme, _, rest = path.partition("://")
        is_valid = scheme.lower() in _SERVICES and _BUCKET_PATH.fullmatch(rest) is not None
    if not is_valid:
        raise SpecError(
            "store must be the path of a folder, or a URL such as s3://bucket/store, gs://... or "
            f"abfss://..., not {shown(path) if is_url(path) else shown(repr(place))}"
        )
    return path


def with_repair(
    action: Callable[[], _T],
    repair: Callable[[], None] = lambda: None,
    *,
    concerns: Callable[[str], bool] = lambda entry: True,
) -> _T:
    """The one repair loop. An entry may be deleted or found damaged at any time.

    Whenever one is lost that `concerns` this caller, `repair` is called, and `action` again.
    """
    lost: LostEntryError | None = None
    losses: Counter[str] | None = None  # This runs for every batch, and a Counter is slow to make.
    while True:
        try:
            if lost is not None:
                repair()
            return action()
        except LostEntryError as error:
            lost, losses = error, losses or Counter()
            losses[error.entry] += 1
            if losses[error.entry] > _MOST_LOSSES or not concerns(error.entry):
                raise


@contextlib.contextmanager
def estimating_disk_need(
    store: Store, label: str, keys: list[bytes], source_bytes: list[int]
) -> Iterator[None]:
    """If the store fills up while these entries are made, the error says what all of them need.

    Each is made from so many `source_bytes`.
    """
    try:
        yield
    except StoreError as error:
        if error.code != "store_full":
            raise
        sizes = list(map(store.bytes_of, keys))
        used = sum(before for before, after in zip(source_bytes, sizes, strict=True) if after)
        growth = sum(sizes) / used if used else 1.0
        own = growth * sum(source_bytes) + _BESIDE_BYTES * len(keys)
        need = int(_MARGIN * own) + _USES_BYTES + store.held_bytes(besides=keys)
        basis = "the part that is done" if used else "its size before that, as no part is done"
        raise error.with_message(
            f"{error}. All of {label} needs about {need} bytes ({size_text(need)}) once it is "
            f"prepared, going by {basis}."
        ) from None
