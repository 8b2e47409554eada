"""The batches that a small dataset must give, for benchmarks that disturb the loader."""

import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from bench.arrays import to_arrays
from bench.audit import WrongDataError
from bench.loaders.ours import make_client, make_spec
from bench.workloads import Workload

WORKLOAD = Workload("small", "tabular", 16_384, 2048, 256, shards=4)
SEEDS = 4
EPOCHS = 3

# Checksums by seed, epoch and step.
Checksums = dict[tuple[int, int, int], int]


def open_client(seed: int, **options: Any) -> Any:
    return make_client(make_spec(WORKLOAD, seed=seed, shuffle_window="2MiB"), **options)


def checksum(batch: dict[str, Any]) -> int:
    value = 0
    for name in sorted(batch):
        value = zlib.crc32(np.ascontiguousarray(batch[name]), value)
    return value


def record_checksums() -> Checksums:
    """Reads undisturbed epochs, and compares every value in them with what pyarrow reads."""
    truth = to_arrays(WORKLOAD.kind, pq.read_table(WORKLOAD.files))
    checksums = {}
    for seed in range(SEEDS):
        with open_client(seed, output="numpy") as client:
            for epoch in range(EPOCHS):
                client.reset(epoch)
                ids = []
                for step, batch in enumerate(client):
                    ids.append(batch["id"].copy())
                    expected = checksum({name: rows[ids[-1]] for name, rows in truth.items()})
                    if checksum(batch) != expected:
                        raise WrongDataError(f"step {step} differs from the files")
                    checksums[seed, epoch, step] = expected
                if not np.array_equal(np.sort(np.concatenate(ids)), truth["id"]):
                    raise WrongDataError(f"epoch {epoch} does not hold every id once")
    return checksums


def from_random_position(
    client: Any, seed: int, checksums: Checksums, rng: random.Random
) -> Iterator[tuple[dict[str, Any], int]]:
    """Resets the client, and yields each batch left in that epoch with its true checksum."""
    epoch, first = rng.randrange(EPOCHS), rng.randrange(len(client))
    client.reset(epoch, first)
    for step, batch in zip(range(first, len(client)), client, strict=True):
        yield batch, checksums[seed, epoch, step]
