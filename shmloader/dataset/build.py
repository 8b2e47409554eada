"""Compiles a `Spec` to a `Dataset`.

Each source is listed, and its steps are applied to its files: convert, the source's own filter,
the split, and `prepare`. The columns of all sources are then resolved into one recipe, and each
source is cut into row ranges, which are counted.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from shmloader.cache.store import Store, with_repair
from shmloader.errors import SpecError
from shmloader.protocol import messages, requests
from shmloader.protocol.blocks import layout_of
from shmloader.protocol.digests import short_digest
from shmloader.protocol.recipe import File, Recipe
from shmloader.protocol.requests import Workers
from shmloader.spec import (
    Arrays,
    Source,
    Spec,
    mix_of,
    named_media,
    read_sources,
    without_functions,
)
from shmloader.system.credentials import pickled_storage

from .arrays import list_arrays
from .classes import decoded_kinds, with_labels
from .columns import (
    Columns,
    OtherTables,
    adds_source_names,
    delivered_renames,
    pickled_filter,
    resolve,
    wanted_names,
    with_source_names,
)
from .convert import ConvertStep
from .count import CountStep, cut_ranges, first_readable, loose_bytes_of
from .dataset import Dataset, Living, Origin, SourceRanges
from .part_files import files_to_convert
from .prepare import PrepareStep, capture_prepares
from .select import SplitStep, select_rows
from .series import with_series
from .source import FileMetadata, in_pieces, label_of, list_source, metadata
from .step import Background, CachingWorkers, CapturedPrepare, Context, StoredStep
from .stream_input import Unconverted
from .streamed import StreamedSource, is_worth_streaming, may_stream


def build_dataset(
    workers: Workers,
    spec: Spec,
    storage_options: Mapping[str, Any] | None,
    store: Store,
    *,
    tolerant: bool = False,
    streams: bool = True,
    background: Background | None = None,
) -> Dataset:
    """A `tolerant` dataset goes on past bad files, and serves only to describe the data.

    If it `streams`, large sources of an endless shuffled stream are only sampled now; see
    `streamed.py`. Their batches need `background`, which then stands for `workers`.
    """
    sources = read_sources(spec)
    paths = [path for each in sources for path in each.paths]
    paths += [each.root for each in named_media(spec).values() if each.root]
    storage = pickled_storage(storage_options, paths)
    store.log_in(storage_options, paths)
    prepares = capture_prepares([source.prepare or spec.prepare for source in sources])
    readers = capture_prepares([source.reader for source in sources])
    spec = without_functions(spec)
    if any(prepares):
        store.open("prepared rows")
    skips_bad_files = spec.on_error == "mask" or tolerant
    context = Context(
        spec,
        CachingWorkers(background or workers, store),
        store,
        storage,
        skips_bad_files,
        {id(each.reader): reader for each, reader in zip(read_sources(spec), readers, strict=True)},
        background,
    )
    return _Builder(context, prepares, tolerant, streams).build()


class _Pipeline:
    """Applies one source's steps. `columns` gives all sources one spelling of each column.

    Attributes:
        files: The files that have the source's rows after those steps.
        other_tables: Those of the files that have none of the columns.
        stored_step: The step that made the files, unless they are read in place.
        is_split: Whether the split came before `prepare`.
    """

    other_tables: OtherTables

    def __init__(
        self,
        context: Context,
        source: Source,
        listing: requests.Listing,
        prepare: CapturedPrepare | None,
        columns: Columns,
        convert: ConvertStep,
        files: FileMetadata,
    ) -> None:
        self._context, self._listing = context, listing
        workers, storage = context.workers, context.storage
        self.stored_step: StoredStep[Any, Any] | None = convert if convert.made else None
        self.is_split = False
        if prepare is None:
            self.files, self.other_tables = select_rows(
                context, source, listing, files, columns, False
            )
            return
        inputs = Columns(workers, storage, prepare.columns, is_alone=True)
        selected, _ = convert.reading_schemas(
            files, lambda: select_rows(context, source, listing, files, inputs, True)
        )
        self.is_split = any(file.subset for file in selected.files)
        self.stored_step = step = PrepareStep(context, prepare, convert)
        self.files, self.other_tables = columns.matched(step.apply(selected), listing)

    def split(self) -> FileMetadata:
        """The files, with the rule of the split if there is one."""
        subset = self._context.spec.subset
        if subset is None or self.is_split:
            return self.files
        return SplitStep(self._context, subset, self._listing.folders).apply(self.files)


class _Gone:
    """Stands for the pipeline of a source whose files no longer exist."""

    stored_step, is_split = None, False

    def __init__(self, source: Source) -> None:
        self.files = FileMetadata(label_of(source.paths), [], [], {}, [])
        self.other_tables = OtherTables(self.files.label, [], [])

    def split(self) -> FileMetadata:
        return self.files


@contextlib.contextmanager
def _noting_if_gone(spec: Spec, number: int, missing: dict[int, SpecError]) -> Iterator[None]:
    """A source that has no weight in a mix's last stage is needed only by earlier batches."""
    try:
        yield
    except SpecError as error:
        mix, source = mix_of(spec), read_sources(spec)[number]
        is_finished = not [*mix.schedule.values()][-1][[*mix.beginnings][number]]
        # Buckets' turns and the labels of class folders follow from all the sources.
        decides_for_others = spec.buckets is not None or (source.is_loose and not source.classes)
        if error.code != "no_files" or not is_finished or decides_for_others:
            raise
        missing[number] = error.with_traceback(None)


@dataclasses.dataclass(frozen=True)
class _Builder:
    context: Context
    prepares: list[CapturedPrepare | None]
    tolerant: bool
    streams: bool
    #: Lists stray files among loose ones, as 0.2.0 did.
    keeps_strays: bool = False
    #: Cuts row ranges for the order of releases up to 0.2.
    is_released: bool = False

    def build(self) -> Dataset:
        return with_repair(self._attempt, lambda: self.context.store.renew(now=True))

    def rebuild(self, **changes: Any) -> Dataset:
        return dataclasses.replace(self, **changes).build()

    def _attempt(self) -> Dataset:
        context = self.context
        spec, workers, storage = context.spec, context.workers, context.storage
        sources, filter = read_sources(spec), pickled_filter(spec)
        missing: dict[int, SpecError] = {}
        listings = [requests.Listing([], [], {})] * len(sources)
        for number, source in enumerate(sources):
            with _noting_if_gone(spec, number, missing):
                listings[number] = self._list(source, self.prepares[number])
        labelled = with_labels(spec, sources, listings)
        columns = Columns(workers, storage, wanted_names(spec), is_alone=len(sources) == 1)
        pipelines: list[_Pipeline | StreamedSource | _Gone] = list(map(_Gone, sources))
        for number, each in enumerate(zip(sources, labelled.listings, self.prepares, strict=True)):
            if number not in missing:
                with _noting_if_gone(spec, number, missing):
                    pipelines[number] = self._open(*each, columns)

        whole = [each.files for each in pipelines]
        named = with_source_names(spec, whole)
        resolution = resolve(workers, spec, named, filter, storage)
        seeks = spec.shuffle is True and not self.is_released
        recipe = replace(resolution.recipe, filter=filter, storage=storage, seeks=seeks)
        for pipeline in pipelines:
            if not (filter or pipeline.files.drops_rows):
                pipeline.other_tables.check()

        # The split comes after resolving, since what a column is like must not depend on the part.
        parts = with_source_names(spec, [each.split() for each in pipelines])
        ranges = self._cut(parts, resolution.sizings, recipe)
        ranges = list(map(CountStep(context, recipe).apply, ranges))
        has_names = adds_source_names(spec, whole)
        contents = [_encoded_content(source.metadata, recipe, has_names) for source in ranges]
        steps, living = [each.stored_step for each in pipelines if each.stored_step], Living()
        for step in steps:
            living.add_step(step)
        for n, pipeline in enumerate(pipelines):
            if isinstance(pipeline, StreamedSource):
                ranges[n] = pipeline.start(n, named, recipe, resolution.sizings[n], living)
                first = _encoded_content(named[n], recipe, has_names)
                contents[n] = messages.encode([first, pipeline.content()])
            elif pipeline.other_tables.paths:  # A filter may have dropped all their rows.
                kept = (one.file.path for source in ranges for one in source.ranges(slice(None)))
                pipeline.other_tables.check(set(kept))
        if spec.on_error == "mask" and not layout_of(recipe).has_own_items and not self.tolerant:
            recipe = replace(recipe, placeholder=first_readable(workers, ranges, recipe))

        is_split = any(each.is_split for each in pipelines)
        mix = mix_of(spec)
        dataset = Dataset(
            recipe,
            resolution.host_types,
            [
                dataclasses.replace(one, data_digest=short_digest([own]), missing=missing.get(n))
                for n, (one, own) in enumerate(zip(ranges, contents, strict=True))
            ],
            {n: short_digest(contents[:n]) for n in ([1] if mix.is_joined else mix.begun_counts)},
            context.store,
            steps,
            living,
            Origin(context, listings, is_split, labelled.state_advice, self.rebuild),
            self.is_released,
            json_outputs=resolution.json_outputs,
            unread_lists=resolution.unread_lists,
            classes=labelled.classes,
            is_mappable=all(files.is_mappable for files in whole),
        )
        return with_series(context, dataset, resolution.series) if resolution.series else dataset

    def _open(
        self,
        source: Source,
        listing: requests.Listing,
        prepare: CapturedPrepare | None,
        columns: Columns,
    ) -> _Pipeline | StreamedSource:
        """Read the files' metadata, and apply the steps unless the source is streamed."""
        context, spec = self.context, self.context.spec
        convert = ConvertStep(
            context, source, is_scratch=bool(prepare), may_refer=not self.is_released
        )
        may = self.streams and not self.is_released and may_stream(spec, source, prepare)
        postponed: list[Unconverted] = []

        def convert_or_postpone(*arguments: Any) -> FileMetadata:
            files = Unconverted(*arguments)
            if not (may and is_worth_streaming(spec, source, prepare, files)):
                return convert.apply(*files_to_convert(context, source, prepare, files))
            postponed.append(files)
            return FileMetadata(files.label, [], [], {}, [])

        files = metadata(
            context.workers,
            source,
            listing,
            context.storage,
            convert_or_postpone,
            masks=context.skips_bad_files,
            trusts_names=may,
        )
        if postponed:
            return StreamedSource(context, source, listing, prepare, columns, postponed[0])
        if may and not convert.made and is_worth_streaming(spec, source, prepare, files):
            return StreamedSource(context, source, listing, prepare, columns, files)
        return _Pipeline(context, source, listing, prepare, columns, convert, files)

    def _list(self, source: Source, prepare: CapturedPrepare | None) -> requests.Listing:
        if isinstance(source.path, Arrays):
            return list_arrays(self.context, source.path)
        spec = self.context.spec
        filter = pickled_filter(spec)
        listing = list_source(
            self.context.workers,
            source,
            # The Spec's filter is about the prepared rows, so it cannot rule files out.
            pickled_filter(source) or (b"" if prepare else filter),
            filter,
            self.context.storage,
            media=() if self.keeps_strays else decoded_kinds(spec),
            keeps_strays=self.keeps_strays,
        )
        return in_pieces(listing, source, spec.pack)

    def _cut(
        self, all_files: list[FileMetadata], sizings: list[list[requests.Sizing]], recipe: Recipe
    ) -> list[SourceRanges]:
        spec, memory_bytes = self.context.spec, self.context.workers.memory_bytes
        pairs = zip(all_files, sizings, strict=True)
        sizes = [loose_bytes_of(files, own if files.files else []) for files, own in pairs]
        if mix_of(spec).is_joined:
            one = cut_ranges(
                _joined(all_files),
                np.concatenate(sizes),
                recipe,
                spec,
                memory_bytes,
                self.is_released,
            )
            return [dataclasses.replace(one, joined=tuple(all_files))]
        return [
            cut_ranges(files, loose, recipe, spec, memory_bytes // len(all_files), self.is_released)
            for files, loose in zip(all_files, sizes, strict=True)
        ]


def _encoded_content(found: FileMetadata, recipe: Recipe, has_source_names: bool) -> bytes:
    """A stored format: states hold digests of these. Asking for "_source" must not change them."""
    return messages.encode(
        [
            (*_content(file, footer), file.partition[:-1] if has_source_names else file.partition)
            + (file.table_metadata.content if file.table_metadata else ())
            + tuple(delivered_renames(file, recipe))
            for file, footer in zip(found.files, found.footers, strict=True)
            if any(footer.rows)
        ]
    )


def _content(file: File, footer: requests.Footer) -> tuple[int, bytes | str]:
    if not file.entry:
        return file.size, footer.digest
    # The bytes of a prepared file may depend on pyarrow's version, but not its stamp.
    return 0, footer.json.stamp if footer.json and footer.json.stamp else file.stamp


def _joined(all_metadata: list[FileMetadata]) -> FileMetadata:
    """The files of all, in turn. Each file carries its own source's filter."""
    return FileMetadata(
        ", ".join(found.label for found in all_metadata),
        [file for found in all_metadata for file in found.files],
        [footer for found in all_metadata for footer in found.footers],
        {name: kind for found in all_metadata for name, kind in found.partitions.items()},
        [message for found in all_metadata for message in found.left_out],
        is_prepared=any(found.is_prepared for found in all_metadata),
        pins=tuple(pin for found in all_metadata for pin in found.pins),
    )
