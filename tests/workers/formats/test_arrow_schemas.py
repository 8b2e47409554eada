"""Arrow files that look alike keep their own schemas."""

import pyarrow as pa
import pytest

from support.reading import read


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_files_that_differ_only_in_a_name_or_a_type_are_told_apart(tmp_path, writer):
    tables = [
        pa.table({"a": pa.array([1, 2], pa.int32()), "b": pa.array([3, 4], pa.int32())}),
        pa.table({"b": pa.array([1, 2], pa.int32()), "a": pa.array([3, 4], pa.int32())}),
        pa.table({"a": pa.array([1, 2**31], pa.uint32()), "b": pa.array([3, 4], pa.int32())}),
    ]
    for number, table in enumerate(tables * 3):
        with writer(tmp_path / f"{number}.arrow", table.schema) as out:
            out.write_table(table)
    assert read(tmp_path, 2) == {"a": [1, 2, 3, 4, 1, 2**31] * 3, "b": [3, 4, 1, 2, 3, 4] * 3}
