"""JSON whose top level is an array of objects, as Alpaca's is.

The array is turned into JSON Lines as it is read, byte for byte: its brackets become spaces, its
commas line feeds, and its own line breaks spaces. So values are the same in both formats.
"""

import functools
import re

import numpy as np

from shmloader.protocol.steps import Convert, Fault, InputRange

from ..native.kernels import Bytes
from ..storage.handle import Corruption
from .converter import BOM, Converter, Cut, Likeness, Part, Parts, Unpacked, unpacked
from .jsonlines import JSON_LINES, check_long_line, parse_run
from .shard import HEAD_BYTES
from .sniff import first_keys
from .text import Run, line_parts

_STEP_BYTES = 1 << 20
_ARRAY = re.compile(rb"(?:%s)?\s*\[" % BOM)
_ARRAY_OF_OBJECTS = re.compile(rb"(?:%s)?\s*\[\s*(\{|\]\s*$)" % BOM)
_SPACE, _NEWLINE, _QUOTE = b' \n"'
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_IS_MARK = np.isin(np.arange(256), list(b'[]{},"\r\n'))


def _recognise(name: str, content: Unpacked) -> Likeness | None:
    if not _ARRAY_OF_OBJECTS.match(head := content.peek(HEAD_BYTES)):
        return None
    return Likeness(first_keys=first_keys(head.replace(b"\n", b" ")))


class _AsLines:
    """Reads an array as lines. It parses nothing: it only counts brackets outside of strings."""

    def __init__(self, content: Unpacked) -> None:
        self._content, self._depth = content, 0
        self._in_string = self._is_escaped = self._has_ended = False

    def read(self, size: int) -> bytes:
        data = self._content.some(min(size, _STEP_BYTES))
        if not data and not self._has_ended:
            raise Cut
        if self._has_ended:
            self._check_end(data)
            return data
        text = np.frombuffer(data, np.uint8).copy()
        places, marks = self._marks(data)
        is_quote = marks == _QUOTE
        in_string = np.logical_xor.accumulate(np.append(self._in_string, is_quote))
        depths = np.cumsum(np.append(self._depth, _DEPTH_CHANGE[marks] * ~in_string[1:]))
        is_break = (marks == _NEWLINE) | (marks == ord("\r"))
        # A line break in a string stays a fault, but must not end the element.
        text[places[is_break]] = np.where(in_string[1:][is_break], 0, _SPACE)
        text[places[(marks == ord(",")) & (depths[1:] == 1) & ~in_string[1:]]] = _NEWLINE
        text[places[(depths[:-1] == 0) & (depths[1:] == 1)]] = _SPACE
        if len(ends := places[(depths[:-1] == 1) & (depths[1:] == 0)]):
            self._has_ended, text[ends[0]] = True, _SPACE
            self._check_end(data[ends[0] + 1 :] if data[ends[0]] == ord("]") else b"}")
        self._in_string, self._depth = bool(in_string[-1]), int(depths[-1])
        return text.tobytes()

    def _marks(self, data: bytes) -> tuple[np.ndarray, Bytes]:
        """The places and values of the brackets, commas, line breaks and unescaped quotes."""
        plain = (b" " + data[1:] if self._is_escaped else data).replace(b"\\\\", b"  ")
        self._is_escaped = plain.endswith(b"\\")
        codes = np.frombuffer(plain.replace(b'\\"', b"  "), np.uint8)
        places = np.flatnonzero(_IS_MARK[codes])
        return places, codes[places]

    def _check_end(self, rest: bytes) -> None:
        if rest.strip():
            raise Corruption(
                f"{self._content.name} goes on where its array should end, before byte "
                f"{self._content.position:,}; it must be one array of objects, or JSON Lines"
            )


def _parts(input_range: InputRange, request: Convert) -> Parts:
    if input_range.start is None:
        with unpacked(input_range.file, request.storage) as content:
            if _ARRAY.match(content.peek(HEAD_BYTES)):
                lines = content.through(_AsLines(content).read)
                parse = functools.partial(_part, request, content.name)
                for part in line_parts(lines, None, parse, check_long_line):
                    if isinstance(part, Part):
                        part.faults = list(map(_of_element, part.faults))
                    yield part
                return
    yield from JSON_LINES.parts(input_range, request)  # People call that "json" too.


def _part(request: Convert, name: str, run: Run) -> Part:
    part = parse_run(request, name, "element {}".format, run)
    # After a lost bracket or quote, an object within an element could pass for the next element.
    for fault in part.faults[:1]:
        raise Corruption(f"{name} {_of_element(fault).text}")
    return part


def _of_element(fault: Fault) -> Fault:
    return Fault(f"has an element, number {fault.line:,}, that {fault.text}")


JSON_ARRAY = Converter(_parts, _recognise)
