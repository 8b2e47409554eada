"""What each benchmark dataset holds and where it lives.

Trials import this before their cold-start clock runs, so it must not import pyarrow or a loader.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

DATA_FOLDER = Path(__file__).resolve().parent / "data"

DENSE_COLUMNS = [f"dense_{j}" for j in range(13)]
CATEGORY_COLUMNS = [f"cat_{j}" for j in range(26)]
TABULAR_ROW_BYTES = 4 * (2 + len(DENSE_COLUMNS) + len(CATEGORY_COLUMNS))
SEQUENCE_LENGTH = 2048
EMBEDDING_WIDTH = 768
IMAGE_SIDE = 256
CROP_SIDE = 224
AUDIO_RATE = 16_000
AUDIO_SAMPLES = 10 * AUDIO_RATE
CLIP_FRAMES = 16
SERIES_COLUMNS = [f"value_{j}" for j in range(7)]
SERIES_STEPS = 336
#: The examples of one series, which has `SERIES_STEPS - 1` more rows.
SERIES_EXAMPLES = 4096

Kind = Literal[
    "tabular", "clicks", "tokens", "documents", "floats", "text", "embeddings", "images",
    "flat", "audio", "video", "series",
]  # fmt: skip
#: Those whose columns are stacked into `dense` and `cat`.
TABLES: tuple[Kind, ...] = ("tabular", "clicks")
#: Those whose tables only list files of media.
CLIPS: tuple[Kind, ...] = ("audio", "video")
#: What `OUTPUTS` has for a column that stays Arrow.
HOST_TEXT = ("text", ())

_ID = {"id": ("int32", ())}
_TOKENS = ("int32", (SEQUENCE_LENGTH,))
_TABLE = {
    **_ID,
    "label": ("float32", ()),
    "dense": ("float32", (len(DENSE_COLUMNS),)),
    "cat": ("int32", (len(CATEGORY_COLUMNS),)),
}
_EMBEDDING = {**_ID, "embedding": ("float32", (EMBEDDING_WIDTH,))}
# The dtype and row shape of every array that a loader must deliver.
OUTPUTS: dict[Kind, dict[str, tuple[str, tuple[int, ...]]]] = {
    "tabular": _TABLE,
    "clicks": _TABLE,
    "floats": _EMBEDDING,
    "text": {**_ID, "text": HOST_TEXT},
    "tokens": {**_ID, "tokens": _TOKENS},
    "documents": {"tokens": _TOKENS, "segment_ids": _TOKENS, "positions": _TOKENS},
    "embeddings": _EMBEDDING,
    "images": {**_ID, "image": ("uint8", (CROP_SIDE, CROP_SIDE, 3))},
    "flat": {"tokens": ("uint16", (SEQUENCE_LENGTH,))},
    "audio": {**_ID, "audio": ("float32", (AUDIO_SAMPLES,)), "audio_length": ("int32", ())},
    "video": {
        **_ID,
        "video": ("uint8", (CLIP_FRAMES, CROP_SIDE, CROP_SIDE, 3)),
        "video_length": ("int32", ()),
    },
    "series": {
        "id": ("int32", (SERIES_STEPS,)),
        "values": ("float32", (SERIES_STEPS, len(SERIES_COLUMNS))),
    },
}


@dataclass(frozen=True)
class Workload:
    """Equal shards whose `id` column counts the rows from 0, and the batch size to load them in.

    A flat file is all shards in one, and a row's first four bytes are its id. The "rows" of series
    are examples, whose id is that of their first step.
    """

    name: str
    kind: Kind
    shard_rows: int
    group_rows: int
    batch_size: int
    shards: int = 16
    short: bool = False  # Documents average a quarter of a sequence, and none is longer than one.

    @property
    def rows(self) -> int:
        return self.shards * self.shard_rows

    @property
    def is_parquet(self) -> bool:
        return self.kind not in ("embeddings", "flat")

    @property
    def files(self) -> list[str]:
        folder = (
            DATA_FOLDER / f"{'short-' * self.short}{self.kind}-{self.shard_rows}-{self.group_rows}"
        )
        if self.kind == "flat":
            return [str(folder / f"{self.shards}-shards.bin")]
        suffix = "parquet" if self.is_parquet else "arrow"
        return [str(folder / f"part-{shard:05}.{suffix}") for shard in range(self.shards)]

    def scaled(self, scale: float) -> Self:
        """The same shards, `scale` times as many; an even number, for two equal workers."""
        return replace(self, shards=2 * max(1, round(self.shards * scale / 2)))


TABULAR = Workload("tabular", "tabular", 524_288, 65_536, 8192)
CLICKS = Workload("clicks", "clicks", 524_288, 131_072, 8192)
FLOATS = Workload("floats", "floats", 16_384, 4096, 1024)
TEXT = Workload("text", "text", 16_000, 1000, 256)
TOKENS = Workload("tokens", "tokens", 8192, 1024, 64)
EMBEDDINGS = Workload("embeddings", "embeddings", 32_768, 4096, 1024)
IMAGES = Workload("images", "images", 512, 128, 64)
FLAT = Workload("flat", "flat", 16_384, 16_384, 64)
AUDIO = Workload("audio", "audio", 64, 64, 32)
VIDEO = Workload("video", "video", 16, 16, 8)
SERIES = Workload("series", "series", 8192, 65_536, 256)
# Documents average half a sequence, so shards and row groups hold as many tokens as in TOKENS.
DOCUMENTS = Workload("documents", "documents", 16_384, 2048, 64)
CONVERSATIONS = Workload("conversations", "documents", 32_768, 4000, 64, short=True)
