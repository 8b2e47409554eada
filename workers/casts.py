"""Casts that never change a value silently."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmloader.dtypes import is_float
from shmloader.spec import Number


class BadValue(Exception):
    """A value cannot be delivered as asked. The message goes after the place where it was found."""


class NullValue(BadValue):
    """A null, where the dtype has no NaN and there is no fill."""


class WrongLength(BadValue):
    """A list that does not have the output's shape."""


def cast(values: NDArray[Any], dtype: np.dtype[Any], *, lossy: bool = False) -> NDArray[Any]:
    """`values` as `dtype`. Floats may round to floats; with `lossy`, anything may."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        changed = None if lossy or not values.size else _changed(values, result)
    if changed is not None and changed.any():
        value = values[changed].flat[0]
        advice = "ask for a float dtype with Column(..., dtype=...), or keep it with host=True"
        if dtype.itemsize == 4 and values.dtype.itemsize == 8:
            advice += " (JAX has 64-bit types only with jax_enable_x64)"
        raise BadValue(f"holds {value}, which {dtype.name} would change; {advice}")
    return result


def constant(name: str, value: Number, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A fill or pad value as `dtype`."""
    try:
        return cast(np.array([value]), dtype, lossy=is_float(dtype)).reshape(())
    except BadValue:
        raise BadValue(
            f"is {dtype.name}, which cannot hold {name}={value}; choose another {name} or dtype"
        ) from None


def _changed(values: NDArray[Any], result: NDArray[Any]) -> NDArray[np.bool_] | None:
    source, target = values.dtype, result.dtype
    changed: NDArray[np.bool_]
    if source.kind == "b":
        return None
    if source.kind not in "iu" and target.kind not in "biu":
        if target.itemsize >= source.itemsize or not np.isinf(result).any():
            return None
        changed = np.isinf(result) & np.isfinite(values)
    elif source.kind not in "iu":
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
