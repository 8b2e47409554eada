"""Gathering from more blocks than a worker can map at once, and from a cold disk."""

import contextlib
import itertools
import mmap

import numpy as np
import pytest
from msgspec.structs import replace

from shmloader import Client, Spec
from shmloader.order.indices import BLOCK_SHIFT
from shmloader.system import memory
from shmloader.workers.blocks import stored
from shmloader.workers.blocks.access import ADDRESS_SHIFT
from shmloader.workers.native.kernels import Damaged
from support.reading import write
from support.stores import entries, flip

BLOCKS, ROWS = 24, 20_000


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Each row is its own number, in eight bytes."""
    home = tmp_path_factory.mktemp("mapping")
    path = write(home / "a.parquet", {"id": np.arange(BLOCKS * ROWS)}, row_group_size=ROWS)
    spec = Spec(path, 100, shuffle="global")
    with Client(spec, output="numpy", memory="256KiB", store=home / "store") as client:
        job = client._session._job
    return job.recipe, job._config.stored, home / "store"


def check(blocks, seed=0):
    ids = np.random.default_rng(seed).integers(BLOCKS * ROWS, size=(3, 50))
    block, row = np.divmod(ids, ROWS)
    out = np.empty(ids.size * 8, np.uint8)
    blocks.gather(block << BLOCK_SHIFT | row, 8, [(0, 8, 0)], out, 50 * 8)
    np.testing.assert_array_equal(out.view(np.int64), ids.ravel())
    addresses = (block << ADDRESS_SHIFT | row * 8).ravel()
    np.testing.assert_array_equal(blocks.words(addresses).ravel(), ids.ravel())


def mappings(store):
    with open("/proc/self/maps") as lines:
        return sum(str(store) in line for line in lines)


@contextlib.contextmanager
def opened(recipe, table):
    with contextlib.closing(stored.StoredBlocks(recipe, table, BLOCKS)) as blocks:
        blocks.run(lambda: None, is_retry=False)
        yield blocks
        blocks.run(lambda: None, is_retry=True)


def test_two_jobs_together_stay_within_the_kernels_allowance_of_mappings(job, monkeypatch):
    monkeypatch.setattr(memory, "allowed_mappings", lambda: 32)
    with opened(*job[:2]) as first, opened(*job[:2]) as second:
        for seed, blocks in enumerate((first, second, first)):
            check(blocks, seed)
            assert 0 < mappings(job[2]) <= 16


@pytest.mark.parametrize("largest_bytes", [8 * ROWS, 8])
def test_blocks_beyond_the_range_of_addresses_and_their_estimates_take_turns(
    job, monkeypatch, largest_bytes
):
    monkeypatch.setattr(stored, "_MOST_SPAN_BYTES", 1 << 16)
    with opened(job[0], replace(job[1], largest_bytes=largest_bytes)) as blocks:
        check(blocks)
        assert largest_bytes == 8 or mappings(job[2]) < 2 * BLOCKS


def test_from_a_cold_disk_each_row_and_its_checksum_are_asked_for_ahead(job, monkeypatch):
    monkeypatch.setattr(stored, "allowed_memory_bytes", lambda: 1 << 20)
    monkeypatch.setattr(memory, "disk_reads", itertools.count().__next__)
    advise, asked = memory.Addresses.advise, []

    def noting(self, place, size, advice):
        assert 0 <= place <= len(self.view) - size
        asked.append(advice)
        advise(self, place, size, advice)

    monkeypatch.setattr(memory.Addresses, "advise", noting)
    with opened(*job[:2]) as blocks:
        check(blocks)
    assert asked.count(mmap.MADV_WILLNEED) == 2 * 2 * 150
    assert asked.count(mmap.MADV_RANDOM) == 2 * BLOCKS


def test_a_bit_that_flips_in_a_mapped_block_is_found_and_the_block_made_again(job):
    address = np.array([5 << ADDRESS_SHIFT])
    with opened(*job[:2]) as blocks:
        assert blocks.words(address) == 5 * ROWS
        start = np.int64(5 * ROWS).tobytes()
        flip(next(path for path in entries(job[2]) if path.read_bytes()[:8] == start), 0)
        with pytest.raises(Damaged):
            blocks.words(address)
        assert blocks.run(lambda: blocks.words(address), is_retry=False) == 5 * ROWS
