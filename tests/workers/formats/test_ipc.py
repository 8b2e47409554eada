"""The parser of Arrow headers agrees with pyarrow, and survives any input."""

import random

import pyarrow as pa
import pytest

from shmloader.workers.formats import ipc
from shmloader.workers.storage.handle import Corruption

BATCH = pa.record_batch(
    {
        "list": [[1, 2], None, [3]],
        "word": pa.array(["a", "b", "a"]).dictionary_encode(),
        "view": pa.array(["a long value, kept out of line"] * 3, pa.string_view()),
    }
)


def written(new):
    sink = pa.BufferOutputStream()
    with new(sink, BATCH.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write(BATCH)
        writer.write(BATCH)
    return sink.getvalue().to_pybytes()


MESSAGES = list(pa.ipc.MessageReader.open_stream(written(pa.ipc.new_stream)))
FILE = written(pa.ipc.new_file)
FOOTER = FILE[-10 - int.from_bytes(FILE[-10:-6], "little") : -10]


def mutations(data):
    rng = random.Random(0)
    yield from (data[:size] for size in range(len(data)))
    for at in range(len(data)):
        for word in (b"\0", b"\xff", b"\xff\xff\xff\x7f", b"\0\0\0\x80"):
            yield data[:at] + word + data[at + len(word) :]
    for _ in range(1000):
        changed = bytearray(data)
        for _ in range(rng.randint(2, 8)):
            changed[rng.randrange(len(data))] = rng.randrange(256)
        yield bytes(changed)
        yield rng.randbytes(rng.randrange(64))


def test_headers_say_what_was_written():
    headers = [ipc.parse_message(message.metadata.to_pybytes()) for message in MESSAGES]
    assert [header.kind for header in headers] == [1, 2, 3, 3]
    assert [header.body_bytes for header in headers[1:]] == [m.body.size for m in MESSAGES[1:]]
    last = headers[-1]
    assert (last.rows, last.nodes, last.variadic, last.compressed) == (3, (3,) * 4, (1,), True)


def test_a_footer_points_at_the_record_batches():
    _, blocks, _ = ipc.parse_footer(FOOTER)
    assert [pa.ipc.read_message(FILE[b.offset :]).type for b in blocks] == ["record batch"] * 2


@pytest.mark.parametrize("message", MESSAGES[:3], ids=lambda message: message.type)
def test_a_damaged_header_is_refused_or_stays_within_its_body(message):
    refused = 0
    for data in mutations(message.metadata.to_pybytes()):
        try:
            header = ipc.parse_message(data)
        except Corruption:
            refused += 1
            continue
        assert min(header.body_bytes, header.rows, *header.nodes, *header.variadic) >= 0
        assert all(0 <= at <= at + size <= header.body_bytes for at, size in header.buffers)
    assert refused


def test_a_damaged_footer_is_refused_or_gives_no_more_than_it_holds():
    refused = 0
    for data in mutations(FOOTER):
        try:
            assert 24 * max(map(len, ipc.parse_footer(data)[:2])) <= len(data)
        except Corruption:
            refused += 1
    assert refused
