"""The listed files of a stream: how they are cut into rounds, converted and selected."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmloader.errors import SpecError
from shmloader.names import FILE, ROW, SOURCE
from shmloader.order import streamed as order
from shmloader.order.indices import Integers
from shmloader.order.sampler import Settings
from shmloader.order.streamed import Cutting, Dealt, Rounds
from shmloader.protocol import requests
from shmloader.protocol.recipe import File
from shmloader.protocol.steps import SHARD_BYTES
from shmloader.spec import Source, named_outputs
from shmloader.spec.formats import FORMATS

from .columns import Columns, OtherTables, describe, keys_read
from .convert import ConvertStep
from .count import window_bytes
from .row_files import refuse_copies, refuse_equal_files
from .select import NO_ROWS, POSITIONAL, SplitStep, file_word, select_rows
from .source import FileMetadata
from .step import CapturedPrepare, Context

#: Files that are read in place are dealt range by range, unless every team can get so many.
_LEAST_FILES_IN_PLACE = 256
#: A window this small is taken to mean that a keyed function's input ranges must be short too.
_SMALL_WINDOW_BYTES = 16 << 20
#: Each input range's documents are fitted into rows by themselves, so it must fill many.
_RANGE_BYTES_A_ROW_TOKEN = 128
#: So much of a source of JSON Lines shows whether all its lines have the same keys.
_PROBED_PART, _MOST_PROBED_BYTES = 128, 2 << 20


class Unconverted(NamedTuple):
    """The listed files of a converted format, and what each was recognised as."""

    label: str
    format: str
    listing: requests.Listing
    responses: Sequence[requests.FooterResponse]

    def only(self, indexes: Integers) -> "Unconverted":
        listing, responses = self.listing.only(indexes.tolist()), self.responses
        return self._replace(listing=listing, responses=[responses[n] for n in indexes])


class StreamInput:
    """All that is known of a stream before any of its rows are made.

    Attributes:
        files: The `listed` files with their footers, or as yet without if they are converted.
        weights: Each file's bytes, or 0 once it is known that a split leaves none of its rows.
        columns: The spelling of the columns that the first step reads.
        cutting: How files are cut for `prepare`, unless that is as for a whole source.
    """

    def __init__(
        self,
        context: Context,
        source: Source,
        listing: requests.Listing,
        prepare: CapturedPrepare | None,
        columns: Columns,
        files: FileMetadata | Unconverted,
    ) -> None:
        self.context, self.source, self.listing = context, source, listing
        self.prepare, self.label = prepare, files.label
        self.columns = columns
        if prepare:
            self.columns = Columns(context.workers, context.storage, prepare.columns)
        self.other_tables = OtherTables(self.label, [], [])
        if isinstance(files, Unconverted):
            refuse_equal_files(context.workers, files.listing, context.storage)
            self.listed = files.listing.files
        else:
            files, self.other_tables = self.select(context, files, self.columns)
            self.listed = files.files
        self.files = files
        self.weights = np.array([file.size for file in self.listed], np.int64)
        # Rows that were prepared under a key have the input ranges of a whole source.
        window, pack = window_bytes(context.spec, is_released=False), context.spec.pack
        is_free = not prepare or prepare.is_traced or 0 < (window or 0) < _SMALL_WINDOW_BYTES
        least = _RANGE_BYTES_A_ROW_TOKEN * pack.length if pack and not pack.split else 0
        self.cutting = Cutting.of(self.weights, window, least) if is_free else None
        self.rounds = Rounds()
        if isinstance(files, Unconverted) and FORMATS[files.format].has_lines:
            self.rounds = Rounds.of(self.weights, SHARD_BYTES, whole_shards=not is_free)
            if is_free and self.rounds.shifts and self._has_gaps(files):
                self.rounds = Rounds.of(self.weights, SHARD_BYTES, whole_shards=True)

    @property
    def kept(self) -> Integers:
        return np.flatnonzero(self.weights)

    def apply_split(self) -> None:
        """This comes after the sample's columns are known, which must not depend on the part."""
        if isinstance(self.files, FileMetadata):
            if not self.prepare:
                self.files = self.split(self.context, self.files)
            pairs = zip(self.files.files, self.files.footers, strict=True)
            self.weights *= [any(footer.rows) and f.subset != NO_ROWS for f, footer in pairs]

    def content(self) -> list[Any]:
        """What states compare of the files that are not yet read. A stored format."""
        subset, folders = self.context.spec.subset, self.listing.folders

        def described(file: File) -> tuple[Any, ...]:
            """Unless it is by a column, a split goes by the file's name."""
            is_named = subset is not None and subset.by in POSITIONAL
            word = file_word(file, folders.get(file.path, b"")) if is_named else None
            return file.size, file.partition, word

        if isinstance(self.files, Unconverted):
            return list(map(described, self.listed))
        return [
            (*described(file), footer.digest)
            + (file.table_metadata.content if file.table_metadata else ())
            for file, footer in zip(self.files.files, self.files.footers, strict=True)
            if any(footer.rows)
        ]

    def dealt(self, settings: Settings, source: int, pass_number: int, lane: int) -> Dealt:
        least = _LEAST_FILES_IN_PLACE if isinstance(self.files, FileMetadata) else 1
        sizes = self.weights[self.kept]
        return order.sections_of(sizes, settings, source, pass_number, lane, least)

    def first_sections(self, indexes: Integers) -> Iterator[tuple[Integers, int | None]]:
        """Ever more files, starting with a round of the first that is not unusually small."""
        sizes = self.weights[indexes]
        in_turn = indexes[np.argsort(2 * sizes < np.median(sizes), kind="stable")]
        if self.rounds.shifts:
            # With no function or packing to name the columns, more rows have to show them all.
            names_columns = self.prepare or named_outputs(self.context.spec) is not None
            ends = self.rounds.edges(int(self.weights[in_turn[0]]))[1:-1]
            yield in_turn[:1], 0 if names_columns else max(bisect.bisect(ends, SHARD_BYTES) - 1, 0)
        yield from ((np.sort(each), None) for each in doubling(in_turn))

    def _has_gaps(self, input: Unconverted) -> bool:
        """Whether the first lines lack values. A few lines would then not show all the columns."""
        if not FORMATS[input.format].has_json_values:
            return False
        first = np.flatnonzero(2 * self.weights >= np.median(self.weights))[:1]
        size = min(int(self.weights.sum()) // _PROBED_PART, _MOST_PROBED_BYTES)
        convert = ConvertStep(self.context, self.source, is_scratch=True, may_be_empty=True)
        files = convert.apply(*input.only(first), [[0, size]])
        has_gaps = any(shard.has_gaps for _, each in convert.made for shard in each.shards)
        return has_gaps or not self.has_named_keys(files, convert)

    def has_named_keys(self, files: FileMetadata, convert: ConvertStep) -> bool:
        """A key that is rare may be missing from a round."""
        context = self.context
        found = convert.reading_schemas(
            files, lambda: describe(context.workers, files, context.storage) if files.files else []
        )
        known = {*files.partitions, FILE, ROW, SOURCE}.union(*(each.names for each in found))
        return known.issuperset(keys_read(context.spec, self.source).names)

    def converted(
        self, context: Context, indexes: Integers, number: int | None
    ) -> tuple[FileMetadata, ConvertStep]:
        """Round `number` of these files, or with None all of them."""
        is_scratch = bool(self.prepare)
        convert = ConvertStep(context, self.source, is_scratch=is_scratch, may_be_empty=True)
        if isinstance(self.files, FileMetadata):
            return self.files.only(indexes.tolist()), convert
        some, edges = self.files.only(indexes), []
        if number is not None and self.rounds.shifts:
            edges = [self.rounds.edges(file.size)[: number + 2] for file in some.listing.files]
        files = convert.apply(*some, edges)
        if number in (None, len(self.rounds.shifts)):
            refuse_copies(
                context.workers, some.listing, files.files, files.footers, context.storage
            )
        return files, convert

    def read(
        self,
        context: Context,
        indexes: Integers,
        number: int | None,
        columns: Columns,
        held_bytes: int = 0,
    ) -> tuple[FileMetadata, ConvertStep, OtherTables]:
        """The same, and selected. Other sections hold `held_bytes` of converted files."""
        files, convert = self.converted(context, indexes, number)
        if isinstance(self.files, FileMetadata) or not files.files:
            return files, convert, self.other_tables
        convert.hold_scratch(held_bytes)
        selected, other_tables = convert.reading_schemas(
            files, lambda: self.select(context, files, columns)
        )
        return selected, convert, other_tables

    def select(
        self, context: Context, files: FileMetadata, columns: Columns
    ) -> tuple[FileMetadata, OtherTables]:
        return select_rows(context, self.source, self.listing, files, columns, bool(self.prepare))

    def split(self, context: Context, files: FileMetadata) -> FileMetadata:
        subset = context.spec.subset
        return SplitStep(context, subset, self.listing.folders).apply(files) if subset else files

    def empty_error(self) -> SpecError:
        return SpecError(
            f"{self.label} is empty after the filter, so it cannot feed an endless stream; remove "
            "it or give it data"
        )


def doubling(indexes: Integers) -> Iterator[Integers]:
    """The first, the next two, the next four, and so on."""
    return (indexes[2**n - 1 : 2 ** (n + 1) - 1] for n in range(len(indexes).bit_length()))
