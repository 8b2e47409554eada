"""The direction of imports, what each process loads, and the public surface."""

import ast
import importlib.util
import inspect

import pytest

import shmloader
from support.processes import ROOT, run_python

LEVELS = {"cli": 3, "client": 2, "supervisor": 2, "workers": 2, "plan": 1, "ipc": 1}
ACROSS = {
    ("shmloader.supervisor.pool", "shmloader.workers.entry"),
    ("shmloader.__init__", "shmloader.client.client"),
    ("shmloader.__main__", "shmloader.cli.main"),
}


def imports():
    for folder, package in (("shmloader", "shmloader"), ("workers", "shmloader.workers")):
        for file in (ROOT / folder).rglob("*.py"):
            name = ".".join([package, *file.relative_to(ROOT / folder).with_suffix("").parts])
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import):
                    yield from ((name, alias.name) for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    relative = "." * node.level + (node.module or "")
                    base = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                    below = (f"{base}.{alias.name}" for alias in node.names)
                    yield from ((name, other if base == "shmloader" else base) for other in below)


def test_imports_point_down_and_the_three_roles_do_not_meet():
    wrong = set()
    for importer, imported in imports():
        if imported.startswith("shmloader."):
            upper, lower = importer.split(".")[1], imported.split(".")[1]
            levels = LEVELS.get(upper, 0), LEVELS.get(lower, 0)
            if upper != lower and levels != (0, 0) and levels[0] <= levels[1]:
                wrong.add((importer, imported))
    assert wrong == ACROSS


def test_the_scheduler_and_the_plan_do_no_input_or_output():
    pure = ["scheduler", "ledger", "store", "arena", "crew", "dispatch", "state", "memo", "events"]
    prefixes = ("shmloader.plan.", *(f"shmloader.supervisor.{name}" for name in pure))
    used = {imported for importer, imported in imports() if importer.startswith(prefixes)}
    assert "numpy" in used
    assert not used & {"os", "socket", "time", "select", "signal", "logging", "random", "pyarrow"}


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import shmloader", "jax torch numpy pyarrow"),
        ("from shmloader import Client", "jax torch pyarrow"),
        ("import shmloader.supervisor.embedded", "jax torch numpy pyarrow"),
        ("import shmloader.workers.loop", "jax torch pandas pyarrow.dataset"),
    ],
)
def test_heavy_libraries_are_not_imported(statement, absent):
    loaded = run_python("-P", "-c", f"{statement}; import sys; print(*sys.modules)").stdout.split()
    assert "shmloader" in loaded
    assert not set(absent.split()) & set(loaded)


SIGNATURES = {
    "Spec": "source, batch_size, *, columns=None, shuffle=False, seed=0, shuffle_window='256MiB', "
    "remainder='keep', fill=None, filter=None, transform=None, pack=None, steps_per_epoch=None, "
    "lanes=None, on_error='raise'",
    "Column": "source, *, dtype=None, shape=None, length=None, pad=0, fill=None, host=False",
    "Pack": "column, length, eos=None, pad=0",
    "Mix": "sources, weights",
    "Client": "spec, *, output='jax', device=None, rank=None, world_size=None, address=None, "
    "workers=None, memory=None, worker_memory=None, cache=False, prefetch=None, timeout=300, "
    "storage_options=None",
}
KINDS = "Spec Data Transform State MemoryBudget Worker Service StaleIterator Closed"
ERRORS = [f"{kind}Error" for kind in KINDS.split()]
MEMBERS = {
    "batch_sampler": None,
    "check_ranks": "self",
    "close": "self",
    "element_spec": None,
    "epoch": None,
    "load_state_dict": "self, state_dict",
    "repeat": "self",
    "reset": "self, epoch=None, step=None",
    "sampler": None,
    "set_epoch": "self, epoch",
    "state_dict": "self",
    "stats": "self",
    "step": None,
}


def signature(function):
    if not callable(function):
        return None
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]


def test_the_public_surface_is_pinned_and_documented():
    assert set(shmloader.__all__) == {*SIGNATURES, *ERRORS, "ShmloaderError", "__version__"}
    assert {name: signature(getattr(shmloader, name)) for name in SIGNATURES} == SIGNATURES
    assert all(issubclass(getattr(shmloader, name), shmloader.ShmloaderError) for name in ERRORS)
    members = {name: value for name, value in vars(shmloader.Client).items() if name[0] != "_"}
    assert {name: signature(value) for name, value in members.items()} == MEMBERS
    public = [getattr(shmloader, name) for name in (*SIGNATURES, *ERRORS, "ShmloaderError")]
    del members["batch_sampler"]
    assert all(value.__doc__ for value in (*public, *members.values(), shmloader.Spec.load))


def test_reprs_show_what_differs_from_the_defaults(shards):
    spec = shmloader.Spec(shards, 32, shuffle=True, columns={"x": shmloader.Column("x", fill=1)})
    text = f"Spec('{shards}', batch_size=32, columns={{'x': Column('x', fill=1)}}, shuffle=True)"
    assert repr(spec) == text
    with shmloader.Client(spec, output="numpy") as client:
        assert (
            repr(client) == f"<shmloader.Client of {text}, output='numpy', epoch 0, step 0 of 32>"
        )
    assert repr(client).endswith("closed>")
