"""From what the user asked for and what the files have, to the recipe for their blocks."""

import contextlib
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shmloader.dtypes import dtype_of
from shmloader.errors import DataError, SpecError
from shmloader.jsontype import JSON
from shmloader.names import MASK, POSITIONS, SEGMENT_IDS
from shmloader.order import manifest
from shmloader.protocol.blocks import layout_of
from shmloader.protocol.recipe import (
    Cast,
    Dense,
    FieldPath,
    GroupRule,
    Host,
    Recipe,
    SubsetRule,
    TokenColumn,
    Tokens,
)
from shmloader.protocol.requests import (
    Description,
    Resolution,
    Resolve,
    Sizing,
    SourceSchemas,
    Variant,
    Wanted,
)
from shmloader.text import printable, quoted

from ..formats.views import field_paths
from ..schema.arrays import (
    NUMPY,
    decoded,
    is_list,
    is_text,
    list_parts,
    null_mask,
    numbers,
    range_index,
    unit_of,
)
from ..schema.catalog import Catalog, Clash, SchemaFiles, unify, with_element
from ..schema.hashes import has_words
from ..schema.jsontypes import AS_JSON, has_objects
from . import image
from .image import image_host, with_alternatives
from .lists import BLOCK_TYPE
from .stack import Shapes, check_constants, dense_output, dims_of, form_of

# MERGED:
# The columns that decide which rows come, and how often: for a subset, a balance or buckets.


def subset_rule(request: Resolve, catalog: Catalog) -> SubsetRule | None:
    if request.subset is None:
        return None
    path = catalog.path_of(request.subset.by[0])
    if not has_words(kind := catalog.type_of(path)):
        raise _unsuited("A split's by", path, kind, "numbers, text, bytes or times")
    return replace(request.subset, by=path, is_range=catalog.may_be_range(path))


def with_keys(recipe: Recipe, request: Resolve, catalog: Catalog) -> Recipe:
    grouping = None
    if request.balance is not None:
        kind = catalog.type_of(path := _path(request.balance, request, catalog))
        is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
        if not (is_whole or is_text(kind) or pa.types.is_null(kind)):
            raise _unsuited("Balance's column", path, kind, "integers or text")
        grouping = GroupRule((path,))
    if request.buckets is not None:
        grouping = _bucket_rule(request, catalog)
    return replace(recipe, grouping=grouping)


def padded_to_buckets(columns: list[Wanted], request: Resolve, catalog: Catalog) -> list[Wanted]:
    """Each output of a bucketed list is padded, unless it has a shape of its own."""
    if request.buckets is None or not (rule := _bucket_rule(request, catalog)).are_lists:
        return columns
    return [
        replace(wanted, form="bucket", length=int(rule.lengths[-1]))
        if _is_padded(wanted, rule, catalog)
        else wanted
        for wanted in columns
    ]


def _is_padded(wanted: Wanted, rule: GroupRule, catalog: Catalog) -> bool:
    is_shaped = wanted.host or wanted.stacked or wanted.form or wanted.length or wanted.shape
    return not is_shaped and catalog.path_of(wanted.sources[0]) in rule.sources


def _bucket_rule(request: Resolve, catalog: Catalog) -> GroupRule:
    rule = request.buckets
    assert rule is not None
    paths = tuple(_path(name, request, catalog) for (name,) in rule.sources)
    kinds = list(map(catalog.type_of, paths))
    are_lists = is_list(kinds[0])
    for path, kind in zip(paths, kinds, strict=True):
        if not (is_list(kind) if are_lists else kind.id in NUMPY):
            like = "lists" if are_lists else "numbers" if path != paths[0] else "lists or numbers"
            raise _unsuited("Buckets' column", path, kind, like)
    if are_lists and not all(isinstance(n, int) and n < 2**31 for n in rule.lengths):
        raise SpecError(f"Lists cannot be padded to lengths={list(rule.lengths)}; give integers")
    return replace(rule, sources=paths, are_lists=are_lists)


def key_paths(recipe: Recipe) -> list[FieldPath]:
    return list(recipe.grouping.sources) if recipe.grouping else []


def _path(name: str, request: Resolve, catalog: Catalog) -> FieldPath:
    """A column of the data; or, if it has none of that name, the one behind such an output."""
    try:
        return catalog.path_of(name)
    except SpecError:
        for wanted in request.columns or ():
            if wanted.name == name and not wanted.stacked:
                return catalog.path_of(wanted.sources[0])
        raise


def _unsuited(role: str, path: FieldPath, kind: Any, wanted: str) -> SpecError:
    return SpecError(
        f"{role} {quoted('.'.join(path))} is {printable(str(kind))}; name a column of {wanted}, "
        "or make one with prepare"
    )


# MERGED:
# Sources that join a mix at a later stage. They have no say in the recipe, and are cast to it.


class LaterSources:
    """`first` has the sources of the first stage, and each of `catalogs` one of the others."""

    def __init__(self, first: Catalog, catalogs: Sequence[Catalog]) -> None:
        self._first, self.catalogs = first, catalogs

    def type_of(self, name: str) -> Any:
        """The type that holds a column's values in all sources. Raises if there is none."""
        path = self._first.path_of(name)
        unified = self._first.type_of(path)
        for catalog in self.catalogs:
            kind = catalog.type_of(catalog.path_of(name))
            try:
                unified = unify(unified, kind)
            except Clash as clash:
                # Writers guess the type of a column that has no values.
                holders = [member for member in catalog.members if path in member.types]
                if not holders or any(m.file_with_values(path, clash.route) for m in holders):
                    raise SpecError(
                        f"Column {quoted(name)} is {printable(str(unified))} in "
                        f"{self._first.sources[0].label} but {printable(str(kind))} in "
                        f"{catalog.sources[0].label}, which joins the mix later; rewrite that "
                        "source, or convert it with Source(..., prepare=...)"
                    ) from None
        return unified

    def admit(self, recipe: Recipe, columns: Sequence[Wanted]) -> Recipe:
        """The recipe, with the casts that these sources need."""
        if not self.catalogs:
            return recipe
        names = [name for wanted in columns for name in wanted.sources]
        names += [".".join(path) for path in (*key_paths(recipe), *recipe.filter_sources)]
        for name in names:
            self.type_of(name)
        paths = map(self._first.path_of, names)
        pandas_ranges = [p[0] for p in paths if any(each.may_be_range(p) for each in self.catalogs)]
        hosted = {output.name for output in recipe.host if not output.form}
        # A column that is delivered twice gets the stricter cast, that of a host column.
        casts = {
            (cast.path, cast.found): cast
            for wanted in sorted(columns, key=lambda wanted: wanted.name in hosted)
            for cast in self._casts(wanted, is_hosted=wanted.name in hosted)
        }
        pandas_ranges = list(dict.fromkeys([*recipe.pandas_ranges, *pandas_ranges]))
        return replace(recipe, pandas_ranges=tuple(pandas_ranges), casts=tuple(casts.values()))

    def _casts(self, wanted: Wanted, *, is_hosted: bool) -> Iterator[Cast]:
        if wanted.pixels and len(wanted.sources) > 1:
            return  # The first stage may lack some of these, and any kind of bytes will do.
        entries = wanted.entries or [wanted] * len(wanted.sources)
        for name, entry in zip(wanted.sources, entries, strict=True):
            path = self._first.path_of(name)
            target = self._first.type_of(path)
            element = dims_of(target)[1]
            # An output that was given its own dtype, or unit of time, is cast to that.
            if (entry.unit or wanted.unit) if unit_of(element) else (entry.dtype or wanted.dtype):
                continue
            known = _file_types([self._first], path)
            for kind in _file_types(self.catalogs, path):
                to = target if is_hosted else with_element(kind, element)
                if kind != to and kind not in known and not pa.types.is_null(kind):
                    yield Cast(path, _encoded(kind), _encoded(to))


def _file_types(catalogs: Sequence[Catalog], path: FieldPath) -> list[Any]:
    members = (member for catalog in catalogs for member in catalog.members if member.has_rows)
    return list(dict.fromkeys(member.types[path] for member in members if path in member.types))


def _encoded(kind: Any) -> bytes:
    return bytes(pa.schema([("", kind)]).serialize().to_pybytes())


# MERGED:
# The columns to pack: which types they may have, and which dtypes they get.


#: A column of integers whose first values, this many, are all 0 or 1 is taken for a mask.
_MASK_VALUES = 1 << 24


def tokens_of(
    catalog: Catalog, later: LaterSources, columns: list[Wanted], request: Resolve
) -> Tokens:
    found = tuple(_token_column(catalog, w, request, len(columns) > 1) for w in columns)
    if request.shared_constants:
        for wanted in columns:
            later.type_of(wanted.sources[0])  # Raises unless all sources have lists of one kind.
        masks = [c for c in found if any(_is_mask(each, c) for each in (catalog, *later.catalogs))]
        if masks:
            raise _needs_own_constants(found, masks, request.shared_constants)
    for column in found:
        check_constants(column.name, dtype_of(column.dtype), eos=column.eos, pad=column.pad)
    return Tokens(found, request.fitting)


def _token_column(
    catalog: Catalog, wanted: Wanted, request: Resolve, has_others: bool
) -> TokenColumn:
    """Masks and weights are no tokens, but may come with them."""

    def suits(element: Any) -> bool:
        is_number = element.id in NUMPY if has_others else pa.types.is_integer(element)
        return bool(is_number or pa.types.is_null(element))

    path = catalog.path_of(wanted.sources[0])
    with contextlib.suppress(DataError, SpecError):
        catalog.type_of(path)  # This blanks guessed types. A true clash is explained below.
    for member in catalog.members:
        kind = member.types.get(path, pa.null())
        if member.has_rows and not pa.types.is_null(kind):
            dims, element = dims_of(kind)
            if len(dims) != 1 or not suits(element):
                raise SpecError(
                    f"Column {quoted(wanted.sources[0])} of {catalog.sources[member.source].label} "
                    f"is {printable(str(kind))}, but pack needs a list of integers; tokenise it "
                    "with prepare=, or name the column of tokens"
                )
    dims, element = dims_of(catalog.type_of(path))
    if not dims:
        raise SpecError(
            f"Column {quoted(wanted.sources[0])} of {catalog.sources[0].label} holds no lists; "
            "name the column of tokens"
        )
    dtype = dtype_of(wanted.dtype) if wanted.dtype else NUMPY.get(element.id, np.dtype("int32"))
    if dtype.kind not in "iu" and not has_others:
        raise SpecError(f"Packed tokens are integers, not {dtype.name}; choose an integer dtype")
    return TokenColumn(wanted.name, path, dtype.name, wanted.eos, wanted.pad, request.fill)


def _is_mask(catalog: Catalog, column: TokenColumn) -> bool:
    """Whether it holds booleans, floats or, in some source, only 0s and 1s."""
    element = dims_of(catalog.type_of(column.source))[1]
    if dtype_of(column.dtype).kind not in "iu" or not pa.types.is_integer(element):
        return not pa.types.is_null(element)
    return any(_has_only_bits(members, column.source) for members in catalog.by_source)


def _has_only_bits(members: list[SchemaFiles], path: FieldPath) -> bool:
    count = 0
    for column in (each for m in members if path in m.types for each in m.values(path)):
        items = decoded(list_parts(decoded(column))[1])
        if items.null_count == len(items):
            continue
        nulls = null_mask(items)
        values = numbers(items) if nulls is None else numbers(items)[~nulls]
        if values.min() < 0 or values.max() > 1:
            return False
        if (count := count + len(values)) >= _MASK_VALUES:
            break
    return count > 0


def _needs_own_constants(
    columns: tuple[TokenColumn, ...], masks: list[TokenColumn], shared: tuple[str, ...]
) -> SpecError:
    def each_own(name: str, for_masks: int) -> str:
        values = {c.name: for_masks if c in masks else getattr(c, name) for c in columns}
        return f"{name}={values}"

    given = " and ".join(f"{name}={getattr(columns[0], name)}" for name in shared)
    example = ", ".join(each_own(name, 1 if name == "eos" else 0) for name in shared)
    return SpecError(
        f"Pack's {given} would be written into {', '.join(quoted(c.name) for c in masks)} too, "
        f"among the values of a mask or of weights; give a value for each column, as in {example}"
    )


# MERGED:
# From what the user asked for and what the files have, to the recipe for their blocks.


def resolve(request: Resolve, sources: list[SourceSchemas]) -> Resolution:
    recipe = Recipe((), masks=request.masks, storage=request.storage)
    catalog = Catalog(sources[: request.first_sources], recipe)
    later = LaterSources(catalog, [Catalog([s], recipe) for s in sources[len(catalog.sources) :]])
    columns = request.columns
    if columns is None:
        has_fill = request.fill is not None
        columns = [Wanted(name, (name,)) for name in catalog.all_names(has_fill=has_fill)]
    if not columns:
        raise SpecError(f"{sources[0].label} has no columns; check that it is the right source")
    columns = [with_alternatives(wanted, [catalog, *later.catalogs]) for wanted in columns]
    columns = padded_to_buckets(columns, request, catalog)
    remedy = " (a transform comes after Pack, so make it with prepare=)" * request.packs
    read = [tuple(catalog.path_of(name, remedy) for name in each.sources) for each in columns]
    host_types: dict[str, Any] = {}
    as_json: dict[str, FieldPath] = {}
    for wanted, paths in zip(columns, read, strict=True):
        has_options = wanted != Wanted(wanted.name, wanted.sources, host=wanted.host)
        use = f"the output {quoted(wanted.name)}"
        if has_options or request.packs:
            for path in paths:
                catalog.require_type(path, use)
        elif not (wanted.host or request.has_transform) and catalog.is_flat_json(paths[0]):
            # One "n/a" among numbers must not turn an array into a host column unseen.
            as_written = f"Column({quoted(wanted.sources[0])}, host=True)"
            catalog.require_type(paths[0], use, f". For them as they are, give {as_written}")
    if request.packs:
        packed = (*(wanted.name for wanted in columns), SEGMENT_IDS, POSITIONS)
        recipe = replace(recipe, names=packed, tokens=tokens_of(catalog, later, columns, request))
    else:
        names, dense, host = list[str](), list[Dense](), list[Host]()
        pairs = list(zip(columns, read, strict=True))
        unhosted = (path for wanted, paths in pairs if not wanted.host for path in paths)
        shapes = Shapes(catalog, unhosted, masks=request.masks)
        for wanted, paths in pairs:
            names.append(wanted.name)
            if wanted.pixels:
                host.append(image_host(catalog, wanted.name, paths, wanted.pixels))
                host_types[wanted.name] = image.BLOCK_TYPE
                continue
            output = (
                None if wanted.host else dense_output(catalog, shapes, wanted, paths, request.fill)
            )
            if output is None and catalog.is_changed(paths[0], *later.catalogs):
                as_json[wanted.name] = paths[0]
                host.append(Host(wanted.name, (*paths[0], AS_JSON)))
                host_types[wanted.name] = JSON
                continue
            if output is None:
                host.append(Host(wanted.name, paths[0]))
                host_types[wanted.name] = catalog.type_of(paths[0])
                continue
            if wanted.form:
                host.append(Host(wanted.name, paths[0], form_of(wanted, output)))
                host_types[wanted.name] = BLOCK_TYPE
            else:
                dense.append(output)
            if wanted.form == "ragged":
                names.append(f"{wanted.name}_offsets")
            elif wanted.form or wanted.length is not None:
                names.append(f"{wanted.name}_length")
                dense.append(Dense(names[-1], (), "int32", ()))
        if request.masks:
            names.append(MASK)
            dense.append(Dense(MASK, (), "bool", ()))
        if twice := next((name for name, count in Counter(names).items() if count > 1), None):
            raise SpecError(f"Two outputs would be named {quoted(twice)}; rename one in columns")
        recipe = replace(recipe, names=tuple(names), dense=tuple(dense), host=tuple(host))
        if host:
            recipe = replace(recipe, host_schema=pa.schema(host_types).serialize().to_pybytes())
    if request.filter:
        from ..schema.filters import columns_read, operands_of

        for name in operands_of(pickle.loads(request.filter)):
            catalog.require_type(catalog.path_of(name), "the filter")
        texts: dict[str, list[str]] = {}
        for name, values in (entry for source in sources for entry in source.texts):
            texts.setdefault(name, []).extend(values)
        schema = columns_read(pickle.loads(request.filter), later.type_of, texts)
        recipe = replace(
            recipe,
            filter=request.filter,
            filter_schema=schema.serialize().to_pybytes(),
            filter_sources=tuple(map(catalog.path_of, schema.names)),
        )
    recipe = with_keys(recipe, request, catalog)
    delivered = [path for paths in read for path in paths]
    used = dict.fromkeys([*delivered, *recipe.filter_sources, *key_paths(recipe)])
    recipe = replace(
        recipe, pandas_ranges=tuple(path[0] for path in used if catalog.may_be_range(path))
    )
    for each in later.catalogs:
        for path in as_json.values():
            each.path_of(".".join(path))
    typed = [wanted for wanted in columns if wanted.name not in as_json]
    recipe, catalogs = later.admit(recipe, typed), [catalog, *later.catalogs]
    sized = layout_of(recipe).variable
    return Resolution(
        recipe,
        [[_sizing(m, sized) for m in members] for each in catalogs for members in each.by_source],
        {h.name: printable(str(host_types[h.name])) for h in recipe.host if not h.form},
        tuple(
            name
            for name, path in as_json.items()
            if catalog.is_changed(path) and has_objects(catalog.type_of(path))
        ),
        subset=subset_rule(request, catalog),
        unread_lists=_unread_lists(catalogs, delivered) if request.packs else (),
    )


def _unread_lists(catalogs: list[Catalog], read: list[FieldPath]) -> tuple[str, ...]:
    columns = (pair for each in catalogs for m in each.members for pair in m.types.items())
    lists = {path for path, kind in columns if not path[1:] and is_list(kind)}
    return tuple(sorted(path[0] for path in lists.difference(read)))


def describe(variant: Variant, storage: bytes) -> Description:
    member = SchemaFiles(0, variant, [], Recipe((), storage=storage))
    columns: list[FieldPath] = [(name,) for name in member.flat_schema.names]
    index = range_index(member.flat_schema.schema)
    return Description(
        [".".join(path) for path in member.types],
        _sizing(member, columns),
        field_paths(member.flat_schema),
        [index[0]] if index else [],
    )


def _sizing(member: SchemaFiles, paths: list[FieldPath]) -> Sizing:
    flat_schema, places = member.flat_schema, member.measures
    leaves = [
        manifest.Leaf(
            flat_schema.leaves[leaf].width, flat_schema.leaves[leaf].repeats, places.get(leaf)
        )
        for path in paths
        for leaf in flat_schema.leaves_of([path])
    ]
    return Sizing(*manifest.leaf_weights(leaves, len(places)))
