"""The floor: two processes that only decode (Arrow: only copy), with no shuffle and no delivery.

They send back each row group's ids, so that the floor's epochs are checked like the others.
"""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from bench.arrays import Arrays, to_arrays
from bench.images import decode_image
from bench.loaders import WORKERS, Epochs
from bench.loaders.row_groups import Group, RowGroups
from bench.workloads import Workload


@contextmanager
def start(workload: Workload) -> Iterator[Epochs]:
    tasks = [(workload, group) for group in _row_groups(workload).groups]
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        yield lambda _: pool.imap_unordered(_decode, tasks, chunksize=2)


_row_groups = cache(RowGroups)


@cache
def _reused_buffer(shape: tuple[int, ...]) -> np.ndarray:
    return np.empty(shape, np.float32)


def _decode(task: tuple[Workload, Group]) -> Arrays:
    workload, group = task
    table = _row_groups(workload).read(group)
    if workload.kind == "embeddings":
        mapped = to_arrays(workload.kind, table)["embedding"]
        np.copyto(_reused_buffer(mapped.shape), mapped)
    elif workload.kind == "images":
        for jpeg in table["image"].to_pylist():
            decode_image(jpeg)
    return {"id": table["id"].to_numpy()}
