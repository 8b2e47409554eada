"""The loaders that are compared, by name. Importing this imports none of their libraries.

Each module has a context manager `start(workload, **options)`. It gives a function from an epoch's
number to that epoch's shuffled batches, as dicts of JAX arrays.
"""

from collections.abc import Callable, Iterator
from ctypes.util import find_library
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

from bench.isolation import loopback_only_prefix
from bench.workloads import CLIPS, Kind

WORKERS = 2
WINDOW_BYTES = 96 << 20

_FIRST_KINDS: tuple[Kind, ...] = ("tabular", "tokens", "embeddings", "images")
_PARQUET_KINDS: tuple[Kind, ...] = ("tabular", "clicks", "tokens", "floats", "text")
_ROW_GROUP_KINDS: tuple[Kind, ...] = (*_PARQUET_KINDS, "embeddings", "images")
_EXAMPLE_KINDS: tuple[Kind, ...] = (*CLIPS, "series")

Epochs = Callable[[int], Iterator[dict[str, Any]]]


@dataclass(frozen=True)
class Loader:
    name: str
    module: str
    needs: tuple[str, ...] = ()
    kinds: tuple[Kind, ...] = _ROW_GROUP_KINDS
    options: dict[str, Any] = field(default_factory=dict)
    #: Another library. It runs once, with no network but loopback, and its epoch may be cut short.
    rival: bool = False
    #: The kinds on which it is in every round, since a main target depends on it. Default: all.
    repeated: tuple[Kind, ...] | None = None
    delivers: bool = True  # False for the limits, which only report the ids that they passed.
    needs_ffmpeg: tuple[Kind, ...] = ()

    def is_repeated(self, kind: Kind) -> bool:
        return self.delivers and not self.rival and (self.repeated is None or kind in self.repeated)

    def obstacle(self, kind: Kind) -> str | None:
        """Why this loader cannot run on this machine, if it cannot."""
        if missing := [package for package in self.needs if find_spec(package) is None]:
            return f"not installed: {', '.join(missing)}"
        if self.rival and loopback_only_prefix() is None:
            return "it may use the network, and no loopback-only network namespace can be made here"
        if kind in self.needs_ffmpeg and find_library("avdevice") is None:
            return "on audio and video, it needs the system's FFmpeg libraries"
        return None


SHMLOADER = Loader("shmloader", "ours", kinds=(*_ROW_GROUP_KINDS, *_EXAMPLE_KINDS, "flat"))
CACHED = Loader(
    "shmloader-cached",
    "ours",
    kinds=("tabular", "tokens"),
    options={"cache": True, "memory": "4GiB"},
)
GLOBAL = Loader(
    "shmloader-global", "ours_global", kinds=("tabular", "clicks", "tokens"), repeated=()
)
DECOMPRESSION = Loader("decompression", "decompression", kinds=_PARQUET_KINDS, delivers=False)
FLOOR = Loader("floor", "floor", delivers=False)
HAND_WRITTEN = Loader("hand-written", "hand_written")
POLARS = Loader("polars", "with_polars", needs=("polars",), kinds=_PARQUET_KINDS)
#: For memory. Where eight row groups are not about shmloader's window, these hold as many rows.
EQUAL_WINDOW = {
    loader.name: replace(
        loader,
        name=f"{loader.name}-equal-window",
        kinds=tuple(k for k in loader.kinds if k in ("clicks", "tokens", "text", "images")),
        options={"window_bytes": WINDOW_BYTES},
        repeated=(),
    )
    for loader in (HAND_WRITTEN, POLARS)
}
DATALOADER = Loader(
    "dataloader",
    "torch_dataloader",
    needs=("torch",),
    kinds=(*_ROW_GROUP_KINDS, *_EXAMPLE_KINDS),
    repeated=_EXAMPLE_KINDS,
)
MEMMAP = Loader("memmap", "memmap", kinds=("flat",))
GRAIN = Loader(
    "grain", "google_grain", needs=("grain",), kinds=("tabular", "tokens", "images"), rival=True
)
HUGGING_FACE = Loader(
    "hugging-face", "hugging_face", needs=("datasets", "torch"), kinds=_FIRST_KINDS, rival=True
)
RAY = Loader("ray", "ray_data", needs=("ray", "pandas"), kinds=_FIRST_KINDS, rival=True)
LITDATA = Loader(
    "litdata",
    "lightning_litdata",
    needs=("litdata", "torch"),
    kinds=("tokens", "images"),
    rival=True,
)
SPDL = Loader(
    "spdl",
    "meta_spdl",
    needs=("spdl",),
    kinds=(*_ROW_GROUP_KINDS, *CLIPS),
    rival=True,
    needs_ffmpeg=CLIPS,
)

LOADERS = {
    loader.name: loader
    for loader in (
        *(SHMLOADER, CACHED, GLOBAL, DECOMPRESSION, FLOOR),
        *(HAND_WRITTEN, POLARS, DATALOADER, MEMMAP, GRAIN, HUGGING_FACE, LITDATA, SPDL, RAY),
        *EQUAL_WINDOW.values(),
    )
}
