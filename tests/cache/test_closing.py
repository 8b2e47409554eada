"""A store can be deleted as soon as its client is closed."""

import time

import pytest

from shmloader import Client, Spec
from support.processes import wait_until


@pytest.fixture
def at_work(shards, tmp_path):
    """Makes a client whose task for the second batch runs for so long, or until there is "go"."""

    def make(seconds):
        def slow(batch):
            if batch["id"][0]:
                (tmp_path / "started").touch()
                deadline = time.monotonic() + seconds
                while time.monotonic() < deadline and not (tmp_path / "go").exists():
                    time.sleep(0.01)
                (tmp_path / "ended").touch()
            return batch

        options = {"store": tmp_path / "store", "cache": "disk", "prefetch": 2}
        client = Client(Spec(shards, 500, transform=slow), output="numpy", **options)
        next(iter(client))
        wait_until((tmp_path / "started").exists)
        return client

    yield make
    (tmp_path / "go").touch()


def test_closing_waits_for_a_task_that_is_running(at_work, tmp_path):
    at_work(0.3).close()
    assert (tmp_path / "ended").exists()


def test_closing_gives_up_on_a_task_that_hangs(at_work, tmp_path):
    at_work(60).close()
    assert not (tmp_path / "ended").exists()
