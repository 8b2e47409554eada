"""Chosen cases for the scheduler, on a clock that the test turns."""

import itertools
import random
from collections import Counter, defaultdict

import pytest

from shmloader.names import PAGE_BYTES as PAGE
from shmloader.protocol import messages as m
from shmloader.supervisor.core import clients, scheduler
from shmloader.supervisor.core import state as e
from shmloader.supervisor.core.dispatch import ORPHAN_SECONDS, STUCK_SECONDS
from shmloader.supervisor.core.scheduler import UNUSED_SECONDS, Scheduler
from shmloader.supervisor.loop import pool_status


class Bench:
    """Workers start and die at once; a task runs until the test finishes it."""

    def __init__(self, workers=2, pages=1000):
        self.scheduler = Scheduler(workers, pages * PAGE, 4 * pages * PAGE, 1 << 30)
        self.now = 0.0
        self.tasks, self.expelled, self.killed = {}, {}, []
        self.told = defaultdict(list)
        self.numbers = itertools.count()
        self.tell()

    def tell(self, *events):
        for event in events:
            self.scheduler.handle(event, self.now)
        follow = []
        for instruction in self.scheduler.advance(self.now):
            match instruction:
                case e.Spawn(worker):
                    follow.append(e.WorkerSent(worker, m.Ready()))
                case e.Kill(worker):
                    self.killed.append(self.tasks.pop(worker, None))
                    follow.append(e.WorkerDied(worker, "killed by SIGKILL"))
                case e.Start(worker, task):
                    self.tasks[worker] = task
                case e.Tell(client, reply):
                    self.told[client].append(reply)
                case e.Expel(client, reason):
                    self.expelled[client] = reason
        if follow:
            self.tell(*follow)

    def say(self, client, *requests):
        self.tell(*(e.ClientSent(client, request) for request in requests))

    def join(self, client, code="", cache=False, recipe=b"recipe"):
        self.tell(e.ClientJoined(client, 1, m.Hello("", 1000)))
        self.say(client, m.Open(recipe, b"", code, "dataset", cache, 0), m.Attach(4, PAGE))

    def fill(self, client, slot, *blocks):
        """Fill a slot from a window that is forgotten afterwards."""
        window = next(self.numbers)
        requested = [m.BlockRequest(b"%d" % block, PAGE, "a block") for block in blocks]
        fill = m.FillSlot(slot, [window], b"run", "a step", m.Progress())
        self.say(client, m.Declare(window, b"", requested), fill, m.Forget([window]))

    def finish(self, worker, warning="", **fields):
        task = self.tasks.pop(worker)
        blocks = [m.BlockResult(x.size, None, warning) for x in getattr(task, "allocations", ())]
        results = getattr(task, "items", [b"batch"])
        self.tell(e.WorkerSent(worker, m.Done(**{"results": results, "blocks": blocks, **fields})))

    def finish_all(self, **fields):
        while self.tasks:
            self.finish(next(iter(self.tasks)), **fields)

    def sleep(self, seconds):
        until = self.now + seconds
        while self.scheduler.wake_at is not None and self.scheduler.wake_at <= until:
            self.now = max(self.now, self.scheduler.wake_at) + 1e-6
            self.tell()
        self.now = until

    def replies(self, client, kind):
        return [reply for reply in self.told[client] if isinstance(reply, kind)]

    def status(self):
        return pool_status(
            self.scheduler, {n: n for n in self.scheduler.worker_table.workers}, self.now
        )


@pytest.mark.parametrize("leaves", [True, False], ids=["its client has left", "its client is idle"])
def test_cached_blocks_are_freed_after_minutes_without_use_and_then_nothing_is_due(leaves):
    bench = Bench()
    bench.join(1, cache=True)
    bench.fill(1, 0, 1, 2, 3)
    bench.finish_all()
    if leaves:
        bench.tell(e.ClientLeft(1))
    bench.sleep(UNUSED_SECONDS - 1)
    assert bench.status().cached_bytes == 3 * PAGE
    bench.sleep(2)
    assert bench.status().shared_bytes == (0 if leaves else 4 * PAGE)
    bench.sleep(10)
    assert bench.scheduler.wake_at is None


def test_the_cache_outlasts_an_epoch_however_long():
    bench = Bench()
    bench.join(1, cache=True)
    for block in [*range(5), 0]:
        bench.fill(1, 0, block)
        bench.finish_all()
        bench.sleep(UNUSED_SECONDS / 2)
    assert bench.status().decoded_bytes == 5 * PAGE


@pytest.mark.parametrize("fitting", [25, 50, 75])
def test_under_a_shuffled_scan_hits_match_the_share_that_fits(fitting):
    bench, rng = Bench(pages=fitting + 4), random.Random(0)
    bench.join(1, cache=True)
    for _ in range(5):
        for block in rng.sample(range(100), 100):
            bench.fill(1, 0, block)
            bench.finish_all()
    misses_an_epoch = (bench.status().decoded_bytes // PAGE - 100) / 4
    assert 100 - misses_an_epoch == pytest.approx(fitting, abs=2)


def test_worker_time_is_shared_equally_whatever_a_task_takes():
    bench, seconds, used = Bench(workers=1), {1: 0.001, 2: 0.04, 3: 0.3}, Counter()
    for client in seconds:
        bench.join(client)
        for slot in range(4):
            bench.fill(client, slot)
    while bench.now < 12:
        ((worker, task),) = bench.tasks.items()
        bench.now += seconds[task.client]
        used[task.client] += seconds[task.client]
        bench.finish(worker)
        bench.fill(task.client, task.offset // PAGE)
    assert list(used.values()) == pytest.approx([4, 4, 4], abs=0.4)


def test_a_slow_transform_leaves_a_worker_to_a_quick_client():
    bench = Bench()
    bench.join(1)
    bench.fill(1, 0)
    bench.finish_all()
    bench.join(2, code="slow")
    for slot in range(4):
        bench.fill(2, slot)
    bench.fill(1, 0)
    assert sorted(task.client for task in bench.tasks.values()) == [1, 2]


def test_one_more_task_runs_for_another_client_only_while_all_are_stuck():
    bench = Bench()
    for client in (1, 2, 3):
        bench.join(client)
        for slot in range(4):
            bench.fill(client, slot)
    bench.sleep(STUCK_SECONDS - 1)
    assert [task.client for task in bench.tasks.values()] == [1, 1]
    bench.sleep(3 * STUCK_SECONDS)
    assert [task.client for task in bench.tasks.values()] == [1, 1, 2]


def test_the_long_task_of_a_client_that_left_is_ended_unless_another_needs_its_block():
    bench = Bench()
    for client in (1, 2):
        bench.join(client)
    bench.fill(1, 0)
    bench.fill(1, 1, 7)
    bench.fill(2, 0, 7)
    bench.tell(e.ClientLeft(1))
    bench.sleep(ORPHAN_SECONDS + 1)
    assert [type(task) for task in bench.killed] == [m.Assemble]
    bench.finish_all()
    assert bench.replies(2, m.Returned) == [m.Returned(0, b"batch")]
    assert bench.scheduler.arena.ring_bytes == 4 * PAGE


def test_a_worker_that_is_replaced_for_its_old_code_is_given_no_decode():
    bench = Bench(workers=1)
    bench.join(1, code="old")
    bench.fill(1, 0)
    bench.finish_all()
    bench.join(2, code="new")
    fill = m.FillSlot(0, [], b"run", "", m.Progress())
    declare = m.Declare(0, b"", [m.BlockRequest(b"block", PAGE, "")])
    bench.tell(e.ClientLeft(1), e.ClientSent(2, fill), e.ClientSent(2, declare))
    bench.finish_all()
    assert bench.killed == [None]
    assert bench.replies(2, m.Returned) == [m.Returned(0, b"batch")]


def test_no_decode_waits_for_a_block_of_a_client_that_has_lost_its_ring():
    bench = Bench(workers=1)
    for client in (1, 2):
        bench.join(client)
    bench.fill(2, 0)
    bench.say(1, m.Declare(0, b"", [m.BlockRequest(b"first", PAGE, "")]))
    bench.say(1, m.Attach(1, 2000 * PAGE))
    second = m.Declare(9, b"", [m.BlockRequest(b"second", PAGE, "", after=b"first")])
    bench.say(2, second, m.FillSlot(1, [9], b"run", "", m.Progress()))
    bench.finish_all()
    assert [reply.slot for reply in bench.replies(2, m.Returned)] == [0, 1]


def test_a_client_hears_the_warning_of_a_block_that_was_decoded_while_it_waited_for_memory():
    bench = Bench(pages=10)
    for client in (1, 2):
        bench.join(client, cache=True)
    bench.fill(1, 0, 1, 2)
    bench.fill(2, 0, 1, 3)
    while not bench.replies(1, m.Returned):
        bench.finish(next(iter(bench.tasks)), warning="corrupt")
    bench.finish_all()
    assert bench.replies(2, m.Returned) == [m.Returned(0, b"batch")]
    assert m.Notice("corrupt", once=True) in bench.told[2]


@pytest.mark.parametrize("is_request", [True, False])
def test_a_worker_whose_answer_is_short_is_replaced(is_request):
    bench = Bench()
    bench.join(1)
    if is_request:
        bench.say(1, m.Ask(0, b"?", [b"a", b"b"], True, ""))
    else:
        bench.fill(1, 0, 1)
    ((worker, task),) = bench.tasks.items()
    bench.finish(worker, results=[], blocks=[])
    assert list(bench.tasks.values()) == [task] and worker not in bench.tasks


def test_answers_are_remembered_by_question_and_item():
    bench = Bench()
    bench.join(1)
    bench.say(1, m.Ask(0, b"with a key", [b"a"], True, ""))
    bench.finish_all()
    bench.say(1, m.Ask(1, b"with a key", [b"b", b"a"], True, ""), m.Ask(2, b"", [b"a"], True, ""))
    assert [task.items for task in bench.tasks.values()] == [[b"b"], [b"a"]]
    bench.finish_all()
    assert bench.replies(1, m.Response)[1].results == [b"b", b"a"]


def test_a_question_goes_to_a_busy_worker_once_and_again_to_the_one_that_replaces_it():
    bench = Bench(workers=1)
    bench.join(1)
    asked = [b"first", None, None, b"second", None]
    bench.say(1, *(m.Ask(n, request, [b""], False, "") for n, request in enumerate(asked)))
    sent = []
    while bench.tasks:
        ((worker, task),) = bench.tasks.items()
        sent.append(task.request)
        bench.finish(worker, outdated=len(sent) == 2)
    assert sent == [b"first", None, b"first", None, b"second", None]
    assert [response.ticket for response in bench.replies(1, m.Response)] == [0, 1, 2, 3, 4]


def test_two_clients_never_get_each_others_question():
    bench = Bench(workers=1)
    for client in (1, 2):
        bench.join(client)
        own = b"%d" % client
        bench.say(client, *(m.Ask(0, request, [own], False, "") for request in (own, None, None)))
    known = []
    while bench.tasks:
        ((worker, task),) = bench.tasks.items()
        known.append(task.request or known[-1])
        assert task.items == known[-1:]
        bench.finish(worker)
    assert len(known) == 6


def test_a_remembered_answer_cannot_be_multiplied_beyond_a_message(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_MESSAGE_BYTES", 1000)
    bench = Bench()
    bench.join(1)
    bench.say(1, m.Ask(0, b"?", [b""], True, ""))
    bench.finish_all(results=[bytes(600)])
    bench.say(1, m.Ask(1, b"?", [b"", b""], True, ""))
    assert [bool(response.failure) for response in bench.replies(1, m.Response)] == [False, True]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: m.Declare(n, bytes(400), []),
        lambda n: m.FillSlot(n, [], bytes(400), "", m.Progress()),
        lambda n: m.Ask(n, bytes(400), [b""], False, ""),
    ],
    ids=["windows", "fills", "requests"],
)
def test_a_client_that_piles_up_requests_is_expelled(make, monkeypatch):
    monkeypatch.setattr(clients, "MAX_REQUEST_BYTES", 1000)
    bench = Bench()
    bench.join(1)
    bench.say(1, *map(make, range(3)))
    assert "of requests at once" in bench.expelled[1]


def test_workers_that_cannot_start_are_an_error_and_are_not_started_for_ever():
    pool = Scheduler(2, 100 * PAGE, 400 * PAGE, 1 << 30)
    pool.handle(e.ClientJoined(1, 1, m.Hello("", 10)), 0)
    pool.handle(e.ClientSent(1, m.Ask(0, b"?", [b""], False, "")), 0)
    told = []
    for _ in range(10):
        for instruction in pool.advance(0):
            if isinstance(instruction, e.Spawn):
                pool.handle(e.WorkerDied(instruction.worker, "exit status 1"), 0)
            else:
                told.append(instruction.reply)
    (response,) = [reply for reply in told if isinstance(reply, m.Response)]
    assert response.failure.message.startswith("Workers cannot start (exit status 1)")
    assert not pool.worker_table.workers and not pool.advance(1000)


@pytest.mark.parametrize("stage", m.STAGES)
def test_the_status_names_the_stage_that_a_trainer_waits_on(stage):
    bench = Bench()
    bench.join(1)
    bench.fill(1, 0, 1)
    bench.finish_all(stage_seconds={**dict.fromkeys(m.STAGES, 0.1), stage: 0.5})
    for waited, expected in [(0.0, ""), (1.5, stage)]:
        bench.sleep(1.5)
        bench.say(1, m.Ping(m.Progress(wait_seconds=waited)))
        (client,) = bench.status().clients
        assert (client.waiting, client.stage) == (bool(expected), expected)
    bench.sleep(10)
    assert not bench.status().clients[0].waiting


def test_the_status_drops_credentials_from_a_label_that_has_them():
    bench = Bench()
    bench.tell(e.ClientJoined(1, 1, m.Hello("https://me:secret@localhost/a?signature=secret", 1)))
    assert bench.status().clients[0].label == "https://localhost/a"
