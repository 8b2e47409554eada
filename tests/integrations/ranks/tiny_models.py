"""Tiny models of Hugging Face's, documents for them, and what one update does to them."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import torch
import transformers
from integrations.ranks.world import RANK, SIZE

from shmloader import Client

WORDS = ["<pad>", "<eos>", "<mask>", *(f"w{n}" for n in range(29))]
EOS = 1
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": EOS,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SETTINGS = {
    "Llama": {"intermediate_size": 16},
    "Mixtral": {
        "intermediate_size": 16,
        "num_key_value_heads": 2,
        "output_router_logits": True,
        "router_aux_loss_coef": 1.0,
    },
    "GPT2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "Bert": {"intermediate_size": 16, **NO_DROPOUT},
    "Roberta": {"intermediate_size": 16, **NO_DROPOUT},
}


def model_of(name, attention="sdpa"):
    kind = getattr(transformers, name)
    settings = SETTINGS.get(kind.config_class.__name__.removesuffix("Config"), {})
    torch.manual_seed(0)
    return kind(kind.config_class(**SIZES, **settings, attn_implementation=attention))


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def documents(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(3, len(WORDS), size).tolist() for size in rng.integers(2, 9, count)]


def in_fours(rows):
    return [rows[start : start + 4] for start in range(0, len(rows), 4)]


def saved(rows, name="rows", schema=None):
    """Every rank writes the same file."""
    pq.write_table(pa.Table.from_pylist(rows, schema), own := f"{name}-{RANK}.part")
    os.replace(own, path := Path(f"{name}.parquet"))
    if SIZE > 1:
        torch.distributed.barrier()
    return path


def packed_documents(spec):
    """For each global batch, its documents as `{column: values}`."""
    with Client(spec, output="numpy", rank=0, world_size=1) as client:
        return [
            [
                {name: batch[name][row][segments == n].tolist() for name in spec.pack.columns}
                for row, segments in enumerate(batch["segment_ids"])
                for n in range(1, segments.max() + 1)
                if batch["_mask"][row]
            ]
            for batch in client
        ]


def settings(kind=transformers.TrainingArguments, **options):
    """Plain gradient descent, so that the weights show the gradients."""
    fixed = {
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
        "save_strategy": "no",
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "num_train_epochs": 1,
        "ddp_backend": "gloo" if SIZE > 1 else None,
    }
    return kind(".", **fixed | options)


def on_batches(kind, batches):
    """One of the library's trainers, all of whose ranks take these whole batches of rows.

    That is how one process would learn from them.
    """

    class Oracle(kind):
        def get_train_dataloader(self):
            rows = getattr(self, "prepared", lambda rows: rows)
            return [self.data_collator(rows(batch)) for batch in batches]

    return Oracle


def outcome(trainer, logged=("loss",)):
    """The change of the weights, and what was logged at each update."""
    weights = torch.nn.utils.parameters_to_vector
    before = weights(trainer.model.parameters()).detach()
    trainer.train()
    change = weights(trainer.model.parameters()).detach() - before
    assert change.norm() > 1e-3
    history = [entry for entry in trainer.state.log_history if "loss" in entry]
    logs = {name: torch.tensor([entry[name] for entry in history]) for name in logged}
    return {"change": change, **logs}


def token_mean(model, rows, shift):
    """Of each row run by itself."""
    losses, counts = [], []
    for row in rows:
        given = {name: torch.tensor([values]) for name, values in row.items()}
        if count := int((given["labels"][:, shift:] != -100).sum()):
            losses.append(model(**given).loss * count)
            counts.append(count)
    return sum(losses) / sum(counts)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=2e-5)
