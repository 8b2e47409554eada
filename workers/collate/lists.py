"""Lists that are padded or joined batch by batch.

Blocks keep each list as the bytes of its final values, already cut, filled and cast. So one Arrow
type serves every dtype and inner shape, and a batch is made by copying runs of bytes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.order.indices import Integers, starts_of
from shmloader.protocol.recipe import Dense, Outputs, Padded, Ragged
from shmloader.text import quoted

from ..native.kernels import Bytes
from ..schema.casts import constant
from ..schema.dense import list_values, place_lists
from .collator import BadRows, BatchContext, Origins

BLOCK_TYPE = pa.large_binary()
_MOST_OFFSET = 2**31 - 1


class PaddedLists:
    def __init__(self, name: str, form: Padded) -> None:
        self._name, self._form = name, form

    def for_block(self, column: Any, origins: Origins) -> tuple[Any, Integers | None]:
        return _as_bytes(column, self._form.items)

    def outputs(self, column: Any, setting: BatchContext) -> Outputs:
        form, name = self._form, self._name
        length = setting.bucket_length if form.to_bucket else setting.longest(f"{name}_length")
        return form.outputs(name, len(column), length)

    def write(
        self,
        column: Any,
        setting: BatchContext,
        out: Mapping[str, NDArray[Any]],
        mask: NDArray[np.bool_] | None,
    ) -> None:
        content, lengths = _parts(column, self._form.items)
        padded = out[self._name]
        if len(over := np.flatnonzero(lengths > padded.shape[1])):
            raise BadRows(
                f"{quoted(self._name)} has a list of {lengths[over[0]]:,} values in a batch that "
                f"is padded to {padded.shape[1]:,}; cut it with Column(..., length=...)",
                over,
            )
        place_lists(content, lengths, self._form.items, padded)


class RaggedLists:
    def __init__(self, name: str, form: Ragged) -> None:
        self._name, self._form = name, form

    def for_block(self, column: Any, origins: Origins) -> tuple[Any, Integers | None]:
        return _as_bytes(column, self._form.items)[0], None

    def outputs(self, column: Any, setting: BatchContext) -> Outputs:
        count = int(_parts(column, self._form.items)[1].sum())
        return self._form.outputs(self._name, len(column), min(count, _MOST_OFFSET))

    def write(
        self,
        column: Any,
        setting: BatchContext,
        out: Mapping[str, NDArray[Any]],
        mask: NDArray[np.bool_] | None,
    ) -> None:
        items, values = self._form.items, out[self._name]
        content, lengths = _parts(column, items)
        if mask is not None and lengths.sum() > len(values):
            # Masked rows are copies that the loader chose, so they must not be what overflows.
            content, lengths = content[np.repeat(mask, lengths * items.row_bytes)], lengths * mask
        offsets = starts_of(lengths)
        if (count := int(offsets[-1])) > len(values):
            remedy = f"raise ragged={len(values)}" if self._form.capacity else "lower batch_size"
            raise BadRows(
                f"{quoted(self._name)} has {count:,} values at epoch {setting.epoch}, step "
                f"{setting.step}, but room for {len(values):,}; {remedy}, or cut each list with "
                f"length=... The longest list has {lengths.max():,}.",
                np.array([lengths.argmax()]),
            )
        out[f"{self._name}_offsets"][:] = offsets
        values.reshape(-1).view(np.uint8)[: len(content)] = content
        if count < len(values):
            values[count:] = constant("pad", items.pad, values.dtype)


def _as_bytes(column: Any, items: Dense) -> tuple[Any, Integers]:
    content, lengths = list_values(column, items)
    buffers = [None, pa.py_buffer(starts_of(lengths) * items.row_bytes), pa.py_buffer(content)]
    return pa.Array.from_buffers(BLOCK_TYPE, len(lengths), buffers), lengths


def _parts(column: Any, items: Dense) -> tuple[Bytes, Integers]:
    """A view of the bytes of all lists, and the length of each."""
    _, offset_buffer, data = column.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(column) + 1, 8 * column.offset)
    content = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return content, np.diff(offsets) // items.row_bytes
