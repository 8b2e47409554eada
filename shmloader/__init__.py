"""Files and tables to JAX, NumPy or PyTorch, through workers and shared memory.

A `Spec` says what the batches contain; a `Client` delivers them. The names exported here are the
whole public interface, with `shmloader.torch`, `shmloader.transformers` and `shmloader.keras`,
each of which imports its framework.
"""

import importlib
from typing import TYPE_CHECKING

from .errors import (
    ClosedError,
    DataError,
    MemoryBudgetError,
    ServiceError,
    ShmloaderError,
    SpecError,
    StaleIteratorError,
    StateError,
    StoreError,
    TransformError,
    WorkerError,
)
from .names import VERSION as __version__

if TYPE_CHECKING:
    from .client.client import Client
    from .spec import (
        Arrays,
        Audio,
        Balance,
        Buckets,
        Column,
        Image,
        Mix,
        Pack,
        Prepare,
        Series,
        Source,
        Spec,
        Subset,
        Unbatched,
        Video,
    )

__all__ = [
    "Arrays",
    "Audio",
    "Balance",
    "Buckets",
    "Client",
    "ClosedError",
    "Column",
    "DataError",
    "Image",
    "MemoryBudgetError",
    "Mix",
    "Pack",
    "Prepare",
    "Series",
    "ServiceError",
    "ShmloaderError",
    "Source",
    "Spec",
    "SpecError",
    "StaleIteratorError",
    "StateError",
    "StoreError",
    "Subset",
    "TransformError",
    "Unbatched",
    "Video",
    "WorkerError",
    "__version__",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The supervisor imports this package too, and needs neither NumPy nor specs.
        if name == "Client":
            from .client.client import Client

            return Client
        if name in __all__:
            return getattr(importlib.import_module("shmloader.spec"), name)
        if name in ("torch", "transformers", "keras"):
            return importlib.import_module(f"shmloader.{name}")
        raise AttributeError(f"module 'shmloader' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted(__all__)
