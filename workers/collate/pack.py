"""Packing: which columns a `Pack` takes, and the documents in them.

A packed row is made of *segments*: whole documents, or the parts of them that fall in the row.
`blocks/packed.py` stores documents, and copies their segments into a batch.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.dtypes import dtype_of, is_float
from shmloader.errors import DataError, SpecError
from shmloader.order.indices import Integers
from shmloader.protocol.recipe import FieldPath, Fitting, Recipe, RowRange, TokenColumn, Tokens
from shmloader.spec import Column, Output, Pack
from shmloader.text import printable, quoted

from ..reading.ranges import Chunk
from ..schema.arrays import NUMPY, decoded, dims_of, list_parts, null_mask, numbers
from ..schema.casts import constant
from ..schema.catalog import Catalog, SchemaFiles
from ..schema.dense import LengthTarget, filled
from ..storage.handle import name_of
from .collator import ResolveContext, Resolved, naming_column
from .stack import check_constants, on_host

#: A column of integers whose first values, this many, are all 0 or 1 is taken for a mask.
_MASK_VALUES = 1 << 24


def packed(
    pack: Pack, values: Mapping[str, Output], context: ResolveContext
) -> tuple[Tokens, dict[str, Resolved]]:
    """The columns to pack, and all outputs. Any other has a value for each segment."""
    outputs, tokens = {}, []
    for name, column in values.items():
        assert isinstance(column, Column)
        if name in pack.columns:
            tokens.append(_token_column(pack, name, column, context))
            outputs[name] = Resolved(column.names)
        else:
            resolved = on_host(name, column, context)
            outputs[name] = resolved._replace(host_type=pa.list_(resolved.host_type))
    if shared := pack.shared_constants:
        for name in pack.columns:
            context.sources.type_of(values[name].names[0])  # All must have lists of one kind.
        catalogs = context.sources.catalogs
        if masks := [each for each in tokens if any(_is_mask(c, each) for c in catalogs)]:
            raise _needs_own_constants(tokens, masks, shared)
    for each in tokens:
        check_constants(each.name, dtype_of(each.dtype), eos=each.eos, pad=each.pad)
    fitting = None if pack.split else Fitting(pack.length, pack.overlong)
    return Tokens(tuple(tokens), fitting), outputs


def _token_column(pack: Pack, name: str, column: Column, context: ResolveContext) -> TokenColumn:
    """Masks and weights are no tokens, but may come with them."""
    catalog, has_others, source = context.catalog, len(pack.columns) > 1, column.names[0]

    def suits(element: Any) -> bool:
        is_number = element.id in NUMPY if has_others else pa.types.is_integer(element)
        return bool(is_number or pa.types.is_null(element))

    path = catalog.path_of(source, " (a transform comes after Pack, so make it with prepare=)")
    catalog.require_type(path, f"the output {quoted(name)}")  # This blanks guessed types too.
    for files in catalog.holders(path):
        dims, element = dims_of(kind := files.types[path])
        if not pa.types.is_null(kind) and (len(dims) != 1 or not suits(element)):
            raise SpecError(
                f"Column {quoted(source)} of {catalog.sources[files.source].label} is "
                f"{printable(str(kind))}, but pack needs a list of integers; tokenise it with "
                "prepare=, or name the column of tokens"
            )
    dims, element = dims_of(catalog.type_of(path))
    if not dims:
        raise SpecError(
            f"Column {quoted(source)} of {catalog.sources[0].label} holds no lists; name the "
            "column of tokens"
        )
    dtype = dtype_of(column.dtype) if column.dtype else NUMPY.get(element.id, np.dtype("int32"))
    if dtype.kind not in "iu" and not has_others:
        raise SpecError(f"Packed tokens are integers, not {dtype.name}; choose an integer dtype")
    return TokenColumn(name, path, dtype.name, *pack.eos_and_pad(name), context.fill)


def _is_mask(catalog: Catalog, column: TokenColumn) -> bool:
    """Whether it holds booleans, floats or, in some source, only 0s and 1s."""
    element = dims_of(catalog.type_of(column.source))[1]
    if dtype_of(column.dtype).kind not in "iu" or not pa.types.is_integer(element):
        return not pa.types.is_null(element)
    return any(_has_only_bits(schemas, column.source) for schemas in catalog.by_source)


def _has_only_bits(schemas: list[SchemaFiles], path: FieldPath) -> bool:
    count = 0
    for column in (each for files in schemas if path in files.types for each in files.values(path)):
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
    columns: list[TokenColumn], masks: list[TokenColumn], shared: tuple[str, ...]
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


class BadDocument(Exception):
    """Says which row of a file cannot be packed, why, and the code. `naming` adds the file."""


class Lengths(NamedTuple):
    """Each document's own tokens and its eos tokens (a null has none), and each column's values.

    The last piece of a flat file is followed by `padding`, up to the length of the others.
    """

    own: Integers
    ends: Integers
    values: list[Any]
    padding: Integers

    @property
    def sizes(self) -> Integers:
        return self.own + self.ends + self.padding


@contextmanager
def naming(row_range: RowRange) -> Iterator[None]:
    try:
        yield
    except BadDocument as error:
        made = " of those made from it" if row_range.file.entry else ""
        row, cause, code = error.args
        raise DataError(f"{name_of(row_range.file)}, row {row}{made}, {cause}", code=code) from None


def length_targets(recipe: Recipe) -> list[LengthTarget]:
    """For a reader whose chunks serve only to count."""
    columns = recipe.tokens.columns if recipe.tokens else ()
    return [LengthTarget(column.source[0]) for column in columns if not column.source[1:]]


def lengths_of(chunk: Chunk, tokens: Tokens) -> Lengths:
    counts, values = [], []
    for column in tokens.columns:
        lists = decoded(chunk.columns[column.source])
        is_counted = pa.types.is_int64(lists.type)  # See `LengthTarget`.
        lengths, flat = (numbers(lists), None) if is_counted else list_parts(lists)
        absent = null_mask(lists)
        counts.append(lengths if absent is None else np.where(absent, -1, lengths))
        values.append(flat)
        if len(rows := np.flatnonzero(counts[-1] != counts[0])):
            raise BadDocument(
                chunk.numbers[rows[0]],
                f"has {_amount(counts[0][rows[0]], tokens.columns[0])} but "
                f"{_amount(counts[-1][rows[0]], column)}, so they cannot be packed in step; make "
                "them equally long with prepare, or leave the row out with a filter",
                "bad_data",
            )
    ends = (counts[0] >= 0) & (tokens.columns[0].eos is not None)
    own, fitting = np.maximum(counts[0], 0), tokens.fitting
    padding = np.zeros_like(own)
    if chunk.pieces is not None:
        ends &= chunk.numbers == chunk.pieces[0] - 1
        padding = padding if fitting else chunk.pieces[1] - own - ends
    found = Lengths(own, ends.astype(np.int64), values, padding)
    is_strict = fitting is not None and fitting.overlong == "raise"
    if fitting and is_strict and len(rows := np.flatnonzero(found.sizes > fitting.length)):
        with_eos = " with its eos" if ends[rows[0]] else ""
        raise BadDocument(
            chunk.numbers[rows[0]],
            f"has {_amount(found.sizes[rows[0]], tokens.columns[0])}{with_eos}, and a packed row "
            f'holds {fitting.length}; give Pack a larger length, or overlong="truncate", "drop" '
            'or "split"',
            "too_long",
        )
    return found


def token_values(row_range: RowRange, column: TokenColumn, values: Any) -> NDArray[Any]:
    """As the column's dtype. It may be a view of the chunk."""
    dtype = dtype_of(column.dtype)
    with naming_column(row_range, column.source):
        return np.ascontiguousarray(filled(values, (), dtype, column.fill, lossy=is_float(dtype)))


def eos_of(column: TokenColumn) -> NDArray[Any]:
    return constant("eos", column.pad if column.eos is None else column.eos, dtype_of(column.dtype))


def _amount(count: int, column: TokenColumn) -> str:
    return f"{'a null' if count < 0 else f'{count} tokens'} in {quoted('.'.join(column.source))}"
