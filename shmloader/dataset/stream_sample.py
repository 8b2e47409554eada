"""The *sample* of a stream: the same first rows on every rank, from which its columns come.

It also gives the guesses at the source's size, and shows whether `prepare` has changed since.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmloader.errors import SpecError, TransformError
from shmloader.order.indices import Integers
from shmloader.order.manifest import Manifest
from shmloader.order.streamed import Estimate, estimate_from
from shmloader.protocol.storing import Prepared, PrepareInput
from shmloader.spec.formats import COMPRESSED_SUFFIX, USUAL_COMPRESSION

from .columns import Columns
from .convert import ConvertStep
from .prepare import PrepareStep, with_subset
from .source import FileMetadata
from .stream_input import StreamInput, doubling


class Sample(NamedTuple):
    """Its `files` have rows, whichever part of a split is read.

    Attributes:
        section: The files and the round that it is from, unless `files` are read in place.
        convert: The step that converted those.
        prepare: The step that made `files` of its `inputs`, if there is a function.
        is_split: Whether the split comes before `prepare`.
        path: The file that the inputs are from.
    """

    files: FileMetadata
    section: tuple[Integers, int | None] | None = None
    convert: ConvertStep | None = None
    prepare: PrepareStep | None = None
    inputs: Sequence[PrepareInput] = ()
    is_split: bool = False
    path: bytes = b""

    def check_prepare_is_unchanged(self) -> None:
        """A worker that starts later reads the function's files as they are then."""
        if self.prepare is not None and self.prepare.request.is_traced:
            again = self.prepare.run(self.inputs)
            digests = [each.digest for each in again if isinstance(each, Prepared)]
            if digests != [each.digest for _, each in self.prepare.made]:
                raise TransformError(
                    f"prepare now gives other rows for {self.inputs[0].place}, so a file "
                    "that it reads has changed since the client was made; restore that file, or "
                    "start afresh with a new client"
                )


def take_sample(input: StreamInput, columns: Columns) -> Sample:
    """`columns` gives all sources one spelling of each output."""
    context, prepare = input.context, input.prepare
    if not prepare and isinstance(input.files, FileMetadata):
        return Sample(input.files)
    for section in input.first_sections(np.arange(len(input.listed))):
        indexes, number = section
        if number is not None and not input.has_named_keys(*input.converted(context, *section)):
            continue
        files, convert, _ = input.read(context, *section, input.columns)
        if not files.group_rows.any():
            continue
        if not prepare:
            return Sample(files, section, convert)
        is_split, path = any(file.subset for file in files.files), input.listed[indexes[0]].path
        files = with_subset(files, None)
        step = PrepareStep(context, prepare, convert, is_partial=True)
        planned = step.plan(files, cutting=input.cutting, sampled=path)
        for some in doubling(np.arange(len(planned))):
            prepared = step.make(files, [planned[index] for index in some])
            if prepared.group_rows.any():
                matched, _ = columns.matched(prepared, input.listing)
                inputs = [planned[index].input for index in some]
                return Sample(matched, section, convert, step, inputs, is_split, path)
    steps = " left after its own filter and prepare" if prepare else ""
    raise SpecError(f"{input.label} has no rows{steps}; check that it is the right source")


def estimate(
    input: StreamInput,
    counted: Manifest,
    section: tuple[Integers, int | None],
    sizes: Integers,
    some: Integers,
    is_split: bool,
) -> Estimate:
    """From the `counted` rows of `some` of a section's input ranges, which have these `sizes`."""
    indexes, number = section
    files = [input.listed[index] for index in indexes]
    listed_bytes = float(sum(file.size for file in files))
    if number is not None:
        start, stop = input.rounds.edges(files[0].size)[number : number + 2]
        is_packed = re.search(f"{COMPRESSED_SUFFIX}$", os.fsdecode(files[0].path))
        listed_bytes = max(stop - start, 1) / (USUAL_COMPRESSION if is_packed else 1)
    input_bytes = int(sizes.sum()) / listed_bytes * int(input.weights.sum())
    subset = input.context.spec.subset
    if subset and is_split and input.weights.all():
        input_bytes *= subset.stop - subset.start
    range_bytes = int(sizes.max())
    if input.prepare and input.cutting:
        range_bytes = max(range_bytes, input.cutting.range_bytes)
    read_bytes = int(sizes[some].sum())
    return estimate_from(counted, read_bytes, int(input_bytes), range_bytes)
