"""Each section of the manual's guides runs by itself, and gives the rows that it promises."""

import gzip
import json
import logging
import re
from pathlib import Path

import av
import boto3
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import tokenizers
from test_docs import GUIDES, sections

from support.processes import run_script

PAGES = [sections(name) for name in GUIDES]
RECIPES = {
    title: page[""] + code for page in PAGES for title, code in page.items() if title and code
}
DAY = 300


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(title, **names):
    """The batches that a recipe trains on, and the names that it leaves."""
    batches = []
    names |= {"train": batches.append, "model": lambda price: price < 30, "__name__": "__main__"}
    exec(RECIPES[title], names)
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


@pytest.fixture
def byte_tokenizer(empty_folder, monkeypatch):
    """Each character of ASCII is its own id."""
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    model = tokenizers.models.BPE({chr(n): n for n in range(128)}, [])
    tokenizers.Tokenizer(model).save("tokenizer.json")


@pytest.fixture
def token_sources(byte_tokenizer):
    for name, first in (("web", 0), ("books", 1000)):
        table = pa.table({"tokens": [[first + n] * 16 for n in range(120)]})
        pq.write_table(table, new_file(f"tokens/{name}/a.parquet"))


@pytest.fixture
def s3(monkeypatch):
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (moto := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*moto.get_host_and_port()))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    yield (client := boto3.Session().client("s3"))
    client.close()
    moto.stop()


def test_every_recipe_is_run_here():
    titles = [title for page in PAGES for title, code in page.items() if title and code]
    tested = re.findall(r'(?:run\(|RECIPES\[)"([^"]+)"', Path(__file__).read_text())
    assert sorted(tested) == sorted(titles)


def test_pretraining_gives_every_token_once_in_shuffled_rows(byte_tokenizer):
    texts = [f"document {n:06}" for n in range(256)]  # With its end, each has 16 tokens.
    for half in (0, 1):
        lines = json_lines({"text": text} for text in texts[half * 128 :][:128])
        new_file(f"web/{half}.jsonl.gz").write_bytes(gzip.compress(lines))
    batches, _ = run("Tokenise and pack")
    assert [batch["tokens"].shape for batch in batches] == [(8, 128)] * 4
    found = bytes(joined(batches, "tokens").ravel().tolist()).decode().split("\0")[:-1]
    assert found != texts == sorted(found)


def test_a_corpus_in_a_bucket_is_streamed_through_a_store_there(byte_tokenizer, s3, tmp_path):
    s3.create_bucket(Bucket="corpus")
    rng, texts = np.random.default_rng(0), set()
    for number in range(8):  # Together they are too large to be built whole.
        own = [rng.bytes(500).hex() for _ in range(1500)]
        packed = pa.compress(json_lines({"text": text} for text in own), "zstd", asbytes=True)
        s3.put_object(Bucket="corpus", Key=f"web/{number}.jsonl.zst", Body=packed)
        texts.update(own)
    before = "batches = []\ntrain = lambda batch: batches.append(batch['tokens'])\n"
    after = "import numpy\nnumpy.save('tokens.npy', batches)\n"
    run_script(tmp_path, before + RECIPES["Stream a large corpus"] + after)
    tokens = np.load("tokens.npy")
    assert tokens.shape == (3, 64, 2048)
    found = bytes(tokens.ravel().tolist()).decode().split("\0")[:-1]
    assert len(set(found)) == len(found) == tokens.size // 1001 and set(found) <= texts
    assert s3.list_objects_v2(Bucket="corpus", Prefix="store/")["KeyCount"]


def test_a_flat_file_gives_each_run_of_its_ids_once(byte_tokenizer):
    np.arange(4096, dtype="uint16").tofile("train.bin")
    rows = joined(run("Token files")[0], "tokens").tolist()
    assert rows != sorted(rows) == np.arange(4096).reshape(-1, 256).tolist()


def test_a_mix_gives_each_batch_its_shares(token_sources):
    batches, names = run("Mix sources")
    assert [(batch["tokens"][:, 0] >= 1000).sum() for batch in batches] == [2] * 10
    assert {each["name"]: each["rows"] for each in names["progress"]} == {"web": 60, "books": 20}


def test_annealing_mixes_in_the_new_source_and_repeats_no_row_of_the_old(token_sources):
    batches, _ = run("Change a run")
    assert [len(batch["tokens"]) for batch in batches] == [8] * 10 + [16] * 10
    assert [(batch["tokens"][:, 0] >= 1000).sum() for batch in batches] == [0] * 10 + [12] * 10
    assert sorted(joined(batches, "tokens")[:, 0]) == [*range(120), *range(1000, 1120)]


def test_each_image_comes_with_its_folders_label():
    for n in range(8):
        image = PIL.Image.new("RGB", (64, 48), (n, n, n))
        image.save(new_file(f"photos/{'cats' if n < 3 else 'dogs'}/{n}.png"))
    batches, _ = run("Classification")
    pixels, labels = joined(batches, "x"), joined(batches, "y")
    assert (pixels.shape, pixels.dtype) == ((8, 224, 224, 3), np.uint8)
    found = zip(pixels.mean(axis=(1, 2, 3)), labels, strict=True)
    assert sorted(found) == [(n, n >= 3) for n in range(8)]


def test_imagenet_is_evaluated_on_centre_crops_with_the_training_labels():
    photo = PIL.Image.effect_mandelbrot((400, 320), (-2, -1, 1, 1), 20).convert("RGB")
    for folder in ("train/a", "train/b", "train/c", "val/a", "val/c"):
        photo.save(new_file(f"imagenet/{folder}/1.png"))
    (batch,), _ = run("Evaluation")
    assert batch["y"][batch["_mask"]].tolist() == [0, 2]
    expected = photo.resize((320, 256), PIL.Image.BILINEAR).crop((48, 16, 272, 240))
    assert np.abs(batch["x"][0] - np.asarray(expected, int)).max() <= 2


def test_a_mask_stays_on_its_image():
    lines = ["image,mask"]
    for n in range(8):
        ids = np.random.default_rng(n).choice([0, 50, 250], (4, 5)).astype(np.uint8)
        mask = PIL.Image.fromarray(ids.repeat(80, 0).repeat(80, 1))
        mask.save(new_file(f"scenes/masks/{n}.png"))
        mask.convert("RGB").save(new_file(f"scenes/images/{n}.png"))
        lines.append(f"images/{n}.png,masks/{n}.png")
    new_file("scenes/train.csv").write_text("\n".join(lines))
    batches, _ = run("Segmentation")
    pixels, ids = joined(batches, "x"), joined(batches, "ids")
    assert set(np.unique(ids)) == {0, 50, 250}
    assert (pixels[..., 0] == ids).mean(axis=(1, 2)).min() > 0.9


def test_boxes_stay_on_their_objects():
    picture = PIL.Image.new("RGB", (300, 200))
    picture.paste("white", box := (90, 70, 150, 130))
    picture.save(new_file("street/a.png"))
    new_file("street/train.jsonl").write_bytes(json_lines([{"path": "a.png", "boxes": [box]}] * 16))
    batches, _ = run("Detection")
    assert joined(batches, "is_seen").tolist() == [[True] + [False] * 19] * 16
    for pixels, boxes in zip(joined(batches, "x"), joined(batches, "boxes"), strict=True):
        found = PIL.Image.fromarray(pixels[..., 0] > 127).getbbox()
        np.testing.assert_allclose(boxes[0] * 128, found, atol=1)


def test_each_clip_comes_with_its_text_in_the_least_bucket_that_fits():
    seconds, lines = [0.25, 1, 1.5, 0.5, 4, 3], ["path,seconds,text"]
    for n, length in enumerate(seconds):
        samples = np.full(int(length * 8000), (n + 1) / 8)
        soundfile.write(new_file(f"speech/{n}.flac"), samples, 8000)
        lines.append(f"{n}.flac,{length},clip {n}")
    new_file("speech/train.csv").write_text("\n".join(lines))
    found = []
    for batch in run("Speech")[0]:
        rows = zip(batch["audio"], batch["audio_length"], batch["text"], strict=True)
        for audio, kept, text in rows:
            found.append(n := int(bytes(text[5:6])))
            assert len(audio) == 16_000 * min(b for b in (1, 3, 10) if b >= seconds[n])
            assert kept == 16_000 * seconds[n] and not audio[kept:].any()
            assert audio[kept // 2] == pytest.approx((n + 1) / 8, abs=1e-3)
    assert sorted(found) == list(range(6))


def test_each_sound_is_cropped_or_padded_and_has_its_folders_label():
    for n, seconds in enumerate([1, 2, 3, 4]):
        samples = np.full(seconds * 8000, (n + 1) / 8)
        soundfile.write(new_file(f"sounds/{n // 2}/{n}.wav"), samples, 8000)
    (batch,), _ = run("Sound classification")
    numbers = np.rint(batch["x"][:, 8000] * 8 - 1)
    assert batch["x"].shape == (4, 32_000) and sorted(numbers) == [0, 1, 2, 3]
    assert (batch["y"] == numbers // 2).all()
    assert (batch["x_length"] == np.where(numbers, 32_000, 16_000)).all()


def test_each_video_gives_frames_a_fifth_of_a_second_apart():
    for label in (0, 1):
        with av.open(new_file(f"videos/{label}/a.mp4"), "w") as film:
            stream = film.add_stream("libx264", 25, {"crf": "0"})
            for shade in range(120 * label + 10, 120 * label + 110):
                frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), shade, np.uint8))
                film.mux(stream.encode(frame))
            film.mux(stream.encode())
    (batch,), _ = run("Video classification")
    shades = batch["x"].mean(axis=(2, 3, 4))
    assert sorted(batch["y"]) == [0, 1] and (shades[:, 0] // 120 == batch["y"]).all()
    np.testing.assert_allclose(np.diff(shades), 5, atol=2.5)


def test_a_forecast_has_each_run_of_days_before_the_held_out_ones():
    rows = (f"{day},s{store},{1000 * store + day}\n" for day in range(60) for store in range(3))
    new_file("sales.csv").write_text("day,store,sold\n" + "".join(rows))
    batches, _ = run("Forecasting")
    found = np.hstack([joined(batches, "past"), joined(batches, "future")]).tolist()
    starts = [1000 * store + day for store in range(3) for day in range(50 - 34)]
    assert sorted(found) == [list(range(start, start + 35)) for start in starts]


def test_action_chunks_stay_within_the_episodes_of_one_part():
    for episode in range(20):
        steps = np.arange(20)
        table = {"episode_index": [episode] * 20, "frame_index": steps}
        table["state"] = table["action"] = [[episode, step] for step in steps]
        pq.write_table(pa.table(table), new_file(f"episodes/episode_{episode:03}.parquet"))
    batches, _ = run("Robot action chunks")
    states = joined(batches, "state").tolist()
    episodes = sorted({episode for episode, _ in states})
    assert 10 < len(episodes) < 20
    assert sorted(states) == [[episode, step] for episode in episodes for step in range(5)]
    expected = [[[episode, step + n] for n in range(16)] for episode, step in states]
    assert joined(batches, "actions").tolist() == expected


def test_ids_and_standardised_numbers_come_from_the_training_part():
    rows = (f"{['Oslo', 'Bern', ''][n % 3]},{30.5 + n}\n" for n in range(300))
    new_file("homes.csv").write_text("city,area\n" + "".join(rows))
    batches, names = run("Vocabularies and standardised numbers")
    area = joined(batches, "area")
    assert (area.mean(), area.std()) == pytest.approx((0, 1), abs=1e-4)
    numbers = np.rint(area * names["deviation"] + names["mean"] - 30.5).astype(int)
    assert joined(batches, "city").tolist() == [[2, 1, 0][n % 3] for n in numbers]


def test_a_rare_class_fills_half_of_each_batch():
    rows = (f"{n},{int(n < 10)}\n" for n in range(640))
    new_file("visits.csv").write_text("id,label\n" + "".join(rows))
    batches, _ = run("Rare classes")
    assert [batch["label"].sum() for batch in batches] == [32] * 10
    assert (joined(batches, "label") == (joined(batches, "id") < 10)).all()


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
    batches, names = run("Hold out users")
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
