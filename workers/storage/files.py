"""Opens, lists and looks up files, local or remote alike.

In a listing or a look-up, what does not exist is no error. Any other failure, a refusal included,
is a `DataError`. Remote code is imported late, since most runs never need it.
"""

import contextlib
import os
import stat
from typing import NamedTuple

from shmloader.errors import DataError
from shmloader.protocol.recipe import File
from shmloader.text import is_url, shown, size_text

from .cache import StoredHandle
from .handle import Handle, JoinedHandle, LocalHandle, stamp_of

#: So many remote files does one task read at once, so that their waits overlap.
REMOTE_THREADS = 16
_SMALL_BYTES = 64 << 20


def open_file(file: File, storage: bytes) -> Handle:
    if file.entry:
        return StoredHandle(file)
    if file.parts:
        with contextlib.ExitStack() as opened:
            closing = (contextlib.closing(open_file(part, storage)) for part in file.parts)
            handle = JoinedHandle(file, list(map(opened.enter_context, closing)))
            opened.pop_all()
            return handle
    if is_url(os.fsdecode(file.path)):
        from .remote import RemoteHandle

        return RemoteHandle(file, storage)
    return LocalHandle(file)


class Child(NamedTuple):
    """A file or folder, whose path is its parent's, a slash, and `name`."""

    name: str
    is_folder: bool
    size: int
    stamp: str


def children(folder: str, storage: bytes) -> list[Child]:
    """All that lies directly in `folder`, hidden names too, sorted by name."""
    folder = folder.rstrip("/")
    if is_url(folder):
        return _remote_children(folder, storage)
    try:
        names = sorted(os.listdir(folder or "/"))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise _unreadable(folder, error) from None
    return [child for name in names if (child := look_up(f"{folder}/{name}", storage))]


def look_up(path: str, storage: bytes) -> Child | None:
    """The file or folder at `path`, if there is one."""
    name = path.rstrip("/").rpartition("/")[2]
    try:
        if is_url(path):
            from .remote import service_for

            entry = service_for(path, storage).look_up(path)
            return Child(name, entry.is_folder, entry.size, entry.stamp)
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise _unreadable(path, error) from None
    return Child(name, stat.S_ISDIR(status.st_mode), status.st_size, stamp_of(status))


def read_small(path: str, storage: bytes, most_bytes: int = _SMALL_BYTES) -> bytes | None:
    """The whole of the file at `path`, if there is one. A larger one than allowed is an error."""
    found = look_up(path, storage)
    if found is None or found.is_folder:
        return None
    if found.size > most_bytes:
        raise DataError(
            f"{shown(path)} has {size_text(found.size)}, but such a file may have at most "
            f"{size_text(most_bytes)}; name the data files themselves"
        )
    handle = open_file(File(os.fsencode(path), found.size, found.stamp), storage)
    try:
        content = bytes(handle.read(0, found.size))
        handle.verify()
        return content
    finally:
        handle.close()


def _remote_children(folder: str, storage: bytes) -> list[Child]:
    from .remote import service_for

    service = service_for(folder, storage)
    try:
        entries = service.sized(service.listed(folder))
    except FileNotFoundError:
        return []
    found = (Child(e.url[len(folder) + 1 :], e.is_folder, e.size, e.stamp) for e in entries)
    return sorted(child for child in found if "/" not in child.name)


def _unreadable(path: str, error: OSError) -> DataError:
    return DataError(
        f"{shown(path)} cannot be listed ({error.strerror}); check its permissions",
        code="unreadable_file",
    )
