"""The hand-written loader again, with Polars decoding in its two threads."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import polars as pl

from bench.arrays import Arrays
from bench.loaders import Epochs, hand_written
from bench.loaders.row_groups import Group, RowGroups
from bench.workloads import CATEGORY_COLUMNS, DENSE_COLUMNS, OUTPUTS, TABLES, Workload


class PolarsGroups(RowGroups):
    def __init__(self, workload: Workload, seed: int = 0, window_bytes: int = 0) -> None:
        super().__init__(workload, seed, window_bytes)
        # Each of the two threads has its own row group, so sharing one out only costs more.
        self._scans = {path: pl.scan_parquet(path, parallel="none") for path in workload.files}
        if workload.kind == "clicks":
            narrow = {pl.Float64: pl.Float32, pl.Int64: pl.Int32}
            self._scans = {
                path: scan.select(pl.col(a).cast(b).fill_null(0) for a, b in narrow.items())
                for path, scan in self._scans.items()
            }

    def arrays(self, group: Group) -> Arrays:
        kind, rows = self._workload.kind, self._workload.group_rows
        frame = self._scans[group[0]].slice(group[1] * rows, rows).collect()
        arrays = {"id": frame["id"].to_numpy()}
        if kind in TABLES:
            arrays["label"] = frame["label"].to_numpy()
            arrays["dense"] = frame.select(DENSE_COLUMNS).to_numpy(order="c")
            arrays["cat"] = frame.select(CATEGORY_COLUMNS).to_numpy(order="c")
        elif kind == "text":
            arrays["text"] = frame["text"]
        else:
            (name,) = OUTPUTS[kind].keys() - {"id"}
            arrays[name] = frame[name].to_arrow().flatten().to_numpy().reshape(rows, -1)
        return arrays

    def join(self, parts: list[Any]) -> Any:
        """Polars holds text as views, so neither this nor `gather` copies it."""
        is_text = isinstance(parts[0], pl.Series)
        return pl.concat(parts, rechunk=True) if is_text else super().join(parts)

    def take(self, values: Any, rows: np.ndarray) -> Any:
        is_text = isinstance(values, pl.Series)
        return values.gather(rows).to_arrow() if is_text else super().take(values, rows)


def start(workload: Workload, window_bytes: int = 0) -> AbstractContextManager[Epochs]:
    return hand_written.start(workload, reader=PolarsGroups, window_bytes=window_bytes)
