"""All that a `Client` learns from the training framework around it.

The client calls `on_len`, `on_set_epoch` and `data_parallel_rank`, and knows no trainer's
internals. This module imports no framework: it looks at the call stack, and at modules that
are loaded already.

Lightning and Fabric announce epochs through `sampler.set_epoch`, but the number that they give is
not enough to resume by:

- Lightning never loads a loader's state if the module has asked for the loader before the
  checkpoint was read, as `estimated_stepping_batches` does, nor between two epochs.
- It starts the shorter of two loaders over, whose own epoch then runs ahead of the announced one.
- When `max_steps` or early stopping ends a run inside an epoch, it counts that epoch as done.
- Fabric counts from 0 in every process, whatever has been loaded.

So a resumed loader goes by how many batches of its epoch the calling loop has taken.
"""

import gc
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shmloader.client.position import Position, Since
from shmloader.errors import SpecError

#: What Lightning, Accelerate, DeepSpeed and torchtitan call the dimensions of a mesh along which
#: processes work on the same rows.
_MODEL_DIMENSIONS = {
    *("tp", "cp", "pp", "mp", "model", "tensor"),
    *("tensor_parallel", "context_parallel", "pipeline_parallel", "model_parallel"),
}

#: These merge model and data dimensions, so a mesh that has one does not say how rows are split.
_FOLDED_DIMENSIONS = {"dp_cp", "dp_shard_cp", "ep"}

# How far each resumed loop's epoch number is ahead of the loader's. A loop may make new loaders.
_epoch_offsets: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def on_len() -> None:
    """Have a Lightning run that was stopped inside an epoch resume there, and not with the next.

    Asking for a loader's length is all that Lightning does before it decides whether any epoch is
    left. The checkpoint has then been read, and may or may not have been applied.
    """
    kind, loop = calling_loop()
    if kind != "_FitLoop":
        return
    if loop.is_resuming:
        epochs, batches = loop.epoch_progress.state_dict(), loop.epoch_loop.batch_progress
        if loop._combined_loader_states_to_load and _reopen_epoch(epochs, batches.state_dict()):
            loop.epoch_progress.load_state_dict(epochs)
            loop.restarting = True
    elif loops := loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops"):
        saved = loops["fit_loop"]
        if saved["state_dict"].get("combined_loader"):
            _reopen_epoch(saved["epoch_progress"], saved["epoch_loop.batch_progress"])


def on_set_epoch(announced: int, position: Position, reset: Callable[..., None]) -> None:
    """Go to the announced epoch, or to where a resumed loop continues, by the client's `reset`."""
    kind, loop = calling_loop()
    if kind == "_FabricDataLoader":
        return
    overfits = kind in ("_FitLoop", "_EvaluationLoop") and loop.trainer.overfit_batches > 0
    if kind != "_FitLoop":
        reset(*((0, 0) if overfits else (announced,)))
        return
    _check_not_validated_on(loop, position)
    loop._load_combined_loader_states()
    if loop.is_resuming and position.is_endless and loop._combined_loader_states_to_load:
        # An endless stream continues across epochs, so it needs the state's lanes.
        loop._combined_loader._load_state_dicts(loop._combined_loader_states_to_load)
        loop._combined_loader_states_to_load = []
    if loop.restarting:
        position.undo_peek()
    is_resumed = loop.restarting and position.since is Since.LOAD
    if is_resumed and (epoch := _resume(loop, position, reset)) is not None:
        _epoch_offsets[loop] = announced - epoch
        if overfits and not position.is_loaded:
            reset(0, position.step)
    elif overfits:
        reset(0, 0)
    elif loop.is_resuming and not loop.restarting and position.since is Since.LOAD:
        reset(announced, 0)
    else:
        reset(announced - _epoch_offsets.get(loop, 0))


def data_parallel_rank(process: int, processes: int) -> tuple[int, int]:
    """This process's data-parallel rank and world size, from Megatron or torch's meshes."""
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron is not None and megatron.model_parallel_is_initialized():
        return megatron.get_data_parallel_rank(), megatron.get_data_parallel_world_size()
    kind = getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", None)
    # torch keeps no list of its meshes, but each of them refers to their class.
    meshes = [mesh for mesh in gc.get_referrers(kind) if type(mesh) is kind] if kind else []
    ranks = {
        _rank_in_mesh(mesh)
        for mesh in meshes
        if mesh.size() == processes and _FOLDED_DIMENSIONS.isdisjoint(mesh.mesh_dim_names or ())
    }
    ranks = {pair for pair in ranks if pair[1] < processes}
    if len(ranks) > 1:
        raise SpecError(
            "This process's DeviceMeshes split the model in different ways, so they do not say "
            "which rows are its own; give rank and world_size, counting data-parallel ranks only",
            code="unknown_rank",
        )
    return ranks.pop() if ranks else (process, processes)


def calls_of(*packages: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The name and variables of each running function of these packages, innermost first.

    The search stops at the first frame of the user's own code.
    """
    frame = inspect.currentframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in (*packages, "shmloader", "torch"):
            break
        if package in packages:
            yield frame.f_code.co_name, frame.f_locals
        frame = frame.f_back


def called_by(*packages: str) -> Any:
    """The `self` of the innermost running method of these packages, or None."""
    for _, variables in calls_of(*packages):
        if "self" in variables:
            return variables["self"]
    return None


def calling_loop() -> tuple[str, Any]:
    """The class name of Lightning's or Fabric's object that is calling, and the object."""
    loop = called_by("lightning", "pytorch_lightning", "lightning_fabric")
    return type(loop).__name__, loop


def _reopen_epoch(epochs: dict[str, Any], batches: dict[str, Any]) -> bool:
    """If Lightning counts an interrupted epoch as done, undo that and return True."""
    is_done = epochs["current"]["processed"] == epochs["current"]["ready"]
    if not is_done or batches["is_last_batch"] or not batches["current"]["completed"]:
        return False
    for counts in (epochs["total"], epochs["current"]):
        counts["processed"] = counts["completed"] = counts["started"] - 1
    return True


def _check_not_validated_on(loop: Any, position: Position) -> None:
    validated = loop.epoch_loop.val_loop._combined_loader
    for loader in validated.flattened if validated is not None else ():
        if getattr(loader, "_position", None) is position:
            raise SpecError(
                "A Client has one position, so it cannot serve for both training and validation; "
                "validate on Client(spec.for_evaluation()), or use shmloader.torch.DataLoader"
            )


def _resume(loop: Any, position: Position, reset: Callable[..., None]) -> int | None:
    """Go to where the loop continues, and return that epoch. None if the state does not fit."""
    steps, progress = position.steps, loop.epoch_loop.batch_progress
    fetched, trained = progress.current.ready, progress.current.processed
    cycles = loop._combined_loader._mode == "max_size_cycle"
    epoch, rest = divmod(position.index - (fetched if cycles else min(fetched, steps)), steps)
    if rest or epoch < 0:
        return None
    is_over = trained >= loop.max_batches or (progress.is_last_batch and trained == fetched)
    if is_over and loop.epoch_loop.restarted_on_train_batch_end:
        epoch += 1
        reset(epoch, 0)
    elif is_over or (trained >= steps and not cycles):
        # The loop enters the epoch once more, or other loaders go on. This one's pass is empty.
        position.load((epoch + 1) * steps, is_recounted=False)
        reset(epoch)
    else:
        reset(epoch, trained)
    return int(epoch)


def _rank_in_mesh(mesh: Any) -> tuple[int, int]:
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    along = [
        (at, size)
        for name, at, size in zip(names, mesh.get_coordinate(), mesh.shape, strict=True)
        if name.lower() not in _MODEL_DIMENSIONS
    ]
    rank = 0
    for at, size in along:
        rank = rank * size + at
    return rank, math.prod(size for _, size in along)
