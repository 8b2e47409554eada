"""Rows of one shape, stacked into an array: the dtype and shape of a `Column`."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shmloader.dtypes import dtype_of, is_float
from shmloader.errors import DataError, SpecError
from shmloader.names import Number
from shmloader.protocol.recipe import VARIES, Dense, Entry, FieldPath, Form, Padded, Ragged
from shmloader.protocol.requests import Wanted
from shmloader.text import printable, quoted

from ..schema.arrays import (
    NUMPY,
    decoded,
    is_blank,
    is_bytes,
    is_list,
    is_text,
    list_parts,
    unit_of,
)
from ..schema.casts import BadValue, constant
from ..schema.catalog import Catalog, SchemaFiles
from ..storage.handle import Corruption

# MERGED:
# Whether a column's rows all have one shape, by its type, the metadata and its first rows.


#: A size for each level of lists; None where it varies.
Dims = tuple[int | None, ...]


def dims_of(kind: Any) -> tuple[Dims, Any]:
    """The levels of lists that a plain type has, and the type inside them."""
    if isinstance(kind, pa.FixedShapeTensorType):
        order = kind.permutation or range(len(kind.shape))
        return tuple(kind.shape[axis] for axis in order), kind.value_type
    if not is_list(kind):
        return (), kind
    dims, element = dims_of(kind.value_type)
    return (kind.list_size if pa.types.is_fixed_size_list(kind) else None, *dims), element


class Shapes:
    """Settles the shapes of the columns at `paths`.

    Opening a row group takes time for every column that it has, so all are looked at together.
    """

    def __init__(self, catalog: Catalog, paths: Iterable[FieldPath], *, masks: bool) -> None:
        self._catalog = catalog
        self._paths = list(dict.fromkeys(paths))
        self._masks = masks
        self._seen: dict[SchemaFiles, dict[FieldPath, Dims]] = {}

    def settled(self, path: FieldPath, dims: Dims, *, inner_only: bool) -> Dims:
        """`dims`, with the sizes that hold throughout. `inner_only` lets the first vary."""
        if None not in dims[inner_only:]:
            return dims
        sources, found = self._catalog.sources, []
        for index, source in enumerate(sources):
            members, counts = self._holders(index, path)
            if not members or (not inner_only and not _agree(counts)):
                return dims
            try:
                seen = self._first_group(members[0], path)
            except Corruption:
                if not self._masks:
                    raise
                known = math.prod(size for size in dims if size)
                guess = min(counts) // known if dims.count(None) == 1 and not inner_only else None
                seen = tuple(size or guess for size in dims)
            if inner_only:
                seen = (dims[0], *seen[1:])
            if not all(seen[inner_only:]):
                return dims
            if not inner_only and {math.prod(size or 0 for size in seen)} != counts:
                return dims
            found.append(seen)
            if seen != found[0]:
                raise SpecError(
                    f"Column {quoted('.'.join(path))} has rows of shape {found[0]} in "
                    f"{sources[0].label} but {seen} in {source.label}; give them one length "
                    "with Column(..., length=...)"
                )
        return found[0]

    def byte_lengths(self, path: FieldPath) -> set[int]:
        """The least and the most bytes of a binary value in each source's first row group."""
        import pyarrow.compute as pc

        sizes: set[int | None] = set()
        for members in self._catalog.by_source:
            for member in [m for m in members if m.has_rows and path in m.types][:1]:
                try:
                    for chunk in member.first_group([path]):
                        if not is_blank(column := decoded(chunk.columns[path])):
                            sizes.update(pc.min_max(pc.binary_length(column)).as_py().values())
                except Corruption:
                    if not self._masks:
                        raise
        return {size for size in sizes if size is not None}

    def _holders(self, source: int, path: FieldPath) -> tuple[list[SchemaFiles], set[int]]:
        """The members that have the column, and how many values a row their metadata shows."""
        members = [
            member
            for member in self._catalog.by_source[source]
            if member.has_rows and not pa.types.is_null(member.types.get(path, pa.null()))
        ]
        return members, {_values_a_row(member, path) for member in members}

    def _first_group(self, member: SchemaFiles, path: FieldPath) -> Dims:
        if member not in self._seen:
            self._seen[member] = {}
            paths = [other for other in self._paths if self._looks_regular(member, other)]
            # A damaged column must not decide for the others, so then each is read alone.
            with contextlib.suppress(DataError):
                self._seen[member] = self._measure(member, paths)
        return self._seen[member].get(path) or self._measure(member, [path])[path]

    def _looks_regular(self, member: SchemaFiles, path: FieldPath) -> bool:
        dims, element = dims_of(member.types.get(path, pa.null()))
        if not dims or element.num_fields or is_text(element) or is_bytes(element):
            return False
        is_open = None in dims_of(self._catalog.type_of(path))[0]
        return is_open and (len(dims) > 1 or _agree({_values_a_row(member, path)}))

    def _measure(self, member: SchemaFiles, paths: list[FieldPath]) -> dict[FieldPath, Dims]:
        dims = {path: dims_of(self._catalog.type_of(path))[0] for path in paths}
        sizes = {path: [set() if n is None else {n} for n in dims[path]] for path in paths}
        for chunk in member.first_group(paths) if paths else ():
            for path, column in chunk.columns.items():
                last = max(level for level, size in enumerate(dims[path]) if size is None)
                for level in range(last + 1):
                    lengths, column = list_parts(decoded(column))
                    if dims[path][level] is None and len(lengths):
                        sizes[path][level] |= {int(lengths.min()), int(lengths.max())}
        return {
            path: tuple(min(seen) if len(seen) == 1 else None for seen in sizes[path])
            for path in paths
        }


def _agree(counts: set[int]) -> bool:
    return len(counts) == 1 and min(counts) > 0


def _values_a_row(member: SchemaFiles, path: FieldPath) -> int:
    leaves = member.flat_schema.leaves_of([path])
    if len(leaves) != 1:
        return 0
    if leaves[0] in member.measures:
        return member.variant.lengths[member.measures[leaves[0]]]
    return member.flat_schema.leaves[leaves[0]].repeats


# MERGED:
# The dtype and shape of one dense output, from its `Column` and the files' types.


class _Part(NamedTuple):
    """What one source column gives. `dtype` is None where the column does not say."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    raw: str
    is_integer: bool


def dense_output(
    catalog: Catalog,
    known: Shapes,
    wanted: Wanted,
    paths: tuple[FieldPath, ...],
    fill: Number | None,
) -> Dense | None:
    """The dense output that was asked for, or None if the column stays on the host."""
    entries = wanted.entries or [Wanted(wanted.name, (source,)) for source in wanted.sources]
    parts = []
    for entry, path in zip(entries, paths, strict=True):
        if (part := _source_part(known, catalog.type_of(path), path, wanted, entry)) is None:
            return None
        parts.append(part)
    if len({(part.shape, part.raw) for part in parts}) > 1:
        pairs = zip(wanted.sources, parts, strict=True)
        rows = ", ".join(f"{quoted(name)} {part.shape}" for name, part in pairs)
        raise SpecError(f"Stacking needs rows of one shape, not {rows}; give each its own output")
    own_shape = parts[0].shape
    shape = (len(paths), *own_shape) if wanted.stacked else own_shape
    dtypes = [part.dtype for part in parts if part.dtype is not None]
    dtype = dtype_of(wanted.dtype) if wanted.dtype else _common_dtype(dtypes)
    integers = tuple(place for place, part in enumerate(parts) if part.is_integer)
    unitless = tuple(path for entry, path in zip(entries, paths, strict=True) if not entry.unit)
    output = Dense(
        wanted.name,
        paths,
        dtype.name,
        shape if wanted.shape is None else _reshaped(shape, wanted),
        source_shape=own_shape,
        length=wanted.length,
        raw=parts[0].raw,
        pad=wanted.pad,
        fill=fill if wanted.fill is None else wanted.fill,
        lossy=wanted.dtype is not None and is_float(dtype),
        integers=integers if wanted.dtype is None and is_float(dtype) else (),
        unit=wanted.unit or _unit(catalog, wanted, unitless),
        keeps_last=wanted.keeps_last,
        pads_left=wanted.pads_left,
    )
    pads = wanted.length or wanted.form
    check_constants(wanted.name, dtype, fill=wanted.fill, pad=wanted.pad if pads else None)
    _check_unit(catalog, wanted, paths)
    for entry, path in zip(wanted.entries, paths, strict=False):
        _check_unit(catalog, entry, (path,))
        for own in filter(None, (entry.dtype, dtype.name)):
            check_constants(wanted.name, dtype_of(own), fill=entry.fill)
    own_options = (
        Entry(e.dtype or "", output.fill if e.fill is None else e.fill, e.unit or output.unit)
        for e in wanted.entries
    )
    return replace(output, entries=tuple(own_options))


def form_of(wanted: Wanted, output: Dense) -> Form:
    items = replace(output, shape=output.shape[1:])
    if wanted.form == "ragged":
        return Ragged(items, wanted.capacity)
    return Padded(items, to_bucket=wanted.form == "bucket")


def _source_part(
    known: Shapes, kind: Any, path: FieldPath, wanted: Wanted, entry: Wanted
) -> _Part | None:
    options = (wanted.dtype, wanted.shape, wanted.length, wanted.fill)
    insists = wanted.stacked or wanted.form or wanted.unit or options != (None,) * 4
    source, asked = entry.sources[0], entry.dtype or wanted.dtype
    dims, element = dims_of(kind)
    about = f"Column {quoted(source)} is {printable(str(kind))}"
    raw, dtype = "", NUMPY.get(element.id)
    if dtype is None:
        if not insists:
            return None
        if (entry.unit or wanted.unit) and unit_of(element):
            dtype = np.dtype("int64")
        elif not dims and _is_raw(kind, replace(wanted, dtype=asked)):
            raw = asked or "uint8"
            fixed = pa.types.is_fixed_size_binary(kind)
            dims = (kind.byte_width // dtype_of(raw).itemsize if fixed else None,)
            dtype = dtype_of(raw)
        elif not (pa.types.is_null(element) or (asked and _counts_as_number(element))):
            raise SpecError(f"{about}, which cannot be made dense; {_remedy(element)}")
    if wanted.form or wanted.length is not None:
        option, verb = ("ragged", "join") if wanted.form == "ragged" else ("length", "pad")
        if not dims and not pa.types.is_null(kind):
            raise SpecError(f"{about}, but {option} {verb}s lists; leave {option} out")
        if isinstance(kind, pa.FixedShapeTensorType) and len(dims) > 1:
            raise SpecError(f"{about}, which {option} cannot {verb}; slice it in a transform")
        dims = (wanted.length or VARIES, *known.settled(path, dims, inner_only=True)[1:])
    elif (given := _from_shape(dims, wanted, len(wanted.sources), kind)) is not None:
        dims = given
    elif not raw:
        dims = known.settled(path, dims, inner_only=False)
    elif None in dims:
        dims = (_raw_length(known.byte_lengths(path), dtype_of(raw), about),)
    if None in dims or 0 in dims:
        if not insists:
            return None
        if wanted.form or wanted.length is not None:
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


def _check_unit(catalog: Catalog, wanted: Wanted, paths: tuple[FieldPath, ...]) -> None:
    elements = [dims_of(catalog.type_of(path))[1] for path in paths]
    if wanted.unit and not any(unit_of(kind) or pa.types.is_null(kind) for kind in elements):
        raise SpecError(
            f"Column {quoted(wanted.sources[0])} is {printable(str(catalog.type_of(paths[0])))}, "
            "but unit counts dates, times and durations; leave unit out"
        )


def _unit(catalog: Catalog, wanted: Wanted, paths: tuple[FieldPath, ...]) -> str:
    """The unit that dates and times must be brought to, or "" if the files agree on theirs."""
    units = {path: unit_of(dims_of(catalog.type_of(path))[1]) for path in paths}
    drifts = any(
        unit_of(dims_of(member.types[path])[1]) not in ("", unit)
        for path, unit in units.items()
        if unit
        for member in catalog.members
        if member.has_rows and path in member.types
    )
    found = set(units.values()) - {""}
    if drifts and len(found) > 1:
        raise SpecError(
            f"The times stacked in {quoted(wanted.name)} differ in unit, both between files and "
            f"between columns ({', '.join(sorted(found))}); give each column its own output"
        )
    return found.pop() if drifts else ""


def _is_raw(kind: Any, wanted: Wanted) -> bool:
    is_sized = bool(wanted.form) or (wanted.length, wanted.shape) != (None, None)
    if is_text(kind):
        return wanted.dtype == "uint8" and is_sized
    return is_bytes(kind) and (wanted.dtype is not None or is_sized)


def _counts_as_number(kind: Any) -> bool:
    is_time = pa.types.is_temporal(kind) and not pa.types.is_interval(kind)
    return bool(is_time or pa.types.is_decimal(kind))


def _remedy(element: Any) -> str:
    if _counts_as_number(element):
        return 'ask for numbers with a dtype, as in Column(..., dtype="float32")'
    return "give it an output of its own with no options, and turn it into numbers in a transform"


def _from_shape(dims: Dims, wanted: Wanted, sources: int, kind: Any) -> Dims | None:
    """The sizes that `shape` implies for lists whose type does not fix them."""
    if wanted.shape is None or -1 in wanted.shape:
        return None
    total = math.prod(wanted.shape) // sources
    if pa.types.is_null(kind):
        return (total,)
    if dims.count(None) == 1:
        known = math.prod(size for size in dims if size is not None)
        return tuple(max(1, total // max(known, 1)) if size is None else size for size in dims)
    return wanted.shape if None in dims and len(dims) == len(wanted.shape) else None


def _reshaped(shape: tuple[int, ...], wanted: Wanted) -> tuple[int, ...]:
    assert wanted.shape is not None
    total = math.prod(shape)
    result = tuple(total // -math.prod(wanted.shape) if n == -1 else n for n in wanted.shape)
    if math.prod(result) != total:
        raise SpecError(
            f"A row of {quoted(wanted.name)} has {total} values, which do not fit "
            f"shape={wanted.shape}; its own shape is {shape}"
        )
    return result


def _common_dtype(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    if not dtypes:
        return np.dtype("float32")
    common = np.result_type(*dtypes)
    # NumPy makes floats of uint64 beside a signed type; here each value is checked instead.
    return (
        np.dtype("int64") if common.kind == "f" and all(d.kind != "f" for d in dtypes) else common
    )


def check_constants(name: str, dtype: np.dtype[Any], **values: Number | None) -> None:
    for what, value in values.items():
        try:
            if value is not None:
                constant(what, value, dtype)
        except BadValue as error:
            example = f'columns={{{quoted(name)}: Column(..., dtype="int32")}}'
            raise SpecError(f"Output {quoted(name)} {error}, as in {example}") from None
