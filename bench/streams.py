"""Streams a raw corpus from an S3 server on loopback, to ranks that each have their own disk.

`shares` and `bounded` count bytes and rows, and may run beside other work. `first` and `resume`
take times, and need an idle machine. Each part takes one to eight minutes on two cores, and the run
is given up after `--minutes`. It needs `rclone`.
"""

import argparse
import collections
import contextlib
import functools
import importlib
import itertools
import os
import re
import socket
import socketserver
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

import shmloader
from bench.audit import WrongDataError
from bench.footprint import MIB, process_tree, unreclaimable_bytes
from bench.isolation import call
from bench.limit import TimedParser
from bench.report import Target, progress, publish, table
from bench.rounds import median_ratio
from bench.serving import wait_until
from bench.workloads import DATA_FOLDER

RANKS, FILES, TIMES = 8, 64, 10
ROWS_A_RANK, LENGTH = 64, 2048
#: So many of the `FILES` are one file. Every rank reads the last 64 KiB of every Parquet file.
JOINED = {"jsonl.zst": 1, "parquet": 4}
FORMATS = tuple(JOINED)
PACKS = {
    "split": shmloader.Pack("tokens", LENGTH, eos=0),
    "whole": shmloader.Pack("tokens", LENGTH, eos=0, split=False, overlong="split"),
}
#: For the parts in which the kind of packing matters little.
PAIRS = tuple(zip(FORMATS, PACKS, strict=True))
KEY, SECRET = "bench-key", "bench-secret"

#: A part's table, its targets and its figures.
Result = tuple[str, list[Target], Any]


class Corpus(NamedTuple):
    """The folders `data/FORMAT/0` and so on each have `FILES` files of `file_bytes` of text."""

    folder: Path
    file_bytes: int
    port: int = 0

    @property
    def steps_a_pass(self) -> int:
        """For one folder, with a token for each byte."""
        return FILES * self.file_bytes // (RANKS * ROWS_A_RANK * LENGTH)

    def listed_bytes(self, format: str) -> int:
        return sum(path.stat().st_size for path in self.folder.glob(f"data/{format}/0/*"))

    def spec(self, format: str, times: int, pack: str, prepare: Callable[..., Any]) -> Any:
        folders = f"{format}/[0-{times - 1}]" if times <= TIMES else f"links/{format}/*/*"
        source = f"s3://data/{folders}/*.{format}"
        options = {"pack": PACKS[pack], "shuffle": True, "steps_per_epoch": 10**6}
        spec = shmloader.Spec(source, RANKS * ROWS_A_RANK, prepare=prepare, **options)
        return spec.split([0.99, 0.01])[0]

    def write(self, times: int) -> None:
        """Documents of log-normal lengths, in words that are drawn from Python's manual."""
        paths = [
            self.folder / "data" / format / str(number // FILES) / f"{number:04}.{format}"
            for format in FORMATS
            for number in range(0, times * FILES, JOINED[format])
        ]
        if missing := [path for path in paths if not path.exists()]:
            progress(f"writing {len(missing)} files")
            words = np.array(re.findall(r"\w+|[,.]", manual(), re.ASCII), object)
            text = " ".join(np.random.default_rng(0).choice(words, 4 << 20)).encode()
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(functools.partial(self._write_file, text), missing))
        for format, number in itertools.product(FORMATS[:1], range(TIMES)):
            if not (link := self.folder / "data" / "links" / format / str(number)).is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.folder / "data" / format)

    def _write_file(self, text: bytes, path: Path) -> None:
        rng = np.random.default_rng(number := int(path.name[:4]))
        size = self.file_bytes * JOINED[path.name[5:]]
        lengths = rng.lognormal(7, 0.8, size // 1000).astype(int) + 1
        lengths = lengths[lengths.cumsum() <= size]
        starts = rng.integers(len(text) - lengths.max(), size=len(lengths))
        texts = [text[at : at + size] for at, size in zip(starts, lengths, strict=True)]
        ids = range(number << 20, (number << 20) + len(texts))
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{path.name}.draft"
        if path.suffix == ".parquet":
            rows = pa.table({"id": ids, "text": pa.array(texts, pa.string())})
            pq.write_table(rows, draft, 512, use_dictionary=False, compression="zstd")
        else:
            lines = (b'{"id": %d, "text": "%s"}\n' % pair for pair in zip(ids, texts, strict=True))
            with pa.CompressedOutputStream(str(draft), "zstd") as stream:
                stream.write(b"".join(lines))
        draft.rename(path)


def manual() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def byte_tokens(log: str, rows: Any) -> dict[str, Any]:
    """A token for each byte. The documents' ids are added to `log`."""
    with open(log, "ab", buffering=0) as file:
        file.write(rows["id"].to_numpy().tobytes())
    _, offsets, values = pa.concat_arrays(rows["text"].cast(pa.string()).chunks).buffers()
    edges = np.frombuffer(offsets, np.int32, len(rows) + 1)
    return {"tokens": pa.ListArray.from_arrays(edges, np.frombuffer(values, np.uint8, edges[-1]))}


def take_logged(log: Path) -> Any:
    ids = np.fromfile(log, np.int64) if log.exists() else np.zeros(0, np.int64)
    log.unlink(missing_ok=True)
    return ids


@functools.cache
def load_tokenizer(path: str) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(path)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def real_tokens(path: str, rows: Any) -> dict[str, Any]:
    encodings = load_tokenizer(path).encode_batch(rows["text"].to_pylist())
    return {"tokens": pa.array([each.ids for each in encodings], pa.list_(pa.int32()))}


@contextlib.contextmanager
def serve_s3(folder: Path) -> Iterator[int]:
    """Gives the port. The buckets are `data`, and `stores`, which is empty at first."""
    with tempfile.TemporaryDirectory(dir=folder) as top:
        Path(top, "stores").mkdir()
        Path(top, "data").symlink_to(folder / "data")
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            port = placeholder.getsockname()[1]
        command = ["rclone", "serve", "s3", top, "--addr", f"127.0.0.1:{port}", "--copy-links"]
        command += ["--auth-key", f"{KEY},{SECRET}", "--dir-cache-time", "1h", "--etag-hash", ""]
        with subprocess.Popen([*command, "--config", os.devnull, "--log-level", "CRITICAL"]) as s3:
            try:
                with socket.socket() as probe:
                    wait_until(lambda: probe.connect_ex(("127.0.0.1", port)) == 0, 30)
                # The server reads each folder when it first lists it.
                system = fs.S3FileSystem(**options_for(port), request_timeout=120)
                system.get_file_info(fs.FileSelector("data", recursive=True))
                yield port
            finally:
                s3.kill()


def options_for(port: int) -> dict[str, str]:
    where = {"endpoint_override": f"http://127.0.0.1:{port}", "region": "us-east-1"}
    return {**where, "access_key": KEY, "secret_key": SECRET}


@contextlib.contextmanager
def counting(port: int) -> Iterator[tuple[int, collections.Counter[bytes]]]:
    """A proxy's port, and by bucket the bytes of the responses that it has passed on."""
    counts, lock = collections.Counter[bytes](), threading.Lock()

    class Handler(socketserver.BaseRequestHandler):
        bucket = b""

        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", port)) as server:
                (back := threading.Thread(target=self.pass_back, args=(server,))).start()
                with contextlib.suppress(OSError):
                    while data := self.request.recv(MIB):
                        if found := re.match(rb"(?:GET|HEAD|PUT|POST) /(\w+)", data):
                            self.bucket = found[1]
                        server.sendall(data)
                with contextlib.suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)
                back.join()

        def pass_back(self, server: socket.socket) -> None:
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(OSError):
                while data := server.recv(MIB):
                    with lock:
                        counts[self.bucket] += len(data)
                    self.request.sendall(data)

    class Proxy(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 128

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy.server_address[1], counts
        finally:
            proxy.shutdown()


# Each of these is a rank, which runs in a process of its own.


@contextlib.contextmanager
def on_empty_disk(spec: Any, port: int, **options: Any) -> Iterator[shmloader.Client]:
    options = {"rank": 0, "world_size": RANKS, "storage_options": options_for(port), **options}
    with tempfile.TemporaryDirectory(dir=DATA_FOLDER, ignore_cleanup_errors=True) as disk:
        os.environ["XDG_CACHE_HOME"] = disk
        with shmloader.Client(spec, output="numpy", **options) as client:
            yield client


class PassEnded(Exception):
    pass


def one_pass(spec: Any, port: int, rank: int) -> int:
    """Gives its tokens. A stream has no end, so laying out the second pass is made to fail."""
    from shmloader.order import streamed

    def first_pass_only(*arguments: Any) -> Any:
        if arguments[3]:
            raise PassEnded
        return sections_of(*arguments)

    sections_of, streamed.sections_of, tokens = streamed.sections_of, first_pass_only, 0
    with on_empty_disk(spec, port, rank=rank, workers=1) as client, contextlib.suppress(PassEnded):
        for batch in client:
            tokens += np.count_nonzero(batch["tokens"])
    return tokens


def run_to(spec: Any, port: int, store: str, rank: int, step: int, more: int) -> tuple[Any, bytes]:
    """The state at `step`, and the tokens of that step. It goes on for `more` steps."""
    with on_empty_disk(spec, port, store=store, rank=rank) as client:
        batches = iter(client)
        collections.deque(itertools.islice(batches, step), 0)
        state, tokens = client.state_dict(), next(batches)["tokens"].tobytes()
        collections.deque(itertools.islice(batches, more), 0)
    return state, tokens


def first_batch(spec: Any, port: int, store: str, ranks: int, state: Any) -> tuple[float, bytes]:
    """The seconds from before the client is made, and the batch's tokens."""
    started = time.perf_counter()
    with on_empty_disk(spec, port, store=store, world_size=ranks) as client:
        if state is not None:
            client.load_state_dict(state)
        tokens = next(iter(client))["tokens"].tobytes()
        return time.perf_counter() - started, tokens


def footprints(spec: Any, port: int, store_bytes: int, steps: int) -> list[tuple[int, int]]:
    """The bytes on disk and in memory, at 300 even distances."""
    found = []
    with on_empty_disk(spec, port, store_size=store_bytes) as client:
        for step, _ in zip(range(steps), client, strict=False):
            if step % max(1, steps // 300) == 0:
                disk = 0
                for path in Path(os.environ["XDG_CACHE_HOME"]).glob("*/*/entries/*/*"):
                    with contextlib.suppress(FileNotFoundError):
                        disk += path.stat().st_blocks * 512
                found.append((disk, unreclaimable_bytes(process_tree(psutil.Process()))))
    return found


# The parts.


def new_store() -> str:
    return f"s3://stores/{os.urandom(8).hex()}"


def shares(corpus: Corpus, arguments: argparse.Namespace) -> Result:
    """The ranks share no store, so it makes no difference that only some run at once."""

    def run(format: str, pack: str, rank: int) -> tuple[int, int, Any]:
        log = corpus.folder / f"{rank}.log"
        take_logged(log)
        spec = corpus.spec(format, 1, pack, functools.partial(byte_tokens, str(log)))
        with counting(corpus.port) as (port, counts):
            tokens = call(one_pass, spec, port, rank)
        progress(f"shares: {format}, {pack}, rank {rank} fetched {counts[b'data']:,} bytes")
        return counts[b"data"], tokens, np.unique(take_logged(log))

    rows, targets = [], []
    for format, pack in itertools.product(FORMATS, PACKS):
        with ThreadPoolExecutor(arguments.at_once) as pool:
            results = pool.map(functools.partial(run, format, pack), range(RANKS))
            fetched, tokens, logs = zip(*results, strict=True)
        # A lane's last batch reaches into the next pass, and so is not counted.
        if not 0.95 < (read := sum(tokens) / (FILES * corpus.file_bytes)) <= 1:
            raise WrongDataError(f"a pass had {read:.1%} of the corpus, of which 1% is held out")
        ranks = np.unique(np.concatenate(logs), return_counts=True)[1]
        share, twice = (
            corpus.listed_bytes(format) / RANKS,
            int(np.isin(ranks, range(2, RANKS)).sum()),
        )
        most, name = max(fetched) / share, f"{format}, {pack}"
        rows.append((name, most, statistics.mean(fetched) / share, np.mean(ranks == RANKS), twice))
        targets.append(Target(f"fetched to a share, {name}", most, "at most", 1.25))
        targets.append(Target(f"other documents prepared twice, {name}", twice, "at most", 0))
    header = (
        "one pass",
        "most fetched, to a share",
        "mean",
        "in the common sample",
        "others twice",
    )
    return table(header, rows), targets, rows


def first(corpus: Corpus, arguments: argparse.Namespace) -> Result:
    """Rank 0, with an empty disk and an empty store in the bucket. The largest corpus is links."""
    if not (path := arguments.tokenizer):
        from examples.pretrain import make_tokenizer

        make_tokenizer([manual()], 30_000).save(path := str(corpus.folder / "tokenizer.json"))
    prepare, rows, targets = functools.partial(real_tokens, os.path.abspath(path)), [], []
    for format, pack in PAIRS:
        seconds: dict[int, list[float]] = {1: [], TIMES: []}
        if format != "parquet":  # Whose equal files would be refused.
            seconds[TIMES**2] = []
        for _, times in itertools.product(range(arguments.rounds), seconds):
            spec = corpus.spec(format, times, pack, prepare)
            seconds[times].append(call(first_batch, spec, corpus.port, new_store(), RANKS, None)[0])
            progress(f"first: {format}, {times} times the corpus, {seconds[times][-1]:.2f} s")
        name = f"{format}, {pack}"
        medians = [statistics.median(each) for each in seconds.values()]
        rows.append((name, *medians, *[""] * (3 - len(medians))))
        for less, more in itertools.pairwise(seconds):
            ratio = median_ratio(seconds[more], seconds[less])
            targets.append(Target(f"first batch, {more} to {less}: {name}", ratio, "at most", 1.5))
    header = ("seconds to a first batch", *(f"{times} times" for times in (1, TIMES, TIMES**2)))
    return table(header, rows), targets, rows


def resume(corpus: Corpus, arguments: argparse.Namespace) -> Result:
    """Ranks 0 and 1 fill a store. Then rank 0 of half as many, which has their lanes, resumes."""
    log, port, rows, targets = corpus.folder / "resume.log", corpus.port, [], []
    step, more = corpus.steps_a_pass * 3 // 2, corpus.steps_a_pass // 2
    for format, pack in PAIRS:
        spec = corpus.spec(format, TIMES, pack, functools.partial(byte_tokens, str(log)))
        store, name = new_store(), f"{format}, {pack}"
        progress(f"resume: {name}, running to step {step:,}")
        take_logged(log)
        (state, one), (_, two) = (call(run_to, spec, port, store, n, step, more) for n in (0, 1))
        prepared = len(take_logged(log))
        with counting(port) as (proxy, counts):
            same = call(run_to, spec, proxy, store, 0, step, 0)[1]
        again, fresh, resumed = len(take_logged(log)), [], []
        for _ in range(arguments.rounds):
            seconds, tokens = call(first_batch, spec, port, store, RANKS // 2, state)
            if (same, tokens) != (one, one + two):
                raise WrongDataError("a second run or a resume gave another batch")
            again += len(take_logged(log))
            resumed.append(seconds)
            fresh.append(call(first_batch, spec, port, new_store(), RANKS // 2, None)[0])
            take_logged(log)
            progress(f"resume: {name}, {resumed[-1]:.2f} s; a first batch, {fresh[-1]:.2f} s")
        ratio, times = median_ratio(resumed, fresh), map(statistics.median, (fresh, resumed))
        rows.append((name, *times, ratio, prepared, again, counts[b"data"]))
        targets.append(Target(f"resume to a first batch, {name}", ratio, "at most", 1.5))
        targets.append(Target(f"documents prepared by later runs, {name}", again, "at most", 0))
    header = (f"step {step:,}", "first batch, s", "resume, s", "ratio", "documents prepared")
    return table((*header, "by later runs", "second run's source bytes"), rows), targets, rows


def bounded(corpus: Corpus, arguments: argparse.Namespace) -> Result:
    """Rank 0, with no bucket for a store, reads as much as the corpus has: ten stores full."""
    rows, targets = [], []
    for format, pack in PAIRS:
        # The store must hold two segments, which in Parquet have 40 pages or more.
        times = JOINED[format]
        store_bytes = times * FILES * corpus.file_bytes // TIMES
        progress(f"bounded: {format}, {pack}")
        spec = corpus.spec(format, times, pack, functools.partial(byte_tokens, os.devnull))
        found = call(
            footprints, spec, corpus.port, store_bytes, corpus.steps_a_pass * RANKS * times
        )
        disk, memory = np.array(found).T
        _, early, _, late = (each.max() / MIB for each in np.array_split(memory, 4))
        most, name = disk.max() / store_bytes, f"{format}, {pack}"
        rows.append((name, store_bytes / MIB, most, early, late))
        targets.append(Target(f"disk to store_size, {name}", most, "at most", 1))
        targets.append(
            Target(f"last quarter's memory to second's, {name}", late / early, "at most", 1.1)
        )
    header = ("ten stores full", "store, MiB", "most on disk, to that")
    return table((*header, "MiB, second quarter", "MiB, last quarter"), rows), targets, rows


PARTS = {part.__name__: part for part in (shares, bounded, first, resume)}


def main() -> None:
    parser = TimedParser(__doc__, minutes=25)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--file-mib", type=int, default=4, help="of text in a file")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--at-once", type=int, default=2, help="ranks that run at once in `shares`")
    parser.add_argument("--tokenizer", help="a tokenizer.json; by default, a WordPiece is made")
    arguments = parser.parse_args()
    os.environ.pop("SHMLOADER_STORE", None)
    corpus = Corpus(DATA_FOLDER / f"streams-{arguments.file_mib}", arguments.file_mib * MIB)
    corpus.write(1 if arguments.only == ["shares"] else TIMES)
    sections, targets, figures = [], [], {}
    with serve_s3(corpus.folder) as port:
        for name in arguments.only:
            text, own, figures[name] = PARTS[name](corpus._replace(port=port), arguments)
            progress(text)
            sections, targets = [*sections, text], targets + own
    publish("-".join(["streams", *arguments.only]), sections, targets, figures)


if __name__ == "__main__":
    # The ranks' processes must be able to import the functions in a spec.
    importlib.import_module("bench.streams").main()
