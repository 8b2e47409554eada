"""Trains a small JAX language model on raw text, which is tokenised once and kept in a store.

Run it twice: the second run tokenises nothing. It needs the `tokenizers` package. Without
arguments the text is Python's own manual, and the vocabulary is made from the text's first rows.
"""

import argparse
import collections
import json
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import tokenizers

import shmloader

EOS = 0
WIDTH = 64


def manual():
    from pydoc_data.topics import topics

    return [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]


def make_tokenizer(texts, size):
    """WordPiece, as BERT has it: the commonest words, and letters to spell the others with."""
    text = "\n".join(texts)
    letters = [letter for letter, _ in collections.Counter(text).most_common(100)]
    words = [word for word, _ in collections.Counter(re.findall(r"\w\w+", text)).most_common(size)]
    ranges = ["[EOS]", "[UNK]", *letters, *(f"##{letter}" for letter in letters), *words][:size]
    vocabulary = {piece: number for number, piece in enumerate(ranges)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def first_texts(source, column, store):
    spec = shmloader.Spec(source, 2000, columns=[column])
    with shmloader.Client(spec, output="numpy", store=store) as client:
        return next(iter(client))[column].drop_null().to_pylist()


def loss_of(params, batch):
    """Predicts each token from the two before it, within its document."""
    tokens, segments = batch["tokens"], batch["segment_ids"]
    counts = (segments[:, 2:] == segments[:, :-2]) & (segments[:, 2:] > 0)
    hidden = params["last"][tokens[:, 1:-1]] + params["before"][tokens[:, :-2]]
    scores = jax.nn.log_softmax(jnp.tanh(hidden) @ params["out"])
    return -jnp.take_along_axis(scores, tokens[:, 2:, None], 2)[..., 0].mean(where=counts)


@jax.jit
def train_step(params, batch):
    value, grads = jax.value_and_grad(loss_of)(params, batch)
    return jax.tree.map(lambda p, g: p - 2 * g, params, grads), value


def train(client, size):
    rng = np.random.default_rng(0)
    params = {name: rng.standard_normal((size, WIDTH), np.float32) for name in ("last", "before")}
    params["out"] = np.zeros((WIDTH, size), np.float32)
    losses = []
    for step, batch in enumerate(client, 1):
        params, loss = train_step(params, batch)
        losses.append(loss)
        if step % 20 == 0:
            print(f"step {step}: loss {np.mean(losses[-20:]):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", help="JSON Lines, Parquet or Arrow")
    parser.add_argument("--column", default="text")
    parser.add_argument("--tokenizer", help="a tokenizer.json whose token 0 may end documents")
    parser.add_argument("--store", type=Path, default=Path(tempfile.gettempdir(), "pretrain"))
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    source, column, store = options.source, options.column, options.store
    if source is None and not (source := store / "manual.jsonl").exists():
        store.mkdir(0o700, parents=True, exist_ok=True)
        source.write_text("".join(json.dumps({column: text}) + "\n" for text in manual()))

    if options.tokenizer:
        tokenizer = tokenizers.Tokenizer.from_file(options.tokenizer)
    else:
        tokenizer = make_tokenizer(first_texts(source, column, store), 2048)
    if hasattr(tokenizer, "compile"):  # From release 1.0 on.
        tokenizer = tokenizer.compile()

    def tokenise(table):
        encodings = tokenizer.encode_batch(table[column].drop_null().to_pylist())
        return {"tokens": pa.array([each.ids for each in encodings], pa.list_(pa.int32()))}

    spec = shmloader.Spec(
        source,
        batch_size=8,
        prepare=shmloader.Prepare(tokenise, columns=[column]),
        pack=shmloader.Pack("tokens", length=128, eos=EOS),
        shuffle=True,
        steps_per_epoch=options.steps,
    )
    with shmloader.Client(spec, store=store) as client:
        seconds = client.stats()["stage_seconds"]["transform"]
        print(f"tokenised for {seconds:.2f} s" if seconds else "tokenised nothing")
        train(client, tokenizer.get_vocab_size())


if __name__ == "__main__":
    main()
