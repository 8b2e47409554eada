"""Only damage is corruption, since corruption is what may be masked."""

import errno

import pyarrow as pa
import pytest

from shmloader import DataError
from shmloader.workers.formats.parquet import shard
from shmloader.workers.storage.handle import Corruption
from support.pieces import ranges_of, reader_of, values_of
from support.reading import write

NOT_DAMAGE = [
    TypeError("a bug"),
    KeyError("a bug"),
    ValueError("a bug"),
    AssertionError(),
    RecursionError(),
    MemoryError(),
    RuntimeError("can't start new thread"),
    OSError(errno.EMFILE, "Too many open files"),
    OSError("Couldn't deserialize thrift: std::bad_alloc"),
    OSError("ZSTD decompression failed: Allocation error : not enough memory"),
    pa.ArrowException("Unknown error: Failed to launch worker thread"),
    pa.ArrowMemoryError("malloc of size 64 failed"),
    pa.ArrowNotImplementedError("a new encoding"),
]
DAMAGE = [OSError("Corrupt snappy compressed data."), pa.ArrowInvalid("Index not in bounds")]


@pytest.mark.parametrize("error", NOT_DAMAGE + DAMAGE, ids=repr)
def test_a_fault_while_reading_names_the_file_and_is_corruption_only_if_it_is_damage(
    tmp_path, monkeypatch, error
):
    def fail(*arguments, **options):
        raise error

    (piece,) = ranges_of(write(tmp_path / "a.parquet", {"x": [1]}))
    monkeypatch.setattr(shard, "_open", fail)
    with pytest.raises(DataError, match=r"a\.parquet") as caught:
        values_of(reader_of("x"), piece, "x")
    assert isinstance(caught.value, Corruption) == (error in DAMAGE)
