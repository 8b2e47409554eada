"""`shmloader inspect`: the data as it will arrive, the memory that takes, and its problems."""

import argparse
import dataclasses
import json
from typing import Any

import numpy as np

from shmloader.cache.store import Store
from shmloader.client import job as sizing
from shmloader.client.connection import Link, PoolWorkers
from shmloader.client.job import Job
from shmloader.client.outputs import open_shape
from shmloader.client.stream import make_sampler
from shmloader.dataset.build import build_dataset
from shmloader.dataset.dataset import Dataset, SourceRanges
from shmloader.dataset.source import label_in_store, label_of
from shmloader.dtypes import narrowed
from shmloader.order.batches import all_rows
from shmloader.order.sampler import Settings
from shmloader.protocol import messages
from shmloader.protocol.recipe import Recipe
from shmloader.spec import (
    Pack,
    Spec,
    batch_sizes,
    given_lanes,
    listed_sources,
    mix_of,
    named_columns,
    named_media,
    read_sources,
)
from shmloader.spec.files import is_spec_file
from shmloader.system import limits
from shmloader.text import counted, printable, shown, size_text

from .main import table, warn_unless_compiled
from .problems import (
    Problem,
    find_problems,
    sorted_columns,
    transform_problems,
    windows_of,
)

_BATCH_SIZE = 256
_TIMEOUT_SECONDS = 300.0
_SHOWN_PER_KIND = 20

_SHOWN_STAGES = 20


class _QuietLink(Link):
    """Keeps warnings for the report."""

    def __init__(self, settings: limits.PoolSettings) -> None:
        super().__init__(settings, messages.Hello("shmloader inspect", _TIMEOUT_SECONDS))
        self.warnings: dict[str, None] = {}

    def warn(self, notice: messages.Notice) -> None:
        self.warnings[notice.text] = None


def run(options: argparse.Namespace) -> int:
    given = options.source
    spec = Spec.load(given) if is_spec_file(given) else Spec(given, _BATCH_SIZE, shuffle=True)
    link = _QuietLink(limits.pool_settings(None, None, None))
    try:
        workers = PoolWorkers(link)
        store = Store(options.store, label=label_in_store(spec))
        dataset = build_dataset(
            workers, spec, None, store, tolerant=True, streams=not options.verify
        )
        plain = dataset.without_series()
        problems, growths = find_problems(workers, spec, plain, verify=options.verify)
        sortings = [sorted_columns(workers, source, plain.recipe, spec) for source in plain.sources]
        settings = make_sampler(spec, dataset, given_lanes(spec) or 1).settings
        streams = [_stream(source, settings) for source in dataset.sources]
        pool = link.welcome
    finally:
        link.drop()
    left_out = [message for source in dataset.sources for message in source.metadata.left_out]
    for text in link.warnings:
        if not text.endswith(tuple(left_out)):
            problems.append(Problem("warning", "files", text))
    report = _report(spec, dataset, growths, pool, streams)
    problems += _setting_problems(spec, report)
    for entry, columns in zip(report["sources"], sortings, strict=True):
        entry["sorted_by"] = [column._asdict() for column in columns]
    runs = spec.transform or dataset.recipe.is_slow
    if options.verify and runs and all(p.severity != "error" for p in problems):
        # A client that fell back on the default folder would warn, and that is no problem.
        folder = store.folder.path if store.is_open else None
        problems += transform_problems(spec, folder, link.warnings)
    problems.sort(key=lambda problem: problem.severity != "error")
    report |= {"verified": options.verify, "problems": [p._asdict() for p in problems]}
    print(json.dumps(report, indent=2) if options.json else _text(report, spec, problems))
    warn_unless_compiled()
    return int(any(problem.severity == "error" for problem in problems))


def _report(
    spec: Spec,
    estimated: Dataset,
    growths: list[float],
    pool: messages.Welcome,
    streams: list[dict[str, Any]],
) -> dict[str, Any]:
    measured = [
        dataclasses.replace(source, loose_bytes=(source.loose_bytes * growth).astype(np.int64))
        for source, growth in zip(estimated.sources, growths, strict=True)
    ]
    dataset = dataclasses.replace(estimated, sources=measured)
    order = make_sampler(spec, dataset, given_lanes(spec) or 1)
    rows = all_rows(order.sizes)
    job = Job(spec, dataset, order, rows, None, narrows=False, cache=False)
    columns: dict[str, dict[str, Any]] = {name: {} for name in dataset.recipe.names}
    for name, dtype, shape in job.outputs(0):
        columns[name] = {
            "dense": True,
            "dtype": dtype,
            "jax_dtype": narrowed(dtype),
            "shape": list(open_shape(shape)),
        }
    for name, media in named_media(spec).items():
        columns[name][media.NOUN] = repr(media)
    for name, column in (named_columns(spec) or {}).items():
        if column.unit or (column.keep, column.pad_side) != ("first", "right"):
            columns[name]["made_by"] = repr(column)
    for name, kind in dataset.host_types.items():
        steps = [spec.series.length] if spec.series else []
        columns[name] = {"dense": False, "dtype": kind, "shape": [batch_sizes(spec)[0], *steps]}
    sources = [
        _source(s, spec, estimated.recipe, g) | stream
        for s, g, stream in zip(estimated.sources, growths, streams, strict=True)
    ]
    # Joined sources are one entry, which shows what the first of them chose.
    for entry, given in zip(sources, read_sources(spec), strict=False):
        entry["chosen"] = {n: getattr(given, n) for n in ("format", "split") if getattr(given, n)}
    totals = ("files", "file_bytes", "row_groups", "rows", "stored_rows", "decoded_bytes")
    return {name: sum(source[name] for source in sources) for name in totals} | {
        "sources": sources,
        "batch_size": batch_sizes(spec)[0],
        "batches": order.steps,
        "stages": _stages(spec),
        "buckets": sorted({(s.length, s.rows) for s in order.sizes if s.length and not s.is_short}),
        "columns": [{"name": name, **column} for name, column in columns.items()],
        "memory": {
            "needed_bytes": job.need_bytes + sizing.least_geometry(job.batch_bytes, None).size,
            "batch_bytes": job.batch_bytes,
            "default_bytes": pool.memory_bytes,
        },
    }


def _source(source: SourceRanges, spec: Spec, recipe: Recipe, growth: float) -> dict[str, Any]:
    metadata, windows = source.metadata, windows_of(source, spec)
    excess_bytes = int((growth - 1) * sizing.loose_bytes(source).sum())
    return {
        "source": metadata.label,
        "files": sum(map(len, source.path_lists)),
        "prepared": metadata.is_prepared,
        "file_bytes": sum(file.size for file in metadata.files),
        "row_groups": len(metadata.group_rows),
        "rows": source.rows,
        "stored_rows": int(metadata.group_rows.sum()),
        "decoded_bytes": int(sizing.block_bytes(source, recipe).sum()) + excess_bytes,
        "partitions": list(metadata.partitions),
        "versions": list(metadata.pins),
        "own_filter": any(
            file.table_metadata and file.table_metadata.filter for file in metadata.files
        ),
        "ranges_per_window": round(len(source.manifest) / windows, 2),
        "exact_shuffle": windows == 1,
        "balanced_values": len(set(source.grouping.values))
        if source.grouping and spec.balance
        else 0,
        "bucket_rows": source.grouping.bucket_rows if source.grouping else [],
        "examples": int(source.manifest.items.sum()) if source.series else None,
        "sorted_in_store": bool(source.series and len(source.series.runs.manifest)),
        "packing": spec.pack and _packing(source, spec.pack),
        "stream": None,
    }


def _stream(source: SourceRanges, settings: Settings) -> dict[str, Any]:
    """For a streamed source, estimates in place of the figures of its sample."""
    if source.stream is None:
        return {}
    first, estimate = source.stream.first_reads(settings), source.stream.estimate
    rows = estimate.items * source.rows // estimate.sample_items if estimate.sample_items else 0
    return {
        "file_bytes": first.source_bytes,
        "row_groups": 0,
        "rows": rows,
        "stored_rows": rows,
        "decoded_bytes": estimate.size,
        "exact_shuffle": False,
        "stream": {
            "lanes": settings.lanes,
            "sample_rows": source.rows,
            "first_files": first.files,
            "first_bytes": first.read_bytes,
        },
    }


def _setting_problems(spec: Spec, report: dict[str, Any]) -> list[Problem]:
    problems, memory = [], report["memory"]
    if not report["batches"]:
        fix = 'remainder="keep"' if report["rows"] and spec.remainder == "drop" else ""
        message = f"An epoch has no batch, since it has {counted(report['rows'], 'row')}"
        problems.append(Problem("warning", "empty", message, fix))
    if memory["needed_bytes"] > memory["default_bytes"] and not spec.shuffle:
        message = (
            f"It needs {size_text(memory['needed_bytes'])} of shared memory, over this machine's "
            f"default of {size_text(memory['default_bytes'])}; raise Client(memory=...), "
            "or give it a store"
        )
        fix = f"batch_size={max(1, batch_sizes(spec)[0] // 4)}"
        problems.append(Problem("warning", "memory", message, fix))
    return problems


def _text(report: dict[str, Any], spec: Spec, problems: list[Problem]) -> str:
    parts = [_source_text(source, spec) for source in report["sources"]]
    parts += [_columns_text(report, spec), *_stages_text(report["stages"])]
    parts += [*_epoch_text(report, spec), *_problems_text(report, spec, problems)]
    return "\n\n".join(parts)


def _columns_text(report: dict[str, Any], spec: Spec) -> str:
    rows = []
    for column in report["columns"]:
        arrives = "dense" if column["dense"] else "on the host (Arrow)"
        if column["dense"] and column["jax_dtype"] != column["dtype"]:
            arrives += f"; {column['jax_dtype']} in JAX without x64"
        if media := named_media(spec).get(column["name"]):
            arrives += f"; decoded by {printable(repr(media))}"
        if "made_by" in column:
            arrives += f"; made by {printable(column['made_by'])}"
        kind = column["dtype"] if len(column["dtype"]) <= 60 else column["dtype"][:57] + "..."
        rows.append((column["name"], kind, str(column["shape"]).replace("None", "varies"), arrives))
    title = "COLUMN (before the transform)" if spec.transform else "COLUMN"
    return table((title, "TYPE", "SHAPE", "ARRIVES"), rows)


def _epoch_text(report: dict[str, Any], spec: Spec) -> list[str]:
    parts, memory = [], report["memory"]
    sizes = sorted({rows for _, rows in report["buckets"]} or {*batch_sizes(spec).values()})
    if shapes := [f"{rows:,} rows of {length:,}" for length, rows in report["buckets"]]:
        parts.append(f"Buckets: {'; '.join(shapes)}")
    size = f"{sizes[0]:,} to {sizes[-1]:,} rows, up to" if sizes[1:] else f"{sizes[0]:,} rows,"
    parts.append(
        f"Epoch:  {counted(report['batches'], 'batch', 'es')} of {size} "
        f"{size_text(memory['batch_bytes'])} each\n"
        f"Memory: needs {size_text(memory['needed_bytes'])}{', shuffled' if spec.shuffle else ''}; "
        f"the default here is {size_text(memory['default_bytes'])}"
    )
    return parts


def _problems_text(report: dict[str, Any], spec: Spec, problems: list[Problem]) -> list[str]:
    parts = []
    for kind in dict.fromkeys(problem.kind for problem in problems):
        alike = [problem for problem in problems if problem.kind == kind]
        lines = []
        for problem in alike[:_SHOWN_PER_KIND]:
            # A transform's error ends with its traceback.
            said = problem.message.split("\n") if kind == "transform" else [problem.message]
            lines.append(f"{problem.severity}: " + "\n    ".join(map(printable, said)))
            if problem.fix:
                lines.append(f"    fix: {printable(problem.fix)}")
        if len(alike) > _SHOWN_PER_KIND:
            lines.append(f"and {len(alike) - _SHOWN_PER_KIND} more such; --json lists them all")
        parts.append("\n".join(lines))
    found = counted(len(problems), "problem") if problems else "No problem"
    how = "every row" if report["verified"] else "a sample of rows; --verify decodes them all"
    if spec.transform and not report["verified"]:
        how += ", and runs the transform"
    elif spec.transform and all(p.severity != "error" or p.kind == "transform" for p in problems):
        how += ", with the transform run on one epoch"
    if named_media(spec) and not report["verified"]:
        how += ", media included"
    return [*parts, f"{found} found in the metadata and {how}."]


def _source_text(source: dict[str, Any], spec: Spec) -> str:
    rows = counted(source["rows"], "row")
    if source["rows"] != source["stored_rows"]:
        rows += f" (of {source['stored_rows']:,} stored)"
    mixing = f"rows from {source['ranges_per_window']:g} evenly spread places at a time"
    if source["exact_shuffle"]:
        mixing = "all rows at a time"
    if spec.shuffle == "global":
        mixing = "global, so exact; from the store if the data is beyond memory"
    lines = [
        shown(source["source"]),
        f"  {counted(source['files'], 'file')}, {counted(source['row_groups'], 'row group')}, "
        + rows,
        f"  {size_text(source['file_bytes'])} stored, about "
        f"{size_text(source['decoded_bytes'])} decoded",
        f"  Shuffle: {mixing if spec.shuffle else 'off'}",
    ]
    if stream := source["stream"]:
        lines[1:] = [
            f"  {counted(source['files'], 'file')}, {size_text(source['file_bytes'])} stored, "
            f"roughly {rows}",
            "  Streamed: its steps run just ahead of the trainer, so the columns and all other "
            f"figures come from {counted(stream['sample_rows'], 'row')}",
            f"  Before the first batch: a lane reads about {size_text(stream['first_bytes'])} of "
            f"{counted(stream['first_files'], 'file')}, with {counted(stream['lanes'], 'lane')}",
        ]
    lines += [f"  {n.title()}: {printable(value)}" for n, value in source["chosen"].items()]
    if source["prepared"]:
        lines.append("  Prepared: the rows and the columns are those of its result, in the store")
    if spec.subset is not None:
        lines.append(f"  Part: {printable(repr(spec.subset))}")
    if spec.pack is not None:
        sampled = " (in the sample)" if source["stream"] else ""
        lines.append(_packing_text(source["packing"], spec.pack) + sampled)
    if spec.series is not None:
        how = "sorted into the store" if source["sorted_in_store"] else "read in place"
        examples = counted(source["examples"], "example")
        lines.append(f"  {printable(repr(spec.series))}: {examples}, {how}")
    if source["balanced_values"]:
        lines.append(
            f"  {printable(repr(spec.balance))}: {counted(source['balanced_values'], 'value')}"
        )
    if counts := source["bucket_rows"]:
        lines.append(f"  Rows of the buckets that have any: {', '.join(f'{n:,}' for n in counts)}")
    for column in source["sorted_by"]:
        line = f"  Sorted by: {printable(column['column'])}"
        if spec.shuffle and column["values_a_batch"]:
            line += (
                f" (about {column['values_a_batch']} values a batch; "
                f"{column['values_if_uniform']} if uniform)"
            )
        lines.append(line)
    if source["versions"]:
        lines.append(f"  Table: {printable(', '.join(source['versions']))}")
    if source["own_filter"]:
        lines.append("  Only rows that pass the Source's own filter are counted")
    if source["partitions"]:
        lines.append(f"  Partitions: {printable(', '.join(source['partitions']))}")
    return "\n".join(lines)


def _packing(source: SourceRanges, pack: Pack) -> dict[str, int]:
    """One pass over a source. `lost_tokens` are those that `overlong` leaves out."""
    if source.parts is None:
        tokens, lost = int(source.manifest.items.sum()), 0
        rows = -(-tokens // pack.length)
    else:
        tokens, lost = source.parts.tokens, source.parts.lost_tokens
        rows = int(source.manifest.rows.sum())
    padding = rows * pack.length - tokens
    return {"rows": rows, "tokens": tokens, "padding": padding, "lost_tokens": lost}


def _packing_text(found: dict[str, int], pack: Pack) -> str:
    waste = found["padding"] / max(found["rows"] * pack.length, 1)
    lost = f"; {counted(found['lost_tokens'], 'token')} left out" if found["lost_tokens"] else ""
    return (
        f"  {printable(repr(pack))}: {counted(found['tokens'], 'token')} in "
        f"{counted(found['rows'], 'row')}, {waste:.1%} padding{lost}"
    )


def _stages(spec: Spec) -> list[dict[str, Any]]:
    """Each batch at which something changes, with the size and each source's share from then on."""
    mix, sizes = mix_of(spec), batch_sizes(spec)
    names = mix.names or [label_of(source.paths) for source in listed_sources(spec)]
    if mix.is_joined:
        whole = [{"source": ", ".join(names), "share": 1.0}]
        return [{"from_batch": n, "batch_size": sizes[n], "shares": whole} for n in sorted(sizes)]
    schedule, stages = mix.schedule, []
    size, weights = sizes[0], schedule[0]
    for start in sorted({*sizes, *schedule}):
        size, weights = sizes.get(start, size), schedule.get(start, weights)
        pairs, total = zip(names, weights, strict=True), sum(weights)
        shares = [{"source": name, "share": weight / total} for name, weight in pairs if weight]
        stages.append({"from_batch": start, "batch_size": size, "shares": shares})
    return stages


def _stages_text(stages: list[dict[str, Any]]) -> list[str]:
    """A paragraph, unless the stream has only one size and one source."""
    if len(stages) == len(stages[0]["shares"]) == 1:
        return []
    rows = [
        (
            f"{stage['from_batch']:,}",
            f"{stage['batch_size']:,}",
            ", ".join(f"{each['source']} {100 * each['share']:.3g}%" for each in stage["shares"]),
        )
        for stage in stages[:_SHOWN_STAGES]
    ]
    text = table(("FROM BATCH", "ROWS", "SOURCES"), rows)
    if more := len(stages[_SHOWN_STAGES:]):
        text += f"\nand {more} more stages; --json lists them all"
    return [text]
