"""The order and the state are stored formats: these files must keep giving these batches.

A state holds a hash of the data's footers, so the data is committed too. A failure here means that
users' checkpoints would break: raise `state.VERSION` and migrate, and leave these files alone.
To record a new case, add it to `SPECS` and run this file with `tests` on the import path.
"""

import json
from pathlib import Path

import pytest
from order.reference import from_the_start, read_ranks

from shmloader import Balance, Buckets, Mix, Pack, Spec, Subset

HERE = Path(__file__).parent
ROWS, ARROW, WEB = (HERE / "data" / name for name in ("rows", "arrow", "web"))
BUNDLES = HERE / "data" / "bundles"
BEFORE, AFTER = 3, 9
WHOLE = Pack("tokens", 8, eos=1, split=False, overlong="split")


def draw(batch, rng):
    return {"id": batch["id"], "bits": rng.bit_generator.random_raw(len(batch["id"])) >> 40}


def shuffled(source=ROWS, **settings):
    return Spec(source, 12, **{"columns": ["id"], "shuffle": True, "seed": 7, **settings})


def packed(source=WEB, **settings):
    return Spec(source, 4, pack=Pack("tokens", 8, eos=1), shuffle=True, seed=7, **settings)


def bucketed(shuffle):
    buckets = Buckets("tokens", [3, 6, 9], budget=24, multiple=2, overlong="truncate")
    return Spec(WEB, 6, buckets=buckets, shuffle=shuffle, seed=7, remainder="pad")


def staged(**settings):
    weights = {0: [0, 3, 1], 2: [2, 0, 5], 7: [1, 1, 1]}
    mix, sizes = Mix([ROWS / "part-1.parquet", ROWS, ARROW], weights), {0: 4, 1: 6, 9: 12}
    return Spec(mix, sizes, columns=["id"], seed=7, steps_per_epoch=5, **settings)


SPECS = {
    "file_order": Spec(ROWS, 12, columns=["id"]),
    "one_window": shuffled(),
    "windows": shuffled(shuffle_window=96),
    "windows_with_host_columns": shuffled(columns=None, shuffle_window=600),
    "arrow_windows": shuffled(ARROW, shuffle_window=96),
    "lanes": shuffled(shuffle_window=64, lanes=4, remainder="pad"),
    "steps_per_epoch": shuffled(shuffle_window=96, lanes=3, steps_per_epoch=5),
    "filter": shuffled(shuffle_window=96, filter=[("day", "!=", 1)], remainder="drop"),
    "transform": shuffled(transform=draw),
    "pack": packed(),
    "pack_windows": packed(shuffle_window=300, lanes=2),
    "mix": shuffled(Mix([ROWS, ARROW, ROWS / "part-1.parquet"], [5, 3, 2]), steps_per_epoch=4),
    "global": shuffled(shuffle="global", remainder="pad"),
    "global_pack": Spec(WEB, 4, pack=Pack("tokens", 8, eos=1), shuffle="global", seed=7),
    "global_mix": shuffled(Mix([ROWS, ARROW], [2, 1]), shuffle="global", steps_per_epoch=4),
    "balance": shuffled(shuffle="global", balance=Balance("day", {0: 1, 1: 2, 2: 4})),
    "subset": shuffled(shuffle="global", subset=Subset(0.1, 0.7, seed=3)),
    "subset_by_number": shuffled(subset=Subset(0.3, 0.8, "id")),
    "subset_by_text": shuffled(subset=Subset(0.3, 0.8, "name")),
    "subset_by_group": shuffled(subset=Subset(0, 0.6, "_group")),
    "buckets": bucketed("global"),
    "buckets_in_file_order": bucketed(False),
    "whole": Spec(WEB, 4, pack=WHOLE),
    "whole_global": Spec(WEB, 4, pack=WHOLE, shuffle="global", seed=7),
    "whole_windows": Spec(BUNDLES, 4, pack=WHOLE, shuffle=True, shuffle_window=20_000),
    "schedule": staged(shuffle=True, shuffle_window=96, lanes=2),
    "global_schedule": staged(shuffle="global"),
    "packed_mix": HERE / "packed_mix.toml",
}


def saved(folder, name):
    return json.loads((HERE / folder / f"{name}.json").read_text())


@pytest.mark.parametrize("name", SPECS)
def test_a_committed_state_brings_its_order_from_the_start_and_is_saved_as_it_was(name):
    batches, state = from_the_start(SPECS[name], saved("states", name), BEFORE)
    assert batches == saved("batches", name)[:BEFORE]
    assert state == saved("states", name)


@pytest.mark.parametrize("name", SPECS)
def test_a_committed_state_is_followed_by_the_recorded_batches(name):
    batches, _ = read_ranks(SPECS[name], 1, AFTER, saved("states", name))
    assert batches == saved("batches", name)[BEFORE:]


if __name__ == "__main__":
    for name, spec in SPECS.items():
        if not (path := HERE / "states" / f"{name}.json").exists():
            path.write_text(json.dumps(read_ranks(spec, 1, BEFORE)[1]) + "\n")
            lines = ",\n".join(map(json.dumps, read_ranks(spec, 1, BEFORE + AFTER)[0]))
            (HERE / "batches" / path.name).write_text(f"[\n{lines}\n]\n")
