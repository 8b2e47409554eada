"""`Pack` with whole documents, and with several columns in step."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from order import global_reference, reference
from order.fitting_reference import file_rows
from order.reference import read_ranks, write_documents

from shmloader import Client, Column, DataError, Mix, Pack, Spec, SpecError, StateError, Subset
from support.processes import run_python
from support.reading import spoil

WHOLE = Pack("tokens", 37, eos=1, pad=2, split=False, overlong="split")


def documents_of(seed, count, first=10):
    tokens = itertools.count(first)
    lengths = np.random.default_rng(seed).choice(
        [-1, 0, 1, 2, 3, 5, 9, 20, 36, 37, 74, 90], count, p=[0.12] * 8 + [0.01] * 4
    )
    return [None if n < 0 else list(itertools.islice(tokens, n)) for n in lengths]


def rows_of(spec, **options):
    with Client(spec, output="numpy", **options) as client:
        batches = [reference.plain(batch) for batch in client]
        assert len(batches) == len(client)
    return rows_in(batches)


def rows_in(batches):
    return [
        dict(zip(b, row, strict=True)) for b in batches for row in zip(*b.values(), strict=True)
    ]


def by_tokens(rows):
    return sorted(rows, key=lambda row: row["tokens"])


@pytest.mark.parametrize("seed", range(9))
def test_whole_documents_equal_the_reference_from_any_step_on_any_ranks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    overlong = ("truncate", "drop", "split")[(seed + seed // 3) % 3]
    pack = replace(WHOLE, eos=[None, 1][seed % 2], overlong=overlong)
    files = [documents_of(seed, 2100), documents_of(seed + 9, int(rng.integers(300)), 10**6)]
    for name, documents in zip("ab", files, strict=True):
        size = int(rng.choice([90, 1000, 1024, 5000]))
        write_documents(tmp_path / f"{name}.parquet", documents, row_group_size=size)
    shuffle, remainder = (False, True, "global")[seed // 3], ("keep", "drop", "pad")[seed % 3]
    spec = Spec(tmp_path, 36, pack=pack, shuffle=shuffle, seed=seed, remainder=remainder)
    if shuffle != "global":
        spec = replace(spec, lanes=int(rng.choice([1, 2, 6])))
    if shuffle is not True:
        spec = replace(spec, shuffle_window=int(rng.choice([100, 10**8])))
    rows, expected = [row for each in files for row in file_rows(each, pack)], []
    for turn in range(2):
        order = reference.permuted(rows, seed, 0, turn) if shuffle else rows
        order = global_reference.one_pass(rows, seed, turn) if shuffle == "global" else order
        for batch in reference.epoch_batches(order, 36, spec.lanes or 1, remainder):
            expected.append({name: [row[name] for row, _ in batch] for name in rows[0]})
            if remainder == "pad":
                expected[-1]["_mask"] = [real for _, real in batch]
    stop = int(rng.integers(len(expected)))
    before, state = read_ranks(spec, 1, stop)
    after, state = read_ranks(spec, 1 if remainder == "keep" else 2, len(expected) - stop, state)
    assert before + after == expected
    assert (state["version"], state["epoch"], state["step"]) == (3, 2, 0)


def test_many_windows_give_each_packed_row_once_also_from_the_store(tmp_path):
    documents = documents_of(0, 6000)
    source = write_documents(tmp_path / "a.parquet", documents, row_group_size=700)
    spec = Spec(source, 32, pack=WHOLE, shuffle=True, shuffle_window="80KiB", lanes=2)
    rows, expected = rows_of(spec), file_rows(documents, WHOLE)
    assert rows != expected
    assert by_tokens(rows) == by_tokens(expected)
    assert rows_of(spec, cache="disk", store=tmp_path / "store") == rows


def test_a_mix_beyond_memory_draws_each_sources_packed_rows_from_the_store(tmp_path):
    pack = replace(WHOLE, length=1500)
    files = [[list(range(n, n + 700 + n % 90)) for n in range(3000)], documents_of(1, 1500)]
    paths = [
        write_documents(tmp_path / f"{number}.parquet", documents, row_group_size=333)
        for number, documents in enumerate(files)
    ]
    spec = Spec(Mix(paths, [2, 1]), 6, pack=pack, shuffle="global", steps_per_epoch=9)
    passes = [global_reference.passes(file_rows(f, pack), 0, n) for n, f in enumerate(files)]
    expected = global_reference.in_batches(passes, [2, 1], 6, 9)
    assert rows_of(spec, memory="4MiB", store=tmp_path / "store") == expected


def test_a_filter_and_a_subset_leave_the_bundles_where_they_are(tmp_path):
    documents = documents_of(2, 2500)
    table = pa.table({"tokens": documents, "n": np.arange(2500)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=300)
    spec = Spec(tmp_path, 50, pack=WHOLE, subset=Subset(0, 0.5))
    spec = replace(spec, filter=[[("n", "<", 250)], [("n", ">", 950)]])
    kept = [
        each
        if not 250 <= n <= 950 and global_reference.row_fraction(0, "a.parquet", n) < 0.5
        else None
        for n, each in enumerate(documents)
    ]
    assert rows_of(spec) == file_rows(kept, WHOLE)


def test_prepared_rows_are_bundled_whatever_portions_they_were_made_in(tmp_path):
    documents = documents_of(3, 1500)
    source = write_documents(tmp_path / "a.parquet", documents, row_group_size=400)

    def twice(table):
        return table.take(np.repeat(np.arange(len(table)), 2))

    expected = file_rows([each for each in documents for _ in range(2)], WHOLE)
    assert rows_of(Spec(source, 50, pack=WHOLE, prepare=twice), store=tmp_path / "s") == expected


def test_masking_leaves_out_only_the_corrupt_row_group_of_a_bundle(tmp_path):
    documents = documents_of(4, 300)
    spoil(source := write_documents(tmp_path / "a.parquet", documents, row_group_size=100), 1)
    with pytest.raises(DataError, match="row group 1"):
        rows_of(Spec(source, 8, pack=WHOLE))
    rows = rows_of(Spec(source, 8, pack=WHOLE, on_error="mask"))
    assert all(row.pop("_mask") for row in rows)
    assert rows == file_rows(documents[:100] + documents[200:], WHOLE)


@pytest.mark.parametrize(
    "documents", [[], [None, []], [[5] * 9], [[5] * 9] * 1024 + [[6]]], ids=len
)
def test_documents_that_give_no_tokens_give_no_rows(tmp_path, documents):
    source = write_documents(tmp_path / "a.parquet", documents, row_group_size=1024)
    pack = Pack("tokens", 4, split=False, overlong="drop")
    assert rows_of(Spec(source, 2, pack=pack)) == file_rows(documents, pack)


def test_an_overlong_document_is_named_when_the_client_is_made(tmp_path):
    source = write_documents(tmp_path / "a.parquet", [[5] * 3] * 9 + [[5] * 4])
    with pytest.raises(DataError, match=r"a\.parquet, row 9, has 5 tokens.*eos.*overlong="):
        Client(Spec(source, 2, pack=Pack("tokens", 4, eos=1, split=False)), output="numpy")


def test_a_state_from_another_fitting_is_refused(tmp_path):
    spec = Spec(write_documents(tmp_path / "a.parquet", [[3] * 9] * 20), 2, pack=WHOLE)
    _, state = read_ranks(spec, 1, 1)
    for pack in (replace(WHOLE, split=True), replace(WHOLE, overlong="drop")):
        with pytest.raises(StateError, match="split=False, overlong=split' in the state"):
            read_ranks(replace(spec, pack=pack), 1, 1, state)


@pytest.mark.parametrize("shuffle", [False, True, "global"])
@pytest.mark.parametrize("split", [True, False])
def test_columns_of_any_width_stay_in_step(tmp_path, split, shuffle):
    documents = documents_of(5, 1200)

    def mapped(function, kind):
        return pa.array([d and list(map(function, d)) for d in documents], pa.list_(kind))

    table = {
        "tokens": mapped(int, pa.uint16()),
        "targets": mapped(lambda token: -token, pa.int32()),
        "odd": mapped(lambda token: token % 2 == 1, pa.bool_()),
        "weights": mapped(lambda token: token / 2, pa.float32()),
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet", row_group_size=170)
    alone = Spec(tmp_path, 16, pack=replace(WHOLE, split=split, pad=0), shuffle=shuffle)
    eos = {"tokens": 1, "labels": -1, "odd": True, "weights": 0.5}
    pack = replace(alone.pack, column=list(eos), eos=eos, pad={"labels": -100})
    columns = {name: name for name in eos} | {"labels": Column("targets", dtype="int64")}
    expected = rows_of(alone)
    for row in expected:
        row["labels"] = [-token or -100 for token in row["tokens"]]
        row["odd"] = [token % 2 == 1 for token in row["tokens"]]
        row["weights"] = [token / 2 for token in row["tokens"]]
    assert rows_of(replace(alone, pack=pack, columns=columns)) == expected


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize(
    ("ids", "labels", "said"),
    [([[5], [6, 7]], [[5, 6], [7]], "1 tokens.*2 tokens"), ([[], [5]], [None, [5]], "0 t.*a null")],
)
def test_unequal_lengths_are_named_even_if_their_totals_agree(tmp_path, split, ids, labels, said):
    table = pa.table({"ids": [[1]] * 3 + ids, "labels": [[1]] * 3 + labels})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    with pytest.raises(DataError, match=rf'a\.parquet, row 3, has {said} in "labels"'):
        Client(Spec(tmp_path, 2, pack=Pack(["ids", "labels"], 4, split=split)), output="numpy")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"column": []}, "at least one name"),
        ({"column": ["a", "a"]}, "twice"),
        ({"column": ["a", "positions"]}, "rename"),
        ({"eos": {"a": 1}}, 'no value for "labels"'),
        ({"pad": {"lables": -100}}, 'did you mean "labels"'),
        ({"pad": {"a": "0"}}, "must be a number"),
        ({"split": "no"}, "True or False"),
        ({"overlong": "drop"}, "split=False"),
        ({"split": False, "overlong": "cut"}, "truncate"),
    ],
    ids=str,
)
def test_options_that_do_not_combine_are_refused(options, said):
    with pytest.raises(SpecError, match=said):
        Pack(**{"column": ["a", "labels"], "length": 8, **options})


def test_inspect_explains_the_packing_of_a_spec_file(tmp_path):
    lists = [[5] * 3, [6] * 9, [7] * 2, [8]]
    pq.write_table(pa.table({"a": lists, "b": lists}), tmp_path / "a.parquet", row_group_size=2)
    (path := tmp_path / "spec.toml").write_text(
        'source = "a.parquet"\nbatch_size = 2\n[pack]\ncolumn = ["a", "b"]\nlength = 4\n'
        'pad = {b = -100}\nsplit = false\noverlong = "truncate"\n'
    )
    report = json.loads(run_python("-m", "shmloader", "inspect", path, "--json").stdout)
    assert (report["rows"], report["batches"], report["problems"]) == (4, 2, [])
    packing = {"rows": 3, "tokens": 10, "padding": 2, "lost_tokens": 5}
    assert report["sources"][0]["packing"] == packing
    text = run_python("-m", "shmloader", "inspect", path).stdout
    assert "10 tokens in 3 rows, 16.7% padding; 5 tokens left out" in text


@pytest.mark.parametrize("mask", [[0, 1, 1], [False, True, True], [0.0, 2.5, 1.0], [0, None, 0]])
@pytest.mark.parametrize("constants", [{"eos": 50256}, {"pad": 1}, {"eos": 0, "pad": {"ids": 9}}])
def test_one_eos_or_pad_never_lands_in_a_mask(tmp_path, mask, constants):
    pq.write_table(pa.table({"ids": [[11, 12, 13]], "mask": [mask]}), tmp_path / "a.parquet")
    pack = Pack(["ids", "mask"], 5, **constants)
    with pytest.raises(SpecError, match=r'into "mask" too.*each column.*\{\'ids\': \d+, \'mask'):
        Client(Spec(tmp_path, 1, pack=pack, fill=0), output="numpy")


def test_one_eos_never_lands_in_the_mask_of_a_source_that_joins_later(tmp_path):
    paths = [tmp_path / "first.parquet", tmp_path / "later.parquet"]
    for path, marks in zip(paths, ([4, 5, 6], [0, 1, 1]), strict=True):
        pq.write_table(pa.table({"ids": [[11, 12, 13]], "marks": [marks]}), path)
    mix, pack = Mix(paths, {0: [1, 0], 5: [1, 1]}), Pack(["ids", "marks"], 4, eos=9)
    with pytest.raises(SpecError, match='into "marks" too'):
        Client(Spec(mix, 2, pack=pack, steps_per_epoch=10), output="numpy")


def test_labels_that_only_start_with_0s_and_1s_share_an_eos_and_a_mask_is_padded_with_0(tmp_path):
    for name, labels in (("a", [0, 1]), ("b", [-100, 1])):
        table = pa.table({"ids": [[5, 6]], "labels": [labels], "mask": [[True, True]]})
        pq.write_table(table, tmp_path / f"{name}.parquet")
    for name, eos, row in (
        ("labels", 2, [0, 1, 2, -100, 1, 2]),
        ("mask", None, [1, 1, 1, 1, 0, 0]),
    ):
        spec = Spec(tmp_path, 1, pack=Pack(["ids", name], 6, eos=eos))
        with Client(spec, output="numpy") as client:
            assert next(iter(client))[name].tolist() == [row]
