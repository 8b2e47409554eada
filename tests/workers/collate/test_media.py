"""What all media share: paths, spec files, and draws that depend on no rank."""

import os
import shutil
import signal

import numpy as np
import pytest

from shmloader import Audio, Client, DataError, Image, Source, Spec, Video
from shmloader.workers.collate.media import below
from support.images import encoded, picture
from support.media import decoded, film, sound, table_of
from support.serving import serving_files

pytestmark = pytest.mark.in_process

PHOTOS = [encoded(picture(seed=n), "PNG") for n in range(40)]
NAMES = [f"in/a b#{n}%41.png" for n in range(40)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/in").mkdir(parents=True)
    for name, data in zip(NAMES, PHOTOS, strict=True):
        (tmp_path / "data" / name).write_bytes(data)
    (tmp_path / "secret.png").write_bytes(PHOTOS[0])
    return tmp_path / "data"


@pytest.fixture
def expected(tmp_path):
    return decoded(table_of(tmp_path, a=PHOTOS), Image("a", 8))["x"]


def test_paths_and_structs_give_what_their_bytes_give(folder, expected, monkeypatch):
    structs = [{"bytes": PHOTOS[n] if n % 2 else None, "path": NAMES[n]} for n in range(40)]
    for column in (NAMES, [str(folder / name) for name in NAMES], structs):
        rows = decoded(table_of(folder, a=column), Image("a", 8))
        np.testing.assert_array_equal(rows["x"], expected)
    monkeypatch.chdir(folder.parent)
    rows = decoded(table_of(folder / "in", a=NAMES), Image("a", 8, root="data"))
    np.testing.assert_array_equal(rows["x"], expected)


@pytest.mark.parametrize(
    "name",
    [
        "../secret.png",
        "in/../../secret.png",
        "{top}/secret.png",
        "link",
        "file://{top}/secret.png",
        "http://127.0.0.1:1/a.png",
    ],
)
def test_a_path_that_leaves_the_root_is_refused_and_not_masked(folder, name):
    (folder / "link").symlink_to(folder.parent / "secret.png")
    source = table_of(folder, a=[NAMES[0], name.format(top=folder.parent)])
    with pytest.raises(DataError, match=r"row 1 .*lies outside .*data.*root="):
        decoded(source, Image("a", 8), on_error="mask")


@pytest.mark.parametrize("root", ["s3://bucket/set", "http://127.0.0.1/set/"])
def test_a_url_stays_below_its_root(root):
    top = root.rstrip("/")
    assert below(root, "./a/../b.png") == below(root, f"{top}/b.png") == f"{top}/b.png"
    for name in (
        "../b",
        "/b",
        "a/../../b",
        "%2e%2e/b",
        "..\\b",
        f"{top}2/b",
        f"{top}/../b",
        "gs://other/b",
    ):
        assert below(root, name) is None, name


def test_a_file_that_is_missing_huge_or_endless_is_bad_media(folder):
    os.mkfifo(folder / "pipe")
    with open(folder / "huge", "wb") as file:
        file.truncate(1 << 40)
    causes = {
        "gone": "does not exist",
        "in": "is a folder",
        "pipe": "is empty",
        "huge": "over the limit",
    }
    for name, cause in causes.items():
        with pytest.raises(DataError, match=rf'row 0 \("{name}"\).*{cause}'):
            decoded(table_of(folder, a=[name]), Image("a", 8))
    rows = decoded(table_of(folder, a=[*causes, NAMES[0]]), Image("a", 8), on_error="mask")
    assert rows["_mask"].tolist() == [False] * 4 + [True]


@pytest.mark.real_pool
def test_remote_files_are_fetched_by_batch_and_a_refusal_is_not_masked(folder, expected):
    files = {f"/{name}": data for name, data in zip(NAMES, PHOTOS, strict=True)}
    files["/long.wav"] = sound(600, 16_000)
    with serving_files(files) as server:
        source, image = table_of(folder.parent, a=NAMES), Image("a", 8, root=server.url)
        np.testing.assert_array_equal(decoded(source, image)["x"], expected)
        server.fault = lambda request: 403 if "%237%" in request.path else None
        with pytest.raises(DataError, match="403"):
            decoded(source, image, on_error="mask")
        server.sent.clear()
        audio = Audio("a", 16_000, 16_000, crop="center", root=server.url)
        assert decoded(table_of(folder.parent, a=["long.wav"]), audio)["x"].any()
        assert sum(server.sent) < len(files["/long.wav"]) / 4


def test_draws_are_new_in_each_epoch_and_the_same_on_any_ranks(tmp_path):
    source = table_of(tmp_path, a=[sound(1)] * 8, v=[film(range(30))] * 8)
    columns = {"a": Audio("a", 8000, 99, crop="random"), "v": Video("v", 2, 8, start="random")}
    spec = Spec(source, 8, columns=columns, shuffle="global")

    def first(epoch, **options):
        with Client(spec, output="numpy", **options) as client:
            client.reset(epoch)
            return next(iter(client))

    ranks, whole, other = [first(1, rank=n, world_size=2) for n in (0, 1)], first(1), first(2)
    for name in columns:
        np.testing.assert_array_equal(np.concatenate([rank[name] for rank in ranks]), whole[name])
        assert (whole[name] != other[name]).any()
    assert spec.for_evaluation().columns == {"a": Audio("a", 8000, 99), "v": Video("v", 2, 8)}


def test_a_spec_file_tells_the_kinds_by_their_fields(tmp_path):
    (tmp_path / "spec.toml").write_text(
        'source = "rows.parquet"\nbatch_size = 2\n[columns]\n'
        'a = { source = "a", rate = 8000, length = 9, crop = "random", root = "clips" }\n'
        'v = { source = "v", frames = 4, size = 8, crop = "none", root = "s3://b/c" }\n'
        'm = { source = "m", size = 8, mode = "none", box = true }\n'
    )
    assert Spec.load(tmp_path / "spec.toml").columns == {
        "a": Audio("a", 8000, 9, crop="random", root=tmp_path / "clips"),
        "v": Video("v", 4, 8, crop=None, root="s3://b/c"),
        "m": Image("m", 8, mode=None, box=True),
    }


def loose_spec(folder, **fields):
    columns = {"x": Image("bytes", 8), "path": "path"}
    return Spec(Source(folder, format="files"), 8, columns=columns, **fields)


@pytest.mark.real_pool
def test_loose_files_are_decoded_where_they_lie(folder, expected, tmp_path):
    for name, photo in zip(NAMES, PHOTOS, strict=True):
        (folder / name).write_bytes(photo + bytes(100_000))
    (folder / NAMES[3]).rename(tmp_path / "outside.png")
    (folder / NAMES[3]).symlink_to(tmp_path / "outside.png")
    files = {f"/in/{n}.png": (folder / name).read_bytes() for n, name in enumerate(NAMES)}
    with serving_files(files) as server:
        for source in (folder, f"{server.url}/in/"):
            store = tmp_path / "store"
            with Client(loose_spec(source), output="numpy", store=store) as client:
                found = np.concatenate([batch["x"] for batch in client])
                assert client.stats()["store"]["bytes"] < 400_000
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("shuffle", [True, "global"])
def test_a_state_of_loose_files_loads_on_a_copy_of_the_folder(folder, tmp_path, shuffle):
    with Client(loose_spec(folder, shuffle=shuffle), output="numpy") as client:
        batches = iter(client)
        next(batches)
        state, rest = client.state_dict(), [batch["path"].to_pylist() for batch in batches]
    copy = shutil.copytree(folder, tmp_path / "a much longer name")
    with Client(loose_spec(copy, shuffle=shuffle), output="numpy") as client:
        client.load_state_dict(state)
        assert [batch["path"].to_pylist() for batch in client] == rest


def test_a_loose_file_that_is_replaced_is_an_error_and_then_read_anew(folder, expected, tmp_path):
    spec, options = loose_spec(folder), {"store": tmp_path / "store", "cache": "disk"}
    (folder / NAMES[0]).write_bytes(PHOTOS[0].ljust(100_000, b"\0"))
    with Client(spec, output="numpy", prefetch=0, **options) as client:
        next(iter(client))
        (folder / NAMES[0]).write_bytes(PHOTOS[1].ljust(100_000, b"\0"))
        with pytest.raises(DataError) as raised:
            next(iter(client))
    assert raised.value.code == "file_changed"
    with Client(spec, output="numpy", **options) as client:
        np.testing.assert_array_equal(next(iter(client))["x"][0], expected[1])


@pytest.mark.real_pool
def test_a_crash_while_clips_are_decoded_changes_no_batch(tmp_path):
    source = table_of(tmp_path, a=[sound(3, 22_050)] * 120)
    spec, found = Spec(source, 4, columns={"x": Audio("a", 16_000, 8000, crop="random")}), []
    for crashes in (False, True):
        with Client(spec, output="numpy", workers=1, prefetch=2) as client:
            batches = iter(client)
            first = next(batches)["x"].copy()
            if crashes:
                os.kill(client.stats()["worker_pids"][0], signal.SIGSEGV)
            found.append(np.concatenate([first, *(batch["x"] for batch in batches)]))
            assert client.stats()["worker_restarts"] == crashes
    np.testing.assert_array_equal(*found)


def test_paths_in_a_dataframe_start_at_the_working_folder(folder, expected, monkeypatch):
    frame = pytest.importorskip("pandas").DataFrame({"a": NAMES})
    monkeypatch.chdir(folder)
    np.testing.assert_array_equal(decoded(frame, Image("a", 8))["x"], expected)
    with Client(Spec(frame.iloc[[3, 1, 2]], 3), output="numpy") as client:
        assert list(next(iter(client))) == ["a"]
    with pytest.raises(DataError, match="lies outside"):
        decoded(frame.assign(a=str(folder.parent / "secret.png")), Image("a", 8))
