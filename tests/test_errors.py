"""Errors' codes: documented, and the same wherever an error is taken."""

import pickle
import re
import typing

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shmloader
from shmloader import Client, Column, Pack, Spec, errors
from shmloader.protocol import messages
from shmloader.workers.tasks import failure_of
from support.errors import raises_code
from support.processes import ROOT

CODES = set(typing.get_args(errors.ErrorCode))
KINDS = [getattr(shmloader, name) for name in shmloader.__all__ if name.endswith("Error")]


def from_a_worker(error):
    sent = messages.encode(failure_of(error))
    return msgspec.msgpack.decode(sent, type=messages.Failure).error()


def test_the_manual_has_every_code_and_no_other():
    section = (ROOT / "docs/errors.md").read_text().split("## Codes")[1].split("\n## ")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r'`"(\w+)"`', rows)) == CODES


def test_each_class_has_a_default_of_its_own():
    defaults = [kind("text").code for kind in KINDS]
    assert len(set(defaults)) == len(KINDS) and set(defaults) <= CODES


@pytest.mark.parametrize(
    "carry",
    [from_a_worker, lambda e: pickle.loads(pickle.dumps(e)), lambda e: e.with_message("text")],
    ids=["from a worker", "pickled", "reworded"],
)
def test_an_error_keeps_its_class_code_and_entry(carry):
    lost = errors.LostEntryError("text", entry="key")
    for error in (errors.DataError("text", code="null_value"), errors.SpecError("text"), lost):
        found = carry(error)
        assert (type(found), found.code, str(found)) == (type(error), error.code, "text")
    assert carry(lost).entry == "key"


def test_a_lack_of_memory_is_known_by_the_exception_and_not_by_the_text():
    wrapped = errors.TransformError("text", code="function_raised")
    wrapped.__context__ = MemoryError()
    assert from_a_worker(wrapped).code == from_a_worker(MemoryError()).code == "out_of_memory"
    assert from_a_worker(ValueError("MemoryError")).code == "internal"


def first_batch(source, **fields):
    with Client(Spec(source, 2, **fields), output="numpy") as client:
        return next(iter(client))


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("code", "values", "fields"),
    [
        ("unknown_column", [1, 2], {"columns": ["y"]}),
        ("null_value", [1, None], {}),
        ("lossy_cast", [1, 300], {"columns": {"x": Column("x", dtype="int8")}}),
        ("too_long", [[1], [1, 2, 3]], {"pack": Pack("x", 2, split=False)}),
        ("function_raised", [1, 2], {"transform": lambda batch: batch["y"]}),
        ("bad_result", [1, 2], {"transform": lambda batch: None}),
        ("out_of_memory", [1, 2], {"transform": lambda batch: bytes(1 << 62)}),
    ],
)
def test_a_cause_in_the_rows_reaches_the_trainer_with_its_code(tmp_path, code, values, fields):
    pq.write_table(pa.table({"x": values}), tmp_path / "a.parquet")
    with raises_code(code):
        first_batch(tmp_path, **fields)


@pytest.mark.in_process
def test_a_cause_in_the_files_reaches_the_trainer_with_its_code(tmp_path):
    with raises_code("no_files"):
        first_batch(tmp_path)
    pq.write_table(pa.table({"x": [1, 2]}), first := tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": ["one"]}), second := tmp_path / "b.parquet")
    with raises_code("schema_mismatch"):
        first_batch(tmp_path)
    second.write_bytes(first.read_bytes()[:-20])
    with raises_code("corrupt_file"):
        first_batch(tmp_path)
    second.write_bytes(b"%PDF-1.7 and so on")
    with raises_code("unknown_format"):
        first_batch(tmp_path)


def test_every_code_is_raised_somewhere():
    files = [*ROOT.glob("shmloader/**/*.py"), *ROOT.glob("workers/**/*.py")]
    source = "".join(file.read_text() for file in files)
    assert {code for code in CODES if source.count(f'"{code}"') < 2} == set()
