"""Packing: the columns of a `Pack`, and the documents in them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmloader.dtypes import dtype_of, is_float
from shmloader.errors import DataError
from shmloader.order.indices import Integers
from shmloader.protocol.recipe import RowRange, TokenColumn, Tokens
from shmloader.text import quoted

from ..blocks.kind import naming_column
from ..reading.ranges import Chunk
from ..schema.arrays import decoded, list_parts, null_mask
from ..schema.casts import constant
from ..schema.dense import filled
from ..storage.handle import name_of


class BadDocument(Exception):
    """Says which row of a file cannot be packed, and why. `naming` adds the file."""


class Lengths(NamedTuple):
    """Each document's own tokens and its eos tokens (a null has none), and each column's values."""

    own: Integers
    ends: Integers
    values: list[Any]

    @property
    def sizes(self) -> Integers:
        return self.own + self.ends


@contextmanager
def naming(row_range: RowRange) -> Iterator[None]:
    try:
        yield
    except BadDocument as error:
        made = " of those made from it" * bool(row_range.file.entry)
        row, cause = error.args
        raise DataError(f"{name_of(row_range.file)}, row {row}{made}, {cause}") from None


def lengths_of(chunk: Chunk, tokens: Tokens) -> Lengths:
    counts, values = [], []
    for column in tokens.columns:
        lists = decoded(chunk.columns[column.source])
        lengths, flat = list_parts(lists)
        absent = null_mask(lists)
        counts.append(lengths if absent is None else np.where(absent, -1, lengths))
        values.append(flat)
        if len(rows := np.flatnonzero(counts[-1] != counts[0])):
            raise BadDocument(
                chunk.numbers[rows[0]],
                f"has {_amount(counts[0][rows[0]], tokens.columns[0])} but "
                f"{_amount(counts[-1][rows[0]], column)}, so they cannot be packed in step; make "
                "them equally long with prepare, or leave the row out with a filter",
            )
    ends = (counts[0] >= 0) & (tokens.columns[0].eos is not None)
    found = Lengths(np.maximum(counts[0], 0), ends.astype(np.int64), values)
    fitting = tokens.fitting
    is_strict = fitting is not None and fitting.overlong == "raise"
    if fitting and is_strict and len(rows := np.flatnonzero(found.sizes > fitting.length)):
        raise BadDocument(
            chunk.numbers[rows[0]],
            f"has {_amount(found.sizes[rows[0]], tokens.columns[0])}"
            f"{' with its eos' * int(ends[rows[0]])}, and a packed row holds {fitting.length}; "
            'give Pack a larger length, or overlong="truncate", "drop" or "split"',
        )
    return found


def token_values(row_range: RowRange, column: TokenColumn, values: Any) -> NDArray[Any]:
    """As the column's dtype. It may be a view of the chunk."""
    dtype = dtype_of(column.dtype)
    with naming_column(row_range, column.source):
        return np.ascontiguousarray(filled(values, (), dtype, column.fill, lossy=is_float(dtype)))


def eos_of(column: TokenColumn) -> NDArray[Any]:
    return constant("eos", column.pad if column.eos is None else column.eos, dtype_of(column.dtype))


def _amount(count: int, column: TokenColumn) -> str:
    return f"{'a null' if count < 0 else f'{count} tokens'} in {quoted('.'.join(column.source))}"
