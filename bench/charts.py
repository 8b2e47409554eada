"""Draws the benchmarks' PNG charts, if matplotlib is installed."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from bench.report import number, progress, result_path

_OURS = "#1f6fb2"
_OTHERS = "#a9b1b9"


def draw_rates(name: str, rates: dict[str, dict[str, float]]) -> None:
    """One panel of bars for each workload, from `{workload: {loader: rows a second}}`."""
    columns = min(2, len(rates))
    rows = -(-len(rates) // columns)
    if (figure := _figure(5.5 * columns, 3 * rows)) is None:
        return
    for panel, (workload, by_loader) in enumerate(rates.items(), start=1):
        axes = figure.add_subplot(rows, columns, panel)
        loaders = sorted(by_loader, key=by_loader.__getitem__)
        values = [by_loader[loader] for loader in loaders]
        colours = [_OURS if loader.startswith("shmloader") else _OTHERS for loader in loaders]
        bars = axes.barh(loaders, values, color=colours)
        axes.bar_label(bars, [number(value) for value in values], padding=3)
        axes.set_title(f"{workload}: rows a second", loc="left")
        axes.set_xlim(0, 1.18 * max(values))
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    _save(figure, name)


def draw_memory(
    name: str, resets: Sequence[int], memory_mib: Sequence[float], warm_up_resets: int
) -> None:
    if (figure := _figure(8, 3.5)) is None:
        return
    axes = figure.add_subplot()
    axes.plot(resets, memory_mib, color=_OURS)
    axes.axvspan(0, warm_up_resets, color=_OTHERS, alpha=0.3, label="warm-up")
    axes.set(xlabel="resets", ylabel="MiB, all processes", ylim=(0, 1.15 * max(memory_mib)))
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    _save(figure, name)


def _figure(width_inches: float, height_inches: float) -> Any:
    if find_spec("matplotlib") is None:
        progress("no chart: matplotlib is not installed")
        return None
    from matplotlib.figure import Figure

    return Figure((width_inches, height_inches), layout="constrained")


def _save(figure: Any, name: str) -> None:
    path = result_path(name, "png")
    figure.savefig(path, dpi=130)
    progress(f"saved {path}")
