"""Responds to the requests by which a client builds its dataset.

A new kind of request is a `Message` in `protocol/requests.py`, and a line in `HANDLERS`.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from shmloader.protocol import messages, requests, steps, storing
from shmloader.protocol.recipe import File, RowRange

from ..blocks.series import KeyReader
from ..blocks.stored import keep
from ..blocks.writer import BlockWriter
from ..collate.resolve import describe, resolve
from ..formats.identify import read_footers, sample_digest
from ..listing.source import listing_of
from ..listing.walk import look_up_files
from ..monitor import stage
from ..steps.count import counter_for
from ..steps.prepare import digest_rows, prepare
from ..storage.cache import Cache, Made
from ..storage.entries import Entry
from ..storage.handle import Corruption
from .inspect import Examiner, bounds_of, suspicions

#: Each entry that is being made takes a descriptor.
_ENTRIES_AT_ONCE = 64

#: Takes a request and its items, and gives a response for each item.
_Function = Callable[[Any, list[Any]], list[Any]]


class Handler(NamedTuple):
    """`stage` is what its time counts as in a client's statistics, unless it says so itself."""

    item_type: Any
    function: _Function
    stage: str | None = None


def respond(encoded: bytes, items: list[bytes]) -> list[bytes]:
    request = _decode_request(encoded)
    handler = HANDLERS[type(request)]
    decoded = list(map(msgspec.msgpack.Decoder(handler.item_type).decode, items))
    with stage(handler.stage) if handler.stage else contextlib.nullcontext():
        responses = handler.function(request, decoded)
    return list(map(messages.encode, responses))


def _each(function: Callable[[Any, Any], Any]) -> _Function:
    return lambda request, items: [function(request, item) for item in items]


def _resolve(request: requests.Resolve, sources: list[requests.SourceSchemas]) -> Any:
    found = resolve(request, sources)
    return replace(found, recipe=replace(found.recipe, filter=b"", storage=b""))


def _convert(request: steps.Convert, inputs: list[steps.InputRange]) -> list[Any]:
    # Only the workers that convert pay for importing the parsers.
    from ..steps.convert import convert

    return convert(request, inputs)


def _count(request: requests.Count, ranges: list[RowRange]) -> list[Any]:
    with contextlib.closing(counter_for(request)) as counter:
        return list(map(counter.count, ranges))


def _read_keys(request: requests.ReadKeys, ranges: list[RowRange]) -> list[Any]:
    with contextlib.closing(KeyReader(request.recipe, request.by, request.time)) as reader:
        return [reader.describe(row_range, request.step) for row_range in ranges]


def _diagnose(request: requests.Diagnose, ranges: list[RowRange]) -> list[Any]:
    with contextlib.closing(Examiner(request)) as examiner:
        return list(map(examiner.diagnose, ranges))


def _probe(request: requests.Probe, ranges: list[RowRange]) -> list[Any]:
    def problem(row_range: RowRange) -> str:
        try:
            writer.check(row_range)
        except Corruption as error:
            return str(error)
        return ""

    with contextlib.closing(BlockWriter(request.recipe)) as writer:
        return list(map(problem, ranges))


def _cached(request: storing.Cached, items: list[storing.Named]) -> list[Any]:
    """Respond from the cache, which first makes the responses that it lacks."""

    def make(indexes: list[int]) -> list[Made]:
        responses = respond(request.request, [items[index].item for index in indexes])
        return [Made(response, value=response) for response in responses]

    responses = Cache(request.store).get_or_make_all(
        [item.name for item in items],
        make,
        lambda _, entry: entry.content(),
        at_once=_ENTRIES_AT_ONCE,
        waits=request.waits,
    )
    return [storing.Busy() if each is None else storing.CachedResponse(each) for each in responses]


def _share_note(request: steps.ShareNotes, note: steps.Note) -> bytes | None:
    cache, content = Cache(request.store), note.content
    if content is None:
        return cache.get(note.key)
    return cache.get_or_make(note.key, lambda: Made(content, value=content), Entry.content)


HANDLERS: dict[type, Handler] = {
    requests.LookUp: Handler(bytes, lambda r, urls: look_up_files(urls, r.storage), "read"),
    requests.ListFiles: Handler(list[bytes], _each(listing_of), "read"),
    requests.ReadFooters: Handler(File, lambda r, files: read_footers(files, r.storage), "read"),
    requests.Sample: Handler(File, _each(sample_digest), "read"),
    requests.Describe: Handler(
        requests.SchemaGroup, _each(lambda r, one: describe(one, r.storage))
    ),
    requests.Resolve: Handler(list[requests.SourceSchemas], _each(_resolve)),
    steps.Convert: Handler(steps.InputRange, _convert),
    storing.PrepareRows: Handler(storing.PrepareInput, prepare),
    requests.Count: Handler(RowRange, _count, "decode"),
    requests.ReadKeys: Handler(RowRange, _read_keys, "decode"),
    requests.Probe: Handler(RowRange, _probe, "decode"),
    requests.Digest: Handler(list[RowRange], _each(lambda _, ranges: digest_rows(ranges))),
    storing.Cached: Handler(storing.Named, _cached),
    steps.ShareNotes: Handler(steps.Note, _each(_share_note)),
    storing.Keep: Handler(RowRange, keep),
    requests.Bounds: Handler(RowRange, _each(bounds_of), "read"),
    requests.Screen: Handler(RowRange, _each(lambda r, one: suspicions(r.recipe, one)), "read"),
    requests.Diagnose: Handler(RowRange, _diagnose, "decode"),
}
_decode_request = msgspec.msgpack.Decoder(requests.Request).decode
