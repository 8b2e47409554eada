"""Sources whose steps run just ahead of the trainer, on the input of its own lanes.

`order/streamed.py` says which files make a section, and which of their input ranges a segment. This
walks along a lane's segments to a position. Beside it, `stream_input.py` has the files,
`stream_sample.py` takes the columns from the first rows, `stream_segments.py` makes each segment,
and `stream_starts.py` stores where they start.
"""

import dataclasses
import functools
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from shmloader.cache.keys import VERSIONS, key_of, step_keys
from shmloader.cache.store import with_repair
from shmloader.log import progress
from shmloader.names import ROW
from shmloader.order import streamed as order
from shmloader.order.sampler import Settings
from shmloader.order.streamed import Cursor, Dealt, Estimate, Pending, Segment
from shmloader.order.windows import window_sampler
from shmloader.protocol import requests
from shmloader.protocol.digests import short_digest
from shmloader.protocol.recipe import Recipe
from shmloader.spec import Source, Spec, mix_of

from .columns import Columns, filter_terms, filtered_names, pickled_filter, wanted_names
from .dataset import FirstReads, Living, SegmentRanges, SourceRanges
from .source import FileMetadata
from .step import CapturedPrepare, Context, StoredStep
from .stream_input import StreamInput, Unconverted, doubling
from .stream_sample import estimate, take_sample
from .stream_segments import Pace, Section, Segments
from .stream_starts import Starts

#: A source of fewer listed bytes is built whole. These limits are part of the stored order.
_LEAST_BYTES = 4 << 20
#: Converting alone is quick, and a source that is built whole may differ more from file to file.
_LEAST_CONVERTED_BYTES = 256 << 20
#: A lane may get none of a few rows for some passes, but not for so many for each lane.
_MOST_EMPTY_PASSES = 16


def may_stream(spec: Spec, source: Source, prepare: CapturedPrepare | None) -> bool:
    """Whether the order can do without the source's counts."""
    if spec.shuffle is not True or spec.steps_per_epoch is None or mix_of(spec).is_joined:
        return False
    needs_keys = spec.buckets or spec.balance or spec.series
    if needs_keys or source.is_loose or (spec.subset and spec.subset.legacy):
        return False
    # A prepared row's number is the count of all that were prepared before it.
    return not prepare or ROW not in (*(wanted_names(spec) or ()), *filtered_names(spec.filter))


def is_worth_streaming(
    spec: Spec, source: Source, prepare: CapturedPrepare | None, files: FileMetadata | Unconverted
) -> bool:
    """Whether building the whole source would read much of it."""
    if isinstance(files, Unconverted):
        least = _LEAST_BYTES if prepare or spec.pack else _LEAST_CONVERTED_BYTES
        return sum(file.size for file in files.listing.files) >= least
    selects = spec.filter is not None or source.filter is not None or spec.subset is not None
    is_read = bool(prepare or spec.pack or selects or files.drops_rows)
    return is_read and sum(file.size for file in files.files) >= _LEAST_BYTES


class StreamedSource:
    """It is built in two halves, as other sources are: before the recipe is resolved, and after.

    Attributes:
        files: The files from which the recipe is resolved.
        stored_step: The step that made those, unless they are read in place.
        is_split: Whether the split comes before `prepare`.
    """

    def __init__(
        self,
        context: Context,
        source: Source,
        listing: requests.Listing,
        prepare: CapturedPrepare | None,
        columns: Columns,
        input: FileMetadata | Unconverted,
    ) -> None:
        context.store.open("the counts of a stream")
        columns.is_alone = False
        self._input = StreamInput(context, source, listing, prepare, columns, input)
        self._context, self._columns = context, columns
        self._sample = sample = take_sample(self._input, columns)
        self.files, self.is_split = sample.files, sample.is_split
        self.stored_step: StoredStep[Any, Any] | None = sample.prepare or sample.convert
        self.other_tables = self._input.other_tables
        self._made = weakref.WeakValueDictionary[Any, SegmentRanges]()

    @property
    def paths(self) -> list[str]:
        return [os.fsdecode(file.path) for file in self._input.listed]

    @property
    def functions(self) -> list[str]:
        """The keys of its `reader` and `prepare`, which stand for rows that are not yet made."""
        both = (self._context.readers.get(id(self._input.source.reader)), self._input.prepare)
        return [each.key for each in both if each]

    def content(self) -> list[Any]:
        return self._input.content()

    def split(self) -> FileMetadata:
        """None of the files are cut or counted at the start."""
        return self.files.only([])

    def start(
        self,
        number: int,
        all_files: list[FileMetadata],
        recipe: Recipe,
        sizings: list[requests.Sizing],
        living: Living,
    ) -> SourceRanges:
        """Gives the counted sample. The recipe was resolved from `all_files`, with `sizings`."""
        self._number, self._recipe, self._living = number, recipe, living
        input, sample, spec = self._input, self._sample, self._context.spec
        input.apply_split()
        self._segments = Segments(
            input, sample, self._columns, number, all_files, recipe, sizings, living
        )
        self._counted, self.estimate = self._count_sample()
        self._pace = Pace(self.estimate)
        subset = spec.subset and (spec.subset.start, spec.subset.stop, spec.subset.seed)
        rules = (filter_terms(self._input.source.filter), filter_terms(spec.filter), subset)
        rules += (spec.subset.by,) if spec.subset else ()  # type: ignore[assignment]
        digest = short_digest([repr(rules).encode()]) if any(rules) else ""
        if sample.prepare and sample.convert:
            sample.convert.discard(deletes=False)  # Some lane will read these files soon.
        return dataclasses.replace(self._counted.ranges, filter_digest=digest, stream=self)

    def _count_sample(self) -> tuple[SegmentRanges, Estimate]:
        """Under masking it must have a row, which is the placeholder for corrupt ones."""
        input = self._input
        if not len(input.kept):
            raise input.empty_error()
        # The rows that gave the columns are made already.
        made = [self._sample.section] if self._sample.section else []
        for files in itertools.chain(made, input.first_sections(input.kept)):
            section = self._segments.open_section(*files, is_sample=True)
            for some in doubling(np.arange(len(section.sizes))):
                sample = self._segments.make(section, some)
                if len(sample.ranges.manifest) or not self._recipe.masks:
                    section.convert.discard(deletes=False)
                    counted, sizes = sample.ranges.manifest, section.sizes
                    return sample, estimate(input, counted, files, sizes, some, self.is_split)
        raise input.empty_error()

    def first_reads(self, settings: Settings) -> FirstReads:
        """What the first lane does before its first batch. This reads no rows."""
        files = self._input.dealt(settings, self._number, 0, 0)
        indexes, total = self._input.kept[files.lists[0]], int(self._input.weights.sum())
        if isinstance(self._input.files, Unconverted):
            sizes = self._input.weights[indexes].tolist()
            read_bytes = sum(min(size, self._input.rounds.edges(size)[1]) for size in sizes)
            return FirstReads(len(indexes), read_bytes, total)
        section = self._segments.open_section(indexes, 0)
        first = self._inputs(settings, section, Cursor(), files).lists[0]
        if section.ranges is None:
            paths = {section.planned[n].input.ranges[0].file.path for n in first}
        else:
            paths = {each.file.path for each in section.ranges.ranges(first)}
        return FirstReads(len(paths), int(section.sizes[first].sum()), total)

    def make_all(self, settings: Settings) -> Iterator[SegmentRanges]:
        """Convert and prepare all the rows, as any lanes will ask for them."""
        one_lane = dataclasses.replace(settings, lanes=1)
        for indexes in self._input.dealt(one_lane, self._number, 0, 0).lists:
            for number in range(len(self._input.rounds.shifts) + 1):
                section = self._segments.open_section(self._input.kept[indexes], number)
                yield self._segments.make(section, np.arange(len(section.sizes)))
                section.convert.discard()

    def find(self, settings: Settings, lane: int, position: int, known: Cursor) -> Pending:
        """Start to make the segment that has a lane's `position`. `known` lies no later."""
        assert self._context.background is not None
        walk = functools.partial(self._walk, settings, lane, position, known)
        pending: Pending = self._context.background.submit(lambda: with_repair(walk, self._restore))
        return pending

    def _restore(self) -> None:
        self._context.store.renew(now=True)
        self._living.restore()

    def _walk(self, settings: Settings, lane: int, position: int, cursor: Cursor) -> Segment:
        starts = Starts(self._context, key_of(self._key, settings.lanes, lane))
        if cursor.start < position:
            cursor = max(cursor, starts.last_before(position))
        most_passes = 1 if settings.lanes == 1 else _MOST_EMPTY_PASSES * settings.lanes
        last_filled = cursor.pass_number
        activity = "Counting up to the position" if cursor.start < position else ""
        with progress(activity, position - cursor.start, 1.0) as advance:
            while True:
                # The previous one lives meanwhile, and so keeps their section open.
                segment = self._segment(settings, lane, cursor)
                starts.record(segment.following, segment.rows.keeps[0], self._input.label)
                if segment.has(position):
                    return segment
                advance(items := segment.following.start - cursor.start)
                last_filled, cursor = (
                    cursor.pass_number if items else last_filled,
                    segment.following,
                )
                if cursor.pass_number - last_filled > most_passes:
                    raise self._input.empty_error()

    @functools.cached_property
    def _key(self) -> bytes:
        """Covers all that decides the counts of a lane's segments."""
        spec, prepare, sample = self._context.spec, self._input.prepare, self._sample
        made = sample.prepare.made if sample.prepare else []
        counting = replace(self._recipe, names=(), dense=(), host=(), host_schema=b"", casts=())
        rules = (
            counting,
            pickled_filter(self._input.source),
            repr((spec.subset, spec.shuffle_window, spec.seed, self._number)),
            prepare and (prepare.key, prepare.columns, [each for _, each in made]),
            self._input.source.reader and (self.functions, self.files.files),
            [VERSIONS[step] for step in ("footers", "convert", "count")],
            sorted(self._input.listing.folders.items()),
        )
        return step_keys("starts", rules, [self._input.listed])[0]

    def _segment(self, settings: Settings, lane: int, cursor: Cursor) -> Segment:
        files = self._input.dealt(settings, self._number, cursor.pass_number, lane)
        rounds = len(self._input.rounds.shifts) + 1
        name = (settings.lanes, cursor.pass_number, files.team, cursor.section)
        if (section := self._segments.sections.get(name)) is None:
            place, number = divmod(cursor.section, rounds)
            section = self._segments.open_section(self._input.kept[files.lists[place]], number)
            self._segments.sections[name] = section
        inputs = self._inputs(settings, section, cursor, files)
        if (rows := self._made.get(own := (*name, inputs.team, cursor.segment))) is None:
            self._pace.lanes.add(lane)
            rows = self._made[own] = self._segments.make_with_early(
                section, inputs, cursor.segment, self._pace
            )
            self._pace.segments += 1
            if files.lanes == 1 and cursor.segment + 1 == len(inputs.lists):
                section.convert.discard()
        seed = order.segment_seed(settings, self._number, cursor, files.team, inputs.team)
        inner = dataclasses.replace(settings, lanes=inputs.lanes, seed=seed)
        sampler = window_sampler(rows.ranges.manifest, inner, self._number)
        # The first lanes get an item more than the others, so the lanes of a team take turns.
        inner_lane = (inputs.member + seed) % inputs.lanes
        items = int(np.diff(sampler.lane_edges(0))[inner_lane])
        following = cursor.after(items, rounds * len(files.lists), len(inputs.lists))
        return Segment(cursor, following, sampler, inner_lane, rows)

    def _inputs(self, settings: Settings, section: Section, cursor: Cursor, files: Dealt) -> Dealt:
        sizes, is_head = section.sizes, section.is_head
        return order.segments_of(sizes, settings, self._number, cursor, files, is_head)
