"""For `workers=0`: runs a transform in the trainer's own process, as a worker would run it."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shmloader.capture.reach import states_kept
from shmloader.protocol.batches import BatchLayout, Selection
from shmloader.protocol.blocks import ALIGNMENT
from shmloader.protocol.recipe import Recipe

from ..native.kernels import Bytes
from ..steps.transform import Transform, copy_of
from .assemble import Transformed


class InlineTransform:
    def __init__(
        self, function: Callable[..., Any], seed: int, narrows: bool, recipe: Recipe
    ) -> None:
        self._transform = Transform(function, seed, narrows, recipe)

    def __call__(
        self, batch: dict[str, Any], epoch: int, step: int, selection: Selection
    ) -> tuple[BatchLayout, Bytes]:
        """The result as a slot would hold it, in memory of its own. `batch` is not changed."""
        while True:
            had_torch = "torch" in sys.modules
            with states_kept(self._transform.user.reach.generators):
                result = Transformed(self._transform(copy_of(batch), epoch, step, selection))
            # If the transform has only now imported torch, it found that unseeded.
            if had_torch == ("torch" in sys.modules):
                break
        memory = np.empty(result.layout.size + ALIGNMENT, np.uint8)
        out = memory[-memory.ctypes.data % ALIGNMENT :][: result.layout.size]
        result.write(out)
        return result.layout, out
