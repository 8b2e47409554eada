"""The step that converts JSON Lines, tar archives and loose files into Arrow files in the store.

An input range gives any number of shards, and a small entry that describes them: their sizes,
digests and footers. Where the ranges end depends on the files alone, since the shuffled order
follows from it.

Before `prepare`, the shards are *scratch*. The descriptions are all that the keys of prepared rows
need, so the shards may be evicted at any time, and are deleted once they are prepared.
"""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from shmloader.cache.folder import address_of, located
from shmloader.cache.keys import key_of, shard_key, step_keys
from shmloader.cache.store import with_repair
from shmloader.errors import DataError, LostEntryError, SpecError, StoreError, TransformError
from shmloader.protocol import requests
from shmloader.protocol.recipe import File, ReadAs
from shmloader.protocol.steps import (
    REFERENCES,
    SHARD_BYTES,
    Convert,
    Converted,
    InputRange,
    Keys,
    LooseFile,
)
from shmloader.spec import Source
from shmloader.spec.formats import FORMATS, Kind
from shmloader.text import redact, shown, size_text

from .classes import paths_below
from .columns import keys_read, reads_content
from .row_files import check_samples
from .source import FileMetadata
from .step import Context, StoredStep, pyarrow_version

#: What a loose file counts for at least, so that tiny ones too are shared among workers.
_LEAST_FILE_BYTES = 8 << 10
#: The loose files of a shard that only refers to them. It is part of the stored order.
_REFERENCES_A_SHARD = 16_384
_MOST_THREADS = 4
#: The part of the store that scratch shards may take while they are held.
_SCRATCH_SHARE = 0.25

_T = TypeVar("_T")


class ConvertStep(StoredStep[InputRange, Converted]):
    """With `is_scratch`, `prepare` comes next.

    If it `may_refer`, loose files that are only decoded as media are not copied.
    """

    activity, work = "Converting files", "converting"
    most_inputs_a_task = 16
    response_type = Converted
    request: Convert

    def __init__(
        self,
        context: Context,
        source: Source,
        *,
        is_scratch: bool,
        may_be_empty: bool = False,
        may_refer: bool = False,
    ) -> None:
        super().__init__(context)
        self._keys = keys_read(context.spec, source)
        self._reader = context.readers.get(id(source.reader))
        self._is_scratch, self._may_be_empty = is_scratch, may_be_empty
        self._may_refer = may_refer and source.is_loose and not reads_content(context.spec, source)
        #: By a shard's address, the index in `made` of its input range.
        self._makers: dict[bytes, int] = {}
        #: Of the scratch shards that `hold_scratch` keeps.
        self.held_bytes = 0

    def label(self, input: InputRange) -> str:
        return shown(os.fsdecode(input.file.path))

    def check_same(self, input: InputRange, before: Converted, now: Any) -> None:
        if now != before and self._reader:
            raise TransformError(
                f"The reader gave other rows for {self.label(input)} than it did before; make them "
                "depend on the file alone, and restore any other file that it reads"
            )
        if now != before:
            raise DataError(
                f"{self.label(input)} was changed after it was listed; restore it, or make a new "
                "client to read the files as they are now",
                code="file_changed",
            )

    def apply(
        self,
        label: str,
        format: str,
        listing: requests.Listing,
        responses: Sequence[requests.FooterResponse],
        edges: Sequence[Sequence[int]] = (),
    ) -> FileMetadata:
        """Convert the listed files. `responses` say what each was recognised as.

        `edges` cut each file's text into spans. The rows are then those of the last span, and the
        others serve to number them.
        """
        context = self.context
        context.store.open(f"the rows of {FORMATS[format].title}")
        # The store must not hold the query of a signed URL.
        paths = (os.fsdecode(file.path) for file in listing.files)
        by_reference = self._may_refer and all(redact(path) == path for path in paths)
        inputs = [
            InputRange(file, span=span)
            for file, own in zip(listing.files, edges, strict=False)
            for span in itertools.pairwise(own)
        ] or input_ranges_of(format, listing, responses, by_reference=by_reference)
        threads = min(_MOST_THREADS, context.workers.count // max(len(inputs), 1))
        self.request = Convert(
            context.store.settings,
            context.storage,
            format,
            context.skips_bad_files,
            threads,
            keys=self._keys if FORMATS[format].has_json_values else Keys(),
            is_scratch=self._is_scratch,
            by_reference=by_reference,
        )
        if reader := self._reader:
            self.request = replace(
                self.request,
                code=reader.code,
                code_name=reader.code_name,
                code_key=reader.key,
                is_traced=reader.is_traced,
            )
        bad_files = self._convert(with_keys(self.request, inputs))
        groups = [(self.label(input), group) for input, each in self.made for group in each.samples]
        check_samples(groups)
        files, footers, bad_rows = self._shards()
        left_out = bad_files + bad_rows
        if not files and not self._may_be_empty:
            if left_out:
                raise DataError(f"{label} has no readable row: {left_out[0]}", code="corrupt_file")
            raise SpecError(f"{label} has no rows; check that it is the right source")
        if left_out:
            count = len(bad_files) + sum(each.faults for _, each in self.made)
            context.workers.warn(f"Leaving out {count} bad part(s) of {label}: {left_out[0]}")
        return FileMetadata(
            label,
            files,
            footers,
            listing.partitions,
            left_out,
            loose=listing.files if FORMATS[format].kind is Kind.LOOSE else (),
            members=frozenset(group.extensions for _, group in groups),
        )

    def _convert(self, inputs: list[InputRange]) -> list[str]:
        """Fill `made`. Gives what is wrong with each file that was left out."""
        store, keys = self.context.store, [input.key for input in inputs]
        purpose = key_of(keys).hex()
        # This holds their shards too, however many those turn out to be, unless they are scratch.
        store.hold(purpose, keys)
        try:
            pairs = list(zip(inputs, self.run(inputs), strict=True))
        except StoreError as error:
            if error.code != "store_full":
                raise
            size = sum(map(_listed_bytes, inputs))
            raise error.with_message(
                f"{error}. The files have {size} bytes ({size_text(size)}), and once they are "
                "converted they need about as much as they have unpacked."
            ) from None
        bad = {i.file: each.message for i, each in pairs if isinstance(each, requests.Corrupt)}
        self.made = [(i, e) for i, e in pairs if isinstance(e, Converted) and i.file not in bad]
        if not self._is_scratch:
            shard_keys = _shard_keys(self.made)
            store.hold(purpose, keys + shard_keys)
            store.require(sum(each.size for _, each in self.made), shard_keys)
        return list(bad.values())

    def _shards(self) -> tuple[list[File], list[requests.Footer], list[str]]:
        """Each shard as a file, its footer, and the first bad row of each input range."""
        decode = msgspec.msgpack.Decoder(requests.Footer).decode
        files, footers, bad_rows, lines, rows, path = [], [], [], 0, 0, b""
        last_spans = {input.file: input.span for input, _ in self.made}
        for index, (input, converted) in enumerate(self.made):
            listed = input.file
            # Rows and lines count on through a file, or through the loose files of one folder.
            if not input.first_byte and not (input.loose and listed.path == path):
                lines, rows, path = 0, 0, listed.path
            if converted.fault is not None:
                bad_rows.append(converted.fault.message(listed, lines))
            for shard in converted.shards:
                footer = decode(shard.footer)
                address = address_of(self.request.store, shard_key(input.shards_key, shard.number))
                file = File(listed.path, shard.size, shard.digest.hex(), listed.partition, address)
                if self.request.by_reference:
                    # Its digest leaves out the files' versions, which its blocks depend on.
                    options = json.dumps({REFERENCES: input.key.hex()})
                    file = replace(file, read_as=ReadAs("arrow", options))
                if input.span == last_spans[listed]:
                    files.append(replace(file, first_row=rows, is_json=footer.json is not None))
                    footers.append(footer)
                self._makers[address] = index
                rows += sum(footer.rows)
            lines += converted.lines
        return files, footers, bad_rows

    # Scratch shards

    def reading_schemas(self, metadata: FileMetadata, action: Callable[[], _T]) -> _T:
        """Run an action that opens the first shard of each schema, and seldom any other."""
        if not (self._is_scratch and self.made):
            return action()
        needed = {schema_group.file.entry for schema_group, _, _ in metadata.schema_groups}

        def attempt() -> _T:
            try:
                return action()
            except LostEntryError as error:
                needed.update(a for a in self._makers if located(a)[1].hex() == error.entry)
                raise

        return with_repair(attempt, lambda: self.remake(needed))

    def groups(self, addresses: Sequence[bytes]) -> Iterator[slice]:
        """Cut a list of shards into runs whose input ranges fit the store together."""
        limit = _SCRATCH_SHARE * self.context.store.room_bytes()
        start, size, last = 0, 0, -1
        for stop, index in enumerate(self._makers[address] for address in addresses):
            if index != last:
                own = self.made[index][1].size
                if size and size + own > limit:
                    yield slice(start, stop)
                    start, size = stop, 0
                size, last = size + own, index
        if addresses:
            yield slice(start, len(addresses))

    def remake(self, addresses: Iterable[bytes]) -> None:
        """Make these scratch shards again if they are gone, and hold them in place of the last."""
        made = [self.made[index] for index in sorted({self._makers[each] for each in addresses})]
        self.context.store.hold(f"remade {id(self)}", [i.shards_key for i, _ in made], pinned=True)
        again = self._ask(replace(self.request, needs_shards=True), [input for input, _ in made])
        for (input, before), now in zip(made, again, strict=True):
            self.check_same(input, before, now)

    def hold_scratch(self, other_bytes: int) -> None:
        """Keep all the scratch shards until `discard`, if they and others' leave enough room."""
        store, size = self.context.store, sum(each.size for _, each in self.made)
        if self._is_scratch and store.fits(2 * (size + other_bytes)):
            store.hold(f"scratch {id(self)}", [i.shards_key for i, _ in self.made], pinned=True)
            self.held_bytes = size

    def let_go(self) -> None:
        """End the hold of `remake`."""
        self.context.store.drop(f"remade {id(self)}")

    def discard(self, *, deletes: bool = True) -> None:
        """End all holds on scratch shards."""
        self.let_go()
        self.context.store.drop(f"scratch {id(self)}")
        self.held_bytes = 0
        if deletes and self._is_scratch:
            self.context.store.discard(_shard_keys(self.made))


def input_ranges_of(
    format: str,
    listing: requests.Listing,
    responses: Sequence[requests.FooterResponse],
    *,
    by_reference: bool = False,
) -> list[InputRange]:
    if FORMATS[format].kind is Kind.LOOSE:
        return list(_loose_ranges(listing, by_reference))
    inputs = []
    for file, response in zip(listing.files, responses, strict=True):
        if isinstance(response, requests.NotData) and response.is_divisible:
            inputs += [InputRange(file, start) for start in range(0, file.size, SHARD_BYTES)]
        else:
            inputs.append(InputRange(file))
    return inputs


def with_keys(request: Convert, inputs: list[InputRange]) -> list[InputRange]:
    context = (request.format, request.keys, request.code_key, request.by_reference)
    keys = step_keys("convert", (*context, pyarrow_version()), inputs)
    return [
        replace(input, key=key, shards_key=key_of("scratch", key) if request.is_scratch else key)
        for input, key in zip(inputs, keys, strict=True)
    ]


def _loose_ranges(listing: requests.Listing, by_reference: bool) -> Iterator[InputRange]:
    files = zip(listing.files, listing.roots, paths_below(listing), listing.labels, strict=True)
    group, size, last_root = list[LooseFile](), 0, File(b"", 0, "")
    for file, root_path, path, label in files:
        root = File(root_path + b"/", 0, "", file.partition)
        is_full = len(group) >= _REFERENCES_A_SHARD if by_reference else size >= SHARD_BYTES
        if group and (is_full or root != last_root):
            yield InputRange(last_root, None, tuple(group))
            group, size = [], 0
        group.append(LooseFile(file, path.encode(errors="replace").decode(), label))
        last_root, size = root, size + max(file.size, _LEAST_FILE_BYTES)
    yield InputRange(last_root, None, tuple(group))


def _shard_keys(made: list[tuple[InputRange, Converted]]) -> list[bytes]:
    return [shard_key(i.shards_key, shard.number) for i, each in made for shard in each.shards]


def _listed_bytes(input: InputRange) -> int:
    """A file that is cut into several ranges counts whole, with the first."""
    own = 0 if input.first_byte else input.file.size
    return own + sum(each.file.size for each in input.loose)
