"""Pickles a user's function for workers, with its modules, their settings and its environment.

`capture` makes a `Code`: the pickled function, the source text of the user's modules as it is now,
the module settings that the function reaches, and the trainer's folder, arguments and environment.
`workers/steps/usercode.py` loads it.
"""

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NoReturn

import cloudpickle

from shmloader.errors import SpecError
from shmloader.protocol import messages
from shmloader.protocol.batches import Code
from shmloader.protocol.digests import short_digest
from shmloader.protocol.messages import Record
from shmloader.spec import Prepare
from shmloader.system.process import SCRIPTS, import_path, is_per_process_variable, is_users_module
from shmloader.text import size_text

from . import bytecode
from .bytecode import ModuleLocator, Namespace, is_client, is_users_class, namespace_of
from .contents import MemoryMaps
from .hashing import stable_key, value_digest
from .reach import Reach, global_generator, is_generator, library_of

MAX_CODE_BYTES = 256 << 20

# Parsing every module of a large package would take seconds. These find more than its imports,
# in text and comments, which at worst adds a module that is not needed.
_IMPORTED = re.compile(rb"import\b[ \t]*(\((?:#.*|[^)#])*+\)|[^\n;#]*)")
_BEFORE_IMPORT = re.compile(rb"(?:^|[:;])[ \t]*(?:from\b[ \t]*(\.*)[ \t]*([^\s;:]*)[ \t]*)?$")
_MOST_BEFORE_IMPORT_BYTES = 1000
_READS_ARGUMENTS = (b"argv", b"parse_args", b"parse_known_args", b"absl")

#: Larger values are most likely loaded as their module is imported, which a worker does too.
MAX_SETTINGS_BYTES = 16 << 20

_ACCELERATOR = re.compile(r"(cuda|gpu|tpu|mps|xla|xpu)(:\d+)?")


class ModuleSetting(Record, frozen=True):
    """What the attribute `name` holds in the trainer, on a module or on `owner` within it.

    Attributes:
        digest: Tells whether a worker's own import gives the same value.
        pickle: The value, or nothing if an `obstacle` keeps it from being sent to a worker.
    """

    module: str
    owner: tuple[str, ...]
    name: str
    digest: str
    pickle: bytes
    obstacle: str


@dataclass
class _Context:
    """What the pickles of one function share.

    Attributes:
        imports: The modules that import statements in the pickled code name.
        files: The source files of that code.
    """

    imports: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    maps: MemoryMaps = field(default_factory=MemoryMaps)


def capture(transform: Callable[..., Any]) -> tuple[Code, str]:
    """The function's code, and a name that is equal for all functions that can share a worker."""
    return _capture(transform, _reach_of(transform), "transform")


def capture_prepare(prepare: Prepare) -> tuple[Code, str, str]:
    """As `capture`, and the key of the prepared rows.

    The key is part of the name, so no other function shares its workers. Otherwise it could use a
    file that another function had read and cached, and that read would not be traced.
    """
    assert callable(prepare.f)
    reach = _reach_of(prepare.f)
    key = f"key {prepare.key}"
    if prepare.key is None:
        key = f"function {stable_key(prepare.f, sorted(reach.library_settings.items()))}"
    code, name = _capture(prepare.f, reach, "prepare function")
    return code, short_digest([messages.encode([name, key])]), key


def _reach_of(function: Callable[..., Any]) -> Reach:
    reach = Reach(function)
    for text, namespace in _sources_run():
        reach.add_library_settings(text, namespace)
    return reach


def _capture(function: Callable[..., Any], reach: Reach, role: str) -> tuple[Code, str]:
    context = _Context()
    try:
        pickle = _pickle_function(function, reach, context)
    except _TooLarge:
        raise _too_large() from None
    except Exception as error:
        raise SpecError(
            f"The {role} {function!r} cannot be sent to workers ({type(error).__name__}: "
            f"{error}); open files, locks and connections inside it, not outside",
            code="cannot_ship",
        ) from error
    settings = messages.encode(_pickle_settings(reach, context))
    modules = _users_modules(context.imports)
    if len(pickle) + sum(len(text) for _, text in modules.values()) > MAX_CODE_BYTES:
        raise _too_large()
    folder = b"/"
    with contextlib.suppress(FileNotFoundError):
        folder = os.getcwdb()
    path = list(map(os.fsencode, import_path()))
    argv = tuple(os.fsencode(str(argument)) for argument in sys.argv)
    # A worker imports a module once, so a module that may read `sys.argv` binds the worker to
    # those arguments. Otherwise ranks that differ only in their arguments can share workers.
    binds = any(word in text for _, text in modules.values() for word in _READS_ARGUMENTS)
    # Likewise, libraries read the environment as they are imported.
    environment = dict(os.environb)
    shared = sorted(
        i for i in environment.items() if not is_per_process_variable(os.fsdecode(i[0]))
    )
    parts = [path, folder, sorted(modules.items()), binds and argv, shared]
    scripts = {
        os.fsencode(file): "".join(linecache.getlines(file)).encode(errors="replace")
        for file in context.files
    }
    code = Code(
        pickle,
        path,
        folder,
        modules,
        time.time_ns(),
        argv,
        settings,
        environment,
        reach.submodules(),
        scripts,
    )
    return code, short_digest([messages.encode(parts)])


def _too_large() -> SpecError:
    return SpecError(
        f"The function and its modules are over the limit of {size_text(MAX_CODE_BYTES)}; "
        "have it load large data from a file",
        code="cannot_ship",
    )


def _sources_run() -> Iterator[tuple[bytes, Namespace]]:
    """The text and globals of the script or a notebook's cells, and of the user's modules."""
    for name, module in list(sys.modules.items()):
        file = (namespace := namespace_of(module)).get("__file__", "")
        if name == "__main__" and type(cells := namespace.get("_ih")) is list:
            yield "\n".join(map(str, cells)).encode(errors="replace"), namespace
        elif name == "__main__" or is_users_module(name, file):
            # Not a script that came down a pipe, which could not be read again.
            with contextlib.suppress(OSError, TypeError):
                if os.path.isfile(file):
                    yield Path(file).read_bytes(), namespace


def _users_modules(imports: set[str]) -> dict[str, tuple[bytes, bytes]]:
    """The file and text of each user's module that is imported, or that a function may import."""
    files = {}
    for name, module in list(sys.modules.items()):
        if is_users_module(name, file := namespace_of(module).get("__file__", "")):
            files[name] = file
    modules: dict[str, tuple[bytes, bytes]] = {}
    seen, locator = set(sys.modules), ModuleLocator()
    while files or imports:
        for name in imports - seen:
            files.update((n, file) for n, file in locator.along(name) if n not in seen)
        seen |= imports | files.keys()
        imports = set()
        for name, file in files.items():
            with contextlib.suppress(OSError), open(file, "rb") as source:
                modules[name] = (os.fsencode(os.path.abspath(file)), text := source.read())
                package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
                imports.update(late_imports(text, package, has_run=name in sys.modules))
        files = {}
    return modules


def late_imports(text: bytes, package: str, *, has_run: bool) -> Iterator[str]:
    """Modules that this source may still import. If it `has_run`, its top level is skipped."""
    text = text.replace(b"\r\n", b"\n").replace(b"\\\n", b" ")
    for found in _IMPORTED.finditer(text):
        earliest = max(0, found.start() - _MOST_BEFORE_IMPORT_BYTES)
        line = text[earliest : found.start()].rpartition(b"\n")[2]
        before = _BEFORE_IMPORT.search(line)
        if before is None or (has_run and not before.start() and line[:1] in b"f"):
            continue
        dots, module = before.groups(b"")
        parent = package.rsplit(".", len(dots) - 1)[0] if dots else ""
        base = f"{parent}.{module.decode(errors='replace')}".strip(".")
        for alias in re.sub(rb"#.*|[()]", b"", found[1]).split(b","):
            if words := alias.decode(errors="replace").split():
                yield f"{base}.{words[0]}".lstrip(".")


class _TooLarge(Exception):
    """A pickle has passed its limit."""


class _BoundedFile(io.BytesIO):
    def __init__(self, limit_bytes: int) -> None:
        super().__init__()
        self._limit_bytes = limit_bytes

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit_bytes:
            raise _TooLarge
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a script's functions by value, and memory-mapped arrays by their files' paths."""

    def __init__(self, limit_bytes: int, context: _Context) -> None:
        self._file = _BoundedFile(limit_bytes)
        super().__init__(self._file)
        self.limit_bytes, self.context = limit_bytes, context

    def pickled(self, value: Any) -> bytes:
        with _script_by_value():
            self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if is_client(value):
            raise TypeError("A client cannot be sent")  # A loader can, but would bring in torch.
        if value is os.environ:
            return getattr, (os, "environ")
        if is_generator(value) and (library := library_of(value)):
            return global_generator, (library,)
        if mapped := self.context.maps.reduce(value):
            return mapped
        if bytecode.is_cached_function(value):
            module, name = value.__module__, getattr(value, "__qualname__", "<unnamed>")
            if module in SCRIPTS or "<" in name:
                limits = value.cache_parameters()
                return _lru_cached, (value.__wrapped__, limits["maxsize"], limits["typed"])
        elif type(value) is FunctionType and value.__globals__.get("__name__") in SCRIPTS:
            # It may have taken the name and the attribute of a module's function that it wraps.
            return self._dynamic_function_reduce(value)
        elif type(value) is CodeType:
            for _, module, names in bytecode.uses_of(value).imports:
                self.context.imports.update([module, *(f"{module}.{name}" for name in names)])
            self.context.files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop its file's name.
        return super().reducer_override(value)


class _PruningPickler(_Pickler):
    """Leaves out clients, and those attributes that cannot be sent and that no code names."""

    words: Collection[str] = ()

    def reducer_override(self, value: Any) -> Any:
        if is_client(value):
            return Absent, ("A Client",)
        if issubclass(type(value), type) or not is_users_class(type(value)):
            return super().reducer_override(value)
        parts = value.__reduce_ex__(self.proto)
        if isinstance(parts, str) or len(parts) < 3 or type(parts[2]) is not dict:
            return parts
        state = dict(parts[2])
        for name in [name for name in state if name not in self.words]:
            trial = _AttributePickler(self.limit_bytes, _Context(maps=self.context.maps))
            trial.owner = value
            try:
                trial.pickled(state[name])
            except Exception:
                state[name] = Absent(f"{type(value).__name__}.{name} cannot be sent, and so")
        return (*parts[:2], state, *parts[3:])


class _AttributePickler(_Pickler):
    """Tests whether one attribute can be pickled, ignoring references back to its `owner`."""

    owner: object = None

    def reducer_override(self, value: Any) -> Any:
        return (object, ()) if value is self.owner else super().reducer_override(value)


class _SettingPickler(_Pickler):
    """Refuses open files and device tensors. `sentinels` maps an object's id to its globals."""

    def __init__(
        self, limit_bytes: int, context: _Context, sentinels: dict[int, list[tuple[str, str]]]
    ) -> None:
        super().__init__(limit_bytes, context)
        self._sentinels = sentinels

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._sentinels:
            return sentinel_at, (kind, self._sentinels[id(value)])
        if _is_open_file(value) or _is_on_accelerator(value):
            raise TypeError(f"A {kind.__name__} belongs to one process")
        return super().reducer_override(value)


def _pickle_function(function: Callable[..., Any], reach: Reach, context: _Context) -> bytes:
    with contextlib.suppress(Exception):
        return _Pickler(MAX_CODE_BYTES, context).pickled(function)
    # A method brings its whole object, and through that perhaps a client or the whole trainer.
    pickler = _PruningPickler(MAX_CODE_BYTES, context)
    pickler.words = reach.words
    return pickler.pickled(function)


def _pickle_settings(reach: Reach, context: _Context) -> list[ModuleSetting]:
    settings, room_bytes = [], MAX_SETTINGS_BYTES
    sentinels: dict[int, list[tuple[str, str]]] = {}
    for attribute, value in reach.settings.items():
        if not attribute.owner and _is_sentinel(value):
            sentinels.setdefault(id(value), []).append((attribute.module, attribute.name))
    for attribute, value in reach.settings.items():
        data, obstacle = b"", ""
        try:
            # Small values are never crowded out by large ones.
            data = _SettingPickler(max(room_bytes, 1 << 12), context, sentinels).pickled(value)
        except _TooLarge:
            obstacle = f"modules' values are over {size_text(MAX_SETTINGS_BYTES)} with it"
        except Exception as error:
            obstacle = f"{type(error).__name__}: {error}"
        if type(value) is str and _ACCELERATOR.fullmatch(value):
            obstacle = "workers have no accelerator"
        elif value is True and reach.is_assigned(attribute):
            obstacle = "the function sets it, perhaps to note a set-up that each process needs"
        room_bytes -= len(data)
        digest = value_digest(value, context.maps, can_be_sent=not obstacle)
        settings.append(ModuleSetting(*attribute, digest, b"" if obstacle else data, obstacle))
    return settings


def _is_sentinel(value: Any) -> bool:
    """Whether the value holds nothing, so that code can only compare it by identity."""
    kind = type(value)
    is_plain = all(
        is_users_class(base) and not vars(base).get("__slots__") for base in kind.__mro__[:-1]
    )
    return is_plain and not namespace_of(value)


def _is_open_file(value: Any) -> bool:
    return issubclass(type(value), io.IOBase) and type(value) not in (io.BytesIO, io.StringIO)


def _is_on_accelerator(value: Any) -> bool:
    torch = namespace_of(sys.modules.get("torch"))
    if "Tensor" not in torch:
        return False
    device = value.device if issubclass(type(value), torch["Tensor"]) else value
    return type(device) is torch["device"] and device.type != "cpu"


@contextlib.contextmanager
def _script_by_value() -> Iterator[None]:
    """Under `spawn` the script has another name, and cloudpickle takes it for a module."""
    script = sys.modules["__main__"]
    name = getattr(script, "__name__", "__main__")
    if name == "__main__" or name in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(script)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(script)


def _lru_cached(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def sentinel_at(kind: type, globals_: list[tuple[str, str]]) -> Any:
    """Unpickles an object that has nothing but its identity, from the globals that hold it."""
    held = (getattr(importlib.import_module(module), name, None) for module, name in globals_)
    return next((value for value in held if type(value) is kind), object.__new__(kind))


class Absent:
    """Stands in for an object that stays in the trainer. Any use of it is an error."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"{self._what} stays in the trainer; copy what the function needs of it into a plain "
            "attribute or variable"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "_what":
            raise AttributeError(name)
        self._refuse()

    __bool__ = __call__ = __enter__ = __getitem__ = __iter__ = __len__ = __next__ = _refuse
