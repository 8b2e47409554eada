"""How much memory a job needs, how large its ring is, and how far ahead it decodes.

Nothing here can change the stream.
"""

import math
from typing import NamedTuple

import numpy as np

from ..dtypes import dtype_of
from ..ipc.messages import MAX_SLOTS
from ..ipc.recipe import Recipe, RecordLayout, tokens_offset
from ..ipc.segments import PAGE_BYTES, whole_pages
from ..plan.keys import Integers
from ..plan.plan import Plan
from .index import Index, Source

#: A window with more rows has its shuffle computed once, in a block; a smaller one, by each worker.
SHARED_ORDER_ROWS = 1 << 14
ORDER_BYTES = 8

_RUN_BYTES = 12 << 20
_RUN_BATCHES = 256
_HELD_SLOTS = 3
_STREAM_BYTES = 512
_OFFSET_BYTES = 8
_AHEAD_WINDOWS = 1.25
_AHEAD_PIECES = 256


class Geometry(NamedTuple):
    """A ring of `ahead` slots that are being filled or read, and `held` that batches may pin."""

    ahead: int
    held: int
    slot_bytes: int
    run: int

    @property
    def slots(self) -> int:
        return self.ahead + self.held

    @property
    def size(self) -> int:
        return self.slots * self.slot_bytes


def block_bytes(source: Source, recipe: Recipe) -> Integers:
    """Each piece's block: exact for dense outputs and tokens, estimated for host columns."""
    manifest = source.manifest
    if recipe.tokens is not None:
        return (
            tokens_offset(manifest.rows) + manifest.items * dtype_of(recipe.tokens.dtype).itemsize
        )
    size = RecordLayout(recipe.dense).host_offset(manifest.rows)
    if recipe.host:
        framing = len(recipe.host) * (_STREAM_BYTES + _OFFSET_BYTES * manifest.rows)
        size = size + loose_bytes(source) + framing
    return np.maximum(size, 1)


def loose_bytes(source: Source) -> Integers:
    """The estimate of each piece's host columns."""
    manifest = source.manifest
    part = manifest.rows / source.survey.group_rows[manifest.group]
    return np.asarray(source.loose_bytes[manifest.group] * part, np.int64)


def host_bytes(index: Index, rows: int) -> int:
    """What the host columns of a batch are likely to take, with room for larger rows."""
    if not index.recipe.host:
        return 0
    row_bytes = max(
        int(source.loose_bytes.sum()) / max(1, int(source.survey.group_rows.sum()))
        for source in index.sources
    )
    return int(1.5 * rows * row_bytes) + len(index.recipe.host) * (_STREAM_BYTES + 4 * rows)


def need_bytes(plan: Plan, costs: list[Integers], lanes_read: int) -> int:
    """The blocks that one batch may need at once: in each lane, the windows that it straddles."""
    settings, need = plan.settings, 0
    for source, cost in enumerate(costs):
        if not len(cost):
            continue
        pages = -(-cost // PAGE_BYTES) * PAGE_BYTES
        data, largest = int(pages.sum()), int(pages.max())
        weight = settings.quotas[source] / sum(settings.quotas)
        batch_part = math.ceil(plan.share * weight) * plan.row_items / plan.items[source]
        rows = int(plan.manifests[source].rows.sum())
        order = ORDER_BYTES * rows * (settings.shuffle and rows > SHARED_ORDER_ROWS)
        if not settings.shuffle:
            need += min(data, lanes_read * (int(batch_part * data) + 2 * largest))
        elif plan.fits_one_window(source):
            need += data + whole_pages(order) * (1 + plan.endless)
        else:
            windows = math.ceil(plan.sizes[source] / settings.lanes / settings.window_bytes)
            part = 1 / (windows * settings.lanes)
            straddled = math.ceil(batch_part / part) + 1
            part *= lanes_read * (straddled if plan.endless else min(straddled, windows))
            edges = lanes_read * largest * min(settings.lanes, 2)
            need += min(data, int(part * data) + edges) + whole_pages(int(part * order))
    return need


def ahead_items(plan: Plan, workers: int) -> list[int]:
    """For each source, how far ahead a lane decodes.

    Shuffled, that is over a window, so that workers go on to the next while one finishes this.
    """
    settings, items = plan.settings, []
    for source, manifest in enumerate(plan.manifests):
        size = max(plan.sizes[source], 1)
        if settings.shuffle:
            part = _AHEAD_WINDOWS * min(settings.window_bytes / size, 1 / settings.lanes)
        else:
            groups = len(manifest.group_starts())
            wanted = max((workers + 1) / max(groups, 1), 2 * _RUN_BYTES * workers / size)
            most = min(settings.window_bytes / size, _AHEAD_PIECES / max(len(manifest), 1))
            part = min(wanted, most, 1 / settings.lanes)
        items.append(max(1, int(part * plan.items[source])))
    return items


def geometry(
    batch_bytes: int,
    steps: int,
    room_bytes: int,
    memory_bytes: int,
    workers: int,
    prefetch: int | None,
) -> Geometry:
    """The ring that a job would like, cut down to a small part of the budget.

    A slot holds a run of batches, so that one task and one message cover many small ones.
    """
    ahead, held = max(4, workers + 2), _HELD_SLOTS
    run = min(_RUN_BYTES // batch_bytes, _RUN_BATCHES, steps)
    run = max(1, min(run, min(room_bytes, memory_bytes // 8) // ((ahead + held) * batch_bytes)))
    if prefetch is not None:
        run = max(1, min(run, prefetch // (workers + 1)))
        ahead = max(1, min(prefetch // run, MAX_SLOTS - held))
    slot_bytes = whole_pages(run * batch_bytes)
    while (ahead + held) * slot_bytes > min(room_bytes, memory_bytes // 4):
        if prefetch is None and ahead > max(held, 1):
            ahead -= 1
        elif held > 1 or (held and (ahead + held) * slot_bytes > room_bytes):
            held -= 1
        else:
            break
    return Geometry(ahead, held, slot_bytes, run)


def least_geometry(batch_bytes: int, prefetch: int | None) -> Geometry:
    """Every batch is copied out of this one."""
    return Geometry(min(prefetch or 1, MAX_SLOTS), 0, whole_pages(batch_bytes), 1)
