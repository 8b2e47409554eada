"""Readers that wait inside a row group, while the page decoder declines and a page is damaged."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmloader import Client, Column, Spec
from shmloader.workers.reading import cache
from support.reading import read, write

ROWS = 20_000


@pytest.mark.parametrize("seed", range(4))
def test_every_row_before_the_damage_arrives_once_with_its_own_values(tmp_path, seed):
    draws, ids = np.random.default_rng(seed), np.arange(ROWS)
    # The decoder declines at a value that does not fit, though the filter drops its row.
    is_odd = np.isin(ids, draws.integers(ROWS // 8, ROWS // 2, 3))
    columns = {
        "id": ids,
        "is_odd": is_odd,
        "narrow": np.where(is_odd, 1 << 40, 3 * ids),
        "pair": [[n] * (2 + odd) for n, odd in zip(ids.tolist(), is_odd.tolist(), strict=True)],
        "text": pa.array([str(n) * 4 for n in ids], mask=ids % 7 == 0),
    }
    options = {"data_page_size": 2000, "compression": "none", "write_page_checksum": True}
    path = write(tmp_path / "a.parquet", columns, use_dictionary=False, **options)
    chunk = pq.read_metadata(path).row_group(0).column(2 + seed % 3)
    content = bytearray(path.read_bytes())
    content[chunk.data_page_offset + chunk.total_compressed_size * 3 // 4] ^= 1
    path.write_bytes(content)

    outputs = {"narrow": Column("narrow", dtype="int32"), "pair": Column("pair", shape=(2,))}
    found = read(
        path,
        600,
        columns={"id": "id", "text": "text", **outputs},
        filter=[("is_odd", "==", False)],
        on_error="mask",
        shuffle=seed % 2 == 1,
        shuffle_window="64KiB",
        lanes=6,
    )
    assert found["narrow"] == [3 * n for n in found["id"]]
    assert found["pair"] == [[n, n] for n in found["id"]]
    assert found["text"] == [str(n) * 4 if n % 7 else None for n in found["id"]]
    real = np.sort(np.array(found["id"])[found["_mask"]])
    kept = ids[~is_odd]
    masked = np.flatnonzero(~np.isin(kept, real))
    assert real.tolist() == [*kept[: masked[0]], *kept[masked[-1] + 1 :]]
    assert 0.6 * ROWS < masked[0] < 0.8 * ROWS
    # A shuffle enters the row group at each range, and so reads on after the damaged page.
    assert len(masked) < 0.1 * ROWS if seed % 2 else masked[-1] == len(kept) - 1


@pytest.mark.in_process
def test_a_reader_waits_only_for_a_range_that_comes_and_keeps_its_decoder(tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(5000, size=4000 * 256, dtype=np.int32)
    columns = {"tokens": pa.FixedSizeListArray.from_arrays(values, 256)}
    path = write(tmp_path / "a.parquet", columns, row_group_size=2000, data_page_size=100_000)
    taken, placed = [], []
    take, place = cache.ReaderCache.take, cache.RowGroupReader.place
    monkeypatch.setattr(cache.ReaderCache, "take", lambda *a: taken.append(r := take(*a)) or r)
    monkeypatch.setattr(
        cache.RowGroupReader, "place", lambda *a: placed.append(r := place(*a)) or r
    )
    spec, before = Spec(path, 100, shuffle=True, shuffle_window="1MiB"), len(cache._idle)
    with Client(spec, output="numpy", prefetch=0) as client:
        batches = iter(client)
        assert sum(int(next(batches)["tokens"].sum()) for _ in range(40)) == values.sum()
        # Those of the next epoch's first window may wait by now.
        assert len(cache._idle) - before <= 136
    assert sum(reader is not None for reader in taken) > len(taken) / 3
    assert all(placed)
