"""The limit: two processes that read and decompress every page, and decode nothing.

They use the codecs that shmloader does. Each row group's ids follow from its place.
"""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache

import numpy as np
import pyarrow.parquet as pq

from bench.arrays import Arrays
from bench.loaders import WORKERS, Epochs
from bench.workloads import Workload
from shmloader.protocol.recipe import File
from shmloader.workers.formats.parquet import pages
from shmloader.workers.formats.parquet.pages import DICTIONARY, byte_range, stored_pages
from shmloader.workers.storage.handle import LocalHandle, stamp_of

_READ_BYTES = 1 << 20


@contextmanager
def start(workload: Workload) -> Iterator[Epochs]:
    rows, groups = workload.group_rows, workload.shard_rows // workload.group_rows
    tasks = [(path, group) for path in workload.files for group in range(groups)]

    def epoch(_: int) -> Iterator[Arrays]:
        for number, _ in enumerate(pool.imap(_decompress, tasks, chunksize=2)):
            yield {"id": np.arange(number * rows, (number + 1) * rows, dtype=np.int32)}

    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        yield epoch


_metadata = cache(pq.read_metadata)


def _decompress(task: tuple[str, int]) -> None:
    path, number = task
    group = _metadata(path).row_group(number)
    status = os.stat(path)
    with closing(LocalHandle(File(os.fsencode(path), status.st_size, stamp_of(status)))) as handle:
        for chunk in map(group.column, range(group.num_columns)):
            codec = pages.CODECS[chunk.compression]
            for header, page in stored_pages(handle, byte_range(chunk), _READ_BYTES):
                if header.kind == DICTIONARY:
                    pages.inflate(codec, page, header.size)
                else:
                    pages.parts_of(header, page, codec, is_repeated=False, is_optional=True)
