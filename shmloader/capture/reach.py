"""Finds the module settings and random generators that a function can reach, and seeds the latter.

A module setting is a global, class attribute or default in a user's module. A worker imports those
modules afresh, so it would miss what the trainer has set in them since. The search follows a method
or an attribute only once some reached code names it, which keeps it small in a large package.
"""

import contextlib
import enum
import functools
import gc
import logging
import random
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, FunctionType, GeneratorType
from typing import Any, NamedTuple

import numpy as np

from shmloader.system.process import SCRIPTS, is_users_module

from . import bytecode
from .bytecode import ATOMS, Namespace, is_client, is_users, is_users_class, namespace_of

_MOST_OBJECTS = 100_000
_FIRST_PARTS = 100
_ASSIGNED = re.compile(rb"^[ \t]*+(?!self\.)(\w++(?:\.\w++)++)[ \t]*=(?!=)", re.MULTILINE)
_DEAD_ENDS = (logging.Logger, FrameType, GeneratorType)

_GENERATOR_TYPES = (
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
)
# Keeps the seeds of the function's own generators apart from any that the call's seeds may spawn.
_HELD_SPAWN_KEY = 0x68656C64


class Attribute(NamedTuple):
    """An attribute of a module, or of the class or function at the path `owner` within it."""

    module: str
    owner: tuple[str, ...]
    name: str


class Reach:
    """What one function can reach.

    Attributes:
        settings: Each module setting, with its value.
        words: Every name and text constant in the user's code that was reached.
        packages: The top-level names of the libraries that were reached.
        library_settings: The settings that the user's code assigns in libraries, by dotted name.
        generators: In an order that is the same in every process. The global ones are left out.
        caches: The user's functions that `functools` caches.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.settings: dict[Attribute, Any] = {}
        self.words: set[str] = set()
        self.packages: set[str] = set()
        self.library_settings: dict[str, Any] = {}
        self.generators: list[Any] = []
        self.caches: list[Any] = []
        self._modules: set[str] = set()
        self._globals_set: set[tuple[str, str]] = set()
        self._attributes_set: set[str] = set()
        self._not_yet_named: dict[str, list[tuple[Attribute | None, Any]]] = defaultdict(list)
        self._todo: deque[Any] = deque([function])
        # The later items of long containers, which must not crowd out all else.
        self._rest: deque[Any] = deque()
        visited: dict[int, Any] = {}
        while (queue := self._todo or self._rest) and len(visited) < _MOST_OBJECTS:
            if id(value := queue.popleft()) not in visited:
                visited[id(value)] = value
                # Looking at a class may run its code. If that fails, the function may still work.
                with contextlib.suppress(Exception):
                    self._visit(value)

    def submodules(self) -> list[str]:
        """Modules that the code may use as attributes, as in `PIL.Image`. Workers import these."""
        found = []
        for name in list(sys.modules):
            parent, _, last = name.rpartition(".")
            while last in self.words and parent and parent not in self._modules:
                parent, _, last = parent.rpartition(".")
            if last in self.words and parent:
                found.append(name)
        return sorted(found)

    def add_library_settings(self, text: bytes, namespace: Namespace) -> None:
        """Add the plain values that this source of the user's sets in the libraries reached.

        A library's code is not searched, so it may read any of them.
        """
        for found in dict.fromkeys(_ASSIGNED.findall(text)):
            first, *rest, name = found.decode().split(".")
            # The first name may be local to a function, and then it is taken for a module's own.
            for module in [namespace[first]] if first in namespace else self._by_last_name[first]:
                for part in rest:
                    module = namespace_of(module).get(part)
                held = namespace_of(module) if bytecode.is_module(module) else {}
                is_reached = str(held.get("__name__")).partition(".")[0] in self.packages
                if is_reached and type(held.get(name, held)) in ATOMS and not is_users(held):
                    self.settings[Attribute(held["__name__"], (), name)] = held[name]
                    self.library_settings[f"{held['__name__']}.{name}"] = held[name]

    @functools.cached_property
    def _by_last_name(self) -> defaultdict[str, list[Any]]:
        modules = defaultdict(list)
        for name, module in list(sys.modules.items()):
            modules[name.rpartition(".")[2]].append(module)
        return modules

    def is_assigned(self, attribute: Attribute) -> bool:
        """Whether the reached code assigns this attribute."""
        if attribute.owner:
            return attribute.name in self._attributes_set
        return (attribute.module, attribute.name) in self._globals_set

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._function(value)
        elif issubclass(kind, type):
            self._class(value)
        elif bytecode.is_module(value):
            self._module(namespace_of(value))
        elif is_generator(value):
            if library_of(value) is None:
                self.generators.append(value)
        elif not issubclass(kind, _DEAD_ENDS) and not is_client(value):
            cached = value.__wrapped__ if bytecode.is_cached_function(value) else None
            if type(cached) is FunctionType and is_users(cached.__globals__):
                self.caches.append(value)
            self._todo.append(kind)
            own = namespace_of(value) if is_users_class(kind) else {}
            for name, member in list(own.items()):
                # A library's base class may call what the object holds, by a name of its own.
                is_used = callable(member) or is_generator(member)
                self._follow(None, member, when=None if is_used else name)
            if not own or issubclass(kind, dict | list | tuple):
                # Attributes first: how the collector lists them depends on the object's history.
                attributes = namespace_of(value)
                parts = [*(() if own else attributes.values()), *gc.get_referents(value)]
                parts = [p for p in parts if type(p) not in ATOMS and p is not attributes]
                self._todo.extend(parts[:_FIRST_PARTS])
                self._rest.extend(parts[_FIRST_PARTS:_MOST_OBJECTS])

    def _follow(self, attribute: Attribute | None, value: Any, when: str | None = None) -> None:
        if when is not None and when not in self.words and not str(when).startswith("__"):
            self._not_yet_named[when].append((attribute, value))
            return
        if attribute is not None and not _is_as_written(attribute, value):
            self.settings[attribute] = value
        self._todo.append(value)

    def _function(self, function: FunctionType) -> None:
        self._todo.extend([function.__closure__, vars(function)])
        if not is_users(function.__globals__):
            return self._library(function.__globals__["__name__"])
        uses = bytecode.uses_of(function.__code__)
        new, module = uses.words - self.words, function.__globals__.get("__name__", "")
        self.words |= new
        self._globals_set.update((module, name) for name in uses.assigned)
        self._attributes_set |= uses.stored
        for word in sorted(new):
            for attribute, value in self._not_yet_named.pop(word, ()):
                self._follow(attribute, value)
        for read in bytecode.reads_of(function):
            if "." in read.label:
                first = function.__globals__[read.label.partition(".")[0]]
                self._modules.add(namespace_of(first)["__name__"])
            self._follow(_module_attribute(read.namespace, read.name), read.namespace[read.name])
        for name, _ in bytecode.imports_of(function):
            self._todo.extend(sys.modules.get(each) for each in (name, name.partition(".")[0]))
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                self._follow(_member_attribute(function, name), defaults)

    def _module(self, namespace: Namespace) -> None:
        self._modules.add(namespace["__name__"])
        if not is_users(namespace):
            return self._library(namespace["__name__"])
        for read in bytecode.members_of(namespace):
            value = namespace[read.name]
            when = read.name if callable(value) or bytecode.is_module(value) else None
            self._follow(_module_attribute(namespace, read.name), value, when)

    def _library(self, module: object) -> None:
        self.packages.add(str(module).partition(".")[0])

    def _class(self, kind: type) -> None:
        if not is_users_class(kind):
            return self._library(kind.__module__)
        self._todo.extend(kind.__bases__)
        # A library's base class calls methods by names of its own, such as `forward`.
        is_open = any(base is not object and not is_users_class(base) for base in kind.__mro__)
        for name, member in list(vars(kind).items()):
            is_code = hasattr(type(member), "__get__")
            is_setting = type(member) is FunctionType or not (
                is_code or name.startswith(("__", "_abc_")) or issubclass(kind, enum.Enum)
            )
            is_hook = is_open and any(hasattr(base, name) for base in kind.__bases__)
            when = name if is_code and not is_hook else None
            if is_setting or is_code:
                self._follow(_member_attribute(kind, name) if is_setting else None, member, when)


def _module_attribute(namespace: Namespace, name: str) -> Attribute | None:
    """The global as an `Attribute`, or None unless workers import it from a user's module."""
    module = str(namespace.get("__name__"))
    is_imported = namespace_of(sys.modules.get(module)) is namespace
    if is_imported and is_users_module(module, namespace.get("__file__")) and name[:2] != "__":
        return Attribute(module, (), name)
    return None


def _member_attribute(owner: Any, name: str) -> Attribute | None:
    """The member as an `Attribute`, or None unless workers can find its owner by name."""
    path = tuple(owner.__qualname__.split("."))
    found = sys.modules.get(owner.__module__)
    if _module_attribute(namespace_of(found), "") is None:
        return None
    for part in path:
        found = getattr(found, part, None)
    if found is not owner and getattr(found, "__wrapped__", None) is owner:
        return Attribute(owner.__module__, (*path, "__wrapped__"), name)
    return Attribute(owner.__module__, path, name) if found is owner else None


def _is_as_written(attribute: Attribute, value: Any) -> bool:
    """Whether the value is a module, or the function or class that the module's source defines."""
    if type(value) is FunctionType:
        is_script = value.__globals__.get("__name__") in SCRIPTS
        path = ".".join((*attribute.owner, attribute.name))
        return not is_script and (value.__module__, value.__qualname__) == (attribute.module, path)
    if issubclass(type(value), type):
        return bool(value.__module__ == attribute.module and value.__name__ == attribute.name)
    return bytecode.is_module(value)


def is_generator(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, _GENERATOR_TYPES):
        return not issubclass(kind, random.SystemRandom)
    return kind.__name__ == "Generator" and kind.__module__ == "torch._C"


def global_generator(library: str) -> Any:
    """The generator that this library uses by default."""
    if library == "torch":
        import torch

        return torch.default_generator
    function: Any = random.random if library == "random" else np.random.random
    return function.__self__


def library_of(generator: object) -> str | None:
    """The library whose global generator this is."""
    return next((name for name, own in _global_generators().items() if own is generator), None)


def _global_generators() -> dict[str, Any]:
    libraries = ("random", "numpy", "torch") if _torch_generator() else ("random", "numpy")
    return {name: global_generator(name) for name in libraries}


def seed(seeds: np.random.SeedSequence, held: Sequence[Any]) -> None:
    """Seed the global generators and the `held` ones. Saved states rely on these exact seeds."""
    for number, generator in enumerate(held):
        own = np.random.SeedSequence(
            seeds.entropy, spawn_key=(*seeds.spawn_key, _HELD_SPAWN_KEY, number)
        )
        _seed_held(generator, own)
    words = seeds.generate_state(8)
    random.seed(words[:4].tobytes())
    np.random.seed(words[4:])
    seed_torch(seeds)
    if seed_opencv := getattr(sys.modules.get("cv2"), "setRNGSeed", None):
        seed_opencv(opencv_seed(seeds))


def seed_torch(seeds: np.random.SeedSequence) -> None:
    if (generator := _torch_generator()) is not None:
        generator.manual_seed(_integer(seeds))


def opencv_seed(seeds: np.random.SeedSequence) -> int:
    return _integer(seeds) >> 33


@contextlib.contextmanager
def states_kept(held: Sequence[Any]) -> Iterator[None]:
    """Restores the generators after a call in the trainer's process, which uses them too."""
    with contextlib.ExitStack() as restore:
        for each in (*_global_generators().values(), *held):
            if isinstance(each, random.Random):
                restore.callback(each.setstate, each.getstate())
            elif isinstance(each, np.random.RandomState):
                restore.callback(each.set_state, each.get_state(legacy=False))
            elif isinstance(each, np.random.Generator | np.random.BitGenerator):
                bits: Any = getattr(each, "bit_generator", each)
                restore.callback(setattr, bits, "state", bits.state)
            else:
                restore.callback(each.set_state, each.get_state())
        yield


def _seed_held(generator: Any, seeds: np.random.SeedSequence) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seeds.generate_state(4).tobytes())
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state({**kind(seeds).state, "has_gauss": 0, "gauss": 0.0})
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        # Not by its state alone, since `spawn` goes by its seed sequence.
        type(bits).__init__(bits, seeds)
    else:
        generator.manual_seed(_integer(seeds))


def _integer(seeds: np.random.SeedSequence) -> int:
    return int(seeds.generate_state(2).view(np.uint64)[0])


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)
