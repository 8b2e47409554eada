"""The image work that every loader does: Pillow decodes a JPEG and crops its centre."""

import io
from collections.abc import Collection
from typing import Any

import numpy as np

from bench.workloads import CROP_SIDE, IMAGE_SIDE

_MARGIN = (IMAGE_SIDE - CROP_SIDE) // 2
_CROP = (_MARGIN, _MARGIN, _MARGIN + CROP_SIDE, _MARGIN + CROP_SIDE)


def decode_image(jpeg: bytes) -> np.ndarray:
    from PIL import Image  # Here, so that the other workloads' cold starts do not pay for it.

    return np.asarray(Image.open(io.BytesIO(jpeg)).crop(_CROP))


def decode_images(jpegs: Collection[bytes]) -> np.ndarray:
    images = np.empty((len(jpegs), CROP_SIDE, CROP_SIDE, 3), np.uint8)
    for row, jpeg in enumerate(jpegs):
        images[row] = decode_image(jpeg)
    return images


def transform(batch: dict[str, Any]) -> dict[str, np.ndarray]:
    """`decode_images` as a shmloader transform, which gets the bytes as an Arrow array."""
    return {"id": batch["id"], "image": decode_images(batch["image"].to_pylist())}
