"""A daemon and a trainer of different releases refuse each other, with no number to raise."""

import os
import shutil

from shmloader.protocol.digests import RELEASE
from support.daemon import Daemon
from support.processes import ROOT, run_script

TRAINER = """
    import sys, shmloader
    from shmloader.protocol.digests import RELEASE
    try:
        spec = shmloader.Spec(sys.argv[1], 500)
        print(RELEASE, len(list(shmloader.Client(spec, output="numpy", address=sys.argv[2]))))
    except shmloader.ServiceError as error:
        print(RELEASE, error)
"""


def test_a_copy_of_the_code_is_served_until_a_line_of_it_differs(tmp_path, shards):
    installed = tmp_path / "site" / "shmloader"
    shutil.copytree(ROOT / "shmloader", installed)
    shutil.copytree(ROOT / "workers", installed / "workers")
    environment = {**os.environ, "PYTHONPATH": str(installed.parent)}
    with Daemon(tmp_path) as daemon:

        def train():
            return run_script(tmp_path, TRAINER, shards, daemon.address, env=environment).stdout

        assert train() == f"{RELEASE} 2\n"
        with (installed / "workers" / "loop.py").open("a") as file:
            file.write("LATER = True\n")
        release, message = train().split(" ", 1)
    assert release != RELEASE
    assert "the same version of shmloader" in message
