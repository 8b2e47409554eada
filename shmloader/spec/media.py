"""Outputs that are decoded from media: `Image`, `Audio` and `Video`."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

from shmloader import checks
from shmloader.errors import SpecError
from shmloader.text import redact, shown

from .columns import Column, Output
from .values import is_list

#: The shares of a picture's area that a random crop may take, by default.
SCALE = (0.08, 1)
#: The least and the greatest rate of audio, in samples a second.
RATES = (1000, 768_000)
MOST_CHANNELS = 64
_LONGEST_SIDE = 16_384


class Media(Output):
    """What all decoded outputs share.

    `source` is a column of bytes, of Hugging Face's structs, or of paths; "jpg;png" takes the first
    of those columns that a row has. Paths lie below `root`, which is a folder or a URL, and by
    default the folder of the file that names them.
    """

    #: What errors call one.
    NOUN: ClassVar[str]
    #: With those of formats that are refused, since such a file must not vanish unseen.
    EXTENSIONS: ClassVar[frozenset[str]]
    #: How such a file starts, for one whose name does not tell.
    SIGNATURE: ClassVar[re.Pattern[bytes]]

    source: str
    root: Any

    def __post_init__(self) -> None:
        checks.column_name(f"The source of {type(self).__name__}", self.source)
        if self.root is not None:
            is_path = isinstance(self.root, str | os.PathLike)
            if not is_path or not (root := os.fsdecode(self.root)) or "\0" in root:
                raise SpecError(f"root must be a folder or a URL, not {self.root!r}")
            if redact(root) != root:
                raise SpecError(
                    f"root must be {shown(root)}, with no password or query; give credentials in "
                    "the Client's storage_options"
                )
            self._keep("root", root)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.source, *self.source.split(";")]))

    @property
    def is_row_file(self) -> bool:
        """Whether, with `format="files"`, it decodes the file that is the row."""
        return "bytes" in self.source.split(";") or (self.source == "path" and self.root is None)


class Picture(Media):
    """What images and the frames of a video share."""

    size: int | Sequence[int]
    crop: str | None
    flip: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        what = f"The size of {type(self).__name__}"
        if is_list(self.size):
            sides = _pair("size", self.size, "(height, width)")
            self._keep("size", tuple(checks.integer(what, n, 1, _LONGEST_SIDE) for n in sides))
        else:
            self._keep("size", checks.integer(what, self.size, 1, _LONGEST_SIDE))
        if self.crop not in ("center", "random", None):
            raise SpecError(
                f'crop must be "center", "random" or None ("none" in TOML), not {self.crop!r}'
            )
        checks.flag("flip", self.flip)

    @property
    def sides(self) -> tuple[int, int]:
        """The height and the width."""
        height, width = (self.size,) * 2 if isinstance(self.size, int) else self.size
        return height, width


@dataclass(frozen=True, repr=False)
class Image(Picture):
    """Decodes images to upright `uint8 [batch, height, width, 3]`, with antialiasing.

    Files may be JPEG, PNG, WebP, GIF, BMP, TIFF or PPM. EXIF orientations are applied and colour
    profiles are not. Alpha is dropped, 16-bit samples keep their high byte, and an animation gives
    its first frame. A TIFF of signed, float, 12-bit or 32-bit samples is a bad image, since it does
    not say what value is white.

    Pixels differ from Pillow's only by rounding, except that a JPEG is decoded at a half, a quarter
    or an eighth of its size where that leaves more pixels than the output has.

    An image is bad if it has over 200 million pixels or a side over 65,535, or if its header shows
    that decoding takes over 512 MiB. That allows about 134 million pixels of PNG, GIF, BMP, PPM or
    striped TIFF, 44 to 76 million of progressive JPEG (with up to 500 scans), and 33 million of
    WebP. Shrink or convert such images once, in `prepare`.

    Args:
        source: A column of bytes, of Hugging Face's structs, or of paths. `"jpg;png"` takes the
            first of those columns that a row has.
        size: The output's side, or its `(height, width)`; at most 16,384.
        crop: `"center"` takes the largest centred box of the output's aspect. `"random"` is
            torchvision's `RandomResizedCrop`, with aspects from 3/4 to 4/3. `None` stretches the
            whole image.
        scale: The least and the greatest share of the image's area that a random crop takes.
        flip: Mirrors half of the images, at random, left to right.
        resize: Scales the short side to this before a centre crop of `size`. A random crop ignores
            it, and `for_evaluation()` keeps it.
        mode: `"L"` is grey. `None` keeps a mask's ids as `uint8`, and `"I"` as `int32`. These three
            give `[batch, height, width]`.
        resample: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`. Ids always take the
            nearest.
        box: Adds `"<name>_box"`, `float32 [batch, 5]`: the crop's left, top, right and bottom in
            the upright image, and 1 if it is flipped.
        root: The folder or URL that paths lie below. Default: the folder of the file that names
            them, or for a table in memory the working folder.
    """

    OWN_FIELDS = ("size", "crop", "scale", "flip", "resize", "mode", "resample", "box", "root")
    NOUN = "image"
    EXTENSIONS = frozenset({
        "jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "bmp", "gif", "tif", "tiff",
        "ppm", "pgm", "pbm", "pnm", "avif", "heic", "heif", "jxl", "jp2", "j2k", "tga",
    })  # fmt: skip
    SIGNATURE = re.compile(
        rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG)|(?P<WEBP>RIFF....WEBP)|(?P<GIF>GIF8[79]a)"
        rb"|(?P<BMP>BM.{13}\0\0\0)|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<PPM>P[1-6]\s+[#\d])",
        re.DOTALL,
    )

    source: str
    size: int | Sequence[int]
    _: KW_ONLY
    crop: str | None = "center"
    scale: Sequence[float] = SCALE
    flip: bool = False
    resize: int | None = None
    mode: str | None = "RGB"
    resample: str = "bilinear"
    box: bool = False
    root: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        given = _pair("scale", self.scale, "(least, greatest)")
        least, most = scale = tuple(checks.number("each bound of scale", n) for n in given)
        if not 0 < least <= most <= 1:
            raise SpecError(
                f"scale gives shares of the area, with 0 < least <= greatest <= 1, not {scale}"
            )
        self._keep("scale", scale)
        if self.resize is not None:
            what = "resize, the short side before a crop of size,"
            self._keep("resize", checks.integer(what, self.resize, max(self.sides), _LONGEST_SIDE))
        if self.mode not in ("RGB", "L", "I", None):
            raise SpecError(f'mode must be "RGB", "L", "I" or None, not {self.mode!r}')
        checks.choice("resample", self.resample, ("bilinear", "bicubic", "lanczos", "nearest"))
        checks.flag("box", self.box)
        if self.crop != "random" and scale != SCALE:
            raise SpecError(f'{self!r}: scale bounds a random crop; add crop="random"')
        if self.crop is None and self.resize:
            raise SpecError(f"{self!r}: resize comes before a centre crop; leave it or crop out")
        if self.has_ids and self.resample not in ("bilinear", "nearest"):
            raise SpecError(f"{self!r}: ids cannot be blended; leave resample out")

    @property
    def has_ids(self) -> bool:
        return self.mode in (None, "I")

    def for_evaluation(self) -> Self:
        return dataclasses.replace(self, crop=_centred(self.crop), scale=SCALE, flip=False)


@dataclass(frozen=True, repr=False)
class Audio(Media):
    """Decodes and resamples audio to `float32 [batch, length]`.

    Files may be WAV, FLAC, MP3, Ogg Vorbis or Opus, from 1 to 768 kHz, with up to 64 channels. A
    short clip is padded with zeros, and `"<name>_length"` counts its own samples.

    Args:
        source: As for `Image`.
        rate: The output's samples a second. Files of another rate are resampled by soxr.
        length: Samples in a row. Without it, the `Spec` needs `Buckets` on a column of seconds.
        crop: Which part of a longer clip is taken: `"start"`, `"center"` or `"random"`.
        channels: 1 is the mean of a file's channels. More give `[batch, channels, length]`; a file
            must then have that many, or one, which is repeated.
        root: As for `Image`.
    """

    OWN_FIELDS = ("rate", "channels")
    NOUN = "audio"
    EXTENSIONS = frozenset(
        {"wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "wma", "aif", "aiff", "sph"}
    )
    SIGNATURE = re.compile(rb"(RIF[FX]|RF64)....WAVE|fLaC|OggS|ID3|\xff[\xe0-\xfd]", re.DOTALL)

    source: str
    rate: int
    length: int | None = None
    _: KW_ONLY
    crop: str = "start"
    channels: int = 1
    root: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep("rate", checks.integer("rate", self.rate, *RATES))
        if self.length is not None:
            self._keep("length", checks.integer("length, in samples,", self.length, 1, 2**31 - 1))
        checks.choice("crop", self.crop, ("start", "center", "random"))
        self._keep("channels", checks.integer("channels", self.channels, 1, MOST_CHANNELS))

    def for_evaluation(self) -> Self:
        return dataclasses.replace(self, crop="start" if self.crop == "random" else self.crop)


@dataclass(frozen=True, repr=False)
class Video(Picture):
    """Decodes clips to upright `uint8 [batch, frames, height, width, 3]`.

    Files may be MP4, MOV, Matroska, WebM, AVI, FLV, Ogg or MPEG, of up to 8,192 by 4,320 pixels.
    The first video stream is read, and its pixels count as square. A playlist is refused, so that
    no file makes the decoder open another. A short clip is padded with zeros, and `"<name>_length"`
    counts its own frames.

    Args:
        source: As for `Image`.
        frames: The frames of a clip.
        size: The output's side, or its `(height, width)`.
        fps: Takes this many frames a second, whatever the file's rate. Default: consecutive frames.
        start: `"center"`, `"random"`, or a column of seconds from the first frame.
        crop: As for `Image`. One crop serves a whole clip.
        flip: Mirrors half of the clips, at random, left to right.
        root: As for `Image`.
    """

    OWN_FIELDS = ("frames", "fps", "start")
    NOUN = "video"
    EXTENSIONS = frozenset(
        {"mp4", "m4v", "mov", "3gp", "mkv", "webm", "avi", "flv", "ogv", "mpg", "mpeg", "ts", "wmv"}
    )
    SIGNATURE = re.compile(rb"....(ftyp|moov)|\x1aE\xdf\xa3|RIFF....AVI |FLV|\0\0\1\xba", re.DOTALL)

    source: str
    frames: int
    size: int | Sequence[int]
    _: KW_ONLY
    fps: float | None = None
    start: str = "center"
    crop: str | None = "center"
    flip: bool = False
    root: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep("frames", checks.integer("frames", self.frames, 1, 2**16))
        if self.fps is not None:
            self._keep("fps", fps := checks.number("fps", self.fps))
            if isinstance(fps, bool) or not 0.0001 <= fps <= 10_000:
                raise SpecError(f"fps must be a positive number of frames a second, not {fps!r}")
        if not isinstance(self.start, str):
            raise SpecError(
                f'start must be "center", "random" or a column of seconds, not {self.start!r}'
            )

    @property
    def start_column(self) -> str | None:
        return None if self.start in ("center", "random") else self.start

    @property
    def names(self) -> tuple[str, ...]:
        return (*super().names, *filter(None, [self.start_column]))

    def for_evaluation(self) -> Self:
        start = self.start_column or "center"
        return dataclasses.replace(self, start=start, crop=_centred(self.crop), flip=False)


#: The kinds of `Output` by name, in the order in which a spec file's fields are tried.
OUTPUT_KINDS: dict[str, type[Output]] = {
    kind.__name__: kind for kind in (Video, Audio, Image, Column)
}
MEDIA_KINDS: dict[str, type[Media]] = {kind.NOUN: kind for kind in (Image, Audio, Video)}
NOUNS_BY_EXTENSION = {each: noun for noun, kind in MEDIA_KINDS.items() for each in kind.EXTENSIONS}


def _centred(crop: str | None) -> str | None:
    return "center" if crop == "random" else crop


def _pair(name: str, value: Any, parts: str) -> tuple[Any, ...]:
    if not is_list(value) or len(pair := tuple(value)) != 2:
        raise SpecError(f"{name} must be {parts}, not {value!r}")
    return pair
