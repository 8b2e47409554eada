"""From a source's files to the Arrow files that `prepare` makes of them, in the store."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from shmloader.cache.keys import digest_key, key_of, rows_key, version_of
from shmloader.cache.store import Store, estimating_disk_need
from shmloader.capture.shipping import Shipped
from shmloader.errors import DataError, SpecError, TransformError
from shmloader.names import FILE, ROW
from shmloader.order import manifest
from shmloader.order.manifest import cut_portions
from shmloader.protocol import requests, storing
from shmloader.protocol.recipe import File, RowRange
from shmloader.protocol.requests import Workers
from shmloader.text import quoted, suggest

from .caching import ask_cached
from .columns import describe
from .convert import Made, derived_files
from .select import NO_ROWS
from .source import FileMetadata

_PORTIONS_A_TASK = 8
_TASKS_A_WORKER = 32
_MOST_PASSES = 4


@dataclass(frozen=True)
class Derivation:
    """What was asked, so that entries that are lost can be made again with the same rows."""

    request: storing.PrepareRows
    portions: list[storing.PrepareInput]
    reads_json: bool

    def restore(self, workers: Workers) -> None:
        again = _derive(workers, self.request, self.portions)
        for portion, now in zip(self.portions, again, strict=True):
            if not isinstance(now, storing.Prepared) or now.digest != portion.digest:
                raise TransformError(
                    f"prepare gave other rows for {portion.place} than it did before; make its "
                    "result depend on its table alone"
                )


def prepare_files(
    workers: Workers,
    found: FileMetadata,
    shipped: Shipped,
    store: Store,
    storage: bytes,
    *,
    masks: bool,
) -> tuple[FileMetadata, Derivation]:
    """If the files have the rule of a split, only the rows that it keeps are prepared."""
    metadata, derivation = _prepare(workers, found, shipped, store, storage, masks)
    if not any(any(footer.rows) for footer in metadata.footers) and found.files[0].subset:
        # An empty part has no batches, but still the columns that prepare makes of other rows.
        whole = dataclasses.replace(found, files=[replace(f, subset=None) for f in found.files])
        metadata, derivation = _prepare(workers, whole, shipped, store, storage, masks, limit=1)
        files = [replace(file, subset=NO_ROWS) for file in metadata.files]
        return dataclasses.replace(metadata, files=files), derivation
    if found.drops_rows and not any(any(footer.rows) for footer in metadata.footers):
        raise SpecError(
            f"{found.label} has no rows left after its own filter and prepare; check both"
        )
    return metadata, derivation


def _prepare(
    workers: Workers,
    found: FileMetadata,
    shipped: Shipped,
    store: Store,
    storage: bytes,
    masks: bool,
    limit: int | None = None,
) -> tuple[FileMetadata, Derivation]:
    portions, owners, sizes, columns = _portions(workers, found, shipped, storage)
    portions, owners, sizes = portions[:limit], owners[:limit], sizes[:limit]
    request = storing.PrepareRows(
        store.settings, storage, shipped.code, shipped.code_name, columns, shipped.is_traced
    )
    kept, kept_owners, responses, left_out = [], [], [], found.left_out.copy()
    derived = _derive_all(workers, store, request, portions, found.label, sizes)
    for portion, owner, response in zip(portions, owners, derived, strict=True):
        if isinstance(response, storing.Prepared):
            name = rows_key(portion.name, response.inputs)
            kept.append(replace(portion, name=name, digest=response.digest))
            responses.append(response)
            kept_owners.append(owner)
        elif masks:
            left_out.append(response.message)
            workers.warn(f"Leaving out {portion.place}: {response.message}")
        else:
            raise DataError(f'{response.message}. Replace the file, or set on_error="mask".')
    if not kept and (portions or not found.group_rows.any()):
        raise SpecError(f"{found.label} has no rows to prepare; check that it is the right source")
    made = [
        Made(portion.ranges[0].file, portion.name, response.size, response.digest, owner == before)
        for before, owner, portion, response in zip(
            [None, *kept_owners], kept_owners, kept, responses, strict=False
        )
    ]
    files, footers = derived_files(workers, store, made, TransformError, "What prepare returned")
    metadata = FileMetadata(
        found.label,
        files,
        footers,
        found.partitions,
        left_out,
        is_prepared=True,
        loose=found.loose,
        pins=found.pins,
    )
    return metadata, Derivation(
        request, kept, any(_reads_json(each, columns) for each in found.footers)
    )


def _portions(
    workers: Workers, found: FileMetadata, shipped: Shipped, storage: bytes
) -> tuple[list[storing.PrepareInput], list[int], list[int], list[str] | None]:
    """With each one's listed file by number and its estimated bytes, and the columns they get."""
    descriptions = describe(workers, found, storage)
    known = [
        *dict.fromkeys(name for each in descriptions for name in each.names),
        *found.partitions,
    ]
    for name in shipped.columns or ():
        if name not in (*known, FILE, ROW):
            raise SpecError(
                f"Column {quoted(name)} is not in {found.label}; {suggest(name, known)}"
            )
    columns = shipped.columns
    if columns is None and found.files[0].entry and len(descriptions) > 1:
        columns = list(dict.fromkeys(known))  # Also a key that a converted file has only later.
    sizes = np.zeros_like(found.group_rows)
    for (_, groups, measures), description in zip(found.variants, descriptions, strict=True):
        if len(groups):
            sizing = description.sizing
            rows = found.group_rows[groups]
            sizes[groups] = manifest.loose_bytes(rows, measures, sizing.row_bytes, sizing.weights)
    portions, owners, portion_sizes, first, owner = [], [], [], 0, -1
    first_rows = found.group_first_row.tolist()
    for file, footer in zip(found.files, found.footers, strict=True):
        # The shards of a converted file are several files, of which the first starts at row 0.
        if not file.first_row:
            owner += 1
        identity = _identity(file, footer, columns)
        starts, own_sizes = (each[first : first + len(footer.rows)] for each in (first_rows, sizes))
        rule = file.subset
        keeps = [rule is None or rule.keeps_group(start) for start in starts]
        if rule is not None and None in keeps:
            part = [(rule.start, rule.stop, rule.seed, rule.by, rule.file)]
        else:
            # Whole row groups are what an unsplit Spec prepares too, so they have the same names.
            part, file = [], replace(file, subset=None)
        whole_sizes = footer.json.group_bytes if footer.json else []
        for cut in cut_portions(footer.rows, whole_sizes or list(map(int, own_sizes))):
            if not (spans := [span for span in cut if keeps[span[0]] is not False]):
                continue
            ranges = [
                RowRange(file, footer.digest, footer.etag, g, starts[g], a, b, b - a)
                for g, a, b in spans
            ]
            entry = key_of("prepared", shipped.key, columns, identity, spans, *part)
            portions.append(storing.PrepareInput(entry, ranges))
            owners.append(owner)
            size = sum(int(own_sizes[g]) * (b - a) // footer.rows[g] for g, a, b in spans)
            portion_sizes.append(int(size * (rule.stop - rule.start)) if rule and part else size)
        first += len(footer.rows)
    if shipped.columns is None and columns is not None:
        # Where shards differ in their fields, those would be keys that no line has.
        tops = {name for each in descriptions for name, *below in each.paths if not below}
        fields = {frozenset(each.names) - tops for each in descriptions}
        if len(fields) > 1 and found.files[0].is_json:
            columns = [name for name in columns if name in tops or name in found.partitions]
    return portions, owners, portion_sizes, columns


def _identity(file: File, footer: requests.Footer, columns: list[str] | None) -> tuple[Any, ...]:
    """All of a file that decides the rows that `prepare` gets. It is a stored format.

    Rows that were prepared from JSON that its types had changed are not those of its JSON.
    """
    if footer.json is None:
        return version_of(file), file.partition, footer.digest, footer.etag
    version = version_of(replace(file, size=footer.json.size))
    return version, file.partition, footer.digest, "JSON" if _reads_json(footer, columns) else ""


def _reads_json(footer: requests.Footer, columns: list[str] | None) -> bool:
    changed = footer.json.changed if footer.json else []
    names = {name.casefold() for name in columns or ()}
    return any(columns is None or ".".join(path).casefold() in names for path in changed)


def _derive_all(
    workers: Workers,
    store: Store,
    request: storing.PrepareRows,
    portions: list[storing.PrepareInput],
    label: str,
    sizes: list[int],
) -> list[storing.Prepared | requests.Corrupt]:
    """Holds the entries against eviction while they are made, as far as their names are known."""
    own = [portion.name for portion in portions]
    names = own.copy()

    def hold(responses: list[storing.Prepared | requests.Corrupt]) -> list[bytes]:
        """A portion with no answer yet most likely reads what the last one did."""
        versions = [
            response.inputs if isinstance(response, storing.Prepared) else b""
            for response in responses
        ]
        likely = next(filter(None, reversed(versions)), b"")
        names[:] = map(rows_key, own, versions + [likely] * (len(own) - len(versions)))
        held = dict.fromkeys([*names, *map(digest_key, names), *own])
        store.hold(key_of(own).hex(), list(held))
        return versions

    hold([])
    with estimating_disk_need(store, label, names, sizes):
        first = _derive(workers, request, portions[: workers.count]) if request.is_traced else []
        hold(first)
        responses = first + _derive(workers, request, portions[len(first) :])
        for _ in range(_MOST_PASSES):
            # Portions may read different files, or a file may have been replaced between two.
            if len(set(hold(responses)) - {b""}) <= 1:
                return responses
            before, responses = responses, _derive(workers, request, portions)
            if responses == before:
                return responses
    raise SpecError(
        "The files that the prepare function reads keep changing while it runs. If they do not "
        'decide its rows, name those with Prepare(f, key="v1")'
    )


def _derive(
    workers: Workers, request: storing.PrepareRows, portions: list[storing.PrepareInput]
) -> list[storing.Prepared | requests.Corrupt]:
    size = max(1, min(_PORTIONS_A_TASK, len(portions) // (_TASKS_A_WORKER * workers.count)))
    tasks = [
        (f"the preparing of {portions[start].place}", portions[start : start + size])
        for start in range(0, len(portions), size)
    ]
    kinds = storing.Prepared | requests.Corrupt
    return ask_cached(workers, request, tasks, kinds, activity="Preparing rows")
