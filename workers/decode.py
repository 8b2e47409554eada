"""The decode task: one piece of a row group into one block, already in output layout."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.dtypes import dtype_of
from shmloader.errors import DataError
from shmloader.ipc import messages
from shmloader.ipc.batches import WindowRows
from shmloader.ipc.recipe import FieldPath, Piece, Recipe, RecordLayout, Tokens, tokens_offset
from shmloader.plan.keys import Integers, row_codes
from shmloader.spec import MASK
from shmloader.text import printable, quoted

from . import kernels
from .arrowtypes import NUMPY, conform, decoded, list_parts, null_mask, numbers, roomy_type
from .casts import BadValue, constant
from .dense import dense_values, filled
from .kernels import Bytes
from .rows import Chunk, RowReader, miscounted, where
from .storage import Corruption

_ARROW_IDS = {dtype.name: number for number, dtype in NUMPY.items()}

_piece = msgspec.msgpack.Decoder(Piece)
_window = msgspec.msgpack.Decoder(WindowRows)


class Decoder:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._layout = RecordLayout(recipe.dense)
        self._host_schema = block_schema(recipe)
        # Each source column, its place in a record, and the Arrow type that needs no conversion.
        self._sources = [
            (
                output,
                path,
                self._layout.offsets[output.name] + index * output.row_bytes // len(output.sources),
                None if output.source_shape else _ARROW_IDS.get(output.dtype),
            )
            for output in recipe.dense
            for index, path in enumerate(output.sources)
        ]
        paths = [path for _, path, _, _ in self._sources]
        paths += [output.source for output in recipe.host]
        self._reader = RowReader(recipe, [recipe.tokens.source] if recipe.tokens else paths)
        # Blocks of the last task that outgrew their extents, until they are asked for again.
        self._oversized: dict[bytes, tuple[Bytes, str]] = {}

    def prepare(self, extents: Sequence[messages.Extent]) -> None:
        payloads = [extent.payload for extent in extents if not extent.is_order]
        self._oversized = {p: kept for p, kept in self._oversized.items() if p in payloads}
        if len(payloads) > 1:
            self._reader.prepare([_piece.decode(p) for p in payloads if p not in self._oversized])

    def decode(self, extent: messages.Extent, block: Bytes) -> messages.BlockResult:
        if extent.is_order:
            window = _window.decode(extent.payload)
            codes = row_codes(window.rows, window.skip, window.count, window.key)
            content, warning = codes.view(np.uint8), ""
        elif extent.payload in self._oversized:
            content, warning = self._oversized.pop(extent.payload)
        else:
            content, warning = self._decode(_piece.decode(extent.payload), block)
        if len(content) > len(block):
            self._oversized[extent.payload] = (content, warning)
        elif not np.may_share_memory(content, block):
            block[: len(content)] = content
        return messages.BlockResult(len(content), warning=warning)

    def check(self, piece: Piece) -> int:
        """Decode a piece, and keep only its size."""
        return len(self._write(piece, self._reader.chunks(piece), np.empty(0, np.uint8), real=True))

    def close(self) -> None:
        self._reader.close()

    def _decode(self, piece: Piece, block: Bytes) -> tuple[Bytes, str]:
        try:
            return self._write(piece, self._reader.chunks(piece), block, real=True), ""
        except Corruption as error:
            spare = self._recipe.spare
            if spare is None or spare == piece:
                raise Corruption(
                    f'{error}. Replace the file, or pass over its bad rows with on_error="mask".'
                ) from None
        first, *_ = [chunk.take(np.zeros(1, np.int64)) for chunk in self._reader.chunks(spare)]
        copies = first.take(np.zeros(piece.rows, np.int64))
        warning = f"Masking the rows of {where(piece)}, which is corrupt."
        return self._write(piece, [copies], block, real=False), warning

    def _write(self, piece: Piece, chunks: Iterable[Chunk], block: Bytes, *, real: bool) -> Bytes:
        """The block's content: the start of `block` if it fits there, else private memory."""
        if self._recipe.tokens is not None:
            return _write_documents(piece, chunks, self._recipe.tokens, block)
        record_bytes, start = self._layout.record_bytes, self._layout.host_offset(piece.rows)
        block = _with_room(block, start)
        parts: list[list[Any]] = [[] for _ in self._recipe.host]
        done = 0
        for chunk in chunks:
            rows = len(chunk.numbers)
            if done + rows > piece.rows:
                raise miscounted(piece)
            columns = self._dense_columns(piece, chunk, real=real)
            kernels.interleave(block[done * record_bytes :], record_bytes, rows, columns)
            for part, output, field in zip(
                parts, self._recipe.host, self._host_schema, strict=True
            ):
                with _blame(piece, output.source):
                    part.append(conform(chunk.columns[output.source], field.type))
            done += rows
        if done != piece.rows:
            raise miscounted(piece)
        if not parts:
            return block[:start]
        batches = [
            pa.RecordBatch.from_arrays(list(arrays), schema=self._host_schema)
            for arrays in zip(*parts, strict=True)
        ]
        batch = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        del parts, batches
        size = start + stream_bytes(batch)
        content = _with_room(block, size, keep=start)[:size]
        write_stream(batch, content[start:])
        return content

    def _dense_columns(
        self, piece: Piece, chunk: Chunk, *, real: bool
    ) -> list[tuple[int, NDArray[Any]]]:
        offsets, columns = self._layout.offsets, list[tuple[int, NDArray[Any]]]()
        if self._recipe.masks:
            columns.append((offsets[MASK], np.full(len(chunk.numbers), real)))
        for output, path, offset, as_is in self._sources:
            column = chunk.columns[path]
            if column.type.id == as_is and not column.null_count:
                columns.append((offset, numbers(column)))
                continue
            with _blame(piece, path):
                values, kept = dense_values(column, output)
            columns.append((offset, values))
            if kept is not None:
                columns.append((offsets[f"{output.name}_length"], kept.astype(np.int32)))
        return columns


def block_schema(recipe: Recipe) -> Any:
    return pa.schema([(field.name, roomy_type(field.type)) for field in host_schema(recipe)])


def host_schema(recipe: Recipe) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(recipe.host_schema)) if recipe.host else pa.schema([])


def stream_bytes(batch: Any) -> int:
    sink = pa.MockOutputStream()
    _stream(batch, sink)
    return int(sink.size())


def write_stream(batch: Any, out: Bytes) -> None:
    _stream(batch, pa.FixedSizeBufferWriter(pa.py_buffer(out)))


def _stream(batch: Any, sink: Any) -> None:
    options = pa.ipc.IpcWriteOptions(allow_64bit=True, use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)


def document_lengths(chunk: Chunk, tokens: Tokens) -> tuple[Integers, Integers, Any]:
    """Each document's own tokens, its eos tokens (a null is no document), and all its values."""
    column = decoded(chunk.columns[tokens.source])
    lengths, values = list_parts(column)
    ends = np.full(len(lengths), tokens.eos is not None, np.int64)
    if (absent := null_mask(column)) is not None:
        ends[absent] = 0
    return lengths, ends, values


def _write_documents(piece: Piece, chunks: Iterable[Chunk], tokens: Tokens, block: Bytes) -> Bytes:
    dtype = dtype_of(tokens.dtype)
    start = size = tokens_offset(piece.rows)
    block = _with_room(block, start)
    sizes = [np.zeros(1, np.int64)]
    for chunk in chunks:
        lengths, ends, items = document_lengths(chunk, tokens)
        with _blame(piece, tokens.source):
            values = np.ascontiguousarray(filled(items, (), dtype, tokens.fill))
            eos = constant("eos", tokens.eos or 0, dtype)
        sizes.append(lengths + ends)
        stop = size + int(sizes[-1].sum()) * dtype.itemsize
        block = _with_room(block, stop, keep=size)
        firsts = (np.cumsum(lengths) - lengths) * dtype.itemsize
        addresses = np.stack([firsts, np.full_like(firsts, -1)], 1).ravel()
        runs = np.stack([lengths, ends], 1).ravel()
        kernels.copy_runs(values.view(np.uint8), addresses, runs, eos, block[size:stop])
        size = stop
    offsets = np.cumsum(np.concatenate(sizes))
    if len(offsets) != piece.rows + 1:
        raise miscounted(piece)
    block[: offsets.nbytes] = offsets.view(np.uint8)
    return block[:size]


def _with_room(block: Bytes, size: int, keep: int = 0) -> Bytes:
    """`block`, or a private one of at least `size` bytes that starts with its first `keep`."""
    if size <= len(block):
        return block
    larger = np.empty(max(size, 2 * keep), np.uint8)
    larger[:keep] = block[:keep]
    return larger


@contextmanager
def _blame(piece: Piece, path: FieldPath) -> Iterator[None]:
    try:
        yield
    except (BadValue, pa.ArrowException) as error:
        cause = str(error)
        if not isinstance(error, BadValue):
            cause = f"does not fit the other files' type ({printable(cause)}); rewrite the file"
        place = f"{where(piece)}, column {quoted('.'.join(path))}"
        raise DataError(f"{place} {cause}") from None
