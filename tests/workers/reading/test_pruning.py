"""Partitions and statistics skip only what the filter itself would reject."""

import datetime
import math
import operator
import pickle
import random
from decimal import Decimal
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shmloader import Client, Spec, SpecError
from shmloader.protocol.recipe import Recipe
from shmloader.workers.formats.identify import identify
from shmloader.workers.listing.files import Search
from shmloader.workers.listing.source import list_files
from shmloader.workers.reading.pruning import rules_out
from shmloader.workers.schema.filters import Filter, columns_read
from shmloader.workers.storage.files import open_file
from support.reading import read, write
from support.serving import parquet, serving_files

DAY = datetime.date(2024, 1, 2)
NOON = datetime.datetime(2024, 1, 2, 12)
UTC_NOON = NOON.replace(tzinfo=datetime.UTC)
HOUR = datetime.timedelta(hours=1)
FLOATS = [-math.inf, -1.5, -0.0, 0.0, 0.1, 2.0, math.inf, math.nan]
#: Each column's type, and values in order. Two names look like parts of a printed expression.
COLUMNS = {
    "f": (pa.float64(), FLOATS),
    "not (g) != ": (pa.float32(), FLOATS),
    "i": (pa.int8(), [-128, -1, 0, 1, 2, 127]),
    "u": (pa.uint32(), [0, 1, 2**31, 2**32 - 1]),
    "Name(f)": (pa.string(), ["", "a", "ab", "z", "é", "😀"]),
    "d": (pa.date32(), [DAY + datetime.timedelta(n) for n in (-30000, 0, 1, 2)]),
    "t": (pa.timestamp("ms", "Asia/Tokyo"), [UTC_NOON + n * HOUR for n in range(4)]),
    "n": (pa.timestamp("ns"), [pa.scalar(n, pa.timestamp("ns")) for n in (-1, 0, 999, 1001)]),
}
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def random_expression(rng, depth):
    if depth and rng.random() < 0.7:
        a, b = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
        choices = [a & b, a & b, a | b, ~a, ~a, a == b, a.is_null(), pc.if_else(a, b, ~b)]
        return rng.choice(choices)
    name = rng.choice(list(COLUMNS))
    field, (kind, values) = pc.field(name), COLUMNS[name]
    if pa.types.is_integer(kind):
        values = rng.choice([values, FLOATS, [-300, 300]])
    constant, compare = pc.scalar(rng.choice(values)), rng.choice(COMPARISONS)
    members = rng.sample([*values, None], 2)
    choices = [compare(field, constant), compare(constant, field)] * 2
    choices += [field.isin(members), pc.is_in(field, pa.array(members), skip_nulls=True)]
    choices += [field.is_null(), field.is_valid(), field.is_null(nan_is_null=True)]
    return rng.choice([*choices, compare(field, field), compare(field, pa.scalar(None, kind))])


@pytest.mark.parametrize("seed", range(3))
def test_no_row_group_with_a_passing_row_is_ruled_out(tmp_path, seed):
    rng, groups, rows = random.Random(seed), 20, 3
    columns = {"group": [row // rows for row in range(groups * rows)]}
    for name, (kind, values) in COLUMNS.items():
        pools = [rng.sample([*values, None, values[-1]], rng.randint(1, 3)) for _ in range(groups)]
        columns[name] = pa.array([rng.choice(pools[group]) for group in columns["group"]], kind)
    table = pa.table(columns)
    # The last integer column is a partition, with one value in all row groups.
    value = rng.choice(COLUMNS["u"][1])
    table = table.drop_columns("u") if seed else table
    write(tmp_path / f"u={value}" / "a.parquet", table, row_group_size=rows)
    table = table.append_column("u", pa.array([value] * len(table))) if seed else table
    (file,) = list_files([str(tmp_path)], Search("/", b"")).files
    handle = open_file(file, b"")
    shard = identify(handle, file)
    handle.close()
    skipped = 0
    for _ in range(300):
        expression = random_expression(rng, 2)
        try:
            needed = set(table.filter(expression)["group"].to_pylist())
        except pa.ArrowException:
            continue  # Such as a large integer against a float.
        schema = columns_read(expression, lambda name: table.schema.field(name).type, {})
        recipe = Recipe(
            (),
            filter=pickle.dumps(expression),
            filter_schema=schema.serialize().to_pybytes(),
            filter_sources=tuple((name,) for name in schema.names),
        )
        filter = Filter(recipe)
        ruled_out = {group for group in range(groups) if rules_out(filter, file, shard, group)}
        assert not ruled_out & needed, expression
        skipped += len(ruled_out)
    assert skipped > 1000


def folders(tmp_path, texts):
    for number, text in enumerate(texts):
        write(tmp_path / f"p={text}" / "a.parquet", {"id": [number]})
    return tmp_path


@pytest.mark.parametrize(
    ("texts", "value"),
    [
        (["01", "02", "11"], 2),
        (["-0.5", "2", "10.25"], 2),
        (["0.05", "0.10", "1e1"], 0.1),
        (["0.05", "0.10", "10"], Decimal("0.1")),
        (["09007199254740992", "09007199254740993", "9007199254740994"], 2**53 + 1),
        (["2024-01-01", "2024-01-02", "2024-01-10"], DAY),
        (["2024-1-1", "2024-1-2", "2024-1-10"], DAY),
        (["20240101", "20240102", "20240110"], DAY),
        (["2023-12", "2024-01", "2024-02"], datetime.date(2024, 1, 1)),
        (["2024-01-01 12%3A00%3A00", "2024-01-02 00%3A00%3A00", "2024-01-02 00%3A00%3A01"], DAY),
        (["2024-01-02", "2024-01-02 12%3A00%3A00.000", "2024-01-02T13"], NOON),
        (["2024-01-02T13+02", "2024-01-02 12%3A00%3A00Z", "2024-01-02T11-02"], UTC_NOON),
        (["09%3A30", "12%3A00%3A00", "12%3A00%3A00.5"], NOON.time()),
    ],
)
def test_a_partition_is_compared_as_the_type_of_the_value(tmp_path, texts, value):
    """The texts are in the order of their values, and the second equals the value."""
    folders(tmp_path, [*texts, "__HIVE_DEFAULT_PARTITION__"])
    for given, expected in [
        ([("p", "<=", value)], [0, 1]),
        ([("p", "in", [value])], [1]),
        ((pc.field("p") > value) & (pc.field("id") >= 0), [2]),
    ]:
        assert sorted(read(tmp_path, columns=["id"], filter=given)["id"]) == expected


@pytest.mark.parametrize("texts", [("false", "true"), ("False", "True"), ("0", "1")])
@pytest.mark.parametrize("given", [[("p", "=", True)], pc.field("p")])
def test_a_partition_may_be_a_boolean(tmp_path, texts, given):
    assert read(folders(tmp_path, texts), columns=["id"], filter=given) == {"id": [1]}


def test_a_partition_is_delivered_as_it_is_written_whatever_the_filter(tmp_path):
    given = [("p", ">=", 2), ("p", "!=", "11")]
    assert read(folders(tmp_path, ["01", "02", "11"]), filter=given) == {"id": [1], "p": ["02"]}


def test_a_typed_filter_may_leave_only_the_null_partition(tmp_path):
    folders(tmp_path, ["01", "__HIVE_DEFAULT_PARTITION__"])
    given = pc.field("p").is_null() | (pc.field("p") > 1)
    assert read(tmp_path, filter=given) == {"id": [1], "p": [None]}


def test_a_partition_of_integers_takes_their_text(tmp_path):
    assert read(folders(tmp_path, ["9", "10"]), filter=[("p", ">", "09")])["p"] == [10]


def test_dates_may_lie_beside_a_folder_that_is_none(tmp_path):
    folders(tmp_path, ["2024-01-01", "2024-01-02", "unknown"])
    assert read(tmp_path, filter=[("p", "!=", DAY)])["id"] == [0, 2]


@pytest.mark.parametrize(
    ("texts", "value", "said"),
    [
        (["01", "2024_01"], 1, '"2024_01" is no number'),
        (["2024-1-2", "latest"], DAY, '"latest" is no date'),
        (["2024-01-02T12", "2024-01-02T12Z"], NOON, "with a zone"),
        (["2024-01-02T12"], UTC_NOON, "with a zone"),
    ],
)
def test_a_partition_that_cannot_be_compared_is_refused(tmp_path, texts, value, said):
    with pytest.raises(SpecError, match=said):
        Client(Spec(folders(tmp_path, texts), 1, filter=[("p", "=", value)]), output="numpy")


@pytest.mark.parametrize("given", [[("p", "=", 2)], pc.field("p") == 2])
def test_a_column_in_any_file_wins_over_its_folder(tmp_path, given):
    write(tmp_path / "p=1/a.parquet", {"id": [0]})
    write(tmp_path / "p=1/b.parquet", {"id": [1, 2], "p": [1, 2]})
    write(tmp_path / "p=2/a.parquet", {"id": [3]})
    write(tmp_path / "p=2/b.parquet", {"id": [4], "p": [1]})
    assert read(tmp_path, filter=given) == {"id": [2, 3], "p": [2, 2]}


def test_one_file_of_a_remote_folder_is_asked_whether_it_has_the_column():
    plain, own = (parquet(pa.table({"id": [1], **more})) for more in ({}, {"p": [2]}))
    contents = {1: plain, 2: plain, 3: own}
    files = {f"/d/p={p}/{name}.parquet": contents[p] for p in contents for name in "ab"}
    with serving_files(files) as server:
        urls = [server.url + path for path in files]
        assert read(urls, filter=[("p", "=", 2)]) == {"id": [1] * 4, "p": [2] * 4}
        fetched = {unquote(path) for _, path, span in server.requests if span}
    assert {path for path in fetched if "p=1" in path} == {"/d/p=1/a.parquet"}


def test_files_whose_own_column_agrees_with_their_folder_are_no_part_of_a_state(tmp_path):
    for p in (1, 2):
        write(tmp_path / f"p={p}/a.parquet", {"p": [p] * 4})
    spec = Spec(tmp_path, 1, filter=[("p", "=", 2)])
    with Client(spec, output="numpy") as client:
        state = client.state_dict()
    write(tmp_path / "p=3/a.parquet", {"p": [3]})
    with Client(spec, output="numpy") as client:
        assert client.state_dict() == state


def test_an_expression_may_be_deeper_than_pythons_stack(tmp_path):
    write(tmp_path / "a", {"id": range(8)}, row_group_size=2)
    given = pc.field("id") == 3
    for _ in range(1100):
        given = ~given
    assert read(tmp_path, filter=given) == {"id": [3]}
