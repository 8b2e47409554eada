"""Delta Lake tables, against what `deltalake` itself reads."""

import datetime
import decimal
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from shmloader import Client, DataError, Mix, Pack, Source, Spec, SpecError, StateError
from support.data import ids, public_data, table
from support.processes import run_python
from support.reading import batches, read
from support.tables import DeltaLog, assert_gives, by_deltalake, field

pytestmark = pytest.mark.usefixtures("table_libraries")

ID = [field("id", "long")]


def numbered(start, stop):
    return pa.table({"id": np.arange(start, stop)})


@pytest.fixture
def thinned(tmp_path):
    """Two files with deleted rows, a whole row group among them; and the ids that are left."""
    log = DeltaLog(tmp_path / "t", ID)
    log.commit(log.add("a", numbered(0, 300), row_group_size=64), log.add("b", numbered(300, 400)))
    gone = [0, 5, *range(64, 128), 299]
    log.vector = log.delete("a", gone)
    log.delete("b", [1, 2], inline=True)
    return log, sorted(set(range(400)) - {*gone, 301, 302})


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-v2-table",
        "delta-0.8.0-null-partition",
        "delta-0.8.0-special-partition",
        "simple_table",
        "table-with-dv-small",
        "table_with_column_mapping",
    ],
)
def test_public_tables_give_the_rows_that_deltalake_reads(name):
    folder = public_data("delta") / name
    assert_gives(folder, by_deltalake(folder))


def test_updates_deletes_and_new_columns_are_honoured_at_each_version(tmp_path):
    folder = tmp_path / "a table 100%"
    write_deltalake(tmp_path / "t", table(0, 100))
    delta = DeltaTable(tmp_path / "t")
    delta.delete("id % 3 = 0")
    delta.update({"x": "-1"}, predicate="id > 90")
    delta.create_checkpoint()
    more = table(100, 120).append_column("note", pa.array(["n"] * 20))
    write_deltalake(tmp_path / "t", more, mode="append", schema_mode="merge")
    shutil.copytree(tmp_path / "t", folder)
    assert_gives(folder, by_deltalake(tmp_path / "t"))
    assert_gives(Source(folder, version=1), by_deltalake(tmp_path / "t", 1))
    assert batches(folder)[0]["vector"].shape == (64, 4)
    (folder / "_delta_log" / f"{0:020}.json").unlink()
    assert len(read(folder)["id"]) == 86
    with pytest.raises(DataError, match="commit 0 is no longer in its log; read version 2 or"):
        read(Source(folder, version=1))
    with pytest.raises(SpecError, match="no version 9; its newest is 3"):
        read(Source(folder, version=9))


def test_partitions_have_their_types_and_rule_files_out(tmp_path):
    moment = datetime.datetime(2024, 5, 6, 7, 8, 9, 10)
    values = {
        "zip": pa.array(["007", "a/b %", None]),
        "small": pa.array([1, -2, None], pa.int8()),
        "flag": pa.array([True, False, None]),
        "day": pa.array([moment.date(), datetime.date(1960, 1, 1), None]),
        "at": pa.array([moment, moment, None], pa.timestamp("us", "UTC")),
        "price": pa.array([decimal.Decimal("1.50"), decimal.Decimal("2.25"), None]),
        "share": pa.array([0.5, -1.0, None], pa.float32()),
    }
    rows = pa.table({**values, "id": [0, 1, 2]})
    write_deltalake(tmp_path, rows, partition_by=list(values))
    assert_gives(tmp_path, rows)
    assert batches(tmp_path, columns=["small"], fill=0)[0]["small"].dtype == np.int8
    assert read(tmp_path, columns=["id"], filter=pc.field("small").is_null())["id"] == [2]
    spec = Spec(Source(tmp_path, filter=[("day", ">", "2000-01-01")]), 4, columns=["id"])
    with Client(spec, output="numpy") as client:
        assert ids(client) == [0]
        assert len(client.files[0]) == 1


@pytest.mark.parametrize("mode", ["name", "id"])
def test_columns_are_found_after_renaming_dropping_and_widening(tmp_path, mode):
    def struct(*fields):
        return {"type": "struct", "fields": list(fields)}

    def stored(name, kind, number):
        physical = name if mode == "name" else f"other {name}"
        return pa.field(physical, kind, metadata={"PARQUET:field_id": str(number)})

    inner = pa.struct([stored("p", pa.int32(), 4), stored("q", pa.string(), 5)])
    schema = [stored("a", pa.int32(), 1), stored("b", pa.int32(), 2), stored("s", inner, 3)]
    old = pa.table([[1, 2], [8, 9], pa.array([(3, "x"), None], inner)], pa.schema(schema))
    now = [
        field("b", "long", "a", 1),
        field("a", "integer", "new", 6),
        field("t", struct(field("q", "string", "r", 7), field("z", "long", "p", 4)), "s", 3),
    ]
    features = ["columnMapping", "typeWidening"]
    log = DeltaLog(tmp_path, now, features, **{"delta.columnMapping.mode": mode})
    log.commit(log.add("f", old))
    expected = {"b": [1, 2], "a": [None, None], "t": [{"q": None, "z": 3}, None], "t.z": [3, None]}
    assert_gives(tmp_path, pa.table(expected))
    batch = batches(tmp_path, fill=0, filter=[("b", ">", 1)])[0]
    assert (list(batch), batch["b"].tolist(), batch["b"].dtype) == (["b", "a", "t"], [2], np.int64)


def test_one_name_may_mean_another_column_of_the_same_file_in_another_version(tmp_path):
    def fields(first, second):
        return [field(first, "integer", "p", 1), field(second, "float", "q", 2)]

    log = DeltaLog(
        tmp_path, fields("a", "b"), ["columnMapping"], **{"delta.columnMapping.mode": "name"}
    )
    log.commit(log.add("f", pa.table({"p": np.int32([1, 2]), "q": np.float32([0.5, 1.5])})))
    log.commit(log.schema(fields("b", "a")))
    mix = Mix([Source(tmp_path, version=version) for version in (1, 2)], [1, 1])
    with Client(Spec(mix, 4, steps_per_epoch=1), output="numpy", workers=0) as client:
        (batch,) = client
    assert sorted(zip(batch["a"], batch["b"], strict=True)) == [
        (0.5, 1),
        (1, 0.5),
        (1.5, 2),
        (2, 1.5),
    ]


def test_nulls_stay_where_they_are_in_lists_and_maps_that_are_widened(tmp_path):
    point = pa.struct([("X", pa.int32())])
    old = {
        "l": pa.array([[(1,), None], None, [], [(None,)]] * 3, pa.large_list(point)),
        "m": pa.array([None, [("k", (2,)), ("n", None)], [], []] * 3, pa.map_(pa.string(), point)),
        "v": pa.array([[1, 2], [3, None], [5, 6], [7, 8]] * 3, pa.list_(pa.int32(), 2)),
    }
    new = {"type": "struct", "fields": [field("x", "long"), field("y", "string")]}
    fields = [
        field("l", {"type": "array", "elementType": new, "containsNull": True}),
        field(
            "m", {"type": "map", "keyType": "string", "valueType": new, "valueContainsNull": True}
        ),
        field("v", {"type": "array", "elementType": "long", "containsNull": True}),
    ]
    log = DeltaLog(tmp_path, fields)
    log.commit(log.add("f", pa.table(old), row_group_size=5))
    wide = pa.struct([("x", pa.int64()), ("y", pa.string())])
    lists = pa.array([[{"x": 1}, None], None, [], [{}]] * 3, pa.list_(wide))
    maps = pa.array([None, [("k", {"x": 2}), ("n", None)], [], []] * 3, pa.map_(pa.string(), wide))
    assert_gives(tmp_path, pa.table({"l": lists, "m": maps, "v": old["v"]}))


def test_dates_of_any_year_are_read_from_sparks_timestamps(tmp_path):
    ends = pa.array([datetime.datetime(9999, 12, 31), datetime.datetime(2024, 1, 2, 3, 4, 5, 6)])
    log = DeltaLog(tmp_path, [field("end", "timestamp")])
    log.commit(log.add("f", pa.table({"end": ends}), use_deprecated_int96_timestamps=True))
    assert_gives(tmp_path, pa.table({"end": ends.cast(pa.timestamp("us", "UTC"))}))


def test_deleted_rows_never_come(thinned, tmp_path):
    log, live = thinned
    assert sorted(by_deltalake(log.folder)["id"].to_pylist()) == live
    assert read(log.folder)["id"] == live
    assert read(Source(log.folder, version=1))["id"] == list(range(400))
    assert read(log.folder, filter=[("id", "<", 130)])["id"] == [n for n in live if n < 130]
    for shuffle in (True, "global"):
        found = read(log.folder, shuffle=shuffle, shuffle_window=1024)["id"]
        assert found != live == sorted(found)
    source = Source(log.folder, prepare=lambda t: {"tokens": [[n] for n in t["id"].to_pylist()]})
    spec = Spec(source, 1, pack=Pack("tokens", len(live)))
    with Client(spec, output="numpy", store=tmp_path / "store") as client:
        assert next(iter(client))["tokens"].tolist() == [live]


def test_a_damaged_or_missing_deletion_vector_is_never_passed_over(thinned):
    log, _ = thinned
    log.vector.write_bytes(log.vector.read_bytes()[:-1] + b"?")
    with pytest.raises(DataError, match=r"deleted rows of .* are not known: .* checksum"):
        read(log.folder, on_error="mask")
    log.vector.unlink()
    with pytest.raises(DataError, match="is in its table's log at version=3, but is missing"):
        read(log.folder)


@pytest.mark.parametrize("shuffle", [True, "global"])
def test_a_commit_changes_no_run_and_a_state_names_its_version(thinned, tmp_path, shuffle):
    log, live = thinned
    write_deltalake(tmp_path / "other", numbered(1000, 1100))

    def client(source):
        mix = Mix([tmp_path / "other", source], [1, 3])
        return Client(Spec(mix, 16, shuffle=shuffle, steps_per_epoch=30), output="numpy")

    with client(log.folder) as first:
        stream = iter(first)
        next(stream)
        state = first.state_dict()
        log.commit(log.add("c", numbered(400, 500)))
        rest = ids(stream)
    assert {n for n in rest if n < 1000} <= set(live)
    assert len(json.dumps(state)) < 1024
    with client(log.folder) as later, pytest.raises(StateError, match="version=3 for source 1"):
        later.load_state_dict(state)
    with client(Source(log.folder, version=3)) as pinned:
        pinned.load_state_dict(state)
        assert ids(pinned) == rest


@pytest.mark.parametrize(
    ("fields", "features", "named"),
    [
        (ID, ["timeTravelToMars"], "timeTravelToMars"),
        ([field("v", "variant")], ["variantType"], "variant"),
    ],
)
def test_a_feature_that_is_not_read_is_named(tmp_path, fields, features, named):
    log = DeltaLog(tmp_path, fields, features)
    log.commit(log.add("a", numbered(0, 3)))
    with pytest.raises(DataError, match=named):
        read(tmp_path)


def test_a_table_that_is_empty_damaged_or_only_part_of_the_source_is_refused(tmp_path):
    log = DeltaLog(tmp_path / "t", ID)
    with pytest.raises(DataError, match="has no rows at version=0"):
        read(log.folder)
    log.commit(log.add("a.parquet", numbered(0, 3)))
    for source in (tmp_path, f"{log.folder}/*.parquet", Source(log.folder, format="parquet")):
        with pytest.raises(DataError, match="name the table's own folder"):
            read(source)
    (log.folder / "_delta_log" / f"{2:020}.json").write_text('{"add": {"pa')
    with pytest.raises(DataError, match="whose log cannot be read"):
        read(log.folder)


@pytest.mark.parametrize(("format", "library"), [("delta", "deltalake"), ("iceberg", "pyiceberg")])
def test_a_missing_library_gives_the_install_line(tmp_path, format, library):
    script = f"""
import sys
sys.modules[{library!r}] = None
from shmloader.workers.listing.files import Search
from shmloader.workers.listing.source import list_files
try:
    list_files([{str(tmp_path)!r}], Search("/", b"", {format!r}))
except Exception as error:
    print(type(error).__name__, error)
"""
    said = run_python("-P", "-c", script).stdout
    assert said.startswith("DataError") and f"pip install 'shmloader[{format}]'" in said


def test_a_user_defined_type_comes_as_it_is_stored_in_commits_and_checkpoints(tmp_path):
    stored = {"type": "struct", "fields": [field("size", "long")]}
    vector = {"type": "udt", "class": "org.apache.spark.ml.linalg.VectorUDT", "sqlType": stored}
    rows = pa.table({"id": [1, 2], "features": [{"size": 3}, {"size": 4}]})
    log = DeltaLog(tmp_path, [*ID, field("features", stored)])
    log.commit(log.add("a.parquet", rows))
    DeltaTable(tmp_path).create_checkpoint()
    (checkpoint,) = tmp_path.glob("_delta_log/*.parquet")
    actions = pq.read_table(checkpoint)
    values, with_vector = actions.to_pylist(), log.schema([*ID, field("features", vector)])
    for metadata in filter(None, (value["metaData"] for value in values)):
        metadata["schemaString"] = with_vector["metaData"]["schemaString"]
    pq.write_table(pa.Table.from_pylist(values, actions.schema), checkpoint)
    log.commit(with_vector)
    assert_gives(tmp_path, rows)


def test_a_table_with_a_partition_of_splits_needs_a_filter_or_all(tmp_path):
    rows = pa.table({"id": [1, 2], "split": ["train", "test"]})
    write_deltalake(tmp_path, rows, partition_by=["split"])
    with pytest.raises(SpecError, match="several splits"):
        read(tmp_path)
    assert read(tmp_path, filter=[("split", "=", "train")])["id"] == [1]
    assert sorted(read(Source(tmp_path, split="all"))["id"]) == [1, 2]
