"""A `prepare` outlasts any number of supervisors, as long as it makes progress."""

import os
import time

import psutil
import pytest

from shmloader import Client, Prepare, ServiceError, Spec
from support.reading import write


def killing_spec(folder, files, kills_at):
    """Its `prepare` kills the supervisor, once for each time that `kills_at` lists the row."""
    trainer, marks = os.getpid(), str(folder / "killed")

    def killer(table):
        row = table["id"][0].as_py()
        for attempt in range(kills_at.count(row)):
            if not os.path.exists(mark := f"{marks}-{row}-{attempt}"):
                open(mark, "w").close()
                next(p for p in psutil.Process().parents() if p.ppid() == trainer).kill()
                time.sleep(60)
        return table

    for number in range(files):
        write(folder / "data" / f"{number}.parquet", {"id": [number]})
    return Spec(folder / "data", 64, prepare=Prepare(killer, key="killer"))


def test_losses_with_progress_between_them_are_not_in_a_row(tmp_path):
    spec = killing_spec(tmp_path, 30, kills_at=[4, 9, 14, 19, 24, 29])
    with Client(spec, output="numpy", workers=1, store=tmp_path / "store") as client:
        assert next(iter(client))["id"].tolist() == list(range(30))
    assert len(list(tmp_path.glob("killed-*"))) == 6


def test_losses_without_progress_end_the_client(tmp_path):
    spec = killing_spec(tmp_path, 5, kills_at=[4] * 20)
    with pytest.raises(ServiceError, match="5 times in a row"):
        Client(spec, output="numpy", workers=1, store=tmp_path / "store")
