"""Real photographs with a random resized crop to 224 and a flip, against Pillow in a DataLoader.

Both loaders read one folder of links to the photographs, with two workers, into JAX arrays.
"""

import math
import os
import random
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
from PIL import Image

from bench.audit import WrongDataError
from bench.isolation import Child
from bench.loaders import WORKERS, Epochs
from bench.report import Target, number, progress, publish, table
from bench.rounds import make_parser, median_ratio
from bench.trial import start_jax
from bench.workloads import CROP_SIDE

BATCH_SIZE = 64
BATCHES = 16
SIZE = (CROP_SIDE, CROP_SIDE)


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """A box with the distribution of torchvision's `RandomResizedCrop`."""
    for _ in range(10):
        area, aspect = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            break
    else:
        across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


class Folder:
    """The Pillow calls of torchvision's `ImageFolder` with that crop and a flip, kept as bytes."""

    def __init__(self, root: Path) -> None:
        self._files = sorted(root.glob("*/*"))

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        file = self._files[index]
        with Image.open(file) as stored:
            image = stored.convert("RGB")
        image = image.crop(random_box(*image.size)).resize(SIZE, Image.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
        return {"image": np.array(image), "label": int(file.parent.name)}


@contextmanager
def pillow(root: Path) -> Iterator[Epochs]:
    import jax
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", message=r"os\.fork\(\) was called")
    loader = DataLoader(
        Folder(root),
        BATCH_SIZE,
        shuffle=True,
        num_workers=WORKERS,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    yield lambda _: (jax.device_put({k: v.numpy() for k, v in b.items()}) for b in loader)


@contextmanager
def ours(root: Path) -> Iterator[Epochs]:
    import shmloader

    image = shmloader.Image("bytes", CROP_SIDE, crop="random", flip=True)
    source = shmloader.Source(root, format="files")
    spec = shmloader.Spec(
        source, BATCH_SIZE, columns={"image": image, "label": "label"}, shuffle=True
    )
    with shmloader.Client(spec, workers=WORKERS, store=root.parent / "store") as client:

        def epoch(number: int) -> Iterator[dict[str, Any]]:
            client.reset(number)
            return iter(client)

        yield epoch


LOADERS = {"shmloader": ours, "pillow": pillow}


def trial(name: str, root: Path, epochs: int) -> dict[str, float]:
    """Over the epochs after the first. CPU time is that of all the loader's processes."""
    import jax
    import psutil

    def clocks() -> np.ndarray:
        tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return np.array([time.monotonic(), sum(sum(p.cpu_times()[:2]) for p in tree)])

    start_jax()
    expected = sorted(int(file.parent.name) for file in root.glob("*/*"))
    with LOADERS[name](root) as batches_of:
        for epoch in range(1 + epochs):
            labels = []
            for batch in batches_of(epoch):
                if jax.block_until_ready(batch)["image"].shape != (BATCH_SIZE, *SIZE, 3):
                    raise WrongDataError(f"a batch has the shape {batch['image'].shape}")
                labels += np.asarray(batch["label"]).tolist()
            if sorted(labels) != expected:
                raise WrongDataError(f"epoch {epoch} does not have each photograph once")
            if epoch == 0:
                started = clocks()
        seconds, cpu_seconds = (clocks() - started).tolist()
    rows = epochs * len(expected)
    return {"rate": rows / seconds, "cpu_ms": 1e3 * cpu_seconds / rows}


def differences(files: list[Path]) -> list[float]:
    """Of each of some random crops, the mean distance from Pillow's antialiased result."""
    from PIL.ImageOps import exif_transpose

    from shmloader.workers.collate.pillow import decode
    from shmloader.workers.collate.pixels import Box

    random.seed(0)
    found, out = [], np.empty((*SIZE, 3), np.uint8)
    for file in files:
        with Image.open(file) as stored:
            image = exif_transpose(stored).convert("RGB")
        for box in (random_box(*image.size) for _ in range(4)):
            decode(file.read_bytes(), lambda width, height, box=box: Box(*box), out)
            theirs = np.asarray(image.crop(box).resize(SIZE, Image.BILINEAR), int)
            found.append(float(np.abs(theirs - out).mean()))
    return found


def link(files: list[Path], root: Path, rows: int) -> None:
    """Each batch's worth of links is a class."""
    for row in range(rows):
        (folder := root / f"{row // BATCH_SIZE:05}").mkdir(parents=True, exist_ok=True)
        (folder / f"{row}.jpg").symlink_to(files[row % len(files)].resolve())


def main() -> None:
    parser = make_parser(__doc__)
    data = os.environ.get("SHMLOADER_TEST_DATA")
    parser.add_argument("--photos", type=Path, default=data and Path(data, "photos"), help="folder")
    parser.add_argument("--epochs", type=int, default=2, help="timed epochs, after the first")
    arguments = parser.parse_args()
    found = sorted(arguments.photos.rglob("*")) if arguments.photos else []
    if not (files := [file for file in found if file.suffix.lower() in (".jpg", ".jpeg")]):
        parser.error("give a folder of JPEGs with --photos, or as $SHMLOADER_TEST_DATA/photos")
    rows = BATCH_SIZE * WORKERS * max(1, round(BATCHES * arguments.scale / WORKERS))
    trials: dict[str, list[dict[str, float]]] = {name: [] for name in LOADERS}
    with tempfile.TemporaryDirectory(prefix="shmloader-bench-") as scratch:
        link(files, root := Path(scratch, "photos"), rows)
        for index in range(arguments.repeats):
            for name in list(LOADERS)[:: -1 if index % 2 else 1]:
                with Child(trial, name, root, arguments.epochs) as child:
                    trials[name].append(child.result())
                progress(f"photos, {name}: {number(trials[name][-1]['rate'])} rows/s")
    rates, cpu = (
        {name: [run[metric] for run in runs] for name, runs in trials.items()}
        for metric in ("rate", "cpu_ms")
    )
    distances = differences(files[:64])
    sections = [
        f"{len(files)} photographs, repeated to {rows:,} rows.",
        table(
            ("loader", "rows a second", "CPU ms an image"),
            [(name, median(rates[name]), median(cpu[name])) for name in LOADERS],
        ),
        f"The crop that differs most from Pillow's does so by {max(distances):.2f} of 255.",
    ]
    ratio = median_ratio(rates["shmloader"], rates["pillow"])
    targets = [
        Target("photos, shmloader / pillow", ratio, "at least", 2.5),
        Target("mean difference from Pillow, of 255", mean(distances), "at most", 4),
    ]
    publish("photos", sections, targets, {"trials": trials, "differences": distances})


if __name__ == "__main__":
    main()
