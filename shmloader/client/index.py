"""The second half of indexing: from surveyed files to a recipe, manifests and fingerprints."""

import hashlib
import itertools
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from .. import checks
from ..errors import DataError, SpecError
from ..ipc import messages, queries
from ..ipc.recipe import Piece, Recipe
from ..plan.keys import Integers
from ..plan.manifest import Manifest, cut_groups, piece_bytes
from ..spec import FILE, ROW, Column, Spec, named_columns, weighted_sources
from ..text import shown
from .asking import ask
from .link import Link
from .survey import Survey, pickled_storage, survey

_PIECES_A_TASK = 64
_BYTES_A_TASK = 128 << 20


@dataclass(frozen=True)
class Source:
    """`loose_bytes` estimates each row group's host columns or documents."""

    survey: Survey
    manifest: Manifest
    loose_bytes: Integers
    filter_digest: str = ""

    def pieces(self, indexes: Integers | slice) -> list[Piece]:
        found, manifest = self.survey, self.manifest
        groups = manifest.group[indexes]
        columns = (
            found.group_file[groups],
            found.group_number[groups],
            found.group_first_row[groups],
            manifest.start[indexes],
            manifest.stop[indexes],
            manifest.rows[indexes],
        )
        return [
            Piece(found.files[file], found.footers[file].digest, found.footers[file].etag, *rest)
            for file, *rest in zip(*(column.tolist() for column in columns), strict=True)
        ]


@dataclass(frozen=True)
class Index:
    """All that is known of the data. `sources` are those with a weight above zero."""

    recipe: Recipe
    host_types: dict[str, str]
    sources: list[Source]
    data_digest: str


def build_index(
    link: Link, spec: Spec, storage_options: Mapping[str, Any] | None, *, tolerant: bool = False
) -> Index:
    """A `tolerant` index goes on past bad files, and serves only to describe the data."""
    sources = [paths for paths, weight in weighted_sources(spec) if weight]
    storage = pickled_storage(storage_options, [path for paths in sources for path in paths])
    masks, filter = spec.on_error == "mask", _pickled_filter(spec)
    surveys = [survey(link, paths, filter, storage, masks=masks or tolerant) for paths in sources]
    resolution = _resolve(link, spec, surveys, filter, storage)
    recipe = resolution.recipe
    indexed = []
    for found, sizings in zip(surveys, resolution.sizings, strict=True):
        source = _cut(found, sizings, recipe, spec, link.welcome.memory_bytes // len(surveys))
        if recipe.filter or recipe.tokens:
            source = _count(link, source, recipe)
        indexed.append(source)
    if masks and recipe.tokens is None and not tolerant:
        recipe = replace(recipe, spare=_first_readable(link, indexed, recipe))
    files = (
        [
            (file.size, footer.digest, file.partition)
            for file, footer in zip(found.files, found.footers, strict=True)
            if any(footer.rows)
        ]
        for found in surveys
    )
    return Index(recipe, resolution.host_types, indexed, short_digest(map(messages.encode, files)))


def short_digest(parts: Iterable[bytes]) -> str:
    hasher = hashlib.blake2b(digest_size=12)
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.hexdigest()


def piece_label(piece: Piece) -> str:
    return f"{shown(piece.file.path.decode(errors='replace'))[-1000:]}, row group {piece.group}"


def probe(link: Link, recipe: Recipe, pieces: list[Piece], **options: Any) -> list[queries.Probed]:
    parts = [(f"the decoding of {piece_label(piece)}", [piece]) for piece in pieces]
    return ask(link, queries.Probe(recipe), parts, queries.Probed, **options)


def _pickled_filter(spec: Spec) -> bytes:
    try:
        return b"" if spec.filter is None else pickle.dumps(spec.filter)
    except Exception as error:
        raise SpecError(
            f"The filter cannot be sent to workers ({error}); use plain values"
        ) from None


def _resolve(
    link: Link, spec: Spec, surveys: list[Survey], filter: bytes, storage: bytes
) -> queries.Resolution:
    columns, pack = named_columns(spec), spec.pack
    if pack is not None and columns is None:
        columns = {pack.column: Column(pack.column)}
    request = queries.Resolve(
        columns=(columns and [_wanted(name, column) for name, column in columns.items()]) or None,
        fill=spec.fill,
        filter=filter,
        packs=pack is not None,
        eos=pack.eos if pack else None,
        pad=pack.pad if pack else 0,
        masks=spec.on_error == "mask",
        storage=storage,
    )
    schemas = [
        queries.SourceSchemas(found.label, [v for v, _, _ in found.variants], found.partitions)
        for found in surveys
    ]
    label = f"the reading of the columns of {surveys[0].label}"
    resolution: queries.Resolution = ask(link, request, [(label, [schemas])], queries.Resolution)[0]
    return resolution


def _wanted(name: str, column: Column) -> queries.Wanted:
    source, shape = column.source, column.shape
    assert not isinstance(shape, int)
    return queries.Wanted(
        name,
        (source,) if isinstance(source, str) else tuple(source),
        stacked=not isinstance(source, str),
        dtype=column.dtype,
        shape=None if shape is None else tuple(shape),
        length=column.length,
        pad=column.pad,
        fill=column.fill,
        host=column.host,
    )


def _cut(
    found: Survey, sizings: list[queries.Sizing], recipe: Recipe, spec: Spec, memory_bytes: int
) -> Source:
    """Estimate each row group's decoded size, and cut the large ones. Part of the stored order."""
    rows = found.group_rows
    loose = np.zeros_like(rows)
    for (_, groups, measures), sizing in zip(found.variants, sizings, strict=True):
        if len(groups):
            weighted = measures @ np.array(sizing.weights, np.int64)
            loose[groups] = rows[groups] * sizing.row_bytes + weighted
    # Asking where rows came from, or masking bad ones, must not change their order.
    unsized = ((), ((ROW,),), ((FILE,),))
    row_bytes = sum(output.row_bytes for output in recipe.dense if output.sources not in unsized)
    size = rows * row_bytes + loose
    size = np.where(size > 0, size, 8 * rows)
    limit = piece_bytes(checks.size("shuffle_window", spec.shuffle_window))
    if not spec.shuffle and not recipe.masks:
        # Here the stream does not depend on where pieces end, so they may follow the budget.
        limit = min(limit, max(4096, memory_bytes // (8 * (spec.lanes or 1))))
    if not spec.shuffle:
        limit = max(limit, 4096)
    return Source(found, cut_groups(rows, size, limit), loose)


def tasks_over(link: Link, source: Source, work: str) -> list[tuple[str, list[Piece]]]:
    """All pieces in order, as labelled tasks of about equal size, each of whole row groups."""
    manifest, pieces = source.manifest, source.pieces(slice(None))
    tasks = max(4 * link.welcome.workers, len(pieces) // _PIECES_A_TASK)
    task_bytes = min(_BYTES_A_TASK, int(manifest.size.sum()) // tasks + 1)
    firsts = manifest.group_starts()
    numbers = (np.cumsum(manifest.size) - manifest.size)[firsts] // task_bytes
    edges = [*firsts[np.flatnonzero(np.diff(numbers, prepend=-1))].tolist(), len(pieces)]
    return [
        (f"the {work} of rows from {piece_label(pieces[start])} on", pieces[start:stop])
        for start, stop in itertools.pairwise(edges)
    ]


def _count(link: Link, source: Source, recipe: Recipe) -> Source:
    manifest = source.manifest
    # Only what decides the counts, so that they are remembered for other columns too.
    counting = replace(recipe, names=(), dense=(), host=(), host_schema=b"", masks=False)
    answers: list[queries.CountAnswer] = ask(
        link,
        queries.Count(counting),
        tasks_over(link, source, "counting"),
        queries.CountAnswer,
        activity="Counting rows",
        if_aborted=lambda piece: queries.Corrupt(
            f"{piece_label(piece)} is corrupt: it makes pyarrow abort"
        ),
    )
    rows, items = np.zeros_like(manifest.rows), np.zeros_like(manifest.rows)
    checksums: dict[int, int] = {}
    for index, (group, answer) in enumerate(zip(manifest.group.tolist(), answers, strict=True)):
        if isinstance(answer, queries.Counted):
            rows[index], items[index] = answer.rows, answer.items
            checksums[group] = (checksums.get(group, 0) + answer.checksum) % 2**64
        elif recipe.masks:
            (piece,) = source.pieces(slice(index, index + 1))
            text = f"Leaving out rows that cannot be counted: {piece_label(piece)} is corrupt."
            link.warn(messages.Notice(text, once=True))
        else:
            raise DataError(f'{answer.message}. Replace the file, or set on_error="mask".')
    digest = short_digest([messages.encode(list(checksums.values()))]) if recipe.filter else ""
    return Source(source.survey, manifest.counted(rows, items), source.loose_bytes, digest)


def _first_readable(link: Link, sources: list[Source], recipe: Recipe) -> Piece | None:
    """The piece whose first row stands in for corrupt ones."""
    problem = ""
    for source in sources:
        for index in range(len(source.manifest)):
            (piece,) = source.pieces(slice(index, index + 1))
            (probed,) = probe(link, recipe, [piece])
            if not probed.problem:
                return piece
            if not probed.is_corrupt:
                raise DataError(probed.problem)
            problem = problem or probed.problem
    if problem:
        raise DataError(f"No row group can be read, so there is no row to mask with: {problem}")
    return None
