"""The steps that select rows: a source's own filter, and a split.

Neither reads or stores rows. Each gives every file a rule, which whatever reads the file applies,
be that `prepare`, the counting or a batch. Whether a row is kept follows from the rule and the row
alone, so any range of a file can be read by itself.
"""

import dataclasses
import os
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from shmloader.errors import SpecError
from shmloader.names import FILE, ROW
from shmloader.order import splits
from shmloader.protocol import requests
from shmloader.protocol.recipe import File, SubsetRule, packed_filter
from shmloader.protocol.tables import TableMetadata
from shmloader.spec import GROUP, Source, Spec, Subset, named_columns, read_sources
from shmloader.spec.formats import FORMATS
from shmloader.text import quoted, redact

from .columns import Columns, OtherTables, describe, pickled_filter, resolve
from .source import FileMetadata
from .step import Context, Step

#: The values of `by` that go by where a row lies, and not by what it holds.
POSITIONAL = (None, FILE, GROUP, ROW)
_LOOSE_PATH, _LOOSE_LABEL = "path", "label"
_ALL_ROWS, NO_ROWS = SubsetRule(0, 1), SubsetRule(0, 0)


@dataclasses.dataclass(frozen=True)
class FilterStep:
    """A `Source`'s pickled `filter`, in the types that the source's own columns have."""

    context: Context
    filter: bytes

    def apply(self, metadata: FileMetadata) -> FileMetadata:
        recipe = _resolve(self.context, metadata, self.filter).recipe
        packed = packed_filter(replace(recipe, filter=self.filter))
        files = [
            replace(f, table_metadata=replace(f.table_metadata or TableMetadata(), filter=packed))
            for f in metadata.files
        ]
        return dataclasses.replace(metadata, files=files)


@dataclasses.dataclass(frozen=True)
class SplitStep:
    """One part of a split. `folders` are those of the source's `Listing`.

    If it `precedes_prepare`, it leaves the files as they are when only `prepare` makes its column.
    """

    context: Context
    subset: Subset
    folders: Mapping[bytes, bytes]
    precedes_prepare: bool = False

    def apply(self, metadata: FileMetadata) -> FileMetadata:
        if self.precedes_prepare and self.subset.by not in POSITIONAL:
            known = {*self._stored_columns(metadata), *metadata.partitions}
            if _column(self.context.spec, metadata, known) not in known:
                return metadata
        rule = SubsetRule(self.subset.start, self.subset.stop, self.subset.seed)
        if self.subset.by not in (None, FILE, GROUP):
            rules = self._by_column(metadata, rule)
        elif metadata.loose and _LOOSE_PATH in self._stored_columns(metadata):
            # Each loose file that is added shifts the others' numbers.
            rules = [replace(rule, by=(_LOOSE_PATH,))] * len(metadata.files)
        else:
            rules = self._by_position(metadata, rule)
        files = [replace(f, subset=own) for f, own in zip(metadata.files, rules, strict=True)]
        return dataclasses.replace(metadata, files=files)

    def keeps_file(self, file: File) -> bool:
        """Under `by="_file"`, which needs only the file's name."""
        subset = self.subset
        return SubsetRule(subset.start, subset.stop, subset.seed, file=self._word(file)).keeps_row(
            0
        )

    def _word(self, file: File) -> int:
        return file_word(file, b"" if self.subset.legacy else self.folders.get(file.path, b""))

    def _by_column(self, metadata: FileMetadata, rule: SubsetRule) -> list[SubsetRule]:
        stored = self._stored_columns(metadata)
        column = _column(self.context.spec, metadata, {*stored, *metadata.partitions})
        named = replace(rule, by=(column,), is_named=True)
        resolved = _resolve(self.context, metadata, subset=named).subset
        assert resolved is not None
        if column in stored or column not in metadata.partitions:
            return [resolved] * len(metadata.files)
        values = (dict(file.partition).get(resolved.by[0]) for file in metadata.files)
        return [_ALL_ROWS if resolved.keeps_value(value) else NO_ROWS for value in values]

    def _by_position(self, metadata: FileMetadata, rule: SubsetRule) -> list[SubsetRule]:
        if self.subset.by == FILE:
            return [_ALL_ROWS if self.keeps_file(file) else NO_ROWS for file in metadata.files]
        rule = replace(rule, by_group=self.subset.by == GROUP and not metadata.loose)
        rules = [replace(rule, file=self._word(file)) for file in metadata.files]
        return [
            replace(own, by_group=False, pieces=sum(footer.rows))
            if FORMATS[footer.format].has_pieces
            else own
            for own, footer in zip(rules, metadata.footers, strict=True)
        ]

    def _stored_columns(self, metadata: FileMetadata) -> set[str]:
        descriptions = describe(self.context.workers, metadata, self.context.storage)
        return {name for each in descriptions for name in each.names}


def select_rows(
    context: Context,
    source: Source,
    listing: requests.Listing,
    files: FileMetadata,
    columns: Columns,
    precedes_prepare: bool,
) -> tuple[FileMetadata, OtherTables]:
    """Match the files' columns, and apply the source's filter, and before `prepare` the split."""
    files, other_tables = columns.matched(files, listing)
    _check_rows_stay_put(context.spec, source, files)
    subset, steps = context.spec.subset, list[Step[FileMetadata]]()
    if filter := pickled_filter(source):
        steps.append(FilterStep(context, filter))
    if precedes_prepare and subset is not None and not subset.legacy:
        steps.append(SplitStep(context, subset, listing.folders, precedes_prepare=True))
    for step in steps:
        files = step.apply(files)
    if precedes_prepare:
        other_tables.check()
    return files, other_tables


def _check_rows_stay_put(spec: Spec, source: Source, metadata: FileMetadata) -> None:
    """Raise if the split goes by numbers that change as a table is kept up, or a folder grows."""
    if (subset := spec.subset) is None:
        return
    if metadata.loose and subset.by is not None and not subset.legacy:
        column = _column(spec, metadata, (_LOOSE_PATH, _LOOSE_LABEL, ROW))
        has_fixed_labels = any(each.classes for each in read_sources(spec))
        if column == ROW or (column == _LOOSE_LABEL and not has_fixed_labels):
            raise SpecError(
                f"Adding files or classes to {metadata.label} would renumber {quoted(column)}, and "
                f'so move rows between the parts of this split. Split with by="{_LOOSE_PATH}"; or, '
                'to hold out whole classes with by="label", fix them with '
                "Source(..., classes=[...])"
            )
    if subset.by not in POSITIONAL or not metadata.pins:
        return
    is_snapshot = all(p.endswith((".metadata.json", ".metadata.json.gz")) for p in source.paths)
    if source.version is None and not is_snapshot:
        raise SpecError(
            f"{metadata.label} is a table, and compacting or updating it would move rows between "
            'the parts of this split. Split by a column that identifies rows, as in by="id"; or '
            f"pin the table, as in Source(..., {metadata.pins[0].partition(' ')[0]})"
        )


def _column(spec: Spec, metadata: FileMetadata, known: Collection[str]) -> str:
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
    is_spelled = any(".".join(path) == by for file in metadata.files for path, _ in file.renames)
    return next((name for name in known if is_spelled and name.casefold() == by.casefold()), by)


def _resolve(
    context: Context, metadata: FileMetadata, filter: bytes = b"", subset: SubsetRule | None = None
) -> requests.Resolution:
    """Look up the columns of a filter or a split, and no others."""
    bare = Spec(metadata.label, 1, columns=[ROW], on_error=context.spec.on_error)
    return resolve(context.workers, bare, [metadata], filter, context.storage, subset=subset)


def file_word(file: File, folders: bytes) -> int:
    # Latin-1 keeps the bytes as they are. The query of a signed URL is no part of the name.
    name = os.path.basename(redact(file.path.decode("latin-1")).encode("latin-1"))
    # The files of one write to a table may have one name in all its partitions.
    values = file.table_metadata.values if file.table_metadata else ()
    partition = (*file.partition, *((str(key), repr(value)) for key, value in values))
    return splits.file_word(partition, folders + b"/" + name if folders else name)
