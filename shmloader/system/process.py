"""A process's own settings, its descendants, and the environment that its code runs in.

Whatever a worker starts is ended with that worker or its supervisor. A worker leads a process
group, which the kernel kills. A process that has left the group is adopted by the supervisor, which
knows it by a mark in its environment.
"""

import contextlib
import fcntl
import mmap
import os
import re
import signal
import socket
import sys
from collections.abc import Collection

from .memory import libc

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def die_with_parent(parent: int) -> bool:
    """Have the kernel kill this process when its parent ends. Returns False if it has ended."""
    libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    return os.getppid() == parent


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def resident_bytes() -> tuple[int, int]:
    """This process's resident bytes, and how many of them are shared."""
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read().split()
    return int(resident) * mmap.PAGESIZE, int(shared) * mmap.PAGESIZE


def anonymous_bytes() -> int:
    """Private resident memory, summed over the mappings. It is slow, but right under gVisor too."""
    with open("/proc/self/smaps", "rb") as lines:
        return sum(int(line.split()[1]) for line in lines if line.startswith(b"Anonymous:")) << 10


def set_name(name: str) -> None:
    libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def keep_heap(hot_bytes: int, largest_block_bytes: int) -> None:
    """Keep freed buffers in the heap. glibc would unmap them, and each task would fault them in."""
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, largest_block_bytes)
        libc.mallopt(_M_TRIM_THRESHOLD, hot_bytes)


def trim_heap() -> None:
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


# A worker's descendants.


MARK = "SHMLOADER_WORKER"


def lead_group() -> None:
    os.setpgid(0, 0)
    # The group is in the background of a daemon's terminal, where using that would stop it.
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)


def tie(group: int, *ends: socket.socket) -> None:
    """Have the kernel kill a group when either end of a socket pair is closed, even by a death.

    Nothing may be sent on the pair, since any event on it sends the signal.
    """
    for end in ends:
        with contextlib.suppress(OSError):  # If a sandbox refuses, `kill_marked` is left.
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, fcntl.fcntl(end, fcntl.F_GETFL) | os.O_ASYNC)


def kill_marked(marks: Collection[str]) -> None:
    """Kill those of this process's descendants that bear one of the marks."""
    import psutil  # Here, so that it does not delay the first batch.

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) in marks:
                process.kill()


def reap_adopted(own: Collection[int]) -> None:
    """Reap the children that have ended, but leave those in `own` to whoever started them."""
    with contextlib.suppress(ChildProcessError):
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        while (ended := os.waitid(os.P_ALL, 0, flags)) and ended.si_pid not in own:
            os.waitpid(ended.si_pid, 0)


# Where user code comes from, and its environment. The trainer and its workers share these rules.


#: The names that a script runs under: its own process's, and one started by `spawn`.
SCRIPTS = ("__main__", "__mp_main__")

#: Makes a worker one core with no GPU, whatever the trainer's environment says.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    # One allocator for Arrow and NumPy, so that `memory.trim` reaches all of it.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    # Otherwise uploads are sent in a chunked form that many S3-compatible servers refuse.
    "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
}

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PER_PROCESS_VARIABLE = re.compile(
    # What launchers and schedulers set.
    r"(\w+_)?(RANK|WORLD_SIZE|VISIBLE_DEVICES)|MASTER_(ADDR|PORT)|JOB_COMPLETION_INDEX"
    r"|(SLURM|SLURMD|SRUN|OMPI|PMIX?|PBS|LSB|TORCHELASTIC|RAY|KUBERNETES|SHMLOADER|PYTEST)_\w+"
    # What shells and terminals set, and where a host keeps programs and temporary files.
    r"|_|SHLVL|OLDPWD|HOSTNAME|COLUMNS|LINES|DISPLAY|STY|(TERM|COLORTERM|TMUX|SSH_|XDG_SESSION_)\w*"
    r"|TMPDIR|TEMP|TMP|XDG_RUNTIME_DIR|PYTHONHASHSEED"
)


def is_per_process_variable(name: str) -> bool:
    """Whether this environment variable commonly differs between processes that do the same."""
    return _PER_PROCESS_VARIABLE.fullmatch(name) is not None


def python_environment() -> str:
    """Names the interpreter and its packages. Code moves only between equal environments."""
    return f"Python {sys.version.split()[0]} in {os.path.realpath(sys.prefix)}"


def is_users_module(name: str, file: object) -> bool:
    """Whether this is Python source that the user may edit, rather than an installed library."""
    return (
        isinstance(file, str)
        and file.endswith(".py")
        and not file.startswith(_STANDARD_LIBRARY)
        and "/site-packages/" not in file
        and "/dist-packages/" not in file
        and name.partition(".")[0] not in ("shmloader", *SCRIPTS)
    )


def import_path() -> list[str]:
    with contextlib.suppress(FileNotFoundError):  # The working folder may have been removed.
        return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    return [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
