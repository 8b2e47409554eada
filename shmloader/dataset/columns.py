"""Matches a `Spec`'s columns to the files', and asks a worker for the recipe.

Before that, `Columns` gives files that differ in the case of a name one spelling, and finds files
of another table; and `keys_read` says which keys of JSON are worth storing.
"""

import copy
import dataclasses
import itertools
import os
import pickle
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from shmloader.errors import DataError, SpecError
from shmloader.names import SOURCE
from shmloader.protocol import requests
from shmloader.protocol.recipe import (
    FieldPath,
    File,
    Given,
    GroupRule,
    Recipe,
    SeriesRule,
    SubsetRule,
)
from shmloader.protocol.requests import Workers
from shmloader.protocol.steps import Keys
from shmloader.spec import (
    Arrays,
    Buckets,
    Media,
    Output,
    Prepare,
    Series,
    Source,
    Spec,
    mix_of,
    named_media,
    named_outputs,
    read_sources,
)
from shmloader.text import counted, is_url, quoted, shown

from .source import FileMetadata

_FILES_SHOWN = 5


def pickled_filter(spec: Spec | Source) -> bytes:
    try:
        return b"" if spec.filter is None else pickle.dumps(spec.filter)
    except Exception as error:
        raise SpecError(
            f"The filter cannot be sent to workers ({error}); use plain values"
        ) from None


def resolve(
    workers: Workers,
    spec: Spec,
    all_metadata: list[FileMetadata],
    filter: bytes,
    storage: bytes,
    *,
    subset: SubsetRule | None = None,
) -> requests.Resolution:
    """If a `subset` is given, its column is looked up too. A source that is gone has no say."""
    is_there = [bool(found.files) for found in all_metadata]
    begun = (sum(is_there[:count]) for count in mix_of(spec).begun_counts)
    all_metadata = list(itertools.compress(all_metadata, is_there))
    for media in named_media(spec).values():
        for found in all_metadata:
            _check_members(media, found, spec)
    outputs = named_outputs(spec)
    request = requests.Resolve(
        columns=None if outputs is None else [_given(*pair, spec) for pair in outputs.items()],
        fill=spec.fill,
        filter=filter,
        pack=spec.pack,
        masks=spec.on_error == "mask",
        has_transform=spec.transform is not None,
        storage=storage,
        first_sources=next(count for count in begun if count),
        subset=subset,
        balance=spec.balance.column if spec.balance else None,
        buckets=_bucket_rule(spec.buckets, is_ordered=not spec.shuffle) if spec.buckets else None,
        series=_series_rule(spec.series) if spec.series else None,
    )
    drifts = sum(len(found.schema_groups) for found in all_metadata) > 1
    lists_files = drifts or bool(spec.pack and spec.pack.shared_constants)
    schemas = [
        _schemas(found, filters=bool(filter), lists_files=lists_files) for found in all_metadata
    ]
    label = f"the reading of the columns of {all_metadata[0].label}"
    resolution: requests.Resolution = workers.ask(
        request, [(label, [schemas])], requests.Resolution
    )[0]
    sizings = iter(resolution.sizings)
    return replace(resolution, sizings=[next(sizings) if there else [] for there in is_there])


def describe(workers: Workers, found: FileMetadata, storage: bytes) -> list[requests.Description]:
    """The columns of each of the source's schemas."""
    label = f"the reading of the columns of {found.label}"
    tasks = [(label, [schema_group]) for schema_group, _, _ in found.schema_groups]
    return workers.ask(requests.Describe(storage), tasks, requests.Description)


def _bucket_rule(buckets: Buckets, *, is_ordered: bool) -> GroupRule:
    names = tuple((name,) for name in buckets.columns)
    return GroupRule(names, tuple(buckets.lengths), buckets.overlong, is_ordered)


def _series_rule(series: Series) -> SeriesRule:
    by, time = tuple((name,) for name in series.columns), (series.time,) if series.time else ()
    return SeriesRule(series.length, series.stride, by, time)


def _schemas(found: FileMetadata, *, filters: bool, lists_files: bool) -> requests.SourceSchemas:
    texts: dict[str, dict[str, None]] = {name: {} for name in found.partitions if filters}
    for file in found.files if texts else ():
        for name, value in file.partition:
            if value is not None:
                texts[name][str(value)] = None
    files = tuple(
        [
            requests.IndexedFile(found.files[i], found.footers[i].digest, found.footers[i].etag)
            for i in np.unique(found.group_file[groups[found.group_rows[groups] > 0]]).tolist()
        ]
        for _, groups, _ in found.schema_groups
        if lists_files
    )
    return requests.SourceSchemas(
        found.label,
        [schema_group for schema_group, _, _ in found.schema_groups],
        found.partitions,
        tuple((name, tuple(values)) for name, values in texts.items()),
        files,
        found.is_prepared,
    )


def _given(name: str, value: Output, spec: Spec) -> Given:
    """Workers may have another working folder. That is the root for a table in memory."""
    if isinstance(value, Media):
        is_in_memory = all(isinstance(each.path, Arrays) for each in read_sources(spec))
        root = value.root or ("." if is_in_memory else "")
        if root and not is_url(root):
            root = os.path.abspath(os.path.expanduser(root))
            value = dataclasses.replace(value, root=root)  # type: ignore[type-var]
    return Given.of(name, value)


def _check_members(media: Media, found: FileMetadata, spec: Spec) -> None:
    """Raises if some tar samples have their file under an extension that `media` does not name."""
    names = media.source.split(";")
    if found.is_prepared or found.drops_rows or any(name in str(spec.filter) for name in names):
        return  # Those samples may not be read.
    having = [set(members) for members in found.members if not set(names).isdisjoint(members)]
    # One that always comes with the picture is something else, such as its mask.
    companions = set.intersection(*having) if having else set()
    fields = {name.rpartition(".")[0] for name in names}
    others = {
        extension
        for members in found.members
        if set(names).isdisjoint(members)
        for extension in set(members) - companions
        if extension.rpartition(".")[0] in fields
        and extension.rpartition(".")[2] in media.EXTENSIONS
    }
    if others:
        raise SpecError(
            f"Some samples of {found.label} have {' or '.join(map(quoted, sorted(others)))} in "
            f"place of {quoted(media.source)}; to take whichever a sample has, use "
            f"{type(media).__name__}({quoted(';'.join([*names, *sorted(others)]))}, ...)"
        )


class OtherTables(NamedTuple):
    """The paths of the files that have none of `columns`."""

    label: str
    paths: list[bytes]
    columns: list[str]

    def check(self, with_rows: Collection[bytes] | None = None) -> None:
        """Raise for any of them, or for any that is among the files `with_rows` after a filter."""
        paths = [path for path in self.paths if with_rows is None or path in with_rows]
        if not paths:
            return
        files = ", ".join(shown(os.fsdecode(path)) for path in paths[:_FILES_SHOWN])
        more = f" and {len(paths) - _FILES_SHOWN:,} more" if paths[_FILES_SHOWN:] else ""
        columns = ", ".join(map(quoted, self.columns[:_FILES_SHOWN]))
        columns += ", ..." if self.columns[_FILES_SHOWN:] else ""
        raise DataError(
            f"{counted(len(paths), 'file')} in {self.label} would give only nulls, with none of "
            f"the columns {columns}: {files}{more}. To leave out another table, give the data's "
            "own folder or a glob as the source; to read these too, list the files by name.",
            code="schema_mismatch",
        )


class Columns:
    """Gives the files of one or more sources a common spelling, one source after another.

    `wanted` are the names that the user gave, or None for all columns. The spelling is theirs, or
    else that of the first file with rows. Spellings that one file has side by side, or that the
    user names side by side, are different columns.
    """

    def __init__(
        self, workers: Workers, storage: bytes, wanted: list[str] | None, *, is_alone: bool = False
    ) -> None:
        self._workers, self._storage = workers, storage
        self._wanted, self.is_alone = wanted, is_alone
        self._spellings: dict[FieldPath, str] = {}
        # Each name that the user gave, and each start of one that ends before a dot.
        self._given: dict[str, set[str]] = {}
        for parts in (name.split(".") for name in wanted or ()):
            for start in (".".join(parts[: n + 1]) for n in range(len(parts))):
                self._given.setdefault(start.casefold(), set()).add(start)

    def fork(self, workers: Workers) -> "Columns":
        """One that starts with these spellings, and does not add to them."""
        other = copy.copy(self)
        other._workers, other._spellings = workers, self._spellings.copy()
        return other

    def matched(
        self, found: FileMetadata, listing: requests.Listing
    ) -> tuple[FileMetadata, OtherTables]:
        if found.loose or (self.is_alone and len(found.schema_groups) < 2):
            return found, OtherTables(found.label, [], [])
        schema_groups = sorted(
            (each for each, _, _ in found.schema_groups), key=lambda v: v.group is None
        )
        label = f"the reading of the columns of {found.label}"
        descriptions: list[requests.Description] = self._workers.ask(
            requests.Describe(self._storage),
            [(label, [v]) for v in schema_groups],
            requests.Description,
        )
        schemas = found.schemas
        spellings = self._spellings_for([each.paths for each in descriptions])
        renames, columns = {}, {}
        for schema_group, each in zip(schema_groups, descriptions, strict=True):
            # The keys within a JSON value are data, and stay as they are written.
            paths = [path for path in each.paths if not (schema_group.file.is_json and path[1:])]
            new = {path: spellings.get(_folded(path), path[-1]) for path in paths}
            schema = schemas[schema_group.file]
            renames[schema] = tuple((path, name) for path, name in new.items() if name != path[-1])
            columns[schema] = [
                name for path, name in new.items() if not path[1:]
            ] + each.pandas_ranges
        by_path: dict[bytes, dict[str, None]] = {}
        for file, footer in zip(found.files, found.footers, strict=True):
            if any(footer.rows):  # A converted or prepared file has a footer for each of its parts.
                by_path.setdefault(file.path, {}).update(dict.fromkeys(columns[footer.schema]))
        if any(renames.values()):
            files = [replace(file, renames=renames[schemas[file]]) for file in found.files]
            found = dataclasses.replace(found, files=files)
        return found, self._other_tables(found, by_path, listing)

    def _spellings_for(self, schemas: list[list[FieldPath]]) -> dict[FieldPath, str]:
        """By path in lower case, the name that all files get."""
        found: dict[FieldPath, dict[str, None]] = {}
        distinct: set[FieldPath] = set()
        for paths in schemas:
            first: dict[FieldPath, FieldPath] = {}
            for path in paths:
                found.setdefault(key := _folded(path), {})[path[-1]] = None
                if first.setdefault(key, path) != path:
                    distinct.add(key)
        spellings = {}
        for key, names in found.items():
            given = self._given.get(".".join(key), ())
            asked = [name for name in names if any(text.endswith(name) for text in given)]
            if len(asked) > 1 or key in distinct or key[:-1] in distinct:
                distinct.add(key)
            else:
                spellings[key] = self._spellings.setdefault(key, [*asked, *names][0])
        return spellings

    def _other_tables(
        self, found: FileMetadata, by_path: dict[bytes, dict[str, None]], listing: requests.Listing
    ) -> OtherTables:
        tables = [set(names) for names in dict.fromkeys(map(tuple, by_path.values()))]
        stored = {name: None for names in by_path.values() for name in names}
        if self._wanted is None:
            read = _connected(tables)
        else:
            read = {name for name in stored if name.casefold() in self._given}
            read -= found.partitions.keys()
        named = {listing.files[place].path for place in listing.named}
        paths = [path for path, names in by_path.items() if read and read.isdisjoint(names)]
        return OtherTables(
            found.label,
            [path for path in paths if path not in named],
            [name for name in stored if name in read],
        )


def _connected(tables: list[set[str]]) -> set[str]:
    """The columns of the first table, and of all that share one with it or with those."""
    names = set(next(filter(None, tables), ()))
    while more := {name for table in tables if table & names for name in table} - names:
        names |= more
    return names


def _folded(path: FieldPath) -> FieldPath:
    return tuple(name.casefold() for name in path)


def wanted_names(spec: Spec) -> list[str] | None:
    """The columns that the outputs may read, or None for all."""
    outputs = named_outputs(spec)
    return None if outputs is None else [name for each in outputs.values() for name in each.names]


def adds_source_names(spec: Spec, all_metadata: list[FileMetadata]) -> bool:
    """Whether an output reads "_source", and no folder's name gives that."""
    is_wanted = SOURCE in (wanted_names(spec) or ())
    return is_wanted and not any(SOURCE in each.partitions for each in all_metadata)


def with_source_names(spec: Spec, all_metadata: list[FileMetadata]) -> list[FileMetadata]:
    """Each source's name in its `Mix`, or else its index there, as one more partition value."""
    if not adds_source_names(spec, all_metadata):
        return all_metadata
    mix, named = mix_of(spec), []
    for index, each in zip(mix.beginnings, all_metadata, strict=True):
        name, kind = (mix.names[index], "string") if mix.names else (index, "int64")
        files = [replace(file, partition=(*file.partition, (SOURCE, name))) for file in each.files]
        partitions = each.partitions | {SOURCE: kind}
        named.append(dataclasses.replace(each, files=files, partitions=partitions))
    return named


def delivered_renames(file: File, recipe: Recipe) -> list[FieldPath]:
    """The file's own spellings of what is delivered. Release 0.2.0 gave nulls for these."""
    if not file.renames:
        return []
    folded = set(map(_folded, recipe.paths))
    return [
        stored
        for stored, _ in file.renames
        if any(path[: len(stored)] == _folded(stored)[: len(path)] for path in folded)
    ]


def keys_read(spec: Spec, source: Source) -> Keys:
    if isinstance(prepare := source.prepare or spec.prepare, Prepare):
        names = {*filtered_names(source.filter), *(prepare.columns or ())}
        names |= {spec.subset.by} if spec.subset and spec.subset.by else set()
        return Keys(tuple(sorted(names)), prepare.columns is None)
    wanted = wanted_names(spec)
    return Keys(tuple(sorted({*(wanted or ()), *_deciding_names(spec, source)})), wanted is None)


def reads_content(spec: Spec, source: Source) -> bool:
    """Whether anything but a decoder of media reads the "bytes" of loose files."""
    outputs = named_outputs(spec)
    if outputs is None or source.prepare or spec.prepare:
        return True
    others = (each for each in outputs.values() if not isinstance(each, Media))
    names = [*(name for each in others for name in each.names), *_deciding_names(spec, source)]
    return "bytes" in map(str.lower, names)


def _deciding_names(spec: Spec, source: Source) -> list[str]:
    """The columns that decide which rows come, and in what order."""
    names = [*filtered_names(source.filter), *filtered_names(spec.filter)]
    names += [spec.subset.by] if spec.subset and spec.subset.by else []
    names += [spec.balance.column] if spec.balance else []
    names += spec.buckets.columns if spec.buckets else []
    names += filter(None, (*spec.series.columns, spec.series.time)) if spec.series else []
    return names


def filtered_names(filter: Any) -> list[str]:
    if filter is None or isinstance(filter, tuple):
        return [name for conditions in filter or () for name, _, _ in conditions]
    from shmloader.protocol.expressions import Field, terms_of

    return [term.path[0] for term in terms_of(filter) if isinstance(term, Field)]


def filter_terms(filter: Any) -> Any:
    """A filter as plain values, whose `repr` is the same in every process, and whole."""
    if filter is None or isinstance(filter, tuple):
        return filter
    from shmloader.protocol.expressions import terms_of

    return [
        [part.as_py() if hasattr(part, "as_py") else part for part in term]
        for term in terms_of(filter)
    ]
