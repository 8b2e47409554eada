"""Where a supervisor listens, how it is reached, and who is at the other end of a socket.

An address is a path, or "@name" for a socket in Linux's abstract namespace, which leaves no file.
A daemon listens at a private path, and an embedded supervisor at such a name.
"""

import contextlib
import fcntl
import os
import socket
import stat
import struct
from collections.abc import Iterator

from shmloader.errors import ServiceError
from shmloader.text import shown

ENVIRONMENT = "SHMLOADER_ADDRESS"

_CREDENTIALS = struct.Struct("iII")
_MAX_PATH_BYTES = 107


_CLAIM_ATTEMPTS = 5


def default_address() -> str:
    """`$SHMLOADER_ADDRESS`, or this user's default, which `serve` and `status` agree on."""
    if address := os.environ.get(ENVIRONMENT):
        return address
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        return os.path.join(runtime, "shmloader", "socket")
    return os.path.join(os.environ.get("TMPDIR") or "/tmp", f"shmloader-{os.geteuid()}", "socket")


@contextlib.contextmanager
def endpoint(address: str) -> Iterator[str]:
    """What to pass to `bind` or `connect`. A path too long for them goes through its folder."""
    if address.startswith("@"):
        yield "\0" + address[1:]
    elif len(os.fsencode(address)) <= _MAX_PATH_BYTES:
        yield address
    else:
        folder, name = os.path.split(address)
        fd = os.open(folder or ".", os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{fd}/{name}"
        finally:
            os.close(fd)


def dial(address: str, timeout_seconds: float) -> socket.socket:
    """A non-blocking socket connected to `address`."""
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        sock.settimeout(timeout_seconds)
        with endpoint(address) as name:
            sock.connect(name)
        sock.setblocking(False)
    except BaseException:
        sock.close()
        raise
    return sock


def peer(sock: socket.socket) -> tuple[int, int]:
    """The process id and user id at the other end, as the kernel vouches for them."""
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return pid, uid


@contextlib.contextmanager
def listening_unnamed() -> Iterator[tuple[socket.socket, str]]:
    """A socket in the abstract namespace, and its address."""
    address = f"@shmloader-{os.getpid()}-{os.urandom(8).hex()}"
    with socket.socket(socket.AF_UNIX) as listener, endpoint(address) as name:
        listener.bind(name)
        listener.listen(socket.SOMAXCONN)
        yield listener, address


@contextlib.contextmanager
def listening(address: str) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as stack:
        try:
            _check_folder(os.path.dirname(address))
            stack.enter_context(_claim(address))
            _remove_dead_socket(address)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            os.fchmod(listener.fileno(), 0o600)
            with endpoint(address) as name:
                listener.bind(name)
            stack.callback(_remove, address)
            listener.listen(socket.SOMAXCONN)
        except OSError as error:
            raise ServiceError(
                f"Cannot listen at {shown(address)} ({error.strerror or error}); choose another "
                "--address"
            ) from None
        yield listener


def _check_folder(folder: str) -> None:
    """Nobody else may be able to put a socket of their own in the daemon's place."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.stat(folder)
    writable = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not status.st_mode & stat.S_ISVTX
    if status.st_uid not in (0, os.geteuid()) or writable:
        raise ServiceError(
            f"Other users can write to {shown(folder)}, so the socket would not be private; "
            "run `chmod 700` on it, or choose another --address"
        )


@contextlib.contextmanager
def _claim(address: str) -> Iterator[None]:
    """A lock that the kernel drops with its holder, so two daemons cannot both take over."""
    path = address + ".lock"
    for _ in range(_CLAIM_ATTEMPTS):
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                break
            if os.fstat(fd).st_nlink:  # Else its last holder removed it just now.
                try:
                    yield
                finally:
                    _remove(path)
                return
        finally:
            os.close(fd)
    raise _taken(address)


def _remove_dead_socket(address: str) -> None:
    if not os.path.lexists(address):
        return
    if not stat.S_ISSOCK(os.lstat(address).st_mode):
        raise ServiceError(f"{shown(address)} exists and is no socket; choose another --address")
    try:
        dial(address, 1.0).close()
    except ConnectionRefusedError:
        os.unlink(address)
    else:
        raise _taken(address)


def _taken(address: str) -> ServiceError:
    return ServiceError(
        f"A daemon is already serving at {shown(address)}; stop it, or choose another --address"
    )


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
