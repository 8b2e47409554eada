"""Checks that a loader delivered the right rows, at the same small cost for every loader."""

from typing import Any, BinaryIO

import numpy as np

from bench.examples import READERS, reader_of
from bench.workloads import HOST_TEXT, OUTPUTS, Workload

_IDS_A_READ = 1 << 18
#: Libraries resample differently. A clip that is one frame or one sample late is further off.
_TOLERANCES = {"video": 3.0, "audio": 0.001, "audio_length": 1}


class WrongDataError(Exception):
    """A loader did not deliver what the files hold, so its figures mean nothing."""


def describe(batch: dict[str, Any]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Dtype and row shape of each output; those that are not JAX arrays get their type's name."""
    import jax

    def described(array: Any) -> tuple[str, tuple[int, ...]]:
        if isinstance(array, jax.Array):
            return str(array.dtype), array.shape[1:]
        is_text = str(getattr(array, "type", "")) in ("string", "large_string")
        return HOST_TEXT if is_text else (type(array).__name__, ())

    return {name: described(array) for name, array in batch.items()}


def check_outputs(workload: Workload, batch: dict[str, Any]) -> None:
    found, expected = describe(batch), OUTPUTS[workload.kind]
    if workload.kind == "flat":  # Only shmloader makes these.
        found = {name: found[name] for name in found.keys() - {"segment_ids", "positions"}}
    if found != expected:
        raise WrongDataError(f"expected JAX arrays {expected}, got {found}")


class IdAudit:
    """Copies each batch's ids to a file, and checks them once the clock has stopped.

    The file keeps no batch alive and adds nothing to the PSS. Checking between epochs instead
    would give a loader that prefetches a head start.
    """

    def __init__(self, workload: Workload, log: BinaryIO, shuffled: bool) -> None:
        self._workload = workload
        self._log = log
        self._shuffled = shuffled
        self._first: dict[str, np.ndarray] = {}

    def record(self, epoch: int, batch: dict[str, Any]) -> int:
        """Returns the batch's rows."""
        if not self._first and self._workload.kind in READERS:
            self._first = {name: np.array(values) for name, values in batch.items()}
        ids = self._ids(batch)
        self._log.write(np.ascontiguousarray(ids).data)
        return len(ids)

    def _ids(self, batch: dict[str, Any]) -> np.ndarray:
        if self._workload.kind == "flat":
            return np.asarray(batch["tokens"]).view(np.int32)[:, 0]
        ids = np.asarray(batch["id"])
        return ids[:, 0] if self._workload.kind == "series" else ids

    def _verify_values(self) -> None:
        """Those of the first batch, against the hand-written reader's."""
        read = reader_of(self._workload)
        for place, row in enumerate(self._ids(self._first).tolist()):
            for name, expected in read(row).items():
                distance = np.abs(self._first[name][place] - np.float64(expected)).mean()
                if not distance <= _TOLERANCES.get(name, 0):
                    raise WrongDataError(f"{name} of row {row} is off by {distance:g} on average")

    def verify(self, epoch_rows: list[int], cut: bool) -> None:
        """Each epoch must hold every id once; one that was cut, no id twice."""
        if self._first:
            self._verify_values()
        total = self._workload.rows
        self._log.seek(0)
        for epoch, rows in enumerate(epoch_rows):
            seen = np.zeros(total, bool)
            neighbours = 0
            for first in range(0, rows, _IDS_A_READ):
                ids = np.frombuffer(self._log.read(4 * min(_IDS_A_READ, rows - first)), np.int32)
                if ids.min() < 0 or ids.max() >= total:
                    raise WrongDataError(f"epoch {epoch} has ids outside 0 to {total - 1}")
                seen[ids] = True
                neighbours += np.count_nonzero(np.diff(ids) == 1)
            distinct = np.count_nonzero(seen)
            if distinct != rows or (rows != total and not cut):
                raise WrongDataError(
                    f"epoch {epoch} has {rows:,} rows and {distinct:,} of the {total:,} ids"
                )
            if self._shuffled and neighbours > rows // 10:
                raise WrongDataError(f"epoch {epoch} is not shuffled: most rows are in file order")


class TokenAudit:
    """Packed rows have no ids, so this compares the count and sum of the first epoch's tokens."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._count = self._sum = 0

    def record(self, epoch: int, batch: dict[str, Any]) -> int:
        """Returns the batch's rows."""
        if epoch == 0:
            self._count += np.count_nonzero(np.asarray(batch["segment_ids"]))
            self._sum += int(np.asarray(batch["tokens"]).sum(dtype=np.int64))  # Padding is 0.
        return batch["tokens"].shape[0]

    def verify(self, epoch_rows: list[int], cut: bool) -> None:
        import pyarrow.compute as pc
        import pyarrow.parquet as pq

        count = total = 0
        for path in self._workload.files:
            tokens = pc.list_flatten(pq.read_table(path, columns=["tokens"])["tokens"])
            count += len(tokens)
            total += pc.sum(tokens).as_py()
        some = 0 < self._count <= count and 0 < self._sum <= total
        if not (some if cut else (self._count, self._sum) == (count, total)):
            raise WrongDataError(
                f"got {self._count:,} tokens that sum to {self._sum:,}; "
                f"the files hold {count:,} that sum to {total:,}"
            )
        # Workers that pack their own shares each pad a last row, so counts may differ a little.
        if max(epoch_rows) - min(epoch_rows) > 2:
            raise WrongDataError(f"the epochs differ in rows: {epoch_rows}")
