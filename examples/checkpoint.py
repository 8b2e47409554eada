"""Saves the loader's state beside the model with Orbax. Needs orbax-checkpoint.

Kill it at any moment and run it again with the same folder: it ends with the same parameters,
bit for bit, as a run that was never stopped.
"""

import argparse
import hashlib
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet as pq

import shmloader


def write_data(folder, rows):
    x = np.random.default_rng(0).standard_normal((3, rows), np.float32)
    table = pa.table({"a": x[0], "b": x[1], "c": x[2], "y": x[0] - 2 * x[1] + x[2] ** 2})
    pq.write_table(table, f"{folder}/train.parquet", row_group_size=256)
    return folder


def add_noise(batch, rng):
    return {**batch, "x": batch["x"] + rng.normal(0, 0.1, batch["x"].shape)}


@jax.jit
def train_step(params, batch):
    def loss(params):
        return jnp.mean((batch["x"] @ params["weights"] + params["bias"] - batch["y"]) ** 2)

    return jax.tree.map(lambda p, g: p - 0.01 * g, params, jax.grad(loss)(params))


def train(client, manager, epochs, pause_seconds):
    params = {"weights": jnp.zeros(3), "bias": jnp.zeros(())}
    if (latest := manager.latest_step()) is not None:
        wanted = {"params": ocp.args.StandardRestore(params), "loader": ocp.args.JsonRestore()}
        restored = manager.restore(latest, args=ocp.args.Composite(**wanted))
        params = restored["params"]
        client.load_state_dict(restored["loader"])
        print(f"resumed at epoch {client.epoch}, step {client.step}")

    for epoch in range(client.epoch, epochs):
        client.reset(epoch)  # After a load, this keeps the loaded step.
        for batch in client:
            params = train_step(params, batch)
            items = {
                "params": ocp.args.StandardSave(params),
                "loader": ocp.args.JsonSave(client.state_dict()),
            }
            manager.save(client.epoch * len(client) + client.step, args=ocp.args.Composite(**items))
            time.sleep(pause_seconds)
    return params


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="keeps the checkpoints; default: temporary")
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--pause", type=float, default=0, help="seconds a step: time to kill it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # The data lies somewhere new in each run; a state follows the files, not their path.
        spec = shmloader.Spec(
            write_data(scratch, options.rows),
            batch_size=64,
            columns={"x": ["a", "b", "c"], "y": "y"},
            shuffle=True,
            remainder="drop",
            transform=add_noise,
        )
        folder = Path(options.folder or f"{scratch}/_checkpoints").resolve()
        settings = ocp.CheckpointManagerOptions(
            save_interval_steps=options.save_every, max_to_keep=2, cleanup_tmp_directories=True
        )
        with (
            shmloader.Client(spec) as client,
            ocp.CheckpointManager(folder, options=settings) as manager,
        ):
            params = train(client, manager, options.epochs, options.pause)
    bits = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(params))
    print(f"weights {params['weights']}, sha256 {hashlib.sha256(bits).hexdigest()}")


if __name__ == "__main__":
    main()
