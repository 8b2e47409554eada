"""The client's way to its supervisor.

A `Connection` is one socket, and every wait on it has a bound. A `Link` runs actions on its
connection, and repeats them on a new one if the supervisor dies, hangs or restarts. `PoolWorkers`
sends requests to the supervisor's workers through a link, many at a time.
"""

import contextlib
import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from shmloader.errors import (
    ClosedError,
    DataError,
    ErrorCode,
    MemoryBudgetError,
    ServiceError,
    SpecError,
    StoreError,
    TransformError,
    WorkerError,
)
from shmloader.log import log, progress
from shmloader.protocol import messages, requests
from shmloader.protocol.digests import MISMATCH, RELEASE
from shmloader.protocol.messages import Progress
from shmloader.protocol.requests import Tasks
from shmloader.protocol.steps import Convert
from shmloader.protocol.storing import PrepareRows
from shmloader.system.limits import PoolSettings
from shmloader.system.process import python_environment
from shmloader.system.sockets import Channel, OtherRelease, ProtocolError, dial, peer
from shmloader.text import shown

from . import launch

_TICK_SECONDS = 0.2
_PING_AFTER_TICKS = 2

_MOST_LOSSES = 5
_START_SECONDS = 30.0
_REDIAL_SECONDS = 0.05
_LEAVE_SECONDS = 2.0
_WARNINGS_KEPT = 100_000
# Errors that are raised as the reply to a message, and so leave the connection in order.
_REPLIED_ERRORS = (DataError, MemoryBudgetError, SpecError, StoreError, TransformError, WorkerError)
_PROGRESS_AFTER_SECONDS = 1.0
_MOST_IN_FLIGHT = 128

_R = TypeVar("_R", bound=messages.Reply)
_T = TypeVar("_T")


class ConnectionLost(Exception):
    """The supervisor has gone, or with `hung`, has stopped responding."""

    def __init__(self, cause: str, *, hung: bool = False) -> None:
        super().__init__(cause)
        self.hung = hung


class Connection:
    """One socket. `on_notice` gets warnings. `heartbeat` is called during waits, and may raise."""

    def __init__(
        self,
        sock: socket.socket,
        timeout_seconds: float,
        on_notice: Callable[[messages.Notice], None] = lambda notice: None,
        heartbeat: Callable[[], messages.Progress | None] = lambda: None,
    ) -> None:
        self.timeout_seconds = timeout_seconds
        self._channel: Channel[messages.Reply] = Channel(sock, messages.Reply, takes_fds=True)
        self.on_notice = on_notice
        self._heartbeat = heartbeat
        self._inbox: deque[messages.Reply] = deque()
        self._poll = select.poll()
        if (uid := peer(sock)[1]) != os.geteuid():
            sock.close()
            raise ServiceError(
                f"The socket belongs to user {uid}, who would get to run code as you; "
                "start a daemon of your own",
                code="refused",
            )

    def put(self, message: messages.ClientMessage) -> None:
        try:
            self._channel.put(message)
        except ProtocolError as error:
            raise ServiceError(
                f"A request cannot be sent: {error}; lower shuffle_window", code="refused"
            ) from None

    def flush(self) -> None:
        """Send what the socket takes now. The rest goes during the next wait."""
        try:
            self._channel.flush()
        except OSError as error:
            self._read()  # It may have said why.
            raise ConnectionLost(str(error)) from None

    def poll(self, kind: type[_R]) -> _R | None:
        """A reply of this kind, if one has arrived."""
        if (reply := self._pick(kind)) is None:
            self._read()
        return reply or self._pick(kind)

    def _pick(self, kind: type[_R]) -> _R | None:
        for index, reply in enumerate(self._inbox):
            if isinstance(reply, kind):
                del self._inbox[index]
                return reply
        return None

    def wait(self, kind: type[_R]) -> _R:
        """Wait for a reply. Silence is counted in ticks, so being suspended is not a timeout."""
        channel, ticks = self._channel, 0
        while (reply := self._pick(kind)) is None:
            self.flush()
            writing = select.POLLOUT if channel.backlog_bytes else 0
            self._poll.register(channel.socket, select.POLLIN | writing)
            if self._poll.poll(_TICK_SECONDS * 1000):
                ticks = 0
                self._read()
                continue
            ticks += 1
            progress = self._heartbeat()
            if ticks == _PING_AFTER_TICKS and progress is not None:
                self.put(messages.Ping(progress))
            elif (ticks - _PING_AFTER_TICKS) * _TICK_SECONDS > self.timeout_seconds:
                raise ConnectionLost(f"silent for {self.timeout_seconds:g} s", hung=True)
        return reply

    def take_fd(self) -> int:
        if not self._channel.fds:
            raise ServiceError("This process has no free descriptor for its ring; raise ulimit -n")
        return self._channel.fds.popleft()

    def status(self) -> messages.PoolStatus:
        self.put(messages.AskStatus())
        return self.wait(messages.Status).pool

    def leave(self, seconds: float) -> None:
        """Close once none of this client's tasks is running, or after about `seconds`."""
        self.timeout_seconds, self._heartbeat = seconds, lambda: None
        with contextlib.closing(self), contextlib.suppress(ConnectionLost, ServiceError):
            self.put(messages.Leave())
            self.wait(messages.Left)

    def close(self) -> None:
        self._channel.close()

    def _read(self) -> None:
        try:
            self._channel.read()
            while (reply := self._channel.parser.next()) is not None:
                if isinstance(reply, messages.Notice):
                    self.on_notice(reply)
                elif isinstance(reply, messages.Refused):
                    raise reply.failure.error()
                elif not isinstance(reply, messages.Pong):
                    self._inbox.append(reply)
        except OSError as error:
            raise ConnectionLost(str(error)) from None
        except ProtocolError as error:
            code: ErrorCode = "version_mismatch" if isinstance(error, OtherRelease) else "refused"
            raise ServiceError(f"The supervisor cannot be understood: {error}", code=code) from None


def unreachable(address: str, error: Exception) -> ServiceError:
    cause = getattr(error, "strerror", None) or error
    return ServiceError(
        f"No shmloader daemon answers at {shown(address)} ({cause}); "
        "start one with `shmloader serve`, or check the address"
    )


def fetch_status(address: str, timeout_seconds: float) -> messages.PoolStatus:
    """Ask a daemon for its status, without becoming its client."""
    try:
        with contextlib.closing(Connection(dial(address, timeout_seconds), timeout_seconds)) as own:
            return own.status()
    except (OSError, ConnectionLost) as error:
        raise unreachable(address, error) from None


@dataclass(slots=True)
class Counters:
    """What a trainer has taken, and how long it has waited. Only its session writes to this.

    `leases` is as it was when the last wait began, and `waiting_since` is None between waits.
    """

    batches: int = 0
    rows: int = 0
    leases: int = 0
    wait_seconds: float = 0.0
    waiting_since: float | None = None

    def progress(self, leases: int | None = None) -> Progress:
        waited = self.wait_seconds
        if self.waiting_since is not None:
            waited += time.perf_counter() - self.waiting_since
        return Progress(self.batches, self.rows, self.leases if leases is None else leases, waited)


class Link:
    """Holds the connection to `target`, and reconnects when it is lost.

    `target` is a daemon's address, or the settings of an embedded supervisor. `serial` rises with
    each new connection. `counters` are sent with each ping, for the status.
    """

    def __init__(
        self, target: str | PoolSettings, hello: messages.Hello, counters: Counters | None = None
    ) -> None:
        self.connection: Connection | None = None
        self.closed = False
        self.serial = 0
        self._counters = counters or Counters()
        self._target = target
        self._hello = hello
        self._welcome: messages.Welcome | None = None
        self._embedded: launch.Embedded | None = None
        self._warned: set[int] = set()

    @property
    def welcome(self) -> messages.Welcome:
        """The supervisor's latest greeting."""
        if self._welcome is None:
            self.run(lambda connection: None)
        assert self._welcome is not None
        return self._welcome

    def check_environment(self) -> None:
        """Raise unless the supervisor's workers can run this process's code."""
        if self.welcome.python != python_environment():
            raise ServiceError(
                f"The transform or prepare function comes from {python_environment()}, but the "
                f"daemon runs {self.welcome.python}; "
                "start the daemon from the trainer's environment",
                code="version_mismatch",
            )

    def run(self, action: Callable[[Connection], _T], done: Sized = ()) -> _T:
        """Call `action`, and call it again on a new connection if that one is lost.

        `done` grows as the action makes progress, which resets the count of lost connections.
        """
        losses, redials, last_done = 0, 0, len(done)
        while True:
            try:
                return action(self.connection or self._connect())
            except ConnectionLost as lost:
                had_joined = self.connection is not None
                self.drop()
                if len(done) > last_done:
                    losses, last_done = 0, len(done)
                losses += had_joined or not isinstance(self._target, str)
                redials = 0 if had_joined else redials + 1
                self._recover(lost, had_joined, losses, redials)
            except BaseException as error:
                # An interrupt can land between any two steps, so nothing about the connection can
                # be trusted after one. The position is the client's, so nothing is lost with it.
                # It is set aside before any call, since a second interrupt could land in that.
                connection, self.connection = self.connection, None
                if isinstance(error, _REPLIED_ERRORS):
                    self.connection = connection
                elif connection is not None:
                    connection.close()
                raise

    def attempt(self, action: Callable[[Connection], _T]) -> _T | None:
        """Call `action` on the present connection. If that is lost, reconnect only later."""
        try:
            return None if self.connection is None else action(self.connection)
        except BaseException as error:
            connection, self.connection = self.connection, None
            if connection is not None:
                connection.close()
            if not isinstance(error, ConnectionLost):
                raise
            return None

    def drop(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()

    def leave(self) -> None:
        """Drop the connection, and wait a little for the tasks that are running."""
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.leave(_LEAVE_SECONDS)

    def warn(self, notice: messages.Notice) -> None:
        if notice.once:
            if hash(notice.text) in self._warned:
                return
            if len(self._warned) < _WARNINGS_KEPT:
                self._warned.add(hash(notice.text))
        log.warning("%s", notice.text)

    def _connect(self) -> Connection:
        timeout = patience = self._hello.timeout_seconds
        try:
            if isinstance(self._target, str):
                sock = dial(self._target, timeout)
            else:
                sock, embedded = launch.connect(self._target, timeout)
                self._embedded = embedded
                patience = timeout if embedded.has_started else max(timeout, _START_SECONDS)
        except OSError as error:
            raise ConnectionLost(error.strerror or str(error)) from None
        connection = Connection(sock, patience, self.warn, self._heartbeat)
        try:
            connection.put(self._hello)
            self._welcome = connection.wait(messages.Welcome)
            if self._welcome.release != RELEASE:
                raise ServiceError(
                    f"The supervisor is another release; {MISMATCH}", code="version_mismatch"
                )
        except BaseException:
            connection.close()
            raise
        if self._embedded is not None:
            self._embedded.report.close()
        self.serial += 1
        connection.timeout_seconds, self.connection = timeout, connection
        return connection

    def _recover(self, lost: ConnectionLost, had_joined: bool, losses: int, redials: int) -> None:
        self._heartbeat()
        if isinstance(self._target, str):
            waited = redials * _REDIAL_SECONDS
            if self._welcome is None or lost.hung or waited > self._hello.timeout_seconds:
                raise unreachable(self._target, lost) from None
            time.sleep(_REDIAL_SECONDS)
        elif lost.hung and self._embedded is not None:
            launch.kill(self._embedded)
        if losses >= _MOST_LOSSES:
            raise ServiceError(
                f"The supervisor was lost {losses} times in a row ({lost}); its error is on "
                "standard error. Check that the machine is not out of memory."
            ) from None
        if had_joined:
            # As text: a handler that keeps the record would keep the traceback, and its batches.
            log.warning("The supervisor was lost (%s); reconnecting.", str(lost))

    def _heartbeat(self) -> messages.Progress:
        if self.closed:
            raise ClosedError("The client was closed while it was waiting; make a new one")
        return self._counters.progress()


class PoolWorkers:
    """The `Workers` of a supervisor."""

    def __init__(self, link: Link) -> None:
        self._link = link

    @property
    def count(self) -> int:
        return self._link.welcome.workers

    @property
    def memory_bytes(self) -> int:
        return self._link.welcome.memory_bytes

    def warn(self, text: str) -> None:
        self._link.warn(messages.Notice(text, once=True))

    def ask(
        self,
        request: requests.Request,
        tasks: Tasks,
        response_type: Any,
        *,
        activity: str = "",
        remember: bool = True,
        if_aborted: Callable[[Any], Any] | None = None,
    ) -> list[Any]:
        encoded, decode = messages.encode(request), msgspec.msgpack.Decoder(response_type).decode
        responses: dict[int, list[Any]] = {}
        aborted: set[int] = set()
        code = request.code_name if isinstance(request, PrepareRows | Convert) else ""
        if code:
            self._link.check_environment()
        most = max(1, min(_MOST_IN_FLIGHT, 3 * self.count))

        def run(connection: Connection) -> None:
            todo = [ticket for ticket in reversed(range(len(tasks))) if ticket not in responses]
            failures: dict[int, messages.Failure] = {}
            in_flight = 0
            unsent: bytes | None = encoded
            while todo or in_flight:
                while todo and in_flight < most:
                    label, items = tasks[ticket := todo.pop()]
                    payloads = list(map(messages.encode, items))
                    connection.put(
                        messages.Ask(ticket, unsent, payloads, remember, label[:1000], code)
                    )
                    in_flight, unsent = in_flight + 1, None
                connection.flush()
                response = connection.wait(messages.Response)
                in_flight -= 1
                if if_aborted and response.failure and response.failure.code == "worker_aborted":
                    responses[response.ticket] = []
                    aborted.add(response.ticket)
                elif response.failure is not None:
                    failures[response.ticket], todo = response.failure, []
                else:
                    responses[response.ticket] = list(map(decode, response.results))
                    advance(len(response.results))
            if failures:
                raise failures[min(failures)].error()

        total = sum(len(items) for _, items in tasks)
        with progress(activity, total, _PROGRESS_AFTER_SECONDS) as advance:
            self._link.run(run, done=responses)
        for ticket in aborted:
            assert if_aborted is not None
            label, items = tasks[ticket]
            if len(items) == 1:
                responses[ticket] = [if_aborted(items[0])]
            else:
                singly = [(label, [item]) for item in items]
                responses[ticket] = self.ask(
                    request, singly, response_type, remember=remember, if_aborted=if_aborted
                )
        return [response for ticket in range(len(tasks)) for response in responses[ticket]]
