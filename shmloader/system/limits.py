"""A pool's settings, with defaults from the CPUs and the memory that this process is allowed."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shmloader import checks
from shmloader.errors import MemoryBudgetError
from shmloader.names import ARENA_BUDGET_RATIO
from shmloader.text import size_text

MAX_WORKERS = 1024
MAX_MEMORY_BYTES = 1 << 44
_MOST_DEFAULT_WORKERS = 16
_ULIMITS = {"-v": resource.RLIMIT_AS, "-f": resource.RLIMIT_FSIZE, "-d": resource.RLIMIT_DATA}
# Address space beside shared memory: what a worker needs to start, and to decode comfortably.
_LEAST_PRIVATE_BYTES = 256 << 20
_AMPLE_PRIVATE_BYTES = 1 << 30
_LOCAL_RANK_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_STEP_TASKS_PER_NODE",
)


class PoolSettings(NamedTuple):
    workers: int
    memory_bytes: int
    worker_bytes: int


def pool_settings(workers: Any, memory: Any, worker_memory: Any, ranks: int = 1) -> PoolSettings:
    """Check the arguments. Each that is None gets one of `ranks` equal shares of the machine."""
    allowed = allowed_memory_bytes() // ranks
    if workers is None:
        cpus = allowed_cpus(ranks)
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        workers = max(1, min(cpus, _MOST_DEFAULT_WORKERS, descriptors // 16, allowed >> 29))
    workers = checks.integer("workers", workers, 1, MAX_WORKERS)
    if memory is None:
        memory = min(allowed // 4, max(_fitting_memory_bytes(), 1))
    if worker_memory is None:
        worker_memory = max(512 << 20, min(4 << 30, allowed // 4 // workers))
    return PoolSettings(
        workers,
        min(checks.size("memory", memory), MAX_MEMORY_BYTES),
        checks.size("worker_memory", worker_memory),
    )


def check_ulimits(settings: PoolSettings) -> None:
    """Refuse a pool whose arena could not be made or mapped."""
    arena_bytes = ARENA_BUDGET_RATIO * max(settings.memory_bytes, 1 << 14)
    for flag, need in (("-v", arena_bytes + _LEAST_PRIVATE_BYTES), ("-f", arena_bytes)):
        if need > (limit := _ulimits().get(flag, need)):
            fitting = _fitting_memory_bytes() >> 20
            can_lower = 0 < fitting << 20 < settings.memory_bytes
            lower = f', or set memory="{fitting}MiB"' if can_lower else ""
            raise MemoryBudgetError(
                f"ulimit {flag} is {size_text(limit)}, too little for a pool with "
                f"{size_text(settings.memory_bytes)} of memory, whose shared segment counts as a "
                f"file and as address space, at {ARENA_BUDGET_RATIO} times that size; "
                f"raise the limit{lower}"
            )


def ulimits_note() -> str:
    """A sentence to add to an error that this process's limits may have caused, if it has any."""
    found = [f"ulimit {flag} ({size_text(limit)})" for flag, limit in _ulimits().items()]
    if not found:
        return ""
    note = f" The pool runs under {' and '.join(found)}"
    if (fitting := _fitting_memory_bytes()) < allowed_memory_bytes():
        note += f", which leaves room for about {size_text(fitting)} of memory"
    return note + "; if the job needs more than that allows, raise the limit too."


def has_address_limit() -> bool:
    return "-v" in _ulimits()


def _ulimits() -> dict[str, int]:
    limits = {flag: resource.getrlimit(kind)[0] for flag, kind in _ULIMITS.items()}
    return {flag: limit for flag, limit in limits.items() if limit != resource.RLIM_INFINITY}


def _fitting_memory_bytes() -> int:
    """The largest budget whose arena is within the limits, with room for a worker's own needs."""
    limits, fitting = _ulimits(), MAX_MEMORY_BYTES
    if (space := limits.get("-v")) is not None:
        own = max(min(_AMPLE_PRIVATE_BYTES, space * 3 // 4), space // 4)
        # A worker maps the rings too, and two clients' take up to half of the budget.
        fitting = int((space - own) / (ARENA_BUDGET_RATIO + 0.5))
    return min(fitting, limits.get("-f", ARENA_BUDGET_RATIO * fitting) // ARENA_BUDGET_RATIO)


def allowed_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def allow_all_descriptors() -> None:
    """Raise this process's limit on open files as far as it may."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def local_ranks() -> int:
    """How many ranks share this machine, as torchrun, MPI or Slurm announces it."""
    for name in _LOCAL_RANK_VARIABLES:
        # Slurm writes "4(x2),3" for nodes with 4, 4 and 3 tasks.
        digits = os.environ.get(name, "").replace("(", ",").partition(",")[0]
        if digits.isdecimal() and int(digits) > 0:
            return int(digits)
    return 1


def allowed_cpus(ranks: int = 1, root: Path = Path("/")) -> int:
    usable, quota = len(os.sched_getaffinity(0)), _quota_cpus(root)
    # A launcher that pins each rank to CPUs of its own has shared them out already.
    pinned = usable * ranks <= _cpuset_cpus(root)
    return min(usable if pinned else usable // ranks, quota // ranks)


def lone_core(root: Path = Path("/")) -> str:
    """The CPUs of the one core that this thread is bound to, if its job has others; else ""."""
    usable = os.sched_getaffinity(0)
    threads = {min(usable)}
    with contextlib.suppress(OSError, ValueError):
        topology = root / f"sys/devices/system/cpu/cpu{min(usable)}/topology"
        threads = _cpu_list(topology / "thread_siblings_list")
    is_lone = usable <= threads and _cpuset_cpus(root) > len(threads)
    return ",".join(map(str, sorted(usable))) if is_lone else ""


def allowed_memory_bytes(root: Path = Path("/")) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(folder / name)
    return min(limits)


def _cpuset_cpus(root: Path) -> int:
    """The CPUs that all ranks have between them: the container's, or else the machine's."""
    cpus = [os.cpu_count() or 1]
    for folder in _cgroups(root, "cpuset"):
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus"):
            with contextlib.suppress(OSError, ValueError):
                cpus.append(len(_cpu_list(folder / name)))
    return min(cpus)


def _cpu_list(file: Path) -> set[int]:
    ranges = [text.split("-") for text in file.read_text().split(",")]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _quota_cpus(root: Path) -> int:
    cpus = [os.cpu_count() or 1]
    for folder in _cgroups(root, "cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for pair in (_numbers(folder / "cpu.max"), version_1):
            if len(pair) == 2:
                cpus.append(math.ceil(pair[0] / pair[1]))
    return min(cpus)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in version 1 or 2: each may set a limit."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for level in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / (controllers and controller) / level


def _numbers(file: Path) -> list[int]:
    try:
        return [int(word) for word in file.read_text().split() if word.isdecimal() and int(word)]
    except OSError:
        return []
