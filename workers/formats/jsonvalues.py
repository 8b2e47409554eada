"""Lines of JSON as the columns of a shard.

pyarrow parses lines that are all alike. Else Python's parser decides: it takes `NaN` and repeated
keys, keeps large integers, and can say which line is bad. Nested values that are read are always
compared with their types, since pyarrow does not tell a missing key from a null, or 2 from 2.0.
"""

import bisect
import contextlib
import functools
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypedDict

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import types

from shmloader.errors import DataError
from shmloader.jsontype import json_array
from shmloader.order.indices import Integers
from shmloader.protocol.recipe import FieldPath
from shmloader.protocol.steps import SHARD_BYTES, Fault, Keys
from shmloader.text import printable, quoted

from .. import monitor
from ..native import kernels
from ..schema.arrays import field_values, numbers
from ..schema.jsontypes import (
    AS_JSON,
    EXACT_INTEGERS,
    MOST_KEYS,
    TypedView,
    has_objects,
    inner_types,
    keys_are_data,
    number_range,
    picked,
    typed_array,
)
from .jsonshard import JsonTable, at_rows

MOST_NESTING = 50
#: Each key takes room in every row, so beyond so many values and nulls there is no whole table.
MOST_CELLS = 12 << 20
KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "an array",
    dict: "an object",
}

_PROBE_BYTES = 32 << 10
_REFUSAL = b"shmloader.refusal"
BOM = b"\xef\xbb\xbf"
#: Of a line that is longer than a shard. A value may have 2 bytes, and take 200 to parse.
MOST_LINE_VALUES = 2 << 20
_MOST_COLUMNS = 50_000
_MOST_SEARCHED_KEYS = 64

_PLAIN_KEY = re.compile(r"\w[\w .-]*", re.ASCII)
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"is nested over the limit of {MOST_NESTING} levels"
_STEP_BYTES = 1 << 20


class Lines(NamedTuple):
    """So many of them are `filled`, and not blank. `place` names one by its number, from 1."""

    text: memoryview
    filled: int
    first_line_bytes: int
    file_name: str
    place: Callable[[int], str]


def parse(lines: Lines, keys: Keys, *, masks: bool) -> tuple[JsonTable | None, list[Fault]]:
    """Without `masks`, it stops at the first bad line."""
    text = lines.text[len(BOM) :] if lines.text[: len(BOM)] == BOM else lines.text
    whole = by_first_lines(text, lines.first_line_bytes)
    # pyarrow also takes two objects on a line, and one on several.
    if whole is not None and whole.num_rows == lines.filled:
        with contextlib.suppress(msgspec.DecodeError):  # Such as NaN.
            return _from_table(whole, text, keys), []
    del whole
    rows, faults = _all_at_once(text, lines.filled), list[Fault]()
    numbered: list[int] = []
    if rows is None:
        rows = []
        for number, row in _line_by_line(text):
            if isinstance(row, str):
                faults.append(Fault(row, number))
                if not masks:
                    return None, faults
            else:
                rows.append(row)
                numbered.append(number)

    def place(index: int) -> str:
        if not numbered:
            numbered.extend(number for number, line in enumerate(_split(text), 1) if line)
        return lines.place(numbered[min(index, len(numbered) - 1)])

    table = _from_rows(rows, None if faults else text, keys, lines.file_name, place)
    return table, faults


def has_too_many_values(line: memoryview) -> bool:
    """Counts the commas, colons and opening brackets outside of strings."""
    marks, in_string, start = 0, False, 0
    while start < len(line) and marks <= MOST_LINE_VALUES:
        part = bytes(line[start : start + _STEP_BYTES]).replace(b"\\\\", b"  ")
        start += len(part) + part.endswith(b"\\")
        codes = np.frombuffer(part.replace(b'\\"', b"  "), np.uint8)
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
        marks += int(np.bincount(codes[~inside], minlength=256)[list(b",:[{")].sum())
        in_string = bool(inside[-1])
    return marks > MOST_LINE_VALUES


def _wanted(schema: Any, keys: Keys) -> list[tuple[FieldPath, Any]]:
    """The columns and fields that are read, with their types. None lies inside another."""
    names, view = {name.casefold() for name in keys.names}, TypedView(keys.names)

    def below(fields: Any, above: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
        for field in fields:
            path = (*above, field.name)
            if keys.reads_all or ".".join(path).casefold() in names:
                yield path, field.type
            elif pa.types.is_struct(field.type) and view.is_picked(path):
                yield from below(field.type, path)

    return list(below(schema, ()))


def _from_table(whole: Any, text: memoryview, keys: Keys) -> JsonTable:
    """Raises `msgspec.DecodeError` for what only Python's parser takes."""
    wanted = _wanted(whole.schema, keys)
    typed = {path: field_values(whole[path[0]].chunk(0), path[1:]) for path, _ in wanted}
    objects = [path for path, kind in wanted if has_objects(kind)]
    places = _KeyPlaces(text, whole.schema)
    unsure = [path for path in objects if not _is_as_written(typed[path], places)]
    floats = [path for path in typed if path not in objects and _has_whole_floats(typed[path])]
    if floats and _may_list_integers(_members(text, floats, msgspec.Raw)):
        unsure += floats
    rows = _members(text, unsure, Any) if unsure else []
    view, columns = TypedView(keys.names), {}
    for path, column in typed.items():
        if path in unsure:
            count = len(view.changed)
            view.add(path, values := picked(rows, path), len(rows))
            if len(view.changed) > count:
                columns[*path, AS_JSON] = json_array(values)
                if has_objects(column.type):
                    continue
        columns[path] = column
    return JsonTable(whole.num_rows, whole.schema, [], view.changed, columns, whole)


class _KeyPlaces:
    """Finds keys in JSON text without parsing it: a quote inside a string has a backslash."""

    def __init__(self, text: memoryview, schema: Any) -> None:
        self._text, self._schema = np.frombuffer(text, np.uint8), schema

    @functools.cached_property
    def _names(self) -> Counter[str]:
        structs = filter(pa.types.is_struct, inner_types(pa.struct(self._schema)))
        return Counter(field.name for kind in structs for field in kind)

    @functools.cached_property
    def _colons(self) -> Integers:
        return kernels.find_byte(self._text, ord(":"))

    def of(self, name: str) -> Integers | None:
        """Where it is written plainly. None if another key could be taken for it, or if costly."""
        is_costly = len(self._names) > _MOST_SEARCHED_KEYS or len(self._text) > 2 * SHARD_BYTES
        if is_costly or self._names[name] > 1 or not all(map(_PLAIN_KEY.fullmatch, self._names)):
            return None
        places = self._colons
        for back, byte in enumerate(reversed(f'"{name}"'.encode()), 1):
            places = places[self._text.take(places - back, mode="clip") == byte]
        return places


def _is_as_written(array: Any, keys: _KeyPlaces) -> bool:
    """A quick proof that each object has all its keys, in order, and that no float was an integer.

    False only means that Python's parser must decide.
    """
    if pa.types.is_list(array.type):
        return _is_as_written(array.values, keys)
    if not pa.types.is_struct(array.type):
        return not _has_whole_floats(array, is_nested=True)
    before: Integers | int = 0
    for index, field in enumerate(array.type):
        places = keys.of(field.name)
        if places is None or len(places) != len(array) - array.null_count:
            return False
        if (places < before).any() or not _is_as_written(array.field(index), keys):
            return False
        before = places
    return True


def _members(text: memoryview, paths: list[FieldPath], kind: Any) -> list[Any]:
    """Each line's object, with only the keys that `paths` start with."""
    names = dict.fromkeys((path[0] for path in paths), kind)
    try:
        decoder = msgspec.json.Decoder(TypedDict("Row", names, total=False))  # type: ignore[operator]
    except ValueError:
        decoder = None
    # msgspec does not match a key that is written with escapes.
    if decoder is None or not all(map(_PLAIN_KEY.fullmatch, names)):
        decoder = msgspec.json.Decoder(dict[str, kind])
    return decoder.decode_lines(text)


def _has_whole_floats(array: Any, *, is_nested: bool = False) -> bool:
    """Whether it holds nested floats, some of which may be written as integers."""
    if pa.types.is_list(array.type):
        return _has_whole_floats(array.values, is_nested=True)
    if not is_nested or not pa.types.is_floating(array.type):
        return False
    return bool((numbers(array) == np.floor(numbers(array))).any())


def _may_list_integers(rows: list[dict[str, Any]]) -> bool:
    """Without its digits, an integer in a list is an empty place, which is quick to find."""
    text = b"".join(value for row in rows for value in row.values()).replace(b"[]", b".")
    text = text.translate(bytes.maketrans(b"[]", b"[,"), b"-0123456789 \t\r\n")
    return b"[," in text or b",," in text


def _from_rows(
    rows: list[Any], text: memoryview | None, keys: Keys, name: str, place: Callable[[int], str]
) -> JsonTable | None:
    """`text` is given if it has just these rows."""
    if not rows:
        return None
    groups = defaultdict[str, tuple[list[int], list[Any]]](lambda: ([], []))
    for index, row in enumerate(rows):
        for key, value in row.items():
            indexes, values = groups[key]
            indexes.append(index)
            values.append(value)
    view = TypedView(keys.names)
    is_sparse = keys_are_data(len(groups), sum(map(len, rows)), len(rows))
    if is_wide := is_sparse or len(groups) > _MOST_COLUMNS:
        if keys.reads_all:
            raise DataError(
                f"{name} has lines with {len(groups):,} different keys, which "
                "are too many for columns; name those to read with columns=[...], or with prepare "
                "by Prepare(f, columns=[...])"
            )
        groups = defaultdict(None, {k: v for k, v in groups.items() if view.is_picked((k,))})
    fields = []
    for key, (_, values) in groups.items():
        monitor.still_working()
        fields.append((key, view.add((key,), values, len(rows))))
    schema, whole, reasons = pa.schema(fields), None, dict[str, str]()
    if text is not None and view.fits and not is_wide and view.cells <= MOST_CELLS:
        whole = by_arrow(text)
    if whole is None or whole.num_rows != len(rows):
        whole, reasons = by_python(rows, place)
    changed, columns = set(view.changed), {}
    for path, kind in (wanted := _wanted(schema, keys)):
        monitor.still_working()
        indexes, values = groups[path[0]]
        values = picked(values, path[1:])
        if path in changed:
            columns[*path, AS_JSON] = at_rows(json_array(values), indexes, len(rows))
            if has_objects(kind):
                continue
        if whole is None or path[0] in reasons:
            columns[path] = at_rows(typed_array(values, kind), indexes, len(rows))
        else:
            columns[path] = field_values(whole[path[0]].chunk(0), path[1:])
    roots = {path for path, _ in wanted}
    read = [p for p in view.changed if any(p[: n + 1] in roots for n in range(len(p)))]
    return JsonTable(len(rows), schema, view.measures, read, columns, whole, reasons)


def _all_at_once(text: memoryview, filled: int) -> list[Any] | None:
    """Several times quicker than `json`, which decides if there is any doubt."""
    try:
        rows = msgspec.json.Decoder(dict[str, Any]).decode_lines(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return rows if len(rows) == filled and not _is_too_deep(rows) else None


def _split(text: memoryview) -> Iterator[bytes]:
    lines = io.BufferedReader(pa.BufferReader(pa.py_buffer(text)))
    return (line.removeprefix(BOM).strip() for line in lines)


def _line_by_line(text: memoryview) -> Iterator[tuple[int, dict[str, Any] | str]]:
    """A lone carriage return ends a row, but only line feeds are counted."""
    for number, line in enumerate(_split(text), 1):
        monitor.still_working()
        if not line:
            continue
        if isinstance(row := _row(line), str) and b"\r" in line:
            yield from ((number, _row(part)) for part in line.split(b"\r") if part)
        else:
            yield number, row


def _row(line: bytes) -> dict[str, Any] | str:
    """The line's object, or what is wrong with it."""
    try:
        row = json.loads(line.decode())
        if _SURROGATE.search(line):
            json.dumps(row, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        return f"is not UTF-8 (at byte {error.start + 1})"
    except UnicodeEncodeError:
        return "has half of a surrogate pair, which is no character"
    except json.JSONDecodeError as error:
        return f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    except ValueError as error:
        return f"is not valid JSON ({printable(str(error))[:80]})"
    except RecursionError:
        return _TOO_DEEP
    if not isinstance(row, dict):
        return f"is {KINDS.get(type(row), 'null')}, not a JSON object"
    may_be_deep = line.count(b"{") + line.count(b"[") > MOST_NESTING
    return _TOO_DEEP if may_be_deep and _is_too_deep([row]) else row


def _is_too_deep(level: list[Any]) -> bool:
    for _ in range(MOST_NESTING):
        below = (each.values() if type(each) is dict else each for each in level)
        level = [value for values in below for value in values if type(value) in (dict, list)]
    return bool(level)


# The *whole table*: all of a shard's JSON as one table of plain types.
#
# It is a stored format. Its size and digest are in the keys of prepared rows and seed `prepare`,
# and its sizes cut the tables that `prepare` gets. So its bytes must not change, down to which
# parser makes it and the text of the reasons in its schema.


def by_first_lines(text: memoryview, first_line_bytes: int) -> Any:
    """The quick way, for lines whose keys and types the first ones show. Else None."""
    head = bytes(text[: max(_PROBE_BYTES, first_line_bytes)])
    head = head if len(head) == len(text) else head.rpartition(b"\n")[0] + b"\n"
    if head.count(b":") * head.count(b"{") > MOST_CELLS:
        return None
    try:
        table = read_json(memoryview(head))
        schema = _with_text(table.schema)
        fields = _field_count(schema)
        # An object takes three bytes or more, so they seldom have to be counted.
        is_large = fields * len(text) > 3 * MOST_CELLS
        if is_large and _width(pa.struct(schema)) * _count(text, b"{") > MOST_CELLS:
            return None
        if len(head) < len(text) or schema != table.schema:
            del table, head
            table = read_json(text, schema)
        return _checked(table)
    except (pa.ArrowException, UnicodeError, RecursionError):
        return None


def by_arrow(text: memoryview) -> Any:
    """For lines that are known to fit `MOST_CELLS`. None if Python's result might differ."""
    try:
        table = read_json(text)
        if (schema := _with_text(table.schema)) != table.schema:
            table = read_json(text, schema)
        return _checked(table)
    except (pa.ArrowException, UnicodeError):
        return None


def read_json(text: memoryview, schema: Any = None) -> Any:
    """With a `schema`, any other key is an error."""
    import pyarrow.json as pj

    others = "infer" if schema is None else "error"
    return pj.read_json(
        pa.BufferReader(pa.py_buffer(text)),
        pj.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pj.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
    )


def _checked(table: Any) -> Any:
    if _field_count(table.schema) > MOST_KEYS or _depth(pa.struct(table.schema)) > MOST_NESTING:
        return None
    table.validate(full=not _checks_text())
    is_exact = not any(_may_be_rounded(each) for column in table.columns for each in column.chunks)
    return table.combine_chunks() if is_exact else None


def _count(text: memoryview, byte: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(byte)))


def _field_count(schema: Any) -> int:
    return len(inner_types(pa.struct(schema))) - 1


def _width(kind: Any) -> int:
    """The most cells that one object takes, a row or an item of a list."""

    def cells(kind: Any) -> int:
        return 1 + sum(cells(field.type) for field in kind) if types.is_struct(kind) else 1

    return max(map(cells, inner_types(kind)))


@functools.cache
def _checks_text() -> bool:
    """Older releases of pyarrow pass on what is not UTF-8."""
    try:
        read_json(memoryview(b'{"a": "\xff"}'))
    except pa.ArrowInvalid:
        return True
    return False


def _depth(kind: Any) -> int:
    below = (_depth(kind.field(index).type) for index in range(kind.num_fields))
    return int(types.is_nested(kind)) + max(below, default=0)


def _with_text(schema: Any) -> Any:
    """pyarrow takes text for a time if it can, and only a schema stops that."""

    def changed(kind: Any) -> Any:
        if types.is_struct(kind):
            return pa.struct([(field.name, changed(field.type)) for field in kind])
        if types.is_list(kind):
            return pa.list_(changed(kind.value_type))
        return pa.string() if types.is_timestamp(kind) else kind

    return pa.schema(changed(pa.struct(schema)))


def _may_be_rounded(array: Any) -> bool:
    """pyarrow makes a float of an integer that is too large, or that stands beside floats."""
    if types.is_struct(array.type):
        return any(_may_be_rounded(array.field(index)) for index in range(array.type.num_fields))
    if types.is_list(array.type):
        return _may_be_rounded(array.values)
    return types.is_floating(array.type) and bool((np.abs(numbers(array)) >= EXACT_INTEGERS).any())


def by_python(rows: list[Any], place: Callable[[int], str]) -> tuple[Any, dict[str, str]]:
    """The table, or None; and why each column that fits no one type does not.

    Such a column is all nulls. `place` names a row by its index.
    """
    fields, arrays, reasons, builder = [], [], {}, _Builder()
    try:
        for name, values in builder.by_key(rows):
            monitor.still_working()
            try:
                arrays.append(pa.array(values, builder.type_of(values)))
            except _Unfit as unfit:
                reasons[name] = f"in {place(unfit.place)}, column {quoted(name)} holds {unfit.text}"
                kind = pa.struct([(_REFUSAL, pa.struct([(reasons[name], pa.null())]))])
                arrays.append(pa.nulls(len(rows), kind))
            fields.append(pa.field(name, arrays[-1].type))
    except (_Unfit, _TooSparse):
        return None, reasons
    whole = pa.Array.from_buffers(pa.struct(fields), len(rows), [None], children=arrays)
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(whole)]), reasons


class _TooSparse(Exception):
    pass


class _Unfit(Exception):
    """The value at `place` fits no type that also holds the others."""

    def __init__(self, place: int, text: str) -> None:
        self.place, self.text = place, text


class _Builder:
    def __init__(self) -> None:
        self._cells = 0

    def by_key(self, objects: list[Any]) -> Iterator[tuple[str, list[Any]]]:
        keys = dict.fromkeys(key for each in objects if each for key in each)
        if keys_are_data(len(keys), sum(len(each or ()) for each in objects), len(objects)):
            text = f"a few of {len(keys):,} different keys, which are too many for columns"
            raise _Unfit(0, text)
        # A field costs about as much as a hundred cells, however few its rows.
        self._cells += len(keys) * (len(objects) + 100)
        if self._cells > MOST_CELLS:
            raise _TooSparse
        return ((key, [each.get(key) if each else None for each in objects]) for key in keys)

    def type_of(self, values: list[Any]) -> Any:
        kinds = [kind for kind in dict.fromkeys(map(type, values)) if kind in KINDS]
        if not kinds:
            return pa.null()
        first = KINDS[kinds[0]]
        if other := next((kind for kind in kinds if KINDS[kind] != first), None):
            place = list(map(type, values)).index(other)
            raise _Unfit(place, f"{KINDS[other]} where it held {first} before")
        if kinds[0] is dict:
            return pa.struct([(key, self.type_of(below)) for key, below in self.by_key(values)])
        if kinds[0] is list:
            try:
                return pa.list_(self.type_of([value for each in values if each for value in each]))
            except _Unfit as unfit:
                ends = np.cumsum([len(each or ()) for each in values]).tolist()
                raise _Unfit(bisect.bisect(ends, unfit.place), unfit.text) from None
        if kinds[0] in (bool, str):
            return pa.bool_() if kinds[0] is bool else pa.string()
        integers = [value for value in values if type(value) is int]
        least, most = min(integers, default=0), max(integers, default=0)
        kind, low, high = number_range(least, most, has_floats=float in kinds)
        if least < low or most > high:
            value = least if least < low else most
            text = f"{str(value)[:40]}, which does not fit its type, {kind}"
            raise _Unfit(values.index(value), text)
        return kind
