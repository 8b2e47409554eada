"""Runs scenarios for `test_frameworks.py`: a line of JSON asks for one, and one answers.

This process imports what a scenario's file imports, and forks the ranks. They serve one scenario
after another, until one fails, starts JAX, or needs a library that they lack.
"""

import ast
import datetime
import gc
import json
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
import torch.distributed

from shmloader.client.ranks import signs

#: How long a rank may go on after another has failed. It is probably waiting for that one.
GRACE_SECONDS = 3


class OneCase:
    """A pytest plugin that keeps one case of a function, and notes how it went."""

    def __init__(self, request):
        self.request, self.reports = request, []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        if self.request["cases"] > 1 and items:
            assert len(items) == self.request["cases"], "the cases were miscounted"
            items[:] = [items[self.request["case"]]]

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)


def run_in_rank(request, rank):
    folder = Path(request["folder"])
    with open(folder / f"rank-{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(folder)
    options = ["-qq", "-rs", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    options += [f"--confcutdir={Path(request['file']).parent}", f"--basetemp=temp-{rank}"]
    plugin = OneCase(request)
    status = pytest.main([f"{request['file']}::{request['function']}", *options], [plugin])
    sys.stdout.flush()
    if any(report.passed and report.when == "call" for report in plugin.reports) and not status:
        return "passed"
    return "failed" if status else "skipped"


def serve_as_rank(rank, world_size, store, pipe):
    if world_size > 1:
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size)))
        patience = datetime.timedelta(seconds=120)
        torch.distributed.init_process_group("gloo", store.as_uri(), patience, world_size, rank)
    # The ranks meet through a file, but the frameworks would look for a port if none was named.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    while True:
        outcome = run_in_rank(pipe.recv(), rank)
        # A process that has started JAX must not fork, as some scenarios do.
        pipe.send((outcome, outcome != "failed" and not signs()[1]))


class World:
    def __init__(self, size):
        store = Path(tempfile.mkdtemp(dir=".")).absolute() / "store"
        self.pids, self.pipes = [], []
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe()
            if not (pid := os.fork()):
                try:
                    ours.close()
                    replies.close()
                    serve_as_rank(rank, size, store, theirs)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            theirs.close()
            self.pids.append(pid)
            self.pipes.append(ours)

    def run(self, request):
        """The outcome, and whether these ranks can serve again."""
        for pipe in self.pipes:
            pipe.send(request)
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            has_failed = ("failed", False) in results.values()
            ready = multiprocessing.connection.wait(waiting, GRACE_SECONDS if has_failed else None)
            if not ready:
                break
            for pipe in ready:
                try:
                    results[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    results[pipe] = ("failed", False)
        outcomes, reusable = zip(*results.values(), strict=True)
        return min(outcomes, key=["failed", "passed", "skipped"].index), all(reusable)

    def end(self):
        for pid, pipe in zip(self.pids, self.pipes, strict=True):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            pipe.close()


def import_libraries_of(file):
    """Returns whether any was new. The scenarios' own modules depend on the rank, and wait."""
    before = set(sys.modules)
    for node in ast.parse(Path(file).read_text()).body:
        is_own = getattr(node, "module", "").startswith("integrations")
        if isinstance(node, ast.Import | ast.ImportFrom) and not is_own:
            exec(ast.unparse(node), {})
    gc.freeze()
    return not before.issuperset(sys.modules)


def run(request, worlds):
    if import_libraries_of(request["file"]):
        while worlds:
            worlds.popitem()[1].end()
    if (size := request["world_size"]) not in worlds:
        worlds[size] = World(size)
    outcome, is_reusable = worlds[size].run(request)
    if not is_reusable:
        worlds.pop(size).end()
    logs = sorted(Path(request["folder"]).glob("rank-*.log"))
    return outcome, "\n".join(f"{log.stem} of {size}:\n{log.read_text()}" for log in logs)


if __name__ == "__main__":
    replies, worlds = os.fdopen(os.dup(1), "w"), {}
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            reply = run(json.loads(line), worlds)
        except Exception:
            reply = "failed", traceback.format_exc()
        print(json.dumps(reply), file=replies, flush=True)
    for world in worlds.values():
        world.end()
