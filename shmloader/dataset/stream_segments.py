"""Makes the sections and segments of a stream, by the steps that `build.py` applies to a source.

A section is converted and cut into input ranges. A segment is prepared, cast to the sample's
columns, and counted. Each holds its entries for as long as it lives.
"""

import copy
import dataclasses
import gc
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from shmloader.errors import DataError, StoreError
from shmloader.names import SOURCE
from shmloader.order.indices import Integers
from shmloader.order.streamed import Dealt, Estimate
from shmloader.protocol import requests
from shmloader.protocol.recipe import Cast, File, Recipe
from shmloader.spec import named_outputs
from shmloader.text import quoted, shown

from .columns import Columns, OtherTables, describe, resolve
from .convert import ConvertStep
from .count import CountStep, cut_ranges, loose_bytes_of, only_ranges
from .dataset import Living, SegmentRanges, SourceRanges
from .prepare import Planned, PrepareStep, with_subset
from .source import FileMetadata
from .step import Context
from .stream_input import StreamInput, Unconverted
from .stream_sample import Sample

_PREPARED_RANGE_BYTES = 3 << 19
#: Rows that are prepared early take this part of the store, if they are at least so large to their
#: input. They are at most so many times the segments that have been made.
_EARLY_SHARE, _LEAST_GROWTH, _EARLY_GROWTH = 0.3, 0.25, 3


@dataclasses.dataclass(eq=False)
class Section:
    """Some files, converted and selected. Their input ranges are `planned`, or else `ranges`."""

    files: FileMetadata
    convert: ConvertStep
    sizes: Integers
    prepare: PrepareStep | None = None
    planned: Sequence[Planned] = ()
    ranges: SourceRanges | None = None
    other_tables: OtherTables | None = None
    #: By team: the last segment whose rows were prepared early, and what holds those.
    early: dict[int, tuple[int, PrepareStep]] = dataclasses.field(default_factory=dict)

    @property
    def is_head(self) -> Integers | None:
        return None if self.prepare is None else np.array([each.is_head for each in self.planned])


@dataclasses.dataclass
class Pace:
    """How far a stream has come: the `lanes` that it has read, and their `segments` so far."""

    estimate: Estimate
    lanes: set[int] = dataclasses.field(default_factory=set)
    segments: int = 0


class Segments:
    """Makes those of source `number`. The recipe was resolved from `all_files`, with `sizings`."""

    def __init__(
        self,
        input: StreamInput,
        sample: Sample,
        columns: Columns,
        number: int,
        all_files: list[FileMetadata],
        recipe: Recipe,
        sizings: list[requests.Sizing],
        living: Living,
    ) -> None:
        self._input, self._sample, self._columns = input, sample, columns
        self._number, self._all_files, self._recipe = number, all_files, recipe
        self._living, self._early_share = living, _EARLY_SHARE
        schema_groups = (schema_group for schema_group, _, _ in all_files[number].schema_groups)
        self._schemas = {
            _schema_of(all_files[number], schema_group): (sizing, tuple[Cast, ...]())
            for schema_group, sizing in zip(schema_groups, sizings, strict=True)
        }
        #: The open sections of lanes.
        self.sections = weakref.WeakValueDictionary[Any, Section]()

    def open_section(
        self, indexes: Integers, number: int | None, *, is_sample: bool = False
    ) -> Section:
        context = self._input.context.with_own_holds()
        held_bytes = sum(each.convert.held_bytes for each in self.sections.values())
        files, convert, other_tables = self._input.read(
            context, indexes, number, self._input.columns.fork(context.workers), held_bytes
        )
        if self._input.source.reader and self._sample.convert:
            self._sample.convert.restore()  # It raises if a file that the reader reads has changed.
        if not files.group_rows.any():
            return Section(files, convert, np.zeros(0, np.int64))
        if self._input.prepare:
            if any(file.subset for file in files.files) != self._sample.is_split:
                raise self._unlike(files.files[0], "do not all have the column of the split")
            step = PrepareStep(context, self._input.prepare, convert, is_partial=True)
            assert self._sample.prepare is not None
            step.version = self._sample.prepare.version
            files = with_subset(files, None) if is_sample else files
            # No run begins with a later round.
            cutting = self._input.cutting and self._input.cutting._replace(has_heads=not number)
            planned = step.plan(files, is_checked=True, cutting=cutting, sampled=self._sample.path)
            sizes = np.array([max(each.size, 1) for each in planned], np.int64)
            return Section(files, convert, sizes, step, planned)
        if isinstance(self._input.files, Unconverted):
            self._living.add_step(convert)
            files = self._input.split(context, files)
        ranges = self._cut(context, files)
        return Section(files, convert, ranges.manifest.size, None, (), ranges, other_tables)

    def make(self, section: Section, indexes: Integers) -> SegmentRanges:
        """Prepare and count some of a section's input ranges."""
        context = self._input.context.with_own_holds(keeps_responses=section.prepare is None)
        step = None
        if section.ranges is not None:
            ranges, other_tables = only_ranges(section.ranges, indexes), section.other_tables
        else:
            files, other_tables = section.files.only([]), None
            if section.prepare is not None and len(indexes):
                step, files = self._prepared(context, section, indexes)
                self._living.add_step(step)
                self._sample.check_prepare_is_unchanged()
            if files.group_rows.any():
                files, other_tables = self._columns.fork(context.workers).matched(
                    files, self._input.listing
                )
                files = files if self._sample.is_split else self._input.split(context, files)
            ranges = self._cut(context, files if files.group_rows.any() else files.only([]))
        if len(ranges.manifest):
            ranges = CountStep(context, self._recipe).apply(ranges)
        if other_tables is not None and other_tables.paths:
            other_tables.check({each.file.path for each in ranges.ranges(slice(None))})
        rows = SegmentRanges(ranges, (context, section, step))
        self._living.add_segment(rows)
        return rows

    def make_with_early(
        self, section: Section, inputs: Dealt, number: int, pace: Pace
    ) -> SegmentRanges:
        """What only saves work gives way if the store is full."""
        try:
            self._prepare_early(section, inputs, number, pace)
            return self.make(section, inputs.lists[number])
        except StoreError as error:
            if error.code != "store_full":
                raise
        self._early_share /= 2
        for each in list(self.sections.values()):
            each.early.clear()
            each.convert.discard(deletes=False)
        gc.collect()  # Holds end when they are collected, and the error's frames had some.
        return self.make(section, inputs.lists[number])

    def _prepare_early(self, section: Section, inputs: Dealt, number: int, pace: Pace) -> None:
        """If the store cannot keep a section's converted files, each segment would convert them.

        So the following segments are prepared with this one: as many as fit, but few at first.
        """
        if section.prepare is None or section.convert.held_bytes or not section.convert.made:
            return
        if section.early.get(inputs.team, (-1,))[0] >= number:
            return
        section.early.pop(inputs.team, None)
        growth = max(pace.estimate.size / max(pace.estimate.input_bytes, 1), _LEAST_GROWTH)
        room = self._early_share * self._input.context.store.room_bytes() / len(pace.lanes)
        lists = inputs.lists[number:][: 1 + _EARLY_GROWTH * pace.segments // len(pace.lanes)]
        sizes = np.cumsum([growth * section.sizes[each].sum() for each in lists])
        if (count := int(sizes.searchsorted(room))) > 1:
            indexes = np.sort(np.concatenate(lists[:count]))
            step, _ = self._prepared(self._input.context.with_own_holds(), section, indexes)
            section.early[inputs.team] = number + count - 1, step

    def _prepared(
        self, context: Context, section: Section, indexes: Integers
    ) -> tuple[PrepareStep, FileMetadata]:
        assert section.prepare is not None
        step = copy.copy(section.prepare)
        step.context = context
        # Rows are numbered from 0 in each entry, since those before it are not counted.
        planned = [section.planned[n]._replace(file_number=n) for n in indexes.tolist()]
        return step, step.make(section.files, planned)

    def _cut(self, context: Context, files: FileMetadata) -> SourceRanges:
        """Give the files their source's name and their casts, and cut them into row ranges."""
        first = self._all_files[self._number]
        if SOURCE in first.partitions and SOURCE not in files.partitions:
            name = first.files[0].partition[-1]
            files = dataclasses.replace(
                files,
                files=[replace(file, partition=(*file.partition, name)) for file in files.files],
                partitions=first.partitions,
            )
        schemas = [_schema_of(files, schema_group) for schema_group, _, _ in files.schema_groups]
        if not self._schemas.keys() >= set(schemas):
            self._resolve(context, files, schemas)
        sizings = [self._schemas[schema][0] for schema in schemas]
        if casts := tuple(dict.fromkeys(c for schema in schemas for c in self._schemas[schema][1])):
            files = dataclasses.replace(files, files=[replace(f, casts=casts) for f in files.files])
        loose = loose_bytes_of(files, sizings)
        # Prepared rows come from enough places as they are, unless a window is to have only some.
        least = (
            _PREPARED_RANGE_BYTES if self._input.prepare and not context.spec.shuffle_window else 0
        )
        return cut_ranges(files, loose, self._recipe, context.spec, 0, False, least)

    def _resolve(self, context: Context, files: FileMetadata, schemas: list[Any]) -> None:
        """Check files of a new schema, as those of a mix's later source are checked."""
        spec, workers, storage = context.spec, context.workers, context.storage
        if named_outputs(spec) is None:
            first = describe(workers, self._all_files[self._number], storage)
            known = {path[0] for each in first for path in each.paths} | {*self._recipe.names}
            for (schema_group, _, _), each in zip(
                files.schema_groups, describe(workers, files, storage), strict=True
            ):
                if new := [path[0] for path in each.paths if path[0] not in known]:
                    raise self._unlike(
                        schema_group.file, f"have a further column, {quoted(new[0])}"
                    )
        found = resolve(workers, spec, [*self._all_files, files], self._recipe.filter, storage)
        casts = tuple(cast for cast in found.recipe.casts if cast not in self._recipe.casts)
        for schema, sizing in zip(schemas, found.sizings[-1], strict=True):
            self._schemas.setdefault(schema, (sizing, casts))

    def _unlike(self, file: File, how: str) -> DataError:
        return DataError(
            f"The rows of {shown(os.fsdecode(file.path))} {how}, unlike the first rows of "
            f"{self._input.label}, from which an endless stream takes its columns. Name the "
            "outputs with columns=[...], or have prepare always return the same ones",
            code="schema_mismatch",
        )


def _schema_of(files: FileMetadata, schema_group: requests.SchemaGroup) -> tuple[Any, ...]:
    return files.schemas[schema_group.file], schema_group.changed, schema_group.file.renames
