"""Starting, stopping and restarting `shmloader serve`, and who may connect to it."""

import os
import signal
import socket
import stat
import time
from pathlib import Path

import psutil
import pytest

from shmloader.protocol import messages
from shmloader.system.sockets import endpoint
from support.daemon import Daemon, command
from support.processes import is_alive, run_script, wait_until

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda n: n.name)
def test_a_signal_stops_the_daemon_cleanly(tmp_path, number):
    with Daemon(tmp_path) as daemon:
        daemon.wait_until_idle()
        peer = daemon.peer()
        assert daemon.stop(number) == 0
        assert peer.reply() is None
    assert not list((tmp_path / "run").iterdir())
    assert "Traceback" not in daemon.log


def test_ctrl_c_on_its_terminal_prints_no_traceback_from_workers(tmp_path):
    with Daemon(tmp_path) as daemon:
        workers = daemon.status().workers
        os.killpg(daemon.process.pid, signal.SIGINT)
        assert daemon.process.wait(60) == 0
    wait_until(lambda: not any(is_alive(worker.pid) for worker in workers))
    assert "Traceback" not in daemon.log


@pytest.mark.parametrize("variable", ["XDG_RUNTIME_DIR", "TMPDIR"])
def test_status_finds_the_private_default_address(tmp_path, variable):
    env = {name: value for name, value in os.environ.items() if name != "XDG_RUNTIME_DIR"}
    env[variable] = str(tmp_path)
    with Daemon(tmp_path, env=env) as daemon:
        address = Path(daemon.address)
        assert address.is_relative_to(tmp_path)
        assert f"export SHMLOADER_ADDRESS={address}\n" in daemon.log
        assert stat.S_IMODE(address.parent.stat().st_mode) == 0o700
        assert stat.S_IMODE(address.stat().st_mode) == 0o600
        assert f"Supervisor {daemon.process.pid}:" in command("status", env=env).stdout


def test_a_live_daemon_is_not_displaced_and_a_dead_one_is(tmp_path):
    with Daemon(tmp_path) as daemon:
        second = command("serve", "--address", daemon.address)
        assert second.returncode == 1 and "already serving" in second.stderr
        assert daemon.status().supervisor_pid == daemon.process.pid
        daemon.stop(signal.SIGKILL)
        assert os.path.exists(daemon.address)
        daemon.start()
        assert daemon.status().supervisor_pid == daemon.process.pid


def test_an_address_that_is_not_the_daemons_to_take_is_left_alone(tmp_path):
    (tmp_path / "file").write_text("precious")
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    with socket.socket(socket.AF_UNIX) as other, endpoint(str(tmp_path / "other")) as name:
        other.bind(name)
        other.listen()
        reasons = {"file": "is no socket", "open/socket": "chmod 700", "other": "already serving"}
        for address, reason in reasons.items():
            result = command("serve", "--address", tmp_path / address)
            assert result.returncode == 1 and reason in result.stderr
            assert "Traceback" not in result.stderr
    assert (tmp_path / "file").read_text() == "precious"
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "open", "other"]


@pytest.mark.parametrize("wrong", [("--workers", 0), ("--memory", "much"), ("--metrics", "x:y")])
def test_a_wrong_call_exits_with_2_and_leaves_no_file(tmp_path, wrong):
    result = command("serve", "--address", tmp_path / "socket", *wrong)
    assert result.returncode == 2 and wrong[0].lstrip("-") in result.stderr
    assert not list(tmp_path.iterdir())


def test_trainers_go_on_exactly_after_a_restart(tmp_path, shards):
    with Daemon(tmp_path) as daemon:
        trainer = daemon.trainer()
        trainer.connect(shards, shuffle=True, shuffle_window="4KiB", options={"prefetch": 2})
        whole = trainer("take()")
        trainer("client.reset(0) or globals().update(batches=client.repeat())")
        found = trainer("take(10)")
        for number in (signal.SIGTERM, signal.SIGKILL):
            daemon.stop(number)
            trainer.send("take(20)")
            daemon.start()
            found += trainer.result()
        assert found + trainer("take(13)") == whole


def test_a_daemon_that_stays_away_is_an_error_after_timeout(tmp_path, shards):
    with Daemon(tmp_path) as daemon:
        daemon.wait_until_idle()
        trainer = daemon.trainer()
        trainer.connect(shards, options={"timeout": 4})
        daemon.stop()
        assert trainer("take()").startswith("ServiceError: No shmloader daemon answers")


def test_an_idle_daemon_does_not_wake(tmp_path):
    with Daemon(tmp_path) as daemon:
        daemon.wait_until_idle()
        daemon.peer()
        process = psutil.Process(daemon.process.pid)

        def slept_through():
            before = process.num_ctx_switches(), process.cpu_times()
            time.sleep(1)
            return before == (process.num_ctx_switches(), process.cpu_times())

        assert wait_until(slept_through)


def test_a_client_beyond_the_limit_is_refused_with_the_reason(tmp_path, shards):
    with Daemon(tmp_path, descriptors=60) as daemon:
        peers = [daemon.peer() for _ in range(4)]
        trainer = daemon.trainer()
        assert "its limit of 4 clients" in trainer.connect(shards)
        peers[0].close()
        wait_until(lambda: len(daemon.status().clients) == 3)
        assert trainer.connect(shards) is None
        assert trainer("take()") == list(range(1000))


def test_a_daemon_that_ran_out_of_descriptors_recovers_without_spinning(tmp_path):
    with Daemon(tmp_path) as daemon:
        daemon.wait_until_idle()
        process = psutil.Process(daemon.process.pid)
        limits = process.rlimit(psutil.RLIMIT_NOFILE)
        used = {int(fd) for fd in os.listdir(f"/proc/{process.pid}/fd")}
        process.rlimit(psutil.RLIMIT_NOFILE, (min(set(range(len(used) + 1)) - used), limits[1]))
        started = time.monotonic()
        peers = [daemon.peer(greets=False) for _ in range(3)]
        wait_until(lambda: daemon.log.count("Cannot accept") >= 2)
        process.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert isinstance(peers[-1].ask(messages.Hello("", 1)), messages.Welcome)
        assert daemon.log.count("Cannot accept") <= 2 + 2 * (time.monotonic() - started)


@as_root
def test_the_daemon_refuses_another_user_who_reaches_its_socket(tmp_path):
    script = f"""
        import os, socket
        from shmloader.protocol import messages
        from shmloader.system.sockets import Parser
        os.chdir("run")
        os.seteuid({NOBODY})
        sock = socket.socket(socket.AF_UNIX)
        sock.connect("socket")
        parser = Parser(messages.Reply)
        parser.feed(sock.makefile("rb").read())
        print(parser.next().failure.message)
    """
    with Daemon(tmp_path) as daemon:
        assert "PermissionError" in run_script(tmp_path, script, check=False).stderr
        os.chmod(tmp_path / "run", 0o755)
        os.chmod(daemon.address, 0o666)
        assert "it serves user 0 only" in run_script(tmp_path, script).stdout


@as_root
def test_a_trainer_sends_nothing_to_another_users_socket(tmp_path, shards):
    script = f"""
        import os, socket, sys, shmloader
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("socket")
        os.seteuid({NOBODY})
        listener.listen()
        os.seteuid(0)
        try:
            spec = shmloader.Spec(sys.argv[1], batch_size=4)
            shmloader.Client(spec, output="numpy", address="socket")
        except shmloader.ServiceError as error:
            print(error, listener.accept()[0].recv(1))
    """
    output = run_script(tmp_path, script, shards).stdout
    assert f"belongs to user {NOBODY}" in output and output.endswith(" b''\n")
