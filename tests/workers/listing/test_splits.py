"""Which files a split or a config has. `datasets` is the oracle."""

import json
import random

import pytest
import yaml

from shmloader import DataError, Source, SpecError
from support.places import Place
from support.reading import read, write

HUB = "data/{}-00000-of-00001.parquet"
USUAL = {
    "train": ["train", "training"],
    "validation": ["validation", "valid", "dev", "val"],
    "test": ["test", "testing", "eval", "evaluation"],
}


def card(*configs):
    return f"---\n{yaml.safe_dump({'license': 'mit', 'configs': list(configs)})}---\n# A\n".encode()


def config(name, default=None, **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return {"config_name": name, "data_files": files} | ({"default": True} if default else {})


@pytest.mark.parametrize(
    ("split", "wanted", "others"),
    [
        ("train", [HUB.format("train")], [HUB.format("test"), "README.md", "train.json"]),
        ("dev", [HUB.format("dev")], [HUB.format("validation")]),
        ("val", [HUB.format("validation")], [HUB.format("train")]),
        ("train", [HUB.format("train")], [HUB.format("auxiliary_train")]),
        ("train_sft", [HUB.format("train_sft")], [HUB.format("train_gen")]),
        ("train", ["train-00000-of-00001.tar"], ["unsupervised-00000-of-00001.tar"]),
        ("validation", ["val/0.parquet"], ["train/0.parquet"]),
        ("dev", ["dev.jsonl"], ["train.jsonl", "val.jsonl"]),
        ("extra", ["extra/data-00000-of-00001.arrow"], ["a/data-00000-of-00001.arrow"]),
        ("test", ["en/test_1.parquet", "fr/test_1.parquet"], ["en/train_1.parquet"]),
        ("test", ["split=test/a.parquet"], ["split=train/a.parquet"]),
        ("train", ["subset=train/a.parquet"], ["subset=test/a.parquet"]),
        ("test", ["c4-test.00000.jsonl.gz"], ["c4-train.00000.jsonl.gz", "README.md"]),
        ("train", ["0.parquet", "1.parquet"], []),
        ("train", ["X_Train.parquet"], ["X_Val.parquet"]),
        ("train", ["train.jsonl", "train_extra.jsonl"], ["test.jsonl"]),
        ("val", ["validation/a.jsonl"], ["train/web_dev.jsonl"]),
        ("train", ["train/test.jsonl", "train/web_dev.jsonl"], ["validation/train.jsonl"]),
        ("train", ["test_run/train.parquet"], ["test_run/eval.parquet"]),
        ("train", ["ab_test_train.parquet"], ["ab_test_val.parquet"]),
        ("test", ["test.parquet"], ["part-0.parquet"]),
    ],
)
def test_a_split_gives_its_own_files(disk, split, wanted, others):
    disk.put(*wanted, *others)
    assert disk.list(split=split) == wanted


def test_each_entry_of_a_list_gives_its_part_of_a_split(disk):
    disk.put("a/train.jsonl", "a/test.jsonl", "b/0.jsonl", "seg_test/0.jsonl")
    disk.put("train/web_dev.jsonl", "train/cooking.jsonl")
    assert disk.list("a", "b", split="train") == ["a/train.jsonl", "b/0.jsonl"]
    assert disk.list("a", "seg_test", split="train") == ["a/train.jsonl"]
    assert disk.list("train", "seg_test", split="test") == ["seg_test/0.jsonl"]
    assert disk.list("a/train.jsonl", "a/test.jsonl", split="test") == ["a/test.jsonl"]
    assert len(disk.list("train", split="train")) == len(disk.list("train")) == 2


@pytest.mark.parametrize(
    ("split", "names", "said"),
    [
        ("train", [HUB.format("train_sft"), HUB.format("train_gen")], "no split .*did you mean"),
        ("train", [HUB.format("test")], 'choose from "test"'),
        ("train", ["dataset_dict.json", "en/0.arrow", "fr/0.arrow"], 'choose from "en", "fr"'),
        ("train", ["split=a/0.parquet", "split=b/0.parquet"], 'choose from "a", "b"'),
        ("test", ["0.parquet"], "leave split out"),
        ("test", ["train/unit_testing.jsonl", "val/a.jsonl"], "has no split"),
        ("train", ["algebra.jsonl", "train_timetables.jsonl"], "may be chance.*algebra"),
        ("train", ["bus/0.parquet", "car/0.parquet", "train/0.parquet"], "may be chance.*bus"),
        ("train", ["a/train.jsonl", "web_dev/train.jsonl"], "may be chance.*web_dev"),
        ("train", ["dev.jsonl", "train.jsonl", "train_dev.jsonl"], "may be chance.*train_dev"),
        ("train", ["training/test.jsonl", "training/train.jsonl"], "may be chance"),
        ("all", ["all/0.parquet", "some/0.parquet"], 'called "all"'),
    ],
)
def test_a_split_that_is_not_there_or_not_clear_is_refused(disk, split, names, said):
    disk.put(*names)
    with pytest.raises(SpecError, match=said):
        disk.list(split=split)


@pytest.mark.parametrize(
    "names",
    [
        (HUB.format("train"), HUB.format("test")),
        ("train-00000-of-00001.parquet", "unsupervised-00000-of-00001.parquet"),
        ("en/train/0000.parquet", "en/validation/0000.parquet"),
        ("partial-train/0.parquet", "partial-test/0.parquet"),
        ("imdb-train.json", "imdb-test.json"),
        ("trainData.parquet", "testData.parquet"),
        ("train/train_0.parquet", "test/train_0.parquet"),
        ("train_run/train.parquet", "train_run/eval.parquet"),
        ("train/0.tar", "test.tar"),
        ("split=train/0.parquet", "split=test/0.parquet"),
    ],
)
def test_several_splits_are_refused_with_remedies_that_work(place, names):
    place.put(*names)
    for source in ("", "**/*"):
        with pytest.raises(SpecError, match=r'several splits.*"train".*split="all"'):
            place.list(source)
    assert place.list(split="train") == [names[0]]
    assert sorted(place.list(split="all")) == sorted(place.list(*names)) == sorted(names)


@pytest.mark.parametrize("names", ["part-0.tar validation/part-0.tar", "a.jsonl a_test.jsonl"])
def test_held_out_files_beside_those_of_no_split_are_refused(disk, names):
    disk.put(*names.split())
    with pytest.raises(SpecError, match="files of no split"):
        disk.list()


def test_the_line_to_type_keeps_the_settings_that_choose_files(disk):
    disk.put("fr/train.jsonl", "fr/test.jsonl")
    disk.put("README.md", content=b"---\nconfigs:\n- {config_name: fr, data_dir: fr}\n---\n")
    with pytest.raises(SpecError, match=r'format="jsonl", config="fr", split="train"\)'):
        disk.list(format="jsonl", config="fr")


def test_a_saved_dictionary_has_the_splits_that_it_lists(place):
    place.put("dataset_dict.json", content=json.dumps({"splits": ["first", "second"]}).encode())
    place.put(*(f"{name}/data-00000-of-00001.arrow" for name in ("first", "second", "stale")))
    with pytest.raises(SpecError, match=r'"first".*"second"'):
        place.list()
    assert place.list("*/*.arrow", split="second") == ["second/data-00000-of-00001.arrow"]
    assert not any("stale" in name for name in place.list(split="all"))


def test_classes_and_images_that_are_named_like_splits_are_not_splits(disk):
    disk.put("bus/test_1.jpg", "bus/2.jpg", "test_tube/1.jpg", "train/1.jpg")
    assert len(disk.list(format="files")) == 4
    disk.put("val/1.jpg")
    with pytest.raises(SpecError, match="several splits"):
        disk.list(format="files")


def test_a_split_of_loose_files_keeps_its_code_and_documents(disk):
    disk.put("train/a.py", "train/b.md", "test/c.py", "README.md")
    assert disk.list(format="files", split="train") == ["train/a.py", "train/b.md"]


def test_partitions_by_split_are_refused_until_a_filter_reads_them(tmp_path):
    write(tmp_path / "split=train/a.parquet", {"id": [0]})
    write(tmp_path / "split=test/a.parquet", {"id": [1]})
    with pytest.raises(SpecError, match=r"filter=\[\('split', '=', 'train'\)\]"):
        read(tmp_path, filter=[("id", "<", 5)])
    source = Source(tmp_path, filter=[("id", "<", 5)])
    assert read(source, filter=[("split", "=", "train")])["id"] == [0]


def test_a_card_decides_the_splits_and_the_configs(place):
    place.put("2023.parquet", "2024.parquet", "old.parquet", "small/train-0.parquet")
    small = config("small", train="small/train-*")
    large = config("default", train="2023.parquet", test=["./2024.parquet", "later/*"])
    place.put("README.md", content=b"\xef\xbb\xbf" + card(small, large).replace(b"\n", b"\r\n"))
    for source in ("", "**/*.parquet", "20*"):
        assert place.list(source, split="train") == ["2023.parquet"]
        assert place.list(source, split="all") == ["2023.parquet", "2024.parquet"]
        with pytest.raises(SpecError, match=r'several splits: "train" \(2023'):
            place.list(source)
    assert place.list(config="small") == place.list("small") == ["small/train-0.parquet"]
    with pytest.raises(SpecError, match=r"files of no split \(old"):
        place.list("*[3d].parquet")
    assert place.list("old.parquet", "2024.parquet") == ["old.parquet", "2024.parquet"]
    with pytest.raises(SpecError, match='did you mean "small"'):
        place.list(config="smal")
    with pytest.raises(SpecError, match='has no split "validation"'):
        place.list(split="validation")
    place.remove("2023.parquet")
    with pytest.raises(DataError, match=r'2023\.parquet in the split "train"'):
        place.list(split="train")


def test_several_configs_with_no_default_are_listed_and_a_configs_folder_is_enough(place):
    splits = ("auxiliary_train", "dev", "train", "validation")
    place.put(*(f"d/{name}/{split}-0.parquet" for name in ("de", "en") for split in splits))
    configs = [config(n, **{split: f"{n}/{split}-*" for split in splits}) for n in ("de", "en")]
    place.put("d/README.md", content=card(*configs))
    for source in ("", "d", "d/*/train-*"):
        with pytest.raises(SpecError, match=r'configs "de", "en".*config="de", split="train"'):
            place.list(source, split="train")
    assert place.list("d/en", split="validation") == ["d/en/validation-0.parquet"]
    assert len(place.list("d/{de,en}", split="train")) == 2


def test_a_card_that_says_nothing_of_the_files_is_passed_over_and_a_broken_one_is_not(disk):
    disk.put("a.parquet")
    for text in (b"---\ntags: [\n---\n", b"---\nconfigs:\n- en\n---\n", card(config("a", x="x/*"))):
        disk.put("README.md", content=text)
        assert disk.list(split="train") == ["a.parquet"]
    with pytest.raises(DataError, match='no file of the config "a"'):
        disk.list(config="a")
    disk.put("README.md", content=b"---\nconfigs:\n- data_files: 3\n---\n")
    with pytest.raises(DataError, match=r"README\.md cannot be read"):
        disk.list()
    disk.remove("README.md")
    with pytest.raises(SpecError, match="has no configs"):
        disk.list(config="a")


def test_a_card_cannot_lead_out_of_the_source(disk):
    disk.put("secret.parquet", "d/a.parquet")
    disk.put("d/README.md", content=card(config("a", train=["a.parquet", "../secret.parquet"])))
    with pytest.raises(DataError, match="has no such file"):
        disk.list("d")


def random_layout(rng):
    """Names as people give them. In half of the layouts, no word is chance."""
    is_plain = rng.random() < 0.5
    topics = ["a", "news", "latest"] + ([] if is_plain else ["web_dev", "train_times", "test"])
    style = rng.choice(["hub", "folders", "names"])
    names = set()
    for split in rng.sample(list(USUAL), rng.randint(2 if is_plain else 1, 3)):
        for _ in range(rng.randint(1, 3)):
            word, topic = rng.choice(USUAL[split]), rng.choice(topics)
            form = rng.choice(["{}", "{}", "{}_extra", "my-{}", "{}2017", "x.{}.1", "a {}"])
            above = rng.choice(["", "", "en/", "data/"])
            if style == "hub":
                names.add(HUB.format(rng.choice([word, f"{word}_sft", topic])))
            elif style == "folders":
                names.add(f"{above}{form.format(word)}/{topic}.parquet")
            else:
                names.add(f"{above}{form.format(word)}.parquet")
    if not is_plain:
        names.update(f"{rng.choice(['', 'b/'])}{rng.choice(topics)}.parquet" for _ in range(2))
    return sorted(names), is_plain


def by_datasets(place, patterns):
    from datasets.data_files import DataFilesDict

    found = DataFilesDict.from_patterns(patterns, place.root, allowed_extensions=[".parquet"])
    return {
        str(split): {path.removeprefix(f"{place.root}/") for path in paths}
        for split, paths in found.items()
    }


@pytest.fixture
def no_file_metadata(monkeypatch):
    """`datasets` would start threads to date each file."""
    data_files = pytest.importorskip("datasets.data_files")
    monkeypatch.setattr(data_files, "_get_origin_metadata", lambda *_, **__: [])


def test_a_split_has_the_files_that_datasets_picks_or_is_refused(tmp_path, no_file_metadata):
    from datasets.data_files import get_data_patterns

    compared = 0
    for seed in range(150):
        names, is_plain = random_layout(random.Random(seed))
        (place := Place(tmp_path / str(seed))).put(*names)
        theirs = by_datasets(place, get_data_patterns(place.root))
        for split, files in theirs.items():
            try:
                assert set(place.list(split=split)) == files, (seed, split, names)
                compared += 1
            except SpecError:
                assert not is_plain, (seed, split, names)
        if len(theirs) > 1:
            with pytest.raises(SpecError, match="several splits"):
                place.list()
    assert compared > 250


def test_a_config_has_the_files_that_datasets_picks(tmp_path, no_file_metadata):
    from datasets.data_files import get_data_patterns, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs

    names = [f"{a}{b}{c}" for a in ("en/", "fr/") for b in ("", "x/") for c in ("train", "test")]
    names = [f"{name}-{n}.parquet" for name in names for n in (1, 2)]
    patterns = ["*/train-*", "**/test-1.*", "en/**", "fr/x/*", "*/*/t*-[2-9].parquet", names[0]]
    (place := Place(tmp_path)).put(*names)
    for seed in range(40):
        rng = random.Random(seed)
        forms = [
            {"data_files": rng.choice(patterns)},
            {"data_files": rng.sample(patterns, 2)},
            {"data_dir": rng.choice(["en", "fr/x"])},
            {"data_dir": "fr", "data_files": [{"split": "extra", "path": "**/*-2.parquet"}]},
            config("", train=rng.choice(patterns), dev=rng.sample(patterns, 2)),
        ]
        own = rng.sample(["default", "a", "b", "c"], rng.randint(1, 3))
        configs = [rng.choice(forms) | {"config_name": name} for name in own]
        configs[-1]["default"] = "default" not in own and rng.random() < 0.5
        place.put("README.md", content=card(*configs))
        parsed = MetadataConfigs.from_dataset_card_data({"configs": configs})
        for name, given in parsed.items():
            below = Place(tmp_path / given.get("data_dir", ""))
            listed = given.get("data_files")
            wanted = sanitize_patterns(listed) if listed else get_data_patterns(below.root)
            for split, files in by_datasets(below, wanted).items():
                files = {str((below.folder / file).relative_to(tmp_path)) for file in files}
                assert set(place.list(config=name, split=split)) == files, (seed, name, split)
                if name == parsed.get_default_config_name():
                    assert set(place.list(split=split)) == files, (seed, split)
        if parsed.get_default_config_name() is None:
            with pytest.raises(SpecError, match="no default"):
                place.list(split="train")
