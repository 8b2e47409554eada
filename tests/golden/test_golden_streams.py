"""The order of a streamed, prepared and packed source is a stored format.

A failure here means that users' checkpoints would break. To record a new case, add it to `CASES`
and run this file with `tests` on the import path.
"""

import json
import tempfile
from pathlib import Path

import pytest
from order.reference import take

from shmloader import Client, Pack, Prepare, Spec

pytestmark = pytest.mark.in_process

RECORD = Path(__file__).with_name("streams.json")
BEFORE, AFTER = 2, 3
#: Steps in the first segments, in later ones, and in the second pass.
STEPS = (0, 60, 400, 1500, 4000)


def spell(table):
    return {"tokens": [[n + 2] * (1 + n % 3) for n in table["id"].to_pylist()]}


#: Files, their lines, and the Spec's other fields. The second has enough bytes to come in rounds.
CASES = {
    "heads": (8, 1200, {"prepare": spell, "pack": Pack("tokens", 8, eos=1)}),
    "rounds": (32, 700, {"prepare": spell, "pack": Pack("tokens", 8, split=False), "lanes": 2}),
    "keyed": (8, 1200, {"prepare": Prepare(spell, key="v1"), "pack": Pack("tokens", 8, eos=1)}),
}


def spec_of(name, folder):
    files, lines, fields = CASES[name]
    for file in range(files):
        ids = range(file * lines, (file + 1) * lines)
        rows = (f'{{"id": {n}, "text": "{"x" * (1000 + n * 37 % 1201)}"}}\n' for n in ids)
        (folder / f"{file:02}.jsonl").write_text("".join(rows))
    return Spec(folder, 2, shuffle=True, seed=7, steps_per_epoch=10**6, **fields)


def tokens(client, count):
    return [batch["tokens"] for batch in take(client, count)]


def recorded(spec):
    """A state with the batches that follow it, and the batches at `STEPS`."""
    with Client(spec, output="numpy") as client:
        take(client, BEFORE)
        found = {"state": client.state_dict(), "following": tokens(client, AFTER), "steps": []}
        for step in STEPS:
            client.reset(0, step)
            found["steps"] += tokens(client, 1)
    if not isinstance(spec.prepare, Prepare) or spec.prepare.key is None:
        del found["state"]["functions"]  # Without a key, it differs between versions of Python.
    return found


@pytest.mark.parametrize("name", CASES)
def test_a_committed_state_of_a_stream_is_followed_by_the_recorded_batches(name, tmp_path):
    record = json.loads(RECORD.read_text())[name]
    (tmp_path / "data").mkdir()
    with Client(spec_of(name, tmp_path / "data"), output="numpy", store=tmp_path / "store") as one:
        one.load_state_dict(record["state"])
        assert tokens(one, AFTER) == record["following"]
        for step, batch in zip(STEPS, record["steps"], strict=True):
            one.reset(0, step)
            assert tokens(one, 1) == [batch], step


if __name__ == "__main__":
    records = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for name in (name for name in CASES if name not in records):
        with tempfile.TemporaryDirectory() as folder:
            records[name] = recorded(spec_of(name, Path(folder)))
    lines = ",\n".join(f'"{name}": {json.dumps(record)}' for name, record in records.items())
    RECORD.write_text(f"{{\n{lines}\n}}\n")
