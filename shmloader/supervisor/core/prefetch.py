"""Which worker fetches which remote blocks ahead of decoding them."""

from collections.abc import Callable

from shmloader.protocol.messages import MAX_ASSIGNED

from .state import Block, BlockState, ClientRecord, Worker, WorkerState

#: Of the blocks that are assigned to a worker, running ones included.
_BYTES_PER_WORKER = 136 << 20


class PrefetchAssignments:
    """Remote blocks that are assigned to one worker early, so that it can fetch their bytes ahead.

    A worker does one task at a time, and would otherwise sit out a round trip before each block.
    `may_start` says whether a worker could decode a block now, and no other has its reader.
    """

    def __init__(self, may_start: Callable[[Block, Worker], bool]) -> None:
        self._may_start = may_start
        self._workers: dict[Block, Worker] = {}
        # Blocks that a worker has passed over, and the last that did.
        self._passed_over: dict[Block, Worker] = {}

    def worker_for(self, block: Block) -> Worker | None:
        return self._workers.get(block)

    def add(
        self, worker: Worker, client: ClientRecord, task: list[Block], workers: int
    ) -> list[Block]:
        """Assign the worker its share of the blocks that are needed next. Returns the new ones."""
        self._workers = {
            block: other
            for block, other in self._workers.items()
            if block.state is BlockState.RESERVED and other.state is not WorkerState.DYING
        }
        # A worker that reaches a block which it left to the others shows that they are too busy.
        if any(self._passed_over.get(block) is worker for block in task):
            workers = max(1, workers // 2)
        self._passed_over = {
            b: w for b, w in self._passed_over.items() if b.state is BlockState.RESERVED
        }
        if client.job is None or not client.job.is_remote:
            return []
        held = [*task, *(block for block, other in self._workers.items() if other is worker)]
        missing_count = sum(len(window.missing) for window in client.decoding)
        count = min(MAX_ASSIGNED, -(-missing_count // workers)) - len(held)
        room = _BYTES_PER_WORKER - sum(block.size for block in held)
        new, left, own = dict[Block, Worker](), dict[Block, Worker](), 0
        needed = (block for window in client.decoding for block in window.missing)
        for place, block in enumerate(needed):
            if len(new) >= count:
                break
            if block in held:
                own += 1
            elif block not in self._workers and block not in new and _may_be_assigned(block):
                if not self._may_start(block, worker):
                    continue
                if block.size > room:
                    break
                # Workers take turns, so that the window that is needed first is ready first.
                if own * workers > place and not block.declared.after:
                    left[block] = worker
                else:
                    new[block] = worker
                    own, room = own + 1, room - block.size
        if len(new) < 2:
            return []  # A worker opens row groups ahead only if it is given several.
        self._workers |= new
        self._passed_over = {
            block: w for block, w in self._passed_over.items() if block not in new
        } | left
        return list(new)


def _may_be_assigned(block: Block) -> bool:
    return block.state is BlockState.RESERVED and not (
        block.declared.is_permutation or block.deaths.weight
    )
