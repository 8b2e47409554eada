"""Many ranges in one compact record."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec.structs import replace

from shmloader.order.indices import Integers, starts_of

from .messages import Record
from .recipe import File, RowRange, SeriesCut

#: `file` is a place in `files`; the others are as in a `RowRange`.
_COLUMNS = ("file", "group", "first_row", "start", "stop", "rows", "items")


class RangeTable(Record, frozen=True):
    """`files` holds each file with the digest and etag of its footer.

    If the ranges have `parts`, `part_edges` holds, as int64, where each one's start, and all end.
    """

    files: list[tuple[File, bytes, str]]
    numbers: bytes
    parts: "RangeTable | None" = None
    part_edges: bytes = b""
    cuts: tuple[SeriesCut, ...] = ()

    @classmethod
    def of(cls, files: list[tuple[File, bytes, str]], columns: list[Integers]) -> Self:
        return cls(files, np.stack(columns, axis=1).astype(np.int64).tobytes())

    @classmethod
    def joined(cls, tables: list[Self]) -> Self:
        files, parts = list[tuple[File, bytes, str]](), []
        for table in tables:
            parts.append(rows := table._rows().copy())
            rows[:, 0] += len(files)
            files += table.files
        whole = cls(files, np.concatenate(parts).tobytes())
        if not (inner := [table.parts for table in tables if table.parts is not None]):
            return whole
        counts = np.concatenate([np.diff(table._edges()) for table in tables])
        cuts = [cut for table in tables for cut in table.cuts]
        return whole.with_parts(RangeTable.joined(inner), starts_of(counts), cuts)

    def with_parts(self, parts: "RangeTable", edges: Integers, cuts: Sequence[SeriesCut]) -> Self:
        return replace(self, parts=parts, part_edges=edges.tobytes(), cuts=tuple(cuts))

    def column(self, name: str) -> Integers:
        return self._rows()[:, _COLUMNS.index(name)].copy()

    def ranges(self, places: Integers | slice) -> list[RowRange]:
        found = [
            RowRange(*self.files[file], *rest) for file, *rest in self._rows()[places].tolist()
        ]
        if self.parts is None:
            return found
        starts, stops = self._edges()[:-1][places].tolist(), self._edges()[1:][places].tolist()
        parts = map(self.parts.ranges, map(slice, starts, stops))
        numbers = np.arange(len(self._rows()))[places].tolist()
        return [
            replace(row_range, parts=tuple(own), cut=self.cuts[number] if self.cuts else None)
            for row_range, own, number in zip(found, parts, numbers, strict=True)
        ]

    def _edges(self) -> Integers:
        return np.frombuffer(self.part_edges, np.int64)

    def _rows(self) -> Integers:
        return np.frombuffer(self.numbers, np.int64).reshape(-1, len(_COLUMNS))
