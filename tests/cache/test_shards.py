"""A stored table is the same file however Arrow happened to hold its values."""

import pyarrow as pa
import pytest

from shmloader.workers.steps.shards import encode_shard


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, 2, 3], pa.uint8()),
        (["a", "", "bcd"], pa.string()),
        ([[1], None, [2, 3]], pa.list_(pa.uint16())),
        ([[1], [2], [3]], pa.list_(pa.field("a long name for an item", pa.uint16()), 1)),
        ([{"a": "x"}, {"a": "yz"}, {"a": ""}], pa.struct({"a": pa.string()})),
    ],
)
def test_slices_and_chunks_change_no_byte(values, kind):
    whole, longer = pa.array(values, kind), pa.array(values * 3, kind)
    files = set()
    for column in (whole, longer[:3], longer[3:6], pa.chunked_array([whole[:1], whole[1:]])):
        parts, digest = encode_shard(pa.table({"x": column}))
        files.add((b"".join(parts), digest))
    ((content, _),) = files
    assert pa.ipc.open_file(content).read_all()["x"].to_pylist() == values
