"""Turns a batch of NumPy views into NumPy arrays or torch tensors, and says which rows a rank has.

The other outputs, JAX's in `jax_output` too, build on `NumpyOutput`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmloader.errors import SpecError
from shmloader.names import ROLES, Unbatched
from shmloader.order.batches import BatchSize
from shmloader.order.indices import Integers
from shmloader.protocol.recipe import VARIES
from shmloader.spec import Column, sizes_that_split
from shmloader.text import counted, quoted

Batch = dict[str, Any]

#: What batches that are not yet due may take of an accelerator's memory, if one takes less.
EARLY_BYTES = 16 << 20


class ArraySpec(NamedTuple):
    """The shape and dtype of a NumPy or torch output. A size that varies is None."""

    shape: tuple[int | None, ...]
    dtype: Any


class Split(NamedTuple):
    """Each global batch has one of `sizes`, and is split among the ranks.

    `ragged` are the columns that are, by name, and each row has `example_rows` lists of them.
    """

    sizes: Sequence[BatchSize]
    rank: int
    world_size: int
    has_transform: bool = False
    ragged: Mapping[str, Column] = {}
    example_rows: int = 1

    def check(self, parts: int, among: str) -> None:
        for rows, is_short, _, in_bucket, _ in sorted(self.sizes, key=lambda size: size.is_short):
            if rows % parts and is_short:
                raise SpecError(
                    f"The last batch has {counted(rows, 'row')}, which cannot be split evenly "
                    f"among {among} (only multiples of {parts} can); "
                    'use remainder="drop" or "pad"',
                    code="uneven_split",
                )
            if rows % parts and in_bucket:
                raise SpecError(
                    f"A bucket's batches of {counted(rows, 'row')} cannot be split evenly among "
                    f"{among}; make batch_size and Buckets' multiple= multiples of {parts}",
                    code="uneven_split",
                )
            if rows % parts:
                raise SpecError(
                    f"batch_size={rows} cannot be split evenly among {among}; "
                    f"use {sizes_that_split(rows, parts)}",
                    code="uneven_split",
                )


class NumpyOutput:
    """Gives NumPy arrays, and is the base class of the other outputs.

    Attributes:
        transfers: Whether `convert` starts a copy to an accelerator, which is worth starting early.
        pins: Whether the ring is to be pinned for such copies.
    """

    transfers = False
    pins = False

    def __init__(self, device: Any = None) -> None:
        if device is not None:
            raise SpecError(f'device={device!r} has no meaning with output="numpy"; leave it out')

    @property
    def early_bytes(self) -> int:
        """How much is worth converting before it is due."""
        return EARLY_BYTES if self.transfers else 0

    def start(self) -> None:
        """Have the framework find its devices, and with them its other processes."""

    def narrows(self) -> bool:
        return False

    def rows(self, split: Split) -> list[Integers]:
        """This rank's rows of a global batch of each size."""
        split.check(split.world_size, f"{split.world_size} ranks")
        counts = (size.rows // split.world_size for size in split.sizes)
        return [np.arange(count) + count * split.rank for count in counts]

    def check(self, shapes: dict[str, Any], names: Collection[str]) -> None:
        """Raise if batches of these shapes could not be converted. Each may be `Unbatched`."""

    def convert(self, batch: Batch) -> Batch:
        return {k: v.array if isinstance(v, Unbatched) else v for k, v in batch.items()}

    def convert_all(self, batches: list[Batch]) -> list[Batch]:
        return list(map(self.convert, batches))

    def default_place(self) -> object:
        """Changes when the framework would put batches elsewhere."""
        return None

    def dtype(self, name: str, dtype: np.dtype[Any]) -> Any:
        """The framework's dtype for an output. Raises if it has none."""
        return dtype

    def describe(self, name: str, shape: Any, dtype: np.dtype[Any]) -> Any:
        """`shape` may be `Unbatched`."""
        return ArraySpec(open_shape(shape), self.dtype(name, dtype))

    def hand_over(self, batch: Batch) -> None:
        """Make a converted batch safe for the trainer to use, if the framework does not."""

    def collect(self) -> None:
        """Have the framework let go of the batches that it has finished with."""


def marked(shape: tuple[int, ...], role: str) -> Any:
    """A shape, wrapped as an array of this `Field.role` would be."""
    return ROLES[role](shape) if role else shape


def open_shape(shape: Any) -> tuple[int | None, ...]:
    """A shape as users see it."""
    sizes = shape.array if isinstance(shape, Unbatched) else shape
    return tuple(None if size == VARIES else size for size in sizes)


class TorchOutput(NumpyOutput):
    """Copies to a CUDA device go on a side stream, so that they do not queue behind the step.

    Two things must then outlive their users:

    - The slot that a copy reads. torch does not keep it alive, so it is held until the copy ends.
    - The tensor that a copy writes. Its memory belongs to the side stream, which would reuse it for
      a later batch while the step still reads it, unless the trainer's stream is recorded on it.
    """

    def __init__(self, device: Any) -> None:
        try:
            import torch
        except ImportError:
            raise SpecError('output="torch" needs PyTorch; install it') from None
        self._torch = torch
        try:
            self._device = None if device is None else torch.device(device)
        except (TypeError, RuntimeError):
            raise SpecError(
                f'With output="torch", device is a torch device such as "cuda", not {device!r}'
            ) from None
        self.transfers = self._device is not None and self._device.type == "cuda"
        self._side_streams: dict[Any, Any] = {}
        self._copies: list[tuple[Any, list[Batch]]] = []

    def convert(self, batch: Batch) -> Batch:
        return self.convert_all([batch])[0]

    def convert_all(self, batches: list[Batch]) -> list[Batch]:
        batches = [NumpyOutput.convert(self, batch) for batch in batches]
        if not self.transfers:
            return list(map(self._tensors, batches))
        cuda = self._torch.cuda
        # "cuda" is whichever device is current, which may be set after the client is made.
        device = cuda.current_stream(self._device).device
        if device not in self._side_streams:
            self._side_streams[device] = cuda.Stream(device)
        with cuda.stream(side := self._side_streams[device]):
            try:
                return list(map(self._tensors, batches))
            finally:
                self._copies.append((side.record_event(), batches))

    def hand_over(self, batch: Batch) -> None:
        if not self.transfers:
            return
        # The host waits for the copy alone, and not for the step. Any stream may then read it.
        self.collect()
        for value in batch.values():
            if isinstance(value, self._torch.Tensor):
                value.record_stream(self._torch.cuda.current_stream(value.device))

    def collect(self) -> None:
        while self._copies:
            self._copies[-1][0].synchronize()
            self._copies.pop()

    def dtype(self, name: str, dtype: np.dtype[Any]) -> Any:
        if (found := getattr(self._torch, dtype.name, None)) is None:
            raise SpecError(
                f"Output {quoted(name)} is {dtype.name}, which torch does not have; give it "
                'another dtype, such as "bfloat16", or use output="numpy"'
            )
        return found

    def _tensors(self, batch: Batch) -> Batch:
        return {k: self._tensor(k, v) if isinstance(v, np.ndarray) else v for k, v in batch.items()}

    def _tensor(self, name: str, array: np.ndarray[Any, Any]) -> Any:
        if array.dtype.isbuiltin == 1:
            tensor = self._torch.from_numpy(array)
        else:
            bits = self._torch.from_numpy(array.view(f"i{array.itemsize}"))
            tensor = bits.view(self.dtype(name, array.dtype))
        if self._device is None:
            return tensor
        return tensor.to(self._device, non_blocking=self.transfers)
