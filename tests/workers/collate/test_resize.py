"""Resizing agrees with Pillow's, with and without the C extension."""

import numpy as np
import pytest
from PIL import Image

from shmloader.workers.collate.pixels import Filter, resample
from shmloader.workers.native import kernels
from support.images import difference


def resized(pixels, box, height, width):
    down = Filter.between(box[1], box[3], height, pixels.shape[0])
    across = Filter.between(box[0], box[2], width, pixels.shape[1])
    resample(pixels, down, across, out := np.empty((height, width, 3), np.uint8))
    return out


def test_any_box_and_size_gives_pillows_result_but_for_rounding(monkeypatch):
    rng = np.random.default_rng(0)
    for _ in range(150):
        rows, columns, height, width = (2 ** rng.uniform(0, (8, 8, 6, 6))).astype(int).tolist()
        pixels = rng.integers(0, 256, (rows, columns, 4), np.uint8)
        (left, right), (top, bottom) = (
            np.sort(rng.choice(4 * side + 1, 2, replace=False)) / 4 for side in (columns, rows)
        )
        box = (left, top, right, bottom)
        ours = resized(pixels, box, height, width)
        pillows = Image.fromarray(pixels[..., :3]).resize((width, height), Image.BILINEAR, box)
        assert difference(ours, np.asarray(pillows)).max() <= 2
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "native", None)
            np.testing.assert_array_equal(resized(pixels, box, height, width), ours)


def test_white_stays_white_however_far_it_shrinks():
    assert (resized(np.full((40_000, 2, 4), 255, np.uint8), (0, 0, 2, 40_000), 1, 3) == 255).all()


@pytest.mark.skipif(kernels.native is None, reason="needs the C extension")
def test_the_loop_refuses_addresses_outside_its_buffers():
    pixels, out = np.zeros((4, 4, 4), np.uint8), np.empty((2, 2, 3), np.uint8)
    fits = Filter.between(0, 4, 2, 4)
    for down, across in ((fits.moved(1), fits), (fits, fits.moved(-1))):
        with pytest.raises(ValueError, match="outside the image"):
            resample(pixels, down, across, out)
    with pytest.raises(ValueError, match="too small"):
        resample(pixels, fits, fits, out[:1])
