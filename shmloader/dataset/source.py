"""A source, as the rest of the client sees it: files whose row ranges can be opened as Arrow.

`list_source` asks a worker which files a `Source` means; `workers/listing/` decides that from names
and logs. `metadata` then has their footers read, settles their format, and has them converted
if that format cannot be read in place. From its `FileMetadata` on, nothing knows of formats: a
worker opens any range of those files through their `Shard`.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from shmloader.errors import DataError, SpecError
from shmloader.order.indices import Integers, ramps
from shmloader.protocol import requests
from shmloader.protocol.recipe import File, ReadAs
from shmloader.protocol.requests import Workers
from shmloader.protocol.steps import Likelihood
from shmloader.spec import Pack, Source, Spec, listed_sources
from shmloader.spec.formats import FORMATS, Kind, check_options, format_named
from shmloader.text import is_remote, is_url, redact, shown

from .row_files import refuse_columns_as_rows, refuse_copies, row_files

_FILES_A_TASK = 256
_UNSEEN = requests.NotData("", named_like_data=False, stray=False)
#: A glob such as `*.py` or `*.{txt,md}`.
_BY_EXTENSION = re.compile(r".*[*?\]}][^/]*\.[^/*]+", re.DOTALL)
_LEAST_SERIES_FILES = 8
_NUMBERS = re.compile(r"[0-9a-f]{8,}|[0-9]+")
#: Without a `Pack`. It is part of the stored order.
_PIECE_LENGTH = 1024


@dataclass(frozen=True)
class FileMetadata:
    """The readable files of one source. The arrays have an entry for each row group.

    `left_out` says what is wrong with each file that was masked.
    """

    label: str
    files: list[File]
    footers: list[requests.Footer]
    partitions: dict[str, str]
    left_out: list[str]
    is_prepared: bool = False
    #: With `format="files"`, those that are the rows.
    loose: Sequence[File] = ()
    pins: tuple[str, ...] = ()
    #: Of tar archives: each set of extensions that a sample has.
    members: frozenset[tuple[str, ...]] = frozenset()

    def only(self, indexes: list[int]) -> "FileMetadata":
        files, footers = [self.files[n] for n in indexes], [self.footers[n] for n in indexes]
        return dataclasses.replace(self, files=files, footers=footers)

    @cached_property
    def schemas(self) -> dict[File, bytes]:
        return {file: each.schema for file, each in zip(self.files, self.footers, strict=True)}

    @cached_property
    def drops_rows(self) -> bool:
        return any(file.drops_rows for file in self.files)

    @property
    def is_mappable(self) -> bool:
        return all(
            FORMATS[footer.format].is_mappable and not (file.is_remote or file.renames)
            for file, footer in zip(self.files, self.footers, strict=True)
        )

    @cached_property
    def group_counts(self) -> Integers:
        return np.array([len(footer.rows) for footer in self.footers], np.int64)

    @cached_property
    def group_file(self) -> Integers:
        return np.repeat(np.arange(len(self.files)), self.group_counts)

    @cached_property
    def group_number(self) -> Integers:
        return ramps(np.zeros_like(self.group_counts), self.group_counts)

    @cached_property
    def group_rows(self) -> Integers:
        return np.array([rows for footer in self.footers for rows in footer.rows], np.int64)

    @cached_property
    def group_sizes(self) -> Integers:
        """See `Footer.group_sizes`."""
        flat = [number for footer in self.footers for number in footer.group_sizes]
        return np.array(flat, np.int64).reshape(len(self.group_rows), 3)

    @cached_property
    def group_first_row(self) -> Integers:
        before = np.cumsum(self.group_rows) - self.group_rows
        first: Integers = before - before[np.arange(len(before)) - self.group_number]
        return first + np.array([file.first_row for file in self.files], np.int64)[self.group_file]

    @cached_property
    def schema_groups(self) -> list[tuple[requests.SchemaGroup, Integers, Integers]]:
        """For each schema: its description, its row groups, and their measures."""
        by_schema: dict[bytes, list[int]] = {}
        for index, footer in enumerate(self.footers):
            by_schema.setdefault(footer.schema, []).append(index)
        starts = np.cumsum(self.group_counts) - self.group_counts
        found = []
        for indexes in by_schema.values():
            groups = ramps(starts[indexes], self.group_counts[indexes])
            flat = np.array([n for i in indexes for n in self.footers[i].measures], np.int64)
            measures = flat.reshape(len(groups), len(flat) // max(len(groups), 1))
            full = self.group_rows[groups] > 0
            file, group, lengths = indexes[0], None, []
            if full.any():
                first = groups[full][0]
                file, group = int(self.group_file[first]), int(self.group_number[first])
                each, rest = np.divmod(measures[full, ::2], self.group_rows[groups][full, None])
                agreed = ((each == each[0]) & (rest == 0)).all(axis=0)
                lengths = np.where(agreed, each[0], -1).tolist()
            footer = self.footers[file]
            held = (self.footers[index].json for index in indexes)
            changed = tuple(sorted({path for json in held if json for path in json.changed}))
            schema_group = requests.SchemaGroup(
                self.files[file], footer.digest, footer.etag, group, lengths, changed
            )
            found.append((schema_group, groups, measures))
        return found


#: Converts a source's files, by its label, format, listing and footers.
_Convert = Callable[[str, str, requests.Listing, list[requests.FooterResponse]], FileMetadata]


def label_of(paths: list[str]) -> str:
    return shown(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")


def label_in_store(spec: Spec) -> str:
    """The same however its paths are written, and wherever they are relative to."""
    paths = [path for source in listed_sources(spec) for path in source.paths]
    with contextlib.suppress(FileNotFoundError):  # The working folder may have been deleted.
        paths[0] = paths[0] if is_url(paths[0]) else os.path.abspath(os.path.expanduser(paths[0]))
    return label_of(paths)[:1000]


def _looked_up(workers: Workers, paths: list[str], storage: bytes) -> tuple[File, ...]:
    """A long list of URLs is shared out. The Hub's are not: one task must see one commit."""
    urls = [os.fsencode(p) for p in paths if is_remote(p) and not p.lower().startswith("hf:")]
    if len(urls) <= _FILES_A_TASK:
        return ()
    parts = (urls[start : start + _FILES_A_TASK] for start in range(0, len(urls), _FILES_A_TASK))
    files: list[File | None] = workers.ask(
        requests.LookUp(storage),
        [(f"the look-ups from {shown(os.fsdecode(part[0]))} on", part) for part in parts],
        File | None,
        activity="Looking up files",
        remember=False,
    )
    return tuple(file for file in files if file is not None)


def read_footers(
    workers: Workers, files: list[File], storage: bytes
) -> list[requests.FooterResponse]:
    size = max(1, min(_FILES_A_TASK, len(files) // (2 * workers.count)))
    size = max(size, 16) if storage else size  # A worker overlaps the waits within one task.
    chunks = [files[start : start + size] for start in range(0, len(files), size)]
    return workers.ask(
        requests.ReadFooters(storage),
        [(f"the footers from {shown(os.fsdecode(part[0].path))} on", part) for part in chunks],
        requests.FooterResponse,
        activity="Reading footers",
        if_aborted=lambda file: requests.Corrupt(
            f"{shown(os.fsdecode(file.path))} is corrupt: its metadata makes pyarrow abort"
        ),
    )


def _footers_by_name(
    workers: Workers, files: list[File], storage: bytes
) -> list[requests.FooterResponse]:
    """Many files whose names differ only in numbers are taken to be as the largest of them is.

    That holds only for formats that are converted, which finds out any file that is not.
    """
    series: dict[bytes, list[File]] = {}
    for file in files:
        name = os.path.basename(redact(os.fsdecode(file.path)))
        if file.size and not format_named(name, Kind.IN_PLACE):
            series.setdefault(os.fsencode(_NUMBERS.sub("0", name)), []).append(file)
    long = [each for each in series.values() if len(each) >= _LEAST_SERIES_FILES]
    largest = [max(each, key=lambda file: file.size) for each in long]
    found: dict[File, requests.FooterResponse] = {}
    for each, first in zip(long, read_footers(workers, largest, storage), strict=True):
        if isinstance(first, requests.NotData) and first.likelihood == Likelihood.ROWS:
            found |= dict.fromkeys(each, replace(first, is_divisible=False))
    others = [file for file in files if file not in found]
    found.update(zip(others, read_footers(workers, others, storage), strict=True))
    return [found[file] for file in files]


def list_source(
    workers: Workers,
    source: Source,
    filter: bytes,
    later_filter: bytes,
    storage: bytes,
    *,
    media: tuple[str, ...],
    keeps_strays: bool,
) -> requests.Listing:
    """`filter` may rule files out. `later_filter` is the `Spec`'s, even where it may not."""
    paths = source.paths
    label = label_of(paths)
    try:
        folder = os.getcwdb()
    except FileNotFoundError:
        folder = b"/"
    known = _looked_up(workers, paths, storage)
    listings: list[requests.Listing] = workers.ask(
        requests.ListFiles(
            folder,
            filter,
            storage,
            known,
            source.format,
            source.split,
            source.version,
            source.config,
            later_filter,
            media=media,
            keeps_strays=keeps_strays and source.is_loose,
            finds_classes=not source.classes,
        ),
        [(f"the listing of {label}", [[os.fsencode(os.path.expanduser(p)) for p in paths]])],
        requests.Listing,
        remember=False,
    )
    return listings[0]


def in_pieces(listing: requests.Listing, source: Source, pack: Pack | None) -> requests.Listing:
    """Tell the files of a format that `has_pieces` how long those are."""
    if source.format is None or not FORMATS[source.format].has_pieces:
        return listing
    options = {
        **(source.options or {}),
        "length": pack.length if pack else _PIECE_LENGTH,
        "has_eos": pack is not None and pack.eos is not None,
    }
    read_as = ReadAs(source.format, json.dumps(options, sort_keys=True))
    return replace(listing, files=[replace(file, read_as=read_as) for file in listing.files])


def _with_options(
    source: Source,
    format: str | None,
    listing: requests.Listing,
    responses: list[requests.FooterResponse],
) -> tuple[requests.Listing, list[requests.FooterResponse]]:
    """An option such as the encoding may move every byte, so each file is converted whole."""
    options = source.options or {}
    found = (each.format for each in responses if isinstance(each, requests.Footer))
    check_options(options, format or next(found, None))
    if format is None:
        return listing, responses
    read_as = ReadAs(format, json.dumps(options, sort_keys=True))
    files = [replace(file, read_as=read_as) for file in listing.files]
    return replace(listing, files=files), [
        replace(each, is_divisible=False) if isinstance(each, requests.NotData) else each
        for each in responses
    ]


def metadata(
    workers: Workers,
    source: Source,
    listing: requests.Listing,
    storage: bytes,
    convert: _Convert,
    *,
    masks: bool,
    trusts_names: bool = False,
) -> FileMetadata:
    label = label_of(source.paths)
    if source.format and source.is_loose:
        if not listing.files:
            raise SpecError(f"{label} has no file; check the path", code="no_files")
        return convert(label, source.format, listing, [])
    responses: list[requests.FooterResponse] = [_UNSEEN] * len(listing.files)
    if not source.reader:
        read = _footers_by_name if trusts_names else read_footers
        responses = read(workers, listing.files, storage)
    is_picked = all(map(_BY_EXTENSION.fullmatch, source.paths))
    format, places = row_files(label, source.format, listing, responses, is_picked=is_picked)
    listing, responses = listing.only(places), [responses[place] for place in places]
    if source.options:
        listing, responses = _with_options(source, format, listing, responses)
    if format is not None:
        converted = convert(label, format, listing, responses)
        refuse_copies(workers, listing, converted.files, converted.footers, storage)
        return converted
    files, footers, named = [], [], set(listing.named)
    left_out: list[str] = []
    others: list[requests.NotData] = []
    for index, (file, response) in enumerate(zip(listing.files, responses, strict=True)):
        if isinstance(response, requests.Footer) and response.lacks_end and index not in named:
            response = requests.Corrupt(
                f"{shown(os.fsdecode(file.path))} lacks the marker that ends an Arrow stream, so "
                "it may have been cut short; if it is whole, list the files by name"
            )
        if isinstance(response, requests.Footer):
            files.append(file)
            footers.append(response)
        elif isinstance(response, requests.Corrupt) or response.named_like_data or index in named:
            if not masks:
                if not isinstance(response, requests.Corrupt):
                    raise DataError(response.message, code="unknown_format")
                remedy = '. Replace the file, or leave it out with on_error="mask".'
                raise DataError(response.message + remedy, code="corrupt_file")
            left_out.append(response.message)
        else:
            others.append(response)
    strays = [other for other in others if other.stray]
    if not files:
        if reasons := left_out or [other.message for other in strays]:
            raise DataError(
                f"{label} has no readable file: {reasons[0]}",
                code="corrupt_file" if left_out else "unknown_format",
            )
        such = f" ({others[0].message})" if others else ""
        raise SpecError(f"{label} has no file of rows{such}; check the path", code="no_files")
    refuse_copies(workers, listing, files, footers, storage)
    refuse_columns_as_rows(listing, files, footers)
    for text in left_out:
        workers.warn(f"Leaving out a file: {text}")
    return FileMetadata(label, files, footers, listing.partitions, left_out, pins=listing.pins)
