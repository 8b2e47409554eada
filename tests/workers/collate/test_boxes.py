"""Random boxes are spread as the options say."""

import numpy as np
import pytest

from shmloader.order.indices import derive, key_of
from shmloader.workers.collate.pixels import Box, Framing, draws_of

DRAWS = draws_of(derive(key_of(0), np.arange(2000)))


def boxes(width, height, *, crop="random", scale=(0.08, 1), flip=False, size=(8, 8)):
    return [Framing(size, crop, scale, flip).box(draws, width, height) for draws in DRAWS]


def test_areas_aspects_and_positions_are_uniform():
    drawn = boxes(3000, 2000, scale=(0.1, 0.3))
    for values, low, high in (
        ([box.width * box.height / 6e6 for box in drawn], 0.1, 0.3),
        ([np.log(box.width / box.height) for box in drawn], np.log(3 / 4), np.log(4 / 3)),
        ([box.left / (3000 - box.width) for box in drawn], 0, 1),
        ([box.top / (2000 - box.height) for box in drawn], 0, 1),
    ):
        evenly = np.linspace(low, high, len(values))
        assert np.abs(np.sort(values) - evenly).max() < 0.04 * (high - low)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (2, 1), (1, 900), (900, 3), (50, 40)])
def test_a_box_has_pixels_and_lies_inside_the_image(width, height):
    for box in boxes(width, height):
        assert 0 <= box.left < box.right <= width and 0 <= box.top < box.bottom <= height


def test_where_no_shape_fits_the_box_is_centred():
    assert set(boxes(1000, 300, scale=(0.9, 1))) == {Box(300, 0, 700, 300)}


def test_half_are_flipped_and_keep_their_box():
    pairs = list(zip(boxes(300, 200), boxes(300, 200, flip=True), strict=True))
    assert all({a.left, a.right} == {b.left, b.right} and a.top == b.top for a, b in pairs)
    assert 900 < sum(b.width < 0 for _, b in pairs) < 1100


def test_the_centre_has_the_outputs_aspect_and_no_crop_takes_all():
    assert set(boxes(300, 200, crop="center", size=(40, 20))) == {Box(100, 0, 200, 200)}
    assert set(boxes(300, 200, crop="center", size=(10, 30))) == {Box(0, 50, 300, 150)}
    assert set(boxes(300, 200, crop=None)) == {Box(0, 0, 300, 200)}
