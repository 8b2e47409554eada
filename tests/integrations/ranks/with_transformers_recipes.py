"""The manual's guide to fine-tuning, and the example that tunes a chat model."""

import json
import re
import runpy
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from integrations.ranks.tiny_models import model_of, token_mean, tokenizer
from integrations.ranks.world import alone
from test_docs import sections

from shmloader import Client, Spec
from support.processes import ROOT

TEMPLATE = (
    "{% for turn in messages %}{{ 'w1' if turn.role == 'user' else 'w2' }} "
    "{{ turn.content }} <eos> {% endfor %}{% if add_generation_prompt %}w2 {% endif %}"
)


@alone
def test_the_guide_reports_the_loss_of_the_answers_each_by_itself_and_runs_to_its_end():
    pairs = [(f"w{n % 29} w{n // 29} w7", f"w{n * n % 29} w5") for n in range(200)]
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    ]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    reviews = (f"{'w5 ' * (1 + n % 40)},{n % 2}\n" for n in range(100))
    Path("reviews.csv").write_text("text,label\n" + "".join(reviews))
    guide = sections("fine-tuning")
    # A folder of the model's name stands in for the Hub.
    folder = re.search(r'name = "(.*)"', guide["A chat model"])[1]
    words = tokenizer()
    words.chat_template = TEMPLATE
    words.save_pretrained(folder)
    model_of("LlamaForCausalLM").save_pretrained(folder)
    names = {"__name__": "__main__"}
    exec(guide.pop("") + guide.pop("A chat model"), names)

    held_out = Spec("chats.jsonl", 200, columns=["_row"], subset=names["held_out"].subset)
    with Client(held_out, output="numpy") as client:
        kept = [pairs[row] for batch in client for row in batch["_row"]]
    encoded = [(words.encode(f"w1 {q} <eos> w2"), words.encode(f"{a} <eos>")) for q, a in kept]
    rows = [{"input_ids": q + a, "labels": [-100] * len(q) + a} for q, a in encoded]
    assert names["trainer"].state.global_step > 0
    assert names["loss"] == pytest.approx(token_mean(names["model"], rows, 1).item(), rel=1e-5)
    exec("\n".join(guide.values()), names)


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
