"""A store on disk: where its files lie, which are in use, and eviction."""

import contextlib
import errno
import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from shmloader.errors import StoreError
from shmloader.names import PAGE_BYTES
from shmloader.protocol.messages import Record, encode
from shmloader.protocol.recipe import StoreSettings
from shmloader.system.memory import Addresses, is_at, try_lock
from shmloader.text import shown, size_text

from .keys import HELD_BYTES, KEY_BYTES, key_of

# MERGED:
# Where a store's files lie, and who may read them.
#
# STORE/_shmloader-1/entries/ab/ab12...       an entry, which never changes
#                   entries/ab/ab12....draft the same while it is written; its lock is the claim
#                   uses/cd34...             the entries of a dataset, locked while a client lives
#                   size                     the bytes in use; its lock guards eviction


VERSION = 1
DRAFT = ".draft"

_OWN_NAME = re.compile(r"[0-9a-f]{32}((\.[0-9a-f]{8})?\.draft)?")
_OWN_FOLDER = re.compile(r"[0-9a-f]{2}")
_CREATE_ATTEMPTS = 8


class Folder:
    def __init__(self, settings: StoreSettings) -> None:
        self.size_bytes = settings.size_bytes
        self.path = os.fsdecode(settings.folder)
        # Listings pass over such names, so a store may lie in the folder of its data.
        self.root = os.path.join(self.path, f"_shmloader-{VERSION}")

    def entry(self, name: bytes) -> str:
        return f"{self.root}/entries/{name[:1].hex()}/{name.hex()}"

    def use(self, name: bytes) -> str:
        return f"{self.root}/uses/{name.hex()}"

    def create(self, path: str) -> int:
        """Open one of the store's files for writing, and make it and its folders if need be.

        Whoever may write to `root` may write to all below it, so one `chmod` shares an empty store.
        """
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        # Somebody may be deleting the store at this very moment.
        for _ in range(_CREATE_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                mode = self._make_folder(os.path.dirname(path))
                fd = os.open(path, flags, 0o600)
                with contextlib.suppress(OSError):  # It may be another user's.
                    os.fchmod(fd, mode & 0o666)
                return fd
        return os.open(path, flags, 0o600)

    def entries(self) -> Iterator[os.DirEntry[str]]:
        """Entries and drafts. No file of any other name is ever counted or removed."""
        for folder in _scan(f"{self.root}/entries"):
            if _OWN_FOLDER.fullmatch(folder.name) and folder.is_dir(follow_symlinks=False):
                yield from _own_files(folder.path)

    def uses(self) -> Iterator[os.DirEntry[str]]:
        return _own_files(f"{self.root}/uses")

    def unwritable(self, error: OSError, need_bytes: int) -> StoreError:
        remedy = "make it writable"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "free some space on its disk"
        elif error.errno == errno.EFBIG:
            remedy = "raise ulimit -f"
        return StoreError(
            f"The store {shown(self.path)} cannot take {need_bytes} more bytes "
            f"({size_text(need_bytes)}): {error.strerror}; {remedy}, or give another store"
        )

    def _make_folder(self, folder: str) -> int:
        try:
            return stat.S_IMODE(os.stat(folder).st_mode)
        except FileNotFoundError:
            pass
        if folder == self.root:
            os.makedirs(self.path, 0o700, exist_ok=True)
            mode = 0o700
        else:
            mode = self._make_folder(os.path.dirname(folder))
        os.mkdir(folder, mode)
        os.chmod(folder, mode)
        return mode


def address_of(settings: StoreSettings, key: bytes) -> bytes:
    """What `File.entry` holds for the entry with this key."""
    return os.fsencode(Folder(settings).entry(key))


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _own_files(folder: str) -> Iterator[os.DirEntry[str]]:
    for file in _scan(folder):
        if _OWN_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
            yield file


def _scan(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as files:
            return list(files)
    except (FileNotFoundError, NotADirectoryError):
        return []


# MERGED:
# Which entries a dataset has, and whether a living client needs them.
#
# A *use* is a file that lists entries under a dataset's label. A client holds a shared lock on each
# of its uses, which the kernel drops however the client ends. Its time is that of the last use.


_ATTEMPTS = 100
_HOLD_PAUSE_SECONDS = 0.01


class _Content(Record, frozen=True):
    """Entries that are not `pinned` may be evicted even while their client lives."""

    label: str
    pinned: bool
    names: bytes

    def split(self) -> list[bytes]:
        return [self.names[at : at + KEY_BYTES] for at in range(0, len(self.names), KEY_BYTES)]


class Use(NamedTuple):
    path: str
    size: int
    label: str
    names: list[str]
    used_at: float
    is_living: bool
    pinned: bool


class Hold:
    """A client's lock on one use. It costs no descriptor, and ends with this object."""

    def __init__(self, folder: Folder, label: str, names: list[bytes], *, pinned: bool) -> None:
        self._folder = folder
        self._content = encode(_Content(label, pinned, b"".join(names)))
        self.size = len(self._content)
        self.path = folder.use(key_of(self._content))
        self._lock: Addresses | None = None
        self._identity: os.stat_result | None = None
        self.renew()

    def names(self) -> list[bytes]:
        return msgspec.msgpack.decode(self._content, type=_Content).split()

    def renew(self) -> None:
        """Note the time, and write the use again if it has been deleted.

        A store that cannot be written to cannot be evicted from either, so failing is harmless.
        """
        with contextlib.suppress(OSError):
            for _ in range(_ATTEMPTS):
                if self._is_held() or self._take():
                    os.utime(self.path)
                    return
                time.sleep(_HOLD_PAUSE_SECONDS)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path)
        self._lock = self._identity = None

    def _is_held(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(self.path)
            is_same = self._identity is not None and os.path.samestat(self._identity, status)
            return is_same and status.st_size == self.size
        return False

    def _take(self) -> bool:
        fd = self._folder.create(self.path)
        try:
            if not try_lock(fd, shared=True) or not is_at(fd, self.path):
                return False  # It is being looked at, or was evicted just now.
            # Equal clients write equal bytes, so they need not take turns.
            if os.pread(fd, len(self._content) + 1, 0) != self._content:
                os.pwrite(fd, self._content, 0)
                os.ftruncate(fd, len(self._content))
            self._lock = Addresses(PAGE_BYTES)
            self._lock.map(0, fd, 0, PAGE_BYTES)
            self._identity = os.fstat(fd)
            return True
        finally:
            os.close(fd)


def read_uses(folder: Folder) -> Iterator[Use]:
    """A damaged use lists no entry."""
    for file in folder.uses():
        with contextlib.suppress(FileNotFoundError), _opened(file.path) as fd:
            status = os.fstat(fd)
            data, content = os.pread(fd, status.st_size, 0), _Content("", False, b"")
            if file.name == key_of(data).hex():
                content = msgspec.msgpack.decode(data, type=_Content)
            names = [name.hex() for name in content.split()]
            is_living = not try_lock(fd)
            used_at = time.time() if is_living else status.st_mtime
            yield Use(
                file.path, status.st_size, content.label, names, used_at, is_living, content.pinned
            )


def remove_unless_locked(path: str) -> bool:
    """Remove a use or a draft that no living process holds."""
    with contextlib.suppress(FileNotFoundError), _opened(path) as fd:
        if not try_lock(fd):
            return False
        if is_at(fd, path):
            remove(path)
    return True


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    # NFS gives an exclusive lock only to a writer.
    fd = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


# MERGED:
# Keeps a store within its size, by evicting the entries that were used longest ago.
#
# A running total spares each write a walk of the folder. It is raised before a write and so errs
# upwards; every walk sets it right.


_DISK_SHARE = 0.95
_DISK_BLOCK_BYTES = 4096
#: A walk of more entries is slow, so it frees a part of the store more than it must.
_QUICK_WALK_ENTRIES = 4096
_SPARE_SHARE = 0.05
_LOCK_SECONDS = 20.0
_PAUSE_SECONDS = 0.002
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


class Contents(NamedTuple):
    """`entries` are by their files' names."""

    entries: dict[str, StoredFile]
    uses: list[Use]

    @property
    def size(self) -> int:
        sizes = [entry.size for entry in self.entries.values()] + [use.size for use in self.uses]
        return sum(map(on_disk, sizes))


def on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


def walk(folder: Folder, pulse: Pulse = lambda: None) -> Contents:
    try:
        return _walk(folder, pulse)
    except OSError as error:
        raise StoreError(
            f"The store {shown(folder.path)} cannot be read ({error.strerror}); check its "
            "permissions, or give another store"
        ) from None


def _walk(folder: Folder, pulse: Pulse) -> Contents:
    entries = {}
    for file in folder.entries():
        with contextlib.suppress(FileNotFoundError):
            status = file.stat()
            entries[file.name] = StoredFile(file.path, status.st_size, status.st_mtime)
        pulse()
    # After the entries: a client lists an entry in a use before anybody makes it.
    uses = list(read_uses(folder))
    for use in uses:
        for name in use.names if use.pinned else ():
            if (entry := entries.get(name)) is not None and entry.used_at < use.used_at:
                entries[name] = entry._replace(used_at=use.used_at)
        pulse()
    return Contents(entries, uses)


def used_bytes(folder: Folder) -> int:
    with contextlib.suppress(OSError), open(f"{folder.root}/size", "rb") as file:
        if (total := _parse(file.read(_TOTAL_BYTES))) is not None:
            return total
    return walk(folder).size


def limit_bytes(folder: Folder, used: int) -> int:
    path = folder.root
    while not os.path.exists(path):
        path = os.path.dirname(path)
    disk = os.statvfs(path)
    allowed = used + disk.f_bavail * disk.f_frsize
    return (
        int(allowed * _DISK_SHARE) if folder.size_bytes is None else min(folder.size_bytes, allowed)
    )


def too_small(folder: Folder, need_bytes: int, limit: int) -> StoreError:
    is_own_limit = limit == folder.size_bytes
    return StoreError(
        f"The store {shown(folder.path)} needs at least {need_bytes} bytes "
        f"({size_text(need_bytes)}) for the clients that are using it, but "
        + (
            f"store_size is {size_text(limit)}; raise store_size"
            if is_own_limit
            else f"its disk allows {size_text(limit)}; free some space, or give another store"
        )
    )


def reserve(folder: Folder, fd: int, size: int, pulse: Pulse) -> None:
    """Make room for a draft, and give it its size."""
    need = on_disk(size)
    with _total(folder, pulse) as total:
        used = _parse(os.pread(total, _TOTAL_BYTES, 0))
        if used is None or used + need > limit_bytes(folder, used):
            contents = walk(folder, pulse)
            used, limit = contents.size, limit_bytes(folder, contents.size)
            if used + need > limit:
                spare = int(limit * _SPARE_SHARE) * (len(contents.entries) > _QUICK_WALK_ENTRIES)
                used = _evict(contents, limit - need - spare, pulse)
            if used + need > limit:
                _write(total, used)
                raise too_small(folder, used + need, limit)
        _write(total, used + need)
        os.ftruncate(fd, size)


def discard(folder: Folder, keys: list[bytes]) -> None:
    """Delete entries. A store that cannot be written to keeps them."""
    freed = 0
    for path in map(folder.entry, keys):
        with contextlib.suppress(OSError):
            size = os.stat(path).st_size
            os.unlink(path)
            freed += on_disk(size)
    if freed:
        with contextlib.suppress(OSError), _total(folder, lambda: None) as total:
            if (used := _parse(os.pread(total, _TOTAL_BYTES, 0))) is not None:
                _write(total, max(0, used - freed))


def prune(folder: Folder, size: int) -> None:
    """Evict down to `size`, as far as living clients allow."""
    if not os.path.isdir(folder.root):
        return
    try:
        with _total(folder, lambda: None) as total:
            _write(total, _evict(walk(folder), size, lambda: None))
    except OSError as error:
        raise StoreError(
            f"Nothing can be removed from the store {shown(folder.path)} ({error.strerror}); "
            "make it writable"
        ) from None


def _evict(contents: Contents, target: int, pulse: Pulse) -> int:
    entries, used = contents.entries, contents.size
    living = (use for use in contents.uses if use.is_living and use.pinned)
    held = {name[: 2 * HELD_BYTES] for use in living for name in use.names}
    for name in [name for name in entries if name.endswith(DRAFT)]:
        if remove_unless_locked((draft := entries.pop(name)).path):
            used -= on_disk(draft.size)
    # Of one dataset the large entries go first, since its index is worth more than its size.
    spare = (name for name in entries if name[: 2 * HELD_BYTES] not in held)
    for name in sorted(spare, key=lambda n: (entries[n].used_at, -entries[n].size)):
        if used <= target:
            break
        remove((entry := entries.pop(name)).path)
        used -= on_disk(entry.size)
        pulse()
    for use in contents.uses:
        if entries.keys().isdisjoint(use.names) and remove_unless_locked(use.path):
            used -= on_disk(use.size)
    return used


@contextlib.contextmanager
def _total(folder: Folder, pulse: Pulse) -> Iterator[int]:
    """The file of the running total, locked; or not, if its holder seems to have been stopped."""
    fd = folder.create(f"{folder.root}/size")
    try:
        holder = os.pread(fd, _HOLDER_BYTES, _TOTAL_BYTES)
        deadline = time.monotonic() + _LOCK_SECONDS * (holder not in _stuck)
        while not try_lock(fd):
            if time.monotonic() > deadline:
                _stuck.append(os.pread(fd, _HOLDER_BYTES, _TOTAL_BYTES))
                break
            time.sleep(_PAUSE_SECONDS)
            pulse()
        else:
            with contextlib.suppress(OSError):  # A full disk must not keep anyone from evicting.
                os.pwrite(fd, os.urandom(_HOLDER_BYTES // 2).hex().encode(), _TOTAL_BYTES)
        yield fd
    finally:
        os.close(fd)


def _write(fd: int, total: int) -> None:
    os.pwrite(fd, _text(total), 0)


def _text(total: int) -> bytes:
    return f"{total:020} {key_of(total).hex()}\n".encode()


def _parse(text: bytes) -> int | None:
    total = int(text[:20]) if text[:20].isdigit() else -1
    return total if 0 <= total < 1 << 63 and text.startswith(_text(total)) else None
