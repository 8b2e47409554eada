"""Runs a function in a fresh, offline Python process, and watches its memory from outside."""

import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import psutil

from bench.footprint import MIB, process_tree, pss_bytes
from bench.report import progress

ROOT = Path(__file__).resolve().parent.parent
# Reading PSS walks page tables. Pauses grow with its cost, so that it takes this share of a core.
SAMPLING_CPU_SHARE = 0.02
SHORTEST_PAUSE_SECONDS = 0.05

_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class ChildError(Exception):
    """The function raised, hung or was killed. The message ends with what it printed."""


class Child:
    """A running call of a module-level function of this package. Closing ends what it started."""

    def __init__(
        self, function: Callable[..., Any], *arguments: Any, loopback_only: bool = False
    ) -> None:
        prefix = loopback_only_prefix() if loopback_only else ()
        if prefix is None:
            raise ChildError("no loopback-only network namespace can be made here")
        self._name = function.__name__
        self._temporary = tempfile.TemporaryDirectory(prefix="shmloader-bench-")
        self._folder = Path(self._temporary.name)
        # The spec has the importable name, also of the module that runs as __main__.
        module = sys.modules[function.__module__].__spec__.name
        (self._folder / "call").write_bytes(pickle.dumps((module, self._name, arguments)))
        environment = os.environ | _OFFLINE
        environment |= {"HF_HOME": str(self._folder / "hf"), "RAY_TMPDIR": str(self._folder)}
        environment.pop("SHMLOADER_ADDRESS", None)
        with open(self._folder / "output", "wb") as output:
            self.process = psutil.Popen(
                [*prefix, sys.executable, "-m", "bench.child", str(self._folder)],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.peak_pss_mib = 0.0
        self._seen = {self.process}

    def result(self, timeout_seconds: float = math.inf) -> Any:
        """Waits for the function's value, meanwhile sampling the PSS of the process tree."""
        deadline = time.monotonic() + timeout_seconds
        while self.process.poll() is None:
            if time.monotonic() > deadline:
                raise self._error(f"did not finish in {timeout_seconds:g} s")
            cpu_before = time.thread_time()
            tree = process_tree(self.process)
            self._seen.update(tree)
            self.peak_pss_mib = max(self.peak_pss_mib, pss_bytes(tree) / MIB)
            pause = (time.thread_time() - cpu_before) / SAMPLING_CPU_SHARE
            with suppress(psutil.TimeoutExpired):
                self.process.wait(max(SHORTEST_PAUSE_SECONDS, pause))
        try:
            return pickle.loads((self._folder / "result").read_bytes())
        except FileNotFoundError:
            raise self._error(f"ended with status {self.process.returncode}") from None

    def close(self) -> None:
        end_processes(self._seen.union(process_tree(self.process)))
        self.process.wait()
        self._temporary.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _error(self, what: str) -> ChildError:
        output = (self._folder / "output").read_text(errors="replace")
        return ChildError(f"{self._name} {what}:\n{output[-4000:]}")


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, computed in a fresh process."""
    started = time.monotonic()
    with Child(function, *arguments) as child:
        value = child.result()
    progress(f"{function.__name__} took {time.monotonic() - started:.1f} s")
    return value


def end_processes(processes: set[psutil.Process]) -> None:
    """psutil compares start times before it signals, so a pid that was reused is left alone."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@cache
def loopback_only_prefix() -> tuple[str, ...] | None:
    """What to put before a command to run it in a network namespace that has only loopback."""
    for flags in ("-n", "-rn"):
        prefix = ("unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
        with suppress(FileNotFoundError):
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return None


def has_only_loopback() -> bool:
    return [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]
