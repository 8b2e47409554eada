"""Which folders count in a split, and when that may change."""

import os

import pytest

from shmloader.protocol.recipe import File
from shmloader.workers.listing.source import distinguishing_folders


def folders(root, *names):
    files = [
        File(
            os.fsencode(root / name),
            0,
            "",
            tuple(tuple(part.split("=")) for part in name.split("/") if "=" in part),
        )
        for name in names
    ]
    found = distinguishing_folders(files, [str(root)], "/")
    return [found.get(file.path, b"").decode() for file in files]


@pytest.mark.parametrize(
    "names",
    [
        ("a", "b"),
        ("day=1/a", "day=2/a"),
        ("data/a", "data/b"),
        ("x/part-0", "y/part-1"),
        ("x/a",) * 2,
    ],
)
def test_files_that_their_names_and_partitions_tell_apart_need_no_folders(tmp_path, names):
    assert folders(tmp_path, *names) == ["", ""]


def test_only_namesakes_are_known_by_their_folders_below_the_source(tmp_path):
    names = ("a", "x/a", "x/other", "y/z/day=1/a", "w/day=1/a")
    assert folders(tmp_path, *names) == ["", "x", "", "y/z", "w"]


def test_further_folders_and_longer_series_change_nothing(tmp_path):
    names = ("2024/11/part-0", "2024/11/part-1", "2024/12/part-0")
    later = ("2023/01/part-0", "2025/01/part-0", "2025/01/part-1")
    assert folders(tmp_path, *names) == folders(tmp_path, *names, *later)[:3]
