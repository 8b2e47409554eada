"""One encoded image into an upright array of a given size, through Pillow's decoders."""

import contextlib
import io
import itertools
import struct
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import (
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from shmloader import spec

from ..native import kernels
from ..native.kernels import Bytes
from .media import MAX_BYTES
from .pixels import BadMedia, Box, Filter, resample, unknown_format

_READERS: dict[str, type[ImageFile.ImageFile]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WEBP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
    "PPM": PpmImagePlugin.PpmImageFile,
}
_STRIP_PIXELS = 1 << 22
#: libjpeg's reduction is a plain average, so some of the work is left to the better filter.
_REDUCTION_GAP = 1.08
#: Columns and rows around a box. A pixel takes its colour partly from its neighbours, but libjpeg
#: does without them in an image of four columns or fewer.
_MARGINS = (4, 1)
#: An EXIF orientation: whether the stored image is the upright one transposed, and before
#: that mirrored left to right, and top to bottom.
_Orientation = tuple[bool, bool, bool]
_ORIENTATIONS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def decode(
    data: bytes,
    choose: Callable[[int, int], Box[float]],
    out: NDArray[Any],
    mode: str | None = "RGB",
    resampling: str = "bilinear",
) -> Box[float]:
    """Fill `out`, which is contiguous, with a box of the image, and give that box.

    `choose` gets the upright image's width and height. Where its box runs backwards, so does `out`.
    """
    try:
        # Pillow warns of metadata that it cannot read, and would do so in every epoch.
        with warnings.catch_warnings(action="ignore"):
            image = _opened(data)
            check_cost(image, data)
            orientation = is_transposed, _, _ = _orientation(image)
            width, height = image.size[::-1] if is_transposed else image.size
            chosen = choose(width, height)
            if (mode, resampling) != ("RGB", "bilinear"):
                _resize_whole(_upright(image, orientation), chosen, mode, resampling, out)
                return chosen
            box = _stored_box(chosen, width, height, orientation)
            shape = out.shape[1::-1] if is_transposed else out.shape[:2]
            image, down, across = _needed(data, image, box, *shape)
            if is_transposed:
                stored = np.empty((*shape, 3), np.uint8)
                _resize(image, down, across, stored)
                out[...] = stored.swapaxes(0, 1)
            else:
                _resize(image, down, across, out)
            return chosen
    except (BadMedia, MemoryError, AttributeError, ImportError, NameError):
        raise  # All but the first are no fault of the image, and a mask must not hide them.
    except Image.DecompressionBombError as error:
        raise BadMedia(f"is over the limit of pixels ({error})") from None
    except Exception as error:  # Pillow's parsers raise many kinds.
        raise BadMedia(f"is damaged or cut short ({error})") from error


def _opened(data: bytes) -> ImageFile.ImageFile:
    """Only the header is read. `Image.open` would apply a limit that users' code may change."""
    found = spec.Image.SIGNATURE.match(data)
    if not (format := found and found.lastgroup):
        raise unknown_format(data, "JPEG, PNG, WebP, GIF, BMP, TIFF or PPM")
    if format == "PNG" and data.startswith(b"IHDR", 12):
        # Merely opening an animation may fill a background of its size.
        width, height = struct.unpack_from(">II", data, 16)
        check_size(width, height, 1 if data[25:26] in b"\0\3" else 4, format)
    image = _READERS[format](io.BytesIO(data))
    if format in ("JPEG", "PNG"):
        # libjpeg takes a slower path near the end of what it has been given.
        image.decodermaxblock = len(data)
    elif isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode[0] in "IF":
        bits = image.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0]
        if not image.mode.startswith("I;16") or bits != 16:
            raise BadMedia(
                f"is a TIFF of signed, float or {bits}-bit samples, with no set range from black "
                "to white (scale them to 8 bits in prepare)"
            )
    return image


def _orientation(image: ImageFile.ImageFile) -> _Orientation:
    if image.format in ("PNG", "TIFF"):
        # A PNG's EXIF may follow the pixels, whose faults must not pass for the EXIF's. Loading
        # turns a TIFF upright, and removes its orientation.
        image.load()
    try:
        orientation: Any = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Viewers show an image whose EXIF is unreadable as it is stored.
        orientation = None
    return _ORIENTATIONS.get(orientation, (False, False, False))


def _stored_box(box: Box[float], width: int, height: int, orientation: _Orientation) -> Box[float]:
    """Where a box of the upright image, which has this size, lies in the image as stored."""
    is_transposed, mirrors_x, mirrors_y = orientation
    left, right = (width - box.left, width - box.right) if mirrors_x else (box.left, box.right)
    top, bottom = (height - box.top, height - box.bottom) if mirrors_y else (box.top, box.bottom)
    edges = (top, left, bottom, right) if is_transposed else (left, top, right, bottom)
    return Box(*edges)


def _upright(image: Image.Image, orientation: _Orientation) -> Image.Image:
    # Beside the image, there may be a turned copy and a converted one.
    check_size(*image.size, 6 if image.mode in ("1", "L", "P") else 12, "mode or resample")
    turns = (
        Image.Transpose.TRANSPOSE,
        Image.Transpose.FLIP_LEFT_RIGHT,
        Image.Transpose.FLIP_TOP_BOTTOM,
    )
    for turn in itertools.compress(turns, orientation):
        image = image.transpose(turn)
    return image


def _resize_whole(
    image: Image.Image, box: Box[float], mode: str | None, resampling: str, out: NDArray[Any]
) -> None:
    """Pillow resizes for every mode and filter but the usual ones, which have a quicker way."""
    if mode in ("RGB", "L"):
        image = _with_8_bits(image).convert(mode)
    elif image.mode not in ("1", "L", "P") and not image.mode.startswith("I"):
        raise BadMedia(f'has the channels {image.mode}, and no ids (mode="RGB" gives its colours)')
    elif image.mode.startswith("I"):
        image = image.convert("I")
        if mode is None and (most := np.asarray(image).max()) > 255:
            raise BadMedia(f'has the id {most}, which uint8 cannot hold (mode="I" gives int32)')
    left, right = sorted((box.left, box.right))
    filter = Image.Resampling[resampling.upper()]
    pixels = np.asarray(
        image.resize((out.shape[1], len(out)), filter, (left, box.top, right, box.bottom))
    )
    # A true pixel of one bit may be any byte but 0.
    pixels = pixels.view(np.uint8) != 0 if pixels.dtype == bool else pixels
    out[...] = pixels[:, ::-1] if box.width < 0 else pixels


def _with_8_bits(image: Image.Image) -> Image.Image:
    """`convert` would clip 16-bit greys to white. Pillow keeps the high byte of 16-bit colours."""
    if not image.mode.startswith("I"):
        return image
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))


def _needed(
    data: bytes, image: ImageFile.ImageFile, box: Box[float], rows: int, columns: int
) -> tuple[ImageFile.ImageFile, Filter, Filter]:
    """The decoded pixels around the box, at the least scale that will do, and their filters."""
    factor = 1
    if image.format == "JPEG":
        room = min(abs(box.height) / rows, abs(box.width) / columns) / _REDUCTION_GAP
        factor = next((factor for factor in (8, 4, 2) if factor <= room), 1)
    height, width = -(-image.height // factor), -(-image.width // factor)
    down = Filter.between(box.top / factor, box.bottom / factor, rows, height)
    across = Filter.between(box.left / factor, box.right / factor, columns, width)
    x = y = 0
    if image.format == "JPEG":
        (top, bottom), (left, right) = down.reach(), across.reach()
        beside, above = _MARGINS
        edges = (max(left - beside, 0), max(top - above, 0), right + beside, bottom + above)
        if part := cut(data, Box(*(edge * factor for edge in edges))):
            image, x, y = _opened(part[0]), part[1].left // factor, part[1].top // factor
        image.draft(None, (image.width // factor, image.height // factor))
    image.load()
    return image, down.moved(-y), across.moved(-x)


def _resize(image: Image.Image, down: Filter, across: Filter, out: Bytes) -> None:
    """A large image goes in bands of output rows, so that it is not held twice."""
    if image.mode == "RGB" and image.width * image.height <= _STRIP_PIXELS:
        lent = None
        with contextlib.suppress(ValueError):  # Pillow lends only pixels that lie in one range.
            lent = pa.array(image).values.buffers()[1]
        if lent is not None:
            pixels = np.frombuffer(lent, np.uint8).reshape(image.height, image.width, 4)
            resample(pixels, down, across, out)
            return
    (top, bottom), (left, right) = down.reach(), across.reach()
    rows = max(1, len(out) * _STRIP_PIXELS // ((bottom - top) * (right - left)))
    for start in range(0, len(out), rows):
        band = Filter(down.starts[start : start + rows], down.weights[start : start + rows])
        top, bottom = band.reach()
        pixels = _rgbx(image, Box(left, top, right, bottom))
        resample(pixels, band.moved(-top), across.moved(-left), out[start : start + rows])


def _rgbx(image: Image.Image, box: Box[int]) -> Bytes:
    """A large box goes in strips, since converting makes several copies."""
    strip_rows = max(_STRIP_PIXELS // box.width, 1)
    if box.height > strip_rows:
        pixels = np.empty((box.height, box.width, 4), np.uint8)
        for top in range(box.top, box.bottom, strip_rows):
            strip = Box(box.left, top, box.right, min(top + strip_rows, box.bottom))
            pixels[top - box.top :][:strip_rows] = _rgbx(image, strip)
        return pixels
    part = _with_8_bits(image.crop((box.left, box.top, box.right, box.bottom)))
    if part.mode != "RGB":
        part = part.convert("RGB")
    return np.frombuffer(part.tobytes("raw", "RGBX"), np.uint8).reshape(box.height, box.width, 4)


# Refuses, from its header, an image that would take too much memory or time to decode.


#: Enough for the 16,320 by 12,240 pixels of the largest phone cameras.
MAX_PIXELS = 200_000_000
#: As in JPEG. A filter's weights grow with the side, however thin the image is.
MAX_SIDE = 65_535
#: Encoders write about ten. Each scan is a pass over the whole image, and takes only a few bytes.
_MOST_SCANS = 500
#: Below this, no image is costly whatever it claims, so most need no look.
_SMALL_PIXELS = 1 << 22


def check_size(width: int, height: int, pixel_bytes: float, kind: str) -> None:
    """`pixel_bytes` is what the decoder of this `kind` of image holds for each pixel."""
    most = min(MAX_PIXELS, int(MAX_BYTES / max(pixel_bytes, 1)))
    size = f"has {width:,} by {height:,} pixels"
    if width * height > most:
        raise BadMedia(f"{size}, over the limit of {most:,} for such a {kind}")
    if max(width, height) > MAX_SIDE:
        raise BadMedia(f"{size}, over the limit of {MAX_SIDE:,} for a side")


def check_cost(image: ImageFile.ImageFile, data: bytes) -> None:
    """The verdict does not depend on the crop, so an image is bad in every epoch or in none."""
    pixel_bytes: float = 1 if image.mode in ("1", "L", "P") else 4
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        pixel_bytes = _tiff_bytes(image, pixel_bytes)
    elif isinstance(image, JpegImagePlugin.JpegImageFile):
        if image.width * image.height > _SMALL_PIXELS:
            _check_jpeg(image, data, pixel_bytes)
        return
    elif image.format == "WEBP":
        pixel_bytes = 16  # Two canvases of libwebp's, and two copies of Pillow's.
    elif image.format == "PNG":
        pixel_bytes *= 2 if getattr(image, "is_animated", False) else 1
    else:
        pixel_bytes = 4  # Also for a GIF's background, and the copies of a run-length coded BMP.
    check_size(*image.size, pixel_bytes, str(image.format))


def _check_jpeg(image: JpegImagePlugin.JpegImageFile, data: bytes, pixel_bytes: float) -> None:
    if has_one_scan(data):
        # It is decoded row by row, and only as much of it is kept as the output needs.
        check_size(*image.size, 1, "JPEG")
    else:
        # libjpeg holds two bytes for each sample of the whole image, at any output size.
        samples = [across * down for _, across, down, _ in image.layer]
        pixel_bytes += 2 * sum(samples) / max(*samples, 1)
        check_size(*image.size, pixel_bytes, "progressive JPEG")
        if data.count(b"\xff\xda") > _MOST_SCANS:
            raise BadMedia(f"has over {_MOST_SCANS} scans")
    # Each 8 by 8 pixels take a bit at least. libjpeg would fill what is missing with grey.
    if image.width * image.height > 64 * 8 * len(data):
        raise BadMedia(
            f"is damaged or cut short ({len(data):,} bytes cannot hold {image.width:,} by "
            f"{image.height:,} pixels)"
        )


def _tiff_bytes(image: TiffImagePlugin.TiffImageFile, pixel_bytes: float) -> float:
    """Pillow turns a copy upright, and libtiff unpacks a whole strip or tile beside the image."""
    tags = image.tag_v2
    width, height = tags[TiffImagePlugin.IMAGEWIDTH], tags[TiffImagePlugin.IMAGELENGTH]
    across = tags.get(TiffImagePlugin.TILEWIDTH, width)
    down = tags.get(TiffImagePlugin.TILELENGTH) or min(
        tags.get(TiffImagePlugin.ROWSPERSTRIP, height), height
    )
    bits = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
    stored_bytes = max(bits * tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) / 8, pixel_bytes)
    copies = 1 if tags.get(ExifTags.Base.Orientation, 1) == 1 else 2
    return float(copies * pixel_bytes + stored_bytes * across * down / (width * height))


# Cuts a smaller JPEG out of a larger one, so that only the pixels of a crop are decoded.
#
# A baseline JPEG has one *scan*: a row-by-row sequence of *units* of 8 to 32 pixels a side, each a
# few *tiles* of 8 by 8 samples. A tile is its mean, as a difference from the previous one, and 63
# other coefficients, all in Huffman codes. Nothing says where a unit starts, so libjpeg decodes all
# that come before a crop, and that is most of its time. Merely passing over the codes is several
# times quicker. `native/_jpeg.c` does so, copies the bits of the wanted units, and writes their
# differences anew. The pixels are exactly those of the whole file.
#
# Any other kind of JPEG, and any that is irregular, is left whole for libjpeg to judge.


_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_HUFFMAN, _SCAN, _QUANTISATION, _RESTART_INTERVAL = 0xC4, 0xDA, 0xDB, 0xDD
#: JFIF's and Adobe's segments say which colour space the samples are in.
_COLOUR_SPACES = (0xE0, 0xEE)
_METADATA = frozenset([*range(0xE0, 0xF0), 0xFE])
_TABLE_BYTES = 16 + 256
#: A table for means in which each of the twelve sizes is its own code, of four bits.
_PLAIN_TABLE = bytes([0, 0, 0, 12, *[0] * 12, *range(12)])
_MOST_TILES = 10
#: Beyond this share of the pixels, cutting costs more than it saves.
_LARGEST_SHARE = 0.7


class _Header(NamedTuple):
    """`kept` are the segments that a part shares with the whole."""

    kept: list[bytes]
    frame_marker: int
    frame: bytes
    tables: bytes
    restart_interval: int
    scan: bytes
    scan_start: int


def cut(data: bytes, wanted: Box[int]) -> tuple[bytes, Box[int]] | None:
    """A JPEG of the units that `wanted` touches, and their box, unless the whole serves better."""
    if kernels.native is None or (header := _header_of(data)) is None:
        return None
    _, height, width, count = struct.unpack_from(">BHHB", header.frame)
    samplings = [divmod(byte, 16) for byte in header.frame[7::3]] if count > 1 else [(1, 1)]
    if not (tiles := _tiles(header, samplings)):
        return None
    across, down = (8 * max(factors) for factors in zip(*samplings, strict=True))
    left, top = wanted.left // across, wanted.top // down
    right, bottom = -(-min(wanted.right, width) // across), -(-min(wanted.bottom, height) // down)
    box = Box(left * across, top * down, min(right * across, width), min(bottom * down, height))
    if box.width * box.height > _LARGEST_SHARE * width * height:
        return None
    scan = kernels.native.crop_scan(
        memoryview(data)[header.scan_start :],
        header.tables,
        tiles,
        -(-width // across),
        (left, top, right, bottom),
        header.restart_interval,
    )
    if scan is None:
        return None
    frame = struct.pack(">BHH", 8, box.height, box.width) + header.frame[5:]
    segments = (
        *header.kept,
        _segment(_HUFFMAN, b"".join(bytes([n]) + _PLAIN_TABLE for n in sorted(set(tiles[1::3])))),
        _segment(header.frame_marker, frame),
        _segment(_SCAN, header.scan),
    )
    return b"".join((b"\xff\xd8", *segments, scan, b"\xff\xd9")), box


def has_one_scan(data: bytes) -> bool:
    """Whether it is a baseline JPEG whose first scan has every component."""
    return (header := _header_of(data)) is not None and header.scan[:1] == header.frame[5:6]


def _segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _header_of(data: bytes) -> _Header | None:
    kept, tables = list[bytes](), bytearray(8 * _TABLE_BYTES)
    frame_marker, frame, restart_interval, at = 0, b"", 0, 2
    while at + 4 <= len(data):
        lead, marker, size = struct.unpack_from(">BBH", data, at)
        start, at = at, at + 2 + size
        if lead != 0xFF or size < 2:
            return None
        if marker in _METADATA and marker not in _COLOUR_SPACES:
            continue
        body = data[start + 4 : at]
        if marker == _SCAN and len(frame) > 6 and frame[0] == 8:
            return _Header(kept, frame_marker, frame, bytes(tables), restart_interval, body, at)
        if marker in _SEQUENTIAL_FRAMES and not frame:
            frame_marker, frame = marker, body
        elif marker == _RESTART_INTERVAL and len(body) == 2:
            restart_interval = int.from_bytes(body)
        elif marker in (_QUANTISATION, *_COLOUR_SPACES) or (
            marker == _HUFFMAN and _add_tables(body, tables)
        ):
            kept.append(data[start:at])
        else:
            return None
    return None


def _add_tables(body: bytes, tables: bytearray) -> bool:
    while body:
        (kind, number), size = divmod(body[0], 16), 16 + sum(body[1:17])
        if kind > 1 or number > 3 or size > min(_TABLE_BYTES, len(body) - 1):
            return False
        start = (4 * kind + number) * _TABLE_BYTES
        tables[start : start + size], body = body[1 : 1 + size], body[1 + size :]
    return True


def _tiles(header: _Header, samplings: list[tuple[int, int]]) -> bytes:
    """The component and the two tables of each tile of a unit, if the scan has every component."""
    count, scan = header.frame[5], header.scan
    components = bytes([count]) + header.frame[6::3]
    is_regular = (
        len(header.frame) == 6 + 3 * count
        and len(scan) == 4 + 2 * count
        and scan[:1] + scan[1:-3:2] == components
        and scan[-3:] == b"\0\x3f\0"
        and count <= 4
        and all(across and down for across, down in samplings)
        and sum(across * down for across, down in samplings) <= _MOST_TILES
        and not any(byte & 0xCC for byte in scan[2:-3:2])
    )
    if not is_regular:
        return b""
    return b"".join(
        bytes([component, tables >> 4, 4 + (tables & 3)]) * (across * down)
        for component, ((across, down), tables) in enumerate(
            zip(samplings, scan[2:-3:2], strict=True)
        )
    )
