"""`Image`, from files to batches."""

import dataclasses
import json
import logging
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ImageOps

from shmloader import Buckets, Client, DataError, Image, Mix, Source, Spec, SpecError
from support.converting import archive
from support.daemon import Daemon
from support.data import public_data
from support.images import difference, encoded, picture, resized, upright
from support.processes import ROOT, run_python

ROWS = 22
FILES = [
    encoded(picture(60 + 3 * n, 90 - 2 * n, n), ("JPEG", "PNG", "WEBP")[n % 3]) for n in range(ROWS)
]
RANDOM = Image("image", (12, 16), crop="random", flip=True)


def write(folder, files=FILES, kind=None):
    table = pa.table({"id": np.arange(len(files), dtype=np.int32), "image": pa.array(files, kind)})
    pq.write_table(table, folder / "images.parquet", row_group_size=8)
    return folder


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("images"))
    return Spec(folder, 8, columns={"id": "id", "x": RANDOM}, shuffle="global")


def joined(batches):
    batches = list(batches)
    return {name: np.concatenate([np.asarray(b[name]) for b in batches]) for name in batches[0]}


def epoch(spec, **options):
    with Client(spec, **{"output": "numpy", "workers": 1, **options}) as client:
        return joined(client)


@pytest.fixture(scope="module")
def expected(spec):
    return epoch(spec)


@pytest.mark.parametrize("is_struct", [False, True])
def test_binary_columns_and_structs_are_cropped_or_stretched(tmp_path, is_struct):
    write(tmp_path, [{"bytes": data, "path": None} for data in FILES] if is_struct else FILES)
    columns = {"centre": Image("image", (40, 30)), "all": Image("image", 32, crop=None)}
    rows = epoch(Spec(tmp_path, 8, columns=columns))
    assert rows["centre"].dtype == np.uint8
    for data, centre, whole in zip(FILES, rows["centre"], rows["all"], strict=True):
        assert difference(centre, np.asarray(ImageOps.fit(upright(data), (30, 40), 2))).mean() < 2
        assert difference(whole, resized(data, 32, 32)).mean() < 2


def test_draws_do_not_depend_on_ranks_or_the_batch_size(spec, expected):
    by_id = expected["x"][np.argsort(expected["id"])]
    for rank in range(2):
        rows = epoch(dataclasses.replace(spec, remainder="pad"), rank=rank, world_size=2)
        np.testing.assert_array_equal(rows["x"][rows["_mask"]], by_id[rows["id"][rows["_mask"]]])
    np.testing.assert_array_equal(
        epoch(dataclasses.replace(spec, batch_size=3))["x"], expected["x"]
    )


def test_each_row_epoch_and_view_has_its_own_draws_and_a_resume_repeats_them(tmp_path):
    write(tmp_path, FILES[:1] * 40)
    spec = Spec(tmp_path, 2, columns={"a": RANDOM, "b": RANDOM})
    with Client(spec, output="numpy", workers=1) as client:
        first = joined(client)
        client.reset(1)
        batches = iter(client)
        head, state, rest = next(batches), client.state_dict(), joined(batches)
        client.load_state_dict(state)
        np.testing.assert_array_equal(joined(client)["a"], rest["a"])
    other_seed = epoch(dataclasses.replace(spec, seed=1))
    crops = [crop.tobytes() for rows in (first, head, rest, other_seed) for crop in rows["a"]]
    assert len({*crops, *(crop.tobytes() for crop in first["b"])}) == 160


def test_an_endless_stream_draws_the_same_wherever_its_epochs_end(spec):
    def stream(steps):
        with Client(dataclasses.replace(spec, steps_per_epoch=steps), output="numpy") as client:
            return joined(batch for _, batch in zip(range(6), client.repeat(), strict=False))["x"]

    np.testing.assert_array_equal(stream(2), stream(5))


def test_draws_follow_the_rows_through_a_schedule_of_batch_sizes(spec):
    def stream(sizes):
        cut = dataclasses.replace(spec, batch_size=sizes, steps_per_epoch=4)
        with Client(cut, output="numpy") as client:
            return joined(client)["x"]

    np.testing.assert_array_equal(stream({0: 1, 2: 5}), stream(3))


def test_buckets_keep_each_image_with_its_row_and_draw_alike_in_any_epochs(spec):
    def stream(steps):
        columns = {"id": "id", "x": RANDOM, "whole": Image("image", 32, crop=None)}
        buckets = Buckets("id", [5, ROWS], budget=88, multiple=2)
        cut = dataclasses.replace(spec, columns=columns, buckets=buckets, steps_per_epoch=steps)
        with Client(cut, output="numpy", workers=1) as client:
            return joined(batch for _, batch in zip(range(10), client.repeat(), strict=False))

    rows = stream(None)
    assert sorted(rows["id"]) == sorted([*range(ROWS)] * 2)
    for row, whole in zip(rows["id"], rows["whole"], strict=True):
        assert difference(whole, resized(FILES[row], 32, 32)).mean() < 2
    assert len({crop.tobytes() for crop in rows["x"]}) == 2 * ROWS
    np.testing.assert_array_equal(stream(3)["x"], rows["x"])


def test_a_webdataset_gives_the_pixels_that_parquet_does(spec, expected, tmp_path):
    members = [((f"{n}.img", data), (f"{n}.cls", b"%d" % n)) for n, data in enumerate(FILES)]
    (path := tmp_path / "a.tar").write_bytes(archive(m for pair in members for m in pair))
    columns = {"id": "cls", "x": dataclasses.replace(RANDOM, source="img")}
    rows = epoch(dataclasses.replace(spec, source=path, columns=columns), store=tmp_path / "store")
    np.testing.assert_equal(rows, expected)


def test_a_daemon_gives_the_same_pixels_and_new_draws_from_its_cache(spec, expected, tmp_path):
    with (
        Daemon(tmp_path) as daemon,
        Client(spec, output="numpy", address=daemon.address, cache=True) as client,
    ):
        np.testing.assert_equal(joined(client), expected)
        crops = {crop.tobytes() for rows in (expected, joined(client)) for crop in rows["x"]}
    assert len(crops) == 2 * ROWS


def test_a_transform_gets_the_pixels(spec, expected):
    inverted = dataclasses.replace(spec, transform=lambda batch: {"x": 255 - batch["x"]})
    np.testing.assert_array_equal(epoch(inverted)["x"], 255 - expected["x"])


def test_torch_and_a_sharding_get_the_same_pixels(spec, expected):
    import jax

    pytest.importorskip("torch")
    np.testing.assert_array_equal(epoch(spec, output="torch")["x"], expected["x"])
    mesh = jax.sharding.Mesh(jax.devices("cpu")[::-1], "rows")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    with Client(dataclasses.replace(spec, remainder="drop"), device=sharding, workers=1) as client:
        described = client.element_spec["x"]
        assert (described.shape, described.dtype) == ((8, 12, 16, 3), np.uint8)
        np.testing.assert_array_equal(joined(client)["x"], expected["x"][:16])


@pytest.fixture
def damaged(tmp_path):
    files = [{"bytes": data, "path": f"{n}.img"} for n, data in enumerate(FILES)]
    files[11]["bytes"], files[12]["bytes"], files[20] = FILES[0][:700], None, None
    return Spec(write(tmp_path, files), 4, columns={"id": "id", "x": RANDOM})


def test_a_bad_image_is_an_error_at_its_batch_that_names_its_row_under_a_filter(damaged):
    with Client(dataclasses.replace(damaged, filter=[("id", "!=", 9)]), output="numpy") as client:
        batches = iter(client)
        assert [next(batches)["id"][0] for _ in range(2)] == [0, 4]
        with pytest.raises(
            DataError, match=r'images.parquet, row 11 \("11.img"\).* cut short.*mask'
        ):
            next(batches)


def test_bad_images_are_masked_and_each_is_warned_of_once(damaged, caplog):
    masking = dataclasses.replace(damaged, on_error="mask", remainder="pad", batch_size=16)
    with caplog.at_level(logging.WARNING), Client(masking, output="numpy") as client:
        for number in range(2):
            client.reset(number)
            rows = joined(client)
            assert set(range(ROWS)) - set(rows["id"][rows["_mask"]]) == {11, 12, 20}
            assert np.flatnonzero(~rows["x"][:ROWS].any((1, 2, 3))).tolist() == [11, 12, 20]
    cut, without_bytes, null = caplog.messages
    assert "row 11" in cut and "row 12" in without_bytes and "row 20: " in null
    assert null.endswith("is null.")


def test_a_column_that_holds_no_files_is_refused(tmp_path):
    with pytest.raises(SpecError, match=r'"image" is int64, but Image needs encoded files'):
        Client(Spec(write(tmp_path, [7]), 1, columns={"x": RANDOM}), output="numpy")


def test_without_pillow_the_error_gives_the_install_line(spec, tmp_path):
    (tmp_path / "PIL.py").write_text("raise ModuleNotFoundError('No module named PIL')")
    program = f"from shmloader import *; Client({spec!r}, output='numpy')"
    result = run_python("-c", program, check=False, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.stderr.endswith('install the extra with pip install "shmloader[image]"\n')


def test_inspect_explains_an_image_of_a_spec_file_and_verifies_it(damaged, tmp_path):
    file = tmp_path / "spec.toml"
    file.write_text(
        'source = "images.parquet"\nbatch_size = 4\n'
        'columns.x = { source = "image", size = [12, 16], crop = "none", flip = true }\n'
    )
    image = Image("image", (12, 16), crop=None, flip=True)
    assert Spec.load(file).columns == {"x": image}
    result = run_python("-m", "shmloader", "inspect", file, "--verify", "--json", check=False)
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert [(c["shape"], c["image"]) for c in report["columns"]] == [([4, 12, 16, 3], repr(image))]
    assert ["row 11" in problem["message"] for problem in report["problems"]] == [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size of Image must be an integer of at least 1"),
        ({"size": (1, 2, 3)}, r"size must be \(height, width\)"),
        ({"size": 10**6}, "size of Image must be at most"),
        ({"crop": "centre"}, 'crop must be "center"'),
        ({"crop": "random", "scale": (0.5, 0.2)}, "least <= greatest"),
        ({"crop": "random", "scale": (0.5, float("nan"))}, "least <= greatest"),
        ({"scale": (0.5, 1)}, 'add crop="random"'),
        ({"flip": 0.5}, "flip must be True or False"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(SpecError, match=message):
        Image("image", **{"size": 8, **options})


def test_a_bad_photograph_in_a_folder_is_named(tmp_path):
    for name, data in (("cats/a.jpg", FILES[0]), ("dogs/b.jpg", FILES[0][:700])):
        (file := tmp_path / "photos" / name).parent.mkdir(parents=True)
        file.write_bytes(data)
    spec = Spec(Source(tmp_path / "photos", format="files"), 2, columns={"x": Image("bytes", 8)})
    with pytest.raises(DataError, match=r'row 1 \("dogs/b.jpg"\): the image for "x" is damaged'):
        epoch(spec, store=tmp_path / "store")


def test_the_example_learns_from_a_folder_of_real_photographs():
    output = run_python(ROOT / "examples/images.py", public_data("photos")).stdout
    first, *_, last = (float(line.split()[-1]) for line in output.splitlines())
    assert last < first


def shards_by_extension(folder):
    """Three shards of two samples each, whose class is the number of their picture."""
    for shard, extension in enumerate(("jpg", "png", "webp")):
        members = []
        for n in (shard, shard + 3):
            members += [(f"{n}.{extension}", FILES[n]), (f"{n}.cls", b"%d" % n)]
        (folder / f"{shard}.tar").write_bytes(archive(members))
    return [folder / f"{shard}.tar" for shard in range(3)]


@pytest.mark.parametrize("layout", ["shards", "one shard", "mix", "schedule"])
def test_a_sample_gives_whichever_of_the_named_members_it_has(tmp_path, layout):
    shards = shards_by_extension(tmp_path)
    (tmp_path / "all.tar").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    source = {
        "shards": shards,
        "one shard": tmp_path / "all.tar",
        "mix": Mix(shards, [1, 1, 1]),
        "schedule": Mix(shards, {0: [1, 0, 0], 1: [0, 1, 1]}),
    }[layout]
    columns = {"x": Image("bmp;jpg;png;webp", 8, crop=None), "y": "cls"}
    rows = epoch(Spec(source, 2, columns=columns, steps_per_epoch=3))
    assert sorted(rows["y"]) == list(range(6))
    for pixels, number in zip(rows["x"], rows["y"], strict=True):
        assert difference(pixels, resized(FILES[number], 8, 8)).mean() < 4


def test_shards_need_share_no_column_but_the_picture(tmp_path):
    spec = Spec(shards_by_extension(tmp_path), 2, columns={"x": Image("jpg;png;webp", 8)})
    assert len(epoch(spec)["x"]) == 6


def test_pictures_under_another_extension_are_not_masked_away(tmp_path):
    spec = Spec(shards_by_extension(tmp_path), 2, columns={"x": Image("jpg", 8)}, on_error="mask")
    with pytest.raises(SpecError, match=r'Image\("jpg;png;webp"'):
        epoch(spec)
