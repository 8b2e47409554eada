"""The groups of a source's rows, by balanced value and by bucket, from the counts of its ranges."""

import zlib
from fractions import Fraction

import numpy as np

from shmloader.errors import SpecError
from shmloader.order import mixing
from shmloader.order.buckets import arrivals_of
from shmloader.order.groups import Groups
from shmloader.order.indices import BLOCK_SHIFT, starts_of
from shmloader.protocol.recipe import GroupRule
from shmloader.protocol.requests import GroupCounts, Workers
from shmloader.spec import Balance, Spec
from shmloader.text import counted, printable, quoted

# MERGED:
# The strata of a balanced source: each value's share, and where its rows lie.


MAX_STRATA = 1 << 16
#: Each takes 16 bytes in the trainer and in every worker.
MAX_SPANS = 1 << 24

Key = int | str


Grouping = Groups


def balanced_groups(tallies: list[GroupCounts], balance: Balance, label: str) -> Grouping:
    """`tallies` are those of the ranges that have rows."""
    about = f"Balance's column {quoted(balance.column)} of {label}"
    found: set[Key | None] = set()
    for group_counts in tallies:
        found.update(group_counts.values)
        if len(found) > MAX_STRATA:
            raise SpecError(
                f"{about} has over {MAX_STRATA:,} distinct values; balance a column of classes, "
                "or make one with prepare"
            )
    if None in found:
        raise SpecError(
            f"{about} has nulls; leave those rows out with "
            f"filter=pyarrow.compute.field({balance.column!r}).is_valid()"
        )
    if sum(len(group_counts.values) for group_counts in tallies) > MAX_SPANS:
        raise SpecError(
            f"{about} has too many distinct values in each of its {len(tallies):,} pieces; "
            "sort the files by it, or balance a column of fewer classes"
        )
    present = sorted(value for value in found if value is not None)
    shares = _shares(present, balance, about)
    drawn = [value for value in present if shares[value]]
    equal = [1] * len(drawn)
    return gathered(
        tallies, drawn, mixing.quotas([shares[v] for v in drawn]) if balance.shares else equal
    )


def gathered(tallies: list[GroupCounts], values: list[Key], quotas: list[int]) -> Grouping:
    """The strata of these values. The rows of any others are never drawn."""
    places: dict[Key | None, int] = {value: place for place, value in enumerate(values)}
    grouping, lengths, codes = [], [], []
    for row_range, group_counts in enumerate(tallies):
        counts = np.frombuffer(group_counts.counts, np.int64)
        grouping.append(np.array([places.get(value, -1) for value in group_counts.values]))
        lengths.append(counts)
        codes.append((row_range << BLOCK_SHIFT) + starts_of(counts)[:-1])
    stratum, length, code = map(np.concatenate, (grouping, lengths, codes))
    spans = np.argsort(stratum, kind="stable")[np.count_nonzero(stratum < 0) :]
    sizes = np.add.reduceat(length[spans], np.flatnonzero(np.diff(stratum[spans], prepend=-1)))
    return Grouping(values, sizes.tolist(), quotas, [], {}, length[spans], code[spans])


def _shares(present: list[Key], balance: Balance, about: str) -> dict[Key, float]:
    if balance.shares is None:
        return dict.fromkeys(present, 1)
    # The keys of a spec file can only be text.
    by_text, shares = {str(value): value for value in present}, dict[Key, float]()
    for given, share in balance.shares.items():
        value = by_text.get(given if isinstance(given, str) else str(int(given)))
        if value is not None:
            shares[value] = share
        elif share:
            raise SpecError(
                f"{about} has no row with the value {given!r}; take it out of shares, or choose "
                f"from {_listed(present)}"
            )
    if others := [value for value in present if value not in shares]:
        example = {**balance.shares, **dict.fromkeys(others[:3], 0)}
        raise SpecError(
            f"{about} has values with no share, whose rows would never come: {_listed(others)}. "
            f"Give each a share, 0 to leave its rows out, as in shares={printable(repr(example))}"
        )
    return shares


def _listed(values: list[Key]) -> str:
    more = f" and {len(values) - 20:,} more" if len(values) > 20 else ""
    return printable(", ".join(map(repr, values[:20]))) + more


# MERGED:
# The buckets of a source: how many rows each has, and where they lie.


def buckets_of(
    workers: Workers, tallies: list[GroupCounts], spec: Spec, rule: GroupRule
) -> tuple[Grouping, Grouping] | tuple[None, None]:
    """`tallies` are those of the ranges that have rows. Dropped rows are in no bucket."""
    assert spec.buckets is not None and isinstance(spec.batch_size, int)
    numbers = {value for group_counts in tallies for value in group_counts.values}
    present = [number for number in range(len(rule.lengths)) if number in numbers]
    if not present:
        return None, None
    grouping = gathered(tallies, list(present), [])
    batch_sizes = spec.buckets.batch_sizes(spec.batch_size)
    for number, rows in zip(present, grouping.sizes, strict=True):
        if spec.remainder == "drop" and rows < batch_sizes[number]:
            workers.warn(
                f"The bucket of length {rule.lengths[number]} has {counted(rows, 'row')}, under a "
                f'batch of {batch_sizes[number]}, so none ever comes; use remainder="pad".'
            )
    ranges = (np.frombuffer(zlib.decompress(t.sequence), np.uint16) for t in tallies if t.sequence)
    weights = {
        n: Fraction(rows, sum(grouping.sizes))
        for n, rows in zip(present, grouping.sizes, strict=True)
    }
    arrivals = None if spec.shuffle else arrivals_of(ranges, batch_sizes)
    grouping = grouping._replace(
        quotas=[1] * len(present), buckets=present, bucket_weights=weights, arrivals=arrivals
    )
    return grouping, grouping
