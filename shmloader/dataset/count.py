"""The step that counts each range's rows after the filter, its tokens, and its packed rows."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from shmloader.dtypes import dtype_of
from shmloader.errors import DataError
from shmloader.order.indices import Integers, starts_of
from shmloader.order.manifest import Manifest
from shmloader.protocol import messages, requests
from shmloader.protocol.digests import short_digest
from shmloader.protocol.recipe import Recipe, RowRange, Tokens
from shmloader.protocol.requests import Counted, CountResponse, Workers
from shmloader.spec import Spec

from .dataset import Parts, SourceRanges, range_label
from .groups import balanced_groups, buckets_of

# MERGED:
# Sources whose documents are packed whole. Their ranges hold whole bundles (see `plan.fitting`),
# so one may have parts in several row groups.


def in_ranges(source: SourceRanges, owners: Integers) -> SourceRanges:
    """The source in which the ranges of this one are parts, of the ranges `owners`."""
    parts = source.manifest
    edges = np.append(np.flatnonzero(np.diff(owners, prepend=-1)), len(owners))
    firsts, lasts = edges[:-1], edges[1:] - 1
    found = source.metadata.group_first_row
    stops = (found[parts.group] + parts.stop)[lasts] - found[parts.group[firsts]]
    sums = (np.diff(starts_of(each)[edges]) for each in (parts.rows, parts.items, parts.size))
    manifest = Manifest(parts.group[firsts], parts.start[firsts], stops, *sums)
    return dataclasses.replace(source, manifest=manifest, parts=Parts(parts, edges))


def with_fitted_rows(
    source: SourceRanges,
    tokens: Tokens,
    responses: list[CountResponse],
    counted: Callable[[SourceRanges, list[CountResponse]], SourceRanges],
) -> SourceRanges:
    """Its rows are now packed rows. `counted` applies answers to ordinary ranges."""
    assert source.parts is not None
    assert tokens.fitting is not None
    counts = np.diff(source.parts.edges)
    of_parts = [
        part
        for response, count in zip(responses, counts.tolist(), strict=True)
        for part in (response.parts if isinstance(response, Counted) else [response] * count)
    ]
    fitted = np.array([(a.rows, a.items) if isinstance(a, Counted) else (0, 0) for a in responses])
    rows, placed = fitted.astype(np.int64).reshape(-1, 2).T
    owners = np.repeat(np.arange(len(counts)), counts)
    read = sum(part.items for part in of_parts if isinstance(part, Counted))
    # A range whose documents are all dropped has no rows, so its parts are left out too.
    of_parts = [
        replace(part, items=0) if isinstance(part, Counted) and not has_rows else part
        for part, has_rows in zip(of_parts, (rows[owners] > 0).tolist(), strict=True)
    ]
    stays = np.array([isinstance(part, Counted) and part.items > 0 for part in of_parts], bool)
    unjoined = dataclasses.replace(source, manifest=source.parts.manifest, parts=None)
    source, rows = in_ranges(counted(unjoined, of_parts), owners[stays]), rows[rows > 0]
    assert source.parts is not None
    token_bytes = sum(dtype_of(column.dtype).itemsize for column in tokens.columns)
    size = rows * tokens.fitting.length * token_bytes
    return dataclasses.replace(
        source,
        manifest=dataclasses.replace(source.manifest, rows=rows, items=rows, size=size),
        parts=source.parts._replace(tokens=int(placed.sum()), lost_tokens=read - int(placed.sum())),
    )


# MERGED:
# The counting pass: how many rows of each range pass the filter, and how many tokens they hold.


_RANGES_A_TASK = 64
_BYTES_A_TASK = 128 << 20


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


def count_ranges(
    workers: Workers, source: SourceRanges, recipe: Recipe, spec: Spec
) -> SourceRanges:
    # Only what decides the counts, so that they are remembered for other columns too.
    counting = replace(recipe, names=(), dense=(), host=(), host_schema=b"", masks=False)
    if recipe.masks and spec.buckets:
        # A stand-in would have another bucket's length, so any corrupt column must show now.
        counting = replace(recipe, masks=False)
    responses: list[requests.CountResponse] = workers.ask(
        requests.Count(counting, trusts_footers=not recipe.masks),
        tasks_over(workers, source, "counting"),
        requests.CountResponse,
        activity="Counting rows",
        if_aborted=lambda row_range: requests.Corrupt(
            f"{range_label(row_range)} is corrupt: it makes pyarrow abort"
        ),
    )
    counted = functools.partial(_counted, workers, recipe, spec)
    if recipe.tokens and recipe.fitting:
        return with_fitted_rows(source, recipe.tokens, responses, counted)
    return counted(source, responses)


def _counted(
    workers: Workers,
    recipe: Recipe,
    spec: Spec,
    source: SourceRanges,
    responses: list[requests.CountResponse],
) -> SourceRanges:
    manifest = source.manifest
    rows, items = np.zeros_like(manifest.rows), np.zeros_like(manifest.rows)
    checksums: dict[int, int] = {}
    for index, (group, response) in enumerate(zip(manifest.group.tolist(), responses, strict=True)):
        if isinstance(response, requests.Counted):
            rows[index], items[index] = response.rows, response.items
            checksums[group] = (checksums.get(group, 0) + response.checksum) % 2**64
        elif recipe.masks:
            (row_range,) = source.ranges(slice(index, index + 1))
            text = f"Leaving out rows that cannot be counted: {range_label(row_range)} is corrupt."
            workers.warn(text)
        else:
            raise DataError(f'{response.message}. Replace the file, or set on_error="mask".')
    selects = recipe.selects or source.metadata.drops_rows
    digest = short_digest([messages.encode(list(checksums.values()))]) if selects else ""
    tallies = [
        a.group_counts
        for a in responses
        if isinstance(a, requests.Counted) and a.rows and a.group_counts
    ]
    grouping = bucketing = None
    if spec.balance and tallies:
        grouping = balanced_groups(tallies, spec.balance, source.metadata.label)
    elif spec.buckets and recipe.grouping:
        grouping, bucketing = buckets_of(workers, tallies, spec, recipe.grouping)
        items *= bucketing is not None
    counted = manifest.counted(rows, items)
    return dataclasses.replace(
        source, manifest=counted, filter_digest=digest, grouping=grouping, bucketing=bucketing
    )
