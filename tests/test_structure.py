"""The direction of imports, what each process loads, and the public surface."""

import ast
import functools
import graphlib
import importlib.util
import inspect
import pkgutil
import re
import tomllib

import pytest

import shmloader
from support.processes import ROOT, run_python

#: A folder may import those in earlier rows, and none in its own.
LAYERS = [
    "spec",
    "order",
    "protocol",
    "system",
    "cache capture",
    "dataset",
    "client supervisor workers",
    "cli integrations",
    "torch keras",
    "transformers",
]
WORKER_LAYERS = [
    "native",
    "storage",
    "schema",
    "formats",
    "reading",
    "collate",
    "listing blocks",
    "steps",
    "tasks",
]
ACROSS = {
    ("shmloader.client.client", "shmloader.integrations.hooks"),
    ("shmloader.client.ranks", "shmloader.integrations.hooks"),
    ("shmloader.client.stream", "shmloader.workers.tasks.assemble"),
    ("shmloader", "shmloader.client.client"),
    ("shmloader.dataset.arrays", "shmloader.workers.steps.shards"),
    ("shmloader", "shmloader.spec"),
    ("shmloader.__main__", "shmloader.cli.main"),
}


@functools.cache
def sources():
    """Each module's file, by its name."""
    return {
        ".".join([package, *file.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(
            ".__init__"
        ): file
        for folder, package in (("shmloader", "shmloader"), ("workers", "shmloader.workers"))
        for file in (ROOT / folder).rglob("*.py")
    }


@functools.cache
def imports_of(name):
    """The modules that one names, inside its functions too."""
    file, found = sources()[name], set()
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            below = (f"{base}.{alias.name}" for alias in node.names)
            found |= {other if other in sources() else base for other in below}
    return found


def reached_from(prefix):
    """All that the modules under `prefix` import, themselves or through other modules."""
    todo = [name for name in sources() if name.startswith(prefix)]
    assert todo
    found = set()
    while todo:
        new = imports_of(todo.pop()) - found
        found |= new
        todo += [name for name in new if name in sources()]
    return found


def upward_imports(package, layers):
    levels = {name: level for level, row in enumerate(layers) for name in row.split()}

    def place(module):
        part = module.removeprefix(package).lstrip(".").partition(".")[0]
        return part, levels.get(part, -1)

    edges = [
        (importer, imported)
        for importer in sources()
        for imported in imports_of(importer)
        if importer.startswith(package) and imported.startswith(package)
    ]
    return {
        (importer, imported)
        for importer, imported in edges
        if place(importer)[0] != place(imported)[0]
        and place(importer)[1] <= place(imported)[1] != -1
    }


def test_imports_point_down_and_the_three_roles_do_not_meet():
    assert upward_imports("shmloader", LAYERS) == ACROSS


def test_the_workers_folders_are_layers_under_their_loop():
    importers = {importer for importer, _ in upward_imports("shmloader.workers", WORKER_LAYERS)}
    assert importers == {"shmloader.workers.loop"}


def test_every_folder_has_a_layer_and_is_installed():
    packages = {name for name, file in sources().items() if file.stem == "__init__"}
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(settings["tool"]["setuptools"]["packages"]) == packages
    for parent, layers in (("shmloader", LAYERS), ("shmloader.workers", WORKER_LAYERS)):
        below = {name.rpartition(".")[2] for name in packages if name.rpartition(".")[0] == parent}
        assert below <= set(" ".join(layers).split())


def test_no_modules_import_each_other_even_through_others():
    graphlib.TopologicalSorter({name: imports_of(name) for name in sources()}).prepare()


@pytest.mark.parametrize("pure", ["shmloader.order", "shmloader.supervisor.core"])
def test_the_scheduler_and_the_samplers_do_no_input_or_output(pure):
    used = reached_from(pure)
    assert ("numpy" in used) == (pure == "shmloader.order")
    assert not used & {"os", "socket", "time", "select", "signal", "logging", "random", "pyarrow"}


def test_only_the_system_folder_makes_calls_that_are_particular_to_linux():
    users = {name for name in sources() if imports_of(name) & {"ctypes", "fcntl", "resource"}}
    users |= {name for name, file in sources().items() if "libc." in file.read_text()}
    assert {name.rpartition(".")[0] for name in users} == {"shmloader.system"}


@pytest.mark.parametrize(
    "name",
    [
        "pyarrow._parquet:ParquetReader.open",
        "pyarrow._parquet:_reconstruct_filemetadata",
        "pyarrow._compute:Expression",
        "cloudpickle.cloudpickle:_DYNAMIC_CLASS_TRACKER_BY_ID.clear",
    ],
)
def test_a_private_name_of_a_dependency_exists_and_is_used_in_one_place(name):
    private = re.search(r"\w*[.:](_\w+)", name)[0].rpartition(":")[2]
    users = [module for module, file in sources().items() if private in file.read_text()]
    assert len(users) == 1
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(f"{name} has gone from its library; {users[0]} relies on it")


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import shmloader", "jax torch numpy pyarrow"),
        ("from shmloader import Client", "jax torch pyarrow"),
        ("import shmloader.supervisor.loop", "jax torch numpy pyarrow"),
        ("import shmloader.workers.loop", "jax torch pandas pyarrow.dataset PIL av soundfile"),
    ],
)
def test_heavy_libraries_are_not_imported(statement, absent):
    loaded = run_python("-P", "-c", f"{statement}; import sys; print(*sys.modules)").stdout.split()
    assert "shmloader" in loaded
    assert not set(absent.split()) & set(loaded)


SIGNATURES = {
    "Spec": "source, batch_size, *, columns=None, shuffle=False, seed=0, shuffle_window=None, "
    "remainder='keep', fill=None, filter=None, transform=None, pack=None, steps_per_epoch=None, "
    "lanes=None, on_error='raise', prepare=None, subset=None, balance=None, buckets=None, "
    "series=None",
    "Series": "length, *, by=None, time=None, stride=1",
    "Buckets": "column, lengths, *, budget=None, multiple=8, overlong='raise'",
    "Subset": "start, stop, by=None, seed=0, *, legacy=False",
    "Balance": "column, shares=None",
    "Column": "source, *, dtype=None, shape=None, length=None, pad=0, fill=None, host=False, "
    "keep='first', pad_side='right', ragged=False, unit=None",
    "Pack": "column, length, eos=None, pad=0, *, split=True, overlong='raise'",
    "Unbatched": "array",
    "Image": "source, size, *, crop='center', scale=(0.08, 1), flip=False, resize=None, "
    "mode='RGB', resample='bilinear', box=False, root=None",
    "Audio": "source, rate, length=None, *, crop='start', channels=1, root=None",
    "Video": "source, frames, size, *, fps=None, start='center', crop='center', flip=False, "
    "root=None",
    "Prepare": "f, *, columns=None, key=None",
    "Source": "path, *, format=None, options=None, reader=None, split=None, config=None, "
    "classes=None, version=None, filter=None, prepare=None",
    "Arrays": "arrays",
    "Mix": "sources, weights",
    "Client": "spec, *, output='jax', device=None, rank=None, world_size=None, address=None, "
    "workers=None, memory=None, worker_memory=None, cache=False, prefetch=None, timeout=300, "
    "storage_options=None, store=None, store_size=None, pin_memory=False",
}
KINDS = "Spec Data Transform State Store MemoryBudget Worker Service StaleIterator Closed"
ERRORS = [f"{kind}Error" for kind in KINDS.split()]
MEMBERS = {
    "batch_sampler": None,
    "check_ranks": "self",
    "classes": None,
    "close": "self",
    "element_spec": None,
    "epoch": None,
    "files": None,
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
