"""Counts a range's rows after the filter, its tokens, and its packed rows."""

import numpy as np

from shmloader.order.indices import Integers
from shmloader.order.splits import row_checksum
from shmloader.protocol import requests
from shmloader.protocol.recipe import RowRange

from ..blocks.packed import bundle_slices, fit
from ..blocks.sampling import GroupsOfRange
from ..blocks.writer import kind_of
from ..collate.pack import length_targets, lengths_of, naming
from ..formats.shard import Shard
from ..reading.cache import open_shard
from ..reading.ranges import Chunk, RangeReader, columns_for, keeps_whole, kept_rows, own_filter
from ..storage.handle import Corruption

_ROWS_AT_ONCE = 1 << 16


class Counter:
    def __init__(self, request: requests.Count) -> None:
        self._recipe = recipe = request.recipe
        self._trusts_footers = request.trusts_footers
        self._kind = kind_of(recipe)
        self._reader = RangeReader(recipe, self._kind.paths, length_targets(recipe))

    def count(self, row_range: RowRange) -> requests.CountResponse:
        recipe, rows, items, checksum = self._recipe, 0, 0, 0
        if (known := self._without_reading(row_range)) is not None:
            return known
        grouping = GroupsOfRange(recipe.grouping, row_range) if recipe.grouping else None
        tokens: list[Integers] = []
        try:
            for chunk in self._reader.chunks(row_range):
                rows += len(chunk.numbers)
                with naming(row_range):
                    items += self._items(chunk)
                if recipe.selects or row_range.file.drops_rows:
                    checksum += row_checksum(chunk.numbers)
                if grouping:
                    grouping.add(chunk)
                if grouping and recipe.tokens:
                    tokens.append(lengths_of(chunk, recipe.tokens).sizes)
        except Corruption as error:
            return requests.Corrupt(str(error))
        sizes = np.concatenate(tokens) if tokens else None
        counts = grouping.group_counts(sizes) if grouping else None
        return requests.Counted(rows, items, checksum % 2**64, counts)

    def close(self) -> None:
        self._reader.close()

    def _items(self, chunk: Chunk) -> int:
        return self._kind.count(chunk)

    def _without_reading(self, row_range: RowRange) -> requests.Counted | None:
        """The counts, if the file's name or metadata proves them."""
        recipe = self._recipe
        if keeps_whole(row_range) is False:
            return requests.Counted(0, 0, 0)
        if filters := [each for each in (own_filter(row_range.file), self._reader.filter) if each]:
            from ..reading.pruning import rules_out

            shard = self._shard(row_range)
            is_out = any(
                rules_out(each, row_range.file, shard, row_range.group) for each in filters
            )
            return requests.Counted(0, 0, 0) if is_out else None
        if row_range.file.is_filtered or columns_for(row_range):
            return None
        if not (self._kind.paths or recipe.grouping):
            rows, checksum = _kept(row_range)
            return requests.Counted(rows, rows, checksum)
        if recipe.grouping or not self._trusts_footers or not self._reader.keeps_all_of(row_range):
            return None
        shard = self._shard(row_range)
        is_whole = row_range.stop - row_range.start == shard.rows[row_range.group]
        items = self._kind.count_by_footer(shard, row_range.group) if is_whole else None
        return (
            None if items is None else requests.Counted(row_range.rows, items, _kept(row_range)[1])
        )

    def _shard(self, row_range: RowRange) -> Shard:
        storage = self._recipe.storage
        handle, shard = open_shard(
            row_range.file, row_range.digest, row_range.etag, storage, row_range.group
        )
        handle.close()
        return shard


def _kept(row_range: RowRange) -> tuple[int, int]:
    """The count and checksum of the rows that a split keeps by their numbers."""
    if row_range.file.subset is None:
        return row_range.rows, 0
    rows = checksum = 0
    for start in range(row_range.start, row_range.stop, _ROWS_AT_ONCE):
        numbers = row_range.first_row + np.arange(start, min(start + _ROWS_AT_ONCE, row_range.stop))
        numbers = numbers[kept_rows(row_range, numbers, {})]
        rows, checksum = rows + len(numbers), checksum + row_checksum(numbers)
    return rows, checksum % 2**64


class _BinPackingCounter(Counter):
    """Counts the packed rows of a range whose documents stay whole."""

    def __init__(self, request: requests.Count) -> None:
        super().__init__(request)
        #: The numbers and sizes of the range's documents so far.
        self._seen: list[Integers] = []
        self._groups: GroupsOfRange | None = None

    def count(self, row_range: RowRange) -> requests.CountResponse:
        tokens, parts = self._recipe.tokens, []
        assert tokens is not None
        assert tokens.fitting is not None
        self._seen = [np.empty((2, 0), np.int64)]
        grouping = self._recipe.grouping
        self._groups = GroupsOfRange(grouping, row_range) if grouping else None
        for part in row_range.parts:
            before = len(self._seen)
            parts.append(super().count(part))
            if isinstance(parts[-1], requests.Corrupt):
                for _, sizes in self._seen[before:]:
                    sizes[:] = 0
        numbers, sizes = np.concatenate(self._seen, axis=1)
        # Each group is packed by itself. A bundle's packed rows are counted at its first document.
        groups = self._groups.of_rows() if self._groups else np.zeros_like(sizes)
        rows, placed = np.zeros_like(sizes), 0
        for group in np.unique(groups):
            own = np.flatnonzero(groups == group)
            for bundle in bundle_slices(numbers[own]):
                found = fit(sizes[own[bundle]], tokens.fitting)
                rows[own[bundle.start]] = found.row_count
                placed += int(found.lengths.sum())
        counts = self._groups.group_counts(rows) if self._groups else None
        return requests.Counted(int(rows.sum()), placed, 0, counts, parts=tuple(parts))

    def _items(self, chunk: Chunk) -> int:
        assert self._recipe.tokens is not None
        sizes = lengths_of(chunk, self._recipe.tokens).sizes
        self._seen.append(np.stack([chunk.numbers, sizes]))
        if self._groups:
            self._groups.add(chunk)
        return int(sizes.sum())


def counter_for(request: requests.Count) -> Counter:
    return _BinPackingCounter(request) if request.recipe.fitting else Counter(request)
