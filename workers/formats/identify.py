"""Opens a file as what its content says it is, by the table in `shmloader.spec.formats`.

A format that is read in place gives a `Shard`, which the client learns of as a `Footer`. Any other
file gives a `NotData`, which says what it is, and in which format it can be converted, if any.
"""

import contextlib
import functools
import os
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec.structs import replace

from shmloader.protocol.recipe import File
from shmloader.protocol.requests import Corrupt, Footer, FooterResponse, NotData, Sample
from shmloader.protocol.steps import Likelihood
from shmloader.spec.formats import FORMATS, Format, Kind, formats_of, has_extension
from shmloader.text import redact

from ..storage.files import REMOTE_THREADS, open_file
from ..storage.handle import Corruption, Handle, LocalHandle
from .converter import Converter, Likeness, Unpacked
from .jsonshard import with_header
from .shard import FileEnds, Shard, Unsupported, digest, reading
from .sniff import describe, first_keys
from .views import MappedShard, RenamedShard

_SAMPLES = 16
_SAMPLE_BYTES = 256 << 10
_FIRST_KEYS_BYTES = 256


@functools.cache
def reader_of(format: str) -> Any:
    """What the format's line in the table names."""
    return pkgutil.resolve_name(f"shmloader.workers.{FORMATS[format].reader}")


def converter_of(format: str) -> Converter:
    converter: Converter = reader_of(format)
    return converter


def identify(handle: Handle, file: File) -> Shard | NotData:
    found = _identify(handle, file)
    return found if isinstance(found, NotData) else found[1]


def _identify(handle: Handle, file: File) -> tuple[Format, Shard] | NotData:
    formats = formats_of(Kind.IN_PLACE)
    try:
        with reading(handle):
            ends = FileEnds(handle)
            for format in [each for each in formats if each.name == handle.format] or formats:
                if (shard := reader_of(format.name)(handle, ends)) is not None:
                    return format, _as_listed(shard, file)
            head = ends.head
    except Unsupported as error:
        return NotData(f"{handle.name} {error}", True, True, is_named_columnar=True)
    return _not_in_place(handle, os.fsdecode(file.path), head)


def _as_listed(shard: Shard, file: File) -> Shard:
    """With the columns that the store, a table's log or the source's other files give it."""
    shard = with_header(shard) if file.entry else shard
    if file.read_as and file.read_as.content:
        shard.digest = digest(shard.digest, file.read_as.content.encode())
    if file.table_metadata and file.table_metadata.schema:
        shard = MappedShard(shard, file.table_metadata)
    return RenamedShard(shard, file.renames) if file.renames else shard


def _not_in_place(handle: Handle, path: str, head: bytes) -> NotData:
    name = redact(path).rpartition("/")[2]
    if not (content := Unpacked(handle, head)).is_packed:
        # For most sidecars the head settles it, without another request to remote storage.
        content = Unpacked(handle, b"", len(head))
        content.put_back(head)
    for format in formats_of(Kind.CONVERTED):
        if recognise := converter_of(format.name).recognise:
            likeness = recognise(name, content)
        else:
            likeness = Likeness() if has_extension(name, format.name) else None
        if likeness is None:
            continue
        remedy = ""
        if likeness.likelihood >= Likelihood.LISTING:
            remedy = f"to read it, give it a source of its own, or set format={format.name!r}"
        found = describe(handle.name, path, head, own_remedy=remedy)
        if format.has_json_values and not likeness.first_keys:
            likeness = likeness._replace(first_keys=first_keys(content.peek(_FIRST_KEYS_BYTES)))
        return replace(found, format=format.name, **likeness._asdict())
    return describe(handle.name, path, head)


def read_footers(files: list[File], storage: bytes) -> list[FooterResponse]:
    def response(file: File) -> FooterResponse:
        with contextlib.closing(open_file(file, storage)) as handle:
            try:
                found = _identify(handle, file)
                return found if isinstance(found, NotData) else _footer(handle, *found)
            except Corruption as error:
                return Corrupt(str(error))

    if not any(file.is_remote for file in (files[0], files[-1])):
        return list(map(response, files))
    with ThreadPoolExecutor(REMOTE_THREADS) as threads:
        return list(threads.map(response, files))


def _footer(handle: Handle, format: Format, shard: Shard) -> Footer:
    with reading(handle):
        measures = shard.measures(handle)
        if not all(0 <= number < 2**48 for number in (*shard.rows, *measures)):
            raise Corruption("its metadata has impossible sizes")
        group_sizes = tuple(
            number
            for group, size in enumerate(shard.flat_schema.group_bytes(shard.rows, measures))
            for number in (size, *shard.range_limits(group))
        )
        is_local = all(isinstance(part, LocalHandle) for part in handle.parts)
        plain = shard.plain_columns if is_local else {}
    return Footer(
        shard.flat_schema.digest,
        shard.digest,
        handle.etag,
        list(shard.rows),
        measures,
        shard.lacks_end,
        json=shard.json,
        format=format.name,
        group_sizes=group_sizes,
        plain=tuple((name, each.dtype.name, each.shape) for name, each in plain.items()),
    )


def sample_digest(request: Sample, file: File) -> bytes:
    """A hash of evenly spread ranges, which cover all of a file of up to 4 MiB."""
    starts, storage = (
        range(0, file.size, max(_SAMPLE_BYTES, file.size // _SAMPLES)),
        request.storage,
    )
    if request.end_bytes:
        starts = range(max(file.size - request.end_bytes, 0), file.size, request.end_bytes)
    with contextlib.closing(open_file(file, storage)) as handle:
        return digest(*(handle.read(at, min(_SAMPLE_BYTES, file.size - at)) for at in starts))
