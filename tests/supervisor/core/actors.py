"""The simulation's trainers and workers, and what a trainer may say."""

from dataclasses import dataclass, field

from shmloader.names import PAGE_BYTES as PAGE
from shmloader.protocol import messages as m

BLOCKS = 14


@dataclass(eq=False)
class PendingRun:
    """A slot that a trainer wants filled. Every other slot counts as leased."""

    run: bytes
    windows: list
    cancelled: bool = False


@dataclass(eq=False)
class Trainer:
    id: int
    senseless: bool
    job: m.Open | None = None
    gone: bool = False
    declared: m.Attach | None = None
    ring: m.Attach | None = None
    windows: dict = field(default_factory=dict)
    pending_slots: dict = field(default_factory=dict)
    asks: dict = field(default_factory=dict)
    read_corrupt_data: bool = False


@dataclass(eq=False)
class Process:
    """A worker. It touches `writes`, `reads` and `slot` until it answers or is reaped."""

    id: int
    ready: bool = False
    killed: bool = False
    hung: bool = False
    code: str = ""
    task: object = None
    slot: tuple | None = None
    writes: set = field(default_factory=set)
    reads: set = field(default_factory=set)


def pages(offset, size):
    return range(offset // PAGE, -(-(offset + size) // PAGE))


def some_window(rng, number, guesses):
    """Blocks come in row groups of four ranges, and the first is a shuffle."""
    requested = [
        m.BlockRequest(bytes([n]), guesses[n], "", bytes([n - 1]) if n % 4 else b"", n == 0)
        for n in sorted(rng.sample(range(BLOCKS), rng.choice([1, 1, 2, 3, 5])))
    ]
    return m.Declare(number, b"%d" % number, requested)


def senseless_request(rng, trainer, unique, budget):
    """A request that passes the decoder, whatever sense it makes."""

    def number():
        return rng.choice([0, 0, 1, 2, 2**62, *trainer.windows])

    def some(make):
        return [make() for _ in range(rng.choice([0, 1, 1, 2, 5]))]

    def declared():
        payload, after = (bytes([rng.randrange(BLOCKS)]) for _ in range(2))
        size = rng.choice([1, PAGE, 3 * PAGE + 1, budget, 2**62])
        return m.BlockRequest(payload, size, "\x1b", after, rng.random() < 0.2)

    progress = m.Progress(number(), number(), number(), rng.choice([0, 1e15]))
    requests = {
        m.Hello("", 1): 1,
        m.Open(b"a", b"", "", "", True, number()): 1,
        m.Attach(rng.choice([1, m.MAX_SLOTS]), rng.choice([1, PAGE, 2**62])): 2,
        m.Ping(progress): 4,
        m.Cancel(): 2,
    }
    choices = [
        *rng.choices(list(requests), list(requests.values()), k=2),
        m.Ask(unique, b"", some(bytes), True, ""),
        m.Declare(rng.choice([unique, unique, number()]), b"", some(declared)),
        m.Declare(unique, b"", some(declared)),
        m.Forget(some(number)),
        m.FillSlot(rng.choice([0, 1, number()]), some(number), b"%d" % unique, "", progress),
    ]
    return rng.choice(choices)
