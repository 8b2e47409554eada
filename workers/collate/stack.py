"""Stacks rows of one shape into `[rows, ...]`, and leaves all other columns on the host.

This settles a `Column`'s dtype and shape from the files' types. The values are converted once, as
their block is written (`schema/dense.py`), so a batch is only a gather of records.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shmloader.dtypes import dtype_of, is_float
from shmloader.errors import SpecError
from shmloader.jsontype import JSON
from shmloader.names import Number
from shmloader.protocol.recipe import VARIES, Dense, FieldPath, Host
from shmloader.spec import Column
from shmloader.text import printable, quoted

from ..schema.arrays import NUMPY, Dims, dims_of, is_bytes, is_text, unit_of
from ..schema.casts import BadValue, constant
from ..schema.catalog import Catalog, Shapes
from ..schema.jsontypes import AS_JSON
from .collator import ResolveContext, Resolved


def stacked(name: str, column: Column, context: ResolveContext) -> Resolved:
    """A dense output, or else the column as Arrow."""
    if column.host or (output := dense_output(name, column, context)) is None:
        return on_host(name, column, context)
    lengths = [] if column.length is None else [Dense.lengths_of(name)]
    return Resolved(column.names, [output, *lengths])


def on_host(name: str, column: Column, context: ResolveContext) -> Resolved:
    catalog = context.catalog
    path = catalog.path_of(column.names[0])
    if not catalog.is_changed(path, *context.sources.later):
        return Resolved(column.names, (), Host(name, (path,)), catalog.type_of(path))
    for later in context.sources.later:
        later.path_of(".".join(path))
    # As JSON it holds any source's values, so no type has to be agreed on.
    return Resolved((), (), Host(name, ((*path, AS_JSON),)), JSON)


class _Part(NamedTuple):
    """What one source column gives. `dtype` is None where the column does not say."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    raw: str
    is_integer: bool


def dense_output(name: str, column: Column, context: ResolveContext) -> Dense | None:
    """None if the column has no options, and its values are no numbers of one shape."""
    catalog, entries = context.catalog, column.entries
    paths = tuple(map(catalog.path_of, column.names))
    _require_one_type(name, column, paths, context)
    parts = []
    for entry, path in zip(entries, paths, strict=True):
        if (part := _part(context.shapes, catalog.type_of(path), path, column, entry)) is None:
            return None
        parts.append(part)
    if len({(part.shape, part.raw) for part in parts}) > 1:
        pairs = zip(column.names, parts, strict=True)
        rows = ", ".join(f"{quoted(source)} {part.shape}" for source, part in pairs)
        raise SpecError(f"Stacking needs rows of one shape, not {rows}; give each its own output")
    own_shape = parts[0].shape
    shape = (len(paths), *own_shape) if column.is_stack else own_shape
    shape = shape if column.shape is None else _reshaped(name, shape, column)
    dtypes = [part.dtype for part in parts if part.dtype is not None]
    dtype = dtype_of(column.dtype) if column.dtype else _common_dtype(dtypes)
    check_constants(name, dtype, fill=column.fill, pad=column.pad if column.is_list else None)
    _check_unit(catalog, column, paths)
    for entry, path in zip(entries, paths, strict=True):
        _check_unit(catalog, entry, (path,))
        for own in filter(None, (entry.dtype, dtype.name)):
            check_constants(name, dtype_of(own), fill=entry.fill)
    unitless = tuple(path for entry, path in zip(entries, paths, strict=True) if not entry.unit)
    settled = dataclasses.replace(
        column,
        fill=context.fill if column.fill is None else column.fill,
        unit=column.unit or _common_unit(name, catalog, unitless),
    )
    integers = tuple(place for place, part in enumerate(parts) if part.is_integer)
    integers = integers if column.dtype is None and is_float(dtype) else ()
    return Dense(name, settled, paths, dtype.name, shape, own_shape, parts[0].raw, integers)


def check_constants(name: str, dtype: np.dtype[Any], **values: Number | None) -> None:
    for what, value in values.items():
        try:
            if value is not None:
                constant(what, value, dtype)
        except BadValue as error:
            example = f'columns={{{quoted(name)}: Column(..., dtype="int32")}}'
            raise SpecError(f"Output {quoted(name)} {error}, as in {example}") from None


def _require_one_type(
    name: str, column: Column, paths: tuple[FieldPath, ...], context: ResolveContext
) -> None:
    catalog, use = context.catalog, f"the output {quoted(name)}"
    if column.has_options:
        for path in paths:
            catalog.require_type(path, use)
    elif not context.has_transform and catalog.is_flat_json(paths[0]):
        # One "n/a" among numbers must not turn an array into a host column unseen.
        as_written = f"Column({quoted(column.names[0])}, host=True)"
        catalog.require_type(paths[0], use, f". For them as they are, give {as_written}")


def _part(
    shapes: Shapes, kind: Any, path: FieldPath, column: Column, entry: Column
) -> _Part | None:
    source, asked = entry.names[0], entry.dtype or column.dtype
    dims, element = dims_of(kind)
    about = f"Column {quoted(source)} is {printable(str(kind))}"
    raw, dtype = "", NUMPY.get(element.id)
    if dtype is None:
        if not column.has_options:
            return None
        if (entry.unit or column.unit) and unit_of(element):
            dtype = np.dtype("int64")
        elif not dims and _is_raw(kind, column, asked):
            raw = asked or "uint8"
            fixed = pa.types.is_fixed_size_binary(kind)
            dims = (kind.byte_width // dtype_of(raw).itemsize if fixed else None,)
            dtype = dtype_of(raw)
        elif not (pa.types.is_null(element) or (asked and _counts_as_number(element))):
            raise SpecError(f"{about}, which cannot be made dense; {_remedy(element)}")
    if column.is_list:
        option, verb = ("ragged", "join") if column.ragged else ("length", "pad")
        if not dims and not pa.types.is_null(kind):
            raise SpecError(f"{about}, but {option} {verb}s lists; leave {option} out")
        if isinstance(kind, pa.FixedShapeTensorType) and len(dims) > 1:
            raise SpecError(f"{about}, which {option} cannot {verb}; slice it in a transform")
        dims = (column.max_length or VARIES, *shapes.settled(path, dims, inner_only=True)[1:])
    elif (given := _from_shape(dims, column, kind)) is not None:
        dims = given
    elif not raw:
        dims = shapes.settled(path, dims, inner_only=False)
    elif None in dims:
        dims = (_raw_length(shapes.byte_lengths(path), dtype_of(raw), about),)
    if None in dims or 0 in dims:
        if not column.has_options:
            return None
        if column.is_list:
            raise SpecError(
                f"{about}, and its inner lists differ in length, which only the outer ones may; "
                "flatten them in prepare, or keep it with host=True"
            )
        raise SpecError(
            f"{about}, and its rows differ in length; give Column({source!r}, length=...) to "
            "pad them or shape=... to insist on one, or keep it with host=True"
        )
    dtype = dtype_of(entry.dtype) if entry.dtype else dtype
    is_integer = dtype is not None and dtype.kind in "iu" and not raw
    return _Part(tuple(size or 0 for size in dims), dtype, raw, is_integer)


def _is_raw(kind: Any, column: Column, dtype: str | None) -> bool:
    """Whether text or bytes are to be read as the values that they encode."""
    is_sized = column.is_list or column.shape is not None
    if is_text(kind):
        return dtype == "uint8" and is_sized
    return is_bytes(kind) and (dtype is not None or is_sized)


def _raw_length(sizes: set[int], dtype: np.dtype[Any], about: str) -> int | None:
    """How many values a row of a binary column holds, if its rows have one of these `sizes`."""
    if len(sizes) > 1:
        return None
    size = min(sizes, default=0)
    if not size or size % dtype.itemsize:
        raise SpecError(
            f"{about}, and its first rows have {size} bytes, which are not one or more values of "
            f"{dtype.name}; give another dtype, or the shape=... of a row"
        )
    return size // dtype.itemsize


def _counts_as_number(kind: Any) -> bool:
    is_time = pa.types.is_temporal(kind) and not pa.types.is_interval(kind)
    return bool(is_time or pa.types.is_decimal(kind))


def _remedy(element: Any) -> str:
    if _counts_as_number(element):
        return 'ask for numbers with a dtype, as in Column(..., dtype="float32")'
    return (
        "give it an output of its own with no options, and turn it into numbers in a transform; "
        'or, if it comes from CSV, name stray cells or its type with options={"nulls": [...]} or '
        '{"types": {...}} in its Source'
    )


def _from_shape(dims: Dims, column: Column, kind: Any) -> Dims | None:
    """The sizes that `shape` implies for lists whose type does not fix them."""
    if not isinstance(shape := column.shape, tuple) or -1 in shape:
        return None
    total = math.prod(shape) // len(column.names)
    if pa.types.is_null(kind):
        return (total,)
    if dims.count(None) == 1:
        known = math.prod(size for size in dims if size is not None)
        return tuple(max(1, total // max(known, 1)) if size is None else size for size in dims)
    return shape if None in dims and len(dims) == len(shape) else None


def _reshaped(name: str, shape: tuple[int, ...], column: Column) -> tuple[int, ...]:
    assert isinstance(column.shape, tuple)
    total = math.prod(shape)
    result = tuple(total // -math.prod(column.shape) if n == -1 else n for n in column.shape)
    if math.prod(result) != total:
        raise SpecError(
            f"A row of {quoted(name)} has {total} values, which do not fit "
            f"shape={column.shape}; its own shape is {shape}"
        )
    return result


def _common_dtype(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    if not dtypes:
        return np.dtype("float32")
    common = np.result_type(*dtypes)
    # NumPy makes floats of uint64 beside a signed type; here each value is checked instead.
    is_widened = common.kind == "f" and all(dtype.kind != "f" for dtype in dtypes)
    return np.dtype("int64") if is_widened else common


def _check_unit(catalog: Catalog, column: Column, paths: tuple[FieldPath, ...]) -> None:
    elements = (dims_of(catalog.type_of(path))[1] for path in paths)
    if column.unit and not any(unit_of(kind) or pa.types.is_null(kind) for kind in elements):
        raise SpecError(
            f"Column {quoted(column.names[0])} is {printable(str(catalog.type_of(paths[0])))}, "
            "but unit counts dates, times and durations; leave unit out"
        )


def _common_unit(name: str, catalog: Catalog, paths: tuple[FieldPath, ...]) -> str | None:
    """The unit that dates and times must be brought to, unless the files agree on theirs."""
    units = {path: unit_of(dims_of(catalog.type_of(path))[1]) for path in paths}
    drifts = any(
        unit_of(dims_of(files.types[path])[1]) not in ("", unit)
        for path, unit in units.items()
        if unit
        for files in catalog.holders(path)
    )
    found = set(units.values()) - {""}
    if drifts and len(found) > 1:
        raise SpecError(
            f"The times stacked in {quoted(name)} differ in unit, both between files and "
            f"between columns ({', '.join(sorted(found))}); give each column its own output"
        )
    return found.pop() if drifts else None
