"""The interface of a collator, and what each of its three steps is given.

1. `resolve`, once for a client: which columns an output reads, and which arrays it gives.
2. `for_block`, once for each row: what blocks keep of those columns.
3. `write`, for each batch: from the batch's rows of that, straight into the slot.

The result of the first step is plain data in the recipe, so the client needs no collator's code.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.errors import DataError
from shmloader.names import Number
from shmloader.order.indices import Integers
from shmloader.protocol.batches import RunPosition
from shmloader.protocol.recipe import (
    Array,
    Collation,
    Dense,
    FieldPath,
    Given,
    Host,
    Outputs,
    Recipe,
    RowRange,
)
from shmloader.spec import Output
from shmloader.text import printable, quoted

from ..reading.ranges import where
from ..schema.casts import BadValue
from ..schema.catalog import Catalog, Shapes, Sources


@dataclasses.dataclass(frozen=True)
class ResolveContext:
    """What an output is resolved against.

    Attributes:
        fill: The `Spec`'s.
        bucketed: The columns of lists that `Buckets` sorts rows by.
        bucket_lengths: Those of `Buckets`, if there are any.
    """

    sources: Sources
    shapes: Shapes
    fill: Number | None
    has_transform: bool
    bucketed: Sequence[FieldPath]
    bucket_lengths: Sequence[float]

    @property
    def catalog(self) -> Catalog:
        """The columns of the sources that decide the recipe."""
        return self.sources.first


class Resolved(NamedTuple):
    """What one output adds to the recipe.

    Attributes:
        columns: The names of the columns that it reads.
        dense: The values of one size that it keeps for each row. They reach a batch as they are.
        host: The Arrow column that it keeps, of the type `host_type`.
    """

    columns: Sequence[str]
    dense: Sequence[Dense] = ()
    host: Host | None = None
    host_type: Any = None


class SourceRows(NamedTuple):
    """Some rows of a range as they were read, with their numbers in the file."""

    row_range: RowRange
    numbers: Integers
    columns: Mapping[FieldPath, Any]


class BatchContext(NamedTuple):
    """Where a batch stands in the stream.

    Attributes:
        places: Each row's number in the global batch, which does not depend on the ranks.
        start: The global batch's position in the stream.
        bucket_length: The length of the batch's bucket, or 0.
        longest: Gives the largest value of a dense int32 output over the rows of all ranks.
        warn: Sends a warning to the trainer's log, which takes each text once.
    """

    seed: int
    epoch: int
    step: int
    places: Integers
    bucket_length: float
    longest: Callable[[str], int]
    start: RunPosition | None
    warn: Callable[[str], None]


class BadRows(DataError):
    """Some rows are too long for their batch. The client adds their files and numbers."""

    code = "too_long"

    def __init__(self, message: str, rows: Integers) -> None:
        super().__init__(message)
        self.rows = rows


class Collator(abc.ABC):
    """Makes arrays, batch by batch, of a column that blocks keep as Arrow."""

    #: The type of what `for_block` gives.
    block_type: ClassVar[Any]

    def __init__(self, output: Host, recipe: Recipe) -> None:
        assert output.collation is not None
        self.name, self.sources, self.collation = output.name, output.sources, output.collation

    @classmethod
    @abc.abstractmethod
    def resolve(cls, name: str, value: Output, context: ResolveContext) -> Resolved | None:
        """None if this value of `Spec.columns` is not for this collator. Raises `SpecError`."""

    @abc.abstractmethod
    def for_block(self, rows: SourceRows) -> tuple[Any, Mapping[str, NDArray[Any]]]:
        """The rows' Arrow column, and their `Resolved.dense` by name. May raise `BadValue`."""

    def outputs(self, column: Any, batch: BatchContext) -> Outputs:
        """The arrays that a batch's rows give. Override it if one has a size that `VARIES`."""
        return self.collation.outputs(len(column), batch.bucket_length)

    @abc.abstractmethod
    def write(
        self,
        column: Any,
        batch: BatchContext,
        out: Mapping[str, NDArray[Any]],
        mask: NDArray[np.bool_] | None,
    ) -> None:
        """Fill all of those arrays, which may lie in a slot. May clear rows of `mask`."""

    @classmethod
    def collated(
        cls,
        given: Given,
        columns: Sequence[str],
        sources: Sequence[FieldPath],
        arrays: Sequence[Array],
        dense: Sequence[Dense] = (),
        **details: Any,
    ) -> Resolved:
        """The result of `resolve`. `details` are further fields of `Collation`."""
        collation = Collation(cls.__name__, given, tuple(arrays), **details)
        return Resolved(columns, dense, Host(given.name, tuple(sources), collation), cls.block_type)


@contextmanager
def naming_column(row_range: RowRange, path: FieldPath) -> Iterator[None]:
    """Adds the file and the column to the error of a value that cannot be converted."""
    try:
        yield
    except (BadValue, pa.ArrowException) as error:
        place = f"{where(row_range)}, column {quoted('.'.join(path))}"
        if isinstance(error, BadValue):
            raise DataError(f"{place} {error}", code=error.code) from None
        cause = f"does not fit the other files' type ({printable(str(error))}); rewrite the file"
        raise DataError(f"{place} {cause}", code="schema_mismatch") from None
