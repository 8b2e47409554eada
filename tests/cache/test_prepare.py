"""What `prepare` gets and may return, and when its result is used again."""

import dataclasses
import json
import re
import urllib.request

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from order.reference import read_ranks, take

from shmloader import Client, DataError, Mix, Pack, Prepare, Spec, SpecError, TransformError
from support.daemon import Daemon, command
from support.processes import run_python, wait_until, write_script
from support.reading import read, spoil, write
from support.serving import serving_files
from support.stores import FILES, Corpus, digest, entries


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two files of several portions each."""
    folder = tmp_path_factory.mktemp("data")
    for number in range(2):
        ids = np.arange(70_000) + 70_000 * number
        write(folder / f"day={number}" / "a.parquet", {"id": ids, "x": -ids}, row_group_size=9000)
    return folder


def rare(table):
    """Nothing of a file's first portion, and each thousandth row of the others twice."""
    ids = [n for n in table["id"].to_numpy() if n % 1000 == 0 and n % 70_000 >= 40_000]
    return {"id": np.repeat(ids, 2).tolist(), "tokens": [[n, n + 1] for n in np.repeat(ids, 2)]}


RARE = [n for n in range(0, 140_000, 1000) if n % 70_000 >= 40_000 for _ in range(2)]


def test_rows_may_be_dropped_and_added_and_are_numbered_within_their_file(data):
    found = read(data, 7, prepare=rare, columns=["id", "_file", "_row"])
    files = [str(data / f"day={number}" / "a.parquet") for number in range(2)]
    assert found == {"id": RARE, "_file": sorted(files * 60), "_row": [*range(60)] * 2}
    with Client(Spec(data, 7, prepare=rare), output="numpy") as client:
        assert client.files == [files]


def test_the_filter_and_packing_see_the_prepared_rows(data):
    fields = {"filter": [("id", ">=", 138_000)], "pack": Pack("tokens", 4)}
    tokens = read(data, 2, prepare=rare, **fields)["tokens"]
    assert tokens == [[138_000, 138_001] * 2, [139_000, 139_001] * 2]


def test_a_prepared_mix_resumes_exactly_on_other_ranks(data):
    mix = Mix([data / "day=0", data / "day=1"], [2, 1])
    spec = Spec(mix, 6, prepare=rare, shuffle=True, steps_per_epoch=50, lanes=3)
    whole, _ = read_ranks(spec, 1, 30)
    assert read_ranks(spec, 3, 20, read_ranks(spec, 2, 10)[1])[0] == whole[10:]


def test_it_gets_consecutive_rows_of_the_named_columns_cut_alike_for_any_pool(data, tmp_path):
    def summary(table):
        rows = table["_row"].to_numpy()
        assert table.column_names == ["_row", "day"] and (np.diff(rows) == 1).all()
        return {"first": rows[:1], "rows": [len(rows)], "day": table["day"][:1]}

    spec, found = Spec(data, 99, prepare=Prepare(summary, columns=["_row", "day"])), []
    for number, options in enumerate(({}, {"workers": 2, "memory": "1MiB"})):
        with Client(spec, output="numpy", store=tmp_path / str(number), **options) as client:
            found += take(client, 1)
    assert found[0] == found[1]
    assert len(found[0]["rows"]) > 2 and sum(found[0]["rows"]) == 140_000


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda t: {"v": np.ones((1, 2, 3), np.int8)}, [[[1] * 3] * 2]),
        (lambda t: t.to_batches()[0].slice(1).rename_columns(["v"]), [1, 2]),
        (lambda t: {"v": pa.array(["a", None, "a"]).dictionary_encode()}, ["a", None, "a"]),
        (lambda t: {"v": [{"a": [1], "b": None}]}, [{"a": [1], "b": None}]),
    ],
)
def test_tables_batches_arrays_and_lists_may_be_returned(tmp_path, function, expected):
    path = write(tmp_path / "a.parquet", {"id": [0, 1, 2]})
    found = read(path, prepare=function)
    assert found == {"v": expected} or found == {"v.a": [[1]], "v.b": [None]}


def test_a_prepare_that_keeps_no_row_gives_no_batch(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": [0, 1, 2]})
    assert read(path, prepare=lambda table: table[:0]) == {}


def test_an_empty_dict_stands_for_no_rows(data):
    def some(table):
        return table[:1] if table["id"][0].as_py() == 70_000 else {}

    assert read(data, prepare=some) == {"id": [70_000], "x": [-70_000], "day": [1]}


def test_random_draws_are_the_same_when_an_entry_is_made_again(data, tmp_path):
    spec = Spec(data, 99, prepare=lambda table: {"draw": np.random.random(1)})
    found = []
    for store in "ab":
        with Client(spec, output="numpy", store=tmp_path / store) as client:
            found.append(take(client, 1)[0]["draw"])
    assert found[0] == found[1] and len(set(found[0])) == len(found[0]) > 2


def test_an_entry_that_is_made_again_may_have_other_bytes_under_its_nulls(data, tmp_path):
    def halves(table):
        ids = table["id"].to_numpy()
        leftovers = np.random.default_rng().integers(1 << 60, size=len(ids))
        return {"half": pa.array(np.where(ids % 2, leftovers, ids // 2), mask=ids % 2 == 1)}

    spec = Spec(data, 140_000, prepare=halves, fill=-1)
    for _ in range(2):
        with Client(spec, output="numpy", store=tmp_path) as client:
            (batch,) = client
        assert batch["half"].tolist() == [n for half in range(70_000) for n in (half, -1)]
        max(entries(tmp_path), key=lambda path: path.stat().st_size).unlink()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda t: 1 / 0,
            r"(?s)raised ZeroDivisionError on rows 0 to \d+ of \S+a\.parquet.*lambda",
        ),
        (lambda t: None, r"for rows 0 to \d+ of \S+ is no table .*NoneType"),
        (lambda t: {"a": [1], "b": [1, 2]}, "columns of one length"),
        (lambda t: {"a": "text"}, '"a" is one str'),
        (lambda t: {"a": [1, "b"]}, "is no table"),
    ],
)
def test_a_failure_names_the_file_and_the_rows(data, function, message):
    with pytest.raises(TransformError, match=message):
        read(data, prepare=function)


def test_wrong_columns_and_a_function_that_cannot_be_keyed_are_refused(data):
    with pytest.raises(SpecError, match='did you mean "id"'):
        read(data, prepare=Prepare(rare, columns=["idd"]))
    with pytest.raises(SpecError, match='did you mean "tokens"'):
        read(data, prepare=rare, columns=["token"])

    def vague(table):
        return __import__("pyarrow").table({"id": [1]})

    with pytest.raises(SpecError, match=r"Prepare\(\.\.\., key="):
        read(data, prepare=vague)
    assert set(read(data, prepare=Prepare(vague, key="vague"))["id"]) == {1}


def test_a_fault_in_prepared_rows_names_them_and_no_row_group_of_the_original(data):
    with pytest.raises(DataError, match=r"a\.parquet, rows 0 to 1 of those made from it"):
        read(data, prepare=lambda table: {"v": [1, table["id"][0].as_py() or None]})


def test_a_corrupt_row_group_is_an_error_or_is_left_out_with_its_portion(tmp_path, caplog):
    corpus = Corpus(tmp_path, 2, batch_size=50, columns=["id"])
    spoil(tmp_path / "data" / "0.parquet", 1)
    with pytest.raises(DataError, match=r"0\.parquet, row group 1.*on_error"):
        corpus.client()
    with Client(dataclasses.replace(corpus.spec, on_error="mask"), output="numpy") as client:
        assert sorted(n for batch in client for n in batch["id"]) == [*range(600, 1200)]
    assert "Leaving out rows 0 to 599" in caplog.text


def test_no_portion_of_a_remote_row_group_is_stored_with_rows_that_a_lost_page_shifted(tmp_path):
    options = {"use_dictionary": False, "data_page_size": 1, "write_batch_size": 1000}
    rows = {"id": np.arange(600_000)}
    path = write(tmp_path / "a", rows, data_page_version="1.0", **options)
    sound = path.read_bytes()
    # The first page is of a kind that pyarrow does not know, and passes over.
    files = {"/a.parquet": sound.replace(b"PAR1\x15\x00", b"PAR1\x15\x08", 1), "/b.parquet": sound}
    with serving_files(files) as server:
        prepare = Prepare(lambda table: table[:1], columns=["id", "_row"])
        found = read([server.url + name for name in files], prepare=prepare, on_error="mask")
    assert found["id"] == found["_row"] and len(found["id"]) > 1


def test_other_processes_reuse_the_result_by_code_and_values_or_by_key(tmp_path):
    write(tmp_path / "a.parquet", {"id": [1]})
    script = """
        import sys, shmloader

        for step in sys.argv[1:]:
            offset, key = {"by": int(step[0])}, step[1:] or None

            def shift(table):
                print(offset["by"], file=open("calls", "a"), flush=True)
                return {"id": [table["id"][0].as_py() + offset["by"]]}

            spec = shmloader.Spec("a.parquet", 1, prepare=shmloader.Prepare(shift, key=key))
            with shmloader.Client(spec, output="numpy", store="store", workers=1) as client:
                print(next(iter(client))["id"][0])
    """
    path = write_script(tmp_path, script)
    assert run_python(path, "1", "2k", cwd=tmp_path).stdout.split() == ["2", "3"]
    assert run_python(path, "1", "3", "4k", cwd=tmp_path).stdout.split() == ["2", "4", "3"]
    assert (tmp_path / "calls").read_text().split() == ["1", "2", "3"]


def test_without_a_store_the_users_cache_folder_is_used_and_named(
    data, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    read(data, prepare=lambda table: table.filter(pc.field("id") < 3))
    assert f"Keeping prepared rows in {tmp_path / 'shmloader'}" in caplog.text
    read(data, prepare=lambda table: table.filter(pc.field("id") < 4))
    assert caplog.text.count("Keeping") == 1
    monkeypatch.setenv("SHMLOADER_STORE", str(tmp_path / "given"))
    with Client(Spec(data, 8), output="numpy") as client:
        assert client.stats()["store"]["path"] == str(tmp_path / "given")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["given", "shmloader"]


def test_inspect_describes_the_prepared_rows_and_counts_the_original_files(data, tmp_path):
    spec = tmp_path / "spec.json"
    spec.write_text(json.dumps({"source": str(data), "batch_size": 8, "prepare": "copy:copy"}))
    text = command("inspect", spec).stdout
    assert "2 files, " in text and "Prepared: " in text


def test_a_daemon_prepares_and_shows_the_stores_use(tmp_path):
    corpus = Corpus(tmp_path)
    expected = corpus.expected()
    with (
        Daemon(tmp_path, "--metrics", 0) as daemon,
        corpus.client(address=daemon.address, cache="disk") as client,
    ):
        assert (digest(client), corpus.calls()) == (expected, FILES)
        written = client.stats()["store"]["written_bytes"]
        assert 1_000_000 < written <= client.stats()["store"]["bytes"]
        status = command("status", "--address", daemon.address, "--json")
        assert json.loads(status.stdout)["clients"][0]["store_written_bytes"] == written
        assert re.search(r"WRITTEN.*\n.*MiB", command("status", "--address", daemon.address).stdout)
        url = wait_until(lambda: re.search(r"Metrics are at (\S+)\n", daemon.log))[1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            metric = re.search(r"store_written_bytes_total\{.*\} (\S+)", response.read().decode())
        assert float(metric[1]) == written
