"""Files whose schemas have drifted apart."""

import math
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmloader import Client, Column, DataError, Mix, Pack, Spec, SpecError
from support.reading import batches, read, write, write_ipc


def two_files(folder, first, second):
    """One of each format, which a source may have only if it lists them."""
    table = pa.table({"v": second})
    return [write(folder / "a.parquet", {"v": first}), write_ipc(folder / "b.arrow", table)]


def test_reordered_and_missing_columns_unify(tmp_path):
    write(tmp_path / "a.parquet", {"id": [0], "text": ["a"]})
    write(tmp_path / "b.parquet", {"score": [0.5], "text": ["b"], "id": [1]})
    write(tmp_path / "c.parquet", {"id": [2]})
    found = read(tmp_path)
    assert list(found) == ["id", "text", "score"]
    assert (found["id"], found["text"]) == ([0, 1, 2], ["a", "b", None])
    assert list(map(math.isnan, found["score"])) == [True, False, True]
    assert read(tmp_path, columns=["id", "score"], fill=9)["score"] == [9, 0.5, 9]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pa.array([1], "int8"), [2**40], [1, 2**40]),
        (pa.array([255], "uint8"), pa.array([-1], "int8"), [255, -1]),
        (pa.array([0.5], "float32"), [0.1], [0.5, 0.1]),
        (pa.array([2**24 + 1], "int32"), pa.array([0.5], "float32"), [2**24 + 1, 0.5]),
        ([None], [3], [7, 3]),
        ([None], ["a"], [None, "a"]),
        ([None], [[1, 2]], [[7, 7], [1, 2]]),
        ([[]], [["a"]], [[], ["a"]]),
        (["a"], pa.array(["b"], "large_string"), ["a", "b"]),
        (["a"], pa.array(["b"], pa.string_view()), ["a", "b"]),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"]).dictionary_encode(), ["a", "b"]),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), [[3, 400]], [[1, 2], [3, 400]]),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), [[3]], [[1, 2], [3]]),
        ([{"a": 1}], [{"b": "x", "a": 2}], [{"a": 1, "b": None}, {"a": 2, "b": "x"}]),
        ([[{"a": 1, "b": 2}]], [[{"b": 3, "a": 4}]], [[{"a": 1, "b": 2}], [{"a": 4, "b": 3}]]),
        ([Decimal("1.5")], [Decimal("10.25")], [Decimal("1.5"), Decimal("10.25")]),
        ([Decimal("1.5")], [2**63 - 1], [Decimal("1.5"), 2**63 - 1]),
        ([Decimal(10**37)], [Decimal("1e-10")], [10**37, Decimal("1e-10")]),
    ],
)
def test_types_widen_without_changing_a_value(tmp_path, first, second, expected):
    assert read(two_files(tmp_path, first, second), fill=7) == {"v": expected}


def test_timestamps_take_the_finer_unit(tmp_path):
    files = two_files(
        tmp_path, pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("us"))
    )
    assert batches(files)[0]["v"] == pa.array([1000, 1], pa.timestamp("us"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1], ["1"]),
        ([1], [[1]]),
        ([{"a": 1}], [{"a": "x"}]),
        ([Decimal("0.1")], [0.5]),
        ([[Decimal("0.1")]], [[0.5]]),
        (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("ms", "UTC"))),
    ],
)
def test_types_that_clash_name_both_files_when_the_client_is_made(tmp_path, first, second):
    files = two_files(tmp_path, first, second)
    with pytest.raises(DataError, match=r'"v".*a\.parquet.*b\.arrow'):
        Client(Spec(files, 1), output="numpy")
    assert read(files, columns=["_row"]) == {"_row": [0, 0]}


@pytest.mark.parametrize(
    ("first", "second"), [([2**53 + 1], [0.5]), (pa.array([2**63], "uint64"), [-1])]
)
def test_a_value_that_the_wider_type_would_change_is_an_error(tmp_path, first, second):
    with pytest.raises(DataError, match=r"a\.parquet"):
        read(two_files(tmp_path, first, second))


def test_empty_files_and_row_groups_have_no_say(tmp_path):
    write(tmp_path / "a.parquet", {"v": pa.array([], "string")})
    parts = [pa.record_batch({"v": pa.array(v, "int8")}) for v in ([], [1, 2], [], [3])]
    with pq.ParquetWriter(tmp_path / "b.parquet", parts[0].schema) as writer:
        for part in parts:
            writer.write(part)
    write_ipc(tmp_path / "c.arrow", pa.Table.from_batches(parts))
    write_ipc(tmp_path / "d.arrow", pa.Table.from_batches([], parts[0].schema), stream=True)
    assert read(sorted(tmp_path.iterdir())) == {"v": [1, 2, 3, 1, 2, 3]}


def test_an_unknown_column_gets_a_suggestion(tmp_path):
    write(tmp_path / "a.parquet", {"label": [1]})
    with pytest.raises(SpecError, match=r'"lable" is not in .*a\.parquet; did you mean "label"'):
        read(tmp_path, columns=["lable"])


@pytest.mark.parametrize(
    ("coarse", "fine", "factor"),
    [
        (pa.timestamp("ms"), pa.timestamp("ns"), 10**6),
        (pa.timestamp("ms", "Asia/Tokyo"), pa.timestamp("us", "-05:00"), 1000),
        (pa.duration("s"), pa.duration("ms"), 1000),
        (pa.time32("ms"), pa.time64("us"), 1000),
        (pa.date32(), pa.date64(), 86_400_000),
    ],
)
def test_counts_are_of_the_finest_unit_in_every_file(tmp_path, coarse, fine, factor):
    for name, kind, count in (("a", coarse, 2), ("b", fine, 3 * factor)):
        columns = {"v": pa.array([count], kind), "l": pa.array([[count, None]], pa.list_(kind))}
        write_ipc(tmp_path / name, pa.table(columns))
    columns = {"v": Column("v", dtype="int64"), "l": Column("l", dtype="int64", length=2, fill=-1)}
    for source in (tmp_path, Mix([tmp_path / "a", tmp_path / "b"], weights=[1, 1])):
        found = read(source, 2, columns=columns, steps_per_epoch=1)
        assert sorted(found["v"]) == [2 * factor, 3 * factor]
        assert sorted(found["l"]) == [[2 * factor, -1], [3 * factor, -1]]


def test_a_time_that_the_finer_unit_cannot_hold_is_an_error(tmp_path):
    files = two_files(
        tmp_path, pa.array([2**50], pa.timestamp("ms")), pa.array([1], pa.timestamp("ns"))
    )
    with pytest.raises(DataError, match=r'a\.parquet.*"v"'):
        read(files, columns={"v": Column("v", dtype="int64")})


def test_zones_that_differ_become_utc(tmp_path):
    kinds = pa.timestamp("ms", "Asia/Tokyo"), pa.timestamp("us", "+00:00")
    files = two_files(tmp_path, *(pa.array([{"at": 1}], pa.struct({"at": kind})) for kind in kinds))
    assert batches(files)[0]["v"].field("at") == pa.array([1000, 1], pa.timestamp("us", "UTC"))


@pytest.mark.parametrize(
    ("blank", "real", "expected"),
    [
        (pa.array([None], "float64"), ["a"], None),
        (pa.array([None], "string"), [5], 7),
        (pa.array([None], "float64"), [[1, 2]], [7, 7]),
        (pa.array([None], pa.list_(pa.string())), [True], True),
        (pa.array([None], "int32"), [{"a": "x"}], None),
        (pa.array([None], pa.timestamp("ns")), pa.array([1], pa.timestamp("s", "UTC")), None),
        (pa.array([[]], pa.list_(pa.int32())), [["a"]], []),
        (
            pa.array([{"a": None, "b": 1}], pa.struct({"a": pa.float64(), "b": pa.int8()})),
            [{"a": "x", "b": 2}],
            {"a": None, "b": 1},
        ),
    ],
)
def test_a_type_that_holds_no_value_does_not_clash(tmp_path, blank, real, expected):
    for name, values in (("a", blank), ("b", real), ("c", blank)):
        write(tmp_path / name, {"v": values})
    fill = True if expected is True else 7
    assert read(tmp_path, fill=fill)["v"] == [expected, *pa.array(real).to_pylist(), expected]


def test_a_guessed_type_suits_padding_packing_raw_bytes_and_filters(tmp_path):
    write(tmp_path / "a", {"v": pa.array([None], "float64"), "b": pa.array([None], "float64")})
    write(tmp_path / "b", {"v": [[1, 2]], "b": [b"\3"]})
    columns = {"v": Column("v", length=1), "b": Column("b", length=1)}
    found = read(tmp_path, columns=columns)
    assert (found["v"], found["b"], found["v_length"]) == ([[0], [1]], [[0], [3]], [0, 1])
    assert read(tmp_path, pack=Pack("v", 2))["v"] == [[1, 2]]
    assert read(tmp_path, columns=["b"], filter=[("b", "=", b"\3")]) == {"b": [b"\3"]}


def test_one_value_in_a_later_file_of_a_guessed_type_is_a_clash(tmp_path):
    write(tmp_path / "a.parquet", {"v": pa.array([None], "float64")})
    write(tmp_path / "b.parquet", {"v": ["x"]})
    write(tmp_path / "c.parquet", {"v": [None, 0.5]}, row_group_size=1)
    with pytest.raises(DataError, match=r"double in .*c\.parquet but string in .*b\.parquet"):
        Client(Spec(tmp_path, 1), output="numpy")


@pytest.mark.parametrize("other", [{}, {"__index_level_0__": ["k"]}])
def test_an_unnamed_index_of_pandas_that_files_do_not_share_is_left_out(tmp_path, other):
    write(tmp_path / "a", {"v": [1], "__index_level_0__": [9]})
    write(tmp_path / "b", {"v": [2], **other})
    assert read(tmp_path) == {"v": [1, 2]}
    mix = Mix([tmp_path / "a", tmp_path / "b"], weights=[1, 1])
    assert list(read(mix, 2, steps_per_epoch=1)) == ["v"]
    assert read(tmp_path / "a") == {"v": [1], "__index_level_0__": [9]}


@pytest.mark.parametrize("store_schema", [True, False])
def test_an_index_that_pandas_stored_as_a_range_has_its_values(tmp_path, store_schema):
    pandas = pytest.importorskip("pandas")
    ranges = [pandas.RangeIndex(start, start + 4, 2, name="id") for start in (10, 20)]
    for name, index in zip("abc", [pandas.Index([5, 1], name="id"), *ranges], strict=True):
        table = pa.Table.from_pandas(pandas.DataFrame({"v": [1, 2]}, index))
        options = {"store_schema": store_schema}
        with pq.ParquetWriter(tmp_path / name, table.schema, **options) as writer:
            writer.write_table(table, row_group_size=1)
            writer.add_key_value_metadata(table.schema.metadata)
    assert read(tmp_path)["id"] == [5, 1, 10, 12, 20, 22]
    assert read(tmp_path, columns=["v"], filter=[("id", ">", 10)]) == {"v": [2, 1, 2]}
