"""Iceberg tables, against what `pyiceberg` itself reads."""

import datetime
import decimal
import json
import shutil
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import types
from pyiceberg.table import StaticTable

from shmloader import Client, DataError, Source, Spec, SpecError, StateError
from support.data import ids, public_data
from support.places import Place
from support.processes import run_python
from support.reading import read
from support.tables import assert_gives, commit_deletes, new_iceberg

pytestmark = pytest.mark.usefixtures("table_libraries")


def numbered(start, stop):
    return pa.table({"id": list(range(start, stop))})


@pytest.fixture
def plain(tmp_path):
    table = new_iceberg(tmp_path / "t", numbered(0, 1).schema)
    table.append(numbered(0, 10))
    table.append(numbered(10, 20))
    return table, tmp_path / "t"


@pytest.mark.parametrize("name", ["hive_partitioned_table", "name_mapping/warehouse_1/mydb/t1"])
def test_public_tables_give_the_rows_that_pyiceberg_reads(name, monkeypatch):
    folder = public_data("iceberg") / "data/persistent" / name
    with monkeypatch.context() as patch:
        patch.chdir(public_data("iceberg"))
        expected = StaticTable.from_metadata(str(folder)).scan().to_arrow()
    assert_gives(folder, expected)


def test_equality_deletes_are_refused_by_name():
    with pytest.raises(DataError, match="uses equality deletes"):
        read(public_data("iceberg") / "data/persistent/equality_deletes/warehouse/mydb/mytable")


def test_fields_are_found_by_id_at_any_depth_and_at_each_version(tmp_path):
    point = pa.struct([("x", pa.int32()), ("y", pa.int32())])
    old = pa.table(
        {
            "a": pa.array([1, 2, 3], pa.int32()),
            "b": ["p", "q", None],
            "gone": [1.0, 2.0, 3.0],
            "point": pa.array([(1, 2), None, (5, None)], point),
            "line": pa.array([[(1, 2), None], [], []], pa.list_(point)),
            "named": pa.array([[("k", (7, 8))], [], []], pa.map_(pa.string(), point)),
        }
    )
    table = new_iceberg(tmp_path / "t", old.schema)
    table.append(old)
    first = table.current_snapshot().snapshot_id
    with table.update_schema() as update:
        update.rename_column("a", "c").rename_column("b", "a").delete_column("gone")
        update.rename_column("point.x", "u").delete_column("point.y")
        update.rename_column("line.element.x", "w").rename_column("named.value.y", "v")
    with table.update_schema() as update:
        update.add_column("gone", types.DoubleType()).add_column(("point", "y"), types.LongType())
        update.update_column("c", types.LongType()).update_column(
            "line.element.y", types.LongType()
        )
    table.append(table.scan().to_arrow().slice(1))
    table.delete("c = 3")
    assert_gives(tmp_path / "t", table.scan().to_arrow())
    assert_gives(table.metadata_location, table.scan().to_arrow())
    assert_gives(Source(tmp_path / "t", version=first), old)
    assert read(tmp_path / "t", columns=["point.u"], filter=[("a", "=", "p")]) == {"point.u": [1]}
    with pytest.raises(SpecError, match="has no snapshot 5"):
        read(Source(tmp_path / "t", version=5))


def test_partitions_of_each_type_rule_files_out_and_a_moved_table_is_read(tmp_path):
    values = {
        "day": [datetime.date(2024, 1, 2), None],
        "at": [datetime.datetime(2024, 1, 2, 3), None],
        "price": [decimal.Decimal("1.25"), None],
        "word": ["a b/c", None],
        "flag": [True, None],
    }
    rows = pa.table({"id": [0, 1], "key": pa.array([uuid.uuid4().bytes] * 2, pa.uuid()), **values})
    table = new_iceberg(tmp_path / "t", rows.schema)
    with table.update_spec() as update:
        for name in values:
            update.add_identity(name)
    table.append(rows)
    moved = shutil.move(tmp_path / "t", tmp_path / "moved")
    assert_gives(moved, rows)
    for name, (value, _) in values.items():
        spec = Spec(moved, 4, columns=["id"], filter=[(name, "=", value)])
        with Client(spec, output="numpy") as client:
            assert (ids(client), len(client.files[0])) == ([0], 1)


def test_the_first_format_hidden_partitions_and_a_log_apart_from_its_data_are_read(tmp_path):
    apart = {"format-version": "1", "write.metadata.path": f"{tmp_path}/logs/metadata"}
    table = new_iceberg(tmp_path / "t", numbered(0, 1).schema, **apart)
    with table.update_spec() as update:
        update.add_field("id", "bucket[2]")
    table.append(numbered(0, 9))
    assert_gives(table.metadata_location, numbered(3, 4), filter=[("id", "=", 3)])


@pytest.mark.parametrize("vectors", [False, True])
def test_rows_that_are_deleted_by_position_never_come(plain, vectors):
    table, folder = plain
    second, first = (task.file.file_path for task in table.scan().plan_files())
    newest = commit_deletes(table, folder, {first: [0, 3, 4, 9], second: [1]}, vectors=vectors)
    live = [n for n in range(20) if n not in (0, 3, 4, 9, 11)]
    if not vectors:
        scan = StaticTable.from_metadata(str(newest)).scan()
        assert sorted(scan.to_arrow()["id"].to_pylist()) == live
    assert read(shutil.move(folder, folder.with_name("moved")))["id"] == live


def test_a_state_names_its_snapshot(plain):
    table, folder = plain
    version = table.current_snapshot().snapshot_id
    with Client(Spec(folder, 4), output="numpy") as client:
        next(stream := iter(client))
        state = client.state_dict()
        table.overwrite(numbered(50, 70))
        assert ids(stream) == list(range(4, 20))
    with Client(Spec(folder, 4), output="numpy") as client:
        with pytest.raises(StateError, match=rf"Source\(\.\.\., version={version}\)"):
            client.load_state_dict(state)
        assert ids(client) == list(range(50, 70))
    with Client(Spec(Source(folder, version=version), 4), output="numpy") as client:
        client.load_state_dict(state)
        assert ids(client) == list(range(4, 20))


def test_inspect_takes_a_metadata_file_and_gives_the_version(plain):
    table, _ = plain
    path = table.metadata_location.removeprefix("file://")
    said = run_python("-m", "shmloader", "inspect", path).stdout
    assert f"Table: version={table.current_snapshot().snapshot_id}" in said
    assert "2 files, 2 row groups, 20 rows" in said


def test_a_default_fills_older_files_and_what_is_unclear_is_refused(plain):
    table, folder = plain
    metadata = json.loads(table.metadata.model_dump_json())
    added = {"id": 2, "name": "n", "type": "date", "required": False}
    metadata["schemas"][0]["fields"].append(added | {"initial-default": "2020-02-03"})
    (folder / "metadata" / "00007-a.metadata.json").write_text(json.dumps(metadata))
    assert_gives(folder, pa.table({"n": [datetime.date(2020, 2, 3)] * 20}))
    (twin := folder / "metadata" / "00007-b.metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(DataError, match="only the table's catalog knows"):
        read(folder)
    pq.write_table(numbered(0, 10), next((folder / "data").iterdir()))
    with pytest.raises(DataError, match="no field ids, and its table has no name mapping"):
        read(twin)
    twin.write_text(json.dumps(metadata | {"format-version": 9}))
    with pytest.raises(DataError, match="uses format version 9"):
        read(twin)


@pytest.mark.parametrize("commits", [1, 3, 7])
def test_a_table_that_was_made_again_never_gives_the_dropped_ones_rows(tmp_path, commits):
    pruning = {
        "write.metadata.delete-after-commit.enabled": "true",
        "write.metadata.previous-versions-max": "1",
    }
    for start, count in ((0, 5), (100, commits)):
        table = new_iceberg(tmp_path / "t", numbered(0, 1).schema, **pruning)
        for n in range(start, start + count):
            table.append(numbered(n, n + 1))
    place = Place(tmp_path)
    with pytest.raises(DataError, match=r"metadata of different tables.*metadata_location"):
        place.list("t")
    assert len(place.list(f"t/metadata/{table.metadata_location.rpartition('/')[2]}")) == commits
    assert len(place.list("t", format="parquet")) == 5 + commits


def test_a_hint_that_lags_is_overtaken_only_where_the_file_is_the_commit(plain):
    _, folder = plain
    place, files = Place(folder), sorted(folder.glob("metadata/*.json"))
    (hint := folder / "metadata/version-hint.text").write_text(files[1].name)
    with pytest.raises(DataError, match="is newer"):
        place.list()
    for number, file in enumerate(files, 1):
        file.rename(file.with_name(f"v{number}.metadata.json"))
    hint.write_text("2")
    assert len(place.list()) == 2
