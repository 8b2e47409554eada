"""Five failures that users of other loaders have reported, and what forgotten clients cost."""

import gc
import itertools
import os
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmloader import Buckets, Client, Column, Spec, StaleIteratorError
from shmloader.client import session
from support.data import ids
from support.processes import segments_of, wait_until

MIB = 1 << 20
ROW_BYTES = 4096


def wide_table(start, stop):
    values = np.repeat(np.arange(start, stop, dtype=np.int32), ROW_BYTES // 4)
    wide = pa.FixedSizeListArray.from_arrays(values, ROW_BYTES // 4)
    return pa.table({"id": np.arange(start, stop, dtype=np.int32), "wide": wide})


def write_arrow(path, rows):
    with pa.ipc.new_file(path, wide_table(0, 1).schema) as writer:
        for start in range(0, rows, 256):
            writer.write(wide_table(start, start + 256))
    return path


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """4 MiB, so that anything kept for each iterator or client soon shows."""
    return write_arrow(tmp_path_factory.mktemp("wide") / "rows.arrow", 1024)


def private_bytes(pid):
    info = psutil.Process(pid).memory_info()
    return info.rss - info.shared


def footprint(client):
    """Counts that must not grow at all, and the private memory of trainer and pool."""
    gc.collect()
    stats = client.stats()
    counts = {
        "threads": threading.active_count(),
        "descriptors": psutil.Process().num_fds(),
        "segments": len(segments_of(os.getpid())),
        "leases": stats["leases"],
    }
    pids = [os.getpid(), stats["supervisor_pid"], *stats["worker_pids"]]
    return counts, {pid: private_bytes(pid) for pid in pids}


def assert_flat(before, after):
    assert all(after[0][name] <= count for name, count in before[0].items()), (before, after)
    growth = {pid: after[1][pid] - before[1][pid] for pid in before[1].keys() & after[1].keys()}
    assert max(growth.values()) < 24 * MIB, growth


def mapped_ring_bytes():
    """What this process has resident of all rings."""
    maps = psutil.Process().memory_maps(grouped=False)
    return sum(entry.rss for entry in maps if "memfd:shmloader" in entry.path)


@pytest.mark.parametrize("output", ["numpy", "jax"])
def test_validation_iterators_that_are_never_closed_do_not_pile_up(wide, output):
    iterators = []
    with Client(Spec(wide, 128), output=output) as client:

        def validate(times):
            for _ in range(times):
                iterators.append(iter(client))
                assert ids(itertools.islice(iterators[-1], 2)) == list(range(256))

        validate(20)
        before, shared = footprint(client), client.stats()["shared_bytes"]
        validate(150)
        wait_until(lambda: client.stats()["leases"] == 0)
        assert_flat(before, footprint(client))
        assert client.stats()["shared_bytes"] <= shared + 8 * MIB


def test_an_old_reader_steals_no_rows_after_a_second_iter_or_a_reset(shards):
    spec = Spec(shards, 50, shuffle=True)
    with Client(spec, output="numpy") as client:
        wanted = [ids(client) for _ in range(3)]
    with Client(spec, output="numpy") as client:
        iter(client)
        assert ids(iter(iter(client))) == wanted[0]
        old = iter(client)
        assert ids(itertools.islice(old, 7)) == wanted[1][:350]
        client.reset(1)
        seen = []
        for batch in client:
            seen.append(batch)
            with pytest.raises(StaleIteratorError):
                next(old)
        assert ids(seen) == wanted[1]
        assert ids(client) == wanted[2]


@pytest.mark.parametrize("ending", ["closed", "dropped", "forgotten"])
def test_a_new_dataset_every_day_costs_nothing_lasting(wide, tmp_path, ending):
    clients, pools, days = [], set(), itertools.count()

    def open_days(count):
        for day in itertools.islice(days, count):
            os.link(wide, path := tmp_path / f"day-{day}.arrow")
            client = Client(Spec(path, 128, shuffle=True), output="numpy")
            assert len(ids(client)) == 1024
            pools.add(client.stats()["supervisor_pid"])
            if ending == "closed":
                client.close()
            if ending != "dropped":
                clients.append(client)
        with Client(Spec(wide, 128), output="numpy") as probe:
            return footprint(probe), probe.stats()["shared_bytes"]

    (before, shared), (after, shared_after) = open_days(10), open_days(100)
    assert_flat(before, after)
    assert shared_after <= shared + 32 * MIB
    assert len(pools) == 1
    if ending == "forgotten":
        assert sorted(ids(clients[0])) == list(range(1024))


def test_one_batch_kept_of_each_closed_client_costs_only_those_batches(wide):
    descriptors, kept = psutil.Process().num_fds(), []
    for _ in range(20):
        with Client(Spec(wide, 16), output="numpy") as client:
            kept.append([batch for batch in client if batch["wide"].sum() >= 0][5])
    assert all((batch["wide"] == np.arange(80, 96)[:, None]).all() for batch in kept)
    assert 0 < mapped_ring_bytes() <= 20 * (16 * ROW_BYTES + 3 * 4096)
    assert psutil.Process().num_fds() <= descriptors
    kept.clear()
    assert not segments_of(os.getpid())


def test_clients_made_first_and_used_later_are_parked_too(shards, monkeypatch):
    monkeypatch.setattr(session, "CONNECTED_CLIENTS", 8)
    descriptors = psutil.Process().num_fds()
    clients = [Client(Spec(shards, 500), output="numpy") for _ in range(20)]
    assert psutil.Process().num_fds() <= descriptors + session.RECENT_CLIENTS
    passes = list(map(iter, clients))
    for start in (0, 500):
        for batches in passes:
            assert ids([next(batches)]) == list(range(start, start + 500))
        assert psutil.Process().num_fds() <= descriptors + 8


def test_resident_memory_levels_off_on_arrow_data_far_over_the_budget(tmp_path):
    path = write_arrow(tmp_path / "rows.arrow", 256 * MIB // ROW_BYTES)
    spec = Spec(path, 64, shuffle=True, shuffle_window="4MiB")
    with Client(spec, output="numpy", workers=1, memory="32MiB") as client:
        stats, samples = client.stats(), []
        processes = list(
            map(psutil.Process, [None, stats["supervisor_pid"], *stats["worker_pids"]])
        )
        for step, batch in enumerate(client):
            assert (batch["wide"] == batch["id"][:, None]).all()
            if step % 32 == 0:
                samples.append([process.memory_info().rss for process in processes])
    path.unlink()
    early, late = np.max(samples[:12], axis=0), np.max(samples[12:], axis=0)
    assert (late - early < 24 * MIB).all(), (early, late)


def test_a_worker_hands_freed_memory_back(tmp_path):
    def fragment(batch):
        before = psutil.Process().memory_info()
        ranges = [np.ones(1 << 16, np.uint8) for _ in range(2048)]
        os.kept_by_the_transform = ranges[-1]  # At the heap's top, so that it cannot just shrink.
        return {"pid": [os.getpid()], "before": [before.rss - before.shared]}

    pq.write_table(pa.table({"id": [0]}), tmp_path / "row.parquet")
    with Client(Spec(tmp_path, 1, transform=fragment), output="numpy", prefetch=0) as client:
        (batch,) = client
        wait_until(lambda: private_bytes(int(batch["pid"][0])) < batch["before"][0] + 32 * MIB)


def test_a_worker_that_passes_worker_memory_is_replaced_with_the_same_stream(shards, caplog):
    def hoard(batch):
        vars(os).setdefault("hoard", []).append(np.ones(40 * MIB, np.uint8))
        status = Path("/proc/self/status").read_text()
        kib = int(status.split("RssAnon:")[1].split()[0])
        return {"id": batch["id"], "bytes": np.full(len(batch["id"]), kib * 1024)}

    spec = Spec(shards, 125, transform=hoard)
    with Client(spec, output="numpy", workers=1, worker_memory="160MiB", prefetch=0) as client:
        batches = list(client)
        assert client.stats()["worker_restarts"] >= 1
    assert ids(batches) == list(range(1000))
    assert max(batch["bytes"][0] for batch in batches) < (160 + 48) * MIB
    assert "worker_memory" in caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "shuffle_window": "256KiB"},
        {"shuffle": True, "buckets": Buckets("tokens", [8, 32])},
    ],
    ids=["file order", "one window", "many windows", "buckets"],
)
def test_a_closed_client_leaves_its_order_to_no_garbage_collection(tmp_path, fields):
    """Beside a framework's many objects, a full collection may not come for a thousand clients."""
    tokens = [[n] * (1 + n % 32) for n in range(40_000)]
    pq.write_table(pa.table({"tokens": tokens}), tmp_path / "a.parquet", row_group_size=2000)
    columns = {"tokens": Column("tokens", length=32)}
    spec = Spec(tmp_path / "a.parquet", 8, columns=columns, **fields)

    def orders():
        kinds = (type(each) for each in gc.get_objects())
        return Counter(kind for kind in kinds if str(kind.__module__).startswith("shmloader.order"))

    gc.collect()
    gc.disable()
    try:
        before = orders()
        with Client(spec, output="numpy", store=tmp_path / "store") as client:
            next(iter(client))
            assert orders() - before
        del client
        assert not orders() - before
    finally:
        gc.enable()
