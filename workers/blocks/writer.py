"""Decodes row ranges into blocks of the recipe's kind, with placeholders for corrupt rows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from shmloader.protocol.blocks import DocumentLayout, FittedLayout, RecordLayout, layout_of
from shmloader.protocol.recipe import Recipe, RowRange

from ..native.kernels import Bytes
from ..reading.ranges import Chunk, RangeReader, where
from ..storage.handle import Corruption
from .kind import BlockBuffer, BlockKind
from .packed import Documents, Fitted
from .records import Records
from .series import SeriesWriter

_COPIES_BYTES = 4 << 20
#: A block for shared memory that is only measured is followed this far.
MEASURED_BYTES = 1 << 32
_KINDS: dict[type, Callable[[Recipe, Any], BlockKind]] = {
    RecordLayout: Records,
    DocumentLayout: Documents,
    FittedLayout: Fitted,
}


def kind_of(recipe: Recipe) -> BlockKind:
    layout = layout_of(recipe)
    return _KINDS[type(layout)](recipe, layout)


class Decoded(NamedTuple):
    """`content` is None if the block fits neither its memory nor a little private memory."""

    size: int
    content: Bytes | None
    is_masked: bool


class BlockWriter:
    def __init__(self, recipe: Recipe) -> None:
        self._placeholder = recipe.placeholder
        self._kind = kind = kind_of(replace(recipe, series=None))
        self._series = SeriesWriter(recipe, self._write_rows) if recipe.series else None
        self.reader = RangeReader(recipe, kind.paths, kind.targets, kind.record_bytes)

    def write(self, row_range: RowRange, memory: Bytes, most_bytes: int) -> Decoded:
        """The block is at the start of `memory` if it fits there. See `BlockBuffer`."""
        if self._series is None:
            return self._write_rows(row_range, memory, most_bytes)
        content, is_masked = self._series.write(row_range, memory)
        return Decoded(len(content), content, is_masked)

    def _write_rows(self, row_range: RowRange, memory: Bytes, most_bytes: int) -> Decoded:
        buffer, is_masked = BlockBuffer(memory, most_bytes), False
        try:
            size = self._kind.write(
                row_range, self.reader.chunks(row_range, memory), buffer, real=True
            )
        except Corruption as error:
            if self._placeholder in (None, row_range):
                raise Corruption(
                    f'{error}. Replace the file, or pass over its bad rows with on_error="mask".'
                ) from None
            buffer, is_masked = BlockBuffer(memory, most_bytes), True
            size = self._kind.write(row_range, self._copies(row_range.rows), buffer, real=False)
        return Decoded(size, buffer.memory[:size] if buffer.is_whole else None, is_masked)

    def check(self, row_range: RowRange) -> int:
        """Decode a range, and keep only its size."""
        buffer = BlockBuffer(np.empty(0, np.uint8), MEASURED_BYTES)
        return self._kind.write(row_range, self.reader.chunks(row_range), buffer, real=True)

    def close(self) -> None:
        self.reader.close()
        if self._series is not None:
            self._series.close()

    def _copies(self, rows: int) -> Iterator[Chunk]:
        assert self._placeholder is not None
        zero = np.zeros(1, np.int64)
        first, *_ = [chunk.take(zero) for chunk in self.reader.chunks(self._placeholder)]
        row_bytes = self._kind.record_bytes + sum(each.nbytes for each in first.columns.values())
        step = 1 + _COPIES_BYTES // (8 + row_bytes)
        for start in range(0, rows, step):
            yield first.take(np.zeros(min(step, rows - start), np.int64))


def masking_warning(row_range: RowRange) -> str:
    if row_range.cut is not None:
        return f"Masking the examples that have corrupt rows, of those in {where(row_range)}."
    return f"Masking the rows of {where(row_range)}, which is corrupt."
