"""`Spec.split`: parts that are disjoint, whole, and stay as they are when the data grows."""

import datetime
import decimal
import shutil

import numpy as np
import pyarrow as pa
import pytest
from order import global_reference as reference
from order.reference import read_ranks

from shmloader import Client, Pack, Source, Spec, SpecError, StateError, Subset
from support.reading import batches, read, spoil, write


def rows_of(spec, name="id"):
    with Client(spec, output="numpy") as client:
        found = [value for batch in client for value in batch[name].tolist()]
        assert len(client) == -(-len(found) // spec.batch_size)
    return found


def write_day(folder, day):
    ids = np.arange(500) + 500 * day
    columns = {"id": ids, "user": ids % 97, "tokens": [[n] for n in ids]}
    return write(folder / f"day={day}" / "part.parquet", columns, row_group_size=20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    write_day(folder, 1), write_day(folder, 2)
    return folder


@pytest.mark.parametrize("by", [None, "user", "_group"])
def test_parts_hold_every_row_once_and_new_files_and_a_move_change_nothing(folder, tmp_path, by):
    parts = [
        rows_of(spec) for spec in Spec(folder, 64, shuffle="global").split([0.6, 0.3, 0.1], by, 3)
    ]
    assert sorted(n for part in parts for n in part) == list(range(500, 1500))
    assert np.allclose(
        [len(part) for part in parts], [600, 300, 100], atol=50 if by is None else 150
    )
    unit = {None: lambda n: n, "user": lambda n: n % 97, "_group": lambda n: n // 20}[by]
    assert sum(len(set(map(unit, part))) for part in parts) == len(set(map(unit, range(500, 1500))))
    write_day(moved := shutil.copytree(folder, tmp_path / "moved"), 0)
    later = Spec(moved, 64, columns=["id"], filter=[("id", "!=", 777)]).split(
        [0.6, 0.3, 0.1], by, 3
    )
    assert [n for n in rows_of(later[1]) if n >= 500] == sorted(set(parts[1]) - {777})


def test_a_rows_hash_is_that_of_its_seed_name_partition_and_number(folder):
    expected = [
        500 * day + row
        for day in (1, 2)
        for row in range(500)
        if 0.25 <= reference.row_fraction(9, f"day={day}/part.parquet", row) < 0.5
    ]
    subset = Subset(0.25, 0.5, seed=9)
    assert read(folder, subset=subset)["id"] == expected
    assert read(folder, subset=subset, pack=Pack("tokens", 1))["tokens"] == [[n] for n in expected]


def test_equal_values_hash_alike_in_any_type(tmp_path):
    numbers = [*range(-20, 40), None]
    days = [n and datetime.datetime(2024, 1, 1) + datetime.timedelta(n) for n in numbers]
    alike = [
        [
            pa.array(numbers, kind)
            for kind in (pa.int8(), pa.int64(), pa.float32(), pa.decimal128(9, 2))
        ]
        + [pa.array([n if n is None else str(n) for n in numbers]).dictionary_encode()],
        [
            pa.array([n / 4 for n in range(61)]),
            pa.array([decimal.Decimal(n) / 4 for n in range(61)]),
        ],
        [pa.array([day or None for day in days], pa.timestamp(unit)) for unit in ("ms", "ns")],
    ]
    for columns in alike:
        table = {"id": np.arange(61)} | {str(n): column for n, column in enumerate(columns)}
        path = write(tmp_path / "a.parquet", table)
        kept = [
            read(path, columns=["id"], subset=Subset(0, 0.5, str(n)))["id"]
            for n in range(len(columns))
        ]
        assert 15 < len(kept[0]) < 45 and all(rows == kept[0] for rows in kept)


def test_a_part_by_row_groups_reads_no_other_group(tmp_path):
    path, subset = write_day(tmp_path, 0), Subset(0, 0.2, "_group")
    kept = read(path, subset=subset)["id"]
    for group in set(range(25)) - {n // 20 for n in kept}:
        spoil(path, group)
    assert read(path, subset=subset)["id"] == kept


def test_a_part_splits_further_and_its_state_suits_no_other(folder):
    train, rest = Spec(folder, 8).split([0.5, 0.5], seed=1)
    first, second = rest.split([0.2, 0.8], seed=1)
    assert (first.subset, second.subset) == (Subset(0.5, 0.6, None, 1), Subset(0.6, 1, None, 1))
    with pytest.raises(SpecError, match="give by=None, seed=1"):
        rest.split([0.2, 0.8])
    with pytest.raises(StateError, match="subset"):
        read_ranks(rest, 1, 1, read_ranks(train, 1, 1)[1])


def test_a_spec_file_gives_a_subset(folder, tmp_path):
    (path := tmp_path / "a.toml").write_text(
        f'source = "{folder}"\nbatch_size = 8\nsubset = {{ start = 0, stop = 0.9, by = "user" }}\n'
    )
    assert Spec.load(path) == Spec(folder, 8).split([0.9, 0.1], by="user")[0]


@pytest.mark.parametrize("fractions", [[0.8, 0.1], [80, 20], [1.5, -0.5], [], 0.8, [float("nan")]])
def test_fractions_that_do_not_sum_to_one_are_refused(fractions):
    with pytest.raises(SpecError, match=r"such as \[0.9, 0.1\]"):
        Spec("data", 8).split(fractions)


def test_a_column_of_lists_and_a_part_outside_the_whole_are_refused(folder):
    with pytest.raises(SpecError, match="name a column of numbers"):
        read(folder, subset=Subset(0, 0.5, "tokens"))
    with pytest.raises(SpecError, match="start <= stop"):
        Subset(0.5, 0.2)


@pytest.mark.parametrize("by", [None, "_group"])
def test_a_loose_file_stays_in_its_part_when_others_are_added(tmp_path, by):
    def held_out():
        source = Source(tmp_path / "notes", format="files")
        found = batches(source, columns=["bytes"], subset=Subset(0, 0.3, by))
        return {int(note) for batch in found for note in batch["bytes"].to_pylist()}

    (tmp_path / "notes" / "a").mkdir(parents=True)
    parts = []
    for first in (1, 0):
        for number in range(first, 200, 2):
            (tmp_path / "notes" / "a" / f"{number}.txt").write_text(str(number))
        parts.append(held_out())
    assert 15 < len(parts[0]) < 45 and parts[0] == {number for number in parts[1] if number % 2}


def test_a_column_that_prepare_makes_splits_its_result(folder):
    def doubled(table):
        ids = table["id"].to_numpy()
        return {"id": np.concatenate([ids, -ids]), "made": np.tile(ids % 97, 2)}

    half = {"start": 0, "stop": 0.5}
    plain = read(folder, columns=["id"], subset=Subset(**half, by="user"))["id"]
    found = read(folder, columns=["id"], prepare=doubled, subset=Subset(**half, by="made"))["id"]
    assert 300 < len(plain) < 700 and sorted(found) == sorted([*plain, *(-n for n in plain)])
