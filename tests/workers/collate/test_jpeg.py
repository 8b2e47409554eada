"""A part that is cut out of a JPEG has the pixels of the whole."""

import io
import os

import numpy as np
import pytest
from PIL import Image

from shmloader.workers.collate import pillow
from shmloader.workers.collate.pixels import Box
from shmloader.workers.native import kernels
from support.images import encoded, picture

pytestmark = pytest.mark.skipif(kernels.native is None, reason="needs the C extension")

KINDS = {
    "4:2:0": ("RGB", {}),
    "4:2:2": ("RGB", {"subsampling": 1}),
    "4:4:4 at its best": ("RGB", {"subsampling": 0, "quality": 100}),
    "own tables": ("RGB", {"optimize": True, "quality": 95}),
    "coarse": ("RGB", {"optimize": True, "quality": 3}),
    "restarts by unit": ("RGB", {"restart_marker_blocks": 5}),
    "restarts by row": ("RGB", {"restart_marker_rows": 1}),
    "not YCbCr": ("RGB", {"keep_rgb": True}),
    "grey": ("L", {}),
    "grey with large units": ("L", {"subsampling": 2}),
    "CMYK": ("CMYK", {}),
}


def sample(kind):
    mode, options = KINDS[kind]
    return encoded(picture(203, 149, noise=60).convert(mode), **options)


def assert_same_inside(data, part, box):
    """Colours are interpolated, so those at a cut edge lack a neighbour."""
    whole, small = (np.asarray(Image.open(io.BytesIO(file))) for file in (data, part))
    same_place = whole[box.top : box.bottom, box.left : box.right]
    assert small.shape == same_place.shape
    np.testing.assert_array_equal(small[1:-1, 1:-1], same_place[1:-1, 1:-1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_part_has_the_pixels_of_the_whole(kind):
    data, rng = sample(kind), np.random.default_rng(0)
    corners = [(0, 0), (202, 148), *rng.integers(0, (203, 149), (12, 2)).tolist()]
    for left, top in corners:
        width, height = rng.integers(1, 100, 2).tolist()
        part, box = pillow.cut(data, Box(left, top, left + width, top + height))
        assert box.left <= left < box.left + 16 and box.right >= min(left + width, 203)
        assert box.top <= top < box.top + 16 and box.bottom >= min(top + height, 149)
        assert len(part) < len(data)
        assert_same_inside(data, part, box)


def test_a_progressive_file_and_a_large_part_are_left_whole():
    assert pillow.cut(encoded(picture(), progressive=True), Box(0, 0, 8, 8)) is None
    assert pillow.cut(encoded(picture()), Box(1, 1, 95, 63)) is None


@pytest.mark.parametrize("kind", ["4:2:0", "restarts by unit"])
def test_a_file_that_is_cut_short_below_the_part_is_left_whole(kind):
    data = sample(kind)
    for size in (*range(0, len(data), 97), len(data) - 1):
        assert pillow.cut(data[:size], Box(0, 0, 8, 8)) is None


@pytest.mark.parametrize("kind", ["own tables", "restarts by unit", "coarse"])
def test_a_damaged_file_is_left_whole_or_gives_the_pixels_that_pillow_does(kind):
    clean, rng, compared = sample(kind), np.random.default_rng(1), 0
    for trial in range(10 * int(os.environ.get("SHMLOADER_DAMAGE_TRIALS", 20))):
        data = bytearray(clean)
        data[rng.integers(2, 400 if trial % 2 else len(data))] = rng.integers(256)
        try:
            size = Image.open(io.BytesIO(data)).size
        except OSError:
            continue
        if size != (203, 149) or (cut := pillow.cut(bytes(data), Box(40, 30, 150, 120))) is None:
            continue
        try:
            Image.open(io.BytesIO(data)).load()
        except OSError:
            with pytest.raises(OSError):
                Image.open(io.BytesIO(cut[0])).load()
        else:
            assert_same_inside(data, *cut)
            compared += 1
    assert compared > 10


@pytest.mark.parametrize(
    ("tiles", "units"),
    [
        (b"\4\0\4", (0, 0, 1, 1)),
        (b"\0\0\x08", (0, 0, 1, 1)),
        (b"\0\0\4" * 11, (0, 0, 1, 1)),
        (b"\0\0\4", (0, 0, 3, 1)),
        (b"\0\0\4", (0, -1, 1, 1)),
    ],
)
def test_the_loop_refuses_tables_and_units_that_do_not_exist(tiles, units):
    with pytest.raises(ValueError, match="not a rectangle"):
        kernels.native.crop_scan(b"\0\xff\xd9", bytes(8 * 272), tiles, 2, units, 0)
