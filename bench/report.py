"""Prints measured figures beside their targets, and saves them with a record of the machine."""

import json
import os
import platform
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

RESULTS_FOLDER = Path(__file__).resolve().parent / "results"

_PACKAGES = (
    "shmloader",
    "jax",
    "numpy",
    "pyarrow",
    "polars",
    "pillow",
    "torch",
    "grain",
    "datasets",
    "litdata",
    "spdl",
    "ray",
    "av",
    "soundfile",
    "soxr",
)


@dataclass(frozen=True)
class Target:
    name: str
    measured: float
    bound: Literal["at least", "at most"]
    limit: float

    @property
    def met(self) -> bool:
        if self.bound == "at least":
            return self.measured >= self.limit
        return self.measured <= self.limit


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def number(value: float) -> str:
    """Three significant digits, as in `3.14 M`."""
    for size, suffix in ((1e9, " G"), (1e6, " M"), (1e3, " k")):
        if abs(value) >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def table(header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    """A Markdown table, padded so that it also reads well in a terminal."""
    cells = [[c if isinstance(c, str) else number(c) for c in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def result_path(name: str, suffix: str) -> Path:
    RESULTS_FOLDER.mkdir(exist_ok=True)
    return RESULTS_FOLDER / f"{name}.{suffix}"


def publish(name: str, sections: list[str], targets: list[Target], figures: dict[str, Any]) -> None:
    """Prints the Markdown sections and the targets, and saves them and the figures."""
    machine = _machine()
    heading = f"{machine['cpu']}, {machine['cores']} cores"
    if "jax_device" in figures:
        heading += f"; JAX device {figures['jax_device']}"
    verdicts = [
        (t.name, t.measured, f"{t.bound} {t.limit:g}", "met" if t.met else "MISSED")
        for t in targets
    ]
    if verdicts:
        sections = [*sections, table(("target", "measured", "bound", "verdict"), verdicts)]
    text = "\n\n".join([heading, *sections])
    print(text)
    result_path(name, "md").write_text(text + "\n")
    record = {
        "arguments": sys.argv[1:],
        "machine": machine,
        **figures,
        "targets": [{**asdict(target), "met": bool(target.met)} for target in targets],
    }
    result_path(name, "json").write_text(json.dumps(record, indent=1) + "\n")
    progress(f"saved {result_path(name, 'json')} and .md")


def _machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    cores = len(os.sched_getaffinity(0))
    return {"cpu": next(models, platform.machine()), "cores": cores, "versions": versions}
