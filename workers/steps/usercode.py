"""Loads users' code as it was when their client was made, whatever has been edited since.

An import hook serves the modules' text from the `Code` that `capture/pickling.py` made. A process
imports a module once, so the supervisor gives a worker only one version of them. Clients that share
a worker may still differ in their module settings and environment variables, so those are swapped
in for each call. Every call is seeded.
"""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import msgspec
import numpy as np
import pyarrow as pa

from shmloader.capture import reach
from shmloader.capture.contents import MemoryMaps
from shmloader.capture.hashing import value_digest
from shmloader.capture.pickling import ModuleSetting
from shmloader.capture.reach import Reach
from shmloader.errors import SpecError, TransformError
from shmloader.order.indices import seed_sequence
from shmloader.protocol.batches import Code
from shmloader.system.process import is_users_module
from shmloader.text import quoted

from ..schema.jsontypes import exact_array
from . import inputs
from .inputs import environment_of

_MISSING = object()
_MOST_NAMED = 5

# For each value that cannot be sent, its digest when this worker first looked.
_as_imported: dict[tuple[str, ...], str] = {}


class ModuleSettings:
    """The values of one client's modules that differ between the trainer and this worker.

    Any other client's settings must be swapped out while this is constructed.
    """

    def __init__(self, code: Code) -> None:
        self._swaps: list[tuple[Any, str, Any]] = []
        owners = []
        for setting in msgspec.msgpack.decode(code.settings or b"\x90", type=list[ModuleSetting]):
            try:
                module = importlib.import_module(setting.module)
                owners.append((setting, functools.reduce(getattr, setting.owner, module)))
            except Exception:
                continue  # If the function does need the module, it will fail with the reason.
        maps = MemoryMaps()
        faults = [
            f"{'.'.join((setting.module, *setting.owner, setting.name))} ({obstacle})"
            for setting, owner in owners
            if (obstacle := self._adopt(setting, owner, maps))
        ]
        if faults:
            more = f" and {len(faults) - _MOST_NAMED} more" if len(faults) > _MOST_NAMED else ""
            raise SpecError(
                "The function uses values that differ in the trainer from what importing their "
                "module gives, and that cannot be carried to workers: "
                f"{'; '.join(faults[:_MOST_NAMED])}{more}. Leave them as imported until the client "
                "is made, or pass what the function needs of them with functools.partial"
            )

    def swap(self) -> None:
        """Exchange the modules' values for this client's, or change them back."""
        for index, (owner, name, value) in enumerate(self._swaps):
            self._swaps[index] = (owner, name, _get(owner, name))
            if value is not _MISSING:
                setattr(owner, name, value)
            elif name in vars(owner):
                delattr(owner, name)

    def _adopt(self, setting: ModuleSetting, owner: Any, maps: MemoryMaps) -> str:
        """Takes the trainer's value if it differs. Returns why that is impossible, or nothing."""
        place = (setting.module, *setting.owner, setting.name)
        # A value that can be sent is hashed anew, as an earlier client may have changed it.
        digest = _as_imported.get(place) if setting.obstacle else None
        if digest is None and (own := _get(owner, setting.name)) is not _MISSING:
            with inputs.library_work():
                digest = value_digest(own, maps, can_be_sent=not setting.obstacle)
            if setting.obstacle or type(own) is bool:  # A flag has one only once it is set.
                _as_imported.setdefault(place, digest)
        if digest == setting.digest:
            return ""
        if not setting.obstacle:
            try:
                self._swaps.append((owner, setting.name, pickle.loads(setting.pickle)))
            except Exception as error:
                return f"{type(error).__name__}: {error}"
        return setting.obstacle


def _get(owner: Any, name: str) -> Any:
    if isinstance(owner, FunctionType):
        return getattr(owner, name)
    return vars(owner).get(name, _MISSING)


class _Loader(importlib.machinery.SourceFileLoader):
    """Runs the given text, never cached bytecode, which goes by whole seconds."""

    def __init__(self, name: str, file: str, text: bytes) -> None:
        super().__init__(name, file)
        self._text = text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        with inputs.users_import():
            super().exec_module(module)


class _Finder(importlib.abc.MetaPathFinder):
    """Serves the captured modules, and notes the user's other modules, which come from disk."""

    def __init__(self) -> None:
        self.code: Code | None = None
        # By name, each module's file and the time at which that was last changed.
        self.from_disk: dict[str, tuple[str, int]] = {}
        self.hidden: dict[str, ModuleType] = {}
        self.seeds = np.random.SeedSequence(0)
        self.loads = 0
        self.settings: ModuleSettings | None = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        assert self.code is not None
        if name in self.code.modules:
            file, text = self.code.modules[name]
            inputs.note_module(file)
            return _spec(name, os.fsdecode(file), text)
        others = (f.find_spec(name, path, target) for f in sys.meta_path if f is not self)
        with inputs.library_work():
            spec = next((spec for spec in others if spec is not None), None)
        if spec is None:
            is_parent = any(other.startswith(name + ".") for other in self.code.modules)
            return ModuleSpec(name, None, is_package=True) if is_parent else None
        if spec.origin is None:
            return spec
        if not is_users_module(name, spec.origin):
            return _as_library(spec) if name in _LIBRARY_SETUPS or inputs.is_recording() else spec
        if (changed_at := os.stat(spec.origin).st_mtime_ns) > self.code.made_at_ns:
            raise ImportError(f"{spec.origin} changed after the client was made; make a new client")
        self.from_disk[name] = (spec.origin, changed_at)
        with open(spec.origin, "rb") as source:
            return _spec(name, spec.origin, source.read())


def _as_library(spec: ModuleSpec) -> ModuleSpec:
    """Marks its import as a library's own work, and sets the library up afterwards."""
    if not isinstance(
        spec.loader, importlib.abc.FileLoader | importlib.machinery.ExtensionFileLoader
    ):
        return spec  # Such a loader serves other modules too.
    loader: Any = spec.loader
    execute = loader.exec_module

    def execute_and_set_up(module: ModuleType) -> None:
        with inputs.library_work():
            execute(module)
        if spec.name in _LIBRARY_SETUPS:
            _LIBRARY_SETUPS[spec.name](sys.modules.get(spec.name, module))

    loader.create_module = inputs.library_work()(loader.create_module)
    loader.exec_module = execute_and_set_up
    return spec


def _set_up_tokenizers(tokenizers: ModuleType) -> None:
    """Releases before 1.0 go by `WORKER_ENVIRONMENT` instead."""
    if hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(1)


def _set_up_opencv(cv2: ModuleType) -> None:
    if hasattr(cv2, "setNumThreads"):
        cv2.setNumThreads(1)
        cv2.setRNGSeed(reach.opencv_seed(_finder.seeds))


#: What is done to a library once it is imported, which may be in the middle of a batch.
_LIBRARY_SETUPS: dict[str, Callable[[ModuleType], None]] = {
    "torch": lambda _: reach.seed_torch(_finder.seeds),
    "tokenizers": _set_up_tokenizers,
    "cv2": _set_up_opencv,
}

_finder: _Finder = _Finder()


class Function:
    """A user's function in the process that it was made in, seeded for each call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.reach = Reach(function)
        self._searched_at: int | None = None

    def call(self, seeds: np.random.SeedSequence, run: Callable[[bool], Any]) -> Any:
        """`run` calls the function. It is told whether it may have to do so again."""
        _finder.seeds = seeds
        reach.seed(seeds, self.reach.generators)
        if self._searched_at == _finder.loads:
            return run(False)
        # A first call may make generators and keep them, so that its draws were not seeded.
        result = run(True)
        seeded, self.reach = self.reach.generators, Reach(self.function)
        self._searched_at = _finder.loads
        if list(map(id, seeded)) == list(map(id, self.reach.generators)):
            return result
        return self.call(seeds, run)


class LoadedFunction(Function):
    """A client's function in a worker, with that client's environment and modules' values."""

    def __init__(self, code: Code, role: str) -> None:
        self._code = code
        self._settings: ModuleSettings | None = None
        wanted = environment_of(code)
        self._variables = {
            name: wanted.get(name)
            for name in {*wanted, *os.environb}
            if wanted.get(name) != os.environb.get(name)
        }
        if _finder.code is None:
            sys.meta_path.insert(0, _finder)
            sys.path[:] = map(os.fsdecode, code.path)
        try:
            with self._entered():
                super().__init__(self._load())
        except SpecError:
            raise
        except BaseException as error:
            raise TransformError(
                f"{role} cannot be loaded in a worker; define it at the top of a module that can "
                f"be imported, or in the script itself.\n{traceback_of(error)}",
                code="cannot_ship",
            ) from None
        # An earlier client's calls may have cached a file that has changed since.
        for cached in self.reach.caches:
            cached.cache_clear()
        _finder.loads += 1

    def call(self, seeds: np.random.SeedSequence, run: Callable[[bool], Any]) -> Any:
        with self._entered():
            return super().call(seeds, run)

    def _load(self) -> Any:
        os.chdir(self._code.folder)
        importlib.invalidate_caches()
        # cloudpickle updates in place a class that it has met before, which would change the
        # methods and attributes of an earlier client's transform.
        cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
        try:
            return self._unpickle()
        except SystemExit:
            # A module's parser refuses the arguments, so the trainer imported it under others.
            del sys.argv[1:]
            return self._unpickle()

    def _unpickle(self) -> Any:
        _use_settings(None)
        for name in self._code.submodules:
            with contextlib.suppress(Exception):  # The function may not use it after all.
                importlib.import_module(name)
        self._settings = ModuleSettings(self._code)
        _use_settings(self._settings)
        return pickle.loads(self._code.pickle)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """Switches to this client's code, and hides the modules that are newer than the client."""
        if _finder.code is not (code := self._code):
            _finder.code = code
            sys.argv[:] = map(os.fsdecode, code.argv or [b""])
            sys.modules.update(_finder.hidden)
            newer = [name for name, (_, at) in _finder.from_disk.items() if at > code.made_at_ns]
            _finder.hidden = {n: sys.modules.pop(n) for n in newer if n in sys.modules}
            _use_settings(self._settings)
            for file, text in (*code.modules.values(), *code.scripts.items()):
                _show_in_tracebacks(os.fsdecode(file), text)
        # Only for the call, since the worker also reads for clients with other credentials.
        own = _set_variables(self._variables)
        try:
            yield
        finally:
            _set_variables(own)


def _set_variables(values: dict[bytes, bytes | None]) -> dict[bytes, bytes | None]:
    """Sets or unsets environment variables, and returns their earlier values."""
    before = {name: os.environb.pop(name, None) for name in values}
    os.environb.update({name: value for name, value in values.items() if value is not None})
    if b"TZ" in values:
        time.tzset()
    return before


def _show_in_tracebacks(file: str, text: bytes) -> None:
    """The text is decoded when it is first needed."""
    linecache.cache[file] = (lambda: text.decode(errors="replace"),)


def _use_settings(settings: ModuleSettings | None) -> None:
    for each in (_finder.settings, settings):
        if each is not None:
            each.swap()
    _finder.settings = settings


def is_outdated() -> bool:
    """Whether a module that this worker took from disk, or a file that `prepare` read, changed."""
    if inputs.have_changed():
        return True
    try:
        return any(os.stat(file).st_mtime_ns != at for file, at in _finder.from_disk.values())
    except OSError:
        return True


def traceback_of(error: BaseException) -> str:
    """The worker's traceback, from the first frame that is not shmloader's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _spec(name: str, file: str, text: bytes) -> ModuleSpec | None:
    return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file, text))


class TracedFunction:
    """If it `is_traced`, all that it reads within `recording` is recorded in `inputs`."""

    def __init__(self, code: Code, role: str, *, is_traced: bool) -> None:
        self._code, self._is_traced = code, is_traced
        with self.recording(is_call=False):
            self._loaded = LoadedFunction(code, role)
        if is_traced and "hash" in self._loaded.reach.words:
            inputs.note_variable("PYTHONHASHSEED")

    def recording(self, *, is_call: bool = True) -> contextlib.AbstractContextManager[None]:
        if self._is_traced:
            return inputs.recording(self._code, is_call=is_call)
        return contextlib.nullcontext()

    def call(self, key: bytes, run: Callable[[Callable[..., Any]], Any]) -> Any:
        """`run` gets the function, whose random generators are seeded by `key`."""
        return self._loaded.call(seed_sequence(key), lambda _: run(self._loaded.function))


class PrepareCall(TracedFunction):
    """Runs `prepare` on a table."""

    def __call__(self, table: Any, key: bytes, place: str, *, keeps_objects: bool) -> Any:
        with self.recording():
            # A lazy result, such as a scan of Polars or DuckDB, reads files as it is converted.
            return self._run(table, key, place, keeps_objects)

    def _run(self, table: Any, key: bytes, place: str, keeps_objects: bool) -> Any:
        try:
            result = self.call(key, lambda prepare: prepare(table))
        except BaseException as error:
            raise TransformError(
                f"prepare raised {type(error).__name__} on {place}; fix it, or have it drop the "
                f"rows that it cannot handle.\n{traceback_of(error)}",
                code="function_raised",
            ) from None
        try:
            return as_table(result, keeps_objects)
        except Exception as error:
            raise TransformError(
                f"What prepare returned for {place} is no table ({type(error).__name__}: {error}); "
                "return a dict of columns of one length, or a pyarrow.Table"
            ) from None


def as_table(result: Any, keeps_objects: bool) -> Any:
    if isinstance(result, Mapping):
        if not all(isinstance(name, str) for name in result):
            raise TypeError("its keys are not all text")
        table = pa.table(
            {name: _as_column(name, column, keeps_objects) for name, column in result.items()}
        )
    elif hasattr(result, "__arrow_c_stream__"):
        table = pa.table(result)
    else:
        raise TypeError(f"it is {type(result).__name__}")
    if len(set(table.column_names)) < table.num_columns:
        raise ValueError("two of its columns have one name")
    table.validate(full=True)
    return table


def _as_column(name: str, column: Any, keeps_objects: bool = False) -> Any:
    if isinstance(column, str | bytes | Mapping | set | frozenset):
        raise TypeError(f"{quoted(name)} is one {type(column).__name__}, not a list of values")
    if type(column).__module__ == "torch":
        column = column.detach().numpy()
    if isinstance(column, np.ndarray) and column.ndim > 1:
        values = _as_column(name, column.reshape(-1, *column.shape[2:]))
        return pa.FixedSizeListArray.from_arrays(values, column.shape[1])
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    return exact_array(column, keeps_objects=keeps_objects)
