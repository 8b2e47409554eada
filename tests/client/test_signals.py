"""Ctrl-C, suspension, idleness, signal handlers, forks and threads in the trainer."""

import gc
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shmloader import Client, ClosedError, Spec
from support.data import assert_whole, ids
from support.processes import run_script, started_script, wait_until

GATED = """
    import os, sys, time, shmloader

    def wait_at_gate(batch):
        if batch["id"][0] == 500:
            open("waiting", "w").close()
            while not os.path.exists("gate"):
                time.sleep(0.01)
        return batch

    spec = shmloader.Spec(sys.argv[1], 50, transform=wait_at_gate)
    client = shmloader.Client(spec, output="numpy", prefetch=0, timeout=float(sys.argv[2]))
    before, batches, seen = client.stats(), iter(client), []
    print(before["supervisor_pid"], *before["worker_pids"], flush=True)
    try:
        seen.extend(batches)
    except KeyboardInterrupt:
        print("interrupted at", client.step, flush=True)
        seen.extend(batches)
    assert [i for batch in seen for i in batch["id"]] == list(range(1000))
    after = client.stats()
    assert (after["supervisor_pid"], after["worker_restarts"]) == (before["supervisor_pid"], 0)
"""
# A shell starts background jobs with SIGINT ignored.
CATCHES_CTRL_C = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def test_ctrl_c_gives_one_interrupt_and_the_pass_goes_on(shards, tmp_path):
    with started_script(tmp_path, CATCHES_CTRL_C + GATED, shards, 300) as trainer:
        trainer.stdout.readline()
        wait_until((tmp_path / "waiting").exists)
        os.killpg(trainer.pid, signal.SIGINT)
        assert trainer.stdout.readline() == "interrupted at 10\n"
        (tmp_path / "gate").touch()
        assert trainer.communicate(timeout=60) == ("", "")
        assert trainer.returncode == 0


def test_a_job_that_is_suspended_past_its_timeout_is_not_taken_for_hung(shards, tmp_path):
    with started_script(tmp_path, GATED, shards, 3) as trainer:
        pids = [trainer.pid, *map(int, trainer.stdout.readline().split())]
        wait_until((tmp_path / "waiting").exists)
        try:
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            (tmp_path / "gate").touch()
            time.sleep(3.6)
        finally:
            for pid in pids:  # The trainer first, so that it finds its supervisor silent.
                os.kill(pid, signal.SIGCONT)
        assert trainer.communicate(timeout=60) == ("", "")
        assert trainer.returncode == 0


def test_a_trainer_idle_past_its_timeout_is_not_taken_for_hung(shards, caplog):
    with Client(Spec(shards, 50), output="numpy", timeout=1.5, prefetch=2) as client:
        batches = iter(client)
        first, before = next(batches), client.stats()
        time.sleep(2.5)
        assert ids([first, *batches]) == list(range(1000))
        after = client.stats()
    for name in ("supervisor_pid", "worker_restarts"):
        assert after[name] == before[name]
    assert not caplog.text


def test_interrupts_at_random_moments_lose_and_change_no_batch(shards, tmp_path):
    script = """
        import itertools, os, random, signal, sys, shmloader
        spec = shmloader.Spec(sys.argv[1], 10, shuffle=True)
        client = shmloader.Client(spec, output="numpy", prefetch=6)
        wanted = [batch["id"].tolist() for batch in itertools.islice(client.repeat(), 300)]
        inside, interrupts = os.path.dirname(shmloader.__file__), 0

        def interrupt(number, frame):
            callers = set()
            while frame is not None:
                if frame.f_code.co_filename.startswith(inside):
                    callers.add(frame.f_code.co_name)
                frame = frame.f_back
            # Python swallows what a finalizer raises, and says so on standard error.
            if callers & {"__next__", "stats"} and "_release" not in callers:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        random.seed(0)
        while interrupts < 400:
            client.reset(0)
            batches, held, taken = client.repeat(), {}, 0
            while taken < len(wanted):
                delay = 10 ** random.uniform(-5, -1.5) if interrupts < 400 else 0
                signal.setitimer(signal.ITIMER_REAL, delay, random.choice([0, 0, 0, 1e-4]))
                try:
                    if random.random() < 0.1:
                        client.stats()
                    for batch in batches:
                        assert batch["id"].tolist() == wanted[taken], taken
                        if random.random() < 0.1:
                            held[taken] = batch
                        taken += 1
                        if taken == len(wanted) or random.random() < 0.1:
                            break
                except KeyboardInterrupt:
                    interrupts += 1
                signal.setitimer(signal.ITIMER_REAL, 0)
                assert client.epoch * len(client) + client.step == taken
            assert all(batch["id"].tolist() == wanted[step] for step, batch in held.items())
        held = batch = None
        assert client.stats()["leases"] == 0
    """
    run_script(tmp_path, script, shards)


def test_a_signal_handler_may_save_and_close_but_not_move_the_position(shards, tmp_path):
    script = """
        import os, signal, sys, time, shmloader
        trainer = os.getpid()

        def signal_trainer(batch):
            if batch["id"][0] == 500 and not os.path.exists("signalled"):
                open("signalled", "w").close()
                os.kill(trainer, signal.SIGUSR1)
                while not os.path.exists("handled"):
                    time.sleep(0.01)
            if batch["id"][0] == 750:
                os.kill(trainer, signal.SIGTERM)
                time.sleep(100)
            return batch

        def reset(*_):
            open("handled", "w").close()
            client.reset()

        def save_and_close(*_):
            states.append(client.state_dict())
            client.close()

        signal.signal(signal.SIGUSR1, reset)
        signal.signal(signal.SIGTERM, save_and_close)
        spec = shmloader.Spec(sys.argv[1], 50, transform=signal_trainer)
        client = shmloader.Client(spec, output="numpy", prefetch=0)
        batches, seen, states = iter(client), [], []
        for _ in range(2):
            try:
                seen.extend(batches)
            except shmloader.ShmloaderError as error:
                print(len(seen), type(error).__name__, "signal handler" in str(error))
        resumed = shmloader.Client(shmloader.Spec(sys.argv[1], 50), output="numpy")
        resumed.load_state_dict(states[0])
        assert [i for batch in [*seen, *resumed] for i in batch["id"]] == list(range(1000))
    """
    lines = run_script(tmp_path, script, shards).stdout.splitlines()
    assert lines == ["10 ShmloaderError True", "15 ClosedError False"]


def test_a_forked_child_gets_a_clear_error_and_cannot_harm_its_parent(shards, tmp_path):
    script = """
        import gc, os, sys, shmloader
        spec = shmloader.Spec(sys.argv[1], 50)
        with shmloader.Client(spec, output="numpy") as closed:
            kept = list(closed)
        client = shmloader.Client(spec, output="numpy", prefetch=2)
        batches = iter(client)
        held, supervisor = [next(batches)], client.stats()["supervisor_pid"]
        if os.fork() == 0:
            try:
                next(batches)
            except shmloader.ClosedError as error:
                print(error)
            client.close()
            del kept, held, batches, client
            gc.collect()
            own = shmloader.Client(spec, output="numpy")
            assert len(list(own)) == 20 and own.stats()["supervisor_pid"] != supervisor
            sys.exit()
        assert os.wait()[1] == 0
        for epoch in (kept, [*held, *batches]):
            assert [i for batch in epoch for i in batch["id"]] == list(range(1000))
        assert client.stats()["supervisor_pid"] == supervisor
    """
    result = run_script(tmp_path, script, shards)
    assert "make a new client in the child" in result.stdout
    assert "supervisor" not in result.stderr


def test_threads_that_share_an_iterator_get_each_batch_once(shards):
    with Client(Spec(shards, 2), output="numpy") as client, ThreadPoolExecutor(3) as threads:
        parts = list(threads.map(list, [iter(client)] * 3))
    assert sorted(ids(itertools.chain(*parts))) == list(range(1000))


def test_threads_may_make_park_and_collect_clients_beside_each_other(shards):
    def read(seed):
        for _ in range(4):
            batches = list(Client(Spec(shards, 25, shuffle=True, seed=seed), output="numpy"))
            gc.collect(0)
            assert sorted(ids(batches)) == list(range(1000))
            for batch in batches:
                assert_whole(batch)

    with ThreadPoolExecutor(6) as threads:
        assert len(list(threads.map(read, range(6)))) == 6


def test_close_from_another_thread_ends_a_wait(shards, tmp_path):
    def wait_at_gate(batch):
        (tmp_path / "waiting").touch()
        while not (tmp_path / "gate").exists():
            time.sleep(0.01)
        return batch

    client = Client(Spec(shards, 50, transform=wait_at_gate), output="numpy")
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(next, iter(client))
        try:
            wait_until((tmp_path / "waiting").exists)
            client.close()
            with pytest.raises(ClosedError):
                waiting.result(30)
        finally:
            (tmp_path / "gate").touch()


def test_the_pool_outlives_the_thread_that_started_it(shards, caplog):
    made = []
    options = {"output": "numpy", "workers": 1, "memory": "126MiB"}
    thread = threading.Thread(target=lambda: made.append(Client(Spec(shards, 50), **options)))
    thread.start()
    thread.join()
    wait_until(lambda: thread.native_id not in [t.id for t in psutil.Process().threads()])
    with made[0] as client:
        assert ids(client) == list(range(1000))
    assert not caplog.text


def test_no_thread_is_started_in_the_trainer(shards, tmp_path):
    script = """
        import os, sys, numpy, pyarrow
        before = set(os.listdir("/proc/self/task"))
        import shmloader
        text = lambda batch: {**batch, "text": [str(i) for i in batch["id"]]}
        spec = shmloader.Spec(sys.argv[1], 50, shuffle=True, transform=text)
        client = shmloader.Client(spec, output="numpy")
        assert len(list(client)) == client.stats()["batches"] == 20
        assert set(os.listdir("/proc/self/task")) <= before
    """
    run_script(tmp_path, script, shards)
