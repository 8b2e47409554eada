"""The step that runs the user's `prepare`, and keeps what it returns as Arrow files in the store.

An input is some consecutive rows of one file, and gives one entry. How a file is cut into inputs,
and the key of each, are stored formats: rows that were prepared under a `key` are reused by every
later release. Without a `key`, a stream cuts them finer, as its `Cutting` says.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from shmloader.cache.folder import address_of, located
from shmloader.cache.keys import digest_key, key_of, rows_key, version_of
from shmloader.cache.store import estimating_disk_need, with_repair
from shmloader.errors import DataError, LostEntryError, SpecError, TransformError
from shmloader.names import FILE, ROW
from shmloader.order import manifest
from shmloader.order.streamed import Cutting
from shmloader.protocol import requests
from shmloader.protocol.recipe import File, RowRange, SubsetRule
from shmloader.protocol.storing import InputLost, Prepared, PrepareInput, PrepareRows
from shmloader.spec import Prepare
from shmloader.text import quoted, suggest

from .columns import describe
from .convert import ConvertStep
from .select import NO_ROWS
from .source import FileMetadata, read_footers
from .step import CapturedPrepare, Context, StoredStep

#: How often all inputs are run, in the hope that the files that the function reads hold still.
_MOST_ATTEMPTS = 4


def capture_prepares(prepares: list[Any]) -> list[CapturedPrepare | None]:
    """Each source's `prepare`. One that several share is captured once."""
    captured = {}
    for prepare in prepares:
        if isinstance(prepare, Prepare) and id(prepare) not in captured:
            # Only clients that have such a function pay for this import.
            from shmloader.capture.pickling import capture_prepare

            columns = list(prepare.columns or ()) or None
            captured[id(prepare)] = CapturedPrepare(
                *capture_prepare(prepare), columns, is_traced=prepare.key is None
            )
    return [captured.get(id(prepare)) for prepare in prepares]


class Planned(NamedTuple):
    """An input, the number of the listed file that it comes from, and its estimated bytes."""

    input: PrepareInput
    file_number: int
    size: int
    is_head: bool = False


class PrepareStep(StoredStep[PrepareInput, Prepared]):
    """`convert` is the step before it, which has made nothing if the files are read in place.

    If it `is_partial`, other steps prepare the rest of what that converted.

    Attributes:
        reads_json: Whether the function gets nested JSON that release 0.2.0 would have changed.
        version: The hash of what the function has last read, once it has run.
    """

    activity, work = "Preparing rows", "preparing"
    most_inputs_a_task = 8
    response_type = Prepared | InputLost
    request: PrepareRows

    def __init__(
        self,
        context: Context,
        captured: CapturedPrepare,
        convert: ConvertStep,
        *,
        is_partial: bool = False,
    ) -> None:
        super().__init__(context)
        self._captured, self._convert, self._is_partial = captured, convert, is_partial
        self.reads_json = False
        self.version: bytes | None = None

    @property
    def _is_sample(self) -> bool:
        """Whether these are the first rows of a stream that is about to be read."""
        return self._is_partial and self.version is None and self.context.background is not None

    def label(self, input: PrepareInput) -> str:
        return input.place

    def check_same(self, input: PrepareInput, before: Prepared, now: Any) -> None:
        if not isinstance(now, Prepared) or now.digest != before.digest:
            raise TransformError(
                f"prepare gave other rows for {input.place} than it did before; make its result "
                "depend on its table alone"
            )

    def apply(self, metadata: FileMetadata) -> FileMetadata:
        """If the files have the rule of a split, only the rows that it keeps are prepared."""
        prepared = self.make(metadata, self.plan(metadata))
        if not prepared.group_rows.any() and metadata.files[0].subset:
            # An empty part has no batches, but still the columns that prepare makes of other rows.
            prepared = self.make(metadata, self.plan(with_subset(metadata, None))[:1])
            prepared = with_subset(prepared, NO_ROWS)
        elif not prepared.group_rows.any() and metadata.drops_rows:
            raise SpecError(
                f"{metadata.label} has no rows left after its own filter and prepare; check both"
            )
        self._convert.discard()
        return prepared

    def run(self, inputs: Sequence[PrepareInput]) -> list[Prepared | requests.Corrupt]:
        """Scratch shards that are gone are converted again, as many at a time as fit the store."""
        self._convert.let_go()
        responses = self._ask(self.request, inputs)
        lost = [index for index, each in enumerate(responses) if isinstance(each, InputLost)]
        for group in self._convert.groups([inputs[index].address for index in lost]):
            again = self._run_converting([inputs[index] for index in lost[group]])
            for index, response in zip(lost[group], again, strict=True):
                responses[index] = response
        return responses

    def restore(self) -> None:
        super().restore()
        if not self._is_partial:
            self._convert.discard()

    def _run_converting(self, inputs: list[PrepareInput]) -> list[Any]:
        # Another rank may have prepared them meanwhile, so each attempt starts by asking.
        lost: list[bytes] = []

        def attempt() -> list[Any]:
            responses = self._ask(self.request, inputs)
            pairs = zip(inputs, responses, strict=True)
            losses = {input.address: e for input, e in pairs if isinstance(e, InputLost)}
            lost[:] = losses
            if lost:
                raise LostEntryError(losses[lost[0]].message, entry=located(lost[0])[1].hex())
            return responses

        return with_repair(attempt, lambda: self._convert.remake(lost))

    def plan(
        self,
        metadata: FileMetadata,
        *,
        is_checked: bool = False,
        cutting: Cutting | None = None,
        sampled: bytes = b"",
    ) -> list[Planned]:
        """Cut the files into inputs. `sampled` is the path of the file that has a stream's sample.

        If it `is_checked` that other files have the columns, these need only have one of them.
        """
        context, captured = self.context, self._captured
        descriptions = self._convert.reading_schemas(
            metadata, lambda: describe(context.workers, metadata, context.storage)
        )
        columns = _columns_in_keys(metadata, descriptions, captured.columns, is_checked)
        planned = list(_plan(metadata, descriptions, captured.key, columns, cutting, sampled))
        if captured.columns is None:
            columns = _without_missing_fields(metadata, descriptions, columns)
        self.reads_json = any(_reads_json(footer, columns) for footer in metadata.footers)
        self.request = PrepareRows(
            context.store.settings,
            context.storage,
            captured.code,
            captured.code_name,
            columns,
            captured.is_traced,
            seeks=self._is_partial,
        )
        return planned

    def make(self, metadata: FileMetadata, planned: list[Planned]) -> FileMetadata:
        """Run some or all of the inputs that `plan` gave for these files."""
        context, label = self.context, metadata.label
        self.made, file_numbers, left_out = [], [], metadata.left_out.copy()
        responses = self._run_held(planned, label)
        for (input, file_number, *_), response in zip(planned, responses, strict=True):
            if isinstance(response, Prepared):
                key = rows_key(input.key, response.inputs)
                self.made.append((replace(input, key=key, digest=response.digest), response))
                file_numbers.append(file_number)
            elif context.skips_bad_files:
                left_out.append(response.message)
                context.workers.warn(f"Leaving out {input.place}: {response.message}")
            else:
                raise DataError(
                    f'{response.message}. Replace the file, or set on_error="mask".',
                    code="corrupt_file",
                )
        if not self._is_partial and not self.made and (planned or not metadata.group_rows.any()):
            raise SpecError(f"{label} has no rows to prepare; check that it is the right source")
        return FileMetadata(
            label,
            *self._entries(file_numbers),
            metadata.partitions,
            left_out,
            is_prepared=True,
            loose=metadata.loose,
            pins=metadata.pins,
        )

    def _run_held(self, planned: list[Planned], label: str) -> list[Prepared | requests.Corrupt]:
        """Hold the entries against eviction while they are made, as far as their keys are known."""
        store, inputs = self.context.store, [each.input for each in planned]
        input_keys = [input.key for input in inputs]
        keys = input_keys.copy()

        def hold(responses: list[Prepared | requests.Corrupt]) -> set[bytes]:
            """Gives the versions of what was read. The other inputs likely read the last one."""
            versions = [each.inputs if isinstance(each, Prepared) else b"" for each in responses]
            likely = next(filter(None, reversed(versions)), self.version or b"")
            self.version = likely if responses else self.version
            keys[:] = map(rows_key, input_keys, versions + [likely] * (len(keys) - len(versions)))
            held = dict.fromkeys([*keys, *map(digest_key, keys), *input_keys])
            store.hold(key_of(input_keys).hex(), list(held))
            return set(versions) - {b""}

        hold([])
        with estimating_disk_need(store, label, keys, [each.size for each in planned]):
            is_unknown = self.request.is_traced and self.version is None
            first = self._run_first(inputs) if is_unknown or self._is_sample else []
            hold(first)
            responses = first + self.run(inputs[len(first) :])
            for _ in range(_MOST_ATTEMPTS):
                # Inputs may read different files, or a file may have been replaced between two.
                if len(hold(responses)) <= 1:
                    return responses
                before, responses = responses, self.run(inputs)
                if responses == before:
                    return responses
        raise SpecError(
            "The files that the prepare function reads keep changing while it runs. If they do not "
            'decide its rows, name those with Prepare(f, key="v1")'
        )

    def _run_first(self, inputs: list[PrepareInput]) -> list[Prepared | requests.Corrupt]:
        """One for each worker. Those that a stream's sample would leave idle are asked for it too.

        They find it being made, and load the function meanwhile.
        """
        count = self.context.workers.count
        return self.run((inputs * count if self._is_sample else inputs)[:count])[: len(inputs)]

    def _entries(self, file_numbers: list[int]) -> tuple[list[File], list[requests.Footer]]:
        """What was made, as files with footers in their own right."""
        files = []
        for input, made in self.made:
            source, address = input.ranges[0].file, address_of(self.request.store, input.key)
            files.append(File(source.path, made.size, made.digest.hex(), source.partition, address))
        footers, rows = [], 0
        for index, footer in enumerate(read_footers(self.context.workers, files, b"")):
            if not isinstance(footer, requests.Footer):
                raise TransformError(f"What prepare returned cannot be read: {footer.message}")
            if index and file_numbers[index] != file_numbers[index - 1]:
                rows = 0  # `_row` counts on through all that was made from one listed file.
            is_json = self.made[index][0].ranges[0].file.is_json or footer.json is not None
            files[index] = replace(files[index], first_row=rows, is_json=is_json)
            footers.append(footer)
            rows += sum(footer.rows)
        return files, footers


def with_subset(metadata: FileMetadata, rule: SubsetRule | None) -> FileMetadata:
    return dataclasses.replace(metadata, files=[replace(f, subset=rule) for f in metadata.files])


def _columns_in_keys(
    metadata: FileMetadata,
    descriptions: list[requests.Description],
    named: list[str] | None,
    is_checked: bool,
) -> list[str] | None:
    """The columns that the function gets, as keys spell them. None stands for a file's own."""
    stored = (name for each in descriptions for name in each.names)
    known = list(dict.fromkeys([*stored, *metadata.partitions]))
    may_lack = is_checked and not set(named or ()).isdisjoint(known)
    for name in () if may_lack else named or ():
        if name not in (*known, FILE, ROW):
            raise SpecError(
                f"Column {quoted(name)} is not in {metadata.label}; {suggest(name, known)}",
                code="unknown_column",
            )
    if named is None and metadata.files[0].entry and len(descriptions) > 1:
        return known  # Also a key that a converted file has only in a later shard.
    return named


def _without_missing_fields(
    metadata: FileMetadata, descriptions: list[requests.Description], columns: list[str] | None
) -> list[str] | None:
    """Where shards of JSON differ in their nested fields, those would be keys that no line has."""
    tops = {name for each in descriptions for name, *below in each.paths if not below}
    fields = {frozenset(each.names) - tops for each in descriptions}
    if columns is None or len(fields) < 2 or not metadata.files[0].is_json:
        return columns
    return [name for name in columns if name in tops or name in metadata.partitions]


def _plan(
    metadata: FileMetadata,
    descriptions: list[requests.Description],
    function_key: Any,
    columns: list[str] | None,
    cutting: Cutting | None,
    sampled: bytes,
) -> Iterator[Planned]:
    all_sizes = np.zeros_like(metadata.group_rows)
    for (_, groups, measures), description in zip(
        metadata.schema_groups, descriptions, strict=True
    ):
        if len(groups):
            rows, sizing = metadata.group_rows[groups], description.sizing
            all_sizes[groups] = manifest.loose_bytes(
                rows, measures, sizing.row_bytes, sizing.weights
            )
    first_group, file_number = 0, -1
    for file, footer in zip(metadata.files, metadata.footers, strict=True):
        # The shards of a converted file are several files, of which the first starts at row 0.
        if not file.first_row:
            file_number += 1
        own_groups = slice(first_group, first_group := first_group + len(footer.rows))
        starts = metadata.group_first_row[own_groups].tolist()
        sizes = all_sizes[own_groups].tolist()
        identity, rule = _identity(file, footer, columns), file.subset
        keeps = [rule is None or rule.keeps_group(start) for start in starts]
        if rule is not None and None in keeps:
            split = [(rule.start, rule.stop, rule.seed, rule.by, rule.file)]
            share = rule.stop - rule.start
        else:
            # Whole row groups are what an unsplit Spec prepares too, so they have the same keys.
            split, share, file = [], 1.0, replace(file, subset=None)
        json_sizes = footer.json.group_bytes if footer.json else []
        if cutting is None:
            cuts = [(cut, False) for cut in manifest.cut_inputs(footer.rows, json_sizes or sizes)]
        else:
            cheap_rows = None if file.entry else metadata.group_sizes[own_groups, 1].tolist()
            is_sampled = file.path == sampled and not file.first_row
            cuts = cutting.cut(
                footer.rows, json_sizes or sizes, cheap_rows, footer.digest, is_sampled=is_sampled
            )
        for cut, is_head in cuts:
            if spans := [span for span in cut if keeps[span[0]] is not False]:
                ranges = [
                    RowRange(file, footer.digest, footer.etag, group, starts[group], a, b, b - a)
                    for group, a, b in spans
                ]
                key = key_of("prepared", function_key, columns, identity, spans, *split)
                size = sum(sizes[group] * (b - a) // footer.rows[group] for group, a, b in spans)
                yield Planned(PrepareInput(key, ranges), file_number, int(size * share), is_head)


def _identity(file: File, footer: requests.Footer, columns: list[str] | None) -> tuple[Any, ...]:
    """All of a file that decides the rows that `prepare` gets.

    "JSON" keeps release 0.2.0's rows from being reused where its types had changed the values.
    """
    if footer.json is None:
        return version_of(file), file.partition, footer.digest, footer.etag
    version = version_of(replace(file, size=footer.json.size))
    return version, file.partition, footer.digest, "JSON" if _reads_json(footer, columns) else ""


def _reads_json(footer: requests.Footer, columns: list[str] | None) -> bool:
    changed = footer.json.changed if footer.json else []
    names = {name.casefold() for name in columns or ()}
    return any(columns is None or ".".join(path).casefold() in names for path in changed)
