"""Compares shmloader with hand-written loaders and the installed rivals on each workload."""

import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec

from bench.charts import draw_rates
from bench.generate import prepare
from bench.loaders import (
    CACHED,
    DATALOADER,
    DECOMPRESSION,
    EQUAL_WINDOW,
    FLOOR,
    GLOBAL,
    HAND_WRITTEN,
    LOADERS,
    MEMMAP,
    POLARS,
    RAY,
    SHMLOADER,
    Loader,
)
from bench.report import Target, number, progress, publish, table
from bench.rounds import METRICS, Rounds, add_trial_arguments, make_parser
from bench.trial import CLOCK
from bench.workloads import (
    AUDIO,
    CLICKS,
    EMBEDDINGS,
    FLAT,
    FLOATS,
    IMAGES,
    SERIES,
    TABULAR,
    TEXT,
    TOKENS,
    VIDEO,
)

WORKLOADS = {
    workload.name: workload
    for workload in (
        *(TABULAR, CLICKS, TOKENS, FLOATS, TEXT, EMBEDDINGS, IMAGES),
        *(FLAT, AUDIO, VIDEO, SERIES),
    )
}
NEEDS = {"images": ["PIL"], "audio": ["soundfile", "soxr"], "video": ["av", "PIL"]}
#: These run only if they are named, which keeps the default run short.
ON_REQUEST = (CACHED, DECOMPRESSION, FLOOR, RAY)

# To the faster of the two hand-written loaders.
TO_HAND_WRITTEN = {"tabular": 3.0, "clicks": 2.5, "tokens": 2.6, "floats": 3.3, "text": 1.7}
TO_HAND_WRITTEN |= {"embeddings": 2.4, "images": 0.95}
GLOBAL_TO_HAND_WRITTEN = {"tabular": 2.5, "clicks": 3.0, "tokens": 4.0}
CACHED_TO_HAND_WRITTEN = {"tabular": 3.0, "tokens": 4.0}
TO_MEMMAP = {"flat": 1.2}
TO_DATALOADER = {"tabular": 4.0, "tokens": 4.0, "embeddings": 8.0, "images": 1.1}
TO_DATALOADER |= {"audio": 1.3, "video": 1.3, "series": 5.0}
TO_BEST_RIVAL = dict.fromkeys(WORKLOADS, 1.0)


def _targets(rounds: Rounds, workload: str) -> Iterator[Target]:
    """Those targets for which both sides ran."""
    ran = [LOADERS[loader] for name, loader in rounds.trials if name == workload]

    def ratio(ours: Loader, theirs: Loader, metric: str) -> float:
        return rounds.ratio((workload, ours.name), (workload, theirs.name), metric)

    def fastest(loaders: Iterable[Loader]) -> Loader | None:
        among = [loader for loader in loaders if loader in ran]
        return max(among, key=lambda loader: rounds.median((workload, loader.name)), default=None)

    def first_batch_seconds(loader: Loader) -> float:
        return rounds.median((workload, loader.name), "first_batch_seconds")

    by_hand = fastest([HAND_WRITTEN, POLARS])
    rivals = [loader for loader in ran if loader.rival]
    soonest = min(rivals, key=first_batch_seconds, default=None)
    for ours, theirs, limits in (
        (SHMLOADER, by_hand, TO_HAND_WRITTEN),
        (GLOBAL, by_hand, GLOBAL_TO_HAND_WRITTEN),
        (CACHED, by_hand, CACHED_TO_HAND_WRITTEN),
        (SHMLOADER, MEMMAP, TO_MEMMAP),
        (SHMLOADER, DATALOADER, TO_DATALOADER),
        (SHMLOADER, fastest(rivals), TO_BEST_RIVAL),
    ):
        if ours in ran and theirs in ran and workload in limits:
            name = f"{workload}: rows/s, {ours.name} to {theirs.name}"
            name += ", the fastest rival" if theirs.rival else ""
            yield Target(name, ratio(ours, theirs, "rows_per_second"), "at least", limits[workload])
    equal = by_hand and EQUAL_WINDOW[by_hand.name]
    for what, theirs, metric in (
        ("first batch", soonest, "first_batch_seconds"),
        ("peak PSS", equal if equal in ran else by_hand, "peak_pss_mib"),
    ):
        if SHMLOADER in ran and theirs in ran:
            name = f"{workload}: {what}, shmloader to {theirs.name}"
            yield Target(name, ratio(SHMLOADER, theirs, metric), "at most", 1.0)


def _table(rounds: Rounds) -> str:
    header = ("workload", "loader", "range of rows/s", "rows/s", "first epoch")
    header += ("first batch, s", "peak PSS, MiB", "trainer CPU, ms a batch")
    rows = []
    for key in rounds.trials:
        rates = rounds.values(key)
        spread = f"{number(min(rates))} to {number(max(rates))}" if len(rates) > 1 else "one run"
        medians = {metric: rounds.median(key, metric) for metric in METRICS}
        medians["peak_pss_mib"] = f"{medians['peak_pss_mib']:,.0f}"
        rows.append((key[0], rounds.label(key), spread, *medians.values()))
    return table(header, rows)


def main() -> int:
    parser = make_parser(__doc__, minutes=20)
    add_trial_arguments(parser)
    usual = [name for name, loader in LOADERS.items() if loader not in ON_REQUEST]
    for flag, names, default in (
        ("--workloads", WORKLOADS, [*WORKLOADS]),
        ("--loaders", LOADERS, usual),
    ):
        parser.add_argument(flag, nargs="+", choices=names, default=default, help="to run")
    arguments = parser.parse_args()

    rounds = Rounds(arguments)
    loaders = [LOADERS[name] for name in arguments.loaders]
    for count, name in enumerate(arguments.workloads, start=1):
        progress(f"workload {count} of {len(arguments.workloads)}: {name}")
        workload = WORKLOADS[name].scaled(arguments.scale)
        if missing := [package for package in NEEDS.get(name, ()) if find_spec(package) is None]:
            rounds.skipped[name] = f"not installed: {', '.join(missing)}"
            continue
        prepare(workload)
        rounds.run((workload, loader) for loader in loaders if workload.kind in loader.kinds)

    targets = [target for name in arguments.workloads for target in _targets(rounds, name)]
    sections = [_table(rounds), CLOCK, *rounds.notes()]
    publish("speed", sections, targets, {"clock": CLOCK, **rounds.figures()})
    rates: dict[str, dict[str, float]] = {}
    for key in rounds.trials:
        rates.setdefault(key[0], {})[rounds.label(key)] = rounds.median(key)
    if rates:
        draw_rates("speed", rates)
    return 1 if rounds.failed else 0


if __name__ == "__main__":
    sys.exit(main())
