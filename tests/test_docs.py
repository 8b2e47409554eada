"""The README's and the manual's Python blocks run, and their links lead somewhere.

`make docs` checks the links again, as the site has them.
"""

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
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
#: test_recipes.py runs each of their sections by itself, and checks its batches.
GUIDES = ("pretraining", "images", "audio-and-video", "tables", "series")
#: tests/integrations runs the first two, and workers/formats/test_new_format.py the third.
ELSEWHERE = ("fine-tuning", "trainers", "development", *GUIDES)
WITH_CODE = [p for p in PAGES if BLOCK.search(p.read_text()) and p.stem not in ELSEWHERE]


def sections(name):
    """A page's code by the title of its section. That above the first section has the title ""."""
    first, *others = (ROOT / "docs" / f"{name}.md").read_text().split("\n## ")
    texts = {"": first} | {text.partition("\n")[0]: text for text in others}
    return {title: "\n".join(BLOCK.findall(text)) for title, text in texts.items()}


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
    if page.stem not in ("README", "quick-start"):  # These must bring their own data.
        write_people(tmp_path / "data" / "train", 4, 1024)
        write_people(tmp_path / "data" / "val", 1, 1024)
    result = run_script(tmp_path, "\n".join(BLOCK.findall(page.read_text())))
    assert "Traceback" not in result.stderr


def test_every_spec_file_and_fragment_of_one_loads(tmp_path):
    (tmp_path / "steps.py").write_text("augment = tokenise = lambda rows: rows\n")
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


def test_the_quick_start_lists_every_example():
    listed = re.findall(r"\(\.\./examples/(\w+\.py)\)", (ROOT / "docs/quick-start.md").read_text())
    assert sorted(listed) == sorted(file.name for file in (ROOT / "examples").glob("*.py"))


def test_the_source_refers_only_to_pages_that_exist():
    files = [file for top in ("shmloader", "workers") for file in (ROOT / top).rglob("*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_links_to_sections_lead_to_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}

    broken = [
        (page.name, target, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text())
        if anchor not in anchors(page.parent / target if target else page)
    ]
    assert broken == []
