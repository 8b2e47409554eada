"""Writes the audio and video files of the workloads, and the columns that list them."""

from pathlib import Path

import numpy as np

from bench.workloads import AUDIO_RATE, AUDIO_SAMPLES, CLIP_FRAMES

#: Rows repeat a shard's few files, as encoding takes far longer than decoding. No loader caches.
AUDIO_FILES = 8
#: The rates of CDs and of Common Voice.
AUDIO_RATES = {"flac": 44_100, "mp3": 48_000}
VIDEO_WIDTH, VIDEO_HEIGHT, VIDEO_FPS, VIDEO_FRAMES, KEY_FRAME_INTERVAL = 640, 360, 30, 180, 60


def write_audio(rng: np.random.Generator, rows: int, stem: Path) -> dict[str, np.ndarray]:
    """Mono clips of 2 to 10 s: a wavering voice over faint noise, which FLAC halves, as speech."""
    import soundfile

    names = []
    for number in range(AUDIO_FILES):
        suffix, rate = list(AUDIO_RATES.items())[number % 2]
        seconds = np.arange(int(rng.uniform(2, AUDIO_SAMPLES / AUDIO_RATE) * rate)) / rate
        phase = 2 * np.pi * rng.uniform(100, 250) * seconds + 20 * np.sin(5 * seconds)
        voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12))
        sound = 0.2 * voice * np.sin(7 * seconds) ** 2 + rng.normal(0, 0.001, len(seconds))
        names.append(f"{stem.name}-{number}.{suffix}")
        soundfile.write(stem.with_name(names[-1]), sound, rate)
    return {"path": np.resize(names, rows)}


def write_video(rng: np.random.Generator, rows: int, stem: Path) -> dict[str, np.ndarray]:
    """A pan over a texture, with patches that change, and a random start for each row."""
    import av
    from PIL import Image

    size = (VIDEO_WIDTH + 2 * VIDEO_FRAMES, VIDEO_HEIGHT + VIDEO_FRAMES)
    coarse = Image.fromarray(rng.integers(256, size=(size[1] // 24, size[0] // 24, 3), dtype="u1"))
    scene = np.array(coarse.resize(size, Image.Resampling.BICUBIC))
    with av.open(stem.with_suffix(".mp4"), "w") as film:
        options = {"g": str(KEY_FRAME_INTERVAL), "preset": "fast"}
        stream = film.add_stream("libx264", VIDEO_FPS, options)
        stream.width, stream.height = VIDEO_WIDTH, VIDEO_HEIGHT
        for step in range(VIDEO_FRAMES):
            for left, top in rng.integers(size, size=(12, 2)):
                patch = scene[top : top + 40, left : left + 40]
                patch[...] = patch[::-1, ::-1] // 4 + patch // 4 * 3
            view = scene[step : step + VIDEO_HEIGHT, 2 * step : 2 * step + VIDEO_WIDTH]
            film.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(view))))
        film.mux(stream.encode())
    starts = rng.integers(VIDEO_FRAMES - CLIP_FRAMES + 1, size=rows) / VIDEO_FPS
    return {
        "path": np.resize([f"{stem.name}.mp4"], rows),
        "start": starts,
        "seconds": np.full(rows, CLIP_FRAMES / VIDEO_FPS),
    }
