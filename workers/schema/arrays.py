"""Arrow types and arrays: their plain form, their buffers, their decoded size, and unifying them.

The *plain* form of a type drops what is only an encoding (dictionaries, views, run ends), and so
may differ from file to file. Values never change.
"""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shmloader.errors import DataError
from shmloader.jsontype import JSON
from shmloader.order.indices import Integers, starts_of
from shmloader.protocol.recipe import FieldPath

MAX_NESTING = 64

NUMPY = {
    pa.type_for_alias(name).id: np.dtype(name)
    for kind, widths in (
        ("int", (8, 16, 32, 64)),
        ("uint", (8, 16, 32, 64)),
        ("float", (16, 32, 64)),
    )
    for name in (f"{kind}{width}" for width in widths)
} | {pa.bool_().id: np.dtype(bool)}

_VIEWS = (pa.ListViewType, pa.LargeListViewType)
#: A map is laid out as a list, but `is_list` says no.
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.MapType, *_VIEWS)
_OFFSET_BYTES = 8
_VIEW_ARRAYS = (pa.StringViewArray, pa.BinaryViewArray, pa.ListViewArray, pa.LargeListViewArray)
_LARGE = (pa.LargeStringArray, pa.LargeBinaryArray, pa.LargeListArray)
#: A way into a type: a struct's field by its name, and another type's child by its number.
Route = tuple[str | int, ...]
#: A size for each level of lists; None where it varies.
Dims = tuple[int | None, ...]

_DIGITS = {8: 3, 16: 5, 32: 10, 64: 20}


class Node(NamedTuple):
    """A field of a flattened schema, as Arrow IPC lists them. A leaf is also a Parquet column.

    `path` stops at the first field that is no struct. `width` is a leaf's bytes a value, or 0 if
    that varies; `repeats` is its values a row, or 0 if that varies.
    """

    path: FieldPath
    type: Any
    is_leaf: bool
    width: int
    repeats: int

    @property
    def is_measured(self) -> bool:
        return self.is_leaf and not (self.width and self.repeats)


def is_list(kind: Any) -> bool:
    return isinstance(kind, _LISTS) and not types.is_map(kind)


def is_bytes(kind: Any) -> bool:
    return bool(
        types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind)
    )


def is_text(kind: Any) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind))


def unit_of(kind: Any) -> str:
    """What a date, time or duration counts, or "" for another type."""
    if types.is_date(kind):
        return "D" if types.is_date32(kind) else "ms"
    return str(getattr(kind, "unit", ""))


def storage_type(kind: Any) -> Any:
    return storage_type(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def unique_names(names: Sequence[str]) -> list[str]:
    """A name that a file repeats gets "_1", "_2" and so on."""
    taken, result = set(names), list[str]()
    if len(taken) == len(names):
        return list(names)
    numbers: dict[str, int] = {}
    for name in names:
        candidate = name
        while name in numbers and candidate in taken:
            numbers[name] += 1
            candidate = f"{name}_{numbers[name]}"
        numbers.setdefault(name, 0)
        taken.add(candidate)
        result.append(candidate)
    return result


def nodes(schema: Any) -> list[Node]:
    def walk(kind: Any, path: FieldPath, named: bool, repeats: int, depth: int) -> Iterator[Node]:
        if depth > MAX_NESTING:
            raise DataError(f"a column is nested over {MAX_NESTING} levels deep; flatten it")
        kind = storage_type(kind)
        is_leaf = kind.num_fields == 0 and not types.is_struct(kind)
        yield Node(path, kind, is_leaf, _width(kind) if is_leaf else 0, repeats)
        if types.is_fixed_size_list(kind):
            repeats *= kind.list_size
        elif not types.is_struct(kind):
            repeats = 0
        named = named and types.is_struct(kind)
        for index in range(kind.num_fields):
            field = kind.field(index)
            below = (*path, field.name) if named else path
            yield from walk(field.type, below, named, repeats, depth + 1)

    fields = zip(unique_names(schema.names), schema.types, strict=True)
    return [node for name, kind in fields for node in walk(kind, (name,), True, 1, 1)]


def _width(kind: Any) -> int:
    kind = storage_type(kind.value_type) if types.is_dictionary(kind) else kind
    try:
        return 1 if types.is_null(kind) else max(1, int(kind.bit_width) // 8)
    except ValueError:
        return 0


def plain_type(kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        # Other extensions exist only in processes that have imported their library.
        is_known = kind == JSON or kind.extension_name.startswith("arrow.")
        return kind if is_known else plain_type(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    if types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary_view(kind):
        return pa.large_binary()
    if types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    if types.is_map(kind):
        return pa.map_(plain_type(kind.key_type), plain_type(kind.item_type))
    if types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_type), kind.list_size)
    if is_list(kind):
        large = isinstance(kind, pa.LargeListType | pa.LargeListViewType)
        return (pa.large_list if large else pa.list_)(plain_type(kind.value_type))
    return kind


def is_plain_bytes(kind: Any) -> bool:
    """Text or bytes, held as offsets and content."""
    return bool(is_text(kind) or types.is_binary(kind) or types.is_large_binary(kind))


def is_spans(kind: Any) -> bool:
    """Whether this is the type in which a reader serves a `TextTarget`."""
    return isinstance(kind, pa.LargeListViewType) and types.is_uint8(kind.value_type)


def roomy_type(kind: Any) -> Any:
    """The type with 64-bit offsets, in which a block may pass 2 GiB."""
    if types.is_list(kind):
        return pa.large_list(roomy_type(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, roomy_type(field.type)) for field in kind])
    if types.is_string(kind):
        return pa.large_string()
    return pa.large_binary() if types.is_binary(kind) else kind


def validate(array: Any) -> None:
    """Raise unless every offset is sound. A time or decimal out of range is passed on as it is."""
    array.validate(full=not (types.is_temporal(array.type) or types.is_decimal(array.type)))


def from_numpy(values: NDArray[Any]) -> Any:
    """Integers as Arrow, without a copy. (`pa.array` imports pandas, if that is installed.)"""
    values = np.ascontiguousarray(values)
    kind = pa.type_for_alias(values.dtype.name)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def nested(values: Any, shape: tuple[int, ...]) -> Any:
    """Flat values as rows of lists of fixed sizes. `shape` starts with the rows."""
    for depth in reversed(range(1, len(shape))):
        kind, count = pa.list_(values.type, shape[depth]), math.prod(shape[:depth])
        values = pa.Array.from_buffers(kind, count, [None], children=[values])
    return values


def lists_of(values: Any, lengths: Integers) -> Any:
    return pa.LargeListArray.from_arrays(from_numpy(starts_of(lengths)), values)


def bits(buffer: Any, offset: int, count: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(buffer, np.uint8)[offset // 8 : (offset + count + 7) // 8]
    return np.unpackbits(packed, bitorder="little")[offset % 8 :][:count].view(bool)


def validity(nulls: NDArray[np.bool_] | None) -> Any:
    """The first buffer of an array that has these nulls."""
    return None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))


def is_blank(array: Any) -> bool:
    """Whether it holds nothing but nulls. Its type then means nothing: writers guess one."""
    return bool(array.null_count == len(array))


def null_mask(array: Any) -> NDArray[np.bool_] | None:
    if not array.null_count:
        return None
    if types.is_null(array.type):
        return np.ones(len(array), bool)
    return ~bits(array.buffers()[0], array.offset, len(array))


def numbers(array: Any) -> NDArray[Any]:
    """A view of a boolean or numeric array's values. Where it is null, they are undefined."""
    dtype = NUMPY[array.type.id]
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return bits(array.buffers()[1], array.offset, len(array))
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def list_parts(array: Any) -> tuple[NDArray[np.int64], Any]:
    """Each row's length (0 if null), and the values of all rows that are not null."""
    if is_blank(array):
        return np.zeros(len(array), np.int64), pa.nulls(0)
    nulls = null_mask(array)
    if types.is_fixed_size_list(array.type):
        size = array.type.list_size
        lengths = np.full(len(array), size, np.int64)
        first = array.offset * size
    elif isinstance(array.type, _VIEWS):
        lengths, first = numbers(array.sizes).astype(np.int64), -1
    else:
        offsets = numbers(array.offsets)
        lengths, first = np.diff(offsets).astype(np.int64), int(offsets[0])
    if first >= 0 and (nulls is None or not lengths[nulls].any()):
        return lengths, array.values.slice(first, int(lengths.sum()))
    if nulls is not None:
        lengths[nulls] = 0
    if types.is_map(array.type):
        array = array.view(pa.list_(array.type.field(0)))
    return lengths, array.flatten()


def decoded(array: Any) -> Any:
    """The array without its outermost extension type or encoding."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return decoded(array.storage)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return decoded(conform(array, roomy_type(plain_type(kind))))
    is_view = types.is_string_view(kind) or types.is_binary_view(kind)
    return array.cast(plain_type(kind)) if is_view else array


def conform(array: Any, target: Any) -> Any:
    """The same values as `target`, a plain type at least as wide. Raises if one would change."""
    kind, count = array.type, len(array)
    if kind == target:
        return array
    if is_blank(array):
        return pa.nulls(count, target)
    if types.is_dictionary(kind):
        return conform(array.dictionary, target).take(array.indices)
    if types.is_run_end_encoded(kind):
        rows = np.arange(array.offset, array.offset + count)
        runs = numbers(array.run_ends).searchsorted(rows, "right")
        return conform(array.values, target).take(from_numpy(runs))
    if isinstance(kind, pa.BaseExtensionType):
        return conform(array.storage, target)
    if isinstance(target, pa.BaseExtensionType):
        return target.wrap_array(conform(array, target.storage_type))
    if not types.is_struct(target) and not isinstance(target, _LISTS):
        return array.cast(target)
    buffers = [validity(null_mask(array))]
    if types.is_struct(target):
        # The fields of a map's entries go by position, since their names are free.
        same = [f.name for f in kind] == [f.name for f in target] or not target.field(0).nullable
        places = [i if same else kind.get_field_index(f.name) for i, f in enumerate(target)]
        children = [
            conform(array.field(place) if place >= 0 else pa.nulls(count), field.type)
            for place, field in zip(places, target, strict=True)
        ]
    elif types.is_fixed_size_list(target):
        values = array.values.slice(array.offset * kind.list_size, count * kind.list_size)
        children = [conform(values, target.value_type)]
    else:
        lengths, values = list_parts(array)
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        wanted = pa.int64() if isinstance(target, pa.LargeListType) else pa.int32()
        buffers.append(conform(from_numpy(offsets), wanted).buffers()[1])
        children = [conform(values, target.field(0).type)]
    return pa.Array.from_buffers(target, count, buffers, children=children)


def field_values(column: Any, names: Sequence[str]) -> Any:
    """A field below a struct column. It is null where the struct is, or lacks it."""
    for name in names:
        column = decoded(column)
        if not types.is_struct(column.type) or (index := column.type.get_field_index(name)) < 0:
            return pa.nulls(len(column))
        column = _under_nulls(column, index) if column.null_count else column.field(index)
    return column


def _under_nulls(column: Any, index: int) -> Any:
    import pyarrow.compute as pc

    # `flatten` would take time for every other field too.
    return pc.struct_field(column, [index])


def cuts_within(arrays: Collection[Any], rows: int, limit_bytes: int) -> list[int]:
    """Where to end each part of these rows, so that it decodes to the limit or is one row.

    Rows that pass the limit by little are left together.
    """
    widths = [_decoded_width(array.type) for array in arrays]
    fixed = sum(widths)
    varying = [array for array, width in zip(arrays, widths, strict=True) if not width]

    def before(places: Integers) -> Integers:
        return sum((bytes_before(array, places) for array in varying), fixed * places)

    first, last = before(np.array([0, rows])).tolist()
    if last - first <= 2 * limit_bytes:
        return [rows]
    sums, cuts = before(np.arange(rows + 1)), [0]
    while cuts[-1] < rows:
        fitting = int(sums.searchsorted(sums[cuts[-1]] + limit_bytes, "right")) - 1
        cuts.append(max(fitting, cuts[-1] + 1))
    return cuts[1:]


def bytes_before(array: Any, places: Integers) -> Integers:
    """A running total of decoded bytes at each place. Only the differences mean something."""
    kind = array.type
    if (width := _decoded_width(kind)) or not len(array) or not len(places):
        return places * width
    if isinstance(kind, pa.BaseExtensionType):
        return bytes_before(array.storage, places)
    if types.is_struct(kind):
        fields = map(array.field, range(kind.num_fields))
        return sum((bytes_before(field, places) for field in fields), 0 * places)
    if types.is_fixed_size_list(kind):
        return bytes_before(array.values, (places + array.offset) * kind.list_size)
    if types.is_run_end_encoded(kind):
        return _before_in_runs(array, places + array.offset)
    if types.is_union(kind):
        return places * int(array.nbytes // len(array))
    if types.is_dictionary(kind) or isinstance(array, _VIEW_ARRAYS):
        first, last = int(places.min()), int(places.max())
        sums: Integers = np.append(0, np.cumsum(_referred(array.slice(first, last - first))))
        return sums[places - first]
    dtype = np.int64 if isinstance(array, _LARGE) else np.int32
    offsets = np.frombuffer(array.buffers()[1], dtype, array.offset + len(array) + 1)
    ends: Integers = offsets[places + array.offset].astype(np.int64)
    total: Integers = bytes_before(array.values, ends) if kind.num_fields else ends
    total += places * _OFFSET_BYTES
    return total


def _referred(array: Any) -> Integers:
    """The bytes that each row of a dictionary or view stands for."""
    if not len(array):
        return np.zeros(0, np.int64)
    nulls = null_mask(array.indices if types.is_dictionary(array.type) else array)
    # What a null row points at is undefined.
    is_real = True if nulls is None else ~nulls
    if types.is_dictionary(array.type):
        target, starts = array.dictionary, numbers(array.indices).astype(np.int64) * is_real
        stops = starts + is_real
    elif array.type.num_fields:
        target, starts = array.values, numbers(array.offsets).astype(np.int64) * is_real
        stops = starts + numbers(array.sizes) * is_real
    else:
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return views[::4].astype(np.int64) * is_real + _OFFSET_BYTES
    sums = bytes_before(target, np.concatenate([starts, stops]))
    return sums[len(array) :] - sums[: len(array)] + _OFFSET_BYTES


def _before_in_runs(array: Any, places: Integers) -> Integers:
    ends = numbers(array.run_ends)
    runs = np.minimum(ends.searchsorted(places, "right"), len(ends) - 1)
    first, last = int(runs.min()), int(runs.max()) + 1
    ends = ends[first:last].astype(np.int64)
    each = np.diff(bytes_before(array.values, np.arange(first, last + 1)))
    at_ends = np.cumsum(each * np.diff(ends, prepend=ends[0]))
    totals: Integers = at_ends[runs - first] - (ends[runs - first] - places) * each[runs - first]
    return totals


def _decoded_width(kind: Any) -> int:
    """The decoded bytes of every value, or 0 if that varies."""
    if kind.id in NUMPY:
        return NUMPY[kind.id].itemsize
    if types.is_fixed_size_list(kind):
        return int(kind.list_size) * _decoded_width(kind.value_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return _decoded_width(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded_width(kind.storage_type)
    return _width(kind)


def range_index(schema: Any) -> tuple[str, range] | None:
    """The name and values of an index that pandas kept in the metadata, in place of a column."""
    try:
        (index,) = json.loads(schema.metadata[b"pandas"])["index_columns"]
        name = "__index_level_0__" if index["name"] is None else str(index["name"])
        return name, range(index["start"], index["stop"], index["step"])
    except (TypeError, KeyError, ValueError, RecursionError):
        return None


# Unifying: the one type that holds the values of two types.


class Clash(Exception):
    """Two types cannot be unified. `route` leads to the place where they differ."""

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
