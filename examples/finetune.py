"""Trains a tiny JAX language model on question and answer pairs, with a loss on the answers only.

The pairs are tokenised once, and fitted whole into rows. They are generated, unless you give a
JSON Lines or Parquet file with the columns "question" and "answer", such as GSM8K's.
"""

import argparse
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import shmloader

EOS = 256
IGNORED = -100
WIDTH = 32
CONTEXT = 4


def write_pairs(path):
    """Sums of up to eight digits, so that the pairs differ in length."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for count in rng.integers(2, 9, 2000):
            terms = rng.integers(10, size=count)
            question = f"What is {' plus '.join(map(str, terms))}?"
            print(json.dumps({"question": question, "answer": f"It is {terms.sum()}."}), file=file)
    return path


def tokenise(table):
    """A token is a byte. The question's labels say that it is not to be learnt."""
    questions = [list(f"{text}\n".encode()) for text in table["question"].to_pylist()]
    answers = [list(text.encode()) for text in table["answer"].to_pylist()]
    pairs = list(zip(questions, answers, strict=True))
    return {
        "input_ids": [question + answer for question, answer in pairs],
        "labels": [[IGNORED] * len(question) + answer for question, answer in pairs],
    }


def is_learnt(batch):
    return (batch["labels"] != IGNORED) & batch["_mask"][:, None]


def loss_of(params, batch):
    # A token is predicted from the few before it, but never from those of another pair.
    x = sum(
        params["tokens"][back - 1, jnp.roll(batch["input_ids"], back, axis=1)]
        * (batch["positions"] >= back)[..., None]
        for back in range(1, CONTEXT + 1)
    )
    scores = jax.nn.log_softmax(jnp.tanh(x) @ params["out"])
    chosen = jnp.take_along_axis(scores, jnp.maximum(batch["labels"], 0)[..., None], 2)[..., 0]
    return -chosen.mean(where=is_learnt(batch))


@jax.jit
def train_step(params, batch):
    value, grads = jax.value_and_grad(loss_of)(params, batch)
    return jax.tree.map(lambda p, g: p - g, params, grads), value


def train(client, epochs):
    params = {
        "tokens": np.random.default_rng(0).standard_normal((CONTEXT, EOS + 1, WIDTH), np.float32),
        "out": np.zeros((WIDTH, EOS + 1), np.float32),
    }
    for epoch in range(epochs):
        losses, targets, pairs, padding = [], [], 0, []
        for batch in client:
            params, loss = train_step(params, batch)
            segments = np.asarray(batch["segment_ids"])[np.asarray(batch["_mask"])]
            losses.append(float(loss))
            targets.append(int(is_learnt(batch).sum()))
            pairs += int(segments.max(axis=1).sum())
            padding.extend((segments == 0).mean(axis=1))
        print(f"epoch {epoch}: loss {np.average(losses, weights=targets):.3f}")
    print(f"{pairs} pairs in {len(padding)} rows, {np.mean(padding):.1%} padding")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", help="default: generated pairs")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--store", help="keeps the tokens for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        spec = shmloader.Spec(
            options.source or write_pairs(Path(scratch, "pairs.jsonl")),
            batch_size=4,
            prepare=shmloader.Prepare(tokenise, columns=["question", "answer"]),
            pack=shmloader.Pack(
                ["input_ids", "labels"],
                options.length,
                eos=EOS,
                pad={"labels": IGNORED},
                split=False,
                overlong="drop",
            ),
            shuffle=True,
            remainder="pad",
        )
        with shmloader.Client(spec, store=options.store or Path(scratch, "store")) as client:
            train(client, options.epochs)


if __name__ == "__main__":
    main()
