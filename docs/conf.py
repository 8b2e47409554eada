"""Sphinx's settings, for `make docs`.

The site's source is the whole repository, so that a link to the README, the changelog or an example
is written once, and works both there and on the site.
"""

import re
import shutil
from pathlib import Path

import shmloader

CONTENTS = {
    "Start": ["quick-start"],
    "Guides": [
        "pretraining",
        "fine-tuning",
        "images",
        "audio-and-video",
        "tables",
        "series",
        "many-hosts",
        "trainers",
        "migrating",
    ],
    "Reference": [
        "sources",
        "formats",
        "columns",
        "functions",
        "order",
        "store",
        "performance",
        "commands",
        "errors",
        "api",
    ],
    "Project": ["benchmarks", "compatibility", "../CHANGELOG", "development"],
    "Examples": ["../examples/*"],
}

project = "shmloader"
release = shmloader.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
source_suffix = {".md": "markdown", ".py": "markdown"}
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "examples/*.py"]
exclude_patterns = [".*", "bench", "build"]
myst_heading_anchors = 3

default_role = "literal"
autodoc_member_order = "bysource"
autodoc_mock_imports = ["accelerate", "keras", "torch", "transformers"]
autodoc_typehints = "none"
toc_object_entries = False

html_theme = "furo"
html_title = f"shmloader {release}"
html_copy_source = html_show_copyright = False
html_static_path = ["static"]
html_css_files = ["site.css"]


def complete_page(app, name, source):
    """Give the first page the site's contents, and show an example as a page of code."""
    if name == root_doc:
        for caption, pages in CONTENTS.items():
            entries = "\n".join(f"docs/{page}".removeprefix("docs/../") for page in pages)
            source[0] += f"\n```{{toctree}}\n:caption: {caption}\n:hidden:\n:glob:\n{entries}\n```"
    elif name.startswith("examples/"):
        source[0] = f"# {Path(name).name}.py\n\n```python\n{source[0]}```\n"


def finish(app, error):
    """Make the first page the index, and refuse a site that loads anything from another host."""
    if error:
        return
    site = Path(app.outdir)
    shutil.copy(site / f"{root_doc}.html", site / "index.html")
    remote = re.compile(r"""(\bsrc=|<link[^>]+href=|url\(|@import\s+)["']?(https?:)?//""")
    for file in [*site.rglob("*.html"), *site.rglob("*.css")]:
        if found := remote.search(file.read_text()):
            raise ValueError(f"{file} loads from another host: {found[0]}")


def setup(app):
    app.connect("source-read", complete_page)
    app.connect("build-finished", finish)
