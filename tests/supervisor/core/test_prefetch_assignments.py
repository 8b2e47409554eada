"""Which remote blocks each worker is told to fetch ahead."""

from types import SimpleNamespace

from shmloader.protocol.messages import BlockRequest
from shmloader.supervisor.core.prefetch import PrefetchAssignments
from shmloader.supervisor.core.state import Block, BlockState, Worker

FIRST, SECOND = Worker(0, 0.0), Worker(1, 0.0)


def starter(workers=2, after=b"", may_start=lambda block, worker: True):
    """For two windows of six blocks: starts a worker on one, and gives those it is promised."""
    declared, assignments = BlockRequest(b"", 1, "", after), PrefetchAssignments(may_start)
    blocks = [Block((b"", b""), n, declared, 1, "", BlockState.RESERVED) for n in range(12)]
    windows = [SimpleNamespace(missing=dict.fromkeys(blocks[n : n + 6])) for n in (0, 6)]
    client = SimpleNamespace(job=SimpleNamespace(is_remote=True), decoding=windows)

    def start(worker, number, done=()):
        for each in done:
            blocks[each].state = BlockState.READY
            del windows[0].missing[blocks[each]]
        blocks[number].state = BlockState.DECODING
        return [
            block.serial for block in assignments.add(worker, client, [blocks[number]], workers)
        ]

    return start


def test_workers_share_the_window_that_is_needed_first():
    start = starter()
    assert (start(FIRST, 0), start(SECOND, 1)) == ([2, 4, 6, 8, 10], [3, 5, 7, 9, 11])


def test_a_worker_takes_the_turns_of_one_that_is_busy_elsewhere():
    start = starter()
    start(FIRST, 0)
    assert start(FIRST, 1, done=[0]) == [3, 5, 7, 9, 11]


def test_no_worker_of_a_large_pool_takes_the_work_of_all():
    start = starter(workers=8)
    assert (start(FIRST, 0), start(FIRST, 1, done=[0])) == ([], [])


def test_a_block_that_continues_a_row_group_goes_to_the_worker_with_its_reader():
    readers = [FIRST, SECOND, FIRST, FIRST, SECOND, SECOND, FIRST, *[None] * 5]
    start = starter(after=b"x", may_start=lambda block, worker: readers[block.serial] is worker)
    assert (start(FIRST, 0), start(SECOND, 1)) == ([2, 3, 6], [4, 5])
