"""The collator of `Image`. `pillow.py` decodes, and `pixels.py` chooses the crop."""

import functools
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from shmloader.protocol.recipe import ROWS, Array, Host, Recipe
from shmloader.spec import Image
from shmloader.text import size_text

from .collator import ResolveContext
from .media import MAX_BYTES, MediaCollator, MediaRow, needs_extra
from .pixels import BadMedia, Framing

_LEAST_VERSION = 12


class ImageCollator(MediaCollator):
    kind = Image

    def __init__(self, output: Host, recipe: Recipe) -> None:
        super().__init__(output, recipe)
        image: Image = self.value
        self._framing = Framing(image.sides, image.crop, image.scale, image.flip, image.resize)

    @classmethod
    def declare(cls, name: str, value: Image, context: ResolveContext) -> list[Array]:
        _decoder()
        channels = (3,) if value.mode == "RGB" else ()
        dtype = "int32" if value.mode == "I" else "uint8"
        box = [Array(f"{name}_box", "float32", (ROWS, 5))] if value.box else []
        return [Array(name, dtype, (ROWS, *value.sides, *channels)), *box]

    def decode(self, row: MediaRow, out: Mapping[str, NDArray[Any]]) -> None:
        if (size := row.file.seek(0, os.SEEK_END)) > MAX_BYTES:
            raise BadMedia(f"has {size_text(size)}, over the limit of {size_text(MAX_BYTES)}")
        row.file.seek(0)
        image, choose = self.value, functools.partial(self._framing.box, row.draws)
        resample = "nearest" if image.has_ids else image.resample
        box = _decoder().decode(row.file.read(), choose, out[self.name], image.mode, resample)
        if image.box:
            left, right = sorted((box.left, box.right))
            out[f"{self.name}_box"][:] = left, box.top, right, box.bottom, box.width < 0


def _decoder() -> ModuleType:
    """Pillow is optional, so it is loaded when it is first needed."""
    try:
        import PIL

        from . import pillow
    except ImportError:
        pass
    else:
        if int(PIL.__version__.partition(".")[0]) >= _LEAST_VERSION:
            return pillow
    raise needs_extra(Image, f"Pillow {_LEAST_VERSION} or later", "image")
