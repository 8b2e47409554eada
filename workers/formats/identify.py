"""Opens a file as what its content says it is, and reads its footer."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from shmloader.protocol import requests
from shmloader.protocol.recipe import File
from shmloader.protocol.requests import NotData
from shmloader.protocol.steps import Likelihood
from shmloader.text import is_url, redact

from ..storage.files import open_file
from ..storage.handle import Corruption, Handle
from .arrow import ArrowShard, FeatherV1Shard, open_arrow, open_feather
from .converter import Converter, Unpacked
from .jsonlines import JSON_LINES
from .jsonshard import with_header
from .loose import LOOSE_FILES
from .parquet.shard import open_parquet
from .shard import FileEnds, Format, Shard, digest, reading
from .sniff import describe
from .views import MappedShard, RenamedShard
from .webdataset import WEBDATASET

# MERGED:
# The converted formats, by the names that `Source(format=...)` takes.


_STRING = re.compile(rb'"((?:[^"\\]|\\.)*)("\s*:|"|$)')
_HEAD_BYTES = 256

#: Tried in this order.
CONVERTERS: dict[str, Converter] = {
    "webdataset": WEBDATASET,
    "jsonl": JSON_LINES,
    "files": LOOSE_FILES,
}


def recognised(found: NotData, handle: Handle, path: str, head: bytes) -> NotData:
    """With the format in which the file can be converted, if there is one."""
    name, content = redact(path).rpartition("/")[2], Unpacked(handle, head)
    if not content.is_packed:
        # For most sidecars this settles it, without another request to remote storage.
        content = Unpacked(handle, b"", len(head))
        content.put_back(head)
    for format, converter in CONVERTERS.items():
        if (likeness := converter.recognise(name, content)) is not None:
            message = found.message
            if likeness.likelihood >= Likelihood.LISTING:
                remedy = f"to read it, give it a source of its own, or set format={format!r}"
                message = f"{message.rpartition('; ')[0]}; {remedy}"
            keys = _first_keys(content) if format == "jsonl" else ()
            return replace(
                found, message=message, format=format, first_keys=keys, **likeness._asdict()
            )
    return found


def _first_keys(content: Unpacked) -> tuple[bytes, ...]:
    """The first two keys of JSON text, which tell a file of rows from a description."""
    line = content.peek(_HEAD_BYTES).lstrip().partition(b"\n")[0]
    return tuple(text for text, end in _STRING.findall(line) if end.endswith(b":"))[:2]


# MERGED:
# Opens a file as what its content says it is, or says what else it is.


#: Tried in this order.
FORMATS: tuple[Format, ...] = (open_parquet, open_feather, open_arrow)


def identify(handle: Handle, file: File) -> Shard | NotData:
    with reading(handle):
        ends = FileEnds(handle)
        for attempt in FORMATS:
            if (shard := attempt(handle, ends)) is not None:
                shard = with_header(shard) if file.entry else shard
                if file.table_metadata and file.table_metadata.schema:
                    shard = MappedShard(shard, file.table_metadata)
                return RenamedShard(shard, file.renames) if file.renames else shard
        head = ends.head

    path = os.fsdecode(file.path)
    return recognised(describe(handle.name, path, head), handle, path, head)


# MERGED:
# Reads what each file's metadata says of its row groups.


_REMOTE_THREADS = 16
_SAMPLES = 16
_SAMPLE_BYTES = 256 << 10


def read_footers(files: list[File], storage: bytes) -> list[requests.FooterResponse]:
    def footer(file: File) -> requests.FooterResponse:
        handle = open_file(file, storage)
        try:
            shard = identify(handle, file)
            if isinstance(shard, requests.NotData):
                return shard
            with reading(handle):
                measures = shard.measures(handle)
                if not all(0 <= number < 2**48 for number in (*shard.rows, *measures)):
                    raise Corruption("its metadata has impossible sizes")
            return requests.Footer(
                shard.flat_schema.digest,
                shard.digest,
                handle.etag,
                list(shard.rows),
                measures,
                shard.lacks_end,
                json=shard.json,
                format="arrow" if isinstance(shard, ArrowShard | FeatherV1Shard) else "parquet",
            )
        except Corruption as error:
            return requests.Corrupt(str(error))
        finally:
            handle.close()

    if not any(is_url(os.fsdecode(file.path)) for file in (files[0], files[-1])):
        return list(map(footer, files))
    with ThreadPoolExecutor(_REMOTE_THREADS) as threads:
        return list(threads.map(footer, files))


def sample_digest(file: File, storage: bytes) -> bytes:
    """A hash of evenly spread ranges, which cover all of a file of up to 4 MiB."""
    starts = range(0, file.size, max(_SAMPLE_BYTES, file.size // _SAMPLES))
    with contextlib.closing(open_file(file, storage)) as handle:
        return digest(*(handle.read(at, min(_SAMPLE_BYTES, file.size - at)) for at in starts))
