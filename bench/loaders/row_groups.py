"""The pyarrow and NumPy code that people write by hand: read eight row groups, permute, batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.arrays import Arrays, decoded, to_arrays
from bench.loaders import WORKERS
from bench.workloads import Workload

GROUPS_A_WINDOW = 8

Group = tuple[str, int]


class RowGroups:
    """A workload's row groups, with each footer read once. Safe to share between threads."""

    def __init__(self, workload: Workload, seed: int = 0, window_bytes: int = 0) -> None:
        """With `window_bytes`, a window has the row groups that decode to about so much."""
        self._workload = workload
        self._seed = seed
        if workload.is_parquet:
            self._footers = {path: pq.read_metadata(path) for path in workload.files}
            counts = {path: footer.num_row_groups for path, footer in self._footers.items()}
        else:
            counts = {path: _open_arrow(path).num_record_batches for path in workload.files}
        self.groups = [(path, index) for path, count in counts.items() for index in range(count)]
        self._step = GROUPS_A_WINDOW
        if window_bytes:
            self._step = max(1, round(window_bytes / RowGroups.read(self, self.groups[0]).nbytes))

    def read(self, group: Group) -> pa.Table:
        """Decoded Parquet, or a view of the mapped Arrow file that lasts as long as the table."""
        path, index = group
        if not self._workload.is_parquet:
            return pa.Table.from_batches([_open_arrow(path).get_batch(index)])
        with pq.ParquetFile(path, metadata=self._footers[path], pre_buffer=False) as file:
            return file.read_row_group(index, use_threads=False)

    def arrays(self, group: Group) -> Arrays:
        return to_arrays(self._workload.kind, self.read(group))

    def join(self, parts: list[Any]) -> Any:
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)
        # Taking from a chunked array of text would join its chunks again for every batch.
        return pa.concat_arrays([chunk for part in parts for chunk in part.chunks])

    def take(self, values: Any, rows: np.ndarray) -> Any:
        return values.take(rows, axis=0) if isinstance(values, np.ndarray) else values.take(rows)

    def shuffled_batches(self, epoch: int, worker: int) -> Iterator[Arrays]:
        """One worker's share of an epoch."""
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self.groups))
        share = [self.groups[index] for index in order[worker::WORKERS]]
        rng = np.random.default_rng([self._seed, epoch, worker + 1])
        for first in range(0, len(share), self._step):
            yield from map(decoded, self.window_batches(share[first : first + self._step], rng))

    def window_batches(self, groups: list[Group], rng: np.random.Generator) -> Iterator[Arrays]:
        """Images stay encoded."""
        parts = [self.arrays(group) for group in groups]
        window = {name: self.join([part[name] for part in parts]) for name in parts[0]}
        del parts
        order = rng.permutation(len(window["id"]))
        for first in range(0, len(order), self._workload.batch_size):
            rows = order[first : first + self._workload.batch_size]
            yield {name: self.take(values, rows) for name, values in window.items()}


def _open_arrow(path: str) -> pa.ipc.RecordBatchFileReader:
    return pa.ipc.open_file(pa.memory_map(path))
