"""Runs `prepare` on ranges of rows, and keeps each result in the store as an Arrow file."""

import contextlib
from typing import Any

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from shmloader.cache.folder import Folder
from shmloader.cache.keys import digest_key, key_of, rows_key
from shmloader.errors import LostEntryError
from shmloader.jsontype import JSON
from shmloader.protocol import messages, requests, storing
from shmloader.protocol.recipe import FieldPath, Recipe, RowRange

from ..monitor import stage
from ..reading.cache import open_shard
from ..reading.ranges import RangeReader, check_by_is_kept
from ..schema.arrays import conform
from ..schema.catalog import SchemaFiles
from ..schema.jsontypes import AS_JSON
from ..storage.cache import other_rows, share
from ..storage.entries import Claim, Entry, content_of
from ..storage.handle import Corruption
from . import inputs
from .inputs import Input, Values
from .shards import encode_prepared, encode_shard
from .usercode import PrepareCall

# MERGED:
# Runs `prepare` on portions of files, and keeps each result in the store as an Arrow file.
#
# Beside a result lies a small *witness*, which outlasts it under eviction. So a function that gives
# other rows the next time is found out even by a process that never saw the first result.
#
# Without a key, a result is named by the files and variables that were read for it too. The
# portion's own entry lists which those were, so that a later process can look at them.


_Response = storing.Prepared | requests.Corrupt | storing.Busy
#: A setting may choose other files. The lists for this many such settings are kept.
_MOST_LISTS = 4


#: The last one, with its function loaded and its readers where they stopped.
_last: list["_Deriver"] = []


def derive(request: storing.PrepareRows, portions: list[storing.PrepareInput]) -> list[_Response]:
    if not _last or _last[0].request != replace(request, waits=False):
        let_go()
        _last.append(_Deriver(request))
    return _last[0].derive(portions, waits=request.waits)


def let_go() -> None:
    while _last:
        _last.pop().close()


class _Deriver:
    def __init__(self, request: storing.PrepareRows) -> None:
        self.request = replace(request, waits=False)
        self._folder = Folder(request.store)
        self._call: PrepareCall | None = None
        self._reader: tuple[list[FieldPath], RangeReader] | None = None

    def derive(self, portions: list[storing.PrepareInput], *, waits: bool) -> list[_Response]:
        responses: list[_Response] = [storing.Busy()] * len(portions)

        values = Values(self.request.code)

        def is_done(place: int) -> bool:
            portion, versions = portions[place], [b""]
            if self._names_by_inputs(portion):
                lists = self._input_lists(portion)
                versions = [key_of([(key, values[key]) for key in keys]) for keys in lists]
            for version in versions:
                path = self._folder.entry(rows_key(portion.name, version))
                with contextlib.suppress(LostEntryError), Entry(path) as entry:
                    responses[place] = storing.Prepared(entry.size, entry.note, version)
                    return True
            return False

        def make(claims: dict[int, Claim]) -> None:
            for place, claim in claims.items():
                try:
                    responses[place] = self._make(portions[place], claim)
                except Corruption as error:
                    responses[place] = requests.Corrupt(str(error))

        share(self._folder, [portion.name for portion in portions], is_done, make, waits=waits)
        return responses

    def close(self) -> None:
        if self._reader is not None:
            self._reader[1].close()
        self._reader = None

    def _make(self, portion: storing.PrepareInput, claim: Claim) -> storing.Prepared:
        first, place = portion.ranges[0], portion.place
        with stage("decode"):
            table, kinds = self._table(portion.ranges)
        with stage("transform"):
            self._call = self._call or PrepareCall(
                self.request.code, is_traced=self.request.is_traced
            )
            # By the file's content, so that moving the data does not change what is drawn.
            key = key_of(first.digest, first.first_row + first.start)
            if (rule := first.file.subset) is not None:
                key = key_of(key, rule.start, rule.stop)  # Parts draw other numbers.
            if len(table):
                table = self._call(table, key, place, keeps_objects=first.file.is_json)
            check_by_is_kept(rule, table, place)
            content, digest = encode_prepared(table, kinds)
        read = inputs.recorded() if self._names_by_inputs(portion) else {}
        version = key_of(list(read.items())) if read else b""
        name = rows_key(portion.name, version)
        before = content_of(self._folder.entry(digest_key(name)))
        if {before, portion.digest} - {None, b"", digest}:
            raise other_rows(place)
        if before is None:
            self._write(digest_key(name), digest)
        if read:
            self._write(name, content, digest)
            others = [keys for keys in self._input_lists(portion) if keys != list(read)]
            claim.write(messages.encode([list(read), *others][:_MOST_LISTS]))
        else:
            claim.write(content, digest)
        return storing.Prepared(sum(map(len, content)), digest, version)

    def _names_by_inputs(self, portion: storing.PrepareInput) -> bool:
        return self.request.is_traced and not portion.digest

    def _input_lists(self, portion: storing.PrepareInput) -> list[list[Input]]:
        stored = content_of(self._folder.entry(portion.name))
        return msgspec.msgpack.decode(stored, type=list[list[Input]]) if stored else []

    def _write(self, name: bytes, content: Any, note: bytes = b"") -> None:
        if claim := Claim.take(self._folder, name, insists=True):
            with claim:
                claim.write(content, note)

    def _table(self, ranges: list[RowRange]) -> tuple[Any, dict[str, Any]]:
        """The rows in one chunk, in the types that the file declares, whichever reader ran.

        Also gives those types, since a column of JSON does not come in its own if that changes it.
        """
        file, storage = ranges[0].file, self.request.storage
        variant = requests.Variant(file, ranges[0].digest, ranges[0].etag, None, [])
        member = SchemaFiles(0, variant, [], Recipe((), storage=storage))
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
            self._reader = paths, RangeReader(Recipe((), storage=storage), paths)
        parts: list[list[Any]] = [[] for _ in paths]
        for row_range in ranges:
            for chunk in self._reader[1].chunks(row_range):
                for part, path, kind in zip(parts, paths, kinds, strict=True):
                    column = chunk.columns[path]
                    part.append(column if kind is None else conform(column, kind))
        if not parts[0]:
            return pa.table({}), {}  # All were deleted or filtered out.
        return pa.table(list(map(pa.chunked_array, parts)), names).combine_chunks(), declared


# MERGED:
# Hashes the prepared rows that a split keeps, as `prepare`'s own results are hashed.


def digest_rows(ranges: list[RowRange]) -> bytes:
    """`ranges` lie in one entry of the store. Empty if they have no rows."""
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
