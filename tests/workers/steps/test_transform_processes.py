"""The process around a transform: its hash seed, and the end of whatever it starts."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from shmloader import Client, Spec
from support.daemon import Daemon
from support.processes import is_alive, run_python, run_script, wait_until

HASHES = """
    import sys, shmloader
    spec = shmloader.Spec(sys.argv[1], 10, transform=lambda batch: {"h": [hash("alice")] * 10})
    with shmloader.Client(spec, output="numpy", address=(sys.argv[2:] or [None])[0]) as client:
        print(*{int(batch["h"][0]) for batch in client})
"""


def seeded(seed):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    return environment | ({"PYTHONHASHSEED": seed} if seed else {})


def hash_with(seed):
    return run_python("-c", "print(hash('alice'))", env=seeded(seed)).stdout


@pytest.mark.parametrize(("given", "used"), [(None, "0"), ("random", "0"), ("7", "7")])
def test_text_hashes_alike_in_all_workers(shards, tmp_path, given, used):
    assert run_script(tmp_path, HASHES, shards, env=seeded(given)).stdout == hash_with(used)


def test_text_hashes_alike_under_a_daemon_that_ignores_the_environment(shards, tmp_path):
    address = tmp_path / "socket"
    command = [sys.executable, "-I", "-m", "shmloader", "serve", "--address", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=seeded(None)) as daemon:
        try:
            daemon.stdout.readline()
            assert run_script(tmp_path, HASHES, shards, address).stdout == hash_with("0")
        finally:
            daemon.terminate()


@pytest.fixture
def start_sleepers(shards):
    """Has a transform start two: one in its worker's group, and one in a session of its own."""
    started = []

    def transform(batch):
        sleepers = [subprocess.Popen(["sleep", "60"], start_new_session=new) for new in (0, 1)]
        return {"pids": [[os.getpid(), *(sleeper.pid for sleeper in sleepers)]] * 1000}

    def start(**options):
        spec = Spec(shards, 1000, transform=transform)
        with Client(spec, output="numpy", prefetch=0, **options) as client:
            pids = next(iter(client))["pids"][0].tolist()
            started.extend(map(psutil.Process, pids[1:]))
            return client.stats()["supervisor_pid"], *pids

    yield start
    for process in started:
        if process.is_running():
            process.kill()


def test_what_a_transform_starts_ends_with_its_worker_and_is_reaped(start_sleepers, tmp_path):
    with Daemon(tmp_path) as daemon:
        _, worker, *sleepers = start_sleepers(address=daemon.address)
        (other,) = {status.pid for status in daemon.status().workers} - {worker}
        os.kill(other, signal.SIGKILL)
        wait_until(lambda: daemon.status().worker_restarts)
        assert all(map(is_alive, sleepers))
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: not any(map(psutil.pid_exists, sleepers)))


def test_what_a_transform_starts_ends_with_an_embedded_pool(start_sleepers):
    supervisor, _, *sleepers = start_sleepers(workers=1, memory="33MiB")
    os.kill(supervisor, signal.SIGTERM)
    wait_until(lambda: not any(map(is_alive, sleepers)))


@pytest.mark.parametrize(("number", "ended"), [(signal.SIGTERM, 2), (signal.SIGKILL, 1)])
def test_what_a_transform_starts_ends_with_the_daemon(start_sleepers, tmp_path, number, ended):
    with Daemon(tmp_path) as daemon:
        _, _, *sleepers = start_sleepers(address=daemon.address)
        daemon.stop(number)
        wait_until(lambda: not any(map(is_alive, sleepers[:ended])))
