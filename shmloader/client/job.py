"""One rank's work as messages: the job, each run of batches, and each window.

The functions here size its blocks and its ring. None of them can change the stream.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shmloader.dataset.dataset import Dataset, SegmentRanges, SourceRanges, range_label
from shmloader.dtypes import dtype_of
from shmloader.errors import SpecError
from shmloader.names import MASK, PAGE_BYTES, whole_pages
from shmloader.order.batches import BatchSampler, Share
from shmloader.order.indices import Integers
from shmloader.order.sampler import Demand, Sampler, WindowId
from shmloader.order.streamed import StreamedSampler
from shmloader.protocol import messages
from shmloader.protocol.batches import (
    INDEXED_ROWS,
    LONG_ROW_BYTES,
    SHARED_PERMUTATION_ROWS,
    Code,
    JobConfig,
    LaneRun,
    Run,
    RunPosition,
    Selection,
    StoredJob,
    WindowRows,
    dense_outputs,
    lay_out,
)
from shmloader.protocol.blocks import WORD_BYTES, layout_of
from shmloader.protocol.digests import short_digest
from shmloader.protocol.messages import MAX_SLOTS
from shmloader.protocol.ranges import RangeTable
from shmloader.protocol.recipe import VARIES, Outputs, Recipe
from shmloader.protocol.requests import Workers
from shmloader.spec import Spec

from .stored import EarlyWindows, StoredWindows, WindowBlocks, decode_all_blocks, hold_all_blocks

_RUN_BYTES = 24 << 20
#: Where blocks take memory too, and a run only gathers from them.
_SHORT_RUN_BYTES = 8 << 20
_RUN_BATCHES = 256
_RUN_PASSES = 32
_RUNS_A_STREAMED_WINDOW = 16
_HELD_SLOTS = 3
_DIRECT_COLUMNS = 8
_REMOTE_AHEAD = 2.0
#: What an Arrow stream of one column takes beside its values.
_STREAM_BYTES = 512
#: Lists that are padded to their longest are taken to grow so many times.
_PADDING = 3


class Geometry(NamedTuple):
    """A ring of `ahead` slots that are being written or read, and `held` that batches may pin."""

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


def block_bytes(source: SourceRanges, recipe: Recipe) -> Integers:
    """Each range's block: exact for dense outputs and tokens, estimated for host columns."""
    manifest = source.manifest
    rows = source.series.held_rows if source.series else manifest.rows
    return layout_of(recipe).block_bytes(rows, manifest.items, loose_bytes(source))


def loose_bytes(source: SourceRanges) -> Integers:
    """The estimate of each range's host columns."""
    if source.series is not None:
        return source.series.loose_bytes
    manifest = source.manifest
    part = manifest.rows / source.metadata.group_rows[manifest.group]
    return np.asarray(source.loose_bytes[manifest.group] * part, np.int64)


def host_bytes(dataset: Dataset, rows: int) -> int:
    """What the host columns of a batch are likely to take, with room for larger rows."""
    if not dataset.recipe.host:
        return 0
    row_bytes = max(
        int(source.loose_bytes.sum()) / max(1, int(source.metadata.group_rows.sum()))
        for source in dataset.sources
    )
    rows *= dataset.recipe.example_rows
    return int(1.5 * rows * row_bytes) + len(dataset.recipe.host) * (_STREAM_BYTES + 4 * rows)


def need_bytes(dataset: Dataset, order: BatchSampler, costs: list[Integers], lanes: int) -> int:
    """The blocks that one batch may need at once, for a rank that reads so many lanes."""
    pages = [-(-cost // PAGE_BYTES) * PAGE_BYTES for cost in costs]

    @functools.cache
    def need(sampler: Sampler, items: int) -> int:
        if not sampler.items:
            return 0
        rows = int(dataset.sources[sampler.source].manifest.rows.sum())
        permutation_bytes = whole_pages(WORD_BYTES * rows) if rows > SHARED_PERMUTATION_ROWS else 0
        demand = Demand(pages[sampler.source], items, lanes, permutation_bytes)
        return whole_pages(sampler.need_bytes(demand))

    return max(sum(itertools.starmap(need, draw)) for draw in order.draws())


def most_batches(order: BatchSampler) -> int:
    """A limit on a run. Each pass over a source costs a window, however few its rows are."""
    passes = order.settings.lanes * max(
        sum(items / each.items for each, items in draw if each.items and not each.needs_all_blocks)
        for draw in order.draws()
    )
    # A run waits for the counts of all its batches, so it takes a small part of a streamed window.
    streamed = [
        each.window_items // (_RUNS_A_STREAMED_WINDOW * items)
        for draw in order.draws()
        for each, items in draw
        if isinstance(each, StreamedSampler)
    ]
    return max(1, min([int(_RUN_PASSES / passes) if passes else _RUN_BATCHES, *streamed]))


def ahead_items(order: BatchSampler, workers: int, *, is_remote: bool) -> list[int]:
    """For each source, how far ahead a lane decodes. Remote bytes are asked for sooner."""
    parts = [source.ahead_part(workers, _RUN_BYTES) for source in order.sources]
    if is_remote:
        parts = [max(part, min(_REMOTE_AHEAD * part, 1 / order.settings.lanes)) for part in parts]
    return [max(1, int(part * items)) for part, items in zip(parts, order.items, strict=True)]


def geometry(
    batch_bytes: int,
    steps: int,
    need_bytes: int,
    memory_bytes: int,
    workers: int,
    prefetch: int | None,
) -> Geometry:
    """The ring that a job would like, cut down to a small part of the budget.

    A slot holds a run of batches, so that one task and one message cover many small ones. A job
    that needs no memory for blocks may take more for its runs.
    """
    ahead, held = max(4, workers + 2), _HELD_SLOTS
    room_bytes, share = memory_bytes - need_bytes, memory_bytes // (8 if need_bytes else 4)
    ring_bytes = min(room_bytes, share - (ahead + held) * PAGE_BYTES)
    run_bytes = min(_SHORT_RUN_BYTES if need_bytes else _RUN_BYTES, ring_bytes // (ahead + held))
    run = max(1, min(run_bytes // batch_bytes, _RUN_BATCHES, steps))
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


class Job:
    """`rows` are this rank's rows of a global batch of each of the sampler's sizes.

    Attributes:
        batch_bytes: What the largest batch is expected to take.
        need_bytes: The blocks that one batch may need in shared memory at once.
        is_stored: Whether its rows are gathered from the store or the files, not shared memory.
        stored_windows: Set if it is, and needs only some of its blocks there at a time.
    """

    def __init__(
        self,
        spec: Spec,
        dataset: Dataset,
        order: BatchSampler,
        rows: Sequence[Integers],
        code: tuple[Code, str] | None,
        *,
        narrows: bool,
        cache: bool | str,
    ) -> None:
        self.order, self.index = order, dataset
        self.has_transform = code is not None
        self.may_be_slow = self.has_transform or dataset.recipe.is_slow
        self.recipe = _narrow(dataset.recipe, spec) if narrows and code is None else dataset.recipe
        has_mask = spec.remainder == "pad" or spec.on_error == "mask"
        if has_mask and MASK in self.recipe.names and spec.on_error != "mask":
            raise SpecError(f'remainder="pad" adds "{MASK}", which the data has too; rename that')
        self._shares = [_share(order, n, own, self.recipe) for n, own in enumerate(rows)]
        self._real_rows = [int(share.real.sum()) for share in self._shares]
        self.lanes_read = len(self._shares[0].reads)
        self._config = JobConfig(
            seed=spec.seed,
            lanes=order.settings.lanes,
            selections=[_selection(*pair) for pair in zip(self._shares, rows, strict=True)],
            row_items=order.row_items,
            has_mask=has_mask,
            narrows=narrows,
            code=code[0] if code else None,
            blocks=dataset.blocks,
            tables=tuple((dataset.first_blocks[each.source], each.table) for each in order.sources),
        )
        self.varies = self.has_transform or self.recipe.varies
        self._costs = [block_bytes(source, self.recipe) for source in dataset.sources]
        self.batch_bytes = max(
            _batch_bytes(self._outputs(len(own), size.length), dataset, len(own))
            for size, own in zip(order.sizes, rows, strict=True)
        )
        self.need_bytes = need_bytes(dataset, order, self._costs, self.lanes_read)
        self._most_batches = most_batches(order)
        self._missing = [
            (source.missing, _end_of_weight(order, number))
            for number, source in enumerate(dataset.sources)
            if source.missing is not None
        ]
        self._cache, self._code_name = cache, code[1] if code else ""
        self.is_stored = False
        self.stored_windows: EarlyWindows | None = None
        if cache == "disk":
            self.recipe = replace(self.recipe, store=dataset.store.settings)
        elif not cache and self._is_better_direct():
            stored = StoredJob(0, 0, is_in_place=True, is_direct=True)
            self.is_stored, self.need_bytes = True, 0
            self._config = replace(self._config, stored=stored)
            self.stored_windows = EarlyWindows(self._window_blocks, self._block_bytes_a_batch())

    @cached_property
    def open(self) -> messages.Open:
        recipe = messages.encode(self.recipe)
        return messages.Open(
            recipe=recipe,
            config=messages.encode(self._config),
            code=self._code_name,
            dataset=short_digest([recipe, self.index.data_digest.encode()]),
            cache=bool(self._cache),
            need_bytes=self.need_bytes,
            may_be_slow=self.may_be_slow,
            is_remote=bool(self.recipe.storage),
        )

    @property
    def needs_all_blocks(self) -> bool:
        return any(source.needs_all_blocks for source in self.order.sources)

    def from_store(self) -> "Job | None":
        """The same job for when its blocks do not fit memory, if it can do without that."""
        store, is_in_place = self.index.store, self._can_read_in_place()
        allowed = store.is_given or self._cache == "disk" or self.order.settings.shuffle
        if self.is_stored or not (allowed or is_in_place) or not self.need_bytes:
            return None
        job = copy.copy(self)
        vars(job).pop("open", None)
        job.is_stored, job.need_bytes = True, 0
        job.recipe = self.recipe if is_in_place else replace(self.recipe, store=store.settings)
        largest = max(int(cost.max(initial=1)) for cost in self._costs)
        if self.needs_all_blocks:
            table = RangeTable.joined([source.table for source in self.index.sources])
            stored = StoredJob(self.need_bytes, largest, table, is_in_place=is_in_place)
        elif is_in_place:
            stored = StoredJob(self.need_bytes, largest, is_in_place=True)
        else:
            stored = StoredJob(self.need_bytes, largest, is_transient=self._cache != "disk")
            job.stored_windows = StoredWindows(
                store,
                job.recipe,
                job._window_blocks,
                self.need_bytes,
                self._block_bytes_a_batch(),
                is_transient=stored.is_transient,
            )
        job._config = replace(self._config, stored=stored)
        return job

    def _is_better_direct(self) -> bool:
        """Blocks that are all needed at once stay in memory, and later epochs only gather them."""
        size = sum(int(cost.sum()) for cost in self._costs)
        if self.need_bytes >= size or any(each.table for each in self.order.sources):
            return False
        return self._can_index_windows() and reads_directly(
            self.index, self.recipe, self.order.row_items
        )

    def _can_index_windows(self) -> bool:
        """With no blocks, each worker keeps the order of the windows in use."""
        rows = sum(int(source.manifest.rows.sum()) for source in self.index.sources)
        size = sum(int(cost.sum()) for cost in self._costs)
        return rows * self.need_bytes <= INDEXED_ROWS * size

    def _can_read_in_place(self) -> bool:
        """See `workers/blocks/inplace.py`."""
        recipe, sources = self.recipe, self.index.sources
        if not self.index.is_mappable or self._cache == "disk" or recipe.fitting or recipe.series:
            return False
        if recipe.tokens:
            return True  # Its indexes are quick to make again.
        # Damage shows only in rows of no fixed size, and is masked a range at a time.
        if recipe.masks and any(any(f.measures) for s in sources for f in s.metadata.footers):
            return False
        if not self.needs_all_blocks:
            return self._can_index_windows()
        rows = sum(int(source.manifest.rows.sum()) for source in sources)
        drops_rows = recipe.selects or any(source.metadata.drops_rows for source in sources)
        return rows <= INDEXED_ROWS or not (drops_rows or recipe.grouping)

    def settle_in_store(self, workers: Workers) -> None:
        """Do in the store what must come before the first batch."""
        if (series := self.recipe.series) is not None and series.store is not None:
            runs = [each.series.runs for each in self.index.sources if each.series]
            dataset = dataclasses.replace(self.index, sources=runs)
            recipe = replace(self.recipe, store=series.store)
            hold_all_blocks(dataset, recipe, [block_bytes(each, recipe) for each in runs])
            decode_all_blocks(workers, dataset, recipe)
        if self.recipe.store is None:
            return
        self.index.store.open("decoded rows")
        if self.needs_all_blocks or self._cache == "disk":
            hold_all_blocks(self.index, self.recipe, self._costs)
        if isinstance(self.stored_windows, StoredWindows):
            self.stored_windows.open()
        elif self.is_stored:
            decode_all_blocks(workers, self.index, self.recipe)

    def rows(self, index: int) -> int:
        """This rank's rows of batch `index`, padding included; for a short batch, of a full one."""
        number = self.order.size_number(index)
        size = self.order.sizes[number]
        return len(self._shares[size.full_number if size.is_short else number].pick)

    def real_rows(self, index: int) -> int:
        """This rank's rows of batch `index` that are not padding."""
        return self._real_rows[self.order.size_number(index)]

    def selection(self, index: int) -> Selection:
        return self._config.selections[self.order.size_number(index)]

    def outputs(self, index: int) -> Outputs:
        """The dense outputs before any transform, for a batch of `rows(index)` rows."""
        return self._outputs(
            self.rows(index), self.order.sizes[self.order.size_number(index)].length
        )

    def _outputs(self, rows: int, length: float) -> Outputs:
        dense = dense_outputs(self.recipe, rows, self.order.row_items, self._config.has_mask)
        return dense + self.recipe.collated_arrays(rows, length)

    def longest_run(self, start: int) -> int:
        """How many batches from `start` on can share a slot."""
        return self.order.run_length(start, self._most_batches)

    def is_ready(self, start: int, count: int) -> bool:
        """Whether `run` would not wait for counts. If it would, those of all lanes are begun."""
        if not self.index.is_streamed or any(start < end for _, end in self._missing):
            return True
        reads = self._shares[self.order.size_number(start)].reads
        each = [self.order.is_ready(start, lane, rows * count) for lane, rows, _ in reads]
        return all(each)

    def run(self, start: int, count: int) -> tuple[Run, list[WindowId]]:
        order = self.order
        for error, end in self._missing:
            if start < end:
                raise error.with_message(
                    f"{error}. Only a client that starts at batch {end} or later can do without "
                    f"this source, and this one is at batch {start}"
                )
        epoch, step = divmod(start, order.steps)
        number = order.size_number(start)
        windows: dict[WindowId, int] = {}
        quotas, phase, rotates = order.turns(start)
        lanes = []
        for lane, rows, shift in self._shares[number].reads:
            slices = [
                [(windows.setdefault(w, len(windows)), low, high) for w, low, high in source]
                for source in order.slices(start, lane, rows * count, shift)
            ]
            lanes.append(LaneRun(lane, phase, rows * count, slices))
        key_epoch, row = order.position(start)
        position = RunPosition(key_epoch, row % 2**64, order.stages.batch_size(start))
        length = order.sizes[number].length
        run = Run(epoch, step, count, number, lanes, length, position, quotas, rotates)
        return run, list(windows)

    def ahead(self, start: int, items: list[int]) -> list[WindowId]:
        """The windows to decode ahead, one of each lane at a time."""
        lanes = [self.order.upcoming(start, read.lane, items) for read in self._shares[0].reads]
        alternating = itertools.chain.from_iterable(itertools.zip_longest(*lanes))
        return list(dict.fromkeys(window for window in alternating if window is not None))

    def declare(self, serial: int, name: WindowId) -> messages.Declare:
        if self.is_stored and self.needs_all_blocks and self.order.sources[name.source].table:
            payload = messages.encode(WindowRows([], [], 0, 0, b"", table=name[:3]))
            return messages.Declare(serial, payload, [])
        window, ranges, sizes = self._window_blocks(name)
        if self.is_stored:
            payload = messages.encode(replace(window, ranges=messages.encode(ranges)))
            return messages.Declare(serial, payload, [])
        (source, first_block, _), payload = self._ranges_of(name), messages.encode(window)
        indexes = [block - first_block for block in window.blocks]
        # Unless a given window makes them shorter, a shuffle's ranges are cheap by themselves.
        reads_on = not self.recipe.seeks or self.order.settings.window_bytes is not None
        following = self.order.sources[name.source].next_ranges(name) if reads_on else None
        soon = None if following is None else {*following.tolist(), *indexes}
        block_requests = []
        for index, row_range, size in zip(indexes, ranges, sizes, strict=True):
            groups, after = source.manifest.group, b""
            if reads_on and row_range.start and index and groups[index - 1] == groups[index]:
                after = messages.encode(source.ranges(slice(index - 1, index))[0])
            label = f"the decoding of {range_label(row_range)}"
            is_last = soon is not None and index + 1 not in soon
            block_requests.append(
                messages.BlockRequest(
                    messages.encode(row_range), size, label, after, is_last=is_last
                )
            )
        if window.key and window.count > SHARED_PERMUTATION_ROWS:
            size = WORD_BYTES * window.count
            block_requests.append(
                messages.BlockRequest(payload, size, "a window's shuffle", is_permutation=True)
            )
        return messages.Declare(serial, payload, block_requests)

    def _ranges_of(self, name: WindowId) -> tuple[SourceRanges, int, Integers]:
        """The ranges that a window indexes, their first block's number, and their blocks' sizes."""
        dataset, number, sampler = self.index, name.source, self.order.sources[name.source]
        if not isinstance(sampler, StreamedSampler):
            return dataset.sources[number], dataset.first_blocks[number], self._costs[number]
        segment: SegmentRanges = sampler.segment_of(name).rows
        first_block = dataset.first_blocks[-1] + segment.first_block
        return segment.ranges, first_block, block_bytes(segment.ranges, self.recipe)

    def _window_blocks(self, name: WindowId) -> WindowBlocks:
        (source, first_block, costs), sampler = (
            self._ranges_of(name),
            self.order.sources[name.source],
        )
        window, table = sampler.window(name), None if sampler.table is None else name[:3]
        blocks = (window.ranges + first_block).tolist()
        counts = source.manifest.rows[window.ranges].tolist()
        return WindowBlocks(
            WindowRows(blocks, counts, window.skip, window.count, window.key, window.tokens, table),
            source.ranges(window.ranges),
            costs[window.ranges].tolist(),
        )

    def _block_bytes_a_batch(self) -> float:
        pairs = zip(self._costs, self.index.sources, strict=True)
        sizes = [int(cost.sum()) / max(int(each.manifest.items.sum()), 1) for cost, each in pairs]
        return self.lanes_read * max(
            sum(sizes[each.source] * items for each, items in draw) for draw in self.order.draws()
        )


def reads_directly(dataset: Dataset, recipe: Recipe, row_items: int) -> bool:
    """Whether rows are long, and all files hold them as plain bytes of one type.

    Each column costs a read for each row, so there may be only a few.
    """
    is_plain = not (recipe.host or recipe.selects or recipe.grouping or recipe.casts)
    paths, kinds = set(recipe.paths), set()
    if not is_plain or recipe.series or recipe.fitting or dataset.is_streamed:
        return False
    for source in dataset.sources:
        for file, footer in zip(source.metadata.files, source.metadata.footers, strict=True):
            if file.drops_rows or file.casts or (recipe.tokens and footer.format != "tokens"):
                return False
            kinds.add(frozenset(each for each in footer.plain if each[:1] in paths))
    if len(kinds) != 1 or not len(paths) == len(columns := kinds.pop()) <= _DIRECT_COLUMNS:
        return False
    long = [c for c in columns if dtype_of(c[1]).itemsize * math.prod(c[2]) >= LONG_ROW_BYTES]
    if recipe.tokens:
        return [shape for *_, shape in long] == [(row_items,)] and len(recipe.paths) == 1
    return any(
        output.sources == ((name,),) and output.is_copy_of(dtype, shape)
        for name, dtype, shape in long
        for output in recipe.dense
    )


def _end_of_weight(order: BatchSampler, source: int) -> int:
    """The batch from which a source has no weight any more."""
    stages = itertools.pairwise(order.settings.quota_schedule)
    return max(end for (_, quotas), (end, _) in stages if any(quotas[source : source + 1]))


def _share(order: BatchSampler, number: int, rows: Integers, recipe: Recipe) -> Share:
    """A rank that pads to the longest row of the global batch has to read every lane."""
    if not recipe.needs_global_batch:
        return order.share_of(number, rows)
    whole = order.share_of(number, np.arange(order.sizes[number].rows))
    return Share(whole.reads, whole.pick[rows], whole.real[rows])


def _selection(share: Share, rows: Integers) -> Selection:
    read = sum(read.rows for read in share.reads)
    takes_all = np.array_equal(share.pick, np.arange(read))
    return Selection(
        rows=len(rows),
        first_row=int(rows[0]),
        pick=b"" if takes_all else share.pick.astype(np.int64).tobytes(),
        real=b"" if share.real.all() else share.real.tobytes(),
        places=b"" if (np.diff(rows) == 1).all() else rows.astype(np.int64).tobytes(),
    )


def _batch_bytes(outputs: Outputs, dataset: Dataset, rows: int) -> int:
    """A guess where sizes vary. A batch that takes more gets a larger ring."""
    fixed = [output for output in outputs if VARIES not in output[2]]
    if not dataset.recipe.varies:
        return lay_out(fixed).size
    growth = _PADDING if dataset.recipe.needs_global_batch else 1
    return lay_out(fixed).size + host_bytes(dataset, rows) * growth


def _narrow(recipe: Recipe, spec: Spec) -> Recipe:
    """With no transform to come between, blocks can hold the narrow values already."""
    recipe = recipe.narrowed()
    for tokens in recipe.tokens.columns if recipe.tokens else ():
        limits = np.iinfo(tokens.dtype) if dtype_of(tokens.dtype).kind in "iu" else None
        for value in (tokens.eos or 0, tokens.pad):
            if limits and not limits.min <= value <= limits.max:
                raise SpecError(
                    f"{value} in {spec.pack!r} does not fit {tokens.dtype}, which JAX uses without "
                    "x64; choose a smaller token"
                )
    return recipe
