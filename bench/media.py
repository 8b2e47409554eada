"""Measures the start on very many loose files, and the memory of decoding thousands of clips."""

import io
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
import PIL.Image
import psutil
import soundfile

from bench.footprint import MIB, process_tree, unreclaimable_bytes
from bench.isolation import call
from bench.limit import TimedParser
from bench.loaders.ours import make_client
from bench.report import Target, progress, publish, table
from bench.rounds import positive
from bench.workloads import DATA_FOLDER
from shmloader import Audio, Image, Source, Spec, Video

CLASSES, CLIPS_A_BATCH = 1000, 20


def write_images(folder: Path, count: int) -> None:
    PIL.Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "PNG")
    for label in range(CLASSES):
        (own := folder / f"{label:04}").mkdir(parents=True)
        for number in range(count // CLASSES):
            (own / f"{number}.png").write_bytes(image.getvalue())


def write_clips(folder: Path) -> None:
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number, kind in enumerate(["flac", "mp3"] * 4):
        soundfile.write(folder / f"{number}.{kind}", rng.normal(0, 0.1, 3 * 44_100), 44_100)
        with av.open(folder / f"{number}.mp4", "w") as film:
            stream = film.add_stream("libx264", 25, {"g": "10"})
            stream.width = stream.height = 64
            for pixels in rng.integers(256, size=(30, 64, 64, 3), dtype=np.uint8):
                film.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            film.mux(stream.encode())


def first_batch(folder: Path) -> tuple[float, float, float, int]:
    """Its seconds, the MiB of memory and of the store, and the classes in it."""
    columns = {"x": Image("bytes", 8), "y": "label"}
    spec = Spec(Source(folder / "images", format="files"), 256, columns=columns, shuffle=True)
    started = time.perf_counter()
    with make_client(spec, output="numpy", store=folder / "store") as client:
        classes = len(set(next(iter(client))["y"].tolist()))
        seconds = time.perf_counter() - started
        return seconds, _memory_mib(), client.stats()["store"]["bytes"] / MIB, classes


def memory_over(folder: Path, media: Any, clips: int) -> list[float]:
    """The MiB after each quarter of the clips."""
    source, steps = Source(folder / "clips", format="files"), clips // CLIPS_A_BATCH // 4
    spec = Spec(source, CLIPS_A_BATCH, columns={"x": media}, shuffle=True, steps_per_epoch=10**6)
    with make_client(spec, output="numpy", store=folder / "store") as client:
        quarters = itertools.islice(client, steps - 1, 4 * steps, steps)
        return [_memory_mib() for _ in quarters]


def _memory_mib() -> float:
    return unreclaimable_bytes(process_tree(psutil.Process())) / MIB


def main() -> None:
    parser = TimedParser(__doc__, minutes=15)
    parser.add_argument("--files", type=positive(int), default=1_000_000)
    parser.add_argument("--clips", type=positive(int), default=4000)
    arguments = parser.parse_args()
    kinds = {
        "audio": Audio("bytes", 16_000, 16_000, crop="random"),
        "video": Video("bytes", 8, 32, start="random"),
    }
    DATA_FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA_FOLDER) as name:
        progress("decoding clips")
        write_clips((folder := Path(name)) / "clips")
        memory = {n: call(memory_over, folder, each, arguments.clips) for n, each in kinds.items()}
        progress(f"writing {arguments.files:,} files")
        write_images(folder / "images", arguments.files)
        start = call(first_batch, folder)
    header = ("files", "first batch, s", "memory, MiB", "store, MiB", "classes in 256 rows")
    targets = [
        Target(f"{name}: last quarter's memory to the first's", mib[-1] / mib[0], "at most", 1.1)
        for name, mib in memory.items()
    ]
    sections = [table(header, [(arguments.files, *start)])]
    publish("media", sections, targets, {"start": start, "memory_mib": memory})


if __name__ == "__main__":
    main()
