"""The scheduler's records and their states, the events that it takes, and its instructions."""

import enum
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from shmloader.protocol import messages

#: The hash of a recipe, and a block's payload. Clients with equal keys share the block.
BlockKey: TypeAlias = tuple[bytes, bytes]


class BlockState(enum.Enum):
    """ABSENT -allocate-> RESERVED -start-> DECODING -done-> READY -evict-> ABSENT.

    A decode that dies or fails goes back to RESERVED; one that needs more room, to ABSENT.
    """

    ABSENT = enum.auto()
    RESERVED = enum.auto()
    DECODING = enum.auto()
    READY = enum.auto()


class SlotState(enum.Enum):
    """A pending slot goes WAITING -> ALLOCATED -> RUNNING, and is then returned to its client.

    ALLOCATED means that all its windows have memory, and keep it. If its worker dies, the slot
    goes back to ALLOCATED; if one of its blocks outgrows the free memory, to WAITING.
    """

    WAITING = enum.auto()
    ALLOCATED = enum.auto()
    RUNNING = enum.auto()


class WorkerState(enum.Enum):
    """STARTING -> IDLE <-> BUSY; any of them -> DYING -> reaped."""

    STARTING = "starting"
    IDLE = "idle"
    BUSY = "busy"
    DYING = "dying"


@dataclass(eq=False, slots=True)
class Deaths:
    """Counts the workers that died during a task. One that may not have begun it counts 1/4."""

    weight: float = 0.0

    def add(self, unread: bool) -> bool:
        """Count one death. Returns whether to give the task up."""
        self.weight += 0.25 if unread else 1.0
        return self.weight >= 3


@dataclass(eq=False, slots=True)
class Block:
    """A decoded range. `holders` are the allocated windows that pin it; `wanted` counts all."""

    key: BlockKey
    serial: int
    declared: messages.BlockRequest
    size: int
    dataset: str
    state: BlockState = BlockState.ABSENT
    offset: int = 0
    exact_size: int = 0
    holders: dict["Window", None] = field(default_factory=dict)
    wanted: int = 0
    cached: bool = False
    warning: str = ""
    deaths: Deaths = field(default_factory=Deaths)


@dataclass(eq=False, slots=True)
class Window:
    """Blocks that are allocated together. `missing` are those that are not decoded yet.

    `pending_slots` counts the slots that read it, and `relying_slots` those that are past WAITING.
    """

    client: "ClientRecord"
    payload: bytes
    blocks: list[Block]
    request_bytes: int
    allocated: bool = False
    forgotten: bool = False
    announced: bool = False
    missing: dict[Block, None] = field(default_factory=dict)
    pending_slots: int = 0
    relying_slots: int = 0
    failure: messages.Failure | None = None
    placement: messages.Placement | None = None


@dataclass(eq=False, slots=True)
class PendingSlot:
    """A slot that its client wants filled. It is also the work of assembling a run into it."""

    client: "ClientRecord"
    serial: int
    message: messages.FillSlot
    windows: list[Window]
    state: SlotState = SlotState.WAITING
    cancelled: bool = False
    deaths: Deaths = field(default_factory=Deaths)


class Request(NamedTuple):
    """A client's encoded request. `name` is the client's id and the request's serial number."""

    name: tuple[int, int]
    content: bytes


@dataclass(eq=False, slots=True)
class PendingRequest:
    """`results` has None for each item whose response was not cached."""

    client: "ClientRecord"
    message: messages.Ask
    request: Request
    results: list[bytes | None]
    request_bytes: int
    deaths: Deaths = field(default_factory=Deaths)


@dataclass(eq=False, slots=True)
class Decoding:
    client: "ClientRecord"
    blocks: list[Block]


Work: TypeAlias = PendingRequest | Decoding | PendingSlot


@dataclass(eq=False, slots=True)
class ClientRecord:
    """A client, for one connection. It outlives the socket until its running tasks have ended.

    Attributes:
        ring: The ring that it has or waits for. `ring_bytes` is 0 until that has memory.
        abandoned_slots: Slots, as offset and size, that were handed back after it had left.
        request_bytes: What its windows and slots keep of the supervisor's own memory.
        ahead: Declared windows that were never allocated, soonest first.
        decoding: Allocated windows with blocks missing, soonest first.
        used_seconds: Worker time; the client with the least goes first.
        assemble_seconds: How long its last slot took to fill; None before the first.
        request_code: Names the user code, such as `prepare`, that its requests last ran.
        samples: Recent (time, progress) pairs, for rates.
    """

    id: int
    pid: int
    hello: messages.Hello
    active_at: float
    gone: bool = False
    awaits_left: bool = False
    job: messages.Open | None = None
    recipe_hash: bytes = b""
    ring: messages.Attach | None = None
    ring_bytes: int = 0
    abandoned_slots: list[tuple[int, int]] = field(default_factory=list)
    request: Request | None = None
    pending_requests: deque[PendingRequest] = field(default_factory=deque)
    windows: dict[int, Window] = field(default_factory=dict)
    block_count: int = 0
    request_bytes: int = 0
    ahead: dict[Window, None] = field(default_factory=dict)
    ahead_tried: int = -1
    decoding: dict[Window, None] = field(default_factory=dict)
    pending_slots: dict[int, PendingSlot] = field(default_factory=dict)
    running: int = 0
    request_code: str = ""
    store_read_bytes: int = 0
    store_written_bytes: int = 0
    used_seconds: float = 0.0
    assemble_seconds: float | None = None
    stage_seconds: dict[str, float] = field(default_factory=dict)
    recent_seconds: dict[str, float] = field(default_factory=dict)
    progress: messages.Progress = field(default_factory=messages.Progress)
    samples: deque[tuple[float, messages.Progress]] = field(default_factory=lambda: deque(maxlen=8))

    @property
    def code(self) -> str:
        return self.job.code if self.job else ""


def live_codes(clients: Iterable[ClientRecord]) -> set[str]:
    """The versions of users' code that workers may yet be asked to run."""
    return {code for client in clients for code in (client.code, client.request_code) if code}


@dataclass(eq=False, slots=True)
class Worker:
    """A worker. `code` names the user code that it has loaded, and `request` its last request."""

    id: int
    since: float
    state: WorkerState = WorkerState.STARTING
    code: str = ""
    request: tuple[int, int] | None = None
    work: Work | None = None
    slow: bool = False
    kill_reason: str = ""
    was_ready: bool = False
    heard_at: float = 0.0
    private_bytes: int = 0


# Events: what the scheduler is told.


class ClientJoined(Struct, frozen=True):
    client: int
    pid: int
    hello: messages.Hello


class ClientSent(Struct, frozen=True):
    client: int
    message: messages.ClientMessage


class ClientLeft(Struct, frozen=True):
    client: int


class WorkerSent(Struct, frozen=True):
    worker: int
    report: messages.Report


class WorkerDied(Struct, frozen=True):
    """The worker is reaped, so it writes no more. With `unread`, it may never have got its task."""

    worker: int
    cause: str
    unread: bool = False
    #: Whether SIGABRT ended it, as when a library gives up on a damaged file.
    aborted: bool = False


class RingRefused(Struct, frozen=True):
    """The system refused the memory for a `MakeRing`."""

    client: int


Event: TypeAlias = ClientJoined | ClientSent | ClientLeft | WorkerSent | WorkerDied | RingRefused


# Instructions: what the scheduler wants done.


class Tell(Struct, frozen=True):
    client: int
    reply: messages.Reply


class Expel(Struct, frozen=True):
    """Close the connection of a client that broke the protocol. The scheduler has forgotten it."""

    client: int
    reason: str


class MakeRing(Struct, frozen=True):
    """Make the client's ring, and send it with `Attached`."""

    client: int
    job: messages.Open
    size: int


class DropRing(Struct, frozen=True):
    """Close a ring that no worker writes to, and free the slots that nobody will read."""

    client: int
    abandoned_slots: list[tuple[int, int]]


class Punch(Struct, frozen=True):
    """Give a free part of the arena back to the system."""

    offset: int
    size: int


class Spawn(Struct, frozen=True):
    worker: int


class Start(Struct, frozen=True):
    worker: int
    task: messages.Task


class Kill(Struct, frozen=True):
    worker: int


Instruction: TypeAlias = Tell | Expel | MakeRing | DropRing | Punch | Spawn | Start | Kill
