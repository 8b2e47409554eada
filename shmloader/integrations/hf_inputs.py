"""Turns a batch, padded or packed, into the arguments of a Hugging Face model.

Padded rows are treated as Transformers' collators would, or are handed to the user's collator.

Packed rows are given so that each document is learnt as if it were alone. Transformers' models keep
documents apart if positions restart in each, and there is neither an `attention_mask` nor a cache.
Flash attention goes by the documents' offsets, and recurrent layers by their numbers. A model that
ignores these raises no error, so each model is tested once.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers
from accelerate.utils import extract_model_from_parallel
from transformers.trainer_utils import unwrap_peft_model

from shmloader.client.outputs import Batch
from shmloader.errors import SpecError
from shmloader.names import POSITIONS, SEGMENT_IDS
from shmloader.text import quoted

from .loader import ragged_lists, ragged_names, row_count, size_of

#: The label that the library's losses leave out.
IGNORED = -100
_NARROW = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32)
_INDEXES = ("_ids", "_mask", "labels", "label", "tokens", "bbox")
_BESIDE_TOKENS = ("attention_mask", "token_type_ids", "labels", "label", "label_ids")

#: Tells by an output's name whether it is padded on the left.
PadsLeft = Callable[[str], bool]


class ModelTraits:
    """The arguments that a model takes. With no model, those of a causal language model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        if model is not None:
            self.model = unwrap_peft_model(
                extract_model_from_parallel(model, keep_torch_compile=False)
            )
        self.config = getattr(self.model, "config", None)
        self.named = {"input_ids", "labels", "attention_mask", "position_ids", "use_cache"}
        self.takes_any = True
        if model is not None:
            parameters = inspect.signature(self.model.forward).parameters.values()
            self.named = {each.name for each in parameters}
            self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.named

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(getattr(self.config, "is_encoder_decoder", False))

    @property
    def predicts_next_token(self) -> bool:
        """Assumed of a model that is not from Transformers, as most that train on tokens do."""
        if not isinstance(self.model, transformers.PreTrainedModel):
            return True
        return bool(self.model.can_generate()) and not self.is_encoder_decoder

    @property
    def other_targets(self) -> set[str]:
        """Arguments beside the labels that make a loss, and in which -100 may be a value."""
        labels = {name for name in self.named if "label" in name} - {"labels", "shift_labels"}
        return labels | {"start_positions", "end_positions", "return_loss"}

    @property
    def pad_token(self) -> int | None:
        token = getattr(self.config, "pad_token_id", None)
        return token if isinstance(token, int) and token >= 0 else None


def widened(batch: Batch, traits: ModelTraits, exact: Collection[str] = ()) -> Batch:
    """Tensors of the types that Python's numbers get in a collator: int64 and float32.

    Integers of more dimensions, such as pixels, stay narrow, and the floats in `exact` stay wide.
    """
    result = {}
    for name, given in batch.items():
        value = torch.tensor(given) if isinstance(given, np.ndarray) else given
        if not torch.is_tensor(value):
            pass
        elif (value.dtype in _NARROW and value.ndim <= 2) or _holds_indexes(name, value):
            value = value.long()
        elif value.dtype == torch.float64 and name not in exact and not _is_double(traits.model):
            value = value.float()
        result[name] = value
    return result


def unpadded_list(batch: Batch, traits: ModelTraits) -> str | None:
    """An output that is still an Arrow array of lists, where the model needs a tensor."""
    for name in (_main_input(traits), *_BESIDE_TOKENS):
        if isinstance(batch.get(name), pa.ListArray | pa.LargeListArray):
            return name
    return None


def padded_like_tokens(batch: Batch, traits: ModelTraits, pads_left: PadsLeft) -> Batch:
    """Pads the lists that have an entry for each token, where the `Spec` has padded the tokens.

    Other lists must stack as they are.
    """
    result, padding = dict(batch), padding_of(batch, "input_ids", pads_left("input_ids"))
    for name in (_main_input(traits), *_BESIDE_TOKENS):
        if not isinstance(lists := batch.get(name), pa.ListArray | pa.LargeListArray):
            continue
        lengths, values = lists.value_lengths().to_pylist(), lists.flatten()
        is_whole = pa.types.is_integer(values.type) and not values.null_count
        if padding is not None and is_whole and lengths == batch["input_ids_length"].tolist():
            padded = torch.full_like(padding, IGNORED if "label" in name else 0, dtype=torch.int64)
            padded[~padding] = padded.new_tensor(values.to_numpy())
            result[name] = padded
        elif len(set(lengths)) > 1:
            raise SpecError(
                f'"{name}" holds lists of different lengths; pad them with Column("{name}", '
                "length=...), name them in Buckets, or give the Trainer a data_collator that pads."
            )
    return result


def as_rows(batch: Batch, pads_left: PadsLeft) -> list[dict[str, Any]]:
    """The rows as a dataset would hold them: lists have their own lengths again.

    Numbers and lists of integers are Python's, and other arrays stay tensors.
    """
    count, ragged = row_count(batch), ragged_names(batch)
    batch = {
        name: value.cpu() if torch.is_tensor(value) else value for name, value in batch.items()
    }
    columns, helpers = {}, set()
    for name, value in batch.items():
        if name in ragged:
            columns[name] = ragged_lists(value, batch[f"{name}_offsets"])
            helpers.add(f"{name}_offsets")
        elif (padding := padding_of(batch, name, pads_left(name))) is not None:
            columns[name] = [row[~is_pad] for row, is_pad in zip(value, padding, strict=True)]
            helpers.add(f"{name}_length")
        elif size_of(value) == count:
            columns[name] = value.to_pylist() if hasattr(value, "to_pylist") else value
        else:
            columns[name] = [value] * count
    return [
        {name: _plain(values[row]) for name, values in columns.items() if name not in helpers}
        for row in range(count)
    ]


def padding_of(batch: Batch, name: str, is_left: bool) -> Any:
    """A mask that is true on an output's padding, or None if the output has no lengths."""
    value, lengths = batch.get(name), batch.get(f"{name}_length")
    if getattr(value, "ndim", 0) < 2 or getattr(lengths, "ndim", 0) != 1:
        return None
    padding = torch.arange(batch[name].shape[1], device=batch[name].device)
    padding = padding >= batch[f"{name}_length"][:, None]
    return padding.flip(1) if is_left else padding


def padded_inputs(batch: Batch, traits: ModelTraits, pads_left: PadsLeft) -> Batch:
    """Names the labels as the library does, and keeps padding out of attention and the loss."""
    batch = dict(batch)
    for alias in ("label", "label_ids"):
        if alias in batch and alias not in traits.named:
            labels, lengths = batch.pop(alias), batch.pop(f"{alias}_length", None)
            if "labels" not in batch:
                is_flag = getattr(labels, "dtype", None) == torch.bool
                batch["labels"] = labels.long() if is_flag else labels
                if lengths is not None:
                    batch["labels_length"] = lengths
    is_library = isinstance(traits.model, transformers.PreTrainedModel)
    if is_library and isinstance(labels := batch.get("labels"), pa.Array):
        raise SpecError(
            f"The labels are of type {labels.type}, and the model needs numbers. Turn each class's "
            "name into its number in the Spec's prepare or transform."
        )
    main = _main_input(traits)
    names = (main, "attention_mask", "token_type_ids", "labels")
    padding = {name: padding_of(batch, name, pads_left(name)) for name in names}
    padding = {name: where for name, where in padding.items() if where is not None}

    if "attention_mask" in padding:
        batch["attention_mask"] = batch["attention_mask"].masked_fill(padding["attention_mask"], 0)
    elif main in padding and "attention_mask" not in batch and traits.takes("attention_mask"):
        batch["attention_mask"] = (~padding[main]).long()
    if "input_ids" in padding and traits.pad_token is not None:
        # Classifiers find a row's last token, and some encoders its positions, by this value.
        batch["input_ids"] = batch["input_ids"].masked_fill(padding["input_ids"], traits.pad_token)
    if has_token_labels(batch) and "labels_length" not in traits.named:
        unlabelled = padding.get("labels")
        is_aligned = main in padding and batch["labels"].shape == batch[main].shape
        if unlabelled is None and is_aligned and traits.predicts_next_token:
            unlabelled = padding[main]
        if unlabelled is not None:
            batch["labels"] = batch["labels"].masked_fill(unlabelled, IGNORED)
    used = {f"{name}_length" for name in padding} - traits.named
    return {name: value for name, value in batch.items() if name not in used}


def check_pad_side(batch: Batch, side: str) -> None:
    """Padding has one value, so several values there mean that it is on the other side."""
    for name in ("input_ids", "labels"):
        if (padding := padding_of(batch, name, side == "left")) is None:
            continue
        here, there = (len(batch[name][where].unique()) for where in (padding, padding.flip(1)))
        if here > 1 and there == 1:
            other = "right" if side == "left" else "left"
            raise SpecError(f'"{name}" is padded on the {other}; give inputs pad_side="{other}".')


def without_labels(batch: Batch) -> Batch:
    """The batch with every label ignored, so that nothing is learnt or counted."""
    names = [name for name in ("labels", "shift_labels") if torch.is_tensor(batch.get(name))]
    return batch | {name: torch.full_like(batch[name], IGNORED) for name in names}


def has_token_labels(batch: Batch) -> bool:
    labels: Any = batch.get("labels")
    return bool(torch.is_tensor(labels) and labels.ndim == 2 and labels.dtype == torch.int64)


def _main_input(traits: ModelTraits) -> str:
    return str(getattr(traits.model, "main_input_name", "input_ids"))


def _holds_indexes(name: str, value: Any) -> bool:
    return name.endswith(_INDEXES) and value.dtype in (*_NARROW, torch.uint64)


def _plain(value: Any) -> Any:
    if torch.is_tensor(value) and value.ndim <= (0 if value.is_floating_point() else 1):
        return value.tolist()
    return value


def _is_double(model: Any) -> bool:
    return model is not None and any(each.dtype == torch.float64 for each in model.parameters())


# Packed rows


#: Columns that say which tokens are learnt.
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
#: The arguments that describe the documents of all rows in one sequence.
FLAT_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
#: The arguments that have a value for each token.
TOKEN_ARGUMENTS = ("labels", "shift_labels", "position_ids", "seq_idx", "token_type_ids")
_KNOWN = {SEGMENT_IDS, POSITIONS, "attention_mask", "special_tokens_mask"}
_KNOWN |= {*LOSS_MASKS, *TOKEN_ARGUMENTS}
_REMEDY = (
    "Use rows that are not packed, such as with Buckets, or give attend_across_documents=True."
)

#: The attention with which each model has been seen to keep documents apart.
_verified: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def looks_packed(batch: Batch) -> bool:
    """Whether the batch has a `Pack`'s outputs, which the files may also have stored."""
    segments, positions = (getattr(batch.get(n), "shape", ()) for n in (SEGMENT_IDS, POSITIONS))
    return len(segments) == 2 and segments == positions


def token_column(batch: Batch) -> str:
    if "input_ids" in batch:
        return "input_ids"
    if len(others := _other_columns(batch)) != 1:
        raise SpecError(
            f"It is not clear which of the packed columns {sorted(batch.keys() - _KNOWN)} holds "
            'the tokens. Name it "input_ids", as in columns={"input_ids": "tokens"}.'
        )
    return others[0]


def packed_inputs(batch: Batch, traits: ModelTraits, attend_across_documents: bool) -> Batch:
    """The batch with the model's arguments added. Each of those is by row, or has no rows."""
    for name in ("labels", "shift_labels", *LOSS_MASKS):
        if isinstance(batch.get(name), pa.Array):
            raise SpecError(
                f'"{name}" says which tokens to learn, but it is not packed, so it has a value for '
                f'each segment. Add it to the Pack, as in Pack(["input_ids", "{name}"], ...).'
            )
    source = token_column(batch)
    tokens = batch[source]
    result = batch | {source if source in traits.named else "input_ids": tokens}
    positions = batch.get(POSITIONS, batch.get("position_ids"))
    if positions is None or positions.shape != tokens.shape:
        if attend_across_documents:
            return result | _labels(batch, source, traits)
        raise SpecError(
            "The transform has dropped or cut the Pack's record of where documents start. Have it "
            'return "segment_ids" and "positions" as they came, or give '
            "attend_across_documents=True. The model shifts the labels itself."
        )
    is_padding = batch.get(SEGMENT_IDS, torch.ones_like(positions)) == 0
    is_first = (positions == 0) | is_padding

    for name, labels in _labels(batch, source, traits).items():
        if name == "shift_labels":
            result[name] = labels.masked_fill(is_first.roll(-1, 1), IGNORED)
        else:
            unlearnt = is_first if traits.predicts_next_token else is_padding
            result[name] = labels.masked_fill(unlearnt, IGNORED)

    if has_own_mask(batch):
        return {"position_ids": positions} | result
    if attend_across_documents:
        if traits.takes("attention_mask"):
            result.setdefault("attention_mask", (~is_padding).long())
        return result
    if "attention_mask" in batch and not result.pop("attention_mask")[~is_padding].all():
        raise SpecError(
            '"attention_mask" hides tokens inside packed documents, which the model cannot do '
            "while it keeps them apart. Tokenise without padding, and leave that column out."
        )
    return result | _boundaries(positions, is_padding, traits) | _for_routers(is_padding, traits)


def has_own_mask(batch: Batch) -> bool:
    """Whether a transform has said for each pair of tokens whether one sees the other."""
    return getattr(batch.get("attention_mask"), "ndim", 0) > 2


def in_one_row(arguments: Batch, traits: ModelTraits) -> Batch:
    """Joins packed rows into one for flash attention, whose kernels take documents end to end."""
    if "flash" not in _attention(traits) or not {"seq_idx", "input_ids"} <= arguments.keys():
        return arguments
    shape = arguments["input_ids"].shape
    return {
        name: value.reshape(1, -1) if getattr(value, "shape", None) == shape else value
        for name, value in arguments.items()
    }


def check_documents_stay_apart(
    batch: Batch, traits: ModelTraits, run: Callable[..., Any], is_mixed_precision: bool
) -> None:
    """Runs one document after two different ones, and alone. Its results must not differ."""
    if _verified.get(traits.model) == _attention(traits):
        return
    name = type(traits.model).__name__
    if traits.is_encoder_decoder or not traits.takes("position_ids"):
        raise SpecError(
            f"{name} cannot keep packed documents apart, since it has no way to be told where they "
            f"start. {_REMEDY}"
        )
    source = token_column(batch)
    key, length = source if source in traits.named else "input_ids", batch[source].shape[1]
    first, second, last = _trial_documents(batch[source], traits, max(1, min(4, length // 2)))
    # Two rows of two documents each, and then the same two as single documents.
    tokens = torch.stack([torch.cat([first, last]), torch.cat([second, last])]).repeat(2, 1)
    positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(4, 1)
    positions[:2] %= len(last)
    packed = {key: tokens} | _boundaries(positions, positions < 0, traits)
    alone = {key: last[None]}
    if not hasattr(traits.config, "_attn_implementation"):  # It may have no default positions.
        alone |= _boundaries(positions[:1, : len(last)], last[None] < 0, traits)
    with evaluating(traits.model):
        expected = _token_outputs(run, alone, key, traits)
        try:
            together = _token_outputs(run, in_one_row(packed, traits), key, traits)
        except ValueError as error:
            raise SpecError(
                f"{name} cannot keep packed documents apart: {error} {_REMEDY}"
            ) from error
    after_first, after_second, joined_first, joined_second = together.view(8, -1)[1::2]

    is_coarse = is_mixed_precision or any(each.itemsize < 4 for each in traits.model.parameters())
    # The rows are computed alike. The lone document's sums are taken in another order.
    leak_limit, position_limit = (1e-2, 0.2) if is_coarse else (1e-5, 1e-2)
    scale, leak = expected.norm(), (after_first - after_second).norm()
    if leak > leak_limit * scale or leak > (joined_first - joined_second).norm() / 4:
        fault = "a document's results change with the document before it"
    elif (after_first - expected.flatten()).norm() > position_limit * scale:
        fault = "a document's results differ from those that it has alone"
    else:
        _verified[traits.model] = _attention(traits)
        return
    raise SpecError(f"{name} cannot keep packed documents apart: {fault}. {_REMEDY}")


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No dropout and no gradients, so that a trial run has no effect on the training."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def _other_columns(batch: Batch) -> list[str]:
    return [name for name in batch if name not in _KNOWN and getattr(batch[name], "ndim", 0) == 2]


def _labels(batch: Batch, source: str, traits: ModelTraits) -> Batch:
    """A language model's labels are its tokens, unless the batch has others."""
    labels: Batch = {name: batch[name] for name in ("labels", "shift_labels") if name in batch}
    if "labels" not in labels and traits.predicts_next_token and traits.takes("labels"):
        unused = [name for name in _other_columns(batch) if name not in {source, *traits.named}]
        if unused and not labels:
            raise SpecError(
                f"The packed column {quoted(unused[0])} would have no effect, and every token "
                'would be learnt. If it says which to learn, name it "loss_mask" or "labels"; '
                "otherwise leave it out."
            )
        labels["labels"] = batch[source]
    for name in batch.keys() & set(LOSS_MASKS) - traits.named:
        if not ((batch[name] == 0) | (batch[name] == 1)).all():
            raise SpecError(
                f"{quoted(name)} holds other values than 0 and 1, but the model's loss has no "
                "weights. Check the Pack's eos for it, or give it a name that the model takes."
            )
        if "labels" in labels:
            labels["labels"] = labels["labels"].masked_fill(batch[name] == 0, IGNORED)
    return labels


def _boundaries(positions: Any, is_padding: Any, traits: ModelTraits) -> Batch:
    # Padding becomes a few documents, none of which has a position that the real ones lack.
    longest = int(positions.max()) + 1
    positions = torch.where(is_padding, (is_padding.cumsum(1) - 1) % longest, positions)
    is_start = (positions == 0).flatten()
    offsets = torch.cat([is_start, is_start.new_ones(1)]).nonzero().flatten().int()
    embeddings: Any = getattr(getattr(traits.model, "base_model", None), "embeddings", None)
    if hasattr(embeddings, "create_position_ids_from_input_ids"):  # RoBERTa and its kin
        positions = positions + embeddings.padding_idx + 1
    arguments = dict(zip(FLAT_ARGUMENTS, (offsets, offsets, longest, longest), strict=True)) | {
        "position_ids": positions,
        "seq_idx": (is_start.cumsum(0) - 1).int().view_as(positions),
        "use_cache": False,
    }
    if not traits.predicts_next_token and "use_cache" not in traits.named:
        del arguments["use_cache"]
    return {name: value for name, value in arguments.items() if traits.takes(name)}


def _for_routers(is_padding: Any, traits: ModelTraits) -> Batch:
    """A mixture of experts knows padding by the `attention_mask`, which packed rows cannot have.

    So a hook takes the padding out of the logits from which its balancing loss is computed.
    """
    if not (isinstance(traits.model, transformers.PreTrainedModel) and traits.takes_any):
        return {}
    if not hasattr(traits.model.config.get_text_config(), "output_router_logits"):
        return {}
    backbone = traits.model.base_model
    if _without_routed_padding not in backbone._forward_hooks.values():
        backbone.register_forward_hook(_without_routed_padding, with_kwargs=True)
    return {"is_packed_token": ~is_padding}


def _without_routed_padding(backbone: Any, given: Any, named: Batch, output: Any) -> None:
    if "is_packed_token" in named and getattr(output, "router_logits", None):
        is_token = named["is_packed_token"].flatten()
        output.router_logits = tuple(
            layer.flatten(0, -2)[is_token.to(layer.device)] for layer in output.router_logits
        )


def _attention(traits: ModelTraits) -> str:
    return str(getattr(traits.config, "_attn_implementation", None))


def _trial_documents(tokens: Any, traits: ModelTraits, length: int) -> list[Any]:
    """Three documents made of the batch's own tokens. The first two differ at every position."""
    known = [token for token in tokens.unique().tolist() if token != traits.pad_token]
    if len(known) < 2:
        known = [token for token in range(3) if token != traits.pad_token]
    weight = next(traits.model.parameters(), tokens)
    if not weight.is_meta:  # A loop may move its inputs only afterwards.
        tokens = tokens[:0].to(weight.device)
    known = known[:: max(1, len(known) // (3 * length))]
    return [
        tokens.new_tensor([known[(start + place) % len(known)] for place in range(length)])
        for start in (0, 1, 2 * length)
    ]


def _token_outputs(run: Callable[..., Any], arguments: Batch, key: str, traits: ModelTraits) -> Any:
    tokens = arguments[key]
    if "labels" in traits.named and traits.predicts_next_token:
        arguments = arguments | {"labels": tokens}  # A model of the user's may require them.
    outputs = run(**arguments)
    if isinstance(outputs, Mapping):
        outputs = tuple(outputs.values())
    for output in outputs if isinstance(outputs, tuple | list) else [outputs]:
        if torch.is_tensor(output) and output.shape[:2] == tokens.shape:
            return output.float().contiguous()
    raise SpecError(
        f"{type(traits.model).__name__} returns no result for each token, such as logits, so it "
        f"cannot be seen to keep packed documents apart. {_REMEDY}"
    )
