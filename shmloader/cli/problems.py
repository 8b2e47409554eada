"""What would stop or spoil a run, each with the line of `Spec` that mends it."""

import dataclasses
import json
import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from .. import checks
from ..client.asking import ask
from ..client.index import Index, Source, piece_label, tasks_over
from ..client.link import Link
from ..ipc import queries
from ..ipc.recipe import Piece, Recipe
from ..spec import Column, Spec, named_columns
from ..text import quoted

#: With fewer row groups in a window, a batch shows the order of the files.
WELL_MIXED_GROUPS = 8
_TRIES_A_SUSPICION = 3


class Problem(NamedTuple):
    """An "error" stops a run; a "warning" may not. `fix` is an argument of `Spec`, if one helps."""

    severity: str
    kind: str
    message: str
    fix: str = ""
    column: str = ""


class Mixing(NamedTuple):
    decoded_bytes: int
    row_groups_per_window: float
    exact: bool


def mixing_of(source: Source, spec: Spec) -> Mixing:
    size, groups = int(source.manifest.size.sum()), len(np.unique(source.manifest.group))
    window = checks.size("shuffle_window", spec.shuffle_window)
    return Mixing(size, round(groups * min(1, window / max(size, 1)), 2), size <= window)


def find_problems(link: Link, spec: Spec, index: Index, *, verify: bool) -> list[Problem]:
    """Without `verify`, only the first piece and those that the metadata points to are decoded."""
    problems = []
    recipe = replace(index.recipe, masks=False)
    columns = named_columns(spec) or {}
    lists = [h.name for h in recipe.host if h.name not in columns or not columns[h.name].host]
    question = queries.Diagnose(recipe, narrows=spec.transform is None, measured=[])
    findings: dict[tuple[str, str], queries.Finding] = {}
    for source in index.sources:
        problems += [_corrupt(message, spec) for message in source.survey.left_out]
        if spec.shuffle:
            problems += _poor_mixing(source, spec)
        if not len(source.manifest):
            continue
        tasks = tasks_over(link, source, "checking")
        if not verify:
            tasks = [_task(piece) for piece in _suspects(link, recipe, tasks)]
        first = [_task(*source.pieces(slice(1)))]
        for asked, parts in ((replace(question, measured=lists), first), (question, tasks)):
            answers = ask(
                link, asked, parts, list[queries.Finding], activity="Decoding", remember=False
            )
            for finding in (finding for answer in answers for finding in answer):
                findings.setdefault((finding.output or finding.message, finding.kind), finding)
    problems += [_explain(finding, spec, recipe) for finding in findings.values()]
    return problems


def _task(piece: Piece) -> tuple[str, list[Piece]]:
    return f"the checking of {piece_label(piece)}", [piece]


def _suspects(link: Link, recipe: Recipe, tasks: list[tuple[str, list[Piece]]]) -> list[Piece]:
    answers = ask(link, queries.Screen(recipe), tasks, list[str], activity="Reading statistics")
    tries, suspects = Counter[str](), []
    for piece, labels in zip((p for _, part in tasks for p in part), answers, strict=True):
        tries.update(labels)
        if any(tries[label] <= _TRIES_A_SUSPICION for label in labels):
            suspects.append(piece)
    return suspects


def _explain(finding: queries.Finding, spec: Spec, recipe: Recipe) -> Problem:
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
        (output,) = [output for output in recipe.dense if output.name == name]
        fix = line(fill=0) if "fill=" in message else "" if output.raw else line(dtype="float32")
        return Problem("error", kind, message, fix, name)
    can_pad = finding.longest and isinstance(column.source, str)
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


def _poor_mixing(source: Source, spec: Spec) -> list[Problem]:
    size, groups, exact = mixing_of(source, spec)
    if exact or groups >= WELL_MIXED_GROUPS:
        return []
    wanted = min(size, size * 2 * WELL_MIXED_GROUPS / len(np.unique(source.manifest.group)))
    message = (
        f"A shuffle window holds only {groups:g} row groups of {source.survey.label}, so rows "
        "that are stored together stay together; widen it, or write smaller row groups"
    )
    fix = f'shuffle_window="{math.ceil(wanted / 2**20)}MiB"'
    return [Problem("warning", "mixing", message, fix)]
