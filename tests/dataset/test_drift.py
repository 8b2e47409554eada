"""Columns whose names differ in case between files, and files that have none of the columns."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shmloader import Client, DataError, Mix, Pack, Prepare, Source, Spec, StateError
from support.reading import read, write, write_ipc


@pytest.fixture
def tolls(tmp_path):
    first = {"id": [0, 1], "toll": [3.0, 4.0], "car": [{"make": "a", "seats": [{"row": 1}]}] * 2}
    second = {"id": [2, 3], "Toll": [7, 8], "CAR": [{"Make": "b", "seats": [{"Row": 2}]}, None]}
    write(tmp_path / "tolls/1.parquet", first)
    write(tmp_path / "tolls/2.parquet", second, row_group_size=1)
    return tmp_path / "tolls"


def test_a_name_that_differs_only_in_case_is_one_column_at_every_depth(tolls):
    cars = [{"make": "a", "seats": [{"row": 1}]}] * 2 + [{"make": "b", "seats": [{"row": 2}]}, None]
    assert read(tolls) == {"id": [0, 1, 2, 3], "toll": [3, 4, 7, 8], "car": cars}
    found = read(tolls, columns=["Toll", "car.Make"])
    assert found == {"Toll": [3, 4, 7, 8], "car.Make": ["a", "a", "b", None]}


def test_filters_and_prepare_see_the_one_column_by_either_name(tolls, tmp_path):
    for name in ("toll", "Toll"):
        assert read(tolls, columns=["id"], filter=[(name, "in", [4, 8])]) == {"id": [1, 3]}
    own = Source(tolls, filter=pc.field("Toll") > 3)
    assert read(own, columns=["toll"]) == {"toll": [4, 7, 8]}
    prepare = Prepare(lambda table: {"v": table["Toll"]}, columns=["Toll"], key="k")
    assert read(tolls, prepare=prepare) == {"v": [3, 4, 7, 8]}


def test_stored_rows_with_nulls_are_not_served_once_the_spellings_are_one_column(tmp_path):
    write(tmp_path / "data/b", {"id": [1], "Toll": [7.0]})
    write(tmp_path / "data/a", {"id": [0], "toll": [3.0]})
    both = write(tmp_path / "data/c", {"id": [2], "toll": [1.0], "Toll": [2.0]})

    def tolls():
        spec = Spec(tmp_path / "data", 4, columns=["id", "toll"], fill=0)
        with Client(spec, output="numpy", store=tmp_path / "store", cache="disk") as client:
            return next(iter(client))["toll"].tolist()

    assert tolls() == [3, 0, 1]
    both.unlink()
    assert tolls() == [3, 7]


def test_the_sources_of_a_mix_share_one_spelling(tmp_path):
    write(tmp_path / "a", {"tokens": [[1, 2]]})
    write_ipc(tmp_path / "b", pa.table({"Tokens": [[3, 4]]}))
    mix = Mix([tmp_path / "a", tmp_path / "b"], weights=[1, 1])
    found = read(mix, 2, pack=Pack("tokens", 2), steps_per_epoch=1)
    assert sorted(found["tokens"]) == [[1, 2], [3, 4]]


def test_spellings_that_one_file_has_side_by_side_stay_apart(tmp_path):
    write(tmp_path / "a", {"x": [1], "X": [2]})
    write(tmp_path / "b", {"X": [3]})
    assert read(tmp_path, fill=0) == {"x": [1, 0], "X": [2, 3]}


def test_a_state_from_when_the_column_had_nulls_is_refused_with_the_columns_that_load_it(tolls):
    def client(*columns):
        return Client(Spec(tolls, 2, columns=columns, fill=0), output="numpy", workers=1)

    with client("id", "toll", "Toll") as apart:
        assert [batch["toll"].tolist() for batch in apart] == [[3, 4], [0, 0]]
        state = apart.state_dict()
    with client("id") as unaffected:
        unaffected.load_state_dict(state)
    with client("toll") as merged, pytest.raises(StateError, match="names each spelling"):
        merged.load_state_dict(state)


@pytest.fixture
def robot(tmp_path):
    write(tmp_path / "robot/data/a.parquet", {"action": [0.5], "frame": [0]})
    write(tmp_path / "robot/lookup/tasks.parquet", {"task": ["lift"]})
    write(tmp_path / "robot/lookup/empty.parquet", {"other": pa.array([], "int8")})
    return tmp_path / "robot"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"columns": ["action", "_row"], "fill": 0, "on_error": "mask"},
        {"columns": ["action"], "filter": pc.field("frame").is_null()},
        {"prepare": Prepare(lambda table: table, columns=["action"], key="k")},
    ],
)
def test_a_file_with_none_of_the_columns_is_an_error_that_names_it(robot, options):
    with pytest.raises(DataError, match=r'1 file .* "action".*lookup/tasks\.parquet'):
        read(robot, **options)


def test_such_a_file_is_no_error_if_it_is_listed_by_name_or_gives_no_rows(robot):
    files = [robot / "data/a.parquet", robot / "lookup/tasks.parquet"]
    assert read(files, columns=["action"], fill=9) == {"action": [0.5, 9]}
    assert read(robot, columns=["action"], filter=[("frame", "=", 0)]) == {"action": [0.5]}
    assert read(robot, columns=["_row"]) == {"_row": [0, 0]}
