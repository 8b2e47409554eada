"""The errors that shmloader raises. Each message gives the cause and the remedy.

A message is for people, and its wording may change. Programs, ours included, go by an error's
class and `code`. docs/errors.md explains each code, and a code that has been released stays.
"""

from typing import Literal, Self, TypeAlias

# fmt: off
ErrorCode: TypeAlias = Literal[
    "invalid_argument", "unknown_column", "no_files", "no_batches", "uneven_split", "unknown_rank",
    "ranks_differ",
    "bad_data", "corrupt_file", "file_changed", "unreadable_file", "unknown_format",
    "schema_mismatch", "null_value", "lossy_cast", "too_long", "bad_media", "access_denied",
    "storage_unavailable",
    "bad_result", "function_raised", "cannot_ship",
    "state_mismatch", "malformed_state", "newer_state", "old_rows", "position_lost",
    "memory_budget", "out_of_memory",
    "store_unusable", "store_full", "lost_entry",
    "worker_died", "worker_aborted", "worker_start", "internal",
    "unreachable", "refused", "version_mismatch",
    "stale_iterator", "closed", "reentered",
]
# fmt: on


class ShmloaderError(Exception):
    """The base of every error that shmloader raises. `code` is a stable name for its cause."""

    code: ErrorCode = "internal"

    def __init__(self, *args: object, code: ErrorCode | None = None) -> None:
        super().__init__(*args)
        if code is not None:
            self.code = code

    def with_message(self, message: str) -> Self:
        """The same error in other words, such as with the name of the file that it is about."""
        error = type(self).__new__(type(self), message)
        vars(error).update(vars(self))
        return error


class SpecError(ShmloaderError):
    """An argument is wrong, or does not suit the data, the ranks or the devices."""

    code: ErrorCode = "invalid_argument"


class DataError(ShmloaderError):
    """A file cannot be read, or holds a value that cannot be delivered unchanged."""

    code: ErrorCode = "bad_data"


class TransformError(ShmloaderError):
    """The transform raised, returned something unusable, or could not be loaded in a worker."""

    code: ErrorCode = "bad_result"


class StateError(ShmloaderError):
    """A saved state is malformed, or belongs to other data or settings."""

    code: ErrorCode = "state_mismatch"


class MemoryBudgetError(ShmloaderError):
    """The client needs more shared memory than `memory` allows."""

    code: ErrorCode = "memory_budget"


class StoreError(ShmloaderError):
    """The store is too small, full or not writable."""

    code: ErrorCode = "store_unusable"


class LostEntryError(StoreError):
    """An entry of the store is gone or damaged. Users see this only if it keeps happening."""

    code: ErrorCode = "lost_entry"

    def __init__(self, *args: object, code: ErrorCode | None = None, entry: str = "") -> None:
        super().__init__(*args, code=code)
        self.entry = entry


class WorkerError(ShmloaderError):
    """Workers cannot start, or one task keeps killing them."""

    code: ErrorCode = "worker_died"


class ServiceError(ShmloaderError):
    """The supervisor cannot be reached, or refused the client."""

    code: ErrorCode = "unreachable"


class StaleIteratorError(ShmloaderError):
    """The iterator's pass was ended by a reset, a load or a newer iterator."""

    code: ErrorCode = "stale_iterator"


class ClosedError(ShmloaderError):
    """The client is closed, or belongs to the process that this one was forked from."""

    code: ErrorCode = "closed"
