"""`shmloader store`: the datasets in a store, with their sizes and last uses; and pruning it."""

import argparse
import json
import os
import re
from datetime import datetime
from typing import Any

from shmloader import checks
from shmloader.cache.folder import Contents, Folder, Use, on_disk
from shmloader.cache.store import Store
from shmloader.log import log
from shmloader.text import is_url, shown, size_text
from shmloader.workers.storage.bucket import Bucket

from .main import table


def run(options: argparse.Namespace) -> int:
    store = Store(options.store)
    most_bytes = None if options.prune is None else _size(options.prune)
    place: Folder | Bucket = store.folder
    store.insist_on_bucket()
    if store.settings.bucket is not None:
        place = Bucket(store.settings.bucket)
    contents, freed_bytes = place.walk(), 0
    if most_bytes is not None:
        place.prune(most_bytes)
        before, contents = contents, place.walk()
        freed_bytes = max(0, before.size - contents.size)
        if contents.size > most_bytes:
            log.warning("%s stay, since living clients use them.", size_text(contents.size))
    report = {
        "path": store.name if store.settings.bucket else store.folder.path,
        "bytes": contents.size,
        "freed_bytes": freed_bytes,
        "datasets": _datasets(contents),
    }
    print(json.dumps(report, indent=2) if options.json else _text(report))
    return 0


def _size(text: str) -> int:
    is_zero = re.fullmatch(r"0+ ?([kmgt]i?)?b?", text, re.IGNORECASE)
    return 0 if is_zero else checks.size("--prune", text)


def _datasets(contents: Contents) -> list[dict[str, Any]]:
    """The last used comes first. An entry that two datasets share counts for both."""
    by_label: dict[str, list[Use]] = {}
    for use in sorted(contents.uses, key=lambda use: -use.used_at):
        by_label.setdefault(use.label, []).append(use)
    datasets = []
    for label, uses in by_label.items():
        if names := {name for use in uses for name in use.names} & contents.entries.keys():
            used_at = datetime.fromtimestamp(uses[0].used_at).astimezone()
            datasets.append(
                {
                    "source": label,
                    "bytes": sum(on_disk(contents.entries[name].size) for name in names),
                    "entries": len(names),
                    "last_used": used_at.isoformat(timespec="seconds"),
                    "in_use": any(use.is_living for use in uses),
                }
            )
    return datasets


def _text(report: dict[str, Any]) -> str:
    if not is_url(report["path"]) and not os.path.exists(report["path"]):
        return f"The store {shown(report['path'])} does not exist, and so holds 0 B. No datasets."
    summary = f"The store {shown(report['path'])} holds {size_text(report['bytes'])}"
    if report["freed_bytes"]:
        summary += f"; {size_text(report['freed_bytes'])} were evicted"
    rows = [
        (
            size_text(dataset["bytes"]),
            f"{dataset['entries']:,}",
            "in use" if dataset["in_use"] else dataset["last_used"][:16].replace("T", " "),
            dataset["source"],
        )
        for dataset in report["datasets"]
    ]
    listing = table(("SIZE", "ENTRIES", "LAST USE", "SOURCE"), rows) if rows else "No datasets."
    return f"{summary}.\n\n{listing}"
