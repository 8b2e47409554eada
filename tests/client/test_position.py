"""The reset table, and what iterators do to the position."""

import copy
import itertools
import pickle

import numpy as np
import pytest

from shmloader import (
    Client,
    ClosedError,
    DataError,
    Source,
    Spec,
    SpecError,
    StaleIteratorError,
    StateError,
    TransformError,
)
from support.data import ids, write_shards
from support.errors import raises_code

STEPS = 10


@pytest.fixture(scope="module")
def spec(shards):
    return Spec(shards, 100, shuffle=True)


@pytest.fixture(scope="module")
def stream(spec):
    """The ids of each batch of six epochs."""
    with Client(spec, output="numpy") as client:
        return [ids([batch]) for batch in itertools.islice(client.repeat(), 6 * STEPS)]


@pytest.fixture
def client(spec):
    with Client(spec, output="numpy") as client:
        yield client


def place(client):
    return client.epoch, client.step


def take(batches, count):
    return [ids([batch]) for batch in itertools.islice(batches, count)]


def load(client, epoch, step):
    client.reset(epoch, step)
    state = client.state_dict()
    client.reset(0, 0)
    client.load_state_dict(state)


def assert_pass_starts_at(client, stream, epoch, step):
    assert place(client) == (epoch, step)
    assert take(client, 99) == stream[epoch * STEPS + step : (epoch + 1) * STEPS]
    assert place(client) == (epoch + 1, 0)


@pytest.mark.parametrize(
    ("taken", "epoch"), [(0, 0), (1, 1), (STEPS - 1, 1), (STEPS, 1), (STEPS + 1, 2)]
)
def test_reset_moves_on_only_if_a_batch_of_this_epoch_was_taken(client, stream, taken, epoch):
    take(client.repeat(), taken)
    client.reset()
    client.reset()
    assert_pass_starts_at(client, stream, epoch, 0)


@pytest.mark.parametrize("go", [load, Client.reset])
def test_reset_keeps_a_position_at_which_no_batch_was_taken(client, stream, go):
    take(client, 2)
    go(client, 2, 3)
    client.reset()
    assert_pass_starts_at(client, stream, 2, 3)


def test_reset_passes_over_no_data_with_steps_per_epoch(shards):
    with Client(Spec(shards, 100, steps_per_epoch=4), output="numpy") as client:
        first = ids(itertools.islice(client, 3))
        client.reset()
        assert place(client) == (0, 3)
        assert first + ids(client) + ids(client) == list(range(800))


@pytest.mark.parametrize("epoch", [0, 2, 4])
@pytest.mark.parametrize("call", ["reset", "set_epoch", "sampler"])
def test_reset_to_an_epoch_goes_to_its_start(client, stream, epoch, call):
    client.reset(2)
    take(client, 3)
    (client.sampler.set_epoch if call == "sampler" else getattr(client, call))(epoch)
    assert_pass_starts_at(client, stream, epoch, 0)


def test_reset_to_the_loaded_epoch_keeps_the_loaded_step(client, stream):
    load(client, 2, 3)
    client.reset(2)
    client.reset(2)
    assert_pass_starts_at(client, stream, 2, 3)


def test_reset_to_an_epoch_after_the_loaded_one_goes_to_its_start(client, stream):
    load(client, 2, 3)
    client.reset(3)
    assert_pass_starts_at(client, stream, 3, 0)


@pytest.mark.parametrize("resets_again", [False, True])
def test_reset_to_the_epoch_that_a_state_finished_gives_one_empty_pass(
    client, stream, resets_again
):
    load(client, 3, 0)
    client.reset(2)
    assert list(client) == []
    if resets_again:
        client.reset(3)
    assert_pass_starts_at(client, stream, 3, 0)


@pytest.mark.parametrize(("epoch", "step"), [(2, 1), (3, 0)])
def test_reset_refuses_to_throw_a_loaded_position_away(client, stream, epoch, step):
    load(client, epoch, step)
    with pytest.raises(StateError, match=r"client\.epoch"):
        client.reset(1)
    assert_pass_starts_at(client, stream, epoch, step)


def test_a_loaded_position_is_not_guarded_once_batches_are_taken(client, stream):
    load(client, 3, 2)
    take(client, 2)
    client.reset(0)
    assert_pass_starts_at(client, stream, 0, 0)


@pytest.mark.parametrize(
    ("given", "reached"), [((1, 4), (1, 4)), ((0, 0), (0, 0)), ((1, 10), (2, 0)), ((1, 33), (4, 3))]
)
def test_reset_to_a_step_goes_exactly_there_even_after_a_load(client, stream, given, reached):
    load(client, 5, 5)
    client.reset(*given)
    assert_pass_starts_at(client, stream, *reached)


def test_a_far_epoch_is_reached_without_reading_what_lies_before(client):
    client.reset(10**15, 0)
    assert sorted(ids(client)) == list(range(1000))


@pytest.mark.parametrize("arguments", [(-1,), (0, -1), (1.5,), ("1",), (True,)])
def test_a_wrong_reset_changes_nothing(client, stream, arguments):
    batches = iter(client)
    take(batches, 2)
    with pytest.raises(SpecError):
        client.reset(*arguments)
    assert take(batches, 1) == [stream[2]]


def test_making_an_iterator_changes_nothing(client, stream):
    batches = iter(client)
    take(batches, 2)
    iter(client), client.repeat()
    assert iter(batches) is batches
    assert take(batches, 99) == stream[2:STEPS]


def test_a_peek_is_followed_by_the_next_epoch(client, stream):
    next(iter(client))
    assert place(client) == (0, 1)
    assert take(client, 99) == stream[STEPS : 2 * STEPS]


def test_a_finished_iterator_stays_finished(client):
    batches = iter(client)
    assert len(list(batches)) == len(client) == STEPS
    take(client, 1)
    assert list(batches) == []


def test_repeat_goes_on_from_the_present_position_across_epochs(client, stream):
    take(client, 3)
    assert take(client.repeat(), 25) == stream[3:28]
    assert place(client) == (2, 8)


@pytest.mark.parametrize("start", [iter, Client.repeat])
@pytest.mark.parametrize(
    "end",
    [
        Client.reset,
        lambda client: client.load_state_dict(client.state_dict()),
        lambda client: next(iter(client)),
        lambda client: next(client.repeat()),
    ],
)
def test_an_ended_pass_raises_and_takes_nothing(client, start, end):
    batches = start(client)
    next(batches)
    end(client)
    before = place(client)
    for _ in range(2):
        with pytest.raises(StaleIteratorError):
            next(batches)
    assert place(client) == before


def test_every_use_of_a_closed_client_raises(client):
    state, batches = client.state_dict(), iter(client)
    next(batches)
    client.close()
    client.close()
    for use in (
        lambda: next(batches),
        lambda: iter(client),
        lambda: client.element_spec,
        lambda: client.load_state_dict(state),
        client.repeat,
        client.reset,
        client.state_dict,
        client.stats,
        client.__enter__,
    ):
        with pytest.raises(ClosedError):
            use()
    assert "closed" in repr(client)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy])
def test_a_client_cannot_be_duplicated(client, duplicate):
    with pytest.raises(TypeError, match="state_dict"):
        duplicate(client)


def test_an_epoch_with_no_batch_is_empty_and_cannot_be_repeated(shards):
    with Client(Spec(shards, 2000, remainder="drop"), output="numpy") as client:
        assert (len(client), list(client), list(client)) == (0, [], [])
        with raises_code("no_batches"):
            client.repeat()


def test_an_empty_epoch_names_the_steps_that_left_the_rows_out(shards, caplog):
    source = Source(shards, filter=[("id", "<", 0)])
    Client(Spec(source, 8, filter=[("id", ">", 5)]), output="numpy").close()
    assert "no row passes the Source's filter and the filter." in caplog.text
    with pytest.raises(SpecError, match="empty after the filter"):
        Client(Spec(source, 8, steps_per_epoch=3), output="numpy")


@pytest.mark.parametrize("transform", [None, lambda batch: {**batch, "x": batch["vector"][:, :3]}])
def test_element_spec_describes_a_full_batch_and_moves_nothing(shards, transform):
    with Client(Spec(shards, 300, transform=transform), output="numpy") as client:
        batches, seen = iter(client), []
        for step in range(4):
            assert client.element_spec == {
                "id": ((300,), np.int32),
                "x": ((300, 3) if transform else (300,), np.float32),
                "vector": ((300, 4), np.float32),
            }
            assert place(client) == (0, step)
            seen.append(next(batches))
        assert ids(seen) == list(range(1000))
        assert (client.stats()["batches"], client.stats()["rows"]) == (4, 1000)


def test_a_failed_transform_leaves_the_position_at_its_batch_until_that_is_skipped(shards):
    def fail_once_an_epoch(batch):
        if batch["id"][0] == 730:
            raise ValueError("bad row")
        return batch

    with Client(Spec(shards, 10, transform=fail_once_an_epoch), output="numpy") as client:
        batches, seen = iter(client), []
        for _ in range(2):
            with pytest.raises(TransformError, match="epoch 0, step 73"):
                seen.extend(batches)
            assert place(client) == (0, 73)
        client.reset(client.epoch, client.step + 1)
        assert ids(seen) + ids(client) == [*range(730), *range(740, 1000)]


def test_a_pass_goes_on_once_a_missing_file_is_back(tmp_path):
    folder = write_shards(tmp_path / "data", [100, 100])
    with Client(Spec(folder, 50), output="numpy") as client:
        (folder / "part-1.parquet").rename(tmp_path / "away")
        batches, seen = iter(client), []
        with pytest.raises(DataError, match=r"part-1\.parquet"):
            seen.extend(batches)
        assert place(client) == (0, len(seen))
        (tmp_path / "away").rename(folder / "part-1.parquet")
        assert ids(seen) + ids(batches) == list(range(200))


@pytest.mark.parametrize("step", [0, 4, STEPS - 1])
@pytest.mark.parametrize("look", [iter, Client.repeat])
@pytest.mark.parametrize("loop", ["numbered", "reset", "plain", "endless"])
def test_one_look_after_a_load_loses_no_batch_and_repeats_none(client, stream, step, look, loop):
    load(client, 1, step)
    next(look(client))
    rest, seen = stream[STEPS + step : 3 * STEPS], []
    if loop == "endless":
        seen = take(client.repeat(), len(rest))
    else:
        for epoch in range(client.epoch, 3):
            if loop != "plain":
                client.reset(epoch if loop == "numbered" else None)
            seen += take(client, 99)
    assert seen == rest


def test_a_look_keeps_the_empty_pass_of_a_state_that_finished_its_epoch(client, stream):
    load(client, 3, 0)
    next(iter(client))
    client.reset(2)
    assert list(client) == []
    assert_pass_starts_at(client, stream, 3, 0)


@pytest.mark.parametrize("is_numbered", [False, True])
def test_training_on_the_one_batch_that_was_left_is_no_look(client, stream, is_numbered):
    load(client, 1, STEPS - 1)
    assert len(take(client, 1 if is_numbered else 99)) == 1
    assert (client.state_dict()["epoch"], client.state_dict()["step"]) == (2, 0)
    if is_numbered:
        client.reset(2)
    assert_pass_starts_at(client, stream, 2, 0)


def test_an_iterator_for_each_step_still_advances_after_a_load(client, stream):
    load(client, 1, 4)
    assert [take(client.repeat(), 1)[0] for _ in range(4)] == [stream[14], *stream[14:17]]


@pytest.mark.parametrize(
    ("looks", "go", "remedy"),
    [([3], lambda client: client.reset(1), "load the state again"), ([1, 1], list, r"reset\(1\)")],
)
def test_more_than_a_look_is_refused_where_it_would_cost_the_position(client, looks, go, remedy):
    load(client, 1, 4)
    for count in looks:
        take(client, count)
    with pytest.raises(StateError, match=remedy):
        go(client)
    if len(looks) == 2:
        client.reset(1)
        assert place(client) == (1, 4)
