"""Converted formats through a client: made once, and like any other source from there on."""

import gzip
import json
import shutil

import pyarrow as pa
import pytest
from order.reference import take

from shmloader import (
    Client,
    Column,
    DataError,
    Mix,
    Pack,
    Prepare,
    Source,
    Spec,
    SpecError,
    StoreError,
)
from support.converting import archive, lines
from support.data import public_data
from support.errors import raises_code
from support.reading import batches, read, write
from support.serving import serving_files

#: So many rows of 4 KiB fill two shards and a half.
COUNT = 5000


def document(number):
    late = {"score": number + 0.5, "late": "2024-01-01"} if number > 4500 else {}
    return {"id": number, "score": number, "text": "x" * 4096} | late


@pytest.fixture(scope="module", autouse=True)
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "a.jsonl"
    path.write_bytes(lines(map(document, range(COUNT))))
    return path


def lateness(table):
    return {"id": table["id"], "is_late": table["late"].is_valid()}


def evens(table):
    return {"id": table["id"].to_numpy()[table["id"].to_numpy() % 2 == 0]}


def test_shards_of_one_file_widen_and_count_as_that_file(large):
    found = read(large, 500, columns=["id", "score", "late", "_row", "_file"])
    assert found["id"] == found["_row"] == list(range(COUNT))
    for name in ("score", "late"):
        assert found[name] == [document(number).get(name) for number in range(COUNT)]
    assert set(found["_file"]) == {str(large)}
    prepared = read(large, 500, prepare=lateness, columns=["id", "_row", "is_late"])
    assert prepared["id"] == prepared["_row"] == list(range(COUNT))
    assert prepared["is_late"] == [number > 4500 for number in range(COUNT)]


@pytest.mark.parametrize(("shuffle", "prepare"), [(True, None), ("global", evens)])
def test_a_mix_resumes_exactly_whatever_becomes_of_the_store(large, tmp_path, shuffle, prepare):
    rows = lines({"id": -n} for n in range(1, 200))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(rows))
    write(tmp_path / "c.parquet", {"id": range(9000, 9100)})
    mix = Mix([large, tmp_path / "b.jsonl.gz", tmp_path / "c.parquet"], [2, 1, 1])
    fields = {"shuffle": shuffle, "prepare": prepare, "filter": [("id", "<", 9050)]}
    spec, store = Spec(mix, 16, columns=["id"], steps_per_epoch=100, **fields), tmp_path / "store"
    with Client(spec, output="numpy", store=store) as client:
        assert client.files[0] == [str(large)]
        take(client, 5)
        state, expected = client.state_dict(), take(client, 110)
    with Client(spec, output="numpy", store=store) as client:
        assert client.stats()["store"]["written_bytes"] < 1 << 20
        shutil.rmtree(store)
        client.load_state_dict(json.loads(json.dumps(state)))
        assert take(client, 110) == expected
    ids = {number for batch in expected for number in batch["id"]}
    assert min(ids) < 0
    assert 9000 < max(ids) < 9050


def test_a_bad_line_in_a_later_shard_has_its_number_in_the_file(large, tmp_path, caplog):
    content = large.read_bytes().replace(b'"id": 4400,', b"?").replace(b'"id": 4900,', b"?")
    (path := tmp_path / "a.jsonl").write_bytes(content)
    found = read(path, 500, columns=["id"], on_error="mask")["id"]
    assert found == [number for number in range(COUNT) if number not in (4400, 4900)]
    (warning,) = [text for text in caplog.messages if "a.jsonl" in text and "Keeping" not in text]
    assert "Leaving out 2 " in warning
    assert "a.jsonl, line 4401, is not valid JSON" in warning
    with pytest.raises(DataError, match=r"a\.jsonl, line 4401, is not valid JSON"):
        read(path)


def test_a_changed_file_is_converted_again_and_folders_give_columns(tmp_path):
    (path := tmp_path / "day=3" / "a.jsonl").parent.mkdir()
    for number in (1, 2):
        path.write_bytes(lines([{"id": number}]))
        assert read(tmp_path) == {"id": [number], "day": [3]}


def test_a_store_that_is_too_small_says_so(large, tmp_path):
    with pytest.raises(StoreError, match=f"The files have {large.stat().st_size} bytes"):
        Client(Spec(large, 1), output="numpy", store=tmp_path, store_size="12MiB")


def test_shards_do_not_evict_each_other_however_much_their_file_grows(tmp_path):
    member = gzip.compress(lines([{"text": "x" * 1000}] * 1000))
    (path := tmp_path / "a.jsonl.gz").write_bytes(member * 60 + b"not reached")
    with pytest.raises(StoreError, match="raise store_size"):
        Client(Spec(path, 1), output="numpy", store=tmp_path / "store", store_size="20MiB")


PHOTOS = {"9/b.jpg": b"\xff\xd8\xff", "10/a2.jpg": b"2", "10/a10.jpg": b"", "cat/deep/c.txt": b"1"}
LOOSE = {"bytes": [*PHOTOS.values()], "path": [*PHOTOS], "label": [1, 0, 0, 2]}


def test_loose_files_are_rows_in_natural_order_with_their_folders_as_labels(tmp_path):
    for name, content in PHOTOS.items():
        for split in ("train", "val"):
            (path := tmp_path / split / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    root = tmp_path / "train"
    assert read(Source(tmp_path, format="files", split="train")) == LOOSE
    assert read(Source(root / "10", format="files"))["label"] == [None, None]
    with pytest.raises(SpecError, match=r'is an image.*format="files"'):
        read(root / "9")
    assert read(Source(root / "9*/*", format="files"))["path"] == ["9/b.jpg"]
    listed = Source([root / name for name in PHOTOS], format="files")
    assert read(listed, columns=["_file", "label"]) == {
        "_file": [str(root / name) for name in PHOTOS],
        "label": LOOSE["label"],
    }
    (root / "notes.md").write_text("")
    source, columns = Source(root, format="files"), {"label": Column("label", fill=-1)}
    with Client(Spec(source, 5, columns=columns), output="numpy") as client:
        assert client.files == [[str(root / name) for name in [*PHOTOS, "notes.md"]]]
        assert next(iter(client))["label"].tolist() == [*LOOSE["label"], -1]
    with pytest.raises(SpecError, match=r"in no class folder, such as .*notes\.md"):
        read(source, columns=["label"])
    assert read(source, filter=[("label", ">=", 0)]) == LOOSE


def test_remote_files_are_fetched_once_and_no_signature_is_kept(large, tmp_path):
    tar = gzip.compress(archive([("a.cls", b"1"), ("a.txt", b"x"), ("b.cls", b"2")]))
    files = {"/a.jsonl": large.read_bytes(), "/b.tgz": tar}
    with serving_files(files | {f"/p/{name}": data for name, data in PHOTOS.items()}) as server:
        spec = Spec(f"{server.url}/a.jsonl?sig=hush", COUNT, columns=["id"])
        for _ in range(2):
            with Client(spec, output="numpy", store=tmp_path) as client:
                assert next(iter(client))["id"].tolist() == list(range(COUNT))
        assert sum(server.sent) < 1.1 * large.stat().st_size
        samples = {"__key__": ["a", "b"], "cls": [1, 2], "txt": ["x", None]}
        assert read(f"{server.url}/b.tgz") == samples
        assert read(Source(f"{server.url}/p/", format="files")) == LOOSE
    assert not any(b"hush" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_public_files_give_what_python_reads_from_them():
    for name, opener in (("gsm8k-test.jsonl", open), ("peps.jsonl.gz", gzip.open)):
        with opener(path := public_data("text") / name, "rb") as file:
            rows = list(map(json.loads, file))
        assert read(path) == {key: [row[key] for row in rows] for key in rows[0]}
    samples = read(public_data("webdataset"))
    assert len(samples["cls"]) == 90
    assert all(image.startswith(b"\x89PNG") for image in samples["png"])
    photos = read(Source(root := public_data("photos"), format="files"))
    assert photos["bytes"] == [(root / path).read_bytes() for path in photos["path"]]
    assert set(photos["label"]) == set(range(17))


def test_a_store_in_the_folder_of_its_data_is_not_read_as_data(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    for _ in range(2):
        spec = Spec(Source(tmp_path, format="files"), 8, columns=["path"])
        with Client(spec, output="numpy", store=tmp_path / "store") as client:
            assert [batch["path"].to_pylist() for batch in client] == [["a.txt"]]


def test_errors_say_what_to_do_about_columns_before_and_after_prepare(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1, "meta": "a"}\n{"id": 2, "meta": 3}\n')
    with pytest.raises(SpecError, match=r'choose from "id", "meta"$'):
        batches(tmp_path, columns=["absent"])
    prepare = Prepare(lambda table: {"n": table["id"]}, columns=["id"])
    with raises_code("unknown_column"):
        batches(tmp_path, prepare=prepare, filter=[("id", ">", 1)])


def test_a_scheduled_mix_of_converted_and_filtered_text_is_prepared_packed_and_shuffled(tmp_path):
    web = lines({"text": f"{n} {n}"} for n in range(100, 140))
    (tmp_path / "a.jsonl.zst").write_bytes(pa.compress(web, "zstd", asbytes=True))
    code = {"text": [f"{n} {n}" for n in range(200, 280)], "stars": [0, 9] * 40}
    starred = Source(write(tmp_path / "b.parquet", code), filter=[("stars", ">", 5)])

    def tokenise(table):
        return {"tokens": [list(map(int, text.split())) for text in table["text"].to_pylist()]}

    spec = Spec(
        Mix([Source(tmp_path / "*.jsonl.zst"), starred], {0: [3, 1], 2: [1, 3]}),
        20,
        prepare=Prepare(tokenise, columns=["text"], key="numbers"),
        pack=Pack("tokens", 3, eos=1),
        shuffle="global",
        steps_per_epoch=4,
    )
    with Client(spec, output="numpy", store=tmp_path / "store") as client:
        found = [batch["tokens"].tolist() for batch in client]
    assert [sum(row[0] < 200 for row in batch) for batch in found] == [15, 15, 5, 5]
    rows = [row for batch in found for row in batch]
    assert sorted(rows) == [[n, n, 1] for n in (*range(100, 140), *range(201, 280, 2))]
