"""The pool of `support/pool.py` stands for a real one, and keeps nothing between tests."""

import os

import pytest

from shmloader import Client, Spec
from shmloader.workers.reading import cache
from support.pool import in_process_pools
from support.stores import digest


def epoch(spec):
    with Client(spec, output="numpy") as client:
        return digest(client), client.stats()["supervisor_pid"] == os.getpid()


def test_it_gives_the_batches_of_a_real_pool(shards):
    spec = Spec(shards, 32, shuffle=True, shuffle_window=4096, filter=[("id", ">", 5)])
    with in_process_pools():
        found, was_here = epoch(spec)
    assert was_here
    assert epoch(spec) == (found, False)


def test_users_code_gets_processes_all_the_same(shards):
    with in_process_pools():
        _, was_here = epoch(Spec(shards, 500, transform=lambda batch: batch))
    assert not was_here


def test_workers_caches_end_with_it(shards):
    with in_process_pools():
        epoch(Spec(shards, 500))
        assert cache._metadata._shards
    assert not cache._metadata._shards


def test_a_client_that_stays_connected_is_a_failure(shards):
    with pytest.raises(AssertionError, match="still connected"), in_process_pools():
        client = Client(Spec(shards, 500), output="numpy")
        next(iter(client))
    client.close()
