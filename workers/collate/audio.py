"""The collator of `Audio`: soundfile decodes, and soxr resamples.

Only a crop is read, with a margin for the resampler's filter. It starts where a sample of the file
and one of the output coincide, so the result is that part of the whole file's.
"""

import math
import os
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shmloader.errors import SpecError
from shmloader.protocol.recipe import ROWS, Array, Host, Recipe, Size
from shmloader.spec import Audio
from shmloader.spec.media import MOST_CHANNELS, RATES
from shmloader.text import quoted, size_text

from .collator import ResolveContext
from .media import MAX_BYTES, MediaCollator, MediaRow, needs_extra
from .pixels import BadMedia, drawn_below, unknown_format

#: The resampler's filter reaches less far than this, in samples of the lower rate.
_FILTER_SAMPLES = 512
#: An MP3 frame may take its bits from those before it, so decoding starts some frames early.
_LEAD_SAMPLES = 16 * 1152
#: A column of seconds may have been rounded.
_SLACK_SECONDS = 0.5
#: A WAV that was written to a pipe claims about 2 or 4 GiB. Other writers are out by a header.
_PIPED_WAV_BYTES, _WAV_SLACK_BYTES = 0x7FFF_0000, 64
#: What libsndfile gives as the length of a file that does not say.
_UNKNOWN_SAMPLES = 2**62


class AudioCollator(MediaCollator):
    kind = Audio

    def __init__(self, output: Host, recipe: Recipe) -> None:
        super().__init__(output, recipe)
        truncates = recipe.grouping is not None and recipe.grouping.overlong == "truncate"
        self._may_cut = bool(self.value.length) or self.value.crop != "start" or truncates

    @classmethod
    def declare(cls, name: str, value: Audio, context: ResolveContext) -> list[Array]:
        try:
            import soundfile  # noqa: F401
            import soxr  # noqa: F401
        except (ImportError, OSError):
            raise needs_extra(Audio, "soundfile and soxr", "audio") from None
        if value.length is None:
            if not context.bucket_lengths or context.bucketed:
                raise SpecError(
                    f"The audio {quoted(name)} needs a length; give one in samples, as in "
                    f"Audio({value.source!r}, {value.rate}, {10 * value.rate}), or Buckets on a "
                    "column of seconds"
                )
            if context.bucket_lengths[-1] * value.rate * value.channels * 4 > MAX_BYTES:
                raise SpecError(
                    f"The audio {quoted(name)} follows buckets of up to "
                    f"{context.bucket_lengths[-1]:,} seconds, which is too long; give Buckets a "
                    "column of seconds, or Audio a length"
                )
        channels = (value.channels,) if value.channels > 1 else ()
        length = value.length or Size(per_bucket_length=value.rate)
        return [
            Array(name, "float32", (ROWS, *channels, length)),
            Array(f"{name}_length", "int32", (ROWS,)),
        ]

    def decode(self, row: MediaRow, out: Mapping[str, NDArray[Any]]) -> None:
        import soundfile

        samples = out[self.name].reshape(self.value.channels, -1)
        says_length = _check_start(row.file)
        try:
            with soundfile.SoundFile(row.file) as sound:
                _check_header(sound, self.value.channels)
                is_guess = sound.format == "MP3" and not says_length
                own_length = _mp3_length(sound, row.file) if is_guess else sound.frames
                clip = self._clip(sound, own_length, row, samples.shape[1])
        except soundfile.LibsndfileError as error:
            raise BadMedia(f"is damaged or cut short ({error.error_string})") from None
        if not len(clip):
            raise BadMedia("has no samples")
        if not np.isfinite(clip).all():
            raise BadMedia("has samples that are NaN or infinite")
        samples[:, : len(clip)], samples[:, len(clip) :] = clip.T, 0
        out[f"{self.name}_length"][...] = len(clip)

    def _clip(self, sound: Any, own_length: int, row: MediaRow, length: int) -> NDArray[np.float32]:
        """Up to `length` samples, as `[sample, channel]`. One channel stands for all."""
        import soxr

        audio, own_rate = self.value, sound.samplerate
        total = (2 * own_length * audio.rate + own_rate) // (2 * own_rate)  # As soxr rounds.
        spare = max(total - length, 0)
        if spare > _SLACK_SECONDS * audio.rate and not self._may_cut:
            raise BadMedia(
                f"lasts {own_length / own_rate:.1f} seconds, but its bucket holds "
                f"{length / audio.rate:g} (correct the column of seconds, or give Buckets "
                'overlong="truncate")'
            )
        first = spare // 2 if audio.crop == "center" else 0
        if audio.crop == "random":
            first = drawn_below(spare + 1, row.draws)
        common = math.gcd(own_rate, audio.rate)
        own_step, step = own_rate // common, audio.rate // common
        margin = _FILTER_SAMPLES * math.ceil(own_rate / audio.rate)
        lead = margin + (_LEAD_SAMPLES if sound.format in ("MP3", "OGG") else 0)
        steps = max(first * own_step // step - lead, 0) // own_step
        start, stop = steps * own_step, -(-(first + length) * own_step // step) + margin
        count = min(stop, own_length) - start
        if (size := 4 * count * sound.channels) > MAX_BYTES:
            raise BadMedia(
                f"would take {size_text(size)}, over the limit of {size_text(MAX_BYTES)}"
            )
        if start != sound.tell():
            sound.seek(start)
        samples = sound.read(count, "float32", always_2d=True)
        if len(samples) < count:
            raise BadMedia("is damaged or cut short (it has fewer samples than it says)")
        if audio.channels == 1 and sound.channels > 1:
            samples = _mono(samples)
        if own_rate != audio.rate and len(samples):
            samples = soxr.resample(samples, own_rate, audio.rate)
        clip: NDArray[np.float32] = samples[first - steps * step :][:length]
        return clip


def _mono(samples: NDArray[np.float32]) -> Any:
    """`mean` over so short an axis takes as long as decoding. For two channels, this equals it."""
    if samples.shape[1] == 2:
        return (samples[:, :1] + samples[:, 1:]) / 2
    return samples.mean(axis=1, keepdims=True)


def _check_start(file: IO[bytes]) -> bool:
    """Gives whether it has the header in which an MP3 says how long it is."""
    head, size = file.read(64), file.seek(0, os.SEEK_END)
    # libsndfile would also try formats that have no signature, and look for files beside those.
    if not Audio.SIGNATURE.match(head):
        raise unknown_format(head, "WAV, FLAC, MP3, Ogg or Opus")
    # It would also take a WAV that is cut short for a shorter one.
    claimed = int.from_bytes(head[4:8], "little") if head.startswith(b"RIFF") else 0
    if size + _WAV_SLACK_BYTES < claimed < _PIPED_WAV_BYTES:
        raise BadMedia(f"is damaged or cut short (it has {size:,} of {claimed + 8:,} bytes)")
    if head.startswith(b"ID3"):
        file.seek(10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10]))))
        head = file.read(64)
    file.seek(0)
    return b"Xing" in head or b"Info" in head


def _mp3_length(sound: Any, file: IO[bytes]) -> int:
    """libsndfile guesses it from the first frame's bit rate, and never reads beyond its guess."""
    back = _LEAD_SAMPLES
    while True:
        start = sound.seek(max(sound.frames - back, 0))
        if len(sound.read(1)) or not start:
            break
        back *= 2
    length: int = sound.tell()
    while count := len(sound.read(_LEAD_SAMPLES, "float32")):
        length += count
    place = file.tell()
    has_next_frame, size = file.read(1) == b"\xff", file.seek(0, os.SEEK_END)
    file.seek(place)
    if has_next_frame and size - place > 4096 + size // 100:
        raise BadMedia(
            "is an MP3 of variable bit rate that does not say how long it is, so that its end "
            "cannot be read (encode it again)"
        )
    return length


def _check_header(sound: Any, channels: int) -> None:
    if sound.frames > _UNKNOWN_SAMPLES:
        raise BadMedia("does not say how long it is (encode it again, to a file and not a pipe)")
    if not RATES[0] <= sound.samplerate <= RATES[1] or sound.channels > MOST_CHANNELS:
        raise BadMedia(
            f"has {sound.channels} channels at {sound.samplerate:,} Hz, beyond the limits of "
            f"{MOST_CHANNELS} channels and {RATES[0]:,} to {RATES[1]:,} Hz"
        )
    if 1 not in (channels, sound.channels) and channels != sound.channels:
        raise BadMedia(f"has {sound.channels} channels, where 1 or {channels} are expected")
