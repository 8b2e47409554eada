"""Writes the shards of a workload that are not on disk yet, and reads all into the page cache."""

import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.clips import write_audio, write_video
from bench.examples import clips_of
from bench.workloads import (
    CATEGORY_COLUMNS,
    CLIPS,
    DENSE_COLUMNS,
    EMBEDDING_WIDTH,
    IMAGE_SIDE,
    SEQUENCE_LENGTH,
    SERIES_COLUMNS,
    SERIES_EXAMPLES,
    SERIES_STEPS,
    Workload,
)

VOCABULARY = 50_257

Columns = dict[str, np.ndarray | pa.Array]


def prepare(workload: Workload) -> None:
    missing = {shard: path for shard, path in enumerate(workload.files) if not os.path.exists(path)}
    if missing:
        print(f"writing {len(missing):,} shards of {workload.name}", file=sys.stderr)
        with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(partial(_write_shard, workload), missing, missing.values()))
        os.sync()  # Or the write-back would compete with the first trials.
    buffer = bytearray(1 << 20)
    clips = [clip["path"] for clip in clips_of(workload)] if workload.kind in CLIPS else []
    for path in {*workload.files, *clips}:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _write_shard(workload: Workload, shard: int, path: str) -> None:
    # Renamed when whole, so that an interrupted run leaves no short shard.
    unfinished = Path(path).with_name(f".{os.getpid()}-{shard}")
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    if workload.kind == "flat":
        _write_flat(workload, unfinished)
    elif workload.is_parquet:
        table = _table(workload, shard, Path(path))
        codec = "zstd" if workload.kind == "clicks" else "snappy"
        pq.write_table(table, unfinished, row_group_size=workload.group_rows, compression=codec)
    else:
        table = _table(workload, shard, Path(path))
        with pa.ipc.new_file(str(unfinished), table.schema) as writer:
            writer.write_table(table, max_chunksize=workload.group_rows)
    unfinished.rename(path)


def _table(workload: Workload, shard: int, path: Path) -> pa.Table:
    rng, rows = np.random.default_rng(shard), workload.shard_rows
    ids = np.arange(shard * rows, (shard + 1) * rows, dtype=np.int32)
    if workload.kind == "series":
        return pa.table(_series(rng, ids))
    if write := {"audio": write_audio, "video": write_video}.get(workload.kind):
        return pa.table({"id": ids, **write(rng, rows, path.with_suffix(""))})
    ids = ids.astype(np.int64) if workload.kind == "clicks" else ids
    make = _short_documents if workload.short else _COLUMNS[workload.kind]
    return pa.table({"id": ids, **make(rng, rows)})


def _write_flat(workload: Workload, path: Path) -> None:
    rng, shape = np.random.default_rng(0), (workload.shard_rows, SEQUENCE_LENGTH)
    with open(path, "wb") as file:
        for ids in np.arange(workload.rows).reshape(workload.shards, -1):
            tokens = rng.integers(VOCABULARY, size=shape, dtype=np.uint16)
            tokens.view(np.int32)[:, 0] = ids
            tokens.tofile(file)


def _series(rng: np.random.Generator, examples: np.ndarray) -> Columns:
    """Random walks, each series in the order of its times."""
    firsts = examples[::SERIES_EXAMPLES, None]
    ids = firsts + np.arange(SERIES_EXAMPLES + SERIES_STEPS - 1, dtype=np.int32)
    columns = {"id": ids, "series": np.broadcast_to(firsts, ids.shape), "time": ids - firsts}
    for name in SERIES_COLUMNS:
        columns[name] = rng.standard_normal(ids.shape, np.float32).cumsum(axis=1)
    return {name: values.ravel() for name, values in columns.items()}


def _tabular(rng: np.random.Generator, rows: int) -> Columns:
    columns = {"label": rng.integers(2, size=rows).astype(np.float32)}
    for name in DENSE_COLUMNS:
        columns[name] = np.log1p(rng.zipf(1.5, rows) % 100_000).astype(np.float32)
    for j, name in enumerate(CATEGORY_COLUMNS):
        columns[name] = (rng.zipf(1.2, rows) % 10 ** (1 + j % 7)).astype(np.int32)
    return columns


def _clicks(rng: np.random.Generator, rows: int) -> Columns:
    """The tabular values as pandas and Spark write them: in 64 bits, and with nulls."""
    nulls = dict.fromkeys(DENSE_COLUMNS, 0.2) | dict.fromkeys(CATEGORY_COLUMNS[1::2], 0.1)
    return {
        name: pa.array(
            values.astype(f"{values.dtype.kind}8"), mask=rng.random(rows) < nulls.get(name, 0)
        )
        for name, values in _tabular(rng, rows).items()
    }


def _floats(rng: np.random.Generator, rows: int) -> Columns:
    values = rng.standard_normal(rows * EMBEDDING_WIDTH, dtype=np.float32)
    offsets = np.arange(rows + 1, dtype=np.int32) * EMBEDDING_WIDTH
    return {"embedding": pa.ListArray.from_arrays(offsets, values)}


def _text(rng: np.random.Generator, rows: int) -> Columns:
    """Passages of Python's reference manual, which every installation has."""
    manual = "\n".join(topics.values())
    lengths = np.ceil(rng.lognormal(np.log(1800), 1.0, rows)).clip(max=50_000).astype(int)
    starts = rng.integers(len(manual) - lengths)
    passages = [manual[start:stop] for start, stop in zip(starts, starts + lengths, strict=True)]
    return {"text": pa.array(passages)}


def _token_lists(rng: np.random.Generator, lengths: np.ndarray) -> Columns:
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    values = (rng.zipf(1.2, offsets[-1]) % VOCABULARY).astype(np.int32)
    return {"tokens": pa.ListArray.from_arrays(offsets, values)}


def _tokens(rng: np.random.Generator, rows: int) -> Columns:
    return _token_lists(rng, np.full(rows, SEQUENCE_LENGTH))


def _documents(rng: np.random.Generator, rows: int) -> Columns:
    """Log-normal lengths with a mean of half a sequence; one in nine is longer than a sequence."""
    lengths = rng.lognormal(np.log(SEQUENCE_LENGTH / 2) - 0.5, 1.0, rows)
    return _token_lists(rng, np.ceil(lengths).astype(np.int64))


def _short_documents(rng: np.random.Generator, rows: int) -> Columns:
    lengths = np.ceil(rng.lognormal(np.log(SEQUENCE_LENGTH / 4) - 0.5, 1.0, rows))
    return _token_lists(rng, np.minimum(lengths, SEQUENCE_LENGTH).astype(np.int64))


def _embeddings(rng: np.random.Generator, rows: int) -> Columns:
    values = rng.standard_normal(rows * EMBEDDING_WIDTH, dtype=np.float32)
    return {"embedding": pa.FixedSizeListArray.from_arrays(values, EMBEDDING_WIDTH)}


def _images(rng: np.random.Generator, rows: int) -> Columns:
    """Smooth colour with grain, which JPEG compresses to about the size of a photograph."""
    from PIL import Image

    images = []
    for _ in range(rows):
        coarse = Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8))
        smooth = np.asarray(coarse.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BICUBIC))
        grain = rng.integers(-12, 13, size=(IMAGE_SIDE, IMAGE_SIDE, 1), dtype=np.int16)
        encoded = io.BytesIO()
        pixels = (smooth + grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(encoded, "JPEG", quality=85)
        images.append(encoded.getvalue())
    return {"image": pa.array(images, pa.binary())}


_COLUMNS = {
    "tabular": _tabular,
    "clicks": _clicks,
    "floats": _floats,
    "text": _text,
    "tokens": _tokens,
    "documents": _documents,
    "embeddings": _embeddings,
    "images": _images,
}
