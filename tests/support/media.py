"""Small clips of audio and video, and the libraries' plain view of them."""

import io
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import soxr

from shmloader import Client, Spec


def sound(seconds, rate=16_000, channels=1, format="WAV", **options):
    """Chirps, so that no two parts are alike."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    samples = 0.4 * np.sin(time * (900 + 300 * np.arange(channels) + 200 * time))
    soundfile.write(file := io.BytesIO(), samples, rate, format=format, **options)
    return file.getvalue()


def heard(data, rate):
    """The whole file, as `[sample, channel]`."""
    samples, own_rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    return samples if own_rate == rate else soxr.resample(samples, own_rate, rate)


def film(times, format="mp4", codec="libx264", rate=25, size=(32, 48), **options):
    """A frame at each of these times, in periods of `rate`. Each is brighter than the last."""
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate, {"g": "10", **options})
        stream.height, stream.width = size
        for number, time in enumerate(times):
            pixels = np.full((*size, 3), 5 * number % 250, np.uint8)
            pixels[: size[0] // 2, : size[1] // 4, 0] = 255
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = time, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def seen(data):
    """All frames as stored, and the second at which each is first shown."""
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(video=0))
    seconds = np.array([frame.time - frames[0].time for frame in frames])
    return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), seconds


def table_of(folder, **columns):
    pq.write_table(pa.table(columns), folder / "rows.parquet")
    return folder / "rows.parquet"


def decoded(source, value, batch_size=64, **fields):
    """One epoch of the output "x", and of those that come with it."""
    spec = Spec(source, batch_size, columns={"x": value}, **fields)
    with Client(spec, output="numpy", prefetch=0) as client:
        batches = list(client)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
