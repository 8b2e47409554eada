"""Measures what the store saves: bytes read at a start and in later epochs, time, and memory."""

import contextlib
import dataclasses
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shmloader
from bench.audit import WrongDataError
from bench.delayed import Served, serve_delayed
from bench.generate import prepare
from bench.isolation import Child, call
from bench.limit import TimedParser
from bench.loaders.ours import make_spec
from bench.report import Target, progress, publish, table
from bench.rounds import median_ratio
from bench.workloads import DATA_FOLDER, DOCUMENTS, TABULAR, Workload
from shmloader.client.job import least_geometry

CORES = len(os.sched_getaffinity(0))
RANKS, LANES = 8, 64
TEXT_FILES, TEXT_BYTES = 8, 512 << 20
BARE_DOCUMENTS = 1024

#: The arguments of `tokenising`.
Options = tuple[str | None, str | None]


@contextlib.contextmanager
def empty_folder() -> Iterator[str]:
    """Beside the data, since the system's temporary folder may be in memory."""
    with tempfile.TemporaryDirectory(dir=DATA_FOLDER) as folder:
        yield folder


def meet(folder: str, rank: int, ranks: int) -> None:
    Path(folder, f"rank-{rank}").touch()
    while len(list(Path(folder).glob("rank-*"))) < ranks:
        time.sleep(0.01)


def start(spec: shmloader.Spec, store: str, rank: int, ranks: int) -> None:
    """Makes a client, once all ranks are there."""
    meet(store, rank, ranks)
    options = {"rank": rank, "world_size": ranks, "workers": 1, "store": store}
    shmloader.Client(spec, output="numpy", **options).close()


def started_bytes(spec: shmloader.Spec, served: Served, store: str, ranks: int) -> int:
    before = served.sent_bytes
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(start, spec, store, n, ranks)) for n in range(ranks)]
        for child in children:
            child.result()
    return served.sent_bytes - before


def epoch(client: shmloader.Client) -> int:
    return sum(len(batch["tokens"]) for batch in client)


def cached_epoch(spec: shmloader.Spec, store: str) -> int:
    with shmloader.Client(spec, output="numpy", cache="disk", store=store) as client:
        return epoch(client)


def fetched_shares(documents: Workload) -> dict[str, float]:
    """Bytes that a server sends, to those of the corpus."""
    corpus_bytes, sent = sum(map(os.path.getsize, documents.files)), {}
    with serve_delayed(DATA_FOLDER, 0) as served:
        urls = list(map(served.url_of, documents.files))
        # With a filter no footer proves the counts, so the first start must read the tokens.
        spec = make_spec(documents, filter=[("id", "!=", 7)], remainder="drop")
        spec = dataclasses.replace(spec, source=urls)
        with empty_folder() as store:
            sent["eight ranks, empty store"] = started_bytes(spec, served, store, RANKS)
            sent["second start"] = started_bytes(spec, served, store, 1)
            # Too little memory for the blocks to stay there from one epoch to the next.
            options = {"cache": "disk", "store": store, "memory": corpus_bytes}
            with shmloader.Client(spec, output="numpy", **options) as client:
                rows = []
                for name in ("first epoch", "second epoch"):
                    before = served.sent_bytes
                    rows.append(epoch(client))
                    sent[name] = served.sent_bytes - before
            before = served.sent_bytes
            rows.append(call(cached_epoch, spec, store))
            sent["second process"] = served.sent_bytes - before
    if len(set(rows)) > 1:
        raise WrongDataError(f"epochs had {rows} rows")
    return {name: size / corpus_bytes for name, size in sent.items()}


def write_text(folder: str, paragraphs: list[str], size: int) -> None:
    """Documents of twenty random paragraphs."""
    rng = np.random.default_rng(0)
    count = int(size / TEXT_FILES / 20 / statistics.mean(map(len, paragraphs)))
    for number in range(TEXT_FILES):
        picks = rng.integers(len(paragraphs), size=(count, 20)).tolist()
        texts = ["\n\n".join(paragraphs[n] for n in row) for row in picks]
        pq.write_table(pa.table({"text": texts}), f"{folder}/{number}.parquet", row_group_size=1000)


def tokenising(file: str | None, dtype: str | None) -> tuple[Any, Callable[[Any], dict[str, Any]]]:
    """A tokenizer, and a function for `prepare` that uses it."""
    import tokenizers

    from examples.pretrain import make_tokenizer, manual

    made = tokenizers.Tokenizer.from_file(file) if file else make_tokenizer(manual(), 30_000)
    tokenizer = made.compile()
    dtype = dtype or ("uint16" if tokenizer.get_vocab_size() <= 1 << 16 else "int32")

    def tokenise(rows: Any) -> dict[str, Any]:
        encodings = tokenizer.encode_batch(rows["text"].to_pylist())
        ids = [np.from_dlpack(each.ids_dlpack) for each in encodings]
        offsets = np.cumsum([0, *map(len, ids)], dtype=np.int32)
        values = np.concatenate(ids, dtype=dtype, casting="unsafe")
        return {"tokens": pa.ListArray.from_arrays(offsets, values)}

    return tokenizer, tokenise


def batches_of(paths: list[Path]) -> list[Any]:
    return [batch for path in paths for batch in pq.read_table(path).to_batches(BARE_DOCUMENTS)]


def bare_seconds(tokenizer: Any, paths: list[Path]) -> float:
    """The strings are new each time, since Python keeps the UTF-8 of those that it has encoded."""
    lists = [batch["text"].to_pylist() for batch in batches_of(paths)]
    started = time.perf_counter()
    for texts in lists:
        tokenizer.encode_batch(texts)
    return time.perf_counter() - started


def function_seconds(options: Options, paths: list[Path], meeting: str, rank: int) -> float:
    """For one core's share of the rows, once all cores are ready."""
    import tokenizers

    tokenizers.set_max_threads(1)
    (_, tokenise), batches = tokenising(*options), batches_of(paths)[rank::CORES]
    for batch in batches[:2]:
        tokenise(batch)
    meet(meeting, rank, CORES)
    started = time.perf_counter()
    for batch in batches:
        tokenise(batch)
    return time.perf_counter() - started


def tokenising_seconds(options: Options, size: int, rounds: int) -> dict[str, list[float]]:
    """The bare tokenizer has its strings in memory, uses every core, and its ids are never read.

    The function alone, in a process for each core, also makes the strings and an array of the ids.
    `prepare` adds reading the files, and hashing and storing the tokens.
    """
    from examples.pretrain import manual

    tokenizer, tokenise = tokenising(*options)
    seconds: dict[str, list[float]] = {"bare": [], "function alone": [], "prepare": []}
    with empty_folder() as folder:
        write_text(folder, manual(), size)
        paths = sorted(Path(folder).iterdir())
        # It keeps the pool's workers up, so that their start is not timed.
        with shmloader.Client(shmloader.Spec(folder, 8), output="numpy"):
            for _ in range(rounds):
                seconds["bare"].append(bare_seconds(tokenizer, paths))
                with empty_folder() as meeting, contextlib.ExitStack() as stack:
                    children = [
                        stack.enter_context(Child(function_seconds, options, paths, meeting, rank))
                        for rank in range(CORES)
                    ]
                    seconds["function alone"].append(max(child.result() for child in children))
                with empty_folder() as store:
                    started = time.perf_counter()
                    spec = shmloader.Spec(folder, 8, prepare=tokenise)
                    shmloader.Client(spec, output="numpy", store=store).close()
                    seconds["prepare"].append(time.perf_counter() - started)
    return seconds


def needed_bytes(spec: shmloader.Spec, **options: Any) -> int:
    """The least `memory` that such a client takes without a store: its blocks, and one batch."""
    with shmloader.Client(spec, output="numpy", **options) as client:
        job = client._session._job
        assert job is not None
        return job.need_bytes + least_geometry(job.batch_bytes, None).size


def resumed_memory(workload: Workload) -> dict[str, int]:
    spec = make_spec(workload, shuffle_window="16MiB")
    rank = {"rank": 0, "world_size": LANES}
    sizes = {
        "one rank": needed_bytes(spec, **rank),
        "one host, no store": needed_bytes(dataclasses.replace(spec, lanes=LANES)),
    }
    options = {"output": "numpy", "memory": sizes["one rank"]}
    with shmloader.Client(spec, **options, **rank) as client:
        client.reset(0, len(client) // 2)
        state = client.state_dict()
        expected = [batch["id"].copy() for batch in itertools.islice(client, 20)]
    with empty_folder() as store, shmloader.Client(spec, store=store, **options) as client:
        client.load_state_dict(state)
        used = []
        for ids, batch in zip(expected, client, strict=False):
            if not np.array_equal(batch["id"][: len(ids)], ids):
                raise WrongDataError("the resumed host did not get the rank's rows")
            used.append(client.stats()["shared_bytes"])
    return sizes | {"one host, with a store": max(used)}


def main() -> None:
    parser = TimedParser(__doc__, minutes=15)
    parser.add_argument("--scale", type=float, default=0.5, help="times the usual shards")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", help="a tokenizer.json; by default, a WordPiece is made")
    parser.add_argument("--dtype", help="of the tokens; by default uint16, if they fit")
    arguments = parser.parse_args()
    os.environ.pop("SHMLOADER_STORE", None)
    documents, tabular = DOCUMENTS.scaled(arguments.scale), TABULAR.scaled(arguments.scale)
    prepare(documents)
    prepare(tabular)

    shares = fetched_shares(documents)
    progress(f"fetched: {shares}")
    memory = resumed_memory(tabular)
    progress(f"memory: {memory}")
    text_bytes = int(TEXT_BYTES * arguments.scale)
    options = arguments.tokenizer, arguments.dtype
    seconds = tokenising_seconds(options, text_bytes, arguments.rounds)
    ratios = {name: median_ratio(each, seconds["prepare"]) for name, each in seconds.items()}
    limits = {
        "second start": 0.01,
        "eight ranks, empty store": 1.3,
        "second epoch": 0,
        "second process": 0,
    }
    resumed = memory["one host, with a store"] / memory["one rank"]
    targets = [
        *(Target(f"fetched to corpus, {n}", shares[n], "at most", v) for n, v in limits.items()),
        Target("prepare's rate to the bare tokenizer's", ratios["bare"], "at least", 0.8),
        Target(f"memory of a host that resumes {LANES} lanes to a rank's", resumed, "at most", 1),
    ]
    rates = [(n, text_bytes / statistics.median(each), ratios[n]) for n, each in seconds.items()]
    sections = [
        table(("packed documents over HTTP", "fetched to corpus"), shares.items()),
        table(("tokenising", "bytes of text/s", "prepare to it"), rates),
        table((f"{LANES} lanes", "shared memory, bytes"), memory.items()),
    ]
    publish("store", sections, targets, {"shares": shares, "seconds": seconds, "memory": memory})


if __name__ == "__main__":
    main()
