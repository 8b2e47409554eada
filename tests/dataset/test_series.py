"""`Series` gives the windows that pandas gives."""

import datetime
import io
import json

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from order.reference import read_ranks

from shmloader import (
    Balance,
    Client,
    Column,
    Image,
    Mix,
    Pack,
    Series,
    Source,
    Spec,
    SpecError,
    StateError,
)
from shmloader.cli.main import main
from support.data import public_data
from support.errors import raises_code
from support.reading import read, spoil, write
from support.stores import entries

LAYOUTS = ("by series", "by time", "backwards", "at random")


def windows(frame, series, column="id"):
    by, time = list(series.columns), [series.time] if series.time else []
    frame = frame.sort_values(by + time, kind="stable") if by + time else frame
    groups = [group for _, group in frame.groupby(by)] if by else [frame]
    return [
        group[column].iloc[start : start + series.length].tolist()
        for group in groups
        for start in range(0, len(group) - series.length + 1, series.stride)
    ]


def panel(layout, lengths=(40, 3, 0, 25, 61, 8), seed=0):
    """Times have gaps and ties. Ids count the rows as they are stored."""
    rng = np.random.default_rng(seed)
    keys = np.repeat(np.arange(len(lengths)), lengths)
    times = np.concatenate([np.cumsum(rng.integers(0, 3, n)) - 9 for n in lengths])
    frame = pd.DataFrame({"key": keys - 2, "name": [f"s{key}" for key in keys], "t": times})
    if layout == "by time":
        frame = frame.sort_values("t", kind="stable")
    elif layout != "by series":
        frame = frame[::-1] if layout == "backwards" else frame.sample(frac=1, random_state=seed)
    return frame.reset_index(drop=True).assign(id=np.arange(len(frame), dtype=np.int32))


def saved(folder, frame, files=3, group_rows=11):
    for number, rows in enumerate(np.array_split(np.arange(len(frame)), files)):
        table = pa.Table.from_pandas(frame.iloc[rows], preserve_index=False)
        write(folder / f"part-{number}.parquet", table, row_group_size=group_rows)
    return folder


def epoch(spec, name="id", **options):
    with Client(spec, output="numpy", **options) as client:
        batches = list(client)
        assert len(batches) == len(client)
    return [
        row
        for batch in batches
        for row, is_real in zip(batch[name].tolist(), batch.get("_mask", [1] * 9999), strict=False)
        if is_real
    ]


@pytest.mark.parametrize("seed", range(48))
def test_the_windows_are_those_of_pandas(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame = panel(LAYOUTS[seed % 4], rng.integers(1, 90, rng.integers(1, 12)), seed)
    frame["half"] = frame["t"] > 20
    series = Series(
        int(rng.choice([1, 2, 5, 17])),
        by=[None, "key", "name", ["name", "half"]][rng.integers(4)],
        time=[None, "t", "t"][rng.integers(3)],
        stride=int(rng.choice([1, 1, 3, 20])),
    )
    filters = rng.random() < 0.4
    spec = Spec(
        saved(tmp_path, frame, rng.integers(1, 5), rng.choice([7, 40, 1000])),
        int(rng.integers(1, 30)),
        columns=["id", "name", "t"],
        series=series,
        shuffle=[False, True, "global"][seed % 3],
        shuffle_window=[None, 2048][rng.integers(2)],
        remainder=["keep", "pad"][rng.integers(2)],
        filter=pc.bit_wise_and(pc.field("id"), 3) > 0 if filters else None,
    )
    expected = windows(frame[frame["id"] % 4 > 0] if filters else frame, series)
    found = epoch(spec)
    assert sorted(found) == sorted(expected)
    for name in ("name", "t"):
        assert epoch(spec, name) == [frame[name][ids].tolist() for ids in found]


@pytest.mark.parametrize("by", ["key", "name"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_without_a_shuffle_they_come_series_by_series_and_only_disorder_needs_a_store(
    tmp_path, layout, by
):
    frame, series = panel(layout), Series(4, by=by, time="t")
    spec = Spec(saved(tmp_path / "data", frame), 16, series=series)
    with Client(spec, output="numpy") as client:
        assert client.element_spec["id"].shape == (16, 4)
        assert [row for batch in client for row in batch["id"].tolist()] == windows(frame, series)
        assert (client.stats()["store"] is None) == (layout == "by series")


def test_whole_series_in_any_order_of_names_are_read_as_they_are_stored(tmp_path):
    source = write(tmp_path / "a.parquet", {"k": list("zzzaam"), "id": range(6)}, row_group_size=2)
    assert read(source, series=Series(2, by="k"))["id"] == [[0, 1], [1, 2], [3, 4]]


def test_files_and_partitions_name_series(tmp_path):
    for store in (0, 1):
        write(tmp_path / f"store={store}" / "a.parquet", {"id": np.arange(3) + 10 * store})
    for by in ("_file", "store"):
        found = read(tmp_path, series=Series(2, by=by), columns=["id", "_row"])
        assert found == {"id": [[0, 1], [1, 2], [10, 11], [11, 12]], "_row": [[0, 1], [1, 2]] * 2}


def day(number):
    return datetime.datetime(1500, 1, 1) + datetime.timedelta(days=400 * number)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([3, -1], pa.int8()), pa.array([0.5, -np.inf])),
        (pa.array([2**60 + 3, 2**60 + 1]), pa.array([2**60 + 2, -(2**63)])),
        (pa.array([2**64 - 1, 2**64 - 3], pa.uint64()), pa.array([2**64 - 2, 0], pa.uint64())),
        (pa.array([3, -1], pa.timestamp("ms")), pa.array([5, -(10**7)], pa.timestamp("ns"))),
        (pa.array([day(3).date(), day(1).date()]), pa.array([day(2).date(), day(0).date()])),
        (
            pa.array(["2020-01-01T03:00Z", "2020-01-01T09:00+08:00"]),
            pa.array(["2020-01-01T02:00Z", "2019-12-31T00:00Z"]).dictionary_encode(),
        ),
    ],
)
def test_times_are_ordered_by_value_whatever_types_the_files_have(tmp_path, first, second):
    write(tmp_path / "a.parquet", {"t": first, "k": pa.array([7, 7], pa.int32()), "id": [3, 1]})
    write(tmp_path / "b.parquet", {"t": second, "k": [7.0, 7.0], "id": [2, 0]})
    found = read(tmp_path, series=Series(4, by="k", time="t"), columns=["id"])
    assert found["id"] == [[0, 1, 2, 3]]


def test_names_that_start_alike_are_different_series(tmp_path):
    pairs = [("a", "bc"), ("ab", "c"), ("a\0", "bc"), ("", ""), ("x" * 300, ""), ("x" * 301, "")]
    columns = {"a": [a for a, _ in pairs] * 2, "b": [b for _, b in pairs] * 2, "id": range(12)}
    found = read(write(tmp_path / "a.parquet", columns), series=Series(2, by=["a", "b"]))
    assert sorted(found["id"]) == [[n, n + 6] for n in range(6)]


@pytest.mark.parametrize("role", ["by", "time"])
@pytest.mark.parametrize("missing", [None, float("nan")])
def test_a_row_without_a_key_is_named_and_can_be_filtered_out(tmp_path, role, missing):
    source = write(tmp_path / "a.parquet", {"k": [1.0, missing, 1.0], "id": [0, 1, 2]})
    fields = {"series": Series(2, **{role: "k"}), "columns": ["id"]}
    with raises_code("null_value", 'a.parquet, row 1, column "k"'):
        read(source, **fields)
    assert read(source, filter=~pc.field("k").is_null(nan_is_null=True), **fields)["id"] == [[0, 2]]


def test_keys_that_give_no_order_are_refused(tmp_path):
    source = write(tmp_path / "a.parquet", {"t": ["9/1/2020", "10/1/2020"], "l": [[1], [2]]})
    with raises_code("bad_data", "ISO 8601"):
        read(source, series=Series(2, time="t"))
    with raises_code("invalid_argument", 'by "l" is list'):
        read(source, series=Series(2, by="l"))
    with raises_code("unknown_column"):
        read(source, series=Series(2, time="when"))


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_series_that_are_all_too_short_give_no_batch_and_say_why(tmp_path, caplog, shuffle):
    source = saved(tmp_path, panel("by time"))
    assert epoch(Spec(source, 4, series=Series(62, by="key"), shuffle=shuffle)) == []
    assert "longest series has 61" in caplog.text


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("shuffle", [True, "global"])
@pytest.mark.parametrize("steps", [None, 5])
def test_ranks_share_a_mix_and_a_state_resumes_it_on_others(tmp_path, layout, shuffle, steps):
    frames = [panel(layout), panel("at random", seed=1)]
    frames[1]["id"] += 1000
    sources = [saved(tmp_path / str(n), frame) for n, frame in enumerate(frames)]
    series, lanes = Series(3, by="key", time="t"), 2 if shuffle is True else None
    spec = Spec(
        Mix(sources, [1, 1]),
        12,
        columns=["id"],
        series=series,
        shuffle=shuffle,
        shuffle_window=1024,
        lanes=lanes,
        steps_per_epoch=steps,
    )
    whole, _ = read_ranks(spec, 1, 21)
    first, state = read_ranks(spec, 2, 8)
    assert first + read_ranks(spec, 3, 13, state)[0] == whole
    drawn = [tuple(row) for batch in whole for row in batch["id"]]
    assert len(set(drawn)) == len(drawn) == 252
    assert set(drawn) <= {tuple(row) for frame in frames for row in windows(frame, series)}


def test_a_state_is_refused_by_another_series_of_as_many_examples(tmp_path):
    source = saved(tmp_path, panel("at random"))
    _, state = read_ranks(Spec(source, 4, series=Series(3, by="key", time="t")), 1, 1)
    with pytest.raises(StateError, match="the Series differs"):
        read_ranks(Spec(source, 4, series=Series(3, by="key")), 1, 1, state)


def test_no_series_goes_on_from_one_joined_source_into_the_next(tmp_path):
    frames, series = [panel("by series"), panel("by time")], Series(5, time="t")
    sources = [saved(tmp_path / str(n), frame) for n, frame in enumerate(frames)]
    spec = Spec(Mix(sources, [1, 9]), 8, series=series, shuffle=True).for_evaluation()
    assert epoch(spec) == windows(frames[0], series) + windows(frames[1], series)


def doubled(table):
    return table.append_column("twice", pc.multiply(table["id"], 2))


@pytest.mark.parametrize("prepare", [None, doubled])
def test_a_split_keeps_series_whole(tmp_path, prepare):
    frame, series = panel("by time", [9] * 30), Series(4, by="name", time="t")
    spec = Spec(saved(tmp_path, frame), 8, series=series, prepare=prepare)
    parts = [epoch(part) for part in spec.split([0.5, 0.5])]
    assert sorted(parts[0] + parts[1]) == sorted(windows(frame, series))
    names = [{frame["name"][row[0]] for row in part} for part in parts]
    assert all(names)
    assert names[0].isdisjoint(names[1])
    assert spec.split([0.5, 0.5]) == spec.split([0.5, 0.5], by="name")


def test_what_would_cut_a_series_or_has_no_meaning_for_one_is_refused():
    with pytest.raises(SpecError, match="has no by"):
        Spec("data", 4, series=Series(2)).split([0.5, 0.5])
    with pytest.raises(SpecError, match=r"by=\['day', 'k'\]"):
        Spec("data", 4, series=Series(2, by="k")).split([0.5, 0.5], by="day")
    for fields in ({"pack": Pack("tokens", 4)}, {"balance": Balance("k")}):
        with pytest.raises(SpecError, match="Series"):
            Spec("data", 4, series=Series(2), **fields)
    for arguments in ({"length": 0}, {"length": 2, "stride": 0}, {"length": 2, "by": []}):
        with pytest.raises(SpecError, match="Series'"):
            Series(**arguments)


def test_json_lines_keep_the_keys_that_are_no_outputs(tmp_path):
    frame, series = panel("by time"), Series(3, by="name", time="t")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    source = Source(tmp_path / "a.jsonl", filter=[("id", "<", 99)])
    assert epoch(Spec(source, 8, columns=["id"], series=series)) == windows(frame[:99], series)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_lists_of_every_shape_have_an_axis_of_steps(tmp_path, layout):
    frame, series = panel(layout), Series(3, by="key", time="t")
    frame["l"] = [[n] * (n % 4) for n in frame["id"]]
    columns = {
        "id": "id",
        "pair": ["id", "t"],
        "fixed": Column("l", length=2),
        "longest": Column("l", length="longest"),
        "flat": Column("l", ragged=True),
        "host": Column("l", host=True),
    }
    spec = Spec(saved(tmp_path, frame), 4, columns=columns, series=series, remainder="drop")
    with Client(spec, output="numpy", rank=1, world_size=2) as client:
        assert client.element_spec["longest"].shape == (2, 3, None)
        for batch in client:
            ids = batch["id"]
            np.testing.assert_array_equal(batch["pair"][..., 1], frame["t"].to_numpy()[ids])
            assert batch["host"].to_pylist() == [frame["l"][row].tolist() for row in ids]
            for name, width in (("fixed", 2), ("longest", batch["longest"].shape[2])):
                is_real = np.arange(width) < ids[..., None] % 4
                np.testing.assert_array_equal(batch[name], ids[..., None] * is_real)
                np.testing.assert_array_equal(batch[f"{name}_length"], np.minimum(ids % 4, width))
            np.testing.assert_array_equal(batch["flat"], np.repeat(ids, ids.ravel() % 4))
            np.testing.assert_array_equal(np.diff(batch["flat_offsets"]), ids.ravel() % 4)


def test_an_examples_images_share_a_crop_and_a_bad_one_masks_it(tmp_path):
    def encoded(number):
        pixels = np.zeros((32, 32, 3), np.uint8)
        pixels[..., 0], pixels[..., 1] = number, np.arange(32) * 8
        PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        return file.getvalue() if number != 7 else b"no image"

    source = write(tmp_path / "a.parquet", {"id": range(12), "png": list(map(encoded, range(12)))})
    columns = {"id": "id", "x": Image("png", 8, crop="random", flip=True)}
    spec = Spec(source, 10, columns=columns, series=Series(3), on_error="mask")
    with Client(spec, output="numpy") as client:
        (batch,) = client
    real, pixels = batch["_mask"], batch["x"]
    assert (pixels.shape, real.tolist()) == ((10, 3, 8, 8, 3), [7 not in r for r in batch["id"]])
    np.testing.assert_array_equal(pixels[real, :, 0, 0, 0], batch["id"][real])
    assert (pixels[real, :, ..., 1] == pixels[real, :1, ..., 1]).all()
    assert len({crop.tobytes() for crop in pixels[real, 0, ..., 1]}) > 3


@pytest.mark.parametrize("times", [np.arange(40), -np.arange(40)], ids=["in place", "sorted"])
def test_corrupt_values_mask_their_examples_and_corrupt_keys_leave_no_gap(tmp_path, times):
    frame, series = pd.DataFrame({"id": np.arange(40), "t": times}), Series(2, time="t")
    source = saved(tmp_path, frame, 1, 10) / "part-0.parquet"
    spoil(source, 2)
    spec = Spec(source, 8, columns=["id"], series=series, on_error="mask")
    sound = [row for row in windows(frame, series) if not any(20 <= n < 30 for n in row)]
    assert epoch(spec) == sound
    spoil(source, 1, column=1)
    with raises_code("corrupt_file", "gap"):
        epoch(spec)


@pytest.mark.parametrize("shuffle", [False, True, "global"])
@pytest.mark.parametrize("is_by_time", [False, True])
def test_data_beyond_memory_is_not_copied_for_each_example(tmp_path, shuffle, is_by_time):
    key, time = np.divmod(np.arange(60_000, dtype=np.int32), 3000)
    order = np.argsort(time, kind="stable") if is_by_time else slice(None)
    values = np.repeat((key * 3000 + time)[order, None], 16, axis=1)
    x = pa.FixedSizeListArray.from_arrays(values.ravel(), 16)
    columns = {"k": key[order], "t": time[order], "x": x}
    source = write(tmp_path / "a.parquet", columns, row_group_size=2000)
    series = Series(48, by="k", time="t", stride=5)
    spec = Spec(source, 32, columns=["x"], series=series, shuffle=shuffle)
    options = {"memory": "2MiB", "store": tmp_path / "store"}
    with Client(spec, output="numpy", **options) as client:
        found = np.concatenate([batch["x"][:, :, -1].copy() for batch in client])
        assert client.stats()["store"]["bytes"] < 3 * values.nbytes
    firsts = (np.arange(20)[:, None] * 3000 + np.arange(0, 2953, 5)).ravel()
    np.testing.assert_array_equal(found[found[:, 0].argsort()], firsts[:, None] + np.arange(48))


@pytest.mark.real_pool
def test_sorted_rows_that_the_store_loses_are_made_again_and_reach_jax(tmp_path):
    frame, series = panel("at random"), Series(4, by="name", time="t")
    spec = Spec(saved(tmp_path / "data", frame), 8, columns=["t"], series=series)
    with Client(spec, store=tmp_path / "store", workers=1, prefetch=0) as client:
        for path in entries(tmp_path / "store"):
            path.unlink()
        assert [row for b in client for row in b["t"].tolist()] == windows(frame, series, "t")


def test_inspect_counts_the_examples_of_a_spec_file(tmp_path, capsys):
    frame = panel("by time")
    saved(tmp_path / "data", frame)
    (file := tmp_path / "spec.toml").write_text(
        'source = "data"\nbatch_size = 8\nseries = {length = 4, by = ["key"], time = "t"}\n'
    )
    assert main(["inspect", str(file), "--json", "--verify"]) == 0
    report, count = json.loads(capsys.readouterr().out), len(windows(frame, Spec.load(file).series))
    assert (report["rows"], report["sources"][0]["examples"]) == (len(frame), count)
    assert {tuple(column["shape"]) for column in report["columns"]} == {(8, 4)}
    main(["inspect", str(file)])
    assert f"{count} examples, sorted into the store" in capsys.readouterr().out


def test_a_robots_episodes_give_chunks_of_actions():
    source = public_data("series") / "robot_episodes.parquet"
    series = Series(16, by="episode_index", time="timestamp", stride=4)
    expected = windows(pq.read_table(source).to_pandas(), series, "action")
    found = epoch(Spec(source, 32, columns=["action"], series=series), "action")
    np.testing.assert_array_equal(found, np.array(expected))


@pytest.mark.parametrize("by", [None, "day_of_week", ["month", "date_of_month"]])
def test_daily_births_give_windows_by_the_day_the_week_and_the_year(by):
    source, series = public_data("series") / "US_births_2000-2014_SSA.csv", Series(7, by=by)
    expected = windows(pd.read_csv(source), series, "births")
    assert epoch(Spec(source, 512, columns=["births"], series=series), "births") == expected
