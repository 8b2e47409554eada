"""Converts input ranges into shards, which are Arrow files in the store."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from shmloader.cache.folder import address_of
from shmloader.cache.keys import key_of, shard_key
from shmloader.errors import DataError
from shmloader.protocol import messages, requests, storing
from shmloader.protocol.recipe import File
from shmloader.protocol.steps import (
    Convert,
    Converted,
    ConvertedShard,
    Fault,
    InputRange,
    SampleGroup,
)

from ..formats.converter import Part, Parts
from ..formats.identify import converter_of, read_footers
from ..formats.jsonshard import JsonTable
from ..formats.text import lines_before
from ..monitor import stage
from ..native.kernels import Bytes
from ..storage.cache import Cache, Made
from ..storage.entries import Entry
from ..storage.handle import Corruption
from .inputs import Input, Values, recorded
from .shards import encode_converted, encode_shard, encode_whole

#: A part, and its shard's content and digest if it has rows.
_Encoded = tuple[Part, tuple[list[Bytes], bytes] | None]
_MOST_VERSIONS = 4


class _Version(NamedTuple):
    """An entry is a list of these. `digest` hashes the `inputs` that a traced reader read."""

    converted: Converted
    inputs: list[Input]
    digest: bytes


def _versions(content: bytes | None) -> list[_Version]:
    return msgspec.msgpack.decode(content, type=list[_Version]) if content else []


def _is_current(version: _Version, request: Convert) -> bool:
    if request.code is None:
        return True
    values = Values(request.code)
    return key_of([values[name] for name in version.inputs]) == version.digest


def convert(
    request: Convert, inputs: list[InputRange]
) -> list[Converted | requests.Corrupt | storing.Busy]:
    shards = Cache(request.store, is_local=request.is_scratch)

    def read(index: int, entry: Entry) -> Converted | requests.Corrupt | None:
        current = (v for v in _versions(entry.content()) if _is_current(v, request))
        if (version := next(current, None)) is None:
            return None
        input, converted = inputs[index], version.converted
        if converted.fault and not request.masks:
            raise _refusal(request, input, converted.fault)
        if request.is_scratch and not request.needs_shards:
            return converted
        is_whole = all(
            _has(shards, shard_key(input.shards_key, shard.number), shard.size, shard.digest)
            for shard in converted.shards
        )
        return converted if is_whole else None

    def make(input: InputRange) -> Made:
        try:
            with stage("decode"):
                converted = _converted(request, input, shards)
        except Corruption as error:
            if not request.masks:
                raise DataError(
                    f'{error}. on_error="mask" leaves the file out.', code="corrupt_file"
                ) from None
            return Made(None, value=requests.Corrupt(str(error)))
        read = recorded() if request.is_traced else {}
        versions = [_Version(converted, list(read), key_of(list(read.values())))]
        if request.is_traced:
            earlier = _versions(Cache(request.store).get(input.key))
            versions += [each for each in earlier if not _is_current(each, request)]
        return Made(messages.encode(versions[:_MOST_VERSIONS]), value=converted)

    responses = Cache(request.store).get_or_make_all(
        [input.key for input in inputs],
        lambda indexes: [make(inputs[index]) for index in indexes],
        read,
        waits=request.waits,
    )
    return [storing.Busy() if response is None else response for response in responses]


def _converted(request: Convert, input: InputRange, cache: Cache) -> Converted:
    shards, lines, faults, first_fault = list[ConvertedShard](), 0, 0, None
    samples, numbers = tuple[SampleGroup, ...](), itertools.count()
    parts: Any = converter_of(request.format).parts(input, request)
    with contextlib.closing(parts):
        for part, encoded in _in_order(parts, request.threads):
            if part.starts_over:
                shards, lines, faults, first_fault = [], 0, 0, None
            if part.faults and not request.masks:
                raise _refusal(request, input, part.faults[0])
            first_fault = first_fault or next(iter(part.faults), None)
            lines, faults = lines + part.lines, faults + len(part.faults)
            samples = samples or part.samples
            if encoded is not None:
                size, digest = sum(map(len, encoded[0])), encoded[1]
                # The versions of a reader's rows must not replace each other's shards.
                number = int.from_bytes(digest[:6]) if request.is_traced else next(numbers)
                key = shard_key(input.shards_key, number)
                if not _has(cache, key, size, digest):
                    cache.put(key, Made(*encoded))
                shard = File(
                    input.file.path, size, digest.hex(), (), address_of(request.store, key)
                )
                footer = _encoded_footer(shard)
                shards.append(ConvertedShard(size, digest, footer, number, part.has_gaps))
    return Converted(shards, lines, faults, first_fault, samples)


def _has(cache: Cache, key: bytes, size: int, digest: bytes) -> bool:
    """An attempt during which the file changed may have left other rows under this key."""
    return bool(cache.get(key, lambda entry: (entry.size, entry.note) == (size, digest)))


def _encoded_footer(shard: File) -> bytes:
    (footer,) = read_footers([shard], b"")
    if not isinstance(footer, requests.Footer):
        raise DataError(f"The rows that were converted cannot be read: {footer.message}")
    return messages.encode(footer)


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
        part.has_gaps = table.whole is None or _has_nulls(table.whole)
        return part, (encode_converted(table, part.digest), part.digest)
    return part, (encode_whole(table), part.digest) if part.digest else encode_shard(table)


def _has_nulls(table: Any) -> bool:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return any(column.null_count for column in table.columns)


def _refusal(request: Convert, input: InputRange, fault: Fault) -> DataError:
    message = fault.message(input.file, lines_before(input, request.storage))
    return DataError(
        f'{message}. Mend it, or pass over such rows with on_error="mask".', code="corrupt_file"
    )
