"""A benchmark ends at its stated time, and leaves neither processes nor temporary data."""

from support.processes import ROOT, run_python

ENDLESS = """
import subprocess, sys, tempfile
from bench.limit import TimedParser

TimedParser("Waits.", minutes=0.02).parse_args([])
with tempfile.TemporaryDirectory(dir=sys.argv[1]):
    subprocess.run(["sh", "-c", "sleep 100 & sleep 100"])
"""


def test_a_benchmark_and_its_processes_end_at_the_limit(tmp_path):
    # The pipes stay open while any of its descendants lives.
    ended = run_python("-c", ENDLESS, tmp_path, check=False, timeout=50, cwd=ROOT)
    assert ended.returncode == 124
    assert "ends within 0.02 minutes" in ended.stderr and "stopped at the limit" in ended.stderr
    assert not list(tmp_path.iterdir())
