"""Converts stretches of files into Arrow files in the store."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec

from shmloader.cache.folder import Folder
from shmloader.cache.keys import shard_key
from shmloader.errors import DataError, LostEntryError
from shmloader.protocol import messages, requests, storing
from shmloader.protocol.steps import Convert, Converted, Fault, InputRange, SampleGroup

from ..formats.converter import Part, Parts
from ..formats.identify import CONVERTERS
from ..formats.jsonlines import lines_before
from ..formats.jsonshard import JsonTable
from ..monitor import stage
from ..native.kernels import Bytes
from ..storage.cache import share
from ..storage.entries import Claim, Entry, content_of
from ..storage.handle import Corruption
from .shards import encode_converted, encode_shard, encode_whole

_Response = Converted | requests.Corrupt | storing.Busy
#: A part, and its shard's content and digest if it has rows.
_Encoded = tuple[Part, tuple[list[Bytes], bytes] | None]


def convert(request: Convert, input_ranges: list[InputRange]) -> list[_Response]:
    folder = Folder(request.store)
    responses: list[_Response] = [storing.Busy()] * len(input_ranges)

    def is_done(place: int) -> bool:
        name = input_ranges[place].name
        if (content := content_of(folder.entry(name))) is None:
            return False
        response = msgspec.msgpack.decode(content, type=Converted)
        if response.fault and not request.masks:
            raise _refusal(request, input_ranges[place], response.fault)
        if not all(
            _has(folder, shard_key(name, n), each) for n, each in enumerate(response.shards)
        ):
            return False
        responses[place] = response
        return True

    def make(claims: dict[int, Claim]) -> None:
        for place, claim in claims.items():
            try:
                with stage("decode"):
                    responses[place] = _converted(request, input_ranges[place], folder)
                claim.write(messages.encode(responses[place]))
            except Corruption as error:
                if not request.masks:
                    raise DataError(f'{error}. on_error="mask" leaves the file out.') from None
                responses[place] = requests.Corrupt(str(error))

    share(
        folder,
        [input_range.name for input_range in input_ranges],
        is_done,
        make,
        waits=request.waits,
    )
    return responses


def _converted(request: Convert, input_range: InputRange, folder: Folder) -> Converted:
    shards, lines, faults, first = list[tuple[int, bytes]](), 0, 0, None
    samples = tuple[SampleGroup, ...]()
    parts: Any = CONVERTERS[request.format].parts(input_range, request)
    with contextlib.closing(parts):
        for part, encoded in _in_order(parts, request.threads):
            if part.faults and not request.masks:
                raise _refusal(request, input_range, part.faults[0])
            first = first or next(iter(part.faults), None)
            lines, faults = lines + part.lines, faults + len(part.faults)
            samples = samples or part.samples
            if encoded is not None:
                name = shard_key(input_range.name, len(shards))
                shards.append(shard := (sum(map(len, encoded[0])), encoded[1]))
                if not _has(folder, name, shard) and (
                    own := Claim.take(folder, name, insists=True)
                ):
                    with own:
                        own.write(*encoded)
    return Converted(shards, lines, faults, first, samples)


def _has(folder: Folder, name: bytes, shard: tuple[int, bytes]) -> bool:
    """An attempt during which the file changed may have left other rows under this name."""
    with contextlib.suppress(LostEntryError), Entry(folder.entry(name)) as entry:
        return (entry.size, entry.note) == shard
    return False


def _in_order(parts: Parts, threads: int) -> Iterator[_Encoded]:
    """While this thread reads and writes, up to `threads` others parse."""
    if threads < 2:
        yield from map(_encoded, parts)
        return
    pending = deque[Future[_Encoded]]()
    with ThreadPoolExecutor(threads) as pool:
        for part in parts:
            pending.append(pool.submit(_encoded, part))
            # A part that is ready may be a fault, after which nothing more should be read.
            while len(pending) > (0 if isinstance(part, Part) else threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _encoded(work: Part | Callable[[], Part]) -> _Encoded:
    part = work if isinstance(work, Part) else work()
    table, part.table = part.table, None
    if table is None or not table.num_rows:
        return part, None
    if isinstance(table, JsonTable):
        return part, (encode_converted(table, part.digest), part.digest)
    return part, (encode_whole(table), part.digest) if part.digest else encode_shard(table)


def _refusal(request: Convert, input_range: InputRange, fault: Fault) -> DataError:
    message = fault.message(input_range.file, lines_before(input_range, request.storage))
    return DataError(f'{message}. Mend it, or pass over such rows with on_error="mask".')
