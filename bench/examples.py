"""The code that people write by hand to read one example of a flat file, a series or a clip.

Peers call it, and the audit compares every loader's values with it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bench.workloads import (
    AUDIO_RATE,
    AUDIO_SAMPLES,
    CLIP_FRAMES,
    CROP_SIDE,
    SEQUENCE_LENGTH,
    SERIES_COLUMNS,
    SERIES_EXAMPLES,
    SERIES_STEPS,
    Workload,
)

#: From an example's id to its outputs.
Reader = Callable[[int], dict[str, Any]]


def reader_of(workload: Workload) -> Reader:
    return READERS[workload.kind](workload)


def clips_of(workload: Workload) -> list[dict[str, Any]]:
    """The rows of the tables that list the clips, with each `path` in full."""
    import pyarrow.parquet as pq

    folder, rows = Path(workload.files[0]).parent, pq.read_table(workload.files).to_pylist()
    return [row | {"path": str(folder / row["path"])} for row in rows]


def _flat(workload: Workload) -> Reader:
    tokens = np.memmap(workload.files[0], np.uint16, "r")
    return lambda row: {"tokens": tokens[row * SEQUENCE_LENGTH : (row + 1) * SEQUENCE_LENGTH]}


def _series(workload: Workload) -> Reader:
    import pyarrow.parquet as pq

    table = pq.read_table(workload.files)
    ids = table["id"].to_numpy().copy()
    values = np.stack([table[name].to_numpy() for name in SERIES_COLUMNS], axis=1)

    def read(example: int) -> dict[str, Any]:
        first = example + example // SERIES_EXAMPLES * (SERIES_STEPS - 1)
        steps = slice(first, first + SERIES_STEPS)
        return {"id": ids[steps], "values": values[steps]}

    return read


def _audio(workload: Workload) -> Reader:
    import soundfile
    import soxr

    clips = clips_of(workload)

    def read(row: int) -> dict[str, Any]:
        samples, rate = soundfile.read(clips[row]["path"], dtype="float32")
        return padded_audio(row, soxr.resample(samples, rate, AUDIO_RATE))

    return read


def padded_audio(row: int, samples: np.ndarray) -> dict[str, Any]:
    audio = np.zeros(AUDIO_SAMPLES, np.float32)
    audio[: len(samples)] = samples
    return {"id": np.int32(row), "audio": audio, "audio_length": np.int32(len(samples))}


def _video(workload: Workload) -> Reader:
    import av

    clips = clips_of(workload)

    def read(row: int) -> dict[str, Any]:
        video, count = np.empty((CLIP_FRAMES, CROP_SIDE, CROP_SIDE, 3), np.uint8), 0
        scaler = av.video.reformatter.VideoReformatter()  # A frame's own is set up anew each time.
        with av.open(clips[row]["path"]) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1  # Each core has a worker already.
            start = round(clips[row]["start"] / stream.time_base)
            width = round(CROP_SIDE * stream.width / stream.height)
            left = (width - CROP_SIDE) // 2
            container.seek(start, stream=stream)
            for frame in container.decode(stream):
                if frame.pts >= start:
                    scaled = scaler.reformat(frame, width, CROP_SIDE, "rgb24", threads=1)
                    video[count] = scaled.to_ndarray()[:, left : left + CROP_SIDE]
                    if (count := count + 1) == CLIP_FRAMES:
                        break
        return {"id": np.int32(row), "video": video, "video_length": np.int32(count)}

    return read


READERS = {"flat": _flat, "series": _series, "audio": _audio, "video": _video}
