"""Clients' connections: who may come in, and reading from them without ever blocking."""

import contextlib
import itertools
import logging
import os
import select
import socket
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from ..errors import ServiceError
from ..ipc import messages
from ..ipc.address import peer
from ..ipc.channel import MAX_MESSAGE_BYTES, Channel, ProtocolError
from ..text import printable
from .events import ClientJoined, ClientLeft, ClientSpoke, Event

log = logging.getLogger("shmloader.supervisor")

_GREETING_BYTES = 1 << 16
_GREETING_SECONDS = 10.0
_STRANGERS = 16
_CROWDED_GREETING_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_BACKLOG_BYTES = 1 << 20


@dataclass(eq=False)
class Guest:
    """A connection. It is a client once it has said hello; before, it may ask for the status."""

    id: int
    pid: int
    channel: Channel[messages.Request]
    since: float
    joined: bool = False
    mask: int = select.POLLIN


class Door:
    """A guest that stops reading is not read from either, so its backlog has a bound."""

    def __init__(
        self,
        listener: socket.socket,
        poll: select.poll,
        max_clients: int,
        welcome: messages.Welcome,
        emit: Callable[[Event], None],
        status: Callable[[], messages.PoolStatus],
    ) -> None:
        self.guests: dict[int, Guest] = {}
        self.by_fd: dict[int, Guest] = {}
        self._listener = listener
        self._poll = poll
        self._max_clients = max_clients
        self._welcome = welcome
        self._emit = emit
        self._status = status
        self._ids = itertools.count(1)
        self._unsent: set[Guest] = set()
        self._strangers: dict[Guest, None] = {}
        self._is_open = False
        self._retry_at = 0.0

    def accept(self, now: float) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError as error:
            log.warning("Cannot accept a connection: %s", error)
            self._retry_at = now + _RETRY_SECONDS
            return
        sock.setblocking(False)
        pid, uid = peer(sock)
        guest = Guest(next(self._ids), pid, Channel(sock, messages.Request), now)
        guest.channel.parser.limit_bytes = _GREETING_BYTES
        self.guests[guest.id] = self.by_fd[sock.fileno()] = guest
        self._strangers[guest] = None
        self._poll.register(sock, guest.mask)
        if uid != os.geteuid():
            self.refuse(guest, f"it serves user {os.geteuid()} only; start a daemon of your own")

    def read(self, guest: Guest) -> None:
        try:
            guest.channel.read()
            while guest.id in self.guests and (request := guest.channel.parser.next()) is not None:
                self._take(guest, request)
        except ProtocolError as error:
            self.refuse(guest, str(error))
        except OSError:
            self.close(guest)

    def tell(self, number: int, reply: messages.Reply, fd: int | None = None) -> None:
        guest = self.guests.get(number)
        if guest is None:
            return
        backlog = guest.channel.backlog_bytes
        if isinstance(reply, messages.Notice) and backlog > _BACKLOG_BYTES:
            return
        # A few bytes of request can ask for a large answer or a descriptor, so each has a bound.
        if backlog > MAX_MESSAGE_BYTES or (fd is not None and guest.channel.has_unsent_fd):
            self.refuse(guest, "it asks faster than it reads")
            return
        try:
            guest.channel.put(reply, fd)
        except (ProtocolError, OSError) as error:
            self.refuse(guest, f"its answer cannot be sent: {error}")
        else:
            self._unsent.add(guest)

    def flush(self, writable: Guest | None = None) -> None:
        if writable is not None:
            self._unsent.add(writable)
        while self._unsent:
            guest = self._unsent.pop()
            try:
                guest.channel.flush()
            except OSError:
                self.close(guest)
                continue
            backlog = guest.channel.backlog_bytes
            mask = select.POLLIN * (backlog <= _BACKLOG_BYTES) | select.POLLOUT * (backlog > 0)
            if mask != guest.mask:
                guest.mask = mask
                self._poll.modify(guest.channel.socket, mask)

    def refuse(self, guest: Guest, reason: str) -> None:
        log.info("Refused process %d: %s", guest.pid, printable(reason))
        failure = messages.Failure.of(ServiceError(f"The supervisor refused this client: {reason}"))
        with contextlib.suppress(OSError):
            guest.channel.put(messages.Refused(failure))
            guest.channel.flush()
        self.close(guest)

    def close(self, guest: Guest) -> None:
        if self.guests.pop(guest.id, None) is None:
            return
        del self.by_fd[guest.channel.socket.fileno()]
        self._poll.unregister(guest.channel.socket)
        self._unsent.discard(guest)
        self._strangers.pop(guest, None)
        guest.channel.close()
        if guest.joined:
            log.info("Client %d (process %d) left", guest.id, guest.pid)
            self._emit(ClientLeft(guest.id))

    def review(self, now: float) -> float | None:
        """Close connections that never said hello, and open or shut the door. Says when next.

        While it is shut, newcomers wait in the kernel's queue and cost no descriptor.
        """
        due = None
        while self._strangers and due is None:
            oldest, crowded = next(iter(self._strangers)), len(self._strangers) >= _STRANGERS
            due = oldest.since + (_CROWDED_GREETING_SECONDS if crowded else _GREETING_SECONDS)
            if now >= due:
                self.close(oldest)
                due = None
        is_open = len(self._strangers) < _STRANGERS and now >= self._retry_at
        if is_open != self._is_open:
            self._is_open = is_open
            self._poll.register(self._listener, select.POLLIN * is_open)
        return self._retry_at if now < self._retry_at else due

    def _take(self, guest: Guest, request: messages.Request) -> None:
        if isinstance(request, messages.AskStatus):
            if guest.channel.backlog_bytes > _BACKLOG_BYTES:
                raise ProtocolError("it asks faster than it reads")
            self.tell(guest.id, messages.Status(self._status()))
        elif guest.joined:
            self._emit(ClientSpoke(guest.id, request))
        elif not isinstance(request, messages.Hello):
            raise ProtocolError("a request before the greeting")
        elif len(self.guests) - len(self._strangers) >= self._max_clients:
            raise ProtocolError(f"it has its limit of {self._max_clients} clients; close one")
        else:
            del self._strangers[guest]
            guest.joined, guest.channel.parser.limit_bytes = True, MAX_MESSAGE_BYTES
            log.info("Client %d (process %d) joined", guest.id, guest.pid)
            self._emit(ClientJoined(guest.id, guest.pid, request))
            self.tell(guest.id, replace(self._welcome, client=guest.id))
