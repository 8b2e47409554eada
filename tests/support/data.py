"""Small datasets whose every value follows from the row's id."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

UNEVEN = (100, 3, 0, 257, 64, 1, 575)


def table(start, stop):
    ids = np.arange(start, stop, dtype=np.int32)
    vectors = (ids[:, None] * 4 + np.arange(4)).astype(np.float32)
    return pa.table(
        {
            "id": ids,
            "x": ids.astype(np.float32) / 2,
            "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 4),
        }
    )


def write_shards(folder, sizes=UNEVEN, row_group_size=64):
    """Parquet files of these sizes, with ids counting from 0 through all of them."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    start = 0
    for number, size in enumerate(sizes):
        path = folder / f"part-{number}.parquet"
        pq.write_table(table(start, start + size), path, row_group_size=row_group_size)
        start += size
    return folder


def ids(batches):
    """The ids of all rows that are not masked, in order."""
    found = []
    for batch in batches:
        values = np.asarray(batch["id"])
        found += (values[np.asarray(batch["_mask"])] if "_mask" in batch else values).tolist()
    return found


def assert_whole(batch):
    """Every output of the batch still belongs to its ids."""
    row_ids = np.asarray(batch["id"])
    np.testing.assert_array_equal(np.asarray(batch["x"]), row_ids / 2)
    np.testing.assert_array_equal(np.asarray(batch["vector"]), row_ids[:, None] * 4 + np.arange(4))


def public_data(name):
    """A folder of public test files, under $SHMLOADER_TEST_DATA. Skips the test if it is absent."""
    root = os.environ.get("SHMLOADER_TEST_DATA")
    if not root or not (folder := Path(root) / name).is_dir():
        pytest.skip(f"{name} is not under $SHMLOADER_TEST_DATA")
    return folder
