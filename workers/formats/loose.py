"""Loose files, such as a folder of photographs: each is a row."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from shmloader.protocol.steps import Convert, Fault, InputRange, LooseFile
from shmloader.text import is_url, quoted

from .. import monitor
from ..storage.files import open_file
from .converter import MOST_ROW_BYTES, Converter, Part, Parts, too_large

_REMOTE_THREADS = 16


def _parts(input_range: InputRange, request: Convert) -> Parts:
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
        with ThreadPoolExecutor(_REMOTE_THREADS) as threads:
            contents = list(threads.map(content, kept))
    else:
        contents = list(map(content, kept))
    labels = [loose.label for loose in kept]
    columns = {
        "bytes": pa.array(contents, pa.binary()),
        "path": pa.array([loose.path for loose in kept], pa.string()),
        # Integers with nulls would need a fill, even for a folder that has no labels at all.
        "label": pa.array(labels, pa.null() if set(labels) == {None} else pa.int64()),
    }
    yield Part(pa.Table.from_pydict(columns))


LOOSE_FILES = Converter(_parts)
