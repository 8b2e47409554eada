"""The saved state: a position, and enough about the data and the settings to refuse other ones.

It also names the versions of its tables, so that it can say how to get its data back.

This is a stored format. A change to it, or to the order that it implies, needs a new version and
a migration from each earlier one.
"""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from shmloader import checks
from shmloader.dataset.dataset import Dataset, SourceRanges
from shmloader.errors import SpecError, StateError
from shmloader.order.batches import BatchSampler
from shmloader.order.groups import Groups
from shmloader.order.sampler import Sampler
from shmloader.protocol import messages
from shmloader.protocol.digests import short_digest
from shmloader.spec import Spec, mix_of
from shmloader.spec.columns import state_text
from shmloader.text import printable, quoted

PINS = "tables"
#: The rest of a state takes under 800 bytes of its 1 KiB.
_MOST_CHARACTERS = 200
_FILES = (
    " To pin plain files, save client.files beside the state, and give each of those lists as its "
    "source."
)


#: Versions 1 and 2 have the order of releases up to 0.2. A stream that goes on in it writes them.
VERSION = 3
#: The key that names a later order, and the number of the present one.
_ORDER, _PRESENT_ORDER = "order", 2
#: What only some orders have in their states.
_LATER_KEYS = ("balance", "buckets", "series")
#: What a state has once a schedule has changed something, and what that was.
_SCHEDULED = {"later_sizes": "batch_size", "later_weights": "the weights"}
_OPTIONAL_KEYS = (*_LATER_KEYS, *_SCHEDULED)
#: What follows from which sources have begun.
_OF_SOURCES = ("filter", "balance", "buckets", "data", "items")
#: The outputs that are JSON. It decides no order, but old states without it had structs.
_JSON = "json"
#: A digest for each source of a mix, of equal width. They are compared only if a source is gone, in
#: place of the digests of all sources together.
_EACH_SOURCE, _GONE = "sources", "-"
_SOURCES_CHARACTERS = 160
#: The same for the functions of streamed sources. Users may take it out of a state.
_FUNCTIONS = "functions"
_UNCOMPARED = (PINS, _JSON, _EACH_SOURCE, _FUNCTIONS)
_LAST_EPOCH = 2**62
_EXPLANATIONS = {
    "weights": "the weights of the mix differ",
    "filter": "the filter keeps other rows, or the subset does",
    "balance": "the balanced column, its values or their shares differ",
    "buckets": "the buckets differ, or the rows that fall in them",
    "series": "the Series differs",
    "data": "the data differs (a file was added, removed, reordered or rewritten, or prepare "
    "gave other rows)",
    "windows": "shuffle windows end at other rows (in a state of 0.2, they depend on the columns)",
    _EACH_SOURCE: "a source of the mix is gone, and the others have other files or rows, or the "
    "state is from a release that cannot show that they do not",
    _ORDER: "the order is that of another release",
}


def identity(spec: Spec, dataset: Dataset, order: BatchSampler) -> dict[str, Any]:
    """All that decides the first stage's order, but for the lanes, and all of `dataset`'s data.

    A setting with no effect on the order is None.
    """
    settings, samplers = order.settings, order.sources[: len(dataset.sources)]
    filters = [source.filter_digest for source in dataset.sources]
    windows = [part for sampler in samplers for part in sampler.fingerprint()]
    remainder = "drop" if spec.remainder == "drop" else "keep or pad"
    later: dict[str, Any] = {} if settings.is_released else {_ORDER: _PRESENT_ORDER}
    if spec.shuffle == "global" or spec.balance is not None:
        later["balance"] = spec.balance and _groups_digest(dataset)
    if spec.buckets is not None:
        later["buckets"] = _groups_digest(dataset, spec.buckets.batch_sizes(settings.batch_size))
    if (series := spec.series) is not None:
        settings_of_series = (series.length, series.columns, series.time, series.stride)
        later["series"] = short_digest([messages.encode(settings_of_series)])
    if dataset.json_outputs and settings.is_released:
        later[_JSON] = ", ".join(map(quoted, dataset.json_outputs))
    is_any_gone = any(source.missing for source in dataset.sources)
    if is_any_gone or (len(samplers) > 1 and not settings.is_released):
        width = max(2, min(8, _SOURCES_CHARACTERS // len(samplers)))
        pairs = zip(dataset.sources, samplers, strict=True)
        later[_EACH_SOURCE] = "".join(_source_digest(*pair)[:width] for pair in pairs)
    if any(keys := [source.stream and source.stream.functions for source in dataset.sources]):
        width = max(1, min(8, _SOURCES_CHARACTERS // 2 // len(keys)))
        digests = (short_digest([messages.encode(own)]) if own else _GONE * 8 for own in keys)
        later[_FUNCTIONS] = "".join(digest[:width] for digest in digests)
    return {
        "batch_size": settings.batch_size,
        "shuffle": spec.shuffle,
        "seed": spec.seed,
        "shuffle_window": settings.window_bytes if spec.shuffle is True else None,
        "remainder": None if order.endless and not order.keeps_passes else remainder,
        "steps_per_epoch": settings.steps_per_epoch,
        "pack": spec.pack and state_text(spec.pack),
        "weights": short_digest([messages.encode(settings.quotas)]),
        "filter": short_digest([messages.encode(filters)]) if any(filters) else None,
        "data": dataset.data_digest,
        "items": sum(each.items for each in samplers if each.is_counted),
        "windows": short_digest(windows),
        **later,
        **table_versions(spec, dataset),
    }


def _source_digest(source: SourceRanges, sampler: Sampler) -> str:
    if source.missing is not None:
        return _GONE * 8
    groups = source.grouping and _described(source.grouping)
    items = sampler.items if sampler.is_counted else None
    own = messages.encode((source.data_digest, source.filter_digest, items, groups))
    return base64.b64encode(bytes.fromhex(short_digest([own, *sampler.fingerprint()]))).decode()


def _have_same_sources(theirs: str, own: str) -> bool:
    """As far as both have them. One side need not list its sources if the other has none left."""
    if len(theirs) != len(own):
        return not (theirs + own).strip(_GONE)
    return all(_GONE in pair or pair[0] == pair[1] for pair in zip(theirs, own, strict=True))


def _groups_digest(dataset: Dataset, batch_sizes: Sequence[int] = ()) -> str:
    parts = [_described(each.grouping) for each in dataset.sources if each.grouping is not None]
    rule = dataset.recipe.grouping
    assert rule is not None
    own = (
        (rule.sources, rule.lengths, rule.overlong, batch_sizes)
        if rule.lengths
        else (rule.sources,)
    )
    return short_digest(list(map(messages.encode, [own, *parts])))


def _described(groups: Groups) -> tuple[Any, ...]:
    if not groups.buckets:
        return groups.values, groups.sizes, groups.quotas
    if len(set(groups.values)) == 1:
        return groups.buckets, groups.sizes, []
    weights = list(map(float, groups.bucket_weights.values()))
    return groups.buckets, groups.sizes, groups.quotas, groups.values, weights


def save(own: dict[str, Any], lanes: int, epoch: int, step: int) -> dict[str, Any]:
    released = 2 if own.keys() & _OPTIONAL_KEYS or _fits(own) else 1
    version = VERSION if _ORDER in own else released
    return {"version": version, "epoch": epoch, "step": step, "lanes": lanes, **own}


def has_released_order(state: Any) -> bool:
    position(state)
    return _number(state, "version", 1) < VERSION


def position(state: Any) -> tuple[int, int, int, int | None]:
    """A state's lanes, epoch, step and `steps_per_epoch`."""
    if not isinstance(state, Mapping):
        raise StateError(
            f"A state is the dict that state_dict() returned, not a {type(state).__name__}",
            code="malformed_state",
        )
    version = _number(state, "version", 1)
    if version > VERSION:
        raise StateError(
            f"The state has format version {version}, and this shmloader reads up to {VERSION}; "
            "upgrade shmloader",
            code="newer_state",
        )
    lanes, epoch = _number(state, "lanes", 1), _number(state, "epoch", 0, _LAST_EPOCH)
    steps = None if state.get("steps_per_epoch") is None else _number(state, "steps_per_epoch", 1)
    return lanes, epoch, _number(state, "step", 0), steps


def check(
    state: Mapping[str, Any], own: dict[str, Any], steps: int, index: int, data_advice: str = ""
) -> None:
    """Raise unless a state at batch `index`, in epochs of `steps`, has the identity `own`."""
    if missing := [key for key in own if key not in (*state, *_UNCOMPARED, *_OPTIONAL_KEYS)]:
        raise _malformed(f"it lacks {', '.join(missing)}")
    if found := differences(state, own, "in the state", "here"):
        keys = _differing(state, own)
        advice = how_to_pin(state, own, data_differs="data" in keys)
        advice += data_advice if "data" in keys else ""
        if own["steps_per_epoch"] and {*keys} <= {"batch_size", "weights", *_SCHEDULED}:
            advice = (
                " To change course, give a schedule that keeps the past and has its new entries "
                f"at batch {index} or later."
            )
        raise StateError(
            f"The state belongs to another stream: {'; '.join(found)}. Use the data and settings "
            f"that it was saved with, or start afresh without it.{advice}"
        )
    has_functions = _FUNCTIONS in state and _FUNCTIONS in own
    if has_functions and not _have_same_sources(str(state[_FUNCTIONS]), own[_FUNCTIONS]):
        raise StateError(
            "The state was saved with another prepare or reader: its key, its code, a value that "
            "it holds or a library that it names differs. If it gives the same rows as before, "
            f'remove "{_FUNCTIONS}" from the state; otherwise restore it, or start afresh'
        )
    if _JSON in own and _JSON not in state:
        raise StateError(
            f"The state was saved without {own[_JSON]} in columns, or by shmloader 0.2, which "
            "added keys to those objects or changed their numbers; no Spec gives such rows any "
            "more. Leave them out of columns, which loads it unless shuffle windows then end at "
            "other rows; or go on from its place, with the values as they are written, by "
            f"client.reset({plain(state['epoch'])}, {plain(state['step'])})",
            code="old_rows",
        )
    lanes = _number(state, "lanes", 1)
    if own["batch_size"] % lanes or (own["shuffle"] == "global" and lanes > 1):
        raise _malformed(
            f"lanes={lanes} does not divide batch_size={own['batch_size']} or suit the order"
        )
    _number(state, "step", 0, steps - 1)


def differences(theirs: Mapping[str, Any], own: dict[str, Any], there: str, here: str) -> list[str]:
    names = {"items": "the count of " + ("tokens" if own["pack"] and not _fits(own) else "rows")}

    def explained(key: str) -> str:
        if key in _SCHEDULED:
            was, now = (printable(str(each.get(key) or "never")) for each in (theirs, own))
            return f"{_SCHEDULED[key]} last changed {was} {there} and {now} {here}"
        return (
            _EXPLANATIONS.get(key)
            or f"{names.get(key, key)} is {theirs.get(key)!r} {there} and {own[key]!r} {here}"
        )

    return [explained(key) for key in _differing(theirs, own)]


def _differing(theirs: Mapping[str, Any], own: dict[str, Any]) -> list[str]:
    compared = [
        key for key in dict.fromkeys([*own, *_OPTIONAL_KEYS, _ORDER]) if key not in _UNCOMPARED
    ]
    keys = [key for key in compared if not _equal(theirs.get(key), own.get(key))]
    sources = [str(each.get(_EACH_SOURCE, "")) for each in (theirs, own)]
    if _GONE in "".join(sources):
        keys = [key for key in keys if key not in (*_OF_SOURCES, "windows")]
        keys += [] if _have_same_sources(*sources) else [_EACH_SOURCE]
    if keys != ["windows"] and "windows" in keys:
        keys.remove("windows")  # It follows from any of the others.
    return [key for key in keys if key not in _OF_SOURCES or "later_weights" not in keys]


def plain(value: Any) -> Any:
    """A checkpoint library may hand numbers back as arrays with no dimensions."""
    return value.item() if getattr(value, "shape", None) == () else value


def _fits(own: dict[str, Any]) -> bool:
    return "split=False" in (own["pack"] or "")


def _equal(theirs: Any, own: Any) -> bool:
    return isinstance(plain(theirs), int | str | None) and bool(plain(theirs) == own)


def _number(state: Mapping[str, Any], key: str, least: int, most: int = checks.MAX_INTEGER) -> int:
    try:
        return checks.integer(key, state.get(key), least, most)
    except SpecError as error:
        raise _malformed(str(error)) from None


def _malformed(reason: str) -> StateError:
    return StateError(
        f"The state is malformed: {reason}; pass what state_dict() returned, whole",
        code="malformed_state",
    )


def table_versions(spec: Spec, dataset: Dataset) -> dict[str, str]:
    """Tables' versions, by the number of their source. They are advice, and never compared."""
    mix = mix_of(spec)
    all_metadata = [metadata for source in dataset.sources for metadata in source.all_metadata]
    named = [
        pin if len(mix.listed) == 1 else f"{pin} for source {place}"
        for place, metadata in zip(mix.beginnings, all_metadata, strict=False)
        for pin in metadata.pins
    ]
    text = ", ".join(named).encode("ascii", "replace").decode()
    if len(text) > _MOST_CHARACTERS:
        text = text[:_MOST_CHARACTERS].rpartition(", ")[0] + " and others"
    return {PINS: text} if text else {}


def how_to_pin(state: Mapping[str, Any], own: Mapping[str, Any], *, data_differs: bool) -> str:
    """The end of the message about a state that does not fit."""
    if isinstance(saved := state.get(PINS), str) and saved != own.get(PINS):
        text = printable(saved[: 2 * _MOST_CHARACTERS])
        return f" It needs {text}, as in Source(..., {text.partition(' ')[0].rstrip(',')})."
    return _FILES if data_differs else ""
