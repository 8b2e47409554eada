"""TRL's trainers learn from a loader what they learn from a dataset of the same rows."""

import datasets
import pytest
import transformers
import trl
from integrations.ranks.tiny_models import (
    EOS,
    WORDS,
    assert_same,
    documents,
    in_fours,
    model_of,
    on_batches,
    outcome,
    packed_documents,
    saved,
    settings,
    token_mean,
    tokenizer,
)
from integrations.ranks.world import alone
from transformers import DataCollatorForSeq2Seq
from trl import DPOTrainer, SFTTrainer

from shmloader import Column, Pack, Spec, SpecError
from shmloader.torch import DataLoader
from shmloader.transformers import Trainer, inputs

TEMPLATE = (
    "{% for turn in messages %}{% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }} <eos> {% endgeneration %}"
    "{% else %}{{ turn.content }} w0 {% endif %}{% endfor %}"
)


class Tuning(Trainer, SFTTrainer):
    pass


class Preferring(Trainer, DPOTrainer):
    pass


def texts(count, seed):
    return ["".join(f"{WORDS[token]} " for token in tokens) for tokens in documents(count, seed)]


def made(kind, rows, **options):
    words, others = tokenizer(), {}
    words.chat_template = TEMPLATE
    config = trl.SFTConfig
    if issubclass(kind, DPOTrainer):
        config, others = trl.DPOConfig, {"ref_model": model_of("LlamaForCausalLM")}
    arguments = settings(config, gradient_accumulation_steps=2, **options)
    model = model_of("LlamaForCausalLM")
    return kind(model, args=arguments, train_dataset=rows, processing_class=words, **others)


def library(kind, batches, logged, **options):
    """TRL prepares the rows itself, and then has them in these batches."""
    rows = datasets.Dataset.from_list([row for batch in batches for row in batch])
    trainer = made(on_batches(kind, batches), rows, **options)
    prepared = iter(trainer.train_dataset)
    trainer.prepared = lambda batch: [next(prepared) for _ in batch]
    return outcome(trainer, logged)


def test_sft_learns_packed_documents_as_if_unpacked():
    rows = [
        {"input_ids": [*tokens, EOS], "completion_mask": [0, *(t % 2 for t in tokens[1:]), 1]}
        for tokens in documents(21)
    ]
    pack = Pack(["input_ids", "completion_mask"], 16, split=False)
    spec = Spec(saved(rows), 4, pack=pack, remainder="pad")
    logged, options = ("loss", "mean_token_accuracy", "entropy"), {"completion_only_loss": True}
    trainer = made(Tuning, loader := DataLoader(spec), packing=True, **options)
    assert_same(
        outcome(trainer, logged), library(SFTTrainer, packed_documents(spec), logged, **options)
    )
    whole = made(SFTTrainer, datasets.Dataset.from_list(rows), **options)
    whole.model.load_state_dict(trainer.model.state_dict())
    wanted = whole.compute_loss(whole.model, whole.data_collator(list(whole.train_dataset)))
    assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(wanted.item(), rel=1e-5)


def test_sft_prepares_texts_and_conversations_as_it_does_a_datasets():
    pairs = list(zip(texts(9, 1), texts(9, 2), strict=True))
    turns = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in pairs
    ]
    for number, (rows, options) in enumerate(
        [
            ([{"prompt": q, "completion": a} for q, a in pairs], {"max_length": 10}),
            (turns, {"assistant_only_loss": True}),
        ]
    ):
        columns = {name: Column(name, host=True) for name in rows[0]}
        loader = DataLoader(Spec(saved(rows, number), 4, columns=columns, remainder="pad"))
        logged = ("loss", "mean_token_accuracy")
        found = outcome(made(Tuning, loader, **options), logged)
        assert_same(found, library(SFTTrainer, in_fours(rows), logged, **options))


def test_dpo_learns_and_logs_from_texts_and_from_tokens_what_it_does_from_a_dataset():
    logged = ("loss", "rewards/margins", "logps/chosen", "entropy")
    for count in (9, 11):
        triples = zip(*(texts(count, seed) for seed in range(3)), strict=True)
        rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in triples]
        wanted = library(DPOTrainer, in_fours(rows), logged)
        columns = None
        if count == 11:
            prepared = made(DPOTrainer, datasets.Dataset.from_list(rows)).train_dataset
            columns = {f"{name}_ids": Column(f"{name}_ids", length=12) for name in rows[0]}
            rows = prepared.to_list()
        loader = DataLoader(Spec(saved(rows, count), 4, columns=columns, remainder="pad"))
        trainer = made(Preferring, loader)
        assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(0.693147)
        assert_same(outcome(trainer, logged), wanted)


@alone
def test_what_trl_would_do_to_a_whole_dataset_is_refused():
    plain, packed = Spec("unread", 4), Spec("unread", 4, pack=Pack("input_ids", 64))
    for kind, spec, options, message in [
        (Tuning, plain, {"packing": True}, r"packing=True.*pack=Pack\("),
        (Tuning, plain, {"shuffle_dataset": True}, "shuffle=True"),
        (Tuning, packed, {"max_length": 32}, "a Pack of length 32"),
        (Preferring, packed, {}, "cannot be packed"),
        (Preferring, plain, {"precompute_ref_log_probs": True}, "Leave it out"),
    ]:
        with pytest.raises(SpecError, match=message):
            made(kind, DataLoader(spec), **options)


@alone
def test_a_loader_for_evaluation_that_is_given_by_position_is_not_trained_on():
    rows = [{"input_ids": tokens} for tokens in documents(4)]
    loader = DataLoader(Spec(saved(rows), 4, columns={"input_ids": Column("input_ids", length=9)}))
    given = None, datasets.Dataset.from_list(rows[:3]), loader, tokenizer()
    trainer = Tuning(model_of("LlamaForCausalLM"), settings(trl.SFTConfig), *given)
    assert trainer.eval_dataset is loader
    assert len(trainer.train_dataset) == 3


@alone
@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "labels"])
def test_a_pack_learns_the_answers_that_its_source_marks_or_is_refused(mask):
    ids, model = documents(8), model_of("LlamaForCausalLM")
    labelled = [{"input_ids": [3, 4, *each], "labels": [-100, -100, *each]} for each in ids]
    rows = [{"input_ids": [3, 4, *each], mask: [0, 0] + [1] * len(each)} for each in ids]
    if mask == "assistant_masks":  # TRL would not use this one.
        rows = [row | {"completion_mask": [1] * len(row[mask])} for row in rows]
    path = saved(labelled if mask == "labels" else rows)
    option = {"assistant_only_loss" if mask == "assistant_masks" else "completion_only_loss": True}

    def loss(packed, columns=None, **options):
        loader = DataLoader(Spec(path, 4, columns=columns, pack=Pack(packed, 16, split=False)))
        arguments = settings(trl.SFTConfig, **options)
        trainer = Tuning(model, arguments, train_dataset=loader, processing_class=tokenizer())
        assert all(getattr(trainer.args, name) for name in options)
        return trainer.evaluate(loader)["eval_loss"]

    wanted = token_mean(model, labelled, 1).item()
    assert loss(["input_ids", mask], **option) == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(SpecError, match=f'leaves out "{mask}"'):
        loss("input_ids")
    with pytest.raises(SpecError, match="no packed column marks the answers"):
        loss("input_ids", ["input_ids"], **option)
    unmasked = [dict.fromkeys(("input_ids", "labels"), row["input_ids"]) for row in rows]
    whole = token_mean(model, unmasked, 1).item()
    assert loss("input_ids", ["input_ids"]) == pytest.approx(whole, rel=1e-5)


@alone
def test_conversations_that_are_evaluated_beside_a_pack_count_the_assistant_alone():
    turns = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]
    (words := tokenizer()).chat_template = TEMPLATE
    path = saved([{"input_ids": [3, 4], "assistant_masks": [0, 1]}])
    loader = DataLoader(Spec(path, 1, pack=Pack(["input_ids", "assistant_masks"], 4)))
    given = None, loader, datasets.Dataset.from_list([{"messages": turns}]), words
    arguments = settings(trl.SFTConfig, assistant_only_loss=True)
    trainer = Tuning(model_of("LlamaForCausalLM"), arguments, *given)
    assert trainer.eval_dataset[0]["labels"] == [-100, -100, -100, WORDS.index("w3"), EOS]


@alone
def test_a_packed_rows_padding_does_not_count_in_the_balancing_of_experts():
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in documents(5)]
    loader = DataLoader(Spec(saved(rows), 8, pack=Pack(list(rows[0]), 24, split=False)))
    model, collator = model_of("MixtralForCausalLM"), DataCollatorForSeq2Seq(tokenizer())
    wanted = model(**collator(rows)).loss.detach()
    assert_same(model(**inputs(next(iter(loader)), model)).loss.detach(), wanted)
    oracle = on_batches(transformers.Trainer, [rows])
    wanted = outcome(oracle(model_of("MixtralForCausalLM"), settings(), collator))
    assert_same(outcome(Trainer(model, settings(), train_dataset=loader)), wanted)
    model, arguments = model_of("MixtralForCausalLM"), settings(trl.SFTConfig)
    tuning = Tuning(model, arguments, train_dataset=loader, processing_class=tokenizer())
    assert_same(outcome(tuning), wanted)
