"""JSON Lines: which files are, and how a run of their lines becomes a shard."""

import functools
import re
from collections.abc import Callable

import numpy as np

from shmloader.protocol.steps import Convert, Fault, InputRange, Likelihood
from shmloader.spec.formats import has_extension

from ..native import kernels
from ..native.kernels import Bytes
from ..storage.handle import Corruption
from .converter import Converter, Likeness, Part, Parts, Unpacked, unpacked
from .jsonvalues import BOM, MOST_LINE_VALUES, Lines, has_too_many_values, parse
from .shard import digest
from .sniff import describe, is_named_like_rows, is_named_like_sidecar
from .text import MOST_LINE_BYTES, Run, bytes_of, line_parts

_FIRST_LOOK_BYTES = 512

_SIDECAR = re.compile(r"(metadata|manifest|index|stats|dataset_infos?)(\..*)?", re.IGNORECASE)
_SECOND_ROW = re.compile(rb"[\r\n](\xef\xbb\xbf)?\{")
#: The start of an object that is spread over lines.
_SPREAD = rb'\{\s*\n\s*"'
_BLANK = re.compile(rb"(\xef\xbb\xbf)?[ \t\r]*(\n|\Z)")
_TOO_MANY = f"is over the limit of {MOST_LINE_VALUES:,} values and keys for a line"


def _recognise(name: str, content: Unpacked) -> Likeness | None:
    likelihood = Likelihood.LISTING if _SIDECAR.fullmatch(name) else Likelihood.ROWS
    likeness = Likeness(likelihood, is_divisible=not content.is_packed)
    if has_extension(name, "jsonl"):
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
    start = input_range.first_byte
    after = f" after byte {start}" if start else ""
    with unpacked(input_range.file, request.storage, bytes_of(input_range)) as content:
        if not input_range.start:
            _refuse_other_formats(content.name, content.peek(_FIRST_LOOK_BYTES))
        parse = functools.partial(parse_run, request, content.name, f"line {{}}{after}".format)
        yield from line_parts(content, input_range, parse, check_long_line)


def check_long_line(line: Bytes) -> str:
    return _TOO_MANY if has_too_many_values(line.data) else ""


def _refuse_other_formats(name: str, head: bytes) -> None:
    """Or masking would go through such a file line by line, and might find a row in it."""
    text = head.removeprefix(BOM).lstrip()
    if re.match(rb"\[\s*\{|" + _SPREAD, text):
        raise Corruption(
            f"{name} is JSON text that does not have one object on each line; for an array, give "
            'format="json", and write objects again with `jq -c .`'
        )
    if text.startswith((b"PAR1", b"ARROW1")):
        raise Corruption(f"{name} is Parquet or Arrow, not JSON Lines; leave out format=")
    if text.startswith((b"version https://git-lfs", b"<")):
        raise Corruption(describe(name, "", head, wanted="JSON Lines").message)


def parse_run(request: Convert, name: str, place: Callable[[int], str], run: Run) -> Part:
    """`place` names a line by its number in the input range."""
    text, newlines, lines_before = run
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
    lines = Lines(text.data, filled, first_line_bytes, name, lambda n: place(lines_before + n))
    table, faults = parse(lines, request.keys, masks=request.masks)
    return Part(table, [Fault(f.text, lines_before + f.line) for f in faults], digest=content)


JSON_LINES = Converter(_parts, _recognise)
