"""What several commands print: text tables, and a notice if the C code is missing."""

import importlib
import os
import sys
from collections.abc import Sequence

from shmloader.text import printable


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
