"""Times a first pass over raw `.jsonl.zst` text, tokenised by GPT-2's tokenizer and packed.

Each loader runs in a fresh process with an empty store, and has two workers. The clock includes
importing it, loading the tokenizer and any conversion, but not importing NumPy or torch, which a
trainer has anyway. The tokens are checked against a count of every id. Rivals run in the first
round only. It takes about three minutes with tokenizers 0.23, and one with 1.0; the first run also
writes the files.
"""

import functools
import importlib
import itertools
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from bench import raw_loaders
from bench.audit import WrongDataError
from bench.isolation import Child, ChildError, loopback_only_prefix
from bench.raw_loaders import EOS, LENGTH, ROWS, WORKERS, zstd
from bench.report import Target, progress, publish, table
from bench.rounds import make_parser, median_ratio
from bench.workloads import DATA_FOLDER

MODEL = "openai-community/gpt2"
FILES, FILE_BYTES, TIMES = 16, 2_500_000, 10
#: Peers drop what does not fill a row or a batch, in each worker or each call.
MOST_DROPPED = 0.02

OURS, LARGER, BY_HAND = "shmloader", f"shmloader-{TIMES}x", "hand-written"
#: Each loader's function in `raw_loaders`, and the packages that it needs.
LOADERS = {
    OURS: ("with_shmloader", ()),
    LARGER: ("with_shmloader", ()),
    BY_HAND: ("by_hand", ()),
    "spdl": ("with_spdl", ("spdl",)),
    "hugging-face": ("with_datasets", ("datasets", "torch", "zstandard")),
    "grain": ("with_grain", ("grain",)),
    "litdata": ("with_litdata", ("litdata", "torch")),
}
RIVALS = [name for name, (_, needs) in LOADERS.items() if needs]


class Trial(NamedTuple):
    first_batch_seconds: float
    pass_seconds: float
    peak_pss_mib: float


def write_corpus(count: int, tokenizer: str) -> list[str]:
    """Documents of log-normal lengths, whose words are as frequent as Zipf's law has them.

    The words are GPT-2's own, whose ids go by frequency. Some get an ending, so that they are
    several tokens and new to the tokenizer's cache, as names and rare words are.
    """
    paths = [DATA_FOLDER / "raw" / f"part-{number:05}.jsonl.zst" for number in range(count)]
    vocabulary = json.loads(Path(tokenizer).read_bytes())["model"]["vocab"]
    pieces = sorted(vocabulary, key=vocabulary.get)
    words = [f" {each[1:]}" for each in pieces if each[0] == "Ġ" and each[1:].isascii()]
    endings = [each for each in pieces if each.isascii() and each.isalpha() and each.islower()]
    marks = [",", ".", ".", ",", ".\n\n", "\u2019s", ' "', " (1984)", " café"]

    def draw(rng: Any, choices: list[str], size: int) -> Any:
        ranks = np.exp(rng.uniform(np.log(3), np.log(len(choices) + 3), size)).astype(int) - 3
        return np.array(choices, object)[ranks]

    for number, path in enumerate(paths):
        if path.exists():
            continue
        progress(f"writing {path.name}")
        rng = np.random.default_rng(number)
        drawn = draw(rng, words, FILE_BYTES // 3)
        for choices, share in ((endings, 0.06), (marks, 0.12)):
            places = np.flatnonzero(rng.random(len(drawn)) < share)
            drawn[places] += draw(rng, choices, len(places))
        text = "".join(drawn)[:FILE_BYTES]
        edges = np.append(0, rng.lognormal(7.5, 0.9, FILE_BYTES // 1000).astype(int) + 1).cumsum()
        edges = [*edges[edges < len(text)], len(text)]
        rows = (
            json.dumps({"id": f"{number}/{start}", "text": text[start:stop]}) + "\n"
            for start, stop in itertools.pairwise(edges)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(".draft")).write_bytes(zstd.compress("".join(rows).encode()))
        draft.rename(path)
    return list(map(str, paths))


def counts_of(tokenizer: Any, file: str) -> Any:
    """How often each id is in a file. This shares no code with the loaders, and is kept."""
    import pyarrow.json

    if not (path := Path(file).with_suffix(".npy")).exists():
        progress(f"counting the tokens of {Path(file).name}")
        texts = pyarrow.json.read_json(file)["text"].to_pylist()
        ids = [np.array([*each.ids, EOS]) for each in tokenizer.encode_batch(texts)]
        np.save(path, np.bincount(np.concatenate(ids)))
    return np.load(path)


def timed(name: str, files: list[str], tokenizer: str, steps: int) -> tuple[float, float, Any]:
    """Seconds to the first batch and to the last, and how often each id came."""
    function, needs = LOADERS[name]
    # Or each call of the tokenizer would start threads of its own, beside the two workers.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if "torch" in needs:
        importlib.import_module("torch")
    with tempfile.TemporaryDirectory(dir=DATA_FOLDER, ignore_cleanup_errors=True) as folder:
        started, batches, seconds = time.perf_counter(), [], []
        loader = getattr(raw_loaders, function)
        for batch in loader(files, raw_loaders.load_tokenizer(tokenizer), folder, steps):
            batches.append(np.asarray(batch).astype(np.uint16))
            seconds.append(time.perf_counter() - started)
            if name == LARGER:
                break
    return seconds[0], seconds[-1], np.bincount(np.concatenate(batches).ravel(), minlength=EOS + 1)


def run(name: str, files: list[str], tokenizer: str, expected: Any) -> Trial:
    steps = int(expected.sum()) // (ROWS * LENGTH) * (TIMES if name == LARGER else 1)
    with Child(timed, name, files, tokenizer, steps, loopback_only=name in RIVALS) as child:
        first, last, counts = child.result()
    least = steps * ROWS * LENGTH if name == OURS else (1 - MOST_DROPPED) * expected.sum()
    counts[0] = min(counts[0], expected[0])  # Grain pads its last row.
    if name != LARGER and (counts.sum() < least or (counts > expected).any()):
        raise WrongDataError(
            f"{name} gave {counts.sum():,} of {expected.sum():,} tokens, and "
            f"{(counts > expected).sum():,} ids too often"
        )
    return Trial(first, last, child.peak_pss_mib)


def obstacle(name: str) -> str | None:
    if missing := [package for package in LOADERS[name][1] if find_spec(package) is None]:
        return f"not installed: {', '.join(missing)}"
    if name in RIVALS and loopback_only_prefix() is None:
        return "no loopback-only network namespace can be made here"
    return None


def targets_of(trials: dict[str, list[Trial]]) -> list[Target]:
    firsts = {name: [each.first_batch_seconds for each in own] for name, own in trials.items()}
    passes = {name: [each.pass_seconds for each in own] for name, own in trials.items()}
    if OURS not in trials:
        return []
    targets = [Target("seconds to the first batch", median(firsts[OURS]), "at most", 3)]
    if LARGER in trials:
        ratio = median_ratio(firsts[LARGER], firsts[OURS])
        targets.append(Target(f"first batch for {TIMES} times the corpus", ratio, "at most", 1.5))
    peers = {BY_HAND: 0.95} if BY_HAND in trials else {}
    if rivals := [name for name in RIVALS if name in trials]:
        peers[min(rivals, key=lambda name: median(passes[name]))] = 1
    for name, least in peers.items():
        ratio = 1 / median_ratio(passes[OURS], passes[name])
        targets.append(Target(f"rate of the first pass, to {name}", ratio, "at least", least))
    return targets


def main() -> int:
    parser = make_parser(__doc__, repeats=3, minutes=8)
    parser.add_argument("--only", nargs="+", choices=LOADERS, default=list(LOADERS), metavar="NAME")
    parser.add_argument("--tokenizer", help=f"GPT-2's tokenizer.json; by default from {MODEL}")
    arguments = parser.parse_args()
    if not (tokenizer := arguments.tokenizer):
        from huggingface_hub import hf_hub_download

        tokenizer = hf_hub_download(MODEL, "tokenizer.json")
    tokenizer, count = os.path.abspath(tokenizer), max(WORKERS, round(FILES * arguments.scale))
    files = write_corpus(count * (TIMES if LARGER in arguments.only else 1), tokenizer)
    with ThreadPoolExecutor(WORKERS) as pool:
        counting = functools.partial(counts_of, raw_loaders.load_tokenizer(tokenizer))
        expected = sum(pool.map(counting, files[:count]))

    notes = {name: f"Skipped {name}: {why}." for name in arguments.only if (why := obstacle(name))}
    trials: dict[str, list[Trial]] = {}
    for index in range(arguments.repeats):
        # Every other round runs backwards, so that a drift in speed favours nobody.
        for name in arguments.only[:: -1 if index % 2 else 1]:
            if name in notes or (index and name in RIVALS):
                continue
            try:
                trial = run(name, files if name == LARGER else files[:count], tokenizer, expected)
            except ChildError as error:
                progress(f"{name}: FAILED: {error}")
                notes[name] = f"FAILED: {name}: {str(error).strip().splitlines()[-1]}"
                continue
            trials.setdefault(name, []).append(trial)
            progress(f"round {index + 1}, {name}: {trial[0]:.2f} s, then {trial[1]:.2f} s")

    rows = []
    for name, own in trials.items():
        first, whole, memory = np.median(own, axis=0)
        whole_pass = ("", "", "") if name == LARGER else (whole, expected.sum() / whole, memory)
        rows.append((name, first, *whole_pass))
    header = ("loader", "first batch, s", "first pass, s", "tokens/s", "peak PSS, MiB")
    version = metadata.version("tokenizers")
    about = f"{count * FILE_BYTES / 1e6:g} MB, {expected.sum():,} tokens; tokenizers {version}"
    runs = {name: [each._asdict() for each in own] for name, own in trials.items()}
    sections = [about, table(header, rows), *notes.values()]
    publish("raw", sections, targets_of(trials), {"tokenizers": version, "runs": runs})
    return int(any(note.startswith("FAILED") for note in notes.values()))


if __name__ == "__main__":
    # A trial's process must be able to import its function.
    sys.exit(importlib.import_module("bench.raw").main())
