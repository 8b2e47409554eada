"""Records the files, folders and environment variables that `prepare` reads, to key its rows by.

System calls are traced (`system/tracing.py`), and `os.environ` is watched. Each thing read is an
`Input`, and `Values` looks up what it holds now.

A function may read a file once and keep what it found, so a call depends on all that was read in
its process before it. That is why a worker serves one such function, and is replaced when a file
that it read has changed.
"""

import contextlib
import enum
import functools
import inspect
import os
import re
import socket
import stat
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from shmloader.capture.bytecode import is_users
from shmloader.capture.contents import fingerprint
from shmloader.errors import SpecError
from shmloader.protocol.batches import Code
from shmloader.system import process, tracing
from shmloader.system.process import WORKER_ENVIRONMENT, is_per_process_variable
from shmloader.system.tracing import Action, ByteCounter, Event, Tracer, signature_of

_WORKER_VARIABLES = frozenset(
    map(os.fsencode, (*WORKER_ENVIRONMENT, "PYTHONHASHSEED", process.MARK))
)
_CREDENTIAL = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|KEY)(_ID)?$")

#: Each file is listed beside the rows of each call, and checked by every later run.
MOST_FILES = 10_000

_SYSTEM_FILE = re.compile(
    rb"/(proc|sys|dev(?!/shm/)|usr/lib/locale|var/lib/sss|(var/)?run/(nscd|systemd|dbus|nvidia.*))(/|$)"
    rb"|/etc/(ld\.so\.\w+|(resolv|nsswitch|host|gai)\.conf|hosts|hostname|passwd|group)$"
)
_LIBRARY = re.compile(
    rb".*/(site|dist)-packages(/|$)|(/usr(/local)?|%b|%b|)/lib(64)?/"
    % (re.escape(os.fsencode(sys.prefix)), re.escape(os.fsencode(sys.base_prefix)))
)
_PYTHON = re.compile(rb"\.py$|/__pycache__(/|$)")
_COMPILED = re.compile(rb"\.so(\.\d+)*$")
# A variable that is read through these modules counts as read by their caller.
_ENVIRON_WRAPPERS = {"os", "posixpath", "pathlib", "collections", "_collections_abc"}

_UNTRACEABLE = {
    Action.CONNECT: "uses the network",
    Action.CONNECT_LOCALLY: "asks a server on this host",
    Action.EXECUTE: "runs another program",
    Action.HIDDEN: "reads files that this system does not let a worker trace",
}


class Kind(enum.Enum):
    CONTENT = "content"  #: Of a file, or the names in a folder.
    STATUS = "status"  #: Whether a path exists, its type and size, and where it links to.
    WORKING_FOLDER = "working folder"
    VARIABLE = "variable"
    ENVIRONMENT = "environment"


class Input(NamedTuple):
    """A path is relative to the client's working folder if the function gave it so."""

    kind: Kind
    name: bytes = b""


def environment_of(code: Code) -> dict[bytes, bytes]:
    """The trainer's environment, except for the variables that hold a worker to one CPU core."""
    own = {
        name: value for name in _WORKER_VARIABLES if (value := os.environb.get(name)) is not None
    }
    return {name: v for name, v in code.environment.items() if name not in _WORKER_VARIABLES} | own


class Values(dict[Input, Any]):
    """What inputs hold for this client, each looked up once. Only hashes of them may be stored."""

    def __init__(self, code: Code) -> None:
        self._folder, self._environment = code.folder, environment_of(code)

    def __missing__(self, key: Input) -> Any:
        self[key] = self._look_up(*key)
        return self[key]

    def variables_naming(self, path: bytes) -> list[Input]:
        """Variables that hold this path or a folder above it. Native code may have read them."""
        return [key for key, place in self._places.items() if (path + b"/").startswith(place)]

    @functools.cached_property
    def _places(self) -> dict[Input, bytes]:
        return {
            Input(Kind.VARIABLE, name): os.path.normpath(os.path.join(self._folder, value)) + b"/"
            for name, value in self._environment.items()
            if value and not name.startswith(b"PYTHON") and not is_incidental(os.fsdecode(name))
        }

    def _look_up(self, kind: Kind, name: bytes) -> Any:
        if kind is Kind.VARIABLE:
            return self._environment.get(name)
        if kind is Kind.ENVIRONMENT:
            items = self._environment.items()
            return sorted(item for item in items if not is_incidental(os.fsdecode(item[0])))
        if kind is Kind.WORKING_FOLDER:
            return self._folder
        path = os.path.join(self._folder, name)
        return fingerprint(path) if kind is Kind.CONTENT else _status(path)


def is_incidental(name: str) -> bool:
    """Whether a library that reads this variable does so for other ends than its results."""
    is_search_path = name in ("PATH", "LD_LIBRARY_PATH", "PWD")
    return is_search_path or is_per_process_variable(name) or bool(_CREDENTIAL.search(name))


def _status(path: bytes) -> tuple[Any, ...]:
    link = os.readlink(path) if os.path.islink(path) else None
    try:
        status = os.stat(path)
    except OSError:
        return (link,)
    return link, stat.S_IFMT(status.st_mode), stat.S_ISREG(status.st_mode) and status.st_size


class _Recorder:
    """All that users' code has read in this process."""

    def __init__(self, code: Code) -> None:
        self.code = code
        #: With what each file held when it was read. Variables are those of the current client.
        self.files: dict[Input, Any] = {}
        self.variables = {Input(Kind.VARIABLE, b"TZ")}  # libc reads it.
        self.process: int | None = None
        self.is_call = False
        self.in_library = False
        self.scanning: FrameType | None = None
        self.untraceable: str | None = None
        self.events: list[Event] = []
        self.own_threads: set[int] = set()
        #: Sockets that the user's modules have left open, with the bytes sent by then.
        self.connections: dict[socket.socket, int] = {}
        self._caches: set[bytes] = set()
        self._created: set[bytes] = set()
        self._written: set[bytes] = set()
        #: The folders listed in this call, and whether only to find modules.
        self._listed: dict[bytes, bool] = {}
        self.tracer: Tracer | ByteCounter
        try:
            self.tracer = Tracer()
        except OSError:
            self.tracer = ByteCounter(lambda: bool(_hosts_threads or _threads_named("shmloader")))
        sys.addaudithook(self._audit)

    def collect(self, *, goes_on: bool = True) -> None:
        events = self.tracer.take(goes_on=goes_on)
        self.events += filter(_is_setting_of_library, events) if self.in_library else events

    def record_events(self, folder: bytes, foreign_threads: set[int]) -> None:
        """Turns traced events into inputs. `folder` is the working folder as the call began."""
        events, self.events, values = self.events, [], Values(self.code)
        created_before = self._created.copy()
        base = b"" if folder == self.code.folder else folder
        listed, self._listed = self._listed, {}
        search_path = set(map(os.fsencode, sys.path))
        looked_for: set[bytes] = set()
        caches: dict[bytes, bytes] = {}  # What it looked for, missed and made. Later runs read it.
        for action, given, signature, thread in events:
            name = os.path.join(base, given)
            path = os.path.normpath(whole := os.path.join(folder, given))
            if thread in _hosts_threads:
                continue
            if action in _UNTRACEABLE:
                is_own = action == Action.CONNECT_LOCALLY and not self._is_input(Action.READ, path)
                if action == Action.HIDDEN or not (is_own or thread in foreign_threads):
                    self.untraceable = _UNTRACEABLE[Action(action)]
            elif action == Action.GET_FOLDER:
                self.variables.add(Input(Kind.WORKING_FOLDER))
            elif action in (Action.CREATE, Action.WRITE):
                # That it looked for its own log or scratch file does not decide its rows.
                if action == Action.WRITE or signature or path in self._written:
                    caches.pop(path, None)
                    if path in self._caches:
                        self.files.pop(Input(Kind.CONTENT, name), None)
                elif path in looked_for or os.path.dirname(path) in caches:
                    caches[path] = name
                self._written.add(path)
                self.files.pop(Input(Kind.STATUS, name), None)
                if action == Action.CREATE:
                    self._created.add(path)
            elif path in search_path and (action == Action.LOOK or listed.get(path)):
                continue
            elif self._is_input(Action(action), path):
                key = Input(Kind.CONTENT if action == Action.READ else Kind.STATUS, name)
                value = values[key]
                looked_for.add(path)
                if action == Action.READ and not _LIBRARY.match(path):
                    self.variables.update(values.variables_naming(path))
                is_as_read = action == Action.LOOK or signature == signature_of(whole)
                if not is_as_read or self.files.get(key, value) != value:
                    value = os.urandom(16)  # What it held is lost, so these rows match no run's.
                self.files[key] = value
        for path in filter(os.path.isfile, caches):
            self._caches.add(path)
            self.files.setdefault(key := Input(Kind.CONTENT, caches[path]), values[key])
        if any(tracing.bytes_sent(each) != sent for each, sent in self.connections.items()):
            self.untraceable = _UNTRACEABLE[Action.CONNECT]
        gone = {path for path in self._created - created_before if not os.path.lexists(path)}
        self._created -= gone
        self._written -= gone
        if len({key.name for key in self.files}) > MOST_FILES:
            self.untraceable = f"reads over {MOST_FILES:,} files"

    def outlasts_import(self, event: Event) -> bool:
        """False for a program that has ended, and for a connection that is closed or watched."""
        if event.action == Action.EXECUTE and event.thread:
            return os.path.exists(f"/proc/{event.thread}")
        if event.action != Action.CONNECT or not event.path:
            return True
        if (connection := tracing.open_socket(event.path)) is None:
            return False
        if connection.type == socket.SOCK_STREAM:
            self.connections[connection] = tracing.bytes_sent(connection)
        return connection not in self.connections

    def _is_input(self, action: Action, path: bytes) -> bool:
        if _SYSTEM_FILE.match(path) or (action is Action.LOOK and path in self._written):
            return False
        if _LIBRARY.match(path) and (
            action is Action.LOOK or _PYTHON.search(path) or _COMPILED.search(path)
        ):
            return False
        while path not in self._created:
            if (parent := os.path.dirname(path)) == path:
                return True
            path = parent
        return False

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self.process is None or self.in_library:
            return
        is_listing = event in ("os.listdir", "os.scandir")
        if is_listing and not isinstance(arguments[0], int):
            # The import path's folders are listed all the time. That counts if the function asks.
            is_import = "importlib" in _package_of(_caller())
            given = os.fsencode(arguments[0] or ".")
            path = os.path.normpath(os.path.join(self.code.folder, given))
            self._listed[path] = is_import and self._listed.get(path, True)
            if is_import:
                return
        if isinstance(self.tracer, ByteCounter):
            if is_listing or event == "mmap.__new__":
                self.events.append(Event(Action.HIDDEN))
            elif event in ("socket.connect", "subprocess.Popen", "os.system", "os.posix_spawn"):
                self.events.append(Event(Action.CONNECT if "socket" in event else Action.EXECUTE))


_recorder: _Recorder | None = None
_hosts_threads: set[int] = set()
_PlainEnvironment: Any = type(os.environ)


class _WatchedEnvironment(_PlainEnvironment):  # type: ignore[misc]
    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, str | bytes):
            _note_read(os.fsdecode(name))
        return super().__getitem__(name)

    def __iter__(self) -> Any:
        _note_read(None)
        return super().__iter__()


def _note_read(name: str | None) -> None:
    """A name of None stands for going through all variables."""
    frame = _caller(2)
    while frame.f_back and _package_of(frame) in _ENVIRON_WRAPPERS:
        frame = frame.f_back
    if _recorder is None or _package_of(frame) == "shmloader":
        return
    is_own = is_users(frame.f_globals)
    if is_own and frame.f_code.co_name == "<module>" and not _recorder.is_call:
        return  # It goes into a module's value, which counts if the function reads that.
    if name is None:
        _recorder.scanning = None if is_own and _recorder.is_call else frame
        if not _recorder.in_library:
            _recorder.variables.add(Input(Kind.ENVIRONMENT))
    elif frame is not _recorder.scanning and (is_own or not is_incidental(name)):
        note_variable(name)


@contextlib.contextmanager
def recording(code: Code, *, is_call: bool) -> Iterator[None]:
    """Raises `SpecError` afterwards if what was read cannot be known."""
    global _recorder
    recorder = _recorder = _recorder or _Recorder(code)
    recorder.code, recorder.is_call = code, is_call
    folder = os.getcwdb() if is_call else code.folder
    threads = _threads()
    recorder.collect()
    recorder.process = os.getpid()
    os.environ.__class__ = os.environb.__class__ = _WatchedEnvironment
    try:
        yield
    finally:
        os.environ.__class__ = os.environb.__class__ = _PlainEnvironment
        recorder.process = recorder.scanning = None
        recorder.collect(goes_on=False)
        # The worker's own threads may be fetching rows meanwhile. But fsspec's one thread serves
        # the function too, whoever started it.
        recorder.own_threads |= _threads_named("fsspecIO")
        recorder.own_threads |= {threading.get_native_id(), *(_threads() - threads)}
        recorder.record_events(
            folder, (threads - recorder.own_threads) | _threads_named("shmloader")
        )
    if recorder.untraceable:
        raise SpecError(
            f"The function {recorder.untraceable}, so a later run cannot tell whether its "
            "rows are still right. Load what it needs, such as a tokenizer, outside the function; "
            'or name the rows with Prepare(f, key="v1"), and change that key when they would change'
        )


@functools.cache
def ignore_present_threads() -> None:
    """Stops tracing the threads that exist now, such as those of a Ray worker's own process."""
    _hosts_threads.update(_threads() - {threading.get_native_id()})


def is_recording() -> bool:
    """False in a forked child, which must leave the tracer to its parent."""
    return _recorder is not None and _recorder.process == os.getpid()


@contextlib.contextmanager
def library_work() -> Iterator[None]:
    """Wraps a library's import, which probes the host in ways that do not affect rows."""
    if (recorder := _importing_recorder()) is None:
        yield
        return
    recorder.collect()
    recorder.in_library = True
    try:
        yield
    finally:
        recorder.collect()
        recorder.in_library = False


@contextlib.contextmanager
def users_import() -> Iterator[None]:
    """Wraps the import of a user's module, which may download.

    What it downloads goes into the module's values, which count if the function reads them.
    """
    if (recorder := _importing_recorder()) is None:
        yield
        return
    recorder.collect()
    start = len(recorder.events)
    yield
    recorder.collect()
    recorder.events[start:] = filter(recorder.outlasts_import, recorder.events[start:])


def _importing_recorder() -> _Recorder | None:
    """None within a library's import, and in a thread beside which the function itself runs."""
    is_main = threading.current_thread() is threading.main_thread()
    if _recorder and is_recording() and is_main and not _recorder.in_library:
        return _recorder
    return None


def note_variable(name: str) -> None:
    assert _recorder is not None
    _recorder.variables.add(Input(Kind.VARIABLE, os.fsencode(name)))


def note_module(file: bytes) -> None:
    """A module that is imported during a call is an input: data, such as a pickle, may name it."""
    if _recorder is not None and is_recording() and _recorder.is_call:
        _recorder.events.append(Event(Action.READ, file, signature_of(file)))


def recorded() -> dict[Input, Any]:
    """All that was read so far, with its values, in an order that is the same in any process."""
    assert _recorder is not None
    values = Values(_recorder.code)
    found = {**_recorder.files, **{key: values[key] for key in _recorder.variables}}
    return dict(sorted(found.items(), key=lambda item: (item[0].kind.value, item[0].name)))


def have_changed() -> bool:
    """Whether this worker may hold something that a new one would not read."""
    if _recorder is None:
        return False
    values = Values(_recorder.code)
    is_changed = any(values[key] != value for key, value in _recorder.files.items())
    return is_changed or _recorder.untraceable is not None


def _is_setting_of_library(event: Event) -> bool:
    """Whether an import read a file that is neither code nor installed with code."""
    if event.action != Action.READ or _LIBRARY.match(event.path) or _PYTHON.search(event.path):
        return event.action == Action.CREATE
    return bool(event.signature) and stat.S_ISREG(event.signature[0])


def _caller(depth: int = 1) -> FrameType:
    """The frame so many calls above the function that asks."""
    frame: Any = inspect.currentframe()
    for _ in range(depth + 1):
        frame = frame.f_back or frame
    return frame  # type: ignore[no-any-return]


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _threads_named(prefix: str) -> set[int]:
    return {t.native_id or 0 for t in threading.enumerate() if t.name.startswith(prefix)}


def _threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))
