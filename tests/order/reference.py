"""The stream, written plainly and slowly, and ways to read the real one for comparison."""

import contextlib
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shmloader import Client
from shmloader.order import indices


def plain(batch):
    return {name: value.tolist() for name, value in batch.items()}


def take(client, count):
    return [plain(batch) for batch in itertools.islice(client.repeat(), count)]


def read_ranks(spec, world_size, count, state=None):
    """The next `count` global batches, joined from all ranks, and the state after them."""
    parts, states = [], []
    for rank in range(world_size):
        with Client(spec, output="numpy", rank=rank, world_size=world_size) as client:
            if state is not None:
                client.load_state_dict(json.loads(json.dumps(state)))
            parts.append(take(client, count))
            states.append(client.state_dict())
    assert all(other == states[0] for other in states)
    joined = [
        {name: [row for part in slices for row in part[name]] for name in slices[0]}
        for slices in zip(*parts, strict=True)
    ]
    return joined, states[0]


def from_the_start(spec, state, count):
    """The first batches of the stream that a state lies in, whichever release's order that has."""
    with Client(spec, output="numpy") as client:
        client.load_state_dict(state)
        client.reset(0, 0)
        return take(client, count), client.state_dict()


def write_documents(path, documents, kind="int32", row_group_size=7):
    with contextlib.suppress(FileExistsError):
        path.parent.mkdir()
    table = pa.table({"tokens": pa.array(documents, pa.list_(pa.type_for_alias(kind)))})
    pq.write_table(table, path, row_group_size=row_group_size)
    return path


def random_documents(rng, count, first=10):
    """Null, empty, short and very long documents, in which no token comes twice."""
    tokens = itertools.count(first)
    lengths = rng.choice([-1, 0, 1, 2, 5, 9, 17, 120], count, p=[0.1] * 4 + [0.2, 0.2, 0.17, 0.03])
    lengths[::7] = np.maximum(lengths[::7], 3)  # So that no row group is without tokens.
    return [None if n < 0 else list(itertools.islice(tokens, n)) for n in lengths]


def permuted(rows, seed, source, turn):
    """The shuffle of a source that fits one window."""
    order = np.arange(len(rows))
    indices.shuffle(indices.make_key(indices.Purpose.ROWS, seed, source, turn, 0), order)
    return [rows[index] for index in order]


def join(documents, eos, turn=0):
    """Each token, with a name for its document."""
    end = [] if eos is None else [eos]
    return [
        (token, (turn, number))
        for number, document in enumerate(documents)
        if document is not None
        for token in document + end
    ]


def packed_row(tokens, length, pad=0):
    row = {"tokens": [], "segment_ids": [], "positions": []}
    for segment, (_, run) in enumerate(itertools.groupby(tokens, lambda pair: pair[1]), 1):
        for position, (token, _) in enumerate(run):
            row["tokens"].append(token)
            row["segment_ids"].append(segment)
            row["positions"].append(position)
    for name, filler in (("tokens", pad), ("segment_ids", 0), ("positions", 0)):
        row[name] += [filler] * (length - len(tokens))
    return row


def epoch_batches(rows, batch_size, lanes, remainder):
    """One epoch, as lists of (row, is real)."""
    steps, rest = divmod(len(rows), batch_size)
    share, source = batch_size // lanes, iter(rows)
    extras = [0 if remainder == "drop" else len(range(lane, rest, lanes)) for lane in range(lanes)]
    runs = [list(itertools.islice(source, steps * share + extra)) for extra in extras]
    batches = [
        [(row, True) for run in runs for row in run[step * share : (step + 1) * share]]
        for step in range(steps)
    ]
    last = []
    for run, extra in zip(runs, extras, strict=True):
        last += [(row, True) for row in run[steps * share :]]
        if remainder == "pad" and rest:
            last += [((run or rows[:1])[-1], False)] * (share - extra)
    return [*batches, last] if last else batches


def endless_lane(items_of_pass, lane, lanes):
    """A lane's run of every pass: as long as if the items were dealt to the lanes in turn."""
    dealer = itertools.cycle(range(lanes))
    for turn in itertools.count():
        items = items_of_pass(turn)
        dealt = [next(dealer) for _ in items]
        start = sum(other < lane for other in dealt)
        yield from items[start : start + dealt.count(lane)]
