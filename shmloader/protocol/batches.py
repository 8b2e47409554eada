"""How blocks become batches: what a client asks a worker to assemble, and a batch's layout."""

import math
from collections.abc import Mapping, Sequence

from shmloader.dtypes import dtype_of
from shmloader.names import MASK
from shmloader.order.sampler import RowTable

from .blocks import aligned, layout_of
from .messages import Failure, Record
from .ranges import RangeTable
from .recipe import Outputs, Recipe, RowRange

#: A window with more rows has its permutation computed once; a smaller one, by each worker.
SHARED_PERMUTATION_ROWS = 1 << 14


class Code(Record, frozen=True):
    """A transform, with the trainer's environment, import path, folder and modules as they were.

    `modules` maps a module's name to its file and its text. Paths and `argv` are encoded as the
    OS's. `settings` are the values that the trainer's modules held. `submodules` are imported
    first, and `scripts` has the text of the files whose functions are in the pickle.
    """

    pickle: bytes
    path: list[bytes]
    folder: bytes
    modules: dict[str, tuple[bytes, bytes]]
    made_at_ns: int
    argv: tuple[bytes, ...]
    settings: bytes
    environment: dict[bytes, bytes]
    submodules: list[str]
    scripts: dict[bytes, bytes]


class Selection(Record, frozen=True):
    """Which rows of a global batch this rank gets.

    The rows that it reads from its lanes are joined, and `pick` (int64) chooses `rows` of them;
    empty means all. `real` (bool) is false for padding; empty means that none is. `places`
    (int64) are the rows' numbers in the global batch; empty means that they follow `first_row`.
    """

    rows: int
    first_row: int
    pick: bytes = b""
    real: bytes = b""
    places: bytes = b""


#: So many rows can a worker keep the places of, where it takes each from its file.
INDEXED_ROWS = 1 << 24
#: From this size on, a read for each row costs less than copying it through a block.
LONG_ROW_BYTES = 2048


class StoredJob(Record, frozen=True):
    """A job whose blocks are read from the store. Its windows are declared with no blocks.

    Attributes:
        need_bytes, largest_bytes: Estimates of the blocks that it reads at once, and of any one.
        ranges: The row ranges of all blocks, unless each window lists its own.
        is_transient: Whether its blocks are deleted with their windows.
        is_in_place: Whether it has no blocks at all, and takes each row from its file.
        is_direct: Whether, besides, its rows are plain bytes there. See `workers/blocks/direct.py`.
    """

    need_bytes: int
    largest_bytes: int
    ranges: RangeTable | None = None
    is_transient: bool = False
    is_in_place: bool = False
    is_direct: bool = False


class JobConfig(Record, frozen=True):
    """All that decides a batch's bytes, but for the run and the blocks.

    `blocks` is how many the job has. They are numbered through all its sources. There is one
    of `selections` for each size that a batch can have.
    """

    seed: int
    lanes: int
    selections: list[Selection]
    row_items: int
    has_mask: bool
    narrows: bool
    code: Code | None
    blocks: int
    stored: StoredJob | None = None
    #: Each source's first block, and its sampler's table if that has one.
    tables: tuple[tuple[int, RowTable | None], ...] = ()


class WindowRows(Record, frozen=True):
    """The rows of a window: of `blocks` with `rows` rows each, `count` after the first `skip`.

    They are shuffled by `key`, unless that is empty. A large window's last block is the result.
    """

    blocks: list[int]
    rows: list[int]
    skip: int
    count: int
    key: bytes
    #: If it has only some tokens of its first and last block: where those start and stop.
    tokens: tuple[int, int] | None = None
    #: If a table gives its rows: its source, pass and lane. The store then needs no `blocks`.
    table: tuple[int, int, int] | None = None
    #: For a `StoredJob`: the encoded row ranges of `blocks`.
    ranges: bytes = b""


class LaneRun(Record, frozen=True):
    """`rows` consecutive rows of a lane, from its row `phase` (modulo the period of the quotas).

    For each quota of the run, `slices` lists (index of a window in the task, first item, end item).
    """

    lane: int
    phase: int
    rows: int
    slices: list[list[tuple[int, int, int]]]


class RunPosition(Record, frozen=True):
    """Where a run starts in the global stream, and how many rows each of its batches takes.

    Rows are counted afresh in each `epoch`. An endless stream is all one, epoch 0.
    """

    epoch: int
    row: int
    batch_rows: int


class Run(Record, frozen=True):
    """Consecutive batches of one epoch, one size and one stage, for one slot.

    `selection` is the number of the job's that they use. A bucket's batches have its `length`.
    """

    epoch: int
    step: int
    count: int
    selection: int
    lanes: list[LaneRun]
    length: float = 0
    place: RunPosition | None = None
    #: Those of the sources that have a weight in its stage.
    quotas: tuple[int, ...] = (1,)
    #: Whether each batch starts their pattern at another row; see `mixing.rotated`.
    rotates: bool = False
    #: For a `StoredJob`: what to decode afterwards, for later runs.
    early: Sequence[RowRange] = ()


class Text(Record, frozen=True):
    """Text or bytes as Arrow's three buffers: offsets, the bitmap of nulls, and content.

    `kind` is the name of its Arrow type.
    """

    kind: str
    rows: int
    has_nulls: bool

    @property
    def starts(self) -> tuple[int, int]:
        """Of the bitmap and of the content."""
        bitmap = aligned(8 * (self.rows + 1))
        return bitmap, bitmap + aligned(self.rows // 8 + 1)


class Field(Record, frozen=True):
    """One output in a batch's bytes. With no `dtype` it is `text`, or else an Arrow stream.

    It has a `role`, "unbatched" or "ragged", if its first dimension is not the rows.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int
    role: str = ""
    text: Text | None = None


class BatchLayout(Record, frozen=True):
    """The layout of a batch. Every field is aligned, so that JAX on a CPU need not copy it."""

    size: int
    fields: tuple[Field, ...]


class Written(Record, frozen=True):
    """What a slot holds: for each layout, so many batches, back to back.

    If they did not fit, there are none, and `need_bytes` is the size of the largest one seen.
    There are none either after a `failure` of the transform or a collator; `failed_rows` then holds
    the int64 codes of the rows in question, with `ROW_MASK` for one known only by its block.
    """

    layouts: list[tuple[BatchLayout, int]]
    seconds: float
    need_bytes: int = 0
    warnings: tuple[str, ...] = ()
    failure: Failure | None = None
    failed_rows: bytes = b""
    #: Whether the `failed_rows` are the rows at fault, and not just the whole batch.
    singles_out: bool = False


def dense_outputs(recipe: Recipe, rows: int, row_items: int, has_mask: bool) -> Outputs:
    """The name, dtype and shape of each output that blocks hold as it is, and of the mask."""
    outputs = layout_of(recipe).outputs(rows, row_items)
    if has_mask and MASK not in recipe.names:
        outputs.append((MASK, "bool", (rows,)))
    return outputs


def lay_out(
    outputs: Outputs, roles: Mapping[str, str] = {}, texts: Mapping[str, Text] = {}
) -> BatchLayout:
    """Each output is a name, a dtype and a shape. A host column has no dtype, and (size,)."""
    fields, offset = [], 0
    for name, dtype, shape in outputs:
        size = math.prod(shape) * (dtype_of(dtype).itemsize if dtype else 1)
        fields.append(Field(name, dtype, shape, offset, size, roles.get(name, ""), texts.get(name)))
        offset += aligned(size)
    return BatchLayout(aligned(max(offset, 1)), tuple(fields))
