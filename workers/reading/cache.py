"""The reader cache: what a worker keeps of files from one range to the next, all of it bounded.

- Parsed metadata. A shuffle comes back to each file many times, and a few wide footers fill any
  cache, so a shard that must go leaves its `GroupIndex`, which takes a few bytes a row group.
- Open row groups. A reader that stopped at the end of one range goes on with the next, and so
  reads no page twice.
- Remote row groups that are being opened in threads, while the worker decodes others.
"""

import functools
import random
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from shmloader.protocol.messages import MAX_ASSIGNED
from shmloader.protocol.recipe import File, RowRange
from shmloader.protocol.requests import NotData
from shmloader.system.limits import allowed_descriptors

from ..formats.identify import identify
from ..formats.shard import Columns, GroupIndex, ReadRequest, Shard, length, reading, sliced, within
from ..monitor import stage
from ..native.kernels import Bytes
from ..schema.arrays import validate
from ..storage.files import open_file
from ..storage.handle import Corruption, Handle

_CHUNK_ROWS = 1 << 16

# These bounds are for all the clients of a worker together.
_SHARDS_BYTES = 32 << 20
_INDEXES_BYTES = 32 << 20
_IDLE_BYTES = 256 << 20
_LEAST_IDLE_BYTES = 32 << 20
_MOST_IDLE = 1024

_FIRST_ROOM = 16
_READER_BYTES = 16 << 10
_EVICTED_REMEMBERED = 4096

_Version = tuple[bytes, File, str]
_Group = tuple[File, int]


class _Metadata:
    """Shards, and the group indexes of evicted ones. Threads that open row groups share it."""

    def __init__(self) -> None:
        self._shards = OrderedDict[_Version, Shard]()
        self._indexes = OrderedDict[_Version, GroupIndex]()
        self._shards_bytes = self._indexes_bytes = 0
        self._lock = threading.Lock()

    def get(self, key: _Version) -> tuple[Shard | None, GroupIndex | None]:
        with self._lock:
            for kept in (self._shards, self._indexes):
                if key in kept:
                    kept.move_to_end(key)
            return self._shards.get(key), self._indexes.get(key)

    def add(self, key: _Version, shard: Shard) -> None:
        with self._lock:
            if self._shards.setdefault(key, shard) is shard:
                self._shards_bytes += shard.cost_bytes
            while self._shards_bytes > _SHARDS_BYTES and len(self._shards) > 1:
                key, oldest = self._shards.popitem(last=False)
                self._shards_bytes -= oldest.cost_bytes
                is_wanted = key not in self._indexes and len(oldest.rows) > 1
                if is_wanted and (index := oldest.group_index()):
                    self._indexes[key] = index
                    self._indexes_bytes += index.cost_bytes
            while self._indexes_bytes > _INDEXES_BYTES:
                self._indexes_bytes -= self._indexes.popitem(last=False)[1].cost_bytes


_metadata = _Metadata()


def open_shard(
    file: File, digest: bytes, etag: str, storage: bytes, group: int | None = None
) -> tuple[Handle, Shard]:
    """Open a file that must still be as it was when its footer was read. The caller closes it.

    If a `group` is given, the shard may serve no other.
    """
    handle = open_file(file, storage)
    try:
        shard = _shard(handle, file, storage, group) if handle.etag == etag else None
        # An entry's handle has checked its rows. If it was made again, other bytes may differ, such
        # as those under a null.
        if shard is None or (shard.digest != digest and not file.entry):
            raise handle.changed()
    except BaseException:
        handle.close()
        raise
    return handle, shard


def _shard(handle: Handle, file: File, storage: bytes, group: int | None) -> Shard | None:
    """None if what was once a sound data file is no longer one."""
    shard, index = _metadata.get(key := (storage, file, handle.identity))
    if shard is not None:
        return shard
    try:
        if index is not None and group is not None:
            with reading(handle):
                return index.load(handle, group)
        found = identify(handle, file)
    except Corruption:
        return None
    if isinstance(found, NotData):
        return None
    _metadata.add(key, found)
    return found


class RowGroupReader:
    """An open row group, at row `position`. It joins the streams of its columns into rows."""

    def __init__(self, handle: Handle, shard: Shard, request: ReadRequest) -> None:
        self.handle, self.shard, self._request = handle, shard, request
        self._streams = streams = shard.open(handle, request)
        self._pending: list[Columns] = [{} for _ in streams.each]
        self.position, self.stop = streams.start, streams.stop
        self._extends = [streams.extend] if streams.extend else []
        #: The columns that `place` writes, and `read` leaves out.
        self.placed = {each.name for each in streams.placer.targets} if streams.placer else set()

    def can_serve(self, row_range: RowRange) -> bool:
        """One that seeks would have to fetch the rows between, so it must stand right there."""
        behind = row_range.start - self.position
        return row_range.stop <= self.stop and (not behind if self._request.seeks else behind >= 0)

    def extend(self, stop: int) -> None:
        """Say where the next range ends, which starts the requests for its bytes."""
        self._request = self._request._replace(stop=stop)
        for extend in self._extends:
            extend(stop)

    def rest(self) -> None:
        if self._extends:
            self.handle.fetch([])  # What lies beyond the range is fetched with the next.
        self.handle.rest()

    def ready(self, most: int) -> int:
        """How many rows the next `read` would give."""
        rows = min(most, _CHUNK_ROWS)
        for index, stream in enumerate(self._streams.each):
            while not (ready := length(self._pending[index])):
                if (columns := next(stream, None)) is None:
                    raise Corruption("it holds fewer rows than its metadata says")
                self._pending[index] = columns
            rows = min(rows, ready)
        return rows

    def place(self, records: Bytes) -> bool:
        """Before each `read`, write its rows of the `placed` columns. False means that no column is
        placed any more, and that all come from `read`."""
        assert self._streams.placer is not None
        if self._streams.placer.place(records):
            return True
        request = self._request._replace(paths=[(n,) for n in sorted(self.placed)], targets={})
        if self._extends:
            request = request._replace(start=self.position)
        others = self.shard.open(self.handle, request)
        self._extends += [others.extend] if others.extend else []
        self.stop = min(self.stop, others.stop)
        added = [within(stream, self.position - others.start) for stream in others.each]
        self._streams = self._streams._replace(each=self._streams.each + added, placer=None)
        self._pending += [{} for _ in added]
        self.placed = set()
        return False

    def read(self, most: int) -> tuple[int, Columns]:
        rows, columns = self.ready(most), {}
        for index, pending in enumerate(self._pending):
            if length(pending) == rows:
                columns.update(pending)
                self._pending[index] = {}
            else:
                columns.update(sliced(pending, 0, rows))
                self._pending[index] = sliced(pending, rows)
        self.position += rows
        return rows, columns

    def validate(self, columns: Columns) -> None:
        for column in () if self._streams.is_validated else columns.values():
            validate(column)

    def held_bytes(self) -> int:
        """About how much private memory closing it would free."""
        size = _READER_BYTES + self._streams.held_bytes + self.handle.held_bytes
        for pending in () if self._streams.is_mapped else self._pending:
            size += sum(array.get_total_buffer_size() for array in pending.values())
        return int(size)

    def close(self) -> None:
        self._streams, self._pending = self._streams._replace(each=[], placer=None), []
        self.handle.close()


class _Idle(NamedTuple):
    cache: "ReaderCache"
    group: _Group
    held_bytes: int


_idle: dict[RowGroupReader, _Idle] = {}
_idle_bytes = 0
_openings: dict[Future[RowGroupReader], tuple["ReaderCache", RowRange]] = {}
_random = random.Random(0)
_memory_bytes = 0


def limit_readers(memory_bytes: int) -> None:
    """Readers that can enter a row group again keep no more than the pool's `memory` allows."""
    global _memory_bytes
    _memory_bytes = memory_bytes


class ReaderCache:
    """The open row groups of one choice of columns. For the worker's main thread only.

    Many wait in vain, since another worker gets the next range. So there is room for few at first,
    and for one more each time that a reader is missed which was evicted for lack of room.
    """

    def __init__(self, *, seeks: bool) -> None:
        self._seeks, self._extra_room = seeks, _FIRST_ROOM if seeks else 0
        self._room = _FIRST_ROOM + self._extra_room
        self._by_age: dict[RowGroupReader, None] = {}
        self._by_group: dict[_Group, list[RowGroupReader]] = {}
        self._evicted: dict[tuple[_Group, int], int] = {}

    def open_ahead(
        self, ranges: Sequence[RowRange], open: Callable[[RowRange], RowGroupReader]
    ) -> None:
        """Open readers in threads. That starts their requests, after any wait for a footer."""
        self._room = max(self._room, MAX_ASSIGNED + self._extra_room)
        _keep_the_opened()
        ends = set[tuple[_Group, int]]()
        for row_range in ranges:
            group = (row_range.file, row_range.group)
            if (reader := self._nearest(row_range)) is not None:
                reader.extend(row_range.stop)
            elif (group, row_range.start) not in ends and len(_openings) < MAX_ASSIGNED:
                self._count_miss(row_range)
                _openings[_threads().submit(open, row_range)] = (self, row_range)
            ends.add((group, row_range.stop))

    def take(self, row_range: RowRange) -> RowGroupReader | None:
        """The reader that is nearest before the range, which the caller then owns."""
        key = self._key((row_range.file, row_range.group), row_range.start)
        for future, (cache, other) in _openings.items():
            is_it = cache is self and self._key((other.file, other.group), other.start) == key
            # One that has not started may be behind those of a client that has gone.
            if is_it and not future.cancel():
                with stage("read"):
                    wait([future])
        _keep_the_opened()
        if (reader := self._nearest(row_range)) is not None:
            self._remove(reader).extend(row_range.stop)
        else:
            self._count_miss(row_range)
        return reader

    def keep(self, row_range: RowRange, reader: RowGroupReader) -> None:
        global _idle_bytes
        idle = _idle[reader] = _Idle(self, (row_range.file, row_range.group), reader.held_bytes())
        _idle_bytes += idle.held_bytes
        self._by_age[reader] = None
        self._by_group.setdefault(idle.group, []).append(reader)
        if len(self._by_age) > self._room:
            oldest = next(iter(self._by_age))
            self._evicted[self._key(_idle[oldest].group, oldest.position)] = oldest.position
            if len(self._evicted) > _EVICTED_REMEMBERED:
                del self._evicted[next(iter(self._evicted))]
            self._remove(oldest).close()
        most = min(_MOST_IDLE, allowed_descriptors() // 4)
        most_bytes = _IDLE_BYTES
        if self._seeks:
            most_bytes = min(max(_memory_bytes, _LEAST_IDLE_BYTES), most_bytes)
        # Lanes take turns, so the oldest reader is the next one needed. Closing any other by
        # chance leaves most of them their place.
        while len(_idle) > 1 and (_idle_bytes > most_bytes or len(_idle) > most):
            other = _random.choice(list(_idle)[:-1])
            _idle[other].cache._remove(other).close()

    def drop(self, row_range: RowRange) -> None:
        """Close any reader that stands where this range ends."""
        for reader in list(self._by_group.get((row_range.file, row_range.group), ())):
            if reader.position == row_range.stop:
                self._remove(reader).close()

    def close(self) -> None:
        for future in [future for future, (cache, _) in _openings.items() if cache is self]:
            del _openings[future]
            future.cancel()
            future.add_done_callback(_close_opened)
        for reader in list(self._by_age):
            self._remove(reader).close()

    def _count_miss(self, row_range: RowRange) -> None:
        key = self._key((row_range.file, row_range.group), row_range.start)
        if 0 < self._evicted.pop(key, 0) <= row_range.start:
            self._room += 1

    def _key(self, group: _Group, row: int) -> tuple[_Group, int]:
        return group, row if self._seeks else 0

    def _nearest(self, row_range: RowRange) -> RowGroupReader | None:
        readers = self._by_group.get((row_range.file, row_range.group), ())
        able = (reader for reader in readers if reader.can_serve(row_range))
        return max(able, key=lambda reader: reader.position, default=None)

    def _remove(self, reader: RowGroupReader) -> RowGroupReader:
        global _idle_bytes
        idle = _idle.pop(reader)
        _idle_bytes -= idle.held_bytes
        del self._by_age[reader]
        self._by_group[idle.group].remove(reader)
        if not self._by_group[idle.group]:
            del self._by_group[idle.group]
        return reader


def _keep_the_opened() -> None:
    for future in [future for future in _openings if future.done()]:
        cache, row_range = _openings.pop(future)
        if (reader := _opened(future)) is not None:
            cache.keep(row_range, reader)


def _close_opened(future: Future[RowGroupReader]) -> None:
    if (reader := _opened(future)) is not None:
        reader.close()


def _opened(future: Future[RowGroupReader]) -> RowGroupReader | None:
    """One that failed is opened again in its turn, where the error belongs."""
    return None if future.cancelled() or future.exception() else future.result()


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_ASSIGNED, "shmloader-opening")
