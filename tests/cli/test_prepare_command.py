"""`shmloader prepare`, on this machine and on Ray, and `shmloader store`."""

import datetime
import json
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import numpy as np
import pytest

from shmloader import Client
from support.buckets import Rclone, running
from support.converting import lines
from support.daemon import command
from support.processes import run_python, write_script
from support.reading import write
from support.stores import (
    FILES,
    PACKED,
    Corpus,
    digest,
    entries,
    environment,
    in_namespaces,
    listing,
    snapshot,
)

#: Little enough that the blocks of a global order are read from the store.
SMALL = {"memory": "512KiB"}

RAY_HEAD = """
    import contextlib, json, os, shutil, subprocess, sys
    from pathlib import Path

    import psutil
    from support.processes import wait_until

    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    from ray.cluster_utils import Cluster

    home = Path.cwd()
    small = {"object_store_memory": 80 << 20, "num_gpus": 0}
    cluster = Cluster()
    cluster.add_node(num_cpus=0, include_dashboard=False, node_ip_address="127.0.0.1", **small)
    line = [sys.executable, "-m", "shmloader", "prepare", home / "spec.json"]
    line += ["--store", home / "store", "--ray", cluster.address]
"""
PREPARE_ONCE = """
    cluster.add_node(num_cpus=1, **small)
    subprocess.run(line, check=True)
"""
INTO_A_BUCKET = """
    from support.buckets import Rclone, running

    with running(Rclone, home / "server") as s3:
        os.environ["XDG_CACHE_HOME"] = str(home / "node")
        cluster.add_node(num_cpus=1, **small)
        os.environ.update(s3.variables, XDG_CACHE_HOME=str(home / "head"))
        line[line.index("--store") + 1] = f"{s3.url}/store"
        subprocess.run(line, check=True)
"""
KILL_A_NODE = """
    doomed = cluster.add_node(num_cpus=1, **small)
    (home / "work").mkdir()
    (home / "stop").write_text("14")
    with subprocess.Popen(line, cwd=home / "work") as process:
        wait_until(lambda: (home / "stopped").exists() or process.poll() is not None, 120)
        worker = psutil.Process(int((home / "stopped").read_text().split()[0]))
        (home / "work").rmdir()
        cluster.remove_node(doomed, allow_graceful=False)
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
        cluster.add_node(num_cpus=1, **small)
    sys.exit(process.returncode)
"""


def test_a_client_of_a_prepared_store_makes_nothing_and_neither_does_a_second_run(tmp_path):
    corpus = Corpus(tmp_path, **PACKED, filter=[["id", ">", 9]])
    result = corpus.prepare()
    assert (result.returncode, corpus.calls()) == (0, FILES)
    assert re.search(r"is ready: 3,590 rows, with [\d.]+ KiB in the store", result.stdout)
    assert re.search(r"Preparing rows: 6 of 6 \(100%\) in [\d:]+, [\d:]+ left\n", result.stderr)
    before = snapshot(corpus.store)
    assert corpus.prepare().returncode == 0
    found = corpus.epoch()
    assert (snapshot(corpus.store), corpus.calls()) == (before, 0)
    assert found == corpus.expected()


def test_a_global_order_is_decoded_for_every_output_or_for_the_one_named(tmp_path):
    corpus = Corpus(tmp_path, 12, **PACKED, shuffle="global")
    assert corpus.prepare("--output", "numpy").returncode == 0
    wide = snapshot(corpus.store)
    assert corpus.epoch(**SMALL) == corpus.expected()
    assert snapshot(corpus.store) == wide
    assert corpus.prepare().returncode == 0
    both = snapshot(corpus.store)
    assert len(both) == len(wide) + 12
    with corpus.client(output="jax", **SMALL) as client:
        assert digest(client) == corpus.expected()
        assert client.stats()["store"]["read_bytes"] > 500_000
    assert snapshot(corpus.store) == both


def test_numbers_that_only_jax_cannot_hold_fail_only_if_it_is_named(tmp_path):
    write(tmp_path / "a.parquet", {"id": np.arange(9) << 40})
    spec, store = tmp_path / "spec.toml", tmp_path / "store"
    spec.write_text('source = "a.parquet"\nbatch_size = 2\nshuffle = "global"')
    result = command("prepare", spec, "--store", store, "--workers", 1)
    assert result.returncode == 0 and "will not serve JAX" in result.stderr
    assert command("prepare", spec, "--store", store, "--output", "jax").returncode == 1


def test_store_lists_each_dataset_with_its_size_and_last_use(shards, tmp_path):
    store = tmp_path / "store"
    assert listing(store, "--prune", "0")["datasets"] == [] and not store.exists()
    assert f"{store} does not exist" in command("store", "--store", store).stdout
    Client({"source": shards, "batch_size": 8}, output="numpy", store=store).close()
    report = listing(store)
    (dataset,) = report["datasets"]
    assert (dataset["source"], dataset["in_use"]) == (str(shards), False)
    assert dataset["entries"] == len(entries(store))
    assert 0 < dataset["bytes"] < report["bytes"]
    used_at = datetime.datetime.fromisoformat(dataset["last_used"]).timestamp()
    assert abs(used_at - store.stat().st_mtime) < 100
    text = command("store", env=environment(SHMLOADER_STORE=str(store))).stdout
    assert re.search(rf"KiB +\d+ +\d{{4}}-\d\d-\d\d \d\d:\d\d +{re.escape(str(shards))}\n", text)
    assert 0 < listing(store, "--prune", "20KiB")["bytes"] <= 20 << 10


def test_a_dataset_is_listed_once_however_it_was_named(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.jsonl").write_text('{"id": 1}\n{"id": 2}\n')
    (tmp_path / "spec.toml").write_text('source = "data"\nbatch_size = 1\ntransform = "copy:copy"')
    own = environment(XDG_CACHE_HOME=str(tmp_path / "cache"))
    own.pop("SHMLOADER_STORE", None)
    for call in (["inspect", "spec.toml", "--verify"], ["bench", "./data/", "--seconds", "0.1"]):
        result = command(*call, "--store", "store", cwd=tmp_path, env=own)
        assert result.returncode == 0, result.stderr
    Client({"source": data, "batch_size": 1}, output="numpy", store=tmp_path / "store").close()
    assert [each["source"] for each in listing(tmp_path / "store")["datasets"]] == [str(data)]
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prepare", "data"], "is not a spec file"),
        (["prepare", "spec.json", "--workers", "0"], "workers must be"),
        (["prepare", "spec.json", "--ray", "local"], "a running cluster"),
        (["store", "--prune", "half"], "--prune must be"),
    ],
)
def test_a_wrong_call_gets_one_message(tmp_path, arguments, message):
    (tmp_path / "spec.json").write_text(json.dumps({"source": "data", "batch_size": 1}))
    result = command(*arguments, "--store", tmp_path, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


def test_ray_is_needed_only_for_its_flag(tmp_path):
    corpus = Corpus(tmp_path, 1)
    script = """
        import sys
        sys.modules["ray"] = None
        from shmloader.cli.main import main
        arguments = ["prepare", sys.argv[1], "--store", "store", "--workers", "1"]
        sys.exit(main(arguments) or main([*arguments, "--ray", "auto"]))
    """
    path = write_script(tmp_path, script)
    result = run_python(path, corpus.spec_file, check=False, cwd=tmp_path, env=environment())
    assert result.returncode == 2 and "is ready" in result.stdout
    assert "shmloader[ray]" in result.stderr


def test_a_node_that_lacks_the_store_says_so(tmp_path):
    script = """
        from shmloader.cli.prepare import NodeSettings, respond_on_node
        print(respond_on_node(NodeSettings("store", "store/mark", 60), b"", [])[2].message)
    """
    assert "does not share the store" in run_python(write_script(tmp_path, script)).stdout


def run_beside_ray(home, script):
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    # Ray probes cloud addresses, so it gets only loopback. Its processes end with the namespace.
    flags = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    prefix = in_namespaces(flags, "ip link set lo up")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    scratch = tempfile.mkdtemp()  # Short enough for the paths of Ray's sockets.
    settings = environment(
        HOME=str(home),
        RAY_TMPDIR=scratch,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    try:
        result = subprocess.run(
            [*prefix, sys.executable, write_script(home, RAY_HEAD + script)],
            cwd=home,
            env=settings,
            capture_output=True,
            text=True,
            timeout=360,
        )
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.timeout(400)
def test_ray_gives_the_same_batches_though_a_node_is_killed_in_the_middle_of_an_entry(tmp_path):
    """The node that takes over does not have the command's working folder either."""
    corpus = Corpus(tmp_path, **PACKED, shuffle="global")
    run_beside_ray(tmp_path, KILL_A_NODE)
    assert corpus.calls() == FILES + 1
    before = snapshot(corpus.store)
    found = corpus.epoch(**SMALL)
    assert (snapshot(corpus.store), corpus.calls()) == (before, 0)
    assert found == corpus.expected()


@pytest.mark.timeout(400)
def test_ray_fills_a_bucket_with_a_stream_from_a_node_that_shares_no_store(tmp_path, monkeypatch):
    if not shutil.which("rclone"):
        pytest.skip("rclone is not installed")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "data").mkdir()
    for file in range(4):
        rows = ({"id": 100 * file + n, "text": "x" * 12_000} for n in range(100))
        (tmp_path / f"data/{file}.jsonl").write_bytes(lines(rows))
    steps = f"""
        def keep_ids(table):
            with open({str(calls := tmp_path / "calls")!r}, "a") as file:
                file.write("x")
            return {{"id": table["id"]}}
    """
    write_script(tmp_path, steps, "ids_on_ray.py")
    spec = {"source": "data", "batch_size": 10, "shuffle": True, "steps_per_epoch": 40}
    spec["prepare"] = {"f": "ids_on_ray:keep_ids", "key": "v1"}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    run_beside_ray(tmp_path, INTO_A_BUCKET)
    assert entries(tmp_path / "node/shmloader") and not entries(tmp_path / "head/shmloader")
    calls.unlink()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "trainer"))
    with running(Rclone, tmp_path / "server") as s3:
        options = {"store": f"{s3.url}/store", "storage_options": s3.options, "workers": 1}
        with Client(tmp_path / "spec.json", output="numpy", **options) as client:
            assert sorted(n for batch in client for n in batch["id"]) == list(range(400))
    assert not calls.exists()


@pytest.mark.timeout(400)
def test_rows_that_ray_prepared_without_a_key_are_reused_until_a_file_changes(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("HOME", str(tmp_path))  # As on the cluster: libraries read it.
    write(tmp_path / "data" / "a.parquet", {"id": [1, 2]})
    (offset := tmp_path / "offset").write_text("10")
    steps = f"""
        def add(table):
            with open({str(offset)!r}) as file:
                return {{"id": table["id"].to_numpy() + int(file.read())}}
    """
    write_script(tmp_path, steps, "steps_on_ray.py")
    spec = {"source": "data", "batch_size": 2, "prepare": "steps_on_ray:add"}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    run_beside_ray(tmp_path, PREPARE_ONCE)
    for expected, is_reused in (([11, 12], True), ([21, 22], False)):
        with Client(tmp_path / "spec.json", output="numpy", store=tmp_path / "store") as client:
            assert next(iter(client))["id"].tolist() == expected
            assert (client.stats()["store"]["written_bytes"] == 0) == is_reused
        offset.write_text("20")
