"""Which source each row of a scheduled stream comes from, found row by row."""

import itertools

from order.global_reference import rotated

from shmloader.order import mixing


def entry_at(schedule, index):
    if not isinstance(schedule, dict):
        return schedule
    return schedule[max(start for start in schedule if start <= index)]


def numbered(weights):
    """The places of the sources that are read: by their first positive entry, then by place."""
    entries = [weights[start] for start in sorted(weights)]
    return list(dict.fromkeys(n for entry in entries for n, weight in enumerate(entry) if weight))


def lane_picks(weights, sizes, lane, lanes):
    """For each batch, the places of the sources of a lane's rows.

    A row comes from where it would in a fixed mix of the weights that hold at its batch.
    """
    row = 0
    for index in itertools.count():
        entry, picks = entry_at(weights, index), []
        places = [place for place in numbered(weights) if entry[place]]
        quotas = mixing.quotas([entry[place] for place in places])
        for _ in range(entry_at(sizes, index) // lanes):
            before, after = (mixing.counts(quotas, lane, lanes, end) for end in (row, row + 1))
            picks += [p for p, a, b in zip(places, before, after, strict=True) if a < b]
            row += 1
        yield picks


def batches(weights, sizes, lanes, stream_of, seed=0):
    """`stream_of(place, number, lane)` is a source's endless rows in one lane."""
    streams = [
        {place: stream_of(place, number, lane) for number, place in enumerate(numbered(weights))}
        for lane in range(lanes)
    ]
    first_row = 0
    for picks in zip(*(lane_picks(weights, sizes, n, lanes) for n in range(lanes)), strict=True):
        batch = []
        for lane, places in enumerate(picks):
            rows = [next(streams[lane][place]) for place in places]
            batch += rotated(rows, places, seed, lane, first_row)
        yield batch
        first_row += len(batch)


def random_schedules(rng, sources, multiple, end):
    """Weights in which sources come and go, and batch sizes, that change before batch `end`."""

    def starts():
        return [0, *sorted(set(rng.integers(1, end, rng.integers(1, 5)).tolist()))]

    weights = {}
    for start in starts():
        weights[start] = rng.choice([0, 0, 1, 2, 0.3, 7], sources).tolist()
        weights[start][rng.integers(sources)] = 1
    return weights, {start: multiple * int(rng.integers(1, 4)) for start in starts()}
