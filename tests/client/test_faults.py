"""Workers, supervisors and trainers that are killed, crash or stop: the stream stays the same."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from shmloader import Client, Spec, WorkerError
from shmloader.supervisor.loop import LINGER_SECONDS
from support.data import assert_whole, ids
from support.errors import raises_code
from support.processes import (
    is_alive,
    run_script,
    segments_of,
    started_script,
    wait_until,
    write_script,
)

FAULTS = {"killed": signal.SIGKILL, "crashed": signal.SIGSEGV, "stopped": signal.SIGSTOP}

# Every Python process of a pool imports this. It makes workers signal themselves within a stage,
# as many times as there are files in the folder that FAULT names.
SITE = """
    import os, resource, sys

    def strike():
        folder = os.environ["FAULT"]
        for name in os.listdir(folder):
            stage, number, _ = name.split("-")
            if stage == strike.stage:
                try:
                    os.unlink(os.path.join(folder, name))
                except FileNotFoundError:
                    continue
                os.kill(os.getpid(), int(number))

    # For each stage, a function of the workers and the moment in it.
    STAGES = {
        ("tasks.requests", "respond", "call"): "listing",
        ("tasks.decode", "decode", "call"): "decode",
        ("tasks.decode", "decode", "return"): "decoded",
        ("tasks.assemble", "write", "call"): "gather",
        ("steps.transform", "_run", "call"): "transform",
        ("tasks.assemble", "write", "return"): "written",
    }
    NAMES = {name for _, name, _ in STAGES}

    def watch(frame, event, argument):
        if frame.f_code.co_name in NAMES:
            module = frame.f_globals.get("__name__", "").removeprefix("shmloader.workers.")
            strike.stage = STAGES.get((module, frame.f_code.co_name, event))
            strike()

    if "SHMLOADER_WORKER" in os.environ:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        strike.stage = "start"
        strike()
        import shmloader.workers.loop
        sys.setprofile(watch)
"""
STAGES = ["listing", "decode", "decoded", "gather", "transform", "written"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    write_script(folder, SITE, "sitecustomize.py")
    (folder / "faults").mkdir()
    return folder


class Saboteur:
    """Makes clients of a pool whose workers suffer the faults that are planned."""

    def __init__(self, folder):
        self.folder = folder

    def plan(self, stage, number, times=1):
        for index in range(times):
            (self.folder / f"{stage}-{int(number)}-{index}").touch()

    def left(self):
        return len(os.listdir(self.folder))

    def clear(self):
        for file in self.folder.iterdir():
            file.unlink()

    def client(self, spec, **options):
        # No other test has these settings, so the pool starts with this one's environment.
        return Client(spec, output="numpy", workers=1, memory="123MiB", **options)


@pytest.fixture
def saboteur(site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("FAULT", str(site / "faults"))
    saboteur = Saboteur(site / "faults")
    yield saboteur
    saboteur.clear()


@pytest.fixture(scope="module")
def wanted(shards):
    with Client(Spec(shards, 50, shuffle=True), output="numpy") as client:
        return ids(itertools.islice(client.repeat(), 60))


def assert_stream(batches, wanted):
    assert ids(batches) == wanted[: 50 * len(batches)]
    for batch in batches:
        assert_whole(batch)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("stage", STAGES)
def test_a_worker_lost_at_any_stage_is_replaced(shards, wanted, saboteur, caplog, stage, fault):
    spec = Spec(shards, 50, shuffle=True, transform=dict if stage == "transform" else None)
    saboteur.plan(stage, FAULTS[fault])
    with saboteur.client(spec, timeout=1 if fault == "stopped" else 300) as client:
        batches = list(client)
        assert client.stats()["worker_restarts"]
    assert len(batches) == 20
    assert_stream(batches, wanted)
    assert not saboteur.left()
    assert "A worker died" in caplog.text
    assert ("hung" if fault == "stopped" else FAULTS[fault].name) in caplog.text


@pytest.mark.parametrize("fault", ["killed", "stopped"])
def test_idle_workers_that_are_lost_are_replaced(shards, wanted, caplog, fault):
    with Client(Spec(shards, 50, shuffle=True), output="numpy", timeout=1, prefetch=0) as client:
        stream = client.repeat()
        batches = [next(stream)]
        pids = client.stats()["worker_pids"]
        for pid in pids:
            os.kill(pid, FAULTS[fault])
        batches += itertools.islice(stream, 59)
        for pid in set(pids) & set(client.stats()["worker_pids"]):
            os.kill(pid, signal.SIGCONT)
    assert_stream(batches, wanted)
    assert "A worker died" in caplog.text


def test_a_file_that_kills_three_workers_is_named_with_the_signal(shards, saboteur):
    with saboteur.client(Spec(shards / "part-1.parquet", 3)) as client:
        saboteur.plan("decode", signal.SIGSEGV, times=12)
        with raises_code("worker_died", r"SIGSEGV.*part-1\.parquet"):
            next(iter(client))
        saboteur.clear()
        assert ids(client) == [100, 101, 102]


def test_a_step_that_kills_three_workers_is_named_and_can_be_skipped(shards, tmp_path):
    deaths = tmp_path / "deaths"

    def crash(batch):
        if batch["id"][0] == 500:
            with open(deaths, "a") as file:
                file.write("x")
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    with Client(Spec(shards, 250, transform=crash), output="numpy", prefetch=0) as client:
        batches = []
        with pytest.raises(WorkerError, match=r"SIGKILL.*epoch 0, step 2"):
            batches.extend(client)
        assert deaths.read_text() == "xxx"
        client.reset(client.epoch, client.step + 1)
        assert ids(batches) + ids(client) == [*range(500), *range(750, 1000)]


def test_workers_that_cannot_start_are_an_error_and_no_loop(shards, saboteur):
    saboteur.plan("start", signal.SIGKILL, times=20)
    before = set(psutil.Process().children())
    with raises_code("worker_start", "SIGKILL"):
        Client(Spec(shards, 50), output="numpy", workers=1, memory="124MiB")
    assert saboteur.left() == 17
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("fault", ["killed", "stopped"])
def test_a_lost_supervisor_is_replaced_and_both_its_clients_go_on(shards, wanted, caplog, fault):
    spec = Spec(shards, 50, shuffle=True)
    options = {"output": "numpy", "prefetch": 2, "timeout": 1 if fault == "stopped" else 300}
    with Client(spec, **options) as one, Client(spec, **options) as other:
        pairs = zip(one.repeat(), other.repeat(), strict=True)
        taken = list(itertools.islice(pairs, 7))
        before = one.stats()
        os.kill(before["supervisor_pid"], FAULTS[fault])
        taken += itertools.islice(pairs, 30)
        assert one.stats()["supervisor_pid"] == other.stats()["supervisor_pid"]
    for batches in zip(*taken, strict=True):
        assert_stream(batches, wanted)
    assert "The supervisor was lost" in caplog.text
    wait_until(lambda: not any(map(is_alive, [before["supervisor_pid"], *before["worker_pids"]])))


def test_a_killed_supervisor_leaves_no_process_that_a_transform_started(shards):
    def start_child(batch):
        command = [sys.executable, "-c", "import time; time.sleep(60)"]
        pid = os.posix_spawn(command[0], command, {}) if batch["id"][0] == 0 else 0
        return {"pid": batch["id"] * 0 + pid}

    with Client(Spec(shards, 500, transform=start_child), output="numpy", prefetch=0) as client:
        batches = iter(client)
        child, supervisor = int(next(batches)["pid"][0]), client.stats()["supervisor_pid"]
        os.kill(supervisor, signal.SIGKILL)
        wait_until(lambda: not is_alive(supervisor))
        next(batches)
        wait_until(lambda: not is_alive(child))


def test_a_killed_trainer_leaves_nothing_though_its_forked_child_lives(shards, tmp_path):
    script = """
        import os, sys, shmloader
        client = shmloader.Client(shmloader.Spec(sys.argv[1], 50), output="numpy")
        next(iter(client))
        stats = client.stats()
        if os.fork() == 0:
            print(os.getpid(), stats["supervisor_pid"], *stats["worker_pids"], flush=True)
        sys.stdin.read()
    """
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with started_script(tmp_path, script, shards, env=environment) as trainer:
        child, *pool = map(int, trainer.stdout.readline().split())
        assert any(segments_of(pid) for pid in pool)
        trainer.kill()
        wait_until(lambda: not any(map(is_alive, pool)), seconds=2)
        assert is_alive(child)
        assert not segments_of(child)
    assert not list(scratch.iterdir())
    assert not [name for name in os.listdir("/dev/shm") if "shmloader" in name]
    wait_until(lambda: not is_alive(child))


def test_close_does_not_wait_for_a_stopped_worker(shards, tmp_path):
    def stop_at_step_1(batch):
        if batch["id"][0] == 50 and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        return batch

    client = Client(Spec(shards, 50, transform=stop_at_step_1), output="numpy", workers=1)
    next(iter(client))
    worker = psutil.Process(client.stats()["worker_pids"][0])
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    # It holds one of the client's slots. With the supervisor stopped too, nothing can replace it.
    supervisor = worker.parent()
    supervisor.suspend()
    closing = threading.Thread(target=client.close, daemon=True)
    try:
        closing.start()
        wait_until(lambda: not closing.is_alive())
        assert worker.status() == psutil.STATUS_STOPPED
    finally:
        worker.resume()
        supervisor.resume()


@pytest.mark.parametrize("stopped", ["nothing", "worker_pids", "supervisor_pid"])
def test_a_script_that_never_closes_its_client_exits_cleanly(shards, tmp_path, stopped):
    script = """
        import os, signal, sys, shmloader
        output = "jax" if sys.argv[2] == "nothing" else "numpy"
        client = shmloader.Client(shmloader.Spec(sys.argv[1], 50), output=output)
        batches = iter(client)
        held = next(batches)
        stats = client.stats()
        print(stats["supervisor_pid"], *stats["worker_pids"])
        stopped = stats.get(sys.argv[2], [])
        for pid in stopped if isinstance(stopped, list) else [stopped]:
            os.kill(pid, signal.SIGSTOP)
    """
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONWARNINGS": "error::ResourceWarning"}
    result = run_script(tmp_path, script, shards, stopped, env=environment)
    assert result.stderr == ""
    wait_until(lambda: not any(is_alive(int(pid)) for pid in result.stdout.split()), seconds=2)


def test_clients_share_a_pool_which_lingers_and_then_goes(shards):
    options = {"output": "numpy", "workers": 1, "memory": "125MiB"}
    with Client(Spec(shards, 50), **options) as one, Client(Spec(shards, 7), **options) as other:
        stats = one.stats()
        assert other.stats()["supervisor_pid"] == stats["supervisor_pid"]
        closing_at = time.monotonic()
    pids = [stats["supervisor_pid"], *stats["worker_pids"]]
    wait_until(lambda: not any(map(is_alive, pids)), seconds=LINGER_SECONDS + 10)
    assert time.monotonic() - closing_at > LINGER_SECONDS - 1
    with Client(Spec(shards, 50), **options) as later:
        assert ids(later) == list(range(1000))


def test_a_failed_constructor_leaves_nothing_running(shards, tmp_path):
    script = """
        import sys, threading, psutil, shmloader
        from shmloader import Client, Spec
        lock, errors = threading.Lock(), []
        for make in (
            lambda: Client(Spec("missing", 50), output="numpy"),
            lambda: Client(Spec(sys.argv[1], 50, columns=["lable"]), output="numpy"),
            lambda: Client(Spec(sys.argv[1], 50), output="numpy", memory=8192),
            lambda: Client(Spec(sys.argv[1], 50), output="numpy", device="cpu"),
            lambda: Client(Spec(sys.argv[1], 50, transform=lambda b: lock), output="numpy"),
        ):
            try:
                make()
            except shmloader.ShmloaderError as error:
                errors.append(error)
            assert not psutil.Process().children(recursive=True)
        assert len(errors) == 5
        assert not psutil.Process().net_connections("unix")
    """
    assert run_script(tmp_path, script, shards, stdin=subprocess.DEVNULL).stderr == ""
