"""Casts that never change a value silently: of numbers, decimals and times, and of whole columns
to the types that the first stage of a mix settled.
"""

import functools
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.dtypes import is_float, narrowed
from shmloader.errors import DataError, ErrorCode
from shmloader.names import UNIT_NANOSECONDS, Number
from shmloader.protocol.recipe import Cast, FieldPath
from shmloader.text import printable, quoted

from .arrays import (
    conform,
    decoded,
    field_values,
    is_blank,
    is_list,
    list_parts,
    null_mask,
    numbers,
    plain_type,
    unit_of,
    validity,
)

#: The powers of ten up to this one are exact in float64.
_EXACT_POWER = 22


class BadValue(Exception):
    """A value cannot be delivered as asked. The message goes after the place where it was found."""

    code: ErrorCode = "bad_data"

    def __init__(self, fact: str, remedy: str = "") -> None:
        super().__init__(f"{fact}; {remedy}" if remedy else fact)
        self.fact = fact


class NullValue(BadValue):
    """A null, where the dtype has no NaN and there is no fill."""

    code: ErrorCode = "null_value"


class WrongLength(BadValue):
    """A list that does not have the output's shape."""


class ChangedValue(BadValue):
    """A number that the dtype cannot hold."""

    code: ErrorCode = "lossy_cast"

    def __init__(self, value: np.generic | Decimal, dtype: np.dtype[Any]) -> None:
        source = value.dtype if isinstance(value, np.generic) else np.dtype(object)
        wanted = "a wider" if is_float(source) and is_float(dtype) else "a float or a wider"
        advice = f"ask for {wanted} dtype with Column(..., dtype=...), or keep it with host=True"
        if narrowed(source.name) == dtype.name or dtype.name == "float32":
            advice += " (in JAX, 64-bit types need jax_enable_x64)"
        super().__init__(f"holds {value}, which {dtype.name} would change", advice)


def cast(values: NDArray[Any], dtype: np.dtype[Any], *, lossy: bool = False) -> NDArray[Any]:
    """`values` as `dtype`. Floats may round, and with `lossy` integers too; none may overflow."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if not values.size or (values.dtype.kind == "b" and dtype.kind != "V"):
            return result
        rounds = dtype.kind not in "biu" and (lossy or values.dtype.kind not in "iu")
        changed = _overflowed(values, result) if rounds else _changed(values, result)
    if changed is not None and changed.any():
        raise ChangedValue(values[changed].flat[0], dtype)
    return result


def has_nan(dtype: np.dtype[Any]) -> bool:
    return is_float(dtype) and bool(np.isnan(np.array(np.nan).astype(dtype)))


def constant(name: str, value: Number, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A fill or pad value as `dtype`."""
    try:
        return cast(np.array([value]), dtype, lossy=is_float(dtype)).reshape(())
    except BadValue:
        raise BadValue(
            f"is {dtype.name}, which cannot hold {name}={value}", f"choose another {name} or dtype"
        ) from None


def _overflowed(values: NDArray[Any], result: NDArray[Any]) -> NDArray[np.bool_] | None:
    """Where a value did more than round: it overflowed, saturated, or is no longer NaN or infinite.

    The floats of 8 bits or fewer may have no infinity, no NaN, no zero or no sign.
    """
    if result.itemsize == 1:
        before, after = values.astype(np.float64), result.astype(np.float64)
        same = (before == after) | (np.isnan(before) & np.isnan(after))
        rounded = np.isfinite(after) & (np.abs(before) < _saturation(result.dtype))
        return np.asarray(~same & ~rounded)
    if result.dtype.kind == "f" and result.itemsize > values.itemsize:
        return None
    finite = np.isfinite(result)
    return None if finite.all() else np.asarray(~finite & np.isfinite(values))


@functools.cache
def _saturation(dtype: np.dtype[Any]) -> float:
    """For a float of one byte that cannot overflow: half a step above its largest value."""
    if has_nan(dtype):
        return math.inf
    *_, below, largest = np.unique(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64))
    return float(largest + (largest - below) / 2)


def _changed(values: NDArray[Any], result: NDArray[Any]) -> NDArray[np.bool_] | None:
    """For a cast from or to integers, where the value is not the same."""
    source, target = values.dtype, result.dtype
    changed: NDArray[np.bool_]
    if source.kind not in "iu":
        low, high = _exact_range(target)
        wide = values.astype(np.float64)
        changed = ~((wide >= low) & (wide < float(high + 1)) & (np.floor(wide) == wide))
    else:
        (low, high), (least, most) = _exact_range(target), _exact_range(source)
        if (low <= least or low <= values.min()) and (most <= high or values.max() <= high):
            return None
        if target.kind in "biu":
            changed = (values < low) | (values > high)
        else:
            changed = (result.astype(source) != values) | (result >= float(most + 1))
    return changed


def _exact_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The range in which the type holds every integer."""
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    return -limit, limit


def decimals_as_numbers(column: Any, dtype: np.dtype[Any]) -> Any:
    """A column of 64-bit numbers that is ready to be cast to `dtype`."""
    kind = column.type
    if kind.bit_width < 128:  # Arrow finds all of the narrow ones out of an integer's range.
        column = column.cast(pa.decimal128(kind.precision, kind.scale))
    if dtype.kind not in "biu":
        return _floats(column)
    wide = pa.uint64() if dtype == np.uint64 else pa.int64()
    try:
        return column.cast(wide)
    except pa.ArrowInvalid:
        limits = np.iinfo(str(wide))
        value: Decimal
        for value in column.drop_null().to_pylist():
            if value != int(value) or not limits.min <= value <= limits.max:
                raise ChangedValue(value, dtype) from None
        raise


def _floats(column: Any) -> Any:
    """Arrow's own cast can be off by a bit, and by another for the same value at another scale."""
    kind = column.type
    if 0 <= kind.scale <= _EXACT_POWER:
        import pyarrow.compute as pc

        whole = (pa.decimal128 if kind.bit_width == 128 else pa.decimal256)(kind.precision)
        try:
            # Both numbers are exact, or the cast fails; so the division rounds just once.
            digits = column.view(whole).cast(pa.int64()).cast(pa.float64())
            return pc.divide(digits, float(10**kind.scale))
        except pa.ArrowInvalid:
            pass
    return column.cast(pa.large_string()).cast(pa.float64())


def time_counts(column: Any, unit: str, *, fractions: bool) -> Any:
    """The column as numbers of `unit`, or of its own without one.

    A coarser unit rounds down, as NumPy's `datetime64` does, unless `fractions` are wanted.
    """
    counts = column.view(pa.int64() if column.type.bit_width == 64 else pa.int32())
    if not unit or (own := UNIT_NANOSECONDS[unit_of(column.type)]) == UNIT_NANOSECONDS[unit]:
        return counts
    wanted, values, nulls = (
        UNIT_NANOSECONDS[unit],
        numbers(counts).astype(np.int64),
        null_mask(counts),
    )
    if nulls is not None:
        values[nulls] = 0
    if own > wanted:
        most = (2**63 - 1) // (own // wanted)
        if len(far := values[(values > most) | (values < -most)]):
            own_unit = unit_of(column.type).replace("D", "days")
            raise BadValue(
                f"holds {far[0]} {own_unit}, which 64 bits cannot count in {unit}",
                'ask for a coarser unit, as in Column(..., unit="s")',
            )
        result: Any = values * (own // wanted)
    else:
        whole, rest = np.divmod(values, wanted // own)
        result = whole + rest / (wanted // own) if fractions else whole
    kind = pa.type_for_alias(result.dtype.name)
    return pa.Array.from_buffers(kind, len(result), [validity(nulls), pa.py_buffer(result)])


class LaterCasts:
    """Casts the columns of a mix's later sources to the types that its first stage settled."""

    def __init__(self, casts: Sequence[Cast]) -> None:
        self._targets: dict[FieldPath, dict[Any, Any]] = {}
        for cast in casts:
            self._targets.setdefault(cast.path, {})[_type(cast.found)] = _type(cast.target)

    def __call__(self, columns: dict[FieldPath, Any], place: str) -> dict[FieldPath, Any]:
        columns = dict(columns)
        for path in self._targets.keys() & columns.keys():
            kind = plain_type(columns[path].type)
            if (target := self._targets[path].get(kind)) is None:
                continue
            try:
                columns[path] = _exactly(conform(columns[path], kind), target)
            except (pa.ArrowException, ValueError) as error:
                raise DataError(
                    f"{place}, column {quoted('.'.join(path))} is {printable(str(kind))}, and has "
                    f"a value that {printable(str(target))}, its type in the stream's first rows, "
                    f"would change ({printable(str(error))}); convert this source with "
                    "Source(..., prepare=...), or ask for a wider Column(..., dtype=...)",
                    code="lossy_cast",
                ) from None
        return columns


def _type(encoded: bytes) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(encoded)).field(0).type


def _exactly(column: Any, target: Any) -> Any:
    _check_exact(column, target)
    is_fixed = pa.types.is_fixed_size_list
    if is_fixed(target) and not is_fixed(decoded(column).type) and not is_blank(column):
        return decoded(column).cast(target)
    return conform(column, target)


def _check_exact(column: Any, target: Any) -> None:
    """Raise for the changes that Arrow's safe cast lets through: rounding, and a lost field."""
    column = decoded(column)
    if isinstance(target, pa.BaseExtensionType):
        target = target.storage_type
    kind = column.type
    if kind == target or is_blank(column):
        return
    if pa.types.is_null(target):
        raise ValueError("there it holds only nulls")
    if pa.types.is_struct(kind):
        for field in kind:
            place = target.get_field_index(field.name)
            if place >= 0:
                _check_exact(field_values(column, [field.name]), target.field(place).type)
            elif not is_blank(field_values(column, [field.name])):
                raise ValueError(f"there it has no field {quoted(field.name)}")
    elif pa.types.is_map(kind):
        entries = list_parts(column)[1]
        for place, below in enumerate((target.key_type, target.item_type) if len(entries) else ()):
            _check_exact(entries.field(place), below)
    elif is_list(kind):
        lengths, values = list_parts(column)
        if pa.types.is_fixed_size_list(target):
            nulls = null_mask(column)
            if ((lengths if nulls is None else lengths[~nulls]) != target.list_size).any():
                raise ValueError(f"a list does not have {target.list_size} items")
        _check_exact(values, target.value_type)
    elif pa.types.is_floating(kind) and pa.types.is_floating(target):
        values = numbers(column.drop_null())
        with np.errstate(all="ignore"):
            changed = (values.astype(f"f{target.byte_width}") != values) & ~np.isnan(values)
        if changed.any():
            raise ValueError(f"it would round {values[changed][0]}")
