"""Row groups and windows that are larger than memory, or than 32-bit offsets allow."""

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmloader import Client, Spec

pytestmark = pytest.mark.real_pool


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def test_a_row_group_larger_than_memory_loads_in_bounded_memory(tmp_path):
    rows, memory = 3 << 13, 16 << 20
    wide = np.repeat(np.arange(rows, dtype=np.float64), 1024)
    columns = {"id": np.arange(rows), "wide": pa.FixedSizeListArray.from_arrays(wide, 1024)}
    table = pa.table(columns)
    options = {"use_dictionary": False, "compression": "none", "row_group_size": rows}
    pq.write_table(table[:1024], tmp_path / "small", **options)
    pq.write_table(table, tmp_path / "large", **options)
    peaks = []
    for name, shuffle in (("small", False), ("large", False), ("large", True)):
        spec = Spec(tmp_path / name, 64, shuffle=shuffle, shuffle_window="4MiB")
        with Client(spec, output="numpy", memory=memory, workers=1) as client:
            seen = []
            for batch in client:
                assert (batch["wide"] == batch["id"][:, None]).all()
                seen += batch["id"].tolist()
            stats = client.stats()
            peaks.append(max(map(peak_bytes, stats["worker_pids"])))
        assert sorted(seen) == list(range(1024 if name == "small" else rows))
        assert stats["shared_bytes"] <= memory
    (tmp_path / "large").unlink()
    assert peaks[-1] - peaks[0] < wide.nbytes / 4


def test_a_window_holds_over_two_gibibytes_of_bytes(tmp_path):
    if psutil.virtual_memory().available < 4 << 30:
        pytest.skip("needs 4 GiB of free memory")
    size, count = 1 << 20, 2100
    part = pa.table({"blob": [bytes([n]) * size for n in range(10)]})
    path = tmp_path / "a.parquet"
    pq.write_table(part, path, compression="zstd", use_dictionary=False, write_statistics=False)
    for number in range(1, count // 10):
        (tmp_path / f"{number}.parquet").symlink_to(path)
    files, columns = sorted(tmp_path.iterdir()), {"blob": "blob", "row": "_row"}
    spec = Spec(files, 20, columns=columns, shuffle=True, shuffle_window="3GiB")
    with Client(spec, output="numpy", memory="3GiB") as client:
        seen, most = [], 0
        for batch in client:
            assert batch["blob"].type == pa.binary()
            content = np.frombuffer(batch["blob"].buffers()[2], np.uint8, 20 * size)
            assert (content.reshape(20, size)[:, [0, -1]] == batch["row"][:, None]).all()
            seen += batch["row"].tolist()
            most = most or client.stats()["shared_bytes"]
    assert most > 2 << 30
    assert sorted(seen) == sorted(list(range(10)) * (count // 10))
