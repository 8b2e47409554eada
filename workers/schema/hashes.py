"""Each value of a column as 64 bits, which are equal for equal values whatever their type.

Splits hash these, so they are a stored format. 3, 3.0 and "3" are all the integer 3: a column may
widen, and a partition's numbers become text, when files are added.
"""

import decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.jsontype import JSON
from shmloader.order.indices import Words
from shmloader.order.splits import value_word

from .arrays import NUMPY, decoded, null_mask, numbers

_NULL = value_word(None)
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def words_of(column: Any) -> Words:
    if column.type == JSON:
        return np.array(list(map(_of_json, column.to_pylist())), np.uint64)
    column = decoded(column)
    kind = column.type
    if pa.types.is_null(kind):
        words = np.zeros(len(column), np.uint64)
    elif pa.types.is_floating(kind):
        words = _of_floats(numbers(column).astype(np.float64))
    elif kind.id in NUMPY:
        words = numbers(column).astype(np.uint64)
    elif pa.types.is_temporal(kind):
        counts = numbers(column.view(pa.int64() if kind.bit_width == 64 else pa.int32()))
        words = counts.astype(np.uint64) * np.uint64(_unit_nanoseconds(kind))
    else:
        words = _of_distinct(column)
    if (nulls := null_mask(column)) is not None:
        words[nulls] = _NULL
    return words


def has_words(kind: Any) -> bool:
    return not pa.types.is_nested(kind) and not pa.types.is_interval(kind) and not kind.num_fields


def _of_json(value: Any) -> int:
    """As in a column of the value's own type, which it was in until another type joined it."""
    if isinstance(value, float):
        return int(_of_floats(np.array([value]))[0])
    return value_word(repr(value) if isinstance(value, list | dict) else value)


def _of_floats(values: NDArray[np.float64]) -> Words:
    words = np.where(np.isnan(values), np.nan, values).view(np.uint64)
    whole = (np.floor(values) == values) & (values >= -(2.0**63)) & (values < 2.0**64)
    words[whole & (values < 0)] = values[whole & (values < 0)].astype(np.int64).view(np.uint64)
    words[whole & (values >= 0)] = values[whole & (values >= 0)].astype(np.uint64)
    return words


def _unit_nanoseconds(kind: Any) -> int:
    if pa.types.is_date(kind):
        return 86_400 * 10**9 if pa.types.is_date32(kind) else 10**6
    return _NANOSECONDS[kind.unit]


def _of_distinct(column: Any) -> Words:
    """Text, bytes and decimals."""
    is_decimal = pa.types.is_decimal(column.type)
    encoded = (column if is_decimal else column.cast(pa.large_binary())).dictionary_encode()
    values = map(_of_decimal if is_decimal else value_word, encoded.dictionary.to_pylist())
    places = numbers(encoded.indices)
    # Under a null lies any place, so there is always an entry to take.
    return np.array([*values, 0], np.uint64).take(places, mode="clip")


def _of_decimal(value: decimal.Decimal) -> int:
    if value == int(value):
        return int(value) % 2**64
    return int(np.float64(value).view(np.uint64))
