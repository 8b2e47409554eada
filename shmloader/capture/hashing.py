"""Hashes of functions and values that are equal in every process with the same code and values.

Hashing visits every object that can be reached. The user's own functions, classes and modules are
hashed by their contents, and a library's by their names and its version. Two functions with one
key share stored rows, so anything that might change the rows is included.
"""

import copyreg
import enum
import functools
import hashlib
import inspect
import logging
import marshal
import os
import sys
import threading
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

from shmloader.errors import SpecError

from . import bytecode
from .bytecode import ATOMS, cells_of, defaults_of, is_users, namespace_of
from .contents import MemoryMaps, contents_of, describe_opaque, release_of
from .reach import is_generator

_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_INERT = (type(threading.Lock()), type(threading.RLock()), logging.Logger, type(os.environ))
_HEAP_TYPE = 1 << 9
# These say where a class was written, or are filled as it is used.
_INCIDENTAL = {
    *("__module__", "__firstlineno__", "__dict__", "__weakref__", "__slotnames__", "__doc__"),
    *("_abc_impl", "_value2member_map_", "__annotations_cache__", "__annotate_func__"),
}


def stable_key(function: Callable[..., Any], library_settings: object = ()) -> str:
    """A hash of the function's code and values. Workers add the files and variables it reads."""
    hasher = _Hasher(MemoryMaps(), set())
    try:
        hasher.add_call(function)
        # Docstrings of classes and the state of tokenizers' backends count only if code names them.
        if named := hasher.words & {"__doc__", "backend_tokenizer", "_tokenizer"}:
            hasher = _Hasher(hasher.maps, named)
            hasher.add_call(function)
        hasher.add(library_settings)
    except Exception as error:
        name = getattr(function, "__qualname__", type(function).__qualname__)
        path = [label for label in hasher.path if label]
        path = path if len(path) < 8 else [*path[:4], "...", *path[-3:]]
        raise SpecError(
            f"The prepare function {name} cannot be recognised by a later process, because of "
            f"{' > '.join(path) or 'itself'} ({type(error).__name__}: {error}); name it with "
            'Prepare(..., key="..."), and change that key whenever its result would change'
        ) from None
    return hasher.digest.hexdigest()


def value_digest(value: Any, maps: MemoryMaps, *, can_be_sent: bool) -> str:
    """A hash by which a worker compares its own copy of a module's value with the trainer's.

    A value that cannot be hashed counts as different if it `can_be_sent`, so that the worker takes
    the trainer's. Otherwise only its visible parts are compared.
    """
    hasher = _ValueHasher(maps, {"_tokenizer"}) if can_be_sent else _LenientHasher(maps, set())
    try:
        hasher.add(value)
    except Exception:
        return os.urandom(16).hex()
    return hasher.digest.hexdigest()


class _Hasher:
    """Hashes a graph of objects. After a failure, `path` leads to the value that caused it.

    `named` lists attributes that are normally left out, but that the user's code names.
    """

    def __init__(self, maps: MemoryMaps, named: set[str]) -> None:
        self.digest = hashlib.blake2b(repr(sys.version_info[:2]).encode(), digest_size=16)
        self.path: list[str] = []
        self.words: set[str] = set()
        self.maps = maps
        self._named = named
        self._fields = bytecode.Fields()
        # By id, each visited object's number, and the object, so that the id is not reused.
        self._visited: ChainMap[int, tuple[int, Any]] = ChainMap()
        self._count = 0

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in ATOMS:
            self._write(value)
        elif kind is tuple:
            self._items("tuple", value)
        elif kind is frozenset:
            self._set(value)
        elif kind is CodeType:
            self._code(value)
        elif kind is memoryview:
            self._write(value.format, value.shape)
            self.digest.update(value if value.c_contiguous else value.tobytes())
        elif id(value) in self._visited:
            self._write("again", self._visited[id(value)][0])
        else:
            self._count += 1
            self._visited[id(value)] = (self._count, value)
            self._object(value)

    def add_call(self, function: Any) -> None:
        self._parts(self._fields.of_call(function))

    def _parts(self, parts: bytecode.LabelledValues) -> None:
        for label, value in parts:
            self._member(label, value)

    def _write(self, *plain: Any) -> None:
        # Later versions of the format record which strings happen to be shared or interned.
        self.digest.update(marshal.dumps(plain, 2))

    def _member(self, label: str, value: Any) -> None:
        self._write(label)
        self.path.append(label)
        self.add(value)
        self.path.pop()

    def _items(self, tag: str, items: Iterable[Any]) -> None:
        items = list(items)
        if set(map(type, items)) <= ATOMS:
            return self._write(tag, items)
        self._write(tag, len(items))
        for item in items:
            self.add(item)

    def _dict(self, value: Any) -> None:
        self._items("keys", value)
        if set(map(type, value.values())) <= ATOMS:
            return self._items("values", value.values())
        for key, item in list(value.items()):
            self._member(key if type(key) is str else "an item", item)

    def _set(self, value: Iterable[Any]) -> None:
        def rank(item: Any) -> bytes:
            if type(item) in ATOMS:
                return marshal.dumps(item, 2)
            inner = type(self)(self.maps, self._named)
            inner.path, inner._count = self.path, self._count
            inner._visited = self._visited.new_child()
            inner.add(item)
            return inner.digest.digest()

        self._items("set", sorted(value, key=rank))

    def _code(self, code: CodeType) -> None:
        counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
        names = (code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
        flags = code.co_flags & ~inspect.CO_NESTED
        self._write("code", code.co_code, code.co_exceptiontable, counts, names, flags)
        self.add(code.co_consts)

    def _object(self, value: Any) -> None:
        kind = type(value)
        if kind is list or kind in _VIEWS:
            self._items(kind.__name__, value)
        elif kind in (dict, MappingProxyType):
            self._dict(value)
        elif kind is FunctionType:
            self._function(value)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, ModuleType):
            self._module(namespace_of(value))
        elif issubclass(kind, _INERT) or bytecode.is_client(value) or id(value) in _streams():
            self._write("inert")
        elif is_generator(value):
            self._write("seeded for each call", kind.__name__)
        else:
            self.add(kind)
            self._instance(value)

    def _function(self, function: FunctionType) -> None:
        variables = {**defaults_of(function), **cells_of(function)}
        if is_users(function.__globals__):
            self._code(function.__code__)
            self._globals_and_environment(function)
            for name, value in variables.items():
                self._write(name)
                self._parts(self._fields.of_variable(function, name, value))
            return self._dict(vars(function))
        self._library(function.__globals__["__name__"], function.__code__.co_qualname)
        if _is_importable(function, function.__globals__["__name__"], function.__qualname__):
            return None
        if function.__code__.co_qualname.startswith("singledispatch.<"):
            return self.add(vars(function)["registry"])  # Its closure holds a cache.
        self._code(function.__code__)
        self._dict(vars(function))
        self._dict(variables)

    def _globals_and_environment(self, function: FunctionType) -> None:
        """What the function takes from modules, the command line and the environment."""
        words = bytecode.uses_of(function.__code__).words
        self.words |= words
        if words & {"import_module", "__import__"}:
            raise ImportError(f"{function.__qualname__} chooses a module to import as it runs")
        for label, namespace, name, rest in bytecode.reads_of(function):
            if rest is None:
                self._member(label, namespace[name])
            else:
                self._parts(self._fields.of_access(function, label, namespace[name], rest))
        for module, names in bytecode.imports_of(function):
            self.path.append(f"import {module}")
            self._import(module, names)
            self.path.pop()
        if words & {"parse_args", "parse_known_args"}:
            self._write(list(map(str, sys.argv[1:])))
        if words & {"environ", "getenv"}:
            # A worker does not see what a forked child reads, or a call of libc's own getenv.
            texts = (c for c in function.__code__.co_consts if type(c) is bytes)
            names_used = words | set(map(os.fsdecode, texts))
            self._write(sorted(item for item in os.environ.items() if item[0] in names_used))

    def _import(self, name: str, names: tuple[str, ...]) -> None:
        if name in sys.modules:
            is_own = is_users(namespace_of(sys.modules[name]))
        else:
            wanted = (name, *(f"{name}.{member}" for member in names))
            is_own = any(any(bytecode.ModuleLocator().along(full)) for full in wanted)
        if not is_own:
            return self._library(name, "")
        found = __import__(name, fromlist=names)
        for member in names:
            self._member(member, getattr(found, member, None))
        if not names:
            self.add(found)

    def _module(self, namespace: dict[str, Any]) -> None:
        if not is_users(namespace) and namespace.get("__spec__") is not None:
            return self._library(namespace["__name__"], "")
        for read in bytecode.members_of(namespace):
            self._member(read.label, namespace[read.name])

    def _class(self, kind: type) -> None:
        if _is_compiled(kind) or (
            not bytecode.is_users_class(kind)
            and _is_importable(kind, kind.__module__, kind.__qualname__)
        ):
            return self._library(kind.__module__, kind.__qualname__)
        self._items(kind.__name__, (type(kind), *kind.__bases__))
        for name, member in sorted(vars(kind).items()):
            if name not in _INCIDENTAL or name in self._named:
                self._member(name, member)

    def _library(self, module: str, name: str) -> None:
        self._write("library", module, name, release_of(module.partition(".")[0]))

    def _instance(self, value: Any) -> None:
        kind = type(value)
        backends_are_used = bool(self._named - {"__doc__"})
        if contents := contents_of(value, self.maps, backends_are_used=backends_are_used):
            self.add(contents)
        elif issubclass(kind, set | frozenset):
            self._set(value)
            self.add(namespace_of(value))
        elif issubclass(kind, enum.Enum):
            self._dict({name: v for name, v in vars(value).items() if name != "_inverted_"})
        elif kind in (MethodType, functools.partial):
            self._bound(value)
        elif kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
            self.add((value.__name__, value.__self__))
        elif kind is BuiltinFunctionType:
            self._library(value.__module__ or "builtins", value.__qualname__)
        elif issubclass(kind, property):
            self.add((value.fget, value.fset, value.fdel, namespace_of(value)))
        elif issubclass(kind, staticmethod | classmethod) or bytecode.is_cached_function(value):
            self.add(value.__wrapped__)
        elif kind is weakref.ref:
            self.add(value())
        else:
            self._pickled(value)

    def _bound(self, value: Any) -> None:
        self.add_call(value)

    def _pickled(self, value: Any) -> None:
        reduce = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
        if not isinstance(parts, str):
            listed = [list(part or ()) for part in parts[3:5]]
            return self.add((*parts[:3], *listed, *parts[5:]))
        modules = (str(getattr(value, "__module__", "")), *sorted(sys.modules))
        module = next((name for name in modules if _module_holds(name, parts, value)), None)
        if module is None:
            raise TypeError(f"a {type(value).__name__} named {parts} does not show what it holds")
        if is_users(namespace_of(sys.modules[module])):
            self.add((parts, namespace_of(value)))
        else:
            self._library(module, parts)


class _ValueHasher(_Hasher):
    """Stops at modules and at what they define, since their values are compared one by one."""

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        self._write(os.path.basename(code.co_filename), code.co_qualname)
        if not _is_importable(function, function.__module__, function.__qualname__):
            self._code(code)
            self._dict({**defaults_of(function), **cells_of(function)})

    def _module(self, namespace: dict[str, Any]) -> None:
        self._write(str(namespace.get("__name__")))

    def _library(self, module: str, name: str) -> None:
        self._write(str(module), name)

    def _class(self, kind: type) -> None:
        if _is_importable(kind, kind.__module__, kind.__qualname__):
            return self._library(kind.__module__, kind.__qualname__)
        super()._class(kind)

    def _bound(self, value: Any) -> None:
        if type(value) is MethodType:
            return self.add((value.__func__, value.__self__))
        self._pickled(value)

    def _instance(self, value: Any) -> None:
        if mapped := self.maps.reduce(value):
            return self.add(mapped[1])
        super()._instance(value)


class _LenientHasher(_ValueHasher):
    """Hashes an object that cannot be pickled by its type and what can be seen of it."""

    def _instance(self, value: Any) -> None:
        try:
            super()._instance(value)
        except RecursionError:
            raise
        except Exception:
            self._write(describe_opaque(value))


def _streams() -> tuple[int, int]:
    return id(sys.stdout), id(sys.stderr)


def _is_importable(value: Any, module: str, name: str) -> bool:
    try:
        return functools.reduce(getattr, name.split("."), sys.modules[module]) is value
    except (KeyError, AttributeError, ImportError):
        return False


def _module_holds(module: str, name: str, value: Any) -> bool:
    """Like `_is_importable`, but without loading a lazy module."""
    is_there = name.partition(".")[0] in namespace_of(sys.modules.get(module))
    return is_there and _is_importable(value, module, name)


def _is_compiled(kind: type) -> bool:
    """Whether an extension made this class, as only then it has compiled methods of its own."""
    methods = (type(str.join), type(int.__add__))
    own = (type(m) in methods and m.__objclass__ is kind for m in vars(kind).values())
    return not kind.__flags__ & _HEAP_TYPE or any(own)
