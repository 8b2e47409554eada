"""A split divides the source's rows: none feeds two parts, and none moves when the data grows."""

import io
import json
import re
import shutil
import tarfile

import pyarrow as pa
import pytest

from shmloader import Client, DataError, Mix, Pack, Prepare, Source, Spec, SpecError, Subset
from shmloader.dataset import build
from shmloader.dataset.convert import ConvertStep
from support.reading import spoil, write, write_ipc

FRACTIONS = [0.5, 0.3, 0.2]
FILE_ROWS = 12


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMLOADER_STORE", str(tmp_path / "store"))


def rows_of(spec, name="id"):
    with Client(spec, output="numpy") as client:
        return [value for batch in client for value in batch[name].tolist()]


def add_file(format, folder, number):
    """Its rows' ids are in a column "txt", or are the content of loose files."""
    ids = [str(n).encode() for n in range(number * FILE_ROWS, (number + 1) * FILE_ROWS)]
    (folder := folder / f"run{number}").mkdir(parents=True)
    if format == "parquet":
        write(folder / "data.parquet", {"txt": ids}, row_group_size=3)
    elif format == "arrow":
        write_ipc(folder / f"{number}.arrow", pa.table({"txt": ids}), rows=3)
    elif format == "jsonl":
        lines = (json.dumps({"txt": n.decode()}) + "\n" for n in ids)
        (folder / "data.jsonl").write_text("".join(lines))
    elif format == "webdataset":
        with tarfile.open(folder / "data.tar", "w") as archive:
            for n in ids:
                member = tarfile.TarInfo(f"{n.decode()}.txt")
                member.size = len(n)
                archive.addfile(member, io.BytesIO(n))
    else:
        for n in ids:
            (folder / f"{n.decode()}.bin").write_bytes(n)


def ids_in(table):
    return [int(n) for n in table["txt" if "txt" in table.column_names else "bytes"].to_pylist()]


def chunked(table):
    return {"id": [n for n in ids_in(table) for _ in range(1 + n % 3)]}


def reordered(table):
    return {"id": ids_in(table)[::-1]}


def overlapped(table):
    """Each row feeds its neighbours too, as when documents are joined and cut again."""
    ids = ids_in(table)
    return {"id": ids + ids[1:] + ids[:1]}


@pytest.mark.parametrize(
    ("format", "prepare", "by"),
    [
        ("parquet", chunked, None),
        ("parquet", overlapped, "_group"),
        ("parquet", reordered, "txt"),
        ("arrow", overlapped, None),
        ("jsonl", reordered, None),
        ("jsonl", chunked, "_file"),
        ("webdataset", overlapped, None),
        ("files", chunked, None),
        ("files", reordered, "_file"),
    ],
)
def test_a_row_is_in_the_part_that_it_has_without_prepare_and_stays_there(
    tmp_path, format, prepare, by
):
    def parts(folder, prepare):
        spec = Spec(Source(folder, format=format), 64, prepare=prepare)
        if prepare is None:
            name = "bytes" if format == "files" else "txt"
            return [set(map(int, rows_of(part, name))) for part in spec.split(FRACTIONS, by)]
        return [set(rows_of(part)) for part in spec.split(FRACTIONS, by)]

    for number in range(1, 7):
        add_file(format, tmp_path / "old", number)
    before, old = parts(tmp_path / "old", prepare), set(range(FILE_ROWS, 7 * FILE_ROWS))
    assert sorted(n for part in before for n in part) == sorted(old)
    assert sum(map(bool, before)) > 1
    moved = shutil.move(tmp_path / "old", tmp_path / "new")
    add_file(format, moved, 0)
    after = parts(moved, prepare)
    assert [part & old for part in after] == before
    assert after == parts(moved, None)


@pytest.mark.parametrize("format", ["jsonl", "webdataset"])
def test_a_part_by_file_that_prepares_named_columns_converts_only_its_files(
    tmp_path, monkeypatch, format
):
    for number in range(12):
        add_file(format, tmp_path / "data", number)
    converted, run = set(), ConvertStep.run

    def noting(step, inputs):
        converted.update(int(re.findall(rb"run(\d+)", each.file.path)[-1]) for each in inputs)
        return run(step, inputs)

    def loaded(part):
        converted.clear()
        with Client(part, output="numpy") as client:
            return [n for batch in client for n in batch["id"].tolist()], client.state_dict()

    monkeypatch.setattr(ConvertStep, "run", noting)
    spec = Spec(tmp_path / "data", 8, prepare=Prepare(chunked, columns=["txt"]), shuffle=True)
    for part in spec.split([0.7, 0.3], "_file"):
        rows, state = loaded(part)
        assert rows and converted == {n // FILE_ROWS for n in rows}
        with monkeypatch.context() as patch:
            patch.setattr(build, "files_to_convert", lambda *arguments: arguments[-1])
            assert loaded(part) == (rows, state)
            assert len(converted) == 12


@pytest.mark.parametrize("own", [{}, {"Note": "a"}])
def test_a_part_by_file_gets_a_column_that_only_other_parts_have_or_spell_so(tmp_path, own):
    (folder := tmp_path / "data").mkdir()
    for n in range(8):
        (folder / f"{n}.jsonl").write_text(json.dumps({"id": n} | ({} if n else {"note": "a"})))

    def noted(table):
        return {"id": [row["id"] for row in table.to_pylist() if row["note"] == own.get("Note")]}

    plain = Spec(folder, 8, columns=["id"]).split([0.5, 0.5], "_file")
    part, wanted = next((each, rows) for each in plain if 0 not in (rows := rows_of(each)))
    for n in wanted:
        (folder / f"{n}.jsonl").write_text(json.dumps({"id": n} | own))
    prepare = Prepare(noted, columns=["id", "note"])
    assert rows_of(Spec(folder, 8, prepare=prepare, subset=part.subset)) == wanted != []


def test_equal_files_in_two_parts_are_refused_though_one_is_not_converted(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for n in range(8):
        (folder / f"{n}.jsonl").write_text(json.dumps({"txt": str(n)}))
    spec = Spec(folder, 8, prepare=Prepare(reordered, columns=["txt"]))
    parts = spec.split([0.5, 0.5], "_file")
    for n in [rows_of(part)[0] for part in parts]:
        (folder / f"{n}.jsonl").write_text('{"txt": "1"}\n' * 100_000)
    with pytest.raises(DataError, match="are equal"):
        rows_of(parts[1])


def test_a_part_with_no_file_is_empty(tmp_path):
    add_file("jsonl", tmp_path / "data", 0)
    prepare, subset = Prepare(chunked, columns=["txt"]), Subset(0, 1e-9, "_file")
    assert rows_of(Spec(tmp_path / "data", 8, prepare=prepare, subset=subset)) == []


@pytest.fixture
def days(tmp_path):
    for day in range(6):
        ids = list(range(20 * day, 20 * day + 20))
        columns = {"id": ids, "user": [n % 17 for n in ids], "tokens": [[n, n] for n in ids]}
        write(tmp_path / "days" / f"day={day}" / "a.parquet", columns, row_group_size=5)
    return tmp_path / "days"


@pytest.mark.parametrize("by", [None, "user", "_group", "_file", "day", "made"])
def test_the_parts_together_prepare_each_row_once(days, tmp_path, by):
    log = str(tmp_path / "log")

    def logged(table):
        with open(log, "a") as file:
            file.writelines(f"{n}\n" for n in table["id"].to_pylist())
        return {"id": table["id"], "made": table["user"]}

    spec = Spec(days, 64, prepare=Prepare(logged, key="logged"))
    parts = [rows_of(part) for part in spec.split([0.5, 0.5], by)]
    assert all(parts) and sorted(parts[0] + parts[1]) == list(range(120))
    if by in ("_file", "day", "made"):
        rows_of(spec)  # These share their entries with the unsplit Spec.
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(120))
    plain = Spec(days, 64, columns=["id"]).split([0.5, 0.5], "user" if by == "made" else by)
    assert parts[0] == rows_of(plain[0])


def test_a_partition_splits_as_a_column_with_its_values_does(days, tmp_path):
    flat = write(
        tmp_path / "flat.parquet", {"id": range(120), "day": [n // 20 for n in range(120)]}
    )
    specs = [Spec(path, 64, columns=["id"], subset=Subset(0, 0.5, "day")) for path in (days, flat)]
    assert rows_of(specs[0]) == rows_of(specs[1])


def test_a_column_that_prepare_rewrites_is_refused_as_by(days):
    def renumbered(table):
        return {"id": table["id"], "user": table["id"]}

    with pytest.raises(SpecError, match="under a new name"):
        rows_of(Spec(days, 64, prepare=renumbered).split([0.5, 0.5], "user")[0])


@pytest.mark.parametrize("by", [None, "_file"])
def test_an_empty_part_has_no_batches(days, by):
    spec = Spec(days, 8, prepare=lambda table: {"n": table["id"]}, subset=Subset(0, 1e-12, by))
    with Client(spec, output="numpy") as client:
        assert len(client) == 0 and list(client.element_spec) == ["n"]


def test_each_source_of_a_mix_is_split_where_it_has_the_column(days):
    def made(table):
        return {"id": [n + 1000 for n in table["id"].to_pylist()], "who": table["user"]}

    mix = Mix([days, Source(days, prepare=made)], [1, 1])
    spec = Spec(mix, 64, columns=["id"], steps_per_epoch=1)
    with pytest.raises(SpecError, match="who"):
        rows_of(spec.split([0.5, 0.5], "who")[0])
    for by in (None, "user"):
        ids = set(rows_of(spec.split([0.5, 0.5], by)[0].for_evaluation()))
        assert 60 < len(ids) < 180 and {n + 1000 for n in ids if n < 1000} == ids - set(range(120))


@pytest.mark.parametrize(
    ("by", "pack"),
    [(None, None), ("_file", None), ("_group", None), ("_file", "tokens"), ("_group", "tokens")],
)
def test_making_a_part_reads_no_rows(days, by, pack):
    fields = {"pack": Pack(pack, 4)} if pack else {"columns": ["id"]}
    spec = Spec(days, 1, subset=Subset(0, 0.5, by), **fields)
    count = len(rows_of(spec, pack or "id"))
    for path in days.glob("*/*"):
        for group in range(1, 4):  # The first may be read for the shapes of its lists.
            for column in range(3):
                spoil(path, group, column)
    with Client(spec, output="numpy") as client:
        assert len(client) == count > 0


@pytest.mark.parametrize("by", [None, "_file"])
def test_files_of_one_name_split_independently_however_they_are_named(tmp_path, by):
    for run in range(40):
        write(tmp_path / "runs" / f"{run:02}" / "a.parquet", {"id": range(4 * run, 4 * run + 4)})
    runs = tmp_path / "runs"
    sources = [runs, runs / "*" / "a.parquet", sorted(runs.iterdir()), sorted(runs.glob("*/*"))]
    parts = [rows_of(Spec(source, 64, subset=Subset(0, 0.5, by))) for source in sources]
    assert all(part == parts[0] for part in parts)
    assert 40 < len(parts[0]) < 120 and {n % 4 for n in parts[0]} == {0, 1, 2, 3}
    assert len({tuple(n % 4 for n in parts[0] if n // 4 == run) for run in range(40)}) > 1


def test_a_filter_that_rules_out_a_files_namesakes_moves_no_row(tmp_path):
    for number, folder in enumerate(["a/day=1", "b/day=1", "a/day=2"]):
        write(
            tmp_path / "data" / folder / "0.parquet", {"id": range(50 * number, 50 * number + 50)}
        )
    fields = {"columns": ["id"], "subset": Subset(0, 0.5)}
    whole = rows_of(Spec(tmp_path / "data", 64, **fields))
    filtered = rows_of(Spec(tmp_path / "data", 64, filter=[("day", "=", 2)], **fields))
    assert filtered == [n for n in whole if n >= 100]


@pytest.mark.usefixtures("table_libraries")
def test_a_table_needs_a_column_or_a_version_and_then_compaction_moves_no_row(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    for first in range(0, 120, 40):
        rows = pa.table({"id": range(first, first + 40)})
        deltalake.write_deltalake(table := tmp_path / "table", rows, mode="append")
    for by in (None, "_file", "_group", "_row"):
        with pytest.raises(SpecError, match=r'by="id".*version=2'):
            rows_of(Spec(table, 64).split([0.5, 0.5], by)[0])
    specs = [
        Spec(table, 64, subset=Subset(0, 0.5, "id")),
        Spec(table, 64, subset=Subset(0, 0.5, "id"), prepare=lambda rows: rows),
        Spec(Source(table, version=2), 64, subset=Subset(0, 0.5)),
    ]
    before = [sorted(rows_of(spec)) for spec in specs]
    deltalake.DeltaTable(table).optimize.compact()
    assert [sorted(rows_of(spec)) for spec in specs] == before
    assert all(30 < len(part) < 90 for part in before)


def test_a_split_by_label_needs_its_classes_and_then_a_new_class_moves_no_row(tmp_path):
    def add(names):
        for name in names:
            (tmp_path / "data" / name).mkdir(parents=True)
            (tmp_path / "data" / name / "0.txt").write_text(name)

    def part(by, classes=None):
        source = Source(tmp_path / "data", format="files", classes=classes)
        spec = Spec(source, 64, columns={"x": "bytes", "y": "label"}, subset=Subset(0, 0.5, by))
        return set(rows_of(spec, "x"))

    add(old := list("bcdefghijklm"))
    for by in ("label", "y", "_row"):
        with pytest.raises(SpecError, match="would renumber"):
            part(by)
    before = part("label", old)
    add("a")
    assert part("label", [*old, "a"]) - {b"a"} == before and 0 < len(before) < len(old)


@pytest.mark.parametrize("by", ["meta.user", "User"])
def test_a_key_that_prepare_does_not_get_still_splits_its_input(tmp_path, by):
    rows = ({"txt": str(n), "meta": {"user": n % 9}, "User": n % 9} for n in range(90))
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    spec = Spec(path, 64, prepare=Prepare(chunked, columns=["txt"]))
    users = [{n % 9 for n in rows_of(part)} for part in spec.split([0.5, 0.5], by)]
    assert all(users) and sorted([*users[0], *users[1]]) == list(range(9))


def test_a_json_key_that_comes_to_have_several_types_moves_no_row(tmp_path):
    def held_out(users):
        lines = (json.dumps({"id": n, "user": user}) + "\n" for n, user in enumerate(users))
        (tmp_path / "a.jsonl").write_text("".join(lines))
        spec = Spec(tmp_path / "a.jsonl", 256, columns=["id"], subset=Subset(0, 0.5, "user"))
        return [users[n] for n in rows_of(spec)]

    names, numbers = [None, *(f"u{n}" for n in range(20))], [0.5, 1.5, 2.5, 3.0, *range(20)]
    texts = list(map(str, range(20)))
    apart = [user for users in (names, numbers, texts) for user in held_out(users)]
    assert held_out([*names, *numbers, *texts]) == apart


def test_a_file_that_spells_the_key_in_another_case_moves_no_row(tmp_path):
    def prepare(table):
        return {"id": table["id"]}

    spec = Spec(tmp_path / "data", 64, prepare=prepare, subset=Subset(0, 0.5, "user"))
    write(tmp_path / "data" / "b.parquet", {"id": range(20), "user": range(20)})
    before = rows_of(spec)
    write(tmp_path / "data" / "a.parquet", {"id": range(20, 40), "User": range(20)})
    assert rows_of(spec) == [n + 20 for n in before] + before
