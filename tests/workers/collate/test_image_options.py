"""The options of `Image` give what Pillow gives."""

import numpy as np
import pytest
from PIL import Image as Pillow

from shmloader import Client, DataError, Image, Spec, SpecError
from support.images import difference, encoded, picture, upright
from support.media import decoded, table_of

pytestmark = pytest.mark.in_process


def turned(orientation):
    tags = Pillow.Exif()
    tags[0x0112] = orientation
    return encoded(picture(101, 67, orientation), "PNG", exif=tags)


FILES = [turned(orientation) for orientation in range(1, 9)]


@pytest.mark.parametrize("resample", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_short_side_is_scaled_and_then_the_centre_is_cropped(tmp_path, mode, resample):
    image = Image("a", 28, resize=32, mode=mode, resample=resample)
    for ours, data in zip(decoded(table_of(tmp_path, a=FILES), image)["x"], FILES, strict=True):
        whole = upright(data).convert(mode)
        size = [32 * side // min(whole.size) for side in whole.size]
        left, top = ((side - 28) // 2 for side in size)
        scaled = whole.resize(size, Pillow.Resampling[resample.upper()])
        assert difference(ours, np.asarray(scaled)[top : top + 28, left : left + 28]).max() <= 2


@pytest.mark.parametrize(("stored", "mode"), [("P", None), ("L", None), ("1", None), ("I;16", "I")])
def test_an_image_and_its_mask_get_the_box_that_is_reported(tmp_path, stored, mode):
    choices = {"1": [False, True], "I;16": np.uint16([0, 7, 26_001])}.get(
        stored, np.uint8([0, 7, 255])
    )
    ids = np.random.default_rng(0).choice(choices, (67, 101))
    mask = Pillow.fromarray(ids)
    if stored == "P":
        mask.putpalette(bytes(range(256))[::-1] * 3)
    source = table_of(tmp_path, a=FILES[:1] * 12, b=[encoded(mask, "PNG")] * 12)
    options = {"crop": "random", "flip": True, "box": True}
    columns = {"x": Image("a", 24, **options), "y": Image("b", 24, mode=mode, **options)}
    with Client(Spec(source, 12, columns=columns), output="numpy") as client:
        batch = next(iter(client))
    assert (batch["x_box"] == batch["y_box"]).all() and set(batch["x_box"][:, 4]) == {0, 1}
    for x, y, (*box, flip) in zip(batch["x"], batch["y"], batch["x_box"].tolist(), strict=True):
        x, y = (x[:, ::-1], y[:, ::-1]) if flip else (x, y)
        plain = upright(FILES[0]).resize((24, 24), Pillow.BILINEAR, box)
        assert difference(x, np.asarray(plain)).max() <= 2
        plain = Pillow.fromarray(ids.astype(np.int32)).resize((24, 24), Pillow.NEAREST, box)
        np.testing.assert_array_equal(y, plain)


def test_ids_are_never_changed_to_fit(tmp_path):
    wide = encoded(Pillow.fromarray(np.full((4, 4), 300, np.uint16)), "PNG")
    for data, cause in ((wide, 'id 300.*mode="I"'), (FILES[0], "channels RGB, and no ids")):
        with pytest.raises(DataError, match=cause):
            decoded(table_of(tmp_path, a=[data]), Image("a", 4, mode=None))


@pytest.mark.parametrize(
    "options",
    [
        {"resize": 7},
        {"resize": 9, "crop": None},
        {"mode": "CMYK"},
        {"mode": None, "resample": "bicubic"},
    ],
)
def test_options_that_cannot_be_met_are_refused(options):
    with pytest.raises(SpecError):
        Image("a", 8, **options)
