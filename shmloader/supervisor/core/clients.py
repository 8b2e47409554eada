"""Each client's ring, windows and pending slots, and the queue for memory.

Memory goes to the oldest request first: rings, then slots. Decoding ahead gets what is left.
"""

import hashlib
import itertools
from collections import deque

from shmloader.errors import MemoryBudgetError
from shmloader.names import PAGE_BYTES
from shmloader.protocol import messages
from shmloader.protocol.messages import MAX_BLOCKS, MAX_WINDOWS
from shmloader.text import size_text

from .blocks import BlockTable
from .state import (
    Block,
    ClientRecord,
    DropRing,
    Instruction,
    MakeRing,
    PendingSlot,
    SlotState,
    Tell,
    Window,
)

MAX_REQUEST_BYTES = 1 << 30


class Violation(Exception):
    """A client asked for something that the protocol forbids."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Violation(reason)


def require_room(request_bytes: int) -> None:
    """Requests are kept in the supervisor's own memory, which no client may use up."""
    if request_bytes > MAX_REQUEST_BYTES:
        raise Violation(f"over {size_text(MAX_REQUEST_BYTES)} of requests at once")


class ClientTable:
    def __init__(self, table: BlockTable, out: list[Instruction]) -> None:
        self.clients: dict[int, ClientRecord] = {}
        self._table = table
        self._out = out
        self._rings: deque[ClientRecord] = deque()
        self._waiting: dict[PendingSlot, None] = {}
        self._serials = itertools.count()

    def open(self, client: ClientRecord, job: messages.Open) -> None:
        require(client.job is None, "a second job on one connection")
        client.job, client.recipe_hash = job, hashlib.blake2b(job.recipe, digest_size=16).digest()

    def attach(self, client: ClientRecord, ring: messages.Attach) -> None:
        require(client.job is not None, "a ring before a job")
        require(
            not client.pending_slots and client not in self._rings, "a new ring while one is in use"
        )
        require(ring.slot_bytes % PAGE_BYTES == 0, "slots that are not whole pages")
        self.drop_ring(client)
        client.ring = ring
        admitted = [c for c in self.clients.values() if c.ring and c.job]
        blocks = max(c.job.need_bytes for c in admitted if c.job)
        if self._promised_bytes() + blocks > self._table.arena.budget_bytes:
            failure = self._budget_failure(client, blocks)
            client.ring = None
            self._out.append(Tell(client.id, messages.Attached(failure)))
        else:
            self._rings.append(client)

    def declare(self, client: ClientRecord, message: messages.Declare) -> None:
        require(client.job is not None, "a window before a job")
        require(message.window not in client.windows, "a window declared twice")
        require(len(client.windows) < MAX_WINDOWS, f"over {MAX_WINDOWS} windows at once")
        blocks = client.block_count + len(message.blocks)
        require(blocks <= MAX_BLOCKS, f"over {MAX_BLOCKS} blocks at once; lower shuffle_window")
        size = len(message.payload)
        size += sum(len(b.payload) + len(b.after) + len(b.label) for b in message.blocks)
        require_room(client.request_bytes + size)
        window = client.windows[message.window] = self._table.declare(client, message, size)
        client.ahead[window] = None
        client.ahead_tried = -1

    def forget(self, client: ClientRecord, numbers: list[int]) -> None:
        for number in numbers:
            require(number in client.windows, "forgetting an unknown window")
            window = client.windows.pop(number)
            window.forgotten = True
            if not window.pending_slots:
                self._table.forget(window)
        client.ahead_tried = -1

    def add_slot(self, client: ClientRecord, message: messages.FillSlot) -> None:
        """Queue a slot to be filled. `allocate` finds memory, and `return_slot` ends it."""
        slots = client.ring.slots if client.ring and client.ring_bytes else 0
        require(message.slot < slots, "a slot that is not this client's")
        require(message.slot not in client.pending_slots, "a slot that is pending already")
        require(all(n in client.windows for n in message.windows), "a run from an unknown window")
        require(len(set(message.windows)) == len(message.windows), "a window named twice")
        client.request_bytes += _message_bytes(message)
        require_room(client.request_bytes)
        windows = [client.windows[number] for number in message.windows]
        pending = client.pending_slots[message.slot] = PendingSlot(
            client, next(self._serials), message, windows
        )
        self._waiting[pending] = None
        for window in windows:
            window.pending_slots += 1
        if failure := next((w.failure for w in windows if w.failure), None):
            self.return_slot(pending, failure=failure)

    def cancel(self, client: ClientRecord, failure: messages.Failure | None = None) -> None:
        for pending in list(client.pending_slots.values()):
            if pending.state is not SlotState.RUNNING:
                self.return_slot(pending, failure=failure)
            elif failure is None:
                pending.cancelled = True

    def return_slot(
        self, pending: PendingSlot, result: bytes = b"", failure: messages.Failure | None = None
    ) -> None:
        """Hand the slot back to its client. No task may still be writing to it."""
        client, slot = pending.client, pending.message.slot
        if not client.gone:
            self._out.append(Tell(client.id, messages.Returned(slot, result, failure)))
        elif client.ring:
            client.abandoned_slots.append((slot * client.ring.slot_bytes, client.ring.slot_bytes))
        del client.pending_slots[slot]
        client.request_bytes -= _message_bytes(pending.message)
        self._waiting.pop(pending, None)
        for window in pending.windows:
            window.pending_slots -= 1
            window.relying_slots -= pending.state is not SlotState.WAITING
            if window.forgotten and not window.pending_slots:
                self._table.forget(window)

    def fail_block(self, client: ClientRecord, block: Block, failure: messages.Failure) -> None:
        """Fail the client's windows that hold `block`. Other clients will try it for themselves."""
        for window in [w for w in block.holders if w.client is client]:
            self.fail_window(window, failure)

    def fail_window(self, window: Window, failure: messages.Failure) -> None:
        window.failure = failure
        for pending in list(window.client.pending_slots.values()):
            if window in pending.windows:
                self.return_slot(pending, failure=failure)
        self._table.revoke(window)

    def requeue(self, block: Block) -> None:
        """After `block` has lost its memory, make the slots that read it wait again, in order."""
        for window in list(block.holders):
            for pending in window.client.pending_slots.values():
                if pending.state is SlotState.ALLOCATED and window in pending.windows:
                    pending.state = SlotState.WAITING
                    self._waiting[pending] = None
                    for other in pending.windows:
                        other.relying_slots -= 1
            self._table.revoke(window)
        self._waiting = dict.fromkeys(sorted(self._waiting, key=lambda pending: pending.serial))

    def leave(self, client: ClientRecord) -> None:
        del self.clients[client.id]
        client.gone = True
        client.pending_requests.clear()
        if client in self._rings:
            self._rings.remove(client)
        self.cancel(client)
        self.forget(client, list(client.windows))
        self.release_if_gone(client)

    def release_if_gone(self, client: ClientRecord) -> None:
        """Free what a client that has left still holds, once no task of its own is running."""
        if client.gone and not client.running:
            self.drop_ring(client)
            self._table.arena.cool()
            if client.awaits_left:
                self._out.append(Tell(client.id, messages.Left()))

    def allocate(self) -> None:
        """Give memory to waiting rings, then to slots' windows, then to windows declared ahead."""
        table = self._table
        while self._rings:
            client = self._rings[0]
            assert client.ring is not None and client.job is not None
            size = client.ring.slots * client.ring.slot_bytes
            if not table.make_room(size, keep=()):
                return
            table.arena.add_ring(size)
            client.ring_bytes = size
            self._out.append(MakeRing(self._rings.popleft().id, client.job, size))
        while self._waiting:
            pending = next(iter(self._waiting))
            if not all(window.allocated for window in pending.windows):
                blocks = {block for window in pending.windows for block in window.blocks}
                need = sum(block.size for block in blocks)
                if need + self._promised_bytes() > table.arena.budget_bytes:
                    self.return_slot(
                        pending,
                        failure=self._budget_failure(pending.client, need, _outgrown(blocks)),
                    )
                    continue
                if not table.allocate(pending.windows, insist=True):
                    return
            del self._waiting[pending]
            pending.state = SlotState.ALLOCATED
            for window in pending.windows:
                window.relying_slots += 1
        for client in self.clients.values():
            if client.ahead and client.ring_bytes and client.ahead_tried != table.changes:
                while client.ahead and table.allocate([next(iter(client.ahead))], insist=False):
                    pass
                client.ahead_tried = table.changes

    def drop_ring(self, client: ClientRecord) -> None:
        if client.ring_bytes:
            self._table.arena.ring_bytes -= client.ring_bytes
            self._table.changes += 1
            self._out.append(DropRing(client.id, client.abandoned_slots))
        client.ring, client.ring_bytes, client.abandoned_slots = None, 0, []

    def _promised_bytes(self) -> int:
        return sum(c.ring.slots * c.ring.slot_bytes for c in self.clients.values() if c.ring)

    def _budget_failure(
        self, client: ClientRecord, block_bytes: int, cause: str = ""
    ) -> messages.Failure:
        assert client.ring is not None
        ring, rings = client.ring.slots * client.ring.slot_bytes, self._promised_bytes()
        parts = f"{size_text(block_bytes)} of decoded blocks, {size_text(ring)} of batches"
        remedy = "Raise memory"
        if rings > ring:
            parts += f", {size_text(rings - ring)} of other clients' batches"
            remedy += ", or close another client"
        need, budget = block_bytes + rings, self._table.arena.budget_bytes
        memory = size_text(budget) if budget else "under one page (a size with no unit is bytes)"
        return messages.Failure.of(
            MemoryBudgetError(
                f"{need} bytes of shared memory are needed ({size_text(need)}: {parts}), but the "
                f"pool's memory is {memory}. {cause}{remedy}."
            )
        )


def _outgrown(blocks: set[Block]) -> str:
    """A sentence about the block that most outgrew its estimate, if any did."""
    block = max(blocks, key=lambda block: block.size - block.declared.size)
    estimate, label = block.declared.size, block.declared.label
    if block.size <= 2 * estimate + PAGE_BYTES:
        return ""
    return (
        f"The metadata suggests {size_text(estimate)} for {label}, which gave "
        f"{size_text(block.size)}; `shmloader inspect` suggests a shuffle_window for such data. "
    )


def _message_bytes(message: messages.FillSlot) -> int:
    return len(message.run) + 48 * len(message.windows)
