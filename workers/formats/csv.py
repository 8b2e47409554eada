"""CSV, as programs and spreadsheets save it.

The first lines show the delimiter and the header. The text is then cut into runs of whole records,
which `pyarrow.csv` parses as text. A first pass over all of them settles each column's type, and a
second one gives the shards. Whatever could be read in two ways is an error that names the option.
"""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from shmloader.errors import DataError, SpecError
from shmloader.protocol.steps import SHARD_BYTES, Convert, Fault, InputRange
from shmloader.spec.formats import has_extension
from shmloader.text import counted, printable, quoted, suggest

from ..schema.arrays import unique_names
from ..storage.handle import Corruption
from .converter import BOM, Converter, Cut, Likeness, Part, Parts, Unpacked, unpacked
from .text import MOST_LINE_BYTES, NOT_UTF8, refuse_binary

DELIMITERS = ",;\t|"
MOST_COLUMNS = 50_000
_SAMPLE_BYTES = 1 << 20
_FIRST_LINE_BYTES = 256
_SAMPLE_RECORDS = 1000
#: So much of the first pass is kept, which saves a small file its second.
_KEPT_BYTES = 64 << 20
#: A few values rule most readings out.
_FIRST_VALUES = 16
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N")

_INTEGER = r"[+-]?(?:0|[1-9]\d*)"
_DECIMAL = r"[+-]?(?:(?:0|[1-9]\d*)(?:POINT\d*)?|POINT\d+)(?:[eE][+-]?\d+)?|(?i:[+-]?inf(?:inity)?)"
_GROUPED = r"[+-]?[1-9]\d{0,2}(?:[MARK '’\xa0\x{202f}]\d\d\d)+(?:POINT\d+)?"  # noqa: RUF001


def _number_pattern(point: str, mark: str) -> str:
    return f"{_DECIMAL}|{_GROUPED}".replace("POINT", f"[{point}]").replace("MARK", mark)


#: The ways to read a value. "." and "," are numbers with that decimal mark, and maybe thousands.
_READINGS = {
    "integer": _INTEGER,
    "bool": "(?i:true|false)",
    "plain": _DECIMAL.replace("POINT", "[.]"),
    ".": _number_pattern(".", ","),
    ",": _number_pattern(",", "."),
}
_SPACED_QUOTES = ' +"(?:[^"]|"")*"'
_LOOKS_NUMERIC = re.compile(r"\s*[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?\s*")


class _Dialect(NamedTuple):
    """How a file is written.

    Attributes:
        header: The cells of its header, or the `names` that were given.
        skipped: The lines before its first row.
        is_spaced: Whether a space follows each delimiter.
        quotes_text: Whether its writer quotes all text, as R does. A bare NA is then no text.
    """

    delimiter: str
    has_quotes: bool
    newline: bytes
    header: list[str]
    skipped: int
    is_spaced: bool
    quotes_text: bool


class _Record(NamedTuple):
    """Of the sample. It takes the lines after `start`, up to `stop`."""

    cells: list[str]
    start: int
    stop: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _recognise(name: str, content: Unpacked) -> Likeness | None:
    if not has_extension(name, "csv"):
        return None
    return Likeness(
        first_keys=tuple(content.peek(_FIRST_LINE_BYTES).removeprefix(BOM).splitlines()[:1])
    )


def _parts(input_range: InputRange, request: Convert) -> Parts:
    options = input_range.file.options
    with unpacked(input_range.file, request.storage) as content:
        name = content.name
        if (dialect := _dialect(content, options)) is None:
            return
        columns = _columns(name, dialect, options)
        kept, size = list[Part](), 0
        for part in _text_parts(content, dialect, options):
            if part.faults and not request.masks:
                yield Part(faults=part.faults)
            for column, values in zip(columns, part.table or (), strict=False):
                column.see(values)
            if (size := content.position) <= _KEPT_BYTES:
                kept.append(part)
    # Commas divide lists too, so only a file with semicolons can prove that they are decimal.
    marks = {column.proven_mark for column in columns} & {
        ".",
        "," if dialect.delimiter == ";" else ".",
    }
    mark = options.get("decimal") or (marks.pop() if len(marks) == 1 else None)
    for column in columns:
        column.settle(mark, dialect.delimiter)
    with contextlib.ExitStack() as stack:
        parts: Iterator[Part] = iter(kept)
        if size > _KEPT_BYTES:
            kept.clear()
            content = stack.enter_context(unpacked(input_range.file, request.storage))
            parts = _text_parts(content, dialect, options)
        for part in parts:
            yield functools.partial(_typed, part, columns)


def _typed(part: Part, columns: list["_Column"]) -> Part:
    if part.table is None:
        return part
    pairs = zip(columns, part.table.columns, strict=True)
    return Part(pa.table({c.name: c.typed(text) for c, text in pairs if c.is_kept}), part.faults)


# The delimiter and the header


def _dialect(content: Unpacked, options: Mapping[str, Any]) -> _Dialect | None:
    """None for a file with no text."""
    head = content.peek(_SAMPLE_BYTES)
    refuse_binary(content.name, head, "CSV")
    if re.match(rb"\s*<(!doctype|html|\?xml)", head, re.IGNORECASE):
        raise Corruption(f"{content.name} is a web page, not CSV; download the file itself")
    text = head.removeprefix(BOM).decode(errors="replace")
    lines = io.StringIO(text, newline="").readlines()
    lines = lines[:-1] if len(head) == _SAMPLE_BYTES and lines[1:] else lines
    skipped, has_quotes = options.get("skip_lines", 0), options.get("quotes", True)
    delimiter = options.get("delimiter")
    if lines and (excel := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):
        delimiter, skipped = delimiter or excel[1], max(skipped, 1)
    if not delimiter and re.search(r"\.tsv(\.\w+)?$", content.name, re.I) and "\t" in text:
        delimiter = "\t"
    samples = {each: _sample(lines, skipped, each, has_quotes) for each in delimiter or DELIMITERS}
    delimiter = delimiter or _delimiter(content.name, samples)
    if not (records := samples[delimiter]):
        if "".join(lines[skipped:]).strip(f" \r\n{DELIMITERS}"):
            raise _bad_quotes(content.name, skipped + 1)
        content.read(len(head) + 1)  # `peek` has kept any fault to itself.
        return None
    newline = b"\r" if b"\r" in head and b"\n" not in head else b"\n"
    if "names" in options:
        return _Dialect(delimiter, has_quotes, newline, [*options["names"]], skipped, False, False)
    header = records[0] if "skip_lines" in options else _header(content.name, records)
    cells = header.cells
    is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    if is_spaced and has_quotes:
        is_quoted = re.compile(_SPACED_QUOTES).fullmatch
        cells = [c.lstrip(" ")[1:-1].replace('""', '"') if is_quoted(c) else c for c in cells]
    quotes_text = (
        has_quotes
        and lines[header.start].startswith('"')
        and (lines[header.stop - 1].rstrip().endswith('"'))
    )
    return _Dialect(delimiter, has_quotes, newline, cells, header.stop, is_spaced, quotes_text)


def _sample(lines: list[str], skipped: int, delimiter: str, has_quotes: bool) -> list[_Record]:
    """The first records that are not blank, up to one whose quotes do not suit this delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), _SAMPLE_BYTES))
    quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    reader = csv.reader(lines[skipped:], delimiter=delimiter, quoting=quoting, strict=True)
    records, start = [], skipped
    with contextlib.suppress(csv.Error):
        for cells in itertools.islice(reader, _SAMPLE_RECORDS):
            if (record := _Record(cells, start, skipped + reader.line_num)).filled:
                records.append(record)
            start = record.stop
    return records


def _usual_width(records: list[_Record]) -> tuple[int, int]:
    """The most common count of cells above one, and how many records have it."""
    widths = Counter(len(record.cells) for record in records if len(record.cells) > 1)
    return next(iter(widths.most_common(1)), (1, 0))


def _delimiter(name: str, samples: Mapping[str, list[_Record]]) -> str:
    """The one with which the most records agree on their count of cells."""
    scores = {}
    for delimiter, records in samples.items():
        count = _usual_width(records)[1]
        # It must divide the header, which only a title can come before.
        is_in_header = bool(records) and len(records[0].cells) > 1
        scores[delimiter] = count if is_in_header or 2 * count > len(records) else 0
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if not scores[best[0]]:
        # There is one column, whose values may hold any delimiter but the one that quotes them.
        return min(samples, key=lambda each: (_usual_width(samples[each])[1], -len(samples[each])))
    if len(best) > 1:
        raise SpecError(
            f"The cells of {name} may be divided by {best[0]!r} or by {best[1]!r}; say which, as "
            f'in Source(..., options={{"delimiter": {best[0]!r}}})'
        )
    return best[0]


def _is_number(cell: str) -> bool:
    return bool(_LOOKS_NUMERIC.fullmatch(cell))


def _header(name: str, records: list[_Record]) -> _Record:
    """The first record that is no title. It must not look like a row."""
    width, fullest = _usual_width(records)[0], max(record.filled for record in records)

    def is_title(record: _Record) -> bool:
        is_one_cell = record.filled == 1 and bool(record.cells[0].strip())
        return (is_one_cell and fullest > 1) or 2 * record.filled < min(fullest, width)

    place = next((n for n, record in enumerate(records) if not is_title(record)), 0)
    header, rows = records[place], [each.cells for each in records[place + 1 :]]
    rows = [row for row in rows if len(row) == len(header.cells) and row != header.cells]
    numeric = [
        cell.strip()
        for cell, *below in zip(header.cells, *rows, strict=True)
        if any(map(_is_number, below))
        and all(_is_number(v) or v.strip() in _MISSING for v in below)
    ]
    above_numbers = [cell for cell in numeric if cell]
    is_named = _are_numbered_names(header.cells) or not any(map(_is_number, header.cells))
    if place and not (is_named and (above_numbers or header.start > records[place - 1].stop)):
        raise SpecError(
            f"The header of {name} may be line {records[0].start + 1}, or line "
            f"{header.start + 1} below a title; say which, with Source(..., options="
            f'{{"skip_lines": {records[0].start}}}) or {{"skip_lines": {header.start}}}'
        )
    is_row = bool(above_numbers) and all(map(_is_number, above_numbers))
    is_row |= not numeric and len(header.cells) > 1 and any(r[0] == header.cells[0] for r in rows)
    if is_row and not _are_numbered_names(header.cells):
        raise SpecError(
            f"Line {header.start + 1} of {name} looks like a row, not a header. If the file has "
            'none, name its columns with Source(..., options={"names": [...]}); if that line is '
            f'the header, give options={{"skip_lines": {header.start}}}'
        )
    return header


def _are_numbered_names(cells: list[str]) -> bool:
    """Columns may be called 0, 1, 2, as pandas calls them, or after years."""
    numbers = [cell.strip() for cell in cells if _is_number(cell)]
    if len(numbers) < 2 or not all(map(str.isdecimal, numbers)):
        return False
    values = list(map(int, numbers))
    are_years = values == sorted(set(values)) and 1900 <= values[0] < values[-1] <= 2100
    return are_years or values == list(range(len(values)))


# Records


def _text_parts(content: Unpacked, dialect: _Dialect, options: Mapping[str, Any]) -> Iterator[Part]:
    """Tables of text, with the records that end in each `SHARD_BYTES` of the file."""
    name, rest, line = content.name, b"", dialect.skipped + 1
    whole, unfinished = _record_patterns(dialect.delimiter)
    start = content.peek(_SAMPLE_BYTES)
    skipped = start.splitlines(keepends=True)[: dialect.skipped]
    if len(start) == _SAMPLE_BYTES == sum(map(len, skipped)):
        raise Corruption(f"{name} has no row within its first {_SAMPLE_BYTES >> 20} MiB")
    before = b"".join(skipped) or (BOM if start.startswith(BOM) else b"")
    _check_utf8(name, content.read(len(before)), 1, dialect)
    is_last = is_cut = False
    while not is_last:
        pieces, size = [rest], SHARD_BYTES - content.position % SHARD_BYTES
        try:
            while size and (data := content.some(size)):
                pieces.append(data)
                size -= len(data)
        except Cut:
            is_cut = True
        is_last = size > 0
        text = b"".join([*pieces, b"\n"] if is_last and not is_cut else pieces)
        if dialect.has_quotes and b'"' in text:
            end = found.end() if (found := whole.match(text)) else 0
        else:
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        text, rest = text[:end], text[end:]
        _check_utf8(name, text, line, dialect)
        yield _parsed(text, line, dialect, options)
        line += text.count(dialect.newline)
        if dialect.has_quotes and ((is_last and rest and not is_cut) or not unfinished.match(rest)):
            raise _bad_quotes(name, line)
        if len(rest) > MOST_LINE_BYTES:
            raise Corruption(
                f"{name}, line {line}, starts a record over the limit of {MOST_LINE_BYTES >> 20} "
                "MiB, or a quote that is never closed"
            )
    if is_cut:
        yield Part(faults=[Fault("is cut short, as is the file", line)])


@functools.cache
def _record_patterns(delimiter: str) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Match whole records, and the start of one that more text may finish.

    pyarrow takes a quote that is never closed for the start of one long value, and so would lose
    the rows after it. These go from quote to quote, and stop at one that is out of place.
    """
    ends = re.escape(delimiter.encode()) + rb"\r\n"
    opened = rb'(?<![^%s])"[^"]*+(?:""[^"]*+)*+' % ends
    cells = rb'(?:[^"\r\n]++|%s"(?=[%s])|(?<=[^%s])")*+' % (opened, ends, ends)
    return re.compile(rb"(?:%s[\r\n])*+" % cells), re.compile(rb'%s(?:%s"?)?\Z' % (cells, opened))


def _bad_quotes(name: str, line: int) -> Corruption:
    return Corruption(
        f"{name}, line {line}, has a quoted value that is cut short, or does not end where its "
        "cell does. Within quotes, a quote must be doubled; if quotes are ordinary characters in "
        'this file, give Source(..., options={"quotes": False})'
    )


def _check_utf8(name: str, text: bytes, line: int, dialect: _Dialect) -> None:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        line += text.count(dialect.newline, 0, error.start)
        raise Corruption(f"{name}, line {line}, {NOT_UTF8}") from None


def _parsed(text: bytes, line: int, dialect: _Dialect, options: Mapping[str, Any]) -> Part:
    """Blank rows are left out, and so is the header where joined files repeat it."""
    if not text.strip():
        return Part()
    names, faults = list(map(str, range(len(dialect.header)))), list[Fault]()

    def odd_row(row: Any) -> str:
        if row.text.strip(f' \t\x1a"{dialect.delimiter}'):
            fault = f"has {counted(row.actual_columns, 'cell')}, where the header has {len(names)}"
            hint = " (if the file is divided otherwise, or has a title, see Source's options)"
            faults.append(faults[0] if faults else Fault(fault + hint, line_of(row.text)))
        return "skip"

    def line_of(record: str) -> int:
        found = re.search(rb"(?<![^\r\n])%s[\r\n]" % re.escape(record.encode()), text)
        return line + text.count(dialect.newline, 0, found.start() if found else 0)

    nulls = options.get("nulls", ["NA"] if dialect.quotes_text else [])
    # `read_csv` would set a signal handler, and keep a thread and a pipe for it.
    table = arrow_csv.open_csv(
        pa.BufferReader(text),
        arrow_csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if dialect.has_quotes else False,
            newlines_in_values=dialect.has_quotes,
            invalid_row_handler=odd_row,
        ),
        arrow_csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=list(nulls),
            strings_can_be_null=True,
            quoted_strings_can_be_null="nulls" in options,
        ),
    ).read_all()
    if dialect.is_spaced:
        table = pa.table([_unspaced(each, dialect.has_quotes) for each in table.columns], names)
    for cells in ([""] * len(names), dialect.header) if len(names) > 1 else ():
        table = _without_rows(table, cells)
    return Part(table if table.num_rows else None, faults)


def _unspaced(cells: Any, has_quotes: bool) -> Any:
    """pyarrow takes quotes for text if a space comes before them."""
    trimmed = pc.utf8_ltrim(cells, " ")
    if not has_quotes:
        return trimmed
    inner = pc.replace_substring(pc.utf8_slice_codeunits(trimmed, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(cells, f"^{_SPACED_QUOTES}$"), inner, trimmed)


def _without_rows(table: Any, cells: list[str]) -> Any:
    same = pa.scalar(True)
    for column, cell in zip(table.columns, cells, strict=True):
        own = pc.equal(pc.utf8_trim(column, " \ufeff"), cell.strip(" "))
        same = pc.and_(same, pc.fill_null(own, False))
        if not pc.any(same).as_py():
            return table
    return table.filter(pc.invert(same))


# Types


def _columns(name: str, dialect: _Dialect, options: Mapping[str, Any]) -> list["_Column"]:
    if len(dialect.header) > MOST_COLUMNS:
        raise Corruption(f"{name} has over the limit of {MOST_COLUMNS:,} columns")
    given = [cell.strip() for cell in dialect.header]
    names = unique_names([cell or f"Unnamed: {place}" for place, cell in enumerate(given)])
    types = options.get("types", {})
    for unknown in sorted(types.keys() - set(names)):
        raise SpecError(
            f'The option "types" has {quoted(unknown)}, which is no column of {name}; '
            f"{suggest(unknown, names)}",
            code="unknown_column",
        )
    return [
        _Column(name, own, types.get(own), is_named=bool(cell))
        for own, cell in zip(names, given, strict=True)
    ]


def _all_match(values: Any, pattern: str) -> bool:
    return all(
        pc.all(pc.match_substring_regex(part, f"^(?:{pattern})$"), min_count=0).as_py()
        for part in (values[:_FIRST_VALUES], values)
    )


def _without_missing(text: Any) -> Any:
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, pa.array(_MISSING)), pa.scalar(None, pa.string()), text)


class _Column:
    """Keeps the readings that suit all of a column's values so far. With none, it is text."""

    def __init__(self, file_name: str, name: str, asked: str | None, *, is_named: bool) -> None:
        self.name, self._place = name, f"Column {quoted(name)} of {file_name}"
        self._is_named, self._readings = is_named, set(_READINGS)
        self._example: str | None = None
        self._has_text = self._has_long_integers = self._is_beyond_int64 = False
        self._mark = "."
        try:
            self._type = None if asked is None else pa.type_for_alias(asked)
        except ValueError:
            raise SpecError(
                f'The option "types" has {quoted(str(asked))}, which is no Arrow type; give one '
                'such as "string", "int64", "float32" or "date32"'
            ) from None

    @property
    def is_kept(self) -> bool:
        """A delimiter at the end of each line makes no column."""
        return self._is_named or self._has_text

    @property
    def proven_mark(self) -> str | None:
        """The decimal mark, if the values are numbers with only one."""
        marks = self._readings & {".", ","}
        return marks.pop() if len(marks) == 1 else None

    def see(self, text: Any) -> None:
        self._has_text = self._has_text or bool(pc.any(pc.not_equal(text, "")).as_py())
        if not self._readings or not len(values := _without_missing(text).drop_null()):
            return
        self._example = self._example or values[0].as_py()
        if self._readings - {"bool"} and _all_match(values, _INTEGER):
            self._readings.discard("bool")
        else:
            self._readings = {
                r for r in self._readings - {"integer"} if _all_match(values, _READINGS[r])
            }
            marked = (
                values.filter(pc.match_substring_regex(values, "[.,]")) if self._readings else []
            )
            self._example = marked[0].as_py() if len(marked) else self._example
        if self._readings:
            long = values.filter(pc.greater(pc.binary_length(values), 15))
            long = long.filter(pc.match_substring_regex(long, r"^[+-]?\d+$"))
            for number in (int(value[:40]) for value in long.to_pylist()):
                self._has_long_integers |= number != float(number)
                self._is_beyond_int64 |= not -(2**63) <= number < 2**63

    def settle(self, mark: str | None, delimiter: str) -> None:
        """`mark` is the decimal mark that was given, or that the file's other numbers prove."""
        readings = self._readings
        if self._type is not None:
            self._mark = self.proven_mark or mark or "."
        elif self._example is None:
            # With no number beside it, "NA" may as well be Namibia.
            self._type = pa.string() if self._has_text else pa.null()
        elif "bool" in readings:
            self._type = pa.bool_()
        elif "integer" in readings:
            self._type = pa.string() if self._is_beyond_int64 else pa.int64()
        elif not readings or self._has_long_integers:  # A float would round those.
            self._type = pa.string()
        else:
            self._type, self._mark = pa.float64(), self._decimal_mark(mark, delimiter)

    def _decimal_mark(self, mark: str | None, delimiter: str) -> str:
        marks, example = self._readings & {".", ","}, self._example or ""
        if mark is not None and mark in marks:
            return mark
        if marks == {"."} or (marks == {","} and delimiter == ";"):
            return marks.pop()
        if ("plain" in self._readings and delimiter != ";") or not re.search("[.,]", example):
            return "."
        raise SpecError(
            f"{self._place} has values such as {quoted(example)}, which can be read in more than "
            'one way. Give the decimal mark, with Source(..., options={"decimal": ","}) or ".", or '
            f'keep them as text, with options={{"types": {{{quoted(self.name)}: "string"}}}}'
        )

    def typed(self, text: Any) -> Any:
        if self._type == pa.null():
            return pa.nulls(len(text))
        if self._type in (pa.string(), pa.large_string()):
            return pc.if_else(pc.equal(text, ""), pa.scalar(None, pa.string()), text)
        values = _without_missing(text)
        if pa.types.is_floating(self._type) or pa.types.is_integer(self._type):
            if self._mark in self._readings and not self._is_plain:
                values = pc.replace_substring_regex(values, rf"[^\w+\-{self._mark}]", "")
                values = pc.replace_substring(values, ",", ".")
            values = pc.utf8_ltrim(values, "+")
        try:
            return values.cast(self._type)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DataError(
                f"{self._place} cannot be read as {self._type} ({printable(str(error))[:200]}); "
                'give it another of the "types", or name its missing values in the option "nulls"',
                code="lossy_cast",
            ) from None

    @property
    def _is_plain(self) -> bool:
        return "integer" in self._readings or ("plain" in self._readings and self._mark == ".")


CSV = Converter(_parts, _recognise)
