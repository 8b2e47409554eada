"""Finds the row that stands in for corrupt ones."""

from shmloader.dataset.dataset import SourceRanges, range_label
from shmloader.errors import DataError
from shmloader.protocol import requests
from shmloader.protocol.recipe import Recipe, RowRange
from shmloader.protocol.requests import Workers


def first_readable(
    workers: Workers, sources: list[SourceRanges], recipe: Recipe
) -> RowRange | None:
    """The range whose first row stands in for corrupt ones."""
    first_problem = ""
    for source in sources:
        for place in range(len(source.manifest)):
            (row_range,) = source.ranges(slice(place, place + 1))
            task = (f"the decoding of {range_label(row_range)}", [row_range])
            (problem,) = workers.ask(requests.Probe(recipe), [task], str)
            if not problem:
                return row_range
            first_problem = first_problem or problem
    if first_problem:
        raise DataError(
            f"No row group can be read, so there is no row to mask with: {first_problem}"
        )
    return None
