"""A mix's source that has no weight from the loaded position on need not exist."""

import json
import shutil

import pytest
from order.reference import take

from shmloader import Client, Mix, Pack, Spec, SpecError, StateError
from support.reading import write

pytestmark = pytest.mark.in_process


@pytest.fixture
def paths(tmp_path):
    for number, name in enumerate("abc"):
        rows = [[1000 * number + n] * 3 for n in range(60)]
        write(tmp_path / name / "0.parquet", {"tokens": rows})
    return [tmp_path / name for name in "abc"]


def client(paths, weights, **fields):
    fields = {"shuffle": True, "steps_per_epoch": 100} | fields
    return Client(Spec(Mix(paths, weights), 4, **fields), output="numpy")


def saved_at(paths, weights, step, **fields):
    """The state there, and the batches after it."""
    with client(paths, weights, **fields) as made:
        made.reset(0, step)
        return json.loads(json.dumps(made.state_dict())), take(made, 30)


@pytest.mark.parametrize(
    "fields", [{}, {"pack": Pack("tokens", 4, split=False)}, {"shuffle": "global"}], ids=list
)
@pytest.mark.parametrize("first", [[1, 1, 1], [1, 0, 0]], ids=str)
@pytest.mark.parametrize("step", [5, 9])
def test_the_stream_goes_on_without_it_and_so_do_later_states(paths, fields, first, step):
    weights = {0: first, 5: [0, 2, 0], 20: [0, 1, 1]}
    state, expected = saved_at(paths, weights, step, **fields)
    shutil.move(paths[0], paths[0].with_name("away"))
    with client(paths, weights, **fields) as made:
        made.load_state_dict(state)
        assert take(made, 20) == expected[:20]
        assert made.files[0] == []
        later = made.state_dict()
    for _ in ("gone", "back"):
        with client(paths, weights, **fields) as made:
            made.load_state_dict(later)
            assert take(made, 10) == expected[20:]
        shutil.copytree(paths[0].with_name("away"), paths[0], dirs_exist_ok=True)


def test_a_source_is_dropped_from_a_fixed_mix_once_its_folder_is_empty(paths):
    weights = {0: [1, 1, 1], 7: [1, 0, 1]}
    state, _ = saved_at(paths, [1, 1, 1], 7)
    _, expected = saved_at(paths, weights, 7)
    (paths[1] / "0.parquet").unlink()
    with client(paths, weights) as made:
        made.load_state_dict(state)
        assert take(made, 30) == expected


def test_the_other_sources_are_still_compared_with_the_state(paths):
    weights = {0: [1, 1, 1], 5: [0, 1, 1]}
    state, _ = saved_at(paths, weights, 9)
    shutil.rmtree(paths[0])
    write(paths[2] / "0.parquet", {"tokens": [[7] * 3] * 60})
    with client(paths, weights) as made, pytest.raises(StateError, match="other files or rows"):
        made.load_state_dict(state)


def test_a_missing_source_is_an_error_for_any_position_before_its_end(paths):
    shutil.rmtree(paths[0])
    with pytest.raises(SpecError, match="does not exist"):
        client(paths, {0: [0, 1, 1], 5: [1, 1, 1]})
    with client(paths, {0: [1, 1, 1], 3: [0, 1, 1], 50: [1, 1, 1], 60: [0, 1, 1]}) as made:
        for step in range(0, 60, 3):
            made.reset(0, step)
            with pytest.raises(SpecError, match=r"does not exist.*batch 60 or later"):
                take(made, 1)
