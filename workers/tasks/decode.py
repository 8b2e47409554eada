"""The decode task: ranges of row groups into blocks of the arena, already in output layout."""

from collections.abc import Sequence

import msgspec
import numpy as np

from shmloader.protocol import messages
from shmloader.protocol.batches import WindowRows
from shmloader.protocol.blocks import WORD_BYTES
from shmloader.protocol.recipe import Recipe, RowRange

from ..blocks.access import write_permutation
from ..blocks.stored import BlockCache
from ..blocks.writer import MEASURED_BYTES, BlockWriter, Decoded, masking_warning
from ..native.kernels import Bytes

_row_range = msgspec.msgpack.Decoder(RowRange)
_window = msgspec.msgpack.Decoder(WindowRows)
#: Blocks that outgrew their extents are kept up to this size in all.
_KEPT_BYTES = 64 << 20


class Decoder:
    """No block can be granted more than `most_bytes`."""

    def __init__(self, recipe: Recipe, most_bytes: int) -> None:
        self._writer = BlockWriter(recipe)
        self._cache = None if recipe.store is None else BlockCache(recipe, self._writer)
        self._most_bytes = min(most_bytes, MEASURED_BYTES)
        # Blocks of the last task that outgrew their extents, until they are asked for again.
        self._oversized: dict[bytes, Decoded] = {}

    def begin(self, allocations: Sequence[messages.Allocation]) -> None:
        payloads = [
            allocation.payload for allocation in allocations if not allocation.is_permutation
        ]
        self._oversized = {p: kept for p, kept in self._oversized.items() if p in payloads}
        if len(payloads) > 1:
            ranges = [_row_range.decode(p) for p in payloads if p not in self._oversized]
            if self._cache is None:
                self._writer.reader.prepare(ranges)
            else:
                self._cache.make_early(ranges)

    def decode(self, allocation: messages.Allocation, block: Bytes) -> messages.BlockResult:
        if allocation.is_permutation:
            write_permutation(window := _window.decode(allocation.payload), block)
            return messages.BlockResult(WORD_BYTES * window.count)
        row_range = _row_range.decode(allocation.payload)
        if self._cache is not None:
            decoded = self._cache.load(row_range, block)
        elif allocation.payload in self._oversized:
            decoded = self._oversized.pop(allocation.payload)
        else:
            decoded = self._writer.write(row_range, block, self._most_bytes)
        if allocation.is_last:
            self._writer.reader.stop_after(row_range)
        size, content, is_masked = decoded
        if size <= len(block):
            assert content is not None
            if not np.may_share_memory(content, block):
                block[:size] = content
        elif (
            content is not None
            and size + sum(d.size for d in self._oversized.values()) <= _KEPT_BYTES
        ):
            self._oversized[allocation.payload] = decoded
        return messages.BlockResult(size, warning=masking_warning(row_range) if is_masked else "")

    def close(self) -> None:
        self._writer.close()
