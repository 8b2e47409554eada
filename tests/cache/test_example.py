"""The example that goes from raw text to a falling loss."""

import re

import pytest

from support.data import public_data
from support.processes import ROOT, run_python

pytest.importorskip("tokenizers")


def run(store, *arguments):
    script = ROOT / "examples" / "pretrain.py"
    output = run_python(script, *arguments, "--store", store, "--steps=40").stdout
    return output.partition("\n")[0], [float(x) for x in re.findall(r"loss ([\d.]+)", output)]


def test_the_loss_falls_and_a_second_run_tokenises_nothing(tmp_path):
    said, (first, last) = run(tmp_path)
    assert said.startswith("tokenised for") and last < first
    assert run(tmp_path) == ("tokenised nothing", [first, last])


def test_the_loss_falls_on_published_text(tmp_path):
    _, (first, last) = run(tmp_path, public_data("text") / "peps.jsonl.gz")
    assert last < first
