"""The columns that the sources have, each with the one type that fits all their files."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
from msgspec.structs import replace
from pyarrow import types

from shmloader.errors import DataError, SpecError
from shmloader.jsontype import JSON
from shmloader.names import FILE, ROW
from shmloader.protocol.recipe import FieldPath, Recipe, RowRange
from shmloader.protocol.requests import IndexedFile, SourceSchemas, Variant
from shmloader.text import printable, quoted, suggest

from ..formats.jsonshard import type_at
from ..formats.shard import Shard
from ..reading.cache import open_shard, remember
from ..reading.ranges import Chunk, RangeReader
from ..storage.handle import Corruption, name_of
from .arrays import decoded, is_blank, is_list, list_parts, null_mask, numbers, plain_type
from .jsontypes import AS_JSON, agree, is_flat, is_mixed, number_range, suits_json

# MERGED:
# The one type that holds the values of two, or the place in them where there is none.


#: A way into a type: a struct's field by its name, and another type's child by its number.
Route = tuple[str | int, ...]

_DIGITS = {8: 3, 16: 5, 32: 10, 64: 20}


class Clash(Exception):
    def __init__(self, route: Route) -> None:
        self.route = route


def unify(first: Any, second: Any, route: Route = ()) -> Any:
    """Both are plain types. Raises `Clash`."""
    if first == second or types.is_null(first):
        return second
    if types.is_null(second):
        return first
    both = (first, second)
    if all(map(types.is_struct, both)) or all(map(types.is_map, both)) or all(map(is_list, both)):
        ours, theirs = children(first), children(second)
        if types.is_struct(first) and len(ours) + len(theirs) < len(first) + len(second):
            raise Clash(route)  # A name is repeated, so fields cannot be matched by it.
        merged = {
            step: unify(ours.get(step, pa.null()), theirs.get(step, pa.null()), (*route, step))
            for step in ours | theirs
        }
        if not is_list(first):
            return _with_children(first, merged)
        first, second = (_with_children(kind, merged) for kind in both)
    elif all(types.is_timestamp(kind) and kind.tz for kind in both) and first.tz != second.tz:
        # A zone only says how instants are shown, and the files do not agree on that.
        first, second = (pa.timestamp(kind.unit, "UTC") for kind in both)
    elif any(map(types.is_decimal, both)):
        if any(map(types.is_floating, both)):
            raise Clash(route)  # Arrow would round the decimals.
        # Arrow would leave an integer a digit too few.
        first, second = (
            pa.decimal128(_DIGITS[kind.bit_width]) if types.is_integer(kind) else kind
            for kind in both
        )
    schemas = [pa.schema([("column", kind)]) for kind in (first, second)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        raise Clash(route) from None


def children(kind: Any) -> dict[str | int, Any]:
    if types.is_struct(kind):
        return {field.name: field.type for field in kind}
    if types.is_map(kind):
        return {0: kind.key_type, 1: kind.item_type}
    return {0: kind.value_type} if is_list(kind) else {}


def blanked(kind: Any, route: Route) -> Any:
    """`kind`, with the null type at the end of `route`."""
    if not route:
        return pa.null()
    below = children(kind)
    return _with_children(kind, below | {route[0]: blanked(below[route[0]], route[1:])})


def _with_children(kind: Any, below: dict[str | int, Any]) -> Any:
    if types.is_struct(kind):
        return pa.struct(below.items())
    if types.is_map(kind):
        # A key cannot be null, so maps without entries keep their type of key.
        return pa.map_(kind.key_type if types.is_null(below[0]) else below[0], below[1])
    if types.is_fixed_size_list(kind):
        return pa.list_(below[0], kind.list_size)
    return (pa.large_list if types.is_large_list(kind) else pa.list_)(below[0])


def with_element(kind: Any, element: Any) -> Any:
    """`kind`, with `element` inside all its levels of lists."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.fixed_shape_tensor(element, kind.shape, kind.dim_names, kind.permutation)
    if not is_list(kind):
        return element
    return _with_children(kind, {0: with_element(kind.value_type, element)})


# MERGED:
# The files of one schema in one source: their columns, and what a look at their rows shows.


class SchemaFiles:
    """`files` are all of them that have rows, if more than the first may have to be read."""

    def __init__(self, source: int, variant: Variant, files: list[IndexedFile], base: Recipe):
        self.source = source
        self.variant = variant
        self.name = name_of(variant.file)
        self.has_rows = variant.group is not None
        self._first = IndexedFile(variant.file, variant.digest, variant.etag)
        self._files = files
        self._base = base
        self._shard = self._open(self._first)
        self.flat_schema = flat_schema = self._shard.flat_schema
        self.is_json = variant.file.is_json
        #: The nested columns and fields that some of the files hold as JSON, and why.
        changed = [*variant.changed, *(self._shard.json.changed if self._shard.json else ())]
        names = dict(variant.file.renames)
        self.changed = {(names.get(path[:1], path[0]), *path[1:]) for path in changed}
        self.reasons = self._shard.reasons
        #: The plain type of each column, and of each field that structs alone lead to.
        self.types: dict[FieldPath, Any] = {}
        for name, kind in zip(flat_schema.names, flat_schema.schema.types, strict=True):
            self._add((name,), plain_type(kind))
        self._filled: dict[tuple[FieldPath, Route], str] = {}

    @cached_property
    def measures(self) -> dict[int, int]:
        """Each measured leaf's place among those."""
        return {leaf: place for place, leaf in enumerate(self.flat_schema.measured)}

    def first_group(self, paths: list[FieldPath]) -> Iterator[Chunk]:
        assert self.variant.group is not None
        return self._chunks(self._first, self._shard, self.variant.group, paths)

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
        self.types[path] = JSON if is_mixed(kind) else kind
        for index, field in enumerate(kind if pa.types.is_struct(kind) else ()):
            if kind.get_field_index(field.name) == index and field.name != AS_JSON:
                self._add((*path, field.name), field.type)

    def _has(self, file: IndexedFile, path: FieldPath, route: Route) -> bool:
        return any(_has_values(column, route) for column in self._column(file, path))

    def _column(self, file: IndexedFile, path: FieldPath) -> Iterator[Any]:
        shard = self._open(file)
        for group in range(len(shard.rows)):
            try:
                for chunk in self._chunks(file, shard, group, [path]):
                    yield chunk.columns[path]
            except Corruption:
                if not self._base.masks:
                    raise

    def _open(self, each: IndexedFile) -> Shard:
        handle, shard = open_shard(each.file, each.digest, each.etag, self._base.storage)
        remember(each.file, self._base.storage, handle, shard)
        handle.close()
        return shard

    def _chunks(
        self, each: IndexedFile, shard: Shard, group: int, paths: list[FieldPath]
    ) -> Iterator[Chunk]:
        if rows := shard.rows[group]:
            # What a column is like must not depend on which rows are deleted or filtered out.
            table_metadata = each.file.table_metadata and replace(
                each.file.table_metadata, deletes=(), filter=b""
            )
            row_range = RowRange(
                replace(each.file, table_metadata=table_metadata),
                each.digest,
                each.etag,
                group,
                0,
                0,
                rows,
                rows,
            )
            yield from RangeReader(Recipe((), storage=self._base.storage), paths).chunks(row_range)


def _has_values(column: Any, route: Route) -> bool:
    column = decoded(column)
    if is_blank(column) or not route:
        return not is_blank(column)
    if isinstance(route[0], str):
        below = column.field(column.type.get_field_index(route[0]))
    else:
        below = list_parts(column)[1]
        if pa.types.is_map(column.type) and len(below):
            below = below.field(route[0])
    return _has_values(below, route[1:])


# MERGED:
# The columns that the sources have, each with the one type that fits all their files.


_ABOUT_THE_ROW = {FILE: pa.string(), ROW: pa.int64()}
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")

#: A column's type in the files of a member, or in the folder names of a source.
_Witness = tuple[Any, SchemaFiles | int]


class Catalog:
    def __init__(self, sources: list[SourceSchemas], base: Recipe) -> None:
        self.sources = sources
        self.by_source = [
            [
                SchemaFiles(index, variant, source.files[place] if source.files else [], base)
                for place, variant in enumerate(source.variants)
            ]
            for index, source in enumerate(sources)
        ]
        self.members = [member for members in self.by_source for member in members]
        self._names = [self._names_in(index) for index in range(len(sources))]
        self._fields = [
            {".".join(path): path for member in members for path in member.types if path[1:]}
            for members in self.by_source
        ]
        self._types: dict[FieldPath, Any] = {}
        renames = (rename for member in self.members for rename in member.variant.file.renames)
        self._respelled = tuple({".".join(path).casefold() + "." for path, _ in renames})

    def all_names(self, *, has_fill: bool) -> list[str]:
        """Every column. The sources of a mix must then have the same ones."""
        kept = [
            {name: None for name in names if not self._is_stray_index(name, has_fill)}
            for index, source in enumerate(self.sources)
            for names in [self._names_in(index, with_partitions=not source.is_prepared)]
        ]
        first = kept[0]
        for source, names in zip(self.sources, kept, strict=True):
            if names.keys() != first.keys():
                raise SpecError(
                    f"The columns of {source.label} do not match those of {self.sources[0].label} "
                    f"({', '.join(map(quoted, sorted(names.keys() ^ first.keys())))}); name the "
                    f"ones to keep, as in columns={[name for name in first if name in names]}"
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
            path not in member.types and path[0] not in self.sources[member.source].partitions
            for member in self.members
        )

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
            self._types[path] = self._json_type(path, [member.types[path] for member in holders])
        return self._unified(path)

    def is_changed(self, path: FieldPath, *later: "Catalog") -> bool:
        """Whether it holds JSON values that its type would change, here or in a `later` source."""
        members = [m for each in (self, *later) for m in each.members]
        if not any(each._json_holders(path) for each in (self, *later)):
            return False
        if any(path in member.changed for member in members) or self.type_of(path) == JSON:
            return True
        kinds = [*dict.fromkeys(m.types[path] for m in members if m.has_rows and path in m.types)]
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
            f"with prepare{remedy}"
        )

    def is_flat_json(self, path: FieldPath) -> bool:
        """Whether it is JSON, with no array or object in any file."""
        kinds = [type_at(member.flat_schema.schema, path) for member in self._json_holders(path)]
        return bool(kinds) and all(map(is_flat, kinds))

    def _json_holders(self, path: FieldPath) -> list[SchemaFiles]:
        return [m for m in self.members if m.is_json and m.has_rows and path in m.types]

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
        for column in (each for member in holders for each in member.values(path)):
            nulls = null_mask(column)
            values = numbers(column) if nulls is None else numbers(column)[~nulls]
            if len(values) and (int(values.min()) < low or int(values.max()) > high):
                return True
        return False

    def _unified(self, path: FieldPath) -> Any:
        while path not in self._types:
            unified, witnesses = pa.null(), self._witnesses(path)
            for place, witness in enumerate(witnesses):
                try:
                    unified = unify(unified, witness[0])
                except Clash:
                    self._settle(path, witnesses[:place], witness)
                    break
            else:
                self._types[path] = unified
        return self._types[path]

    def _settle(self, path: FieldPath, earlier: list[_Witness], last: _Witness) -> None:
        """Blank a type that clashes but has no values, since writers guess those; or raise."""
        routes = ((other, _clash(other[0], last[0])) for other in earlier)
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
        raise (DataError if len(sources) == 1 else SpecError)(
            f"Column {quoted('.'.join(path))} is {printable(str(other[0]))} in {places[1]} "
            f"but {printable(str(last[0]))} in {places[0]}; rewrite one of them, or leave the "
            "column out with columns=[...]"
        )

    def _witnesses(self, path: FieldPath) -> list[_Witness]:
        found: list[_Witness] = []
        for index, (source, members) in enumerate(zip(self.sources, self.by_source, strict=True)):
            holders = [member for member in members if path in member.types]
            # A file with no rows has a say only if no other has: writers guess its types.
            heard = [member for member in holders if member.has_rows] or holders[:1]
            found += [(member.types[path], member) for member in heard]
            if path[0] in source.partitions and len(path) == 1 and len(holders) < len(members):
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
        lacking = any(m.has_rows and (name,) not in m.types for m in self.members)
        needs_fill = pa.types.is_integer(kind) and not has_fill
        return (lacking and needs_fill) or not all(name in names for names in self._names)

    def _names_in(self, source: int, *, with_partitions: bool = True) -> dict[str, None]:
        names = [name for member in self.by_source[source] for name in member.flat_schema.names]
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
        place = self.members[0].name if len(self.sources) == 1 else self.sources[source].label
        known = [*self._names[source], *self._fields[source]]
        if self.sources[source].is_prepared:
            raise SpecError(
                f"Column {quoted(name)} is not in what prepare returned for "
                f"{self.sources[source].label}; return it too, or {suggest(name, known)}"
            )
        raise SpecError(f"Column {quoted(name)} is not in {place}; {suggest(name, known)}{remedy}")


def _clash(first: Any, second: Any) -> Route | None:
    try:
        unify(first, second)
    except Clash as clash:
        return clash.route
    return None
