"""Whatever happens to entries or to their makers costs time, and never gives another batch."""

import contextlib
import itertools
import os
import shutil
import signal

import numpy as np
import pytest

from shmloader import Client, DataError, Spec, StateError, StoreError, TransformError
from shmloader.cache.store import with_repair
from shmloader.errors import LostEntryError
from support.processes import is_alive, wait_until
from support.reading import write
from support.stores import FILES, PACKED, Corpus, digest, entries, flip, snapshot

HARMS = {
    "deleted": lambda path, size: path.unlink(),
    "emptied": lambda path, size: os.truncate(path, 0),
    "halved": lambda path, size: os.truncate(path, size // 2),
    "flipped at its start": lambda path, size: flip(path, 9),
    "flipped inside": lambda path, size: flip(path, size // 3),
    "flipped near its checksums' end": lambda path, size: flip(path, size - 61 - 4),
    "flipped in its trailer": lambda path, size: flip(path, size - 25),
}
#: Blocks are copied from the store into the arena, or do not fit there and are mapped.
WAYS = {"copied": {"cache": "disk"}, "mapped": {"memory": "256KiB"}}


def harm_all(store, harm):
    for path in entries(store):
        with contextlib.suppress(FileNotFoundError):  # A worker may have found it damaged.
            HARMS[harm](path, path.stat().st_size)


@pytest.mark.parametrize(
    ("fields", "way", "is_native"),
    [
        (PACKED, "copied", True),
        (PACKED, "mapped", True),
        ({"batch_size": 64}, "mapped", True),
        ({"batch_size": 64}, "mapped", False),
    ],
)
def test_harm_to_every_entry_before_or_during_a_run_changes_no_batch(
    tmp_path, monkeypatch, fields, way, is_native
):
    corpus = Corpus(tmp_path, 3, **fields)
    expected = corpus.expected()
    # A pool has the environment that it was started in, so each kind needs settings of its own.
    options = {**WAYS[way], "workers": 1, "worker_memory": (1 << 30) + is_native, "prefetch": 0}
    monkeypatch.setenv("SHMLOADER_NO_NATIVE", "" if is_native else "1")
    for harm in HARMS:
        assert corpus.epoch(**options) == expected
        harm_all(corpus.store, harm)
        with corpus.client(**options) as client:
            batches = iter(client)
            first = list(itertools.islice(batches, 3))
            harm_all(corpus.store, harm)
            assert digest([*first, *batches]) == expected, harm
            assert (client.stats()["decoded_bytes"] == 0) == (way == "mapped")
        shutil.rmtree(corpus.store, ignore_errors=True)


def test_an_entry_under_anothers_name_is_made_again(tmp_path):
    corpus = Corpus(tmp_path)
    expected = corpus.epoch(cache="disk")
    paths = entries(corpus.store)
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, [*contents[1:], contents[0]], strict=True):
        path.write_bytes(content)
    assert corpus.epoch(cache="disk") == expected


def test_more_damaged_entries_than_one_may_be_lost_are_all_made_again(tmp_path):
    corpus = Corpus(tmp_path, 16)
    with corpus.client(workers=1) as client:
        expected = client.state_dict()
    harm_all(corpus.store, "flipped inside")
    with corpus.client(workers=1) as client:
        assert client.state_dict() == expected
    assert corpus.calls() == 32


def test_one_entry_that_is_lost_again_and_again_ends_in_an_error():
    def action():
        raise LostEntryError("gone")

    with pytest.raises(StoreError, match="gone"):
        with_repair(action, action)


def test_a_damaged_permutation_of_a_large_window_is_made_again(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": np.arange(150_000, dtype=np.int32)})
    spec, store = Spec(path, 1000, shuffle=True), tmp_path / "store"
    with Client(spec, output="numpy") as client:
        expected = digest(itertools.islice(client, 4))
    for _ in range(2):
        with Client(spec, output="numpy", memory="256KiB", store=store, cache="disk") as client:
            assert digest(itertools.islice(client, 4)) == expected
        largest = max(entries(store), key=lambda path: path.stat().st_size)
        assert largest.stat().st_size > 8 * 150_000
        flip(largest, 8000)


@pytest.mark.parametrize("writes", [0, 2, 9, 11, 83])
def test_a_command_that_is_killed_between_any_two_writes_is_taken_up_again(tmp_path, writes):
    corpus = Corpus(tmp_path)
    expected = corpus.expected()
    corpus.stop_after(writes)
    with corpus.preparing() as process:
        pids = corpus.stopped()
        process.kill()
    os.kill(pids[0], signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)))
    assert corpus.epoch(timeout=1000) == expected
    assert FILES <= corpus.calls() <= FILES + 1


def test_a_worker_that_is_killed_with_half_an_entry_written_is_replaced(tmp_path):
    corpus = Corpus(tmp_path)
    expected = corpus.expected()
    corpus.stop_after(11)
    with corpus.preparing() as process:
        os.kill(corpus.stopped()[0], signal.SIGKILL)
        assert process.wait(90) == 0
    before = snapshot(corpus.store)
    assert corpus.epoch() == expected
    assert snapshot(corpus.store) == before


def test_two_makers_share_the_work_and_wait_for_each_others_part(tmp_path):
    corpus = Corpus(tmp_path)
    expected = corpus.expected()
    corpus.stop_after(0)
    with corpus.preparing() as first:
        worker, _ = corpus.stopped()
        with corpus.preparing() as second:
            wait_until(lambda: len((tmp_path / "calls").read_text().split()) == FILES, 90)
            assert second.poll() is None
            os.kill(worker, signal.SIGCONT)
            assert (first.wait(90), second.wait(90)) == (0, 0)
    assert corpus.epoch() == expected
    assert corpus.calls() == FILES


def test_a_maker_that_is_stopped_is_not_waited_for_for_ever(tmp_path):
    corpus = Corpus(tmp_path)
    expected = corpus.expected()
    corpus.stop_after(0)
    with corpus.preparing() as process:
        worker, _ = corpus.stopped()
        with corpus.client(timeout=6) as client:
            os.kill(worker, signal.SIGCONT)
            assert process.wait(90) == 0
            assert digest(client) == expected
    assert corpus.calls() == FILES + 1


def test_a_changed_file_is_prepared_again_even_with_its_size_and_time_kept(tmp_path):
    corpus = Corpus(tmp_path)
    earlier, before = corpus.epoch(cache="disk"), (tmp_path / "data" / "2.parquet").stat()
    path = corpus.write(2, word=8)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    corpus.calls()
    later = corpus.epoch(cache="disk")
    assert corpus.calls() == 1
    assert earlier != later == corpus.expected()


def test_a_lost_entry_is_not_made_again_from_a_changed_file(tmp_path):
    corpus = Corpus(tmp_path)
    with corpus.client() as client:
        shutil.rmtree(corpus.store)
        corpus.write(2, word=8)
        with pytest.raises(DataError, match=r"2\.parquet was changed"):
            digest(client)


def test_a_prepare_that_gives_other_rows_the_second_time_is_an_error(tmp_path):
    corpus = Corpus(tmp_path, batch_size=64)
    with corpus.client() as client:
        state = client.state_dict()
    (tmp_path / "drift").touch()
    max(entries(corpus.store), key=lambda path: path.stat().st_size).unlink()
    with pytest.raises(TransformError, match=r"other rows for rows 0 to 599 of .*\.parquet"):
        corpus.client()
    shutil.rmtree(corpus.store)
    with corpus.client() as client:
        with pytest.raises(StateError, match="data differs"):
            client.load_state_dict(state)
        (tmp_path / "drift").unlink()
        shutil.rmtree(corpus.store)
        for _ in range(2):
            with pytest.raises(TransformError, match="other rows"):
                digest(client)
