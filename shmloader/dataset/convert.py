"""The step that converts JSON Lines, tar archives and loose files into Arrow files in the store."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from shmloader.cache.keys import key_of, names_in_release, shard_key
from shmloader.cache.store import Store
from shmloader.errors import DataError, LostEntryError, ShmloaderError, SpecError, StoreError
from shmloader.protocol import requests
from shmloader.protocol.recipe import File
from shmloader.protocol.requests import Workers
from shmloader.protocol.steps import SHARD_BYTES, Convert, Converted, InputRange, Keys, LooseFile
from shmloader.text import shown, size_text

from .caching import ask_cached
from .classes import paths_below
from .row_files import CONVERTED, check_samples
from .source import FileMetadata, read_footers

# MERGED:
# Entries that were made from a source's files, as files with footers in their own right.


class Made(NamedTuple):
    """An entry that `follows` has the next rows of the same file as the one before it."""

    original: File
    name: bytes
    size: int
    digest: bytes
    follows: bool


def derived_files(
    workers: Workers, store: Store, made: Sequence[Made], fault: type[ShmloaderError], what: str
) -> tuple[list[File], list[requests.Footer]]:
    """`what` names the entries in a `fault`, if they cannot be read."""
    files = [
        File(each.original.path, each.size, each.digest.hex(), each.original.partition, entry)
        for each in made
        for entry in [os.fsencode(store.folder.entry(each.name))]
    ]
    footers = []
    for footer in read_footers(workers, files, b""):
        if not isinstance(footer, requests.Footer):
            raise fault(f"{what} cannot be read: {footer.message}")
        footers.append(footer)
    # `_row` counts on through all that was made from one file.
    first_row = 0
    for place, each in enumerate(made):
        first_row = first_row + sum(footers[place - 1].rows) if place and each.follows else 0
        is_json = each.original.is_json or footers[place].json is not None
        files[place] = replace(files[place], first_row=first_row, is_json=is_json)
    return files, footers


# MERGED:
# How the work of converting a source's files is cut.
#
# The cuts depend on the files alone, since the shuffled order follows from them.


#: What a loose file counts for at least, so that tiny ones too are shared among workers.
_LEAST_FILE_BYTES = 8 << 10


def input_ranges_of(
    format: str, listing: requests.Listing, responses: Sequence[requests.FooterResponse]
) -> list[InputRange]:
    if format == "files":
        return _named(format, list(_loose(listing)))
    input_ranges = []
    for file, response in zip(listing.files, responses, strict=True):
        if format == "jsonl" and isinstance(response, requests.NotData) and response.is_divisible:
            input_ranges += [
                InputRange(b"", file, start) for start in range(0, file.size, SHARD_BYTES)
            ]
        else:
            input_ranges.append(InputRange(b"", file))
    return _named(format, input_ranges)


def _loose(listing: requests.Listing) -> Iterator[InputRange]:
    files = zip(listing.files, listing.roots, paths_below(listing), listing.labels, strict=True)
    group, used, owner = list[LooseFile](), 0, File(b"", 0, "")
    for file, root, path, label in files:
        folder = File(root + b"/", 0, "", file.partition)
        if group and (used >= SHARD_BYTES or folder != owner):
            yield InputRange(b"", owner, None, tuple(group))
            group, used = [], 0
        group.append(LooseFile(file, path.encode(errors="replace").decode(), label))
        owner, used = folder, used + max(file.size, _LEAST_FILE_BYTES)
    yield InputRange(b"", owner, None, tuple(group))


def _named(format: str, input_ranges: list[InputRange]) -> list[InputRange]:
    names = names_in_release(("converted", format), input_ranges)
    return [
        replace(input_range, name=name)
        for input_range, name in zip(input_ranges, names, strict=True)
    ]


# MERGED:
# From JSON Lines, tar archives and loose files to the Arrow files made of them, in the store.


_STRETCHES_A_TASK = 16
_TASKS_A_WORKER = 32
_MOST_THREADS = 4


@dataclass(frozen=True)
class Conversion:
    """What was asked and answered, so that entries that are lost can be made again."""

    request: Convert
    input_ranges: list[InputRange]
    responses: list[Converted]

    def restore(self, workers: Workers) -> None:
        again = _convert(workers, self.request, self.input_ranges)
        for input_range, before, now in zip(self.input_ranges, self.responses, again, strict=True):
            if now != before:
                raise DataError(
                    f"{_name(input_range)} was changed after it was listed; restore it, or make a new "
                    "client to read the files as they are now"
                )


@dataclass(frozen=True)
class Converter:
    """Surveys the sources that need converting, and keeps the `conversions` that this took."""

    workers: Workers
    store: Store
    storage: bytes
    masks: bool
    conversions: list[Conversion] = field(default_factory=list)
    keys: Keys = field(default_factory=Keys)

    def metadata(
        self,
        label: str,
        format: str,
        listing: requests.Listing,
        responses: Sequence[requests.FooterResponse],
    ) -> FileMetadata:
        input_ranges = input_ranges_of(format, listing, responses)
        self.store.open(f"the rows of {CONVERTED[format]}")
        threads = min(_MOST_THREADS, self.workers.count // max(len(input_ranges), 1))
        request = Convert(self.store.settings, self.storage, format, self.masks, threads)
        if format == "jsonl":
            request = replace(request, keys=self.keys)
            input_ranges = [
                replace(each, name=key_of(each.name, self.keys)) for each in input_ranges
            ]
        conversion, left_out = self._conversion(request, input_ranges)
        pairs = zip(conversion.input_ranges, conversion.responses, strict=True)
        groups = [(_name(each), group) for each, response in pairs for group in response.samples]
        check_samples(groups)
        members = frozenset(group.extensions for _, group in groups)
        loose = listing.files if format == "files" else ()
        made, faults = _made(conversion)
        left_out += faults
        if not made:
            if left_out:
                raise DataError(f"{label} has no readable row: {left_out[0]}")
            raise SpecError(f"{label} has no rows; check that it is the right source")
        if left_out:
            count = len(left_out) - len(faults) + sum(each.faults for each in conversion.responses)
            self.workers.warn(f"Leaving out {count} bad part(s) of {label}: {left_out[0]}")
        self.conversions.append(conversion)
        files, footers = derived_files(self.workers, self.store, made, DataError, label)
        return FileMetadata(
            label, files, footers, listing.partitions, left_out, loose=loose, members=members
        )

    def _conversion(
        self, request: Convert, input_ranges: list[InputRange]
    ) -> tuple[Conversion, list[str]]:
        """Also gives what is wrong with each file that was left out."""
        receipts = [input_range.name for input_range in input_ranges]
        purpose = key_of(receipts).hex()
        # This holds their shards too, however many those turn out to be.
        self.store.hold(purpose, receipts)
        try:
            responses = _convert(self.workers, request, input_ranges)
        except LostEntryError:
            raise
        except StoreError as error:
            size = sum(map(_bytes_of, input_ranges))
            raise StoreError(
                f"{error}. The files have {size} bytes ({size_text(size)}), and once they are "
                "converted they need about as much as they have unpacked."
            ) from None
        pairs = list(zip(input_ranges, responses, strict=True))
        bad = {s.file: each.message for s, each in pairs if isinstance(each, requests.Corrupt)}
        kept = [(s, each) for s, each in pairs if isinstance(each, Converted) and s.file not in bad]
        names = [shard_key(s.name, n) for s, each in kept for n in range(len(each.shards))]
        self.store.hold(purpose, receipts + names)
        self.store.require(sum(size for _, each in kept for size, _ in each.shards), names)
        conversion = Conversion(request, [s for s, _ in kept], [each for _, each in kept])
        return conversion, list(bad.values())


def _made(conversion: Conversion) -> tuple[list[Made], list[str]]:
    """The shards, and the first fault in each stretch."""
    made, faults, lines, follows, path = [], [], 0, False, b""
    for input_range, response in zip(conversion.input_ranges, conversion.responses, strict=True):
        if not input_range.start and not (input_range.loose and input_range.file.path == path):
            lines, follows, path = 0, False, input_range.file.path
        if response.fault is not None:
            faults.append(response.fault.message(input_range.file, lines))
        for number, (size, digest) in enumerate(response.shards):
            made.append(
                Made(input_range.file, shard_key(input_range.name, number), size, digest, follows)
            )
            follows = True
        lines += response.lines
    return made, faults


def _convert(
    workers: Workers, request: Convert, input_ranges: list[InputRange]
) -> list[Converted | requests.Corrupt]:
    size = max(1, min(_STRETCHES_A_TASK, len(input_ranges) // (_TASKS_A_WORKER * workers.count)))
    tasks = [
        (f"the converting of {_name(input_ranges[start])}", input_ranges[start : start + size])
        for start in range(0, len(input_ranges), size)
    ]
    kinds = Converted | requests.Corrupt
    return ask_cached(workers, request, tasks, kinds, activity="Converting files")


def _bytes_of(input_range: InputRange) -> int:
    return (0 if input_range.start else input_range.file.size) + sum(
        e.file.size for e in input_range.loose
    )


def _name(input_range: InputRange) -> str:
    return shown(os.fsdecode(input_range.file.path))
