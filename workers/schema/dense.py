"""From an Arrow column to a NumPy array of the output's shape and dtype.

A reader may do this itself for a `Target`, and write the values straight into their records. It is
never bound to: where a value or a null does not fit, it gives the column as the file has it, and
`dense_values` decides what that means.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from shmloader.dtypes import dtype_of, is_float
from shmloader.names import Number
from shmloader.order.indices import Integers, ramps
from shmloader.protocol.recipe import Dense

from ..native import kernels
from ..native.kernels import Bytes
from .arrays import (
    NUMPY,
    conform,
    decoded,
    from_numpy,
    is_blank,
    is_list,
    list_parts,
    null_mask,
    numbers,
    plain_type,
    validity,
)
from .casts import (
    BadValue,
    NullValue,
    WrongLength,
    cast,
    constant,
    decimals_as_numbers,
    has_nan,
    time_counts,
)

Mask = NDArray[np.bool_] | None


def dense_values(column: Any, output: Dense) -> tuple[NDArray[Any], Integers | None]:
    """One source column's rows, and with `length` how many values each kept.

    The result may be a view of the column. For a stack, `output` is one of its `parts()`.
    """
    if output.column.max_length is None:
        return _final(_unpacked(column, output), output.source_shape, output), None
    content, kept = list_values(column, output)
    padded = np.empty((len(column), *output.source_shape), dtype_of(output.dtype))
    place_lists(content, kept, output, padded)
    return padded, kept


def list_values(column: Any, output: Dense) -> tuple[Bytes, Integers]:
    """The bytes of the values that all lists keep, joined, and how many each keeps."""
    lengths, items = list_parts(_unwrapped(_unpacked(column, output)))
    most = output.column.max_length
    kept = lengths if most is None else np.minimum(lengths, most)
    if (kept < lengths).any():
        starts = np.cumsum(lengths) - (kept if output.column.keep == "last" else lengths)
        items = conform(items, plain_type(items.type)).take(from_numpy(ramps(starts, kept)))
    values = np.ascontiguousarray(_final(items, output.source_shape[1:], output))
    return values.reshape(-1).view(np.uint8), kept


def place_lists(content: Bytes, lengths: Integers, output: Dense, padded: NDArray[Any]) -> None:
    """Write what `list_values` gave into the rows of `padded`, and pad the rest of each."""
    rows, length, *inner = padded.shape
    item_bytes = math.prod(inner) * padded.itemsize
    starts = np.arange(rows) * length + (
        length - lengths if output.column.pad_side == "left" else 0
    )
    padded[...] = constant("pad", output.column.pad, padded.dtype)
    out = padded.reshape(-1).view(np.uint8)
    kernels.place_runs(content, starts * item_bytes, lengths * item_bytes, out)


def _unpacked(column: Any, output: Dense) -> Any:
    return _as_lists(decoded(column), dtype_of(output.raw)) if output.raw else column


def _final(column: Any, shape: tuple[int, ...], output: Dense) -> NDArray[Any]:
    dtype = dtype_of(output.dtype)
    first = dtype_of(output.via) if output.via else dtype
    lossy = is_float(first) if output.via else output.is_lossy
    fill, unit = output.column.fill, output.column.unit or ""
    values = filled(column, shape, first, fill, lossy=lossy, raw=output.raw, unit=unit)
    return cast(values, dtype, lossy=output.is_lossy) if output.via else values


def filled(
    column: Any,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    fill: Number | None,
    *,
    lossy: bool = False,
    raw: str = "",
    unit: str = "",
) -> NDArray[Any]:
    values, nulls = _values_and_nulls(
        column, shape, lambda leaf: _as_numbers(leaf, dtype, unit, lossy)
    )
    if raw == "bool":
        values = values != 0  # A view would make booleans that are neither 0 nor 1.
    elif raw and values.dtype.itemsize == dtype_of(raw).itemsize:
        values = values.view(dtype_of(raw))
    if nulls is None:
        return cast(values, dtype, lossy=lossy)
    if fill is None and not has_nan(dtype):
        raise NullValue(
            f"has a null, which {dtype.name} cannot hold",
            'give Spec(fill=...), or a Column with fill=..., dtype="float32" or host=True',
        )
    # Every dtype can hold a one, and not every one a zero.
    result = cast(np.where(nulls, np.ones((), values.dtype), values), dtype, lossy=lossy)
    result[nulls] = constant("fill", math.nan if fill is None else fill, dtype)
    return result


def _values_and_nulls(
    column: Any, shape: tuple[int, ...], convert: Callable[[Any], Any]
) -> tuple[NDArray[Any], Mask]:
    """The values as `[rows, *shape]`, and where they are null, if anywhere.

    `convert` makes numbers of the values that are none.
    """
    kind, rows = column.type, len(column)
    if kind.id in NUMPY and not shape:
        return numbers(column), null_mask(column)
    if isinstance(kind, pa.FixedShapeTensorType) and not is_blank(column):
        values, nulls = _values_and_nulls(column.storage, (math.prod(shape),), convert)
        axes = (0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape))))

        def arrange(flat: NDArray[Any]) -> NDArray[Any]:
            return flat.reshape(rows, *kind.shape).transpose(axes).reshape(rows, *shape)

        return arrange(values), None if nulls is None else arrange(nulls)
    column = decoded(column)
    if is_blank(column):
        return np.zeros((rows, *shape), np.uint8), np.ones((rows, *shape), bool) if rows else None
    if not is_list(column.type):
        return _values_and_nulls(convert(column), (), convert)
    absent = null_mask(column)
    lengths, items = list_parts(column)
    if len(wrong := lengths[(lengths != shape[0]) & (True if absent is None else ~absent)]):
        raise WrongLength(
            f"has a row of length {wrong[0]} where {shape[0]} is expected",
            "correct its shape if you gave one, pad or cut it with Column(..., length=...), "
            "or keep it with host=True",
        )
    values, nulls = _values_and_nulls(items, shape[1:], convert)
    values = values.reshape(-1, *shape)
    if absent is None:
        return values, None if nulls is None else nulls.reshape(values.shape)
    spread, mask = np.zeros((rows, *shape), values.dtype), np.ones((rows, *shape), bool)
    spread[~absent] = values
    mask[~absent] = False if nulls is None else nulls.reshape(values.shape)
    return spread, mask


def _unwrapped(column: Any) -> Any:
    if isinstance(column.type, pa.FixedShapeTensorType):
        return column.storage
    return decoded(column)


def _as_numbers(column: Any, dtype: np.dtype[Any], unit: str, lossy: bool) -> Any:
    """Decimals as numbers that suit `dtype`, and dates and times as counts of `unit`."""
    if column.type.id in NUMPY:
        return column
    if pa.types.is_decimal(column.type):
        return decimals_as_numbers(column, dtype)
    return time_counts(column, unit, fractions=lossy)


def _as_lists(column: Any, dtype: np.dtype[Any]) -> Any:
    """Bytes as lists of unsigned integers of the dtype's width."""
    if is_blank(column):
        return column
    column = column.cast(pa.large_binary())
    _, offset_buffer, data = column.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(column) + 1, 8 * column.offset)
    absent, sizes = null_mask(column), np.diff(offsets)
    content = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    if absent is not None and sizes[absent].any():
        content, sizes = content[np.repeat(~absent, sizes)], np.where(absent, 0, sizes)
    if len(odd := sizes[sizes % dtype.itemsize != 0]):
        raise BadValue(f"has a value of {odd[0]} bytes, which is no whole number of {dtype.name}")
    items = from_numpy(content.view(f"u{dtype.itemsize}"))
    ends = pa.py_buffer(np.concatenate([[0], np.cumsum(sizes // dtype.itemsize)]))
    kind = pa.large_list(items.type)
    return pa.Array.from_buffers(kind, len(column), [validity(absent), ends], children=[items])


class Target:
    """A column's place in a record: one value, or a list of `length`.

    Attributes:
        worked_out: For a format to keep what it needs to serve this, by schema and column.
    """

    def __init__(self, name: str, output: Dense, offset: int) -> None:
        self.name, self.offset, self.dtype = name, offset, dtype_of(output.dtype)
        self.length = output.source_shape[0] if output.source_shape else None
        self.is_plain_cast = not (output.via or output.column.unit)
        self.worked_out: dict[tuple[bytes, str], Any] = {}
        #: Single values, from an Arrow array. It keeps no reference to this target.
        self.convert = functools.partial(_converted, replace(output, source_shape=()))

    @staticmethod
    def suits(output: Dense) -> bool:
        shape = output.source_shape
        return not output.raw and not output.column.is_list and len(shape) <= 1 and all(shape)

    def fill(self, kind: Any) -> bytes:
        """What a null of this type becomes; empty if it cannot be delivered."""
        with contextlib.suppress(BadValue):
            return self.convert(pa.nulls(1, kind)).tobytes()
        return b""


class TextTarget(NamedTuple):
    """A column of text or bytes that is only copied into a block.

    A reader may give it as views of bytes (see `is_spans`), wherever those lie in its own memory.
    """

    name: str
    is_text: bool


class LengthTarget(NamedTuple):
    """A column of lists that is only counted. A reader may give their lengths in its place."""

    name: str


#: By the name of the column in the file.
Targets = Mapping[str, Target | TextTarget | LengthTarget]


class Placer(Protocol):
    """Writes a row group's rows of the columns that have these `targets`, in order."""

    targets: Collection[Target]

    def place(self, records: NDArray[Any]) -> bool:
        """Write the next rows into `[row, byte]`, whose other bytes may be overwritten too.

        If it returns False, these rows and all later ones must be read as arrays.
        """


def _converted(output: Dense, values: Any) -> NDArray[Any]:
    return dense_values(values, output)[0]
