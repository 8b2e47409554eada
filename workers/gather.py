"""The rows of a run, located in their blocks and ready to be copied out."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from shmloader.dtypes import dtype_of
from shmloader.ipc.batches import Assembly, Form, Run, Selection
from shmloader.ipc.recipe import Recipe, RecordLayout
from shmloader.plan import quota
from shmloader.plan.keys import BLOCK_SHIFT, ROW_MASK, Integers, ramps

from . import kernels
from .arrowtypes import from_numpy
from .casts import constant
from .kernels import Bytes
from .windows import WindowView

Cuts = list[tuple[int, int, int]]


def _select(
    run: Run, assembly: Assembly, selection: Selection, locate: Callable[[Cuts, int], Integers]
) -> Integers:
    """This rank's rows as `[batch, row]`. `locate` names so many rows of one lane and source."""
    lanes = []
    for lane in run.lanes:
        if len(lane.cuts) == 1:
            rows = locate(lane.cuts[0], lane.rows)
        else:
            picks = quota.sources(assembly.quotas, lane.lane, assembly.lanes, lane.phase, lane.rows)
            rows = np.empty(lane.rows, np.int64)
            for source, cuts in enumerate(lane.cuts):
                if cuts:
                    chosen = picks == source
                    rows[chosen] = locate(cuts, int(chosen.sum()))
        lanes.append(rows.reshape(run.count, -1))
    joined = lanes[0] if len(lanes) == 1 else np.concatenate(lanes, axis=1)
    return joined[:, np.frombuffer(selection.pick, np.int64)] if selection.pick else joined


class Rows:
    """Rows that are records in blocks."""

    def __init__(
        self,
        recipe: Recipe,
        layout: RecordLayout,
        views: list[WindowView],
        select: tuple[Run, Assembly, Selection],
    ) -> None:
        self._recipe, self._layout, self._views = recipe, layout, views
        self._firsts = np.cumsum([0] + [len(view.bases) for view in views])
        self._bases = np.concatenate([view.bases for view in views])
        self._codes = _select(*select, self._locate)

    def write(self, arena: Bytes, batches: slice, form: Form, out: Bytes) -> None:
        """Write the dense outputs of these batches, each in `form`, back to back."""
        offsets = self._layout.offsets
        rows = self._codes.shape[1]
        fields = [
            (offsets[f.name], f.size // rows, f.offset) for f in form.fields if f.name in offsets
        ]
        if fields:
            codes = np.ascontiguousarray(self._codes[batches])
            record_bytes = self._layout.record_bytes
            kernels.gather(arena, self._bases, codes, record_bytes, fields, out, form.size)

    def host(self, batches: slice) -> Any:
        """The host columns of these batches, joined."""
        codes = self._codes[batches].ravel()
        order = np.argsort(codes >> BLOCK_SHIFT, kind="stable")
        ordered = codes[order]
        blocks, starts = np.unique(ordered >> BLOCK_SHIFT, return_index=True)
        windows = self._firsts.searchsorted(blocks, "right") - 1
        parts = [
            self._views[window].host(block, self._layout).take(from_numpy(rows))
            for window, block, rows in zip(
                windows.tolist(),
                (blocks - self._firsts[windows]).tolist(),
                np.split(ordered & ROW_MASK, starts[1:]),
                strict=True,
            )
        ]
        if len(parts) == 1:
            return parts[0]
        return pa.concat_batches(parts).take(from_numpy(np.argsort(order)))

    def _locate(self, cuts: Cuts, rows: int) -> Integers:
        parts = [
            self._views[view].codes(start, stop) + (int(self._firsts[view]) << BLOCK_SHIFT)
            for view, start, stop in cuts
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class PackedRows:
    """Rows that are cut from joined documents.

    All that the run reads is laid end to end as runs of tokens; a row is then a position in that.
    """

    def __init__(
        self, recipe: Recipe, views: list[WindowView], select: tuple[Run, Assembly, Selection]
    ) -> None:
        assert recipe.tokens is not None
        assembly = select[1]
        dtype = dtype_of(recipe.tokens.dtype)
        self._pad, self._length = constant("pad", assembly.pad, dtype), assembly.row_items
        self._views, self._itemsize = views, dtype.itemsize
        self._parts: list[tuple[Integers, Integers]] = []
        self._total = 0
        self._starts = _select(*select, self._locate)
        self._addresses, self._lengths = map(np.concatenate, zip(*self._parts, strict=True))
        self._ends = np.cumsum(self._lengths)

    def write(self, arena: Bytes, batches: slice, form: Form, out: Bytes) -> None:
        starts = self._starts[batches]
        rows = starts.ravel()
        first = self._ends.searchsorted(rows, "right")
        counts = self._ends.searchsorted(rows + self._length - 1, "right") - first + 1
        run, row = ramps(first, counts), np.repeat(rows, counts)
        begins = self._ends[run] - self._lengths[run]
        low = np.maximum(begins, row)
        lengths = np.minimum(self._ends[run], row + self._length) - low
        real = self._addresses[run] >= 0
        addresses = np.where(real, self._addresses[run] + (low - begins) * self._itemsize, -1)
        ids = (run - np.repeat(first, counts) + 1) * real
        edges = [0, *np.cumsum(counts.reshape(starts.shape).sum(axis=1)).tolist()]
        for batch in range(len(starts)):
            part = slice(edges[batch], edges[batch + 1])
            tokens, segment_ids, positions = (
                out[batch * form.size + field.offset :][: field.size] for field in form.fields[:3]
            )
            kernels.copy_runs(arena, addresses[part], lengths[part], self._pad, tokens)
            kernels.label_runs(ids[part], lengths[part], segment_ids, positions)

    def _locate(self, cuts: Cuts, rows: int) -> Integers:
        self._parts += [self._views[v].documents(a, b, self._itemsize) for v, a, b in cuts]
        if padding := rows * self._length - sum(stop - start for _, start, stop in cuts):
            self._parts.append((np.array([-1]), np.array([padding])))
        self._total += rows * self._length
        return np.arange(self._total - rows * self._length, self._total, self._length)
