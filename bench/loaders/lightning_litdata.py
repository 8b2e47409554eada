"""LitData: `optimize` into chunks of 64 MB, and then a `StreamingDataLoader`, each on two workers.

Tokens go through its `TokensLoader`. That has no other column, so a row's id is one more token.
JPEGs are stored as they are, and Pillow decodes them. Its workers are threads, which are faster
than its processes on both.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import litdata
import numpy as np
import torch

from bench.images import decode_images
from bench.loaders import WORKERS, Epochs
from bench.loaders.row_groups import RowGroups
from bench.workloads import DATA_FOLDER, SEQUENCE_LENGTH, Workload

CHUNK_BYTES = 64_000_000
_BLOCK = SEQUENCE_LENGTH + 1


def _samples(groups: RowGroups, number: int) -> Iterator[Any]:
    arrays = groups.arrays(groups.groups[number])
    if "tokens" in arrays:
        yield torch.from_numpy(np.column_stack([arrays["id"], arrays["tokens"]]).ravel())
    else:
        for row, jpeg in zip(arrays["id"].tolist(), arrays["image"], strict=True):
            yield {"id": row, "image": jpeg}


def _collate(samples: list[Any]) -> dict[str, torch.Tensor]:
    if isinstance(samples[0], dict):
        images = decode_images([sample["image"] for sample in samples])
        ids = torch.tensor([sample["id"] for sample in samples], dtype=torch.int32)
        return {"id": ids, "image": torch.from_numpy(images)}
    return {"block": torch.utils.data.default_collate(samples)}


@contextmanager
def start(workload: Workload) -> Iterator[Epochs]:
    import jax  # Here, or the workers of `optimize` would import it with this module.

    groups, is_tokens = RowGroups(workload), workload.kind == "tokens"
    with tempfile.TemporaryDirectory(dir=DATA_FOLDER) as folder:
        for name in ("CACHE_FOLDER", "DATA_CACHE_FOLDER"):
            os.environ[f"DATA_OPTIMIZER_{name}"] = f"{folder}/{name}"
        litdata.optimize(
            partial(_samples, groups),
            list(range(len(groups.groups))),
            output_dir=f"{folder}/chunks",
            num_workers=WORKERS,
            chunk_bytes=CHUNK_BYTES,
            item_loader=litdata.TokensLoader() if is_tokens else None,
            start_method="fork",
        )
        dataset = litdata.StreamingDataset(
            f"{folder}/chunks",
            item_loader=litdata.TokensLoader(_BLOCK) if is_tokens else None,
            shuffle=True,
        )
        loader = litdata.StreamingDataLoader(
            dataset,
            batch_size=workload.batch_size,
            num_workers=WORKERS,
            collate_fn=_collate,
            backend="thread",
        )

        def epoch(_: int) -> Iterator[dict[str, Any]]:
            for batch in loader:
                arrays = {name: tensor.numpy() for name, tensor in batch.items()}
                if is_tokens:
                    arrays = {"id": arrays["block"][:, 0], "tokens": arrays["block"][:, 1:]}
                yield jax.device_put(arrays)

        yield epoch
