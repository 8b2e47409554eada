"""Files from real writers give pyarrow's values, and bad files are refused by name."""

import base64
import json
import os
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from shmloader import Client, DataError, Spec, SpecError
from support.data import public_data, table, write_shards
from support.errors import raises_code
from support.processes import run_script
from support.reading import (
    assert_reads_as,
    read,
    spoil,
    write,
    write_ipc,
    write_with_bad_statistics,
)

ROWS = table(0, 300).append_column("name", pa.array([f"row {i}" for i in range(300)]))


def read_with_pyarrow(path):
    if path.suffix == ".parquet":
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read()
    opener = pa.ipc.open_stream if path.suffix == ".stream" else pa.ipc.open_file
    return opener(path.read_bytes()).read_all()


@pytest.mark.parametrize("folder", ["parquet-testing", "arrow-testing"])
def test_every_public_file_reads_as_in_pyarrow(folder, subtests):
    for path in sorted(public_data(folder).iterdir()):
        with subtests.test(path.name):
            try:
                expected = read_with_pyarrow(path)
            except (OSError, pa.ArrowException):
                with pytest.raises(DataError, match=path.name):
                    read(path, fill=0)
            else:
                assert_reads_as(path, expected)


def test_a_folder_that_spark_wrote_reads_as_in_pyarrow():
    folder = public_data("spark-airbnb")
    parts = map(read_with_pyarrow, sorted(folder.glob("part-*")))
    assert_reads_as(folder, pa.concat_tables(parts), 4096)


def test_every_parquet_codec_and_page_version_is_read(tmp_path):
    codecs = ["none", "snappy", "gzip", "brotli", "lz4", "zstd"]
    for codec in codecs:
        for version in ("1.0", "2.0"):
            write(
                tmp_path / f"{codec}{version}", ROWS, compression=codec, data_page_version=version
            )
    assert_reads_as(tmp_path, pa.concat_tables([ROWS] * 12))


def test_arrow_files_and_streams_are_told_by_content_compressed_or_not(tmp_path):
    for stream in (False, True):
        for codec in (None, "lz4", "zstd"):
            path = tmp_path / f"{stream}-{codec}.parquet"
            write_ipc(path, ROWS, stream=stream, rows=7, compression=codec)
    write_ipc(tmp_path / "legacy", ROWS, stream=True, use_legacy_format=True)
    assert_reads_as(tmp_path, pa.concat_tables([ROWS] * 7))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("version", [1, 2])
def test_feather_is_read(tmp_path, version):
    flat = ROWS.drop_columns("vector")
    feather.write_feather(flat, tmp_path / "a.feather", version=version)
    assert_reads_as(tmp_path, flat)


@pytest.mark.parametrize("deltas", [False, True])
def test_a_stream_whose_dictionary_changes_is_read_from_any_batch(tmp_path, deltas):
    words = [["a", "b"], ["a", "b", "c"], ["z"], ["z", "y"]]
    parts = [
        pa.table({"word": pa.array(w).dictionary_encode(), "pad": [bytes(1 << 21)] * len(w)})
        for w in words
    ]
    write_ipc(tmp_path / "a", pa.concat_tables(parts), stream=True, emit_dictionary_deltas=deltas)
    assert read(tmp_path, columns=["word"]) == {"word": list("ababczzy")}


def test_what_duckdb_polars_and_pandas_write_is_read(tmp_path, subtests):
    script = """
        import duckdb, os, pandas as pd, polars as pl

        query = '''select i::int id, i % 3 part, 'n' || i as name, [i, i + 1] pair,
            range(i % 4) ragged, [i, 1]::float[2] fixed, {'a': i, 'b': 'x'} nested,
            map {'k': i} lookup, (i / 8)::decimal(9, 3) price, i::hugeint huge,
            date '2024-01-01' + i::int as day, timestamptz '2024-01-01 10:00:00+00' moment,
            time '10:00:00' clock, interval (i) day span, uuid() tag, '{"a": 1}'::json doc,
            'a'::enum('a', 'b') kind, nullif(i % 2, 0) sometimes, null as never
            from range(50) t(i)'''
        duckdb.execute("set autoinstall_known_extensions = false")
        duckdb.execute(f"copy ({query}) to 'duck.parquet'")
        duckdb.execute(f"copy ({query}) to 'duck2.parquet' (parquet_version v2, codec zstd)")
        duckdb.execute(f"copy ({query}) to 'duck' (format parquet, partition_by part)")
        values = {"id": range(50), "part": [i % 3 for i in range(50)], "text": ["long" * 9] * 50,
                  "ragged": [list(range(i % 4)) for i in range(50)], "s": [{"a": "b"}] * 50}
        frame = pl.DataFrame(values).with_columns(
            category=pl.col("text").cast(pl.Categorical), nothing=None,
            choice=pl.lit("a").cast(pl.Enum(["a", "b"])), day=pl.col("id").cast(pl.Date),
            fixed=pl.concat_list("id", "part").list.to_array(2), words=pl.concat_list("text"))
        frame.write_parquet("polars.parquet")
        frame.write_ipc("polars.arrow", compression="zstd")
        frame.write_ipc_stream("polars.stream")
        frame.write_parquet("polars", partition_by="part")
        frame = pd.DataFrame(values).assign(
            category=pd.Categorical(["a", None] * 25), count=pd.array([1, None] * 25, "Int64"),
            moment=pd.date_range("2024", periods=50, tz="UTC", unit="ns"))
        frame.iloc[[5, 1, 9]].to_parquet("pandas.parquet")
        frame.to_feather("pandas.feather")
        frame.to_parquet("pandas", partition_cols=["part"])
        os._exit(0)  # These writers' threads now and then abort an interpreter that is ending.
    """
    run_script(tmp_path, script)
    for path in sorted(set(tmp_path.iterdir()) - {tmp_path / "script.py"}):
        with subtests.test(path.name):
            if path.is_file():
                assert_reads_as(path, read_with_pyarrow(path))
            else:
                found = read(path, columns=["id", "part"], filter=[("part", ">", 0)])
                pairs = sorted(zip(found["id"], found["part"], strict=True))
                assert pairs == [(i, i % 3) for i in range(50) if i % 3]


def save_to_disk(folder, parts):
    names = [f"data-{i:05}-of-{len(parts):05}.arrow" for i in range(len(parts))]
    for name, part in zip(names, parts, strict=True):
        write_ipc(folder / name, part, stream=True, rows=10)
    state = {"_data_files": [{"filename": name} for name in names], "_split": "train"}
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text('{"features": {}}')


def test_a_save_to_disk_folder_gives_only_the_files_that_its_state_names(tmp_path):
    save_to_disk(tmp_path, [ROWS[:100], ROWS[100:]])
    write_ipc(tmp_path / "cache-1a2b.arrow", ROWS, stream=True)
    assert_reads_as(tmp_path, ROWS)
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"data-00001-of-00002\.arrow .* missing"):
        read(tmp_path)


def test_reading_all_splits_of_a_saved_dataset_is_refused(tmp_path):
    save_to_disk(tmp_path / "test", [ROWS[:100]])
    save_to_disk(tmp_path / "train", [ROWS[100:]])
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(SpecError, match="several splits"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "empty"),
        (b"a,b\n1,2\n", "CSV"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "Git LFS pointer"),
        (b'{"a": 1}\n', "JSON"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"ORC\0\0\0", "ORC"),
        (b"\x01\x00\x00\x00\x07\x07", "no known format"),
        (b"PAR1", "truncated"),
        (b"PAR1" + bytes(20) + b"\xff\xff\xff\x7fPAR1", "footer claims"),
    ],
)
def test_a_file_named_like_data_that_is_not_says_what_it_is(tmp_path, content, said):
    write(tmp_path / "a.parquet", ROWS)
    (tmp_path / "b.parquet").write_bytes(content)
    with pytest.raises(DataError, match=rf"b\.parquet.*{said}"):
        read(tmp_path)


def test_text_under_another_name_says_how_to_read_it(tmp_path):
    (tmp_path / "rows.dat").write_text("a,b\n1,2\n")
    with pytest.raises(DataError, match=r'rows\.dat is plain text or CSV.*format="csv"'):
        read(tmp_path / "rows.dat")


WRITERS = {
    "parquet": lambda path: write(path, ROWS, write_page_checksum=True, row_group_size=100),
    "file": lambda path: write_ipc(path, ROWS, rows=100),
    "stream": lambda path: write_ipc(path, ROWS, rows=100, stream=True),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_truncated_file_is_refused_by_name(tmp_path, kind):
    content = WRITERS[kind](tmp_path / "whole").read_bytes()
    for size in (3, 9, len(content) // 2, len(content) - 9):
        (path := tmp_path / f"cut-{size}").write_bytes(content[:size])
        with pytest.raises(DataError, match=f"cut-{size}"):
            read(path)


@pytest.mark.parametrize("kind", WRITERS)
def test_damage_anywhere_gives_every_row_or_a_data_error(tmp_path, kind):
    content, rng = WRITERS[kind](tmp_path / "whole").read_bytes(), random.Random(0)
    for trial in range(30):
        damaged = bytearray(content)
        damaged[rng.choice([rng.randrange(900), -rng.randrange(1, 1500)])] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"damaged-{trial}").write_bytes(damaged)
        try:
            found = read(path, 300, fill=0)
        except DataError as error:
            assert path.name in str(error)
        else:
            assert {len(values) for values in found.values()} == {300}, trial


@pytest.mark.real_pool
def test_a_footer_over_which_pyarrow_aborts_is_a_corrupt_file(tmp_path, caplog):
    paths = [write(tmp_path / f"{n}.parquet", {"id": [n]}) for n in range(9)]
    content, optional = paths[4].read_bytes(), b"\x25\x02\x18\x02id"
    assert content.count(optional) == 1
    # A required column contradicts the chunk's histogram of definition levels.
    paths[4].write_bytes(content.replace(optional, b"\x25\x00\x18\x02id"))
    assert read(tmp_path, on_error="mask")["id"] == [0, 1, 2, 3, 5, 6, 7, 8]
    assert "4.parquet is corrupt" in caplog.text


@pytest.mark.real_pool  # pyarrow may abort its process.
@pytest.mark.parametrize("rows", [20, 20_000], ids=["by pyarrow", "by the page decoder"])
def test_damaged_statistics_are_corruption_whichever_reader_meets_them(tmp_path, rows):
    path = write_with_bad_statistics(tmp_path / "a.parquet", rows)
    for options in ({}, {"filter": [("id", ">", 0)]}):
        with pytest.raises(DataError, match=r"a\.parquet, row group 0.* is corrupt"):
            read(path, 5000, **options)


def test_a_wrong_page_checksum_names_the_file_row_group_and_column(tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    path = write(tmp_path / "a.parquet", ROWS, row_group_size=100, **options)
    content = path.read_bytes()
    at = content.index(np.float32([75, 75.5]).tobytes())
    path.write_bytes(content[:at] + b"\1" + content[at + 1 :])
    with pytest.raises(DataError, match=r'a\.parquet, row group 1, column "x", is corrupt'):
        read(path)


@pytest.mark.parametrize("plaintext_footer", [False, True])
@pytest.mark.parametrize("on_error", ["raise", "mask"])
def test_an_encrypted_file_is_refused_by_name(tmp_path, plaintext_footer, on_error):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"column": ["x", "name"]}, plaintext_footer=plaintext_footer
    )
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    write(tmp_path / "a.parquet", ROWS, encryption_properties=properties)
    with pytest.raises(DataError, match=r"a\.parquet.* is encrypted"):
        read(tmp_path, on_error=on_error)


@pytest.mark.parametrize(("head", "magic"), [(b"PAR1", b"PAR1"), (b"ARROW1\0\0", b"ARROW1")])
def test_metadata_over_the_limit_is_refused_unread(tmp_path, head, magic):
    with open(tmp_path / "vast", "wb") as file:
        file.write(head)
        file.seek(400 << 20)
        file.write((300 << 20).to_bytes(4, "little") + magic)
    with pytest.raises(DataError, match=r"vast.*over the limit"):
        read(tmp_path)


def test_nesting_is_read_up_to_the_limit_and_refused_past_it(tmp_path):
    array = pa.array([1, 2])
    for depth in range(2, 71):
        array = pa.StructArray.from_arrays([array], ["a"])
        if depth in (60, 70):
            write(tmp_path / f"{depth}.parquet", {"a": array}, store_schema=False)
    assert read(tmp_path / "60.parquet", columns={"leaf": ".".join("a" * 60)}) == {"leaf": [1, 2]}
    assert len(read(tmp_path / "60.parquet")["a"]) == 2
    with pytest.raises(DataError, match=r"70\.parquet.*nested"):
        read(tmp_path / "70.parquet")


def test_names_from_files_cannot_drive_a_terminal(tmp_path):
    write(tmp_path / "\x1b[2J.parquet", {"\x1b[31m": [1, None]})
    with pytest.raises(DataError) as caught:
        read(tmp_path)
    assert "\x1b" not in str(caught.value)
    assert r"\x1b[31m" in str(caught.value)


@pytest.mark.parametrize("change", ["deleted", "replaced", "rewritten", "disguised"])
@pytest.mark.parametrize("on_error", ["raise", "mask"])
def test_a_file_that_changes_after_listing_is_an_error(tmp_path, change, on_error):
    path = write(tmp_path / "a.parquet", table(0, 100), compression="none")
    other = write(tmp_path / "_other", table(100, 200), compression="none")
    listed = path.stat()
    assert other.stat().st_size == listed.st_size
    with Client(Spec(tmp_path, 10, on_error=on_error), output="numpy") as client:
        if change == "deleted":
            path.unlink()
        elif change == "replaced":
            other.replace(path)
        else:
            path.write_bytes(other.read_bytes())
        if change == "disguised":
            os.utime(path, ns=(listed.st_atime_ns, listed.st_mtime_ns))
        with pytest.raises(DataError, match=r"a\.parquet was (changed|deleted)"):
            for _ in range(3):
                assert all(batch["id"].max() < 100 for batch in client)
    if change != "deleted":
        assert read(tmp_path)["id"] == list(range(100, 200))


def test_a_change_of_permissions_is_no_change_of_content(tmp_path):
    path = write(tmp_path / "a.parquet", ROWS)
    with Client(Spec(path, 300), output="numpy") as client:
        path.chmod(0o400)
        assert [len(batch["id"]) for _ in range(3) for batch in client] == [300] * 3


@pytest.mark.parametrize("shuffle", [False, True])
def test_masking_replaces_a_corrupt_row_group_and_leaves_out_a_corrupt_file(
    tmp_path, caplog, shuffle
):
    write_shards(tmp_path, (30, 30, 30), row_group_size=10)
    spoil(tmp_path / "part-0.parquet", 0)
    (tmp_path / "part-1.parquet").write_bytes(b"PAR1 and no more")
    with Client(Spec(tmp_path, 20, on_error="mask", shuffle=shuffle), output="numpy") as client:
        for _ in range(2):
            epoch = list(client)
            ids, mask = (np.concatenate([b[name] for b in epoch]) for name in ("id", "_mask"))
            assert sorted(ids[mask]) == [*range(10, 30), *range(60, 90)]
            assert ids[~mask].tolist() == [10] * 10
    assert caplog.text.count("part-0.parquet, row group 0") == 1
    assert caplog.text.count("part-1.parquet") == 1


def test_masking_needs_one_readable_row(tmp_path):
    spoil(write(tmp_path / "a.parquet", ROWS), 0)
    with pytest.raises(DataError, match="No row group can be read"):
        read(tmp_path, on_error="mask")


def test_masking_does_not_hide_a_null(tmp_path):
    write(tmp_path / "a.parquet", {"n": [1, None]}, row_group_size=1)
    with raises_code("null_value"):
        read(tmp_path, on_error="mask")
