"""Lines of plain text, and the elements of a JSON array."""

import json
import random

import pytest

from shmloader import DataError, Source, SpecError
from shmloader.cli.main import main
from shmloader.workers.formats import jsonarray, text
from support.converting import lines
from support.reading import read

pytestmark = pytest.mark.in_process


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_those_of_pythons_text_files(tmp_path, encoding, end):
    (path := tmp_path / "a.txt").write_bytes(
        end.join(["é, b", "", " c\x0c\u2028d"]).encode(encoding)
    )
    assert read(path) == {"text": ["é, b", "", " c\x0c\u2028d"]}


def test_another_encoding_is_named_left_out_or_given(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("a\né\nb\n".encode("cp1252"))
    with pytest.raises(DataError, match=r"line 2.*encoding"):
        read(path)
    assert read(path, on_error="mask")["text"] == ["a", "b"]
    assert read(Source(path, options={"encoding": "cp1252"})) == {"text": ["a", "é", "b"]}


def test_a_folder_of_text_leaves_out_its_notes_and_is_not_taken_for_captions(tmp_path):
    for name in ("a.txt", "README.txt", "vocab.txt", "run.py"):
        (tmp_path / name).write_text(f"{name}\n")
    (tmp_path / "b.txt").write_text("{b}\n")
    assert read(tmp_path) == {"text": ["a.txt", "{b}"]}
    assert read(Source(tmp_path / "*.py", format="text")) == {"text": ["run.py"]}
    (tmp_path / "a.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(SpecError, match='format="files"'):
        read(tmp_path)


def test_no_text_is_passed_over_for_a_name_that_a_subject_may_have_too(tmp_path):
    for name in ("algebra.txt", "statistics.txt", "config.py", "run.py", "a.md", "README.md"):
        (tmp_path / name).write_text(f"{name}\n")
    with pytest.raises(SpecError, match=r"statistics\.txt may hold rows"):
        read(tmp_path)
    assert read(Source(tmp_path, format="text"))["text"] == ["algebra.txt", "statistics.txt"]
    picked = Source(tmp_path / "*.{py,md}", format="text")
    assert sorted(read(picked)["text"]) == ["a.md", "config.py", "run.py"]


@pytest.mark.parametrize("content", ['[{"n": 1},\n{"n": 2}]', '{"n": 1}\n{"n": 2}\n'])
def test_a_command_tells_rows_of_json_from_a_spec_file(tmp_path, capsys, content):
    (tmp_path / "a.json").write_text(content)
    for given in ("a.json", "*.json"):
        assert main(["inspect", str(tmp_path / given), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["rows"] == 2


def random_value(rng, depth=0):
    if depth > 2 or rng.random() < 0.5:
        return rng.choice([1, 2.5, None, True, "".join(rng.choices('a"\\[]{},\né', k=4))])
    values = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return values if rng.random() < 0.5 else dict(zip('k"', values, strict=False))


@pytest.mark.parametrize("seed", range(4))
def test_a_random_array_gives_what_json_loads_does_or_is_refused(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(jsonarray, "_STEP_BYTES", 1 + seed * 3)
    monkeypatch.setattr(text, "SHARD_BYTES", 128)
    for trial in range(10):
        rows = [{"v": [{"x": random_value(rng)}]} for _ in range(6)]
        content = json.dumps(rows, indent=rng.choice([None, 1]), ensure_ascii=False)
        if trial % 2:
            place = rng.choice([n for n, mark in enumerate(content) if mark in '[]{}",'][3:])
            content = content[:place] + content[place + 1 :]
        (path := tmp_path / f"{trial}.json").write_text(content)
        try:
            expected = [row["v"] for row in json.loads(content)]
        except ValueError:
            with pytest.raises(DataError, match=rf"{trial}\.json"):
                read(path)
        else:
            assert read(path) == {"v": expected}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('[{"a": 1},\n 7]', "number 2, that is a number"),
        ('[{"a": 1}, {"a"', "number 2, that is cut short"),
        ('[{"a": 1}]\n[{"a": 2}]', "goes on where its array should end"),
    ],
)
def test_a_bad_array_is_refused_with_the_place(tmp_path, content, said):
    (path := tmp_path / "a.json").write_text(content)
    with pytest.raises(DataError, match=said):
        read(path)


def test_the_format_json_takes_json_lines_too(tmp_path):
    (tmp_path / "a.json").write_bytes(b'\xef\xbb\xbf[\r\n {"n": 1}\r\n]\r\n')
    (tmp_path / "b.jsonl").write_bytes(lines([{"n": 2}]))
    (tmp_path / "schema.json").write_text('[{"name": "n"}]')
    assert read(Source(tmp_path, format="json")) == {"n": [1, 2]}
