"""From what the user asked for and what the files have, to the recipe for their blocks.

Each output is settled by its collator. This adds what concerns the rows as a whole: the filter, the
columns that a sampler or a split goes by, and the casts of sources that join a mix later.
"""

import pickle
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from shmloader.errors import SpecError
from shmloader.names import MASK
from shmloader.order import manifest
from shmloader.protocol.blocks import layout_of
from shmloader.protocol.recipe import (
    Cast,
    Dense,
    FieldPath,
    GroupRule,
    Recipe,
    RowRange,
    SeriesRule,
    SubsetRule,
)
from shmloader.protocol.requests import (
    Description,
    IndexedFile,
    Resolution,
    Resolve,
    SchemaGroup,
    Sizing,
    SourceSchemas,
)
from shmloader.spec import Column, Output
from shmloader.text import printable, quoted

from ..formats.shard import Shard
from ..formats.views import field_paths
from ..reading.cache import open_shard
from ..reading.ranges import RangeReader
from ..schema.arrays import NUMPY, dims_of, is_list, is_text, range_index, unit_of, with_element
from ..schema.catalog import Catalog, SchemaFiles, Shapes, Sources
from ..schema.hashes import has_words
from ..schema.jsontypes import AS_JSON, has_objects
from . import COLLATORS
from .collator import ResolveContext, Resolved
from .pack import packed
from .stack import stacked


def resolve(request: Resolve, schemas: list[SourceSchemas]) -> Resolution:
    reader = _FileReader(request.storage)
    sources = Sources(schemas, request.first_sources, reader, masks=request.masks)
    catalog = sources.first
    values: dict[str, Output] = {given.name: given.value for given in request.columns or ()}
    if request.columns is None:
        values = {n: Column(n) for n in catalog.all_names(has_fill=request.fill is not None)}
    if not values:
        raise SpecError(f"{schemas[0].label} has no columns; check that it is the right source")
    buckets = request.buckets and _bucket_rule(request.buckets, values, catalog)
    context = ResolveContext(
        sources,
        Shapes(catalog, _maybe_dense(values) if request.pack is None else ()),
        request.fill,
        request.has_transform,
        buckets.sources if buckets and buckets.are_lists else (),
        buckets.lengths if buckets else (),
    )
    recipe = Recipe((), masks=request.masks, storage=request.storage)
    if request.pack is None:
        outputs = {name: _resolved(name, value, context) for name, value in values.items()}
        mask = [Resolved((), [Dense.scalar(MASK, "bool")])] if request.masks else []
        recipe = _with_outputs(recipe, [*outputs.values(), *mask])
    else:
        tokens, outputs = packed(request.pack, values, context)
        recipe = replace(recipe, names=tokens.names, tokens=tokens)
        recipe = _with_outputs(recipe, list(outputs.values()))
    if request.filter:
        recipe = _with_filter(recipe, request.filter, sources)
    recipe = replace(recipe, grouping=_with_balance(buckets, request.balance, values, catalog))

    delivered = [catalog.path_of(name) for each in outputs.values() for name in each.columns]
    keys = recipe.grouping.sources if recipe.grouping else ()
    series = request.series and _series_rule(request.series, values, sources)
    keys += tuple(filter(None, (*series.by, series.time))) if series else ()
    used = list(dict.fromkeys([*delivered, *recipe.filter_sources, *keys]))
    for path in used if sources.later else ():
        sources.type_of(".".join(path))
    ranges = (path[0] for each in sources.catalogs for path in used if each.may_be_range(path))
    recipe = replace(
        recipe,
        pandas_ranges=tuple(dict.fromkeys(ranges)),
        casts=_later_casts(values, outputs, sources),
    )
    sized = layout_of(recipe).variable
    as_json = {host.name: host.source[:-1] for host in recipe.host if host.source[-1] == AS_JSON}
    return Resolution(
        recipe,
        [
            [_sizing(files, sized) for files in source]
            for each in sources.catalogs
            for source in each.by_source
        ],
        {
            name: printable(str(each.host_type))
            for name, each in outputs.items()
            if each.host and not each.host.collation
        },
        tuple(
            name
            for name, path in as_json.items()
            if catalog.is_changed(path) and has_objects(catalog.type_of(path))
        ),
        subset=request.subset and _subset_rule(request.subset, catalog),
        unread_lists=_unread_lists(sources, delivered) if request.pack else (),
        series=series,
    )


def describe(schema_group: SchemaGroup, storage: bytes) -> Description:
    files = schema_files(schema_group, storage)
    columns: list[FieldPath] = [(name,) for name in files.flat_schema.names]
    index = range_index(files.flat_schema.schema)
    return Description(
        [".".join(path) for path in files.types],
        _sizing(files, columns),
        field_paths(files.flat_schema),
        [index[0]] if index else [],
    )


def schema_files(schema_group: SchemaGroup, storage: bytes) -> SchemaFiles:
    """The columns of one file."""
    return SchemaFiles(0, schema_group, [], _FileReader(storage), masks=False)


class _FileReader:
    """See `catalog.FileReader`."""

    def __init__(self, storage: bytes) -> None:
        self._storage = storage

    def open(self, indexed: IndexedFile) -> Shard:
        handle, shard = open_shard(indexed.file, indexed.digest, indexed.etag, self._storage)
        handle.close()
        return shard

    def columns(
        self, indexed: IndexedFile, group: int, rows: int, paths: list[FieldPath]
    ) -> Iterator[Mapping[FieldPath, Any]]:
        file = indexed.file
        if file.table_metadata:
            # What a column is like must not depend on which rows are deleted or filtered out.
            unfiltered = replace(file.table_metadata, deletes=(), filter=b"")
            file = replace(file, table_metadata=unfiltered)
        whole = RowRange(file, indexed.digest, indexed.etag, group, 0, 0, rows, rows)
        for chunk in RangeReader(Recipe((), storage=self._storage), paths).chunks(whole):
            yield chunk.columns


def _maybe_dense(values: Mapping[str, Output]) -> list[str]:
    columns = (value for value in values.values() if isinstance(value, Column) and not value.host)
    return [name for column in columns for name in column.names]


def _resolved(name: str, value: Output, context: ResolveContext) -> Resolved:
    for collator in COLLATORS:
        if (resolved := collator.resolve(name, value, context)) is not None:
            return resolved
    assert isinstance(value, Column)
    return stacked(name, value, context)


def _with_outputs(recipe: Recipe, outputs: Sequence[Resolved]) -> Recipe:
    names = list(recipe.names)
    for _, dense, host, _ in outputs:
        if host is not None:
            names += [a.name for a in host.collation.arrays] if host.collation else [host.name]
        names += [each.name for each in dense]
    if twice := next((name for name, count in Counter(names).items() if count > 1), None):
        raise SpecError(f"Two outputs would be named {quoted(twice)}; rename one in columns")
    types = [(each.host.name, each.host_type) for each in outputs if each.host]
    return replace(
        recipe,
        names=tuple(names),
        dense=tuple(dense for each in outputs for dense in each.dense),
        host=tuple(each.host for each in outputs if each.host),
        host_schema=_serialised(types) if types else b"",
    )


def _with_filter(recipe: Recipe, filter: bytes, sources: Sources) -> Recipe:
    from ..schema.filters import columns_read, operands_of

    catalog, given = sources.first, pickle.loads(filter)
    for name in operands_of(given):
        catalog.require_type(catalog.path_of(name), "the filter")
    texts: dict[str, list[str]] = {}
    for source in (source for each in sources.catalogs for source in each.sources):
        for name, values in source.texts:
            texts.setdefault(name, []).extend(values)
    schema = columns_read(given, sources.type_of, texts)
    return replace(
        recipe,
        filter=filter,
        filter_schema=schema.serialize().to_pybytes(),
        filter_sources=tuple(map(catalog.path_of, schema.names)),
    )


def _subset_rule(rule: SubsetRule, catalog: Catalog) -> SubsetRule:
    path = catalog.path_of(rule.by[0])
    if not has_words(kind := catalog.type_of(path)):
        raise _unsuited("A split's by", path, kind, "numbers, text, bytes or times")
    return replace(rule, by=path, is_range=catalog.may_be_range(path))


def _with_balance(
    rule: GroupRule | None, column: str | None, values: Mapping[str, Output], catalog: Catalog
) -> GroupRule | None:
    if column is None:
        return rule
    kind = catalog.type_of(path := _key_path(column, values, catalog))
    is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    if not (is_whole or is_text(kind) or pa.types.is_null(kind)):
        raise _unsuited("Balance's column", path, kind, "integers or text")
    rule = rule or GroupRule(())
    return replace(rule, sources=(*rule.sources, path), is_balanced=True)


def _bucket_rule(rule: GroupRule, values: Mapping[str, Output], catalog: Catalog) -> GroupRule:
    paths = tuple(_key_path(name, values, catalog) for (name,) in rule.sources)
    kinds = list(map(catalog.type_of, paths))
    are_lists = is_list(kinds[0])
    for path, kind in zip(paths, kinds, strict=True):
        if not (is_list(kind) if are_lists else kind.id in NUMPY):
            like = "lists" if are_lists else "numbers" if path != paths[0] else "lists or numbers"
            raise _unsuited("Buckets' column", path, kind, like)
    if are_lists and not all(isinstance(n, int) and n < 2**31 for n in rule.lengths):
        raise SpecError(f"Lists cannot be padded to lengths={list(rule.lengths)}; give integers")
    return replace(rule, sources=paths, are_lists=are_lists)


def _series_rule(rule: SeriesRule, values: Mapping[str, Output], sources: Sources) -> SeriesRule:
    def checked(name: str, role: str) -> FieldPath:
        path = _key_path(name, values, sources.first)
        for catalog in sources.catalogs:
            catalog.require_type(catalog.path_of(".".join(path)), f"a Series' {role}")
            kind = catalog.type_of(path)
            is_ordered = kind.id in NUMPY or unit_of(kind) or is_text(kind)
            if not (is_ordered or pa.types.is_null(kind) or (role == "by" and has_words(kind))):
                raise _unsuited(f"A Series' {role}", path, kind, "numbers, text or times")
        return path

    by = tuple(checked(name, "by") for (name,) in rule.by)
    return replace(rule, by=by, time=rule.time and checked(rule.time[0], "time"))


def _key_path(name: str, values: Mapping[str, Output], catalog: Catalog) -> FieldPath:
    """A column of the data; or, if it has none of that name, the one behind such an output."""
    try:
        return catalog.path_of(name)
    except SpecError:
        if name in values and isinstance(source := values[name].source, str):
            return catalog.path_of(source)
        raise


def _unsuited(role: str, path: FieldPath, kind: Any, wanted: str) -> SpecError:
    return SpecError(
        f"{role} {quoted('.'.join(path))} is {printable(str(kind))}; name a column of {wanted}, "
        "or make one with prepare"
    )


def _later_casts(
    values: Mapping[str, Output], outputs: Mapping[str, Resolved], sources: Sources
) -> tuple[Cast, ...]:
    """Sources that join a mix at a later stage have no say in the recipe, and are cast to it."""
    casts: dict[tuple[FieldPath, bytes], Cast] = {}
    on_host = {name for name, each in outputs.items() if each.host and not each.host.collation}
    # A column that is delivered twice gets the stricter cast, that of a host column.
    for name in sorted(outputs, key=on_host.__contains__) if sources.later else ():
        if isinstance(column := values[name], Column) and outputs[name].columns:
            for cast in _casts(column, sources, is_on_host=name in on_host):
                casts[cast.path, cast.found] = cast
    return tuple(casts.values())


def _casts(column: Column, sources: Sources, *, is_on_host: bool) -> Iterator[Cast]:
    for entry in column.entries:
        path = sources.first.path_of(entry.names[0])
        target = sources.first.type_of(path)
        element = dims_of(target)[1]
        # An output that was given its own dtype, or unit of time, is cast to that.
        if (entry.unit or column.unit) if unit_of(element) else (entry.dtype or column.dtype):
            continue
        known = [files.types[path] for files in sources.first.holders(path)]
        later = (files.types[path] for each in sources.later for files in each.holders(path))
        for kind in dict.fromkeys(later):
            to = target if is_on_host else with_element(kind, element)
            if kind != to and kind not in known and not pa.types.is_null(kind):
                yield Cast(path, _serialised([("", kind)]), _serialised([("", to)]))


def _serialised(fields: list[tuple[str, Any]]) -> bytes:
    return bytes(pa.schema(fields).serialize().to_pybytes())


def _unread_lists(sources: Sources, read: list[FieldPath]) -> tuple[str, ...]:
    schemas = (files for each in sources.catalogs for files in each.schemas)
    columns = (pair for files in schemas for pair in files.types.items())
    lists = {path for path, kind in columns if not path[1:] and is_list(kind)}
    return tuple(sorted(path[0] for path in lists.difference(read)))


def _sizing(files: SchemaFiles, paths: list[FieldPath]) -> Sizing:
    flat, places = files.flat_schema, files.measures
    leaves = [
        manifest.Leaf(flat.leaves[leaf].width, flat.leaves[leaf].repeats, places.get(leaf))
        for path in paths
        for leaf in flat.leaves_of([path])
    ]
    return Sizing(*manifest.leaf_weights(leaves, len(places)))
