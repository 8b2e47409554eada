"""SPDL: a pipeline of small stages on two threads, with its own decoders for audio and video.

It has no reader or shuffle for tables, so those stages are the hand-written loader's code.
Pillow decodes its JPEGs, as that is faster than `load_image_batch`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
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


def _of_clips(workload: Workload, clips: list[Any], rng: np.random.Generator) -> PipelineBuilder:
    decode = _decode_audio if workload.kind == "audio" else _decode_video
    source = PipelineBuilder().add_source(clips[row] for row in rng.permutation(len(clips)))
    return source.aggregate(workload.batch_size).pipe(decode, concurrency=WORKERS)


def _of_tables(workload: Workload, groups: RowGroups, rng: np.random.Generator) -> PipelineBuilder:
    order = [groups.groups[index] for index in rng.permutation(len(groups.groups))]
    windows = PipelineBuilder().add_source(order).aggregate(GROUPS_A_WINDOW)
    batches = windows.pipe(partial(groups.window_batches, rng=rng), concurrency=WORKERS)
    if workload.kind == "images":
        return batches.pipe(decoded, concurrency=WORKERS)
    return batches


@contextmanager
def start(workload: Workload) -> Iterator[Epochs]:
    if workload.kind in CLIPS:
        stages = partial(_of_clips, workload, clips_of(workload))
    else:
        stages = partial(_of_tables, workload, RowGroups(workload))

    def epoch(number: int) -> Iterator[dict[str, Any]]:
        builder = stages(np.random.default_rng(number)).add_sink(QUEUED_BATCHES)
        pipeline = builder.build(num_threads=WORKERS, max_failures=0)
        with pipeline.auto_stop():
            yield from map(put, pipeline)

    yield epoch
