"""Files of ids give the documents that their makers' readers give."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

from shmloader import Client, DataError, Mix, Pack, Source, Spec
from support.arrays import llm_c, megatron, npy, write_megatron
from support.errors import raises_code
from support.reading import batches, read, write
from support.serving import serving_files

DOCUMENTS = [[[1, 2], [3]], [], [[4, 5, 6]], [[], [7]], [[8], [9], [10]]]
JOINED = [[1, 2, 3], [], [4, 5, 6], [7], [8, 9, 10]]


def test_a_real_pair_gives_the_sequences_that_its_index_describes():
    folder = Path(os.environ.get("SHMLOADER_TEST_DATA", "/none"), "megatron")
    if not folder.exists():
        pytest.skip("needs $SHMLOADER_TEST_DATA")
    prefix = folder / "ag_news_prompt_inputs_document"
    index = prefix.with_suffix(".idx").read_bytes()
    (count,) = struct.unpack_from("<Q", index, 18)
    lengths = np.frombuffer(index, "<i4", count, 34)
    starts = np.frombuffer(index, "<i8", count, 34 + 4 * count)
    expected = [
        np.fromfile(prefix.with_suffix(".bin"), "<i4", length, offset=start).tolist()
        for start, length in zip(starts, lengths, strict=True)
    ]
    assert len(expected) == 100
    assert read(prefix)["tokens"] == read(folder)["tokens"] == expected


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "int64"])
def test_a_document_is_its_sequences_joined(tmp_path, dtype):
    assert read(write_megatron(tmp_path / "a", DOCUMENTS, dtype=dtype))["tokens"] == JOINED


def test_every_way_to_name_a_pair_reads_it_once(tmp_path):
    prefix = write_megatron(tmp_path / "web.v1_text_document", DOCUMENTS)
    (prefix / "cache").mkdir(parents=True)
    (prefix / "cache/0f-GPTDataset-train-sample_index.npy").write_bytes(npy(np.arange(4)))
    (tmp_path / "web_train_indexmap_8ns_2sl_1s_doc_idx.npy").write_bytes(npy(np.arange(4)))
    both = [f"{prefix}.bin", f"{prefix}.idx"]
    for path in (prefix, tmp_path, both, *both, f"{tmp_path}/*.bin", f"{tmp_path}/*.idx"):
        for format in (None, "megatron"):
            assert read(Source(path, format=format))["tokens"] == JOINED, (path, format)


@pytest.mark.parametrize("edges", [[], [0], [0, 1, 2]])
def test_sequences_after_the_last_document_are_not_lost(tmp_path, edges):
    prefix = write_megatron(tmp_path / "a", [[[1, 2], [3], [4]]], edges=edges)
    assert read(prefix)["tokens"] == [[1, 2], [3], [4]]


def test_an_empty_pair_and_the_modes_of_a_multimodal_one_are_no_damage(tmp_path):
    write_megatron(tmp_path / "a", [])
    with open(f"{write_megatron(tmp_path / 'b', DOCUMENTS)}.idx", "ab") as index:
        index.write(bytes(8))
    assert read(tmp_path)["tokens"] == JOINED


@pytest.mark.parametrize("format", [None, "megatron"])
@pytest.mark.parametrize("extension", ["bin", "idx"])
@pytest.mark.parametrize("size", [None, 0, 20, -2])
def test_a_half_that_is_missing_or_cut_is_named_or_left_out(tmp_path, format, extension, size):
    write_megatron(tmp_path / "a", [[[1], [2]]])
    path = Path(f"{write_megatron(tmp_path / 'b', DOCUMENTS * 2)}.{extension}")
    path.unlink() if size is None else path.write_bytes(path.read_bytes()[:size])
    with raises_code("corrupt_file", r"b\.(bin|idx)"):
        batches(Source(tmp_path, format=format))
    assert read(Source(tmp_path, format=format), on_error="mask")["tokens"] == [[1, 2]]


def test_a_damaged_index_never_gives_other_ids(tmp_path):
    random, prefix = np.random.default_rng(0), write_megatron(tmp_path / "a", DOCUMENTS)
    sound, refused = megatron(DOCUMENTS)["idx"], 0
    for _ in range(150):
        content = bytearray(sound)
        place = random.integers(len(sound))
        content[place] ^= 1 << random.integers(8)
        Path(f"{prefix}.idx").write_bytes(content)
        try:
            found = read(prefix)["tokens"]
        except DataError as error:
            assert error.code in ("corrupt_file", "unknown_format") and "a.idx" in str(error)
            refused += 1
            continue
        # Nothing in the format can show an edge that has moved and still lies in order.
        assert [n for each in found for n in each] == list(range(1, 11)), place
        assert found == JOINED or place >= len(sound) - 6 * 8
    assert refused > 100


@pytest.mark.parametrize("shuffle", [False, True, "global"])
@pytest.mark.parametrize("split", [True, False])
def test_a_pair_is_packed_as_its_documents_are_from_parquet(tmp_path, shuffle, split):
    documents = [[list(range(n, n + n % 7))] for n in range(60)]
    table = write(tmp_path / "a.parquet", {"tokens": [each[0] for each in documents]})
    fields = {"pack": Pack("tokens", 8, eos=99, split=split), "shuffle": shuffle}
    assert read(write_megatron(tmp_path / "a", documents), 4, **fields) == read(table, 4, **fields)


@pytest.mark.real_pool
def test_a_remote_pair_is_found_by_its_prefix_and_counted_by_its_index():
    documents = [[np.arange(n, n + 1000)] for n in range(2000)]
    files = {f"/a.{extension}": content for extension, content in megatron(documents).items()}
    with serving_files(files) as server:
        spec = Spec(f"{server.url}/a", 2, pack=Pack("tokens", 1000))
        with Client(spec, output="numpy", workers=1, prefetch=0, memory="2MiB") as client:
            assert len(client) == 1000
            assert sum(server.sent) < len(files["/a.bin"]) // 2
            assert next(iter(client))["tokens"][1].tolist() == list(range(1, 1001))


def flat(path, ids, dtype="uint16"):
    np.asarray(ids, dtype).tofile(path)
    return Source(path, format="tokens", options={"dtype": dtype})


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("eos", [None, 999])
@pytest.mark.parametrize("count", [3, 39, 40, 41])
def test_a_flat_file_is_packed_as_one_document(tmp_path, count, eos, split):
    table = write(tmp_path / "a.parquet", {"tokens": [list(range(1, count + 1))]})
    found = read(
        flat(tmp_path / "a.bin", range(1, count + 1)),
        2,
        pack=Pack("tokens", 8, eos, 7, split=split),
    )
    assert found == read(table, 2, pack=Pack("tokens", 8, eos, 7))


def runs(found):
    """The first id of each row. A row must be one run of ids, and then padding."""
    firsts = []
    for batch in found:
        for ids, segments in zip(batch["tokens"], batch["segment_ids"], strict=True):
            count = segments.sum()
            assert segments.max() == 1 and not ids[count:].any()
            assert (ids[:count] == ids[0] + np.arange(count)).all()
            firsts.append(int(ids[0]))
    return firsts


@pytest.mark.parametrize("steps", [None, 700])
@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_in_any_order_and_on_any_rank_a_row_is_one_run_of_a_file(tmp_path, shuffle, steps):
    # Over 4 MiB, so that an endless stream is not counted first.
    sizes, length = [500_003, 77, 600_000], 512
    starts = np.cumsum([1, *sizes])
    for number, size in enumerate(sizes):
        flat(tmp_path / f"{number}.bin", starts[number] + np.arange(size), "int32")
    source = Source(tmp_path, format="tokens", options={"dtype": "int32"})
    order = {"shuffle": shuffle, "steps_per_epoch": steps, "remainder": "drop"}
    spec = Spec(source, 6, pack=Pack("tokens", length), **order)
    found = []
    for rank in range(3):
        with Client(spec, output="numpy", rank=rank, world_size=3) as client:
            found += runs(each for each in client if each["segment_ids"].any(axis=1).all())
    rows = [
        n
        for start, size in zip(starts, sizes, strict=False)
        for n in range(start, start + size, length)
    ]
    assert set(found) <= set(rows) and len(set(found)) > len(rows) - 6
    assert steps or len(found) == len(set(found))
    if shuffle:
        assert np.histogram(found[:100], 4, (0, starts[-1]))[0].min() > 10


def test_padding_among_other_documents_is_no_segment(tmp_path):
    table = write(tmp_path / "a.parquet", {"tokens": [[7]]})
    mix = Mix([table, flat(tmp_path / "a.bin", [1, 2]), table], "size")
    assert read(mix, 2, pack=Pack("tokens", 6)) == {
        "tokens": [[7, 1, 2, 0, 0, 0], [0, 7, 0, 0, 0, 0]],
        "segment_ids": [[1, 2, 2, 0, 0, 0], [0, 1, 0, 0, 0, 0]],
        "positions": [[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0]],
    }


@pytest.mark.parametrize(
    "content",
    [
        llm_c(np.arange(5, dtype="<u2")),
        llm_c(np.arange(5, dtype="<u4"), 20240801, 7),
        npy(np.arange(5, dtype=">i4")),
    ],
    ids=["gpt-2", "llama-3", "npy"],
)
def test_a_header_gives_the_dtype_and_shows_a_cut(tmp_path, content):
    (path := tmp_path / "a.bin").write_bytes(content)
    assert read(Source(path, format="tokens"))["tokens"] == [[0, 1, 2, 3, 4]]
    with raises_code("invalid_argument", "by its header"):
        batches(Source(path, format="tokens", options={"dtype": "int8"}))
    for size in range(12, len(content), 37):
        path.write_bytes(content[:size])
        with raises_code("corrupt_file", "a.bin.* byte"):
            batches(Source(path, format="tokens"))


def test_what_the_bytes_cannot_show_is_asked_for(tmp_path):
    flat(tmp_path / "train.bin", range(300, 900))
    with raises_code("unknown_format", 'format="tokens"'):
        batches(tmp_path / "train.bin")
    with raises_code("invalid_argument", '"dtype"'):
        batches(Source(tmp_path / "train.bin", format="tokens"))
    with raises_code("unknown_format", "compressed"):
        batches(flat(tmp_path / "train.bin.gz", [1]))


def test_only_files_of_ids_are_read_in_a_folder_of_nanogpt(tmp_path):
    settings = {"format": "tokens", "options": {"dtype": "uint16"}}
    for name in ("input.txt", "meta.pkl", "prepare.py", "tokenizer.bin"):
        (tmp_path / name).write_text("text")
    flat(tmp_path / "a.ids", [5, 6])
    assert read(Source(f"{tmp_path}/*.ids", **settings))["tokens"] == [[5, 6]]
    flat(tmp_path / "train.bin", [1, 2])
    flat(tmp_path / "val.bin", [3])
    assert read(Source(tmp_path, split="train", **settings))["tokens"] == [[1, 2]]
    assert read(Source(tmp_path, split="all", **settings))["tokens"] == [[1, 2], [3]]
    with raises_code("invalid_argument", "split="):
        batches(Source(tmp_path, **settings))


def test_a_split_of_a_flat_file_is_its_start_and_its_end_at_any_length(tmp_path):
    flat(tmp_path / "a.bin", 1 + np.arange(40_960), "int32")
    source = Source(tmp_path, format="tokens", options={"dtype": "int32"})
    for part, length, expected in ((0, 256, range(30_720)), (1, 512, range(30_720, 40_960))):
        spec = Spec(source, 4, pack=Pack("tokens", length), shuffle=True).split([0.75, 0.25])[part]
        with Client(spec, output="numpy") as client:
            assert sorted(n - 1 for batch in client for n in batch["tokens"].ravel()) == [*expected]
