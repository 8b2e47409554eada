"""A class has one label, however its folder is reached."""

import itertools
import os
import random

import pytest

from shmloader import Client, DataError, Image, Mix, Source, Spec, SpecError, StateError
from shmloader.dataset.classes import decoded_kinds, paths_below, with_labels
from shmloader.protocol.requests import ListFiles
from shmloader.spec import read_sources
from shmloader.workers.listing import classes as listing_classes
from shmloader.workers.listing.source import listing_of
from support.images import encoded, picture
from support.serving import serving_files

PNG = encoded(picture(8, 8), "PNG")
IMAGES = {"x": Image("bytes", 4), "y": "label"}


def write(root, paths):
    for path in paths.split() if isinstance(paths, str) else paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(PNG if "png" in path else b"words")
    return root


def files(path, **options):
    return Source(path, format="files", **options)


def labelled(source, columns=None):
    """The list of classes, and for each source the label of each of its files."""
    spec = Spec(source, 1, columns=columns, steps_per_epoch=1)
    sources = read_sources(spec)
    listings = [
        listing_of(
            ListFiles(
                b"/",
                b"",
                b"",
                format="files",
                split=each.split,
                media=decoded_kinds(spec),
                finds_classes=not each.classes,
            ),
            list(map(os.fsencode, each.paths)),
        )
        for each in sources
    ]
    found = with_labels(spec, sources, listings)
    labels = (dict(zip(paths_below(each), each.labels, strict=True)) for each in found.listings)
    return list(found.classes), *labels


@pytest.mark.parametrize("seed", range(6))
def test_all_splits_have_one_list_however_they_are_named(tmp_path, seed):
    rng, names = random.Random(seed), ["10", "9", "ant", "bee", "crab", "train"]
    splits = rng.choice([("train", "val", "test"), ("train2017", "val2017"), ("training", "dev")])
    own = {split: rng.sample(names, rng.randint(2, 5)) for split in splits}
    write(tmp_path, [f"{split}/{name}/1.png" for split in splits for name in own[split]])
    (tmp_path / splits[1] / "empty").mkdir()
    expected = sorted(set(itertools.chain(*own.values())))
    sources = [files(tmp_path, split="all"), files([tmp_path / split for split in splits])]
    for split in splits:
        folder = tmp_path / split
        sources += [files(tmp_path, split=split), files(folder), files(f"{folder}/*/*.png")]
        sources += [files(folder, split=split), files(f"{folder}/{{{','.join(own[split])}}}/*")]
        sources += [files(f"{tmp_path}/{split}*/*/*"), files(sorted(folder.glob("*/*")))]
    for source in sources:
        classes, labels = labelled(source)
        assert classes == expected, source
        assert labels
        assert [classes[n] for n in labels.values()] == [path.split("/")[-2] for path in labels]


def test_classes_are_found_above_and_below_the_root(tmp_path):
    write(tmp_path, "data/train/a/1.png data/train/b/1.png data/val/b/2.png")
    classes, labels = labelled(files(tmp_path, split="all"))
    assert (classes, list(labels.values())) == (["a", "b"], [0, 1, 1])
    assert labelled(files([tmp_path / "data/val/b/2.png"]), IMAGES) == (["a", "b"], {"2.png": 1})


@pytest.mark.parametrize(
    ("paths", "folder", "classes"),
    [
        ("pets_train/a/1 pets_train/b/1 pets_val/b/1 cars_val/z/1", "pets_val", "a b"),
        ("train/images/a/1 train/images/b/1 val/images/b/1", "val/images", "a b"),
        ("train/a/1 train/b/1 train/c/1 ood/aa/1 ood/c/1", "ood", "a b c aa"),
        ("train/a/1 train/b/1 cars/y/1 cars/z/1", "cars", "y z"),
        ("train/n1/1 train/n2/1 val/images/1 test/2", "train", "n1 n2"),
        ("photos/bus/1 photos/train/1", "photos", "bus train"),
        ("day/a/1 day/b/1 day/c/1 night/a/1 night/c/1 logs/run/1", "night", "a b c"),
        ("photos/a/1 photos/b/1 val/b/1", "val", "a b"),
        ("train_aug/a/1 train_aug/b/1 train_aug/c/1 test_hard/c/1", "test_hard", "a b c"),
        ("large/a/1 large/b/1 large/c/1 small/c/1", "small", "c"),
        ("one/a/1 one/b/1 two/b/1 w/1 x/1 y/1 z/1", "two", "b"),
    ],
)
def test_only_splits_of_the_same_data_share_classes(tmp_path, paths, folder, classes):
    assert labelled(files(write(tmp_path, paths) / folder))[0] == classes.split()


@pytest.mark.parametrize(
    "folders", ["seg_train/seg_train seg_test/seg_test", "train/train test", "train/imgs test/imgs"]
)
def test_the_one_folder_that_holds_a_splits_classes_is_no_class(tmp_path, folders):
    train, test = folders.split()
    write(tmp_path, f"{train}/a/1 {train}/b/1 {test}/b/1")
    by_path = [files(tmp_path / folder) for folder in (test, test.partition("/")[0])]
    for source in (*by_path, files(tmp_path, split="test"), files(tmp_path, split="all")):
        classes, labels = labelled(source)
        assert classes == ["a", "b"], source
        assert [classes[n] for n in labels.values()] == [path.split("/")[-2] for path in labels]
    top = train.partition("/")
    assert set(labelled(files(tmp_path / top[0], classes=[top[2]]))[1].values()) == {0}


def test_splits_that_a_card_names_share_their_classes(tmp_path):
    root = write(tmp_path / "pets", "data/a/ant/1 data/a/bee/1 data/a/crab/1 data/b/crab/1")
    (root / "README.md").write_text(
        "---\nconfigs:\n- config_name: default\n  data_files:\n"
        "  - {split: train, path: data/a/**}\n  - {split: test, path: data/b/**}\n---\n"
    )
    for split, expected in {"train": [0, 1, 2], "test": [2], "all": [0, 1, 2, 2]}.items():
        classes, labels = labelled(files(root, split=split))
        assert (classes, list(labels.values())) == (["ant", "bee", "crab"], expected)


def test_a_split_with_one_folder_of_unsorted_files_has_no_labels(tmp_path):
    write(tmp_path, "train/n1/images/1 train/n2/images/1 val/images/1")
    assert labelled(files(tmp_path, split="val")) == (["n1", "n2"], {"images/1": None})


def test_a_folder_that_holds_all_files_is_a_class_only_if_nothing_else_can_be(tmp_path):
    write(tmp_path, "zip/pets/cat/1 zip/pets/dog/1 flat/train/1 one/cat/images/1")
    assert labelled(files(tmp_path / "zip"))[1] == {"pets/cat/1": 0, "pets/dog/1": 1}
    assert labelled(files(tmp_path / "zip", classes=["pets"]))[1]["pets/dog/1"] == 0
    assert labelled(files(tmp_path / "flat")) == ([], {"train/1": None})
    assert labelled(files(tmp_path / "one")) == (["cat"], {"cat/images/1": 0})


def test_a_mix_has_one_list_and_a_source_that_joins_later_moves_no_label(tmp_path):
    write(tmp_path, "studio/dog/1 studio/fox/1 street/cat/1 street/dog/1")
    sources = [files(tmp_path / "studio"), files(tmp_path / "street")]
    assert labelled(Mix(sources, [1, 1])) == (
        ["cat", "dog", "fox"],
        {"dog/1": 1, "fox/1": 2},
        {"cat/1": 0, "dog/1": 1},
    )
    assert labelled(Mix(sources, {0: [1, 0], 5: [1, 1]}))[0] == ["dog", "fox", "cat"]


def test_a_class_that_is_spelled_in_two_ways_is_not_made_into_two(tmp_path):
    write(tmp_path, "pets/train/Cat/1 pets/val/cat/1 abc/train/A/1 abc/train/a/1 abc/val/a/1")
    with pytest.raises(SpecError, match=r"'Cat' .* spelled 'cat'"):
        labelled(files(tmp_path / "pets/val"))
    assert labelled(files(tmp_path / "abc/val")) == (["A", "a"], {"a/1": 1})


def test_remote_splits_share_their_classes(tmp_path):
    paths = ("train/ant/1.png", "train/sea lion/1.png", "train/bee/Thumbs.db", "val/sea lion/1.png")
    with serving_files({f"/pets/{path}": PNG for path in paths}) as server:
        for source in (files(f"{server.url}/pets/val/"), files(f"{server.url}/pets/", split="val")):
            with Client(Spec(source, 1, columns=IMAGES), output="numpy", workers=1) as client:
                assert client.classes == ["ant", "sea lion"]
                assert next(iter(client))["y"].tolist() == [1]


def test_remote_folders_with_much_the_same_classes_share_them():
    paths = ("day/ant/1.png", "day/sea lion/1.png", "night/sea lion/1.png")
    with serving_files({f"/pets/{path}": PNG for path in paths}) as server:
        spec = Spec(files(f"{server.url}/pets/night/"), 1, columns=IMAGES)
        with Client(spec, output="numpy", workers=1) as client:
            assert client.classes == ["ant", "sea lion"]
            assert next(iter(client))["y"].tolist() == [1]


def test_given_classes_fix_the_labels_of_every_source(tmp_path):
    write(tmp_path, "a/cat/1 a/dog/1 b/dog/1")
    given = files(tmp_path / "a", classes=["dog", "owl", "cat"])
    assert labelled(Mix([given, files(tmp_path / "b")], [1, 1])) == (
        ["dog", "owl", "cat"],
        {"cat/1": 2, "dog/1": 0},
        {"dog/1": 0},
    )
    assert labelled(files(tmp_path / "a/cat", classes=["dog", "cat"]))[1] == {"1": 1}
    with pytest.raises(SpecError, match='"cat", which classes lacks'):
        labelled(files(tmp_path / "a", classes=["dog"]))
    with pytest.raises(SpecError, match="give one list"):
        labelled(Mix([given, files(tmp_path / "b", classes=["dog"])], [1, 1]))


def test_only_images_are_rows_and_classes_where_images_are_decoded(tmp_path):
    write(tmp_path, "train/README.md train/a/1.png train/a/1.txt train/a/png train/a/notes")
    write(tmp_path, "train/b/1.heic train/boxes/1.xml val/annotations/1.json val/c/png.1")
    assert labelled(files(tmp_path / "train"), IMAGES) == (
        ["a", "b", "c"],
        {"a/1.png": 0, "a/png": 0, "b/1.heic": 1},
    )
    assert len(labelled(files(tmp_path / "train"))[1]) == 7
    named = [tmp_path / "train/a/1.png", tmp_path / "train/a/1.txt"]
    assert len(labelled(files(named), IMAGES)[1]) == 2


def test_splits_that_cannot_be_listed_need_classes_if_labels_are_read(tmp_path, monkeypatch):
    def refuse(folder, storage):
        raise DataError(f"{folder} cannot be listed")

    monkeypatch.setattr(listing_classes, "children", refuse)
    write(tmp_path, "val/a/1 photos/a/1")
    with pytest.raises(SpecError, match=r'cannot be listed.*classes=\["a"\]'):
        labelled(files(tmp_path / "val"))
    assert labelled(files(tmp_path / "val"), ["bytes"])[0] == ["a"]
    assert labelled(files(tmp_path / "val", classes=["z", "a"]))[1] == {"a/1": 1}
    assert labelled(files(tmp_path / "photos"))[1] == {"a/1": 0}


def test_a_state_is_refused_only_if_labels_that_it_read_have_moved(tmp_path):
    def client(columns, **options):
        spec = Spec(files(tmp_path / "val", **options), 2, columns=columns)
        return Client(spec, output="numpy", workers=1)

    write(tmp_path, "val/ant/1.png val/crab/1.png")
    unlabelled = {"x": IMAGES["x"]}
    with client(IMAGES) as one, client(unlabelled) as other:
        states = one.state_dict(), other.state_dict()
    write(tmp_path, "train/bee/1.png")
    with client(IMAGES) as moved:
        assert moved.classes == ["ant", "bee", "crab"]
        assert next(iter(moved))["y"].tolist() == [0, 2]
        with pytest.raises(StateError, match=r'classes=\["ant", "crab"\]'):
            moved.load_state_dict(states[0])
    with client(IMAGES, classes=["ant", "crab"]) as one, client(unlabelled) as other:
        one.load_state_dict(states[0])
        other.load_state_dict(states[1])
        assert next(iter(one))["y"].tolist() == [0, 1]
