"""Loaders that turn `.jsonl.zst` files into shuffled batches of packed tokens, for `bench.raw`.

Each takes the files, a tokenizer and an empty folder, and gives one pass of `[ROWS, LENGTH]` ids.
Each imports its own libraries, so that the clock sees that. Workers import this module too,
which is why it lies outside `loaders`, whose imports would be charged to them.
"""

import functools
import itertools
import json
import os
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WORKERS = 2
ROWS, LENGTH, EOS = 16, 2048, 50256
#: Documents that a peer shuffles among, and that it tokenises in one call. `datasets` has both.
BUFFER = 1000
#: Where a loader leaves the choice to its user. It is as quick as more, and starts sooner.
DOCUMENTS_A_CALL = 64

Batches = Iterator[Any]


def load_tokenizer(path: str) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(path)
    if hasattr(tokenizer, "compile"):  # From release 1.0 on.
        tokenizers.set_max_threads(1)
        return tokenizer.compile()
    return tokenizer


def encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return [each.ids for each in tokenizer.encode_batch(texts)]


def joined(tokenizer: Any, texts: list[str]) -> Any:
    """The documents' tokens in one array, each followed by `EOS`."""
    tokens: list[int] = []
    for ids in encode(tokenizer, texts):
        tokens += ids
        tokens.append(EOS)
    return np.array(tokens, np.int32)


def texts_of(file: str) -> Iterator[str]:
    with zstd.open(file) as lines:
        for line in lines:
            yield json.loads(line)["text"]


def in_calls(texts: Iterator[str], *, shuffles: bool = True) -> Iterator[list[str]]:
    while buffer := list(itertools.islice(texts, BUFFER)):
        if shuffles:
            random.Random(0).shuffle(buffer)
        for start in range(0, len(buffer), DOCUMENTS_A_CALL):
            yield buffer[start : start + DOCUMENTS_A_CALL]


def shuffled_calls(file: str) -> Iterator[list[str]]:
    yield from in_calls(texts_of(file))


class Packer:
    """Cuts runs of tokens into batches, and keeps what is left over for the next."""

    def __init__(self) -> None:
        self._rest = np.zeros(0, np.int32)

    def pack(self, tokens: Any) -> Batches:
        tokens = np.concatenate([self._rest, tokens])
        whole, self._rest = np.split(tokens, [len(tokens) - len(tokens) % (ROWS * LENGTH)])
        yield from whole.reshape(-1, ROWS, LENGTH)


def shuffled(files: Iterable[str]) -> list[str]:
    return random.Random(0).sample(files := list(files), len(files))


def with_shmloader(files: list[str], tokenizer: Any, folder: str, steps: int) -> Batches:
    import pyarrow as pa

    import shmloader

    def tokenise(table: Any) -> dict[str, Any]:
        ids = encode(tokenizer, table["text"].to_pylist())
        return {"tokens": pa.array(ids, pa.list_(pa.int32()))}

    pack = shmloader.Pack("tokens", LENGTH, eos=EOS)
    spec = shmloader.Spec(
        files, ROWS, prepare=tokenise, pack=pack, shuffle=True, steps_per_epoch=steps
    )
    with shmloader.Client(spec, output="numpy", workers=WORKERS, store=folder) as client:
        for batch in client:
            yield batch["tokens"]


def by_hand(files: list[str], tokenizer: Any, folder: str, steps: int) -> Batches:
    """Two threads take the files in turn. The tokenizer releases the GIL."""
    import queue
    import threading

    todo, made = iter(shuffled(files)), queue.Queue[Any](64)

    def work() -> None:
        try:
            packer = Packer()
            for texts in itertools.chain.from_iterable(map(shuffled_calls, todo)):
                for batch in packer.pack(joined(tokenizer, texts)):
                    made.put(batch)
        finally:
            made.put(None)

    for _ in range(WORKERS):
        threading.Thread(target=work, daemon=True).start()
    for _ in range(WORKERS):
        while (batch := made.get()) is not None:
            yield batch


def with_spdl(files: list[str], tokenizer: Any, folder: str, steps: int) -> Batches:
    """A pipeline of threads: one stage reads, one tokenises two calls at once, and one packs."""
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(shuffled(files))
        .pipe(shuffled_calls)
        .pipe(functools.partial(joined, tokenizer), concurrency=WORKERS)
        .pipe(Packer().pack)
        .add_sink(8)
        .build(num_threads=WORKERS + 2)
    )
    with pipeline.auto_stop():
        yield from pipeline.get_iterator(timeout=60)


def _packed_rows(tokenizer: Any, texts: list[str]) -> dict[str, Any]:
    tokens = joined(tokenizer, texts)
    return {"tokens": tokens[: len(tokens) - len(tokens) % LENGTH].reshape(-1, LENGTH)}


def with_datasets(files: list[str], tokenizer: Any, folder: str, steps: int) -> Batches:
    """Streaming, with a shuffle buffer and a batched `map`, in a `DataLoader`."""
    import datasets
    from torch.utils.data import DataLoader

    rows = datasets.load_dataset(
        "json", data_files=files, split="train", streaming=True, cache_dir=folder
    )
    rows = rows.select_columns("text").shuffle(seed=0, buffer_size=BUFFER)
    pack = functools.partial(_packed_rows, tokenizer)
    rows = rows.map(pack, input_columns="text", remove_columns="text", batched=True)
    for batch in DataLoader(rows, ROWS, num_workers=WORKERS, drop_last=True):
        yield batch["tokens"]


def _document(tokenizer: Any, text: str) -> dict[str, Any]:
    return {"tokens": joined(tokenizer, [text])}


def with_grain(files: list[str], tokenizer: Any, folder: str, steps: int) -> Batches:
    """Files are interleaved, shuffled in windows, and packed by Grain, in worker processes."""
    import grain
    from grain import experimental

    def read(file: str) -> Any:
        source = grain.MapDataset.source(list(texts_of(file)))
        return source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))

    readers = grain.MapDataset.source(files).shuffle(0).map(read)
    rows = experimental.InterleaveIterDataset(readers, cycle_length=1)
    rows = experimental.WindowShuffleIterDataset(rows, window_size=BUFFER, seed=0)
    rows = experimental.ConcatThenSplitIterDataset(
        rows.map(functools.partial(_document, tokenizer)), length_struct={"tokens": LENGTH}
    )
    options = grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=8)
    for batch in rows.batch(ROWS, drop_remainder=True).mp_prefetch(options):
        yield batch["tokens"]


def _tokens_of(tokenizer: Any, file: str) -> Iterator[Any]:
    for texts in in_calls(texts_of(file), shuffles=False):
        yield joined(tokenizer, texts)


def with_litdata(files: list[str], tokenizer: Any, folder: str, steps: int) -> Batches:
    """As in its guide to pre-training: `optimize` all files, and then stream the chunks."""
    # It empties these folders, which by default are shared with other programs.
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = f"{folder}/chunks"
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = f"{folder}/data"
    import litdata

    litdata.optimize(
        functools.partial(_tokens_of, tokenizer),
        files,
        output_dir=f"{folder}/tokens",
        chunk_size=LENGTH * 8192,
        item_loader=litdata.TokensLoader(),
        num_workers=WORKERS,
    )
    rows = litdata.StreamingDataset(
        f"{folder}/tokens", item_loader=litdata.TokensLoader(LENGTH), shuffle=True, drop_last=True
    )
    yield from litdata.StreamingDataLoader(rows, batch_size=ROWS, num_workers=WORKERS)
