"""Collators: how rows become a batch's arrays.

| file | makes |
|---|---|
| `stack.py` | `[rows, ...]` of rows that have one shape, and host columns |
| `lists.py` | Padded and ragged lists |
| `pack.py` | Packed documents |
| `image.py`, `audio.py`, `video.py` | Decoded media, on what `media.py` has for all three |

The first and the third need no work for each batch but a copy, which `blocks/` does. The others
implement `Collator`, and are listed here. `resolve.py` picks one for each output.
"""

from shmloader.protocol.recipe import Recipe

from .audio import AudioCollator
from .collator import Collator
from .image import ImageCollator
from .lists import PaddedLists, RaggedLists
from .video import VideoCollator

COLLATORS: tuple[type[Collator], ...] = (
    PaddedLists,
    RaggedLists,
    ImageCollator,
    AudioCollator,
    VideoCollator,
)


def collators_of(recipe: Recipe) -> dict[str, Collator]:
    """By name, for the outputs that have one."""
    kinds = {kind.__name__: kind for kind in COLLATORS}
    return {
        output.name: kinds[output.collation.collator](output, recipe)
        for output in recipe.host
        if output.collation
    }
