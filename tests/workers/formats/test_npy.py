"""A .npy file gives the rows that numpy.load gives, or an error that names the cause."""

import contextlib
import pickle

import numpy as np
import pytest

from shmloader import Client, DataError, Source, Spec
from shmloader.protocol.recipe import File
from shmloader.protocol.requests import Footer
from shmloader.workers.formats.identify import read_footers
from shmloader.workers.storage.handle import stamp_of
from support.arrays import npy
from support.errors import raises_code
from support.reading import batches, read, write
from support.serving import serving_files

VALUES = np.arange(7 * 24).reshape(7, 2, 3, 4) % 100


def saved(path, array, version=None):
    path.write_bytes(npy(array, version))
    return path


def joined(source, **fields):
    return np.concatenate([batch["data"] for batch in batches(source, 3, **fields)])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", ">i2", "<i8", ">u8", "<f2", ">f4", "<f8", "?"])
def test_numbers_of_any_width_and_order_equal_those_of_numpy_load(tmp_path, dtype, order):
    for number, values in enumerate([VALUES, VALUES[:, 0, 0], VALUES[:, 0, 0, 0], VALUES[:1]]):
        path = saved(tmp_path / f"{number}.npy", np.array(values, dtype, order=order))
        expected = np.load(path).astype(np.dtype(dtype).name)
        np.testing.assert_array_equal(joined(path), expected, strict=True)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.real_pool
def test_short_ranges_of_a_remote_file_have_their_own_rows(order):
    values = np.array(np.arange(90_000).reshape(-1, 3, 2), order=order)
    with serving_files({"/a.npy": npy(values, (2, 0))}) as server:
        spec = {"shuffle": True, "shuffle_window": "128KiB", "columns": ["data", "_row"]}
        found = batches(f"{server.url}/a.npy", 5000, **spec)
    rows = np.concatenate([batch["_row"] for batch in found])
    assert sorted(rows) == list(range(len(values)))
    np.testing.assert_array_equal(np.concatenate([batch["data"] for batch in found]), values[rows])


def test_a_structured_dtype_is_a_struct_whose_fields_can_be_picked(tmp_path):
    dtype = np.dtype([("ł", ">i2"), ("x", "<f4", (2,)), ("in", [("s", "U3")])], align=True)
    values = np.array([(n, [n, 0.5], (f"é{n}",)) for n in range(5)], dtype)
    path = saved(tmp_path / "a.npy", values, (3, 0))
    assert read(path)["data"][4] == {"ł": 4, "x": [4, 0.5], "in": {"s": "é4"}}
    picked = read(path, columns={"x": "data.x", "l": "data.ł"})
    assert picked == {"x": np.load(path)["x"].tolist(), "l": list(range(5))}


@pytest.mark.parametrize(
    "values",
    [
        np.array(["a", "", "b\0c", "😀"], ">U3"),
        np.array([["a", "bc"], ["", "d"]], order="F"),
        np.array([b"a", b"", b"b\0c"]),
        np.array([b"ab", b"c\0"], "V2"),
        np.array(["2020-01-02", "NaT"], "M8[D]"),
        np.array(["2020-01", "1960-05"], ">M8[M]"),
        np.array(["2020-01-02T03", "NaT"], "M8[h]"),
        np.array([1, -2], "m8[ms]"),
    ],
    ids=lambda values: values.dtype.str,
)
def test_text_bytes_and_times_equal_those_of_numpy_load(tmp_path, values):
    path = saved(tmp_path / "a.npy", values)
    assert read(path)["data"] == np.load(path).tolist()


def test_an_array_with_no_rows_gives_none(tmp_path):
    assert batches(saved(tmp_path / "part-0.npy", np.zeros((0, 3)))) == []
    saved(tmp_path / "part-1.npy", np.ones((2, 3)))
    assert joined(tmp_path).shape == (2, 3)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.array(3.0), "no axis"),
        (np.zeros((3, 0)), "empty"),
        (np.zeros(3, complex), "complex128"),
        (np.zeros(3, np.longdouble), "float128"),
        (np.zeros(3, "M8[ps]"), "datetime64"),
        (np.zeros(3, "m8[Y]"), "timedelta64"),
    ],
)
def test_an_array_that_gives_no_column_is_refused_with_its_cause(tmp_path, values, cause):
    with raises_code("unknown_format", f"a.npy .*{cause}"):
        batches(saved(tmp_path / "a.npy", values))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_is_never_loaded(tmp_path):
    path = saved(tmp_path / "a.npy", np.array([Touches(tmp_path / "touched")]))
    (tmp_path / "b.npy").write_bytes(pickle.dumps(Touches(tmp_path / "touched")))
    with raises_code("unknown_format", "pickled"):
        batches(path)
    with raises_code("unknown_format", "b.npy"):
        batches(tmp_path / "b.npy")
    assert not (tmp_path / "touched").exists()


def test_a_second_array_in_one_file_is_not_passed_over(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy(np.arange(3)) * 2)
    with raises_code("corrupt_file", "byte 152 of 304"):
        batches(tmp_path / "a.npy")


def test_a_folder_of_columns_is_not_read_as_shards(tmp_path):
    saved(tmp_path / "x.npy", np.zeros((4, 2)))
    saved(tmp_path / "y.npy", np.arange(4))
    with raises_code("schema_mismatch", "Arrays"):
        batches(tmp_path)


def test_statistics_beside_the_rows_are_left_out(tmp_path):
    for folder in ("tables", "arrays"):
        (tmp_path / folder).mkdir()
        saved(tmp_path / folder / "mean.npy", np.ones(3))
        saved(tmp_path / folder / "meta.npy", np.array({"a": 1}))
        saved(tmp_path / folder / "std.npy", np.array(2.0))
    write(tmp_path / "tables/a.parquet", {"data": [1, 2]})
    saved(tmp_path / "arrays/a.npy", np.array([1, 2]))
    assert read(tmp_path / "tables") == read(tmp_path / "arrays") == {"data": [1, 2]}


def test_a_state_notices_other_values(tmp_path):
    with Client(Spec(saved(tmp_path / "a.npy", np.arange(9)), 2), output="numpy") as client:
        state = client.state_dict()
    other = Source(saved(tmp_path / "b.npy", np.arange(9)[::-1]), format="npy")
    with Client(Spec(other, 2), output="numpy") as client, raises_code("state_mismatch"):
        client.load_state_dict(state)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_header_is_refused_or_read_as_numpy_reads_it(tmp_path):
    random, path, read_whole = np.random.default_rng(0), tmp_path / "a.npy", 0
    sound = npy(np.arange(12, dtype="<i2").reshape(4, 3))
    for trial in range(1500):
        content = bytearray(sound[: random.integers(len(sound))] if trial % 10 == 0 else sound)
        for place in random.integers(6, 75, random.integers(3)) if len(content) > 75 else ():
            content[place] = random.choice(list(b"0123-(),'<>|OUSVMuifbT[ \0\xff"))
        path.write_bytes(content)
        (found,) = read_footers([File(bytes(path), len(content), stamp_of(path.stat()))], b"")
        if isinstance(found, Footer) and content != sound:
            expected = np.load(path)
            assert sum(found.rows) == len(expected), content
            with contextlib.suppress(DataError):
                assert read(path)["data"] == expected.tolist(), content
                read_whole += 1
    assert read_whole > 5
