"""A `Source`'s own split, filter and `prepare`, and the list of the files that are read."""

import json

import pyarrow.compute as pc
import pytest

from shmloader import Client, Mix, Source, Spec, SpecError, StateError
from support.data import ids, table, write_shards
from support.reading import read, write


def test_loose_files_of_a_split_are_labelled_by_the_folders_below_it(disk):
    names = ["train/cat/test_1.bin", "train/train/2.bin", "val/cat/3.bin", "val/train/4.bin"]
    disk.put(*names)
    assert disk.list(split="train", format="files") == names[:2]
    assert read(Source(disk.root, format="files", split="train"))["label"] == [0, 1]


def test_converted_rows_are_filtered_too(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(f'{{"id": 1}}\n{{"id": 2, "s": "{split}"}}\n')
    source = Source(tmp_path, split="test", filter=[("id", ">", 1)])
    assert read(source) == {"id": [2], "s": ["test"]}


def test_each_source_has_its_own_filter_before_the_specs(tmp_path):
    first = write(tmp_path / "a.parquet", {"id": range(100), "stars": [0, 9] * 50})
    second = write(tmp_path / "b.parquet", {"id": range(100, 200), "stars": ["no", "yes"] * 50})
    sources = [
        Source(first, filter=[("stars", ">", 5)]),
        Source(second, filter=pc.field("stars") == "no"),
    ]
    mix, late = Mix(sources, [1, 1]), [("id", "not in", [1, 100])]
    found = read(mix, 14, columns=["id"], filter=late, steps_per_epoch=7)["id"]
    assert sorted(found) == [*range(3, 100, 2), *range(102, 200, 2)]
    with pytest.raises(SpecError, match='did you mean "stars"'):
        read(Source(first, filter=[("star", ">", 5)]))


def test_a_sources_filter_comes_before_its_prepare_and_names_its_entries(tmp_path):
    folder = write_shards(tmp_path / "data")

    def negated(rows):
        assert rows.num_rows
        return {"id": pc.negate(rows["id"])}

    for least in (990, 995):
        source = Source(folder, filter=[("id", ">=", least)], prepare=negated)
        spec = Spec(source, 8, prepare=lambda rows: 1 / 0, filter=[("id", ">", -999)])
        with Client(spec, output="numpy", store=tmp_path / "store", cache="disk") as client:
            assert ids(client) == [-n for n in range(least, 999)]


def test_a_state_covers_a_sources_filter_and_says_how_to_pin_files(tmp_path):
    folder = write_shards(tmp_path)

    def client(path, odd):
        filter = [("id", "in", list(range(odd, 1000, 2)))]
        return Client(Spec(Source(path, filter=filter), 8, shuffle=True), output="numpy")

    with client(folder, 0) as first:
        next(stream := iter(first))
        state, (files,) = first.state_dict(), first.files
        rest = ids(stream)
    assert files == [str(folder / f"part-{n}.parquet") for n in range(7)]
    with client(folder, 1) as other, pytest.raises(StateError, match="keeps other rows"):
        other.load_state_dict(state)
    write(folder / "late.parquet", table(0, 5))
    with client(folder, 0) as grown, pytest.raises(StateError, match=r"save client\.files"):
        grown.load_state_dict(state)
    with client(files, 0) as pinned:
        pinned.load_state_dict(state)
        assert ids(pinned) == rest


def test_sources_are_written_in_spec_files(tmp_path):
    (tmp_path / "beside_sources.py").write_text("def f(rows):\n    return rows\n")
    own = {"split": "test", "filter": [["id", ">", 1]], "prepare": "beside_sources:f"}
    source = {"sources": ["a", {"path": "b", **own}], "weights": [1, 2]}
    path = tmp_path / "spec.json"
    path.write_text(json.dumps({"source": source, "batch_size": 2, "steps_per_epoch": 1}))
    assert Spec.load(path).source == Mix([tmp_path / "a", Source(tmp_path / "b", **own)], [1, 2])
    path.write_text(json.dumps({"source": {"path": "t", "version": 2**62 + 1}, "batch_size": 2}))
    assert Spec.load(path).source == Source(tmp_path / "t", version=2**62 + 1)


def test_what_does_not_suit_a_source_is_refused(tmp_path):
    with pytest.raises(SpecError, match="format"):
        Source("a", format="hudi")
    with pytest.raises(SpecError, match="put several in a Mix"):
        Spec([Source("a"), "b"], 1)
    with pytest.raises(SpecError, match="has no versions"):
        read(Source(write_shards(tmp_path), version=1))
