"""A step whose output changes must get a new version, or stores would go on giving the old output.

When this fails, raise the step's number in `VERSIONS`, and put the line that the failure shows in
`RECORDED`. A step's entries are found as those that are made again when its version changes.
"""

import hashlib
import os
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

from shmloader import Client, Column, Pack, Series, Spec
from shmloader.cache.keys import VERSIONS
from shmloader.dataset import streamed
from shmloader.workers.storage.entries import Entry
from support.converting import archive, lines
from support.stores import entries

pytestmark = pytest.mark.in_process

#: Each step's version, and the digest of what it makes of the files below.
RECORDED = {
    "footers": (5, "efdfa05f95484b11"),
    "describe": (1, "57015813bf48bdd7"),
    "resolve": (4, "6506ce29937673b3"),
    "count": (1, "284b456bc12dcbce"),
    "keys": (1, "bcf629b32067dc07"),
    "probe": (1, "26c0aeea969c38b2"),
    "convert": (5, "4d7da2d6c3a69612"),
    "starts": (2, "5d0e60467b8bacc7"),
    "block": (2, "584fa68cb5f5a1a9"),
    "permutation": (1, "c854541aecdc0159"),
}

GOLDEN = Path(__file__).parents[1] / "golden" / "data"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Runs specs that reach every step, and gives the store's entries."""
    monkeypatch.setattr(np, "empty", np.zeros)  # Or the padding in a block would be arbitrary.
    monkeypatch.setattr(streamed, "_LEAST_CONVERTED_BYTES", 0)
    for name in ("rows", "arrow"):
        shutil.copytree(GOLDEN / name, tmp_path / name)
    rows = [
        {"n": n, "tokens": list(range(n % 9)), "o": {"a": n / 4}, "s": "é" * n} for n in range(40)
    ]
    (tmp_path / "a.jsonl").write_bytes(lines([*rows, {"n": 40, "o": {"b": "x"}}]))
    (tmp_path / "a.tar").write_bytes(archive((f"{n}.txt", b"x" * n) for n in range(9)))
    (tmp_path / "long.jsonl").write_bytes(lines({"n": n} for n in range(20_000)))
    (tmp_path / "turns.jsonl").write_bytes(lines({"k": n % 2, "n": n} for n in range(9)))
    json, padded = (
        tmp_path / "a.jsonl",
        {"t": Column("tokens", length=6), "a": Column("o.a", fill=0)},
    )
    specs = [
        Spec(tmp_path / "rows", 8, on_error="mask"),
        Spec(tmp_path / "arrow", 8),
        Spec(json, 8, columns=["n"]).split([0.5, 0.5], by="n")[0],
        Spec(tmp_path / "a.tar", 8),
        Spec(json, 8, columns=["n", "o", "s"], filter=[("n", ">", 3)]),
        Spec(json, 8, columns=padded, filter=[("n", "<", 40)]),
        Spec(json, 2, pack=Pack("tokens", 16, eos=9), filter=[("n", "<", 40)]),
        Spec(json, 2, pack=Pack("tokens", 16, split=False), filter=[("n", "<", 40)]),
        Spec(tmp_path / "long.jsonl", 1000, shuffle=True),
        Spec(json, 8, columns=["n", "s"], series=Series(3, time="o.a"), filter=[("n", "<", 40)]),
        Spec(tmp_path / "turns.jsonl", 8, series=Series(2, by="k")),
        Spec(tmp_path / "turns.jsonl", 2, shuffle=True, steps_per_epoch=1, columns=["n"]),
    ]

    def load():
        options = {"output": "numpy", "store": tmp_path / "store", "cache": "disk", "workers": 1}
        for spec in specs:
            with Client(spec, memory="256KiB" if spec.shuffle else None, **options) as client:
                list(client)
        return set(entries(tmp_path / "store"))

    return load


def digest_of(paths, home):
    """Messages name the files, so responses are unpacked, and their folder is left out."""
    contents = []
    for path in paths:
        with Entry(os.fspath(path)) as entry:
            content = entry.note + entry.content()
            if os.fsencode(home) in content:
                content = (
                    repr(msgspec.msgpack.decode(entry.content())).replace(str(home), "").encode()
                )
        contents.append(hashlib.sha256(content).digest())
    return hashlib.sha256(b"".join(sorted(contents))).hexdigest()[:16]


def test_a_step_whose_output_has_changed_has_a_new_version(load, monkeypatch, tmp_path):
    known, found = load(), {}
    assert load() == known
    for step, version in list(VERSIONS.items()):
        monkeypatch.setitem(VERSIONS, step, version + 1)
        made_again = load() - known
        assert made_again, f"no spec of this test reaches the step {step!r}"
        known |= made_again
        found[step] = (version, digest_of(made_again, tmp_path))
    unraised = [
        s for s, now in found.items() if RECORDED.get(s, now) != now and RECORDED[s][0] == now[0]
    ]
    assert not unraised, (
        f"the output of {unraised} has changed, so raise VERSIONS; it is now {found}"
    )
    assert found == RECORDED, f"record the new versions: {found}"
