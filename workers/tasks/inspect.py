"""Finds the values that would stop a run, for `shmloader inspect`."""

import contextlib
import dataclasses
import datetime
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from shmloader.dtypes import dtype_of, is_float, narrowed
from shmloader.errors import DataError
from shmloader.names import ROW
from shmloader.protocol.recipe import VARIES, Dense, FieldPath, Recipe, RowRange
from shmloader.protocol.requests import Bounds, Diagnose, Diagnosis, Finding
from shmloader.text import quoted

from ..blocks.writer import BlockWriter
from ..formats.shard import reading
from ..reading.cache import open_shard
from ..reading.ranges import RangeReader, where
from ..schema.arrays import NUMPY, decoded, dims_of, list_parts, plain_type
from ..schema.casts import BadValue, NullValue, WrongLength
from ..schema.dense import dense_values, list_values
from ..storage.handle import Corruption

#: A column's least and greatest value in a row group, and whether it has nulls; None if unknown.
_Statistics = tuple[Any, Any, bool] | None


def suspicions(recipe: Recipe, row_range: RowRange) -> list[str]:
    """A label for each null or wide integer that the range's statistics point to."""
    checked = [
        (path, output)
        for path, output in recipe.conversions
        if not output.raw and not is_float(dtype_of(output.via or output.dtype))
    ]
    found = _statistics(row_range, recipe.storage, [path for path, _ in checked])
    return [
        f"{sign} {path}"
        for (path, output), statistics in zip(checked, found, strict=True)
        for sign in _signs(statistics, output)
    ]


def bounds_of(request: Bounds, row_range: RowRange) -> list[tuple[int | str, int | str] | None]:
    """The least and greatest value of each column of integers, text or dates."""
    return list(map(_ends, _statistics(row_range, request.storage, request.paths)))


def _statistics(row_range: RowRange, storage: bytes, paths: list[FieldPath]) -> list[_Statistics]:
    handle, shard = open_shard(row_range.file, row_range.digest, row_range.etag, storage)

    def of(path: FieldPath) -> _Statistics:
        if path[0] in shard.flat_schema.places:
            return shard.bounds(row_range.group, path)
        value = 0 if path == (ROW,) else dict(row_range.file.partition).get(path[0])
        return value, value, value is None

    with contextlib.closing(handle), reading(handle):
        return list(map(of, paths))


def _ends(bounds: _Statistics) -> tuple[int | str, int | str] | None:
    if bounds is None or not isinstance(bounds[0], int | str | datetime.date):
        return None
    low, high = (int(end) if isinstance(end, int) else str(end) for end in bounds[:2])
    return low, high


def _signs(bounds: _Statistics, output: Dense) -> Iterator[str]:
    if bounds is None:
        yield "unknown"
        return
    low, high, has_nulls = bounds
    if has_nulls and output.column.fill is None:
        yield "null"
    if isinstance(low, int) and output.dtype != "bool":
        limits = np.iinfo(narrowed(output.dtype))
        if low < limits.min or high > limits.max:
            yield "range"


class Examiner:
    """Decodes row ranges, and reports every column's first fault in place of raising one."""

    def __init__(self, request: Diagnose) -> None:
        self._request = request
        recipe = request.recipe
        paths = [path for output in recipe.dense for path in output.sources]
        self._reader = RangeReader(recipe, [*paths, *(output.source for output in recipe.host)])
        self._writer = BlockWriter(recipe.narrowed() if request.narrows else recipe)

    def diagnose(self, row_range: RowRange) -> Diagnosis:
        found: dict[tuple[str, str], Finding] = {}
        size = 0
        try:
            try:
                size = self._writer.check(row_range)
            except DataError:
                # Decoding stops at its first fault, so each column is tried alone.
                found = self._by_column(row_range)
                if all(kind == "ragged" for _, kind in found):
                    raise
            else:
                found = self._by_column(row_range) if self._request.measured else {}
        except DataError as error:
            kind = "corrupt" if isinstance(error, Corruption) else "unreadable"
            return Diagnosis([Finding("", kind, str(error))])
        return Diagnosis(list(found.values()), size)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _by_column(self, row_range: RowRange) -> dict[tuple[str, str], Finding]:
        request, measured = self._request, set(self._request.measured)
        found: dict[tuple[str, str], Finding] = {}
        for chunk in self._reader.chunks(row_range):
            for path, output in request.recipe.conversions:
                for kind, error in _faults(chunk.columns[path], output, request.narrows):
                    text = f"{where(row_range)}, column {quoted('.'.join(path))} {error.fact}"
                    longest = _longest(chunk.columns[path]) if kind == "length" else 0
                    key = (output.name, kind)
                    found.setdefault(key, Finding(*key, text, longest))
            for host in request.recipe.host:
                if host.name in measured and not host.collation:
                    key, longest = (host.name, "ragged"), _longest(chunk.columns[host.source])
                    if longest > (found[key].longest if key in found else 0):
                        found[key] = Finding(*key, where(row_range), longest)
        return found


def _faults(column: Any, output: Dense, narrows: bool) -> Iterator[tuple[str, BadValue]]:
    convert = list_values if VARIES in output.source_shape else dense_values
    try:
        try:
            convert(column, output)
        except NullValue as error:
            yield "null", error
            output = replace(output, column=dataclasses.replace(output.column, fill=0))
    except BadValue as error:
        yield "length" if isinstance(error, WrongLength) else "cast", error
        return
    if narrows and (narrow := output.narrowed()) != output:
        try:
            convert(column, narrow)
        except BadValue as error:
            yield "narrowing", error


def _longest(column: Any) -> int:
    """The most values in a row, or 0 unless the column holds plain lists of numbers."""
    dims, element = dims_of(plain_type(column.type))
    if dims != (None,) or element.id not in NUMPY:
        return 0
    return int(list_parts(decoded(column))[0].max())
