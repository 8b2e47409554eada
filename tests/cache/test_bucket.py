"""A store in object storage: hosts with their own disks share it, and no fault changes a batch."""

import itertools
import json
import os
import pickle
import shutil

import psutil
import pytest

from shmloader import Client, Pack, Prepare, Spec, SpecError, StoreError
from shmloader.cache.store import Store
from support import words
from support.buckets import Azurite, GcsEmulator, Rclone, running, stalling
from support.converting import lines
from support.daemon import command
from support.processes import run_python, write_script
from support.serving import KEY, SECRET
from support.stores import FILES, Corpus, digest, flip

_hosts = itertools.count()


@pytest.fixture
def s3(tmp_path):
    with running(Rclone, tmp_path / "server") as server:
        server.store = server.folder / "bucket" / "store"
        yield server


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Gives the options of a client on a new host, whose disk is empty."""

    def host(server, **more):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"disk {next(_hosts)}"))
        given = {"store": f"{server.url}/store", "storage_options": server.options}
        return {**given, "workers": 1, **more}

    return host


def use_on_commands(corpus, server, monkeypatch):
    corpus.store = f"{server.url}/store"
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)


def entries(store):
    """Of a bucket, or of a folder."""
    return sorted(path for path in store.rglob("?" * 32) if path.parent.name != "uses")


def large(store):
    return [path for path in entries(store) if path.stat().st_size > 50_000]


def test_a_second_host_prepares_nothing_and_keeps_only_the_rows_that_it_uses(s3, host, tmp_path):
    corpus = Corpus(tmp_path, batch_size=64, shuffle=False)
    expected = corpus.expected()
    assert (corpus.epoch(**host(s3)), corpus.calls()) == (expected, FILES)
    with corpus.client(**host(s3), prefetch=0, rank=0, world_size=1) as client:
        local = client.stats()["store"]
        assert local["url"] == "s3://bucket/store"
        assert len(large(tmp_path / local["path"])) < FILES == len(large(s3.store))
        assert (digest(client), corpus.calls()) == (expected, 0)
    # A local store that is smaller than the rows downloads them again.
    assert (corpus.epoch(**host(s3, store_size="300kB")), corpus.calls()) == (expected, 0)
    files = [path for top in ("server", "disk *") for path in tmp_path.glob(f"{top}/**/*")]
    kept = b"".join(path.read_bytes() for path in files if path.is_file())
    assert KEY.encode() not in kept and SECRET.encode() not in kept


@pytest.mark.parametrize("kind", [Rclone, GcsEmulator, Azurite])
def test_each_service_shares_converted_and_prepared_rows_and_is_listed_and_pruned(
    kind, host, tmp_path
):
    (data := tmp_path / "data").mkdir()
    for name in "ab":
        rows = ({"id": n, "text": f"{n} {ord(name)} 3 " * 9 + "4"} for n in range(900))
        (data / f"{name}.jsonl").write_bytes(lines(rows))
    prepare = Prepare(words.tokenise, columns=words.COLUMNS, key="words")
    specs = [
        Spec(data, 64, columns=["id"]),
        Spec(data, 8, prepare=prepare, pack=Pack("tokens", 64, eos=1)),
    ]
    program = """
        import pickle, sys
        from shmloader.cache.store import Store
        from shmloader.workers.storage.bucket import Bucket

        url, options = pickle.loads(bytes.fromhex(sys.argv[1]))
        (store := Store(url)).log_in(options, [])
        before = (bucket := Bucket(store.settings.bucket)).walk()
        bucket.prune(0)
        print(len(before.entries) > 4, [use.label for use in before.uses], bucket.walk())
    """
    with running(kind, tmp_path / "server") as server:
        for spec in specs:
            (tmp_path / "calls").write_text("")
            found = []
            for _ in range(2):
                with Client(spec, output="numpy", **host(server)) as client:
                    found.append(digest(client))
            assert found[0] == found[1]
            assert len((tmp_path / "calls").read_text().split()) == (2 if spec.prepare else 0)
        where = pickle.dumps((f"{server.url}/store", server.options)).hex()
        printed = run_python(write_script(tmp_path, program), where).stdout
    assert printed == f"True [{str(data)!r}] Contents(entries={{}}, uses=[])\n"


def test_rows_with_no_key_are_shared_until_a_file_that_they_read_changes(s3, host, tmp_path):
    corpus = Corpus(tmp_path, 2)
    (offset := tmp_path / "offset").write_text("10")

    def add(table):
        with open(offset) as file:
            return {"id": table["id"].to_numpy() + int(file.read())}

    def first_id():
        with Client(Spec(corpus.spec.source, 8, prepare=add), output="numpy", **host(s3)) as client:
            return next(iter(client))["id"][0], {p: p.stat().st_mtime_ns for p in entries(s3.store)}

    made = first_id()
    assert made[0] == 10 and first_id() == made
    offset.write_text("20")
    assert first_id()[0] == 20


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.unlink(),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: flip(path, 9),
    ],
    ids=["missing", "cut short", "flipped"],
)
def test_harm_to_every_object_before_or_during_a_run_changes_no_batch(s3, host, tmp_path, harm):
    corpus = Corpus(tmp_path, 3)
    expected = corpus.epoch(**host(s3))

    def harm_each(paths):
        s3.kill()
        list(map(harm, paths))
        s3.start()

    with corpus.client(**host(s3), prefetch=0) as client:
        corpus.calls()
        harm_each(entries(s3.store))
        assert (digest(client), corpus.calls() > 0) == (expected, True)
    harm_each(large(s3.store))
    assert corpus.epoch(**host(s3)) == expected
    corpus.calls()
    assert (corpus.epoch(**host(s3)), corpus.calls()) == (expected, 0)


def test_a_run_goes_on_through_an_outage_and_its_work_is_uploaded_by_the_next(
    s3, host, tmp_path, caplog
):
    corpus = Corpus(tmp_path, 3)
    expected = corpus.epoch(**host(s3))
    with corpus.client(**(options := host(s3, timeout=10))) as client:
        s3.kill()
        assert digest(client) == expected
    assert "s3://bucket/store does not respond" in caplog.text
    shutil.rmtree(s3.store)
    s3.start()
    corpus.calls()
    # Other settings give another pool, which knows nothing of the outage.
    assert corpus.epoch(**options, worker_memory="1001MiB") == expected
    assert (corpus.epoch(**host(s3, worker_memory="1001MiB")), corpus.calls()) == (expected, 0)


def test_hosts_that_race_or_are_killed_in_an_upload_fill_the_store_which_is_listed_and_pruned(
    s3, host, tmp_path, monkeypatch
):
    corpus = Corpus(tmp_path)
    expected = corpus.expected()
    use_on_commands(corpus, s3, monkeypatch)
    host(s3)
    with stalling(s3, 50_000) as (url, stalled), monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        with corpus.preparing() as killed:
            assert stalled.wait(120)
            processes = [top := psutil.Process(killed.pid), *top.children(recursive=True)]
            for process in processes:
                process.kill()
    assert corpus.calls() == 1
    host(s3)
    with corpus.preparing() as first:
        host(s3)
        assert (corpus.prepare().returncode, first.wait(120)) == (0, 0)
    assert FILES <= corpus.calls() <= 2 * FILES
    assert (corpus.epoch(**host(s3)), corpus.calls()) == (expected, 0)

    def listed(*more):
        return json.loads(command("store", "--store", corpus.store, "--json", *more).stdout)

    (foreign := s3.store / "_shmloader-1" / "notes").write_text("mine")
    s3.kill()
    s3.start()
    (dataset,) = listed()["datasets"]
    assert (dataset["source"], dataset["entries"]) == (
        str(tmp_path / "data"),
        len(entries(s3.store)),
    )
    assert 0 < listed("--prune", "300kB")["bytes"] <= 300_000
    assert listed("--prune", "0")["datasets"] == []
    assert {path.name for path in s3.store.rglob("*") if path.is_file()} == {foreign.name, "keep"}


def test_a_store_for_reading_serves_if_it_has_all_and_other_refusals_are_errors(s3, host, tmp_path):
    corpus = Corpus(tmp_path, 2)
    expected = corpus.epoch(**host(s3))
    with pytest.raises(StoreError, match="cannot be read") as caught:
        corpus.client(**host(s3, storage_options={**s3.options, "secret": "another-secret"}))
    assert "another-secret" not in str(caught.value)
    with pytest.raises(StoreError, match="s3://other/store"):
        corpus.client(**host(s3, store="s3://other/store"))
    s3.kill()
    s3.flags = ["--read-only"]
    s3.start()
    assert corpus.epoch(**host(s3, timeout=10)) == expected


def test_the_prepare_command_fails_if_it_cannot_fill_the_bucket(s3, host, tmp_path, monkeypatch):
    corpus = Corpus(tmp_path, 1)
    use_on_commands(corpus, s3, monkeypatch)
    host(s3)
    s3.kill()
    result = corpus.prepare("--timeout", 8)
    assert result.returncode == 1 and "The store cannot be used" in result.stderr


@pytest.mark.parametrize(
    "url", ["https://host/a", "s3://", "s3://b/a?x=1", "gs://b/../a", "s3://b//a"]
)
def test_a_url_that_is_no_folder_in_a_bucket_is_refused(url):
    with pytest.raises(SpecError, match="store must be"):
        Store(url)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("/data", {"anon", "region"}),
        ("s3://own/data", {"anon", "region"}),
        ("s3a://public/data", {"region"}),
        ("https://host/data", set()),
    ],
)
def test_the_store_gets_only_the_storage_options_that_are_meant_for_it(source, names):
    (store := Store("s3://own/store")).log_in({"anon": True, "region": "x"}, [source])
    assert pickle.loads(store.settings.bucket.storage)[0].keys() == names
