"""A tar archive gives one row a sample, or says which member is at fault."""

import gzip
import pickle
import tarfile

import pyarrow as pa
import pytest

from shmloader import DataError
from shmloader.dataset.row_files import check_samples
from shmloader.workers.formats import webdataset
from support.converting import archive, converted, rows_of

ROWS = [
    {"__key__": f"d.1/{'long' * 40}{n}", "cls": n, "txt": "é" * n, "seg.png": bytes([n]) * 700}
    for n in range(4)
]
MEMBERS = [
    (f"{row['__key__']}.{extension}", content)
    for row in ROWS
    for extension, content in (
        ("cls", b"%d\n" % row["cls"]),
        ("TXT", row["txt"].encode()),
        ("seg.png", row["seg.png"]),
    )
]
CLEAN = archive(MEMBERS, format=tarfile.GNU_FORMAT)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tar"


def header(name, **fields):
    info = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info


SAVED = {
    "GNU": CLEAN,
    "PAX": archive(MEMBERS, format=tarfile.PAX_FORMAT),
    "gzip": gzip.compress(CLEAN),
    "zstd": pa.compress(CLEAN, "zstd", asbytes=True),
    "joined": archive(MEMBERS[:6]) + archive(MEMBERS[6:]),
    "with what is no sample": archive(
        [(header("d.1", type=tarfile.DIRTYPE), b""), ("README", b"x"), ("__meta__/a.json", b"{}")]
        + [each for member in MEMBERS for each in (("d.1/._a.cls", b"\0"), member)]
    ),
}


@pytest.mark.parametrize("how", SAVED)
def test_neighbours_with_one_key_are_a_row(path, how):
    assert rows_of(path, SAVED[how], threads=2) == ROWS


def test_names_are_only_values_and_nothing_is_unpickled(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (tmp_path / "secret").write_text("secret")
    content = pickle.dumps({"a": 1})
    link = header("b.txt", type=tarfile.SYMTYPE, linkname=str(tmp_path / "secret"))
    members = [("../out.pyd", content), (link, b""), (f"{tmp_path}/abs.json", b"[1]")]
    with pytest.raises(DataError, match=r'"b\.txt", that is a link .*--dereference'):
        converted(folder / "a.tar", archive(members))
    (table,), _ = converted(folder / "a.tar", archive(members), masks=True)
    assert table.to_pydict() == {
        "__key__": ["../out", f"{tmp_path}/abs"],
        "pyd": [content, None],
        "json": [None, "[1]"],
    }
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in", "secret"]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("x.cls", b"cat"), ("x.txt", b"a")], r'"x\.cls", that is no integer'),
        ([("x.cls", b"1"), ("x.txt", b"\xff")], r'"x\.txt", that is not UTF-8'),
        ([("x.cls", b"1"), ("x.cls", b"2")], r'"x\.cls", that comes twice'),
    ],
)
def test_a_bad_member_is_named_or_its_sample_passed_over(path, members, cause):
    content = archive(MEMBERS[:3] + members + MEMBERS[3:])
    with pytest.raises(DataError, match=rf"a\.tar has a member, {cause}"):
        converted(path, content)
    assert rows_of(path, content, masks=True) == ROWS


def test_an_archive_that_is_cut_anywhere_is_never_taken_for_whole(path):
    end = len(CLEAN.rstrip(b"\0"))
    for size in [*range(512, end + 512, 512), *range(100, end, 1501)]:
        tables, (answer,) = converted(path, CLEAN[:size], masks=True)
        rows = [row for table in tables for row in table.to_pylist()]
        assert "is cut short" in answer.fault.text
        assert rows == ROWS[: len(rows)]
    with pytest.raises(DataError, match=r'a\.tar is cut short in or after its member ".*3\.seg'):
        converted(path, CLEAN[: end - 1])
    assert rows_of(path, gzip.compress(CLEAN, compresslevel=0)[:end], masks=True) == ROWS[:3]


@pytest.mark.parametrize("text", [b"", b"words"])
@pytest.mark.parametrize("damage", [b"x", bytes(512)], ids=["one byte", "wiped"])
def test_a_damaged_header_is_no_end(path, text, damage):
    content = bytearray(
        archive([("a.txt", b"1"), ("b.txt", b"2"), ("c.txt", text), ("d.txt", b"")])
    )
    content[2048 : 2048 + len(damage)] = damage
    with pytest.raises(DataError, match=r'is damaged in or after its member "b\.txt"'):
        converted(path, content)


@pytest.mark.parametrize(
    ("kind", "cause"), [(tarfile.REGTYPE, "over the limit of 256 MiB"), (b"L", "is damaged")]
)
def test_a_size_over_the_limit_is_refused_before_it_is_read(path, kind, cause):
    with pytest.raises(DataError, match=cause):
        converted(path, header("a.bin", size=1 << 32, type=kind).tobuf() + bytes(2048))


def check(folder, *archives):
    """Each archive is its members' names, with bars between them."""
    groups = []
    for number, names in enumerate(archives):
        content = archive((name, b"1") for name in names.split("|"))
        _, (answer,) = converted(folder / f"{number}.tar", content)
        groups += [(f"{number}.tar", group) for group in answer.samples]
    check_samples(groups)
    return sum(group.count for _, group in groups)


@pytest.mark.parametrize("shard_bytes", [1024, 1 << 20])
@pytest.mark.parametrize(
    "archives",
    [
        ["a.cls|b.cls|a.txt"],
        ["a.clean.wav|b.clean.wav|c.clean.wav|a.noisy.wav|b.noisy.wav|c.noisy.wav"],
        ["images/a.jpg|images/b.jpg|captions/a.txt|captions/b.txt"],
        ["a.jpg|a.txt|b.jpg|b.txt|a.txt"],
        ["a.jpg|a.txt|b.jpg", "b.txt|c.jpg|c.txt"],
        ["a.jpg|b.jpg", "a.txt|b.txt"],
    ],
    ids=" and ".join,
)
def test_a_sample_whose_members_lie_apart_is_not_made_into_two(
    tmp_path, monkeypatch, archives, shard_bytes
):
    monkeypatch.setattr(webdataset, "SHARD_BYTES", shard_bytes)
    with pytest.raises(DataError, match="apart from each other"):
        check(tmp_path, *archives)


@pytest.mark.parametrize(
    "archives",
    [
        ["song.mp3|song.txt|talk 1.0.mp3|talk 1.0.txt|talk 1.5.mp3|talk 1.5.txt"],
        ["a.mp3|a.txt|b.mp3|b.txt|v1.5.mp3|v1.5.txt|v1.mp3|v1.txt"],
        ["a.jpg|b.jpg|Mr.Jones.jpg|Mr.Smith.jpg"],
        ["a.jpg|b.jpg|St. Louis.jpg"],
        ["frame.001.jpg|frame.001.txt|frame.002.jpg|frame.002.txt"],
        ["16.25.jpg|16.75.jpg|17.1.jpg|18.3.jpg"],
        ["a_jpg.rf.3fa9.jpg|a_jpg.rf.77b1.jpg|b_jpg.rf.c0de.jpg"],
        ["a.nii.gz|b.nii.gz|scan 1.5.nii.gz"],
        ["a.mp3", "1.0.mp3|1.5.mp3|2.0.mp3|2.5.mp3"],
    ],
    ids=" and ".join,
)
def test_a_dot_in_a_name_does_not_merge_samples(tmp_path, archives):
    with pytest.raises(DataError, match="with a dot in its name"):
        check(tmp_path, *archives)


@pytest.mark.parametrize(
    ("archives", "samples"),
    [
        (["a.cls|b.cls|a.cls|b.cls"], 4),
        (["cat/1.jpg|cat/2.jpg|dog/1.png|dog/2.png"], 4),
        (["0.jpg|1.jpg", "0.png|1.png"], 4),
        (["a.clean.wav|a.noisy.wav"], 1),
        (["a.0.jpg|a.1.jpg|b.0.jpg|b.1.jpg|b.2.jpg", "c.0.jpg|c.1.jpg"], 3),
        (["a.jpg|a.json|b.jpg|b.json|c.0.jpg|c.1.jpg|c.json"], 3),
        (["a.jpg|b.jpg|c.jpg|c.mask.jpg"], 3),
        (["a.jpg|a.cls|b.jpg|b.cls|b.seg.png"], 2),
        (["a.t1.nii.gz|a.t2.nii.gz|b.t1.nii.gz|b.t2.nii.gz"], 2),
    ],
    ids=str,
)
def test_fields_with_dots_and_keys_that_come_again_are_as_meant(tmp_path, archives, samples):
    assert check(tmp_path, *archives) == samples
