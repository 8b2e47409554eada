"""Finds what would stop or spoil a run, each with the argument of `Spec` that fixes it.

`find_problems` decodes row ranges, `sorted_columns` compares the statistics of row groups, and
`transform_problems` runs one epoch.
"""

import contextlib
import dataclasses
import json
import logging
import math
import os
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shmloader.client import job
from shmloader.client.client import Client
from shmloader.dataset.count import tasks_over, window_bytes
from shmloader.dataset.dataset import Dataset, SourceRanges, range_label
from shmloader.errors import ShmloaderError
from shmloader.log import log
from shmloader.names import FILE, ROW
from shmloader.order.indices import Integers
from shmloader.order.windows import window_count
from shmloader.protocol import requests
from shmloader.protocol.recipe import Recipe, RowRange
from shmloader.protocol.requests import Workers
from shmloader.spec import Column, Spec, batch_sizes, given_lanes, named_columns
from shmloader.system.sockets import ENVIRONMENT
from shmloader.text import quoted

_SAMPLES_PER_LABEL = 3
_NOTABLE_GROWTH = 2
_NOTABLE_BYTES = 1 << 20

_MOST_GROUPS = 2048
_MOST_COLUMNS = 128
_GROUPS_PER_TASK = 256
#: A column is sorted if, on average, a row group's bounds overlap at most this share of the others.
_MOST_OVERLAP = 0.5

_Bounds = tuple[int | str, int | str]


class Problem(NamedTuple):
    """An "error" stops a run; a "warning" may not. `fix` is an argument of `Spec`, if one helps."""

    severity: str
    kind: str
    message: str
    fix: str = ""
    column: str = ""


def find_problems(
    workers: Workers, spec: Spec, dataset: Dataset, *, verify: bool
) -> tuple[list[Problem], list[float]]:
    """The problems, and how many times its estimate each source's host columns decode to.

    Without `verify`, only the first range and those that the metadata points to are decoded.
    """
    problems, growths = [], []
    recipe = replace(dataset.recipe, masks=False)
    columns = named_columns(spec) or {}
    lists = [h.name for h in recipe.host if h.name not in columns or not columns[h.name].host]
    request = requests.Diagnose(recipe, narrows=spec.transform is None, measured=[])
    # Only the first finding of each kind in a column is reported.
    findings: dict[object, requests.Finding] = {}
    for source in dataset.sources:
        problems += [_corrupt(message, spec) for message in source.metadata.left_out]
        if not len(source.manifest):
            growths.append(1.0)
            continue
        tasks = tasks_over(workers, source, "checking")
        if not verify:
            tasks = [_task(row_range) for row_range in _suspects(workers, recipe, tasks)]
        first = [_task(*source.ranges(slice(1)))]
        sizes: dict[RowRange, int] = {}
        for own_request, own_tasks in ((replace(request, measured=lists), first), (request, tasks)):
            responses = workers.ask(
                own_request, own_tasks, requests.Diagnosis, activity="Decoding", remember=False
            )
            for row_range, response in zip(_ranges_of(own_tasks), responses, strict=True):
                sizes[row_range] = response.block_bytes
                for finding in response.findings:
                    key = (finding.output, finding.kind) if finding.output else finding
                    findings.setdefault(key, finding)
        growths.append(_growth(source, recipe, sizes))
        if growths[-1] >= _NOTABLE_GROWTH:
            problems.append(_underestimated(source, spec, growths[-1]))
    problems += [_explain(finding, spec, recipe) for finding in findings.values()]
    return problems, growths


def _growth(source: SourceRanges, recipe: Recipe, sizes: dict[RowRange, int]) -> float:
    if not recipe.host:
        return 1.0
    real = np.array([sizes.get(row_range, 0) for row_range in source.ranges(slice(None))])
    excess = int((real - job.block_bytes(source, recipe))[real > 0].sum())
    if excess < _NOTABLE_BYTES:
        return 1.0
    return 1 + excess / max(1, int(job.loose_bytes(source)[real > 0].sum()))


def _underestimated(source: SourceRanges, spec: Spec, growth: float) -> Problem:
    message = (
        f"The host columns of {source.metadata.label} decode to {growth:.0f} times what the "
        "metadata suggests, as long values that repeat do, so a window takes more than "
        "shuffle_window says"
    )
    fix = f'shuffle_window="{math.ceil(_window_bytes(source, spec) / growth / 1024)}KiB"'
    return Problem("warning", "estimate", message, fix)


def _task(row_range: RowRange) -> tuple[str, list[RowRange]]:
    return f"the checking of {range_label(row_range)}", [row_range]


def _ranges_of(tasks: requests.Tasks) -> list[RowRange]:
    return [row_range for _, ranges in tasks for row_range in ranges]


def _suspects(workers: Workers, recipe: Recipe, tasks: requests.Tasks) -> list[RowRange]:
    """A few of the ranges whose statistics point to each kind of fault."""
    responses = workers.ask(
        requests.Screen(recipe),
        tasks,
        list[str],
        activity="Reading statistics",
        if_aborted=lambda row_range: ["damaged statistics"],
    )
    tries, suspects = Counter[str](), []
    for row_range, labels in zip(_ranges_of(tasks), responses, strict=True):
        tries.update(labels)
        if any(tries[label] <= _SAMPLES_PER_LABEL for label in labels):
            suspects.append(row_range)
    return suspects


def _explain(finding: requests.Finding, spec: Spec, recipe: Recipe) -> Problem:
    name, kind, message = finding.output, finding.kind, finding.message
    if kind == "corrupt":
        return _corrupt(message, spec)
    if kind == "unreadable":
        return Problem("error", kind, message)
    column = (named_columns(spec) or {}).get(name) or Column(name)

    def line(**changes: object) -> str:
        changed = dataclasses.replace(column, **changes)  # type: ignore[arg-type]
        return f"columns={{{json.dumps(name)}: {changed!r}}}"

    if kind == "null":
        return Problem("error", kind, message, "fill=0", name)
    if kind == "narrowing":
        message += " (JAX without jax_enable_x64 narrows 64-bit values)"
        is_plain = isinstance(column.source, str) and column == Column(column.source)
        fix = line(host=True) if is_plain else line(dtype="float32")
        return Problem("warning", kind, message, fix, name)
    if kind == "cast":
        is_raw = any(output.raw for _, output in recipe.conversions if output.name == name)
        return Problem("error", kind, message, "" if is_raw else line(dtype="float32"), name)
    can_pad = finding.longest and isinstance(column.source, str) and not column.ragged
    fix = line(length=finding.longest, shape=None) if can_pad else ""
    if kind == "length":
        return Problem("error", kind, message, fix, name)
    message = (
        f"{quoted(name)} holds lists of differing length (up to {finding.longest} in the first "
        "row group), so it stays on the host"
    )
    return Problem("warning", kind, message, fix, name)


def _corrupt(message: str, spec: Spec) -> Problem:
    if spec.on_error == "mask":
        return Problem("error", "corrupt", f'{message} (on_error="mask" passes over it)')
    return Problem("error", "corrupt", message, 'on_error="mask"')


def windows_of(source: SourceRanges, spec: Spec) -> int:
    """The number of windows of one lane in a pass, which is 1 under the global shuffle."""
    if spec.shuffle == "global":
        return 1
    window = window_bytes(spec, is_released=False)
    return window_count(source.manifest.size, given_lanes(spec) or 1, window)


def _window_bytes(source: SourceRanges, spec: Spec) -> int:
    return int(source.manifest.size.sum()) // windows_of(source, spec) // (given_lanes(spec) or 1)


class Sorted(NamedTuple):
    """The distinct values expected in a batch, and in a uniformly shuffled one; None if unknown."""

    column: str
    values_a_batch: int | None
    values_if_uniform: int | None


def sorted_columns(
    workers: Workers, source: SourceRanges, recipe: Recipe, spec: Spec
) -> list[Sorted]:
    wanted = [path for output in recipe.dense for path in output.sources]
    wanted += [output.source for output in recipe.host]
    paths = [path for path in dict.fromkeys(wanted) if path not in ((ROW,), (FILE,))]
    paths, firsts = paths[:_MOST_COLUMNS], source.manifest.group_starts()
    if len(firsts) < 2 or not paths:
        return []
    ranges = source.ranges(firsts[:: -(-len(firsts) // _MOST_GROUPS)])
    tasks = [
        (
            f"the statistics from {range_label(ranges[start])} on",
            ranges[start : start + _GROUPS_PER_TASK],
        )
        for start in range(0, len(ranges), _GROUPS_PER_TASK)
    ]
    responses = workers.ask(
        requests.Bounds(recipe.storage, paths),
        tasks,
        list[_Bounds | None],
        activity="Reading statistics",
        if_aborted=lambda row_range: [None] * len(paths),
    )
    places = (
        len(source.manifest) / windows_of(source, spec) if spec.shuffle else given_lanes(spec) or 1
    )
    found = []
    for path, bounds in zip(paths, zip(*responses, strict=True), strict=True):
        known = [ends for ends in bounds if ends is not None]
        if 2 * len(known) > len(bounds) and (
            figures := _distinct_values(known, places, len(source.manifest), spec)
        ):
            found.append(Sorted(".".join(path), *figures))
    return found


def _distinct_values(
    bounds: list[_Bounds], places: float, ranges: int, spec: Spec
) -> tuple[int | None, int | None] | None:
    """The two figures of `Sorted`, or None if the column is not sorted.

    A batch comes from so many evenly spread `places` among all the `ranges`.
    """
    values = sorted(
        {end for ends in bounds for end in ends}, key=lambda end: (type(end) is str, end)
    )
    ranks = {value: rank for rank, value in enumerate(values)}
    low, high = np.array([(ranks[a], ranks[b]) for a, b in bounds]).T
    # Neighbours in sorted data share an end, which is no overlap.
    others = np.sort(low).searchsorted(high) - np.sort(high).searchsorted(low, "right")
    others = np.maximum(others, np.unique(low * len(values) + high, return_counts=True)[1].min())
    if len(values) < 2 or (others.mean() - 1) / (len(bounds) - 1) > _MOST_OVERLAP:
        return None
    if all(isinstance(value, int) for value in values):
        # Integers are taken to fill their ranges.
        numbers = np.array([min(int(value) - int(values[0]), 2**62) for value in values])
        low, high = numbers[low], numbers[high]
    elif len(values) > len(bounds) + 1:
        return None, None  # Nothing says how many values lie between the ends.
    total = _covered(low, high)
    own = min(total, places * (1 + (total - 1) / ranges))
    return _in_a_batch(own, batch_sizes(spec)[0]), _in_a_batch(total, batch_sizes(spec)[0])


def _covered(low: Integers, high: Integers) -> float:
    """How many integers lie in any of these ranges."""
    order = np.argsort(low)
    low, reached = low[order], np.maximum.accumulate(high[order] + 1)
    return float((reached - np.maximum(low, np.append(low[0], reached[:-1]))).clip(0).sum())


def _in_a_batch(values: float, rows: int) -> int:
    return round(-values * np.expm1(rows * np.log1p(-1 / values))) if values > 1 else 1


def transform_problems(
    spec: Spec, store: str | None, known_warnings: Collection[str]
) -> list[Problem]:
    """Runs one epoch with its transform and media, and returns the warnings and any error."""
    problems, kind = [], "transform" if spec.transform else "image"

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and record.getMessage() not in known_warnings:
            problems.append(Problem("warning", kind, record.getMessage()))
        return False

    with contextlib.ExitStack() as stack:
        log.addFilter(keep)
        stack.callback(log.removeFilter, keep)
        # Like the rest of the command, this uses a pool of its own and leaves a daemon alone.
        if (address := os.environ.pop(ENVIRONMENT, None)) is not None:
            stack.callback(os.environ.__setitem__, ENVIRONMENT, address)
        try:
            client = Client(spec, output="numpy", rank=0, world_size=1, store=store)
            for _ in stack.enter_context(client):
                pass
        except ShmloaderError as error:
            problems.append(Problem("error", kind, str(error)))
    return problems
