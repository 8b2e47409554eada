"""The manual's two toy formats work, with nothing but their file and their line."""

import gzip
import re
import sys
import types

import numpy as np
import pytest

from shmloader import DataError, Source, SpecError
from shmloader.spec import formats
from support.processes import ROOT
from support.reading import read

pytestmark = pytest.mark.in_process


@pytest.fixture(autouse=True)
def toys(monkeypatch):
    page = (ROOT / "docs/development.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    for code, line in zip(blocks[::2], blocks[1::2], strict=True):
        format = eval(line, vars(formats))
        module = types.ModuleType(f"shmloader.workers.formats.{format.name}")
        module.__package__ = "shmloader.workers.formats"
        exec(code, vars(module))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setitem(formats.FORMATS, format.name, format)


def test_a_converted_format_is_read_and_its_bad_files_are_named_or_left_out(tmp_path):
    (tmp_path / "a.pairs").write_text("ann=3\nbo=5\n")
    (tmp_path / "b.pairs.gz").write_bytes(gzip.compress(b"cy=7\n"))
    rows = {"name": ["ann", "bo", "cy"], "score": [3, 5, 7]}
    assert read(tmp_path) == read(Source(tmp_path, format="pairs")) == rows
    (tmp_path / "c.pairs").write_text("dee\n")
    with pytest.raises(DataError, match=r"c\.pairs"):
        read(tmp_path)
    assert read(tmp_path, on_error="mask")["name"] == rows["name"]


def test_a_format_in_place_is_read_and_is_not_mixed_with_another(tmp_path):
    (tmp_path / "a.points").write_bytes(b"PNTS" + np.arange(6, dtype="<f4").tobytes())
    assert read(tmp_path) == {"x": [0, 2, 4], "y": [1, 3, 5]}
    (tmp_path / "b.pairs").write_text("ann=3\n")
    with pytest.raises(SpecError, match='format="points"'):
        read(tmp_path)
