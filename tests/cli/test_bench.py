"""`shmloader bench`, and the command line as a whole."""

import io
import json
import sys

import pytest

import shmloader
from shmloader.cli.main import main
from support.data import write_shards
from support.processes import run_python


def test_it_reports_rate_memory_and_a_stage_for_a_folder(shards, capsys):
    assert main(["bench", str(shards), "--batch-size", "50", "--seconds", "0.2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line[:12].strip() for line in lines] == [
        "Rate",
        "First batch",
        "Memory",
        "Worker time",
        "Limited by",
    ]
    assert "rows/s in batches of 50" in lines[0]


def test_a_folder_named_like_a_spec_file_is_data(tmp_path, capsys):
    folder = write_shards(tmp_path / "rows.json")
    assert main(["bench", str(folder), "--json", "--seconds", "0.1"]) == 0
    assert json.loads(capsys.readouterr().out)["rows_per_second"] > 0


@pytest.mark.parametrize("terminal", [True, False])
def test_it_shows_a_progress_bar_only_on_a_terminal(shards, monkeypatch, terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", screen := Screen())
    assert main(["bench", str(shards), "--seconds", "0.1"]) == 0
    assert ("Loading" in screen.getvalue()) == terminal


def test_it_names_a_slow_transform_as_the_limit(shards, tmp_path):
    (tmp_path / "slow.py").write_text("import time\ndef f(b):\n    time.sleep(0.1)\n    return b")
    spec = {"source": str(shards), "batch_size": 10, "transform": "slow:f"}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    arguments = ["bench", tmp_path / "spec.json", "--json", "--seconds", "1", "--workers", "1"]
    report = json.loads(run_python("-m", "shmloader", *arguments).stdout)
    assert (report["limiting_stage"], report["batch_size"]) == ("transform", 10)
    assert "raise workers" in report["advice"]
    assert report["rows_per_second"] > 0 < report["peak_pss_bytes"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["bench", "missing"], 2, "does not exist"),
        (["bench", "bad.parquet", "--batch-size", "0"], 2, "batch_size"),
        (["bench", "bad.parquet"], 1, "truncated"),
    ],
)
def test_errors_are_one_message_and_a_status(
    tmp_path, monkeypatch, capsys, arguments, status, message
):
    (tmp_path / "bad.parquet").write_bytes(b"PAR1 and no more than that")
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_version_and_a_wrong_call():
    assert (
        run_python("-m", "shmloader", "--version").stdout == f"shmloader {shmloader.__version__}\n"
    )
    assert run_python("-m", "shmloader", "frobnicate", check=False).returncode == 2
