"""Every message between a client, the supervisor and a worker.

The supervisor validates each field here and nothing else: a `bytes` field is a payload that it
passes between client and worker unread. The other modules of this folder describe those.
"""

from typing import Annotated, TypeAlias

import msgspec

from shmloader import errors

MAX_MESSAGE_BYTES = 512 << 20
MAX_SLOTS = 1024
MAX_WINDOWS = 1 << 18
MAX_BLOCKS = 1 << 20
MAX_ITEMS = 1 << 20
#: The blocks that are assigned to a worker at once, and so the row groups that it opens at once.
MAX_ASSIGNED = 64

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
Label: TypeAlias = Annotated[str, msgspec.Meta(max_length=8192)]
Windows: TypeAlias = Annotated[list[Count], msgspec.Meta(max_length=MAX_WINDOWS)]


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A frozen, typed record."""


class Message(Record, frozen=True, tag=True):
    """A record that carries its kind."""


class Failure(Record, frozen=True):
    """An error on its way to the trainer. `kind` names its class in `shmloader.errors`."""

    kind: str
    message: str
    code: errors.ErrorCode | None = None
    #: That of a `LostEntryError`.
    entry: str = ""

    @classmethod
    def of(cls, error: errors.ShmloaderError) -> "Failure":
        kind = next(k for k in type(error).__mro__ if k.__module__ == errors.__name__)
        message = str(error).encode(errors="backslashreplace").decode()
        entry = error.entry if isinstance(error, errors.LostEntryError) else ""
        return cls(kind.__name__, message, error.code, entry)

    def is_a(self, *kinds: type[errors.ShmloaderError]) -> bool:
        return isinstance(self.error(), kinds)

    def error(self) -> errors.ShmloaderError:
        kind: type[errors.ShmloaderError] = getattr(errors, self.kind, errors.ServiceError)
        if kind is errors.LostEntryError:
            return errors.LostEntryError(self.message, entry=self.entry)
        return kind(self.message, code=self.code)


class Progress(Record, frozen=True):
    """A trainer's own counters, which ride on its requests."""

    batches: Count = 0
    rows: Count = 0
    leases: Count = 0
    wait_seconds: Seconds = 0.0


# From a client to the supervisor.


class Hello(Message, frozen=True):
    label: Label
    timeout_seconds: Seconds


class Ask(Message, frozen=True):
    """Have a worker run `request` on each item. With `remember`, responses may be reused.

    `code` names the users' code that the request runs, if it runs any. A request may hold a whole
    tokenizer, so None stands for that of the `Ask` before.
    """

    ticket: Count
    request: bytes | None
    items: Annotated[list[bytes], msgspec.Meta(max_length=MAX_ITEMS)]
    remember: bool
    label: Label
    code: Label = ""


class Open(Message, frozen=True):
    """The client's job, sent once. `code` names its transform's code, or is empty."""

    recipe: bytes
    config: bytes
    code: Label
    dataset: Label
    cache: bool
    need_bytes: Count
    #: Whether its batches may take long, as those of images do.
    may_be_slow: bool = False
    is_remote: bool = False


class Attach(Message, frozen=True):
    """Ask for a ring, in place of any earlier one. No slot may be pending."""

    slots: Annotated[int, msgspec.Meta(ge=1, le=MAX_SLOTS)]
    slot_bytes: Positive


class BlockRequest(Record, frozen=True):
    """A block to decode. `after` is the block whose reader stops where this one starts.

    If it `is_last`, no block will soon want the reader that stops where it ends.
    """

    payload: bytes
    size: Positive
    label: Label
    after: bytes = b""
    is_permutation: bool = False
    is_last: bool = False


class Declare(Message, frozen=True):
    """A window that runs will need soon. Its blocks are decoded ahead where memory allows."""

    window: Count
    payload: bytes
    blocks: Annotated[list[BlockRequest], msgspec.Meta(max_length=MAX_BLOCKS)]


class Forget(Message, frozen=True):
    windows: Windows


class FillSlot(Message, frozen=True):
    """Have a slot filled with a run of batches. Answered by exactly one `Returned`."""

    slot: Count
    windows: Windows
    run: bytes
    label: Label
    progress: Progress


class Cancel(Message, frozen=True):
    """Have every slot whose task has not started returned at once, empty."""


class Leave(Message, frozen=True):
    """As closing the connection does, but answered with `Left` once none of its tasks runs."""


class Ping(Message, frozen=True):
    progress: Progress


class AskStatus(Message, frozen=True):
    """May be sent without a `Hello`."""


ClientMessage: TypeAlias = (
    Hello | Ask | Open | Attach | Declare | Forget | FillSlot | Cancel | Leave | Ping | AskStatus
)

# From the supervisor to a client.


class Welcome(Message, frozen=True):
    workers: int
    memory_bytes: int
    python: str
    client: int = 0
    release: str = ""


class Refused(Message, frozen=True):
    """The reason why the connection is about to be closed."""

    failure: Failure


class Response(Message, frozen=True):
    ticket: int
    results: list[bytes]
    failure: Failure | None = None


class Attached(Message, frozen=True):
    """Comes with the ring's descriptor, unless it failed."""

    failure: Failure | None = None


class Returned(Message, frozen=True):
    """The slot is the client's again, and no worker writes to it."""

    slot: int
    result: bytes = b""
    failure: Failure | None = None


class Notice(Message, frozen=True):
    """A warning for the trainer's log. With `once`, repeats are not logged."""

    text: str
    once: bool = False


class Left(Message, frozen=True):
    pass


class Pong(Message, frozen=True):
    pass


class ClientStatus(msgspec.Struct, frozen=True):
    id: int
    pid: int
    label: str
    slots: int
    leases: int
    ring_bytes: int
    batches: int
    rows: int
    rows_per_second: float
    wait_seconds: float
    wait_share: float
    waiting: bool
    stage: str
    stage_seconds: dict[str, float]
    store_read_bytes: int
    store_written_bytes: int


class WorkerStatus(msgspec.Struct, frozen=True):
    pid: int
    state: str
    client: int | None
    private_bytes: int


class PoolStatus(msgspec.Struct, frozen=True):
    supervisor_pid: int
    memory_bytes: int
    shared_bytes: int
    cached_bytes: int
    decoded_bytes: int
    worker_restarts: int
    workers: list[WorkerStatus]
    clients: list[ClientStatus]


class Status(Message, frozen=True):
    pool: PoolStatus


Reply: TypeAlias = (
    Welcome | Refused | Response | Attached | Returned | Notice | Left | Pong | Status
)

# From the supervisor to a worker.


class Load(Message, frozen=True):
    """A client's job. Comes with its ring's descriptor."""

    client: int
    job: Open
    ring_bytes: int


class Drop(Message, frozen=True):
    client: int


class Query(Message, frozen=True):
    """Without a `request` it is the last one, which a worker forgets after a second of rest."""

    request: bytes | None
    items: list[bytes]
    timeout_seconds: float
    runs_code: bool = False


class Allocation(Record, frozen=True):
    """Where in the arena a block goes."""

    payload: bytes
    is_permutation: bool
    offset: int
    size: int
    is_last: bool = False


class Decode(Message, frozen=True):
    """`ahead` are blocks that this worker's next tasks will probably bring."""

    client: int
    allocations: list[Allocation]
    timeout_seconds: float
    ahead: tuple[Allocation, ...] = ()


class Placement(Record, frozen=True):
    """Where a window's blocks lie, as int64 pairs of offset and size. `serial` is never reused."""

    serial: int
    payload: bytes
    allocations: bytes


class Assemble(Message, frozen=True):
    """It `is_retry` if a worker has died over it."""

    client: int
    offset: int
    size: int
    run: bytes
    placements: list[Placement]
    timeout_seconds: float
    is_retry: bool = False


Task: TypeAlias = Query | Decode | Assemble
Command: TypeAlias = Load | Drop | Query | Decode | Assemble

# From a worker to the supervisor.


class Ready(Message, frozen=True):
    pass


class Working(Message, frozen=True):
    """The task is slow, but not hung. Any `warning` is for its client."""

    warning: str = ""


class BlockResult(Record, frozen=True):
    """A block's true size. If that is more than its allocation, nothing usable was written."""

    size: int
    failure: Failure | None = None
    warning: str = ""


class Done(Message, frozen=True):
    """A task's outcome. An `outdated` worker did not run it: it holds old code, or no request."""

    results: list[bytes] = []
    blocks: list[BlockResult] = []
    failure: Failure | None = None
    stage_seconds: dict[str, float] = {}
    private_bytes: int = 0
    outdated: bool = False
    store_read_bytes: int = 0
    store_written_bytes: int = 0


Report: TypeAlias = Ready | Working | Done

STAGES = ("read", "decode", "gather", "transform")

encode = msgspec.msgpack.Encoder().encode
