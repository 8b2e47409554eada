"""Remote row groups are opened while others are read, and each is fetched once."""

import os
import threading

import pytest

from shmloader import DataError
from shmloader.protocol.recipe import File, RowRange
from shmloader.workers.formats.identify import read_footers
from shmloader.workers.reading import cache
from shmloader.workers.storage.remote import service_for
from shmloader.workers.storage.service import threads
from support.pieces import reader_of, values_of
from support.serving import parquet, serving_files, start_session_threads


@pytest.fixture(scope="module", autouse=True)
def session_threads():
    start_session_threads()


@pytest.fixture
def web():
    files = {f"/{n}": parquet({"id": range(n * 10, n * 10 + 10)}) for n in range(68)}
    with serving_files(files) as server:
        yield server
        for pool in (cache._threads, threads):
            pool().shutdown()
            pool.cache_clear()


def ranges_on(web, count):
    entries = [service_for(web.url, b"").look_up(f"{web.url}/{n}") for n in range(count)]
    files = [File(os.fsencode(entry.url), entry.size, entry.stamp) for entry in entries]
    pairs = zip(files, read_footers(files, b""), strict=True)
    web.requests.clear()
    return [RowRange(file, each.digest, each.etag, 0, 0, 0, 10, 10) for file, each in pairs]


def test_a_row_group_is_read_while_a_later_one_waits_for_its_footer(web):
    ranges, reader, released = ranges_on(web, 2), reader_of("id"), threading.Event()
    web.fault = lambda request: None if request.path == "/0" or released.wait(20) else 403
    reader.prepare(ranges)
    assert values_of(reader, ranges[0], "id") == list(range(10))
    released.set()
    assert values_of(reader, ranges[1], "id") == list(range(10, 20))
    assert len(web.requests) == len(set(web.requests)) == 4


def test_the_error_of_an_opening_comes_in_its_turn(web):
    ranges, reader = ranges_on(web, 3), reader_of("id")
    del web.files["/1"]
    reader.prepare(ranges)
    assert [values_of(reader, ranges[n], "id")[0] for n in (0, 2)] == [0, 20]
    with pytest.raises(DataError, match="deleted"):
        values_of(reader, ranges[1], "id")


def test_openings_are_bounded_and_those_of_a_closed_reader_hold_up_no_other(web):
    ranges, released = ranges_on(web, 68), threading.Event()
    web.fault = lambda r: None if r.path in ("/66", "/67") or released.wait(20) else 403
    (gone := reader_of("id")).prepare(ranges[:66])
    assert len(cache._openings) == 64
    gone.close()
    (reader := reader_of("id")).prepare(ranges[66:])
    assert [values_of(reader, piece, "id")[0] for piece in ranges[66:]] == [660, 670]
    assert not cache._openings
    released.set()
