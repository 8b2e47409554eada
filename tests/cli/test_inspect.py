"""`shmloader inspect` describes what a client delivers, and its fixes work."""

import json

import pyarrow as pa
import pytest

from shmloader import Client, Column, MemoryBudgetError, Spec
from shmloader.cli.main import main
from support.data import write_shards
from support.processes import run_script
from support.reading import batches, spoil, write, write_ipc, write_with_bad_statistics


@pytest.fixture
def inspect(capsys):
    def inspect(source, *options, status=0):
        assert main(["inspect", str(source), *options]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in options else out + err

    return inspect


def spec_file(folder, **fields):
    (path := folder / "spec.json").write_text(json.dumps({"batch_size": 4, **fields}))
    return path


def arguments(problem):
    return eval(f"dict({problem['fix']})", {"Column": Column})


def test_text_gives_files_rows_columns_memory_and_mixing(inspect, shards):
    text = inspect(shards)
    assert "7 files, 20 row groups, 1,000 rows" in text
    assert ["vector", "float32", "[256,", "4]", "dense"] in map(str.split, text.splitlines())
    for words in ("4 batches of 256 rows", "Memory: needs", "Shuffle: all rows at", "No problem"):
        assert words in text


def test_json_describes_the_batches_that_a_client_gives(inspect, tmp_path):
    write(tmp_path / "day=1/a", {"n": range(10), "text": ["a"] * 10, "list": [[1.5]] * 10})
    columns = {"text": "text", "x": ["n", "day"], "list": {"source": "list", "length": 3}}
    fields = {"columns": columns, "filter": [["n", ">", 0]], "remainder": "pad"}
    path = spec_file(tmp_path, source="day=1", **fields)
    report = inspect(path, "--json", "--verify")
    assert (report["files"], report["rows"], report["stored_rows"]) == (1, 9, 10)
    assert (report["problems"], report["verified"]) == ([], True)
    with Client(path, output="numpy") as client:
        assert report["batches"] == len(client)
        batch = next(iter(client))
    assert {c["name"]: (c["dtype"], c["shape"]) for c in report["columns"]} == {
        name: (str(a.type), [len(a)]) if isinstance(a, pa.Array) else (a.dtype.name, list(a.shape))
        for name, a in batch.items()
    }


def test_a_mix_of_packed_sources_is_described(inspect, tmp_path):
    for name in "ab":
        write(tmp_path / name, {"t": [[1, 2], [3]]})
    mix, pack = {"sources": ["a", "b"], "weights": [1, 2]}, {"column": "t", "length": 8}
    path = spec_file(tmp_path, source=mix, pack=pack, steps_per_epoch=5)
    report = inspect(path, "--json", "--verify")
    assert (len(report["sources"]), report["batches"], report["problems"]) == (2, 5, [])
    assert [column["name"] for column in report["columns"]] == ["t", "segment_ids", "positions"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_long_values_that_repeat_are_measured_and_the_window_given_fits(inspect, tmp_path, shuffle):
    texts = [letter * 4000 for letter in "ab"] * 5000
    path = write(tmp_path / "data" / "a.parquet", {"text": texts})
    report = inspect(path, "--json")
    assert report["decoded_bytes"] == pytest.approx(40e6, rel=0.01)
    assert 40e6 < report["memory"]["needed_bytes"] < 45e6
    (problem,) = report["problems"]
    assert problem["kind"] == "estimate"

    def rows(**fields):
        spec = Spec(path, 64, shuffle=shuffle, **fields)
        with Client(spec, output="numpy", memory="32MiB") as client:
            return sum(len(batch["text"]) for batch in client)

    if shuffle:
        assert rows() == len(texts)  # Through the store.
    else:
        with pytest.raises(MemoryBudgetError, match=r"a\.parquet, row group 0, which gave 38"):
            rows()
    small = spec_file(tmp_path, source=str(path), shuffle=shuffle, shuffle_window="8MiB")
    (problem,) = inspect(small, "--json", "--verify")["problems"]
    assert rows(**arguments(problem)) == len(texts)


def test_the_memory_needed_is_enough_and_not_far_too_much(inspect, tmp_path):
    write_shards(tmp_path, (200_000,), row_group_size=20_000)
    needed = inspect(tmp_path, "--json")["memory"]["needed_bytes"]
    spec = Spec(tmp_path, 256, shuffle=True)
    with Client(spec, output="numpy", memory=needed, workers=1) as client:
        assert sum(len(batch["id"]) for batch in client) == 200_000
        assert client.stats()["store"] is None
    with Client(spec, output="numpy", memory=needed // 2, workers=1) as client:
        assert client.stats()["store"] is not None


@pytest.mark.parametrize(
    ("last", "kind", "status"),
    [([1, None], "null", 1), ([None, None], "null", 1), ([1, 2**40], "narrowing", 0)],
)
def test_statistics_lead_to_a_bad_value_far_into_the_data(inspect, tmp_path, last, kind, status):
    write(tmp_path / "a.parquet", {"n": [*range(40), *last]}, row_group_size=2)
    (problem,) = inspect(tmp_path, "--json", status=status)["problems"]
    assert (problem["kind"], problem["column"]) == (kind, "n")
    assert "a.parquet, row group 20" in problem["message"]
    assert len(batches(tmp_path, **arguments(problem))[0]["n"]) == 42
    assert f"fix: {problem['fix']}" in inspect(tmp_path, status=status)


def test_statistics_that_abort_pyarrow_are_reported_as_a_corrupt_file(inspect, tmp_path):
    write_with_bad_statistics(tmp_path / "a.parquet", 10)
    error, *warnings = inspect(tmp_path, "--json", status=1)["problems"]
    assert error["kind"] == "corrupt" and "a.parquet" in error["message"]
    assert all("A worker died" in warning["message"] for warning in warnings)


def test_every_column_at_fault_is_reported(inspect, tmp_path):
    write_ipc(tmp_path / "a", pa.table({"a": [2**40, None], "b": [True, None], "c": [1.5, None]}))
    problems = inspect(tmp_path, "--json", status=1)["problems"]
    found = {(problem["column"], problem["kind"]) for problem in problems}
    assert found == {("a", "null"), ("a", "narrowing"), ("b", "null")}
    assert (
        inspect(spec_file(tmp_path, source="a", columns=["b"], fill=0), "--json")["problems"] == []
    )


def test_a_column_that_one_file_lacks_is_found(inspect, tmp_path):
    write(tmp_path / "a", {"a": [1], "b": [1]})
    write(tmp_path / "b", {"a": [1]})
    assert [p["column"] for p in inspect(tmp_path, "--json", status=1)["problems"]] == ["b"]


def test_a_ragged_list_gets_the_length_that_makes_it_dense(inspect, tmp_path):
    write(tmp_path / "a", {"t": [[1], [1, 2, 3]], "words": [["a"], []]})
    (problem,) = inspect(tmp_path, "--json")["problems"]
    assert batches(tmp_path, **arguments(problem))[0]["t"].tolist() == [[1, 0, 0], [1, 2, 3]]


def test_a_small_window_keeps_its_places(inspect, tmp_path):
    write_shards(tmp_path / "data", (4000,), row_group_size=100)
    report = inspect(
        spec_file(tmp_path, source="data", shuffle=True, shuffle_window=9600), "--json"
    )
    assert report["sources"][0]["ranges_per_window"] >= 128 and not report["problems"]


def test_verify_finds_every_corrupt_row_group_and_file(inspect, tmp_path):
    write_shards(tmp_path, (30, 30, 30), row_group_size=10)
    spoil(tmp_path / "part-0.parquet", 2)
    spoil(tmp_path / "part-2.parquet", 1, column=1)
    assert "No problem" in inspect(tmp_path)
    (tmp_path / "part-1.parquet").write_bytes(b"PAR1")
    problems = inspect(tmp_path, "--verify", "--json", status=1)["problems"]
    places = ("part-1.parquet", "part-0.parquet, row group 2", 'row group 1, column "x"')
    assert all(place in p["message"] for place, p in zip(places, problems, strict=True))
    assert len(batches(tmp_path, **arguments(problems[0]))[0]["id"]) == 60


def test_verify_finds_a_list_of_another_length(inspect, tmp_path):
    write(tmp_path / "a", {"v": [[1.0, 2], [3, 4], [5], [6, 7, 8]]}, row_group_size=2)
    (problem,) = inspect(tmp_path, "--verify", "--json", status=1)["problems"]
    assert batches(tmp_path, **arguments(problem))[0]["v_length"].tolist() == [2, 2, 1, 3]


def test_verify_runs_the_transform_on_every_batch(inspect, tmp_path, monkeypatch):
    write(tmp_path / "a.parquet", {"id": list(range(20))})
    (tmp_path / "inspected_steps.py").write_text(
        "def good(batch): return batch\n"
        "def bad(batch): return {'x': [1 // (19 - int(n)) for n in batch['id']]}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SHMLOADER_ADDRESS", str(tmp_path / "no daemon"))
    spec = spec_file(tmp_path, source="a.parquet", transform="inspected_steps:bad")
    assert inspect(spec).endswith("and runs the transform.\n")
    assert "error: The transform raised ZeroDivisionError" in inspect(spec, "--verify", status=1)
    spec = spec_file(
        tmp_path, source="a.parquet", transform="inspected_steps:good", remainder="pad"
    )
    assert inspect(spec, "--verify", "--json")["problems"] == []


def test_a_wrong_call_exits_with_2_and_bad_data_with_1(inspect, tmp_path):
    assert "does not exist" in inspect(tmp_path / "nothing", status=2)
    assert 'needs "source"' in inspect(spec_file(tmp_path), status=2)
    (tmp_path / "a.orc").write_bytes(b"ORC\n" + bytes(99))
    assert "ORC" in inspect(tmp_path / "a.orc", status=1)


def test_names_are_printed_as_text(inspect, tmp_path):
    write(tmp_path / "\x1b[1m=1/\x1b[2J", {"\x1b[31m": [[1], []], "[red]\n": [1, None]})
    text = inspect(tmp_path, status=1)
    assert "\x1b" not in text
    assert r"[red]\n" in text


def test_neither_jax_nor_torch_is_imported(tmp_path, shards):
    script = """
        import sys
        from shmloader.cli.main import main

        if __name__ == "__main__":
            assert main(["inspect", sys.argv[1]]) == 0
            print(sorted({"jax", "torch"} & set(sys.modules)))
    """
    result = run_script(tmp_path, script, shards)
    assert (result.stdout.splitlines()[-1], result.stderr) == ("[]", "")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"balance": {"column": "kind"}}, ["Shuffle: global", "'kind'): 3 values"]),
        ({"buckets": {"column": "id", "lengths": [9, 99]}}, ["buckets that have any: 10, 40"]),
        ({"subset": {"start": 0, "stop": 0.5}}, ["Part: Subset("]),
    ],
)
def test_the_order_the_part_and_a_sources_filter_are_explained(inspect, tmp_path, fields, said):
    write(tmp_path / "a.parquet", {"id": range(60), "kind": [0, 1, 2] * 20})
    source = {"path": "a.parquet", "filter": [["id", "<", 50]]}
    text = inspect(spec_file(tmp_path, source=source, shuffle="global", **fields))
    assert [
        part for part in (*said, "Source's own filter", "of 60 stored") if part not in text
    ] == []
