"""Unix sockets: where a supervisor listens, who is at the other end, and the messages sent.

An address is a path, or "@name" for a socket in Linux's abstract namespace, which leaves no file. A
daemon listens at a private path, and an embedded supervisor at an abstract name.

A `Channel` sends each message as one frame: a magic number, the protocol version, a length, and
MessagePack. A file descriptor may travel with a frame.
"""

import array
import contextlib
import functools
import os
import socket
import stat
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec

from shmloader.errors import ServiceError
from shmloader.protocol.digests import MISMATCH, PROTOCOL
from shmloader.protocol.messages import MAX_MESSAGE_BYTES, Message, encode
from shmloader.text import shown

from .memory import try_lock

ENVIRONMENT = "SHMLOADER_ADDRESS"

_CREDENTIALS = struct.Struct("iII")
_MAX_PATH_BYTES = 107

_CLAIM_ATTEMPTS = 5
_HEADER = struct.Struct("<4sHI")
_MAGIC = b"SHML"

_M = TypeVar("_M")

_READ_BYTES = 1 << 16
_MAX_FDS = 8
_SCM_RIGHTS = (socket.SOL_SOCKET, socket.SCM_RIGHTS)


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
    """A socket at this path, which only this user can reach, and only one daemon can hold."""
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
            if not try_lock(fd):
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


class ProtocolError(Exception):
    """The peer sent something that is no valid message here."""


class OtherRelease(ProtocolError):
    """The peer runs another version of shmloader."""


@functools.cache
def _decoder(kinds: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kinds)


def frame(message: Message) -> bytes:
    body = encode(message)
    if len(body) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {len(body)} bytes is over {MAX_MESSAGE_BYTES}")
    return _HEADER.pack(_MAGIC, PROTOCOL, len(body)) + body


class Parser(Generic[_M]):
    """Turns bytes into messages of the given kinds. It holds at most one partial message."""

    def __init__(self, kinds: Any) -> None:
        self.limit_bytes = MAX_MESSAGE_BYTES
        self._decode = _decoder(kinds).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> _M | None:
        buffer = self._buffer
        if len(buffer) < _HEADER.size:
            return None
        magic, version, size = _HEADER.unpack_from(buffer)
        if magic != _MAGIC:
            raise ProtocolError("the peer is not shmloader")
        if version != PROTOCOL:
            raise OtherRelease(f"the peer is another release; {MISMATCH}")
        if size > self.limit_bytes:
            raise ProtocolError(f"a message of {size} bytes is over the limit, {self.limit_bytes}")
        end = _HEADER.size + size
        if len(buffer) < end:
            return None
        body = buffer[_HEADER.size : end]
        del buffer[:end]
        try:
            message: _M = self._decode(body)
        except (msgspec.DecodeError, ValueError, RecursionError, MemoryError) as error:
            raise ProtocolError(f"a malformed message ({error})") from None
        return message


class Channel(Generic[_M]):
    """One end of a connection. On a non-blocking socket, what cannot be sent yet is queued.

    A lost peer shows as `OSError`. The channel owns the descriptors in `fds` until they are taken.
    """

    def __init__(self, sock: socket.socket, kinds: Any, *, takes_fds: bool = False) -> None:
        self.socket = sock
        self.parser: Parser[_M] = Parser(kinds)
        self.fds: deque[int] = deque()
        self.backlog_bytes = 0
        self._takes_fds = takes_fds
        self._outbox: deque[tuple[memoryview, int | None]] = deque()

    @property
    def has_unsent_fd(self) -> bool:
        return any(fd is not None for _, fd in self._outbox)

    def put(self, message: Message, fd: int | None = None) -> None:
        """Queue a message. The caller keeps `fd`."""
        data = frame(message)
        self._outbox.append((memoryview(data), None if fd is None else os.dup(fd)))
        self.backlog_bytes += len(data)

    def flush(self) -> None:
        outbox = self._outbox
        while outbox:
            data, fd = outbox[0]
            if fd is None and len(outbox) > 1 and len(data) < _READ_BYTES:
                data = self._merge_small()
            rights = [] if fd is None else [(*_SCM_RIGHTS, struct.pack("i", fd))]
            try:
                sent = self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            self.backlog_bytes -= sent
            if sent == len(data):
                outbox.popleft()
            else:
                outbox[0] = (data[sent:], None)
            if fd is not None:
                os.close(fd)

    def _merge_small(self) -> memoryview:
        """Join the first messages, so that they wake the peer once."""
        outbox, parts = self._outbox, []
        while outbox and outbox[0][1] is None and len(outbox[0][0]) < _READ_BYTES:
            parts.append(outbox.popleft()[0])
        merged = memoryview(b"".join(parts))
        outbox.appendleft((merged, None))
        return merged

    def read(self) -> bool:
        """Feed the parser the bytes that have arrived. Returns whether there were any."""
        try:
            if self._takes_fds:
                data, extras, _, _ = self.socket.recvmsg(
                    _READ_BYTES, socket.CMSG_SPACE(4 * _MAX_FDS), socket.MSG_CMSG_CLOEXEC
                )
                for _, _, raw in extras:
                    self.fds.extend(array.array("i", raw))
            else:
                data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            raise ConnectionAbortedError("the peer closed the connection")
        self.parser.feed(data)
        return True

    def close(self) -> None:
        self.socket.close()
        while self.fds:
            os.close(self.fds.pop())
        while self._outbox:
            if (fd := self._outbox.pop()[1]) is not None:
                os.close(fd)
