"""What a worker does for each kind of task, and how a task's exception goes to the trainer."""

import traceback

from msgspec.structs import replace

from shmloader.errors import ShmloaderError, WorkerError
from shmloader.protocol import messages

from ..storage.service import scrubbed


def failure_of(error: Exception) -> messages.Failure:
    lacked_memory = _follows_memory_error(error)
    if not isinstance(error, ShmloaderError):
        error = WorkerError(
            "A worker met a fault that shmloader does not expect; please report it:\n"
            + "".join(traceback.format_exception(error)),
            code="internal",
        )
    failure = messages.Failure.of(error)
    code = "out_of_memory" if lacked_memory else failure.code
    return replace(failure, message=scrubbed(failure.message), code=code)


def _follows_memory_error(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, MemoryError):
        error = error.__context__
    return error is not None
