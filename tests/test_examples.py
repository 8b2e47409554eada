"""Every example runs, at a small size, and does what it says."""

import re
import signal
import subprocess
import sys

import pytest

from support.data import public_data
from support.processes import ROOT, run_python, wait_until

EXAMPLES = ROOT / "examples"


def run(name, *arguments, **options):
    return run_python(EXAMPLES / name, *arguments, timeout=170, **options)


def losses(output):
    return [float(loss) for loss in re.findall(r"^\w+ [\d.]+: loss ([\d.]+)", output, re.M)]


def test_every_example_is_run_by_a_test():
    others = ["cache/test_example.py", "integrations/ranks/with_transformers_recipes.py"]
    tests = "".join((ROOT / "tests" / name).read_text() for name in [__file__, *others])
    assert [file.name for file in EXAMPLES.glob("*.py") if f'{file.name}"' not in tests] == []


def test_the_demo_trains_validates_and_reports_speed_and_memory():
    result = run("demo.py", "--rows=20000", "--epochs=2", "--batch-size=256")
    first, last = losses(result.stdout)
    assert last < first
    assert len(re.findall(r"validation accuracy .* rows/s, shared memory", result.stdout)) == 2


def test_the_tabular_example_learns_generated_prices():
    first, last = losses(run("tabular.py", "--rows=4000", "--epochs=2").stdout)
    assert last < first / 2


def test_the_tabular_example_learns_real_prices():
    folder = public_data("spark-airbnb")
    first, *_, last = losses(run("tabular.py", folder, "--target=price", "--epochs=3").stdout)
    assert last < first < 1


def test_the_recommender_learns_from_ragged_histories_and_corrects_for_its_sampling():
    pytest.importorskip("torch")
    output = run("recommender.py", "--rows=80000").stdout
    real, predicted, best = map(float, re.findall(r"[\d.]+(?= real| predicted| in the)", output))
    assert best > 2.5 * real
    assert real / 1.5 < predicted < real * 1.5


def test_fine_tuning_learns_generated_answers_from_rows_with_little_padding():
    output = run("finetune.py", "--epochs=2").stdout
    first, last = losses(output)
    assert last < first / 2
    assert re.search(r"2000 pairs in \d+ rows, [012]\.\d% padding", output)


def test_fine_tuning_reads_every_pair_of_gsm8k():
    output = run("finetune.py", public_data("text") / "gsm8k-test.jsonl", "--epochs=2").stdout
    first, last = losses(output)
    assert last < first
    assert re.search(r"1319 pairs in \d+ rows, [012]\.\d% padding", output)


def test_the_images_example_learns_from_augmented_jpegs():
    first, last = losses(run("images.py", "--images=256", "--epochs=2").stdout)
    assert last < first


def test_the_language_model_skips_a_spike_and_resumes_from_its_checkpoint(tmp_path):
    arguments = ("language_model.py", "--steps=100", "--checkpoint", tmp_path / "model.npz")
    output = run(*arguments).stdout
    assert re.search(r"spike at step (\d+).*\n.*least regular.*\n.*to skip step \1\n", output)
    assert losses(output)[-1] < losses(output)[0] / 2
    totals = output.splitlines()[-2:]
    assert [line.split(" rows")[0] for line in totals] == ["web.parquet: 600", "code.parquet: 200"]
    assert run(*arguments).stdout.splitlines() == totals


def test_a_run_killed_between_orbax_checkpoints_ends_with_identical_parameters(tmp_path):
    small = ("--rows=1280", "--epochs=3", "--save-every=25")
    expected = run("checkpoint.py", *small).stdout
    command = [sys.executable, EXAMPLES / "checkpoint.py", tmp_path, *small, "--pause=0.15"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: (tmp_path / "25").exists() or process.poll() is not None, 120)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed, result = run("checkpoint.py", tmp_path, *small).stdout.splitlines()
    assert resumed in ("resumed at epoch 1, step 5", "resumed at epoch 2, step 10")
    assert "sha256" in result
    assert result == expected.strip()


def test_two_hosts_train_together_and_each_loads_half_of_the_rows():
    output = run("several_hosts.py", "--rows=2400", "--epochs=2").stdout
    first, last = losses(output)
    assert last < first
    assert "on 4 devices" in output
    assert sorted(re.findall(r"host (\d) loaded 2400 rows", output)) == ["0", "1"]


def test_the_trials_of_a_sweep_share_one_daemon():
    output = run("sweep.py", "--rows=4096", "--epochs=2", "--rates", "0.001", "0.1").stdout
    found = dict(re.findall(r"rate ([\d.]+): loss ([\d.]+); the daemon has decoded", output))
    assert float(found["0.1"]) < float(found["0.001"])
