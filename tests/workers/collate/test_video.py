"""`Video` gives the frames that PyAV gives when it decodes the whole file."""

import struct

import av
import numpy as np
import pytest
from PIL import Image

from shmloader import DataError, Video
from shmloader.workers.collate import video
from shmloader.workers.storage.handle import LocalHandle
from support.data import public_data
from support.media import decoded, film, seen, table_of

pytestmark = pytest.mark.in_process

SIZE = (32, 48)
UNEVEN = np.cumsum([0, *[1, 1, 4, 2, 7] * 8]).tolist()
FILES = {
    "mp4": film(range(45)),
    "open groups": film(range(45), x264opts="open-gop=1"),
    "variable rate": film(UNEVEN),
    "matroska": film(range(45), "matroska", rate=30),
    "variable matroska": film(UNEVEN, "matroska"),
    "avi": film(range(45), "avi", "mpeg4"),
    "late transport stream": film(range(100, 145), "mpegts"),
}


@pytest.mark.parametrize("name", FILES)
def test_consecutive_frames_come_from_the_centre_or_from_anywhere(tmp_path, name):
    source, (frames, _) = table_of(tmp_path, v=[FILES[name]] * 12), seen(FILES[name])
    rows = decoded(source, Video("v", 6, SIZE))
    np.testing.assert_array_equal(rows["x"][0], frames[(len(frames) - 6) // 2 :][:6])
    rows = decoded(source, Video("v", 6, SIZE, start="random"))
    starts = [np.flatnonzero((frames == clip[0]).all((1, 2, 3)))[0] for clip in rows["x"]]
    assert len(set(starts)) > 6 and (rows["x_length"] == 6).all()
    np.testing.assert_array_equal(rows["x"], [frames[start:][:6] for start in starts])


@pytest.mark.parametrize("name", FILES)
def test_a_large_file_is_placed_by_its_ends_alone(tmp_path, name, monkeypatch):
    source, (frames, _) = table_of(tmp_path, v=[FILES[name]] * 10), seen(FILES[name])
    listed = decoded(source, Video("v", 3, SIZE, fps=7))["x"][0]
    monkeypatch.setattr(video, "_LISTED_BYTES", 0)
    np.testing.assert_array_equal(decoded(source, Video("v", 3, SIZE, fps=7))["x"][0], listed)
    count = len(frames) - 1
    clips = decoded(source, Video("v", count, SIZE, start="random"))["x"]
    starts = [np.flatnonzero((frames == clip[0]).all((1, 2, 3)))[0] for clip in clips]
    assert set(starts) == {0, 1}
    np.testing.assert_array_equal(clips, [frames[start:][:count] for start in starts])


def test_a_clip_of_a_large_file_reads_little_of_it(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (50, 128, 128, 3), np.uint8)
    with av.open(tmp_path / "long.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 25, {"g": "10", "qmax": "2"}, width=128, height=128)
        for number in range(1000):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(noise[number % 50])))
        file.mux(stream.encode())
    sizes, read = [], LocalHandle.read
    monkeypatch.setattr(LocalHandle, "read", lambda h, at, n: sizes.append(n) or read(h, at, n))
    rows = decoded(table_of(tmp_path, v=["long.mp4"]), Video("v", 4, 8, start="random"))
    assert rows["x_length"] == 4 and 0 < sum(sizes) < (tmp_path / "long.mp4").stat().st_size / 3


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("fps", [7, 60])
def test_a_rate_takes_the_frames_that_are_shown_at_its_times(tmp_path, name, fps):
    starts, (frames, seconds) = [0, 0.37, 0.8], seen(FILES[name])
    source = table_of(tmp_path, v=[FILES[name]] * 3, at=starts)
    rows = decoded(source, Video("v", 5, SIZE, fps=fps, start="at"))
    shown = seconds.searchsorted(np.add.outer(starts, np.arange(5) / fps) + 5e-4, "right") - 1
    np.testing.assert_array_equal(rows["x"], frames[shown])


def test_a_clip_that_is_too_short_is_padded(tmp_path):
    source, (frames, _) = table_of(tmp_path, v=[FILES["mp4"]]), seen(FILES["mp4"])
    for options, expected in (({}, frames), ({"fps": 5}, frames[::5])):
        rows = decoded(source, Video("v", 50, SIZE, **options))
        assert rows["x_length"] == len(expected) and not rows["x"][0, len(expected) :].any()
        np.testing.assert_array_equal(rows["x"][0, : len(expected)], expected)


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_frames_are_turned_as_the_file_says(tmp_path, matrix, turn):
    data = bytearray(film(range(1)))
    a, b, c, d = (entry << 16 for entry in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    expected = turn(seen(bytes(data))[0][0])
    rows = decoded(table_of(tmp_path, v=[bytes(data)]), Video("v", 1, expected.shape[:2]))
    np.testing.assert_array_equal(rows["x"][0, 0], expected)


def test_one_crop_and_flip_serve_a_whole_clip(tmp_path):
    source = table_of(tmp_path, v=[FILES["mp4"]] * 8)
    clips = decoded(source, Video("v", 4, 16, crop="random", flip=True))["x"].astype(int)
    marks = clips[..., 0] - clips[..., 2]
    assert np.abs(marks - marks[:, :1]).mean() < 6 and len({m.tobytes() for m in marks}) > 4


def test_only_the_frames_from_the_key_frame_on_are_decoded(tmp_path, monkeypatch):
    frames, timed = [], video._timed
    monkeypatch.setattr(video, "_timed", lambda frame: frames.append(frame.pts) or timed(frame))
    decoded(table_of(tmp_path, v=[film(range(400))]), Video("v", 4, 8))
    assert 4 <= len(set(frames)) <= 15


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("times", [list(range(41)), UNEVEN], ids=["even", "uneven"])
@pytest.mark.parametrize("groups", ["open-gop=0", "open-gop=1"])
def test_frames_that_a_clip_does_not_need_are_passed_over(
    tmp_path, monkeypatch, format, times, groups
):
    data = film(times, format, g="20", x264opts=f"{groups}:bframes=3:b-adapt=0:scenecut=0")
    whole, _ = seen(data)
    frames, timed = [], video._timed
    monkeypatch.setattr(video, "_timed", lambda frame: frames.append(frame.pts) or timed(frame))

    def clips(starts):
        table = table_of(tmp_path, v=[data] * len(starts), start=np.divide(starts, 25))
        return decoded(table, Video("v", 3, SIZE, start="start"), len(starts))["x"]

    clips([times[15]])
    assert len(frames) <= 14  # Of 19, from the key frame to the one after the clip.
    starts = np.arange(0, times[-3], 0.5)
    firsts = np.searchsorted(times, starts, "right") - 1
    assert (clips(starts) == whole[firsts[:, None] + np.arange(3)]).all()


def test_real_videos_are_decoded_as_the_library_decodes_them(tmp_path):
    paths = sorted(public_data("video").iterdir())
    source = table_of(tmp_path, v=[str(path) for path in paths], at=[0] * len(paths))
    rows = decoded(source, Video("v", 2, 40, start="at", crop=None, root=paths[0].parent))
    for clip, path in zip(rows["x"], paths, strict=True):
        with av.open(path) as container:
            for ours, frame in zip(clip, container.decode(video=0), strict=False):
                upright = frame.to_image().rotate(frame.rotation, expand=True)
                assert (
                    np.abs(np.asarray(upright.resize((40, 40), Image.BILINEAR), int) - ours).max()
                    <= 2
                )


@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{path}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile other.ts\n",
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch, text):
    (tmp_path / "other.ts").write_bytes(FILES["late transport stream"])
    (tmp_path / "list.m3u8").write_text(text.format(path=tmp_path / "other.ts"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=r"list\.m3u8.*is no whole MP4"):
        decoded(table_of(tmp_path, v=["list.m3u8"]), Video("v", 2, 8))


@pytest.mark.parametrize(
    ("data", "start", "cause"),
    [
        (b"", 0, "is empty"),
        (FILES["mp4"][:900], 0, "is no whole MP4"),
        (FILES["mp4"], 99, "has no frame from its start on"),
        (FILES["mp4"], None, "has None as its start"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_or_masked(tmp_path, data, start, cause):
    source, value = (
        table_of(tmp_path, v=[FILES["mp4"], data], at=[0, start]),
        Video("v", 2, 8, start="at"),
    )
    with pytest.raises(DataError, match=rf'rows\.parquet, row 1: the video for "x" {cause}'):
        decoded(source, value)
    rows = decoded(source, value, on_error="mask")
    assert (rows["_mask"].tolist(), rows["x_length"].tolist()) == ([True, False], [2, 0])
