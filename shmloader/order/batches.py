"""From a batch's index to its rows, and a rank's part of them."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .indices import Integers, Pass, Purpose, make_key
from .manifest import Manifest
from .mixing import Stages
from .sampler import Settings
from .windows import order_of

# MERGED:
# The whole stream: from a batch's index to ranges of windows, without reading what lies before.
#
# A batch's index is `epoch * steps + step`. A global batch takes equal runs from all lanes.
# With `steps_per_epoch` each lane is endless, and has a part of every pass over each source. Only
# then may the batch size and the weights change, as `stages` says.


_PASSES_KEPT_A_SOURCE = 3
_MOST_PLACES = 1 << 62


class WindowId(NamedTuple):
    source: int
    turn: int
    number: int


class Cut(NamedTuple):
    """Items `start` to `stop` of a window, in its shuffled order."""

    window: WindowId
    start: int
    stop: int


class WindowRanges(NamedTuple):
    """`count` rows of some ranges, after the first `skip`; shuffled by `key` unless it is empty."""

    ranges: Integers
    skip: int
    count: int  # type: ignore[assignment]
    key: bytes


class BatchSize(NamedTuple):
    """The rows of a global batch, padding included. A short one holds what an epoch leaves over.

    Attributes:
        full_number: For a short size, the number of the full one that it falls short of.
        real_rows, length: Of a bucket's batches: the rows that are not padding, and their length.
    """

    rows: int
    is_short: bool = False
    full_number: int = 0
    real_rows: int = 0
    length: int = 0


class BatchSampler:
    """Attributes:
    steps: Batches an epoch.
    full_steps: Those of them that are not short.
    rest: Real rows of the short last batch; 0 if there is none.
    share: Rows that a full batch takes from each lane, until the batch size changes.
    sizes: Every size that a batch can have.
    pass_batches: The batches that one pass over the first source fills.
    keeps_passes: Whether each pass has the same batches with `steps_per_epoch` as without.
    """

    keeps_passes = False

    def __init__(self, manifests: Sequence[Manifest], settings: Settings) -> None:
        self.manifests = manifests
        self.settings = settings
        self.row_items = settings.pack_length or 1
        self.share = settings.batch_size // settings.lanes
        self.orders = [order_of(m, settings, source) for source, m in enumerate(manifests)]
        self.items = [order.items for order in self.orders]
        self.stages = Stages(settings)
        self.endless = settings.is_endless
        if settings.steps_per_epoch is not None:
            self.full_steps, self.rest = settings.steps_per_epoch, 0
        else:
            rows = -(-self.items[0] // self.row_items)
            self.full_steps, rest = divmod(rows, settings.batch_size)
            self.rest = 0 if settings.remainder == "drop" else rest
        self.steps = self.full_steps + (self.rest > 0)
        self.pass_batches = self.items[0] // (settings.batch_size * self.row_items)
        distinct = dict.fromkeys(size for _, size in settings.size_schedule)
        self._size_numbers = {size: number for number, size in enumerate(distinct)}
        self.sizes = [BatchSize(size) for size in distinct]
        if self.rest:
            is_kept = settings.remainder == "keep"
            self.sizes.append(BatchSize(self.rest if is_kept else settings.batch_size, True))
        #: Rows that the short batch takes from each lane.
        self.extras = _deal(self.rest, settings.lanes, 0)
        lengths = self.extras + (0 if self.endless else self.full_steps * self.share)
        self._lane_starts = (np.cumsum(lengths) - lengths) * self.row_items
        self._passes: OrderedDict[tuple[int, int], Pass] = OrderedDict()

    def size_number(self, index: int) -> int:
        """Which of `sizes` batch `index` has."""
        if self.endless:
            return self._size_numbers[self.stages.batch_size(index)]
        return int(self.rest > 0 and index % self.steps == self.full_steps)

    def first_row(self, index: int) -> int:
        """Where batch `index` starts in each lane."""
        return self.stages.first_row(index if self.endless else index % self.steps)

    def place_epoch(self, index: int) -> int:
        """The epoch within which `first_row` counts. An endless stream is all one."""
        return 0 if self.endless else index // self.steps

    def cuts(self, index: int, lane: int, rows: int, shift: int = 0) -> list[list[Cut]]:
        """For each source of its mixture, what `rows` rows of a lane hold from batch `index` on.

        `shift` moves the start by so many rows. The rows must lie in one epoch and stage.
        """
        if not self.endless:
            start = int(self._lane_starts[lane]) + (self.first_row(index) + shift) * self.row_items
            return [self._in_pass(0, index // self.steps, start, start + rows * self.row_items)]
        starts, stops = (self.stages.drawn(lane, index, shift + more) for more in (0, rows))
        return [
            self._in_lane(n, lane, starts[n] * self.row_items, stops[n] * self.row_items)
            for n in self.stages.mixture(index).sources
        ]

    def batches_within(self, index: int, items: Sequence[int]) -> int:
        """About how many batches from `index` on draw at most `items` of each source to a lane."""
        sources, quotas = self.stages.mixture(index)
        drawn = min(items[n] * sum(quotas) // q for n, q in zip(sources, quotas, strict=True))
        share = self.stages.batch_size(index) // self.settings.lanes
        return self.stages.until_change(index, drawn // (self.row_items * share))

    def ahead(self, index: int, lane: int, items: Sequence[int]) -> list[WindowId]:
        """The windows of a lane's next `items` items of each source, soonest first.

        Of the next epoch only the first batch counts, since training may end with this epoch.
        """
        first = self.first_row(index)
        if self.endless:
            starts = [rows * self.row_items for rows in self.stages.drawn(lane, index)]
            cuts = [
                cut
                for n in self.stages.mixture(index).sources
                for cut in self._in_lane(n, lane, starts[n], starts[n] + items[n])
            ]
        else:
            left = self.full_steps * self.share + int(self.extras[lane]) - first
            wanted = -(-items[0] // self.row_items)
            cuts = self.cuts(index, lane, min(left, wanted))[0]
            if left < wanted:
                cuts += self.cuts((index // self.steps + 1) * self.steps, lane, self.share)[0]
        return [cut.window for cut in cuts]

    def window(self, window: WindowId) -> WindowRanges:
        source, turn, number = window
        ranges, skip, count = self._pass(source, turn).window(number)
        if self.settings.pack_length is not None:
            count = int(self.manifests[source].rows[ranges].sum())
        key = make_key(Purpose.ROWS, self.settings.seed, source, turn, number)
        return WindowRanges(ranges, skip, count, key if self.orders[source].is_keyed else b"")

    def rows_drawn(self, index: int) -> list[int]:
        """The rows that each source gave to an endless stream's first `index` global batches."""
        lanes = [self.stages.drawn(lane, index) for lane in range(self.settings.lanes)]
        return [sum(counts) for counts in zip(*lanes, strict=True)]

    def _in_lane(self, source: int, lane: int, start: int, stop: int) -> list[Cut]:
        """Items of an endless lane. Lanes get as many of each pass as if dealt them in turn."""
        total, lanes = self.items[source], self.settings.lanes
        if self.orders[source].is_continuous:
            return self._continuing(source, start, stop)
        found: list[Cut] = []
        while start < stop:
            turn = (start * lanes + lane) // total
            before, after = ((t * total + lanes - 1 - lane) // lanes for t in (turn, turn + 1))
            origin = int(self._starts(source, turn)[lane]) - before
            found += self._in_pass(source, turn, origin + start, origin + min(stop, after))
            start = after
        return found

    def _in_pass(self, source: int, turn: int, start: int, stop: int) -> list[Cut]:
        if self.orders[source].is_continuous:
            before = turn * self.items[source]
            return self._continuing(source, before + start, before + stop)
        turn = turn if self.orders[source].is_keyed else 0
        overlaps = self._pass(source, turn).overlaps(start, min(stop, self.items[source]))
        return [Cut(WindowId(source, turn, number), low, high) for number, low, high in overlaps]

    def _continuing(self, source: int, start: int, stop: int) -> list[Cut]:
        """Places must fit 64 bits, so after some 2**62 of them the passes start over."""
        if start >= stop:
            return []
        wrapped = start % (_MOST_PLACES // self.items[source] * self.items[source])
        return [Cut(WindowId(source, 0, 0), wrapped, wrapped + stop - start)]

    def _starts(self, source: int, turn: int) -> Integers:
        """Where each lane's part starts in a pass."""
        if not self.endless:
            return self._lane_starts
        total, lanes = self.items[source], self.settings.lanes
        lengths = _deal(total, lanes, turn * total % lanes)
        starts: Integers = np.cumsum(lengths) - lengths
        return starts

    def _pass(self, source: int, turn: int) -> Pass:
        order = self.orders[source]
        name = (source, 0 if order.is_fixed else turn)
        if name in self._passes:
            self._passes.move_to_end(name)
            return self._passes[name]
        while len(self._passes) >= _PASSES_KEPT_A_SOURCE * len(self.manifests):
            self._passes.popitem(last=False)
        found = self._passes[name] = order.arrange(turn, self._starts(source, turn))
        return found


def _deal(total: int, lanes: int, first: int) -> Integers:
    """How many of `total` things each lane gets, dealt in turn from lane `first`."""
    dealt: Integers = total // lanes + ((np.arange(lanes) - first) % lanes < total % lanes)
    return dealt


# MERGED:
# One rank's part of the global batches: the lanes that it reads, and the rows that it keeps.


class LaneRead(NamedTuple):
    """`rows` rows a batch from `lane`, starting `shift` rows from the batch's own start."""

    lane: int
    rows: int
    shift: int = 0


@dataclass(frozen=True)
class Share:
    """`pick` indexes the joined rows of `reads`; `real` is false where a row is padding."""

    reads: list[LaneRead]
    pick: Integers
    real: NDArray[np.bool_]


def share_of(plan: BatchSampler, size: BatchSize, rows: Integers) -> Share:
    """The share of a rank that holds `rows` of each global batch of this size."""
    if size.real_rows:
        real = size.real_rows
        return Share([LaneRead(0, real)], np.minimum(rows, real - 1), rows < real)
    if size.is_short:
        return _short_share(plan, rows)
    width = size.rows // plan.settings.lanes
    lane, offset = np.divmod(rows, width)
    lanes, slot = np.unique(lane, return_inverse=True)
    reads = [LaneRead(number, width) for number in lanes.tolist()]
    return Share(reads, slot * width + offset, np.ones(len(rows), bool))


def all_rows(sizes: Sequence[BatchSize]) -> list[Integers]:
    """The rows that a lone rank holds of a batch of each size."""
    return [np.arange(size.rows) for size in sizes]


def _short_share(plan: BatchSampler, rows: Integers) -> Share:
    """The share of a rank that holds `rows` of the epoch's last, short batch.

    Kept, that batch is each lane's last rows, joined. Padded, each lane fills its own share with
    copies of its last row, so that no rank needs another's windows.
    """
    if plan.settings.remainder == "pad":
        lane, offset = np.divmod(rows, plan.share)
    else:
        ends = np.cumsum(plan.extras)
        lane = ends.searchsorted(rows, "right")
        offset = rows - (ends - plan.extras)[lane]
    lanes, slot = np.unique(lane, return_inverse=True)
    reads = []
    for number in lanes.tolist():
        if extra := int(plan.extras[number]):
            reads.append(LaneRead(number, extra))
        else:
            reads.append(LaneRead(number, 1, -1) if plan.full_steps else LaneRead(0, 1))
    lengths = np.array([read.rows for read in reads])
    pick = (np.cumsum(lengths) - lengths)[slot] + np.minimum(offset, lengths[slot] - 1)
    return Share(reads, pick, offset < plan.extras[lane])
