"""Loose files, such as a folder of photographs: each is a row.

Files that are only decoded as media stay where they are. Their "bytes" are then a *reference* to
the listed file, which the collator opens when it makes the batch.
"""

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import pyarrow as pa

from shmloader.cache.keys import key_of
from shmloader.protocol.messages import encode
from shmloader.protocol.recipe import File
from shmloader.protocol.steps import Convert, Fault, InputRange, LooseFile
from shmloader.text import is_url, quoted

from .. import monitor
from ..storage.files import REMOTE_THREADS, open_file
from .converter import MOST_ROW_BYTES, Converter, Part, Parts, too_large

#: Stamps are padded to one length, since the order depends on the sizes of rows.
_STAMP_CHARACTERS = 112
_reference_decoder = msgspec.msgpack.Decoder(tuple[bytes, int, str])


def referred_file(root: bytes, reference: bytes) -> File:
    path, size, stamp = _reference_decoder.decode(reference)
    return File(root + path, size, stamp.rstrip())


def _reference(root: bytes, file: File) -> bytes:
    return encode((file.path.removeprefix(root), file.size, file.stamp.ljust(_STAMP_CHARACTERS)))


def _parts(input_range: InputRange, request: Convert) -> Parts:
    if request.by_reference:
        root, files = input_range.file.path.removesuffix(b"/"), input_range.loose
        # States hold the digest, so it must not change when the folder is copied.
        digest = key_of([(each.path, each.file.size, each.label) for each in files])
        yield Part(_table(files, [_reference(root, each.file) for each in files]), digest=digest)
        return

    def content(loose: LooseFile) -> bytes:
        with contextlib.closing(open_file(loose.file, request.storage)) as handle:
            data = bytes(handle.read(0, handle.size))
            handle.verify()
        monitor.still_working()
        return data

    kept = []
    for loose in input_range.loose:
        if (size := loose.file.size) > MOST_ROW_BYTES:
            yield Part(faults=[Fault(f"has a file, {quoted(loose.path)}, that {too_large(size)}")])
        else:
            kept.append(loose)
    if is_url(os.fsdecode(input_range.file.path)):
        with ThreadPoolExecutor(REMOTE_THREADS) as threads:
            contents = list(threads.map(content, kept))
    else:
        contents = list(map(content, kept))
    yield Part(_table(kept, contents))


def _table(files: Sequence[LooseFile], contents: list[bytes]) -> Any:
    labels = [each.label for each in files]
    columns = {
        "bytes": pa.array(contents, pa.binary()),
        "path": pa.array([each.path for each in files], pa.string()),
        # Integers with nulls would need a fill, even for a folder that has no labels at all.
        "label": pa.array(labels, pa.null() if set(labels) == {None} else pa.int64()),
    }
    return pa.Table.from_pydict(columns)


LOOSE_FILES = Converter(_parts)
