"""Runs a learning-rate sweep: one process a trial, all fed by one daemon.

The trials share the daemon's workers and memory, and with `cache=True` its decoded blocks.
"""

import argparse
import subprocess
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shmloader


def write_data(folder, rows):
    x = np.random.default_rng(0).standard_normal((3, rows), np.float32)
    table = pa.table({"a": x[0], "b": x[1], "c": x[2], "y": x[0] - 2 * x[1] + x[2] / 2})
    pq.write_table(table, f"{folder}/train.parquet", row_group_size=16_384)


def trial(folder, rate, epochs):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def train_step(weights, batch):
        loss, grad = jax.value_and_grad(lambda w: jnp.mean((batch["x"] @ w - batch["y"]) ** 2))(
            weights
        )
        return weights - rate * grad, loss

    columns = {"x": ["a", "b", "c"], "y": "y"}
    spec = shmloader.Spec(
        f"{folder}/train.parquet", 256, columns=columns, shuffle=True, remainder="drop"
    )
    weights = np.zeros(3, np.float32)
    with shmloader.Client(spec, address=f"{folder}/socket", cache=True) as client:
        for epoch in range(epochs):
            client.reset(epoch)
            for batch in client:
                weights, loss = train_step(weights, batch)
        decoded = client.stats()["decoded_bytes"]
    print(f"rate {rate}: loss {loss:.4f}; the daemon has decoded {decoded:,} bytes")


def sweep(folder, rates, epochs):
    serve = [sys.executable, "-m", "shmloader", "serve", "--address", f"{folder}/socket"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE) as daemon:
        try:
            if not daemon.stdout.readline():  # It prints once it is listening.
                sys.exit("the daemon did not start")
            command = [sys.executable, __file__, f"--trial-in={folder}", f"--epochs={epochs}"]
            trials = [subprocess.Popen([*command, f"--rates={rate}"]) for rate in rates]
            return max(abs(process.wait()) for process in trials)
        finally:
            daemon.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.0001, 0.001, 0.01])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--trial-in", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trial_in:
        return trial(options.trial_in, options.rates[0], options.epochs)
    with tempfile.TemporaryDirectory() as folder:
        write_data(folder, options.rows)
        return sweep(folder, options.rates, options.epochs)


if __name__ == "__main__":
    sys.exit(main())
