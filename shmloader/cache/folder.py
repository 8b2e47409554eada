"""A store on disk: where its files lie, which are in use, and eviction.

    STORE/_shmloader-1/entries/ab/ab12...              an entry, which never changes
                       entries/ab/ab12....draft        an empty file, locked by the entry's maker
                       entries/ab/ab12....5e6f.draft   the entry while it is written
                       uses/cd34...                    a label, and the keys of some entries
                       size                            the bytes in use; its lock guards eviction

A client holds a shared lock on each of its *uses*, which the kernel drops however the client ends.
Eviction spares those entries, and removes the others in the order of their last use. The running
total in `size` spares each write a walk of the folder. It is raised before a write and so errs
upwards; every walk sets it right.

Locks only save work. Where the file system has none, a client keeps the time of its uses in the
future instead, and the total is checked more often.
"""

import contextlib
import errno
import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shmloader.errors import StoreError
from shmloader.names import PAGE_BYTES
from shmloader.protocol.messages import Record, encode
from shmloader.protocol.recipe import StoreSettings
from shmloader.system.memory import Addresses, try_lock
from shmloader.text import shown, size_text

from .keys import HELD_BYTES, KEY_BYTES, key_of

VERSION = 1
#: Listings pass over such names, so a store may lie in the folder of its data.
ROOT = f"_shmloader-{VERSION}"
DRAFT = ".draft"

_OWN_NAME = re.compile(r"[0-9a-f]{32}((\.[0-9a-f]{8})?\.draft)?")
_OWN_FOLDER = re.compile(r"[0-9a-f]{2}")
_CREATE_ATTEMPTS = 8
_HOLD_ATTEMPTS = 100
_PAUSE_SECONDS = 0.005
#: With no locks, a use or a draft counts as a living process's for so long after it was touched.
_LEASE_SECONDS = 900.0

#: Of its own size and the free disk, a store keeps the first share, and may take the second.
_KEPT_SHARE, _MOST_SHARE = 0.5, 0.95
_DISK_BLOCK_BYTES = 4096
#: A walk of more entries is slow, so it frees a share of the store more than it must.
_QUICK_WALK_ENTRIES = 128
_SPARE_SHARE = 0.05
_LOCK_SECONDS = 20.0
_TOTAL_BYTES = 54
_HOLDER_BYTES = 16

# Each holder of the total's lock leaves a random mark. One that was waited for in vain is noted.
_stuck: deque[bytes] = deque(maxlen=1)

#: Called often during long work.
Pulse = Callable[[], None]


class StoredFile(NamedTuple):
    """An entry or a draft."""

    path: str
    size: int
    used_at: float


class Use(NamedTuple):
    """`names` are those of its entries' files."""

    path: str
    size: int
    label: str
    names: list[str]
    used_at: float
    is_living: bool
    pinned: bool
    is_transient: bool = False


class Contents(NamedTuple):
    """`entries` are by their files' names."""

    entries: dict[str, StoredFile]
    uses: list[Use]

    @property
    def size(self) -> int:
        sizes = [entry.size for entry in self.entries.values()] + [use.size for use in self.uses]
        return sum(map(on_disk, sizes))

    def oldest_first(self) -> list[str]:
        """Of one dataset the large entries go first, since its counts are worth more a byte."""
        entries = self.entries
        return sorted(entries, key=lambda name: (entries[name].used_at, -entries[name].size))


class Limits(NamedTuple):
    """A store evicts beyond `kept_bytes`. What living clients need may take `most_bytes`."""

    kept_bytes: int
    most_bytes: int


class Folder:
    def __init__(self, settings: StoreSettings) -> None:
        self.size_bytes = settings.size_bytes
        self.path = os.fsdecode(settings.folder) or default_folder()
        self.root = os.path.join(self.path, ROOT)

    def entry(self, key: bytes) -> str:
        return f"{self.root}/entries/{key[:1].hex()}/{key.hex()}"

    def draft(self, key: bytes) -> str:
        """A path that nobody else writes to."""
        return f"{self.entry(key)}.{os.urandom(4).hex()}{DRAFT}"

    def create(self, path: str, flags: int = 0) -> int:
        """Open one of the store's files for writing, and make it and its folders if need be.

        Whoever may write to `root` may write to all below it, so one `chmod` shares an empty store.
        """
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        # Somebody may be deleting the store at this very moment.
        for _ in range(_CREATE_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):
                mode = self._make_folder(os.path.dirname(path))
                fd = os.open(path, flags, 0o600)
                with contextlib.suppress(OSError):  # It may be another user's.
                    os.fchmod(fd, mode & 0o666)
                return fd
        return os.open(path, flags, 0o600)

    def refresh(self, key: bytes) -> None:
        """NFS trusts what it knows of a folder's names for a minute, or until it changes them."""
        with contextlib.suppress(OSError):
            os.close(self.create(path := self.draft(key)))
            remove(path)

    def walk(self, pulse: Pulse = lambda: None) -> Contents:
        """No file of a foreign name is ever counted or removed."""
        entries = {}
        try:
            for folder in _scan(f"{self.root}/entries"):
                if _OWN_FOLDER.fullmatch(folder.name) and folder.is_dir(follow_symlinks=False):
                    for file in _own_files(folder.path):
                        with _unless_gone():
                            status = file.stat()
                            entries[file.name] = StoredFile(
                                file.path, status.st_size, status.st_mtime
                            )
                        pulse()
            # After the entries: a client lists an entry in a use before anybody makes it.
            uses = list(self._uses())
        except OSError as error:
            raise StoreError(
                f"The store {shown(self.path)} cannot be read ({error.strerror}); check its "
                "permissions, or give another store"
            ) from None
        for use in uses:
            for name in use.names if use.pinned else ():
                if (entry := entries.get(name)) is not None and entry.used_at < use.used_at:
                    entries[name] = entry._replace(used_at=use.used_at)
            pulse()
        return Contents(entries, uses)

    def used_bytes(self) -> int:
        with contextlib.suppress(OSError), open(f"{self.root}/size", "rb") as file:
            if (total := _read_total(file.fileno())) is not None:
                return total
        return self.walk().size

    def limits(self, used: int) -> Limits:
        path = self.root
        while not os.path.exists(path):
            path = os.path.dirname(path)
        disk = os.statvfs(path)
        room = used + disk.f_bavail * disk.f_frsize
        if self.size_bytes is None:
            return Limits(int(room * _KEPT_SHARE), int(room * _MOST_SHARE))
        return Limits(min(self.size_bytes, room), min(self.size_bytes, room))

    def reserve(self, fd: int, size: int, pulse: Pulse) -> None:
        """Make room for a draft, and give it its size."""
        need = on_disk(size)
        with self._total(pulse) as (total, is_locked):
            used = _read_total(total)
            if used is None or self._is_walk_due(used, need, is_total_exact=is_locked):
                contents = self.walk(pulse)
                used, (kept, most) = contents.size, self.limits(contents.size)
                if used + need > kept:
                    if len(contents.entries) > _QUICK_WALK_ENTRIES:
                        kept -= int(kept * _SPARE_SHARE)
                    used = _evict(contents, kept - need, pulse)
                if used + need > most:
                    _write_total(total, used)
                    raise self.too_small(used + need, most)
            _write_total(total, used + need)
            os.ftruncate(fd, size)

    def discard(self, keys: Iterable[bytes]) -> None:
        """Delete entries. A store that cannot be written to keeps them."""
        freed = 0
        for path in map(self.entry, keys):
            with contextlib.suppress(OSError):
                size = os.stat(path).st_size
                os.unlink(path)
                freed += on_disk(size)
        if freed:
            with contextlib.suppress(OSError), self._total() as (total, _):
                if (used := _read_total(total)) is not None:
                    _write_total(total, max(0, used - freed))

    def sweep(self) -> None:
        """Delete the transient entries that killed clients have left."""
        with contextlib.suppress(OSError):
            for use in list(self._uses()):
                if use.is_transient and _remove_unless_held(use.path):
                    self.discard(map(bytes.fromhex, use.names))

    def prune(self, size: int) -> None:
        """Evict down to `size`, as far as living clients allow."""
        if not os.path.isdir(self.root):
            return
        try:
            with self._total() as (total, _):
                _write_total(total, _evict(self.walk(), size, lambda: None))
        except OSError as error:
            raise StoreError(
                f"Nothing can be removed from the store {shown(self.path)} ({error.strerror}); "
                "make it writable"
            ) from None

    def too_small(self, need_bytes: int, limit: int) -> StoreError:
        remedy = f"its disk allows {size_text(limit)}; free some space, or give another store"
        if limit == self.size_bytes:
            remedy = f"store_size is {size_text(limit)}; raise store_size"
        return StoreError(
            f"The store {shown(self.path)} needs at least {need_bytes} bytes "
            f"({size_text(need_bytes)}) for the clients that are using it, but {remedy}",
            code="store_full",
        )

    def unwritable(self, error: OSError, need_bytes: int) -> StoreError:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "free some space on its disk" if is_full else "make it writable"
        if error.errno == errno.EFBIG:
            remedy = "raise ulimit -f"
        return StoreError(
            f"The store {shown(self.path)} cannot take {need_bytes} more bytes "
            f"({size_text(need_bytes)}): {error.strerror}; {remedy}, or give another store",
            code="store_full" if is_full else "store_unusable",
        )

    def _is_walk_due(self, used: int, need: int, *, is_total_exact: bool) -> bool:
        """A store that is already over its size, or unsure of it, walks only as it grows."""
        kept, most = self.limits(used)
        if used + need > most or used <= kept < used + need:
            return True
        step = max(1, int(kept * _SPARE_SHARE))
        return (used > kept or not is_total_exact) and used // step < (used + need) // step

    @contextlib.contextmanager
    def _total(self, pulse: Pulse = lambda: None) -> Iterator[tuple[int, bool]]:
        """The file of the running total, and whether it is locked: its holder may be stopped."""
        fd = self.create(f"{self.root}/size")
        try:
            is_stuck = os.pread(fd, _HOLDER_BYTES, _TOTAL_BYTES) in _stuck
            deadline = time.monotonic() + (0 if is_stuck else _LOCK_SECONDS)
            pause = _PAUSE_SECONDS / 64  # The lock is mostly held for microseconds.
            while (is_locked := lock(fd)) is False:
                if time.monotonic() > deadline:
                    _stuck.append(os.pread(fd, _HOLDER_BYTES, _TOTAL_BYTES))
                    break
                time.sleep(pause := min(2 * pause, _PAUSE_SECONDS))
                pulse()
            if is_locked:
                with contextlib.suppress(OSError):  # A full disk must keep nobody from evicting.
                    os.pwrite(fd, os.urandom(_HOLDER_BYTES // 2).hex().encode(), _TOTAL_BYTES)
            yield fd, bool(is_locked)
        finally:
            os.close(fd)

    def _uses(self) -> Iterator[Use]:
        """A damaged use lists no entry."""
        for file in _own_files(f"{self.root}/uses"):
            with _unless_gone(), _opened(file.path) as fd:
                status = os.fstat(fd)
                data, listed = os.pread(fd, status.st_size, 0), Listed("", False, b"")
                if file.name == key_of(data).hex():
                    listed = msgspec.msgpack.decode(data, type=Listed)
                names, is_living = [key.hex() for key in listed.split()], _is_held(fd)
                used_at = time.time() if is_living else status.st_mtime
                flags = is_living, listed.pinned, listed.is_transient
                yield Use(file.path, len(data), listed.label, names, used_at, *flags)

    def _make_folder(self, folder: str) -> int:
        with contextlib.suppress(FileNotFoundError):
            return stat.S_IMODE(os.stat(folder).st_mode)
        if folder == self.root:
            os.makedirs(self.path, 0o700, exist_ok=True)
            mode = 0o700
        else:
            mode = self._make_folder(os.path.dirname(folder))
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, mode)
            os.chmod(folder, mode)
        return mode


class Listed(Record, frozen=True):
    """The content of a use. Entries that are not `pinned` may be evicted while its client lives."""

    label: str
    pinned: bool
    keys: bytes
    is_transient: bool = False

    def split(self) -> list[bytes]:
        return [self.keys[at : at + KEY_BYTES] for at in range(0, len(self.keys), KEY_BYTES)]


class Hold:
    """A client's lock on one use. It costs no descriptor, and ends with this object."""

    def __init__(self, folder: Folder, listed: Listed) -> None:
        self._folder, self._content = folder, encode(listed)
        self.listed, self.is_transient = listed.split, listed.is_transient
        self.size = len(self._content)
        self.path = f"{folder.root}/uses/{key_of(self._content).hex()}"
        self._lock: Addresses | None = None
        self._identity: os.stat_result | None = None
        self.renew()

    def renew(self) -> None:
        """Note the time, and write the use again if it has been deleted.

        A store that cannot be written to cannot be evicted from either, so failing is harmless.
        """
        with contextlib.suppress(OSError):
            for _ in range(_HOLD_ATTEMPTS):
                if self._is_in_place() or self._take():
                    until = time.time() + _LEASE_SECONDS
                    os.utime(self.path, None if self._lock else (until, until))
                    return
                time.sleep(_PAUSE_SECONDS)

    def release(self) -> bool:
        """Says whether this was the last hold on transient entries, which should now be deleted."""
        ended = None if self._lock else (time.time() - 1,) * 2
        self._lock = self._identity = None
        with contextlib.suppress(OSError):
            os.utime(self.path, ended)
            return self.is_transient and _remove_unless_held(self.path)
        return self.is_transient

    def _is_in_place(self) -> bool:
        with _unless_gone():
            status = os.stat(self.path)
            is_same = self._identity is not None and os.path.samestat(self._identity, status)
            return is_same and status.st_size == self.size
        return False

    def _take(self) -> bool:
        fd = self._folder.create(self.path)
        try:
            if (is_locked := lock(fd, shared=True)) is False or not is_at(fd, self.path):
                return False  # It is being looked at, or was evicted just now.
            # Equal clients write equal bytes, so they need not take turns.
            if os.pread(fd, self.size + 1, 0) != self._content:
                os.pwrite(fd, self._content, 0)
                os.ftruncate(fd, self.size)
            if is_locked:  # A mapping keeps the lock.
                self._lock = Addresses(PAGE_BYTES)
                self._lock.map(0, fd, 0, PAGE_BYTES)
            self._identity = os.fstat(fd)
            return True
        finally:
            os.close(fd)


def default_folder() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.abspath(os.path.expanduser(os.path.join(cache, "shmloader")))


def address_of(settings: StoreSettings, key: bytes) -> bytes:
    """What `File.entry` holds: all that a worker needs to get this entry. It is never stored."""
    bucket = settings.bucket and replace(settings.bucket, label="")
    return key + encode(replace(settings, bucket=bucket))


def located(address: bytes) -> tuple[StoreSettings, bytes]:
    return msgspec.msgpack.decode(address[KEY_BYTES:], type=StoreSettings), address[:KEY_BYTES]


def on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


def lock(fd: int, *, shared: bool = False) -> bool | None:
    """Never waits. None if the file system has no locks."""
    try:
        return try_lock(fd, shared=shared)
    except OSError:
        return None


def is_gone(error: OSError) -> bool:
    """NFS says `ESTALE` of a file that another host has removed."""
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def is_at(fd: int, path: str) -> bool:
    """Whether an open file has not been removed or renamed since it was opened."""
    with _unless_gone():
        return os.path.samestat(os.fstat(fd), os.stat(path))
    return False


def remove(path: str) -> None:
    with _unless_gone():
        os.unlink(path)


def _evict(contents: Contents, target: int, pulse: Pulse) -> int:
    """Gives the bytes that are left."""
    entries, used = contents.entries, contents.size
    living = (use for use in contents.uses if use.is_living and use.pinned)
    held = {name[: 2 * HELD_BYTES] for use in living for name in use.names}
    for name in [name for name in entries if name.endswith(DRAFT)]:
        if _remove_unless_held((draft := entries.pop(name)).path):
            used -= on_disk(draft.size)
    for name in contents.oldest_first():
        if used > target and name[: 2 * HELD_BYTES] not in held:
            remove((entry := entries.pop(name)).path)
            used -= on_disk(entry.size)
            pulse()
    for use in contents.uses:
        if entries.keys().isdisjoint(use.names) and _remove_unless_held(use.path):
            used -= on_disk(use.size)
    return used


def _is_held(fd: int, lease_seconds: float = 0.0) -> bool:
    """Whether a living process has this use or draft. If not, it is now locked."""
    if (is_locked := lock(fd)) is None:
        return os.fstat(fd).st_mtime + lease_seconds > time.time()
    return not is_locked


def _remove_unless_held(path: str) -> bool:
    with _unless_gone(), _opened(path) as fd:
        if _is_held(fd, _LEASE_SECONDS if path.endswith(DRAFT) else 0.0):
            return False
        if is_at(fd, path):
            remove(path)
    return True


def _read_total(fd: int) -> int | None:
    text = os.pread(fd, _TOTAL_BYTES, 0)
    total = int(text[:20]) if text[:20].isdigit() else -1
    return total if 0 <= total < 1 << 63 and text == _total_text(total) else None


def _write_total(fd: int, total: int) -> None:
    os.pwrite(fd, _total_text(total), 0)


def _total_text(total: int) -> bytes:
    return f"{total:020} {key_of(total).hex()}\n".encode()


def _own_files(folder: str) -> Iterator[os.DirEntry[str]]:
    for file in _scan(folder):
        if _OWN_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
            yield file


def _scan(folder: str) -> list[os.DirEntry[str]]:
    with _unless_gone(), os.scandir(folder) as files:
        return list(files)
    return []


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    # NFS gives an exclusive lock only to a writer.
    fd = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


class _unless_gone(contextlib.AbstractContextManager[None]):
    """Passes over the error of a file that has been removed."""

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        return isinstance(error, OSError) and is_gone(error)
