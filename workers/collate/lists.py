"""Lists that are padded or joined batch by batch.

Blocks keep each list as the bytes of its final values, already cut, filled and cast. So one Arrow
type serves every dtype and inner shape, and a batch is made by copying runs of bytes. Lists that
are padded to a fixed length have one shape, and are stacked like any other such rows.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from shmloader.order.indices import Integers, starts_of
from shmloader.protocol.recipe import (
    ROWS,
    VARIES,
    Array,
    Dense,
    Given,
    Host,
    Outputs,
    Recipe,
    Size,
)
from shmloader.spec import Column, Output
from shmloader.spec.columns import LONGEST
from shmloader.text import quoted

from ..native.kernels import Bytes
from ..schema.casts import constant
from ..schema.dense import list_values, place_lists
from .collator import BadRows, BatchContext, Collator, ResolveContext, Resolved, SourceRows
from .stack import dense_output

_MOST_OFFSET = 2**31 - 1


class _Lists(Collator):
    block_type = pa.large_binary()

    def __init__(self, output: Host, recipe: Recipe) -> None:
        super().__init__(output, recipe)
        assert self.collation.items is not None
        self._items = self.collation.items

    @staticmethod
    def _resolve_items(name: str, column: Column, context: ResolveContext) -> Dense:
        """As a dense output whose `shape` is that of one value of a list."""
        lists = dense_output(name, column, context)
        assert lists is not None
        return replace(lists, shape=lists.shape[1:])

    def _as_bytes(self, rows: SourceRows) -> tuple[Any, Integers]:
        content, lengths = list_values(rows.columns[self.sources[0]], self._items)
        offsets = starts_of(lengths) * self._items.row_bytes
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
        return pa.Array.from_buffers(self.block_type, len(lengths), buffers), lengths

    def _content_and_lengths(self, column: Any) -> tuple[Bytes, Integers]:
        _, offset_buffer, data = column.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(column) + 1, 8 * column.offset)
        content = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
        return content, np.diff(offsets) // self._items.row_bytes


class PaddedLists(_Lists):
    """Pads to the global batch's longest list, or to the length of the batch's bucket."""

    @classmethod
    def resolve(cls, name: str, value: Output, context: ResolveContext) -> Resolved | None:
        if not isinstance(value, Column):
            return None
        to_longest = value.length == LONGEST
        if not to_longest:
            if not _follows_bucket(value, context):
                return None
            value = dataclasses.replace(value, length=int(context.bucket_lengths[-1]))
        items = cls._resolve_items(name, value, context)
        shape = (ROWS, VARIES if to_longest else Size(per_bucket_length=1), *items.shape)
        return cls.collated(
            Given.of(name, value),
            value.names,
            items.sources,
            [Array(name, items.dtype, shape)],
            [Dense.lengths_of(name)],
            items=items,
            needs_global_batch=to_longest,
        )

    def for_block(self, rows: SourceRows) -> tuple[Any, Mapping[str, NDArray[Any]]]:
        column, lengths = self._as_bytes(rows)
        return column, {f"{self.name}_length": lengths.astype(np.int32)}

    def outputs(self, column: Any, batch: BatchContext) -> Outputs:
        if not self.collation.needs_global_batch:
            return super().outputs(column, batch)
        return self.collation.outputs(len(column), varying=batch.longest(f"{self.name}_length"))

    def write(
        self,
        column: Any,
        batch: BatchContext,
        out: Mapping[str, NDArray[Any]],
        mask: NDArray[np.bool_] | None,
    ) -> None:
        content, lengths = self._content_and_lengths(column)
        padded = out[self.name]
        if len(over := np.flatnonzero(lengths > padded.shape[1])):
            raise BadRows(
                f"{quoted(self.name)} has a list of {lengths[over[0]]:,} values in a batch that "
                f"is padded to {padded.shape[1]:,}; cut it with Column(..., length=...)",
                over,
            )
        place_lists(content, lengths, self._items, padded)


def _follows_bucket(column: Column, context: ResolveContext) -> bool:
    """Each output of a bucketed list does, unless it has a shape of its own."""
    is_shaped = column.host or column.is_stack or column.ragged or column.length or column.shape
    return not is_shaped and context.catalog.path_of(column.names[0]) in context.bucketed


class RaggedLists(_Lists):
    """Joins the lists into flat values, and gives the offset of each row in those."""

    @classmethod
    def resolve(cls, name: str, value: Output, context: ResolveContext) -> Resolved | None:
        if not isinstance(value, Column) or not value.ragged:
            return None
        items = cls._resolve_items(name, value, context)
        count = VARIES if value.ragged is True else value.ragged
        arrays = [
            Array(name, items.dtype, (count, *items.shape), "ragged"),
            Array(f"{name}_offsets", "int32", (Size(1, per_row=1),), "ragged"),
        ]
        return cls.collated(Given.of(name, value), value.names, items.sources, arrays, items=items)

    def for_block(self, rows: SourceRows) -> tuple[Any, Mapping[str, NDArray[Any]]]:
        return self._as_bytes(rows)[0], {}

    def outputs(self, column: Any, batch: BatchContext) -> Outputs:
        count = int(self._content_and_lengths(column)[1].sum())
        return self.collation.outputs(len(column), varying=min(count, _MOST_OFFSET))

    def write(
        self,
        column: Any,
        batch: BatchContext,
        out: Mapping[str, NDArray[Any]],
        mask: NDArray[np.bool_] | None,
    ) -> None:
        items, values = self._items, out[self.name]
        content, lengths = self._content_and_lengths(column)
        if mask is not None and lengths.sum() > len(values):
            # Masked rows are copies that the loader chose, so they must not be what overflows.
            content, lengths = content[np.repeat(mask, lengths * items.row_bytes)], lengths * mask
        offsets = starts_of(lengths)
        if (count := int(offsets[-1])) > len(values):
            is_open = items.column.ragged is True
            remedy = "lower batch_size" if is_open else f"raise ragged={len(values)}"
            raise BadRows(
                f"{quoted(self.name)} has {count:,} values at epoch {batch.epoch}, step "
                f"{batch.step}, but room for {len(values):,}; {remedy}, or cut each list with "
                f"length=... The longest list has {lengths.max():,}.",
                np.array([lengths.argmax()]),
            )
        out[f"{self.name}_offsets"][:] = offsets
        values.reshape(-1).view(np.uint8)[: len(content)] = content
        if count < len(values):
            values[count:] = constant("pad", items.column.pad, values.dtype)
