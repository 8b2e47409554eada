"""The rows of a range, in chunks of bounded size, whatever the file's format.

`RangeReader` takes an open row group from the reader cache or opens one, and adds the columns that
the file does not hold: partitions, `"_file"` and `"_row"`. It leaves out, in this order, the rows
that a table has deleted, those that fail the source's filter or the spec's, and those of other
parts of a split.
"""

import contextlib
import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.errors import DataError, SpecError
from shmloader.names import FILE, ROW
from shmloader.order.indices import Integers
from shmloader.protocol.recipe import FieldPath, File, Recipe, RowRange, SubsetRule, unpacked_filter
from shmloader.protocol.requests import NotData
from shmloader.protocol.tables import Deletes
from shmloader.text import quoted

from ..formats.identify import identify
from ..formats.jsonshard import column_key
from ..formats.shard import (
    CHUNK_BYTES,
    OVERFLOW_PREFIX,
    Columns,
    MappableShard,
    ReadRequest,
    Shard,
    Spans,
    chunk_bytes,
    reading,
    sliced,
)
from ..monitor import stage
from ..native.kernels import Bytes
from ..schema.arrays import (
    conform,
    cuts_within,
    decoded,
    field_values,
    from_numpy,
    is_spans,
    plain_type,
    range_index,
)
from ..schema.arrays import numbers as numbers_of
from ..schema.casts import LaterCasts
from ..schema.dense import LengthTarget, Target, TextTarget
from ..schema.hashes import has_words, words_of
from ..schema.jsontypes import AS_JSON, as_json
from ..storage.files import open_file
from ..storage.handle import Corruption, Handle, name_of
from .cache import ReaderCache, RowGroupReader, open_shard

if TYPE_CHECKING:
    from ..schema.filters import Filter

#: The magic numbers of the two kinds of deletion vector.
_PORTABLE, _NATIVE = 1681511377, 1681511376
_FILES_KEPT = 128
_BITMAP_STEP = 1 << 16


class Chunk(NamedTuple):
    """Some rows: their numbers in the file, and their values. Valid until the next chunk.

    Columns that have been written to their targets are in `records`, as `[row, byte]`, instead.
    If the rows are pieces of one document, `pieces` has how many the file has, and their length.
    """

    numbers: Integers
    columns: dict[FieldPath, Any]
    records: Bytes | None = None
    pieces: tuple[int, int] | None = None

    def take(self, rows: Integers) -> "Chunk":
        indexes = from_numpy(rows)
        columns = {
            path: (
                column if is_spans(column.type) else conform(column, plain_type(column.type))
            ).take(indexes)
            for path, column in self.columns.items()
        }
        records = None if self.records is None else self.records[rows]
        return Chunk(self.numbers[rows], columns, records, self.pieces)


class RangeReader:
    """Reads `paths`, and what the recipe's filter needs.

    `paths` has a path for each use. A column whose one use is among `targets` may come in records
    of `record_bytes`.
    """

    def __init__(
        self,
        recipe: Recipe,
        paths: Sequence[FieldPath],
        targets: Sequence[Target | TextTarget | LengthTarget] = (),
        record_bytes: int = 0,
    ) -> None:
        self._storage, self._seeks = recipe.storage, recipe.seeks
        self._wanted = list(dict.fromkeys(paths))
        self._paths = list(dict.fromkeys([*paths, *recipe.filter_sources]))
        cast = [each.path for each in recipe.casts]
        uses = Counter(path[0] for path in (*paths, *recipe.filter_sources, *cast))
        self._targets = {target.name: target for target in targets if uses[target.name] == 1}
        self._record_bytes = record_bytes
        self._filtered = {path[0] for path in recipe.filter_sources}
        self._pandas_ranges = set(recipe.pandas_ranges)
        self._casts = LaterCasts(recipe.casts) if recipe.casts else None
        self._cache, self.filter = ReaderCache(seeks=recipe.seeks), _filter_of(recipe)

    def prepare(self, ranges: Sequence[RowRange]) -> None:
        """Start to open remote row groups, so that their waits overlap."""
        ranges = [part for each in ranges if not each.cut for part in each.parts or (each,)]
        remote = [e for e in ranges if (self._seeks or not e.start) and e.file.is_remote]
        if len(remote) > 1:
            self._cache.open_ahead(remote, self._open)

    def chunks(self, row_range: RowRange, memory: Bytes | None = None) -> Iterator[Chunk]:
        """Only once this ends is it certain that the file did not change under the reader.

        If the range's records are wanted at the start of `memory`, they may be made there.
        """
        is_whole = self.keeps_all_of(row_range) and not row_range.parts
        fits = (
            memory is not None
            and len(memory) >= (row_range.stop - row_range.start) * self._record_bytes
        )
        for part in row_range.parts or (row_range,):
            yield from self._chunks(part, memory if is_whole and fits else None)

    def _chunks(self, row_range: RowRange, memory: Bytes | None) -> Iterator[Chunk]:
        if (reader := self._cache.take(row_range)) is None:
            with stage("read"):
                reader = self._open(row_range)
        handle, stays = reader.handle, False
        try:
            index = self._range_index(row_range, reader.shard)
            while reader.position < row_range.stop:
                start = reader.position
                with reading(handle, lambda: self._locate(row_range, reader)):
                    rows, columns, records = self._read(reader, row_range, memory)
                    if start < row_range.start:
                        handle.rest()
                        continue
                    reader.validate(columns)
                    limit = chunk_bytes(len(columns))
                    cuts = cuts_within(columns.values(), rows, limit) if columns else [rows]
                for first, last in itertools.pairwise([0, *cuts]):
                    numbers = np.arange(
                        row_range.first_row + start + first, row_range.first_row + start + last
                    )
                    part = columns if len(cuts) == 1 else sliced(columns, first, last)
                    if index is not None:
                        name, values = index
                        part = {**part, name: from_numpy(values.start + values.step * numbers)}
                    own = None if records is None else records[first:last]
                    if len((chunk := self._chunk(row_range, reader, numbers, part, own)).numbers):
                        yield chunk
            with stage("read"):
                handle.verify()
            stays = reader.position < reader.stop
        finally:
            if stays:
                reader.rest()
                self._cache.keep(row_range, reader)
            else:
                reader.close()

    def take(self, row_range: RowRange, numbers: Integers, spans: Spans | None = None) -> Chunk:
        """Any rows of a file that is a `MappableShard`. None is left out."""
        handle, shard = open_shard(row_range.file, row_range.digest, row_range.etag, self._storage)
        assert isinstance(shard, MappableShard)
        with contextlib.closing(handle), stage("read"):
            names = {path[0] for path in self._wanted}.intersection(shard.flat_schema.names)
            with reading(handle):
                columns = shard.take(handle, names, numbers, spans) if names else {}
            handle.verify()
        found = {path: _find(path, columns, row_range, numbers) for path in self._wanted}
        return self._cast(row_range, Chunk(numbers, found))

    def keeps_all_of(self, row_range: RowRange) -> bool:
        return (
            self.filter is None
            and not row_range.file.is_filtered
            and keeps_whole(row_range) is True
        )

    def stop_after(self, row_range: RowRange) -> None:
        """The rows that follow this range will not be asked for soon."""
        self._cache.drop(row_range)

    def close(self) -> None:
        self._cache.close()

    def _own_paths(self, row_range: RowRange) -> list[FieldPath]:
        return [*own_recipe(row_range.file).filter_sources, *columns_for(row_range)]

    def _paths_of(self, row_range: RowRange) -> list[FieldPath]:
        own = self._own_paths(row_range)
        return list(dict.fromkeys([*self._paths, *own])) if own else self._paths

    def _read(
        self, reader: RowGroupReader, row_range: RowRange, memory: Bytes | None
    ) -> tuple[int, Columns, Bytes | None]:
        """The next rows: either all before the range, or all in it."""
        done, width = reader.position - row_range.start, self._record_bytes
        most = -done if done < 0 else row_range.stop - reader.position
        if reader.placed:
            if memory is None or done < 0:
                rows = reader.ready(min(most, 1 + CHUNK_BYTES // width))
                records = np.empty((rows, width), np.uint8)
            else:
                rows = reader.ready(most)
                records = memory[done * width : (done + rows) * width].reshape(rows, width)
            if reader.place(records):
                return *reader.read(rows), records
        return *reader.read(most), None

    def _chunk(
        self,
        row_range: RowRange,
        reader: RowGroupReader,
        numbers: Integers,
        columns: Columns,
        records: Bytes | None,
    ) -> Chunk:
        paths = [path for path in self._paths_of(row_range) if path[0] not in reader.placed]
        found = {path: _find(path, columns, row_range, numbers) for path in paths}
        length = reader.shard.piece_length
        chunk = Chunk(numbers, found, records, (sum(reader.shard.rows), length) if length else None)
        kept: Integers | slice = slice(None)
        if self.filter is not None or row_range.file.drops_rows:
            kept = self._kept(row_range, reader.shard, chunk)
            chunk = chunk._replace(columns={p: found[p] for p in self._wanted if p in found})
            chunk = chunk if len(kept) == len(numbers) else chunk.take(kept)
        for key in columns:
            if key.startswith(OVERFLOW_PREFIX):
                # A row that the filter drops does no harm, unless its date had a say in that.
                name = key.removeprefix(OVERFLOW_PREFIX)
                has_a_say = (
                    name in self._filtered or (name,) in own_recipe(row_range.file).filter_sources
                )
                counted = slice(None) if has_a_say else kept
                if len(rows := numbers[counted][numbers_of(columns[key])[counted] > 0]):
                    raise _date_overflow_error(row_range, name, rows[0])
        return self._cast(row_range, chunk)

    def _cast(self, row_range: RowRange, chunk: Chunk) -> Chunk:
        if casts := row_range.file.casts:
            chunk = chunk._replace(columns=LaterCasts(casts)(chunk.columns, where(row_range)))
        if self._casts is not None:
            return chunk._replace(columns=self._casts(chunk.columns, where(row_range)))
        return chunk

    def _kept(self, row_range: RowRange, shard: Shard, chunk: Chunk) -> Integers:
        file, numbers = row_range.file, chunk.numbers
        kept = np.arange(len(numbers))
        if file.table_metadata and file.table_metadata.deletes:
            kept = kept[~is_deleted(file, sum(shard.rows), numbers, self._storage)]
        # A filter sees no row that has been dropped before it, since it might fail on one.
        for each in filter(None, (own_filter(file), self.filter)):
            seen = Chunk(numbers, {path: chunk.columns[path] for path in each.sources})
            seen = seen if len(kept) == len(numbers) else seen.take(kept)
            kept = kept[each.passing(seen.columns, len(kept), where(row_range))]
        if file.subset is not None:
            kept = kept[kept_rows(row_range, numbers, chunk.columns)[kept]]
        return kept

    def _range_index(self, row_range: RowRange, shard: Shard) -> tuple[str, range] | None:
        """A column that is wanted, and that pandas put in this file's metadata."""
        wanted = self._pandas_ranges.union(own_recipe(row_range.file).pandas_ranges)
        if row_range.file.subset and row_range.file.subset.is_range:
            wanted.add(row_range.file.subset.by[0])
        if wanted and (index := range_index(shard.flat_schema.schema)):
            name, values = index
            # Tools that filter or split a table keep its metadata, which then no longer fits.
            fits = len(values) == sum(shard.rows)
            if fits and name in wanted and name not in shard.flat_schema.places:
                return index
        return None

    def _open(self, row_range: RowRange) -> RowGroupReader:
        handle, shard = open_shard(
            row_range.file, row_range.digest, row_range.etag, self._storage, row_range.group
        )
        paths = self._paths_of(row_range)
        targets = self._targets
        if paths is not self._paths or row_range.file.casts:
            cast = (each.path for each in row_range.file.casts)
            tested = {path[0] for path in (*self._own_paths(row_range), *cast)}
            targets = {name: target for name, target in targets.items() if name not in tested}
        request = self._request(row_range, _with_names(paths, row_range))
        try:
            with reading(handle, lambda: f", {row_range.place},"):
                return RowGroupReader(handle, shard, request._replace(targets=targets))
        except BaseException:
            handle.close()
            raise

    def _request(self, row_range: RowRange, paths: list[FieldPath]) -> ReadRequest:
        return ReadRequest(
            row_range.group, paths, row_range.start, row_range.stop, seeks=self._seeks
        )

    def _locate(self, row_range: RowRange, failed: RowGroupReader) -> str:
        """Where reading failed. pyarrow does not name the column, so it is found by halving."""

        def fails(paths: list[FieldPath]) -> bool:
            try:
                reader = RowGroupReader(
                    failed.handle, failed.shard, self._request(row_range, paths)
                )
                while reader.position < row_range.stop:
                    reader.validate(reader.read(row_range.stop - reader.position)[1])
            except Exception:
                return True
            return False

        paths = self._paths_of(row_range)
        while len(paths) > 1:
            first, second = paths[: len(paths) // 2], paths[len(paths) // 2 :]
            paths = first if fails(first) else second
        column = f" column {quoted('.'.join(paths[0]))}," if paths and fails(paths) else ""
        return f", {row_range.place},{column}"


def where(row_range: RowRange) -> str:
    return f"{name_of(row_range.file)}, {row_range.place}"


def count_changed_error(row_range: RowRange) -> DataError:
    return DataError(
        f"{where(row_range)} no longer has the rows that were counted in it; the file has changed, "
        "or the filter does not always give the same answer",
        code="file_changed",
    )


def _date_overflow_error(row_range: RowRange, name: str, row: int) -> DataError:
    return DataError(
        f"{where(row_range)}, column {quoted(name)} has an INT96 date in row {row} that lies "
        "outside 1677 to 2262, and so does not fit timestamp[ns]; leave the column out, or write "
        "it in microseconds (in Spark: spark.sql.parquet.outputTimestampType=TIMESTAMP_MICROS)",
        code="lossy_cast",
    )


def _with_names(paths: list[FieldPath], row_range: RowRange) -> list[FieldPath]:
    """A shard of loose files stands for their root, and has each row's own file in a column."""
    is_wanted = row_range.file.path.endswith(b"/") and (FILE,) in paths
    return list(dict.fromkeys([*paths, ("path",)])) if is_wanted else paths


def _find(path: FieldPath, columns: Columns, row_range: RowRange, numbers: Integers) -> Any:
    """A column of the file, of its partition, or about it; or nulls, if the file has none such."""
    if path[1:] and (column := columns.get(column_key(path))) is not None:
        return column
    if path[-1] == AS_JSON:
        return as_json(_find(path[:-1], columns, row_range, numbers))
    if (column := columns.get(path[0])) is not None:
        return field_values(column, path[1:])
    if path == (ROW,):
        return from_numpy(numbers)
    if path == (FILE,) and row_range.file.path.endswith(b"/") and "path" in columns:
        root = name_of(row_range.file)
        return pa.array([f"{root}{p}" for p in columns["path"].to_pylist()], pa.large_string())
    value = (
        name_of(row_range.file) if path == (FILE,) else dict(row_range.file.partition).get(path[0])
    )
    if isinstance(value, int):
        return from_numpy(np.full(len(numbers), value))
    if value is None:
        return pa.nulls(len(numbers))
    text = value.encode(errors="replace")
    offsets = pa.py_buffer(np.arange(len(numbers) + 1) * len(text))
    buffers = [None, offsets, pa.py_buffer(text * len(numbers))]
    return pa.Array.from_buffers(pa.large_string(), len(numbers), buffers)


# The filter of a file's own `Source`, and the split.


def own_recipe(file: File) -> Recipe:
    """Says which columns the filter of the file's `Source` reads."""
    return _recipe(file.table_metadata.filter if file.table_metadata else b"")


def own_filter(file: File) -> "Filter | None":
    return _filter(file.table_metadata.filter if file.table_metadata else b"")


@functools.lru_cache(maxsize=64)
def _recipe(content: bytes) -> Recipe:
    return unpacked_filter(content) if content else Recipe(())


@functools.lru_cache(maxsize=64)
def _filter(content: bytes) -> "Filter | None":
    return _filter_of(_recipe(content))


def _filter_of(recipe: Recipe) -> "Filter | None":
    if not recipe.filter:
        return None
    from ..schema.filters import Filter  # It loads `pyarrow.compute`.

    return Filter(recipe)


def keeps_whole(row_range: RowRange) -> bool | None:
    """Whether the split keeps all of a range's rows or none. None if that differs among them."""
    return row_range.file.subset is None or row_range.file.subset.keeps_group(row_range.first_row)


def columns_for(row_range: RowRange) -> list[FieldPath]:
    rule = row_range.file.subset
    return [rule.by] if rule is not None and rule.by else []


def kept_rows(
    row_range: RowRange, numbers: Integers, columns: Mapping[FieldPath, Any]
) -> NDArray[np.bool_]:
    if (is_kept := keeps_whole(row_range)) is not None:
        return np.full(len(numbers), is_kept)
    rule = row_range.file.subset
    assert rule is not None
    return rule.keeps_words(words_of(columns[rule.by])) if rule.by else rule.keeps_rows(numbers)


def check_by_is_kept(rule: SubsetRule | None, prepared: Any, place: str) -> None:
    """Raise if `prepare` gave the split's column values that belong to another part.

    The user may then mean the source's values or the new ones, and either choice leaks the other.
    """
    if rule is None or not rule.is_named or rule.by[0] not in prepared.column_names:
        return
    for chunk in prepared[rule.by[0]].chunks:
        column = field_values(chunk, rule.by[1:])
        is_comparable = has_words(column.type) and column.null_count < len(column)
        if is_comparable and not rule.keeps_words(words_of(column.drop_null())).all():
            name = quoted(".".join(rule.by))
            raise SpecError(
                f"prepare gives the column {name} other values than {place} have, so by={name} "
                "could mean either. Have prepare return them under a new name, and give by= that "
                f"name to split by them, or {name} to split by the source's. A state of 0.2.0 "
                "needs Subset(..., legacy=True), which splits by the new values."
            )


# Deleted rows. Delta Lake and Iceberg frame a deletion vector alike: its size, a magic number, a
# Roaring bitmap and a checksum. Iceberg also lists positions in Parquet files.


def is_deleted(file: File, file_rows: int, rows: Integers, storage: bytes) -> NDArray[np.bool_]:
    """For each of these rows of a file that has `file_rows` in all."""
    assert file.table_metadata is not None
    try:
        bits = _bits(file.table_metadata.deletes, file_rows, storage)
    except Corruption as error:
        # This is not for masking, which would leave it open how many rows there are.
        raise DataError(
            f"The deleted rows of {name_of(file)} are not known: {error}; restore the table, or "
            "read another version",
            code="unreadable_file",
        ) from None
    return np.array(bits[rows >> 3] >> (rows & 7) & 1, bool)


@functools.lru_cache(maxsize=_FILES_KEPT)
def _bits(deletes: tuple[Deletes, ...], rows: int, storage: bytes) -> NDArray[np.uint8]:
    bits = np.zeros(rows // 8 + 1, np.uint8)
    with stage("read"):
        for each in deletes:
            for found in _positions(each, storage):
                if len(found) and not 0 <= found.min() <= found.max() < rows:
                    raise Corruption(f"some lie outside its {rows} rows")
                np.bitwise_or.at(bits, found >> 3, (1 << (found & 7)).astype(np.uint8))
    return bits


def _positions(deletes: Deletes, storage: bytes) -> Iterator[Integers]:
    if not deletes.path:
        yield from _in_bitmap(deletes.inline)
        return
    file = File(deletes.path, deletes.size, deletes.stamp)
    with contextlib.closing(open_file(file, storage)) as handle:
        shard = identify(handle, file) if deletes.about else None
        with reading(handle):
            if shard is None:
                yield from _in_bitmap(_unframed(handle, deletes.offset))
            else:
                yield from _in_parquet(handle, shard, deletes.about)
        handle.verify()


def _unframed(handle: Handle, offset: int) -> bytes:
    size = int.from_bytes(handle.read(offset, 4), "big")
    framed = bytes(handle.read(offset + 4, size + 4))
    if zlib.crc32(framed[:size]) != int.from_bytes(framed[size:], "big"):
        raise Corruption("a deletion vector does not match its checksum")
    return framed[:size]


def _in_bitmap(content: bytes) -> Iterator[Integers]:
    from pyroaring import BitMap, BitMap64

    try:
        if int.from_bytes(content[:4], "little") == _PORTABLE:
            bitmap = BitMap64.deserialize(content[4:])
        elif int.from_bytes(content[:8], "big") == _NATIVE << 32 | 1:
            bitmap = BitMap64(BitMap.deserialize(content[12:]))  # As Delta's protocol shows it.
        else:
            raise Corruption("a deletion vector is in a format that is not supported")
    except (ValueError, IndexError):
        raise Corruption("a deletion vector is no Roaring bitmap") from None
    # A few bytes can stand for billions of rows.
    for start in range(0, len(bitmap), _BITMAP_STEP):
        yield np.frombuffer(bitmap[start : start + _BITMAP_STEP].to_array(), np.int64)


def _in_parquet(handle: Handle, shard: Any, about: str) -> Iterator[Integers]:
    import pyarrow.compute as pc

    if isinstance(shard, NotData) or not {"file_path", "pos"} <= shard.flat_schema.places.keys():
        raise Corruption("it is no file of position deletes")
    for group, rows in enumerate(shard.rows):
        bounds = shard.bounds(group, ("file_path",))
        if bounds and isinstance(bounds[0], str) and not bounds[0] <= about <= bounds[1]:
            continue
        reader = RowGroupReader(
            handle, shard, ReadRequest(group, [("file_path",), ("pos",)], 0, rows)
        )
        while reader.position < rows:
            _, columns = reader.read(rows - reader.position)
            is_about = pc.equal(decoded(columns["file_path"]), about)
            yield numbers_of(decoded(columns["pos"]).filter(is_about).drop_null()).astype(np.int64)
