"""The compiled loops and their NumPy versions, each against plain Python."""

import contextlib
import itertools

import numpy as np
import pytest

import shmloader
from shmloader.order import indices
from shmloader.workers.native import kernels
from support.data import ids
from support.processes import run_script

WIDTHS = [1, 2, 3, 4, 4, 4, 4, 4, 4, 8, 12, 17, 100, 300, 700, 5000]


@pytest.fixture(params=["compiled", "scalar", "numpy"], autouse=True)
def implementation(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(kernels, "native", None)
    elif kernels.native is None:
        pytest.skip("installed without a compiler")
    elif request.param == "scalar":
        kernels.native.use_vectors(False)
        request.addfinalizer(lambda: kernels.native.use_vectors(True))
    return request.param


def crc32c(data):
    value = 0xFFFFFFFF
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value ^ 0xFFFFFFFF


@pytest.mark.parametrize("size", [0, 1, 1000, 32_768, 32_769, 600_000])
@pytest.mark.parametrize("values", [1, 3, 256])
def test_every_place_of_a_byte_is_found(size, values):
    memory = np.random.default_rng(size).integers(256 - values, 256, size, np.uint8)
    assert np.array_equal(kernels.find_byte(memory, 255), np.flatnonzero(memory == 255))


def test_each_line_gets_its_crc32c():
    assert crc32c(b"123456789") == 0xE3069283
    lines = noise(np.random.default_rng(0), 5, 64)
    lines[2] = 0
    assert kernels.sum_lines(lines.ravel()).tolist() == [crc32c(line) for line in lines.tolist()]


@pytest.mark.parametrize("width", [1, 40, 64, 700])
def test_a_flipped_bit_is_found_by_just_the_reads_that_touch_its_line(width):
    rng = np.random.default_rng(width)
    memory = noise(rng, 64 * width)
    sums, out = kernels.sum_lines(memory), np.empty(width, np.uint8)
    memory[place := int(rng.integers(len(memory)))] ^= 1 << int(rng.integers(8))
    zero, length = np.zeros(1, np.int64), np.array([width])
    for row in range(64):
        touches = row * width // 64 <= place // 64 <= (row * width + width - 1) // 64
        code, address = np.array([[row]]), np.array([row * width])
        for read, arguments in (
            (kernels.gather, (zero, code, width, [(0, width, 0)], out, width)),
            (kernels.copy_runs, (address, length, np.zeros((), np.uint8), out)),
        ):
            with pytest.raises(kernels.Damaged) if touches else contextlib.nullcontext() as caught:
                read(memory, *arguments, sums)
            assert not touches or caught.value.address == row * width


@pytest.mark.parametrize("longest", [4, 2000])
def test_place_runs_writes_each_run_at_its_address(longest):
    rng = np.random.default_rng(longest)
    sizes = rng.integers(0, longest, 30)
    source, out = noise(rng, sizes.sum()), np.zeros((30, longest), np.uint8)
    kernels.place_runs(source, np.arange(30)[::-1] * longest, sizes, out.ravel())
    for row, run in zip(out[::-1], np.split(source, np.cumsum(sizes)[:-1]), strict=True):
        assert row.tobytes() == run.tobytes().ljust(longest, b"\0")
    with pytest.raises((ValueError, IndexError)):
        kernels.place_runs(source, np.full(30, out.size), sizes, out.ravel())


def test_find_spans_gives_the_last_start_that_is_not_above():
    for count in (1, 2, 3, 17, 64):
        starts = np.sort(np.append(0, np.random.default_rng(count).integers(0, 50, count - 1)))
        expected = [max(i for i, start in enumerate(starts) if start <= n) for n in range(60)]
        assert kernels.find_spans(starts, np.arange(60)).tolist() == expected


def test_permute_computes_the_plans_permutation():
    rng = np.random.default_rng(0)
    sizes = np.maximum(rng.integers(0, 2**62, 600) >> rng.integers(0, 62, 600), 1)
    sizes[:126] = [2**bits + more for bits in range(42) for more in (0, 1, 2)]
    ordinals, keys = rng.integers(0, 2**62, 600), rng.integers(0, 2**64, 600, np.uint64)
    for part in (slice(None), slice(1), slice(70, 71)):
        arguments = ordinals, sizes[part], keys[part]
        assert (kernels.permute(*arguments) == indices.permute(*arguments)).all()


def noise(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("seed", range(5))
def test_interleave_puts_each_column_in_its_place(seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        rows = int(rng.choice([1, 3, 4, 64, 257, 1000]))
        widths = rng.choice(WIDTHS, rng.integers(1, 9)) if rng.random() < 0.6 else [4] * 11
        columns = [noise(rng, rows, width) for width in widths]
        offsets = (np.cumsum(widths) - widths).tolist()
        expected = np.concatenate(columns, axis=1)
        out = np.full(expected.size + 80, 7, np.uint8)
        pairs = list(zip(offsets, columns, strict=True))
        kernels.interleave(out[8:], expected.shape[1], rows, pairs)
        assert out.tobytes() == b"\7" * 8 + expected.tobytes() + b"\7" * 72


@pytest.mark.parametrize("seed", range(5))
def test_gather_copies_the_named_records(seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        widths = rng.choice(WIDTHS, rng.integers(1, 5))
        record, rows, batches = int(widths.sum()), int(rng.integers(1, 70)), int(rng.integers(1, 4))
        blocks = noise(rng, 3, 20, record)
        bases = np.array([2, 0, 1]) * 20 * record
        block, row = rng.integers(0, 3, (batches, rows)), rng.integers(0, 20, (batches, rows))
        offsets = (np.cumsum(widths) - widths).tolist()
        fields = [(at, int(width), at * rows) for at, width in zip(offsets, widths, strict=True)]
        out = np.zeros((batches, rows * record + 5), np.uint8)
        codes = block << 32 | row
        kernels.gather(blocks.ravel(), bases, codes, record, fields, out.ravel(), out.shape[1])
        for at, width, place in fields:
            expected = blocks[np.array([2, 0, 1])[block], row, at : at + width]
            assert (out[:, place : place + rows * width] == expected.reshape(batches, -1)).all()
        assert not out[:, -5:].any()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
def test_runs_are_joined_and_labelled(dtype):
    rng = np.random.default_rng(0)
    source = rng.integers(0, 100, 2000).astype(dtype)
    lengths, starts = rng.integers(0, 900, 40), rng.integers(0, 1000, 40)
    labels = np.arange(40) * (rng.random(40) < 0.8)
    out = np.zeros(lengths.sum(), dtype)
    segments, positions = np.zeros((2, lengths.sum()), np.int32)
    addresses = np.where(labels > 0, starts * source.itemsize, -1)
    filler = np.array(101, dtype)
    kernels.copy_runs(source.view(np.uint8), addresses, lengths, filler, out.view(np.uint8))
    kernels.label_runs(labels, lengths, segments.view(np.uint8), positions.view(np.uint8))
    expected = [
        (source[start + at], label, at) if label else (101, 0, 0)
        for start, length, label in zip(starts, lengths, labels, strict=True)
        for at in range(length)
    ]
    assert list(zip(out, segments, positions, strict=True)) == expected


@pytest.mark.parametrize("code", [10, 1 << 32])
def test_an_address_outside_the_arena_is_refused(code):
    arena, out = np.zeros(40, np.uint8), np.zeros(4, np.uint8)
    with pytest.raises((ValueError, IndexError)):
        kernels.gather(arena, np.array([0]), np.array([[code]]), 4, [(0, 4, 0)], out, 4)


def test_the_stream_is_the_same_with_and_without_compiled_code(
    implementation, shards, tmp_path, monkeypatch
):
    with shmloader.Client(shmloader.Spec(shards, 32, shuffle=True), output="numpy") as client:
        expected = ids(client)
    monkeypatch.setenv("SHMLOADER_NO_NATIVE", "1" * (implementation == "numpy"))
    script = """
        import sys, shmloader

        def tell(batch):
            from shmloader.workers.native import kernels
            return {"id": batch["id"], "compiled": [kernels.native is not None] * len(batch["id"])}

        spec = shmloader.Spec(sys.argv[1], 32, shuffle=True, transform=tell)
        batches = list(shmloader.Client(spec, output="numpy", workers=1))
        print(batches[0]["compiled"][0], [int(id) for batch in batches for id in batch["id"]])
    """
    output = run_script(tmp_path, script, shards).stdout
    assert output == f"{implementation != 'numpy'} {expected}\n"


@pytest.mark.parametrize("count", [0, 1, 1023, 1024, 1025, 4096, 70_001])
def test_the_shuffle_is_that_of_the_plan(count):
    for key in (indices.make_key(indices.Purpose.BATCHES, seed) for seed in range(3)):
        found, wanted = np.arange(count), np.arange(count)
        kernels.shuffle(key, found)
        indices.shuffle(key, wanted)
        assert (found == wanted).all()


def test_runs_are_taken_one_after_another_and_checked():
    source = np.arange(1024).astype(np.uint8)
    addresses, sums = np.array([700, 3, 64]), kernels.sum_lines(source)
    for sizes in ([2, 0, 600], [1, 300, 0]):
        wanted = [source[at : at + size] for at, size in zip(addresses, sizes, strict=True)]
        taken = kernels.take_runs(source, addresses, np.array(sizes), sums)
        assert taken.tobytes() == b"".join(wanted)
    assert addresses.tolist() == [703, 303, 664]
    source[303] ^= 1
    with pytest.raises(kernels.Damaged):
        kernels.take_runs(source, addresses, np.array([1, 1, 1]), sums)
    with pytest.raises((ValueError, IndexError)):
        kernels.take_runs(source, np.array([1000]), np.array([25]))


@pytest.mark.parametrize("values", [10, 10_000], ids=["few", "many"])
def test_find_spans_finds_the_last_start_that_is_not_above_each_value(values):
    rng = np.random.default_rng(values)
    for spans, longest in itertools.product([1, 2, 130, 5000], [1, 3, 1 << 16, 1 << 48]):
        sizes = rng.integers(longest + 1, size=spans) >> rng.choice([0, 0, 12], spans)
        starts = np.append(0, np.cumsum(sizes))
        near = np.maximum(rng.choice(starts, values) + rng.integers(-1, 2, values), 0)
        for wanted in (near, rng.integers(starts[-1] + 1, size=values)):
            found = kernels.find_spans(starts, wanted)
            assert (found == starts.searchsorted(wanted, "right") - 1).all()
