"""Schedules and named sources, as values and in spec files."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

from shmloader import Mix, Source, Spec, SpecError

NAMED = {"web": "a", "code": "b"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mix(["a"], {5: [1]}), "starts at batch 5; add an entry for 0"),
        (lambda: Spec("a", {5: 8}, steps_per_epoch=9), "starts at batch 5; add an entry for 0"),
        (lambda: Spec("a", {}, steps_per_epoch=9), "is empty"),
        (lambda: Spec("a", {0: 8, -1: 8}, steps_per_epoch=9), "number of a batch.*-1"),
        (lambda: Spec("a", {0: 8, 1.5: 8}, steps_per_epoch=9), "number of a batch.*1.5"),
        (lambda: Spec("a", {0: 8, "1k": 8}, steps_per_epoch=9), "number of a batch.*1k"),
        (lambda: Spec("a", {0: 8, "0": 8}, steps_per_epoch=9), "batch 0 twice"),
        (lambda: Spec("a", {0: 8, 3: 0}, steps_per_epoch=9), "From batch 3 on: batch_size"),
        (lambda: Spec("a", {0: 8, 3: 16}), "give steps_per_epoch"),
        (lambda: Spec("a", {0: 8, 3: 6}, steps_per_epoch=9, lanes=4), "lanes=4.*=6.*4 or 8"),
        (lambda: Mix(["a", "b"], {0: [1, 1], 7: [1]}), "From batch 7 on.*one weight for each"),
        (lambda: Mix(["a", "b"], {0: [1, 1], 7: 1}), "From batch 7 on.*one weight for each"),
        (lambda: Mix(["a", "b"], {0: [1, 1], 7: [0, 0]}), "From batch 7 on.*one positive"),
        (lambda: Mix(["a", "b"], {"a": 1, "b": 1}), "sources have no names"),
        (lambda: Mix(NAMED, {"web": 1, "cod": 1}), 'did you mean "code"'),
        (lambda: Mix(NAMED, {"web": 1}), 'no weight for "code"'),
        (lambda: Mix(NAMED, {"web": 1, "code": -1}), "'code' is -1"),
        (lambda: Mix({1: "a"}, [1]), "must be text"),
        (lambda: Mix({}, []), "list of sources"),
    ],
)
def test_a_bad_schedule_or_name_is_refused_with_the_remedy(make, message):
    with pytest.raises(SpecError, match=message):
        make()


def test_every_way_to_write_a_schedule_gives_one_value():
    mix = Mix(NAMED, {0: [1, 0], 2000: [3, 1]})
    assert mix == Mix(NAMED, {"2_000": {"code": 1, "web": 3}, "0": {"web": 1}})
    assert mix == Mix(NAMED, {np.int64(0): np.array([1, 0]), 2000: (3, 1)})
    assert mix != Mix({"code": "b", "web": "a"}, mix.weights)
    spec = Spec(mix, {9: 16, 0: 8}, steps_per_epoch=5)
    assert spec == pickle.loads(pickle.dumps(spec)) == replace(spec, source=replace(mix))
    assert "batch_size={0: 8, 9: 16}" in repr(spec)


def test_spec_files_hold_schedules_and_names(tmp_path):
    (tmp_path / "run.toml").write_text(
        """
        batch_size = { 0 = 8, 1_000 = 16 }
        steps_per_epoch = 5
        [source]
        sources = { path = "a", sources = { path = "b", split = "train" } }
        weights = { 0 = { path = 1 }, 50 = [1, 2] }
        """
    )
    sources = {"path": "a", "sources": {"path": "b", "split": "train"}}
    source = {"sources": sources, "weights": {0: {"path": 1}, 50: [1, 2]}}
    fields = {"source": source, "batch_size": {0: 8, 1000: 16}, "steps_per_epoch": 5}
    (tmp_path / "run.json").write_text(json.dumps(fields))
    named = {"path": str(tmp_path / "a"), "sources": Source(str(tmp_path / "b"), split="train")}
    expected = Spec(Mix(named, {0: [1, 0], 50: [1, 2]}), {0: 8, 1000: 16}, steps_per_epoch=5)
    assert Spec.load(tmp_path / "run.toml") == Spec.load(tmp_path / "run.json") == expected
