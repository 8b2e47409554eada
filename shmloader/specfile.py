"""Makes a `Spec` from a dict of its fields, or from a TOML or JSON file of them."""

import codecs
import dataclasses
import functools
import glob
import importlib
import importlib.util
import json
import os
import sys
import tomllib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .errors import SpecError
from .spec import Column, Mix, Pack, Path, Spec
from .text import is_url, quoted, shown, suggest

SUFFIXES = (".toml", ".json")
MAX_FILE_BYTES = 64 << 20

_T = TypeVar("_T", Spec, Column, Mix, Pack)


def to_spec(value: Spec | Mapping[str, Any] | Path) -> Spec:
    if isinstance(value, Spec):
        return value
    if isinstance(value, Mapping):
        return from_fields(value)
    if isinstance(value, str | os.PathLike):
        return load(value)
    raise SpecError(
        f"spec must be a Spec, a dict of its fields or a spec file's path, not {value!r}"
    )


def is_spec_file(given: str) -> bool:
    """Whether a command's argument names a spec file, rather than data."""
    return given.lower().endswith(SUFFIXES) and not is_url(given) and not os.path.isdir(given)


def from_fields(given: Mapping[str, Any]) -> Spec:
    values = dict(given)
    if isinstance(values.get("source"), Mapping):
        values["source"] = _build(Mix, values["source"])
    if isinstance(values.get("pack"), Mapping):
        values["pack"] = _build(Pack, values["pack"])
    if isinstance(values.get("columns"), Mapping):
        values["columns"] = {
            name: _column(name, column) if isinstance(column, Mapping) else column
            for name, column in values["columns"].items()
        }
    return _build(Spec, values)


def load(path: Path) -> Spec:
    name = os.path.expanduser(os.fspath(path))
    if not name.lower().endswith(SUFFIXES):
        raise SpecError(
            f"{shown(name)} is not a spec file, whose name ends in .toml or .json; "
            f"for data, pass Spec({shown(name)!r}, batch_size=...)"
        )
    folder = os.path.dirname(os.path.abspath(name))
    try:
        values = _parse(name)
        if "source" in values:
            values["source"] = _anchor(values["source"], folder)
        if isinstance(values.get("transform"), str):
            values["transform"] = import_transform(values["transform"], folder)
        return from_fields(values)
    except SpecError as error:
        raise SpecError(f"{shown(name)}: {error}") from error.__cause__


def import_transform(name: str, folder: str | None = None) -> Callable[..., Any]:
    """The function that "module:function" names, from the import path or else from `folder`."""
    module, _, attribute = name.strip().partition(":")
    if not module or not attribute:
        raise SpecError(f'transform must be a function or "module:function", not {name!r}')
    try:
        if folder and folder not in sys.path and not importlib.util.find_spec(module.split(".")[0]):
            sys.path.append(folder)
        found: Any = functools.reduce(
            getattr, attribute.split("."), importlib.import_module(module)
        )
    except Exception as error:
        raise SpecError(
            f"transform {name!r} cannot be imported ({type(error).__name__}: {error}); "
            "check its name, and put its module on the import path or beside the spec file"
        ) from error
    if not callable(found):
        raise SpecError(f"transform {name!r} is {found!r}; name a function")
    return found  # type: ignore[no-any-return]


def _parse(name: str) -> dict[str, Any]:
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SpecError(f"cannot be read ({error.strerror}); check the path") from None
    if len(data) > MAX_FILE_BYTES:
        raise SpecError("is over 64 MiB; name folders or globs in place of single files")
    is_json = name.lower().endswith(".json")
    try:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        values = _json(text) if is_json else tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise SpecError(f"is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"is not valid {'JSON' if is_json else 'TOML'}: {error}") from None
    if not isinstance(values, dict):
        raise SpecError('must hold one object, such as {"source": "data", "batch_size": 32}')
    return values


def _json(text: str) -> Any:
    def number(digits: str) -> int | float:
        """JSON has one kind of number, so some writers give 128 as 128.0."""
        value = float(digits)
        return int(value) if value.is_integer() and 1 <= abs(value) < 2**53 else value

    return json.loads(text, object_pairs_hook=_unique, parse_float=number)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise SpecError(f"gives {quoted(key)} twice; keep one")
        values[key] = value
    return values


def _anchor(source: Any, folder: str) -> Any:
    if isinstance(source, list):
        return [_anchor(item, folder) for item in source]
    if isinstance(source, dict) and "sources" in source:
        return {**source, "sources": _anchor(source["sources"], folder)}
    if not isinstance(source, str) or not source or is_url(source):
        return source
    # The file is UTF-8 and so are its paths, even where the locale says ASCII.
    relative = os.path.expanduser(os.fsdecode(source.encode(errors="surrogatepass")))
    path = os.path.join(folder, relative)
    if glob.escape(relative) == relative or os.path.lexists(path):
        return path
    return os.path.join(glob.escape(folder), relative)


def _column(name: Any, values: Mapping[str, Any]) -> Column:
    try:
        return _build(Column, values)
    except SpecError as error:
        raise SpecError(f"In column {quoted(str(name))}: {error}") from None


def _build(kind: type[_T], values: Mapping[str, Any]) -> _T:
    fields = dataclasses.fields(kind)
    names = [field.name for field in fields]
    for key in values:
        if key not in names:
            raise SpecError(
                f"{kind.__name__} has no field {quoted(str(key))}; {suggest(str(key), names)}"
            )
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in values:
            raise SpecError(f"{kind.__name__} needs {quoted(field.name)}; add it")
    return kind(**values)
