"""The message decoder under fuzz, and the channel and addresses around it."""

import contextlib
import os
import random
import socket
import struct

import msgspec
import pytest

from shmloader.protocol import messages as m
from shmloader.protocol.digests import PROTOCOL
from shmloader.system.sockets import (
    Channel,
    Parser,
    ProtocolError,
    default_address,
    dial,
    endpoint,
    frame,
    peer,
)

REQUESTS = [
    m.Hello("label", 1.5),
    m.Ask(1, b"question", [b"a", b""], True, "label"),
    m.Open(b"recipe", b"assembly", "code", "dataset", True, 2**40),
    m.Attach(4, 4096),
    m.Declare(1, b"window", [m.BlockRequest(b"block", 10, "label", b"after")]),
    m.Forget([1, 2]),
    m.FillSlot(0, [1], b"run", "label", m.Progress(1, 2, 3, 4.0)),
    m.Cancel(),
    m.Leave(),
    m.Ping(m.Progress()),
    m.AskStatus(),
]
# Heads of MessagePack values that claim a length, and some that are not valid.
HEADS = [
    b"\xdd\xff\xff\xff\xff",
    b"\xdf\xff\xff\xff\xff",
    b"\xc6\xff\xff\xff\xff",
    b"\xc1",
    b"\xd6\xff",
]


def parse(body):
    parser = Parser(m.ClientMessage)
    parser.feed(struct.pack("<4sHI", b"SHML", PROTOCOL, len(body)) + body)
    return parser.next()


@pytest.mark.parametrize("seed", range(5))
def test_messages_survive_any_cutting_of_the_stream(seed):
    rng, parser, found = random.Random(seed), Parser(m.ClientMessage), []
    sent = rng.choices(REQUESTS, k=200)
    data = b"".join(map(frame, sent))
    while data:
        size = rng.choice([1, 3, 10, 200])
        parser.feed(data[:size])
        data = data[size:]
        found += iter(parser.next, None)
    assert found == sent


def test_a_mangled_message_is_a_protocol_error_or_a_valid_request():
    rng, valid = random.Random(0), 0
    for _ in range(30_000):
        body = bytearray(m.encode(rng.choice(REQUESTS)))
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(body) + 1)
            new = rng.choice([rng.randbytes(1), rng.randbytes(9), rng.choice(HEADS), b""])
            body[start : start + rng.randrange(3)] = new
        with contextlib.suppress(ProtocolError):
            request = parse(body)
            assert parse(m.encode(request)) == request
            valid += 1
    assert 100 < valid < 15_000


def test_random_bytes_are_never_taken_for_a_message():
    rng = random.Random(0)
    for _ in range(2000):
        parser = Parser(m.ClientMessage)
        parser.feed(b"SHML"[: rng.randrange(5)] + rng.randbytes(40))
        with pytest.raises(ProtocolError):
            parser.next()


@pytest.mark.parametrize(
    "fields",
    [
        ["Hello", "", float("nan")],
        ["Hello", "", -1],
        ["Hello", "x" * 9000, 1],
        ["Attach", 0, 4096],
        ["Attach", m.MAX_SLOTS + 1, 4096],
        ["Attach", 1, 2**64 - 1],
        ["FillSlot", -1, [], b"", "", []],
        ["Ping", [0, 0, 0, float("inf")]],
        ["Forget", [0] * (m.MAX_WINDOWS + 1)],
        ["Ask", 0, b"", [b""] * (m.MAX_ITEMS + 1), False, ""],
        ["Declare", 0, b"", [[b"", 0, ""]]],
        ["Done"],
    ],
    ids=lambda fields: fields[0],
)
def test_a_value_out_of_range_is_refused(fields):
    with pytest.raises(ProtocolError, match="malformed"):
        parse(msgspec.msgpack.encode(fields))


def test_deep_nesting_is_refused():
    with pytest.raises(ProtocolError, match="malformed"):
        parse(b"\x92\xa6Cancel" + b"\x91" * 1_000_000 + b"\x00")


def test_a_descriptor_arrives_with_its_message_behind_a_backlog(tmp_path):
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    sender, receiver = Channel(ours, m.ClientMessage), Channel(theirs, m.Reply, takes_fds=True)
    sent, found = [m.Response(1, [bytes(3 << 20)]), m.Pong(), m.Attached(), m.Pong()], []
    with open(tmp_path / "file", "w") as file:
        for reply in sent:
            sender.put(reply, file.fileno() if reply == m.Attached() else None)
    sender.flush()
    assert sender.has_unsent_fd
    while len(found) < len(sent):
        sender.flush()
        receiver.read()
        found += iter(receiver.parser.next, None)
        assert m.Attached() not in found or receiver.fds
    assert found == sent and not sender.backlog_bytes and not sender.has_unsent_fd
    assert os.path.samestat(os.fstat(receiver.fds[0]), os.stat(tmp_path / "file"))
    sender.close()
    receiver.close()


def test_an_address_too_long_for_a_socket_works(tmp_path):
    address = tmp_path / ("long" * 40) / "socket"
    address.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        with endpoint(str(address)) as name:
            listener.bind(name)
        listener.listen()
        with dial(str(address), 10) as sock:
            assert peer(sock) == (os.getpid(), os.geteuid())


def test_the_default_address_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    for variable, rest in [
        ("TMPDIR", f"/shmloader-{os.geteuid()}/socket"),
        ("XDG_RUNTIME_DIR", "/shmloader/socket"),
        ("SHMLOADER_ADDRESS", ""),
    ]:
        monkeypatch.setenv(variable, str(tmp_path))
        assert default_address() == f"{tmp_path}{rest}"
