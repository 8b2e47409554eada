"""The dataset that a `Spec` compiles to: each source's row ranges, in order and with their counts.

Samplers see only the counts. Workers see only the `RowRange`s that a batch needs, and the recipe.
"""

import bisect
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import structs

from shmloader.cache.store import Store
from shmloader.errors import SpecError
from shmloader.order.groups import Groups
from shmloader.order.indices import Integers
from shmloader.order.manifest import Manifest
from shmloader.order.sampler import Settings
from shmloader.order.streamed import Cursor, Estimate, Pending
from shmloader.protocol.ranges import RangeTable
from shmloader.protocol.recipe import Recipe, RowRange, SeriesCut
from shmloader.protocol.requests import Listing
from shmloader.text import shown

from .source import FileMetadata
from .step import Context, StoredStep

#: The numbers that the blocks of streamed sources take in turn.
STREAMED_BLOCKS = 1 << 21


class Parts(NamedTuple):
    """Under bin packing a range may cross row groups; what it has of one is a part.

    `edges` has the index of each range's first part. The packed rows hold so many `tokens`, and
    lack the `lost_tokens` of overlong documents.
    """

    manifest: Manifest
    edges: Integers
    tokens: int = 0
    lost_tokens: int = 0


class SeriesRanges(NamedTuple):
    """Under a `Series`, a range's rows are examples, and its parts hold theirs. See `series.py`.

    Attributes:
        plain: The source's own rows.
        runs: The row ranges that are sorted into the store.
        cuts, held_rows, loose_bytes: For each range: its rows, their count, and their estimated
            variable-length data.
    """

    plain: "SourceRanges"
    runs: "SourceRanges"
    cuts: list[SeriesCut]
    held_rows: Integers
    loose_bytes: Integers


@dataclass(frozen=True)
class SourceRanges:
    """One source's row ranges.

    Attributes:
        metadata: The files that have the rows, after all steps.
        manifest: Each range's row group, rows and counts.
        loose_bytes: For each row group, the estimated size of its variable-length data.
        filter_digest: Tells which rows a filter or a split keeps, for states.
        data_digest: Tells its files from any others, for states.
        missing: Set if it is a mix's source whose files are gone. It then has no ranges.
        stream: Set if it is counted as it is read. The other attributes then describe a sample.
    """

    metadata: FileMetadata
    manifest: Manifest
    loose_bytes: Integers
    filter_digest: str = ""
    grouping: Groups | None = None
    parts: Parts | None = None
    #: If it is several sources that were joined: each one's own files.
    joined: tuple[FileMetadata, ...] = ()
    data_digest: str = ""
    missing: SpecError | None = None
    series: SeriesRanges | None = None
    stream: "Streamed | None" = None

    @cached_property
    def table(self) -> RangeTable:
        table, parts = self._table(self.manifest), self.parts
        cuts = self.series.cuts if self.series else []
        return table.with_parts(self._table(parts.manifest), parts.edges, cuts) if parts else table

    @property
    def rows(self) -> int:
        """Those of the files that pass the filter, before any packing."""
        return int((self.series.plain if self.series else self.parts or self).manifest.rows.sum())

    def _table(self, manifest: Manifest) -> RangeTable:
        found, groups = self.metadata, manifest.group
        pairs = zip(found.files, found.footers, strict=True)
        of_groups = (found.group_file, found.group_number, found.group_first_row)
        own = (manifest.start, manifest.stop, manifest.rows, manifest.items)
        return RangeTable.of(
            [(file, footer.digest, footer.etag) for file, footer in pairs],
            [*(column[groups] for column in of_groups), *own],
        )

    @property
    def all_metadata(self) -> tuple[FileMetadata, ...]:
        """One for each of the `Spec`'s sources that this stands for."""
        return self.joined or (self.metadata,)

    @property
    def path_lists(self) -> list[list[str]]:
        return [self.stream.paths] if self.stream else list(map(_paths, self.all_metadata))

    def ranges(self, places: Integers | slice) -> list[RowRange]:
        return self.table.ranges(places)


class FirstReads(NamedTuple):
    """A lane's first segment has `read_bytes` of so many `files`, of a source of `source_bytes`."""

    files: int
    read_bytes: int
    source_bytes: int


class Streamed(Protocol):
    """See `streamed.py`."""

    estimate: Estimate

    @property
    def paths(self) -> list[str]: ...

    def find(self, settings: Settings, lane: int, position: int, known: Cursor) -> Pending: ...

    @property
    def functions(self) -> list[str]: ...

    def first_reads(self, settings: Settings) -> FirstReads: ...

    def make_all(self, settings: Settings) -> Iterator["SegmentRanges"]: ...


@dataclass(eq=False)
class SegmentRanges:
    """The counted ranges of a segment of a streamed source. It `keeps` what holds its entries.

    Its blocks are numbered from `first_block`, after those of the sources' own ranges.
    """

    ranges: SourceRanges
    keeps: tuple[Context, object, object]
    first_block: int = 0

    @property
    def blocks(self) -> range:
        return range(self.first_block, self.first_block + len(self.ranges.manifest))


class Living:
    """The stored steps and the segments that are still in use, in the order of their making."""

    def __init__(self) -> None:
        self._steps: list[weakref.ref[StoredStep[Any, Any]]] = []
        self._segments: list[weakref.ref[SegmentRanges]] = []
        self._next_block = 0

    def add_step(self, step: StoredStep[Any, Any]) -> None:
        self._steps = [*(each for each in self._steps if each()), weakref.ref(step)]

    def add_segment(self, segment: SegmentRanges) -> None:
        """Number its blocks. Numbers go round, and so come back only long after their last use."""
        count, taken = len(segment.ranges.manifest), [each.blocks for each in self._living()]
        for start in (self._next_block, *sorted(each.stop for each in taken), 0):
            is_free = all(each.stop <= start or start + count <= each.start for each in taken)
            if is_free and start + count <= STREAMED_BLOCKS:
                segment.first_block, self._next_block = start, start + count
                self._segments = [*(ref for ref in self._segments if ref()), weakref.ref(segment)]
                return
        raise SpecError(
            f"The stream needs over {STREAMED_BLOCKS:,} row ranges at once; raise shuffle_window"
        )

    def row_range(self, block: int) -> RowRange:
        (segment,) = (each for each in self._living() if block in each.blocks)
        return segment.ranges.ranges(np.array([block - segment.first_block]))[0]

    def restore(self) -> None:
        for step in filter(None, [each() for each in self._steps]):
            step.restore()

    def _living(self) -> list[SegmentRanges]:
        return [segment for each in self._segments if (segment := each()) is not None]


class Origin(NamedTuple):
    """How a dataset was built, for loading the states of releases that built it otherwise.

    `rebuild` builds it again, with other values for fields of the builder in `build.py`.
    """

    context: Context
    listings: list[Listing]
    splits_before_prepare: bool
    class_advice: str
    rebuild: Callable[..., "Dataset"]


@dataclass(frozen=True)
class Dataset:
    """All that is known of the data. `sources` are those that ever have a weight, by number.

    `data_digests` has one for the sources that have begun by each stage, under their count.
    """

    recipe: Recipe
    host_types: dict[str, str]
    sources: list[SourceRanges]
    data_digests: dict[int, str]
    store: Store
    #: The steps whose rows lie in the store.
    steps: list[StoredStep[Any, Any]]
    #: Those too, and the steps and segments of streamed sources.
    living: Living
    origin: Origin
    #: Whether it is cut for the order of releases up to 0.2, in which their states go on.
    is_released: bool
    #: The outputs whose objects an earlier release changed, by delivering them as structs.
    json_outputs: tuple[str, ...] = ()
    #: The sources' columns of lists that a `Pack` leaves out.
    unread_lists: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    #: Whether all its files are local, and single rows of them are cheap to read.
    is_mappable: bool = False

    @property
    def data_digest(self) -> str:
        return self.data_digests[len(self.sources)]

    @cached_property
    def is_streamed(self) -> bool:
        return any(source.stream for source in self.sources)

    @property
    def blocks(self) -> int:
        return self.first_blocks[-1] + (STREAMED_BLOCKS if self.is_streamed else 0)

    def first(self, count: int) -> "Dataset":
        """What it would be without the sources of later stages."""
        return replace(self, sources=self.sources[:count])

    def without_series(self) -> "Dataset":
        """The rows that the examples of a `Series` are made of."""
        sources = [each.series.plain if each.series else each for each in self.sources]
        return replace(self, recipe=structs.replace(self.recipe, series=None), sources=sources)

    @cached_property
    def first_blocks(self) -> list[int]:
        """Ranges and blocks are numbered through all sources: where each starts, and all end."""
        return [0, *itertools.accumulate(len(source.manifest) for source in self.sources)]

    def restore(self) -> None:
        """Make again the rows that the store has lost."""
        self.store.renew(now=True)
        background = self.origin.context.background
        if self.is_streamed and background is not None:
            background.submit(self.living.restore).result()  # Its thread uses the same steps.
        else:
            self.living.restore()

    def row_range(self, block: int) -> RowRange:
        if block >= self.first_blocks[-1]:
            return self.living.row_range(block - self.first_blocks[-1])
        source = bisect.bisect(self.first_blocks, block) - 1
        return self.sources[source].ranges(np.array([block - self.first_blocks[source]]))[0]


def _paths(found: FileMetadata) -> list[str]:
    """Of the files that were listed. One that was made into several entries comes once."""
    if found.loose:
        return [os.fsdecode(file.path) for file in found.loose]
    paths, empty = [], b""
    for file, footer in zip(found.files, found.footers, strict=True):
        # After an entry with no rows, the next of the same file starts at row 0 too.
        if not file.first_row and file.path != empty:
            paths.append(os.fsdecode(file.path))
        empty = file.path if file.entry and not any(footer.rows) else b""
    return paths


def range_label(row_range: RowRange) -> str:
    return f"{shown(row_range.file.path.decode(errors='replace'))[-1000:]}, {row_range.place}"
