"""SPDL: a pipeline of small stages on two threads, with its own decoders for audio and video.

It has no reader or shuffle for tables, so those stages are the hand-written loader's code.
Pillow decodes its JPEGs, as that is faster than `load_image_batch`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import spdl.io
from spdl.pipeline import PipelineBuilder

from bench.arrays import Arrays, decoded
from bench.examples import clips_of, padded_audio
from bench.loaders import WORKERS, Epochs
from bench.loaders.hand_written import QUEUED_BATCHES, put
from bench.loaders.row_groups import GROUPS_A_WINDOW, RowGroups
from bench.workloads import AUDIO_RATE, CLIP_FRAMES, CLIPS, CROP_SIDE, Workload


def _decode_audio(clips: list[dict[str, Any]]) -> Arrays:
    resample = spdl.io.get_audio_filter_desc(sample_rate=AUDIO_RATE)
    sounds = (spdl.io.load_audio(clip["path"], filter_desc=resample) for clip in clips)
    rows = [
        padded_audio(clip["id"], spdl.io.to_numpy(sound).ravel())
        for clip, sound in zip(clips, sounds, strict=True)
    ]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _decode_video(clips: list[dict[str, Any]]) -> Arrays:
    scale = {"scale_width": CROP_SIDE, "scale_height": CROP_SIDE, "scale_algo": "bilinear"}
    frames = []
    for clip in clips:
        window = (max(clip["start"] - 0.001, 0), clip["start"] + clip["seconds"] - 0.001)
        packets = spdl.io.demux_video(clip["path"], timestamp=window)
        fit = spdl.io.get_video_filter_desc(timestamp=window, scale_mode="crop", **scale)
        frames.append(spdl.io.decode_packets(packets, filter_desc=fit, num_frames=CLIP_FRAMES))
    video = spdl.io.to_numpy(spdl.io.convert_frames(frames))
    return {
        "id": np.array([clip["id"] for clip in clips], np.int32),
        "video": video,
        "video_length": np.full(len(clips), video.shape[1], np.int32),
    }


class _Shuffled:
    """In a new order each time that it is iterated."""

    def __init__(self, items: list[Any]) -> None:
        self._items, self._rng = items, np.random.default_rng(0)

    def __iter__(self) -> Iterator[Any]:
        return (self._items[index] for index in self._rng.permutation(len(self._items)))


def _stage(items: list[Any], together: int, function: Callable[..., Any]) -> PipelineBuilder:
    source = PipelineBuilder().add_source(_Shuffled(items), continuous=True)
    return source.aggregate(together).pipe(function, concurrency=WORKERS)


@contextmanager
def start(workload: Workload) -> Iterator[Epochs]:
    # A table's batches go a window at a time, which is a third faster than one by one.
    by_window = workload.kind not in (*CLIPS, "images")
    if workload.kind in CLIPS:
        decode = _decode_audio if workload.kind == "audio" else _decode_video
        builder = _stage(clips_of(workload), workload.batch_size, decode)
    else:
        groups, rng = RowGroups(workload), np.random.default_rng(0)
        builder = _stage(
            groups.groups, GROUPS_A_WINDOW, lambda some: list(groups.window_batches(some, rng))
        )
    if workload.kind == "images":
        builder = builder.disaggregate().pipe(decoded, concurrency=WORKERS)
    pipeline = builder.add_sink(WORKERS if by_window else QUEUED_BATCHES).build(
        num_threads=WORKERS, max_failures=0, use_thread_output_queue=True
    )
    with pipeline.auto_stop():
        yield lambda _: map(put, chain.from_iterable(pipeline) if by_window else pipeline)
