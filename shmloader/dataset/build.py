"""The steps of indexing, in order: survey the files, prepare, resolve a recipe, cut and count."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from shmloader import checks
from shmloader.cache.store import Store, with_repair
from shmloader.capture.shipping import Shipped, ship
from shmloader.index.masking import first_readable
from shmloader.names import FILE, ROW
from shmloader.order import manifest
from shmloader.order.binpacking import cut_bundles
from shmloader.order.indices import Integers
from shmloader.order.manifest import cut_groups
from shmloader.protocol import messages, requests
from shmloader.protocol.blocks import layout_of
from shmloader.protocol.digests import short_digest
from shmloader.protocol.recipe import File, Recipe
from shmloader.protocol.requests import Workers
from shmloader.spec import GROUP, Prepare, Source, Spec, given_lanes, mix_of, read_sources
from shmloader.system.credentials import pickled_storage

from .caching import CachingWorkers
from .classes import decodes_files, with_labels
from .columns import (
    Columns,
    OtherTables,
    delivered_renames,
    keys_read,
    pickled_filter,
    resolve,
    state_advice,
    wanted_names,
)
from .convert import Converter
from .count import count_ranges, in_ranges
from .dataset import Dataset, SourceRanges
from .prepare import Derivation, prepare_files
from .select import check_rows_stay_put, splits_before_prepare, with_filter, with_subset
from .source import FileMetadata, list_source, metadata


def build_dataset(
    workers: Workers,
    spec: Spec,
    storage_options: Mapping[str, Any] | None,
    store: Store,
    *,
    tolerant: bool = False,
) -> Dataset:
    """A `tolerant` index goes on past bad files, and serves only to describe the data."""
    sources = read_sources(spec)
    storage = pickled_storage(storage_options, [path for each in sources for path in each.paths])
    shipped = _shipped([source.prepare or spec.prepare for source in sources])
    if any(shipped):
        store.open("prepared rows")
    return _Builder(CachingWorkers(workers, store), spec, storage, store, shipped, tolerant).index()


def _shipped(prepares: list[Any]) -> list[Shipped | None]:
    """Each source's `prepare`. One that several share is captured once."""
    distinct = {id(prepare): prepare for prepare in prepares if isinstance(prepare, Prepare)}
    shipped = {key: ship(prepare) for key, prepare in distinct.items()}
    return [shipped.get(id(prepare)) for prepare in prepares]


class _Opened(NamedTuple):
    """A source's files, converted and prepared. `is_split` if the split came before `prepare`."""

    metadata: FileMetadata
    other_tables: OtherTables
    is_split: bool
    derivation: Derivation | None


@dataclasses.dataclass(frozen=True)
class _Builder:
    workers: Workers
    spec: Spec
    storage: bytes
    store: Store
    prepares: list[Shipped | None]
    tolerant: bool
    #: Lists stray files among loose ones, as 0.2.0 did.
    keeps_strays: bool = False

    def index(self) -> Dataset:
        return with_repair(self._attempt, lambda: self.store.renew(now=True))

    def _attempt(self) -> Dataset:
        workers, spec, storage = self.workers, self.spec, self.storage
        sources, filter = read_sources(spec), pickled_filter(spec)
        listings = list(map(self._list, sources, self.prepares))
        labelled = with_labels(spec, sources, listings)
        converter = Converter(workers, self.store, storage, self._skips_bad_files)
        columns = Columns(workers, storage, wanted_names(spec), is_alone=len(sources) == 1)
        opened = [
            self._open(source, shipped, listing, converter, columns)
            for source, shipped, listing in zip(
                sources, self.prepares, labelled.listings, strict=True
            )
        ]
        derivations = [each.derivation for each in opened if each.derivation is not None]

        all_metadata = [each.metadata for each in opened]
        resolution = resolve(workers, spec, all_metadata, filter, storage)
        recipe = replace(resolution.recipe, filter=filter, storage=storage)
        for each in opened:
            if not (filter or each.metadata.drops_rows):
                each.other_tables.check()
        # After resolving, since what a column is like must not depend on the part.
        for place, (each, listing) in enumerate(zip(opened, listings, strict=True)):
            if spec.subset is not None and not each.is_split:
                all_metadata[place] = with_subset(
                    workers, spec, each.metadata, listing.folders, storage
                )

        indexed = self._cut_and_count(all_metadata, resolution.sizings, recipe)
        for each in opened:
            if each.other_tables.paths:  # A filter may have dropped all their rows.
                ranges = (
                    row_range for source in indexed for row_range in source.ranges(slice(None))
                )
                each.other_tables.check({row_range.file.path for row_range in ranges})
        if spec.on_error == "mask" and not layout_of(recipe).has_own_items and not self.tolerant:
            recipe = replace(recipe, placeholder=first_readable(workers, indexed, recipe))

        all_metadata = [source.metadata for source in indexed]
        return Dataset(
            recipe,
            resolution.host_types,
            indexed,
            _data_digests(spec, all_metadata, recipe),
            self.store,
            [*converter.conversions, *derivations],
            json_outputs=resolution.json_outputs,
            unread_lists=resolution.unread_lists,
            with_legacy_split=self._with_legacy_split(listings, opened),
            with_strays=self._with_strays(),
            classes=labelled.classes,
            state_advice="".join(listing.state_advice for listing in listings)
            + labelled.state_advice
            + state_advice(all_metadata, recipe)
            + _json_advice(derivations),
        )

    @property
    def _skips_bad_files(self) -> bool:
        return self.spec.on_error == "mask" or self.tolerant

    def _list(self, source: Source, shipped: Shipped | None) -> requests.Listing:
        filter = pickled_filter(self.spec)
        return list_source(
            self.workers,
            source,
            # The Spec's filter is about the prepared rows, so it cannot rule files out.
            pickled_filter(source) or (b"" if shipped else filter),
            filter,
            self.storage,
            only_images=decodes_files(self.spec) and not self.keeps_strays,
            keeps_strays=self.keeps_strays,
        )

    def _open(
        self,
        source: Source,
        shipped: Shipped | None,
        listing: requests.Listing,
        converter: Converter,
        columns: Columns,
    ) -> _Opened:
        workers, spec, storage, masks = self.workers, self.spec, self.storage, self._skips_bad_files
        convert = dataclasses.replace(converter, keys=keys_read(spec, source)).metadata
        found = metadata(workers, source, listing, storage, convert, masks=masks)
        inputs = Columns(workers, storage, shipped.columns, is_alone=True) if shipped else columns
        found, other_tables = inputs.matched(found, listing)
        check_rows_stay_put(spec, source, found)
        if own_filter := pickled_filter(source):
            found = with_filter(workers, spec, found, own_filter, storage)
        if shipped is None:
            return _Opened(found, other_tables, False, None)
        if is_split := splits_before_prepare(workers, spec, found, storage):
            found = with_subset(workers, spec, found, listing.folders, storage)
        other_tables.check()
        found, derivation = prepare_files(workers, found, shipped, self.store, storage, masks=masks)
        return _Opened(*columns.matched(found, listing), is_split, derivation)

    def _cut_and_count(
        self, all_metadata: list[FileMetadata], sizings: list[list[requests.Sizing]], recipe: Recipe
    ) -> list[SourceRanges]:
        sizes = list(map(_loose_bytes, all_metadata, sizings))
        joined: tuple[FileMetadata, ...] = ()
        if mix_of(self.spec).is_joined:
            joined, all_metadata, sizes = (
                tuple(all_metadata),
                [_joined(all_metadata)],
                [np.concatenate(sizes)],
            )
        memory_bytes = self.workers.memory_bytes // len(all_metadata)
        always_counts = recipe.selects or recipe.grouping or layout_of(recipe).has_own_items
        indexed = []
        for found, loose in zip(all_metadata, sizes, strict=True):
            source = _with_ranges(found, loose, recipe, self.spec, memory_bytes)
            source = dataclasses.replace(source, joined=joined)
            if always_counts or found.drops_rows:
                source = count_ranges(self.workers, source, recipe, self.spec)
            indexed.append(source)
        return indexed

    def _with_legacy_split(
        self, listings: list[requests.Listing], opened: list[_Opened]
    ) -> Callable[[], Dataset] | None:
        if (subset := self.spec.subset) is None or subset.legacy:
            return None
        has_namesakes = subset.by in (None, FILE, GROUP) and any(each.folders for each in listings)
        if not has_namesakes and not any(each.is_split for each in opened):
            return None
        spec = dataclasses.replace(self.spec, subset=dataclasses.replace(subset, legacy=True))
        return dataclasses.replace(self, spec=spec, keeps_strays=False).index

    def _with_strays(self) -> Callable[[], Dataset] | None:
        for source in read_sources(self.spec):
            is_filtered = self.spec.filter is not None or source.filter is not None
            if source.format == "files" and is_filtered:
                return dataclasses.replace(self, keeps_strays=True).index
        return None


def _data_digests(spec: Spec, all_metadata: list[FileMetadata], recipe: Recipe) -> dict[int, str]:
    """A stored format: states hold these."""
    files = (
        [
            (*_content(file, footer), file.partition)
            + (file.table_metadata.content if file.table_metadata else ())
            + tuple(delivered_renames(file, recipe))
            for file, footer in zip(found.files, found.footers, strict=True)
            if any(footer.rows)
        ]
        for found in all_metadata
    )
    encoded = list(map(messages.encode, files))
    mix = mix_of(spec)
    counts = [1] if mix.is_joined else mix.begun_counts
    return {count: short_digest(encoded[:count]) for count in counts}


def _json_advice(derivations: list[Derivation]) -> str:
    if not any(each.reads_json for each in derivations):
        return ""
    return (
        " If shmloader 0.2 saved it: that gave prepare nested JSON with keys added or numbers "
        "changed, and no Spec gives those rows any more."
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


def _loose_bytes(found: FileMetadata, sizings: list[requests.Sizing]) -> Integers:
    """For each row group, an estimate of its host columns or documents."""
    rows = found.group_rows
    loose = np.zeros_like(rows)
    for (_, groups, measures), sizing in zip(found.variants, sizings, strict=True):
        if len(groups):
            loose[groups] = manifest.loose_bytes(
                rows[groups], measures, sizing.row_bytes, sizing.weights
            )
    return loose


def _with_ranges(
    found: FileMetadata, loose: Integers, recipe: Recipe, spec: Spec, memory_bytes: int
) -> SourceRanges:
    """Estimate each row group's decoded size, and cut the large ones."""
    rows = found.group_rows
    # Asking where rows came from, or masking bad ones, must not change their order.
    unsized = ((), ((ROW,),), ((FILE,),))
    row_bytes = sum(output.row_bytes for output in recipe.dense if output.sources not in unsized)
    size = manifest.group_bytes(rows, row_bytes, loose)
    limit = manifest.range_limit(
        checks.size("shuffle_window", spec.shuffle_window),
        memory_bytes // (given_lanes(spec) or 1),
        shuffles=spec.shuffle,
        masks=recipe.masks,
    )
    if recipe.fitting:
        parts, owners = cut_bundles(found.group_first_row, rows, size, limit)
        return in_ranges(SourceRanges(found, parts, loose), owners)
    return SourceRanges(found, cut_groups(rows, size, limit), loose)
