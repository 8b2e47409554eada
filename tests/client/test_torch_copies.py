"""Copies to a CUDA device: their ordering against a stand-in for torch, and on a GPU if any."""

import contextlib
import itertools
import sys
import weakref
from types import SimpleNamespace

import pytest

from shmloader import Client, Spec


class Stream:
    """Its copies end only when an event after them is waited for."""

    def __init__(self, device):
        self.device, self.copies = device, []

    def record_event(self):
        before = list(self.copies)
        return SimpleNamespace(synchronize=lambda: [copy.finish() for copy in before])


class Tensor:
    """Like a real copy, it reads its source late and does not keep it alive."""

    def __init__(self, source, stream):
        self.source, self.values = weakref.ref(source), None
        self.stream, self.device, self.readers = stream, stream.device, []
        stream.copies.append(self)

    def finish(self):
        if self.values is None:
            self.values = self.source().tolist()

    def record_stream(self, stream):
        self.readers.append(stream)


@pytest.fixture
def cuda(monkeypatch):
    @contextlib.contextmanager
    def use(stream):
        before, cuda.current = cuda.current, stream
        try:
            yield
        finally:
            cuda.current = before

    def from_numpy(array):
        def to(device, non_blocking):
            assert non_blocking
            cuda.copies.append(Tensor(array, cuda.current))
            return cuda.copies[-1]

        return SimpleNamespace(to=to)

    cuda = SimpleNamespace(current=Stream(0), copies=[], Stream=Stream, stream=use)
    cuda.current_stream = lambda _: cuda.current
    torch = SimpleNamespace(from_numpy=from_numpy, int32="int32", Tensor=Tensor, cuda=cuda)
    torch.device = lambda name: SimpleNamespace(type=name)
    monkeypatch.setitem(sys.modules, "torch", torch)
    return cuda


def test_the_next_batch_is_copied_ahead_on_a_side_stream_and_is_whole_when_delivered(shards, cuda):
    seen, ahead, trainers = [], 0, cuda.current
    with Client(Spec(shards, 10, columns=["id"]), output="torch", device="cuda") as client:
        for batch in client:
            assert cuda.current is trainers
            seen += batch["id"].values
            ahead += cuda.copies[-1].values is None
    assert seen == [*range(1000)] and ahead
    assert not trainers.copies
    assert len({copy.stream for copy in cuda.copies}) == 1
    assert all(copy.values and copy.source() is None for copy in cuda.copies)


@pytest.mark.parametrize("options", [{}, {"workers": 0}])
def test_a_batch_is_kept_for_the_stream_that_takes_it(shards, cuda, options):
    spec = Spec(shards, 10, columns=["id"], transform=dict)
    with Client(spec, output="torch", device="cuda", **options) as client:
        cuda.current = Stream(1)
        batches = iter(client)
        for step in range(30):
            if step % 2:
                client.stats()  # It waits for a copy that was begun ahead.
            cuda.current = Stream(1)
            tensor = next(batches)["id"]
            assert tensor.values[0] == 10 * step
            assert (tensor.readers, tensor.device) == ([cuda.current], 1)


def test_on_a_gpu_batches_stay_right_while_the_trainers_stream_lags_far_behind(shards):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("It needs a CUDA device")
    spec, kept = Spec(shards, 10, columns=["id"]), []
    with Client(spec, output="torch", device="cuda", pin_memory=True) as client:
        for batch in itertools.islice(client.repeat(), 300):
            torch.cuda._sleep(10_000_000)
            kept.append(batch["id"].clone())
    assert torch.cat(kept).tolist() == [*range(1000)] * 3
