"""`Balance`: values by quota, and each value's rows in whole passes."""

import itertools
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from order import global_reference as reference
from order.reference import read_ranks

from shmloader import Balance, Client, Mix, Spec, SpecError, StateError
from support.reading import read, write

LABELS = np.random.default_rng(0).choice([-3, 0, 2, 7, 40], 900, p=[0.7, 0.2, 0.07, 0.02, 0.01])
NAMES = {-3: "ant", 0: "bee", 2: "cat", 7: "Élan", 40: "Zebra"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    for first, kind in ((0, "int8"), (450, "int64")):
        labels = LABELS[first : first + 450]
        names = pa.array([NAMES[label] for label in labels])
        columns = {
            "id": np.arange(first, first + 450),
            "label": labels.astype(kind),
            "score": labels / 2,
        }
        columns["name"] = names.dictionary_encode() if first else names
        write(folder / f"half={first // 450}" / "a.parquet", columns, row_group_size=100)
    return folder


def expected(values, shares, count, rows=range(900)):
    streams = [
        reference.passes([n for n in rows if values[n] == value], 0, 0, group)
        for group, value in enumerate(sorted(shares))
    ]
    return reference.in_batches(streams, [shares[n] for n in sorted(shares)], 60, count // 60)


def balanced(source, balance, **fields):
    return Spec(
        source, 60, **{"columns": ["id"], "shuffle": "global", "balance": balance, **fields}
    )


def flat(batches):
    return [row for batch in batches for row in batch["id"]]


@pytest.mark.parametrize("column", ["label", "name", "half"])
def test_values_come_equally_often_across_epochs_ranks_and_a_resume(folder, column):
    values = {"label": LABELS, "name": [NAMES[n] for n in LABELS], "half": np.arange(900) // 450}[
        column
    ]
    spec = balanced(folder, Balance(column))
    before, state = read_ranks(spec, 3, 17)
    after, _ = read_ranks(spec, 2, 20, state)
    assert (state["epoch"], state["step"]) == (1, 2)
    assert flat(before + after) == expected(values, dict.fromkeys(values, 1), 60 * 37)
    assert len(set(Counter(values[n] for n in before[0]["id"]).values())) == 1


def test_shares_a_filter_host_columns_and_the_store(folder, tmp_path):
    shares = {40: 3, -3: 1, 2: 2}
    balance = Balance("y", {**shares, 0: 0, 7: 0})
    columns = {"id": "id", "y": "label", "name": "name"}
    spec = balanced(folder, balance, columns=columns, filter=[("id", ">", 49)], steps_per_epoch=40)
    with Client(spec, output="numpy", workers=1, memory="24KiB", store=tmp_path) as client:
        batches = list(client)
        assert client.stats()["store"]["read_bytes"] > 60 * 40 * 24
    assert flat(batches) == expected(LABELS, shares, 2400, range(50, 900))
    assert all(b["name"].to_pylist() == [NAMES[y] for y in b["y"]] for b in batches)


def test_a_value_with_no_share_is_an_error_that_gives_the_shares_to_type(folder):
    spec = balanced(folder, Balance("label", {40: 3, -3: 1, 2: 2, 0: 0}))
    with pytest.raises(SpecError, match=r"never come: 7\..*2: 2(\.0)?, 0: 0(\.0)?, 7: 0\}"):
        Client(spec, output="numpy")


def only(shares):
    return dict.fromkeys(NAMES, 0) | shares


def test_each_source_of_a_mix_is_balanced(folder):
    mix = Mix([folder / "half=0", folder / "half=1"], [1, 1])
    rows = flat(
        read_ranks(balanced(mix, Balance("label", only({0: 1, 2: 1})), steps_per_epoch=5), 1, 5)[0]
    )
    for group, value in enumerate([0, 2]):
        own = [n for n in range(450, 900) if LABELS[n] == value]
        passes = reference.passes(own, 0, 1, group)
        assert [n for n in rows if n in own] == list(itertools.islice(passes, 75))


def test_every_rank_sees_every_value(folder):
    batches = read_ranks(balanced(folder, Balance("label")), 1, 60)[0]
    labels = LABELS[[batch["id"] for batch in batches]]
    assert all(set(of_one_row) == set(NAMES) for of_one_row in labels.T)


def test_a_spec_file_gives_shares_with_keys_of_text(folder, tmp_path):
    (path := tmp_path / "spec.toml").write_text(
        f'source = "{folder}"\nbatch_size = 60\nshuffle = "global"\ncolumns = ["id"]\n'
        'balance = { column = "label", shares = { 7 = 0.25, -3 = 0.75, 0 = 0, 2 = 0, 40 = 0 } }\n'
    )
    assert flat(read_ranks(path, 1, 2)[0]) == expected(LABELS, {7: 1, -3: 3}, 120)


def test_a_state_of_other_shares_is_refused(folder):
    state = read_ranks(balanced(folder, Balance("label")), 1, 1)[1]
    for other in (Balance("label", only({0: 1})), Balance("name"), None):
        with pytest.raises(StateError, match="balanced column"):
            read_ranks(balanced(folder, other), 1, 1, state)


@pytest.mark.parametrize(
    ("balance", "fields", "remedy"),
    [
        (
            ("label", {5: 1}),
            {},
            "no row with the value 5; take it out of shares, or choose from -3, 0",
        ),
        (("label", {0: -1}), {}, "0 or more"),
        (("label", {0: 0}), {}, "at least one positive"),
        (("label", {0.5: 1}), {}, "integer or text"),
        (("label", [1, 2]), {}, "must be a dict"),
        (("score",), {}, "integers or text"),
        (("lable",), {}, 'did you mean "label"'),
        (("label",), {"filter": [("id", "<", 9)]}, "steps_per_epoch"),
    ],
)
def test_a_wrong_balance_is_refused_with_the_remedy(folder, balance, fields, remedy):
    with pytest.raises(SpecError, match=remedy):
        read_ranks(balanced(folder, Balance(*balance), **fields), 1, 1)


def test_nulls_and_too_many_values_are_refused_and_the_remedy_works(tmp_path):
    import pyarrow.compute as pc

    path = write(tmp_path / "a.parquet", {"id": np.arange(70_000), "y": [None, 1] * 35_000})
    with pytest.raises(SpecError, match="over 65,536 distinct values"):
        read_ranks(balanced(path, Balance("id")), 1, 1)
    with pytest.raises(SpecError, match=r"has nulls; .*field\('y'\).is_valid"):
        read_ranks(balanced(path, Balance("y")), 1, 1)
    fields = {"shuffle": "global", "balance": Balance("y"), "filter": pc.field("y").is_valid()}
    assert sorted(read(path, 5000, columns=["id"], **fields)["id"]) == list(range(1, 70_000, 2))
