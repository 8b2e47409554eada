"""`Series`: cuts a source's rows into ranges of examples, which samplers take as they take rows.

Think of all rows in one sequence, series after series and each in the order of time. A row's place
in that is its *rank*. A range of examples holds the rows from the rank at which its first example
starts to that at which its last one ends, so neighbours share fewer than `length` rows.

If the files hold each series in one piece and in order, that sequence is theirs, and is read in
place. Otherwise it is sorted by `by` and `time`, by an external merge sort: row ranges are sorted
one by one into the store, as *runs*, and a range of examples merges a slice of each run.

These cuts are part of the stored order. `workers/blocks/series.py` has the workers' half.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shmloader.errors import SpecError
from shmloader.order.indices import Integers, ramps, starts_of
from shmloader.order.manifest import MAX_RANGE_BYTES, Manifest
from shmloader.protocol import requests
from shmloader.protocol.recipe import Recipe, SeriesCut, SeriesRule
from shmloader.text import size_text

from .count import corrupt_response, gap_error, largest_range_bytes, tasks_over
from .dataset import Dataset, Parts, SeriesRanges, SourceRanges
from .step import Context

#: A range has so many times `length` rows or more, so that few rows are held twice.
_LEAST_LENGTHS = 4
_RUN_ROWS = 1 << 20
#: A shorter slice of a run costs more to find than to read.
_SLICE_ROWS = 256
#: The trainer lists every slice. Ranges grow to keep their number down, up to this size.
_MOST_SLICES = 1 << 21
_MOST_MERGED_BYTES = 128 << 20
_TASKS_AT_ONCE = 32


class _Slices(NamedTuple):
    """For each slice: its range of examples, its row range, and its first and end row in that."""

    owners: Integers
    ranges: Integers
    starts: Integers
    stops: Integers


class _Plan(NamedTuple):
    """One source's ranges of examples, and the row ranges that `slices` are taken from."""

    examples: Integers
    held_rows: Integers
    cuts: list[SeriesCut]
    rows: Manifest
    slices: _Slices


def with_series(context: Context, dataset: Dataset, rule: SeriesRule) -> Dataset:
    """The dataset of the examples that a counted dataset's rows give."""
    sources = [_Cutter(context, dataset.recipe, rule, each).cut() for each in dataset.sources]
    if any(each.series and len(each.series.runs.manifest) for each in sources):
        context.store.open("rows that are sorted into series")
        rule = replace(rule, store=context.store.settings)
    # A range reads the first rows of the next one too, so no reader can go on where it stopped.
    recipe = replace(dataset.recipe, series=rule, seeks=True)
    return dataclasses.replace(dataset, recipe=recipe, sources=sources)


@dataclasses.dataclass(frozen=True)
class _Cutter:
    context: Context
    recipe: Recipe
    rule: SeriesRule
    source: SourceRanges

    def cut(self) -> SourceRanges:
        source, manifest = self.source, self.source.manifest
        if self.recipe.masks and source.metadata.left_out:
            raise gap_error(source.metadata.left_out[0])
        # No series goes on from one joined source into the next.
        groups = np.cumsum([len(each.group_rows) for each in source.all_metadata])
        edges = itertools.pairwise([0, *manifest.group.searchsorted(groups).tolist()])
        own = [manifest.only(np.arange(start, stop)) for start, stop in edges if start < stop]
        plans = [plan for plan in map(self._plan, own) if plan is not None]
        none = manifest.only(np.arange(0))
        if not plans:
            empty = SeriesRanges(source, self._of(none), [], none.rows, none.rows)
            return dataclasses.replace(
                source, manifest=none, parts=Parts(none, starts_of(none.rows)), series=empty
            )

        parts = _joined([plan.rows.only(plan.slices.ranges) for plan in plans])
        read = np.concatenate([plan.slices.stops - plan.slices.starts for plan in plans])
        part_edges = starts_of(np.concatenate([np.bincount(p.slices.owners) for p in plans]))
        examples = np.concatenate([plan.examples for plan in plans])
        held, firsts = np.concatenate([plan.held_rows for plan in plans]), part_edges[:-1]

        def share(sizes: Integers, rows: Integers) -> Integers:
            """What each range holds, if so many `rows` of each part have these `sizes`."""
            total = np.add.reduceat(sizes * read // rows, firsts)
            return np.asarray(total * held // np.add.reduceat(read, firsts))

        size = np.maximum(share(parts.size, parts.rows), 1)
        loose = share(source.loose_bytes[parts.group], source.metadata.group_rows[parts.group])
        runs = _joined([none, *(plan.rows for plan in plans if plan.cuts[0].is_merged)])
        cuts = [cut for plan in plans for cut in plan.cuts]
        return dataclasses.replace(
            source,
            manifest=dataclasses.replace(
                parts.only(firsts), rows=examples, items=examples, size=size
            ),
            parts=Parts(parts, part_edges),
            series=SeriesRanges(source, self._of(runs), cuts, held, loose),
        )

    def _plan(self, manifest: Manifest) -> _Plan | None:
        """None if no series has an example."""
        length, total, runs = self.rule.length, int(manifest.rows.sum()), _runs_of(manifest)
        lengths, is_in_order = self._series_lengths(runs)
        if lengths.max() < length:
            self.context.workers.warn(
                f"{self.source.metadata.label} gives no example of {length:,} rows, since its "
                f"longest series has {lengths.max():,}."
            )
            return None
        if is_in_order:
            edges = starts_of(manifest.rows)[:-1]
            edges = edges[np.diff(edges // (_LEAST_LENGTHS * length), prepend=-1) > 0]
        else:
            merged_rows = self._merged_rows(manifest, len(runs))
            edges = np.arange(0, total, merged_rows)
        series = starts_of(lengths)
        examples, starts, stops = _examples(series, np.append(edges, total), self.rule)
        if is_in_order:
            slices, skips = _slices_in_place(manifest.rows, starts, stops), np.zeros_like(starts)
        else:
            marks = list(self._read_keys(runs, max(1, merged_rows // (2 * len(runs)))))
            slices, skips = _slices_of_runs(marks, starts, stops)

        bounds = np.split(
            np.stack([slices.starts, slices.stops], axis=1),
            np.cumsum(np.bincount(slices.owners))[:-1],
        )
        firsts, ends = series.searchsorted(starts, "right") - 1, series.searchsorted(stops) + 1
        cuts = []
        for n, own in enumerate(bounds):
            pieces = np.diff(series[firsts[n] : ends[n]].clip(starts[n], stops[n]))
            cuts.append(SeriesCut(own.tobytes(), int(skips[n]), pieces.tobytes(), not is_in_order))
        return _Plan(examples, stops - starts, cuts, manifest if is_in_order else runs, slices)

    def _series_lengths(self, runs: Manifest) -> tuple[Integers, bool]:
        """The rows of each series in the sequence, and whether the files have that sequence."""
        if not (self.rule.by or self.rule.time):
            return runs.rows.sum(keepdims=True), True
        found: list[tuple[NDArray[Any], Integers]] = []
        is_in_order, pieces, pending, last = True, 0, 0, (None, b"")
        for each in self._read_keys(runs, 0):
            names, counts = _arrays(each)
            goes_on = bool(names[0] == last[0])
            is_in_order &= each.is_in_order and not (goes_on and each.first_time < last[1])
            pieces, last = pieces + len(names) - goes_on, (names[-1], each.last_time)
            found.append((names, counts))
            # Rows that are stored by time name every series again in each range.
            if (pending := pending + len(names)) > 2 * len(found[0][0]):
                found, pending = [_totals(found)], 0
        names, counts = _totals(found)
        is_in_order &= pieces == len(names)
        return counts if is_in_order else counts[names.argsort()], is_in_order

    def _merged_rows(self, manifest: Manifest, runs: int) -> int:
        """The rows of each range, if it is merged from so many runs."""
        rows, size = int(manifest.rows.sum()), int(manifest.size.sum())
        if size * runs > _MOST_SLICES * _MOST_MERGED_BYTES:
            raise SpecError(
                f"{self.source.metadata.label} is not stored series by series in the order of "
                f"time, and its {size_text(size)} in {runs:,} row ranges are too many to sort "
                "here; write the files sorted by the Series' by and time, which are read in place"
            )
        spec, workers = self.context.spec, self.context.workers
        largest = largest_range_bytes(spec, self.recipe, workers.memory_bytes)
        cheap = min(_SLICE_ROWS * runs, largest * rows // size)
        least = max(_LEAST_LENGTHS * self.rule.length, -(-rows * runs // _MOST_SLICES))
        return max(cheap, least, rows // len(manifest))

    def _read_keys(self, runs: Manifest, step: int) -> Iterator[requests.SeriesKeys]:
        """A few tasks at a time, so that their responses need not fit memory together."""
        workers = self.context.workers
        # Only what decides the keys, so that they are reused for other columns and lengths.
        recipe = replace(self.recipe, names=(), dense=(), host=(), host_schema=b"", masks=False)
        recipe = replace(recipe, placeholder=None, seeks=True)
        request = requests.ReadKeys(recipe, self.rule.by, self.rule.time, step)
        tasks = tasks_over(workers, self._of(runs), "ordering")
        for start in range(0, len(tasks), _TASKS_AT_ONCE):
            for response in workers.ask(
                request,
                tasks[start : start + _TASKS_AT_ONCE],
                requests.SeriesKeys | requests.Corrupt,
                activity="Finding the series",
                if_aborted=corrupt_response,
            ):
                if isinstance(response, requests.Corrupt):
                    raise gap_error(response.message)
                yield response

    def _of(self, manifest: Manifest) -> SourceRanges:
        return dataclasses.replace(self.source, manifest=manifest)


def _runs_of(manifest: Manifest) -> Manifest:
    """Short ranges of one row group, joined."""
    is_first = np.diff(manifest.group, prepend=-1) != 0
    for amounts, most in ((manifest.size, MAX_RANGE_BYTES), (manifest.rows, _RUN_ROWS)):
        is_first |= np.diff(starts_of(amounts)[:-1] // most, prepend=-1) != 0
    firsts = np.flatnonzero(is_first)
    stops = manifest.stop[np.append(firsts[1:], len(manifest)) - 1]
    rows, size = (np.add.reduceat(each, firsts) for each in (manifest.rows, manifest.size))
    return Manifest(manifest.group[firsts], manifest.start[firsts], stops, rows, rows, size)


def _examples(
    series: Integers, edges: Integers, rule: SeriesRule
) -> tuple[Integers, Integers, Integers]:
    """The examples that start between each two `edges`, if any, and the ranks that they span.

    `series` has the rank at which each one starts, and the last one ends.
    """
    counts = rule.examples(np.diff(series))
    before = starts_of(counts)
    own = np.minimum(series.searchsorted(edges, "right"), len(counts)) - 1
    numbers = np.unique(
        before[own] + np.minimum(-(-(edges - series[own]) // rule.stride), counts[own])
    )

    def rank_of(examples: Integers) -> Integers:
        own = before.searchsorted(examples, "right") - 1
        return np.asarray(series[own] + (examples - before[own]) * rule.stride)

    return np.diff(numbers), rank_of(numbers[:-1]), rank_of(numbers[1:] - 1) + rule.length


def _slices_in_place(rows: Integers, starts: Integers, stops: Integers) -> _Slices:
    edges = starts_of(rows)
    firsts = edges.searchsorted(starts, "right") - 1
    counts = edges.searchsorted(stops) - firsts
    owners, ranges = np.repeat(np.arange(len(starts)), counts), ramps(firsts, counts)
    low, high = ((ends[owners] - edges[ranges]).clip(0, rows[ranges]) for ends in (starts, stops))
    return _Slices(owners, ranges, low, high)


def _slices_of_runs(
    marks: list[requests.SeriesKeys], starts: Integers, stops: Integers
) -> tuple[_Slices, Integers]:
    """Slices that surely hold the ranks from each start to its stop, and how many rows of those
    come before the start.

    Each run is known by the first and the last key of every few rows, its *spans*. A span's rows
    come after all spans that end before it begins, and before all that begin after it ends.
    """
    keys, counts = zip(*map(_arrays, marks), strict=True)
    # Equal keys stay as they are stored, here and when workers merge.
    order = np.concatenate(keys).argsort(kind="stable")
    sizes, is_last = np.concatenate(counts)[order // 2], order % 2 == 1
    ranks = np.empty_like(order)
    ranks[order] = np.where(is_last, np.cumsum(sizes * ~is_last), np.cumsum(sizes * is_last))
    by_run = np.split(ranks.reshape(-1, 2), np.cumsum(list(map(len, counts)))[:-1])

    found, skips = [], starts.copy()
    for run, (bounds, own) in enumerate(zip(by_run, counts, strict=True)):
        edges = starts_of(own)
        low = edges[bounds[:, 1].searchsorted(starts, "right")]
        high = edges[bounds[:, 0].searchsorted(stops)]
        skips -= low
        owners = np.flatnonzero(low < high)
        found.append(np.stack([owners, np.full_like(owners, run), low[owners], high[owners]]))
    slices = np.concatenate(found, axis=1)
    return _Slices(*slices[:, slices[0].argsort(kind="stable")]), skips


def _arrays(found: requests.SeriesKeys) -> tuple[NDArray[Any], Integers]:
    return np.frombuffer(found.keys, f"S{found.key_bytes}"), np.frombuffer(found.counts, np.int64)


def _totals(found: list[tuple[NDArray[Any], Integers]]) -> tuple[NDArray[Any], Integers]:
    """Each name once, in the order in which they first come, with the sum of its counts."""
    names, counts = map(np.concatenate, zip(*found, strict=True))
    _, firsts, places = np.unique(names, return_index=True, return_inverse=True)
    order = firsts.argsort()
    return names[firsts[order]], np.bincount(places, counts).astype(np.int64)[order]


def _joined(manifests: list[Manifest]) -> Manifest:
    columns = zip(*(vars(each).values() for each in manifests), strict=True)
    return Manifest(*map(np.concatenate, columns))
