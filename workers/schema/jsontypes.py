"""Arrow types for JSON values, and where those types would change them.

A column of JSON has a *typed view*, in which objects are structs and arrays are lists. Dense
outputs, filters and picked fields use it. It *changes* a nested value that lacks one of its
struct's keys, has them in another order, or has an integer beside floats. Such a column is
delivered in the `JSON` type instead, and is read by a path that ends with `AS_JSON`.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from operator import itemgetter
from typing import Any

import pyarrow as pa
from pyarrow import types

from shmloader.jsontype import JSON, json_array
from shmloader.protocol.recipe import FieldPath

from .arrays import is_list, is_text

#: The last step of a path. As a struct's first field, it marks values that fit no one type; the
#: other fields are then those of the objects among them. It is a `large_string` if any is nested.
AS_JSON = "\0as JSON"
EXACT_INTEGERS = 2**53
#: Objects whose keys are data, such as ids, would make a field of nulls for each.
MOST_KEYS = 1000
_MOST_CELLS_A_VALUE = 100
_MOST_FIELDS = 20_000

_NONE = type(None)
_SCALARS = {bool: pa.bool_(), str: pa.string(), float: pa.float64()}
_KINDS = {*_SCALARS, int, list, dict}


class _Mixed(Exception):
    """The values fit no one type."""


class TypedView:
    """Finds the types of columns of JSON values, one after another, at a cost that follows the
    values and not the nulls. Raises `TypeError` for a value that JSON does not have.

    Attributes:
        measures: As `Footer.measures`, for a table of these types.
        changed: The paths of the values that their types would change.
        cells: How many values and nulls such a table would hold.
        fits: Whether no values are mixed.
    """

    def __init__(self, picks: Collection[str] = ()) -> None:
        """Of an object whose keys are data, only the dotted names in `picks` become fields."""
        self.measures: list[int] = []
        self.changed: list[FieldPath] = []
        self.cells, self.fits = 0, True
        self._picks = [pick.casefold() + "." for pick in picks]
        self._fields = 0

    def add(self, path: FieldPath, values: list[Any], rows: int) -> Any:
        """The type of a column of so many `rows`. Its `values` may leave out the nulls."""
        self._fields = 0
        return self._field(path, values, rows)[0]

    def is_picked(self, path: FieldPath) -> bool:
        name = ".".join(path).casefold() + "."
        return any(pick.startswith(name) for pick in self._picks)

    def _field(self, path: FieldPath, values: list[Any], slots: int) -> tuple[Any, bool]:
        """Also says whether the type keeps the values as they are."""
        start = len(self.measures)
        try:
            kind, is_exact = self._type(path, values, slots)
        except _Mixed:
            self.fits = False
            self.measures[start:] = (slots, json_array(values).storage.buffers()[2].size)
            groups = by_key([value for value in values if type(value) is dict])
            is_wide = self._is_wide(groups, slots)
            fields = [
                (key, self._field((*path, key), below, slots)[0])
                for key, below in groups.items()
                if not is_wide or self.is_picked((*path, key))
            ]
            text = pa.string() if {list, dict}.isdisjoint(map(type, values)) else pa.large_string()
            kind, is_exact = pa.struct([(AS_JSON, text), *fields]), False
        # By itself, an integer beside floats is a float, as in any table.
        if not is_exact and types.is_nested(kind):
            self.changed.append(path)
        return kind, is_exact

    def _type(self, path: FieldPath | None, values: list[Any], slots: int) -> tuple[Any, bool]:
        """`path` is None inside a list, where no field can be picked."""
        self.cells += slots
        kinds = set(map(type, values))
        if _NONE in kinds:
            kinds.remove(_NONE)
            values = [value for value in values if value is not None]
        if not kinds <= _KINDS:
            raise TypeError(f"JSON has no {(kinds - _KINDS).pop().__name__}")
        if kinds == {dict}:
            return self._struct(path, values, slots)
        if kinds == {list}:
            items = list(itertools.chain.from_iterable(values))
            kind, is_exact = self._type(None, items, len(items))
            return pa.list_(kind), is_exact
        if int in kinds and kinds <= {int, float}:
            kind = _number_type(values, has_floats=float in kinds)
        elif len(kinds) > 1:
            raise _Mixed
        else:
            kind = _SCALARS[next(iter(kinds))] if kinds else pa.null()
        if str in kinds:
            self.measures += (slots, sum(map(len, map(str.encode, values))))
        elif path is None:
            self.measures += (slots, 0)
        return kind, len(kinds) < 2

    def _struct(self, path: FieldPath | None, objects: list[Any], slots: int) -> tuple[Any, bool]:
        keys = list(objects[0])
        if is_exact := all(map(keys.__eq__, map(list, objects))):
            groups = {key: list(map(itemgetter(key), objects)) for key in keys}
        else:
            groups = by_key(objects)
        if self._is_wide(groups, slots):
            raise _Mixed
        self._fields += len(groups)
        fields = []
        for key, below in groups.items():
            if type(key) is not str:
                raise TypeError("JSON has only text as keys")
            kind, is_kept = (
                self._type(None, below, slots)
                if path is None
                else self._field((*path, key), below, slots)
            )
            fields.append((key, kind))
            is_exact = is_exact and is_kept
        return pa.struct(fields), is_exact

    def _is_wide(self, groups: dict[str, list[Any]], slots: int) -> bool:
        is_sparse = keys_are_data(len(groups), sum(map(len, groups.values())), slots)
        return is_sparse or self._fields + len(groups) > _MOST_FIELDS


def keys_are_data(keys: int, values: int, objects: int) -> bool:
    return keys > MOST_KEYS and keys * objects > _MOST_CELLS_A_VALUE * (values + objects)


def by_key(objects: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    """The values that each key has, without those of the objects that lack it."""
    groups = defaultdict[str, list[Any]](list)
    for each in objects:
        for key, value in each.items():
            groups[key].append(value)
    return groups


def number_range(least: int, most: int, *, has_floats: bool) -> tuple[Any, int, int]:
    """The type for such integers, and the range that it holds exactly."""
    if has_floats:
        return pa.float64(), -EXACT_INTEGERS, EXACT_INTEGERS
    if least >= 0 and most >= 2**63:
        return pa.uint64(), 0, 2**64 - 1
    return pa.int64(), -(2**63), 2**63 - 1


def _number_type(values: list[Any], *, has_floats: bool) -> Any:
    integers = [value for value in values if type(value) is int] if has_floats else values
    least, most = min(integers), max(integers)
    kind, low, high = number_range(least, most, has_floats=has_floats)
    if least < low or most > high:
        raise _Mixed
    return kind


def is_mixed(kind: Any) -> bool:
    return bool(types.is_struct(kind) and len(kind) and kind[0].name == AS_JSON)


def is_flat(kind: Any) -> bool:
    """Whether a typed view has no arrays or objects, mixed or not."""
    return bool(kind[0].type == pa.string() if is_mixed(kind) else not types.is_nested(kind))


def inner_types(kind: Any) -> list[Any]:
    """`kind` and all the types inside it."""
    below = (kind.field(index).type for index in range(kind.num_fields))
    return [kind, *itertools.chain.from_iterable(map(inner_types, below))]


def has_objects(kind: Any) -> bool:
    return any(map(types.is_struct, inner_types(kind)))


def suits_json(kind: Any) -> bool:
    """Whether its values can be written as JSON."""
    tests = (types.is_null, types.is_boolean, types.is_integer, types.is_floating, types.is_struct)
    return all(
        each == JSON or is_text(each) or is_list(each) or any(test(each) for test in tests)
        for each in inner_types(kind)
    )


def agree(first: Any, second: Any) -> bool:
    """Whether the one type that holds the nested values of both leaves them as they are."""
    both = (first, second)
    if first == second or any(map(types.is_null, both)):
        return True
    if all(map(is_list, both)):
        return agree(first.value_type, second.value_type)
    if all(map(types.is_struct, both)):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(
            ours.name == theirs.name and agree(ours.type, theirs.type) for ours, theirs in pairs
        )
    if all(map(types.is_integer, both)):
        return not any(map(types.is_uint64, both))
    return all(map(types.is_floating, both)) or all(map(is_text, both))


def picked(values: list[Any], keys: Sequence[str]) -> list[Any]:
    """A field of each value, or None where it is missing."""
    for key in keys:
        values = [value.get(key) if type(value) is dict else None for value in values]
    return values


def typed_array(values: list[Any], kind: Any) -> Any:
    """Values in their typed view."""
    if not types.is_struct(kind):
        return pa.array(values, kind)
    children = [typed_array(picked(values, [field.name]), field.type) for field in kind]
    valid = pa.array([value is not None for value in values], pa.bool_()).buffers()[1]
    return pa.Array.from_buffers(kind, len(values), [valid], children=children)


def as_json(column: Any) -> Any:
    return column if column.type == JSON else json_array(column.to_pylist())


def exact_array(values: Any, *, keeps_objects: bool) -> Any:
    """What a user's function returned as a column: as pyarrow makes it, or else as JSON.

    With `keeps_objects` it is JSON too if pyarrow would change an object in it.
    """
    if not isinstance(values, list):
        return pa.array(values)
    try:
        array = pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        is_nested = any(isinstance(value, list | dict) for value in values)
        if (keeps_objects or is_nested) and (kind := _exact_type(values)) is not None:
            return json_array(values) if kind == JSON else typed_array(values, kind)
        raise
    is_changed = keeps_objects and has_objects(array.type) and _exact_type(values) == JSON
    return json_array(values) if is_changed else array


def _exact_type(values: list[Any]) -> Any:
    """None for what JSON does not have."""
    view = TypedView()
    try:
        kind = view.add(("",), values, len(values))
    except TypeError:
        return None
    return JSON if view.changed else kind


def field_of(path: FieldPath) -> FieldPath:
    """The column or field that a path reads, as JSON or not."""
    return path[:-1] if path[-1] == AS_JSON else path
