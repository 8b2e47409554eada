"""Reading a file's pieces in this process, as a worker does."""

import os

from shmloader import DataError
from shmloader.protocol import requests
from shmloader.protocol.recipe import File, Recipe, RowRange
from shmloader.workers.formats.identify import read_footers
from shmloader.workers.reading.ranges import RangeReader
from shmloader.workers.storage.handle import Corruption, stamp_of


def ranges_of(path, rows=1 << 60):
    """The file's row groups, cut into ranges of at most so many rows."""
    status = os.stat(path)
    file = File(os.fsencode(path), status.st_size, stamp_of(status))
    (footer,) = read_footers([file], b"")
    if not isinstance(footer, requests.Footer):
        raise (Corruption if isinstance(footer, requests.Corrupt) else DataError)(footer.message)
    ranges, first = [], 0
    for group, count in enumerate(footer.rows):
        for start in range(0, count, rows):
            stop = min(count, start + rows)
            ranges.append(
                RowRange(file, footer.digest, "", group, first, start, stop, stop - start)
            )
        first += count
    return ranges


def reader_of(*names, masks=False, seeks=False):
    return RangeReader(Recipe((), masks=masks, seeks=seeks), [(name,) for name in names])


def values_of(reader, piece, name):
    return [row for chunk in reader.chunks(piece) for row in chunk.columns[name,].to_pylist()]


def read_column(path, name):
    reader = reader_of(name)
    return [row for piece in ranges_of(path) for row in values_of(reader, piece, name)]
