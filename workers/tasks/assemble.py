"""The assemble task: a run of batches from blocks into one slot, through the transform if any."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shmloader.capture.reach import states_kept
from shmloader.dtypes import dtype_of
from shmloader.errors import ShmloaderError
from shmloader.names import MASK, ROLES, Unbatched
from shmloader.order.indices import Integers
from shmloader.protocol import messages
from shmloader.protocol.batches import (
    BatchLayout,
    Field,
    JobConfig,
    Run,
    Selection,
    Written,
    dense_outputs,
    lay_out,
)
from shmloader.protocol.blocks import ALIGNMENT
from shmloader.protocol.recipe import Outputs, Recipe

from ..blocks.access import ArenaBlocks, Blocks
from ..blocks.direct import DirectBlocks
from ..blocks.inplace import InPlaceBlocks
from ..blocks.kind import Rows
from ..blocks.sampling import RowRequest, WindowView, WindowViews
from ..blocks.series import Examples, OverSteps
from ..blocks.stored import StoredBlocks
from ..blocks.variable import host_schema, stream_bytes, write_stream
from ..blocks.writer import kind_of
from ..collate import collators_of
from ..collate.collator import BadRows, BatchContext
from ..monitor import stage
from ..native.kernels import Bytes
from ..schema.arrays import conform, is_plain_bytes
from ..steps.transform import Transform, copy_of
from . import failure_of

_run = msgspec.msgpack.Decoder(Run)
_ROLE_NAMES: dict[type, str] = {kind: role for role, kind in ROLES.items()}


class Assembler:
    def __init__(self, recipe: Recipe, config: JobConfig, arena: Bytes) -> None:
        self._recipe = recipe
        self._blocks: Blocks
        if config.stored is None:
            self._blocks = ArenaBlocks(arena, config.blocks)
        elif config.stored.is_direct:
            self._blocks = DirectBlocks(recipe, config.blocks)
        else:
            kind = InPlaceBlocks if config.stored.is_in_place else StoredBlocks
            self._blocks = kind(recipe, config.stored, config.blocks)
        self._maker = BatchMaker(recipe, config, self._blocks)
        self._views = WindowViews(self._blocks, config)
        self._transform = None
        if config.code is not None:
            with stage("transform"):
                self._transform = Transform(config.code, config.seed, config.narrows, recipe)

    def write(self, task: messages.Assemble, slot: Bytes) -> Written:
        run = _run.decode(task.run)
        written = self._blocks.run(lambda: self._attempt(task, run, slot), is_retry=task.is_retry)
        self._blocks.finish(run.early)
        return replace(written, warnings=(*written.warnings, *self._blocks.warnings))

    def rest(self) -> None:
        self._blocks.rest()

    def close(self) -> None:
        self._blocks.close()

    def _attempt(self, task: messages.Assemble, run: Run, slot: Bytes) -> Written:
        started = time.perf_counter()
        batches = RunBatches(self._maker, run, self._views.of(task.placements))
        if self._transform is None and not self._recipe.host:
            layout = batches.fixed_layout
            if layout.size * run.count > len(slot):
                return Written([], 0.0, layout.size)
            batches.write_fixed(slice(0, run.count), layout, slot)
            return Written([(layout, run.count)], time.perf_counter() - started)

        layouts: list[tuple[BatchLayout, int]] = []
        used = 0
        for number in range(run.count):
            batch: Gathered | Transformed
            batch = gathered = Gathered(batches, number)
            try:
                if self._transform is not None:
                    values, step = gathered.private(), run.step + number
                    try:
                        with stage("transform"):
                            values = self._transform(values, run.epoch, step, batches.selection)
                    except ShmloaderError as error:
                        return _failed(error, batches.rows.origins(number))
                    batch = Transformed(values)
                layout = batch.layout
                if used + layout.size > len(slot):
                    return Written([], 0.0, max([layout.size, *(x.size for x, _ in layouts)]))
                batch.write(slot[used:])
            except BadRows as error:
                return _failed(error, batches.rows.origins(number)[error.rows])
            used += layout.size
            repeats = layouts.pop()[1] if layouts and layouts[-1][0] == layout else 0
            layouts.append((layout, repeats + 1))
        return Written(layouts, time.perf_counter() - started, warnings=tuple(batches.warnings))


def _failed(error: ShmloaderError, failed_rows: Integers) -> Written:
    return Written(
        [],
        0.0,
        failure=failure_of(error),
        failed_rows=failed_rows.tobytes(),
        singles_out=isinstance(error, BadRows),
    )


class BatchMaker:
    """What all runs of a job share."""

    def __init__(self, recipe: Recipe, config: JobConfig, blocks: Blocks) -> None:
        self.recipe, self.config, self.blocks = recipe, config, blocks
        self.kind = Examples(recipe) if recipe.series else kind_of(recipe)
        self.collators = {
            name: OverSteps(collator, recipe) if recipe.series else collator
            for name, collator in collators_of(recipe).items()
        }
        self.host_schema = host_schema(recipe)
        self.roles = recipe.roles
        #: The types of the columns of text or bytes that go into a slot as they are.
        self.direct = {
            field.name: field.type
            for field in self.host_schema
            if is_plain_bytes(field.type)
            and field.name not in self.collators
            and config.code is None
        }
        self.arrays = [(f.name, f.type) for f in self.host_schema if f.name not in self.direct]
        self.blocks_have_mask = any(output.name == MASK for output in recipe.dense)
        self._fixed: dict[int, tuple[Outputs, BatchLayout]] = {}

    def fixed(self, rows: int) -> tuple[Outputs, BatchLayout]:
        """The outputs that blocks hold as they are, and the layout of those alone."""
        if rows not in self._fixed:
            config = self.config
            outputs = dense_outputs(self.recipe, rows, config.row_items, config.has_mask)
            self._fixed[rows] = outputs, lay_out(outputs)
        return self._fixed[rows]


class RunBatches:
    """The batches of one run. They may be read only during its task."""

    def __init__(self, maker: BatchMaker, run: Run, views: list[WindowView]) -> None:
        selection = maker.config.selections[run.selection]
        self.maker, self.run, self.selection, self._views = maker, run, selection, views
        self.rows = self._locate(selection)
        self.fixed_outputs, self.fixed_layout = maker.fixed(selection.rows)
        self.warnings: list[str] = []
        self._longest: dict[str, list[int]] = {}

    def write_fixed(self, batches: slice, layout: BatchLayout, out: Bytes) -> None:
        """Write the outputs that blocks hold as they are, and the mask."""
        self.rows.write(batches, layout, out)
        if not self.maker.config.has_mask:
            return
        chosen = self.selection
        field = next(field for field in layout.fields if field.name == MASK)
        real = np.frombuffer(chosen.real, bool) if chosen.real else np.True_
        shape = (batches.stop - batches.start, chosen.rows)
        mask = np.ndarray(shape, bool, out, field.offset, (layout.size, 1))
        mask[...] = mask & real if self.maker.blocks_have_mask else real

    def columns(self, number: int) -> dict[str, Any]:
        """A batch's rows of each column that blocks keep as Arrow, but for the direct ones."""
        rows = self.selection.rows
        return {
            name: _as_declared(self.host[name].slice(number * rows, rows), kind)
            for name, kind in self.maker.arrays
        }

    def context(self, number: int) -> BatchContext:
        run = self.run
        longest = functools.partial(self._longest_of, number)
        seed = self.maker.config.seed
        start = run.place and replace(run.place, row=run.place.row + number * run.place.batch_rows)
        step, warn = run.step + number, self.warnings.append
        return BatchContext(seed, run.epoch, step, self._places, run.length, longest, start, warn)

    @functools.cached_property
    def host(self) -> dict[str, Any]:
        columns = self.rows.host(self.maker.direct)
        return dict(zip(self.maker.host_schema.names, columns, strict=True))

    @functools.cached_property
    def _places(self) -> Integers:
        chosen = self.selection
        if chosen.places:
            return np.frombuffer(chosen.places, np.int64)
        return chosen.first_row + np.arange(chosen.rows)

    def _longest_of(self, number: int, name: str) -> int:
        """A run that needs the global batch names all ranks' rows, so their lengths are at hand."""
        if name not in self._longest:
            count = self.run.count
            width = sum(lane.rows for lane in self.run.lanes) // count
            everyone = replace(self.selection, rows=width, pick=b"")
            rows = self._locate(everyone) if self.selection.pick else self.rows
            width *= self.maker.recipe.example_rows
            layout = lay_out([(name, "int32", (width,))])
            rows.write(slice(0, count), layout, out := np.empty(count * layout.size, np.uint8))
            self._longest[name] = out.view(np.int32).reshape(count, -1)[:, :width].max(1).tolist()
        return self._longest[name][number]

    def _locate(self, selection: Selection) -> Rows:
        maker = self.maker
        request = RowRequest(self.run, maker.config, selection)
        if isinstance(maker.blocks, InPlaceBlocks | DirectBlocks):
            return maker.blocks.locate(self._views, request)
        return maker.kind.locate(maker.blocks, self._views, request)


class Gathered:
    """One batch whose sizes are known, and which is not yet written."""

    def __init__(self, batches: RunBatches, number: int) -> None:
        self._batches, self._number, self._maker = batches, number, batches.maker
        self._columns = batches.columns(number)
        self._first = number * batches.selection.rows
        self._dense = list(batches.fixed_outputs)
        for name, collator in self._maker.collators.items():
            self._dense += collator.outputs(self._columns[name], self._context)
        self._host = {n: c for n, c in self._columns.items() if n not in self._maker.collators}

    @functools.cached_property
    def _context(self) -> BatchContext:
        return self._batches.context(self._number)

    @functools.cached_property
    def layout(self) -> BatchLayout:
        streams: Outputs = [(n, "", (stream_bytes(_record(c)),)) for n, c in self._host.items()]
        texts, rows = {}, self._batches.selection.rows
        for name, kind in self._maker.direct.items():
            texts[name], size = self._batches.host[name].describe(kind, self._first, rows)
            streams.append((name, "", (size,)))
        outputs = {output[0]: output for output in (*self._dense, *streams)}
        return lay_out(list(self._in_order(outputs).values()), self._maker.roles, texts)

    def write(self, out: Bytes) -> None:
        self._write_dense(self.layout, out)
        _write_fields(self.layout, self._host, out)
        for field in self.layout.fields:
            if field.text:
                memory = out[field.offset : field.offset + field.size]
                self._batches.host[field.name].write(field.text, self._first, memory)

    def private(self) -> dict[str, Any]:
        """The batch in private memory, so that a transform may keep or change it."""
        layout = lay_out(self._dense) if self._maker.collators else self._batches.fixed_layout
        dense = self._write_dense(layout, np.empty(layout.size, np.uint8))
        return self._in_order(dense | self._host)

    def _write_dense(self, layout: BatchLayout, out: Bytes) -> dict[str, Any]:
        self._batches.write_fixed(slice(self._number, self._number + 1), layout, out)
        views = {field.name: _view(out, field) for field in layout.fields if field.dtype}
        mask = views[MASK] if self._maker.config.has_mask else None
        for name, collator in self._maker.collators.items():
            collator.write(self._columns[name], self._context, views, mask)
        return views

    def _in_order(self, by_name: dict[str, Any]) -> dict[str, Any]:
        return {name: by_name[name] for name in self._maker.recipe.names} | by_name


class Transformed:
    """A batch as a transform returned it, ready to be copied into a slot."""

    def __init__(self, batch: dict[str, Any]) -> None:
        roles = {n: _ROLE_NAMES[type(v)] for n, v in batch.items() if isinstance(v, Unbatched)}
        self._values = {n: v.array if n in roles else v for n, v in batch.items()}
        outputs: Outputs = [
            (name, value.dtype.name, value.shape)
            if isinstance(value, np.ndarray)
            else (name, "", (stream_bytes(_record(value)),))
            for name, value in self._values.items()
        ]
        self.layout = lay_out(outputs, roles)

    def write(self, out: Bytes) -> None:
        _write_fields(self.layout, self._values, out)


def _write_fields(layout: BatchLayout, values: dict[str, Any], out: Bytes) -> None:
    for field in layout.fields:
        if field.name not in values:
            continue
        if field.dtype:
            _view(out, field)[...] = values[field.name]
        else:
            write_stream(_record(values[field.name]), out[field.offset :][: field.size])


def _record(column: Any) -> Any:
    return pa.RecordBatch.from_arrays([column], [""])


def _as_declared(column: Any, kind: Any) -> Any:
    try:
        return conform(column, kind)
    except pa.ArrowInvalid:
        return column  # Over 2 GiB in one batch, which only the large type can hold.


def _view(memory: Bytes, field: Field) -> np.ndarray[Any, Any]:
    return np.ndarray(field.shape, dtype_of(field.dtype), memory, field.offset)


class InlineTransform:
    """For `workers=0`: runs a transform in the trainer's own process, as a worker would."""

    def __init__(
        self, function: Callable[..., Any], seed: int, narrows: bool, recipe: Recipe
    ) -> None:
        self._transform = Transform(function, seed, narrows, recipe)

    def __call__(
        self, batch: dict[str, Any], epoch: int, step: int, selection: Selection
    ) -> tuple[BatchLayout, Bytes]:
        """The result as a slot would hold it, in memory of its own. `batch` is not changed."""
        while True:
            had_torch = "torch" in sys.modules
            with states_kept(self._transform.user.reach.generators):
                result = Transformed(self._transform(copy_of(batch), epoch, step, selection))
            # If the transform has only now imported torch, it found that unseeded.
            if had_torch == ("torch" in sys.modules):
                break
        memory = np.empty(result.layout.size + ALIGNMENT, np.uint8)
        out = memory[-memory.ctypes.data % ALIGNMENT :][: result.layout.size]
        result.write(out)
        return result.layout, out
