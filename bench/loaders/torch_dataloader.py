"""Hand-written code in two persistent workers of torch's DataLoader.

Tables come in batches from the hand-written loader, and series and clips one example at a time.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from bench.arrays import Arrays
from bench.examples import READERS, reader_of
from bench.loaders import WORKERS, Epochs
from bench.loaders.hand_written import put
from bench.loaders.row_groups import RowGroups
from bench.workloads import Workload

# One worker's batches, from the numbers of the epoch and the worker.
Share = Callable[[int, int], Iterator[Arrays]]


class _Batches(IterableDataset):
    def __init__(self, share: Share) -> None:
        self._share = share
        self._epoch = -1

    def __iter__(self) -> Iterator[Arrays]:
        self._epoch += 1  # A persistent worker keeps its copy of the dataset.
        return self._share(self._epoch, get_worker_info().id)


class _Examples(Dataset):
    def __init__(self, workload: Workload) -> None:
        self._rows, self._read = workload.rows, reader_of(workload)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._read(index)


def in_workers(share: Share) -> Epochs:
    """Makes NumPy batches in a DataLoader, whose tensors cross in shared memory."""
    return _epochs(_Batches(share), batch_size=None)


def _epochs(dataset: Dataset, **options: Any) -> Epochs:
    # Forking starts the workers soonest and shares the most memory, and they never call JAX.
    warnings.filterwarnings("ignore", message=r"os\.fork\(\) was called")
    warnings.filterwarnings("ignore", message="The given NumPy array is not writable")
    loader = DataLoader(
        dataset,
        num_workers=WORKERS,
        persistent_workers=True,
        multiprocessing_context="fork",
        prefetch_factor=8,
        in_order=False,
        **options,
    )

    def epoch(_: int) -> Iterator[dict[str, Any]]:
        for batch in loader:
            yield put(
                {name: value if name == "text" else value.numpy() for name, value in batch.items()}
            )

    return epoch


@contextmanager
def start(workload: Workload) -> Iterator[Epochs]:
    if workload.kind in READERS:
        yield _epochs(_Examples(workload), batch_size=workload.batch_size, shuffle=True)
    else:
        yield in_workers(RowGroups(workload).shuffled_batches)
