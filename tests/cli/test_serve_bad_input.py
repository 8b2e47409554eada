"""A peer that misbehaves loses its own connection, and nothing else happens."""

import contextlib
import os
import pickle
import struct

import psutil
import pytest

from shmloader.names import PAGE_BYTES
from shmloader.protocol import messages as m
from shmloader.protocol.digests import PROTOCOL
from shmloader.system.sockets import frame
from support.daemon import Daemon
from support.processes import wait_until

JOB = m.Open(b"recipe", b"assembly", "", "dataset", False, 0)
PING = m.Ping(m.Progress())


@pytest.fixture(scope="module")
def running(tmp_path_factory, shards):
    with Daemon(tmp_path_factory.mktemp("daemon")) as daemon:
        daemon.bystander = daemon.trainer()
        daemon.bystander.connect(shards)
        assert daemon.bystander("take()") == list(range(1000))
        wait_until(lambda: all(worker.state != "starting" for worker in daemon.status().workers))
        yield daemon


@pytest.fixture
def daemon(running):
    """Afterwards the daemon is as it was, and another trainer's stream is whole."""
    process, peers, connect = psutil.Process(running.process.pid), [], running.peer
    descriptors = process.num_fds()
    running.peer = lambda **options: peers.append(connect(**options)) or peers[-1]
    yield running
    del running.peer
    assert running.bystander("take()") == list(range(1000))
    for peer in peers:
        peer.close()
    wait_until(lambda: process.num_fds() <= descriptors)
    pool = running.status()
    assert (len(pool.clients), pool.worker_restarts) == (1, 0)
    assert "Traceback" not in running.log


def header(size, version=PROTOCOL):
    return struct.pack("<4sHI", b"SHML", version, size)


def reason(peer):
    message = peer.reply().failure.message
    assert peer.reply() is None
    return message


@pytest.mark.parametrize("greets", [False, True], ids=["a stranger", "a client"])
@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "not shmloader"),
        (header(3) + b"\xc1\xc1\xc1", "malformed"),
        (header(1, PROTOCOL + 1) + b"\x90", "the same version of shmloader"),
        (header(2**32 - 1), "over the limit"),
        (frame(m.Pong()), "malformed"),
    ],
    ids=["HTTP", "no MessagePack", "another version", "4 GiB", "a reply"],
)
def test_garbage_is_refused_with_the_reason(daemon, greets, data, why):
    peer = daemon.peer(greets=greets)
    peer.socket.sendall(data)
    assert why in reason(peer)


def test_half_a_message_holds_nobody_up(daemon):
    peer, data = daemon.peer(), frame(PING)
    peer.socket.sendall(data[:12])
    assert daemon.bystander("take()") == list(range(1000))
    peer.socket.sendall(data[12:] + data[:5])
    assert peer.reply() == m.Pong()


def test_a_request_before_the_greeting_is_refused(daemon):
    peer = daemon.peer(greets=False)
    peer.send(JOB)
    assert "before the greeting" in reason(peer)


@pytest.mark.parametrize(
    "requests", [[], [JOB, m.Attach(1, PAGE_BYTES)]], ids=["no ring", "a ring"]
)
def test_a_release_of_a_slot_that_only_another_has_is_refused(daemon, requests):
    peer = daemon.peer()
    assert not requests or peer.ask(*requests) == m.Attached()
    peer.send(m.FillSlot(1, [], b"", "", m.Progress()))
    assert "not this client's" in reason(peer)


def test_a_client_is_sent_its_own_ring_and_no_other_memory(daemon):
    peer = daemon.peer()
    assert peer.ask(JOB, m.Attach(2, PAGE_BYTES)) == m.Attached()
    (fd,) = peer.channel.fds
    assert os.pread(fd, 1 << 20, 0) == bytes(2 * PAGE_BYTES)
    maps = psutil.Process(daemon.bystander.process.pid).memory_maps(grouped=False)
    assert [x.path.split()[0] for x in maps if "memfd:" in x.path] == ["/memfd:shmloader-ring"]


def test_the_supervisor_unpickles_nothing(daemon, tmp_path):
    class Telltale:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    peer, data = daemon.peer(), pickle.dumps(Telltale())
    assert (
        peer.ask(m.Open(data, data, "code", "", False, 0), m.Attach(1, PAGE_BYTES)).failure is None
    )
    assert peer.ask(m.FillSlot(0, [], data, "", m.Progress())).failure
    assert peer.ask(m.Ask(0, data, [data], True, "")).failure
    peer.socket.sendall(header(len(data)) + data)
    assert "malformed" in reason(peer)
    assert not list(tmp_path.iterdir())


def test_a_peer_that_stops_reading_is_no_longer_read(daemon):
    peer, pings = daemon.peer(), frame(PING) * 1000
    peer.socket.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range(2000):
            peer.socket.sendall(pings)


def test_a_peer_that_asks_for_rings_and_takes_none_cannot_use_up_descriptors(daemon):
    peer = daemon.peer()
    peer.send(JOB, *[m.AskStatus()] * 1500)
    with contextlib.suppress(ConnectionError):
        for _ in range(1000):
            peer.send(m.Attach(1, PAGE_BYTES))
            daemon.status()
    assert "asks faster than it reads" in daemon.log


def test_a_ring_that_the_system_refuses_is_not_held_or_filled(daemon):
    peer, process = daemon.peer(), psutil.Process(daemon.process.pid)
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        assert "refused a ring" in peer.ask(JOB, m.Attach(1, 2 << 20)).failure.message
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert daemon.status().clients[1].ring_bytes == 0
    peer.send(m.FillSlot(0, [], b"", "", m.Progress()))
    assert "not this client's" in reason(peer)


def test_silent_connections_do_not_shut_a_client_out(daemon):
    silent = [daemon.peer(greets=False) for _ in range(20)]
    assert daemon.peer().ask(PING) == m.Pong()
    assert silent[0].reply() is None


def test_many_clients_may_come_at_once(daemon):
    peers = [daemon.peer(greets=False) for _ in range(40)]
    for peer in peers:
        peer.send(m.Hello("", 1))
    assert all(isinstance(peer.reply(), m.Welcome) for peer in peers)
