"""Reports the files that this process looks at, whether from Python or from native code.

A seccomp filter suspends each system call that takes a path until a helper process has noted it.
Unlike ptrace or fanotify that needs no privilege, and container runtimes allow it by default. It
needs Linux 5.7. The helper is a process because a suspended call may be holding the GIL.

The helper runs this file as a script, so it imports the standard library alone.
"""

import contextlib
import ctypes
import enum
import fcntl
import marshal
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from typing import IO, NamedTuple


class Action(enum.IntEnum):
    READ = enum.auto()  #: It opens a file to read it, or lists a folder.
    LOOK = enum.auto()  #: It asks whether a path exists, or what it is.
    WRITE = enum.auto()
    CREATE = enum.auto()  #: It makes the path anew, so nothing that was there can be read.
    GET_FOLDER = enum.auto()
    CONNECT = enum.auto()  #: To a host. The path is the socket's name in /proc.
    CONNECT_LOCALLY = enum.auto()  #: To the Unix socket at the path.
    EXECUTE = enum.auto()
    HIDDEN = enum.auto()  #: It does something that cannot be seen.


class Event(NamedTuple):
    """A traced call. `path` may be relative. `signature` is the file's as it was opened."""

    action: int
    path: bytes = b""
    signature: tuple[int, ...] = ()
    thread: int = 0


class _Call(NamedTuple):
    """A system call's numbers, and which of its arguments hold what."""

    x86_64: int
    aarch64: int | None
    action: Action | None  #: None for an open, which goes by its flags.
    path: int | None = None
    folder: int | None = None
    flags: int | None = None


_CALLS = {
    "open": _Call(2, None, None, path=0, flags=1),
    "openat": _Call(257, 56, None, folder=0, path=1, flags=2),
    "openat2": _Call(437, 437, Action.READ, folder=0, path=1),
    "stat": _Call(4, None, Action.LOOK, path=0),
    "lstat": _Call(6, None, Action.LOOK, path=0),
    "access": _Call(21, None, Action.LOOK, path=0),
    "readlink": _Call(89, None, Action.LOOK, path=0),
    "newfstatat": _Call(262, 79, Action.LOOK, folder=0, path=1),
    "statx": _Call(332, 291, Action.LOOK, folder=0, path=1),
    "faccessat": _Call(269, 48, Action.LOOK, folder=0, path=1),
    "faccessat2": _Call(439, 439, Action.LOOK, folder=0, path=1),
    "readlinkat": _Call(267, 78, Action.LOOK, folder=0, path=1),
    "mkdir": _Call(83, None, Action.CREATE, path=0),
    "mkdirat": _Call(258, 34, Action.CREATE, folder=0, path=1),
    "getcwd": _Call(79, 17, Action.GET_FOLDER),
    "connect": _Call(42, 203, Action.CONNECT),
    "execve": _Call(59, 221, Action.EXECUTE),
    "execveat": _Call(322, 281, Action.EXECUTE),
}
#: For each machine, its number in a filter, and that of the call `seccomp`.
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}

# From linux/seccomp.h, linux/filter.h and linux/prctl.h.
_SET_MODE_FILTER = 1
_FILTER_FLAGS = 1 | 4 | 8 | 16  # TSYNC, SPEC_ALLOW, NEW_LISTENER and TSYNC_ESRCH
_ALLOW, _NOTIFY, _CONTINUE = 0x7FFF0000, 0x7FC00000, 1
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTICE, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 38, 0x59616D61
_AT_FDCWD, _PATH_MAX = -100, 4096

_TCP_BYTES_SENT = slice(200, 208)  # In the struct tcp_info of linux/tcp.h.

_MOST_EVENTS = 200_000


def signature_of(path: bytes) -> tuple[int, ...]:
    """A value that changes with the file. It starts with the mode, or is empty with no file."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Tracer:
    """Traces this process for the rest of its life. Raises `OSError` if the system cannot."""

    def __init__(self) -> None:
        if os.uname().machine not in _MACHINES:
            raise OSError(f"no tracing on {os.uname().machine}")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
            theirs.close()
            try:
                _prctl(_PR_SET_PTRACER, self._helper.pid)  # Under Yama, lets it read the paths.
                ours.send(b"\0")
                if not ours.recv(1):
                    raise OSError("the helper cannot read this process's memory")
                listener = _install_filter()
            except OSError:
                self._helper.kill()
                self._helper.communicate()
                raise
            # Nothing may open a file until the helper listens, and `send_fds` may import a module.
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))
            ours.sendmsg([b"\0"], [rights])
            os.close(listener)
            # Without the helper every open would fail, so the kernel ends this process with it.
            fcntl.fcntl(ours, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(ours, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(ours, fcntl.F_SETFL, os.O_ASYNC)
            ours.detach()

    def take(self, *, goes_on: bool) -> list[Event]:
        """The events since the last call. Recording continues only if it `goes_on`."""
        assert self._helper.stdin and self._helper.stdout
        os.write(self._helper.stdin.fileno(), bytes([goes_on]))
        size = int.from_bytes(self._helper.stdout.read(8))
        return [Event(*event) for event in marshal.loads(self._helper.stdout.read(size))]


class ByteCounter:
    """Replaces `Tracer` where seccomp is refused. It can only tell that some bytes were read."""

    def __init__(self, has_other_readers: Callable[[], bool]) -> None:
        self._has_other_readers = has_other_readers
        self._before: tuple[str, int] | None = None

    def take(self, *, goes_on: bool) -> list[Event]:
        before, self._before = self._before, None
        try:
            has_read = before is not None and _bytes_read(before[0])[0] != before[1]
            if goes_on:
                scope = "thread-self" if self._has_other_readers() else "self"
                self._before = scope, sum(_bytes_read(scope))
        except (OSError, IndexError):
            has_read = True
        return [Event(Action.HIDDEN)] if has_read else []


def _bytes_read(scope: str) -> tuple[int, int]:
    """The bytes that were read so far, and those that this function has just read."""
    with open(f"/proc/{scope}/io", "rb", buffering=0) as file:
        text = file.read(4096)
    return int(text.split()[1]), len(text)


def open_socket(name: bytes) -> socket.socket | None:
    """A copy of the socket that a `CONNECT` event names, unless this process has closed it."""
    for fd in os.listdir(b"/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(b"/proc/self/fd/" + fd) == name:
                return socket.socket(fileno=os.dup(int(fd)))
    return None


def bytes_sent(connection: socket.socket) -> int:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES_SENT.stop)
    return int.from_bytes(info[_TCP_BYTES_SENT], sys.byteorder)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _calls() -> dict[int, _Call]:
    machine = os.uname().machine
    numbers = {getattr(call, machine): call for call in _CALLS.values()}
    return {number: call for number, call in numbers.items() if number is not None}


def _install_filter() -> int:
    """Trace all threads, since Arrow's open files too. Returns the descriptor to listen on."""
    architecture, seccomp = _MACHINES[os.uname().machine]
    numbers = list(_calls())
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, len(numbers) + 1, architecture)]
    program.append((_LOAD, 0, 0, 0))
    program += [(_JUMP_IF_EQUAL, len(numbers) - at, 0, n) for at, n in enumerate(numbers)]
    program += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    arguments = map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, _FILTER_FLAGS))
    listener: int = ctypes.CDLL(None, use_errno=True).syscall(*arguments, header)
    if listener < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return listener


def _run_helper(sock: socket.socket, traced: int, replies: IO[bytes]) -> None:
    """The helper's main loop, which ends when the traced process does."""
    sock.recv(1)
    try:
        os.close(os.open(f"/proc/{traced}/mem", os.O_RDONLY))
    except OSError:
        return
    sock.send(b"\0")
    for listener in socket.recv_fds(sock, 1, 1)[1]:
        calls, poll = _calls(), select.poll()
        for fd in (0, listener, sock.fileno()):
            poll.register(fd, select.POLLIN)
        events: dict[tuple[int, bytes, int], tuple[int, ...]] = {}
        start: bytes | None = None  # While events are noted, the working folder at their start.
        while sock.fileno() not in (ready := dict(poll.poll())):
            if 0 in ready:
                if not (order := os.read(0, 1)):
                    poll.unregister(0)  # The process is winding down, and may still open files.
                    continue
                reply = marshal.dumps([(a, path, s, t) for (a, path, t), s in events.items()])
                replies.write(len(reply).to_bytes(8) + reply)
                replies.flush()
                events.clear()
                start = (start or os.readlink(b"/proc/%d/cwd" % traced)) if order[0] else None
                continue
            with contextlib.suppress(OSError):  # A signal may end the call at any moment.
                fcntl.ioctl(listener, _RECEIVE, notice := bytearray(_NOTICE.size))
                ticket, thread, _, number, _, _, *arguments = _NOTICE.unpack(notice)
                if start and (event := _event(calls[number], thread, arguments, start)):
                    event = event if len(events) < _MOST_EVENTS else Event(Action.HIDDEN)
                    events.setdefault((int(event.action), event.path, thread), event.signature)
                fcntl.ioctl(listener, _SEND, _RESPONSE.pack(ticket, 0, 0, _CONTINUE))


def _event(call: _Call, thread: int, arguments: list[int], start: bytes) -> Event | None:
    try:
        if call.action is Action.CONNECT:
            return _connection(thread, *arguments[:3])
        if call.path is None:
            return Event(call.action) if call.action else None
        if not arguments[call.path]:
            return None
        path = whole = _memory(thread, arguments[call.path], _PATH_MAX).partition(b"\0")[0]
        if not path:
            return None  # The call is about a descriptor.
        if not path.startswith(b"/"):
            fd = _AT_FDCWD if call.folder is None else ctypes.c_int(arguments[call.folder]).value
            link = b"cwd" if fd == _AT_FDCWD else b"fd/%d" % fd
            folder = os.readlink(b"/proc/%d/%s" % (thread, link))
            whole = os.path.join(folder, path)
            path = path if folder == start else whole
    except (OSError, OverflowError):
        return Event(Action.HIDDEN)
    if call.action is Action.LOOK:
        return Event(Action.LOOK, path)
    signature = signature_of(whole)
    if call.action is Action.CREATE:
        return None if signature else Event(Action.CREATE, path)
    flags = os.O_RDONLY if call.flags is None else arguments[call.flags]
    if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:
        return None
    is_log = flags & os.O_APPEND and flags & os.O_WRONLY
    if flags & os.O_TRUNC or (flags & os.O_CREAT and not signature and not is_log):
        return Event(Action.CREATE, path, signature)
    return Event(Action.WRITE if flags & os.O_WRONLY else Action.READ, path, signature)


def _connection(thread: int, fd: int, pointer: int, size: int) -> Event | None:
    address = _memory(thread, pointer, min(ctypes.c_uint(size).value, _PATH_MAX))
    family = int.from_bytes(address[:2], sys.byteorder)
    if family in (socket.AF_INET, socket.AF_INET6):
        link = b"/proc/%d/fd/%d" % (thread, ctypes.c_int(fd).value)
        return Event(Action.CONNECT, os.readlink(link))
    if family == socket.AF_UNIX and (path := address[2:].partition(b"\0")[0]):
        whole = os.path.join(os.readlink(b"/proc/%d/cwd" % thread), path)
        return Event(Action.CONNECT_LOCALLY, whole) if signature_of(whole) else None
    return None


def _memory(thread: int, address: int, size: int) -> bytes:
    fd = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(fd, size, address)
    finally:
        os.close(fd)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _run_helper(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.stdout.buffer)
