"""What a Parquet file and an Arrow file have in common: row groups that can be streamed."""

import abc
import hashlib
from collections.abc import Collection, Iterator
from typing import Any

from shmloader.ipc.recipe import FieldPath

from .arrowtypes import Node, nodes, unique_names
from .storage import Handle

MAX_METADATA_BYTES = 256 << 20
TAIL_BYTES = 64 << 10

#: Columns by name, all of one length.
Columns = dict[str, Any]


class Layout:
    """A schema, taken apart once for all the files that share it."""

    def __init__(self, schema: Any) -> None:
        self.schema = schema
        self.nodes = nodes(schema)
        self.leaves = [node for node in self.nodes if node.is_leaf]
        self.measured = [index for index, leaf in enumerate(self.leaves) if leaf.is_measured]
        self.names = unique_names(schema.names)
        self._last: tuple[tuple[FieldPath, ...], list[int]] = ((), [])
        self.digest = digest(schema.remove_metadata().serialize())

    def leaves_of(self, paths: Collection[FieldPath]) -> list[int]:
        """The indexes of the leaves that must be read to get `paths`."""
        last = self._last  # Read once, since threads share a layout.
        if last[0] != tuple(paths):
            last = self._last = (tuple(paths), self._search(paths))
        return last[1]

    def _search(self, paths: Collection[FieldPath]) -> list[int]:
        by_column: dict[str, list[FieldPath]] = {}
        for path in paths:
            by_column.setdefault(path[0], []).append(path)
        return [
            index
            for index, leaf in enumerate(self.leaves)
            if any(_overlaps(leaf, path) for path in by_column.get(leaf.path[0], ()))
        ]


class Shard(abc.ABC):
    """A file's metadata. It holds no open file, so it can be cached.

    Attributes:
        digest: A hash of the metadata and of a sample of the content.
        rows: Of each row group.
        cost_bytes: About how much memory this object takes.
        needs_validation: Whether arrays come from the file as they are, offsets unchecked.
    """

    layout: Layout
    digest: bytes
    rows: list[int]
    cost_bytes: int
    warning = ""
    needs_validation = True

    @abc.abstractmethod
    def measures(self, handle: Handle) -> list[int]:
        """See `Footer.measures`."""

    @abc.abstractmethod
    def streams(
        self, handle: Handle, group: int, paths: Collection[FieldPath]
    ) -> list[Iterator[Columns]]:
        """A row group's columns that hold `paths`, shared out among streams of consecutive rows.

        The arrays may point into the file's mapping, so they are valid until the handle is closed.
        """

    def bounds(self, group: int, path: FieldPath) -> tuple[Any, Any, bool] | None:
        """A column's least and greatest value and whether it may hold nulls, if that is known."""
        return None


def digest(*parts: Any) -> bytes:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.digest()[:16]


def _overlaps(leaf: Node, path: FieldPath) -> bool:
    shared = min(len(leaf.path), len(path))
    return leaf.path[:shared] == path[:shared]
