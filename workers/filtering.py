"""The filter: which columns it reads, which rows pass, and what need not be read at all."""

import datetime
import math
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shmloader.errors import DataError, SpecError
from shmloader.ipc.recipe import FieldPath, File, Recipe
from shmloader.plan.keys import Integers
from shmloader.text import printable

from .arrowtypes import conform, from_numpy, is_text, numbers
from .shard import Shard

_INDEX = "\0row"
_FAULTS = (pa.ArrowException, TypeError, ValueError, OverflowError)
# Statistics leave NaN out. That is harmless only where a NaN can never make the filter true.
_TRUE_FOR_NAN = re.compile(r"!=|\w\(|\) [=<>]|[=<>] \(")


class Filter:
    def __init__(self, recipe: Recipe) -> None:
        self._schema = pa.ipc.read_schema(pa.py_buffer(recipe.filter_schema))
        self._sources = recipe.filter_sources
        self._expression = _expression(pickle.loads(recipe.filter), self._schema)

    def passing(self, columns: Mapping[FieldPath, Any], rows: int, where: str) -> Integers:
        try:
            fields = zip(self._sources, self._schema, strict=True)
            arrays = {field.name: conform(columns[path], field.type) for path, field in fields}
            return _passing(arrays, rows, self._expression)
        except _FAULTS as error:
            raise DataError(f"The filter fails on {where}: {_brief(error)}; change it") from None

    def rules_out(self, file: File, shard: Shard, group: int) -> bool:
        """Whether the partition and the statistics show that no row of a row group passes."""
        import pyarrow.dataset as ds
        from pyarrow.fs import LocalFileSystem

        known = pc.scalar(True)
        partition = {k: v for k, v in file.partition if k not in shard.layout.names}
        try:
            for path, field in zip(self._sources, self._schema, strict=True):
                column = pc.field(field.name)
                if field.name in partition:
                    value = pa.scalar(partition[field.name], field.type)
                    known &= column == value if value.is_valid else column.is_null()
                elif self._has_order(field.type) and (bounds := shard.bounds(group, path)):
                    low, high, has_nulls = bounds
                    if any(isinstance(v, float) and math.isnan(v) for v in (low, high)):
                        continue
                    low, high = pa.scalar(low, field.type), pa.scalar(high, field.type)
                    for bound in (column >= low, column <= high):
                        known &= bound | column.is_null() if has_nulls else bound
            # Arrow simplifies a filter under such a guarantee only for a dataset's fragments.
            dataset = ds.FileSystemDataset.from_paths(
                ["unread"], self._schema, ds.IpcFileFormat(), LocalFileSystem(), [known]
            )
            return not list(dataset.get_fragments(filter=self._expression))
        except _FAULTS:
            return False

    def _has_order(self, kind: Any) -> bool:
        if pa.types.is_floating(kind):
            return not _TRUE_FOR_NAN.search(str(self._expression))
        checks = ("is_integer", "is_string", "is_large_string", "is_timestamp", "is_date")
        return any(getattr(pa.types, check)(kind) for check in checks)


def columns_read(pickled: bytes, names: Sequence[str], type_of: Callable[[str], Any]) -> Any:
    """The schema of the columns that the filter reads. Raises `SpecError` if it is unsuited."""
    given = pickle.loads(pickled)
    if isinstance(given, tuple):
        used = dict.fromkeys(name for conditions in given for name, _, _ in conditions)
    else:
        # An Expression does not list its fields, but binding it names one that is missing.
        used, text = {}, str(given)
        while missing := _unbound(given, pa.schema([(name, type_of(name)) for name in used])):
            mentioned = [name for name in names if name not in used and f"Name({name})" in missing]
            asked = re.search(r"Name\((.*?)\)(?: |$|\))", missing)
            if not mentioned and (asked is None or asked[1] in used):
                raise SpecError(f"The filter {text} cannot be applied: {missing}; mend its fields")
            used[mentioned[0] if mentioned else asked[1]] = None  # type: ignore[index]
    schema = pa.schema([(name, type_of(name)) for name in used])
    try:
        _passing(_empty(schema), 0, _expression(given, schema))
    except _FAULTS as error:
        kinds = ", ".join(f"{printable(field.name)} is {field.type}" for field in schema)
        raise SpecError(
            f"The filter {given} cannot be applied ({_brief(error)}); {kinds}, so compare with "
            "values of that type"
        ) from None
    return schema


def possible_files(pickled: bytes, files: list[File], types: dict[str, str]) -> list[bool]:
    """For each file, whether its partition alone leaves the filter a chance."""
    given = pickle.loads(pickled)
    schema = pa.schema([(name, pa.type_for_alias(kind)) for name, kind in types.items()])
    if isinstance(given, tuple):
        given = tuple(tuple(c for c in conditions if c[0] in types) for conditions in given)
    try:
        values = [dict(file.partition) for file in files]
        arrays = {f.name: pa.array([v.get(f.name) for v in values], f.type) for f in schema}
        passing = set(_passing(arrays, len(files), _expression(given, schema)).tolist())
    except _FAULTS:
        return [True] * len(files)
    # A file outside the partitions may hold such a column itself.
    return [index in passing or len(v) < len(types) for index, v in enumerate(values)]


def _expression(given: Any, schema: Any) -> Any:
    if not isinstance(given, tuple):
        return given

    def typed(name: str, value: Any) -> Any:
        """JSON and the names of partitions have only text for dates."""
        if isinstance(value, tuple):
            return [typed(name, item) for item in value]
        kind = schema.field(name).type
        if type(value) is datetime.date and is_text(kind):
            return value.isoformat()
        is_date = isinstance(value, str) and pa.types.is_temporal(kind)
        return pa.scalar(value).cast(kind) if is_date else value

    return pq.filters_to_expression(
        [[(name, op, typed(name, value)) for name, op, value in each] for each in given]
    )


def _passing(arrays: dict[str, Any], rows: int, expression: Any) -> Integers:
    table = pa.table({**arrays, _INDEX: from_numpy(np.arange(rows))})
    return np.sort(numbers(table.filter(expression)[_INDEX].combine_chunks()))


def _unbound(expression: Any, schema: Any) -> str:
    try:
        _passing(_empty(schema), 0, expression)
    except _FAULTS as error:
        if str(error).startswith("No match for"):
            return str(error).partition("\n")[0].rpartition(") in ")[0] + ")"
    return ""


def _empty(schema: Any) -> dict[str, Any]:
    return {field.name: pa.nulls(0, field.type) for field in schema}


def _brief(error: Exception) -> str:
    return printable(str(error).partition("\n")[0])
