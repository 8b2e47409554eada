"""Trains a small JAX classifier through shmloader, on Parquet files that it generates."""

import argparse
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import shmloader

FEATURES = [f"f{number}" for number in range(16)]


def write_shards(folder, rows, seed):
    folder.mkdir()
    rng = np.random.default_rng(seed)
    for number in range(4):
        x = rng.standard_normal((len(FEATURES), rows // 4), np.float32)
        label = (x[0] * x[1] + x[2] - x[3] > 0).astype(np.int32)
        table = pa.table([*x, label], names=[*FEATURES, "label"])
        pq.write_table(table, folder / f"part-{number}.parquet", row_group_size=32_768)


def logits(params, x):
    return jax.nn.relu(x @ params["hidden"] + params["bias"]) @ params["out"]


@jax.jit
def train_step(params, batch):
    def loss(params):
        z = logits(params, batch["x"])
        return jnp.mean(jax.nn.softplus(z) - batch["y"] * z)

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - 0.2 * g, params, grads), value


@jax.jit
def count_correct(params, batch):
    correct = (logits(params, batch["x"]) > 0) == batch["y"]
    return jnp.array([jnp.sum(correct & batch["_mask"]), jnp.sum(batch["_mask"])])


def run(folder, epochs, batch_size):
    columns = {"x": FEATURES, "y": "label"}
    train_spec = shmloader.Spec(
        folder / "train", batch_size, columns=columns, shuffle=True, remainder="drop"
    )
    # Padding keeps every validation row and one batch shape, so jit compiles once.
    val_spec = shmloader.Spec(folder / "val", batch_size, columns=columns).for_evaluation()
    hidden = np.random.default_rng(0).standard_normal((len(FEATURES), 64), np.float32) / 4
    params = {"hidden": hidden, "bias": np.zeros(64, np.float32), "out": np.zeros(64, np.float32)}

    with shmloader.Client(train_spec) as train, shmloader.Client(val_spec) as val:
        for epoch in range(epochs):
            train.reset(epoch)
            started, losses = time.perf_counter(), []
            for batch in train:
                params, loss = train_step(params, batch)
                losses.append(loss)
            mean_loss = np.mean(jax.device_get(losses))
            rate = len(train) * batch_size / (time.perf_counter() - started)
            correct, rows = sum(count_correct(params, batch) for batch in val)
            print(
                f"epoch {epoch}: loss {mean_loss:.4f}, validation accuracy {correct / rows:.1%}, "
                f"{rate:,.0f} rows/s, shared memory {train.stats()['shared_bytes'] >> 20} MiB, "
                f"trainer {psutil.Process().memory_info().rss >> 20} MiB"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=1024)
    options = parser.parse_args()
    if options.rows // 4 * 4 < max(options.batch_size, 40):
        parser.error("--rows must be at least 40, and fill one batch")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_shards(folder / "train", options.rows, seed=1)
        write_shards(folder / "val", options.rows // 10, seed=2)
        run(folder, options.epochs, options.batch_size)


if __name__ == "__main__":
    main()
