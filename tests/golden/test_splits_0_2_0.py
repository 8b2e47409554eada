"""States of 0.2.0's splits, which came after `prepare` and knew files by their base names.

Leave `0.2.0/splits.json` alone: that release wrote it, from the `Spec`s below.
"""

import dataclasses
import json
import shutil
import tarfile
import zlib
from pathlib import Path

import pytest

from shmloader import Client, Mix, Pack, Prepare, Source, Spec, StateError, Subset
from shmloader.protocol.recipe import Recipe, packed_filter, unpacked_filter

RECORDS = Path(__file__).with_name("0.2.0")
AFTER = 4


def tokenised(table):
    return {"id": table["id"], "tokens": [list(t.encode()) for t in table["text"].to_pylist()]}


def doubled(table):
    return table.select(["id", "day"]).take([n // 2 for n in range(2 * len(table))])


def backwards(table):
    return {"id": table["id"].to_pylist()[::-1]}


def named(table):
    return {"path": table["path"]}


def labelled(table):
    return {"label": table["label"]}


def part(source, function=None, by=None, **fields):
    prepare = function and Prepare(function, key=function.__name__)
    fields = {"columns": ["id"], "shuffle": True, "seed": 7, "shuffle_window": 128} | fields
    return Spec(source, 4, prepare=prepare, subset=Subset(0.1, 0.7, by), **fields)


def sound_specs(data):
    """Their parts have the same rows today."""
    photos = Source(data / "photos" / "train", format="files")
    whole = Pack("tokens", 64, split=False, overlong="truncate")
    return {
        "one_for_one": part(data / "flat", tokenised),
        "packed": part(data / "lines", tokenised, columns=None, pack=Pack("tokens", 8, eos=0)),
        "packed_whole": part(data / "flat", tokenised, columns=None, pack=whole, shuffle="global"),
        "by_column": part(data / "flat", doubled, "id"),
        "by_file": part(data / "hive", doubled, "_file"),
        "by_partition": part(data / "hive", doubled, "part"),
        "loose": part(photos, named, columns=None),
        "mix": part(
            Mix(
                [data / "flat", Source(data / "lines", prepare=Prepare(tokenised, key="t"))], [1, 1]
            ),
            steps_per_epoch=9,
        ),
        "nested": part(data / "nested"),
        "nested_by_group": part(data / "nested", by="_group"),
        "namesakes_by_column": part(data / "namesakes", by="id"),
    }


def unsound_specs(data):
    photos = Source(data / "photos" / "train", format="files")
    return {
        "chunks": part(data / "flat", doubled),
        "reordered": part(data / "lines", backwards),
        "loose_by_number": part(photos, labelled, columns=None),
        "namesakes": part(data / "namesakes"),
    }


def unpack(folder):
    with tarfile.open(RECORDS / "data.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    for name in "ab":
        for copy in (f"nested/{name}/{name}.parquet", f"namesakes/{name}/data.parquet"):
            (folder / copy).parent.mkdir(parents=True)
            shutil.copy(folder / "flat" / f"{name}.parquet", folder / copy)
    return folder


def taken(client, count=AFTER):
    batches = zip(range(count), client.repeat(), strict=False)
    return [{name: values.tolist() for name, values in batch.items()} for _, batch in batches]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("data"))


def recorded(name):
    return json.loads((RECORDS / "splits.json").read_text())[name]


def opened(spec, data):
    return Client(spec, output="numpy", store=data / "store")


@pytest.mark.parametrize("name", sound_specs(Path()))
def test_a_state_whose_part_has_the_same_rows_loads_unchanged(name, data):
    run = recorded(name)
    with opened(sound_specs(data)[name], data) as client:
        fresh, first = client.state_dict(), taken(client)
        client.load_state_dict(run["state"])
        assert len(client) == run["steps"] and taken(client, 1) == run["batches"][:1]
        later = client.state_dict()
        client.load_state_dict(fresh)
        assert taken(client) == first
        client.load_state_dict(later)
        assert taken(client, AFTER - 1) == run["batches"][1:]


@pytest.mark.parametrize("name", unsound_specs(Path()))
def test_any_other_state_is_refused_with_the_change_that_loads_it(name, data):
    run, spec = recorded(name), unsound_specs(data)[name]
    legacy = Subset(0.1, 0.7, legacy=True)
    with opened(spec, data) as client:
        before = client.state_dict()
        with pytest.raises(StateError) as refusal:
            client.load_state_dict(run["state"])
        assert f"dataclasses.replace(spec, subset={legacy!r})" in str(refusal.value)
        assert client.state_dict() == before
    with opened(dataclasses.replace(spec, subset=legacy), data) as client:
        client.load_state_dict(run["state"])
        assert taken(client) == run["batches"]


def test_a_sources_filter_is_encoded_as_in_the_names_of_rows_that_0_2_0_prepared():
    recipe = Recipe(
        (), filter=b"f", filter_schema=b"s", filter_sources=(("a", "b"),), pandas_ranges=("r",)
    )
    content = packed_filter(recipe)
    assert (
        zlib.decompress(content).hex()
        == "dc0010909090c400c0c40166c401739192a161a162c2c091a172c400c090c0c0"
    )
    assert unpacked_filter(content) == recipe
