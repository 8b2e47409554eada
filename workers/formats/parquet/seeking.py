"""Enters a Parquet row group at any row, by starting each column chunk at the page that holds it.

A `PageTable` says where a chunk's pages lie. It comes from the file's offset index, or else from a
hop along the page headers. `RangeFile` then shows each chunk without the pages before the range,
so that both readers need only pass over the first rows of one page. `range_limits` says from the
footer alone how long a range must be for that to waste little.
"""

import contextlib
import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shmloader.order.indices import Integers, starts_of
from shmloader.order.manifest import RangeLimits, limits_of

from ...storage.handle import Corruption, Handle
from ..shard import Columns, FlatSchema
from . import checks, pages
from .footer import I32, I64, LIST, ChunkPages, RawFooter, field, parse_struct
from .pages import byte_range

#: A chunk of this size costs less to read whole than to look into.
_SMALL_CHUNK_BYTES = 256 << 10
#: What is read with a page's header, and so what a request is taken to cost.
_PEEK_BYTES = 16 << 10
#: The levels of a page of lists come only with its first block, unless the codec is Snappy.
_BLOCK_BYTES = 132 << 10
_CLEAR = ("UNCOMPRESSED", "SNAPPY")
_USUAL_PAGE_BYTES = 1 << 20
_WIDE_LEAVES = 16
_WIDEST_LEAVES = 256

_CHUNKS_AT_ONCE = 16
_TABLES_BYTES = 16 << 20
#: In a `RangeFile`, a chunk that is not one run of the file's bytes lies at a multiple of this.
_FAR = 1 << 48
_SEPARABLE = (pa.StructType, pa.ListType, pa.LargeListType)


class _Column(NamedTuple):
    """A leaf of the Parquet schema. pyarrow's own object would keep a whole parsed footer alive."""

    physical_type: str
    length: int
    max_repetition_level: int
    max_definition_level: int

    @classmethod
    def of(cls, column: Any) -> "_Column":
        return cls(*(getattr(column, name) for name in cls._fields))


class Leaf(NamedTuple):
    """How a leaf can be entered.

    Attributes:
        list_size: Its values a row if it is in lists of a fixed size only, and otherwise 0.
        can_enter: Whether it can start at another row than the other leaves of its column.
        can_lead_in: Whether a made-up page can begin a list that its first page continues.
    """

    column: _Column
    list_size: int
    can_enter: bool
    can_lead_in: bool

    @property
    def is_repeated(self) -> bool:
        return bool(self.column.max_repetition_level)


def leaves_of(flat_schema: FlatSchema, schema: Any) -> list[Leaf]:
    """`schema` is the Parquet schema. Only stored types count, which every process sees alike."""
    leaves: list[Leaf] = []
    for _, members in itertools.groupby(flat_schema.nodes, lambda node: node.path[0]):
        nodes = list(members)
        inner, own = [n.type for n in nodes if not n.is_leaf], [n for n in nodes if n.is_leaf]
        columns = [_Column.of(schema.column(len(leaves) + n)) for n in range(len(own))]
        # Leaves that start at different rows are read one by one, and put together again.
        can_enter = len(own) == 1 or all(isinstance(kind, _SEPARABLE) for kind in inner)
        can_enter = can_enter and all(column.physical_type != "INT96" for column in columns)
        has_fixed = any(map(pa.types.is_fixed_size_list, inner))
        for node, column in zip(own, columns, strict=True):
            depth = column.max_repetition_level
            is_plain = not pa.types.is_dictionary(node.type) and (
                not has_fixed or (depth == 1 and node.repeats > 0)
            )
            leaves.append(
                Leaf(column, node.repeats if depth else 0, can_enter, is_plain or not depth)
            )
    return leaves


class PageTable(NamedTuple):
    """For each data page, and for the chunk's end: its offset, and the rows that start before it.

    `values` counts values likewise. An offset index does not, but its pages start with a row.
    Only the first `dictionary_pages` need the dictionary.
    """

    offsets: Integers
    rows: Integers
    values: Integers | None
    dictionary_pages: int


def range_limits(
    rows: int, chunks: Sequence[Any], leaves: Sequence[Leaf], footer: RawFooter, group: int
) -> RangeLimits:
    """These numbers decide the order of `shuffle=True`, so they must never change."""
    if len(chunks) > _WIDEST_LEAVES:
        sizes = [sum(chunk.total_compressed_size for chunk in chunks)]
        return limits_of(rows, sizes[0], sizes[0], 0, is_wide=True)
    sizes = [chunk.total_compressed_size for chunk in chunks]
    large = [leaf for leaf, size in enumerate(sizes) if size > _SMALL_CHUNK_BYTES]
    wasted = 2 * (sum(sizes) - sum(sizes[leaf] for leaf in large))
    held = wasted // 2
    for leaf, known in footer.chunk_pages(group, large).items():
        chunk, size, own = chunks[leaf], sizes[leaf], leaves[leaf]
        decoded = max(chunk.total_uncompressed_size, size)
        count = known.data_pages or (
            max(1, decoded // _USUAL_PAGE_BYTES) if known.offset_index else 1
        )
        dictionary = min(max(chunk.data_page_offset - byte_range(chunk)[0], 0), size)
        uses = known.dictionary_pages if known.data_pages else count
        page = (size - dictionary + dictionary * uses) // count
        held += page * decoded // size
        is_opaque = own.is_repeated and not own.list_size and chunk.compression not in _CLEAR
        hop = (
            _PEEK_BYTES
            if known.offset_index
            else count * (_BLOCK_BYTES if is_opaque else _PEEK_BYTES)
        )
        can_enter = own.can_enter and (known.offset_index or own.can_lead_in)
        wasted += page + hop + _PEEK_BYTES if can_enter else size
    is_wide = len(sizes) > _WIDE_LEAVES and 2 * sum(sorted(sizes)[-4:]) < sum(sizes)
    return limits_of(rows, sum(sizes), wasted, held, is_wide=is_wide)


class _Tables:
    """The last page tables. None stands for a chunk whose counts are right, but that has none."""

    def __init__(self) -> None:
        self._kept = OrderedDict[object, PageTable | None]()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, keys: dict[int, object]) -> dict[int, PageTable | None]:
        with self._lock:
            return {leaf: self._kept[key] for leaf, key in keys.items() if key in self._kept}

    def add(self, key: object, table: PageTable | None) -> None:
        with self._lock:
            self._bytes += 0 if key in self._kept else self._cost(table)
            self._kept.setdefault(key, table)
            while self._bytes > _TABLES_BYTES:
                self._bytes -= self._cost(self._kept.popitem(last=False)[1])

    @staticmethod
    def _cost(table: PageTable | None) -> int:
        return 700 + (24 * len(table.offsets) if table else 0)


_tables = _Tables()


def page_tables(
    handle: Handle,
    version: object,
    rows: int,
    chunks: dict[int, Any],
    leaves: Sequence[Leaf],
    read: Callable[[int], Iterator[Columns]],
    known: Callable[[list[int]], dict[int, ChunkPages]] | None,
) -> dict[int, PageTable | None]:
    """By leaf. `version` names the row group, and `read` gives a stream of one leaf alone.

    A page that miscounts its values shifts all later rows, which shows only at the chunk's end. So
    a hop goes to the end, and raises if the counts are wrong. Offset indexes are used only if they
    are `known`. Otherwise the chunks have been fetched, to be read from their start.
    """
    keys: dict[int, object] = {leaf: (version, leaf, known is None) for leaf in chunks}
    tables = _tables.get(keys)
    if not (missing := [leaf for leaf in chunks if leaf not in tables]):
        return tables
    fetched = missing if handle.reads_are_cheap else []
    described = {} if known is None else known(missing)
    if known is not None:
        spans = {
            leaf: each.offset_index or byte_range(chunks[leaf])
            for leaf, each in described.items()
            if each.offset_index or chunks[leaf].total_compressed_size <= _SMALL_CHUNK_BYTES
        }
        handle.fetch(list(spans.values()))
        for leaf, each in described.items():
            if leaves[leaf].can_enter and (table := _from_index(handle, chunks[leaf], each, rows)):
                tables[leaf] = table
        fetched = list(spans) if handle.is_remote else missing
    # A request costs more than many bytes, but a short range should not pay for all small pages.
    read_bytes = (512 << 10 if known is None else 4 * _PEEK_BYTES) if handle.is_remote else 0

    def hop(leaf: int) -> PageTable | None:
        return _from_headers(handle, chunks[leaf], leaves[leaf], rows, read_bytes)

    hops = [leaf for leaf in missing if leaf not in tables]
    found = {leaf: hop(leaf) for leaf in hops if leaf in fetched}
    if remote := [leaf for leaf in hops if leaf not in found]:
        with handle.without_read_ahead(), ThreadPoolExecutor(_CHUNKS_AT_ONCE) as threads:
            found.update(zip(remote, threads.map(hop, remote), strict=True))
    for leaf, table in found.items():
        chunk, own = chunks[leaf], leaves[leaf]
        if table is None:
            lists = own.column if own.is_repeated and not own.list_size else None
            checks.check_counts(handle, chunk, lists, rows, functools.partial(read, leaf))
        # A null list of a fixed size has fewer values, so then they do not tell the rows.
        is_even = not own.list_size or chunk.num_values == rows * own.list_size
        tables[leaf] = table if is_even and own.can_lead_in and leaf in described else None
    for leaf in missing:
        _tables.add(keys[leaf], tables[leaf])
    return tables


def _from_index(handle: Handle, chunk: Any, known: ChunkPages, rows: int) -> PageTable | None:
    """None if it has no index, or one that does not fit the chunk."""
    if known.offset_index is None:
        return None
    try:
        data = memoryview(handle.read(*known.offset_index)).cast("B")
        found = [parse_struct(data[at:])[0] for at in parse_struct(data)[0][field(1, LIST)][1:-1]]
        names = field(1, I64), field(2, I32), field(3, I64)
        offsets, sizes, firsts = np.array([[each[n] for n in names] for each in found], np.int64).T
    except (Corruption, ValueError, KeyError):
        return None
    start, size = byte_range(chunk)
    edges, firsts = offsets[0] + starts_of(sizes), np.append(firsts, rows)
    is_sound = (
        start <= edges[0] <= chunk.data_page_offset
        and edges[-1] == start + size
        and np.array_equal(edges[:-1], offsets)
        and 0 < sizes.min() <= sizes.max() < pages.MOST_PAGE_BYTES
        and firsts[0] == 0 < np.diff(firsts).min()
    )
    dictionary_pages = known.dictionary_pages if known.data_pages == len(found) else len(found)
    return PageTable(edges, firsts, None, dictionary_pages) if is_sound else None


def _from_headers(
    handle: Handle, chunk: Any, leaf: Leaf, rows: int, read_bytes: int
) -> PageTable | None:
    """From the start of each page alone. None unless all counts agree with the footer's."""
    offsets, firsts, values, dictionary_pages = [byte_range(chunk)[0]], [0], [0], 0
    counts_lists = leaf.is_repeated and not leaf.list_size
    with contextlib.suppress(Corruption, *pages.DECLINED):
        stored = pages.stored_pages(handle, byte_range(chunk), read_bytes, bodies=False)
        for header, first_bytes in stored:
            if header.kind == pages.DICTIONARY:
                if len(offsets) > 1:
                    return None
                offsets[0] = header.end
                continue
            offsets.append(header.end)
            values.append(values[-1] + header.details[0])
            if header.encoding in pages.INDEXES:
                dictionary_pages = len(offsets) - 1
            if counts_lists:
                codec = pages.CODECS[chunk.compression]
                runs = pages.repetitions_of(header, first_bytes, codec, is_local=not read_bytes)
                firsts.append(firsts[-1] + checks.count_rows(runs, leaf.column, header.details[0]))
            else:
                firsts.append(-(-values[-1] // (leaf.list_size or 1)))
            if values[-1] >= chunk.num_values:
                break
    if values[-1] != chunk.num_values or (counts_lists and firsts[-1] != rows):
        return None
    return PageTable(np.array(offsets), np.array(firsts), np.array(values), dictionary_pages)


class Entry(NamedTuple):
    """A column chunk in a `RangeFile`, with the attributes of pyarrow's metadata that readers use.

    Attributes:
        skip: Its rows before the range.
        page_rows: As int64, the rows that an offset index gives each page. Readers check those,
            and `num_values` is then only an upper bound.
        is_shortened: Whether it lacks some of the real chunk's pages.
    """

    data_page_offset: int
    total_compressed_size: int
    num_values: int
    compression: str
    skip: int
    page_rows: bytes = b""
    is_shortened: bool = False
    needs_dictionary: bool = True
    has_dictionary_page: bool = False


class RangeFile:
    """A file as readers see it that start at row `start` of one row group, and go on to `stop`.

    It stands in for the file's `Handle`. Each of its `entries` is the dictionary, if later pages
    need it, then any made-up page, and then the real pages from the one in which that row starts.
    """

    def __init__(
        self,
        handle: Handle,
        chunks: dict[int, Any],
        leaves: Sequence[Leaf],
        tables: dict[int, PageTable | None],
        start: int,
    ) -> None:
        self._handle, self._leaves = handle, leaves
        self.is_remote, self.reads_are_cheap = handle.is_remote, True
        self.start = self.stop = start
        #: For each far chunk: the span of its dictionary, its made-up page, and its first page.
        self._joined: list[tuple[tuple[int, int], bytes, int]] = []
        #: What is to be fetched next; and by leaf, its table and how many pages have been fetched.
        self._spans: list[tuple[int, int]] = []
        self._fetched: dict[int, tuple[PageTable, int]] = {}
        #: The stored bytes that entering has cost, and about how much the readers hold.
        self.wasted_bytes = self.held_bytes = 0
        self.entries = {leaf: self._enter(leaf, chunks[leaf], tables.get(leaf)) for leaf in chunks}
        self.size = (len(self._joined) + 1) * _FAR if self._joined else handle.size

    def extend(self, stop: int) -> int:
        """Start to fetch the pages that rows up to `stop` add. The first call gives their size."""
        is_first = self.stop == self.start
        if stop <= self.stop or not (is_first or self.is_remote):
            self.stop = max(self.stop, stop)
            return 0
        self.stop, spans, self._spans = stop, self._spans, []
        for leaf, (table, first) in self._fetched.items():
            # A list is known to have ended only where the next one starts.
            last_row = stop if self._leaves[leaf].is_repeated else stop - 1
            last = min(int(table.rows.searchsorted(last_row, "right")), len(table.rows) - 1)
            if first < last:
                # Readers look at the next header too.
                low, high = table.offsets[first], table.offsets[last] + _PEEK_BYTES
                spans.append((int(low), int(min(high, table.offsets[-1]) - low)))
                self._fetched[leaf] = (table, last)
        self._handle.fetch(spans)
        return sum(size for _, size in spans)

    def read(self, offset: int, size: int) -> Any:
        if offset < _FAR:
            return self._handle.read(offset, size)
        (start, dictionary_bytes), lead_in, first_page = self._joined[offset // _FAR - 1]
        at, parts = offset % _FAR, []
        if at < dictionary_bytes:
            parts.append(self._handle.read(start + at, min(size, dictionary_bytes - at)))
        at -= dictionary_bytes
        if made_up := lead_in[max(at, 0) : max(at + size, 0)]:
            parts.append(made_up)
        at -= len(lead_in)
        if at + size > 0:
            parts.append(self._handle.read(first_page + max(at, 0), size + min(at, 0)))
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _enter(self, leaf: int, chunk: Any, table: PageTable | None) -> Entry:
        (offset, size), own = byte_range(chunk), self._leaves[leaf]
        whole = Entry(offset, size, chunk.num_values, chunk.compression, self.start)
        growth = max(chunk.total_uncompressed_size, size) / max(size, 1)
        if table is None:
            self._spans.append((offset, size))
            self.wasted_bytes += size
            self.held_bytes += int(size * growth)
            return whole
        page = int(table.rows.searchsorted(self.start, "right")) - 1
        first, following, end = table.offsets[[page, page + 1, -1]].tolist()
        dictionary = (
            int(table.offsets[0]) - offset if page < table.dictionary_pages or not page else 0
        )
        self._spans.append((offset, dictionary))
        self._fetched[leaf] = (table, page)
        self.wasted_bytes += dictionary + following - first
        self.held_bytes += int((dictionary + following - first) * growth)
        if table.values is None:
            whole = whole._replace(page_rows=np.diff(table.rows[page:]).astype(np.int64).tobytes())
        if not page:
            return whole
        skip, values, lead_in = self.start - int(table.rows[page]), chunk.num_values, b""
        if table.values is not None:
            before = int(table.values[page])
            # The page may start inside a list. Either way, a made-up start makes one more row.
            items = before % own.list_size if own.list_size else int(own.is_repeated)
            values += items - before
            if items:
                lead_in, skip = _lead_in(own.column, chunk.compression, items), skip + 1
        size = dictionary + len(lead_in) + end - first
        if dictionary or lead_in:
            self._joined.append(((offset, dictionary), lead_in, first))
            first = len(self._joined) * _FAR
        return Entry(
            first, size, values, chunk.compression, skip, whole.page_rows, True, bool(dictionary)
        )


def _lead_in(column: Any, compression: str, items: int) -> bytes:
    """A page that starts a list with so many zeros."""
    levels = (column.max_repetition_level, column.max_definition_level)
    return _page_of_zeros(items, checks.plain_bits(column) or 32, *levels, compression)


@functools.lru_cache(maxsize=64)
def _page_of_zeros(items: int, bits: int, repeated: int, defined: int, compression: str) -> bytes:
    repetitions = np.minimum(np.arange(items), 1).astype(np.uint8)
    body = [
        pages.encode_levels(repetitions, repeated),
        pages.encode_levels(np.full(items, defined, np.uint8), defined),
        bytes(-(-items * bits // 8)),
    ]
    # Readers take a bare block of LZ4 for Hadoop's frames too.
    codec = pages.CODECS[compression].replace("hadoop", "raw")
    stored = pa.compress(b"".join(body), codec, asbytes=True) if codec else None
    return pages.encode_page(pages.DATA, [items, pages.PLAIN, pages.RLE, pages.RLE], body, stored)
