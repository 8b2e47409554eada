"""Under `ulimit -v` and `-f`, and in a sandbox like gVisor, a pool works or names the cause."""

import os
import re
import resource

import numpy as np
import pytest

from support.processes import run_script, write_script
from support.reading import write

MIB = 1 << 20
READ = """
    import sys, shmloader
    options = {"memory": sys.argv[3]} if sys.argv[3:] else {}
    spec = shmloader.Spec(sys.argv[1], int(sys.argv[2]), shuffle=True)
    try:
        print(len(list(shmloader.Client(spec, output="numpy", workers=1, **options))))
    except shmloader.ShmloaderError as error:
        print(type(error).__name__, error)
"""
# What gVisor does: it reports no shared pages, and refuses both ways of freeing part of a segment.
SANDBOX = """
    import ctypes
    ctypes.CDLL.fallocate = ctypes.CDLL.madvise = staticmethod(lambda *arguments: -1)
    from shmloader.system import process
    real = process.resident_bytes
    process.resident_bytes = lambda: (real()[0], 0)
"""


def under(flag, size):
    kind = {"-v": resource.RLIMIT_AS, "-f": resource.RLIMIT_FSIZE}[flag]
    return {
        "preexec_fn": lambda: resource.setrlimit(kind, (size, size)),
        "env": {**os.environ, "OPENBLAS_NUM_THREADS": "1"},
    }


@pytest.mark.parametrize(("flag", "size"), [("-v", 2048 * MIB), ("-f", 64 * MIB)])
def test_the_default_fits_a_ulimit_and_so_does_the_remedy_for_too_much(
    shards, tmp_path, flag, size
):
    def read(*memory):
        return run_script(tmp_path, READ, shards, "100", *memory, **under(flag, size)).stdout

    assert read() == "10\n"
    refusal = read("1GiB")
    assert refusal.startswith(f"MemoryBudgetError ulimit {flag} is")
    assert read(re.search('set memory="(.*)"', refusal)[1]) == "10\n"


def test_a_job_too_large_for_what_a_ulimit_leaves_names_the_ulimit(tmp_path):
    write(tmp_path / "a.parquet", {"x": np.arange(MIB)})
    said = run_script(tmp_path, READ, tmp_path / "a.parquet", "100", **under("-f", 4 * MIB)).stdout
    # Its window does not fit the memory that the limit leaves, and so turns to the store.
    assert said.startswith("StoreError")
    assert "raise ulimit -f" in said


@pytest.fixture
def sandboxed(tmp_path):
    (tmp_path / "site").mkdir()
    write_script(tmp_path / "site", SANDBOX, "sitecustomize.py")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    return lambda script, *arguments: run_script(tmp_path, script, *arguments, env=environment)


def test_in_a_sandbox_only_private_memory_gets_a_worker_replaced(sandboxed, shards):
    script = """
        import mmap, sys, time, shmloader

        def restarts(flags):
            def keep(batch):
                if not hasattr(sys, "kept"):
                    sys.kept = mmap.mmap(-1, 200 << 20, flags | mmap.MAP_POPULATE)
                    time.sleep(1)  # Mappings are summed once a second.
                return batch

            spec = shmloader.Spec(sys.argv[1], 500, transform=keep)
            options = {"workers": 1, "prefetch": 0, "worker_memory": (200 << 20) + flags}
            with shmloader.Client(spec, output="numpy", **options) as client:
                list(client)
                return client.stats()["worker_restarts"]

        print(restarts(mmap.MAP_SHARED), restarts(mmap.MAP_PRIVATE) > 0)
    """
    assert sandboxed(script, shards).stdout == "0 True\n"


def test_in_a_sandbox_kept_batches_do_not_keep_a_ring_each(sandboxed, shards):
    script = """
        import sys, shmloader
        kept = []
        for _ in range(8):
            with shmloader.Client(shmloader.Spec(sys.argv[1], 10), output="numpy") as client:
                kept.append(next(iter(client)))
        assert all(batch["id"].tolist() == list(range(10)) for batch in kept)
        print(open("/proc/self/maps").read().count("shmloader-ring"))
    """
    assert sandboxed(script, shards).stdout == "2\n"


def test_a_sandbox_that_takes_the_pool_over_its_memory_is_named_once(sandboxed, tmp_path):
    write(tmp_path / "a.parquet", {"x": np.arange(MIB)}, row_group_size=1 << 14)
    script = """
        import sys, shmloader
        options = {"output": "numpy", "workers": 1, "memory": "8MiB"}
        caching = shmloader.Client(shmloader.Spec(sys.argv[1], 1000), cache=True, **options)
        list(caching)
        other = shmloader.Client(shmloader.Spec(sys.argv[1], 100_000), **options)
        caching.stats()
    """
    assert sandboxed(script, tmp_path / "a.parquet").stderr.count("gVisor") == 1
