"""Messages over a Unix stream socket, with descriptors beside them.

Each is one frame: a magic number, the protocol version, a length, and MessagePack.
"""

import array
import functools
import os
import socket
import struct
from collections import deque
from typing import Any, Generic, TypeVar

import msgspec

from shmloader.protocol.digests import MISMATCH, PROTOCOL
from shmloader.protocol.messages import MAX_MESSAGE_BYTES, Message, encode

_HEADER = struct.Struct("<4sHI")
_MAGIC = b"SHML"


_M = TypeVar("_M")


_READ_BYTES = 1 << 16
_MAX_FDS = 8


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

    def __init__(self, kinds: Any, limit_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self.limit_bytes = limit_bytes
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
            rights = [] if fd is None else [_rights(fd)]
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
        """Hand the parser what has arrived, and say whether anything had."""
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


def _rights(fd: int) -> tuple[int, int, bytes]:
    return socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd)
