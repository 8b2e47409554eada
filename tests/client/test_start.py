"""How a pool starts under an interpreter that lacks something."""

import os

import pytest

from support.processes import run_script, write_script

TRAINER = """
import sys
import shmloader

try:
    with shmloader.Client(shmloader.Spec(sys.argv[1], 10), output="numpy") as client:
        address = next(iter(client))["id"].ctypes.data
        for line in open("/proc/self/maps"):
            start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= address < stop:
                print(line.split()[5])
except shmloader.ServiceError as error:
    print(error)
"""
IN_SUPERVISOR = """
import os, sys
if any("supervisor.loop" in argument for argument in sys.orig_argv):
    print("a supervisor", file=sys.stderr)
    {}
"""
BROKEN_LIBRARY = "sys.path.insert(0, os.path.dirname(__file__) + '/broken')"
WITHOUT_NAMES = """
import fcntl, os
vars(os).pop("memfd_create", None)
vars(fcntl).pop("F_ADD_SEALS", None)
"""


def run_trainer(folder, shards, site):
    write_script(folder, site, "sitecustomize.py")
    return run_script(folder, TRAINER, shards, env=os.environ | {"PYTHONPATH": str(folder)})


def test_batches_lie_in_a_memfd_though_python_has_no_name_for_that(tmp_path, shards):
    assert run_trainer(tmp_path, shards, WITHOUT_NAMES).stdout == "/memfd:shmloader-ring\n"


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (BROKEN_LIBRARY, ["Traceback", "from msgspec", "ModuleNotFoundError"]),
        ("del os.ftruncate", ["Traceback", "memory.py", "AttributeError"]),
        ("os._exit(3)", ["exit status 3"]),
    ],
    ids=["import", "set-up", "no traceback"],
)
def test_a_supervisor_that_cannot_start_is_tried_once_and_says_why(tmp_path, shards, fault, said):
    (tmp_path / "broken").mkdir()
    write_script(tmp_path / "broken", "import its_missing_extension", "msgspec.py")
    result = run_trainer(tmp_path, shards, IN_SUPERVISOR.format(fault))
    assert result.stdout.startswith("The supervisor cannot start")
    assert [words for words in said if words not in result.stdout] == []
    assert result.stderr == "a supervisor\n"
