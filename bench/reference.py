"""The batches that a small dataset must give, for benchmarks that disturb the loader."""

import json
import random
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.arrays import to_arrays
from bench.audit import WrongDataError
from bench.loaders.ours import make_client, make_spec
from bench.workloads import DATA_FOLDER, Workload
from shmloader import Pack, Spec

WORKLOAD = Workload("small", "tabular", 16_384, 2048, 256, shards=4)
SEEDS = 4
EPOCHS = 3
RAW_FOLDER = DATA_FOLDER / "soak-raw"
#: Three such epochs are a little over a pass.
STREAM_STEPS = 160

# Checksums by seed, epoch and step.
Checksums = dict[tuple[int, int, int], int]


def open_client(seed: int, **options: Any) -> Any:
    return make_client(make_spec(WORKLOAD, seed=seed, shuffle_window="2MiB"), **options)


def open_stream(seed: int) -> Any:
    """Raw text that is prepared just ahead of the trainer, through a store that cannot keep it."""
    options = {"shuffle": True, "shuffle_window": "2MiB", "steps_per_epoch": STREAM_STEPS}
    spec = Spec(RAW_FOLDER, 64, prepare=tokenise, pack=Pack("tokens", 512, eos=0), **options)
    training = replace(spec, seed=seed).split([0.99, 0.01])[0]
    return make_client(training, store=DATA_FOLDER / "soak-store", store_size="48MiB")


def tokenise(rows: Any) -> dict[str, Any]:
    return {"tokens": [np.frombuffer(text.encode(), np.uint8) for text in rows["text"].to_pylist()]}


def record_stream() -> Checksums:
    """Reads undisturbed epochs, in which each whole document must be one of the files'."""
    texts = [f"{n}," * (100 + n % 150) for n in range(16_000)]
    RAW_FOLDER.mkdir(exist_ok=True)
    for number in range(16):
        with pa.CompressedOutputStream(str(RAW_FOLDER / f"{number}.jsonl.zst"), "zstd") as file:
            for text in texts[number::16]:
                line = {"text": text, "noise": random.Random(text).randbytes(300).hex()}
                file.write(f"{json.dumps(line)}\n".encode())
    checksums, known = {}, {text.encode() for text in texts}
    for seed in range(SEEDS):
        with open_stream(seed) as client:
            tokens = bytearray()
            for epoch in range(EPOCHS):
                for step, batch in enumerate(client):
                    checksums[seed, epoch, step] = checksum(batch)
                    tokens += np.asarray(batch["tokens"], np.uint8).tobytes()
        if not known.issuperset(bytes(tokens).split(b"\0")[:-1]):
            raise WrongDataError("the stream has a document that the files do not")
    return checksums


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
