"""How files are cut for `prepare`, and the order and states that follow, are stored formats too.

A failure here means that users' checkpoints would break. To record a new case, add it to `SPECS`
and run this file with `tests` on the import path.
"""

import json
from pathlib import Path

import pytest
from order.reference import from_the_start, read_ranks

from shmloader import Pack, Spec
from shmloader.order.manifest import cut_inputs

HERE = Path(__file__).parent
MIB = 1 << 20
BEFORE, AFTER = 3, 5


def spell(table):
    ids = [n for n in table["id"].to_pylist() if n % 5 for _ in range(1 + n % 2)]
    return {"id": ids, "tokens": [[n] * (n % 4) for n in ids], "name": list(map(str, ids))}


def flat_schema(table):
    """A row for each portion, with its first id and its count of rows."""
    return {"first": table["id"][:1], "rows": [len(table)]}


def spread(table):
    """Enough bytes for several row groups of the stored file."""
    return {"id": range(90_000), "wide": [[len(table)] * 30] * 90_000}


ROWS, SHUFFLED = HERE / "data" / "rows", {"shuffle": True, "seed": 7}
SPECS = {
    "prepared": Spec(ROWS, 12, prepare=spell, shuffle_window=300, lanes=2, **SHUFFLED),
    "prepared_pack": Spec(ROWS, 4, prepare=spell, pack=Pack("tokens", 8, eos=1), **SHUFFLED),
    "prepared_groups": Spec(
        ROWS / "part-1.parquet",
        6,
        prepare=spread,
        columns=["id"],
        shuffle_window="64KiB",
        **SHUFFLED,
    ),
    "portions": Spec(HERE / "data" / "long", 2, prepare=flat_schema),
}


@pytest.mark.parametrize(
    ("rows", "sizes", "portions"),
    [
        ([10, 0, 20], [80, 0, 160], [[(0, 0, 10), (2, 0, 20)]]),
        ([70_000], [8], [[(0, 0, 23_334)], [(0, 23_334, 46_668)], [(0, 46_668, 70_000)]]),
        ([4, 4, 4], [MIB // 2] * 3, [[(0, 0, 4), (1, 0, 4)], [(2, 0, 4)]]),
        ([32], [64 * MIB], [[(0, start, start + 2)] for start in range(0, 32, 2)]),
        ([64], [1024 * MIB], [[(0, start, start + 2)] for start in range(0, 64, 2)]),
        ([2], [900 * MIB], [[(0, 0, 1)], [(0, 1, 2)]]),
        ([9] * 4, [8 * MIB] * 4, [[(group, 0, 9)] for group in range(4)]),
        ([2] * 16, [33 * MIB] * 16, [[(g, n, n + 1)] for g in range(16) for n in range(2)]),
    ],
)
def test_portions_are_cut_as_recorded(rows, sizes, portions):
    assert list(cut_inputs(rows, sizes)) == portions


@pytest.mark.parametrize("name", SPECS)
def test_a_committed_state_of_prepared_rows_is_followed_by_the_recorded_batches(name):
    state, batches = (
        json.loads((HERE / folder / f"{name}.json").read_text()) for folder in ("states", "batches")
    )
    assert from_the_start(SPECS[name], state, BEFORE)[0] == batches[:BEFORE]
    assert read_ranks(SPECS[name], 1, AFTER, state)[0] == batches[BEFORE:]


if __name__ == "__main__":
    for name, spec in SPECS.items():
        if not (path := HERE / "states" / f"{name}.json").exists():
            path.write_text(json.dumps(read_ranks(spec, 1, BEFORE)[1]) + "\n")
            lines = ",\n".join(map(json.dumps, read_ranks(spec, 1, BEFORE + AFTER)[0]))
            (HERE / "batches" / path.name).write_text(f"[\n{lines}\n]\n")
