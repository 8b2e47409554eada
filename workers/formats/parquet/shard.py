"""Parquet files: recognising one, and sharing a row group's columns out among their readers.

Each leaf goes to the page decoder (`decoder.py`) where that is faster, and otherwise to pyarrow
(`fallback.py`). The choice follows from the file and the request, never from what was read before.
"""

import functools
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.errors import DataError
from shmloader.order.manifest import RangeLimits
from shmloader.protocol.recipe import FieldPath

from ...monitor import stage
from ...native import kernels
from ...schema.arrays import is_text
from ...schema.dense import Target, Targets, TextTarget
from ...storage.handle import Corruption, Handle, JoinedRanges
from ..shard import (
    MAX_METADATA_BYTES,
    Bounds,
    Columns,
    FileEnds,
    FlatSchema,
    GroupIndex,
    ReadRequest,
    SchemaCache,
    Shard,
    Streams,
    chunk_bytes,
    digest,
    within,
)
from . import decoder, fallback, seeking
from .checks import ChunkChecker, Nesting, check_total, item_levels, sound_rows
from .decoder import Decodable, Decoding
from .fallback import CHUNK_ROWS, Selection, joined, mending, overflow_flags
from .footer import MAGIC, RawFooter, open_reader, parse_metadata, read_ending, schema_of
from .pages import byte_range
from .seeking import RangeFile

ENCRYPTED_MAGIC = b"PARE"

_SIGNATURE_BYTES = 28

_SMALL_FILE_BYTES = 128 << 10
_STREAM_ABOVE_BYTES = 4 << 20
_BUFFER_BYTES = 1 << 20
_CHECKING_BUFFER_BYTES = 256 << 10
_BUFFERS_BYTES = 32 << 20
#: About what a reader holds of a column: its dictionary and one page.
_PAGES_BYTES = 1 << 20
#: DuckDB writes a whole column chunk as one page, up to about this size.
_DUCKDB_PAGES_BYTES = 100 << 20
#: With fewer rows or more columns, a reader for each flat column costs more than it saves.
_FAST_ROWS = 1 << 14
_FAST_COLUMNS = 256
_FAST_TEXT_BYTES = 256 << 10
#: Opening a reader takes time for every leaf of the file, which a column's values must outweigh.
_VALUES_A_LEAF = 64
#: In a short range, readers look no further ahead than the next page's header.
_SEEKING_BUFFER_BYTES = 1 << 10
#: A reader is not worth keeping if its range is so many times what entering has cost.
_KEPT_BELOW = 4


class Leaves(NamedTuple):
    """A schema's leaves: as Arrow has them, whether each is in a list, and for the page decoder."""

    key: bytes
    flat_schema: FlatSchema
    is_repeated: list[bool]
    decodable: list[Decodable | None]
    bound_sizes: NDArray[np.int64]
    item_levels: list[tuple[int, ...]]
    entering: list[seeking.Leaf]
    can_enter: list[bool]

    @classmethod
    def of(cls, key: bytes, flat_schema: FlatSchema, schema: Any) -> "Leaves":
        columns = [schema.column(leaf) for leaf in range(len(flat_schema.leaves))]
        found = [
            Decodable.match(key, flat_schema, leaf, column) for leaf, column in enumerate(columns)
        ]
        repeated = [column.max_repetition_level > 0 for column in columns]
        sizes = np.array([each.bound_size if each else -1 for each in found], np.int64)
        levels = [each for column in flat_schema.schema for each in item_levels(column)]
        entering = seeking.leaves_of(flat_schema, schema)
        # pyarrow reads the leaves of an extension type only together.
        fields = zip(flat_schema.names, flat_schema.schema.types, strict=True)
        tied = {name for name, kind in fields if _ties_leaves(kind)}
        pairs = zip(entering, flat_schema.leaves, strict=True)
        can_enter = [own.can_enter and node.path[0] not in tied for own, node in pairs]
        return cls(key, flat_schema, repeated, found, sizes, levels, entering, can_enter)


_schemas = SchemaCache[Leaves]()


def open_parquet(handle: Handle, ends: FileEnds) -> Shard | None:
    magics, tail = (MAGIC, ENCRYPTED_MAGIC), ends.tail
    if not tail.endswith(magics) and not ends.head.startswith(magics):
        return None
    if tail.endswith(ENCRYPTED_MAGIC):
        raise DataError("it is encrypted; write a decrypted copy", code="access_denied")
    if not tail.endswith(MAGIC) or handle.size < 12:
        raise Corruption("it has no Parquet footer, so it is truncated or still being written")
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if size > handle.size:
        raise Corruption(f"its footer claims {size} bytes of a file of {handle.size}")
    if size > MAX_METADATA_BYTES:
        raise DataError(
            f"its footer has {size} bytes, over the limit of {MAX_METADATA_BYTES}; "
            "write it with fewer row groups"
        )
    if size > len(tail):
        tail = bytes(handle.read(handle.size - size, size))
    reader = open_reader(pa.BufferReader(tail))
    metadata, footer = reader.metadata, RawFooter(tail[-size:-8])
    if size - 8 - metadata.serialized_size == _SIGNATURE_BYTES:
        raise DataError(
            "its footer is signed, so it is encrypted; write a decrypted copy", code="access_denied"
        )
    rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    check_total(metadata.num_rows, rows)
    return ParquetShard(metadata, footer, _leaves_of(reader), digest(tail), rows)


class ParquetShard(Shard):
    """`metadata` and `footer` hold all the row groups of `rows`, or `only` that one."""

    def __init__(
        self,
        metadata: Any,
        footer: RawFooter,
        leaves: Leaves,
        digest: bytes,
        rows: Sequence[int],
        only: int | None = None,
    ) -> None:
        self._metadata, self._footer, self._leaves = metadata, footer, leaves
        super().__init__(leaves.flat_schema, rows, digest)
        self._first = only or 0
        self.cost_bytes = 11 * len(footer.data)

    def measures(self, handle: Handle) -> list[int]:
        measures: list[int] = []
        widths = [leaf.width for leaf in self.flat_schema.leaves]
        footer_start = handle.size - 8 - len(self._footer.data)
        checker = ChunkChecker(handle, schema_of(self._metadata), widths, footer_start)
        for group, rows in enumerate(self.rows):
            # pyarrow aborts the process over some damaged chunks. Indexing can survive that and
            # name the file, so every chunk is touched now and not first when it is decoded.
            row_group = self._metadata.row_group(group)
            if row_group.num_columns != len(widths):
                raise Corruption(f"row group {group} does not have the schema's columns")
            chunks = [row_group.column(leaf) for leaf in range(len(widths))]
            checker.check(group, rows, chunks)
            for leaf in self.flat_schema.measured:
                measures += (chunks[leaf].num_values, chunks[leaf].total_uncompressed_size)
        checker.finish()
        return measures

    def range_limits(self, group: int) -> RangeLimits:
        row_group = self._metadata.row_group(group)
        chunks = list(map(row_group.column, range(row_group.num_columns)))
        return seeking.range_limits(
            self.rows[group], chunks, self._leaves.entering, self._footer, group
        )

    def open(self, handle: Handle, request: ReadRequest) -> Streams:
        group, rows = request.group - self._first, self.rows[request.group]

        def builder(wanted: list[int]) -> StreamBuilder:
            parts = (self._metadata, self._footer, self._leaves, group, wanted)
            return StreamBuilder(handle, *parts, request.microseconds)

        wanted = self.flat_schema.leaves_of(request.paths)
        if request.stop - request.start == rows:
            return builder(wanted).streams(request.targets)
        opened = None if request.seeks else builder(wanted).streams(request.targets)
        row_group, leaves = self._metadata.row_group(group), self._leaves.entering
        chunks = {leaf: row_group.column(leaf) for leaf in wanted}
        tables = seeking.page_tables(
            handle,
            (handle.name, handle.identity, self.digest, request.group),
            rows,
            chunks,
            leaves,
            lambda leaf: builder([leaf]).streams({}).each[0],
            functools.partial(self._footer.chunk_pages, group) if request.seeks else None,
        )
        if opened is not None:
            return opened
        if (self._metadata.created_by or "").startswith("DuckDB"):
            tables = {}  # Its null arrays are mended from a chunk's first page on.
        tables = {leaf: table for leaf, table in tables.items() if self._leaves.can_enter[leaf]}
        file = RangeFile(handle, chunks, leaves, tables, request.start)
        is_cheap = file.extend(request.stop) >= (_KEPT_BELOW + 1) * file.wasted_bytes
        streams = builder(wanted).streams(request.targets, file)
        return streams._replace(stop=request.stop) if is_cheap else streams

    def bounds(self, group: int, path: FieldPath) -> Bounds | None:
        leaves = self.flat_schema.leaves_of([path])
        if len(leaves) != 1 or self.flat_schema.leaves[leaves[0]].path != path:
            return None
        chunk = self._metadata.row_group(group - self._first).column(leaves[0])
        if chunk.physical_type != schema_of(self._metadata).column(leaves[0]).physical_type:
            return None  # Asking for its statistics would abort the process.
        statistics = chunk.statistics
        if statistics is None or not statistics.has_min_max:
            return None
        return statistics.min, statistics.max, statistics.null_count != 0

    def list_values(self, group: int, path: FieldPath) -> int | None:
        # These count an empty list among the nulls, which the format leaves open.
        is_known = (self._metadata.created_by or "").startswith(("parquet-cpp-arrow", "parquet-mr"))
        bounds = self.bounds(group, path) if is_known else None
        if bounds is None or bounds[2]:
            return None
        (leaf,) = self.flat_schema.leaves_of([path])
        return int(self._metadata.row_group(group - self._first).column(leaf).num_values)

    def group_index(self) -> GroupIndex | None:
        places, size = self._footer.places, len(self._footer.data)
        if len(places) != len(self.rows) + 2:
            return None
        key, content, rows = self._leaves.key, self.digest, array("q", self.rows)

        def load(handle: Handle, group: int) -> Shard:
            ending = read_ending(handle, size, places, group)
            if leaves := _schemas.get(key):
                metadata = parse_metadata(ending[:-8])
            else:
                reader = open_reader(pa.BufferReader(ending))
                metadata, leaves = reader.metadata, _leaves_of(reader)
            return ParquetShard(metadata, RawFooter(ending[:-8]), leaves, content, rows, group)

        return GroupIndex(load, 1000 + 12 * len(places))


def _ties_leaves(kind: Any, is_in_extension: bool = False) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _ties_leaves(kind.storage_type, True)
    below = [kind.field(index).type for index in range(kind.num_fields)]
    return (is_in_extension and len(below) > 1) or any(
        _ties_leaves(k, is_in_extension) for k in below
    )


def _leaves_of(reader: Any) -> Leaves:
    metadata = reader.metadata
    # `equals` compares the leaves alone; the text shows the groups above them too.
    text = repr(schema_of(metadata)).partition("\n")[2]
    # Not every writer repeats pandas' metadata, which holds an index, in the Arrow schema.
    stored = metadata.metadata or {}
    key = digest(text.encode(), stored.get(b"ARROW:schema") or stored.get(b"pandas", b""))

    def make() -> Leaves:
        flat_schema = FlatSchema(reader.schema_arrow)
        if len(flat_schema.leaves) != metadata.num_columns:
            raise Corruption("its footer contradicts itself")
        return Leaves.of(key, flat_schema, schema_of(metadata))

    return _schemas.made(key, make)


class StreamBuilder:
    """`group` counts the row groups of `metadata`, which `footer` is the bytes of."""

    _file: RangeFile | None = None

    def __init__(
        self,
        handle: Handle,
        metadata: Any,
        footer: RawFooter,
        leaves: Leaves,
        group: int,
        wanted: list[int],
        microseconds: bool = False,
    ) -> None:
        self._options = {"coerce_int96_timestamp_unit": "us"} if microseconds else {}
        self._handle, self._metadata, self._footer = handle, metadata, footer
        self._leaves, self._group = leaves, group
        self._row_group, self._wanted = metadata.row_group(group), wanted
        self._rows: int = self._row_group.num_rows
        writer = metadata.created_by or ""
        self._is_duckdb = writer.startswith("DuckDB")
        self._table, self._decodable = np.empty(0, decoder.CHUNK), dict[int, Decodable]()
        if kernels.native is not None:
            self._table = decoder.list_chunks(
                footer.row_group(group), len(leaves.decodable), writer
            )
            suits = decoder.can_decode(self._table, leaves.bound_sizes).tolist()
            self._decodable = {n: c for n in wanted if suits[n] and (c := leaves.decodable[n])}

    def streams(self, targets: Targets, file: RangeFile | None = None) -> Streams:
        """From the row group's first row, or from that of a `file`."""
        self._file, self._entries = file, file.entries if file else {}
        for leaf, entry in self._entries.items() if self._decodable else ():
            self._table[["start", "size", "values"]][leaf] = entry[:3]
        placed = {
            leaf: (target, decoding)
            for leaf, column in self._decodable.items()
            if isinstance(target := targets.get(column.name), Target)
            if not (self._is_duckdb and column.is_list) and (decoding := column.towards(target))
        }
        table = self._table[list(placed)]
        self._chunks = {n: self._row_group.column(n) for n in self._wanted if n not in placed}
        ranges = [*table[["start", "size"]].tolist(), *map(byte_range, self._chunks.values())]
        if file is None:
            self._handle.fetch(ranges)
        stored_bytes, self._buffer_bytes = sum(size for _, size in ranges), 0
        if file is not None:
            self._buffer_bytes = _SEEKING_BUFFER_BYTES
        elif stored_bytes > _STREAM_ABOVE_BYTES:
            self._buffer_bytes = max(4096, min(_BUFFER_BYTES, _BUFFERS_BYTES // len(ranges)))
        leaves = self._leaves.flat_schema.leaves
        sizes = [
            max(chunk.total_uncompressed_size, chunk.num_values * leaves[leaf].width)
            for leaf, chunk in self._chunks.items()
        ]
        fitting = self._rows * chunk_bytes(len(sizes)) // max(sum(sizes), 1)
        self._step_rows = max(1, min(CHUNK_ROWS, fitting))
        held = min(stored_bytes, len(ranges) * self._buffer_bytes or stored_bytes)
        page_bytes = _DUCKDB_PAGES_BYTES if self._is_duckdb else _PAGES_BYTES
        held += int(np.minimum(np.append(sizes, table["decoded_size"]), page_bytes).sum())
        if self._step_rows < self._rows:  # The check of a leaf's pages holds one as it is stored.
            held += sum(min(c.total_compressed_size, page_bytes) for c in self._chunks.values())
        placer = None
        if placed:
            opened = self._decoder({leaf: decoding for leaf, (_, decoding) in placed.items()})
            placer = decoder.PagePlacer(opened, [target for target, _ in placed.values()])
        streams = Streams(
            self._arrays(targets), 0, self._rows, held, is_validated=True, placer=placer
        )
        if file is None:
            return streams
        return streams._replace(start=file.start, held_bytes=file.held_bytes, extend=file.extend)

    def _arrays(self, targets: Targets) -> list[Iterator[Columns]]:
        columns: dict[str, list[int]] = {}
        for leaf in self._chunks:
            columns.setdefault(self._name(leaf), []).append(leaf)
        streams, plain, mended = [], list[int](), list[int]()
        for leaves in columns.values():
            is_mended = self._is_duckdb and any(self._leaves.is_repeated[leaf] for leaf in leaves)
            if (column := self._decodable.get(leaves[0])) and self._pays(leaves[0], column):
                by_pyarrow = self._mended(leaves) if is_mended else self._alone(leaves)
                streams.append(self._decoded(leaves[0], column, targets, by_pyarrow))
            elif is_mended and self._is_worth_a_reader(leaves[0]):
                streams.append(self._mended(leaves))  # Alone, as it would be with the C code.
            else:
                (mended if is_mended else plain).extend(leaves)
        streams += self._shared(plain)
        if mended:
            streams.append(self._mended(mended))
        dates = [leaf for leaf, c in self._chunks.items() if c.physical_type == "INT96"]
        if dates and not self._options:
            streams.append(
                self._from_start(dates, overflow_flags(self._select(dates), self._step_rows))
            )
        return streams

    def _pays(self, leaf: int, column: Decodable) -> bool:
        """Whether a stream of its own is faster than a share in pyarrow's."""
        is_narrow = len(self._leaves.decodable) <= _FAST_COLUMNS
        if self._file is not None:  # There pyarrow needs a footer made for it, and pages checked.
            return column.as_arrays is not None
        if column.is_text:
            return is_narrow and self._chunks[leaf].total_uncompressed_size >= _FAST_TEXT_BYTES
        is_long = column.is_list or (is_narrow and self._rows >= _FAST_ROWS)
        return is_long and column.as_arrays is not None and self._is_worth_a_reader(leaf)

    def _decoded(
        self, leaf: int, column: Decodable, targets: Targets, by_pyarrow: Iterator[Columns]
    ) -> Iterator[Columns]:
        assert column.as_arrays is not None
        opened = self._decoder({leaf: column.as_arrays})
        step_rows = min(CHUNK_ROWS, self._step_rows * (1 if column.is_list else 4))
        target = targets.get(column.name)
        as_spans = isinstance(target, TextTarget) and target.is_text == is_text(column.element)
        file, start = self._file, self._file.start if self._file else 0
        rows = self._rows - start

        def limit() -> int:
            return file.stop - start if file else rows

        return decoder.stream(opened, column, rows, step_rows, limit, by_pyarrow, as_spans=as_spans)

    def _decoder(self, decodings: dict[int, Decoding]) -> Any:
        rows, read_bytes = self._rows, self._buffer_bytes or _BUFFER_BYTES
        if self._file is not None:
            rows -= self._file.start
            for leaf, decoding in decodings.items():
                entry = self._entries[leaf]
                decodings[leaf] = decoding._replace(skip=entry.skip, page_rows=entry.page_rows)
        chunks = self._table[list(decodings)]
        return decoder.open_decoder(
            self._source, list(decodings.values()), chunks, rows, read_bytes
        )

    @property
    def _source(self) -> Handle:
        return cast(Handle, self._file or self._handle)

    def _skip(self, leaf: int) -> int:
        return self._entries[leaf].skip if self._file else 0

    def _from_start(self, leaves: list[int], stream: Iterator[Columns]) -> Iterator[Columns]:
        return within(stream, self._skip(leaves[0])) if self._file else stream

    def _alone(self, leaves: list[int]) -> Iterator[Columns]:
        """One column's stream, for which nothing is read until its first rows are asked for."""
        (stream,) = self._shared(leaves)
        yield from stream

    def _mended(self, leaves: list[int]) -> Iterator[Columns]:
        file = (self._handle, self._footer, self._metadata)
        read = functools.partial(mending, *file, self._select(leaves), self._nestings(leaves))
        return self._in_steps(leaves, read, sum(self._growth(leaves).values()))

    def _shared(self, leaves: list[int]) -> list[Iterator[Columns]]:
        """Columns share a stream if they start at one row, and all or none need small steps."""
        growth, streams = self._growth(leaves), []
        shared: dict[tuple[bool, int], list[int]] = {}

        def stream(leaves: list[int]) -> Iterator[Columns]:
            row_bytes = sum(growth.get(name, 0) for name in set(map(self._name, leaves)))
            return self._in_steps(leaves, self._select(leaves).stream, row_bytes)

        for name, members in itertools.groupby(leaves, self._name):
            own = list(members)
            if len(set(map(self._skip, own))) > 1:
                streams.append(fallback.zipped(name, [stream([leaf]) for leaf in own]))
            else:
                shared.setdefault((name in growth, self._skip(own[0])), []).extend(own)
        return [*streams, *(stream(shared[key]) for key in sorted(shared))]

    def _in_steps(
        self, leaves: list[int], read: Callable[[int], Iterator[Columns]], row_bytes: int
    ) -> Iterator[Columns]:
        if not row_bytes:
            return self._from_start(leaves, read(self._step_rows))
        steps = read(fallback.safe_rows(row_bytes, self._step_rows))
        return self._from_start(leaves, joined(steps, self._limit(leaves[0])))

    def _limit(self, leaf: int) -> Callable[[], int] | None:
        """Gives the row of the leaf's own chunk at which the current range ends."""
        if (file := self._file) is None:
            return None
        shift = self._skip(leaf) - file.start
        return lambda: file.stop + shift

    def _growth(self, leaves: list[int]) -> dict[str, int]:
        """The most bytes that a row may take, for each column whose size could be hidden."""
        chunks = {leaf: self._chunks[leaf] for leaf in leaves if self._may_grow(leaf)}
        share = min(1, self._step_rows / max(self._rows, 1))
        sizes = functools.partial(self._footer.text_bytes, self._group)
        found = fallback.longest_values(self._handle, chunks, share, sizes, self._select_whole)
        growth: dict[str, int] = {}
        for leaf, longest in found.items():
            size = -(-longest * self._chunks[leaf].num_values // self._rows)
            growth[self._name(leaf)] = growth.get(self._name(leaf), 0) + size
        return growth

    def _is_worth_a_reader(self, leaf: int) -> bool:
        return bool(
            self._chunks[leaf].num_values >= _VALUES_A_LEAF * (len(self._leaves.decodable) - 1)
        )

    def _may_grow(self, leaf: int) -> bool:
        node = self._leaves.flat_schema.leaves[leaf]
        # A column that stays a dictionary is decoded further on, where its size is known.
        stays = pa.types.is_dictionary(node.type)
        has_dictionary = not self._file or self._entries[leaf].needs_dictionary
        return (
            not node.width and not stays and fallback.may_grow(self._chunks[leaf], has_dictionary)
        )

    def _name(self, leaf: int) -> str:
        return self._leaves.flat_schema.leaves[leaf].path[0]

    def _nestings(self, leaves: list[int]) -> dict[int, Nesting]:
        found = {}
        for leaf in leaves:
            levels = self._leaves.item_levels[leaf]
            size = self._leaves.flat_schema.leaves[leaf].repeats if len(levels) == 2 else 0
            found[leaf] = Nesting(levels, self._is_duckdb, size)
        return found

    def _select_whole(self, leaves: list[int]) -> Selection:
        chunks = {leaf: self._chunks[leaf] for leaf in leaves}
        return self._selection(chunks, self._handle, self._metadata, self._group, self._rows)

    def _select(self, leaves: list[int]) -> Selection:
        """They must all start at the same row."""
        if self._file is None:
            return self._select_whole(leaves)
        entries = {leaf: self._entries[leaf] for leaf in leaves}
        metadata, group = self._metadata, self._group
        rows = self._rows - self._file.start + self._skip(leaves[0])
        if moved := {leaf: entry[:3] for leaf, entry in entries.items() if entry.is_shortened}:
            metadata, group = self._footer.with_chunks(group, rows, moved, is_compressed=True), 0
        selection = self._selection(entries, self._source, metadata, group, rows)
        return selection._replace(limit=self._limit(leaves[0]))

    def _selection(
        self, chunks: dict[int, Any], source: Handle, metadata: Any, group: int, rows: int
    ) -> Selection:
        leaves = list(chunks)
        firsts = {self._name(leaf): leaf for leaf in reversed(leaves)}
        levels = {
            name: chunks[leaf].num_values
            for name, leaf in firsts.items()
            if self._leaves.is_repeated[leaf] and not getattr(chunks[leaf], "page_rows", b"")
        }

        def checks() -> list[Iterator[int]]:
            schema, is_short = schema_of(self._metadata), self._file is not None
            read_bytes = _SEEKING_BUFFER_BYTES if is_short else _CHECKING_BUFFER_BYTES
            return [
                sound_rows(source, chunks[leaf], schema.column(leaf), nesting, read_bytes)
                for leaf, nesting in self._nestings(leaves).items()
            ]

        opener = functools.partial(_open, source, metadata, self._buffer_bytes, **self._options)
        return Selection(opener, group, rows, leaves, list(firsts)[::-1], levels, checks)


def _open(handle: Handle, metadata: Any, buffer_bytes: int, **options: Any) -> Any:
    if handle.size <= _SMALL_FILE_BYTES and not handle.is_remote:
        with stage("read"):  # One read costs less than one for each column.
            file = pa.BufferReader(handle.read(0, handle.size))
    else:
        file = JoinedRanges(handle, [(0, handle.size)], mapped=False).arrow()
    return open_reader(file, metadata=metadata, buffer_size=buffer_bytes, **options)
