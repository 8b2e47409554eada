"""The cache's own logic: claims, waiting and repair, on file systems with and without locks."""

import errno
import fcntl
import os
import shutil

import pytest

from shmloader.cache.keys import key_of
from shmloader.cache.store import Store
from shmloader.workers import monitor
from shmloader.workers.storage.cache import Cache, Made
from shmloader.workers.storage.entries import Entry
from support.errors import raises_code
from support.stores import entries, flip

KEY = key_of(1)


@pytest.fixture(params=["flock", "no flock"])
def store(request, tmp_path, monkeypatch):
    def refuse(fd, operation):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if request.param == "no flock":
        monkeypatch.setattr(fcntl, "flock", refuse)
    return Store(tmp_path, "100kB")


def get_or_make(store, make, **options):
    return Cache(store.settings).get_or_make_all(
        [KEY], lambda _: [make()], lambda _, entry: entry.content(), **options
    )[0]


def test_an_entry_is_made_once_and_again_when_it_is_damaged(store, tmp_path):
    calls = []

    def make():
        calls.append(1)
        return Made(b"rows")

    assert [get_or_make(store, make), get_or_make(store, make), len(calls)] == [b"rows", b"rows", 1]
    flip(store.folder.entry(KEY), 1)
    assert [get_or_make(store, make), len(calls)] == [b"rows", 2]
    assert list(tmp_path.glob("*/entries/*/*")) == entries(tmp_path)


def test_a_claimed_entry_is_left_to_its_maker_but_not_for_ever(store, monkeypatch):
    monkeypatch.setattr(monitor, "timeout_seconds", lambda: 0.5)

    def stopped_maker():
        assert get_or_make(store, pytest.fail, waits=False) is None
        assert get_or_make(store, lambda: Made(b"rows")) == b"rows"
        return Made(b"rows")

    assert get_or_make(store, stopped_maker) == b"rows"


def test_a_maker_that_fails_leaves_no_claim(store):
    with pytest.raises(ZeroDivisionError):
        get_or_make(store, lambda: 1 / 0)
    assert get_or_make(store, lambda: Made(b"rows"), waits=False) == b"rows"


def test_an_entry_that_is_lost_whenever_it_is_made_ends_in_an_error(store):
    with raises_code("lost_entry"):
        Cache(store.settings).get_or_make(KEY, lambda: Made(b"rows"), lambda entry: None)


def test_the_size_is_kept_and_held_entries_stay_until_they_are_released(store, tmp_path):
    cache = Cache(store.settings)
    store.hold("first", [KEY])
    for number in range(1, 40):
        cache.put(key_of(number), Made(bytes(7000)))
        assert store.folder.walk().size <= 100_000
    store.folder.prune(0)
    assert [path.name for path in entries(tmp_path)] == [KEY.hex()]
    store.release()
    store.folder.prune(0)
    assert store.folder.walk().size == 0


def test_a_name_that_still_means_a_finished_entry_never_empties_it(store, monkeypatch):
    """Under NFS, the draft that an earlier release has just renamed keeps its name for a while."""
    monkeypatch.setattr(monitor, "timeout_seconds", lambda: 0.0)
    Cache(store.settings).put(KEY, Made(b"rows"))
    path = store.folder.entry(KEY)
    os.link(path, kept := shutil.copy(path, f"{path}.copy") + "2")
    os.rename(path, f"{path}.draft")
    assert get_or_make(store, lambda: Made(b"rows")) == b"rows"
    with open(kept, "rb") as finished, open(f"{path}.copy", "rb") as copy:
        assert finished.read() == copy.read()


def test_a_file_that_another_host_has_replaced_is_only_a_miss(store, monkeypatch):
    cache, real, stale = Cache(store.settings), os.open, [store.folder.entry(KEY)]
    cache.put(KEY, Made(b"rows"))

    def open_(path, *arguments):
        if path in stale:
            stale.clear()
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(path, *arguments)

    monkeypatch.setattr(os, "open", open_)
    assert cache.get_or_make(KEY, pytest.fail, Entry.content) == b"rows"
    assert not stale
