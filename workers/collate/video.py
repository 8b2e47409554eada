"""The collator of `Video`: PyAV decodes, from the key frame before a clip.

A clip is placed by the times of the file's packets, which are listed without decoding them; of a
large file, only those at its two ends. Headers would be quicker, but often give a wrong duration or
rate. Times count from the first frame.
"""

import functools
import itertools
import math
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.errors import SpecError
from shmloader.protocol.recipe import ROWS, Array, FieldPath, Host, Recipe
from shmloader.spec import Video
from shmloader.spec.media import SCALE
from shmloader.text import printable, quoted

from ..native.kernels import Bytes
from ..schema.arrays import conform
from ..schema.catalog import Catalog
from .collator import ResolveContext, SourceRows
from .media import FIELDS, MediaCollator, MediaRow, needs_extra
from .pixels import BadMedia, Filter, Framing, drawn_below, resample, unknown_format

_MOST_PIXELS = 8192 * 4320
#: All the packets of a file of up to this size are listed.
_LISTED_BYTES = 8 << 20
#: Frames are stored out of order by no more places than this.
_REORDERED_FRAMES = 32
#: A day at 60 frames a second. Each is held as an integer while a clip is placed.
_MOST_FRAMES = 24 * 3600 * 60
#: Only real containers, and no protocol: a playlist or a reference could open any other file.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,flv,ogg,mpeg,mpegts",
    "protocol_whitelist": "none",
    "max_pixels": str(_MOST_PIXELS),
}
_TIMED_FORMATS = ("mov", "matroska")
#: Matroska rounds times to milliseconds, and so do most columns of seconds.
_SLACK_SECONDS = Fraction(1, 2000)


class VideoCollator(MediaCollator):
    kind = Video
    block_type = pa.struct([*FIELDS, ("start", pa.float64())])

    def __init__(self, output: Host, recipe: Recipe) -> None:
        super().__init__(output, recipe)
        video: Video = self.value
        self._framing = Framing(video.sides, video.crop, SCALE, video.flip)
        self._fps = video.fps and Fraction(video.fps).limit_denominator(1_000_000)

    @classmethod
    def declare(cls, name: str, value: Video, context: ResolveContext) -> list[Array]:
        try:
            import av  # noqa: F401
        except ImportError:
            raise needs_extra(Video, "PyAV", "video") from None
        return [
            Array(name, "uint8", (ROWS, value.frames, *value.sides, 3)),
            Array(f"{name}_length", "int32", (ROWS,)),
        ]

    @classmethod
    def further_inputs(cls, value: Video, catalog: Catalog) -> dict[str, FieldPath]:
        if value.start_column is None:
            return {}
        path = catalog.path_of(value.start, ' (start is "center", "random" or a column of seconds)')
        kind = catalog.type_of(path)
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            raise SpecError(
                f"Column {quoted(value.start)} is {printable(str(kind))}, but a Video's start "
                "needs numbers of seconds; make those with prepare"
            )
        return {"start": path}

    def for_block(self, rows: SourceRows) -> tuple[Any, Mapping[str, NDArray[Any]]]:
        column, _ = super().for_block(rows)
        starts = rows.columns[self.inputs["start"]] if "start" in self.inputs else None
        starts = conform(pa.nulls(len(column)) if starts is None else starts, pa.float64())
        fields = [*map(column.field, range(len(FIELDS))), starts]
        return pa.StructArray.from_arrays(fields, fields=list(self.block_type)), {}

    def decode(self, row: MediaRow, out: Mapping[str, NDArray[Any]]) -> None:
        import av

        head, is_large = row.file.read(64), row.file.seek(0, os.SEEK_END) > _LISTED_BYTES
        row.file.seek(0)
        clip, count, last, colours = (
            out[self.name],
            0,
            None,
            av.video.reformatter.VideoReformatter(),
        )
        try:
            container = av.open(row.file, "r", options=_OPTIONS, metadata_errors="ignore")
        except av.FFmpegError:
            raise unknown_format(
                head, "whole MP4, MOV, Matroska, WebM, AVI, FLV, Ogg or MPEG"
            ) from None
        filters = functools.cache(functools.partial(self._filters, row))
        try:
            with container:
                for count, frame in enumerate(self._frames(container, row, is_large), 1):
                    if frame is last:
                        clip[count - 1] = clip[count - 2]
                    else:
                        pixels = _upright(frame, colours)
                        resample(pixels, *filters(*pixels.shape[:2]), clip[count - 1])
                    last = frame
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise BadMedia(f"is damaged or cut short ({error.strerror})") from None
        if not count:
            raise BadMedia("has no frame from its start on")
        clip[count:] = 0
        out[f"{self.name}_length"][...] = count

    def _filters(self, row: MediaRow, height: int, width: int) -> tuple[Filter, Filter]:
        """Down and across. A stream may change its size from one frame to the next."""
        box, (rows, columns) = self._framing.box(row.draws, width, height), self._framing.size
        down = Filter.between(box.top, box.bottom, rows, height)
        return down, Filter.between(box.left, box.right, columns, width)

    def _frames(self, container: Any, row: MediaRow, is_large: bool) -> Iterator[Any]:
        """The clip's frames. One may come several times."""
        stream = _stream_of(container)
        tick, wanted = stream.time_base, self.value.frames
        slack = min(_SLACK_SECONDS / tick, Fraction(1, 2))
        time: Fraction | int = self._start(container, stream, row, is_large) + slack
        whole_ticks = math.floor(time)
        for frame, end in _shown_from(container, stream, whole_ticks):
            while whole_ticks < end:
                yield frame
                if not (wanted := wanted - 1):
                    return
                time = time + 1 / (self._fps * tick) if self._fps else end
                whole_ticks = math.floor(time)

    def _start(self, container: Any, stream: Any, row: MediaRow, is_large: bool) -> Fraction:
        """The time of the clip's first frame, in the stream's ticks."""
        video, tick = self.value, stream.time_base
        if video.start_column:
            seconds = row.fields["start"].as_py()
            if seconds is None or not 0 <= seconds < 1e9:
                raise BadMedia(f"has {seconds} as its start, in {quoted(video.start)}")
            return Fraction((stream.start_time or 0) + Fraction(seconds) / tick)

        def chosen(spare: int) -> Fraction:
            is_random = video.start == "random"
            return Fraction(drawn_below(spare + 1, row.draws)) if is_random else Fraction(spare, 2)

        packets = container.demux(stream)
        head = itertools.islice(packets, _REORDERED_FRAMES) if is_large else packets
        times, end = _frame_times(head, stream)
        if not times:
            raise BadMedia("has no frames")
        first = times[0]
        if is_large:
            times, end = _last_times(container, stream, 1 if self._fps else video.frames, first)
        if self._fps:
            return first + chosen(max(math.floor(end - first - video.frames / self._fps / tick), 0))
        spare = max(len(times) - video.frames, 0)
        if not is_large:
            return Fraction(times[math.floor(chosen(spare))])
        # Any time at which one of the frames that may come first is shown.
        return first + chosen(max([*times, end][spare + 1] - first - 1, 0))


def _stream_of(container: Any) -> Any:
    """The first that is a video, and not a cover picture."""
    import av

    cover = av.stream.Disposition.attached_pic
    stream = next((each for each in container.streams.video if not each.disposition & cover), None)
    if stream is None or stream.codec_context is None or not stream.time_base:
        raise BadMedia("has no video stream that can be decoded")
    context = stream.codec_context
    if context.width * context.height > _MOST_PIXELS:
        raise BadMedia(
            f"has {context.width:,} by {context.height:,} pixels, over the limit of "
            f"{_MOST_PIXELS:,}"
        )
    context.options = {"max_pixels": str(_MOST_PIXELS)}
    context.thread_count = 1  # Each core has a worker already.
    return stream


def _frame_times(packets: Iterable[Any], stream: Any) -> tuple[list[int], int]:
    """When each frame is first shown, in order, and when the last one ends."""
    times, end = [], -(2**63)
    for packet in packets:
        if packet.is_corrupt:
            raise BadMedia("is damaged or cut short (a frame is not stored whole)")
        time = packet.dts if packet.pts is None else packet.pts
        if time is not None and not packet.is_discard:
            times.append(time)
            end = max(end, time + (packet.duration or _usual_duration(stream)))
            if len(times) > _MOST_FRAMES:
                raise BadMedia(f"has over {_MOST_FRAMES:,} frames")
    return sorted(times), end


def _last_times(container: Any, stream: Any, count: int, first: int) -> tuple[list[int], int]:
    """As `_frame_times`, for at least the last `count` frames. The header says where to look."""
    time = first + math.ceil(Fraction(container.duration or 0, 1_000_000) / stream.time_base)
    for packets in _earlier_and_earlier(container, stream, time, first):
        times, end = _frame_times(packets, stream)
        if len(times) >= count + _REORDERED_FRAMES:
            break
    if not times:
        raise BadMedia("has no frames")
    return times, end


def _earlier_and_earlier(container: Any, stream: Any, time: int, first: int) -> Iterator[Any]:
    """The packets from `time` on, then from before it, and at last from before `first`.

    A seek goes by the order of decoding, or by a guess, so it may land too late.
    """
    import av

    back = 0
    while True:
        try:
            container.seek(time - back, stream=stream)
        except av.FFmpegError:  # Some formats refuse a time before their first key frame.
            container.seek(time - back, stream=stream, backward=False)
        yield container.demux(stream)
        if time - back < first:
            return
        back = max(2 * back, math.ceil(1 / stream.time_base))


def _usual_duration(stream: Any) -> int:
    return max(round(1 / ((stream.guessed_rate or 25) * stream.time_base)), 1)


def _shown_from(container: Any, stream: Any, time: int) -> Iterator[tuple[Any, int]]:
    """Frames from one that is shown no later than `time`, each with the time at which it ends."""
    for packets in _earlier_and_earlier(container, stream, time, stream.start_time or 0):
        frames = map(_timed, _decoded(packets, stream, time))
        frame = next(frames, None)
        if frame is not None and frame.pts <= time:
            break
    if frame is None:
        return
    for following in frames:
        yield frame, following.pts
        frame = following
    yield frame, frame.pts + (frame.duration or _usual_duration(stream))


def _decoded(packets: Iterable[Any], stream: Any, time: int) -> Iterator[Any]:
    """Leaves out frames that are over by `time`, if no other frame is predicted from them.

    That is about half of those between a key frame and a clip. Only H.264 marks them beyond doubt,
    and only MP4 and Matroska give every packet its time.
    """
    context, latest = stream.codec_context, -(2**63)
    may_skip = context.name == "h264" and stream.container.format.name.startswith(_TIMED_FORMATS)
    for packet in packets:
        if may_skip:
            pts = packet.pts
            context.skip_frame = "NONREF" if pts is not None and pts < latest else "DEFAULT"
            if pts is not None and latest < pts <= time and not packet.is_discard:
                latest = pts
        yield from packet.decode()


def _timed(frame: Any) -> Any:
    if frame.is_corrupt:
        raise BadMedia("is damaged or cut short (a frame cannot be decoded whole)")
    if frame.pts is None:
        frame.pts = frame.dts
    if frame.pts is None:
        raise BadMedia("has frames with no time")
    return frame


def _upright(frame: Any, colours: Any) -> Bytes:
    """As `[height, width, 4]`, turned and mirrored as its display matrix says."""
    pixels: Bytes = colours.reformat(frame, format="rgba", threads=1).to_ndarray()
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels)
