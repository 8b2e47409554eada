"""A transform sees what it would see in the trainer, or it is refused."""

import ast
import threading

import pytest

from shmloader import Client, Spec, SpecError, TransformError
from shmloader.capture.pickling import late_imports
from support.data import ids
from support.processes import ROOT, run_script, write_script

PRELUDE = """
    import functools, logging, sys, threading, shmloader
    logging.basicConfig(stream=sys.stdout, format="%(message)s")

    def make(transform):
        spec = shmloader.Spec(sys.argv[1], 1, transform=lambda batch: {"o": [repr(transform())]})
        return shmloader.Client(spec, output="numpy", workers=1, prefetch=0)

    def first(client):
        return next(iter(client))["o"][0].as_py()
"""
STEPS = """
    import argparse, dataclasses, enum, threading
    import numpy as np
    import config
    from config import TABLE

    parser = argparse.ArgumentParser()
    parser.add_argument("--gain", type=int, default=1)
    GAIN = parser.parse_known_args()[0].gain
    LOCKED = [threading.Lock(), GAIN]
    SCALE, MEAN, HOOKS, MISSING = 1, np.zeros(2), {}, object()

    class Mode(enum.Enum):
        A, B = 1, 2

    @dataclasses.dataclass
    class Options:
        mode: Mode = Mode.A
        limit = 1
        def describe(self): return self.mode, self.limit, SCALE

    OPTIONS = Options()
    def patched(): return "as written"
    def defaults(options=OPTIONS, absent=MISSING): return options.describe(), absent is MISSING

    def apply():
        from late import AMOUNT
        hooked = {name: hook() for name, hook in HOOKS.items()}
        return GAIN, LOCKED[1], MEAN, config.SIZE, TABLE, hooked, patched(), defaults(), AMOUNT
"""


def test_settings_made_at_run_time_or_from_arguments_reach_workers(shards, tmp_path):
    write_script(tmp_path, STEPS, "steps.py")
    write_script(tmp_path, "SIZE = 1; TABLE = {}", "config.py")
    write_script(tmp_path, "AMOUNT = 1", "late.py")
    script = """
    import config, late, steps
    plain, before = make(steps.apply), repr(steps.apply())
    steps.SCALE, steps.Options.limit, config.SIZE, late.AMOUNT = 2, 3, 4, 5
    steps.OPTIONS.mode = steps.Mode.B
    steps.MEAN += 6
    config.TABLE["seven"] = {7}
    steps.HOOKS["eight"] = lambda: 8
    steps.patched = functools.wraps(steps.patched)(lambda: "patched")
    changed, after = make(steps.apply), repr(steps.apply())
    assert before != after and before.startswith("(9, 9,")
    for _ in range(2):
        assert first(plain) == before
        assert first(changed) == after, first(changed)
    """
    assert run_script(tmp_path, PRELUDE + script, shards, "--gain=9").stdout == ""


def test_a_value_that_cannot_be_carried_is_an_error_if_it_differs(shards, tmp_path):
    module = """
    import logging, os, random, sqlite3, threading
    import numpy as np
    LOG, LOCK, RANDOM, OWNER = logging.getLogger(), threading.Lock(), random.Random(), os.getpid()
    DEVICE, SHARED, ready, table = "cpu", {"lock": LOCK, "deep": [{"scale": 1}]}, False, None
    LARGE, FILE, DATABASE = np.zeros(3 << 20), open("steps.py"), sqlite3.connect("one")

    def apply():
        global ready, table
        assert LOG and RANDOM and LOCK and FILE and DATABASE
        ready, table = ready or True, table or "loaded"
        return DEVICE, SHARED["deep"], float(LARGE[-1]), table, OWNER
    """
    write_script(tmp_path, module, "steps.py")
    script = """
    import sqlite3, steps
    steps.table = "given"
    assert first(make(steps.apply)) == repr(steps.apply())
    changes = {
        "ready": lambda: None,
        "DEVICE": lambda: setattr(steps, "DEVICE", "cuda:0"),
        "SHARED": lambda: steps.SHARED["deep"][0].update(scale=2),
        "LARGE": lambda: steps.LARGE.__setitem__(-1, 1),
        "FILE": lambda: setattr(steps, "FILE", open("script.py")),
        "DATABASE": lambda: setattr(steps, "DATABASE", sqlite3.connect("two")),
    }
    for name, change in changes.items():
        change()
        try:
            with make(steps.apply) as client:
                print(first(client))
        except shmloader.SpecError as error:
            print(f"steps.{name} (" in str(error))
        steps.ready, steps.DEVICE = False, "cpu"
    """
    assert run_script(tmp_path, PRELUDE + script, shards).stdout == "True\n" * 6


def test_a_later_client_does_not_get_what_an_earlier_one_cached(shards, tmp_path):
    module = """
    import functools, pathlib
    CACHE, KEPT = {}, None
    @functools.cache
    def read(): return pathlib.Path("amount").read_text()

    def apply():
        global KEPT
        KEPT = KEPT or read()
        return read(), KEPT, CACHE.setdefault("amount", read())
    """
    write_script(tmp_path, module, "steps.py")
    script = """
    import pathlib, steps
    for amount in "12":
        pathlib.Path("amount").write_text(amount)
        with make(steps.apply) as client:
            assert first(client) == repr((amount,) * 3)
    """
    run_script(tmp_path, PRELUDE + script, shards)


def test_a_switch_set_in_an_installed_library_reaches_workers(shards, tmp_path):
    (tmp_path / "site-packages").mkdir()
    library = "STRICT = True; LIMIT = 1\ndef read(): return STRICT, LIMIT"
    write_script(tmp_path / "site-packages", library, "pictures.py")
    script = """
    sys.path.append(sys.path[0] + "/site-packages")
    import pictures as library
    library.STRICT = False

    def configure():
        import pictures
        pictures.LIMIT = None

    configure()
    print(first(make(library.read)))
    """
    assert run_script(tmp_path, PRELUDE + script, shards).stdout == "(False, None)\n"


def test_a_module_that_was_imported_under_other_arguments_still_loads(shards, tmp_path):
    module = "import argparse; argparse.ArgumentParser().parse_args()\ndef apply(): return 1"
    write_script(tmp_path, module, "steps.py")
    script = """
    given, sys.argv = sys.argv, [""]
    import steps
    sys.argv = given
    print(first(make(steps.apply)))
    """
    assert run_script(tmp_path, PRELUDE + script, shards).stdout == "1\n"


def test_the_functions_and_classes_of_a_script_started_by_spawn_work(shards, tmp_path):
    script = """
    import multiprocessing

    @functools.cache
    def cached(): return 2

    class Step:
        def __call__(self): return cached() + 1

    def rank(): print(first(make(Step())))

    if __name__ == "__main__":
        process = multiprocessing.get_context("spawn").Process(target=rank)
        process.start()
        process.join()
    """
    assert run_script(tmp_path, PRELUDE + script, shards).stdout == "3\n"


def test_a_method_works_though_its_object_reaches_a_client(shards):
    class Data:
        def shift(self, batch):
            return {"id": batch["id"] + self.trainer["amount"]}

        def count(self, batch):
            return {"id": batch["id"] + len(self.train)}

        def guard(self, batch):
            return self.lock and batch

    data = Data()
    with Client(Spec(shards, 500), output="numpy") as data.train:
        data.trainer = {"amount": 1, "loader": iter(data.train), "data": data}
        data.lock, data.batches = threading.Lock(), (batch for batch in data.train)
        with Client(Spec(shards, 500, transform=data.shift), output="numpy") as client:
            assert ids(client) == list(range(1, 1001))
        counting = Client(Spec(shards, 500, transform=data.count), output="numpy")
        with counting, pytest.raises(TransformError, match="A Client stays in the trainer"):
            list(counting)
        with pytest.raises(SpecError, match=r"cannot be sent.*lock"):
            Client(Spec(shards, 500, transform=data.guard), output="numpy")


ODD_IMPORTS = b"""import top, a.b as c
from top import name
if True: import same_line; from d import(e,  # (f), g
    h as i)
def function():
\tfrom .. j import \\\r
        k
\tfrom .import l
\tfrom m \\
        import n
"""


@pytest.mark.parametrize("has_run", [False, True])
def test_the_search_for_imports_finds_all_that_the_parser_does(has_run):
    for text in [ODD_IMPORTS, *(file.read_bytes() for file in (ROOT / "workers").glob("*/*.py"))]:
        wanted = set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom) and (node.col_offset or not has_run):
                parent = ["", "p.q.r.", "p.q.", "p."][getattr(node, "level", 0)]
                module = f"{node.module}." if getattr(node, "module", None) else ""
                wanted |= {parent + module + alias.name for alias in node.names}
        found = set(late_imports(text, "p.q.r", has_run=has_run))
        assert found == wanted if text is ODD_IMPORTS else found >= wanted
