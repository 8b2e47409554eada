"""Compares an epoch over HTTP, with a delay before each answer, with one from the local disk."""

import dataclasses
import statistics
import time
from collections.abc import Collection
from typing import Any

import pyarrow.parquet as pq

from bench.delayed import Served, serve_delayed
from bench.generate import prepare
from bench.limit import TimedParser
from bench.loaders.ours import SHUFFLE_WINDOW, make_client, make_spec
from bench.report import Target, progress, publish, table
from bench.rounds import median_ratio
from bench.workloads import DATA_FOLDER, DENSE_COLUMNS, OUTPUTS, TABULAR, TOKENS, Workload


def column_bytes(workload: Workload, names: Collection[str]) -> int:
    groups = [
        footer.row_group(index)
        for footer in map(pq.read_metadata, workload.files)
        for index in range(footer.num_row_groups)
    ]
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    return sum(c.total_compressed_size for c in chunks if c.path_in_schema.split(".")[0] in names)


def epochs(workload: Workload, served: Served | None, count: int, **fields: Any) -> list[float]:
    """The seconds of each epoch of one new client, not counting its start."""
    spec = make_spec(workload, **fields)
    if served is not None:
        spec = dataclasses.replace(spec, source=list(map(served.url_of, workload.files)))
    seconds = []
    with make_client(spec, output="numpy") as client:
        for _ in range(count):
            started = time.perf_counter()
            rows = sum(len(batch["id"]) for batch in client)
            seconds.append(time.perf_counter() - started)
            if rows != workload.rows:
                raise RuntimeError(f"an epoch had {rows} rows of {workload.rows}")
    return seconds


def fetched_share(workload: Workload, served: Served, columns: list[str]) -> float:
    """All that a new client fetches for two epochs, footers too, to what it needs."""
    before = served.sent_bytes
    epochs(workload, served, 2, columns=columns)
    return (served.sent_bytes - before) / (2 * column_bytes(workload, columns))


def main() -> None:
    parser = TimedParser(__doc__, minutes=5)
    parser.add_argument("--scale", type=float, default=1.0, help="times the usual shards")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--delay-ms", type=float, default=50.0)
    arguments = parser.parse_args()
    tokens, tabular = TOKENS.scaled(arguments.scale), TABULAR.scaled(arguments.scale)
    prepare(tokens)
    prepare(tabular)

    # The default window holds all of these files, so there only a first epoch reads them.
    cases = {"the default window": (None, 1), f"a window of {SHUFFLE_WINDOW}": (SHUFFLE_WINDOW, 3)}
    rates: dict[str, dict[str, list[float]]] = {name: {"local": [], "remote": []} for name in cases}
    with serve_delayed(DATA_FOLDER, arguments.delay_ms / 1000) as served:
        shares = {
            "tokens": fetched_share(tokens, served, list(OUTPUTS["tokens"])),
            "a third of tabular": fetched_share(tabular, served, ["id", *DENSE_COLUMNS]),
        }
        for number in range(arguments.rounds):
            progress(f"round {number + 1} of {arguments.rounds}")
            for name, (window, count) in cases.items():
                for place, server in (("local", None), ("remote", served)):
                    seconds = epochs(tokens, server, count, shuffle_window=window)
                    rates[name][place].append(count * tokens.rows / sum(seconds))
    targets = [
        Target(f"bytes fetched to wanted, {name}", share, "at most", 1.1)
        for name, share in shares.items()
    ]
    for name, each in rates.items():
        ratio = median_ratio(each["remote"], each["local"])
        targets.append(Target(f"remote rate to local, {name}", ratio, "at least", 0.9))
    header = (f"tokens, {arguments.delay_ms:g} ms a request", "local rows/s", "remote rows/s")
    medians = [(name, *map(statistics.median, each.values())) for name, each in rates.items()]
    publish("remote", [table(header, medians)], targets, {"rates": rates, "shares": shares})


if __name__ == "__main__":
    main()
