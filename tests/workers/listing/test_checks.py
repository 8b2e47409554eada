"""No file joins or leaves a folder or glob unnoticed, and an ordinary one just works."""

import gzip
import json
import os
import shutil

import numpy as np
import pytest

from shmloader import DataError, Source, SpecError
from shmloader.workers.listing.files import Search
from shmloader.workers.listing.source import list_files
from shmloader.workers.listing.walk import expand_braces
from support.data import public_data, table
from support.reading import read, write, write_ipc

UUID = "0d9555a2-0e3b-4c15-80c0-d5c3b0cf1277"


@pytest.mark.parametrize(
    "names",
    [
        "part-0.parquet part-1.parquet",
        "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet test.py",
        "de/train-00001-of-00001.parquet en/train-00001-of-00001.parquet",
        "de-00000-of-00001.parquet en-00000-of-00001.parquet",
        "a/x-00000-of-00002.parquet b/x-00001-of-00002.parquet",
        "test_0.parquet test_1.parquet",
        "constraint.parquet contest.parquet latest.parquet train.parquet",
        "ab_test_results.parquet users.parquet",
        "eval_results.json test.log train.jsonl",
        "train/cooking.jsonl train/unit_testing.jsonl train/web_dev.jsonl",
        "day=1/part-0.parquet day=2/part-0.parquet state=old/part-0.parquet",
        "env=dev/part-0.parquet env=test/part-0.parquet",
        "000000_0 000000_0_copy_1",
        "a.parquet.gzip b.parquet.gzip c.snappy.parquet",
        "a.jsonl.1 a.jsonl.20240101 a.jsonl.part1 tmp_20240101",
        "tmp/a.parquet tmp/b.parquet",
        "a_old.parquet b_copy.parquet temperature.parquet",
        f"part-0-tid-7-{UUID}.parquet",
    ],
)
def test_an_ordinary_folder_gives_all_its_files(place, names):
    place.put(*names.split(), "LICENSE", "README.md", "_SUCCESS", "_temporary/0/part-2.parquet")
    assert place.list() == place.list("**")
    assert sorted(place.list()) == sorted([*names.split(), "LICENSE", "README.md"])


def test_unfinished_files_caches_and_the_like_are_left_out_unless_they_are_asked_for(place):
    ends = (".tmp", "._COPYING_", "~", "_.gstmp", ".bak", ".crdownload", ".8aF3c2Bd", ".tmp-12")
    others = [f"part-0.parquet{end}" for end in ends]
    others += ["cache-0a1b2c3d4e5f6a7b.arrow", "tmpk3_9x2ab", "Thumbs.db", "@eaDir/part-0.parquet"]
    place.put("part-0.parquet", *others, "v2.incomplete/a.arrow", "sub/desktop.ini")
    assert place.list() == place.list("*") == place.list(format="files") == ["part-0.parquet"]
    assert place.list(*others) == others
    assert place.list("*.tmp") == ["part-0.parquet.tmp"]
    place.remove("part-0.parquet")
    with pytest.raises(DataError, match=r"only unfinished files .*_COPYING_"):
        place.list()


@pytest.mark.parametrize(
    "name",
    [
        *(f"part-0{end}.parquet" for end in (" (1)", " copy", " - Copy", ".tmp", "-retry", "_bak")),
        "Copy of part-0.parquet",
        "backup/part-0.parquet",
        "part-0.zstd.parquet",
    ],
)
def test_a_file_that_is_named_as_a_copy_of_another_is_refused(place, name):
    place.put("part-0.parquet", name)
    with pytest.raises(DataError, match=r"is named as a copy of .*/part-0\.parquet") as error:
        place.list()
    assert name in str(error.value)
    assert len(place.list("part-0.parquet", name)) == len(place.list(format="files")) == 2


def test_a_saved_folder_gives_the_files_that_its_state_names(place):
    own = "data-00000-of-00001.arrow"
    place.put("state.json", content=json.dumps({"_data_files": [{"filename": own}]}).encode())
    place.put(own, "data-00001-of-00002.arrow", "test.parquet", "cache-0a1b.arrow")
    assert place.list() == place.list("*.arrow") == [own]
    place.remove(own)
    with pytest.raises(DataError, match=rf"{own} is in .*state\.json but missing"):
        place.list()


@pytest.mark.parametrize("end", ["parquet", "jsonl.gz"])
def test_gaps_and_two_exports_among_numbered_files_are_refused(place, end):
    names = [f"train-0000{n}-of-00003.{end}" for n in range(3)]
    place.put(names[0], names[2])
    for source in ("", "train-*"):
        with pytest.raises(DataError, match=f"{names[1]} is missing: .*only 2 of the 3"):
            place.list(source)
    assert place.list("train-0000[02]-*") == place.list(names[0], names[2]) == names[::2]
    assert place.list("train-0000{0,2}-*") == names[::2]
    place.put(names[1])
    assert place.list() == names
    place.put(f"train-00000-of-00001.{end}")
    with pytest.raises(DataError, match=r"of-00001.*of-00003.*more than one export"):
        place.list()


def test_one_folders_files_do_not_fill_the_gap_in_anothers_series(disk):
    disk.put("de/a-0-of-2.tar", "de/a-1-of-2.tar", "en/a-0-of-2.tar")
    with pytest.raises(DataError, match=r"en/a-1-of-2\.tar is missing"):
        disk.list()


def test_paths_that_overlap_are_refused_unless_one_is_repeated_word_for_word(place):
    place.put("d/a.parquet", "d/b.parquet")
    for other in ("d/a.parquet", "d/*.parquet"):
        with pytest.raises(DataError, match=r"a\.parquet is in both"):
            place.list("d", other)
    assert place.list("d/a.parquet", "d/a.parquet") == ["d/a.parquet"] * 2
    assert len(place.list("d", "d")) == 4


def test_a_link_beside_its_target_is_refused(disk):
    disk.put("v1/a.parquet")
    (disk.folder / "latest").symlink_to("v1")
    with pytest.raises(DataError, match=r"latest/a\.parquet and .*v1/a\.parquet are one file"):
        disk.list()
    assert len(disk.list("v1/a.parquet", "latest/a.parquet")) == 2
    assert disk.list("latest") == ["latest/a.parquet"]


def test_equal_files_are_refused_unless_they_are_listed(tmp_path):
    rng, zeros = np.random.default_rng(0), np.zeros(20_000)
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    # These two have one size, and differ only before their last 64 KiB.
    a, b = (
        write(tmp_path / f"{name}.parquet", {"x": rng.random(20_000), "y": zeros}, **options)
        for name in "ab"
    )
    assert len(read(tmp_path, 8192)["x"]) == 40_000
    os.link(b, copy := tmp_path / "c.parquet")
    with pytest.raises(DataError, match=r"b\.parquet and .*c\.parquet are equal"):
        read(tmp_path)
    assert len(read([a, b, copy], 8192)["x"]) == 60_000


def test_small_equal_files_are_refused_as_a_pair_but_not_as_many(tmp_path):
    lines = "".join(f'{{"step": {n}}}\n' for n in range(10)).encode()
    (tmp_path / "a.jsonl").write_bytes(lines)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(lines))
    with pytest.raises(DataError, match=r"a\.jsonl and .*b\.jsonl\.gz are equal"):
        read(tmp_path)
    shutil.copy(tmp_path / "a.jsonl", tmp_path / "c.jsonl")
    assert len(read(tmp_path)["step"]) == 30


def test_an_arrow_stream_with_no_end_is_refused_unless_it_is_listed(tmp_path):
    write_ipc(tmp_path / "a.arrow", table(0, 2), stream=True)
    cut = write_ipc(tmp_path / "b.arrow", table(2, 4), stream=True)
    cut.write_bytes((whole := cut.read_bytes())[:-8])
    with pytest.raises(DataError, match=r"b\.arrow lacks the marker"):
        read(tmp_path)
    assert read(cut)["id"] == [2, 3]
    cut.write_bytes(whole * 2)
    with pytest.raises(DataError, match=r"b\.arrow.*another Arrow stream"):
        read(cut)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*", "a/b/y a/x x"),
        ("*/x", "a/x"),
        ("*/**", "a/b/y a/x"),
        ("**/x", "a/x x"),
        ("**/b", "a/b/y"),
        ("a/**/?", "a/b/y a/x"),
        ("_*", "_c/x"),
        ("_*/*", "_c/x"),
        ("**/_y", "a/_y"),
    ],
)
def test_a_glob_takes_whole_folders_and_only_the_hidden_names_that_it_spells(place, pattern, names):
    place.put("x", "a/x", "a/_y", "a/b/y", "_c/x", "_c/_y")
    assert place.list(pattern) == names.split()


def test_a_glob_does_not_follow_a_link_in_circles(disk):
    disk.put("d/a.parquet")
    (disk.folder / "d/loop").symlink_to(".")
    assert disk.list("**/*.parquet") == ["d/a.parquet"]


def test_a_glob_that_meets_a_folder_that_it_cannot_enter_is_refused(disk):
    disk.put("here/a.parquet")
    (disk.folder / "unmounted").symlink_to("nowhere")
    for pattern in ("*/a.parquet", "**/*.parquet"):
        with pytest.raises(DataError, match="unmounted cannot be listed"):
            disk.list(pattern)
    assert disk.list("h*/a.parquet") == ["here/a.parquet"]


def test_a_folder_that_adds_nothing_to_a_list_is_refused_unless_its_job_finished(place):
    place.put("a/a.parquet", "b/_temporary/0/a.parquet")
    with pytest.raises(DataError, match="/b adds no file"):
        place.list("a", "b")
    place.put("b/_SUCCESS")
    assert place.list("a", "b") == ["a/a.parquet"]


def batch(*names, action="add"):
    lines = [json.dumps({"path": f"s3a://b/moved/{name}", "action": action}) for name in names]
    return "\n".join(["v1", *lines]).encode()


def test_a_spark_stream_gives_the_files_of_its_log(place):
    names = ["k=a b/part-0.parquet", "k=c/part-0.parquet"]
    place.put(*names)
    place.put("_spark_metadata/8", content=batch("k=c/part-expired.parquet"))
    place.put("_spark_metadata/9.compact", content=batch("k=a%20b/part-0.parquet"))
    assert place.list() == place.list("*/*.parquet") == names[:1]
    assert place.list(names[1]) == names[1:]
    with pytest.raises(DataError, match="never committed"):
        place.list("k=c")
    place.put("_spark_metadata/10", content=batch(names[1]))
    assert place.list() == names
    place.remove(names[1])
    assert place.list("k=a b") == names[:1]
    with pytest.raises(DataError, match=r"k=c/part-0\.parquet is in .* but missing"):
        place.list()
    place.put("_spark_metadata/11", content=b"v1\n[")
    with pytest.raises(DataError, match="11 is damaged"):
        place.list()


def test_the_output_of_an_unfinished_job_is_refused_among_any_number_of_folders(place):
    place.put(*(f"{n}/part-0.parquet" for n in range(100)), "99/_temporary/0/part-1.parquet")
    with pytest.raises(DataError, match=r"no _SUCCESS.*99/part-0"):
        place.list()
    place.remove("99/part-0.parquet")
    with pytest.raises(DataError, match="99 has only a _temporary folder"):
        place.list()


def test_files_that_databricks_replaced_or_never_committed_are_left_out(place):
    def part(job, attempt=0):
        return f"part-0-tid-{job}-{UUID}-{attempt}-c000.parquet"

    def commit(job, added, removed):
        content = json.dumps({"added": added, "removed": removed}).encode()
        place.put(f"_committed_{job}", content=content)

    place.put(part(3), "_started_3")
    with pytest.raises(DataError, match="never committed"):
        place.list()
    place.put(part(0), part(1), part(2), part(2, attempt=1), "_started_2", "_committed_vacuum5")
    commit(2, [part(2)], [part(1)])
    assert place.list() == place.list("*.parquet") == [part(0), part(2)]
    assert place.list(part(3)) == [part(3)]
    commit(3, [part(3), part(3, attempt=1)], [])
    with pytest.raises(DataError, match="but missing"):
        place.list()
    place.put("_committed_3", content=b"")
    with pytest.raises(DataError, match="_committed_3 is damaged"):
        place.list()


def test_what_databricks_really_wrote_is_read():
    assert len(list_files([str(public_data("spark-airbnb"))], Search("/", b"")).files) == 100


@pytest.mark.parametrize(
    ("marker", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_files_picked_out_of_a_table_are_refused_unless_they_are_called_plain(place, marker, kind):
    near, deep = "t/data/day=1/a.parquet", f"t/data/2024/01/{UUID}.parquet"
    place.put(near, deep, f"t/{marker}", "t/exports/a.parquet")
    for source in (near, deep, "t/data/day=1", "t/data/2024", "t/data/*/*/*.parquet", "*/d*/*/a*"):
        with pytest.raises(DataError, match=f'belongs to an? {kind}.*format="parquet"'):
            place.list(source)
        assert len(place.list(source, format="parquet")) == 1
    assert place.list("t/exports") == ["t/exports/a.parquet"]


def test_a_link_into_a_table_and_tables_known_by_their_files_are_refused(disk):
    disk.put("t/a.parquet", "t/_delta_log/0.json", f"lake/ducklake-{UUID}.parquet")
    (disk.folder / "links").mkdir()
    (disk.folder / "links/a.parquet").symlink_to("../t/a.parquet")
    for source, kind in (("links", "Delta"), ("links/a.parquet", "Delta"), ("lake", "DuckLake")):
        with pytest.raises(DataError, match=kind):
            disk.list(source)


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("t-{008..010}.tar", "t-008.tar t-009.tar t-010.tar"),
        ("{10..8}{,x}", "10 10x 9 9x 8 8x"),
        ("{0..10..5}", "0 5 10"),
        ("{a,b{1..2}}.c", "a.c b1.c b2.c"),
        ("{a}{b,{1..}", "{a}{b,{1..}"),
    ],
)
def test_braces_are_expanded_as_a_shell_does(pattern, paths):
    assert expand_braces(pattern) == paths.split()


def test_braces_name_files_or_widen_a_glob(place):
    place.put("t-08.tar", "t-09.tar", "t-10.tar", "c/1.png", "c/2.jpg", "c/3.txt", "{a,b}/t-1.tar")
    assert place.list("t-{09..10}.tar") == place.list("t-{09,10}*") == ["t-09.tar", "t-10.tar"]
    assert place.list("*/*.{jpg,png,gif}") == place.list("c/{*.jpg,*.png,2*}")
    assert place.list("*/*.{jpg,png,gif}") == ["c/1.png", "c/2.jpg"]
    for source in ("{a,b}", "{a,b}/*.tar", "{a,b}/t-{1..1}.tar"):
        assert place.list(source) == ["{a,b}/t-1.tar"]
    with pytest.raises(SpecError, match=r"t-11\.tar does not exist"):
        place.list("t-{08..11}.tar")
    for source in ("t-{0..999999999999}.tar", "{a,b}x" * 40, "*/{0..999}"):
        with pytest.raises(SpecError, match="give over"):
            place.list(source)


def test_a_range_in_a_folder_with_brackets_is_still_a_list(disk):
    disk.put("run[1]/0.tar")
    with pytest.raises(SpecError, match=r"1\.tar"):
        disk.list("run[1]/{0..1}.tar")


def test_class_folders_in_braces_keep_their_labels(disk):
    disk.put("cat/1.bin", "dog/2.bin", "eel/3.bin")
    assert read(Source(f"{disk.root}/{{cat,dog}}/*", format="files"))["label"] == [0, 1]
