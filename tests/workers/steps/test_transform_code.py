"""A transform runs as it was written, wherever that was and whatever has been edited since."""

import os
import textwrap

import pytest

from support.processes import run_python, run_script, write_script

KINDS = textwrap.dedent("""
    import dataclasses, enum, functools, os
    import numpy as np
    import shmloader

    OFFSET = 3

    class Mode(enum.Enum):
        ADD = 3

    @functools.lru_cache(maxsize=None)
    def offset(mode):
        return OFFSET if mode is Mode.ADD else 0

    def function(batch, amount=OFFSET):
        return {"id": np.add(batch["id"], amount)}

    def closure(amount):
        return lambda batch: function(batch, amount)

    @dataclasses.dataclass
    class Shift:
        mode: Mode

        def __call__(self, batch):
            return function(batch, self.mode.value)

        def method(self, batch):
            return function(batch, offset(self.mode))

    for transform in (
        function,
        lambda batch: {"id": batch["id"] + OFFSET},
        closure(3),
        functools.partial(function, amount=3),
        Shift(Mode.ADD),
        Shift(Mode.ADD).method,
        lambda batch: function(batch, offset(Mode.ADD)),
    ):
        spec = shmloader.Spec(os.environ["SHARDS"], 500, transform=transform)
        with shmloader.Client(spec, output="numpy", workers=1) as client:
            assert [i for batch in client for i in batch["id"]] == list(range(3, 1003))
    print("ran once")
""")
IN_A_CELL = """
from IPython.core.interactiveshell import InteractiveShell
InteractiveShell.instance().run_cell(open("script.py").read()).raise_error()
"""

PRELUDE = """
    import os, signal, sys, shmloader
    from pathlib import Path

    def make(transform):
        spec = shmloader.Spec(sys.argv[1], 500, transform=transform)
        return shmloader.Client(spec, output="numpy", workers=1, prefetch=0)

    def shift(client):
        (amount,) = {int(batch["id"][0]) % 500 for batch in client}
        return amount

    def edit(name, old, new):
        Path(name).write_text(Path(name).read_text().replace(old, new))

    def kill_workers(client):
        for pid in client.stats()["worker_pids"]:
            os.kill(pid, signal.SIGKILL)
"""


@pytest.mark.parametrize(
    "arguments", [["script.py"], ["-c", KINDS], ["-c", IN_A_CELL]], ids=["script", "-c", "cell"]
)
def test_every_kind_of_callable_can_be_a_transform(shards, tmp_path, arguments):
    write_script(tmp_path, KINDS)
    environment = {**os.environ, "SHARDS": str(shards), "IPYTHONDIR": str(tmp_path / "ipython")}
    result = run_python(*arguments, cwd=tmp_path, env=environment)
    assert (result.stdout, result.stderr) == ("ran once\n", "")


def test_a_module_edited_later_changes_only_later_clients(shards, tmp_path):
    write_script(tmp_path, 'def add(batch): return {"id": batch["id"] + 1}', "helper.py")
    script = """
    import importlib, helper
    earlier = make(helper.add)
    edit("helper.py", "+ 1", "+ 2")
    print(shift(earlier))
    later = make(importlib.reload(helper).add)
    print(shift(later), shift(earlier))
    os.unlink("helper.py")
    kill_workers(earlier)
    print(shift(earlier), shift(later))
    """
    assert run_script(tmp_path, PRELUDE + script, shards).stdout == "1\n2 1\n1 2\n"


def test_lazily_imported_helpers_are_as_they_were_even_after_a_kill(shards, tmp_path):
    (tmp_path / "package").mkdir()
    modules = {
        "lazy.py": """
            import indirect
            def amount():
                from package import (  # Two of them.
                    first,
                    second as other,
                )
                return indirect.AMOUNT + first.AMOUNT + other.AMOUNT
        """,
        "package/__init__.py": "",
        **dict.fromkeys(["indirect.py", "package/first.py", "package/second.py"], "AMOUNT = 1"),
    }
    for name, text in modules.items():
        write_script(tmp_path, text, name)
    script = """
    def add(batch):
        import lazy
        return {"id": batch["id"] + lazy.amount()}

    earlier = make(add)
    for name in ("indirect.py", "package/first.py", "package/second.py"):
        edit(name, "1", "2")
    edit("lazy.py", "return", "return 10 +")
    print(shift(earlier))
    kill_workers(earlier)
    print(shift(earlier), shift(make(add)))
    """
    assert run_script(tmp_path, PRELUDE + script, shards).stdout == "3\n3 16\n"


def test_a_helper_that_could_not_be_foreseen_is_never_run_in_another_version(shards, tmp_path):
    write_script(tmp_path, "AMOUNT = 1", "hidden.py")
    script = """
    import importlib, time

    def add(batch):
        return {"id": batch["id"] + importlib.import_module("hidden").AMOUNT}

    earlier = make(add)
    print(shift(earlier))
    edit("hidden.py", "1", "2")
    os.utime("hidden.py", ns=(time.time_ns(),) * 2)
    print(shift(earlier), shift(later := make(add)))
    for _ in range(2):
        try:
            print(shift(earlier))
        except shmloader.TransformError as error:
            print("hidden.py changed after the client was made" in str(error))
        print(shift(later))
        kill_workers(earlier)
    """
    assert run_script(tmp_path, PRELUDE + script, shards).stdout == "1\n1 2\nTrue\n2\nTrue\n2\n"


def test_a_transform_keeps_the_folder_and_import_path_of_its_client(shards, tmp_path):
    for number in (1, 2):
        (tmp_path / f"in{number}").mkdir()
        (tmp_path / f"in{number}" / "amount").write_text(str(number))
        (tmp_path / f"in{number}" / "helper.py").write_text(f"AMOUNT = {10 * number}")
    script = """
    def add(batch):
        import helper
        return {"id": batch["id"] + helper.AMOUNT + int(Path("amount").read_text())}

    clients = []
    for folder in [Path(name).resolve() for name in ("in1", "in2")]:
        os.chdir(folder)
        sys.path.insert(0, str(folder))
        clients.append(make(add))
    os.chdir("/")
    print(*map(shift, clients * 2))
    """
    assert run_script(tmp_path, PRELUDE + script, shards).stdout == "11 22 11 22\n"
