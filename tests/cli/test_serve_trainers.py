"""Several trainers on one daemon: what they share, and what they do not."""

import functools
import os
import shutil
import site
import venv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shmloader
from support.daemon import Daemon
from support.data import ids, table, write_shards
from support.processes import wait_until

ALL = list(range(1000))
SHUFFLED = {"shuffle": True, "shuffle_window": "4KiB"}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon")) as daemon:
        yield daemon


@functools.cache
def alone(source, seed, batch_size=16, **fields):
    """The first epoch, without the daemon."""
    spec = shmloader.Spec(source, batch_size=batch_size, seed=seed, **SHUFFLED | fields)
    with shmloader.Client(spec, output="numpy", workers=1) as client:
        return ids(client)


def test_cached_blocks_are_decoded_once_for_all_seeds_and_batch_sizes(daemon, tmp_path):
    source = write_shards(tmp_path, [8192] * 4, row_group_size=8192)
    before, fields = daemon.status().decoded_bytes, {"shuffle": True, "shuffle_window": "200KiB"}
    trainers = {(seed, size): daemon.trainer() for seed, size in [(1, 160), (2, 70), (3, 1000)]}
    for (seed, size), trainer in trainers.items():
        trainer.connect(source, seed=seed, batch_size=size, options={"cache": True}, **fields)
    for trainer in trainers.values():
        trainer.send("take()")
    for (seed, size), trainer in trainers.items():
        assert trainer.result() == alone(source, seed, size, **fields)
    dataset_bytes = table(0, 4 * 8192).nbytes
    assert dataset_bytes <= daemon.status().decoded_bytes - before <= 1.1 * dataset_bytes


def test_a_changed_file_and_other_columns_are_not_served_from_the_cache(daemon, tmp_path):
    source, trainer = write_shards(tmp_path, [64]), daemon.trainer()
    trainer.connect(source, options={"cache": True}, columns=["id"])
    assert trainer("take()") == ALL[:64]
    trainer.connect(source, options={"cache": True}, columns={"id": "x"})
    assert trainer("take()") == [n / 2 for n in range(64)]
    pq.write_table(table(64, 128), source / "part-0.parquet")
    trainer.connect(source, options={"cache": True}, columns=["id"])
    assert trainer("take()") == ALL[64:128]


def test_a_paused_trainer_loses_no_rows_and_holds_nobody_back(daemon, shards):
    slow, quick = daemon.trainer(), daemon.trainer()
    for trainer in (slow, quick):
        trainer.connect(shards, seed=5, **SHUFFLED)
    first = slow("take(3)")
    epochs = [quick("take()") for _ in range(5)]
    assert all(sorted(epoch) == ALL for epoch in epochs)
    assert first + slow("take(60)") == epochs[0] == alone(shards, 5)


def test_other_trainers_faults_do_not_harm_a_stream(daemon, shards, tmp_path):
    corrupt = shutil.copytree(shards, tmp_path / "corrupt")
    steady, other = daemon.trainer(), daemon.trainer()
    steady.connect(shards, seed=5, options={"prefetch": 1}, **SHUFFLED)
    found = steady("take(10)")

    other.connect(shards, "lambda batch: os.kill(os.getpid(), signal.SIGKILL)", {"prefetch": 0})
    other.send("take()")
    found += steady("take(10)")
    assert other.result().startswith("WorkerError: Three workers in a row died (killed by SIGKILL")

    with open(corrupt / "part-6.parquet", "r+b") as file:
        file.write(b"PAR1" + b"\xff" * 200)
    other.connect(corrupt)
    other.send("take()")
    found += steady("take(10)")
    assert other.result().startswith("DataError")

    other.connect(shards, "lambda batch: time.sleep(0.2) or batch")
    other("take(1)")
    other.send("take(10**9)")
    found += steady("take(10)")
    other.process.kill()
    assert found + steady("take(23)") == alone(shards, 5)


def test_a_transform_that_hangs_every_worker_holds_no_newcomer_up(daemon, shards):
    hung, newcomer = daemon.trainer(), daemon.trainer()
    hung.connect(shards, "lambda batch: time.sleep(1000)", {"timeout": 1000})
    hung.send("take()")
    wait_until(lambda: sum(w.state == "busy" for w in daemon.status().workers) == 2)
    newcomer.connect(shards)
    assert newcomer("take()") == ALL


def test_each_trainer_runs_its_own_version_of_an_edited_transform(daemon, shards, tmp_path):
    trainers = {}
    for offset in (1000, 2000):
        (tmp_path / "augment.py").write_text(f"def f(b): return {{'id': b['id'] + {offset}}}\n")
        trainer = trainers[offset] = daemon.trainer(tmp_path)
        trainer("setattr(sys, 'dont_write_bytecode', True)")
        trainer.connect(shards, "__import__('augment').f")
        assert trainer("take(1)") == [n + offset for n in range(16)]
    for trainer in trainers.values():
        trainer.send("take(62)")
    for offset, trainer in trainers.items():
        assert trainer.result() == [n + offset for n in range(16, 1000)]


def test_only_a_transform_is_refused_from_another_environment(daemon, shards, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "parent.pth").write_text("".join(lines))
    trainer = daemon.trainer(python=tmp_path / "env" / "bin" / "python")
    error = trainer.connect(shards, "lambda batch: batch")
    assert error.startswith("ServiceError") and str(tmp_path / "env") in error
    assert "start the daemon from the trainer's environment" in error
    trainer.connect(shards)
    assert trainer("take()") == ALL


def test_a_client_beyond_the_budget_is_refused_and_the_others_go_on(daemon, shards):
    modest, greedy = daemon.trainer(), daemon.trainer()
    modest.connect(shards)
    error = greedy.connect(shards, batch_size=4_000_000, steps_per_epoch=1)
    assert error.startswith("MemoryBudgetError") and "the pool's memory is 64.0 MiB" in error
    assert modest("take()") == ALL


def test_hits_match_the_share_of_the_data_that_fits(tmp_path):
    # A block takes whole pages, so each row is as large as some of those.
    wide = pa.FixedSizeListArray.from_arrays(np.zeros(300 * 4095), 4095)
    rows = pa.table({"id": range(300), "x": wide})
    pq.write_table(rows, source := tmp_path / "a.parquet", row_group_size=6)
    dataset_bytes = rows.nbytes
    with Daemon(tmp_path, "--memory", dataset_bytes // 2) as daemon:
        trainer = daemon.trainer()
        fields = {"batch_size": 1, "shuffle": True, "shuffle_window": "200KiB"}
        trainer.connect(source, options={"cache": True, "prefetch": 2}, **fields)
        assert trainer("len(take())") == 300
        before = daemon.status().decoded_bytes
        assert trainer("len(take(3 * len(client)))") == 3 * 300
        pool = daemon.status()
    # Half fits, less the ring and the windows in use.
    assert 1 - (pool.decoded_bytes - before) / (3 * dataset_bytes) > 0.35
    assert pool.shared_bytes <= pool.memory_bytes


def test_pool_settings_beside_a_daemon_get_a_warning_and_no_effect(daemon, shards, caplog):
    spec = shmloader.Spec(shards, 100)
    with shmloader.Client(spec, output="numpy", address=daemon.address, memory="1GiB") as client:
        assert client.stats()["memory"] == 64 << 20
    assert "no effect with a daemon" in caplog.text


def test_the_daemon_replaces_a_worker_that_passes_its_worker_memory(tmp_path, shards):
    def hoard(batch):
        vars(os).setdefault("hoard", []).append(b"x" * (60 << 20))
        return batch

    spec = shmloader.Spec(shards, 125, transform=hoard)
    with (
        Daemon(tmp_path, "--worker-memory", "160MiB") as daemon,
        shmloader.Client(spec, output="numpy", address=daemon.address, prefetch=0) as client,
    ):
        assert ids(client) == ALL
        assert client.stats()["worker_restarts"] >= 1
