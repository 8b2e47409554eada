"""Cuts a source into row ranges, and counts them.

Footers give the counts, unless a filter or a split drops rows, or the order is counted in tokens or
by group. Then workers read the columns that decide, and the cache keeps each range's counts.

Under bin packing (`Pack(split=False)`), counting packs the documents, and a range's rows are the
packed rows. Such a range holds whole bundles of documents, so it may have parts in several row
groups.
"""

import dataclasses
import itertools
from typing import Any

import numpy as np
from msgspec.structs import replace

from shmloader import checks
from shmloader.dtypes import dtype_of
from shmloader.errors import DataError
from shmloader.names import FILE, ROW
from shmloader.order.binpacking import cut_bundles
from shmloader.order.groups import Groups
from shmloader.order.indices import Integers, ramps, starts_of
from shmloader.order.manifest import (
    GROUP_BYTES,
    Manifest,
    cut_groups,
    group_bytes,
    loose_bytes,
    range_limit,
    short_range_bytes,
)
from shmloader.order.sampler import RELEASED_WINDOW_BYTES
from shmloader.protocol import messages, requests
from shmloader.protocol.blocks import layout_of
from shmloader.protocol.digests import short_digest
from shmloader.protocol.recipe import Recipe, RowRange
from shmloader.protocol.requests import Counted, CountResponse, Workers
from shmloader.spec import Spec, given_lanes

from .dataset import Parts, SourceRanges, range_label
from .groups import groups_of
from .source import FileMetadata
from .step import Context

_RANGES_A_TASK = 64
_BYTES_A_TASK = 128 << 20
_LEAST_WHOLE_GROUPS = 8


def window_bytes(spec: Spec, *, is_released: bool) -> int | None:
    if spec.shuffle_window is None:
        return RELEASED_WINDOW_BYTES if is_released else None
    return checks.size("shuffle_window", spec.shuffle_window)


def loose_bytes_of(metadata: FileMetadata, sizings: list[requests.Sizing]) -> Integers:
    """For each row group, an estimate of its host columns or documents."""
    rows = metadata.group_rows
    loose = np.zeros_like(rows)
    for (_, groups, measures), sizing in zip(metadata.schema_groups, sizings, strict=True):
        if len(groups):
            loose[groups] = loose_bytes(rows[groups], measures, sizing.row_bytes, sizing.weights)
    return loose


def largest_range_bytes(spec: Spec, recipe: Recipe, memory_bytes: int) -> int:
    window = window_bytes(spec, is_released=False) or RELEASED_WINDOW_BYTES
    lane_bytes = memory_bytes // (given_lanes(spec) or 1)
    return range_limit(window, lane_bytes, shuffles=spec.shuffle, masks=recipe.masks)


def corrupt_response(row_range: RowRange) -> requests.Corrupt:
    return requests.Corrupt(f"{range_label(row_range)} is corrupt: it makes pyarrow abort")


def gap_error(fault: str) -> DataError:
    return DataError(
        f"{fault}. Replace the file: a Series cannot leave it out, since its examples would then "
        "pass over the gap unseen.",
        code="corrupt_file",
    )


def cut_ranges(
    metadata: FileMetadata,
    loose: Integers,
    recipe: Recipe,
    spec: Spec,
    memory_bytes: int,
    is_released: bool,
    least_bytes: int = 0,
) -> SourceRanges:
    """Estimate each row group's decoded size, and cut those over `least_bytes` that are large."""
    rows = metadata.group_rows
    window = window_bytes(spec, is_released=is_released)
    limit: int | Integers
    if recipe.seeks:
        size = group_bytes(rows, 0, metadata.group_sizes[:, 0])
        limit = short_range_bytes(rows, size, metadata.group_sizes[:, 1:], window)
        if recipe.tokens and not recipe.fitting:
            limit = np.where(_is_counted_whole(metadata, size, window), size, limit)
    else:
        # Asking where rows came from, or masking bad ones, must not change their order.
        unsized = ((), ((ROW,),), ((FILE,),))
        row_bytes = sum(each.row_bytes for each in recipe.dense if each.sources not in unsized)
        size = group_bytes(rows, row_bytes, loose)
        limit = largest_range_bytes(spec, recipe, memory_bytes)
    limit = np.maximum(limit, least_bytes)
    if recipe.fitting:
        parts, owners = cut_bundles(metadata.group_first_row, rows, size, limit)
        return _merged(SourceRanges(metadata, parts, loose), owners)
    return SourceRanges(metadata, cut_groups(rows, size, limit), loose)


def _is_counted_whole(metadata: FileMetadata, size: Integers, window: int | None) -> Any:
    """A Parquet footer counts a whole row group's tokens, but a part of one must be read.

    So under `Pack`, a small row group is not cut. This is part of the stored order.
    """
    is_parquet = np.array([footer.format == "parquet" for footer in metadata.footers], bool)
    most = GROUP_BYTES if window is None else min(GROUP_BYTES, window // _LEAST_WHOLE_GROUPS)
    return is_parquet[metadata.group_file] & (size <= most)


@dataclasses.dataclass(frozen=True)
class CountStep:
    """Replaces the footers' counts by the true ones, and drops the ranges that are left empty."""

    context: Context
    recipe: Recipe

    def apply(self, source: SourceRanges) -> SourceRanges:
        recipe = self.recipe
        has_own_counts = recipe.selects or recipe.grouping or layout_of(recipe).has_own_items
        if not source.metadata.files or not (has_own_counts or source.metadata.drops_rows):
            return source
        responses = self._ask(source)
        if recipe.fitting:
            return self._bin_packed(source, responses)
        return self._counted(source, responses)

    def _ask(self, source: SourceRanges) -> list[CountResponse]:
        recipe, workers = self.recipe, self.context.workers
        # Only what decides the counts, so that they are reused for other columns.
        counting = replace(recipe, names=(), dense=(), host=(), host_schema=b"", masks=False)
        if recipe.masks and self.context.spec.buckets:
            # A placeholder would have another bucket's length, so any corrupt column must show now.
            counting = replace(recipe, masks=False)
        return workers.ask(
            requests.Count(counting, trusts_footers=not recipe.masks),
            tasks_over(workers, source, "counting"),
            CountResponse,
            activity="Counting rows",
            if_aborted=corrupt_response,
        )

    def _counted(
        self,
        source: SourceRanges,
        responses: list[CountResponse],
        whole: list[CountResponse] | None = None,
    ) -> SourceRanges:
        """If `responses` are those of parts, `whole` has those of their ranges."""
        recipe, workers = self.recipe, self.context.workers
        manifest = source.manifest
        rows, items = np.zeros_like(manifest.rows), np.zeros_like(manifest.rows)
        checksums: dict[int, int] = {}
        for index, (group, each) in enumerate(zip(manifest.group.tolist(), responses, strict=True)):
            if isinstance(each, Counted):
                rows[index], items[index] = each.rows, each.items
                checksums[group] = (checksums.get(group, 0) + each.checksum) % 2**64
            elif self.context.spec.series:
                raise gap_error(each.message)
            elif recipe.masks:
                label = range_label(source.ranges(slice(index, index + 1))[0])
                workers.warn(f"Leaving out rows that cannot be counted: {label} is corrupt.")
            else:
                raise DataError(
                    f'{each.message}. Replace the file, or set on_error="mask".',
                    code="corrupt_file",
                )
        selects = recipe.selects or source.metadata.drops_rows
        digest = short_digest([messages.encode(list(checksums.values()))]) if selects else ""
        groups = self._groups(source, responses if whole is None else whole)
        if recipe.grouping and groups is None:
            items[:] = 0
        counted = manifest.counted(rows, items)
        return dataclasses.replace(source, manifest=counted, filter_digest=digest, grouping=groups)

    def _groups(self, source: SourceRanges, responses: list[CountResponse]) -> Groups | None:
        counted = (each for each in responses if isinstance(each, Counted) and each.items)
        counts = [each.group_counts for each in counted if each.group_counts]
        workers, label = self.context.workers, source.metadata.label
        return groups_of(workers, counts, self.context.spec, label) if counts else None

    def _bin_packed(self, source: SourceRanges, responses: list[CountResponse]) -> SourceRanges:
        tokens, parts = self.recipe.tokens, source.parts
        assert tokens is not None and tokens.fitting is not None and parts is not None
        part_counts = np.diff(parts.edges)
        of_parts = [
            part
            for each, count in zip(responses, part_counts.tolist(), strict=True)
            for part in (each.parts if isinstance(each, Counted) else [each] * count)
        ]
        rows = np.array([e.rows if isinstance(e, Counted) else 0 for e in responses], np.int64)
        placed = sum(each.items for each in responses if isinstance(each, Counted))
        read = sum(part.items for part in of_parts if isinstance(part, Counted))
        owners = np.repeat(np.arange(len(part_counts)), part_counts)
        # A range whose documents are all dropped has no rows, so its parts are left out too.
        of_parts = [
            replace(part, items=0) if isinstance(part, Counted) and not has_rows else part
            for part, has_rows in zip(of_parts, (rows[owners] > 0).tolist(), strict=True)
        ]
        stays = np.array([isinstance(part, Counted) and part.items > 0 for part in of_parts], bool)
        unmerged = dataclasses.replace(source, manifest=parts.manifest, parts=None)
        source, rows = (
            _merged(self._counted(unmerged, of_parts, responses), owners[stays]),
            rows[rows > 0],
        )
        assert source.parts is not None
        token_bytes = sum(dtype_of(column.dtype).itemsize for column in tokens.columns)
        size = source.manifest.size
        if not self.recipe.seeks:  # Released orders went by the packed columns.
            size = rows * tokens.fitting.length * token_bytes
        return dataclasses.replace(
            source,
            manifest=dataclasses.replace(source.manifest, rows=rows, items=rows, size=size),
            parts=source.parts._replace(tokens=placed, lost_tokens=read - placed),
        )


def only_ranges(source: SourceRanges, indexes: Integers) -> SourceRanges:
    """Some of the ranges of a source that is not yet counted."""
    parts = source.parts
    if parts is not None:
        counts = np.diff(parts.edges)[indexes]
        parts = Parts(parts.manifest.only(ramps(parts.edges[indexes], counts)), starts_of(counts))
    return dataclasses.replace(source, manifest=source.manifest.only(indexes), parts=parts)


def _merged(source: SourceRanges, owners: Integers) -> SourceRanges:
    """Merge consecutive ranges, which become parts. `owners[i]` is the new range of range `i`."""
    parts = source.manifest
    edges = np.append(np.flatnonzero(np.diff(owners, prepend=-1)), len(owners))
    firsts, lasts = edges[:-1], edges[1:] - 1
    first_rows = source.metadata.group_first_row[parts.group]
    stops = (first_rows + parts.stop)[lasts] - first_rows[firsts]
    sums = (np.diff(starts_of(each)[edges]) for each in (parts.rows, parts.items, parts.size))
    manifest = Manifest(parts.group[firsts], parts.start[firsts], stops, *sums)
    return dataclasses.replace(source, manifest=manifest, parts=Parts(parts, edges))


def tasks_over(
    workers: Workers, source: SourceRanges, work: str
) -> list[tuple[str, list[RowRange]]]:
    """All ranges in order, as labelled tasks of about equal size, each of whole row groups."""
    manifest, ranges = source.manifest, source.ranges(slice(None))
    tasks = max(4 * workers.count, len(ranges) // _RANGES_A_TASK)
    task_bytes = min(_BYTES_A_TASK, int(manifest.size.sum()) // tasks + 1)
    firsts = manifest.group_starts()
    numbers = (np.cumsum(manifest.size) - manifest.size)[firsts] // task_bytes
    edges = [*firsts[np.flatnonzero(np.diff(numbers, prepend=-1))].tolist(), len(ranges)]
    return [
        (f"the {work} of rows from {range_label(ranges[start])} on", ranges[start:stop])
        for start, stop in itertools.pairwise(edges)
    ]


def first_readable(
    workers: Workers, sources: list[SourceRanges], recipe: Recipe
) -> RowRange | None:
    """The range whose first row is the placeholder for corrupt ones."""
    first_problem = ""
    for source in sources:
        for index in range(len(source.manifest)):
            (row_range,) = source.ranges(slice(index, index + 1))
            task = (f"the decoding of {range_label(row_range)}", [row_range])
            (problem,) = workers.ask(requests.Probe(recipe), [task], str)
            if not problem:
                return row_range
            first_problem = first_problem or problem
    if first_problem:
        raise DataError(
            f"No row group can be read, so there is no row to mask with: {first_problem}",
            code="corrupt_file",
        )
    return None
