"""The assemble task: a run of batches from blocks into one slot, through the transform if any."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shmloader.dtypes import dtype_of
from shmloader.ipc import messages
from shmloader.ipc.batches import (
    Assembly,
    Field,
    Form,
    Run,
    Selection,
    Written,
    dense_outputs,
    lay_out,
)
from shmloader.ipc.recipe import Recipe, RecordLayout
from shmloader.spec import MASK

from .arrowtypes import conform
from .decode import host_schema, stream_bytes, write_stream
from .gather import PackedRows, Rows
from .kernels import Bytes
from .stages import stage
from .transform import Transform
from .windows import WindowViews

_run = msgspec.msgpack.Decoder(Run)


class Assembler:
    def __init__(self, recipe: Recipe, assembly: Assembly, arena: Bytes) -> None:
        self._recipe = recipe
        self._assembly = assembly
        self._arena = arena
        self._layout = RecordLayout(recipe.dense)
        self._host_schema = host_schema(recipe)
        self._views = WindowViews(arena)
        self._forms = {
            s.rows: lay_out(dense_outputs(recipe, s.rows, assembly.row_items, assembly.has_mask))
            for s in (assembly.full, assembly.short)
            if s is not None
        }
        self._transform = None
        if assembly.code is not None:
            with stage("transform"):
                self._transform = Transform(assembly.code, assembly.seed, assembly.narrows, recipe)

    def fill(self, task: messages.Assemble, slot: Bytes) -> Written:
        started = time.perf_counter()
        run, views = _run.decode(task.run), self._views.of(task.placements)
        selection = self._assembly.short if run.short else self._assembly.full
        assert selection is not None
        select = (run, self._assembly, selection)
        rows: Rows | PackedRows
        if self._recipe.tokens is None:
            rows = Rows(self._recipe, self._layout, views, select)
        else:
            rows = PackedRows(self._recipe, views, select)
        form = self._forms[selection.rows]
        if self._transform is None and not self._recipe.host:
            if form.size * run.count > len(slot):
                return Written([], 0.0, form.size)
            self._write(rows, slice(0, run.count), selection, slot)
            return Written([(form, run.count)], time.perf_counter() - started)

        forms: list[tuple[Form, int]] = []
        used = 0
        for batch in self._batches(rows, run, selection):
            form, streams = _form_of(batch)
            if used + form.size > len(slot):
                return Written([], 0.0, max([form.size, *(other.size for other, _ in forms)]))
            for field in form.fields:
                if field.dtype:
                    _view(slot[used:], field)[...] = batch[field.name]
                else:
                    write_stream(streams[field.name], slot[used + field.offset :][: field.size])
            used += form.size
            repeats = forms.pop()[1] if forms and forms[-1][0] == form else 0
            forms.append((form, repeats + 1))
        return Written(forms, time.perf_counter() - started)

    def _write(
        self, rows: Rows | PackedRows, batches: slice, chosen: Selection, out: Bytes
    ) -> None:
        form = self._forms[chosen.rows]
        rows.write(self._arena, batches, form, out)
        if not self._assembly.has_mask:
            return
        field = next(field for field in form.fields if field.name == MASK)
        real = np.frombuffer(chosen.real, bool) if chosen.real else np.True_
        shape = (batches.stop - batches.start, chosen.rows)
        mask = np.ndarray(shape, bool, out, field.offset, (form.size, 1))
        mask[...] = mask & real if MASK in self._layout.offsets else real

    def _batches(
        self, rows: Rows | PackedRows, run: Run, selection: Selection
    ) -> Iterator[dict[str, Any]]:
        """Each batch in private memory, so that a transform may keep or change it."""
        form = self._forms[selection.rows]
        host = rows.host(slice(None)) if isinstance(rows, Rows) and self._recipe.host else None
        for index in range(run.count):
            memory = np.empty(form.size, np.uint8)
            self._write(rows, slice(index, index + 1), selection, memory)
            values = {field.name: _view(memory, field) for field in form.fields}
            if host is not None:
                part = host.slice(index * selection.rows, selection.rows)
                for field, column in zip(self._host_schema, part.columns, strict=True):
                    values[field.name] = _as_declared(column, field.type)
            batch = {name: values[name] for name in self._recipe.names} | values
            if self._transform is not None:
                with stage("transform"):
                    batch = self._transform(batch, run.epoch, run.step + index, selection)
            yield batch


def _as_declared(column: Any, kind: Any) -> Any:
    try:
        return conform(column, kind)
    except pa.ArrowInvalid:
        return column  # Over 2 GiB in one batch, which only the large type can hold.


def _form_of(batch: dict[str, Any]) -> tuple[Form, dict[str, Any]]:
    outputs, streams = [], {}
    for name, value in batch.items():
        if isinstance(value, np.ndarray):
            outputs.append((name, value.dtype.name, value.shape))
        else:
            streams[name] = pa.RecordBatch.from_arrays([value], [""])
            outputs.append((name, "", (stream_bytes(streams[name]),)))
    return lay_out(outputs), streams


def _view(memory: Bytes, field: Field) -> np.ndarray[Any, Any]:
    return np.ndarray(field.shape, dtype_of(field.dtype), memory, field.offset)
