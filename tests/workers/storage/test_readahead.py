"""Announced ranges are requested once, within a bound, and let go of when they have been read."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shmloader.workers.storage import remote

CONTENT = np.random.default_rng(0).bytes(8 << 20)


@pytest.fixture
def ahead(monkeypatch):
    def make(ranges, held_bytes):
        def request(offset, size):
            sizes.append(size)
            return CONTENT[offset : offset + size]

        monkeypatch.setattr(remote, "HELD_BYTES", held_bytes)
        sizes = []
        return remote.ReadAhead(ranges, request), sizes

    with ThreadPoolExecutor(4) as pool:
        monkeypatch.setattr(remote, "threads", lambda: pool)
        yield make


@pytest.mark.parametrize("columns", [1, 4])
@pytest.mark.parametrize("held_bytes", [1 << 20, 64 << 20])
def test_columns_that_are_read_side_by_side_are_requested_once(ahead, columns, held_bytes):
    width, step = len(CONTENT) // columns, 50_000
    reader, sizes = ahead([(n * width, (n + 1) * width) for n in range(columns)], held_bytes)
    for within in range(0, width, step):
        for offset in range(within, len(CONTENT), width):
            size = min(step, width - within)
            assert reader.read(offset, size) == CONTENT[offset : offset + size]
            assert reader.held_bytes <= held_bytes
    assert len(CONTENT) <= sum(sizes) <= 1.05 * len(CONTENT)
    assert len(sizes) < len(CONTENT) / step


def test_resting_keeps_a_request_until_all_its_columns_have_been_read(ahead):
    reader, sizes = ahead([(0, 100), (100, 200)], 1 << 20)
    assert reader.read(100, 100) == CONTENT[100:200]
    reader.rest()
    assert reader.held_bytes == 200
    assert reader.read(0, 100) == CONTENT[:100]
    reader.rest()
    assert (reader.held_bytes, sizes) == (0, [200])
    assert reader.read(150, 100) == CONTENT[150:250]
