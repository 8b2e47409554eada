"""Which part of a picture is taken, and resizing it. None of this needs Pillow.

Random choices are made in integers, so that they are the same on every machine and in every
release. Resizing is antialiased, with the triangle filter of Pillow's `BILINEAR`; Pillow's own
takes a third as long as decoding a photograph. Its sums are of integers too, so the compiled loop
and NumPy give the same bytes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmloader.order.indices import Words, derive

from ..native import kernels
from ..native.kernels import Bytes

_Number = TypeVar("_Number", int, float)

_ATTEMPTS = 10
_ONE = 1 << 32
_WEIGHT_BITS = 14
#: By the place and the bytes of their signature.
_OTHER_FORMATS = {
    (4, b"ftypavi"): "an AVIF",
    (4, b"ftyphei"): "a HEIC",
    (4, b"ftypM4A"): "an M4A",
    (0, b"version https://git-lfs"): "a Git LFS pointer",
}


@dataclass(frozen=True, slots=True)
class Box(Generic[_Number]):
    """Edges, in pixels from the top left corner."""

    left: _Number
    top: _Number
    right: _Number
    bottom: _Number

    @property
    def width(self) -> _Number:
        return self.right - self.left

    @property
    def height(self) -> _Number:
        return self.bottom - self.top


def draws_of(keys: Words) -> list[list[int]]:
    """For each key, numbers below 2**32: those that `Framing.box` takes, and one for a time."""
    draws: list[list[int]] = (derive(keys[:, None], np.arange(4 + 2 * _ATTEMPTS)) >> 32).tolist()
    return draws


def drawn_below(count: int, draws: Sequence[int]) -> int:
    """One of so many starts of a clip."""
    return draws[-1] * count // _ONE


@dataclass(frozen=True)
class Framing:
    """The options that choose a picture's box. `size` is the output's height and width."""

    size: tuple[int, int]
    crop: str | None
    scale: Sequence[float]
    flip: bool
    resize: int | None = None

    def box(self, draws: Sequence[int], width: int, height: int) -> Box[float]:
        """In the upright image. A flipped box has its left edge to the right."""
        flip, *others, _ = draws
        if self.crop == "random":
            box = _random(self.scale, others, width, height)
        elif self.crop == "center" and self.resize:
            box = _centred_after(self.resize, *self.size, width, height)
        elif self.crop == "center":
            box = _centred(*self.size, width, height)
        else:
            box = Box(0.0, 0.0, width, height)
        is_flipped = self.flip and flip >= _ONE // 2
        return Box(box.right, box.top, box.left, box.bottom) if is_flipped else box


def _centred(down: int, across: int, width: int, height: int) -> Box[float]:
    left = max(width - height * across / down, 0) / 2
    top = max(height - width * down / across, 0) / 2
    return Box(left, top, width - left, height - top)


def _centred_after(resize: int, down: int, across: int, width: int, height: int) -> Box[float]:
    """What a centre crop takes once the short side is `resize`, rounded as torchvision rounds."""
    wide, high = (resize * side // min(width, height) for side in (width, height))
    left, top = round((wide - across) / 2), round((high - down) / 2)
    return Box(
        left * width / wide,
        top * height / high,
        (left + across) * width / wide,
        (top + down) * height / high,
    )


def _random(scale: Sequence[float], draws: Sequence[int], width: int, height: int) -> Box[float]:
    """The first of some drawn shapes that fits, or else the largest centred box that they allow."""
    least, most = (round(share * _ONE) for share in scale)
    x, y, *shapes = draws
    for share, aspect in zip(shapes[::2], shapes[1::2], strict=True):
        area = width * height * (least * _ONE + (most - least) * share)
        # From 3/4 to 4/3, with a logarithm that is uniform to within 2%.
        wide, high = 3 * _ONE + aspect, 4 * _ONE - aspect
        across, down = _root(area * wide, high * _ONE**2), _root(area * high, wide * _ONE**2)
        if 0 < across <= width and 0 < down <= height:
            left, top = x * (width - across + 1) // _ONE, y * (height - down + 1) // _ONE
            break
    else:
        across, down = min(width, (4 * height + 1) // 3), min(height, (4 * width + 1) // 3)
        left, top = (width - across) // 2, (height - down) // 2
    return Box(float(left), top, left + across, top + down)


def _root(numerator: int, denominator: int) -> int:
    """The integer that is nearest to the fraction's square root."""
    return (math.isqrt(4 * numerator // denominator) + 1) // 2


class Filter(NamedTuple):
    """Along one axis, output `i` is the inputs from `starts[i]` on, weighted by `weights[i]`."""

    starts: NDArray[np.int32]
    weights: NDArray[np.int32]

    @classmethod
    def between(cls, first: float, last: float, count: int, limit: int) -> "Filter":
        """`count` outputs from `first` to `last`, of `limit` inputs, forwards or backwards."""
        step = (last - first) / count
        radius = max(abs(step), 1.0)
        taps = min(math.ceil(2 * radius), limit)
        if kernels.native is not None:
            made = cls(np.empty(count, np.int32), np.empty((count, taps), np.int32))
            kernels.native.weigh(first, step, radius, limit, *made)
            return made
        centres = np.arange(0.5, count) * step + (first - 0.5)
        starts = np.minimum(np.maximum(np.floor(centres - radius) + 1, 0), limit - taps)
        distances = np.abs(np.arange(taps)[:, None] + (starts - centres))
        sums = np.maximum(radius - distances, 0).cumsum(0)
        # Rounding the running sums makes the weights add up to exactly one.
        weights = np.rint(sums * ((1 << _WEIGHT_BITS) / sums[-1])).astype(np.int32)
        weights[1:] = weights[1:] - weights[:-1]
        return cls(starts.astype(np.int32), np.ascontiguousarray(weights.T))

    def reach(self) -> tuple[int, int]:
        """The first input that is read, and the one after the last."""
        first, last = sorted((int(self.starts[0]), int(self.starts[-1])))
        return first, last + self.weights.shape[1]

    def moved(self, inputs: int) -> "Filter":
        return Filter(self.starts + np.int32(inputs), self.weights)


def resample(pixels: Bytes, down: Filter, across: Filter, out: Bytes) -> None:
    """From `[height, width, 4]` to `[outputs down, outputs across, 3]`, both contiguous."""
    if kernels.native is not None:
        kernels.native.resample(pixels, pixels.shape[1], *down, *across, out)
        return
    left, right = across.reach()
    rows, across = _blend(pixels[:, left:right], down), across.moved(-left)
    out[...] = _blend(np.ascontiguousarray(rows.swapaxes(0, 1)), across).swapaxes(0, 1)[..., :3]


def _blend(lines: Bytes, along: Filter) -> Bytes:
    sums = np.full((len(along.starts), *lines.shape[1:]), 1 << _WEIGHT_BITS - 1, np.int32)
    for tap, weights in enumerate(along.weights.T):
        sums += lines[along.starts + tap] * weights[:, None, None]
    return (sums >> _WEIGHT_BITS).astype(np.uint8)


class BadMedia(Exception):
    """A file cannot be decoded. Its text completes "the image ...", "the audio ..." and so on."""


def unknown_format(head: bytes, formats: str) -> BadMedia:
    if not head:
        return BadMedia("is empty")
    kinds = (kind for (at, start), kind in _OTHER_FORMATS.items() if head.startswith(start, at))
    found = f"is {kind}" if (kind := next(kinds, None)) else f"starts with {head[:12]!r}"
    return BadMedia(f"is no {formats}: it {found}")
