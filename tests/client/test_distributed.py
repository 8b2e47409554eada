"""Two real `jax.distributed` processes on loopback, with two CPU devices each.

They run once, as this file's `__main__`, and the tests read their reports.
"""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from order.reference import plain, read_ranks, take

from shmloader import Client, Spec, Unbatched
from support.data import ids
from support.processes import ROOT
from support.reading import refusal

# The order of the devices in a data-by-model mesh, the axes, and the rows that a process loads.
LAYOUTS = {
    "rows over all devices": ((0, 1, 2, 3), [("data", "model")], 500),
    "data by model": ((0, 1, 2, 3), ["data"], 500),
    "model axis across processes": ((0, 2, 1, 3), ["data"], 1000),
    "replicated": ((0, 1, 2, 3), [], 1000),
    "sequence inside a process": ((0, 1, 2, 3), ["data", "model"], 500),
    "sequence across processes": ((0, 1, 2, 3), ["model", "data"], 1000),
    "rows not contiguous": ((0, 2, 3, 1), [("data", "model")], 500),
}
STOP, END = 7, 13


def sharding(order=(0, 1, 2, 3), axes=("data",)):
    devices = np.array(jax.devices("cpu"))[list(order)].reshape(2, 2)
    return NamedSharding(Mesh(devices, ("data", "model")), P(*axes))


def spec_of(source, **settings):
    return Spec(source, 120, shuffle=True, shuffle_window=4096, **settings)


@jax.jit
def train_step(weights, batch):
    def loss(weights):
        return jnp.mean((batch["vector"] @ weights - batch["x"]) ** 2) / 1e7

    return weights - 0.1 * jax.grad(loss)(weights)


def train(client, weights, steps):
    batches = client.repeat()
    for _ in range(steps):
        weights = jax.block_until_ready(train_step(weights, next(batches)))
    return np.asarray(weights).tolist()


def shards_of(batch):
    return {
        name: [
            [
                [s.indices(n)[:2] for s, n in zip(shard.index, a.shape, strict=True)],
                shard.data.tolist(),
            ]
            for shard in a.addressable_shards
        ]
        for name, a in batch.items()
    }


def one_process(source, port, rank):
    sys.path.append(str(ROOT / "examples"))
    from several_hosts import join_on_loopback

    spec, report = spec_of(source), {}
    early, begun = Client(spec), Client(spec, output="numpy")
    take(begun, 1)
    join_on_loopback(port, 2, rank)
    report["made early"] = take(early, 2)
    report["begun early"] = refusal(lambda: take(begun, 1))

    for name, (order, axes, _) in LAYOUTS.items():
        with Client(spec, device=sharding(order, axes)) as client:
            report[name] = [[shards_of(batch) for batch in client], client.stats()["rows"]]
    by_name = {"id": sharding(axes=()), "vector": sharding(*LAYOUTS["rows not contiguous"][:2])}
    padded = spec_of(source, columns=["id", "vector"], remainder="pad")
    with Client(padded, device={**by_name, "_mask": sharding()}) as client:
        report["by name"] = [shards_of(batch) for batch in client]

    with Client(spec, device=sharding()) as client:
        report["matched"] = refusal(client.check_ranks)
        report["shape"] = client.element_spec["vector"].shape
        weights = train(client, np.zeros(4, np.float32), STOP)
        report["checkpoint"] = [weights, client.state_dict()]
        report["weights"] = train(client, np.float32(weights), END - STOP)
        client.reset(0, rank)
        report["other step"] = refusal(client.check_ranks)
    files = sorted(Path(source).iterdir())
    with Client(spec_of(files[rank:], remainder="drop")) as client:
        report["other files"] = refusal(client.check_ranks)
    with Client(replace(spec, batch_size={0: 120, 50 + rank: 240}, steps_per_epoch=9)) as client:
        report["other future"] = refusal(client.check_ranks)
    everywhere = sharding(axes=[("data", "model")])
    report["odd batch"] = refusal(lambda: Client(replace(spec, batch_size=6), device=everywhere))
    report["own rank"] = refusal(lambda: Client(spec, device=everywhere, rank=0, world_size=1))
    counted = spec_of(source, transform=lambda b: {"id": b["id"], "few": Unbatched(b["id"][:3])})
    crossed = {"id": everywhere, "x": sharding((0, 2, 1, 3), [("data", "model")])}
    report["crossed"] = refusal(lambda: Client(replace(spec, transform=dict), device=crossed))
    for name, device in {
        "split": sharding(),
        "local": {"id": sharding()},
        "all": sharding(axes=()),
    }.items():
        with Client(counted, device=device) as client:
            few = report[f"few, {name}"] = []
            few.append(refusal(lambda c=client, f=few: f.append(next(iter(c))["few"].tolist())))
    return report


@pytest.fixture(scope="module")
def reports(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, __file__, shards, str(port)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    hosts = [subprocess.Popen([*command, rank], cwd=folder, env=environment) for rank in "01"]
    try:
        assert [host.wait(160) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
            host.wait()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def assert_shards_match(batches, expected):
    for batch, wanted in zip(batches, expected, strict=True):
        assert batch.keys() == wanted.keys()
        for name, held in batch.items():
            assert len(held) == 2
            for index, values in held:
                part = tuple(slice(*span) for span in index)
                assert values == np.array(wanted[name])[part].tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_process_loads_just_the_rows_that_its_devices_hold(reports, shards, layout):
    expected, _ = read_ranks(spec_of(shards, lanes=2), 1, 9)
    for report in reports:
        batches, rows = report[layout]
        assert_shards_match(batches, expected)
        assert rows == LAYOUTS[layout][2]


def test_outputs_with_different_global_shardings_come_from_one_padded_batch(reports, shards):
    spec = spec_of(shards, columns=["id", "vector"], remainder="pad", lanes=2)
    for report in reports:
        assert_shards_match(report["by name"], read_ranks(spec, 1, 9)[0])


def test_training_on_two_processes_resumes_in_one_with_the_same_global_batches(reports, shards):
    assert reports[0]["checkpoint"] == reports[1]["checkpoint"]
    weights, state = reports[0]["checkpoint"]
    with Client(spec_of(shards), device=sharding()) as client:
        client.load_state_dict(state)
        rest = [plain(batch) for batch in client]
        client.load_state_dict(state)
        resumed = train(client, np.float32(weights), END - STOP)
    for report in reports:
        assert_shards_match(report["data by model"][0][STOP:], rest)
        np.testing.assert_allclose(resumed, report["weights"], rtol=1e-5)
    assert resumed != weights


def test_the_element_spec_has_the_global_shape(reports):
    assert [report["shape"] for report in reports] == [[120, 4]] * 2


def test_ranks_are_detected_until_the_first_batch_and_fixed_after_it(reports, shards):
    joined = [
        part for pair in zip(*(r["made early"] for r in reports), strict=True) for part in pair
    ]
    assert ids(joined) == ids(read_ranks(spec_of(shards), 2, 2)[0])
    for rank, report in enumerate(reports):
        assert (
            f"rank 0 of 1 at its first batch and is now rank {rank} of 2" in report["begun early"]
        )


def test_every_rank_hears_of_mismatched_files_or_positions(reports):
    for report in reports:
        assert report["matched"] == ""
        assert "the data differs" in report["other files"]
        assert "to 240 at batch 51" in report["other future"]
        assert "step is 1 on rank 1 and 0 on rank 0" in report["other step"]


def test_a_global_sharding_refuses_an_odd_batch_and_a_given_rank(reports):
    for report in reports:
        assert "use batch_size=4 or 8" in report["odd batch"]
        assert "leave rank and world_size out" in report["own rank"]


def test_a_transform_is_refused_where_processes_share_only_some_rows(reports):
    assert all("could make different copies" in report["crossed"] for report in reports)


def test_an_unbatched_output_is_global_only_where_all_processes_hold_all_rows(reports, shards):
    rows = read_ranks(spec_of(shards, lanes=2), 1, 1)[0][0]["id"]
    for rank, report in enumerate(reports):
        assert "each process has its own" in report["few, split"][0]
        assert report["few, local"] == [rows[60 * rank :][:3], ""]
        assert report["few, all"] == [rows[:3], ""]


if __name__ == "__main__":
    source, port, rank = sys.argv[1:]
    Path(f"{rank}.json").write_text(json.dumps(one_process(source, port, int(rank))))
