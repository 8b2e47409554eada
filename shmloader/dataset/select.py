"""The steps that select rows: a source's own filter, and a split."""

import dataclasses
import os
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from shmloader.errors import SpecError
from shmloader.names import FILE, ROW
from shmloader.order import splits
from shmloader.protocol import requests
from shmloader.protocol.recipe import File, SubsetRule, packed_filter
from shmloader.protocol.requests import Workers
from shmloader.protocol.tables import TableMetadata
from shmloader.spec import GROUP, Source, Spec, named_columns, read_sources
from shmloader.text import quoted, redact

from .columns import describe, resolve
from .source import FileMetadata

# MERGED:
# Gives a source's files its own filter, in the types that its own columns have.


def with_filter(
    workers: Workers, spec: Spec, found: FileMetadata, filter: bytes, storage: bytes
) -> FileMetadata:
    bare = Spec(found.label, 1, columns=[ROW], on_error=spec.on_error)
    recipe = resolve(workers, bare, [found], filter, storage).recipe
    own = packed_filter(replace(recipe, filter=filter))
    files = [
        replace(f, table_metadata=replace(f.table_metadata or TableMetadata(), filter=own))
        for f in found.files
    ]
    return dataclasses.replace(found, files=files)


# MERGED:
# Gives each of a source's files the rule by which a split keeps its rows.
#
# Whether a row is kept follows from that rule and the row alone, so any range of a file can be split
# by itself. Reading applies the rule, for `prepare` as for batches.


#: The values of `by` that go by where a row lies, and not by what it holds.
POSITIONAL = (None, FILE, GROUP, ROW)
_LOOSE_PATH, _LOOSE_LABEL = "path", "label"
_ALL, NO_ROWS = SubsetRule(0, 1), SubsetRule(0, 0)


def check_rows_stay_put(spec: Spec, source: Source, found: FileMetadata) -> None:
    """Raise if the split goes by numbers that change as a table is kept up, or a folder grows."""
    if (subset := spec.subset) is None:
        return
    if found.loose and subset.by is not None and not subset.legacy:
        column = _column(spec, found, (_LOOSE_PATH, _LOOSE_LABEL, ROW))
        has_fixed_labels = any(each.classes for each in read_sources(spec))
        if column == ROW or (column == _LOOSE_LABEL and not has_fixed_labels):
            raise SpecError(
                f"Adding files or classes to {found.label} would renumber {quoted(column)}, and so "
                f'move rows between the parts of this split. Split with by="{_LOOSE_PATH}"; or, to '
                'hold out whole classes with by="label", fix them with Source(..., classes=[...])'
            )
    if subset.by not in POSITIONAL or not found.pins:
        return
    is_snapshot = all(p.endswith((".metadata.json", ".metadata.json.gz")) for p in source.paths)
    if source.version is None and not is_snapshot:
        raise SpecError(
            f"{found.label} is a table, and compacting or updating it would move rows between the "
            'parts of this split. Split by a column that identifies rows, as in by="id"; or pin '
            f"the table, as in Source(..., {found.pins[0].partition(' ')[0]})"
        )


def splits_before_prepare(
    workers: Workers, spec: Spec, found: FileMetadata, storage: bytes
) -> bool:
    """Only a column that the source lacks has to wait for `prepare`."""
    if spec.subset is None or spec.subset.legacy:
        return False
    if spec.subset.by in POSITIONAL:
        return True
    known = {*_stored_columns(workers, found, storage), *found.partitions}
    return _column(spec, found, known) in known


def with_subset(
    workers: Workers,
    spec: Spec,
    found: FileMetadata,
    folders: Mapping[bytes, bytes],
    storage: bytes,
) -> FileMetadata:
    """`folders` are those of the source's `Listing`."""
    subset = spec.subset
    assert subset is not None
    rule = SubsetRule(subset.start, subset.stop, subset.seed)
    by_place = subset.by in (None, FILE, GROUP)
    stored = _stored_columns(workers, found, storage) if found.loose or not by_place else ()
    if not by_place:
        column = _column(spec, found, {*stored, *found.partitions})
        rule = _resolved(workers, spec, found, replace(rule, by=(column,), is_named=True), storage)
        is_partition = column in found.partitions and column not in stored
        rules = [_by_partition(rule, file) if is_partition else rule for file in found.files]
    elif found.loose and _LOOSE_PATH in stored:
        # Each loose file that is added shifts the others' numbers.
        rules = [replace(rule, by=(_LOOSE_PATH,))] * len(found.files)
    else:
        folders = {} if subset.legacy else folders
        rule = replace(rule, by_group=subset.by == GROUP and not found.loose)
        rules = [replace(rule, file=_file_word(f, folders.get(f.path, b""))) for f in found.files]
        if subset.by == FILE:
            rules = [_ALL if each.keeps_row(0) else NO_ROWS for each in rules]
    files = [replace(file, subset=each) for file, each in zip(found.files, rules, strict=True)]
    return dataclasses.replace(found, files=files)


def _stored_columns(workers: Workers, found: FileMetadata, storage: bytes) -> set[str]:
    return {name for each in describe(workers, found, storage) for name in each.names}


def _column(spec: Spec, found: FileMetadata, known: Collection[str]) -> str:
    """`by`; or, if the data has no such column, the one behind an output of that name.

    Files may spell it in several cases, of which they all have been given one.
    """
    assert spec.subset is not None
    assert spec.subset.by is not None
    by = spec.subset.by
    output = (named_columns(spec) or {}).get(by)
    if by not in known and output is not None and isinstance(output.source, str):
        by = output.source
    if by in known:
        return by
    is_spelled = any(".".join(path) == by for file in found.files for path, _ in file.renames)
    return next((name for name in known if is_spelled and name.casefold() == by.casefold()), by)


def _resolved(
    workers: Workers, spec: Spec, found: FileMetadata, rule: SubsetRule, storage: bytes
) -> SubsetRule:
    bare = Spec(found.label, 1, columns=[ROW], on_error=spec.on_error)
    resolution: requests.Resolution = resolve(workers, bare, [found], b"", storage, subset=rule)
    assert resolution.subset is not None
    return resolution.subset


def _by_partition(rule: SubsetRule, file: File) -> SubsetRule:
    return _ALL if rule.keeps_value(dict(file.partition).get(rule.by[0])) else NO_ROWS


def _file_word(file: File, folders: bytes) -> int:
    # Latin-1 keeps the bytes as they are. The query of a signed URL is no part of the name.
    name = os.path.basename(redact(file.path.decode("latin-1")).encode("latin-1"))
    # The files of one write to a table may have one name in all its partitions.
    values = file.table_metadata.values if file.table_metadata else ()
    partition = (*file.partition, *((str(key), repr(value)) for key, value in values))
    return splits.file_word(partition, folders + b"/" + name if folders else name)
