"""States of version 3 load, and go on with the rows that followed them when they were saved."""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from shmloader import Balance, Buckets, Client, Column, Mix, Pack, Series, Source, Spec

pytestmark = pytest.mark.in_process

HERE = Path(__file__).parent
PAGED = HERE / "data" / "paged"
SAVED_AT, FOLLOWING = 7, 150


def specs(folder):
    """`paged` has two row groups of 6,000 rows, in pages of 16 KiB with an offset index."""
    np.save(folder / "rows.npy", np.arange(1 << 21, dtype=np.int32).reshape(-1, 512))
    (np.arange(700_001) % 50_000).astype("<u2").tofile(folder / "ids.bin")
    lines = (json.dumps({"id": n, "text": "x" * (n % 300)}) + "\n" for n in range(9000))
    (folder / "rows.jsonl").write_text("".join(lines))
    ids = Source(folder / "ids.bin", format="tokens", options={"dtype": "uint16"})
    window = {"shuffle": True, "shuffle_window": "128KiB", "seed": 3}
    endless = window | {"steps_per_epoch": 100, "lanes": 2}
    lists = {"id": "id", "tokens": Column("tokens", length="longest")}
    return {
        "default window": Spec(folder / "rows.npy", 64, shuffle=True, lanes=4),
        "long rows": Spec(folder / "rows.npy", 64, **window),
        "pages": Spec(PAGED, 96, columns=["id"], **window, lanes=3),
        "converted": Spec(folder / "rows.jsonl", 96, columns=["id"], **window),
        "flat": Spec(ids, 8, pack=Pack("tokens", 1024, eos=1), **endless),
        "packed": Spec(PAGED, 16, columns=["tokens"], pack=Pack("tokens", 128), **window),
        "whole": Spec(
            PAGED, 16, columns=["tokens"], pack=Pack("tokens", 128, split=False), **window
        ),
        "mix": Spec(Mix([PAGED, folder / "rows.jsonl"], [3, 1]), 96, columns=["id"], **endless),
        "buckets": Spec(PAGED, 96, columns=lists, buckets=Buckets("tokens", [8, 32]), **window),
        "balance": Spec(PAGED, 96, columns=["id"], balance=Balance("kind"), **endless),
        "series": Spec(PAGED, 96, columns=["id"], series=Series(4, by="kind"), **window),
    }


def digest_of_next(client):
    digest = hashlib.sha256()
    for batch in itertools.islice(client.repeat(), FOLLOWING):
        for name in sorted(batch):
            digest.update(batch[name].astype("<i8").tobytes())
    return digest.hexdigest()[:32]


@pytest.fixture(scope="module")
def by_name(tmp_path_factory):
    return specs(tmp_path_factory.mktemp("orders"))


@pytest.mark.parametrize(("name", "saved"), json.loads((HERE / "orders.json").read_text()).items())
def test_a_state_goes_on_with_the_same_rows(by_name, name, saved):
    with Client(by_name[name], output="numpy") as client:
        client.load_state_dict(saved["state"])
        assert client.step == SAVED_AT
        assert digest_of_next(client) == saved["following"]
