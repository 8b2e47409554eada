"""`Audio` gives what soundfile and soxr give for the whole file."""

import io

import numpy as np
import pytest
import soundfile

from shmloader import Audio, Buckets, Client, DataError, Spec, SpecError
from support.data import public_data
from support.media import decoded, heard, sound, table_of

pytestmark = pytest.mark.in_process

FILES = [
    sound(3),
    sound(3, 44_100, 2),
    sound(3, 8000, format="FLAC"),
    sound(3, 22_050, 2, format="MP3"),
    sound(3, 32_000, format="OGG"),
    sound(3, 48_000, 2, format="OGG", subtype="OPUS"),
    sound(0.2, 11_025, 3),
]


def assert_is_part_of(clip, whole, first):
    # A lossy decoder that starts anew rounds a little differently.
    np.testing.assert_allclose(clip, whole[first : first + len(clip)], atol=2e-3)


def start_of(clip, whole):
    fits = np.convolve(whole, clip[::-1], "valid")
    return int((2 * fits - np.convolve(whole**2, np.ones(len(clip)), "valid")).argmax())


@pytest.mark.parametrize("crop", ["start", "center", "random"])
def test_a_crop_is_that_part_of_the_whole_file(tmp_path, crop):
    rows = decoded(table_of(tmp_path, a=FILES), Audio("a", 16_000, 4000, crop=crop))
    assert (rows["x"].dtype, rows["x"].shape) == (np.float32, (len(FILES), 4000))
    starts = []
    for clip, length, data in zip(rows["x"], rows["x_length"], FILES, strict=True):
        whole = heard(data, 16_000).mean(axis=1)
        assert length == min(len(whole), 4000) and not clip[length:].any()
        known = {"start": 0, "center": (len(whole) - length) // 2}
        starts.append(known[crop] if crop in known else start_of(clip[:length], whole))
        assert_is_part_of(clip[:length], whole, starts[-1])
    assert crop != "random" or len(set(starts)) == len(FILES)


@pytest.mark.parametrize("crop", ["start", "center"])
def test_real_recordings_are_decoded_as_the_libraries_decode_them(tmp_path, crop):
    paths = sorted(public_data("audio").iterdir())
    source = table_of(tmp_path, a=[path.name for path in paths])
    rows = decoded(source, Audio("a", 24_000, 12_000, crop=crop, root=paths[0].parent))
    for clip, path in zip(rows["x"], paths, strict=True):
        whole = heard(path.read_bytes(), 24_000).mean(axis=1)
        assert_is_part_of(clip, whole, (len(whole) - 12_000) // 2 if crop == "center" else 0)


def test_channels_are_kept_or_repeated_and_never_guessed(tmp_path):
    rows = decoded(table_of(tmp_path, a=FILES[:2]), Audio("a", 16_000, 999, channels=2))["x"]
    for clip, data in zip(rows, FILES, strict=False):
        np.testing.assert_allclose(clip.T, heard(data, 16_000)[:999] * np.ones(2), atol=1e-5)
    with pytest.raises(DataError, match=r"row 6.*has 3 channels, where 1 or 2"):
        decoded(table_of(tmp_path, a=FILES), Audio("a", 16_000, 999, channels=2))


@pytest.mark.parametrize("channels", [2, 3])
def test_one_channel_is_exactly_the_mean_of_all(tmp_path, channels):
    data = sound(1, channels=channels, subtype="FLOAT")
    (row,) = decoded(table_of(tmp_path, a=[data]), Audio("a", 16_000, 16_000), 1)["x"]
    assert row.tobytes() == heard(data, 16_000).mean(axis=1).tobytes()


def test_a_crop_of_a_long_file_reads_little_more_than_the_crop(tmp_path, monkeypatch):
    counts, read = [], soundfile.SoundFile.read
    monkeypatch.setattr(
        soundfile.SoundFile, "read", lambda s, n, *a, **k: counts.append(n) or read(s, n, *a, **k)
    )
    decoded(table_of(tmp_path, a=[sound(120, 8000)]), Audio("a", 16_000, 16_000, crop="center"))
    assert 8000 <= max(counts) < 10_000


def test_the_length_follows_a_bucket_of_seconds(tmp_path):
    seconds = [0.2, 0.5, 1.4, 0.3, 0.9, 1.5]
    source = table_of(tmp_path, a=[sound(n) for n in seconds], seconds=seconds)
    buckets = Buckets("seconds", [0.5, 1.5])
    spec = Spec(source, 3, columns={"x": Audio("a", 8000)}, buckets=buckets)
    with Client(spec, output="numpy") as client:
        found = {batch["x"].shape: batch["x_length"].tolist() for batch in client}
    assert found == {(3, 4000): [1600, 4000, 2400], (3, 12_000): [11_200, 7200, 12_000]}
    with pytest.raises(SpecError, match="needs a length"):
        decoded(source, Audio("a", 8000))
    with pytest.raises(DataError, match=r"lasts 3\.0 seconds, but its bucket holds 0\.5"):
        decoded(table_of(tmp_path, a=FILES[:1], seconds=[0.4]), Audio("a", 8000), buckets=buckets)


def mp3_without_a_length(is_loud_first):
    """Of variable bit rate, so that its first frame misleads."""
    noise = np.random.default_rng(0).normal(size=160_000) * 0.1 * (np.arange(160_000) > 40_000)
    samples = noise[::-1] if is_loud_first else noise
    soundfile.write(
        file := io.BytesIO(),
        samples,
        16_000,
        format="MP3",
        bitrate_mode="VARIABLE",
        compression_level=0.4,
    )
    data = file.getvalue()
    assert b"Xing" in data[:64]
    return data[data.index(data[:2], 4) :]


def test_an_mp3_that_is_shorter_than_it_seems_is_cropped_within_its_samples(tmp_path):
    data = mp3_without_a_length(is_loud_first=False)
    whole = heard(data, 16_000)[:, 0]
    assert soundfile.info(io.BytesIO(data)).frames > 1.5 * len(whole)
    (clip,) = decoded(table_of(tmp_path, a=[data]), Audio("a", 16_000, 999, crop="center"))["x"]
    assert_is_part_of(clip, whole, (len(whole) - 999) // 2)


def with_nan():
    soundfile.write(file := io.BytesIO(), [0.1, np.nan], 16_000, "FLOAT", format="WAV")
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "is null"),
        (b"", "is empty"),
        (b"#EXTM3U\nother.wav\n", "is no WAV"),
        (FILES[0][:30], "is damaged"),
        (FILES[2][:2000], "is damaged"),
        (FILES[0][:50_000], "cut short"),
        (FILES[3][:4000], "cut short"),
        (FILES[2][:22] + bytes(4) + FILES[2][26:], "does not say how long"),
        (mp3_without_a_length(is_loud_first=True), "variable bit rate"),
        (sound(0), "has no samples"),
        (sound(1, 10), "beyond the limits"),
        (with_nan(), "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_or_masked(tmp_path, data, cause):
    source, audio = table_of(tmp_path, a=[FILES[0], data]), Audio("a", 16_000, 32_000)
    with pytest.raises(DataError, match=rf'rows\.parquet, row 1: the audio for "x".* {cause}'):
        decoded(source, audio)
    rows = decoded(source, audio, on_error="mask")
    assert (rows["_mask"].tolist(), rows["x_length"].tolist()) == ([True, False], [32_000, 0])
    assert not rows["x"][1].any()
