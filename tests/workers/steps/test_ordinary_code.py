"""What people write in a function works in a worker as it does in their own process."""

import functools
import mmap
import os
import random

import numpy as np
import pyarrow as pa
import pytest

from shmloader import Client, ShmloaderError, Spec
from shmloader.capture.hashing import stable_key
from shmloader.capture.pickling import capture
from shmloader.capture.reach import Reach
from support.processes import run_script, write_script

SCRIPT = """
    import io, sys, PIL.Image, pyarrow.csv, shmloader
    import package.inner

    PIL.Image.new("L", (8, 8)).save(picture := io.BytesIO(), "PNG")

    def sizes(batch):
        widths = [PIL.Image.open(picture).width for _ in batch["id"]]
        return {"o": [[w, package.inner.AMOUNT, len(pyarrow.csv.__name__)] for w in widths]}

    def broken(batch):
        return 1 / (len(batch) - len(batch))

    for transform in (sizes, broken):
        spec = shmloader.Spec(sys.argv[1], 1, transform=transform)
        with shmloader.Client(spec, output="numpy", workers=1, prefetch=0) as client:
            try:
                print(next(iter(client))["o"][0].tolist())
            except shmloader.TransformError as error:
                print(error)
"""


def test_submodules_work_in_comprehensions_and_tracebacks_show_the_script(shards, tmp_path):
    (tmp_path / "package").mkdir()
    write_script(tmp_path, "", "package/__init__.py")
    write_script(tmp_path, "AMOUNT = 3", "package/inner.py")
    printed = run_script(tmp_path, SCRIPT, shards).stdout
    assert printed.startswith("[8, 3, 11]\n")
    assert f'"{tmp_path}/script.py", line 12, in broken\n    return 1 / (len(batch)' in printed


def draws(shards, transform, **options):
    spec = Spec(shards, 100, columns=["id"], transform=transform)
    with Client(spec, output="numpy", **options) as client:
        return [batch["draw"][0].tolist() for batch in client]


def test_held_generators_give_each_batch_its_own_draws_in_any_process(shards):
    torch = pytest.importorskip("torch")
    from numpy.random import rand

    class Augment:
        def __init__(self):
            self.plain, self.legacy = random.Random(), np.random.RandomState()
            self.pair = [np.random.default_rng(0), np.random.Generator(np.random.Philox(0))]
            self.torch, self.late = torch.Generator(), None

        def __call__(self, batch):
            self.late = self.late or np.random.default_rng(1)
            batch["id"] += 1
            drawn = [self.plain.gauss(), self.legacy.normal(), rand(), self.late.random()]
            drawn += [self.pair[0].random(), self.pair[1].spawn(1)[0].random()]
            drawn += [torch.rand(1, generator=self.torch).item()]
            return {"draw": [[*drawn, batch["id"][0]]] * 100}

    found = draws(shards, Augment(), workers=1)
    assert len({value for drawn in found for value in drawn[:-1]}) == 70
    assert [drawn[-1] for drawn in found] == list(range(1, 1000, 100))
    own = Augment()
    state = own.plain.getstate()
    assert draws(shards, own, workers=0) == found
    assert own.plain.getstate() == state


def test_a_generator_is_found_beside_any_amount_of_data():
    rows, nested = [[n] for n in range(200_000)], [[[[generator := random.Random()]]]]
    assert Reach(lambda batch: (rows, nested)).generators == [generator]


def test_a_held_generators_state_does_not_count_towards_the_key():
    def make(generator):
        return lambda table: generator.random()

    assert stable_key(make(np.random.default_rng())) == stable_key(make(np.random.default_rng()))


ALBUMENTATIONS = """
    import albumentations as A, numpy as np

    PICTURE = np.arange(3 * 32 * 32, dtype=np.uint8).reshape(32, 32, 3)
    PIPELINE = A.Compose([A.RandomCrop(8, 8), A.OneOf([A.HorizontalFlip(), A.GaussNoise()], p=1)])

    def augment(batch):
        return {"x": np.stack([PIPELINE(image=PICTURE)["image"] for _ in batch["id"]])}
"""
REPLAY = """
    import sys, shmloader
    from shmloader.capture.hashing import stable_key

    def epoch(client):
        return [batch["x"].tobytes() for batch in client]

    spec = shmloader.Spec(sys.argv[1], 100, transform=augment)
    with shmloader.Client(spec, output="numpy", workers=1) as client:
        first = epoch(client)
        client.reset(0, 5)
        print(len(set(first)), epoch(client) == first[5:])
    with shmloader.Client(spec, output="numpy", workers=0) as client:
        print(epoch(client) == first, stable_key(augment))
"""


def test_albumentations_draws_by_the_batch_and_has_one_key_even_after_use(shards, tmp_path):
    pytest.importorskip("albumentations")
    printed = run_script(tmp_path, ALBUMENTATIONS + REPLAY, shards).stdout
    unused = "\n    from shmloader.capture.hashing import *; print(stable_key(augment))"
    assert printed == "10 True\nTrue " + run_script(tmp_path, ALBUMENTATIONS + unused).stdout


@pytest.fixture
def numbers(tmp_path):
    np.save(path := tmp_path / "numbers.npy", np.arange(1 << 20).reshape(-1, 4))
    return path


def mapped_bytes(path):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def test_whatever_lies_in_a_mapped_file_is_sent_by_its_path(shards, numbers):
    array = np.load(numbers, mmap_mode="r")
    buffer = pa.memory_map(str(numbers)).read_buffer().slice(array.offset)
    held = [
        array,
        array[::-2, 1:],
        np.asarray(array).T[2],
        np.load(numbers, mmap_mode="c"),
        np.load(numbers, mmap_mode="r+"),
        pa.Array.from_buffers(pa.int64(), 1 << 20, [None, buffer]),
    ]
    raw = mapped_bytes(numbers)

    def look(batch):
        return {
            "o": [
                [*(int(np.ravel(each[7])[0]) for each in held[:-1]), held[-1][9].as_py(), raw[-8]]
            ]
        }

    assert len(capture(look)[0].pickle) < 10_000
    with Client(Spec(shards, 1, transform=look), output="numpy", workers=1, prefetch=0) as client:
        assert next(iter(client))["o"].tolist() == look(None)["o"]


def test_a_map_that_no_longer_holds_what_its_file_does_is_copied_or_refused(shards, numbers):
    def first(client):
        with client:
            return next(iter(client))["o"][0]

    def make(array):
        spec = Spec(shards, 1, transform=functools.partial(lambda a, _: {"o": a[0, :1]}, array))
        return Client(spec, output="numpy", workers=1, prefetch=0)

    edited, shared = np.load(numbers, mmap_mode="c"), np.load(numbers, mmap_mode="r")
    edited[0, 0] = 5
    assert first(make(edited)) == 5
    client = make(shared)
    np.save(other := numbers.with_name("other.npy"), np.ones((3, 4), int))
    os.replace(other, numbers)
    with pytest.raises(ShmloaderError, match="changed after the client was made"):
        first(client)
    assert first(make(shared)) == 0


def test_a_transform_has_the_environment_that_its_client_was_made_in(shards, monkeypatch):
    from os import environ

    def look(batch):
        return {"o": [f"{environ.get('RANK')} {os.getenv('COLOUR')}"]}

    def make():
        return Client(Spec(shards, 1, transform=look), output="numpy", workers=1, prefetch=0)

    monkeypatch.setenv("COLOUR", "red")
    with make() as first:
        monkeypatch.setenv("RANK", "0")
        with make() as second:
            monkeypatch.delenv("COLOUR")
            with make() as third:
                monkeypatch.setenv("COLOUR", "blue")
                found = [next(iter(c))["o"][0].as_py() for c in (first, second, third) * 2]
    assert found == ["None red", "0 red", "0 None"] * 2
