"""Reads Parquet columns with pyarrow, in steps of bounded size, up to the first damaged page.

This reads all that the page decoder does not: nested columns, rare encodings, small column chunks,
and everything if there is no C extension.
"""

import contextlib
import functools
import io
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cramjam
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.order.indices import starts_of

from ...schema.arrays import bytes_before, from_numpy, list_parts, null_mask, numbers
from ...storage.handle import Corruption, Handle
from ..shard import CHUNK_BYTES, OVERFLOW_PREFIX, Columns, is_damage, length, within
from . import pages
from .checks import Nesting, count_levels, levels_of
from .footer import RawFooter, open_reader, schema_of
from .pages import DICTIONARY, Declined, byte_range, encode_levels, stored_pages

CHUNK_ROWS = 1 << 16

_NARROWING = 256
#: The most that a step may decode to, should each row repeat the longest value.
_WORST_BYTES = 16 << 20
_LEAST_BYTES = 1 << 20
_HEADER_BYTES = 1 << 10
_PREFIXES = "DELTA_BYTE_ARRAY"
#: Each mended chunk claims a range of the made-up file that is larger than it can be.
_RANGE_BYTES = 1 << 40
_MENDING_READ_BYTES = 1 << 20


class Selection(NamedTuple):
    """Leaves of one row group, whose columns are `names`, and a way to open a reader for them.

    `levels` has, for each column whose first leaf is in a list, that leaf's count of values.
    `checks` starts `checks.sound_rows` for each leaf. With a `limit`, no step goes past the row
    that it gives, which may grow.
    """

    open: Callable[..., Any]
    group: int
    rows: int
    leaves: list[int]
    names: list[str]
    levels: dict[str, int]
    checks: Callable[[], list[Iterator[int]]]
    limit: Callable[[], int] | None = None

    def stream(self, step_rows: int, **options: Any) -> Iterator[Columns]:
        """pyarrow fails a whole step for one bad value, so such a step is taken again in smaller
        ones. Where the rows end then does not depend on the size of the steps."""
        done = 0
        try:
            # One step reads every page to its end, so it needs no other check.
            checked = _CheckedRows(self.checks() if step_rows < self.rows or self.limit else [])
            for columns in self._read(checked, step_rows, 0, step_rows, options):
                done += length(columns)
                yield columns
            return
        except Exception as error:
            if step_rows == 1 or not is_damage(error):
                raise
            # The error itself would keep this generator in a reference cycle.
            refusal = (type(error), error.args)
        refused_end, step, sound = min(done + step_rows, self.rows), step_rows, list[Columns]()
        is_located = False
        while step > 1:
            step, is_located = max(1, step // _NARROWING), False
            try:
                checked = _CheckedRows(self.checks())
                for columns in self._read(checked, step_rows, done, step, options):
                    sound.append(columns)
                    if (done := done + length(columns)) >= refused_end:
                        break
                break
            except Exception as error:
                if not is_damage(error):
                    raise
                is_located, refusal = True, (type(error), error.args)
        # If smaller steps pass what a larger one refused, none of their rows can be trusted.
        if is_located:
            yield from sound
        raise refusal[0](*refusal[1])

    def _read(
        self, checked: "_CheckedRows", skip_step: int, skip: int, step: int, options: dict[str, Any]
    ) -> Iterator[Columns]:
        reader, position, levels = self.open(**options), 0, dict(self.levels)

        def next_rows() -> int:
            most = min(skip_step, skip - position) if position < skip else step
            if self.limit and position < self.limit():
                most = min(most, self.limit() - position)
            return checked.available(position, most)

        for batch in reader.iter_batches(next_rows(), [self.group], self.leaves, use_threads=False):
            columns = dict(zip(self.names, batch.columns, strict=True))
            position += batch.num_rows
            for name in levels:
                levels[name] -= count_levels(columns[name])
            # pyarrow stops at the footer's count of rows, whatever the pages still hold.
            if position == self.rows and any(levels.values()):
                raise Corruption("it does not hold as many values as its metadata says")
            if position > skip:
                yield columns
            if position == self.rows:
                return
            reader.set_batch_size(next_rows())


class _CheckedRows:
    """Runs the checks of some leaves' pages just ahead of the reader."""

    def __init__(self, checks: list[Iterator[int]]) -> None:
        self._checks, self._ends = checks, [0] * len(checks)
        self._sound_end, self._cause = sys.maxsize, ""

    def available(self, position: int, most: int) -> int:
        """How many of the rows from `position` on lie in sound pages. It raises if none does."""
        for place, check in enumerate(self._checks):
            try:
                while self._ends[place] < min(position + most, self._sound_end):
                    self._ends[place] = next(check)
            except Exception as error:
                if not is_damage(error):
                    raise
                self._sound_end, self._cause = self._ends[place], str(error)
        if position >= self._sound_end:
            raise Corruption(self._cause)
        return min(most, self._sound_end - position)


def joined(stream: Iterator[Columns], limit: Callable[[], int] | None) -> Iterator[Columns]:
    """Small steps, put together up to a chunk's size, since each has a cost further on."""
    parts: list[Columns] = []
    size = rows = done = 0

    def whole() -> Columns:
        if len(parts) == 1:
            return parts[0]
        return {name: pa.concat_arrays([part[name] for part in parts]) for name in parts[0]}

    try:
        for columns in stream:
            parts.append(columns)
            size += sum(array.get_total_buffer_size() for array in columns.values())
            rows += length(columns)
            done += length(columns)
            if 2 * size >= CHUNK_BYTES or rows >= CHUNK_ROWS or (limit and done >= limit()):
                ready, parts, size, rows = whole(), [], 0, 0
                yield ready
    except Exception:
        if parts:
            yield whole()  # The rows before the fault are sound.
        raise
    if parts:
        yield whole()


def zipped(name: str, streams: list[Iterator[Columns]]) -> Iterator[Columns]:
    """One column, from streams that each hold one of its leaves, in their order."""
    pending = [pa.nulls(0)] * len(streams)
    while True:
        for index, stream in enumerate(streams):
            while not len(pending[index]):
                if (columns := next(stream, None)) is None:
                    return
                pending[index] = columns[name]
        rows = min(map(len, pending))
        yield {name: _with_all_leaves([array[:rows] for array in pending])}
        pending = [array[rows:] for array in pending]


def _with_all_leaves(arrays: list[Any]) -> Any:
    """Of structs and lists that differ only in the one leaf that each leads to."""
    first = arrays[0]
    if len(arrays) == 1:
        return first
    nulls = null_mask(first)
    buffers = [None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))]
    if pa.types.is_struct(first.type):
        fields, children = [], []
        for _, members in itertools.groupby(arrays, lambda array: array.type.field(0).name):
            same = list(members)
            children.append(_with_all_leaves([array.field(0) for array in same]))
            fields.append(same[0].type.field(0).with_type(children[-1].type))
        return pa.Array.from_buffers(pa.struct(fields), len(first), buffers, children=children)
    lengths, items = zip(*map(list_parts, arrays), strict=True)
    if not all(np.array_equal(lengths[0], other) for other in lengths[1:]):
        raise Corruption("the fields of a list do not agree on its length")
    values, is_large = _with_all_leaves(list(items)), pa.types.is_large_list(first.type)
    kind = (pa.large_list if is_large else pa.list_)(first.type.value_field.with_type(values.type))
    buffers.append(pa.py_buffer(starts_of(lengths[0]).astype(np.int64 if is_large else np.int32)))
    return pa.Array.from_buffers(kind, len(first), buffers, children=[values])


# Text whose stored size does not tell its decoded size: a dictionary, or a prefix that values
# share, lets a few bytes stand for a long value in every row.


def may_grow(chunk: Any, has_dictionary: bool) -> bool:
    return chunk.physical_type == "BYTE_ARRAY" and any(
        (has_dictionary and "DICTIONARY" in name) or name == _PREFIXES for name in chunk.encodings
    )


def longest_values(
    handle: Handle,
    chunks: dict[int, Any],
    share: float,
    text_bytes_of: Callable[[list[int]], dict[int, int | None]],
    select: Callable[[list[int]], Selection],
) -> dict[int, int]:
    """By leaf, the most bytes that a repeated value can have, if that makes a step too large.

    A step takes `share` of the rows. The cheapest evidence is tried first.
    """
    steps = {leaf: math.ceil(chunk.num_values * share) for leaf, chunk in chunks.items()}
    sizes = {leaf: chunk.total_uncompressed_size for leaf, chunk in chunks.items()}
    # Each column may take its part of the whole, but not so little that all need looking into.
    limit = max(_WORST_BYTES // max(len(chunks), 1), _LEAST_BYTES)
    doubtful = [leaf for leaf in chunks if sizes[leaf] * steps[leaf] > limit]
    text_bytes = text_bytes_of(doubtful)
    longest, entries = dict[int, int](), dict[int, int]()
    for leaf in doubtful:
        decoded = text_bytes.get(leaf)
        # pyarrow leaves shared prefixes out of the decoded size that it writes.
        if decoded is None or decoded > sizes[leaf] + limit or _PREFIXES in chunks[leaf].encodings:
            dictionary, longest[leaf] = _largest_pages(handle, chunks[leaf])
            if dictionary * steps[leaf] > limit:
                entries[leaf] = dictionary
    if entries:
        for leaf, size in zip(entries, _longest_entries(select(list(entries))), strict=True):
            longest[leaf] = max(longest[leaf], size or entries[leaf])
    return {leaf: size for leaf, size in longest.items() if size * steps[leaf] > limit}


def safe_rows(row_bytes: int, step_rows: int) -> int:
    return max(1, min(step_rows, _WORST_BYTES // row_bytes))


def _largest_pages(handle: Handle, chunk: Any) -> tuple[int, int]:
    """The size of a dictionary whose entries repeat, and of the largest page with prefixes."""
    has_prefixes = _PREFIXES in chunk.encodings
    dictionary = largest = 0
    # If a page is declined, pyarrow says what is wrong when it comes to that one.
    with contextlib.suppress(Declined):
        for header, _ in stored_pages(handle, byte_range(chunk), _HEADER_BYTES, bodies=False):
            if header.kind == DICTIONARY:
                dictionary = header.size if header.details[0] < chunk.num_values else 0
            elif has_prefixes:
                largest = max(largest, header.size)
            if not has_prefixes:
                break
    return dictionary, largest


def _longest_entries(selection: Selection) -> list[int]:
    """By leaf; 0 where pyarrow does not show the dictionary, as for an extension type."""
    try:
        unchecked = selection._replace(levels={}, checks=list)
        columns = next(unchecked.stream(1, read_dictionary=selection.leaves), {})
    except Exception as error:
        if not is_damage(error):
            raise
        columns = {}
    found = [size for array in columns.values() for size in _longest_below(array)]
    return found if len(found) == len(selection.leaves) else [0] * len(selection.leaves)


def _longest_below(array: Any) -> list[int]:
    kind = array.type
    if pa.types.is_struct(kind):
        return [n for index in range(kind.num_fields) for n in _longest_below(array.field(index))]
    if kind.num_fields:
        return _longest_below(array.values)
    if not pa.types.is_dictionary(kind) or not len(array.dictionary):
        return [0]
    places = np.arange(len(array.dictionary) + 1)
    return [int(np.diff(bytes_before(array.dictionary, places)).max())]


# INT96 dates that pyarrow wraps around, as nanoseconds reach only from 1677 to 2262.


def overflow_flags(leaves: Selection, step_rows: int) -> Iterator[Columns]:
    """Flags for each row, from reading the dates again in a unit in which they all fit."""
    for columns in leaves.stream(step_rows, coerce_int96_timestamp_unit="us"):
        yield {OVERFLOW_PREFIX + name: from_numpy(_far(array)) for name, array in columns.items()}


def _far(array: Any) -> NDArray[np.int8]:
    if isinstance(array.type, pa.BaseExtensionType):
        return _far(array.storage)
    if pa.types.is_struct(array.type):
        flags: NDArray[np.int8] = np.bitwise_or.reduce([_far(field) for field in array.flatten()])
        return flags
    if array.type.num_fields:
        lengths, values = list_parts(array)
        before = np.append(0, np.cumsum(_far(values)))[np.append(0, np.cumsum(lengths))]
        return np.array(np.diff(before) > 0, np.int8)
    if not pa.types.is_timestamp(array.type):
        return np.zeros(len(array), np.int8)
    # These are the microseconds that hold the first and the last nanosecond, which pandas uses.
    counts = numbers(array.view(pa.int64()))
    is_far = (counts < -(2**63) // 1000) | (counts > 2**63 // 1000)
    if (nulls := null_mask(array)) is not None:
        is_far &= ~nulls
    return is_far.astype(np.int8)


# DuckDB's null arrays. For a null `FLOAT[3]` it writes three levels, of which the last two continue
# a list that is not there. Those are dropped, page by page, from a made-up file that pyarrow reads
# in place of the real one. The values themselves are passed on as they are.


def mending(
    handle: Handle,
    footer: RawFooter,
    metadata: Any,
    column: Selection,
    nestings: dict[int, Nesting],
    step_rows: int,
) -> Iterator[Columns]:
    """One column's stream, which goes on from mended pages if pyarrow refuses the real ones."""
    done = 0
    try:
        for columns in column.stream(step_rows):
            done += length(columns)
            yield columns
        return
    except pa.ArrowInvalid as error:
        if not is_damage(error):
            raise
    opener = functools.partial(_open_mended, handle, footer, metadata, column, nestings)
    yield from within(column._replace(open=opener, group=0, levels={}).stream(step_rows), done)


def _open_mended(
    handle: Handle,
    footer: RawFooter,
    metadata: Any,
    column: Selection,
    nestings: dict[int, Nesting],
) -> Any:
    row_group = metadata.row_group(column.group)
    sources, moved = [], dict[int, tuple[int, ...]]()
    for leaf in column.leaves:
        chunk, own = row_group.column(leaf), schema_of(metadata).column(leaf)
        sources.append(_mended_pages(handle, chunk, own, nestings[leaf]))
        moved[leaf] = (len(sources) * _RANGE_BYTES, _RANGE_BYTES, chunk.num_values)
    mended = footer.with_chunks(column.group, column.rows, moved, is_compressed=False)
    file = pa.PythonFile(_MadeUpFile(sources), mode="r")
    return open_reader(file, metadata=mended, buffer_size=_MENDING_READ_BYTES)


class _MadeUpFile:
    """Each source's bytes in a range of their own, which can only be read from front to back."""

    closed = False

    def __init__(self, sources: list[Iterator[bytes]]) -> None:
        self._sources, self._position = sources, 0
        self._pages = [io.BytesIO() for _ in sources]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        size = (len(self._sources) + 2) * _RANGE_BYTES
        self._position = offset + (0, self._position, size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        pass

    def read(self, size: int) -> bytes:
        index = self._position // _RANGE_BYTES - 1
        parts = [self._pages[index].read(size)]
        while (size := size - len(parts[-1])) and (page := next(self._sources[index], None)):
            self._pages[index] = io.BytesIO(page)
            parts.append(self._pages[index].read(size))
        return b"".join(parts)


def _mended_pages(handle: Handle, chunk: Any, leaf: Any, nesting: Nesting) -> Iterator[bytes]:
    codec = pages.CODECS[chunk.compression]
    try:
        for header, page in pages.stored_pages(
            handle, pages.byte_range(chunk), _MENDING_READ_BYTES
        ):
            if header.kind == pages.DICTIONARY:
                body = pages.inflate(codec, page, header.size)
                yield pages.encode_page(header.kind, header.details, [body])
            else:
                yield _mended_page(header, page, codec, leaf, nesting)
    except (pages.Declined, IndexError, cramjam.DecompressionError):
        raise Corruption("a page is malformed") from None


def _mended_page(
    header: pages.PageHeader, page: Any, codec: str, leaf: Any, nesting: Nesting
) -> bytes:
    most = leaf.max_repetition_level, leaf.max_definition_level
    parts = pages.parts_of(header, page, codec, is_repeated=most[0] > 0, is_optional=most[1] > 0)
    decoded = levels_of(parts, leaf, header.details[0])
    kept = ~nesting.spurious(*decoded)
    levels = [
        encode_levels(values[kept], top) for values, top in zip(decoded, most, strict=True) if top
    ]
    details = [int(kept.sum()), parts.encoding, pages.RLE, pages.RLE]
    return pages.encode_page(pages.DATA, details, [*levels, parts.body])
