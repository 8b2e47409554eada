"""NumPy's .npy files. A row is an index of the first axis.

A file by itself is the column "data". The parts of a joined file hold the columns of `Arrays`.
"""

import io
import math
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.errors import DataError
from shmloader.order.indices import Integers, ramps
from shmloader.order.manifest import RangeLimits, limits_of
from shmloader.text import printable, quoted

from ..schema.arrays import from_numpy, list_parts, lists_of, nested, validity
from ..storage.handle import Corruption, Handle
from .shard import (
    READ_COST_BYTES,
    Columns,
    FileEnds,
    MappableShard,
    PlainColumn,
    Shard,
    Spans,
    Unsupported,
    digest,
)

MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 64 << 10
_SAMPLE_BYTES = 64 << 10
_ARROW_UNITS = ("s", "ms", "us", "ns")
#: Times in other units are converted to the coarsest that Arrow has.
_COARSE_UNITS = {"M": dict.fromkeys("YMWD", "D") | dict.fromkeys("hm", "s")}
_COARSE_UNITS["m"] = dict.fromkeys("WDhm", "s")


class Layout(NamedTuple):
    """An array whose values start at `offset` of its file."""

    offset: int
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def read(self, handle: Handle, start: int, stop: int) -> NDArray[Any]:
        if self.is_fortran:
            return self._by_columns(handle, np.array([start]), stop - start)
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        content = handle.view(self.offset + start * size, (stop - start) * size)
        return np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])

    def take(self, handle: Handle, numbers: Integers) -> NDArray[Any]:
        if self.is_fortran:
            return self._by_columns(handle, numbers, 1)
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        content = handle.gather(self.offset + numbers * size, np.full(len(numbers), size))
        return np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])

    def _by_columns(self, handle: Handle, starts: Integers, rows: int) -> NDArray[Any]:
        """So many rows from each start. Each of a row's values lies in a run of its own."""
        firsts = (np.arange(math.prod(self.shape[1:]))[:, None] * self.shape[0] + starts).ravel()
        width = self.dtype.itemsize
        content = handle.gather(self.offset + firsts * width, np.full(len(firsts), rows * width))
        return np.frombuffer(content, self.dtype).reshape(*self.shape[:0:-1], -1).T


def layout_of(handle: Handle) -> Layout:
    """That of a whole file."""
    layout = _parsed(bytes(handle.read(0, min(handle.size, 12 + _MOST_HEADER_BYTES))))
    if layout.dtype.hasobject:
        raise Unsupported(
            "holds pickled objects, which are never loaded; save it as numbers, or as Parquet"
        )
    if layout.end > handle.size:
        raise Corruption(f"it is cut short at byte {handle.size:,} of {layout.end:,}")
    if layout.end < handle.size:
        raise Corruption(
            f"its array ends at byte {layout.end:,} of {handle.size:,}, as if numpy.save had "
            "written several to one file"
        )
    return layout


def _parsed(head: bytes) -> Layout:
    if (version := tuple(head[6:8])) not in ((1, 0), (2, 0), (3, 0)) or head[:6] != MAGIC:
        raise Corruption("its first 8 bytes are not those of a .npy file of version 1, 2 or 3")
    start = 10 if version == (1, 0) else 12
    if (stop := start + int.from_bytes(head[8:start], "little")) > len(head):
        raise Corruption(f"its header, up to byte {stop:,}, is cut short or over 64 KiB")
    try:
        text = head[start:stop]
        if version == (3, 0):  # NumPy has no public reader for it. It is version 2 in UTF-8.
            text = text.decode().encode("latin-1", "backslashreplace")
        with warnings.catch_warnings(action="ignore"):
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(
                io.BytesIO(len(text).to_bytes(4, "little") + text), max_header_size=len(text)
            )
    except Exception as error:  # It is parsed as Python, which fails in many ways.
        raise Corruption(f"its header cannot be parsed ({str(error)[:200]})") from None
    if dtype.shape or not all(type(size) is int and size >= 0 for size in shape):
        raise Corruption("its header has an impossible shape")
    return Layout(stop, shape, is_fortran and math.prod(shape[1:]) > 1, dtype)


def open_npy(handle: Handle, ends: FileEnds) -> Shard | None:
    if handle.format != "npy":
        is_npy = ends.head.startswith(MAGIC)
        return _Arrays({"data": (0, _checked(layout_of(handle)))}, handle) if is_npy else None
    columns: dict[str, tuple[int, Layout]] = {}
    # An array that is no whole file comes with its header.
    for name, number, offset, header in handle.options["columns"]:
        part = handle.parts[number]
        try:
            layout = _parsed(header.encode("latin-1")) if header else layout_of(part)
            columns[name] = number, _checked(layout._replace(offset=offset) if header else layout)
        except (Corruption, Unsupported) as error:
            subject = f"the array {quoted(name)}" if header else f"{part.name} for {quoted(name)}"
            raise DataError(f"{subject}: {error}", code=error.code) from None
    if len(counts := {layout.shape[0]: name for name, (_, layout) in columns.items()}) > 1:
        found = " and ".join(f"{quoted(name)} has {rows:,}" for rows, name in counts.items())
        raise DataError(f"{found} rows; give arrays of one length", code="schema_mismatch")
    return _Arrays(columns, handle)


def _checked(layout: Layout) -> Layout:
    if not layout.shape:
        raise Unsupported("holds one value with no axis, and so no rows; save `array[None]`")
    if not all(0 < size < 2**31 for size in (*layout.shape[1:], layout.dtype.itemsize)):
        raise Unsupported(
            f"has the shape {layout.shape}, whose rows are empty or too large; save it with its "
            "rows along the first axis"
        )
    _to_arrow(np.empty((0, *layout.shape[1:]), layout.dtype))
    return layout


class _Arrays(MappableShard):
    """`columns` has each one's part of the file, and its layout there."""

    def __init__(self, columns: dict[str, tuple[int, Layout]], handle: Handle) -> None:
        self._columns, fields, samples, size = columns, [], [], 0
        for name, (number, layout) in columns.items():
            fields.append((name, _to_arrow(np.empty((0, *layout.shape[1:]), layout.dtype)).type))
            tail = min(_SAMPLE_BYTES, layout.end - layout.offset)
            described = f"{name} {layout.shape} {layout.is_fortran} {layout.dtype.descr}"
            samples += [described.encode(), handle.parts[number].read(layout.end - tail, tail)]
            size += layout.end - layout.offset
        super().__init__(pa.schema(fields), layout.shape[0], size, digest(*samples))

    @property
    def plain_columns(self) -> dict[str, PlainColumn]:
        return {
            name: PlainColumn.in_one_run(dtype, shape[1:], math.prod(shape), offset, number)
            for name, (number, (offset, shape, is_fortran, dtype)) in self._columns.items()
            if dtype.kind in "iuf" and dtype.isnative and not is_fortran
        }

    def range_limits(self, group: int) -> RangeLimits:
        layouts = (layout for _, layout in self._columns.values())
        reads = sum(math.prod(each.shape[1:]) if each.is_fortran else 1 for each in layouts)
        rows = self.rows[group]
        return limits_of(rows, rows * self.row_bytes, reads * READ_COST_BYTES, 0, is_wide=False)

    def read(self, handle: Handle, names: Collection[str], start: int, stop: int) -> Columns:
        return {
            name: _to_arrow(layout.read(handle.parts[number], start, stop))
            for name, (number, layout) in self._columns.items()
            if name in names
        }

    def take(
        self, handle: Handle, names: Collection[str], numbers: Integers, spans: Spans | None
    ) -> Columns:
        columns = {
            name: _to_arrow(layout.take(handle.parts[number], numbers))
            for name, (number, layout) in self._columns.items()
            if name in names
        }
        for name, column in columns.items() if spans else ():
            assert spans is not None
            starts = np.arange(len(numbers)) * column.type.list_size + spans[0]
            values = list_parts(column)[1].take(from_numpy(ramps(starts, spans[1])))
            columns[name] = lists_of(values, spans[1])
        return columns


def _to_arrow(values: NDArray[Any]) -> Any:
    """Numbers are not copied, unless they are in another order."""
    return nested(_flat(np.ascontiguousarray(values).reshape(-1)), values.shape)


def _flat(values: NDArray[Any]) -> Any:
    dtype, count = values.dtype, len(values)
    if dtype.names and all(dtype[name].itemsize for name in dtype.names):
        return pa.StructArray.from_arrays([_to_arrow(values[n]) for n in dtype.names], dtype.names)
    values = values.astype(dtype.newbyteorder("="), copy=False)
    if dtype.kind in "iuf" and dtype.itemsize <= 8:
        return from_numpy(values)
    if dtype.kind == "b":
        return pa.Array.from_buffers(pa.bool_(), count, [None, validity(values.view("u1") == 0)])
    if dtype.kind == "V" and dtype.names is None:
        return pa.Array.from_buffers(pa.binary(dtype.itemsize), count, [None, pa.py_buffer(values)])
    if dtype.kind == "S":
        return pa.array(values.tolist(), pa.binary())
    if dtype.kind == "U":
        codes = values.view(np.uint32)
        if ((codes > 0x10FFFF) | (codes >> 11 == 0xD800 >> 11)).any():
            raise Corruption("it has text that is not valid Unicode")
        return pa.array(values.tolist(), pa.string())
    if dtype.kind in "mM":
        unit = np.datetime_data(dtype)[0]
        if (unit := _COARSE_UNITS[dtype.kind].get(unit, unit)) == "D":
            return pa.array(values.astype("M8[D]"), pa.date32())
        if unit in _ARROW_UNITS:
            return pa.array(values.astype(f"{dtype.kind}8[{unit}]"))
    remedy = "`.view(array.real.dtype)`" if dtype.kind == "c" else "`.astype(...)`"
    raise Unsupported(
        f"holds {printable(str(dtype))}, which no column can; convert it first, with {remedy}"
    )
