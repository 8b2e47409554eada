"""Blocks of records: each row's dense values together, and its variable-length data apart."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmloader.names import MASK
from shmloader.order.indices import BLOCK_SHIFT, ROW_MASK, Integers, starts_of
from shmloader.protocol.batches import BatchLayout, Text
from shmloader.protocol.blocks import RecordLayout
from shmloader.protocol.recipe import Dense, FieldPath, Recipe, RowRange

from ..collate import collators_of
from ..collate.collator import Collator, SourceRows, naming_column
from ..formats.shard import Shard
from ..native import kernels
from ..native.kernels import Bytes
from ..reading.ranges import Chunk, count_changed_error
from ..schema.arrays import NUMPY, conform, is_plain_bytes, is_spans, is_text, numbers
from ..schema.dense import Target, TextTarget, dense_values
from .access import ADDRESS_SHIFT, BYTE, Blocks, Reader
from .kind import BlockBuffer, BlockKind, naming_the_row, variable_data
from .sampling import GroupsOfRange, RowRequest, WindowView, codes_of, select_rows
from .variable import block_schema, read_column

_ARROW_IDS = {dtype.name: number for number, dtype in NUMPY.items()}


class Records(BlockKind):
    def __init__(self, recipe: Recipe, layout: RecordLayout) -> None:
        self._recipe = recipe
        self._layout = layout
        self._host_schema = block_schema(recipe)
        self._collators = collators_of(recipe)
        # Each source column, its place in a record, and the Arrow type that needs no conversion.
        self._sources = [
            (
                output,
                path,
                self._layout.offsets[output.name] + index * output.row_bytes // len(output.sources),
                None if output.source_shape or output.via else _ARROW_IDS.get(output.dtype),
            )
            for whole in recipe.dense
            for index, (path, output) in enumerate(whole.parts())
        ]
        self.record_bytes = layout.record_bytes
        self.targets: list[Target | TextTarget] = [
            Target(path[0], output, offset)
            for output, path, offset, _ in self._sources
            if len(path) == 1 and Target.suits(output)
        ]
        self.targets += [
            TextTarget(output.source[0], is_text(field.type))
            for output, field in zip(recipe.host, self._host_schema, strict=True)
            if len(output.source) == 1 and not output.collation and is_plain_bytes(field.type)
        ]
        self.paths = [path for _, path, _, _ in self._sources] + layout.variable
        self.paths += [path for each in recipe.collations for _, path in each.inputs]
        self.paths += recipe.grouping.sources if recipe.grouping else ()

    def count(self, chunk: Chunk) -> int:
        return len(chunk.numbers)

    def count_by_footer(self, shard: Shard, group: int) -> None:
        return None

    def locate(self, blocks: Blocks, views: list[WindowView], request: RowRequest) -> "RecordRows":
        codes = select_rows(request, views, functools.partial(codes_of, views))
        if (offset := self._layout.sorted_offset) is not None:
            rows = blocks.words(_addresses(codes.ravel(), self._layout) + offset)
            codes = codes & ~ROW_MASK | rows.reshape(codes.shape)
        return RecordRows(self._layout, self._host_schema, blocks, codes)

    def write(
        self, row_range: RowRange, chunks: Iterable[Chunk], buffer: BlockBuffer, *, real: bool
    ) -> int:
        record_bytes, size = self._layout.record_bytes, self._layout.variable_offset(row_range.rows)
        buffer.require(size)
        done, rule = 0, self._recipe.grouping
        grouping = rule and GroupsOfRange(rule, row_range)
        for chunk in chunks:
            rows = len(chunk.numbers)
            if done + rows > row_range.rows:
                raise count_changed_error(row_range)
            columns = self._dense_columns(row_range, chunk, real=real)
            if self._recipe.host:
                host = list(self._host_columns(row_range, chunk, columns))
                starts = buffer.append(size, host, rows)
                columns.append((0, starts[:-1]))
                size = int(starts[-1])
            out = buffer.memory[done * record_bytes :]
            is_in_place = chunk.records is not None and np.may_share_memory(chunk.records, out)
            if columns or not is_in_place:
                placed = [] if chunk.records is None else [(0, chunk.records)]
                kernels.interleave(out, record_bytes, rows, placed + columns)
            done += rows
            if grouping:
                grouping.add(chunk)
            if size > buffer.most_bytes and not buffer.is_whole:
                return size * row_range.rows // done
        if done != row_range.rows:
            raise count_changed_error(row_range)
        if grouping:
            place = self._layout.sorted_offset or 0
            np.ndarray(done, np.int64, buffer.memory, place, (record_bytes,))[:] = (
                grouping.sequence()
            )
        return size

    def _host_columns(
        self, row_range: RowRange, chunk: Chunk, dense: list[tuple[int, NDArray[Any]]]
    ) -> Iterator[Any]:
        """What collators keep in the records is added to the `dense` columns."""
        for output, field in zip(self._recipe.host, self._host_schema, strict=True):
            column = chunk.columns[output.source]
            with naming_column(row_range, output.source):
                if output.collation:
                    convert = functools.partial(_for_block, self._collators[output.name], row_range)
                    column, values = naming_the_row(convert, chunk)
                    dense += [(self._layout.offsets[name], each) for name, each in values.items()]
                if not (is_spans(column.type) and is_plain_bytes(field.type)):
                    column = conform(column, field.type)
            yield column

    def _dense_columns(
        self, row_range: RowRange, chunk: Chunk, *, real: bool
    ) -> list[tuple[int, NDArray[Any]]]:
        offsets, columns = self._layout.offsets, list[tuple[int, NDArray[Any]]]()
        if self._recipe.masks:
            columns.append((offsets[MASK], np.full(len(chunk.numbers), real)))
        for output, path, offset, as_is in self._sources:
            if (column := chunk.columns.get(path)) is None:
                continue
            if column.type.id == as_is and not column.null_count:
                columns.append((offset, numbers(column)))
                continue
            with naming_column(row_range, path):
                values, kept = naming_the_row(functools.partial(_dense, output, path), chunk)
            columns.append((offset, values))
            if kept is not None:
                columns.append((offsets[f"{output.name}_length"], kept.astype(np.int32)))
        return columns


class RecordRows:
    def __init__(self, layout: RecordLayout, schema: Any, blocks: Blocks, codes: Integers) -> None:
        self._layout, self._schema, self._blocks, self._codes = layout, schema, blocks, codes

    def write(self, batches: slice, layout: BatchLayout, out: Bytes) -> None:
        offsets = self._layout.offsets
        rows = self._codes.shape[1]
        fields = [
            (offsets[f.name], f.size // rows, f.offset) for f in layout.fields if f.name in offsets
        ]
        if fields:
            record_bytes = self._layout.record_bytes
            self._blocks.gather(self._codes[batches], record_bytes, fields, out, layout.size)

    def host(self, direct: Collection[str]) -> list[Any]:
        if not self._layout.variable:
            return []
        codes = self._codes.ravel()
        reader, count = variable_data(self._blocks, _addresses(codes, self._layout)), len(codes)
        return [
            Texts(self._blocks, reader, count)
            if field.name in direct
            else read_column(field.type, count, reader.take)
            for field in self._schema
        ]

    def origins(self, batch: int) -> Integers:
        return np.asarray(self._codes[batch])


class Texts:
    """A run's column of text or bytes, whose content goes from its blocks into a slot in one copy.

    It reads what `VariableData` wrote, and passes over the content.
    """

    def __init__(self, blocks: Blocks, reader: Reader, count: int) -> None:
        self._blocks = blocks
        self._present = reader.take(np.ones(count, np.int64)) == 0
        self._sizes = reader.take(np.full(count, 8)).view(np.int64)
        self._addresses = reader.skip(self._sizes)
        self._offsets = starts_of(self._sizes)
        self._has_nulls = not self._present.all()

    def describe(self, kind: Any, first: int, rows: int) -> tuple[Text, int]:
        """These rows as a field of a batch, and its size. `kind` is the type that was declared."""
        size = int(self._offsets[first + rows] - self._offsets[first])
        name = str(kind) if size < 1 << 31 else "large_" + str(kind).removeprefix("large_")
        has_nulls = self._has_nulls and not self._present[first : first + rows].all()
        text = Text(name, rows, has_nulls)
        return text, text.starts[1] + size

    def write(self, text: Text, first: int, out: Bytes) -> None:
        rows, (bitmap, content) = slice(first, first + text.rows), text.starts
        offsets = np.ndarray(text.rows + 1, "i8" if text.kind.startswith("large") else "i4", out)
        offsets[:] = self._offsets[first : rows.stop + 1] - self._offsets[first]
        if text.has_nulls:
            bits = np.packbits(self._present[rows], bitorder="little")
            out[bitmap : bitmap + len(bits)] = bits
        self._blocks.copy_runs(self._addresses[rows], self._sizes[rows], BYTE, out[content:])


def _for_block(
    collator: Collator, row_range: RowRange, chunk: Chunk
) -> tuple[Any, Mapping[str, NDArray[Any]]]:
    return collator.for_block(SourceRows(row_range, chunk.numbers, chunk.columns))


def _dense(output: Dense, path: FieldPath, chunk: Chunk) -> tuple[NDArray[Any], Integers | None]:
    return dense_values(chunk.columns[path], output)


def _addresses(codes: Integers, layout: RecordLayout) -> Integers:
    starts: Integers = codes >> BLOCK_SHIFT << ADDRESS_SHIFT
    return starts + (codes & ROW_MASK) * layout.record_bytes
