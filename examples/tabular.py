"""Predicts one numeric column of Parquet or Arrow files from the others, with a small JAX model.

python examples/tabular.py FOLDER --target price
"""

import argparse
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shmloader


def write_houses(folder, rows):
    rng = np.random.default_rng(0)
    for number in range(4):
        area, rooms = rng.uniform(20, 200, rows // 4), rng.integers(1, 7, rows // 4)
        price = 40 * area + 500 * rooms + rng.normal(0, 300, rows // 4)
        city = rng.choice(["Oslo", "Lima"], rows // 4)
        table = pa.table({"area": area, "rooms": rooms, "city": city, "price": price})
        pq.write_table(table, f"{folder}/part-{number}.parquet")
    return folder


def make_spec(folder, target, batch_size):
    """Every other numeric column becomes a feature. Nulls arrive as NaN."""
    with shmloader.Client(shmloader.Spec(folder, batch_size), output="numpy") as client:
        numeric = [name for name, out in client.element_spec.items() if len(out.shape) == 1]
    if target not in numeric or len(numeric) < 2:
        sys.exit(f"--target must name one of two or more numeric columns; found {numeric}")
    features = [name for name in numeric if name != target]
    print(f"predicting {target} from {len(features)} columns")
    columns = {"table": shmloader.Column([target, *features], dtype="float32")}
    return shmloader.Spec(folder, batch_size, columns=columns, shuffle=True, remainder="pad")


def squashed(table):
    """Prices and counts have long tails, which a signed logarithm tames."""
    return jnp.sign(table) * jnp.log1p(jnp.abs(table))


@jax.jit
def train_step(params, batch, mean, scale):
    table = (squashed(batch["table"]) - mean) / scale
    counts = batch["_mask"] & jnp.isfinite(table[:, 0])
    table = jnp.nan_to_num(table).clip(-5, 5)

    def loss(params):
        hidden = jax.nn.relu(table[:, 1:] @ params["hidden"] + params["bias"])
        errors = (hidden @ params["out"] - table[:, 0]) ** 2
        return jnp.sum(errors * counts) / jnp.maximum(counts.sum(), 1)

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - 0.02 * g, params, grads), value, counts.sum()


def train(spec, epochs):
    with shmloader.Client(spec, cache=True) as client:
        first = [batch for _, batch in zip(range(16), client, strict=False)]
        if not first:
            sys.exit("the files have no rows")
        sample = np.concatenate([np.array(squashed(b["table"]))[b["_mask"]] for b in first])
        mean, scale = np.nanmean(sample, axis=0), np.nanstd(sample, axis=0) + 1e-6
        width = len(mean) - 1
        hidden = np.random.default_rng(0).standard_normal((width, 32), np.float32) / width**0.5
        params = {"hidden": hidden, "bias": jnp.zeros(32), "out": jnp.zeros(32)}
        for epoch in range(epochs):
            client.reset(epoch)
            results = []
            for batch in client:
                params, loss, count = train_step(params, batch, mean, scale)
                results.append((loss, count))
            losses, counts = np.array(jax.device_get(results)).T
            print(f"epoch {epoch}: loss {np.average(losses, weights=counts):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="default: generated data")
    parser.add_argument("--target", default="price")
    parser.add_argument("--rows", type=int, default=20_000, help="rows to generate")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=128)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or write_houses(scratch, options.rows)
        try:
            train(make_spec(folder, options.target, options.batch_size), options.epochs)
        except shmloader.ShmloaderError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
