"""What a split hashes depends neither on where the data lies nor on the columns that are read."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmloader import Balance, Client, Source, Spec, Subset
from support.reading import write


def values_of(spec, name, **options):
    with Client(spec, output="numpy", **options) as client:
        return sorted(value for batch in client for value in batch[name].tolist())


@pytest.mark.parametrize("by", [None, "_file"])
def test_a_new_loose_file_and_a_move_take_no_other_file_to_another_part(tmp_path, by):
    def first_part(root):
        spec = Spec(Source(root, format="files"), 16, columns=["bytes"], subset=Subset(0, 0.5, by))
        return values_of(spec, "bytes", store=tmp_path / "store")

    (folder := tmp_path / "old" / "cats").mkdir(parents=True)
    for number in range(1, 60):
        (folder / f"{number}.txt").write_text(str(number))
    before = first_part(folder.parent)
    (folder / "0.txt").write_text("new")
    after = first_part(folder.parent.rename(tmp_path / "new"))
    assert 15 < len(before) < 45
    assert [value for value in after if value != b"new"] == before


def test_files_that_are_split_whole_stay_in_their_parts_when_the_folder_moves(tmp_path):
    for number in range(30):
        write(tmp_path / "old" / f"{number}.parquet", {"id": [number] * 3})
    before = values_of(Spec(tmp_path / "old", 16, subset=Subset(0, 0.5, "_file")), "id")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert values_of(Spec(moved, 16, subset=Subset(0, 0.5, "_file")), "id") == before
    assert before == sorted([*set(before)] * 3)
    assert 5 < len(set(before)) < 25


def test_a_key_that_pandas_kept_as_a_range_counts_though_it_is_not_delivered(tmp_path):
    index = {"kind": "range", "name": "user", "start": 0, "stop": 40, "step": 1}
    metadata = {"pandas": json.dumps({"index_columns": [index], "columns": []})}
    pq.write_table(pa.table({"id": np.arange(40)}, metadata=metadata), tmp_path / "a.parquet")
    write(tmp_path / "b.parquet", {"id": np.arange(40), "user": np.arange(40)})
    part = values_of(Spec(tmp_path, 16, columns=["id"], subset=Subset(0, 0.5, "user")), "id")
    assert part == sorted([*set(part)] * 2)
    even = Spec(tmp_path, 16, columns=["id"], shuffle="global", balance=Balance("user"))
    assert values_of(even, "id") == sorted([*range(40)] * 2)
