"""The kinds of block, as a client sees them: how large one is, and which outputs it gives.

`workers/blocks/` has each kind's other half, which writes and reads it.
"""

import itertools
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from shmloader.dtypes import dtype_of
from shmloader.names import MASK
from shmloader.order.indices import Integers

from .recipe import FieldPath, Outputs, Recipe

ALIGNMENT = 64
WORD_BYTES = 8
#: A block of documents notes which one holds each token whose number is a multiple of this.
GUIDE_TOKENS = 256
#: What a host value takes in a block beyond its estimate: a length, and flags for nulls.
_FRAMING_BYTES = 10
#: Guesses, for the columns that come along with packed ones. A block that takes more gets it.
_SEGMENT_VALUE_BYTES = 128
_FITTED_SEGMENTS = 16

#: A number, or an array of them.
_N = TypeVar("_N", bound=Any)


class BlockLayout(Protocol):
    """Attributes:
    variable: The columns whose size must be estimated from the files' metadata.
    has_own_items: Whether the order counts something other than rows. Then every range is
        counted before the first batch, and a corrupt row has no placeholder.
    """

    variable: list[FieldPath]
    has_own_items: bool

    def block_bytes(self, rows: Integers, items: Integers, variable_bytes: Integers) -> Integers:
        """The size of each of some blocks."""

    def outputs(self, rows: int, row_items: int) -> Outputs:
        """The dense outputs of a batch of so many rows."""


class RecordLayout:
    """One record of dense values for each row, then each row's variable-length data.

    `offsets` says where each output lies in a record. Wide types come first, to stay aligned. With
    host columns, a record starts with the int64 offset of the row's variable-length data. With a
    grouping, the n-th record says at `sorted_offset` which row is the n-th when sorted by group.
    """

    has_own_items = False

    def __init__(self, recipe: Recipe) -> None:
        self.variable = [path for output in recipe.host for path in output.sources]
        self._dense = dense = recipe.dense
        itemsizes = {output.name: dtype_of(output.dtype).itemsize for output in dense}
        self.offsets: dict[str, int] = {}
        size = WORD_BYTES if self.variable else 0
        self.sorted_offset = None if recipe.grouping is None else size
        size += WORD_BYTES * (recipe.grouping is not None)
        for output in sorted(dense, key=lambda output: -itemsizes[output.name]):
            self.offsets[output.name] = size
            size += output.row_bytes
        widest = max(itemsizes.values(), default=1)
        self.record_bytes = -(-size // widest) * widest

    def variable_offset(self, rows: _N) -> _N:
        offset: _N = aligned(rows * self.record_bytes)
        return offset

    def block_bytes(self, rows: Integers, items: Integers, variable_bytes: Integers) -> Integers:
        framing = len(self.variable) * _FRAMING_BYTES * rows
        return np.maximum(self.variable_offset(rows) + variable_bytes + framing, 1)

    def outputs(self, rows: int, row_items: int) -> Outputs:
        return [(output.name, output.dtype, (rows, *output.shape)) for output in self._dense]


class SeriesLayout:
    """As int64: where the columns start, the count of rows, and each example's first row. Then each
    field of the rows' `records` as a column, and each row's variable-length data.

    `columns` has each output's offset and width in a record. Its column starts as many times that
    offset into the columns as there are rows.
    """

    has_own_items = False

    def __init__(self, recipe: Recipe) -> None:
        self.records, self.length = RecordLayout(recipe), recipe.example_rows
        self.variable, self.masks = self.records.variable, recipe.masks
        self.columns = {e.name: (self.records.offsets[e.name], e.row_bytes) for e in recipe.dense}

    def columns_offset(self, examples: _N) -> _N:
        return cast(_N, aligned(WORD_BYTES * (2 + examples)))

    def block_bytes(self, rows: Integers, items: Integers, variable_bytes: Integers) -> Integers:
        return self.columns_offset(items) + self.records.block_bytes(rows, items, variable_bytes)

    def outputs(self, rows: int, row_items: int) -> Outputs:
        """An example is masked as a whole."""
        return [
            (name, dtype, shape if self.masks and name == MASK else (rows, self.length, *shape[1:]))
            for name, dtype, shape in self.records.outputs(rows, row_items)
        ]


class PackLayout:
    """What the blocks of both kinds of packing share.

    If other columns come along, a block goes on after all that with an int64 offset for each
    of its rows, and then with the variable-length data that those point to.
    """

    has_own_items = True

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.tokens is not None
        self.tokens, self.columns = recipe.tokens, recipe.tokens.columns
        self.variable = [column.source for column in self.columns]
        self.dtypes = [dtype_of(column.dtype) for column in self.columns]
        self._others = len(recipe.host)

    def _others_bytes(self, rows: Integers, segments: int) -> Integers:
        return rows * self._others * (WORD_BYTES + segments * _SEGMENT_VALUE_BYTES)

    def _outputs(self, rows: int, length: int) -> Outputs:
        dtypes = (*(column.dtype for column in self.columns), "int32", "int32")
        return [(n, d, (rows, length)) for n, d in zip(self.tokens.names, dtypes, strict=True)]


class DocumentLayout(PackLayout):
    """Where each document starts and the last one ends, as int64 counts of tokens, and where the
    padding that ends one of them starts and stops; each column's tokens; and the *guide*: as int64,
    the document of every `GUIDE_TOKENS`-th token, and then the last one.
    """

    def column_offsets(self, documents: _N, tokens: _N) -> list[_N]:
        """Where each column starts, and then the guide."""
        sizes = [WORD_BYTES * (documents + 3), *(tokens * d.itemsize for d in self.dtypes)]
        return list(itertools.accumulate(map(aligned, sizes)))

    def block_bytes(self, rows: Integers, items: Integers, variable_bytes: Integers) -> Integers:
        return self.tokens_end(rows, items) + self._others_bytes(rows, 1)

    def tokens_end(self, documents: _N, tokens: _N) -> _N:
        guide_bytes = WORD_BYTES * (-(-tokens // GUIDE_TOKENS) + 1)
        end: _N = self.guide_offset(documents, tokens) + guide_bytes
        return end

    def guide_offset(self, documents: _N, tokens: _N) -> _N:
        return self.column_offsets(documents, tokens)[-1]

    def outputs(self, rows: int, row_items: int) -> Outputs:
        return self._outputs(rows, row_items)


class FittedLayout(PackLayout):
    """Each column's packed rows, padded already; and each row's *marks*: a bit for each token,
    which is set where a segment ends. `row_bytes` is what a row takes of each of those.
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        assert recipe.fitting is not None
        self.fitting, length = recipe.fitting, recipe.fitting.length
        self.mark_bytes = -(-length // 8)
        self.row_bytes = [*(length * dtype.itemsize for dtype in self.dtypes), self.mark_bytes]

    def column_offsets(self, rows: _N) -> list[_N]:
        """Where each column starts, where the marks do, and where those end."""
        return list(itertools.accumulate(aligned(rows * size) for size in (0, *self.row_bytes)))

    def block_bytes(self, rows: Integers, items: Integers, variable_bytes: Integers) -> Integers:
        return self.column_offsets(rows)[-1] + self._others_bytes(rows, _FITTED_SEGMENTS)

    def outputs(self, rows: int, row_items: int) -> Outputs:
        return self._outputs(rows, self.fitting.length)


def layout_of(recipe: Recipe) -> BlockLayout:
    if recipe.tokens is None:
        return SeriesLayout(recipe) if recipe.series else RecordLayout(recipe)
    return FittedLayout(recipe) if recipe.fitting else DocumentLayout(recipe)


def aligned(size: _N) -> _N:
    rounded: _N = -(-size // ALIGNMENT) * ALIGNMENT
    return rounded
