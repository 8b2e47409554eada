"""Runs `prepare` on ranges of rows, and keeps each result in the store as an Arrow file.

Beside a result lies a small entry with its digest, which outlasts the result under eviction. So a
function that gives other rows the next time is found out, even by a process that never saw the
first result.

Without a `key`, a result's key also covers the files and variables that were read for it. The
input's own entry then lists which those were, so that a later process can look at them.
"""

import contextlib
from typing import Any

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from shmloader.cache.keys import digest_key, key_of, rows_key
from shmloader.errors import LostEntryError
from shmloader.jsontype import JSON
from shmloader.protocol import messages, requests
from shmloader.protocol.recipe import FieldPath, Recipe, RowRange
from shmloader.protocol.storing import Busy, InputLost, Prepared, PrepareInput, PrepareRows

from ..collate.resolve import schema_files
from ..monitor import stage
from ..reading.cache import open_shard
from ..reading.ranges import RangeReader, check_by_is_kept
from ..schema.arrays import conform
from ..schema.jsontypes import AS_JSON
from ..storage.cache import Cache, Made, other_rows
from ..storage.entries import Entry
from ..storage.handle import Corruption
from .inputs import Input, Values, recorded
from .shards import encode_prepared, encode_shard
from .usercode import PrepareCall

_Response = Prepared | InputLost | requests.Corrupt | Busy
#: A setting may choose other files. The lists for this many such settings are kept.
_MOST_LISTS = 4

#: The last one, with its function loaded and its reader where it stopped.
_last: list["_Preparer"] = []


def prepare(request: PrepareRows, inputs: list[PrepareInput]) -> list[_Response]:
    if not _last or _last[0].request != replace(request, waits=False):
        let_go()
        _last.append(_Preparer(request))
    return _last[0].prepare(inputs, waits=request.waits)


def let_go() -> None:
    while _last:
        _last.pop().close()


def _described(entry: Entry) -> Prepared:
    return Prepared(entry.size, entry.note)


def _input_lists(content: bytes | None) -> list[list[Input]]:
    return msgspec.msgpack.decode(content, type=list[list[Input]]) if content else []


class _Preparer:
    def __init__(self, request: PrepareRows) -> None:
        self.request = replace(request, waits=False)
        self._cache = Cache(request.store)
        self._call: PrepareCall | None = None
        self._reader: tuple[list[FieldPath], RangeReader] | None = None

    def prepare(self, inputs: list[PrepareInput], *, waits: bool) -> list[_Response]:
        values = Values(self.request.code)

        def read(index: int, entry: Entry) -> _Response | None:
            if not self._is_traced(inputs[index]):
                return _described(entry)
            for names in _input_lists(entry.content()):
                version = key_of([(name, values[name]) for name in names])
                if found := self._cache.get(rows_key(inputs[index].key, version), _described):
                    return Prepared(found.size, found.digest, version)
            return None

        responses = self._cache.get_or_make_all(
            [input.key for input in inputs],
            lambda indexes: [self._make(inputs[index]) for index in indexes],
            read,
            waits=waits,
        )
        if None in responses:
            self._loaded()  # While another process prepares those, since more are sure to come.
        return [Busy() if response is None else response for response in responses]

    def close(self) -> None:
        if self._reader is not None:
            self._reader[1].close()
        self._reader = None

    def _is_traced(self, input: PrepareInput) -> bool:
        """An input that is run again has the key of its rows already."""
        return self.request.is_traced and not input.digest

    def _make(self, input: PrepareInput) -> Made:
        try:
            with stage("decode"):
                table, types = self._table(input.ranges)
        except Corruption as error:
            return Made(None, value=requests.Corrupt(str(error)))
        except LostEntryError as error:
            return Made(None, value=InputLost(str(error)))
        with stage("transform"):
            table = self._run(input, table)
            content, digest = encode_prepared(table, types)
        read = recorded() if self._is_traced(input) else {}
        version = key_of(list(read.items())) if read else b""
        cache, key = self._cache, rows_key(input.key, version)
        before = cache.get(digest_key(key))
        if {before, input.digest} - {None, b"", digest}:
            raise other_rows(input.place)
        if before is None:
            cache.put(digest_key(key), Made(digest))
        prepared = Prepared(sum(map(len, content)), digest, version)
        if not read:
            return Made(content, digest, prepared)
        cache.put(key, Made(content, digest))
        others = [names for names in _input_lists(cache.get(input.key)) if names != list(read)]
        return Made(messages.encode([list(read), *others][:_MOST_LISTS]), value=prepared)

    def _loaded(self) -> PrepareCall:
        request = self.request
        self._call = self._call or PrepareCall(request.code, "prepare", is_traced=request.is_traced)
        return self._call

    def _run(self, input: PrepareInput, table: Any) -> Any:
        first, call = input.ranges[0], self._loaded()
        # By the file's content, so that moving the data does not change what is drawn.
        seed = key_of(first.digest, first.first_row + first.start)
        if (rule := first.file.subset) is not None:
            seed = key_of(seed, rule.start, rule.stop)  # Each part of a split draws other numbers.
        if len(table):
            table = call(table, seed, input.place, keeps_objects=first.file.is_json)
        check_by_is_kept(rule, table, input.place)
        return table

    def _table(self, ranges: list[RowRange]) -> tuple[Any, dict[str, Any]]:
        """The rows in one chunk, in the types that the file declares, whichever reader ran.

        Also gives those types, since a column of JSON does not come in its own if that changes it.
        """
        file, storage = ranges[0].file, self.request.storage
        schema_group = requests.SchemaGroup(file, ranges[0].digest, ranges[0].etag, None, [])
        member = schema_files(schema_group, storage)
        own = {".".join(path): path for path in member.types} | {
            n: (n,) for n in member.flat_schema.names
        }
        names = self.request.columns or list(
            dict.fromkeys([*member.flat_schema.names, *dict(file.partition)])
        )
        paths = [own.get(name, (name,)) for name in names]
        declared = {name: member.types.get(path) for name, path in zip(names, paths, strict=True)}
        kinds = [JSON if path in member.changed else member.types.get(path) for path in paths]
        paths = [(*path, AS_JSON) if path in member.changed else path for path in paths]
        if self._reader is None or self._reader[0] != paths:
            self.close()
            self._reader = (
                paths,
                RangeReader(Recipe((), storage=storage, seeks=self.request.seeks), paths),
            )
        parts: list[list[Any]] = [[] for _ in paths]
        for row_range in ranges:
            for chunk in self._reader[1].chunks(row_range):
                for part, path, kind in zip(parts, paths, kinds, strict=True):
                    column = chunk.columns[path]
                    part.append(column if kind is None else conform(column, kind))
        if not parts[0]:
            return pa.table({}), {}  # All were deleted or filtered out.
        return pa.table(list(map(pa.chunked_array, parts)), names).combine_chunks(), declared


def digest_rows(ranges: list[RowRange]) -> bytes:
    """Hash the rows that a split keeps of one prepared entry, as a result of `prepare` is hashed.

    Empty if it keeps none.
    """
    handle, shard = open_shard(ranges[0].file, ranges[0].digest, ranges[0].etag, b"")
    handle.close()
    names = list(shard.flat_schema.names)
    with contextlib.closing(RangeReader(Recipe(()), [(name,) for name in names])) as reader:
        # A chunk is valid only until the next one, so it is copied.
        tables = [
            pa.table([pa.concat_arrays([chunk.columns[name,]]) for name in names], names)
            for row_range in ranges
            for chunk in reader.chunks(row_range)
        ]
    return encode_shard(pa.concat_tables(tables))[1] if tables else b""
