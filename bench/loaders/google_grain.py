"""Grain: its Parquet reader, a window shuffle and, for documents, its packing, in two workers.

Each worker reads one file at a time, which is faster and smaller than interleaving them all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grain
import jax
import numpy as np

from bench.images import decode_images
from bench.loaders import WORKERS, Epochs
from bench.workloads import CATEGORY_COLUMNS, DENSE_COLUMNS, SEQUENCE_LENGTH, Workload

LARGEST_WINDOW_ROWS = 16_384

Row = dict[str, Any]


def _stack_rows(rows: list[Row]) -> Row:
    return {
        "id": np.array([row["id"] for row in rows]),
        "label": np.array([row["label"] for row in rows]),
        "dense": np.array([[row[name] for name in DENSE_COLUMNS] for row in rows]),
        "cat": np.array([[row[name] for name in CATEGORY_COLUMNS] for row in rows]),
    }


def _stack_images(rows: list[Row]) -> Row:
    return {
        "id": np.array([row["id"] for row in rows]),
        "image": decode_images([row["image"] for row in rows]),
    }


def _stack_tokens(rows: list[Row]) -> Row:
    return {name.removeprefix("tokens_"): np.array([row[name] for row in rows]) for name in rows[0]}


_STACK = {"tabular": _stack_rows, "images": _stack_images}


@contextmanager
def start(workload: Workload) -> Iterator[Epochs]:
    def epoch(number: int) -> Iterator[Row]:
        files = grain.MapDataset.source(workload.files).shuffle(number)
        readers = files.map(grain.experimental.ParquetIterDataset)
        rows = grain.experimental.InterleaveIterDataset(readers, cycle_length=1)
        rows = grain.experimental.WindowShuffleIterDataset(
            rows, window_size=min(LARGEST_WINDOW_ROWS, 8 * workload.group_rows), seed=number
        )
        if workload.kind == "documents":
            rows = grain.experimental.ConcatThenSplitIterDataset(
                rows.map(lambda row: {"tokens": row["tokens"]}),
                length_struct={"tokens": SEQUENCE_LENGTH},
            )
        batches = rows.batch(workload.batch_size, batch_fn=_STACK.get(workload.kind, _stack_tokens))
        batches = batches.mp_prefetch(
            grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=8)
        )
        iterator = iter(batches)
        try:
            for batch in iterator:
                yield jax.device_put(batch)
        finally:
            iterator.close()

    yield epoch
