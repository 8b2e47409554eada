"""Spares a part of a split by "_file" the conversion of the other parts' files.

That is safe only if those files have no say in the part's rows. They do have one where the columns
or their types follow from all files: without `prepare`, in a `prepare` that names no columns, and
in a `Source`'s filter.
"""

import numpy as np

from shmloader.names import FILE, ROW
from shmloader.spec import Source

from .columns import describe
from .convert import ConvertStep
from .row_files import refuse_equal_files
from .select import SplitStep
from .step import CapturedPrepare, Context
from .stream_input import Unconverted


def files_to_convert(
    context: Context, source: Source, prepare: CapturedPrepare | None, files: Unconverted
) -> Unconverted:
    """Those of the part if they are enough, and otherwise all."""
    subset, listing = context.spec.subset, files.listing
    if subset is None or subset.by != FILE or subset.legacy or source.is_loose:
        return files
    if prepare is None or prepare.columns is None or source.filter is not None:
        return files
    split = SplitStep(context, subset, listing.folders)
    part = files.only(np.flatnonzero(list(map(split.keeps_file, listing.files))))
    if not part.listing.files or not _has_columns(context, source, part, prepare.columns):
        return files
    # A copy in another part would leak rows into this one.
    refuse_equal_files(context.workers, listing, context.storage)
    return part


def _has_columns(context: Context, source: Source, part: Unconverted, names: list[str]) -> bool:
    """Whether each file has them all, so spelled. The store keeps what this converts."""
    convert = ConvertStep(context, source, is_scratch=True, may_be_empty=True)
    found = convert.apply(*part)
    if not found.group_rows.any():
        return False
    descriptions = convert.reading_schemas(
        found, lambda: describe(context.workers, found, context.storage)
    )
    convert.let_go()
    stored = set(names) - {*found.partitions, FILE, ROW}
    return all(stored.issubset(each.names) for each in descriptions)
