"""Running scripts and waiting on conditions."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]


def wait_until(condition, seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_python(*arguments, check=True, timeout=120, **options):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def write_script(folder, text, name="script.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(text))
    return path


def run_script(folder, text, *arguments, **options):
    """Run `text` as a script in `folder`."""
    return run_python(write_script(folder, text), *arguments, cwd=folder, **options)


@contextlib.contextmanager
def started_script(folder, text, *arguments, **options):
    """Start `text` as a script with pipes, in a process group of its own. Kills it afterwards."""
    command = [sys.executable, write_script(folder, text), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command, cwd=folder, text=True, process_group=0, **pipes, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def segments_of(pid):
    """The bytes of memory behind each of shmloader's segments that a process has open or mapped."""
    found = {}
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "memfd:shmloader" in line:
            found[int(line.split()[4])] = None  # Unknown without a descriptor.
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:shmloader" in os.readlink(link):
                status = link.stat()
                found[status.st_ino] = status.st_blocks * 512
    return found
