"""Filters keep the rows that pyarrow keeps, and read no more than they must."""

import datetime
import math

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from shmloader import Client, DataError, Spec, SpecError
from support.reading import batches, read, spoil, write, write_ipc

START = datetime.date(2024, 1, 1)
ROWS = pa.table(
    {
        "id": range(60),
        "x": [math.nan if i % 10 == 3 else None if i % 20 == 5 else i // 10 for i in range(60)],
        "n": [None if i % 7 == 0 or i >= 50 else i // 10 for i in range(60)],
        "big": pa.array([2**63 - 30 + i for i in range(60)], "uint64"),
        "word": pa.array([f"w{i // 10}" for i in range(60)]).dictionary_encode(),
        "day": [START + datetime.timedelta(i) for i in range(60)],
        "s": [{"a": i} for i in range(60)],
    }
)
x, n = pc.field("x"), pc.field("n")
FILTERS = [
    [("id", ">=", 17), ("id", "<", 41)],
    [[("id", "<", 5)], [("word", "=", "w4")]],
    [("word", "in", {"w1", "w5"})],
    [("n", "not in", [1, 2])],
    [("n", "!=", 1)],
    [("x", "!=", 1.0)],
    [("x", "not in", [1.0])],
    [("x", "in", [math.nan])],
    [("x", "<=", 2)],
    [("day", ">", START + datetime.timedelta(44))],
    [("id", "<", 0)],
    pc.field("big") > pa.scalar(2**63, "uint64"),
    ~(x < 9),
    (x < 9) == pc.scalar(False),
    x.is_nan(),
    x.is_null(nan_is_null=True),
    n.is_null(),
    n.is_valid(),
    ~(n > 1),
    n.is_null() | (n == 2),
    n.isin([None, 3]),
    pc.field("s", "a") > 50,
    pc.bit_wise_and(pc.field("id"), 1) == 1,
    pc.scalar(True),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filtered")
    write(folder / "a.parquet", ROWS, row_group_size=10)
    write_ipc(folder / "b.arrow", ROWS, rows=10)
    return [folder / "a.parquet", folder / "b.arrow"]


@pytest.mark.parametrize(
    "given",
    FILTERS,
)
def test_a_filter_keeps_the_rows_that_pyarrow_keeps_in_full_batches(files, given):
    expected = ROWS.filter(pq.filters_to_expression(given))["id"].to_pylist() * 2
    found = batches(files, 4, columns=["id"], filter=given)
    assert [i for batch in found for i in batch["id"]] == expected
    assert all(len(batch["id"]) == 4 for batch in found[:-1])


def test_dates_may_be_given_as_text_and_fields_by_dotted_name(files):
    given = [("day", "<", "2024-01-04"), ("s.a", ">", 0)]
    assert read(files[0], columns=["id"], filter=given) == {"id": [1, 2]}


def test_a_filter_can_take_out_the_nulls_that_would_be_an_error(files):
    assert set(read(files, columns=["n"], filter=n.is_valid())["n"]) == set(range(5))


@pytest.mark.parametrize(
    "given",
    [
        [("id", ">=", 50)],
        [("id", "in", range(50, 60))],
        [("word", "=", "w5")],
        [("day", ">=", START + datetime.timedelta(50))],
        (x > 4.5) | (pc.field("id") > 49),
    ],
)
def test_row_groups_that_statistics_rule_out_are_not_read(tmp_path, given):
    path = write(tmp_path / "a.parquet", ROWS, row_group_size=10)
    for group in range(5):
        for column in range(ROWS.num_columns):
            spoil(path, group, column)
    assert read(path, columns=["id"], filter=given) == {"id": list(range(50, 60))}
    with pytest.raises(DataError, match="row group 0"):
        read(path, columns=["id"], filter=[("id", ">", 3)])


@pytest.mark.parametrize("given", [[("day", "=", 2), ("id", ">", 0)], pc.field("day") == 2])
def test_partitions_that_the_filter_rules_out_need_not_be_readable(tmp_path, given):
    write(tmp_path / "day=2/a.parquet", {"id": [1]})
    write(tmp_path / "day=1/a.parquet", {"id": [0]}).write_bytes(b"PAR1")
    assert read(tmp_path, filter=given) == {"id": [1], "day": [2]}


def test_a_filter_on_partitions_and_columns_together_reads_no_ruled_out_page(tmp_path):
    write(tmp_path / "day=2/a.parquet", {"id": [1, 2]})
    spoil(write(tmp_path / "day=1/a.parquet", {"id": [5]}), 0)
    given = (pc.field("day") == 2) & (pc.field("id") > 1)
    assert read(tmp_path, filter=given) == {"id": [2], "day": [2]}


def test_a_partition_of_dates_can_be_compared_with_a_date(tmp_path):
    for day in (1, 2):
        write(tmp_path / f"date=2024-01-0{day}/a.parquet", {"id": [day]})
    assert read(tmp_path, filter=[("date", ">", START)])["id"] == [2]


def test_a_column_that_a_file_lacks_is_null_to_the_filter(tmp_path):
    write(tmp_path / "a", {"id": [0]})
    write(tmp_path / "b", {"id": [1], "n": [1]})
    assert read(tmp_path, columns=["id"], filter=n.is_null()) == {"id": [0]}


def test_masking_leaves_out_a_row_group_that_cannot_be_counted(tmp_path, caplog):
    spoil(write(tmp_path / "a", {"id": range(6)}, row_group_size=2), 1)
    assert read(tmp_path, filter=[("id", ">", 0)], on_error="mask")["id"] == [1, 4, 5]
    assert "row group 1" in caplog.text


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ([("wrod", "=", "a")], 'did you mean "word"'),
        (pc.field("wrod") == "a", 'did you mean "word"'),
        ([("id", "=", "one")], "id is int64"),
        (pc.field("id") + 1, "cannot be applied"),
        (pc.field("s", "z") > 1, "cannot be applied|is not in"),
    ],
)
def test_a_filter_that_does_not_suit_the_data_is_a_spec_error(files, given, said):
    with pytest.raises(SpecError, match=said):
        Client(Spec(files, 1, filter=given), output="numpy")
