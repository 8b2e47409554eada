"""JSON Lines: which files are, and how their text is cut into shards.

A shard holds the lines that start in one span of the unpacked text. So the spans of a plain file
can be converted side by side, and compressing it changes nothing.
"""

import functools
import re
from collections.abc import Iterator

import numpy as np

from shmloader.order.indices import Integers
from shmloader.protocol.steps import SHARD_BYTES, Convert, Fault, InputRange, Likelihood

from ..native import kernels
from ..native.kernels import Bytes
from ..storage.handle import Corruption
from .converter import Converter, Cut, Likeness, Part, Parts, Unpacked, unpacked
from .jsonvalues import BOM, MOST_LINE_VALUES, Lines, has_too_many_values, parse
from .shard import digest
from .sniff import PACKED_SUFFIX, describe, is_named_like_rows, is_named_like_sidecar

MOST_LINE_BYTES = 64 << 20
_FIRST_LOOK_BYTES = 512
_STEP_BYTES = 64 << 10

_NAME = re.compile(rf".*\.(jsonl|ndjson|jsonlines|ldjson)({PACKED_SUFFIX})?", re.IGNORECASE)
_SIDECAR = re.compile(r"(metadata|manifest|index|stats|dataset_infos?)(\..*)?", re.IGNORECASE)
_SECOND_ROW = re.compile(rb"[\r\n](\xef\xbb\xbf)?\{")
#: The start of an object that is spread over lines.
_SPREAD = rb'\{\s*\n\s*"'
_BLANK = re.compile(rb"(\xef\xbb\xbf)?[ \t\r]*(\n|\Z)")
_TOO_LONG = f"is over the limit of {MOST_LINE_BYTES >> 20} MiB for a line"
_TOO_MANY = f"is over the limit of {MOST_LINE_VALUES:,} values and keys for a line"


def _recognise(name: str, content: Unpacked) -> Likeness | None:
    likelihood = Likelihood.LISTING if _SIDECAR.fullmatch(name) else Likelihood.ROWS
    likeness = Likeness(likelihood, is_divisible=not content.is_packed)
    if _NAME.fullmatch(name):
        return likeness
    size = _FIRST_LOOK_BYTES
    while (text := (head := content.peek(size)).removeprefix(BOM).lstrip()).startswith(b"{"):
        first = text.partition(b"\n")
        if first[2].strip() or len(head) < size or size > MOST_LINE_BYTES:
            break
        size = min(size * 32, MOST_LINE_BYTES + 1)
    else:
        return None
    if re.match(_SPREAD, text):
        return None
    # The first line may be the bad one.
    if _SECOND_ROW.search(text) or (len(head) > MOST_LINE_BYTES and is_named_like_rows(name)):
        return likeness
    # One object may be one row, but is more often a description of the others.
    likelihood = Likelihood.LONE_ROW if is_named_like_rows(name) else Likelihood.OBJECT
    is_description = is_named_like_sidecar(name)
    return likeness._replace(likelihood=Likelihood.DESCRIPTION if is_description else likelihood)


def _parts(input_range: InputRange, request: Convert) -> Parts:
    start = input_range.start or 0
    stop = None if input_range.start is None else start + SHARD_BYTES
    part = None if stop is None else range(max(start - 1, 0), stop + _STEP_BYTES)
    with unpacked(input_range.file, request.storage, part) as content:
        if start:
            _skip_line(content, stop)
        lines = 0
        for found in _texts(content, stop):
            if isinstance(found, Fault):
                yield Part(faults=[Fault(found.text, lines + 1)])
                lines += 1
                continue
            text, newlines = found
            if not start and not lines:
                _refuse_other_formats(content.name, text[:512].tobytes())
            yield functools.partial(_part, request, content.name, text, lines, newlines, start)
            lines += len(newlines)
        yield Part(lines=lines)


def _refuse_other_formats(name: str, head: bytes) -> None:
    """Or masking would go through such a file line by line, and might find a row in it."""
    text = head.removeprefix(BOM).lstrip()
    if re.match(rb"\[\s*\{|" + _SPREAD, text):
        raise Corruption(
            f"{name} is JSON text that does not have one object on each line; write it so, as "
            "with `jq -c '.[]'` for an array or `jq -c .` for objects"
        )
    if text.startswith((b"PAR1", b"ARROW1")):
        raise Corruption(f"{name} is Parquet or Arrow, not JSON Lines; leave out format=")
    if text.startswith((b"version https://git-lfs", b"<")):
        raise Corruption(describe(name, "", head, wanted="JSON Lines").message)


def _texts(content: Unpacked, stop: int | None) -> Iterator[tuple[Bytes, Integers] | Fault]:
    """The whole lines that start in each span, and where they end. A fault stands for one line."""
    while stop is None or content.position < stop:
        size = SHARD_BYTES - content.position % SHARD_BYTES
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
        elif end - last_start > SHARD_BYTES and has_too_many_values(text[last_start:end].data):
            fault = fault or Fault(_TOO_MANY)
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


def _part(
    request: Convert, name: str, text: Bytes, lines_before: int, newlines: Integers, start: int
) -> Part:
    def place(line: int) -> str:
        return f"line {lines_before + line}" + f" after byte {start}" * bool(start)

    # Hashing every byte would take half as long as parsing it. Checksums take a twentieth, as long
    # as parsing has not yet pushed the text out of the processor's cache.
    whole = len(text) - len(text) % kernels.LINE_BYTES
    content = digest(b"%d " % len(text), kernels.sum_lines(text[:whole]), text[whole:])
    starts = np.append(0, newlines[newlines < len(text) - 1] + 1)
    firsts = text[starts]
    odd = starts[np.isin(firsts, list(b" \t\r\xef"))]
    blank = sum(_BLANK.match(text.data, place) is not None for place in odd.data)
    filled = int((firsts != ord("\n")).sum()) - blank
    first_line_bytes = int(newlines[0]) + 1 if len(newlines) else len(text)
    lines = Lines(text.data, filled, first_line_bytes, name, place)
    table, faults = parse(lines, request.keys, masks=request.masks)
    return Part(table, [Fault(f.text, lines_before + f.line) for f in faults], digest=content)


def lines_before(input_range: InputRange, storage: bytes) -> int:
    """How many lines start before an input range, to number one in an error."""
    if not input_range.start:
        return 0
    count, stop = 1, input_range.start - 1
    with unpacked(input_range.file, storage, range(stop)) as content:
        while content.position < stop:
            count += content.some(stop - content.position).count(b"\n")
    return count


JSON_LINES = Converter(_parts, _recognise)
