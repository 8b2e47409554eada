"""The fitting of whole documents, and the pieces that hold whole bundles."""

import hashlib

import numpy as np
import pytest
from order.fitting_reference import fitted

from shmloader.order import binpacking
from shmloader.workers.native import kernels

CHOOSERS = pytest.mark.parametrize(
    "choose", [binpacking.best_rows, kernels.best_rows], ids=["py", "c"]
)


@CHOOSERS
@pytest.mark.parametrize("overlong", ["truncate", "drop", "split"])
def test_the_fitting_equals_the_reference(choose, overlong):
    rng = np.random.default_rng(0)
    for _ in range(150):
        length = int(rng.choice([1, 2, 7, 8, 50]))
        sizes = rng.integers(0, rng.choice([2, length + 1, 3 * length]), rng.integers(60))
        found = binpacking.fit(sizes, length, overlong, choose)
        rows = [[] for _ in range(found.row_count)]
        for document, skip, count, row in zip(*found, strict=True):
            rows[row].append([(document, skip + token) for token in range(count)])
        documents = [[(number, t) for t in range(size)] for number, size in enumerate(sizes)]
        assert rows == fitted(documents, length, overlong)
        assert (np.diff(found.rows) >= 0).all()


@CHOOSERS
def test_a_full_bundle_is_fitted_as_recorded_with_little_waste(choose):
    sizes = np.ceil(np.random.RandomState(0).lognormal(5.74, 1, binpacking.BUNDLE_ROWS))
    found = binpacking.fit(sizes.astype(np.int64), 2048, "split", choose)
    assert found.lengths.sum() == sizes.sum() > 0.99 * 2048 * found.row_count
    assert hashlib.sha256(np.array(found, "<i8").tobytes()).hexdigest()[:16] == "81750e7f2aa72a2f"


@CHOOSERS
def test_the_longest_rows_do_not_overflow(choose):
    length = 2**31 - 1
    found = binpacking.fit(
        np.array([1, length - 1, length + 2, length - 2]), length, "split", choose
    )
    assert found.rows.tolist() == [0, 0, 1, 2, 2]


@pytest.mark.skipif(kernels.native is None, reason="needs the C loops")
@pytest.mark.parametrize(("size", "scratch"), [(0, 1), (9, 1), (3, 0)])
def test_the_c_loop_refuses_what_would_take_it_outside_its_buffers(size, scratch):
    with pytest.raises(ValueError, match=r"fits no row|unequal"):
        kernels.native.best_rows(np.array([size]), 8, np.empty(scratch), np.empty(1))


@pytest.mark.parametrize("seed", range(40))
def test_pieces_hold_every_row_once_and_never_part_a_bundle_or_join_files(seed):
    rng = np.random.default_rng(seed)
    files = [rng.choice([0, 1, 700, 1024, 5000], rng.integers(1, 7)) for _ in range(3)]
    rows, owner = np.concatenate(files), np.repeat(np.arange(3), list(map(len, files)))
    firsts = np.concatenate([np.cumsum(groups) - groups for groups in files])
    parts, ranges = binpacking.cut_bundles(firsts, rows, rows * 10, int(10 ** rng.uniform(0, 6)))
    found = [
        (owner[group], firsts[group] + row, piece)
        for group, start, stop, piece in zip(
            parts.group, parts.start, parts.stop, ranges, strict=True
        )
        for row in range(start, stop)
    ]
    assert [row[:2] for row in found] == [(f, n) for f in range(3) for n in range(sum(files[f]))]
    assert len({(f, n // 1024, p) for f, n, p in found}) == len(
        {(f, n // 1024) for f, n, _ in found}
    )
    assert len({(f, p) for f, _, p in found}) == len(set(ranges))
