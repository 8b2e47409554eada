"""A transform's error says which rows its batch held."""

import numpy as np
import pytest

from shmloader import Pack, TransformError
from support.reading import read, write


def refusing(name, value):
    def transform(batch):
        assert value not in batch[name]
        return batch

    return transform


@pytest.fixture
def folder(tmp_path):
    for number in range(3):
        ids = np.arange(100) + 100 * number
        columns = {"id": ids, "tokens": [[n, n] for n in ids]}
        write(tmp_path / f"{number}.parquet", columns, row_group_size=30)
    return tmp_path


def rows_named(caught):
    lines = str(caught.value).partition("The batch holds these rows:\n")[2].splitlines()
    return {line.rpartition("/")[2].split(": ")[0]: line.split(": ")[1] for line in lines}


def test_the_rows_of_a_shuffled_batch_are_named_by_file_and_number(folder):
    ids = read(folder, 5, shuffle=True, shuffle_window=2000)["id"]
    with pytest.raises(TransformError) as caught:
        read(folder, 5, shuffle=True, shuffle_window=2000, transform=refusing("id", ids[127]))
    named = [
        100 * int(f[0]) + int(n) for f, ns in rows_named(caught).items() for n in ns.split(",")
    ]
    assert named == sorted(ids[125:130])


@pytest.mark.parametrize(
    ("name", "fields"),
    [("id", {"filter": [("id", "!=", 140)]}), ("tokens", {"pack": Pack("tokens", 2)})],
)
def test_filtered_and_packed_rows_are_named_by_their_range(folder, name, fields):
    with pytest.raises(TransformError) as caught:
        read(folder, 1, transform=refusing(name, 145), **fields)
    assert rows_named(caught) == {"1.parquet": "some of 30 to 59"}
