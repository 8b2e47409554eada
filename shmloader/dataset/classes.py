"""One list of classes for all the loose files of a `Spec`, in which a label is a place."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shmloader.errors import SpecError
from shmloader.protocol.requests import Listing
from shmloader.spec import Column, Prepare, Source, Spec, mix_of, named_columns, named_media
from shmloader.text import counted, quoted, redact, shown

_LABEL = "label"
_MOST_NAMES_SHOWN = 50


class Labelled(NamedTuple):
    """`state_advice` says how to load a state that was saved when labels or rows were others."""

    listings: list[Listing]
    classes: tuple[str, ...]
    state_advice: str


def decoded_kinds(spec: Spec) -> tuple[str, ...]:
    """The kinds of media as which loose files are decoded, by their `NOUN`."""
    return tuple(sorted({each.NOUN for each in named_media(spec).values() if each.is_row_file}))


def with_labels(spec: Spec, sources: Sequence[Source], listings: Sequence[Listing]) -> Labelled:
    """Gives each listing of loose files its `labels`."""
    given = _given_classes(sources)
    classes = given or _found_classes(listings, mix_of(spec).begun_counts)
    labelled, advice = [], ""
    for source, listing in zip(sources, listings, strict=True):
        if not source.is_loose:
            labelled.append(listing)
            continue
        tops = [path.partition("/")[0] if "/" in path else "" for path in paths_below(listing)]
        own = sorted(set(tops) - {""})
        labels = by_top = _labels(tops, own)
        # Labels are stored with the rows, so they count towards a state. Where nothing reads
        # them, they follow from this source alone, so that no other folder can void the state.
        if given or _reads_label(spec, source):
            if listing.unlisted and not given:
                raise SpecError(
                    f"The labels of {shown(source.paths[0])} must agree with those of the splits "
                    f"beside it, but {listing.unlisted}. Or list the classes of all splits, as in "
                    f"Source(..., classes={_shown(own)})"
                )
            if not given:
                _check_spellings(classes, listings)
            # `classes` may name the top folders in place of those that were found below them.
            is_tops = (
                bool(own) and {*given} >= {*own} and {*given}.isdisjoint(listing.class_folders)
            )
            labels = _labels(tops if is_tops else _class_folders(source, listing, classes), classes)
            if None in labels and set(labels) != {None} and _needs_label(spec, source):
                bare = os.fsdecode(listing.files[labels.index(None)].path)
                raise SpecError(
                    f"{shown(source.paths[0])} has {counted(labels.count(None), 'file')} with no "
                    f'"label", in no class folder, such as {shown(bare)}. To leave them out, give '
                    'filter=[("label", ">=", 0)]; to keep them, give Column("label", fill=-1)'
                )
        if labels != by_top and len(sources) == 1:
            advice = (
                " Before 0.3.0, labels counted one split's own folders; a state of that time needs "
                f"Source(..., classes={_shown(own)})."
            )
        labelled.append(replace(listing, labels=labels))
    if "image" in decoded_kinds(spec) and any(source.is_loose for source in sources):
        advice += (
            " Before 0.3.0, files that are no images were rows too; a state of that time needs "
            "them all listed by name, as its client.files had them."
        )
    return Labelled(labelled, classes, advice)


def paths_below(listing: Listing) -> list[str]:
    """Each loose file's path below its root."""
    return [
        redact(os.fsdecode(file.path))[len(os.fsdecode(root)) :].lstrip("/")
        for file, root in zip(listing.files, listing.roots, strict=True)
    ]


def _given_classes(sources: Sequence[Source]) -> tuple[str, ...]:
    lists = {tuple(source.classes): source for source in sources if source.classes}
    for source in sources:
        if source.classes and not source.is_loose:
            raise SpecError(
                f"classes names the class folders of loose files, but {shown(source.paths[0])} is "
                'not read as those; add format="files", or leave classes out'
            )
    if len(lists) > 1:
        one, other, *_ = lists
        raise SpecError(
            f"The sources of a Mix share their labels, but one has classes={_shown(one)} and "
            f"another classes={_shown(other)}; give one list that has all of them"
        )
    return next(iter(lists), ())


def _found_classes(listings: Sequence[Listing], begun_counts: Sequence[int]) -> tuple[str, ...]:
    """Those of a source that joins a mix later come last, so that adding it moves no label."""
    classes: dict[str, None] = {}
    for count in begun_counts:
        begun = listings[:count]
        splits = (names for listing in begun for names in listing.classes)
        classes |= dict.fromkeys(sorted({name for names in splits for name in names}))
        classes |= dict.fromkeys(sorted({name for each in begun for name in each.class_folders}))
    return tuple(name for name in classes if name)


def _check_spellings(classes: Sequence[str], listings: Sequence[Listing]) -> None:
    """`A` beside `a` is two classes, but `Cat` in one split and `cat` in another may be one."""
    first: dict[str, str] = {}
    for name in classes:
        other = first.setdefault(unicodedata.normalize("NFC", name).casefold(), name)
        if other != name and not any(
            name in names and other in names
            for listing in listings
            for names in (*listing.classes, listing.class_folders)
        ):
            raise SpecError(
                f"The class folder {other!a} of one split or source is spelled {name!a} in "
                "another. Rename one of them, or fix the labels with Source(..., classes=[...])"
            )


def _class_folders(source: Source, listing: Listing, classes: Sequence[str]) -> list[str]:
    """A root may itself be a class's folder, as in `photos/cat/*.jpg`."""
    known = set(classes)
    if unknown := sorted(set(listing.class_folders) - known - {""}):
        raise SpecError(
            f"{shown(source.paths[0])} has the class folder {quoted(unknown[0])}"
            + (f" and {len(unknown) - 1:,} more" if unknown[1:] else "")
            + f", which classes lacks; add {_shown(unknown)}, or name only the folders to read"
        )
    names = {root: os.fsdecode(root).rpartition("/")[2] for root in set(listing.roots)}
    return [
        folder or (names[root] if names[root] in known and source.classes else "")
        for folder, root in zip(listing.class_folders, listing.roots, strict=True)
    ]


def _labels(folders: Sequence[str], classes: Sequence[str]) -> tuple[int | None, ...]:
    return tuple(map({name: label for label, name in enumerate(classes)}.get, folders))


def _reads_label(spec: Spec, source: Source) -> bool:
    """True in case of doubt."""
    if _LABEL in str(source.filter) or (spec.subset is not None and spec.subset.by == _LABEL):
        return True
    if isinstance(prepare := source.prepare or spec.prepare, Prepare):
        return prepare.columns is None or _LABEL in prepare.columns
    if (columns := named_columns(spec)) is None or _LABEL in str(spec.filter):
        return True
    read = [name for column in columns.values() for name in _sources_of(column)]
    read += spec.buckets.columns if spec.buckets else ()
    return _LABEL in read or (spec.balance is not None and spec.balance.column == _LABEL)


def _needs_label(spec: Spec, source: Source) -> bool:
    """Whether the label is asked for by name, with nothing said of what a null is to become."""
    has_filter = source.filter is not None or spec.filter is not None
    if has_filter or source.prepare or spec.prepare or spec.fill is not None:
        return False
    own = (column for column in (named_columns(spec) or {}).values() if column.source == _LABEL)
    return any(column.fill is None and not column.host for column in own)


def _sources_of(column: Column) -> Iterator[str]:
    for entry in [column.source] if isinstance(column.source, str) else column.source:
        yield from [entry] if isinstance(entry, str) else _sources_of(entry)


def _shown(names: Sequence[str]) -> str:
    more = ", ..." if len(names) > _MOST_NAMES_SHOWN else ""
    return f"[{', '.join(map(quoted, names[:_MOST_NAMES_SHOWN]))}{more}]"
