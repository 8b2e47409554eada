"""`Pack` against a plain, slow packer."""

import contextlib
import itertools
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from order import reference
from order.reference import random_documents, read_ranks, take, write_documents

from shmloader import Client, Column, DataError, Mix, Pack, Spec, SpecError, StateError
from support.reading import spoil


def expected_epoch(documents, spec):
    pack, tokens = spec.pack, reference.join(documents, spec.pack.eos)
    rows = [
        reference.packed_row(tokens[start : start + pack.length], pack.length, pack.pad)
        for start in range(0, len(tokens), pack.length)
    ]
    batches = []
    for batch in reference.epoch_batches(rows, spec.batch_size, spec.lanes or 1, spec.remainder):
        batches.append({name: [row[name] for row, _ in batch] for name in rows[0]})
        if spec.remainder == "pad":
            batches[-1]["_mask"] = [real for _, real in batch]
    return batches


def epoch(spec, **options):
    with Client(spec, output="numpy", **options) as client:
        return [reference.plain(batch) for batch in client]


@pytest.mark.parametrize("seed", range(16))
def test_packing_equals_the_reference_from_any_step_on_any_ranks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    documents = random_documents(rng, int(rng.integers(40, 90)))
    spec = Spec(
        write_documents(tmp_path / "a.parquet", documents),
        6,
        pack=Pack("tokens", int(rng.choice([1, 4, 13])), eos=[None, 1][seed % 2], pad=2),
        shuffle=seed % 4 > 1,
        seed=seed,
        lanes=int(rng.choice([1, 2, 3, 6])),
        remainder=("keep", "drop", "pad")[seed % 3],
    )
    expected = []
    for turn in range(2):
        order = reference.permuted(documents, seed, 0, turn) if spec.shuffle else documents
        expected += expected_epoch(order, spec)
    stop = int(rng.integers(len(expected)))
    before, state = read_ranks(spec, 1, stop)
    world_size = 1 if spec.remainder == "keep" else int(rng.choice([2, 3, 6]))
    after, state = read_ranks(spec, world_size, len(expected) - stop, state)
    assert before + after == expected
    assert (state["epoch"], state["step"]) == (2, 0)


@pytest.mark.parametrize("lanes", [1, 2, 4])
def test_many_windows_pack_each_document_whole_and_once(tmp_path, lanes):
    documents = [d for d in random_documents(np.random.default_rng(lanes), 300) if d]
    spec = Spec(
        write_documents(tmp_path / "a.parquet", documents),
        4,
        pack=Pack("tokens", 16, eos=1),
        shuffle=True,
        shuffle_window=1000,
        lanes=lanes,
        remainder="pad",
    )
    batches, share = epoch(spec), 4 // lanes
    tokens = [
        token
        for lane in range(lanes)
        for batch in batches
        for row in range(lane * share, (lane + 1) * share)
        if batch["_mask"][row]
        for token in batch["tokens"][row]
    ]
    order = [list(run) for real, run in itertools.groupby(tokens, lambda t: t > 1) if real]
    assert order != documents
    assert sorted(order) == documents
    assert batches == expected_epoch(order, spec)
    _, state = read_ranks(spec, 2, 9)
    assert read_ranks(spec, 4, len(batches) - 9, state)[0] == batches[9:]


def test_an_empty_document_gives_its_eos_and_a_null_one_nothing(tmp_path):
    source = write_documents(tmp_path / "a.parquet", [[5, 6], [], None, [7, 8, 9]], "int32", 1)
    assert epoch(Spec(source, 2, pack=Pack("tokens", 5, eos=1, pad=-1))) == [
        {
            "tokens": [[5, 6, 1, 1, 7], [8, 9, 1, -1, -1]],
            "segment_ids": [[1, 1, 1, 2, 3], [1, 1, 1, 0, 0]],
            "positions": [[0, 1, 2, 0, 0], [0, 1, 2, 0, 0]],
        }
    ]


def test_a_source_without_tokens_has_no_batches(tmp_path):
    source = write_documents(tmp_path / "a.parquet", [[], None])
    assert epoch(Spec(source, 2, pack=Pack("tokens", 4), shuffle=True)) == []


def test_a_document_longer_than_many_batches_and_windows_is_not_cut_short(tmp_path):
    documents = [[3], list(range(5000)), [4]]
    source = write_documents(tmp_path / "a.parquet", documents, row_group_size=1)
    spec = Spec(source, 4, pack=Pack("tokens", 32), shuffle_window=256, lanes=2)
    assert epoch(spec) == expected_epoch(documents, spec)


@pytest.mark.parametrize("kind", [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)])
def test_every_integer_type_keeps_its_extremes(tmp_path, kind):
    low, high = int(np.iinfo(kind).min), int(np.iinfo(kind).max)
    source = write_documents(tmp_path / "a.parquet", [[low, high], [high]], kind)
    with Client(Spec(source, 1, pack=Pack("tokens", 6, eos=1)), output="numpy") as client:
        (batch,) = client
    assert batch["tokens"].dtype == kind
    assert batch["tokens"].tolist() == [[low, high, 1, high, 1, 0]]


@pytest.mark.parametrize("kind", [pa.large_list(pa.int16()), pa.list_(pa.int16(), 3)], ids=str)
def test_other_list_types_pack_from_arrow_files_under_a_new_name_and_type(tmp_path, kind):
    documents = [[3, 4, 5], None, [6, 7, 8]]
    table = pa.table({"input_ids": pa.array(documents, kind)})
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    columns = {"tokens": Column("input_ids", dtype="int32")}
    spec = Spec(tmp_path, 2, columns=columns, pack=Pack("tokens", 4, eos=100_000))
    assert epoch(spec) == expected_epoch(documents, spec)


def test_packing_combines_with_a_filter_a_transform_and_the_cache(tmp_path):
    documents = random_documents(np.random.default_rng(0), 100)
    table = pa.table({"tokens": documents, "score": np.arange(100) % 3})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=9)
    spec = Spec(tmp_path, 4, pack=Pack("tokens", 8, eos=1), filter=[("score", ">", 0)])
    expected = expected_epoch([d for n, d in enumerate(documents) if n % 3], spec)
    for batch in expected:
        batch["targets"] = [row[1:] for row in batch["tokens"]]
    spec = replace(spec, transform=lambda batch: {**batch, "targets": batch["tokens"][:, 1:]})
    with Client(spec, output="numpy", cache=True) as client:
        assert take(client, len(client)) == expected
        decoded = client.stats()["decoded_bytes"]
        assert take(client, len(client)) == expected
        assert client.stats()["decoded_bytes"] == decoded


def test_a_state_from_another_packing_is_refused(tmp_path):
    spec = Spec(write_documents(tmp_path / "a.parquet", [[3] * 99]), 2, pack=Pack("tokens", 4))
    _, state = read_ranks(spec, 1, 1)
    for pack in (Pack("tokens", 5), Pack("tokens", 4, eos=1)):
        with pytest.raises(StateError, match="pack is 'length=4, eos=None' in the state"):
            read_ranks(replace(spec, pack=pack), 1, 1, state)


@pytest.mark.parametrize("values", [["text"], [3], [[0.5]], [[[1]]], [[True]]], ids=str)
def test_a_column_that_is_no_list_of_integers_is_refused_by_source(tmp_path, values):
    pq.write_table(pa.table({"tokens": values}), tmp_path / "corpus.parquet")
    with pytest.raises(SpecError, match=r"(?s)(?=.*corpus\.parquet)(?=.*integers).*tokens"):
        epoch(Spec(tmp_path / "corpus.parquet", 2, pack=Pack("tokens", 4)))


@pytest.mark.in_process
@pytest.mark.parametrize("seed", range(12))
def test_other_columns_come_with_a_value_for_each_segment(tmp_path, seed):
    rng, tokens, rows = np.random.default_rng(seed), itertools.count(10), {}
    for name in "ab":
        lengths = rng.choice([-1, 0, 1, 2, 9, 300], 1200, p=[0.1, 0.1, 0.3, 0.3, 0.19, 0.01])
        documents = [None if n < 0 else list(itertools.islice(tokens, n)) for n in lengths]
        notes = [{"url": name * (row % 700), "tags": [row] * (row % 3)} for row in range(1200)]
        notes[::11] = [None] * len(notes[::11])
        path = tmp_path / f"{name}.parquet"
        pq.write_table(pa.table({"tokens": documents, "note": notes}), path, row_group_size=500)
        for row, (document, note) in enumerate(zip(documents, notes, strict=True)):
            rows |= dict.fromkeys(document or (), (note, str(path), row))
    whole = {"split": False, "overlong": "split"} if seed % 2 else {}
    plain = Spec(
        tmp_path,
        16,
        pack=Pack("tokens", 37, **whole),
        shuffle=[False, True, "global"][seed % 3],
        remainder="pad",
        filter=[("_row", "!=", 5)] if seed % 4 > 1 else None,
    )
    spec = replace(plain, columns={"note": "note", "file": "_file", "row": "_row"})
    options = {"output": "numpy", "cache": "disk" if seed > 5 else False, "store": tmp_path / "_s"}
    with Client(spec, **options) as client, Client(plain, output="numpy") as without:
        for batch, same in zip(client, without, strict=True):
            assert (batch["tokens"] == same["tokens"]).all()
            lists = zip(*(batch[name].to_pylist() for name in ("note", "file", "row")), strict=True)
            is_first = (batch["positions"] == 0) & (batch["segment_ids"] > 0)
            for row, firsts, values in zip(batch["tokens"], is_first, lists, strict=True):
                assert list(zip(*values, strict=True)) == [rows[token] for token in row[firsts]]


def test_a_document_of_only_its_eos_is_a_segment_with_a_value(tmp_path):
    pq.write_table(pa.table({"tokens": [[5, 6], [], None, [7, 8, 9]]}), tmp_path / "a.parquet")
    spec = Spec(tmp_path, 2, columns=["tokens", "_row"], pack=Pack("tokens", 5, eos=1))
    with Client(replace(spec, transform=lambda batch: batch), output="numpy") as client:
        assert next(iter(client))["_row"].to_pylist() == [[0, 1, 3], [3]]


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("is_named", "weights"), [(True, [0, 2, 1]), (False, [0, 2, 1]), (True, "size")]
)
def test_each_segment_names_its_source_and_the_stream_stays_the_same(tmp_path, is_named, weights):
    paths = [write_documents(tmp_path / f"{n}.parquet", [[n] * 3] * 40) for n in range(3)]
    mix = Mix(dict(zip("xyz", paths, strict=True)) if is_named else paths, weights)
    plain = Spec(mix, 4, pack=Pack("tokens", 7), steps_per_epoch=9, shuffle=True).split([0.7, 0.3])[
        0
    ]
    with Client(plain, output="numpy") as client:
        state, expected = client.state_dict(), [batch["tokens"].tolist() for batch in client]
    with Client(replace(plain, columns=["_source"]), output="numpy") as client:
        client.load_state_dict(state)
        batches = list(client)
    assert [batch["tokens"].tolist() for batch in batches] == expected
    for batch in batches:
        firsts = [row[at == 0] for row, at in zip(batch["tokens"], batch["positions"], strict=True)]
        names = [["xyz"[n] if is_named else n for n in row] for row in firsts]
        assert batch["_source"].to_pylist() == names


def test_a_column_that_is_not_packed_takes_no_options():
    with pytest.raises(SpecError, match=r'"y" is not packed.*each segment'):
        Spec("corpus", 2, columns={"y": Column("y", dtype="int8")}, pack=Pack("tokens", 4))


@pytest.mark.parametrize("token", [{"eos": 256}, {"pad": -1}], ids=str)
def test_a_special_token_that_does_not_fit_the_type_is_refused(tmp_path, token):
    source = write_documents(tmp_path / "a.parquet", [[1]], "uint8")
    with pytest.raises(SpecError, match="uint8"):
        epoch(Spec(source, 2, pack=Pack("tokens", 4, **token)))


def test_a_null_token_is_an_error_unless_filled(tmp_path):
    spec = Spec(write_documents(tmp_path / "a.parquet", [[3, None]]), 1, pack=Pack("tokens", 2))
    with pytest.raises(DataError, match="null"):
        epoch(spec)
    assert epoch(replace(spec, fill=9))[0]["tokens"] == [[3, 9]]


@pytest.mark.parametrize("last", [[9], [], None])
def test_tokens_are_counted_from_a_footer_only_where_it_proves_them(tmp_path, last):
    """A spoiled page shows whether it was read."""
    spoil(path := write_documents(tmp_path / "a.parquet", [[5, 6, 7], last]), 0)
    spec = Spec(path, 1, pack=Pack("tokens", 2, eos=1))
    with contextlib.nullcontext() if last else pytest.raises(DataError, match="corrupt"):
        assert len(Client(spec, output="numpy")) == 3
