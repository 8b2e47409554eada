"""The scheduler under seeded faults, and proof that the simulation notices planted bugs."""

import inspect
import os
import re
import textwrap
from collections import Counter

import pytest
from supervisor.core.simulation import Broken, World

from shmloader.supervisor.core.blocks import Arena, BlockTable
from shmloader.supervisor.core.clients import ClientTable
from shmloader.supervisor.core.dispatch import WorkerTable
from shmloader.supervisor.core.scheduler import Scheduler


def seeds(default):
    """`SHMLOADER_SIMULATION_SEEDS` is a count, or `FIRST:STOP`."""
    first, _, stop = os.environ.get("SHMLOADER_SIMULATION_SEEDS", str(default)).rpartition(":")
    return range(int(first or 0), int(stop))


def simulate(seed, *, senseless=False):
    """Run one seed, and count what happened in it."""
    world = World(seed, senseless)
    try:
        world.run()
    except Exception as error:
        raise Broken(
            f"seed {seed}: {error!r}; repeat it with SHMLOADER_SIMULATION_SEEDS={seed}:{seed + 1}"
        ) from error
    return world.seen


@pytest.mark.timeout(0)
@pytest.mark.parametrize("senseless", [False, True], ids=["honest", "with senseless requests"])
def test_the_scheduler_keeps_its_promises_under_random_faults(senseless):
    seen = sum((simulate(seed, senseless=senseless) for seed in seeds(200)), Counter())
    assert seen["death"]


def test_the_simulation_meets_every_kind_of_fault():
    seen = sum((simulate(seed, senseless=seed % 2) for seed in range(40)), Counter())
    errors = {"DataError", "MemoryBudgetError", "TransformError", "WorkerError"}
    others = {"batch", "cancelled", "death", "expelled", "hang", "outgrown", "refused ring"}
    assert set(seen) == errors | others


def test_a_seed_always_gives_the_same_run():
    assert simulate(7) == simulate(7)


BUGS = {
    "a reset hands back a slot that is being written": (
        (ClientTable, "cancel", "pending.state is not SlotState.RUNNING", "True"),
        "no slot is written while leased",
    ),
    "a block is freed while it is being decoded": (
        (BlockTable, "settle", " or block.state is BlockState.DECODING", ""),
        "no allocation is (reused|punched) while in use",
    ),
    "a window remembers where its blocks used to be": (
        (BlockTable, "_unpin", "False, None, {}", "False, window.placement, {}"),
        "a fill reads its own blocks",
    ),
    "blocks are shared between recipes": (
        (BlockTable, "declare", "client.recipe_hash", 'b""'),
        "a fill reads its own blocks",
    ),
    "freed pages are not given back": (
        (Arena, "cool", "self._out.append(Punch(start, stop - start))", "pass"),
        "the budget holds",
    ),
    "a dead worker's fill is not run again": (
        (Scheduler, "_retry", "pending.state = SlotState.ALLOCATED", "pass"),
        "all finishes",
    ),
    "a ring is dropped under its tasks": (
        (ClientTable, "release_if_gone", " and not client.running", ""),
        "a ring outlives the tasks",
    ),
    "the windows of a client that left stay": (
        (ClientTable, "leave", "self.forget(client, list(client.windows))", "pass"),
        "all is freed",
    ),
    "any worker runs any code": (
        (WorkerTable, "idle_for", 'not code or w.code in ("", code)', "True"),
        "one version of users' code",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulation_catches_a_planted_bug_and_names_the_seed(bug, monkeypatch):
    (owner, name, right, wrong), promise = BUGS[bug]
    method, planted = getattr(owner, name), {}
    source = textwrap.dedent(inspect.getsource(method))
    assert source.count(right) == 1
    exec(source.replace(right, wrong), method.__globals__, planted)
    monkeypatch.setattr(owner, name, planted[name])

    def is_caught(seed):
        try:
            simulate(seed)
        except Broken as error:
            assert str(error).startswith(f"seed {seed}: ")
            return re.search(promise, str(error))
        return False

    assert any(map(is_caught, range(100)))
