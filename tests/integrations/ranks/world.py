"""This process's place among the ranks, and what it should be given there."""

import itertools
import os

import pytest
import torch.distributed

from shmloader import Client, Spec

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
#: An epoch of `training()` has 5 batches.
STEPS = 5

alone = pytest.mark.skipif(SIZE > 1, reason="It is for one process")
in_a_pair = pytest.mark.skipif(SIZE == 1, reason="It needs a process group")


def training(batch_size=200, **fields):
    """Its lanes are one window each, so that the order is the same with any columns."""
    return Spec(os.environ["SHARDS"], batch_size, shuffle=True, **fields)


def evaluation(**fields):
    """Its last batch has 37 real rows, which leaves the second of two ranks none."""
    return Spec(os.environ["SHARDS"], 96, filter=[("id", "<", 997)], remainder="pad", **fields)


def expected(spec, batches, rank=RANK, world_size=SIZE):
    """The ids of a rank's first batches."""
    with Client(spec, output="numpy", rank=rank, world_size=world_size) as client:
        return [batch["id"].tolist() for batch in itertools.islice(client.repeat(), batches)]


def of_all_ranks(values):
    lists = [values] * SIZE
    if SIZE > 1:
        torch.distributed.all_gather_object(lists, values)
    return [value for each in lists for value in each]
