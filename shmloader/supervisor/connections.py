"""Accepts clients' connections, and reads and writes them without ever blocking."""

import contextlib
import itertools
import logging
import os
import select
import socket
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from shmloader.errors import ServiceError
from shmloader.protocol import messages
from shmloader.protocol.messages import MAX_MESSAGE_BYTES
from shmloader.system.sockets import Channel, ProtocolError, peer
from shmloader.text import printable

from .core.state import ClientJoined, ClientLeft, ClientSent, Event

log = logging.getLogger("shmloader.supervisor")

_GREETING_BYTES = 1 << 16
_GREETING_SECONDS = 10.0
_MOST_NOT_JOINED = 16
_CROWDED_GREETING_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_BACKLOG_BYTES = 1 << 20


@dataclass(eq=False)
class Connection:
    """A peer has `joined` once it has sent `Hello`. Until then it may only ask for the status."""

    id: int
    pid: int
    channel: Channel[messages.ClientMessage]
    since: float
    joined: bool = False
    poll_events: int = select.POLLIN


class Connections:
    """All open connections. A peer that stops reading is not read from, so backlogs are bounded."""

    def __init__(
        self,
        listener: socket.socket,
        poll: select.poll,
        max_clients: int,
        welcome: messages.Welcome,
        emit: Callable[[Event], None],
        status: Callable[[], messages.PoolStatus],
    ) -> None:
        self.by_id: dict[int, Connection] = {}
        self.by_fd: dict[int, Connection] = {}
        self._listener = listener
        self._poll = poll
        self._max_clients = max_clients
        self._welcome = welcome
        self._emit = emit
        self._status = status
        self._ids = itertools.count(1)
        self._unsent: set[Connection] = set()
        self._not_joined: dict[Connection, None] = {}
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
        connection = Connection(next(self._ids), pid, Channel(sock, messages.ClientMessage), now)
        connection.channel.parser.limit_bytes = _GREETING_BYTES
        self.by_id[connection.id] = self.by_fd[sock.fileno()] = connection
        self._not_joined[connection] = None
        self._poll.register(sock, connection.poll_events)
        if uid != os.geteuid():
            self.refuse(
                connection, f"it serves user {os.geteuid()} only; start a daemon of your own"
            )

    def read(self, connection: Connection) -> None:
        try:
            connection.channel.read()
            parser = connection.channel.parser
            while connection.id in self.by_id and (message := parser.next()) is not None:
                self._handle(connection, message)
        except ProtocolError as error:
            self.refuse(connection, str(error))
        except OSError:
            self.close(connection)

    def tell(self, number: int, reply: messages.Reply, fd: int | None = None) -> None:
        connection = self.by_id.get(number)
        if connection is None:
            return
        backlog = connection.channel.backlog_bytes
        if isinstance(reply, messages.Notice) and backlog > _BACKLOG_BYTES:
            return
        # A few bytes of request can ask for a large reply or a descriptor, so each has a bound.
        if backlog > MAX_MESSAGE_BYTES or (fd is not None and connection.channel.has_unsent_fd):
            self.refuse(connection, "it asks faster than it reads")
            return
        try:
            connection.channel.put(reply, fd)
        except (ProtocolError, OSError) as error:
            self.refuse(connection, f"its reply cannot be sent: {error}")
        else:
            self._unsent.add(connection)

    def flush(self, writable: Connection | None = None) -> None:
        if writable is not None:
            self._unsent.add(writable)
        while self._unsent:
            connection = self._unsent.pop()
            try:
                connection.channel.flush()
            except OSError:
                self.close(connection)
                continue
            backlog = connection.channel.backlog_bytes
            reading = select.POLLIN if backlog <= _BACKLOG_BYTES else 0
            poll_events = reading | (select.POLLOUT if backlog else 0)
            if poll_events != connection.poll_events:
                connection.poll_events = poll_events
                self._poll.modify(connection.channel.socket, poll_events)

    def refuse(self, connection: Connection, reason: str) -> None:
        log.info("Refused process %d: %s", connection.pid, printable(reason))
        error = ServiceError(f"The supervisor refused this client: {reason}", code="refused")
        with contextlib.suppress(OSError):
            connection.channel.put(messages.Refused(messages.Failure.of(error)))
            connection.channel.flush()
        self.close(connection)

    def close(self, connection: Connection) -> None:
        if self.by_id.pop(connection.id, None) is None:
            return
        del self.by_fd[connection.channel.socket.fileno()]
        self._poll.unregister(connection.channel.socket)
        self._unsent.discard(connection)
        self._not_joined.pop(connection, None)
        connection.channel.close()
        if connection.joined:
            log.info("Client %d (process %d) left", connection.id, connection.pid)
            self._emit(ClientLeft(connection.id))

    def review(self, now: float) -> float | None:
        """Close silent connections, and start or stop accepting. Returns when to call this again.

        While nothing is accepted, new peers wait in the kernel's queue and cost no descriptor.
        """
        due = None
        while self._not_joined and due is None:
            oldest, crowded = (
                next(iter(self._not_joined)),
                len(self._not_joined) >= _MOST_NOT_JOINED,
            )
            due = oldest.since + (_CROWDED_GREETING_SECONDS if crowded else _GREETING_SECONDS)
            if now >= due:
                self.close(oldest)
                due = None
        is_open = len(self._not_joined) < _MOST_NOT_JOINED and now >= self._retry_at
        if is_open != self._is_open:
            self._is_open = is_open
            self._poll.register(self._listener, select.POLLIN if is_open else 0)
        return self._retry_at if now < self._retry_at else due

    def _handle(self, connection: Connection, message: messages.ClientMessage) -> None:
        if isinstance(message, messages.AskStatus):
            if connection.channel.backlog_bytes > _BACKLOG_BYTES:
                raise ProtocolError("it asks faster than it reads")
            self.tell(connection.id, messages.Status(self._status()))
        elif connection.joined:
            self._emit(ClientSent(connection.id, message))
        elif not isinstance(message, messages.Hello):
            raise ProtocolError("a request before the greeting")
        elif len(self.by_id) - len(self._not_joined) >= self._max_clients:
            raise ProtocolError(f"it has its limit of {self._max_clients} clients; close one")
        else:
            del self._not_joined[connection]
            connection.joined, connection.channel.parser.limit_bytes = True, MAX_MESSAGE_BYTES
            log.info("Client %d (process %d) joined", connection.id, connection.pid)
            self._emit(ClientJoined(connection.id, connection.pid, message))
            self.tell(connection.id, replace(self._welcome, client=connection.id))
