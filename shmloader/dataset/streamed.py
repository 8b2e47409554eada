"""Sources whose steps run just ahead of the trainer, on the input of its own lanes.

`order/streamed.py` says which files make a section, and which of their input ranges a segment. Here
a section is converted and cut into input ranges, and a segment is prepared and counted, by the
steps that `build.py` applies to a whole source. Each holds its entries for as long as it lives.

The columns come from a *sample*, the same first rows on every rank, and later rows are cast to
them. Where each segment starts is stored, so that a resume need not make the earlier ones.
"""

import bisect
import copy
import dataclasses
import functools
import gc
import itertools
import os
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from shmloader.cache.keys import VERSIONS, key_of, step_keys
from shmloader.cache.store import with_repair
from shmloader.errors import DataError, SpecError, StoreError, TransformError
from shmloader.log import progress
from shmloader.names import FILE, ROW, SOURCE
from shmloader.order import streamed as order
from shmloader.order.indices import Integers
from shmloader.order.sampler import Settings
from shmloader.order.streamed import Cursor, Cutting, Dealt, Estimate, Pending, Rounds, Segment
from shmloader.order.windows import window_sampler
from shmloader.protocol import messages, requests
from shmloader.protocol.digests import short_digest
from shmloader.protocol.recipe import Cast, File, Recipe
from shmloader.protocol.steps import SHARD_BYTES, Note, ShareNotes
from shmloader.protocol.storing import Prepared
from shmloader.spec import Source, Spec, mix_of, named_outputs
from shmloader.spec.formats import COMPRESSED_SUFFIX, FORMATS
from shmloader.text import quoted, shown

from .columns import (
    Columns,
    OtherTables,
    describe,
    filter_terms,
    filtered_names,
    keys_read,
    pickled_filter,
    resolve,
    wanted_names,
)
from .convert import ConvertStep
from .count import CountStep, cut_ranges, loose_bytes_of, only_ranges, window_bytes
from .dataset import FirstReads, Living, SegmentRanges, SourceRanges
from .prepare import Planned, PrepareStep, with_subset
from .row_files import refuse_copies, refuse_equal_files
from .select import NO_ROWS, POSITIONAL, SplitStep, file_word, select_rows
from .source import FileMetadata
from .step import CapturedPrepare, Context, StoredStep

#: A source of fewer listed bytes is built whole. These limits are part of the stored order.
_LEAST_BYTES = 4 << 20
#: Converting alone is quick, and a source that is built whole may differ more from file to file.
_LEAST_CONVERTED_BYTES = 256 << 20
#: Files that are read in place are dealt range by range, unless every team can get so many.
_LEAST_FILES_IN_PLACE = 256
#: A window this small is taken to mean that a keyed function's input ranges must be short too.
_SMALL_WINDOW_BYTES = 16 << 20
_PREPARED_RANGE_BYTES = 3 << 19
#: Each input range's documents are fitted into rows by themselves, so it must fill many.
_RANGE_BYTES_A_ROW_TOKEN = 128
#: Rows that are prepared early take this part of the store, if they are at least so large to their
#: input. They are at most so many times the segments that have been made.
_EARLY_SHARE, _LEAST_GROWTH, _EARLY_GROWTH = 0.3, 0.25, 3
#: So much of a source of JSON Lines shows whether all its lines have the same keys.
_PROBED_PART, _MOST_PROBED_BYTES = 128, 2 << 20
#: Of text, for estimates alone.
_USUAL_COMPRESSION = 3
#: A stored start is found by its segment's number, one hexadecimal digit after another.
_DIGITS = [16**power for power in range(6, -1, -1)]
#: A lane may get none of a few rows for some passes, but not for so many for each lane.
_MOST_EMPTY_PASSES = 16


class Unconverted(NamedTuple):
    """The listed files of a converted format, and what each was recognised as."""

    label: str
    format: str
    listing: requests.Listing
    responses: Sequence[requests.FooterResponse]

    def only(self, indexes: Integers) -> "Unconverted":
        listing, responses = self.listing.only(indexes.tolist()), self.responses
        return self._replace(listing=listing, responses=[responses[n] for n in indexes])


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


@dataclasses.dataclass(eq=False)
class _Section:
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
        self._context, self._source, self._listing = context, source, listing
        self._prepare, self._columns, self.label = prepare, columns, input.label
        context.store.open("the counts of a stream")
        self._input_columns = columns
        if prepare:
            self._input_columns = Columns(context.workers, context.storage, prepare.columns)
        columns.is_alone = False
        self.other_tables = OtherTables(self.label, [], [])
        if isinstance(input, Unconverted):
            refuse_equal_files(context.workers, input.listing, context.storage)
            self._listed = input.listing.files
        else:
            input, self.other_tables = self._select(context, input, self._input_columns)
            self._listed = input.files
        self._input = input
        self._weights = np.array([file.size for file in self._listed], np.int64)
        # Rows that were prepared under a key have the input ranges of a whole source.
        window, pack = window_bytes(context.spec, is_released=False), context.spec.pack
        is_free = not prepare or prepare.is_traced or 0 < (window or 0) < _SMALL_WINDOW_BYTES
        least = _RANGE_BYTES_A_ROW_TOKEN * pack.length if pack and not pack.split else 0
        self._cutting = Cutting.of(int(self._weights.sum()), window, least) if is_free else None
        self._rounds = Rounds()
        if isinstance(input, Unconverted) and FORMATS[input.format].has_lines:
            self._rounds = Rounds.of(self._weights, SHARD_BYTES, whole_shards=not is_free)
            if is_free and self._rounds.shifts and self._has_gaps(input):
                self._rounds = Rounds.of(self._weights, SHARD_BYTES, whole_shards=True)
        self._sections = weakref.WeakValueDictionary[Any, _Section]()
        self._segments = weakref.WeakValueDictionary[Any, SegmentRanges]()
        self._lanes, self._segments_made, self._early_share = set[int](), 0, _EARLY_SHARE
        self.stored_step: StoredStep[Any, Any] | None = None
        self.is_split = False
        self.files = self._first_files()

    @property
    def paths(self) -> list[str]:
        return [os.fsdecode(file.path) for file in self._listed]

    @property
    def functions(self) -> list[str]:
        """The keys of its `reader` and `prepare`, which stand for rows that are not yet made."""
        both = (self._context.readers.get(id(self._source.reader)), self._prepare)
        return [each.key for each in both if each]

    def content(self) -> list[Any]:
        """What states compare of the files that are not yet read. A stored format."""
        subset, folders = self._context.spec.subset, self._listing.folders

        def described(file: File) -> tuple[Any, ...]:
            """Unless it is by a column, a split goes by the file's name."""
            is_named = subset is not None and subset.by in POSITIONAL
            word = file_word(file, folders.get(file.path, b"")) if is_named else None
            return file.size, file.partition, word

        if isinstance(self._input, Unconverted):
            return list(map(described, self._listed))
        return [
            (*described(file), footer.digest)
            + (file.table_metadata.content if file.table_metadata else ())
            for file, footer in zip(self._input.files, self._input.footers, strict=True)
            if any(footer.rows)
        ]

    def split(self) -> FileMetadata:
        """None of the files are cut or counted at the start."""
        return self.files.only([])

    # Before the recipe is resolved

    def _first_files(self) -> FileMetadata:
        """Whichever part of a split is read, these have the same rows."""
        if not self._prepare and isinstance(self._input, FileMetadata):
            return self._input
        for indexes, number in self._first_sections(np.arange(len(self._listed))):
            self._first_section = indexes, number
            self._sampled_path = self._listed[indexes[0]].path
            if number is not None:
                converted = self._converted(self._context, indexes, number)
                if not self._has_named_keys(*converted):
                    continue
            files, convert, _ = self._read(self._context, indexes, number, self._input_columns)
            if not files.group_rows.any():
                continue
            if not self._prepare:
                self.stored_step = self._first_convert = convert
                return files
            self.is_split = any(file.subset for file in files.files)
            files = with_subset(files, None)
            step = PrepareStep(self._context, self._prepare, convert, is_partial=True)
            planned = step.plan(files, cutting=self._cutting, sampled=self._sampled_path)
            for some in _doubling(np.arange(len(planned))):
                prepared = step.make(files, [planned[index] for index in some])
                if prepared.group_rows.any():
                    self._first_inputs = [planned[index].input for index in some]
                    self.stored_step = self._first_step = step
                    self._first_convert = convert
                    return self._columns.matched(prepared, self._listing)[0]
        steps = " left after its own filter and prepare" if self._prepare else ""
        raise SpecError(f"{self.label} has no rows{steps}; check that it is the right source")

    def _first_sections(self, indexes: Integers) -> Iterator[tuple[Integers, int | None]]:
        """Ever more files, starting with a round of the first that is not unusually small."""
        sizes = self._weights[indexes]
        in_turn = indexes[np.argsort(2 * sizes < np.median(sizes), kind="stable")]
        if self._rounds.shifts:
            # With no function or packing to name the columns, more rows have to show them all.
            names_columns = self._prepare or named_outputs(self._context.spec) is not None
            ends = self._rounds.edges(int(self._weights[in_turn[0]]))[1:-1]
            yield in_turn[:1], 0 if names_columns else max(bisect.bisect(ends, SHARD_BYTES) - 1, 0)
        yield from ((np.sort(each), None) for each in _doubling(in_turn))

    def _has_gaps(self, input: Unconverted) -> bool:
        """Whether the first lines lack values. A few lines would then not show all the columns."""
        if not FORMATS[input.format].has_json_values:
            return False
        first = np.flatnonzero(2 * self._weights >= np.median(self._weights))[:1]
        size = min(int(self._weights.sum()) // _PROBED_PART, _MOST_PROBED_BYTES)
        convert = ConvertStep(self._context, self._source, is_scratch=True, may_be_empty=True)
        files = convert.apply(*input.only(first), [[0, size]])
        has_gaps = any(shard.has_gaps for _, each in convert.made for shard in each.shards)
        return has_gaps or not self._has_named_keys(files, convert)

    def _has_named_keys(self, files: FileMetadata, convert: ConvertStep) -> bool:
        """A key that is rare may be missing from a round."""
        context = self._context
        found = convert.reading_schemas(
            files, lambda: describe(context.workers, files, context.storage) if files.files else []
        )
        known = {*files.partitions, FILE, ROW, SOURCE}.union(*(each.names for each in found))
        return known.issuperset(keys_read(context.spec, self._source).names)

    def _converted(
        self, context: Context, indexes: Integers, number: int | None
    ) -> tuple[FileMetadata, ConvertStep]:
        """Round `number` of these files, or with None all of them."""
        is_scratch = bool(self._prepare)
        convert = ConvertStep(context, self._source, is_scratch=is_scratch, may_be_empty=True)
        if isinstance(self._input, FileMetadata):
            return self._input.only(indexes.tolist()), convert
        some, edges = self._input.only(indexes), []
        if number is not None and self._rounds.shifts:
            edges = [self._rounds.edges(file.size)[: number + 2] for file in some.listing.files]
        files = convert.apply(*some, edges)
        if number in (None, len(self._rounds.shifts)):
            refuse_copies(
                context.workers, some.listing, files.files, files.footers, context.storage
            )
        return files, convert

    def _read(
        self, context: Context, indexes: Integers, number: int | None, columns: Columns
    ) -> tuple[FileMetadata, ConvertStep, OtherTables]:
        """The same, and selected."""
        files, convert = self._converted(context, indexes, number)
        if isinstance(self._input, FileMetadata) or not files.files:
            return files, convert, self.other_tables
        convert.hold_scratch(sum(each.convert.held_bytes for each in self._sections.values()))
        selected, other_tables = convert.reading_schemas(
            files, lambda: self._select(context, files, columns)
        )
        return selected, convert, other_tables

    def _select(
        self, context: Context, files: FileMetadata, columns: Columns
    ) -> tuple[FileMetadata, OtherTables]:
        return select_rows(
            context, self._source, self._listing, files, columns, bool(self._prepare)
        )

    # After it

    def start(
        self,
        number: int,
        all_files: list[FileMetadata],
        recipe: Recipe,
        sizings: list[requests.Sizing],
        living: Living,
    ) -> SourceRanges:
        """Gives the counted sample. The recipe was resolved from `all_files`, with `sizings`."""
        self._number, self._all_files, self._recipe = number, all_files, recipe
        self._living, spec = living, self._context.spec
        schema_groups = (schema_group for schema_group, _, _ in all_files[number].schema_groups)
        self._schemas = {
            _schema_of(all_files[number], schema_group): (sizing, tuple[Cast, ...]())
            for schema_group, sizing in zip(schema_groups, sizings, strict=True)
        }
        if isinstance(self._input, FileMetadata) and not self._prepare:
            self._input = self._split(self._context, self._input)
        if isinstance(self._input, FileMetadata):
            pairs = zip(self._input.files, self._input.footers, strict=True)
            self._weights *= [any(footer.rows) and f.subset != NO_ROWS for f, footer in pairs]
        self._kept = np.flatnonzero(self._weights)
        self._sample, self.estimate = self._take_sample()
        subset = spec.subset and (spec.subset.start, spec.subset.stop, spec.subset.seed)
        rules = (filter_terms(self._source.filter), filter_terms(spec.filter), subset)
        rules += (spec.subset.by,) if spec.subset else ()  # type: ignore[assignment]
        digest = short_digest([repr(rules).encode()]) if any(rules) else ""
        if self._prepare:
            self._first_convert.discard(deletes=False)  # Some lane will read these files soon.
        return dataclasses.replace(self._sample.ranges, filter_digest=digest, stream=self)

    def _take_sample(self) -> tuple[SegmentRanges, Estimate]:
        """Under masking it must have a row, which is the placeholder for corrupt ones."""
        if not len(self._kept):
            raise self._empty()
        # The rows that gave the columns are made already.
        made = [self._first_section] if self.stored_step else []
        for indexes, number in itertools.chain(made, self._first_sections(self._kept)):
            section = self._open_section(indexes, number, is_sample=True)
            for some in _doubling(np.arange(len(section.sizes))):
                sample = self._make(section, some)
                if len(sample.ranges.manifest) or not self._recipe.masks:
                    section.convert.discard(deletes=False)
                    return sample, self._estimate(sample, section, some, indexes, number)
        raise self._empty()

    def _estimate(
        self,
        sample: SegmentRanges,
        section: _Section,
        some: Integers,
        indexes: Integers,
        number: int | None,
    ) -> Estimate:
        """From `some` input ranges of a section, which is a round of the files at `indexes`."""
        files = [self._listed[index] for index in indexes]
        listed_bytes = float(sum(file.size for file in files))
        if number is not None:
            start, stop = self._rounds.edges(files[0].size)[number : number + 2]
            is_packed = re.search(f"{COMPRESSED_SUFFIX}$", os.fsdecode(files[0].path))
            listed_bytes = max(stop - start, 1) / (_USUAL_COMPRESSION if is_packed else 1)
        input_bytes = int(section.sizes.sum()) / listed_bytes * int(self._weights.sum())
        subset = self._context.spec.subset
        if subset and self.is_split and self._weights.all():
            input_bytes *= subset.stop - subset.start
        range_bytes = int(section.sizes.max())
        if self._prepare and self._cutting:
            range_bytes = max(range_bytes, self._cutting.range_bytes)
        read_bytes = int(section.sizes[some].sum())
        return order.estimate_from(
            sample.ranges.manifest, read_bytes, int(input_bytes), range_bytes
        )

    def first_reads(self, settings: Settings) -> FirstReads:
        """What the first lane does before its first batch. This reads no rows."""
        files = self._dealt(settings, 0, 0)
        indexes = self._kept[files.lists[0]]
        if isinstance(self._input, Unconverted):
            sizes = self._weights[indexes].tolist()
            read_bytes = sum(min(size, self._rounds.edges(size)[1]) for size in sizes)
            return FirstReads(len(indexes), read_bytes, int(self._weights.sum()))
        section = self._open_section(indexes, 0)
        first = self._inputs(settings, section, Cursor(), files).lists[0]
        if section.ranges is None:
            paths = {section.planned[n].input.ranges[0].file.path for n in first}
        else:
            paths = {each.file.path for each in section.ranges.ranges(first)}
        return FirstReads(len(paths), int(section.sizes[first].sum()), int(self._weights.sum()))

    def make_all(self, settings: Settings) -> Iterator[SegmentRanges]:
        """Convert and prepare all the rows, as any lanes will ask for them."""
        for indexes in self._dealt(dataclasses.replace(settings, lanes=1), 0, 0).lists:
            for number in range(len(self._rounds.shifts) + 1):
                section = self._open_section(self._kept[indexes], number)
                yield self._make(section, np.arange(len(section.sizes)))
                section.convert.discard()

    def _empty(self) -> SpecError:
        return SpecError(
            f"{self.label} is empty after the filter, so it cannot feed an endless stream; remove "
            "it or give it data"
        )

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
        starts = _Starts(self._context, key_of(self._key, settings.lanes, lane))
        if cursor.start < position:
            cursor = max(cursor, starts.last_before(position))
        most_passes = 1 if settings.lanes == 1 else _MOST_EMPTY_PASSES * settings.lanes
        last_filled = cursor.pass_number
        activity = "Counting up to the position" if cursor.start < position else ""
        with progress(activity, position - cursor.start, 1.0) as advance:
            while True:
                # The previous one lives meanwhile, and so keeps their section open.
                segment = self._segment(settings, lane, cursor)
                starts.record(segment.following, segment.rows.keeps[0], self.label)
                if segment.has(position):
                    return segment
                advance(items := segment.following.start - cursor.start)
                last_filled, cursor = (
                    cursor.pass_number if items else last_filled,
                    segment.following,
                )
                if cursor.pass_number - last_filled > most_passes:
                    raise self._empty()

    @functools.cached_property
    def _key(self) -> bytes:
        """Covers all that decides the counts of a lane's segments."""
        spec, prepare = self._context.spec, self._prepare
        counting = replace(self._recipe, names=(), dense=(), host=(), host_schema=b"", casts=())
        rules = (
            counting,
            pickled_filter(self._source),
            repr((spec.subset, spec.shuffle_window, spec.seed, self._number)),
            prepare and (prepare.key, prepare.columns, [e for _, e in self._first_step.made]),
            self._source.reader and (self._first_convert.request.code_key, self.files.files),
            [VERSIONS[step] for step in ("footers", "convert", "count")],
            sorted(self._listing.folders.items()),
        )
        return step_keys("starts", rules, [self._listed])[0]

    def _segment(self, settings: Settings, lane: int, cursor: Cursor) -> Segment:
        files = self._dealt(settings, cursor.pass_number, lane)
        rounds = len(self._rounds.shifts) + 1
        name = (settings.lanes, cursor.pass_number, files.team, cursor.section)
        if (section := self._sections.get(name)) is None:
            place, number = divmod(cursor.section, rounds)
            section = self._open_section(self._kept[files.lists[place]], number)
            self._sections[name] = section
        inputs = self._inputs(settings, section, cursor, files)
        if (rows := self._segments.get(own := (*name, inputs.team, cursor.segment))) is None:
            self._lanes.add(lane)
            rows = self._segments[own] = self._make_with_early(section, inputs, cursor.segment)
            self._segments_made += 1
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

    def _make_with_early(self, section: _Section, inputs: Dealt, number: int) -> SegmentRanges:
        """What only saves work gives way if the store is full."""
        try:
            self._prepare_early(section, inputs, number)
            return self._make(section, inputs.lists[number])
        except StoreError as error:
            if error.code != "store_full":
                raise
        self._early_share /= 2
        for each in list(self._sections.values()):
            each.early.clear()
            each.convert.discard(deletes=False)
        gc.collect()  # Holds end when they are collected, and the error's frames had some.
        return self._make(section, inputs.lists[number])

    def _prepare_early(self, section: _Section, inputs: Dealt, number: int) -> None:
        """If the store cannot keep a section's converted files, each segment would convert them.

        So the following segments are prepared with this one: as many as fit, but few at first.
        """
        if section.prepare is None or section.convert.held_bytes or not section.convert.made:
            return
        if section.early.get(inputs.team, (-1,))[0] >= number:
            return
        section.early.pop(inputs.team, None)
        growth = max(self.estimate.size / max(self.estimate.input_bytes, 1), _LEAST_GROWTH)
        room = self._early_share * self._context.store.room_bytes() / len(self._lanes)
        lists = inputs.lists[number:][: 1 + _EARLY_GROWTH * self._segments_made // len(self._lanes)]
        sizes = np.cumsum([growth * section.sizes[each].sum() for each in lists])
        if (count := int(sizes.searchsorted(room))) > 1:
            indexes = np.sort(np.concatenate(lists[:count]))
            step, _ = self._prepared(self._context.with_own_holds(), section, indexes)
            section.early[inputs.team] = number + count - 1, step

    def _prepared(
        self, context: Context, section: _Section, indexes: Integers
    ) -> tuple[PrepareStep, FileMetadata]:
        assert section.prepare is not None
        step = copy.copy(section.prepare)
        step.context = context
        # Rows are numbered from 0 in each entry, since those before it are not counted.
        planned = [section.planned[n]._replace(file_number=n) for n in indexes.tolist()]
        return step, step.make(section.files, planned)

    def _dealt(self, settings: Settings, pass_number: int, lane: int) -> Dealt:
        least = _LEAST_FILES_IN_PLACE if isinstance(self._input, FileMetadata) else 1
        sizes = self._weights[self._kept]
        return order.sections_of(sizes, settings, self._number, pass_number, lane, least)

    def _inputs(self, settings: Settings, section: _Section, cursor: Cursor, files: Dealt) -> Dealt:
        sizes, is_head = section.sizes, section.is_head
        return order.segments_of(sizes, settings, self._number, cursor, files, is_head)

    def _open_section(
        self, indexes: Integers, number: int | None, *, is_sample: bool = False
    ) -> _Section:
        context = self._context.with_own_holds()
        files, convert, other_tables = self._read(
            context, indexes, number, self._input_columns.fork(context.workers)
        )
        if self._source.reader:
            self._first_convert.restore()  # It raises if a file that the reader reads has changed.
        if not files.group_rows.any():
            return _Section(files, convert, np.zeros(0, np.int64))
        if self._prepare:
            if any(file.subset for file in files.files) != self.is_split:
                raise self._unlike(files.files[0], "do not all have the column of the split")
            step = PrepareStep(context, self._prepare, convert, is_partial=True)
            step.version = self._first_step.version
            files = with_subset(files, None) if is_sample else files
            # No run begins with a later round.
            cutting = self._cutting and self._cutting._replace(has_heads=not number)
            planned = step.plan(files, is_checked=True, cutting=cutting, sampled=self._sampled_path)
            sizes = np.array([max(each.size, 1) for each in planned], np.int64)
            return _Section(files, convert, sizes, step, planned)
        if isinstance(self._input, Unconverted):
            self._living.add_step(convert)
            files = self._split(context, files)
        ranges = self._cut(context, files)
        return _Section(files, convert, ranges.manifest.size, None, (), ranges, other_tables)

    def _make(self, section: _Section, indexes: Integers) -> SegmentRanges:
        """Prepare and count some of a section's input ranges."""
        context = self._context.with_own_holds(keeps_responses=section.prepare is None)
        step = None
        if section.ranges is not None:
            ranges, other_tables = only_ranges(section.ranges, indexes), section.other_tables
        else:
            files, other_tables = section.files.only([]), None
            if section.prepare is not None and len(indexes):
                step, files = self._prepared(context, section, indexes)
                self._living.add_step(step)
                self._check_prepare_is_unchanged()
            if files.group_rows.any():
                files, other_tables = self._columns.fork(context.workers).matched(
                    files, self._listing
                )
                files = files if self.is_split else self._split(context, files)
            ranges = self._cut(context, files if files.group_rows.any() else files.only([]))
        if len(ranges.manifest):
            ranges = CountStep(context, self._recipe).apply(ranges)
        if other_tables is not None and other_tables.paths:
            other_tables.check({each.file.path for each in ranges.ranges(slice(None))})
        rows = SegmentRanges(ranges, (context, section, step))
        self._living.add_segment(rows)
        return rows

    def _split(self, context: Context, files: FileMetadata) -> FileMetadata:
        subset = context.spec.subset
        return SplitStep(context, subset, self._listing.folders).apply(files) if subset else files

    def _check_prepare_is_unchanged(self) -> None:
        """A worker that starts later reads the function's files as they are then."""
        if self._first_step.request.is_traced:
            again = self._first_step.run(self._first_inputs)
            digests = [each.digest for each in again if isinstance(each, Prepared)]
            if digests != [each.digest for _, each in self._first_step.made]:
                raise TransformError(
                    f"prepare now gives other rows for {self._first_inputs[0].place}, so a file "
                    "that it reads has changed since the client was made; restore that file, or "
                    "start afresh with a new client"
                )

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
        least = _PREPARED_RANGE_BYTES if self._prepare and not context.spec.shuffle_window else 0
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
            f"{self.label}, from which an endless stream takes its columns. Name the outputs with "
            "columns=[...], or have prepare always return the same ones",
            code="schema_mismatch",
        )


def _schema_of(files: FileMetadata, schema_group: requests.SchemaGroup) -> tuple[Any, ...]:
    return files.schemas[schema_group.file], schema_group.changed, schema_group.file.renames


def _doubling(indexes: Integers) -> Iterator[Integers]:
    """The first, the next two, the next four, and so on."""
    return (indexes[2**n - 1 : 2 ** (n + 1) - 1] for n in range(len(indexes).bit_length()))


class _Starts:
    """The cursors of one lane's segments, in the store."""

    def __init__(self, context: Context, key: bytes) -> None:
        self._context, self._key = context, key

    def last_before(self, position: int) -> Cursor:
        """The last that is stored and starts no later. Any may be missing, at the cost of time."""
        best = Cursor()
        found = [each for each in self._share(dict.fromkeys(_DIGITS)) if each.start <= position]
        for step in (each for each in _DIGITS if found and each <= max(found).number):
            later = self._share(dict.fromkeys(best.number + step * n for n in range(1, 16)))
            best = max([best, *(each for each in later if each.start <= position)])
        return best

    def record(self, cursor: Cursor, holder: Context, label: str) -> None:
        """`holder` keeps those by which `last_before` comes to it, or to the one before it."""
        numbers = {n - n % step for n in (cursor.number - 1, cursor.number) for step in _DIGITS}
        keys = [self._key_of(number) for number in sorted({*numbers, *_DIGITS})]
        holder.store.hold(self._key.hex(), keys)
        if self._share({cursor.number: cursor}) != [cursor]:
            raise DataError(
                f"{label} no longer gives the rows that it gave when this stream was first read, "
                "so positions in it have moved. Restore the files, and make prepare and the filter "
                "depend on their rows alone; or empty the store with `shmloader store --prune 0` "
                "and start afresh",
                code="file_changed",
            )

    def _key_of(self, number: int) -> bytes:
        return key_of(self._key, number)

    def _share(self, cursors: dict[int, Cursor | None]) -> list[Cursor]:
        """Store those that are given, unless they are stored. Gives all that the store has."""
        notes = [
            Note(self._key_of(n), each and messages.encode(each)) for n, each in cursors.items()
        ]
        tasks = [("the reading of a stream's counts", [note]) for note in notes]
        request = ShareNotes(self._context.store.settings)
        found = self._context.workers.ask(request, tasks, bytes | None, remember=False)
        return [msgspec.msgpack.decode(each, type=Cursor) for each in found if each is not None]
