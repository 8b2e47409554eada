"""The manual's recipe for fine-tuning, and the example that tunes a chat model."""

import json
import re
import runpy
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import transformers
from integrations.ranks.tiny_models import SIZES, model_of, token_mean, tokenizer
from integrations.ranks.world import alone
from test_docs import BLOCK

from support.processes import ROOT

TEMPLATE = (
    "{% for turn in messages %}{{ 'w1' if turn.role == 'user' else 'w2' }} "
    "{{ turn.content }} <eos> {% endfor %}{% if add_generation_prompt %}w2 {% endif %}"
)


@alone
def test_the_fine_tuning_recipe_reports_the_loss_of_the_answers_each_by_itself():
    pairs = [(f"What is {n} squared?", str(n * n)) for n in range(50)]
    lines = (json.dumps({"question": question, "answer": answer}) for question, answer in pairs)
    Path("pairs.jsonl").write_text("\n".join(lines))
    introduction, *sections = (ROOT / "docs/recipes.md").read_text().split("\n## ")
    recipe = next(text for text in sections if text.startswith("Fine-tuning"))
    sizes = transformers.LlamaConfig(**SIZES | {"vocab_size": 256}, intermediate_size=16)
    names = {"__name__": "__main__", "model": transformers.LlamaForCausalLM(sizes)}
    exec("\n".join(BLOCK.findall(introduction + recipe)), names)

    encoded = [([*question.encode()], [*answer.encode(), 1]) for question, answer in pairs]
    rows = [{"input_ids": q + a, "labels": [-100] * len(q) + a} for q, a in encoded]
    assert names["trainer"].state.global_step > 0
    assert names["loss"] == pytest.approx(token_mean(names["model"], rows, 1).item(), rel=1e-5)


@alone
def test_the_chat_example_learns_answers_only(monkeypatch, capsys):
    words = tokenizer()
    words.chat_template = TEMPLATE
    example = runpy.run_path(path := str(ROOT / "examples/chat.py"))
    turns = [("user", "w5 w6"), ("assistant", "w7"), ("user", "w8"), ("assistant", "w9 w5")]
    messages = [{"role": role, "content": content} for role, content in turns]
    made = example["tokenise"](words, pa.table({"messages": [messages]}))
    tokens, labels = (torch.tensor(made[name][0]) for name in ("input_ids", "labels"))
    assert words.decode(tokens) == "w1 w5 w6 <eos> w2 w7 <eos> w1 w8 <eos> w2 w9 w5 <eos>"
    assert torch.equal(labels[labels >= 0], tokens[labels >= 0])
    assert (labels >= 0).nonzero().flatten().tolist() == [5, 6, 11, 12, 13]

    words.save_pretrained("tiny")
    model_of("LlamaForCausalLM").save_pretrained("tiny")
    options = ["--model=tiny", "--length=64", "--steps=10", "--learning-rate=0.03"]
    monkeypatch.setattr(sys, "argv", [path, *options])
    runpy.run_path(path, run_name="__main__")
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", capsys.readouterr().out).groups()
    assert float(after) < float(before) / 2
    assert Path("chat-model/model.safetensors").exists()
