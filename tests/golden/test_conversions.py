"""Where converted files are cut decides their shuffled order, so it is a stored format too.

A failure here means that users' checkpoints would break. Leave `conversions.json` alone.
"""

import gzip
import json
from pathlib import Path

import pytest
from order.reference import take

from shmloader import Client, Source, Spec
from support.converting import archive, lines

RECORD = Path(__file__).with_name("conversions.json")
#: About 18 MiB in all, which makes three shards.
TEXTS = ["x" * (number * 7919 % 30_000) for number in range(1250)]


def source(kind, folder):
    if kind == "files":
        for number, text in enumerate(TEXTS):
            (folder / str(number % 11)).mkdir(exist_ok=True)
            (folder / str(number % 11) / f"{number}.txt").write_text(text)
    elif kind == "webdataset":
        members = [(f"{number}.txt", text.encode()) for number, text in enumerate(TEXTS)]
        (folder / "a.tar").write_bytes(archive(members))
    else:
        content = lines({"text": text} for text in TEXTS)
        (folder / "a.jsonl").write_bytes(gzip.compress(content, 1) if kind == "gzip" else content)
    return Source(folder, format="jsonl" if kind == "gzip" else kind)


def observe(kind, folder, state=None):
    spec = Spec(source(kind, folder), 6, columns=["_row"], shuffle=True, shuffle_window=1024)
    with Client(spec, output="numpy") as client:
        client.reset(0, 100) if state is None else client.load_state_dict(state)
        seen = {"state": state or client.state_dict(), "rows": take(client, 3)}
        client.reset(1)
        return seen | {"later": take(client, 3)}


@pytest.mark.parametrize("kind", ["jsonl", "gzip", "webdataset", "files"])
def test_a_saved_state_still_gives_the_recorded_rows(kind, tmp_path):
    recorded = json.loads(RECORD.read_text())["jsonl" if kind == "gzip" else kind]
    assert observe(kind, tmp_path, recorded["state"]) == recorded
