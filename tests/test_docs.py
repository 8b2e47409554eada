"""The README's and the manual's Python blocks run, and their links lead somewhere."""

import json
import re
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmloader import Spec
from support.processes import ROOT, run_script

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# These are run by tests/integrations, which imports the frameworks, and by test_recipes.py.
ELSEWHERE = ("trainers", "recipes")
WITH_CODE = [p for p in PAGES if BLOCK.search(p.read_text()) and p.stem not in ELSEWHERE]


def write_people(folder, files, rows):
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number in range(files):
        table = {
            "id": np.arange(rows, dtype=np.int32) + number * rows,
            "age": rng.uniform(18, 90, rows).astype(np.float32),
            "height": rng.normal(170, 10, rows).astype(np.float32),
            "label": rng.integers(0, 2, rows, np.int32),
            "name": [f"person {row}" for row in range(rows)],
            "tokens": pa.array([[5] * n for n in rng.integers(1, 200, rows)], pa.list_(pa.int32())),
            "day": rng.integers(1, 8, rows, np.int32),
        }
        pq.write_table(pa.table(table), folder / f"part-{number}.parquet", row_group_size=512)


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_a_pages_blocks_run_in_sequence(page, tmp_path):
    if page.name != "README.md":  # Its example must bring its own data.
        write_people(tmp_path / "data" / "train", 4, 1024)
        write_people(tmp_path / "data" / "val", 1, 1024)
    result = run_script(tmp_path, "\n".join(BLOCK.findall(page.read_text())))
    assert "Traceback" not in result.stderr


def test_every_spec_file_and_fragment_of_one_loads(tmp_path):
    (tmp_path / "steps.py").write_text("def augment(batch):\n    return batch\n")
    manual = "".join(page.read_text() for page in PAGES)
    blocks = re.findall(r"^```toml\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)
    assert blocks
    for block in blocks:
        fields = {"source": "data", "batch_size": 8} | tomllib.loads(block)
        (tmp_path / "spec.json").write_text(json.dumps(fields))
        assert list(Spec.load(tmp_path / "spec.json").columns or ()) == [*fields.get("columns", ())]


def test_links_lead_to_files_and_the_readme_lists_every_page():
    linked = {
        (page, (page.parent / target).resolve())
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    }
    assert [link for link in linked if not link[1].exists()] == []
    assert {(PAGES[0], page) for page in PAGES[1:]} <= linked


def test_links_to_sections_lead_to_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}

    broken = [
        (page.name, target, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([\w./]*)#([^)]+)\)", page.read_text())
        if anchor not in anchors(page.parent / target if target else page)
    ]
    assert broken == []
