"""Each recipe of the manual runs by itself, and gives the rows that it promises."""

import gzip
import json
import re
import wave
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.processes import ROOT

INTRODUCTION, *SECTIONS = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")
RECIPES = {text.partition("\n")[0]: text for text in SECTIONS if "```python" in text}
DAY = 300


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(title, **names):
    """The batches that a recipe trains on, and the names that it leaves."""
    batches = []
    names |= {"train": batches.append, "model": lambda price: price < 30, "__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", INTRODUCTION + RECIPES[title], re.DOTALL):
        exec(block, names)
    return [{key: np.asarray(value) for key, value in batch.items()} for batch in batches], names


def joined(batches, name):
    return np.concatenate([batch[name] for batch in batches])


def new_file(name):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    return path


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write_day(day):
    ids = np.arange(DAY) + (day - 1) * DAY
    table = {
        "id": ids,
        "user": ids % 97,
        "age": [None if n % 5 == 0 else n for n in ids],
        "price": ids.astype(np.float32),
        "history": [list(range(n % 70)) for n in ids],
        "clicked": ids % 3 == 0,
    }
    pq.write_table(pa.table(table), new_file(f"clicks/day={day}/a.parquet"), row_group_size=64)


@pytest.fixture
def clicks(empty_folder):
    write_day(1)
    write_day(2)


def test_every_recipe_is_run_here():
    elsewhere = {"Fine-tuning"}  # It is run in tests/integrations, where Transformers is imported.
    assert {*re.findall(r'run\("([^"]+)"', Path(__file__).read_text()), *elsewhere} == set(RECIPES)


def test_pretraining_gives_every_token_once_in_shuffled_rows():
    texts = [f"document {n:06}" for n in range(256)]  # With its end, each has 16 tokens.
    for half in (0, 1):
        lines = json_lines({"text": text} for text in texts[half * 128 :][:128])
        new_file(f"web/{half}.jsonl.gz").write_bytes(gzip.compress(lines))
    batches, _ = run("Pretraining from raw text")
    assert [batch["tokens"].shape for batch in batches] == [(8, 128)] * 4
    found = bytes(joined(batches, "tokens").ravel().tolist()).decode().split("\0")[:-1]
    assert found != texts == sorted(found)


def test_annealing_mixes_in_the_new_source_and_repeats_no_row_of_the_old():
    for name, first in (("web", 0), ("books", 1000)):
        table = pa.table({"tokens": [[first + n] * 16 for n in range(120)]})
        pq.write_table(table, new_file(f"tokens/{name}/a.parquet"))
    batches, _ = run("Annealing")
    assert [len(batch["tokens"]) for batch in batches] == [8] * 10 + [16] * 10
    assert [(batch["tokens"][:, 0] >= 1000).sum() for batch in batches] == [0] * 10 + [12] * 10
    assert sorted(joined(batches, "tokens")[:, 0]) == [*range(120), *range(1000, 1120)]


def test_each_image_comes_with_its_folders_label():
    pillow = pytest.importorskip("PIL.Image")
    for n in range(8):
        image = pillow.new("RGB", (64, 48), (n, n, n))
        image.save(new_file(f"photos/{'cats' if n < 3 else 'dogs'}/{n}.png"))
    batches, _ = run("Images")
    pixels, labels = joined(batches, "x"), joined(batches, "y")
    assert (pixels.shape, pixels.dtype) == ((8, 224, 224, 3), np.uint8)
    found = zip(pixels.mean(axis=(1, 2, 3)), labels, strict=True)
    assert sorted(found) == [(n, n >= 3) for n in range(8)]


def test_each_clip_comes_with_its_samples_in_the_least_bucket_that_fits():
    lengths = [100, 16_000, 16_001, 9000, 60_000, 30_000]
    for n, length in enumerate(lengths):
        with wave.open(str(new_file(f"clips/{n % 2}/{n}.wav")), "wb") as clip:
            clip.setparams((1, 2, 16_000, 0, "NONE", ""))
            clip.writeframes(np.full(length, -1 - n, np.int16).tobytes())
    found = []
    for batch in run("Audio")[0]:
        for audio, kept, y in zip(batch["audio"], batch["audio_length"], batch["y"], strict=True):
            found.append(n := -1 - int(audio[0]))
            assert (len(audio), y) == (16_000 if lengths[n] <= 16_000 else 48_000, n % 2)
            assert kept == min(lengths[n], 48_000)
            assert audio.tolist() == [-1 - n] * kept + [0] * (len(audio) - kept)
    assert sorted(found) == list(range(6))


def test_a_recommender_gets_filled_numbers_and_each_users_last_clicks(clicks):
    found = []
    for batch in run("Recommenders")[0]:
        histories = np.split(batch["history"], batch["history_offsets"][1:-1])
        for (age, price), history, y in zip(batch["dense"], histories, batch["y"], strict=True):
            found.append(n := int(price))
            assert (age, y) == (n if n % 5 else 0, n % 3 == 0)
            assert history.tolist() == list(range(n % 70))[-50:]
    assert sorted(found) == list(range(2 * DAY))


def test_the_parts_of_a_split_share_no_user_and_hold_every_row(clicks):
    batches, names = run("Splits")
    with names["Client"](names["held_out"], output="numpy") as client:
        rest = list(client)
    assert not set(joined(batches, "user")) & set(joined(rest, "user"))
    assert sorted(joined(batches + rest, "price")) == list(range(2 * DAY))
    assert 0 < len(rest) < len(batches) / 3


def test_evaluation_counts_each_row_once(clicks):
    _, names = run("Exact evaluation")
    assert names["rows"] == 2 * DAY
    assert names["accuracy"] == np.mean([(n < 30) == (n % 3 == 0) for n in range(2 * DAY)])


def test_inference_writes_each_rows_result_beside_its_origin(clicks):
    run("Batch inference")
    rows = pq.read_table("results.parquet").to_pylist()
    assert [(Path(row["file"]).parent.name, row["row"], row["result"]) for row in rows] == [
        (f"day={day}", n, day == 1 and n < 30) for day in (1, 2) for n in range(DAY)
    ]


def test_a_new_day_joins_after_the_interrupted_epoch_is_finished(clicks):
    batches, _ = run("A new day's data", write_next_day=lambda: write_day(3))
    ids = joined(batches, "id")
    assert sorted(ids[: 2 * DAY]) == list(range(2 * DAY))
    assert sorted(ids[2 * DAY :]) == list(range(3 * DAY))
    assert (joined(batches, "day") == ids // DAY + 1).all()
