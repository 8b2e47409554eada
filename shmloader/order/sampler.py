"""The interface of samplers."""

import abc
from dataclasses import dataclass
from typing import NamedTuple

from .indices import Integers, Pass
from .manifest import Manifest

# MERGED:
# The settings that the order depends on.


@dataclass(frozen=True)
class Settings:
    """All that decides the order, but for the data. `pack_length` is None without packing.

    `batch_size` and `quotas` hold from the first batch. Each of `later_sizes` and `later_quotas`
    replaces them from the batch with its index on. Quotas go by a source's number, and may be 0.
    """

    batch_size: int
    lanes: int = 1
    shuffle: bool | str = False
    seed: int = 0
    window_bytes: int = 256 << 20
    remainder: str = "keep"
    pack_length: int | None = None
    steps_per_epoch: int | None = None
    quotas: tuple[int, ...] = (1,)
    later_sizes: tuple[tuple[int, int], ...] = ()
    later_quotas: tuple[tuple[int, tuple[int, ...]], ...] = ()

    @property
    def is_endless(self) -> bool:
        return self.steps_per_epoch is not None

    @property
    def size_schedule(self) -> list[tuple[int, int]]:
        return [(0, self.batch_size), *self.later_sizes]

    @property
    def quota_schedule(self) -> list[tuple[int, tuple[int, ...]]]:
        return [(0, self.quotas), *self.later_quotas]


# MERGED:
# What an order must be able to say about one source.


class Demand(NamedTuple):
    """What one rank asks of a source.

    Attributes:
        data_bytes, largest_bytes: All of the source's blocks, and the largest of them.
        batch_part: The part of the source that one batch takes from one lane.
        lanes: The lanes that the rank reads.
        permutation_bytes: What it would take to keep a permutation of all its rows.
    """

    data_bytes: int
    largest_bytes: int
    batch_part: float
    lanes: int
    permutation_bytes: int


class Order(abc.ABC):
    """Attributes:
    is_fixed: Whether every pass has the same windows.
    is_keyed: Whether each pass has its own order within them.
    needs_all_blocks: Whether any batch may draw on any block, however large the source is.
    is_continuous: Whether all passes lie in one window, one after the other.
    items: The places of one pass.
    """

    is_fixed: bool
    is_keyed: bool
    needs_all_blocks = False
    is_continuous = False

    def __init__(self, manifest: Manifest, settings: Settings, source: int) -> None:
        self.manifest, self.settings, self.source = manifest, settings, source
        self.items = int(manifest.items.sum())
        self.size = int(manifest.size.sum())

    @abc.abstractmethod
    def arrange(self, turn: int, lane_starts: Integers) -> Pass:
        """The ranges and windows of the `turn`-th pass."""

    @abc.abstractmethod
    def need_bytes(self, demand: Demand) -> int:
        """The blocks that one batch may need at once. This cannot change the stream."""

    @abc.abstractmethod
    def ahead_part(self, workers: int, run_bytes: int) -> float:
        """The part of the source that a lane decodes ahead. This cannot change the stream."""
