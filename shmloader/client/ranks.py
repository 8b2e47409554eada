"""Which rank this process is: from the process group that the trainer has started, or torchrun."""

import json
import os
import sys
from typing import Any

from shmloader import checks
from shmloader.errors import SpecError
from shmloader.integrations import hooks

_MESSAGE_BYTES = 2048
#: The least value at which each of a launcher's variables shows that there are several tasks.
#: SLURM_NTASKS is not one: a batch script, which is a single task, has it too.
_SEVERAL_TASKS = {
    "WORLD_SIZE": 2,
    "OMPI_COMM_WORLD_SIZE": 2,
    "MV2_COMM_WORLD_SIZE": 2,
    "PMI_SIZE": 2,
    "PMIX_RANK": 1,
    "SLURM_STEP_NUM_TASKS": 2,
    "SLURM_PROCID": 1,
}


def signs() -> tuple[bool, bool, bool]:
    """Whether `jax.distributed`, a JAX backend and `torch.distributed` have started.

    It is cheap enough for every batch, and starts nothing.
    """
    jax, torch = sys.modules.get("jax.distributed"), sys.modules.get("torch.distributed")
    # JAX's own way to ask takes a lock, which a signal handler could find held.
    backend = getattr(sys.modules.get("jax._src.xla_bridge"), "_default_backend", None)
    return (
        jax is not None and jax.is_initialized(),
        backend is not None,
        torch is not None and torch.is_available() and torch.is_initialized(),
    )


def started() -> str:
    """The framework whose process group is up, or ""."""
    has_jax, has_backend, has_torch = signs()
    if has_jax:
        return "jax"
    if has_torch:
        return "torch"
    # On a TPU pod the backend finds the other hosts by itself.
    return "jax" if has_backend and sys.modules["jax"].process_count() > 1 else ""


def of_process() -> tuple[int, int]:
    """This process's number in its group, and the group's size. With no group, 0 and 1."""
    if (framework := started()) == "jax":
        return sys.modules["jax"].process_index(), sys.modules["jax"].process_count()
    if framework:
        torch = sys.modules["torch.distributed"]
        return torch.get_rank(), torch.get_world_size()
    return 0, 1


def detect(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and the world size: as given, else as detected, else 0 of 1."""
    if rank is None or world_size is None:
        found = of_process() if started() else _from_torchrun() or (0, 1)
        may_share_model = found[1] > 1 and started() == "torch"
        if may_share_model and rank is None and world_size not in (1, found[1]):
            found = hooks.data_parallel_rank(*found)
        if rank is None and world_size not in (None, 1, found[1]):
            raise SpecError(
                f"world_size={world_size} needs a rank too; give rank=...", code="unknown_rank"
            )
        world_size = found[1] if world_size is None else world_size
        if rank is None:
            rank = found[0] if world_size > 1 else 0
    if checks.integer("rank", rank, 0) >= checks.integer("world_size", world_size, 1):
        raise SpecError(f"rank={rank} must be below world_size={world_size}; give both")
    return int(rank), int(world_size)


def check_known(world_size: int | None) -> None:
    """Raise if a launcher has started several tasks, and nothing says which rows are this one's.

    They may be ranks of one run or runs of their own. This waits for the first batch, since a
    process group may start until then.
    """
    if world_size is not None or started() or _from_torchrun():
        return
    for name, least in _SEVERAL_TASKS.items():
        if (value := _variable(name)) is not None and value >= least:
            raise SpecError(
                f"{name}={value} says that this process is one of several tasks, but no process "
                "group has started. To split the rows among the tasks, give rank and world_size, "
                "or start torch.distributed or jax.distributed before the first batch. For each "
                "task to read all rows, give rank=0, world_size=1.",
                code="unknown_rank",
            )


def gather(value: dict[str, Any]) -> list[dict[str, Any]]:
    """The `value` of every process. All processes must call this."""
    framework = started()
    if framework == "jax":
        import numpy as np
        from jax.experimental.multihost_utils import process_allgather

        own = np.frombuffer(json.dumps(value).encode().ljust(_MESSAGE_BYTES), np.uint8)
        try:
            everyone = np.asarray(process_allgather(own)).reshape(-1, _MESSAGE_BYTES)
        except ValueError as error:
            raise SpecError(
                f"JAX cannot gather from its processes ({error}), as when they have unequal "
                "numbers of devices; compare state_dict() between the ranks yourself"
            ) from None
        return [json.loads(row.tobytes()) for row in everyone]
    if framework:
        torch = sys.modules["torch.distributed"]
        values = [value] * torch.get_world_size()
        torch.all_gather_object(values, value)
        return values
    return [value]


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def _from_torchrun() -> tuple[int, int] | None:
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    if rank is None or world_size is None:
        return None
    if rank >= world_size:
        raise SpecError(
            f"The environment's RANK={rank} is not below its WORLD_SIZE={world_size}; "
            "correct them, or give rank and world_size"
        )
    return rank, world_size
