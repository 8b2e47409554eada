"""`columns`, `Column` and `fill`: how each type arrives."""

import datetime
import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from shmloader import Client, Column, DataError, Spec, SpecError
from support.errors import raises_code
from support.reading import batches, read, write, write_ipc


@pytest.fixture
def load(tmp_path):
    def load(values, fill=None, **options):
        write(tmp_path / "a.parquet", {"v": values})
        return batches(tmp_path, columns={"v": Column("v", **options)}, fill=fill)[0]["v"]

    return load


def test_columns_are_kept_renamed_and_stacked(tmp_path):
    write(tmp_path / "a", {"a": pa.array([1, 2], "int8"), "b": [0.5, 1.5], "c": ["x", "y"]})
    assert list(read(tmp_path, columns=["c", "a"])) == ["c", "a"]
    assert read(tmp_path, columns={"x": ["b", "a"], "one": ["a"], "y": "c", "z": "c"}) == {
        "x": [[0.5, 1], [1.5, 2]],
        "one": [[1], [2]],
        "y": ["x", "y"],
        "z": ["x", "y"],
    }


def test_stacking_refuses_to_round_an_integer_unless_a_float_is_asked_for(tmp_path):
    write(tmp_path / "a", {"a": [2**53 + 1], "b": [0.5]})
    with pytest.raises(DataError, match=str(2**53 + 1)):
        read(tmp_path, columns={"x": ["a", "b"]})
    assert read(tmp_path, columns={"x": Column(["a", "b"], dtype="float32")})["x"] == [[2**53, 0.5]]


@pytest.mark.parametrize("writer", [write, write_ipc])
def test_a_dotted_name_picks_a_field_of_a_struct(tmp_path, writer):
    images = [{"bytes": b"a", "size": {"w": 1}}, None, {"bytes": None, "size": {"w": 3}}]
    writer(tmp_path / "a", pa.table({"image": images, "a.b": [1, 2, 3], "a": [{"b": 0}] * 3}))
    assert read(tmp_path, columns=["image.bytes", "image.size.w", "a.b"], fill=-1) == {
        "image.bytes": [b"a", None, None],
        "image.size.w": [1, -1, 3],
        "a.b": [1, 2, 3],
    }


def test_file_and_row_say_where_a_row_came_from(tmp_path):
    paths = [write(tmp_path / f"{n}", {"id": range(n, n + 9)}, row_group_size=4) for n in (0, 9)]
    found = read(tmp_path, columns=["id", "_file", "_row"], shuffle=True, filter=[("id", ">", 1)])
    assert sorted(zip(*found.values(), strict=True)) == [
        (i, str(paths[i // 9]), i % 9) for i in range(2, 18)
    ]


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64"]
)
def test_numbers_keep_their_dtype(load, dtype):
    values = np.array([0, 1, 1], dtype)
    np.testing.assert_array_equal(load(values), values, strict=True)


@pytest.mark.parametrize(
    "values",
    [["a", None], [b"a"], [[1], [2, 3]], [{"a": 1}], [datetime.date(2024, 1, 2)], [Decimal("1.5")]],
)
def test_everything_else_arrives_as_arrow(load, values):
    assert load(values) == pa.array(values)


def test_host_keeps_numbers_as_arrow(load):
    assert load([1, None], host=True) == pa.array([1, None])


@pytest.mark.parametrize("permutation", [None, [2, 0, 1]])
def test_tensors_arrive_in_their_logical_shape(load, permutation):
    kind = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=permutation)
    tensors = kind.wrap_array(pa.array([range(24), range(24, 48)], kind.storage_type))
    # As the format defines it. pyarrow's `to_numpy_ndarray` repeats values for such a permutation.
    stored = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
    expected = np.stack([row.transpose(permutation or range(3)) for row in stored])
    np.testing.assert_array_equal(load(tensors), expected, strict=True)


@pytest.mark.parametrize(
    "kind",
    [
        pa.list_(pa.list_(pa.int16(), 3), 2),
        pa.large_list(pa.list_(pa.int16())),
        pa.list_view(pa.list_(pa.int16(), 3)),
    ],
)
def test_nested_lists_of_one_shape_are_dense(tmp_path, kind):
    values = np.arange(24, dtype=np.int16).reshape(4, 2, 3)
    chunks = pa.chunked_array([values[:3].tolist(), values[3:].tolist()], kind)
    write_ipc(tmp_path / "a", pa.table({"v": chunks}))
    np.testing.assert_array_equal(batches(tmp_path)[0]["v"], values, strict=True)


def test_a_list_stays_on_the_host_if_the_metadata_disagrees_with_the_first_row_group(tmp_path):
    write(tmp_path / "a", {"v": [[1, 2], [3, 4], [5], [6]]}, row_group_size=2)
    assert batches(tmp_path)[0]["v"] == pa.array([[1, 2], [3, 4], [5], [6]])


def test_a_row_of_another_length_in_a_dense_list_is_an_error(tmp_path):
    write(tmp_path / "a", {"v": [[1, 2], [3, 4], [5], [6, 7, 8]]}, row_group_size=2)
    with pytest.raises(DataError, match=r'row group 1, column "v" has a row of length 1 where 2'):
        read(tmp_path)


def test_null_floats_are_nan_and_fill_replaces_only_nulls(load):
    np.testing.assert_array_equal(load([1.0, None]), [1, math.nan])
    np.testing.assert_array_equal(load([math.nan, None], fill=5), [math.nan, 5])


@pytest.mark.parametrize("values", [[1, None], [True, None], [[1, None], [2, 3]]])
def test_a_null_integer_or_boolean_needs_fill(load, values):
    with pytest.raises(DataError, match=r'a\.parquet, row group 0, column "v" has a null.*fill'):
        load(values)
    assert load(values, fill=0).ravel()[:2].tolist() == [1, 0]


def test_the_fill_of_a_column_wins_over_that_of_the_spec(tmp_path):
    write(tmp_path / "a", {"v": [1, None]})
    columns = {"a": "v", "b": Column("v", fill=-2)}
    assert read(tmp_path, columns=columns, fill=-1) == {"a": [1, -1], "b": [1, -2]}


@pytest.mark.parametrize("fill", [-1, 0.5, math.nan])
def test_a_fill_that_the_dtype_cannot_hold_is_an_error(load, fill):
    with pytest.raises(DataError, match="cannot hold fill"):
        load(pa.array([1, None], "uint8"), fill=fill)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "uint8", np.float32])
def test_dtype_casts(load, dtype):
    found = load([1, 200], dtype=dtype)
    assert (found.dtype, found.tolist()) == (np.dtype(dtype), [1, 200])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(256, "uint8"), (-1, "uint64"), (2, "bool"), (0.5, "int32"), (math.nan, "int8")],
)
def test_a_cast_that_would_change_a_value_is_an_error(load, value, dtype):
    with pytest.raises(DataError, match=f"holds {value}, which {dtype} would change"):
        load([value], dtype=dtype)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (70_000, "float16"),
        (7e4, "float16"),
        (1e300, "float32"),
        (1e300, "bfloat16"),
        (500.0, "float8_e4m3fn"),
    ],
)
def test_a_float_that_was_asked_for_rounds_but_never_overflows(load, tmp_path, value, dtype):
    assert load([257.1], dtype=dtype).astype(float).item() == pytest.approx(257.1, rel=0.01)
    assert np.isnan(load([math.nan], dtype=dtype)).all()
    with raises_code("lossy_cast"):
        load([value], dtype=dtype)
    with pytest.raises(SpecError, match="cannot hold fill"):
        batches(tmp_path, columns={"v": Column("v", dtype=dtype, fill=value)})


def test_dates_and_decimals_become_numbers_when_asked(load):
    assert load([datetime.date(1970, 1, 3)], dtype="int32").tolist() == [2]
    assert load([Decimal("1.5")], dtype="float32").tolist() == [1.5]


def test_shape_reshapes_a_row(load):
    for shape in [(2, 3), (-1, 3)]:
        assert load([list(range(6))], shape=shape).tolist() == [[[0, 1, 2], [3, 4, 5]]]
    assert load([1, 2], shape=1).tolist() == [[1], [2]]


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary(24)])
def test_a_binary_column_is_read_as_raw_values(load, kind):
    values = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    found = load(pa.array([row.tobytes() for row in values], kind), dtype="float32", shape=(2, 3))
    np.testing.assert_array_equal(found, values, strict=True)


@pytest.mark.parametrize(("shape", "row"), [(None, [1, 2, 3, 4]), ((-1, 2), [[1, 2], [3, 4]])])
def test_binary_values_of_one_size_need_no_shape(load, shape, row):
    value = np.arange(1, 5, dtype="f4").tobytes()
    assert load([value, None, value], 0, dtype="float32", shape=shape)[::2].tolist() == [row] * 2


@pytest.mark.parametrize(
    ("values", "said"), [([bytes(4), bytes(8)], "differ in length"), ([bytes(6)], "have 6 bytes")]
)
def test_binary_values_that_give_no_shape_are_refused_for_the_true_reason(load, values, said):
    with pytest.raises(SpecError, match=said):
        load(values, dtype="float32")


def test_raw_bytes_of_another_size_are_an_error(load):
    with pytest.raises(DataError, match="has a row of length 3 where 4"):
        load([b"abcd", b"abc"], dtype="uint8", shape=(2, 2))


def test_length_pads_or_cuts_and_counts_the_values_kept(tmp_path):
    write(tmp_path / "a", {"v": [[1], [1, None, 3, 4], [], None]})
    assert read(tmp_path, columns={"t": Column("v", length=3, pad=-1, fill=9)}) == {
        "t": [[1, -1, -1], [1, 9, 3], [-1] * 3, [-1] * 3],
        "t_length": [1, 3, 0, 0],
    }


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"x": Column("text", dtype="int32")}, "cannot be made dense"),
        ({"x": ["n", "text"]}, "cannot be made dense"),
        ({"x": ["n", "pair"]}, "rows of one shape"),
        ({"x": Column("n", length=2)}, "length pads lists"),
        ({"x": Column("ragged", dtype="int32")}, "rows differ in length"),
        ({"x": Column("pair", shape=(3,))}, "do not fit"),
        ({"x": Column("ragged", length=2, pad=0.5)}, "cannot hold pad"),
        ({"x": Column("ragged", length=2), "x_length": "n"}, "Two outputs"),
    ],
)
def test_options_that_do_not_suit_the_data_fail_when_the_client_is_made(tmp_path, columns, said):
    pair = pa.array([[1, 2]] * 2, pa.list_(pa.int8(), 2))
    write(tmp_path / "a", {"n": [1, 2], "text": ["a", "b"], "ragged": [[1], [2, 3]], "pair": pair})
    with pytest.raises(SpecError, match=said):
        Client(Spec(tmp_path, 1, columns=columns), output="numpy")


def test_a_date_with_a_time_of_day_arrives_as_pyarrow_reads_it(tmp_path):
    dates = pa.array([1234]).view(pa.date64())
    write_ipc(tmp_path / "a", pa.table({"v": dates}))
    assert batches(tmp_path)[0]["v"] == dates


def test_unions_arrive_unchanged(tmp_path):
    kinds, children = pa.array([0, 1, 0], "int8"), [pa.array([1, 2, 3]), pa.array(list("abc"))]
    sparse = pa.UnionArray.from_sparse(kinds, children)
    dense = pa.UnionArray.from_dense(kinds, pa.array([0, 0, 1], "int32"), children)
    write_ipc(tmp_path / "a", pa.table({"sparse": sparse, "dense": dense}))
    assert read(tmp_path, 2) == {"sparse": [1, "b", 3], "dense": [1, "a", 2]}
    assert read(tmp_path, filter=[("_row", ">", 0)]) == {"sparse": ["b", 3], "dense": ["a", 2]}


@pytest.mark.parametrize(
    ("kind", "values", "dtype"),
    [
        (pa.decimal128(38, 0), [2**53 + 1, -(2**63), 2**63 - 1], "int64"),
        (pa.decimal128(38, 10), [2**64 - 1, 0], "uint64"),
        (pa.decimal256(60, 3), [2**53 + 1], "int64"),
        (pa.decimal32(9, 2), [-7, 120], "int8"),
    ],
)
def test_decimals_become_integers_exactly(tmp_path, kind, values, dtype):
    write_ipc(tmp_path / "a", pa.table({"v": pa.array([*map(Decimal, values), None], kind)}))
    assert read(tmp_path, columns={"v": Column("v", dtype=dtype, fill=0)}) == {"v": [*values, 0]}


@pytest.mark.parametrize("value", ["9007199254740992.5", "1.000000000000000001", str(2**63)])
def test_a_decimal_that_is_no_such_integer_is_an_error(load, value):
    with pytest.raises(DataError, match=f"holds {value}0*.*, which int64 would change"):
        load(pa.array([None, Decimal(value)], pa.decimal128(38, 18)), dtype="int64", fill=0)


@pytest.mark.parametrize(
    "kind", [pa.decimal128(9, 2), pa.decimal128(38, 18), pa.decimal256(70, 30)]
)
def test_a_decimal_becomes_the_nearest_float_at_any_scale(load, kind):
    texts = ["0.3", "19.99", "0.57", "-1234567.89"]
    found = load(pa.array(map(Decimal, texts), kind), dtype="float64")
    assert found.tolist() == list(map(float, texts))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (7.0, "float4_e2m1fn"),
        (-100, "float6_e3m2fn"),
        (math.nan, "float6_e2m3fn"),
        (math.inf, "float4_e2m1fn"),
        (math.inf, "float8_e4m3fn"),
        (False, "float8_e8m0fnu"),
    ],
)
def test_a_narrow_float_never_saturates_or_loses_a_special_value(load, value, dtype):
    with raises_code("lossy_cast"):
        load([value], dtype=dtype)


def test_a_float_without_nan_rounds_and_needs_a_fill(load):
    found = load([6.9, -0.4, None], dtype="float4_e2m1fn", fill=2)
    assert found.astype(float).tolist() == [6, -0.5, 2]
    assert load([4.0, None], dtype="float8_e8m0fnu", fill=2).astype(float).tolist() == [4, 2]
    with raises_code("null_value"):
        load([1.0, None], dtype="float4_e2m1fn")


def test_raw_booleans_are_zero_or_one(load):
    found = load([b"\0\1\xff"], dtype="bool", shape=3)
    assert found.view(np.uint8).tolist() == [[0, 1, 1]]
