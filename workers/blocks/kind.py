"""What a kind of block must do, and what all kinds share."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from shmloader.order.indices import Integers, starts_of
from shmloader.protocol.batches import BatchLayout
from shmloader.protocol.recipe import FieldPath, RowRange

from ..formats.shard import Shard
from ..native.kernels import Bytes
from ..reading.ranges import Chunk
from ..schema.casts import BadValue
from ..schema.dense import Target, TextTarget
from .access import OFFSET_MASK, Blocks, Reader
from .sampling import RowRequest, WindowView
from .variable import VariableData

_PRIVATE_BYTES = 32 << 20

_T = TypeVar("_T")


class Rows(Protocol):
    """The rows of a run, located in their blocks and ready to be copied out."""

    def write(self, batches: slice, layout: BatchLayout, out: Bytes) -> None:
        """Write the dense outputs of these batches, each in `layout`, back to back."""

    def host(self, direct: Collection[str]) -> list[Any]:
        """The host columns of all its batches: arrays, or `Texts` for those that are `direct`."""

    def origins(self, batch: int) -> Integers:
        """The codes of the rows that a batch comes from. See `Written.failed_rows`."""


class BlockBuffer:
    """Where a block is written: at first `memory`, and private memory if the block outgrows that.

    Metadata does not bound decoded sizes. So a block that would need much private memory is only
    measured, and only until it is known to be over `most_bytes`. It is then not `is_whole`.
    """

    def __init__(self, memory: Bytes, most_bytes: int) -> None:
        self.memory, self.most_bytes = memory, most_bytes
        self.is_whole = True

    def require(self, size: int, keep: int = 0) -> Bytes:
        """Memory of at least `size` bytes, which starts with the first `keep` that were written."""
        if size > len(self.memory):
            larger = np.empty(max(size, 2 * keep), np.uint8)
            larger[:keep] = self.memory[:keep]
            self.memory = larger
        return self.memory

    def append(self, size: int, columns: Sequence[Any], rows: int) -> Integers:
        """Write variable-length data after `size` bytes. Gives each row's start, and the end."""
        data = VariableData(columns, rows)
        edges = size + starts_of(data.sizes)
        self.is_whole &= int(edges[-1]) <= max(len(self.memory), _PRIVATE_BYTES)
        if self.is_whole:
            data.write(edges[:-1], self.require(int(edges[-1]), keep=size))
        return edges


class BlockKind(Protocol):
    """`paths` are the columns that a block is made from.

    If it starts with a record for each row, `targets` are the columns that a reader may put there.
    """

    paths: list[FieldPath]
    targets: Sequence[Target | TextTarget] = ()
    record_bytes: int = 0

    def count(self, chunk: Chunk) -> int:
        """How many items of the order these rows give."""

    def count_by_footer(self, shard: Shard, group: int) -> int | None:
        """The items of a whole row group, if its metadata proves them and that saves reading."""

    def write(
        self, row_range: RowRange, chunks: Iterable[Chunk], buffer: BlockBuffer, *, real: bool
    ) -> int:
        """Write a block, and give its size. Rows that are not `real` are placeholders."""

    def locate(self, blocks: Blocks, views: list[WindowView], request: RowRequest) -> Rows: ...


def variable_data(blocks: Blocks, addresses: Integers) -> Reader:
    """Reads the variable-length data of some rows, whose offsets lie at these addresses."""
    return Reader(blocks, (addresses & ~OFFSET_MASK) + blocks.words(addresses)[:, 0])


def naming_the_row(convert: Callable[[Chunk], _T], chunk: Chunk) -> _T:
    """`convert(chunk)`. Casts see values and not rows, so a bad value's row is found by halving."""
    try:
        return convert(chunk)
    except BadValue as error:
        if (rows := len(chunk.numbers)) == 1:
            error.args = (f"{error}; see row {chunk.numbers[0]}",)
            raise
        for half in (slice(0, rows // 2), slice(rows // 2, rows)) if rows else ():
            columns = {path: column[half] for path, column in chunk.columns.items()}
            naming_the_row(convert, Chunk(chunk.numbers[half], columns))
        raise
