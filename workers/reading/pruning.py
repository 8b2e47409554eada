"""The files and row groups that a filter rules out, by partitions and statistics.

A column in a file wins over a folder of its name. So a file is left out only once its own schema
has been seen, and if that has such a column, once no row of it passes either.
"""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shmloader.errors import DataError, SpecError
from shmloader.protocol.recipe import FieldPath, File, Recipe, RowRange
from shmloader.protocol.requests import NotData
from shmloader.text import is_url

from ..formats.identify import identify
from ..formats.shard import Shard
from ..schema.arrays import plain_type
from ..schema.filters import (
    FAULTS,
    Filter,
    Range,
    as_compared,
    columns_read,
    expression_of,
    is_parsed,
    may_pass,
    operands_of,
    passing_rows,
)
from ..storage.files import REMOTE_THREADS, open_file
from .ranges import RangeReader

_ORDERED = ("is_integer", "is_floating", "is_string", "is_large_string", "is_timestamp", "is_date")


def rules_out(filter: Filter, file: File, shard: Shard, group: int) -> bool:
    """Whether the partition and the statistics show that no row of a row group passes."""
    ranges = {}
    for path, field in zip(filter.sources, filter.schema, strict=True):
        try:
            if (found := _range(path, field, file, shard, group)) is not None:
                ranges[field.name] = found
        except FAULTS:
            continue
    return not may_pass(filter.terms, ranges)


def _range(path: FieldPath, field: Any, file: File, shard: Shard, group: int) -> Range | None:
    partition = dict(file.partition)
    if path[0] in partition and path[0] not in shard.flat_schema.places:
        value = partition[path[0]]
        return Range(as_compared(pa.array([value, value]), field), value is None)
    # Text that is parsed for the filter is not in the order of its values.
    if is_parsed(field) or not any(getattr(pa.types, check)(field.type) for check in _ORDERED):
        return None
    if (bounds := shard.bounds(group, path)) is None:
        return None
    ends = pa.array(bounds[:2], field.type)
    # Old writers put NaN in their statistics, which then say nothing.
    return Range(ends, bounds[2]) if pc.less_equal(*ends).as_py() else None


def possible_files(
    pickled: bytes, files: list[File], types: dict[str, str], storage: bytes
) -> list[bool]:
    """For each file, whether the filter's conditions on partitions leave it a chance."""
    given = pickle.loads(pickled)
    if isinstance(given, tuple):
        given = tuple(tuple(c for c in conditions if c[0] in types) for conditions in given)
    names = operands_of(given).keys()
    if not names <= types.keys():
        return [True] * len(files)
    partitions = [dict(file.partition) for file in files]
    values = {name: [partition.get(name) for partition in partitions] for name in names}
    texts = {name: {str(v) for v in values[name] if v is not None} for name in names}
    try:
        schema = columns_read(given, lambda name: pa.type_for_alias(types[name]), texts)
        arrays = {field.name: as_compared(pa.array(values[field.name]), field) for field in schema}
        passing = set(passing_rows(arrays, len(files), expression_of(given, schema)).tolist())
    except (SpecError, *FAULTS):
        return [True] * len(files)  # The files' own columns may suit it.
    # A file outside the partitions may hold such a column itself.
    possible = [index in passing or len(p) < len(types) for index, p in enumerate(partitions)]
    doubtful = [file for file, chance in zip(files, possible, strict=True) if not chance]
    saved = _with_columns(doubtful, set(names), storage)
    # Saved states hash the files that are kept. If the filter's values are not of the folders'
    # type, those must be all such files, and otherwise only those that have a passing row.
    conditions = [c for each in given for c in each] if isinstance(given, tuple) else []
    as_text = any(isinstance(v, str) and types[name] == "int64" for name, _, v in conditions)
    if not as_text and not any(map(is_parsed, schema)):
        saved = {file for file in saved if _has_passing_row(given, file, types, storage)}
    return [chance or file in saved for file, chance in zip(files, possible, strict=True)]


def _with_columns(files: list[File], names: set[str], storage: bytes) -> set[File]:
    """Those that have one of these columns.

    A request for each remote file would undo the saving, so there the first of a folder that can
    be read speaks for the rest, if it has none.
    """

    def has_one(file: File) -> bool | None:
        opened = _open(file, storage)
        return opened and not names.isdisjoint(opened[0].flat_schema.places)

    def in_folder(members: list[File]) -> list[File]:
        first = next((found for found in map(has_one, members) if found is not None), False)
        return list(filter(has_one, members)) if first else []

    found: set[File] = set()
    remote: dict[bytes, list[File]] = {}
    for file in files:
        if is_url(os.fsdecode(file.path)):
            remote.setdefault(os.path.dirname(file.path.partition(b"?")[0]), []).append(file)
        elif has_one(file):
            found.add(file)
    with ThreadPoolExecutor(REMOTE_THREADS) as threads:
        return found.union(*threads.map(in_folder, remote.values()))


def _open(file: File, storage: bytes) -> tuple[Shard, str] | None:
    """Its shard and etag. What cannot be read shows no column, so its folder's word stands."""
    try:
        handle = open_file(file, storage)
        try:
            shard = identify(handle, file)
        finally:
            handle.close()
    except DataError:
        return None
    return None if isinstance(shard, NotData) else (shard, handle.etag)


def _has_passing_row(given: Any, file: File, types: dict[str, str], storage: bytes) -> bool:
    """Applies the conditions to the file's own columns. In doubt, the answer is yes."""
    if (opened := _open(file, storage)) is None:
        return True
    shard, etag = opened
    own = dict(
        zip(shard.flat_schema.names, map(plain_type, shard.flat_schema.schema.types), strict=True)
    )
    try:
        schema = columns_read(given, lambda n: own.get(n, pa.type_for_alias(types[n])), {})
    except SpecError:
        return True
    recipe = Recipe(
        (),
        filter=pickle.dumps(given),
        filter_schema=schema.serialize().to_pybytes(),
        filter_sources=tuple((name,) for name in schema.names),
        storage=storage,
    )
    reader = RangeReader(recipe, [])
    try:
        for group, rows in enumerate(shard.rows):
            row_range = RowRange(file, shard.digest, etag, group, 0, 0, rows, rows)
            if rows and next(reader.chunks(row_range), None) is not None:
                return True
    except DataError:
        return True
    finally:
        reader.close()
    return False
