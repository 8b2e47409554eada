"""Every kind of file comes out as Pillow shows it, or is refused with its cause."""

import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from shmloader.workers.collate import pillow as decoding
from shmloader.workers.collate.pixels import BadMedia, Box, Framing, draws_of
from shmloader.workers.native import kernels
from support.data import public_data
from support.images import difference, encoded, picture, resized, upright


def decoded(data, height, width, box=None):
    out = np.empty((height, width, 3), np.uint8)
    decoding.decode(data, lambda *size: Box(*box or (0, 0, *size)), out)
    return out


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        *((mode, "JPEG", {}) for mode in ("RGB", "L", "CMYK")),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "MPO", {"save_all": True, "append_images": [picture(seed=1)]}),
        *((mode, "PNG", {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        ("P", "PNG", {"transparency": 3}),
        *((mode, "WEBP", {"lossless": mode == "RGB"}) for mode in ("RGB", "RGBA")),
        *((mode, "BMP", {}) for mode in ("RGB", "RGBA", "L", "P", "1")),
        *((mode, "PPM", {}) for mode in ("RGB", "L", "1")),
        *((mode, "TIFF", {}) for mode in ("RGB", "RGBA", "L", "P", "1", "CMYK")),
        *(("RGB", "TIFF", {"compression": name}) for name in ("tiff_lzw", "jpeg")),
        ("RGB", "TIFF", {"big_tiff": True}),
        ("P", "GIF", {"transparency": 3}),
        *(
            (("RGB", f, {"save_all": True, "append_images": [picture(seed=1)]}))
            for f in ("PNG", "WEBP", "GIF", "TIFF")
        ),
    ],
)
def test_a_file_has_the_pixels_that_pillow_shows(mode, format, options):
    image = picture().convert(mode)
    if mode.endswith("A"):
        image.putalpha(picture(seed=2).convert("L"))
    data = encoded(image, format, **options)
    shown = np.asarray(upright(data))
    np.testing.assert_array_equal(decoded(data, 64, 96), shown)
    np.testing.assert_array_equal(decoded(data, 9, 20, (35, 33, 55, 42)), shown[33:42, 35:55])
    assert difference(decoded(data, 20, 30), resized(data, 20, 30)).mean() < 2


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_greys_keep_their_high_byte(format):
    greys = np.random.default_rng(0).integers(0, 1 << 16, (8, 9), np.uint16)
    pixels = decoded(encoded(Image.fromarray(greys), format), 8, 9)
    np.testing.assert_array_equal(pixels, np.dstack([greys >> 8] * 3))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_box_lies_in_the_upright_image(format, orientation):
    data = encoded(picture(), format, exif=exif(orientation))
    shown = np.asarray(upright(data))
    np.testing.assert_array_equal(decoded(data, *shown.shape[:2]), shown)
    np.testing.assert_array_equal(decoded(data, 30, 20, (5, 9, 25, 39)), shown[9:39, 5:25])
    np.testing.assert_array_equal(decoded(data, 30, 20, (25, 9, 5, 39)), shown[9:39, 24:4:-1])


def test_an_image_whose_exif_is_unreadable_comes_as_it_is_stored(recwarn):
    data = encoded(picture(), exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")
    np.testing.assert_array_equal(decoded(data, 64, 96), decoded(encoded(picture()), 64, 96))
    assert not recwarn.list


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_fine_stripes_shrink_to_grey(format):
    stripes = np.tile(np.uint8([0, 255]), (512, 256))
    pixels = decoded(encoded(Image.fromarray(stripes), format), 37, 37)
    assert difference(pixels, np.full_like(pixels, 128)).max() <= 4


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_every_scale_is_near_pillows_and_the_same_without_the_extension(subsampling, monkeypatch):
    data, rng = encoded(picture(501, 333), subsampling=subsampling), np.random.default_rng(0)
    for _ in range(40):
        (left, right), (top, bottom) = (np.sort(rng.choice(n, 2, False)) for n in (502, 334))
        box, size = (left, top, right, bottom), (2 ** rng.uniform(0, 6, 2)).astype(int)
        ours = decoded(data, *size, box)
        assert difference(ours, resized(data, *size, box)).mean() < 3
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "native", None)
            np.testing.assert_array_equal(decoded(data, *size, box), ours)


def test_a_large_image_is_the_same_in_strips(monkeypatch):
    data = encoded(picture(), "PNG")
    whole = decoded(data, 21, 17, (3, 5, 80, 60))
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 500)
    np.testing.assert_array_equal(decoded(data, 21, 17, (3, 5, 80, 60)), whole)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")),
        ("JPEG", {"progressive": True}),
        ("TIFF", {"compression": "tiff_lzw"}),
    ],
)
def test_a_file_that_is_cut_short_is_refused_even_if_the_box_is_there(format, options):
    data = encoded(picture(), format, **options)
    for size in range(20, len(data) - 40, len(data) // 20):
        with pytest.raises(BadMedia, match="damaged or cut short"):
            decoded(data[:size], 4, 4, (0, 0, 4, 4))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found", "starts with b'<html>"),
        (b"\0\0\0\x1cftypavif", "is an AVIF"),
        (encoded(picture().convert("F"), "TIFF"), "no set range"),
        (encoded(picture().convert("I"), "TIFF"), "no set range"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
    ids=range(6),
)
def test_other_bytes_are_named_for_what_they_are(data, cause):
    with pytest.raises(BadMedia, match=cause):
        decoded(data, 4, 4)


def claiming(width, height, format, **options):
    """A small file whose header has this size."""
    data = bytearray(encoded(picture(), format, **options))
    if format == "PNG":
        struct.pack_into(">II", data, 16, width, height)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    elif format == "JPEG":
        frame = b"\xff\xc2" if options.get("progressive") else b"\xff\xc0"
        struct.pack_into(">HH", data, data.index(frame) + 5, height, width)
    elif format == "WEBP":
        struct.pack_into("<I", data, 21, (width - 1) | (height - 1) << 14)
    elif format == "TIFF":
        for tag, value in ((256, width), (257, height), (278, height)):
            entry = re.search(struct.pack("<H", tag) + b"[\3\4]\0\1\0\0\0", data)
            struct.pack_into("<HII", data, entry.start() + 2, 4, 1, value)
    elif format == "PPM":
        data = data.replace(b"96 64", b"%d %d" % (width, height), 1)
    else:
        layout, place = {"GIF": ("<HH", 6), "BMP": ("<II", 18)}[format]
        struct.pack_into(layout, data, place, width, height)
    return bytes(data)


@pytest.mark.parametrize(
    ("side", "format", "options"),
    [
        (60_000, "JPEG", {}),
        (9_000, "JPEG", {"progressive": True}),
        (7_500, "JPEG", {"progressive": True, "subsampling": 0}),
        (6_000, "WEBP", {"lossless": True}),
        (9_000, "PNG", {"save_all": True, "append_images": [picture(seed=1)]}),
        (9_000, "TIFF", {"compression": "tiff_lzw"}),
        *((12_000, format, {}) for format in ("PNG", "GIF", "BMP", "PPM")),
    ],
)
def test_an_image_that_would_take_too_much_memory_is_refused_from_its_header(side, format, options):
    with pytest.raises(BadMedia, match=f"{side:,} by {side:,} pixels, over the limit"):
        decoded(claiming(side, side, format, **options), 4, 4)


def test_a_small_file_cannot_make_much_work():
    with pytest.raises(BadMedia, match="for a side"):
        decoded(claiming(50_000_000, 1, "PNG"), 4, 4)
    for progressive in (False, True):
        with pytest.raises(BadMedia, match="bytes cannot hold 7,000 by 7,000"):
            decoded(claiming(7000, 7000, "JPEG", progressive=progressive), 4, 4)
    blank = encoded(Image.new("L", (2100, 2100), 200), progressive=True, optimize=True)
    assert (decoded(blank, 4, 4) == 200).all()
    last_scan = blank[blank.rindex(b"\xff\xda") : -2]
    with pytest.raises(BadMedia, match="over 500 scans"):
        decoded(blank[:-2] + last_scan * 500 + blank[-2:], 4, 4)


def test_each_real_photograph_is_near_pillows_result():
    files = sorted(public_data("photos").rglob("*.jpg"))
    assert files
    for file, draws in zip(files, draws_of(np.arange(len(files), dtype=np.uint64)), strict=True):
        data = file.read_bytes()
        box = Framing((224, 224), "random", (0.08, 1), False).box(draws, *upright(data).size)
        edges = (box.left, box.top, box.right, box.bottom)
        assert difference(decoded(data, 224, 224, edges), resized(data, 224, 224, edges)).mean() < 4
