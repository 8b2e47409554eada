"""The groups of a source's rows, by balanced value and by bucket, from the counts of its ranges."""

import zlib
from collections import Counter
from fractions import Fraction

import numpy as np

from shmloader.errors import SpecError
from shmloader.order.buckets import arrivals_of
from shmloader.order.groups import Groups
from shmloader.order.indices import BLOCK_SHIFT, Integers, starts_of
from shmloader.order.mixing import quotas
from shmloader.protocol.requests import GroupCounts, Workers
from shmloader.spec import Balance, Buckets, Spec, batch_sizes, mix_of
from shmloader.text import counted, printable, quoted

MAX_VALUES = 1 << 16
#: Each takes 16 bytes in the trainer and in every worker.
MAX_SPANS = 1 << 24

Key = int | str


def groups_of(workers: Workers, counts: list[GroupCounts], spec: Spec, label: str) -> Groups | None:
    """`counts` are those of the ranges that have items. None if no row is in any bucket."""
    shares: dict[Key, float] = {0: 1}
    if spec.balance is not None:
        shares = _balanced_shares(counts, spec.balance, label)
    buckets = len(spec.buckets.lengths) if spec.buckets else 1
    pairs = {pair for each in counts for pair in zip(each.buckets, each.values, strict=True)}
    drawn = sorted((b, v) for b, v in pairs if b < buckets and v is not None and shares[v])
    if not drawn:
        return None
    sizes, lengths, codes = _spans(counts, drawn)
    values = [value for _, value in drawn]
    if spec.buckets is None:
        is_equal = len(set(shares.values())) == 1
        own = [1] * len(values) if is_equal else quotas([shares[value] for value in values])
        return Groups(values, sizes, own, [], {}, lengths, codes)

    # A value's share is divided among the buckets as its rows are.
    totals = Counter[Key]()
    for value, size in zip(values, sizes, strict=True):
        totals[value] += size
    whole = sum(Fraction(shares[value]) for value in totals)
    weights: dict[int, list[Fraction]] = {}
    for (bucket, value), size in zip(drawn, sizes, strict=True):
        weight = Fraction(shares[value]) / whole * size / totals[value]
        weights.setdefault(bucket, []).append(weight)
    own = [quota for each in weights.values() for quota in quotas(each)]
    sums = {bucket: sum(each, Fraction(0)) for bucket, each in weights.items()}
    groups = Groups(values, sizes, own, [bucket for bucket, _ in drawn], sums, lengths, codes)
    mix = mix_of(spec)
    if spec.balance is not None or (not mix.is_joined and mix.begun_counts[0] > 1):
        return groups
    return _in_passes(workers, groups, counts, spec, spec.buckets)


def _spans(
    counts: list[GroupCounts], drawn: list[tuple[int, Key]]
) -> tuple[list[int], Integers, Integers]:
    """The size of each of these groups, and the lengths and codes of their spans."""
    numbers: dict[tuple[int, Key | None], int] = {pair: n for n, pair in enumerate(drawn)}
    owners, lengths, codes = [], [], []
    for row_range, each in enumerate(counts):
        pairs = zip(each.buckets, each.values, strict=True)
        owners.append(np.array([numbers.get(pair, -1) for pair in pairs]))
        lengths.append(np.frombuffer(each.counts, np.int64))
        codes.append((row_range << BLOCK_SHIFT) + starts_of(lengths[-1])[:-1])
    owner, length, code = map(np.concatenate, (owners, lengths, codes))
    spans = np.argsort(owner, kind="stable")[np.count_nonzero(owner < 0) :]
    sizes = np.add.reduceat(length[spans], np.flatnonzero(np.diff(owner[spans], prepend=-1)))
    return sizes.tolist(), length[spans], code[spans]


def _in_passes(
    workers: Workers, groups: Groups, counts: list[GroupCounts], spec: Spec, buckets: Buckets
) -> Groups:
    """For a source whose buckets are cut into batches pass by pass."""
    sizes = buckets.batch_sizes(batch_sizes(spec)[0])
    for bucket, rows in zip(groups.buckets, groups.sizes, strict=True):
        if spec.remainder == "drop" and rows < sizes[bucket]:
            workers.warn(
                f"Bucket {buckets.lengths[bucket]} has {counted(rows, 'row')}, fewer than its "
                f'batch size of {sizes[bucket]}, so remainder="drop" drops them all; use "pad".'
            )
    if spec.shuffle:
        return groups
    ranges = (np.frombuffer(zlib.decompress(each.sequence), np.uint16) for each in counts)
    return groups._replace(arrivals=arrivals_of(ranges, sizes))


def _balanced_shares(counts: list[GroupCounts], balance: Balance, label: str) -> dict[Key, float]:
    about = f"Balance's column {quoted(balance.column)} of {label}"
    found: set[Key | None] = set()
    for each in counts:
        found.update(each.values)
        if len(found) > MAX_VALUES:
            raise SpecError(
                f"{about} has over {MAX_VALUES:,} distinct values; balance a column of classes, "
                "or make one with prepare"
            )
    if None in found:
        raise SpecError(
            f"{about} has nulls; leave those rows out with "
            f"filter=pyarrow.compute.field({balance.column!r}).is_valid()"
        )
    if sum(len(each.values) for each in counts) > MAX_SPANS:
        raise SpecError(
            f"{about} has too many distinct values in each of its {len(counts):,} row ranges; "
            "sort the files by it, or balance a column of fewer classes"
        )
    return _shares(sorted(value for value in found if value is not None), balance, about)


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
