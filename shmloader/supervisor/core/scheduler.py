"""All that the supervisor decides: events in, instructions out, with no I/O and no clock.

    client --Declare---> window --allocate--> blocks --Decode--> worker
    client --FillSlot--> pending slot --(blocks ready)--Assemble--> worker --Done--> Returned

Every task is idempotent, so a dead worker's task is simply started again.
"""

import hashlib
from collections import OrderedDict

from shmloader.errors import DataError, ServiceError, WorkerError
from shmloader.protocol import messages
from shmloader.protocol.messages import MAX_MESSAGE_BYTES
from shmloader.text import printable, size_text

from .blocks import Arena, BlockTable
from .clients import ClientTable, Violation, require, require_room
from .dispatch import Dispatcher, WorkerTable
from .state import (
    Block,
    BlockState,
    ClientJoined,
    ClientLeft,
    ClientRecord,
    ClientSent,
    Deaths,
    Decoding,
    Event,
    Expel,
    Instruction,
    PendingRequest,
    PendingSlot,
    Request,
    RingRefused,
    SlotState,
    Tell,
    Work,
    Worker,
    WorkerDied,
    WorkerSent,
    WorkerState,
    live_codes,
)

_CACHE_BYTES = 64 << 20
_CACHE_ENTRY_BYTES = 200

MAX_PENDING_REQUESTS = 256
REVIEW_SECONDS = 0.25
UNUSED_SECONDS = 300.0
_SAMPLE_SECONDS = 0.5
_RECENT_SECONDS = 5.0


class Scheduler:
    """Call `handle` for each event, then `advance`, and carry out its instructions in order.

    `now` is any clock that does not run backwards. `advance` is due again at `wake_at`.
    """

    def __init__(
        self, workers: int, memory_bytes: int, arena_bytes: int, worker_bytes: int
    ) -> None:
        self._out: list[Instruction] = []
        self.arena = Arena(memory_bytes, arena_bytes, self._out)
        self.table = BlockTable(self.arena)
        self.worker_table = WorkerTable(workers, self._out)
        self.client_table = ClientTable(self.table, self._out)
        self.decoded_bytes = 0
        self.wake_at: float | None = 0.0
        self._dispatcher = Dispatcher(self.table, self.worker_table, self._out)
        self._responses = ResponseCache()
        self._worker_bytes = worker_bytes
        self._now = 0.0

    def handle(self, event: Event, now: float) -> None:
        self._now = now
        self._review_soon()
        clients = self.client_table.clients
        match event:
            case WorkerSent(worker, messages.Done() as done):
                self._done(self.worker_table.workers[worker], done)
            case ClientSent(number, message) if number in clients:
                try:
                    self._serve(clients[number], message)
                except Violation as violation:
                    self.client_table.leave(clients[number])
                    self._out.append(Expel(number, str(violation)))
            case WorkerSent(worker, messages.Working(warning)):
                self.worker_table.workers[worker].heard_at = now
                if warning and (work := self.worker_table.workers[worker].work):
                    self._warn(work.client, warning, once=True)
            case WorkerSent(worker):
                self.worker_table.ready(self.worker_table.workers[worker], now)
            case WorkerDied(worker):
                self._died(self.worker_table.workers[worker], event)
            case ClientJoined(number, pid, hello):
                clients[number] = ClientRecord(number, pid, hello, now)
            case ClientLeft(number) if number in clients:
                self.client_table.leave(clients[number])
            case RingRefused(number) if number in clients:
                self.client_table.drop_ring(clients[number])

    def advance(self, now: float) -> list[Instruction]:
        self._now = now
        if self.wake_at is not None and now >= self.wake_at:
            self._review()
        self.client_table.allocate()
        self._dispatcher.run(self.client_table.clients.values(), now)
        self.worker_table.replenish(now)
        if self._out:
            self._review_soon()
        instructions = self._out.copy()
        self._out.clear()
        return instructions

    def _serve(self, client: ClientRecord, message: messages.ClientMessage) -> None:
        match message:
            case messages.FillSlot():
                self._record_progress(client, message.progress)
                self.client_table.add_slot(client, message)
            case messages.Declare():
                self.client_table.declare(client, message)
            case messages.Forget():
                self.client_table.forget(client, message.windows)
            case messages.Cancel():
                self.client_table.cancel(client)
            case messages.Leave():
                client.awaits_left = True
                self.client_table.leave(client)
            case messages.Ping():
                self._record_progress(client, message.progress)
                self._out.append(Tell(client.id, messages.Pong()))
            case messages.Ask():
                self._ask(client, message)
            case messages.Open():
                self.client_table.open(client, message)
            case messages.Attach():
                self.client_table.attach(client, message)
            case _:
                raise Violation("a second greeting")

    def _ask(self, client: ClientRecord, message: messages.Ask) -> None:
        require(
            len(client.pending_requests) < MAX_PENDING_REQUESTS,
            f"over {MAX_PENDING_REQUESTS} requests at once",
        )
        size = len(message.request or b"") + sum(map(len, message.items)) + 64 * len(message.items)
        require_room(size + sum(pending.request_bytes for pending in client.pending_requests))
        if message.request is not None:
            number = client.request.name[1] + 1 if client.request else 0
            client.request = Request((client.id, number), message.request)
        if client.request is None:
            raise Violation("a repeated request with none before it")
        client.active_at, client.request_code = self._now, message.code or client.request_code
        pending = PendingRequest(client, message, client.request, [None] * len(message.items), size)
        if message.remember:
            pending.results = self._responses.get_all(pending.request.content, message.items)
        if None in pending.results:
            client.pending_requests.append(pending)
        else:
            self._respond(pending, [])

    def _record_progress(self, client: ClientRecord, progress: messages.Progress) -> None:
        client.active_at, client.progress = self._now, progress
        if not client.samples or self._now - client.samples[-1][0] >= _SAMPLE_SECONDS:
            client.samples.append((self._now, progress))
        if client.job:
            self.table.touch(client.job.dataset, self._now)

    def _done(self, worker: Worker, done: messages.Done) -> None:
        """A worker has finished a decode, a request, or the assembling of a run."""
        if worker.state is not WorkerState.BUSY or (work := worker.work) is None:
            return  # The worker is being killed, and `_died` will handle its task.
        if not _is_complete(work, done):
            self.worker_table.kill(worker, "its response did not match its task")
            return
        client, seconds = work.client, self._now - worker.since
        self.worker_table.mark_idle(worker, self._now)
        self._charge(client, seconds, done.stage_seconds)
        worker.private_bytes = done.private_bytes
        client.store_read_bytes += done.store_read_bytes
        client.store_written_bytes += done.store_written_bytes
        grown = []
        if isinstance(work, Decoding):
            pairs = zip(work.blocks, done.blocks, strict=True)
            grown = [block for block, result in pairs if self._decoded(client, block, result)]
        elif done.outdated:
            if isinstance(work, PendingRequest):
                client.pending_requests.appendleft(work)
            else:
                self._retry(work)
            self.worker_table.kill(worker)
        elif isinstance(work, PendingRequest):
            self._respond(work, done.results, done.failure)
        else:
            client.assemble_seconds = seconds
            self._warn_of_blocks(work)
            self.client_table.return_slot(work, b"".join(done.results), done.failure)
        if grown := [block for block in grown if block.state is BlockState.RESERVED]:
            if client.ring_bytes and not client.gone:
                # This worker still holds the decoded rows, so it can write them at once.
                self._dispatcher.start(worker, Decoding(client, grown), self._now)
        elif done.private_bytes > self._worker_bytes and not done.outdated:
            self.worker_table.restarts += 1
            self.worker_table.kill(worker)
            limit = size_text(self._worker_bytes)
            text = f"Workers that pass worker_memory ({limit}) are being replaced."
            self._warn(client, text, once=True)
        self.client_table.release_if_gone(client)

    def _decoded(self, client: ClientRecord, block: Block, result: messages.BlockResult) -> bool:
        """Record the outcome of decoding a block. Returns True if it was given more room."""
        if result.failure is not None:
            if result.failure.is_a(DataError):
                self._responses.clear()  # A file may have changed in a way that its listing hid.
            self._undo(block)
            self.client_table.fail_block(client, block, result.failure)
        elif result.size > block.size:
            if self.table.grow(block, result.size):
                return True
            self.client_table.requeue(block)
        else:
            self.decoded_bytes += 0 if block.declared.is_permutation else result.size
            block.warning, block.deaths = result.warning, Deaths()
            if block.warning:
                for reader in dict.fromkeys(window.client for window in block.holders):
                    self._warn(reader, block.warning, once=True)
            self.table.finish(block, result.size)
        return False

    def _warn_of_blocks(self, pending: PendingSlot) -> None:
        """Pass on the warnings of blocks that were decoded for somebody else."""
        for window in pending.windows:
            if not window.announced:
                window.announced = True
                for text in {block.warning for block in window.blocks if block.warning}:
                    self._warn(pending.client, text, once=True)

    def _respond(
        self, pending: PendingRequest, fresh: list[bytes], failure: messages.Failure | None = None
    ) -> None:
        message, results = pending.message, []
        if failure is None:
            supply = iter(fresh)
            results = [next(supply) if result is None else result for result in pending.results]
            if message.remember and fresh:
                self._responses.put_all(pending.request.content, message.items, results)
            if sum(map(len, results)) > MAX_MESSAGE_BYTES:
                error = ServiceError(
                    "A response is too large to send; use fewer files", code="refused"
                )
                results, failure = [], messages.Failure.of(error)
        elif failure.is_a(DataError):
            self._responses.clear()
        if not pending.client.gone:
            self._out.append(
                Tell(pending.client.id, messages.Response(message.ticket, results, failure))
            )

    def _died(self, worker: Worker, death: WorkerDied) -> None:
        planned = worker.state is WorkerState.DYING and not worker.kill_reason
        cause, unread = worker.kill_reason or death.cause, death.unread
        worker.state = WorkerState.DYING
        if self.worker_table.remove(worker):
            self._fail_all(cause)
        if planned:
            return
        self.worker_table.restarts += 1
        if (work := worker.work) is None:
            for client in self.client_table.clients.values():
                self._warn(client, f"A worker died ({cause}) and is being replaced.")
            return
        client = work.client
        self._charge(client, self._now - worker.since, {})
        label = printable(
            work.blocks[0].declared.label if isinstance(work, Decoding) else work.message.label
        )
        self._warn(client, f"A worker died ({cause}) during {label} and is being replaced.")
        failure = messages.Failure.of(
            WorkerError(
                f"Three workers in a row died ({cause}) during {label}. If they ran out of memory "
                "or time, lower batch_size or raise timeout; otherwise the file or the transform "
                "crashes them.",
                code="worker_aborted" if death.aborted and not worker.kill_reason else None,
            )
        )
        if isinstance(work, Decoding):
            for block in work.blocks:
                self._undo(block)
                if block.deaths.add(unread):
                    block.deaths = Deaths()
                    self.client_table.fail_block(client, block, failure)
        elif isinstance(work, PendingRequest):
            if work.deaths.add(unread) or client.gone:
                self._respond(work, [], failure)
            else:
                client.pending_requests.appendleft(work)
        elif work.deaths.add(unread):
            self.client_table.return_slot(work, failure=failure)
        else:
            self._retry(work)
        self.client_table.release_if_gone(client)

    def _fail_all(self, cause: str) -> None:
        failure = messages.Failure.of(
            WorkerError(
                f"Workers cannot start ({cause}). Their error is on the supervisor's standard "
                "error; check that this Python can import shmloader.workers, numpy and pyarrow.",
                code="worker_start",
            )
        )
        for client in self.client_table.clients.values():
            while client.pending_requests:
                self._respond(client.pending_requests.popleft(), [], failure)
            self.client_table.cancel(client, failure)
            for window in list(client.decoding):
                self.table.revoke(window)

    def _retry(self, pending: PendingSlot) -> None:
        pending.state = SlotState.ALLOCATED
        if pending.cancelled:
            self.client_table.return_slot(pending)

    def _undo(self, block: Block) -> None:
        block.state = BlockState.RESERVED
        self.table.settle(block)

    def _charge(self, client: ClientRecord, seconds: float, stages: dict[str, float]) -> None:
        client.running -= 1
        client.used_seconds += seconds
        fading = _RECENT_SECONDS / (_RECENT_SECONDS + seconds)
        for stage in messages.STAGES:
            spent = stages.get(stage, 0.0)
            client.stage_seconds[stage] = client.stage_seconds.get(stage, 0.0) + spent
            client.recent_seconds[stage] = client.recent_seconds.get(stage, 0.0) * fading + spent

    def _warn(self, client: ClientRecord, text: str, *, once: bool = False) -> None:
        if not client.gone:
            self._out.append(Tell(client.id, messages.Notice(text, once)))

    def _review_soon(self) -> None:
        soon = self._now + REVIEW_SECONDS
        self.wake_at = min(soon, self.wake_at or soon)

    def _review(self) -> None:
        """Look at what depends on time alone, and work out when to look again."""
        now, clients = self._now, self.client_table.clients.values()
        due = []
        is_busy = self.worker_table.review(live_codes(clients), now)
        if is_busy or any(client.pending_slots for client in clients):
            due.append(now + REVIEW_SECONDS)
        for window in [w for w in self.table.allocated if not w.relying_slots]:
            if now - window.client.active_at >= UNUSED_SECONDS:
                self.table.revoke(window)
            else:
                due.append(window.client.active_at + UNUSED_SECONDS)
        if (expiry := self.table.expire(now, UNUSED_SECONDS)) is not None:
            due.append(expiry)
        if self.arena.warm_bytes:
            if any(now - client.active_at < _RECENT_SECONDS for client in clients):
                due.append(now + _RECENT_SECONDS)
            else:
                self.arena.cool()
        self.wake_at = min(due, default=None)


def _is_complete(work: Work, done: messages.Done) -> bool:
    if isinstance(work, PendingSlot) or (done.outdated and isinstance(work, PendingRequest)):
        return True
    if isinstance(work, Decoding):
        return len(done.blocks) == len(work.blocks)
    return done.failure is not None or len(done.results) == work.results.count(None)


class ResponseCache:
    """Workers' responses about unchanged files, so that each footer is read once.

    A request includes its client's credentials, so no response crosses between credentials.
    """

    def __init__(self) -> None:
        self._responses: OrderedDict[bytes, bytes] = OrderedDict()
        self._size = 0

    def get_all(self, request: bytes, items: list[bytes]) -> list[bytes | None]:
        keys = _keys(request, items)
        for key in keys:
            if key in self._responses:
                self._responses.move_to_end(key)
        return [self._responses.get(key) for key in keys]

    def put_all(self, request: bytes, items: list[bytes], responses: list[bytes]) -> None:
        for key, response in zip(_keys(request, items), responses, strict=True):
            if key not in self._responses:
                self._responses[key] = response
                self._size += len(response) + _CACHE_ENTRY_BYTES
        while self._size > _CACHE_BYTES:
            self._size -= len(self._responses.popitem(last=False)[1]) + _CACHE_ENTRY_BYTES

    def clear(self) -> None:
        self._responses.clear()
        self._size = 0


def _keys(request: bytes, items: list[bytes]) -> list[bytes]:
    salt = hashlib.blake2b(request, digest_size=16).digest()
    return [hashlib.blake2b(item, digest_size=16, salt=salt).digest() for item in items]
