"""Hugging Face datasets, streaming, in its Arrow format so that no row becomes Python objects.

It is faster in the trainer than behind DataLoader workers, except where images need decoding, and
faster with this shuffle buffer than with one as large as the hand-written loader's window.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import datasets
import jax

from bench.arrays import Arrays, to_batch
from bench.loaders import WORKERS, Epochs
from bench.workloads import Workload

BUFFERED_ROW_GROUPS = 2


@contextmanager
def start(workload: Workload) -> Iterator[Epochs]:
    source = datasets.load_dataset(
        "parquet" if workload.is_parquet else "arrow",
        data_files=workload.files,
        split="train",
        streaming=True,
    ).with_format("arrow")

    def batches(epoch: int, worker: int, workers: int = WORKERS) -> Iterator[Arrays]:
        stream = source.shard(workers, worker).shuffle(
            seed=epoch * workers + worker,
            buffer_size=BUFFERED_ROW_GROUPS * workload.group_rows,
            max_buffer_input_shards=1,
        )
        for table in stream.iter(workload.batch_size):
            yield to_batch(workload.kind, table)

    if workload.kind == "images":
        from bench.loaders.torch_dataloader import in_workers

        yield in_workers(batches)
    else:
        yield lambda epoch: map(jax.device_put, batches(epoch, 0, workers=1))
