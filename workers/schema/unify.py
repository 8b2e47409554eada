"""The one type that holds the values of two, or the place in them where there is none."""

from typing import Any

import pyarrow as pa
from pyarrow import types

from .arrays import decoded, is_blank, is_list, list_parts

#: A way into a type: a struct's field by its name, and another type's child by its number.
Route = tuple[str | int, ...]
#: A size for each level of lists; None where it varies.
Dims = tuple[int | None, ...]

_DIGITS = {8: 3, 16: 5, 32: 10, 64: 20}


class Clash(Exception):
    def __init__(self, route: Route) -> None:
        self.route = route


def unify(first: Any, second: Any, route: Route = ()) -> Any:
    """Both are plain types. Raises `Clash`."""
    if first == second or types.is_null(first):
        return second
    if types.is_null(second):
        return first
    both = (first, second)
    if all(map(types.is_struct, both)) or all(map(types.is_map, both)) or all(map(is_list, both)):
        ours, theirs = children(first), children(second)
        if types.is_struct(first) and len(ours) + len(theirs) < len(first) + len(second):
            raise Clash(route)  # A name is repeated, so fields cannot be matched by it.
        merged = {
            step: unify(ours.get(step, pa.null()), theirs.get(step, pa.null()), (*route, step))
            for step in ours | theirs
        }
        if not is_list(first):
            return _with_children(first, merged)
        first, second = (_with_children(kind, merged) for kind in both)
    elif all(types.is_timestamp(kind) and kind.tz for kind in both) and first.tz != second.tz:
        # A zone only says how instants are shown, and the files do not agree on that.
        first, second = (pa.timestamp(kind.unit, "UTC") for kind in both)
    elif any(map(types.is_decimal, both)):
        if any(map(types.is_floating, both)):
            raise Clash(route)  # Arrow would round the decimals.
        # Arrow would leave an integer a digit too few.
        first, second = (
            pa.decimal128(_DIGITS[kind.bit_width]) if types.is_integer(kind) else kind
            for kind in both
        )
    schemas = [pa.schema([("column", kind)]) for kind in (first, second)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        raise Clash(route) from None


def clash_of(first: Any, second: Any) -> Route | None:
    """Where the two types clash, if they do."""
    try:
        unify(first, second)
    except Clash as clash:
        return clash.route
    return None


def has_values(column: Any, route: Route) -> bool:
    """Whether an array has more than nulls at the end of `route`."""
    column = decoded(column)
    if is_blank(column) or not route:
        return not is_blank(column)
    if isinstance(route[0], str):
        below = column.field(column.type.get_field_index(route[0]))
    else:
        below = list_parts(column)[1]
        if types.is_map(column.type) and len(below):
            below = below.field(route[0])
    return has_values(below, route[1:])


def children(kind: Any) -> dict[str | int, Any]:
    if types.is_struct(kind):
        return {field.name: field.type for field in kind}
    if types.is_map(kind):
        return {0: kind.key_type, 1: kind.item_type}
    return {0: kind.value_type} if is_list(kind) else {}


def blanked(kind: Any, route: Route) -> Any:
    """`kind`, with the null type at the end of `route`."""
    if not route:
        return pa.null()
    below = children(kind)
    return _with_children(kind, below | {route[0]: blanked(below[route[0]], route[1:])})


def _with_children(kind: Any, below: dict[str | int, Any]) -> Any:
    if types.is_struct(kind):
        return pa.struct(below.items())
    if types.is_map(kind):
        # A key cannot be null, so maps without entries keep their type of key.
        return pa.map_(kind.key_type if types.is_null(below[0]) else below[0], below[1])
    if types.is_fixed_size_list(kind):
        return pa.list_(below[0], kind.list_size)
    return (pa.large_list if types.is_large_list(kind) else pa.list_)(below[0])


def with_element(kind: Any, element: Any) -> Any:
    """`kind`, with `element` inside all its levels of lists."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.fixed_shape_tensor(element, kind.shape, kind.dim_names, kind.permutation)
    if not is_list(kind):
        return element
    return _with_children(kind, {0: with_element(kind.value_type, element)})


def dims_of(kind: Any) -> tuple[Dims, Any]:
    """The levels of lists that a plain type has, and the type inside them."""
    if isinstance(kind, pa.FixedShapeTensorType):
        order = kind.permutation or range(len(kind.shape))
        return tuple(kind.shape[axis] for axis in order), kind.value_type
    if not is_list(kind):
        return (), kind
    dims, element = dims_of(kind.value_type)
    return (kind.list_size if pa.types.is_fixed_size_list(kind) else None, *dims), element
