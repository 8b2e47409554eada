"""The columns that the sources have, each with the one type and shape that fit all their files.

Types come from the files' metadata. Rows are read only where that cannot decide: whether a type
that clashes has any values, since writers guess the types of empty columns, and how long lists are.
"""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import pyarrow as pa

from shmloader.errors import DataError, SpecError
from shmloader.jsontype import JSON
from shmloader.names import FILE, ROW
from shmloader.protocol.recipe import FieldPath
from shmloader.protocol.requests import IndexedFile, SchemaGroup, SourceSchemas
from shmloader.spec.formats import has_extension
from shmloader.text import printable, quoted, suggest

from ..storage.handle import Corruption, name_of
from .arrays import (
    Clash,
    Dims,
    Route,
    blanked,
    clash_of,
    decoded,
    dims_of,
    has_values,
    is_blank,
    is_bytes,
    is_text,
    list_parts,
    null_mask,
    numbers,
    plain_type,
    unify,
    with_element,
)
from .jsontypes import AS_JSON, agree, is_flat, is_mixed, number_range, suits_json

_ABOUT_THE_ROW = {FILE: pa.string(), ROW: pa.int64()}
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


class FileReader(Protocol):
    """The formats build on this folder, so the caller supplies the reading."""

    def open(self, indexed: IndexedFile) -> Any:
        """The file's `Shard`."""

    def columns(
        self, indexed: IndexedFile, group: int, rows: int, paths: list[FieldPath]
    ) -> Iterator[Mapping[FieldPath, Any]]:
        """Some columns of a row group of so many rows, chunk by chunk, with no row left out."""


class SchemaFiles:
    """The files of one source that have one schema: their columns, and a look at their rows.

    `files` are all of them that have rows, if more than the first may have to be read. With
    `masks`, corrupt row groups are passed over.
    """

    def __init__(
        self,
        source: int,
        schema_group: SchemaGroup,
        files: list[IndexedFile],
        reader: FileReader,
        *,
        masks: bool,
    ) -> None:
        self.source, self.schema_group, self.masks = source, schema_group, masks
        self.name = name_of(schema_group.file)
        self.has_rows = schema_group.group is not None
        self._first = IndexedFile(schema_group.file, schema_group.digest, schema_group.etag)
        self._files, self._reader = files, reader
        self._shard = reader.open(self._first)
        self.flat_schema = flat_schema = self._shard.flat_schema
        self.is_json = schema_group.file.is_json
        #: The nested columns and fields that some of the files hold as JSON, and why.
        changed = [*schema_group.changed, *(self._shard.json.changed if self._shard.json else ())]
        names = dict(schema_group.file.renames)
        self.changed = {(names.get(path[:1], path[0]), *path[1:]) for path in changed}
        self.reasons = self._shard.reasons
        #: The plain type of each column, and of each field that structs alone lead to.
        self.types: dict[FieldPath, Any] = {}
        #: The same, but with JSON of several types as the struct that describes it.
        self.typed_views: dict[FieldPath, Any] = {}
        for name, kind in zip(flat_schema.names, flat_schema.schema.types, strict=True):
            self._add((name,), plain_type(kind))
        self._filled: dict[tuple[FieldPath, Route], str] = {}

    @cached_property
    def measures(self) -> dict[int, int]:
        """Each measured leaf's place among those."""
        return {leaf: place for place, leaf in enumerate(self.flat_schema.measured)}

    def first_group(self, paths: list[FieldPath]) -> Iterator[Mapping[FieldPath, Any]]:
        group = self.schema_group.group
        assert group is not None
        return self._reader.columns(self._first, group, self._shard.rows[group], paths)

    def values(self, path: FieldPath) -> Iterator[Any]:
        """A column in all the files, chunk by chunk."""
        for file in self._files:
            yield from self._column(file, path)

    def file_with_values(self, path: FieldPath, route: Route) -> str:
        """The name of a file that has more than nulls at this place, or "" if none has."""
        if (path, route) not in self._filled:
            names = (name_of(each.file) for each in self._files if self._has(each, path, route))
            self._filled[path, route] = next(names, "")
        return self._filled[path, route]

    def blank(self, path: FieldPath, route: Route) -> bool:
        """Forget the type at this place. False if that changes nothing."""
        before = self.types[path]
        self.types[path] = blanked(before, route)
        return bool(self.types[path] != before)

    def _add(self, path: FieldPath, kind: Any) -> None:
        self.typed_views[path] = kind
        self.types[path] = JSON if is_mixed(kind) else kind
        for index, field in enumerate(kind if pa.types.is_struct(kind) else ()):
            if kind.get_field_index(field.name) == index and field.name != AS_JSON:
                self._add((*path, field.name), field.type)

    def _has(self, file: IndexedFile, path: FieldPath, route: Route) -> bool:
        return any(has_values(column, route) for column in self._column(file, path))

    def _column(self, file: IndexedFile, path: FieldPath) -> Iterator[Any]:
        for group, rows in enumerate(self._reader.open(file).rows):
            try:
                for columns in self._reader.columns(file, group, rows, [path]) if rows else ():
                    yield columns[path]
            except Corruption:
                if not self.masks:
                    raise


#: A column's type in the files of one schema, or in the folder names of a source.
_FoundType = tuple[Any, SchemaFiles | int]


class Catalog:
    """The columns of some sources. `by_source` has the schemas of each, and `schemas` them all."""

    def __init__(self, sources: list[SourceSchemas], reader: FileReader, *, masks: bool) -> None:
        self.sources = sources
        self.by_source = [
            [
                SchemaFiles(
                    index, each, source.files[n] if source.files else [], reader, masks=masks
                )
                for n, each in enumerate(source.schema_groups)
            ]
            for index, source in enumerate(sources)
        ]
        self.schemas = [files for schemas in self.by_source for files in schemas]
        self._names = [self._names_in(index) for index in range(len(sources))]
        self._fields = [
            {".".join(path): path for files in schemas for path in files.types if path[1:]}
            for schemas in self.by_source
        ]
        self._types: dict[FieldPath, Any] = {}
        renames = (rename for files in self.schemas for rename in files.schema_group.file.renames)
        self._respelled = tuple({".".join(path).casefold() + "." for path, _ in renames})

    def all_names(self, *, has_fill: bool) -> list[str]:
        """Every column. The sources of a mix must then have the same ones."""
        kept = []
        for index, source in enumerate(self.sources):
            own = self._names_in(index, with_partitions=not source.is_prepared)
            kept.append({name: None for name in own if not self._is_stray_index(name, has_fill)})
        first = kept[0]
        for source, names in zip(self.sources, kept, strict=True):
            if names.keys() != first.keys():
                raise SpecError(
                    f"The columns of {source.label} do not match those of {self.sources[0].label} "
                    f"({', '.join(map(quoted, sorted(names.keys() ^ first.keys())))}); name the "
                    f"ones to keep, as in columns={[name for name in first if name in names]}",
                    code="schema_mismatch",
                )
        return list(first)

    def is_about_the_row(self, path: FieldPath) -> bool:
        return path[0] in _ABOUT_THE_ROW and not any(path[0] in names for names in self._names)

    def may_be_range(self, path: FieldPath) -> bool:
        """Whether it holds numbers, and some files have no such column and no such folder."""
        kind = self.type_of(path)
        if path[1:] or self.is_about_the_row(path):
            return False
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind)) and any(
            path not in files.types and path[0] not in self.sources[files.source].partitions
            for files in self.schemas
        )

    def holders(self, path: FieldPath) -> list[SchemaFiles]:
        """The schemas that have this column, and rows."""
        return [files for files in self.schemas if files.has_rows and path in files.types]

    def has(self, name: str) -> bool:
        pairs = zip(self._names, self._fields, strict=True)
        return any(name in names or name in fields for names, fields in pairs)

    def require_any(self, names: Sequence[str]) -> None:
        """Raises unless each source has one of these columns."""
        for index, own in enumerate(self._names):
            if not any(name in own or name in self._fields[index] for name in names):
                self._path_in(index, names[0], "")

    def allow_missing(self, names: Sequence[str]) -> None:
        """From now on, these columns are null in a source that lacks them."""
        for own, fields in zip(self._names, self._fields, strict=True):
            own.update((name, None) for name in names if name not in fields)

    def path_of(self, name: str, remedy: str = "") -> FieldPath:
        """A column of that very name wins over a struct's field. `remedy` ends an error."""
        paths = [self._path_in(index, name, remedy) for index in range(len(self.sources))]
        return paths[0]

    def type_of(self, path: FieldPath) -> Any:
        if self.is_about_the_row(path):
            return _ABOUT_THE_ROW[path[0]]
        if path not in self._types and (holders := self._json_holders(path)):
            self._types[path] = self._json_type(path, [files.types[path] for files in holders])
        return self._unified(path)

    def is_changed(self, path: FieldPath, *later: "Catalog") -> bool:
        """Whether it holds JSON values that its type would change, here or in a `later` source."""
        schemas = [m for each in (self, *later) for m in each.schemas]
        if not any(each._json_holders(path) for each in (self, *later)):
            return False
        if any(path in files.changed for files in schemas) or self.type_of(path) == JSON:
            return True
        kinds = [*dict.fromkeys(m.types[path] for m in schemas if m.has_rows and path in m.types)]
        if not any(pa.types.is_nested(kind) or kind == JSON for kind in kinds):
            return False
        unified = pa.null()
        for kind in kinds:
            if not agree(unified, kind):
                return all(map(suits_json, kinds))
            unified = unify(unified, kind)
        return False

    def require_type(self, path: FieldPath, use: str, remedy: str = "") -> None:
        """Raise if its values are JSON of several types, which `use` cannot take."""
        if self.type_of(path) != JSON:
            return
        name, holders = ".".join(path), self._json_holders(path)
        if mixed := next((each for each in holders if each.types[path] == JSON), None):
            found = f"{mixed.name}: " + printable(
                mixed.reasons.get(name) or f"column {quoted(name)} holds values of several types"
            )
        else:
            kinds = {each.types[path]: each.name for each in reversed(holders)}
            kinds.pop(pa.null(), None)
            places = (f"{printable(str(kind))} in {file}" for kind, file in [*kinds.items()][:3])
            found = f"Column {quoted(name)} is {', and '.join(places)}"
        raise DataError(
            f"{found}, but {use} needs values of one type; rewrite them, or convert them "
            f"with prepare{remedy}",
            code="schema_mismatch",
        )

    def is_flat_json(self, path: FieldPath) -> bool:
        """Whether it is JSON, with no array or object in any file."""
        kinds = [files.typed_views[path] for files in self._json_holders(path)]
        return bool(kinds) and all(map(is_flat, kinds))

    def _json_holders(self, path: FieldPath) -> list[SchemaFiles]:
        return [files for files in self.holders(path) if files.is_json]

    def _json_type(self, path: FieldPath, kinds: list[Any]) -> Any:
        """As if all its lines were in one shard."""
        if JSON in kinds:
            return JSON
        try:
            unified = self._unified(path)
        except Corruption:
            raise
        except DataError:
            if all(map(suits_json, kinds)):
                return JSON
            raise
        if self._would_change_integers(path, kinds):
            return JSON
        is_unsigned = any(kind == with_element(kind, pa.uint64()) for kind in kinds)
        if is_unsigned and unified == with_element(unified, pa.int64()):
            return with_element(unified, pa.uint64())
        return unified

    def _would_change_integers(self, path: FieldPath, kinds: list[Any]) -> bool:
        """Whether a shard has one that does not fit the floats or unsigned integers of another."""
        has_floats = pa.float64() in kinds
        if not has_floats and pa.uint64() not in kinds:
            return False
        _, low, high = number_range(0, 2**63, has_floats=has_floats)
        narrow = [pa.int64(), pa.uint64()] if has_floats else [pa.int64()]
        holders = [m for m in self._json_holders(path) if m.types[path] in narrow]
        for column in (each for files in holders for each in files.values(path)):
            nulls = null_mask(column)
            values = numbers(column) if nulls is None else numbers(column)[~nulls]
            if len(values) and (int(values.min()) < low or int(values.max()) > high):
                return True
        return False

    def _unified(self, path: FieldPath) -> Any:
        while path not in self._types:
            unified, found_types = pa.null(), self._found_types(path)
            for place, found in enumerate(found_types):
                try:
                    unified = unify(unified, found[0])
                except Clash:
                    self._settle(path, found_types[:place], found)
                    break
            else:
                self._types[path] = unified
        return self._types[path]

    def _settle(self, path: FieldPath, earlier: list[_FoundType], last: _FoundType) -> None:
        """Blank a type that clashes but has no values, since writers guess those; or raise."""
        routes = ((other, clash_of(other[0], last[0])) for other in earlier)
        other, route = next((pair for pair in routes if pair[1] is not None), (earlier[-1], ()))
        assert route is not None
        places, sources = [], set()
        for _, holder in (last, other):
            if isinstance(holder, int):
                places.append(f"the folder names of {self.sources[holder].label}")
            elif name := holder.file_with_values(path, route):
                places.append(name)
            elif holder.blank(path, route):
                return
            else:
                places.append(holder.name)
            sources.add(holder if isinstance(holder, int) else holder.source)
        name, remedy = quoted(".".join(path)), "rewrite one of them"
        if any(has_extension(place, "csv") for place in places):
            remedy = f'give its type, as in Source(..., options={{"types": {{{name}: "string"}}}})'
        elif any(has_extension(place, "tfrecord") for place in places):
            remedy = f'make it a list in all, with Source(..., options={{"lists": [{name}]}})'
        raise (DataError if len(sources) == 1 else SpecError)(
            f"Column {name} is {printable(str(other[0]))} in {places[1]} but "
            f"{printable(str(last[0]))} in {places[0]}; {remedy}, or leave the column out with "
            "columns=[...]",
            code="schema_mismatch",
        )

    def _found_types(self, path: FieldPath) -> list[_FoundType]:
        found: list[_FoundType] = []
        for index, (source, schemas) in enumerate(zip(self.sources, self.by_source, strict=True)):
            holders = [files for files in schemas if path in files.types]
            # A file with no rows has a say only if no other has: writers guess its types.
            heard = [files for files in holders if files.has_rows] or holders[:1]
            found += [(files.types[path], files) for files in heard]
            if path[0] in source.partitions and len(path) == 1 and len(holders) < len(schemas):
                found.append((pa.type_for_alias(source.partitions[path[0]]), index))
        return found

    def _is_stray_index(self, name: str, has_fill: bool) -> bool:
        """Whether this is an index of pandas that cannot be delivered, and so is left out.

        pandas stores an unnamed index as a column only if it is no range, so only in some files.
        """
        if not _UNNAMED_INDEX.fullmatch(name):
            return False
        try:
            kind = self.type_of((name,))
        except (DataError, SpecError):
            return True
        lacking = any(m.has_rows and (name,) not in m.types for m in self.schemas)
        needs_fill = pa.types.is_integer(kind) and not has_fill
        return (lacking and needs_fill) or not all(name in names for names in self._names)

    def _names_in(self, source: int, *, with_partitions: bool = True) -> dict[str, None]:
        names = [name for files in self.by_source[source] for name in files.flat_schema.names]
        return dict.fromkeys(
            [*names, *(self.sources[source].partitions if with_partitions else ())]
        )

    def _path_in(self, source: int, name: str, remedy: str) -> FieldPath:
        if name in self._names[source] or name in _ABOUT_THE_ROW:
            return (name,)
        if name in self._fields[source]:
            return self._fields[source][name]
        if f"{name.casefold()}.".startswith(self._respelled):
            paths = self._fields[source] | {each: (each,) for each in self._names[source]}
            for spelling, path in paths.items():
                if spelling.casefold() == name.casefold():
                    return path
        place = self.schemas[0].name if len(self.sources) == 1 else self.sources[source].label
        known = [*self._names[source], *self._fields[source]]
        if self.sources[source].is_prepared:
            raise SpecError(
                f"Column {quoted(name)} is not in what prepare returned for "
                f"{self.sources[source].label}; return it too, or {suggest(name, known)}",
                code="unknown_column",
            )
        raise SpecError(
            f"Column {quoted(name)} is not in {place}; {suggest(name, known)}{remedy}",
            code="unknown_column",
        )


class Sources:
    """`first` has the sources of a mix's first stage, and each of `later` one of the others."""

    def __init__(
        self, sources: list[SourceSchemas], first: int | None, reader: FileReader, *, masks: bool
    ) -> None:
        self.first = Catalog(sources[:first], reader, masks=masks)
        others = sources[len(self.first.sources) :]
        self.later = [Catalog([source], reader, masks=masks) for source in others]
        self.catalogs = [self.first, *self.later]

    def type_of(self, name: str) -> Any:
        """The type that holds a column's values in all sources. Raises if there is none."""
        path = self.first.path_of(name)
        unified = self.first.type_of(path)
        for catalog in self.later:
            kind = catalog.type_of(catalog.path_of(name))
            try:
                unified = unify(unified, kind)
            except Clash as clash:
                # Writers guess the type of a column that has no values.
                holders = [files for files in catalog.schemas if path in files.types]
                if not holders or any(m.file_with_values(path, clash.route) for m in holders):
                    raise SpecError(
                        f"Column {quoted(name)} is {printable(str(unified))} in "
                        f"{self.first.sources[0].label} but {printable(str(kind))} in "
                        f"{catalog.sources[0].label}, which joins the mix later; rewrite that "
                        "source, or convert it with Source(..., prepare=...)"
                    ) from None
        return unified


class Shapes:
    """Whether the rows of a column have one shape, by its type, the metadata and its first rows.

    Opening a row group takes time for each of its columns, so all `names` are looked at together.
    """

    def __init__(self, catalog: Catalog, names: Iterable[str]) -> None:
        self._catalog = catalog
        self._paths = list(dict.fromkeys(map(catalog.path_of, names)))
        self._seen: dict[SchemaFiles, dict[FieldPath, Dims]] = {}

    def settled(self, path: FieldPath, dims: Dims, *, inner_only: bool) -> Dims:
        """`dims`, with the sizes that hold throughout. `inner_only` lets the first vary."""
        if None not in dims[inner_only:]:
            return dims
        sources, found = self._catalog.sources, []
        for index, source in enumerate(sources):
            schemas, counts = self._holders(index, path)
            if not schemas or (not inner_only and not _agree(counts)):
                return dims
            try:
                seen = self._first_group(schemas[0], path)
            except Corruption:
                if not schemas[0].masks:
                    raise
                known = math.prod(size for size in dims if size)
                guess = min(counts) // known if dims.count(None) == 1 and not inner_only else None
                seen = tuple(size or guess for size in dims)
            if inner_only:
                seen = (dims[0], *seen[1:])
            if not all(seen[inner_only:]):
                return dims
            if not inner_only and {math.prod(size or 0 for size in seen)} != counts:
                return dims
            found.append(seen)
            if seen != found[0]:
                raise SpecError(
                    f"Column {quoted('.'.join(path))} has rows of shape {found[0]} in "
                    f"{sources[0].label} but {seen} in {source.label}; give them one length "
                    "with Column(..., length=...)",
                    code="schema_mismatch",
                )
        return found[0]

    def byte_lengths(self, path: FieldPath) -> set[int]:
        """The least and the most bytes of a binary value in each source's first row group."""
        import pyarrow.compute as pc

        sizes: set[int | None] = set()
        for schemas in self._catalog.by_source:
            for files in [m for m in schemas if m.has_rows and path in m.types][:1]:
                try:
                    for columns in files.first_group([path]):
                        if not is_blank(column := decoded(columns[path])):
                            sizes.update(pc.min_max(pc.binary_length(column)).as_py().values())
                except Corruption:
                    if not files.masks:
                        raise
        return {size for size in sizes if size is not None}

    def _holders(self, source: int, path: FieldPath) -> tuple[list[SchemaFiles], set[int]]:
        """The schemas that have the column, and how many values a row their metadata shows."""
        schemas = [
            files
            for files in self._catalog.by_source[source]
            if files.has_rows and not pa.types.is_null(files.types.get(path, pa.null()))
        ]
        return schemas, {_values_a_row(files, path) for files in schemas}

    def _first_group(self, files: SchemaFiles, path: FieldPath) -> Dims:
        if files not in self._seen:
            self._seen[files] = {}
            paths = [other for other in self._paths if self._looks_regular(files, other)]
            # A damaged column must not decide for the others, so then each is read alone.
            with contextlib.suppress(DataError):
                self._seen[files] = self._measure(files, paths)
        return self._seen[files].get(path) or self._measure(files, [path])[path]

    def _looks_regular(self, files: SchemaFiles, path: FieldPath) -> bool:
        dims, element = dims_of(files.types.get(path, pa.null()))
        if not dims or element.num_fields or is_text(element) or is_bytes(element):
            return False
        is_open = None in dims_of(self._catalog.type_of(path))[0]
        return is_open and (len(dims) > 1 or _agree({_values_a_row(files, path)}))

    def _measure(self, files: SchemaFiles, paths: list[FieldPath]) -> dict[FieldPath, Dims]:
        dims = {path: dims_of(self._catalog.type_of(path))[0] for path in paths}
        sizes = {path: [set() if n is None else {n} for n in dims[path]] for path in paths}
        for columns in files.first_group(paths) if paths else ():
            for path, column in columns.items():
                last = max(level for level, size in enumerate(dims[path]) if size is None)
                for level in range(last + 1):
                    lengths, column = list_parts(decoded(column))
                    if dims[path][level] is None and len(lengths):
                        sizes[path][level] |= {int(lengths.min()), int(lengths.max())}
        return {
            path: tuple(min(seen) if len(seen) == 1 else None for seen in sizes[path])
            for path in paths
        }


def _agree(counts: set[int]) -> bool:
    return len(counts) == 1 and min(counts) > 0


def _values_a_row(files: SchemaFiles, path: FieldPath) -> int:
    leaves = files.flat_schema.leaves_of([path])
    if len(leaves) != 1:
        return 0
    if leaves[0] in files.measures:
        return files.schema_group.lengths[files.measures[leaves[0]]]
    return int(files.flat_schema.leaves[leaves[0]].repeats)
