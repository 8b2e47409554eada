"""Answers the requests by which a client indexes its data."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from shmloader.protocol import messages, requests, steps, storing
from shmloader.protocol.recipe import File, RowRange

from ..blocks.stored import keep, recall
from ..blocks.writer import BlockWriter
from ..collate.resolve import describe, resolve
from ..formats.identify import read_footers, sample_digest
from ..listing.source import listing_of
from ..listing.walk import look_up_files
from ..monitor import stage
from ..steps.count import Counter, counter_for
from ..steps.prepare import derive, digest_rows
from ..storage.handle import Corruption
from .inspect import Examiner, bounds_of, suspicions

_T = TypeVar("_T")
_request = msgspec.msgpack.Decoder(requests.Request)


def respond(asked: bytes, items: list[bytes]) -> list[bytes]:
    def each(kind: type[_T]) -> list[_T]:
        return list(map(msgspec.msgpack.Decoder(kind).decode, items))

    results: list[Any]
    match request := _request.decode(asked):
        case requests.LookUp():
            with stage("read"):
                results = look_up_files(each(bytes), request.storage)
        case requests.ListFiles():
            with stage("read"):
                results = [listing_of(request, paths) for paths in each(list[bytes])]
        case requests.ReadFooters():
            with stage("read"):
                results = read_footers(each(File), request.storage)
        case requests.Sample():
            with stage("read"):
                results = [sample_digest(file, request.storage) for file in each(File)]
        case requests.Resolve():
            results = [
                _resolved(request, sources) for sources in each(list[requests.SourceSchemas])
            ]
        case requests.Describe():
            results = [describe(variant, request.storage) for variant in each(requests.Variant)]
        case storing.Recall():
            results = recall(request, each(storing.Named), respond)
        case storing.Keep():
            results = keep(request, each(RowRange))
        case storing.PrepareRows():
            results = derive(request, each(storing.PrepareInput))
        case steps.Convert():
            from ..steps.convert import convert

            results = convert(request, each(steps.InputRange))
        case requests.Digest():
            results = list(map(digest_rows, each(list[RowRange])))
        case requests.Count():
            counter = counter_for(request)
            results = _over(each(RowRange), counter.count, counter)
        case requests.Bounds():
            with stage("read"):
                results = [bounds_of(request, row_range) for row_range in each(RowRange)]
        case requests.Screen():
            with stage("read"):
                results = [suspicions(request.recipe, row_range) for row_range in each(RowRange)]
        case requests.Diagnose():
            examiner = Examiner(request)
            results = _over(each(RowRange), examiner.diagnose, examiner)
        case _:
            writer = BlockWriter(request.recipe)
            results = _over(each(RowRange), lambda row_range: _probe(writer, row_range), writer)
    return list(map(messages.encode, results))


def _over(
    ranges: list[RowRange], work: Callable[[RowRange], _T], reader: Counter | BlockWriter | Examiner
) -> list[_T]:
    try:
        with stage("decode"):
            return list(map(work, ranges))
    finally:
        reader.close()


def _resolved(
    request: requests.Resolve, sources: list[requests.SourceSchemas]
) -> requests.Resolution:
    found = resolve(request, sources)
    return replace(found, recipe=replace(found.recipe, filter=b"", storage=b""))


def _probe(writer: BlockWriter, row_range: RowRange) -> str:
    try:
        writer.check(row_range)
    except Corruption as error:
        return str(error)
    return ""
