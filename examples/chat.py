"""Fine-tunes a chat model on packed conversations, with its template and a loss on answers only.

The conversations are generated, unless you give a JSON Lines or Parquet file with a column
"messages", of lists such as [{"role": "user", "content": "Hi"}, {"role": "assistant", ...}].
It needs torch, Transformers and Accelerate. For several GPUs, start it with torchrun.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import transformers

import shmloader
from shmloader.torch import DataLoader
from shmloader.transformers import Trainer

IGNORED = -100


def write_conversations(path):
    """Sums, with up to three questions in a conversation."""
    with path.open("w") as file:
        for number in range(200):
            messages = []
            for term in range(1 + number % 3):
                messages += [
                    {"role": "user", "content": f"What is {number} plus {term}?"},
                    {"role": "assistant", "content": f"It is {number + term}."},
                ]
            print(json.dumps({"messages": messages}), file=file)
    return path


def answer_spans(tokenizer, messages, text):
    """Where each answer lies in the text: from the end of its prompt to that of its turn."""
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = render(messages[:turn], add_generation_prompt=True)
            answered = render(messages[: turn + 1])
            if not (text.startswith(answered) and answered.startswith(prompt)):
                raise ValueError("This template rewrites earlier turns, so answers cannot be found")
            yield range(len(prompt), len(answered))


def tokenise(tokenizer, table):
    rows = {"input_ids": [], "labels": []}
    for messages in table["messages"].to_pylist():
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        spans = list(answer_spans(tokenizer, messages, text))
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        tokens = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        rows["input_ids"].append(encoded["input_ids"])
        rows["labels"].append(
            [t if any(end - 1 in span for span in spans) else IGNORED for t, (_, end) in tokens]
        )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", help="default: generated conversations")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=1024, help="longer conversations are refused")
    parser.add_argument("--batch-size", type=int, default=4, help="rows, of all processes together")
    parser.add_argument("--held-out", type=float, default=0.05, help="the share to evaluate on")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--output", default="chat-model", help="the folder for the tuned model")
    parser.add_argument("--store", help="keeps the tokens for the next run")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        save_strategy="no",
        report_to="none",
    )
    with tempfile.TemporaryDirectory() as scratch:
        spec = shmloader.Spec(
            options.source or write_conversations(Path(scratch, "conversations.jsonl")),
            batch_size=options.batch_size,
            prepare=shmloader.Prepare(functools.partial(tokenise, tokenizer), columns=["messages"]),
            # The template ends each turn, so there is no eos to add.
            pack=shmloader.Pack(["input_ids", "labels"], options.length, split=False),
            shuffle=True,
            remainder="pad",
        )
        training, held_out = spec.split([1 - options.held_out, options.held_out])
        store = options.store or Path(scratch, "store")
        with (
            DataLoader(training, store=store) as train_loader,
            DataLoader(held_out.for_evaluation(), store=store) as eval_loader,
        ):
            trainer = Trainer(
                model,
                arguments,
                train_dataset=train_loader,
                eval_dataset=eval_loader,
                processing_class=tokenizer,
            )
            before = trainer.evaluate()["eval_loss"]
            trainer.train()
            after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"loss on held-out answers: {before:.4f} before, {after:.4f} after")


if __name__ == "__main__":
    main()
