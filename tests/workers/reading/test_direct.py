"""Long rows are copied straight from their files, and give the batches that blocks would."""

import itertools
import os
import struct

import numpy as np
import pyarrow as pa
import pytest

from shmloader import Arrays, Client, Column, DataError, Mix, Pack, Source, Spec
from shmloader.workers.blocks import direct
from shmloader.workers.native import kernels

WIDTH, LENGTH = 512, 1024
WINDOW = {"shuffle": True, "shuffle_window": "128KiB"}
ORDERS = [WINDOW | {"remainder": "keep"}, WINDOW | {"lanes": 2, "steps_per_epoch": 40}]


@pytest.fixture(params=["compiled", "plain"])
def loops(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(kernels, "native", None)


def vectors(ids):
    return (np.asarray(ids)[:, None] * WIDTH + np.arange(WIDTH)).astype(np.float32)


def write_arrow(path, start, stop, *, is_stream=False, options=None, **replaced):
    ids = np.arange(start, stop)
    columns = {
        "id": ids,
        "text": [f"row {n}" for n in ids],
        "vector": pa.FixedSizeListArray.from_arrays(vectors(ids).ravel(), WIDTH),
        "half": ids.astype(np.float32) / 2,
    }
    table = pa.table(columns | replaced)
    new = pa.ipc.new_stream if is_stream else pa.ipc.new_file
    with new(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=37)


@pytest.fixture
def folder(tmp_path):
    """The last file is small enough to be held whole."""
    for number, (start, stop) in enumerate(itertools.pairwise([0, 300, 700, 1000, 1010])):
        write_arrow(tmp_path / f"{number}.arrow", start, stop, is_stream=number == 1)
    return tmp_path


def batches(spec, *, is_direct=True, epochs=2, **options):
    with Client(spec, **{"output": "numpy"} | options) as client:
        stored = client._stream.job._config.stored
        assert bool(stored and stored.is_direct) == is_direct
        return [{k: np.array(v) for k, v in b.items()} for _ in range(epochs) for b in client]


def as_from_blocks(spec, **options):
    found, wanted = batches(spec, **options), batches(spec, is_direct=False, cache=True, **options)
    assert [list(batch) for batch in found] == [list(batch) for batch in wanted]
    for own, other in zip(found, wanted, strict=True):
        for name in own:
            np.testing.assert_array_equal(own[name], other[name], name, strict=True)
    return {name: np.concatenate([batch[name] for batch in found]) for name in found[0]}


@pytest.mark.parametrize("order", ORDERS)
def test_arrow_rows_are_those_of_the_files(folder, order, loops):
    rows = as_from_blocks(Spec(folder, 16, columns=["id", "vector"], **order))
    assert (rows["vector"] == vectors(rows["id"])).all()
    assert set(rows["id"]) == set(range(1010))


@pytest.mark.real_pool
def test_rows_in_file_order_are_whole(tmp_path):
    np.save(tmp_path / "rows.npy", wanted := vectors(np.arange(30_000)))
    found = batches(Spec(tmp_path / "rows.npy", 1000), epochs=1)
    assert (np.concatenate([batch["data"] for batch in found]) == wanted).all()


@pytest.mark.parametrize("output", ["numpy", "jax"])
@pytest.mark.parametrize("extra", [{"remainder": "pad"}, {"on_error": "mask"}])
def test_other_outputs_are_cast_stacked_and_padded_beside_a_copied_one(folder, extra, output):
    columns = {
        "id": "id",
        "vector": "vector",
        "again": Column("vector", dtype="float64"),
        "start": Column("vector", length=600),
        "pair": ["half", "id"],
    }
    spec = Spec(folder, 16, columns=columns, **WINDOW, **extra)
    rows = as_from_blocks(spec, output=output, rank=1, world_size=2)
    assert (rows["start"][:, :WIDTH] == vectors(rows["id"])).all()
    assert (rows["pair"] == rows["id"][:, None] * [0.5, 1]).all()


def test_a_transform_and_a_mix_get_the_same_rows(folder):
    mix = Mix([folder / "0.arrow", folder / "1.arrow"], [1, 2])
    spec = Spec(
        mix, 12, columns=["id", "vector"], transform=lambda b: b | {"n": -b["id"]}, **WINDOW
    )
    rows = as_from_blocks(spec)
    assert (rows["vector"] == vectors(-rows["n"])).all()


def test_arrays_in_several_files_are_joined(tmp_path):
    np.save(tmp_path / "x.npy", vectors(np.arange(900)).reshape(900, 4, -1))
    np.save(tmp_path / "y.npy", np.arange(900, dtype=np.int16))
    source = Arrays({"x": tmp_path / "x.npy", "y": tmp_path / "y.npy"})
    rows = as_from_blocks(Spec(source, 10, **WINDOW))
    assert (rows["x"].reshape(-1, WIDTH) == vectors(rows["y"].astype(int))).all()


@pytest.mark.parametrize("kind", ["nulls", "compressed", "narrower", "text", "filter", "small"])
def test_what_is_not_plain_goes_through_blocks(folder, kind):
    ids, fields = np.arange(700, 1000), WINDOW | {"columns": ["id", "vector"], "fill": 0}
    wanted, path = vectors(np.arange(1010)), folder / "2.arrow"
    if kind == "nulls":
        wanted[700, 3] = 0
        values = pa.array(vectors(ids).ravel(), mask=np.arange(300 * WIDTH) == 3)
        write_arrow(path, 700, 1000, vector=pa.FixedSizeListArray.from_arrays(values, WIDTH))
    elif kind == "compressed":
        write_arrow(path, 700, 1000, options=pa.ipc.IpcWriteOptions(compression="lz4"))
    elif kind == "narrower":
        write_arrow(path, 700, 1000, id=ids.astype(np.int32))
    elif kind == "text":
        fields["columns"].append("text")
    elif kind == "filter":
        fields["filter"] = [("id", ">", 5)]
    else:
        fields["shuffle_window"] = None
    for batch in batches(Spec(folder, 16, **fields), is_direct=False, epochs=1):
        assert (batch["vector"] == wanted[batch["id"]]).all()


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_empty_record_batches_are_passed_over(tmp_path, new):
    ids = np.arange(500)
    vector = pa.FixedSizeListArray.from_arrays(vectors(ids).ravel(), WIDTH)
    table = pa.table({"id": ids, "vector": vector})
    with new(tmp_path / "rows.arrow", table.schema) as writer:
        for batch in table.to_batches(13):
            writer.write_batch(batch[:0])
            writer.write_batch(batch)
    rows = as_from_blocks(Spec(tmp_path, 10, **WINDOW))
    assert (rows["vector"] == vectors(rows["id"])).all()
    assert set(rows["id"]) == set(ids)


@pytest.mark.parametrize("damage", ["offset", "kind"])
def test_a_damaged_header_gives_no_shifted_or_missing_rows(tmp_path, damage):
    write_arrow(path := tmp_path / "rows.arrow", 0, 300, is_stream=True)
    content = bytearray(path.read_bytes())
    with pa.BufferReader(bytes(content)) as reader:
        pa.ipc.read_message(reader), pa.ipc.read_message(reader)
        start = reader.tell() + 8
    if damage == "offset":  # Of the second batch's ids.
        content[content.index(struct.pack("<4q", 0, 0, 0, 37 * 8), start) + 16] = 1
    else:  # From a record batch to a dictionary.
        table = start + struct.unpack_from("<I", content, start)[0]
        slots = table - struct.unpack_from("<i", content, table)[0]
        content[table + struct.unpack_from("<H", content, slots + 6)[0]] = 2
    path.write_bytes(content)
    spec = Spec(path, 10, columns=["id", "vector"], **WINDOW)
    with pytest.raises(DataError, match="is corrupt"), Client(spec, output="numpy") as client:
        list(client)


def test_a_value_that_does_not_fit_is_named_by_its_own_file_and_row(folder):
    write_arrow(folder / "2.arrow", 700, 1000, id=np.where(np.arange(300) == 123, 2**40, 1))
    with pytest.raises(DataError, match=r"2\.arrow.*id.*see row 123"):
        batches(Spec(folder, 16, columns=["id", "vector"], **WINDOW), output="jax")


@pytest.mark.parametrize("change", ["cut", "rewritten", "deleted"])
def test_a_file_that_changes_while_it_is_open_is_refused(folder, change, loops):
    spec = Spec(folder, 16, columns=["id", "vector"], **WINDOW)
    with Client(spec, output="numpy", prefetch=0) as client:
        next(iter(client))
        if change == "cut":
            os.truncate(folder / "1.arrow", 4096)
        elif change == "rewritten":
            write_arrow(folder / "1.arrow", 5300, 5700, is_stream=True)
        else:
            (folder / "1.arrow").unlink()
        with pytest.raises(DataError, match=r"1\.arrow was") as caught:
            next(client.repeat())
    assert caught.value.code == "file_changed"


@pytest.mark.in_process
def test_more_files_than_descriptors_take_turns(folder, monkeypatch):
    monkeypatch.setattr(direct, "_MOST_DESCRIPTORS", 2)
    with Client(Spec(folder, 16, columns=["id", "vector"], **WINDOW), output="numpy") as client:
        for batch in client:
            assert (batch["vector"] == vectors(batch["id"])).all()
            assert 0 < len(direct._open) <= 2


@pytest.mark.in_process
def test_after_a_wait_for_the_disk_later_windows_are_asked_for_whole(tmp_path, monkeypatch):
    np.save(tmp_path / "rows.npy", vectors(np.arange(1000)))
    advised = set()

    def advise(fd, start, size, advice):
        advised.update(range(start, start + size, 4 * WIDTH))

    monkeypatch.setattr(direct, "disk_reads", itertools.count().__next__)
    monkeypatch.setattr(os, "posix_fadvise", advise)
    spec, early = Spec(tmp_path / "rows.npy", 10, **WINDOW), 0
    with Client(spec, output="numpy", prefetch=1) as client:
        for batch in client:
            early += sum(128 + 4 * int(first) in advised for first in batch["data"][:, 0])
    assert early > 800  # All but the first of sixteen windows.


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("eos", "dtype"), [(None, None), (7, None), (7, "int32")])
def test_flat_tokens_are_packed_as_blocks_would_pack_them(tmp_path, order, eos, dtype, loops):
    files = [np.arange(count) % 60_000 + 8 for count in (200 * LENGTH, 300 * LENGTH - 1, 99_999)]
    for number, values in enumerate(files):
        values.astype(np.uint16).tofile(tmp_path / f"{number}.bin")
    source = Source(tmp_path, format="tokens", options={"dtype": "uint16"})
    fields = {"columns": {"tokens": Column("tokens", dtype=dtype)}, **order}
    rows = as_from_blocks(Spec(source, 8, pack=Pack("tokens", LENGTH, eos=eos, pad=3), **fields))
    assert (rows["tokens"][rows["segment_ids"] == 0] == 3).all()
    if "steps_per_epoch" not in order:
        wanted = np.concatenate([*files, np.full(3 * bool(eos), 7)]).repeat(2)
        assert (np.sort(rows["tokens"][rows["segment_ids"] > 0]) == np.sort(wanted)).all()


def test_a_token_that_does_not_fit_names_its_file(tmp_path):
    for number, value in enumerate([1, 2, 70_000]):
        np.full(300 * LENGTH, value, np.uint32).tofile(tmp_path / f"{number}.bin")
    source = Source(tmp_path, format="tokens", options={"dtype": "uint32"})
    columns = {"tokens": Column("tokens", dtype="uint16")}
    with pytest.raises(DataError, match=r"2\.bin.*70"):
        batches(Spec(source, 8, columns=columns, pack=Pack("tokens", LENGTH), **WINDOW))


@pytest.mark.parametrize("seed", range(5))
def test_runs_of_any_size_and_order_are_read_whole(tmp_path, seed, loops):
    rng = np.random.default_rng(seed)
    (tmp_path / "bytes").write_bytes(content := rng.bytes(1 << 20))
    sizes = rng.choice([0, 1, 4, 1023, 1024, 3000, 40_000], 300, p=[0.1, 0.2, 0.3, *[0.1] * 4])
    offsets = (np.cumsum(sizes + rng.choice([-2, 0, 0, 5, 2000], 300)) - sizes) % 900_000
    order = np.arange(300) if seed % 2 else rng.permutation(300)
    places, out = np.empty(300, np.int64), np.empty(sizes.sum(), np.uint8)
    places[order] = np.cumsum(sizes[order]) - sizes[order]
    with open(tmp_path / "bytes", "rb") as file:
        fds = np.full(300, file.fileno())
        assert kernels.read_runs(fds, offsets, sizes, out, places)
        assert out.tobytes() == b"".join(content[offsets[n] :][: sizes[n]] for n in order)
        assert not kernels.read_runs(fds, offsets + len(content) // 2, sizes, out, places)
        with pytest.raises((ValueError, IndexError), match="outside"):
            kernels.read_runs(fds, offsets, sizes, out, places + 1)
