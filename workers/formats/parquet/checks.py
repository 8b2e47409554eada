"""Finds damage in Parquet pages that pyarrow would pass over, or find too late.

pyarrow reads a page in steps. It finds some damage only at the page's end, after it has given
wrong rows. And if a step resumes a run that holds a bad dictionary index, it skips the rest of the
run and may never fail at all. So `sound_rows` checks each page as a whole, just ahead of pyarrow.
`check_counts` and `ChunkChecker` compare the counts of the footer with those of the pages.

Only what is proved wrong is `Corruption` here. A page that this code cannot take apart is left to
pyarrow, which refuses a malformed one before its first row.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.text import quoted

from ...native import kernels
from ...schema.arrays import list_parts, storage_type
from ...storage.handle import Corruption, Handle
from ..shard import Columns, is_damage
from . import pages
from .footer import (
    BINARY,
    I32,
    I64,
    LIST,
    MAGIC,
    encode_chunk,
    encode_group,
    encode_list,
    encode_struct,
    field,
    open_reader,
)
from .pages import DICTIONARY, Declined, Levels, byte_range, decode_levels, scan_runs, stored_pages

_READ_BYTES = 256 << 10
_PREFIXES = 7
#: Each physical type's number in `parquet.thrift`, and a plain value's bits if fixed.
_TYPES = {
    "BOOLEAN": (0, 1),
    "INT32": (1, 32),
    "INT64": (2, 64),
    "INT96": (3, 96),
    "FLOAT": (4, 32),
    "DOUBLE": (5, 64),
    "BYTE_ARRAY": (6, 0),
    "FIXED_LEN_BYTE_ARRAY": (7, 0),
}
_STEP_VALUES = 1 << 16
_STEP_BYTES = 16 << 20
#: A chunk that claims to decode to this much, and to so many times its stored size, must show it.
_VAST_BYTES = 32 << 20
_VAST_RATIO = 64
_REMOTE_READ_BYTES = 512 << 10
#: Old versions of parquet-mr left the dictionary page's header out of a chunk's size.
_SLACK_BYTES = 100


class Nesting(NamedTuple):
    """By repetition level, the least definition level at which that list of a leaf has an item.

    For a null array DuckDB writes a level for each item, and so continues a list that is not there.
    `list_size` is that of a fixed-size list with no list inside or around it, and otherwise 0.
    """

    item_levels: tuple[int, ...]
    has_null_arrays: bool
    list_size: int = 0

    def spurious(self, repetitions: Levels, definitions: Levels) -> NDArray[np.bool_]:
        """Which levels are DuckDB's of that kind. Any other that continues no list is damage."""
        needed = np.array(self.item_levels, np.uint8).take(repetitions, mode="clip")
        before = np.append(np.uint8(255), definitions[:-1])
        flags: NDArray[np.bool_] = np.minimum(definitions, before) < needed
        if (flags & ((definitions != before) | (not self.has_null_arrays))).any():
            raise Corruption("a page continues a list that is null or empty")
        return flags


def item_levels(
    column: Any, outer: tuple[int, ...] = (0,), level: int = 0
) -> list[tuple[int, ...]]:
    """`Nesting.item_levels` for each leaf of an Arrow field."""
    kind, level = storage_type(column.type), level + column.nullable
    if not pa.types.is_struct(kind):
        if not kind.num_fields:
            return [outer]
        outer, level = (*outer, level + 1), level + 1
    return [
        each for n in range(kind.num_fields) for each in item_levels(kind.field(n), outer, level)
    ]


def sound_rows(
    handle: Handle, chunk: Any, leaf: Any, nesting: Nesting, read_bytes: int = _READ_BYTES
) -> Iterator[int]:
    """After each page of a column chunk, how many rows lie wholly in checked pages.

    `leaf` is the column in the Parquet schema; `chunk` may be an `Entry`.
    The last count is unbounded.
    """
    rows, values, entries, list_size = 0, 0, 0, nesting.list_size
    indexed = iter(np.frombuffer(getattr(chunk, "page_rows", b""), np.int64).cumsum().tolist())
    for header, parts in _pages(handle, chunk, leaf, read_bytes):
        count = header.details[0]
        if parts is None:
            entries = count
            continue
        defined = _count_level(parts.definitions, leaf.max_definition_level, count, is_top=True)
        _check_values(parts, leaf, defined, entries)
        rows += count_rows(parts.repetitions, leaf, count)
        if next(indexed, rows) != rows:
            raise Corruption("a page does not hold the rows that its offset index says")
        if leaf.max_repetition_level and defined < count <= pages.MOST_PAGE_BYTES:
            nesting.spurious(*levels_of(parts, leaf, count))
        # A null list has fewer levels than its size, so the count tells nothing after a null.
        values, list_size = values + count, list_size if defined == count else 0
        if list_size and rows != -(-values // list_size):
            raise Corruption(f"a page has a list whose size is not {list_size}")
        del parts  # The reader may be parked here for long.
        # The last list of a page may go on in the next.
        yield rows - 1 if leaf.max_repetition_level else rows
    yield sys.maxsize


def _count_lists(handle: Handle, chunk: Any, leaf: Any) -> int | None:
    """The rows that start in the pages of a column of lists, or None if not all can be read."""
    rows = values = 0
    for header, parts in _pages(handle, chunk, leaf):
        if parts is not None:
            count = header.details[0]
            rows += count_rows(parts.repetitions, leaf, count)
            values += count
    return rows if values == chunk.num_values else None


def count_rows(repetitions: Any, leaf: Any, count: int) -> int:
    """How many rows start among a page's `count` values."""
    return _count_level(repetitions, leaf.max_repetition_level, count, is_top=False)


def plain_bits(leaf: Any) -> int:
    """Those of a plain value, or 0 if that varies."""
    is_sized = leaf.physical_type == "FIXED_LEN_BYTE_ARRAY"
    return int(8 * leaf.length if is_sized else _TYPES[leaf.physical_type][1])


def levels_of(parts: pages.Parts, leaf: Any, count: int) -> tuple[Levels, Levels]:
    return (
        decode_levels(parts.repetitions, leaf.max_repetition_level, count),
        decode_levels(parts.definitions, leaf.max_definition_level, count),
    )


def _pages(
    handle: Handle, chunk: Any, leaf: Any, read_bytes: int = _READ_BYTES
) -> Iterator[tuple[pages.PageHeader, pages.Parts | None]]:
    """Each page up to the first that is declined. A dictionary has no parts."""
    left = chunk.num_values
    levels = {
        "is_repeated": leaf.max_repetition_level > 0,
        "is_optional": leaf.max_definition_level > 0,
    }
    try:
        for header, page in stored_pages(handle, byte_range(chunk), read_bytes):
            if header.kind == DICTIONARY:
                yield header, None
                continue
            try:
                yield (
                    header,
                    pages.parts_of(header, page, pages.CODECS[chunk.compression], **levels),
                )
            except pages.DECLINED:
                return
            if (left := left - header.details[0]) <= 0:
                return
    except Declined:
        # pyarrow may pass over such a page, and with an offset index no hop has ruled that out.
        if getattr(chunk, "page_rows", b""):
            raise Corruption("a page does not match its header or its checksum") from None


def _count_level(runs: Any, top: int, count: int, *, is_top: bool) -> int:
    """How many of `count` levels are `top`, or else 0. None may be over `top`."""
    if not top:
        return count
    largest, found = scan_runs(runs, top.bit_length(), count, top if is_top else 0)
    if largest > top:
        raise Corruption(f"a page has the level {largest}, and its column at most {top}")
    return found


def _check_values(parts: pages.Parts, leaf: Any, count: int, entries: int) -> None:
    body, bits = parts.body, plain_bits(leaf)
    if not count:
        return
    if parts.encoding in pages.INDEXES:
        if not len(body) or body[0] > 32:
            raise Corruption("a page has no valid width for its dictionary indexes")
        if (largest := scan_runs(body[1:], body[0], count, 0)[0]) >= entries:
            raise Corruption(f"a page has the index {largest} into a dictionary of {entries}")
    elif parts.encoding == pages.PLAIN and bits:
        if count * bits > 8 * len(body):
            raise Corruption(f"a page of {len(body)} bytes is too short for its {count} values")
    elif (
        parts.encoding != pages.PLAIN
        or not kernels.native
        or kernels.native.count_texts(body) != count
    ):
        _read_values(parts, leaf, count)


def _read_values(parts: pages.Parts, leaf: Any, count: int) -> None:
    """Have pyarrow read a page's values to their end, as the only page of a file in memory."""
    page = pages.encode_page(
        pages.DATA, [count, parts.encoding, pages.RLE, pages.RLE], [parts.body]
    )
    kind, name = _TYPES[leaf.physical_type][0], {field(4, BINARY): b"\1v"}
    root = name | {field(5, I32): 1}
    column = name | {field(1, I32): kind, field(2, I32): leaf.length, field(3, I32): 0}
    chunk = encode_chunk(kind, 0, len(MAGIC), len(page), count)
    footer = encode_struct(
        {
            field(1, I32): 1,
            field(2, LIST): encode_list([encode_struct(root), encode_struct(column)]),
            field(3, I64): count,
            field(4, LIST): encode_list([encode_group([chunk], count)]),
        }
    )
    file = b"".join([MAGIC, page, footer, len(footer).to_bytes(4, "little"), MAGIC])
    # Values that share prefixes may each be as long as the page.
    step = max(1, _STEP_BYTES // len(page)) if parts.encoding == _PREFIXES else _STEP_VALUES
    batches = open_reader(pa.BufferReader(file)).iter_batches(step, [0], [0], use_threads=False)
    if (found := sum(batch.num_rows for batch in batches)) != count:
        raise Corruption(f"a page holds {found} values, and not {count}")


def check_counts(
    handle: Handle, chunk: Any, lists: Any, rows: int, read: Callable[[], Iterator[Columns]]
) -> None:
    """Raise if a chunk whose pages did not add up at a glance would give shifted rows.

    `lists` is its leaf in the Parquet schema if it holds lists that vary in length, since a damaged
    level joins two of those, or splits one. `read` gives a stream of that leaf alone.
    """
    found, _, is_complete = _in_pages(handle, byte_range(chunk), chunk.num_values)
    if is_complete and found != chunk.num_values:
        raise Corruption(f"its pages hold {found} values, and not {chunk.num_values}")
    # At an odd header pyarrow may stop, which leaves the rows before it in place. But it may also
    # pass over that page without a word.
    if not is_complete and found < _readable_values(read()) != chunk.num_values:
        raise Corruption(f"the header of the page after its first {found} values is damaged")
    if lists is not None and (counted := _count_lists(handle, chunk, lists)) not in (None, rows):
        raise Corruption(f"its pages hold {counted} lists, and not {rows}")


def count_levels(array: Any) -> int:
    """What Parquet counts as the first leaf's values: those, each null and each empty list."""
    if isinstance(array.type, pa.BaseExtensionType):
        return count_levels(array.storage)
    if pa.types.is_struct(array.type):
        return count_levels(array.flatten()[0])
    if not array.type.num_fields:
        return len(array)
    lengths, values = list_parts(array)
    return len(array) - int(np.count_nonzero(lengths)) + count_levels(values)


def _readable_values(stream: Iterator[Columns]) -> int:
    values = 0
    try:
        for columns in stream:
            values += sum(map(count_levels, columns.values()))
    except Exception as error:
        if not is_damage(error):
            raise
    return values


def _in_pages(handle: Handle, span: tuple[int, int], wanted: int) -> tuple[int, int, bool]:
    """The values and bytes that page headers claim, up to `wanted`, and whether all were read."""
    values, size = 0, span[1]
    # A request costs more than many bytes.
    read_bytes = _REMOTE_READ_BYTES if handle.is_remote else 0
    try:
        for header, _ in stored_pages(handle, span, read_bytes, bodies=False):
            values += header.details[0] * (header.kind != DICTIONARY)
            size += header.size
            if values >= wanted:
                break
    except Declined:
        return values, size, False
    return values, size, True


def check_total(claimed: int, rows: Sequence[int]) -> None:
    # Early versions of parquet-rs wrote 0 for the whole file.
    if min(rows, default=0) < 0 or claimed not in (0, sum(rows)):
        raise Corruption(f"its footer claims {claimed} rows, but {sum(rows)} in its row groups")


class ChunkChecker:
    """Checks each row group's chunks in turn, and then that no two share bytes."""

    def __init__(self, handle: Handle, schema: Any, widths: list[int], footer_start: int) -> None:
        self._handle, self._footer_start = handle, footer_start
        columns = [schema.column(leaf) for leaf in range(len(widths))]
        self._leaves = [
            (column.physical_type, column.max_repetition_level > 0, width)
            for column, width in zip(columns, widths, strict=True)
        ]
        self._paths = [column.path for column in columns]
        self._spans: list[tuple[int, int]] = []

    def check(self, group: int, rows: int, chunks: list[Any]) -> None:
        if not group:
            for chunk, path in zip(chunks, self._paths, strict=True):
                _check_name(path, chunk.path_in_schema)
        for chunk, leaf in zip(chunks, self._leaves, strict=True):
            if fault := self._fault(chunk, rows, *leaf):
                column = quoted(chunk.path_in_schema)
                raise Corruption(f"in row group {group} of {rows} rows, column {column} {fault}")

    def finish(self) -> None:
        for (start, size), (following, _) in itertools.pairwise(sorted(self._spans)):
            if start == following or start + size > following + _SLACK_BYTES:
                raise Corruption(f"its footer puts two column chunks at byte {following}")

    def _fault(self, chunk: Any, rows: int, physical: str, is_repeated: bool, width: int) -> str:
        values, size = chunk.num_values, chunk.total_uncompressed_size
        if not chunk.compression:
            return "has no codec"
        if values != rows and not (is_repeated and 0 < rows < values):
            return f"claims {values} values"
        if not rows:
            return ""
        if chunk.physical_type != physical:
            return f"claims to be {chunk.physical_type} and not {physical}"
        start, stored = span = byte_range(chunk)
        if not 4 <= start < start + stored <= self._footer_start + _SLACK_BYTES:
            return f"claims bytes {start} to {start + stored} of {self._footer_start}"
        self._spans.append(span)
        if max(size, values * max(width, 4)) > max(_VAST_BYTES, _VAST_RATIO * stored):
            return self._unfounded(span, values, size)
        return ""

    def _unfounded(self, span: tuple[int, int], values: int, size: int) -> str:
        found_values, found_size, _ = _in_pages(self._handle, span, values)
        # Some writers count the size in their own way, so only a wild one is refused.
        if found_values == values and size <= max(_VAST_BYTES, _VAST_RATIO * found_size):
            return ""
        return f"claims {values} values in {size} bytes, which its pages do not hold"


def _check_name(in_schema: str, in_chunk: str) -> None:
    """Under a damaged name a column would be all nulls. A tool that renames a column may change the
    schema alone, so only a difference of one bit is taken for damage."""
    if in_schema == in_chunk:
        return
    first, second = in_schema.encode(), in_chunk.encode()
    bits = sum((a ^ b).bit_count() for a, b in zip(first, second, strict=False))
    if bits == 1 and len(first) == len(second):
        raise Corruption(f"its footer calls one column {quoted(in_schema)} and {quoted(in_chunk)}")
