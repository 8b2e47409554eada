"""Converting fuses with `prepare`: the store keeps the prepared rows, and not the converted."""

import gzip
import shutil

import numpy as np
import pytest
from order.reference import take

from shmloader import Client, Prepare, Source, Spec
from support.converting import archive, lines

FILES, ROWS, TEXT_BYTES = 8, 50, 8000
RAW_BYTES = FILES * ROWS * TEXT_BYTES


def text(number):
    return f"{number:08}" * (TEXT_BYTES // 8)


def write(kind, folder, *, schemas=1):
    """Gives the source, and the column that has the text."""
    folder.mkdir()
    for file in range(FILES):
        numbers = range(file * ROWS, (file + 1) * ROWS)
        if kind == "jsonl":
            rows = ({"id": n, "text": text(n), f"key {file % schemas}": 1} for n in numbers)
            (folder / f"{file}.jsonl.gz").write_bytes(gzip.compress(lines(rows), 1))
        elif kind == "webdataset":
            members = [(f"{n}.txt", text(n).encode()) for n in numbers]
            (folder / f"{file}.tar").write_bytes(archive(members))
        else:
            for number in numbers:
                (folder / f"{number}.txt").write_text(text(number))
    return Source(folder, format=kind), {"jsonl": "text", "webdataset": "txt"}.get(kind, "bytes")


def first_number(table):
    return {"n": [int(value[:8]) for value in table.column(0).to_pylist()]}


def with_draws(table):
    return {"n": table["id"], "draw": np.random.randint(1 << 30, size=len(table))}


def fails(table):
    raise AssertionError("these rows are in the store")


def disk_bytes(store):
    return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())


def rows(spec, store, **options):
    with Client(spec, output="numpy", store=store, **options) as client:
        return take(client, len(client))


@pytest.mark.parametrize("kind", ["jsonl", "webdataset", "files"])
def test_only_prepared_rows_stay_and_the_next_client_converts_nothing(kind, tmp_path):
    (source, column), store = write(kind, tmp_path / "data"), tmp_path / "store"
    expected = [{"n": list(range(FILES * ROWS))}]
    spec = Spec(source, FILES * ROWS, prepare=Prepare(first_number, columns=[column], key="v1"))
    assert rows(spec, store) == expected
    assert disk_bytes(store) < RAW_BYTES / 50
    again = Spec(source, FILES * ROWS, prepare=Prepare(fails, columns=[column], key="v1"))
    with Client(again, output="numpy", store=store) as client:
        assert take(client, 1) == expected
        assert client.stats()["store"]["written_bytes"] < RAW_BYTES / 50


def test_a_store_that_cannot_hold_the_converted_rows_gives_the_same_batches(tmp_path):
    source, _ = write("jsonl", tmp_path / "data")
    spec = Spec(source, 40, prepare=Prepare(with_draws, columns=["id", "text"]), shuffle=True)
    expected = rows(spec, tmp_path / "large")
    assert sorted(n for batch in expected for n in batch["n"]) == list(range(FILES * ROWS))
    assert rows(spec, tmp_path / "small", store_size=RAW_BYTES * 2 // 3) == expected


def test_discarded_rows_are_converted_again_for_another_part_or_after_a_loss(tmp_path):
    (source, _), store = write("jsonl", tmp_path / "data", schemas=3), tmp_path / "store"
    spec = Spec(source, 10, prepare=Prepare(with_draws, columns=["id", "text"]))
    first, second = spec.split([0.5, 0.5], by="id")
    batches = rows(first, store)
    with Client(second, output="numpy", store=store, prefetch=0) as client:
        others = take(client, len(client))
        shutil.rmtree(store)
        client.reset(0)
        assert take(client, len(client)) == others
    assert sorted(n for batch in batches + others for n in batch["n"]) == list(range(FILES * ROWS))
    assert disk_bytes(store) < RAW_BYTES / 50
