"""Which files a source means, in which order, and their Hive partitions."""

import os

import pytest

from shmloader import Client, DataError, Spec, SpecError
from support.reading import read, write


def numbered(folder, *names):
    return [write(folder / name, {"id": [number]}) for number, name in enumerate(names)]


def test_folders_are_read_recursively_in_natural_order(tmp_path):
    numbered(tmp_path, "day_2/9.parquet", "day_2/10.parquet", "day_10/a/000000_0", "z.parquet")
    assert read(tmp_path) == {"id": [0, 1, 2, 3]}


def test_lists_are_read_as_given(tmp_path):
    a, b = numbered(tmp_path, "a.parquet", "b/b.parquet")
    assert read([b.parent, f"file://{a}", a]) == {"id": [1, 0, 0]}


def test_markers_checksums_readmes_and_sidecars_are_passed_over(tmp_path, caplog):
    root = tmp_path / "_root"
    numbered(root, "a.parquet", "_temporary/b.parquet", ".hidden.parquet", "_metadata")
    for name in ("_SUCCESS", ".a.parquet.crc", "a.parquet.sha256", "LICENSE", "README.md"):
        (root / name).write_text("Some words, and more\n")
    (root / "info.json").write_text("{}")
    (root / "logs_$folder$").touch()
    assert read(root) == read(f"{root}/*") == read(f"{root}/**") == {"id": [0]}
    assert not caplog.text


def test_rows_in_another_format_beside_the_data_are_refused(tmp_path):
    numbered(tmp_path, "a.parquet")
    (tmp_path / "more.csv").write_text("id\n1\n")
    with pytest.raises(SpecError, match=r"more\.csv"):
        read(tmp_path)


def test_globs_match_files_and_folders(tmp_path):
    numbered(tmp_path, "a/train-2.parquet", "a/b/train-10.parquet", "c/val-0.parquet")
    assert sorted(read(f"{tmp_path}/**/train-*")["id"]) == [0, 1]
    assert read(f"{tmp_path}/[c-d]") == {"id": [2]}


def test_a_path_that_exists_wins_over_a_glob(tmp_path):
    numbered(tmp_path, "run[1]/a.parquet", "run1/a.parquet")
    assert read(tmp_path / "run[1]") == {"id": [0]}


def test_relative_paths_start_at_the_working_folder(tmp_path, monkeypatch):
    numbered(tmp_path, "a[0]/data/a.parquet", "a[0]/more/c.arrow", "b.parquet")
    monkeypatch.chdir(tmp_path / "a[0]")
    assert read(["data", "*/*.arrow", "../b.parquet"]) == {"id": [0, 1, 2]}


def test_links_are_followed_but_not_in_circles(tmp_path):
    numbered(tmp_path, "data/a.parquet", "blob")
    (tmp_path / "data/b.parquet").symlink_to(tmp_path / "blob")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert read(tmp_path / "data") == {"id": [0, 1]}
    (tmp_path / "blob").unlink()
    with pytest.raises(DataError, match=r"b\.parquet.*broken link"):
        read(tmp_path / "data")


def test_a_name_that_is_not_utf8_is_read(tmp_path):
    (path,) = numbered(tmp_path, "a.parquet")
    os.rename(path, os.fsencode(tmp_path) + b"/caf\xe9.parquet")
    assert read(tmp_path, columns=["id", "_file"])["id"] == [0]


def test_files_are_listed_once(tmp_path):
    numbered(tmp_path, "a.parquet")
    with Client(Spec(tmp_path, 8), output="numpy") as client:
        write(tmp_path / "b.parquet", {"id": [1]})
        assert [batch["id"].tolist() for _ in range(2) for batch in client] == [[0], [0]]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("trian", 'did you mean "train"'),
        ("*.parquet", "No file matches"),
        ("empty", "no file of rows"),
        ("pipe", "regular file"),
    ],
)
def test_a_source_with_no_file_is_a_spec_error(tmp_path, name, said):
    numbered(tmp_path, "train/a.parquet")
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SpecError, match=said):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("marker", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_a_table_with_deleted_rows_is_refused_by_name(tmp_path, marker, kind):
    root = tmp_path / "table"
    numbered(root, "data/day=1/a.parquet")
    (root / marker).parent.mkdir()
    (root / marker).write_text("{}")
    for source in (tmp_path, root, root / "data/day=1", f"{root}/**/*.parquet"):
        with pytest.raises(DataError, match=kind):
            read(source)


def test_partitions_become_columns_alike_for_one_file_and_for_many(tmp_path):
    first, _ = numbered(tmp_path, "day=2/city=S%C3%A3o%2F/a", "day=10/city=Rome/a")
    assert read(tmp_path) == {"id": [0, 1], "day": [2, 10], "city": ["São/", "Rome"]}
    for source in (first, first.parent, tmp_path / "day=2", f"{tmp_path}/day=2/*/a"):
        assert read(source) == {"id": [0], "day": [2], "city": ["São/"]}


def test_partition_values_keep_their_zeros_and_nulls(tmp_path):
    numbered(tmp_path, "zip=007/n=1/a", "zip=12/n=__HIVE_DEFAULT_PARTITION__/a")
    assert read(tmp_path, fill=-1) == {"id": [0, 1], "zip": ["007", "12"], "n": [1, -1]}


def test_a_column_in_the_file_wins_over_its_folder(tmp_path):
    write(tmp_path / "day=03/a.parquet", {"day": [3]})
    assert read(tmp_path) == read(tmp_path, filter=[("day", "=", 3)]) == {"day": [3]}
