"""The NumPy dtypes that a dense output may have, by name."""

from typing import Any

import numpy as np

from shmloader.errors import SpecError

_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


def dtype_of(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16 and the float8 family.

        return np.dtype(name)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def is_dense(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or (is_float(dtype) and dtype.itemsize <= 8)


def narrowed(name: str) -> str:
    """What JAX without x64 makes of a dtype."""
    return _NARROWED.get(name, name)


def dtype_name(value: Any) -> str:
    """The name of a dtype that a user gave as text, or as a NumPy, JAX or torch dtype."""
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    try:
        dtype = dtype_of(value) if isinstance(value, str) else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or not is_dense(dtype) or not dtype.isnative:
        raise SpecError(
            f'dtype must be a boolean, integer or float type such as "int32", "float32" or '
            f'"bfloat16", not {value!r}'
        )
    return dtype.name
