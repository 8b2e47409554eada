"""Errors' codes: documented, and the same wherever an error is taken."""

import pickle
import re
import typing

import msgspec
import pytest

import shmloader
from shmloader import errors
from shmloader.protocol import messages
from shmloader.workers.tasks.failures import failure_of
from support.processes import ROOT

CODES = set(typing.get_args(errors.ErrorCode))
KINDS = [getattr(shmloader, name) for name in shmloader.__all__ if name.endswith("Error")]


def from_a_worker(error):
    sent = messages.encode(failure_of(error))
    return msgspec.msgpack.decode(sent, type=messages.Failure).error()


def test_the_manual_has_every_code_and_no_other():
    section = (ROOT / "docs/api.md").read_text().split("## Errors")[1].split("\n## ")[0]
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
