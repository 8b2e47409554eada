"""CSV as people save it gives the rows of a clean file, or an error that names the option."""

import csv
import gzip
import io
import random
import re

import pyarrow as pa
import pytest

from shmloader import Client, Column, DataError, Source, Spec, SpecError
from shmloader.workers.formats import csv as csv_format
from support.data import public_data

pytestmark = pytest.mark.in_process

CLEAN = "id,zip,city,price\n1,007,Oslo,1.5\n2,123,Malmö,\n3,450,Rome,2500.25\n"
ROWS = {
    "id": [1, 2, 3],
    "zip": ["007", "123", "450"],
    "city": ["Oslo", "Malmö", "Rome"],
    "price": [1.5, None, 2500.25],
}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def table_of(source, **fields):
    with Client(Spec(source, 1, fill=0, **fields), output="numpy") as client:
        names = [name for name in next(iter(client)) if name != "_mask"]
    columns = {name: Column(name, host=True) for name in names}
    with Client(Spec(source, 10_000, columns=columns, **fields), output="numpy") as client:
        (batch,) = client
        return pa.table({name: batch[name].to_pylist() for name in names})


@pytest.fixture
def rows(tmp_path):
    def rows(content, name="a.csv", on_error="raise", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source = Source(tmp_path / name, options=options or None)
        return table_of(source, on_error=on_error).to_pydict()

    return rows


SAVED = {
    "clean": CLEAN,
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("2500", "2.500"),
    "quoted thousands": CLEAN.replace("2500.25", '"2,500.25"'),
    "Excel's hint": "sep=;\n" + GERMAN,
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", ", "),
    "spaces before quotes": re.sub(r"[^\W\d]+", r'"\g<0>"', CLEAN).replace(",", ", "),
    "blank rows": "\n" + CLEAN.replace("\n2", "\n\n,,,\n  \n2") + ",,,\n\n",
    "title": "Prices, 2024\n\n" + GERMAN,
    "padded title": "Prices,,,\n" + CLEAN,
    "last delimiter": CLEAN.replace("\n", ",\n"),
    "NA": CLEAN.replace("ö,", "ö,NA"),
    "joined": CLEAN.replace("\n3", "\nid,zip,city,price\n3"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(rows, how):
    assert repr(rows(SAVED[how])) == repr(ROWS)


@pytest.mark.parametrize(
    ("content", "said", "options", "expected"),
    [
        (CLEAN.encode("cp1252"), "line 3.*encoding", {"encoding": "cp1252"}, ROWS),
        (CLEAN.encode("utf-16-le"), "encoding", {"encoding": "utf-16-le"}, ROWS),
        (CLEAN.partition("\n")[2], "names", {"names": list(ROWS)}, ROWS),
        (
            "a,b;c\n1,2;3\n",
            "delimiter",
            {"delimiter": ";", "decimal": ","},
            {"a,b": [1.2], "c": [3]},
        ),
        ("a;b\n1,234;x\n", "decimal", {"decimal": "."}, {"a": [1234.0], "b": ["x"]}),
        ("a;b\n1.234;x\n", "decimal", {"decimal": "."}, {"a": [1.234], "b": ["x"]}),
        ("a\tb\n3,12\tx\n", "types", {"types": {"a": "string"}}, {"a": ["3,12"], "b": ["x"]}),
        (
            'a\tb\n"Hi" he said\t1\n',
            "line 2.*quotes",
            {"quotes": False},
            {"a": ['"Hi" he said'], "b": [1]},
        ),
        (
            "Words\nen,fr\nyes,oui\n",
            "skip_lines",
            {"skip_lines": 1},
            {"en": ["yes"], "fr": ["oui"]},
        ),
        (
            "ham,hi\nspam,buy\nham,yo\n",
            "names",
            {"skip_lines": 0},
            {"ham": ["spam", "ham"], "hi": ["buy", "yo"]},
        ),
    ],
)
def test_what_is_ambiguous_is_an_error_whose_option_settles_it(
    rows, content, said, options, expected
):
    with pytest.raises((DataError, SpecError), match=said):
        rows(content)
    assert rows(content, **options) == expected


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1 -2 +3 NA", [1, -2, 3, None]),
        ("1 2 2.5 1e3 -inf", [1.0, 2.0, 2.5, 1000.0, -float("inf")]),
        ("1 2 007", ["1", "2", "007"]),
        ("1 2 x NA", ["1", "2", "x", "NA"]),
        ("TRUE false", [True, False]),
        ("2024-01-02 0x1F", ["2024-01-02", "0x1F"]),
        (f"1 {2**63}", ["1", str(2**63)]),
        (f"0.5 {2**53 + 1}", ["0.5", str(2**53 + 1)]),
    ],
)
def test_a_type_suits_the_whole_file_and_changes_no_value(rows, monkeypatch, cells, values):
    monkeypatch.setattr(csv_format, "SHARD_BYTES", 4)
    monkeypatch.setattr(csv_format, "_KEPT_BYTES", 4)
    assert repr(rows("a\n" + cells.replace(" ", "\n"))["a"]) == repr(values)


def test_repeated_and_empty_names_give_columns_of_their_own(rows):
    assert rows(",a,a\n0,x,y\n") == {"Unnamed: 0": [0], "a": ["x"], "a_1": ["y"]}


def test_na_is_missing_among_text_only_if_the_quotes_or_an_option_say_so(rows):
    assert rows('"n","land"\n1,"NA"\n2,NA\n')["land"] == ["NA", None]
    assert rows("n,land\n1,NA\n?,?\n", nulls=["?"]) == {"n": [1, None], "land": ["NA", None]}


def test_a_row_of_another_width_is_named_or_left_out(rows):
    content = 'a,b\n1,"x\ny"\n2\n3,z\n4,z\n'
    with pytest.raises(DataError, match="line 4, has 1 cell,"):
        rows(content)
    assert rows(content, on_error="mask")["a"] == [1, 3, 4]


def test_a_quote_that_is_never_closed_swallows_no_rows(rows):
    with pytest.raises(DataError, match="line 3"):
        rows('a,b\n1,x\n2,"y\n3,z\n')


@pytest.mark.parametrize("seed", range(4))
def test_random_text_is_read_as_pythons_reader_does_or_refused_as_it_is(rows, monkeypatch, seed):
    monkeypatch.setattr(csv_format, "SHARD_BYTES", 32)
    rng = random.Random(seed)
    for trial in range(12):
        cells = ["x" + "".join(rng.choices('a,;"\n\r é', k=rng.randrange(5))) for _ in range(12)]
        csv.writer(sink := io.StringIO()).writerows(zip(cells[::2], cells[1::2], strict=True))
        text = sink.getvalue()
        if trial % 2:
            place = rng.randrange(len(text))
            text = text[:place] + rng.choice(['"', ""]) + text[place + 1 :]
        options = {"name": f"{trial}.csv", "names": ["a", "b"], "delimiter": ","}
        try:
            records = [*csv.reader(io.StringIO(text, newline=""), strict=True)]
            a, b = zip(*(each for each in records if "".join(each).strip(" ")), strict=True)
        except (csv.Error, ValueError):
            with pytest.raises(DataError):
                rows(text, **options)
        else:
            assert rows(text, **options) == {
                "a": [v or None for v in a],
                "b": [v or None for v in b],
            }


@pytest.mark.parametrize(
    ("path", "encoding"),
    [
        ("csv/avengers.csv", "latin-1"),
        ("csv/chicago_taxi.csv", None),
        ("csv/thanksgiving-2015-poll-data.csv", None),
        ("series/US_births_2000-2014_SSA.csv", None),
    ],
)
def test_published_files_give_what_pandas_reads(path, encoding):
    pandas = pytest.importorskip("pandas")
    folder, name = path.split("/")
    path = public_data(folder) / name
    frame = pandas.read_csv(path, encoding=encoding, keep_default_na=False, na_values=[""])
    table = table_of(Source(path, options=encoding and {"encoding": encoding}))
    for column, (_, theirs) in zip(table.columns, frame.items(), strict=True):
        if not pa.types.is_string(column.type) and theirs.dtype.kind not in "if":
            theirs = pandas.to_numeric(theirs.replace(["NA", "None"], None))
        assert column.to_pylist() == [None if pandas.isna(value) else value for value in theirs]


def test_a_kaggle_folder_gives_one_split(tmp_path):
    (tmp_path / "train.csv").write_text("id,label\n1,0\n2,1\n")
    (tmp_path / "test.csv").write_text("id\n3\n")
    (tmp_path / "sample_submission.csv").write_text("id,label\n3,0\n")
    (tmp_path / "data_description.txt").write_text("id: a number\n")
    (tmp_path / "competition.json").write_text('{\n"name": "x"\n}')
    assert table_of(Source(tmp_path, split="train")).to_pydict() == {"id": [1, 2], "label": [0, 1]}
    assert table_of(Source(tmp_path, split="test")).to_pydict() == {"id": [3]}
    with pytest.raises(SpecError, match="several splits"):
        table_of(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"options": {"encodng": "utf-8"}},
        {"options": {"encoding": "rot13"}},
        {"options": {"delimiter": "ab"}},
        {"options": {"delimiter": ";"}, "format": "text"},
    ],
)
def test_a_wrong_option_is_refused_at_once(settings):
    with pytest.raises(SpecError, match="option"):
        Source("a", **settings)
