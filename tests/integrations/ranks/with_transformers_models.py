"""Real model classes learn from a loader what the library teaches them from the same rows."""

import functools

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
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
from integrations.ranks.world import RANK, SIZE, alone, in_a_pair
from transformers import modeling_flash_attention_utils

from shmloader import Buckets, Column, Pack, Spec, SpecError
from shmloader.torch import DataLoader
from shmloader.transformers import Trainer, inputs


def padding():
    return transformers.DataCollatorForSeq2Seq(tokenizer())


def library(model, batches, collator, **options):
    kind = on_batches(transformers.Trainer, batches)
    return outcome(kind(model, settings(**options), collator))


def packed(*rows):
    """A batch of these rows of documents."""
    cells = np.zeros((len(rows), 16, 3), np.int32)
    for number, row in enumerate(rows):
        real = [(t, n + 1, p) for n, tokens in enumerate(row) for p, t in enumerate(tokens)]
        cells[number, : len(real)] = real
    return {name: cells[..., n] for n, name in enumerate(["tokens", "segment_ids", "positions"])}


DOCUMENTS = [[3, 4, 5], [6], [7, 8, 9, 10, 11], [12, 13], [14, 15, 16, 17]]
BATCH = packed(DOCUMENTS[:3], DOCUMENTS[3:])
ROWS = [{"input_ids": tokens, "labels": tokens} for tokens in DOCUMENTS]


def gradient(model, loss):
    found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return loss.detach(), torch.nn.utils.parameters_to_vector(each.contiguous() for each in found)


def test_packed_documents_are_learnt_and_evaluated_as_if_unpacked():
    """Nine rows in batches of four: the last batch leaves the second of two ranks no real row."""
    rows = [
        {"input_ids": tokens, "labels": [-100 if t % 3 == 0 else t for t in tokens]}
        for tokens in documents(21)
    ]
    pack = Pack(["input_ids", "labels"], 16, eos=EOS, split=False)
    spec = Spec(saved(rows), 4, pack=pack, remainder="pad")
    loader, batches = DataLoader(spec), packed_documents(spec)
    assert len(loader.dataset) == 9
    for name, attention, accumulated in [
        ("LlamaForCausalLM", "sdpa", 3),
        ("LlamaForCausalLM", "eager", 1),
        ("GPT2LMHeadModel", "sdpa", 2),
        ("GPT2LMHeadModel", "eager", 1),
        ("BertForMaskedLM", "sdpa", 2),
        ("RobertaForMaskedLM", "eager", 1),
    ]:
        options, shift = {"gradient_accumulation_steps": accumulated}, int("Masked" not in name)
        # For GPT-2, the library would count the first labels, which nothing predicts.
        unpacked = [
            [row | {"labels": [-100] * shift + row["labels"][shift:]} for row in batch]
            for batch in batches
        ]
        trainer = Trainer(model_of(name, attention), settings(**options), train_dataset=loader)
        wanted = library(model_of(name, attention), unpacked, padding(), **options)
        assert_same(outcome(trainer), wanted)
        loss = token_mean(trainer.model, [row for batch in batches for row in batch], shift)
        assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_one_narrow_column_of_cut_documents_needs_no_transform():
    rows = [{"tokens": tokens} for tokens in documents(20)]
    path = saved(rows, schema=pa.schema({"tokens": pa.list_(pa.uint16())}))
    spec = Spec(path, 4, pack=Pack("tokens", 13, eos=EOS), remainder="pad")
    loader = DataLoader(spec)
    batches = [
        [{"input_ids": row["tokens"], "labels": row["tokens"]} for row in batch]
        for batch in packed_documents(spec)
    ]
    wanted = library(model_of("LlamaForCausalLM"), batches, padding())
    for collator in (None, transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)):
        arguments = settings(include_num_input_tokens_seen="non_padding")
        trainer = Trainer(model_of("LlamaForCausalLM"), arguments, collator, loader)
        assert_same(outcome(trainer), wanted)
        assert trainer.state.num_input_tokens_seen == sum(len(row["tokens"]) + 1 for row in rows)
    with pytest.raises(SpecError, match="take a packed row for one document"):
        Trainer(trainer.model, settings(), lambda rows: rows, loader).train()


def test_padded_rows_are_learnt_as_the_librarys_collators_give_them():
    """Of eleven rows, the last batch has two on one rank and one on the other."""
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in documents(11)]
    columns = {name: Column(name, length=9, dtype="int16", pad=5) for name in rows[0]}
    loader = DataLoader(Spec(saved(rows), 4, columns=columns, remainder="pad"))
    for name, collator, options in [
        ("LlamaForCausalLM", None, {"gradient_accumulation_steps": 2}),
        ("LlamaForCausalLM", padding(), {"label_smoothing_factor": 0.1}),
        ("GPT2LMHeadModel", None, {"gradient_accumulation_steps": 3}),
    ]:
        trainer = Trainer(model_of(name), settings(**options), collator, loader)
        assert_same(outcome(trainer), library(model_of(name), in_fours(rows), padding(), **options))


def test_list_columns_as_they_are_stored_go_through_the_default_collators():
    rows = [{"input_ids": tokens, "label": tokens[0] % 2} for tokens in documents(9)]
    loader, name = (
        DataLoader(Spec(saved(rows), 4, remainder="pad")),
        "BertForSequenceClassification",
    )
    trainer = Trainer(model_of(name), settings(), None, loader, processing_class=tokenizer())
    assert_same(outcome(trainer), library(model_of(name), in_fours(rows), trainer.data_collator))
    with pytest.raises(SpecError, match="pad them with Column"):
        inputs(next(iter(loader)))

    rows = [dict.fromkeys(("input_ids", "labels"), tokens[:2]) for tokens in documents(8)]
    loader, name = DataLoader(Spec(saved(rows, "chunks"), 4)), "LlamaForCausalLM"
    trainer = Trainer(model_of(name), settings(), None, loader)
    assert_same(outcome(trainer), library(model_of(name), in_fours(rows), trainer.data_collator))


def test_classifiers_get_labels_and_give_the_librarys_gradients_and_metrics():
    class OwnLoss(Trainer):
        def get_train_dataloader(self):
            return self.train_dataset

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return (outputs.loss, outputs) if return_outputs else outputs.loss

    def metrics(found):
        return {"logits": found.predictions.tolist(), "labels": found.label_ids.tolist()}

    collator = transformers.DataCollatorWithPadding(tokenizer())
    columns = {"input_ids": Column("input_ids", length=9, pad=5), "label": "label"}
    for count in (9, 11):
        rows = [{"input_ids": tokens, "label": tokens[0] % 2} for tokens in documents(count)]
        loader = DataLoader(Spec(saved(rows, count), 4, columns=columns, remainder="pad"))
        for name, ours, options in [
            ("BertForSequenceClassification", Trainer, {"gradient_accumulation_steps": 2}),
            ("BertForSequenceClassification", OwnLoss, {"average_tokens_across_devices": False}),
            ("GPT2ForSequenceClassification", Trainer, {}),
        ]:
            model = model_of(name)
            trainer = ours(model, settings(**options), None, loader, compute_metrics=metrics)
            wanted = library(model_of(name), in_fours(rows), collator, **options)
            assert_same(outcome(trainer), wanted)

            arguments = settings(per_device_eval_batch_size=1, average_tokens_across_devices=False)
            theirs = transformers.Trainer(model, arguments, collator, compute_metrics=metrics)
            found, wanted = trainer.evaluate(loader), theirs.evaluate(rows)
            names = ("eval_loss", "eval_logits", "eval_labels")
            assert_same(*([torch.tensor(each[n]) for n in names] for each in (found, wanted)))


@in_a_pair
def test_processes_that_share_a_model_report_the_loss_of_one():
    class Sharing(Trainer):
        def get_tp_size(self):
            return 2

    model, spec = model_of("LlamaForCausalLM"), Spec(saved(ROWS), 5, columns=ragged(ROWS))
    found = Sharing(model, settings(), padding()).evaluate(DataLoader(spec, rank=0, world_size=1))
    assert found["eval_loss"] == pytest.approx(token_mean(model, ROWS, 1).item(), rel=1e-5)


def ragged(rows):
    return {name: Column(name, ragged=True) for name in rows[0]}


def test_masked_rows_leave_ragged_and_text_outputs():
    class Recording(torch.nn.Linear):
        def forward(self, bag, bag_offsets, name, labels):
            bags = [each.tolist() for each in bag.split(bag_offsets.diff().tolist())]
            assert bags == [[n] * n for n in labels.tolist()]
            assert name.to_pylist() == [str(n) for n in labels.tolist()]
            return {"loss": labels.float().mean(), "logits": labels}

    rows = [{"bag": [n] * n, "name": str(n), "labels": n} for n in range(11)]
    columns = {"bag": Column("bag", ragged=True), "name": "name", "labels": "labels"}
    loader = DataLoader(Spec(saved(rows), 8, columns=columns, remainder="pad", lanes=2))
    found = Trainer(Recording(1, 1), settings()).predict(loader)
    assert found.predictions.tolist() == [*range(11)]
    assert found.metrics["test_loss"] == pytest.approx(5)


def spoilt(batch):
    """In the first batch of eight, the second rank's rows; later, also a whole batch."""
    n = batch["n"]
    is_real = (n < 4) | ((n >= 8) & (n < 16))
    x = np.where(is_real, np.sin(n), np.nan).astype("float32")[:, None]
    return {"x": x, "labels": np.where(n < 16, n % 2, 7), "_mask": is_real}


def test_a_rank_with_only_masked_rows_learns_nothing_whatever_they_hold():
    class Net(torch.nn.Sequential):
        def forward(self, x, labels):
            return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}

    def net(*layers):
        torch.manual_seed(0)
        return Net(torch.nn.Linear(1, 2), *layers)

    loader = DataLoader(Spec(saved([{"n": n} for n in range(24)]), 8, transform=spoilt))
    batches = [
        [{"x": [float(np.sin(n))], "labels": n % 2} for n in numbers]
        for numbers in (range(4), range(8, 16))
    ]
    wanted = library(net(), batches, transformers.default_data_collator)
    found = outcome(Trainer(net(), settings(), train_dataset=loader))
    assert_same(found["change"], wanted["change"])

    normed = net(torch.nn.BatchNorm1d(2))
    Trainer(normed, settings(), train_dataset=loader).train()
    assert normed[1].num_batches_tracked == 2
    assert normed[1].running_mean.isfinite().all()


@alone
def test_inputs_give_a_loop_the_unpacked_loss_and_gradients():
    for name in ("LlamaForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM"):
        for attention in ("eager", "sdpa"):
            model, is_causal = model_of(name, attention), "Masked" not in name
            wanted = gradient(model, token_mean(model, ROWS, int(is_causal)))
            batch = BATCH if is_causal else BATCH | {"labels": BATCH["tokens"]}
            for given in [inputs(batch, model), inputs(batch)][: 1 + is_causal]:
                assert_same(gradient(model, model(**given).loss), wanted)


@in_a_pair
def test_a_loop_on_two_ranks_learns_nothing_from_the_one_whose_rows_are_masked():
    model, batch = model_of("LlamaForCausalLM"), BATCH | {"_mask": np.full(2, RANK == 0)}
    given = inputs(batch, model)
    torch.distributed.all_reduce(targets := (given["labels"][:, 1:] != -100).sum())
    found = gradient(model, model(**given, num_items_in_batch=targets / SIZE).loss)
    for each in found:
        torch.distributed.all_reduce(each)
    assert_same([each / SIZE for each in found], gradient(model, token_mean(model, ROWS, 1)))


@alone
def test_inputs_honour_masks_of_rows_and_of_tokens_and_refuse_what_would_be_ignored():
    learnt = inputs(BATCH | {"_mask": np.array([False, True]), "loss_mask": BATCH["tokens"] != 16})
    assert learnt["labels"].tolist() == [[-100, 13, -100, 15, -100, 17, *[-100] * 10]]
    assert learnt["cu_seq_lens_q"].tolist() == [0, 2, 6, 10, 14, 16]
    model = model_of("LlamaForCausalLM")
    nothing = model(**inputs(BATCH | {"_mask": np.zeros(2, bool)}), num_items_in_batch=1).loss
    assert not any(each.any() for each in gradient(model, nothing))

    spans = {name: np.ones(2, int) for name in ("start_positions", "end_positions")}
    with pytest.raises(SpecError, match="only integer labels"):
        inputs({"input_ids": BATCH["tokens"], "_mask": np.zeros(2, bool), **spans})

    tokens = BATCH["tokens"]
    assert inputs(BATCH | {"tokens": tokens.astype("uint64")})["input_ids"].dtype == torch.int64
    named = {"input_ids": tokens} | {name: BATCH[name] for name in ("segment_ids", "positions")}
    assert "attention_mask" not in inputs(named | {"attention_mask": tokens > 0})
    for batch, message in [
        (BATCH | {"other": tokens}, "not clear which"),
        (named | {"weights": tokens}, "weights. would have no effect"),
        (named | {"loss_mask": tokens}, "other values than 0 and 1"),
        (named | {"attention_mask": tokens > 3}, "hides tokens"),
        (named | {"input_ids": tokens[:, :-1]}, "dropped or cut"),
    ]:
        with pytest.raises(SpecError, match=message):
            inputs(batch)

    left = {"input_ids": np.array([[0, 0, 3, 4]]), "input_ids_length": np.array([2])}
    assert inputs(left, pad_side="left")["attention_mask"].tolist() == [[0, 0, 1, 1]]
    with pytest.raises(SpecError, match='pad_side="left"'):
        inputs(left)


@alone
def test_flash_attention_is_told_where_each_document_ends(monkeypatch):
    """The kernels need a GPU. These stand in for them, under the library's own code."""

    def whole(q, k, v, causal):
        q, k, v = (each.transpose(-3, -2) for each in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, is_causal=causal).transpose(-3, -2).contiguous()

    def by_document(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, longest):
        lengths = cu_seqlens_q.diff().tolist()
        assert (cu_seqlens_q.dtype, longest) == (torch.int32, max(lengths))
        parts = zip(*(each.split(lengths) for each in (q, k, v)), strict=True)
        return torch.cat([whole(*part, causal) for part in parts])

    def options(is_causal, max_seqlen_q=None, **others):
        return {"causal": is_causal} | ({"longest": max_seqlen_q} if max_seqlen_q else {})

    kernels = (whole, by_document, None, None, None), (options, None)
    name = "lazy_import_flash_attention"
    monkeypatch.setattr(modeling_flash_attention_utils, name, lambda *given: kernels)
    spec = Spec(saved(ROWS), 2, columns=["input_ids"], pack=Pack("input_ids", 8, split=False))
    loader = DataLoader(spec)
    model = model_of("LlamaForCausalLM")
    wanted = gradient(model, token_mean(model, ROWS, 1))
    logits = Trainer(model, settings()).predict(loader).predictions
    model.config._attn_implementation = "flash_attention_2"
    assert inputs(BATCH, model)["input_ids"].shape == (1, 32)
    for given in (inputs(BATCH), inputs(BATCH, model)):
        assert_same(gradient(model, model(**given).loss), wanted)
    trainer = Trainer(model, settings(), train_dataset=loader)
    assert_same(trainer.predict(loader).predictions, logits)
    found = outcome(trainer)
    assert_same([found["loss"][0], found["change"] / -0.1], list(wanted))


@alone
def test_a_model_that_mixes_documents_is_refused_unless_that_is_allowed():
    class Forgetful(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, position_ids=None, **others):
            return super().forward(input_ids, labels=labels)

    spec = Spec(saved(ROWS), 2, columns=["input_ids"], pack=Pack("input_ids", 8, split=False))
    loader, forgetful = DataLoader(spec), Forgetful(model_of("LlamaForCausalLM").config)
    # Its leak is as small as the rounding of its numbers.
    faint = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=32)).bfloat16()
    for model in (model_of("MambaForCausalLM", "eager"), forgetful, faint):
        for attempt in (
            functools.partial(inputs, BATCH, model),
            Trainer(model, settings(), train_dataset=loader).train,
        ):
            with pytest.raises(SpecError, match=r"cannot keep.*attend_across_documents=True"):
                attempt()
    inputs(BATCH, model_of("LlamaForCausalLM").bfloat16())

    model = model_of("MambaForCausalLM", "eager")
    given = inputs(next(iter(loader)), model, attend_across_documents=True)
    assert given.keys() == {"input_ids", "labels", "attention_mask"}
    wanted = model(**given).loss.detach()
    trainer = Trainer(model, settings(), train_dataset=loader, attend_across_documents=True)
    assert_same(outcome(trainer)["loss"][0], wanted)


@alone
def test_a_model_that_takes_the_segments_gets_them_and_a_transform_may_not_lose_them():
    class Own(torch.nn.Linear):
        def forward(self, input_ids, segment_ids, labels=None):
            return {"loss": self.weight.sum() * segment_ids.max()}

    fields = {"columns": ["input_ids"], "pack": Pack("input_ids", 16, split=False)}
    loader = DataLoader(Spec(path := saved(ROWS), 1, **fields))
    found = outcome(Trainer(Own(1, 1), settings(), train_dataset=loader))
    assert found["change"].tolist() == pytest.approx([-0.5, 0])

    spec = Spec(path, 1, transform=lambda batch: {"input_ids": batch["input_ids"]}, **fields)
    with pytest.raises(SpecError, match='return "segment_ids" and "positions"'):
        Trainer(model_of("LlamaForCausalLM"), settings(), train_dataset=DataLoader(spec)).train()


@alone
def test_the_collator_for_masked_tokens_is_applied_to_packed_rows():
    model, seen = model_of("BertForMaskedLM"), []
    model.register_forward_pre_hook(lambda _, __, given: seen.append(given), with_kwargs=True)
    collator = transformers.DataCollatorForLanguageModeling(
        tokenizer(), mlm_probability=1, mask_replace_prob=1, random_replace_prob=0
    )
    spec = Spec(saved(ROWS), 1, columns=["input_ids"], pack=Pack("input_ids", 16, pad=5))
    Trainer(model, settings(), collator, DataLoader(spec)).train()
    (given,) = seen
    assert given["input_ids"][0, :15].tolist() == [WORDS.index("<mask>")] * 15
    assert given["labels"].tolist() == [[*range(3, 18), -100]]


def test_a_subclass_that_generates_predicts_each_row_once():
    class Generating(Trainer, transformers.Seq2SeqTrainer):
        pass

    torch.manual_seed(0)
    sizes = transformers.T5Config(
        vocab_size=32,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(sizes)
    options = {"predict_with_generate": True, "generation_max_length": 6}
    arguments = settings(transformers.Seq2SeqTrainingArguments, **options)
    columns = {name: Column(name, length=6, pad=9) for name in ROWS[0]}
    loader = DataLoader(Spec(saved(ROWS), 4, columns=columns, remainder="pad"))
    found = Generating(model, arguments).predict(loader)
    given = padding()(ROWS)
    wanted = model.generate(
        given["input_ids"], attention_mask=given["attention_mask"], max_length=6
    )
    assert found.predictions[:, : wanted.shape[1]].tolist() == wanted.tolist()
    assert found.label_ids[:, :5].tolist() == given["labels"].tolist()


@alone
def test_lists_beside_bucketed_tokens_are_padded_with_them():
    rows = [{"input_ids": t, "attention_mask": [1] * len(t), "labels": t} for t in documents(4)]
    model = model_of("LlamaForCausalLM")
    loader = DataLoader(Spec(path := saved(rows), 4, buckets=Buckets("input_ids", [12])))
    assert_same(model(**inputs(next(iter(loader)), model)).loss, token_mean(model, rows, 1))
    wanted = library(model_of("LlamaForCausalLM"), [rows], padding())
    assert_same(outcome(Trainer(model, settings(), train_dataset=loader)), wanted)
    cut = Spec(path, 4, buckets=Buckets("input_ids", [3], overlong="truncate"))
    with pytest.raises(SpecError, match="name them in Buckets"):
        Trainer(model, settings(), train_dataset=DataLoader(cut)).train()


@alone
def test_a_classifier_is_told_that_its_labels_are_text_or_lost_in_a_pack():
    path = saved([{"input_ids": [3, 4], "label": "good"}] * 2)
    for fields, message in [({}, "needs numbers"), ({"pack": Pack("input_ids", 4)}, "use Buckets")]:
        model, loader = (
            model_of("BertForSequenceClassification"),
            DataLoader(Spec(path, 1, **fields)),
        )
        with pytest.raises(SpecError, match=message):
            Trainer(model, settings(), train_dataset=loader).train()
