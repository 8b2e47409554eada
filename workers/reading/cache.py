"""The reader cache: parsed metadata and open row groups, kept for the next range."""

import functools
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from shmloader.protocol.recipe import FieldPath, File, RowRange
from shmloader.protocol.requests import NotData
from shmloader.system.limits import allowed_descriptors

from ..formats.identify import identify
from ..formats.shard import Bookmark, Columns, Shard, after, length, reading, sliced
from ..monitor import stage
from ..native.kernels import Bytes
from ..schema.arrays import validate
from ..schema.dense import Targets
from ..storage.files import open_file
from ..storage.handle import Corruption, Handle

# MERGED:
# Open row groups, and those that wait for their next range.
#
# A row group can only be read from its start, so a reader that is closed too soon makes every later
# range read all those before it again.


_CHUNK_ROWS = 1 << 16

#: For all the clients of a worker together.
_PARKED_BYTES = 256 << 20
_MOST_PARKED = 1024
_FIRST_ROOM = 16
_CURSOR_BYTES = 16 << 10
_CLOSED_REMEMBERED = 4096

_Group = tuple[File, int]


class RowGroupReader:
    """An open row group, at row `position`."""

    def __init__(
        self,
        handle: Handle,
        shard: Shard,
        group: int,
        paths: Sequence[FieldPath],
        targets: Targets | None = None,
    ) -> None:
        self.handle = handle
        self.shard = shard
        self.position = 0
        self._group = group
        self._streams = shard.streams_towards(handle, group, paths, targets or {})
        self._pending: list[Columns] = [{} for _ in self._streams.each]
        placer = self._streams.placer
        #: The columns that `place` writes, and `read` leaves out.
        self.placed = {target.name for target in placer.targets} if placer else set()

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
        others = self.shard.streams(self.handle, self._group, [(n,) for n in sorted(self.placed)])
        each = self._streams.each + [after(self.position, stream) for stream in others.each]
        self._streams, self.placed = self._streams._replace(each=each, placer=None), set()
        self._pending += [{} for _ in others.each]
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
        for column in columns.values() if self.shard.needs_validation else ():
            validate(column)

    def held_bytes(self) -> int:
        """About how much private memory closing it would free."""
        size = _CURSOR_BYTES + self._streams.held_bytes + self.handle.held_bytes
        for pending in () if self._streams.is_mapped else self._pending:
            size += sum(array.get_total_buffer_size() for array in pending.values())
        return int(size)

    def close(self) -> None:
        self._streams, self._pending = self._streams._replace(each=[], placer=None), []
        self.handle.close()


class _Place(NamedTuple):
    parking: "Parking"
    group: _Group
    held_bytes: int


_parked: dict[RowGroupReader, _Place] = {}
_parked_bytes = 0
_draws = random.Random(0)


class Parking:
    """One reader's waiting cursors. For the worker's main thread only.

    Many wait in vain, since another worker gets the next range. So there is room for few at first,
    and for one more each time that a cursor is missed which was closed for lack of room.
    """

    def __init__(self) -> None:
        self._room = _FIRST_ROOM
        self._by_age: dict[RowGroupReader, None] = {}
        self._by_group: dict[_Group, list[RowGroupReader]] = {}
        self._closed: dict[_Group, int] = {}

    def take(self, row_range: RowRange) -> RowGroupReader | None:
        """The cursor that is nearest before the range, which the caller then owns."""
        group = (row_range.file, row_range.group)
        behind = [c for c in self._by_group.get(group, ()) if c.position <= row_range.start]
        if behind:
            return self._remove(max(behind, key=lambda cursor: cursor.position))
        if 0 < self._closed.pop(group, 0) <= row_range.start:
            self._room += 1
        return None

    def park(self, row_range: RowRange, cursor: RowGroupReader) -> None:
        global _parked_bytes
        place = _parked[cursor] = _Place(
            self, (row_range.file, row_range.group), cursor.held_bytes()
        )
        _parked_bytes += place.held_bytes
        self._by_age[cursor] = None
        self._by_group.setdefault(place.group, []).append(cursor)
        if len(self._by_age) > self._room:
            self._evict(next(iter(self._by_age)))
        most = min(_MOST_PARKED, allowed_descriptors() // 4)
        # Lanes take turns, so the oldest cursor is the next one needed. Closing any other by
        # chance leaves most of them their place.
        while len(_parked) > 1 and (_parked_bytes > _PARKED_BYTES or len(_parked) > most):
            other = _draws.choice(list(_parked)[:-1])
            _parked[other].parking._remove(other).close()

    def close(self) -> None:
        for cursor in list(self._by_age):
            self._remove(cursor).close()

    def _evict(self, cursor: RowGroupReader) -> None:
        self._closed[_parked[cursor].group] = cursor.position
        if len(self._closed) > _CLOSED_REMEMBERED:
            del self._closed[next(iter(self._closed))]
        self._remove(cursor).close()

    def _remove(self, cursor: RowGroupReader) -> RowGroupReader:
        global _parked_bytes
        place = _parked.pop(cursor)
        _parked_bytes -= place.held_bytes
        del self._by_age[cursor]
        self._by_group[place.group].remove(cursor)
        if not self._by_group[place.group]:
            del self._by_group[place.group]
        return cursor


# MERGED:
# Remote row groups that are being opened in the background, while the worker decodes others.
#
# Opening one starts the requests for its bytes, but may first have to wait for its file's footer.


#: For all the clients of a worker together, since a cursor's bytes count only once it is parked.
_MOST_OPENING = 16


class _Opening(NamedTuple):
    parking: Parking
    row_range: RowRange


_openings: dict[Future[RowGroupReader], _Opening] = {}


def begin(
    parking: Parking, ranges: Sequence[RowRange], open: Callable[[RowRange], RowGroupReader]
) -> None:
    """These three functions are for the worker's main thread only."""
    _park_the_open()
    for row_range in ranges[: _MOST_OPENING - len(_openings)]:
        _openings[_threads().submit(open, row_range)] = _Opening(parking, row_range)


def settle(parking: Parking, row_range: RowRange) -> None:
    """If the range's row group is being opened, wait until its cursor is parked."""
    for future, each in _openings.items():
        is_it = (each.parking, each.row_range.group, each.row_range.file) == (
            parking,
            row_range.group,
            row_range.file,
        )
        # One that has not started may be behind those of a client that has gone.
        if is_it and not future.cancel():
            with stage("read"):
                wait([future])
    _park_the_open()


def abandon(parking: Parking) -> None:
    for future in [future for future, each in _openings.items() if each.parking is parking]:
        del _openings[future]
        future.cancel()
        future.add_done_callback(_close)


def _close(future: Future[RowGroupReader]) -> None:
    if (cursor := _cursor_of(future)) is not None:
        cursor.close()


def _park_the_open() -> None:
    for future in [future for future in _openings if future.done()]:
        parking, row_range = _openings.pop(future)
        if (cursor := _cursor_of(future)) is not None:
            parking.park(row_range, cursor)


def _cursor_of(future: Future[RowGroupReader]) -> RowGroupReader | None:
    """One that failed is opened again in its turn, where the error belongs."""
    return None if future.cancelled() or future.exception() else future.result()


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_OPENING, "shmloader-opening")


# MERGED:
# Opens files that have been indexed, and keeps their metadata for their next row group.
#
# A shuffle comes back to each file for every row group, and the parsed metadata of a few wide files
# fills any cache. So a shard that must go leaves a bookmark, which takes a few bytes a row group.


_SHARDS_BYTES = 32 << 20
_BOOKMARKS_BYTES = 32 << 20

_Key = tuple[bytes, File, str]

_shards: OrderedDict[_Key, Shard] = OrderedDict()
_bookmarks: OrderedDict[_Key, Bookmark] = OrderedDict()
_shards_bytes = _bookmarks_bytes = 0


def open_shard(
    file: File, digest: bytes, etag: str, storage: bytes, group: int | None = None
) -> tuple[Handle, Shard]:
    """Open a file that must still be as it was indexed. The caller closes the handle.

    If a `group` is given, the shard may serve no other.
    """
    handle = open_file(file, storage)
    try:
        if handle.etag != etag:
            raise handle.changed()
        key = (storage, file, handle.identity)
        shard = _shards.get(key) or _parse(handle, file, _bookmarks.get(key), group)
        # An entry's handle has checked its rows. If it was made again, other bytes may differ, such
        # as those under a null.
        if shard is None or (shard.digest != digest and not file.entry):
            raise handle.changed()
    except BaseException:
        handle.close()
        raise
    return handle, shard


def remember(file: File, storage: bytes, handle: Handle, shard: Shard) -> None:
    """Keep a file's metadata for its next row group. For the worker's main thread only."""
    global _shards_bytes, _bookmarks_bytes
    key = (storage, file, handle.identity)
    if key in _bookmarks:
        _bookmarks.move_to_end(key)
    if not shard.is_whole:
        return
    if key not in _shards:
        _shards[key] = shard
        _shards_bytes += shard.cost_bytes
    _shards.move_to_end(key)
    while _shards_bytes > _SHARDS_BYTES and len(_shards) > 1:
        key, oldest = _shards.popitem(last=False)
        _shards_bytes -= oldest.cost_bytes
        if key not in _bookmarks and len(oldest.rows) > 1 and (bookmark := oldest.bookmark()):
            _bookmarks[key] = bookmark
            _bookmarks_bytes += bookmark.cost_bytes
    while _bookmarks_bytes > _BOOKMARKS_BYTES:
        _bookmarks_bytes -= _bookmarks.popitem(last=False)[1].cost_bytes


def _parse(
    handle: Handle, file: File, bookmark: Bookmark | None, group: int | None
) -> Shard | None:
    """None if what was once a sound data file is no longer one."""
    try:
        if bookmark is not None and group is not None:
            with reading(handle):
                return bookmark.open(handle, group)
        found = identify(handle, file)
    except Corruption:
        return None
    return None if isinstance(found, NotData) else found
