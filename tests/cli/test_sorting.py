"""`inspect` says when a column is sorted, and how mixed a batch will be."""

import json

import numpy as np
import pytest

from shmloader.cli.main import main
from support.reading import read, write


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    labels, rng = np.repeat(np.arange(2000), 20), np.random.default_rng(0)
    columns = {"id": np.arange(len(labels)), "label": labels, "mixed": rng.permutation(labels)}
    columns |= {"name": [f"class {n:04}" for n in labels], "constant": np.ones_like(labels)}
    return write(tmp_path_factory.mktemp("sorted") / "a.parquet", columns, row_group_size=100)


def inspected(path, tmp_path, capsys, **fields):
    (spec := tmp_path / "spec.json").write_text(
        json.dumps({"source": str(path), "batch_size": 256, **fields})
    )
    assert main(["inspect", str(spec), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    return {c["column"]: c for c in report["sources"][0]["sorted_by"]}, report["problems"]


def test_sorted_classes_get_a_warning_whose_figures_are_near_the_truth(path, tmp_path, capsys):
    fields = {"shuffle": True, "shuffle_window": 80_000}
    columns, problems = inspected(path, tmp_path, capsys, **fields)
    assert list(columns) == ["id", "label", "name"]
    (problem,) = problems
    mended = fields | {"shuffle_window": problem["fix"].split('"')[1]}
    assert problem["column"] == "label" and not inspected(path, tmp_path, capsys, **mended)[1]
    for shuffle, figure in ((True, "values_a_batch"), ("global", "values_if_uniform")):
        labels = read(path, 256, **fields | {"shuffle": shuffle})["label"]
        true = np.mean([len(set(labels[n : n + 256])) for n in range(0, len(labels) - 256, 256)])
        assert columns["label"][figure] == pytest.approx(true, rel=0.15)


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_no_shuffle_and_exact_ones_get_no_warning(path, tmp_path, capsys, shuffle):
    columns, problems = inspected(path, tmp_path, capsys, shuffle=shuffle)
    assert "label" in columns and not problems
