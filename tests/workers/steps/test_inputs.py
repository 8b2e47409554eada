"""Prepared rows are made again when anything that the function read has changed, and only then."""

import json
import os
import re
import socket
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from shmloader import Client, Prepare, Spec, SpecError, StoreError, TransformError
from support.daemon import Daemon
from support.processes import run_python, run_script, write_script
from support.reading import write
from support.serving import serving_files
from support.stores import entries


class Runs:
    """Clients of one source and store, whose first worker logs each call of the function."""

    def __init__(self, home):
        self.home, self.source = home, write(home / "data" / "a.parquet", {"text": ["red rare"]})

    def client(self, function, **options):
        options = {"output": "numpy", "store": self.home / "store", **(options or {"workers": 1})}
        return Client(Spec(self.source, 100, prepare=function), **options)

    def __call__(self, function, **options):
        """The first row's value, and whether it was stored already."""
        with self.client(function, **options) as client:
            value = next(iter(client))["out"][0]
            was_stored = not client.stats()["stage_seconds"]["transform"]
        return value.as_py() if hasattr(value, "as_py") else value.tolist(), was_stored


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path)


def save_tokenizer(folder, rare):
    """Its files differ in one digit, and keep their size and time of modification."""
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {"?": 0, "red": 1, "rare": rare, "other": 5 - rare}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    os.utime(folder / "tokenizer.json", ns=(0, 0))


def test_a_file_that_native_code_opens_by_a_computed_path_counts(runs, tmp_path):
    def tokenise(table):
        import tokenizers

        path = f"{tmp_path}/{table['text'][0].as_py()[:3]}/tokenizer.json"
        with open(tmp_path / "log", "a") as log:
            print("called", file=log)
        ids = json.loads(tokenizers.Tokenizer.from_file(path).to_str())["model"]["vocab"]
        return {"out": [[ids["red"], ids["rare"]]]}

    found = []
    for rare in (2, 2, 3, 2):
        save_tokenizer(tmp_path / "red", rare)
        found.append(runs(tokenise))
    assert found == [([1, 2], False), ([1, 2], True), ([1, 3], False), ([1, 2], True)]


PRETRAINED = """
    import argparse, functools, sys, shmloader
    args = argparse.Namespace(folder="pretrained", lr=float(sys.argv[1]))

    @functools.cache
    def tokenizer():
        from transformers import AutoTokenizer
        return AutoTokenizer.from_pretrained(args.folder)

    def tokenise(table):
        return {"out": tokenizer()(table["text"].to_pylist())["input_ids"]}

    spec = shmloader.Spec("data", 1, prepare=tokenise)
    with shmloader.Client(spec, output="numpy", store="store", workers=1) as client:
        print(*next(iter(client))["out"][0], client.stats()["store"]["written_bytes"] == 0)
"""


def test_a_pretrained_folder_counts_and_another_process_reuses_its_rows(runs, tmp_path):
    pytest.importorskip("transformers")
    found = []
    for number, rare in enumerate((2, 2, 3)):
        save_tokenizer(tmp_path / "pretrained", rare)
        (tmp_path / f"checkpoint{number}").touch()
        unread = dict.fromkeys(("RANK", "PYTHONHASHSEED", "RUN_NAME", "HF_TOKEN"), str(number))
        found.append(run_script(tmp_path, PRETRAINED, number, env=os.environ | unread).stdout)
    assert found == ["1 2 False\n", "1 2 True\n", "1 3 False\n"]


def test_what_a_module_has_cached_in_a_worker_is_never_used_stale(runs, tmp_path, monkeypatch):
    module = """
        import functools, pathlib
        FILE, KEPT = pathlib.Path(__file__).with_name("amount"), None

        @functools.cache
        def cached(): return int(FILE.read_text())

        def first(table):
            global KEPT
            KEPT = KEPT or int(FILE.read_text())
            return {"out": [[cached(), KEPT]]}

        def second(table): return {"out": [-cached()]}
    """
    write_script(tmp_path, module, "cached_steps.py")
    monkeypatch.syspath_prepend(tmp_path)
    for amount in (1, 2):
        (tmp_path / "amount").write_text(str(amount))
        assert runs("cached_steps:first") == ([amount, amount], False)
        assert runs("cached_steps:second") == (-amount, False)


def test_listings_links_absent_files_and_arrows_own_threads_count(runs, tmp_path):
    folder, link = tmp_path / "lists", tmp_path / "current"
    folder.mkdir()
    for number in (1, 2):
        write(tmp_path / f"table{number}.parquet", {"n": [number]})
    link.symlink_to("table1.parquet")
    database = sqlite3.connect(tmp_path / "db", isolation_level=None)

    def look(table):
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "note").write_text(scratch)
            Path(scratch, "note").read_text()
        listed, exists = len(list(folder.glob("*.txt"))), (tmp_path / "extra").exists()
        (version,) = sqlite3.connect(tmp_path / "db").execute("PRAGMA user_version").fetchone()
        return {
            "out": [[listed, int(exists), pq.read_table(link.resolve())["n"][0].as_py(), version]]
        }

    assert runs(look) == ([0, 0, 1, 0], False)
    assert runs(look) == ([0, 0, 1, 0], True)
    (folder / "a.txt").touch()
    assert runs(look) == ([1, 0, 1, 0], False)
    (tmp_path / "extra").touch()
    assert runs(look) == ([1, 1, 1, 0], False)
    link.unlink()
    link.symlink_to("table2.parquet")
    assert runs(look) == ([1, 1, 2, 0], False)
    write(tmp_path / "table2.parquet", {"n": [3]})
    assert runs(look) == ([1, 1, 3, 0], False)
    database.execute("PRAGMA user_version = 4")
    database.close()
    assert runs(look) == ([1, 1, 3, 4], False)


def test_native_codes_listing_of_the_scripts_folder_and_its_variable_for_a_path_count(
    runs, tmp_path, monkeypatch
):
    def look(table):
        import ctypes

        from pyarrow import fs

        getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
        amount = Path(getenv(b"model_folder".upper()).decode(), "amount").read_text()
        listed = fs.LocalFileSystem().get_file_info(fs.FileSelector(str(tmp_path / "scripts")))
        return {"out": [[int(amount), len(listed)]]}

    for folder in ("1", "2", "scripts"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "amount").write_text(folder)
    monkeypatch.syspath_prepend(tmp_path / "scripts")
    for number in (1, 2):
        monkeypatch.setenv("MODEL_FOLDER", str(tmp_path / str(number)))
        assert runs(look) == ([number, 1], False)
    (tmp_path / "scripts" / "more").touch()
    assert runs(look) == ([2, 2], False)


def test_a_relative_path_follows_the_working_folder(runs, tmp_path, monkeypatch):
    found = []
    for folder, text in (("a", "1"), ("b", "1"), ("c", "2")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "amount").write_text(text)
        monkeypatch.chdir(tmp_path / folder)
        found.append(runs(lambda table: {"out": [Path("amount").read_text()]}))
    assert found == [("1", False), ("1", True), ("2", False)]


def test_variables_are_the_trainers_under_a_daemon_and_count_but_are_not_stored(
    runs, tmp_path, monkeypatch
):
    def look(table):
        name = table["text"][0].as_py()[:3].upper() + "_PASSWORD"
        return {"out": [[len(os.path.expandvars(f"${name}")), int("ONLY_DAEMON" in os.environ)]]}

    with Daemon(
        tmp_path, "--address", tmp_path / "run" / "socket", env=os.environ | {"ONLY_DAEMON": "1"}
    ) as daemon:
        found = []
        for password, unread in (("swordfish", "1"), ("swordfish", "2"), ("swordfish2", "2")):
            monkeypatch.setenv("RED_PASSWORD", password)
            monkeypatch.setenv("UNREAD", unread)
            found.append(runs(look, address=daemon.address))
    assert found == [([9, 0], False), ([9, 0], True), ([10, 0], False)]
    stored = b"".join(path.read_bytes() for path in runs.home.glob("store/**/*") if path.is_file())
    assert b"RED_PASSWORD" in stored and b"swordfish" not in stored


def test_only_the_portions_that_read_a_changed_file_are_made_again(runs, tmp_path):
    runs.source = runs.source.parent
    write(runs.source / "b.parquet", {"text": ["blue"]})
    for name in ("red rare", "blue"):
        (tmp_path / name).write_text("1")

    def look(table):
        name = table["text"][0].as_py()
        with open(tmp_path / "calls", "a") as calls:
            print(name, file=calls)
        return {"out": [int((tmp_path / name).read_text())]}

    for amount in (1, 2):
        (tmp_path / "blue").write_text(str(amount))
        with runs.client(look) as client:
            assert next(iter(client))["out"].tolist() == [1, amount]
    assert (tmp_path / "calls").read_text().splitlines() == ["red rare", "blue", "blue"]


def test_a_running_client_keeps_its_rows_or_fails_and_never_spoils_the_store(runs, tmp_path):
    def look(table):
        return {"out": [int((tmp_path / "amount").read_text())]}

    (tmp_path / "amount").write_text("1")
    with (
        runs.client(look, workers=1, prefetch=0) as first,
        runs.client(look, workers=1, prefetch=0) as second,
    ):
        (tmp_path / "amount").write_text("2")
        assert runs(look) == (2, False)
        assert next(iter(first))["out"].tolist() == [1]
        first.close()
        for path in entries(tmp_path / "store"):
            path.unlink()
        try:
            assert next(iter(second))["out"].tolist() == [1]
        except TransformError as error:
            assert "other rows" in str(error)
    assert runs(look) == (2, False)
    (tmp_path / "amount").write_text("1")
    assert runs(look) == (1, False)


def test_a_store_that_is_too_small_says_so_and_the_size_that_it_names_is_enough(runs, tmp_path):
    runs.source = runs.source.parent
    for number in range(7):
        write(runs.source / f"{number}.parquet", {"text": [str(number)]})

    def grow(table):
        return {"out": np.zeros((1, 100_000), np.uint8)}

    with pytest.raises(StoreError, match="needs about") as caught:
        runs(grow, workers=1, store_size=500_000)
    size = int(re.search(r"needs about (\d+)", str(caught.value))[1])
    with runs.client(grow, workers=1, store_size=size) as client:
        assert next(iter(client))["out"].shape == (8, 100_000)


def test_what_cannot_be_known_is_refused_until_it_has_a_key(runs, tmp_path):
    def connect_locally():
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(tmp_path / "socket"))

    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_server(str(tmp_path / "socket"), family=socket.AF_UNIX),
    ):
        address = server.getsockname()
        doubtful = {
            "asks a server on this host": connect_locally,
            "uses the network": lambda: socket.create_connection(address).close(),
            "runs another program": lambda: subprocess.run(["true"]),
            "reads over 10,000 files": lambda: [os.path.exists(f"/{n}") for n in range(10_001)],
        }
        for reason, action in doubtful.items():

            def function(table, action=action):
                action()
                return {"out": [1]}

            with pytest.raises(SpecError, match=rf"{reason}.*key="):
                runs(function)
        assert runs(Prepare(function, key="v1")) == (1, False)


def test_a_remote_source_is_no_use_of_the_network_but_a_remote_vocabulary_is(runs):
    fsspec = pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    with serving_files({"/a.parquet": runs.source.read_bytes(), "/words": b"red"}) as server:
        runs.source, url = f"{server.url}/a.parquet", f"{server.url}/words"
        assert runs(lambda table: {"out": table["text"]}) == ("red rare", False)
        with pytest.raises(SpecError, match="uses the network"):
            runs(lambda table: {"out": [fsspec.filesystem("http").cat(url)]})


def test_a_module_may_download_as_it_is_imported_but_a_call_may_not_use_its_connection(
    runs, tmp_path, monkeypatch
):
    module = """
        import os, socket, subprocess
        AMOUNT = int(subprocess.check_output(["echo", "7"]))
        socket.create_connection({address}).close()
        with socket.create_connection({address}) as kept_alive:
            kept_alive.send(b"hello")
            os.dup2(kept_alive.fileno(), 700)

        def plain(table): return {{"out": [AMOUNT]}}
        def asking(table): return {{"out": [os.write(700, b"more")]}}
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        write_script(tmp_path, module.format(address=server.getsockname()), "downloading.py")
        monkeypatch.syspath_prepend(tmp_path)
        try:
            assert [runs("downloading:plain") for _ in range(2)] == [(7, False), (7, True)]
            with pytest.raises(SpecError, match="uses the network"):
                runs("downloading:asking")
        finally:
            os.close(700)


@pytest.mark.parametrize("name", ["vocabulary", "cache/vocabulary"])
def test_a_file_that_it_makes_if_missing_counts_but_logs_and_scratch_do_not(runs, tmp_path, name):
    runs.source = runs.source.parent
    write(runs.source / "b.parquet", {"text": ["blue"]})
    file, log, scratch = tmp_path / name, tmp_path / "log", tmp_path / "scratch"

    def look(table):
        if not (tmp_path / name.partition("/")[0]).exists():
            file.parent.mkdir(exist_ok=True)
            file.write_text("1")
        is_new = not log.exists()
        with open(log, "a") as lines:
            print("header\n" * is_new, table["text"], file=lines)
        if scratch.exists():
            scratch.unlink()
        scratch.write_text(str(table["text"]))
        return {"out": [int(file.read_text())]}

    assert runs(look) == (1, False)
    log.unlink()
    scratch.unlink()
    assert runs(look) == (1, True)
    file.write_text("2")
    assert runs(look) == (2, False)


def test_a_function_that_keeps_changing_what_it_reads_is_refused(runs, tmp_path):
    runs.source = runs.source.parent
    write(runs.source / "b.parquet", {"text": ["blue"]})
    (counter := tmp_path / "counter").write_text("0")

    def count(table):
        counter.write_text(str(number := int(counter.read_text()) + 1))
        return {"out": [number]}

    with pytest.raises(SpecError, match=r"keep changing.*key="):
        runs(count)


WITHOUT_TRACING = """
    import pyarrow as pa, shmloader
    from shmloader.system.tracing import Tracer

    def plain(table):
        import colorsys
        return {"out": [colorsys.ONE_THIRD]}

    def native(table):
        return {"out": [pa.OSFile("script.py").read(5)]}

    def threaded(table):
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as threads:
            return threads.submit(native, table).result()

    taken = Tracer()  # As a container's runtime may. A process and its children can have only one.
    for function in (plain, native, threaded):
        spec = shmloader.Spec("data", 1, prepare=function)
        try:
            with shmloader.Client(spec, output="numpy", store="store", workers=1) as client:
                print(len(client))
        except shmloader.SpecError as error:
            print("key=" in str(error))
"""


def test_where_the_kernel_cannot_trace_only_a_function_that_reads_files_needs_a_key(runs):
    assert run_script(runs.home, WITHOUT_TRACING).stdout == "1\nTrue\nTrue\n"


def test_hosts_with_equal_files_in_other_places_agree_on_the_state(runs, tmp_path):
    script = """
        import json, pathlib, shmloader
        FILE = pathlib.Path(__file__).with_name("amount")
        spec = shmloader.Spec("../data", 1, prepare=lambda table: {"out": [FILE.read_text()]})
        with shmloader.Client(spec, output="numpy", store="store", workers=1) as client:
            print(json.dumps(client.state_dict()))
    """
    states = []
    for host in (tmp_path / "one", tmp_path / "two"):
        host.mkdir()
        (host / "amount").write_text("1")
        states.append(json.loads(run_python(write_script(host, script), cwd=host).stdout))
    assert states[0] == states[1]
