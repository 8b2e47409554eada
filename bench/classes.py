"""Data sets of 100 sorted classes, in the layouts in which such data is published.

Their bulk is random bytes, which no codec shrinks. Files of one data set repeat that bulk, so that
writing them takes little time.
"""

import io
import json
import tarfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.footprint import MIB
from bench.workloads import DATA_FOLDER

CLASSES, FEATURES = 100, 32
_CENTRES = np.random.default_rng(0).normal(size=(CLASSES, FEATURES))


def features_of(labels: np.ndarray, seed: int) -> np.ndarray:
    """Clouds around the classes' centres, which overlap a little."""
    noise = np.random.default_rng([1, seed]).normal(size=(len(labels), FEATURES))
    return (_CENTRES[labels] + 1.3 * noise).astype(np.float32)


def _labels(number: int, files: int, rows: int) -> np.ndarray:
    """Those of one of so many files of so many rows."""
    return (number * rows + np.arange(rows)) * CLASSES // (files * rows)


def _vectors(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def wide_table(folder: Path, files: int = 12, columns: int = 256) -> None:
    """Each file is a row group of 64 MiB."""
    rows = 64 * MIB // (4 * columns)
    values = np.random.default_rng(0).random((columns, rows), np.float32)
    bulk = {f"f{number}": column for number, column in enumerate(values)}
    for number in range(files):
        table = pa.table({"label": _labels(number, files, rows), **bulk})
        pq.write_table(table, folder / f"{number:02}.parquet", use_dictionary=False)


def hub_images(folder: Path, files: int = 7, image_bytes: int = 16_000) -> None:
    """Each file has two row groups of 100 MB, written with the options of `datasets`."""
    group_rows, rng = 100_000_000 // image_bytes, np.random.default_rng(0)
    rows = 2 * group_rows
    images = pa.array([{"bytes": rng.bytes(image_bytes), "path": f"{n}.jpg"} for n in range(rows)])
    for number in range(files):
        labels = _labels(number, files, rows)
        pq.write_table(
            pa.table(
                {"image": images, "x": _vectors(features_of(labels, number)), "label": labels}
            ),
            folder / f"{number:02}.parquet",
            row_group_size=group_rows,
            compression={"image.bytes": "none", "x.list.element": "snappy", "label": "snappy"},
            use_dictionary=["x.list.element", "label"],
            use_content_defined_chunking=True,
            write_page_index=True,
        )


def vectors(folder: Path, files: int = 12, width: int = 768) -> None:
    """Each file is a row group of 64 MiB with one wide column, as pyarrow writes it by default."""
    rows = 64 * MIB // (4 * width)
    bulk = _vectors(np.random.default_rng(0).random((rows, width), np.float32))
    for number in range(files):
        table = pa.table({"x": bulk, "label": _labels(number, files, rows)})
        pq.write_table(table, folder / f"{number:02}.parquet")


def tars(folder: Path, files: int = 8, rows: int = 1500) -> None:
    image = np.random.default_rng(0).bytes(64_000)
    for number in range(files):
        with tarfile.open(folder / f"{number:02}.tar", "w") as archive:
            for row, label in enumerate(_labels(number, files, rows)):
                for extension, content in (("bin", image), ("cls", b"%d" % label)):
                    member = tarfile.TarInfo(f"{number}-{row}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def json_lines(folder: Path, files: int = 8, rows: int = 12_000) -> None:
    text = np.random.default_rng(0).bytes(4000).hex()
    for number in range(files):
        with open(folder / f"{number:02}.jsonl", "w") as file:
            for label in _labels(number, files, rows).tolist():
                file.write(json.dumps({"label": label, "text": text}) + "\n")


def files_of(write: Callable[[Path], None]) -> list[Path]:
    """Write a data set, unless that has been done."""
    folder = DATA_FOLDER / f"sorted-{write.__name__}"
    if not folder.exists():
        (unfinished := folder.with_suffix(".tmp")).mkdir(parents=True, exist_ok=True)
        write(unfinished)
        unfinished.rename(folder)
    return sorted(folder.iterdir())
