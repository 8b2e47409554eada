"""A batch never changes, nor does any view of it, whatever happens to its client afterwards."""

import gc
import itertools
import os
import signal
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmloader import Client, Column, Mix, Source, Spec
from shmloader.client.outputs import EARLY_BYTES
from shmloader.client.session import RECENT_CLIENTS
from support.data import assert_whole, ids, table
from support.processes import is_alive, wait_until

OUTPUTS = ["numpy", "jax", "torch"]
# One batch a slot in a ring of a few, so that an epoch wraps it many times.
SMALL_RING = {"prefetch": 2}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixed") / "rows.parquet"
    rows = table(0, 512).append_column("text", pa.array([f"row {i}" for i in range(512)]))
    pq.write_table(rows, path, row_group_size=100)
    return path


def vectors(start, stop):
    return np.arange(4 * start, 4 * stop, dtype=np.float32).reshape(-1, 4)


def trials(client):
    """Everything that could write over or free a slot. Yields after each."""
    for _ in itertools.islice(client.repeat(), 20 * client.stats()["slots"]):
        pass
    yield
    client.reset(7)
    for _ in client:
        pass
    yield
    supervisor = client.stats()["supervisor_pid"]
    os.kill(supervisor, signal.SIGKILL)
    wait_until(lambda: not is_alive(supervisor))
    for _ in client:
        pass
    yield
    client.close()
    gc.collect()
    yield


def hold_one_view_a_client(spec, views, **options):
    """Each view alone pins a slot of its own client's ring, through every trial."""
    clients, held = [], {}
    for name, make in views.items():
        clients.append(client := Client(spec, **SMALL_RING, **options))
        client.reset(0, 1)
        held[name] = make(next(iter(client)))
        for _ in itertools.islice(client.repeat(), 20 * client.stats()["slots"]):
            pass
        yield held
    for _ in trials(clients[-1]):
        yield held
    for client in clients:
        client.close()
    yield held


@pytest.mark.parametrize("output", OUTPUTS)
def test_held_batches_survive_wraps_a_reset_a_killed_supervisor_and_close(shards, output):
    client = Client(Spec(shards, 20), output=output, **SMALL_RING)
    held = list(itertools.islice(client, 8))
    for _ in trials(client):
        # A copy, since JAX keeps the NumPy value of an array once it has been asked for.
        now = [{name: value + 0 for name, value in batch.items()} for batch in held]
        assert ids(now) == list(range(160))
        for batch in now:
            assert_whole(batch)


def test_numpy_and_arrow_views_outlive_their_batch(mixed):
    import torch

    views = {
        "slice": lambda b: b["vector"][2:][::2].T,
        "memoryview": lambda b: memoryview(b["vector"]),
        "dlpack": lambda b: np.from_dlpack(b["vector"]),
        "torch": lambda b: torch.from_dlpack(b["vector"])[1:],
        "arrow of dense": lambda b: pa.array(b["id"]),
        "host": lambda b: b["text"].slice(3, 2),
        "host buffer": lambda b: b["text"].buffers()[2],
    }
    wanted = {
        "slice": vectors(18, 32)[::2].T.tolist(),
        "memoryview": vectors(16, 32).tolist(),
        "dlpack": vectors(16, 32).tolist(),
        "torch": vectors(17, 32).tolist(),
        "arrow of dense": list(range(16, 32)),
        "host": ["row 19", "row 20"],
        "host buffer": "".join(f"row {i}" for i in range(16, 32)).encode(),
    }
    for held in hold_one_view_a_client(Spec(mixed, 16), views, output="numpy"):
        for name, view in held.items():
            now = view.to_pybytes()[:96] if name == "host buffer" else view.tolist()
            assert now == wanted[name], name


def test_torch_views_outlive_their_batch(mixed):
    views = {
        "slice": lambda b: b["vector"].view(-1)[:].view(16, 4),
        "numpy": lambda b: b["vector"].numpy(),
        "dlpack": lambda b: np.from_dlpack(b["vector"]),
    }
    for held in hold_one_view_a_client(Spec(mixed, 16), views, output="torch"):
        for name, view in held.items():
            assert view.tolist() == vectors(16, 32).tolist(), name


def test_views_of_jax_arrays_on_a_cpu_outlive_their_batch(mixed):
    import jax

    donate = jax.jit(lambda x: x * 1, donate_argnums=0)
    views = {
        "numpy": lambda b: np.asarray(b["vector"]),
        "dlpack": lambda b: np.from_dlpack(b["vector"]),
        "shard": lambda b: b["vector"].addressable_shards[0].data,
        "donated": lambda b: donate(b["vector"]),
    }
    for held in hold_one_view_a_client(Spec(mixed, 16), views, device=jax.devices("cpu")[0]):
        for name, view in held.items():
            np.testing.assert_array_equal(view + 0, vectors(16, 32), name)


def test_one_shard_of_a_sharded_batch_outlives_the_rest(mixed):
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("rows",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    client = Client(Spec(mixed, 64), device=sharding, **SMALL_RING)
    batches = iter(client)
    whole, last_shard = next(batches)["vector"], next(batches)["vector"].addressable_shards[3].data
    assert whole.sharding == sharding
    for _ in trials(client):
        np.testing.assert_array_equal(whole + 0, vectors(0, 64))
        np.testing.assert_array_equal(last_shard + 0, vectors(112, 128))


def test_donating_batches_changes_no_other_batch(shards):
    import jax

    spoil = jax.jit(lambda batch: jax.tree.map(lambda x: x * 0 - 1, batch), donate_argnums=0)
    kept = []
    with Client(Spec(shards, 20)) as client:
        for step, batch in enumerate(itertools.islice(client.repeat(), 200)):
            if step % 2:
                assert int(spoil(batch)["id"][0]) == -1
            else:
                kept.append(batch)
    assert ids(kept) == [i for i in range(1000) if i // 20 % 2 == 0] * 4
    for batch in kept:
        assert_whole(batch)


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_bfloat16_batch_is_held_like_any_other(shards, output):
    spec = Spec(shards, 20, columns={"x": Column("x", dtype="bfloat16")})
    client = Client(spec, output=output, **SMALL_RING)
    held = next(iter(client))["x"]
    assert "bfloat16" in str(held.dtype)
    for _ in itertools.islice(client.repeat(), 150):
        pass
    client.close()
    assert [float(value) for value in held] == [i / 2 for i in range(20)]


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("prefetch", [None, 0, 1])
def test_a_list_of_every_batch_is_whole(shards, output, prefetch):
    with Client(Spec(shards, 8, shuffle=True), output=output, prefetch=prefetch) as client:
        epochs = [list(client) for _ in range(3)]
        assert client.stats()["leases"] < client.stats()["slots"]
    for batches in epochs:
        assert sorted(ids(batches)) == list(range(1000))
        for batch in batches:
            assert_whole(batch)


def test_batches_are_not_copied_and_their_leases_end_with_them(shards):
    with Client(Spec(shards, 20), output="numpy", **SMALL_RING) as client:
        for batch in client:
            assert client.stats()["leases"] == 1
            assert isinstance(batch["id"].base.base, memoryview)
        view = batch["x"][1:]
        del batch
        client.reset()
        assert client.stats()["leases"] == 1
        del view
        assert client.stats()["leases"] == 0


def test_batches_dropped_in_any_order_after_close_leave_the_others_whole(tmp_path):
    pq.write_table(table(0, 30_000), tmp_path / "rows.parquet")
    with Client(Spec(tmp_path, 300), output="numpy") as client:
        held = dict(enumerate(client))
    for step in np.random.default_rng(0).permutation(len(held)):
        del held[step]
        for other in held.keys() & range(step - 2, step + 3):
            assert ids([held[other]]) == list(range(300 * other, 300 * other + 300))
            assert_whole(held[other])


def test_held_batches_survive_the_growth_of_the_ring(shards):
    def widen(batch):
        return {"id": batch["id"], "wide": np.tile(batch["id"][:, None], 1 + batch["id"][0] * 8)}

    with Client(Spec(shards, 50, transform=widen), output="numpy") as client:
        batches = list(client)
    assert ids(batches) == list(range(1000))
    assert all((batch["wide"] == batch["id"][:, None]).all() for batch in batches)


def transferring(spec, **options):
    import jax

    client = Client(spec, **options)
    next(iter(client))
    output = client._session.output
    assert output.transfers == (jax.default_backend() != "cpu")
    client.reset(0)
    return client


def take_until_one_is_early(client):
    batches = client.repeat()
    wait_until(lambda: next(batches) and client._session._early)


def test_early_transfers_give_the_same_stream(shards):
    spec = Spec(shards, 20, shuffle=True)
    with Client(spec, output="numpy") as plain:
        wanted = ids(itertools.islice(plain.repeat(), 150))
    client, batches, early = transferring(spec), [], 0
    for batch in itertools.islice(client.repeat(), 150):
        batches.append(batch)
        early += bool(client._session._early)
    assert early
    for _ in trials(client):
        assert ids([{"id": batch["id"] + 0} for batch in batches]) == wanted
    for batch in batches:
        assert_whole(batch)


def test_an_early_transfer_is_not_delivered_after_a_reset_nor_counted_in_the_state(shards):
    with transferring(Spec(shards, 20)) as client:
        take_until_one_is_early(client)
        step, state = client.step, client.state_dict()
        client.reset(0, step + 5)
        assert ids([next(iter(client))])[0] == (step + 5) % 50 * 20
        client.load_state_dict(state)
        assert ids(client) == list(range(step * 20, 1000))


def test_early_transfers_follow_the_default_device(shards):
    import jax

    other = jax.devices("cpu")[1]
    with transferring(Spec(shards, 20)) as client:
        batches = client.repeat()
        wait_until(lambda: next(batches) and client._session._early)
        step = client.step
        with jax.default_device(other):
            batch = next(batches)
    assert batch["id"].devices() == {other}
    assert ids([batch])[0] == step * 20


def test_early_transfers_that_start_within_a_trace_are_real_arrays(shards):
    import jax

    with transferring(Spec(shards, 20, columns=["id"])) as client:
        batches = client.repeat()
        client._session.let_go()
        wait_until(lambda: jax.eval_shape(lambda: next(batches)) and client._session._early)
        step = client.step
        assert ids([next(batches)])[0] == step * 20


def test_early_transfers_are_bounded_in_bytes(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((100, 1 << 20), np.uint8))
    with transferring(Spec(tmp_path / "rows.npy", 5)) as client:
        counts = [len(client._session._early) for _ in itertools.islice(client.repeat(), 200)]
    assert 0 < max(counts) * (5 << 20) <= EARLY_BYTES


def test_a_failed_batch_is_raised_when_it_is_due_not_when_its_transfer_would_start(shards):
    from shmloader import TransformError

    spec = Spec(
        shards, 20, transform=lambda b: {**b, "x": b["x"] + 0 * (1 // int(b["id"][0] - 200))}
    )
    with transferring(spec) as client:
        batches = []
        with pytest.raises(TransformError, match="ZeroDivisionError"):
            batches.extend(client)
        assert ids(batches) == list(range(200))
        assert client.step == 10


@pytest.mark.parametrize("ending", ["closed", "forgotten"])
def test_an_early_transfer_is_dropped_with_its_client(shards, ending):
    with transferring(Spec(shards, 20)) as client:
        take_until_one_is_early(client)
        early = weakref.ref(next(iter(client._session._early.values()))["id"])
        if ending == "closed":
            client.close()
        else:
            newer = [Client(Spec(shards, 20), output="numpy") for _ in range(RECENT_CLIENTS)]
            assert len(newer) == RECENT_CLIENTS
        assert early() is None


def test_torch_batches_on_a_gpu_or_the_cpu_are_whole(shards):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with Client(Spec(shards, 20), output="torch", device=device, **SMALL_RING) as client:
        batches = list(client)
    assert batches[0]["id"].device.type == device
    batches = [{name: value.cpu() for name, value in batch.items()} for batch in batches]
    assert ids(batches) == list(range(1000))
    for batch in batches:
        assert_whole(batch)


@pytest.mark.parametrize("role", ["prepare", "source's prepare", "transform"])
def test_a_client_that_its_own_function_leads_to_is_collected(shards, tmp_path, role):
    class Trainer:
        def change(self, rows):
            return {"id": rows["id"]}

    trainer = Trainer()
    if role == "source's prepare":
        spec = Spec(Mix({"a": Source(shards, prepare=trainer.change)}, [1]), 10)
    else:
        spec = Spec(shards, 10, **{role: trainer.change})
    trainer.client = Client(spec, output="numpy", workers=1, store=tmp_path)
    next(iter(trainer.client))
    alive = weakref.ref(trainer)
    del trainer, spec
    gc.collect()
    assert alive() is None
