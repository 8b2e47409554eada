"""Running scripts and waiting on conditions."""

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
