"""The samplers of batches: from a batch's index to positions of its sources' lanes.

An index is `epoch * steps + step`, and any batch is found without those before it. A global batch
takes an equal run from each lane, and a rank gets some rows of that batch: its `Share`.
"""

import abc
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .indices import Integers
from .mixing import Stages
from .sampler import Sampler, Settings, Slice, WindowId, deal


class BatchSize(NamedTuple):
    """The rows of a global batch, padding included. A short one holds what a pass leaves over.

    Attributes:
        full_number: For a short size, the number of the full one that it falls short of.
        real_rows, length: Of a bucket's batches: the rows that are not padding, and their length.
    """

    rows: int
    is_short: bool = False
    full_number: int = 0
    real_rows: int = 0
    length: float = 0


class LaneRead(NamedTuple):
    """`rows` rows a batch from `lane`, starting `shift` rows from the batch's own start."""

    lane: int
    rows: int
    shift: int = 0


class Share(NamedTuple):
    """`pick` indexes the joined rows of `reads`; `real` is false where a row is padding."""

    reads: list[LaneRead]
    pick: Integers
    real: NDArray[np.bool_]


class Turns(NamedTuple):
    """How a batch's sources take turns: by `quotas`, from row `phase` of their pattern.

    If it `rotates`, each batch starts the turns at another row; see `mixing.rotated`.
    """

    quotas: tuple[int, ...] = (1,)
    phase: int = 0
    rotates: bool = False


#: What one batch takes from a lane: so many items of each of some samplers.
Draw = list[tuple[Sampler, int]]


class BatchSampler(abc.ABC):
    """Attributes:
    steps: Batches an epoch.
    full_steps: Those of them that a run may join: all but a short last one.
    sizes: Every size that a batch can have.
    items: One pass over each source.
    pass_batches: The batches that one pass over the first source fills.
    keeps_passes: Whether each pass has the same batches with `steps_per_epoch` as without.
    """

    steps: int
    full_steps: int
    sizes: list[BatchSize]
    keeps_passes = False

    def __init__(self, sources: Sequence[Sampler], settings: Settings) -> None:
        self.sources, self.settings, self.stages = sources, settings, Stages(settings)
        self.row_items, self.endless = settings.row_items, settings.is_endless
        self.items = [source.items for source in sources]
        self.pass_batches = self.items[0] // (settings.batch_size * self.row_items)

    @abc.abstractmethod
    def size_number(self, index: int) -> int:
        """Which of `sizes` batch `index` has."""

    @abc.abstractmethod
    def slices(self, index: int, lane: int, rows: int, shift: int = 0) -> list[list[Slice]]:
        """For each source that has a quota, what `rows` rows of a lane hold from batch `index` on.

        `shift` moves the start by so many rows. The rows must lie in one epoch and stage.
        """

    @abc.abstractmethod
    def upcoming(self, index: int, lane: int, items: Sequence[int]) -> list[WindowId]:
        """The windows of a lane's next `items` items of each source, soonest first."""

    @abc.abstractmethod
    def rows_drawn(self, index: int) -> list[int]:
        """The rows that each source gave to the first `index` global batches."""

    @abc.abstractmethod
    def position(self, index: int) -> tuple[int, int]:
        """An epoch and a row in it, which key the random choices for batch `index`'s rows."""

    def is_ready(self, index: int, lane: int, rows: int) -> bool:
        """Whether `slices` would answer without waiting. If not, the counting has begun."""
        return True

    def epoch_rows(self) -> int:
        """The real rows of the first epoch, over all ranks."""
        return sum(self.rows_drawn(self.steps))

    def turns(self, index: int) -> Turns:
        return Turns()

    def lane_rows(self, number: int) -> Integers:
        """The real rows that a batch of the `number`-th size takes from each lane."""
        return deal(self.sizes[number].rows, self.settings.lanes)

    def share_of(self, number: int, rows: Integers) -> Share:
        """The share of a rank that holds `rows` of each global batch of the `number`-th size."""
        width = self.sizes[number].rows // self.settings.lanes
        lane, offset = np.divmod(rows, width)
        lanes, slot = np.unique(lane, return_inverse=True)
        reads = [LaneRead(each, width) for each in lanes.tolist()]
        return Share(reads, slot * width + offset, np.ones(len(rows), bool))

    def draws(self) -> list[Draw]:
        """One for each kind of batch, at its largest."""
        rows = max(size.rows for size in self.sizes) // self.settings.lanes
        return [
            [(self.sources[n], math.ceil(rows * part) * self.row_items) for n, part in each.parts]
            for each in self.stages.mixtures
        ]

    def run_length(self, index: int, most: int) -> int:
        """How many batches from `index` on, up to `most`, have one epoch, size and stage."""
        most = max(1, min(self.full_steps - index % self.steps, most))
        return self.stages.until_change(index, most)

    def batches_within(self, index: int, items: Sequence[int]) -> int:
        """About how many batches from `index` on draw at most `items` of each source to a lane."""
        sources, quotas = self.stages.mixture(index)
        drawn = min(items[n] * sum(quotas) // q for n, q in zip(sources, quotas, strict=True))
        rows = self.stages.batch_size(index) // self.settings.lanes
        return self.stages.until_change(index, drawn // (self.row_items * rows))


class Epochs(BatchSampler):
    """Each epoch is one pass over one source. Its last batch may be short."""

    def __init__(self, source: Sampler, settings: Settings) -> None:
        super().__init__([source], settings)
        self._source, self._rows = source, settings.epoch_rows(source.items)
        self._width = settings.batch_size // settings.lanes
        self.full_steps, self.rest = divmod(self._rows, settings.batch_size)
        self.steps = self.full_steps + (self.rest > 0)
        self._extras = deal(self.rest, settings.lanes)
        self.sizes = [BatchSize(settings.batch_size)]
        if self.rest:
            is_kept = settings.remainder == "keep"
            self.sizes.append(BatchSize(self.rest if is_kept else settings.batch_size, True))

    def size_number(self, index: int) -> int:
        return int(self.rest > 0 and index % self.steps == self.full_steps)

    def slices(self, index: int, lane: int, rows: int, shift: int = 0) -> list[list[Slice]]:
        epoch, step = divmod(index, self.steps)
        start = (step * self._width + shift) * self.row_items
        return [self._source.slices(lane, start, start + rows * self.row_items, epoch)]

    def upcoming(self, index: int, lane: int, items: Sequence[int]) -> list[WindowId]:
        """Of the next epoch only the first batch counts, since training may end with this one."""
        epoch, step = divmod(index, self.steps)
        start, batch_items = step * self._width * self.row_items, self._width * self.row_items
        end = (self.full_steps * self._width + int(self._extras[lane])) * self.row_items
        found = self._source.upcoming(lane, start, min(start + items[0], end), epoch)
        if start + items[0] > end:
            found += self._source.upcoming(lane, 0, min(batch_items, end), epoch + 1)
        return found

    def rows_drawn(self, index: int) -> list[int]:
        epoch, step = divmod(index, max(self.steps, 1))
        return [epoch * self._rows + step * self.settings.batch_size]

    def position(self, index: int) -> tuple[int, int]:
        epoch, step = divmod(index, self.steps)
        return epoch, step * self.settings.batch_size

    def lane_rows(self, number: int) -> Integers:
        return self._extras if self.sizes[number].is_short else super().lane_rows(number)

    def share_of(self, number: int, rows: Integers) -> Share:
        """Kept, the short batch is each lane's last rows, joined. Padded, each lane fills its own
        part with copies of its last row, so that no rank needs another's windows."""
        if not self.sizes[number].is_short:
            return super().share_of(number, rows)
        if self.settings.remainder == "pad":
            lane, offset = np.divmod(rows, self._width)
        else:
            ends = np.cumsum(self._extras)
            lane = ends.searchsorted(rows, "right")
            offset = rows - (ends - self._extras)[lane]
        lanes, slot = np.unique(lane, return_inverse=True)
        reads = []
        for each in lanes.tolist():
            if extra := int(self._extras[each]):
                reads.append(LaneRead(each, extra))
            else:
                reads.append(LaneRead(each, 1, -1) if self.full_steps else LaneRead(0, 1))
        lengths = np.array([read.rows for read in reads])
        pick = (np.cumsum(lengths) - lengths)[slot] + np.minimum(offset, lengths[slot] - 1)
        return Share(reads, pick, offset < self._extras[lane])


class Endless(BatchSampler):
    """Each lane is an endless mix of the sources by row, and epochs are consecutive runs of it.

    Only here may the batch size and the weights change, as `stages` says.
    """

    def __init__(self, sources: Sequence[Sampler], settings: Settings) -> None:
        super().__init__(sources, settings)
        self.steps = self.full_steps = settings.steps_per_epoch or 1
        distinct = dict.fromkeys(size for _, size in settings.size_schedule)
        self._size_numbers = {size: number for number, size in enumerate(distinct)}
        self.sizes = [BatchSize(size) for size in distinct]

    def size_number(self, index: int) -> int:
        return self._size_numbers[self.stages.batch_size(index)]

    def slices(self, index: int, lane: int, rows: int, shift: int = 0) -> list[list[Slice]]:
        starts, stops = (self.stages.drawn(lane, index, shift + more) for more in (0, rows))
        return [
            self.sources[n].slices(lane, starts[n] * self.row_items, stops[n] * self.row_items)
            for n in self.stages.mixture(index).sources
        ]

    def is_ready(self, index: int, lane: int, rows: int) -> bool:
        starts, stops = (self.stages.drawn(lane, index, more) for more in (0, rows))
        each = [
            self.sources[n].is_ready(lane, starts[n] * self.row_items, stops[n] * self.row_items)
            for n in self.stages.mixture(index).sources
        ]
        return all(each)

    def upcoming(self, index: int, lane: int, items: Sequence[int]) -> list[WindowId]:
        starts = [rows * self.row_items for rows in self.stages.drawn(lane, index)]
        return [
            window
            for n in self.stages.mixture(index).sources
            for window in self.sources[n].upcoming(lane, starts[n], starts[n] + items[n])
        ]

    def rows_drawn(self, index: int) -> list[int]:
        lanes = [self.stages.drawn(lane, index) for lane in range(self.settings.lanes)]
        return [sum(counts) for counts in zip(*lanes, strict=True)]

    def position(self, index: int) -> tuple[int, int]:
        return 0, self.stages.first_row(index) * self.settings.lanes

    def turns(self, index: int) -> Turns:
        sources, quotas = self.stages.mixture(index)
        alternates = len(sources) > 1 or self.sources[sources[0]].is_balanced
        rotates = alternates and not self.settings.is_released
        return Turns(quotas, self.stages.first_row(index) % sum(quotas), rotates)


def all_rows(sizes: Sequence[BatchSize]) -> list[Integers]:
    """The rows that a lone rank holds of a batch of each size."""
    return [np.arange(size.rows) for size in sizes]
