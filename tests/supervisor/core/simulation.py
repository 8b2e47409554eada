"""A seeded world of trainers, workers and pages around the real scheduler.

The world keeps its own account of who holds each slot and what each page contains, from the
scheduler's instructions alone.
"""

import array
import itertools
import random
from collections import Counter

from supervisor.core.actors import (
    BLOCKS,
    PendingRun,
    Process,
    Trainer,
    pages,
    senseless_request,
    some_window,
)

from shmloader.names import PAGE_BYTES as PAGE
from shmloader.protocol import messages as m
from shmloader.supervisor.core import state as e
from shmloader.supervisor.core.scheduler import UNUSED_SECONDS, Scheduler

STEPS = 400
TIMEOUT_SECONDS = 20.0


class Broken(AssertionError):
    """A promise that the scheduler did not keep."""


def check(condition, promise):
    if not condition:
        raise Broken(promise)


class World:
    def __init__(self, seed, senseless):
        self.random = rng = random.Random(seed)
        self.senseless = senseless
        self.size = rng.randint(1, 4)
        self.budget = rng.choice([16, 24, 40, 200]) * PAGE
        self.span = self.budget * rng.choice([1, 1, 4])
        self.scheduler = Scheduler(self.size, self.budget, self.span, 1000)
        self.crash_rate = rng.choice([0, 0, 0, 0.4])
        self.true_bytes = [rng.randint(1, 4 * PAGE) for _ in range(BLOCKS)]
        self.guesses = [rng.choice([n, n, 1, n + 2 * PAGE]) for n in self.true_bytes]
        self.now = 0.0
        self.calm = False
        self.trainers, self.processes, self.rings = {}, {}, {}
        self.resident = {}  # What each page of the arena contains.
        self.numbers = itertools.count(1)
        self.seen = Counter()

    def run(self):
        self.advance()
        for _ in range(STEPS):
            self.step()
        self.calm = True
        self.drain()
        for trainer in self.present():
            if trainer.ring:
                self.fill(trainer)
        self.drain()
        clients = list(self.scheduler.client_table.clients.values())
        for trainer in self.present():
            self.leave(trainer)
        self.advance()
        while self.work() or self.wait():
            check(self.now < self.calm_at + 3 * UNUSED_SECONDS, "an idle scheduler sleeps")
        table = self.scheduler.table
        left = (self.resident, self.rings, table.blocks, table.allocated, table.spare_bytes)
        check(not any(left) and not self.scheduler.arena.shared_bytes, "all is freed")
        check(not any(c.request_bytes or c.block_count for c in clients), "all is freed")
        check(len(self.processes) <= self.size, "surplus workers end")

    def step(self):
        rng, present = self.random, self.present()
        roll = rng.random()
        if not present or (roll < 0.03 and len(present) < 5):
            self.join()
        elif roll < 0.45:
            trainer = rng.choice(present)
            (self.babble if trainer.senseless else self.train)(trainer)
        elif roll < 0.9:
            self.work()
        elif roll < 0.93 and self.processes:
            self.reap(rng.choice(list(self.processes.values())))
        elif roll < 0.935 and self.processes:
            rng.choice(list(self.processes.values())).hung = True
        else:
            self.now += rng.choices([0.001, 0.1, 3, 30, 400], [40, 40, 10, 5, 1])[0]
        if rng.random() < 0.7:
            self.advance()

    def drain(self):
        """With no more faults, everything is answered, and sooner than by expiry."""
        self.calm_at = self.now
        self.advance()
        while any(t.pending_slots or t.asks or t.declared for t in self.present()):
            moved = self.work() or self.wait()
            check(moved and self.now < self.calm_at + UNUSED_SECONDS / 2, "all finishes")

    def wait(self):
        if self.scheduler.wake_at is None:
            return False
        self.now = max(self.now, self.scheduler.wake_at) + 0.001
        self.advance()
        return True

    # Trainers.

    def present(self):
        return [trainer for trainer in self.trainers.values() if not trainer.gone]

    def join(self):
        rng = self.random
        trainer = Trainer(next(self.numbers), self.senseless and rng.random() < 0.6)
        self.trainers[trainer.id] = trainer
        timeout = rng.choice([0, TIMEOUT_SECONDS]) if trainer.senseless else TIMEOUT_SECONDS
        self.scheduler.handle(e.ClientJoined(trainer.id, 1, m.Hello("", timeout)), self.now)
        if not trainer.senseless or rng.random() < 0.9:
            recipe, code = rng.choice("aab"), rng.choice(["", "", "f", "g", "h"])
            need = rng.choice([0, 4, 8]) * PAGE
            fields = (recipe.encode(), b"", code, recipe, rng.random() < 0.5, need)
            self.send(trainer, m.Open(*fields, is_remote=trainer.id % 2 == 1))
            self.attach(trainer)

    def leave(self, trainer):
        trainer.gone = True
        self.scheduler.handle(e.ClientLeft(trainer.id), self.now)

    def train(self, trainer):
        rng = self.random
        roll = rng.random()
        if roll < 0.03:
            self.leave(trainer)
        elif roll < 0.1:
            self.send(trainer, m.Cancel())
        elif roll < 0.16:
            items = [bytes([rng.randrange(6)]) for _ in range(rng.randrange(4))]
            self.send(trainer, m.Ask(next(self.numbers), b"?", items, rng.random() < 0.5, ""))
        elif roll < 0.26 and trainer.windows:
            self.send(trainer, m.Forget([rng.choice(list(trainer.windows))]))
        elif roll < 0.36:
            self.declare(trainer)
        elif roll < 0.46 and not trainer.pending_slots and not trainer.declared:
            self.attach(trainer)
        elif trainer.ring:
            self.fill(trainer)

    def attach(self, trainer):
        slots = self.random.choice([1, 2, 3, 4, 30])
        self.send(trainer, m.Attach(slots, PAGE))

    def declare(self, trainer):
        self.send(trainer, some_window(self.random, next(self.numbers), self.guesses))

    def fill(self, trainer):
        rng = self.random
        if free := [
            slot for slot in range(trainer.ring.slots) if slot not in trainer.pending_slots
        ]:
            if not trainer.windows:
                self.declare(trainer)
            windows = rng.sample(
                list(trainer.windows), min(len(trainer.windows), rng.randint(1, 2))
            )
            run = b"%d" % next(self.numbers)
            self.send(trainer, m.FillSlot(rng.choice(free), windows, run, "", m.Progress()))

    def babble(self, trainer):
        rng = self.random
        self.advance()  # It may guess at answers, so the world must know of them first.
        if rng.random() < 0.5:
            return self.train(trainer) if trainer.job else None

        return self.send(trainer, senseless_request(rng, trainer, next(self.numbers), self.budget))

    def send(self, trainer, message):
        if trainer.gone:
            return
        self.scheduler.handle(e.ClientSent(trainer.id, message), self.now)
        if trainer.id not in self.scheduler.client_table.clients:
            trainer.gone = True
            return
        match message:
            case m.Open():
                trainer.job = message
            case m.Attach():
                trainer.ring, trainer.declared = None, message
            case m.Ask():
                trainer.asks[message.ticket] = message
            case m.Declare():
                trainer.windows[message.window] = message
            case m.Forget():
                for number in message.windows:
                    del trainer.windows[number]
            case m.FillSlot():
                check(message.slot not in trainer.pending_slots, "a slot is pending once")
                windows = [trainer.windows[number] for number in message.windows]
                trainer.pending_slots[message.slot] = PendingRun(message.run, windows)
            case m.Cancel():
                for pending in trainer.pending_slots.values():
                    pending.cancelled = True

    def hear(self, trainer, reply):
        match reply:
            case m.Attached():
                check(trainer.declared and reply.failure, "a ring is refused once")
                trainer.declared = None
                self.seen["refused ring"] += 1
            case m.Response(ticket, results, failure):
                check(ticket in trainer.asks, "a request is answered once")
                items = trainer.asks.pop(ticket).items
                check(failure or results == [item + b"!" for item in items], "answers are right")
            case m.Returned(slot, result, failure):
                check(slot in trainer.pending_slots, "a fill is answered once")
                busy = any(p.slot == (trainer.id, slot) for p in self.processes.values())
                check(not busy, "no slot is written while leased")
                pending = trainer.pending_slots.pop(slot)
                self.seen[failure.kind if failure else "batch" if result else "cancelled"] += 1
                if failure:
                    check(self.is_due(trainer, pending, failure.kind), "a failure has a cause")
                else:
                    check(
                        result == pending.run or (pending.cancelled and not result),
                        "a fill is its own",
                    )

    def is_due(self, trainer, pending, kind):
        if kind == "DataError":
            return trainer.read_corrupt_data
        if kind == "WorkerError":
            return self.seen["death"] >= 3
        if kind == "MemoryBudgetError" and not self.senseless:
            blocks = {
                declared.payload[0] for window in pending.windows for declared in window.blocks
            }
            most = sum(len(pages(0, max(self.guesses[n], self.true_bytes[n]))) for n in blocks)
            rings = sum(r.slots for t in self.present() if (r := t.ring or t.declared))
            return (most + rings) * PAGE > self.budget
        return True

    # Workers.

    def work(self):
        """Let one worker get on, if any can."""
        able = [
            p
            for p in self.processes.values()
            if p.killed or (not p.hung and (p.task or not p.ready))
        ]
        if self.calm:
            # An idle worker that hangs shows only at its next task, so those recover.
            for process in self.processes.values():
                process.hung &= bool(process.task)
            able = able or [p for p in self.processes.values() if not p.ready]
        if not able:
            return False
        process = self.random.choice(able)
        if (process.killed and (not process.task or self.random.random() < 0.7)) or self.chance(
            self.crash_rate
        ):
            self.reap(process)
        elif process.task:
            self.finish(process)
        else:
            process.ready = True
            self.scheduler.handle(e.WorkerSent(process.id, m.Ready()), self.now)
        if self.calm:
            self.now += 0.01
            self.advance()
        return True

    def reap(self, process):
        del self.processes[process.id]
        self.seen["death"] += 1
        unread = self.random.random() < 0.2
        self.scheduler.handle(e.WorkerDied(process.id, "killed by SIGKILL", unread), self.now)

    def chance(self, probability):
        return not self.calm and self.random.random() < probability

    def finish(self, process):
        task, done = process.task, {"private_bytes": 2000 if self.chance(0.02) else 0}
        if isinstance(task, m.Query):
            done["results"] = [item + b"!" for item in task.items]
        elif isinstance(task, m.Decode):
            done["blocks"] = [self.decode(self.trainers[task.client], x) for x in task.allocations]
        elif self.chance(0.03):
            done["failure"] = m.Failure("TransformError", "")
        elif self.chance(0.03):
            done["outdated"] = True
        else:
            done["results"] = [task.run]
        process.task, process.slot, process.writes, process.reads = None, None, set(), set()
        self.scheduler.handle(e.WorkerSent(process.id, m.Done(**done)), self.now)

    def decode(self, trainer, allocation):
        size = self.true_bytes[allocation.payload[0]]
        if self.chance(0.02):
            trainer.read_corrupt_data = True
            return m.BlockResult(0, m.Failure("DataError", ""))
        if size > allocation.size:
            self.seen["outgrown"] += 1
        else:
            contents = self.contents(trainer, allocation)
            self.resident.update(zip(pages(allocation.offset, size), contents, strict=True))
        return m.BlockResult(size)

    def contents(self, trainer, block):
        name = (None if block.is_permutation else trainer.job.recipe, block.payload)
        return [(name, page) for page in pages(0, self.true_bytes[block.payload[0]])]

    # The scheduler's instructions.

    def advance(self):
        for instruction in self.scheduler.advance(self.now):
            self.obey(instruction)
            used = len(self.resident) * PAGE + sum(self.rings.values())
            check(used <= self.budget, "the budget holds")
        check(self.scheduler.arena.shared_bytes <= self.budget, "the budget holds")

    def obey(self, instruction):
        match instruction:
            case e.Tell(client, reply) if not self.trainers[client].gone:
                self.hear(self.trainers[client], reply)
            case e.Expel(client):
                check(self.trainers[client].senseless, "only a senseless client is expelled")
                self.seen["expelled"] += 1
            case e.MakeRing(client, _, size):
                trainer = self.trainers[client]
                check(client not in self.rings, "a client has one ring")
                self.rings[client] = size
                trainer.ring, trainer.declared = trainer.declared, None
            case e.DropRing(client, abandoned_slots):
                trainer = self.trainers[client]
                busy = any(p.slot and p.slot[0] == client for p in self.processes.values())
                check(not busy, "a ring outlives the tasks that write to it")
                for offset, _ in abandoned_slots:
                    check(offset // PAGE in trainer.pending_slots, "no leased slot is punched")
                del self.rings[client]
            case e.Punch(offset, size):
                check(offset % PAGE == size % PAGE == 0, "whole pages are punched")
                self.claim(pages(offset, size), "no allocation is punched while in use")
                for page in pages(offset, size):
                    self.resident.pop(page, None)
            case e.Spawn(worker):
                self.processes[worker] = Process(worker)
            case e.Kill(worker) if worker in self.processes:
                self.processes[worker].killed = True
                self.seen["hang"] += self.processes[worker].hung
            case e.Start(worker, task) if worker in self.processes:
                self.start(self.processes[worker], task)

    def claim(self, wanted, promise):
        for other in self.processes.values():
            check(other.writes.isdisjoint(wanted) and other.reads.isdisjoint(wanted), promise)

    def start(self, process, task):
        check(process.ready and not process.task and not process.killed, "the worker is free")
        process.task = task
        check(
            sum(bool(p.task) for p in self.processes.values()) <= self.size + 1, "few run at once"
        )
        if isinstance(task, m.Query):
            return
        trainer = self.trainers[task.client]
        check(task.client in self.rings, "a task's client has a ring")
        if isinstance(task, m.Decode):
            for allocation in task.allocations:
                check(
                    0 <= allocation.offset <= self.span - allocation.size,
                    "allocations lie in the arena",
                )
                self.claim(
                    pages(allocation.offset, allocation.size),
                    "no allocation is reused while in use",
                )
                process.writes.update(pages(allocation.offset, allocation.size))
            self.resident.update(dict.fromkeys(process.writes))
            return
        if code := trainer.job.code:
            check(process.code in ("", code), "a worker runs one version of users' code")
            process.code = code
        slot = (trainer.id, task.offset // task.size)
        pending = trainer.pending_slots.get(slot[1])
        check(pending and pending.run == task.run, "no slot is written while leased")
        check(all(p.slot != slot for p in self.processes.values()), "a slot has one writer")
        process.slot = slot
        for window, placement in zip(pending.windows, task.placements, strict=True):
            check(placement.payload == window.payload, "a fill reads its own blocks")
            allocations = array.array("q", placement.allocations)
            for declared, offset, size in zip(
                window.blocks, allocations[::2], allocations[1::2], strict=True
            ):
                found = [self.resident.get(page) for page in pages(offset, size)]
                check(found == self.contents(trainer, declared), "a fill reads its own blocks")
                process.reads.update(pages(offset, size))
