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


def test_the_figures_for_sorted_classes_are_near_the_truth(path, tmp_path, capsys):
    fields = {"shuffle": True, "shuffle_window": 80_000}
    columns, problems = inspected(path, tmp_path, capsys, **fields)
    assert list(columns) == ["id", "label", "name"]
    assert not problems and main(["inspect", str(tmp_path / "spec.json")]) == 0
    assert f"label (about {columns['label']['values_a_batch']} values" in capsys.readouterr().out
    for shuffle, figure in ((True, "values_a_batch"), ("global", "values_if_uniform")):
        labels = read(path, 256, **fields | {"shuffle": shuffle})["label"]
        true = np.mean([len(set(labels[n : n + 256])) for n in range(0, len(labels) - 256, 256)])
        assert columns["label"][figure] == pytest.approx(true, rel=0.15)


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_sorted_data_is_no_problem_under_any_shuffle(path, tmp_path, capsys, shuffle):
    columns, problems = inspected(path, tmp_path, capsys, shuffle=shuffle)
    assert "label" in columns and not problems
