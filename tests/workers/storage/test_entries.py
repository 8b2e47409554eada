"""An entry holds what was written, however that was cut into parts."""

import os

import numpy as np
import pytest

from shmloader.cache.folder import Folder
from shmloader.protocol.recipe import StoreSettings
from shmloader.workers.storage import entries
from shmloader.workers.storage.entries import Entry, write_entry

NAME = bytes(range(16))


@pytest.fixture
def folder(tmp_path):
    return Folder(StoreSettings(os.fsencode(tmp_path), None))


@pytest.mark.parametrize("size", [0, 1, 64, 1000, 300_001])
@pytest.mark.parametrize("cuts", [0, 5, 3000])
def test_parts_give_the_entry_that_their_whole_gives(folder, monkeypatch, size, cuts):
    rng, files = np.random.default_rng(size), []
    whole = rng.integers(0, 256, size, np.uint8)
    parts = np.split(whole, np.sort(rng.integers(0, size + 1, cuts)))
    for content in (whole, parts):
        write_entry(folder, NAME, content)
        assert content_of(folder.entry(NAME)) == whole.tobytes()
        with open(folder.entry(NAME), "rb") as file:
            files.append(file.read())
        monkeypatch.setattr(entries, "_STEP_BYTES", 640)
    assert files[0] == files[1]


def test_a_write_that_takes_only_some_bytes_is_continued(folder, monkeypatch):
    monkeypatch.setattr(os, "pwritev", lambda fd, parts, at: os.pwrite(fd, b"".join(parts)[:7], at))
    write_entry(folder, NAME, np.split(np.arange(200, dtype=np.uint8), [3, 3, 14, 100]))
    assert content_of(folder.entry(NAME)) == bytes(range(200))


def content_of(path):
    with Entry(path) as entry:
        return entry.content()
