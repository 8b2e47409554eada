"""`Buckets` against a plain reference."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from order import global_reference as reference
from order.reference import read_ranks

from shmloader import (
    Buckets,
    Client,
    Column,
    DataError,
    Pack,
    Spec,
    SpecError,
    StateError,
)
from shmloader.order.mixing import Pattern
from support.errors import raises_code
from support.reading import batches, spoil, write

SIZES = np.minimum(np.random.default_rng(0).lognormal(2, 1, 700), 70).astype(int).tolist()
TOKENS = [None if n % 50 == 9 else [n + 1] * size for n, size in enumerate(SIZES)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists")
    for first in (0, 350):
        ids = np.arange(first, first + 350)
        columns = {"id": ids, "tokens": TOKENS[first : first + 350], "seconds": ids % 9 / 2}
        columns |= {"answer": [[7] * (n % 12) for n in ids], "name": [f"row {n}" for n in ids]}
        write(folder / f"{first}.parquet", columns, row_group_size=60)
    return folder


def epoch(rows, sizes, shuffle, remainder, overlong, turn, seed):
    """Each batch as its length, its rows and its mask. `sizes` gives each length's rows a batch."""
    by_length = {length: [] for length in sizes}
    for n in rows:
        fitting = [length for length in sizes if len(TOKENS[n] or []) <= length]
        if fitting or overlong == "truncate":
            by_length[(fitting or [max(sizes)])[0]].append(n)
    found = []
    for group, length in enumerate(length for length in sizes if by_length[length]):
        own, size = by_length[length], sizes[length]
        own = reference.one_pass(own, seed, turn, 0, group) if shuffle else own
        for part in (own[n : n + size] for n in range(0, len(own), size)):
            copies = (size - len(part)) * (remainder == "pad")
            if len(part) == size or remainder != "drop":
                found.append(
                    (length, part + part[-1:] * copies, [True] * len(part) + [False] * copies)
                )
    if not shuffle:
        return sorted(found, key=lambda batch: batch[1][0])
    # Buckets take turns by their counts of batches, and each 64 turns are permuted.
    queues = [list(own) for _, own in itertools.groupby(found, lambda batch: batch[0])]
    pattern = Pattern([len(own) for own in queues]).locate(np.arange(len(found)))[0]
    turns = []
    for number, start in enumerate(range(0, len(found), 64)):
        key = reference.derive(reference.derive(reference.key_of(14, seed, turn), number), 0)
        block = pattern[start : start + 64]
        turns += [block[reference.permuted(step, len(block), key)] for step in range(len(block))]
    return [queues[bucket].pop(0) for bucket in turns]


@pytest.mark.parametrize("seed", range(12))
def test_any_ranks_and_resume_point_give_the_references_batches(folder, seed):
    shuffle, remainder = ["global", False][seed % 2], ["keep", "drop", "pad"][seed % 3]
    overlong, rng = ["truncate", "drop"][seed // 6], np.random.default_rng(seed)
    worlds = [1, 1] if remainder == "keep" else rng.choice([1, 2, 4], 2).tolist()
    buckets = Buckets("tokens", [40, 4, 9, 20], budget=400, multiple=4, overlong=overlong)
    fields = {"shuffle": shuffle, "seed": seed, "remainder": remainder, "filter": [("id", ">", 5)]}
    spec = Spec(folder, 32, columns=["id", "tokens"], buckets=buckets, **fields)
    sizes = {4: 32, 9: 32, 20: 20, 40: 8}
    epochs = [epoch(range(6, 700), sizes, shuffle, remainder, overlong, n, seed) for n in (0, 1)]
    expected, stop = epochs[0] + epochs[1], int(rng.integers(1, 2 * len(epochs[0]) - 1))
    before, state = read_ranks(spec, worlds[0], stop)
    after, state = read_ranks(spec, worlds[1], len(expected) - stop, state)
    assert (state["epoch"], state["step"]) == (2, 0)
    for batch, (length, rows, mask) in zip(before + after, expected, strict=True):
        kept = [(TOKENS[n] or [])[:length] for n in rows]
        assert batch["id"] == rows and batch.get("_mask", mask) == mask
        assert batch["tokens"] == [tokens + [0] * (length - len(tokens)) for tokens in kept]
        assert batch["tokens_length"] == list(map(len, kept))


@pytest.mark.parametrize("shuffle", ["global", False])
def test_the_data_is_decoded_once_and_the_store_changes_nothing(folder, tmp_path, shuffle):
    spec = Spec(
        folder,
        8,
        buckets=Buckets("tokens", [4, 9, 20, 70]),
        columns=["name", "tokens"],
        shuffle=shuffle,
    )
    with Client(spec, output="numpy", workers=1, memory="77MiB", prefetch=0) as client:
        before = client.stats()["decoded_bytes"]
        expected = [batch["name"].to_pylist() for batch in client]
        once = client.stats()["decoded_bytes"] - before
    options = {"workers": 1, "memory": "16KiB", "store": tmp_path, "cache": "disk"}
    with Client(spec, output="numpy", **options) as client:
        assert [batch["name"].to_pylist() for batch in client] == expected
    blocks = [path.stat().st_size for path in tmp_path.rglob("entries/*/*")]
    assert 0 < once <= sum(size for size in blocks if size > 4096)


def test_the_longest_of_several_decides_and_each_keeps_its_options(folder):
    columns = {
        "q": Column("tokens", pad=-1, pad_side="left", keep="last"),
        "answer": "answer",
        "id": "id",
    }
    buckets = Buckets(["q", "answer"], [5, 12], overlong="truncate")
    found = batches(folder, 16, columns=columns, buckets=buckets, transform=lambda batch: batch)
    assert sorted(n for batch in found for n in batch["id"]) == list(range(700))
    for batch in found:
        length = batch["q"].shape[1]
        assert batch["answer"].shape[1] == length
        for n, row in zip(batch["id"], batch["q"].tolist(), strict=True):
            assert (max(len(TOKENS[n] or []), n % 12) <= 5) == (length == 5)
            assert row == ([-1] * length + (TOKENS[n] or []))[-length:]


def test_a_column_of_numbers_is_compared_as_it_is_and_need_not_be_delivered(folder):
    found = batches(folder, 50, columns=["id"], buckets=Buckets("seconds", [1, 2.5, 4], budget=100))
    shapes = {
        (len(b["id"]), *np.unique(np.searchsorted([1, 2.5], b["id"] % 9 / 2))) for b in found[:6]
    }
    assert shapes == {(50, 0), (40, 1), (24, 2)}


def test_jax_compiles_once_a_bucket_and_the_element_spec_is_the_next_batchs(folder):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    traced = []
    step = jax.jit(lambda tokens: (traced.append(tokens.shape), tokens.sum())[1])
    buckets = Buckets("tokens", [8, 70], budget=600)
    spec = Spec(folder, 32, columns=["tokens"], buckets=buckets, shuffle="global", remainder="pad")
    with Client(
        spec, device=NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    ) as client:
        iterator = iter(client)
        for _ in range(len(client)):
            expected = client.element_spec["tokens"].shape
            step(tokens := next(iterator)["tokens"])
            assert tokens.shape == expected
    assert sorted(traced) == [(8, 70), (32, 8)]


def test_a_corrupt_row_group_is_left_out_under_masking(folder, tmp_path, caplog):
    (path := tmp_path / "a.parquet").write_bytes((folder / "0.parquet").read_bytes())
    spoil(path, 1)
    found = batches(
        path, 8, columns=["id", "tokens"], buckets=Buckets("tokens", [4, 70]), on_error="mask"
    )
    assert sorted(n for batch in found for n in batch["id"]) == [*range(60), *range(120, 350)]
    assert "row group 1" in caplog.text


def test_an_overlong_row_is_named_when_the_client_is_made(folder):
    row = next(n for n, tokens in enumerate(TOKENS) if len(tokens or []) > 60)
    with pytest.raises(
        DataError, match=rf'0.parquet, row {row}, column "tokens" has length {SIZES[row]}.*"drop"'
    ):
        Client(Spec(folder, 8, buckets=Buckets("tokens", [60])), output="numpy")


def test_when_every_row_is_dropped_there_is_no_batch(folder):
    buckets = Buckets("id", [0.5], overlong="drop")
    assert batches(folder, 8, buckets=buckets, filter=[("id", ">", 0)], shuffle="global") == []


def test_a_state_suits_only_its_own_buckets(folder):
    specs = [
        Spec(folder, 8, columns=["id"], buckets=n and Buckets("tokens", [n, 70]))
        for n in (4, 5, None)
    ]
    for saved, loading in ((0, 1), (0, 2), (2, 0)):
        with pytest.raises(StateError, match="buckets"):
            read_ranks(specs[loading], 1, 1, read_ranks(specs[saved], 1, 1)[1])


@pytest.mark.parametrize(("shuffle", "remainder"), [("global", "pad"), (False, "drop")])
def test_steps_per_epoch_moves_only_the_ends_of_epochs(folder, shuffle, remainder):
    fields = {"columns": ["id", "tokens"], "shuffle": shuffle, "remainder": remainder}
    whole = Spec(folder, 64, buckets=Buckets("tokens", [4, 9, 70]), **fields)
    found, state = [], None
    for steps, world_size in ((5, 2), (None, 1), (100, 1), (7, 1)):
        more, state = read_ranks(replace(whole, steps_per_epoch=steps), world_size, 14, state)
        found += more
    assert found == read_ranks(whole, 1, 56)[0]
    assert (state["epoch"], state["step"]) == (8, 0)
    with pytest.raises(StateError, match="remainder is"):
        read_ranks(replace(whole, remainder="drop" if shuffle else "keep"), 1, 1, state)


def test_steps_per_epoch_makes_no_batches_where_no_bucket_has_any(folder):
    spec = Spec(folder, 1000, buckets=Buckets("id", [700]), remainder="drop", steps_per_epoch=3)
    with raises_code("no_batches"):
        read_ranks(spec, 1, 1)
    none = Buckets("id", [0.5], overlong="drop")
    with pytest.raises(SpecError, match="is empty"):
        read_ranks(replace(spec, buckets=none, filter=[("id", ">", 0)]), 1, 1)


def test_a_spec_file_gives_buckets(tmp_path):
    (path := tmp_path / "a.toml").write_text(
        'source = "/data"\nbatch_size = 8\n'
        '[buckets]\ncolumn = ["a", "b"]\nlengths = [9, 3]\nbudget = 72\n'
    )
    assert Spec.load(path) == Spec("/data", 8, buckets=Buckets(["a", "b"], [3, 9], budget=72))


@pytest.mark.parametrize(
    ("buckets", "fields", "remedy"),
    [
        ({"budget": 500}, {}, "raise it to 560"),
        ({"budget": 630, "multiple": 3}, {}, "multiple="),
        ({}, {"remainder": "keep"}, '"drop" or "pad"'),
        ({"lengths": []}, {}, "such as"),
        ({"lengths": [0, 70]}, {}, "positive"),
        ({"lengths": [2.5, 70]}, {}, "give integers"),
        ({"overlong": "split"}, {}, "truncate"),
        ({"column": "name"}, {}, "lists or numbers"),
        ({"column": ["tokens", "id"]}, {}, "column of lists"),
        ({}, {"pack": Pack("tokens", 8)}, "leave pack out"),
        ({"budget": 630}, {"lanes": 16}, "multiple=16"),
    ],
)
def test_what_does_not_combine_is_refused_with_the_remedy(folder, buckets, fields, remedy):
    with pytest.raises(SpecError, match=remedy):
        buckets = Buckets(**{"column": "tokens", "lengths": [8, 70], **buckets})
        spec = Spec(
            **{"source": folder, "batch_size": 32, "remainder": "drop", **fields}, buckets=buckets
        )
        Client(spec, output="numpy", rank=0, world_size=4)


def test_a_bucket_that_would_never_come_is_warned_of(folder, caplog):
    batches(folder, 64, columns=["id"], buckets=Buckets("id", [9, 700]), remainder="drop")
    assert "Bucket 9 has 10 rows" in caplog.text and "Bucket 700" not in caplog.text
