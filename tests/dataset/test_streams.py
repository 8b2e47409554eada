"""Endless shuffled streams whose steps run just ahead of the trainer.

The limits are lowered, so that a few hundred rows have several sections and segments.
"""

import gzip
import json
import os
import threading
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from order.reference import take

from shmloader import (
    Client,
    DataError,
    Mix,
    Pack,
    Prepare,
    Source,
    Spec,
    SpecError,
    StateError,
    TransformError,
)
from shmloader.dataset import streamed
from shmloader.order import streamed as order
from support.converting import lines
from support.reading import write

FILES, ROWS = 16, 24
ALL = range(FILES * ROWS)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, tmp_path):
    for name in ("_LEAST_BYTES", "_LEAST_CONVERTED_BYTES"):
        monkeypatch.setattr(streamed, name, 0)
    for name in ("_LEAST_SECTION_BYTES", "_LEAST_SEGMENT_BYTES"):
        monkeypatch.setattr(order, name, 1)
    monkeypatch.setattr(order, "lane_places", lambda lanes: 2)


def corpus(folder, kind, change=lambda row: row):
    folder.mkdir()
    for file in range(FILES):
        numbers = range(1000 + file * ROWS, 1000 + (file + 1) * ROWS)
        rows = [change({"id": n, "tokens": [n] * (1 + n % 3)}) for n in numbers]
        if kind == "jsonl":
            (folder / f"{file}.jsonl.gz").write_bytes(gzip.compress(lines(rows), 0))
        else:
            write(
                folder / f"{file}.parquet", pa.Table.from_pylist(rows).to_pydict(), row_group_size=8
            )
    return folder


class Logged:
    """Notes the first id of each table, and drops the ids that 5 divides."""

    def __init__(self, log):
        self.log = str(log)

    def __call__(self, table):
        with open(self.log, "a") as file:
            print(table["id"][0].as_py(), file=file)
        return table.filter(pa.array(table["id"].to_numpy() % 5 != 0))

    def prepare(self):
        return Prepare(self, key="v1")

    def files(self):
        """The numbers of the files that were prepared since this was last asked."""
        if not os.path.exists(self.log):
            return []
        with open(self.log) as file:
            found = [(int(line) - 1000) // ROWS for line in file]
        os.remove(self.log)
        return found


def endless(source, batch_size=4, **fields):
    return Spec(source, batch_size, shuffle=True, steps_per_epoch=10**6, **fields)


def client(spec, store, rank=0, world_size=1, **options):
    return Client(spec, output="numpy", store=store, rank=rank, world_size=world_size, **options)


def ids(batches, name="id"):
    return [int(n) for batch in batches for n in np.ravel(batch[name]) if n]


def first_pass(seen, wanted):
    """What each lane gave of its first pass: disjoint starts of the lanes that cover `wanted`."""
    cuts = [next((n for n in range(len(lane)) if lane[n] in lane[:n]), len(lane)) for lane in seen]
    for first in range(1, cuts[0] + 1):
        rest = set(wanted) - set(seen[0][:first])
        if len(rest) == len(wanted) - first and set(seen[1][: len(rest)]) == rest:
            return first, len(rest)
    raise AssertionError("no starts of the two lanes have each row once")


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("prepares", [False, True])
def test_each_pass_has_the_rows_of_a_whole_dataset_once(kind, prepares, tmp_path):
    source, logged = corpus(tmp_path / "data", kind), Logged(tmp_path / "log")
    fields = {"prepare": logged.prepare() if prepares else None, "filter": [("id", ">", 1003)]}
    whole, _ = Spec(source, 1000, **fields).split([0.8, 0.2])
    with client(whole, tmp_path / "whole") as made:
        wanted = ids(made)
    train, _ = endless(source, **fields).split([0.8, 0.2])
    seen = []
    for rank in range(2):
        with client(train, tmp_path / f"store{rank}", rank, 2) as made:
            seen.append(ids(take(made, 120)))
            assert len(made.files[0]) == FILES
    assert min(first_pass(seen, wanted)) > len(wanted) / 3
    assert sorted(seen[0][:20]) != seen[0][:20]


@pytest.mark.parametrize("split", [True, False])
def test_both_kinds_of_packing_give_each_token_once_in_a_pass(split, tmp_path):
    source, pack = corpus(tmp_path / "data", "jsonl"), Pack("tokens", 8, split=split)
    spec = endless(source, 1, prepare=Logged(tmp_path / "log").prepare(), pack=pack)
    wanted = Counter({n: 1 + n % 3 for n in range(1000, 1000 + len(ALL)) if n % 5})
    with client(spec, tmp_path / "store") as made:
        tokens = ids(take(made, 200), "tokens")
    total = wanted.total()
    assert Counter(tokens[:total]) == Counter(tokens[total : 2 * total]) == wanted
    assert tokens[:total] != tokens[total : 2 * total]


def test_a_rank_prepares_little_before_its_first_batch_and_a_resume_little_more(tmp_path):
    source, logged = corpus(tmp_path / "data", "jsonl"), Logged(tmp_path / "log")
    spec, store = endless(source, prepare=logged.prepare()), tmp_path / "store"
    with client(spec, store, 1, 2, prefetch=0) as made:
        assert logged.files() == [0]
        take(made, 1)
        assert len(logged.files()) <= 4
        take(made, 299)
        state, expected = json.loads(json.dumps(made.state_dict())), take(made, 30)
    # Only the small entries, such as the counts, are left.
    for path in store.rglob("*"):
        if path.is_file() and b"ARROW1" in path.read_bytes()[:8]:
            path.unlink()
    logged.files()
    with client(spec, store, 1, 2, prefetch=0) as made:
        made.load_state_dict(state)
        assert take(made, 1) == expected[:1]
        assert len(logged.files()) <= 5
    with client(spec, tmp_path / "empty") as made:
        made.load_state_dict(state)
        assert [ids([batch])[2:] for batch in take(made, 30)] == [ids([b]) for b in expected]
        (tmp_path / "empty").rename(tmp_path / "lost")
        made.load_state_dict(state)
        assert [ids([batch])[2:] for batch in take(made, 30)] == [ids([b]) for b in expected]


class NotesLoads:
    """Notes each process that loads it. Its first call lasts until two have."""

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        self.folder = state["folder"]
        (self.folder / str(os.getpid())).touch()

    def __call__(self, table):
        deadline = time.monotonic() + 30
        while len(os.listdir(self.folder)) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        return table


def test_other_workers_load_the_function_while_one_prepares_the_sample(tmp_path):
    (loads := tmp_path / "loads").mkdir()
    spec = endless(corpus(tmp_path / "data", "jsonl"), prepare=Prepare(NotesLoads(loads), key="1"))
    for expected in (2, 0):  # The second client finds the sample, and so runs nothing.
        with client(spec, tmp_path / "store", workers=2):
            assert len([path.unlink() for path in list(loads.iterdir())]) == expected


def test_lanes_that_outnumber_the_input_share_its_rows(tmp_path):
    source = write(tmp_path / "a.parquet", {"id": range(1, 101)})
    spec = endless(source, 6, lanes=6, filter=[("id", "<=", 96)])
    with client(spec, tmp_path / "store") as made:
        seen = ids(take(made, 32))
    assert sorted(seen[:96]) == sorted(seen[96:]) == list(range(1, 97))


def test_a_source_is_only_sampled_until_it_has_a_weight(tmp_path):
    logged = Logged(tmp_path / "log")
    first = write(tmp_path / "a.parquet", {"id": range(1, 100), "tokens": [[1]] * 99})
    later = Source(corpus(tmp_path / "data", "jsonl"), prepare=logged.prepare())
    spec = endless(Mix([first, later], {0: [1, 0], 5000: [1, 1]}), columns=["id", "_source"])
    with client(spec, tmp_path / "store") as made:
        assert max(ids(take(made, 50))) < 100
        assert logged.files() == [0]
        made.reset(0, 5000)
        for batch in take(made, 10):
            assert [int(n >= 1000) for n in batch["id"]] == list(batch["_source"])
            assert sum(batch["_source"]) == 2


def test_later_rows_are_cast_to_the_first_or_refused(tmp_path):
    def drifting(row):
        return row | {"score": 0.5 if row["id"] < 1000 + ROWS else 2}

    source = corpus(tmp_path / "data", "jsonl", drifting)
    with client(endless(source, columns=["id", "score"]), tmp_path / "store") as made:
        for batch in take(made, len(ALL) // 4):
            assert list(batch["score"]) == [drifting({"id": n})["score"] for n in batch["id"]]
    (source / "9.jsonl.gz").write_bytes(gzip.compress(lines([{"id": 1, "new": 1}] * 60), 0))
    refused = pytest.raises(DataError, match=r"9\.jsonl\.gz have a further column, .new")
    with client(endless(source), tmp_path / "store") as made, refused:
        take(made, len(ALL))


def fails_late(table):
    assert 1300 not in table["id"].to_pylist()
    return table


def test_an_error_comes_with_the_batch_that_needs_those_rows_and_comes_again(tmp_path):
    spec = endless(corpus(tmp_path / "data", "parquet"), prepare=fails_late)
    with client(spec, tmp_path / "store") as made:
        steps = set()
        for _ in range(12):
            with pytest.raises(TransformError, match=r"12\.parquet"):
                take(made, len(ALL))
            steps.add(made.step)
        assert len(steps) == 1
    assert not any("shmloader" in thread.name for thread in threading.enumerate())


def test_a_filter_that_leaves_nothing_is_an_error_and_another_filter_another_stream(tmp_path):
    source = corpus(tmp_path / "data", "parquet")
    with client(endless(source, filter=[("id", "<", 1200)]), tmp_path / "store") as made:
        state = made.state_dict()
    with client(endless(source, filter=[("id", "<", 0)]), tmp_path / "store") as made:
        with pytest.raises(StateError, match="filter keeps other rows"):
            made.load_state_dict(state)
        with pytest.raises(SpecError, match="empty after the filter"):
            take(made, 1)


def test_a_store_too_small_for_a_section_gives_the_same_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed.order, "_LEAST_SECTION_BYTES", 1 << 40)
    source = corpus(tmp_path / "data", "jsonl", lambda row: row | {"text": "x" * 20_000})
    spec, found = endless(source, prepare=lambda table: table.select(["id"])), []
    for size in (None, "3MB"):
        with client(spec, tmp_path / f"store {size}", store_size=size) as made:
            found.append(ids(take(made, len(ALL) // 4)))
    assert found[0] == found[1]
    assert sorted(found[0]) == [1000 + n for n in ALL]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_state_of_a_split_is_refused_once_its_files_are_renamed(kind, tmp_path):
    spec = endless(corpus(tmp_path / "data", kind), columns=["id"]).split([0.8, 0.2])[0]
    with client(spec, tmp_path / "store") as made:
        state = made.state_dict()
    for path in list((tmp_path / "data").iterdir()):
        path.rename(path.with_name(f"web-{path.name}"))
    with client(spec, tmp_path / "store") as made, pytest.raises(StateError, match="data differs"):
        made.load_state_dict(state)


def test_a_state_is_refused_under_another_prepare_unless_the_user_vouches_for_it(tmp_path):
    source = corpus(tmp_path / "data", "parquet")
    one, two = (endless(source, prepare=Prepare(lambda t: t, key=key)) for key in ("v1", "v2"))
    with client(one, tmp_path / "store") as made:
        take(made, 3)
        state, expected = made.state_dict(), take(made, 3)
    with client(two, tmp_path / "store") as made:
        with pytest.raises(StateError, match='remove "functions"'):
            made.load_state_dict(state)
        del state["functions"]
        made.load_state_dict(state)
        assert take(made, 3) == expected


@pytest.mark.parametrize("early", [{}, {"lang": None}])
def test_a_key_that_the_first_lines_lack_is_a_column_all_the_same(early, tmp_path, monkeypatch):
    monkeypatch.setattr(order, "_LEAST_BYTES_IN_ROUNDS", 0)
    (tmp_path / "data").mkdir()
    for file in range(8):
        rows = ({"id": file * 2400 + n, "pad": "x" * 900} for n in range(2400))
        rows = (row | (early if row["id"] % 2400 < 300 else {"lang": "en"}) for row in rows)
        (tmp_path / f"data/{file}.jsonl").write_bytes(lines(rows))
    source = Source(tmp_path / "data", filter=[("lang", "==", "en")])
    spec = endless(source, 2100, prepare=Prepare(lambda t: t, columns=["id", "lang"]))
    with client(spec, tmp_path / "store") as made:
        found = sorted(n for batch in take(made, 8) for n in batch["id"])
    assert found == [n for n in range(8 * 2400) if n % 2400 >= 300]
