"""Spec files: a `Spec`'s fields in TOML, JSON or a dict."""

import codecs
import contextlib
import dataclasses
import glob
import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shmloader.errors import SpecError
from shmloader.text import is_url, quoted, shown, suggest

from .columns import Column, Pack
from .media import OUTPUT_KINDS
from .order import Balance, Buckets, Mix, Series, Subset
from .sources import Arrays, Source
from .values import Path, Prepare, import_function, is_list

SUFFIXES = (".toml", ".json")
MAX_FILE_BYTES = 64 << 20
#: An array, or an object on each line.
_JSON_ROWS = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|\{.*\}\r?\n\{)")

_T = TypeVar("_T")
_PARTS: dict[str, type] = {
    "pack": Pack,
    "prepare": Prepare,
    "reader": Prepare,
    "subset": Subset,
    "balance": Balance,
    "buckets": Buckets,
    "series": Series,
}


def is_spec_file(given: str) -> bool:
    """Whether a command's argument names a spec file, rather than data or an Iceberg table."""
    is_named_so = given.lower().endswith(SUFFIXES) and not given.endswith(".metadata.json")
    if not is_named_so or is_url(given) or os.path.isdir(given):
        return False
    if glob.escape(given) != given and not os.path.lexists(given):
        return False
    with contextlib.suppress(OSError), open(os.path.expanduser(given), "rb") as file:
        return not (given.lower().endswith(".json") and _JSON_ROWS.match(file.read(1 << 20)))
    return True


def load(path: Path, make: Callable[[dict[str, Any]], _T]) -> _T:
    """What `make` makes of the file's fields. Errors of both name the file."""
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
        columns = values.get("columns")
        for column in columns.values() if isinstance(columns, dict) else ():
            if isinstance(column, dict) and isinstance(root := column.get("root"), str):
                column["root"] = _beside(root, folder)
        _import_functions(values, folder)
        return make(values)
    except SpecError as error:
        raise SpecError(f"{shown(name)}: {error}") from error.__cause__


def _import_functions(values: dict[str, Any], folder: str) -> None:
    """Their modules may lie beside the file."""
    for role in ("transform", "prepare", "reader"):
        holder, field = (
            (values[role], "f") if isinstance(values.get(role), dict) else (values, role)
        )
        if isinstance(holder.get(field), str):
            holder[field] = import_function(role, holder[field], folder)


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
    if isinstance(source, dict) and isinstance(named := source.get("sources"), dict):
        return {**source, "sources": {name: _anchor(each, folder) for name, each in named.items()}}
    if isinstance(source, dict) and "sources" in source:
        return {**source, "sources": _anchor(source["sources"], folder)}
    if isinstance(source, dict) and isinstance(arrays := source.get("arrays"), dict):
        paths = {n: _beside(each, folder) for n, each in arrays.items() if isinstance(each, str)}
        _import_functions(source := {**source, "arrays": arrays | paths}, folder)
    if isinstance(source, dict) and "path" in source:
        _import_functions(source := {**source, "path": _anchor(source["path"], folder)}, folder)
    if not isinstance(source, str) or not source or is_url(source):
        return source
    relative, path = _beside(source, ""), _beside(source, folder)
    if glob.escape(relative) == relative or os.path.lexists(path):
        return path
    return os.path.join(glob.escape(folder), relative)


def _beside(path: str, folder: str) -> str:
    # The file is UTF-8 and so are its paths, even where the locale says ASCII.
    own = os.path.expanduser(os.fsdecode(path.encode(errors="surrogatepass")))
    return path if is_url(path) else os.path.join(folder, own)


def from_fields(kind: type[_T], given: Mapping[str, Any]) -> _T:
    values = dict(given)
    if isinstance(values.get("source"), Mapping):
        values["source"] = _source(values["source"])
    for name, part in _PARTS.items():
        if isinstance(values.get(name), Mapping):
            values[name] = _build(part, values[name])
    if isinstance(values.get("columns"), Mapping):
        values["columns"] = {
            name: _column(name, column) for name, column in values["columns"].items()
        }
    return _build(kind, values)


def _source(values: Mapping[str, Any]) -> Source | Arrays | Mix:
    if "sources" not in values and "weights" not in values:
        return _one_source(values)
    if isinstance(sources := values.get("sources", ""), Mapping):
        values = {**values, "sources": {name: _in_mix(each) for name, each in sources.items()}}
    elif is_list(sources):
        values = {**values, "sources": [_in_mix(each) for each in sources]}
    return _build(Mix, values)


def _in_mix(source: Any) -> Any:
    return _one_source(source) if isinstance(source, Mapping) else source


def _one_source(values: Mapping[str, Any]) -> Source | Arrays:
    if "arrays" not in values or "path" in values:
        return from_fields(Source, values)
    arrays, rest = Arrays(values["arrays"]), {k: v for k, v in values.items() if k != "arrays"}
    return from_fields(Source, {**rest, "path": arrays}) if rest else arrays


def _column(name: Any, given: Any) -> Any:
    try:
        return _with_columns(given)
    except SpecError as error:
        raise SpecError(f"In column {quoted(str(name))}: {error}") from None


def _with_columns(given: Any) -> Any:
    """A dict is a `Column`, in a stack too, unless it has a field that only another kind has."""
    if isinstance(given, list | tuple):
        return [_with_columns(entry) if isinstance(entry, Mapping) else entry for entry in given]
    if not isinstance(given, Mapping):
        return given
    for kind in OUTPUT_KINDS.values():
        if given.keys() & kind.OWN_FIELDS:
            # TOML has no null.
            nulls = {name: None for name in ("crop", "mode") if given.get(name) == "none"}
            return _build(kind, {**given, **nulls})
    stack = given.get("source")
    is_stack = isinstance(stack, list | tuple)
    return _build(Column, {**given, "source": _with_columns(stack)} if is_stack else given)


def _build(kind: type[_T], values: Mapping[str, Any]) -> _T:
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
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
