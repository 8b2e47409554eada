"""Collators: how the rows of a column become a batch's arrays."""

from collections.abc import Callable
from typing import Any

from shmloader.protocol.recipe import Padded, Pixels, Ragged, Recipe

from .collator import Collator
from .image import Images
from .lists import PaddedLists, RaggedLists

#: Each is called with the output's name and its form.
_SHAPERS: dict[type, Callable[[str, Any], Collator]] = {
    Padded: PaddedLists,
    Ragged: RaggedLists,
    Pixels: Images,
}


def collators_of(recipe: Recipe) -> dict[str, Collator]:
    """By name, for the host columns that have a form."""
    return {h.name: _SHAPERS[type(h.form)](h.name, h.form) for h in recipe.host if h.form}
