"""Batches as JAX arrays: on a device, sharded over several, or global over several processes.

Nothing here starts a backend before the first batch, so `jax.distributed` can still be started.

A ragged column has no rows to split. So each slice of the rows gets equal room for its values, and
offsets of its own, and a device holds what a rank with those rows would.
"""

import functools
import gc
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from shmloader.errors import DataError, SpecError
from shmloader.names import MASK, RaggedPart, Unbatched
from shmloader.order.indices import Integers, starts_of
from shmloader.protocol.recipe import VARIES
from shmloader.text import quoted, suggest

from .outputs import EARLY_BYTES, ArraySpec, Batch, NumpyOutput, Split, open_shape

_MOST_DIMENSIONS = 8
_OFFSETS = "_offsets"


class JaxOutput(NumpyOutput):
    def __init__(self, device: Any) -> None:
        self._by_name = dict(device) if isinstance(device, Mapping) else None
        self._device = None if isinstance(device, Mapping) else device
        targets = [device] if self._by_name is None else list(self._by_name.values())
        for target in targets:
            if not (target is None or isinstance(target, jax.Device | Sharding)):
                raise SpecError(
                    f"device must be a jax.Device, a Sharding, or a dict of them by output name, "
                    f"such as jax.devices()[0]; not {target!r}"
                )
        self._shardings = [target for target in targets if isinstance(target, Sharding)]
        self._is_plain = self._by_name is None and not self._shardings
        # For each count of local rows: the size of the global batch, and those rows.
        self._global: dict[int, tuple[int, Integers]] = {}
        self._split = Split((), 0, 1)
        self._has_put = False

    @property
    def early_bytes(self) -> int:
        return EARLY_BYTES  # On a CPU too, where the call costs as much, and nothing is copied.

    def start(self) -> None:
        jax.local_devices()

    def narrows(self) -> bool:
        return not jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def rows(self, split: Split) -> list[Integers]:
        self._split = split
        parts = math.lcm(*(_row_parts(sharding) for sharding in self._shardings))
        spanning = [sharding for sharding in self._shardings if not sharding.is_fully_addressable]
        if not spanning:
            if parts > 1:
                ranks = f" on each of {split.world_size} ranks" if split.world_size > 1 else ""
                split.check(parts * split.world_size, f"{parts} devices{ranks}")
            return super().rows(split)
        if (split.rank, split.world_size) != (jax.process_index(), jax.process_count()):
            raise SpecError(
                "A sharding over several processes decides each one's rows itself; "
                "leave rank and world_size out"
            )
        split.check(parts, f"the sharding's {parts} slices of rows")
        held = [_rows_held(spanning, size.rows) for size in split.sizes]
        if not len(held[0]):
            raise SpecError("The sharding has no device in this process; make no client here")
        if split.has_transform and _overlap_in_part(spanning, split.sizes[0].rows):
            raise SpecError(
                "This sharding gives processes some of the same rows and some others, so their "
                "transforms could make different copies of one row. Order the mesh's devices by "
                "process, as jax.devices() has them, or do the transform's work on the devices."
            )
        pairs = zip(split.sizes, held, strict=True)
        self._global = {len(rows): (size.rows, rows) for size, rows in pairs}
        return held

    def check(self, shapes: dict[str, Any], names: Collection[str]) -> None:
        for name in self._by_name or ():
            if name not in names:
                raise SpecError(
                    f"device names {quoted(name)}, which is no output; {suggest(name, names)}"
                )
        for name, shape in shapes.items():
            target, whole = self._place(name, shape)
            if isinstance(shape, RaggedPart) and _slices_of(target) > 1:
                self._check_pair(name, shapes)
            try:
                if isinstance(target, Sharding):
                    # A size that varies is checked in each batch.
                    target.shard_shape(tuple(0 if n == VARIES else n for n in whole))
            except ValueError as error:
                raise SpecError(
                    f"Output {quoted(name)} has shape {open_shape(whole)}, which its sharding "
                    f"cannot split ({error}); change its length, or give it another sharding in a "
                    "dict"
                ) from None

    def convert(self, batch: Batch) -> Batch:
        return self.convert_all([batch])[0]

    def convert_all(self, batches: list[Batch]) -> list[Batch]:
        marked, batches = batches, [NumpyOutput.convert(self, batch) for batch in batches]
        names = [[n for n, value in each.items() if type(value) is np.ndarray] for each in batches]
        places = [(batch, name) for batch, own in zip(batches, names, strict=True) for name in own]
        # Within `eval_shape` or `jit` these would be tracers, which early batches would outlive.
        with jax.ensure_compile_time_eval():
            if self._is_plain:
                arrays = jax.device_put([batch[name] for batch, name in places], self._device)
            else:
                arrays = []
                for batch, given, own in zip(batches, marked, names, strict=True):
                    arrays += self._put_each(batch, {name: _shape_of(given[name]) for name in own})
        if not self._has_put and arrays:
            self._has_put = True
            self.transfers = any(d.platform != "cpu" for array in arrays for d in array.devices())
        for (batch, name), array in zip(places, arrays, strict=True):
            batch[name] = array
        return batches

    def default_place(self) -> object:
        return jax.config.jax_default_device  # type: ignore[attr-defined]

    def describe(self, name: str, shape: Any, dtype: np.dtype[Any]) -> Any:
        target, whole = self._place(name, shape)
        if isinstance(target, jax.Device):
            target = jax.sharding.SingleDeviceSharding(target)
        sizes = open_shape(whole)
        struct: Any = jax.ShapeDtypeStruct
        try:
            return struct(sizes, dtype, sharding=target)
        except (TypeError, ValueError):
            if None not in sizes:
                raise
            return ArraySpec(sizes, dtype)  # JAX does not promise to take an open size.

    def collect(self) -> None:
        gc.collect(0)  # JAX drops the arrays that it has finished with in a collector's callback.

    def _put_each(self, batch: Batch, shapes: dict[str, Any]) -> list[Any]:
        names = list(shapes)
        if not self._has_put:
            self.check(shapes, batch)
        try:
            places = [self._place(name, shapes[name]) for name in names]
            for number, (name, (target, whole)) in enumerate(zip(names, places, strict=True)):
                is_ragged = isinstance(shapes[name], RaggedPart) and _slices_of(target) > 1
                if is_ragged and not self._is_offsets(name):
                    self._check_pair(name, shapes)
                    batch = batch | self._by_device(batch, name, target, whole[0])
                    places[number] = target, batch[name].shape
            if not self._global:
                return list(jax.device_put([batch[n] for n in names], [to for to, _ in places]))
            return [self._put(batch[name], *to) for name, to in zip(names, places, strict=True)]
        except ValueError:
            self.check(shapes, batch)
            raise

    def _put(self, local: np.ndarray[Any, Any], target: Any, shape: tuple[int, ...]) -> Any:
        if not isinstance(target, Sharding) or target.is_fully_addressable:
            return jax.device_put(local, target)
        if shape == local.shape:
            return jax.make_array_from_callback(shape, target, lambda index: local[index])
        rows = self._global[len(local)][1]

        def shard(index: Any) -> Any:
            start, stop, _ = index[0].indices(shape[0])
            first = int(rows.searchsorted(start))
            return local[(slice(first, first + stop - start), *index[1:])]

        return jax.make_array_from_callback(shape, target, shard)

    def _place(self, name: str, shape: Any) -> tuple[Any, tuple[int, ...]]:
        """An output's device or sharding, and its shape there."""
        target = self._device if self._by_name is None else self._by_name.get(name)
        mark = type(shape) if isinstance(shape, Unbatched) else None
        sizes: tuple[int, ...] = shape.array if mark else shape
        if isinstance(target, NamedSharding) and len(target.spec) > len(sizes):
            target = _shortened(target, len(sizes))
        if not isinstance(target, Sharding):
            return target, sizes
        if mark is RaggedPart and _slices_of(target) > 1:
            return target, (self._ragged_size(name, target, sizes[0]), *sizes[1:])
        if mark is not None:
            return self._off_rows(name, target), sizes
        if not target.is_fully_addressable:
            sizes = (self._global[sizes[0]][0], *sizes[1:])
        return target, sizes

    def _off_rows(self, name: str, target: Sharding) -> Sharding:
        """The sharding of an output whose first dimension is not the rows."""
        is_partial = any(whole != held for held, (whole, _) in self._global.items())
        if is_partial and not target.is_fully_addressable:
            raise SpecError(
                f"Output {quoted(name)} is Unbatched, so each process has its own, and they make "
                "no global array; give it a local device in a dict of devices by output name"
            )
        if self._by_name is None and isinstance(target, NamedSharding):
            return _shortened(target, 0)  # The one sharding for all outputs is meant for rows.
        return target

    def _is_offsets(self, name: str) -> bool:
        return name.endswith(_OFFSETS) and name not in self._split.ragged

    def _check_pair(self, name: str, shapes: dict[str, Any]) -> None:
        """Values mean nothing on a device that has other rows' offsets."""
        values = name.removesuffix(_OFFSETS) if self._is_offsets(name) else name
        pair = (values, values + _OFFSETS)
        targets = [
            self._place(n, shapes[n])[0] for n in pair if isinstance(shapes.get(n), RaggedPart)
        ]
        slices = [_row_slices(t, t.num_devices) for t in targets if isinstance(t, Sharding)]
        if len(slices) < 2 or slices[0] != slices[1]:
            raise SpecError(
                f"Output {quoted(name)} is ragged, and can be sharded only with its other half; "
                f"deliver both {' and '.join(map(quoted, pair))}, and give them one sharding"
            )

    def _ragged_size(self, name: str, target: Sharding, size: int) -> int:
        """The first dimension, over all devices, of a ragged array that has this `size` here."""
        parts, least = _slices_of(target), _least_slices(target)
        if self._is_offsets(name):
            rows = (size - 1) // self._split.example_rows
            rows = rows if target.is_fully_addressable else self._global[rows][0]
            return rows * self._split.example_rows + parts
        column = self._split.ragged.get(name)
        if column is not None and column.ragged is not True and column.ragged == size:
            return -(-size // least) * parts
        if least < parts:
            raise SpecError(
                f"Output {quoted(name)} is ragged and has no fixed size, so processes cannot agree "
                "on its shape; give it one with Column(..., ragged=n), and keep that in a transform"
            )
        return VARIES

    def _by_device(self, batch: Batch, name: str, target: Sharding, size: int) -> Batch:
        """A ragged column's global arrays, of which only this process's slices are filled."""
        values, lengths = batch[name], np.diff(batch[name + _OFFSETS])
        starts, steps, parts = starts_of(lengths), self._split.example_rows, _slices_of(target)
        rows, held = len(lengths) // steps, np.arange(len(lengths) // steps)
        if not target.is_fully_addressable:
            rows, held = self._global[rows]
        spans = _row_slices(target, rows)
        firsts = sorted({spans[device].start for device in target.addressable_devices})
        lists = held.searchsorted(firsts)[:, None] * steps + np.arange(rows // parts * steps)
        room = int(lengths[lists].sum(axis=1).max()) if size == VARIES else size // parts

        pad = self._split.ragged[name].pad if name in self._split.ragged else 0
        out = np.zeros((parts, room, *values.shape[1:]), values.dtype)
        offsets = np.zeros((parts, lists.shape[1] + 1), np.int32)
        for first, own in zip(firsts, lists, strict=True):
            counts, content = lengths[own], values[starts[own[0]] : starts[own[-1] + 1]]
            if len(content) > room and MASK in batch:
                # Masked rows are copies that the loader chose, so they must not be what overflows.
                real = batch[MASK][own // steps]
                counts, content = counts * real, content[np.repeat(real, counts)]
            if len(content) > room:
                least = len(content) * _least_slices(target)
                raise DataError(
                    f"{quoted(name)} has {len(content):,} values for one device, whose share of "
                    f"ragged={len(values)} is {room:,}; raise it to {least} or more, or cut each "
                    "list with length=...",
                    code="too_long",
                )
            part = first * parts // rows
            out[part, : len(content)], out[part, len(content) :] = content, pad
            offsets[part] = starts_of(counts)
        return {
            name: out.reshape(parts * room, *values.shape[1:]),
            name + _OFFSETS: offsets.ravel(),
        }


def _slices_of(target: Any) -> int:
    return _row_parts(target) if isinstance(target, Sharding) else 1


@functools.lru_cache(maxsize=64)
def _least_slices(sharding: Sharding) -> int:
    """The fewest slices of rows that one process holds."""
    held: dict[int, set[range]] = {}
    for device, span in _row_slices(sharding, sharding.num_devices).items():
        held.setdefault(device.process_index, set()).add(span)
    return min(map(len, held.values()))


def _shape_of(value: Any) -> Any:
    return type(value)(value.array.shape) if isinstance(value, Unbatched) else value.shape


@functools.lru_cache(maxsize=64)
def _shortened(sharding: NamedSharding, dimensions: int) -> NamedSharding:
    """One sharding can serve outputs of fewer dimensions too, such as labels and masks."""
    spec = PartitionSpec(*tuple(sharding.spec)[:dimensions])  # type: ignore[no-untyped-call]
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def _row_slices(sharding: Sharding, rows: int) -> dict[Any, range]:
    """The rows that each device holds. The other dimensions are not known, and do not matter."""
    for others in range(_MOST_DIMENSIONS):
        try:
            indexes = sharding.devices_indices_map((rows, *[sharding.num_devices] * others))
        except (ValueError, IndexError, AssertionError):
            continue
        return {device: range(rows)[index[0]] for device, index in indexes.items()}
    raise SpecError(f"{sharding!r} cannot shard a batch; use a NamedSharding")


@functools.lru_cache(maxsize=64)
def _row_parts(sharding: Sharding) -> int:
    return len(set(_row_slices(sharding, sharding.num_devices).values()))


def _rows_held(shardings: list[Sharding], rows: int) -> Integers:
    held = np.zeros(rows, bool)
    for sharding in shardings:
        for device, span in _row_slices(sharding, rows).items():
            held[span.start : span.stop] |= device in sharding.addressable_devices
    return np.flatnonzero(held)


def _overlap_in_part(shardings: list[Sharding], rows: int) -> bool:
    """Whether two processes have a row in common, but not all of their rows."""
    held: dict[int, set[int]] = {}
    for sharding in shardings:
        for device, span in _row_slices(sharding, rows).items():
            held.setdefault(device.process_index, set()).update(span)
    distinct = set(map(frozenset, held.values()))
    return sum(map(len, distinct)) > rows
