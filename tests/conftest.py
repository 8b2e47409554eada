import contextlib
import os
import time
from pathlib import Path

import pytest

from support.data import write_shards
from support.leaks import holdings, left_since
from support.pool import in_process_pools

# Set before JAX starts: several CPU devices for the sharding tests, beside a GPU if there is one.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Each of these libraries would otherwise make requests of its own.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ.pop("SHMLOADER_ADDRESS", None)
os.environ.pop("SHMLOADER_STORE", None)

SETTLE_SECONDS = 5
TESTS = Path(__file__).parent

#: Tests of logic, whose clients get the pool of `support/pool.py`. The marks below override this.
IN_PROCESS = (
    "cli/test_explanations.py",
    "cli/test_loose_files.py",
    "cli/test_sorting.py",
    "client/test_masking.py",
    "client/test_position.py",
    "client/test_resume.py",
    "dataset",
    "order",
    "spec",
    "workers/collate",
    "workers/formats",
    "workers/listing",
    "workers/reading",
    "workers/schema",
)


def pytest_addoption(parser):
    parser.addoption("--real-pools", action="store_true", help="give every test real processes")


def pytest_configure(config):
    config.addinivalue_line("markers", "in_process: clients get a pool with no processes")
    config.addinivalue_line("markers", "real_pool: clients get a supervisor and worker processes")
    gone = [path for path in IN_PROCESS if not (TESTS / path).exists()]
    assert not gone, f"IN_PROCESS lists {gone}, which do not exist"


@pytest.fixture(scope="session", autouse=True)
def started_gpu():
    """A GPU's driver opens pipes and sockets for good, which must not count against a test."""
    if not os.path.exists("/dev/nvidiactl"):
        return
    import jax

    jax.jit(lambda x: x + 1)(jax.device_put(0)).block_until_ready()
    with contextlib.suppress(ImportError):
        import torch

        if torch.cuda.is_available():
            torch.ones(1).cuda().cpu()


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Work that needs a store and is given none must not end up in the user's home."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """Fails any test that leaves a process, thread, descriptor or segment."""
    before = holdings()
    yield
    deadline = time.monotonic() + SETTLE_SECONDS
    while (left := left_since(before)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left, f"left behind: {sorted(left)}"


@pytest.fixture(autouse=True)
def pool_kind(request, nothing_left_behind):
    node = request.node
    is_listed = any(node.path.is_relative_to(TESTS / path) for path in IN_PROCESS)
    is_wanted = is_listed or node.get_closest_marker("in_process")
    is_refused = node.get_closest_marker("real_pool") or request.config.getoption("--real-pools")
    with in_process_pools() if is_wanted and not is_refused else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """1,000 rows in uneven files. Shared, so not to be changed."""
    return write_shards(tmp_path_factory.mktemp("shards"))


@pytest.fixture(scope="session")
def table_libraries(tmp_path_factory):
    """Both keep threads and sockets for good, which must not count against a test."""
    import threading

    import pyarrow as pa
    from deltalake import write_deltalake
    from pyiceberg.utils.concurrent import ExecutorFactory

    from support.tables import by_deltalake

    write_deltalake(folder := tmp_path_factory.mktemp("delta"), pa.table({"id": [1]}))
    by_deltalake(folder)
    pool = ExecutorFactory.get_or_create()
    all_started = threading.Barrier(pool._max_workers)
    list(pool.map(lambda _: all_started.wait(), range(pool._max_workers)))
