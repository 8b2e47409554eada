"""Each scenario of `ranks/with_*.py` as a test, on one process and on two.

The frameworks take many seconds to import, so the scenarios are listed from their files' text, and
run in the ranks of one `launcher.py`. A scenario is an ordinary pytest function. `@alone` or
`@in_a_pair` keeps it to one world size, and each case of a `parametrize` is a test of its own if
the cases are written out as a list.
"""

import ast
import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import ROOT

HERE = Path(__file__).parent


def scenarios():
    for file in sorted(HERE.glob("ranks/with_*.py")):
        for node in ast.parse(file.read_text()).body:
            if not (isinstance(node, ast.FunctionDef) and node.name.startswith("test_")):
                continue
            marks = {ast.unparse(mark) for mark in node.decorator_list}
            sizes = [1] if "alone" in marks else [2] if "in_a_pair" in marks else [1, 2]
            cases = cases_of(node)
            for (number, case), size in itertools.product(enumerate(cases), sizes):
                name = [file.stem.removeprefix("with_"), node.name.removeprefix("test_"), *case]
                request = {"file": str(file), "function": node.name, "world_size": size}
                yield pytest.param(
                    request | {"case": number, "cases": len(cases)},
                    id="-".join([*name, "one_rank" if size == 1 else "two_ranks"]),
                )


def cases_of(function):
    """The names of a function's cases, in pytest's order. One for all, if they are computed."""
    axes = []
    for mark in reversed(function.decorator_list):
        if isinstance(mark, ast.Call) and ast.unparse(mark.func) == "pytest.mark.parametrize":
            values = next((each.value for each in mark.keywords if each.arg == "ids"), mark.args[1])
            if not isinstance(values, ast.List | ast.Tuple):
                return [()]
            words = (re.findall(r"\w+", ast.unparse(value)) for value in values.elts)
            axes.append(["_".join(each)[:40] or "empty" for each in words])
    return list(itertools.product(*axes))


class Launcher:
    def __init__(self, folder, shards):
        self.folder = folder
        self.environment = {
            **os.environ,
            "PYTHONPATH": str(ROOT / "tests"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "KERAS_HOME": str(folder),
            "JAX_PLATFORMS": "cpu",
            "SHARDS": str(shards),
        }
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            [sys.executable, HERE / "launcher.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self.folder,
            env=self.environment,
            text=True,
            process_group=0,
        )

    def run(self, request):
        try:
            print(json.dumps(request), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())
        except BaseException:
            self.stop()
            self.start()
            raise

    def stop(self):
        with contextlib.suppress(BrokenPipeError), self.process:
            os.killpg(self.process.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def launcher(shards, tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("ranks"), shards)
    yield launcher
    launcher.stop()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("scenario", list(scenarios()))
def test_scenario(scenario, launcher, tmp_path):
    outcome, output = launcher.run(scenario | {"folder": str(tmp_path)})
    if outcome == "skipped":
        pytest.skip(output)
    if outcome != "passed":
        pytest.fail(output, pytrace=False)
