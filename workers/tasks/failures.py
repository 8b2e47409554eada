"""Any exception of a task, as the error that the trainer gets."""

import traceback

from shmloader.errors import ShmloaderError, WorkerError
from shmloader.protocol import messages

from ..storage.service import scrubbed


def failure_of(error: Exception) -> messages.Failure:
    if not isinstance(error, ShmloaderError):
        error = WorkerError(
            "A worker met a fault that shmloader does not expect; please report it:\n"
            + "".join(traceback.format_exception(error))
        )
    failure = messages.Failure.of(error)
    return messages.Failure(failure.kind, scrubbed(failure.message))
