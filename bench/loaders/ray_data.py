"""Ray Data on a local cluster of two CPUs.

It shuffles the files, and the rows of each block in the task that reads it. Shuffling in the
trainer, with `local_shuffle_buffer_size`, is no faster on tokens and much slower on tabular rows.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from bench.arrays import Arrays, decoded, to_arrays
from bench.isolation import has_only_loopback
from bench.loaders import WORKERS, Epochs
from bench.workloads import Kind, Workload


def _read_arrow(paths: Arrays) -> Iterator[pa.Table]:
    """Ray Data has no reader for Arrow IPC files."""
    for path in paths["item"]:
        yield pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def _shuffled(kind: Kind, block: pa.Table) -> Arrays:
    order = np.random.default_rng().permutation(len(block))
    return decoded(
        {name: rows.take(order, axis=0) for name, rows in to_arrays(kind, block).items()}
    )


@contextmanager
def start(workload: Workload) -> Iterator[Epochs]:
    import jax  # Here, or Ray's workers would import it with this module.

    if not has_only_loopback():
        raise RuntimeError("Ray probes the network; run it in a namespace that has only loopback")
    # The cluster ends with the process: ray.shutdown() aborts it while a cut epoch's threads run.
    ray.init(
        address="local",
        num_cpus=WORKERS,
        num_gpus=0,
        include_dashboard=False,
        logging_level=logging.ERROR,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    if workload.is_parquet:
        blocks = ray.data.read_parquet(workload.files, shuffle="files")
    else:
        paths = ray.data.from_items(workload.files).randomize_block_order()
        blocks = paths.map_batches(_read_arrow, batch_size=None)
    dataset = blocks.map_batches(
        partial(_shuffled, workload.kind),
        batch_format="pyarrow",
        batch_size=None,
        zero_copy_batch=True,
    )

    def epoch(_: int) -> Iterator[dict[str, Any]]:
        batches = dataset.iter_batches(
            batch_size=workload.batch_size,
            prefetch_batches=4,
        )
        return map(jax.device_put, batches)

    yield epoch
