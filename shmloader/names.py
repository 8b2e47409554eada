"""The names, marks and units that every process shares. It imports nothing heavy."""

import mmap
from dataclasses import dataclass
from typing import Any, TypeAlias

Number: TypeAlias = bool | int | float

MASK = "_mask"
FILE = "_file"
ROW = "_row"
SOURCE = "_source"
SEGMENT_IDS = "segment_ids"
POSITIONS = "positions"

#: The units that times may be counted in, named as NumPy names them.
UNIT_NANOSECONDS = {
    "ns": 1,
    "us": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "m": 60 * 10**9,
    "h": 3600 * 10**9,
    "D": 86400 * 10**9,
}


VERSION = "0.3.0"


#: Shared memory is allocated in whole pages.
PAGE_BYTES = mmap.PAGESIZE
#: The arena is sparse, and its size is this multiple of the memory budget.
ARENA_BUDGET_RATIO = 4


@dataclass(frozen=True, eq=False)
class Unbatched:
    """Wraps an array that a transform returns, if its first dimension is not the rows.

    The batch holds the array itself. Each rank has its own.
    """

    array: Any


class RaggedPart(Unbatched):
    """The values or the offsets of a ragged column, which are sharded together."""


#: By `Field.role`.
ROLES: dict[str, type[Unbatched]] = {"unbatched": Unbatched, "ragged": RaggedPart}


def whole_pages(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES
