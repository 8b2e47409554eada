"""A store's size, its disk and its privacy."""

import fcntl
import os
import re
import shlex
import stat
import subprocess
import sys

import numpy as np
import pyarrow.compute as pc
import pytest

from shmloader import Client, Spec, SpecError, StoreError
from shmloader.cache import folder as space
from shmloader.cache.folder import on_disk
from shmloader.cache.keys import key_of
from shmloader.cache.store import Store
from shmloader.workers.storage.cache import Cache, Made
from support.daemon import Daemon, command
from support.processes import run_python, write_script
from support.reading import write
from support.serving import parquet, serving_files
from support.stores import Corpus, digest, entries, environment, flip, in_namespaces, listing

EPOCH = """
    import os, shutil, sys, shmloader
    from support.stores import digest

    def epoch(store):
        try:
            with shmloader.Client("spec.json", output="numpy", store=store, cache="disk") as client:
                print(digest(client))
        except shmloader.StoreError as error:
            print(error)
"""


def dataset(home, name, store, **options):
    """A client, after an epoch, of 400 kB of numbers."""
    if not (path := home / f"{name}.parquet").exists():
        write(path, {"id": np.arange(50_000)})
    client = Client(Spec(path, 5000), output="numpy", store=store, cache="disk", **options)
    assert sum(len(batch["id"]) for batch in client) == 50_000
    return client


def with_blocks(store):
    """The names of the datasets that have more than an index, the last used first."""
    found = listing(store)["datasets"]
    return [os.path.basename(each["source"])[0] for each in found if each["bytes"] > 400_000]


def run_mounted(corpus, mount, script):
    prefix = in_namespaces(["--mount"], mount)
    command = [*prefix, sys.executable, write_script(corpus.home, EPOCH + script)]
    result = subprocess.run(
        command, cwd=corpus.home, env=environment(), capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_the_dataset_that_was_used_longest_ago_is_evicted_first(tmp_path):
    store = tmp_path / "store"
    for name in "abac":
        dataset(tmp_path, name, store, store_size="1MiB").close()
    assert with_blocks(store) == ["c", "a"]
    assert sum(path.stat().st_size for path in store.rglob("*") if path.is_file()) <= 1 << 20


def test_a_living_clients_entries_stay_and_a_store_too_small_for_all_says_so(tmp_path):
    store = tmp_path / "store"
    with dataset(tmp_path, "a", store):
        dataset(tmp_path, "b", store).close()
        with dataset(tmp_path, "c", store, store_size="1MiB"):
            with pytest.raises(StoreError, match=r"needs at least \d{7} bytes.*raise store_size"):
                dataset(tmp_path, "d", store, store_size="1MiB")
            assert sorted(with_blocks(store)) == ["a", "c"]
        result = command("store", "--store", store, "--prune", 0)
        assert "living clients" in result.stderr
        assert re.search(r"KiB +\d+ +in use +\S+a\.parquet\n$", result.stdout)
    assert listing(store, "--prune", "0")["bytes"] == 0


def test_a_killed_clients_entries_can_be_evicted(tmp_path):
    store = tmp_path / "store"
    with Daemon(tmp_path) as daemon:
        trainer = daemon.trainer()
        path = write(tmp_path / "a.parquet", {"id": np.arange(100)})
        assert trainer.connect(path, options={"store": str(store), "cache": "disk"}) is None
        assert trainer("take()") == list(range(100))
        assert listing(store, "--prune", "1")["datasets"][0]["in_use"]
        daemon.dismiss()
        assert listing(store, "--prune", "1")["datasets"] == []


def test_the_size_that_an_error_names_is_enough(tmp_path):
    corpus = Corpus(tmp_path)
    with pytest.raises(StoreError, match="once it is prepared") as caught:
        corpus.client(store_size="500kB")
    need = int(re.search(r"needs about (\d+) bytes", str(caught.value))[1])
    with pytest.raises(StoreError, match="raise store_size") as caught:
        corpus.client(store_size=need, cache="disk")
    assert need < 1.5 * listing(corpus.store)["bytes"]
    need = int(re.search(r"needs at least (\d+) bytes", str(caught.value))[1])
    assert corpus.epoch(store_size=need, cache="disk") == corpus.expected()


def test_windows_pass_through_a_store_that_is_smaller_than_the_data(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": np.arange(2_500_000)}, row_group_size=50_000)
    spec, store = Spec(path, 5000, shuffle=True, shuffle_window="2MB"), tmp_path / "store"
    with Client(spec, output="numpy") as client:
        expected = digest(client)
    with Client(spec, output="numpy", memory="1MiB", store=store, store_size="10MB") as client:
        assert digest(client) == expected
        assert client.stats()["store"]["written_bytes"] >= 20_000_000
    assert listing(store)["bytes"] <= 10_000_000


def test_eviction_leaves_files_that_are_not_the_stores_own(tmp_path):
    store = tmp_path / "store"
    dataset(tmp_path, "a", store).close()
    folder, root = entries(store)[0].parent, store / "_shmloader-1"
    outside = tmp_path / "outside"
    foreign = [store / "notes", root / "uses" / "x", folder / "model.npz", outside / ("a" * 32)]
    outside.mkdir()
    for path in foreign:
        path.write_text("mine")
    (folder / ("b" * 32)).symlink_to(foreign[0])
    free = next(p for n in range(256) if not (p := root / "entries" / f"{n:02x}").exists())
    free.symlink_to(outside)
    report = listing(store, "--prune", "0")
    assert (report["bytes"], report["freed_bytes"] > 400_000) == (0, True)
    assert [path.read_text() for path in [*foreign, folder / ("b" * 32)]] == ["mine"] * 5


def test_a_damaged_total_or_use_and_a_stopped_holder_of_the_total_do_no_harm(tmp_path, monkeypatch):
    store = tmp_path / "store"
    dataset(tmp_path, "a", store).close()
    for path in (total := store / "_shmloader-1" / "size", *store.glob("*/uses/*")):
        flip(path, 12)
    with dataset(tmp_path, "a", store) as client:
        assert client.stats()["store"]["bytes"] == listing(store)["bytes"]
    monkeypatch.setattr(space, "_LOCK_SECONDS", 0.05)
    with open(total) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        Store(store).folder.prune(0)
    assert not entries(store)


def test_a_full_disk_is_an_error_with_the_bytes_unless_the_store_has_all(tmp_path):
    corpus = Corpus(tmp_path)
    (disk := tmp_path / "disk").mkdir()
    script = """
    def fill():
        status = os.statvfs("disk")
        with open("disk/other", "wb") as file:
            file.write(bytes(status.f_bavail * status.f_frsize))

    fill(), epoch("disk/store"), os.unlink("disk/other")
    epoch("disk/store"), fill(), epoch("disk/store")
    """
    mount = f"mount -t tmpfs -o size=4m tmpfs {shlex.quote(str(disk))}"
    error, *digests = run_mounted(corpus, mount, script)
    assert re.search(r"\d+ (more )?bytes .*free some space", error)
    assert digests == [corpus.expected()] * 2


def test_a_read_only_store_serves_if_it_is_filled_and_else_gives_the_bytes(tmp_path):
    corpus = Corpus(tmp_path)
    expected = corpus.epoch(cache="disk")
    (shown := tmp_path / "shown").mkdir()
    paths = shlex.quote(str(corpus.store)), shlex.quote(str(shown))
    mount = "mount --bind {0} {1} && mount -o remount,bind,ro {1}".format(*paths)
    script = """
    from pathlib import Path
    from support.stores import entries, flip

    epoch("shown"), epoch("shown/empty")
    for path in entries(Path("store")):
        flip(path, 3)
    epoch("shown")
    """
    corpus.calls()
    found, empty, damaged = run_mounted(corpus, mount, script)
    assert (found, corpus.calls()) == (expected, 0)
    assert re.search(r"cannot take \d+ more bytes.*Read-only.*make it writable", empty)
    assert re.search(r"is damaged, and its \d+ bytes cannot be made again", damaged)


def test_a_store_that_is_no_folder_is_refused(shards, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Not a directory"):
        Client(Spec(shards, 8), output="numpy", store=tmp_path / "file")
    for wrong in ({"store": "ftp://b/store"}, {"store": ""}, {"store": 3}, {"store_size": "big"}):
        with pytest.raises(SpecError, match="store"):
            Client(Spec(shards, 8), output="numpy", **wrong)


def test_a_store_is_private_under_any_umask_unless_its_root_is_shared(tmp_path):
    def modes(root):
        return {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))}

    corpus = Corpus(tmp_path, 1)
    arguments = ("-m", "shmloader", "prepare", corpus.spec_file, "--workers", 1)
    run_python(*arguments, umask=0, env=environment(XDG_CACHE_HOME=str(tmp_path)))
    assert modes(tmp_path / "shmloader") == {0o700, 0o600}
    (root := corpus.store / "_shmloader-1").mkdir(parents=True)
    root.chmod(0o770)
    corpus.epoch()
    assert modes(root) == {0o770, 0o660}


def test_remote_data_is_fetched_once_and_no_credential_or_pickle_is_kept(tmp_path):
    store, rows = tmp_path / "store", {"id": np.arange(50_000), "name": ["a"] * 50_000}
    with serving_files({"/a.parquet": parquet(rows, row_group_size=10_000)}) as server:
        spec = Spec(f"{server.url}/a.parquet?sig=secret-1", 500, filter=pc.field("id") > 3)

        def epoch(token):
            options = {"storage_options": {"headers": {"Authorization": token}}, "cache": "disk"}
            with Client(spec, output="numpy", store=store, **options) as client:
                return digest(client)

        first = epoch("secret-2")
        server.sent.clear()
        assert epoch("secret-3") == first
        assert sum(server.sent) < 16
        server.files["/a.parquet"] = parquet({**rows, "id": rows["id"] + 1}, row_group_size=10_000)
        assert epoch("secret-3") != first
    kept = b"".join(path.read_bytes() for path in store.rglob("*") if path.is_file())
    assert b"a.parquet" in kept
    assert not re.search(rb"secret-|pyarrow\._compute", kept)


def test_by_default_a_store_keeps_half_of_the_free_disk_and_living_clients_may_take_more(
    tmp_path, monkeypatch
):
    def disk(path):
        free = 250 - sum(on_disk(path.stat().st_size) for path in entries(tmp_path)) // 4096
        return os.statvfs_result((4096, 4096, 10**6, free, free, 0, 0, 0, 0, 255))

    monkeypatch.setattr(os, "statvfs", disk)
    store, keys = Store(tmp_path), [key_of(number) for number in range(30)]
    cache, made = Cache(store.settings), Made(bytes(38_000))  # Ten blocks of the disk.
    for key in keys:
        cache.put(key, made)
    assert len(entries(tmp_path)) == 12
    store.hold("all", keys)
    with pytest.raises(StoreError, match="its disk allows"):
        for key in keys:
            cache.put(key, made)
    assert len(entries(tmp_path)) == 23
    assert Store(tmp_path, "1GiB").room_bytes() >= 250 * 4096


def test_a_store_that_is_given_keeps_the_index_for_other_processes(tmp_path):
    with serving_files({"/a.parquet": parquet({"id": range(5000)}, row_group_size=999)}) as server:
        program = (
            f"from shmloader import *; spec = Spec('{server.url}/a.parquet', 1, "
            "subset=Subset(0, 0.5, by='id'))\n"
            "with Client(spec, output='numpy', store='store', workers=1) as c: print(len(c))"
        )
        first = run_python("-c", program, cwd=tmp_path).stdout
        assert 2000 < int(first) < 3000 and sum(server.sent) > 10_000
        server.sent.clear()
        assert run_python("-c", program, cwd=tmp_path).stdout == first
        assert sum(server.sent) < 16


@pytest.mark.parametrize(("name", "cache"), [("a.jsonl", False), ("a.parquet", "disk")])
def test_conversions_and_the_disk_cache_use_and_name_the_users_cache_folder(
    tmp_path, monkeypatch, caplog, name, cache
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / name).write_bytes(parquet({"id": [7]}) if cache else b'{"id": 7}\n')
    with Client(Spec(tmp_path / name, 1), output="numpy", cache=cache) as client:
        assert [batch["id"].tolist() for batch in client] == [[7]]
    assert entries(tmp_path / "shmloader") and f"in {tmp_path / 'shmloader'};" in caplog.text
