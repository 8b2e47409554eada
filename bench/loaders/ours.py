"""shmloader, set up for the benchmark's workloads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import shmloader
from bench import images
from bench.loaders import WINDOW_BYTES, WORKERS, Epochs
from bench.workloads import (
    AUDIO_RATE,
    AUDIO_SAMPLES,
    CATEGORY_COLUMNS,
    CLIP_FRAMES,
    CROP_SIDE,
    DENSE_COLUMNS,
    OUTPUTS,
    SEQUENCE_LENGTH,
    SERIES_COLUMNS,
    SERIES_STEPS,
    TABLES,
    Workload,
)

SHUFFLE_WINDOW = f"{WINDOW_BYTES >> 20}MiB"


def make_spec(workload: Workload, **overrides: Any) -> "shmloader.Spec":
    source: Any = workload.files
    fields: dict[str, Any] = {
        "shuffle": True,
        "shuffle_window": SHUFFLE_WINDOW,
        "columns": list(OUTPUTS[workload.kind]),
    }
    if workload.kind == "clicks":
        fields["fill"] = 0
    if workload.kind in TABLES:
        stacked = {"dense": DENSE_COLUMNS, "cat": CATEGORY_COLUMNS}
        fields["columns"] = {"id": "id", "label": "label", **stacked}
    elif workload.kind == "images":
        fields["transform"] = images.transform
    elif workload.kind == "documents":
        fields |= {"columns": ["tokens"], "pack": shmloader.Pack("tokens", SEQUENCE_LENGTH)}
    elif workload.kind == "flat":
        source = shmloader.Source(source, format="tokens", options={"dtype": "uint16"})
        fields["pack"] = shmloader.Pack("tokens", SEQUENCE_LENGTH)
    elif workload.kind == "audio":
        fields["columns"] = {
            "id": "id",
            "audio": shmloader.Audio("path", AUDIO_RATE, AUDIO_SAMPLES),
        }
    elif workload.kind == "video":
        video = shmloader.Video("path", CLIP_FRAMES, CROP_SIDE, start="start")
        fields["columns"] = {"id": "id", "video": video}
    elif workload.kind == "series":
        fields["columns"] = {"id": "id", "values": SERIES_COLUMNS}
        fields["series"] = shmloader.Series(SERIES_STEPS, by="series", time="time")
    return shmloader.Spec(source, workload.batch_size, **(fields | overrides))


def make_client(spec: "shmloader.Spec", **options: Any) -> "shmloader.Client":
    pool = {} if "address" in options else {"workers": WORKERS}
    return shmloader.Client(spec, **(pool | options))


@contextmanager
def start(
    workload: Workload, seed: int = 0, shuffle_window: str = SHUFFLE_WINDOW, **options: Any
) -> Iterator[Epochs]:
    spec = make_spec(workload, seed=seed, shuffle_window=shuffle_window)
    if pack := options.pop("pack", None):
        spec = replace(spec, pack=replace(spec.pack, **pack))
    with make_client(spec, **options) as client:
        yield epochs_of(client)


def epochs_of(client: "shmloader.Client") -> Epochs:
    def epoch(number: int) -> Iterator[dict[str, Any]]:
        client.reset(number)
        return iter(client)

    return epoch
