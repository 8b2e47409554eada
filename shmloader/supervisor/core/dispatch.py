"""Which task runs next, and on which worker.

The client that has had the least worker time goes first. Within a client: requests, then slots
whose blocks are ready, then decodes in the order in which they are needed.
"""

import itertools
from collections import OrderedDict
from collections.abc import Collection

from shmloader.protocol import messages

from .blocks import BlockTable
from .prefetch import PrefetchAssignments
from .state import (
    Block,
    BlockKey,
    BlockState,
    ClientRecord,
    Decoding,
    Instruction,
    Kill,
    PendingRequest,
    PendingSlot,
    SlotState,
    Spawn,
    Start,
    Work,
    Worker,
    WorkerState,
    live_codes,
)

START_SECONDS = 60.0
ORPHAN_SECONDS = 3.0
STUCK_SECONDS = 5.0
_SURPLUS_SECONDS = 30.0
_FAILED_STARTS_PER_WORKER = 3

_SLOW_SECONDS = 0.05
_ACTIVE_SECONDS = 5.0
_CREDIT_SECONDS = 0.5
#: A worker that has been idle for less than this still remembers its last request.
_KNOWN_SECONDS = 0.25
_BLOCKS_PER_TASK = 16
_TASK_BYTES = 32 << 20
_READERS_KEPT = 1024


class WorkerTable:
    """How many workers there are, which may run what, and when one is replaced.

    At most `size` run at once, or one more while they are all stuck. A worker that has loaded a
    transform serves no other version of user code, so trainers with different code get processes
    of their own beyond that number.
    """

    def __init__(self, size: int, out: list[Instruction]) -> None:
        self.size = size
        self.workers: dict[int, Worker] = {}
        self.restarts = 0
        self.running = 0
        self._out = out
        self._ids = itertools.count()
        self._failed_starts = 0
        self._has_given_up = False

    def ready(self, worker: Worker, now: float) -> None:
        if worker.state is WorkerState.STARTING:
            worker.state, worker.since, worker.was_ready = WorkerState.IDLE, now, True
            self._failed_starts = 0

    def mark_busy(self, worker: Worker, work: Work, now: float) -> None:
        assert worker.state is WorkerState.IDLE
        worker.state, worker.work, worker.since = WorkerState.BUSY, work, now
        self.running += 1

    def mark_idle(self, worker: Worker, now: float) -> None:
        worker.state, worker.work, worker.slow, worker.since = WorkerState.IDLE, None, False, now
        self.running -= 1

    def kill(self, worker: Worker, kill_reason: str = "") -> None:
        if worker.state is not WorkerState.DYING:
            worker.state, worker.kill_reason = WorkerState.DYING, kill_reason
            self._out.append(Kill(worker.id))

    def remove(self, worker: Worker) -> bool:
        """Forget a reaped worker. Returns True once too many have failed to start."""
        del self.workers[worker.id]
        self.running -= worker.work is not None
        self._failed_starts += not worker.was_ready
        if self._failed_starts < _FAILED_STARTS_PER_WORKER * self.size:
            return False
        self._failed_starts, self._has_given_up = 0, True
        return True

    def idle_for(self, code: str) -> Worker | None:
        """An idle worker that can run `code`. An empty `code` is a task that runs no user code."""
        idle = [w for w in self.workers.values() if w.state is WorkerState.IDLE]
        fit = [w for w in idle if not code or w.code in ("", code)]
        # The one that has just finished still has its core and its caches.
        return max(fit, key=lambda w: (w.code == code, w.since), default=None)

    def spawn_for(self, code: str, live_codes: Collection[str], now: float) -> None:
        """Start a worker, if allowed, for a task that runs `code` and found no idle worker."""
        self._has_given_up = False
        if not code:
            return
        alive = self._alive()
        quota = min(self.size, -(-2 * self.size // len(live_codes)))
        if sum(worker.code in ("", code) for worker in alive) < quota:
            for worker in alive:
                if worker.state is WorkerState.IDLE and worker.code not in ("", *live_codes):
                    self.kill(worker)
                    break
            self._spawn(now)

    def is_stuck(self, now: float) -> bool:
        return self.running == self.size and all(
            now - worker.since > STUCK_SECONDS for worker in self.workers.values() if worker.work
        )

    def add_extra(self, now: float) -> None:
        if all(worker.work for worker in self.workers.values()):
            self._spawn(now)

    def replenish(self, now: float) -> None:
        if not self._has_given_up:
            for _ in range(self.size - len(self._alive())):
                self._spawn(now)

    def review(self, live_codes: Collection[str], now: float) -> bool:
        """Kill hung, surplus and orphaned workers. Returns whether another review is needed."""
        surplus = len(self._alive()) - self.size
        for worker in sorted(self._alive(), key=lambda w: (w.code in live_codes, w.since)):
            age = now - worker.since
            if worker.state is WorkerState.STARTING and age > START_SECONDS:
                self.kill(worker, f"not ready after {START_SECONDS:g} s")
            elif worker.work is not None:
                limit = worker.work.client.hello.timeout_seconds
                if min(age, now - worker.heard_at) > limit:
                    self.kill(worker, f"hung for over timeout={limit:g} s, so killed by SIGKILL")
                elif age > ORPHAN_SECONDS and _is_orphan(worker.work):
                    self.kill(worker, "its client has left")
            elif surplus > 0 and worker.state is WorkerState.IDLE:
                unused = worker.code and worker.code not in live_codes
                if unused or age > _SURPLUS_SECONDS:
                    self.kill(worker)
                    surplus -= 1
        return surplus > 0 or any(w.state is not WorkerState.IDLE for w in self.workers.values())

    def _alive(self) -> list[Worker]:
        return [w for w in self.workers.values() if w.state is not WorkerState.DYING]

    def _spawn(self, now: float) -> None:
        worker = Worker(next(self._ids), now)
        self.workers[worker.id] = worker
        self._out.append(Spawn(worker.id))


def _is_orphan(work: Work) -> bool:
    """Whether only a client that has left wants this task, which would hold a worker and a ring."""
    return work.client.gone and not (
        isinstance(work, Decoding) and any(block.holders for block in work.blocks)
    )


class Dispatcher:
    def __init__(self, table: BlockTable, pool: WorkerTable, out: list[Instruction]) -> None:
        self._table = table
        self._pool = pool
        self._out = out
        self._most_used_seconds = 0.0
        # Which worker has a reader that stands at the end of a block.
        self._readers: OrderedDict[BlockKey, Worker] = OrderedDict()
        self._assignments = PrefetchAssignments(self._may_fetch)

    def run(self, clients: Collection[ClientRecord], now: float) -> None:
        waiting = [c for c in clients if c.pending_requests or c.pending_slots or c.decoding]
        while waiting and self._pool.running < self._pool.size:
            client = min(waiting, key=lambda c: c.used_seconds + c.running * _SLOW_SECONDS)
            if self._start_one(client, clients, now):
                # An idle client saves up little, or it would shut the others out on its return.
                client.used_seconds = max(
                    client.used_seconds, self._most_used_seconds - _CREDIT_SECONDS
                )
                self._most_used_seconds = max(self._most_used_seconds, client.used_seconds)
            else:
                waiting.remove(client)
        shut_out = [client for client in waiting if not client.running]
        if shut_out and self._pool.is_stuck(now):
            # Otherwise one trainer's hung transform would block all others until its timeout.
            self._pool.add_extra(now)
            for client in sorted(shut_out, key=lambda c: c.used_seconds):
                if self._start_one(client, clients, now):
                    break

    def start(self, worker: Worker, work: Work, now: float) -> None:
        client, timeout = work.client, work.client.hello.timeout_seconds
        task: messages.Task
        if isinstance(work, PendingRequest):
            pairs = zip(work.message.items, work.results, strict=True)
            is_known = worker.request == work.request.name and now - worker.since < _KNOWN_SECONDS
            task = messages.Query(
                None if is_known else work.request.content,
                [i for i, r in pairs if r is None],
                timeout,
                bool(work.message.code),
            )
            worker.code = work.message.code or worker.code
        elif isinstance(work, Decoding):
            for block in work.blocks:
                block.state = BlockState.DECODING
                self._readers.pop(block.key, None)
                self._readers.pop((block.key[0], block.declared.after), None)  # It moves on.
                if not block.declared.is_last:
                    self._readers[block.key] = worker
            while len(self._readers) > _READERS_KEPT:
                self._readers.popitem(last=False)
            ahead = self._assignments.add(worker, client, work.blocks, self._pool.size)
            allocations = list(map(_allocation, work.blocks))
            task = messages.Decode(client.id, allocations, timeout, tuple(map(_allocation, ahead)))
        else:
            assert client.ring is not None
            work.state = SlotState.RUNNING
            worker.code = client.code or worker.code
            worker.slow = _is_slow(client)
            size = client.ring.slot_bytes
            placements = [self._table.placement(window) for window in work.windows]
            task = messages.Assemble(
                client.id,
                work.message.slot * size,
                size,
                work.message.run,
                placements,
                timeout,
                work.deaths.weight > 0,
            )
        worker.request = work.request.name if isinstance(work, PendingRequest) else None
        client.running += 1
        self._pool.mark_busy(worker, work, now)
        self._out.append(Start(worker.id, task))

    def _start_one(
        self, client: ClientRecord, clients: Collection[ClientRecord], now: float
    ) -> bool:
        pool = self._pool
        idle_worker = pool.idle_for("")
        if idle_worker is None:
            pool.spawn_for("", (), now)
        elif client.pending_requests:
            if worker := pool.idle_for(code := client.pending_requests[0].message.code):
                self.start(worker, client.pending_requests.popleft(), now)
                return True
            pool.spawn_for(code, live_codes(clients), now)
            return False
        if not client.ring_bytes:
            return False
        pending = next(filter(_can_run, client.pending_slots.values()), None)
        if pending is not None and not self._must_give_way(client, clients, now):
            if worker := pool.idle_for(client.code):
                self.start(worker, pending, now)
                return True
            pool.spawn_for(client.code, live_codes(clients), now)
            idle_worker = pool.idle_for("")  # A new worker may have replaced that one.
        if idle_worker is not None and (found := self._next_decode(client, idle_worker)):
            self.start(found[0], Decoding(client, found[1]), now)
            return True
        return False

    def _must_give_way(
        self, client: ClientRecord, clients: Collection[ClientRecord], now: float
    ) -> bool:
        """Slow jobs leave one worker free while a quick client is at work."""
        if not _is_slow(client):
            return False
        slow = sum(worker.slow for worker in self._pool.workers.values())
        return slow >= max(1, self._pool.size - 1) and any(
            not _is_slow(other) and now - other.active_at < _ACTIVE_SECONDS for other in clients
        )

    def _next_decode(
        self, client: ClientRecord, idle_worker: Worker
    ) -> tuple[Worker, list[Block]] | None:
        """A worker and the next block to decode, or several if enough remain for the others."""
        worker, blocks = idle_worker, list[Block]()
        most, room = 0, _TASK_BYTES
        for window in client.decoding:
            for block in window.missing:
                if block.state is not BlockState.RESERVED or block in blocks:
                    continue
                if (choice := self._worker_for(block, idle_worker)) is None:
                    continue
                if not blocks:
                    missing_count = max(len(window.missing), len(client.decoding))
                    worker = choice
                    most = min(_BLOCKS_PER_TASK, missing_count // (2 * self._pool.size))
                elif choice is not worker:
                    continue
                elif block.deaths.weight or block.size > room:
                    return worker, blocks
                blocks.append(block)
                room -= block.size
                # A block that has cost a worker runs alone, so that the error can name it.
                if len(blocks) >= most or block.deaths.weight:
                    return worker, blocks
        return (worker, blocks) if blocks else None

    def _worker_for(self, block: Block, idle_worker: Worker) -> Worker | None:
        """The worker that is fetching a block, or whose reader has reached it. None means wait."""
        if self._must_wait(block):
            return None
        reader = self._assignments.worker_for(block) or self._reader_for(block)
        if reader is None or reader.slow or reader.state is WorkerState.DYING:
            return idle_worker
        return reader if reader.state is WorkerState.IDLE else None

    def _may_fetch(self, block: Block, worker: Worker) -> bool:
        return self._reader_for(block) in (None, worker) and not self._must_wait(block)

    def _must_wait(self, block: Block) -> bool:
        """Whether a reader has yet to reach the block."""
        before = self._table.blocks.get((block.key[0], block.declared.after))
        # Waiting only for older blocks keeps blocks from waiting for each other in a circle.
        return before is not None and before.serial < block.serial and _will_be_decoded(before)

    def _reader_for(self, block: Block) -> Worker | None:
        return self._readers.get((block.key[0], block.declared.after))


def _can_run(pending: PendingSlot) -> bool:
    return pending.state is SlotState.ALLOCATED and not any(w.missing for w in pending.windows)


def _will_be_decoded(block: Block) -> bool:
    """A reserved block will be, unless no holder has a ring: no task runs for such a client."""
    return block.state is BlockState.DECODING or (
        block.state is BlockState.RESERVED and any(w.client.ring_bytes for w in block.holders)
    )


def _is_slow(client: ClientRecord) -> bool:
    may_be = client.job is not None and (bool(client.code) or client.job.may_be_slow)
    return may_be and (client.assemble_seconds is None or client.assemble_seconds > _SLOW_SECONDS)


def _allocation(block: Block) -> messages.Allocation:
    declared = block.declared
    return messages.Allocation(
        declared.payload, declared.is_permutation, block.offset, block.size, declared.is_last
    )
