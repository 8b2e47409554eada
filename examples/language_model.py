"""Trains a tiny JAX language model on a mix of two packed sources, and survives a loss spike.

At a spike it goes back to the last checkpoint, looks at the batch, and trains on without it.
With --checkpoint, a second run resumes where the first left off.
"""

import argparse
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shmloader

EOS = 0
WIDTH = 32
SAVE_EVERY = 10


def write_corpora(folder):
    """Two languages that count, in ones and in threes. One document of the first is noise."""
    rng = np.random.default_rng(0)
    for name, count, stride, offset in (("web", 800, 1, 1), ("code", 100, 3, 32)):
        documents = [
            offset + (rng.integers(31) + stride * np.arange(length)) % 31
            for length in rng.integers(5, 80, count)
        ]
        if name == "web":
            documents[0] = rng.integers(1, 63, 500)
        table = pa.table({"tokens": pa.array(documents, pa.list_(pa.uint16()))})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=100)
    return [folder / "web.parquet", folder / "code.parquet"]


def initial_params(vocabulary, length):
    rng = np.random.default_rng(0)
    rows = {"tokens": vocabulary, "positions": length, "q": WIDTH, "k": WIDTH, "v": WIDTH}
    params = {name: rng.standard_normal((n, WIDTH), np.float32) / 10 for name, n in rows.items()}
    out = np.zeros((WIDTH, vocabulary), np.float32)
    return params | {"tokens": params["tokens"] * 10, "out": out}


def loss_of(params, batch):
    tokens, segments = batch["tokens"].astype(jnp.int32), batch["segment_ids"]
    # A token attends to, and predicts, only its own document.
    visible = jnp.tril(segments[:, :, None] == segments[:, None, :])[:, None]
    predicts = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    x = params["tokens"][tokens] + params["positions"][batch["positions"]]
    q, k, v = ((x @ params[name])[:, :, None] for name in "qkv")
    x += jax.nn.dot_product_attention(q, k, v, mask=visible)[:, :, 0]
    scores = jax.nn.log_softmax(x[:, :-1] @ params["out"])
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], 2)[..., 0].mean(where=predicts)


@jax.jit
def train_step(params, batch):
    value, grads = jax.value_and_grad(loss_of)(params, batch)
    return jax.tree.map(lambda p, g: p - g, params, grads), value


def save(path, params, client, skipped):
    progress = json.dumps({"loader": client.state_dict(), "skipped": sorted(skipped)})
    partial = path.with_suffix(".partial.npz")
    np.savez(partial, progress=progress, **params)
    partial.replace(path)


def restore(path, client):
    with np.load(path) as file:
        params = dict(file)
    progress = json.loads(params.pop("progress").item())
    client.load_state_dict(progress["loader"])
    return params, set(progress["skipped"])


def look_at(client, step):
    """Any batch can be had again, without reading those before it."""
    client.reset(0, step)
    tokens = np.asarray(next(iter(client))["tokens"])
    varied = max(tokens, key=lambda row: len(np.unique(np.diff(row))))
    print(f"  its least regular row starts {varied[:16].tolist()}")


def train(spec, params, checkpoint):
    with shmloader.Client(spec) as client:
        if not checkpoint.exists():
            save(checkpoint, params, client, [])
        params, skipped = restore(checkpoint, client)
        batches, previous = client.repeat(), np.inf
        while client.epoch == 0:
            step = client.step
            if step in skipped:
                client.reset(0, step + 1)
                batches = client.repeat()
                continue
            params, loss = train_step(params, next(batches))
            if not loss < previous + 1:
                print(f"spike at step {step}: loss {loss:.2f} after {previous:.2f}")
                look_at(client, step)
                params, _ = restore(checkpoint, client)
                print(f"  back to step {client.step}, to skip step {step}")
                skipped.add(step)
                batches, previous = client.repeat(), np.inf
                continue
            previous = float(loss)
            if client.step % SAVE_EVERY == 0:
                print(f"step {step}: loss {loss:.4f}")
                save(checkpoint, params, client, skipped)
        for source in client.stats()["sources"]:
            name = Path(source["source"]).name
            print(f"{name}: {source['rows']} rows, {source['passes']:.2f} passes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", nargs=2, help='files with "tokens"; default: generated')
    parser.add_argument("--vocabulary", type=int, default=64)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, help="a .npz file to keep and resume from")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        spec = shmloader.Spec(
            shmloader.Mix(options.sources or write_corpora(Path(scratch)), weights=[3, 1]),
            batch_size=8,
            pack=shmloader.Pack("tokens", length=64, eos=EOS),
            shuffle=True,
            steps_per_epoch=options.steps,
        )
        params = initial_params(options.vocabulary, spec.pack.length)
        train(spec, params, options.checkpoint or Path(scratch, "checkpoint.npz"))


if __name__ == "__main__":
    main()
