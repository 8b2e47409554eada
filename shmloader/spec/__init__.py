"""What the batches contain: `Spec` and its parts. All are frozen, picklable, checked when made."""

from shmloader.names import Unbatched

from .columns import Column, Output, Pack
from .media import Audio, Image, Media, Video
from .order import GROUP, Balance, Buckets, Mix, Series, Subset
from .sources import Arrays, Source
from .spec import (
    Spec,
    batch_sizes,
    given_lanes,
    listed_sources,
    mix_of,
    named_columns,
    named_media,
    named_outputs,
    read_sources,
    sizes_that_split,
    to_spec,
    without_functions,
)
from .values import Path, Prepare

__all__ = [
    "GROUP",
    "Arrays",
    "Audio",
    "Balance",
    "Buckets",
    "Column",
    "Image",
    "Media",
    "Mix",
    "Output",
    "Pack",
    "Path",
    "Prepare",
    "Series",
    "Source",
    "Spec",
    "Subset",
    "Unbatched",
    "Video",
    "batch_sizes",
    "given_lanes",
    "listed_sources",
    "mix_of",
    "named_columns",
    "named_media",
    "named_outputs",
    "read_sources",
    "sizes_that_split",
    "to_spec",
    "without_functions",
]
