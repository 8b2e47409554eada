"""Parses the command line, turns errors into an exit status, and prints what commands share.

A command's module is imported only when it runs, so that the daemon imports no heavy library.
"""

import argparse
import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence

from shmloader.errors import ShmloaderError, SpecError
from shmloader.names import VERSION
from shmloader.text import printable

FAULT, WRONG_CALL, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    is_daemon = options.command == "serve"
    logging.basicConfig(
        level=logging.INFO if is_daemon else logging.WARNING,
        format="%(asctime)s %(message)s" if is_daemon else "warning: %(message)s",
    )
    try:
        status: int = pkgutil.resolve_name(f"{__package__}.{options.function}")(options)
        sys.stdout.flush()
    except ShmloaderError as error:
        message = "\n".join(map(printable, str(error).split("\n")))
        print(f"shmloader {options.command}: {message}", file=sys.stderr)
        return WRONG_CALL if isinstance(error, SpecError) else FAULT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shmloader", description="Files and tables to batches, through shared memory."
    )
    parser.add_argument("--version", action="version", version=f"shmloader {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, function: str = "") -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(function=function or f"{name}:run")
        return added

    serve = command(
        "serve", "Run one pool for all of this user's trainers on the machine.", "daemon:serve"
    )
    status = command(
        "status", "Show a daemon's clients, workers and memory, and who waits.", "daemon:status"
    )
    inspect = command("inspect", "Show files, columns as they will arrive, memory and problems.")
    bench = command("bench", "Load your own data; report rate, memory and the limiting stage.")
    prepare = command("prepare", "Fill a store with all that a client makes before it starts.")
    store = command("store", "List the datasets in a store, or evict down to a size.")
    for each in (inspect, bench, prepare, store):
        each.add_argument(
            "--store", metavar="DIR|URL", help="default: $SHMLOADER_STORE, or the cache folder"
        )
    for each in (serve, status):
        each.add_argument(
            "--address",
            metavar="PATH",
            help="the socket (default: $SHMLOADER_ADDRESS, or per user)",
        )
    for each in (inspect, bench):
        each.add_argument(
            "source", metavar="SOURCE_OR_SPEC", help="a file, folder, glob or URL, or a spec file"
        )
    for each in (status, inspect, bench, store):
        each.add_argument("--json", action="store_true", help="print JSON")
    for each in (serve, bench, prepare):
        each.add_argument("--workers", type=int, metavar="N", help="tasks that run at once")
        each.add_argument("--memory", metavar="SIZE", help="cap on shared memory, such as 8GiB")
    serve.add_argument("--worker-memory", metavar="SIZE", help="replace a worker that passes this")
    serve.add_argument(
        "--metrics", metavar="HOST:PORT", help="serve Prometheus metrics (default host: loopback)"
    )
    status.add_argument("--watch", action="store_true", help="refresh every second")
    inspect.add_argument(
        "--verify", action="store_true", help="decode everything, and run the transform"
    )
    bench.add_argument("--batch-size", type=int, metavar="N", help="default: the spec's, or 256")
    bench.add_argument("--seconds", type=float, default=5.0, metavar="S", help="default: 5")
    prepare.add_argument("spec", metavar="SPEC", help="a spec file")
    prepare.add_argument("--store-size", metavar="SIZE", help="default: half of the free disk")
    prepare.add_argument("--ray", metavar="ADDRESS", help="work on this running Ray cluster")
    prepare.add_argument(
        "--output", choices=("jax", "numpy", "torch"), help="the clients' output (default: any)"
    )
    prepare.add_argument(
        "--timeout", type=float, default=300.0, metavar="S", help="as the client's; default: 300"
    )
    store.add_argument("--prune", metavar="SIZE", help="evict down to this size, such as 0 or 1TB")
    return parser


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Cells are escaped, since names come from files."""
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines)


def warn_unless_compiled() -> None:
    """Warns if workers lack the C code: on standard error, since it is not about the data."""
    if reason := _why_not():
        print(reason, file=sys.stderr)


def _why_not() -> str:
    slower = "so loading is slower than it could be"
    if os.environ.get("SHMLOADER_NO_NATIVE"):
        return f"SHMLOADER_NO_NATIVE turns the C code off, {slower}; unset it."
    try:
        importlib.import_module("shmloader.workers.native._native")
    except ImportError:
        return (
            f"The C code is missing, {slower}; install a C compiler and Python's headers, and "
            "then shmloader again with pip install --force-reinstall --no-cache-dir."
        )
    return ""
