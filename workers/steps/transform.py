"""Runs the user's transform on one batch: seeded, checked, and narrowed afterwards."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.dtypes import dtype_of, is_dense, narrowed
from shmloader.errors import DataError, TransformError
from shmloader.names import MASK, RaggedPart, Unbatched
from shmloader.order.indices import Purpose, make_key, seed_sequence
from shmloader.protocol.batches import Code, Selection
from shmloader.protocol.recipe import Recipe
from shmloader.text import counted, quoted

from ..schema.casts import ChangedValue, cast
from ..schema.jsontypes import AS_JSON, exact_array
from . import usercode


class Transform:
    """`code` is a captured function, or with `workers=0`, the function itself."""

    def __init__(
        self, code: Code | Callable[..., Any], seed: int, narrows: bool, recipe: Recipe
    ) -> None:
        self._code = code if isinstance(code, Code) else None
        self._seed = seed
        self._narrows = narrows
        self._reads_json = any(host.source[-1] == AS_JSON for host in recipe.host)
        self._ragged = list(recipe.roles)
        self._stacks = [output for output in recipe.dense if output.integers and narrows]
        self.user = (
            usercode.LoadedFunction(code, "The transform")
            if isinstance(code, Code)
            else usercode.Function(code)
        )
        try:
            self._takes_rng = "rng" in inspect.signature(self.user.function).parameters
        except (TypeError, ValueError):
            self._takes_rng = False

    def __call__(
        self, batch: dict[str, Any], epoch: int, step: int, selection: Selection
    ) -> dict[str, Any]:
        place = f"at epoch {epoch}, step {step}"
        mask = copy.copy(batch.get(MASK))
        wide_integers = self._wide_integers(batch)
        given = dict(batch)
        key = make_key(Purpose.TRANSFORM, self._seed, epoch, step, selection.first_row)
        try:
            result, ragged = self._run(batch, key)
        except BaseException as error:
            if self._code is None and _stops_trainer(error):
                raise
            raise TransformError(
                f"The transform raised {type(error).__name__} {place}; fix it, or skip the batch "
                "with client.reset(client.epoch, client.step + 1).\n"
                + usercode.traceback_of(error),
                code="function_raised",
            ) from (error if self._code is None else None)
        finally:
            with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be closed.
                sys.stdout.flush()
        if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
            raise TransformError(
                f"The transform returned {type(result).__name__} {place}; "
                "return a dict of arrays, keyed by name"
            )
        outputs = {
            name: self._output(name, value, selection.rows, place, wide_integers)
            for name, value in _ragged_marked(result, ragged).items()
            if name != MASK or not _is_mask(mask, selection.rows)
        }
        if _is_mask(mask, selection.rows) and MASK in result:
            returned = _checked_mask(result[MASK], selection.rows, place)
            if self._moves_mask(given, key, mask, returned):
                raise TransformError(
                    f'The transform reorders the rows of "{MASK}" {place}, so real rows would be '
                    "masked; keep the rows in their order"
                )
            outputs[MASK] = mask & returned
        elif mask is not None:
            outputs.setdefault(MASK, mask)
        return outputs

    def _moves_mask(self, batch: dict[str, Any], key: bytes, mask: Any, returned: Any) -> bool:
        """Whether `returned` is the loader's mask in another order, and no mask of its own."""
        if returned.sum() != mask.sum() or (returned == mask).all():
            return False
        with contextlib.suppress(Exception):
            unmasked, _ = self._run({**batch, MASK: np.ones_like(mask)}, key)
            return bool(np.asarray(_as_array(unmasked[MASK])).all())
        return False

    def _run(self, batch: dict[str, Any], key: bytes) -> tuple[Any, dict[str, Any]]:
        """The result, and the ragged columns that the transform was given."""

        def run(may_repeat: bool) -> tuple[Any, dict[str, Any]]:
            given = copy_of(batch) if may_repeat else batch
            ragged = {name: given[name] for name in self._ragged}
            if not self._takes_rng:
                return self.user.function(given), ragged
            rng = np.random.Generator(np.random.PCG64(seed_sequence(key).spawn(1)[0]))
            return self.user.function(given, rng=rng), ragged

        result: tuple[Any, dict[str, Any]] = self.user.call(seed_sequence(key).spawn(2)[1], run)
        return result

    def _wide_integers(self, batch: dict[str, Any]) -> NDArray[np.float64]:
        """Integers that were stacked with floats, and that narrowing would change if they stay."""
        found = [np.empty(0)]
        for output in self._stacks:
            stacked = batch[output.name]
            values = stacked.reshape(len(stacked), len(output.sources), -1)[:, output.integers]
            values = values[np.abs(values) < 2**63]  # A null's fill may be NaN, or anything.
            found.append(values[values.astype(np.float32) != values])
        return np.concatenate(found)

    def _output(
        self,
        name: str,
        value: Any,
        rows: int | None,
        place: str,
        wide_integers: NDArray[np.float64],
    ) -> Any:
        about = f"The transform's output {quoted(name)} {place}"
        if isinstance(value, Unbatched):
            array = self._output(name, value.array, None, place, wide_integers)
            if isinstance(value, RaggedPart) and isinstance(array, np.ndarray):
                return RaggedPart(array)
            return Unbatched(array)
        try:
            value = _as_array(value, keeps_objects=self._reads_json)
        except Exception as error:
            raise TransformError(
                f"{about} is no array ({type(error).__name__}: {error}); return a NumPy array of "
                "numbers, a pyarrow.Array, or a list that makes one"
            ) from None
        count = value.shape[:1] if isinstance(value, np.ndarray) else (len(value),)
        if rows is not None and count != (rows,):
            raise TransformError(
                f"{about} has {counted(count[0], 'row') if count else 'no rows'}, but the batch "
                f"has {rows}; a transform keeps the rows (to drop some, use filter), so "
                "wrap an output that is not by row in shmloader.Unbatched"
            )
        if not self._narrows or not isinstance(value, np.ndarray):
            return value
        try:
            dtype = dtype_of(narrowed(value.dtype.name))
            if len(wide_integers) and value.dtype == np.float64:
                cast(value[np.isin(value, wide_integers)].astype(np.int64), dtype)
            return cast(value, dtype)
        except ChangedValue as error:
            raise DataError(
                f"{about} {error.fact}; cast it in the transform, return a pyarrow.Array to keep "
                "it on the host, or turn on jax_enable_x64",
                code="lossy_cast",
            ) from None


def copy_of(batch: dict[str, Any]) -> dict[str, Any]:
    """A copy that a transform may change. Arrow arrays are immutable, so they are shared."""
    return {name: v.copy() if isinstance(v, np.ndarray) else v for name, v in batch.items()}


def _checked_mask(returned: Any, rows: int, place: str) -> Any:
    with contextlib.suppress(Exception):
        returned = np.asarray(_as_array(returned))
    if not _is_mask(returned, rows):
        raise TransformError(
            f'The transform returned a "{MASK}" {place} that is not one boolean a row; return '
            "booleans to mask more rows, or give it another name"
        )
    return returned


def _stops_trainer(error: BaseException) -> bool:
    """Ctrl-C, a signal handler's exit, or a debugger's "quit"."""
    return not isinstance(error, Exception) or type(error).__name__ == "BdbQuit"


def _ragged_marked(result: Mapping[str, Any], ragged: dict[str, Any]) -> dict[str, Any]:
    """A ragged column needs no `Unbatched` while it is passed on, or both its names stay."""
    names = {name for name in ragged if name in result and f"{name}_offsets" in result}
    names |= {f"{name}_offsets" for name in names}
    names |= {n for n, value in result.items() for given in ragged.values() if value is given}
    return {
        name: RaggedPart(value) if name in names and not isinstance(value, Unbatched) else value
        for name, value in result.items()
    }


def _is_mask(value: Any, rows: int) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype, value.shape) == (bool, (rows,))


def _as_array(value: Any, *, keeps_objects: bool = False) -> Any:
    """A dense NumPy array, or else an Arrow array."""
    if isinstance(value, pa.ChunkedArray):
        value = value.combine_chunks()
    if isinstance(value, pa.Array):
        return value
    if type(value).__module__ == "torch":
        tensor = value.detach()
        is_bfloat = str(tensor.dtype) == "torch.bfloat16"
        value = tensor.float().numpy().astype(dtype_of("bfloat16")) if is_bfloat else tensor.numpy()
    if isinstance(value, Mapping):
        raise TypeError("outputs cannot be nested; give each array a name of its own")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; call its filled()")
    if isinstance(value, list | tuple) and any(isinstance(item, str | bytes) for item in value):
        # NumPy would drop trailing null bytes.
        return exact_array(value, keeps_objects=keeps_objects)
    try:
        array = np.asarray(value)
    except ValueError:
        return exact_array(value, keeps_objects=keeps_objects)
    if is_dense(array.dtype) or array.dtype.name in ("complex64", "complex128"):
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if isinstance(value, list) and (array.dtype == object or keeps_objects):
        return exact_array(value, keeps_objects=keeps_objects)
    return pa.array(array)
