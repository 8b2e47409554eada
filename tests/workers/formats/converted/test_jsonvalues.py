"""Nested JSON comes out as `json.loads` gives it, and costs what its values do."""

import json
import random

import pyarrow as pa
import pytest

from shmloader import DataError
from shmloader.dataset import convert
from shmloader.jsontype import JSON, json_array
from shmloader.workers.formats import jsonvalues
from shmloader.workers.formats import text as text_format
from shmloader.workers.schema.jsontypes import exact_array
from support.converting import converted, lines, rows_of, shards
from support.jsonrows import expected, random_rows, written


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.jsonl"


@pytest.mark.parametrize("seed", range(150))
def test_nested_values_and_their_fields_are_those_of_json_loads(path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(jsonvalues, "_PROBE_BYTES", rng.choice([60, 1 << 15]))
    content = lines(random_rows(rng))
    rows = list(map(json.loads, content.splitlines()))
    for names in (None, ["x.a", "x.b.a", "y"]):
        (table,), _ = converted(path, content, names=names)
        assert "y" in table.column_names
        for name in names or rows[0]:
            found = table[name].to_pylist() if name in table.column_names else [None] * len(rows)
            wanted = expected(rows, name)
            is_nested = any(isinstance(value, list | dict) for value in wanted)
            assert written(found) == written(wanted) if is_nested else found == wanted


@pytest.mark.parametrize(
    "values",
    [
        [{"a": 1}, {"b": 1}],
        [{"a": 1, "b": 1}, {"b": 1, "a": 1}],
        [{"a": None}, {}],
        [{"a": 2}, {"a": 0.5}],
        [[2, 0.5], [2.0]],
        [[-0.0, 1e22], [0]],
        [[0, 4, "PLACE"]],
        [[0.5], [2**53 + 1]],
        [{"a": 10**30}],
        [1, "a", None, True],
    ],
    ids=json.dumps,
)
def test_what_a_struct_or_list_would_change_is_json(path, values):
    (table,), _ = converted(path, lines({"x": value} for value in values))
    assert table["x"].type == JSON
    assert written(table["x"].to_pylist()) == written(values)


@pytest.mark.parametrize(
    "values",
    [
        [[{"role": "user", "name": None}], [], None, [{"role": "tool", "name": "a"}]],
        [[1, 2], [], [3]],
        [[0.0, 1.0], [], [1e-7, -2.0]],
    ],
    ids=json.dumps,
)
def test_what_is_all_alike_stays_a_plain_arrow_column(path, values):
    (table,), _ = converted(path, lines({"x": value} for value in values))
    assert table["x"].combine_chunks().equals(pa.array(values))


def test_a_key_that_is_written_with_escapes_is_the_same_key(path):
    content = b'{"\\u0078": {"a": 1}, "\\u00e9": {"a": 1}}\n{"x": {"b": 2}, "\xc3\xa9": {"b": 2}}\n'
    for name in ("x", "é"):
        assert rows_of(path, content, names=[name]) == [{name: {"a": 1}}, {name: {"b": 2}}]


def test_json_gives_its_values_to_numpy_pandas_and_an_index():
    values = [[{"a": 1}, 2], [{"b": 1}, 2], None]
    array = json_array(values)
    assert [array[0].as_py(), *array[1:].to_numpy(zero_copy_only=False)] == values
    pytest.importorskip("pandas")
    table = pa.table({"x": array})
    assert table.to_pandas()["x"].tolist() == table["x"].to_pandas().tolist() == values
    assert pa.Table.from_pandas(table.to_pandas()[1:])["x"].to_pylist() == values[1:]


def test_what_a_function_returns_is_json_only_if_json_can_hold_it():
    calls = [{"a": 2}, {"b": 0.5}]
    assert written(exact_array(calls, keeps_objects=True).to_pylist()) == written(calls)
    assert exact_array([{"a": b"1"}, {"b": 1}], keeps_objects=True).type != JSON
    with pytest.raises(pa.ArrowException):
        exact_array([{1: "a"}, "b"], keeps_objects=True)


@pytest.mark.parametrize("keys", [600, 10**6], ids=["optional keys", "keys that are data"])
@pytest.mark.parametrize("nest", [lambda each: each, lambda each: {"in": each}], ids=["top", "in"])
def test_rare_keys_take_room_only_where_they_are(path, keys, nest):
    rng = random.Random(0)
    rows = [{"id": n} | nest({f"k{rng.randrange(keys)}": n}) for n in range(25_000)]
    # The first lines do not give them away.
    content = lines([{"id": 0, "pad": "x" * 40_000}, *rows])
    name = ".".join(filter(None, ["in" * ("in" in rows[0]), [*rows[7].get("in", rows[7])][-1]]))
    (table,), _ = converted(path, content, names=["id", name])
    assert table[name].to_pylist()[1:] == expected(rows, name)
    if keys > 1000 and "in" not in rows[0]:
        with pytest.raises(DataError, match=r"different keys.*columns="):
            shards(path, content, masks=True)
    else:
        (file,), _ = shards(path, content)
        assert file.size < 2 * len(content)


def test_keys_that_are_not_read_are_not_stored(path):
    row = {"id": 1, "text": "x" * 1000, "meta": {"lang": "en", "html": "x" * 1000}}
    (file,), _ = shards(path, content := lines([row] * 500), names=["id", "meta.lang"])
    assert file.size < len(content) / 50


def test_without_masks_no_line_after_a_bad_one_is_parsed(path, monkeypatch):
    seen, parse = [], jsonvalues._row
    monkeypatch.setattr(jsonvalues, "_row", lambda line: seen.append(line) or parse(line))
    with pytest.raises(DataError, match="line 1, is not valid JSON"):
        converted(path, b"x\n" * 1000)
    assert seen == [b"x"]


@pytest.mark.parametrize("step", [2, 3, 1000])
def test_a_line_of_too_many_values_is_refused_whatever_its_text_holds(path, monkeypatch, step):
    for module in (text_format, convert):
        monkeypatch.setattr(module, "SHARD_BYTES", 200)
    monkeypatch.setattr(jsonvalues, "MOST_LINE_VALUES", 20)
    monkeypatch.setattr(jsonvalues, "_STEP_BYTES", step)
    row = {"text": '\\",[{:' * 30 + "\\", "n": [0] * 16}
    assert rows_of(path, lines([row])) == [row]
    with pytest.raises(DataError, match=r"line 2, is over the limit of .* values"):
        converted(path, lines([row, row | {"n": [0] * 17}]))


@pytest.mark.parametrize(
    ("second", "is_parsed"),
    [
        ('{"m": [{"role": "\\"text\\": ", "text": null}, null], "id": 2}', False),
        ('{"m": [{"text": "b", "role": "a"}]}', True),
        ('{"m": [{"role": "\\"text\\":"}]}', True),
        ('{"m": [{"text" : "b", "role" : "a"}]}', True),
        ('{"m": [{"\\u0074ext": "b", "role": "a"}]}', True),
        ('{"m": [{"role": "a"}], "text": "b"}', True),
        ('{"m": [{"role": "a"}], "\\"text": "b"}', True),
    ],
)
def test_objects_are_parsed_again_only_if_their_keys_may_differ(
    tmp_path, monkeypatch, second, is_parsed
):
    calls, members = [], jsonvalues._members
    monkeypatch.setattr(jsonvalues, "_members", lambda *given: calls.append(1) or members(*given))
    texts = ['{"id": 1, "m": [{"role": "a", "text": "b"}]}', second]
    rows = rows_of(tmp_path / "a.jsonl", "\n".join(texts).encode())
    assert written(row["m"] for row in rows) == written(json.loads(text)["m"] for text in texts)
    assert bool(calls) == is_parsed
