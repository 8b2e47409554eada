"""What it takes to make dense outputs, batch by batch, of a column that blocks keep as Arrow."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shmloader.errors import DataError
from shmloader.order.indices import Integers
from shmloader.protocol.batches import RunPosition
from shmloader.protocol.recipe import FieldPath, Outputs


class Origins(NamedTuple):
    """Where some rows come from: their file's name, their numbers in it, and all that was read."""

    file: str
    numbers: Integers
    columns: Mapping[FieldPath, Any]


class BatchContext(NamedTuple):
    """Where a batch stands in the stream.

    Attributes:
        places: Each row's number in the global batch, which does not depend on the ranks.
        bucket_length: The length of the batch's bucket, or 0.
        longest: Gives the largest value of an int32 output over the rows of all ranks.
        start: The global batch's place in the stream.
        warn: Sends a warning to the trainer's log, which takes each text once.
    """

    seed: int
    epoch: int
    step: int
    places: Integers
    bucket_length: int
    longest: Callable[[str], int]
    start: RunPosition | None
    warn: Callable[[str], None]


class BadRows(DataError):
    """Some rows of a batch cannot be shaped. The client adds their files and numbers."""

    def __init__(self, message: str, rows: Integers) -> None:
        super().__init__(message)
        self.rows = rows


class Collator(Protocol):
    """The worker's half of a `Form`."""

    def for_block(self, column: Any, origins: Origins) -> tuple[Any, Integers | None]:
        """A file's column as blocks keep it, and any `"<name>_length"`. May raise `BadValue`."""

    def outputs(self, column: Any, setting: BatchContext) -> Outputs:
        """The outputs that a batch's rows of the column give, with no size left open."""

    def write(
        self,
        column: Any,
        setting: BatchContext,
        out: Mapping[str, NDArray[Any]],
        mask: NDArray[np.bool_] | None,
    ) -> None:
        """Fill those outputs, which may lie in a slot. May clear rows of the batch's `mask`."""
