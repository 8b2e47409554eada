"""Keras 3 on JAX."""

import contextlib
import json
import os
import socket

import numpy as np
import pytest

import shmloader
from shmloader import Client, Spec, SpecError
from support.data import ids
from support.processes import ROOT, started_script


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    os.environ.update(KERAS_BACKEND="jax", KERAS_HOME=str(tmp_path_factory.mktemp("keras")))
    import keras

    return keras


def noting_model(keras):
    """It predicts its input, so that against a target of half that, its loss is the mean target."""

    class Model(keras.Model):
        def call(self, x):
            return x[:, None] * 1.0

        def train_step(self, state, data):
            trained.append(np.asarray(data[0]).tolist())
            return super().train_step(state, data)

    model, trained = Model(), []
    model.add_weight((1,))
    model.compile("sgd", "mae", weighted_metrics=["mae"], run_eagerly=True)
    return model, trained


@pytest.fixture(scope="module")
def spec(shards):
    return Spec(shards, 400, shuffle=True)


@pytest.fixture(scope="module")
def stream(spec):
    with Client(spec, output="numpy") as client:
        return [ids([batch]) for _ in range(3) for batch in client]


def test_fit_takes_each_epochs_own_order_and_validates_each_row_once(keras, shards, spec, stream):
    model, trained = noting_model(keras)
    with (
        shmloader.keras.Dataset(spec, "id", "x") as train,
        shmloader.keras.Dataset(Spec(shards, 300, remainder="pad"), "id", "x") as held_out,
    ):
        history = model.fit(train, validation_data=held_out, epochs=3, verbose=0).history
        assert trained == stream
        assert history["val_loss"] == pytest.approx([999 / 4] * 3)
        assert model.predict(held_out, verbose=0)[:, 0].tolist() == [*range(1000)]
        model.fit(train, initial_epoch=1, epochs=2, verbose=0)
        assert trained[9:] == stream[3:6]


def test_short_epochs_of_keras_go_on_through_the_data(keras, spec, stream):
    model, trained = noting_model(keras)
    with shmloader.keras.Dataset(spec, "id", "x") as train:
        model.fit(train, steps_per_epoch=1, epochs=5, verbose=0)
    assert trained == stream[:5]


@pytest.mark.parametrize(
    ("steps", "first", "rest"),
    [(None, 2, slice(6, 9)), (1, 2, slice(2, 3)), (2, 2, slice(3, 5)), (2, 1, slice(2, 5))],
)
def test_fit_goes_on_at_its_initial_epoch(keras, spec, stream, steps, first, rest):
    model, trained = noting_model(keras)
    with shmloader.keras.Dataset(spec, "id", "x") as train:
        model.fit(train, steps_per_epoch=steps, initial_epoch=first, epochs=3, verbose=0)
    assert trained == stream[rest]


@pytest.mark.parametrize(("frequency", "first"), [("epoch", 6), (1, 3)])
def test_fit_goes_on_from_a_backup(keras, spec, stream, tmp_path, frequency, first):
    """Keras begins again the epoch in which a backup was made."""

    def fail(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def fit(*callbacks):
        model, trained = noting_model(keras)
        model.build((None,))
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=frequency)
        with shmloader.keras.Dataset(spec, "id", "x") as train:
            model.fit(train, epochs=3, verbose=0, callbacks=[backup, *callbacks])
        return trained

    with pytest.raises(InterruptedError):
        fit(keras.callbacks.LambdaCallback(on_epoch_begin=fail))
    assert fit() == stream[first:]


@pytest.mark.parametrize("steps", [None, 1])
def test_one_dataset_serves_for_training_and_validation(keras, spec, stream, steps):
    model, trained = noting_model(keras)
    with shmloader.keras.Dataset(spec, "id", "x") as data:
        model.evaluate(data, verbose=0)
        done = model.fit(data, validation_data=data, steps_per_epoch=steps, epochs=3, verbose=0)
    assert trained == stream[: 3 * (steps or 3)]
    assert done.history["val_loss"] == pytest.approx([999 / 4] * 3)


def classified(batch):
    x, y = batch["vector"][:, :1] / 1000, batch["id"] % 5 == 0
    return {"x": x.astype("float32"), "y": y.astype("int32"), "_mask": batch["id"] % 7 > 0}


def results(keras, *data, steps_per_execution=1, **options):
    """What a classifier learns and reports."""
    model = keras.Sequential([keras.layers.Dense(1, "sigmoid", kernel_initializer="ones")])
    model.compile(
        "sgd", "binary_crossentropy", metrics=["mae"], steps_per_execution=steps_per_execution
    )
    history = model.fit(*data, class_weight={1: 9.0}, shuffle=False, verbose=0, **options).history
    return [
        *history["loss"],
        *history["mae"],
        *model.evaluate(*data, verbose=0, **options),
        *model.predict(data[0], verbose=0, **options)[:, 0],
    ]


@pytest.fixture(scope="module")
def masked(keras, shards):
    """A padded Spec with 360 real rows in a batch, and Keras's results for arrays of those."""
    spec = Spec(shards, 420, transform=classified, remainder="pad")
    with Client(spec, output="numpy") as client:
        batches = list(client)
    x, y = (np.concatenate([batch[name][batch["_mask"]] for batch in batches]) for name in "xy")
    return spec, results(keras, x, y, batch_size=360)


@pytest.mark.parametrize(("is_spread", "steps"), [(False, 1), (True, 1), (True, 2)])
def test_class_weights_and_masks_give_the_results_of_the_real_rows(keras, masked, is_spread, steps):
    with (
        shmloader.keras.Dataset(masked[0], "x", "y") as data,
        keras.distribution.DataParallel().scope() if is_spread else contextlib.nullcontext(),
    ):
        assert results(keras, data, steps_per_execution=steps) == pytest.approx(masked[1], 1e-5)


def test_two_hosts_give_the_results_of_the_real_rows(masked, shards, tmp_path):
    script = """
        import json, sys
        from several_hosts import join_on_loopback

        join_on_loopback(sys.argv[2], 2, int(sys.argv[3]))
        import keras, shmloader
        from integrations.test_keras import classified, results

        spec = shmloader.Spec(sys.argv[1], 420, transform=classified, remainder="pad")
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        with shmloader.keras.Dataset(spec, "x", "y") as data:
            print(json.dumps([float(value) for value in results(keras, data)]))
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'examples'}"}
    with contextlib.ExitStack() as stack:
        hosts = []
        for host in "01":
            (folder := tmp_path / host).mkdir()
            started = started_script(folder, script, shards, port, host, env=env)
            hosts.append(stack.enter_context(started))
        for host in hosts:
            output, errors = host.communicate()
            assert host.returncode == 0, errors
            assert json.loads(output.splitlines()[-1]) == pytest.approx(masked[1], 1e-5)


def test_a_rank_is_not_given_a_batch_that_has_no_real_row(keras, shards):
    model, _ = noting_model(keras)
    spec = Spec(shards, 300, remainder="pad")
    with shmloader.keras.Dataset(spec, "id", "x", rank=1, world_size=2) as data:
        rows = [row for row in range(900) if row % 300 >= 150]
        assert model.predict(data, verbose=0)[:, 0].tolist() == rows
        assert model.evaluate(data, verbose=0)[0] == pytest.approx(np.mean(rows) / 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": np.zeros(1000)}, "no y beside"),
        ({"sample_weight": np.ones(1000)}, "no sample_weight beside"),
        ({"batch_size": 32}, "batch_size=32 does not apply"),
        ({"validation_batch_size": 32}, "validation_batch_size=32"),
        ({"class_weight": {0: 2.0}}, "class_weight needs"),
    ],
)
def test_what_keras_would_pass_over_is_refused(keras, spec, options, message):
    with (
        shmloader.keras.Dataset(spec, "id", "x", sample_weight="x") as data,
        pytest.raises(SpecError, match=message),
    ):
        noting_model(keras)[0].fit(data, validation_data=data, verbose=0, **options)


def test_inputs_come_by_name_and_a_wrong_name_is_refused(keras, spec):
    with shmloader.keras.Dataset(spec, ["id", "vector"], "x", sample_weight="id") as data:
        x, y, weights = next(data.generator())
        assert list(x) == ["id", "vector"]
        assert (y * 2 == weights).all()
    with (
        shmloader.keras.Dataset(spec, "vectors") as data,
        pytest.raises(SpecError, match='did you mean "vector"'),
    ):
        next(data.generator())
