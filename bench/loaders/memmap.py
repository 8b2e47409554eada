"""nanoGPT's way: random slices of a `numpy.memmap`, stacked, in the trainer.

Slicing holds the GIL, so two threads are slower. The slices are whole rows, each once an epoch,
so that they can be checked. It makes no `segment_ids` or `positions`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from bench.loaders import Epochs
from bench.workloads import SEQUENCE_LENGTH, Workload


@contextmanager
def start(workload: Workload) -> Iterator[Epochs]:
    tokens = np.memmap(workload.files[0], np.uint16, "r")

    def epoch(number: int) -> Iterator[dict[str, Any]]:
        order = np.random.default_rng(number).permutation(workload.rows) * SEQUENCE_LENGTH
        for starts in order.reshape(-1, workload.batch_size):
            rows = [tokens[first : first + SEQUENCE_LENGTH] for first in starts.tolist()]
            yield {"tokens": jax.device_put(np.stack(rows))}

    yield epoch
