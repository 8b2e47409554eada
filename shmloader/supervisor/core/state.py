"""The scheduler's records and their states, the events that it takes, and its instructions."""

import enum
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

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
    """The workers that a task has cost. Those that may not have begun it count for a quarter."""

    weight: float = 0.0

    def add(self, unread: bool) -> bool:
        """Count one, and say whether to give up."""
        self.weight += 0.25 if unread else 1.0
        return self.weight >= 3


@dataclass(eq=False, slots=True)
class Block:
    """`holders` are the allocated windows that pin it; `wanted` counts declared windows."""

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
    """While `allocated`, all its blocks have memory, and `missing` are those that are not ready.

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
    """`name` is its client's id, and its number among that one's requests."""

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
        ring: The ring that it has or waits for; `ring_bytes` is what it holds.
        abandoned_slots: Slots, as offset and size, that were handed back after it had left.
        request_bytes: What its windows and slots keep of the supervisor's own memory.
        ahead: Declared windows that were never allocated, soonest first.
        decoding: Allocated windows with blocks missing, soonest first.
        used_seconds: Worker time; the client with the least goes first.
        assemble_seconds: How long its last slot took to fill; None before the first.
        request_code: The users' code that its last such request ran.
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
    """`code` names the user code that it has loaded, and `request` what its last task asked."""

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


@dataclass(frozen=True, slots=True)
class ClientJoined:
    client: int
    pid: int
    hello: messages.Hello


@dataclass(frozen=True, slots=True)
class ClientSpoke:
    client: int
    message: messages.ClientMessage


@dataclass(frozen=True, slots=True)
class ClientLeft:
    client: int


@dataclass(frozen=True, slots=True)
class WorkerSpoke:
    worker: int
    report: messages.Report


@dataclass(frozen=True, slots=True)
class WorkerDied:
    """The worker is reaped, so it writes no more. With `unread`, it may never have got its task."""

    worker: int
    cause: str
    unread: bool = False
    #: Whether SIGABRT ended it, as when a library gives up on a damaged file.
    aborted: bool = False


@dataclass(frozen=True, slots=True)
class RingRefused:
    """The system would not carry out a `MakeRing`."""

    client: int


Event: TypeAlias = ClientJoined | ClientSpoke | ClientLeft | WorkerSpoke | WorkerDied | RingRefused


# Instructions: what the scheduler wants done.


@dataclass(frozen=True, slots=True)
class Tell:
    client: int
    reply: messages.Reply


@dataclass(frozen=True, slots=True)
class Expel:
    """Close the connection of a client that broke the protocol. It has left already."""

    client: int
    reason: str


@dataclass(frozen=True, slots=True)
class MakeRing:
    """Make the client's ring, and send it with `Attached`."""

    client: int
    job: messages.Open
    size: int


@dataclass(frozen=True, slots=True)
class DropRing:
    """Let go of a ring that no worker writes to. `abandoned_slots` were filled for nobody."""

    client: int
    abandoned_slots: list[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Punch:
    """Give a free part of the arena back to the system."""

    offset: int
    size: int


@dataclass(frozen=True, slots=True)
class Spawn:
    worker: int


@dataclass(frozen=True, slots=True)
class Start:
    worker: int
    task: messages.Task


@dataclass(frozen=True, slots=True)
class Kill:
    worker: int


Instruction: TypeAlias = Tell | Expel | MakeRing | DropRing | Punch | Spawn | Start | Kill
