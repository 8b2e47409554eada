"""Plain text, of which each line is a row, and the cutting into lines that JSON Lines uses too.

A shard holds the lines that start in one `SHARD_BYTES` of the decompressed text. So the ranges of a
plain file can be converted side by side, and compressing it changes nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shmloader.order.indices import Integers
from shmloader.protocol.steps import SHARD_BYTES, Convert, Fault, InputRange
from shmloader.spec.formats import USUAL_COMPRESSION, has_extension

from ..native import kernels
from ..native.kernels import Bytes
from ..storage.handle import Corruption
from .converter import BOM, Converter, Cut, Likeness, Part, Parts, Unpacked, unpacked
from .shard import HEAD_BYTES
from .sniff import describe, kind_by_mark

MOST_LINE_BYTES = 64 << 20
NOT_UTF8 = 'is not UTF-8; give its encoding, as in Source(..., options={"encoding": "cp1252"})'
_STEP_BYTES = 64 << 10
_TOO_LONG = f"is over the limit of {MOST_LINE_BYTES >> 20} MiB for a line"


class Run(NamedTuple):
    """Whole lines, and where their line feeds are. So many lines come `before` it in its range."""

    text: Bytes
    newlines: Integers
    before: int


def line_parts(
    content: Unpacked,
    input_range: InputRange | None,
    parse: Callable[[Run], Part],
    check_long_line: Callable[[Bytes], str] = lambda line: "",
) -> Parts:
    """Parses all lines, or those that start in `input_range`.

    `check_long_line` says what is wrong with a line that is longer than a shard, if anything.
    """
    start, stop = (input_range and input_range.span) or (0, None)
    if input_range and input_range.start is not None:
        start, stop = input_range.start, input_range.start + SHARD_BYTES
    if start:
        with contextlib.suppress(Cut):  # The range before this one has told of it.
            content.seek(start - 1)
        if not _skip_line(content, stop):
            return
    lines = 0
    for found in _texts(content, stop, check_long_line):
        if isinstance(found, Fault):
            yield Part(faults=[Fault(found.text, lines + 1)])
            lines += 1
        else:
            yield functools.partial(parse, Run(*found, lines))
            lines += len(found[1])
    yield Part(lines=lines)


def bytes_of(input_range: InputRange) -> range | None:
    """What to read for the lines of an input range. The byte before shows if one starts there."""
    if input_range.span:  # Any more that it takes is read when it is needed.
        return range(input_range.span[1] // USUAL_COMPRESSION)
    if (start := input_range.start) is None:
        return None
    return range(max(start - 1, 0), start + SHARD_BYTES + _STEP_BYTES)


def _texts(
    content: Unpacked, stop: int | None, check_long_line: Callable[[Bytes], str]
) -> Iterator[tuple[Bytes, Integers] | Fault]:
    """The whole lines that start in each span, and where they end. A fault stands for one line."""
    while stop is None or content.position < stop:
        size = SHARD_BYTES - content.position % SHARD_BYTES
        size = size if stop is None else min(size, stop - content.position)
        text, held, end, fault = np.empty(0, np.uint8), 0, -1, None
        try:
            while end < 0 and held < size + MOST_LINE_BYTES:
                if not (data := content.some(max(size - held, 0) + _STEP_BYTES)):
                    break
                if (found := data.find(b"\n", max(size - 1 - held, 0))) >= 0:
                    end = held + found + 1
                text = _extended(text, held, np.frombuffer(data, np.uint8), size)
                held += len(data)
        except Cut:
            fault = Fault("is cut short, as is the file")
        is_last = end < 0 and held < size + MOST_LINE_BYTES
        end = held if end < 0 else end
        newlines = kernels.find_byte(text[:end], ord("\n"))
        before = int(newlines.searchsorted(end if fault else size - 1))
        last_start = int(newlines[before - 1]) + 1 if before else 0
        if end - last_start > MOST_LINE_BYTES + 1:
            fault = fault or Fault(_TOO_LONG)
        elif end - last_start > SHARD_BYTES and (why := check_long_line(text[last_start:end])):
            fault = fault or Fault(why)
        content.put_back(text[end:held].tobytes())
        if kept := last_start if fault else end:
            yield text[:kept], newlines[:before] if fault else newlines
        if fault:
            yield fault
        if is_last:
            return
        if text[end - 1] != ord("\n") and not _skip_line(content, stop):
            return


def _extended(text: Bytes, held: int, data: Bytes, size: int) -> Bytes:
    """`data` after the first `held` bytes. It is copied while it is in the processor's cache."""
    if not held:
        return data
    if (end := held + len(data)) > len(text):
        text, first = np.empty(max(size, 2 * end - size) + 2 * _STEP_BYTES, np.uint8), text
        text[:held] = first[:held]
    text[held:end] = data
    return text


def _skip_line(content: Unpacked, stop: int | None) -> bool:
    """False if the text, or the input range, ends first."""
    try:
        while (stop is None or content.position < stop) and (data := content.some(_STEP_BYTES)):
            if (found := data.find(b"\n")) >= 0:
                content.put_back(data[found + 1 :])
                return True
    except Cut:
        pass
    return False


def lines_before(input_range: InputRange, storage: bytes) -> int:
    """How many lines start before an input range, to number one in an error."""
    if not input_range.first_byte:
        return 0
    count, stop = 1, input_range.first_byte - 1
    with unpacked(input_range.file, storage, range(stop)) as content:
        while content.position < stop:
            count += content.some(stop - content.position).count(b"\n")
    return count


def refuse_binary(name: str, head: bytes, title: str) -> None:
    """Any bytes pass for lines, so a file in another format would give rows of nonsense."""
    head = head[:HEAD_BYTES]
    if head.startswith(b"version https://git-lfs") or (b"\0" in head and kind_by_mark(head)):
        raise Corruption(describe(name, "", head, wanted=title).message)
    if b"\0" in head:
        raise Corruption(
            f"{name} has null bytes, so it is not {title} in UTF-8; if it is text, give its "
            'encoding, as in Source(..., options={"encoding": "utf-16-le"})'
        )


def _parts(input_range: InputRange, request: Convert) -> Parts:
    with unpacked(input_range.file, request.storage, bytes_of(input_range)) as content:
        if not input_range.start:
            refuse_binary(content.name, content.peek(HEAD_BYTES), "text")
        yield from line_parts(content, input_range, _part)


def _part(run: Run) -> Part:
    """Lines end as in Python's text files: at a line feed, a carriage return, or both."""
    lines = [line.removeprefix(BOM) for line in run.text.tobytes().splitlines()]
    try:
        return Part(pa.table({"text": pa.array(lines, pa.binary()).cast(pa.string())}))
    except pa.ArrowInvalid:
        is_sound = [line.decode(errors="ignore").encode() == line for line in lines]
    faults = [Fault(NOT_UTF8, run.before + n) for n, ok in enumerate(is_sound, 1) if not ok]
    sound = pa.array(lines, pa.binary()).filter(pa.array(is_sound))
    return Part(pa.table({"text": sound.cast(pa.string())}), faults)


def _recognise(name: str, content: Unpacked) -> Likeness | None:
    return Likeness(is_divisible=not content.is_packed) if has_extension(name, "text") else None


TEXT = Converter(_parts, _recognise)
