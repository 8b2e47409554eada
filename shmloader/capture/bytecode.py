"""Reads a function's bytecode to find the globals, imports and object fields that it uses.

`uses_of` lists every use of a variable, and `Fields` follows a use into the variable's value. So
`args.column` reads one field of `args`, even if `args` is passed on to another function of the
user's, or is reached through `self`. Any other use, such as `vars(args)`, reads the whole value.

Bytecode differs between releases of Python. A use that is not understood counts as a use of the
whole value, which at worst prepares rows again.
"""

import collections
import contextlib
import dis
import functools
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from shmloader.system.process import SCRIPTS, is_users_module

Namespace = dict[str, Any]

#: The types whose values hold no others.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})

_CACHED_FUNCTION = type(functools.cache(len))
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_PUSHES = (*_CONSTANT_LOADS, "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "PUSH_NULL", "KW_NAMES")
_WITHOUT_EFFECT = ("EXTENDED_ARG", "PRECALL", "NOP")

#: The label of each value that a function reads, and that value.
LabelledValues = Iterator[tuple[str, Any]]

_MISSING = object()
# With these, code gets at its variables without naming them.
_REFLECTION = {"locals", "vars", "eval", "exec", "super", "_getframe", "currentframe"}
_PLAIN_LOOKUPS = [kind.__getattribute__ for kind in (object, SimpleNamespace, dict, tuple)]
_SLOTS = (MemberDescriptorType, type(vars(collections.namedtuple("_", "field"))["field"]))
# Their objects are trees of values, in which a lookup runs none of the user's code.
_CONFIG_LIBRARIES = ("omegaconf", "ml_collections", "easydict")


class Item(NamedTuple):
    """The step `[key]`, or `.get(key)`. An attribute's step is its name."""

    key: Any


class Access(NamedTuple):
    """One use of a variable: the steps taken from it, as in `a.b["c"]`, and where the result goes.

    Attributes:
        callee: The function that gets the result, at the position or keyword `argument`.
        alias: The local variable that gets the result.
    """

    name: str
    is_global: bool
    steps: tuple[str | Item, ...]
    callee: "Access | None" = None
    argument: int | str = 0
    alias: str = ""


class Uses(NamedTuple):
    """What some code and the functions defined in it use, in the order of first use.

    Attributes:
        accesses: Of globals, and of the code's own variables.
        imports: The level, the module and the names after `import` of each import statement.
        assigned: The globals that are assigned or deleted.
        stored: The attributes that are assigned.
        words: Every global's and attribute's name, and every text constant.
    """

    accesses: list[Access]
    imports: list[tuple[int, str, tuple[str, ...]]]
    assigned: set[str]
    stored: set[str]
    words: set[str]


class Read(NamedTuple):
    """A read of a module's global. `label` is how the code spells it; `rest` is what follows."""

    label: str
    namespace: Namespace
    name: str
    rest: Access | None = None


class _Instruction(NamedTuple):
    name: str
    value: Any
    #: By how many items the stack grows, or None if it is not simply worked on from the top.
    growth: int | None


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    texts = (constant for constant in code.co_consts if type(constant) is str)
    instructions = list(_instructions(code))
    uses = Uses(_accesses(instructions), [], set(), set(), {*code.co_names, *texts})
    for at, (name, value, _) in enumerate(instructions):
        if name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            uses.assigned.add(value)
        elif name == "STORE_ATTR":
            uses.stored.add(value)
        elif name == "IMPORT_NAME":
            level, names = instructions[at - 2].value, instructions[at - 1].value
            uses.imports.append((level, value, names or ()))
    for inner_code in (c for c in code.co_consts if isinstance(c, CodeType)):
        inner = uses_of(inner_code)
        for access in inner.accesses:
            if access.is_global or access.name in inner_code.co_freevars:
                # The inner function's own variables mean nothing out here.
                callee = access.callee
                is_known = callee and (callee.is_global or callee.name in inner_code.co_freevars)
                uses.accesses.append(access._replace(alias="", callee=callee if is_known else None))
        uses.imports.extend(inner.imports)
        uses.assigned.update(inner.assigned)
        uses.stored.update(inner.stored)
        uses.words.update(inner.words)
    return uses._replace(accesses=list(dict.fromkeys(uses.accesses)))


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """The instructions, named alike in all releases of Python."""
    cells = {*code.co_cellvars, *code.co_freevars}
    for each in dis.get_instructions(code):
        name, value = each.opname, each.argval
        if each.is_jump_target:
            yield _Instruction("BRANCHES_JOIN", None, None)
        if name in _WITHOUT_EFFECT:
            continue
        if "_FAST" in name:
            # It may stand for two, as STORE_FAST_LOAD_FAST does.
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
            variables = value if type(value) is tuple else (value,)
            for verb, variable in zip(verbs, variables, strict=True):
                kind = "CLOSURE" if variable in cells else "FAST"
                yield _Instruction(f"{verb}_{kind}", variable, 1 if verb == "LOAD" else None)
        elif name in ("CALL", "CALL_KW"):
            yield _Instruction(name, value, -value - (2 if name == "CALL_KW" else 1))
        elif name == "KW_NAMES":
            yield _Instruction(name, code.co_consts[each.arg or 0], 0)
        elif name == "BINARY_OP" and each.argrepr == "[]":
            yield _Instruction("BINARY_SUBSCR", None, -1)
        elif each.opcode in dis.hasjrel or name.startswith(("SWAP", "COPY", "RETURN", "UNPACK")):
            yield _Instruction(name, value, None)
        else:
            yield _Instruction(name, value, dis.stack_effect(each.opcode, each.arg))


def _accesses(instructions: list[_Instruction]) -> list[Access]:
    found: list[tuple[Access, tuple[int, int] | None, int]] = []
    for at, (name, value, _) in enumerate(instructions):
        if name in (*_GLOBAL_LOADS, *_CELL_LOADS, "LOAD_FAST"):
            steps, end = _steps(instructions, at + 1)
            alias = instructions[end].value if instructions[end].name == "STORE_FAST" else ""
            access = Access(value, name in _GLOBAL_LOADS, steps, alias=alias)
            found.append((access, _call_taking(instructions, end), end))
    callees = {call[0]: access for access, call, _ in found if call and call[1] < 0}
    accesses = []
    for access, call, end in found:
        if call and call[1] >= 0 and call[0] in callees:
            at, place = call
            has_names = "KW" in instructions[at].name or instructions[at - 1].name == "KW_NAMES"
            names = instructions[at - 1].value if has_names else ()
            argument = [*range(instructions[at].value - len(names)), *names][place]
            callee, following = callees[at], instructions[end]
            is_named = following.name == "LOAD_CONST" and type(following.value) is str
            is_lookup = callee.name in ("getattr", "hasattr") and callee.is_global and not place
            if is_lookup and is_named and _call_taking(instructions, end + 1) == (at, 1):
                access = access._replace(steps=(*access.steps, following.value))
            else:
                access = access._replace(callee=callee, argument=argument)
        accesses.append(access)
    return accesses


def _steps(instructions: list[_Instruction], at: int) -> tuple[tuple[str | Item, ...], int]:
    """The attributes and items that are looked up from instruction `at` on, and where they end."""
    steps: list[str | Item] = []
    while True:
        name, value, _ = instructions[at]
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(value)
            at += 1
        elif name in _CONSTANT_LOADS and instructions[at + 1].name == "BINARY_SUBSCR":
            steps.append(Item(value))
            at += 2
        elif steps[-1:] == ["get"] and name in _CONSTANT_LOADS:
            call = _call_taking(instructions, at + 1)
            if not call or call[1] or instructions[at + 1].name not in ("CALL", *_CONSTANT_LOADS):
                return tuple(steps), at
            # What is done with the result is left unknown, since it may be the default.
            return (*steps, Item(value)), len(instructions) - 1
        else:
            return tuple(steps), at


def _call_taking(instructions: list[_Instruction], start: int) -> tuple[int, int] | None:
    """The call that takes the stack's top item unchanged, and its argument index (callee: -1)."""
    if sys.version_info >= (3, 13) and instructions[start].name == "PUSH_NULL":
        start += 1
    above = 0
    for at in range(start, len(instructions)):
        name, value, growth = instructions[at]
        if name in ("CALL", "CALL_KW"):
            arguments_above = above - 1 if name == "CALL_KW" else above
            if value >= arguments_above:
                return at, value - 1 - arguments_above
        if growth is None or (not above and name not in _PUSHES):
            return None
        above += growth
        if above <= 0 and name != "KW_NAMES":
            return None
    return None


def namespace_of(module: object) -> Namespace:
    """An object's attributes. Unlike `vars`, this does not load a lazy module."""
    try:
        namespace: Namespace = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace


def is_users(namespace: Namespace) -> bool:
    """Whether these globals are those of a script, a user's module, or code run by `exec`."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if not isinstance(name, str) or name in SCRIPTS:
        return True
    if file is not None:
        return is_users_module(name, file)
    if folders := list(namespace.get("__path__") or ()):
        return is_users_module(name, f"{folders[0]}/__init__.py")
    return name not in sys.modules


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    if module is not None:
        return is_users(namespace_of(module))
    # A worker gets a local class without its module.
    return any(type(m) is FunctionType and is_users(m.__globals__) for m in vars(kind).values())


def is_cached_function(value: object) -> bool:
    return type(value) is _CACHED_FUNCTION


def is_client(value: object) -> bool:
    """Whether this is a client, a part of one such as its iterator, or a loader that makes one."""
    homes = ("shmloader.client.client", "shmloader.torch", "shmloader.keras")
    return any(kind.__module__ in homes for kind in type(value).__mro__)


def reads_of(function: FunctionType) -> Iterator[Read]:
    """The globals that are read. `config.SCALE` reads `SCALE`, if `config` is a user's module."""
    for access in uses_of(function.__code__).accesses:
        if access.is_global:
            yield from reads_in(function.__globals__, access)


def reads_in(namespace: Namespace, access: Access) -> Iterator[Read]:
    name, steps, label = access.name, access.steps, access.name
    if name in ("globals", "eval", "exec") and name not in namespace:
        yield from members_of(namespace)
    elif name in namespace:
        while steps and type(step := steps[0]) is str and is_module(namespace[name]):
            inner = namespace_of(namespace[name])
            if step not in inner or not (is_users(inner) or step == "argv"):
                break
            namespace, name, steps, label = inner, step, steps[1:], f"{label}.{step}"
        yield Read(label, namespace, name, access._replace(steps=steps))


def members_of(namespace: Namespace) -> Iterator[Read]:
    """Every global that may be read of a module that is passed around as a whole."""
    for name in sorted(map(str, namespace)):
        if not name.startswith("__") or name in ("__getattr__", "__version__"):
            yield Read(name, namespace, name)


def imports_of(function: FunctionType) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The full name of each module that the function imports, and the names that it takes."""
    package = function.__globals__.get("__package__")
    for level, name, names in uses_of(function.__code__).imports:
        if package or not level:
            with contextlib.suppress(ImportError):  # It leads above the top of its package.
                yield importlib.util.resolve_name("." * level + name, package), names


def is_module(value: object) -> bool:
    """Unlike `isinstance`, this does not ask a proxy object for its class."""
    return issubclass(type(value), ModuleType)


class ModuleLocator:
    """Finds the user's modules without importing any, and looks for each only once."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[str | None, list[str]]] = {}

    def along(self, name: str) -> Iterator[tuple[str, str]]:
        """The user's modules along a dotted name, and their files."""
        folders, parts = None, name.split(".")
        for depth in range(1, len(parts) + 1):
            if (prefix := ".".join(parts[:depth])) not in self._found:
                self._found[prefix] = _find(prefix, folders)
            file, folders = self._found[prefix]
            if file and not is_users_module(prefix, file):
                return
            if file:
                yield prefix, file
            if not folders:
                return


def _find(name: str, folders: list[str] | None) -> tuple[str | None, list[str]]:
    """A module's file, and the folders of those below it."""
    with contextlib.suppress(ImportError, KeyError, ValueError, TypeError):
        if name in sys.modules:
            namespace = namespace_of(sys.modules[name])
            return namespace.get("__file__"), list(namespace.get("__path__") or ())
        if folders is None:
            spec = importlib.util.find_spec(name)  # An editable install has a finder of its own.
        else:
            spec = importlib.machinery.PathFinder.find_spec(name, folders)
        if spec is not None:
            return spec.origin, list(spec.submodule_search_locations or ())
    return None, []


class Fields:
    """Finds the fields of values that code reads, once for each variable that leads to them."""

    def __init__(self) -> None:
        self._followed: dict[tuple[int, int, str], Any] = {}

    def of_call(self, function: Any) -> LabelledValues:
        """What calling an object, a bound method or a partial reads of it."""
        if type(function) is MethodType:
            yield from self._bound(function.__func__, (function.__self__,), {})
        elif type(function) is functools.partial:
            yield from self._bound(function.func, function.args, function.keywords)
        elif _is_users_function(call := _on_class(type(function), "__call__")):
            yield from self._bound(call, (function,), {})
        else:
            yield "", function

    def of_variable(self, function: FunctionType, name: str, value: Any) -> LabelledValues:
        uses = uses_of(function.__code__)
        if type(value) in ATOMS or uses.words & _REFLECTION or name == "__class__":
            yield name, value
        elif (place := (id(function), id(value), name)) not in self._followed:
            self._followed[place] = function, value
            for access in uses.accesses:
                if access.name == name and not access.is_global:
                    yield from self.of_access(function, name, value, access)

    def of_access(
        self, function: FunctionType, label: str, value: Any, access: Access
    ) -> LabelledValues:
        steps = list(access.steps)
        while steps:
            step = steps.pop(0)
            if step == "get" and steps and isinstance(steps[0], Item) and _is_mapping(value):
                step = steps.pop(0)
            if isinstance(step, str) and (method := _method(value, step)):
                yield from self._bound(method, (value,), {})
                return
            if (field := _field(value, step)) is _MISSING:
                yield label, value
                return
            value = field
            label += f"[{step.key!r}]" if isinstance(step, Item) else f".{step}"
        callee = access.callee and _resolve(function, access.callee)
        if callee and (name := _parameter(callee, access.argument)):
            yield from self.of_variable(callee, name, value)
        elif access.alias:
            yield from self.of_variable(function, access.alias, value)
        else:
            yield label, value

    def _bound(
        self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> LabelledValues:
        yield "", function
        given: dict[Any, Any] = {**dict(enumerate(arguments)), **options}
        for argument, value in given.items():
            if _is_users_function(function) and (name := _parameter(function, argument)):
                yield name, None
                yield from self.of_variable(function, name, value)
            else:
                yield str(argument), value


class _NoField:
    """Stands for a field that the object lacks."""


def cells_of(function: FunctionType) -> dict[str, Any]:
    """The variables of a closure that have a value."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            cells[name] = cell.cell_contents
    return cells


def defaults_of(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return {**dict(positional), **(function.__kwdefaults__ or {})}


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and is_users(value.__globals__)


def _is_config(value: Any) -> bool:
    return str(type(value).__module__).partition(".")[0] in _CONFIG_LIBRARIES


def _is_mapping(value: Any) -> bool:
    return type(value) is dict or (_is_config(value) and hasattr(type(value), "keys"))


def _on_class(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _MISSING)


def _is_plain(value: Any) -> bool:
    return _on_class(type(value), "__getattribute__") in _PLAIN_LOOKUPS


def _method(value: Any, name: str) -> Any:
    """The user's function that is given `value`, if this attribute is a method or a property."""
    member = _on_class(type(value), name)
    if type(member) is property:
        member = member.fget
    elif name in namespace_of(value):
        return None
    return member if _is_plain(value) and _is_users_function(member) else None


def _field(value: Any, step: str | Item) -> Any:
    """The attribute or item, or `_MISSING` if looking it up runs code that cannot be followed."""
    if isinstance(step, Item):
        if not _is_mapping(value) or type(step.key) not in ATOMS:
            return _MISSING
        return value.get(step.key, _NoField)
    if type(value) is type:
        member = _on_class(value, step)
        is_computed = hasattr(type(member), "__get__") or step.startswith("__")
        return _MISSING if is_computed else member
    member = _on_class(type(value), step)
    if member is _MISSING and _is_config(value):
        return getattr(value, step, _NoField)
    if not _is_plain(value):
        return _MISSING
    if type(member) in _SLOTS:
        return getattr(value, step, _NoField)
    if step in namespace_of(value) and not inspect.isdatadescriptor(member):
        return namespace_of(value)[step]
    if member is _MISSING:
        fallback = _on_class(type(value), "__getattr__")
        if fallback in (dict.__getitem__, dict.get):
            return dict.get(value, step, _NoField)
        return _NoField if fallback is _MISSING else _MISSING
    return _MISSING if hasattr(type(member), "__get__") else member


def _resolve(function: FunctionType, callee: Access) -> FunctionType | None:
    """The user's function that a global or a closure's variable names."""
    found = None
    if not callee.is_global:
        found = None if callee.steps else cells_of(function).get(callee.name)
    elif callee.name not in uses_of(function.__code__).assigned:
        for read in reads_in(function.__globals__, callee):
            found = read.namespace[read.name] if read.rest and not read.rest.steps else None
    return found if _is_users_function(found) else None


def _parameter(function: FunctionType, argument: int | str) -> str | None:
    """The parameter that takes this argument, or None if `*args` or `**kwargs` does."""
    code = function.__code__
    if isinstance(argument, int):
        return code.co_varnames[argument] if argument < code.co_argcount else None
    named = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    return argument if argument in named else None
