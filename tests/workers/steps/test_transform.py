"""What a transform gets, what it may return, and how its faults are reported."""

import os
import random
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest

from shmloader import Client, DataError, Spec, SpecError, TransformError
from support.data import ids
from support.reading import write


def read(shards, transform, batch_size=250, *, spec=None, **options):
    spec = Spec(shards, batch_size, transform=transform, **(spec or {}))
    with Client(spec, **{"output": "numpy", **options}) as client:
        return list(client)


def test_outputs_may_change_size_name_and_type_from_batch_to_batch(shards):
    def vary(batch):
        step = int(batch["id"][0]) // 10
        width = [0, 3, 5000, 1][step % 4] * (1 + step // 30)
        values = np.tile(batch["id"][:, None], width).astype([np.int32, np.float64][step % 2])
        return {"id": batch["id"], f"out{step % 3}": values, "text": ["é" * width] * 10}

    batches = read(shards, vary, 10)
    assert ids(batches) == list(range(1000))
    for batch in batches:
        wanted = vary({"id": batch["id"]})
        assert list(batch) == list(wanted)
        assert batch.pop("text").to_pylist() == wanted["text"]
        for name, value in batch.items():
            np.testing.assert_array_equal(value, wanted[name], strict=True)


def test_views_lists_and_arrow_arrays_are_delivered_as_returned(shards):
    def convert(batch):
        return {
            "strided": batch["vector"][:, ::-2],
            "big-endian": batch["id"].astype(">i4"),
            "list": batch["id"].tolist(),
            "bytes": [b"a\0"] * 250,
            "ragged": [[1] * (i % 3) for i in batch["id"]],
            "chunked": pa.chunked_array([pa.array(range(300))[50:150], pa.array(range(150))]),
        }

    batch = read(shards, convert)[0]
    assert batch["strided"].tolist() == [[4 * i + 3, 4 * i + 1] for i in range(250)]
    assert batch["big-endian"].tolist() == batch["list"].tolist() == list(range(250))
    assert batch["bytes"].to_pylist() == [b"a\0"] * 250
    assert batch["ragged"].to_pylist() == [[1] * (i % 3) for i in range(250)]
    assert batch["chunked"].to_pylist() == [*range(50, 150), *range(150)]


def test_a_transform_may_return_no_output(shards):
    assert read(shards, lambda batch: {}) == [{}] * 4


def test_changing_a_batch_in_place_spoils_no_later_epoch(shards):
    def shift(batch):
        batch["id"] += 1
        return batch

    with Client(Spec(shards, 100, transform=shift), output="numpy", cache=True) as client:
        assert ids(client) == ids(client) == list(range(1, 1001))


def test_random_numbers_depend_on_seed_and_place_but_not_on_the_workers(shards):
    def draw(batch, rng):
        values = [rng.random(), random.random(), np.random.random()]
        return {"draws": np.tile(values, (len(batch["id"]), 1))}

    def draws(seed=0, epoch=0, step=0, **options):
        with Client(Spec(shards, 100, seed=seed, transform=draw), output="numpy", **options) as c:
            c.reset(epoch, step)
            return [value for batch in c for value in batch["draws"][0].tolist()]

    first = draws(workers=1)
    assert first == draws(workers=3) == draws(rank=0, world_size=2)
    assert first[12:] == draws(step=4)
    others = draws(seed=1) + draws(epoch=1) + draws(rank=1, world_size=2)
    assert len(set(first + others)) == 4 * 30


def test_torch_is_seeded_even_in_the_batch_that_imports_it(shards):
    def draw(batch):
        import torch

        return {"draws": torch.rand(len(batch["id"]))}

    spec = Spec(shards, 500, transform=draw)
    with Client(spec, output="numpy", workers=1, memory="127MiB", prefetch=0) as client:
        first = [batch["draws"].tolist() for batch in client]
        client.reset(0)
        assert first == [batch["draws"].tolist() for batch in client]
    assert first[0] != first[1]


def test_a_tokenizer_keeps_to_one_thread(shards):
    def started(batch):
        import tokenizers

        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece({"a": 0}, unk_token="a"))
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        before = set(os.listdir("/proc/self/task"))
        tokenizer.encode_batch(["a " * 500] * 1000)
        return {"threads": [len(set(os.listdir("/proc/self/task")) - before)] * 1000}

    (batch,) = read(shards, started, 1000, workers=1, memory="126MiB")
    assert not batch["threads"].any()


@pytest.mark.parametrize(
    "transform",
    [
        lambda batch: {"id": batch["id"]},
        lambda batch: {**batch, "_mask": np.ones(300, bool)},
        lambda batch: batch["_mask"].fill(True) or batch,
    ],
    ids=["dropped", "replaced", "overwritten"],
)
def test_the_mask_is_put_back(shards, transform):
    batches = read(shards, transform, 300, spec={"remainder": "pad"})
    assert [int(batch["_mask"].sum()) for batch in batches] == [300, 300, 300, 100]
    assert ids(batches) == list(range(1000))


@pytest.mark.parametrize("convert", [np.asarray, list, pa.array])
def test_a_returned_mask_is_joined_with_the_loaders(shards, convert, caplog):
    def mask_odd(batch):
        return {"id": batch["id"], "_mask": convert(batch["id"] % 2 == 0)}

    batches = read(shards, mask_odd, 300, spec={"remainder": "pad"})
    assert ids(batches) == list(range(0, 1000, 2))
    assert not caplog.records


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mask: np.zeros(300), "not one boolean a row"),
        (lambda mask: np.zeros((300, 2), bool), "not one boolean a row"),
        (lambda mask: {"nested": mask}, "not one boolean a row"),
        (lambda mask: mask[::-1], "reorders the rows"),
    ],
)
def test_a_mask_that_would_keep_or_lose_the_wrong_rows_is_an_error(shards, change, message):
    def transform(batch):
        return {**batch, "_mask": change(batch["_mask"])}

    with pytest.raises(TransformError, match=message):
        read(shards, transform, 300, spec={"remainder": "pad"})


def test_a_mask_of_its_own_may_keep_as_many_rows_as_the_loaders(shards):
    def transform(batch):
        return {"id": batch["id"], "_mask": np.arange(300) % 3 == 0}

    assert ids(read(shards, transform, 300, spec={"remainder": "pad"})) == list(range(0, 1000, 3))


@pytest.mark.parametrize("odd", [[None, 1], [[1], [2, 3]]])
@pytest.mark.parametrize("odd_step", [0, 1])
def test_an_output_that_is_dense_only_at_times_is_an_error_with_a_remedy(shards, odd, odd_step):
    def values(batch):
        return (odd if batch["id"][0] == 500 * odd_step else odd[1:] * 2) * 250

    places = f"dense array at epoch 0, step {1 - odd_step}, .* at epoch 0, step {odd_step}"
    with pytest.raises(TransformError, match=places):
        read(shards, lambda batch: {"o": values(batch)}, 500)
    batches = read(shards, lambda batch: {"o": pa.array(values(batch))}, 500)
    assert batches[odd_step]["o"].to_pylist() == odd * 250


def test_wide_outputs_are_narrowed_for_jax_alone(shards):
    def widen(batch):
        return {"id": batch["id"].astype(np.int64), "x": batch["x"].astype(np.float64)}

    for output, dtypes in [("numpy", ["int64", "float64"]), ("jax", ["int32", "float32"])]:
        batches = read(shards, widen, output=output)
        assert [value.dtype.name for value in batches[0].values()] == dtypes
        assert ids(batches) == list(range(1000))


def test_an_integer_that_narrowing_would_change_is_an_error(shards):
    with pytest.raises(DataError, match=r'"big".*step 0'):
        read(shards, lambda batch: {"big": batch["id"].astype(np.int64) + 2**40}, output="jax")


def test_an_integer_stacked_with_floats_is_not_narrowed_silently_either(tmp_path):
    write(tmp_path / "a", {"f": np.float32([0.1, 2]), "n": [3, 2**24 + 1]})
    spec = {"columns": {"x": ["f", "n"]}}
    with pytest.raises(DataError, match=r'"y".* holds 16777217, .*cast it in the transform'):
        read(tmp_path, lambda batch: {"y": batch["x"].T}, spec=spec, output="jax")
    (batch,) = read(tmp_path, lambda batch: {"y": batch["x"] - 2**24}, spec=spec, output="jax")
    assert batch["y"][1, 1] == 1
    (batch,) = read(tmp_path, lambda batch: batch, spec=spec)
    assert batch["x"][1, 1] == 2**24 + 1


@pytest.mark.parametrize("transform", [None, dict], ids=["plain", "transformed"])
def test_jax_with_x64_gets_wide_values_unchanged(tmp_path, transform):
    import jax

    write(tmp_path / "a", {"n": [2**40 + 1], "f": [1 / 3]})
    jax.config.update("jax_enable_x64", True)
    try:
        (batch,) = read(tmp_path, transform, output="jax")
        assert (batch["n"].item(), batch["f"].item()) == (2**40 + 1, 1 / 3)
    finally:
        jax.config.update("jax_enable_x64", False)


def test_an_error_carries_the_workers_traceback(shards):
    def explode(batch):
        return batch["lable"]

    with pytest.raises(TransformError, match=r"(?s)step 0.*in explode.*KeyError: 'lable'"):
        read(shards, explode)


def test_a_transform_that_exits_is_an_error_and_no_death(shards, caplog):
    with pytest.raises(TransformError, match="SystemExit"):
        read(shards, lambda batch: sys.exit(3))
    assert not caplog.text


def test_a_closed_standard_output_does_not_fail_a_batch(shards):
    def close_output(batch):
        sys.stdout.close()
        return batch

    assert ids(read(shards, close_output, workers=1, memory="128MiB")) == list(range(1000))


@pytest.mark.parametrize(
    ("transform", "complaint"),
    [
        (lambda batch: None, "returned NoneType"),
        (lambda batch: [batch], "returned list"),
        (lambda batch: {0: batch["id"]}, "keyed by name"),
        (lambda batch: {"id": batch["id"][:7]}, "has 7 rows, but the batch has 250"),
        (lambda batch: {"inputs": dict(batch)}, "cannot be nested"),
        (lambda batch: {"id": 1.5}, "has no rows"),
        (lambda batch: {"id": None}, "no array"),
        (lambda batch: {"id": batch}, "no array"),
        (lambda batch: {"id": [object()] * 250}, "no array"),
        (lambda batch: {"id": np.ma.masked_less(batch["id"], 5)}, "filled"),
        (lambda: None, "TypeError"),
    ],
)
def test_nonsense_from_a_transform_is_an_error(shards, transform, complaint):
    with pytest.raises(TransformError, match=complaint):
        read(shards, transform)


def test_a_transform_that_cannot_be_sent_is_refused_at_once(shards):
    lock = threading.Lock()
    with pytest.raises(SpecError, match=r"cannot be sent.*lock"):
        Client(Spec(shards, 10, transform=lambda batch: lock and batch), output="numpy")


def test_a_transform_that_cannot_be_loaded_is_an_error(shards):
    class Fragile:
        def __call__(self, batch):
            return batch

        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(TransformError, match=r"(?s)cannot be loaded.*no number"):
        read(shards, Fragile())


def test_a_class_changed_for_a_later_client_stays_as_it_was_for_an_earlier_one(shards):
    class Shift:
        amount = 0

        def __call__(self, batch):
            return {"id": batch["id"] + self.amount}

    spec = Spec(shards, 500, transform=Shift())
    with Client(spec, output="numpy", workers=1, prefetch=0) as earlier:
        assert ids(earlier) == list(range(1000))
        Shift.amount = 5
        assert ids(read(shards, Shift(), workers=1)) == list(range(5, 1005))
        assert ids(earlier) == list(range(1000))


def test_a_worker_sees_no_gpu_and_has_not_imported_jax(shards):
    def look(batch):
        seen = [os.environ["CUDA_VISIBLE_DEVICES"], pa.cpu_count(), "jax" in sys.modules]
        return {"seen": [repr(seen)] * 250}

    assert read(shards, look)[0]["seen"][0].as_py() == "['', 1, False]"
